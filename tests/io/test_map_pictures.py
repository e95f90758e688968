import io

import numpy as np
from numpy.testing import assert_allclose
from PIL import Image

from brainlvq.algorithms import MIGSOM, FuzzyCMeans, sweep_clusters
from brainlvq.io.map_pictures import compute_u_matrix, draw_map
from brainlvq.io.validity_curves import draw_validity_curves

CUBE = np.random.default_rng(0).random((1500, 3))
FITTED = MIGSOM(5).fit(CUBE)


def decode_png(png):
    return np.asarray(Image.open(io.BytesIO(png)))


def test_u_matrix_is_mean_distance_to_neighbours():
    positions, nodes = FITTED.node_positions_, FITTED.nodes_
    expected = [
        np.linalg.norm(nodes[np.abs(positions - position).sum(axis=1) == 1] - node, axis=1).mean()
        for position, node in zip(positions, nodes, strict=True)
    ]
    assert_allclose(compute_u_matrix(FITTED), expected)


def test_each_cluster_covers_image_as_it_does_nodes_of_all_levels():
    assert FITTED.node_positions_[:, 2].any()
    picture = decode_png(draw_map(FITTED))
    lower = picture[len(picture) // 2 :].reshape(-1, 3)
    areas = np.unique(lower[np.ptp(lower, axis=1) > 30], axis=0, return_counts=True)[1]
    largest = np.sort(areas)[-5:]
    assert_allclose(largest / largest.sum(), np.sort(np.bincount(FITTED.node_labels_)) / 100, atol=0.006)


def test_clusters_can_be_renumbered():
    assert draw_map(FITTED, range(5)) == draw_map(FITTED) != draw_map(FITTED, [1, 2, 3, 4, 5])


def test_curves_mark_choice_in_all_six_panels():
    picture = decode_png(draw_validity_curves(sweep_clusters(FuzzyCMeans(), CUBE, range(2, 11)))).astype(int)
    for half in np.array_split(picture[..., 0] - picture[..., 2] > 100, 2):  # the dashed line is the only orange
        assert [third.any() for third in np.array_split(half, 3, axis=1)] == [True] * 3
