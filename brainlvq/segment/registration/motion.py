"""Estimate the rigid head motion between two scans."""

from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from nibabel.affines import from_matvec

from brainlvq.segment.registration.downsampled_scan import DownsampledScan
from brainlvq.segment.registration.patches import CHANCE_NCC, Match, Patches, select_patches
from brainlvq.segment.registration.resampling import to_itk_image
from brainlvq.segment.spatial.grids import Grid

MIN_MATCH_NCC = 0.12  # high-pass; different people or a wrong pose give up to 0.08, one person's real scans from 0.22

# Each in mm and in degrees.
_MIN_MOTION = 0.5  # less is not worth the blur of resampling
_MAX_REGISTRATION_RESIDUAL = 2.0  # between scans that another tool has registered and stripped
_CAPTURE_RANGE = 3.0  # of the patches

_MIN_OUTLINE_NCC = 0.95  # outlines of one mask give 0.97 or more, and of two masks up to 0.94
_MIN_BRAIN_LENGTH_MM = 100
_MIN_SLAB_GAIN = 1.4  # in local NCC, for a motion estimated in a slab to be corrected
_SEARCH_VOXEL_MM = 5.0
_SEARCH_SAMPLE_COUNT = 3000


@dataclass(frozen=True)
class Motion:
    """The rigid motion to correct, and the best match of the two scans."""

    pose: np.ndarray  # (4, 4), from the fixed scan to the moving one in RAS mm; exactly the identity if negligible
    match: Match
    patches: Patches
    is_approximate: bool = False  # estimated in a slab, or in an image smaller than a brain

    @property
    def magnitude(self) -> tuple[float, float]:
        """The translation of the centre in mm, and the rotation in degrees."""
        return _measure_pose(self.pose, self.patches.centre)


def estimate_motion(fixed: DownsampledScan, moving: DownsampledScan, mask: np.ndarray) -> Motion | None:
    """Estimate the motion of `moving` within the `mask` of `fixed`. Return None if they overlap too little."""
    identity = np.eye(4)
    patches = select_patches(fixed, mask, moving, identity)
    if patches is None:
        return None
    match = patches.optimise_pose(moving, identity)
    if patches.is_slab or fixed.grid.extent.max() < _MIN_BRAIN_LENGTH_MM:
        initial_ncc = patches.optimise_pose(moving, identity, max_steps=0).local_ncc
        is_improved = match.local_ncc > _MIN_SLAB_GAIN * (initial_ncc + CHANCE_NCC)
        return Motion(match.pose if is_improved else identity, match, patches, is_approximate=True)
    if match.highpass_ncc < MIN_MATCH_NCC or max(_measure_pose(match.pose, patches.centre)) > _CAPTURE_RANGE:
        match = _search_globally(fixed, moving, patches, match)
    if max(_measure_pose(match.pose, patches.centre)) > _CAPTURE_RANGE:  # the overlap has changed
        patches = select_patches(fixed, mask, moving, match.pose) or patches
        match = patches.optimise_pose(moving, match.pose)
    pose = match.pose
    if fixed.is_stripped and moving.is_stripped and max(_measure_pose(pose, patches.centre)) > _MIN_MOTION:
        pose = _snap_to_existing_registration(pose, patches.centre, fixed, moving)
    return Motion(identity if _is_negligible(pose, patches.centre, fixed.grid, moving.grid) else pose, match, patches)


def get_pose(motion: Motion | None) -> np.ndarray:
    """Return the pose of `motion`, or the identity, which trusts the headers, if none could be estimated."""
    return motion.pose if motion else np.eye(4)


def _measure_pose(pose: np.ndarray, centre: np.ndarray) -> tuple[float, float]:
    degrees = np.degrees(np.arccos(np.clip((np.trace(pose[:3, :3]) - 1) / 2, -1, 1)))
    return float(np.linalg.norm(_compute_translation(pose, centre))), float(degrees)


def _compute_translation(pose: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return pose[:3, :3] @ centre + pose[:3, 3] - centre


def _is_negligible(pose: np.ndarray, centre: np.ndarray, *grids: Grid) -> bool:
    """Return whether `pose` is below _MIN_MOTION or, across thick slices, the measurable sixth of a slice."""
    grid = max(grids, key=lambda grid: grid.spacing.max())
    along_axes = np.linalg.solve(grid.affine[:3, :3], _compute_translation(pose, centre)) * grid.spacing
    relative_translation = float(np.linalg.norm(along_axes / np.maximum(grid.spacing / 6, _MIN_MOTION)))
    return relative_translation < 1 and _measure_pose(pose, centre)[1] < _MIN_MOTION


def _snap_to_existing_registration(
    pose: np.ndarray, centre: np.ndarray, fixed: DownsampledScan, moving: DownsampledScan
) -> np.ndarray:
    """Return the pose at which another tool registered two stripped scans, if `pose` is close to it, or else `pose`.

    Scans stripped with one mask were registered where their outlines coincide. Others were registered where their
    headers say, or voxel on voxel if only a header has changed since.
    """

    def measure_distance(first: np.ndarray, second: np.ndarray) -> float:
        return max(_measure_pose(np.linalg.inv(first) @ second, centre))

    source, target = moving.source_grid, fixed.source_grid
    voxelwise = source.affine @ np.linalg.inv(target.affine)
    is_rigid = (
        np.allclose(voxelwise[:3, :3] @ voxelwise[:3, :3].T, np.eye(3), atol=1e-4) and np.linalg.det(voxelwise) > 0
    )
    stated = [np.eye(4), voxelwise] if is_rigid and source.shape == target.shape else [np.eye(4)]
    registered = min(stated, key=lambda candidate: measure_distance(candidate, pose))
    outline_pose = _register_outlines(fixed, moving, pose)
    if outline_pose is not None and measure_distance(registered, outline_pose) > _MIN_MOTION:
        # Interpolation moves an outline by half a voxel for any fractional translation, so there the content decides.
        registered = outline_pose if _measure_pose(outline_pose, centre)[1] > _MIN_MOTION else pose
    tolerance = max(_MAX_REGISTRATION_RESIDUAL, min(source.spacing.min(), target.spacing.min()))
    return registered if measure_distance(registered, pose) < tolerance else pose


def _register_outlines(fixed: DownsampledScan, moving: DownsampledScan, pose: np.ndarray) -> np.ndarray | None:
    """Return the pose near `pose` at which two outlines coincide, or None if they come from different masks."""
    fixed, moving = fixed.extract_outline(), moving.extract_outline()
    patches = select_patches(fixed, np.rint(2 * fixed.values) == 1, moving, pose)
    match = patches.optimise_pose(moving, pose) if patches else None
    return match.pose if match and match.local_ncc > _MIN_OUTLINE_NCC else None


def _search_globally(fixed: DownsampledScan, moving: DownsampledScan, patches: Patches, best: Match) -> Match:
    """Refine coarse registrations that start from the headers' pose and from the centroids, until one matches well."""
    for translation in (np.zeros(3), moving.compute_centroid() - fixed.compute_centroid()):
        match = patches.optimise_pose(moving, _register_coarsely(fixed, moving, patches.centre, translation))
        best = max(best, match, key=attrgetter("local_ncc"))
        if best.highpass_ncc >= 2 * MIN_MATCH_NCC:
            break
    return best


def _register_coarsely(
    fixed: DownsampledScan, moving: DownsampledScan, centre: np.ndarray, translation: np.ndarray
) -> np.ndarray:
    """Return a pose by Mattes mutual information. One thread and seeded sampling make it deterministic."""
    import SimpleITK as sitk

    fixed_image, moving_image = (to_itk_image(*scan.downsample_values(_SEARCH_VOXEL_MM)) for scan in (fixed, moving))
    transform = sitk.Euler3DTransform(centre.tolist(), 0, 0, 0, translation.tolist())
    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfThreads(1)
    method.SetNumberOfWorkUnits(1)
    method.SetMetricAsMattesMutualInformation(24)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(_SEARCH_SAMPLE_COUNT / fixed_image.GetNumberOfPixels(), 1), seed=1)
    method.MetricUseFixedImageGradientFilterOff()
    method.MetricUseMovingImageGradientFilterOff()
    method.SetOptimizerAsRegularStepGradientDescent(4, 0.2, 60, relaxationFactor=0.6, gradientMagnitudeTolerance=1e-9)
    method.SetOptimizerScales([60**2] * 3 + [1] * 3)  # a rotation by one radian moves the cortex by 60 mm
    method.SetInitialTransform(transform)
    try:
        method.Execute(fixed_image, moving_image)
    except RuntimeError:  # the scans no longer overlap
        return from_matvec(np.eye(3), translation)
    rotation = np.reshape(transform.GetMatrix(), (3, 3))
    return from_matvec(rotation, centre + transform.GetTranslation() - rotation @ centre)
