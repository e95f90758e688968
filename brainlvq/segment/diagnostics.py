"""The report's diagnostics: convergence, validity indexes, quality measures and warnings."""

from dataclasses import replace
from typing import Any

import numpy as np

from brainlvq.algorithms import GrowingMap, validity_indexes
from brainlvq.algorithms.ordered import PrototypeEngine
from brainlvq.io.images.features import stack_features
from brainlvq.names import FLAIR, LABEL_NAMES, T1C
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.preprocessing.preparation import PreparedStudy
from brainlvq.segment.registration.atlas_affine import MIN_ATLAS_EXTENT_MM
from brainlvq.segment.segmentation import Segmentation
from brainlvq.segment.spatial.grids import transform_points
from brainlvq.segment.tissues.anatomy import Anatomy
from brainlvq.segment.tissues.clustering import TrainedEngine
from brainlvq.segment.tissues.labelling import Tissues
from brainlvq.segment.tissues.partial_volume import compute_atlas_share
from brainlvq.settings import Settings
from brainlvq.structures import CLASSES

_MIN_REPORTED_GAP_FRACTION = 0.02  # of the brain; channels that were stripped separately differ by less
_MIN_CONTRAST_TO_NOISE = 1.5


def add_preparation_diagnostics(segmentation: Segmentation, study: PreparedStudy, settings: Settings) -> Segmentation:
    """Return `segmentation` with the diagnostics of alignment, masking, missing inputs and the engine."""
    motion_mm = max((motion["mm"] for motion in study.motion.values()), default=None)
    return replace(
        segmentation,
        quality={"contrast_to_noise": None, "atlas_fit": None, **segmentation.quality, "motion_mm": motion_mm},
        details=_describe_engine(segmentation.clusters.trained)
        | segmentation.details
        | {
            "mask": study.mask_source,
            "motion": study.motion,
            "icv_estimated": segmentation.icv_ml is not None and study.cavity_ml is None,
        },
        warnings=(
            *_list_coverage_warnings(segmentation, study),
            *study.warnings,
            *_list_gap_warnings(segmentation.brain),
            *_list_lesion_warnings(segmentation, study, settings),
            *segmentation.warnings,
        ),
    )


def add_model_diagnostics(
    segmentation: Segmentation, anatomy: Anatomy, tissues: Tissues, atlas_fit: float | None
) -> Segmentation:
    """Return `segmentation` with the diagnostics of the atlas, the bias field and the classes."""
    return replace(
        segmentation,
        quality={"contrast_to_noise": tissues.contrast_to_noise, "atlas_fit": atlas_fit},
        details=_describe_model(segmentation.brain, anatomy, tissues),
        warnings=(
            *_list_anatomy_warnings(segmentation.brain, anatomy, tissues.contrast_to_noise),
            *_list_enhancement_warnings(segmentation, anatomy),
        ),
    )


def _list_coverage_warnings(segmentation: Segmentation, study: PreparedStudy) -> list[str]:
    if not (segmentation.is_partial and segmentation.coverage and segmentation.transform):
        return []
    missing = transform_points(np.linalg.inv(segmentation.transform.matrix), segmentation.coverage.missing)
    reference, *others = covers_missing = {
        contrast: grid.contains_points(missing).mean() > 0.5 for contrast, grid in study.grids.items()
    }
    if covers_missing[reference]:
        reason = "the mask covers" if study.mask_source == "given" else "the scans cover"
    elif longer := [contrast for contrast in others if covers_missing[contrast]]:
        reason = f"{reference} is shorter than {' and '.join(longer)}, and covers"
    else:
        reason = "the field of view covers"
    return [f"partial brain: {reason} only {segmentation.coverage.fraction:.0%} of it; volumes are of that part"]


def _describe_engine(trained: TrainedEngine) -> dict[str, Any]:
    """Return the report's "engine" and "validity", and with clusters="auto" its "sweep"."""
    estimator = trained.estimator
    engine = {
        "name": type(estimator).__name__,
        "clusters": estimator.n_clusters,
        "iterations": int(estimator.n_iter_),
        "converged": bool(estimator.converged_),
        "objective": [float(f"{value:.6g}") for value in estimator.objective_history_],
        "training_voxels": len(trained.features),
    }
    if isinstance(estimator, GrowingMap):
        engine["nodes"] = len(estimator.nodes_)
        engine["quantization_error"] = float(estimator.quantization_error_)
        engine["topographic_error"] = float(estimator.topographic_error_)
    elif isinstance(estimator, PrototypeEngine):
        engine["orness"] = float(estimator.orness_)
    sweep = {} if trained.sweep is None else {"sweep": trained.sweep.as_dict()}
    return {"engine": engine, "validity": validity_indexes(estimator, trained.features), **sweep}


def _describe_model(brain: Brain, anatomy: Anatomy, tissues: Tissues) -> dict[str, Any]:
    """Return the report's "atlas", "atlas_share", "bias_field", "anchors" and "classes"."""
    gains = np.percentile(stack_features(anatomy.bias.gain, anatomy.coarse.sample_indices), [2, 98], axis=1)
    signals = [dict(zip(brain.contrasts, row, strict=True)) for row in tissues.codebook.class_signals * brain.units]
    has_atlas = anatomy.transform is not None
    return {
        "atlas": has_atlas,
        "atlas_share": round(compute_atlas_share(tissues.contrast_to_noise), 3) if has_atlas else 0.0,
        "bias_field": dict(zip(brain.contrasts, gains.T.astype(float).round(3).tolist(), strict=True)),
        "anchors": dict(zip(LABEL_NAMES.values(), signals[:3], strict=False)),
        "classes": dict(zip(CLASSES, signals if has_atlas else signals[:3], strict=False)),
    }


def _list_gap_warnings(brain: Brain) -> list[str]:
    gap_fractions = {contrast: np.count_nonzero(gap) / len(brain.voxels) for contrast, gap in brain.gaps.items()}
    return [
        f"{contrast} covers {1 - fraction:.0%} of the brain; the rest is labelled from the other contrasts"
        + (", and not searched for lesions" if contrast == FLAIR else "")
        for contrast, fraction in gap_fractions.items()
        if fraction >= _MIN_REPORTED_GAP_FRACTION
    ]


def _list_lesion_warnings(segmentation: Segmentation, study: PreparedStudy, settings: Settings) -> list[str]:
    warnings = []
    if settings.plain and study.post_contrast is not None:
        warnings.append(f"{T1C} is not used with plain, which does not segment tumours")
    elif (
        study.has_post_contrast
        and FLAIR not in segmentation.brain.contrasts
        and study.lesion_mask is None
        and not settings.plain
    ):
        warnings.append(
            f"there is a {T1C} but no {FLAIR}, so only enhancing masses were searched for: oedema and plaques are "
            "counted as CSF, GM or WM"
        )
    elif study.post_contrast is not None:
        fraction = float(np.isfinite(study.post_contrast.take(segmentation.brain.voxels)).mean())
        if fraction < 1 - _MIN_REPORTED_GAP_FRACTION:
            warnings.append(f"{T1C} covers {fraction:.0%} of the brain; enhancement is not detected in the rest")
    if settings.filled and segmentation.lesions is None:
        warnings.append("lesions were neither segmented nor given, so nothing is filled")
    return warnings


def _list_enhancement_warnings(segmentation: Segmentation, anatomy: Anatomy) -> list[str]:
    """Warn of outliers where lesions were not segmented. Without a FLAIR, only T1 hyperintensity is an outlier."""
    outlier_ml = float((anatomy.outlier_mask * anatomy.coarse.mask_fraction).sum()) * anatomy.coarse.grid.voxel_ml
    if segmentation.lesions is not None or not outlier_ml:
        return []
    return [
        f"about {outlier_ml:.0f} mL in and around a hyperintense region on the T1 may be an enhancing mass. It is "
        f"counted as CSF, GM or WM; give a {FLAIR} or a lesion mask to have it labelled"
    ]


def _list_anatomy_warnings(brain: Brain, anatomy: Anatomy, contrast_to_noise: float) -> list[str]:
    warnings = []
    if anatomy.transform is None:
        min_extent_mm = min(brain.grid.extent)
        reason = (
            f"the brain is only {min_extent_mm:.3g} mm thick"
            if min_extent_mm < MIN_ATLAS_EXTENT_MM
            else "the mask's outline does not match a human brain"
        )
        warnings.append(
            f"partial brain: segmented without the atlas, as {reason}; tissues are labelled from contrast alone, "
            "and volumes are of the covered part"
        )
    elif not anatomy.transform.follows_header:
        warnings.append(
            f"the brain's orientation does not match the header of {brain.contrasts[0]}. The labels follow the "
            "anatomy, but the pictures' planes, and left and right, follow the header"
        )
    if contrast_to_noise < _MIN_CONTRAST_TO_NOISE:
        warnings.append(
            f"grey and white matter differ by only {contrast_to_noise:.1f} times the noise, "
            "so their boundary is uncertain; use a T1 with more contrast"
        )
    return warnings
