"""Describe the frames of a DICOM series, and detect missing ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date

import numpy as np

from brainlvq.errors import InputError
from brainlvq.io.dicom.files import DicomFile

UNEVEN_SPACING = "its slices are unevenly spaced"
_MAX_STEP_RATIO = 1.8  # to the median step; one missing slice doubles it
_POSITION_TOLERANCE_MM = 0.01
_NON_MAGNITUDE_TYPES = {"P", "R", "I", "PHASE", "REAL", "IMAGINARY"}


@dataclass(frozen=True)
class Header:
    """The attributes that the slices of one image share. Times are in ms, and 0 where unknown."""

    study_uid: str = field(repr=False)
    series_uid: str = field(repr=False)
    sop_class_uid: str
    number: int
    description: str = field(repr=False)
    identifiers: tuple[str, ...] = field(repr=False)  # the patient's name and IDs
    modality: str
    image_type: frozenset[str]
    sequence: frozenset[str]  # in the terms of Scanning Sequence: SE, GR, IR, EP
    is_3d: bool
    is_colour: bool
    repetition_time: float
    echo_time: float
    inversion_time: float
    stated_contrast: str
    has_agent: bool
    stated_slice_count: int  # 0 where the scanner gives none
    size: tuple[int, int]  # columns, rows
    spacing: tuple[float, ...]  # between columns, between rows, and the slice thickness, in mm
    orientation: tuple[float, ...]  # Image Orientation (Patient), or empty
    normal: tuple[float, ...]

    @property
    def is_magnitude(self) -> bool:
        return not self.image_type & _NON_MAGNITUDE_TYPES

    @property
    def is_derived(self) -> bool:
        return bool(self.image_type & {"DERIVED", "MPR", "REFORMATTED"})


@dataclass(frozen=True)
class Frame:
    """The image of a classic file, or one frame of a multi-frame file."""

    file: DicomFile
    index: int
    frames_in_file: int
    needs_transcoding: bool  # the file lacks its preamble or is deflated, so dcm2niix cannot read it
    instance_uid: str = field(repr=False)
    acquisition_date: date | None = field(repr=False)
    position: tuple[float, ...]  # Image Position (Patient) in LPS mm, or empty
    header: Header

    @property
    def depth(self) -> float | None:
        """The position along the normal, in mm."""
        return sum(a * b for a, b in zip(self.position, self.header.normal, strict=True)) if self.position else None


def find_missing_slices(frames: Sequence[Frame], acquisition_frame_count: int) -> str | None:
    """Return the evidence in the headers that slices are missing, or None."""
    header = frames[0].header
    steps = np.diff(sorted(frame.depth for frame in frames if frame.depth is not None))
    steps = steps[steps > _POSITION_TOLERANCE_MM]
    if len(steps) > 1 and steps.max() > _MAX_STEP_RATIO * np.median(steps):
        return UNEVEN_SPACING
    if header.is_derived:  # a reformat inherits the slice count of its source
        return None
    return compare_slice_counts(len(frames), header.stated_slice_count, acquisition_frame_count)


def compare_slice_counts(slice_count: int, stated_count: int, acquisition_frame_count: int) -> str | None:
    """Describe a deficit of slices. Some vendors state the slices of one image, others all frames of an acquisition."""
    is_incomplete = slice_count < stated_count != acquisition_frame_count
    return f"it has {slice_count} of its {stated_count} slices" if is_incomplete else None


def make_incomplete_error(name: str, evidence: str) -> InputError:
    return InputError(f"{name}: the series is incomplete, as {evidence}; export or copy it again")
