"""From the corrected images to tissue fractions in every voxel."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from brainlvq.io.images.features import stack_features
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.spatial.atlas import COST_STEPS
from brainlvq.segment.spatial.statistics import count_values, sample_stratified
from brainlvq.segment.tissues.anatomy import Anatomy
from brainlvq.segment.tissues.class_statistics import (
    CLASS_TISSUES,
    VoxelSample,
    compute_csf_score,
    compute_gradient_energy,
    estimate_class_statistics,
)
from brainlvq.segment.tissues.clustering import assign_clusters
from brainlvq.segment.tissues.codebook import Codebook, train_codebook
from brainlvq.segment.tissues.competition import Competition
from brainlvq.segment.tissues.denoising import denoise_brain
from brainlvq.segment.tissues.partial_volume import FRACTION_STEPS, fit_white_cost_offset, restore_detail
from brainlvq.segment.tissues.prior import Prior
from brainlvq.segment.tissues.ribbon import find_detached_tissue
from brainlvq.settings import Settings
from brainlvq.threads import map_in_threads

_SAMPLE_SIZE = 40_000
_VOXELS_PER_CHUNK = 32_000
_VOXELS_PER_SORT = 800_000  # bounds the memory of its 64-bit indices
_MAIN_CLASSES = np.arange(3)


@dataclass(frozen=True)
class Tissues:
    """The normal tissues of a brain."""

    codebook: Codebook
    contrast_to_noise: float
    fractions: np.ndarray  # float32 (4, voxels of the mask): CSF, GM, WM, and a row of zeros for lesions
    clusters: np.ndarray  # the estimator's own cluster of each of those voxels

    @property
    def labels(self) -> np.ndarray:
        """The tissue with the largest fraction."""
        csf, grey, white, _ = self.fractions
        return np.uint8(1) + ((grey > csf) | (white > csf)) * (np.uint8(1) + (white > grey))


def segment_tissues(brain: Brain, anatomy: Anatomy, prior: Prior, means: np.ndarray, settings: Settings) -> Tissues:
    """Denoise a corrected `brain`, train the engine on it, and label each voxel by competition among the prototypes."""
    denoised = replace(brain, images=denoise_brain(brain, anatomy, means))
    codebook, contrast_to_noise, volumes = _run_competition(denoised, anatomy, prior, settings)
    clusters = assign_clusters(denoised, codebook.trained)
    del denoised  # the next steps need the most memory
    if brain.has_meninges and anatomy.transform is not None:
        volumes.reshape(2, -1)[:, find_detached_tissue(volumes, brain, prior)] = 0
    return Tissues(codebook, contrast_to_noise, restore_detail(volumes, brain, contrast_to_noise), clusters)


def _run_competition(
    brain: Brain, anatomy: Anatomy, prior: Prior, settings: Settings
) -> tuple[Codebook, float, np.ndarray]:
    """Return the codebook, the contrast-to-noise ratio, and the `volumes` that `restore_detail` takes."""
    rows = sample_stratified(np.arange(len(brain.voxels)), _SAMPLE_SIZE, 0)
    probabilities, candidates = prior.get_probabilities(rows), prior.class_triples[prior.triple_index[rows]].T
    sample = _build_sample(brain, anatomy, brain.voxels[rows], probabilities[:3], candidates)
    statistics = estimate_class_statistics(sample, CLASS_TISSUES)
    bone = statistics.get_bone_intensity(anatomy.bias.zero, brain.contrasts)
    statistics = statistics.add_misalignment_variance(bone)
    codebook = train_codebook(sample, statistics, probabilities[3], settings)
    scaler = codebook.trained.scaling
    competition = Competition(codebook, scaler.transform(bone[:, None])[0], float(brain.grid.spacing.max()))

    def get_costs(rows: np.ndarray) -> np.ndarray:
        return prior.costs.take(rows, axis=1) * np.float32(1 / COST_STEPS)

    cortical = np.flatnonzero((_MAIN_CLASSES[1:] == candidates[1:].T).all(axis=1) & sample.prior.any(axis=0))
    features = scaler.transform(sample.values[:, cortical]).T
    white_offset = fit_white_cost_offset(
        features,
        competition.compute_class_means(features, _MAIN_CLASSES),
        get_costs(rows[cortical])[:3],
        sample.prior[:, cortical],
        statistics.contrast_to_noise,
    )
    volumes = np.zeros((2, brain.mask.size), np.uint8)

    def label_chunk(chunk: tuple[np.ndarray, np.ndarray]) -> None:
        classes, rows = chunk
        voxels, costs = brain.voxels.take(rows), get_costs(rows)
        if (classes[1:] == _MAIN_CLASSES[1:]).all():
            costs[2] += white_offset
        features = scaler.transform(stack_features(brain.images, voxels)).T
        _, grey, white = FRACTION_STEPS * competition.compute_fractions(features, classes, costs)
        volumes[0, voxels], volumes[1, voxels] = np.rint(grey + white), np.rint(white)

    map_in_threads(label_chunk, _split_by_class_triple(prior))
    return codebook, statistics.contrast_to_noise, volumes.reshape(2, *brain.mask.shape)


def _build_sample(
    brain: Brain, anatomy: Anatomy, voxels: np.ndarray, prior: np.ndarray, candidate_classes: np.ndarray
) -> VoxelSample:
    coarse_indices, values = brain.grid.map_indices(anatomy.coarse.grid, voxels), stack_features(brain.images, voxels)
    is_normal, depth = ~anatomy.outlier_mask.take(coarse_indices), anatomy.coarse.interior_weight.take(coarse_indices)
    is_interior = (depth >= depth.max() / 2) | (anatomy.transform is None)  # a slice may have CSF only at its rim
    csf_score = compute_csf_score(values, brain.contrasts, prior[0], is_interior & is_normal)
    gradient_energy = compute_gradient_energy(brain.images, voxels, brain.grid)
    return VoxelSample(values, prior * is_normal, candidate_classes, gradient_energy, csf_score)


def _split_by_class_triple(prior: Prior) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (three candidate classes, rows of the mask that have them), in chunks that fit in cache."""
    triples, inverse = np.unique(prior.class_triples, axis=0, return_inverse=True)

    def split_block(first_row: int) -> list[tuple[np.ndarray, np.ndarray]]:
        keys = inverse.astype(np.uint8)[prior.triple_index[first_row : first_row + _VOXELS_PER_SORT]]
        order = np.argsort(keys, kind="stable").astype(np.int32) + np.int32(first_row)
        groups = np.split(order, count_values(keys, len(triples)).cumsum()[:-1])
        return [
            (triple, rows[start : start + _VOXELS_PER_CHUNK])
            for triple, rows in zip(triples, groups, strict=True)
            for start in range(0, len(rows), _VOXELS_PER_CHUNK)
        ]

    return list(chain(*map_in_threads(split_block, range(0, len(prior.triple_index), _VOXELS_PER_SORT))))
