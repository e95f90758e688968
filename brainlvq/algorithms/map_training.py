"""Train and grow a self-organising map: its lattice, batch update, errors and growth rules."""

from itertools import permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from brainlvq.algorithms.competition import accumulate_weighted_sums, compute_competition
from brainlvq.algorithms.distances import Codebook, assign_samples, compute_squared_distances
from brainlvq.algorithms.samples import Samples, sum_chunks
from brainlvq.algorithms.splitting import Cluster, split_up_to

Position = tuple[int, int, int]

LATERAL_STEPS = ((1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0))
UP, DOWN = (0, 0, 1), (0, 0, -1)


def offset_position(position: Position, step: Position, times: int = 1) -> Position:
    return position[0] + times * step[0], position[1] + times * step[1], position[2] + times * step[2]


class Lattice:
    """Nodes at integer (x, y, level) positions, with edges between adjacent ones. It starts as a 2 × 2 square."""

    def __init__(self) -> None:
        self.positions: list[Position] = [(0, 0, 0)]
        self.node_indices: dict[Position, int] = {(0, 0, 0): 0}
        self.steps = np.zeros((1, 1), np.int16)  # the length of the shortest path along edges between two nodes
        for position in (1, 0, 0), (1, 1, 0), (0, 1, 0):
            self.add_node(position)

    def __len__(self) -> int:
        return len(self.positions)

    def add_node(self, position: Position) -> None:
        """Add a node next to an existing one."""
        steps_from_node = np.append(self.steps[self.get_neighbours(position)].min(axis=0) + 1, np.int16(0))
        steps = steps_from_node[:, None] + steps_from_node
        np.minimum(steps[:-1, :-1], self.steps, out=steps[:-1, :-1])
        self.steps = steps
        self.node_indices[position] = len(self)
        self.positions.append(position)

    def get_neighbours(self, position: Position) -> list[int]:
        adjacent = (offset_position(position, step) for step in (*LATERAL_STEPS, UP, DOWN))
        return [self.node_indices[candidate] for candidate in adjacent if candidate in self.node_indices]

    def get_free_steps(self, node: int) -> list[Position]:
        """Return the steps from `node` to unoccupied positions on its level. An interior node has none."""
        return [step for step in LATERAL_STEPS if offset_position(self.positions[node], step) not in self.node_indices]

    def compute_neighbourhood(self, sigma: float) -> np.ndarray:
        """Return h = exp(−g² / 2σ²) between all nodes, where g is the graph distance."""
        by_steps = np.exp(-0.5 * np.square(np.arange(self.steps.max() + 1) / max(sigma, 1e-3)))
        return by_steps[self.steps]

    def get_edges(self) -> np.ndarray:
        """Return each pair of neighbours once, as (edges, 2)."""
        return np.argwhere(np.triu(self.steps == 1))


CRISP = 1.0  # the m at which a sample belongs only to its nearest node


class Matches(NamedTuple):
    """The best-matching nodes of each sample."""

    best: np.ndarray  # the nearest node
    second: np.ndarray  # the next nearest
    distance: np.ndarray  # to the nearest


class MapErrors(NamedTuple):
    quantization: float  # the mean distance to the nearest node
    topographic: float  # the fraction of samples whose two nearest nodes are not neighbours


def match_nodes(samples: Samples, nodes: np.ndarray) -> Matches:
    squared, rows = assign_samples(samples, nodes, ranks=2)
    return Matches(rows[0], rows[1], np.sqrt(squared[0]))


def train_epoch(samples: Samples, nodes: np.ndarray, neighbourhood: np.ndarray, m: float) -> tuple[np.ndarray, float]:
    """Return the nodes Σ_i b_ij x_i / Σ_i b_ij, where b_ij = Σ_k h_jk u_ik^m, and the objective before the update.

    The neighbourhood is applied to the nodes' sums and not to every sample's memberships, so its cost is negligible.
    """
    weights = np.eye(1, len(nodes))[0] if m == CRISP else np.full(len(nodes), 1 / len(nodes))
    sums, objective = accumulate_weighted_sums(
        samples, nodes, weights, 2.0 if m == CRISP else m
    )  # with one rank, m has no effect
    sums = np.einsum("jk,kf->jf", neighbourhood, sums)
    has_weight = sums[:, -1:] > np.finfo(sums.dtype).tiny
    return np.divide(sums[:, :-1], sums[:, -1:], out=nodes.copy(), where=has_weight), objective


def compute_node_errors(samples: Samples, nodes: np.ndarray, m: float) -> np.ndarray:
    """Return E_j = Σ_i u_ij^m |x_i − w_j|, divided by the total sample weight."""
    if m == CRISP:
        matches = match_nodes(samples, nodes)
        return np.bincount(matches.best, matches.distance * samples.weights, len(nodes)) / samples.total_weight
    codebook = Codebook(nodes, samples.augmented.dtype)

    def accumulate(augmented: np.ndarray, weights: np.ndarray) -> np.ndarray:
        squared = codebook.compute_squared_distances(augmented)
        distances = np.sqrt(squared)
        affinity, sample_factor, _ = compute_competition(squared, np.ones(len(nodes)), m)
        distances *= affinity
        return distances @ (sample_factor * weights)

    return sum_chunks(samples.map_chunks(accumulate, len(nodes))) / samples.total_weight


def compute_map_errors(samples: Samples, matches: Matches, edges: np.ndarray, n_nodes: int) -> MapErrors:
    is_non_adjacent = np.ones((n_nodes, n_nodes), bool)
    is_non_adjacent[edges[:, 0], edges[:, 1]] = is_non_adjacent[edges[:, 1], edges[:, 0]] = False
    weights = samples.weights.astype(np.float64)
    return MapErrors(
        float(np.average(matches.distance, weights=weights)) * samples.normalization.scale,
        float(np.average(is_non_adjacent[matches.best, matches.second], weights=weights)),
    )


def map_errors(X: ArrayLike, nodes: np.ndarray, edges: np.ndarray) -> MapErrors:
    """Compute the quantization and topographic error of any map on any data.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The samples.
    nodes : ndarray of shape (n_nodes, n_features)
        The nodes' vectors.
    edges : ndarray of shape (n_edges, 2)
        The indices of neighbouring nodes.

    Returns
    -------
    quantization : float
        The mean distance to the nearest node, in the units of X.
    topographic : float
        The fraction of samples whose two nearest nodes are not neighbours.

    Examples
    --------
    >>> map_errors([[0.0], [1.0]], np.array([[0.0], [5.0], [2.0]]), np.array([[0, 1], [1, 2]])).topographic
    1.0
    """
    samples = Samples.from_array(X)
    return compute_map_errors(samples, match_nodes(samples, samples.normalization.transform(nodes)), edges, len(nodes))


NewNodes = dict[Position, np.ndarray]


def initialize_nodes(samples: Samples) -> np.ndarray:
    """Return four split prototypes in the order of their shortest cycle, so that the square is not twisted."""
    nodes = split_up_to(samples, 4)
    nodes = nodes[np.arange(4) % len(nodes)]
    distances = np.sqrt(compute_squared_distances(nodes, nodes))
    cycles = [[0, *rest] for rest in permutations((1, 2, 3)) if rest[0] < rest[-1]]
    return nodes[min(cycles, key=lambda cycle: distances[cycle, np.roll(cycle, 1)].sum())]


def grow_in_levels(samples: Samples, lattice: Lattice, nodes: np.ndarray, errors: np.ndarray) -> NewNodes:
    """Apply MIGSOM's rule at the node of largest error that can grow: laterally, or from the interior one level up."""
    for node in np.argsort(-errors, kind="stable").tolist():
        if lattice.get_free_steps(node):
            return _grow_laterally(lattice, nodes, node)
        above = offset_position(lattice.positions[node], UP)
        if above not in lattice.node_indices:
            return {above: _initialize_upper_node(samples, lattice, nodes, node)}
    raise AssertionError("a finite lattice has a border")


def grow_at_border(samples: Samples, lattice: Lattice, nodes: np.ndarray, errors: np.ndarray) -> NewNodes:
    """Apply GSOM's rule: an interior node passes half its error to its neighbours, until a border node has most."""
    errors, on_border = errors.copy(), np.array([bool(lattice.get_free_steps(node)) for node in range(len(lattice))])
    for _ in range(10 * len(lattice)):
        worst = int(errors.argmax())
        if on_border[worst]:
            break
        errors[worst] /= 2
        errors[lattice.get_neighbours(lattice.positions[worst])] += errors[worst] / 4
    return _grow_laterally(lattice, nodes, int(np.where(on_border, errors, -1).argmax()))


def _grow_laterally(lattice: Lattice, nodes: np.ndarray, parent: int) -> NewNodes:
    position = lattice.positions[parent]
    return {
        offset_position(position, step): _initialize_lateral_node(lattice, nodes, parent, step)
        for step in lattice.get_free_steps(parent)
    }


def _initialize_lateral_node(lattice: Lattice, nodes: np.ndarray, parent: int, step: Position) -> np.ndarray:
    """Interpolate between two flanking nodes, or else extrapolate from the node behind `parent`."""
    position = lattice.positions[parent]
    beyond, behind = (lattice.node_indices.get(offset_position(position, step, times)) for times in (2, -1))
    if beyond is not None:
        return (nodes[parent] + nodes[beyond]) / 2
    if behind is not None:
        return 2 * nodes[parent] - nodes[behind]
    # No node is collinear, as on a new level: copy the step that a neighbour of the parent makes in this direction.
    for neighbour in lattice.get_neighbours(position):
        for times in (1, -1):
            other = lattice.node_indices.get(offset_position(lattice.positions[neighbour], step, times))
            if other is not None:
                return nodes[parent] + times * (nodes[other] - nodes[neighbour])
    return 2 * nodes[parent] - nodes[lattice.get_neighbours(position)[0]]


def _initialize_upper_node(samples: Samples, lattice: Lattice, nodes: np.ndarray, parent: int) -> np.ndarray:
    """Return the mean of the half of the samples of `parent` that is farther from its neighbours."""
    parent_samples = samples.take(np.flatnonzero(match_nodes(samples, nodes).best == parent))
    if len(parent_samples) == 0:
        return nodes[parent]
    cluster = Cluster.from_samples(parent_samples)
    if cluster.error == 0:
        return cluster.mean
    means = np.array([half.mean for half in cluster.bisect()])
    return means[
        compute_squared_distances(means, nodes[lattice.get_neighbours(lattice.positions[parent])]).min(axis=1).argmax()
    ]
