"""segment-batch --change."""

import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pathspec
import pytest
from phantoms import get_voxels, make_phantom
from visits import add_plaques, simulate_follow_up

from brainlvq import ExistingResultsError, segment_batch
from brainlvq.cli.batch import main
from brainlvq.io.discovery.search import find_studies
from brainlvq.io.writers.tables import read_table

pytestmark = pytest.mark.usefixtures("in_process")

FIRST_PAIR, SECOND_PAIR = "_change/sub-1/ses-10/anat", "_change/sub-1/ses-11/anat"
LEFT, RIGHT = (-26, -12, 32, 6), (26, -40, 28, 8)


def get_scan_path(root, subject, session):
    return root / f"sub-{subject}/ses-{session}/anat/sub-{subject}_ses-{session}_FLAIR.nii.gz"


def read_pairs(out):
    return read_table(out / "changes.tsv", numbers=True)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """One participant with a new lesion at each follow-up, one with unordered visits, and one with unreadable ones."""
    root = tmp_path_factory.mktemp("visits")
    scans = {
        "2": make_phantom(),
        "10": simulate_follow_up(add_plaques(make_phantom(), LEFT, contrasts=["FLAIR"])),
        "11": add_plaques(make_phantom(noise=2), LEFT, RIGHT, contrasts=["FLAIR"]),
    }
    for subject, session in [*(("1", name) for name in scans), ("2", "a"), ("2", "b"), ("3", "1"), ("3", "2")]:
        (path := get_scan_path(root, subject, session)).parent.mkdir(parents=True)
        scans[session]["FLAIR"].to_filename(path) if subject == "1" else path.touch()
    sessions = "session_id\tacq_time\nses-2\t2021-03-01T10:00:00\nses-10\t2022-03-01\nses-11\t2022-03-31\n"
    (root / "sub-1/sub-1_sessions.tsv").write_text(sessions)
    return root


@pytest.fixture(scope="module")
def compared(dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("compared") / "out"
    return out, segment_batch(dataset, out, change=True, jobs=1)


@pytest.fixture
def out(compared):
    copy = shutil.copytree(compared[0], compared[0].with_name("copy"))
    yield copy
    shutil.rmtree(copy)


def test_each_pair_has_a_row_and_a_failure_affects_no_other(compared):
    out, rows = compared
    done, _, unordered, unreadable = table = read_pairs(out)
    assert (done["earlier_study"], done["study"], done["status"]) == ("sub-1_ses-2", "sub-1_ses-10", "done")
    assert (done["new_count"], done["gone_count"], done["folder"]) == (1, 0, FIRST_PAIR)
    assert done["later_lesion_ml"] == pytest.approx(done["earlier_lesion_ml"] + done["new_ml"])
    assert [row["kind"] for row in read_table(out / FIRST_PAIR / "changes.tsv")] == ["new"]
    assert '4 0 220 160 1 1 1 "gone"' in (out / FIRST_PAIR / "colours/change_itksnap.label").read_text()
    assert unordered["status"] == "failed" and "unclear; name the visits by number" in unordered["cause"]
    assert unreadable["status"] == "failed" and "could not be segmented" in unreadable["cause"]
    assert [row["change"]["study"] for row in rows if row["change"]] == [row["study"] for row in table]
    assert f"{FIRST_PAIR}/change.png" in (out / "index.html").read_text()


def test_intervals_are_written_and_dates_are_not(compared, contents):
    first, second = read_pairs(compared[0])[:2]
    assert (first["interval_days"], second["interval_days"]) == (365, 30)
    expected_rate = second["brain_change_percent"] * 365.25 / 30
    assert second["brain_change_percent_per_year"] == pytest.approx(expected_rate, abs=1e-3)
    assert not any(b"2022-03" in content for content in contents(compared[0]).values())


def test_a_lesion_keeps_its_number_through_three_visits(compared):
    rows, (first, second) = read_table(compared[0] / "lesion_tracks.tsv", numbers=True), read_pairs(compared[0])[:2]
    volumes = np.reshape([row["volume_ml"] for row in rows], (-1, 3))
    assert [(row["lesion"], row["elapsed_days"]) for row in rows[:3]] == [(1, 0), (1, 365), (1, 395)]
    expected = [[0, first["new_ml"], first["new_ml"]], [0, 0, second["new_ml"]]]
    assert volumes[volumes[:, 0] == 0] == pytest.approx(np.array(expected))


def test_the_files_are_ignored_by_bids_and_by_discovery(compared, dataset, tmp_path):
    ignored = pathspec.GitIgnoreSpec.from_lines((compared[0] / ".bidsignore").read_text().splitlines())
    assert all(map(ignored.match_file, ("changes.tsv", "lesion_tracks.tsv", f"{FIRST_PAIR}/desc-change_dseg.nii.gz")))
    shutil.copytree(compared[0] / "_change", shutil.copytree(dataset, tmp_path / "all") / "_change")
    assert len(find_studies(tmp_path / "all")[0]) == 7


@pytest.mark.parametrize("label", ["1", "sub-1_ses-10", "sub-1_ses-2"])
def test_a_run_for_a_subset_keeps_every_row_and_result(dataset, compared, out, contents, label):
    modified = (out / FIRST_PAIR / "report.json").stat().st_mtime_ns
    assert main([str(dataset), "-o", str(out), "--change", "--participant-label", label, "-q"]) == 0
    assert contents(out) == contents(compared[0]) and (out / FIRST_PAIR / "report.json").stat().st_mtime_ns == modified


def test_a_replaced_scan_makes_its_pair_outdated_until_it_is_redone(dataset, out, tmp_path):
    studies = shutil.copytree(dataset, tmp_path / "studies")
    make_phantom(noise=2)["FLAIR"].to_filename(get_scan_path(studies, "1", "11"))
    segment_batch(studies, out, participant_label="sub-1_ses-11", overwrite=True)
    valid, outdated = read_pairs(out)[:2]
    assert (valid["status"], outdated["status"], outdated["new_count"]) == ("done", "outdated", None)
    assert "sub-1_ses-11 changed" in outdated["cause"] and "ses-11" not in (out / "lesion_tracks.tsv").read_text()
    segment_batch(studies, out, participant_label="sub-1_ses-11", change=True)
    redone = read_pairs(out)[1]
    assert (redone["status"], redone["new_count"], redone["gone_count"]) == ("done", 0, 1)


def test_a_lesion_erased_by_hand_is_no_longer_new(dataset, out):
    image = nib.load(path := out / "sub-1/ses-11/anat/sub-1_ses-11_dseg.nii.gz")
    labels = get_voxels(image).copy()
    right_half = labels[labels.shape[0] // 2 :]
    assert (right_half == 4).any()
    right_half[right_half == 4] = 3
    nib.Nifti1Image(labels, image.affine).to_filename(path)
    segment_batch(dataset, out, participant_label="sub-1_ses-11")
    assert read_pairs(out)[1]["status"] == "outdated"
    segment_batch(dataset, out, participant_label="sub-1_ses-11", change=True)
    redone = read_pairs(out)[1]
    assert (redone["status"], redone["new_count"]) == ("done", 0) and redone["later_lesion_ml"] > 0.4


def test_a_dry_run_shows_the_pairs_and_an_unclear_order(dataset, tmp_path, capsys):
    assert main([str(dataset), "-o", str(tmp_path / "out"), "--change", "--dry-run"]) == 1
    output = capsys.readouterr().out
    assert "compared with sub-1_ses-2" in output and "the order of sub-2_ses-a, sub-2_ses-b is unclear" in output
    assert not (tmp_path / "out").exists()


def test_the_table_of_segment_change_is_not_replaced(dataset, compared, tmp_path):
    shutil.copy(compared[0] / FIRST_PAIR / "changes.tsv", tmp_path)
    with pytest.raises(ExistingResultsError, match="not written by a batch"):
        segment_batch(dataset, tmp_path, change=True)


def test_a_pair_stored_by_0_2_0_keeps_its_files_and_its_row(tmp_path, contents):
    root = shutil.copytree(Path(__file__).parents[2] / "stored/0.2.0", tmp_path / "stored")
    (stored_row,), stored_files = read_pairs(root / "batch"), contents(root / "batch/_change")
    segment_batch(root / "studies", root / "batch", participant_label="p01", seed=3, template=True, change=True)
    (row,) = read_pairs(root / "batch")
    assert row.items() >= (stored_row | {"warnings": row["warnings"]}).items() and row["later_lesion_ml"] is None
    assert contents(root / "batch/_change") == stored_files
