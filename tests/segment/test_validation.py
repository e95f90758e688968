"""Scans that are not what they were given as are rejected with the true cause, and valid ones are accepted."""

from functools import cache

import numpy as np
import pytest
from heads import add_head, make_volumes
from phantoms import get_voxels, make_image, make_phantom
from scipy import ndimage

from brainlvq import FitError, InputError, segment_volume
from brainlvq.io.images.volume import Volume
from brainlvq.segment.validation import validate_fit, validate_modality

STUDY = make_phantom()
TRUTH, AFFINE = get_voxels(STUDY["truth"]), STUDY["truth"].affine
OFFSETS_MM = 3 * (np.indices(TRUTH.shape) - np.argwhere(TRUTH).mean(axis=0)[:, None, None, None])


def simulate_scan(csf, grey, white, affine=AFFINE):
    signal = ndimage.gaussian_filter(np.array([csf, csf, grey, white], float)[TRUTH], 0.4)
    return make_image((signal + np.random.default_rng(0).normal(0, 2, TRUTH.shape)) * (TRUTH > 0), affine)


@pytest.fixture
def compute_atlas_fit(monkeypatch):
    """Return a function that runs the pipeline on its keywords up to the end of `validate_fit`."""

    class Validated(Exception):
        pass

    def validate_and_stop(*arguments):
        raise Validated(validate_fit(*arguments))

    def run(**scans):
        with pytest.raises(Validated) as stop:
            segment_volume(**scans)
        return stop.value.args[0]

    monkeypatch.setattr("brainlvq.segment.pipeline.validate_fit", validate_and_stop)
    return run


@pytest.mark.parametrize(
    ("kind", "role", "contrast"),
    [
        *(("healthy", "T1", "T2"), ("healthy", "T2", "FLAIR"), ("healthy", "FLAIR", "T1"), ("healthy", "PD", "T1")),
        *(("ms", "T1", "FLAIR"), ("ms", "T2", "T1"), ("tumour", "T1", "FLAIR"), ("tumour", "FLAIR", "T2")),
    ],
)
def test_misnamed_scan_is_rejected_with_its_true_contrast(kind, role, contrast):
    with pytest.raises(InputError, match=f"does not look like a {role}: .* as in a {contrast}") as error:
        segment_volume(**{role.lower(): make_phantom(kind)[contrast]})
    assert error.value.role == role


@pytest.mark.parametrize(("role", "contrast"), [("T1", "T2"), ("T2", "T1")])
def test_misnamed_scan_is_rejected_without_the_atlas(role, contrast):
    with pytest.raises(InputError, match=f"does not look like a {role}: fluid is"):
        segment_volume(**{role.lower(): STUDY[contrast]}, plain=True)


@pytest.mark.parametrize("contrast", ["T1", "T2", "FLAIR"])
def test_tumour_under_a_central_bias_field_is_accepted(compute_atlas_fit, contrast):
    gain = 1 + np.exp(-np.square(OFFSETS_MM).sum(axis=0) / (2 * 45**2))
    image = make_image(get_voxels(make_phantom("tumour")[contrast]) * gain, AFFINE)
    assert compute_atlas_fit(**{contrast.lower(): image}) > 0.4


def test_bright_mass_on_the_ventricle_is_accepted(compute_atlas_fit):
    flair = get_voxels(STUDY["FLAIR"]).copy()
    flair[np.linalg.norm(OFFSETS_MM.T - (-12, 5, 10), axis=-1).T < 25] = 2.3 * np.median(flair[TRUTH > 0])
    assert compute_atlas_fit(flair=make_image(flair, AFFINE)) > 0.4


def test_poorly_suppressed_flair_is_accepted(compute_atlas_fit):
    assert compute_atlas_fit(flair=simulate_scan(70, 100, 82)) > 0.4


@pytest.mark.parametrize(("role", "signals"), [("t1", (40, 100, 100)), ("t1", (40, 100, 75)), ("t2", (200, 100, 140))])
def test_infant_is_rejected_as_unmyelinated(role, signals):
    with pytest.raises(InputError, match="unmyelinated") as error:
        segment_volume(**{role: simulate_scan(*signals, np.diag([0.7, 0.7, 0.7, 1]) @ AFFINE)})
    assert "reversed" not in str(error.value)


def test_small_brain_with_adult_contrast_is_accepted():
    result = segment_volume(t1=simulate_scan(40, 100, 150, np.diag([0.7, 0.7, 0.7, 1]) @ AFFINE))
    assert np.mean((get_voxels(result.labels) == TRUTH)[TRUTH > 0]) > 0.8


@pytest.mark.parametrize(("scale", "signals"), [(1, (40, 100, 150)), (0.7, (40, 100, 100))], ids=["adult", "infant"])
def test_reversed_header_is_named(scale, signals):
    with pytest.raises(InputError, match="its header has front and back reversed"):
        segment_volume(t1=simulate_scan(*signals, np.diag([scale, -scale, scale, 1]) @ AFFINE))


def test_spinal_cord_is_not_a_brain():
    x, y, _ = np.indices((26, 60, 120)) - np.array([13, 30, 0])[:, None, None, None]
    body = np.select([np.hypot(x, y) < 2.5, np.hypot(x, y) < 4.5, np.hypot(x, y) < 7, abs(y) < 26], [80, 250, 15, 20])
    noisy = np.abs(body + np.random.default_rng(0).normal(0, 4, body.shape))
    with pytest.raises(InputError, match="no brain was found"):
        segment_volume(t2=make_image(noisy, np.diag([2, 2, 2, 1])))


@pytest.mark.parametrize(("plain", "error", "cause"), [(False, InputError, "no brain"), (True, FitError, "like noise")])
def test_noise_is_rejected(plain, error, cause):
    with pytest.raises(error, match=cause):
        segment_volume(t1=simulate_scan(100, 100, 100), plain=plain)


@cache
def get_head_layers():
    """Return a raw FLAIR, its brain mask, and each voxel's distance from the brain in mm."""
    heads, brain = add_head(make_volumes(STUDY), neck_mm=24)
    return heads["FLAIR"], brain, ndimage.distance_transform_edt(~brain, 3)


@pytest.mark.parametrize(("slope", "intercept"), [(1, 0), (4, 4096)], ids=["Hounsfield units", "rescaled"])
def test_ct_is_rejected(slope, intercept):
    flair, brain, distance_mm = get_head_layers()
    units = np.select([brain, distance_mm < 9, distance_mm < 16], [33, 900, 20], -1000)
    data = slope * (units + np.random.default_rng(0).normal(0, 6, units.shape)) + intercept
    with pytest.raises(InputError, match=r"ct\.nii does not look like a T1 but like a CT"):
        validate_modality({"T1": Volume(data.astype(np.float32), flair.affine, "ct.nii")})


def test_diffusion_weighted_image_is_rejected_but_not_a_raw_or_stripped_flair():
    flair, brain, _ = get_head_layers()
    noise = np.abs(np.random.default_rng(0).normal(0, 0.02 * np.median(flair.data[brain]), brain.shape))

    def attenuate_scalp(gain):
        data = np.hypot(np.where(brain, flair.data, gain * flair.data), noise)
        return {"FLAIR": Volume(data.astype(np.float32), flair.affine, "scan.nii")}

    with pytest.raises(InputError, match="diffusion-weighted"):
        validate_modality(attenuate_scalp(0.15))
    for gain in (0, 0.7, 1):
        validate_modality(attenuate_scalp(gain))
