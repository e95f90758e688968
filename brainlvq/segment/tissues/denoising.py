"""Edge-preserving smoothing (Perona-Malik diffusion of all channels together) whose strength follows the noise."""

import math
from functools import partial

import numpy as np

from brainlvq.io.images.features import stack_features
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.spatial.grids import split_slabs
from brainlvq.segment.spatial.statistics import estimate_robust_sd
from brainlvq.segment.tissues.anatomy import Anatomy
from brainlvq.threads import map_in_threads

_TARGET_CONTRAST_TO_NOISE = 7.0  # a scan with a fifth of this gets five steps, and one that has it gets one
_MAX_STEPS = 8
_EDGE_THRESHOLD_SD = 2.5  # a difference of this many noise standard deviations halves the flux between two voxels


def estimate_noise(brain: Brain, anatomy: Anatomy, means: np.ndarray) -> np.ndarray:
    """Estimate each channel's noise standard deviation from second differences in WM along the finer axes."""
    voxels = brain.sample_voxels(40_000, 0)
    wm_prior = anatomy.prior[2].take(brain.grid.map_indices(anatomy.coarse.grid, voxels))
    voxels = voxels[wm_prior >= np.quantile(wm_prior, 0.85)]
    spacing = np.where(np.array(brain.grid.shape) > 2, brain.grid.spacing, np.inf)
    estimates = []
    for stride in np.array(brain.grid.strides)[spacing <= 1.5 * spacing.min()]:
        before, after = (stack_features(brain.images, (voxels + step) % brain.mask.size) for step in (-stride, stride))
        estimates.append(estimate_robust_sd(before - 2 * stack_features(brain.images, voxels) + after) / math.sqrt(6))
    # Interpolation hides noise along some axes, and a phantom may have none.
    return np.maximum(np.max(estimates, axis=0), np.ptp(means, axis=0) / 200)


def denoise_brain(brain: Brain, anatomy: Anatomy, means: np.ndarray) -> np.ndarray:
    """Return a denoised copy of `brain.images`, given the tissues' (3, channels) `means`."""
    noise = estimate_noise(brain, anatomy, means)
    _, grey, white = means
    diffusion_time = _TARGET_CONTRAST_TO_NOISE / max(np.max(np.abs(white - grey) / noise), 1e-3)
    # Large voxels differ by anatomy as much as by noise, so they get no more blur in mm than 1 mm voxels do.
    diffusion_time = min(diffusion_time, _MAX_STEPS / max(np.min(brain.grid.spacing), 1) ** 2)
    step_count = math.ceil(diffusion_time)
    axis_weights = (np.min(brain.grid.spacing) / brain.grid.spacing) ** 2
    rates = axis_weights / (2 * axis_weights.sum() + 1) * diffusion_time / step_count
    edge_weights = (1 / (_EDGE_THRESHOLD_SD * noise) ** 2 / len(noise)).astype(np.float32)
    buffers = [np.empty_like(brain.images) for _ in range(min(step_count, 2))]
    source = brain.images
    for step in range(step_count):
        target = buffers[step % 2]
        map_in_threads(
            partial(_diffuse_slab, source, target, brain.mask, rates, edge_weights), split_slabs(brain.grid.shape)
        )
        source = target
    return source


def _diffuse_slab(
    source: np.ndarray, target: np.ndarray, mask: np.ndarray, rates: np.ndarray, edge_weights: np.ndarray, slab: slice
) -> None:
    """Write one diffusion step of `source[:, slab]` to `target`, with no flux across the boundary of `mask`.

    In the flattened array, the neighbours along an axis are two contiguous views.
    """
    padded_slab = slice(max(slab.start - 1, 0), slab.stop + 1)
    slab_mask = mask[padded_slab]
    values = source[:, padded_slab].reshape(len(source), -1)
    result = values.copy()
    for axis in np.flatnonzero((rates > rates.max() / 20) & (np.array(slab_mask.shape) > 1)):
        stride = math.prod(slab_mask.shape[axis + 1 :])
        has_neighbour = slab_mask.copy()
        has_neighbour[(slice(None),) * axis + (-1,)] = False
        flux = values[:, stride:] - values[:, :-stride]
        resistance = np.einsum("c,cn->n", edge_weights / np.float32(rates[axis]), flux * flux)
        resistance += np.float32(1 / rates[axis])
        flux *= (has_neighbour.ravel()[:-stride] & slab_mask.ravel()[stride:]) / resistance
        result[:, :-stride] += flux
        result[:, stride:] -= flux
    target[:, slab] = result.reshape(len(source), *slab_mask.shape)[
        :, slab.start - padded_slab.start : slab.stop - padded_slab.start
    ]
