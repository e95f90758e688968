"""Parse the headers of classic, enhanced and legacy converted DICOM files into frames, without reading pixels."""

import re
import threading
import warnings
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date
from typing import IO, Any

import numpy as np
from pydicom import Dataset
from pydicom.filereader import read_dataset, read_partial, read_preamble
from pydicom.multival import MultiValue
from pydicom.tag import Tag
from pydicom.uid import DeflatedExplicitVRLittleEndian

from brainlvq.errors import BrainLVQError, InputError, is_out_of_memory
from brainlvq.io.dicom.files import SIGNATURE_BYTES, DicomFile, has_dicom_signature, has_preamble, open_files
from brainlvq.io.dicom.frames import Frame, Header
from brainlvq.io.dicom.recognition import get_header_exclusion_reason
from brainlvq.io.images.opening import MAX_SIDE
from brainlvq.io.images.sources import measure_inflated_size

MAX_INFLATED_BYTES = 1 << 30  # of one deflated file, which pydicom inflates in memory

_IDENTIFIERS = ("PatientName", "PatientID", "PatientBirthDate", "AccessionNumber")
# These may lie at the top level or in functional groups.
_ACQUISITION_KEYWORDS = (
    "ImageType", "ComplexImageComponent", "AcquisitionContrast", "ScanningSequence", "EchoPulseSequence",
    "EchoPlanarPulseSequence", "MRAcquisitionType", "RepetitionTime", "EchoTime", "InversionTime", "ContrastBolusAgent",
    "ContrastBolusVolume", "PixelSpacing", "SliceThickness", "ImageOrientationPatient",
)  # fmt: skip
_KEYWORDS = (
    *_IDENTIFIERS, *_ACQUISITION_KEYWORDS, "StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SeriesNumber",
    "SeriesDescription", "ProtocolName", "Modality", "ContrastBolusAgentSequence", "ImagesInAcquisition",
    "SamplesPerPixel", "Columns", "Rows", "NumberOfFrames",
)  # fmt: skip
# Later macros override earlier ones. A legacy converted file keeps the classic attributes in the first two.
_MACROS = (
    "UnassignedSharedConvertedAttributesSequence", "UnassignedPerFrameConvertedAttributesSequence",
    "MRImageFrameTypeSequence", "MRTimingAndRelatedParametersSequence", "MREchoSequence", "MRModifierSequence",
    "ContrastBolusUsageSequence", "PixelMeasuresSequence", "PlaneOrientationSequence", "PlanePositionSequence",
)  # fmt: skip
_MACRO_KEYWORDS = {
    Tag(keyword): keyword
    for keyword in (
        *_ACQUISITION_KEYWORDS,
        *("FrameType", "EffectiveEchoTime", "InversionRecovery", "InversionTimes", "ContrastBolusAgentAdministered"),
        "ImagePositionPatient",
    )
}
_INSTANCE_UID, _POSITION = Tag("SOPInstanceUID"), Tag("ImagePositionPatient")
_DATE_TAGS = [*map(Tag, ("AcquisitionDate", "AcquisitionDateTime", "SeriesDate", "StudyDate"))]  # by preference
_PER_FILE_TAGS = {*map(int, (_INSTANCE_UID, _POSITION, *_DATE_TAGS))}
_PHILIPS_CREATOR, _PHILIPS_SLICE_COUNT, _SIEMENS_PROTOCOL = Tag(0x20010010), Tag(0x20011018), Tag(0x00291020)
_TAGS = [*map(Tag, _KEYWORDS), *map(Tag, _PER_FILE_TAGS), _PHILIPS_CREATOR, _PHILIPS_SLICE_COUNT, _SIEMENS_PROTOCOL]
_SHARED_GROUPS, _PER_FRAME_GROUPS, _PIXEL_DATA = 0x52009229, 0x52009230, 0x7FE00010
_UNDEFINED_LENGTH, _SEQUENCE_DELIMITER, _TAIL_BYTES = 0xFFFFFFFF, b"\xfe\xff\xdd\xe0\0\0\0\0", 4096

_SOP_CLASS = re.compile(rb"1\.2\.840\.10008\.(?:1\.3\.10|5\.1\.4\.[\d.]+)")
_MR_SOP_CLASS = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\.4(?:\.1|\.4)?")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d\d?)?")
_NO_AGENT_VALUES = {"", "0", "no", "none", "n", "n/a", "na", "native"}
_SEQUENCE_TERMS = {
    ("EchoPulseSequence", "SPIN"): "SE",
    ("EchoPulseSequence", "GRADIENT"): "GR",
    ("EchoPlanarPulseSequence", "YES"): "EP",
    ("InversionRecovery", "YES"): "IR",
}
_warnings_lock = threading.RLock()

type Attributes = Mapping[str, Any]
type HeaderCache = dict[tuple, tuple[Attributes, Header]]


@contextmanager
def suppress_dicom_warnings() -> Iterator[None]:
    """Silence the warnings about non-conformant values, which quote them and so may identify the patient."""
    with _warnings_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom|highdicom")
        yield


def read_frames(files: Iterable[DicomFile], *, first_only: bool = False) -> list[Frame]:
    """Return the frames of those `files` that are DICOM images, or with `first_only` of the first such file."""
    frames: list[Frame] = []
    cache: HeaderCache = {}
    with suppress_dicom_warnings():
        for file, stream in open_files(files):
            frames += _read_file_frames(file, stream, cache)
            if frames and first_only:
                break
    return frames


def _read_file_frames(file: DicomFile, stream: IO[bytes], cache: HeaderCache) -> list[Frame]:
    """Return no frames for an object without pixels, such as a DICOMDIR or a report, unless it is an MR image."""
    start = None
    try:
        start = stream.read(SIGNATURE_BYTES)
        is_dicom = any(start) and has_dicom_signature(file.member or file.path.name, start)  # zeros parse, and slowly
        return _parse_frames(file, stream, start, cache) if is_dicom else []
    except Exception as error:
        if isinstance(error, BrainLVQError) or is_out_of_memory(error):
            raise
        if start is None or ((sop_class := _SOP_CLASS.search(start)) and _MR_SOP_CLASS.fullmatch(sop_class[0])):
            subject = "a DICOM file in it" if file.member else "the DICOM file"
            raise InputError(f"{file.path}: {subject} is truncated or damaged") from None
        return []


def _parse_frames(file: DicomFile, stream: IO[bytes], start: bytes, cache: HeaderCache) -> list[Frame]:
    if is_deflated := DeflatedExplicitVRLittleEndian.encode() in start:
        _check_inflated_size(file, stream)
    dataset, has_groups = _read_tags(file, stream, _TAGS, is_deflated)
    attributes, header = _decode_shared_attributes(dataset, cache)
    frame_count = int(_parse_number(attributes.get("NumberOfFrames"))) or 1
    if frame_count > MAX_SIDE:
        raise InputError(f"{file.path}: NumberOfFrames is {frame_count:,}, over the limit of {MAX_SIDE:,}")
    # The groups of a long diffusion or functional run take seconds to read, and it is excluded anyway.
    if has_groups and not (get_header_exclusion_reason(header) and header.is_magnitude):
        groups = _read_tags(file, stream, [_SHARED_GROUPS, _PER_FRAME_GROUPS], is_deflated)[0]
        frames = list(_parse_functional_groups(groups, attributes, frame_count))
    else:
        frames = [(header, _get_raw_value(dataset, _POSITION).decode() if frame_count == 1 else None)] * frame_count
    needs_transcoding = is_deflated or not has_preamble(start)
    uid, acquisition_date = _get_raw_value(dataset, _INSTANCE_UID).decode("latin-1").strip("\0 "), _parse_date(dataset)
    return [
        Frame(file, index, frame_count, needs_transcoding, uid, acquisition_date, _parse_numbers(position, 3), header)
        for index, (header, position) in enumerate(frames)
    ]


def _check_inflated_size(file: DicomFile, stream: IO[bytes]) -> None:
    stream.seek(0)
    read_preamble(stream, force=True)  # type: ignore[arg-type]
    read_dataset(stream, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)  # type: ignore[arg-type]
    if measure_inflated_size(stream, MAX_INFLATED_BYTES, wbits=-15) > MAX_INFLATED_BYTES:
        raise InputError(f"{file.path}: a deflated file unpacks to more than the limit of {MAX_INFLATED_BYTES:,} bytes")


def _read_tags(file: DicomFile, stream: IO[bytes], tags: Collection[int], is_deflated: bool) -> tuple[Dataset, bool]:
    """Return the elements in `tags`, and whether parsing stopped at functional groups that `tags` does not request.

    Raise EOFError if the pixel data is missing or truncated.
    """
    stop_tags = {_PIXEL_DATA} if _PER_FRAME_GROUPS in tags else {_PIXEL_DATA, _SHARED_GROUPS, _PER_FRAME_GROUPS}
    last_tag = last_length = 0

    def should_stop(tag: int, _: str | None, length: int) -> bool:
        nonlocal last_tag, last_length
        last_tag, last_length = int(tag), length
        return last_tag in stop_tags

    stream.seek(0)
    dataset = read_partial(stream, should_stop, force=True, specific_tags=tags)  # type: ignore[arg-type]
    has_groups = last_tag in stop_tags - {_PIXEL_DATA}
    if not (has_groups or (last_tag == _PIXEL_DATA and (is_deflated or _has_all_pixels(file, stream, last_length)))):
        raise EOFError
    return dataset, has_groups


def _has_all_pixels(file: DicomFile, stream: IO[bytes], length: int) -> bool:
    if length != _UNDEFINED_LENGTH:
        return stream.tell() + 8 + length <= file.size
    stream.seek(max(file.size - _TAIL_BYTES, 0))
    return _SEQUENCE_DELIMITER in stream.read()


def _decode_shared_attributes(dataset: Dataset, cache: HeaderCache) -> tuple[Attributes, Header]:
    """Decode the attributes once for all files with the same bytes, since decoding costs more than reading."""
    key = tuple(
        (int(element.tag), element.value if isinstance(element.value, bytes) else bool(element.value))
        for element in dataset.values()
        if int(element.tag) not in _PER_FILE_TAGS
    )
    if key not in cache:
        attributes = {keyword: _get_value(dataset, keyword) for keyword in _KEYWORDS if keyword in dataset}
        attributes["slice_count"] = _parse_slice_count(dataset, attributes)
        cache[key] = attributes, _make_header(attributes)
    return cache[key]


def _parse_slice_count(dataset: Dataset, attributes: Attributes) -> int:
    if "MOSAIC" in _parse_terms(attributes.get("ImageType")):
        return 0
    philips_count = _get_raw_value(dataset, _PHILIPS_SLICE_COUNT)
    if _get_raw_value(dataset, _PHILIPS_CREATOR).startswith(b"Philips") and len(philips_count) == 4:
        return int.from_bytes(philips_count, "little" if dataset.original_encoding[1] else "big", signed=True)
    name = b"sKSpace.lImagesPerSlab" if attributes.get("MRAcquisitionType") == "3D" else b"sSliceArray.lSize"
    if match := re.search(re.escape(name) + rb"\s*=\s*(\d{1,5})\b", _get_raw_value(dataset, _SIEMENS_PROTOCOL)):
        return int(match[1])
    return int(_parse_number(attributes.get("ImagesInAcquisition")))


def _parse_date(dataset: Dataset) -> date | None:
    for tag in _DATE_TAGS:
        with suppress(ValueError):
            return date.fromisoformat(_get_raw_value(dataset, tag)[:8].decode())
    return None


def _parse_functional_groups(
    dataset: Dataset, attributes: Attributes, frame_count: int
) -> Iterator[tuple[Header, Any]]:
    """Yield each frame's header and position. Per-frame groups override shared ones, and those the top level."""
    shared = [_collect_macro_values(groups) for groups in dataset.get("SharedFunctionalGroupsSequence") or ()]
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or [Dataset()] * frame_count
    for groups in per_frame[:frame_count]:
        merged = ChainMap(_collect_macro_values(groups), *shared, attributes)  # type: ignore[arg-type]
        yield _make_header(merged), merged.get("ImagePositionPatient")


def _collect_macro_values(groups: Dataset) -> dict[str, Any]:
    items = [item for macro in _MACROS for item in groups.get(macro) or ()]
    keywords = ((item, _MACRO_KEYWORDS[tag]) for item in items for tag in item.keys() & _MACRO_KEYWORDS.keys())
    return {keyword: _get_value(item, keyword) for item, keyword in keywords}


def _make_header(attributes: Attributes) -> Header:
    get = attributes.get
    orientation = _parse_numbers(get("ImageOrientationPatient"), 6)
    row_step, column_step = _parse_numbers(get("PixelSpacing"), 2) or (1.0, 1.0)
    terms = {term for (keyword, value), term in _SEQUENCE_TERMS.items() if get(keyword) == value}
    return Header(
        study_uid=_parse_text(get("StudyInstanceUID")),
        series_uid=_parse_text(get("SeriesInstanceUID")),
        sop_class_uid=_parse_text(get("SOPClassUID")),
        number=max(int(_parse_number(get("SeriesNumber"))), 0),
        description=_parse_text(get("SeriesDescription")) or _parse_text(get("ProtocolName")),
        identifiers=tuple(_parse_text(get(keyword)) for keyword in _IDENTIFIERS),
        modality=_parse_text(get("Modality")),
        image_type=_parse_terms(get("FrameType") or get("ImageType")) | _parse_terms(get("ComplexImageComponent")),
        sequence=frozenset({*re.findall("[A-Z]+", _parse_text(get("ScanningSequence"))), *terms}),
        is_3d=get("MRAcquisitionType") == "3D",
        is_colour=_parse_number(get("SamplesPerPixel")) > 1,
        repetition_time=_parse_number(get("RepetitionTime")),
        echo_time=_parse_number(get("EffectiveEchoTime") or get("EchoTime")),
        inversion_time=_parse_number(get("InversionTimes") or get("InversionTime")),
        stated_contrast=_parse_text(get("AcquisitionContrast")),
        has_agent=_has_agent(attributes),
        stated_slice_count=attributes["slice_count"],
        size=(int(attributes["Columns"]), int(attributes["Rows"])),
        spacing=(column_step, row_step, _parse_number(get("SliceThickness")) or 1.0),
        orientation=orientation,
        normal=tuple(np.cross(orientation[:3], orientation[3:]).tolist()) if orientation else (0.0, 0.0, 1.0),
    )


def _has_agent(attributes: Attributes) -> bool:
    if administered := attributes.get("ContrastBolusAgentAdministered"):
        return bool(administered == "YES")
    return (
        _parse_text(attributes.get("ContrastBolusAgent")).lower() not in _NO_AGENT_VALUES
        or _parse_number(attributes.get("ContrastBolusVolume")) > 0
        or any(attributes.get("ContrastBolusAgentSequence") or ())
    )


def _get_value(dataset: Dataset, keyword: str) -> Any:
    """Return the decoded value, or None where it is invalid, as when an anonymiser left text in a numeric field."""
    try:
        return dataset.get(keyword)
    except ValueError, TypeError, OverflowError:
        return None


def _get_raw_value(dataset: Dataset, tag: int) -> bytes:
    element = dataset.get_item(tag, keep_deferred=True)
    return element.value if element is not None and isinstance(element.value, bytes) else b""


def _split_values(value: Any) -> list[str]:
    return [] if value is None else [str(part) for part in (value if isinstance(value, MultiValue | list) else [value])]


def _parse_text(value: Any) -> str:
    text = " ".join(_split_values(value))
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def _parse_terms(value: Any) -> frozenset[str]:
    return frozenset(part.strip().upper() for part in _split_values(value))


def _parse_numbers(value: Any, count: int) -> tuple[float, ...]:
    """Return the first `count` numbers, or none if there are fewer."""
    numbers = _NUMBER.findall(" ".join(_split_values(value)))[:count]
    return tuple(map(float, numbers)) if len(numbers) == count else ()


def _parse_number(value: Any) -> float:
    return next(iter(_parse_numbers(value, 1)), 0.0)
