import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from dicom_files import IDENTIFIERS, write_series
from phantoms import get_voxels, make_image, make_phantom, reorient_image, write_study

from brainlvq import ExistingResultsError, InputError, Settings, segment_batch, segment_volume
from brainlvq.cli.batch import main
from brainlvq.io.writers.batch_files import get_record_directory

pytestmark = pytest.mark.usefixtures("in_process")

VOXEL_ML = 4.5**3 / 1000
T1_ONLY = "T1 only #é"


def read_table(path):
    return pd.read_csv(path, sep="\t", dtype={"study": str}, index_col="study")


def edit_labels(path):
    """Replace the lesions by one cube of 64 voxels in the right hemisphere, and return the saved file."""
    image = nib.load(path)
    labels = np.where(get_voxels(image) == 4, 3, get_voxels(image)).astype(np.int16)
    labels[20:24, 19:23, 18:22] = 4
    reorient_image(make_image(labels, image.affine), "LPS").to_filename(path)
    return path.read_bytes()


def test_batch_labels_equal_single_run(studies, finished):
    expected = get_voxels(segment_volume(studies / "007").labels)
    assert np.array_equal(get_voxels(nib.load(finished[0] / "007/dseg.nii.gz")), expected)


def test_table_has_row_for_every_study(finished):
    out, rows = finished
    written, returned = read_table(out / "volumes.tsv"), pd.DataFrame(rows).set_index("study")
    assert written.status.to_dict() == {"007": "done", "broken": "failed", T1_ONLY: "done"}
    assert list(written.columns) == list(returned.columns)
    pd.testing.assert_series_equal(written.GM_ml, returned.GM_ml)
    gm_count = np.count_nonzero(get_voxels(nib.load(out / "007/dseg.nii.gz")) == 2)
    assert written.GM_ml["007"] == pytest.approx(VOXEL_ML * gm_count)
    assert (written.contrasts["007"], written.voxel_size_mm["007"]) == ("T1+FLAIR", "4.5x4.5x4.5")
    assert np.isnan(written.lesion_ml[T1_ONLY])
    assert "T1.nii.gz" in written.cause["broken"] and "truncated" in written.cause["broken"]
    assert written.review_rank["broken"] == 1
    assert {path.name for path in out.iterdir()} == {
        *("007", T1_ONLY, "_review", "index.html", "structures.tsv", "volumes.tsv")
    }


def test_rerun_modifies_no_result_and_exits_1_for_failure(studies, finished, out_copy, contents, capsys):
    times = {path: path.stat().st_mtime_ns for path in out_copy.glob("*/**/*") if path.is_file()}
    assert main([str(studies), "-o", str(out_copy)]) == 1
    assert times == {path: path.stat().st_mtime_ns for path in times}
    assert contents(out_copy) == contents(finished[0])
    assert capsys.readouterr().err.startswith("broken failed: ")


def test_deleted_records_and_results_are_recreated(studies, finished, out_copy, contents):
    shutil.rmtree(out_copy / get_record_directory("007"))
    (out_copy / T1_ONLY / "report.json").unlink()
    calls = []
    segment_batch(studies, out_copy, progress=lambda row, *counts: calls.append((row["study"], *counts)))
    assert contents(out_copy) == contents(finished[0])
    assert calls == [("007", 1, 3), (T1_ONLY, 2, 3), ("broken", 3, 3)]


def test_hand_edit_is_kept_measured_and_drawn(studies, out_copy, contents):
    saved = edit_labels(out_copy / "007/dseg.nii.gz")
    (row,) = segment_batch(studies, out_copy, participant_label="007")
    assert (out_copy / "007/dseg.nii.gz").read_bytes() == saved
    assert (row["status"], row["lesion_count"], row["GM_fraction_ml"]) == ("edited", 1, None)
    assert row["lesion_ml"] == pytest.approx(64 * VOXEL_ML)
    structures = read_table(out_copy / "structures.tsv").loc["007"]
    assert (structures["Left-Lesion"], structures["Right-Lesion"]) == pytest.approx((0, row["lesion_ml"]))

    expected = contents(out_copy)
    next((out_copy / get_record_directory("007")).glob("view-*.js")).unlink()
    segment_batch(studies, out_copy, participant_label="007")
    assert contents(out_copy) == expected


def test_other_settings_are_rejected_until_overwrite(studies, finished, out_copy, contents):
    with pytest.raises(ExistingResultsError, match="seed=0, not 1"):
        segment_batch(studies, out_copy, seed=1)
    assert contents(out_copy) == contents(finished[0])
    segment_batch(studies, out_copy, participant_label="007", plain=True, overwrite=True)
    assert Settings.load(out_copy / "007/report.json").plain
    shutil.rmtree(out_copy / T1_ONLY)
    assert segment_batch(studies, out_copy, participant_label=T1_ONLY, plain=True)[0]["status"] == "done"


def test_overwrite_keeps_edit_and_says_so(studies, finished, out_copy, capsys):
    saved = edit_labels(out_copy / "007/dseg.nii.gz")
    assert main([str(studies), "-o", str(out_copy), "--participant-label", "007", "--overwrite", "--quiet"]) == 0
    assert capsys.readouterr().err == "warning: 007: dseg.nii.gz was kept as kept1-dseg.nii.gz\n"
    assert (out_copy / "007/kept1-dseg.nii.gz").read_bytes() == saved
    assert (out_copy / "007/dseg.nii.gz").read_bytes() == (finished[0] / "007/dseg.nii.gz").read_bytes()
    assert "kept1-dseg.nii.gz" in read_table(out_copy / "volumes.tsv").warnings["007"]


def test_dicom_option_exports_dicom_studies_and_warns_of_others(studies, tmp_path, capsys):
    root = shutil.copytree(studies / T1_ONLY, tmp_path / "studies/nifti").parent
    write_series(root / "series", make_phantom(block=(3, 3, 3))["T1"], 2, "T1", "T1")
    assert main([str(root), "-o", str(tmp_path / "out"), "--dicom", "--quiet"]) == 0
    notice, warning = capsys.readouterr().err.splitlines()
    assert "dicom/" in notice and "identity" in notice
    assert warning.startswith("warning: nifti: segmented without --dicom: ")
    assert [path.parent.name for path in tmp_path.glob("out/*/dicom")] == ["series"]


def test_study_with_new_inputs_fails_alone(studies, finished, out_copy, tmp_path, contents):
    changed = shutil.copytree(studies, tmp_path / "studies")
    shutil.copy(changed / "007/T1.nii.gz", changed / T1_ONLY)
    rows = {row["study"]: row for row in segment_batch(changed, out_copy)}
    assert "another T1" in rows[T1_ONLY]["cause"] and rows["007"]["status"] == "done"
    assert contents(out_copy / T1_ONLY) == contents(finished[0] / T1_ONLY)


def test_row_is_dropped_with_deleted_results_or_unlisted_failure(studies, tmp_path):
    root = shutil.copytree(studies, tmp_path / "studies")
    out = root / "results"
    segment_batch(root, out, plain=True)
    for directory in (root / "broken", root / "007", out / "007"):
        shutil.rmtree(directory)
    assert main([str(root), "-o", str(out), "--plain", "--quiet"]) == 0
    assert list(read_table(out / "volumes.tsv").index) == [T1_ONLY]


def test_ids_stay_text_and_nothing_is_written_outside_out(studies, tmp_path):
    ids = ["=1+1", "../<b>x</script>", "007"]
    manifest = tmp_path / "list.csv"
    manifest.write_text("id,t1,group\n" + "".join(f"{name},{studies / '007/T1.nii.gz'},{name}\n" for name in ids))
    rows = segment_batch(manifest, tmp_path / "out", plain=True, clusters=3)
    assert {row["study"]: row["status"] for row in rows} == dict.fromkeys(ids, "done")
    table = read_table(tmp_path / "out/volumes.tsv")
    assert set(table.index) == set(table.group) == {"'=1+1", *ids[1:]}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["list.csv", "out"]
    assert "<b>x" not in (tmp_path / "out/index.html").read_text()


def test_dicom_series_directories_merge_into_visits(tmp_path):
    root, images = tmp_path / "studies", make_phantom(block=(4, 4, 8))
    for visit, contrasts in (("a/first", ["T1", "FLAIR"]), ("a/second", ["T1"]), ("b", ["T1", "T2"])):
        for number, contrast in enumerate(contrasts, start=2):
            write_series(root / visit / f"SE{number}", images[contrast], number, contrast, contrast, visit)
    write_series(root / "b/SE9", images["T1"], 9, "T1 repeat", "T1", "b")
    rows = {row["study"]: row for row in segment_batch(root, tmp_path / "out", dry_run=True)}
    assert {name: row["status"] for name, row in rows.items()} == {
        "a/first": "ready",
        "a/second": "ready",
        "b": "problem",
    }
    assert rows["a/first"]["FLAIR_grid"].endswith("voxels of 6x6x12 mm") and "--prefer" in rows["b"]["cause"]
    (row,) = segment_batch(root, tmp_path / "out", dry_run=True, participant_label="b", prefer="repeat")
    assert row["T1"].endswith("#9") and row["T2"].endswith("#3")


def test_header_text_reaches_terminal_but_no_file(tmp_path, contents, capsys):
    root, image = tmp_path / "studies", make_phantom(block=(4, 4, 4))["T1"]
    for study, descriptions in {"unknown": ["SECRET"], "fine": ["T1 SECRET", "T1 +C SECRET", "T1 +C SECRET"]}.items():
        timing = "T1" if study == "fine" else None
        for number, description in enumerate([*descriptions, "scout SECRET"], start=1):
            slab = image.slicer[:, :, : 3 if number > 1 else None]
            write_series(root / study, slab, number, description, timing, study)
    assert main([str(root), "-o", str(tmp_path / "out"), "--dry-run"]) == 1
    printed = capsys.readouterr().out
    assert '#1 "SECRET"' in printed and "passed over: fine#4 (26 × 31 × 3, TR 2300 ms" in printed
    assert "SECRET" not in str(segment_batch(root, tmp_path / "out", dry_run=True))
    rows = segment_batch(root, tmp_path / "out", plain=True)
    assert [row["status"] for row in rows] == ["done", "failed"] and "no T1c is used" in rows[0]["warnings"]
    written = b"".join(contents(tmp_path / "out").values())
    assert not [text for text in ("SECRET", "Quillfeather", IDENTIFIERS["PatientID"]) if text.encode() in written]


def test_dry_run_lists_files_grids_and_problems_and_writes_nothing(studies, tmp_path, capsys):
    root = shutil.copytree(studies, tmp_path / "studies")
    (root / "007/T2.nii.gz").write_text("text")
    assert main([str(root), "-o", str(tmp_path / "out"), "--dry-run"]) == 1
    printed = capsys.readouterr().out
    shape = "x".join(map(str, nib.load(root / "007/FLAIR.nii.gz").shape))
    assert f"007/FLAIR.nii.gz  {shape} voxels of 4.5x4.5x4.5 mm" in printed
    assert "problem: " in printed and "3 studies: 1 ready, 2 with problems" in printed
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--participant-label", "007", "sub-99"], "sub-99"),
        (["--jobs", "0"], "jobs must be"),
        (["--clusters", "1"], "clusters must be"),
        (["--covariate", "site"], "covariate='site' is not a column"),
        (["--covariate", "Status"], "covariate='Status' is already a column"),
        (["--marks", "absent.tsv"], "absent.tsv"),
        (["--change"], "two visits"),
    ],
)
def test_rejected_batch_prints_one_line_and_writes_nothing(studies, tmp_path, capsys, options, message):
    arguments = [str(studies), "-o", str(tmp_path / "out"), "--save-settings", str(tmp_path / "settings.json")]
    assert main([*arguments, *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_settings_are_saved_only_if_batch_is_accepted(studies, out_copy, tmp_path):
    path = tmp_path / "settings.json"
    arguments = [str(studies), "-o", str(out_copy), "--participant-label", "007", "--save-settings", str(path)]
    assert main([*arguments, "--seed", "1"]) == 2 and not path.exists()
    assert main(arguments) == 0 and Settings.load(path) == Settings()


def test_flair_only_study_is_segmented_without_filled_t1(tmp_path, capsys):
    write_study(tmp_path / "studies/a", make_phantom("ms", block=(3, 3, 3)), ["FLAIR"])
    for _ in range(2):
        assert main([str(tmp_path / "studies"), "-o", str(tmp_path / "out"), "--filled"]) == 0
        assert capsys.readouterr().err.startswith("warning: a: segmented without --filled: ")
    row = read_table(tmp_path / "out/volumes.tsv").loc["a"]
    assert row.status == "done" and "--filled" in row.warnings
    assert not list(tmp_path.glob("out/a/*filled*"))


def test_unmanaged_output_directory_is_rejected(studies, tmp_path):
    (tmp_path / "index.html").write_text("the user's own page")
    with pytest.raises(ExistingResultsError, match=r"index\.html"):
        segment_batch(studies, tmp_path)
    with pytest.raises(InputError, match="is the directory of studies"):
        segment_batch(studies, studies)
    assert list(tmp_path.iterdir()) == [tmp_path / "index.html"]


def test_help_does_not_import_numpy():
    code = "import sys, brainlvq.cli.batch as cli; cli.build_parser().format_help(); print('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
