"""The growing maps: their training rule, growth, limits and errors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, load_iris
from sklearn.metrics import adjusted_rand_score

from brainlvq import InputError
from brainlvq.algorithms import FMIG, GSOM, MIGSOM, FuzzyCMeans, memberships
from brainlvq.algorithms.map_training import (
    CRISP,
    Lattice,
    compute_node_errors,
    grow_at_border,
    grow_in_levels,
    train_epoch,
)
from brainlvq.algorithms.samples import Samples

CUBE = np.random.default_rng(0).random((1500, 3))
parametrize_maps = pytest.mark.parametrize("engine", [FMIG, MIGSOM, GSOM])


def make_square_lattice():
    lattice = Lattice()
    for position in (2, 0, 0), (2, 1, 0), (2, 2, 0), (1, 2, 0), (0, 2, 0):
        lattice.add_node(position)
    return lattice


def test_lattice_steps_are_shortest_paths():
    lattice = Lattice()
    for position in (2, 0, 0), (3, 0, 0), (3, 1, 0), (3, 2, 0), (2, 2, 0), (1, 1, 1), (1, 2, 0), (2, 1, 1):
        lattice.add_node(position)
        assert_array_equal(lattice.steps, shortest_path(cdist(lattice.positions, lattice.positions) == 1))


@pytest.mark.parametrize("m", [CRISP, 1.3, 2.0])
def test_training_step_and_node_errors_equal_their_formulas(m):
    lattice, nodes, samples = make_square_lattice(), CUBE[:9] + 0.01, Samples.from_array(CUBE)
    distances = cdist(CUBE, nodes)
    u = np.eye(9)[distances.argmin(axis=1)] if m == CRISP else memberships(CUBE, nodes, m)
    b = u**m @ np.exp(-(lattice.steps**2) / (2 * 0.8**2))
    moved, _ = train_epoch(samples, samples.normalization.transform(nodes), lattice.compute_neighbourhood(0.8), m)
    assert_allclose(samples.normalization.inverse_transform(moved), b.T @ CUBE / b.sum(axis=0)[:, None])
    errors = compute_node_errors(samples, samples.normalization.transform(nodes), m) * samples.normalization.scale
    assert_allclose(errors, (u**m * distances).mean(axis=0))


def test_growth_rules():
    lattice = make_square_lattice()
    nodes = np.array(lattice.positions, float)
    samples = Samples.from_array([[1, 1, -0.3], [1, 1, 0], [1, 1, 0.05], [0, 0, 0]])
    nodes, make_errors = (
        samples.normalization.transform(nodes),
        lambda position: np.eye(9)[lattice.node_indices[position]],
    )

    def apply_rule(rule, position):
        new = rule(samples, lattice, nodes, make_errors(position))
        return {
            position: samples.normalization.inverse_transform(node).round(9).tolist() for position, node in new.items()
        }

    for rule in grow_in_levels, grow_at_border:
        assert apply_rule(rule, (2, 2, 0)) == {(3, 2, 0): [3, 2, 0], (2, 3, 0): [2, 3, 0]}
    assert apply_rule(grow_in_levels, (1, 1, 0)) == {(1, 1, 1): [1, 1, -0.3]}
    assert set(apply_rule(grow_at_border, (1, 1, 0))) < {(1, -1, 0), (-1, 1, 0), (3, 1, 0), (1, 3, 0)}


@pytest.mark.parametrize("engine", [FMIG, MIGSOM])
def test_levels_grow_from_interior_on_data_that_fills_volume(engine):
    positions = engine(4).fit(CUBE).node_positions_
    taken = set(map(tuple, positions.tolist()))
    x, y, level = positions[positions[:, 2] > 0][0]
    assert level == 1
    assert {(x, y, 0), (x + 1, y, 0), (x - 1, y, 0), (x, y + 1, 0), (x, y - 1, 0)} <= taken
    assert len(taken) == len(positions) == 100


def test_gsom_stays_on_one_level():
    assert not GSOM(4).fit(CUBE).node_positions_[:, 2].any()


def test_fmig_tends_to_migsom_as_m_tends_to_one():
    crisp = MIGSOM(3, max_nodes=16).fit(CUBE).nodes_
    gaps = [cdist(FMIG(3, m=m, max_nodes=16).fit(CUBE).nodes_, crisp).min(axis=1).max() for m in (1.1, 1 + 1e-7)]
    assert gaps[1] < 1e-6 < gaps[0]


def test_fmig_tends_to_fcm_as_sigma_tends_to_zero():
    iris = load_iris().data

    def gap(sigma):
        fmig = FMIG(2, m_final=2, max_nodes=4, sigma=sigma, sigma_final=sigma, tol=0, max_iter=400).fit(iris)
        return cdist(fmig.nodes_, FuzzyCMeans(4).fit(iris).cluster_centers_).min(axis=0).max()

    assert gap(0.1) < 1e-6 < gap(0.3) < gap(0.6)


@parametrize_maps
def test_reported_errors_and_node_weights_equal_their_definitions(engine):
    fitted = engine(4, max_nodes=40).fit(CUBE)
    distances = cdist(CUBE, fitted.nodes_)
    best, second = distances.argsort(axis=1)[:, :2].T
    steps = np.abs(fitted.node_positions_[best] - fitted.node_positions_[second]).sum(axis=1)
    assert fitted.quantization_error_ == pytest.approx(distances.min(axis=1).mean())
    assert fitted.topographic_error_ == pytest.approx(np.mean(steps != 1))
    assert_allclose(fitted.node_weights_, np.bincount(best, minlength=40) / len(CUBE))
    assert_array_equal(fitted.labels_, fitted.node_labels_[best])


@parametrize_maps
def test_planar_data_has_low_topographic_error(engine):
    assert engine(4, sigma_final=0.6).fit(CUBE[:, :2]).topographic_error_ < 0.15  # 0.96 in random order


@parametrize_maps
def test_lower_spread_factor_gives_smaller_map(engine):
    sizes = [len(engine(2, spread_factor=factor).fit(CUBE[:, :2]).nodes_) for factor in (0.1, 0.6, 1)]
    assert sizes[0] < sizes[1] < sizes[2] == 100


def test_reclustering_keeps_map_and_equals_fresh_fit():
    first = MIGSOM(3).fit(CUBE)
    second = first.reclustered(5)
    assert second.nodes_ is first.nodes_ and len(first.cluster_centers_) == 3
    assert_array_equal(second.labels_, MIGSOM(5).fit(CUBE).labels_)


@parametrize_maps
def test_digits_do_not_collapse(engine):
    digits = load_digits()
    fitted = engine(10).fit(digits.data.astype(np.float32))
    assert fitted.m_ < 2
    assert adjusted_rand_score(digits.target, fitted.labels_) > 0.5


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_nodes", 1025), ("max_nodes", 7), ("spread_factor", 0), ("sigma", -1), ("sigma_final", -1), ("m_final", 1)],
)
def test_invalid_parameters_are_rejected_by_name(name, value):
    with pytest.raises(InputError, match=f"^{name} must"):
        FMIG(8, **{name: value}).fit(CUBE)
