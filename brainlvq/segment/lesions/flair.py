"""FLAIR as contrast against normal white matter, on the brain's grid or on its own."""

from dataclasses import dataclass

import numpy as np

from brainlvq.io.images.volume import Volume
from brainlvq.names import FLAIR
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.registration.resampling import resample_linear
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, resize_volumes
from brainlvq.segment.spatial.morphology import upsample_nearest
from brainlvq.segment.tissues.anatomy import Anatomy

FLUID_CONTRAST = -0.45  # about halfway from tissue down to CSF

_NO_SIGNAL = -1.0


@dataclass(frozen=True)
class Flair:
    """Contrast is 0 in normal white matter, 0.5 in a voxel half as bright again, and -1 without signal or data."""

    grid: Grid
    contrast: np.ndarray  # float32


def normalize_flair(brain: Brain, anatomy: Anatomy, search_mask: np.ndarray) -> Flair:
    """Return the contrast of the aligned and bias-corrected FLAIR of `brain`."""
    zero, white = _estimate_levels(brain, anatomy)
    contrast = brain.images[brain.contrasts.index(FLAIR)] - np.float32(white)
    contrast *= np.float32(1 / (white - zero))
    np.copyto(contrast, _NO_SIGNAL, where=~search_mask)
    return Flair(brain.grid, contrast)


def normalize_native_flair(scan: Volume, brain: Brain, anatomy: Anatomy, search_mask: np.ndarray) -> Flair:
    """Return the contrast of `scan` on its own grid, where interpolation has not blurred its slices."""
    grid, channel = Grid(scan.data.shape, scan.affine), brain.contrasts.index(FLAIR)
    zero, white = _estimate_levels(brain, anatomy)
    indices = grid.compute_coordinates(np.linalg.inv(anatomy.coarse.grid.affine))
    gain = interpolate_linear(anatomy.bias.gain[channel][None], indices)[0]
    contrast = (scan.data / np.float32(brain.units[channel]) - zero) / (gain * (white - zero)) - 1
    is_valid = (resample_to_grid(search_mask, brain.grid, grid) > 0.5) & np.isfinite(contrast)
    max_contrast = (brain.images[channel].max() - white) / (white - zero)
    contrast = np.where(is_valid, contrast.clip(_NO_SIGNAL, max_contrast), _NO_SIGNAL)
    return Flair(grid, np.ascontiguousarray(contrast, np.float32))


def compute_search_mask(brain: Brain) -> np.ndarray:
    """Return the brain mask without the regions where FLAIR was imputed. Isolated imputed voxels stay in it."""
    if FLAIR not in brain.gaps:
        return brain.mask
    gap, coarse = brain.gaps[FLAIR], brain.grid.with_spacing(2)
    gap_fraction = coarse.smooth_volumes(resize_volumes(gap, coarse.shape), 2)
    return brain.mask & ~(gap & upsample_nearest(gap_fraction > 0.3, gap.shape))


def resample_to_grid(values: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """Interpolate `values` from `source` to `target`, with 0 outside `source`."""
    to_source = np.linalg.inv(source.affine) @ target.affine
    to_source[:3, 3] += 1e-3  # breaks the tie of a voxel midway between two slices
    return np.ascontiguousarray(np.nan_to_num(resample_linear(values.astype(np.float32), to_source, target.shape)))


def _estimate_levels(brain: Brain, anatomy: Anatomy) -> tuple[float, float]:
    """Return FLAIR's intensities of no signal and of normal white matter."""
    channel, sample = brain.contrasts.index(FLAIR), anatomy.coarse.sample_indices
    white = anatomy.prior[2].take(sample) * ~anatomy.outlier_mask.take(sample)
    values = anatomy.images[channel].take(sample[white >= 0.9 * white.max()])
    zero = float(anatomy.bias.zero[channel])
    return zero, max(float(np.median(values)), zero + 1e-6)
