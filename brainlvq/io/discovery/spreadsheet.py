"""Read CSV and TSV files as people and spreadsheet programs save them."""

import csv
import io
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from brainlvq.errors import InputError
from brainlvq.io.writers.tables import decode_text

MAX_SPREADSHEET_BYTES = 64 << 20
MISSING_VALUES = frozenset({"", "n/a", "na", "#n/a", "nan", "null", "-", "–", "—"})  # in lower case

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 50


class Spreadsheet(NamedTuple):
    """A header and its data rows, which are keyed by line number and padded to the header's length."""

    header: list[str]
    rows: dict[int, list[str]]

    def to_dicts(self) -> dict[int, dict[str, str]]:
        """Return each row's fields by lower-case column name."""
        names = [name.lower() for name in self.header]
        return {line: dict(zip(names, fields, strict=True)) for line, fields in self.rows.items()}


def read_spreadsheet(path: Path, is_header: Callable[[list[str]], bool], required_columns: str) -> Spreadsheet:
    """Read the table whose header is the first row that satisfies `is_header` under any delimiter.

    Title rows, blank rows, comments and repeated headers are skipped. `required_columns` completes the error message
    for a file without a header.
    """
    text = _read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a field of marks.tsv holds a study's history
    headers = []
    for delimiter in _DELIMITERS:
        rows = _parse_rows(path, text, delimiter)
        if header_row := next((row for row in islice(rows, _MAX_TITLE_ROWS + 1) if is_header(row[1])), None):
            headers.append((*header_row, rows))
    if not headers:
        raise InputError(
            f"{path}: no header row was found; expected {required_columns}, separated by commas, semicolons or tabs"
        )
    _, header, rows = min(headers, key=lambda candidate: (candidate[0], -len(candidate[1])))
    return Spreadsheet(header, dict(_filter_data_rows(path, header, rows)))


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SPREADSHEET_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(data) > MAX_SPREADSHEET_BYTES:
        raise InputError(f"{path}: the table exceeds the maximum of {MAX_SPREADSHEET_BYTES >> 20} MB")
    if (text := decode_text(data)) is None:
        raise InputError(f"{path}: not a text file; save a spreadsheet as CSV")
    return text


def _parse_rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for fields in reader:
            yield reader.line_num, [field.strip().strip("\u200b\ufeff") for field in fields]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error


def _filter_data_rows(
    path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]]
) -> Iterator[tuple[int, list[str]]]:
    for line, fields in rows:
        is_comment = bool(fields) and fields[0].startswith("#") and not any(fields[1:])
        if not any(fields) or is_comment or fields == header:
            continue
        if any(fields[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(fields)} fields, but the header has {len(header)}; "
                "quote fields that contain the delimiter"
            )
        yield line, (fields + [""] * len(header))[: len(header)]
