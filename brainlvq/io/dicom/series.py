"""Represent one DICOM stack of slices as an input."""

from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

import numpy as np
from nibabel.nifti1 import Nifti1Image

from brainlvq.io.dicom.files import DicomFile, open_files
from brainlvq.io.dicom.frames import Frame, Header, make_incomplete_error
from brainlvq.io.dicom.recognition import get_scan_description, is_uniform_image
from brainlvq.io.images.contrast_names import is_denoised_name, parse_weightings
from brainlvq.io.images.opening import check_shape
from brainlvq.io.images.sources import combine_hashes, hash_stream, translate_read_errors


@dataclass(frozen=True, eq=False)
class DicomSeries:
    """One image of a DICOM directory or zip: a source for `load_volume`. `str()` gives its PATH#NUMBER."""

    path: Path
    number: str  # the series number; "7.1" and "7.2" where two images share it, as the echoes of one scan do
    frames: tuple[Frame, ...] = field(repr=False)
    outlier_frames: tuple[Frame, ...] = field(repr=False)  # planning images among the slices, which are excluded
    contrast: str | None
    exclusion_reason: str | None  # why `contrast` is None, in words that follow "it is"
    acquisition_frame_count: int  # the frames that are present, other echoes and outliers included
    defect: str | None  # the evidence that files are missing

    def __str__(self) -> str:
        return f"{self.path}#{self.number}"

    @property
    def header(self) -> Header:
        return self.frames[0].header

    @property
    def files(self) -> list[DicomFile]:
        return list(dict.fromkeys(frame.file for frame in self.frames))

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.header.size, len(self.frames)

    @property
    def spacing(self) -> tuple[float, ...]:
        depths = [frame.depth for frame in self.frames if frame.depth is not None]
        step = float(np.ptp(depths)) / (len(depths) - 1) if len(depths) > 1 else 0
        return *self.header.spacing[:2], step or self.header.spacing[2]

    @property
    def acquisition_date(self) -> date | None:
        """The acquisition, else series, else study date. It identifies the patient: output only intervals."""
        return min((frame.acquisition_date for frame in self.frames if frame.acquisition_date), default=None)

    @property
    def summary(self) -> str:
        """The shape and timing, which distinguish the series without any text from its headers."""
        header = self.header
        times = {"TR": header.repetition_time, "TE": header.echo_time, "TI": header.inversion_time}
        known_times = [f"{name} {round(time, 1):g} ms" for name, time in times.items() if time]
        return ", ".join([" × ".join(map(str, self.shape)), *known_times])

    @property
    def is_fallback(self) -> bool:
        """True for a reformat or an MP2RAGE, which is used only where its contrast has no other series."""
        return self.header.is_derived or is_uniform_image(self.header)

    @property
    def rank_key(self) -> tuple[bool, ...]:
        """The lowest key wins among series of one contrast. Calibration scans can have the timing of a T1."""
        description = get_scan_description(self.header)
        is_noisy = is_uniform_image(self.header) and not is_denoised_name(description)
        return not parse_weightings(description), bool(self.defect), len(self.frames) == 1, is_noisy

    def is_same_as(self, other: DicomSeries) -> bool:
        """Return whether two listings, such as of a directory and of its parent, found the same image."""
        first, second = (
            {(frame.instance_uid, frame.index, frame.position, frame.header) for frame in series.frames}
            for series in (self, other)
        )
        return first == second

    def check(self) -> None:
        """Raise InputError if the headers show that the series is incomplete or too large."""
        if self.defect:
            raise make_incomplete_error(str(self), self.defect)
        check_shape(self.shape, str(self))

    def convert(self) -> Nifti1Image:
        """Return the series as an image in memory, without any text from its headers."""
        from brainlvq.io.dicom.conversion import convert_frames

        self.check()
        return convert_frames(self.frames, self.acquisition_frame_count, str(self))

    def compute_sha256(self) -> str:
        """Hash the files' content. Images that share a multi-frame file differ by their first frame."""
        with translate_read_errors(str(self)):
            digests = [hash_stream(stream) for _, stream in open_files(self.files)]
        first = self.frames[0]
        if len(self.frames) < first.frames_in_file:
            digests.append(f"from frame {first.index}")
        return combine_hashes(digests)
