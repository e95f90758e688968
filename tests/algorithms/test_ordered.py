"""The prototype engines against peers and against the properties that the theory gives them."""

import numpy as np
import pytest
import skfuzzy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, load_iris

from brainlvq import FitError, InputError
from brainlvq.algorithms import (
    FKCN,
    FuzzyCMeans,
    OrderedWeightedClustering,
    OrderedWeightedLVQ,
    competition_functions,
    reformulation,
    split_prototypes,
)

IRIS = load_iris().data
IRIS_CENTERS = [
    (5.003966, 3.414089, 1.482816, 0.253546),
    (5.888932, 2.761069, 4.363952, 1.397315),
    (6.775011, 3.052382, 5.646782, 2.053547),
]


def sort_centers(centers):
    return centers[centers[:, 0].argsort()]


def test_fcm_gives_published_iris_centres():
    assert_allclose(sort_centers(FuzzyCMeans(3).fit(IRIS).cluster_centers_), IRIS_CENTERS, atol=1e-6)


@pytest.mark.parametrize("m", [1.5, 2.0, 3.0])
def test_equal_weights_give_scikit_fuzzys_result(m):
    centers, u, *_ = skfuzzy.cmeans(IRIS.T, 3, m, 1e-14, 2000, seed=0)
    actual = OrderedWeightedClustering(3, m=m, weights="uniform", eliminated=0, tol=1e-14).fit(IRIS)
    assert_allclose(sort_centers(actual.cluster_centers_), sort_centers(centers), atol=1e-10)
    order = actual.cluster_centers_[:, 0].argsort()
    assert_allclose(actual.predict_proba(IRIS)[:, order], u[centers[:, 0].argsort()].T, atol=1e-10)


def test_many_samples_still_end_at_full_precision():
    many = FuzzyCMeans(3).fit(np.tile(IRIS, (700, 1)))
    assert_allclose(
        sort_centers(many.cluster_centers_), sort_centers(FuzzyCMeans(3).fit(IRIS).cluster_centers_), atol=2e-7
    )


def test_nearest_only_weights_move_prototypes_as_hard_c_means():
    start = IRIS[[0, 1, 2, 60]] + 0.001 * np.arange(16).reshape(4, 4) ** 0.5
    for steps in 1, 3, 50:
        expected_fit = KMeans(4, init=start, max_iter=steps, tol=0).fit(IRIS)
        actual = OrderedWeightedClustering(4, weights=[1], init=start, max_iter=steps).fit(IRIS)
        assert_allclose(actual.cluster_centers_, expected_fit.cluster_centers_, atol=1e-10)


@pytest.mark.parametrize("weights", ["linear", "uniform", [5, 1, 1]])
@pytest.mark.parametrize("m", [1.2, 2.0, 4.0])
def test_objective_never_increases_at_fixed_m(weights, m):
    fitted = OrderedWeightedClustering(5, m=m, weights=weights, eliminated=0.4, init="random").fit(IRIS)
    history = fitted.objective_history_
    assert (np.diff(history) <= 1e-12 * history[0]).all()
    assert history[-1] < history[0]
    assert history[-1] == pytest.approx(reformulation(IRIS, fitted.cluster_centers_, m, fitted.weights_))


def test_lvq_follows_papers_update_as_m_falls():
    prototypes, weights = split_prototypes(IRIS, 16), [0.4, 0.3, 0.2, 0.1]
    for m in np.linspace(5, 1.5, 15):
        a = competition_functions(IRIS, prototypes, m, weights)
        prototypes = prototypes + np.einsum("ij,ijf->jf", a, IRIS[:, None] - prototypes) / a.sum(axis=0)[:, None]
    fitted = OrderedWeightedLVQ(16, max_iter=15).fit(IRIS)
    assert_allclose(fitted.cluster_centers_, prototypes, atol=1e-7)
    assert fitted.m_ == 1.5


def test_fkcn_is_lvq_with_equal_weights():
    settings = {"m": 2.5, "m_final": 1.1, "n_steps": 20, "tol": 1e-6}
    lvq = OrderedWeightedLVQ(4, weights="uniform", eliminated=0, **settings).fit(IRIS)
    assert_array_equal(FKCN(4, **settings).fit(IRIS).cluster_centers_, lvq.cluster_centers_)


def test_m_below_final_m_stays_fixed():
    assert OrderedWeightedLVQ(3, m=1.2).fit(IRIS).m_ == 1.2


def test_prototype_without_samples_is_relocated():
    fitted = OrderedWeightedClustering(3, weights=[1], init=[IRIS[0], IRIS[100], [99, 99, 99, 99]]).fit(IRIS)
    assert np.bincount(fitted.labels_, minlength=3).min() > 10
    assert (np.diff(fitted.objective_history_) <= 1e-12).all()


def test_max_iter_sets_converged_false():
    fitted = FuzzyCMeans(3, max_iter=2).fit(IRIS)
    assert (fitted.n_iter_, fitted.converged_) == (2, False)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_collapse_in_many_dimensions_is_never_success(dtype):
    digits = load_digits().data.astype(dtype)
    with pytest.raises(FitError, match="coincide"):
        FuzzyCMeans(10).fit_or_fail(digits)
    with pytest.warns(RuntimeWarning, match="coincide"):
        assert not FuzzyCMeans(10).fit(digits).converged_
    assert np.bincount(FuzzyCMeans(10, m=1.1).fit(digits).labels_).min() > 50


@pytest.mark.parametrize(
    "settings",
    [{"m_final": 1}, {"n_steps": 0}, {"eliminated": 1.5}, {"init": "best"}, {"init": IRIS[:2]}, {"weights": [1, 2]}],
)
def test_invalid_parameters_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        OrderedWeightedLVQ(3, **settings).fit(IRIS)
