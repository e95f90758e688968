"""Tests of the atlas transform, against formulas and a phantom's known pose."""

import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from nibabel.eulerangles import euler2mat
from phantoms import get_voxels, make_image, make_phantom

from brainlvq import segment_volume
from brainlvq.segment.spatial.atlas import Transform
from brainlvq.segment.spatial.grids import Grid

NODES = Grid((30, 36, 32), from_matvec(5 * np.eye(3), [-75, -100, -70]))
MATRIX = from_matvec(euler2mat(0.3, -0.1, 0.2) * [1.1, 0.9, 1.05], [4, -20, 9])
POINTS = np.random.default_rng(0).uniform(-50, 50, (3, 500)).astype(np.float32)


def compute_displacement(points):
    return 5 * np.sin(points[[1, 2, 0]] / 20)


@pytest.fixture
def transform():
    return Transform(MATRIX, NODES, compute_displacement(NODES.compute_coordinates()))


def test_transform_applies_field_then_matrix(transform):
    expected = apply_affine(MATRIX, (POINTS + compute_displacement(POINTS)).T).T
    np.testing.assert_allclose(transform.to_template(POINTS), expected, atol=0.1)


def test_from_template_inverts_to_template(transform):
    np.testing.assert_allclose(transform.from_template(transform.to_template(POINTS)), POINTS, atol=0.05)


def test_template_coordinates_do_not_depend_on_pose():
    t1, pose = make_phantom()["T1"], from_matvec(euler2mat(0.35, 0.15, -0.25), [30, -45, 12])
    original, rotated = (
        segment_volume(t1=make_image(get_voxels(t1), matrix @ t1.affine)).transform for matrix in (np.eye(4), pose)
    )
    points = apply_affine(t1.affine, np.argwhere(get_voxels(t1) > 0)[::20])
    differences = original.to_template(points.T) - rotated.to_template(apply_affine(pose, points).T)
    assert np.linalg.norm(differences, axis=0).mean() < 0.5
