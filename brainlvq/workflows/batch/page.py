"""Write a batch's index.html from its records, its studies' reports and its pairs' results."""

import json
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from brainlvq.errors import InputError
from brainlvq.io.images.sources import hash_files
from brainlvq.io.writers import change_files
from brainlvq.io.writers.atomic import translate_write_errors, write_atomically
from brainlvq.io.writers.batch_files import CHANGE_DIRECTORY, CHANGES_TABLE, PAGE, Record
from brainlvq.io.writers.report import read_report
from brainlvq.io.writers.study_files import REPORT
from brainlvq.io.writers.tables import read_table
from brainlvq.review.encoding import encode_labels, encode_scan, write_script
from brainlvq.review.methods import StudyMethod, describe_methods
from brainlvq.review.page import PageStudy, PairView, render_page
from brainlvq.segment.spatial.grids import Grid
from brainlvq.workflows.label_files import read_label_image


def write_page(output_directory: Path, records: Sequence[Record], flags: Sequence[Mapping[str, str]]) -> None:
    """Write index.html for `records`, whose rows and `flags` come from `rank_studies`."""
    pair_rows = {row.get("study"): row for row in read_table(output_directory / CHANGES_TABLE)}
    studies, methods, pair_reports = [], [], []
    for record, study_flags in zip(records, flags, strict=True):
        name, subdirectory = record.row["study"], record.row["folder"]
        report = read_report(output_directory / subdirectory / f"{record.prefix}{REPORT}")
        is_edited = record.row["status"] == "edited" or "edit" in (report or ())
        if report and record.has_results:
            methods.append(StudyMethod.from_report(name, report, is_edited))
        pair_row, pair_view = pair_rows.get(name, {}), None
        pair_report = change_files.read_change_report(output_directory / CHANGE_DIRECTORY / subdirectory / REPORT)
        if pair_row or pair_report:
            pair_view = _build_pair_view(output_directory, record, pair_row, pair_report)
            pair_reports += [pair_report] if pair_report and not pair_row.get("cause") else []
        studies.append(PageStudy(record, study_flags, is_edited and record.has_results, pair_view))
    paragraphs = describe_methods(methods, [record.row["status"] for record in records], pair_reports)
    write_atomically(output_directory / PAGE, render_page(studies, paragraphs))


def _build_pair_view(
    output_directory: Path, record: Record, pair_row: Mapping[str, Any], report: Mapping[str, Any] | None
) -> PairView:
    """Describe the pair whose later visit is `record`. A missing or unreadable file is an error, never "no change"."""
    earlier_study, subdirectory = pair_row.get("earlier_study"), f"{CHANGE_DIRECTORY}/{record.row['folder']}"
    directory = output_directory / subdirectory
    if cause := pair_row.get("cause"):
        return PairView(earlier_study, error=f"not compared, as {cause}")
    if report is None:
        return PairView(earlier_study, error=f"{subdirectory}/{REPORT} is missing or damaged; run with --change again")
    missing_names = [name for name in (change_files.LABELS, change_files.TABLE) if not (directory / name).is_file()]
    error = script = None
    if missing_names:
        error = f"{subdirectory}/{missing_names[0]} is missing; run with --change again"
    elif record.view:
        try:
            with translate_write_errors(output_directory):
                script = _write_change_script(output_directory / record.directory, record.view, directory, report)
        except InputError:
            error = f"an image in {subdirectory} is unreadable; delete that directory and run with --change again"
    linked_names = [name for name in (change_files.PICTURE, change_files.TABLE) if (directory / name).is_file()]
    return PairView(
        earlier_study,
        error,
        summary=_format_volume_change(report),
        warnings=report.get("warnings", ()),
        has_lesions=report.get("new_count") is not None,
        paths=[f"{subdirectory}/{name}" for name in linked_names],
        script=script,
    )


def _format_volume_change(report: Mapping[str, Any]) -> str:
    def format_percent(value: float | None) -> str:
        return "n/a" if value is None else f"{value:+.2f}%"

    brain = format_percent(report.get("brain_change_percent"))
    if (rate := report.get("brain_change_percent_per_year")) is not None:
        brain += f" in {report['interval_days']:g} days ({format_percent(rate)} a year)"
    regions = {"ventricles": report.get("ventricle_change_percent"), **(report.get("structure_change_percent") or {})}
    return ", ".join([f"brain volume {brain}", *(f"{name} {format_percent(value)}" for name, value in regions.items())])


def _write_change_script(
    record_directory: Path, view: Mapping[str, Any], pair_directory: Path, report: Mapping[str, Any]
) -> str:
    """Write the change labels and the aligned earlier scan on the grid of `view`, and return the script's name.

    The name includes a hash of the inputs, so an up-to-date script is reused.
    """
    labels_path, earlier_path = pair_directory / change_files.LABELS, pair_directory / change_files.ALIGNED
    rows = read_table(pair_directory / change_files.TABLE, numbers=True)
    image_hash = hash_files([path for path in (labels_path, earlier_path) if path.is_file()])
    prefix = f"change-{sha256(json.dumps([view, rows, image_hash]).encode()).hexdigest()[:12]}"
    if existing := next(record_directory.glob(f"{prefix}-*.js"), None):
        return existing.name
    for outdated in record_directory.glob("change-*.js"):
        outdated.unlink(missing_ok=True)
    grid = Grid(tuple(view["shape"]), np.array(view["affine"]))
    content = {"labels": encode_labels(read_label_image(labels_path, grid)), "rows": rows}
    if earlier_path.is_file():
        from brainlvq.workflows.batch.study_view import read_scalar_image  # imports the pipeline

        image = read_scalar_image(earlier_path, grid, order=1)
        has_data = image != 0
        scan = encode_scan(image, has_data, mask=has_data)
        content["earlier"] = {"contrast": report["aligned_contrast"], "scan": scan}
    return write_script(record_directory, prefix, content)
