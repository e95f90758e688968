"""Find and open DICOM files in directories and zip archives."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO, TYPE_CHECKING

from brainlvq.errors import InputError
from brainlvq.io.images.sources import translate_read_errors

if TYPE_CHECKING:
    from zipfile import ZipFile

MAX_ZIP_BYTES = 8 << 30  # uncompressed
MAX_ZIP_FILES = 100_000
SIGNATURE_BYTES = 512
BRAINLVQ_PREAMBLE = b"brainlvq".ljust(128, b"\0")  # marks the objects that --dicom writes, which are never inputs
_HIDDEN_PREFIXES = (".", "__MACOSX")
# Without its preamble, a file starts with an element of group 0002 or 0008, and soon has a UID of the standard.
_HEADERLESS_DICOM = re.compile(rb"[\x02\x08]\x00.\x00.*?1\.2\.840\.10008\.", re.DOTALL)


@dataclass(frozen=True)
class DicomFile:
    """A file, or a `member` of the zip at `path`. A member's name may identify the patient, and is never shown."""

    path: Path
    size: int
    member: str | None = None


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def has_preamble(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a DICOM input, by its extension or its first bytes."""
    if not path.is_file():
        return False
    with translate_read_errors(str(path)), path.open("rb") as stream:
        return has_dicom_signature(path.name, stream.read(SIGNATURE_BYTES))


def has_dicom_signature(name: str, start: bytes) -> bool:
    """Return whether a file of this `name` and first bytes is DICOM that brainlvq did not write."""
    if start.startswith(BRAINLVQ_PREAMBLE):
        return False
    return name.lower().endswith((".dcm", ".ima")) or has_preamble(start) or bool(_HEADERLESS_DICOM.match(start))


def contains_dicom(directory: Path) -> bool:
    """Return whether the tree under `directory` has a DICOM file outside a zip."""
    return any(map(is_dicom, walk_files(directory)))


def may_contain_dicom(path: Path) -> bool:
    """Return whether `path` is a zip, or a directory with DICOM files or zips."""
    return is_zip(path) or any(is_zip(file) or is_dicom(file) for file in walk_files(path))


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` that are not hidden, in sorted order."""
    for parent, subdirectories, names in directory.walk():
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith(_HIDDEN_PREFIXES))
        yield from (parent / name for name in sorted(names) if not name.startswith("."))


def list_files(path: Path) -> list[DicomFile]:
    """List all files of a directory or a zip. Zips beside loose DICOM files count as copies, and are not opened."""
    if is_zip(path):
        return _list_zip_members(path)
    if contains_dicom(path):
        return [DicomFile(file, file.stat().st_size) for file in walk_files(path) if file.is_file()]
    return [member for file in walk_files(path) if is_zip(file) for member in _list_zip_members(file)]


def open_files(files: Iterable[DicomFile]) -> Iterator[tuple[DicomFile, IO[bytes]]]:
    """Yield each file with a stream that stays open until the next iteration. Nothing is extracted to disk."""
    for (path, is_loose), group in groupby(files, lambda file: (file.path, file.member is None)):
        if is_loose:
            with translate_read_errors(str(path)), path.open("rb") as stream:
                yield next(group), stream
            continue
        with _open_archive(path) as archive:
            for file in group:
                with io.BufferedReader(archive.open(str(file.member))) as member:  # type: ignore[type-var]
                    yield file, member


@contextmanager
def _open_archive(path: Path) -> Iterator[ZipFile]:
    from zipfile import ZipFile

    with translate_read_errors(str(path)), ZipFile(path) as archive:
        yield archive


def _list_zip_members(path: Path) -> list[DicomFile]:
    """Check the limits against the zip's index. zipfile never inflates a member beyond its indexed size."""
    from zipfile import ZIP_DEFLATED, ZIP_STORED

    with _open_archive(path) as archive:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    size = sum(entry.file_size for entry in entries)
    if size > MAX_ZIP_BYTES or len(entries) > MAX_ZIP_FILES:
        raise InputError(
            f"{path}: it unpacks to {size:,} bytes in {len(entries):,} files, over the limit of {MAX_ZIP_BYTES:,} "
            f"bytes and {MAX_ZIP_FILES:,} files; extract only the required series"
        )
    if any(entry.flag_bits & 1 or entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for entry in entries):
        raise InputError(f"{path}: the zip is encrypted, or its compression method is not deflate; extract it")
    return [
        DicomFile(path, entry.file_size, entry.filename)
        for entry in sorted(entries, key=lambda entry: entry.filename)
        if not any(part.startswith(_HIDDEN_PREFIXES) and part.strip(".") for part in entry.filename.split("/"))
    ]
