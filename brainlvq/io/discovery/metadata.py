"""Covariates and acquisition dates of studies, from a manifest's rows or a BIDS dataset's tables."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from functools import cache
from pathlib import Path

from brainlvq.errors import InputError
from brainlvq.io.discovery.spreadsheet import MISSING_VALUES, read_spreadsheet
from brainlvq.io.discovery.study import Listing
from brainlvq.io.writers.batch_files import Covariate

DEFAULT_COVARIATES = ("age", "sex", "group")  # any other column may identify someone, so it must be requested
BIDS_DATE_COLUMN = "acq_time"

_NUMBER = re.compile(r"[-+]?(?:0|[1-9]\d{0,6})(?:[.,]\d+)?(?:[eE][-+]?\d{1,2})?")  # 007 and long codes stay text
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_TIME_OF_DAY = re.compile(r"[T ]\d{1,2}:\d\d.*")
# The formats of a group are interchangeable within a column. Separators are replaced by "/" before parsing.
_UNAMBIGUOUS_FORMATS = ("%Y/%m/%d", "%d/%b/%Y", "%d/%b/%y", "%d/%B/%Y", "%b/%d/%Y", "%B/%d/%Y")
_DAY_FIRST_FORMATS = ("%d/%m/%Y", "%d/%m/%y")
_MONTH_FIRST_FORMATS = ("%m/%d/%Y", "%m/%d/%y")

type Fields = Mapping[str, str]  # one study's metadata, by lower-case column name


def attach_metadata(
    listings: Sequence[Listing], rows: Sequence[Fields], covariates: Sequence[str], date_column: str, source: Path
) -> tuple[list[Listing], list[str]]:
    """Return `listings` with the default and requested covariates and the dates in their `rows`, and warnings."""
    available = dict.fromkeys(column for row in rows for column in row if column)
    names = {name: name for name in DEFAULT_COVARIATES if name in available}
    for name in covariates:
        if name.lower() not in available:
            hint = f"its columns are {', '.join(available)}" if available else "use a manifest or a participants.tsv"
            raise InputError(f"covariate={name!r} is not a column of {source}; {hint}")
        names[name.lower()] = name
    columns = {name: _parse_covariate([_get_field(row, key) for row in rows]) for key, name in names.items()}
    date_fields = [_get_field(row, date_column) for row in rows]
    dates, warnings = _parse_dates(filter(None, date_fields))
    return [
        replace(listing, covariates={name: column[index] for name, column in columns.items()}, date=dates.get(field))
        for index, (listing, field) in enumerate(zip(listings, date_fields, strict=True))
    ], [f"{source}: {warning}" for warning in warnings]


def read_bids_metadata(root: Path, listings: Sequence[Listing]) -> tuple[list[Fields], list[str]]:
    """Return each study's fields in participants.tsv and sessions.tsv, with scans.tsv's `acq_time`, and warnings.

    A participants.tsv in `root` also serves a directory tree that is not BIDS.
    """
    warnings: list[str] = []

    @cache
    def read_index(path: Path, key_column: str) -> dict[str, list[Fields]]:
        index: dict[str, list[Fields]] = defaultdict(list)
        try:
            if path.is_file():
                table = read_spreadsheet(path, lambda row: key_column in map(str.lower, row), f"a column {key_column}")
                for row in table.to_dicts().values():
                    index[_strip_entity(row[key_column])].append(row)
        except InputError as error:
            warnings.append(f"{error}; the table is not used")
        return dict(index)

    def read_fields(listing: Listing) -> Fields:
        subject_directory = listing.subject_directory
        participants_path = (subject_directory.parent if subject_directory else root) / "participants.tsv"
        participants, session = read_index(participants_path, "participant_id"), _strip_entity(listing.session)
        rows = participants.get(_strip_entity(listing.name)) or participants.get(_strip_entity(listing.participant), [])
        fields = _merge_rows([row for row in rows if _strip_entity(row.get("session_id", session)) == session])
        if subject_directory and session:
            sessions = read_index(subject_directory / f"{listing.participant}_sessions.tsv", "session_id")
            fields |= {
                column: field
                for column, field in _merge_rows(sessions.get(session, [])).items()
                if field.lower() not in MISSING_VALUES or column not in fields
            }
            scans = read_index(subject_directory / listing.session / f"{listing.prefix}scans.tsv", "filename")
            anatomical_rows = [rows[0] for name, rows in scans.items() if name.startswith("anat/")]
            times = filter(None, (_get_field(row, BIDS_DATE_COLUMN) for row in anatomical_rows))
            if acquisition_time := min(times, default=None):
                fields[BIDS_DATE_COLUMN] = acquisition_time
        return fields

    return [read_fields(listing) for listing in listings], warnings


def _strip_entity(label: str) -> str:
    return label.removeprefix("sub-").removeprefix("ses-")


def _merge_rows(rows: Sequence[Fields]) -> dict[str, str]:
    """Merge duplicate rows. A column in which they disagree is missing."""
    return {
        column: field if all(other[column] == field for other in rows) else ""
        for row in rows[:1]
        for column, field in row.items()
    }


def _get_field(row: Fields, column: str) -> str | None:
    field = row.get(column, "")
    return None if field.lower() in MISSING_VALUES else field


def _parse_covariate(fields: Sequence[str | None]) -> list[Covariate]:
    """Convert a column to numbers if every field is one, with a decimal point or comma. Otherwise keep its text.

    >>> _parse_covariate(["63,5", None, "-2"]), _parse_covariate(["01", "2"]), _parse_covariate(["1,250"])
    ([63.5, None, -2], ['01', '2'], ['1,250'])
    """
    present = [field for field in fields if field]
    with_comma = [field for field in present if "," in field]
    is_ambiguous = bool(with_comma) and all(map(_THOUSANDS.fullmatch, with_comma))
    if is_ambiguous or not all(map(_NUMBER.fullmatch, present)):
        return list(fields)
    return [
        field and (int(field) if field.lstrip("+-").isdigit() else float(field.replace(",", "."))) for field in fields
    ]


def _parse_dates(fields: Iterable[str]) -> tuple[dict[str | None, date], list[str]]:
    """Return the date of each field, and warnings. The whole column decides between day-first and month-first."""
    texts = set(fields)
    orders = (
        [_DAY_FIRST_FORMATS] if any("." in text[:3] for text in texts) else [_DAY_FIRST_FORMATS, _MONTH_FIRST_FORMATS]
    )
    readings: list[dict[str | None, date]] = [
        {text: parsed for text in texts if (parsed := _parse_date(text, (*_UNAMBIGUOUS_FORMATS, *formats)))}
        for formats in orders
    ]
    parsed_count = max(map(len, readings))
    dates, *alternatives = [reading for reading in readings if len(reading) == parsed_count]
    if any(reading != dates for reading in alternatives):
        return {}, ["the dates are not used, because they could be day/month or month/day; write them as 2024-01-31"]
    if invalid := sorted(texts - dates.keys()):
        return dates, [f"{len(invalid)} invalid dates, such as {invalid[0]!r}, are not used; write them as 2024-01-31"]
    return dates, []


def _parse_date(text: str, formats: Sequence[str]) -> date | None:
    with suppress(ValueError):
        return datetime.fromisoformat(text).date()
    normalized = re.sub(r"[-./, ]+", "/", _TIME_OF_DAY.sub("", text))
    for date_format in formats:
        with suppress(ValueError):
            return date.strptime(normalized, date_format)
    return None
