"""The cortex as a ribbon on connected white matter.

Dura, sinuses and marrow often have the signal of cortex, but lie farther from white matter than cortex is thick, or
beyond a layer of CSF. So the geodesic distance from white matter enters their competition with cortex as a prior.
"""

import math

import numpy as np

from brainlvq.io.images.features import unstack_values
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.spatial.atlas import COST_STEPS
from brainlvq.segment.spatial.grids import resize_volumes
from brainlvq.segment.spatial.morphology import select_largest_components, upsample_nearest
from brainlvq.segment.tissues.partial_volume import FRACTION_STEPS
from brainlvq.segment.tissues.prior import Prior
from brainlvq.structures import CLASSES

_MAX_THICKNESS_MM = 5.0  # reached at the temporal pole and the insula, whose white matter is faint
_THICKNESS_SCALE_MM = 0.3  # each such excess adds 1 to the log odds of non-brain
_MAX_EXCESS_MM = 2.0  # beyond this the odds rise no further, so that the atlas can keep cortex far from the meninges
_CSF_PATH_MM = 8.0  # the length that a step through pure CSF adds to a path
_MIN_WHITE_FRACTION = 0.2  # the white matter of a thin gyrus fills only part of a voxel
_MIN_SOURCE_PRIOR = 0.7
_UNITS_PER_MM = 8
_UNREACHED = 160
_CORTEX = list(CLASSES).index("cortex")


def find_detached_tissue(volumes: np.ndarray, brain: Brain, prior: Prior) -> np.ndarray:
    """Return the flat indices of the voxels that are non-brain, given the `volumes` that `restore_detail` takes."""
    # The cerebellum's white matter is too fine to resolve, and the nuclei have none, so the atlas stands in for it.
    is_cortical = (prior.class_triples[:, 1] == _CORTEX)[prior.triple_index]
    is_source = unstack_values(~is_cortical & (prior.costs[1] < -COST_STEPS * np.log(_MIN_SOURCE_PRIOR)), brain.mask)
    # Marrow and fat have the signal of white matter, but lie where the atlas expects non-brain rather than it.
    is_white = volumes[1] > round(_MIN_WHITE_FRACTION * FRACTION_STEPS)
    is_white &= unstack_values(prior.costs[2] < prior.costs[3], brain.mask)
    sources, tissue, grid = is_white | (is_source & (volumes[0] > FRACTION_STEPS // 2)), volumes[0], brain.grid
    if is_fine := grid.spacing.min() < 0.85:  # the number of passes must not grow with the resolution
        grid = grid.with_spacing(1)
        sources, tissue = resize_volumes(sources, grid.shape) > 0.4, resize_volumes(tissue, grid.shape)
    max_mm = _MAX_THICKNESS_MM + (grid.spacing.max() - 1) / 2
    sources = select_largest_components(sources, 0.01)
    distance = compute_geodesic_distance(
        sources, tissue / np.float32(FRACTION_STEPS), grid.spacing, max_mm + _MAX_EXCESS_MM
    )
    distance = (upsample_nearest(distance, brain.grid.shape) if is_fine else distance).take(brain.voxels)
    rows = np.flatnonzero(distance > (max_mm - 1) * _UNITS_PER_MM)
    costs = prior.costs.take(rows, axis=1) * np.float32(1 / COST_STEPS)
    excess_mm = np.minimum(distance[rows] / _UNITS_PER_MM - max_mm, _MAX_EXCESS_MM)
    return brain.voxels[rows[excess_mm / _THICKNESS_SCALE_MM + costs[1:3].min(axis=0) > costs[3]]]


def compute_geodesic_distance(
    sources: np.ndarray, tissue: np.ndarray, spacing: np.ndarray, max_mm: float
) -> np.ndarray:
    """Return the uint8 chamfer distance from `sources` in eighths of a mm. It is complete up to `max_mm`.

    A step to a face, edge or corner neighbour counts 1, 1.375 or 1.75 voxels, and more the lower `tissue` is there.
    """
    distance = np.where(sources, np.uint8(0), np.uint8(_UNREACHED))
    steps = np.minimum(spacing, 6) * _UNITS_PER_MM
    axis_costs = np.rint(steps - steps.min() * 5 / 8).astype(np.uint8)
    entry_costs = ((1 - tissue.clip(0, 1)) * np.float32(_CSF_PATH_MM * _UNITS_PER_MM)).astype(np.uint8)
    entry_costs += np.uint8(round(steps.min() * 5 / 8))
    for _ in range(math.ceil(max_mm / spacing.min())):
        reached = distance.copy()
        for axis, axis_cost in enumerate(axis_costs):
            prefix, moved = (slice(None),) * axis, reached + axis_cost
            np.minimum(reached[*prefix, 1:], moved[*prefix, :-1], out=reached[*prefix, 1:])
            np.minimum(reached[*prefix, :-1], moved[*prefix, 1:], out=reached[*prefix, :-1])
        reached += entry_costs
        np.minimum(distance, reached, out=distance)
    return distance
