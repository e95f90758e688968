"""segment-batch --marks."""

import csv
import io
import json

import nibabel as nib
import numpy as np
import pytest
from phantoms import get_voxels, make_image

from brainlvq import InputError, segment_batch
from brainlvq.io.writers.batch_files import Record
from brainlvq.workflows.batch.marks import read_rejections

HASHES = {"007": "a" * 64, "008": "a" * 64, "1-2": "b" * 64, "=é": "c" * 64}
RECORDS = [Record({"study": name}, labels_sha256=digest) for name, digest in HASHES.items()]
HEADER = ["study", "mark", "note", "labels_sha256", "rejected_lesions", "all_marks"]


def write_marks(path, rows, delimiter="\t", encoding="utf-8", header=HEADER):
    """Write (study, labels_sha256, rejected_lesions) rows, with a multi-line note and a long history."""
    text = io.StringIO()
    lines = [[name, "pass", 'a, "b";\nc.nii', digest, numbers, '[{"a":1}]' * 20_000] for name, digest, numbers in rows]
    csv.writer(text, delimiter=delimiter).writerows([header, *lines])
    path.write_bytes(text.getvalue().encode(encoding))
    return path


@pytest.mark.parametrize(
    ("delimiter", "encoding"), [("\t", "utf-8"), ("\t", "utf-16"), (";", "cp1252"), (",", "utf-8-sig")]
)
def test_marks_are_read_as_spreadsheets_save_them(tmp_path, delimiter, encoding):
    rows = [("7", "a" * 64, "3 | 12"), ("008", "a" * 64, ""), ("02-Jan", "b" * 64, "3.0"), ("'=é", "d" * 64, "1, 2")]
    rejections, warnings = read_rejections(write_marks(tmp_path / "m", rows, delimiter, encoding), HASHES, RECORDS)
    assert rejections == {"007": {"a" * 64: {3, 12}}, "1-2": {"b" * 64: {3}}, "=é": {"d" * 64: {1, 2}}}
    assert warnings == []


@pytest.mark.parametrize("digest", ["a" * 64, "e" * 64])
def test_row_without_unique_study_is_not_applied(tmp_path, digest):
    rejections, (warning,) = read_rejections(write_marks(tmp_path / "m", [("x", digest, "1")]), HASHES, RECORDS)
    assert rejections == {} and "no study is named 'x'" in warning


@pytest.mark.parametrize("field", ["3-5", "3.12", "all", "0", "-1"])
def test_invalid_lesion_numbers_are_rejected(tmp_path, field):
    with pytest.raises(InputError, match="line 3: rejected_lesions="):
        read_rejections(write_marks(tmp_path / "m", [("007", "a" * 64, field)]), HASHES, RECORDS)


def test_marks_without_rejections_column_apply_nothing(tmp_path):
    path = write_marks(tmp_path / "m", [("007", "a" * 64, "A")], header=[*HEADER[:4], "reviewer", "all_marks"])
    rejections, (warning,) = read_rejections(path, HASHES, RECORDS)
    assert rejections == {} and "rejected_lesions" in warning


def test_rejection_is_applied_once_as_hand_edit(studies, finished, out_copy, tmp_path, contents, in_process):
    before = finished[1][0]
    marks = write_marks(tmp_path / "marks.csv", [("7", before["labels_sha256"], "1")], ";", "utf-16")
    (row,) = segment_batch(studies, out_copy, participant_label="007", marks=marks)
    assert (row["status"], row["lesion_count"]) == ("edited", before["lesion_count"] - 1)
    assert "marks" not in (row["warnings"] or "")
    old, new = (get_voxels(nib.load(out / "007/dseg.nii.gz")) for out in (finished[0], out_copy))
    assert np.array_equal(old != new, get_voxels(nib.load(finished[0] / "007/desc-lesions_dseg.nii.gz")) == 1)
    automatic = json.loads((out_copy / "007/report.json").read_text())["automatic"]
    assert automatic["volumes_ml"]["lesion"] == before["lesion_ml"]

    expected = contents(out_copy)
    assert segment_batch(studies, out_copy, participant_label="007", marks=marks) == [row]
    assert contents(out_copy) == expected


@pytest.mark.parametrize("case", ["other hash", "unseen edit", "unknown number"])
def test_rejection_of_other_labels_is_never_applied(studies, finished, out_copy, tmp_path, in_process, case):
    path = out_copy / "007/dseg.nii.gz"
    if case == "unseen edit":
        image = nib.load(path)
        labels = get_voxels(image).copy()
        labels[20:24, 19:23, 18:22] = 4
        make_image(labels, image.affine).to_filename(path)
    expected = path.read_bytes()
    digest = "f" * 64 if case == "other hash" else finished[1][0]["labels_sha256"]
    marks = write_marks(tmp_path / "marks.tsv", [("007", digest, "1 | 999" if case == "unknown number" else "1")])
    (row,) = segment_batch(studies, out_copy, participant_label="007", marks=marks)
    assert path.read_bytes() == expected and row["cause"] is None and "not applied" in row["warnings"]
