"""The halfway space, in which both visits are displaced and interpolated equally, and its rigid initialisation."""

from dataclasses import dataclass, replace

import numpy as np
from nibabel.affines import from_matvec

from brainlvq.errors import InputError, MirroredError
from brainlvq.segment.longitudinal.visit import COARSE_SPACING_MM, Visit
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.registration.mismatches import estimate_midplane_reflection, fit_mirrored_pose
from brainlvq.segment.registration.motion import estimate_motion
from brainlvq.segment.spatial.atlas import Transform
from brainlvq.segment.spatial.grids import Grid, resize_volumes, transform_points
from brainlvq.threads import map_in_threads

_NODE_SPACING_MM = 6.0
_SQUARE_ROOT_ITERATIONS = 12
_SAMPLE_SIZE = 20_000
_MIN_SAME_SUBJECT_NCC = 0.35  # the high-pass NCC is under 0.1 between people, and over 0.5 within one


@dataclass(frozen=True)
class Halfway:
    """The transforms from the halfway space to each visit's world coordinates. Their warps are opposite."""

    earlier: Transform
    later: Transform

    @classmethod
    def from_pose(cls, pose: np.ndarray, brains: tuple[Brain, Brain]) -> Halfway:
        """Split the rigid earlier-to-later `pose` evenly, in a box that contains both `brains`."""
        half = _compute_square_root(pose)
        earlier, later = (brain.grid.get_coordinates(brain.sample_voxels(_SAMPLE_SIZE, 0)) for brain in brains)
        points = np.hstack([transform_points(half, earlier), transform_points(np.linalg.inv(half), later)])
        low = np.floor(points.min(axis=1) / _NODE_SPACING_MM - 0.5)
        high = np.ceil(points.max(axis=1) / _NODE_SPACING_MM + 0.5)
        shape = tuple((high - low).astype(int).tolist())
        nodes = Grid(shape, from_matvec(np.eye(3) * _NODE_SPACING_MM, (low + 0.5) * _NODE_SPACING_MM))
        field = np.zeros((3, *shape), np.float32)
        return cls(Transform(np.linalg.inv(half), nodes, field), Transform(half, nodes, field))

    @property
    def transforms(self) -> tuple[Transform, Transform]:
        return self.earlier, self.later

    @property
    def nodes(self) -> Grid:
        return self.later.nodes

    @property
    def coarse_grid(self) -> Grid:
        """The box at the resolution of the registration."""
        return self.build_grid(COARSE_SPACING_MM)

    def build_grid(self, spacing_mm: float) -> Grid:
        """Return the box in voxels of about `spacing_mm`."""
        return self.nodes.with_shape(np.rint(self.nodes.extent / spacing_mm).astype(int))

    def add_affine(self, step: np.ndarray) -> Halfway:
        """Return a copy with the later visit displaced against the earlier by a small (3, 4) affine `step`."""
        quarter = np.vstack([step / 4, np.zeros(4)])
        half = (np.eye(4) + quarter) @ np.linalg.inv(np.eye(4) - quarter)  # Cayley: -step gives the inverse
        return Halfway(
            replace(self.earlier, matrix=self.earlier.matrix @ np.linalg.inv(half)),
            replace(self.later, matrix=self.later.matrix @ half),
        )

    def add_warp(self, field: np.ndarray) -> Halfway:
        """Return a copy with the later visit displaced further by a (3, x, y, z) `field` in mm on `nodes`."""
        half = self.later.field + (field / 2).astype(np.float32)
        return Halfway(replace(self.earlier, field=-half), replace(self.later, field=half))

    def compute_displacements(self, points: np.ndarray) -> np.ndarray:
        """Return the earlier-to-later displacement in mm at (3, n) halfway `points`, without the rigid pose."""
        earlier, later = (
            _extract_rotation(transform.matrix).T @ (transform.to_template(points) - transform.matrix[:3, 3:])
            for transform in self.transforms
        )
        return later - earlier

    def compute_volume_change(self, fraction: np.ndarray) -> float:
        """Return the change of a region in percent of its mean volume, by the Jacobian determinants.

        `fraction` is on any grid of the box.
        """
        weights = resize_volumes(fraction, self.nodes.shape).T
        earlier, later = (
            np.linalg.det(transform.matrix)
            * np.sum(np.linalg.det(np.eye(3) + self.nodes.compute_gradients(transform.field).T) * weights)
            for transform in self.transforms
        )
        return float(200 * (later - earlier) / (later + earlier))

    def compose_to_earlier(self, later_grid: Grid) -> Transform:
        """Return the transform from the later visit's world coordinates to the earlier's, in `later_grid`'s box."""
        nodes = later_grid.with_spacing(_NODE_SPACING_MM)
        matrix, points = self.earlier.matrix @ np.linalg.inv(self.later.matrix), nodes.compute_coordinates()
        targets = self.earlier.to_template(self.later.from_template(points))
        return Transform(matrix, nodes, transform_points(np.linalg.inv(matrix), targets) - points)


@dataclass(frozen=True)
class HeadPose:
    matrix: np.ndarray  # rigid (4, 4), from the earlier visit's world coordinates to the later's
    highpass_ncc: float
    is_mirrored: bool = False


def estimate_head_pose(earlier: Visit, later: Visit) -> HeadPose:
    """Register the reference scans in both directions, and raise for different people or a mirrored scan."""
    forward, backward = map_in_threads(lambda visits: _register_rigid(*visits), [(earlier, later), (later, earlier)])
    if not (forward and backward):
        raise InputError(f"{earlier.name} and {later.name} have too little of the brain in common to be registered")
    if forward.is_mirrored or backward.is_mirrored:
        raise MirroredError(
            f"{later.name} is mirrored against {earlier.name}: the cortical folds match only after a left-right flip. "
            "Convert both again"
        )
    if (ncc := min(forward.highpass_ncc, backward.highpass_ncc)) < _MIN_SAME_SUBJECT_NCC:
        raise InputError(
            f"{earlier.name} and {later.name} seem to show different people: after registration, the correlation of "
            f"the cortical folds is {max(ncc, 0):.2f} (minimum {_MIN_SAME_SUBJECT_NCC})"
        )
    return HeadPose(forward.matrix @ _compute_square_root(np.linalg.inv(backward.matrix @ forward.matrix)), ncc)


def _register_rigid(fixed_visit: Visit, moving_visit: Visit) -> HeadPose | None:
    initial = np.linalg.inv(_get_atlas_pose(moving_visit)) @ _get_atlas_pose(fixed_visit)
    fixed, moving = fixed_visit.downsampled, moving_visit.downsampled
    moving = replace(moving, grid=replace(moving.grid, affine=np.linalg.inv(initial) @ moving.grid.affine))
    voxels = fixed.select_brain_voxels()
    if not (motion := estimate_motion(fixed, moving, voxels)):
        return None
    mirrored = fit_mirrored_pose(motion, moving, estimate_midplane_reflection(fixed, voxels))
    is_mirrored = mirrored is not None and mirrored.match.highpass_ncc >= _MIN_SAME_SUBJECT_NCC
    return HeadPose(initial @ motion.match.pose, motion.match.highpass_ncc, is_mirrored)


def _get_atlas_pose(visit: Visit) -> np.ndarray:
    """Return the rigid part of the atlas transform, which aligns two heads coarsely in any position."""
    assert visit.segmentation.transform
    matrix = visit.segmentation.transform.matrix
    rotation = _extract_rotation(matrix)
    return from_matvec(rotation, rotation @ np.linalg.solve(matrix[:3, :3], matrix[:3, 3]))


def _extract_rotation(matrix: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(matrix[:3, :3])
    return left @ right


def _compute_square_root(matrix: np.ndarray) -> np.ndarray:
    """Apply the Denman-Beavers iteration: scipy.linalg.sqrtm would add its import time to every comparison."""
    root, inverse = matrix, np.eye(len(matrix))
    for _ in range(_SQUARE_ROOT_ITERATIONS):
        root, inverse = (root + np.linalg.inv(inverse)) / 2, (inverse + np.linalg.inv(root)) / 2
    return root
