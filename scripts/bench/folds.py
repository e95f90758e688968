"""Phantoms of a folded cortex whose thickness is known exactly."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brainlvq.segment.cortex.surface import MIN_BLADE_FRACTION, build_white_surface
from brainlvq.segment.cortex.thickness import sample_thickness
from brainlvq.segment.spatial.grids import Grid, resize_volumes
from brainlvq.segment.spatial.morphology import dilate_mask

BLADE_WIDTH_MM, BLADE_HEIGHT_MM, RADIUS_MM = 4.0, 12.0, 21.0
_OVERSAMPLING = 3


def compute_depth(points, period_mm):
    """Return the signed distance of (3, ...) `points` from parallel WM blades with round crowns and fundi."""
    across, height = np.abs((points[0] + period_mm / 2) % period_mm - period_mm / 2), points[2]
    crown = np.hypot(across, np.maximum(height - BLADE_HEIGHT_MM / 2, 0)) - BLADE_WIDTH_MM / 2
    fundus = (period_mm - BLADE_WIDTH_MM) / 2 - np.hypot(period_mm / 2 - across, height + BLADE_HEIGHT_MM / 2)
    return np.where(height < -BLADE_HEIGHT_MM / 2, fundus, crown)


def make_folded_phantom(thickness_mm, gap_mm, blur_mm=0.0, spacing=(1, 1, 1)):
    """Return the WM and CSF fractions of oblique gyri, and their grid. `gap_mm` of CSF separates a sulcus's banks."""
    shape = np.rint(np.array([56, 54, 58]) / spacing).astype(int)
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = -(shape - 1) / 2 * spacing
    affine[:3] = Rotation.from_euler("xyz", (20, 35, 10), degrees=True).as_matrix() @ affine[:3]
    grid = Grid(tuple(shape.tolist()), affine)
    fine = grid.with_shape(_OVERSAMPLING * shape)
    depth = compute_depth(fine.compute_coordinates(), BLADE_WIDTH_MM + 2 * thickness_mm + gap_mm)
    wm, csf = (resize_volumes(mask, grid.shape) for mask in (depth < 0, depth > thickness_mm))
    # As on a T1-weighted scan, a mixture of WM and CSF cannot be told from GM.
    signal = ndimage.gaussian_filter(wm - csf, blur_mm / grid.spacing)
    return np.maximum(signal, 0), np.maximum(-signal, 0), grid


def measure_phantom(wm, csf, grid):
    """Return the thickness samples of a phantom, away from the faces of its grid."""
    is_central = np.linalg.norm(grid.compute_coordinates(), axis=0) < RADIUS_MM
    origins = np.flatnonzero(dilate_mask(wm > 0.5) & (wm <= 0.5) & is_central)
    return sample_thickness(wm, csf, origins, build_white_surface(wm > MIN_BLADE_FRACTION, grid), grid)
