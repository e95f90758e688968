"""Fail if a score on a subset of the real cases is worse than the one recorded in scores.json.

After a change that is meant to move the scores, run it with --record, and update the figures in the docs.
"""

import argparse
import json
import sys
from pathlib import Path

import score_change
import score_lesions
from score_accuracy import SCORERS, build_case_filter

RECORD_PATH = Path(__file__).with_name("scores.json")
# Other processors round differently, and the fits follow.
DICE_TOLERANCE, LESION_TOLERANCE, ERROR_TOLERANCE, PERCENT_TOLERANCE = 0.004, 0.03, 0.05, 1.0
# For each table of score_accuracy.py: the cases to run, and the row to record (None for all).
_SUBSETS = {
    "brainweb": (["1mm_noise3", "7mm_noise9"], "mean"),
    "oasis": (["1000", "1002", "1116", "1128"], "mean"),
    "head": ([], "summary"),
    "shift": ([], None),
    "contrast": (["ljubljana12"], None),
}
_UNRECORDED = ("ICV mL", "labels / ICV")


def compute_scores(data):
    """Return every score by name. Lower is better where the name ends in "error", and higher elsewhere."""
    scores = {}
    for table, (case_names, recorded_row) in _SUBSETS.items():
        for row_name, row in SCORERS[table](data, build_case_filter(case_names)):
            for column, value in row.items() if recorded_row in (None, row_name) else ():
                if column not in _UNRECORDED:
                    suffix = " error" if column.endswith(("%", "mL")) else ""
                    scores[f"{table} {row_name}: {column}{suffix}"] = abs(value)
    for prefix, module in (("lesions", score_lesions), ("change", score_change)):
        scores |= {f"{prefix}: {name}": value for name, value in module.compute_regression_scores(data).items()}
    return {name: round(float(value), 3) for name, value in scores.items()}


def is_regression(name, score, recorded):
    if name.endswith("error"):
        margin = PERCENT_TOLERANCE if name.endswith(("% error", "mL error")) else ERROR_TOLERANCE
        return not score <= recorded * (1 + ERROR_TOLERANCE) + margin
    # One small lesion more or less moves these scores.
    return not score >= recorded - (LESION_TOLERANCE if name.startswith(("lesions", "change")) else DICE_TOLERANCE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--record", action="store_true")
    arguments = parser.parse_args()
    scores = compute_scores(arguments.data)
    if arguments.record:
        RECORD_PATH.write_text(json.dumps(scores, indent=2) + "\n")
    recorded = json.loads(RECORD_PATH.read_text())
    regressions = [name for name in recorded if is_regression(name, scores.get(name, float("nan")), recorded[name])]
    for name in regressions:
        print(f"{name} has regressed from {recorded[name]} to {scores.get(name)}")
    print(f"{len(recorded) - len(regressions)} of {len(recorded)} scores hold")
    sys.exit(bool(regressions))


if __name__ == "__main__":
    main()
