"""Marks and views that 0.1.0 and 0.2.0 stored; see tests/stored/README.md."""

import json
import shutil
from pathlib import Path

import pytest
from selenium.webdriver import Keys

from brainlvq import Settings, segment_batch
from brainlvq.io.writers.batch_files import read_records
from brainlvq.workflows.batch.marks import read_rejections

STORED = Path(__file__).parents[1] / "stored"
SPREADSHEETS = Path(__file__).parent / "spreadsheets"  # exported.txt, as LibreOffice Calc 7.4 saves it


@pytest.fixture(scope="module")
def rerun_batch_0_1(tmp_path_factory):
    root = shutil.copytree(STORED / "0.1.0", tmp_path_factory.mktemp("rerun") / "stored")
    segment_batch(root / "studies.csv", root / "batch", settings=Settings.load(root / "settings.json"), jobs=1)
    return root / "batch"


@pytest.fixture
def batch_0_2(rewrite_page, tmp_path):
    return rewrite_page(shutil.copytree(STORED / "0.2.0/batch", tmp_path / "batch"))


def test_marks_and_contact_sheets_of_0_1_open(load_page, rewrite_page, rerun_batch_0_1, tmp_path):
    directory = shutil.copytree(STORED / "0.1.0/batch", tmp_path / "batch")
    page = load_page(directory)
    for name in ("failed", "kept"):
        page.click(f"th[title={name}]")
        page.press_keys("n", "from before")
        page.click("#fail")

    rewrite_page(directory)
    page.reload()
    assert page.get_marks() == {"failed": "✗ fail note", "kept": "✗ fail note"}
    page.open_study("kept", wait_for_slices=False)
    assert page.get_value("#note") == "from before" and page.get_texts("#sheets h3") == ["FLAIR", "T1"]
    page.wait_until(lambda: page.run_script("return [...document.images].every((image) => image.naturalWidth)"))

    shutil.rmtree(directory)
    shutil.copytree(rerun_batch_0_1, directory)
    page.reload()
    notice = page.import_marks(STORED / "0.1.0/marks.tsv")
    assert notice == "Marks imported: 2. Reviewers disagree, and every mark is kept: kept."
    assert page.get_marks() == {"failed": "✗ fail note", "edited": "✗ fail note", "kept": "≠ conflict note"}
    assert 'marks.tsv: pass =fine, "as is"' in page.get_text("#other-marks")
    page.open_study("edited")
    assert len(page.get_texts("#found-lesions li")) == 2 and page.get_texts("#contrasts button") == ["T1", "FLAIR"]


def test_marks_of_0_2_open_from_storage_and_from_file(load_page, batch_0_2):
    expected = {"p01/visit1": "✓ pass note", "p02": "✓ pass note"}
    page = load_page(batch_0_2)
    assert page.import_marks(STORED / "0.2.0/marks.tsv").startswith("Marks imported: 3.")
    assert page.get_marks() == expected
    page.replace_storage(json.loads((STORED / "0.2.0/local_storage.json").read_text()))
    assert page.get_marks() == expected and page.get_value("#reviewer") == "A"
    page.set_reviewer("Ann")
    page.open_study("p02")
    assert page.get_value("#note") == "lesion added" and "Ann: fail" in page.get_text("#other-marks")
    assert page.import_marks(STORED / "0.2.0/marks.tsv") == "Marks imported: 0. Already here: 3."


def test_conflict_decided_in_0_2_stays_decided(load_page, batch_0_2, tmp_path):
    directory = shutil.copytree(STORED / "0.2.0/batch", tmp_path / "old")
    page = load_page(directory)
    page.mark_study("p02", "fail")
    page.import_marks(STORED / "0.2.0/marks.tsv")
    page.click("#decide")
    shutil.copy(batch_0_2 / "index.html", directory)
    page.reload()
    page.open_study("p02")
    page.press_keys("n", "still", Keys.ENTER)
    assert page.get_marks()["p02"] == "✗ fail note"


def test_views_and_change_of_0_2_open(load_page, batch_0_2):
    page = load_page(batch_0_2)
    page.open_study("p02")
    parts = [text.split()[0] for text in page.get_texts("#found-tumour li")]
    page.click(f"#found-tumour li:nth-child({parts.index('enhancing') + 1}) button")
    assert "· enhancing ·" in page.get_text("#readout")
    assert page.get_texts("#legend span") == ["non-enhancing core", "oedema", "enhancing"]
    page.open_study("p01/visit2")
    row_count = len((batch_0_2 / "_change/p01/visit2/changes.tsv").read_text().splitlines()) - 1
    assert len(page.get_texts("#found-change ol li")) == row_count > 0
    page.press_keys("e")
    assert page.get_texts("#no-earlier-scan") and not page.get_texts("#earlier, #change-error")


def test_methods_for_batch_with_t1c_match_its_reports(load_page, batch_0_2):
    reports = [json.loads(path.read_text()) for path in batch_0_2.glob("p0*/**/report.json")]
    scan_count = sum(len(report["bias_field"]) for report in reports)
    page = load_page(batch_0_2)
    page.click("#show-methods")
    methods = page.get_text("#paragraphs")
    assert any("T1c" in report["inputs"] for report in reports) and "T1c" not in methods.partition(". ")[0]
    for claim in (
        f"{scan_count} scans used for the tissues",
        "Subcortical structures",
        "and oedema (n = 1)",
        "MNI152",
        "1 pair",
    ):
        assert claim in methods


@pytest.mark.parametrize("path", sorted(SPREADSHEETS.glob("*.?sv")), ids=lambda path: path.stem)
def test_marks_saved_by_libreoffice_import_unchanged(load_page, batch_0_2, tmp_path, path):
    page = load_page(batch_0_2)
    assert page.import_marks(path) == "Marks imported: 2."
    assert page.export_marks(tmp_path / "marks.tsv").read_bytes() == (SPREADSHEETS / "exported.txt").read_bytes()
    rejections, warnings = read_rejections(path, ["p01/visit1", "p01/visit2", "p02"], read_records(batch_0_2))
    assert ({name: [*numbers.values()] for name, numbers in rejections.items()}, warnings) == (
        {"p01/visit1": [{1, 3}], "p01/visit2": [{2}]},
        [],
    )
