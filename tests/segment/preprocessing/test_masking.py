from dataclasses import replace

import numpy as np
import pytest
from heads import add_head, make_volumes
from nibabel.affines import from_matvec
from phantoms import compute_dice, get_voxels, make_image, make_phantom
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brainlvq import BrainLVQError, InputError, segment_volume
from brainlvq.io.images.volume import Volume
from brainlvq.segment.preprocessing.masking import find_brain

STUDY = make_phantom("tumour")
STRIPPED = make_volumes(STUDY)
BRAIN = STRIPPED["T1"].data != 0
AFFINE = STRIPPED["T1"].affine
HEAD, BRAIN_IN_HEAD = add_head(STRIPPED)
HEIGHT = ndimage.distance_transform_edt(~BRAIN_IN_HEAD, 3)


def run_masking(volumes, given=None, plain=False):
    return find_brain({name: volume.data for name, volume in volumes.items()}, volumes, given, plain)


def transform_volumes(volumes, change):
    return {name: replace(volume, data=change(volume.data).astype(np.float32)) for name, volume in volumes.items()}


def make_mask(data, affine=AFFINE):
    return Volume(np.asarray(data, np.float32), affine, "mask.nii")


def assert_extracted(result, brain=BRAIN_IN_HEAD, height=HEIGHT, min_recall=0.98):
    assert compute_dice(result.mask, brain) > 0.94
    assert result.mask[brain].mean() > min_recall
    assert result.mask[height > 9].sum() < 0.006 * brain.sum()  # the cavity reaches to the foramen magnum


BACKGROUNDS = {
    "zero": lambda data: data,
    "NaN": lambda data: np.where(BRAIN, data, np.nan),
    "a high constant": lambda data: np.where(BRAIN, data, 5000),
    "shifted with the data": lambda data: data - 1000,
    "zero amid z-scores": lambda data: np.where(BRAIN, (data - data[BRAIN].mean()) / data[BRAIN].std(), 0),
}


@pytest.mark.parametrize("background", BACKGROUNDS)
@pytest.mark.parametrize("names", [("T1", "T2", "FLAIR"), ("FLAIR",)], ids="+".join)
def test_stripped_input_keeps_its_mask(background, names):
    volumes = transform_volumes({name: STRIPPED[name] for name in names}, BACKGROUNDS[background])
    result = run_masking(volumes)
    assert result.source == "stripped input"
    np.testing.assert_array_equal(result.mask, ndimage.binary_fill_holes(BRAIN))
    assert all(result.images[name] is volumes[name].data for name in names)


def test_zeros_inside_the_brain_are_data_unless_plain():
    t1 = STRIPPED["T1"].data.copy()
    t1[24:28, 28:32, 26:30] = 0
    volumes = {"T1": replace(STRIPPED["T1"], data=t1)}
    assert run_masking(volumes).mask[24:28, 28:32, 26:30].all()
    assert run_masking(STRIPPED | volumes).images["T1"] is t1
    np.testing.assert_array_equal(run_masking(volumes, plain=True).mask, t1 != 0)


def test_ripples_from_interpolation_are_background():
    rippled = transform_volumes({"T1": STRIPPED["T1"]}, lambda data: ndimage.shift(data, 0.1, order=3))
    assert compute_dice(run_masking(rippled).mask, BRAIN) > 0.97


@pytest.mark.parametrize("partial", ["T1", "FLAIR"])
def test_zero_fill_over_part_of_the_brain_becomes_nan(partial):
    volumes = STRIPPED | transform_volumes(
        {partial: STRIPPED[partial]}, lambda data: data * (np.arange(data.shape[2]) < 30)
    )
    result = run_masking(volumes)
    assert result.mask[BRAIN].all()
    assert np.isnan(result.images[partial][:, :, 30:][BRAIN[:, :, 30:]]).all()
    assert not np.isnan(volumes[partial].data).any()
    assert result.images["T2"] is volumes["T2"].data


MASKS = {
    "0 and 255": lambda: make_mask(BRAIN * 255),
    "1 and 2": lambda: make_mask(BRAIN + 1),
    "NaN outside": lambda: make_mask(np.where(BRAIN, 1, np.nan)),
    "a label map": lambda: make_mask(get_voxels(STUDY["truth"]) ** 3),
    "a stripped scan": lambda: make_mask(STRIPPED["T1"].data),
    "probabilities": lambda: make_mask(np.where(BRAIN, 0.9, 0.2 * ndimage.binary_dilation(BRAIN))),
    "a finer grid": lambda: make_mask(
        np.kron(BRAIN, np.ones((2, 2, 2))), AFFINE @ from_matvec(np.eye(3) / 2, [-0.25] * 3)
    ),
}


@pytest.mark.parametrize("coding", MASKS)
def test_a_given_mask_of_any_coding_and_grid(coding):
    noisy = transform_volumes(STRIPPED, lambda data: data + np.random.default_rng(0).rayleigh(3, data.shape))
    result = run_masking(noisy, MASKS[coding]())
    assert result.source == "given"
    np.testing.assert_array_equal(result.mask, BRAIN)


def test_a_given_mask_may_be_generous_or_take_one_hemisphere():
    assert compute_dice(run_masking(STRIPPED, make_mask(np.ones(BRAIN.shape))).mask, BRAIN) > 0.999
    left = BRAIN & (np.arange(BRAIN.shape[0]) < 26)[:, None, None]
    np.testing.assert_array_equal(run_masking(STRIPPED, make_mask(left)).mask, left)


@pytest.mark.parametrize("count", [0, 2])
def test_an_empty_or_tiny_mask_is_refused(count):
    mask = np.zeros(BRAIN.shape)
    mask[25, 30, 25 : 25 + count] = 1
    with pytest.raises(InputError, match=f"mask.nii: the mask has {count} voxels"):
        run_masking(STRIPPED, make_mask(mask))


@pytest.mark.parametrize("mm", [45, 110, 500])
def test_a_mask_elsewhere_is_refused(mm):
    with pytest.raises(InputError, match=r"mask\.nii: the mask lies elsewhere"):
        run_masking(STRIPPED, make_mask(BRAIN, from_matvec(np.eye(3), [mm, 0, 0]) @ AFFINE))


def test_an_inverted_mask_is_refused():
    with pytest.raises(InputError, match=r"mask\.nii: the mask lies elsewhere"):
        run_masking(HEAD, make_mask(~BRAIN_IN_HEAD, HEAD["T1"].affine))


@pytest.mark.parametrize("names", [("T1", "T2", "FLAIR"), ("T1",), ("T2",), ("FLAIR",)], ids="+".join)
def test_the_brain_is_extracted_with_its_tumour(names):
    result = run_masking({name: HEAD[name] for name in names})
    assert result.source == "extracted"
    assert_extracted(result)
    assert result.mask[BRAIN_IN_HEAD][get_voxels(STUDY["truth"])[ndimage.binary_fill_holes(BRAIN)] == 4].mean() > 0.99


DEGRADATIONS = {
    "strong bias": lambda data: data * np.exp(np.linspace(-0.6, 0.6, data.shape[1]))[:, None],
    "z-scores": lambda data: (data - data.mean()) / data.std(),
    "zeroed air": lambda data: data * (data > 20),
}


@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_extraction_is_robust(degradation):
    assert_extracted(run_masking(transform_volumes({"T1": HEAD["T1"]}, DEGRADATIONS[degradation])))


def test_extraction_of_a_small_tilted_head():
    tilt = from_matvec(0.85 * Rotation.from_euler("xz", [35, 15], degrees=True).as_matrix())
    assert_extracted(run_masking({"T1": replace(HEAD["T1"], affine=tilt @ HEAD["T1"].affine)}))


@pytest.mark.parametrize(
    "part", [np.s_[:, :, :58], np.s_[:, :, 48:53], np.s_[:, :, 50:51]], ids=["no top", "slab", "slice"]
)
def test_extraction_from_part_of_a_head(part):
    result = run_masking(transform_volumes(HEAD, lambda data: data[part]))
    assert_extracted(result, BRAIN_IN_HEAD[part], HEIGHT[part], min_recall=0.97)


def test_a_slice_with_zeroed_air_is_told_from_a_stripped_one():
    assert run_masking(transform_volumes(HEAD, lambda data: (data * (HEIGHT <= 17))[:, :, 50:51])).source == "extracted"
    for z in (10, 27, 45):
        result = run_masking(transform_volumes(STRIPPED, lambda data, z=z: data[:, :, z : z + 1]))
        assert result.mask[BRAIN[:, :, z : z + 1]].all()


def test_loosely_stripped_input_is_stripped_again_unless_plain():
    loose = transform_volumes(HEAD, lambda data: data * (HEIGHT <= 7))
    result = run_masking(loose)
    assert result.source == "stripped again"
    assert result.mask[BRAIN_IN_HEAD].mean() > 0.99
    assert result.mask[(HEIGHT > 4.5) & (HEIGHT <= 7)].mean() < 0.5  # marrow
    np.testing.assert_array_equal(run_masking(loose, plain=True).mask, HEIGHT <= 7)


def test_extraction_does_not_depend_on_threads(monkeypatch):
    masks = []
    for threads in "12":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        masks.append(run_masking(HEAD).mask)
    np.testing.assert_array_equal(*masks)


def make_non_head(kind):
    rng, shape = np.random.default_rng(0), (60, 66, 56)
    x, y, z = np.abs(np.indices(shape) - np.reshape(shape, (3, 1, 1, 1)) / 2) * 3
    shapes = {
        "noise": 0,
        "blobs": 3000 * np.abs(ndimage.gaussian_filter(rng.normal(size=shape), 3)),
        "a limb": 100 * (np.hypot(x, y) < 55),
        "an orange": 100 * (x**2 + y**2 + z**2 < 40**2),
    }
    return Volume((shapes[kind] + rng.rayleigh(3, shape)).astype(np.float32), AFFINE, "knee.nii")


@pytest.mark.parametrize("kind", ["noise", "blobs", "a limb", "an orange"])
def test_an_image_without_a_brain_is_refused(kind):
    for plain in (False, True):
        with pytest.raises(BrainLVQError):
            segment_volume(t1=make_image(make_non_head(kind).data, AFFINE), plain=plain)


def test_a_voxel_size_in_the_wrong_unit_is_refused_before_extraction():
    with pytest.raises(InputError, match="too large for a head"):
        run_masking({"T1": replace(HEAD["T1"], affine=np.diag([1000, 1000, 1000, 1]) @ AFFINE)})


def test_channels_that_miss_different_parts_are_not_stripped_again():
    z = np.arange(BRAIN.shape[2])
    t2, flair = STRIPPED["T2"], STRIPPED["FLAIR"]
    parts = {"T2": replace(t2, data=t2.data * (z < 36)), "FLAIR": replace(flair, data=flair.data * (z > 22))}
    volumes = STRIPPED | parts
    np.testing.assert_array_equal(run_masking(volumes).mask, BRAIN)


def test_marrow_beyond_thin_bone_is_not_tissue_on_t2_alone():
    level = np.median(STRIPPED["T2"].data[get_voxels(STUDY["truth"]) == 2])
    data = np.where((HEIGHT > 3) & (HEIGHT <= 7), level, HEAD["T2"].data).astype(np.float32)
    labels = get_voxels(segment_volume(t2=make_image(data, HEAD["T2"].affine)).labels)
    assert np.mean(labels[(HEIGHT > 3) & (HEIGHT <= 7)] > 1) < 0.05
    assert np.mean(labels[BRAIN_IN_HEAD] > 0) > 0.95


def test_scalp_stays_out_where_no_dark_skull_parts_it_from_the_brain():
    t1 = HEAD["T1"]
    x, y, z = np.indices(HEIGHT.shape) - np.mean(np.nonzero(BRAIN_IN_HEAD), axis=1).reshape(3, 1, 1, 1)
    patch = (x < -8) & (np.abs(y) < 18) & (z > 0) & (HEIGHT > 0)
    cover = np.where(HEIGHT <= 9, np.median(t1.data[BRAIN_IN_HEAD]), t1.data[0, 0, 0])
    mask = run_masking({"T1": replace(t1, data=np.where(patch, cover, t1.data).astype(np.float32))}).mask
    assert mask[patch & (HEIGHT > 6) & (HEIGHT <= 9)].mean() < 0.05
    assert mask[BRAIN_IN_HEAD].mean() > 0.98


@pytest.mark.parametrize("names", [("T1", "T2", "FLAIR"), ("T1",)], ids="+".join)
def test_noisy_background_of_stripped_input_is_removed(names):
    noise = np.abs(np.random.default_rng(0).normal(0, 1, BRAIN.shape))
    result = run_masking(
        transform_volumes({name: STRIPPED[name] for name in names}, lambda data: np.where(BRAIN, data, noise))
    )
    assert result.source == "stripped input"
    assert compute_dice(result.mask, BRAIN) > 0.995


def test_rim_of_resampled_stripped_input_is_removed():
    result = run_masking(transform_volumes(STRIPPED, lambda data: ndimage.shift(data, 0.5, order=1)))
    assert result.mask.sum() == pytest.approx(BRAIN.sum(), rel=0.02)
