"""Lesion tracks through pairs whose footprints are given."""

import numpy as np
import pytest
from nibabel.affines import from_matvec

from brainlvq.segment.longitudinal.tracking import PairFootprints, track_lesions

STEP_MM = 20  # by which the head moves along x between visits


def make_pair(later_visit, *lesions):
    """Each lesion is (first y, last y, earlier mL, later mL): a line of points."""
    lines = [np.arange(start, stop + 1) for start, stop, _, _ in lesions]
    y = np.concatenate([[], *lines])
    points = np.stack([np.full_like(y, STEP_MM * later_visit), y, 0 * y])
    indices = np.repeat(np.arange(len(lines)), list(map(len, lines)) or 0)
    to_visits = np.stack([from_matvec(np.eye(3), [-STEP_MM, 0, 0]), np.eye(4)])
    return PairFootprints(np.reshape([lesion[2:] for lesion in lesions], (-1, 2)), points, indices, to_visits)


def test_lesions_keep_their_identity_when_their_order_and_the_pose_change():
    tracks = track_lesions(
        [
            make_pair(1, (0, 5, 1.0, 1.0), (20, 25, 0, 0.5)),
            make_pair(2, (20, 28, 0.6, 2.1), (0, 5, 0.9, 0), (50, 52, 0, 0.1)),
        ]
    )
    assert [track.lesion_indices for track in tracks] == [[[0], [1]], [[1], [0]], [[], [2]]]
    assert np.array([track.volumes_ml for track in tracks]) == pytest.approx(
        np.array([[1, 1, 0], [0, 0.5, 2], [0, 0, 0.1]])
    )


def test_a_lesion_that_one_pair_misses_keeps_its_number_and_volume():
    (track,) = track_lesions([make_pair(1, (0, 3, 0, 0.2)), make_pair(2), make_pair(3, (0, 3, 0.3, 0))])
    assert track.volumes_ml == [0, 0.2, 0.2, 0]


def test_lesions_that_merge_are_one_track():
    (track,) = track_lesions([make_pair(1, (0, 4, 1, 1), (10, 14, 2, 2)), make_pair(2, (0, 14, 3, 4))])
    assert track.volumes_ml == [3, 3, 4] and track.lesion_indices == [[0, 1], [0]]


def test_pairs_without_lesions_have_no_tracks():
    assert track_lesions([make_pair(1), make_pair(2)]) == []
