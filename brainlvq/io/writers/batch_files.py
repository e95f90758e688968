"""The names of a batch's own files, and the record that it stores for each study and each pair of visits.

Every study has its own directory under OUT/_review, so jobs that share OUT never write the same record.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from brainlvq.io.writers.atomic import write_atomically
from brainlvq.io.writers.study_files import TEMPLATE

VOLUMES_TABLE = "volumes.tsv"
STRUCTURES_TABLE = "structures.tsv"
PARCELS_TABLE = "parcels.tsv"
CHANGES_TABLE = "changes.tsv"
LESION_TRACKS_TABLE = "lesion_tracks.tsv"
GROUP_MEAN = f"space-{TEMPLATE}_label-GM_desc-mean_probseg.nii.gz"
GROUP_MASK = f"space-{TEMPLATE}_label-GM_desc-group_mask.nii.gz"
PAGE = "index.html"
DATASET_DESCRIPTION = "dataset_description.json"
CHANGE_DIRECTORY = "_change"  # each pair's files, under the output subdirectory of its later study
REVIEW_DIRECTORY = "_review"  # each study's records and view
BATCH_NAMES = (
    *(REVIEW_DIRECTORY, PAGE, VOLUMES_TABLE, STRUCTURES_TABLE, CHANGE_DIRECTORY, CHANGES_TABLE),
    *(LESION_TRACKS_TABLE, PARCELS_TABLE, GROUP_MEAN, GROUP_MASK),
)

STUDY_RECORD, PAIR_RECORD = "record.json", "change.json"
_REQUIRED_COLUMNS = {"study", "status", "cause", "folder"}

type Row = dict[str, Any]  # a table's fields, by column name
type Covariate = str | int | float | None


@dataclass(frozen=True)
class Record:
    """The state of a study or a pair of visits. Field names are the stored keys: rename one in `upgrade_record`."""

    row: Row  # in volumes.tsv, or for a pair in changes.tsv
    source: str = ""  # the directory or manifest that listed the study
    prefix: str = ""
    warnings: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # the warnings about the latest run, which the command prints
    labels_sha256: str | None = None
    earlier_labels: list[str] = field(default_factory=list)  # their hashes, by which the page finds earlier marks
    rejected_lesions: dict[str, list[int]] = field(default_factory=dict)  # applied marks, by hash of the labels
    covariates: dict[str, Covariate] = field(default_factory=dict)
    structures: Row = field(default_factory=dict)  # its fields in structures.tsv
    parcels: Row = field(default_factory=dict)  # its fields in parcels.tsv
    view: dict[str, Any] | None = None  # the name of the script that contains its scans and labels, and their grid
    slices: dict[str, Any] | None = None  # static pictures in place of a view, until the study runs again

    @property
    def has_results(self) -> bool:
        return self.labels_sha256 is not None

    @property
    def is_pair(self) -> bool:
        return "earlier_study" in self.row

    @property
    def directory(self) -> str:
        """The record's directory relative to OUT. A pair shares that of its later study."""
        return get_record_directory(self.row["folder"].removeprefix(f"{CHANGE_DIRECTORY}/"))

    def get_path(self, output_directory: Path) -> Path:
        """Return the path of the record's file."""
        return output_directory / self.directory / (PAIR_RECORD if self.is_pair else STUDY_RECORD)

    def save(self, output_directory: Path) -> None:
        """Write the record, unless its file is up to date."""
        if self != _load_record(path := self.get_path(output_directory)):
            write_atomically(path, json.dumps(asdict(self)))


def upgrade_record(stored: dict[str, Any]) -> Record:
    """Convert the stored form of any release to a Record. Raise ValueError if it lacks a required column."""
    if "row" not in stored:  # 0.2.0 stored a pair as its bare row
        stored = {"row": stored}
    if missing := _REQUIRED_COLUMNS - set(stored["row"]):
        raise ValueError(f"the record's row lacks the columns {sorted(missing)}")
    # 0.1.0 and 0.2.0 also stored `method`, a copy of entries of the study's report.
    return Record(**{entry.name: stored[entry.name] for entry in fields(Record) if entry.name in stored})


def get_record_directory(output_subdirectory: str) -> str:
    """Return the URL-safe directory, relative to OUT, of the records and view of the study in `output_subdirectory`."""
    digest = hashlib.sha256(output_subdirectory.encode(errors="backslashreplace")).hexdigest()
    return f"{REVIEW_DIRECTORY}/{re.sub('[^A-Za-z0-9-]+', '_', output_subdirectory)[:40]}-{digest[:12]}"


def read_record(directory: Path, name: str = STUDY_RECORD) -> Record | None:
    """Return the record in `directory`, or None if it is missing or corrupt, so that the next run recreates it."""
    return _load_record(directory / name)


def read_records(output_directory: Path, name: str = STUDY_RECORD) -> list[Record]:
    """Return the records of all studies."""
    paths = sorted((output_directory / REVIEW_DIRECTORY).glob(f"*/{name}"))
    return [record for path in paths if (record := _load_record(path))]


def read_pair_records(output_directory: Path) -> list[Record]:
    """Return the records of all pairs of visits."""
    return read_records(output_directory, PAIR_RECORD)


def list_covariates(records: Iterable[Record]) -> list[str]:
    """Return the names of the records' covariates, in order of first appearance."""
    return list(dict.fromkeys(name for record in records for name in record.covariates))


def _load_record(path: Path) -> Record | None:
    try:
        return upgrade_record(json.loads(path.read_bytes()))
    except OSError, ValueError, TypeError:
        return None
