"""The fraction of the brain that the scans and the mask cover, judged by the atlas."""

from dataclasses import dataclass

import numpy as np

from brainlvq.segment.spatial.atlas import Transform, get_atlas_grid, load_atlas_maps
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, resize_volumes, transform_points
from brainlvq.segment.spatial.morphology import dilate_mask
from brainlvq.segment.tissues.anatomy import CoarseBrain

MIN_FULL_COVERAGE = 0.97  # a study that covers less is partial
_SPACING_MM = 4.0
_MIN_MISSING_DENSITY = 0.6  # around a voxel; no missing shell under about 8 mm reaches it
_TAPER_MM = 16  # how far a missing cap extends beyond its thick part


@dataclass(frozen=True)
class Coverage:
    """How much of the atlas's brain is covered, and where the rest lies."""

    fraction: float
    missing: np.ndarray  # (3, n) points in MNI space, evenly spread over the brain that is not covered
    point_ml: float  # the volume in MNI space that each point represents


def measure_coverage(coarse: CoarseBrain, transform: Transform, field_of_view: Grid) -> Coverage:
    """Use only the affine part of `transform`, since the warp would compress a whole brain into the covered part."""
    grid = get_atlas_grid().with_spacing(_SPACING_MM)
    brain = resize_volumes(load_atlas_maps("gm", "wm").sum(axis=0), grid.shape)
    points = grid.compute_coordinates(np.linalg.inv(transform.matrix))
    indices = transform_points(np.linalg.inv(coarse.grid.affine), points) + 1
    uncovered = (1 - interpolate_linear(np.pad(coarse.mask_fraction, 1)[None], indices)[0]) * (brain > 0.1)
    # A tight mask, or a head of another shape, leaves out a thin shell. What is cut off is thick, or off the grid.
    is_thick = grid.smooth_volumes(uncovered, _SPACING_MM) > _MIN_MISSING_DENSITY
    is_cut = dilate_mask(is_thick, round(_TAPER_MM / _SPACING_MM)) | ~field_of_view.contains_points(points)
    missing = uncovered * is_cut * brain
    fraction = round(1 - float(missing.sum() / brain.sum()), 3)
    return Coverage(fraction, grid.compute_coordinates()[:, missing > 0.5], grid.voxel_ml)
