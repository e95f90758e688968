"""Stack co-registered volumes into per-voxel feature vectors, and map per-voxel results back to the grid."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_BLOCK_ROWS = 4


@dataclass(frozen=True)
class FeatureScaler:
    """An affine map from (channels, voxels) intensities to the engines' (voxels, channels) features.

    >>> scaler = FeatureScaler.fit_robust(np.array([[10.0, 30.0] * 50]))
    >>> scaler.transform(np.array([[10.0, 30.0]])).round(6).tolist()
    [[-1.0], [1.0]]
    """

    centre: np.ndarray  # (channels,) in input units
    unit: np.ndarray  # (channels, channels): column j is the intensity difference that counts as 1 in feature j

    @classmethod
    def fit_robust(cls, intensities: np.ndarray) -> FeatureScaler:
        """Scale to zero median and unit standard deviation, after clipping outliers."""
        clipped = np.clip(intensities, *compute_clip_bounds(intensities)[..., None])
        return cls(np.median(clipped, axis=1), np.diag(clipped.std(axis=1, dtype=np.float64)))

    def transform(self, intensities: np.ndarray) -> np.ndarray:
        """Convert (channels, voxels) intensities to (voxels, channels) features."""
        return np.dot(self._inverse, intensities - self.centre.astype(np.float32)[:, None]).T

    @cached_property
    def _inverse(self) -> np.ndarray:
        return np.linalg.inv(self.unit).astype(np.float32)

    def inverse_transform(self, features: np.ndarray) -> np.ndarray:
        """Convert (rows, channels) features, such as prototypes, to input units."""
        return features @ self.unit.T + self.centre


def compute_clip_bounds(intensities: np.ndarray) -> np.ndarray:
    """Return (2, channels) bounds that no tissue exceeds: the 1st and 99th percentiles, extended by their range."""
    low, high = np.nanpercentile(intensities, [1, 99], axis=-1)
    return np.array([2 * low - high, 2 * high - low])


def stack_features(images: np.ndarray, voxels: np.ndarray) -> np.ndarray:
    """Return the (channels, voxels) intensities of co-registered (channels, x, y, z) `images` at flat indices.

    `FeatureScaler.transform` turns them into one feature vector per voxel.

    >>> stack_features(np.arange(8).reshape(2, 2, 2, 1), np.array([0, 3])).tolist()
    [[0, 3], [4, 7]]
    """
    return images.reshape(len(images), -1).take(voxels, axis=1)


def copy_transposed(target: np.ndarray, source: np.ndarray) -> None:
    """Copy `source` to a `target` of the opposite memory order, in blocks that fit in the cache."""
    for start in range(0, source.shape[1], _BLOCK_ROWS):
        # Read in place, a source with sides of a power of two would map to a few cache sets only.
        target[:, start : start + _BLOCK_ROWS] = source[:, start : start + _BLOCK_ROWS].copy(order="K")


def unstack_values(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return a volume with one of `values` at each voxel of `mask`, and zeros elsewhere."""
    volume = np.zeros(mask.shape, values.dtype)
    volume[mask] = values
    return volume
