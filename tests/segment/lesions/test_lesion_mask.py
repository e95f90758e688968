"""The user's own lesion mask, and the filled T1."""

import nibabel as nib
import numpy as np
import pytest
from painting import (
    FINE,
    OEDEMA,
    add_post_contrast,
    compute_coordinates,
    get_lesion_mask,
    make_ball,
    paint_region,
    select_scans,
)
from phantoms import (
    CHANNELS,
    MARKER_MM,
    compute_dice,
    get_scan_keywords,
    get_voxels,
    make_image,
    make_phantom,
    reorient_image,
)
from scipy import ndimage

from brainlvq import InputError, segment_volume
from brainlvq.segment.lesions.filling import fill_lesions
from brainlvq.segment.spatial.grids import Grid
from brainlvq.settings import Settings


def make_mask_image(study, mask):
    return make_image(mask.astype(np.uint8), study["truth"].affine)


@pytest.mark.parametrize(("names", "plain"), [(CHANNELS, False), (("T1",), True)])
def test_mask_is_label_4_and_nothing_else_is(names, plain):
    study = make_phantom(marker=True)
    mask = make_ball(study, (26, -12, 32), 6) | make_ball(study, (20, 30, 10), 2)
    result = segment_volume(
        **select_scans(study, names), lesion_mask=reorient_image(make_mask_image(study, mask), "PSL"), plain=plain
    )
    assert np.array_equal(get_lesion_mask(result), mask)
    assert [row["mean_contrast"] is None for row in result.lesions] == ["FLAIR" not in names] * 2
    assert [row["confidence"] for row in result.lesions] == [None] * 2


def test_mask_on_another_grid_is_resampled():
    study, fine = make_phantom(), make_phantom(block=FINE)
    result = segment_volume(t1=study["T1"], lesion_mask=make_mask_image(fine, make_ball(fine, MARKER_MM, 9)))
    assert compute_dice(get_lesion_mask(result), make_ball(study, MARKER_MM, 9)) > 0.9


def test_mask_that_was_drawn_on_the_flair_follows_the_flair_when_the_head_moved():
    study = make_phantom(marker=True)
    marker, moved = get_voxels(study["truth"]) == 4, nib.affines.from_matvec(np.eye(3), [0, 9, 0]) @ study["T1"].affine
    flair, mask = make_image(get_voxels(study["FLAIR"]), moved), make_image(marker.astype(np.uint8), moved)
    assert compute_dice(get_lesion_mask(segment_volume(t1=study["T1"], flair=flair, lesion_mask=mask)), marker) > 0.95


def test_empty_mask_means_no_lesions():
    study = make_phantom("tumour")
    result = segment_volume(
        **get_scan_keywords(study), lesion_mask=make_mask_image(study, 0 * get_voxels(study["truth"]))
    )
    assert (result.lesions, result.volumes_ml["lesion"], result.warnings) == ([], 0, [])


def test_given_tumour_is_a_mass_with_parts():
    study = make_phantom()
    whole, rim = make_ball(study, (30, 5, 28), 22), make_ball(study, (30, 5, 28), 12)
    study = add_post_contrast(paint_region(study, whole, OEDEMA), rim)
    result = segment_volume(**select_scans(study, ("T1", "T1c")), lesion_mask=make_mask_image(study, whole))
    assert np.array_equal(get_voxels(result.tumour) > 0, whole)
    assert compute_dice(get_voxels(result.tumour) == 3, rim) > 0.9


def test_implausible_masks_are_rejected_and_voxels_outside_the_brain_are_reported():
    study = make_phantom()
    brain, distance = (
        get_voxels(study["truth"]) > 0,
        np.linalg.norm(compute_coordinates(study["truth"]) - (58, -15, 10), axis=-1),
    )
    with pytest.raises(InputError, match="For a brain mask, use --mask"):
        segment_volume(t1=study["T1"], lesion_mask=make_mask_image(study, brain))
    with pytest.raises(InputError, match="100% of the lesion mask lies outside"):
        segment_volume(t1=study["T1"], lesion_mask=make_mask_image(study, ~brain & (distance < 20)))
    (warning,) = segment_volume(t1=study["T1"], lesion_mask=make_mask_image(study, distance < 20)).warnings
    assert warning.startswith(f"{np.mean(~brain[distance < 20]):.0%} of the lesion mask lies outside")


def test_filling_requires_a_t1_and_warns_without_lesions():
    study = make_phantom()
    with pytest.raises(InputError, match="filled needs a T1"):
        segment_volume(flair=study["FLAIR"], filled=True)
    result = segment_volume(t1=study["T1"], settings=Settings(filled=True))
    assert np.array_equal(get_voxels(result.filled), get_voxels(study["T1"]))
    assert "nothing is filled" in result.warnings[0]


@pytest.mark.parametrize("noise_sigma", [0, 1])
def test_filling_matches_level_and_texture_of_white_matter_and_keeps_the_ventricle(noise_sigma):
    labels = np.full((60, 50, 40), 3, np.uint8)
    labels[:10] = 1
    noise = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(labels.shape), noise_sigma)
    original = (np.where(labels == 1, 30, 100 + np.arange(50)[:, None] / 5) + 4 * noise / noise.std()).astype("f4")
    labels[9:30, 15:35, 10:30] = 4
    t1, patch = original.copy(), np.s_[10:30, 15:35, 10:30]
    t1[patch] -= 35
    filled = fill_lesions(t1, labels, Grid(labels.shape, np.eye(4)), seed=0)
    assert np.array_equal(filled[labels != 4], t1[labels != 4])
    assert np.array_equal(filled[:10], t1[:10])
    for measure in (np.mean, np.std, lambda values: np.diff(values).std()):
        assert measure(filled[patch]) == pytest.approx(measure(original[patch]), rel=0.02, abs=0.5)


def test_filling_covers_a_dark_plaque_around_a_voxel_of_csf():
    labels = np.full((30, 24, 20), 3, np.uint8)
    labels[:8], labels[14:22, 8:16, 6:14], labels[18, 12, 10] = 1, 4, 1
    t1 = np.where(labels == 3, 100, 30).astype(np.float32)
    assert fill_lesions(t1, labels, Grid(labels.shape, np.eye(4)), seed=0)[labels == 4] == pytest.approx(100, abs=1)
