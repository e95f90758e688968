"""Separable linear operations on volumes. They are independent of brainlvq, which the bench tests."""

import cc3d
import numpy as np


def apply_separable(volume: np.ndarray, matrices: list[np.ndarray]) -> np.ndarray:
    """Multiply each axis of `volume` by its (output length, input length) matrix."""
    x, y, z = (matrix.astype(np.float32) for matrix in matrices)
    volume = y @ (volume.astype(np.float32, copy=False) @ z.T)
    return np.tensordot(x, volume, 1)


def build_gaussian_matrix(length: int, sigma: float) -> np.ndarray:
    """Build the (length, length) matrix of a Gaussian filter with `sigma` in voxels."""
    offsets = np.abs(np.subtract.outer(np.arange(length), np.arange(length))) / sigma
    weights = np.exp(-(offsets**2) / 2) * (offsets < 4)  # subnormal weights would slow the products
    return weights / weights.sum(axis=1, keepdims=True)


def build_linear_matrix(coordinates: np.ndarray, length: int) -> np.ndarray:
    """Build the matrix that interpolates `length` samples linearly at `coordinates`."""
    return np.maximum(1 - np.abs(np.clip(coordinates, 0, length - 1)[:, None] - np.arange(length)), 0)


def smooth_volume(volume: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian filter with `sigma` in voxels."""
    return apply_separable(volume, [build_gaussian_matrix(length, sigma) for length in volume.shape])


def upsample_linear(volume: np.ndarray, step: int, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate a `volume` that samples every `step`-th voxel of a grid of `shape`."""
    lengths = zip(shape, volume.shape, strict=True)
    return apply_separable(volume, [build_linear_matrix(np.arange(new) / step, old) for new, old in lengths])


def sample_random_field(rng: np.random.Generator, shape: tuple[int, ...], scale: float) -> np.ndarray:
    """Sample a smooth Gaussian field of unit variance whose features are about `scale` voxels wide."""
    matrices = []
    for length in shape:
        offsets = np.abs(np.arange(length)[:, None] / scale + 1 - np.arange(length / scale + 3)) / 0.7
        weights = np.exp(-(offsets**2) / 2) * (offsets < 4)
        matrices.append(weights / np.linalg.norm(weights, axis=1, keepdims=True))
    return apply_separable(rng.standard_normal([matrix.shape[1] for matrix in matrices], np.float32), matrices)


def dilate_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Dilate `mask` so that a flat face advances by `radius` voxels. Thin parts advance less."""
    coarse = smooth_volume(mask[::2, ::2, ::2], (radius + 0.5) / 4) > 0.023
    return mask | coarse.repeat(2, 2).repeat(2, 1).repeat(2, 0)[tuple(map(slice, mask.shape))]


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Add to `mask` the background that is not connected to the last voxel."""
    background = cc3d.connected_components(~mask, connectivity=6)
    return background != background[-1, -1, -1]
