"""The white surface, and parcels that follow it."""

import numpy as np
import pytest
from scipy import ndimage

from brainlvq.parcels import PARCELS
from brainlvq.segment.cortex.parcellation import regularize_parcels
from brainlvq.segment.cortex.surface import MAX_DISTANCE_MM, build_white_surface
from brainlvq.segment.spatial.grids import Grid
from brainlvq.segment.spatial.parcel_atlas import lookup_parcels


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.6, 1.1, 2.5)])
def test_distances_equal_a_distance_transform(spacing):
    wm = np.random.default_rng(0).random((31, 26, 19)) < 0.002
    expected = ndimage.distance_transform_edt(~wm, spacing).clip(0, MAX_DISTANCE_MM)
    distances = build_white_surface(wm, Grid(wm.shape, np.diag([*spacing, 1]))).compute_distances()
    np.testing.assert_allclose(distances, expected, atol=0.02)


@pytest.mark.parametrize("second_parcel", [7, 38], ids=["same hemisphere", "other hemisphere"])
def test_parcel_does_not_cross_a_closed_sulcus(second_parcel):
    # Two gyri with touching banks, which meet at x = 12.5. The atlas's border lies 2 mm inside the second bank.
    x, _, z = np.indices((26, 12, 40))
    wm = (z < 4) | ((z < 34) & (((x >= 6) & (x < 10)) | ((x >= 16) & (x < 20))))
    voxels = np.flatnonzero(ndimage.binary_dilation(wm, iterations=3) & ~wm)
    x, z = x.take(voxels), z.take(voxels)
    surface = build_white_surface(wm, Grid(wm.shape, np.eye(4)))
    parcels = regularize_parcels(surface, surface.get_nodes(voxels), np.where(x < 15, 3, second_parcel))
    np.testing.assert_array_equal(parcels[z > 12], np.where(x < 13, 3, second_parcel)[z > 12])


def test_voxels_far_from_wm_keep_the_atlas_parcel():
    surface = build_white_surface(np.zeros((6, 5, 4), bool), Grid((6, 5, 4), np.eye(4)))
    assert regularize_parcels(surface, surface.get_nodes(np.arange(3)), np.array([4, 40, 61])).tolist() == [4, 40, 61]


def test_landmarks_lie_in_their_parcels():
    landmarks = {"ctx-lh-insula": (-38, 4, 0), "ctx-rh-precuneus": (6, -58, 44), "ctx-lh-superiorfrontal": (-8, 40, 48)}
    names = [parcel.name for parcel in PARCELS.values()]
    assert [names[index] for index in lookup_parcels(np.array(list(landmarks.values())).T)] == list(landmarks)
