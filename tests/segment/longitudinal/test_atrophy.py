"""Percent volume change in heads whose change is known."""

import numpy as np
import pytest
from phantoms import get_voxels, make_image
from scipy import ndimage
from visits import CENTRE_MM, make_head, simulate_follow_up, write_visit

from brainlvq import segment_change
from brainlvq.segment.longitudinal.distortion import measure_profile_shifts
from brainlvq.segment.spatial.grids import Grid, transform_points
from brainlvq.structures import get_structure_labels


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    return write_visit(tmp_path_factory.mktemp("head"), make_head()[0])


@pytest.fixture
def compare_follow_up(earlier, tmp_path):
    return lambda **options: segment_change(
        earlier, write_visit(tmp_path, simulate_follow_up(make_head()[0], **options))
    )


def test_scanner_scaling_is_measured_on_the_skull(compare_follow_up):
    result = compare_follow_up(scale=1.005)
    assert result.report["scale_drift_percent"] == pytest.approx(1.5, abs=0.3)
    assert result.brain_change_percent == pytest.approx(0, abs=0.25)
    assert result.changes is None and result.later_lesion_ml is None and not get_voxels(result.labels).any()


def test_cubic_gradient_distortion_is_not_volume_change(compare_follow_up):
    def displace_radially(points):
        offsets = (points.T - CENTRE_MM + [0, 0, 30]).T
        return 0.02 * offsets * np.square(offsets / 100).sum(axis=0)

    result = compare_follow_up(displace=displace_radially)
    assert result.report["scale_drift_percent"] < -3
    assert result.brain_change_percent == pytest.approx(0, abs=0.5)


def test_a_brain_that_shrinks_inside_its_skull_is_measured(compare_follow_up):
    study, distances = make_head()

    def shrink_brain(points):
        indices = transform_points(np.linalg.inv(study["T1"].affine), points)
        taper = np.clip(2 - ndimage.map_coordinates(distances, indices, order=1) / 3, 0, 1)
        return (points.T - CENTRE_MM).T * (0.98 ** (-1 / 3) - 1) * taper

    result = compare_follow_up(displace=shrink_brain)
    assert result.brain_change_percent == pytest.approx(-2, abs=0.25)
    assert result.structure_change_percent["cortex"] == pytest.approx(-2, abs=0.7)


def test_central_expansion_is_measured_in_the_regions_that_it_affects(compare_follow_up):
    def expand_centre(points):
        offsets = (points.T - [0, -14, 14]).T
        return offsets * (1.1 ** (-1 / 3) - 1) * np.clip((55 - np.linalg.norm(offsets, axis=0)) / 18, 0, 1)

    result = compare_follow_up(displace=expand_centre)
    structures = result.earlier.structures
    points = Grid(structures.shape, structures.affine).compute_coordinates()
    sources = transform_points(np.linalg.inv(structures.affine), points + expand_centre(points))

    def compute_true_percent(mask):
        before = np.float32(mask)
        after = ndimage.map_coordinates(before, sources, order=3)
        return 200 * (after - before).sum() / (after + before).sum()

    measured = result.structure_change_percent | {"ventricles": result.ventricle_change_percent}
    for name in ("ventricles", "thalamus"):
        expected = compute_true_percent(np.isin(get_voxels(structures), get_structure_labels(name)))
        assert measured[name] == pytest.approx(expected, rel=0.25)
    assert result.brain_change_percent == pytest.approx(
        compute_true_percent(get_voxels(result.earlier.labels) > 1), abs=0.25
    )


def test_another_voxel_size_alone_is_measured(earlier, tmp_path):
    image = make_head()[0]["T1"]
    thick = make_image(ndimage.convolve1d(get_voxels(image), [0.25, 0.5, 0.25], axis=2), image.affine).slicer[:, :, ::2]
    result = segment_change(earlier, write_visit(tmp_path, {"T1": thick}))
    assert result.brain_change_percent == pytest.approx(0, abs=0.6)


def test_another_tissue_contrast_gives_no_figure_and_the_reason(earlier, tmp_path):
    image = make_head()[0]["T1"]
    result = segment_change(
        earlier, write_visit(tmp_path, {"T1": make_image(np.sqrt(get_voxels(image)), image.affine)})
    )
    assert {
        result.brain_change_percent,
        result.ventricle_change_percent,
        *result.structure_change_percent.values(),
    } == {None}
    assert "differ in contrast" in result.report["volume_change_reason"]
    assert any("differ in contrast" in warning for warning in result.warnings)


def test_a_profile_shift_is_independent_of_gain_offset_and_blur():
    x, shifts = np.arange(-6.0, 7)[:, None], np.array([-0.4, 0, 0.25])
    earlier, later = np.tanh(x / 3 + 0 * shifts), 5 + 1.05 * np.tanh((x - shifts) / 3.2)
    assert measure_profile_shifts(earlier, later, 1.0, fit_blur=True).shift_mm == pytest.approx(shifts, abs=0.03)
