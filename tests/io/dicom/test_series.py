import pickle
import tempfile
from datetime import date

import numpy as np
import pytest
from dicom_files import (
    make_sequence,
    rewrite,
    write_enhanced,
    write_legacy_converted,
    write_series,
    write_zip,
)
from nibabel.affines import from_matvec
from phantoms import get_voxels, make_image, reorient_image
from pydicom import dcmread
from pydicom.dataset import FileMetaDataset
from pydicom.uid import DeflatedExplicitVRLittleEndian, RLELossless
from scipy.spatial.transform import Rotation

from brainlvq import InputError
from brainlvq.errors import format_error
from brainlvq.io.dicom import files, headers
from brainlvq.io.dicom.files import contains_dicom
from brainlvq.io.dicom.listing import list_series, read_study_uid, resolve_dicom_series
from brainlvq.io.discovery.search import find_study
from brainlvq.io.loading import hash_source, load_volume

SMALL = make_image(np.arange(6 * 8 * 10, dtype=np.float32).reshape(6, 8, 10), np.diag([1.0, 2.0, 3.0, 1.0]))


OTHER = make_image(900 - get_voxels(SMALL), SMALL.affine)
REFORMAT = ["DERIVED", "SECONDARY", "REFORMATTED"]


def get_series_numbers(study):
    study.validate()
    return {contrast: series.number for contrast, series in study.inputs.items()}


def get_exclusion_reasons(study):
    return {entry.name.partition("#")[2].partition(" ")[0]: entry.reason for entry in study.passed_over}


def assert_reads_as(source, image):
    volume = load_volume(source, "T1")
    np.testing.assert_array_equal(volume.data, get_voxels(image))
    np.testing.assert_allclose(volume.affine, image.affine, atol=1e-3)


@pytest.mark.parametrize(
    ("description", "timing", "tags", "expected"),
    [
        ("t1_mprage_sag", "T1", {}, "T1"),
        ("Ax T2 FLAIR", None, {}, "FLAIR"),
        ("", "T2", {}, "T2"),
        ("head", "FLAIR", {}, "FLAIR"),
        ("head", "PD", {}, "PD"),
        ("head", "T2", {"RepetitionTime": 500, "EchoTime": 10}, "T1"),
        ("t2_space_ir", "FLAIR", {}, "FLAIR"),
        ("T1 FLAIR", "FLAIR", {"RepetitionTime": 2000, "EchoTime": 20, "InversionTime": 800}, "T1"),
        ("t2_tirm", "FLAIR", {"InversionTime": 180}, "another kind of scan"),
        ("T2 tra", "T2", {"ScanningSequence": ["SE", "EP"]}, "another kind of scan"),
        ("T2 tra", "T2", {"ScanningSequence": "GR", "RepetitionTime": 700, "EchoTime": 20}, "T2*-weighted"),
        ("T1 +C", "T1", {}, "T1c"),
        ("Ax POST", "T1", {}, "T1c"),
        ("T1 SENZA MDC", "T1", {}, "T1"),
        ("T1 pre", "T1", {"ContrastBolusAgent": "Gadovist"}, "T1"),
        ("T1 w/wo contrast", "T1", {"ContrastBolusAgent": "Gadovist"}, "T1c"),
        ("T1 post", "T1", {"PatientID": "S01_POST"}, "T1c"),
        ("S01_POST T1", "T1", {"PatientID": "S01_POST"}, "T1"),
        ("sag", None, {"ImageType": ["DERIVED", "PRIMARY", "M", "UNI"]}, "T1"),
        ("t1_mp2rage", "T1", {"ImageType": ["DERIVED", "PRIMARY", "T1 MAP"]}, "a derived image"),
        ("T1 +C", "T1", {"ImageType": ["DERIVED", "PRIMARY", "SUB"]}, "a derived image"),
        ("t1_mprage", "T1", {"ContrastBolusAgent": "Gadovist"}, "T1c"),
        ("t1_mprage", "T1", {"ContrastBolusAgent": "NONE"}, "T1"),
        ("FLAIR", "FLAIR", {"ContrastBolusAgent": "Gadovist"}, "FLAIR"),
        ("AAHead_Scout", "T1", {}, "a localiser"),
        ("T1", "T1", {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "a localiser"),
        ("T1", "T1", {"ImageType": ["ORIGINAL", "PRIMARY", "P"]}, "a derived image"),
        ("T1", "T1", {"ImageType": ["DERIVED", "SECONDARY"]}, "T1"),
        ("head", None, {}, "of unknown contrast"),
    ],
)
def test_recognition(tmp_path, description, timing, tags, expected):
    write_series(tmp_path, SMALL, 1, description, timing, **tags)
    (series,) = list_series(tmp_path)
    assert (series.contrast or series.exclusion_reason) == expected
    assert (series.shape, series.spacing) == ((6, 8, 10), (1, 2, 3))


def test_study_directory_with_localiser_reformat_and_duplicates(tmp_path):
    write_series(tmp_path, SMALL.slicer[:, :, :3], 1, "", "T1")
    write_series(tmp_path, SMALL, 2, "t1_mprage", "T1")
    write_series(tmp_path, SMALL, 3, "t1_mprage_cor", "T1", ImageType=["DERIVED", "PRIMARY", "MPR"])
    write_series(tmp_path, SMALL, 4, "pd+t2_tse", "PD")
    write_series(tmp_path, SMALL, 4, "pd+t2_tse", "T2")
    write_series(tmp_path / "backup", SMALL, 2, "t1_mprage", "T1")
    write_series(tmp_path, SMALL, 5, "t1_mprage", "T1", ContrastBolusAgent="Dotarem")
    (tmp_path / "DICOMDIR").write_bytes(bytes(128) + b"DICM")
    (tmp_path / "notes.txt").write_text("none")
    study = find_study(tmp_path)
    assert get_series_numbers(study) == {"T1": "2", "T1c": "5", "T2": "4.2", "PD": "4.1"}
    assert get_exclusion_reasons(study) == {"1": "a localiser", "3": "not the chosen T1"}
    assert study.passed_over[0].name.endswith("#1 (6 × 8 × 3, TR 2300 ms, TE 3 ms, TI 900 ms)")
    assert all(pickle.loads(pickle.dumps(series)).convert().shape == SMALL.shape for series in study.inputs.values())


def test_ambiguity_lists_candidates_and_option_that_chooses(tmp_path):
    write_series(tmp_path, SMALL, 3, "T1 first", "T1")
    repeat_paths = write_series(tmp_path, SMALL, 7, "T1 again for Quillfeather MRN8675309", "T1")
    write_series(tmp_path, SMALL, 8, "FLAIR", "FLAIR")
    with pytest.raises(InputError, match=r"#3 \(6 × 8 × 10, TR 2300.*#7 .*--t1 '.*#3'") as raised:
        find_study(tmp_path).validate()
    assert "T1 first" not in str(raised.value)
    assert '#3 "T1 first", #7 "T1 again for")' in format_error(raised.value)
    assert get_series_numbers(find_study(tmp_path, {"T1": repeat_paths[0]})) == {"T1": "7", "FLAIR": "8"}
    assert (
        resolve_dicom_series(f"{tmp_path}#7", "T1").number == resolve_dicom_series(repeat_paths[0], "T1").number == "7"
    )
    assert resolve_dicom_series(tmp_path, "FLAIR").number == "8"
    with pytest.raises(InputError, match="has no series 9"):
        resolve_dicom_series(f"{tmp_path}#9", "T1")


def test_series_of_two_visits_are_not_paired(tmp_path):
    first = write_series(tmp_path, SMALL, 1, "T1", "T1")
    second = write_series(tmp_path, SMALL, 2, "FLAIR", "FLAIR", visit="next year")
    assert read_study_uid(first) != read_study_uid(second)
    with pytest.raises(InputError, match="different visits"):
        find_study(tmp_path).validate()


def test_other_files_are_not_dicom(tmp_path):
    SMALL.to_filename(tmp_path / "T1#2.nii")
    assert not contains_dicom(tmp_path)
    assert read_study_uid(tmp_path.iterdir()) is None
    assert (
        resolve_dicom_series(tmp_path / "T1#2.nii", "T1") is resolve_dicom_series(tmp_path / "missing#2", "T1") is None
    )


@pytest.mark.parametrize("axes", ["LPS", "RAS", "PIL", "LIP"])
def test_world_coordinates_are_preserved(tmp_path, axes):
    oblique = from_matvec(Rotation.from_rotvec([0.2, -0.1, 0.15]).as_matrix(), [5, -7, 11]) @ SMALL.affine
    directory = tmp_path / "é $HOME 100%"
    write_series(directory, reorient_image(make_image(get_voxels(SMALL), oblique), axes), 1, "T1")
    volume = load_volume(resolve_dicom_series(directory, "T1"), "T1")
    np.testing.assert_array_equal(volume.data, get_voxels(SMALL))
    np.testing.assert_allclose(volume.affine, oblique, atol=1e-3)


def test_missing_and_truncated_slices_are_rejected_and_no_temporary_file_stays(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    paths = write_series(tmp_path / "scan", SMALL, 1, "T1")
    paths[4].unlink()
    with pytest.raises(InputError, match=r"scan#1: the series is incomplete, as its slices are unevenly"):
        resolve_dicom_series(tmp_path / "scan", "T1").convert()
    paths[0].write_bytes(paths[0].read_bytes()[:-40])
    with pytest.raises(InputError, match=f"{paths[0].name}: .* truncated"):
        list_series(tmp_path / "scan")
    assert [path.name for path in tmp_path.iterdir()] == ["scan"]
    assert capfd.readouterr() == ("", "")


def test_reformat_and_mp2rage_are_fallbacks(tmp_path):
    write_series(tmp_path, SMALL, 2, "t1_mp2rage_INV1", "T1")
    write_series(tmp_path, SMALL, 3, "t1_mp2rage_UNI_Images", ImageType=["DERIVED", "PRIMARY", "M", "UNI"])
    write_series(tmp_path, SMALL, 4, "FLAIR ax", "FLAIR", ImageType=REFORMAT)
    write_series(tmp_path, SMALL.slicer[:, :, :2], 5, "T2 key images", "T2", ImageType=REFORMAT)
    write_series(tmp_path, SMALL, 6, "PD", "PD", visit="last year", ImageType=REFORMAT)
    write_series(tmp_path, SMALL, 7, "T2", "T2", ImageType=["ORIGINAL", "PRIMARY", "P"])
    write_series(tmp_path, SMALL, 8, "T1 +C", "T1")
    assert get_series_numbers(find_study(tmp_path, {"T1c": f"{tmp_path}#8"})) == {"T1": "3", "T1c": "8", "FLAIR": "4"}
    write_series(tmp_path, SMALL, 9, "t1_mp2rage_UNI-DEN", ImageType=["DERIVED", "PRIMARY", "M", "UNI"])
    write_series(tmp_path, SMALL, 10, "FLAIR sag", "FLAIR")
    study = find_study(tmp_path)
    assert get_series_numbers(study) == {"T1": "9", "T1c": "8", "FLAIR": "10"}
    assert list(get_exclusion_reasons(study)) == ["2", "3", "4", "5", "6", "7"]
    assert get_exclusion_reasons(study)["6"] == "of another visit"


def test_explicit_series_and_ambiguous_t1c_are_not_selected(tmp_path):
    write_series(tmp_path / "SE2", SMALL, 2, "T1 +C ax", "T1")
    write_series(tmp_path / "SE3", SMALL, 3, "FLAIR", "FLAIR")
    assert get_series_numbers(find_study(tmp_path, {"T1": tmp_path / "SE2"})) == {"T1": "2", "FLAIR": "3"}
    write_series(tmp_path / "SE4", SMALL, 4, "T1 +C cor", "T1")
    study = find_study(tmp_path)
    assert get_series_numbers(study) == {"FLAIR": "3"} and list(get_exclusion_reasons(study)) == ["2", "4"]
    assert "--t1c" in study.notes[0] and "+C" not in study.notes[0]


@pytest.mark.parametrize(
    "tags",
    [{"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, {"ImageType": ["DERIVED", "SECONDARY", "PROJECTION IMAGE"]}],
)
def test_planning_frame_is_excluded(tmp_path, tags):
    write_series(tmp_path, SMALL, 1, "T1", "T1")
    write_series(tmp_path, OTHER.slicer[:, :, 3:4], 1, "T1", "T1", **tags)
    study = find_study(tmp_path)
    assert_reads_as(study.inputs["T1"], SMALL)
    assert [entry.name for entry in study.passed_over] == [f"1 of the pictures in {tmp_path}#1"]


@pytest.mark.parametrize("compressed", [False, True])
def test_two_echoes_in_one_enhanced_file_are_two_images(tmp_path, compressed):
    path = write_enhanced(tmp_path, {12: SMALL, 100: OTHER}, 4, "PD_T2_TSE", repetition=4000)
    if compressed:
        rewrite([path], lambda dataset: dataset.compress(RLELossless))
    inputs = find_study(tmp_path).inputs
    assert_reads_as(inputs["PD"], SMALL)
    assert_reads_as(inputs["T2"], OTHER)
    assert hash_source(path, "T2") == hash_source(inputs["T2"], "T2") != hash_source(inputs["PD"], "PD")
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(InputError, match="truncated"):
        list_series(tmp_path)


@pytest.mark.parametrize(
    ("description", "times", "tags", "expected"),
    [
        ("t2_spc_ir", (5000, 390, 1800), {"AcquisitionContrast": "T2"}, "FLAIR"),
        ("head", (2300, 3, 900), {}, "T1"),
        ("t1_mprage", (2300, 3, 900), {"ContrastBolusAgentSequence": make_sequence(CodeMeaning="Gadolinium")}, "T1c"),
        ("t1_mprage", (2300, 3, 900), {"ContrastBolusAgentSequence": []}, "T1"),
        ("T2", (4000, 90, None), {"EchoPlanarPulseSequence": "YES"}, "another kind of scan"),
        ("T2", (4000, 90, None), {"ComplexImageComponent": "PHASE"}, "a derived image"),
    ],
)
def test_enhanced_file_is_recognised_by_functional_groups(tmp_path, description, times, tags, expected):
    write_enhanced(tmp_path, {times[1]: SMALL}, 1, description, repetition=times[0], inversion=times[2], **tags)
    (series,) = list_series(tmp_path)
    assert (series.contrast or series.exclusion_reason, series.shape) == (expected, (6, 8, 10))


@pytest.mark.parametrize(
    ("description", "timing", "tags", "expected"),
    [
        ("T2 ax", "FLAIR", {}, "FLAIR"),
        ("head", "T2", {}, "T2"),
        ("head", "T1", {"ContrastBolusAgent": "Gadovist"}, "T1c"),
        ("T2 ax", "T2", {"ScanningSequence": ["SE", "EP"]}, "another kind of scan"),
    ],
)
@pytest.mark.parametrize("per_frame", [False, True])
def test_legacy_converted_file_is_recognised_by_its_timing(tmp_path, description, timing, tags, expected, per_frame):
    write_legacy_converted(tmp_path, SMALL, 1, description, timing, per_frame, **tags)
    (series,) = list_series(tmp_path)
    assert (series.contrast or series.exclusion_reason) == expected
    assert_reads_as(series, SMALL)


FIELD_MAP_TIMING = {"ScanningSequence": "GR", "MRAcquisitionType": "3D", "RepetitionTime": 10, "EchoTime": 2.3}


@pytest.mark.parametrize("image_type", [["FIELD_MAP", "R"], ["B0 MAP", "B0"], ["B0", "B0"], ["B1 MAP", "B1"]])
def test_classic_field_map_is_excluded_with_its_magnitude(tmp_path, image_type):
    write_series(tmp_path, SMALL, 1, "WIP shim", **FIELD_MAP_TIMING)
    write_series(tmp_path, SMALL, 2, "FLAIR", "FLAIR")
    assert get_series_numbers(find_study(tmp_path)) == {"T1": "1", "FLAIR": "2"}
    write_series(tmp_path, OTHER, 1, "WIP shim", **FIELD_MAP_TIMING, ImageType=["ORIGINAL", "PRIMARY", *image_type])
    assert get_series_numbers(find_study(tmp_path)) == {"FLAIR": "2"}


def test_enhanced_field_map_is_excluded_with_its_magnitude(tmp_path):
    def set_frame_types(dataset):
        for index, groups in enumerate(dataset.PerFrameFunctionalGroupsSequence):
            flavour, component = ("FIELD_MAP", "REAL") if index % 2 else ("NONE", "MAGNITUDE")
            frame_type = ["ORIGINAL", "PRIMARY", "T1", flavour]
            groups.MRImageFrameTypeSequence = make_sequence(FrameType=frame_type, ComplexImageComponent=component)

    tags = {"MRAcquisitionType": "3D", "ComplexImageComponent": "MIXED"}
    rewrite([write_enhanced(tmp_path, {2.3: SMALL, 0: OTHER}, 1, "WIP T1FFE", repetition=10, **tags)], set_frame_types)
    assert [series.exclusion_reason for series in list_series(tmp_path)] == ["part of a field map"] * 2


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"AcquisitionDate": "20210304", "StudyDate": "20210303"}, date(2021, 3, 4)),
        ({"AcquisitionDateTime": "20210304235959.5"}, date(2021, 3, 4)),
        ({"AcquisitionDate": "", "SeriesDate": "00000000", "StudyDate": "20210303"}, date(2021, 3, 3)),
        ({}, None),
    ],
)
@pytest.mark.filterwarnings("ignore:Invalid value")
def test_acquisition_date_is_read_but_not_shown(tmp_path, tags, expected):
    write_series(tmp_path, SMALL, 1, "T1", "T1", **tags)
    (series,) = list_series(tmp_path)
    assert series.acquisition_date == expected
    assert "2021" not in repr((series, series.frames, series.summary)).replace(str(tmp_path), "")


def set_philips_count(dataset):
    dataset.Manufacturer = "Philips"
    dataset.private_block(0x2001, "Philips Imaging DD 001", create=True).add_new(0x18, "SL", 10)


def set_siemens_count(dataset):
    protocol = b"sSliceArray.lSize\t = \t10\nsKSpace.lImagesPerSlab\t = \t64\n"
    dataset.private_block(0x0029, "SIEMENS CSA HEADER", create=True).add_new(0x20, "OB", protocol)


def set_ge_count(dataset):
    dataset.Manufacturer = "GE MEDICAL SYSTEMS"
    dataset.private_block(0x0021, "GEMS_RELA_01", create=True).add_new(0x4F, "SS", 10)


@pytest.mark.parametrize(
    "set_count",
    [set_philips_count, set_siemens_count, set_ge_count, lambda dataset: dataset.update({"ImagesInAcquisition": 10})],
)
def test_series_below_stated_slice_count_is_rejected(tmp_path, set_count):
    paths = write_series(tmp_path, SMALL, 1, "T1", "T1")
    rewrite(paths, set_count)
    assert_reads_as(tmp_path, SMALL)
    for path in paths[7:]:
        path.unlink()
    with pytest.raises(InputError, match="incomplete, as it has 7 of its 10 slices"):
        load_volume(tmp_path, "T1")


def test_slice_count_of_all_echoes_or_of_source_series_is_accepted(tmp_path):
    shared = {"Manufacturer": "GE MEDICAL SYSTEMS", "ImagesInAcquisition": 20}
    for timing in ("PD", "T2"):
        write_series(tmp_path, SMALL, 1, "dual", timing, **shared)
    write_series(tmp_path, SMALL, 2, "FLAIR", "FLAIR", ImageType=REFORMAT, **shared)
    assert [series.convert().shape for series in find_study(tmp_path).inputs.values()] == [SMALL.shape] * 3


def strip_preamble(paths, *, implicit):
    for path in paths:
        dataset = dcmread(path)
        dataset.preamble, dataset.file_meta = None, FileMetaDataset()
        dataset.save_as(path, implicit_vr=implicit, little_endian=True)


def deflate_files(paths):
    rewrite(paths, lambda dataset: setattr(dataset.file_meta, "TransferSyntaxUID", DeflatedExplicitVRLittleEndian))


@pytest.mark.parametrize(
    "store",
    [
        lambda paths: strip_preamble(paths, implicit=True),
        lambda paths: strip_preamble(paths, implicit=False),
        lambda paths: [path.write_bytes(path.read_bytes()[132:]) for path in paths],
        deflate_files,
        lambda paths: write_zip(paths[0].with_name("scan.ZIP"), paths),
        lambda paths: deflate_files(paths) or write_zip(paths[0].with_name("scan.zip"), paths),
    ],
)
def test_other_ways_to_store_dicom_read_same(tmp_path, monkeypatch, capfd, store):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store(write_series(tmp_path / "in", SMALL, 1, "T1", "T1"))
    before = set(tmp_path.rglob("*"))
    assert_reads_as(find_study(tmp_path / "in").inputs["T1"], SMALL)
    assert set(tmp_path.rglob("*")) == before
    assert capfd.readouterr() == ("", "")


def test_zip_is_study_or_series_with_hash_of_its_files(tmp_path):
    paths = write_series(tmp_path, SMALL, 1, "T1", "T1") + write_series(tmp_path, OTHER, 2, "FLAIR", "FLAIR")
    expected_hash = hash_source(tmp_path, "FLAIR")
    archive = write_zip(tmp_path / "visit.zip", paths)
    assert get_series_numbers(find_study(archive)) == {"T1": "1", "FLAIR": "2"}
    assert hash_source(archive, "FLAIR") == hash_source(f"{archive}#2", "T2") == expected_hash
    write_series(tmp_path, SMALL, 3, "T2", "T2")
    study = find_study(tmp_path)
    assert (get_series_numbers(study), [entry.name for entry in study.passed_over]) == ({"T2": "3"}, [str(archive)])


def test_invalid_and_oversized_archives_are_rejected_without_their_members_names(tmp_path, monkeypatch):
    paths = write_series(tmp_path / "in", SMALL, 1, "T1", "T1")
    deflate_files(paths)
    whole = write_zip(tmp_path / "whole.zip", paths[1:])
    (tmp_path / "half.zip").write_bytes(whole.read_bytes()[:3000])
    with pytest.raises(InputError, match=r"half\.zip: the file is damaged"):
        find_study(tmp_path / "half.zip")
    monkeypatch.setattr(headers, "MAX_INFLATED_BYTES", 200)
    with pytest.raises(InputError, match="deflated file unpacks to more than the limit"):
        find_study(whole)
    paths[0].write_bytes(paths[0].read_bytes()[:-30])
    monkeypatch.undo()
    with pytest.raises(InputError, match=r"cut\.zip: a DICOM file in it is truncated or damaged$"):
        find_study(write_zip(tmp_path / "cut.zip", paths[:1]))
    monkeypatch.setattr(files, "MAX_ZIP_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit of 1,000 bytes"):
        find_study(whole)


@pytest.mark.filterwarnings("error")
def test_any_damage_to_header_is_read_or_rejected(tmp_path, capfd):
    path, rng, rejected_count = (
        write_series(tmp_path, SMALL.slicer[:, :, :1], 1, "T1", "T1")[0],
        np.random.default_rng(0),
        0,
    )
    content = np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(300):
        damaged = content.copy()
        damaged[rng.integers(132, len(content), 3)] = rng.choice([0, 1, 65, 127, 255], 3)
        path.write_bytes(damaged.tobytes())
        try:
            assert all(series.summary and series.spacing for series in list_series(tmp_path))
        except InputError:
            rejected_count += 1
    assert 0 < rejected_count < 300
    assert capfd.readouterr() == ("", "")
