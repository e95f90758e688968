"""Marks and lesion rejections on the review page."""

import re
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from browsers import in_every_browser
from phantoms import get_voxels
from selenium.webdriver import Keys

from brainlvq import segment_batch

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


def read_marks(path):
    return pd.read_csv(path, sep="\t", dtype=str, index_col="study")


def edit_labels_with_itk(path, replacements):
    """Rewrite a label image as int16, as ITK-SNAP does, with `replacements` from old label to new."""
    sitk.WriteImage(sitk.ChangeLabel(sitk.ReadImage(path, sitk.sitkInt16), replacements), path)


def get_lesion_figures(page):
    """Return the lesion count and load of the lesion list's heading."""
    count, load = re.match(r"(\d+) · (\S+) mL", page.get_text("#found-lesions .count")).groups()
    return int(count), float(load)


def test_conflicting_marks_are_both_kept_until_one_overrules(page, tmp_path):
    page.mark_study("ms", "fail", '=poor "fit"')
    page.set_reviewer("B")
    other_file = page.export_marks(tmp_path / "b.tsv")
    row = read_marks(other_file).loc["ms"]
    assert row[["mark", "note", "reviewer"]].tolist() == ["fail", "'" + '=poor "fit"', "B"]
    assert pd.Timestamp(row.time).tzname() == "UTC"

    page.replace_storage()
    page.mark_study("007", "fail", "mine")
    page.mark_study("ms", "pass", "fine")
    assert page.import_marks(other_file) == "Marks imported: 1. Reviewers disagree, and every mark is kept: ms."
    page.reload()
    assert page.get_marks() == {"007": "✗ fail note", "ms": "≠ conflict note"}
    assert page.get_value("#note") == "fine" and re.search('B: fail .* =poor "fit"', page.get_text("#other-marks"))
    assert page.import_marks(other_file).startswith("Marks imported: 0. Already here: 1.")
    merged = read_marks(page.export_marks(tmp_path / "merged.tsv"))
    assert merged.mark.dropna().to_dict() == {"007": "fail", "ms": "conflict"}

    page.click("#decide")
    decided_file = page.export_marks(tmp_path / "decided.tsv")
    page.replace_storage()
    assert page.import_marks(decided_file) == "Marks imported: 3."
    page.select_option("#filter", "pass")
    assert page.get_study_names() == ["ms"] and "overruled" in page.get_text("#other-marks")
    assert page.export_marks(tmp_path / "again.tsv").read_text() == decided_file.read_text()


def test_editing_a_note_keeps_conflict_decided_but_new_mark_reopens_it(page, tmp_path):
    page.mark_study("ms", "fail", "bad")
    overruled_storage, overruled_file = page.get_storage(), page.export_marks(tmp_path / "a.tsv")
    page.replace_storage()
    page.mark_study("ms", "pass")
    page.import_marks(overruled_file)
    page.click("#decide")
    page.press_keys("n", "agreed", Keys.ENTER)
    assert page.get_marks() == {"ms": "✓ pass note"}
    decided_file = page.export_marks(tmp_path / "b.tsv")

    page.replace_storage(overruled_storage)
    page.import_marks(decided_file)
    page.open_study("ms")
    page.press_keys("n", "!", Keys.ENTER)
    assert page.get_marks() == {"ms": "✓ pass note"} and len(page.get_value("#note")) == len("bad!")
    page.press_keys("u", "f", Keys.ENTER)
    assert page.get_marks() == {"ms": "≠ conflict note"}


def test_correcting_reviewer_name_keeps_ownership_of_marks(page, tmp_path):
    page.set_reviewer("Anm")
    page.mark_study("ms", "fail", "mine")
    misspelt_file = page.export_marks(tmp_path / "before.tsv")
    page.set_reviewer("Ann")
    assert page.get_value("#note") == "mine" and not page.get_texts("#other-marks li")
    page.mark_study("ms", "pass")
    page.import_marks(misspelt_file)
    row = read_marks(page.export_marks(tmp_path / "after.tsv")).loc["ms"]
    assert (row.mark, row.reviewer) == ("pass", "Ann")

    page.set_reviewer("Bob")  # another person at the same computer
    page.click("#switch-reviewer")
    assert page.get_value("#note") == "" and "Ann: pass" in page.get_text("#other-marks")
    page.mark_study("ms", "fail")
    assert page.get_marks() == {"ms": "≠ conflict note"}


@pytest.mark.parametrize("uses_button", [False, True])
def test_text_typed_after_fail_becomes_the_note(page, uses_button):
    page.open_study("ms")
    page.wait_until_enabled("#pass")
    page.click("#fail") if uses_button else page.press_keys("f")
    page.press_keys("poor mask", Keys.ENTER)
    assert (page.get_marks(), page.get_value("#note")) == ({"ms": "✗ fail note"}, "poor mask")
    page.open_study("broken", wait_for_slices=False)
    page.press_keys("f", Keys.DOWN)
    assert page.get_marks()["broken"] == "✗ fail" and page.get_text("#name") == page.get_study_names()[1]


@in_every_browser
def test_mark_on_failed_study_survives_moving_the_directory(load_page, batch_copy, tmp_path):
    page = load_page(batch_copy)
    page.mark_study("broken", "fail", "rescan")
    storage = page.get_storage()
    page.load(shutil.move(batch_copy, tmp_path / "moved"))
    if page.driver.name == "firefox":  # it has a separate storage for each file
        page.replace_storage(storage)
    assert page.get_marks() == {"broken": "✗ fail note"}


def test_spreadsheet_file_is_imported_and_invalid_rows_are_reported(page, batch, tmp_path):
    hashes = {name: row["labels_sha256"] for name, row in batch.rows.items()}
    rows = [
        ("ms", "Pass", 'two\r\nlines,\t"quoted" é', hashes["ms"], "2 | 1"),
        ("7", "FAIL ", "", hashes["007"], "1.0"),
        ("T1 only #é", "maybe", "", hashes["T1 only #é"], ""),
        ("P9", "pass", "", "0", ""),
        ("ms", "", "", hashes["ms"], "999"),
        ("ms", "", "", hashes["ms"], "03-Dec"),
    ]
    table = pd.DataFrame(rows, columns=["study", "mark", "note", "labels_sha256", "rejected_lesions"])
    table.to_csv(tmp_path / "a.tsv", sep="\t", index=False, encoding="utf-16", lineterminator="\r\n")
    assert page.import_marks(tmp_path / "a.tsv") == (
        'Marks imported: 2. Left out row 4, T1 only #é: the mark "maybe" is neither pass nor fail. '
        "Left out row 5, P9: no study on this page has that name. Left out row 6, ms: the study has no lesion 999. "
        'Left out row 7, ms: rejected_lesions "03-Dec" is not a list such as 3 | 7.'
    )
    assert page.get_marks() == {"ms": "✓ pass note", "007": "✗ fail"}
    assert page.import_marks(tmp_path / "a.tsv").startswith("Marks imported: 0. Already here: 2.")
    exported = read_marks(page.export_marks(tmp_path / "b.tsv"))
    assert exported.note["ms"] == 'two\nlines,\t"quoted" é'
    assert exported.rejected_lesions.dropna().to_dict() == {"ms": "1 | 2", "007": "1"}
    notice = page.import_marks(batch.directory / "volumes.tsv")
    assert notice == "Nothing was imported: volumes.tsv has no column mark or note."


def test_repeated_click_or_key_passes_no_other_study(page):
    first, second = page.get_study_names()[1:3]
    page.select_option("#filter", "unmarked")
    page.open_study(first)
    page.wait_until_enabled("#pass")
    page.create_actions().double_click(page.find_element("#pass")).send_keys(Keys.SPACE).perform()
    assert (page.get_marks(), page.get_text("#name")) == ({first: "✓ pass"}, first)
    page.run_script(
        "for (const key of 'pp') document.body.dispatchEvent(new KeyboardEvent('keydown', {key, bubbles: true}))"
    )
    assert page.get_text("#name") == second and first not in page.get_study_names()
    page.select_option("#filter", "all")
    assert page.get_marks() == {first: "✓ pass"}


def test_failed_hidden_or_undrawn_study_cannot_pass(load_page, batch_copy):
    next(batch_copy.glob("_review/ms-*/view-*.js")).unlink()
    page = load_page(batch_copy)
    page.press_keys("p")
    page.open_study("ms", wait_for_slices=False)
    page.wait_until(lambda: "slices are missing" in page.get_text("figure.large figcaption"))
    page.press_keys("p")
    page.open_study("007")
    page.wait_until_enabled("#pass")
    page.press_keys("/", "no such study", Keys.ENTER, "p", "f", "x")
    assert not page.get_texts("#study") and page.get_text("#no-match")
    page.press_keys("/", Keys.ESCAPE)
    assert len(page.get_study_names()) == 4 and page.get_marks() == {}


@in_every_browser
def test_rejection_updates_load_and_count_and_travels_with_the_marks(page, batch, tmp_path):
    volumes_ml = pd.read_csv(batch.directory / "ms/lesions.tsv", sep="\t").volume_ml
    automatic = len(volumes_ml), pytest.approx(volumes_ml.sum(), abs=0.06)
    reduced = len(volumes_ml) - 1, pytest.approx(volumes_ml.sum() - volumes_ml[0], abs=0.06)
    page.open_study("ms")
    page.press_keys("x")
    assert get_lesion_figures(page) == automatic and "Select a lesion" in page.get_text("#notice")
    page.press_keys("lx", "lxx")
    assert get_lesion_figures(page) == reduced and page.get_text(".rejected").startswith("lesion 1 ")
    assert page.get_text("#legend").endswith(f"lesion {page.get_text('#found-lesions .count').split(' · ')[1]}")
    exported = page.export_marks(tmp_path / "marks.tsv")
    assert read_marks(exported).rejected_lesions.dropna().to_dict() == {"ms": "1"}

    page.replace_storage()
    page.import_marks(exported)
    page.select_option("#filter", "rejected")
    page.click("#widen")
    load, count = page.get_texts("tbody .measure")[-2:]
    assert (int(count), float(load)) == reduced
    page.click("#widen")
    page.wait_until(lambda: page.get_texts(".rejected"))
    page.press_keys("lx")  # a second reviewer restores it
    page.import_marks(exported)
    assert get_lesion_figures(page) == automatic


def test_batch_applies_exported_rejections_once_as_a_hand_edit(load_page, batch, batch_copy, tmp_path):
    page = load_page(batch_copy)
    page.open_study("ms")
    page.press_keys("lx", "llx")
    expected_count, expected_ml = get_lesion_figures(page)
    numbers = get_voxels(nib.load(batch_copy / "ms/desc-lesions_dseg.nii.gz"))
    exported = page.export_marks(tmp_path / "marks.tsv")
    for _ in range(2):
        (row,) = segment_batch(batch.source, batch_copy, participant_label="ms", marks=exported, jobs=1)
    assert (row["status"], row["lesion_count"]) == ("edited", expected_count)
    assert row["lesion_ml"] == pytest.approx(expected_ml, abs=0.06)
    assert np.array_equal(get_voxels(nib.load(batch_copy / "ms/dseg.nii.gz")) == 4, ~np.isin(numbers, [0, 1, 3]))
    page.reload()
    page.open_study("ms")
    assert get_lesion_figures(page) == (expected_count, expected_ml) and not page.get_texts(".rejected")
    assert "edited" in page.get_text("#chips") and "Rejected lesions: 1, 3" in page.get_text("#other-marks")


def test_marks_on_edited_labels_no_longer_count(load_page, batch, batch_copy, tmp_path, monkeypatch):
    page = load_page(batch_copy)
    page.mark_study("007", "pass")
    page.mark_study("ms", "pass", "one false lesion")
    page.press_keys("lx")
    exported = page.export_marks(batch_copy / "marks.tsv")
    edit_labels_with_itk(batch_copy / "ms/dseg.nii.gz", {4: 3})
    edit_labels_with_itk(batch_copy / "007/dseg.nii.gz", {})
    edit_labels_with_itk(batch_copy / "T1 only #é/dseg.nii.gz", dict.fromkeys(range(1, 5), 0))
    segment_batch(batch.source, batch_copy, jobs=1)

    page.reload()
    page.open_study("ms")
    assert page.get_marks() == {"007": "✓ pass", "ms": "earlier note"} and not page.get_texts("#found-lesions")
    assert re.fullmatch("earlier labels.*: pass .* one false lesion Rejected lesions: 1", page.get_text("#other-marks"))
    assert read_marks(page.export_marks(tmp_path / "later.tsv")).rejected_lesions.isna().all()
    page.open_study("T1 only #é", wait_for_slices=False)
    assert "without any of its labels" in page.get_text("#warnings") and "edited" not in page.get_text("#chips")
    page.replace_storage()
    assert page.import_marks(exported).endswith("kept as earlier marks that do not count: ms.")

    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(re.search(r"```python\n(import pandas.*?)```", TUTORIAL.read_text(), re.DOTALL)[1], namespace)
    assert namespace["passed"].study.tolist() == ["007"]
