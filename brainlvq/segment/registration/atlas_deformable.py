"""Demons registration of the atlas to a scan's tissue maps, which makes it independent of the contrast.

Both images have two channels: tissue (GM plus WM) and WM. CSF counts as background, so the result does not depend on
how much of it a mask includes.
"""

import math
from typing import NamedTuple

import numpy as np

from brainlvq.segment.registration.atlas_affine import load_template
from brainlvq.segment.spatial.atlas import Transform, load_atlas_maps
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, resize_volumes
from brainlvq.threads import map_in_threads

_NODE_MM = 4.0
_MIN_GRADIENT = 0.03  # per mm: damps the step where the gradient is smaller than this
_MOMENTUM = 0.6
_HIGHPASS_MM = 5.0  # a nucleus's WM fraction depends on the scan, so only finer edges drive the warp


class Level(NamedTuple):
    """One level of the multi-resolution registration."""

    spacing_mm: float
    sigma_mm: float  # of the Gaussian that smooths the forces
    step_count: int


def fit_deformation(start: Transform, maps: np.ndarray, weight: np.ndarray, grid: Grid, level: Level) -> Transform:
    """Refine `start` to match the (2, x, y, z) `maps`. Small steps are composed, so the warp does not fold."""
    coarse, nodes = grid.with_spacing(level.spacing_mm), grid.with_spacing(max(level.spacing_mm, _NODE_MM))
    fixed, weight = resize_volumes(maps, coarse.shape), resize_volumes(weight, coarse.shape)
    atlas, source = load_template(("tissue", "wm"))
    transform = Transform(start.matrix, nodes, resize_volumes(start.field, nodes.shape))
    to_world = (np.linalg.inv(coarse.affine[:3, :3]).T * coarse.spacing).astype(np.float32)
    to_nodes, node_indices = np.linalg.inv(nodes.affine[:3, :3]).astype(np.float32), np.indices(nodes.shape, np.float32)
    nuclei = np.minimum(
        2 * nodes.smooth_volumes(transform.resample_maps(load_atlas_maps("nuclei"), nodes), level.sigma_mm), 1
    )
    step = np.zeros_like(transform.field)
    for _ in range(level.step_count):
        warped = _match_local_levels(fixed, transform.resample_maps(atlas, coarse, source), weight, coarse)
        forces = sum(
            map_in_threads(lambda pair: _compute_forces(*pair, weight, coarse, nodes), zip(fixed, warped, strict=True))
        )
        pooled = nodes.smooth_volumes(np.asarray(forces), level.sigma_mm)
        step = _MOMENTUM * step + np.tensordot(to_world, 2 * pooled[:3] / (pooled[3] + _MIN_GRADIENT**2), 1)
        field = step + interpolate_linear(transform.field, node_indices + np.tensordot(to_nodes, step, 1))
        field = nodes.smooth_volumes(field, level.sigma_mm / 2)
        # Nuclei vary less between subjects than folds do, so the field is smoother in them.
        field += nuclei * (nodes.smooth_volumes(field, _HIGHPASS_MM) - field)
        transform = Transform(start.matrix, nodes, field)
    return transform


def _match_local_levels(fixed: np.ndarray, warped: np.ndarray, weight: np.ndarray, coarse: Grid) -> np.ndarray:
    """Add the low-frequency residual to `warped`, except half of the tissue's, which widens the ventricles."""
    lowpass_grid = coarse.with_spacing(_HIGHPASS_MM)
    residual = lowpass_grid.smooth_volumes(
        resize_volumes((fixed - warped) * weight, lowpass_grid.shape), 0.7 * _HIGHPASS_MM
    )
    residual[0] /= 2
    return warped + resize_volumes(residual, coarse.shape)


def _compute_forces(fixed: np.ndarray, warped: np.ndarray, weight: np.ndarray, level: Grid, nodes: Grid) -> np.ndarray:
    """Return on `nodes` one channel's force along each axis of the grid, followed by its denominator."""
    residual, total = fixed - warped, fixed + warped
    forces = np.empty((4, *level.shape), np.float32)
    # The squared residual in the denominator limits a step to about one voxel.
    np.square(residual / np.float32(2 * level.spacing.min()), out=forces[3])
    residual *= weight
    for axis, gradient in enumerate(forces[:3]):
        _compute_central_difference(total, axis, gradient)
        gradient *= np.float32(0.25 / level.spacing[axis])
        forces[3] += gradient * gradient
        gradient *= residual
    forces[3] *= weight
    return resize_volumes(forces, nodes.shape)


def _compute_central_difference(volume: np.ndarray, axis: int, out: np.ndarray) -> None:
    """Write the next voxel minus the previous one along `axis` to `out`, from two contiguous flat views."""
    stride = math.prod(volume.shape[axis + 1 :])
    np.subtract(volume.ravel()[2 * stride :], volume.ravel()[: -2 * stride], out=out.ravel()[stride:-stride])
    source, target = np.moveaxis(volume, axis, 0), np.moveaxis(out, axis, 0)
    target[0], target[-1] = 2 * (source[1] - source[0]), 2 * (source[-1] - source[-2])
