"""Convert the frames of a series to a NIfTI image with dcm2niix."""

import os
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import dcm2niix
from nibabel.nifti1 import Nifti1Image
from pydicom import Dataset, dcmread
from pydicom.encaps import encapsulate, generate_frames
from pydicom.uid import DeflatedExplicitVRLittleEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from brainlvq.errors import InputError
from brainlvq.io.dicom.files import DicomFile, open_files
from brainlvq.io.dicom.frames import UNEVEN_SPACING, Frame, compare_slice_counts, make_incomplete_error
from brainlvq.io.dicom.headers import suppress_dicom_warnings

_MISSING_SLICES_WARNING = re.compile(rb"(?:may be missing|missing DICOM images), expected (\d+)\D+(\d+)")


def convert_frames(frames: Sequence[Frame], acquisition_frame_count: int, name: str) -> Nifti1Image:
    """Return `frames` as an image in memory, without any text from their headers."""
    with tempfile.TemporaryDirectory(prefix="brainlvq-") as directory:
        file_list = Path(directory, "files.txt")
        paths = _stage_files(frames, directory)
        file_list.write_bytes(b"".join(os.fsencode(path.absolute()) + b"\n" for path in paths))
        options = ["-g", "i", "-b", "n", "-z", "n", "-s", "y", "-f", "image", "-o", directory, str(file_list)]
        process = dcm2niix.main(options, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        outputs = sorted(Path(directory).glob("*.nii"))
        if evidence := _parse_missing_slices(process.stdout, acquisition_frame_count, frames[0].header.is_derived):
            raise make_incomplete_error(name, evidence)
        if process.returncode or not outputs:
            raise InputError(f"{name}: dcm2niix cannot convert it; its files may be truncated or damaged")
        if len(outputs) > 1:
            raise InputError(f"{name}: its files make {len(outputs)} separate images, not one stack of slices")
        image = Nifti1Image.from_bytes(outputs[0].read_bytes())
    for text_field in ("descrip", "aux_file", "db_name", "intent_name"):
        image.header[text_field] = b""
    image.header.extensions.clear()
    return image


def _stage_files(frames: Sequence[Frame], directory: str) -> Iterator[Path]:
    """Yield paths that dcm2niix can read: the originals, or extracted or transcoded copies in `directory`."""
    frames_by_file: dict[DicomFile, list[Frame]] = defaultdict(list)
    for frame in frames:
        frames_by_file[frame.file].append(frame)
    for number, (file, stream) in enumerate(open_files(frames_by_file)):
        selected, copy_path = frames_by_file[file], Path(directory, f"{number}.dcm")
        if selected[0].needs_transcoding or len(selected) < selected[0].frames_in_file:
            _transcode_file(stream, copy_path, [frame.index for frame in selected])
        elif file.member:
            with copy_path.open("wb") as destination:
                shutil.copyfileobj(stream, destination)
        yield copy_path if copy_path.exists() else file.path


def _transcode_file(stream: IO[bytes], destination: Path, frame_indices: Sequence[int]) -> None:
    """Write a file with a preamble, not deflated, and with only the frames at `frame_indices`."""
    with suppress_dicom_warnings():
        dataset = dcmread(stream, force=True)
        if dataset.file_meta.get("TransferSyntaxUID") in (None, DeflatedExplicitVRLittleEndian):
            is_implicit = dataset.original_encoding[0]
            dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if is_implicit else ExplicitVRLittleEndian
        if len(frame_indices) < int(dataset.get("NumberOfFrames") or 1):
            _select_frames(dataset, frame_indices)
        dataset.save_as(destination, enforce_file_format=True)


def _select_frames(dataset: Dataset, indices: Sequence[int]) -> None:
    pixels, groups = dataset.PixelData, dataset.PerFrameFunctionalGroupsSequence
    if dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        encoded_frames = list(generate_frames(pixels, number_of_frames=int(dataset.NumberOfFrames)))
        dataset.PixelData = encapsulate([encoded_frames[index] for index in indices])
    else:
        size = dataset.Rows * dataset.Columns * dataset.SamplesPerPixel * dataset.BitsAllocated // 8
        dataset.PixelData = b"".join(pixels[index * size : (index + 1) * size] for index in indices)
    dataset.PerFrameFunctionalGroupsSequence = [groups[index] for index in indices]
    dataset.NumberOfFrames = len(indices)


def _parse_missing_slices(output: bytes, acquisition_frame_count: int, is_derived: bool) -> str | None:
    """Return the evidence of missing slices in the `output` of dcm2niix, which reads more vendors' slice counts."""
    if b"Interslice distance varies" in output:
        return UNEVEN_SPACING
    match = _MISSING_SLICES_WARNING.search(output)
    if is_derived or not match:
        return None
    return compare_slice_counts(int(match[2]), int(match[1]), acquisition_frame_count)
