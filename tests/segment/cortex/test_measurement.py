"""The parcel table and images of a whole brain."""

from dataclasses import replace

import numpy as np
import pytest
from phantoms import analyze_study, make_phantom

from brainlvq.io.plotting.cortex import draw_cortex
from brainlvq.names import CSF, GM, LESION
from brainlvq.parcels import PARCELS
from brainlvq.segment.cortex.measurement import measure_cortex
from brainlvq.segment.metrics.measures import compute_measures
from brainlvq.segment.spatial.morphology import dilate_mask
from brainlvq.structures import get_structure_labels

LEFT_PRECENTRAL, RIGHT_PRECENTRAL = 1024, 2024


@pytest.fixture(scope="module")
def segmentation():
    return analyze_study(t1=make_phantom(block=(1, 1, 1))["T1"]).segmentation


@pytest.fixture(scope="module")
def cortex(segmentation):
    return measure_segmentation(segmentation)


def measure_segmentation(segmentation, sides_known=True):
    return measure_cortex(segmentation, compute_measures(segmentation, sides_known))


def get_row(cortex, label):
    return next(row for row in cortex.rows if row["index"] == label)


def test_parcels_partition_the_cortex(segmentation, cortex):
    is_cortex = np.isin(compute_measures(segmentation, True).structures, get_structure_labels("cortex"))
    np.testing.assert_array_equal(cortex.parcels > 0, is_cortex)
    measured = [row["index"] for row in cortex.rows if row["thickness_mm"] is not None]
    assert len(measured) >= 58
    np.testing.assert_array_equal(cortex.thickness > 0, np.isin(cortex.parcels, measured))
    expected_ml = [np.count_nonzero(cortex.parcels == label) * segmentation.brain.grid.voxel_ml for label in PARCELS]
    assert [row["volume_ml"] for row in cortex.rows] == pytest.approx(expected_ml)
    assert min(expected_ml) > 0


def test_left_parcels_lie_on_the_left(segmentation, cortex):
    left, right = (
        segmentation.brain.grid.get_coordinates(np.flatnonzero(cortex.parcels == label))[0].mean()
        for label in (LEFT_PRECENTRAL, RIGHT_PRECENTRAL)
    )
    assert left + 40 < right


def test_result_does_not_depend_on_thread_count(segmentation, cortex, monkeypatch):
    for thread_count in ("1", "3"):
        monkeypatch.setenv("OMP_NUM_THREADS", thread_count)
        repeated = measure_segmentation(segmentation)
        assert repeated.rows == cortex.rows
        np.testing.assert_array_equal(repeated.thickness, cortex.thickness)


def test_erasing_outer_cortex_thins_only_that_parcel(segmentation, cortex):
    labels = segmentation.labels
    erased = (cortex.parcels == LEFT_PRECENTRAL) & ~dilate_mask(labels > GM)
    edited = measure_segmentation(replace(segmentation, labels=np.where(erased, np.uint8(CSF), labels)))
    assert not edited.parcels[erased].any()
    assert get_row(edited, LEFT_PRECENTRAL)["thickness_mm"] < get_row(cortex, LEFT_PRECENTRAL)["thickness_mm"] - 0.3
    expected = get_row(cortex, RIGHT_PRECENTRAL)["thickness_mm"]
    assert get_row(edited, RIGHT_PRECENTRAL)["thickness_mm"] == pytest.approx(expected, abs=0.1)


def test_invaded_parcel_has_no_thickness(segmentation, cortex):
    labels = segmentation.labels.copy()
    voxels = np.flatnonzero(cortex.parcels == LEFT_PRECENTRAL)
    labels.flat[voxels[: len(voxels) // 4]] = LESION
    invaded = measure_segmentation(replace(segmentation, labels=labels))
    row = get_row(invaded, LEFT_PRECENTRAL)
    assert (row["thickness_mm"], row["flag"]) == (None, "invaded")
    assert not invaded.thickness[invaded.parcels == LEFT_PRECENTRAL].any()
    assert get_row(invaded, RIGHT_PRECENTRAL)["flag"] is None


def test_cortex_far_from_the_white_surface_is_measured(segmentation):
    # Where the fractions disagree with the labels over a wide region, cortical voxels have no node of the surface.
    fractions = segmentation.fractions.copy()
    is_anterior = segmentation.brain.grid.get_coordinates(segmentation.brain.voxels)[1] > 0
    is_gm = segmentation.labels.take(segmentation.brain.voxels) == GM
    fractions[:, is_anterior & is_gm] = np.float32([0, 0.6, 0.4, 0])[:, None]
    mixed = measure_segmentation(replace(segmentation, fractions=fractions))
    assert np.isfinite(mixed.thickness).all()
    assert get_row(mixed, 1011)["thickness_mm"] > 1


def test_parcel_outside_the_scan_has_no_thickness(segmentation, cortex):
    points = segmentation.brain.grid.get_coordinates(np.flatnonzero(cortex.parcels == RIGHT_PRECENTRAL)[::4])
    missing = segmentation.transform.to_template(points)
    coverage = replace(segmentation.coverage, missing=missing, point_ml=segmentation.brain.grid.voxel_ml)
    row = get_row(measure_segmentation(replace(segmentation, coverage=coverage)), RIGHT_PRECENTRAL)
    assert (row["thickness_mm"], row["flag"]) == (None, "cut")


def test_thick_slices_give_parcels_without_thickness():
    thick = measure_segmentation(analyze_study(t2=make_phantom(block=(2, 2, 3))["T2"]).segmentation, sides_known=False)
    assert {(row["thickness_mm"], row["flag"]) for row in thick.rows} == {(None, "thick slices, no T1, side unknown")}
    assert len(np.unique(thick.parcels)) == len(PARCELS) + 1
    assert not thick.thickness.any()


def test_low_contrast_gives_no_thickness(segmentation):
    noisy = measure_segmentation(replace(segmentation, quality={"contrast_to_noise": 1.2}))
    assert {(row["thickness_mm"], row["flag"]) for row in noisy.rows} == {(None, "low contrast")}


def test_without_atlas_every_value_is_missing(segmentation):
    empty = measure_segmentation(replace(segmentation, transform=None, prior=None))
    assert {(row["volume_ml"], row["thickness_mm"], row["flag"]) for row in empty.rows} == {(None, None, "no atlas")}
    assert draw_cortex(empty.parcels, empty.thickness, segmentation.brain.grid.affine).width > 0


def test_picture_shows_each_hemisphere_facing_outward(segmentation, cortex):
    frontal = np.where(cortex.parcels == 1027, np.uint16(LEFT_PRECENTRAL), np.uint16(0))  # drawn in blue
    pixels = np.asarray(draw_cortex(frontal, cortex.thickness, segmentation.brain.grid.affine)).astype(int)
    upper = pixels[: len(pixels) // 3]
    columns = np.flatnonzero((upper[..., 2] > upper[..., 0] + 40).any(axis=0)) / pixels.shape[1]
    # Anterior is on the left in the left lateral view, and on the right in the left medial view.
    assert set(np.floor(8 * columns)) - {4} == {0, 3}
    assert columns.max() < 0.52
