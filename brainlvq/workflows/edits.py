"""Applying hand edits of a study's label images to its other files.

The tissue, tumour and structure images are merged into one segmentation, from which every file that depends on the
labels is written again. An edited image is rewritten only if it contradicts another edit, and then after a backup.
"""

import gzip
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from brainlvq.errors import BrainLVQError, ExistingResultsError, InputError
from brainlvq.io.dicom.export import DICOM_NAMES
from brainlvq.io.discovery.study import Study
from brainlvq.io.images.nifti import encode_image
from brainlvq.io.images.sources import combine_hashes
from brainlvq.io.images.volume import Volume
from brainlvq.io.loading import load_volume
from brainlvq.io.writers import study_files
from brainlvq.io.writers.atomic import translate_write_errors, write_atomically
from brainlvq.io.writers.publishing import back_up_file
from brainlvq.io.writers.report import FIGURE_KEYS, AutomaticSection, EditSection, Report, encode_report
from brainlvq.io.writers.study_files import LABELS, LESION_NUMBERS, LESION_TABLE, STRUCTURE_LABELS, TUMOUR_LABELS
from brainlvq.io.writers.tables import read_table
from brainlvq.names import LABEL_NAMES, LESION, MASS, PART_NAMES
from brainlvq.segment.editing import build_structure_override, erase_lesions, look_up_tissues, replace_lesions_by_atlas
from brainlvq.segment.metrics.volumes import measure_label_volumes
from brainlvq.segment.spatial.grids import Grid
from brainlvq.segment.spatial.morphology import build_mask, label_lesions, split_lesions
from brainlvq.structures import SIDED_STRUCTURES
from brainlvq.workflows.analysis import StudyAnalysis
from brainlvq.workflows.existing import ResultFiles, SaveResult
from brainlvq.workflows.label_files import (
    hash_encoded_labels,
    hash_labels,
    make_label_image,
    read_label_image,
    read_labels,
    select_tissue_labels,
)

_KNOWN_LABELS = {LABELS: list(LABEL_NAMES), TUMOUR_LABELS: list(PART_NAMES), STRUCTURE_LABELS: list(SIDED_STRUCTURES)}
_MIN_REMAINING_FRACTION = 0.5  # of the automatic tissue volume; less suggests that only some labels were exported


@dataclass
class _LabelFiles:
    """The editable images of a result, as they are on disk, on the grid of `reference`."""

    files: ResultFiles
    report: Report
    reference: Volume

    @cached_property
    def images(self) -> dict[str, np.ndarray]:
        return {
            name: read_labels(
                self.files.get_path(name),
                self.files.get_path(LESION_NUMBERS if name == TUMOUR_LABELS else study_files.MASK),
                self.reference,
                np.uint16 if name == STRUCTURE_LABELS else np.uint8,
            )
            for name in study_files.EDITABLE_NAMES
            if self.files.get_recorded_hash(self.report, name) and self.files.is_intact(self.report, name)
        }

    @cached_property
    def changed_names(self) -> list[str]:
        """The images whose voxels are not those that the report describes."""
        names = self.files.list_changed(self.report, self.images)
        return [name for name in names if not self.is_recorded(self.report, name, self.images[name])]

    def is_recorded(self, section: Report | AutomaticSection, name: str, labels: np.ndarray) -> bool:
        """Return whether `labels` are the voxels that `section` records for `name`."""
        voxel_hash, file_hash = section["voxel_hashes"].get(name), self.files.get_recorded_hash(section, name)
        if voxel_hash == hash_labels(labels):
            return True
        if labels is self.images.get(name) and file_hash == self.files.hash_file(name):
            return True
        return hash_encoded_labels(labels, self.reference, self.report["version"]) in (voxel_hash, file_hash)

    def select_lesions(self, numbers: Collection[int]) -> np.ndarray:
        """Return the mask of the lesions with these `numbers` in lesions.tsv, or an empty one if that is unknown."""
        files, grid = self.files, Grid(self.reference.data.shape, self.reference.affine)
        recorded_hash = files.get_recorded_hash(self.report, LESION_NUMBERS)
        if files.has_file(LESION_NUMBERS) and files.hash_file(LESION_NUMBERS) == recorded_hash:
            return np.isin(read_label_image(files.get_path(LESION_NUMBERS), grid), list(numbers))
        is_renumbered = LABELS in self.changed_names or "pending_outputs" in self.report
        lesions = [] if is_renumbered else split_lesions(self.images[LABELS] == LESION)
        return build_mask([voxels for number, voxels in enumerate(lesions, 1) if number in numbers], grid.shape)


def apply_edits(
    files: ResultFiles, existing: SaveResult, study: Study, analyze: Callable[[Study], StudyAnalysis]
) -> SaveResult:
    """Make the other files describe the label images on disk. `files` must be locked.

    If that fails, nothing is lost: the labels are recounted, and the error becomes a warning.
    """
    report = cast(Report, existing.report)
    try:
        with translate_write_errors(files.directory):
            reference = load_volume(study.inputs[report["reference"]], report["reference"])
            return _update_files(_LabelFiles(files, report, reference), lambda: analyze(study))
    except BrainLVQError as error:
        note = f"the study's own tables and overlay do not follow its edited labels: {error}"
        return replace(existing, report=existing.report | _recount_labels(files, report), notes=(note,))


def reject_lesions(files: ResultFiles, numbers: Collection[int], labels_sha256: str) -> bool:
    """Erase the lesions with these `numbers` in lesions.tsv from dseg.nii.gz, as a hand edit would.

    Return whether that was done, which requires that the labels on disk are those identified by `labels_sha256`.
    The next `segment_to_directory` applies the edit to the other files.
    """
    with files.lock(), translate_write_errors(files.directory):
        report = files.read_report()
        if not (numbers and report) or "pending_outputs" in report or files.get_labels_hash(report) != labels_sha256:
            return False
        stored = _LabelFiles(files, report, load_volume(files.get_path(study_files.CLUSTERS), "labels"))
        if stored.changed_names or LABELS not in stored.images:
            return False
        if invalid := sorted(set(numbers) - set(range(1, (report["lesion_count"] or 0) + 1))):
            raise InputError(f"{files.get_path(LESION_TABLE)}: has no lesion {invalid[0]} to reject")
        labels = erase_lesions(stored.images[LABELS], stored.select_lesions(numbers))
        if "edit" in report and LABELS in report["edit"]["images"]:
            back_up_file(files.get_path(LABELS))
        # Without brainlvq's gzip comment, so that the file is protected as an edit even if the report is lost.
        content = gzip.compress(make_label_image(labels, stored.reference).to_bytes(), compresslevel=1)
        write_atomically(files.get_path(LABELS), content)
    return True


def _update_files(stored: _LabelFiles, analyze: Callable[[], StudyAnalysis]) -> SaveResult:
    files, report = stored.files, stored.report
    for name in stored.changed_names:
        if name != TUMOUR_LABELS and not np.isin(stored.images[name], _KNOWN_LABELS[name]).any():
            note = f"{files.get_key(name)} was saved without any of its labels, so the figures are the earlier ones"
            return files.describe("kept", report, notes=(note,))
    derived_names = [name for name in study_files.DERIVED_NAMES if files.get_recorded_hash(report, name)]
    is_complete = "pending_outputs" not in report and all(files.is_intact(report, name) for name in derived_names)
    if is_complete and not stored.changed_names:
        return files.describe("kept", report)

    automatic = report.get("automatic") or _collect_automatic_figures(files, report)
    user_names = {*stored.changed_names, *(report["edit"]["images"] if "edit" in report else ())} & stored.images.keys()
    analysis, images = _merge_images(stored, user_names, analyze())
    automatic_names = [name for name in images if stored.is_recorded(automatic, name, images[name])]
    edited_names = [name for name in images if name in {LABELS, *user_names} and name not in automatic_names]
    analysis.is_edited = bool(edited_names)
    # The fractions cannot follow an edit.
    fractions = automatic["fraction_volumes_ml"]
    analysis.report["fraction_volumes_ml"] = dict.fromkeys(fractions) if edited_names else fractions

    # The labels come first, since a resumed run finds the earlier masses from the files that follow.
    contents = {
        name: encode_image(make_label_image(labels, stored.reference))
        for name, labels in images.items()
        if labels is not stored.images.get(name)
    }
    contents |= analysis.encode_files([name for name in derived_names if name not in images])
    outputs = report["outputs"] | {files.get_key(name): files.hash_file(name) for name in stored.images}
    outputs |= {files.get_key(name): automatic["outputs"][files.get_key(name)] for name in automatic_names}
    obsolete_names = [name for name in derived_names if name in DICOM_NAMES and name not in contents]
    outputs = dict(sorted((outputs | files.hash_contents(contents)).items()))
    for name in obsolete_names:  # an object without segments is invalid
        del outputs[files.get_key(name)]
    warnings = [
        *_back_up_user_files(stored, [*contents, *obsolete_names]),
        *_check_edit(stored, analysis, automatic, edited_names),
    ]

    updated: dict[str, Any] = {**report, "automatic": automatic}
    if edited_names:
        labels_hash = combine_hashes([outputs[files.get_key(name)] for name in edited_names])
        updated["edit"] = _describe_edit(stored, labels_hash, edited_names, warnings)
    else:
        updated.pop("edit", None)
    _write_report(
        files, updated | {"pending_outputs": report.get("pending_outputs", {}) | files.hash_contents(contents)}
    )
    for name, content in contents.items():
        write_atomically(files.get_path(name), content)
    for name in obsolete_names:
        files.get_path(name).unlink(missing_ok=True)

    figures: Mapping[str, Any] = analysis.report if edited_names else automatic
    has_structures = bool(report["structure_volumes_ml"])
    updated |= {key: figures[key] for key in FIGURE_KEYS if has_structures or not key.startswith("structure")}
    updated |= {"voxel_hashes": {name: hash_labels(labels) for name, labels in images.items()}, "outputs": outputs}
    updated.pop("pending_outputs", None)
    if outputs == automatic["outputs"]:
        del updated["automatic"]
    _write_report(files, updated)
    return files.describe("kept", updated, result=analysis, notes=() if edited_names else tuple(warnings))


def _merge_images(
    stored: _LabelFiles, user_names: Collection[str], automatic: StudyAnalysis
) -> tuple[StudyAnalysis, dict[str, np.ndarray]]:
    """Return the analysis of the merged edits, and each editable image: the stored array if it is unchanged."""
    labels, changed_names = stored.images[LABELS], stored.changed_names
    automatic_labels = automatic.pad_to_reference(replace_lesions_by_atlas(automatic.segmentation))
    structures, tumour = stored.images.get(STRUCTURE_LABELS), None
    if structures is not None and STRUCTURE_LABELS in changed_names and LABELS not in changed_names:
        tissues = look_up_tissues(structures)
        labels = np.where(tissues > 0, tissues, labels)
    if TUMOUR_LABELS in user_names:
        tumour = stored.images[TUMOUR_LABELS] * np.isin(stored.images[TUMOUR_LABELS], _KNOWN_LABELS[TUMOUR_LABELS])
    if tumour is not None and TUMOUR_LABELS in changed_names:
        rows = read_table(stored.files.get_path(LESION_TABLE), numbers=True)
        was_mass = stored.select_lesions([row.get("lesion", -1) for row in rows if row.get("kind") == MASS])
        labels = np.where((tumour > 0) & ~was_mass, np.uint8(LESION), labels)
        labels = erase_lesions(labels, was_mass & (tumour == 0), automatic_labels)
    if structures is not None:
        structures = build_structure_override(
            structures, labels, (automatic_labels > 0) & (STRUCTURE_LABELS in user_names)
        )
    analysis = automatic.with_labels(select_tissue_labels(labels), structures, tumour, stored.report)

    images = {LABELS: labels}
    for name, values in ((TUMOUR_LABELS, analysis.measures.tumour), (STRUCTURE_LABELS, analysis.measures.structures)):
        if values is not None and stored.files.get_recorded_hash(stored.report, name):
            images[name] = analysis.pad_to_reference(values)
    for name in images.keys() & stored.images.keys():
        on_disk = stored.images[name]
        if name != LABELS:  # user-defined labels count for nothing, and stay in the file
            images[name] = np.where(np.isin(on_disk, [0, *_KNOWN_LABELS[name]]), images[name], on_disk)
        if np.array_equal(images[name], on_disk):
            images[name] = on_disk
    return analysis, images


def _collect_automatic_figures(files: ResultFiles, report: Mapping[str, Any]) -> AutomaticSection:
    figures = {key: report[key] for key in (*FIGURE_KEYS, "voxel_hashes", "outputs")}
    return cast(AutomaticSection, figures | {"lesions": read_table(files.get_path(LESION_TABLE), numbers=True)})


def _back_up_user_files(stored: _LabelFiles, names: Collection[str]) -> list[str]:
    """Back up those of `names` that the user has saved, and return a warning for each."""
    files = stored.files
    user_names = files.list_changed(stored.report, names)
    user_names += [
        name
        for name in names
        if name not in user_names
        and (name in stored.images or not files.get_recorded_hash(stored.report, name))
        and files.has_file(name)
        and not files.layout.has_signature(files.get_path(name), name)
    ]
    return [
        f"{files.get_key(name)} now follows the edited labels, and yours was kept as "
        f"{back_up_file(files.get_path(name)).name}"
        for name in user_names
    ]


def _check_edit(
    stored: _LabelFiles, analysis: StudyAnalysis, automatic: AutomaticSection, edited_names: Collection[str]
) -> list[str]:
    """Return the warnings about what the edit may have done unintentionally, or cannot do."""
    warnings = []
    for name in edited_names:
        if unknown := np.setdiff1d(stored.images[name], [0, *_KNOWN_LABELS[name]]).tolist():
            warnings.append(f"{stored.files.get_key(name)} has unknown labels {unknown[:10]}, which are not counted")
    edited_ml, automatic_ml = (
        sum(filter(None, figures["volumes_ml"].values())) for figures in (analysis.report, automatic)
    )
    if edited_ml < _MIN_REMAINING_FRACTION * automatic_ml:
        warnings.append(f"the edited labels cover {edited_ml:.0f} mL, and the automatic ones {automatic_ml:.0f} mL")
    if LABELS in edited_names and any(
        stored.files.get_recorded_hash(stored.report, name) for name in study_files.FRACTION_NAMES
    ):
        warnings.append("the labels were edited, but the probseg images are still the automatic ones")
    return warnings


def _describe_edit(stored: _LabelFiles, labels_hash: str, names: list[str], warnings: list[str]) -> EditSection:
    """Return the report's `edit`. The same edit keeps its identity and its warnings."""
    previous = stored.report.get("edit")
    is_resumed = previous is not None and previous["labels_sha256"] == labels_hash
    if previous and (is_resumed or (not stored.changed_names and previous["images"] == names)):
        labels_hash, warnings = previous["labels_sha256"], list(dict.fromkeys([*previous["warnings"], *warnings]))
    return {"labels_sha256": labels_hash, "images": names, "warnings": warnings}


def _write_report(files: ResultFiles, report: dict[str, Any]) -> None:
    write_atomically(files.get_path(study_files.REPORT), encode_report(report))


def _recount_labels(files: ResultFiles, report: Report) -> dict[str, Any]:
    """Return the report's `volumes_ml` and `lesion_count` for dseg.nii.gz, measured on that file's own grid."""
    try:
        volume = load_volume(files.get_path(LABELS), "labels")
    except InputError as error:
        raise ExistingResultsError(f"{error}; it was left unchanged, so save it again from your editor") from error
    labels = np.rint(volume.data)
    count = label_lesions(labels == LESION)[1]
    has_lesions = report["lesion_count"] is not None or count > 0
    return {
        "volumes_ml": measure_label_volumes(labels, volume.affine, has_lesions),
        "lesion_count": count if has_lesions else None,
    }
