"""Tab-separated tables, in the BIDS style."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

MISSING = "n/a"
_FORMULA_STARTS = ("=", "+", "-", "@")


def format_table(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    r"""Return TSV text. None is n/a, and text that a spreadsheet would run as a formula gains an apostrophe.

    >>> format_table(["id", "ml"], [{"id": "=1+1", "ml": -0.25}, {"id": "007"}])
    "id\tml\n'=1+1\t-0.25\n007\tn/a\n"
    """
    return format_fields([columns, *([format_field(row.get(column)) for column in columns] for row in rows)])


def format_fields(lines: Iterable[Sequence[str]]) -> str:
    """Return TSV text for lines of fields that are already formatted."""
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(lines)
    return text.getvalue()


def read_table(path: Path, *, numbers: bool = False) -> list[dict[str, Any]]:
    """Return the rows that `format_table` wrote, as text, or with `numbers` parsed. A missing file has none."""
    header, *rows = read_fields(path, lambda data: data.decode("utf-8-sig", "replace")) or [[]]
    return [{name: _parse_field(field, numbers) for name, field in zip(header, row, strict=False)} for row in rows]


def decode_text(data: bytes) -> str | None:
    """Decode a text file as spreadsheet programs save it, or return None for binary data."""
    import chardet  # 0.07 s, and only users' own tables need it

    encodings = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]
    encoding = chardet.detect(data, include_encodings=encodings, max_bytes=len(data) or 1)["encoding"]
    return encoding and data.decode(encoding, errors="replace")


def read_fields(path: Path, decode: Callable[[bytes], str | None] = decode_text) -> list[list[str]]:
    """Return the unparsed fields of each line of a TSV file. A missing or binary file has none."""
    try:
        return [row for row in csv.reader(io.StringIO(decode(path.read_bytes()), newline=""), delimiter="\t") if row]
    except OSError, csv.Error:
        return []


def _parse_field(field: str, numbers: bool) -> Any:
    if numbers and re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", field):
        return int(field) if field.isdigit() else float(field)
    is_escaped = field.startswith("'") and field[1:].lstrip().startswith(_FORMULA_STARTS)
    return None if field == MISSING else field[1:] if is_escaped else field


def format_field(value: Any) -> str:
    if isinstance(value, Integral):
        return str(value)
    if isinstance(value, Real):
        return f"{float(value):.7g}" if math.isfinite(value) else MISSING
    text = MISSING if value is None else " ".join(str(value).splitlines()) or MISSING
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
