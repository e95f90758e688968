"""Define the types of input, with their display names, read errors and hashes."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Protocol, runtime_checkable

import numpy as np
from isal import isal_zlib
from nibabel.spatialimages import SpatialImage

from brainlvq.errors import BrainLVQError, InputError, is_out_of_memory

_CHUNK_BYTES = 1 << 22


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert any exception that a parser raises on a damaged file to an InputError that starts with `name`."""
    try:
        yield
    except BrainLVQError:
        raise
    except EOFError as error:
        raise InputError(f"{name}: the file is truncated; copy or convert it again") from error
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{name}: cannot be read: {error.strerror.lower()}") from error
        input_error = InputError(f"{name}: the file is damaged or of an unsupported kind")
        input_error.add_note(f"({' '.join(str(error).split()) or type(error).__name__})")  # parsers quote headers
        raise input_error from error


def measure_inflated_size(stream: IO[bytes], max_size: int, wbits: int) -> int:
    """Return the inflated size of the rest of `stream`, discarding the data and stopping just after `max_size`."""
    inflater, size = isal_zlib.decompressobj(wbits), 0
    while not inflater.eof and size <= max_size:
        compressed = inflater.unconsumed_tail or stream.read(_CHUNK_BYTES)
        inflated_bytes = len(inflater.decompress(compressed, _CHUNK_BYTES))
        if not (compressed or inflated_bytes):
            raise EOFError
        size += inflated_bytes
    return size


@runtime_checkable
class Series(Protocol):
    """An image spread over many files, such as a DICOM series. `str()` names it."""

    def convert(self) -> SpatialImage: ...

    def compute_sha256(self) -> str: ...


@runtime_checkable
class ItkImage(Protocol):
    """A SimpleITK image, recognised without importing SimpleITK."""

    def GetNumberOfComponentsPerPixel(self) -> int: ...


type Source = str | os.PathLike[str] | SpatialImage | ItkImage | Series


def check_path(value: object, parameter_name: str) -> Path:
    """Return `value` as a path with ~ expanded. An empty string is an error, and not the current directory."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InputError(f"{parameter_name} must be a path, not {value!r}")
    return Path(os.path.expanduser(text))  # noqa: PTH111  Path's own raises on a name like ~x


def get_source_name(source: Source, role: str) -> str:
    """Return the name for messages: the path as given, or "the T1 image"."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, SpatialImage):
        return source.get_filename() or f"the {role} image"
    return str(source) if isinstance(source, Series) else f"the {role} image"


def select_minima[Item](items: Sequence[Item], key: Callable[[Item], Any]) -> list[Item]:
    """Return the `items` that tie for the lowest `key`."""
    lowest = min(map(key, items), default=None)
    return [item for item in items if key(item) == lowest]


def list_image_files(image: SpatialImage) -> list[Path]:
    """List the files of an opened image: one, or a header, its voxels and perhaps SPM's .mat."""
    paths = [Path(holder.filename) for holder in image.file_map.values() if holder.filename]
    return [path for path in dict.fromkeys(paths) if path.exists()]


def hash_files(paths: Iterable[Path]) -> str:
    """Return one file's SHA-256, as `sha256sum` prints it, or for several the SHA-256 of their sorted hashes."""
    return combine_hashes([_hash_file(path) for path in paths])


def combine_hashes(digests: Sequence[str]) -> str:
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()


def _hash_file(path: Path) -> str:
    with Path(path).open("rb") as stream:
        return hash_stream(stream)


def hash_stream(stream: Any) -> str:
    return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_voxels(data: np.ndarray, affine: np.ndarray) -> str:
    """Return the SHA-256 of an array and its affine, independent of its strides."""
    digest = hashlib.sha256(f"{data.shape}{data.dtype}".encode() + affine.astype("<f4").tobytes())
    for plane in data.T:
        digest.update(np.ascontiguousarray(plane).data)
    return digest.hexdigest()
