"""The files of a comparison of two visits: their names, their columns and the format of their report."""

import json
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from brainlvq.io.writers.report import read_json_object
from brainlvq.io.writers.study_files import REPORT, has_brainlvq_signature
from brainlvq.names import KIND_NAMES

VISITS = ("earlier", "later")
EDITED_LABELS = "labels"  # the role, among a visit's inputs, of its hand-edited label image

LABELS = "desc-change_dseg.nii.gz"
LESION_IMAGES = ("desc-earlier_dseg.nii.gz", "desc-later_dseg.nii.gz")
ALIGNED = "earlier_aligned.nii.gz"
TABLE = "changes.tsv"
LESION_TABLE = "paired_lesions.tsv"
PICTURE = "change.png"
IMAGE_NAMES = (ALIGNED, *LESION_IMAGES, LABELS)
ALL_NAMES = (TABLE, LESION_TABLE, PICTURE, *IMAGE_NAMES, REPORT)  # in publication order

_POSITION_COLUMNS = ("x_mm", "y_mm", "z_mm", "location")
COLUMNS = {
    TABLE: ("change", "kind", "volume_ml", *_POSITION_COLUMNS, "lesion"),
    LESION_TABLE: ("lesion", "earlier_ml", "later_ml", *_POSITION_COLUMNS),
}
# Keys of report.json that are also columns of a batch's table.
PERCENTS = ("brain_change_percent", "ventricle_change_percent")
MEASURES = (*PERCENTS, *(f"{name}_{unit}" for name in KIND_NAMES.values() for unit in ("count", "ml")))
LESION_LOADS = ("earlier_lesion_ml", "later_lesion_ml")
STRUCTURE_CLASSES = ("cortex", "thalamus", "hippocampus", "caudate", "putamen")  # of structure_change_percent
RATES = ("interval_days", *(f"{key}_per_year" for key in PERCENTS))

GENERATOR = "brainlvq segment-change"  # not a study's, whose report has the same file name
_DAYS_PER_YEAR = 365.25


class ChangeReport(TypedDict):
    """report.json of a comparison. docs/change.md describes the keys."""

    generator: str
    format_version: int
    version: str
    settings: dict[str, Any]
    inputs: dict[str, dict[str, dict[str, Any]]]  # by visit and role
    passed_over: list[dict[str, str]]
    contrasts: list[str]
    reference: str
    aligned_contrast: str | None
    volume_change_contrast: str | None
    brain_change_percent: float | None
    ventricle_change_percent: float | None
    structure_change_percent: dict[str, float | None]
    volume_change_reason: str | None
    scale_drift_percent: float | None
    interval_days: float | None
    brain_change_percent_per_year: float | None
    ventricle_change_percent_per_year: float | None
    structure_change_percent_per_year: dict[str, float | None]
    earlier_lesion_ml: float | None
    later_lesion_ml: float | None
    new_count: int | None
    new_ml: float | None
    enlarged_count: int | None
    enlarged_ml: float | None
    shrunk_count: int | None
    shrunk_ml: float | None
    gone_count: int | None
    gone_ml: float | None
    shared_coverage: float
    fold_agreement: float
    flair_transforms: list[list[list[float]]] | None  # (2, 4, 4): from the images' RAS mm to each visit's FLAIR's
    engine: dict[str, Any] | None
    notice: str
    warnings: list[str]
    outputs: NotRequired[dict[str, str]]  # the SHA-256 of each saved file


def read_change_report(path: Path) -> ChangeReport | None:
    """Return the upgraded report at `path`, or None if it is missing, corrupt or not that of a comparison."""
    stored = read_json_object(path)
    return upgrade_change_report(stored) if stored and stored.get("generator") == GENERATOR else None


def upgrade_change_report(stored: dict[str, Any]) -> ChangeReport:
    """Add the keys that 0.2.0 did not write."""
    defaults: dict[str, Any] = {"structure_change_percent": {}, "structure_change_percent_per_year": {}}
    defaults |= dict.fromkeys(("aligned_contrast", "volume_change_contrast", "flair_transforms", *RATES, *LESION_LOADS))
    return cast(ChangeReport, stored | {key: value for key, value in defaults.items() if key not in stored})


def compute_rates(report: Any, interval_days: float | None) -> dict[str, Any]:
    """Return the entries of `report` that depend on `interval_days`."""

    def annualise(percent: float | None) -> float | None:
        return None if percent is None or not interval_days else round(percent * _DAYS_PER_YEAR / interval_days, 3)

    structures = {name: annualise(percent) for name, percent in report["structure_change_percent"].items()}
    rates = {f"{key}_per_year": annualise(report[key]) for key in PERCENTS}
    return {"interval_days": interval_days, **rates, "structure_change_percent_per_year": structures}


def has_change_signature(path: Path, name: str) -> bool:
    """Return whether the file at `path` starts as the output `name` does, or is empty."""
    starts = {table: "\t".join(columns[:-1]) for table, columns in COLUMNS.items()}
    starts[REPORT] = json.dumps({"generator": GENERATOR}, indent=2).removesuffix("\n}")
    if name not in starts:
        return has_brainlvq_signature(path, name)
    return path.is_file() and starts[name].encode().startswith(path.read_bytes()[: len(starts[name])])
