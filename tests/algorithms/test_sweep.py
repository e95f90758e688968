import json

import numpy as np
import pytest
from mixtures import make_mixture
from numpy.testing import assert_array_equal
from sklearn.datasets import make_blobs

from brainlvq import InputError
from brainlvq.algorithms import (
    FKCN,
    FMIG,
    GSOM,
    MIGSOM,
    FuzzyCMeans,
    GrowingMap,
    OrderedWeightedClustering,
    OrderedWeightedLVQ,
    Partition,
    svi,
    sweep_clusters,
    validity_indexes,
)

X = make_blobs(400, centers=[[0, 0], [7, 0], [0, 7], [8, 8]], random_state=0)[0]
NAMES = ["SVI", "XBI", "PCAESN", "VOS", "Dunn", "FVINOS"]
parametrize_engines = pytest.mark.parametrize(
    "engine", [OrderedWeightedLVQ, OrderedWeightedClustering, FuzzyCMeans, FKCN, FMIG, MIGSOM, GSOM]
)


@parametrize_engines
def test_every_engine_finds_count_and_is_fitted_there(engine):
    given = engine()
    sweep = sweep_clusters(given, X, range(3, 9))
    assert sweep.best == sweep.estimator.n_clusters == 4
    assert_array_equal(sweep.estimator.labels_, engine(4).fit(X).labels_)
    assert vars(given) == vars(engine())
    serialised = json.loads(json.dumps(sweep.as_dict(), allow_nan=False))
    assert {name: len(values) for name, values in serialised["indexes"].items()} == dict.fromkeys(NAMES, 6)


def test_count_of_noisy_overlapping_mixtures_is_found_nine_times_in_ten():
    cases = map(make_mixture, range(14))  # each count twice; scripts/experiment_indexes.py runs 100
    right = [sweep_clusters(OrderedWeightedLVQ(), data, range(2, 11)).best == truth.max() + 1 for data, truth in cases]
    assert np.mean(right) >= 0.9


def test_map_is_trained_once(monkeypatch):
    fits, fit = [], GrowingMap._fit
    monkeypatch.setattr(GrowingMap, "_fit", lambda self, samples: fits.append(fit(self, samples)))
    sweep_clusters(MIGSOM(), X, range(2, 9))
    assert len(fits) == 1


def test_only_candidates_are_selected():
    sweep = sweep_clusters(FuzzyCMeans(), X, [7, 5])
    assert (sweep.candidates, sweep.best) == ((5, 7), 5)


def test_zero_weight_samples_are_ignored():
    assert sweep_clusters(FuzzyCMeans(), X, range(2, 7), sample_weight=X.sum(axis=1) < 11).best == 3


def test_counts_below_fewest_are_scored_but_not_selected():
    blobs = np.random.default_rng(0).normal(size=(300, 2)) + np.repeat([[0, 0], [8, 0], [0, 8]], 100, axis=0)
    sweep = sweep_clusters(FuzzyCMeans(), blobs, range(2, 7), fewest=5).as_dict()
    assert sweep["best"] >= sweep["fewest"] == 5 and sweep["choices"]["SVI"] == 3


def test_count_whose_fit_collapses_is_not_selected():
    cloud = np.random.default_rng(0).normal(size=(400, 8)) + 12 * (np.arange(400) % 2)[:, None]
    assert sweep_clusters(FuzzyCMeans(), cloud, range(2, 8)).best == 2


@parametrize_engines
def test_candidates_beyond_distinct_samples_are_omitted(engine):
    sweep = sweep_clusters(engine(), np.tile([0, 1, 10, 11, 20, 21, 22], 50)[:, None], range(3, 17))
    assert (sweep.candidates, sweep.best) == ((3, 4, 5), 3)


@pytest.mark.parametrize("candidates", [[], [1, 2], [2.5], [10**9], [399]])
def test_invalid_candidates_are_rejected(candidates):
    with pytest.raises(InputError, match="candidate"):
        sweep_clusters(FuzzyCMeans(), X, candidates)


@parametrize_engines
def test_indexes_of_one_fit_prefer_true_count(engine):
    fitted = engine(4).fit(X)
    right, wrong = validity_indexes(fitted, X), validity_indexes(engine(6).fit(X), X)
    assert list(right) == NAMES
    assert right["SVI"] == pytest.approx(svi(Partition(X, fitted.cluster_centers_)))
    assert all((right[name] > wrong[name]) == (name in ("PCAESN", "Dunn")) for name in NAMES)


def test_undefined_indexes_are_none():
    assert validity_indexes(FuzzyCMeans(1).fit(X), X) == dict.fromkeys(NAMES)
    values = validity_indexes(FuzzyCMeans(2).fit(X[:2]), X[:2])
    assert values["XBI"] is None and values["PCAESN"] > 0.9
