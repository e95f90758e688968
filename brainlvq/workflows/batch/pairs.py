"""A batch's pairs of visits: the task that compares one, and OUT/changes.tsv."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from brainlvq.errors import ExistingResultsError, InputError
from brainlvq.io.discovery.entries import make_natural_sort_key
from brainlvq.io.discovery.inputs import select_inputs
from brainlvq.io.discovery.study import Listing
from brainlvq.io.discovery.visits import VisitPair, find_listing_date
from brainlvq.io.writers import study_files
from brainlvq.io.writers.batch_files import (
    CHANGE_DIRECTORY,
    CHANGES_TABLE,
    Record,
    Row,
    list_covariates,
    read_pair_records,
)
from brainlvq.io.writers.change_files import (
    EDITED_LABELS,
    LESION_LOADS,
    MEASURES,
    RATES,
    STRUCTURE_CLASSES,
    VISITS,
    read_change_report,
)
from brainlvq.io.writers.shared_tables import is_shared_table, write_shared_table
from brainlvq.io.writers.study_files import REPORT
from brainlvq.io.writers.tables import read_fields
from brainlvq.settings import Settings
from brainlvq.workflows.batch.lesion_tracks import write_lesion_tracks
from brainlvq.workflows.existing import ResultFiles
from brainlvq.workflows.pair import compare_to_directory
from brainlvq.workflows.pair_inputs import (
    LabelEdit,
    VisitInputs,
    build_study_pair,
    get_pair_settings,
    get_recorded_hashes,
    list_unused_roles,
)
from brainlvq.workflows.saving import get_input_hashes

_REPORT_KEYS = (*MEASURES, "scale_drift_percent", "shared_coverage")
COLUMNS = (
    *("study", "earlier_study", "participant_id", "status", "cause", "contrasts", *_REPORT_KEYS, "warnings", "folder"),
    *(*LESION_LOADS, *RATES, *(f"{name}_change_percent" for name in STRUCTURE_CLASSES)),
)
_IDENTITY_COLUMNS = ("study", "earlier_study", "participant_id", "folder")


@dataclass(frozen=True)
class PairTask:
    """Compare two visits, unless results of their present inputs exist."""

    command: ClassVar[str] = "segment-change"

    pair: VisitPair
    output_directory: Path
    settings: Settings
    overwrite: bool
    prefer: tuple[str, ...]
    problem: str | None = None

    def make_record(self, status: str, cause: str | None = None) -> Record:
        """Return a record without results."""
        return Record(_build_row(self.pair, status, cause))

    def run(self) -> Record:
        """Return the record of the comparison's results."""
        if self.problem or self.pair.earlier is None:
            raise InputError(str(self.problem))
        pair = build_study_pair(self._get_visit_inputs(self.pair.earlier), self._get_visit_inputs(self.pair.later))
        row = _build_row(self.pair, "done")
        directory = self.output_directory / row["folder"]
        # The studies' own results were accepted for these inputs, and a comparison follows its studies.
        stored = read_change_report(directory / REPORT)
        overwrite = self.overwrite or bool(stored and get_recorded_hashes(stored) != pair.hash_inputs())
        saved = compare_to_directory(pair, directory, self.settings, overwrite=overwrite)
        row |= {key: saved.report[key] for key in (*_REPORT_KEYS, *LESION_LOADS, *RATES)}
        row |= {f"{name}_change_percent": value for name, value in saved.report["structure_change_percent"].items()}
        row |= {"contrasts": "+".join(saved.report["contrasts"]), "warnings": " | ".join(saved.warnings) or None}
        notices = [f"{name} was kept as {backup}" for name, backup in saved.backups.items()]
        return Record(row | {"status": "edited" if saved.status == "edited" else "done"}, notices=notices)

    def _get_visit_inputs(self, listing: Listing) -> VisitInputs:
        study = select_inputs(listing, self.prefer)
        files = ResultFiles(self.output_directory / listing.output_subdirectory, study.prefix)
        edit = _find_label_edit(files, files.read_report() or {})
        return VisitInputs(listing.name, study, find_listing_date(listing), edit)


def plan_pair_tasks(
    pairs: Sequence[VisitPair],
    study_records: Sequence[Record],
    output_directory: Path,
    settings: Settings,
    overwrite: bool,
    prefer: tuple[str, ...],
) -> list[PairTask]:
    """Return a task for each pair. It fails at once if the order is unclear or a visit could not be segmented."""
    failed_names = {record.row["study"] for record in study_records if record.row["status"] == "failed"}
    tasks = []
    for pair in pairs:
        names = [listing.name for listing in (pair.earlier, pair.later) if listing and listing.name in failed_names]
        problem = pair.problem or (f"{' and '.join(names)} could not be segmented" if names else None)
        tasks.append(PairTask(pair, output_directory, get_pair_settings(settings), overwrite, prefer, problem))
    return tasks


def write_change_tables(output_directory: Path, study_records: Sequence[Record]) -> list[Row]:
    """Write both tables from every job's records, and return the rows of changes.tsv.

    A pair whose results the user deleted has no row, and one whose studies have changed has the status "outdated".
    """
    studies, rows = {record.row["study"]: record for record in study_records}, []
    for record in read_pair_records(output_directory):
        row = dict.fromkeys(COLUMNS) | record.row
        if not row["cause"]:
            if (report := read_change_report(output_directory / str(row["folder"]) / REPORT)) is None:
                continue
            visits = [studies.get(row[column]) for column in ("earlier_study", "study")]
            if names := _list_changed_visits(report, visits, output_directory):
                cause = f"{' and '.join(names)} changed since the comparison; run the batch with --change to redo it"
                row = dict.fromkeys(COLUMNS) | {column: row[column] for column in _IDENTITY_COLUMNS}
                row |= {"status": "outdated", "cause": cause}
        rows.append(row | (studies[row["study"]].covariates if row["study"] in studies else {}))
    rows.sort(key=lambda row: make_natural_sort_key(str(row["study"])))
    if rows or is_shared_table(output_directory / CHANGES_TABLE):
        write_shared_table(output_directory / CHANGES_TABLE, COLUMNS, rows, list_covariates(study_records))
    write_lesion_tracks(output_directory, [row for row in rows if row["later_lesion_ml"] is not None], study_records)
    return rows


def build_dry_run_row(pair: VisitPair) -> Row:
    """Return the pair's row in a dry run."""
    return _build_row(pair, "problem" if pair.problem else "ready", pair.problem)


def validate_existing_change_table(output_directory: Path) -> None:
    """Raise if changes.tsv is not a batch's, as after segment-change into the same directory."""
    path = output_directory / CHANGES_TABLE
    if os.path.lexists(path) and not any("earlier_study" in header for header in read_fields(path)[:1]):
        raise ExistingResultsError(
            f"{path}: was not written by a batch; choose another output directory, or use --overwrite"
        )


def attach_change_rows(rows: Iterable[Row], change_rows: list[Row]) -> Iterator[Row]:
    """Yield each study's row, with its comparison against the preceding visit under the key "change"."""
    by_study = {row["study"]: row for row in change_rows}
    return (row | {"change": by_study.get(row["study"])} for row in rows)


def _build_row(pair: VisitPair, status: str, cause: str | None = None) -> Row:
    return dict.fromkeys(COLUMNS) | {
        "study": pair.later.name,
        "earlier_study": pair.earlier and pair.earlier.name,
        "participant_id": pair.later.participant,
        "status": status,
        "cause": cause and " ".join(cause.splitlines()),
        "folder": f"{CHANGE_DIRECTORY}/{pair.later.output_subdirectory}",
    }


def _find_label_edit(files: ResultFiles, report: Mapping[str, Any]) -> LabelEdit | None:
    if not report.get("edit"):
        return None
    return LabelEdit(
        files.get_path(study_files.LABELS), files.get_path(study_files.MASK), files.get_labels_hash(report)
    )


def _list_changed_visits(
    pair_report: Mapping[str, Any], records: list[Record | None], output_directory: Path
) -> list[str]:
    """Return the names of the studies whose present results have other inputs or edits than `pair_report`."""
    recorded, current, names = get_recorded_hashes(pair_report), {}, []
    for visit, record in zip(VISITS, records, strict=True):
        current[visit] = recorded[visit]
        if record and record.row["status"] == "failed":
            names.append(record.row["study"])
        elif record and record.has_results:
            files = ResultFiles(output_directory / record.row["folder"], record.prefix)
            if report := files.read_report():
                edit = _find_label_edit(files, report)
                scans = (recorded[visit] if report.get("passed_over_is_unknown") else {}) | get_input_hashes(report)
                current[visit] = scans | ({EDITED_LABELS: edit.sha256} if edit else {})
    for visit, other, record in zip(VISITS, VISITS[::-1], records, strict=True):
        unused = list_unused_roles(current[visit], current[other])
        if record and recorded[visit] != {
            role: digest for role, digest in current[visit].items() if role not in unused
        }:
            names.append(record.row["study"])
    return list(dict.fromkeys(names))
