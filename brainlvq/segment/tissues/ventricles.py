"""Ventricles that are wider than the atlas's warp can follow."""

import numpy as np

from brainlvq.io.images.features import unstack_values
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.spatial.atlas import COST_STEPS
from brainlvq.segment.spatial.grids import resize_volumes
from brainlvq.segment.spatial.morphology import dilate_mask, grow_competing_regions
from brainlvq.segment.tissues.prior import Prior
from brainlvq.structures import CLASSES, get_structure_labels

LATERAL_VENTRICLES = [4, 5, 43, 44]

_SPACING_MM = 3.0
_FLUID_LEVELS = (0.99, 0.95, 0.9)  # the thinnest wall takes a tenth of a voxel, and stops the growth
_STEPS_PER_LEVEL = 5
_MIN_TISSUE_COST = COST_STEPS  # the atlas expects tissue where minus the log prior of CSF is over 1
_OUTER_CSF = get_structure_labels("outer CSF")[0]
_BODY_LABELS, _HORN_LABELS = np.array([[43, 4], [44, 5]], np.uint16)  # right and left
_TEMPORAL_CLASSES = [list(CLASSES).index(name) for name in ("hippocampus", "amygdala")]


def select_lateral_ventricles(structures: np.ndarray) -> np.ndarray:
    """Return the mask of the lateral ventricles in `structures`, with their inferior horns."""
    return np.logical_or.reduce([structures == label for label in LATERAL_VENTRICLES])


def extend_ventricles(structures: np.ndarray, brain: Brain, prior: Prior) -> np.ndarray:
    """Return the `structures` of `brain.voxels`, with lateral ventricle for outer CSF that is continuous with it.

    Where the atlas expects tissue, its nearest CSF says little, so the two kinds of CSF grow through the fluid.
    """
    assert prior.is_left is not None
    grid, is_outer = brain.grid.with_spacing(_SPACING_MM), structures == _OUTER_CSF
    is_unexpected = is_outer & (prior.costs[0] > _MIN_TISSUE_COST)
    is_ventricle = select_lateral_ventricles(structures)
    codes = unstack_values(is_ventricle + np.uint8(2) * is_outer + is_unexpected, brain.mask)
    ventricle, expected, unexpected = (resize_volumes(codes == code, grid.shape) for code in (1, 2, 3))
    seeds = ventricle > _FLUID_LEVELS[-1]
    fluid = ventricle + expected + unexpected
    grown = grow_competing_regions(seeds, expected > 0.5, fluid, _FLUID_LEVELS, _STEPS_PER_LEVEL)
    rows = np.flatnonzero(is_unexpected)
    rows = rows[dilate_mask(grown & ~seeds).take(brain.grid.map_indices(grid, brain.voxels[rows]))]
    sides = prior.is_left[rows].astype(int)
    is_temporal = np.isin(prior.class_triples[prior.triple_index[rows], 1], _TEMPORAL_CLASSES)
    structures = structures.copy()
    structures[rows] = np.where(is_temporal, _HORN_LABELS[sides], _BODY_LABELS[sides])
    return structures
