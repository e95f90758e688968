"""Distances, diameters and locations, on drawn shapes."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from brainlvq.segment.metrics.lesion_geometry import (
    classify_locations,
    compute_axial_diameters,
    compute_enhancing_diameters,
    compute_min_distance,
)
from brainlvq.segment.metrics.lesion_table import compute_tumour_columns
from brainlvq.segment.spatial.grids import Grid


@pytest.mark.parametrize("seed", range(20))
def test_min_distance_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    first, second = (rng.normal(rng.uniform(-20, 20, 3), rng.uniform(1, 15, 3), (n, 3)) for n in (1 + 40 * seed, 900))
    assert compute_min_distance(first.T, second.T) == pytest.approx(cdist(first, second).min(), abs=1e-9)


@pytest.mark.parametrize("degrees", [0, 35, 90])
@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.6, 0.9, 5)])
def test_axial_diameters_of_an_ellipsoid_ignore_its_height(degrees, spacing):
    grid = Grid((121, 91, 81), np.diag([*spacing, 1]))
    x, y, z = grid.compute_coordinates() - grid.centre[:, None, None, None]
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    inside = ((cos * x + sin * y) / 25) ** 2 + ((cos * y - sin * x) / 12) ** 2 + (z / 38) ** 2 < 1
    assert compute_axial_diameters(np.flatnonzero(inside), grid) == pytest.approx((50, 24), abs=1.1)


@pytest.mark.parametrize(
    ("index", "location"),
    [
        (np.s_[3:7, 5, 8], "periventricular"),
        (np.s_[4:7, 5, 8], "deep"),  # behind 1 mm of white matter
        (np.s_[3:6, 10, 8], "deep"),  # touches the ventricle, but within the thalamus
        (np.s_[12:17, 5, 8], "juxtacortical"),
        (np.s_[3:17, 5, 8], "periventricular"),  # touches both
        (np.s_[8:10, 0, 9], "deep"),  # at the corner of the grid
        (np.s_[8:10, 5, 1:3], "infratentorial"),
        (np.s_[8:10, 5, 3:7], "deep"),  # only reaches the brainstem
    ],
)
def test_location_follows_from_contact(index, location):
    structures = np.full((20, 12, 10), 2, np.uint16)
    structures[:3], structures[17:], structures[..., :3] = 43, 2301, 16
    structures[3:8, 9:, 7:] = 49
    structures[index] = 25
    grid = Grid(structures.shape, np.diag([1, 1, 3, 1]))
    assert classify_locations([np.flatnonzero(structures == 25)], structures, grid) == [location]


@pytest.mark.parametrize(
    ("centre_label", "centre_contrast", "expected_mm"),
    [(1, 0.3, (40, 40)), (1, np.nan, (40, 40)), (1, -0.6, (26, 7)), (0, -0.9, (26, 7))],
)
def test_enhancing_diameters_cross_necrosis_but_no_cyst_cavity_or_second_nodule(
    centre_label, centre_contrast, expected_mm
):
    grid = Grid((90, 61, 5), np.diag([1, 1, 4, 1]))
    x, y, _ = grid.compute_coordinates()
    radius = np.hypot(x - 30, y - 30)
    parts = np.select([radius < 15, radius < 20, np.hypot(x - 70, y - 30) < 6], [centre_label, 3, 3], 2).astype("u1")
    row = compute_tumour_columns(np.flatnonzero(parts), True, parts, np.where(radius < 15, centre_contrast, 0.5), grid)
    assert (row["enhancing_diameter_mm"], row["enhancing_perpendicular_mm"]) == pytest.approx(expected_mm, abs=2.5)


@pytest.mark.parametrize("degrees", [0, 50, 120])
def test_enhancing_diameters_lie_in_the_same_nodule(degrees):
    grid = Grid((170, 90, 1), np.diag([0.7, 1, 4, 1]))
    x, y, _ = grid.compute_coordinates() - np.array([30, 40, 0])[:, None, None, None]
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    is_ellipse = np.hypot((cos * x + sin * y) / 25, (cos * y - sin * x) / 8) < 1
    voxels = np.flatnonzero(is_ellipse | (np.hypot(x - 60, y) < 15))
    assert compute_enhancing_diameters(voxels, np.full(len(voxels), 3), grid) == pytest.approx((50, 16), abs=1.6)
