"""Rank a cohort for review, so that the studies most likely to be wrong come first."""

import math
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any, NamedTuple

type Row = dict[str, Any]

FLAG_THRESHOLD = 3.0  # robust standard deviations
_MOTION_UNIT_MM = 2.0  # motion between scans is corrected, so only large motion should raise the score
_MIN_COHORT_SIZE = 3
_MIN_REPORTED_SCORE = 0.05  # a smaller score would print as 0.0
_MAD_TO_SD = 1.4826
_ONE_SIDED_FEATURES = ("contrast_to_noise", "atlas_fit")  # only a low value raises the score
_FEATURE_NAMES = {
    "contrast_to_noise": "contrast-to-noise",
    "atlas_fit": "atlas fit",
    "size": "brain and CSF volume",
    "CSF": "CSF fraction",
    "GM": "grey-matter fraction",
}
# Lower bounds on the cohort's SD, without which a uniform cohort would flag negligible differences.
_MIN_SD = {"contrast_to_noise": 0.1, "atlas_fit": 0.03, "size": 0.08, "CSF": 0.02, "GM": 0.02}

RANKING_DESCRIPTION = (
    "Failed studies come first, and then those that cover only part of the brain. The others are ordered by the root "
    "sum of squares of four QC scores: how far the contrast-to-noise ratio and the atlas fit lie below the cohort's "
    "median, the distance from the cohort in brain and CSF volume, CSF fraction or grey-matter fraction, all in robust "
    f"standard deviations, and the motion between scans in units of {_MOTION_UNIT_MM:g} mm. A score of "
    f"{FLAG_THRESHOLD:g} or more is flagged. A missing measure scores 0, and lesion load is not scored. An unusual "
    "brain can be segmented well, and an error that all studies share raises the rank of none."
)


class QCScore(NamedTuple):
    value: float
    flag: str  # shown once `value` reaches FLAG_THRESHOLD
    description: str


def rank_studies(rows: Sequence[Row]) -> list[tuple[Row, dict[str, str]]]:
    """Return each row with `cohort_distance`, `review_rank` and `reason` added, and its QC flags by column."""
    z_scores = _compute_z_scores([_extract_features(row) for row in rows])
    qc_scores = [_compute_qc_scores(*pair) for pair in zip(rows, z_scores, strict=True)]

    def get_rank_key(index: int) -> tuple[bool, bool, float]:
        total = math.hypot(*(score.value for score in qc_scores[index].values()))
        return not rows[index].get("cause"), rows[index].get("status") != "partial", -total

    ranks = {index: rank for rank, index in enumerate(sorted(range(len(rows)), key=get_rank_key), start=1)}
    ranked = []
    for index, (row, scores) in enumerate(zip(rows, qc_scores, strict=True)):
        fields = {
            "cohort_distance": scores["cohort_distance"].value if "cohort_distance" in scores else None,
            "review_rank": ranks[index],
            "reason": _describe_rank(row, scores.values()),
        }
        flags = {column: score.flag for column, score in scores.items() if score.value >= FLAG_THRESHOLD}
        ranked.append((row | fields, flags))
    return ranked


def _describe_rank(row: Row, scores: Iterable[QCScore]) -> str:
    """Return the study's error, its partial coverage, or its largest QC score."""
    if row.get("cause"):
        return row["cause"]
    if row.get("status") == "partial":
        coverage = row.get("coverage")
        return "the atlas could not be used" if coverage is None else f"{coverage:.0%} of the brain covered"
    largest = max(scores, default=None)
    return largest.description if largest and largest.value >= _MIN_REPORTED_SCORE else "nothing stands out"


def _compute_qc_scores(row: Row, z_scores: dict[str, float]) -> dict[str, QCScore]:
    def build_score(feature: str, value: float) -> QCScore:
        level, direction = ("high", "above") if z_scores[feature] > 0 else ("low", "below")
        name = _FEATURE_NAMES[feature]
        return QCScore(value, f"{level} {name}", f"{name} {value:.1f} SD {direction} the median")

    scores = {name: build_score(name, max(0.0, -z_scores[name])) for name in _ONE_SIDED_FEATURES if name in z_scores}
    if (motion_mm := row.get("motion_mm")) is not None:
        texts = (f"moved {motion_mm:.{digits}f} mm between scans" for digits in (0, 1))
        scores["motion_mm"] = QCScore(motion_mm / _MOTION_UNIT_MM, *texts)
    if "size" in z_scores:
        feature = max(("size", "CSF", "GM"), key=lambda name: abs(z_scores[name]))
        scores["cohort_distance"] = build_score(feature, round(abs(z_scores[feature]), 2))
    return scores


def _extract_features(row: Row) -> dict[str, float]:
    """Return the row's features. Ratios and sizes are logarithms, so that half the median scores as twice does."""
    features = {}
    if row.get("contrast_to_noise") is not None:
        features["contrast_to_noise"] = math.log(max(row["contrast_to_noise"], 0.01))
    if row.get("atlas_fit") is not None:
        features["atlas_fit"] = row["atlas_fit"]
    if brain_ml := row.get("brain_ml"):
        total_ml = brain_ml + row["CSF_ml"]
        features |= {"size": math.log(total_ml), "CSF": row["CSF_ml"] / total_ml, "GM": row["GM_ml"] / brain_ml}
    return features


def _compute_z_scores(cohort: list[dict[str, float]]) -> list[dict[str, float]]:
    """Standardise each feature by the cohort's median and median absolute deviation."""
    z_scores: list[dict[str, float]] = [{} for _ in cohort]
    for name, min_sd in _MIN_SD.items():
        values = {index: features[name] for index, features in enumerate(cohort) if name in features}
        # Of two studies one has the lower quality, but neither is an outlier.
        if len(values) >= (2 if name in _ONE_SIDED_FEATURES else _MIN_COHORT_SIZE):
            centre = median(values.values())
            sd = max(min_sd, _MAD_TO_SD * median(abs(value - centre) for value in values.values()))
            for index, value in values.items():
                z_scores[index][name] = (value - centre) / sd
    return z_scores
