"""Initialise a codebook deterministically by prototype splitting (Karayiannis 2000)."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from brainlvq.algorithms.checks import MAX_CLUSTERS, check_count
from brainlvq.algorithms.samples import Samples
from brainlvq.errors import InputError

_MAX_SAMPLES = 20_000  # more would not change a starting point
_REFINEMENT_STEPS = 5


class Cluster:
    """The samples of one prototype, which is their mean."""

    def __init__(self, points: np.ndarray, weights: np.ndarray) -> None:
        self.points, self.weights = points, weights
        offsets = points - points[:, :1]  # exactly zero for identical points, so that their error is too
        shift = np.einsum("ij,j->i", offsets, weights) / weights.sum()
        offsets -= shift[:, None]
        self.offsets, self.mean = offsets, points[:, 0] + shift
        self.error = float(np.einsum("ij,ij,j->", offsets, offsets, weights))

    @classmethod
    def from_samples(cls, samples: Samples) -> Cluster:
        return cls(samples.points.astype(np.float64), samples.weights.astype(np.float64))

    def bisect(self) -> tuple[Cluster, Cluster]:
        """Split at the mean, across the principal axis, and refine the split by a few iterations of 2-means."""
        moments = self.offsets * self.weights
        axis = np.linalg.eigh(moments @ self.offsets.T)[1][:, -1]
        axis, threshold = axis * np.sign(axis[np.abs(axis).argmax()]), 0.0
        for _ in range(_REFINEMENT_STEPS):
            projections = np.einsum("i,ij->j", axis, self.offsets)
            above = (projections > max(threshold, projections.min())) | (
                projections == projections.max()
            )  # rounding must not leave a side empty
            sides = np.array([~above, above], np.float64)
            lower, upper = np.einsum("sj,ij->si", sides, moments) / np.einsum("sj,j->s", sides, self.weights)[:, None]
            axis, threshold = upper - lower, (upper - lower) @ (upper + lower) / 2
        return self._select_points(~above), self._select_points(above)

    def _select_points(self, mask: np.ndarray) -> Cluster:
        return Cluster(self.points.compress(mask, axis=1), self.weights.compress(mask))


def generate_codebooks(samples: Samples) -> Iterator[np.ndarray]:
    """Yield codebooks of 1, 2, 3… prototypes, until every distinct sample has its own."""
    clusters = [Cluster.from_samples(samples)]
    while True:
        yield np.array([cluster.mean for cluster in clusters])
        worst = max(range(len(clusters)), key=lambda index: clusters[index].error)
        if clusters[worst].error == 0:
            return
        clusters[worst], new = clusters[worst].bisect()
        clusters.append(new)


def split_up_to(samples: Samples, count: int) -> np.ndarray:
    """Return `count` normalised prototypes, or fewer if there are fewer distinct samples."""
    *_, prototypes = islice(generate_codebooks(samples.subsample(_MAX_SAMPLES)), count)
    if len(prototypes) < count and len(samples) > _MAX_SAMPLES:  # the subsample missed rare values
        *_, prototypes = islice(generate_codebooks(samples), count)
    return prototypes


def split_exactly(samples: Samples, count: int) -> np.ndarray:
    """Return `count` normalised prototypes, or raise InputError."""
    prototypes = split_up_to(samples, count)
    if len(prototypes) < count:
        raise InputError(f"{count} clusters need as many distinct samples, but the data has {len(prototypes)}")
    return prototypes


def split_prototypes(X: ArrayLike, n: int, sample_weight: ArrayLike | None = None) -> np.ndarray:
    """Build a codebook by repeatedly splitting the prototype with the largest sum of squared errors.

    The first prototype is the mean. The codebook for n + 1 is that for n, with one prototype moved and one added.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The samples.
    n : int
        The number of prototypes, at most 256 and at most the number of distinct samples.
    sample_weight : array-like of shape (n_samples,), optional
        Non-negative weights.

    Returns
    -------
    ndarray of shape (n, n_features)
        The prototypes, in the units of X.

    Examples
    --------
    >>> split_prototypes([[0.0], [2.0], [10.0], [12.0]], 2)
    array([[ 1.],
           [11.]])
    """
    n = check_count(n, "n", maximum=MAX_CLUSTERS)
    samples = Samples.from_array(X, sample_weight)
    return samples.normalization.inverse_transform(split_exactly(samples, n))
