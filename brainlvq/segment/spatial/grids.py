"""Voxel grids over a common bounding box, with resampling, smoothing and interpolation.

Resampling and smoothing apply one banded matrix per axis, since BLAS does that several times faster than a filter.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, product, starmap

import numpy as np

from brainlvq.threads import map_in_threads

_BLOCK_ROWS = 16
_MAX_DENSE_SIZE = 48  # up to this many rows and columns, one dense product is faster
_VOXELS_PER_PRODUCT = 50_000  # along the last axis, every block reads these, so they must stay in cache
_MIN_THREADED_VOXELS = 500_000
_VOXELS_PER_SLAB = 150_000
_VOXELS_PER_DOWNSAMPLING_SLAB = 600_000
_POINTS_PER_CHUNK = 60_000  # larger chunks exceed the cache, and smaller ones contend for the GIL


class BandedMatrix:
    """A (new size, old size) matrix, stored in blocks that skip its zeros. Its input is cropped to `columns`.

    >>> BandedMatrix(np.array([[0.0, 1, 1]])).apply(np.ones((2, 1, 1), np.float32), axis=0).item()
    2.0
    """

    def __init__(self, matrix: np.ndarray) -> None:
        self.length, self.columns = len(matrix), _find_nonzero_columns(matrix)
        matrix = matrix[:, self.columns].astype(np.float32)
        step = _MAX_DENSE_SIZE if max(matrix.shape) <= _MAX_DENSE_SIZE else _BLOCK_ROWS
        self.blocks = []
        for rows in (slice(start, start + step) for start in range(0, len(matrix), step)):
            columns = _find_nonzero_columns(matrix[rows])
            self.blocks.append((rows, columns, matrix[rows, columns].copy(), matrix[rows, columns].T.copy()))

    def apply(self, volumes: np.ndarray, axis: int) -> np.ndarray:
        """Multiply float32 (..., x, y, z) `volumes` by the matrix along the spatial `axis`."""
        shape = list(volumes.shape)
        shape[axis - 3] = self.length
        result = np.empty(shape, np.float32)
        source, target = _reshape_to_matrices(volumes, axis), _reshape_to_matrices(result, axis)
        if axis < 2:
            for rows, columns, block, _ in self.blocks:
                np.matmul(block, source[..., columns, :], out=target[..., rows, :])
            return result
        step = 1 + _VOXELS_PER_PRODUCT // max(source.shape[1], self.length)
        for start in range(0, len(source), step):
            for rows, columns, _, transposed in self.blocks:
                np.matmul(source[start : start + step, columns], transposed, out=target[start : start + step, rows])
        return result


def _find_nonzero_columns(matrix: np.ndarray) -> slice:
    columns = matrix.any(axis=0).nonzero()[0]
    return slice(int(columns[0]), int(columns[-1]) + 1)


def _reshape_to_matrices(volumes: np.ndarray, axis: int) -> np.ndarray:
    if axis == 2:
        return volumes.reshape(-1, volumes.shape[-1])
    return volumes.reshape(*volumes.shape[:-2], -1) if axis == 0 else volumes


@dataclass(frozen=True)
class Grid:
    """A voxel grid in world space. `with_spacing` and `with_shape` keep its bounding box exactly."""

    shape: tuple[int, ...]
    affine: np.ndarray  # from indices to RAS mm

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def extent(self) -> np.ndarray:
        return self.spacing * self.shape

    @property
    def centre(self) -> np.ndarray:
        return self.affine[:3] @ [*(np.array(self.shape) - 1) / 2, 1]

    @property
    def strides(self) -> tuple[int, int, int]:
        """The step in flat indices to the next voxel along each axis."""
        return self.shape[1] * self.shape[2], self.shape[2], 1

    @property
    def voxel_ml(self) -> float:
        return compute_voxel_ml(self.affine)

    def with_spacing(self, spacing_mm: float) -> Grid:
        """Return a grid of the same box with voxels of about `spacing_mm`, but no smaller than this grid's."""
        # The odd offset keeps whole-mm boxes off a rounding tie, which float32 headers would break either way.
        shape = np.clip((self.extent / spacing_mm + 0.51).astype(int), 1, self.shape)
        return self.with_shape(shape)

    def with_shape(self, shape: np.ndarray) -> Grid:
        """Return a grid of the same box with `shape` voxels."""
        factor = np.divide(self.shape, shape)
        to_fine = np.diag([*factor, 1.0])
        to_fine[:3, 3] = (factor - 1) / 2
        return Grid(tuple(shape.tolist()), self.affine @ to_fine)

    def map_indices(self, other: Grid, voxels: np.ndarray) -> np.ndarray:
        """Return the flat indices on `other`, a grid of the same box, that contain the flat `voxels`."""
        indices = np.unravel_index(voxels, self.shape)
        scaled = [
            (2 * i + 1) * new_size // (2 * old_size)
            for i, old_size, new_size in zip(indices, self.shape, other.shape, strict=True)
        ]
        return np.ravel_multi_index(scaled, other.shape)

    def compute_coordinates(self, matrix: np.ndarray | None = None, slab: slice = slice(None)) -> np.ndarray:
        """Return the float32 (3, x, y, z) world coordinates in mm of `slab`, transformed by a (4, 4) `matrix`."""
        affine = self.affine if matrix is None else matrix @ self.affine
        x, y, z = (np.outer(step, np.arange(n)) for step, n in zip(affine[:3, :3].T, self.shape, strict=True))
        plane = (y[:, :, None] + z[:, None] + affine[:3, 3, None, None]).astype(np.float32)
        return x[:, slab, None, None].astype(np.float32) + plane[:, None]

    def get_coordinates(self, voxels: np.ndarray) -> np.ndarray:
        """Return the float64 (3, n) world coordinates in mm of the flat `voxels`."""
        return self.affine[:3, :3] @ np.unravel_index(voxels, self.shape) + self.affine[:3, 3:]

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        """Return whether each of the (3, ...) world `points` lies in the box."""
        indices = transform_points(np.linalg.inv(self.affine), points)
        return np.logical_and.reduce(
            [(index >= -0.5) & (index <= n - 0.5) for index, n in zip(indices, self.shape, strict=True)]
        )

    def compute_gradients(self, maps: np.ndarray) -> np.ndarray:
        """Return the (3, maps, x, y, z) gradients of `maps` per mm along the world axes."""
        per_voxel = np.stack(np.gradient(maps, axis=(1, 2, 3)))
        return np.tensordot(np.linalg.inv(self.affine[:3, :3]).T.astype(np.float32), per_voxel, 1)

    def smooth_volumes(self, volumes: np.ndarray, sigma_mm: float) -> np.ndarray:
        """Apply a Gaussian filter to (..., x, y, z) `volumes`."""
        return apply_separable(
            volumes, [_build_gaussian_matrix(n, sigma_mm / mm) for n, mm in zip(self.shape, self.spacing, strict=True)]
        )


def compute_voxel_ml(affine: np.ndarray) -> float:
    """Return the volume of one voxel. The product of its sides would be too large on a sheared grid."""
    return float(abs(np.linalg.det(affine[:3, :3]))) / 1000


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply an affine `matrix` to (3, ...) `points`, in float32."""
    matrix, flat = matrix.astype(np.float32), points.reshape(3, -1).astype(np.float32, copy=False)
    transformed = matrix[:3, :3] @ flat
    transformed += matrix[:3, 3:]
    return transformed.reshape(points.shape)


def split_slabs(shape: Sequence[int]) -> list[slice]:
    """Return slices of the first axis of `shape`, each small enough to fit in cache."""
    thickness = max(4, _VOXELS_PER_SLAB // (shape[1] * shape[2]))
    return [slice(start, min(start + thickness, shape[0])) for start in range(0, shape[0], thickness)]


def resize_volumes(volumes: np.ndarray, shape: Sequence[int], slab: slice = slice(None)) -> np.ndarray:
    """Resample (..., x, y, z) `volumes` to `shape` in the same box, and compute only `slab` of the result.

    Downsampling averages voxels, and upsampling interpolates linearly.

    >>> resize_volumes(np.arange(4.0).reshape(4, 1, 1), (2, 1, 1)).ravel().tolist()
    [0.5, 2.5]
    """
    if volumes.shape[-3:] == tuple(shape):
        return volumes[..., slab, :, :].astype(np.float32)
    first, *others = _get_resize_matrices(volumes.shape[-3:], shape, slab)
    return apply_separable(volumes[..., first.columns, :, :], [first, *others])


def downsample_converted(
    convert: Callable[[np.ndarray], np.ndarray], volume: np.ndarray, shape: Sequence[int]
) -> np.ndarray:
    """Return `resize_volumes(convert(volume), shape)` for a voxelwise `convert`, without a full-sized copy."""
    thickness = max(1, _VOXELS_PER_DOWNSAMPLING_SLAB * shape[0] // volume.size)

    def downsample_slab(start: int) -> np.ndarray:
        first, *others = _get_resize_matrices(volume.shape, shape, slice(start, start + thickness))
        return apply_separable(convert(volume[first.columns]), [first, *others])

    return np.concatenate(map_in_threads(downsample_slab, range(0, shape[0], thickness)), axis=-3)


def _get_resize_matrices(old_shape: Sequence[int], new_shape: Sequence[int], slab: slice) -> list[BandedMatrix]:
    ranges = [slab.indices(new_shape[0])[:2], (0, new_shape[1]), (0, new_shape[2])]
    return [
        _build_resize_matrix(old_size, new_size, *bounds)
        for old_size, new_size, bounds in zip(old_shape, new_shape, ranges, strict=True)
    ]


def apply_separable(volumes: np.ndarray, matrices: Sequence[BandedMatrix]) -> np.ndarray:
    """Apply one of `matrices` along each of the last three axes of `volumes`, in float32."""
    shrinking = [axis for axis in range(3) if matrices[axis].length < volumes.shape[axis - 3]]
    # The product along the first axis is the fastest, so it is applied to the largest array.
    axes = shrinking + [axis for axis in (2, 1, 0) if axis not in shrinking]
    first = matrices[0]
    if volumes.size < _MIN_THREADED_VOXELS or len(first.blocks) == 1 or first.length > volumes.shape[-3]:
        return _apply_along_axes(np.asarray(volumes, np.float32), matrices, axes)
    result = np.empty((*volumes.shape[:-3], *(matrix.length for matrix in matrices)), np.float32)

    def filter_slab(task: tuple[tuple[int, ...], tuple]) -> None:
        index, (rows, columns, block, _) = task
        source = np.ascontiguousarray(volumes[index][columns], np.float32)
        slab = (block @ _reshape_to_matrices(source, 0)).reshape(-1, *source.shape[1:])
        result[index][rows] = _apply_along_axes(slab, matrices, [axis for axis in axes if axis])

    map_in_threads(filter_slab, product(np.ndindex(volumes.shape[:-3]), first.blocks))
    return result


def _apply_along_axes(volumes: np.ndarray, matrices: Sequence[BandedMatrix], axes: Sequence[int]) -> np.ndarray:
    for axis in axes:
        volumes = matrices[axis].apply(volumes, axis)
    return volumes


@lru_cache(maxsize=1024)
def _build_resize_matrix(old_size: int, new_size: int, start: int, stop: int) -> BandedMatrix:
    centres = (np.arange(start, stop)[:, None] + 0.5) * old_size / new_size - 0.5
    support = (max(old_size / new_size, 1) + 1) / 2
    weights = np.clip(support - np.abs(centres - np.arange(old_size)), 0, 1)
    return BandedMatrix(weights / weights.sum(axis=1, keepdims=True))


@lru_cache(maxsize=256)
def _build_gaussian_matrix(size: int, sigma: float) -> BandedMatrix:
    distances = np.arange(1 - size, size) / sigma
    kernel = np.exp(-0.5 * distances**2) * (np.abs(distances) < 4)
    weights = np.lib.stride_tricks.sliding_window_view(kernel, size)[::-1]
    return BandedMatrix(weights / weights.sum(axis=1, keepdims=True))


def take_nearest(volume: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the voxels of `volume` nearest to (3, ...) fractional `indices`, and 0 outside it."""
    rounded = np.rint(indices).astype(np.int32)
    is_inside = np.logical_and.reduce([i.view(np.uint32) < n for i, n in zip(rounded, volume.shape, strict=True)])
    flat_indices = (rounded[0] * volume.shape[1] + rounded[1]) * volume.shape[2] + rounded[2]
    return volume.take(flat_indices, mode="clip") * is_inside


def interpolate_linear(volumes: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Interpolate float32 (maps, x, y, z) `volumes` trilinearly at (3, ...) `indices`, clamped to the edges."""
    if 1 in volumes.shape[1:]:  # repeat a single slice, so that every point has eight corners
        volumes = np.broadcast_to(volumes, (len(volumes), *np.maximum(volumes.shape[1:], 2)))
    volumes, points = np.ascontiguousarray(volumes, np.float32), indices.reshape(3, -1)
    samples = np.empty((len(volumes), points.shape[1]), np.float32)
    if points.shape[1] < _POINTS_PER_CHUNK:
        _interpolate_chunk(volumes, points, samples)
    else:
        count = 2 * math.ceil(points.shape[1] / (2 * _POINTS_PER_CHUNK))
        chunks = starmap(slice, pairwise(points.shape[1] * np.arange(count + 1) // count))
        map_in_threads(lambda chunk: _interpolate_chunk(volumes, points[:, chunk], samples[:, chunk]), chunks)
    return samples.reshape(len(volumes), *indices.shape[1:])


def _interpolate_chunk(volumes: np.ndarray, points: np.ndarray, samples: np.ndarray) -> None:
    _, x, y, z = volumes.shape
    fractions = points.clip(0, np.array([[x], [y], [z]], np.float32) - np.float32(1.001))
    floor = np.floor(fractions)
    fractions -= floor
    strides = np.array([y * z, z, 1], np.float32 if x * y * z <= 2**24 else np.float64)  # the sums are exact
    base_indices = (strides @ floor).astype(np.intp)
    offsets = [(i * y + j) * z + k for i in (0, 1) for j in (0, 1) for k in (0, 1)]
    corners = np.empty((8, len(base_indices)), np.float32)
    for volume, row in zip(volumes.reshape(len(volumes), -1), samples, strict=True):
        for corner, offset in zip(corners, offsets, strict=True):
            volume[offset:].take(base_indices, out=corner, mode="clip")
        for half, fraction in zip((4, 2, 1), fractions, strict=True):
            lower, upper = corners[:half], corners[half : 2 * half]
            upper -= lower
            upper *= fraction
            np.add(lower, upper, out=lower if half > 1 else row[None])
