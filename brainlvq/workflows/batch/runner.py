"""Segment many studies into one output directory, with shared tables and one review page."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from brainlvq.errors import ExistingResultsError, InputError, OutputError
from brainlvq.io.dicom.export import check_dicom_extra
from brainlvq.io.discovery.inputs import select_inputs
from brainlvq.io.discovery.search import find_studies, select_participants
from brainlvq.io.discovery.study import Listing
from brainlvq.io.discovery.visits import VisitPair, find_visit_pairs
from brainlvq.io.images.bids_names import is_participant_directory
from brainlvq.io.images.sources import check_path
from brainlvq.io.writers.atomic import translate_write_errors
from brainlvq.io.writers.batch_files import (
    DATASET_DESCRIPTION,
    PAGE,
    REVIEW_DIRECTORY,
    STRUCTURES_TABLE,
    VOLUMES_TABLE,
    Record,
    Row,
    read_pair_records,
    read_records,
)
from brainlvq.io.writers.bids import write_dataset_files
from brainlvq.io.writers.publishing import check_output_directory
from brainlvq.io.writers.report import read_report
from brainlvq.io.writers.study_files import LABEL_TABLE, REPORT
from brainlvq.logs import logger
from brainlvq.settings import Settings, resolve_settings
from brainlvq.workflows.batch import pairs
from brainlvq.workflows.batch.dry_run import check_study
from brainlvq.workflows.batch.marks import Rejections, read_rejections
from brainlvq.workflows.batch.study_task import StudyTask, disable_unsupported_settings
from brainlvq.workflows.batch.summary import STRUCTURE_COLUMNS, VOLUME_COLUMNS, write_summary
from brainlvq.workflows.batch.tasks import open_executor, run_tasks
from brainlvq.workflows.existing import describe_settings_mismatch


def segment_batch(
    studies: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    participant_label: str | Iterable[str] | None = None,
    prefer: str | Iterable[str] | None = None,
    covariate: str | Iterable[str] | None = None,
    marks: str | os.PathLike[str] | None = None,
    change: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    settings: Settings | None = None,
    progress: Callable[[Row, int, int], None] | None = None,
    **options: Any,
) -> list[Row]:
    """Segment many studies, and write the cohort's tables and review page.

    Finished studies in `out` are kept and all others are retried, so the same call resumes an interrupted run. It
    works in a notebook, and in a script without a ``__main__`` guard.

    Parameters
    ----------
    studies : path-like
        A directory of studies, a BIDS dataset, or a CSV or TSV manifest.
    out : path-like
        The output directory, which receives a subdirectory for each study, volumes.tsv and index.html.
    jobs : int, optional
        The number of local processes, each of about 0.5 GB. The default is one for each core, up to 8.
    scheduler : str, optional
        The address of a Dask scheduler, whose workers replace the local processes.
    participant_label : str or iterable of str, optional
        Process only these participants, with or without "sub-", or these study names.
    prefer : str or iterable of str, optional
        Parts of file names or series descriptions, such as "run-2", that break ties between candidate scans.
    covariate : str or iterable of str, optional
        Columns of the manifest or participants.tsv to copy into every table, in addition to age, sex and group.
    marks : path-like, optional
        A marks.tsv exported from the review page. Its rejected lesions are removed as a hand edit, from studies whose
        labels are still those that the reviewer saw.
    change : bool, default False
        Also compare each participant's consecutive visits, and write changes.tsv.
    dry_run : bool, default False
        Write nothing, and return each study's files, grids, problems and passed-over scans.
    overwrite : bool, default False
        Replace finished results. Edited labels are kept as keptN-NAME.
    settings : Settings, optional
        The settings that `options` update.
    progress : callable, optional
        Called as ``progress(row, finished_count, total_count)`` when each study or pair of visits ends.
    **options
        Fields of `Settings`, such as ``engine="fmig"`` or ``cortex=True``.

    Returns
    -------
    list of dict
        The selected studies' rows of volumes.tsv, with volumes in mL and None for missing values. A failed study
        raises nothing: its row has the "status" "failed" and a "cause". With `change`, each row's "change" is its row
        of changes.tsv, or None.

    Raises
    ------
    InputError
        Before any work, if the studies cannot be listed, or an argument or the output directory is unusable.
    OutputError
        If a table or the page cannot be written.
    BrainLVQError
        If the connection to the scheduler is lost.

    Examples
    --------
    >>> rows = segment_batch("studies.csv", "results", jobs=4, covariate="site")  # doctest: +SKIP
    >>> pandas.DataFrame(rows).groupby("site")["GM_ml"].mean()  # doctest: +SKIP
    """
    settings = resolve_settings(settings, options)
    batch = plan_batch(
        studies,
        out,
        participant_label=participant_label,
        prefer=prefer,
        covariate=covariate,
        marks=marks,
        change=change,
    )
    for warning in batch.warnings:
        logger.warning(warning)
    if dry_run:
        return list(batch.check_studies())
    finished_counts = count(1)

    def report_progress(record: Record) -> None:
        if progress:
            progress(record.row | record.covariates, next(finished_counts), batch.task_count)

    return batch.run(settings, jobs=jobs, scheduler=scheduler, overwrite=overwrite, on_record=report_progress)


@dataclass(frozen=True)
class Batch:
    """The studies to run. Paths are absolute, since a cluster's workers have other working directories."""

    source: Path
    output_directory: Path
    listed: list[Listing]  # every study of the source
    selected: list[Listing]  # those of this job
    pairs: list[VisitPair] | None  # None if visits are not compared
    prefer: tuple[str, ...]
    rejections: dict[str, Rejections]  # by study name
    warnings: list[str]

    @property
    def task_count(self) -> int:
        return len(self.selected) + len(self.pairs or ())

    @property
    def is_bids(self) -> bool:
        return all(listing.prefix and is_participant_directory(listing.output_subdirectory) for listing in self.listed)

    def check_studies(self, format_error: Callable[[InputError], str] = str) -> Iterator[Row]:
        """Yield the rows of a dry run."""
        rows = (check_study(listing, self.prefer, format_error) for listing in self.selected)
        if self.pairs is None:
            return rows
        return pairs.attach_change_rows(rows, [pairs.build_dry_run_row(pair) for pair in self.pairs])

    def run(
        self,
        settings: Settings,
        *,
        jobs: int | None,
        scheduler: str | None,
        overwrite: bool,
        on_record: Callable[[Record], None],
        on_start: Callable[[], None] = lambda: None,
    ) -> list[Row]:
        """Run the selected studies and pairs, and return the studies' rows.

        `on_start` is called once the batch is accepted, before anything is written. An interrupted run still writes
        the tables, in which the remaining tasks are unfinished.
        """
        directory = self.output_directory
        if settings.dicom:
            check_dicom_extra()
        self._validate_output_directory(settings, overwrite)
        study_tasks = [
            StudyTask(
                listing,
                self.source,
                directory,
                settings,
                overwrite,
                self.prefer,
                self.is_bids,
                self.rejections.get(listing.name, {}),
            )
            for listing in self.selected
        ]
        subdirectories = {listing.output_subdirectory for listing in self.selected}
        with open_executor(jobs, scheduler) as executor:
            on_start()
            self._remove_obsolete_records()
            try:
                run_tasks(study_tasks, executor, directory, on_record)
                if self.pairs:
                    tasks = pairs.plan_pair_tasks(
                        self.pairs, read_records(directory), directory, settings, overwrite, self.prefer
                    )
                    run_tasks(tasks, executor, directory, on_record)
            except BaseException:
                with suppress(OutputError):
                    write_summary(directory, subdirectories, is_stopping=True)
                raise
        summary = write_summary(directory, subdirectories)
        rows = [row for row in summary.studies if row["folder"] in subdirectories]
        if self.is_bids:
            self._write_bids_files(rows, overwrite)
        return rows if self.pairs is None else list(pairs.attach_change_rows(rows, summary.pairs))

    def _validate_output_directory(self, settings: Settings, overwrite: bool) -> None:
        directory = self.output_directory
        check_output_directory(directory)
        if overwrite:
            return
        with translate_write_errors(directory):
            names = (VOLUMES_TABLE, STRUCTURES_TABLE, PAGE, DATASET_DESCRIPTION)
            existing = [directory / name for name in names if os.path.lexists(directory / name)]
            if existing and not (directory / REVIEW_DIRECTORY).is_dir() and not _is_review_page(directory / PAGE):
                raise ExistingResultsError(
                    f"{existing[0]}: was not written by a batch; choose another output directory, or use --overwrite"
                )
            self._validate_settings_match(settings)
            if self.pairs is not None:
                pairs.validate_existing_change_table(directory)

    def _validate_settings_match(self, settings: Settings) -> None:
        """Raise if every finished study has other settings, since a table of failures would replace the valid one."""
        mismatch = None
        for listing in self.selected:
            report = read_report(self.output_directory / listing.output_subdirectory / f"{listing.prefix}{REPORT}")
            if not report:
                continue
            if not describe_settings_mismatch(report, settings):
                return
            supported_settings = settings
            with suppress(InputError):
                study = select_inputs(listing, self.prefer, read_masks=False)
                supported_settings, _ = disable_unsupported_settings(study, settings)
            mismatch = describe_settings_mismatch(report, supported_settings) or mismatch
        if mismatch:
            raise ExistingResultsError(
                f"{self.output_directory}: contains results made {mismatch}; "
                "choose another output directory, or replace the results with --overwrite"
            )

    def _remove_obsolete_records(self) -> None:
        """Remove the records of failed studies that the source no longer lists, and of pairs that no longer exist."""
        directory = self.output_directory
        with translate_write_errors(directory):
            (directory / REVIEW_DIRECTORY).mkdir(parents=True, exist_ok=True)
            listed = {listing.output_subdirectory for listing in self.listed}
            for record in read_records(directory):
                if record.source == str(self.source) and not record.has_results and record.row["folder"] not in listed:
                    shutil.rmtree(directory / record.directory, ignore_errors=True)
            if self.pairs is not None:
                later_names = {pair.later.name for pair in find_visit_pairs(self.listed, self.listed)}
                unpaired_names = {listing.name for listing in self.selected} - later_names
                for record in read_pair_records(directory):
                    if record.row["study"] in unpaired_names:
                        record.get_path(directory).unlink(missing_ok=True)

    def _write_bids_files(self, rows: list[Row], overwrite: bool) -> None:
        segmented = {row["folder"] for row in rows if row["contrasts"]}
        if listing := next((listing for listing in self.selected if listing.output_subdirectory in segmented), None):
            label_table = self.output_directory / listing.output_subdirectory / f"{listing.prefix}{LABEL_TABLE}"
            raw_directory = (listing.subject_directory or self.source).parent
            write_dataset_files(self.output_directory, raw_directory, label_table, overwrite)


def plan_batch(
    studies: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    participant_label: str | Iterable[str] | None = None,
    prefer: str | Iterable[str] | None = None,
    covariate: str | Iterable[str] | None = None,
    marks: str | os.PathLike[str] | None = None,
    change: bool = False,
) -> Batch:
    """List the studies and validate the arguments of `segment_batch`, without writing anything."""
    source, output_directory = _resolve_path(studies, "studies"), _resolve_path(out, "out")
    if source == output_directory:
        raise InputError(f"out={out} is the directory of studies; choose another, which may be inside it")
    covariates = _to_strings(covariate or ())
    _validate_covariate_names(covariates)
    listed, warnings = find_studies(source, output_directory, covariates)
    selected = listed if participant_label is None else select_participants(listed, _to_strings(participant_label))
    rejections: dict[str, Rejections] = {}
    if marks is not None:
        names = {listing.name for listing in listed}
        rejections, mark_warnings = read_rejections(check_path(marks, "marks"), names, read_records(output_directory))
        warnings += mark_warnings
    visit_pairs = find_visit_pairs(listed, selected) if change else None
    return Batch(
        source, output_directory, listed, selected, visit_pairs, _to_strings(prefer or ()), rejections, warnings
    )


def _validate_covariate_names(names: Sequence[str]) -> None:
    reserved = {column.lower() for column in (*VOLUME_COLUMNS, *STRUCTURE_COLUMNS, *pairs.COLUMNS, "change")}
    for name in names:
        if name.lower() in reserved:
            raise InputError(f"covariate={name!r} is already a column of the batch's tables; rename it in the source")


def _resolve_path(value: str | os.PathLike[str], parameter: str) -> Path:
    path = check_path(value, parameter)
    # A manifest's paths are relative to its given location, even if it is a symbolic link.
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def _to_strings(value: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(map(str, value if isinstance(value, Iterable) and not isinstance(value, str) else [value]))


def _is_review_page(path: Path) -> bool:
    return path.is_file() and b'"brainlvq"' in path.read_bytes()[:500]  # its generator tag
