"""Compare FMIG, MIGSOM, GSOM, FKCN and MiniSom at equal node count, as Tlili et al. (2015) did.

python scripts/experiment_maps.py
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from experiment_data import extract_minisom_map, format_markdown_table, make_mixture, sample_brain_voxels, train_minisom
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import scale

from brainlvq.algorithms import FKCN, FMIG, GSOM, MIGSOM, map_errors, nearest_prototype
from brainlvq.algorithms.maps import cluster_nodes

Trainer = Callable[[np.ndarray, int, int], tuple[np.ndarray, np.ndarray]]  # (X, side, seed) -> nodes, edges
Data = tuple[np.ndarray, np.ndarray, int]  # X, labels, and the side of a square map

SEEDS = range(5)
MAPS = {"FMIG": FMIG, "MIGSOM": MIGSOM, "GSOM": GSOM}


def load_data_sets() -> dict[str, Data]:
    wine, cancer = datasets.load_wine(), datasets.load_breast_cancer()
    return {
        "Iris": (*datasets.load_iris(return_X_y=True), 5),
        "Wine": (scale(wine.data), wine.target, 5),
        "Breast cancer": (scale(cancer.data), cancer.target, 7),
        "Digits": (*datasets.load_digits(return_X_y=True), 10),
        "Overlapping mixture": (*make_mixture(3, noise=0, gaps=[2.5]), 8),
        "Noisy mixture": (*make_mixture(4, noise=0.2), 8),
        "MRI features": (*sample_brain_voxels(4000), 10),
    }


def train_growing_map(
    engine: type, X: np.ndarray, side: int, seed: int, **settings: float
) -> tuple[np.ndarray, np.ndarray]:
    fitted = engine(2, max_nodes=side**2, spread_factor=1, random_state=seed, **settings).fit(X)
    return fitted.nodes_, fitted.node_edges_


def train_fkcn(X: np.ndarray, side: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Train FKCN with the same range of m as FMIG."""
    max_m = min(2, 1 + 2 / X.shape[1])
    return FKCN(side**2, m=max_m, m_final=min(1.1, max_m)).fit(X).cluster_centers_, np.empty((0, 2), int)


def train_minisom_map(X: np.ndarray, side: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    return extract_minisom_map(train_minisom(X, side, 10_000, seed))


def evaluate_trainer(train: Trainer, data: Data, seed: int) -> tuple[float, float, float]:
    """Return both errors, and the adjusted Rand index of FCM on the nodes, on a random four fifths of the data."""
    X, truth, side = data
    indices = np.random.default_rng(seed).permutation(len(X))[: len(X) * 4 // 5]
    X, truth = X[indices].astype(np.float32), truth[indices]
    nodes, edges = train(X, side, seed)
    best, known = nearest_prototype(X, nodes), truth >= 0
    labels = cluster_nodes(nodes, np.bincount(best, minlength=len(nodes)), len(set(truth[known])), 2.0).labels_[best]
    quantization, topographic = map_errors(X, nodes, edges)
    return quantization, topographic if len(edges) else np.nan, adjusted_rand_score(truth[known], labels[known])


def evaluate_on_data_sets(train: Trainer, sets: dict[str, Data]) -> np.ndarray:
    """Return the (data sets, 3) means over the seeds."""
    return np.array([[evaluate_trainer(train, data, seed) for seed in SEEDS] for data in sets.values()]).mean(axis=1)


def main() -> None:
    sets = load_data_sets()
    trainers = {name: partial(train_growing_map, engine) for name, engine in MAPS.items()} | {
        "FKCN": train_fkcn,
        "MiniSom": train_minisom_map,
    }
    measured = {name: evaluate_on_data_sets(train, sets) for name, train in trainers.items()}
    for column, title in enumerate(["Quantization error", "Topographic error", "Adjusted Rand index"]):
        columns = {name: values[:, column] for name, values in measured.items() if np.isfinite(values[0, column])}
        rows = [
            [name, side**2, *(f"{values[row]:.3f}" for values in columns.values())]
            for row, (name, (_, _, side)) in enumerate(sets.items())
        ]
        print(f"{title}\n\n{format_markdown_table(['Data', 'Nodes', *columns], rows)}\n")

    rows = []
    for sigma in 0, 0.3, 0.4, 0.45, 0.5, 0.6:
        map_results = [
            evaluate_on_data_sets(partial(train_growing_map, engine, sigma_final=sigma), sets)
            for engine in MAPS.values()
        ]
        relative = [(values[:, 0] / measured["FKCN"][:, 0]).mean() for values in map_results]
        rows.append(
            [sigma, *(f"{q:.3f} / {values[:, 1].mean():.3f}" for q, values in zip(relative, map_results, strict=True))]
        )
    print("Quantization error relative to FKCN's / topographic error\n")
    print(format_markdown_table(["Final σ", *MAPS], rows))


if __name__ == "__main__":
    main()
