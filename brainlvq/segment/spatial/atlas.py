"""The atlas in MNI space, and the transform from a study to it. data/NOTICE has its sources and terms."""

import threading
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from brainlvq.io.arrays import read_archived_array
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, resize_volumes, transform_points

COST_STEPS = 16  # stored costs are negative log probabilities in units of 1 / COST_STEPS

_DATA_DIRECTORY = Path(__file__).parent / "data"
_READ_LOCKS: dict[str, threading.Lock] = {}
_ATLAS_ICV_ML = 2129  # the sum of the head atlas's intracranial classes
_INVERSE_STEPS = 30
_INVERSE_TOLERANCE_MM = 0.02


def get_atlas_grid() -> Grid:
    """Return the 2 mm grid of `load_atlas_maps`."""
    return Grid(load_atlas_array("gm").shape, load_atlas_array("affine"))


@cache
def load_atlas_maps(*names: str) -> np.ndarray:
    """Return float32 (len(names), x, y, z) probabilities.

    The tissues "csf", "gm" and "wm" are as scans show them, and sum to 1 inside the atlas's brain, which is stripped
    close to the cortex. The regions are "nuclei", "brainstem" and the lateral "ventricles".
    """
    maps = np.stack([load_atlas_array(name) for name in names]) * np.float32(1 / 255)
    maps.flags.writeable = False  # every caller shares it
    return maps


def load_head_atlas(is_coarse: bool) -> tuple[np.ndarray, Grid]:
    """Return the uint8 (x, y, z, classes) probabilities of the whole head, at 4 mm or 2 mm, and their grid."""
    probabilities = load_atlas_array("head_4mm" if is_coarse else "head", "head")
    return probabilities, Grid((96, 120, 115), load_atlas_array("affine", "head")).with_shape(
        np.array(probabilities.shape[:3])
    )


def preload_atlas() -> None:
    """Read the 1 mm arrays, which take the longest, before they are needed."""
    load_atlas_array("costs"), load_atlas_array("contest_at")


def load_atlas_array(name: str, file_stem: str = "icbm152") -> np.ndarray:
    """Return one array of an atlas file. It is read once."""
    with _READ_LOCKS.setdefault(name, threading.Lock()):
        return _read_array(name, file_stem)


@cache
def _read_array(name: str, file_stem: str) -> np.ndarray:
    return read_archived_array(_DATA_DIRECTORY / f"{file_stem}.npz", name)


@dataclass(frozen=True)
class Transform:
    """From a study's world coordinates to MNI space, both in RAS mm: a point is moved by `field`, then by `matrix`.

    Outside the box of `nodes`, the field has the value of the nearest face.
    """

    matrix: np.ndarray  # (4, 4)
    nodes: Grid
    field: np.ndarray  # float32 (3, x, y, z) mm on `nodes`

    @classmethod
    def from_affine(cls, matrix: np.ndarray, box: Grid) -> Transform:
        return cls(matrix, box.with_shape(np.ones(3, int)), np.zeros((3, 1, 1, 1), np.float32))

    @property
    def follows_header(self) -> bool:
        """Whether the brain's orientation matches the header's, within the tilt of a head in a scanner."""
        linear = self.matrix[:3, :3]
        return bool((np.diag(linear) > 0.5 * np.linalg.norm(linear, axis=0)).all())

    def estimate_icv(self) -> float:
        """Return the atlas's intracranial volume in mL, scaled to the study by the affine part."""
        return _ATLAS_ICV_ML / abs(float(np.linalg.det(self.matrix)))

    def to_template(self, points: np.ndarray) -> np.ndarray:
        """Map (3, ...) world `points` to MNI space."""
        return transform_points(self.matrix, points + self._interpolate_displacement(points))

    def from_template(self, points: np.ndarray) -> np.ndarray:
        """Invert `to_template` by fixed-point iteration, damped to converge where the field doubles lengths too."""
        targets = transform_points(np.linalg.inv(self.matrix), points).reshape(3, -1)
        estimates = targets - self._interpolate_displacement(targets)
        unconverged = np.arange(targets.shape[1])
        for _ in range(_INVERSE_STEPS):
            current = estimates[:, unconverged]
            error = current + self._interpolate_displacement(current) - targets[:, unconverged]
            estimates[:, unconverged] = current - error * np.float32(0.6)
            unconverged = unconverged[np.abs(error).max(axis=0) > _INVERSE_TOLERANCE_MM]
            if not len(unconverged):
                break
        return estimates.reshape(points.shape)

    def compute_source_indices(self, grid: Grid, source: Grid, slab: slice = slice(None)) -> np.ndarray:
        """Return the (3, x, y, z) indices on `source`, in MNI space, of `slab` of `grid`, which covers the box."""
        to_source = np.linalg.inv(source.affine) @ self.matrix
        # Interpolation is exact for the affine part only between the outermost nodes, so it is added separately.
        points = grid.compute_coordinates(to_source, slab)
        if self.field.any():
            points += resize_volumes(
                np.tensordot(to_source[:3, :3].astype(np.float32), self.field, 1), grid.shape, slab
            )
        return points

    def resample_maps(self, maps: np.ndarray, grid: Grid, source: Grid | None = None) -> np.ndarray:
        """Resample `maps` from `source`, by default the atlas's grid, to `grid`, which covers the box."""
        return interpolate_linear(maps, self.compute_source_indices(grid, source or get_atlas_grid()))

    def smooth_field(self, sigma_mm: float) -> Transform:
        return replace(self, field=self.nodes.smooth_volumes(self.field, sigma_mm))

    def _interpolate_displacement(self, points: np.ndarray) -> np.ndarray:
        return interpolate_linear(self.field, transform_points(np.linalg.inv(self.nodes.affine), points))
