"""Resample every channel onto the grid of the first, correcting head motion and rejecting mismatched scans."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from brainlvq.io.images.volume import Volume, decode_mask
from brainlvq.segment.registration.downsampled_scan import DownsampledScan, downsample_scan
from brainlvq.segment.registration.mismatches import validate_same_subject
from brainlvq.segment.registration.motion import Motion, estimate_motion, get_pose
from brainlvq.segment.registration.resampling import is_same_grid, resample_foreground, resample_linear
from brainlvq.segment.spatial.grids import transform_points
from brainlvq.threads import map_in_threads

_MIN_MASK_FRACTION = 0.2  # a smaller mask is not the brain's, and a later stage rejects it with that cause


@dataclass(frozen=True)
class AlignedChannels:
    """The channels on the reference grid, by role."""

    images: dict[str, np.ndarray]  # float32; NaN outside a channel's field of view
    poses: dict[str, np.ndarray]  # (4, 4) from the reference's world coordinates to each channel's
    motion: dict[str, dict[str, Any]] = field(default_factory=dict)  # the report's "motion"
    warnings: list[str] = field(default_factory=list)


def align_channels(volumes: dict[str, Volume], mask: Volume | None = None) -> AlignedChannels:
    """Resample each channel once onto the first one's grid, comparing them within `mask` if given.

    A channel that is already aligned is returned without a copy.
    """
    reference, *others = volumes
    images, poses = {reference: volumes[reference].data}, {reference: np.eye(4)}
    if not others:
        return AlignedChannels(images, poses)
    scans = dict(zip(volumes, map_in_threads(downsample_scan, volumes.values()), strict=True))
    compared = _select_compared_voxels(scans[reference], mask)
    estimates = map_in_threads(lambda role: estimate_motion(scans[reference], scans[role], compared), others)
    motions = dict(zip(others, estimates, strict=True))
    validate_same_subject({role: volume.name for role, volume in volumes.items()}, scans, compared, motions)
    poses |= {role: get_pose(motion) for role, motion in motions.items()}

    def resample_channel(role: str) -> np.ndarray:
        volume, target = volumes[role], volumes[reference]
        if np.array_equal(poses[role], np.eye(4)) and is_same_grid(volume, target):
            return volume.data
        resample = resample_linear if scans[role].is_whole_head and not volume.nonfinite_voxels else resample_foreground
        return resample(volume.data, np.linalg.inv(volume.affine) @ poses[role] @ target.affine, target.data.shape)

    return AlignedChannels(
        images | dict(zip(others, map_in_threads(resample_channel, others), strict=True)),
        poses,
        {role: _describe_motion(motion) for role, motion in motions.items()},
        [
            f"{role} and {reference} share too little detail to be checked for head motion"
            for role, motion in motions.items()
            if motion is None
        ],
    )


def _select_compared_voxels(scan: DownsampledScan, mask: Volume | None) -> np.ndarray:
    brain = scan.select_brain_voxels()
    if mask is None:
        return brain
    to_mask = np.linalg.inv(mask.affine) @ scan.grid.affine
    indices = np.rint(transform_points(to_mask, np.array(np.nonzero(brain)))).astype(np.intp)
    masked = brain.copy()
    masked[brain] = decode_mask(mask.data)[*np.clip(indices.T, 0, np.array(mask.data.shape) - 1).T]
    return masked if np.count_nonzero(masked) > _MIN_MASK_FRACTION * np.count_nonzero(brain) else brain


def _describe_motion(motion: Motion | None) -> dict[str, Any]:
    if motion is None or not any(motion.magnitude):
        return {"mm": 0.0, "degrees": 0.0}
    mm, degrees = motion.magnitude
    return {"mm": round(mm, 2), "degrees": round(degrees, 2), "matrix": motion.pose.round(5).tolist()}
