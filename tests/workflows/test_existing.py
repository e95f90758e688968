"""The policy for existing results, on a small set of files with a study's layout."""

import errno
import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from phantoms import get_voxels, make_image, read_files

from brainlvq import ExistingResultsError, OutputError, Settings, __version__
from brainlvq.io.images.nifti import encode_image
from brainlvq.io.writers.report import create_report
from brainlvq.io.writers.study_files import FILLED, LABELS, LESION_TABLE, MASK, REPORT
from brainlvq.workflows.existing import STUDY_LAYOUT, ResultFiles

LAYOUT = replace(STUDY_LAYOUT, required_keys=frozenset({"version", "settings", "warnings"}))


def save_files(directory, seed=0, *, prefix="", overwrite=False):
    """Save a result whose content depends on `seed`. With seed 1 it has one more file."""
    labels = np.random.default_rng(seed).integers(0, 5, (9, 10, 11), np.uint8)
    contents = dict.fromkeys((LABELS, MASK, FILLED)[: 2 + seed], encode_image(make_image(labels, np.eye(4))))
    contents[LESION_TABLE] = f"lesion\tvolume_ml\tx_mm\ty_mm\tz_mm\n{seed}\n".encode()
    files, settings = ResultFiles(directory, prefix, LAYOUT), Settings(seed=seed)
    report = create_report({"version": __version__, "settings": settings.to_dict(), "warnings": []})
    directory.mkdir(exist_ok=True)
    with files.lock():
        existing = None if overwrite else files.find_existing(settings, [*contents, REPORT], lambda report: None)
        return existing or files.publish(contents, report)


def edit_image(path):
    """Change one voxel, and save with the header that was read, as an editor does."""
    image = nib.load(path)
    labels = get_voxels(image).copy()
    labels[0, 0, 0] += 1
    nib.save(nib.Nifti1Image(labels, image.affine, image.header), path)
    return path.read_bytes()


@pytest.fixture
def out(tmp_path):
    save_files(tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize(("name", "size"), [*itertools.product([REPORT, LABELS], [None, 0, 200]), (LESION_TABLE, None)])
def test_unfinished_results_are_replaced(out, name, size):
    expected = read_files(out)
    (out / name).unlink() if size is None else os.truncate(out / name, size)
    assert save_files(out).status == "done" and read_files(out) == expected


def test_missing_colour_tables_are_restored(out):
    expected = read_files(out / "colours")
    shutil.rmtree(out / "colours")
    assert save_files(out).status == "kept" and read_files(out / "colours") == expected != {}


def test_edit_of_another_file_is_never_lost(out):
    edited = edit_image(out / MASK)
    (out / LESION_TABLE).unlink()
    assert save_files(out).status == "kept"
    (out / LABELS).unlink()
    with pytest.raises(ExistingResultsError, match="brain_mask"):
        save_files(out)
    assert (out / save_files(out, overwrite=True).backups[MASK]).read_bytes() == edited


def test_each_overwritten_edit_gets_own_backup(out):
    for number in (1, 2):
        edited = edit_image(out / LABELS)
        assert save_files(out).is_outdated
        (warning,) = save_files(out, overwrite=True).warnings
        assert warning.endswith(f"kept{number}-{LABELS}") and (out / f"kept{number}-{LABELS}").read_bytes() == edited


def test_edited_labels_without_report_are_rejected(out):
    edit_image(out / LABELS)
    (out / REPORT).unlink()
    with pytest.raises(ExistingResultsError, match=r"was edited.*keeps edited files"):
        save_files(out)


@pytest.mark.parametrize("name", [LABELS, REPORT, LESION_TABLE])
def test_file_of_another_program_is_never_lost(tmp_path, name):
    (tmp_path / name).write_text('{"by": "another program"}')
    with pytest.raises(ExistingResultsError, match=name):
        save_files(tmp_path)
    assert os.listdir(tmp_path) == [name]  # noqa: PTH208
    assert (tmp_path / save_files(tmp_path, overwrite=True).backups[name]).read_text() == '{"by": "another program"}'


def test_report_of_another_command_is_never_replaced(tmp_path):
    (tmp_path / REPORT).write_text('{"generator": "brainlvq segment-change"}')
    with pytest.raises(ExistingResultsError, match="another brainlvq command"):
        save_files(tmp_path, overwrite=True)


def test_overwrite_removes_stale_files_and_keeps_unrelated_ones(tmp_path, out):
    save_files(tmp_path, 1, prefix="sub-02_")
    (tmp_path / "notes.txt").write_text("mine")
    unrelated = read_files(tmp_path)
    save_files(tmp_path, 1)
    save_files(tmp_path, overwrite=True)
    assert read_files(tmp_path) == read_files(out) | unrelated


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_failure_at_any_step_of_writing_loses_nothing(out, monkeypatch, error):
    edit_image(out / LABELS)
    expected, names = read_files(out), set(out.iterdir())
    for failing_step in range(3 * len(expected)):  # for each file: one write and two moves
        with monkeypatch.context() as patch, pytest.raises((OutputError, KeyboardInterrupt)):
            steps = itertools.count()

            def wrap_with_failure(function, steps=steps, failing_step=failing_step):
                def run_step(*arguments):
                    function(*arguments)
                    if next(steps) == failing_step:
                        raise error

                return run_step

            patch.setattr(os, "fsync", wrap_with_failure(os.fsync))
            patch.setattr(Path, "replace", wrap_with_failure(Path.replace))
            save_files(out, overwrite=True)
        assert read_files(out) == expected and set(out.iterdir()) == names


def test_kill_at_any_step_leaves_files_of_one_run_and_rerun_finishes(tmp_path, out, monkeypatch):
    directory, states, move = tmp_path / "other", [], Path.replace
    save_files(directory, 1)
    old, new = read_files(directory), read_files(out)

    def copy_and_move(source, target):
        states.append(shutil.copytree(directory, tmp_path / str(len(states))))
        move(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_move)
        save_files(directory, overwrite=True)
    assert len(states) == len(old) + len(new)
    for state in states:
        present = read_files(state)
        assert present.items() <= old.items() or present.items() <= new.items()
        assert REPORT not in present or present == old
        save_files(state, overwrite=REPORT in present)
        assert read_files(state) == new and not list(state.glob(".*"))


def test_second_writer_waits_unless_its_prefix_differs(tmp_path, out, monkeypatch):
    directory, move, is_paused, may_resume = tmp_path / "other", Path.replace, threading.Event(), threading.Event()

    def pause_first_move(source, target):
        move(source, target)
        if not is_paused.is_set():
            is_paused.set()
            assert may_resume.wait(60)

    monkeypatch.setattr(Path, "replace", pause_first_move)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(save_files, directory, 1, overwrite=True)
        assert is_paused.wait(60)
        second = pool.submit(save_files, directory, overwrite=True)
        save_files(directory, prefix="sub-02_")
        with pytest.raises(TimeoutError):
            second.result(0.3)
        may_resume.set()
    assert first.result().status == second.result().status == "done"
    assert {name: data for name, data in read_files(directory).items() if "sub-02_" not in name} == read_files(out)
