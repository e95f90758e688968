"""CerebrA's cortical parcels in MNI space."""

from functools import cache
from pathlib import Path

import numpy as np

from brainlvq.parcels import LOBES, PARCELS
from brainlvq.segment.spatial.grids import transform_points

HEMISPHERE_PARCEL_COUNT = len(PARCELS) // 2

_FILE = Path(__file__).parent / "data" / "parcels.npz"
_LOBE_INDICES = np.array([LOBES.index(parcel.lobe) for parcel in PARCELS.values()])


def lookup_parcels(points: np.ndarray) -> np.ndarray:
    """Return the index in PARCELS of the parcel that is nearest to each of (3, n) `points` in MNI space."""
    parcels, to_indices = load_parcel_atlas()
    indices = transform_points(to_indices, points)
    is_right = indices[0] >= 0
    np.abs(indices[0], out=indices[0])
    voxels = np.ravel_multi_index(tuple(np.rint(indices).astype(np.intp)), parcels.shape, mode="clip")
    return parcels.take(voxels) + np.uint8(HEMISPHERE_PARCEL_COUNT) * is_right


def lookup_lobes(points: np.ndarray) -> np.ndarray:
    """Return the index in LOBES of the lobe that is nearest to each of (3, n) `points` in MNI space.

    >>> [LOBES[index] for index in lookup_lobes(np.array([[-25, 40, 20], [20, -90, 5]]).T)]
    ['frontal', 'occipital']
    """
    return _LOBE_INDICES[lookup_parcels(points)]


@cache
def load_parcel_atlas() -> tuple[np.ndarray, np.ndarray]:
    """Return the right half's parcel indices, and the matrix from MNI mm to its voxels."""
    with np.load(_FILE) as file:
        return file["parcels"], np.linalg.inv(file["affine"])
