import nibabel as nib
import numpy as np
import pytest
from phantoms import get_scan_keywords, get_voxels, make_phantom, reorient_image
from PIL import Image, ImageDraw
from scipy import ndimage

from brainlvq import segment_volume
from brainlvq.io.plotting.overlay import choose_planes, draw_overlay, load_font
from brainlvq.io.plotting.slices import AXIAL, Plane

VOLUMES = {"CSF": 1.0, "GM": 2.0, "WM": 3.0, "lesion": 4.0}


def find_letter(picture, letter):
    """Return (row, column) of each white letter in the size of the side marks, found by matching its pixels."""
    glyph = Image.new("L", (30, 30))
    ImageDraw.Draw(glyph).text((15, 15), letter, 255, load_font(18), "mm")
    pattern = np.pad(np.asarray(glyph.crop(glyph.getbbox())) > 128, 2)
    white = np.asarray(picture).min(axis=2) > 128
    return np.argwhere(ndimage.binary_hit_or_miss(white, pattern))


def test_left_marker_is_beside_letter_l(tmp_path, marked_result):
    study = {name: reorient_image(image, "PSL") for name, image in make_phantom(marker=True).items()}
    segment_volume(**get_scan_keywords(study)).save(tmp_path)
    picture = Image.open(tmp_path / "overlay.png")
    red, green, blue = np.asarray(picture, dtype=int).transpose(2, 0, 1)
    lesion = (red > 180) & (green < 140) & (blue < 70)
    lefts, rights = find_letter(picture, "L"), find_letter(picture, "R")
    assert len(lefts) == len(rights) == 8
    marks = list(zip(lefts, rights, strict=True))
    for (row, left), (_, right) in marks[2:4] + marks[6:]:  # the rows that show lesions
        columns = np.nonzero(lesion[row - 150 : row + 150, min(left, right) : max(left, right)])[1] + min(left, right)
        assert abs(np.median(columns) - left) < 0.6 * abs(np.median(columns) - right)
    assert np.mean(np.asarray(picture) == np.asarray(marked_result.overlay())) > 0.99


@pytest.mark.parametrize(
    "edges",
    [
        np.diag([0.5, 0.5, 5]),
        [[1, 0.4, 0], [0, 1, 0.9], [0, 0, 2]],
        nib.eulerangles.euler2mat(0.3, 0.2, 0.1) * [1, 2, 3],
    ],
)
def test_sphere_is_drawn_round(edges):
    affine, shape = nib.affines.from_matvec(np.array(edges, float)), (121, 111, 41)
    offsets = np.moveaxis(np.indices(shape), 0, -1) - np.array(shape) // 2
    labels = (np.linalg.norm(offsets @ affine[:3, :3].T, axis=-1) < 24).astype(np.uint8)
    for axis in range(3):
        pixels = np.argwhere(np.asarray(Plane(axis, shape[axis] // 2, shape, affine).draw_labels(labels, 2)))
        np.testing.assert_allclose(np.sqrt(np.linalg.eigvalsh(np.cov(pixels.T))), 24, rtol=0.06)


def test_anterior_and_superior_are_up():
    labels = np.zeros((5, 6, 7), np.uint8)
    labels[-1, -1, -1] = 1  # right, anterior, superior
    for axis in range(3):
        plane = Plane(axis, labels.shape[axis] - 1, labels.shape, np.eye(4))
        assert np.argwhere(np.asarray(plane.draw_labels(labels, 1))).tolist() == [[0, 0]]
        assert plane.side_letters[0] in "RA"


def test_every_plane_shows_the_lesion():
    labels = get_voxels(make_phantom()["truth"])
    labels[14:16, 40, 21] = 4
    assert all((plane.extract_slice(labels) == 4).any() for plane in choose_planes(labels, np.diag([3, 3, 3, 1.0])))


def test_single_slice_has_one_plane():
    study = make_phantom("tumour")
    labels, flair = (get_voxels(study[name])[:, :, 34:35] for name in ("truth", "FLAIR"))
    assert [plane.axis for plane in choose_planes(labels, study["T1"].affine)] == [AXIAL]
    picture = draw_overlay({"FLAIR": flair}, labels, study["T1"].affine, VOLUMES)
    assert len(find_letter(picture, "L")) == 3


def test_picture_does_not_depend_on_the_intensity_scale():
    study = make_phantom()
    t1, labels = get_voxels(study["T1"]), get_voxels(study["truth"])
    first, second = (draw_overlay({"T1": image}, labels, study["T1"].affine, VOLUMES) for image in (t1, t1 / 64 - 2))
    assert np.abs(np.asarray(first, int) - np.asarray(second)).max() <= 1
