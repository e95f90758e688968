"""The parts of a mass: oedema, non-enhancing core and enhancing tissue compete for each of its voxels.

Their priors come from the enhancement and from what it encloses, and their prototypes from all contrasts.
"""

import numpy as np

from brainlvq.names import CORE, ENHANCING, OEDEMA, T1
from brainlvq.segment.lesions.enhancement import MIN_ENHANCEMENT, Enhancement, limit_increase, subtract_baseline
from brainlvq.segment.lesions.prototypes import (
    compute_joint_densities,
)
from brainlvq.segment.lesions.shape import MIN_ENCLOSURE, compute_enclosure
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.spatial.grids import Grid, resize_volumes
from brainlvq.segment.spatial.morphology import compute_bounding_box, dilate_mm, expand_box
from brainlvq.segment.spatial.statistics import sample_stratified
from brainlvq.segment.tissues.codebook import train_class_codebook
from brainlvq.settings import Settings

_PARTS = np.array([OEDEMA, CORE, ENHANCING], np.uint8)
_MARGIN_MM = 3.0
_EDGE_FRACTION = 0.4  # of the upper quartile of a rim's enhancement
_WALL_FRACTION = 0.6  # of that edge: fainter enhancement still encloses a core
_VESSEL_RADIUS_MM = 2.0  # of the largest vessels within the brain
_MIN_RIM_FRACTION = 0.01  # of a mass that must enhance strongly for a rim to mark its core
_CODEBOOK_SIZE = 4
_MAX_CONTRASTS = 3
_ENHANCEMENT_SLOPE, _CORE_SLOPE = 8, 4  # log odds for each unit of the scores
_CORE_SIGMA_MM = 1.5


def segment_tumour_parts(
    mass_mask: np.ndarray, enhancement: Enhancement, brain: Brain, settings: Settings
) -> np.ndarray:
    """Return for every voxel the part that it is, or would be if it were in a mass."""
    parts = np.where(enhancement.is_significant, np.uint8(ENHANCING), np.uint8(OEDEMA))
    if not mass_mask.any():
        return parts
    margin = np.ceil(_MARGIN_MM / brain.grid.spacing).astype(int)
    box = expand_box(compute_bounding_box(mass_mask), margin, mass_mask.shape)
    mass, images = mass_mask[box], brain.images[:, *box]
    grid = Grid(mass.shape, brain.grid.affine)  # only its spacing is used
    values = enhancement.increase[box]
    sample = np.flatnonzero(dilate_mm(mass, grid, _MARGIN_MM) & (values != 0))
    if enhancement.has_baseline and len(sample):
        # The pre-contrast scans predict the post-contrast T1 differently in a tumour than in normal tissue.
        values = subtract_baseline(values, images, sample_stratified(sample, 10_000, 0)) * (values != 0)
    relative, edge = _normalize_enhancement(values, mass, grid)
    wall = (relative > _WALL_FRACTION) & mass
    core_scores = _score_enclosure(wall, grid)
    limited = limit_increase(relative * edge, enhancement.signal[box])
    if np.count_nonzero(wall & (limited > 2 * MIN_ENHANCEMENT)) < _MIN_RIM_FRACTION * np.count_nonzero(mass):
        # Without a rim, an increase that stays dark is a difference between the sequences, and core is dark on T1.
        relative = limited / edge
        core_scores = np.maximum(core_scores, _score_t1_darkness(images[brain.contrasts.index(T1)], mass, grid))
    relative = relative[mass]
    enhancing = 1 / (1 + np.exp(_ENHANCEMENT_SLOPE * (1 - relative.clip(-1, 3))))
    core = 1 / (1 + np.exp(-_CORE_SLOPE * core_scores[mass].clip(-1, 1)))
    priors = np.stack([(1 - enhancing) * (1 - core), (1 - enhancing) * core, enhancing])
    intensities = images[:_MAX_CONTRASTS, mass]
    intensities = (intensities - intensities.mean(axis=1, keepdims=True)) / (
        intensities.std(axis=1, keepdims=True) + 1e-6
    )
    features = np.vstack([2 * relative.clip(0, 3), intensities])
    codebooks = [train_class_codebook(features, prior * (prior > 0.5), _CODEBOOK_SIZE, settings) for prior in priors]
    densities = compute_joint_densities(features, codebooks, priors * (priors.max(axis=1, keepdims=True) > 0.5)) + 1e-35
    posteriors = densities / densities.sum(axis=0)
    # Enhancement is thin and sharp, whereas the border between core and oedema is not.
    core_votes = np.zeros(mass.shape, np.float32)
    core_votes[mass] = posteriors[1] - posteriors[0]
    is_core = grid.smooth_volumes(core_votes, _CORE_SIGMA_MM)[mass] > 0
    parts[box][mass] = _PARTS[np.where(posteriors[2] > 0.5, 2, is_core)]
    return parts


def _normalize_enhancement(values: np.ndarray, mass: np.ndarray, grid: Grid) -> tuple[np.ndarray, float]:
    """Return `values` relative to their level at the rim's edge, and that level. Vessels are too thin, and get 0."""
    significant = values[mass & (values > MIN_ENHANCEMENT)]
    edge = max(MIN_ENHANCEMENT, _EDGE_FRACTION * float(np.quantile(significant, 0.75)) if significant.size else 0)
    relative = values / np.float32(edge)
    # A tube of that radius fills about 0.35 of the kernel.
    is_thick = grid.smooth_volumes((relative > _WALL_FRACTION) & mass, _VESSEL_RADIUS_MM) > 0.35
    return relative * dilate_mm(is_thick, grid, _MARGIN_MM), edge


def _score_enclosure(wall: np.ndarray, grid: Grid) -> np.ndarray:
    """Return scores that are positive in what `wall` encloses, and 1 where it does so on all sides."""
    coarse = grid.with_spacing(2)
    is_open = resize_volumes(wall, coarse.shape) < 0.3
    # The wall's own voxels take their neighbours' score, so that only its inner face is core.
    sums = coarse.smooth_volumes(np.stack([compute_enclosure(~is_open) * is_open, is_open]), _VESSEL_RADIUS_MM) + 1e-3
    return resize_volumes((sums[0] / sums[1] - MIN_ENCLOSURE) / (1 - MIN_ENCLOSURE), grid.shape)


def _score_t1_darkness(t1: np.ndarray, mass: np.ndarray, grid: Grid) -> np.ndarray:
    """Return scores from -1 at the brightest of `mass` on `t1` to 1 at its darkest."""
    coarse = grid.with_spacing(2)
    t1_sum, weight_sum = coarse.smooth_volumes(
        resize_volumes(np.stack([t1 * mass, mass]), coarse.shape), _VESSEL_RADIUS_MM
    )
    means = t1_sum / (weight_sum + np.float32(1e-6))
    dark, bright = np.quantile(means[weight_sum >= weight_sum.max() / 2], [0.1, 0.9]).tolist()
    return resize_volumes((bright + dark - 2 * means) / (bright - dark + 1e-9) * (weight_sum > 0.01), grid.shape)
