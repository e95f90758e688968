"""Compute rank weights, memberships, competition functions and the reformulation function (Karayiannis 2000).

With d the squared distances, [l] a sample's l-th nearest prototype and w the rank weights:

    R = mean_i (Σ_l w_l d_i[l]^(1/(1−m)))^(1−m)
    u_i[j] = (1/c) / Σ_l w_l (d_i[j] / d_i[l])^(1/(m−1))
    a_i[j] = w_j (c u_i[j])^m

All are computed from the ratios d_min / d, which cannot overflow. Equal weights give fuzzy c-means.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from brainlvq.algorithms.checks import MAX_CLUSTERS, check_count, check_m, check_matrix, check_number, check_weights
from brainlvq.algorithms.distances import Codebook, map_distances, rank_nearest
from brainlvq.algorithms.samples import Normalization, Samples, sum_chunks
from brainlvq.errors import InputError


def rank_weights(n_clusters: int, weights: str | ArrayLike = "linear", eliminated: float | None = None) -> np.ndarray:
    """Compute the weight of each rank of a sample's prototypes, nearest first.

    Parameters
    ----------
    n_clusters : int
        The number of prototypes c, at most 256.
    weights : {"linear", "uniform"} or array-like, default="linear"
        A family (the paper's eq. 21 and 19), or a non-increasing vector, which is scaled and padded with zeros.
    eliminated : float, optional
        The fraction ρ: a family keeps the nearest max(1, c − ⌊ρc⌋) ranks. By default it keeps a quarter of the ranks,
        but at least two and at most four.

    Returns
    -------
    ndarray of shape (n_clusters,)
        Non-increasing weights that sum to 1.

    Examples
    --------
    >>> rank_weights(5, "linear", eliminated=0.2)
    array([0.4, 0.3, 0.2, 0.1, 0. ])
    >>> rank_weights(3, [3, 1])
    array([0.75, 0.25, 0.  ])
    """
    n_clusters = check_count(n_clusters, "n_clusters", maximum=MAX_CLUSTERS)
    if not isinstance(weights, str):
        active_weights = _check_weight_vector(weights, n_clusters)
    elif weights == "linear":
        active_weights = np.arange(_count_active_ranks(n_clusters, eliminated), 0, -1.0)
    elif weights == "uniform":
        active_weights = np.ones(_count_active_ranks(n_clusters, eliminated))
    else:
        raise InputError(f"weights must be 'linear', 'uniform' or a vector, not {weights!r}")
    return np.concatenate([active_weights / active_weights.sum(), np.zeros(n_clusters - len(active_weights))])


def orness(weights: ArrayLike) -> float:
    """Measure how much rank weights favour the nearest prototype.

    Parameters
    ----------
    weights : array-like of shape (n_clusters,)
        Non-increasing rank weights.

    Returns
    -------
    float
        From 1/2 for equal weights to 1 for (1, 0, …).

    Examples
    --------
    >>> orness([0.5, 0.5, 0.0])
    0.75
    """
    count = np.size(weights)
    return float(rank_weights(count, weights) @ np.linspace(1, 0, count))


def _count_active_ranks(n_clusters: int, eliminated: float | None) -> int:
    if eliminated is None:
        return min(n_clusters, max(2, min(4, n_clusters // 4)))
    fraction = check_number(eliminated, "eliminated", 0, 1)
    return max(1, n_clusters - math.floor(fraction * n_clusters + 1e-9))  # 0.29 × 100 is 28.999… in floating point


def _check_weight_vector(weights: ArrayLike, n_clusters: int) -> np.ndarray:
    vector = check_weights(weights, np.asarray(weights, dtype=object).size or 1, "weights")
    if (np.diff(vector) > 0).any():
        raise InputError(f"weights must not rise from one rank to the next, as {vector.tolist()} does")
    vector = vector[vector > 0]
    if len(vector) > n_clusters:
        raise InputError(f"weights has {len(vector)} non-zero values, but there are only {n_clusters} clusters")
    return vector / vector[0]


class Competition(NamedTuple):
    """Up to the constant w_1^(1−m), a is `affinity * sample_factor`, and a sample's term of R is `cost`."""

    affinity: np.ndarray  # (prototypes, samples)
    sample_factor: np.ndarray  # (samples,), separate, as it is cheaper to apply to the samples
    cost: np.ndarray  # (samples,)


def compute_competition(squared: np.ndarray, weights: np.ndarray, m: float) -> Competition:
    """Return the competition for one chunk from its (prototypes, samples) squared distances, which it overwrites."""
    if weights[0] == weights[-1]:  # the order does not matter, so nothing is ranked
        return _compute_ranked_competition(squared, squared.min(axis=0), None, m)
    active_weights = (weights[weights > 0] / weights[0]).astype(squared.dtype)
    ranked, rows = rank_nearest(squared, len(active_weights))
    affinity, sample_factor, cost = _compute_ranked_competition(ranked, ranked[0].copy(), active_weights, m)
    rows *= squared.shape[1]
    rows += np.arange(squared.shape[1])
    squared.fill(0)
    squared.reshape(-1)[rows] = affinity
    return Competition(squared, sample_factor, cost)


def _compute_ranked_competition(
    squared: np.ndarray, nearest: np.ndarray, weights: np.ndarray | None, m: float
) -> Competition:
    ratio = np.divide(nearest, squared, out=squared)
    closeness = raise_to_power(ratio, 1 / (m - 1))
    if weights is not None:
        closeness = closeness * weights[:, None]
    inverse_total = 1 / (np.ones(len(closeness), closeness.dtype) @ closeness)  # twice as fast as `sum`
    ratio *= closeness  # closeness^m, as m/(m−1) = 1 + 1/(m−1)
    relative_cost = raise_to_power(inverse_total, m - 1)
    return Competition(ratio, relative_cost * inverse_total, relative_cost * nearest)


def raise_to_power(base: np.ndarray, exponent: float) -> np.ndarray:
    """Return `base ** exponent` for a positive base, faster than np.power. An exponent of 1 returns `base` itself."""
    integer_exponent = round(exponent)
    if 1 <= integer_exponent <= 32 and abs(exponent - integer_exponent) < 1e-12:
        result = base
        for bit in f"{integer_exponent:b}"[1:]:
            result = np.square(result, out=None if result is base else result)
            if bit == "1":
                result *= base
        return result
    result = np.log(base)  # np.power is several times slower wherever its result underflows
    result *= exponent
    return np.exp(result, out=result)


def compute_fuzzy_partition(squared: np.ndarray, m: float) -> np.ndarray:
    """Return (prototypes, samples) memberships scaled to sum to 1, which for any rank weights are those of FCM."""
    closeness = raise_to_power(squared.min(axis=0) / squared, 1 / (m - 1))
    closeness /= closeness.sum(axis=0)
    return closeness


def accumulate_weighted_sums(
    samples: Samples, prototypes: np.ndarray, weights: np.ndarray, m: float
) -> tuple[np.ndarray, float]:
    """Return a row (Σ a x, Σ a) for each prototype, up to a common factor, and R, in one pass over the data."""
    codebook = Codebook(prototypes, samples.augmented.dtype)

    def accumulate(augmented: np.ndarray, sample_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        affinity, sample_factor, cost = compute_competition(codebook.compute_squared_distances(augmented), weights, m)
        sample_factor *= sample_weights
        return ((augmented[:-1] * sample_factor) @ affinity.T).T, cost @ sample_weights

    sums, costs = zip(*samples.map_chunks(accumulate, len(prototypes)), strict=True)
    return sum_chunks(sums), float(sum_chunks(costs) / samples.total_weight * weights[0] ** (1 - m))


def memberships(X: ArrayLike, prototypes: ArrayLike, m: float = 2.0, weights: ArrayLike | None = None) -> np.ndarray:
    """Compute the membership u of each sample in each prototype's cluster.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The samples.
    prototypes : array-like of shape (n_prototypes, n_features)
        The codebook.
    m : float, default=2
        The fuzzifier, above 1 and at most 10.
    weights : array-like, optional
        Non-increasing rank weights, nearest first, as for `rank_weights`. The default is equal weights.

    Returns
    -------
    ndarray of shape (n_samples, n_prototypes)
        Rows sum to 1 for equal `weights`, and otherwise to less.

    Examples
    --------
    >>> memberships([[1.0]], [[0.0], [3.0]]).round(3)
    array([[0.8, 0.2]])
    """
    m, ranks = check_m(m), _resolve_rank_weights(prototypes, weights)

    def process_chunk(squared: np.ndarray, _: Normalization) -> np.ndarray:
        partition = compute_fuzzy_partition(squared, m)
        return (partition / (len(ranks) * ranks.astype(squared.dtype) @ np.sort(partition, axis=0)[::-1])).T

    return map_distances(process_chunk, X, prototypes)


def competition_functions(
    X: ArrayLike, prototypes: ArrayLike, m: float = 2.0, weights: ArrayLike | None = None
) -> np.ndarray:
    """Compute the competition functions a, which weight each sample in each prototype's update.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The samples.
    prototypes : array-like of shape (n_prototypes, n_features)
        The codebook.
    m : float, default=2
        The fuzzifier, above 1 and at most 10.
    weights : array-like, optional
        Non-increasing rank weights, nearest first, as for `rank_weights`. The default is equal weights.

    Returns
    -------
    ndarray of shape (n_samples, n_prototypes)
        The gradient of `reformulation` at prototype j is −(2 / n_samples) Σ_i a_ij (x_i − v_j).

    Examples
    --------
    >>> competition_functions([[1.0]], [[0.0], [3.0]]).round(2)
    array([[1.28, 0.08]])
    """
    m, ranks = check_m(m), _resolve_rank_weights(prototypes, weights)

    def process_chunk(squared: np.ndarray, _: Normalization) -> np.ndarray:
        affinity, sample_factor, _cost = compute_competition(squared, ranks, m)
        return (affinity * sample_factor).T * float(ranks[0] ** (1 - m))

    return map_distances(process_chunk, X, prototypes)


def reformulation(
    X: ArrayLike,
    prototypes: ArrayLike,
    m: float = 2.0,
    weights: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """Compute the reformulation function R, which the prototype engines minimise.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The samples.
    prototypes : array-like of shape (n_prototypes, n_features)
        The codebook.
    m : float, default=2
        The fuzzifier, above 1 and at most 10.
    weights : array-like, optional
        Non-increasing rank weights, nearest first, as for `rank_weights`. The default is equal weights.
    sample_weight : array-like of shape (n_samples,), optional
        Non-negative weights.

    Returns
    -------
    float
        The mean over samples of an ordered weighted generalised mean of squared distances, in squared units of X.

    Examples
    --------
    >>> round(reformulation([[1.0]], [[0.0], [3.0]], weights=[1, 0]), 6)
    1.0
    """
    m, ranks = check_m(m), _resolve_rank_weights(prototypes, weights)
    costs = map_distances(
        lambda squared, normalization: (
            compute_competition(squared, ranks, m).cost.astype(np.float64) * normalization.scale**2
        ),
        X,
        prototypes,
    )
    if sample_weight is not None:
        sample_weight = check_weights(sample_weight, len(costs), "sample_weight")
    return float(np.average(costs, weights=sample_weight) * ranks[0] ** (1 - m))


def _resolve_rank_weights(prototypes: ArrayLike, weights: ArrayLike | None) -> np.ndarray:
    count = len(check_matrix(prototypes, "prototypes"))
    return rank_weights(count, np.ones(count) if weights is None else weights)
