"""The masked brain that every stage after masking works on."""

from dataclasses import dataclass

import numpy as np

from brainlvq.algorithms import nearest_prototype, split_prototypes
from brainlvq.errors import InputError
from brainlvq.io.images.features import FeatureScaler, compute_clip_bounds, copy_transposed, stack_features
from brainlvq.io.images.volume import Volume
from brainlvq.segment.spatial.grids import Grid
from brainlvq.segment.spatial.morphology import Box, compute_bounding_box, get_box_grid
from brainlvq.segment.spatial.statistics import sample_stratified
from brainlvq.threads import map_in_threads

_STATISTICS_SAMPLE_SIZE = 20_000
_VOXELS_PER_CHUNK = 100_000
_IMPUTATION_PROTOTYPE_COUNT = 32
_MIN_COMMON_FRACTION = 0.1  # of the brain, covered by all channels: enough to train the imputation's prototypes


@dataclass(frozen=True)
class Brain:
    """All channels, cropped to the mask's bounding box, so that padding does not affect results."""

    contrasts: tuple[str, ...]
    names: tuple[str, ...]  # each channel's name in messages
    images: np.ndarray  # float32 (channels, x, y, z) in `units`: finite, clipped, and 0 outside the mask
    units: np.ndarray  # (channels,) the input value that is 1 in `images`: a power of two, so that nothing is rounded
    mask: np.ndarray
    voxels: np.ndarray  # the flat indices of the mask
    grid: Grid
    box: Box  # where the grid lies in the reference volume
    gaps: dict[str, np.ndarray]  # the mask of imputed voxels, for each channel that has any
    non_brain: tuple[np.ndarray, Grid] | None = None  # the whole-head model's posterior of skull and meninges

    @property
    def has_meninges(self) -> bool:
        """Whether the mask is the whole cranial cavity, and not a stripped brain."""
        return self.non_brain is not None

    def get_measured_image(self, contrast: str) -> np.ndarray:
        """Return the image of `contrast`, with NaN where its values were imputed."""
        image = self.images[self.contrasts.index(contrast)]
        return np.where(self.gaps[contrast], np.float32(np.nan), image) if contrast in self.gaps else image

    def split_voxels(self) -> list[np.ndarray]:
        """Split `voxels` into chunks that fit in cache."""
        return np.array_split(self.voxels, len(self.voxels) // _VOXELS_PER_CHUNK + 1)

    def sample_voxels(self, size: int, seed: int) -> np.ndarray:
        """Return a stratified sample of up to `size` of `voxels`, in ascending order."""
        return sample_stratified(self.voxels, size, seed)


def crop_brain(images: dict[str, np.ndarray], mask: np.ndarray, volumes: dict[str, Volume]) -> Brain:
    """Crop, clip and scale the aligned `images` within `mask`, and impute their NaN values."""
    box = compute_bounding_box(mask)
    mask = np.ascontiguousarray(mask[box])
    grid = get_box_grid(next(iter(volumes.values())), box)
    stacked = np.empty((len(images), *mask.shape), np.float32)
    names = tuple(volumes[contrast].name for contrast in images)
    brain = Brain(tuple(images), names, stacked, np.ones(len(images)), mask, np.flatnonzero(mask), grid, box, {})
    sample = brain.sample_voxels(_STATISTICS_SAMPLE_SIZE, 0)

    def copy_channel(channel: int) -> np.ndarray:
        image = stacked[channel]
        copy_transposed(image, images[brain.contrasts[channel]][box])
        values = image.take(sample).astype(float)
        low, high = compute_clip_bounds(values) if np.isfinite(values).any() else (0, 0)
        if low == high:
            raise InputError(
                f"{names[channel]} is empty or constant inside the brain",
                inputs={brain.contrasts[channel]: names[channel]},
            )
        np.clip(image, np.float32(low), np.float32(high), out=image)
        brain.units[channel] = unit = 2.0 ** np.ceil(np.log2(high - low))
        image *= mask * np.float32(1 / unit)
        if (is_nan := np.isnan(image)).any():
            image[is_nan & ~mask] = 0
            is_nan &= mask
        return is_nan

    gaps = map_in_threads(copy_channel, range(len(images)))
    brain.gaps.update({contrast: gap for contrast, gap in zip(images, gaps, strict=True) if gap.any()})
    if brain.gaps:
        _impute_gaps(brain, sample)
    return brain


def _impute_gaps(brain: Brain, sample: np.ndarray) -> None:
    """Impute each missing value from the voxel's neighbours, or else from the nearest prototype."""
    complete_values = stack_features(brain.images, sample)
    complete_values = complete_values[:, np.isfinite(complete_values).all(axis=0)]
    if complete_values.shape[1] < _MIN_COMMON_FRACTION * len(sample):
        raise InputError(
            f"{' and '.join(brain.names)} have only {complete_values.shape[1] / len(sample):.0%} of the brain in "
            f"common (minimum {_MIN_COMMON_FRACTION:.0%}). Omit the scan with the smallest coverage",
            inputs=dict(zip(brain.contrasts, brain.names, strict=True)),
        )
    for contrast, gap in brain.gaps.items():
        _impute_from_neighbours(brain.images[brain.contrasts.index(contrast)], gap, brain.mask)
    scaling = FeatureScaler.fit_robust(complete_values)
    prototypes = split_prototypes(scaling.transform(complete_values), _IMPUTATION_PROTOTYPE_COUNT)
    voxels = np.flatnonzero(np.isnan(brain.images).any(axis=0))
    values = stack_features(brain.images, voxels)
    features = scaling.transform(np.nan_to_num(values))
    patterns = np.isfinite(values.T) @ (1 << np.arange(len(brain.images)))
    flat = brain.images.reshape(len(brain.images), -1)
    for pattern in np.unique(patterns):
        rows = patterns == pattern
        is_valid = np.isfinite(values[:, rows.argmax()])
        imputed = scaling.centre[None]
        if is_valid.any():
            imputed = scaling.inverse_transform(prototypes)[
                nearest_prototype(features[rows][:, is_valid], prototypes[:, is_valid])
            ]
        flat[np.ix_(~is_valid, voxels[rows])] = imputed.T[~is_valid]


def _impute_from_neighbours(image: np.ndarray, gap: np.ndarray, mask: np.ndarray) -> None:
    """Set each voxel of `gap` to the mean of its valid neighbours, or to NaN if fewer than 3 of 6 are valid."""
    indices = np.argwhere(gap).T
    max_indices = np.array(image.shape)[:, None] - 1
    neighbours = [
        tuple(np.clip(indices + step[:, None], 0, max_indices))
        for step in np.vstack([np.eye(3), -np.eye(3)]).astype(int)
    ]
    is_valid = np.array([mask[voxels] & ~gap[voxels] for voxels in neighbours])
    total, count = np.where(is_valid, [image[voxels] for voxels in neighbours], 0).sum(axis=0), is_valid.sum(axis=0)
    image[tuple(indices)] = np.where(count >= 3, total / np.maximum(count, 1), np.nan)
