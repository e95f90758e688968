"""The inputs of a comparison: two studies reduced to their shared contrasts, the interval, and the settings."""

import datetime
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from brainlvq.errors import InputError
from brainlvq.io.dicom.series import DicomSeries
from brainlvq.io.discovery.study import PassedOver, Study
from brainlvq.io.loading import hash_source
from brainlvq.io.writers.change_files import EDITED_LABELS, VISITS
from brainlvq.io.writers.report import get_section
from brainlvq.names import CONTRASTS, T1, T1C
from brainlvq.settings import BOOLEAN_SETTINGS, Settings

type InputHashes = dict[str, dict[str, str]]  # by visit and role


@dataclass(frozen=True)
class LabelEdit:
    """The hand-edited labels of a visit's own results."""

    labels_path: Path
    mask_path: Path
    sha256: str


@dataclass(frozen=True)
class VisitInputs:
    name: str  # for messages
    study: Study
    date: datetime.date | None = None
    edit: LabelEdit | None = None


@dataclass(frozen=True)
class StudyPair:
    visits: tuple[VisitInputs, VisitInputs]
    studies: tuple[Study, Study]  # reduced to the inputs that are compared
    interval_days: float | None
    warnings: tuple[str, ...]

    def hash_inputs(self) -> InputHashes:
        """Return the SHA-256 of every input that the comparison depends on."""
        return {
            name: {role: hash_source(source, role) for role, source in study.inputs.items()}
            | ({EDITED_LABELS: visit.edit.sha256} if visit.edit else {})
            for name, visit, study in zip(VISITS, self.visits, self.studies, strict=True)
        }


def build_study_pair(earlier: VisitInputs, later: VisitInputs, interval_days: float | None = None) -> StudyPair:
    """Select the inputs to compare. Without `interval_days`, the interval comes from the visits' dates or DICOM."""
    earlier.study.validate()
    later.study.validate()
    shared = [role for role in earlier.study.scans if role in later.study.scans]
    if not shared:
        raise InputError(
            f"{earlier.name} ({' + '.join(earlier.study.scans)}) and {later.name} ({' + '.join(later.study.scans)}) "
            "have no contrast in common"
        )
    warnings = [
        f"{role} is left out, as only the {name} visit has it"
        for name, visit in zip(VISITS, (earlier, later), strict=True)
        for role in visit.study.scans
        if role not in shared
    ]
    if interval_days is None:
        if (days := _compute_interval(earlier, later)) < 0:
            warnings.append(f"the later visit is dated {-days} days before the earlier, so no rates are given")
        interval_days = days if days > 0 else None
    else:
        interval_days = _validate_interval(interval_days)
    studies = _reduce_study(earlier.study, later.study), _reduce_study(later.study, earlier.study)
    return StudyPair((earlier, later), studies, interval_days, tuple(warnings))


def list_unused_roles(roles: Collection[str], other_roles: Collection[str]) -> dict[str, str]:
    """Return the reason for each of a visit's `roles` that a comparison with `other_roles` does not use."""
    reasons = {
        role: "a contrast that the other visit lacks" for role in roles if role in CONTRASTS and role not in other_roles
    }
    if {T1, T1C} <= {*roles} & {*other_roles}:
        reasons[T1C] = "not compared where both visits have a pre-contrast T1"
    return reasons


def get_recorded_hashes(report: Mapping[str, Any]) -> InputHashes:
    """Return the input hashes in the `report` of a comparison."""
    visits = {name: get_section(get_section(report, "inputs"), name) for name in VISITS}
    return {
        name: {role: get_section(inputs, role).get("sha256", "") for role in inputs} for name, inputs in visits.items()
    }


def get_pair_settings(settings: Settings) -> Settings:
    """Return `settings` without a study's optional outputs, so that one settings file serves both commands."""
    if settings.plain:
        raise InputError("segment_change does not support plain=True, because it needs atlas registration")
    return settings.updated(**dict.fromkeys(BOOLEAN_SETTINGS, False))


def validate_pair_options(options: Mapping[str, object]) -> None:
    """Raise InputError for an explicit option that has no effect on a comparison."""
    if names := [name for name in BOOLEAN_SETTINGS if options.get(name)]:
        raise InputError(f"{names[0]} applies to segmenting a study, not to comparing visits")


def _reduce_study(study: Study, other: Study) -> Study:
    reasons = list_unused_roles(study.inputs, other.inputs)
    passed_over = (PassedOver.from_source(study.inputs[role], reason) for role, reason in reasons.items())
    inputs = {role: source for role, source in study.inputs.items() if role not in reasons}
    return replace(study, inputs=inputs, passed_over=(*study.passed_over, *passed_over), optional=frozenset())


def _compute_interval(earlier: VisitInputs, later: VisitInputs) -> int:
    """Return the days between the visits, or 0. Both dates have one source, as anonymisation shifts DICOM's."""
    for first, second in ((earlier.date, later.date), (_get_dicom_date(earlier.study), _get_dicom_date(later.study))):
        if first and second and first != second:
            return (second - first).days
    return 0


def _get_dicom_date(study: Study) -> datetime.date | None:
    dates = [source.acquisition_date for source in study.scans.values() if isinstance(source, DicomSeries)]
    return min(filter(None, dates), default=None)


def _validate_interval(interval_days: Any) -> float:
    if (
        isinstance(interval_days, bool)
        or not isinstance(interval_days, Real)
        or not 0 < float(interval_days) < math.inf
    ):
        raise InputError(f"interval_days must be a positive number, not {interval_days!r}")
    return int(days) if (days := float(interval_days)).is_integer() else days
