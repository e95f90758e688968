"""Write a batch's tables, group images and page from the records of every job that has written to OUT."""

from collections.abc import Collection
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from brainlvq.io.discovery.entries import make_natural_sort_key
from brainlvq.io.writers.atomic import translate_write_errors
from brainlvq.io.writers.batch_files import (
    PARCELS_TABLE,
    STRUCTURES_TABLE,
    VOLUMES_TABLE,
    Record,
    Row,
    list_covariates,
    read_pair_records,
    read_records,
)
from brainlvq.io.writers.shared_tables import is_shared_table, write_shared_table
from brainlvq.io.writers.study_files import REPORT
from brainlvq.names import LABEL_NAMES, LESION_SUMMARY
from brainlvq.review.ranking import rank_studies
from brainlvq.structures import SIDED_STRUCTURES
from brainlvq.workflows.batch.group_images import update_group_images
from brainlvq.workflows.batch.page import write_page
from brainlvq.workflows.batch.pairs import write_change_tables

VOLUME_COLUMNS = (
    *("study", "participant_id", "session_id", "status", "cause", "contrasts", "voxel_size_mm"),
    *(f"{name}_ml" for name in LABEL_NAMES.values()),
    *("lesion_count", "brain_ml"),
    *(f"{name}_fraction_ml" for name in LABEL_NAMES.values()),
    *("contrast_to_noise", "atlas_fit", "motion_mm", "cohort_distance", "review_rank", "warnings", "folder"),
    *("icv_ml", "coverage", "labels_sha256"),
    *LESION_SUMMARY,
    "template_correlation",
)
_STUDY_COLUMNS = ("study", "participant_id", "session_id", "status", "icv_ml", "coverage")
STRUCTURE_COLUMNS = (*_STUDY_COLUMNS, *(structure.name for structure in SIDED_STRUCTURES.values()), "flags")
_MAX_ATTEMPTS_BESIDE_RUNNING_JOBS = 3


class Summary(NamedTuple):
    """The rows of volumes.tsv and changes.tsv."""

    studies: list[Row]
    pairs: list[Row]


def write_summary(output_directory: Path, job_subdirectories: Collection[str], *, is_stopping: bool = False) -> Summary:
    """Write the tables, the group images and the page. `job_subdirectories` are those of this job's studies.

    Cluster file systems often have no locks, so a job writes again if the records changed meanwhile. The last job to
    write has then seen them all. A job that `is_stopping` does not recompute the group images.
    """
    records, pair_records = _read_current_records(output_directory, job_subdirectories)
    for attempt in count(1):
        summary = _write_files(output_directory, records, is_stopping)
        written = records, pair_records
        records, pair_records = _read_current_records(output_directory, job_subdirectories)
        other_job_will_write = _has_unfinished(records + pair_records) and attempt >= _MAX_ATTEMPTS_BESIDE_RUNNING_JOBS
        if (records, pair_records) == written or other_job_will_write:
            break
    return summary


def _has_unfinished(records: list[Record]) -> bool:
    return any(record.row["status"] == "unfinished" for record in records)


def _read_current_records(
    output_directory: Path, job_subdirectories: Collection[str]
) -> tuple[list[Record], list[Record]]:
    """Return the studies' records in order of name, except those whose results the user deleted, and the pairs'."""
    records = [
        record
        for record in read_records(output_directory)
        if record.row["folder"] in job_subdirectories
        or not record.has_results
        or (output_directory / record.row["folder"] / f"{record.prefix}{REPORT}").is_file()
    ]
    records.sort(key=lambda record: make_natural_sort_key(record.row["study"]))
    return records, read_pair_records(output_directory)


def _write_files(output_directory: Path, records: list[Record], is_stopping: bool) -> Summary:
    with translate_write_errors(output_directory):
        # The mean reads every study, so among concurrent jobs only the last computes it.
        correlations = update_group_images(
            output_directory, records, recompute=not (is_stopping or _has_unfinished(records))
        )
    ranked = rank_studies(
        [
            record.row
            | {"labels_sha256": record.labels_sha256, "template_correlation": correlations.get(record.row["study"])}
            for record in records
        ]
    )
    records = [replace(record, row=row) for record, (row, _) in zip(records, ranked, strict=True)]
    rows = _write_study_tables(output_directory, records)
    pair_rows = write_change_tables(output_directory, records)
    write_page(output_directory, records, [flags for _, flags in ranked])
    return Summary(rows, pair_rows)


def _write_study_tables(output_directory: Path, records: list[Record]) -> list[Row]:
    """Write the tables that have one row for each study, and return the rows of volumes.tsv."""
    covariates = list_covariates(records)
    tables = {VOLUMES_TABLE: VOLUME_COLUMNS, STRUCTURES_TABLE: STRUCTURE_COLUMNS}
    rows = [record.row | record.structures | record.covariates for record in records]
    for name, columns in tables.items():
        write_shared_table(output_directory / name, columns, rows, covariates)
    parcel_columns = dict.fromkeys(column for record in records for column in record.parcels)
    if parcel_columns or is_shared_table(output_directory / PARCELS_TABLE):
        parcel_rows = [record.row | record.parcels | record.covariates for record in records]
        write_shared_table(
            output_directory / PARCELS_TABLE, (*_STUDY_COLUMNS, *parcel_columns), parcel_rows, covariates
        )
    return [{column: row.get(column) for column in (*VOLUME_COLUMNS, *covariates)} for row in rows]
