"""Measures of agreement between a predicted and a reference mask on one grid, and their summary over a cohort."""

import itertools
import math
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np
from skimage.segmentation import find_boundaries

from brainlvq.segment.spatial.grids import compute_voxel_ml
from brainlvq.segment.spatial.morphology import label_lesions

_SEARCH_RADIUS_VOXELS = 3  # within it, trying every offset is faster than building a k-d tree
_HAUSDORFF_QUANTILE = 0.95
_MIN_CORRELATION_STUDIES = 3  # two points always correlate perfectly


def score_overlap(predicted: np.ndarray, reference: np.ndarray, affine: np.ndarray) -> dict[str, float | None]:
    """Return Dice, HD95, both volumes and the volume error of two masks, with None where one is undefined."""
    count, reference_count = int(np.count_nonzero(predicted)), int(np.count_nonzero(reference))
    total = count + reference_count
    return {
        "dice": 2 * int(np.count_nonzero(predicted & reference)) / total if total else None,
        "hd95_mm": compute_hd95(predicted, reference, affine) if count and reference_count else None,
        "volume_ml": count * compute_voxel_ml(affine),
        "reference_ml": reference_count * compute_voxel_ml(affine),
        "volume_error_percent": 100 * (count - reference_count) / reference_count if reference_count else None,
    }


def score_lesion_detection(predicted: np.ndarray, reference: np.ndarray) -> dict[str, float | int | None]:
    """Return lesion-wise precision, recall and F1. A lesion is matched if any of its voxels is in the other mask."""
    matched_count, count = _count_matched_lesions(predicted, reference)
    detected_count, reference_count = _count_matched_lesions(reference, predicted)
    precision, recall = matched_count / max(count, 1), detected_count / max(reference_count, 1)
    f1 = 2 * precision * recall / (precision + recall) if detected_count else 0.0
    return {
        "lesions": count,
        "reference_lesions": reference_count,
        "lesion_precision": precision if count else None,
        "lesion_recall": recall if reference_count else None,
        "lesion_f1": f1 if count or reference_count else None,
    }


def summarise_label(rows: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Summarise one label's scores, keyed by study. An empty row means that neither image has the label."""

    def compute_mean(column: str) -> float | None:
        values = [row[column] for row in rows.values() if row.get(column) is not None]
        return statistics.fmean(values) if values else None

    dice = {study: row["dice"] for study, row in rows.items() if row.get("dice") is not None}
    volumes, references = ([row.get(column, 0.0) for row in rows.values()] for column in ("volume_ml", "reference_ml"))
    has_correlation = len(rows) >= _MIN_CORRELATION_STUDIES and len(set(volumes)) > 1 and len(set(references)) > 1
    return {
        "studies": len(dice),
        "dice": compute_mean("dice"),
        "worst_dice": min(dice.values(), default=None),
        "worst_study": min(dice, key=dice.__getitem__, default=None),
        "hd95_mm": compute_mean("hd95_mm"),
        "volume_ml": statistics.fmean(volumes),
        "reference_ml": statistics.fmean(references),
        "volume_bias_percent": compute_mean("volume_error_percent"),
        "volume_correlation": statistics.correlation(volumes, references) if has_correlation else None,
        **{column: compute_mean(column) for column in ("lesion_precision", "lesion_recall", "lesion_f1")},
    }


def compute_hd95(first: np.ndarray, second: np.ndarray, affine: np.ndarray) -> float:
    """Return the larger of the two directed 95th percentiles of the distance between surface voxels, in mm.

    Neither mask may be empty. In a single slice, the surface is the outline.

    >>> first, second = np.zeros((2, 9, 1, 1), bool)
    >>> first[1] = second[7] = True
    >>> compute_hd95(first, second, np.diag([2.0, 1, 1, 1]))
    12.0
    """
    surfaces = _extract_surface(first), _extract_surface(second)
    return max(_compute_directed_hd95(*pair, affine[:3, :3]) for pair in (surfaces, surfaces[::-1]))


def _count_matched_lesions(mask: np.ndarray, other: np.ndarray) -> tuple[int, int]:
    """Return the number of lesions of `mask` that overlap `other`, and the number of all."""
    components, count = label_lesions(mask)
    return len(np.unique(components[mask & other])), count


def _extract_surface(mask: np.ndarray) -> np.ndarray:
    """Return the voxels with a face on the outside, padded by the search radius."""
    boundary = find_boundaries(np.pad(mask.squeeze(), 1), mode="inner")[(slice(1, -1),) * mask.squeeze().ndim]
    return np.ascontiguousarray(np.pad(boundary.reshape(mask.shape), _SEARCH_RADIUS_VOXELS))


def _compute_directed_hd95(source: np.ndarray, target: np.ndarray, voxel_axes: np.ndarray) -> float:
    """Find distances in ascending order, and only until the quantile is determined."""
    unmatched = np.flatnonzero(source)
    rank = _HAUSDORFF_QUANTILE * (unmatched.size - 1)
    remaining_count, distances = math.ceil(rank) + 1, []
    for offset, distance in zip(*_list_search_offsets(voxel_axes), strict=True):
        is_matched = target.ravel()[unmatched + offset @ target.strides]
        distances.append(np.full(np.count_nonzero(is_matched), distance))
        unmatched, remaining_count = unmatched[~is_matched], remaining_count - distances[-1].size
        if remaining_count <= 0:
            break
    else:
        from scipy.spatial import KDTree

        tree = KDTree(np.argwhere(target) @ voxel_axes.T, balanced_tree=False)
        distances.append(np.sort(tree.query(np.transpose(np.unravel_index(unmatched, source.shape)) @ voxel_axes.T)[0]))
    return float(np.interp(rank % 1, (0, 1), np.concatenate(distances)[[math.floor(rank), math.ceil(rank)]]))


def _list_search_offsets(voxel_axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxel offsets in the largest ball that fits the padding, nearest first, and their lengths in mm."""
    offsets = np.array(list(itertools.product(range(-_SEARCH_RADIUS_VOXELS, _SEARCH_RADIUS_VOXELS + 1), repeat=3)))
    lengths = np.linalg.norm(offsets @ voxel_axes.T, axis=1)
    radius = (_SEARCH_RADIUS_VOXELS + 0.99) * np.linalg.svd(voxel_axes, compute_uv=False).min()
    nearest = np.argsort(lengths)[: np.count_nonzero(lengths < radius)]
    return offsets[nearest], lengths[nearest]
