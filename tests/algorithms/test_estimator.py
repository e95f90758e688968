"""The contract of all seven engines."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

from brainlvq import FitError, InputError
from brainlvq.algorithms import (
    FKCN,
    FMIG,
    GSOM,
    MIGSOM,
    FuzzyCMeans,
    OrderedWeightedClustering,
    OrderedWeightedLVQ,
    sweep_clusters,
    validity_indexes,
)

X, TRUTH = make_blobs(300, centers=[[0, 0, 0], [8, 0, 2], [0, 9, 5]], random_state=0)


@pytest.fixture(
    scope="module", params=[OrderedWeightedLVQ, OrderedWeightedClustering, FuzzyCMeans, FKCN, FMIG, MIGSOM, GSOM]
)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def fitted(engine):
    return engine(n_clusters=3).fit(X)


def test_finds_separated_clusters(fitted):
    assert adjusted_rand_score(TRUTH, fitted.labels_) == 1
    means = [X[fitted.labels_ == label].mean(axis=0) for label in range(3)]
    assert_allclose(fitted.cluster_centers_, means, atol=0.15)
    assert fitted.converged_ is True
    assert len(fitted.objective_history_) == fitted.n_iter_


def test_labels_memberships_and_distances_agree(fitted):
    probabilities = fitted.predict_proba(X)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_array_equal(probabilities.argmax(axis=1), fitted.labels_)
    assert_array_equal(fitted.predict(X), fitted.labels_)
    assert_allclose(fitted.transform(X), np.linalg.norm(X[:, None] - fitted.cluster_centers_, axis=2))


def test_input_is_not_modified_and_refit_is_identical(engine, fitted):
    data, weights = X.copy(), np.ones(len(X))
    data.flags.writeable = weights.flags.writeable = False
    assert_array_equal(engine(3).fit(data, sample_weight=weights).cluster_centers_, fitted.cluster_centers_)


def test_results_do_not_depend_on_thread_count(engine, monkeypatch):
    data, results = np.random.default_rng(0).random((80_000, 2), np.float32), []
    for threads in "12":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        results.append(engine(16, max_iter=2).fit(data))
    assert_array_equal(results[0].cluster_centers_, results[1].cluster_centers_)
    assert_array_equal(results[0].labels_, results[1].labels_)


@pytest.mark.parametrize(
    ("dtype", "scale", "shift"), [("f4", 1, 0), ("f4", 1e25, 0), ("f4", 1e-25, 0), ("f4", 1, 1e4), ("f8", 1e-100, 0)]
)
def test_type_scale_and_offset_do_not_matter(engine, fitted, dtype, scale, shift):
    other = engine(3).fit((X * scale + shift).astype(dtype))
    assert adjusted_rand_score(other.labels_, fitted.labels_) == 1
    assert_allclose(
        np.sort((other.cluster_centers_ - shift) / scale, 0), np.sort(fitted.cluster_centers_, 0), atol=0.05
    )


def test_integer_weights_equal_repeated_samples(engine):
    repeats = np.random.default_rng(0).integers(0, 4, len(X))
    weighted, repeated = engine(3).fit(X, sample_weight=repeats), engine(3).fit(X.repeat(repeats, axis=0))
    assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_, atol=1e-6)
    assert len(weighted.labels_) == len(X)


@pytest.mark.parametrize("n_clusters", [1, 16])
def test_one_feature_with_many_ties(engine, n_clusters):
    data = np.random.default_rng(0).normal(100, 3, (1000, 1)).astype(np.uint8)
    fitted = engine(n_clusters).fit(data)
    assert len(np.unique(fitted.labels_)) >= 0.9 * n_clusters
    assert -fitted.score(data) < 4 * data.var() / n_clusters**2


def test_sixty_four_features(engine):
    data, truth = make_blobs(400, 64, centers=5, random_state=0)
    assert adjusted_rand_score(truth, engine(5).fit_predict(data)) == 1


def test_constant_feature_changes_nothing(engine, fitted):
    assert adjusted_rand_score(engine(3).fit_predict(np.c_[X, np.full(len(X), 7)]), fitted.labels_) == 1


def test_as_many_clusters_as_distinct_samples(engine):
    assert_allclose(engine(1).fit([[3.0, 4.0]]).cluster_centers_, [[3, 4]])
    centers = engine(3).fit(np.tile([[0.1], [0.2], [0.7]], (20, 1))).cluster_centers_
    assert_allclose(np.sort(centers.ravel()), [0.1, 0.2, 0.7], atol=0.02)


@pytest.mark.parametrize("data", [[[1.0, 2.0]], np.ones((50, 2)), X[:2]])
def test_more_clusters_than_distinct_samples_is_rejected(engine, data):
    with pytest.raises(InputError, match="distinct samples"):
        engine(3).fit(data)


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    data=arrays(
        st.sampled_from([np.float32, np.float64]),
        array_shapes(min_dims=2, max_dims=2, max_side=12),
        elements=st.floats(-1e6, 1e6, width=32),
    ),
    n_clusters=st.integers(1, 5),
)
def test_any_data_gives_finite_results_or_clear_error(engine, data, n_clusters):
    try:
        fitted = engine(n_clusters).fit_or_fail(data)
    except (InputError, FitError) as error:
        assert "distinct samples" in str(error) or "coincide" in str(error)
        assert n_clusters > 1
    else:
        assert np.isfinite(fitted.cluster_centers_).all() and np.isfinite(fitted.objective_history_).all()
        assert_allclose(fitted.predict_proba(data).sum(axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize(
    "data", [X[:, 0], X[:0], X[None], X + 1j, [["a", "b"]], [[1, 2], [3]], np.r_[X, [[np.nan] * 3]], X * np.inf, None]
)
def test_invalid_data_is_rejected(engine, fitted, data):
    for use in engine(3).fit, fitted.predict:
        with pytest.raises(InputError, match=r"^X "):
            use(data)


@pytest.mark.parametrize("weights", [np.ones(5), np.zeros(300), -np.ones(300), np.full(300, np.nan)])
def test_invalid_sample_weights_are_rejected(engine, weights):
    with pytest.raises(InputError, match="sample_weight"):
        engine(3).fit(X, sample_weight=weights)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("n_clusters", value) for value in (0, 2.5, "3", 257, 10**12)],
        *[("m", value) for value in (1, np.nan, 11, None)],
        ("max_iter", 0),
        ("tol", -1),
    ],
)
def test_invalid_parameters_are_rejected_by_name(engine, name, value):
    with pytest.raises(InputError, match=f"^{name} must"):
        engine(**{name: value}).fit(X)


def test_predicting_needs_fit_and_same_features(engine, fitted):
    with pytest.raises(FitError, match="not fitted"):
        engine().predict(X)
    with pytest.raises(InputError, match=f"2 features, but {engine.__name__} is expecting 3"):
        fitted.predict(X[:, :2])


def test_works_in_scikit_learn(engine, fitted):
    copy = clone(fitted)
    assert copy.get_params() == fitted.get_params() and not hasattr(copy, "labels_")
    pipeline = make_pipeline(StandardScaler(), copy).fit(X)
    assert adjusted_rand_score(TRUTH, pipeline.predict(X)) == 1
    assert GridSearchCV(engine(), {"n_clusters": [1, 3]}, cv=2).fit(X).best_params_ == {"n_clusters": 3}
    assert repr(fitted) == f"{engine.__name__}(n_clusters=3)"


@pytest.mark.filterwarnings("ignore")
def test_passes_checks_of_scikit_learn(engine):
    expected = {
        "check_estimators_unfitted": "it expects scikit-learn's own NotFittedError, and we do not import scikit-learn",
        "check_sample_weight_equivalence_on_dense_data": "on its 15 samples, rounding decides ties and zero distances",
    }
    # A small map keeps the fifty checks quick.
    estimator = engine(3, **({"max_nodes": 12} if "max_nodes" in engine().get_params() else {}))
    results = check_estimator(estimator, expected_failed_checks=expected)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_pickle_round_trip(fitted):
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(X), fitted.predict_proba(X))


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_oversized_parameters_are_rejected_before_allocation():
    code = """
import resource
from brainlvq import InputError
from brainlvq.algorithms import FMIG, FuzzyCMeans, split_prototypes, sweep_clusters
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
X = [[0], [1], [2]]
for attempt in (
    lambda: FuzzyCMeans(10**10).fit(X),
    lambda: FMIG(2, max_nodes=10**10).fit(X),
    lambda: split_prototypes(X, 10**10),
    lambda: sweep_clusters(FuzzyCMeans(), X, range(2, 10**10)),
):
    try:
        attempt()
    except InputError as error:
        print(error)
"""
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.split(" to ")[1].split(",")[0] for line in lines] == ["256", "1024", "256", "254"]


def test_fitting_imports_neither_scikit_learn_nor_scipy():
    code = (
        "import sys; from brainlvq.algorithms import FMIG; FMIG(2).fit([[0], [1], [5]]);"
        "sys.exit(bool({'sklearn', 'scipy'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_data_frame_columns_must_match_those_of_fit(engine):
    estimator = engine(3, max_iter=3)
    check_dataframe_column_names_consistency(engine.__name__, estimator)
    table = pd.DataFrame(X, columns=["T1", "T2", "FLAIR"])
    assert estimator.fit(table).feature_names_in_.tolist() == ["T1", "T2", "FLAIR"]
    assert_array_equal(estimator.predict(X), estimator.predict(table))
    with pytest.raises(InputError, match="same order"):
        validity_indexes(estimator, table[["T2", "T1", "FLAIR"]])
    assert not hasattr(estimator.fit(pd.DataFrame(X)), "feature_names_in_")


@pytest.mark.parametrize("estimator", [FuzzyCMeans(), GSOM(max_nodes=12)])
def test_sweep_keeps_feature_names(estimator):
    sweep = sweep_clusters(estimator, pd.DataFrame(X, columns=["T1", "T2", "FLAIR"]), [2, 3])
    assert sweep.estimator.feature_names_in_.tolist() == ["T1", "T2", "FLAIR"]
