"""The geometry of masses: thickness, symmetry, enclosure and cavities."""

from itertools import product

import numpy as np

from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.spatial.atlas import Transform, load_atlas_maps
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, resize_volumes
from brainlvq.segment.spatial.morphology import (
    build_mask,
    compute_bounding_box,
    compute_overlap_fraction,
    dilate_mask,
    label_components,
    upsample_nearest,
)
from brainlvq.segment.tissues.anatomy import Anatomy

REGION_MM = 4.0  # averaging over this leaves anatomy and little noise
MIN_ENCLOSURE = 0.7  # of the directions: a core may be open toward the brain's surface
MIN_WALL_FRACTION = 1 / 3
MIN_MASS_ML = 2.0  # a ball of 16 mm

_THICKNESS_SIGMA_MM = 6.0
_MIN_FILL, _MIN_FILL_IN_GREY = 0.75, 0.4  # the fractions of that Gaussian that balls of 24 and 16 mm fill
_GREY_FRACTIONS = (0.25, 0.5)  # of confluent plaques, and of the brain as a whole


def mirror_volume(values: np.ndarray, grid: Grid, transform: Transform | None) -> np.ndarray:
    """Reflect float32 `values` across the atlas's midline. Return zeros without a `transform`."""
    if transform is None:
        return np.zeros_like(values)
    voxels_per_mm = np.linalg.inv(transform.matrix @ grid.affine)[:3, 0].astype(np.float32)
    offsets = 2 * voxels_per_mm[:, None, None, None] * grid.compute_coordinates(transform.matrix)[0]
    return interpolate_linear(values[None], np.indices(grid.shape, np.float32) - offsets)[0]


def find_mass_centres(mask: np.ndarray, brain_mask: np.ndarray, grid: Grid, transform: Transform | None) -> np.ndarray:
    """Return the voxels where `mask` is thicker than plaques grow.

    Plaques keep to WM and become confluent in both hemispheres at once. So the threshold falls with a component's
    fraction of GM, and rises where the other hemisphere is alike.
    """
    coarse = grid.with_spacing(REGION_MM)
    fractions = np.stack([resize_volumes(volume, coarse.shape) for volume in (mask, brain_mask)])
    mask_sum, brain_sum = coarse.smooth_volumes(fractions, _THICKNESS_SIGMA_MM)
    fill = mask_sum / np.maximum(brain_sum, 0.6)
    is_centre = fill > _MIN_FILL
    if transform is not None and fill.max() > _MIN_FILL_IN_GREY:
        # Nearer to the midline, a mass is its own mirror image.
        is_lateral = np.abs(coarse.compute_coordinates(transform.matrix)[0]) > 2 * _THICKNESS_SIGMA_MM
        fill -= is_lateral * mirror_volume(fill, coarse, transform) / 2
        numbers = label_components(fractions[0] > 0.25)[0]
        grey = transform.resample_maps(load_atlas_maps("gm"), coarse)[0]
        grey_sums, sizes = (np.bincount(numbers.ravel(), (fractions[0] * weight).ravel()) for weight in (grey, 1))
        min_fills = np.interp(grey_sums / (sizes + 1e-9), _GREY_FRACTIONS, (_MIN_FILL, _MIN_FILL_IN_GREY))
        is_centre = fill > np.where(numbers > 0, min_fills[numbers], _MIN_FILL)
    return upsample_nearest(is_centre, grid.shape) & mask


def classify_masses(
    regions: list[np.ndarray], mass_mask: np.ndarray, brain: Brain, transform: Transform | None
) -> list[bool]:
    """Return for the flat voxels of each lesion whether it is a mass, by its shape or by overlap with `mass_mask`."""
    is_large = [len(voxels) * brain.grid.voxel_ml > MIN_MASS_ML for voxels in regions]

    def classify_by_overlap(mask: np.ndarray) -> list[bool]:
        return [large and bool(mask.take(voxels).any()) for voxels, large in zip(regions, is_large, strict=True)]

    if classify_by_overlap(mass_mask) == is_large:
        return is_large
    centres = find_mass_centres(build_mask(regions, mass_mask.shape), brain.mask, brain.grid, transform)
    return classify_by_overlap(mass_mask | centres)


def compute_enclosure(mask: np.ndarray) -> np.ndarray:
    """Return the fraction of the axial and diagonal rays from each voxel that meet `mask`.

    >>> compute_enclosure(np.array([0, 1, 0, 1], bool).reshape(4, 1, 1)).ravel().tolist()
    [0.0, 1.0, 1.0, 1.0]
    """
    fractions = np.zeros(mask.shape, np.float32)
    if not mask.any():
        return fractions
    box, axis_count = compute_bounding_box(mask), sum(size > 1 for size in mask.shape)
    steps = product(*((-1, 0, 1) if size > 1 else (0,) for size in mask.shape))
    directions = [step for step in steps if np.abs(step).sum() in (1, axis_count)]
    for direction in directions:
        fractions[box] += _extrude_mask(mask[box], direction)
    fractions[box] /= len(directions)
    return fractions


def _extrude_mask(mask: np.ndarray, direction: tuple[int, ...]) -> np.ndarray:
    extruded, length = mask.copy(), 1
    while length < max(mask.shape):
        slices = {1: slice(length, None), 0: slice(None), -1: slice(None, -length)}
        extruded[tuple(slices[step] for step in direction)] |= extruded[tuple(slices[-step] for step in direction)]
        length *= 2
    return extruded


def find_cavities(is_abnormal: np.ndarray, is_fluid: np.ndarray, anatomy: Anatomy) -> list[np.ndarray]:
    """Return a coarse mask for each thick, one-sided body of fluid whose wall is partly abnormal."""
    coarse = anatomy.coarse
    if anatomy.transform is None:
        return []
    grid = coarse.grid.with_spacing(REGION_MM)
    fluid = resize_volumes(is_fluid, grid.shape)
    numbers, count = label_components(grid.smooth_volumes(fluid, REGION_MM) > MIN_ENCLOSURE)  # cuts off the sulci
    if not count:
        return []
    is_wall = dilate_mask(resize_volumes(is_abnormal, grid.shape) > MIN_WALL_FRACTION)
    is_tissue = (fluid < 0.5) & (resize_volumes(coarse.interior_weight, grid.shape) > 0)
    bodies = [dilate_mask(numbers == number, 2) & (fluid >= 0.5) for number in range(1, count + 1)]
    bodies = [
        body for body in bodies if compute_overlap_fraction(is_wall, dilate_mask(body) & is_tissue) > MIN_WALL_FRACTION
    ]
    if not bodies:
        return []
    ventricles = anatomy.transform.resample_maps(load_atlas_maps("ventricles"), grid)[0]
    expected = np.maximum(mirror_volume(fluid, grid, anatomy.transform), ventricles)
    bodies = [body for body in bodies if expected[body].mean() < MIN_WALL_FRACTION]
    return [is_fluid & upsample_nearest(dilate_mask(body), is_fluid.shape) for body in bodies]
