"""Array operations that reconcile hand-edited tissue, structure and tumour labels."""

import numpy as np

from brainlvq.names import CSF, GM, LESION, WM
from brainlvq.segment.segmentation import Segmentation
from brainlvq.segment.spatial.morphology import label_lesions
from brainlvq.structures import SIDED_STRUCTURES

AUTOMATIC_STRUCTURE = -1


def look_up_tissues(structures: np.ndarray) -> np.ndarray:
    """Return the uint8 tissue label of each uint16 structure label, and 0 for an unknown one."""
    tissues = np.zeros(2**16, np.uint8)
    tissues[list(SIDED_STRUCTURES)] = [structure.tissue for structure in SIDED_STRUCTURES.values()]
    return tissues[structures]


def build_structure_override(structures: np.ndarray, labels: np.ndarray, is_clearable: np.ndarray) -> np.ndarray:
    """Return `structures` as int16 where they agree with the tissue `labels`, and AUTOMATIC_STRUCTURE elsewhere.

    A voxel of `is_clearable` that has no known structure belongs to none.
    """
    tissues = look_up_tissues(structures)
    override = np.where((tissues > 0) & (tissues == labels), structures.astype(np.int16), np.int16(AUTOMATIC_STRUCTURE))
    override[is_clearable & (tissues == 0)] = 0
    return override


def replace_lesions_by_atlas(segmentation: Segmentation) -> np.ndarray:
    """Return the labels with each lesion voxel as GM or WM, whichever has the higher prior, if there is an atlas."""
    labels, voxels = segmentation.labels.copy(), segmentation.brain.voxels
    if segmentation.prior is not None:
        rows = np.flatnonzero(labels.take(voxels) == LESION)
        probabilities = segmentation.prior.get_probabilities(rows)
        labels.flat[voxels[rows]] = np.where(probabilities[GM - 1] > probabilities[WM - 1], GM, WM)
    return labels


def erase_lesions(labels: np.ndarray, mask: np.ndarray, fallback: np.ndarray | None = None) -> np.ndarray:
    """Return `labels` with the lesion voxels in `mask` relabelled as tissue.

    They take their label in `fallback` where that is not a lesion. Otherwise each connected component takes the
    commonest tissue among its face neighbours, or WM if it has none.

    >>> labels = np.array([[[3, 4, 3, 4, 1]]], np.uint8)
    >>> erase_lesions(labels, np.array([[[0, 1, 0, 0, 0]]], bool))
    array([[[3, 3, 3, 4, 1]]], dtype=uint8)
    """
    labels = labels.copy() if fallback is None else np.where(mask & (labels == LESION), fallback, labels)
    mask = mask & (labels == LESION)
    components, count = label_lesions(mask)
    numbers, padded = components[mask], np.pad(labels, 1)
    votes = np.zeros((count + 1, 256), int)
    for shift in (*np.eye(3, dtype=int), *-np.eye(3, dtype=int)):
        np.add.at(votes, (numbers, padded[tuple((np.argwhere(mask) + 1 + shift).T)]), 1)
    tissues = np.array([WM, GM, CSF], np.uint8)  # the first wins a tie
    labels[mask] = tissues[votes[:, tissues].argmax(axis=1)][numbers]
    return labels
