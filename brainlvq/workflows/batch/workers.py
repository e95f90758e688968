"""Run tasks in local worker processes, each with its own pipe, so that a crash costs one task.

No library pool does this. pebble and the standard library re-run a script that has no `__main__` guard; loky fails
every pending task when one worker dies, and its workers outlive a killed parent and would race the rerun.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import IO, Any

from brainlvq.io.images.nibabel_import import import_nibabel_without_pydicom
from brainlvq.process import tune_process
from brainlvq.threads import get_cpu_count, get_thread_count

_MAX_DEFAULT_JOBS = 8  # each takes about 0.5 GB
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
)


@dataclass(frozen=True)
class WorkerFailure:
    """The result of a task whose worker exited without returning one."""

    cause: str


def run_locally[T, R](
    function: Callable[[T], R], tasks: Sequence[T], jobs: int | None
) -> Generator[tuple[T, R | WorkerFailure]]:
    """Yield each task with its result, in order of completion, from `jobs` processes that share the cores."""
    worker_count = max(1, min(jobs or min(get_cpu_count(), _MAX_DEFAULT_JOBS), len(tasks)))
    thread_count = max(1, min(get_thread_count(), get_cpu_count() // worker_count))
    workers = [_Worker(thread_count) for _ in range(worker_count)]
    idle_workers = SimpleQueue[_Worker]()
    for worker in workers:
        idle_workers.put(worker)

    def run_task(task: T) -> tuple[T, R | WorkerFailure]:
        worker = idle_workers.get()
        try:
            return task, worker.call(function, task)
        finally:
            idle_workers.put(worker)

    executor = ThreadPoolExecutor(worker_count)
    try:
        for future in as_completed([executor.submit(run_task, task) for task in tasks]):
            yield future.result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()
        executor.shutdown()


class _Worker:
    """One process, started on first use and restarted after it exits."""

    def __init__(self, thread_count: int) -> None:
        self._environment = dict(os.environ) | dict.fromkeys(_THREAD_VARIABLES, str(thread_count))
        self._environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # the caller's brainlvq
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def call[T, R](self, function: Callable[[T], R], task: T) -> R | WorkerFailure:
        with self._lock:
            if self._is_closed:
                return WorkerFailure("the batch was stopped")
            if self._process is None or self._process.poll() is not None:
                command = [sys.executable, "-P", "-m", __name__]
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=self._environment)
            process = self._process
        assert process.stdin and process.stdout
        try:
            _send_message((function, task), process.stdin)
            return pickle.load(process.stdout)
        except EOFError, OSError, ValueError, pickle.UnpicklingError:
            return WorkerFailure(_describe_exit(_stop_process(process)))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._process:
            _stop_process(self._process)


def _stop_process(process: subprocess.Popen[bytes]) -> int:
    """Close the worker's stdin, which makes it exit, and return its exit code."""
    assert process.stdin and process.stdout
    with suppress(OSError):
        process.stdin.close()
    exit_code = process.wait()
    process.stdout.close()
    return exit_code


def _describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"its worker process exited unexpectedly with status {exit_code}"
    hint = "; if memory ran out, use fewer jobs" if exit_code == -signal.SIGKILL else ""
    return f"its worker process was killed by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"


def _send_message(message: object, stream: IO[bytes]) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()


def _serve_requests() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    result_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # output of libraries must not corrupt the result stream
    tune_process()
    import_nibabel_without_pydicom()
    requests = SimpleQueue[tuple[Callable[[Any], Any], Any]]()
    threading.Thread(target=_receive_requests, args=(requests,), daemon=True).start()
    while True:
        function, task = requests.get()
        _send_message(function(task), result_stream)


def _receive_requests(requests: SimpleQueue[tuple[Callable[[Any], Any], Any]]) -> None:
    """Queue the requests on stdin, and exit as soon as it closes, even during a task."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    except EOFError:
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


if __name__ == "__main__":
    _serve_requests()
