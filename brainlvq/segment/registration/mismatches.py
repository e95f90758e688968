"""Reject scans that do not belong to one study: disjoint, duplicated, mirrored, or of different people.

A brain is nearly symmetric, so a mirrored scan aligns well. Its cortical folds, however, match the other hemisphere's.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations, product

import numpy as np
from nibabel.affines import from_matvec

from brainlvq.errors import InputError, MirroredError
from brainlvq.names import T1, T1C
from brainlvq.segment.registration.downsampled_scan import DownsampledScan
from brainlvq.segment.registration.motion import MIN_MATCH_NCC, Motion, estimate_motion, get_pose
from brainlvq.segment.registration.patches import CHANCE_NCC, Match, select_patches
from brainlvq.segment.spatial.grids import interpolate_linear, transform_points
from brainlvq.threads import map_in_threads, run_in_background

_MIN_DUPLICATE_CORRELATION = 0.97
_MIN_POST_CONTRAST_DUPLICATE_CORRELATION = 0.9995  # only vessels distinguish a healthy brain's T1 from its T1c
_MIN_SHARPNESS = 0.4  # different people give up to 0.25
_MIN_MIRROR_GAIN = 1.25  # in real pairs the true side's high-pass NCC is at least 1.6 times the other's
_MIN_OVERLAP_FRACTION = 0.05
_QUICK_POINT_COUNT, _QUICK_STEP_COUNT = 200, 6  # for the checks that run on every study
_MIDPLANE_VOXEL_MM = 5.0
_MIDPLANE_STEPS = 0.25 / 2 ** np.arange(5)  # of the plane's slopes against the header's sagittal plane
_MIDPLANE_MM_PER_STEP = 30.0  # scales a step to a translation of the plane


def validate_same_subject(
    names: Mapping[str, str],
    scans: Mapping[str, DownsampledScan],
    mask: np.ndarray,
    motions: Mapping[str, Motion | None],
) -> None:
    """Raise InputError unless `scans` are distinct images of one head.

    All mappings are keyed by role. `names` are for messages. `motions` are those of the other scans within the `mask`
    of the first.
    """
    study = _Study(next(iter(scans)), names, scans, mask)
    for role, motion in motions.items():
        if motion:
            study.validate_distinct(study.reference, role, motion.match)
        else:
            study.validate_overlap(role)
    wait_for_pairs = run_in_background(lambda: study.validate_pairs(motions))
    if estimated := {role: motion for role, motion in motions.items() if motion}:
        study.validate_handedness(estimated)
        study.validate_identity(estimated)
    wait_for_pairs()


@dataclass(frozen=True)
class _Study:
    reference: str
    names: Mapping[str, str]
    scans: Mapping[str, DownsampledScan]
    mask: np.ndarray

    def validate_distinct(self, first: str, second: str, match: Match) -> None:
        is_contrast_pair = {first, second} == {T1, T1C}
        limit = _MIN_POST_CONTRAST_DUPLICATE_CORRELATION if is_contrast_pair else _MIN_DUPLICATE_CORRELATION
        if match.correlation > limit:
            raise InputError(
                f"{self.names[first]} ({first}) and {self.names[second]} ({second}) are the same image: "
                f"their correlation is {match.correlation:.3f}. Give each contrast once",
                inputs=self._get_inputs(first, second),
            )

    def validate_pairs(self, motions: Mapping[str, Motion | None]) -> None:
        """Run `validate_distinct` on each pair of scans that does not include the reference."""
        for first, second in combinations(motions, 2):
            fixed, moving = self.scans[first], self.scans[second]
            pose = get_pose(motions[second]) @ np.linalg.inv(get_pose(motions[first]))
            if patches := select_patches(fixed, fixed.select_tissue_voxels(), moving, pose, _QUICK_POINT_COUNT):
                self.validate_distinct(first, second, patches.optimise_pose(moving, pose, _QUICK_STEP_COUNT))

    def validate_overlap(self, role: str) -> None:
        fixed, moving = pair = self.scans[self.reference], self.scans[role]
        points = [transform_points(scan.grid.affine, np.argwhere(scan.background_fraction < 0.5).T) for scan in pair]
        if not (points[0].size and points[1].size):
            return
        if max(moving.covers_points(points[0]).mean(), fixed.covers_points(points[1]).mean()) < _MIN_OVERLAP_FRACTION:
            distance = np.linalg.norm(points[0].mean(axis=1) - points[1].mean(axis=1))
            raise self._build_mismatch_error(
                role,
                f"do not overlap in space: their centres are {distance:.0f} mm apart. "
                "Check that they are from one visit and that their headers are intact",
            )

    def validate_handedness(self, motions: Mapping[str, Motion]) -> None:
        reflection = estimate_midplane_reflection(self.scans[self.reference], self.mask)
        fits = map_in_threads(lambda role: fit_mirrored_pose(motions[role], self.scans[role], reflection), motions)
        mirrored = [role for role, fit in zip(motions, fits, strict=True) if _is_match(fit, self.scans[role])]
        if len(mirrored) == len(motions) > 1:  # the reference is in the minority
            raise self._build_mirrored_error(self.reference, mirrored[0])
        if mirrored:
            raise self._build_mirrored_error(mirrored[0], self.reference)

    def validate_identity(self, motions: Mapping[str, Motion]) -> None:
        unmatched = [role for role, motion in motions.items() if not _is_same_subject(motion, self.scans[role])]
        # A FLAIR that has little in common with the T1 may still clearly match the T2.
        matched = [self.scans[role] for role in motions if role not in unmatched]
        for role in unmatched:
            scan, motion = self.scans[role], motions[role]
            if not any(_is_same_subject(estimate_motion(m, scan, m.select_brain_voxels()), scan) for m in matched):
                raise self._build_mismatch_error(
                    role,
                    "seem to show different people: at their best alignment, the local correlation of the cortical "
                    f"folds is {max(motion.match.highpass_ncc, 0):.2f} "
                    f"(minimum {CHANCE_NCC if motion.is_approximate else MIN_MATCH_NCC})",
                )

    def _build_mismatch_error(self, role: str, message: str) -> InputError:
        """Build the error for `message`, unless an axis of the scan is reversed, which is then the true cause."""
        if any(_is_match(*fit) for fit in _fit_flipped_scans(self.scans[self.reference], self.mask, self.scans[role])):
            return self._build_mirrored_error(role, self.reference)
        inputs = self._get_inputs(self.reference, role)
        return InputError(f"{' and '.join(inputs.values())} {message}", inputs=inputs)

    def _build_mirrored_error(self, role: str, other: str) -> MirroredError:
        return MirroredError(
            f"{self.names[role]} ({role}) is mirrored against {self.names[other]} ({other}): the cortical folds match "
            "only when it is flipped. One of them has an axis reversed; convert them again",
            inputs=self._get_inputs(role, other),
        )

    def _get_inputs(self, *roles: str) -> dict[str, str]:
        return {role: self.names[role] for role in roles}


def estimate_midplane_reflection(scan: DownsampledScan, mask: np.ndarray) -> np.ndarray:
    """Return the (4, 4) reflection, in RAS mm, under which `scan` is most symmetric within `mask`."""
    values, affine = scan.downsample_values(_MIDPLANE_VOXEL_MM)
    indices = np.random.default_rng(0).choice(np.flatnonzero(mask), _QUICK_POINT_COUNT)
    points = scan.grid.get_coordinates(indices)
    to_voxels, centre = np.linalg.inv(affine), points.mean(axis=1)
    original = interpolate_linear(values[None], transform_points(to_voxels, points))[0]
    directions, plane = np.array(list(product((0, -1, 1), repeat=3))), np.zeros(3)
    for step in _MIDPLANE_STEPS:
        planes = plane + step * directions
        reflected = [transform_points(to_voxels @ _build_reflection(candidate, centre), points) for candidate in planes]
        residuals = interpolate_linear(values[None], np.stack(reflected, axis=1))[0] - original
        plane = planes[np.abs(residuals).sum(axis=1).argmin()]
    return _build_reflection(plane, centre)


def fit_mirrored_pose(motion: Motion, moving: DownsampledScan, reflection: np.ndarray) -> Motion | None:
    """Return the match of `moving` with left and right exchanged, if it is clearly better than `motion`'s."""
    match = motion.patches.optimise_pose(moving, motion.match.pose @ reflection, _QUICK_STEP_COUNT)
    return replace(motion, match=match) if match.highpass_ncc > _MIN_MIRROR_GAIN * motion.match.highpass_ncc else None


def _build_reflection(plane: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Build the (4, 4) reflection in a `plane` given by its offset from `centre` and its two slopes."""
    normal = np.array([1, *plane[1:]]) / np.hypot(1, np.hypot(*plane[1:]))
    distance = normal @ centre + _MIDPLANE_MM_PER_STEP * plane[0]
    return from_matvec(np.eye(3) - 2 * np.outer(normal, normal), 2 * distance * normal)


def _fit_flipped_scans(
    fixed: DownsampledScan, mask: np.ndarray, moving: DownsampledScan
) -> Iterator[tuple[Motion, DownsampledScan]]:
    """Yield `moving` reversed along each axis that clearly improves the match, whatever its position. This is slow."""
    if not (mask.any() and moving.select_tissue_voxels().any()):
        return
    translation = from_matvec(np.eye(3), fixed.compute_centroid() - moving.compute_centroid())
    centred = replace(moving, grid=replace(moving.grid, affine=translation @ moving.grid.affine))
    if unflipped := estimate_motion(fixed, centred, mask):
        for axis in range(3):
            values, background_fraction = np.flip(moving.values, axis), np.flip(moving.background_fraction, axis)
            flipped = replace(centred, values=values, background_fraction=background_fraction)
            motion = estimate_motion(fixed, flipped, mask)
            if motion and motion.match.highpass_ncc > _MIN_MIRROR_GAIN * unflipped.match.highpass_ncc:
                yield motion, flipped


def _is_same_subject(motion: Motion | None, moving: DownsampledScan) -> bool:
    """Return `_is_match`, except that a slab, which has few patches, only has to exceed chance."""
    if motion and motion.is_approximate:
        return motion.match.highpass_ncc >= CHANCE_NCC
    return _is_match(motion, moving)


def _is_match(motion: Motion | None, moving: DownsampledScan) -> bool:
    """Return whether the folds correlate well, linearly or not, or else weakly but at one exact pose, as in noise."""
    if motion is None:
        return False
    patches, match = motion.patches, motion.match
    if match.highpass_ncc >= MIN_MATCH_NCC:
        return True
    if motion.is_approximate or not match.local_ncc:
        return False
    is_sharp = patches.compute_sharpness(moving, match.pose) > _MIN_SHARPNESS
    return is_sharp or patches.compute_quadratic_ncc(moving, match.pose) >= MIN_MATCH_NCC
