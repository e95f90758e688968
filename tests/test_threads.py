"""Tests of the shared limit on computing threads, and of result and error order."""

import subprocess
import sys
import threading
import time
import weakref

import pytest

from brainlvq.threads import map_in_threads, run_in_background

TIMEOUT_S = 30


@pytest.mark.parametrize("thread_count", [1, 2, 3])
def test_nested_and_background_work_stays_within_thread_count(monkeypatch, thread_count):
    monkeypatch.setenv("OMP_NUM_THREADS", str(thread_count))
    active_threads, active_counts = set(), []

    def square_number(number):
        active_threads.add(threading.get_ident())
        active_counts.append(len(active_threads))
        time.sleep(0.002)
        active_threads.remove(threading.get_ident())
        return number**2

    def sum_squares(count):
        get_last = run_in_background(lambda: square_number(count))
        return sum(map_in_threads(square_number, range(count))) + get_last()

    expected = [count * (count + 1) * (2 * count + 1) // 6 for count in range(8)]
    get_background = run_in_background(lambda: map_in_threads(sum_squares, range(8)))
    assert map_in_threads(sum_squares, range(8)) == get_background() == expected
    assert max(active_counts) <= thread_count


def test_background_task_uses_the_slot_of_the_waiting_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    has_started, barrier = threading.Event(), threading.Barrier(2, timeout=TIMEOUT_S)

    def run_pair():
        has_started.set()
        return map_in_threads(lambda _: barrier.wait(), range(2))

    get_arrivals = run_in_background(run_pair)
    assert has_started.wait(TIMEOUT_S)
    assert sorted(get_arrivals()) == [0, 1]


def test_first_error_in_item_order_is_raised_and_slots_are_released(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    barrier = threading.Barrier(2, timeout=TIMEOUT_S)

    def raise_error(number):
        barrier.wait()
        time.sleep(0.01 * (number == 0))
        raise ValueError(f"item {number}")

    for _ in range(3):
        with pytest.raises(ValueError, match="item 0"):
            map_in_threads(raise_error, range(6))


@pytest.mark.parametrize("thread_count", [1, 2])
def test_background_task_runs_once(monkeypatch, thread_count):
    monkeypatch.setenv("OMP_NUM_THREADS", str(thread_count))
    get_result = run_in_background(object)
    assert get_result() is get_result()


def test_idle_workers_release_results_and_exit(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    barrier = threading.Barrier(2, timeout=TIMEOUT_S)

    def get_thread(_):
        barrier.wait()
        return threading.current_thread(), threading.Event()

    results = map_in_threads(get_thread, range(2))
    (worker,) = {thread for thread, _ in results} - {threading.current_thread()}
    references = [weakref.ref(event) for _, event in results]
    del results
    assert [reference() for reference in references] == [None, None]
    worker.join(TIMEOUT_S)
    assert not worker.is_alive()


def test_process_exit_waits_for_uncollected_task(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    script = (
        "import threading, time; from brainlvq.threads import run_in_background; started = threading.Event()\n"
        "run_in_background(lambda: (started.set(), time.sleep(0.2), print('finished'))); started.wait()"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=TIMEOUT_S) == "finished\n"
