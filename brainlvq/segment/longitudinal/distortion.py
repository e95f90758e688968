"""The scanner's differential distortion, as a cubic displacement field fitted to the skull, which is rigid in adults.

The skull's surface alone cannot separate a uniform scaling from a radial cubic term. The brain's own displacement
supplies the field's shape; it has its own rigid, scaling and radial terms, so atrophy is not taken for distortion.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from brainlvq.segment.longitudinal.registration import Registration
from brainlvq.segment.longitudinal.visit import Scan
from brainlvq.segment.spatial.grids import Grid
from brainlvq.segment.spatial.morphology import dilate_mask
from brainlvq.segment.spatial.statistics import estimate_robust_sd, sample_stratified

# Outward from the brain. The outer table is at the centre, and the window suppresses the cortex and the skin.
_RAY_OFFSETS_MM = np.arange(3.0, 15.1)[:, None]
_HULL_SIGMA_MM = 4.0
_MAX_RAY_COUNT, _MIN_RAY_COUNT, _BRAIN_POINT_COUNT = 5000, 500, 2000
_MIN_PROFILE_SD = 0.2  # in the units of Scan.values: a flatter median profile shows no skull
_RADIUS_MM = 75.0
_ITERATIONS = 5
_OUTLIER_SD = 2.5
_EXPONENTS = np.array([term for term in product(range(4), repeat=3) if sum(term) <= 3])
_FIELD_SIZE = 3 * len(_EXPONENTS)
# Prior SDs in mm at _RADIUS_MM: of the field's terms by degree, of its radial cubic, and of the brain's own terms.
_TERM_SD_MM, _RADIAL_SD_MM, _BRAIN_SD_MM = np.array([5, 0.5, 0.5, 0.1]), 1.0, (5,) * 7 + (1,)
# Residuals are spatially correlated, so each set of points counts as this many independent observations.
_SKULL_DEGREES_OF_FREEDOM, _BRAIN_DEGREES_OF_FREEDOM = 100, 10


@dataclass(frozen=True)
class ProfileShifts:
    """One value for each ray."""

    shift_mm: np.ndarray  # of the later profile, along the ray
    gradient_energy: np.ndarray  # the squared difference that a shift of 1 mm causes
    residual: np.ndarray  # the squared difference that remains


@dataclass(frozen=True)
class Distortion:
    centre: np.ndarray  # (3, 1) mm
    coefficients: np.ndarray  # (3, terms) mm
    scalp_ratio: float  # of the two scans' scalp contrast, at least 1

    def compute_volume_change(self, points: np.ndarray) -> float:
        """Return the apparent change in percent, or mean divergence, of the region that (3, n) `points` sample."""
        positions = (points - self.centre) / _RADIUS_MM
        derivatives = [
            _EXPONENTS[:, axis] * _evaluate_monomials(positions, np.maximum(_EXPONENTS - unit, 0)).mean(axis=1)
            for axis, unit in enumerate(np.eye(3, dtype=int))
        ]
        return float(100 * np.sum(self.coefficients * derivatives) / _RADIUS_MM)


def estimate_distortion(registration: Registration) -> Distortion | None:
    """Return the distortion between two scans, or None if they show too little skull."""
    scans, halfway = registration.scans, registration.halfway
    if any(scan.is_stripped for scan in scans):
        return None
    points, normals = _sample_hull(registration.brain_mask, halfway.coarse_grid)
    points = points + normals * _RAY_OFFSETS_MM.mean()
    rays = np.stack(
        [
            transform.to_template(points)[:, None]
            + (transform.matrix[:3, :3] @ normals)[:, None] * (_RAY_OFFSETS_MM - _RAY_OFFSETS_MM.mean())
            for transform in halfway.transforms
        ]
    )
    is_valid = (scans[0].has_data(rays[0]) & scans[1].has_data(rays[1])).all(axis=0)
    if np.count_nonzero(is_valid) < _MIN_RAY_COUNT:
        return None
    rays, points, normals = rays[..., is_valid], points[:, is_valid], normals[:, is_valid]
    contrasts = [float(np.median(scan.sample_points(ray).std(axis=0))) for scan, ray in zip(scans, rays, strict=True)]
    if min(contrasts) < _MIN_PROFILE_SD:
        return None
    return Distortion(*_fit_field(registration, rays, points, normals), max(contrasts) / min(contrasts))


def measure_profile_shifts(
    earlier: np.ndarray, later: np.ndarray, step_mm: float, weights: np.ndarray | float = 1.0, fit_blur: bool = False
) -> ProfileShifts:
    """Fit a shift, a gain, an offset and optionally a blur to each column of two (samples, rays) arrays.

    `weights` apply to all samples but the first and the last.

    >>> x = np.arange(-5.0, 6)[:, None]
    >>> measure_profile_shifts(np.tanh(x / 3), 2 + np.tanh((x - 0.3) / 3), 1.0).shift_mm.round(1).tolist()
    [0.3]
    """
    mean = (earlier + later) / 2
    gradient = (mean[2:] - mean[:-2]) / (2 * step_mm)
    window = np.sqrt(np.hanning(len(mean))[1:-1, None], dtype=mean.dtype) * weights
    nuisance = [np.ones_like(gradient), mean[1:-1], *([mean[2:] + mean[:-2]] if fit_blur else [])]
    columns = [column * window for column in (*nuisance, gradient, (later - earlier)[1:-1])]
    for _ in nuisance:  # Gram-Schmidt, on all rays at once
        unit = columns[0] / (np.linalg.norm(columns[0], axis=0) + 1e-6)
        columns = [column - unit * (unit * column).sum(axis=0) for column in columns[1:]]
    gradient, difference = columns
    energy = (gradient**2).sum(axis=0) + 1e-9
    shift_mm = -(gradient * difference).sum(axis=0) / energy
    return ProfileShifts(shift_mm, energy, ((difference + shift_mm * gradient) ** 2).sum(axis=0))


def _fit_field(
    registration: Registration, rays: np.ndarray, points: np.ndarray, normals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the maximum a posteriori coefficients. `rays` cross the skull at halfway `points`."""
    halfway, (earlier, later) = registration.halfway, registration.scans
    interior = np.flatnonzero(~dilate_mask(~registration.brain_mask, 3))
    brain_points = halfway.coarse_grid.get_coordinates(sample_stratified(interior, _BRAIN_POINT_COUNT, 0))
    centre = brain_points.mean(axis=1, keepdims=True)
    brain_targets = halfway.compute_displacements(brain_points).ravel()
    brain_hessian, brain_gradient = _build_normal_equations(
        _build_brain_design((brain_points - centre) / _RADIUS_MM),
        brain_targets,
        np.full(len(brain_targets), 1 / len(brain_targets)),
        _BRAIN_DEGREES_OF_FREEDOM,
    )
    design = np.pad(_build_field_design((points - centre) / _RADIUS_MM, normals), ((0, 0), (0, len(_BRAIN_SD_MM))))
    registered_mm = predicted_mm = (halfway.compute_displacements(points) * normals).sum(axis=0)
    for _ in range(_ITERATIONS):
        half_mm = (predicted_mm - registered_mm) / 2
        profiles = _sample_profiles(earlier, rays[0], -half_mm), _sample_profiles(later, rays[1], half_mm)
        shifts = measure_profile_shifts(*profiles, 1.0, fit_blur=True)
        hessian, gradient = _build_normal_equations(
            design, predicted_mm + shifts.shift_mm, _compute_ray_weights(shifts), _SKULL_DEGREES_OF_FREEDOM
        )
        coefficients = np.linalg.solve(hessian + brain_hessian + _build_prior_precision(), gradient + brain_gradient)
        predicted_mm = design @ coefficients
    return centre, coefficients[:_FIELD_SIZE].reshape(3, -1)


def _build_normal_equations(
    design: np.ndarray, targets: np.ndarray, weights: np.ndarray, degrees_of_freedom: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Hessian and the right-hand side, scaled by the precision that the fit's own residual implies."""
    weighted = design.T * weights
    hessian, gradient = weighted @ design, weighted @ targets
    variance = weights @ (targets - design @ np.linalg.solve(hessian + 1e-6 * np.eye(len(hessian)), gradient)) ** 2
    precision = degrees_of_freedom / (variance + 1e-6)
    return precision * hessian, precision * gradient


def _build_prior_precision() -> np.ndarray:
    degrees = _EXPONENTS.sum(axis=1)
    is_radial = (degrees == 3) & (_EXPONENTS.T % 2 == 1) & ((_EXPONENTS % 2).sum(axis=1) == 1)  # the terms of r |r|²
    radial = np.pad(is_radial.ravel() * _RADIAL_SD_MM, (0, len(_BRAIN_SD_MM)))
    variances = np.concatenate([np.tile(_TERM_SD_MM[degrees], 3), _BRAIN_SD_MM]) ** 2
    return np.linalg.inv(np.diag(variances) + np.outer(radial, radial))


def _evaluate_monomials(positions: np.ndarray, exponents: np.ndarray = _EXPONENTS) -> np.ndarray:
    x, y, z = np.polynomial.polynomial.polyvander(positions, 3).transpose(0, 2, 1)
    return x[exponents[:, 0]] * y[exponents[:, 1]] * z[exponents[:, 2]]


def _build_field_design(positions: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return (n, _FIELD_SIZE): the displacement along `directions` that each term causes at (3, n) `positions`."""
    return (directions[:, None] * _evaluate_monomials(positions)).reshape(_FIELD_SIZE, -1).T


def _build_brain_design(positions: np.ndarray) -> np.ndarray:
    """Return the design of all three components: the field, then translation, rotation, scaling and radial cubic."""
    directions, positions = np.repeat(np.eye(3), positions.shape[1], axis=1), np.tile(positions, 3)
    scaling = (positions * directions).sum(axis=0)
    own_terms = [*directions, *np.cross(positions, directions, axis=0), scaling, scaling * (positions**2).sum(axis=0)]
    return np.column_stack([_build_field_design(positions, directions), *own_terms])


def _sample_hull(brain_mask: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return (3, n) points on the smoothed surface of `brain_mask`, and the outward normals there."""
    smoothed = grid.smooth_volumes(np.pad(brain_mask[1:-1, 1:-1, 1:-1], 1), _HULL_SIGMA_MM)
    voxels = sample_stratified(np.flatnonzero((smoothed > 0.5) & dilate_mask(smoothed <= 0.5)), _MAX_RAY_COUNT, 0)
    gradients = grid.compute_gradients(smoothed[None]).reshape(3, -1)[:, voxels]
    magnitudes = np.linalg.norm(gradients, axis=0) + 1e-6
    depths_mm = np.minimum((smoothed.take(voxels) - 0.5) / magnitudes, grid.spacing.max())
    return grid.get_coordinates(voxels) - gradients / magnitudes * depths_mm, -gradients / magnitudes


def _sample_profiles(scan: Scan, rays: np.ndarray, shifts_mm: np.ndarray) -> np.ndarray:
    values = scan.sample_points(rays + (rays[:, 1:2] - rays[:, :1]) * shifts_mm)
    return (values[2:] + 2 * values[1:-1] + values[:-2]) / 4


def _compute_ray_weights(shifts: ProfileShifts) -> np.ndarray:
    """Return weights that sum to 1. Eyes, jaw and compressed scalp fit badly or are outliers, and count little."""
    energy, variances = shifts.gradient_energy, shifts.residual / shifts.gradient_energy
    weights = np.minimum(energy / np.median(energy), 1) / (variances + np.median(variances) + 1e-6)
    errors = shifts.shift_mm * np.sqrt(weights)
    weights /= (1 + (errors / (_OUTLIER_SD * estimate_robust_sd(errors) + 1e-9)) ** 2) ** 2
    return weights / weights.sum()
