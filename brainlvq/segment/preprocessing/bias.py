"""Bias field estimation: each channel's smooth multiplicative gain, relative to the atlas's prediction."""

import math
from dataclasses import dataclass

import numpy as np

from brainlvq.names import CONTRASTS
from brainlvq.segment.spatial.grids import Grid, resize_volumes, split_slabs
from brainlvq.segment.spatial.statistics import Polynomial, estimate_robust_sd
from brainlvq.threads import map_in_threads

# One pass each. The first two fit a quadratic, since smoothing underestimates a centre-to-periphery gradient.
_SCALES_MM = (math.inf, math.inf, 25, 25, 25, 25)
_FINER_SCALES_MM = (16, 16, 16)  # a strong field comes from coils close to the head, and has finer detail
_STRONG_FIELD_SD = 0.08  # the standard deviation of the log field above which the finer passes apply
_OVERRELAXATION = 1.5  # smoothing recovers only part of the residual field, so each update is scaled up
_OUTLIER_SD = 2.5  # a residual of this many standard deviations has a quarter of the weight
_ANATOMICAL_SD = 0.03  # a tissue's true intensity varies by about this fraction over the brain


@dataclass(frozen=True)
class BiasField:
    """corrected = zero + (measured - zero) / gain"""

    zero: np.ndarray  # (channels,) the intensity of no signal
    gain: np.ndarray  # (channels, x, y, z) on a coarse grid of the brain's box

    def correct_images(self, images: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """Return corrected (channels, x, y, z) `images`, on any grid of the box, unchanged outside `mask`."""
        corrected, relative_correction = np.empty_like(images), 1 / self.gain - 1

        def correct_slab(slab: slice) -> None:
            correction = resize_volumes(relative_correction, images.shape[1:], slab)
            correction *= images[:, slab] - self.zero[:, None, None, None]
            if mask is not None:
                correction *= mask[slab]
            np.add(images[:, slab], correction, out=corrected[:, slab])

        map_in_threads(correct_slab, split_slabs(images.shape[1:]))
        return corrected


def estimate_zero_level(intensities: np.ndarray, contrasts: tuple[str, ...]) -> np.ndarray:
    """Estimate the intensity of zero signal in each channel of a brain's (channels, n) `intensities`.

    It is estimated even where it is likely to be 0, so that a z-scored or shifted scan gives the same labels.
    """
    darkest, bright = np.percentile(intensities, [0.5, 90], axis=1)
    return (darkest - (bright - darkest) * [CONTRASTS[contrast].darkest_signal for contrast in contrasts]).astype(
        np.float32
    )


def fit_gain(signal: np.ndarray, prior: np.ndarray, voxels: np.ndarray, grid: Grid) -> np.ndarray:
    """Fit the (channels, x, y, z) gain on `grid`, 1 on average, to (channels, n) `signal` at the flat `voxels`.

    The signal is regressed on the (3, n) `prior`. With the scan's own segmentation, the field would absorb anatomy.
    """
    field_grid = grid.with_spacing(min(_SCALES_MM) / 3)
    field_indices = grid.map_indices(field_grid, voxels)
    log_signal = np.log(np.maximum(signal, np.abs(signal).mean(axis=1, keepdims=True) / 20))
    purity = 1 / (1 + 16 * prior[1] * prior[2])  # a voxel on the GM-WM boundary has a fifth of the weight
    field, weight = np.zeros((len(log_signal), math.prod(field_grid.shape)), np.float32), purity
    for scale in (*_SCALES_MM, *_FINER_SCALES_MM):
        step_size = np.full((len(log_signal), 1), _OVERRELAXATION, np.float32)
        if scale in _FINER_SCALES_MM:
            step_size *= np.clip(
                field.take(field_indices[::8], axis=1).std(axis=1, keepdims=True) / _STRONG_FIELD_SD - 1, 0, 1
            )
            if not step_size.any():
                break
        residuals = log_signal - field.take(field_indices, axis=1)
        weighted = prior * weight
        tissue_means = np.linalg.solve(weighted @ prior.T + 1e-4 * np.eye(3), weighted @ residuals.T)
        residuals -= tissue_means.T.astype(np.float32) @ prior
        residual_sd = estimate_robust_sd(residuals[:, ::8])[:, None] + 1e-3
        weight = purity / (1 + np.square(residuals / (_OUTLIER_SD * residual_sd)).mean(axis=0)) ** 2
        binned = np.array(
            [np.bincount(field_indices, values, field.shape[1]) for values in (weight, *weight * residuals)]
        )
        field += (
            _fit_quadratic(binned, field_grid)
            if scale == math.inf
            else step_size * _smooth_residuals(binned, field_grid, scale)
        )
    sampled_field = field.take(field_indices, axis=1)
    field -= sampled_field.mean(axis=1, keepdims=True)
    # Shrink a field that is no stronger than anatomical variation to zero.
    field *= 1 - (_ANATOMICAL_SD / np.maximum(sampled_field.std(axis=1, keepdims=True), _ANATOMICAL_SD)) ** 4
    return resize_volumes(np.exp(np.clip(field, -1.5, 1.5)).reshape(-1, *field_grid.shape), grid.shape)


def _fit_quadratic(binned: np.ndarray, field_grid: Grid) -> np.ndarray:
    """Fit a quadratic by least squares to `binned`: each voxel's weight sum, then its weighted residual sums."""
    design = Polynomial(field_grid.shape, 2).build_design_matrix(np.arange(binned.shape[1]))
    normal_matrix = (design.T * binned[0]) @ design + 1e-5 * binned[0].sum() * np.eye(design.shape[1])
    return (design @ np.linalg.solve(normal_matrix, (binned[1:] @ design).T)).T


def _smooth_residuals(binned: np.ndarray, field_grid: Grid, scale_mm: float) -> np.ndarray:
    sums = field_grid.smooth_volumes(binned.reshape(-1, *field_grid.shape), scale_mm).reshape(binned.shape)
    return sums[1:] / (sums[0] + sums[0].max() / 100)
