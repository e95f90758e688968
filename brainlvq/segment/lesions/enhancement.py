"""Contrast enhancement: the post-contrast T1, less what the pre-contrast scans predict of it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from brainlvq.io.images.features import stack_features
from brainlvq.names import T1, T1C
from brainlvq.segment.preprocessing.bias import BiasField, estimate_zero_level, fit_gain
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.spatial.grids import resize_volumes
from brainlvq.segment.spatial.statistics import estimate_robust_sd
from brainlvq.segment.tissues.anatomy import Anatomy

MIN_ENHANCEMENT = 0.3  # about the step from GM to WM, which a reader can see

_NOISE_SIGMA_MM = 0.6
_REGRESSION_STEPS = 8
_SAMPLE_SIZE = 10_000


@dataclass(frozen=True)
class Enhancement:
    """Volumes on the brain's grid, in units of the post-contrast T1's range from CSF to WM, and 0 without data."""

    signal: np.ndarray  # above normal WM
    increase: np.ndarray  # above the pre-contrast T1's prediction; `signal` without that scan
    noise_sd: float  # of `increase` in normal tissue
    has_baseline: bool  # whether there is a pre-contrast T1

    @cached_property
    def is_significant(self) -> np.ndarray:
        return limit_increase(self.increase, self.signal) > max(MIN_ENHANCEMENT, 4 * self.noise_sd)


def limit_increase(increase: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Return `increase`, reduced where `signal` is darker than GM.

    Two sequences differ most in T1-dark tumour, which then seems to gain signal without ever being bright.
    """
    limits = 1.5 * signal
    limits += np.float32(2.5 * MIN_ENHANCEMENT)
    return np.minimum(increase, limits, out=limits)


def estimate_t1_levels(coarse_t1: np.ndarray, anatomy: Anatomy) -> tuple[float, float]:
    """Return the intensity of WM in a T1 on the coarse grid, and its difference from that of CSF."""
    sample = anatomy.coarse.sample_indices[anatomy.coarse.is_interior][::4]
    values, white = coarse_t1.take(sample), anatomy.prior[2].take(sample) * ~anatomy.outlier_mask.take(sample)
    level = float(np.median(values[white >= np.quantile(white, 0.85)]))
    return level, max(level - float(np.quantile(values, 0.02)), 1e-6)


def correct_post_contrast_bias(image: np.ndarray | None, brain: Brain, anatomy: Anatomy) -> np.ndarray | None:
    """Return `PreparedStudy.post_contrast` without its bias field."""
    if image is None:
        return None
    coarse, is_valid = anatomy.coarse, np.isfinite(image) & brain.mask
    valid_fraction = resize_volumes(is_valid, coarse.grid.shape)
    means = resize_volumes(np.where(is_valid, image, 0), coarse.grid.shape)[None] / np.maximum(valid_fraction, 1e-3)
    sample = coarse.sample_indices[valid_fraction.take(coarse.sample_indices) > 0.5]
    normal = sample[(anatomy.prior[0].take(sample) < 0.1) & ~anatomy.outlier_mask.take(sample)]
    if not len(normal):
        return image
    zero = estimate_zero_level(stack_features(means, sample), (T1C,))
    signal = stack_features(means, normal) - zero[:, None]
    gain = fit_gain(signal, stack_features(anatomy.prior, normal), normal, coarse.grid)
    return BiasField(zero, gain).correct_images(image[None], brain.mask)[0]


def measure_enhancement(post_contrast: np.ndarray | None, brain: Brain, anatomy: Anatomy) -> Enhancement:
    """Measure the enhancement in `post_contrast`. If that is None, the T1 of `brain` is the post-contrast scan."""
    t1 = brain.images[brain.contrasts.index(T1)]
    image = t1 if post_contrast is None else post_contrast
    is_valid = np.isfinite(image) & brain.mask
    sample = brain.sample_voxels(_SAMPLE_SIZE, 0)
    sample = sample[is_valid.take(sample)]
    if not len(sample):
        zeros = np.zeros(image.shape, np.float32)
        return Enhancement(zeros, zeros, 0.0, has_baseline=False)
    signal = np.where(is_valid, image, np.median(image.take(sample)))
    white_level, span = estimate_t1_levels(resize_volumes(signal, anatomy.outlier_mask.shape), anatomy)
    signal -= np.float32(white_level)
    signal *= np.float32(1 / span)
    signal *= is_valid
    if post_contrast is None:
        signal = brain.grid.smooth_volumes(signal, _NOISE_SIGMA_MM) * is_valid
        return Enhancement(signal, signal, 0.0, has_baseline=False)
    increase = brain.grid.smooth_volumes(subtract_baseline(signal, t1[None], sample) * is_valid, _NOISE_SIGMA_MM)
    increase *= is_valid
    noise_sd = float(estimate_robust_sd(increase.take(sample) - np.median(increase.take(sample))))
    return Enhancement(signal, increase, noise_sd, has_baseline=True)


def subtract_baseline(image: np.ndarray, predictors: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Subtract from `image` its regression on (k, x, y, z) `predictors`, over the unenhanced voxels of flat `sample`.

    Enhancement is positive, so the scale is estimated from the negative residuals, and high outliers are trimmed.
    """
    design = np.column_stack([np.ones(len(sample)), *(predictor.take(sample) for predictor in predictors)])
    values = image.take(sample)
    is_inlier = values <= np.clip(np.median(values), values.min(), max(MIN_ENHANCEMENT, values.min()))
    for _ in range(_REGRESSION_STEPS):
        coefficients = np.linalg.lstsq(design[is_inlier], values[is_inlier])[0].astype(np.float32)
        residuals = values - design @ coefficients
        scale = estimate_robust_sd(residuals[residuals <= max(residuals.min(), 0)])
        is_inlier = residuals <= max(2 * scale, residuals.min())
    increase = image - coefficients[0]
    for coefficient, predictor in zip(coefficients[1:], predictors, strict=True):
        increase -= coefficient * predictor
    return increase
