"""Each class's prototypes, which splitting seeds and the chosen engine trains on that class's examples."""

import math
from dataclasses import dataclass, replace

import numpy as np

from brainlvq.algorithms import nearest_prototype
from brainlvq.io.images.features import FeatureScaler
from brainlvq.segment.tissues.class_statistics import CLASS_TISSUES, ClassStatistics, VoxelSample
from brainlvq.segment.tissues.clustering import TrainedEngine, train_engine
from brainlvq.settings import Settings

_TOLERANCE = 1e-2
_PARTITION_SAMPLE_SIZE = 8000
_CLASS_SAMPLE_SIZE = 500
_CLUSTERS_PER_CLASS_PROTOTYPE = 4
_MIN_EXAMPLES_PER_PROTOTYPE = 10
_NODES_PER_PROTOTYPE = 3  # of a class's growing map
_RARE_WEIGHT = 0.03  # the fraction of the training weight for non-brain voxels, and again for abnormal ones
_MAX_RARE_GAIN = 10.0  # so that a few voxels do not claim a cluster
_MIN_CLUSTERS_WITH_RARE = 7  # with fewer, GM and WM may have to share a cluster


@dataclass(frozen=True)
class ClassCodebook:
    """The prototypes of one class."""

    prototypes: np.ndarray  # float32 (prototypes, features)
    weights: np.ndarray  # float32 (prototypes,): the fraction of the class's examples that each one wins

    @property
    def mean(self) -> np.ndarray:
        return self.weights @ self.prototypes

    def compute_squared_distances(self, features: np.ndarray) -> np.ndarray:
        """Return (prototypes, n) for (features, n)."""
        distances = -2 * self.prototypes @ features
        distances += np.square(self.prototypes).sum(axis=1, keepdims=True)
        distances += np.einsum("cn,cn->n", features, features)
        return distances


@dataclass(frozen=True)
class Codebook:
    """All prototypes, in units of the within-class scatter."""

    trained: TrainedEngine  # fitted to all classes together, for the cluster image
    classes: tuple[ClassCodebook, ...]  # in the order of structures.CLASSES
    non_brain: ClassCodebook  # dura, vessels and bone

    @property
    def class_signals(self) -> np.ndarray:
        """The (classes, channels) mean intensities in the units of `Brain.images`."""
        return self.trained.scaling.inverse_transform(np.array([codebook.mean for codebook in self.classes]))


def train_codebook(
    sample: VoxelSample, statistics: ClassStatistics, non_brain_prior: np.ndarray, settings: Settings
) -> Codebook:
    """Train the engine on all examples together, and then on those of each class."""
    scaler = FeatureScaler(statistics.means[1], np.linalg.cholesky(statistics.covariance))
    order = _sort_by_intensity(scaler.transform(sample.values))
    values, classes, weights = sample.values[:, order], statistics.classes[order], statistics.weights[order]
    pooled_weights, min_clusters = _compute_pooled_weights(statistics, non_brain_prior, sample, settings)
    columns, counts = _resample_by_weight(pooled_weights[order], _PARTITION_SAMPLE_SIZE, settings.seed)
    trained = train_engine(values[:, columns], scaler, settings, _TOLERANCE, counts, min_clusters)

    features, size = scaler.transform(values).T, math.ceil(trained.estimator.n_clusters / _CLUSTERS_PER_CLASS_PROTOTYPE)
    codebooks: list[ClassCodebook] = []
    for index, tissue in enumerate(CLASS_TISSUES):
        columns = np.flatnonzero((classes == index) & (weights > 0))
        if weights[columns].sum() >= 1 or (index == tissue and len(columns)):
            codebooks.append(train_class_codebook(features[:, columns], weights[columns], size, settings))
        elif index == tissue:
            prototypes = scaler.transform(statistics.means[index][:, None])
            codebooks.append(ClassCodebook(prototypes, np.ones(1, np.float32)))
        else:  # a class with no examples takes the prototypes of its tissue's main class
            codebooks.append(codebooks[tissue])
    return Codebook(trained, tuple(codebooks), train_class_codebook(features, non_brain_prior[order], size, settings))


def train_class_codebook(features: np.ndarray, weights: np.ndarray, size: int, settings: Settings) -> ClassCodebook:
    """Train `size` prototypes on the weighted (features, n) examples of one class. Too few examples give their mean."""
    columns, counts = _resample_by_weight(weights + 1e-12, _CLASS_SAMPLE_SIZE, settings.seed)
    examples, size = features[:, columns], max(size, 3)
    if len(columns) < _MIN_EXAMPLES_PER_PROTOTYPE * size or len(np.unique(np.rint(4 * examples).sum(0))) < 2 * size:
        return ClassCodebook(np.average(examples, 1, counts).astype(np.float32)[None], np.ones(1, np.float32))
    rank_weights = settings.weights[:size] if isinstance(settings.weights, tuple) else settings.weights
    identity = FeatureScaler(np.zeros(len(features)), np.eye(len(features)))
    settings = replace(settings, clusters=size, weights=rank_weights)
    trained = train_engine(examples, identity, settings, _TOLERANCE, counts, max_nodes=_NODES_PER_PROTOTYPE * size)
    prototypes = trained.estimator.cluster_centers_.astype(np.float32)
    wins = np.bincount(nearest_prototype(examples.T, prototypes), counts, len(prototypes))
    return ClassCodebook(prototypes, (wins / wins.sum()).astype(np.float32))


def _compute_pooled_weights(
    statistics: ClassStatistics, non_brain_prior: np.ndarray, sample: VoxelSample, settings: Settings
) -> tuple[np.ndarray, int]:
    """Return weights under which rare signal gets clusters of its own, and the least cluster count for that."""
    weights = statistics.weights / statistics.weights.sum(dtype=float)
    if settings.clusters != "auto" and int(settings.clusters) < _MIN_CLUSTERS_WITH_RARE:
        return weights, 3
    for rare in (non_brain_prior, ~sample.prior.any(axis=0)):
        weights += rare * min(_RARE_WEIGHT / max(rare.sum(), 1e-9), _MAX_RARE_GAIN / len(rare))
    return weights, _MIN_CLUSTERS_WITH_RARE


def _sort_by_intensity(features: np.ndarray) -> np.ndarray:
    """Order (n, features) lexicographically by bin, so that a stratified sample hardly depends on the seed."""
    bins = np.floor(features[:, :-1] * 2).clip(-128, 127) @ 256.0 ** np.arange(features.shape[1] - 1, 0, -1)
    return np.argsort(bins + features[:, -1].clip(-128, 127))


def _resample_by_weight(weights: np.ndarray, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct indices of a stratified sample in proportion to `weights`, and how often each was drawn."""
    cumulative = weights.cumsum(dtype=float)
    targets = (np.arange(size) + np.random.default_rng(seed).random(size)) * cumulative[-1] / size
    indices, counts = np.unique(np.searchsorted(cumulative, targets), return_counts=True)
    return indices, counts.astype(float)
