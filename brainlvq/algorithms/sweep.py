"""Select the number of clusters by the six validity indexes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from brainlvq.algorithms import validity
from brainlvq.algorithms.checks import MAX_CLUSTERS, check_count, check_matrix, check_seed, check_weights
from brainlvq.algorithms.distances import map_distances, rank_nearest
from brainlvq.algorithms.estimator import Estimator
from brainlvq.algorithms.maps import GrowingMap
from brainlvq.algorithms.ordered import PrototypeEngine
from brainlvq.algorithms.samples import Samples
from brainlvq.algorithms.splitting import split_up_to
from brainlvq.algorithms.validity import Partition
from brainlvq.errors import FitError, InputError

HIGHEST_IS_BEST = {"SVI": False, "XBI": False, "PCAESN": True, "VOS": False, "Dunn": True, "FVINOS": False}

_INDEX_WEIGHTS = {
    "SVI": 4,
    "XBI": 4,
    "VOS": 4,
    "PCAESN": 1,
    "Dunn": 1,
    "FVINOS": 1,
}  # the first three are right far more often
_INCREASE_WEIGHT = 1.5
_SAMPLE_COUNT = 2000  # enough for about twenty centres
_DUNN_SAMPLE_COUNT = 1000
_NOISE_FRACTION = 0.1
_COARSE_TOL = 3e-3


@dataclass(frozen=True)
class Sweep:
    """The result of `sweep_clusters`.

    Attributes
    ----------
    candidates : tuple of int
        The cluster counts that were scored, in ascending order.
    indexes : dict of str to ndarray of shape (n_candidates,)
        The values of each index.
    scores : ndarray of shape (n_candidates,)
        The indexes combined. Lowest is best.
    best : int
        The selected count.
    estimator : Estimator
        Fitted to all the data with `best` clusters.
    fewest : int
        The smallest count that could be selected.
    """

    candidates: tuple[int, ...]
    indexes: dict[str, np.ndarray]
    scores: np.ndarray
    best: int
    estimator: Estimator
    fewest: int

    @property
    def choices(self) -> dict[str, int]:
        """The cluster count that each index would select by itself."""
        return {
            name: self.candidates[values.argmax() if HIGHEST_IS_BEST[name] else values.argmin()]
            for name, values in self.indexes.items()
        }

    def as_dict(self) -> dict[str, Any]:
        """Return the sweep as JSON values. An infinite index is None."""
        return {
            "best": self.best,
            "fewest": self.fewest,
            "candidates": list(self.candidates),
            "indexes": {name: [_to_json_value(value) for value in values] for name, values in self.indexes.items()},
            "highest_is_best": [name for name, highest in HIGHEST_IS_BEST.items() if highest],
            "choices": self.choices,
            "scores": [_to_json_value(score) for score in self.scores],
        }


def sweep_clusters(
    estimator: Estimator,
    X: ArrayLike,
    candidates: Iterable[int] = range(2, 11),
    sample_weight: ArrayLike | None = None,
    fewest: int = 2,
) -> Sweep:
    """Select the number of clusters, and fit the engine with it.

    Partitions are scored on a seeded subsample without its sparsest tenth, so that noise gets no cluster. A map is
    trained once.

    Parameters
    ----------
    estimator : Estimator
        The engine and its parameters. It is not modified.
    X : array-like of shape (n_samples, n_features)
        The samples.
    candidates : iterable of int, default=range(2, 11)
        Counts from 2 to 254. Those for which X has too few distinct samples are omitted.
    sample_weight : array-like of shape (n_samples,), optional
        Non-negative weights.
    fewest : int, default=2
        Smaller candidates are scored and reported, but not selected.

    Returns
    -------
    Sweep

    Examples
    --------
    >>> from brainlvq.algorithms import FuzzyCMeans
    >>> X = np.random.default_rng(0).normal(size=(300, 2)) + np.repeat([[0, 0], [8, 0], [0, 8]], 100, axis=0)
    >>> sweep_clusters(FuzzyCMeans(), X, range(2, 7)).best
    3
    """
    sample = _remove_noise(_draw_subsample(check_matrix(X), sample_weight, estimator.random_state))
    counts = _select_feasible_candidates(candidates, sample)
    fitted_counts = range(counts[0], counts[-1] + 3)  # a score looks one count ahead, and XBI and FVINOS one more
    if isinstance(estimator, GrowingMap):
        estimator = _clone_estimator(estimator, n_clusters=fitted_counts[-1]).fit(X, sample_weight=sample_weight)
    indexes = _compute_indexes([Partition(sample, _fit_centers(estimator, sample, count)) for count in fitted_counts])
    candidate_indices = np.array(counts) - counts[0]
    scores, indexes = (
        _combine_indexes(indexes)[candidate_indices],
        {name: values[candidate_indices] for name, values in indexes.items()},
    )
    fewest = min(max(fewest, counts[0]), counts[-1])
    allowed = np.where(np.array(counts) >= fewest, scores, np.inf)
    while True:
        best = counts[allowed.argmin()]
        try:
            return Sweep(counts, indexes, scores, best, _fit_cluster_count(best, estimator, X, sample_weight), fewest)
        except FitError:  # its prototypes coincide on all the data, so the next best is tried
            scores[allowed.argmin()] = allowed[allowed.argmin()] = np.inf
            if np.isinf(allowed).all():
                raise


def validity_indexes(estimator: Estimator, X: ArrayLike) -> dict[str, float | None]:
    """Compute the six validity indexes of one fit, on a seeded subsample of 2,000.

    Parameters
    ----------
    estimator : Estimator
        A fitted engine.
    X : array-like of shape (n_samples, n_features)
        The samples.

    Returns
    -------
    dict of str to float or None
        SVI, XBI, PCAESN, VOS, Dunn and FVINOS, with None for an undefined one. VOS is the unnormalised ratio of overlap
        to separation, and so is not comparable with a sweep's.

    Examples
    --------
    >>> from brainlvq.algorithms import FuzzyCMeans
    >>> X = [[0.0], [1.0], [5.0], [7.0]]
    >>> round(validity_indexes(FuzzyCMeans(2).fit(X), X)["Dunn"], 6)
    2.0
    """
    X = estimator._check_samples(X)
    count, sample = len(estimator.cluster_centers_), _draw_subsample(X, None, estimator.random_state)
    values: dict[str, float] = dict.fromkeys(HIGHEST_IS_BEST, np.inf)
    if count > 1:
        partition = Partition(sample, estimator.cluster_centers_)
        values |= _compute_single_partition_indexes(partition)
        values["VOS"] = validity.compute_overlap(partition) / validity.compute_separation(partition)
        try:
            pair = [partition, Partition(sample, _fit_centers(estimator, sample, count + 1))]
            values |= {"XBI": validity.xbi(pair)[0], "FVINOS": validity.fvinos(pair)[0]}
        except InputError, FitError:
            pass  # the data cannot support one more cluster
    return {name: _to_json_value(value) for name, value in values.items()}


def _draw_subsample(X: np.ndarray, sample_weight: ArrayLike | None, random_state: Any) -> np.ndarray:
    rng = check_seed(random_state)
    if sample_weight is not None:
        weights = check_weights(sample_weight, len(X), "sample_weight")
        if np.ptp(weights) > 0:
            return X[rng.choice(len(X), _SAMPLE_COUNT, p=weights / weights.sum())]
    return X if len(X) <= _SAMPLE_COUNT else X[rng.choice(len(X), _SAMPLE_COUNT, replace=False)]


def _remove_noise(sample: np.ndarray) -> np.ndarray:
    """Drop the samples with the largest distance to their k-th nearest neighbour, where k is 1% of the samples."""
    if len(sample) < 100:
        return sample
    points, rank = sample.astype(np.float64), max(4, len(sample) // 100)
    knn_distances = map_distances(lambda squared, _: rank_nearest(squared, rank + 1)[0][-1], points, points)
    knn_distances = knn_distances.round(12).astype(
        np.float32
    )  # so that rounding errors do not decide among tied values
    return sample[knn_distances <= np.sort(knn_distances)[int(len(knn_distances) * (1 - _NOISE_FRACTION))]]


def _select_feasible_candidates(candidates: Iterable[int], sample: np.ndarray) -> tuple[int, ...]:
    counts = sorted({check_count(count, "each candidate", 2, MAX_CLUSTERS - 2) for count in candidates})
    if not counts:
        raise InputError("candidates must not be empty")
    distinct = len(split_up_to(Samples.from_array(sample), counts[-1] + 2))
    if distinct < counts[0] + 2:
        raise InputError(f"scoring {counts[0]} clusters needs {counts[0] + 2} distinct samples, not {distinct}")
    return tuple(count for count in counts if count + 2 <= distinct)


def _clone_estimator(estimator: Estimator, **changes: Any) -> Estimator:
    return type(estimator)(**estimator.get_params() | changes)


def _fit_cluster_count(count: int, estimator: Estimator, X: ArrayLike, sample_weight: ArrayLike | None) -> Estimator:
    if isinstance(estimator, GrowingMap):
        return estimator.reclustered(count)
    return _clone_estimator(estimator, n_clusters=count, init="split").fit_or_fail(X, sample_weight)


def _fit_centers(estimator: Estimator, sample: np.ndarray, count: int) -> np.ndarray:
    """Return the engine's centres for `count` clusters. They may coincide, which the indexes penalise."""
    if isinstance(estimator, GrowingMap):
        return estimator.reclustered(count).cluster_centers_
    engine, samples = (
        _clone_estimator(estimator, n_clusters=count, init="split", tol=_COARSE_TOL),
        Samples.from_array(sample),
    )
    assert isinstance(engine, PrototypeEngine)
    return samples.normalization.inverse_transform(engine.fit_prototypes(samples).prototypes)


def _compute_single_partition_indexes(partition: Partition) -> dict[str, float]:
    return {
        "SVI": validity.svi(partition),
        "PCAESN": validity.pcaesn(partition),
        "Dunn": validity.dunn(partition, _DUNN_SAMPLE_COUNT),
    }


def _compute_indexes(partitions: list[Partition]) -> dict[str, np.ndarray]:
    """Return every index for all but the last partition."""
    single_indexes = [_compute_single_partition_indexes(partition) for partition in partitions[:-1]]
    indexes = {name: np.array([values[name] for values in single_indexes]) for name in single_indexes[0]}
    indexes["XBI"], indexes["FVINOS"] = validity.xbi(partitions), validity.fvinos(partitions)
    indexes["VOS"] = validity.vos(partitions[:-1])
    return {name: indexes[name] for name in HIGHEST_IS_BEST}


def _combine_indexes(indexes: dict[str, np.ndarray]) -> np.ndarray:
    """Return a weighted mean of log indexes minus a multiple of its next increase, for all but the last count.

    The increase distinguishes the true count, after which a real cluster is split, from a smaller one that merely
    groups clusters well. It is capped, since coincident prototypes at the next count would make it infinite.
    """
    positive = indexes | {"VOS": indexes["VOS"] + 0.01}  # it is exactly 0 for any partition with no overlap
    logs = [np.log(positive[name].clip(1e-30, 1e30)) * (-1 if HIGHEST_IS_BEST[name] else 1) for name in _INDEX_WEIGHTS]
    mean_log = np.average(logs, axis=0, weights=list(_INDEX_WEIGHTS.values()))
    return mean_log[:-1] - _INCREASE_WEIGHT * np.minimum(np.diff(mean_log), 1)


def _to_json_value(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
