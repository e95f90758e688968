import errno
import gzip
import io
import json
import logging
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from unittest.mock import Mock

import nibabel as nib
import numpy as np
import pytest
from phantoms import get_voxels, make_phantom, write_study

from brainlvq import FitError, Settings, __version__
from brainlvq.cli.volume import main

COMMAND = [sys.executable, "-m", "brainlvq.cli.volume"]


def run_main(*arguments):
    try:
        return main([str(argument) for argument in arguments])
    except SystemExit as error:
        return error.code


def run_process(*arguments, threads=1, limits=()):
    def apply_limits():
        for limit, value in limits:
            resource.setrlimit(limit, (value, value))

    environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": str(threads)}
    return subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, env=environment, preexec_fn=apply_limits
    )


def test_command_writes_api_labels_and_prints_volumes(tmp_path, marked_files, marked_result, capsys):
    options = [word for name, path in reversed(marked_files.items()) for word in (f"--{name.lower()}", path)]
    assert run_main(*options, "-o", tmp_path) == 0
    np.testing.assert_array_equal(get_voxels(nib.load(tmp_path / "dseg.nii.gz")), get_voxels(marked_result.labels))
    printed = capsys.readouterr()
    assert printed.err == ""
    assert "Reading" in printed.out
    assert f"{marked_result.volumes_ml['GM']:.2f}" in printed.out
    assert run_main(marked_files["T1"].parent, "-o", tmp_path) == 0
    assert "left alone" in capsys.readouterr().out
    assert run_main(*options, "-o", tmp_path, "--seed", 1) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert run_main(*options[-2:], "-o", tmp_path, "--plain", "--overwrite", "--quiet") == 0
    assert capsys.readouterr() == ("", "")


def test_sole_post_contrast_scan_is_reference_and_lesion_mask_may_be_empty(tmp_path, capsys):
    study = make_phantom(block=(3, 3, 3))
    study |= {"t1ce": study["T1"], "mask": nib.Nifti1Image(0 * get_voxels(study["truth"]), study["T1"].affine)}
    files = write_study(tmp_path / "in", study, ["t1ce", "FLAIR", "mask", "truth"])
    assert run_main(tmp_path / "in", "--lesion-mask", files["mask"], "--corrected", "-o", tmp_path / "out") == 0
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (list(report["inputs"]), report["reference"]) == (["T1c", "FLAIR", "lesion_mask"], "T1c")
    assert "ce-contrast_desc-corrected_T1w.nii.gz" in report["outputs"]
    assert report["passed_over"] == [{"name": str(files["truth"]), "reason": "a label map"}]
    assert f"passed over: {files['truth']}: a label map" in capsys.readouterr().out


def test_option_chooses_between_candidates(tmp_path, capsys):
    t1 = write_study(tmp_path / "in", names=["T1", "T2"])["T1"]
    second = shutil.copy(t1.rename(t1.with_name("T1_run-1.nii.gz")), t1.with_name("T1_run-2.nii.gz"))
    assert run_main(t1.parent, "-o", tmp_path / "out") == 2
    assert "--t1" in capsys.readouterr().err
    assert run_main(t1.parent, "--t1", second, "--plain", "--clusters", 3, "-o", tmp_path / "out") == 0
    assert "T2.nii.gz" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("sub-01_ses-1_run-2_T1w", "sub-01_ses-1_"), ("sub-01_T1w", "sub-01_"), ("sub-01_T1w_brain", "")],
)
def test_bids_name_adds_prefix(tmp_path, marked_files, name, prefix):
    t1 = shutil.copy(marked_files["T1"], tmp_path / f"{name}.nii.gz")
    assert run_main("--t1", t1, "--plain", "--clusters", 3, "-o", tmp_path / "out") == 0
    assert run_main(tmp_path, "--plain", "--clusters", 3, "-o", tmp_path / "out") == 0
    assert [path.name for path in tmp_path.glob("out/*report.json")] == [f"{prefix}report.json"]


def test_special_characters_in_paths_and_read_only_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = write_study("é $HOME [v1.2] %s", names=["T1"])["T1"].parent
    directory.chmod(0o555)
    assert run_main(directory, "--plain", "-o", "ü $x/a.b") == 0
    directory.chmod(0o755)
    assert {str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("*.gz")} == {str(directory), "ü $x/a.b"}
    assert os.listdir(directory) == ["T1.nii.gz"]  # noqa: PTH208


def test_path_that_locale_cannot_encode_is_escaped(tmp_path, marked_files, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert run_main("--t1", marked_files["T1"], "--plain", "-o", tmp_path / "Zoë") == 0
    assert rb"Zo\xeb" in sys.stdout.buffer.getvalue()


def test_settings_are_saved_and_reused(tmp_path, marked_files):
    saved, common = tmp_path / "settings.json", ["--t1", marked_files["T1"], "--plain", "-o", tmp_path / "out"]
    assert (
        run_main(
            *common,
            "--clusters",
            8.0,
            "--m",
            3,
            "--weights",
            "3,2,1" + ",0" * 62,
            "--probabilities",
            "--save-settings",
            saved,
        )
        == 0
    )
    expected = Settings(plain=True, clusters=8, m=3, weights=(3, 2, 1), probabilities=True)
    assert Settings.load(saved) == Settings.load(tmp_path / "out" / "report.json") == expected
    assert run_main(*common, "--settings", saved) == 0
    assert run_main(*common, "--settings", saved, "--clusters", 9, "--overwrite") == 0
    assert Settings.load(tmp_path / "out" / "report.json") == expected.updated(clusters=9)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "--t1"),
        (["--mask", "T1"], "--t1"),
        (["T1"], "not a study "),
        (["absent"], "absent"),
        (["--t1", "T1", "--t2", "new\nline\x1b[2J.nii"], r"new\nline\x1b[2J.nii: no such file"),
        (["--t1", "T1", "--t1", "T1"], "twice"),
        (["--t1", "T1", "--mask", ""], "empty"),
        (["--t1", "T1", "--clusters", "many"], "'auto' or an integer"),
        (["--t1", "T1", "--clusters", "100000"], "3 to 64"),
        (["--t1", "T1", "--engine", "kmeans"], "owlvq"),
        (["--t1", "T1", "--engine", "fcm", "--weights", "linear"], "not to engine fcm"),
        (["--t1", "T1", "--weights", "cubic"], "list of numbers"),
        (["--t1", "T1", "--dicom"], "not a DICOM series"),
        (["--flair", "FLAIR", "--filled"], "needs a T1"),
        (["--t1", "T1", "--settings", "absent.json"], "absent.json"),
    ],
)
def test_bad_usage_is_one_line_and_writes_nothing(tmp_path, marked_files, capsys, arguments, cause):
    outputs = "-o", tmp_path / "out", "--save-settings", tmp_path / "settings.json"
    assert run_main(*(marked_files.get(word, word) for word in arguments), *outputs) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("error", [FitError("the fit collapsed"), MemoryError(), IndexError("a\nbug")])
def test_failure_exits_with_1_and_one_line(tmp_path, marked_files, capsys, monkeypatch, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr("brainlvq.segment.pipeline.run_pipeline", raise_error)
    assert run_main("--t1", marked_files["T1"], "-o", tmp_path / "out") == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_verbose_logs_stage_times_and_traceback(tmp_path, marked_files, capsys, monkeypatch):
    monkeypatch.setattr("brainlvq.workflows.study.save_analysis", Mock(side_effect=IndexError("a bug")))
    assert run_main("--t1", marked_files["T1"], "--plain", "--verbose", "-o", tmp_path) == 1
    logged = capsys.readouterr().err
    assert {"reading", "clustering", "writing"} <= set(re.findall(r": ([a-z ]+): \d+\.\d\d s\n", logged))
    assert "Traceback" in logged and logged.splitlines()[-1].startswith("segment-volume: error: IndexError")
    assert not logging.getLogger("brainlvq").handlers


def test_version_is_printed(capsys):
    assert run_main("--version") == 0
    assert __version__ in capsys.readouterr().out


@pytest.mark.parametrize("command", ["volume", "compare"])
def test_help_does_not_import_numpy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", f"brainlvq.cli.{command}", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "argparse" in done.stderr
    assert "numpy" not in done.stderr


def test_one_thread_and_two_write_the_same_bytes(tmp_path, marked_files):
    scans = marked_files["T1"].parent
    for threads in (1, 2):
        assert run_process(scans, "--probabilities", "-o", tmp_path / str(threads), threads=threads).returncode == 0
    for path in (tmp_path / "1").glob("*.*"):
        assert path.read_bytes() == (tmp_path / "2" / path.name).read_bytes(), path.name


@pytest.mark.parametrize(("side", "cause"), [(20000, "over the limit"), (1000, "truncated")])
def test_huge_header_is_rejected_within_memory_and_time_limits(tmp_path, side, cause):
    header = make_phantom()["T1"].header
    header.set_data_shape((side,) * 3)
    header.set_data_dtype(np.uint8)
    noise = np.random.default_rng(0).bytes(2_000_000)
    (tmp_path / "T1.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4) + noise, 1))
    limits = [(resource.RLIMIT_AS, 1500 * 2**20), (resource.RLIMIT_CPU, 20)]
    done = run_process("--t1", tmp_path / "T1.nii.gz", "-o", tmp_path / "out", limits=limits)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, cause in line) == (2, True)


def test_full_disk_leaves_no_file(tmp_path, marked_files):
    done = run_process("--t1", marked_files["T1"], "--plain", "-o", tmp_path, limits=[(resource.RLIMIT_FSIZE, 50_000)])
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "cannot be written" in line) == (1, True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_interruption_is_one_line(tmp_path, marked_files, capsys, monkeypatch, stop):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(stop))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    status = run_main("--t1", marked_files["T1"], "--plain", "-o", tmp_path)
    signal.signal(signal.SIGINT, before)
    assert status == 1
    assert "interrupted" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "error",
    [
        ImportError("libscipy_openblas.so: failed to map segment from shared object"),
        RuntimeError("can't start new thread"),
        RuntimeError("Exception thrown in SimpleITK new_Image:\nFailed to allocate memory for image."),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
    ],
)
def test_allocation_failure_is_reported_as_out_of_memory(tmp_path, marked_files, capsys, monkeypatch, error):
    monkeypatch.setattr("brainlvq.io.loading._read_voxels", Mock(side_effect=error))
    assert run_main("--t1", marked_files["T1"], "-o", tmp_path) == 1
    assert "error: out of memory" in capsys.readouterr().err
