"""Masses through the whole pipeline, on simulated brains."""

import numpy as np
import pytest
from painting import (
    OEDEMA,
    compute_coordinates,
    compute_lesion_dice,
    get_lesion_mask,
    make_ball,
    measure_tissue_values,
    paint_region,
    paint_relative,
    transform_study,
)
from phantoms import compute_dice, get_scan_keywords, get_voxels, make_phantom
from scipy import ndimage

from brainlvq import segment_volume


def test_200_ml_tumour_does_not_change_other_tissues():
    healthy = make_phantom()
    tumour = make_ball(healthy, (30, 10, 25), 38)
    study = paint_region(healthy, tumour, OEDEMA)
    before, after = (get_voxels(segment_volume(**get_scan_keywords(scans)).labels) for scans in (healthy, study))
    elsewhere = ~ndimage.binary_dilation(tumour, iterations=2) & (before > 0)
    assert tumour.sum() * 0.027 > 195
    assert compute_dice(after == 4, tumour) > 0.9
    assert np.mean(before[elsewhere] == after[elsewhere]) > 0.95


def test_midline_tumour_is_not_explained_by_symmetry():
    healthy = make_phantom()
    study = paint_region(healthy, make_ball(healthy, (0, 40, 10), 22), OEDEMA)
    result = segment_volume(**get_scan_keywords(study))
    assert compute_dice(get_lesion_mask(result), get_voxels(study["truth"]) == 4) > 0.8
    assert result.lesions[0]["side"] == "both"


def test_ventricles_inside_a_lesion_stay_csf():
    healthy = make_phantom()
    fluid, mask = get_voxels(healthy["truth"]) == 1, make_ball(healthy, (0, -5, 15), 36)
    labels = get_voxels(segment_volume(**get_scan_keywords(paint_region(healthy, mask & ~fluid, OEDEMA))).labels)
    assert np.mean(labels[mask & ~fluid] == 4) > 0.85
    assert np.mean(labels[ndimage.binary_erosion(fluid) & mask] == 1) > 0.9


def test_large_faint_tumour_in_heavy_noise_is_not_absorbed_by_bias_field():
    study = make_phantom(noise=14)
    assert (
        compute_lesion_dice(
            paint_relative(study, make_ball(study, (-35, 0, 20), 44), {"T1": 0.7, "T2": 1.4, "FLAIR": 1.3})
        )
        > 0.85
    )


def test_central_bias_field_is_not_a_tumour():
    study = make_phantom()
    field = 1 + 0.5 * np.exp(-np.sum(((compute_coordinates(study["truth"]) - (0, -18, 10)) / 55) ** 2, axis=-1))
    shaded = transform_study(
        study, lambda name, array: array if name == "truth" else (array * field).astype(np.float32)
    )
    assert segment_volume(**get_scan_keywords(shaded)).volumes_ml["lesion"] < 1


def test_mass_in_grey_matter_that_only_flair_shows_is_found():
    study = make_phantom(noise=8)
    assert (
        compute_lesion_dice(paint_relative(study, make_ball(study, (-36, 0, 2), 12), {"T1": 1, "T2": 1, "FLAIR": 1.5}))
        > 0.6
    )


def test_faint_oedema_around_bright_core_is_included():
    study = make_phantom(noise=4)
    whole, core = (make_ball(study, (30, 5, 28), radius) & (get_voxels(study["truth"]) > 1) for radius in (30, 15))
    study = paint_relative(study, whole, {"T1": 0.95, "T2": 1.2, "FLAIR": 1.25})
    assert compute_lesion_dice(paint_relative(study, core, {"T1": 0.7, "T2": 2, "FLAIR": 2})) > 0.85


def test_mass_is_one_row_with_its_diameters_and_flags_what_it_invades():
    healthy = make_phantom(marker=True)
    result = segment_volume(**get_scan_keywords(paint_region(healthy, make_ball(healthy, (28, 2, 2), 20), OEDEMA)))
    mass, spot = result.lesions
    assert (mass["kind"], spot["kind"]) == ("mass", "spot")
    assert [mass["diameter_mm"], mass["perpendicular_mm"]] == pytest.approx([42, 42], abs=5)
    assert (mass["enhancing_diameter_mm"], mass["oedema_ml"], mass["enhances"], result.tumour) == (None,) * 4
    assert spot["diameter_mm"] == pytest.approx(18, abs=4)
    assert mass["confidence"] > 0.8
    assert result.lesion_summary["mass_ml"] == pytest.approx(mass["volume_ml"])
    assert result.report["structure_flags"]["Right-Putamen"] == "invaded"
    assert "Left-Putamen" not in result.report["structure_flags"]


def test_cyst_with_unsuppressed_fluid_is_tumour_and_resection_cavity_is_csf():
    healthy = make_phantom()
    study, csf = paint_region(healthy, make_ball(healthy, (30, 30, 20), 26), OEDEMA), measure_tissue_values(healthy, 1)
    centre = make_ball(healthy, (30, 30, 20), 14)
    cavity = segment_volume(**get_scan_keywords(paint_region(study, centre, csf)))
    cyst = segment_volume(**get_scan_keywords(paint_region(study, centre, csf | {"FLAIR": csf["FLAIR"] + 35})))
    assert np.mean(get_voxels(cavity.labels)[centre] == 1) > 0.8
    assert get_lesion_mask(cyst)[centre].mean() > 0.95


def test_bright_cerebellar_cortex_or_medial_temporal_lobe_is_not_a_mass():
    study = make_phantom()
    is_bright = np.isin(get_voxels(segment_volume(t1=study["T1"]).structures), (8, 47, 17, 53, 18, 54))
    study = transform_study(study, lambda name, array: array * (1 + 0.25 * is_bright * (name == "FLAIR")))
    assert segment_volume(flair=study["FLAIR"]).lesion_summary["mass_count"] == 0
