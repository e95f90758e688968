import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from heads import add_head, make_volumes
from nibabel.affines import apply_affine, from_matvec
from phantoms import get_voxels, make_phantom, write_study
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brainlvq import InputError
from brainlvq.io.images.volume import Volume
from brainlvq.segment.registration.channels import align_channels

FINE = make_volumes(make_phantom("ms", block=(1, 1, 1)))
COARSE = make_volumes(make_phantom())
HEAD = add_head(COARSE)[0]
BRAIN = FINE["T1"].data != 0
CENTRE = apply_affine(FINE["T1"].affine, np.argwhere(BRAIN).mean(axis=0))


def select_pair(volumes, **changed):
    return {"T1": volumes["T1"], "FLAIR": volumes["FLAIR"]} | changed


def sample_motion(magnitude, seed):
    shift, rotation = (magnitude * v / np.linalg.norm(v) for v in np.random.default_rng(seed).normal(size=(2, 3)))
    rotation = Rotation.from_rotvec(rotation, degrees=True).as_matrix()
    return from_matvec(rotation, CENTRE + shift - rotation @ CENTRE)


def move_volume(volume, motion, method):
    if method == "header":
        return replace(volume, affine=motion @ volume.affine)
    to_source = np.linalg.inv(motion @ volume.affine) @ volume.affine
    if method != "inside the outline":
        return replace(
            volume, data=ndimage.affine_transform(volume.data, to_source, order=3 if method == "spline" else 1)
        )
    nearest = ndimage.distance_transform_edt(volume.data == 0, return_distances=False, return_indices=True)
    data = ndimage.affine_transform(volume.data[tuple(nearest)], to_source, order=1, mode="nearest")
    return replace(volume, data=data * (volume.data != 0))


def assert_motion_recovered(aligned, motion):
    error = np.linalg.inv(motion) @ aligned.motion["FLAIR"]["matrix"]
    assert np.linalg.norm(apply_affine(error, CENTRE) - CENTRE) < 0.5
    assert np.degrees(Rotation.from_matrix(error[:3, :3]).magnitude()) < 0.5


@pytest.mark.parametrize(
    "study",
    [make_phantom("tumour"), make_phantom(noise=15), make_phantom("ms", block=(1, 1, 4))],
    ids=["tumour", "noisy", "thick slices"],
)
def test_aligned_input_is_returned_without_copy(study):
    volumes = make_volumes(study)
    aligned = align_channels(volumes)
    assert all(aligned.images[name] is volume.data for name, volume in volumes.items())
    assert aligned.motion["T2"] == aligned.motion["FLAIR"] == {"mm": 0, "degrees": 0}
    assert not aligned.warnings


def test_aligned_input_needs_no_simpleitk(tmp_path):
    paths = {name: str(path) for name, path in write_study(tmp_path).items()}
    code = (
        "import sys; from brainlvq.io.loading import load_volumes;"
        "from brainlvq.segment.registration.channels import align_channels;"
        f"align_channels(load_volumes({paths})); sys.exit('SimpleITK' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_rounded_origin_is_not_resampled():
    flair = replace(COARSE["FLAIR"], affine=from_matvec(np.eye(3), [1e-5] * 3) @ COARSE["FLAIR"].affine)
    assert align_channels(select_pair(COARSE, FLAIR=flair)).images["FLAIR"] is flair.data


@pytest.mark.parametrize(
    ("method", "magnitude"),
    [
        ("header", 1),
        ("header", 25),
        ("voxels", 1),
        ("voxels", 10),
        ("spline", 6),
        ("inside the outline", 3),
    ],
)
def test_motion_of_a_stripped_scan_is_corrected(method, magnitude):
    motion = sample_motion(magnitude, seed=magnitude)
    aligned = align_channels(select_pair(FINE, FLAIR=move_volume(FINE["FLAIR"], motion, method)))
    assert_motion_recovered(aligned, motion)
    assert aligned.motion["FLAIR"]["degrees"] == pytest.approx(magnitude, abs=0.5)
    inner = ndimage.binary_erosion(BRAIN, iterations=5) & np.isfinite(aligned.images["FLAIR"])
    assert np.corrcoef(aligned.images["FLAIR"][inner], FINE["FLAIR"].data[inner])[0, 1] > 0.9


@pytest.mark.parametrize(("method", "magnitude"), [("header", 1.5), ("header", 10), ("voxels", 10)])
def test_motion_of_a_whole_head_is_corrected(method, magnitude):
    motion = sample_motion(magnitude, seed=0)
    assert_motion_recovered(align_channels(select_pair(HEAD, FLAIR=move_volume(HEAD["FLAIR"], motion, method))), motion)


def test_motion_is_found_despite_scattered_nan():
    motion, data = sample_motion(5, seed=0), FINE["FLAIR"].data.copy()
    data[np.random.default_rng(0).random(data.shape) < 0.01] = np.nan
    assert_motion_recovered(
        align_channels(select_pair(FINE, FLAIR=move_volume(replace(FINE["FLAIR"], data=data), motion, "header"))),
        motion,
    )


def test_correction_does_not_depend_on_threads(monkeypatch):
    volumes = HEAD | {"T2": move_volume(HEAD["T2"], sample_motion(12, seed=1), "header")}
    results = []
    for threads in "12":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        results.append(align_channels(volumes))
    assert results[0].motion == results[1].motion
    np.testing.assert_array_equal(results[0].images["T2"], results[1].images["T2"])


def test_another_outline_is_not_motion():
    shifted_outline = np.roll(ndimage.binary_erosion(BRAIN, iterations=2), 3, axis=1)
    flair = replace(FINE["FLAIR"], data=FINE["FLAIR"].data * shifted_outline)
    assert align_channels(select_pair(FINE, FLAIR=flair)).images["FLAIR"] is flair.data


def test_single_slice_is_corrected_within_its_plane():
    t1, flair = (replace(FINE[name], data=FINE[name].data[:, :, 55:56]) for name in ("T1", "FLAIR"))
    assert align_channels({"T1": t1, "FLAIR": flair}).images["FLAIR"] is flair.data
    rolled = replace(flair, data=np.roll(flair.data, 2, axis=0))
    assert align_channels({"T1": t1, "FLAIR": rolled}).motion["FLAIR"]["mm"] == pytest.approx(3, abs=0.5)


def test_cropped_channel_keeps_its_values_and_is_nan_elsewhere():
    whole = COARSE["FLAIR"]
    part = replace(whole, data=whole.data[:, :, 20:38], affine=whole.affine @ from_matvec(np.eye(3), [0, 0, 20]))
    image = align_channels(select_pair(COARSE, FLAIR=part)).images["FLAIR"]
    np.testing.assert_allclose(image[:, :, 20:38], part.data, rtol=1e-4)
    assert np.isnan(image[:, :, :20]).all() and np.isnan(image[:, :, 38:]).all()


def test_thin_slices_are_averaged_into_thick_ones_without_a_dark_rim():
    thick = make_volumes(make_phantom("ms", block=(1, 1, 4)))
    image = align_channels(select_pair(thick, FLAIR=FINE["FLAIR"])).images["FLAIR"]
    both = (image > 0) & (thick["FLAIR"].data > 0)
    assert np.abs(image - thick["FLAIR"].data)[both].mean() < 0.03 * image[both].mean()


DUPLICATES = {
    "as it is": lambda volume: volume,
    "rescaled": lambda volume: replace(volume, data=volume.data * 1000 - 7),
    "moved": lambda volume: move_volume(volume, sample_motion(6, seed=0), "header"),
    "with a bias field": lambda volume: replace(volume, data=volume.data * np.linspace(0.8, 1.2, volume.data.shape[2])),
}


@pytest.mark.parametrize(("original", "copy"), list(zip(["T1", "T2", "T2", "T1"], DUPLICATES, strict=True)))
def test_same_image_twice_is_rejected(original, copy):
    duplicate = replace(DUPLICATES[copy](COARSE[original]), name="duplicate.nii")
    with pytest.raises(
        InputError, match=rf"{original} \({original}\) and duplicate.nii \(FLAIR\) are the same image"
    ) as error:
        align_channels(COARSE | {"FLAIR": duplicate})
    assert error.value.inputs == {original: original, "FLAIR": "duplicate.nii"}


def test_other_folds_inside_the_same_outline_are_rejected():
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(3, *BRAIN.shape)), (0, 5, 5, 5))
    warped = ndimage.map_coordinates(FINE["FLAIR"].data, np.indices(BRAIN.shape) + 3.5 * field / field.std(), order=1)
    other_subject = Volume(warped * BRAIN, FINE["FLAIR"].affine, "other.nii")
    with pytest.raises(InputError, match=r"T1 and other\.nii seem to show different people"):
        align_channels(select_pair(FINE, FLAIR=other_subject))


def flip_volume(volume, axis=0):
    return replace(volume, data=np.flip(volume.data, axis))


MIRRORS = {
    "in the voxels": flip_volume,
    "in the header": lambda volume: replace(volume, affine=np.diag([-1, 1, 1, 1]) @ volume.affine),
    "about the first voxel": lambda volume: replace(volume, affine=volume.affine @ np.diag([-1, 1, 1, 1])),
    "front to back": lambda volume: flip_volume(volume, 1),
}


@pytest.mark.parametrize(
    ("volumes", "mirror"), [*((COARSE, mirror) for mirror in MIRRORS), (HEAD, "in the voxels"), (HEAD, "front to back")]
)
def test_mirrored_scan_is_rejected_as_such(volumes, mirror):
    with pytest.raises(InputError, match=r"^FLAIR \(FLAIR\) is mirrored against T1"):
        align_channels(select_pair(volumes, FLAIR=MIRRORS[mirror](volumes["FLAIR"])))


@pytest.mark.parametrize("name", COARSE)
def test_mirrored_one_of_three_is_named_in_a_tilted_head(name):
    tilted = {name: move_volume(volume, sample_motion(20, seed=3), "header") for name, volume in COARSE.items()}
    assert set(align_channels(tilted).images) == set(COARSE)
    with pytest.raises(InputError, match=rf"^{name} \({name}\) is mirrored"):
        align_channels(tilted | {name: flip_volume(tilted[name])})


def test_symmetric_brain_is_not_called_mirrored():
    volumes = {
        name: replace(volume, data=np.maximum(volume.data, volume.data[::-1])) for name, volume in COARSE.items()
    }
    assert align_channels(volumes).images["FLAIR"] is volumes["FLAIR"].data


def test_scans_in_different_places_are_rejected():
    far = move_volume(COARSE["FLAIR"], from_matvec(np.eye(3), [400, 0, 0]), "header")
    with pytest.raises(InputError, match="T1 and FLAIR do not overlap in space: their centres are 400 mm apart"):
        align_channels(select_pair(COARSE, FLAIR=far))


def test_what_lies_outside_a_given_mask_is_not_compared():
    brain, rng = COARSE["T1"].data != 0, np.random.default_rng(0)
    noisy = {n: replace(v, data=np.where(brain, v.data, rng.uniform(0, 200, brain.shape))) for n, v in COARSE.items()}
    aligned = align_channels(noisy, replace(COARSE["T1"], data=brain.astype(np.float32)))
    assert aligned.images["FLAIR"] is noisy["FLAIR"].data


def test_one_slice_beside_a_whole_scan_is_reported_as_unchecked():
    whole = COARSE["FLAIR"]
    volume = replace(whole, data=whole.data[:, :, 30:31], affine=whole.affine @ from_matvec(np.eye(3), [0, 0, 30]))
    aligned = align_channels(select_pair(COARSE, FLAIR=volume))
    np.testing.assert_allclose(aligned.images["FLAIR"][:, :, 30:31], volume.data, rtol=1e-4)
    assert aligned.warnings == ["FLAIR and T1 share too little detail to be checked for head motion"]


def test_toy_study_with_an_identity_affine_is_accepted():
    toy = {name: replace(volume, affine=np.eye(4)) for name, volume in make_volumes(make_phantom("ms")).items()}
    assert align_channels(toy).images["FLAIR"] is toy["FLAIR"].data


@pytest.mark.parametrize("noise", [35])
def test_noisy_scans_of_one_person_are_not_rejected(noise):
    volumes = select_pair(make_volumes(make_phantom(noise=noise)))
    assert align_channels(volumes).images["FLAIR"] is volumes["FLAIR"].data


def test_scan_that_matches_only_the_second_is_not_rejected():
    rng = np.random.default_rng(0)
    noisy = {name: FINE[name].data + BRAIN * rng.normal(0, 150, BRAIN.shape) for name in ("T1", "FLAIR")}
    volumes = FINE | {name: replace(FINE[name], data=data.astype(np.float32)) for name, data in noisy.items()}
    with pytest.raises(InputError, match="different people"):
        align_channels(select_pair(volumes))
    assert set(align_channels(volumes).images) == set(FINE)


def test_changed_header_is_corrected_exactly_whatever_the_outlines():
    imperfect = move_volume(FINE["FLAIR"], sample_motion(1.2, seed=2), "voxels")
    outline = np.roll(ndimage.binary_erosion(BRAIN, iterations=2), 3, axis=1)
    motion = sample_motion(8, seed=0)
    flair = move_volume(replace(imperfect, data=imperfect.data * outline), motion, "header")
    np.testing.assert_allclose(
        align_channels(select_pair(FINE, FLAIR=flair)).motion["FLAIR"]["matrix"], motion, atol=1e-3
    )


def test_registered_and_stripped_slab_is_not_resampled():
    scans = select_pair(FINE, FLAIR=move_volume(FINE["FLAIR"], sample_motion(1.2, seed=2), "inside the outline"))
    slabs = {name: replace(volume, data=volume.data[:, :, 45:77]) for name, volume in scans.items()}
    assert align_channels(slabs).images["FLAIR"] is slabs["FLAIR"].data


def test_mask_of_a_lesion_does_not_limit_the_comparison():
    coordinates = apply_affine(FINE["T1"].affine, np.moveaxis(np.indices(BRAIN.shape), 0, -1))
    lesion = np.linalg.norm(coordinates - CENTRE - (25, 0, 25), axis=-1) < 30
    flat = np.where(lesion, np.random.default_rng(0).normal(150, 20, BRAIN.shape), FINE["FLAIR"].data)
    flair = replace(FINE["FLAIR"], data=flat.astype(np.float32))
    aligned = align_channels(select_pair(FINE, FLAIR=flair), replace(FINE["T1"], data=lesion.astype(np.float32)))
    assert aligned.images["FLAIR"] is flair.data


def test_shift_by_a_fraction_of_a_voxel_is_not_rounded_by_the_outline():
    motion = from_matvec(np.eye(3), [3.2, -1.7, 4.3])
    assert_motion_recovered(
        align_channels(select_pair(FINE, FLAIR=move_volume(FINE["FLAIR"], motion, "voxels"))), motion
    )


def test_nonlinearly_related_contrasts_are_one_subject():
    """GM is the brightest tissue, and CSF equals WM, as in a FLAIR whose fluid is poorly suppressed."""
    t1 = FINE["T1"].data
    grey = np.median(t1[get_voxels(make_phantom("ms", block=(1, 1, 1))["truth"]) == 2])
    signal = 100 - np.minimum(np.abs(t1 - grey), 30) + np.random.default_rng(0).normal(0, 4, t1.shape)
    flair = replace(FINE["FLAIR"], data=(signal * BRAIN).astype(np.float32))
    assert set(align_channels(select_pair(FINE, FLAIR=flair)).images) == {"T1", "FLAIR"}
