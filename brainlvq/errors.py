"""The exceptions that brainlvq raises. Each message is a single line.

Messages are written to a batch's files, so they never contain text from an image header. Such text goes in the
exception's notes (`add_note`), which only tracebacks and the commands show.
"""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from brainlvq.logs import logger

# The dynamic loader, the threading module and ITK report allocation failures only as text.
_OUT_OF_MEMORY_PHRASES = (
    *("failed to map segment", "Cannot allocate memory"),
    *("can't start new thread", "Failed to allocate memory"),
)


class BrainLVQError(Exception):
    """Base class of every exception that brainlvq raises on purpose.

    Attributes
    ----------
    inputs : dict of str to str
        The path of each input that caused the error, keyed by role ("T1", "FLAIR", "mask", ...). May be empty.
    """

    def __init__(self, *args: object, inputs: Mapping[str, str] | None = None) -> None:
        super().__init__(*args)
        self.inputs = dict(inputs or {})

    @property
    def role(self) -> str | None:
        """The role of the first of `inputs`, or None."""
        return next(iter(self.inputs), None)

    @property
    def path(self) -> str | None:
        """The path of the first of `inputs`, or None."""
        return next(iter(self.inputs.values()), None)


class InputError(BrainLVQError, ValueError):
    """A file, array or setting is invalid. The commands exit with 2."""


class ExistingResultsError(InputError):
    """The output directory contains results of other inputs or settings. The commands exit with 2."""


class MirroredError(InputError):
    """One of a study's scans has left and right exchanged. The commands exit with 2."""


class FitError(BrainLVQError, RuntimeError):
    """A fit collapsed or gave an implausible result. The commands exit with 1."""


class OutputError(BrainLVQError, OSError):
    """Results could not be written. The commands exit with 1."""


@contextmanager
def attribute_errors(role: str, path: str) -> Iterator[None]:
    """Set `inputs` to `{role: path}` on a BrainLVQError that is raised in the block without any."""
    try:
        yield
    except BrainLVQError as error:
        error.inputs = error.inputs or {role: path}
        raise


def format_error(error: BaseException) -> str:
    """Return the message and the notes of `error` as one line for the terminal."""
    return " ".join([str(error), *getattr(error, "__notes__", ())])


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failure to allocate an array, map a shared library or start a thread."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    is_untyped = isinstance(error, ImportError | RuntimeError) and not isinstance(error, BrainLVQError)
    return is_untyped and any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES)


def describe_failure(error: Exception, command: str) -> str:
    """Return the `cause` field of a batch's table for `error`. `command` runs the same work alone."""
    if isinstance(error, BrainLVQError):
        return str(error)
    if is_out_of_memory(error):
        return "out of memory; raise the limit, or use fewer jobs"
    logger.debug("unexpected error", exc_info=error)
    return f"unexpected {type(error).__name__}: {error}; {command} --verbose shows where"
