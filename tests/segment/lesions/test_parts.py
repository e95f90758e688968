"""What a post-contrast T1 adds: a tumour's parts, and which plaques enhance."""

from functools import cache

import nibabel as nib
import numpy as np
import pytest
from painting import (
    FINE,
    OEDEMA,
    add_post_contrast,
    compute_coordinates,
    get_lesion_mask,
    make_ball,
    measure_tissue_values,
    paint_region,
    select_scans,
)
from phantoms import SAMPLE_DATA, analyze_study, compute_dice, get_scan_keywords, get_voxels, make_image, make_phantom
from scipy import ndimage

from brainlvq import SegmentationResult, segment_volume
from brainlvq.io.writers.tables import read_table

CENTRE = (30, 5, 28)


@cache
def make_ring_tumour():
    """Return a study with oedema, an enhancing rim and a necrotic centre, and those parts."""
    study = make_phantom()
    whole, rim, centre = (make_ball(study, CENTRE, radius) for radius in (28, 18, 11))
    study = paint_region(paint_region(study, whole, OEDEMA), centre, {"T1": 70, "T2": 190, "FLAIR": 110, "truth": 4})
    return add_post_contrast(study, rim & ~centre), np.select([centre, rim, whole], [1, 3, 2])


@cache
def segment_ring_tumour():
    study = make_ring_tumour()[0]
    moved = make_image(get_voxels(study["T1c"]), nib.affines.from_matvec(np.eye(3), [6, -3, 0]) @ study["T1c"].affine)
    return analyze_study(**get_scan_keywords(study | {"T1c": moved}))


def assert_parts(result, truth, min_dice=0.8):
    assert min(compute_dice(get_voxels(result.tumour) == part, truth == part) for part in (1, 2, 3)) > min_dice


def test_sample_tumour_has_its_parts_in_files_that_agree(tmp_path):
    result = segment_volume(SAMPLE_DATA / "tumour", corrected=True)
    result.save(tmp_path)
    parts = get_voxels(nib.load(tmp_path / "desc-tumour_dseg.nii.gz"))
    assert_parts(result, get_voxels(nib.load(SAMPLE_DATA / "tumour/truth_parts.nii.gz")))
    assert np.array_equal(parts > 0, get_lesion_mask(result))
    volumes = pytest.approx(np.bincount(parts.ravel())[1:] * 1.5**3 / 1000)
    table, (row,) = (read_table(tmp_path / name) for name in ("desc-tumour_dseg.tsv", "lesions.tsv"))
    assert [float(entry["volume_ml"]) for entry in table] == volumes
    for figures in (row, result.report["lesion_summary"]):
        assert [float(figures[name]) for name in ("non_enhancing_ml", "oedema_ml", "enhancing_ml")] == volumes
    assert "not histology" in table[0]["description"] and "not histology" in result.report["notice"]
    assert (tmp_path / "ce-contrast_desc-corrected_T1w.nii.gz").exists()
    assert (tmp_path / "colours/tumour_itksnap.label").exists()


def test_post_contrast_scan_that_is_the_only_t1_gives_the_parts_too():
    study, truth = make_ring_tumour()
    assert_parts(segment_volume(**select_scans(study, ("T1c", "T2", "FLAIR"))), truth)


def test_non_enhancing_tumour_with_a_vessel_has_no_enhancement():
    study = make_phantom(block=FINE)
    whole, core = (make_ball(study, CENTRE, radius) for radius in (26, 17))
    study = paint_region(paint_region(study, whole, OEDEMA), core, {"T1": 85, "T2": 175, "FLAIR": 170, "truth": 4})
    vessel = np.linalg.norm(compute_coordinates(study["truth"])[..., :2] - CENTRE[:2], axis=-1) < 1.3
    result = segment_volume(**get_scan_keywords(add_post_contrast(study, vessel)))
    assert (vessel & whole).sum() > 30
    assert (result.lesion_summary["enhancing_ml"], result.lesions[0]["enhances"]) == (0, "no")
    assert result.lesions[0]["enhancing_diameter_mm"] == 0
    assert compute_dice(get_voxels(result.tumour) == 1, core) > 0.8


def test_plaques_have_no_parts_and_report_enhancement():
    study = make_phantom(marker=True)
    active = make_ball(study, (26, -30, 32), 6)
    result = segment_volume(**get_scan_keywords(add_post_contrast(paint_region(study, active, OEDEMA), active)))
    assert [(row["side"], row["kind"], row["enhances"]) for row in result.lesions] == [
        ("left", "spot", "no"),
        ("right", "spot", "yes"),
    ]
    assert not get_voxels(result.tumour).any()
    assert (result.lesion_summary["enhancing_spot_count"], result.lesion_summary["enhancing_ml"]) == (1, 0)


def test_enhancement_at_the_surface_of_the_only_t1_moves_neither_the_mask_nor_the_tissues():
    study = make_phantom()
    mass = make_ball(study, (48, 5, 30), 24)
    bright = make_image(np.where(mass, np.float32(290), get_voxels(study["T1"])), study["T1"].affine)
    before, after = segment_volume(t1=study["T1"]), segment_volume(t1=bright)
    away = ~ndimage.binary_dilation(mass, iterations=2) & (get_voxels(before.labels) > 0)
    assert np.array_equal(get_voxels(before.mask), get_voxels(after.mask))
    assert np.mean(get_voxels(before.labels)[away] == get_voxels(after.labels)[away]) > 0.97
    assert "enhancing mass" in after.warnings[0] and not before.warnings


def test_parts_and_rows_follow_labels_that_were_drawn_and_erased():
    (study, truth), analysis = make_ring_tumour(), segment_ring_tumour()
    result = SegmentationResult(analysis)
    labels, drawn = get_voxels(result.labels).copy(), make_ball(study, (-30, -30, 25), 18)
    labels[(labels == 4) & (compute_coordinates(study["truth"])[..., 1] > CENTRE[1])] = 3
    labels[drawn | make_ball(study, (-26, 25, 20), 4)] = 4
    edited = SegmentationResult(analysis.with_labels(labels))
    parts, original = get_voxels(edited.tumour), get_voxels(result.tumour)
    assert [row["kind"] for row in edited.lesions] == ["mass", "mass", "spot"]
    assert np.array_equal(parts > 0, np.isin(get_voxels(edited.lesion_numbers), (1, 2)))
    assert np.array_equal(parts[truth > 0], (original * (labels == 4))[truth > 0])
    assert set(parts[drawn]) == {2}
    assert analysis.with_labels(np.minimum(labels, 3)).lesion_summary["mass_count"] == 0


@pytest.mark.parametrize("engine", ["fcm", "fmig"])
def test_other_engines_segment_the_same_parts_and_plaque(engine):
    study, truth = make_ring_tumour()
    plaque = make_ball(study, (-26, -30, 32), 6)
    result = segment_volume(**get_scan_keywords(paint_region(study, plaque, OEDEMA)), engine=engine)
    assert_parts(result, truth)
    assert get_lesion_mask(result)[plaque].mean() > 0.8


def test_enhancing_surface_mass_is_found_where_flair_is_normal():
    study = make_phantom()
    mass = make_ball(study, (48, 5, 40), 20)
    assert (
        compute_dice(get_voxels(segment_volume(**get_scan_keywords(add_post_contrast(study, mass))).tumour) == 3, mass)
        > 0.8
    )


def test_fluid_within_an_enhancing_wall_is_core():
    study, truth = make_ring_tumour()
    study = paint_region(study, truth == 1, measure_tissue_values(study, 1))
    result = segment_volume(**get_scan_keywords(add_post_contrast(study, truth == 3)))
    assert np.mean(get_voxels(result.tumour)[truth == 1] == 1) > 0.9


def test_enhancing_mass_is_found_without_flair_and_the_warning_names_the_limit():
    study, truth = make_ring_tumour()
    result = segment_volume(t1c=study["T1c"])
    assert compute_dice(get_voxels(result.tumour) > 0, np.isin(truth, (1, 3))) > 0.8
    assert "only enhancing masses" in result.warnings[0]


def test_ring_tumour_has_its_parts_lobe_and_rano_diameters_despite_motion_before_the_t1c():
    result = SegmentationResult(segment_ring_tumour())
    assert result.report["motion"]["T1c"]["mm"] == pytest.approx(np.hypot(6, 3), abs=0.7)
    assert_parts(result, make_ring_tumour()[1])
    row = result.lesions[0]
    assert [row["enhancing_diameter_mm"], row["enhancing_perpendicular_mm"]] == pytest.approx([36, 36], abs=4)
    assert row["lobe"] == "frontal"


def test_post_contrast_scan_changes_no_tissue_away_from_the_mass():
    study, truth = make_ring_tumour()
    labels = get_voxels(SegmentationResult(segment_ring_tumour()).labels)
    expected = get_voxels(segment_volume(**select_scans(study, ("T1", "T2", "FLAIR"))).labels)
    is_distant = ~ndimage.binary_dilation(truth > 0, iterations=3)
    assert np.array_equal(labels[is_distant], expected[is_distant])


def test_midline_nodule_is_a_mass_and_dominant_transverse_sinus_is_not():
    study = make_phantom()
    nodule = make_ball(study, (0, 27, 8), 9)
    sinus = np.any([make_ball(study, (x, -88 + x**2 / 110, -19), 5 + x / 50) for x in range(-52, 54, 4)], axis=0)
    tumour = get_voxels(segment_volume(t1c=add_post_contrast(study, nodule | sinus)["T1c"]).tumour)
    assert compute_dice(tumour == 3, nodule) > 0.8
    assert not tumour[sinus].any()
