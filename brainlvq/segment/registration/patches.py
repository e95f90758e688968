"""Rigid registration of two scans of any contrasts by local normalised cross-correlation (NCC).

Within a few mm, one contrast is nearly a linear function of another, whatever the bias field. The squared correlation
in small patches therefore measures both how well two scans are aligned and whether they show the same anatomy.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from nibabel.quaternions import angle_axis2mat

from brainlvq.segment.registration.downsampled_scan import DownsampledScan
from brainlvq.segment.spatial.grids import transform_points

CHANCE_NCC = 0.04  # optimising the pose reaches about this between any two brains
_MIN_PATCH_COUNT = 60
_SAMPLE_SPACING_MM = 2.5  # within a patch; about the thickness of the cortex
_MIN_THICKNESS_MM = 25  # a thinner slab cannot show motion out of its plane
_BRAIN_HEIGHT_MM = 160  # below it lie the jaw and the neck, which move independently
_TOLERANCE = 0.02  # mm and degrees


@dataclass(frozen=True)
class Match:
    """A pose of the moving scan, and the similarity of the two scans there."""

    pose: np.ndarray  # (4, 4), from a point in the fixed scan to the same anatomy in the moving one, in RAS mm
    local_ncc: float  # the mean squared correlation of the patches, from 0 at chance to 1
    highpass_ncc: float  # the same for the detrended peripheral patches: cortical folds, which no two people share
    correlation: float  # the signed correlation that nine patches in ten reach


@dataclass(frozen=True)
class Patches:
    """Patches of the fixed scan, with their derivatives by the rigid parameters."""

    points: np.ndarray  # (3, patches, samples)
    centre: np.ndarray
    values: np.ndarray  # (patches, samples); each patch has mean 0 and norm 1
    jacobian: np.ndarray  # (parameters, patches, samples)
    basis: np.ndarray  # (parameters, 6): the translations in mm and rotations in degrees that the overlap constrains

    @property
    def is_slab(self) -> bool:
        return len(self.basis) < 6

    @cached_property
    def _curvatures(self) -> np.ndarray:
        """Each patch's (parameters, parameters) Gauss-Newton Hessian."""
        return np.einsum("aps,bps->pab", self.jacobian, self.jacobian)

    @cached_property
    def _trend_projection(self) -> np.ndarray:
        offsets = self.points[:, 0] - self.points[:, 0].mean(axis=1, keepdims=True)
        return np.linalg.pinv(offsets, rtol=1e-3) @ offsets

    def optimise_pose(self, moving: DownsampledScan, pose: np.ndarray, max_steps: int = 15) -> Match:
        """Improve `pose` by Gauss-Newton steps on the patches' summed squared correlation."""
        for step in range(max_steps + 1):
            points = transform_points(pose, self.points)
            is_valid = np.asarray(moving.covers_points(points).all(axis=1))
            if is_valid.sum() < _MIN_PATCH_COUNT / 2:
                return Match(pose, 0.0, 0.0, 0.0)
            values = _standardise_patches(moving.interpolate_values(points))[0]
            correlations = np.einsum("ps,ps->p", values, self.values)
            weights = is_valid * correlations
            gradient = self.jacobian.reshape(len(self.basis), -1) @ (values * weights[:, None]).ravel()
            hessian = np.tensordot(weights * correlations, self._curvatures, 1) + 1e-6 * np.eye(len(gradient))
            update = -np.linalg.solve(hessian, gradient) @ self.basis
            if step == max_steps or np.abs(update).max() < _TOLERANCE:
                break
            pose = pose @ build_rigid_transform(update, self.centre)
        peripheral = self._select_peripheral(is_valid)
        return Match(
            pose,
            _compute_ncc(self.values[is_valid], values[is_valid]),
            _compute_ncc(self._detrend(self.values[peripheral]), self._detrend(values[peripheral])),
            float(np.quantile(correlations[is_valid], 0.1)),
        )

    def compute_sharpness(self, moving: DownsampledScan, pose: np.ndarray) -> float:
        """Return the fraction of the high-pass NCC that a shift by one sample loses. Noise cancels in this ratio."""
        shifts = _SAMPLE_SPACING_MM * self.basis[np.abs(self.basis[:, :3]).any(axis=1), :3]
        fixed = self._detrend(self.values)
        peak, *shifted = (
            _compute_ncc(fixed, self._detrend(moving.interpolate_values(transform_points(pose, self.points + shift))))
            for shift in np.vstack([np.zeros(3), shifts, -shifts])[:, :, None, None]
        )
        return (peak - float(np.mean(shifted))) / max(peak, CHANCE_NCC)

    def compute_quadratic_ncc(self, moving: DownsampledScan, pose: np.ndarray) -> float:
        """Return the high-pass NCC under a quadratic model of the intensities, in the direction that fits better.

        If GM is the brightest tissue in one scan and lies between CSF and WM in the other, as in a poorly suppressed
        FLAIR and a T1, their linear correlation is near zero.
        """
        points = transform_points(pose, self.points)
        peripheral = self._select_peripheral(np.asarray(moving.covers_points(points).all(axis=1)))
        pair = self.values[peripheral], _standardise_patches(moving.interpolate_values(points[:, peripheral]))[0]
        scores = []
        for predictor, target in (pair, pair[::-1]):
            linear, square = self._detrend(predictor), self._detrend(predictor**2)
            square = self._detrend(square - np.sum(linear * square, axis=1, keepdims=True) * linear)
            scores.append(sum(_compute_ncc(term, self._detrend(target)) for term in (linear, square)))
        return max(scores)

    def _select_peripheral(self, is_valid: np.ndarray) -> np.ndarray:
        distances = np.linalg.norm(self.points.mean(axis=2) - self.centre[:, None], axis=0)
        return is_valid & (distances >= np.median(distances[is_valid]))

    def _detrend(self, values: np.ndarray) -> np.ndarray:
        """Remove each patch's linear trend, since different people share broad edges such as the ventricles' walls."""
        return _standardise_patches(values - values @ self._trend_projection)[0]


def select_patches(
    fixed: DownsampledScan, mask: np.ndarray, moving: DownsampledScan, pose: np.ndarray, count: int = 1000
) -> Patches | None:
    """Return up to `count` high-variance patches in `mask` that both scans cover at `pose`, or None if too few."""
    grid, candidates, rng = fixed.grid, np.flatnonzero(mask), np.random.default_rng(0)
    if not candidates.size:
        return None
    indices = np.unravel_index(rng.choice(candidates, 8 * count), grid.shape)
    jitter = rng.uniform(-0.5, 0.5, (3, len(indices[0])))  # so that interpolation favours no pose
    centres = transform_points(grid.affine, indices + jitter)
    is_candidate = moving.is_tissue(transform_points(pose, centres)) & (
        centres[2] > centres[2].max() - _BRAIN_HEIGHT_MM
    )
    is_flat = grid.extent < 4 * _SAMPLE_SPACING_MM
    sides = np.where(is_flat, 1, 5 if is_flat.any() else 3)  # 25 or 27 samples
    offsets = (np.indices(sides.tolist()).reshape(3, -1) - (sides[:, None] - 1) / 2) * _SAMPLE_SPACING_MM
    offsets = (grid.affine[:3, :3] / grid.spacing @ offsets).astype(np.float32)
    points = centres.compress(is_candidate, axis=1)[:, : 2 * count, None] + offsets[:, None]
    is_covered = fixed.covers_points(points) & moving.covers_points(transform_points(pose, points))
    points = points.compress(is_covered.all(axis=1), axis=1)
    values, norms = _standardise_patches(fixed.interpolate_values(points))
    selected = np.argsort(-norms[:, 0], kind="stable")[: min(count, np.count_nonzero(norms > 1e-3))]
    if len(selected) < _MIN_PATCH_COUNT:
        return None
    points, values, norms = points.take(selected, axis=1), values[selected], norms[selected]
    centre, basis = points.mean(axis=(1, 2)), _build_motion_basis(points[:, :, points.shape[2] // 2])
    steps = np.eye(3, dtype=np.float32)[:, :, None, None] * np.float32(0.75)  # mm; less than a voxel
    differences = [fixed.interpolate_values(points + step) - fixed.interpolate_values(points - step) for step in steps]
    gradient = np.stack(differences) / (2 * steps.max())
    rotation_gradient = np.cross(points - centre[:, None, None], gradient, axis=0) * np.float32(np.radians(1))
    jacobian = np.tensordot(basis, np.concatenate([gradient, rotation_gradient]), 1) / norms
    # An offset or a gain does not change a patch's correlation.
    jacobian -= jacobian.mean(axis=2, keepdims=True)
    jacobian -= np.einsum("aps,ps->ap", jacobian, values)[..., None] * values
    return Patches(points, centre, values, jacobian, basis)


def build_rigid_transform(parameters: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Build the (4, 4) matrix of a translation in mm and a rotation vector in degrees about `centre`."""
    matrix = np.eye(4)
    if angle := np.linalg.norm(parameters[3:]):
        matrix[:3, :3] = angle_axis2mat(np.radians(angle), parameters[3:].astype(float))
    matrix[:3, 3] = centre + parameters[:3] - matrix[:3, :3] @ centre
    return matrix


def _compute_ncc(fixed: np.ndarray, moving: np.ndarray) -> float:
    """Return the mean squared correlation of corresponding patches, corrected for that of unrelated ones."""
    chance = np.mean((moving @ fixed[:: 1 + len(fixed) // _MIN_PATCH_COUNT].T) ** 2)
    return float((np.mean(np.sum(fixed * moving, axis=1) ** 2) - chance) / max(1 - chance, 1e-6))


def _build_motion_basis(centres: np.ndarray) -> np.ndarray:
    """Return all six rigid parameters, or only the in-plane three if the (3, n) `centres` form a thin slab."""
    axes = np.linalg.eigh(np.cov(centres))[1].T.astype(np.float32)
    if np.ptp(axes[0] @ centres) >= _MIN_THICKNESS_MM:
        return np.eye(6, dtype=np.float32)
    return np.block([[axes[1:], np.zeros((2, 3), np.float32)], [np.zeros((1, 3), np.float32), axes[:1]]])


def _standardise_patches(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `values` with mean 0 and norm 1, and their norms."""
    # Along so short an axis, einsum is several times faster than a reduction.
    values = values - np.einsum("ps->p", values)[:, None] / values.shape[1]
    norms = np.sqrt(np.einsum("ps,ps->p", values, values))[:, None] + np.float32(1e-9)
    return values / norms, norms
