"""The atlas prior at each voxel of a brain."""

from dataclasses import dataclass

import numpy as np

from brainlvq.io.images.features import stack_features
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.spatial.atlas import COST_STEPS, Transform, load_atlas_array
from brainlvq.segment.spatial.grids import Grid, resize_volumes, split_slabs, transform_points
from brainlvq.structures import CLASSES, STRUCTURES
from brainlvq.threads import map_in_threads

_STRUCTURE_CLASSES = np.array(
    [list(CLASSES).index(structure.tissue_class) for structure in STRUCTURES if structure.tissue_class in CLASSES],
    np.uint8,
)
_MIN_PRIOR = 0.02
_STRUCTURE_LABELS = np.array([(structure.right, structure.left) for structure in STRUCTURES], np.uint16)
_PROBABILITY_BY_COST = np.exp(np.arange(256, dtype=np.float32) / -COST_STEPS)


@dataclass(frozen=True)
class Prior:
    """The prior of each voxel of the mask. Arguments named `rows` index those voxels.

    A voxel has only three candidate classes, the nearest of each tissue, which form its triple.
    """

    costs: np.ndarray  # uint8 (4, voxels): minus the log probability of CSF, GM, WM and not brain, in COST_STEPS
    triple_index: np.ndarray  # uint8: the row of `structure_triples`
    structure_triples: np.ndarray  # (triples, 3) indices into STRUCTURES
    is_left: np.ndarray | None  # None without the atlas

    @classmethod
    def from_tissues(cls, probabilities: np.ndarray) -> Prior:
        """Build a prior from (4, voxels) `probabilities`, with the main class of each tissue everywhere."""
        costs = np.rint(-COST_STEPS * np.log(probabilities)).clip(0, 255).astype(np.uint8)
        return cls(costs, np.zeros(costs.shape[1], np.uint8), np.array([[0, 1, 2]]), None)

    @property
    def class_triples(self) -> np.ndarray:
        """`structure_triples` as indices into CLASSES."""
        return _STRUCTURE_CLASSES[self.structure_triples]

    def get_structure_labels(self, labels: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return FreeSurfer's label of the candidate structure for each of the tissue `labels` at `rows`."""
        assert self.is_left is not None
        structure_indices = np.column_stack(
            [self.structure_triples, np.full(len(self.structure_triples), len(STRUCTURES) - 1)]
        )
        label_table = np.pad(
            _STRUCTURE_LABELS[structure_indices], [(0, 0), (1, 0), (0, 0)]
        )  # an edit may have erased a voxel
        keys = (self.triple_index[rows] * np.uint16(label_table.shape[1]) + labels) * 2 + self.is_left[rows]
        return label_table.ravel()[keys]  # `take` would copy the keys to 64 bits

    def get_expected_structures(self, rows: np.ndarray) -> np.ndarray:
        """Return FreeSurfer's label of the structure with the highest prior at `rows`."""
        return self.get_structure_labels(self.costs[:3].take(rows, axis=1).argmin(axis=0).astype(np.uint8) + 1, rows)

    def get_probabilities(self, rows: np.ndarray) -> np.ndarray:
        """Return the (4, n) probabilities at `rows`."""
        return _PROBABILITY_BY_COST.take(self.costs.take(rows, axis=1))


def build_prior_without_atlas(tissues: np.ndarray, interior_weight: np.ndarray, brain: Brain) -> Prior:
    """Build the prior from coarse (3, x, y, z) `tissues` that were estimated from the intensities."""
    maps = np.concatenate([tissues + _MIN_PRIOR, [_MIN_PRIOR * (tissues[0] + 1 - interior_weight) + 1e-6]])
    return Prior.from_tissues(stack_features(resize_volumes(maps, brain.grid.shape), brain.voxels))


def sample_atlas_prior(transform: Transform, brain: Brain) -> Prior:
    half_grid = _get_half_grid()

    def sample_slab(slab: slice) -> np.ndarray:
        indices = transform.compute_source_indices(brain.grid, half_grid, slab)
        return _look_up_entries(indices.reshape(3, -1).take(np.flatnonzero(brain.mask[slab]), axis=1))

    return _build_prior(np.hstack(map_in_threads(sample_slab, split_slabs(brain.grid.shape))))


def sample_prior_at_points(points: np.ndarray) -> Prior:
    """Return the prior at (3, n) `points` in MNI space."""
    return _build_prior(_look_up_entries(transform_points(np.linalg.inv(_get_half_grid().affine), points)))


def _get_half_grid() -> Grid:
    """Return the grid of the 1 mm atlas, which stores the right half of a symmetric brain."""
    return Grid(load_atlas_array("contest_at").shape, load_atlas_array("half_affine"))


def _look_up_entries(indices: np.ndarray) -> np.ndarray:
    """Return uint8 (6, n) costs, triple index and side at the voxels nearest to `indices`, which are overwritten."""
    half_grid, is_left = _get_half_grid(), indices[0] < 0
    np.abs(indices[0], out=indices[0])
    np.rint(np.clip(indices, 0, np.array(half_grid.shape, np.float32)[:, None] - 1, out=indices), out=indices)
    flat_indices = (np.array(half_grid.strides, np.float32) @ indices).astype(np.intp)
    return np.vstack(
        [
            stack_features(load_atlas_array("costs"), flat_indices),
            load_atlas_array("contest_at").take(flat_indices),
            is_left.view(np.uint8),
        ]
    )


def _build_prior(entries: np.ndarray) -> Prior:
    return Prior(entries[:4], entries[4], load_atlas_array("contests"), entries[5].view(bool))
