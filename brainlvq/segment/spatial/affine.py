"""Building and fitting affine transforms."""

from functools import cache

import numpy as np


def build_pitch_rotation(degrees: float) -> np.ndarray:
    """Return the (3, 3) rotation about the left-right axis."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]])


def solve_affine_step(
    hessian: np.ndarray, gradient: np.ndarray, regularization: float, linear: np.ndarray, size_mm: float
) -> np.ndarray:
    """Return the Gauss-Newton step of an affine's 12 parameters, with a penalty on the strain of its `linear` part.

    The step acts on that part's input, and its linear entries are in mm at a distance of `size_mm`.
    """
    strain = np.column_stack([linear.T @ linear / abs(np.linalg.det(linear)) ** (2 / 3) / 2 * size_mm, np.zeros(3)])
    penalty = _build_strain_penalty()
    return np.linalg.solve(
        hessian + regularization * (penalty + np.eye(12) / 10), gradient - regularization * penalty @ strain.ravel()
    )


@cache
def _build_strain_penalty() -> np.ndarray:
    """Return the projection of a (3, 4) step onto what is neither translation, rotation nor isotropic scaling."""
    basis = np.eye(12).reshape(12, 3, 4)[..., :3]
    symmetric = (basis + basis.transpose(0, 2, 1)) / 2
    strain = symmetric - np.trace(symmetric, axis1=1, axis2=2)[:, None, None] * np.eye(3) / 3
    return strain.reshape(12, 9) @ strain.reshape(12, 9).T
