"""A scan downsampled to voxels of about 2 mm, on which head motion is estimated."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from nibabel.affines import from_matvec

from brainlvq.io.images.volume import Volume
from brainlvq.segment.spatial.grids import (
    Grid,
    downsample_converted,
    interpolate_linear,
    resize_volumes,
    take_nearest,
    transform_points,
)
from brainlvq.segment.spatial.morphology import (
    close_mask,
    compute_bounding_box,
    estimate_background,
    fill_holes,
    get_box_grid,
)
from brainlvq.segment.spatial.statistics import clip_values

MAX_SLAB_THICKNESS_MM = 60
_VOXEL_MM = 2.0
_SMOOTHING_SIGMA_MM = 1.2  # suppresses noise, and dominates the blur of interpolation
_OUTLINE_SIGMA_MM = 2.6  # hides the voxel by which interpolation dilates an outline
_CLIP_PERCENTILES = (0.5, 99.5)
_MAX_AIR_INTENSITY = 0.1
_MAX_BACKGROUND_FRACTION = 0.01  # in a voxel that is compared
_MIN_STRIPPED_BACKGROUND = 0.2  # of a stripped brain's bounding box
_MIN_HEAD_ML = 2700
_SKULL_DEPTH_MM = 18


@dataclass(frozen=True)
class DownsampledScan:
    """The bounding box of a scan's foreground, on a coarse grid along the scan's own axes."""

    grid: Grid
    values: np.ndarray  # smoothed, and scaled to about [0, 1]
    background_fraction: np.ndarray  # the weight of background or NaN voxels in each value
    source_grid: Grid

    @property
    def is_whole_head(self) -> bool:
        """Whether the foreground is larger than any stripped brain."""
        return float((1 - self.background_fraction).sum()) * self.grid.voxel_ml > _MIN_HEAD_ML

    @property
    def is_stripped(self) -> bool:
        """Whether background surrounds a foreground that is no larger than a brain."""
        return not self.is_whole_head and bool(self.background_fraction.mean() > _MIN_STRIPPED_BACKGROUND)

    def extract_outline(self) -> DownsampledScan:
        """Return a scan whose values are the blurred foreground mask, padded so that patches fit around it."""
        margin = 4
        foreground = np.pad(1 - self.background_fraction, margin, mode="edge")
        grid = Grid(foreground.shape, self.grid.affine @ from_matvec(np.eye(3), [-margin] * 3))
        grid = grid.with_spacing(_OUTLINE_SIGMA_MM)
        foreground = grid.smooth_volumes(resize_volumes(foreground, grid.shape), _OUTLINE_SIGMA_MM)
        return DownsampledScan(grid, foreground, np.zeros_like(foreground), self.source_grid)

    def downsample_values(self, voxel_mm: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the smoothed values on voxels of `voxel_mm`, and their affine."""
        grid = self.grid.with_spacing(voxel_mm)
        return grid.smooth_volumes(resize_volumes(self.values, grid.shape), voxel_mm / 2), grid.affine

    def select_tissue_voxels(self) -> np.ndarray:
        """Return the mask of voxels that are brighter than air and free of background."""
        return (self.background_fraction < _MAX_BACKGROUND_FRACTION) & (self.values > _MAX_AIR_INTENSITY)

    def select_brain_voxels(self) -> np.ndarray:
        """Return the tissue voxels beneath any scalp and skull, whose smooth layers match in many poses and people."""
        tissue = self.select_tissue_voxels()
        if self.is_stripped:
            return tissue
        grid = self.grid.with_spacing(2 * _VOXEL_MM)
        head = fill_holes(close_mask(resize_volumes(self.values, grid.shape) > _MAX_AIR_INTENSITY, grid, 2 * _VOXEL_MM))
        interior = grid.smooth_volumes(head, _SKULL_DEPTH_MM / 2) > 0.977  # two standard deviations inside a flat edge
        return tissue & (resize_volumes(interior, tissue.shape) > 0.5)

    def compute_centroid(self) -> np.ndarray:
        """Return the centroid of the tissue in RAS mm."""
        return transform_points(self.grid.affine, np.mean(np.nonzero(self.select_tissue_voxels()), axis=1))

    def interpolate_values(self, points: np.ndarray) -> np.ndarray:
        """Return the values at (3, ...) points in RAS mm."""
        return interpolate_linear(self.values[None], transform_points(np.linalg.inv(self.grid.affine), points))[0]

    def is_tissue(self, points: np.ndarray) -> np.ndarray:
        """Return whether each of (3, ...) points is covered and brighter than air."""
        return self.covers_points(points) & (self.interpolate_values(points) > _MAX_AIR_INTENSITY)

    def covers_points(self, points: np.ndarray) -> np.ndarray:
        """Return whether each of (3, ...) points lies in the field of view and is free of background."""
        return take_nearest(self._is_covered, transform_points(np.linalg.inv(self.grid.affine), points))

    @cached_property
    def _is_covered(self) -> np.ndarray:
        return np.ascontiguousarray(self.background_fraction < _MAX_BACKGROUND_FRACTION)


def downsample_scan(volume: Volume) -> DownsampledScan:
    """Crop `volume` to its foreground, then clip, downsample and smooth it."""
    background = estimate_background(volume.data)
    strides = np.maximum(2 * _VOXEL_MM / volume.spacing + 0.01, 1).astype(int)  # the offset absorbs header rounding
    subsample = volume.data[tuple(slice(None, None, stride) for stride in strides)]
    foreground = background.get_foreground(subsample)
    low, high = (
        np.percentile(subsample[foreground], _CLIP_PERCENTILES).astype(np.float32) if foreground.any() else (0, 1)
    )
    spans = compute_bounding_box(foreground if foreground.any() else ~foreground)
    box = tuple(slice(max((s.start - 1) * n + 1, 0), s.stop * n) for s, n in zip(spans, strides, strict=True))
    grid = get_box_grid(volume, box).with_spacing(_VOXEL_MM)
    data = volume.data[box].T  # the order in memory
    values = downsample_converted(lambda slab: clip_values(slab, low, high), data, grid.shape[::-1])
    z, y, x = (((np.arange(n) + 0.5) * old / n).astype(int) for old, n in zip(data.shape, values.shape, strict=True))
    is_background = ~background.get_foreground(data[z[:, None], y].take(x, axis=2))
    is_background[:, 1:-1] &= is_background[:, 2:] | is_background[:, :-2]  # an isolated NaN has too little weight
    stacked = np.array([(values.T - low) / ((high - low) or 1), is_background.T], np.float32, order="C")
    values, background_fraction = grid.smooth_volumes(stacked, _SMOOTHING_SIGMA_MM)
    return DownsampledScan(grid, values, background_fraction, Grid(volume.data.shape, volume.affine))
