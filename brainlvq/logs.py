"""Diagnostics through the standard `logging` module, on the logger "brainlvq"."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

type Progress = Callable[[str], None]

logger = logging.getLogger("brainlvq")
_HANDLER_NAME = "brainlvq-verbose"


def enable_verbose_logging() -> None:
    """Send every record of `logger` to stderr, as `--verbose` does."""
    disable_verbose_logging()
    handler = logging.StreamHandler()
    handler.name = _HANDLER_NAME
    handler.setFormatter(logging.Formatter("%(name)s[%(process)d]: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)


def disable_verbose_logging() -> None:
    """Undo `enable_verbose_logging`, and leave an application's own configuration unchanged."""
    for handler in [handler for handler in logger.handlers if handler.name == _HANDLER_NAME]:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


@contextmanager
def log_stages(progress: Progress | None = None) -> Iterator[Progress]:
    """Yield a progress callback that calls `progress` and logs each stage's wall time when the stage ends."""
    stage, start_time = "", 0.0

    def start_stage(name: str) -> None:
        nonlocal stage, start_time
        if stage:
            logger.info("%s: %.2f s", stage, time.perf_counter() - start_time)
        stage, start_time = name, time.perf_counter()
        if name and progress:
            progress(name)

    try:
        yield start_stage
    finally:
        start_stage("")
