"""The spatial priors of the lesion model, looked up from any grid. scripts/make_lesion_prior.py derives the maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from brainlvq.io.images.features import stack_features, unstack_values
from brainlvq.names import GM, T1
from brainlvq.segment.lesions.enhancement import estimate_t1_levels
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, transform_points
from brainlvq.segment.spatial.morphology import upsample_nearest
from brainlvq.segment.tissues.anatomy import Anatomy
from brainlvq.segment.tissues.prior import Prior
from brainlvq.structures import CLASSES

PRIOR_FILE = Path(__file__).parent / "data" / "lesion_priors.npz"
PRIOR_NAMES = ("plaque", "lining", "flow", "central grey", "plexus", "sinus")

_SURROUNDINGS_SIGMA_MM = 2.0


@dataclass(frozen=True)
class LesionInputs:
    """A bias-corrected brain with its coarse anatomy and its voxels' prior."""

    brain: Brain
    anatomy: Anatomy
    prior: Prior

    def get_tissue_priors(self, voxels: np.ndarray, grid: Grid) -> np.ndarray:
        """Return the (3, n) priors of non-tissue (CSF, vessels and meninges), GM and WM at flat `voxels` of `grid`."""
        if self.anatomy.transform is None:
            indices = find_nearest_voxels(grid.get_coordinates(voxels), self.anatomy.coarse.grid)
            return stack_features(self._surrounding_tissues, indices)
        grey, white = self.prior.get_probabilities(self._get_mask_indices(voxels, grid))[1:3]
        return np.stack([np.maximum(1 - grey - white, 0), grey, white])

    def is_nearest_class(self, name: str, voxels: np.ndarray, grid: Grid) -> np.ndarray:
        """Return whether the class `name` is the atlas's nearest of its tissue at flat `voxels` of `grid`."""
        triples = self.prior.triple_index[self._get_mask_indices(voxels, grid)]
        return self.prior.class_triples[triples, CLASSES[name] - 1] == list(CLASSES).index(name)

    @cached_property
    def coarse_grey_classes(self) -> np.ndarray:
        """On the coarse grid: twice the index in CLASSES of the nearest GM class, plus 1 on the left, or else 0."""
        keys = self.prior.class_triples[:, GM - 1][self.prior.triple_index] * np.uint8(2)
        volume = unstack_values(keys if self.prior.is_left is None else keys + self.prior.is_left, self.brain.mask)
        return upsample_nearest(volume, self.anatomy.coarse.grid.shape)

    def estimate_t1_csf_fraction(self, points: np.ndarray) -> np.ndarray | None:
        """Return the T1's intensity at (3, n) world `points`, from 0 in WM to 1 in CSF. None without a T1."""
        if T1 not in self.brain.contrasts:
            return None
        channel = self.brain.contrasts.index(T1)
        white_level, span = estimate_t1_levels(self.anatomy.images[channel], self.anatomy)
        return (white_level - self.brain.images[channel].take(find_nearest_voxels(points, self.brain.grid))) / span

    def _get_mask_indices(self, voxels: np.ndarray, grid: Grid) -> np.ndarray:
        if grid is not self.brain.grid:
            voxels = find_nearest_voxels(grid.get_coordinates(voxels), self.brain.grid)
        return np.searchsorted(self.brain.voxels, voxels).clip(max=len(self.brain.voxels) - 1)

    @cached_property
    def _surrounding_tissues(self) -> np.ndarray:
        """Without the atlas, the prior comes from the intensities and calls a lesion GM. Its neighbours stand in."""
        coarse = self.anatomy.coarse
        weights = coarse.mask_fraction * ~self.anatomy.outlier_mask
        sums = coarse.grid.smooth_volumes(self.anatomy.prior * weights, _SURROUNDINGS_SIGMA_MM)
        sums[2] += 1e-6
        return sums / sums.sum(axis=0)


def sample_lesion_priors(points: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return the (len(names), ...) priors at (3, ...) `points` in MNI mm. `names` are among `PRIOR_NAMES`."""
    square_roots, affine = load_lesion_priors()
    selected = square_roots[[PRIOR_NAMES.index(name) for name in names]].astype(np.float32)
    return np.square(interpolate_linear(selected, transform_points(np.linalg.inv(affine), points)) / 255)


@cache
def load_lesion_priors() -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 square roots of the maps of `PRIOR_NAMES`, and their affine."""
    with np.load(PRIOR_FILE) as file:
        return file["square_roots"], file["affine"]


def find_nearest_voxels(points: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the flat voxels of `grid` that are nearest to (3, n) world `points`."""
    indices = np.rint(transform_points(np.linalg.inv(grid.affine), points)).astype(np.intp)
    return np.ravel_multi_index(tuple(indices), grid.shape, mode="clip")
