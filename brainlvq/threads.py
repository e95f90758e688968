"""Thread parallelism with one process-wide limit on the number of threads that compute at once.

Callers split their work independently of the thread count, so results do not depend on it.
"""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

_MAX_THREADS = 8  # memory bandwidth is the limit beyond this
_IDLE_TIMEOUT_S = 0.5  # an idle worker exits after this, so that none remains in a caller's process


def get_cpu_count() -> int:
    """Return the number of cores that this process may run on."""
    return os.process_cpu_count() or 1


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS if it is set, or else the number of usable cores, clipped to 1 to 8."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(int(requested) if requested.isdigit() else get_cpu_count(), _MAX_THREADS))


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return `[function(item) for item in items]`, computed by the calling thread and any free threads."""
    items = list(items)
    if len(items) < 2 or get_thread_count() < 2:
        return [function(item) for item in items]
    return _TaskGroup([partial(function, item) for item in items]).collect_results()


def run_in_background[Result](function: Callable[[], Result]) -> Callable[[], Result]:
    """Start `function` as soon as a thread is free, and return a function that waits for its result.

    If `function` has not started by then, the waiting thread runs it.
    """
    group = _TaskGroup([function])
    return lambda: group.collect_results()[0]


class _TaskGroup[Result]:
    """Tasks that are started in order, by worker threads and by the thread that collects the results.

    A worker needs one of `get_thread_count() - 1` slots, which all groups share. A thread that waits for workers
    releases its own slot and takes over that of the last worker. It never waits for a slot, so nesting cannot deadlock.
    """

    def __init__(self, tasks: list[Callable[[], Result]]) -> None:
        self._futures: list[Future[Result]] = [Future() for _ in tasks]
        self._pending = deque(zip(tasks, self._futures, strict=True))
        self._active_worker_count = self._waiter_count = 0
        self.slot_count = get_thread_count() - 1
        if self.slot_count:
            with _pool.lock:
                _pool.open_groups[self] = None
                _pool.wake_worker()

    def collect_results(self) -> list[Result]:
        """Run the pending tasks, wait for the others, and return all results or raise the first task's error."""
        self._run_pending_tasks()
        with _pool.lock:
            if self._active_worker_count:
                self._waiter_count += 1
                _pool.used_slot_count -= 1
                _pool.wake_worker()
                _pool.worker_finished.wait_for(lambda: not self._active_worker_count)
        return [future.result() for future in self._futures]

    def run_in_worker(self) -> None:
        """Take a slot and run the pending tasks. The pool's lock must be held, and is released meanwhile."""
        _pool.used_slot_count += 1
        self._active_worker_count += 1
        _pool.wake_worker()
        _pool.lock.release()
        try:
            self._run_pending_tasks()
        finally:
            _pool.lock.acquire()
            self._active_worker_count -= 1
            _pool.used_slot_count += -1 if self._active_worker_count else self._waiter_count - 1

    def _run_pending_tasks(self) -> None:
        while True:
            with _pool.lock:
                if len(self._pending) < 2:
                    _pool.open_groups.pop(self, None)
                if not self._pending:
                    return
                task, future = self._pending.popleft()
            try:
                future.set_result(task())
            except BaseException as error:  # with KeyboardInterrupt too, running tasks end before the caller cleans up
                future.set_exception(error)
                with _pool.lock:
                    self._pending.clear()
                if isinstance(error, KeyboardInterrupt):  # an earlier task's error must not hide it
                    self._futures = [future]


class _WorkerPool:
    """The worker threads, which are reused: a study has about 100 groups, and starting a thread blocks the caller."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self.lock = threading.Lock()  # guards all counts and queues, those of the groups too
        self.worker_finished, self._work_available = threading.Condition(self.lock), threading.Condition(self.lock)
        self.open_groups: dict[_TaskGroup, None] = {}  # those with pending tasks, oldest first
        self.used_slot_count = self._worker_count = self._busy_worker_count = 0

    def wake_worker(self) -> None:
        """Wake or start one worker if a group can use it. `lock` must be held."""
        if not self._find_runnable_group():
            return
        if self._worker_count > self._busy_worker_count:
            self._work_available.notify()
            return
        with suppress(RuntimeError):  # at the system's thread limit, the collecting thread runs the tasks
            threading.Thread(target=self._run_worker, daemon=True).start()
            self._worker_count += 1

    def finish_running_tasks(self) -> None:
        """Wait for tasks whose results nobody collects, since libraries must not be unloaded while they run."""
        with self.lock:
            self.worker_finished.wait_for(lambda: not self._busy_worker_count)
            self.open_groups.clear()

    def _find_runnable_group(self) -> _TaskGroup | None:
        return next((group for group in self.open_groups if self.used_slot_count < group.slot_count), None)

    def _run_worker(self) -> None:
        with self.lock:
            while group := self._work_available.wait_for(self._find_runnable_group, _IDLE_TIMEOUT_S):
                self._busy_worker_count += 1
                group.run_in_worker()
                del group  # an idle worker must not keep its results alive
                self._busy_worker_count -= 1
                self.worker_finished.notify_all()
            self._worker_count -= 1


_pool = _WorkerPool()
atexit.register(_pool.finish_running_tasks)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset_state)
