"""Masses: on the coarse grid, tumour competes with normal tissue under a Markov random field.

Detection asks for a region that is abnormal and thick. EM then alternates between training the tumour's prototypes
on its interior and updating each voxel's posterior by mean-field steps.
"""

import math
from dataclasses import dataclass

import numpy as np

from brainlvq.io.images.features import stack_features
from brainlvq.names import FLAIR, T2
from brainlvq.segment.lesions.enhancement import Enhancement
from brainlvq.segment.lesions.flair import FLUID_CONTRAST
from brainlvq.segment.lesions.outliers import REGION_Z, Residuals, compute_residuals
from brainlvq.segment.lesions.priors import LesionInputs, sample_lesion_priors
from brainlvq.segment.lesions.prototypes import (
    compute_likelihood,
    compute_threshold_scale,
)
from brainlvq.segment.lesions.shape import (
    MIN_ENCLOSURE,
    MIN_MASS_ML,
    MIN_WALL_FRACTION,
    REGION_MM,
    compute_enclosure,
    find_cavities,
    find_mass_centres,
    mirror_volume,
)
from brainlvq.segment.spatial.grids import Grid, resize_volumes
from brainlvq.segment.spatial.morphology import (
    compute_bounding_box,
    compute_overlap_fraction,
    dilate_mask,
    dilate_mm,
    expand_box,
    label_components,
    select_seeded_components,
    upsample_nearest,
)
from brainlvq.segment.tissues.anatomy import Anatomy
from brainlvq.segment.tissues.codebook import train_class_codebook
from brainlvq.settings import Settings
from brainlvq.structures import CLASSES

_SYMMETRIC_Z = 1.5  # the most that normal anatomy explains where both hemispheres are bright
# A reader sets a tumour's edge relative to its median contrast, so a faint one extends further into the noise.
_TYPICAL_Z, _LEVEL_BOUNDS_Z = 6.0, (3.0, 9.0)
_NOISE_SIGMA_MM = 1.5
_NORMAL_CODEBOOK_SIZE, _TUMOUR_CODEBOOK_SIZE = 6, 4
_EM_STEPS, _MEAN_FIELD_STEPS = 2, 3
_MRF_SIGMA_MM = 3.0
_MRF_LOG_ODDS = 3.0  # for a unanimous neighbourhood. No voxel's own likelihood ratio counts for more
_MARGIN_MM = 20.0
_MIN_RIM_FILL, _MAX_VESSEL_FILL = 0.4, 0.15  # of the regional kernel, by a 4 mm rim and by a 4 mm tube
_MIN_NODULE_ML = 1.0  # a ball of 12 mm, which enhancing plaques rarely fill
_MIN_CYST_CONTRAST = 0.2  # above CSF on FLAIR: protein keeps the fluid of a tumour from being suppressed
# These classes can be brighter than the cortex, and are as thick as a mass.
_THICK_GREY = [list(CLASSES).index(name) for name in ("cerebellar cortex", "hippocampus", "amygdala")]


@dataclass(frozen=True)
class Masses:
    """Volumes on the coarse grid."""

    fractions: np.ndarray  # float32; over 0.5 in a mass
    confidence: np.ndarray  # float32: the mean posterior of the mass that a voxel is in or next to


def segment_masses(inputs: LesionInputs, enhancement: Enhancement | None, settings: Settings) -> Masses | None:
    """Find the masses that FLAIR or `enhancement` shows. Return None if there is none."""
    anatomy, coarse = inputs.anatomy, inputs.anatomy.coarse
    grid, is_brain = coarse.grid, coarse.mask_fraction > 0.5
    is_enhancing = np.zeros_like(is_brain)
    if enhancement is not None:
        is_enhancing = resize_volumes(enhancement.is_significant, grid.shape) > coarse.mask_fraction / 2
    is_solid = _find_enhancing_masses(is_enhancing, anatomy)
    centres, initial, is_tissue, channels, residuals, level = is_solid, is_solid, is_brain, [], None, _TYPICAL_Z
    if FLAIR in coarse.contrasts:
        excluded = dilate_mask(anatomy.outlier_mask | is_solid, 2)
        residuals = compute_residuals(anatomy, (FLAIR, T2), excluded)
        z_scores = residuals.compute_hyperintensity()
        expected = _estimate_normal_hyperintensity(z_scores, inputs)
        z_scores -= expected
        is_fluid = residuals.ratios[FLAIR] < FLUID_CONTRAST
        for cavity in find_cavities((z_scores > REGION_Z) | is_enhancing, is_fluid, anatomy):
            if _is_tumour_cyst(cavity, is_enhancing, residuals, anatomy):
                is_solid = is_solid | dilate_mask(cavity)
        smoothed = grid.smooth_volumes(
            np.where(is_solid, 2 * REGION_Z, z_scores.clip(max=2 * REGION_Z)), _NOISE_SIGMA_MM
        )
        is_abnormal = (smoothed * compute_threshold_scale(settings) > REGION_Z) & (coarse.interior_weight > 0)
        centres = is_solid | find_mass_centres(is_abnormal, is_brain, grid, anatomy.transform)
        if not centres.any():
            return None
        # The regression's field has absorbed some of the faint margin, so it is fitted again without that.
        body = select_seeded_components(centres, is_abnormal) | is_solid
        residuals = compute_residuals(anatomy, (FLAIR, T2), excluded | dilate_mm(body, grid, _MARGIN_MM))
        z_scores = residuals.compute_hyperintensity() - expected
        z_scores[is_solid] = z_scores[is_solid].clip(min=_TYPICAL_Z)
        level = float(np.clip(np.median(z_scores[body]), *_LEVEL_BOUNDS_Z))
        is_tissue = is_brain & (is_solid | ~is_fluid)
        # Oedema that is too faint for single voxels shows in the regional mean. Clipping keeps edges in position.
        regional = _smooth_in_mask(np.minimum(z_scores, REGION_Z), is_tissue, grid, REGION_MM)
        initial = select_seeded_components(
            centres, ((smoothed > REGION_Z) | (regional > level / _TYPICAL_Z)) & is_tissue
        )
        channels = [residuals.compute_z_scores(name, -2 * REGION_Z) - expected for name in residuals.ratios]
    if not (initial & is_tissue).any():
        return None
    if is_solid.any():
        channels.append(is_solid * np.float32(3 * REGION_Z))
    features = _TYPICAL_Z * np.arcsinh(np.stack(channels) / _TYPICAL_Z)
    posteriors = _fit_tumour_posteriors(features, initial, is_tissue, math.log(_TYPICAL_Z / level), anatomy, settings)
    fractions = _smooth_in_mask(posteriors, is_brain, grid, _NOISE_SIGMA_MM)
    mask = select_seeded_components(centres, (fractions > 0.5) & (coarse.mask_fraction > 0)) | is_solid
    if not mask.any():
        return None
    numbers = label_components(dilate_mask(mask))[0]
    confidence = np.bincount(numbers[mask], posteriors[mask]) / np.bincount(numbers[mask]).clip(1)
    mask = _fill_cores(mask, is_enhancing, residuals, anatomy)
    fractions = np.where(mask == (fractions > 0.5), fractions, mask) * dilate_mask(mask)
    return Masses(fractions.astype(np.float32), confidence.astype(np.float32)[numbers])


def _fit_tumour_posteriors(
    features: np.ndarray,
    initial: np.ndarray,
    is_tissue: np.ndarray,
    prior_log_odds: float,
    anatomy: Anatomy,
    settings: Settings,
) -> np.ndarray:
    """Return the posterior of tumour within `is_tissue`, given (k, x, y, z) `features` and an `initial` mask."""
    coarse, posteriors = anatomy.coarse, (initial & is_tissue).astype(np.float32)
    is_normal = ~dilate_mask(initial, 4).take(coarse.sample_indices)
    examples = stack_features(features, coarse.sample_indices)
    normal = train_class_codebook(examples, is_normal, _NORMAL_CODEBOOK_SIZE, settings)
    box = expand_box(compute_bounding_box(initial), (_MARGIN_MM / coarse.grid.spacing).astype(int), initial.shape)
    mask, boxed = is_tissue[box], posteriors[box]
    grid, values = Grid(mask.shape, coarse.grid.affine), features[:, *box][:, mask]
    normal_likelihood = compute_likelihood(normal, values)
    weight_sum = grid.smooth_volumes(mask, _MRF_SIGMA_MM)[mask]
    neighbours = grid.smooth_volumes(boxed * mask, _MRF_SIGMA_MM)[mask] / weight_sum
    for _ in range(_EM_STEPS):
        # Voxels at the edge are mixtures, and their prototypes would move it outward at each step.
        tumour = train_class_codebook(values, boxed[mask] * neighbours**4, _TUMOUR_CODEBOOK_SIZE, settings)
        log_ratio = np.log(compute_likelihood(tumour, values) / normal_likelihood).clip(-_MRF_LOG_ODDS, _MRF_LOG_ODDS)
        for _ in range(_MEAN_FIELD_STEPS):
            boxed[mask] = 1 / (1 + np.exp(-log_ratio - prior_log_odds - _MRF_LOG_ODDS * (2 * neighbours - 1)))
            neighbours = grid.smooth_volumes(boxed * mask, _MRF_SIGMA_MM)[mask] / weight_sum
    return posteriors


def _smooth_in_mask(values: np.ndarray, mask: np.ndarray, grid: Grid, sigma_mm: float) -> np.ndarray:
    value_sum, weight_sum = grid.smooth_volumes(np.stack([values * mask, mask]), sigma_mm)
    return value_sum / (weight_sum + np.float32(1e-3))


def _estimate_normal_hyperintensity(z_scores: np.ndarray, inputs: LesionInputs) -> np.ndarray:
    """Return the part of `z_scores` that symmetric anatomy, such as the limbic cortex, or flowing CSF explains."""
    anatomy, region_grid = inputs.anatomy, inputs.anatomy.coarse.grid.with_spacing(REGION_MM)
    regional = region_grid.smooth_volumes(resize_volumes(z_scores, region_grid.shape), REGION_MM)
    symmetry = np.clip(mirror_volume(regional, region_grid, anatomy.transform) / REGION_Z, 0, 1)
    expected = resize_volumes(_SYMMETRIC_Z * symmetry, z_scores.shape)
    expected += _estimate_class_offsets(z_scores, inputs)
    voxels = np.flatnonzero((anatomy.prior[0] > 0.3) & (anatomy.coarse.interior_weight < 0.99) & (z_scores > expected))
    csf_fraction = inputs.estimate_t1_csf_fraction(anatomy.coarse.grid.get_coordinates(voxels))
    if csf_fraction is not None:
        voxels = voxels[csf_fraction > 2 / 3]
        expected.flat[voxels] = z_scores.take(voxels)
    return expected


def _estimate_class_offsets(z_scores: np.ndarray, inputs: LesionInputs) -> np.ndarray:
    """Return in the bright voxels of each of `_THICK_GREY` its positive median z-score on the darker side."""
    sample, keys = inputs.anatomy.coarse.sample_indices, inputs.coarse_grey_classes
    sample = sample[inputs.anatomy.prior[1].take(sample) > 0.7]
    values, sample_keys, medians = z_scores.take(sample), keys.take(sample), np.zeros(2 * len(CLASSES), np.float32)
    for key in np.intersect1d(sample_keys, [(2 * index, 2 * index + 1) for index in _THICK_GREY]):
        medians[key] = np.median(values[sample_keys == key])
    return medians.reshape(-1, 2).min(axis=1).clip(0).repeat(2)[keys] * (z_scores > 0)


def _find_enhancing_masses(is_enhancing: np.ndarray, anatomy: Anatomy) -> np.ndarray:
    """Return the enhancing components that are thicker than the vessels at their location, with what they enclose."""
    coarse, region_grid = anatomy.coarse, anatomy.coarse.grid.with_spacing(REGION_MM)
    fill = region_grid.smooth_volumes(resize_volumes(is_enhancing, region_grid.shape), REGION_MM)
    if fill.max() <= _MIN_RIM_FILL:
        return np.zeros_like(is_enhancing)
    # Dura, sinuses and plexus fill as much as a mass, but lie outside the tissue and are symmetric.
    non_tissue = region_grid.smooth_volumes(resize_volumes(anatomy.prior[0], region_grid.shape), REGION_MM)
    normal_fill = 0.3 * non_tissue
    if (transform := anatomy.transform) is not None:
        (sinus,) = sample_lesion_priors(transform.to_template(region_grid.compute_coordinates()), ["sinus"])
        normal_fill += sinus + np.minimum(non_tissue + 2 * sinus, 0.7) * mirror_volume(fill, region_grid, transform)
    is_centre = fill - normal_fill > _MIN_RIM_FILL
    if not is_centre.any():
        return np.zeros_like(is_enhancing)
    centres = upsample_nearest(is_centre, is_enhancing.shape)
    is_near = upsample_nearest(dilate_mask(is_centre, 2), is_enhancing.shape)
    is_thick = resize_volumes(fill - normal_fill, is_enhancing.shape) > _MAX_VESSEL_FILL
    mask = select_seeded_components(
        centres, is_enhancing & is_thick & (is_near | (coarse.interior_weight > 0) & (anatomy.prior[0] < 0.3))
    )
    numbers, _ = label_components(dilate_mask(mask & is_near))
    is_large = np.bincount(numbers[mask], minlength=numbers.max() + 1) * coarse.grid.voxel_ml > _MIN_NODULE_ML
    mask = select_seeded_components(is_large[numbers] & (numbers > 0), mask)
    return mask | (compute_enclosure(mask) > 0.9)


def _is_tumour_cyst(fluid: np.ndarray, is_enhancing: np.ndarray, residuals: Residuals, anatomy: Anatomy) -> bool:
    """Return whether the coarse mask `fluid` has an enhancing wall or differs from CSF, unlike a resection cavity."""
    flair, coarse = residuals.ratios[FLAIR], anatomy.coarse
    csf_level = np.quantile(flair.take(coarse.sample_indices[coarse.is_interior]), 0.005)
    if np.quantile(flair[fluid], 0.25) > csf_level + _MIN_CYST_CONTRAST:
        return True
    surface = fluid & dilate_mask(~fluid)
    return compute_overlap_fraction(dilate_mask(is_enhancing, 2), surface) > 1.5 * MIN_WALL_FRACTION


def _fill_cores(
    mask: np.ndarray, is_enhancing: np.ndarray, residuals: Residuals | None, anatomy: Anatomy
) -> np.ndarray:
    """Return `mask` with what it encloses, less the ventricles, sulci and resection cavities there."""
    is_enclosed = (compute_enclosure(mask) > MIN_ENCLOSURE) & (anatomy.coarse.mask_fraction > 0.5)
    if residuals is None:
        return mask | is_enclosed
    is_fluid = residuals.ratios[FLAIR] < FLUID_CONTRAST
    numbers, count = label_components(is_fluid)
    sizes, enclosed_sizes = (
        np.bincount(numbers[part], minlength=count + 1) for part in (is_fluid, is_fluid & is_enclosed)
    )
    is_csf = enclosed_sizes < sizes / 2
    for number in np.flatnonzero(~is_csf & (sizes * anatomy.coarse.grid.voxel_ml > MIN_MASS_ML / 2)):
        is_csf[number] = not _is_tumour_cyst(numbers == number, is_enhancing, residuals, anatomy)
    return mask | (is_enclosed & ~dilate_mask(is_csf[numbers]))
