"""The white surface as a graph, and the assignment of each voxel to its nearest node."""

from dataclasses import dataclass

import numpy as np

from brainlvq.segment.spatial.grids import Grid
from brainlvq.segment.spatial.morphology import dilate_mask
from brainlvq.threads import map_in_threads

MAX_DISTANCE_MM = 6.0
MIN_BLADE_FRACTION = 0.25  # of WM in a voxel: the blade of a thin gyrus never reaches a half

_NODE_SPACING_MM = 2.0  # less than the width of two banks of cortex, so no edge crosses a sulcus
_NODE_BITS = 20
_STEPS_PER_MM2 = 48  # twice the largest squared distance fits into the remaining bits
_SLAB_THICKNESS = 6


@dataclass(frozen=True)
class WhiteSurface:
    """The coarse voxels that the border of the WM passes through, joined where they share a face."""

    neighbours: np.ndarray  # (6, nodes) node indices; a missing neighbour is the node itself
    nearest: np.ndarray  # uint32 (x, y, z): each voxel's squared distance and node, packed so that `min` compares both

    @property
    def node_count(self) -> int:
        return self.neighbours.shape[1]

    def get_nodes(self, voxels: np.ndarray) -> np.ndarray:
        """Return the node nearest to each of the flat `voxels`, or `node_count` beyond MAX_DISTANCE_MM."""
        return (self.nearest.take(voxels) & (2**_NODE_BITS - 1)).astype(np.intp)

    def compute_distances(self) -> np.ndarray:
        """Return the float32 distance in mm from each voxel to a border voxel of the WM, up to MAX_DISTANCE_MM."""
        return np.sqrt((self.nearest >> _NODE_BITS).astype(np.float32) / _STEPS_PER_MM2)

    def diffuse_values(self, values: np.ndarray, step_count: int) -> np.ndarray:
        """Return (nodes, ...) `values` summed over each node and its neighbours, `step_count` times."""
        for _ in range(step_count):
            previous, values = values, values.copy()
            for neighbours in self.neighbours:
                values += previous.take(neighbours, axis=0)
        return values


def build_white_surface(wm: np.ndarray, grid: Grid) -> WhiteSurface:
    """Return the surface of the bool volume `wm`."""
    border = np.flatnonzero(wm & dilate_mask(~wm))
    coarse = grid.with_spacing(_NODE_SPACING_MM)
    coarse_voxels = grid.map_indices(coarse, border)
    is_node = np.zeros(coarse.shape, bool)
    is_node.ravel()[coarse_voxels] = True
    own = np.arange(np.count_nonzero(is_node))
    nodes = np.full(coarse.shape, -1)
    nodes[is_node] = own
    padded = np.pad(nodes, 1, constant_values=-1)
    centres, strides = np.flatnonzero(padded >= 0), np.array(padded.strides) // padded.itemsize
    neighbours = padded.take(centres + np.concatenate([strides, -strides])[:, None])

    nearest = np.full(grid.shape, round(_STEPS_PER_MM2 * MAX_DISTANCE_MM**2) << _NODE_BITS | len(own), np.uint32)
    nearest.ravel()[border] = nodes.take(coarse_voxels)
    _propagate_nearest(nearest, grid.spacing)
    return WhiteSurface(np.where(neighbours < 0, own, neighbours), nearest)


def _propagate_nearest(keys: np.ndarray, spacing: np.ndarray) -> None:
    """Run a bounded Euclidean feature transform on `keys` in place. SciPy's unbounded one is several times slower."""

    def erode_slab(slab: np.ndarray, axis: int) -> None:
        rows = np.moveaxis(slab, axis, 0).copy()
        # Step k adds the difference between k**2 and (k - 1)**2.
        squares = np.rint(_STEPS_PER_MM2 * np.arange(0, MAX_DISTANCE_MM, spacing[axis]) ** 2).astype(np.uint32)
        for increment in np.diff(squares) << _NODE_BITS:
            moved = rows + increment
            np.minimum(rows[1:], moved[:-1], out=rows[1:])
            np.minimum(rows[:-1], moved[1:], out=rows[:-1])
        np.moveaxis(slab, axis, 0)[:] = rows

    for axis, split_axis in enumerate((1, 0, 0)):
        slabs = np.array_split(keys, -(-keys.shape[split_axis] // _SLAB_THICKNESS), split_axis)
        map_in_threads(lambda slab, axis=axis: erode_slab(slab, axis), slabs)  # type: ignore[misc]
