"""Every stage, in order."""

from collections.abc import Mapping
from dataclasses import replace

from threadpoolctl import threadpool_limits

from brainlvq.io.images.volume import Volume
from brainlvq.logs import Progress
from brainlvq.names import FLAIR
from brainlvq.segment.anatomy_fit import estimate_coarse_statistics, fit_anatomy, initialize_anatomy
from brainlvq.segment.diagnostics import add_model_diagnostics, add_preparation_diagnostics
from brainlvq.segment.lesions.enhancement import correct_post_contrast_bias
from brainlvq.segment.lesions.outliers import add_lesion_mask_to_outliers
from brainlvq.segment.lesions.priors import LesionInputs, load_lesion_priors
from brainlvq.segment.lesions.segmentation import create_lesions_from_mask, segment_lesions
from brainlvq.segment.metrics.volumes import measure_icv
from brainlvq.segment.preprocessing.artefacts import correct_artefacts
from brainlvq.segment.preprocessing.preparation import prepare_study
from brainlvq.segment.segmentation import Segmentation, merge_lesions
from brainlvq.segment.spatial.atlas import preload_atlas
from brainlvq.segment.spatial.parcel_atlas import load_parcel_atlas
from brainlvq.segment.tissues.anatomy import downsample_brain
from brainlvq.segment.tissues.clustering import order_clusters, segment_plain
from brainlvq.segment.tissues.coverage import MIN_FULL_COVERAGE, measure_coverage
from brainlvq.segment.tissues.labelling import segment_tissues
from brainlvq.segment.tissues.prior import build_prior_without_atlas, sample_atlas_prior
from brainlvq.segment.validation import (
    validate_fit,
    validate_fluid_signal,
    validate_labels,
    validate_modality,
    validate_placement,
)
from brainlvq.settings import Settings
from brainlvq.threads import run_in_background


def run_pipeline(inputs: Mapping[str, Volume], settings: Settings, progress: Progress) -> Segmentation:
    """Segment `inputs`, which are keyed and ordered as `names.ROLES`. All scans but the first are released."""
    with threadpool_limits(1):  # the stages run their own threads, and BLAS's would change the rounding
        validate_modality(inputs)
        corrected = {role: correct_artefacts(volume, role, plain=settings.plain) for role, volume in inputs.items()}
        run_stages = _run_plain_stages if settings.plain else _run_all_stages
        segmentation = run_stages({role: volume for role, (volume, _) in corrected.items()}, settings, progress)
    artefacts = {role: report for role, (_, report) in corrected.items() if report}
    return replace(segmentation, details=segmentation.details | {"artefacts": artefacts})


def _run_all_stages(inputs: Mapping[str, Volume], settings: Settings, progress: Progress) -> Segmentation:
    study = prepare_study(inputs, False, progress)
    progress("registering the atlas")
    run_in_background(lambda: _preload_priors(FLAIR in inputs))
    anatomy = initialize_anatomy(downsample_brain(study.brain), study.head_transform)
    validate_placement(study.brain, anatomy)
    anatomy = add_lesion_mask_to_outliers(
        fit_anatomy(add_lesion_mask_to_outliers(anatomy, study.lesion_mask)), study.lesion_mask
    )
    fit = validate_fit(study.brain, anatomy, next(iter(inputs.values())))
    transform, statistics = anatomy.transform, estimate_coarse_statistics(anatomy)
    coverage = measure_coverage(anatomy.coarse, transform, study.grid) if transform else None
    is_whole = coverage is not None and coverage.fraction >= MIN_FULL_COVERAGE
    icv_ml = measure_icv(study, transform) if transform and is_whole else None

    progress("correcting")
    brain = replace(study.brain, images=anatomy.bias.correct_images(study.brain.images, study.brain.mask))
    study = replace(study, brain=brain)  # frees the uncorrected images
    post_contrast = correct_post_contrast_bias(study.post_contrast, brain, anatomy)
    prior = (
        sample_atlas_prior(transform, brain)
        if transform
        else build_prior_without_atlas(anatomy.prior, anatomy.coarse.interior_weight, brain)
    )
    has_lesions = FLAIR in brain.contrasts or study.lesion_mask is not None or study.has_post_contrast
    wait_for_lesions = has_lesions and run_in_background(
        lambda: segment_lesions(study, post_contrast, LesionInputs(brain, anatomy, prior), settings)
    )

    progress("clustering")
    tissues = segment_tissues(brain, anatomy, prior, statistics.means, settings)
    if wait_for_lesions:
        progress("finding lesions")
    lesions = wait_for_lesions() if wait_for_lesions else None
    labels = merge_lesions(brain, tissues.labels, tissues.fractions, lesions, prior)
    validate_labels(brain, labels, has_atlas=transform is not None)
    clusters = order_clusters(brain, tissues.codebook.trained, tissues.clusters, labels)
    segmentation = Segmentation(
        brain,
        labels,
        tissues.fractions,
        clusters,
        lesions,
        prior if transform else None,
        transform,
        coverage,
        not is_whole,
        icv_ml,
        post_contrast,
    )
    return add_preparation_diagnostics(add_model_diagnostics(segmentation, anatomy, tissues, fit), study, settings)


def _preload_priors(has_flair: bool) -> None:
    """Read the later stages' data during registration, which leaves a core idle."""
    preload_atlas()
    if has_flair:
        load_lesion_priors(), load_parcel_atlas()


def _run_plain_stages(inputs: Mapping[str, Volume], settings: Settings, progress: Progress) -> Segmentation:
    study = prepare_study(inputs, True, progress)
    progress("clustering")
    brain = study.brain
    validate_fluid_signal(brain)
    trained, tissues, fractions, assigned = segment_plain(brain, settings)
    lesions = None if study.lesion_mask is None else create_lesions_from_mask(study.lesion_mask, brain)
    labels = merge_lesions(brain, tissues, fractions, lesions, None)
    validate_labels(brain, labels, has_atlas=False)
    segmentation = Segmentation(brain, labels, fractions, order_clusters(brain, trained, assigned, labels), lesions)
    return add_preparation_diagnostics(segmentation, study, settings)
