"""The user's own brain mask and lesion mask, of any coding and on any grid."""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from brainlvq.errors import InputError
from brainlvq.io.images.volume import Volume, decode_mask
from brainlvq.names import BRAIN_MASK, LESION_MASK
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.preprocessing.head import MIN_VOXEL_COUNT, Head, Scans, subsample_volume
from brainlvq.segment.registration.resampling import is_same_grid, resample_linear
from brainlvq.segment.spatial.grids import compute_voxel_ml
from brainlvq.segment.spatial.morphology import compute_overlap_fraction

_MIN_FOREGROUND_FRACTION = 0.2  # a brain is over a quarter of a head and neck, and a large tumour a seventh of a brain
_MIN_BRAIN_ML = 350  # a newborn's
_MAX_UNREPORTED_LOSS = 0.05
_MAX_LESION_FRACTION = 0.4


def resample_brain_mask(given: Volume, reference: Volume, scans: Scans, subsample: Head) -> np.ndarray:
    """Return the `given` mask in the scans' box, without any part that no channel shows."""
    mask, inputs = decode_mask(given.data), {BRAIN_MASK: given.name}
    if (count := np.count_nonzero(mask)) < MIN_VOXEL_COUNT:
        raise InputError(f"{given.name}: the mask has {count} voxels (minimum {MIN_VOXEL_COUNT})", inputs=inputs)
    if not is_same_grid(given, reference):
        to_source = np.linalg.inv(given.affine) @ reference.affine
        mask = resample_linear(mask.astype(np.float32), to_source, reference.data.shape) >= 0.5
    brain = mask[scans.box] & reduce(np.logical_or, scans.filled_foregrounds.values())
    in_view_ml, given_ml = np.count_nonzero(mask) * scans.grid.voxel_ml, count * compute_voxel_ml(given.affine)
    foreground, subsampled_brain = subsample.get_foreground(), subsample_volume(brain, scans.grid)
    covered = compute_overlap_fraction(subsampled_brain, foreground)
    is_off_grid = in_view_ml < given_ml / 2 and covered < 0.25 and not subsample.is_slab
    is_off_tissue = (
        np.count_nonzero(brain) < 0.8 * np.count_nonzero(mask)
        or compute_overlap_fraction(foreground, subsampled_brain) < 0.5
    )
    # A mask that covers the foreground may include any amount of background.
    if np.count_nonzero(brain) < MIN_VOXEL_COUNT or (covered < 0.9 and (is_off_grid or is_off_tissue)):
        raise InputError(
            f"{given.name}: the mask lies elsewhere in space than the brain in {scans.names}: much of it is on "
            "background or outside the image. Give a mask made for these scans, or none",
            inputs=inputs,
        )
    if covered < _MIN_FOREGROUND_FRACTION and given_ml < _MIN_BRAIN_ML and not subsample.is_slab:
        raise InputError(
            f"{given.name}: the mask covers {covered:.0%} of the foreground of {scans.names} (minimum "
            f"{_MIN_FOREGROUND_FRACTION:.0%}). For lesions, use --lesion-mask",
            inputs=inputs,
        )
    return brain


def resample_lesion_mask(
    given: Volume, volumes: Mapping[str, Volume], poses: Mapping[str, np.ndarray], brain: Brain
) -> tuple[np.ndarray, list[str]]:
    """Return the lesions in the brain's box, and any warning. A mask on a scan's grid takes that scan's pose."""
    mask, inputs = decode_mask(given.data), {LESION_MASK: given.name}
    if not mask.any():
        return np.zeros_like(brain.mask), []
    role = next((role for role, volume in volumes.items() if is_same_grid(given, volume)), None)
    to_given = np.linalg.inv(given.affine) @ (poses[role] if role else np.eye(4)) @ brain.grid.affine
    if role == next(iter(volumes)):
        fractions = mask[brain.box] & brain.mask
    else:
        fractions = np.nan_to_num(resample_linear(mask.astype(np.float32), to_given, brain.grid.shape)) * brain.mask
    given_ml = np.count_nonzero(mask) * compute_voxel_ml(given.affine)
    loss = 1 - float(fractions.sum(dtype=float)) * brain.grid.voxel_ml / given_ml
    lesions = np.ascontiguousarray(fractions >= 0.5)
    if (fraction := np.count_nonzero(lesions) / len(brain.voxels)) > _MAX_LESION_FRACTION:
        raise InputError(
            f"{given.name}: the lesions would be {fraction:.0%} of the brain (maximum {_MAX_LESION_FRACTION:.0%}). "
            "For a brain mask, use --mask",
            inputs=inputs,
        )
    if loss > 0.5:
        raise InputError(
            f"{given.name}: {loss:.0%} of the lesion mask lies outside the brain in {brain.names[0]}. "
            "Give a mask made for these scans",
            inputs=inputs,
        )
    warning = f"{loss:.0%} of the lesion mask lies outside the brain, and is left out"
    return lesions, [warning] if loss > _MAX_UNREPORTED_LOSS else []
