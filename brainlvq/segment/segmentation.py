"""The pipeline's result, from which every measure and output file is derived."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from brainlvq.io.images.features import unstack_values
from brainlvq.names import LESION
from brainlvq.segment.lesions.segmentation import Lesions, find_host_tissues
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.spatial.atlas import Transform
from brainlvq.segment.tissues.clustering import Clusters
from brainlvq.segment.tissues.coverage import Coverage
from brainlvq.segment.tissues.prior import Prior


@dataclass(frozen=True)
class Segmentation:
    """The labels and fitted model of one study. Every volume covers the brain's box."""

    brain: Brain  # aligned and bias-corrected
    labels: np.ndarray  # uint8
    fractions: np.ndarray  # float32 (4, voxels of the mask): CSF, GM, WM and lesion, summing to 1
    clusters: Clusters
    lesions: Lesions | None = None  # None if lesions were not segmented
    prior: Prior | None = None  # these three are None without the atlas
    transform: Transform | None = None
    coverage: Coverage | None = None
    is_partial: bool = False
    icv_ml: float | None = None
    post_contrast: np.ndarray | None = None  # a T1c given with a T1: corrected, in input units, NaN without data
    quality: dict[str, float | None] = field(default_factory=dict)  # contrast_to_noise, atlas_fit, motion_mm
    details: dict[str, Any] = field(default_factory=dict)  # each stage's entries for report.json
    warnings: tuple[str, ...] = ()


def merge_lesions(
    brain: Brain, labels: np.ndarray, fractions: np.ndarray, lesions: Lesions | None, prior: Prior | None
) -> np.ndarray:
    """Return the label volume from the tissue `labels` of `brain.voxels` and `lesions`. Update `fractions` in place."""
    if lesions is None or not lesions.probability.any():
        return unstack_values(labels, brain.mask)
    if prior is not None:
        rows, tissues = find_host_tissues(lesions, labels, brain, prior)
        labels = labels.copy()
        labels[rows], fractions[:, rows] = tissues, 0
        fractions[tissues - 1, rows] = 1
    rows = np.flatnonzero(lesions.probability > 0)
    fractions[:, rows] *= 1 - lesions.probability[rows]
    fractions[-1, rows] = lesions.probability[rows]
    return unstack_values(np.where(lesions.probability > 0.5, np.uint8(LESION), labels), brain.mask)
