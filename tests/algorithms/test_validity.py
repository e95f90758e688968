"""The six indexes against slow transcriptions of the paper's appendix, and against outside values."""

from itertools import combinations

import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris

from brainlvq import InputError
from brainlvq.algorithms import FuzzyCMeans, Partition, dunn, fvinos, pcaes, pcaesn, svi, vos, xbi

IRIS = load_iris().data
X, M = IRIS[::2], 1.8
FITS = [FuzzyCMeans(c, m=M).fit(X) for c in range(2, 7)]
PAIRS = [(fit.cluster_centers_, fit.predict_proba(X)) for fit in FITS]
PARTITIONS = [Partition(X, v, u, M) for v, u in PAIRS]


def compute_variation(v, u, i, m):
    return sum(u[k, i] ** m * norm(x - v[i]) ** 2 for k, x in enumerate(X)) / u[:, i].sum()


def compute_min_separation(v, i):
    return min(norm(v[i] - v[k]) for k in range(len(v)) if k != i)


def compute_reference_svi(v, u, omega):
    z, separation = [*v, X.mean(axis=0)], 0
    for j in range(len(z)):
        others = [i for i in range(len(z)) if i != j]
        for i in others:
            mu = 1 / sum((norm(z[j] - z[i]) / norm(z[j] - z[k])) ** omega for k in others)
            separation += (mu ** ((2 + omega) / (2 * omega)) * norm(z[j] - z[i])) ** 2
    return sum(compute_variation(v, u, i, M) for i in range(len(v))) / separation


def compute_reference_pcaesn(v, u):
    c = len(v)
    max_size, beta = max(sum(u[:, i] ** 2) for i in range(c)), sum(norm(a - v.mean(axis=0)) ** 2 for a in v) / c
    return (
        0.5
        + sum(sum(u[:, i] ** 2) / max_size - np.exp(-(compute_min_separation(v, i) ** 2) / beta) for i in range(c))
        / c
        / 2
    )


def compute_reference_dunn(u):
    pairs = [(norm(X[a] - X[b]), u[a].argmax() == u[b].argmax()) for a, b in combinations(range(len(X)), 2)]
    return min(d for d, same in pairs if not same) / max(d for d, same in pairs if same)


def compute_reference_xbi(partition_index):
    dw = [max(compute_variation(v, u, i, 2) for i in range(len(v))) for v, u in PAIRS]
    v = PAIRS[partition_index][0]
    return (dw[partition_index] + max(dw[k] - dw[k + 1] for k in range(partition_index, len(dw) - 1))) / min(
        compute_min_separation(v, i) ** 2 for i in range(len(v))
    )


def compute_reference_fvinos(partition_index):
    def compute_max_pair_sum(step, i):
        v, u = PAIRS[step]
        s = [
            np.mean([u[k, j] ** M * norm(x - v[j]) for k, x in enumerate(X) if u[k].argmax() == j])
            for j in range(len(v))
        ]
        return max(s[i] + s[k] for k in range(len(v)) if k != i)

    def differences(i):
        for step in range(partition_index, len(PAIRS) - 1):
            counterpart = norm(PAIRS[step + 1][0] - PAIRS[step][0][i], axis=1).argmin()
            yield compute_max_pair_sum(step, i) - compute_max_pair_sum(step + 1, counterpart)
            i = counterpart

    v = PAIRS[partition_index][0]
    return np.mean(
        [
            (compute_max_pair_sum(partition_index, i) + max(differences(i))) / compute_min_separation(v, i)
            for i in range(len(v))
        ]
    )


def compute_reference_vos(per_pair):
    overlaps, separations = [], []
    for v, u in PAIRS:
        pairs = list(combinations(range(len(v)), 2))
        weight = [0.1 if top >= 0.8 else 0.4 if top >= 0.7 else 0.7 if top >= 0.6 else 1 for top in u.max(axis=1)]
        total = sum(
            weight[k]
            for p, q in pairs
            for level in (0.1, 0.2, 0.3, 0.4, 0.5)
            for k in range(len(X))
            if u[k, p] >= level and u[k, q] >= level
        )
        overlaps.append(total / (len(pairs) if per_pair else len(v)))
        separations.append(1 - min(max(min(row[p], row[q]) for row in u) for p, q in pairs))
    return (np.array(overlaps) / max(overlaps)) / (np.array(separations) / max(separations))


@pytest.mark.parametrize("partition_index", range(len(PAIRS)))
def test_indexes_of_one_partition_equal_their_formulas(partition_index):
    (v, u), partition = PAIRS[partition_index], PARTITIONS[partition_index]
    assert svi(partition) == pytest.approx(compute_reference_svi(v, u, 2))
    assert svi(partition, omega=3) == pytest.approx(compute_reference_svi(v, u, 3))
    assert pcaesn(partition) == pytest.approx(compute_reference_pcaesn(v, u))
    assert dunn(partition) == pytest.approx(compute_reference_dunn(u))


def test_indexes_of_series_equal_their_formulas():
    assert_allclose(xbi(PARTITIONS), [compute_reference_xbi(partition_index) for partition_index in range(4)])
    assert_allclose(fvinos(PARTITIONS), [compute_reference_fvinos(partition_index) for partition_index in range(4)])
    assert_allclose(vos(PARTITIONS), compute_reference_vos(per_pair=False))
    assert_allclose(vos(PARTITIONS, per_pair=True), compute_reference_vos(per_pair=True))


def test_label_order_does_not_matter():
    random = np.random.default_rng(0)
    shuffled = [Partition(X, v[order], u[:, order], M) for v, u in PAIRS for order in [random.permutation(len(v))]]
    for index in xbi, fvinos, vos:
        assert_allclose(index(shuffled), index(PARTITIONS))
    for index in svi, pcaesn, dunn:
        assert_allclose([*map(index, shuffled)], [*map(index, PARTITIONS)])


@pytest.mark.parametrize(("c", "expected"), [(2, 1.574101), (3, 1.436056)])
def test_pcaes_on_iris(c, expected):
    assert pcaes(Partition(IRIS, FuzzyCMeans(c).fit(IRIS).cluster_centers_)) == pytest.approx(expected, abs=1e-6)


def test_dunn_of_three_means_on_iris():
    centers = KMeans(3, n_init=10, random_state=0).fit(IRIS).cluster_centers_
    assert dunn(Partition(IRIS, centers)) == pytest.approx(0.0988073933, abs=1e-10)


def test_svi_is_continuous_where_centre_meets_mean():
    data = np.array([[-5.0], [-3.0], [-1.0], [1.0], [3.0], [5.0]])
    assert svi(Partition(data, [[-4], [0], [4]])) == pytest.approx(svi(Partition(data, [[-4], [1e-7], [4]])))


def test_coincident_centres_give_infinite_index():
    series = [Partition(X, X[[0, 0]]), Partition(X, X[[0, 30, 60]])]
    assert xbi(series)[0] == fvinos(series)[0] == np.inf


def test_unusable_partitions_are_rejected():
    with pytest.raises(InputError, match="at least 2"):
        Partition(X, X[:1])
    with pytest.raises(InputError, match="shape"):
        Partition(X, PAIRS[0][0], PAIRS[0][1].T)
    with pytest.raises(InputError, match=r"\[2, 4, 6\]"):
        xbi(PARTITIONS[::2])
