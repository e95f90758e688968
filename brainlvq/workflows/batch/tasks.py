"""The one loop that runs a batch's tasks, studies and pairs alike, and keeps their records up to date."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import ClassVar, Protocol

from brainlvq.errors import InputError, describe_failure
from brainlvq.io.writers.batch_files import Record, read_record
from brainlvq.logs import enable_verbose_logging, logger
from brainlvq.workflows.batch.cluster import connect_scheduler, run_on_cluster
from brainlvq.workflows.batch.workers import WorkerFailure, run_locally

UNFINISHED_MESSAGE = "it is still running, or its run was stopped; run the batch again to finish it"


class Task(Protocol):
    """A picklable unit of work that produces one record."""

    command: ClassVar[str]  # runs the same work outside a batch

    def make_record(self, status: str, cause: str | None = None) -> Record:
        """Return a record without results."""

    def run(self) -> Record:
        """Do the work, or reuse existing results. Any exception becomes a failed record."""


type Executor = Callable[[Sequence[Task]], Generator[tuple[Task, Record | WorkerFailure]]]


@contextmanager
def open_executor(jobs: int | None, scheduler: str | None) -> Iterator[Executor]:
    """Yield a function that runs tasks on the Dask `scheduler` if there is one, or else in `jobs` local processes."""
    if jobs is not None and (isinstance(jobs, bool) or not isinstance(jobs, Integral) or jobs < 1):
        raise InputError(f"jobs must be a positive integer, not {jobs!r}")
    execute = partial(execute_task, is_verbose=logger.isEnabledFor(logging.DEBUG))
    if scheduler is None:
        yield partial(run_locally, execute, jobs=jobs)
    else:
        with connect_scheduler(scheduler) as client:
            yield partial(run_on_cluster, execute, client=client)


def run_tasks(
    tasks: Sequence[Task], executor: Executor, output_directory: Path, on_record: Callable[[Record], None]
) -> list[Record]:
    """Run `tasks`, and save each record as it arrives. A new task is recorded as unfinished before any starts."""
    for task in tasks:
        placeholder = task.make_record("unfinished", UNFINISHED_MESSAGE)
        path = placeholder.get_path(output_directory)
        if read_record(path.parent, path.name) is None:
            placeholder.save(output_directory)
    records = []
    with closing(executor(tasks)) as results:
        for task, result in results:
            record = task.make_record("failed", result.cause) if isinstance(result, WorkerFailure) else result
            record.save(output_directory)
            with suppress(OSError):
                for temporary_path in (output_directory / record.directory).glob(".*.partial"):  # of a killed run
                    temporary_path.unlink()
            records.append(record)
            on_record(record)
    return records


def execute_task(task: Task, is_verbose: bool) -> Record:
    """Run `task` in a worker, and convert any exception to a failed record."""
    if is_verbose:
        enable_verbose_logging()
    try:
        return task.run()
    except Exception as error:
        return task.make_record("failed", describe_failure(error, task.command))
