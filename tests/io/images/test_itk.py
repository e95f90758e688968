"""NRRD, MetaImage, MINC-2 and SimpleITK's images."""

import gzip
import subprocess
import sys

import h5py
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import from_matvec
from phantoms import make_image, reorient_image
from scipy.spatial.transform import Rotation

from brainlvq import InputError
from brainlvq.io.loading import check_header, hash_source, load_volume

DATA = np.random.default_rng(0).integers(1, 200, (13, 17, 19)).astype(np.int16)
AFFINE = from_matvec(Rotation.from_rotvec([0.2, -0.1, 0.15]).as_matrix() * [1, 2, 3], [-10, 20, 5])
NRRD = "NRRD0004\ntype: short\ndimension: 3\nendian: little\nencoding: raw\n"


@pytest.fixture
def itk_image(tmp_path):
    """Read by ITK from a sagittal NIfTI, so that the expected geometry is independent of brainlvq."""
    reorient_image(make_image(DATA, AFFINE), "PSL").to_filename(tmp_path / "source.nii")
    image = sitk.ReadImage(str(tmp_path / "source.nii"))
    for key in image.GetMetaDataKeys():  # which ITK would warn of when it writes another format
        image.EraseMetaData(key)
    return image


def assert_matches_source(volume, affine=AFFINE):
    np.testing.assert_allclose(volume.data, DATA, atol=0.01)
    np.testing.assert_allclose(volume.affine, affine, atol=1e-3)
    assert volume.sides_known and not volume.warnings


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd"])
@pytest.mark.parametrize("compressed", [False, True])
def test_itk_formats_read_as_nifti_does_and_damage_is_one_line(tmp_path, itk_image, capfd, name, compressed):
    path = tmp_path / "é 1" / name
    path.parent.mkdir()
    sitk.WriteImage(itk_image, str(path), compressed)
    volume = load_volume(path, "T1")
    assert_matches_source(volume)
    voxel_file = max(path.parent.iterdir(), key=lambda file: file.stat().st_size)
    voxel_file.write_bytes(voxel_file.read_bytes()[:-500])
    assert hash_source(path, "T1") != volume.sha256
    with pytest.raises(InputError, match="truncated"):
        load_volume(path, "T1")
    assert capfd.readouterr() == ("", "")


def test_image_in_memory_and_upper_case_extension(tmp_path, itk_image):
    assert_matches_source(load_volume(itk_image, "T1"))
    assert hash_source(itk_image, "T1") != hash_source(itk_image + 1, "T1")
    assert not load_volume(itk_image[:, :, 0], "T1").sides_known
    for name in ("a.nrrd", "a.mha"):
        sitk.WriteImage(itk_image, str(tmp_path / name))
        assert_matches_source(load_volume((tmp_path / name).rename(tmp_path / name.upper()), "T1"))


def test_vector_4d_and_complex_images_are_rejected(itk_image):
    for image, cause in [
        (sitk.Compose([itk_image] * 3), "3 volumes"),
        (sitk.JoinSeries([itk_image] * 2), "2 volumes"),
        (sitk.Image([4, 5, 6], sitk.sitkComplexFloat32), "complex"),
    ]:
        with pytest.raises(InputError, match=cause):
            load_volume(image, "T1")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.nrrd", NRRD + "sizes: 3000 3000 3000\nspacings: 1 1 1\n\n", "over the limit"),
        ("a.nhdr", NRRD + "sizes: 3 3 3\ndata file: Quillfeather.raw\n", "voxel file is missing"),
        ("a.nrrd", NRRD + "sizes: Quillfeather\n\n", "damaged"),
        ("a.mha", "Quillfeather", "not that of an image"),
    ],
)
def test_invalid_headers_are_rejected_without_their_text(tmp_path, capfd, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause) as raised:
        check_header(tmp_path / name, "T1")
    assert "Quillfeather" not in str(raised.value) and capfd.readouterr() == ("", "")


def write_nrrd(path, fields, sizes="13 17 19", encoding="raw"):
    """Write DATA with `fields` as its geometry, detached if `path` ends in .nhdr."""
    header = f"NRRD0005\ntype: short\ndimension: {len(sizes.split())}\nsizes: {sizes}\nendian: little\n"
    header += f"encoding: {encoding}\n{fields}\n"
    data = gzip.compress(DATA.tobytes("F")) if encoding == "gzip" else DATA.tobytes("F")
    if path.suffix == ".nhdr":
        path.with_suffix(".data").write_bytes(data)
    path.write_bytes(
        f"{header}data file: {path.stem}.data\n".encode() if path.suffix == ".nhdr" else f"{header}\n".encode() + data
    )
    return path


def format_space(space, scales, time=""):
    """Return the NRRD fields of AFFINE, with each world axis multiplied by its entry of `scales`."""
    *axes, origin = (f"({','.join(map(str, column))}{time})" for column in AFFINE[:3].T * scales)
    return f"space: {space}\nspace origin: {origin}\nspace directions: {' '.join(axes)}"


def write_meta(path, fields, data_file="LOCAL"):
    header = f"NDims = 3\nDimSize = 13 17 19\nElementType = MET_SHORT\n{fields}\nElementDataFile = {data_file}\n"
    path.write_bytes(header.encode() + (DATA.tobytes("F") if data_file == "LOCAL" else b""))
    return path


SPACES = {
    "RAS": [1, 1, 1], "right anterior superior": [1, 1, 1], "LAS": [-1, 1, 1], "left-posterior-superior": [-1, -1, 1],
    "scanner-xyz": [-1, -1, 1],
}  # fmt: skip
TIME_SPACES = {
    "RAST": [1, 1, 1], "right-anterior-superior-time": [1, 1, 1], "last": [-1, 1, 1], "LPST": [-1, -1, 1],
    "scanner-xyz-time": [-1, -1, 1],
}  # fmt: skip


@pytest.mark.parametrize("space", SPACES)
def test_anatomical_nrrd_spaces_match_nifti(tmp_path, space):
    fields = f"{format_space(space, SPACES[space])}\nspace:=a key and not a field"
    assert_matches_source(load_volume(write_nrrd(tmp_path / "a.nrrd", fields), "T1"))


@pytest.mark.parametrize("space", TIME_SPACES)
@pytest.mark.parametrize(("name", "encoding"), [("é 100%.nrrd", "raw"), ("a.nrrd", "gzip"), ("a.nhdr", "gzip")])
def test_nrrd_time_spaces_match_nifti(tmp_path, space, name, encoding):
    fields = format_space(space, TIME_SPACES[space], time=",0")
    for sizes, time_axis in (("13 17 19", ""), ("13 17 19 1", ' (0,0,0,2)\nspace units: "mm" "mm" "mm" "s"')):
        assert_matches_source(load_volume(write_nrrd(tmp_path / name, fields + time_axis, sizes, encoding), "T1"))


@pytest.mark.parametrize(
    ("unit", "mm_per_unit"),
    [("cm", 10), ("m", 1e3), ("um", 1e-3), ("µm", 1e-3), ("Microns", 1e-3), ("inches", 25.4), ("", 1)],
)
def test_nrrd_units_are_converted_to_mm(tmp_path, unit, mm_per_unit):
    fields = f'{format_space("RAS", [1 / mm_per_unit, 1, 1 / mm_per_unit])}\nspace units: "{unit}" "mm" "{unit}"'
    assert_matches_source(load_volume(write_nrrd(tmp_path / "a.nrrd", fields), "T1"))
    fields = f'spacings: 1 2 {3 / mm_per_unit}\nunits: "mm" "mm" "{unit}"'
    np.testing.assert_allclose(check_header(write_nrrd(tmp_path / "a.nrrd", fields), "T1").spacing, [1, 2, 3])


@pytest.mark.parametrize("fields", ["ElementSpacing = .1 .2 .3\nDistanceUnits = cm", "ElementSize = 1 2 3"])
def test_metaimage_voxel_size_is_in_mm(tmp_path, fields):
    np.testing.assert_allclose(check_header(write_meta(tmp_path / "a.mha", fields), "T1").spacing, [1, 2, 3])


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("a.nrrd", "kinds: domain domain domain"),
        ("a.nrrd", "space: RAS"),
        ("a.nrrd", "spacings: 1 nan 3"),
        ("a.nrrd", "space: RAS\nspace directions: (1,0,0) (0,2,0) none"),
        ("a.nrrd", 'spacings: 1 2 3\nunits: "pixel" "pixel" "pixel"'),
        ("a.mha", "TransformMatrix = 1 0 0 0 1 0 0 0 1"),
        ("a.mha", "elementspacing = 1 2 3"),  # which ITK ignores
    ],
)
def test_unknown_voxel_size_is_rejected(tmp_path, name, fields):
    with pytest.raises(InputError, match="voxel size"):
        check_header((write_meta if name == "a.mha" else write_nrrd)(tmp_path / name, fields), "T1")


@pytest.mark.parametrize(
    "fields", ["spacings: 1 2 3", format_space("3D-right-handed", 1), format_space("3D-left-handed-time", 1, ",0")]
)
def test_nrrd_without_anatomical_space_has_unknown_sides(tmp_path, fields):
    volume = load_volume(write_nrrd(tmp_path / "a.nrrd", fields), "T1")
    assert not volume.sides_known and "LPS was assumed" in volume.warnings[0]


@pytest.mark.parametrize("data_file", ["a.raw", "a.raw.gz"])
@pytest.mark.parametrize("flag", ["", "\nCompressedData = True", "\nCompressedData = False"])
def test_metaimage_with_gzipped_voxels_matches_nifti(tmp_path, capfd, data_file, flag):
    fields = f"ElementSpacing = 1 2 3\nTransformMatrix = -1 0 0 0 -1 0 0 0 1{flag}"
    path, compressed = write_meta(tmp_path / "a.mhd", fields, data_file), gzip.compress(DATA.tobytes("F"))
    (tmp_path / "a.raw.gz").write_bytes(compressed)
    volume = load_volume(path, "T1")
    assert_matches_source(volume, np.diag([1.0, 2, 3, 1]))
    (tmp_path / "a.raw.gz").write_bytes(compressed[:-500])
    assert hash_source(path, "T1") != volume.sha256
    with pytest.raises(InputError, match="truncated"):
        load_volume(path, "T1")
    assert capfd.readouterr() == ("", "")


def test_minc_2(tmp_path):
    with h5py.File(tmp_path / "a.mnc", "w") as file:
        image = file.create_dataset("minc-2.0/image/0/image", data=DATA.T.astype(np.float32))
        image.attrs["dimorder"] = np.bytes_("zspace,yspace,xspace")
        file["minc-2.0/image/0/image-min"], file["minc-2.0/image/0/image-max"] = 1.0, 199.0
        for axis, step, start in zip("xyz", (1.0, 2.0, 3.0), (-10.0, 20.0, 5.0), strict=True):
            dimension = file.create_dataset(f"minc-2.0/dimensions/{axis}space", data=0)
            dimension.attrs.update(step=step, start=start, spacing=np.bytes_("regular__"))
    assert_matches_source(load_volume(tmp_path / "a.mnc", "T1"), from_matvec(np.diag([1.0, 2, 3]), [-10, 20, 5]))


def test_nifti_study_imports_no_other_format_library(tmp_path, marked_files):
    code = (
        "import sys; from brainlvq.cli.volume import main;"
        f"main([{str(marked_files['T1'].parent)!r}, '-o', {str(tmp_path)!r}, '-q']);"
        "print({'pydicom', 'SimpleITK', 'h5py', 'dcm2niix'} & sys.modules.keys())"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("set()\n", "")
