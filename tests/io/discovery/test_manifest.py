import pytest

from brainlvq import InputError
from brainlvq.io.discovery.inputs import select_inputs
from brainlvq.io.discovery.search import find_studies

CLEAN = "id,t1,flair\n007,a/x.nii,a/y.nii\nZoë,b/é.nii,\n"
VARIANTS = {
    "clean": CLEAN.encode(),
    "excel": b"\xef\xbb\xbf" + CLEAN.replace(",", ";").replace("\n", "\r\n").encode() + b";;\r\n;;\r\n",
    "windows-1252": CLEAN.encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-32": CLEAN.encode("utf-32"),
    "named": CLEAN.replace("id,", "Subject name,").encode(),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "headings": CLEAN.replace("id,t1,flair", "Subject ID,T1w path,T2-FLAIR").encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "title rows": f"sep=,\nMS cohort; T1, FLAIR\n\n{CLEAN}\n\n# checked\n".encode(),
    "backslashes": CLEAN.replace("/", "\\").encode(),
    "not available": CLEAN.replace(",\n", ",n/a\n").encode(),
    "short row": CLEAN.replace(",\n", "\n").encode(),
    "other columns": ',FLAIR,T1 date,participant_id,T1\n0,a/y.nii,"1,2",007,a/x.nii\n1,,,Zoë,"b/é.nii"\n'.encode(),
}


def read_manifest(tmp_path, content):
    path = tmp_path / "studies.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return find_studies(path)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_reads_as_the_clean_file(tmp_path, variant):
    assert {
        listing.name: select_inputs(listing).inputs for listing in read_manifest(tmp_path, VARIANTS[variant])[0]
    } == {
        "007": {"T1": tmp_path / "a/x.nii", "FLAIR": tmp_path / "a/y.nii"},
        "Zoë": {"T1": tmp_path / "b/é.nii"},
    }


def test_directory_column_is_searched_and_explicit_fields_win(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("run-1_T1.nii", "run-2_T1.nii", "FLAIR.nii"):
        (tmp_path / "a" / name).touch()
    (listing,), _ = read_manifest(tmp_path, "id,session,folder,t1\n7,pre,a,a/run-2_T1.nii\n")
    assert (listing.name, listing.output_subdirectory) == ("7_pre", "7/pre")
    assert [path.name for path in select_inputs(listing).inputs.values()] == ["run-2_T1.nii", "FLAIR.nii"]


@pytest.mark.parametrize("headings", ["t1c,lesion_mask", "T1 post,Lesion mask", "T1+C,lesionmask"])
def test_post_contrast_and_lesion_mask_columns_are_recognised(tmp_path, headings):
    (tmp_path / "list.csv").write_text(f"id,{headings}\n1,a.nii,b.nii\n")
    assert find_studies(tmp_path / "list.csv")[0][0].explicit_sources == {
        "T1c": tmp_path / "a.nii",
        "lesion_mask": tmp_path / "b.nii",
    }


def test_misspelt_column_is_reported(tmp_path):
    assert "fliar" in read_manifest(tmp_path, "id,t1,fliar\n1,a.nii,b.nii\n")[1][0]


def test_row_without_scans_fails_alone(tmp_path):
    listings, _ = read_manifest(tmp_path, "id,t1\n1,a.nii\n2,\n")
    assert listings[0].problem is None and "line 3" in listings[1].problem


@pytest.mark.parametrize("identifier", ["../x", "/etc", "..", ".", "a\\..\\b", ".hidden", "é" * 300])
def test_id_becomes_one_visible_directory(tmp_path, identifier):
    (listing,), _ = read_manifest(tmp_path, f"id,t1\n{identifier},a.nii\n")
    assert listing.name == identifier
    assert not listing.output_subdirectory.startswith(".") and not set(listing.output_subdirectory) & set("/\\")
    (tmp_path / listing.output_subdirectory).mkdir()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header row"),
        ("1,a.nii\n2,b.nii\n", "no header row"),
        ("id,t1\n", "no studies"),
        ("id,t1,T1w\n1,a.nii,b.nii\n", "mean the same"),
        ("id,t1\n,a.nii\n", "line 2: the ID is empty"),
        ("id,t1\n1,a,b.nii\n", "line 2: 3 fields, but the header has 2"),
        ('id,t1\n1,"a.nii\n2,b.nii\n', "unclosed quote"),
        ("id,t1\n1,a.nii\n1,b.nii\n", "share"),
        ("id,t1\na/b,a.nii\na_b,b.nii\n", "share"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x00\x00!\x00\x90", "save a spreadsheet as CSV"),
    ],
)
def test_invalid_manifest_is_rejected_with_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read_manifest(tmp_path, content)
