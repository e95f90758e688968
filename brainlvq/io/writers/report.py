"""A study's report.json: its definition, its encoding, and the upgrade of what earlier releases wrote."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from brainlvq.settings import Settings

FORMAT_VERSION = 1
_GENERATOR = "brainlvq"
REPORT_SIGNATURE = b'{\n  "generator": "brainlvq"'

type Row = dict[str, Any]


class InputEntry(TypedDict):
    name: str
    sha256: str
    shape: list[int]
    voxel_mm: list[float]
    nonfinite_voxels: int


class PassedOverEntry(TypedDict):
    name: str
    reason: str
    sha256: NotRequired[str]  # of a scan that was read and proved unusable


class Figures(TypedDict):
    """The entries that depend on the labels. None is n/a."""

    volumes_ml: dict[str, float | None]
    fraction_volumes_ml: dict[str, float | None]
    lesion_count: int | None
    lesion_summary: dict[str, float | None]
    structure_volumes_ml: dict[str, float | None]
    structure_flags: dict[str, str]


class Hashes(TypedDict):
    voxel_hashes: dict[str, str]  # of each editable label image, by name without the prefix
    outputs: dict[str, str]  # the SHA-256 of every other file, by path relative to the report


class AutomaticSection(Figures, Hashes):
    """The state before the first hand edit, which another release or machine may not reproduce."""

    lesions: list[Row]


class EditSection(TypedDict):
    labels_sha256: str  # identifies the edit; review marks refer to it
    images: list[str]  # the label images that contain hand edits, by name without the prefix
    warnings: list[str]


class Report(Figures, Hashes):
    """The entries that code reads. docs/outputs.md also lists the stages' diagnostics, which are stored beside them."""

    generator: str
    format_version: int
    version: str
    settings: dict[str, Any]
    seed: int
    inputs: dict[str, InputEntry]  # by role
    passed_over: list[PassedOverEntry]
    passed_over_is_unknown: NotRequired[bool]  # the run did not record which scans it ignored
    reference: str
    icv_ml: float | None
    icv_estimated: bool
    coverage: float | None
    partial: bool
    notice: str
    warnings: list[str]
    quality: dict[str, float | None]
    mask: str
    motion: dict[str, dict[str, Any]]
    automatic: NotRequired[AutomaticSection]
    edit: NotRequired[EditSection]
    pending_outputs: NotRequired[dict[str, str]]  # the hashes of files that an interrupted `apply_edits` was writing


FIGURE_KEYS = tuple(Figures.__annotations__)


def create_report(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return `entries` as JSON values after the format's keys. Arrays become lists, and NaN and Inf become None."""
    return _to_json_value({"generator": _GENERATOR, "format_version": FORMAT_VERSION, **entries})


def encode_report(report: Mapping[str, Any]) -> bytes:
    return (json.dumps(report, indent=2, allow_nan=False) + "\n").encode()


def read_report(path: Path) -> Report | None:
    """Return the upgraded report at `path`, or None if the file is missing, truncated or not a study's report."""
    content = read_json_object(path)
    return upgrade_report(content) if content and content.get("generator") == _GENERATOR else None


def upgrade_report(stored: dict[str, Any]) -> Report:
    """Return `stored` with the entries that its release did not write. No stored entry is lost."""
    report = _upgrade_figures(stored)
    report["settings"] = Settings().to_dict() | get_section(stored, "settings")
    if "passed_over" not in stored:  # 0.1.0
        report |= {"passed_over": [], "passed_over_is_unknown": True}
    for key, default in {"icv_ml": None, "icv_estimated": False, "coverage": None, "partial": False}.items():
        report.setdefault(key, default)
    if "automatic" in stored:
        report["automatic"] = _upgrade_figures(get_section(stored, "automatic"))
    if "edit" in stored and "images" not in (edit := get_section(stored, "edit")):  # 0.2.0
        if "voxels_sha256" in edit:
            report["edit"] = edit | {"images": ["dseg.nii.gz"]}
            report["voxel_hashes"] = report["voxel_hashes"] | {"dseg.nii.gz": edit["voxels_sha256"]}
        else:  # an empty section marked an interrupted run
            report["pending_outputs"] = {}
            del report["edit"]
    return cast(Report, report)


def _upgrade_figures(stored: dict[str, Any]) -> dict[str, Any]:
    missing_keys = {"lesion_summary", "structure_volumes_ml", "structure_flags", "voxel_hashes"} - stored.keys()
    return stored | {key: {} for key in sorted(missing_keys)}


def read_generator(path: Path) -> str | None:
    """Return the `generator` of the report at `path` if any brainlvq command wrote it, else None."""
    generator = str((read_json_object(path) or {}).get("generator"))
    return generator if generator.startswith(_GENERATOR) else None


def read_json_object(path: Path) -> dict[str, Any] | None:
    """Return the JSON object at `path`, or None if there is none."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None
    except ValueError, RecursionError:
        return None
    return content if isinstance(content, dict) else None


def get_section(report: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return `report[key]`, or an empty dictionary if it is missing or of another type."""
    return report[key] if isinstance(report.get(key), dict) else {}


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _to_json_value(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
