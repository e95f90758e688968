import numpy as np
import pytest

from brainlvq.review.ranking import rank_studies


def make_cohort(size=30):
    rng = np.random.default_rng(0)
    rows = []
    for scale in rng.uniform(0.9, 1.1, size):
        csf, grey, white = scale * np.array([250, 700, 500]) * rng.uniform(0.98, 1.02, 3)
        quality = {"contrast_to_noise": rng.uniform(5.5, 6.5), "atlas_fit": rng.uniform(0.78, 0.82), "motion_mm": 0.0}
        rows.append({"CSF_ml": csf, "GM_ml": grey, "brain_ml": grey + white, **quality})
    return rows


@pytest.mark.parametrize(
    ("overrides", "column", "expected_flag"),
    [
        ({"contrast_to_noise": 2.0}, "contrast_to_noise", "low contrast-to-noise"),
        ({"atlas_fit": 0.5}, "atlas_fit", "low atlas fit"),
        ({"motion_mm": 9.0}, "motion_mm", "moved 9 mm between scans"),
        ({"GM_ml": 300.0}, "cohort_distance", "low grey-matter fraction"),
    ],
)
def test_only_the_outlier_is_flagged_and_ranks_after_failed_study(overrides, column, expected_flag):
    rows = [*make_cohort(), {"cause": "corrupt"}]
    rows[7] |= overrides
    ranked = rank_studies(rows)
    assert (ranked[-1][0]["review_rank"], ranked[7][0]["review_rank"]) == (1, 2)
    assert [flags for _, flags in ranked if flags] == [{column: expected_flag}]


def test_high_quality_or_missing_measures_are_not_flagged():
    rows = make_cohort()
    rows[0] |= {"contrast_to_noise": 50.0, "atlas_fit": 0.99}
    rows[1] |= {"contrast_to_noise": None, "atlas_fit": None, "motion_mm": None}
    assert not any(flags for _, flags in rank_studies(rows))


def test_small_difference_in_uniform_cohort_is_not_flagged():
    rows = make_cohort(1) * 5
    rows[0] = rows[0] | {"GM_ml": rows[0]["GM_ml"] + 1}
    assert not any(flags for _, flags in rank_studies(rows))


def test_every_rank_has_a_reason():
    rows = [*make_cohort(), {"cause": "corrupt"}]
    rows[0] |= {"status": "partial", "coverage": 0.8}
    rows[1] |= {"motion_mm": 3.0}
    reasons = [row["reason"] for row, _ in rank_studies(rows)]
    assert (reasons[0], reasons[1], reasons[-1]) == (
        "80% of the brain covered",
        "moved 3.0 mm between scans",
        "corrupt",
    )
    assert all(reason.endswith(("the median", "nothing stands out")) for reason in reasons[2:-1])


def test_two_studies_have_no_cohort_distance():
    assert [row["cohort_distance"] for row, _ in rank_studies(make_cohort(2))] == [None, None]
