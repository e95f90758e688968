"""Worker crashes, kills of the whole batch, jobs that share an output directory, and Dask on loopback."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from brainlvq import InputError, segment_batch
from brainlvq.threads import get_cpu_count
from brainlvq.workflows.batch import summary, workers
from brainlvq.workflows.batch.cluster import connect_scheduler, run_on_cluster
from brainlvq.workflows.batch.workers import WorkerFailure, run_locally

KILL_SELF = "__import__('os').kill(__import__('os').getpid(), 9)"
TIMEOUT_SECONDS = 300


def start_batch(studies, output_directory, *options):
    command = [sys.executable, "-m", "brainlvq.cli.batch", studies, "-o", output_directory, "--quiet", "-j1", *options]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def list_workers(parent_pid):
    """Return the worker processes. Python 3.14 may start a resource tracker as another child."""
    children = psutil.Process(parent_pid).children()
    return [child for child in children if not has_exited(child) and workers.__name__ in child.cmdline()]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_statuses(output_directory):
    return [line.split("\t")[3] for line in (output_directory / "volumes.tsv").read_text().splitlines()[1:]]


def test_dead_worker_costs_one_task_and_workers_share_the_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    get_threads = "print('noise') or __import__('os').environ['OMP_NUM_THREADS']"
    results = dict(run_locally(eval, ["1", KILL_SELF, "2", get_threads, "3"], jobs=2))
    assert "killed by signal 9" in results.pop(KILL_SELF).cause
    assert results == {"1": 1, "2": 2, "3": 3, get_threads: str(min(8, max(1, get_cpu_count() // 2)))}
    assert list_workers(os.getpid()) == []


def test_killed_worker_leaves_failed_row_until_rerun(studies, finished, out_copy, contents, in_process):
    batch = start_batch(studies, out_copy, "--participant-label", "broken")
    wait_until(lambda: list_workers(batch.pid))
    (worker,) = psutil.Process(batch.pid).children()  # the progress bar starts no process
    worker.kill()
    assert "broken failed: its worker process was killed" in batch.communicate()[1]
    assert (batch.returncode, read_statuses(out_copy)) == (1, ["done", "done", "failed"])
    segment_batch(studies, out_copy)
    assert contents(out_copy) == contents(finished[0])


def test_batch_killed_at_random_points_ends_with_same_files(studies, finished, tmp_path, contents, in_process):
    def kill_batch_at(file_count):
        batch = start_batch(studies, tmp_path)
        wait_until(lambda: sum(len(names) for *_, names in tmp_path.walk()) >= file_count or batch.poll() is not None)
        children = list_workers(batch.pid) if batch.returncode is None else []
        batch.kill()
        batch.communicate()
        wait_until(lambda: all(map(has_exited, children)))

    for file_count in sorted(random.Random(0).sample(range(5, len(contents(finished[0])) - 2), 2)):
        kill_batch_at(file_count)
    segment_batch(studies, tmp_path)
    assert contents(tmp_path) == contents(finished[0])


def test_interrupted_batch_lists_unfinished_studies(studies, tmp_path):
    batch = start_batch(studies, tmp_path)
    wait_until(lambda: list_workers(batch.pid))
    batch.send_signal(signal.SIGTERM)
    (line,) = batch.communicate()[1].splitlines()
    assert "interrupted" in line and batch.returncode == 1
    assert read_statuses(tmp_path) == ["unfinished"] * 3


def test_concurrent_scripts_without_main_guard_share_directory(studies, finished, out_copy, tmp_path, contents):
    for name in ("volumes.tsv", "structures.tsv", "index.html"):
        (out_copy / name).unlink()
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, brainlvq\n"
        "rows = brainlvq.segment_batch(sys.argv[1], 'out', jobs=1, participant_label=sys.argv[2:])\n"
        "print(*(row['status'] for row in rows))\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    jobs = [
        subprocess.Popen([sys.executable, script, studies, *labels], cwd=tmp_path, **pipes)
        for labels in (["007"], ["T1 only #é", "broken"])
    ]
    assert [job.communicate() for job in jobs] == [("done\n", ""), ("done failed\n", "")]
    assert contents(out_copy) == contents(finished[0])


def test_summary_includes_study_that_finishes_while_it_is_written(finished, out_copy, monkeypatch, contents):
    record_path = next((out_copy / "_review").glob("007-*/record.json"))
    hidden_path = record_path.rename(record_path.with_name("hidden"))
    write_table = summary.write_shared_table

    def write_table_while_other_job_finishes(*arguments):
        if hidden_path.exists():
            hidden_path.rename(record_path)
        write_table(*arguments)

    monkeypatch.setattr(summary, "write_shared_table", write_table_while_other_job_finishes)
    summary.write_summary(out_copy, ())
    assert contents(out_copy) == contents(finished[0])


@pytest.fixture(scope="module")
def scheduler():
    from distributed import LocalCluster

    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        yield cluster.scheduler_address


def test_dask_writes_same_files_as_local_workers(studies, finished, scheduler, out_copy, contents, monkeypatch):
    shutil.rmtree(out_copy / "T1 only #é")
    monkeypatch.chdir(out_copy.parent)  # the workers have another working directory
    assert segment_batch(studies, "out", scheduler=scheduler, jobs=2) == finished[1]
    assert contents(out_copy) == contents(finished[0])


def test_task_that_kills_its_dask_worker_fails_alone_after_two_attempts(scheduler, tmp_path):
    fatal_task = f"open({str(tmp_path / 'attempts')!r}, 'ab', 0).write(b'x') and {KILL_SELF}"
    with connect_scheduler(scheduler) as client:
        results = dict(run_on_cluster(eval, [fatal_task, "1", "2", "3", "4"], client))
    assert isinstance(results.pop(fatal_task), WorkerFailure)
    assert results == {"1": 1, "2": 2, "3": 3, "4": 4}
    assert (tmp_path / "attempts").read_text() == "xx"


def test_killed_scheduler_ends_batch_with_one_line(studies, tmp_path):
    code = (
        "import sys, distributed\n"
        "cluster = distributed.LocalCluster(n_workers=0, host='127.0.0.1', dashboard_address='127.0.0.1:0')\n"
        "print(cluster.scheduler_address, flush=True)\n"
        "while len(cluster.scheduler.tasks) < 3: __import__('time').sleep(0.01)\n"
    )
    with subprocess.Popen([sys.executable, "-c", code + KILL_SELF], stdout=subprocess.PIPE, text=True) as scheduler:
        batch = start_batch(studies, tmp_path, "--scheduler", scheduler.stdout.readline().strip())
        try:
            (line,) = batch.communicate(timeout=TIMEOUT_SECONDS)[1].splitlines()
        finally:
            batch.kill()
            scheduler.kill()
    assert "scheduler was lost" in line and batch.returncode == 1
    assert read_statuses(tmp_path) == ["unfinished"] * 3


def test_invalid_scheduler_address_is_rejected_before_any_output(studies, tmp_path):
    with pytest.raises(InputError, match="no Dask scheduler"):
        segment_batch(studies, tmp_path / "out", scheduler="nonsense://")
    assert not (tmp_path / "out").exists()
