"""Export label images as DICOM Segmentations and a TID 1500 report. highdicom is imported only for encoding."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from nibabel.nifti1 import Nifti1Image

from brainlvq.errors import InputError
from brainlvq.io.dicom.files import BRAINLVQ_PREAMBLE
from brainlvq.io.dicom.listing import resolve_dicom_series
from brainlvq.io.dicom.series import DicomSeries
from brainlvq.io.images.sources import Source, check_path, get_source_name

DICOM_NAMES = tuple(f"dicom/{kind}.dcm" for kind in ("tissues", "structures", "lesions", "tumour", "measurements"))
IDENTITY_NOTICE = "the files in dicom/ carry the patient's and the study's identity; no other output does"


def check_dicom_extra() -> None:
    """Raise InputError unless highdicom is installed."""
    if find_spec("highdicom") is None:
        raise InputError("--dicom needs highdicom; install it with: pip install highdicom")


def check_dicom_reference(source: Source, role: str) -> DicomSeries:
    """Return the series of the reference input, or raise InputError if DICOM objects cannot refer to it."""
    series = resolve_dicom_series(check_path(source, role), role) if isinstance(source, str | os.PathLike) else source
    if not isinstance(series, DicomSeries):
        raise InputError(f"{get_source_name(source, role)}: the {role} is not a DICOM series, which --dicom needs")
    header = series.header
    required = {
        "StudyInstanceUID": header.study_uid,
        "SeriesInstanceUID": header.series_uid,
        "SOPClassUID": header.sop_class_uid,
        "SOPInstanceUID": all(frame.instance_uid for frame in series.frames),
        "ImageOrientationPatient": header.orientation,
        "ImagePositionPatient": all(frame.position for frame in series.frames) and "MOSAIC" not in header.image_type,
    }
    if missing := [keyword for keyword, value in required.items() if not value]:
        raise InputError(f"{series}: its slices have no {' or '.join(missing)}, which --dicom needs")
    return series


def is_brainlvq_dicom(start: bytes) -> bool:
    """Return whether a file with these first bytes came from `encode_dicom_objects`."""
    return start.startswith(BRAINLVQ_PREAMBLE)


def encode_dicom_objects(
    series: DicomSeries,
    *,
    tissues: Nifti1Image,
    structures: Nifti1Image | None = None,
    lesions: Nifti1Image | None = None,
    tumour: Nifti1Image | None = None,
    lesion_rows: Sequence[Mapping[str, Any]] | None = (),
    icv_ml: float | None = None,
    is_edited: bool = False,
) -> dict[str, bytes]:
    """Encode a result as DICOM files. Equal arguments give equal bytes, and different content gets different UIDs.

    Parameters
    ----------
    series : DicomSeries
        The reference series, from `check_dicom_reference`.
    tissues, structures, lesions, tumour : Nifti1Image or None
        Label images on the grid of `series`, in any storage order.
    lesion_rows : sequence of mapping
        The rows of lesions.tsv, for each lesion's kind and diameters in mm.
    icv_ml : float or None
        The intracranial volume.
    is_edited : bool
        Whether the labels were edited by hand, which makes the segments SEMIAUTOMATIC.

    Returns
    -------
    dict of str to bytes
        The files, keyed by a subset of `DICOM_NAMES`. An image that is None or all zero has no file.
    """
    check_dicom_extra()
    from brainlvq.io.dicom.headers import suppress_dicom_warnings
    from brainlvq.io.dicom.measurements import encode_measurements
    from brainlvq.io.dicom.segmentation import encode_segmentation, read_reference

    images = {"tissues": tissues, "structures": structures, "lesions": lesions, "tumour": tumour}
    rows = {row["lesion"]: row for row in lesion_rows or ()}
    with suppress_dicom_warnings():
        reference = read_reference(series, is_edited)
        segmentations = {
            kind: segmentation
            for kind, image in images.items()
            if image is not None and (segmentation := encode_segmentation(reference, kind, image, rows))
        }
        files = {f"dicom/{kind}.dcm": segmentation.content for kind, segmentation in segmentations.items()}
        if segmentations:
            files[DICOM_NAMES[-1]] = encode_measurements(reference, segmentations, rows, icv_ml)
    return files
