"""The mathematics of ordered weighted LVQ, against direct transcriptions of its formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from brainlvq import InputError
from brainlvq.algorithms import (
    competition_functions,
    memberships,
    nearest_prototype,
    orness,
    rank_weights,
    reformulation,
)
from brainlvq.algorithms.distances import rank_nearest

RNG = np.random.default_rng(0)
X, PROTOTYPES = RNG.normal(size=(40, 3)), RNG.normal(size=(5, 3))
WEIGHTS = {
    "equal": rank_weights(5, "uniform", 0),
    "uniform": rank_weights(5, "uniform", 0.4),
    "linear": rank_weights(5, "linear", 0),
    "short linear": rank_weights(5, "linear", 0.6),
    "nearest only": rank_weights(5, [1]),
    "custom": rank_weights(5, [10, 3, 3, 0.5]),
}
parametrize_cases = pytest.mark.parametrize(
    ("weights", "m"), [pytest.param(w, m, id=f"{name}-{m}") for name, w in WEIGHTS.items() for m in (1.1, 1.37, 2, 5)]
)


def evaluate_formulas(weights, m):
    """Compute R, u and a, one sample and one rank at a time."""
    c = len(PROTOTYPES)
    costs, u, a = [], np.zeros((len(X), c)), np.zeros((len(X), c))
    for i, d in enumerate(cdist(X, PROTOTYPES, "sqeuclidean")):
        order = np.argsort(d)
        costs.append(sum(weights[rank] * d[j] ** (1 / (1 - m)) for rank, j in enumerate(order)) ** (1 - m))
        for rank, j in enumerate(order):
            u[i, j] = (1 / c) / sum(weights[r] * (d[j] / d[other]) ** (1 / (m - 1)) for r, other in enumerate(order))
            a[i, j] = weights[rank] * (c * u[i, j]) ** m
    return np.mean(costs), u, a


@parametrize_cases
def test_functions_equal_their_formulas(weights, m):
    cost, u, a = evaluate_formulas(weights, m)
    assert reformulation(X, PROTOTYPES, m, weights) == pytest.approx(cost, rel=1e-12)
    assert_allclose(memberships(X, PROTOTYPES, m, weights), u, rtol=1e-10)
    assert_allclose(competition_functions(X, PROTOTYPES, m, weights), a, rtol=1e-10)


@parametrize_cases
def test_gradient_matches_finite_differences(weights, m):
    a = competition_functions(X, PROTOTYPES, m, weights)
    gradient = -2 / len(X) * np.einsum("ij,ijf->jf", a, X[:, None] - PROTOTYPES)
    perturbations = 1e-6 * np.eye(PROTOTYPES.size).reshape(-1, *PROTOTYPES.shape)
    differences = [
        reformulation(X, PROTOTYPES + n, m, weights) - reformulation(X, PROTOTYPES - n, m, weights)
        for n in perturbations
    ]
    assert_allclose(np.array(differences) / 2e-6, gradient.ravel(), atol=1e-6 * np.abs(gradient).max())


@parametrize_cases
def test_weighted_memberships_sum_to_one_over_c(weights, m):
    u = memberships(X, PROTOTYPES, m, weights)
    assert_allclose(np.sort(u, axis=1)[:, ::-1] @ weights, 1 / 5)
    assert u.sum(axis=1).max() <= 1 + 1e-12


def test_nearest_only_weights_give_minimum_fcm_memberships():
    d = cdist(X, PROTOTYPES, "sqeuclidean")
    assert_allclose(memberships(X, PROTOTYPES, 3, [1]), (d.min(axis=1, keepdims=True) / d) ** 0.5 / 5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("m", [1.001, 2])
def test_sample_on_prototype_belongs_to_it(dtype, m):
    assert_allclose(memberships(PROTOTYPES.astype(dtype), PROTOTYPES, m), np.eye(5), atol=1e-5)


def test_weight_families_follow_paper():
    assert_allclose(rank_weights(8, "uniform", 0.5), [0.25] * 4 + [0] * 4)
    assert_allclose(rank_weights(4, "linear", 0.3), [3 / 6, 2 / 6, 1 / 6, 0])
    assert_allclose(rank_weights(3, "linear", 1), [1, 0, 0])
    assert np.count_nonzero(rank_weights(100, "uniform", 0.29)) == 71


@pytest.mark.parametrize(("c", "active_count"), [(1, 1), (2, 2), (3, 2), (12, 3), (16, 4), (64, 4)])
def test_default_weights_keep_few_ranks(c, active_count):
    assert np.count_nonzero(rank_weights(c)) == active_count


@pytest.mark.parametrize("c", [2, 3, 8, 64])
def test_orness(c):
    assert orness(rank_weights(c, "linear", 0)) == pytest.approx(2 / 3)
    assert orness(rank_weights(c, "uniform", 0)) == pytest.approx(1 / 2)
    assert orness(rank_weights(c, [1])) == 1


@pytest.mark.parametrize(
    "weights", ["cubic", [1, 2], [1, -1], [0, 0], [], [1, 1, 1, 1], [[1], [1]], [np.nan], ["a"], 3]
)
def test_invalid_weights_are_rejected(weights):
    with pytest.raises(InputError, match="weights"):
        rank_weights(3, weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [1, 2, 7, 64, 300])
def test_ranking_equals_stable_sort_even_with_ties(dtype, rows):
    values = np.random.default_rng(rows).integers(1, 40, (rows, 50)).astype(dtype)
    ranked, order = rank_nearest(values.copy(), rows)
    assert_array_equal(order, np.argsort(values, axis=0, kind="stable"))
    assert_allclose(ranked, np.sort(values, axis=0), rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_nearest_prototype_across_chunks_and_far_from_origin(dtype):
    random = np.random.default_rng(1)
    data, prototypes = (10_000 + 50 * random.normal(size=(3, 70_001))).astype(dtype).T, random.normal(1e4, 50, (16, 3))
    distances = cdist(data, prototypes)
    nearest_distances = distances[np.arange(len(data)), nearest_prototype(data, prototypes)]
    assert_allclose(nearest_distances, distances.min(axis=1), atol=0.01)
