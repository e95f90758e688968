"""Grow a map over the data and cluster its nodes by fuzzy c-means: the engines of Tlili et al. (2015)."""

import copy
import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from brainlvq.algorithms.checks import MAX_NODES, check_count, check_m, check_number, check_seed
from brainlvq.algorithms.distances import nearest_prototype
from brainlvq.algorithms.estimator import Estimator
from brainlvq.algorithms.map_training import (
    CRISP,
    Lattice,
    compute_map_errors,
    compute_node_errors,
    grow_at_border,
    grow_in_levels,
    initialize_nodes,
    match_nodes,
    train_epoch,
)
from brainlvq.algorithms.ordered import FuzzyCMeans, find_max_error_sample
from brainlvq.algorithms.samples import Samples
from brainlvq.algorithms.splitting import split_exactly
from brainlvq.errors import FitError

_DEFAULT_MAX_NODES = 100
_SAMPLES_PER_NODE = 30  # enough to tell where the map should grow
_EPOCHS_PER_GROWTH = 2
_ANNEALING_EPOCHS = 20
_DEFAULT_M_FINAL = 1.1
_MIN_CLUSTER_M = 1.01


class GrowingMap(Estimator):
    """Base class of FMIG, MIGSOM and GSOM, which grow and train a map and then cluster its nodes by FCM.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters, at most 256.
    m : float, default=2
        The fuzzifier of FCM on the nodes, above 1 and at most 10.
    max_nodes : int, optional
        From 4 to 1,024. The default is 100, or two for each cluster if that is more.
    spread_factor : float, default=0.95
        Above 0 and at most 1. A lower value stops growth sooner, and 1 always reaches `max_nodes`.
    sigma, sigma_final : float, default=0.7 and 0.4
        The neighbourhood's width in lattice steps, during growth and at the end. A wider one lowers the topographic
        error and raises the quantization error.
    max_iter : int, default=100
        The epoch limit of the last phase, which `n_iter_`, `objective_history_` and `converged_` describe.
    tol : float, default=1e-3
        That phase has converged when an epoch changes the objective by less than this fraction.
    random_state : int, Generator or None, default=0
        The seed of the subsample on which the map grows.

    Attributes
    ----------
    nodes_ : ndarray of shape (n_nodes, n_features)
        The nodes' vectors, in the units of X.
    node_positions_ : ndarray of shape (n_nodes, 3)
        Their integer x, y and level.
    node_edges_ : ndarray of shape (n_edges, 2)
        The indices of neighbouring nodes.
    node_weights_ : ndarray of shape (n_nodes,)
        The fraction of the data that is nearest to each node.
    node_labels_, node_memberships_ : ndarray of shape (n_nodes,) and (n_nodes, n_clusters)
        Each node's cluster and fuzzy memberships.
    best_nodes_ : ndarray of shape (n_samples,)
        The nearest node of each training sample.
    quantization_error_, topographic_error_ : float
        See `map_errors`. For the other attributes see `Estimator`.
    """

    nodes_: np.ndarray
    node_positions_: np.ndarray
    node_edges_: np.ndarray
    node_weights_: np.ndarray
    node_memberships_: np.ndarray
    node_labels_: np.ndarray
    best_nodes_: np.ndarray
    quantization_error_: float
    topographic_error_: float

    _growth_rule = staticmethod(grow_in_levels)

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        m: float = 2.0,
        max_nodes: int | None = None,
        spread_factor: float = 0.95,
        sigma: float = 0.7,
        sigma_final: float = 0.4,
        max_iter: int = 100,
        tol: float = 1e-3,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters, self.m, self.max_nodes, self.spread_factor = n_clusters, m, max_nodes, spread_factor
        self.sigma, self.sigma_final = sigma, sigma_final
        self.max_iter, self.tol, self.random_state = max_iter, tol, random_state

    def predict(self, X: ArrayLike) -> np.ndarray:
        X = self._check_samples(X)
        return self.node_labels_[nearest_prototype(X, self.nodes_)]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        X = self._check_samples(X)
        return self.node_memberships_[nearest_prototype(X, self.nodes_)]

    def reclustered(self, n_clusters: int) -> Self:
        """Cluster the nodes again without retraining the map.

        Parameters
        ----------
        n_clusters : int
            The new number of clusters.

        Returns
        -------
        GrowingMap
            A fitted copy that shares the map.
        """
        self.check_fitted()
        model = copy.copy(self).set_params(n_clusters=n_clusters)
        model._cluster_nodes()
        model.labels_ = model.node_labels_[self.best_nodes_]
        return model

    def _label_training_samples(self, X: np.ndarray) -> np.ndarray:
        self.best_nodes_ = nearest_prototype(X, self.nodes_)
        return self.node_labels_[self.best_nodes_]

    def _get_mapping_m(self, softness: float) -> float:
        """Return the mapping's fuzzifier. `softness` is 1 for the initial square and 0 once the map has grown."""
        return CRISP

    def _fit(self, samples: Samples) -> None:
        check_m(self.m)
        check_number(self.sigma_final, "sigma_final", 0, check_number(self.sigma, "sigma", 0))
        check_count(self.max_iter, "max_iter")
        check_number(self.tol, "tol", 0)
        max_nodes = max(_DEFAULT_MAX_NODES, 2 * self.n_clusters) if self.max_nodes is None else self.max_nodes
        check_count(max_nodes, "max_nodes", max(4, self.n_clusters), MAX_NODES)
        low_precision, rng = samples.reduce_precision(), check_seed(self.random_state)
        subsample = low_precision.subsample(_SAMPLES_PER_NODE * max(max_nodes, _DEFAULT_MAX_NODES), rng)
        lattice, nodes = self._grow_map(subsample, max_nodes)
        nodes = self._anneal_sigma(subsample, lattice, nodes)
        if len(samples) > 20 * len(subsample):  # most epochs then run on a subsample
            nodes = self._train_to_convergence(low_precision.subsample(10 * len(subsample), rng), lattice, nodes)
        nodes = self._train_to_convergence(samples, lattice, nodes)
        self._store_map(samples, lattice, nodes)
        self._cluster_nodes()

    def _grow_map(self, samples: Samples, max_nodes: int) -> tuple[Lattice, np.ndarray]:
        spread_factor = check_number(self.spread_factor, "spread_factor", 1e-6, 1)
        threshold = -math.log(spread_factor) * samples.compute_rms_radius() / _DEFAULT_MAX_NODES
        lattice, nodes = Lattice(), initialize_nodes(samples)
        while True:
            m, neighbourhood = self._get_mapping_m(4 / len(nodes)), lattice.compute_neighbourhood(self.sigma)
            for _ in range(_EPOCHS_PER_GROWTH):
                nodes, _ = train_epoch(samples, nodes, neighbourhood, m)
            errors = compute_node_errors(samples, nodes, m)
            if len(nodes) == max_nodes or (errors.max() < threshold and len(nodes) >= 2 * self.n_clusters):
                return lattice, nodes
            for _ in range(1 + len(nodes) // _DEFAULT_MAX_NODES):  # a large map grows at several nodes between epochs
                new_nodes = self._growth_rule(samples, lattice, nodes, errors)
                for position in list(new_nodes)[: max_nodes - len(nodes)]:
                    errors[lattice.get_neighbours(position)] = 0
                    lattice.add_node(position)
                    nodes, errors = np.vstack([nodes, new_nodes[position]]), np.append(errors, 0)

    def _anneal_sigma(self, samples: Samples, lattice: Lattice, nodes: np.ndarray) -> np.ndarray:
        for sigma in np.linspace(self.sigma, self.sigma_final, _ANNEALING_EPOCHS):
            nodes, _ = train_epoch(samples, nodes, lattice.compute_neighbourhood(sigma), self._get_mapping_m(0))
        return nodes

    def _train_to_convergence(self, samples: Samples, lattice: Lattice, nodes: np.ndarray) -> np.ndarray:
        m, neighbourhood = self._get_mapping_m(0), lattice.compute_neighbourhood(self.sigma_final)
        objectives: list[float] = []
        self.converged_ = False
        while len(objectives) < self.max_iter and not self.converged_:
            nodes, objective = train_epoch(samples, nodes, neighbourhood, m)
            self.converged_ = bool(objectives) and abs(objectives[-1] - objective) < self.tol * objective
            objectives.append(objective)
        self.n_iter_ = len(objectives)
        self.objective_history_ = np.array(objectives) * samples.normalization.scale * samples.normalization.scale
        return nodes

    def _store_map(self, samples: Samples, lattice: Lattice, nodes: np.ndarray) -> None:
        matches = match_nodes(samples, nodes)
        if np.count_nonzero(np.bincount(matches.best)) < self.n_clusters:
            nodes = _relocate_empty_nodes(samples, nodes, self.n_clusters)
            matches = match_nodes(samples, nodes)
        node_weights = np.bincount(matches.best, samples.weights, len(nodes))
        self.nodes_, self.node_weights_ = (
            samples.normalization.inverse_transform(nodes),
            node_weights / node_weights.sum(),
        )
        self.node_positions_, self.node_edges_ = np.array(lattice.positions), lattice.get_edges()
        self.quantization_error_, self.topographic_error_ = compute_map_errors(
            samples, matches, self.node_edges_, len(nodes)
        )

    def _cluster_nodes(self) -> None:
        fcm = cluster_nodes(self.nodes_, self.node_weights_, self.n_clusters, self.m)
        self.cluster_centers_, self.m_ = fcm.cluster_centers_, fcm.m_
        self.node_labels_, self.node_memberships_ = fcm.labels_, fcm.predict_proba(self.nodes_)


def cluster_nodes(nodes: np.ndarray, node_weights: np.ndarray, n_clusters: int, m: float) -> FuzzyCMeans:
    """Fit FCM to the weighted nodes, lowering m while its centres coincide, as they do in many dimensions."""
    try:
        return FuzzyCMeans(n_clusters, m=m, tol=1e-5).fit_or_fail(nodes, node_weights)
    except FitError:
        if m < _MIN_CLUSTER_M:
            raise
        return cluster_nodes(nodes, node_weights, n_clusters, (m + 1) / 2)


def _relocate_empty_nodes(samples: Samples, nodes: np.ndarray, min_count: int) -> np.ndarray:
    """Move nodes that have no samples, as happens with few distinct values, until `min_count` nodes have some."""
    split_exactly(samples, min_count)  # refuses data with too few distinct samples
    nodes = nodes.copy()
    for _ in range(2 * len(nodes)):
        node_weights = np.bincount(match_nodes(samples, nodes).best, minlength=len(nodes))
        if np.count_nonzero(node_weights) >= min_count:
            break
        nodes[node_weights.argmin()] = find_max_error_sample(samples, nodes)
    return nodes


class MIGSOM(GrowingMap):
    """The multilevel interior growing self-organising map: crisp, growing at its border and onto new levels.

    See `GrowingMap` for the parameters and attributes.

    Examples
    --------
    >>> labels = MIGSOM(2, max_nodes=8).fit_predict([[0.0], [1.0], [10.0], [11.0]])
    >>> (labels == labels[0]).tolist()
    [True, True, False, False]
    """


class GSOM(GrowingMap):
    """The growing self-organising map (Alahakoon et al. 2000): crisp, on one level, growing at its border only.

    See `GrowingMap` for the parameters and attributes.

    Examples
    --------
    >>> labels = GSOM(2, max_nodes=8).fit_predict([[0.0], [1.0], [10.0], [11.0]])
    >>> (labels == labels[0]).tolist()
    [True, True, False, False]
    """

    _growth_rule = staticmethod(grow_at_border)


class FMIG(GrowingMap):
    """Fuzzy MIGSOM (Tlili et al. 2015), in which samples belong to all nodes by FCM memberships.

    See `GrowingMap` for the other parameters and the attributes.

    Parameters
    ----------
    m : float, default=2
        The fuzzifier of FCM on the nodes, and the map's initial one. So that nodes do not coincide in many dimensions,
        the latter is at most 1 + 2 / n_features, unless `m_final` is higher.
    m_final : float, optional
        The map's fuzzifier once it has grown. The default is 1.1, or that bound if it is lower.

    Examples
    --------
    >>> labels = FMIG(2, max_nodes=8).fit_predict([[0.0], [1.0], [10.0], [11.0]])
    >>> (labels == labels[0]).tolist()
    [True, True, False, False]
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        m: float = 2.0,
        m_final: float | None = None,
        max_nodes: int | None = None,
        spread_factor: float = 0.95,
        sigma: float = 0.7,
        sigma_final: float = 0.4,
        max_iter: int = 100,
        tol: float = 1e-3,
        random_state: Any = 0,
    ) -> None:
        super().__init__(
            n_clusters,
            m=m,
            max_nodes=max_nodes,
            spread_factor=spread_factor,
            sigma=sigma,
            sigma_final=sigma_final,
            max_iter=max_iter,
            tol=tol,
            random_state=random_state,
        )
        self.m_final = m_final

    def _get_mapping_m(self, softness: float) -> float:
        max_m = 1 + 2 / self.n_features_in_  # a little above this, the nodes in uniform data collapse to its mean
        last = min(_DEFAULT_M_FINAL, max_m) if self.m_final is None else check_m(self.m_final, "m_final")
        first = min(self.m, max(max_m, last))
        return float(min(first, last + (first - last) * softness))
