"""Read the lesions that reviewers rejected from the review page's exported marks, and remove them."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from brainlvq.errors import InputError
from brainlvq.io.discovery.spreadsheet import MISSING_VALUES, read_spreadsheet
from brainlvq.io.writers.batch_files import Record
from brainlvq.workflows.existing import ResultFiles

_KEY_COLUMNS = ("study", "labels_sha256")
_REJECTED_COLUMN = "rejected_lesions"
_LESION_NUMBER = re.compile(r"#?([1-9]\d{0,8})(?:\.0+)?")

type Rejections = dict[str, set[int]]  # numbers in lesions.tsv, by the hash of the labels that the reviewers saw


def read_rejections(
    path: Path, study_names: Collection[str], records: Sequence[Record]
) -> tuple[dict[str, Rejections], list[str]]:
    """Return the rejections in the marks file at `path` by study name, and warnings about rows that match no study."""
    table = read_spreadsheet(
        path, lambda row: {*_KEY_COLUMNS} <= {*map(str.lower, row)}, f"the columns {' and '.join(_KEY_COLUMNS)}"
    )
    names_by_hash = defaultdict(list)
    for record in records:
        for labels_sha256 in filter(None, (record.labels_sha256, *record.earlier_labels)):
            names_by_hash[labels_sha256].append(record.row["study"])
    rejections: dict[str, Rejections] = {}
    warnings = [] if _REJECTED_COLUMN in map(str.lower, table.header) else [f"{path}: no column {_REJECTED_COLUMN}"]
    for line, row in table.to_dicts().items():
        if numbers := _parse_lesion_numbers(row.get(_REJECTED_COLUMN, ""), f"{path}, line {line}"):
            labels_sha256 = row["labels_sha256"].lower()
            if name := _resolve_study_name(row["study"], study_names, names_by_hash[labels_sha256]):
                rejections.setdefault(name, {}).setdefault(labels_sha256, set()).update(numbers)
            else:
                warnings.append(f"{path}, line {line}: no study is named {row['study']!r}, so the row is not applied")
    return rejections, warnings


def apply_rejections(
    files: ResultFiles, labels_sha256: str, rejections: Rejections, applied: dict[str, list[int]]
) -> tuple[dict[str, list[int]], list[str]]:
    """Erase the lesions that were rejected in the current labels, `labels_sha256`, from the label image in `files`.

    Return the history of `applied` rejections including these, and a warning if any others remain.
    """
    if numbers := rejections.get(labels_sha256):
        from brainlvq.workflows.edits import reject_lesions  # imports the pipeline, which a rerun avoids

        try:
            if reject_lesions(files, numbers, labels_sha256):
                applied = applied | {labels_sha256: sorted(numbers)}
        except InputError as error:
            return applied, [f"the marks were not applied: {error}"]
    count = sum(len(numbers - {*applied.get(digest, ())}) for digest, numbers in rejections.items())
    warning = f"{count} of the marks' rejections refer to other labels than the current ones, and were not applied"
    return applied, [warning] if count else []


def _parse_lesion_numbers(field: str, location: str) -> list[int]:
    if field.lower() in MISSING_VALUES:
        return []
    matches = [_LESION_NUMBER.fullmatch(token) for token in re.findall(r"[^\s|,;]+", field)]
    if not all(matches):
        raise InputError(f"{location}: {_REJECTED_COLUMN}={field!r} is not a list of lesion numbers, such as '3 | 12'")
    return [int(match[1]) for match in matches if match]


def _resolve_study_name(field: str, study_names: Collection[str], names_with_same_labels: list[str]) -> str | None:
    """Return the study that `field` names. A spreadsheet saves 007 as 7 and 1-2 as a date, so fall back on the hash."""
    exact_names = [name for name in (field, field.removeprefix("'")) if name in study_names]
    unpadded_names = [name for name in names_with_same_labels if name.lstrip("0") == field]
    candidates = exact_names[:1] or unpadded_names or names_with_same_labels
    return candidates[0] if len(candidates) == 1 else None
