"""The policy for results that are already in an output directory, for a study and a pair of visits alike."""

import hashlib
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from brainlvq.errors import ExistingResultsError, InputError
from brainlvq.io.images.sources import hash_files
from brainlvq.io.loading import load_volume
from brainlvq.io.plotting.legends import Legend
from brainlvq.io.writers import study_files
from brainlvq.io.writers.atomic import translate_write_errors
from brainlvq.io.writers.colour_tables import write_colour_tables
from brainlvq.io.writers.publishing import check_output_directory, clear_staging, lock_results, replace_files
from brainlvq.io.writers.report import Report, encode_report, get_section, read_generator, read_report
from brainlvq.io.writers.study_files import REPORT
from brainlvq.settings import Settings
from brainlvq.version import __version__

if TYPE_CHECKING:
    from brainlvq.io.discovery.study import Study
    from brainlvq.workflows.analysis import StudyAnalysis

type Status = Literal["done", "kept", "edited"]

_OVERWRITE_HINT = "choose another output directory, or use --overwrite, which keeps edited files as keptN-NAME"


@dataclass(frozen=True)
class ResultLayout:
    """The files of one kind of result."""

    names: tuple[str, ...]  # in publication order, the report last
    label_names: tuple[str, ...]  # the images that users may edit, the main one first
    read_report: Callable[[Path], Any]
    has_signature: Callable[[Path, str], bool]  # whether a file starts as brainlvq writes that name, or is empty
    legends: Mapping[str, Legend]  # of the colour tables
    required_keys: frozenset[str]  # of the report


STUDY_LAYOUT = ResultLayout(
    study_files.ALL_NAMES,
    study_files.EDITABLE_NAMES,
    read_report,
    study_files.has_brainlvq_signature,
    study_files.LEGENDS,
    Report.__required_keys__,
)


@dataclass(frozen=True)
class SaveResult:
    """The outcome of saving a result.

    Attributes
    ----------
    status : {"done", "kept", "edited"}
        The files were written now, or existed already, either unchanged or with hand-edited labels.
    report : dict
        The content of report.json.
    labels_sha256 : str
        Identifies the labels, hand edits included. Review marks refer to it.
    backups : dict of str to str
        The keptN-NAME of each file that was edited, an input or another program's, by its former name.
    """

    status: Status
    report: dict[str, Any]
    labels_sha256: str
    backups: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # warnings about this run that the report does not store
    is_outdated: bool = False  # the other files may describe earlier labels
    result: StudyAnalysis | None = None  # if a study was segmented
    study: Study | None = None  # the inputs of kept results, if the study now has others

    @property
    def volumes_ml(self) -> dict[str, float | None]:
        return self.report["volumes_ml"]

    @property
    def lesion_count(self) -> int | None:
        return self.report["lesion_count"]

    @property
    def warnings(self) -> list[str]:
        """Everything that the commands print as a warning."""
        warnings = [*self.report["warnings"], *get_section(self.report, "edit").get("warnings", ()), *self.notes]
        warnings += [
            f"{name} was edited, an input or another program's file, so it was kept as {backup}"
            for name, backup in self.backups.items()
        ]
        if (version := self.report["version"]) != __version__:
            warnings.append(
                f"these results were made by brainlvq {version}, and this is {__version__}; "
                "run into another output directory to remake them"
            )
        return list(dict.fromkeys(warnings))


@dataclass(frozen=True)
class ResultFiles:
    """The files of one result. Methods take the names of `layout`, which lack `prefix`."""

    directory: Path
    prefix: str = ""
    layout: ResultLayout = STUDY_LAYOUT

    def __post_init__(self) -> None:
        if any(character in self.prefix for character in "/\\\0"):
            raise InputError(f"prefix must be the start of a file name, not the path {self.prefix!r}")

    def get_key(self, name: str) -> str:
        """Return the path of `name` relative to `directory`, which is its key in the report's `outputs`."""
        subdirectory, separator, base_name = name.rpartition("/")
        return f"{subdirectory}{separator}{self.prefix}{base_name}"

    def get_path(self, name: str) -> Path:
        return self.directory / self.get_key(name)

    def has_file(self, name: str) -> bool:
        return self.get_path(name).is_file() and self.get_path(name).stat().st_size > 0

    def hash_file(self, name: str) -> str:
        return hash_files([self.get_path(name)])

    def hash_contents(self, contents: Mapping[str, bytes]) -> dict[str, str]:
        """Return the entries of the report's `outputs` for `contents`."""
        return {self.get_key(name): hashlib.sha256(contents[name]).hexdigest() for name in sorted(contents)}

    def get_recorded_hash(self, report: Mapping[str, Any], name: str) -> str | None:
        return get_section(report, "outputs").get(self.get_key(name))

    def get_labels_hash(self, report: Mapping[str, Any]) -> str:
        """Return the `labels_sha256` of the labels that `report` describes."""
        edit = get_section(report, "edit")
        return edit["labels_sha256"] if edit else report["outputs"][self.get_key(self.layout.label_names[0])]

    def read_report(self) -> Any:
        return self.layout.read_report(self.get_path(REPORT))

    def is_complete_report(self, report: Mapping[str, Any]) -> bool:
        has_labels = self.get_recorded_hash(report, self.layout.label_names[0]) is not None
        return has_labels and self.layout.required_keys <= report.keys()

    def lock(self) -> AbstractContextManager[None]:
        """Exclude other processes. `find_existing` and `publish` need this lock."""
        return lock_results(self.directory, self.prefix)

    def describe(self, status: Status, report: Any, **fields: Any) -> SaveResult:
        """Return the SaveResult for `report`. Its status is "edited" if the report describes an edit."""
        return SaveResult("edited" if "edit" in report else status, report, self.get_labels_hash(report), **fields)

    def list_changed(self, report: Mapping[str, Any], names: Collection[str]) -> list[str]:
        """Return those of `names` whose files exist and differ from the files that `report` lists."""
        pending = get_section(report, "pending_outputs")
        return [
            name
            for name in names
            if (recorded_hash := self.get_recorded_hash(report, name))
            and self.has_file(name)
            and self.hash_file(name) not in (recorded_hash, pending.get(self.get_key(name)))
        ]

    def is_intact(self, report: Mapping[str, Any], name: str) -> bool:
        """Return whether `name` exists, and is not an image of brainlvq's that was truncated, as by a failed copy."""
        path = self.get_path(name)
        if name.endswith(".nii.gz") and self.layout.has_signature(path, name) and self.list_changed(report, [name]):
            try:
                load_volume(path, "labels")
            except InputError:
                return False
        return self.has_file(name)

    def check_directory(self) -> None:
        """Raise if `publish` must not or could not write here, even with --overwrite."""
        if read_generator(self.get_path(REPORT)) and self.read_report() is None:
            raise ExistingResultsError(
                f"{self.directory}: holds the results of another brainlvq command, whose {REPORT} is never replaced; "
                "choose another output directory"
            )
        check_output_directory(self.directory)

    def find_existing(
        self,
        settings: Settings,
        planned_names: Collection[str],
        describe_input_mismatch: Callable[[Any], str | None],
    ) -> SaveResult | None:
        """Return the finished results of this run, or None if new ones may be published.

        `describe_input_mismatch` takes the stored report, and returns a phrase such as "from another T1", or None.
        The returned value `is_outdated` if a label image was changed since the report was written.

        Raises
        ------
        ExistingResultsError
            If publishing would replace other results, edited files or another program's files.
        """
        with translate_write_errors(self.directory):
            if report := self.read_report():
                if mismatch := self._describe_mismatch(report, settings, describe_input_mismatch):
                    raise ExistingResultsError(f"{self.directory}: holds results made {mismatch}; {_OVERWRITE_HINT}")
                if existing := self._inspect_files(report):
                    clear_staging(self.directory, self.prefix)
                    if report["version"] == __version__:
                        with suppress(OSError):  # they are written after the report, so a kill may have skipped them
                            write_colour_tables(self.directory, self.layout.legends)
                    return existing
            self.check_directory()
            for name in () if report else planned_names:
                if os.path.lexists(path := self.get_path(name)) and not self.layout.has_signature(path, name):
                    raise ExistingResultsError(f"{path}: was edited, or not written by brainlvq; {_OVERWRITE_HINT}")
        return None

    def publish(
        self, contents: Mapping[str, bytes], report: Mapping[str, Any], input_hashes: Collection[str] = ()
    ) -> SaveResult:
        """Replace any existing results by `contents` and `report`, to which the files' hashes are added.

        An edited file, another program's file and an input, which is one of `input_hashes`, are kept as keptN-NAME.
        """
        self.check_directory()
        report = {**report, "outputs": report.get("outputs") or self.hash_contents(contents)}
        contents = {**contents, REPORT: encode_report(report)}
        ordered = {self.get_path(name): contents[name] for name in self.layout.names if name in contents}
        with translate_write_errors(self.directory):
            existing = self._classify_existing_files(contents, input_hashes)
            backups = replace_files(self.directory, self.prefix, ordered, existing)
            write_colour_tables(self.directory, self.layout.legends)
        return self.describe("done", report, backups={path.name: backup.name for path, backup in backups.items()})

    def _classify_existing_files(
        self, planned_names: Collection[str], input_hashes: Collection[str]
    ) -> dict[Path, bool]:
        """Return the files that `publish` removes, and for each whether it needs a backup."""
        report = self.read_report() or {}
        edited_names = {*self.list_changed(report, self.layout.names), *get_section(report, "edit").get("images", ())}
        existing = {}
        for name in self.layout.names:
            if not os.path.lexists(path := self.get_path(name)):
                continue
            is_listed = path.is_file() and self.get_recorded_hash(report, name)
            if not (is_listed or (name == REPORT and report) or self.layout.has_signature(path, name)):
                if name in planned_names:
                    existing[path] = True
            elif name in edited_names and self.is_intact(report, name):
                existing[path] = True
            elif self.hash_file(name) not in input_hashes:
                existing[path] = False
            elif name in planned_names:
                existing[path] = True
        return existing

    def _describe_mismatch(
        self, report: Mapping[str, Any], settings: Settings, describe_input_mismatch: Callable[[Any], str | None]
    ) -> str | None:
        if not self.is_complete_report(report):
            return "with a report that has lost entries"
        return describe_input_mismatch(report) or describe_settings_mismatch(report, settings)

    def _inspect_files(self, report: Mapping[str, Any]) -> SaveResult | None:
        """Return the state of the files that `report` lists, or None if they are incomplete and unedited."""
        names = [name for name in self.layout.names if self.get_recorded_hash(report, name)]
        changed = self.list_changed(report, names)
        missing = [
            name for name in names if not (self.is_intact(report, name) if name in changed else self.has_file(name))
        ]
        edited = [name for name in changed if name not in missing]
        edited += [name for name in get_section(report, "edit").get("images", ()) if name not in missing]
        if missing and not edited:
            return None
        if self.layout.label_names[0] in missing:
            raise ExistingResultsError(
                f"{self.get_path(edited[0])}: was edited, and the labels beside it are missing; {_OVERWRITE_HINT}"
            )
        is_interrupted = "pending_outputs" in report or ("edit" in report and missing)
        if is_interrupted or set(changed) & set(self.layout.label_names):
            labels_hash = self.hash_file(self.layout.label_names[0])
            return SaveResult("edited", dict(report), labels_hash, is_outdated=True)
        return self.describe("kept", report)


def describe_settings_mismatch(report: Mapping[str, Any], settings: Settings) -> str | None:
    """Return how the settings of `report` differ from `settings`, or None. Omitted ones count as their defaults."""
    recorded, requested = Settings().to_dict() | get_section(report, "settings"), settings.to_dict()
    with suppress(InputError):  # an unknown or invalid setting is reported as it is stored
        recorded = Settings().updated(**recorded).to_dict()
    changes = [
        f"{key}={value}, not {requested.get(key)}" for key, value in recorded.items() if value != requested.get(key)
    ]
    return f"with {' and '.join(changes)}" if changes else None
