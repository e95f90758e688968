"""Covariates and dates from manifests and BIDS tables."""

from datetime import date

import pytest

from brainlvq import InputError
from brainlvq.io.discovery.search import find_studies


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def read_column(tmp_path, heading, fields):
    rows = "".join(f"p{index};a.nii;{field}\n" for index, field in enumerate(fields))
    return find_studies(write_files(tmp_path, {"list.csv": f"id;t1;{heading}\n{rows}"}) / "list.csv")


def test_only_default_and_requested_columns_are_copied(tmp_path):
    text = "ID,T1,Surname,Site,AGE,Sex,Group,date\np1_visit2,a.nii,Smith,north,61.5,F,none,2024-01-31\n"
    (listing,), (warning,) = find_studies(write_files(tmp_path, {"list.csv": text}) / "list.csv", covariates=["site"])
    assert listing.covariates == {"age": 61.5, "sex": "F", "group": "none", "site": "north"}
    assert (listing.participant, listing.session, listing.date) == ("p1", "visit2", date(2024, 1, 31))
    assert "not used: Surname;" in warning


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (["61", "", "n/a", "-0.5"], [61, None, None, -0.5]),
        (["61,5", "70"], [61.5, 70]),
        (["1,250", "70"], ["1,250", "70"]),
        (["61", "89+"], ["61", "89+"]),
        (["01", "2"], ["01", "2"]),
        (["123456789012"], ["123456789012"]),
    ],
)
def test_column_is_numeric_only_if_every_field_is(tmp_path, fields, expected):
    assert [listing.covariates["age"] for listing in read_column(tmp_path, "age", fields)[0]] == expected


@pytest.mark.parametrize(
    "fields",
    [
        ["2024-02-01", "2024-12-31T09:30:00Z"],
        ["20240201", "2024/12/31"],
        ["01/02/2024", "31/12/2024"],
        ["2/1/24 0:00", "12/31/24 0:00"],
        ["1-Feb-24", "December 31, 2024"],
        ["01.02.2024", "2024-12-31"],
    ],
)
def test_dates_are_read_as_spreadsheets_save_them(tmp_path, fields):
    listings, warnings = read_column(tmp_path, "Date", fields)
    assert ([listing.date for listing in listings], warnings) == ([date(2024, 2, 1), date(2024, 12, 31)], [])


@pytest.mark.parametrize(
    ("fields", "expected", "message"),
    [
        (["01/02/2024", "03/04/2024"], [None, None], "day/month or month/day"),
        (["01/02/2024", "13/04/2024", "04/13/2024"], [None, None, None], "day/month or month/day"),
        (["2024-02-01", "2024-02-30"], [date(2024, 2, 1), None], "'2024-02-30'"),
    ],
)
def test_ambiguous_or_invalid_dates_are_not_guessed(tmp_path, fields, expected, message):
    listings, (warning,) = read_column(tmp_path, "date", fields)
    assert [listing.date for listing in listings] == expected and message in warning


def test_bids_tables_provide_covariates_and_dates(tmp_path):
    files = {
        "participants.tsv": "participant_id\tage\tsex\tname\tsite\nsub-01\t60\tF\tSmith\tA\nsub-02\tn/a\tM\tJones\tB\n",
        "sub-01/sub-01_sessions.tsv": "session_id\tacq_time\tage\nses-1\t2020-01-01T10:00:00\tn/a\nses-2\tn/a\t62\n",
        "sub-01/ses-2/sub-01_ses-2_scans.tsv": "filename\tacq_time\nfunc/x.nii\t2021-01-01\nanat/x.nii\t2022-03-04\n",
        **{f"sub-01/ses-{session}/anat/sub-01_ses-{session}_T1w.nii": "" for session in "12"},
        **{f"sub-{label}/anat/sub-{label}_T1w.nii": "" for label in ("02", "03")},
    }
    listings, warnings = find_studies(write_files(tmp_path, files), covariates=["site"])
    assert [(*listing.covariates.values(), listing.date) for listing in listings] == [
        (60, "F", "A", date(2020, 1, 1)),
        (62, "F", "A", date(2022, 3, 4)),
        (None, "M", "B", None),
        (None, None, None, None),
    ]
    assert warnings == []
    assert find_studies(tmp_path / "sub-02")[0][0].covariates == {"age": None, "sex": "M"}


def test_participants_table_serves_plain_directories(tmp_path):
    table = "participant_id\tsession_id\tage\np1\tvisit1\t60\np1\tvisit2\t61\np2\t\t70\np2\t\t71\n"
    files = {"participants.tsv": table, "p1_visit1/T1.nii": "", "p1_visit2/T1.nii": "", "p2/T1.nii": ""}
    assert [listing.covariates["age"] for listing in find_studies(write_files(tmp_path, files))[0]] == [60, 61, None]


def test_malformed_participants_table_is_a_warning(tmp_path):
    (listing,), (warning,) = find_studies(write_files(tmp_path, {"participants.tsv": "age\n60\n", "p1/T1.nii": ""}))
    assert listing.covariates == {} and "participant_id" in warning


@pytest.mark.parametrize(("source", "hint"), [("list.csv", "its columns are id, t1, site"), (".", "participants.tsv")])
def test_unknown_covariate_is_rejected(tmp_path, source, hint):
    write_files(tmp_path, {"list.csv": "id,t1,site\n1,T1.nii,A\n", "T1.nii": ""})
    with pytest.raises(InputError, match=f"covariate='sight'.*{hint}"):
        find_studies(tmp_path / source, covariates=["sight"])
