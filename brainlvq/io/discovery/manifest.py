"""Read the studies that a CSV or TSV manifest lists."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from brainlvq.errors import InputError
from brainlvq.io.discovery.metadata import DEFAULT_COVARIATES, attach_metadata
from brainlvq.io.discovery.spreadsheet import MISSING_VALUES, read_spreadsheet
from brainlvq.io.discovery.study import Listing, sanitize_directory_name
from brainlvq.io.images.contrast_names import parse_unique_contrast, tokenize_name
from brainlvq.io.images.sources import Source
from brainlvq.names import BRAIN_MASK, CONTRASTS, LESION_MASK, ROLES

_ID_HEADINGS = ("id", "participant", "subject", "sub", "patient", "case", "study", "name")  # in order of precedence
_SESSION_HEADINGS = ("session", "ses", "visit", "timepoint")
_DIRECTORY_HEADINGS = ("folder", "directory", "dir", "path")
_SCAN_HEADINGS = (*map(str.lower, CONTRASTS), "t1ce", "t1gd", "t1post", "pdw", "t2flair", "mprage")
_MASK_HEADINGS = {"mask": BRAIN_MASK, "brainmask": BRAIN_MASK, "lesionmask": LESION_MASK}
_DATE_COLUMN = "date"
_STOP_WORDS = {"w", "weighted", "path", "file", "filename", "image", "scan", "nifti"}
_REQUIRED_COLUMNS = f"a column `id` and one or more of {', '.join(CONTRASTS).lower()} and folder"


def read_manifest(path: Path, covariates: Sequence[str] = ()) -> tuple[list[Listing], list[str]]:
    """Return the manifest's studies with their dates and covariates, and warnings about unused columns."""
    table = read_spreadsheet(path, _is_header, _REQUIRED_COLUMNS)
    metadata_columns = {_DATE_COLUMN, *DEFAULT_COVARIATES, *map(str.lower, covariates)}
    columns = _index_columns(path, table.header, metadata_columns)
    if not table.rows:
        raise InputError(f"{path}: the manifest has a header and no studies")
    listings = [_make_listing(path, line, fields, columns) for line, fields in table.rows.items()]
    listings, warnings = attach_metadata(listings, list(table.to_dicts().values()), covariates, _DATE_COLUMN, path)
    if unused := [
        heading
        for index, heading in enumerate(table.header)
        if heading and index not in columns.values() and heading.lower() not in metadata_columns
    ]:
        warnings.append(f"{path}: these columns are not used: {', '.join(unused)}; --covariate NAME copies one")
    return listings, warnings


def _is_header(fields: list[str]) -> bool:
    keys = set(map(_parse_heading, fields))
    return bool(keys & {*_ID_HEADINGS} and keys & {*CONTRASTS, "directory"})


def _parse_heading(heading: str) -> str | None:
    """Return one of _ID_HEADINGS or ROLES, "session", "directory" or None. "T1 date" is not the T1."""
    tokens = tokenize_name(heading.replace("+", " "))
    key = "".join(token for token in tokens if token not in _STOP_WORDS)
    if "".join(tokens) in _DIRECTORY_HEADINGS or key.removeprefix("study").removeprefix("dicom") in _DIRECTORY_HEADINGS:
        return "directory"
    if key in _SCAN_HEADINGS:
        return parse_unique_contrast(key)
    if key in _MASK_HEADINGS:
        return _MASK_HEADINGS[key]
    key = re.sub("(?<=.)(?:id|label|code|name|number|no)$", "", key)
    return "session" if key in _SESSION_HEADINGS else key if key in _ID_HEADINGS else None


def _index_columns(path: Path, header: list[str], metadata_columns: set[str]) -> dict[str, int]:
    """Return the column index of "id" and of each other recognised heading."""
    columns: dict[str, int] = {}
    for index, heading in enumerate(header):
        key = _parse_heading(heading) or (heading.lower() if heading.lower() in metadata_columns else None)
        if key and columns.setdefault(key, index) != index:
            raise InputError(f"{path}: the columns {header[columns[key]]!r} and {heading!r} mean the same; keep one")
    id_index = next(columns[heading] for heading in _ID_HEADINGS if heading in columns)
    return {key: index for key, index in columns.items() if key not in _ID_HEADINGS} | {"id": id_index}


def _make_listing(path: Path, line: int, fields: list[str], columns: dict[str, int]) -> Listing:
    if any("\n" in field and ".nii" in field for field in fields):
        raise InputError(f"{path}, line {line}: a field spans several lines; look for an unclosed quote")
    participant = fields[columns["id"]]
    if not participant:
        raise InputError(f"{path}, line {line}: the ID is empty")
    values = {
        key: fields[index] for key, index in columns.items() if fields[index].lower() not in {*MISSING_VALUES, "none"}
    }
    sources: dict[str, Source] = {role: _resolve_path(path, values[role]) for role in ROLES if role in values}
    directory = _resolve_path(path, values["directory"]) if "directory" in values else None
    name_parts = [participant, values["session"]] if "session" in values else [participant]
    return Listing(
        name="_".join(name_parts),
        output_subdirectory="/".join(map(sanitize_directory_name, name_parts)),
        participant=participant,
        session=values.get("session", ""),
        directory=directory,
        images=None if directory else (),
        explicit_sources=sources,
        problem=None if directory or sources.keys() & CONTRASTS else f"{path}, line {line}: the row names no scan",
    )


def _resolve_path(manifest_path: Path, field: str) -> Path:
    """Resolve a path relative to the manifest, accepting Windows separators."""
    relative_path = os.path.expanduser(field.strip('"').replace("\\", "/"))  # noqa: PTH111  Path's raises on ~x
    return manifest_path.parent / relative_path
