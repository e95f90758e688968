"""Plaque outlines: each voxel near a detected maximum is a mixture of its plaque prototype and the host tissue."""

import numpy as np

from brainlvq.segment.lesions.detection import Peaks, get_thin_axes, smooth_point_values
from brainlvq.segment.lesions.flair import Flair
from brainlvq.segment.lesions.priors import LesionInputs
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, transform_points
from brainlvq.segment.spatial.morphology import (
    build_mask,
    compute_bounding_box,
    dilate_mask,
    expand_box,
    label_components,
    split_lesions,
    upsample_nearest,
)
from brainlvq.settings import SENSITIVITY_RANGE

MIN_LESION_ML = 0.005  # about 2 mm across

# The features of a maximum are not independent, so its log odds are about twice too large.
_TEMPERATURE = 2.0
_NOISE_SIGMA_MM = 0.5
_KERNEL_SIGMA_MM = 3.0
_MIN_KERNEL_SUM = 0.003  # what one maximum gives at 10 mm
_MIN_PLAQUE_PRIOR = 0.05  # below this, a voxel would have to be several times as bright as the plaque
_MIN_CONTRAST = 0.05
_CHUNK_SIZE = 50_000


def outline_plaques(
    peaks: Peaks, flair: Flair, inputs: LesionInputs, sensitivity: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each voxel's plaque fraction, and the confidence of the plaque that it belongs to, or 0.

    `sensitivity` decides which plaques are kept, and changes no outline: maxima with odds under 1 are
    outlined apart, and count only where they touch no other plaque.
    """
    shape, odds = flair.grid.shape, np.exp(peaks.log_odds / _TEMPERATURE)
    fractions, confidence = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    mask, occupied = np.zeros(shape, bool), None
    is_clear, min_voxel_count = odds > 1, MIN_LESION_ML / flair.grid.voxel_ml
    tiers = [is_clear, ~is_clear & (odds > 1 / SENSITIVITY_RANGE[1])][: 1 + (sensitivity > 1)]
    for is_selected in (tier for tier in tiers if tier.any()):
        if mask.any():
            occupied = _dilate_with_corners(mask)
        voxels, values = _unmix_voxels(peaks, is_selected, flair, inputs)
        peak_voxels, peak_odds = peaks.voxels[is_selected], odds[is_selected].astype(np.float32)
        for component in split_lesions(build_mask([voxels[values > 0.5]], shape)):
            best_odds = peak_odds[component.take(component.searchsorted(peak_voxels), mode="clip") == peak_voxels].max(
                initial=0
            )
            is_kept = best_odds * sensitivity > 1 and len(component) >= min_voxel_count
            if is_kept and (occupied is None or not occupied.take(component).any()):
                confidence.flat[_fill_dark_centres(component, flair.grid, inputs)] = best_odds / (1 + best_odds)
        mask = confidence > 0
        is_new = dilate_mask(mask).take(voxels) & (fractions.take(voxels) == 0)
        fractions.flat[voxels[is_new]] = values[is_new]
    return _constrain_fractions(fractions, mask), confidence


def _constrain_fractions(fractions: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Modify `fractions` in place so that they exceed 0.5 in `mask` and nowhere else, and return them."""
    voxels = np.flatnonzero((fractions > 0.5) != mask)
    fractions.flat[voxels] = mask.take(voxels)
    return fractions


def _dilate_with_corners(mask: np.ndarray) -> np.ndarray:
    for axis in range(3):
        mask = dilate_mask(mask, axes=[axis])
    return mask


def _unmix_voxels(
    peaks: Peaks, is_selected: np.ndarray, flair: Flair, inputs: LesionInputs
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat voxels around the selected maxima, and their plaque fractions.

    The host is white matter, or else cortex in proportion to its prior and to the unselected maxima nearby.
    """
    grid, coarse = flair.grid, flair.grid.with_spacing(2)
    weights = np.square(peaks.levels / peaks.cortex_levels)
    plaque_levels = (peaks.levels + peaks.prototype_levels) / 2
    rows = weights * [is_selected, is_selected * plaque_levels, is_selected * peaks.cortex_levels, ~is_selected]
    kernel_scale = (np.sqrt(2 * np.pi) * _KERNEL_SIGMA_MM) ** 3 / (1000 * coarse.voxel_ml)
    sums = smooth_point_values(rows * kernel_scale, grid.map_indices(coarse, peaks.voxels), coarse, _KERNEL_SIGMA_MM)
    is_near = (sums[0] > _MIN_KERNEL_SUM) & (sums[0] > _MIN_PLAQUE_PRIOR * sums[3])
    voxels, intensities = _select_bright_voxels(flair, upsample_nearest(is_near, grid.shape))
    to_coarse = np.linalg.inv(coarse.affine) @ grid.affine

    def unmix_chunk(chunk: slice) -> np.ndarray:
        indices = transform_points(to_coarse, np.array(np.unravel_index(voxels[chunk], grid.shape)))
        selected, plaque, cortex, unselected = interpolate_linear(sums, indices) + np.float32(1e-9)
        plaque, cortex = plaque / selected, cortex / selected
        plaque_prior = selected / (selected + unselected + 3 * _MIN_KERNEL_SUM)
        grey = inputs.get_tissue_priors(voxels[chunk], grid)[1]
        host = np.minimum(np.maximum(grey, 1 - plaque_prior) * cortex, 0.8 * plaque)
        return np.clip((intensities[chunk] * np.minimum(4 * plaque_prior, 1) - host) / (plaque - host), 0, 1)

    chunks = (slice(start, start + _CHUNK_SIZE) for start in range(0, len(voxels) or 1, _CHUNK_SIZE))
    return voxels, np.concatenate([unmix_chunk(chunk) for chunk in chunks])


def _select_bright_voxels(flair: Flair, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat voxels of `mask` that are brighter than white matter, and their denoised contrasts."""
    if not mask.any():
        return np.zeros(0, np.intp), np.zeros(0, np.float32)
    box = expand_box(compute_bounding_box(mask), np.full(3, 2), mask.shape)
    image = Grid(mask[box].shape, flair.grid.affine).smooth_volumes(flair.contrast[box], _NOISE_SIGMA_MM)
    is_bright = np.zeros_like(mask)
    is_bright[box] = mask[box] & (image > _MIN_CONTRAST)
    return np.flatnonzero(is_bright), image[is_bright[box]]


def _fill_dark_centres(voxels: np.ndarray, grid: Grid, inputs: LesionInputs) -> np.ndarray:
    """Return flat `voxels` with the holes that they enclose, except ventricles. In thick slices a ring encloses."""
    indices = np.array(np.unravel_index(voxels, grid.shape))
    if np.count_nonzero(np.ptp(indices, axis=1) > 1) < 2:
        return voxels
    is_thin = get_thin_axes(grid)
    origin = indices.min(axis=1, keepdims=True) - is_thin[:, None]
    # A solid plane between thick slices keeps their holes apart.
    steps = np.where(is_thin, 1, 2)
    is_free = np.zeros((np.ptp(indices, axis=1) + 1 + 2 * is_thin) * steps, bool)
    planes = tuple(slice(None, None, step) for step in steps)
    is_free[planes] = True
    is_free[planes][tuple(indices - origin)] = False
    numbers = label_components(is_free)[0][planes]
    is_hole = numbers > 0
    for number in np.unique(numbers.take(0, int(is_thin.argmax()))):
        is_hole &= numbers != number
    if not is_hole.any():
        return voxels
    hole_indices = np.unravel_index(np.flatnonzero(is_hole), is_hole.shape)
    holes, hole_numbers = np.ravel_multi_index(tuple(hole_indices + origin), grid.shape), numbers[hole_indices]
    is_tissue = np.bincount(hole_numbers, inputs.get_tissue_priors(holes, grid)[0] - 0.5) < 0
    return np.concatenate([voxels, holes[is_tissue[hole_numbers]]])
