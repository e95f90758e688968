"""The aligned channels of a head: cropped to their foreground, and downsampled for the whole-head model."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from brainlvq.errors import InputError
from brainlvq.io.images.volume import Volume
from brainlvq.segment.registration.downsampled_scan import MAX_SLAB_THICKNESS_MM
from brainlvq.segment.spatial.grids import Grid, downsample_converted
from brainlvq.segment.spatial.morphology import (
    Background,
    Box,
    compute_bounding_box,
    estimate_background,
    expand_box,
    fill_holes,
    get_box_grid,
)
from brainlvq.threads import map_in_threads

MIN_VOXEL_COUNT = 100
_MARGIN_MM = 12  # of background around the foreground, so that its outline is in view
_HEAD_SPACING_MM = 2.0
_SUBSAMPLE_SPACING_MM = 3.0


@dataclass(frozen=True)
class Scans:
    """Aligned channels by contrast. Every array covers `box`, a part of the reference volume."""

    images: dict[str, np.ndarray]
    backgrounds: dict[str, Background]
    foregrounds: dict[str, np.ndarray]
    box: Box
    grid: Grid
    paths: dict[str, str]

    @property
    def names(self) -> str:
        """All paths, for a message."""
        return ", ".join(self.paths.values())

    @cached_property
    def filled_foregrounds(self) -> dict[str, np.ndarray]:
        """Each channel's foreground with the background values that it encloses, which are data like any other."""
        first, *others = masks = self.foregrounds
        distinct = [first, *(name for name in others if not np.array_equal(masks[name], masks[first]))]
        filled = dict(zip(distinct, map_in_threads(lambda name: fill_holes(masks[name]), distinct), strict=True))
        return {name: filled.get(name, filled[first]) for name in masks}


@dataclass(frozen=True)
class Head:
    """Intensities above that of air by contrast, NaN where a channel is background."""

    images: dict[str, np.ndarray]
    grid: Grid

    @property
    def is_slab(self) -> bool:
        return bool(self.grid.extent.min() < MAX_SLAB_THICKNESS_MM)

    def get_valid_mask(self) -> np.ndarray:
        """Return the voxels that any channel shows."""
        return np.logical_or.reduce([np.isfinite(image) for image in self.images.values()])

    def get_foreground(self) -> np.ndarray:
        """Return the voxels that are clearly brighter than air in some channel."""
        return np.logical_or.reduce([image > np.fmax.reduce(image, axis=None) / 8 for image in self.images.values()])


def crop_to_foreground(images: dict[str, np.ndarray], volumes: dict[str, Volume]) -> Scans:
    """Crop `images`, which lie on the first volume's grid. Each background is estimated from the original volume."""
    reference = next(iter(volumes.values()))
    backgrounds = {name: estimate_background(volume.data) for name, volume in volumes.items()}
    masks = map_in_threads(lambda name: backgrounds[name].get_foreground(images[name]), images)
    for (name, volume), mask in zip(volumes.items(), masks, strict=True):
        if (count := np.count_nonzero(mask)) < MIN_VOXEL_COUNT:
            location = "" if volume is reference else f" on the grid of {reference.name}"
            raise InputError(
                f"{volume.name}: only {count} voxels have signal{location} (minimum {MIN_VOXEL_COUNT})",
                inputs={name: volume.name},
            )
    margins = np.ceil(_MARGIN_MM / reference.spacing).astype(int)
    box = expand_box(compute_bounding_box(reduce(np.logical_or, masks)), margins, reference.data.shape)
    return Scans(
        images={name: image[box] for name, image in images.items()},
        backgrounds=backgrounds,
        foregrounds={name: mask[box] for name, mask in zip(images, masks, strict=True)},
        box=box,
        grid=get_box_grid(reference, box),
        paths={name: volume.name for name, volume in volumes.items()},
    )


def downsample_head(scans: Scans) -> Head:
    """Average the scans on cubic voxels of 2 mm. A single slice stays one voxel thick."""
    grid = scans.grid
    shape = np.where(np.array(grid.shape) > 1, np.maximum(grid.extent / _HEAD_SPACING_MM + 0.51, 1).astype(int), 1)
    coarse = grid.with_shape(shape)

    def downsample_channel(name: str) -> np.ndarray:
        image, background = scans.images[name], scans.backgrounds[name]
        air, high = estimate_intensity_range(subsample_volume(image, grid), background)

        def stack_with_weights(slab: np.ndarray) -> np.ndarray:
            stacked = np.empty((2, *slab.shape), np.float32)
            stacked[1] = background.get_foreground(slab)
            np.multiply(np.fmin(np.fmax(slab, air), high) - air, stacked[1], out=stacked[0])
            return stacked

        total, weight = downsample_converted(stack_with_weights, image.T, coarse.shape[::-1])  # in memory order
        return np.ascontiguousarray(np.where(weight > 0.5, total / np.maximum(weight, 0.5), np.nan).T)

    return Head(dict(zip(scans.images, map_in_threads(downsample_channel, scans.images), strict=True)), coarse)


def subsample_head(scans: Scans) -> Head:
    """Take one voxel about every 3 mm, which is much faster than `downsample_head`."""
    images = {}
    for name, image in scans.images.items():
        subsample, background = subsample_volume(image, scans.grid), scans.backgrounds[name]
        air, high = estimate_intensity_range(subsample, background)
        images[name] = np.where(
            background.get_foreground(subsample), subsample.clip(air, high) - air, np.float32("nan")
        )
    return Head(images, Grid(subsample.shape, scans.grid.affine @ np.diag([*_compute_strides(scans.grid), 1])))


def subsample_volume(array: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the voxels of an array on `grid` that `subsample_head` takes."""
    return np.ascontiguousarray(array[tuple(slice(None, None, stride) for stride in _compute_strides(grid))])


def _compute_strides(grid: Grid) -> np.ndarray:
    return np.maximum(_SUBSAMPLE_SPACING_MM / grid.spacing + 0.51, 1).astype(int)


def estimate_intensity_range(subsample: np.ndarray, background: Background) -> tuple[np.float32, np.float32]:
    """Return the intensity of air, which z-scoring moves away from 0, and that of the brightest tissue."""
    values = subsample.ravel()[:: 1 + 2 * (subsample.size // 100_000)]
    foreground = values[background.get_foreground(values)]
    if not foreground.size:
        return np.float32(0), np.float32(0)
    low, dim, high = np.percentile(foreground, [1, 20, 99.8]).astype(np.float32)
    if low - (high - low) < background.value < low + (high - low) / 10:
        return np.float32(background.value), high
    shows_air = foreground.size > values.size / 2 and dim < low + (high - low) / 10
    return low if shows_air or low <= 0 else np.float32(max(low - 5 * (high - low), 0)), high
