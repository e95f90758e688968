"""Detect lesion change with one statistic: a matched filter over the differences of all shared contrasts."""

from dataclasses import dataclass

import numpy as np

from brainlvq.names import FLAIR
from brainlvq.segment.longitudinal.anatomy import JointAnatomy
from brainlvq.segment.longitudinal.registration import AlignedPair, Registration, align_scans, compute_gradient_energy
from brainlvq.segment.spatial.grids import Grid, resize_volumes
from brainlvq.segment.spatial.morphology import dilate_mask, dilate_mm, upsample_nearest
from brainlvq.segment.spatial.statistics import estimate_robust_sd, sample_stratified
from brainlvq.threads import map_in_threads, run_in_background

MIN_CONTRAST = 0.2  # in the units of `ChangeEvidence.images`: a fainter lesion is not visible

_WHITE_CLASSES = ("cerebral WM", "cerebellar WM", "brainstem")
_EXCLUDED_CLASSES = ("outer CSF", "ventricles", "cortex", "cerebellar cortex", "hippocampus", "amygdala")
_MIN_PARENCHYMA = 0.8  # the fraction above which a voxel counts as free of CSF
_MIN_LESION_ML = 0.1  # from which to estimate the lesions' contrast
_SAMPLE_SIZE = 40_000
_WHITE_SIGMA_MM, _BIAS_SIGMA_MM, _ARTEFACT_SIGMA_MM = 12.0, 7.0, 10.0
_OUTLIER_SD = 3.0
_GRADIENT_QUANTILES = np.array([0.2, 0.4, 0.6, 0.8, 0.9, 0.96])
_MIN_SCAN_NOISE = 0.01  # in the units of Scan.values, so that a copy of a scan has some
_MIN_FLAIR_NOISE = 0.035  # in the units of `ChangeEvidence.images`: the error of resampling a lesion
# CSF inflow is hyperintense around the brainstem at both visits, and varies by this fraction between them.
_CISTERN_MM, _INFLOW_SD = 10.0, 0.4
_BROAD_SIGMA_MM = 2.0
_MIN_BROAD_SD = 0.3  # smoothing leaves more than this of any real noise
# Prior weights of the statistic: outside both visits' lesions, and in a lesion that a user marked at one visit only.
_NON_LESION_WEIGHT, _ANNOTATED_WEIGHT = 0.8, 2.0


@dataclass(frozen=True)
class ChangeEvidence:
    """Arrays on the halfway grid. A first axis of length 2 is the earlier and the later visit."""

    images: np.ndarray  # float32 (2, x, y, z) FLAIR: 0 in normal WM and outside the brain, and -1 in CSF
    scores: np.ndarray  # float32 (2, x, y, z): the z-score that this visit has more lesion, times the prior weight
    is_valid: np.ndarray  # both FLAIRs have data
    search_mask: np.ndarray  # WM or deep GM at either visit
    cortex_level: float  # the 90th percentile of the cortex in `images`
    contrast_gain: float  # the fraction by which stable lesions have more contrast at the later visit


def compute_hyperintensity_gain(dimmer: np.ndarray, brighter: np.ndarray) -> np.ndarray:
    """Return the signal of `brighter` above both `dimmer` and normal WM. CSF that becomes tissue gains none."""
    return brighter - np.maximum(dimmer, 0)


def compute_evidence(registrations: dict[str, Registration], anatomy: JointAnatomy) -> ChangeEvidence:
    """Compute the change statistic. `registrations` must include FLAIR."""
    grid, near_lesion = anatomy.grid, dilate_mask(anatomy.is_lesion[0] | anatomy.is_lesion[1])
    is_parenchyma = anatomy.brain_mask & (anatomy.parenchyma > _MIN_PARENCHYMA)
    is_white = is_parenchyma & (anatomy.count_votes(*_WHITE_CLASSES) == 2)
    masks = np.stack([is_parenchyma & ~near_lesion, is_white, *anatomy.is_lesion])
    others = [contrast for contrast in registrations if contrast != FLAIR]
    get_auxiliary = run_in_background(
        lambda: [_score_auxiliary(registrations[name].coarse_pair, masks, grid) for name in others]
    )

    flair = align_scans(registrations[FLAIR], grid)
    brain_mask, is_normal, is_white = (mask & flair.is_valid for mask in (anatomy.brain_mask, *masks[:2]))
    difference, noise = _estimate_noise(flair, is_normal)
    flair_cnr = _measure_lesion_cnr(flair, noise, is_white, anatomy.is_lesion)
    white_level = _compute_quantile(flair.mean, is_white, 0.5)
    white_field = white_level + _compute_local_mean(flair.mean - white_level, is_white, grid, _WHITE_SIGMA_MM)
    scale = brain_mask / np.maximum(white_field - _compute_quantile(flair.mean, brain_mask, 0.005), np.float32(0.1))
    mean, half = (flair.mean - white_field) * scale, difference * scale / 2
    images = np.stack([mean - half, mean + half])
    search_mask = (is_parenchyma & (anatomy.count_votes(*_EXCLUDED_CLASSES) < 2) | masks[2] | masks[3]) & brain_mask
    contrast_gain = _estimate_contrast_gain(mean, half, search_mask, grid)
    noise = np.maximum(noise * scale, _MIN_FLAIR_NOISE)
    cisterns = np.flatnonzero(dilate_mm(anatomy.count_votes("brainstem") > 0, grid, _CISTERN_MM))
    stable_signal = np.maximum(mean.take(cisterns) - np.abs(half.take(cisterns)), 0)
    noise.flat[cisterns] = np.hypot(noise.take(cisterns), _INFLOW_SD * stable_signal)

    # A contrast's weight is its lesion contrast-to-noise ratio over that of FLAIR, with its sign.
    auxiliary = [(z, float(np.clip(cnr / flair_cnr, -1, 1))) for z, cnr in get_auxiliary() if flair_cnr > 1]
    norm = float(np.linalg.norm([1, *(weight for _, weight in auxiliary)]))
    coarse_grid = grid.with_spacing(_BROAD_SIGMA_MM)

    def smooth_scores(z: np.ndarray) -> np.ndarray:
        return coarse_grid.smooth_volumes(resize_volumes(z, coarse_grid.shape), _BROAD_SIGMA_MM)

    null_scores = smooth_scores(2 * half / noise + sum(z * weight for z, weight in auxiliary))
    broad_sd = max(_estimate_sd(null_scores, upsample_nearest(search_mask, coarse_grid.shape)) / norm, _MIN_BROAD_SD)

    def score_visit(visit: int) -> np.ndarray:
        voxels, sign = np.flatnonzero(search_mask & (images[visit] > np.maximum(images[1 - visit], 0))), 2 * visit - 1
        brighter = images[visit].take(voxels)
        gain = compute_hyperintensity_gain(images[1 - visit].take(voxels), brighter)
        # Under another protocol all lesions gain contrast. No change is assumed up to twice that.
        flair_z = gain * (gain > 2 * sign * contrast_gain * brighter) / noise.take(voxels)
        # The bounds keep a vessel or an artefact in one contrast from outvoting FLAIR.
        z = flair_z + sum(np.clip(sign * weight * z.take(voxels), -flair_z, flair_z) for z, weight in auxiliary)
        visibility = np.minimum(brighter / (1.5 * MIN_CONTRAST), 1) * np.minimum(gain / MIN_CONTRAST, 1)
        scores = np.zeros(grid.shape, np.float32)
        scores.flat[voxels] = z / norm * _compute_prior_weights(voxels, visibility, visit, near_lesion, anatomy)
        return np.maximum(scores, resize_volumes(smooth_scores(scores) / broad_sd, grid.shape))

    cortex_level = _compute_quantile(mean, is_normal & (anatomy.count_votes("cortex") == 2), 0.9)
    scores = np.stack(map_in_threads(score_visit, (0, 1)))
    return ChangeEvidence(images, scores, flair.is_valid, search_mask, cortex_level, contrast_gain)


def _compute_prior_weights(
    voxels: np.ndarray, visibility: np.ndarray, visit: int, near_lesion: np.ndarray, anatomy: JointAnatomy
) -> np.ndarray:
    """Return the prior weight of more lesion at `visit` in flat `voxels`, from `visibility` and the segmentations."""
    weights = visibility * np.where(near_lesion.take(voxels), 1, _NON_LESION_WEIGHT)
    if (is_marked := anatomy.is_annotated[visit] & anatomy.is_lesion[visit]).any():
        weights[(is_marked & ~dilate_mask(anatomy.is_lesion[1 - visit], 2)).take(voxels)] = _ANNOTATED_WEIGHT
    return weights


def _score_auxiliary(pair: AlignedPair, masks: np.ndarray, grid: Grid) -> tuple[np.ndarray, float]:
    """Return the z-scores of a contrast's difference on `grid`, and its lesion contrast-to-noise ratio.

    `masks` are normal parenchyma, WM and each visit's lesions.
    """
    masks = (resize_volumes(masks, pair.grid.shape) > 0.5) & pair.is_valid
    difference, noise = _estimate_noise(pair, masks[0])
    cnr = _measure_lesion_cnr(pair, noise, masks[1], masks[2:])
    return resize_volumes(difference / noise * pair.is_valid, grid.shape), cnr


def _measure_lesion_cnr(pair: AlignedPair, noise: np.ndarray, is_white: np.ndarray, is_lesion: np.ndarray) -> float:
    """Return the signed contrast of each visit's lesions against WM, over the noise there, or 0 without lesions."""
    values = np.concatenate([pair.mean[mask] + (i - 0.5) * pair.difference[mask] for i, mask in enumerate(is_lesion)])
    if len(values) * pair.grid.voxel_ml < _MIN_LESION_ML or not is_white.any():
        return 0.0
    return float(np.median(values) - _compute_quantile(pair.mean, is_white, 0.5)) / _compute_quantile(
        noise, is_white, 0.5
    )


def _estimate_noise(pair: AlignedPair, is_normal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the difference without residual bias field, and its SD under no change, both learned where `is_normal`.

    The SD rises at edges, which never match exactly, and in bands of artefact.
    """
    grid, difference = pair.grid, pair.difference
    is_inlier = np.abs(difference) < _OUTLIER_SD * _estimate_sd(difference, is_normal)
    difference = difference - _compute_local_mean(difference, is_normal & is_inlier, grid, _BIAS_SIGMA_MM)
    # The minimum ignores the edges of a change. Smoothing makes the energy high along the middle of a sulcus too.
    energy = np.minimum(*(compute_gradient_energy(image, grid) for image in pair.compute_images()))
    noise = _fit_edge_noise(difference, grid.smooth_volumes(energy, float(grid.spacing.mean())), is_normal)
    sizes = np.abs(difference) / noise
    excess = sizes * np.float32(np.sqrt(np.pi / 2)) - 1
    excess = _compute_local_mean(excess, is_normal & (sizes < 2 * _OUTLIER_SD), grid, _ARTEFACT_SIGMA_MM)
    return difference, noise * (1 + np.maximum(excess, 0))


def _fit_edge_noise(difference: np.ndarray, gradient_energy: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the SD from a variance that is linear in `gradient_energy`, fitted to the robust SDs of its quantiles."""
    voxels = _sample_mask(mask)
    voxels = voxels[np.argsort(gradient_energy.take(voxels), kind="stable")]
    bins = np.split(voxels, (_GRADIENT_QUANTILES * len(voxels)).astype(int))
    levels = np.array([np.median(gradient_energy.take(members)) for members in bins])
    variances = np.array([estimate_robust_sd(difference.take(members)) ** 2 + _MIN_SCAN_NOISE**2 for members in bins])
    slope, intercept = np.linalg.lstsq(np.vander(levels, 2) / variances[:, None], np.ones(len(bins)))[0]
    return np.sqrt(np.float32(max(intercept, variances.min() / 2)) + np.float32(max(slope, 0)) * gradient_energy)


def _estimate_contrast_gain(mean: np.ndarray, half_difference: np.ndarray, mask: np.ndarray, grid: Grid) -> float:
    voxels = np.flatnonzero(mask & (mean > MIN_CONTRAST))
    ratios = 2 * half_difference.take(voxels) / mean.take(voxels)
    ratios = ratios[np.abs(ratios) < 1]  # the others are hyperintense at one visit only
    return float(np.median(ratios)) if len(ratios) * grid.voxel_ml > 5 * _MIN_LESION_ML else 0.0


def _compute_local_mean(image: np.ndarray, mask: np.ndarray, grid: Grid, sigma_mm: float) -> np.ndarray:
    """Return the Gaussian-weighted mean of `image` within `mask`, which decays to 0 far from it."""
    coarse = grid.with_spacing(sigma_mm / 2)
    sums = np.stack([resize_volumes(volume, coarse.shape) for volume in (image * mask, mask)])
    total, count = coarse.smooth_volumes(sums, sigma_mm)
    return resize_volumes(total / (count + np.float32(0.01)), grid.shape)


def _compute_quantile(image: np.ndarray, mask: np.ndarray, quantile: float) -> float:
    return float(np.quantile(image.take(voxels), quantile)) if len(voxels := _sample_mask(mask)) else 0.0


def _estimate_sd(image: np.ndarray, mask: np.ndarray) -> float:
    return float(estimate_robust_sd(image.take(_sample_mask(mask))))


def _sample_mask(mask: np.ndarray) -> np.ndarray:
    return sample_stratified(np.flatnonzero(mask), _SAMPLE_SIZE, 0)
