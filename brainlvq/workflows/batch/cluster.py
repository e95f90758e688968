"""Run tasks on the workers of a Dask scheduler."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from brainlvq.errors import BrainLVQError, InputError
from brainlvq.io.writers.atomic import make_unique_token
from brainlvq.workflows.batch.workers import WorkerFailure

_WORKER_DIED = WorkerFailure("its Dask worker died; if memory ran out, give the workers more")


@contextmanager
def connect_scheduler(address: str) -> Iterator[Any]:
    """Yield a Dask client of the scheduler at `address`, and convert a lost connection to a BrainLVQError."""
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("scheduler requires Dask; install brainlvq with its `cluster` extra") from error
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"scheduler={address}: no Dask scheduler responds ({' '.join(str(error).split())})") from error
    logger = logging.getLogger("distributed.client")
    was_disabled, logger.disabled = logger.disabled, True  # it logs a traceback for a lost scheduler
    try:
        yield client
    except Exception as error:
        if isinstance(error, CancelledError) or client.status != "running":
            raise BrainLVQError("the Dask scheduler was lost or cancelled the work; run the batch again") from error
        raise
    finally:
        client.close()
        logger.disabled = was_disabled


def run_on_cluster[T, R](
    function: Callable[[T], R], tasks: Sequence[T], client: Any
) -> Generator[tuple[T, R | WorkerFailure]]:
    """Yield each task with its result, in order of completion.

    A dead worker loses every task that it was running, so each lost task is retried once, alone.
    """
    lost_tasks = []
    for task, result in _submit_tasks(function, tasks, client):
        if isinstance(result, WorkerFailure):
            lost_tasks.append(task)
        else:
            yield task, result
    for task in lost_tasks:
        yield from _submit_tasks(function, [task], client)


def _submit_tasks[T, R](
    function: Callable[[T], R], tasks: Sequence[T], client: Any
) -> Iterator[tuple[T, R | WorkerFailure]]:
    from distributed import KilledWorker, as_completed

    pending = {
        client.submit(_run_once, function, task, f"brainlvq-{make_unique_token()}", pure=False): task for task in tasks
    }
    for future in as_completed(pending, loop=client.loop):
        try:
            result = future.result()
        except CancelledError:
            raise
        except KilledWorker:
            result = _WORKER_DIED
        except Exception as error:
            result = WorkerFailure(f"the cluster returned no result ({type(error).__name__}: {error})")
        future.release()  # otherwise Dask recomputes it when its worker exits
        yield pending.pop(future), result


def _run_once[T, R](function: Callable[[T], R], task: T, event_name: str) -> R | WorkerFailure:
    """Run `task` unless an earlier attempt died, since Dask reschedules a fatal task on one worker after another."""
    from distributed import Event

    is_running = Event(event_name)
    try:
        if is_running.is_set():
            return _WORKER_DIED
        is_running.set()
        return function(task)
    finally:
        is_running.clear()
