"""Robust class means and covariance from atlas-weighted voxels. They scale the features and label the prototypes."""

from dataclasses import dataclass, replace

import numpy as np

from brainlvq.io.images.features import stack_features
from brainlvq.names import CONTRASTS, PD
from brainlvq.segment.spatial.grids import Grid
from brainlvq.segment.spatial.statistics import estimate_robust_sd
from brainlvq.segment.tissues.clustering import project_on_csf_axis
from brainlvq.structures import CLASSES

CLASS_TISSUES = np.array(list(CLASSES.values())) - 1  # 0 for CSF, 1 for GM, 2 for WM
_PRIOR_POWER = 4  # a voxel's weight in its class is the prior to this power
_PURE_CSF_FRACTION = 0.02  # of the interior: about the ventricles of a young adult
_IRON_RICH_CLASSES = [list(CLASSES).index(name) for name in ("putamen", "pallidum")]  # on FLAIR, nearly as dark as CSF
_REWEIGHTING_COUNT = 2
_SUBCORTICAL_GM_PRIOR = 0.02  # the prior of GM about 3 mm beneath it
_MISALIGNED_FRACTION_SD = 0.2  # of a voxel, for an offset or extra blur of a fifth of its side


@dataclass(frozen=True)
class VoxelSample:
    """A sample of a brain's voxels, with their atlas priors."""

    values: np.ndarray  # (channels, n)
    prior: np.ndarray  # (3, n) of CSF, GM and WM; all 0 for abnormal signal
    candidate_classes: np.ndarray  # (3, n) the class that each of those tissues would be
    gradient_energy: np.ndarray  # (n,) from `compute_gradient_energy`
    csf_score: np.ndarray  # 0 for typical tissue, and 1 or more for pure CSF


@dataclass(frozen=True)
class ClassStatistics:
    """The class means and pooled covariance of a `VoxelSample`, with the voxel weights that gave them."""

    classes: np.ndarray  # (n,) the class that each voxel contributes to
    weights: np.ndarray  # (n,) its weight in that class
    means: np.ndarray  # (classes, channels)
    covariance: np.ndarray  # (channels, channels) within a class of GM or WM

    @property
    def whitening(self) -> np.ndarray:
        """The matrix that whitens `covariance`, so that Euclidean distances become Mahalanobis distances."""
        return np.linalg.inv(np.linalg.cholesky(self.covariance)).astype(np.float32)

    @property
    def contrast_to_noise(self) -> float:
        """The Mahalanobis distance between cortex and cerebral WM."""
        return float(np.linalg.norm(self.whitening @ (self.means[2] - self.means[1])))

    def add_misalignment_variance(self, bone: np.ndarray) -> ClassStatistics:
        """Widen `covariance` in every channel but the first, whose grid the labels have.

        At a boundary, a voxel of another scan holds other fractions of the tissues, which pure voxels do not reveal.
        """
        variances = np.square(_MISALIGNED_FRACTION_SD * np.ptp([*self.means[:3], bone], axis=0))
        return replace(self, covariance=self.covariance + np.diag([0, *variances[1:]]))

    def get_bone_intensity(self, zero: np.ndarray, contrasts: tuple[str, ...]) -> np.ndarray:
        """Return the intensity of bone and flowing blood: that of CSF where CSF is dark, and otherwise `zero`."""
        return np.where([CONTRASTS[contrast].appearance[0] == 0 for contrast in contrasts], self.means[0], zero)


def compute_gradient_energy(images: np.ndarray, voxels: np.ndarray, grid: Grid) -> np.ndarray:
    """Sum the squared differences of the flat `voxels` to their six neighbours, normalised for each channel."""
    centre = stack_features(images, voxels)
    total = np.zeros(centre.shape, np.float32)
    for index, size, stride in zip(np.unravel_index(voxels, grid.shape), grid.shape, grid.strides, strict=True):
        for neighbour in (voxels - stride * (index > 0), voxels + stride * (index < size - 1)):
            total += (stack_features(images, neighbour) - centre) ** 2
    return 1 / (np.median(total[:, ::8], axis=1) + total.mean(axis=1) / 100 + np.float32(1e-30)) @ total


def compute_csf_score(
    values: np.ndarray, contrasts: tuple[str, ...], csf_prior: np.ndarray, is_interior: np.ndarray
) -> np.ndarray:
    """Return a score for (channels, n) `values` that is 0 at their median and 1 at pure CSF.

    Pure CSF is an upper quantile of the interior voxels. Ventricles vary too much for the atlas to locate it well, so
    `csf_prior` serves only for a PD alone, on which CSF may have any intensity.
    """
    projection = csf_prior if contrasts == (PD,) else project_on_csf_axis(values, contrasts)
    pure_csf = np.quantile(projection[is_interior] if is_interior.any() else projection, 1 - _PURE_CSF_FRACTION)
    median = np.median(projection[::4])
    return np.minimum(
        (projection - median) / max(pure_csf - median, 1e-6), np.where(is_interior | ~is_interior.any(), np.inf, 0.99)
    )


def estimate_class_statistics(sample: VoxelSample, tissues: np.ndarray) -> ClassStatistics:
    """Estimate the statistics of classes whose `tissues` are 0 to 2. An empty class has its tissue's main mean."""
    is_csf = (sample.csf_score >= 1) & sample.prior.any(axis=0)
    expected = np.where(is_csf, 0, 1 + (sample.prior[2] > sample.prior[1]))
    columns = np.arange(len(expected))
    classes = np.where(is_csf, 0, sample.candidate_classes[expected, columns])
    is_parenchyma = (sample.csf_score < 0.5) | np.isin(classes, _IRON_RICH_CLASSES)
    prior_weights = np.where(is_csf, 1, sample.prior[expected, columns] ** _PRIOR_POWER * is_parenchyma)
    # Subcortical WM determines the GM-WM boundary. Deep WM is more myelinated, or else darkened by age.
    prior_weights *= np.where(classes == 2, np.minimum(sample.prior[1] / _SUBCORTICAL_GM_PRIOR, 1) ** 2, 1)
    prior_weights *= is_csf | _select_low_gradient_half(sample.gradient_energy, classes, prior_weights)
    weights = prior_weights
    for remaining in range(_REWEIGHTING_COUNT, -1, -1):
        means = _compute_class_means(sample.values, classes, weights, tissues)
        rows = np.flatnonzero((weights > weights.max(where=~is_csf, initial=0) / 10) & ~is_csf)
        statistics = ClassStatistics(
            classes, weights, means, _estimate_robust_covariance(sample.values[:, rows] - means[classes[rows]].T, means)
        )
        if remaining:
            weights = prior_weights * np.where(is_csf, 1, _compute_expected_posterior(sample, statistics, expected))
    return statistics


def _select_low_gradient_half(gradient_energy: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Exclude partial volume voxels by `gradient_energy`, within each class, so that thin classes keep half too."""
    order = np.argsort(gradient_energy)
    order = order[np.argsort(classes[order].astype(np.uint8), kind="stable")]
    totals = np.bincount(classes, weights)
    is_selected = np.empty(len(order), bool)
    is_selected[order] = weights[order].cumsum() - weights[order] <= (totals.cumsum() - totals / 2)[classes[order]]
    return is_selected


def _compute_class_means(
    values: np.ndarray, classes: np.ndarray, weights: np.ndarray, tissues: np.ndarray
) -> np.ndarray:
    counts = np.bincount(classes, weights, len(tissues))[:, None]
    sums = np.stack([np.bincount(classes, weights * row, len(tissues)) for row in values], axis=1)
    tissue_means = (sums[:3] + 1e-9 * values.mean(axis=1)) / (counts[:3] + 1e-9)
    return ((sums + tissue_means[tissues]) / (counts + 1)).astype(np.float32)


def _compute_expected_posterior(sample: VoxelSample, statistics: ClassStatistics, expected: np.ndarray) -> np.ndarray:
    """Return each voxel's posterior probability of its `expected` tissue, in a choice between GM and WM."""
    values, means = statistics.whitening @ sample.values, statistics.whitening @ statistics.means.T
    grey, white = (
        np.log(sample.prior[tissue] + np.float32(1e-9))
        - np.square(values - means.take(sample.candidate_classes[tissue], axis=1)).sum(axis=0) / 2
        for tissue in (1, 2)
    )
    return 0.5 + 0.5 * np.tanh(np.where(expected == 2, white - grey, grey - white) / 2)


def _estimate_robust_covariance(residuals: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Estimate the covariance of (channels, n) `residuals`, without their outliers."""
    min_sd = np.ptp(means, axis=0) / 50 + 1e-6  # below any scan's noise; keeps a noise-free phantom invertible
    if not residuals.size:
        return np.diag(min_sd**2)
    residuals = residuals[:, :: 1 + residuals.shape[1] // 8000]
    covariance = np.diag(estimate_robust_sd(residuals) ** 2 + min_sd**2)
    for _ in range(2):
        distances = np.einsum("cn,cn->n", np.linalg.inv(covariance) @ residuals, residuals)
        inliers = residuals[:, distances <= max(len(residuals) + 6, np.median(distances))]
        covariance = inliers @ inliers.T / inliers.shape[1] + np.diag(min_sd**2)
    return covariance
