"""DICOM Segmentations and their report, validated by dciodvfy and read back by dcmqi."""

import gzip
import io
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import closing

import nibabel as nib
import numpy as np
import pytest
from dicom_files import IDENTIFIERS, rewrite, write_enhanced, write_legacy_converted, write_series, write_zip
from nibabel.affines import apply_affine, from_matvec
from phantoms import get_voxels, make_image, make_phantom, reorient_image
from PIL import Image
from pydicom import dcmread
from scipy.spatial.transform import Rotation

from brainlvq import InputError, segment_volume
from brainlvq.cli.volume import main
from brainlvq.io.dicom.export import (
    DICOM_NAMES,
    IDENTITY_NOTICE,
    check_dicom_extra,
    check_dicom_reference,
    encode_dicom_objects,
)
from brainlvq.io.dicom.listing import list_series
from brainlvq.io.plotting.legends import STRUCTURE_LEGEND, TISSUE_LEGEND

SHAPE = (7, 9, 11)  # a frame of 63 pixels does not end on a byte
AFFINE = from_matvec(Rotation.from_rotvec([0.2, -0.1, 0.15]).as_matrix() * [1, 2, 3], [5, -7, 11])
RNG = np.random.default_rng(0)
SCAN = make_image(RNG.integers(1, 900, SHAPE).astype(np.float32), AFFINE)
TISSUES = RNG.integers(0, 5, SHAPE).astype(np.uint8)
LESIONS = np.zeros(SHAPE, np.uint16)
LESIONS[1:3, 2:5, 2:4], LESIONS[5, 6:8, 8] = 1, 300  # with empty frames before, between and after them
LABELS = {
    "tissues": TISSUES,
    "structures": RNG.choice(np.array([0, *STRUCTURE_LEGEND], np.uint16), SHAPE),
    "lesions": LESIONS,
    "tumour": np.where(LESIONS == 1, 3, 0).astype(np.uint8),
}
LESION_ROWS = [
    {"lesion": 1, "kind": "mass", "diameter_mm": 6.5, "perpendicular_mm": 2.0, "enhancing_diameter_mm": 4.5},
    {"lesion": 300, "kind": "spot", "diameter_mm": None, "perpendicular_mm": None},
]


def run_tool(name, *arguments):
    """Run an independent DICOM tool. Its absence skips the test, except in CI."""
    path = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]))
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, errors="replace")


def assert_conformant(path):
    process = run_tool("dciodvfy", path)
    assert [line for line in process.stderr.splitlines() if "Error" in line] == []
    assert {"Segmentation", "EnhancedSR"} & {*process.stderr.splitlines()}


def assert_dcmqi_reads(path, image, directory):
    """Assert that segment n has exactly the world positions of the voxels of the n-th label of `image`."""
    directory.mkdir()
    process = run_tool("segimage2itkimage", "--inputDICOM", path, "--outputDirectory", directory, "-t", "nii")
    assert process.returncode == 0, process.stderr
    labels = np.asarray(image.dataobj).reshape((*image.shape, 1)[:3])
    values, decoded = np.unique(labels[labels > 0]), np.zeros_like(labels)
    for output in map(nib.load, directory.glob("*.nii.gz")):
        numbers = np.asarray(output.dataobj).reshape((*output.shape, 1)[:3])
        indices = apply_affine(np.linalg.solve(image.affine, output.affine), np.argwhere(numbers))
        np.testing.assert_allclose(indices, indices.round(), atol=0.01)
        assert indices.round().min() >= 0
        decoded[tuple(indices.round().astype(int).T)] += values[numbers[numbers > 0] - 1]
    np.testing.assert_array_equal(decoded, labels)


def encode(series, labels=LABELS, **options):
    images = {kind: reorient_image(make_image(array, AFFINE), "PSL") for kind, array in labels.items()}
    return encode_dicom_objects(series, **images, **{"lesion_rows": LESION_ROWS, "icv_ml": 1500.5} | options)


def save_files(files, directory):
    (directory / "dicom").mkdir()
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return directory


def parse(content):
    return dcmread(io.BytesIO(content))


@pytest.fixture(scope="module", autouse=True)
def highdicom():
    return __import__("highdicom") if os.environ.get("CI") else pytest.importorskip("highdicom")


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    directory = tmp_path_factory.mktemp("series")
    tags = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller^Zoë", "StudyDate": "20200229"}
    write_series(directory, SCAN, 3, "T1", "T1", **tags, AccessionNumber="A17", FrameOfReferenceUID="1.2.3.4")
    return check_dicom_reference(directory, "T1")


@pytest.fixture(scope="module")
def files(series):
    return encode(series)


@pytest.fixture(scope="module")
def output_directory(files, tmp_path_factory):
    return save_files(files, tmp_path_factory.mktemp("out"))


@pytest.mark.parametrize("name", DICOM_NAMES)
def test_dciodvfy_finds_no_error(output_directory, name):
    assert_conformant(output_directory / name)


@pytest.mark.parametrize("kind", LABELS)
def test_dcmqi_reads_exact_labels(output_directory, tmp_path, kind):
    assert_dcmqi_reads(output_directory / f"dicom/{kind}.dcm", make_image(LABELS[kind], AFFINE), tmp_path / "read")


def write_wrong_slice_spacing(directory):
    write_series(directory, SCAN, 1, "T2", "T2", SliceThickness=None, SpacingBetweenSlices=-7, PatientSex="")


@pytest.mark.parametrize(
    "write",
    [
        lambda directory: write_series(directory, reorient_image(SCAN, "LPI"), 1, "T2", "T2"),
        lambda directory: write_zip(directory / "a.zip", write_series(directory, reorient_image(SCAN, "PIL"), 1, "T2")),
        lambda directory: write_enhanced(directory, {12: SCAN, 100: SCAN}, 1, "PD_T2", repetition=4000),
        lambda directory: write_legacy_converted(directory, reorient_image(SCAN, "RIA"), 1, "T2", "T2"),
        write_wrong_slice_spacing,
    ],
    ids=["reversed", "sagittal zip", "enhanced with two echoes", "coronal legacy converted", "wrong slice spacing"],
)
def test_frames_match_their_source_frames(tmp_path, write):
    (source := tmp_path / "in").mkdir()
    write(source)
    series = check_dicom_reference(source, "T2")
    path = save_files(encode(series, {"tissues": TISSUES}), tmp_path) / "dicom/tissues.dcm"
    assert_conformant(path)
    assert_conformant(tmp_path / "dicom/measurements.dcm")
    assert_dcmqi_reads(path, make_image(TISSUES, AFFINE), tmp_path / "read")
    positions = {(frame.instance_uid, frame.index + 1): frame.position for frame in series.frames}
    for groups in dcmread(path).PerFrameFunctionalGroupsSequence:
        source_image = groups.DerivationImageSequence[0].SourceImageSequence[0]
        expected = positions[source_image.ReferencedSOPInstanceUID, source_image.get("ReferencedFrameNumber", 1)]
        assert groups.PlanePositionSequence[0].ImagePositionPatient == pytest.approx(expected)
        assert source_image.ReferencedSOPClassUID == series.header.sop_class_uid


def test_single_slice_is_exported(tmp_path):
    write_series(tmp_path / "in", SCAN.slicer[:, :, :1], 1, "T1", "T1")
    image = make_image(TISSUES[:, :, 0], AFFINE)
    save_files(encode_dicom_objects(check_dicom_reference(tmp_path / "in", "T1"), tissues=image), tmp_path)
    assert_conformant(tmp_path / "dicom/tissues.dcm")
    assert_dcmqi_reads(tmp_path / "dicom/tissues.dcm", image, tmp_path / "read")


def test_highdicom_finds_labels_by_source_instance(highdicom, series, files):
    segmentation = highdicom.seg.segread(io.BytesIO(files["dicom/tissues.dcm"]))
    uids = [frame.instance_uid for frame in sorted(series.frames, key=lambda frame: frame.depth)]
    with closing(segmentation._db_con):
        np.testing.assert_array_equal(
            segmentation.get_pixels_by_source_instance(uids, combine_segments=True).T, TISSUES
        )


def test_objects_carry_identity_and_research_mark(series, files):
    for dataset in map(parse, files.values()):
        assert (dataset.PatientName, dataset.PatientID) == ("Müller^Zoë", IDENTIFIERS["PatientID"])
        assert (dataset.StudyInstanceUID, dataset.AccessionNumber) == (series.header.study_uid, "A17")
        assert "RESEARCH" in dataset.SeriesDescription
        assert dataset.Modality == "SR" or dataset.FrameOfReferenceUID == "1.2.3.4"


def test_segments_have_codes_colours_and_algorithm(files):
    for segment, entry in zip(parse(files["dicom/tissues.dcm"]).SegmentSequence, TISSUE_LEGEND.values(), strict=True):
        expected = Image.new("RGB", (1, 1), entry.colour).convert("LAB").getpixel((0, 0))  # ICC's D50, as in DICOM
        np.testing.assert_allclose(np.divide(segment.RecommendedDisplayCIELabValue, 257), expected, atol=1.5)
        assert (segment.SegmentLabel, segment.SegmentAlgorithmName) == (entry.name, "brainlvq")
    codes = {
        segment.SegmentLabel: segment.SegmentedPropertyTypeCodeSequence[0]
        for segment in parse(files["dicom/structures.dcm"]).SegmentSequence
    }
    hippocampus = codes["Right-Hippocampus"]
    assert hippocampus.CodeValue == "5366008"
    assert hippocampus.SegmentedPropertyTypeModifierCodeSequence[0].CodeMeaning == "Right"
    assert "SegmentedPropertyTypeModifierCodeSequence" not in codes["Brain-Stem"]


def test_dcmqi_reads_measurements_that_refer_to_segments(output_directory, files, tmp_path):
    report = output_directory / "dicom/measurements.dcm"
    process = run_tool("tid1500reader", "--inputDICOM", report, "--outputMetadata", tmp_path / "report.json")
    assert process.returncode == 0, process.stderr
    groups = json.loads((tmp_path / "report.json").read_text())["Measurements"]
    values = {
        (group.get("segmentationSOPInstanceUID"), group.get("ReferencedSegment")): {
            (item["quantity"]["CodeMeaning"].lower(), item["units"]["CodeValue"]): float(item["value"])
            for item in group["measurementItems"]
        }
        for group in groups
    }
    for kind, labels in LABELS.items():
        uid = parse(files[f"dicom/{kind}.dcm"]).SOPInstanceUID
        for number, count in enumerate(np.unique_counts(labels[labels > 0]).counts, 1):
            assert values[uid, number].pop(("volume", "ml")) == pytest.approx(count * 0.006)
    assert values.pop((None, None)) == {("volume", "ml"): 1500.5}
    diameters = {("long axis", "mm"): 6.5, ("short axis", "mm"): 2, ("long axis of enhancing part", "mm"): 4.5}
    assert {key: rest for key, rest in values.items() if rest} == {
        (parse(files["dicom/lesions.dcm"]).SOPInstanceUID, 1): diameters
    }


def test_rerun_is_identical_and_changed_content_gets_new_uids(series):
    labels = {"tissues": TISSUES, "lesions": LESIONS}
    files, edited = encode(series, labels), TISSUES.copy()
    edited[3, 3, 3] = (edited[3, 3, 3] + 1) % 5

    def find_changed(other):
        changed = {name for name in files if other[name] != files[name]}
        for keyword in ("SOPInstanceUID", "SeriesInstanceUID"):
            assert {name for name in files if parse(other[name])[keyword] != parse(files[name])[keyword]} == changed
        return sorted(name.removeprefix("dicom/").removesuffix(".dcm") for name in changed)

    assert find_changed(encode(series, labels)) == []
    assert find_changed(encode(series, labels | {"tissues": edited})) == ["measurements", "tissues"]
    assert find_changed(encode(series, labels, icv_ml=1400)) == ["measurements"]
    by_hand = encode(series, labels, is_edited=True)
    assert find_changed(by_hand) == ["lesions", "measurements", "tissues"]
    assert parse(by_hand["dicom/tissues.dcm"]).SegmentSequence[0].SegmentAlgorithmType == "SEMIAUTOMATIC"


def test_empty_labels_get_no_object_or_segment(series):
    files = encode(series, {"tissues": TISSUES % 4, "lesions": 0 * LESIONS}, lesion_rows=[], icv_ml=None)
    assert list(files) == ["dicom/tissues.dcm", "dicom/measurements.dcm"]
    assert len(parse(files["dicom/tissues.dcm"]).SegmentSequence) == 3


def test_outputs_are_not_listed_as_inputs(output_directory):
    assert list_series(output_directory) == []


def test_labels_on_another_grid_are_rejected(series):
    with pytest.raises(InputError, match="not the grid of the labels"):
        encode_dicom_objects(series, tissues=make_image(TISSUES, from_matvec(np.eye(3), [2, 0, 0]) @ AFFINE))


def test_unusable_references_are_rejected(tmp_path):
    SCAN.to_filename(tmp_path / "T1.nii")
    for source in (tmp_path / "T1.nii", SCAN):
        with pytest.raises(InputError, match="the T1 is not a DICOM series"):
            check_dicom_reference(source, "T1")
    rewrite(write_series(tmp_path / "in", SCAN, 1, "T1", "T1"), lambda dataset: dataset.pop("StudyInstanceUID"))
    with pytest.raises(InputError, match="no StudyInstanceUID"):
        check_dicom_reference(tmp_path / "in", "T1")


def test_missing_extra_names_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(InputError, match=r"pip install highdicom$"):
        check_dicom_extra()


def test_command_exports_study_follows_edit_and_confines_identity(tmp_path, capsys):
    study = {name: make_image(get_voxels(image).round(), image.affine) for name, image in make_phantom("ms").items()}
    for number, name in enumerate(("T1", "FLAIR"), 1):
        write_series(tmp_path / "in", reorient_image(study[name], "PIL"), number, f"{name} Quillfeather", name)
    output_directory = tmp_path / "in/out"
    arguments = [str(tmp_path / "in"), "-o", str(output_directory), "--dicom", "-q"]
    assert not main(arguments)
    assert IDENTITY_NOTICE in capsys.readouterr().err
    labels = nib.load(output_directory / "dseg.nii.gz")
    expected = segment_volume(t1=study["T1"], flair=study["FLAIR"]).labels
    np.testing.assert_array_equal(get_voxels(nib.as_closest_canonical(labels)), get_voxels(expected))
    lesions = nib.load(output_directory / "desc-lesions_dseg.nii.gz")
    assert_dcmqi_reads(output_directory / "dicom/lesions.dcm", lesions, tmp_path / "lesions")
    for path in output_directory.rglob("*.*"):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        has_identity = any(part.encode() in content for value in IDENTIFIERS.values() for part in value.split("^"))
        assert has_identity == (path.parent.name == "dicom")

    edited = make_image(np.minimum(get_voxels(labels), 3), labels.affine)
    edited.to_filename(output_directory / "dseg.nii.gz")
    assert not main(arguments)
    names = {path.name for path in (output_directory / "dicom").iterdir()}
    assert names == {"tissues.dcm", "structures.dcm", "measurements.dcm"}
    assert_dcmqi_reads(output_directory / "dicom/tissues.dcm", edited, tmp_path / "edited")
    assert "edited" in dcmread(output_directory / "dicom/tissues.dcm").SeriesDescription
