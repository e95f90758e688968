"""Provide the data and helpers that the experiments and the engine benchmark share."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import nibabel
import numpy as np
from minisom import MiniSom

ROOT = Path(__file__).resolve().parents[1]
STUDY = ROOT / "sample_data" / "tumour"

sys.path.append(str(ROOT / "tests"))
from mixtures import make_mixture as make_mixture  # noqa: E402


def load_study_features() -> tuple[np.ndarray, np.ndarray]:
    """Return the simulated study as standardised (x, y, z, 3) T1, T2 and FLAIR, and its labels."""
    *channels, truth = (nibabel.load(STUDY / f"{name}.nii.gz").get_fdata() for name in ("T1", "T2", "FLAIR", "truth"))
    features = np.stack(channels, axis=-1)
    return (features - features[truth > 0].mean(axis=0)) / features[truth > 0].std(axis=0), truth.astype(int)


def sample_brain_voxels(count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return the features and labels of `count` random brain voxels."""
    features, truth = load_study_features()
    indices = np.random.default_rng(seed).choice(np.flatnonzero(truth), count)
    return features.reshape(-1, 3)[indices], truth.ravel()[indices]


def make_brain_features(count: int) -> np.ndarray:
    """Return `count` brain voxels' features, jittered so that none repeats."""
    return sample_brain_voxels(count)[0] + np.random.default_rng(1).normal(0, 0.05, (count, 3))


def train_minisom(X: np.ndarray, side: int, steps: int, seed: int = 0, sigma: float = 1.0) -> MiniSom:
    """Train a square map, by default with MiniSom's own settings."""
    som = MiniSom(side, side, X.shape[1], sigma=sigma, random_seed=seed)
    som.random_weights_init(X)
    som.train(X, steps, random_order=True)
    return som


def extract_minisom_map(som: MiniSom) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and edges of `som` for `map_errors`."""
    weights = som.get_weights()
    positions = np.argwhere(np.ones(weights.shape[:2]))
    return weights.reshape(len(positions), -1), np.argwhere(
        np.triu(np.abs(positions[:, None] - positions).sum(axis=2) == 1)
    )


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
