"""Files as users have them, from end to end. "Same" means that 99% of the brain keeps the clean study's labels."""

import itertools
import json

import nibabel as nib
import numpy as np
import pytest
from nibabel.processing import resample_from_to
from phantoms import (
    CHANNELS,
    compute_dice,
    get_scan_keywords,
    get_voxels,
    make_image,
    make_phantom,
    reorient_image,
    write_study,
)
from scipy import ndimage

from brainlvq import BrainLVQError, InputError, segment_volume
from brainlvq.cli.volume import main

pytestmark = pytest.mark.filterwarnings("error")  # the API never prints

TRUTH = make_phantom(marker=True)["truth"]
BRAIN, AFFINE = get_voxels(TRUTH) > 0, TRUTH.affine


def transform_scans(change, affine=AFFINE, names=CHANNELS):
    """The marked phantom's scans, with `change` applied to the voxels of `names`."""
    study = make_phantom(marker=True)
    return get_scan_keywords(study | {name: make_image(change(get_voxels(study[name])), affine) for name in names})


def resample_to_clean_grid(result):
    return get_voxels(resample_from_to(result.labels, TRUTH, order=0, mode="grid-constant"))


def assert_same(labels, clean):
    expected = get_voxels(clean.labels)
    assert np.mean((labels == expected)[(labels > 0) | (expected > 0)]) >= 0.99


def assert_right(labels, truth, min_dice=0.8):
    assert min(compute_dice(labels == tissue, truth == tissue) for tissue in (2, 3)) > min_dice
    assert compute_dice(labels == 1, truth == 1) > 0.6


def make_outlier_inserter(count, value):
    def change(data):
        where = np.random.default_rng(int(data.sum())).choice(np.flatnonzero(BRAIN), count, replace=False)
        data.flat[where] = value
        return data

    return change


def translate_affine(affine, *mm):
    return nib.affines.from_matvec(np.eye(3), mm) @ affine


def run_command(directory, name, images, *options):
    arguments = ["-o", str(directory / "out"), "--quiet", *options]
    for role, image in images.items():
        nib.save(image, directory / f"{role}{name}")
        arguments += [f"--{role}", str(directory / f"{role}{name}")]
    return main(arguments)


def convert_unit(image, unit, scale):
    image = make_image(get_voxels(image), np.diag([scale, scale, scale, 1]) @ image.affine)
    image.header.set_xyzt_units(unit)
    return image


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        *((name, lambda image: image) for name in (".NII.GZ", ".hdr", ".mgz")),
        (".nii", nib.Nifti2Image.from_image),
        (".nii", lambda image: nib.Nifti1Image(get_voxels(image), AFFINE, nib.Nifti1Header(endianness=">"))),
        (".nii", lambda image: make_image(get_voxels(image)[..., None], AFFINE)),
        (".nii", lambda image: make_image(get_voxels(image).round().astype(np.uint8), AFFINE)),
        (".nii", lambda image: make_image(get_voxels(image).astype(np.float64), AFFINE)),
        (".nii", lambda image: nib.Nifti1Image(get_voxels(image) - 40, AFFINE, dtype=np.int16)),
        (".nii", lambda image: convert_unit(image, "meter", 1e-3)),
        (".nii", lambda image: convert_unit(image, "micron", 1e3)),
    ],
)
def test_formats_types_and_units(tmp_path, marked_result, capfd, name, convert):
    images = {role: convert(image) for role, image in get_scan_keywords(make_phantom(marker=True)).items()}
    assert run_command(tmp_path, name, images) == 0
    labels = nib.load(tmp_path / "out" / "dseg.nii.gz")
    assert_same(get_voxels(labels), marked_result)
    np.testing.assert_allclose(labels.affine, images["t1"].affine, rtol=1e-6)
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert report["volumes_ml"]["GM"] == pytest.approx(marked_result.volumes_ml["GM"], rel=0.02)
    assert capfd.readouterr() == ("", "")


VALUE_CHANGES = {
    "times 1000": lambda data: data * 1000,
    "times 0.001": lambda data: data * 0.001,
    "times 1e20": lambda data: data * 1e20,
    "times 1e-20": lambda data: data * 1e-20,
    "negative values": lambda data: data - 100,
    "all negative": lambda data: data - 1000,
    "large offset": lambda data: data + 32768,
    "z-scored": lambda data: (data - data.mean()) / data.std(),
    "z-scored in the brain": lambda data: (data - data[BRAIN].mean()) / data[BRAIN].std() * BRAIN,
    "NaN background": lambda data: np.where(BRAIN, data, np.nan),
    "-Inf background": lambda data: np.where(BRAIN, data, -np.inf),
    "background 7": lambda data: np.where(BRAIN, data, 7),
    "background -1024": lambda data: np.where(BRAIN, data, -1024),
    "background 4095": lambda data: np.where(BRAIN, data, 4095),
    "scattered NaN": make_outlier_inserter(100, np.nan),
    "scattered Inf": make_outlier_inserter(100, np.inf),
    "scattered zeros": make_outlier_inserter(100, 0),
    "twenty at 50 times WM": make_outlier_inserter(20, 8500),
    "twenty far below zero": make_outlier_inserter(20, -8500),
    "one at the float32 limit": make_outlier_inserter(1, 3e38),
}


@pytest.mark.parametrize("first", range(0, len(VALUE_CHANGES), 2))
def test_intensity_changes_leave_labels_unchanged(marked_result, first):
    """One run changes two channels, each in another way."""
    changes, scans = list(VALUE_CHANGES.values()), get_scan_keywords(make_phantom(marker=True))
    for name, change in zip(("T1", "T2") if first % 4 else ("T2", "FLAIR"), changes[first:], strict=False):
        scans[name.lower()] = transform_scans(change, names=[name])[name.lower()]
    assert_same(get_voxels(segment_volume(**scans).labels), marked_result)


def test_bad_voxels_are_counted():
    inputs = segment_volume(**transform_scans(make_outlier_inserter(37, np.inf), names=["T2"])).report["inputs"]
    assert [entry["nonfinite_voxels"] for entry in inputs.values()] == [0, 37, 0]


@pytest.mark.parametrize("orders", [("LPS",) * 3, ("LIA",) * 3, ("PSL",) * 3, ("LAS", "SRP", "AIL")])
def test_storage_order(marked_result, orders):
    scans = get_scan_keywords(make_phantom(marker=True))
    scans = {role: reorient_image(scans[role], axes) for role, axes in zip(scans, orders, strict=True)}
    result = segment_volume(**scans)
    assert result.labels.shape == scans["t1"].shape
    np.testing.assert_array_equal(result.labels.affine, scans["t1"].affine)
    np.testing.assert_array_equal(get_voxels(reorient_image(result.labels, "RAS")), get_voxels(marked_result.labels))


@pytest.mark.parametrize("angles", [(0.15, -0.1, 0.3), (0, 0, -0.5)])
def test_an_oblique_header_far_from_the_origin(marked_result, angles):
    turn = nib.affines.from_matvec(nib.eulerangles.euler2mat(*angles), [300, -200, 1500])
    assert_same(get_voxels(segment_volume(**transform_scans(np.asarray, turn @ AFFINE)).labels), marked_result)


def test_origins_that_differ_by_rounding(marked_result):
    result = segment_volume(
        **transform_scans(np.asarray, translate_affine(AFFINE, 1e-5, -1e-5, 1e-5), names=["T2", "FLAIR"])
    )
    np.testing.assert_array_equal(get_voxels(result.labels), get_voxels(marked_result.labels))
    assert result.warnings == []


@pytest.mark.parametrize("names", [CHANNELS, ["T1"], ["FLAIR"]], ids=["all", "reference", "other"])
def test_zero_padding(marked_result, names):
    scans = transform_scans(
        lambda data: np.pad(data, [(31, 40), (35, 27), (44, 26)]), translate_affine(AFFINE, -93, -105, -132), names
    )
    assert_same(resample_to_clean_grid(segment_volume(**scans)), marked_result)


def test_a_grid_cropped_to_the_brain(marked_result):
    (box,) = ndimage.find_objects(BRAIN.astype(np.uint8))
    scans = {role: image.slicer[box] for role, image in get_scan_keywords(make_phantom(marker=True)).items()}
    assert_same(resample_to_clean_grid(segment_volume(**scans)), marked_result)


MASKS = {
    "0/255": lambda: make_image(BRAIN.astype(np.uint8) * 255, AFFINE),
    "float": lambda: make_image(BRAIN.astype(np.float64), AFFINE),
    "soft": lambda: make_image(np.where(BRAIN, 0.98, 0.01), AFFINE),
    "NaN outside": lambda: make_image(np.where(BRAIN, 1, np.nan), AFFINE),
    "label map": lambda: TRUTH,
    "4-D": lambda: make_image(get_voxels(TRUTH)[..., None], AFFINE),
    "stored differently": lambda: reorient_image(TRUTH, "PSL"),
    "finer grid": lambda: make_image(
        get_voxels(TRUTH).repeat(2, axis=0), AFFINE @ nib.affines.from_matvec(np.diag([0.5, 1, 1]), [-0.25, 0, 0])
    ),
}


@pytest.mark.parametrize("kind", MASKS)
def test_masks(marked_result, kind):
    rng, depth = np.random.default_rng(0), ndimage.distance_transform_edt(~BRAIN)
    scalp = 150 * (abs(depth - 3) < 1)
    scans = transform_scans(lambda data: np.where(BRAIN, data, scalp + rng.rayleigh(4, data.shape)))
    assert_same(get_voxels(segment_volume(**scans, mask=MASKS[kind]()).labels), marked_result)


def test_thick_slices():
    study = make_phantom(block=(1, 1, 4), marker=True)
    result = segment_volume(**get_scan_keywords(study))
    assert_right(get_voxels(result.labels), get_voxels(study["truth"]))
    assert result.volumes_ml["lesion"] == pytest.approx((get_voxels(study["truth"]) == 4).sum() * 0.0135, rel=0.35)


@pytest.mark.parametrize("name", ["T2", "FLAIR"])
def test_a_channel_that_covers_part_of_the_brain(name):
    study = make_phantom()
    result = segment_volume(**get_scan_keywords(study | {name: study[name].slicer[:, :, 20:38]}))
    for part in (np.s_[:, :, :20], np.s_[:, :, 20:38], np.s_[:, :, 38:]):
        assert_right(get_voxels(result.labels)[part], get_voxels(study["truth"])[part])
    assert result.volumes_ml["lesion"] < 0.5
    assert any(name in warning and "cover" in warning for warning in result.warnings)


@pytest.mark.parametrize("part", [np.s_[:, :, 60:61], np.s_[:, 60:61], np.s_[40:41], np.s_[:, :, 58:64]])
@pytest.mark.parametrize("plain", [False, True])
def test_a_single_slice_or_a_thin_slab(tmp_path, part, plain):
    study = {name: image.slicer[part] for name, image in make_phantom(block=(1, 1, 1)).items()}
    result = segment_volume(**get_scan_keywords(study), plain=plain)
    assert_right(get_voxels(result.labels), get_voxels(study["truth"]))
    assert plain or any("atlas" in warning for warning in result.warnings)
    assert result.save(tmp_path).status == "done"


@pytest.mark.parametrize(
    "names", [names for size in (1, 2) for names in itertools.combinations(CHANNELS, size)], ids="+".join
)
def test_any_subset_gives_each_tissue_its_number(names):
    study = make_phantom()
    result = segment_volume(**get_scan_keywords({name: study[name] for name in names}))
    assert_right(get_voxels(result.labels), get_voxels(study["truth"]), min_dice=0.75)
    assert result.volumes_ml["lesion"] < 0.5 if "FLAIR" in names else result.volumes_ml["lesion"] is None


def test_proton_density_alone():
    truth = get_voxels(make_phantom()["truth"])
    pd = np.float32([0, 200, 175, 145])[truth] + np.random.default_rng(0).normal(0, 4, truth.shape) * (truth > 0)
    assert_right(get_voxels(segment_volume(pd=make_image(pd, AFFINE)).labels), truth)


@pytest.mark.parametrize("names", [["T1"], CHANNELS], ids=["alone", "with others"])
def test_enhancing_vessels_are_neither_wm_nor_lesion(names):
    study = make_phantom()
    truth = get_voxels(study["truth"])
    vessels = (truth == 1) & (ndimage.gaussian_filter(np.random.default_rng(0).normal(size=truth.shape), 1) > 0.2)
    get_voxels(study["T1"])[vessels] = 400
    labels = get_voxels(segment_volume(**get_scan_keywords({name: study[name] for name in names})).labels)
    assert_right(labels, truth)
    assert np.mean(labels[vessels] >= 3) < 0.05


def test_a_healthy_brain_has_no_lesion_and_no_warning(capfd):
    result = segment_volume(**get_scan_keywords(make_phantom()))
    assert result.volumes_ml["lesion"] < 0.2
    assert result.warnings == []
    assert capfd.readouterr() == ("", "")


def make_small_mask(count):
    mask = np.zeros(BRAIN.shape, np.uint8)
    mask[26, 30, 30 : 30 + count] = 1
    return make_image(mask, AFFINE)


def warp_to_other_subject(image):
    """The sample studies share one template's folds, so another person needs them moved by about 5 mm."""
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(3, *BRAIN.shape)), (0, 2.5, 2.5, 2.5))
    coordinates = np.indices(BRAIN.shape) + 1.7 * field / field.std()
    return make_image(ndimage.map_coordinates(get_voxels(image), coordinates, order=1) * BRAIN, AFFINE)


REFUSED = {
    "swapped": (lambda scans: {"t1": scans["t2"], "t2": scans["t1"]}, ["t1", "t2"]),
    "T1 and FLAIR swapped": (lambda scans: {"t1": scans["flair"], "flair": scans["t1"]}, ["t1", "flair"]),
    "a T2 given as T1": (lambda scans: {"t1": scans["t2"]}, ["t1"]),
    "the same image twice": (lambda scans: {"t1": scans["t1"], "t2": scans["t1"]}, ["t1", "t2"]),
    "two people": (lambda scans: {"t1": scans["t1"], "t2": warp_to_other_subject(scans["t2"])}, ["t1", "t2"]),
    "all zero": (lambda scans: scans | {"t2": make_small_mask(0)}, ["t2"]),
    "constant": (lambda scans: {"t1": make_image(np.full(BRAIN.shape, 5.0), AFFINE)}, ["t1"]),
    "a mask given as T1": (lambda scans: {"t1": MASKS["0/255"]()}, ["t1"]),
    "constant in the brain": (lambda scans: scans | {"t2": MASKS["0/255"]()}, ["t2"]),
    "empty mask": (lambda scans: scans | {"mask": make_small_mask(0)}, ["mask"]),
    "two-voxel mask": (lambda scans: scans | {"mask": make_small_mask(2)}, ["mask"]),
    "mask elsewhere": (
        lambda scans: scans | {"mask": make_image(get_voxels(TRUTH), translate_affine(AFFINE, 500, 0, 0))},
        ["mask"],
    ),
    "a tumour's mask": (
        lambda scans: (
            get_scan_keywords(make_phantom("tumour"))
            | {"mask": make_image(np.uint8(get_voxels(make_phantom("tumour")["truth"]) == 4), AFFINE)}
        ),
        ["mask"],
    ),
    "two volumes": (lambda scans: {"t1": nib.concat_images([scans["t1"], scans["t2"]])}, ["t1"]),
    "a few voxels": (lambda scans: {"t1": scans["t1"].slicer[25:27, 30:32, 30:32]}, ["t1"]),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_refusals_are_one_line_that_names_the_files(tmp_path, capfd, kind):
    make, named = REFUSED[kind]
    assert run_command(tmp_path, ".nii", make(get_scan_keywords(make_phantom()))) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert all(f"{role}.nii" in line for role in named), line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["noise", "clouds", "ramp", "one tissue"])
def test_what_is_not_a_brain_is_never_a_success(kind):
    noise = np.random.default_rng(0).normal(100, 20, BRAIN.shape)
    scans = {
        "noise": {"t1": make_image(noise * BRAIN, AFFINE)},
        "clouds": {"t1": make_image(ndimage.gaussian_filter(noise, 1) * BRAIN, AFFINE)},
        "ramp": {"t1": make_image((np.indices(BRAIN.shape)[0] * 9 + noise) * BRAIN, AFFINE)},
        "one tissue": get_scan_keywords(make_phantom(marker=True))
        | {"mask": make_image(np.uint8(get_voxels(TRUTH) == 3), AFFINE)},
    }
    with pytest.raises(BrainLVQError):
        segment_volume(**scans[kind])


def test_the_api_takes_a_folder_paths_and_images(tmp_path, marked_result):
    paths = write_study(tmp_path, make_phantom(marker=True))
    stages = []
    for result in (
        segment_volume(tmp_path, progress=stages.append),
        segment_volume(flair=paths["FLAIR"], t2=nib.load(paths["T2"]), t1=str(paths["T1"])),
    ):
        np.testing.assert_array_equal(get_voxels(result.labels), get_voxels(marked_result.labels))
    assert len(stages) > 2
    for arguments in ({}, {"mask": TRUTH}, {"study": TRUTH}, {"t1": paths["T1"], "settings": {"engine": "fcm"}}):
        with pytest.raises(InputError):
            segment_volume(**arguments)
