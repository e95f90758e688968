"""Which studies are consecutive visits."""

import pytest

from brainlvq import InputError
from brainlvq.io.discovery.search import find_studies
from brainlvq.io.discovery.visits import find_visit_pairs, order_visits
from brainlvq.workflows.batch.pairs import build_dry_run_row


@pytest.mark.parametrize(
    "names",
    [
        ["ses-1", "ses-2", "ses-10"],
        ["ses-baseline", "ses-followup"],
        ["screening", "Baseline", "follow-up", "followup2", "Follow_up_10"],
        ["ses-pre", "ses-post"],
        ["ses-M00", "ses-M06", "ses-M120"],
        ["bl", "2weeks", "month6", "1y"],
        ["2019-12-31", "20200102", "2020-01-02T1530"],
        ["", "visit2", "visit3"],
        ["", "followup"],
    ],
)
def test_visits_are_put_in_order(names):
    assert order_visits(names[::-1]) == list(range(len(names)))[::-1]


@pytest.mark.parametrize(
    "names",
    [
        ["ses-a", "ses-b"],
        ["ses-1", "ses-01"],
        ["01-02-2020", "02-01-2021"],
        ["31012020", "01022020"],
        ["visit2", "month6"],
        ["followup", "2020-01-02"],
        ["12months", "year1"],
        ["", "visit1"],
        ["", "baseline"],
        ["2020-13-01", "2020-01-01"],
        ["patient1", "patient2"],
    ],
)
def test_an_order_that_is_not_certain_is_not_guessed(names):
    assert order_visits(names) is None


def list_pairs(source):
    listed = find_studies(source)[0]
    return [(pair.earlier and pair.earlier.name, pair.later.name) for pair in find_visit_pairs(listed, listed)]


def create_studies(root, *directories):
    for directory in directories:
        (root / directory).mkdir(parents=True)
        (root / directory / "T1.nii.gz").touch()


def test_participants_are_distinguished_in_nested_and_flat_directories(tmp_path):
    create_studies(
        tmp_path,
        "site/p1/visit10",
        "site/p1/visit2",
        "site/p1/visit1",
        "site/p2/visit1",
        "q",
        "q_followup",
        "r_1",
        "r_2",
    )
    assert sorted(list_pairs(tmp_path)) == [
        ("q", "q_followup"),
        ("site/p1/visit1", "site/p1/visit2"),
        ("site/p1/visit2", "site/p1/visit10"),
    ]


def test_a_manifest_gives_the_participant_and_the_session(tmp_path):
    (tmp_path / "list.csv").write_text("id,session,t1\na,2021/03/01,1.nii\na,2020/11/05,2.nii\nb,1,3.nii\n")
    assert list_pairs(tmp_path / "list.csv") == [("a_2020/11/05", "a_2021/03/01")]


def test_a_batch_without_a_second_visit_is_rejected(tmp_path):
    create_studies(tmp_path, "a", "b")
    with pytest.raises(InputError, match="no participant has two visits"):
        list_pairs(tmp_path)


def test_dates_order_visits_whose_names_do_not(tmp_path):
    (tmp_path / "list.csv").write_text("id,session,date,t1\na,x,2021-03-01,1.nii\na,y,2020-11-05,2.nii\n")
    assert list_pairs(tmp_path / "list.csv") == [("a_y", "a_x")]


def test_a_visit_suffix_is_not_part_of_the_participant_id(tmp_path):
    create_studies(tmp_path, "p02_visit1", "p02_visit2")
    listed = find_studies(tmp_path)[0]
    assert [build_dry_run_row(pair)["participant_id"] for pair in find_visit_pairs(listed, listed)] == ["p02"]
