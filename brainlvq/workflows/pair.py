"""Comparing two visits, from Python and as the commands run it."""

import datetime
import os
from pathlib import Path
from typing import Any

from brainlvq.errors import InputError
from brainlvq.io.dicom.files import is_zip
from brainlvq.io.discovery.metadata import BIDS_DATE_COLUMN, attach_metadata, read_bids_metadata
from brainlvq.io.discovery.search import find_study
from brainlvq.io.discovery.study import Listing
from brainlvq.io.discovery.visits import parse_visit_date
from brainlvq.io.images.sources import check_path
from brainlvq.io.writers.change_files import VISITS
from brainlvq.logs import Progress, log_stages
from brainlvq.settings import Settings, resolve_settings
from brainlvq.workflows.existing import ResultFiles, SaveResult
from brainlvq.workflows.pair_inputs import (
    StudyPair,
    VisitInputs,
    build_study_pair,
    get_pair_settings,
    validate_pair_options,
)
from brainlvq.workflows.pair_result import PAIR_LAYOUT, ChangeResult, find_existing_pair


def segment_change(
    earlier: str | os.PathLike[str],
    later: str | os.PathLike[str],
    *,
    interval_days: float | None = None,
    settings: Settings | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> ChangeResult:
    """Measure atrophy and lesion change between two visits of one person. Nothing is written or printed.

    Parameters
    ----------
    earlier, later : str or path-like
        A directory of images or DICOM, or a zip of DICOM. The contrasts that both have are used.
        Lesion change needs a FLAIR in both.
    interval_days : float, optional
        The time between the visits, for the annual rates. By default it comes from BIDS `acq_time`, dated directory
        names or DICOM.
    settings : Settings, optional
        The settings that `options` update.
    progress : callable, optional
        Called with the name of each stage as it starts.
    **options
        Fields of `Settings` that choose the method, such as ``engine="fmig"`` or ``lesion_sensitivity=2``.

    Returns
    -------
    ChangeResult

    Raises
    ------
    InputError
        If a file or an option is invalid, or the visits are of different people.
    FitError
        If a visit's fit collapsed or is not a plausible brain.

    Examples
    --------
    >>> result = segment_change("sample_data/ms", "sample_data/ms_followup", interval_days=730)  # doctest: +SKIP
    >>> round(result.brain_change_percent_per_year, 1), result.report["new_count"]  # doctest: +SKIP
    (-0.5, 2)
    >>> result.save("out").status  # doctest: +SKIP
    'done'
    """
    validate_pair_options(options)
    settings = get_pair_settings(resolve_settings(settings, options))
    return compare_studies(find_study_pair(earlier, later, interval_days), settings, progress)


def find_study_pair(
    earlier: str | os.PathLike[str],
    later: str | os.PathLike[str],
    interval_days: float | None = None,
    output_directory: Path | None = None,
) -> StudyPair:
    """Find the studies in two directories, without searching `output_directory`."""
    visits = []
    for path in map(check_path, (earlier, later), VISITS, strict=True):
        if path.is_file() and not is_zip(path):
            raise InputError(f"{path}: a file, not a visit; give the directory of the visit's scans")
        visits.append(VisitInputs(str(path), find_study(path, out=output_directory), _find_visit_date(path)))
    return build_study_pair(visits[0], visits[1], interval_days)


def compare_to_directory(
    pair: StudyPair, directory: Path, settings: Settings, *, overwrite: bool, progress: Progress | None = None
) -> SaveResult:
    """Compare `pair` into `directory`, unless its results exist there. The directory is checked before any work."""
    files = ResultFiles(directory, layout=PAIR_LAYOUT)
    if overwrite:
        files.check_directory()
    else:
        with files.lock():
            if existing := find_existing_pair(files, settings, pair.hash_inputs, pair.interval_days):
                return existing
    result = compare_studies(pair, settings, progress)
    with log_stages(progress) as start_stage:
        start_stage("writing")
        return result.save(directory, overwrite=overwrite)


def compare_studies(pair: StudyPair, settings: Settings, progress: Progress | None) -> ChangeResult:
    """Segment both visits and compare them."""
    with log_stages(progress) as start_stage:
        start_stage("segmenting both visits")
        from brainlvq.workflows.pair_analysis import analyze_pair  # imports the pipeline, which a rerun avoids

        analysis = analyze_pair(pair, settings, start_stage)
    return ChangeResult(analysis, *analysis.visit_results)


def _find_visit_date(path: Path) -> datetime.date | None:
    """Return the BIDS `acq_time` of the visit at `path`, or the date in its name or in its parent's."""
    path = path.absolute()
    session = path.parent if path.name == "anat" else path
    if session.name.startswith("ses-") and (subject := session.parent.name).startswith("sub-"):
        listing = Listing(session.name, "", subject, session.name, f"{subject}_{session.name}_", path)
        rows = read_bids_metadata(path, [listing])[0]
        if date := attach_metadata([listing], rows, (), BIDS_DATE_COLUMN, path)[0][0].date:
            return date
    return parse_visit_date(path.name.removesuffix(".zip")) or parse_visit_date(path.parent.name)
