import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs

from brainlvq import InputError
from brainlvq.algorithms import split_prototypes

X, _, CENTERS = make_blobs(900, 3, centers=9, cluster_std=0.3, random_state=0, return_centers=True)


def test_first_prototype_is_weighted_mean():
    weights = np.linspace(0, 1, len(X))
    assert_allclose(split_prototypes(X, 1, weights)[0], np.average(X, axis=0, weights=weights))


@pytest.mark.parametrize("count", range(1, 12))
def test_codebooks_are_nested(count):
    before, after = split_prototypes(X, count), split_prototypes(X, count + 1)
    assert (before != after[:-1]).any(axis=1).sum() == 1


def test_cluster_with_largest_summed_error_is_split():
    data = np.array([0, 2] * 10 + [100, 104], float)[:, None]
    assert_allclose(split_prototypes(data, 3).ravel(), [0, 102, 2], atol=1e-9)


def test_every_group_gets_prototype():
    assert cdist(CENTERS, split_prototypes(X, 9)).min(axis=1).max() < 0.3


def test_few_outliers_do_not_take_first_split():
    random = np.random.default_rng(0)
    data = np.concatenate([random.normal(1, 0.05, 10_000), random.normal(2, 0.05, 10_000), np.full(20, 100)])
    assert_allclose(split_prototypes(data[:, None], 2).ravel(), [1, 2], atol=0.25)


def test_value_missing_from_subsample_gets_prototype():
    data = np.zeros((200_000, 1))
    data[[5, 6], 0] = 1, 2
    assert len(np.unique(split_prototypes(data, 3))) == 3


def test_too_few_distinct_samples_are_rejected():
    with pytest.raises(InputError, match=r"4 clusters.*has 3"):
        split_prototypes(np.tile([[0.1], [0.2], [0.7]], (50, 1)), 4)
