"""Write nibabel images as classic, enhanced and legacy converted DICOM."""

import zipfile
from pathlib import Path

import numpy as np
from pydicom import dcmread
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import (
    EnhancedMRImageStorage,
    ExplicitVRLittleEndian,
    LegacyConvertedEnhancedMRImageStorage,
    MRImageStorage,
    generate_uid,
)

IDENTIFIERS = {"PatientName": "Zygmunt^Quillfeather", "PatientID": "MRN8675309", "PatientBirthDate": "19570304"}
TIMING = {
    "T1": {"ScanningSequence": ["GR", "IR"], "RepetitionTime": 2300, "EchoTime": 3, "InversionTime": 900},
    "T2": {"ScanningSequence": "SE", "RepetitionTime": 5000, "EchoTime": 100},
    "FLAIR": {"ScanningSequence": ["SE", "IR"], "RepetitionTime": 9000, "EchoTime": 90, "InversionTime": 2500},
    "PD": {"ScanningSequence": "SE", "RepetitionTime": 5000, "EchoTime": 12},
}


def write_series(directory, image, number, description, timing=None, visit="visit", **tags):
    """Write an image, rounded to uint16, as one file a slice, and return the paths. `timing` is a key of TIMING."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    data = np.asarray(image.dataobj).round().astype(np.uint16)
    to_patient = np.diag([-1.0, -1.0, 1.0]) @ image.affine[:3]
    spacing = np.linalg.norm(to_patient[:, :3], axis=0)
    shared = {
        **IDENTIFIERS,
        "SOPClassUID": MRImageStorage,
        "Modality": "MR",
        "ImageType": ["ORIGINAL", "PRIMARY", "M"],
        "ImageComments": IDENTIFIERS["PatientID"],
        "StudyInstanceUID": generate_uid(entropy_srcs=[visit]),
        "SeriesInstanceUID": generate_uid(entropy_srcs=[visit, str(number)]),
        "SeriesNumber": number,
        "SeriesDescription": description,
        "ImageOrientationPatient": (to_patient[:, :2] / spacing[:2]).T.ravel().round(8).tolist(),
        "PixelSpacing": spacing[1::-1].round(8).tolist(),
        "SliceThickness": spacing[2].round(8),
        **TIMING.get(timing, {}),
        **tags,
    }
    paths = []
    for index in range(data.shape[2]):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.update(shared)
        dataset.set_pixel_data(np.ascontiguousarray(data[:, :, index].T), "MONOCHROME2", 16)
        dataset.SOPInstanceUID = generate_uid(entropy_srcs=[str(shared), str(index)])
        dataset.InstanceNumber = index + 1
        dataset.ImagePositionPatient = (to_patient @ [0, 0, index, 1]).round(6).tolist()
        paths.append(Path(directory) / f"IM{dataset.SOPInstanceUID[-12:]}")
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def make_sequence(**tags):
    """Return a sequence of one item."""
    dataset = Dataset()
    dataset.update(tags)
    return [dataset]


def rewrite(paths, change):
    for path in paths:
        dataset = dcmread(path)
        change(dataset)
        dataset.save_as(path)


def write_enhanced(directory, echoes, number, description, *, repetition, inversion=None, **tags):
    """Write one Enhanced MR file of {echo time: image}, with the echoes' frames interleaved, and return its path."""
    slices = {}
    for time, image in echoes.items():
        paths = write_series(directory, image, number, description)
        slices[time] = [dcmread(path) for path in paths]
        for path in paths:
            path.unlink()
    frames = [
        (time, frame)
        for echo_frames in zip(*slices.values(), strict=True)
        for time, frame in zip(slices, echo_frames, strict=True)
    ]
    groups = [
        make_sequence(
            MREchoSequence=make_sequence(EffectiveEchoTime=float(time)),
            PlanePositionSequence=make_sequence(ImagePositionPatient=frame.ImagePositionPatient),
            FrameContentSequence=make_sequence(StackID="1", InStackPositionNumber=frame.InstanceNumber),
        )[0]
        for time, frame in frames
    ]
    dataset = frames[0][1]
    shared = make_sequence(
        MRTimingAndRelatedParametersSequence=make_sequence(RepetitionTime=repetition),
        PlaneOrientationSequence=make_sequence(ImageOrientationPatient=dataset.ImageOrientationPatient),
        PixelMeasuresSequence=make_sequence(PixelSpacing=dataset.PixelSpacing, SliceThickness=dataset.SliceThickness),
        **(
            {"MRModifierSequence": make_sequence(InversionRecovery="YES", InversionTimes=float(inversion))}
            if inversion
            else {}
        ),
    )
    for keyword in ("ImageOrientationPatient", "ImagePositionPatient", "PixelSpacing", "SliceThickness"):
        delattr(dataset, keyword)
    dataset.PixelData = b"".join(frame.PixelData for _, frame in frames)
    dataset.SOPClassUID = dataset.file_meta.MediaStorageSOPClassUID = EnhancedMRImageStorage
    dataset.update({"NumberOfFrames": len(groups), "SharedFunctionalGroupsSequence": shared, **tags})
    dataset.PerFrameFunctionalGroupsSequence = groups
    dataset.save_as(path := Path(directory) / f"E{number}", enforce_file_format=True)
    return path


def write_legacy_converted(directory, image, number, description, timing=None, per_frame=False, **tags):
    """Write one Legacy Converted Enhanced MR file, with the classic attributes in its unassigned groups."""
    attributes = TIMING.get(timing, {}) | tags

    def convert(dataset):
        shared, frames = dataset.SharedFunctionalGroupsSequence[0], dataset.PerFrameFunctionalGroupsSequence
        dataset.SOPClassUID = dataset.file_meta.MediaStorageSOPClassUID = LegacyConvertedEnhancedMRImageStorage
        del shared.MRTimingAndRelatedParametersSequence
        shared.UnassignedSharedConvertedAttributesSequence = make_sequence(**({} if per_frame else attributes))
        for groups in frames:
            del groups.MREchoSequence
            groups.UnassignedPerFrameConvertedAttributesSequence = make_sequence(**(attributes if per_frame else {}))

    path = write_enhanced(directory, {0: image}, number, description, repetition=0)
    rewrite([path], convert)
    return path


def write_zip(destination, paths):
    """Move `paths` into a zip, under member names that identify the patient."""
    with zipfile.ZipFile(destination, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in paths:
            archive.writestr(f"../Quillfeather/{path.name}", path.read_bytes())
            path.unlink()
        archive.writestr("__MACOSX/._x.dcm", b"resource fork")
    return destination
