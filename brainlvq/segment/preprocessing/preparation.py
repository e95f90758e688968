"""From a study's scans to its brain: aligned, masked and cropped."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from brainlvq.io.images.volume import Volume
from brainlvq.logs import Progress
from brainlvq.names import BRAIN_MASK, CONTRASTS, FLAIR, LESION_MASK, T1, T1C
from brainlvq.segment.preprocessing.brain import Brain, crop_brain
from brainlvq.segment.preprocessing.masking import find_brain
from brainlvq.segment.preprocessing.user_masks import resample_lesion_mask
from brainlvq.segment.registration.channels import align_channels
from brainlvq.segment.spatial.atlas import Transform
from brainlvq.segment.spatial.grids import Grid, transform_points
from brainlvq.segment.spatial.morphology import estimate_background, get_box_grid

_MIN_THICK_VOXEL_RATIO = 1.5  # a FLAIR voxel that spans this many of the reference's is analysed on its own grid


@dataclass(frozen=True)
class PreparedStudy:
    """A post-contrast T1 is among the brain's images only where it is the only T1, and then under that name."""

    brain: Brain
    grids: dict[str, Grid]  # of each scan as it was given
    mask_source: str
    head_transform: Transform | None  # these two are those of `BrainMask`
    cavity_ml: float | None
    motion: dict[str, dict[str, Any]]
    warnings: tuple[str, ...]
    has_post_contrast: bool = False
    post_contrast: np.ndarray | None = None  # one beside a pre-contrast T1, in the brain's box; NaN without data
    thick_flair: Volume | None = None  # around the brain, on its own grid, with head motion undone in its affine
    lesion_mask: np.ndarray | None = None  # in the brain's box

    @property
    def grid(self) -> Grid:
        """The grid of the first scan, on which results are written."""
        return next(iter(self.grids.values()))


def prepare_study(inputs: Mapping[str, Volume], plain: bool, progress: Progress) -> PreparedStudy:
    """Align and mask `inputs`, which are keyed and ordered as `names.ROLES`. All scans but the first are released."""
    scans = {T1 if role == T1C and T1 not in inputs else role: inputs[role] for role in inputs if role in CONTRASTS}
    progress("aligning")
    aligned = align_channels(scans, inputs.get(BRAIN_MASK))
    progress("finding the brain")
    # Enhancement must not move the mask or the tissues, so they use the T1c only where there is no other T1.
    volumes = {name: volume for name, volume in scans.items() if name != T1C}
    masked = find_brain({name: aligned.images[name] for name in volumes}, volumes, inputs.get(BRAIN_MASK), plain)
    brain = crop_brain(masked.images, masked.mask, volumes)
    brain = replace(brain, non_brain=masked.non_brain)
    lesion_mask, lesion_warnings = None, list[str]()
    if LESION_MASK in inputs:
        lesion_mask, lesion_warnings = resample_lesion_mask(inputs[LESION_MASK], scans, aligned.poses, brain)
    study = PreparedStudy(
        brain,
        grids={contrast: Grid(volume.data.shape, volume.affine) for contrast, volume in volumes.items()},
        mask_source=masked.source,
        head_transform=masked.head_transform,
        cavity_ml=masked.cavity_ml,
        motion=aligned.motion,
        warnings=(*aligned.warnings, *lesion_warnings),
        has_post_contrast=T1C in inputs,
        post_contrast=_crop_to_brain(aligned.images[T1C], scans[T1C], brain) if T1C in scans else None,
        thick_flair=_crop_thick_scan(scans[FLAIR], aligned.poses[FLAIR], brain.grid) if FLAIR in scans else None,
        lesion_mask=lesion_mask,
    )
    reference, *others = scans.values()
    reference.compact_data()  # it is kept for the pictures and for lesion filling
    for volume in others:
        volume.release_data()
    return study


def _crop_to_brain(image: np.ndarray, source: Volume, brain: Brain) -> np.ndarray:
    cropped = np.ascontiguousarray(image[brain.box])
    return np.where(estimate_background(source.data).get_foreground(cropped) & brain.mask, cropped, np.float32("nan"))


def _crop_thick_scan(scan: Volume, pose: np.ndarray, grid: Grid) -> Volume | None:
    """Return the part of `scan` that lies around `grid`, or None unless its voxels are clearly longer."""
    moved = Volume(scan.data, np.linalg.inv(pose) @ scan.affine, scan.name)
    to_scan = np.linalg.inv(moved.affine) @ grid.affine
    if np.linalg.norm(np.linalg.inv(to_scan)[:3, :3], axis=0).max() < _MIN_THICK_VOXEL_RATIO:
        return None
    corners = transform_points(to_scan, np.array(list(product(*((0, size - 1) for size in grid.shape)))).T)
    low, high = np.floor(corners.min(axis=1)).clip(0).astype(int), np.ceil(corners.max(axis=1)).astype(int) + 1
    box = tuple(map(slice, low, high, strict=True))
    return Volume(scan.data[box].copy(), get_box_grid(moved, box).affine, scan.name)
