"""Lesion filling, for tools that would classify the lesions of a T1 as GM or CSF."""

import numpy as np

from brainlvq.names import CSF, LESION, WM
from brainlvq.segment.spatial.grids import Grid, resize_volumes
from brainlvq.segment.spatial.morphology import dilate_mask, dilate_mm
from brainlvq.segment.spatial.statistics import estimate_robust_sd

_SIGMAS_MM = (3.0, 12.0, 48.0)  # each counts only where the smaller ones reach no WM
_CSF_SIGMA_MM = 1.5  # a narrower body of CSF is a plaque's dark centre or a perivascular space
_CSF_MARGIN_MM = 1.5
_MAX_TISSUE_FRACTION = 0.2  # of a voxel that stays ventricle


def fill_lesions(t1: np.ndarray, labels: np.ndarray, grid: Grid, seed: int) -> np.ndarray:
    """Return a copy of `t1` in which label 4 has the intensity and the texture of the surrounding WM.

    Where a lesion borders a body of CSF and is as dark, its outline has entered a ventricle, and `t1` is kept.
    """
    filled, is_lesion = t1.copy(), labels == LESION
    is_white = (labels == WM) & np.isfinite(t1)
    if not (is_lesion.any() and is_white.any()):
        return filled
    interior = is_white & ~dilate_mask(~is_white)
    is_white = interior if interior.any() else is_white
    coarse = grid.with_spacing(2)
    means = resize_volumes(np.stack([np.where(is_white, t1, 0), is_white]), coarse.shape)
    sums = np.sum([coarse.smooth_volumes(means, sigma) / 100**rank for rank, sigma in enumerate(_SIGMAS_MM)], axis=0)
    levels = resize_volumes(sums[0] / np.maximum(sums[1], 1e-30), grid.shape)
    values = (levels + _simulate_texture(t1 - levels, is_white, seed))[is_lesion]
    is_csf = (labels == CSF) & np.isfinite(t1)
    is_csf &= grid.smooth_volumes(is_csf, _CSF_SIGMA_MM) > 0.5
    if is_csf.any():
        csf_level = np.quantile(t1[is_csf], 0.25)  # most of label 1 is partial volume
        tissue_fractions = (t1[is_lesion] - csf_level) / (levels[is_lesion] - csf_level + 1e-30)
        is_ventricle = dilate_mm(is_csf, grid, _CSF_MARGIN_MM)[is_lesion] & (tissue_fractions < _MAX_TISSUE_FRACTION)
        values = np.where(is_ventricle, t1[is_lesion], values)
    filled[is_lesion] = values
    return filled


def _simulate_texture(residuals: np.ndarray, mask: np.ndarray, seed: int) -> np.ndarray:
    """Return Gaussian noise with the SD of `residuals` in `mask`, and their correlation along each axis."""
    noise = np.random.default_rng(seed).standard_normal(mask.shape, np.float32)
    for axis in range(3):
        values, is_valid, planes = (np.moveaxis(volume, axis, 0) for volume in (residuals, mask, noise))
        is_pair = is_valid[1:] & is_valid[:-1]
        if is_pair.any():
            first, second = values[1:][is_pair], values[:-1][is_pair]
            sum_variance, difference_variance = (estimate_robust_sd(first + sign * second) ** 2 for sign in (1, -1))
            correlation = (sum_variance - difference_variance) / (sum_variance + difference_variance + 1e-30)
            for index in range(1, len(planes)):  # a first-order autoregressive process of unit variance
                planes[index] = correlation * planes[index - 1] + np.sqrt(1 - correlation**2) * planes[index]
    return noise * estimate_robust_sd(residuals[mask])
