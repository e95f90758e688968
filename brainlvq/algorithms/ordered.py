"""Minimise the reformulation function: the engines of Karayiannis (2000), which differ in rank weights and m."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from brainlvq.algorithms.checks import check_count, check_finite, check_m, check_matrix, check_number, check_seed
from brainlvq.algorithms.competition import accumulate_weighted_sums, orness, rank_weights
from brainlvq.algorithms.distances import assign_samples, compute_squared_separations
from brainlvq.algorithms.estimator import Estimator
from brainlvq.algorithms.samples import Samples
from brainlvq.algorithms.splitting import split_exactly
from brainlvq.errors import InputError

MIN_TOLERANCE = {"float32": 1e-4, "float64": 1e-8}  # about the square root of each type's rounding error

_COLLAPSE_RATIO = 0.01  # two prototypes coincide if their distance is under this fraction of the cluster's RMS radius


@dataclass(frozen=True)
class DescentResult:
    prototypes: np.ndarray
    objectives: np.ndarray  # R before each step
    converged: bool


def run_descent(
    samples: Samples, prototypes: np.ndarray, weights: np.ndarray, schedule: Sequence[float], max_iter: int, tol: float
) -> DescentResult:
    """Iterate once at each m of `schedule`, then at the last until no prototype moves by `tol` × the RMS radius.

    The paper's learning rate, 1 / Σ_i a_ij, moves each prototype to the mean of the samples weighted by a.
    """
    objectives, converged, rms_radius = [], False, samples.compute_rms_radius()
    current = samples.reduce_precision()
    for step in range(max_iter):
        sums, objective = accumulate_weighted_sums(current, prototypes, weights, schedule[min(step, len(schedule) - 1)])
        objectives.append(objective)
        previous, prototypes = prototypes, _update_prototypes(current, sums)
        max_shift = np.sqrt(np.square(prototypes - previous).sum(axis=1).max())
        converged = step >= len(schedule) - 1 and max_shift <= tol * rms_radius
        if converged and tol > 0:
            break
        if max_shift <= MIN_TOLERANCE["float32"] * rms_radius:
            current = samples
    return DescentResult(prototypes, np.array(objectives), bool(converged))


def _update_prototypes(samples: Samples, sums: np.ndarray) -> np.ndarray:
    """Return the weighted means. A prototype of zero weight moves to the sample of largest error, which lowers R."""
    has_weight = sums[:, -1] > np.finfo(samples.augmented.dtype).tiny
    means = sums[:, :-1] / np.where(has_weight, sums[:, -1], 1)[:, None]
    for empty_index in np.flatnonzero(~has_weight):
        means[empty_index] = find_max_error_sample(samples, means[has_weight])
        has_weight[empty_index] = True
    return means


def find_max_error_sample(samples: Samples, prototypes: np.ndarray) -> np.ndarray:
    """Return the sample that contributes most to the squared error."""
    (squared,), _ = assign_samples(samples, prototypes)
    return samples.points[:, (squared * samples.weights).argmax()]


def has_collapsed(samples: Samples, prototypes: np.ndarray) -> bool:
    """Return whether two prototypes coincide, as they do at a large m in many dimensions."""
    if len(prototypes) < 2:
        return False
    (squared,), (nearest,) = assign_samples(samples.subsample(2000), prototypes)
    variances = np.bincount(nearest, squared, len(prototypes)) / np.bincount(nearest, None, len(prototypes)).clip(1)
    return bool((compute_squared_separations(prototypes) <= _COLLAPSE_RATIO**2 * variances).any())


class PrototypeEngine(Estimator):
    """Base class of the engines that minimise the reformulation function from initial prototypes."""

    m: float
    init: str | ArrayLike
    max_iter: int
    tol: float | None

    weights_: np.ndarray
    orness_: float

    @abstractmethod
    def _get_rank_weights(self) -> np.ndarray: ...

    def _get_m_schedule(self) -> list[float]:
        return [check_m(self.m)]

    def fit_prototypes(self, samples: Samples) -> DescentResult:
        """Run the descent of `fit` without modifying the estimator or checking for collapse."""
        weights, schedule = self._get_rank_weights(), self._get_m_schedule()
        max_iter = check_count(self.max_iter, "max_iter")
        tol = MIN_TOLERANCE[samples.augmented.dtype.name] if self.tol is None else check_number(self.tol, "tol", 0)
        return run_descent(samples, self._initialize_prototypes(samples), weights, schedule, max_iter, tol)

    def _fit(self, samples: Samples) -> str | None:
        descent = self.fit_prototypes(samples)
        collapsed = has_collapsed(samples, descent.prototypes)
        self.cluster_centers_ = samples.normalization.inverse_transform(descent.prototypes)
        self.objective_history_ = descent.objectives * samples.normalization.scale * samples.normalization.scale
        self.n_iter_, self.converged_ = len(descent.objectives), descent.converged and not collapsed
        self.m_, self.weights_ = self._get_m_schedule()[: self.n_iter_][-1], self._get_rank_weights()
        self.orness_ = orness(self.weights_)
        return (
            f"the fit collapsed: some of its {self.n_clusters} prototypes coincide; use a lower m"
            if collapsed
            else None
        )

    def _initialize_prototypes(self, samples: Samples) -> np.ndarray:
        if not isinstance(self.init, str):
            prototypes = check_matrix(self.init, "init", len(samples.points))
            check_finite(prototypes, "init")
            if len(prototypes) != self.n_clusters:
                raise InputError(f"init has {len(prototypes)} prototypes, but n_clusters is {self.n_clusters}")
            return samples.normalization.transform(prototypes)
        if self.init == "split":
            return split_exactly(samples, self.n_clusters)
        if self.init != "random":
            raise InputError(f"init must be 'split', 'random' or an array, not {self.init!r}")
        rng = check_seed(self.random_state)
        distinct = np.unique(samples.subsample(10_000, rng).points.T, axis=0).astype(np.float64)
        if len(distinct) < self.n_clusters:
            return split_exactly(samples, self.n_clusters)
        return rng.choice(distinct, self.n_clusters, replace=False)


def make_m_schedule(m: float, m_final: float, n_steps: int) -> list[float]:
    """Return `n_steps` values from `m` linearly down to `m_final`. A lower `m` stays fixed."""
    first, last = check_m(m), check_m(m_final, "m_final")
    return np.linspace(min(first, last), first, check_count(n_steps, "n_steps", maximum=100_000))[::-1].tolist()


class OrderedWeightedLVQ(PrototypeEngine):
    """Ordered weighted learning vector quantization (Karayiannis 2000), in which m decreases during the fit.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters, at most 256.
    m : float, default=5
        The initial fuzzifier, above 1 and at most 10.
    m_final : float, default=1.5
        The final fuzzifier. A lower `m` stays fixed.
    n_steps : int, default=15
        The iterations over which m decreases linearly.
    weights : {"linear", "uniform"} or array-like, default="linear"
        The rank weights; see `rank_weights`.
    eliminated : float, optional
        The fraction of ranks without weight; see `rank_weights`.
    init : {"split", "random"} or array-like of shape (n_clusters, n_features), default="split"
        The initial prototypes.
    max_iter : int, default=300
        The iteration limit.
    tol : float or None, default=1e-2
        The fit has converged when, at the final m, no prototype moves by more than this fraction of the data's RMS
        radius. None is 1e-8, or 1e-4 for float32 data. 0 runs every iteration.
    random_state : int, Generator or None, default=0
        The seed of `init="random"`.

    Attributes
    ----------
    weights_ : ndarray of shape (n_clusters,)
        The rank weights.
    orness_ : float
        Their `orness`. For the other attributes see `Estimator`.

    Examples
    --------
    >>> OrderedWeightedLVQ(2).fit([[0.0], [1.0], [10.0], [11.0]]).cluster_centers_.round(2).ravel()
    array([ 0.5, 10.5])
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        m: float = 5.0,
        m_final: float = 1.5,
        n_steps: int = 15,
        weights: str | ArrayLike = "linear",
        eliminated: float | None = None,
        init: str | ArrayLike = "split",
        max_iter: int = 300,
        tol: float | None = 1e-2,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters, self.m, self.m_final, self.n_steps = n_clusters, m, m_final, n_steps
        self.weights, self.eliminated = weights, eliminated
        self.init, self.max_iter, self.tol, self.random_state = init, max_iter, tol, random_state

    def _get_rank_weights(self) -> np.ndarray:
        return rank_weights(self.n_clusters, self.weights, self.eliminated)

    def _get_m_schedule(self) -> list[float]:
        return make_m_schedule(self.m, self.m_final, self.n_steps)


class OrderedWeightedClustering(PrototypeEngine):
    """Ordered weighted clustering (Karayiannis 2000): the update of ordered weighted LVQ at a fixed m.

    `weights=[1]` moves the prototypes as hard c-means does, with the memberships of Minimum FCM.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters, at most 256.
    m : float, default=2
        The fuzzifier, above 1 and at most 10.
    weights : {"linear", "uniform"} or array-like, default="linear"
        The rank weights; see `rank_weights`.
    eliminated : float, optional
        The fraction of ranks without weight; see `rank_weights`.
    init : {"split", "random"} or array-like of shape (n_clusters, n_features), default="split"
        The initial prototypes.
    max_iter : int, default=1000
        The iteration limit.
    tol : float or None, default=None
        The fit has converged when, at the final m, no prototype moves by more than this fraction of the data's RMS
        radius. None is 1e-8, or 1e-4 for float32 data. 0 runs every iteration.
    random_state : int, Generator or None, default=0
        The seed of `init="random"`.

    Attributes
    ----------
    weights_ : ndarray of shape (n_clusters,)
        The rank weights.
    orness_ : float
        Their `orness`. For the other attributes see `Estimator`.

    Examples
    --------
    >>> OrderedWeightedClustering(2, weights=[1]).fit_predict([[0.0], [1.0], [10.0], [11.0]])
    array([0, 0, 1, 1])
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        m: float = 2.0,
        weights: str | ArrayLike = "linear",
        eliminated: float | None = None,
        init: str | ArrayLike = "split",
        max_iter: int = 1000,
        tol: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters, self.m, self.weights, self.eliminated = n_clusters, m, weights, eliminated
        self.init, self.max_iter, self.tol, self.random_state = init, max_iter, tol, random_state

    def _get_rank_weights(self) -> np.ndarray:
        return rank_weights(self.n_clusters, self.weights, self.eliminated)


class FuzzyCMeans(PrototypeEngine):
    """Fuzzy c-means (Bezdek 1981): ordered weighted clustering with equal weights. See `Estimator` for attributes.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters, at most 256.
    m : float, default=2
        The fuzzifier, above 1 and at most 10.
    init : {"split", "random"} or array-like of shape (n_clusters, n_features), default="split"
        The initial prototypes.
    max_iter : int, default=1000
        The iteration limit.
    tol : float or None, default=None
        The fit has converged when, at the final m, no prototype moves by more than this fraction of the data's RMS
        radius. None is 1e-8, or 1e-4 for float32 data. 0 runs every iteration.
    random_state : int, Generator or None, default=0
        The seed of `init="random"`.

    Examples
    --------
    >>> FuzzyCMeans(2).fit_predict([[0.0], [1.0], [10.0], [11.0]])
    array([0, 0, 1, 1])
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        m: float = 2.0,
        init: str | ArrayLike = "split",
        max_iter: int = 1000,
        tol: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters, self.m = n_clusters, m
        self.init, self.max_iter, self.tol, self.random_state = init, max_iter, tol, random_state

    def _get_rank_weights(self) -> np.ndarray:
        return rank_weights(self.n_clusters, "uniform", 0)


class FKCN(PrototypeEngine):
    """The fuzzy Kohonen clustering network (Tsao, Bezdek and Pal 1994): fuzzy c-means with m decreasing toward 1.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters, at most 256.
    m : float, default=2
        The initial fuzzifier, above 1 and at most 10.
    m_final : float, default=1.1
        The final fuzzifier. A lower `m` stays fixed.
    n_steps : int, default=30
        The iterations over which m decreases linearly.
    init : {"split", "random"} or array-like of shape (n_clusters, n_features), default="split"
        The initial prototypes.
    max_iter : int, default=300
        The iteration limit.
    tol : float or None, default=2e-3
        The fit has converged when, at the final m, no prototype moves by more than this fraction of the data's RMS
        radius. None is 1e-8, or 1e-4 for float32 data. 0 runs every iteration.
    random_state : int, Generator or None, default=0
        The seed of `init="random"`.

    Examples
    --------
    >>> FKCN(2).fit_predict([[0.0], [1.0], [10.0], [11.0]])
    array([0, 0, 1, 1])
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        m: float = 2.0,
        m_final: float = 1.1,
        n_steps: int = 30,
        init: str | ArrayLike = "split",
        max_iter: int = 300,
        tol: float | None = 2e-3,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters, self.m, self.m_final, self.n_steps = n_clusters, m, m_final, n_steps
        self.init, self.max_iter, self.tol, self.random_state = init, max_iter, tol, random_state

    def _get_rank_weights(self) -> np.ndarray:
        return rank_weights(self.n_clusters, "uniform", 0)

    def _get_m_schedule(self) -> list[float]:
        return make_m_schedule(self.m, self.m_final, self.n_steps)
