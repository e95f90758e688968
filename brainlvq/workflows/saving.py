"""Saving a study: matching its inputs to existing results, and writing its files."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from brainlvq.errors import InputError
from brainlvq.io.discovery.study import Study
from brainlvq.io.images.sources import Source
from brainlvq.io.loading import hash_source
from brainlvq.io.writers.publishing import make_output_directory
from brainlvq.io.writers.report import Report, get_section
from brainlvq.io.writers.study_files import list_output_names
from brainlvq.names import ROLES
from brainlvq.settings import Settings
from brainlvq.workflows.existing import ResultFiles, SaveResult

if TYPE_CHECKING:
    from brainlvq.workflows.analysis import StudyAnalysis


def save_analysis(analysis: StudyAnalysis, files: ResultFiles, *, overwrite: bool) -> SaveResult:
    """Write the files of `analysis`, unless `overwrite` is false and they exist."""
    input_hashes = get_input_hashes(analysis.report)

    def find_existing() -> SaveResult | None:
        if overwrite:
            return None
        existing = find_existing_study(files, analysis.study, analysis.settings, lambda study: analysis, input_hashes)
        return existing and replace(existing, result=existing.result or analysis)

    with files.lock():
        if existing := find_existing():
            return existing
    contents = analysis.encode_files(list_output_names(analysis.settings, input_hashes))
    report = {**analysis.report, "voxel_hashes": analysis.hash_label_images(contents)}
    make_output_directory(files.directory)
    with files.lock():  # another process may have published meanwhile
        return find_existing() or replace(files.publish(contents, report, input_hashes.values()), result=analysis)


def find_existing_study(
    files: ResultFiles,
    study: Study,
    settings: Settings,
    analyze: Callable[[Study], StudyAnalysis],
    input_hashes: Mapping[str, str] | None = None,
) -> SaveResult | None:
    """Return the finished results of `study` with any hand edits applied, or None if new ones may be published.

    `analyze` is called only to apply edits. `input_hashes` are computed if omitted. `files` must be locked.
    """

    @cache
    def hash_input(role: str) -> str:
        return input_hashes[role] if input_hashes else hash_source(study.inputs[role], role)

    recorded_study = None

    def describe_mismatch(report: Report) -> str | None:
        nonlocal recorded_study
        if recorded_study := _select_recorded_inputs(study, report, hash_input):
            return None
        study.validate()
        return describe_input_mismatch(report, {role: hash_input(role) for role in study.inputs})

    existing = files.find_existing(settings, list_output_names(settings, study.inputs), describe_mismatch)
    if existing is None:
        return None
    if existing.is_outdated:
        from brainlvq.workflows.edits import apply_edits  # imports the pipeline's modules, unlike an unedited rerun

        existing = apply_edits(files, existing, recorded_study or study, analyze)
    return replace(existing, study=recorded_study, notes=(*existing.notes, *(recorded_study or Study({})).notes))


def get_input_hashes(report: Report) -> dict[str, str]:
    """Return the SHA-256 of each input of `report`, by role."""
    inputs = get_section(report, "inputs")
    return {role: get_section(inputs, role).get("sha256", "") for role in inputs}


def describe_input_mismatch(report: Report, input_hashes: Mapping[str, str]) -> str | None:
    """Return how the inputs of `report` differ from `input_hashes`, or None."""
    recorded = get_input_hashes(report)
    if recorded.keys() != input_hashes.keys():
        return f"from {' + '.join(recorded)}, not {' + '.join(input_hashes)}"
    roles = [role for role in input_hashes if recorded[role] != input_hashes[role]]
    return f"from another {' and '.join(roles)}" if roles else None


def hash_if_readable(source: Source, role: str) -> str | None:
    with suppress(InputError):
        return hash_source(source, role)
    return None


def _select_recorded_inputs(study: Study, report: Report, hash_input: Callable[[str], str]) -> Study | None:
    """Return `study` reduced to the inputs of `report`, if its other scans may be those that the run passed over."""
    recorded = get_input_hashes(report)
    if not recorded or (recorded.keys() == study.inputs.keys() and not study.problem):
        return None
    hashes: dict[str, str | None] = dict.fromkeys(study.inputs)
    for role in hashes:
        with suppress(InputError):  # a scan that the run passed over need not be readable
            hashes[role] = hash_input(role)
    if not report.get("passed_over_is_unknown"):
        unusable = {None, *(entry.get("sha256") for entry in report["passed_over"])}
        usable = {
            role: digest for role, digest in hashes.items() if role not in study.optional or digest not in unusable
        }
        is_match = usable == recorded and not study.problem
        return Study({role: study.inputs[role] for role in usable}, study.prefix) if is_match else None
    sources = {hash_if_readable(source, "scan"): source for source in study.tied}
    sources |= {hashes[role]: source for role, source in study.inputs.items()}
    if not sources.keys() >= set(recorded.values()) or any(hashes[role] != recorded.get(role) for role in study.named):
        return None
    now = "would ask which scans to use" if study.problem else f"would use {' + '.join(study.inputs)}"
    note = f"these results were made from {' + '.join(recorded)}, and this version {now}"
    return Study({role: sources[recorded[role]] for role in ROLES if role in recorded}, study.prefix, (note,))
