"""Compute the six validity indexes in the appendix of Tlili et al. (2015), whose equation numbers are cited.

SVI, PCAESN and Dunn score one partition. XBI, FVINOS and VOS compare several of the same data. An index that divides
by the distance between two centres is infinite where they coincide.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from brainlvq.algorithms.checks import check_finite, check_m, check_matrix, check_number
from brainlvq.algorithms.competition import compute_fuzzy_partition
from brainlvq.algorithms.distances import (
    Codebook,
    compute_squared_distances,
    compute_squared_separations,
    map_distances,
)
from brainlvq.algorithms.samples import Samples, select_stratified_indices
from brainlvq.errors import InputError

_OVERLAP_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5)


class Partition:
    """A fuzzy partition of samples among at least two centres: the input of the validity indexes.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The samples.
    centers : array-like of shape (n_clusters, n_features)
        The cluster centres.
    memberships : array-like of shape (n_samples, n_clusters), optional
        As `predict_proba` returns them. The default is those of FCM at `m`.
    m : float, default=2
        The fuzzifier.

    Examples
    --------
    >>> Partition([[0.0], [1.0], [5.0]], [[0.5], [6.0]]).labels
    array([0, 0, 1])
    """

    def __init__(self, X: ArrayLike, centers: ArrayLike, memberships: ArrayLike | None = None, m: float = 2.0) -> None:
        self.X = check_matrix(X).astype(np.float64, copy=False)
        self.centers, self.m = check_matrix(centers, "centers").astype(np.float64), check_m(m)
        if len(self.centers) < 2:
            raise InputError("validity indexes need at least 2 clusters")
        squared = map_distances(lambda chunk, normalization: chunk.T * normalization.scale**2, self.X, self.centers)
        self.squared = np.ascontiguousarray(squared.T)  # (clusters, samples), as is u
        self.u = (
            compute_fuzzy_partition(self.squared, self.m)
            if memberships is None
            else self._check_memberships(memberships)
        )

    def _check_memberships(self, memberships: ArrayLike) -> np.ndarray:
        matrix = check_matrix(memberships, "memberships")
        if matrix.shape != self.squared.T.shape:
            raise InputError(f"memberships must have shape {self.squared.T.shape}, not {matrix.shape}")
        check_finite(matrix, "memberships")
        if matrix.min() < 0:
            raise InputError("memberships must not be negative")
        return np.ascontiguousarray(matrix.T, np.float64)

    def __len__(self) -> int:
        return len(self.centers)

    @cached_property
    def labels(self) -> np.ndarray:
        return self.u.argmax(axis=0)

    @cached_property
    def squared_separations(self) -> np.ndarray:
        return compute_squared_separations(self.centers)

    def compute_compactness(self, exponent: float) -> np.ndarray:
        """Return Σ u^exponent d² / Σ u for each cluster (eq. 18), and 0 for an empty one."""
        sizes = np.maximum(self.u.sum(axis=1), np.finfo(float).tiny)
        return np.einsum("ij,ij->i", self.u**exponent, self.squared) / sizes


def svi(partition: Partition, omega: float = 2.0) -> float:
    """Compute the separation validity index (eq. 17–23): compactness over separation.

    Parameters
    ----------
    partition : Partition
        The partition to score.
    omega : float, default=2
        The exponent ω of the memberships among the centres and the data's mean.

    Returns
    -------
    float
        Lowest is best.

    Examples
    --------
    >>> partition = Partition([[0.0], [1.0], [5.0], [7.0]], [[0.5], [6.0]])
    >>> round(svi(partition), 3)
    0.078
    """
    points = np.vstack([partition.centers, partition.X.mean(axis=0)])
    squared = compute_squared_distances(points, points)
    if not squared.any():
        return np.inf
    off_diagonal = np.maximum(
        squared, 1e-30 * squared.max()
    )  # the limit for a centre on the mean: their mutual membership is 1
    np.fill_diagonal(off_diagonal, np.inf)
    closeness = (off_diagonal.min(axis=0) / off_diagonal) ** (check_number(omega, "omega", 0.01, 100) / 2)
    separation = (closeness / closeness.sum(axis=0)) ** ((2 + omega) / omega) * squared
    return float(_divide_or_infinity(partition.compute_compactness(partition.m).sum(), separation.sum()))


def pcaes(partition: Partition) -> float:
    """Compute the partition coefficient and exponential separation (eq. 27–30).

    Parameters
    ----------
    partition : Partition
        The partition to score.

    Returns
    -------
    float
        Between −n_clusters and n_clusters. Highest is best.

    Examples
    --------
    >>> partition = Partition([[0.0], [1.0], [5.0], [7.0]], [[0.5], [6.0]])
    >>> round(pcaes(partition), 2)
    1.91
    """
    sizes = np.square(partition.u).sum(axis=1)
    spread = max(partition.centers.var(axis=0).sum(), np.finfo(float).tiny)
    return float(np.sum(sizes / sizes.max() - np.exp(-partition.squared_separations / spread)))


def pcaesn(partition: Partition) -> float:
    """Compute PCAES normalised to the unit interval (eq. 32).

    Parameters
    ----------
    partition : Partition
        The partition to score.

    Returns
    -------
    float
        Between 0 and 1. Highest is best.

    Examples
    --------
    >>> partition = Partition([[0.0], [1.0], [5.0], [7.0]], [[0.5], [6.0]])
    >>> round(pcaesn(partition), 2)
    0.98
    """
    return 0.5 + pcaes(partition) / (2 * len(partition))


def dunn(partition: Partition, max_samples: int = 5000) -> float:
    """Compute Dunn's index: the minimum distance between clusters over the maximum cluster diameter.

    Parameters
    ----------
    partition : Partition
        The partition to score.
    max_samples : int, default=5000
        The size of the stratified subsample, since the cost is quadratic.

    Returns
    -------
    float
        Highest is best.

    Examples
    --------
    >>> round(dunn(Partition([[0.0], [1.0], [5.0], [7.0]], [[0.5], [6.0]])), 6)
    2.0
    """
    indices = select_stratified_indices(len(partition.X), max_samples)
    indices = indices[np.argsort(partition.labels[indices], kind="stable")]
    samples = Samples.from_array(partition.X[indices])
    ends = np.cumsum(np.bincount(partition.labels[indices])).tolist()
    min_distance, diameter = np.inf, 0.0
    for start, end in pairwise([0, *ends]):
        for first in range(start, end, 64):
            block = Codebook(samples.points[:, first : min(first + 64, end)].T, float)
            squared = block.compute_squared_distances(samples.augmented[:, first:])
            diameter = max(diameter, squared[:, : end - first].max())
            min_distance = min(min_distance, squared[:, end - first :].min(initial=np.inf))
    return float(np.sqrt(min_distance / diameter)) if min_distance < np.inf else 0.0


def xbi(partitions: Sequence[Partition]) -> np.ndarray:
    """Compute the Xie–Beni index as modified in eq. 24–26.

    Parameters
    ----------
    partitions : sequence of Partition
        Partitions of the same data into c, c + 1, … clusters.

    Returns
    -------
    ndarray of shape (len(partitions) - 1,)
        A value for all but the last partition. Lowest is best.

    Examples
    --------
    >>> X = [[0.0], [1.0], [10.0], [11.0], [20.0], [21.0]]
    >>> centers = [[0.5], [15.5]], [[0.5], [10.5], [20.5]], [[0.0], [1.0], [10.5], [20.5]]
    >>> int(xbi([Partition(X, codebook) for codebook in centers]).argmin())  # three clusters
    1
    """
    _check_consecutive(partitions)
    max_compactness = np.array([partition.compute_compactness(2).max() for partition in partitions])
    largest_drop = np.maximum.accumulate(-np.diff(max_compactness)[::-1])[::-1]
    return _divide_or_infinity(
        max_compactness[:-1] + largest_drop,
        np.array([partition.squared_separations.min() for partition in partitions[:-1]]),
    )


def fvinos(partitions: Sequence[Partition]) -> np.ndarray:
    """Compute FVINOS (eq. 42–45). A cluster's counterpart in the next partition is that with the nearest centre.

    Parameters
    ----------
    partitions : sequence of Partition
        Partitions of the same data into c, c + 1, … clusters.

    Returns
    -------
    ndarray of shape (len(partitions) - 1,)
        A value for all but the last partition. Lowest is best.

    Examples
    --------
    >>> X = [[0.0], [1.0], [10.0], [11.0], [20.0], [21.0]]
    >>> centers = [[0.5], [15.5]], [[0.5], [10.5], [20.5]], [[0.0], [1.0], [10.5], [20.5]]
    >>> int(fvinos([Partition(X, codebook) for codebook in centers]).argmin())  # three clusters
    1
    """
    _check_consecutive(partitions)
    sums = [_compute_max_pair_sums(partition) for partition in partitions]
    values, largest_drop = np.empty(len(partitions) - 1), np.full(len(partitions[-1]), -np.inf)
    for index in reversed(range(len(values))):
        counterpart = compute_squared_distances(partitions[index].centers, partitions[index + 1].centers).argmin(axis=1)
        largest_drop = np.maximum(sums[index] - sums[index + 1][counterpart], largest_drop[counterpart])
        values[index] = _divide_or_infinity(
            sums[index] + largest_drop, np.sqrt(partitions[index].squared_separations)
        ).mean()
    return values


def _compute_max_pair_sums(partition: Partition) -> np.ndarray:
    """Return the maximum over k ≠ i of S_i + S_k, where S is the mean of u^m × distance over a cluster's samples."""
    assigned = partition.labels, np.arange(len(partition.X))
    totals = np.bincount(
        assigned[0], partition.u[assigned] ** partition.m * np.sqrt(partition.squared[assigned]), len(partition)
    )
    spreads = totals / np.maximum(np.bincount(assigned[0], minlength=len(partition)), 1)
    second, first = np.sort(spreads)[-2:]
    return spreads + np.where(spreads == first, second, first)


def vos(partitions: Sequence[Partition], per_pair: bool = False) -> np.ndarray:
    """Compute overlap over separation (eq. 33–41), each relative to its maximum among `partitions`.

    Parameters
    ----------
    partitions : sequence of Partition
        Partitions of the same data.
    per_pair : bool, default=False
        Divide the summed overlap by the number of pairs of clusters, as eq. 36 prints it, and not by the number of
        clusters. That favours the most clusters.

    Returns
    -------
    ndarray of shape (len(partitions),)
        Lowest is best.

    Examples
    --------
    >>> X = [[0.0], [1.0], [10.0], [11.0], [20.0], [21.0]]
    >>> centers = [[0.5], [15.5]], [[0.5], [10.5], [20.5]], [[0.0], [1.0], [10.5], [20.5]]
    >>> int(vos([Partition(X, codebook) for codebook in centers]).argmin())  # three clusters
    1
    """
    if not partitions:
        raise InputError("VOS needs at least one partition")
    overlaps = np.array(
        [compute_overlap(partition) * (2 / (len(partition) - 1) if per_pair else 1) for partition in partitions]
    )
    separations = np.array([compute_separation(partition) for partition in partitions])
    return _divide_or_infinity(overlaps / (overlaps.max() or 1), separations / (separations.max() or 1))


def compute_overlap(partition: Partition) -> float:
    """Return eq. 37–39 summed over pairs of clusters, per cluster and sample."""
    vagueness = np.array([1.0, 0.7, 0.4, 0.1])[np.digitize(partition.u.max(axis=0), [0.6, 0.7, 0.8])]
    members = np.array([(partition.u >= level).sum(axis=0) for level in _OVERLAP_LEVELS])
    return float(np.mean(vagueness * (members * (members - 1) // 2).sum(axis=0)) / len(partition))


def compute_separation(partition: Partition) -> float:
    """Return eq. 40–41: one minus the similarity of the two least similar clusters."""
    u = partition.u
    return 1 - float(min(np.minimum(u[:cluster], u[cluster]).max(axis=1).min() for cluster in range(1, len(u))))


def _divide_or_infinity(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.full(np.shape(numerator), np.inf), where=denominator > 0)


def _check_consecutive(partitions: Sequence[Partition]) -> None:
    counts = [len(partition) for partition in partitions]
    if len(counts) < 2 or (np.diff(counts) != 1).any():
        raise InputError(f"this index needs two or more partitions into c, c + 1… clusters, not {counts}")
