"""A study's lesions: masses, then the plaques outside them, or else the user's own mask."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from brainlvq.io.images.features import unstack_values
from brainlvq.names import FLAIR, GM, WM
from brainlvq.segment.lesions.detection import detect_plaques
from brainlvq.segment.lesions.enhancement import Enhancement, measure_enhancement
from brainlvq.segment.lesions.flair import (
    Flair,
    compute_search_mask,
    normalize_flair,
    normalize_native_flair,
    resample_to_grid,
)
from brainlvq.segment.lesions.masses import Masses, segment_masses
from brainlvq.segment.lesions.outline import MIN_LESION_ML, outline_plaques
from brainlvq.segment.lesions.parts import segment_tumour_parts
from brainlvq.segment.lesions.priors import LesionInputs, find_nearest_voxels
from brainlvq.segment.lesions.shape import classify_masses
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.preprocessing.preparation import PreparedStudy
from brainlvq.segment.spatial.grids import resize_volumes
from brainlvq.segment.spatial.morphology import build_mask, dilate_mask, dilate_mm, split_lesions, upsample_nearest
from brainlvq.segment.tissues.prior import Prior
from brainlvq.settings import Settings

_MASS_MARGIN_MM = 6.0  # no plaque is sought this near to a mass
_MIN_WHITE_PRIOR = 0.8


@dataclass(frozen=True)
class Lesions:
    """All fields but the first are on the brain's grid."""

    probability: np.ndarray  # float32, for each voxel of the mask; label 4 is where it exceeds 0.5
    contrast: np.ndarray  # float32: FLAIR over that of normal WM, less 1; NaN without a FLAIR
    is_mass: np.ndarray  # bool: what was detected as a mass. Any other lesion may be one by its shape
    parts: np.ndarray | None = None  # uint8: the tumour part that each voxel would be; None without a post-contrast T1
    confidence: np.ndarray | None = None  # float32: that of each voxel's lesion, or 0; None for a given mask


def create_lesions_from_mask(mask: np.ndarray, brain: Brain) -> Lesions:
    """Return the lesions of `mask`, with unknown contrast."""
    contrast = np.full(brain.grid.shape, np.nan, np.float32)
    return Lesions(mask.take(brain.voxels).astype(np.float32), contrast, np.zeros_like(mask))


def segment_lesions(
    study: PreparedStudy, post_contrast: np.ndarray | None, inputs: LesionInputs, settings: Settings
) -> Lesions | None:
    """Segment the lesions of `study`, whose bias-corrected T1c is `post_contrast`.

    Without a FLAIR or a lesion mask only an enhancing mass can be found, and the result is None if there is none.
    """
    brain, anatomy = inputs.brain, inputs.anatomy
    enhancement = measure_enhancement(post_contrast, brain, anatomy) if study.has_post_contrast else None
    search_mask = compute_search_mask(brain)
    flair = normalize_flair(brain, anatomy, search_mask) if FLAIR in brain.contrasts else None
    if study.lesion_mask is None:
        lesions = _search_lesions(study, flair, search_mask, enhancement, inputs, settings)
        if flair is None and not lesions.is_mass.any():
            return None
    else:
        lesions = create_lesions_from_mask(study.lesion_mask, brain)
        lesions = lesions if flair is None else replace(lesions, contrast=flair.contrast)
    if enhancement is None:
        return lesions
    regions = split_lesions(unstack_values(lesions.probability > 0.5, brain.mask))
    masses = list(compress(regions, classify_masses(regions, lesions.is_mass, brain, anatomy.transform)))
    parts = segment_tumour_parts(build_mask(masses, brain.grid.shape), enhancement, brain, settings)
    return replace(lesions, parts=parts)


def _search_lesions(
    study: PreparedStudy,
    flair: Flair | None,
    search_mask: np.ndarray,
    enhancement: Enhancement | None,
    inputs: LesionInputs,
    settings: Settings,
) -> Lesions:
    brain, shape = inputs.brain, inputs.brain.grid.shape
    masses, plaques = segment_masses(inputs, enhancement, settings), None
    if flair is not None:
        plaques = _segment_plaques(study, flair, search_mask, masses, inputs, settings)
    fractions, confidence = plaques or (np.zeros(shape, np.float32), np.zeros(shape, np.float32))
    is_mass = np.zeros(shape, bool)
    if masses:
        mass_fractions = resize_volumes(masses.fractions, shape)
        is_mass = (mass_fractions > 0.5) & search_mask
        np.maximum(fractions, mass_fractions, out=fractions)
        voxels = np.flatnonzero(is_mass)
        confidence.flat[voxels] = masses.confidence.take(brain.grid.map_indices(inputs.anatomy.coarse.grid, voxels))
    fractions *= search_mask
    if masses or study.thick_flair is not None:  # resampling can leave fragments
        for voxels in split_lesions(fractions > 0.5):
            if len(voxels) * brain.grid.voxel_ml < MIN_LESION_ML:
                fractions.flat[voxels] = 0
    contrast = np.full(shape, np.nan, np.float32) if flair is None else flair.contrast
    return Lesions(fractions.take(brain.voxels), contrast, is_mass, confidence=confidence)


def _segment_plaques(
    study: PreparedStudy,
    flair: Flair,
    search_mask: np.ndarray,
    masses: Masses | None,
    inputs: LesionInputs,
    settings: Settings,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the plaque fractions and confidences on the brain's grid. A thick FLAIR is analysed on its own grid."""
    grid, coarse, excluded = inputs.brain.grid, inputs.anatomy.coarse.grid, None
    if study.thick_flair is not None:
        flair = normalize_native_flair(study.thick_flair, inputs.brain, inputs.anatomy, search_mask)
    if masses:
        is_near = dilate_mm(masses.fractions > 0.5, coarse, _MASS_MARGIN_MM)
        is_native = flair.grid is not grid
        excluded = (
            resample_to_grid(is_near, coarse, flair.grid) > 0.5 if is_native else upsample_nearest(is_near, grid.shape)
        )
    peaks = detect_plaques(flair, inputs, excluded, settings)
    if peaks is None:
        return None
    fractions, confidence = outline_plaques(peaks, flair, inputs, settings.lesion_sensitivity)
    if flair.grid is grid:
        return fractions, confidence
    # Interpolating the fractions instead of the mask would thin a lesion that lies in one slice.
    fractions, resampled = resample_to_grid(fractions > 0.5, flair.grid, grid), np.zeros(grid.shape, np.float32)
    voxels = np.flatnonzero(fractions > 0.5)
    resampled.flat[voxels] = confidence.take(find_nearest_voxels(grid.get_coordinates(voxels), flair.grid))
    return fractions, resampled


def find_host_tissues(
    lesions: Lesions, labels: np.ndarray, brain: Brain, prior: Prior
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices in the mask of the voxels that mix a lesion with its host tissue, and the hosts' labels.

    As in the outline's unmixing, the atlas names the host, because the mixture resembles GM or non-brain. A voxel
    that is WM in the tissue `labels` needs none.
    """
    is_mixed = lesions.probability > 0
    if lesions.confidence is None:  # a given mask has no fractions
        is_mixed = dilate_mask(unstack_values(is_mixed, brain.mask)).take(brain.voxels)
    indices = np.flatnonzero(is_mixed & (labels != WM))
    grey, white = prior.get_probabilities(indices)[1:3]
    contrast = lesions.contrast.take(brain.voxels[indices])
    # Without a FLAIR, fluid cannot be told from a dark lesion, and only deep WM is certain.
    is_tissue = np.where(np.isnan(contrast), white > _MIN_WHITE_PRIOR, (contrast > 0) & (grey + white > 0.5))
    return indices[is_tissue], np.where(white > grey, WM, GM).astype(np.uint8)[is_tissue]
