"""List the entries of one directory that could belong to a study."""

import os
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from brainlvq.io.dicom.files import is_dicom, is_zip, walk_files
from brainlvq.io.discovery.grouping import filter_image_files, get_image_stem
from brainlvq.io.discovery.study import PassedOver
from brainlvq.io.images.bids_names import is_participant_directory
from brainlvq.io.writers import change_files
from brainlvq.io.writers.batch_files import DATASET_DESCRIPTION, REVIEW_DIRECTORY
from brainlvq.io.writers.study_files import ALL_NAMES, CLUSTER_TABLE, CLUSTERS, REPORT

UNSUPPORTED_EXTENSIONS = (".par", ".head", ".vtk", ".7z", ".rar", ".tar", ".tgz", ".tar.gz")
_IGNORED_NAMES = {
    *("thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found")
}
_NON_STUDY_DIRECTORIES = {"derivatives", "sourcedata"}
_NON_ANATOMICAL_DIRECTORIES = {"code", "func", "dwi", "fmap", "perf", "pet", "eeg", "meg", "beh", "mrs"}
_OUTPUT_NAME = re.compile(rf"(?:^|_|^kept\d+-)(?:{'|'.join(re.escape(Path(name).name) for name in ALL_NAMES)})$")
_MAX_SAMPLED_FILES = 100


class Entries(NamedTuple):
    files: list[Path]
    directories: list[Path]
    excluded_directories: list[Path]  # not searched, because of their names


def list_entries(directory: Path, output_directory: Path | None, is_cohort_root: bool = False) -> Entries:
    """List `directory` in natural order, without system files and results. `output_directory` must be resolved."""
    files: list[Path] = []
    subdirectories: list[Path] = []
    with os.scandir(directory) as entries:
        for entry in sorted(entries, key=lambda entry: make_natural_sort_key(entry.name)):
            if not entry.name.startswith((".", "~$")) and entry.name.lower() not in _IGNORED_NAMES:
                (subdirectories if entry.is_dir() else files).append(directory / entry.name)
    if any(file.name.endswith((CLUSTERS, CLUSTER_TABLE)) for file in files) or directory.resolve() == output_directory:
        files = [file for file in files if not _OUTPUT_NAME.search(file.name)]
    files = [file for file in files if not file.name.endswith(change_files.IMAGE_NAMES)]
    participants = [path for path in subdirectories if is_participant_directory(path.name)]
    if participants and directory / DATASET_DESCRIPTION in files:
        return Entries([], participants, [])
    excluded_names = _NON_STUDY_DIRECTORIES | _NON_ANATOMICAL_DIRECTORIES
    if is_cohort_root and not (directory / "anat").is_dir():
        excluded_names = _NON_STUDY_DIRECTORIES  # a participant may be named Meg
    excluded = [path for path in subdirectories if path.name.lower() in excluded_names]
    return Entries(files, [path for path in subdirectories if path not in excluded], excluded)


def make_natural_sort_key(text: str) -> list[tuple[int, str]]:
    """Return a sort key under which sub-2 precedes sub-10."""
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if part.isdigit() else (0, part) for part in re.split(r"(\d+)", text)
    ]


def list_unused_files(files: list[Path], used_paths: Iterable[Path], uses_dicom: bool) -> list[PassedOver]:
    """Return the scans and archives among a study directory's `files` that are not in `used_paths`."""
    used = set(used_paths)
    images = [path for path in filter_image_files(files) if path not in used]
    non_images = [path for path in files if not get_image_stem(path.name) and path not in used]
    unsupported = [path for path in non_images if path.name.lower().endswith(UNSUPPORTED_EXTENSIONS)]
    entries = [PassedOver(str(path), "apart from the study's scans") for path in images]
    entries += [PassedOver(str(path), "a zip beside the study's scans") for path in non_images if is_zip(path)]
    entries += [PassedOver(str(path), "not in a supported format") for path in unsupported]
    if not uses_dicom and (dicom_path := next(filter(_is_readable_dicom, non_images), None)):
        entries.append(PassedOver(str(dicom_path), "DICOM beside the study's scans, as other files here may be"))
    return entries


def list_unused_directories(directories: list[Path], output_directory: Path | None) -> list[PassedOver]:
    """Return those of a study's subdirectories that appear to contain scans."""
    return [
        PassedOver(str(directory), "a subfolder, which is not searched")
        for directory in directories
        if not _contains_results(directory, output_directory)
        and any(map(_is_scan, islice(walk_files(directory), _MAX_SAMPLED_FILES)))
    ]


def _contains_results(directory: Path, output_directory: Path | None) -> bool:
    is_output = output_directory is not None and output_directory.is_relative_to(directory.resolve())
    return is_output or (directory / REVIEW_DIRECTORY).is_dir() or any(directory.glob(f"*{REPORT}"))


def _is_scan(path: Path) -> bool:
    if path.suffix == ".dcm" and _OUTPUT_NAME.search(path.name):
        return False
    is_archive_or_unsupported = path.name.lower().endswith((".zip", *UNSUPPORTED_EXTENSIONS))
    return bool(get_image_stem(path.name)) or is_archive_or_unsupported or _is_readable_dicom(path)


def _is_readable_dicom(path: Path) -> bool:
    """Return False for an unreadable file, which is no error as long as it is not an input."""
    return os.access(path, os.R_OK) and is_dicom(path)
