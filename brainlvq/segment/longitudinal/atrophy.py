"""Percent volume change of the brain and its structures: Jacobian plus boundary displacement, less distortion."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from brainlvq.names import PD, T1, T1C, T2
from brainlvq.segment.longitudinal.anatomy import JointAnatomy
from brainlvq.segment.longitudinal.distortion import Distortion, estimate_distortion, measure_profile_shifts
from brainlvq.segment.longitudinal.registration import (
    AlignedPair,
    Registration,
    align_scans,
    compute_gradient_energy,
    fit_difference_model,
    get_voxel_axes,
)
from brainlvq.segment.longitudinal.visit import smooth_anisotropic
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, take_nearest
from brainlvq.segment.spatial.morphology import compute_bounding_box, dilate_mask, expand_box
from brainlvq.segment.spatial.statistics import sample_stratified
from brainlvq.threads import map_in_threads, run_in_background

_FOLDED_REGIONS, _DEEP_REGIONS = ("brain", "cortex"), ("thalamus", "hippocampus", "caudate", "putamen")
_REGIONS = (*_FOLDED_REGIONS, "ventricles", *_DEEP_REGIONS)
_SIGMA_VOXELS = 0.5  # the finest detail across thick slices depends on their position
_RAY_COUNT = 12_000
_RAY_STEP_VOXELS = 0.75
_RAY_OFFSETS = np.arange(-4, 5, dtype=np.float32)[:, None] * np.float32(_RAY_STEP_VOXELS)
_FIELD_OF_VIEW_MARGIN_MM = 4.0  # smoothing attenuates a scan this far from the end of its data
_ITERATIONS = 3
_DAMPING = 0.04  # of the median gradient energy: a fainter edge keeps the position that the warp gave it
_OUTLIER_RATIO = 10.0  # to the median residual
_MISREGISTRATION_MM = 0.15
_PROBE_MM = 0.1
_MIN_RESPONSE = 0.15  # a T1 or FLAIR of 5 mm slices has about 0.3, and a T2 of 3 mm slices under 0.1
_MAX_AMPLIFICATION = 2.0  # it applies to noise too

_THICK_SLICE_RATIO = 2.0  # slice thickness over pixel size
_MAX_CONTRAST_DIFFERENCE = 0.02  # of the step from WM to CSF; rescans differ by half of this at most
_MAX_SCALP_RATIO = 1.5
_MIN_TISSUE_ML = 1.0
_SAMPLE_SIZE = 10_000


@dataclass(frozen=True)
class Atrophy:
    """Changes in percent of the mean of the two volumes, so that swapping the visits changes only their sign."""

    contrast: str | None = None
    percent: dict[str, float | None] = field(default_factory=dict)  # by name in _REGIONS
    distortion_percent: float | None = None  # the part of the brain's apparent change that was subtracted
    reason: str | None = None  # why the preferred contrasts, or all, were not used


@dataclass(frozen=True)
class _Rays:
    """Intensity profiles across a sample of a region's boundary."""

    indices: np.ndarray  # (3, samples, n)
    normals: np.ndarray  # (3, n), outward
    sample_weights: np.ndarray  # (samples - 2, n)
    areas_mm2: np.ndarray  # (n,): the boundary that each ray represents
    percent_per_mm: float  # the volume change for a uniform outward shift

    @property
    def centres(self) -> np.ndarray:
        """The (3, n) indices at which the rays cross the boundary."""
        return self.indices[:, len(_RAY_OFFSETS) // 2]


def measure_atrophy(registrations: dict[str, Registration], anatomy: JointAnatomy) -> Atrophy:
    """Measure on the first contrast whose two scans have comparable protocols, preferring those with dark CSF."""
    reasons = []
    for contrast in sorted(registrations, key=lambda contrast: contrast in (T2, PD)):
        registration = registrations[contrast]
        get_distortion = run_in_background(partial(estimate_distortion, registration))
        pair = align_scans(registration, anatomy.grid, _SIGMA_VOXELS)
        distortion = get_distortion()
        if reason := _describe_protocol_difference(registration, pair, distortion, anatomy):
            reasons.append(f"the two {contrast} scans are not comparable: {reason}")
        else:
            # Only a T1 has enough contrast between GM and WM to place a structure's boundary.
            names = _REGIONS if contrast in (T1, T1C) else ("brain", "ventricles")
            if measured := _measure_regions(names, registration, pair, distortion, anatomy):
                return Atrophy(contrast, *measured, "; ".join(reasons) or None)
            reasons.append(f"the {contrast} scans do not resolve a shift of the brain's surface")
    return Atrophy(reason="; ".join(reasons))


def _measure_regions(
    names: tuple[str, ...],
    registration: Registration,
    pair: AlignedPair,
    distortion: Distortion | None,
    anatomy: JointAnatomy,
) -> tuple[dict[str, float | None], float | None] | None:
    """Return `Atrophy.percent` and `Atrophy.distortion_percent`, or None if the scans are insensitive to thinning."""
    grid, brain_mask, images = anatomy.grid, anatomy.brain_mask, pair.compute_images()
    voxel_mm, boundary_mask = float(grid.spacing.mean()), dilate_mask(anatomy.brain_mask)
    is_valid = ~dilate_mask(~pair.is_valid, round(_FIELD_OF_VIEW_MARGIN_MM / voxel_mm))
    # Profiles end short of the skull and the dura, which stay in position when the brain shrinks, and of lesions.
    is_excluded = ~brain_mask | anatomy.is_lesion[0] | anatomy.is_lesion[1]
    interior = (~dilate_mask(is_excluded, round(pair.sigmas_mm.max() / voxel_mm))).astype(np.float32)

    is_sulcal = ~dilate_mask(anatomy.count_votes("ventricles") > 0, 2)
    get_probe = run_in_background(lambda: _simulate_thinning(pair, anatomy))
    fractions = {name: _compute_region_fraction(name, anatomy) for name in names}
    casts = map_in_threads(lambda name: _cast_rays(fractions[name], boundary_mask, is_valid, interior, grid), names)
    rays, probe = dict(zip(names, casts, strict=True)), get_probe()
    if not (brain_rays := rays["brain"]):
        return None
    # Sulci narrower than the resolution hide part of a boundary's shift. The response to a known shift corrects that.
    shifts_mm, weights = _measure_boundary_shifts(probe, brain_rays, voxel_mm)
    weights *= take_nearest(is_sulcal, brain_rays.centres)
    if (response := shifts_mm @ weights / (weights.sum() + 1e-9) / -_PROBE_MM) < _MIN_RESPONSE:
        return None
    amplification = np.clip(1 / response, 1, _MAX_AMPLIFICATION)

    def measure_distortion(name: str) -> float:
        voxels = sample_stratified(np.flatnonzero(fractions[name] > 0.5), _SAMPLE_SIZE, 0)
        return distortion.compute_volume_change(grid.get_coordinates(voxels)) if distortion else 0.0

    def measure_region(name: str) -> float | None:
        if not (region_rays := rays[name]):
            return None
        shifts_mm, weights = _measure_boundary_shifts(images, region_rays, voxel_mm, fit_blur=name in _DEEP_REGIONS)
        if name in _FOLDED_REGIONS:
            shifts_mm[take_nearest(is_sulcal, region_rays.centres)] *= amplification
        boundary = np.average(shifts_mm, weights=weights) * region_rays.percent_per_mm
        jacobian = registration.halfway.compute_volume_change(fractions[name] * brain_mask)
        return float(jacobian + boundary - measure_distortion(name))

    percent = dict(zip(names, map_in_threads(measure_region, names), strict=True))
    return percent, measure_distortion("brain") if distortion else None


def _compute_region_fraction(name: str, anatomy: JointAnatomy) -> np.ndarray:
    if name == "brain":
        return anatomy.parenchyma
    if name == "ventricles":
        return (1 - anatomy.parenchyma) * dilate_mask(anatomy.count_votes(name) > 0)
    return anatomy.count_votes(name) * np.float32(0.5)


def _cast_rays(
    fraction: np.ndarray, boundary_mask: np.ndarray, is_valid: np.ndarray, interior: np.ndarray, grid: Grid
) -> _Rays | None:
    """Return rays across the 0.5 isosurface of `fraction` within `boundary_mask`, or None if none `is_valid`."""
    if not (is_inside := fraction > 0.5).any():
        return None
    box, voxel_mm = expand_box(compute_bounding_box(is_inside), np.full(3, 4), grid.shape), float(grid.spacing.mean())
    box_grid = Grid(fraction[box].shape, grid.affine)
    smoothed = box_grid.smooth_volumes(fraction[box], voxel_mm / 2)
    indices, normals, areas_mm2 = _sample_isosurface(smoothed, boundary_mask[box], box_grid)
    indices = (indices + np.array([[span.start] for span in box], np.float32))[:, None] + normals[
        :, None
    ] * _RAY_OFFSETS
    is_used = take_nearest(is_valid, indices[:, [0, -1]]).all(axis=0)
    if not is_used.any():
        return None
    # A part too thin to reach 0.5 has no isosurface, and is assumed to change like the rest.
    volume_mm3 = 1000 * grid.voxel_ml * max(np.count_nonzero((smoothed > 0.5) & boundary_mask[box]), 1)
    weights = interpolate_linear(interior[None], indices[:, 1:-1, is_used])[0]
    percent_per_mm = float(100 * areas_mm2.sum() / volume_mm3)
    return _Rays(indices[..., is_used], normals[:, is_used], weights, areas_mm2[is_used], percent_per_mm)


def _sample_isosurface(fraction: np.ndarray, mask: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (3, n) indices, outward normals and areas of a sample of the crossings of 0.5 between neighbours."""
    is_inside, flat, strides = (fraction > 0.5).ravel(), fraction.ravel(), np.array(grid.strides)
    starts = [np.flatnonzero((is_inside[:-step] != is_inside[step:]) & mask.ravel()[:-step]) for step in strides]
    crossings = np.concatenate([3 * voxels + axis for axis, voxels in enumerate(starts)])
    voxels, axes = np.divmod(sample_stratified(crossings, _RAY_COUNT, 0), 3)
    offsets = (0.5 - flat[voxels]) / (flat[voxels + strides[axes]] - flat[voxels])
    smoothed = grid.smooth_volumes(fraction, float(grid.spacing.mean()))
    near, far = (
        smoothed.take(ends - strides[:, None], mode="clip") - smoothed.take(ends + strides[:, None], mode="clip")
        for ends in (voxels, voxels + strides[axes])
    )
    normals = near + offsets * (far - near)
    normals /= np.linalg.norm(normals, axis=0) + 1e-9
    # An oblique surface is crossed along several axes.
    areas_mm2 = grid.spacing.mean() ** 2 * len(crossings) / max(len(voxels), 1) / np.abs(normals).sum(axis=0).clip(1)
    indices = np.unravel_index(voxels, grid.shape) + np.eye(3)[:, axes] * offsets
    return indices.astype(np.float32), normals, areas_mm2


def _measure_boundary_shifts(
    images: np.ndarray, rays: _Rays, voxel_mm: float, fit_blur: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return each ray's outward shift in mm from the first of (2, x, y, z) `images` to the second, and its weight.

    `fit_blur` is for a region too small for local differences of blur to average out.
    """
    shift_mm = np.zeros(len(rays.areas_mm2), np.float32)
    for _ in range(_ITERATIONS):
        half = (rays.normals * shift_mm / (2 * voxel_mm))[:, None]
        earlier = interpolate_linear(images[:1], rays.indices - half)[0]
        later = interpolate_linear(images[1:], rays.indices + half)[0]
        step = measure_profile_shifts(earlier, later, _RAY_STEP_VOXELS * voxel_mm, rays.sample_weights, fit_blur)
        energy = step.gradient_energy
        shift_mm += (step.shift_mm * energy / (energy + _DAMPING * np.median(energy))).clip(-voxel_mm, voxel_mm)
    expected_residual = _OUTLIER_RATIO * np.median(step.residual) + _MISREGISTRATION_MM**2 * energy
    return shift_mm, rays.areas_mm2 / (1 + (step.residual / expected_residual) ** 2)


def _simulate_thinning(pair: AlignedPair, anatomy: JointAnatomy) -> np.ndarray:
    """Return the (2, x, y, z) images that `pair` would have if the whole brain surface receded by _PROBE_MM."""
    grid, mask, voxel_mm = anatomy.grid, anatomy.brain_mask & pair.is_valid, float(anatomy.grid.spacing.mean())
    parenchyma = grid.smooth_volumes(anatomy.parenchyma, voxel_mm / 2)
    lost_fraction = np.sqrt(compute_gradient_energy(parenchyma, grid)) * np.float32(_PROBE_MM / voxel_mm)
    sigmas_mm = np.sqrt(pair.sigmas_mm**2 - (voxel_mm / 2) ** 2)
    white = anatomy.count_votes("cerebral WM", "cerebellar WM", "brainstem") * np.float32(0.5)
    parenchyma, white, lost_fraction = smooth_anisotropic(np.stack([parenchyma, white, lost_fraction]), grid, sigmas_mm)
    # The intensity step from CSF to cortex is a regression slope of gradients. That of WM would inflate it if omitted.
    voxels, strides = sample_stratified(np.flatnonzero(mask), _SAMPLE_SIZE, 0), np.array(grid.strides)[:, None]
    *regressors, target = (
        (image.take(voxels + strides, mode="clip") - image.take(voxels - strides, mode="clip")).ravel()
        for image in (parenchyma, white, pair.mean)
    )
    difference = lost_fraction * -np.linalg.lstsq(np.transpose(regressors), target)[0][0]
    half = fit_difference_model(pair.mean, difference, mask, grid).correct_difference(pair.mean, difference) / 2
    return np.stack([pair.mean - half, pair.mean + half])


def _describe_protocol_difference(
    registration: Registration, pair: AlignedPair, distortion: Distortion | None, anatomy: JointAnatomy
) -> str | None:
    """Return a difference between the scans that would move the boundaries by more than a year of atrophy does."""
    axes = np.array(get_voxel_axes(registration))
    lengths = np.linalg.norm(axes, axis=1)
    earlier, later = (own[:, sizes.argmax()] / sizes.max() for own, sizes in zip(axes, lengths, strict=True))
    if (lengths.max(axis=1) > _THICK_SLICE_RATIO * lengths.min(axis=1).clip(1)).all() and abs(
        earlier @ later
    ) < 0.5**0.5:
        return "their thick slices lie in different planes"
    if distortion and distortion.scalp_ratio > _MAX_SCALP_RATIO:
        return "the scalp differs in intensity, as when fat is suppressed in one"
    return _describe_contrast_difference(pair, anatomy)


def _describe_contrast_difference(pair: AlignedPair, anatomy: JointAnatomy) -> str | None:
    """Check whether the cortex matches once a gain and an offset have matched CSF and WM."""
    masks = (
        anatomy.count_votes("ventricles") == 2,
        (anatomy.count_votes("cortex") == 2) & (anatomy.parenchyma > 0.95),
        anatomy.count_votes("cerebral WM") == 2,
    )
    csf, cortex, white = (sample_stratified(np.flatnonzero(mask & pair.is_valid), _SAMPLE_SIZE, 0) for mask in masks)
    if min(len(csf), len(cortex), len(white)) * pair.grid.voxel_ml < _MIN_TISSUE_ML:
        return "they share too little of the ventricles and the cortex"
    distances = np.abs(pair.mean.take(csf) - np.median(pair.mean.take(white)))
    csf = csf[distances >= np.quantile(distances, 0.95)]  # most ventricular voxels are blurred with the walls
    csf_level, cortex_level, white_level = (
        np.median(pair.mean.take(voxels) + [[-0.5], [0.5]] * pair.difference.take(voxels), axis=1)
        for voxels in (csf, cortex, white)
    )
    earlier, later = (cortex_level - white_level) / (csf_level - white_level)
    return None if abs(earlier - later) < _MAX_CONTRAST_DIFFERENCE else "grey and white matter differ in contrast"
