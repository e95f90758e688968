"""The competition among the class codebooks of the lesion model. Features are in SDs, with shape (features, n)."""

from collections.abc import Sequence

import numpy as np

from brainlvq.segment.tissues.codebook import ClassCodebook
from brainlvq.settings import Settings

_DEGREES_OF_FREEDOM = 10.0  # of each prototype's Student's t kernel


def _compute_activations(codebook: ClassCodebook, features: np.ndarray) -> np.ndarray:
    """Return the (prototypes, n) weighted kernels: powers of the squared distance, as the engines' memberships are."""
    kernels = 1 + codebook.compute_squared_distances(features) / np.float32(_DEGREES_OF_FREEDOM)
    kernels **= np.float32(-(_DEGREES_OF_FREEDOM + len(features)) / 2)
    return codebook.weights[:, None] * kernels + np.float32(1e-30)


def compute_likelihood(codebook: ClassCodebook, features: np.ndarray) -> np.ndarray:
    """Return the (n,) density of a class, up to a factor that all classes share."""
    return _compute_activations(codebook, features).sum(axis=0)


def compute_joint_densities(features: np.ndarray, codebooks: Sequence[ClassCodebook], priors: np.ndarray) -> np.ndarray:
    """Return the (classes, n) `priors` times the likelihoods. The largest row wins a column."""
    return priors * np.stack([compute_likelihood(codebook, features) for codebook in codebooks])


def blend_prototypes(codebook: ClassCodebook, features: np.ndarray) -> np.ndarray:
    """Return the (features, n) mean of the prototypes under each column's memberships."""
    activations = _compute_activations(codebook, features)
    return codebook.prototypes.T @ activations / activations.sum(axis=0)


def mix_codebooks(first: ClassCodebook, second: ClassCodebook, second_weight: float) -> ClassCodebook:
    """Return the prototypes of both codebooks, with a total weight of `second_weight` for those of `second`."""
    weights = np.concatenate([first.weights * (1 - second_weight), second.weights * second_weight])
    return ClassCodebook(np.vstack([first.prototypes, second.prototypes]), weights)


def compute_threshold_scale(settings: Settings) -> float:
    """Return the divisor of z-score thresholds. The range of `lesion_sensitivity` moves it by 1.4 either way."""
    return settings.lesion_sensitivity**0.25
