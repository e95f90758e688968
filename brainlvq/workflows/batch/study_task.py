"""One study of a batch, as a local or a cluster worker runs it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from brainlvq.errors import InputError
from brainlvq.io.discovery.inputs import select_inputs
from brainlvq.io.discovery.study import Listing, Study
from brainlvq.io.images.sources import hash_files
from brainlvq.io.writers.atomic import translate_write_errors
from brainlvq.io.writers.batch_files import REVIEW_DIRECTORY, Record, Row, get_record_directory, read_record
from brainlvq.io.writers.bids import write_source_sidecars
from brainlvq.io.writers.report import get_section
from brainlvq.io.writers.study_files import LABELS, PARCEL_TABLE
from brainlvq.io.writers.tables import read_table
from brainlvq.names import CONTRASTS
from brainlvq.review.layers import STUDY_LAYERS
from brainlvq.settings import Settings
from brainlvq.version import __version__
from brainlvq.workflows.batch.marks import Rejections, apply_rejections
from brainlvq.workflows.existing import ResultFiles, SaveResult
from brainlvq.workflows.study import find_unsupported_settings, segment_to_directory

_VIEW_PATTERNS = ("view-*.js", "*.jpg", "*.png")


@dataclass(frozen=True)
class StudyTask:
    """Segment one study unless its results exist, apply its marks, and write its view."""

    command: ClassVar[str] = "segment-volume"

    listing: Listing
    source: Path
    output_directory: Path
    settings: Settings
    overwrite: bool = False
    prefer: tuple[str, ...] = ()
    is_bids: bool = False  # the output directory is a BIDS dataset
    rejections: Rejections = field(default_factory=dict)
    version: str = __version__

    @property
    def record_directory(self) -> Path:
        return self.output_directory / get_record_directory(self.listing.output_subdirectory)

    def make_record(self, status: str, cause: str | None = None) -> Record:
        """Return a record without results, which keeps the study's history of labels."""
        row = {
            "study": self.listing.name,
            "participant_id": self.listing.participant,
            "session_id": self.listing.session or None,
            "status": status,
            "cause": cause and " ".join(cause.splitlines()),
            "folder": self.listing.output_subdirectory,
        }
        previous = read_record(self.record_directory) or Record(row)
        return Record(
            row,
            source=str(self.source),
            prefix=self.listing.prefix,
            covariates=self.listing.covariates,
            earlier_labels=sorted(filter(None, {*previous.earlier_labels, previous.labels_sha256})),
            rejected_lesions=previous.rejected_lesions,
        )

    def run(self) -> Record:
        """Return the record of the study's results."""
        self._validate_worker()
        study = select_inputs(self.listing, self.prefer)
        settings, run_warnings = disable_unsupported_settings(study, self.settings)
        files = ResultFiles(self.output_directory / self.listing.output_subdirectory, study.prefix)
        saved = segment_to_directory(study, files.directory, settings, overwrite=self.overwrite)
        record = self.make_record("done")
        reviewed_sha256 = saved.labels_sha256
        applied = record.rejected_lesions if saved.status == "edited" else {}
        applied, mark_warnings = apply_rejections(files, reviewed_sha256, self.rejections, applied)
        run_warnings += mark_warnings
        if reviewed_sha256 in applied:
            edited = segment_to_directory(study, files.directory, settings)
            saved = replace(edited, backups=saved.backups | edited.backups)
        if self.is_bids:
            write_source_sidecars(files.directory, study.prefix, self.listing.output_subdirectory, saved.report)
        warnings = [*saved.warnings, *run_warnings]
        automatic_sha256 = files.get_recorded_hash(get_section(saved.report, "automatic"), LABELS)
        known_hashes = {*record.earlier_labels, automatic_sha256, reviewed_sha256}
        return replace(
            record,
            row=record.row | _extract_measures(saved) | {"warnings": " | ".join(warnings) or None},
            warnings=warnings,
            notices=[*(f"{name} was kept as {backup}" for name, backup in saved.backups.items()), *run_warnings],
            labels_sha256=saved.labels_sha256,
            earlier_labels=sorted(filter(None, known_hashes - {saved.labels_sha256})),
            rejected_lesions=applied,
            structures=_extract_structures(saved),
            parcels=_read_parcels(files, saved),
            view=self._update_view(files, study, settings, saved),
        )

    def _validate_worker(self) -> None:
        if self.version != __version__:
            raise InputError(
                f"the worker has brainlvq {__version__}, not {self.version}; install the same version on every machine"
            )
        if not (self.output_directory / REVIEW_DIRECTORY).is_dir():
            raise InputError(
                f"{self.output_directory}: the worker cannot access this directory; "
                "put it on a file system that all workers share"
            )

    def _update_view(self, files: ResultFiles, study: Study, settings: Settings, saved: SaveResult) -> dict[str, Any]:
        """Return the previous view if it still shows the labels on disk, or else write a new one."""
        images = [files.get_path(layer.image) for layer in STUDY_LAYERS.values() if files.has_file(layer.image)]
        shown_hashes = [saved.labels_sha256, hash_files(images)]
        previous = read_record(self.record_directory)
        view = previous.view if previous and not saved.result else None
        if view and view["shows"] == shown_hashes and (self.record_directory / view["file"]).is_file():
            return view
        from brainlvq.workflows.batch.study_view import write_view  # imports the pipeline, which a rerun avoids

        view = write_view(files, saved.study or study, settings, saved, self.record_directory) | {"shows": shown_hashes}
        with translate_write_errors(self.record_directory):
            for path in (path for pattern in _VIEW_PATTERNS for path in self.record_directory.glob(pattern)):
                if path.name != view["file"]:
                    path.unlink(missing_ok=True)
        return view


def disable_unsupported_settings(study: Study, settings: Settings) -> tuple[Settings, list[str]]:
    """Return `settings` without the outputs that `study` cannot provide, and a warning for each."""
    reasons = find_unsupported_settings(study, settings)
    warnings = [f"segmented without --{name}: {reason}" for name, reason in reasons.items()]
    return settings.updated(**dict.fromkeys(reasons, False)), warnings


def _extract_measures(saved: SaveResult) -> Row:
    """Return the study's status and measures in volumes.tsv."""
    report, volumes, is_edited = saved.report, saved.volumes_ml, saved.status == "edited"
    fraction_volumes = {} if is_edited else report["fraction_volumes_ml"]  # fractions do not follow hand edits
    return {
        "status": "partial" if report.get("partial") else "edited" if is_edited else "done",
        "contrasts": "+".join(role for role in report["inputs"] if role in CONTRASTS),
        "voxel_size_mm": "x".join(f"{side:.3g}" for side in report["inputs"][report["reference"]]["voxel_mm"]),
        **{f"{name}_ml": volume for name, volume in volumes.items()},
        "lesion_count": saved.lesion_count,
        "brain_ml": round((volumes["GM"] or 0) + (volumes["WM"] or 0) + (volumes["lesion"] or 0), 6),
        **{f"{name}_fraction_ml": volume for name, volume in fraction_volumes.items()},
        **({} if saved.is_outdated else get_section(report, "lesion_summary")),
        "icv_ml": report.get("icv_ml"),
        "coverage": report.get("coverage"),
        **report["quality"],
    }


def _extract_structures(saved: SaveResult) -> Row:
    """Return the study's fields in structures.tsv."""
    if saved.is_outdated:
        return {}
    flags = (f"{name}: {flag}" for name, flag in get_section(saved.report, "structure_flags").items())
    return get_section(saved.report, "structure_volumes_ml") | {"flags": " | ".join(flags) or None}


def _read_parcels(files: ResultFiles, saved: SaveResult) -> Row:
    """Return the study's fields in parcels.tsv."""
    if saved.is_outdated or not files.get_recorded_hash(saved.report, PARCEL_TABLE):
        return {}
    rows = {row["name"]: row for row in read_table(files.get_path(PARCEL_TABLE), numbers=True) if row.get("name")}
    flags = [f"{name}: {row['flag']}" for name, row in rows.items() if row.get("flag")]
    if flags and len(distinct_flags := {row.get("flag") for row in rows.values()}) == 1:
        flags = [f"all: {distinct_flags.pop()}"]
    measures = ("thickness_mm", "volume_ml")
    fields = {f"{name}_{measure}": row.get(measure) for measure in measures for name, row in rows.items()}
    return fields | {"flags": " | ".join(flags) or None}
