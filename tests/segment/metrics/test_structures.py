"""Named structures: they agree with the tissues, lie where anatomy has them, and say when they are in doubt."""

import numpy as np
import pytest
from nibabel.affines import apply_affine
from phantoms import compute_dice, get_scan_keywords, get_voxels, make_phantom, reorient_image

from brainlvq import segment_volume

# Centres in MNI space, in mm, of the right side, from stereotaxic atlases.
CENTRES = {
    "Thalamus": (11, -18, 7),
    "Caudate": (13, 11, 10),
    "Putamen": (25, 2, 1),
    "Pallidum": (19, -4, -1),
    "Hippocampus": (27, -22, -14),
    "Amygdala": (23, -4, -20),
    "Cerebellum-Cortex": (25, -62, -36),
}


def rows_of(result):
    return {row["name"]: row for row in result.structure_table}


def flagged(result, flag):
    return {name for name, row in rows_of(result).items() if flag in (row["flag"] or "")}


def test_every_voxel_has_one_structure_of_its_own_tissue(marked_result):
    structures, labels = get_voxels(marked_result.structures), get_voxels(marked_result.labels)
    np.testing.assert_array_equal(structures > 0, labels > 0)
    for row in marked_result.structure_table:
        found = labels[structures == row["index"]]
        assert (found == 1 + list(marked_result.volumes_ml).index(row["tissue"])).all()
        assert row["volume_ml"] == pytest.approx(len(found) * 0.027)
    assert not any(row["flag"] for row in marked_result.structure_table)


@pytest.mark.parametrize("name", CENTRES)
@pytest.mark.parametrize(("side", "sign"), [("Left", -1), ("Right", 1)])
def test_a_structure_lies_where_anatomy_has_it(marked_result, name, side, sign):
    image, number = marked_result.structures, rows_of(marked_result)[f"{side}-{name}"]["index"]
    centre = apply_affine(image.affine, np.argwhere(get_voxels(image) == number).mean(axis=0))
    assert np.linalg.norm(centre - np.multiply(CENTRES[name], [sign, 1, 1])) < 8


def test_sides_follow_the_header_and_not_the_order_in_the_file(marked_result):
    result = segment_volume(
        **{role: reorient_image(scan, "LIA") for role, scan in get_scan_keywords(make_phantom(marker=True)).items()}
    )
    np.testing.assert_array_equal(
        get_voxels(reorient_image(result.structures, "RAS")), get_voxels(marked_result.structures)
    )
    assert rows_of(result)["Left-Lesion"]["volume_ml"] > 2
    assert rows_of(result)["Right-Lesion"]["volume_ml"] == 0


@pytest.mark.parametrize("contrast", ["T2", "FLAIR"])
def test_other_contrasts_give_the_same_structures(contrast):
    first, second = (get_voxels(segment_volume(**{c.lower(): make_phantom()[c]}).structures) for c in ("T1", contrast))
    assert min(compute_dice(first == number, second == number) for number in (4, 8, 10, 12, 16, 17, 1301)) > 0.75


def test_only_what_the_scan_cuts_is_marked_cut():
    cut = flagged(segment_volume(t1=make_phantom()["T1"].slicer[:, :, :42]), "cut")
    assert {"ctx-lh-frontal-lobe", "ctx-rh-parietal-lobe"} <= cut
    assert not any(word in name for name in cut for word in ("Cerebellum", "Hippocampus", "Thalamus", "Stem"))


def test_a_mass_marks_the_structures_of_its_own_side():
    result = segment_volume(**get_scan_keywords(make_phantom("tumour")))
    assert "Left-Cerebral-White-Matter" in flagged(result, "invaded")
    assert not any("Right" in name or "Cerebellum" in name for name in flagged(result, "invaded"))


def test_without_the_atlas_no_structure_has_a_volume():
    result = segment_volume(t1=make_phantom()["T1"].slicer[:, :, 30:31])
    assert {row["volume_ml"] for row in result.structure_table} == {None}
    assert not get_voxels(result.structures).any()
