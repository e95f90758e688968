"""The inputs of a comparison: each visit's segmentation, and its scans prepared for resampling."""

from dataclasses import dataclass, replace

import numpy as np

from brainlvq.io.images.features import copy_transposed, unstack_values
from brainlvq.io.images.volume import Volume
from brainlvq.names import LESION
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.registration.downsampled_scan import DownsampledScan
from brainlvq.segment.segmentation import Segmentation
from brainlvq.segment.spatial.atlas import Transform
from brainlvq.segment.spatial.grids import (
    BandedMatrix,
    Grid,
    apply_separable,
    interpolate_linear,
    resize_volumes,
    split_slabs,
    take_nearest,
    transform_points,
)
from brainlvq.segment.spatial.morphology import Box, estimate_background, fill_holes, get_box_grid
from brainlvq.segment.spatial.statistics import clip_values
from brainlvq.threads import map_in_threads

COARSE_SPACING_MM = 2.0
MIN_SPACING_MM = 1.0
_SKULL_MARGIN_MM = 18.0
_MIN_HEAD_RATIO = 1.4  # foreground volume over brain volume, in any scan with a skull
_MIN_VALID_FRACTION = 0.99
_SAMPLE_SIZE = 10_000
_LANCZOS_LOBES = 2  # more would ring between thick slices


@dataclass(frozen=True)
class Scan:
    """The brain and skull along the scan's own axes, in the world coordinates of the visit's reference scan."""

    values: np.ndarray  # float32: (input intensity - `offset`) / `scale`
    grid: Grid
    is_valid: np.ndarray  # on a coarse grid of the same box: neither background nor an end slice
    voxel_axes: np.ndarray  # (3, 3): the edges of an acquired voxel, as columns
    is_stripped: bool
    offset: float  # the median of the brain
    scale: float  # its standard deviation

    @property
    def resolution_mm(self) -> float:
        """The side of a cube with the volume of an acquired voxel. Pixels under 1 mm are mostly interpolated."""
        return float(np.cbrt(np.linalg.norm(self.voxel_axes, axis=0).clip(MIN_SPACING_MM).prod()))

    def sample_points(self, points: np.ndarray) -> np.ndarray:
        """Return `values` at (3, ...) world `points`."""
        return interpolate_linear(self.values[None], transform_points(np.linalg.inv(self.grid.affine), points))[0]

    def has_data(self, points: np.ndarray) -> np.ndarray:
        """Return `is_valid` at (3, ...) world `points`."""
        return sample_nearest(self.is_valid, self.grid.with_shape(np.array(self.is_valid.shape)), points)

    def smooth_values(self, sigmas_mm: np.ndarray | float) -> Scan:
        """Return a copy under a Gaussian with one sigma, or one for each axis."""
        return replace(self, values=smooth_anisotropic(self.values, self.grid, sigmas_mm))

    def resample_masked(self, transform: Transform, grid: Grid, mask: np.ndarray) -> np.ndarray:
        """Return `values` on `grid`, which covers the box of `transform`, with 0 outside `mask`."""
        image = np.zeros(grid.shape, np.float32)

        def resample_slab(slab: slice) -> None:
            indices = transform.compute_source_indices(grid, self.grid, slab).reshape(3, -1)
            image[slab][mask[slab]] = interpolate_linear(self.values[None], indices.compress(mask[slab].ravel(), 1))[0]

        map_in_threads(resample_slab, split_slabs(grid.shape))
        return image


@dataclass(frozen=True)
class Visit:
    """One visit. Volumes are on `brain.grid`."""

    name: str  # for error messages
    segmentation: Segmentation
    structures: np.ndarray
    scans: dict[str, Scan]  # by contrast, the reference first
    downsampled: DownsampledScan  # of the reference
    is_annotated: np.ndarray | None = None  # bool: where a lesion mask or an edit decides whether there is a lesion

    @property
    def brain(self) -> Brain:
        return self.segmentation.brain

    def compute_lesion_probability(self) -> np.ndarray:
        """Return the lesion fraction of each voxel, which is 0 or 1 where `is_annotated`."""
        probability = unstack_values(self.segmentation.fractions[LESION - 1], self.brain.mask)
        if self.is_annotated is None:
            return probability
        return np.where(self.is_annotated, self.segmentation.labels == LESION, probability)


def prepare_scan(volume: Volume, pose: np.ndarray, brain: Brain) -> Scan:
    """Crop, resample and standardise `volume`. `pose` maps the world coordinates of `brain` to those of `volume`."""
    box = _compute_head_box(brain.grid, volume, pose)
    data = volume.data[box]
    native = Grid(data.shape, np.linalg.inv(pose) @ get_box_grid(volume, box).affine)
    # Pixels under 1 mm are merged, and thick slices are split in two.
    spacing = np.where(native.spacing < 1.5 * MIN_SPACING_MM, native.spacing, native.spacing / 2).clip(MIN_SPACING_MM)
    grid = native.with_shape(np.rint(native.extent / spacing).astype(int).clip(1))
    points = brain.grid.get_coordinates(brain.sample_voxels(_SAMPLE_SIZE, 0))
    values, offset, scale = _standardise_values(
        data, grid.shape, transform_points(np.linalg.inv(native.affine), points)
    )

    foreground = estimate_background(volume.data).get_foreground(data)
    head_ratio = np.count_nonzero(foreground) * native.voxel_ml / (len(brain.voxels) * brain.grid.voxel_ml)
    is_stripped = bool(head_ratio < _MIN_HEAD_RATIO)
    has_data = fill_holes(foreground) if is_stripped else np.isfinite(data)
    coarse = grid.with_spacing(COARSE_SPACING_MM)
    is_valid = resize_volumes(has_data.T, coarse.shape[::-1]).T > _MIN_VALID_FRACTION
    is_valid = np.ascontiguousarray(is_valid & _exclude_end_slices(native, coarse))
    return Scan(values, grid, is_valid, native.affine[:3, :3], is_stripped, offset, scale)


def sample_nearest(volume: np.ndarray, grid: Grid, points: np.ndarray) -> np.ndarray:
    """Return the voxels of `volume`, which is on `grid`, nearest to (3, ...) world `points`."""
    return take_nearest(volume, transform_points(np.linalg.inv(grid.affine), points))


def smooth_anisotropic(volume: np.ndarray, grid: Grid, sigmas_mm: np.ndarray | float) -> np.ndarray:
    """Return `volume` under a Gaussian with one sigma for each axis of `grid`."""
    return Grid(grid.shape, grid.affine / np.append(np.broadcast_to(sigmas_mm, 3), 1)).smooth_volumes(volume, 1.0)


def _compute_head_box(brain_grid: Grid, volume: Volume, pose: np.ndarray) -> Box:
    corners = np.indices((2, 2, 2)).reshape(3, -1) * np.c_[list(brain_grid.shape)]
    corners = transform_points(np.linalg.inv(volume.affine) @ pose @ brain_grid.affine, corners)
    margins, shape = _SKULL_MARGIN_MM / volume.spacing + 1, volume.data.shape
    starts = np.clip(corners.min(axis=1) - margins, 0, np.subtract(shape, 1)).astype(int)
    stops = np.clip(corners.max(axis=1) + margins, starts + 1, shape).astype(int)
    return tuple(map(slice, starts, stops, strict=True))


def _standardise_values(
    data: np.ndarray, shape: tuple[int, ...], brain_indices: np.ndarray
) -> tuple[np.ndarray, float, float]:
    """Return the `values`, `offset` and `scale` of a Scan of this `shape`, given (3, n) `brain_indices` in `data`."""
    sample = data[*np.clip(np.rint(brain_indices).T, 0, np.subtract(data.shape, 1)).astype(int).T]
    low, median, high = np.nanpercentile(sample, [0.5, 50, 99.5]).astype(np.float32)
    scale = float(np.nanstd(sample.clip(low, high))) or 1.0
    clipped = clip_values(data.T, 2 * low - high, 4 * high - 3 * low)  # files store x fastest
    resampled = apply_separable(clipped, list(map(_build_lanczos_matrix, clipped.shape, shape[::-1], strict=True)))
    values = np.empty(shape, np.float32)
    copy_transposed(values, resampled.T)
    values -= median
    values /= scale
    return values, float(median), scale


def _build_lanczos_matrix(old_size: int, new_size: int) -> BandedMatrix:
    """Build a resampling matrix whose blur, unlike that of linear interpolation, hardly depends on the phase."""
    if old_size == new_size:
        return BandedMatrix(np.eye(old_size))
    step = old_size / new_size
    distances = ((np.arange(new_size)[:, None] + 0.5) * step - 0.5 - np.arange(old_size)) / max(step, 1)
    weights = np.sinc(distances) * np.sinc(distances / _LANCZOS_LOBES) * (np.abs(distances) < _LANCZOS_LOBES)
    return BandedMatrix(weights / weights.sum(axis=1, keepdims=True))


def _exclude_end_slices(native: Grid, coarse: Grid) -> np.ndarray:
    """Return the mask of `coarse` voxels clear of the outermost `native` slices, which are often dim or padded."""
    x, y, z = (
        (np.minimum(np.arange(size), np.arange(size)[::-1]) + 0.5) * coarse_mm >= 1.5 * native_mm
        for size, coarse_mm, native_mm in zip(coarse.shape, coarse.spacing, native.spacing, strict=True)
    )
    return x[:, None, None] & y[:, None] & z
