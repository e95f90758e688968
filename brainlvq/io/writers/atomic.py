"""Writing a file so that a full disk or a kill never leaves a partial one under its name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from brainlvq.errors import OutputError


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` in one step, creating its directory if necessary. Concurrent calls are safe."""
    temporary = path.with_name(f".{path.name}.{make_unique_token()}.partial")
    try:
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_durably(temporary, content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_durably(path: Path, content: bytes) -> None:
    """Create `path` and fsync it, since some file systems report a full disk only then."""
    with path.open("xb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def make_unique_token() -> str:
    """Return random text for a temporary name, unique across processes and machines."""
    return os.urandom(6).hex()


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError in the block into an OutputError that names `path`."""
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        raise OutputError(f"{path}: cannot be written: {str(error.strerror or error).lower()}") from error
