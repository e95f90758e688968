"""Tissue, structure and intracranial volumes in mL, and the structures' quality flags."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from brainlvq.names import LABEL_NAMES, LESION
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.preprocessing.preparation import PreparedStudy
from brainlvq.segment.spatial.atlas import Transform
from brainlvq.segment.spatial.grids import compute_voxel_ml, resize_volumes
from brainlvq.segment.spatial.statistics import count_values
from brainlvq.segment.tissues.coverage import Coverage
from brainlvq.segment.tissues.prior import Prior, sample_prior_at_points
from brainlvq.structures import SIDED_STRUCTURES

CUT, INVADED, DISPLACED, SIDE_UNKNOWN = "cut", "invaded", "displaced", "side unknown"
_MIN_FLAGGED_FRACTION = 0.03  # of a structure's volume
_MASS_PROXIMITY_SIGMA_MM = 8.0
_MAX_LATERAL_SHIFT_MM = 3.0  # a structure's mean left-right displacement
_SAMPLE_SIZE = 40_000
_LABEL_COUNT = max(SIDED_STRUCTURES) + 1


def measure_label_volumes(labels: np.ndarray, affine: np.ndarray, has_lesions: bool) -> dict[str, float | None]:
    """Return the volume of each label by name. The lesion volume is None unless `has_lesions`."""
    return convert_counts_to_volumes(
        np.array([np.count_nonzero(labels == label) for label in LABEL_NAMES]), affine, has_lesions
    )


def convert_counts_to_volumes(
    voxel_counts: np.ndarray, affine: np.ndarray, has_lesions: bool
) -> dict[str, float | None]:
    """Convert the four labels' `voxel_counts`, which may be fractional, to volumes by name."""
    return {
        name: round(float(count) * compute_voxel_ml(affine), 6) if has_lesions or label != LESION else None
        for (label, name), count in zip(LABEL_NAMES.items(), voxel_counts, strict=True)
    }


def count_structures(labels: np.ndarray) -> np.ndarray:
    """Return the voxel count of each structure in `labels`, indexed by label."""
    return count_values(labels, _LABEL_COUNT)


def describe_structures(
    volumes_ml: np.ndarray | None, flags: dict[int, list[str]], icv_ml: float | None, has_lesions: bool
) -> list[dict[str, Any]]:
    """Return the rows of the structure table. `volumes_ml` is indexed by label, and is None without the atlas."""
    rows = []
    for label, (name, tissue, colour) in SIDED_STRUCTURES.items():
        volume_ml = (
            None if volumes_ml is None or (tissue == LESION and not has_lesions) else round(volumes_ml[label].item(), 6)
        )
        rows.append(
            {
                "index": label,
                "name": name,
                "color": f"#{bytes(colour).hex()}",
                "tissue": LABEL_NAMES[tissue],
                "volume_ml": volume_ml,
                "icv_percent": compute_icv_percent(volume_ml, icv_ml),
                "flag": ", ".join(flags.get(label, ())) or None,
            }
        )
    return rows


def measure_icv(study: PreparedStudy, transform: Transform) -> float:
    """Return the intracranial volume in mL: the cranial cavity's, or without a skull the registered atlas's.

    It includes every labelled voxel, and is rounded up, so that the tissues never sum to more.
    """
    mask_ml = len(study.brain.voxels) * study.brain.grid.voxel_ml
    return math.floor(10 * max(study.cavity_ml or transform.estimate_icv(), mask_ml) + 1.001) / 10


def compute_icv_percent(volume_ml: float | None, icv_ml: float | None) -> float | None:
    return None if volume_ml is None or icv_ml is None else round(100 * volume_ml / icv_ml, 4)


def flag_structures(
    brain: Brain, prior: Prior, transform: Transform, coverage: Coverage, mass: np.ndarray | None
) -> dict[int, list[str]]:
    """Return by label the flags of structures that the scan cuts, or that the mask `mass` invades or displaces."""
    rows = np.arange(0, len(brain.voxels), 1 + len(brain.voxels) // _SAMPLE_SIZE)
    expected, voxels = prior.get_expected_structures(rows), brain.voxels[rows]
    sizes = count_structures(expected)
    missing_counts = count_structures(
        sample_prior_at_points(coverage.missing).get_expected_structures(np.arange(coverage.missing.shape[1]))
    )
    sample_ml = brain.grid.voxel_ml * len(brain.voxels) / len(rows) * np.linalg.det(transform.matrix)
    flag_masks = {CUT: missing_counts * coverage.point_ml > _MIN_FLAGGED_FRACTION * sizes * sample_ml}
    if mass is not None and mass.any():
        coarse = brain.grid.with_spacing(_MASS_PROXIMITY_SIGMA_MM / 2)
        is_near_mass = (
            coarse.smooth_volumes(resize_volumes(mass, coarse.shape), _MASS_PROXIMITY_SIGMA_MM).take(
                brain.grid.map_indices(coarse, voxels)
            )
            > 0.1
        )
        points = brain.grid.get_coordinates(voxels)
        shift = transform.to_template(points)[0] - transform.matrix[0, :3] @ points - transform.matrix[0, 3]
        mass_counts, near_counts, shift_sums = (
            np.bincount(expected, weights, _LABEL_COUNT) for weights in (mass.take(voxels), is_near_mass, shift)
        )
        flag_masks[INVADED] = mass_counts > _MIN_FLAGGED_FRACTION * sizes
        flag_masks[DISPLACED] = ~flag_masks[INVADED] & (
            (near_counts > 0.1 * sizes) | (np.abs(shift_sums) > _MAX_LATERAL_SHIFT_MM * sizes)
        )
    flags = defaultdict(list)
    for flag, is_flagged in flag_masks.items():
        for label in np.flatnonzero(is_flagged).tolist():
            flags[label].append(flag)
    return flags
