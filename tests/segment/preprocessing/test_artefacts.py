"""Bright end slices, and the noise that an MP2RAGE's UNI image has in place of air and bone."""

import numpy as np
import pytest
from heads import add_head, make_volumes
from phantoms import get_voxels, make_image, make_phantom

from brainlvq import segment_volume
from brainlvq.io.loading import load_volume
from brainlvq.segment.preprocessing.artefacts import correct_artefacts

SLICE_COUNT = 25  # up to the upper part of the hemispheres


def make_slab(gain, axis_step=1):
    """Return a T1 whose last slice, or with `axis_step=-1` whose first, is multiplied by `gain`."""
    image = make_phantom(block=(1, 1, 3))["T1"]
    data = np.array(get_voxels(image)[..., :SLICE_COUNT])
    data[..., -1] *= gain
    return make_image(data[..., ::axis_step], image.affine)


@pytest.fixture(scope="module")
def head():
    volumes, brain = add_head(make_volumes(make_phantom(block=(1, 1, 1))))[:2]
    return volumes["T1"], brain


@pytest.mark.parametrize(("gain", "axis_step", "end"), [(1.25, 1, "superior"), (1.6, -1, "inferior")])
def test_bright_end_slice_is_corrected_after_loading_and_reported(gain, axis_step, end):
    image = make_slab(gain, axis_step)
    volume = load_volume(image, "T1")
    corrected, report = correct_artefacts(volume, "T1")
    assert report == {"end_slice_gains": {end: pytest.approx(gain, rel=0.05)}}
    np.testing.assert_allclose(corrected.data, get_voxels(make_slab(1, axis_step)), rtol=0.05)
    np.testing.assert_array_equal(volume.data, get_voxels(image))
    for role, plain in (("T1", True), ("mask", False)):
        unchanged, report = correct_artefacts(volume, role, plain=plain)
        assert unchanged is volume and report == {}


def test_bright_end_slice_gets_labels_of_even_scan_and_is_in_report():
    results = [segment_volume(t1=make_slab(gain)) for gain in (1, 1.25)]
    assert list(results[1].report["artefacts"]["T1"]["end_slice_gains"]) == ["superior"]
    assert not segment_volume(t1=make_slab(1.25), plain=True).report["artefacts"]
    even, bright = (get_voxels(result.labels)[..., -1] for result in results)
    assert (even == bright)[even > 0].mean() > 0.9


@pytest.mark.parametrize("role", ["T1", "T2", "FLAIR"])
def test_even_scan_is_unchanged_wherever_it_ends(role):
    image = make_phantom(block=(3, 1, 1))[role]
    for stop in range(8, image.shape[0]):
        assert correct_artefacts(load_volume(image.slicer[:stop], role), role)[1] == {}


def test_uni_image_gives_volumes_of_conventional_t1(head):
    t1, brain = head
    maximum = np.percentile(t1.data, 99.9)
    noise = np.random.default_rng(0).uniform(0, maximum, brain.shape).astype(np.float32)
    uni = make_image(np.where(brain | (t1.data > maximum / 10), t1.data, noise), t1.affine)
    volume = load_volume(uni, "T1")
    assert correct_artefacts(volume, "T1")[1]["background_noise_fraction"] > 0.2
    np.testing.assert_array_equal(volume.data, get_voxels(uni))
    expected, actual = (segment_volume(t1=image).volumes_ml for image in (make_image(t1.data, t1.affine), uni))
    for tissue in ("GM", "WM"):
        assert actual[tissue] == pytest.approx(expected[tissue], rel=0.02)


@pytest.mark.parametrize("sigma", [0, 20, 150])
def test_conventional_scan_is_unchanged_however_noisy(head, sigma):
    t1 = head[0]
    data = np.abs(t1.data + np.random.default_rng(0).normal(0, sigma, t1.data.shape)).astype(np.float32)
    assert correct_artefacts(load_volume(make_image(data, t1.affine), "T1"), "T1")[1] == {}
