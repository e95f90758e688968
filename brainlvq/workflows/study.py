"""Segmenting one study, from Python and as the commands run it."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

from brainlvq.errors import FitError, InputError, MirroredError
from brainlvq.io.dicom.export import check_dicom_extra, check_dicom_reference
from brainlvq.io.discovery.search import find_study
from brainlvq.io.discovery.study import Study
from brainlvq.io.images.sources import Source, check_path, get_source_name
from brainlvq.io.loading import load_volumes
from brainlvq.logs import Progress, log_stages
from brainlvq.names import ROLES, T1, T1C
from brainlvq.settings import Settings, resolve_settings
from brainlvq.threads import run_in_background
from brainlvq.workflows.existing import ResultFiles, SaveResult
from brainlvq.workflows.result import SegmentationResult
from brainlvq.workflows.saving import find_existing_study, hash_if_readable, save_analysis

if TYPE_CHECKING:
    from brainlvq.workflows.analysis import StudyAnalysis


def segment_volume(
    study: str | os.PathLike[str] | None = None,
    *,
    t1: Source | None = None,
    t1c: Source | None = None,
    t2: Source | None = None,
    flair: Source | None = None,
    pd: Source | None = None,
    mask: Source | None = None,
    lesion_mask: Source | None = None,
    settings: Settings | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> SegmentationResult:
    """Segment one study into tissues, structures and lesions. Nothing is written or printed.

    Parameters
    ----------
    study : str or path-like, optional
        A directory of images or DICOM, or a zip of DICOM, in which to find the contrasts that are not given by name.
    t1, t1c, t2, flair, pd : path-like, nibabel image or SimpleITK image, optional
        3-D scans on any grids; they are not modified. Results are on the grid of the first one that is present.
        `t1c` is a post-contrast T1.
    mask : path-like or image, optional
        A brain mask on any grid. By default the brain is extracted.
    lesion_mask : path-like or image, optional
        A lesion mask on any grid, which replaces lesion detection.
    settings : Settings, optional
        The settings that `options` update.
    progress : callable, optional
        Called with the name of each stage as it starts.
    **options
        Fields of `Settings`, such as ``engine="fmig"`` or ``cortex=True``.

    Returns
    -------
    SegmentationResult

    Raises
    ------
    InputError
        If a file or an option is invalid.
    FitError
        If the fit collapsed or is not a plausible brain.

    Examples
    --------
    >>> result = segment_volume(t1="T1.nii.gz", flair="FLAIR.nii.gz")  # doctest: +SKIP
    >>> result.volumes_ml["lesion"], len(result.lesions)  # doctest: +SKIP
    (12.4, 17)
    >>> result.save("out").status  # doctest: +SKIP
    'done'
    """
    settings = resolve_settings(settings, options)
    sources = dict(zip(ROLES, (t1, t1c, t2, flair, pd, mask, lesion_mask), strict=True))
    return SegmentationResult(segment_study(find_study(study, sources), settings, progress))


def segment_to_directory(
    study: Study,
    out: str | os.PathLike[str],
    settings: Settings,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> SaveResult:
    """Segment `study` into `out`, unless its results exist there. The directory is checked before any work."""
    files = ResultFiles(check_path(out, "out"), study.prefix)
    if overwrite:
        files.check_directory()
    else:
        with files.lock():
            if existing := find_existing_study(files, study, settings, partial(segment_study, settings=settings)):
                return existing
    analysis = segment_study(study, settings, progress)
    with log_stages(progress) as start_stage:
        start_stage("writing")
        return save_analysis(analysis, files, overwrite=overwrite)


def segment_study(study: Study, settings: Settings, progress: Progress | None = None) -> StudyAnalysis:
    """Load `study` and run the pipeline. If an optional scan causes an error, run again without it."""
    study.validate()
    try:
        with log_stages(progress) as start_stage:
            return _run_study(study, settings, start_stage)
    except MirroredError:
        raise  # the remaining scan may be the mirrored one
    except (InputError, FitError) as error:
        roles = [role for role in study.optional if get_source_name(study.inputs[role], role) in error.inputs.values()]
        if not roles:
            raise
        reduced_study = study.drop_input(roles[0], error, hash_if_readable(study.inputs[roles[0]], roles[0]))
    return segment_study(reduced_study, settings, progress)


def find_unsupported_settings(study: Study, settings: Settings) -> dict[str, str]:
    """Return the reason for each enabled setting that the inputs of `study` do not support. No voxel is read."""
    reasons = {}
    if settings.filled and not study.inputs.keys() & {T1, T1C}:
        reasons["filled"] = f"filled needs a T1 to fill, and there is only {' + '.join(study.scans)}"
    if settings.dicom and (role := next(iter(study.scans), None)):
        try:
            check_dicom_reference(study.scans[role], role)
        except InputError as error:
            reasons["dicom"] = str(error)
    return reasons


def _run_study(study: Study, settings: Settings, progress: Progress) -> StudyAnalysis:
    if reasons := find_unsupported_settings(study, settings):
        raise InputError("; ".join(reasons.values()))
    if settings.dicom:
        check_dicom_extra()
    progress("reading")
    wait_for_volumes = run_in_background(lambda: load_volumes(study.inputs))
    # These imports overlap with decompressing the files, which takes about as long.
    from brainlvq.segment.pipeline import run_pipeline
    from brainlvq.workflows.analysis import StudyAnalysis

    volumes = wait_for_volumes()
    segmentation = run_pipeline(volumes, settings, progress)
    progress("measuring")
    return StudyAnalysis(segmentation, volumes, settings, study)
