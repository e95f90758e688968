"""Batches that earlier releases wrote; see tests/stored/README.md."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest

from brainlvq import Settings, segment_batch
from brainlvq.io.writers.batch_files import GROUP_MEAN, read_record
from brainlvq.workflows.batch.summary import write_summary

STORED = Path(__file__).parents[2] / "stored"
RECORD_PATHS = sorted(STORED.glob("*/batch/_review/*/*.json"))


def assert_columns_preserved(old_directory, new_directory, name, except_columns=()):
    old, new = (
        pd.read_csv(directory / name, sep="\t", index_col="study") for directory in (old_directory, new_directory)
    )
    columns = old.columns.difference(["cause", "warnings", "review_rank", "cohort_distance", *except_columns])
    pd.testing.assert_frame_equal(new[columns], old[columns])


@pytest.mark.parametrize("path", RECORD_PATHS, ids=lambda path: str(path.relative_to(STORED)))
def test_stored_record_keeps_every_field(path):
    stored = json.loads(path.read_text())
    expected = stored if path.name == "record.json" else {"row": stored}
    expected.pop("method", None)  # report.json has the same entries
    record = read_record(path.parent, path.name)
    assert expected.items() <= asdict(record).items()
    assert record.get_path(path.parents[2]) == path


@pytest.mark.parametrize("text", ["", "[]", "3", "{}", '{"row": null}', '{"row": {"study": "a"}}'])
def test_corrupt_record_reads_as_missing(tmp_path, text):
    (tmp_path / "record.json").write_text(text)
    assert read_record(tmp_path) is None


def test_batch_of_0_1_0_keeps_results_and_figures(tmp_path, contents, in_process):
    old, root = STORED / "0.1.0/batch", shutil.copytree(STORED / "0.1.0", tmp_path / "stored")
    rows = segment_batch(root / "studies.csv", root / "batch", settings=Settings.load(root / "settings.json"))
    assert [row["status"] for row in rows] == ["edited", "failed", "done"]
    assert "brainlvq 0.1.0" in rows[2]["warnings"]
    assert contents(old / "kept").items() <= contents(root / "batch/kept").items()
    assert (root / "batch/edited/dseg.nii.gz").read_bytes() == (old / "edited/dseg.nii.gz").read_bytes()
    assert_columns_preserved(old, root / "batch", "volumes.tsv")
    assert (root / "batch/kept1-volumes.tsv").read_bytes() == (old / "volumes.tsv").read_bytes()


def test_batch_of_0_2_0_keeps_results_and_tables(tmp_path, contents, in_process):
    old, root = STORED / "0.2.0/batch", shutil.copytree(STORED / "0.2.0", tmp_path / "stored")
    settings = Settings.load(root / "settings.json")
    for run in (
        lambda: write_summary(root / "batch", ()),  # as a job on other participants does
        lambda: segment_batch(root / "studies", root / "batch", settings=settings, change=True),
    ):
        run()
        for name in ("volumes.tsv", "structures.tsv", "changes.tsv"):
            assert_columns_preserved(old, root / "batch", name)
    for subdirectory in ("p01", "p02", "_change"):
        assert contents(old / subdirectory).items() <= contents(root / "batch" / subdirectory).items()
    assert (root / "batch" / GROUP_MEAN).is_file() and not list((root / "batch").glob("kept*"))
