"""A study as discovery lists it, and with the inputs that are selected for the pipeline."""

import datetime
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from brainlvq.errors import BrainLVQError, InputError
from brainlvq.io.dicom.series import DicomSeries
from brainlvq.io.images.bids_names import is_participant_directory
from brainlvq.io.images.sources import Source
from brainlvq.names import CONTRASTS

_MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class NamedImage:
    """An image file, with the part of its name that describes the image and not the participant or the visit."""

    path: Path
    description: str


class PassedOver(NamedTuple):
    """An entry of the report's `passed_over`: an unused scan, series or directory. It contains no header text."""

    name: str
    reason: str  # completes the sentence "it is ..."
    sha256: str | None = None  # of a scan that was read and found unusable

    @classmethod
    def from_source(cls, source: Source, reason: str) -> Self:
        """Describe a file by its path, and a DICOM series by its number and acquisition parameters."""
        return cls(f"{source} ({source.summary})" if isinstance(source, DicomSeries) else str(source), reason)

    def to_dict(self) -> dict[str, str]:
        """Return the entry as the report stores it."""
        return {key: value for key, value in self._asdict().items() if value is not None}


@dataclass(frozen=True)
class Listing:
    """The location of a study's files. No image is opened to build it, so listing thousands of studies is fast."""

    name: str
    output_subdirectory: str  # relative to a batch's output directory, with forward slashes
    participant: str
    session: str = ""
    prefix: str = ""  # of its output files; only BIDS has one
    directory: Path | None = None
    images: tuple[NamedImage, ...] | None = ()  # None until `directory` has been searched
    is_dicom: bool = False
    explicit_sources: dict[str, Source] = field(default_factory=dict)  # from a manifest or options, by role
    passed_over: tuple[PassedOver, ...] = ()  # entries of its directory that are not candidates
    problem: str | None = None
    covariates: dict[str, str | int | float | None] = field(default_factory=dict)
    date: datetime.date | None = None  # of acquisition; it may identify the participant, so it is never written

    @property
    def subject_directory(self) -> Path | None:
        """The sub-LABEL directory of a BIDS study."""
        paths = (self.directory, *self.directory.parents) if self.prefix and self.directory else ()
        return next((path for path in paths if is_participant_directory(path.name)), None)


@dataclass(frozen=True)
class Study:
    """The inputs selected for one study, keyed and ordered as `names.ROLES`."""

    inputs: dict[str, Source]
    prefix: str = ""  # of its output files
    notes: tuple[str, ...] = ()  # warnings about the selection
    passed_over: tuple[PassedOver, ...] = ()
    optional: frozenset[str] = frozenset()  # discovered roles that are dropped if they prove unusable
    named: frozenset[str] = frozenset()  # roles that were given by option or keyword, not by a manifest
    tied: tuple[Source, ...] = ()  # equally ranked candidates, of which none was selected
    problem: InputError | None = None  # why it cannot be segmented; existing results may still be valid

    @property
    def scans(self) -> dict[str, Source]:
        """The inputs that are not masks."""
        return {role: source for role, source in self.inputs.items() if role in CONTRASTS}

    def validate(self) -> None:
        """Raise InputError if the selection is ambiguous."""
        if self.problem:
            raise self.problem

    def drop_input(self, role: str, error: BrainLVQError, sha256: str | None = None) -> Self:
        """Return the study without its optional input `role`, which `error` makes unusable."""
        entry = PassedOver.from_source(self.inputs[role], f"unusable as the {role}: {error}")._replace(sha256=sha256)
        return replace(
            self,
            inputs={other_role: source for other_role, source in self.inputs.items() if other_role != role},
            notes=(*self.notes, f"no {role} is used: {error}"),
            passed_over=(*self.passed_over, entry),
            optional=self.optional - {role},
        )


def sanitize_directory_name(text: str) -> str:
    """Return `text` as one visible path component that is valid on any file system.

    >>> [sanitize_directory_name(text) for text in ("../x", "<b>007</b>", "Zoë 1")]
    ['___x', '_b_007__b_', 'Zoë 1']
    """
    truncated = text.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")
    return re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|(?<=^\.)\.|[. ]$', "_", truncated)
