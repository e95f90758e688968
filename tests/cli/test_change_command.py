"""segment-change: its files, the policy for existing results, and bad input."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from dicom_files import write_series
from phantoms import get_voxels, make_phantom
from visits import add_plaques, simulate_follow_up, write_visit

from brainlvq import load_result, segment_change
from brainlvq.cli import volume
from brainlvq.cli.change import main
from brainlvq.io.discovery.search import find_studies
from brainlvq.io.writers.change_files import ALL_NAMES, LABELS
from brainlvq.workflows.pair import find_study_pair

STORED = Path(__file__).parents[1] / "stored/0.2.0/batch/_change/p01/visit2"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("change")
    write_visit(root / "a", make_phantom(), ["FLAIR"])
    write_visit(
        root / "b", simulate_follow_up(add_plaques(make_phantom(), (-26, -12, 32, 6), contrasts=["FLAIR"])), ["FLAIR"]
    )
    assert main([str(root / "a"), str(root / "b"), "-o", str(root / "out"), "-q"]) == 0
    return root


@pytest.fixture(scope="module")
def result(root):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        return segment_change(root / "a", root / "b")


@pytest.fixture
def out(root, tmp_path):
    return shutil.copytree(root / "out", tmp_path / "out")


@pytest.fixture
def run(root, out, capsys):
    def run(*options, visits="ab"):
        status = main([*(str(root / name) for name in visits), "-o", str(out), *options])
        return status, capsys.readouterr()

    return run


def test_the_api_on_one_thread_writes_the_commands_bytes(root, result, tmp_path):
    assert result.save(tmp_path).status == "done"
    assert read_files(tmp_path) == read_files(root / "out") and sorted(read_files(tmp_path)) == sorted(ALL_NAMES)
    header, row = (line.split("\t") for line in (tmp_path / "changes.tsv").read_text().splitlines())
    assert header == ["change", "kind", "volume_ml", "x_mm", "y_mm", "z_mm", "location", "lesion"] and row[:2] == [
        "1",
        "new",
    ]
    assert json.loads((tmp_path / "report.json").read_text())["brain_change_percent"] == result.brain_change_percent


def test_a_rerun_keeps_the_results_and_a_hand_edit(run, out):
    status, output = run()
    assert status == 0 and "left alone" in output.out and "Segmenting" not in output.out
    image = nib.load(out / LABELS)
    nib.Nifti1Image(np.zeros_like(get_voxels(image)), image.affine).to_filename(out / LABELS)
    before = read_files(out)
    status, output = run()
    assert status == 0 and "edited by hand" in output.err and read_files(out) == before


@pytest.mark.parametrize("missing_name", ["changes.tsv", LABELS, "report.json"])
def test_unfinished_results_are_finished(root, result, out, missing_name):
    (out / missing_name).unlink()
    assert result.save(out).status == "done" and read_files(out) == read_files(root / "out")


@pytest.mark.parametrize(
    ("options", "visits", "phrase"),
    [
        ((), "ba", "in the other order"),
        ((), "aa", "other inputs of the later visit"),
        (("--seed", "1"), "ab", "seed=0, not 1"),
        (("--plain",), "ab", "not to comparing visits"),
        (("--interval-days", "0"), "ab", "interval_days must be a positive number"),
        (("--interval-days", "nan"), "ab", "interval_days must be a positive number"),
        ((), ["a", "missing"], "no such "),
        ((), ["a", "b/FLAIR.nii.gz"], "a file, not a visit"),
    ],
)
def test_an_input_error_is_one_line_and_loses_nothing(root, run, out, options, visits, phrase):
    status, output = run(*options, visits=visits)
    (line,) = output.err.splitlines()
    assert status == 2 and phrase in line and read_files(out) == read_files(root / "out")


def test_visits_without_a_contrast_in_common_are_rejected(run, tmp_path):
    status, output = run(visits=["a", write_visit(tmp_path / "t1", make_phantom(), ["T1"])])
    assert status == 2 and "no contrast in common" in output.err


def test_another_programs_file_is_rejected_or_backed_up(result, run, out):
    (out / "report.json").write_text("mine")
    assert run()[0] == 2
    assert result.save(out, overwrite=True).backups == {"report.json": "kept1-report.json"}
    assert (out / "kept1-report.json").read_text() == "mine"


def test_neither_command_replaces_the_others_report(root, run, out, marked_result):
    assert volume.main([str(root / "a"), "-o", str(out), "-q", "--overwrite"]) == 2
    assert read_files(out) == read_files(root / "out")
    shutil.rmtree(out)
    marked_result.save(out)
    before = read_files(out)
    status, output = run("--overwrite")
    assert status == 2 and "another brainlvq command" in output.err and read_files(out) == before


def test_results_among_the_studies_are_not_taken_for_one(root):
    assert [listing.name for listing in find_studies(root)[0]] == ["a", "b"]


def test_an_interval_adds_rates_to_existing_results_without_segmenting(run, out):
    status, output = run("--interval-days", "730.5")
    assert status == 0 and "per year" in output.out and "Segmenting" not in output.out
    loaded = load_result(out)
    assert loaded.interval_days == 730.5
    assert loaded.brain_change_percent_per_year == pytest.approx(loaded.brain_change_percent / 2, abs=1e-3)


def test_the_interval_comes_from_dated_names_bids_or_dicom(root, tmp_path):
    dated = [shutil.copytree(root / "a", tmp_path / name) for name in ("p1_2020-01-01", "p1_2020-03-01")]
    assert find_study_pair(*dated).interval_days == 60 and find_study_pair(*dated, 7).interval_days == 7
    backwards = find_study_pair(*dated[::-1])
    assert backwards.interval_days is None and "60 days before the earlier" in backwards.warnings[0]

    sessions = [shutil.copytree(root / "a", tmp_path / "sub-1" / name / "anat") for name in ("ses-1", "ses-2")]
    (tmp_path / "sub-1/sub-1_sessions.tsv").write_text("session_id\tacq_time\nses-1\t2020-01-01\nses-2\t2020-01-11\n")
    assert find_study_pair(*sessions).interval_days == 10

    for name, date in (("first", "20200101"), ("second", "20210101")):
        write_series(tmp_path / name, make_phantom(block=(4, 4, 4))["FLAIR"], 1, "FLAIR", "FLAIR", AcquisitionDate=date)
    assert find_study_pair(tmp_path / "first", tmp_path / "second").interval_days == 366
    assert find_study_pair(tmp_path / "first", tmp_path / "first").interval_days is None


def test_a_loaded_result_equals_the_computed_one_and_saves_the_same_bytes(root, result, tmp_path):
    loaded = load_result(root / "out")
    assert (loaded.changes, loaded.lesions, loaded.warnings) == (result.changes, result.lesions, result.warnings)
    for name in ("labels", "earlier_lesions", "later_lesions", "earlier_aligned"):
        assert np.array_equal(get_voxels(getattr(loaded, name)), get_voxels(getattr(result, name)))
    assert loaded.save(tmp_path).status == "done" and read_files(tmp_path) == read_files(root / "out")


def test_a_result_stored_by_0_2_0_opens_whole():
    loaded, stored_report = load_result(STORED), json.loads((STORED / "report.json").read_text())
    assert loaded.report.items() >= stored_report.items() and loaded.settings.seed == 3
    assert loaded.brain_change_percent == -0.882 and len(loaded.changes) == 5 and loaded.picture().width > 0
    assert np.count_nonzero(get_voxels(loaded.labels) == 1) * 4.5**3 / 1000 == pytest.approx(stored_report["new_ml"])
    assert loaded.lesions is loaded.later_lesion_ml is loaded.earlier_aligned is loaded.interval_days is None
