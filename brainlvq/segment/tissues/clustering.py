"""Engine training, the cluster map, and tissue labelling from contrast alone, as in the papers' plain method."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from brainlvq import algorithms
from brainlvq.algorithms import Estimator
from brainlvq.errors import FitError, InputError
from brainlvq.io.images.features import FeatureScaler, stack_features, unstack_values
from brainlvq.names import CONTRASTS, LESION, PD
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.spatial.statistics import count_values, sample_stratified
from brainlvq.settings import Settings
from brainlvq.threads import map_in_threads

_ENGINES = {
    "owlvq": algorithms.OrderedWeightedLVQ,
    "owcluster": algorithms.OrderedWeightedClustering,
    "fcm": algorithms.FuzzyCMeans,
    "fkcn": algorithms.FKCN,
    "fmig": algorithms.FMIG,
    "migsom": algorithms.MIGSOM,
    "gsom": algorithms.GSOM,
}
_DISTINCT_STEP = 0.04  # of the largest standard deviation: closer values count as one
_AUTO_CLUSTER_COUNTS = range(3, 17)  # at least one for each tissue
_GM_QUANTILE = 0.55  # the quantile along the CSF axis at which GM lies
_PURE_TISSUE_QUANTILES = (0.25, 0.85)  # of pure GM and pure WM along the GM-WM axis, outside CSF
PLAIN_SAMPLE_SIZE = 60_000
_PLAIN_TOLERANCE = 1e-3


@dataclass(frozen=True)
class TrainedEngine:
    """A fitted engine, with its feature scaling and training sample."""

    estimator: Estimator
    scaling: FeatureScaler
    features: np.ndarray
    sweep: Any

    def compute_memberships(self, intensities: np.ndarray, tissues: np.ndarray) -> np.ndarray:
        """Return the (3, n) memberships of (channels, n) `intensities`, summed by the clusters' `tissues`, 0 to 2."""
        return (
            np.eye(3, dtype=np.float32)[:, tissues]
            @ self.estimator.predict_proba(self.scaling.transform(intensities)).T
        )


def train_engine(
    intensities: np.ndarray,
    scaling: FeatureScaler,
    settings: Settings,
    tolerance: float,
    weights: np.ndarray | None = None,
    min_clusters: int = 3,
    max_nodes: int | None = None,
) -> TrainedEngine:
    """Fit the engine to (channels, n) `intensities`, until no prototype moves by `tolerance` of their spread.

    With clusters="auto", at least `min_clusters` are chosen. `max_nodes` bounds an engine that is a growing map.
    """
    features = scaling.transform(intensities)
    parameters = {name: getattr(settings, name) for name in ("m", "weights", "eliminated")}
    options = {name: value for name, value in parameters.items() if value is not None}
    estimator = _ENGINES[settings.engine](random_state=settings.seed, tol=tolerance, **options)
    if "max_nodes" in estimator.get_params():
        estimator.set_params(max_nodes=max_nodes)
    # A noise-free phantom may have fewer distinct values than there are clusters.
    subsample = features[:: 1 + len(features) // 4000]
    quantized = np.rint(subsample / (_DISTINCT_STEP * subsample.std(axis=0).max() + 1e-30))
    distinct_count = max(len(np.unique(quantized @ np.sqrt([2, 3, 5, 7][: quantized.shape[1]]))), 3)
    try:
        if settings.clusters == "auto":
            sweep = algorithms.sweep_clusters(
                estimator, features, _AUTO_CLUSTER_COUNTS[: max(distinct_count - 3, 1)], weights, min_clusters
            )
            return TrainedEngine(sweep.estimator, scaling, features, sweep)
        estimator.set_params(n_clusters=min(settings.clusters, distinct_count))
        return TrainedEngine(estimator.fit_or_fail(features, weights), scaling, features, None)
    except InputError as error:
        raise FitError(f"the brain's voxels could not be clustered: {error}") from error


@dataclass(frozen=True)
class Clusters:
    """The engine's clusters, numbered from 1 by tissue and then by intensity."""

    trained: TrainedEngine
    image: np.ndarray  # uint8, and 0 outside the mask
    prototypes: np.ndarray  # (clusters, contrasts) in input units
    tissues: np.ndarray  # each cluster's majority label
    sizes: np.ndarray  # in voxels
    numbers: np.ndarray  # each cluster's number in `image`, by its index in the estimator


def assign_clusters(brain: Brain, trained: TrainedEngine) -> np.ndarray:
    """Return the estimator's cluster index for each of `brain.voxels`."""

    def assign_chunk(voxels: np.ndarray) -> np.ndarray:
        return trained.estimator.predict(trained.scaling.transform(stack_features(brain.images, voxels))).astype(
            np.uint8
        )

    return np.concatenate(map_in_threads(assign_chunk, brain.split_voxels()))


def order_clusters(brain: Brain, trained: TrainedEngine, assigned: np.ndarray, labels: np.ndarray) -> Clusters:
    """Renumber the clusters `assigned` by `assign_clusters`, by their majority tissue in the volume `labels`."""
    prototypes = trained.scaling.inverse_transform(trained.estimator.cluster_centers_) * brain.units
    pairs = assigned.astype(np.uint16) * (LESION + 1) + labels.take(brain.voxels)
    counts = count_values(pairs, len(prototypes) * (LESION + 1)).reshape(len(prototypes), -1)[:, 1:]
    tissues = 1 + counts.argmax(axis=1)
    order = np.lexsort((prototypes[:, 0], tissues))
    numbers = (np.argsort(order) + 1).astype(np.uint8)
    image = unstack_values(numbers[assigned], brain.mask)
    return Clusters(trained, image, prototypes[order], tissues[order], counts.sum(axis=1)[order], numbers)


def assign_prototype_tissues(prototypes: np.ndarray, sizes: np.ndarray, contrasts: tuple[str, ...]) -> np.ndarray:
    """Return 0 (CSF), 1 (GM) or 2 (WM) for each of the scaled (c, channels) `prototypes`, with `sizes` voxels.

    CSF is separated first: it is so distant that a three-way split would give CSF, partial volume and parenchyma.

    >>> assign_prototype_tissues(np.array([[-0.9], [2.0], [-0.6]]), np.array([40, 15, 45]), ("T2",))
    array([2, 0, 1])
    """
    csf, grey, white = np.array([CONTRASTS[contrast].appearance for contrast in contrasts]).T
    csf_projection = prototypes @ (csf - (grey + white) / 2)
    typical_gm, pure_csf = np.quantile(
        csf_projection, [_GM_QUANTILE, 0.99], weights=sizes + 1e-9, method="inverted_cdf"
    )
    is_csf = (csf_projection > (typical_gm + pure_csf) / 2) | (csf_projection == csf_projection.max())
    is_csf[np.argsort(csf_projection)[:2]] = False
    wm_projection, weights = prototypes[~is_csf] @ (white - grey), sizes[~is_csf] + 1e-9
    # The tails are lesions and partial volume with CSF.
    low, high = np.quantile(wm_projection, _PURE_TISSUE_QUANTILES, weights=weights, method="inverted_cdf")
    tissues = np.zeros(len(prototypes), int)
    tissues[~is_csf] = 1 + (wm_projection > ((low + high) / 2 if high > low else wm_projection.mean()))
    return tissues


def assign_cluster_tissues(trained: TrainedEngine, contrasts: tuple[str, ...]) -> np.ndarray:
    """Apply `assign_prototype_tissues` to the clusters of `trained`."""
    centres = trained.estimator.cluster_centers_
    return assign_prototype_tissues(centres, np.bincount(trained.estimator.labels_, minlength=len(centres)), contrasts)


def project_on_csf_axis(intensities: np.ndarray, contrasts: tuple[str, ...]) -> np.ndarray:
    """Project (channels, n) `intensities` on the direction from parenchyma to CSF, in standard deviations."""
    signatures = np.array([CONTRASTS[contrast].appearance for contrast in contrasts])
    direction = signatures[:, 0] - signatures[:, 1:].mean(axis=1)
    if len(contrasts) > 1:  # on PD, CSF is bright or dark depending on the repetition time
        direction[np.array(contrasts) == PD] = 0
    return FeatureScaler.fit_robust(intensities[:, ::8]).transform(intensities) @ (
        direction / np.linalg.norm(direction)
    )


def estimate_prior_from_contrast(
    images: np.ndarray, mask_fraction: np.ndarray, contrasts: tuple[str, ...]
) -> np.ndarray:
    """Return (3, x, y, z) tissue memberships from clustering `images`, as the prior where no atlas is registered."""
    intensities = stack_features(
        images, sample_stratified(np.flatnonzero(mask_fraction > mask_fraction.max() / 2), 10_000, 0)
    )
    trained = train_engine(intensities, FeatureScaler.fit_robust(intensities), Settings(), tolerance=0.05)
    memberships = trained.compute_memberships(
        images.reshape(len(images), -1), assign_cluster_tissues(trained, contrasts)
    )
    return memberships.reshape(3, *mask_fraction.shape).astype(np.float32)


def segment_plain(brain: Brain, settings: Settings) -> tuple[TrainedEngine, np.ndarray, np.ndarray, np.ndarray]:
    """Scale and cluster the voxels, with no atlas, bias correction or denoising.

    Return the engine, and the labels, (4, n) memberships by tissue and cluster indices of `brain.voxels`.
    """
    sample = stack_features(brain.images, brain.sample_voxels(PLAIN_SAMPLE_SIZE, settings.seed))
    trained = train_engine(sample, FeatureScaler.fit_robust(sample), settings, _PLAIN_TOLERANCE)
    tissues = assign_cluster_tissues(trained, brain.contrasts)
    pooled = map_in_threads(
        lambda chunk: trained.compute_memberships(stack_features(brain.images, chunk), tissues), brain.split_voxels()
    )
    fractions = np.zeros((LESION, len(brain.voxels)), np.float32)
    np.concatenate(pooled, axis=1, out=fractions[:-1])
    clusters = assign_clusters(brain, trained)
    return trained, (tissues + 1).astype(np.uint8).take(clusters), fractions, clusters
