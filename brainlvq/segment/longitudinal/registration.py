"""Symmetric registration of two scans of one contrast, with a model of their intensity difference.

Gain, offset, blur and the affine are fitted jointly, since at the brain's surface each can mimic a change of size.
"""

import math
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from brainlvq.segment.longitudinal.halfway import Halfway
from brainlvq.segment.longitudinal.visit import MIN_SPACING_MM, Scan
from brainlvq.segment.spatial.grids import Grid, resize_volumes
from brainlvq.segment.spatial.morphology import dilate_mask, upsample_nearest
from brainlvq.segment.spatial.statistics import Polynomial, estimate_robust_sd, sample_stratified

_GAIN_ORDER, _OFFSET_ORDER = 4, 3
_SAMPLE_SIZE, _COARSE_SAMPLE_SIZE = 15_000, 6000
_OUTLIER_SD = 3.0  # the residual at which a voxel's weight is a quarter
_MISREGISTRATION_MM = 0.1  # expected at any edge
_BRAIN_RADIUS_MM = 70.0
_CHUNK_SIZE = 50_000  # voxels that stay in cache
# Maps the six entries of a blur's covariance to weights of second differences along three axes and six diagonals.
_BLUR_BASIS = np.block([[np.eye(3), np.zeros((3, 3))], [np.zeros((6, 3)), np.kron(np.eye(3), [[1], [-1]])]])

_REGISTRATION_SIGMA_MM = 1.4
_WARP_ITERATIONS = 3
_WARP_SIGMA_MM = 6.0
_DAMPING = 0.1  # of the median squared gradient
_TENSOR_ENTRIES = list(combinations_with_replacement(range(3), 2))
_TENSOR_INDICES = [[_TENSOR_ENTRIES.index((min(i, j), max(i, j))) for j in range(3)] for i in range(3)]

_ALIGNED_SIGMA_VOXELS = 0.7  # of the output grid; less leaves interpolation errors at the edges of bright lesions
_ALIGNED_MARGIN_VOXELS = 4  # coarse voxels beyond the brain, for the edge profiles


@dataclass(frozen=True)
class Registration:
    scans: tuple[Scan, Scan]
    halfway: Halfway
    brain_mask: np.ndarray  # on `halfway.coarse_grid`: the intersection of both visits' masks
    coarse_pair: AlignedPair  # on that grid, from the last iteration; its images are 0 away from `brain_mask`


@dataclass(frozen=True)
class AlignedPair:
    """Both scans on a grid of the halfway space, with equal bias field and blur, in the units of `Scan.values`."""

    grid: Grid
    mean: np.ndarray
    difference: np.ndarray  # later - earlier
    is_valid: np.ndarray  # both scans have data
    sigmas_mm: np.ndarray  # (3,): the smoothing that was applied, along the axes of `grid`

    def compute_images(self) -> np.ndarray:
        """Return the earlier and the later image, as (2, x, y, z)."""
        half = self.difference / 2
        return np.stack([self.mean - half, self.mean + half])


@dataclass(frozen=True)
class DifferenceModel:
    """The part of the difference between two scans that the scanner causes."""

    grid: Grid
    gain_coefficients: np.ndarray
    offset_coefficients: np.ndarray
    blur_weights: np.ndarray  # one for each of `_list_neighbour_offsets`
    affine_step: np.ndarray  # (3, 4): the displacement of the later scan, as a function of position
    residual_sd: float

    def correct_difference(self, mean: np.ndarray, difference: np.ndarray) -> np.ndarray:
        """Return `difference` without gain, offset and blur."""
        shape, offsets = self.grid.shape, _list_neighbour_offsets(self.grid)
        gain = Polynomial(shape, _GAIN_ORDER).evaluate_field(self.gain_coefficients)
        corrected = difference - Polynomial(shape, _OFFSET_ORDER).evaluate_field(self.offset_coefficients)
        corrected -= (gain - 2 * self.blur_weights.sum()) * mean
        source, target = mean.ravel(), corrected.ravel()
        for start, stop in _split_interior(self.grid):
            for step, weight in zip(offsets, self.blur_weights, strict=True):
                target[start:stop] -= weight * (source[start + step : stop + step] + source[start - step : stop - step])
        return corrected


def register_scans(scans: tuple[Scan, Scan], initial: Halfway, brain_mask: np.ndarray) -> Registration:
    """Refine `initial` within `brain_mask`, by an affine and a smooth local warp."""
    grid, is_valid = initial.coarse_grid, compute_shared_mask(scans, initial)
    mask = brain_mask & is_valid
    support, smoothed = dilate_mask(mask, 2), [scan.smooth_values(_REGISTRATION_SIGMA_MM) for scan in scans]

    def compare_scans(halfway: Halfway) -> tuple[np.ndarray, np.ndarray, DifferenceModel]:
        earlier, later = (
            scan.resample_masked(transform, grid, support)
            for scan, transform in zip(smoothed, halfway.transforms, strict=True)
        )
        mean, difference = (earlier + later) / 2, later - earlier
        return mean, difference, fit_difference_model(mean, difference, mask, grid, _COARSE_SAMPLE_SIZE)

    halfway = initial.add_affine(compare_scans(initial)[2].affine_step)
    for _ in range(_WARP_ITERATIONS):
        mean, difference, model = compare_scans(halfway)
        difference = model.correct_difference(mean, difference)
        hessian, forces = _accumulate_flow_equations(mean, difference, model, mask, halfway.nodes)
        halfway = halfway.add_warp(_solve_local_flow(hessian, forces, halfway.nodes))
    coarse_pair = AlignedPair(grid, mean, difference, is_valid, np.full(3, _REGISTRATION_SIGMA_MM))
    return Registration(scans, halfway, brain_mask, coarse_pair)


def compute_shared_mask(scans: tuple[Scan, Scan], halfway: Halfway) -> np.ndarray:
    """Return the voxels of `halfway.coarse_grid` in which both `scans` have data."""
    earlier, later = (
        scan.has_data(halfway.coarse_grid.compute_coordinates(transform.matrix))
        for scan, transform in zip(scans, halfway.transforms, strict=True)
    )
    return earlier & later


def align_scans(registration: Registration, grid: Grid, sigma_voxels: float = 0.0) -> AlignedPair:
    """Resample both scans onto `grid`, smoothed by `sigma_voxels` of both acquired and output voxels, if given."""
    scans, halfway, brain_mask = registration.scans, registration.halfway, registration.brain_mask
    support = dilate_mask(brain_mask, _ALIGNED_MARGIN_VOXELS)
    is_valid = registration.coarse_pair.is_valid & support
    support, axes = upsample_nearest(support, grid.shape), get_voxel_axes(registration)
    images, variances = [], []
    for scan, transform, own_axes, other_axes in zip(scans, halfway.transforms, axes, axes[::-1], strict=True):
        lengths = np.linalg.norm(own_axes, axis=0)
        variance = _compute_slice_variance(own_axes, other_axes) + (sigma_voxels * lengths) ** 2
        variance += ((sigma_voxels or _ALIGNED_SIGMA_VOXELS) * grid.spacing.mean()) ** 2
        images.append(scan.smooth_values(np.sqrt(variance)).resample_masked(transform, grid, support))
        variances.append(np.square(own_axes / lengths) @ variance)
    mean, difference = (images[0] + images[1]) / 2, images[1] - images[0]
    model = fit_difference_model(mean, difference, upsample_nearest(is_valid & brain_mask, grid.shape), grid)
    difference, sigmas_mm = model.correct_difference(mean, difference), np.sqrt(np.mean(variances, axis=0))
    return AlignedPair(grid, mean, difference, upsample_nearest(is_valid, grid.shape), sigmas_mm)


def get_voxel_axes(registration: Registration) -> list[np.ndarray]:
    """Return each scan's `voxel_axes` in the halfway space."""
    return [
        np.linalg.solve(transform.matrix[:3, :3], scan.voxel_axes)
        for scan, transform in zip(registration.scans, registration.halfway.transforms, strict=True)
    ]


def fit_difference_model(
    mean: np.ndarray, difference: np.ndarray, mask: np.ndarray, grid: Grid, sample_size: int = _SAMPLE_SIZE
) -> DifferenceModel:
    """Fit `difference` within `mask` by iteratively reweighted least squares. `grid` has the world's axes."""
    voxels, offsets = sample_stratified(np.flatnonzero(mask), sample_size, 0), _list_neighbour_offsets(grid)
    values, targets = mean.take(voxels)[:, None], difference.take(voxels)
    forward, backward = (mean.take(voxels[:, None] + sign * offsets, mode="clip") for sign in (1, -1))
    gradients = (forward - backward)[:, :3] / (2 * grid.spacing).astype(np.float32)
    positions = np.column_stack(
        [(grid.get_coordinates(voxels).T - grid.centre) / _BRAIN_RADIUS_MM, np.ones(len(voxels))]
    )
    blocks = [
        Polynomial(grid.shape, _GAIN_ORDER).build_design_matrix(voxels) * values,
        Polynomial(grid.shape, _OFFSET_ORDER).build_design_matrix(voxels),
        (forward + backward - 2 * values) @ _BLUR_BASIS.astype(np.float32),
        -(gradients[:, :, None] * positions[:, None].astype(np.float32)).reshape(-1, 12),
    ]
    design, weights, gradient_energy = np.hstack(blocks), np.ones_like(targets), (gradients**2).sum(axis=1)
    for _ in range(3):
        weighted = design * weights[:, None]
        hessian = (weighted.T @ weighted).astype(float) + 1e-2 * np.eye(design.shape[1])
        coefficients = np.linalg.solve(hessian, weighted.T @ (targets * weights)).astype(np.float32)
        residuals = targets - design @ coefficients
        residual_sd = float(estimate_robust_sd(residuals)) + 1e-3
        weights = np.sqrt(_compute_robust_weights(residuals, gradient_energy, residual_sd))
    gain, offset, blur, motion = np.split(coefficients, np.cumsum([block.shape[1] for block in blocks[:-1]]))
    linear, translation = motion.reshape(3, 4)[:, :3] / _BRAIN_RADIUS_MM, motion.reshape(3, 4)[:, 3]
    affine_step = np.column_stack([linear, translation - linear @ grid.centre])
    return DifferenceModel(grid, gain, offset, (_BLUR_BASIS @ blur).astype(np.float32), affine_step, residual_sd)


def compute_gradient_energy(image: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the squared gradient magnitude of `image` per voxel, by central differences."""
    flat, energy = image.ravel(), np.zeros(image.size, np.float32)
    for start, stop in _split_interior(grid):
        differences = (flat[start + step : stop + step] - flat[start - step : stop - step] for step in grid.strides)
        energy[start:stop] = sum(difference**2 for difference in differences) / 4
    return energy.reshape(image.shape)


def _compute_robust_weights(residuals: np.ndarray, gradient_energy: np.ndarray, residual_sd: float) -> np.ndarray:
    """Down-weight a large residual away from any edge: it is a change of tissue, not of position."""
    variances = residual_sd**2 + _MISREGISTRATION_MM**2 * gradient_energy
    return 1 / (1 + residuals**2 / (_OUTLIER_SD**2 * variances)) ** 2


def _accumulate_flow_equations(
    mean: np.ndarray, difference: np.ndarray, model: DifferenceModel, mask: np.ndarray, nodes: Grid
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (3, 3, x, y, z) Hessian and (3, x, y, z) right-hand side of the displacement at each of `nodes`."""
    gradients = np.gradient(mean, *model.grid.spacing.tolist())
    weights = _compute_robust_weights(difference, np.square(gradients).sum(axis=0), model.residual_sd) * mask
    weighted = [gradient * weights for gradient in gradients]
    hessian = np.stack([resize_volumes(weighted[i] * gradients[j], nodes.shape) for i, j in _TENSOR_ENTRIES])
    hessian = hessian[_TENSOR_INDICES]
    return hessian, np.stack([-resize_volumes(gradient * difference, nodes.shape) for gradient in weighted])


def _solve_local_flow(hessian: np.ndarray, forces: np.ndarray, nodes: Grid) -> np.ndarray:
    """Return the Lucas-Kanade displacement, in Gaussian windows of _WARP_SIGMA_MM."""
    energy = np.trace(hessian) / 3
    damping = _DAMPING * np.median(energy[energy > 0]) * np.eye(3)
    hessian, forces = (nodes.smooth_volumes(sums, _WARP_SIGMA_MM).T for sums in (hessian, forces))
    return np.linalg.solve(hessian + damping, forces[..., None])[..., 0].T


def _compute_slice_variance(own_axes: np.ndarray, other_axes: np.ndarray) -> np.ndarray:
    """Return the blur in mm² along `own_axes` that equalises the slice profiles of two scans.

    The finer scan is averaged over the coarser voxel. Both are then averaged over it again, since the contrast of a
    small lesion in a thick slice depends on the slice's position.
    """
    lengths = np.linalg.norm(own_axes, axis=0)
    coarser = np.maximum(np.square((own_axes / lengths).T @ other_axes).sum(axis=1), lengths**2)
    return (coarser - lengths**2 + np.maximum(coarser - MIN_SPACING_MM**2, 0)) / 12  # the variance of a box


def _list_neighbour_offsets(grid: Grid) -> np.ndarray:
    x, y, z = grid.strides
    return np.array([x, y, z, x + y, x - y, x + z, x - z, y + z, y - z])


def _split_interior(grid: Grid) -> list[tuple[int, int]]:
    """Return (start, stop) chunks of the flat indices that have all their neighbours."""
    margin = sum(grid.strides)
    stop = math.prod(grid.shape) - margin
    return [(start, min(start + _CHUNK_SIZE, stop)) for start in range(margin, stop, _CHUNK_SIZE)]
