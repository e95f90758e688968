"""Plaques through the whole pipeline, on simulated brains."""

import json
from functools import cache

import numpy as np
import pytest
from painting import (
    FINE,
    OEDEMA,
    compute_coordinates,
    compute_lesion_dice,
    get_lesion_mask,
    make_ball,
    measure_tissue_values,
    paint_region,
    select_scans,
    transform_study,
)
from phantoms import MARKER_MM, compute_dice, get_scan_keywords, get_voxels, make_phantom, reorient_image
from scipy import ndimage
from skimage.measure import regionprops

from brainlvq import segment_volume
from brainlvq.names import LESION_SUMMARY

SUBSETS = [("T1", "T2", "FLAIR"), ("T1", "FLAIR"), ("FLAIR",)]


@cache
def segment_ms_phantom():
    return segment_volume(**get_scan_keywords(make_phantom("ms", block=FINE)))


def test_no_lesion_outside_flair_field_of_view():
    study = make_phantom("tumour")
    truth = get_voxels(study["truth"]) == 4
    top = int(ndimage.center_of_mass(truth)[2])
    lesion = get_lesion_mask(segment_volume(**get_scan_keywords(study) | {"flair": study["FLAIR"].slicer[:, :, :top]}))
    assert not lesion[..., top:].any()
    assert compute_dice(lesion[..., :top], truth[..., :top]) > 0.8


def test_every_simulated_plaque_is_found_and_nothing_else():
    truth, lesion = get_voxels(make_phantom("ms", block=FINE)["truth"]) == 4, get_lesion_mask(segment_ms_phantom())
    for mask, other in ((truth, lesion), (lesion, truth)):
        numbers, count = ndimage.label(mask, np.ones((3, 3, 3)))
        assert set(numbers[mask & other]) == set(range(1, count + 1))


def test_known_lesion_has_expected_position_contrast_and_distance():
    study = make_phantom(block=FINE, marker=True)
    truth, flair = get_voxels(study["truth"]), get_voxels(study["FLAIR"])
    (row,) = segment_volume(
        **get_scan_keywords({name: reorient_image(image, "PSL") for name, image in study.items()})
    ).lesions
    ventricles = ndimage.binary_opening(truth == 1) & make_ball(study, (-15, -12, 18), 16)
    around = make_ball(study, MARKER_MM, 14) & ndimage.binary_erosion(truth == 3)
    assert [row["x_mm"], row["y_mm"], row["z_mm"]] == pytest.approx(MARKER_MM, abs=1)
    assert row["side"] == "left"
    assert row["mean_contrast"] == pytest.approx(flair[truth == 4].mean() / flair[around].mean() - 1, abs=0.1)
    distance = ndimage.distance_transform_edt(~ventricles, 1.5)[truth == 4].min()
    assert row["ventricle_distance_mm"] == pytest.approx(distance, abs=1.6)


def test_confluent_disease_excludes_enclosed_deep_grey_matter():
    healthy = make_phantom()
    truth = get_voxels(healthy["truth"])
    disease = (
        (truth == 3)
        & (ndimage.distance_transform_edt(truth > 0, 3) > 18)
        & (compute_coordinates(healthy["truth"])[..., 2] > 0)
    )
    result = segment_volume(**get_scan_keywords(paint_region(healthy, disease, OEDEMA)))
    lesion = get_lesion_mask(result)
    deep_grey = ndimage.binary_erosion(truth == 2) & make_ball(healthy, (0, -5, 5), 32)
    assert compute_dice(lesion, disease) > 0.8
    assert lesion[deep_grey].mean() < 0.1
    assert result.lesion_summary["mass_count"] == 0


def test_ventricle_distance_is_that_of_the_nearest_two_voxels():
    result = segment_ms_phantom()
    away = ndimage.distance_transform_edt(~np.isin(get_voxels(result.structures), (4, 5, 43, 44)), 1.5)
    numbers = get_voxels(result.lesion_numbers)
    for row in result.lesions:
        assert row["ventricle_distance_mm"] == round(away[numbers == row["lesion"]].min(), 1)
        assert (row["location"] == "periventricular") == (row["ventricle_distance_mm"] == 1.5)


def test_summary_adds_up_to_the_load():
    result = segment_ms_phantom()
    summary = result.report["lesion_summary"]
    assert tuple(summary) == LESION_SUMMARY
    groups = ("periventricular", "juxtacortical", "infratentorial", "deep")
    assert sum(summary[f"{name}_ml"] for name in groups) == pytest.approx(result.volumes_ml["lesion"])
    assert sum(summary[f"{name}_count"] for name in groups) == len(result.lesions)
    assert (summary["mass_count"], summary["oedema_ml"]) == (0, None)
    assert set(segment_volume(t1=make_phantom()["T1"]).lesion_summary.values()) == {None}


def test_bright_lining_of_the_ventricles_is_no_lesion():
    study = make_phantom(block=FINE)
    ventricles = ndimage.binary_opening(get_voxels(study["truth"]) == 1) & make_ball(study, (0, -10, 15), 35)
    lining = ndimage.binary_dilation(ventricles) & (get_voxels(study["truth"]) > 1)
    study = transform_study(study, lambda name, array: np.where(lining, 150, array) if name == "FLAIR" else array)
    assert segment_volume(**get_scan_keywords(study)).volumes_ml["lesion"] < 0.05


def test_thick_flair_is_analysed_on_its_own_slices():
    study = make_phantom("ms", block=FINE)
    result = segment_volume(t1=study["T1"], flair=make_phantom("ms", block=(1, 1, 4))["FLAIR"])
    truth = get_voxels(study["truth"]) == 4
    assert get_lesion_mask(result).sum() == pytest.approx(truth.sum(), rel=0.25)
    assert compute_dice(get_lesion_mask(result), truth) > 0.75
    slabs = get_lesion_mask(result).reshape(*truth.shape[:2], -1, 4).sum(axis=3)
    assert np.mean(slabs[slabs > 0] == 4) > 0.95


@pytest.mark.parametrize(
    ("names", "block", "noise"), [(SUBSETS[0], (2, 2, 2), 5), (SUBSETS[1], (1, 1, 4), 0), (SUBSETS[2], FINE, 0)]
)
def test_healthy_brain_has_no_lesions(names, block, noise):
    assert segment_volume(**select_scans(make_phantom(block=block, noise=noise), names)).volumes_ml["lesion"] < 0.2


@pytest.mark.parametrize(("kind", "min_dice"), [("ms", 0.7), ("tumour", 0.8)])
def test_flair_alone_shows_plaques_and_tumours_despite_a_bias_field(kind, min_dice):
    study = make_phantom(kind)
    x, y, z = np.moveaxis(compute_coordinates(study["truth"]) / 80, -1, 0)
    bias_field = np.exp(0.2 * x + 0.15 * np.sin(2 * y) - 0.1 * z**2)
    study = transform_study(study, lambda name, array: array if name == "truth" else array * bias_field)
    assert compute_lesion_dice(study, ["FLAIR"]) > min_dice


@pytest.mark.parametrize(("kind", "slice_count", "min_dice"), [("ms", 1, 0.7), ("ms", 8, 0.7), ("tumour", 1, 0.8)])
def test_slices_and_slabs_need_no_atlas(kind, slice_count, min_dice):
    whole = make_phantom(kind, block=FINE)
    first = (get_voxels(whole["truth"]) == 4).sum(axis=(0, 1)).argmax() - slice_count // 2
    study = {name: image.slicer[:, :, first : first + slice_count] for name, image in whole.items()}
    result = segment_volume(**get_scan_keywords(study))
    assert compute_dice(get_lesion_mask(result), get_voxels(study["truth"]) == 4) > min_dice
    assert {result.lesions[0][column] for column in ("side", "ventricle_distance_mm", "lobe")} == {None}


@pytest.mark.parametrize("index", [30, 50, 70])
def test_healthy_slice_has_no_lesions(index):
    study = {name: image.slicer[:, :, index : index + 1] for name, image in make_phantom(block=FINE).items()}
    assert segment_volume(**get_scan_keywords(study)).volumes_ml["lesion"] == 0


def test_cisternal_flow_is_rejected_and_pontine_lesion_is_found():
    study = make_phantom(block=FINE)
    cistern = make_ball(study, (0, -8, -18), 14) & (get_voxels(study["truth"]) == 1)
    lesion = make_ball(study, (7, -29, -33), 4)
    result = segment_volume(
        **get_scan_keywords(paint_region(paint_region(study, cistern, {"FLAIR": 190}), lesion, OEDEMA))
    )
    assert cistern.sum() * 1.5**3 > 1000
    assert [(row["location"], row["lobe"]) for row in result.lesions] == [("infratentorial", "brainstem")]
    assert compute_dice(get_lesion_mask(result), lesion) > 0.7


def test_rows_agree_with_scikit_image():
    result = segment_ms_phantom()
    regions, rows = (
        regionprops(get_voxels(result.lesion_numbers)),
        json.loads(json.dumps(result.lesions, allow_nan=False)),
    )
    assert len(regions) == len(rows) == ndimage.label(get_lesion_mask(result), np.ones((3, 3, 3)))[1]
    assert [row["volume_ml"] for row in rows] == sorted((row["volume_ml"] for row in rows), reverse=True)
    for region, row in zip(regions, rows, strict=True):
        centre = result.labels.affine[:3] @ [*region.centroid, 1]
        assert row["volume_ml"] == pytest.approx(region.num_pixels * 1.5**3 / 1000)
        assert [row[f"{axis}_mm"] for axis in "xyz"] == pytest.approx(centre, abs=0.051)
        assert abs(row["x_mm"]) < 8 or row["side"] == ("left" if row["x_mm"] < 0 else "right")


def test_deep_plaque_has_no_rim_of_other_tissue_and_ring_includes_its_dark_centre():
    study = make_phantom(block=FINE)
    coordinates, centre = compute_coordinates(study["truth"]), make_ball(study, MARKER_MM, 4)
    depth = ndimage.distance_transform_edt(get_voxels(study["truth"]) == 3, 1.5)
    deepest = coordinates.reshape(-1, 3)[(depth * make_ball(study, (26, -12, 32), 25)).argmax()]
    fraction = np.clip(1.5 - np.linalg.norm(coordinates - deepest, axis=-1) / 4, 0, 1)
    csf = measure_tissue_values(study, 1)
    study = transform_study(study, lambda name, array: array + (name != "truth") * fraction * (OEDEMA[name] - array))
    study = paint_region(paint_region(study, make_ball(study, MARKER_MM, 8), OEDEMA), centre, csf)
    result = segment_volume(**get_scan_keywords(study))
    assert get_lesion_mask(result)[centre].all()
    assert [row["location"] for row in result.lesions if row["side"] == "right"] == ["deep"]
    assert set(get_voxels(result.labels)[fraction > 0]) == {3, 4}


def test_mirrored_anatomy_gives_mirrored_lesions():
    study = transform_study(make_phantom("ms", block=FINE), lambda _, array: array[::-1])
    assert (
        compute_dice(
            get_lesion_mask(segment_volume(**get_scan_keywords(study)))[::-1], get_lesion_mask(segment_ms_phantom())
        )
        > 0.95
    )


def test_noisy_flair_alone_with_larger_voxels_keeps_the_load():
    result = segment_volume(flair=make_phantom("ms", noise=12)["FLAIR"])
    assert result.volumes_ml["lesion"] == pytest.approx(segment_ms_phantom().volumes_ml["lesion"], rel=0.2)


def test_spot_as_faint_as_cortex_is_found_and_choroid_plexus_is_rejected():
    study = make_phantom("ms", block=FINE)
    truth, cortex_level = get_voxels(study["truth"]), measure_tissue_values(study, 2)["FLAIR"]
    depth = ndimage.distance_transform_edt(truth == 3, 1.5) * make_ball(study, (26, -12, 32), 25)
    spot = make_ball(study, compute_coordinates(study["truth"]).reshape(-1, 3)[depth.argmax()], 2.3)
    plexus = make_ball(study, (28, -39, 5), 5)
    study = paint_region(paint_region(study, spot, {"FLAIR": 1.05 * cortex_level}), plexus, {"FLAIR": 170})
    lesion = get_lesion_mask(segment_volume(flair=study["FLAIR"]))
    assert lesion[spot].mean() > 0.5
    assert not lesion[plexus].any()
