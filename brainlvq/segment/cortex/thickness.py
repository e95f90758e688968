"""Cortical thickness as the line integral of the GM fraction along the normals of the white surface.

A profile is the WM fraction minus the CSF fraction along one normal: 1 in WM, 0 in GM and -1 in CSF. It is integrated
from its peak in the WM to its first trough, which is the CSF or, where the banks of a sulcus touch, their midpoint.
"""

from dataclasses import dataclass

import numpy as np

from brainlvq.segment.cortex.surface import MAX_DISTANCE_MM, WhiteSurface
from brainlvq.segment.spatial.grids import Grid, interpolate_linear
from brainlvq.threads import map_in_threads

_STEP_MM = 0.5
_ORIGIN = 5  # the index of the first cortical voxel in a profile
_DEPTHS_MM = (np.arange(24, dtype=np.float32)[:, None] - _ORIGIN) * _STEP_MM  # reaches across two banks of 4.5 mm
_MIN_PROMINENCE = 0.25  # of a peak or a trough, against noise
_SMOOTHING_SIGMA_MM = 1.0
_TARGET_SLOPE = 0.65  # per mm, at the white surface: that of 1 mm voxels after a blur of about 0.4 mm
_MAX_GAIN = 1.5  # more would ring
_MIN_AXIS_COSINE = 0.9
_MAX_PROFILE_COUNT = 50_000
_PROFILES_PER_CHUNK = 2_000


@dataclass(frozen=True)
class ThicknessSamples:
    """Thickness at points of the white surface."""

    voxels: np.ndarray  # flat indices of cortical voxels that touch the WM
    thickness_mm: np.ndarray
    min_slope: float  # per mm, before sharpening: the median slope at the white surface along the most blurred axis


def sample_thickness(
    wm: np.ndarray, csf: np.ndarray, origins: np.ndarray, surface: WhiteSurface, grid: Grid
) -> ThicknessSamples:
    """Measure the thickness at a subsample of `origins`.

    Parameters
    ----------
    wm, csf : numpy.ndarray
        Float32 (x, y, z) fractions of what lies inside and outside the cortex.
    origins : numpy.ndarray
        Flat indices of the cortical voxels that touch the WM.
    """
    origins = origins[:: 1 + len(origins) // _MAX_PROFILE_COUNT]
    signed = wm - csf
    smoothed = grid.smooth_volumes(signed, _SMOOTHING_SIGMA_MM)
    gradients = np.stack(
        [
            smoothed.take(origins - step, mode="clip") - smoothed.take(origins + step, mode="clip")
            for step in grid.strides
        ]
    )
    normals = np.linalg.inv(grid.affine[:3, :3]).T @ gradients
    normals /= np.linalg.norm(normals, axis=0) + 1e-12
    directions = np.linalg.solve(grid.affine[:3, :3], normals).astype(np.float32)  # in voxels per mm
    starts = np.array(np.unravel_index(origins, grid.shape), np.float32)

    gain, min_slope = _estimate_sharpening(signed, smoothed, starts, directions)
    signed += np.float32(gain) * (signed - smoothed)
    np.clip(signed, -1, 1, out=signed)
    volumes = np.stack([signed, 1 - np.abs(signed)])  # GM apart, or interpolating WM and CSF would produce it

    def integrate_chunk(first: int) -> np.ndarray:
        chunk = np.s_[:, None, first : first + _PROFILES_PER_CHUNK]
        return _integrate_profiles(*interpolate_linear(volumes, starts[chunk] + directions[chunk] * _DEPTHS_MM))

    thickness_mm = np.concatenate(map_in_threads(integrate_chunk, range(0, len(origins), _PROFILES_PER_CHUNK)))
    # A normal that runs along a closed sulcus ends nearer to the WM than its length. The origin is half a voxel deep.
    depths = thickness_mm - np.float32(grid.spacing.mean() / 2)
    distances = interpolate_linear(surface.compute_distances()[None], starts + directions * depths)[0]
    is_valid = (distances > depths - _STEP_MM) & (thickness_mm < MAX_DISTANCE_MM)
    return ThicknessSamples(origins[is_valid], thickness_mm[is_valid], min_slope)


def _estimate_sharpening(
    signed: np.ndarray, smoothed: np.ndarray, starts: np.ndarray, directions: np.ndarray
) -> tuple[float, float]:
    """Return the gain of the unsharp mask that gives the white surface _TARGET_SLOPE, and `min_slope`.

    Blur mixes thin WM and narrow CSF into a signal like GM's, so without this a smoother scan has a thicker cortex.
    """
    starts, directions = starts[:, None, ::4], directions[:, None, ::4]
    points = starts + directions * _DEPTHS_MM[: _ORIGIN + 3]
    profiles = np.concatenate([interpolate_linear(volume[None], points) for volume in (signed, smoothed)])
    slopes, smooth_slopes = (profiles[:, :-2] - profiles[:, 2:]) / (2 * _STEP_MM)
    gains = np.linspace(0, _MAX_GAIN, 5)
    medians = [np.median((slopes + gain * (slopes - smooth_slopes)).max(axis=0)) for gain in gains]
    is_aligned = np.abs(directions[:, 0]) > _MIN_AXIS_COSINE * np.linalg.norm(directions[:, 0], axis=0)
    min_slope = min((np.median(slopes[:, mask].max(axis=0)) for mask in is_aligned if mask.any()), default=0)
    return float(np.interp(_TARGET_SLOPE, medians, gains)), float(min_slope)


def _integrate_profiles(profiles: np.ndarray, gm: np.ndarray) -> np.ndarray:
    """Return the integral of `gm` between the peak and the trough of each of (depths, n) `profiles`."""
    inner = _locate_trough(-profiles[_ORIGIN::-1], _DEPTHS_MM[_ORIGIN::-1])
    outer = _locate_trough(profiles[_ORIGIN:], _DEPTHS_MM[_ORIGIN:])
    lengths = np.minimum(_DEPTHS_MM + _STEP_MM / 2, outer) - np.maximum(_DEPTHS_MM - _STEP_MM / 2, inner)
    return (gm * np.maximum(lengths, 0)).sum(axis=0)


def _locate_trough(profiles: np.ndarray, depths_mm: np.ndarray) -> np.ndarray:
    """Return the centroid of each profile's first trough, which for a plateau is its midpoint."""
    has_not_risen = np.logical_and.accumulate(profiles - np.minimum.accumulate(profiles) < _MIN_PROMINENCE)
    lowest = profiles.min(axis=0, where=has_not_risen, initial=1)
    weights = np.maximum(lowest + _MIN_PROMINENCE - profiles, 0) * has_not_risen
    return (weights * depths_mm).sum(axis=0) / weights.sum(axis=0)
