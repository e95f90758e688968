"""The files of --template, as SimpleITK reads and applies them."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import apply_affine, from_matvec
from nibabel.eulerangles import euler2mat
from phantoms import MARKER_MM, compute_dice, get_scan_keywords, get_voxels, make_image, make_phantom, reorient_image

from brainlvq import InputError, load_result, segment_volume

SPACE = "MNI152NLin2009cSym"
POSE = from_matvec(euler2mat(0.3, -0.1, 0.2) * 0.93, [25, -40, 18])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A small, tilted, sagittally stored brain far from the origin, with a lesion on the left."""
    scans = {
        role: reorient_image(make_image(get_voxels(image), POSE @ image.affine), "PSL")
        for role, image in get_scan_keywords(make_phantom(marker=True)).items()
    }
    result, out = segment_volume(**scans, template=True), tmp_path_factory.mktemp("template")
    result.save(out)
    return result, out


def resample_with_itk(out, moving, fixed, field):
    """Return the labels of `moving` resampled onto `fixed`, and those of `fixed`."""
    warp = sitk.DisplacementFieldTransform(sitk.ReadImage(out / field, sitk.sitkVectorFloat64))
    target = sitk.ReadImage(out / fixed)
    moved = sitk.Resample(sitk.ReadImage(out / moving), target, warp, sitk.sitkNearestNeighbor)
    return sitk.GetArrayFromImage(moved), sitk.GetArrayFromImage(target)


def test_simpleitk_gets_the_same_labels_from_the_saved_transform(saved):
    names = "dseg.nii.gz", f"space-{SPACE}_dseg.nii.gz", f"from-orig_to-{SPACE}_mode-image_xfm.nii.gz"
    expected, written = resample_with_itk(saved[1], *names)
    assert np.mean(expected[written > 0] == written[written > 0]) > 0.999


def test_the_reverse_transform_restores_native_labels(saved):
    names = f"space-{SPACE}_dseg.nii.gz", "dseg.nii.gz", f"from-{SPACE}_to-orig_mode-image_xfm.nii.gz"
    restored, native = resample_with_itk(saved[1], *names)
    assert min(compute_dice(restored == label, native == label) for label in (1, 2, 3, 4)) > 0.99


def test_lesion_centre_matches_its_mni_coordinates(saved):
    result, out = saved
    image = nib.load(out / f"space-{SPACE}_dseg.nii.gz")
    centre = apply_affine(image.affine, np.argwhere(get_voxels(image) == 4).mean(axis=0))
    np.testing.assert_allclose(centre, MARKER_MM, atol=6)
    np.testing.assert_allclose([result.lesions[0][f"mni_{axis}_mm"] for axis in "xyz"], centre, atol=1.5)


@pytest.mark.parametrize("tissue", ["GM", "WM"])
def test_modulated_map_sums_to_the_native_volume(saved, tissue):
    result, out = saved
    image = nib.load(out / f"space-{SPACE}_label-{tissue}_desc-modulated_probseg.nii.gz")
    ml = image.get_fdata().sum() * np.prod(image.header.get_zooms()) / 1000
    assert ml == pytest.approx(result.fraction_volumes_ml[tissue], rel=0.01)


def test_loaded_transform_equals_computed_one(saved):
    computed, loaded = saved[0].transform, load_result(saved[1]).transform
    points = apply_affine(POSE, np.random.default_rng(0).uniform(-40, 40, (50, 3))).T
    np.testing.assert_allclose(loaded.to_template(points), computed.to_template(points), atol=0.5)
    np.testing.assert_allclose(loaded.from_template(loaded.to_template(points)), points, atol=0.5)


def test_template_is_rejected_without_atlas(tmp_path):
    with pytest.raises(InputError, match="needs atlas registration"):
        segment_volume(t1=make_phantom()["T1"].slicer[:, :, 30:31], template=True).save(tmp_path / "out")
    assert not list(tmp_path.rglob("*.*"))
