"""Replacing a set of files so that the directory never contains a mixture of old and new results."""

import glob
import itertools
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from brainlvq.errors import InputError, OutputError
from brainlvq.io.writers.atomic import make_unique_token, translate_write_errors, write_atomically, write_durably
from brainlvq.threads import map_in_threads

_STAGING = "brainlvq-partial-"
_LOCK = "brainlvq-partial.lock"


def check_output_directory(directory: Path) -> None:
    """Raise if `directory` could not be created or written, without creating it."""
    nearest = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"{nearest}: not a directory, so results cannot go to {directory}; choose another")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise OutputError(f"{nearest}: cannot be written: permission denied")


def make_output_directory(directory: Path) -> None:
    """Create `directory` unless it exists, so that it can be locked."""
    if not directory.is_dir():
        check_output_directory(directory)
        with translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)


@contextmanager
def lock_results(directory: Path, prefix: str) -> Iterator[None]:
    """Exclude other processes from the results with `prefix`, if `directory` exists."""
    path = directory / f".{prefix}{_LOCK}"
    with ExitStack() as stack:
        if directory.is_dir():
            with suppress(OSError):  # a read-only directory needs no lock, and some cluster file systems have none
                stack.enter_context(FileLock(path))
                stack.callback(_remove_lock_file, path)
        yield


def _remove_lock_file(path: Path) -> None:
    """Unlink the held lock, which is safe as filelock accepts no lock on a deleted file. Windows does not allow it."""
    with suppress(OSError):
        path.unlink()


def replace_files(
    directory: Path, prefix: str, contents: Mapping[Path, bytes], existing: Mapping[Path, bool]
) -> dict[Path, Path]:
    """Replace the `existing` files by `contents`, and return the backup path of each that `existing` maps to True.

    Nothing changes until every new file is on disk. Then the existing files are removed in reverse order and the new
    ones are added in order, so that the last file exists only beside a complete set. `lock_results` must be held.
    """
    staging = directory / f".{prefix}{_STAGING}{make_unique_token()}"
    backups = {path: _find_backup_path(path) for path, needs_backup in existing.items() if needs_backup}
    staged = {path: staging / f"{path.name}.new" for path in contents}
    moves = [(path, backups.get(path, staging / f"{path.name}.old")) for path in reversed(list(existing))]
    with translate_write_errors(directory):
        try:
            staging.mkdir()
            map_in_threads(lambda path: write_durably(staged[path], contents[path]), contents)
            for parent in {path.parent for path in contents}:
                parent.mkdir(exist_ok=True)
            _move_all_or_none(moves + [(source, path) for path, source in staged.items()])
        except BaseException:
            if not any(staging.glob("*.old")):  # these are the only copies if the rollback failed
                shutil.rmtree(staging, ignore_errors=True)
            raise
    for subdirectory in {path.parent for path in existing} - {directory}:
        with suppress(OSError):  # unless it is empty
            subdirectory.rmdir()
    clear_staging(directory, prefix)
    return backups


def clear_staging(directory: Path, prefix: str) -> None:
    """Remove the hidden staging directories of `replace_files`, including those of killed processes."""
    for staging in directory.glob(f".{glob.escape(prefix)}{_STAGING}*"):
        shutil.rmtree(staging, ignore_errors=True)


def back_up_file(path: Path) -> Path:
    """Copy `path` to the first unused keptN-NAME, and return that path."""
    backup_path = _find_backup_path(path)
    write_atomically(backup_path, path.read_bytes())
    return backup_path


def _move_all_or_none(moves: Sequence[tuple[Path, Path]]) -> None:
    started = []
    try:
        for source, target in moves:
            started.append((source, target))  # first, as Ctrl-C may arrive just after the move
            source.replace(target)
    except BaseException:
        for source, target in reversed(started):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.replace(source)
        raise


def _find_backup_path(path: Path) -> Path:
    candidates = (path.with_name(f"kept{number}-{path.name}") for number in itertools.count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))
