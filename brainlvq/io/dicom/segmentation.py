"""Encode a label image as a BINARY DICOM Segmentation on the frames of its source series."""

import hashlib
import io
import struct
import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import Any, NamedTuple

import highdicom as hd
import numpy as np
from nibabel.nifti1 import Nifti1Image
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation
from pydicom import Dataset, dcmread
from pydicom.datadict import DicomDictionary, keyword_dict
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import MRImageStorage
from pydicom.valuerep import format_number_as_ds

from brainlvq.errors import InputError
from brainlvq.io.dicom.files import BRAINLVQ_PREAMBLE, open_files
from brainlvq.io.dicom.frames import Frame
from brainlvq.io.dicom.series import DicomSeries
from brainlvq.io.images.geometry import LPS_TO_RAS, compute_corner_distance
from brainlvq.io.images.sources import translate_read_errors
from brainlvq.io.plotting import legends
from brainlvq.names import CORE, CSF, ENHANCING, GM, LESION, MASS, OEDEMA, WM
from brainlvq.structures import STRUCTURES
from brainlvq.version import __version__

type LesionRows = Mapping[int, Mapping[str, Any]]

_SCT = codes.SCT
_SERIES_NUMBERS = {"tissues": 9001, "structures": 9002, "lesions": 9003, "tumour": 9004, "measurements": 9005}
_TISSUE_CODES = {CSF: _SCT.CerebrospinalFluid, GM: _SCT.GrayMatter, WM: _SCT.WhiteMatter, LESION: _SCT.Lesion}
_TUMOUR_CODES = {CORE: codes.NCIt.NonEnhancingLesion, OEDEMA: _SCT.Edema, ENHANCING: codes.NCIt.EnhancingLesion}
# By the FreeSurfer number of the left side.
_STRUCTURE_CODES = {
    2: _SCT.CerebralWhiteMatter, 4: _SCT.LateralVentricle, 5: _SCT.InferiorHornOfLateralVentricle,
    7: _SCT.CerebellarWhiteMatter, 8: _SCT.CerebellarCortex, 10: Code("119406000", "SCT", "Thalamus"),
    11: _SCT.CaudateNucleus, 12: _SCT.Putamen, 13: _SCT.GlobusPallidus, 14: _SCT.ThirdVentricle,
    15: _SCT.FourthVentricle, 16: _SCT.BrainStem, 17: _SCT.Hippocampus, 18: _SCT.Amygdala, 24: _SCT.CerebrospinalFluid,
    25: _SCT.Lesion, 26: _SCT.NucleusAccumbens, 28: codes.DCM.VentralDiencephalon, 1301: _SCT.FrontalLobe,
    1303: _SCT.LimbicLobe, 1304: _SCT.OccipitalLobe, 1305: _SCT.TemporalLobe, 1306: _SCT.ParietalLobe,
    1307: _SCT.Insula,
}  # fmt: skip
_IDENTITY_GROUPS = (0x0008, 0x0010, 0x0012, 0x0020, 0x0032, 0x0038)  # of the patient, study and frame of reference


class Segment(NamedTuple):
    """The description of one label."""

    label: int  # in the NIfTI image
    entry: legends.LegendEntry
    category: Code
    code: Code
    laterality: Code | None
    tracking_uid: str
    volume_ml: float


class EncodedSegmentation(NamedTuple):
    content: bytes
    dataset: Dataset  # without its frames
    segments: list[Segment]  # in the order of their segment numbers, from 1


@dataclass(frozen=True)
class Reference:
    """The series that a result's objects refer to."""

    series: DicomSeries
    frames: list[Frame]  # along the normal
    template: Dataset  # a single-frame image with the identity and the geometry of the first frame
    is_edited: bool

    @cached_property
    def affine(self) -> np.ndarray:
        """From (column, row, frame) to RAS mm."""
        header, first, last = self.series.header, np.array(self.frames[0].position), self.frames[-1].position
        step = (last - first) / (len(self.frames) - 1) if len(self.frames) > 1 else np.array(header.normal)
        in_plane = np.reshape(header.orientation, (2, 3)).T * header.spacing[:2]
        return LPS_TO_RAS @ np.vstack([np.column_stack([in_plane, step, first]), [0, 0, 0, 1]])

    @cached_property
    def instances(self) -> list[Dataset]:
        """A reference to each file of the series."""
        uids = dict.fromkeys(frame.instance_uid for frame in self.frames)
        class_uid = self.series.header.sop_class_uid
        return [make_dataset(ReferencedSOPClassUID=class_uid, ReferencedSOPInstanceUID=uid) for uid in uids]

    def make_object_arguments(self, kind: str, *content: object) -> dict[str, Any]:
        """Return highdicom's arguments for the object `kind`, with UIDs that depend on the series and on `content`."""
        sources = [(frame.instance_uid, frame.index) for frame in self.frames]
        uid = make_uid(__version__, self.series.header.series_uid, sources, self.is_edited, kind, content)
        return {
            "sop_instance_uid": uid,
            "series_instance_uid": make_uid(uid, "series"),
            "series_number": _SERIES_NUMBERS[kind],
            "instance_number": 1,
            "series_description": f"brainlvq {kind}{', edited' * self.is_edited} (RESEARCH USE ONLY)",
            "manufacturer": "brainlvq",
            "manufacturer_model_name": "brainlvq",
            "software_versions": __version__,
            "device_serial_number": "0",
            # One UID must always denote the same bytes, so the date is the scan's and not the run's.
            "content_date": self.series.acquisition_date or "19000101",
            "content_time": "000000",
            "specific_character_set": "ISO_IR 192",
        }


def make_uid(*parts: object) -> str:
    """Return a name-based UUID of `parts` as a UID under the root 2.25."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, repr(parts)).int}"


def make_dataset(**attributes: Any) -> Dataset:
    dataset = Dataset()
    dataset.update(attributes)  # type: ignore[arg-type]  # pydicom documents keywords, but annotates only tags
    return dataset


def encode_file(dataset: Dataset) -> bytes:
    """Encode a highdicom object with brainlvq's preamble and without its time stamps."""
    del dataset.InstanceCreationDate, dataset.InstanceCreationTime, dataset.ContributingEquipmentSequence
    dataset.preamble = BRAINLVQ_PREAMBLE
    dataset.save_as(stream := io.BytesIO(), enforce_file_format=True)
    return stream.getvalue()


def read_reference(series: DicomSeries, is_edited: bool) -> Reference:
    """Read the patient's and the study's attributes from the first frame of `series`."""
    header = series.header
    frames = sorted(series.frames, key=lambda frame: np.dot(frame.position, header.normal))
    template = Dataset()
    with translate_read_errors(str(series)):
        for _, stream in open_files([frames[0].file]):
            source = dcmread(stream, force=True, stop_before_pixels=True)
            for tag in source.keys():  # noqa: SIM118  iterating over the dataset would decode every element
                if tag.group in _IDENTITY_GROUPS and not tag.is_private:
                    template[tag] = source[tag]
    template.decode()
    template.update(
        make_dataset(
            SOPClassUID=MRImageStorage,
            FrameOfReferenceUID=template.get("FrameOfReferenceUID") or make_uid(header.study_uid),
            Modality="MR",
            Columns=header.size[0],
            Rows=header.size[1],
            PixelSpacing=_format_decimals(header.spacing[1::-1]),
            SliceThickness=_format_decimals(header.spacing[2:]),
            SpacingBetweenSlices=_format_decimals(series.spacing[2:]),
            ImageOrientationPatient=_format_decimals(header.orientation),
            ImagePositionPatient=_format_decimals(frames[0].position),
        )
    )
    return Reference(series, frames, template, is_edited)


def encode_segmentation(
    reference: Reference, kind: str, image: Nifti1Image, lesion_rows: LesionRows
) -> EncodedSegmentation | None:
    """Encode the labels of `image`, which `kind` names as in `DICOM_NAMES`. Return None if they are all zero."""
    labels = _reorder_to_frames(image, reference)
    frames, voxel_counts = [], Counter[int]()
    for index, plane in enumerate(labels):
        counts = np.bincount(plane[plane > 0])
        for label in np.flatnonzero(counts).tolist():
            frames.append((label, index))
            voxel_counts[label] += int(counts[label])
    if not frames:
        return None
    frames.sort()
    masses = [number for number, row in lesion_rows.items() if row["kind"] == MASS and kind == "lesions"]
    arguments = reference.make_object_arguments(kind, hashlib.sha256(labels.astype("<u2")).hexdigest(), masses)
    voxel_ml = abs(np.linalg.det(image.affine[:3, :3])) / 1000
    segments = [
        Segment(
            label,
            *_describe_label(kind, label, label in masses),
            tracking_uid=make_uid(arguments["sop_instance_uid"], label),
            volume_ml=round(count * float(voxel_ml), 6),
        )
        for label, count in sorted(voxel_counts.items())
    ]
    dataset = _make_header(reference, kind, segments, arguments)
    dataset.NumberOfFrames = len(frames)
    content = encode_file(dataset) + _encode_frame_groups(reference, frames) + _encode_pixel_data(labels, frames)
    return EncodedSegmentation(content, dataset, segments)


def _reorder_to_frames(image: Nifti1Image, reference: Reference) -> np.ndarray:
    """Return the labels as (frames, rows, columns)."""
    shape = (*image.shape, 1)[:3]
    orientation = io_orientation(np.linalg.solve(reference.affine, image.affine))
    labels = apply_orientation(np.asarray(image.dataobj).reshape(shape, order="F"), orientation)
    distance = compute_corner_distance(image.affine @ inv_ornt_aff(orientation, shape), reference.affine, labels.shape)
    if labels.shape != reference.series.shape or distance > min(reference.series.spacing) / 2:
        raise InputError(
            f"{reference.series}: its frames {reference.series.shape} are not the grid of the labels {labels.shape}, "
            f"whose corners are up to {distance:.1f} mm away; run without --dicom"
        )
    return np.ascontiguousarray(labels.T)


def _describe_label(kind: str, label: int, is_mass: bool) -> tuple[legends.LegendEntry, Code, Code, Code | None]:
    """Return the name and colour, the category, the type and the laterality of a label."""
    laterality = None
    if kind == "tissues":
        entry, code = legends.TISSUE_LEGEND[label], _TISSUE_CODES[label]
    elif kind == "tumour":
        entry, code = legends.TUMOUR_LEGEND[label], _TUMOUR_CODES[label]
    elif kind == "lesions":
        entry = legends.LegendEntry(f"lesion {label}", legends.make_distinct_colour(label))
        code = Code("4147007", "SCT", "Mass") if is_mass else _SCT.Lesion
    else:
        structure = next(structure for structure in STRUCTURES if label in (structure.left, structure.right))
        entry, code = legends.STRUCTURE_LEGEND[label], _STRUCTURE_CODES.get(structure.left, _SCT.Brain)
        if structure.left != structure.right:
            laterality = _SCT.Left if label == structure.left else _SCT.Right
    is_abnormal = kind in ("lesions", "tumour") or code == _SCT.Lesion
    return entry, _SCT.MorphologicallyAbnormalStructure if is_abnormal else _SCT.AnatomicalStructure, code, laterality


def _make_header(reference: Reference, kind: str, segments: list[Segment], arguments: dict[str, Any]) -> Dataset:
    """Build a Segmentation of one placeholder frame with highdicom, and remove that frame."""
    algorithm = hd.AlgorithmIdentificationSequence("brainlvq", codes.DCM.ClusterAnalysis, __version__)
    descriptions = [
        hd.seg.SegmentDescription(
            number,
            segment.entry.name,
            segment.category,
            hd.seg.SegmentedPropertyType(segment.code, segment.laterality and [segment.laterality]),
            "SEMIAUTOMATIC" if reference.is_edited else "AUTOMATIC",
            algorithm,
            tracking_uid=segment.tracking_uid,
            tracking_id=segment.entry.name,
            anatomic_regions=[_SCT.Brain],
            display_color=hd.color.CIELabColor.from_rgb(*segment.entry.colour),
        )
        for number, segment in enumerate(segments, 1)
    ]
    template = reference.template
    placeholder = np.ones((1, template.Rows, template.Columns), np.uint8)
    dataset = hd.seg.Segmentation(
        [template], placeholder, "BINARY", descriptions, content_label=kind.upper(), **arguments
    )
    dataset._db_con.close()  # highdicom never closes its frame index, which gives a ResourceWarning
    del dataset.PerFrameFunctionalGroupsSequence, dataset.PixelData, dataset.SourceImageSequence
    dataset.SharedFunctionalGroupsSequence[0].pop("SegmentIdentificationSequence", None)
    dataset.ReferencedSeriesSequence[0].ReferencedInstanceSequence = reference.instances
    for item in (*dataset.DimensionOrganizationSequence, *dataset.DimensionIndexSequence):
        item.DimensionOrganizationUID = make_uid(dataset.SOPInstanceUID, "dimensions")
    return dataset


def _encode_frame_groups(reference: Reference, frames: list[tuple[int, int]]) -> bytes:
    """Encode the Per-frame Functional Groups Sequence of (label, source frame index) pairs.

    This is 14 times as fast as highdicom's per-frame datasets, and can refer to a subset of a multi-frame file.
    """
    labels, indices = (sorted(set(values)) for values in zip(*frames, strict=True))
    segment_numbers = {label: number for number, label in enumerate(labels, 1)}
    planes = {index: (number, *_encode_source(reference.frames[index])) for number, index in enumerate(indices, 1)}
    items = []
    for label, index in frames:
        segment_number, (plane_number, derivation, position) = segment_numbers[label], planes[index]
        content = _encode_elements(DimensionIndexValues=struct.pack("<II", segment_number, plane_number))
        segment = _encode_elements(ReferencedSegmentNumber=struct.pack("<H", segment_number))
        items.append(
            _encode_elements(
                DerivationImageSequence=[derivation],
                FrameContentSequence=[content],
                PlanePositionSequence=[position],
                SegmentIdentificationSequence=[segment],
            )
        )
    return _encode_elements(PerFrameFunctionalGroupsSequence=items)


def _encode_source(frame: Frame) -> tuple[bytes, bytes]:
    """Encode the items of the Derivation Image and Plane Position macros of a source frame."""
    source = _encode_elements(
        ReferencedSOPClassUID=frame.header.sop_class_uid,
        ReferencedSOPInstanceUID=frame.instance_uid,
        **({"ReferencedFrameNumber": str(frame.index + 1)} if frame.frames_in_file > 1 else {}),
        SpatialLocationsPreserved="YES",
        PurposeOfReferenceCodeSequence=[_encode_code("121322", "Source image for image processing operation")],
    )
    return (
        _encode_elements(SourceImageSequence=[source], DerivationCodeSequence=[_encode_code("113076", "Segmentation")]),
        _encode_elements(ImagePositionPatient="\\".join(_format_decimals(frame.position))),
    )


def _encode_code(value: str, meaning: str) -> bytes:
    return _encode_elements(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)


def _encode_pixel_data(labels: np.ndarray, frames: list[tuple[int, int]]) -> bytes:
    """Pack one bit per pixel. Frames are not padded, so only every eighth frame is sure to start on a byte."""
    batches = ([labels[index] == label for label, index in batch] for batch in batched(frames, 8, strict=False))
    return _encode_elements(PixelData=b"".join(np.packbits(batch, bitorder="little").tobytes() for batch in batches))


def _encode_elements(**elements: str | bytes | list[bytes]) -> bytes:
    """Encode text, binary values or sequence items in Explicit VR Little Endian. Give the keywords in tag order."""
    parts = []
    for keyword, value in elements.items():
        tag = keyword_dict[keyword]
        vr = DicomDictionary[tag][0][:2]  # "OB or OW" is OB
        if isinstance(value, list):
            value = b"".join(struct.pack("<HHI", 0xFFFE, 0xE000, len(item)) + item for item in value)
        elif isinstance(value, str):
            value = value.encode()
        value += (b"\0" if vr in ("OB", "UI") else b" ") * (len(value) % 2)
        header_format = "<HH2s2xI" if vr in ("OB", "SQ") else "<HH2sH"
        parts += [struct.pack(header_format, tag >> 16, tag & 0xFFFF, vr.encode(), len(value)), value]
    return b"".join(parts)


def _format_decimals(values: tuple[float, ...]) -> list[str]:
    return [format_number_as_ds(float(value)) for value in values]
