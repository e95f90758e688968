"""Joint estimation of the atlas transform, the bias field and the outlier mask.

Each depends on the others, so they are refined in turn on a coarse grid.
"""

from dataclasses import replace

import numpy as np

from brainlvq.io.images.features import stack_features
from brainlvq.segment.lesions.outliers import estimate_outlier_mask
from brainlvq.segment.preprocessing.bias import BiasField, estimate_zero_level, fit_gain
from brainlvq.segment.registration.atlas_affine import compute_missing_weight, refine_affine, register_outline
from brainlvq.segment.registration.atlas_deformable import Level, fit_deformation
from brainlvq.segment.spatial.atlas import Transform, get_atlas_grid, load_atlas_maps
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, resize_volumes, transform_points
from brainlvq.segment.tissues.anatomy import Anatomy, CoarseBrain
from brainlvq.segment.tissues.class_statistics import (
    ClassStatistics,
    VoxelSample,
    compute_csf_score,
    compute_gradient_energy,
    estimate_class_statistics,
)
from brainlvq.segment.tissues.clustering import estimate_prior_from_contrast
from brainlvq.segment.tissues.partial_volume import attenuate_csf, fit_white_cost_offset, unmix_tissues
from brainlvq.threads import map_in_threads

_PRIOR_POWER = 0.5  # low, so that the registration's target depends little on the atlas itself
_PRIOR_FLOOR = 0.02  # no tissue is impossible anywhere
_TISSUES = np.arange(3)
_LEVELS = (Level(6, 8, 5), Level(4, 4, 5), Level(2, 3, 4))
_MAX_BIAS_CSF_PRIOR = 0.1  # the bias field is fitted where CSF is less likely than this


def compute_coarse_csf_score(anatomy: Anatomy) -> np.ndarray:
    """Return `compute_csf_score` at `anatomy.coarse.sample_indices`."""
    coarse, voxels = anatomy.coarse, anatomy.coarse.sample_indices
    is_interior = coarse.is_interior & ~anatomy.outlier_mask.take(voxels)
    return compute_csf_score(
        stack_features(anatomy.images, voxels), coarse.contrasts, anatomy.prior[0].take(voxels), is_interior
    )


def estimate_coarse_statistics(anatomy: Anatomy) -> ClassStatistics:
    """Estimate the statistics of CSF, GM and WM as one class each."""
    voxels = anatomy.coarse.sample_indices[::2]
    sample = VoxelSample(
        values=stack_features(anatomy.images, voxels),
        prior=stack_features(anatomy.prior, voxels) * ~anatomy.outlier_mask.take(voxels),
        candidate_classes=np.broadcast_to(_TISSUES[:, None], (3, len(voxels))),
        gradient_energy=compute_gradient_energy(anatomy.images, voxels, anatomy.coarse.grid),
        csf_score=compute_coarse_csf_score(anatomy)[::2],
    )
    return estimate_class_statistics(sample, _TISSUES)


def _sample_affine_prior(anatomy: Anatomy, voxels: np.ndarray) -> np.ndarray:
    """Return the prior at `voxels` without the deformation, which is fitted to the fractions and would bias them."""
    assert anatomy.transform is not None
    grid = anatomy.coarse.grid
    to_atlas = np.linalg.inv(get_atlas_grid().affine) @ anatomy.transform.matrix @ grid.affine
    return interpolate_linear(
        load_atlas_maps("csf", "gm", "wm"), transform_points(to_atlas, np.array(np.unravel_index(voxels, grid.shape)))
    )


def estimate_coarse_fractions(anatomy: Anatomy, statistics: ClassStatistics) -> np.ndarray:
    """Return the (2, x, y, z) partial volume fractions of parenchyma (GM + WM) and of WM."""
    coarse, whitening = anatomy.coarse, statistics.whitening
    means = statistics.means @ whitening.T
    bone = whitening @ statistics.get_bone_intensity(anatomy.bias.zero, coarse.contrasts)

    def build_unmixing_inputs(voxels: np.ndarray) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
        values = np.dot(whitening, stack_features(anatomy.images, voxels))
        class_means = [mean[:, None] for mean in means]
        if len(values) > 1:
            class_means[0] = attenuate_csf(values, means, bone)
        return (
            values,
            class_means,
            -_PRIOR_POWER * np.log(stack_features(anatomy.prior, voxels) + np.float32(_PRIOR_FLOOR)),
        )

    inliers = coarse.sample_indices[~anatomy.outlier_mask.take(coarse.sample_indices)][::3]
    cost_offset = fit_white_cost_offset(
        *build_unmixing_inputs(inliers), _sample_affine_prior(anatomy, inliers), statistics.contrast_to_noise
    )
    fractions = np.zeros((2, coarse.mask_fraction.size), np.float32)

    def unmix_chunk(voxels: np.ndarray) -> None:
        values, class_means, costs = build_unmixing_inputs(voxels)
        costs[2] += cost_offset
        (csf, _, white), _ = unmix_tissues(values, class_means, costs)
        # Outside the cortex there is no white matter, though fat on T1 and dura on T2 look like it.
        non_brain = (
            white * (1 - coarse.interior_weight.take(voxels)) * np.clip(2 - 10 * anatomy.prior[2].take(voxels), 0, 1)
        )
        fractions[0, voxels], fractions[1, voxels] = 1 - csf - non_brain, white - non_brain

    map_in_threads(unmix_chunk, np.array_split(np.flatnonzero(coarse.mask_fraction > 0), 4))
    # Sinuses and marrow with the signal of cortex would pull the atlas out to the skull.
    return fractions.reshape(2, *coarse.grid.shape) * coarse.brain_fraction


def initialize_anatomy(coarse: CoarseBrain, head_transform: Transform | None) -> Anatomy:
    """Return a state with no bias or outliers, and the affine of `head_transform` or else of the mask's outline."""
    grid, measured = coarse.grid, coarse.images
    transform = (
        Transform.from_affine(head_transform.matrix, grid)
        if head_transform
        else register_outline(coarse.mask_fraction, grid)
    )
    if transform is None:
        prior = estimate_prior_from_contrast(measured, coarse.mask_fraction, coarse.contrasts)
    else:  # blurred, since the outline does not locate the gyri
        prior_grid = grid.with_spacing(4)
        prior = resize_volumes(prior_grid.smooth_volumes(_resample_tissue_prior(transform, prior_grid), 2), grid.shape)
    bias = BiasField(
        estimate_zero_level(stack_features(measured, coarse.sample_indices), coarse.contrasts),
        np.ones_like(measured),
    )
    return Anatomy(coarse, bias, measured, transform, prior, np.zeros(grid.shape, bool))


def fit_anatomy(anatomy: Anatomy) -> Anatomy:
    """Refine the result of `initialize_anatomy`, from coarse to fine."""
    for level in _LEVELS:
        anatomy = replace(anatomy, outlier_mask=estimate_outlier_mask(anatomy))
        if level is not _LEVELS[-1]:  # the field is smooth, and has settled by the finest level
            anatomy = _update_bias(anatomy)
        anatomy = _update_prior(anatomy, level)
    return _update_bias(anatomy)


def _update_bias(anatomy: Anatomy) -> Anatomy:
    coarse, zero = anatomy.coarse, anatomy.bias.zero
    voxels = coarse.sample_indices
    voxels = voxels[
        (anatomy.prior[0].take(voxels) < _MAX_BIAS_CSF_PRIOR)
        & (compute_coarse_csf_score(anatomy) < 0.5)
        & ~anatomy.outlier_mask.take(voxels)
    ]
    if len(voxels) == 0:
        return anatomy
    signal = stack_features(coarse.images, voxels) - zero[:, None]
    bias = BiasField(zero, fit_gain(signal, stack_features(anatomy.prior, voxels), voxels, coarse.grid))
    return replace(anatomy, bias=bias, images=bias.correct_images(coarse.images))


def _update_prior(anatomy: Anatomy, level: Level) -> Anatomy:
    coarse, transform = anatomy.coarse, anatomy.transform
    if transform is None:
        inlier_fraction = coarse.mask_fraction * ~anatomy.outlier_mask
        return replace(anatomy, prior=estimate_prior_from_contrast(anatomy.images, inlier_fraction, coarse.contrasts))
    fractions = estimate_coarse_fractions(anatomy, estimate_coarse_statistics(anatomy))
    weight = ~anatomy.outlier_mask * (1 - compute_missing_weight(transform, coarse.mask_fraction, coarse.grid))
    if level is _LEVELS[0]:
        transform = refine_affine(transform, fractions, weight, coarse.grid)
    transform = fit_deformation(transform, fractions, weight, coarse.grid, level)
    return replace(anatomy, transform=transform, prior=_resample_tissue_prior(transform, coarse.grid))


def _resample_tissue_prior(transform: Transform, grid: Grid) -> np.ndarray:
    grey, white = transform.resample_maps(load_atlas_maps("gm", "wm"), grid)
    return np.stack([np.maximum(1 - grey - white, 0), grey, white])
