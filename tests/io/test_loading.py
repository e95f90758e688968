import gzip
import hashlib
import os

import nibabel as nib
import numpy as np
import pytest
from phantoms import make_image, reorient_image

from brainlvq import InputError
from brainlvq.io.loading import check_header, hash_source, load_volume

AFFINE = nib.affines.from_matvec(np.diag([1.0, 2.0, 3.0]), [-10, 20, 5])
DATA = np.random.default_rng(0).integers(1, 200, (13, 17, 19)).astype(np.int16)


def save_image(path, image=None):
    nib.save(image or make_image(DATA, AFFINE), path)
    return path


def write_with_header(path, **fields):
    """Write a .nii with raw header `fields`, bypassing nibabel's repairs."""
    content = save_image(path).read_bytes()
    header = nib.Nifti1Header(content[:348])
    for key, value in fields.items():
        header[key] = value
    path.write_bytes(header.binaryblock + content[348:])
    return path


def assert_matches_source(volume):
    assert volume.data.dtype == np.float32
    np.testing.assert_allclose(volume.data, DATA, atol=0.01)
    np.testing.assert_allclose(volume.affine, AFFINE, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    ["a.nii", "a.nii.gz", "A.NII.GZ", "a.nii.bz2", "a.hdr", "a.img", "a.img.gz", "a.mgz", "a.mgh", "é $HOME 1.5.nii"],
)
def test_formats(tmp_path, name):
    volume = load_volume(save_image(tmp_path / name), "T1")
    assert_matches_source(volume)
    assert volume.warnings == []


@pytest.mark.parametrize(
    "image",
    [
        nib.Nifti2Image(DATA, AFFINE),
        nib.Nifti1Image(DATA, AFFINE, nib.Nifti1Header(endianness=">")),
        nib.Nifti1Image(DATA[..., None], AFFINE),
        nib.Nifti1Image(DATA[..., None, None], AFFINE),
        nib.Nifti1Image(DATA.astype(np.float64), AFFINE),
        nib.Nifti1Image(DATA.astype(np.uint8), AFFINE),
        nib.Nifti1Image(DATA.astype(np.int64), AFFINE, dtype=np.int64),
        nib.Nifti1Image(DATA + 0.001, AFFINE, dtype=np.int16),  # stored with a slope and an intercept
        *(reorient_image(make_image(DATA, AFFINE), axes) for axes in ("LPS", "LIA", "PSL", "SRP")),
    ],
)
def test_storage_does_not_matter(tmp_path, image):
    path = save_image(tmp_path / "a.nii.gz", image)
    for source in (path, str(path), image, nib.load(path), type(image).from_bytes(image.to_bytes())):
        assert_matches_source(load_volume(source, "T1"))


def test_file_of_many_chunks_and_gzip_members_reads_as_nibabel_reads_it(tmp_path):
    image = nib.Nifti1Image(np.random.default_rng(1).normal(50, 30, (70, 61, 83)), AFFINE, dtype=np.int16)
    content, path = image.to_bytes(), tmp_path / "a.nii.gz"
    path.write_bytes(gzip.compress(content[:300_001]) + gzip.compress(content[300_001:]))
    np.testing.assert_array_equal(load_volume(path, "T1").data, nib.load(path).get_fdata().astype(np.float32))


def test_2d_image_is_slice():
    assert load_volume(nib.Nifti1Image(DATA[:, :, 0], AFFINE), "T1").data.shape == (13, 17, 1)


def test_image_in_memory_is_not_modified():
    data = DATA.astype(np.float32)
    data[0, 0, :3] = np.inf, -np.inf, np.nan
    image = make_image(data.copy(), AFFINE)
    header = image.header.binaryblock
    volume = load_volume(image, "T1")
    assert volume.nonfinite_voxels == 3 == np.isnan(volume.data).sum()
    volume.data[:] = 0
    np.testing.assert_array_equal(image.dataobj, data)
    assert image.header.binaryblock == header


def test_modified_affine_overrides_header():
    image = make_image(DATA, np.eye(4))
    image.affine[:] = AFFINE
    assert_matches_source(load_volume(image, "T1"))


@pytest.mark.parametrize(("unit", "scale"), [("meter", 1e-3), ("micron", 1e3), ("unknown", 1)])
def test_units_become_mm(unit, scale):
    image = make_image(DATA, np.diag([scale, scale, scale, 1]) @ AFFINE)
    image.header.set_xyzt_units(unit, "msec")
    assert_matches_source(load_volume(image, "T1"))


def test_implausible_unit_is_read_as_mm(tmp_path):
    volume = load_volume(write_with_header(tmp_path / "a.nii", xyzt_units=1), "T1")
    assert_matches_source(volume)
    assert "read as mm" in volume.warnings[0]


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"sform_code": 0, "srow_x": 9}, None),
        ({"qform_code": 0, "qoffset_x": 9}, None),
        ({"quatern_b": 2}, None),
        ({"qoffset_x": -3}, "disagree by up to 7.0 mm; the sform"),
        ({"pixdim": [-1, 1, 2, 3, 1, 1, 1, 1]}, "which side is left"),
        ({"srow_x": 0}, "its qform was used"),
        ({"srow_y": np.nan}, "its qform was used"),
        ({"sform_code": 99}, "header is faulty"),
    ],
)
def test_qform_and_sform(tmp_path, capfd, fields, warning):
    volume = load_volume(write_with_header(tmp_path / "a.nii", **fields), "T1")
    assert_matches_source(volume)
    assert [warning in text for text in volume.warnings] == ([True] if warning else [])
    assert capfd.readouterr() == ("", "")


def test_missing_orientation_matches_nibabel_with_warning(tmp_path):
    analyze = save_image(tmp_path / "b.img", nib.AnalyzeImage(DATA, AFFINE))
    for path in (write_with_header(tmp_path / "a.nii", sform_code=0, qform_code=0), analyze):
        volume = load_volume(path, "T1")
        np.testing.assert_allclose(volume.affine, nib.as_closest_canonical(nib.load(path)).affine)
        assert not volume.sides_known
        assert "left and right" in volume.warnings[0]


def write_bytes(path, content):
    path.write_bytes(content)
    return path


def write_truncated(path, size):
    return write_bytes(path, save_image(path).read_bytes()[:size])


def write_without_suffix(path, suffix):
    save_image(path).with_suffix(suffix).unlink()
    return path


def write_bad_checksum(path):
    content = save_image(path).read_bytes()
    return write_bytes(path, content[:-8] + bytes(4) + content[-4:])


def write_cifti(path):
    axis = nib.cifti2.BrainModelAxis.from_mask(np.ones((2, 2, 2)), affine=np.eye(4))
    return save_image(path, nib.Cifti2Image(np.ones((8, 8), np.float32), (axis, axis)))


def make_array_writer(array):
    return lambda path: save_image(path, nib.Nifti1Image(array, AFFINE))


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.nii", lambda path: path, "no such file"),
        ("a.nii", lambda path: path.symlink_to("gone") or path, "link"),
        ("a.nii", lambda path: path.mkdir() or path, "directory"),
        ("a.nii", lambda path: os.mkfifo(path) or path, "pipe"),
        ("a.nii.gz", lambda path: write_bytes(path, b""), "empty"),
        ("a.nii", lambda path: write_bytes(path, b"not an image\n" * 99), "text"),
        ("a.nii.gz", lambda path: write_bytes(path, b"version https://git-lfs.github.com/spec/v1"), "pointer"),
        ("a.png", lambda path: write_bytes(path, b"\x89PNG" + bytes(999)), "not a supported format"),
        ("a.nii", lambda path: write_bytes(path, gzip.compress(make_image(DATA, AFFINE).to_bytes())), "add .gz"),
        ("a.nii.gz", lambda path: write_bytes(path, make_image(DATA, AFFINE).to_bytes()), "remove .gz"),
        *[
            (name, lambda path, size=size: write_truncated(path, size), "truncated")
            for name in ("a.nii", "a.nii.gz", "a.mgz")
            for size in (40, 3000)
        ],
        ("a.nii.gz", lambda path: write_truncated(path, -4), "truncated"),
        ("a.nii.gz", write_bad_checksum, "damaged"),
        ("a.hdr", lambda path: write_without_suffix(path, ".img"), "a.img is missing"),
        ("a.img", lambda path: write_without_suffix(path, ".hdr"), ".hdr file is missing"),
        ("a.dconn.nii", write_cifti, "CIFTI"),
        ("a.gii", lambda path: save_image(path, nib.GiftiImage()), "not a volume"),
        ("a.nii", make_array_writer(np.zeros((4, 5, 6), [(colour, "u1") for colour in "RGB"])), "RGB"),
        ("a.nii", make_array_writer(DATA.astype(np.complex64)), "complex"),
        ("a.nii", make_array_writer(np.stack([DATA, DATA], axis=-1)), "2 volumes"),
        ("a.nii", make_array_writer(np.stack([DATA] * 3, axis=-1)[:, :, :, None]), "3 volumes"),
        ("a.nii", make_array_writer(DATA[:, :1, :1]), "neither a slice nor a volume"),
        ("a.nii", make_array_writer(DATA * 0), "every voxel is 0"),
        ("a.nii", make_array_writer(np.where(DATA > 99, 7, np.nan)), "every voxel is 7"),
        ("a.nii", make_array_writer(DATA * np.nan), "every voxel is nan"),
        ("a.nii", lambda path: write_with_header(path, dim=[3, 30000, 30000, 30000, 1, 1, 1, 1]), "over the limit"),
        ("a.nii", lambda path: write_with_header(path, dim=[3, 1000, 1000, 1000, 1, 1, 1, 1]), "truncated"),
        ("a.nii", lambda path: write_with_header(path, dim=[3, 13, -17, 19, 1, 1, 1, 1]), "shape"),
        ("a.nii", lambda path: write_with_header(path, datatype=77), "damaged"),
        ("a.nii", lambda path: write_with_header(path, srow_x=0, qform_code=0), "singular"),
        ("a.nii", lambda path: write_with_header(path, srow_x=[900, 0, 0, 0]), "voxels measure 900 x 2 x 3 mm"),
        ("a.nii", lambda path: write_with_header(path, sform_code=0, pixdim=[1, 1, 2, 0, 1, 1, 1, 1]), "voxel size"),
    ],
)
def test_errors_name_file_and_cause(tmp_path, capfd, name, make, cause):
    path = make(tmp_path / name)
    with pytest.raises(InputError) as raised:
        load_volume(path, "T1")
    named, _, reason = str(raised.value).partition(": ")
    assert named == str(path)
    assert cause in reason
    assert "\n" not in reason
    assert capfd.readouterr() == ("", "")


def test_array_is_not_image():
    with pytest.raises(InputError, match=r"the T2 image: .*ndarray"):
        load_volume(DATA, "T2")


@pytest.mark.filterwarnings("error")
def test_any_damage_to_header_is_read_or_rejected(tmp_path, capfd):
    rng, path = np.random.default_rng(0), tmp_path / "a.nii"
    content, rejected_count = np.frombuffer(make_image(DATA, AFFINE).to_bytes(), np.uint8), 0
    for _ in range(400):
        damaged = content.copy()
        damaged[rng.integers(0, 352, 6)] = rng.choice([0, 1, 127, 128, 255], 6)
        try:
            assert np.isfinite(load_volume(write_bytes(path, damaged.tobytes()), "T1").affine).all()
        except InputError:
            rejected_count += 1
    assert 0 < rejected_count < 400
    assert capfd.readouterr() == ("", "")


def test_header_check_reads_no_voxels(tmp_path):
    geometry = check_header(write_bad_checksum(tmp_path / "a.nii.gz"), "T1")
    assert geometry.shape == DATA.shape
    np.testing.assert_allclose(geometry.spacing, [1, 2, 3])
    with pytest.raises(InputError, match="truncated"):
        check_header(write_truncated(tmp_path / "a.nii.gz", 3000), "T1")


def test_hashes(tmp_path):
    path = save_image(tmp_path / "a.nii.gz")
    assert load_volume(path, "T1").sha256 == hash_source(path, "T1") == hashlib.sha256(path.read_bytes()).hexdigest()
    before = hash_source(save_image(tmp_path / "a.hdr"), "T1")
    assert hash_source(save_image(tmp_path / "a.hdr", make_image(DATA + 1, AFFINE)), "T1") != before
    images = [make_image(DATA, AFFINE), nib.load(path), make_image(DATA + 1, AFFINE), make_image(DATA, np.eye(4))]
    hashes = [hash_source(image, "T1") for image in images]
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 3


@pytest.mark.parametrize(("name", "offset"), [("a.nii", 0), ("a.Nii", 352)])
def test_unset_voxel_offset_and_mixed_case_extension(tmp_path, name, offset):
    values = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    content = bytearray(nib.Nifti1Image(values, np.eye(4)).to_bytes())
    content[108:112] = np.float32(offset).tobytes()
    (tmp_path / name).write_bytes(content)
    assert np.array_equal(load_volume(tmp_path / name, "T1").data, values)
