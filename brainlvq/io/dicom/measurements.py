"""Encode the volumes and diameters of DICOM Segmentations as a TID 1500 measurement report."""

from collections.abc import Mapping
from itertools import chain

from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from brainlvq.io.dicom.segmentation import (
    EncodedSegmentation,
    LesionRows,
    Reference,
    encode_file,
    make_dataset,
    make_uid,
)

_MILLILITRE, _MILLIMETRE = Code("ml", "UCUM", "ml"), Code("mm", "UCUM", "mm")
# By column of lesions.tsv. The standard has no code for the axes of a lesion's enhancing part, so those are private.
_DIAMETER_CODES = {
    "diameter_mm": codes.SCT.LongAxis,
    "perpendicular_mm": codes.SCT.ShortAxis,
    "enhancing_diameter_mm": Code("ENH_LONG_AXIS", "99BRAINLVQ", "Long axis of enhancing part"),
    "enhancing_perpendicular_mm": Code("ENH_SHORT_AXIS", "99BRAINLVQ", "Short axis of enhancing part"),
}


def encode_measurements(
    reference: Reference,
    segmentations: Mapping[str, EncodedSegmentation],
    lesion_rows: LesionRows,
    icv_ml: float | None,
) -> bytes:
    """Encode a report with one measurement group for each segment, and one for the intracranial volume."""
    diameters = {
        number: {column: float(row[column]) for column in _DIAMETER_CODES if row.get(column)}
        for number, row in lesion_rows.items()
    }
    datasets = [segmentation.dataset for segmentation in segmentations.values()]
    uids = [str(dataset.SOPInstanceUID) for dataset in datasets]
    arguments = reference.make_object_arguments("measurements", uids, diameters, icv_ml and float(icv_ml))
    groups = [
        [
            _make_segment_group(reference, segmentation, number, diameters if kind == "lesions" else {})
            for number in range(1, len(segmentation.segments) + 1)
        ]
        for kind, segmentation in segmentations.items()
    ]
    device = sr.DeviceObserverIdentifyingAttributes(make_uid("brainlvq"), "brainlvq")
    context = sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device))
    # highdicom copies and searches the tree several times. One group of each segmentation gives it all the evidence.
    report = sr.MeasurementReport(context, codes.LN.MRIUnspecifiedBodyRegion, [first for first, *_ in groups])
    document = sr.EnhancedSR([*datasets, *_list_source_instances(reference)], report, is_complete=True, **arguments)
    container = document.ContentSequence[-1]
    container.ContentSequence = [group[0] for group in chain.from_iterable(groups)]
    if icv_ml is not None:
        container.ContentSequence.extend(
            sr.MeasurementsAndQualitativeEvaluations(
                sr.TrackingIdentifier(make_uid(document.SOPInstanceUID, "ICV"), "intracranial volume"),
                finding_type=codes.SCT.CranialCavity,
                measurements=[sr.Measurement(codes.SCT.Volume, float(icv_ml), _MILLILITRE)],
            )
        )
    return encode_file(document)


def _list_source_instances(reference: Reference) -> list[Dataset]:
    return [
        make_dataset(
            StudyInstanceUID=reference.template.StudyInstanceUID,
            SeriesInstanceUID=reference.template.SeriesInstanceUID,
            SOPClassUID=instance.ReferencedSOPClassUID,
            SOPInstanceUID=instance.ReferencedSOPInstanceUID,
        )
        for instance in reference.instances
    ]


def _make_segment_group(
    reference: Reference, segmentation: EncodedSegmentation, number: int, diameters: Mapping[int, Mapping[str, float]]
) -> sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    segment, dataset = segmentation.segments[number - 1], segmentation.dataset
    axes_mm = diameters.get(segment.label, {})
    source_series = sr.SourceSeriesForSegmentation(reference.template.SeriesInstanceUID)
    return sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(segment.tracking_uid, segment.entry.name),
        referenced_segment=sr.ReferencedSegment(
            dataset.SOPClassUID, dataset.SOPInstanceUID, number, source_series=source_series
        ),
        finding_type=segment.code,
        finding_sites=[sr.FindingSite(codes.SCT.Brain, segment.laterality)] if segment.laterality else None,
        measurements=[
            sr.Measurement(codes.SCT.Volume, segment.volume_ml, _MILLILITRE),
            *(sr.Measurement(_DIAMETER_CODES[column], mm, _MILLIMETRE) for column, mm in axes_mm.items()),
        ],
    )
