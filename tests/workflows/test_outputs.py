import gzip
import hashlib
import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from nilearn.maskers import NiftiLabelsMasker
from phantoms import MARKER_MM, get_scan_keywords, get_voxels, make_image, make_phantom, reorient_image
from PIL import Image

from brainlvq import segment_volume

DEFAULT_NAMES = {
    *("dseg.nii.gz", "dseg.tsv", "desc-clusters_dseg.nii.gz", "desc-clusters_dseg.tsv", "desc-brain_mask.nii.gz"),
    *("overlay.png", "volumes.tsv", "lesions.tsv", "report.json"),
    *("desc-structures_dseg.nii.gz", "desc-structures_dseg.tsv", "desc-lesions_dseg.nii.gz"),
    "desc-lesions_dseg.tsv",
}
FRACTIONS = [f"label-{name}_probseg.nii.gz" for name in ("CSF", "GM", "WM", "L")]
ROTATION = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2, -0.1, 0.15), [4, -7, 11])
SHEAR = nib.affines.from_matvec(np.array([[1, 0, 0], [0, 1, 0.15], [0, 0, 1]]))


def read_table(path):
    return pd.read_csv(path, sep="\t")


@pytest.fixture(scope="module")
def optional_out(tmp_path_factory):
    out = tmp_path_factory.mktemp("optional_out")
    segment_volume(**get_scan_keywords(make_phantom(marker=True)), probabilities=True, corrected=True).save(out)
    return out


def test_written_file_names(tmp_path, marked_result, optional_out):
    marked_result.save(tmp_path, prefix="sub-01_ses-1_")
    assert {path.name for path in tmp_path.iterdir()} == {f"sub-01_ses-1_{name}" for name in DEFAULT_NAMES} | {
        "colours"
    }
    corrected = {f"desc-corrected_{name}.nii.gz" for name in ("T1w", "T2w", "FLAIR")}
    assert {path.name for path in optional_out.iterdir()} == DEFAULT_NAMES | corrected | {*FRACTIONS, "colours"}


def test_labels_are_unscaled_uint8_and_equal_the_result(optional_out, marked_result):
    content = gzip.decompress((optional_out / "dseg.nii.gz").read_bytes())
    header = nib.Nifti1Header(content[:348], check=False)
    assert nib.Nifti1Header.diagnose_binaryblock(content[:348]) == ""
    assert (header["magic"], header["vox_offset"], header["scl_slope"], header["scl_inter"]) == (b"n+1", 352, 1, 0)
    assert header.get_data_dtype() == np.uint8
    assert content[352:] == get_voxels(marked_result.labels).tobytes("F")


def test_tables_and_images_agree(optional_out):
    labels, mask, clusters = (
        get_voxels(nib.load(optional_out / f"{name}.nii.gz"))
        for name in ("dseg", "desc-brain_mask", "desc-clusters_dseg")
    )
    fractions = np.stack([get_voxels(nib.load(optional_out / name)) for name in FRACTIONS])
    np.testing.assert_array_equal(mask, labels > 0)
    np.testing.assert_allclose(fractions.sum(axis=0), mask, atol=1e-5)
    assert 0 <= fractions.min() <= fractions.max() <= 1
    volumes, lesions = read_table(optional_out / "volumes.tsv"), read_table(optional_out / "lesions.tsv")
    np.testing.assert_allclose(volumes["volume_ml"], np.bincount(labels.ravel())[1:] * 0.027, rtol=1e-5)
    np.testing.assert_allclose(volumes["fraction_volume_ml"], fractions.sum(axis=(1, 2, 3)) * 0.027, rtol=1e-4)
    assert read_table(optional_out / "dseg.tsv")["mapping"].tolist() == [3, 1, 2, 7]
    prototypes = read_table(optional_out / "desc-clusters_dseg.tsv")
    counts = np.bincount(clusters.ravel(), minlength=len(prototypes) + 1)[1:]
    np.testing.assert_allclose(prototypes["volume_ml"], counts * 0.027, rtol=1e-5)
    assert prototypes[prototypes["tissue"] == "WM"]["T1"].median() == pytest.approx(170, rel=0.1)
    assert volumes["count"].iloc[3] == len(lesions) > 0
    assert lesions["volume_ml"].sum() == pytest.approx(volumes["volume_ml"].iloc[3], rel=1e-3)
    largest = lesions.loc[lesions["volume_ml"].idxmax()]
    np.testing.assert_allclose(largest[["x_mm", "y_mm", "z_mm"]].astype(float), MARKER_MM, atol=3)


def test_report_lists_file_hashes(optional_out):
    report = json.loads((optional_out / "report.json").read_text(), parse_constant=pytest.fail)
    assert {"format_version", "version", "settings", "seed", "inputs", "engine", "validity", "warnings"} <= set(report)
    for name, digest in report["outputs"].items():
        assert hashlib.sha256((optional_out / name).read_bytes()).hexdigest() == digest


def test_lesions_that_were_not_looked_for_are_not_available(tmp_path):
    result = segment_volume(t1=make_phantom(block=(3, 3, 3))["T1"], plain=True, clusters=3)
    result.save(tmp_path)
    assert result.volumes_ml["lesion"] is None
    assert (tmp_path / "volumes.tsv").read_text().endswith("4\tlesion\tn/a\tn/a\tn/a\tn/a\n")


@pytest.mark.parametrize(("options", "name"), [({"engine": "fmig"}, "map.png"), ({"clusters": "auto"}, "validity.png")])
def test_engine_pictures_are_written(tmp_path, options, name):
    result = segment_volume(t1=make_phantom(block=(5, 5, 5))["T1"], plain=True, **options)
    result.save(tmp_path)
    assert np.asarray(Image.open(tmp_path / name)).std() > 0
    (tmp_path / "report.json").unlink()
    assert result.save(tmp_path).status == "done"


def test_no_header_text_reaches_an_output(tmp_path):
    image = make_phantom(block=(3, 3, 3))["T1"]
    for field in ("descrip", "aux_file", "db_name", "intent_name"):
        image.header[field] = "Jane Roe"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"Jane Roe"))
    segment_volume(t1=image, corrected=True).save(tmp_path)
    for path in tmp_path.rglob("*.*"):
        assert b"Jane" not in (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())


@pytest.mark.parametrize(
    ("qform", "sform", "axes"),
    [
        (ROTATION, ROTATION, "PSL"),
        (ROTATION, None, "LAS"),
        (None, ROTATION, "LIA"),
        (np.eye(4), SHEAR, "LPS"),
        (np.eye(4), ROTATION, "RAS"),
        (None, None, "LAS"),
    ],
    ids=["oblique", "qform only", "sform only", "sheared", "disagreeing", "neither"],
)
def test_outputs_have_geometry_of_input(tmp_path, qform, sform, axes):
    image = reorient_image(make_phantom(block=(3, 3, 3))["T1"], axes)
    affine = image.affine.copy()
    image.set_qform(*((None, 0) if qform is None else (qform @ affine, "scanner")))
    image.set_sform(*((None, 0) if sform is None else (sform @ affine, "mni")))
    source, out = tmp_path / "T1.nii.gz", tmp_path / "out"
    image.to_filename(source)
    result = segment_volume(t1=source, plain=True, clusters=3)
    result.save(out)
    expected, expected_itk = nib.load(source), sitk.ReadImage(source)
    for path in out.glob("*.nii.gz"):
        for written in (nib.load(path), result.labels):
            assert written.shape == expected.shape
            np.testing.assert_array_equal(written.affine, expected.affine)
            for key in ("qform_code", "sform_code", "quatern_b", "quatern_c", "qoffset_z", "srow_y", "pixdim"):
                np.testing.assert_array_equal(written.header[key], expected.header[key])
        assert sitk.ReadImage(path).IsSameImageGeometryAs(expected_itk)
    means = NiftiLabelsMasker(out / "dseg.nii.gz", resampling_target=None, standardize=None).fit_transform(source)
    assert (np.diff(means.ravel()) > 35).all()
    assert sum(result.volumes_ml[name] for name in ("CSF", "GM", "WM")) == pytest.approx(
        get_voxels(result.mask).sum() * 4.5**3 / 1000
    )
    assert any("disagree" in text for text in result.warnings) == (
        qform is not None and sform is not None and qform is not sform
    )


def test_2d_image_gives_2d_results(tmp_path):
    t1 = make_phantom(block=(1, 1, 1))["T1"]
    segment_volume(t1=make_image(get_voxels(t1)[:, :, 60], t1.affine)).save(tmp_path)
    assert nib.load(tmp_path / "dseg.nii.gz").shape == t1.shape[:2]


def test_side_is_unknown_without_orientation():
    scans = get_scan_keywords(
        {name: reorient_image(image, "LAS") for name, image in make_phantom(block=(3, 3, 3), marker=True).items()}
    )
    for image in scans.values():
        image.set_qform(None, 0)
        image.set_sform(None, 0)
    assert {row["side"] for row in segment_volume(**scans).lesions} == {None}


def test_integer_scan_gives_the_outputs_of_its_float_copy():
    t1 = get_scan_keywords(make_phantom())["t1"]
    voxels = np.rint(get_voxels(t1) * (30_000 / get_voxels(t1).max()))
    integer, floating = (
        segment_volume(t1=nib.Nifti1Image(voxels.astype(dtype), t1.affine), plain=True, clusters=3)
        for dtype in (np.int16, np.float32)
    )
    assert integer.filled.to_bytes() == floating.filled.to_bytes()
    assert np.abs(np.asarray(integer.overlay(), int) - np.asarray(floating.overlay())).max() <= 1
