"""Write a batch's tables, which every run regenerates and to which users add their own columns."""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from brainlvq.io.writers.atomic import translate_write_errors, write_atomically
from brainlvq.io.writers.batch_files import REVIEW_DIRECTORY, Row
from brainlvq.io.writers.publishing import back_up_file, lock_results
from brainlvq.io.writers.tables import format_field, format_fields, read_fields

type Lines = list[list[str]]  # the header, then the rows


def write_shared_table(path: Path, columns: Sequence[str], rows: Sequence[Row], covariates: Sequence[str] = ()) -> None:
    """Write `columns` and `covariates` of `rows`, followed by the columns that the user added to the existing table.

    The first column names the study. The existing table is backed up as keptN-NAME if the user modified it, or if a
    covariate replaces a column of the user's.
    """
    state_path = _get_state_path(path)
    header = [*columns, *covariates]
    lines = [header, *([format_field(row.get(column)) for column in header] for row in rows)]
    with lock_results(state_path.parent, path.name), translate_write_errors(path):
        # The state is the hash of the table as last written, then the generated columns, one on each line.
        state = state_path.read_text(encoding="utf-8", errors="replace") if state_path.is_file() else ""
        known_hashes, *generated_columns = state.split("\n")
        old_lines = read_fields(path)
        user_columns = {*(old_lines[0] if old_lines else ())} - {*columns, *generated_columns, ""}
        lines = _append_columns(lines, old_lines, user_columns - {*covariates})
        content = format_fields(lines).encode(errors="backslashreplace")
        old_hash = hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""
        new_hash = hashlib.sha256(content).hexdigest()
        if old_hash == new_hash == known_hashes:
            return
        if old_hash not in ("", new_hash) and (old_hash not in known_hashes or user_columns & {*covariates}):
            back_up_file(path)
        # This state describes both tables, in case the process is killed between the writes.
        write_atomically(state_path, "\n".join([f"{old_hash} {new_hash}", *generated_columns, *header]))
        write_atomically(path, content)
        write_atomically(state_path, "\n".join([new_hash, *header]))


def is_shared_table(path: Path) -> bool:
    """Return whether the file at `path` exists and a batch has written it."""
    return path.is_file() and _get_state_path(path).is_file()


def _get_state_path(path: Path) -> Path:
    return path.parent / REVIEW_DIRECTORY / f"{path.name}.sha256"


def _append_columns(lines: Lines, old_lines: Lines, columns: Collection[str]) -> Lines:
    """Return `lines` extended by `columns` of `old_lines`, joined on the first column."""
    key, old_header = lines[0][0], old_lines[0] if old_lines else []
    if key not in old_header:
        return lines
    indices = [index for index, name in enumerate(old_header) if name in columns]
    padded_rows = (row + [""] * len(old_header) for row in old_lines[1:])
    fields_by_study = {row[old_header.index(key)]: [row[index] for index in indices] for row in padded_rows}
    unpadded_counts = Counter(row[0].lstrip("0") for row in lines[1:])

    def get_fields(study: str) -> list[str]:
        unpadded = study.lstrip("0")  # a spreadsheet saves 007 as 7
        if study not in fields_by_study and study.isdigit() and unpadded_counts[unpadded] == 1:
            study = unpadded
        return fields_by_study.get(study, [format_field(None)] * len(indices))

    return [lines[0] + [old_header[index] for index in indices], *(row + get_fields(row[0]) for row in lines[1:])]
