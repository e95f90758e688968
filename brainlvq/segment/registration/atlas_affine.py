"""The affine part of the transform to the brain atlas: from a mask's outline, and then from tissue maps."""

from functools import cache
from itertools import permutations, product
from operator import itemgetter

import numpy as np
from nibabel.affines import from_matvec

from brainlvq.segment.spatial.affine import build_pitch_rotation, solve_affine_step
from brainlvq.segment.spatial.atlas import Transform, get_atlas_grid, load_atlas_maps
from brainlvq.segment.spatial.grids import Grid, resize_volumes

MIN_ATLAS_EXTENT_MM = 40.0  # a thinner slab shows too little anatomy for registration
_START_PITCHES_DEGREES = (0, -30, 30)
_SHAPE_REGULARIZATION = 0.02  # holds stretch and shear near zero along directions that the scan does not cover
# Mean squared residuals of the outline: whole adult brains give 0.002 to 0.008, and an ellipsoid 0.03.
_GOOD_RESIDUAL, _POOR_RESIDUAL, _MAX_RESIDUAL = 0.007, 0.009, 0.02
_MIN_WHOLE_EXTENT_MM = 100.0  # the outline of a thinner scan is too little evidence against its header
_TEMPLATE_COMPONENTS = {"outline": ("csf", "gm", "wm"), "tissue": ("gm", "wm"), "wm": ("wm",)}


def register_outline(mask: np.ndarray, grid: Grid) -> Transform | None:
    """Return a transform from `mask` alone, or None if it has not the shape of a brain or of a large part of one."""
    if min(grid.extent) < MIN_ATLAS_EXTENT_MM:
        return None
    coarse = grid.with_spacing(8)
    outline = coarse.smooth_volumes(resize_volumes(mask, coarse.shape), 4)[None]
    template = load_template(("outline",), 4)
    centre, target = _compute_centroid(outline[0], coarse), _compute_centroid(template[0][0], template[1])

    def fit_from(rotation: np.ndarray, shift: np.ndarray | int = 0) -> tuple[Transform, float]:
        start = Transform.from_affine(from_matvec(rotation, target + shift - rotation @ centre), grid)
        return _fit_affine(start, outline, np.ones(coarse.shape, np.float32), coarse, template, step_count=10)

    best = min((fit_from(build_pitch_rotation(degrees)) for degrees in _START_PITCHES_DEGREES), key=itemgetter(1))
    if best[1] > _POOR_RESIDUAL:  # the scan may miss any side of the brain
        shifts = 25 * np.vstack([np.eye(3), -np.eye(3)])
        best = min(best, *(fit_from(np.eye(3), shift) for shift in shifts), key=itemgetter(1))
    if best[1] > _POOR_RESIDUAL and min(grid.extent) > _MIN_WHOLE_EXTENT_MM:  # or its header may have the axes wrong
        rotated = min(map(fit_from, _list_axis_rotations()), key=itemgetter(1))
        best = rotated if rotated[1] < best[1] / 2 else best
    transform, residual = best
    if residual > _POOR_RESIDUAL:  # or a mask or an oblique edge may leave out a part within the box
        for _ in range(5):
            weight = 1 - compute_missing_weight(transform, outline[0], coarse)
            transform, weighted_residual = _fit_affine(transform, outline, weight, coarse, template, step_count=4)
        if weighted_residual < _GOOD_RESIDUAL:
            return transform
    return best[0] if residual < _MAX_RESIDUAL else None


def compute_missing_weight(transform: Transform, mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Return 0 to 1 on `grid`: 1 where a thick part of the atlas's brain lies outside `mask`."""
    coarse = grid.with_spacing(8)
    outline, source = load_template(("outline",), 4)
    missing = np.maximum(transform.resample_maps(outline, coarse, source)[0] - resize_volumes(mask, coarse.shape), 0)
    return resize_volumes(np.clip(coarse.smooth_volumes(missing, 10) * 8 - 1, 0, 1), grid.shape)


def refine_affine(start: Transform, maps: np.ndarray, weight: np.ndarray, grid: Grid) -> Transform:
    """Fit the affine part to the (2, x, y, z) tissue and white-matter `maps`, with a `weight` for each voxel."""
    coarse = grid.with_spacing(6)
    fixed, weight = coarse.smooth_volumes(resize_volumes(maps, coarse.shape), 3), resize_volumes(weight, coarse.shape)
    return _fit_affine(start, fixed, weight, coarse, load_template(("tissue", "wm"), 3), step_count=6)[0]


@cache
def load_template(names: tuple[str, ...], sigma_mm: float = 0) -> tuple[np.ndarray, Grid]:
    """Return the atlas's maps, blurred like a subject's maps that were smoothed by `sigma_mm`, and their grid."""
    if not sigma_mm:
        return np.stack([load_atlas_maps(*_TEMPLATE_COMPONENTS[name]).sum(axis=0) for name in names]), get_atlas_grid()
    source = get_atlas_grid().with_spacing(sigma_mm)
    return source.smooth_volumes(resize_volumes(load_template(names)[0], source.shape), 1.1 * sigma_mm), source


def _list_axis_rotations() -> list[np.ndarray]:
    matrices = (np.eye(3)[[*axes]] * signs for axes in permutations(range(3)) for signs in product((1, -1), repeat=3))
    return [matrix for matrix in matrices if np.linalg.det(matrix) > 0]


def _fit_affine(
    transform: Transform,
    fixed: np.ndarray,
    weight: np.ndarray,
    grid: Grid,
    template: tuple[np.ndarray, Grid],
    step_count: int,
) -> tuple[Transform, float]:
    """Minimise the squared differences by Gauss-Newton. Return the transform and its mean squared residual."""
    size_mm = 50.0  # puts the linear and the translation parameters on one scale
    to_centred = from_matvec(np.eye(3) / size_mm, -grid.centre / size_mm)
    points = np.vstack([grid.compute_coordinates(to_centred).reshape(3, -1), np.ones(weight.size, np.float32)])
    fixed_gradients, root_weight = grid.compute_gradients(fixed), np.sqrt(weight)
    for _ in range(step_count):
        moving = transform.resample_maps(template[0], grid, template[1])
        gradients = (fixed_gradients + grid.compute_gradients(moving)) * (root_weight / 2)
        jacobian = (gradients.reshape(3, 1, len(fixed), -1) * points[:, None]).reshape(12, -1)
        residuals = ((fixed - moving) * root_weight).ravel()
        hessian = (jacobian @ jacobian.T).astype(float)
        regularization = _SHAPE_REGULARIZATION * np.trace(hessian) / 12 + 1e-9
        matrix = transform.matrix.copy()
        step = solve_affine_step(hessian, jacobian @ residuals, regularization, matrix[:3, :3], size_mm)
        matrix[:3] += matrix[:3, :3] @ step.reshape(3, 4) @ to_centred
        transform = Transform.from_affine(matrix, grid)
    return transform, float(np.mean(residuals**2))


def _compute_centroid(mass: np.ndarray, grid: Grid) -> np.ndarray:
    return grid.affine[:3] @ [*(np.indices(grid.shape).reshape(3, -1) @ mass.ravel() / mass.sum(dtype=float)), 1]
