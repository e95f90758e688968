"""Tests of resampling, unmixing and registration, against SciPy, brute force and a known transform."""

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from nibabel.eulerangles import euler2mat
from scipy import ndimage

from brainlvq.segment.registration.atlas_affine import refine_affine, register_outline
from brainlvq.segment.registration.atlas_deformable import Level, fit_deformation
from brainlvq.segment.spatial.atlas import Transform, load_atlas_maps
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, resize_volumes, split_slabs
from brainlvq.segment.tissues.partial_volume import unmix_tissues

VOLUME = np.random.default_rng(0).random((14, 19, 23), np.float32)


def test_interpolation_matches_scipy():
    points = np.random.default_rng(1).uniform(-2, 24, (3, 20_000)).astype(np.float32)
    expected = ndimage.map_coordinates(VOLUME, points, order=1, mode="nearest")
    np.testing.assert_allclose(interpolate_linear(VOLUME[None], points)[0], expected, atol=3e-3)


def test_upsampling_matches_scipy_zoom_whole_and_in_slabs():
    shape = (30, 200, 190)
    expected = ndimage.zoom(VOLUME, np.divide(shape, VOLUME.shape), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(resize_volumes(VOLUME, shape), expected, atol=1e-5)
    np.testing.assert_allclose(
        np.concatenate([resize_volumes(VOLUME, shape, slab) for slab in split_slabs(shape)]), expected, atol=1e-5
    )


def test_smoothing_sigma_is_in_millimetres():
    smoothed = Grid(VOLUME.shape, np.diag([2.0, 1, 1, 1])).smooth_volumes(VOLUME, 1.5)
    interior = np.s_[4:-4, 7:-7, 7:-7]
    np.testing.assert_allclose(
        smoothed[interior], ndimage.gaussian_filter(VOLUME, (0.75, 1.5, 1.5))[interior], atol=1e-3
    )


def test_coarse_grid_covers_same_box():
    grid = Grid(VOLUME.shape, from_matvec(euler2mat(0.3, 0.1, 0.2) * [1, 0.5, 5], [10, 20, 30]))
    coarse = grid.with_spacing(2)
    assert coarse.shape == (7, 5, 23)
    corners = [
        apply_affine(box_grid.affine, [[-0.5] * 3, np.subtract(box_grid.shape, 0.5)]) for box_grid in (grid, coarse)
    ]
    np.testing.assert_allclose(*corners)


def test_unmixing_minimises_cost():
    rng = np.random.default_rng(0)
    class_means, values, log_priors = rng.normal(0, 4, (3, 2)), rng.normal(0, 4, (2, 300)), -3 * rng.random((3, 300))

    def compute_cost(fractions):
        return 0.5 * np.square(values - class_means.T @ fractions).sum(axis=0) - (fractions * log_priors).sum(axis=0)

    csf_gm, gm_wm, csf_wm = (
        np.min([compute_cost((a + fraction * (b - a))[:, None]) for fraction in np.linspace(0, 1, 501)], axis=0)
        for a, b in np.eye(3)[[[0, 1], [1, 2], [0, 2]]]
    )
    csf_gm_length, gm_wm_length = 1 + np.square(np.diff(class_means, axis=0)).sum(axis=1) / 2
    adjacent = np.where(csf_gm + np.log(csf_gm_length / gm_wm_length) / 2 < gm_wm, csf_gm, gm_wm)
    fractions, min_costs = unmix_tissues(values, class_means[..., None], -log_priors)
    np.testing.assert_allclose(min_costs, np.min([csf_gm, gm_wm, csf_wm], axis=0), atol=1e-3)
    np.testing.assert_allclose(
        compute_cost(fractions), np.where(csf_wm < np.minimum(csf_gm, gm_wm) - 0.01, csf_wm, adjacent), atol=0.011
    )


def test_registration_recovers_known_deformation():
    grid = Grid((72, 88, 70), np.diag([2.0, 2, 2, 1]))
    nodes = grid.with_spacing(4)
    field = nodes.smooth_volumes(np.random.default_rng(0).normal(size=(3, *nodes.shape)), 14)
    linear = 1.15 * euler2mat(0.1, -0.05, 0.35)
    expected = Transform(from_matvec(linear, [2, -20, 8] - linear @ grid.centre), nodes, 2.5 * field / field.std())
    csf, grey, white = expected.resample_maps(load_atlas_maps("csf", "gm", "wm"), grid)
    maps, weight = np.stack([grey + white, white]), np.ones(grid.shape, np.float32)
    fitted = refine_affine(register_outline(csf + grey + white, grid), maps, weight, grid)
    points = grid.compute_coordinates()
    errors = [np.linalg.norm(fitted.to_template(points) - expected.to_template(points), axis=0)[maps[0] > 0.5].mean()]
    for schedule in ((6, 6, 8), (4, 4, 8), (2, 2, 4)):
        fitted = fit_deformation(fitted, maps, weight, grid, Level(*schedule))
    errors.append(
        np.linalg.norm(fitted.to_template(points) - expected.to_template(points), axis=0)[maps[0] > 0.5].mean()
    )
    assert errors[1] < 1 < errors[0] < 5


def test_large_volumes_are_filtered_in_slabs_like_small_ones(monkeypatch):
    volumes = np.random.default_rng(0).random((2, 67, 59, 71)) > 0.5
    grid = Grid(volumes.shape[1:], np.diag([1.0, 2, 1.5, 1]))
    results = []
    for min_voxel_count in (0, volumes.size + 1):
        monkeypatch.setattr("brainlvq.segment.spatial.grids._MIN_THREADED_VOXELS", min_voxel_count)
        results.append((grid.smooth_volumes(volumes, 2), resize_volumes(volumes, (33, 80, 20))))
    for in_slabs, whole in zip(*results, strict=True):
        assert np.allclose(in_slabs, whole, atol=1e-6)
