"""Write the files that make a batch's output directory a BIDS derivatives dataset."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from brainlvq.io.images.bids_names import BidsName
from brainlvq.io.writers.atomic import translate_write_errors, write_atomically
from brainlvq.io.writers.batch_files import BATCH_NAMES, DATASET_DESCRIPTION, PAGE, VOLUMES_TABLE
from brainlvq.io.writers.colour_tables import COLOUR_DIRECTORY
from brainlvq.io.writers.report import get_section, read_json_object
from brainlvq.io.writers.study_files import ALL_NAMES, CORRECTED, FILLED, LABEL_TABLE, MASK
from brainlvq.names import CONTRASTS
from brainlvq.version import __version__

_RAW_DATASET = "raw"  # the source dataset's name in BIDS URIs
_BIDS_SUFFIXES = {"dseg", "probseg", "mask", *(contrast.bids_suffix for contrast in CONTRASTS.values())}
_NON_BIDS_NAMES = [
    name
    for name in ALL_NAMES
    if BidsName.parse(name).suffix not in _BIDS_SUFFIXES or not name.endswith((".nii.gz", ".tsv"))
]
_IMAGES = [name for name in ALL_NAMES if name.endswith(".nii.gz") and name not in _NON_BIDS_NAMES]
# A study's dseg.tsv would also apply to its other label images, beside their own tables, and BIDS allows one table at
# a level. So it is ignored, and a top-level copy describes dseg.nii.gz.
_LABEL_TABLE_PATTERNS = (f"sub-*_{LABEL_TABLE}", "!sub-*_desc-*_dseg.tsv", "!sub-*_space-*_dseg.tsv")
_IGNORED_PATTERNS = (
    *BATCH_NAMES,
    *("marks.tsv", "kept[0-9]*-*", COLOUR_DIRECTORY, "dicom"),
    *(f"*_{name}" for name in _NON_BIDS_NAMES if "/" not in name),
    *_LABEL_TABLE_PATTERNS,
)
_GENERATED_KEYS = {"Sources", "SkullStripped"}
_README = f"""Brain tissue segmentations made by brainlvq, for research use.

In each *_dseg.nii.gz without a desc-, 0 is background, 1 CSF, 2 grey matter, 3 white matter and 4 abnormal signal,
which is not a diagnosis. Images are on the grid of the first of the study's T1w, T2w, FLAIR and PDw scans. Each
*_report.json names the inputs and the settings. {VOLUMES_TABLE} has a row for every study, and {PAGE} is the page for
reviewing them.
"""


def write_dataset_files(output_directory: Path, raw_directory: Path, label_table: Path, overwrite: bool) -> None:
    """Write the top-level files, preserving users' additions. `label_table` is any study's dseg.tsv."""
    files = {_get_sidecar_name(MASK): _encode_json({"Type": "Brain"}), "README": _README.encode()}
    raw_link = quote(os.path.relpath(raw_directory, output_directory))
    with translate_write_errors(output_directory):
        files |= {LABEL_TABLE: label_table.read_bytes()} if label_table.is_file() else {}
        for name, content in files.items():
            if not (output_directory / name).exists():
                write_atomically(output_directory / name, content)
        _append_missing_lines(output_directory / ".bidsignore", _IGNORED_PATTERNS)
        _update_json(output_directory / DATASET_DESCRIPTION, lambda old: _make_description(old, raw_link, overwrite))


def write_source_sidecars(directory: Path, prefix: str, raw_subdirectory: str, report: Mapping[str, Any]) -> None:
    """Write the sidecars of a study's images. `Sources` is needed because output names lack acq-, run- and the like."""
    names = (Path(entry["name"]).name for entry in report["inputs"].values())
    sources = {"Sources": [f"bids:{_RAW_DATASET}:{raw_subdirectory}/{name}" for name in names]}
    # The filled T1 keeps whatever surrounds the brain in its input.
    is_stripped = dict.fromkeys(CORRECTED.values(), True) | {FILLED: report.get("mask") == "stripped input"}
    metadata = {
        _find_sidecar_owner(name): sources | ({"SkullStripped": is_stripped[name]} if name in is_stripped else {})
        for name in _IMAGES
        if prefix + name in report["outputs"]
    }
    with translate_write_errors(directory):
        for name in _IMAGES:
            path = directory / _get_sidecar_name(prefix + name)
            if name in metadata:
                _update_json(path, lambda old: old | metadata[name])  # noqa: B023  called at once
            elif (old := read_json_object(path)) and old.keys() <= _GENERATED_KEYS:
                path.unlink(missing_ok=True)  # its image was removed with earlier results


def _find_sidecar_owner(image_name: str) -> str:
    """Return the most general image whose sidecar applies to this one, as BIDS allows one sidecar at a level."""
    return min((name for name in _IMAGES if BidsName.parse(name).applies_to(BidsName.parse(image_name))), key=len)


def _make_description(old: dict[str, Any], raw_link: str, overwrite: bool) -> dict[str, Any]:
    if old and "brainlvq" not in json.dumps(old.get("GeneratedBy")):
        return old
    new = {
        "Name": "brainlvq segmentations",
        "BIDSVersion": "1.10.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "brainlvq", "Version": __version__}],
    }
    links = {_RAW_DATASET: raw_link} | get_section(old, "DatasetLinks")
    return (new if overwrite or not old else old) | {"DatasetLinks": links}


def _append_missing_lines(path: Path, lines: Iterable[str]) -> None:
    old_lines = path.read_bytes().splitlines() if path.exists() else []
    if missing := [line.encode() for line in lines if line.encode() not in old_lines]:
        write_atomically(path, b"\n".join([*old_lines, *missing, b""]))


def _update_json(path: Path, update: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Apply `update` to the JSON object at `path`. A file that is not valid JSON is left unchanged."""
    old = read_json_object(path) if path.exists() else {}
    if old is not None and (new := update(old)) != old:
        write_atomically(path, _encode_json(new))


def _encode_json(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _get_sidecar_name(image_name: str) -> str:
    return image_name.replace(".nii.gz", ".json")
