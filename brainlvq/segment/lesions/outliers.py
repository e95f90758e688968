"""The coarse outlier mask, which keeps abnormal tissue out of registration, bias correction and class training.

The regression of normal tissue has a smooth field of its own and starts from the uncorrected scans, because a bias
field that was fitted before a tumour was known has absorbed part of it.
"""

from dataclasses import dataclass, replace

import numpy as np

from brainlvq.names import FLAIR, T1, T2
from brainlvq.segment.lesions.enhancement import MIN_ENHANCEMENT, estimate_t1_levels
from brainlvq.segment.lesions.flair import FLUID_CONTRAST
from brainlvq.segment.lesions.shape import MIN_ENCLOSURE, REGION_MM, compute_enclosure, find_cavities
from brainlvq.segment.spatial.grids import Grid, resize_volumes
from brainlvq.segment.spatial.morphology import (
    dilate_mask,
    select_largest_components,
    select_seeded_components,
    upsample_nearest,
)
from brainlvq.segment.spatial.statistics import Polynomial, estimate_robust_sd, fit_robust_regression
from brainlvq.segment.tissues.anatomy import Anatomy

REGION_Z = 2.0  # no region of a healthy brain exceeds this z-score

_VOXEL_Z = 3.0
_MAX_Z = 12.0
_MIN_SD = 0.05  # healthy tissue varies regionally by this fraction, however clean the scan
_REGULARIZATION = 2e-4  # keeps the field flat across an excluded tumour
_MIN_PLATEAU_FRACTION = 0.03  # of the brain: a smaller mass cannot bend the field
_MIN_TISSUE_RATIO = 0.8  # of FLAIR to the brighter tissue nearby: darker voxels contain CSF
_MIN_EDGE_RATIO = 1.2  # of FLAIR just inside a region to FLAIR just outside it: steeper than any bias field


@dataclass(frozen=True)
class Residuals:
    """The coarse scans relative to normal tissue, by contrast."""

    ratios: dict[str, np.ndarray]  # signal over that of normal tissue, less 1; 0 outside the brain
    sds: dict[str, float]  # of those in normal regions

    def compute_z_scores(self, contrast: str, min_z: float = -REGION_Z) -> np.ndarray:
        return np.clip(self.ratios[contrast] / np.float32(self.sds[contrast]), min_z, _MAX_Z)

    def compute_hyperintensity(self) -> np.ndarray:
        """Return FLAIR's z-scores, moved a limited way toward T2's, on which CSF is bright and some tumours are not."""
        flair = self.compute_z_scores(FLAIR)
        if T2 not in self.ratios:
            return flair
        return flair + np.clip((self.compute_z_scores(T2) - flair) / 2, -REGION_Z, REGION_Z)


def compute_residuals(anatomy: Anatomy, contrasts: tuple[str, ...], excluded: np.ndarray, order: int = 3) -> Residuals:
    """Regress the log signal of the available `contrasts` on a polynomial field and the WM prior, outside `excluded`.

    An `order` under 2 uses neither the prior nor the measured SD, both of which a large tumour distorts.
    """
    coarse, regions = anatomy.coarse, anatomy.coarse.grid.with_spacing(REGION_MM)
    sample = coarse.sample_indices[::4]
    is_tissue = (coarse.mask_fraction.take(sample) > 0.9) & (anatomy.prior[0].take(sample) < 0.3)
    is_tissue &= ~excluded.take(sample)
    sample = sample[is_tissue] if is_tissue.any() else sample
    white = anatomy.prior[2] / (1.05 - anatomy.prior[0]) * (order > 1)
    polynomial = Polynomial(coarse.grid.shape, order)
    design = np.column_stack([polynomial.build_design_matrix(sample), white.take(sample)])
    penalty = np.diag([*polynomial.terms.sum(axis=0) ** 2 * _REGULARIZATION + 1e-6, 1 / 200]) * len(sample)
    ratios, sds = {}, {}
    for channel, contrast in enumerate(coarse.contrasts):
        if contrast in contrasts:
            signal = coarse.images[channel] - anatomy.bias.zero[channel]
            signal /= np.abs(signal.take(sample)).mean() + np.float32(1e-30)
            coefficients, sd = fit_robust_regression(design, np.log(np.maximum(signal.take(sample), 0.01)), penalty)
            signal *= np.exp(-polynomial.evaluate_field(coefficients[:-1]) - coefficients[-1] * white)
            ratios[contrast] = (signal - 1) * coarse.mask_fraction
            regional = resize_volumes(ratios[contrast], regions.shape).take(coarse.grid.map_indices(regions, sample))
            # In a very noisy scan, single voxels vary far more than the regions that are classified.
            sds[contrast] = max(min(sd, 1.5 * float(estimate_robust_sd(regional - np.median(regional)))), _MIN_SD)
    return Residuals(ratios, sds if order > 1 else dict.fromkeys(sds, _MIN_SD))


def estimate_outlier_mask(anatomy: Anatomy) -> np.ndarray:
    """Return the coarse voxels of abnormal regions with their faint margins, and isolated very bright voxels."""
    outliers = np.zeros(anatomy.coarse.grid.shape, bool)
    for contrast, find_outliers in ((FLAIR, _find_flair_outliers), (T1, _find_t1_outliers)):
        if contrast in anatomy.coarse.contrasts:
            outliers |= find_outliers(anatomy)
    return outliers


def add_lesion_mask_to_outliers(anatomy: Anatomy, lesion_mask: np.ndarray | None) -> Anatomy:
    """Return `anatomy` with `lesion_mask`, which is on the brain's grid, among its outliers."""
    if lesion_mask is None:
        return anatomy
    is_lesion = resize_volumes(lesion_mask, anatomy.outlier_mask.shape) > 0
    return replace(anatomy, outlier_mask=anatomy.outlier_mask | is_lesion)


def _find_flair_outliers(anatomy: Anatomy) -> np.ndarray:
    grid, region_grid = anatomy.coarse.grid, anatomy.coarse.grid.with_spacing(REGION_MM)
    is_first_pass = anatomy.transform is None or not anatomy.transform.field.any()
    excluded = anatomy.outlier_mask | _find_plateaus(anatomy) if is_first_pass else anatomy.outlier_mask
    # A quadratic field cannot bend to a tumour, so the cubic one is fitted without it.
    for order in (2, 3) if is_first_pass else (3,):
        residuals = compute_residuals(anatomy, (FLAIR, T2), excluded, order)
        z_scores = residuals.compute_hyperintensity()
        regional = _average_z_scores(z_scores, region_grid)
        regions = select_seeded_components(regional > REGION_Z, regional > REGION_Z / 2)
        excluded = upsample_nearest(dilate_mask(regions), grid.shape)
    # The margin of a bright voxel resembles GM, and would attract the atlas's cortex.
    outliers = dilate_mask(grid.smooth_volumes(z_scores, 1) > _VOXEL_Z) | (resize_volumes(regions, grid.shape) > 0.5)
    for cavity in find_cavities(z_scores > REGION_Z, residuals.ratios[FLAIR] < FLUID_CONTRAST, anatomy):
        outliers |= dilate_mask(cavity)
    return outliers


def _average_z_scores(z_scores: np.ndarray, region_grid: Grid) -> np.ndarray:
    return region_grid.smooth_volumes(resize_volumes(np.minimum(z_scores, 3 * REGION_Z), region_grid.shape), REGION_MM)


def _find_plateaus(anatomy: Anatomy) -> np.ndarray:
    """Return bright regions so large that a curved field would absorb them. Unlike a bias field, they have an edge."""
    shape, region_grid = anatomy.outlier_mask.shape, anatomy.coarse.grid.with_spacing(REGION_MM)
    is_brain = resize_volumes(anatomy.coarse.mask_fraction, region_grid.shape) > 0.9
    plateaus, excluded = np.zeros_like(is_brain), anatomy.outlier_mask
    for order in (0, 1):
        residuals = compute_residuals(anatomy, (FLAIR, T2), excluded, order)
        is_bright = _average_z_scores(residuals.compute_hyperintensity(), region_grid) > REGION_Z
        if np.count_nonzero(is_bright) < _MIN_PLATEAU_FRACTION * np.count_nonzero(is_brain):
            break
        flair = 1 + resize_volumes(residuals.ratios[FLAIR], region_grid.shape)
        largest = select_largest_components(is_bright)
        inner = flair[largest & is_brain & dilate_mask(is_brain & ~largest, 2)]
        outer = flair[dilate_mask(largest, 2) & is_brain & ~largest]
        if outer.size:  # the wall of a ventricle or a sulcus is an edge under any bias field
            outer = outer[outer > _MIN_TISSUE_RATIO * np.quantile(outer, 0.75)]
        if inner.size and outer.size and np.median(inner) > _MIN_EDGE_RATIO * np.median(outer):
            plateaus |= largest
        excluded = upsample_nearest(dilate_mask(is_bright), shape)
    return upsample_nearest(dilate_mask(plateaus), shape)


def _find_t1_outliers(anatomy: Anatomy) -> np.ndarray:
    """Return the components that are thicker than vessels and far brighter than WM, with what they enclose."""
    coarse, region_grid = anatomy.coarse, anatomy.coarse.grid.with_spacing(REGION_MM)
    t1 = anatomy.images[coarse.contrasts.index(T1)]
    white_level, span = estimate_t1_levels(t1, anatomy)
    is_bright = (t1 > white_level + MIN_ENHANCEMENT * span) & (coarse.mask_fraction > 0.5)

    def find_centres(mask: np.ndarray) -> np.ndarray:
        fractions = resize_volumes(mask * coarse.interior_weight, region_grid.shape)
        return region_grid.smooth_volumes(fractions, REGION_MM) > 0.4

    if not find_centres(is_bright).any():
        return np.zeros_like(is_bright)
    # A bias field may be as bright, but the regression explains it.
    is_bright &= compute_residuals(anatomy, (T1,), anatomy.outlier_mask).compute_z_scores(T1) > 2 * REGION_Z
    is_bright &= upsample_nearest(dilate_mask(find_centres(is_bright), 2), is_bright.shape)
    return dilate_mask(compute_enclosure(is_bright) > MIN_ENCLOSURE, 2)
