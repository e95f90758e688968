"""Cluster one slice under several weight sets, from split and random starts, as Karayiannis (2000) did.

    python scripts/experiment_weights.py

Rewrites docs/images/weight_sets.png from the simulated tumour study.
"""

import numpy as np
from experiment_data import ROOT, format_markdown_table, load_study_features
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from brainlvq.algorithms import Estimator, OrderedWeightedClustering, OrderedWeightedLVQ
from brainlvq.io.plotting.legends import TISSUE_LEGEND
from brainlvq.names import LESION

CLUSTERS, RANDOM_STARTS = 8, 30
COLOURS = ["#0072B2", "#CC79A7", "#D55E00", "#E69F00", "#009E73", "#56B4E9", "#F0E442", "#FFFFFF"]  # by rising T1
ENGINES = {"LVQ": OrderedWeightedLVQ, "Clustering": OrderedWeightedClustering}
WEIGHT_SETS = {
    "Uniform, ρ = 0": {"weights": "uniform", "eliminated": 0},
    "Uniform, ρ = 0.5": {"weights": "uniform", "eliminated": 0.5},
    "Linear, ρ = 0": {"weights": "linear", "eliminated": 0},
    "Linear, ρ = 0.5": {"weights": "linear", "eliminated": 0.5},
    "Nearest only": {"weights": [1]},
}


def load_tumour_slice() -> tuple[np.ndarray, np.ndarray]:
    """Return the features and labels of the axial slice with most tumour, in radiological orientation."""
    features, truth = load_study_features()
    slice_index = (truth == LESION).sum(axis=(0, 1)).argmax()
    return np.rot90(features[::-1, :, slice_index]), np.rot90(truth[::-1, :, slice_index])


def compute_lesion_dice(labels: np.ndarray, truth: np.ndarray) -> float:
    """Return the lesion's Dice, giving each cluster the true label of most of its pixels."""
    predicted = np.array([np.bincount(truth[labels == label], minlength=1).argmax() for label in range(CLUSTERS)])[
        labels
    ]
    return (
        2 * np.sum((predicted == LESION) & (truth == LESION)) / (np.sum(predicted == LESION) + np.sum(truth == LESION))
    )


def render_clusters(fitted: Estimator, reference: Estimator, brain: np.ndarray) -> np.ndarray:
    """Render each cluster in the colour of its counterpart in `reference`."""
    centers = reference.cluster_centers_[reference.cluster_centers_[:, 0].argsort()]
    _, counterparts = linear_sum_assignment(cdist(fitted.cluster_centers_, centers))
    image = np.zeros((*brain.shape, 3))
    image[brain] = to_rgba_array(COLOURS)[counterparts[fitted.labels_], :3]
    return image


def save_figure(features: np.ndarray, truth: np.ndarray, fits: dict[tuple[str, str], Estimator]) -> None:
    figure = Figure(figsize=(11, 8.4), layout="constrained")
    top, *rows = figure.subplots(3, len(WEIGHT_SETS), subplot_kw={"xticks": [], "yticks": []})
    for channel, name in enumerate(["T1", "T2", "FLAIR"]):
        top[channel].imshow(features[..., channel], cmap="gray")
        top[channel].set_title(name)
    top[3].imshow(np.array([(0, 0, 0), *(entry.colour for entry in TISSUE_LEGEND.values())])[truth])
    top[3].set_title("Simulated truth")
    top[4].axis("off")
    for row, engine in zip(rows, ENGINES, strict=True):
        row[0].set_ylabel(engine, size=12)
        for panel, name in zip(row, WEIGHT_SETS, strict=True):
            panel.imshow(
                render_clusters(fits[engine, name], fits["LVQ", "Linear, ρ = 0"], truth > 0), interpolation="nearest"
            )
            panel.set_title(name)
    for letter, x in ("R", 0.02), ("L", 0.93):
        top[0].text(x, 0.93, letter, color="white", transform=top[0].transAxes)
    figure.savefig(ROOT / "docs" / "images" / "weight_sets.png", dpi=90, metadata={"Software": None})


def main() -> None:
    features, truth = load_tumour_slice()
    X, fits, rows = features[truth > 0].astype(np.float32), {}, []
    for engine_name, engine in ENGINES.items():
        for name, weights in WEIGHT_SETS.items():
            fitted = fits[engine_name, name] = engine(CLUSTERS, **weights).fit(X)
            starts = [engine(CLUSTERS, init="random", random_state=s, **weights).fit(X) for s in range(RANDOM_STARTS)]
            costs = np.array([start.objective_history_[-1] for start in starts]) / fitted.objective_history_[-1]
            dice = [compute_lesion_dice(model.labels_, truth[truth > 0]) for model in (fitted, *starts)]
            rows.append(
                [
                    *(engine_name, name, f"{fitted.orness_:.2f}"),
                    f"{np.median(costs):.2f} ({costs.min():.2f}–{costs.max():.2f})",
                    *(f"{dice[0]:.2f}", f"{np.median(dice[1:]):.2f} ({min(dice[1:]):.2f}–{max(dice[1:]):.2f})"),
                ]
            )
    header = ["Engine", "Weights", "Orness", "R, random / splitting", "Tumour Dice, splitting", "Tumour Dice, random"]
    print(format_markdown_table(header, rows))
    save_figure(features, truth, fits)


if __name__ == "__main__":
    main()
