"""The brain on a coarse grid, and the estimates of atlas pose, bias field and outliers that are fitted on it."""

from dataclasses import dataclass

import numpy as np

from brainlvq.segment.preprocessing.bias import BiasField
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.spatial.atlas import Transform
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, resize_volumes
from brainlvq.segment.spatial.statistics import sample_stratified
from brainlvq.threads import map_in_threads

_COARSE_SPACING_MM = 2.0
_INTERIOR_SIGMA_MM = 4.0
_MIN_UNCUT_EXTENT_MM = 80.0  # along a shorter side, the scan cuts through the brain
_SAMPLE_SIZE = 30_000
_NON_BRAIN_POWER = 4  # keeps only confident voxels: cortex that touches the skull has a posterior near 0.5


@dataclass(frozen=True)
class CoarseBrain:
    """A downsampled brain. Every volume is on `grid`, which covers the brain's box."""

    grid: Grid
    contrasts: tuple[str, ...]
    images: np.ndarray  # (channels, x, y, z) means over the mask in each coarse voxel
    mask_fraction: np.ndarray  # the fraction of each coarse voxel that is in the mask
    interior_weight: np.ndarray  # 1 well inside the mask, falling to 0 at its boundary
    sample_indices: np.ndarray  # one flat sample for every fit, so that a small change in the scan changes little
    brain_fraction: np.ndarray  # `mask_fraction`, less the skull and meninges that the whole-head model found

    @property
    def is_interior(self) -> np.ndarray:
        """Which of `sample_indices` are away from the mask's boundary, where there is bone and dura as well."""
        weights = self.interior_weight.take(self.sample_indices)
        return weights >= weights.max() / 2


def downsample_brain(brain: Brain) -> CoarseBrain:
    grid = brain.grid.with_spacing(_COARSE_SPACING_MM)
    mask_fraction, *weighted_images = map_in_threads(
        lambda volume: resize_volumes(volume, grid.shape), [brain.mask, *brain.images]
    )
    sample_indices = sample_stratified(np.flatnonzero(mask_fraction > 0.51 * mask_fraction.max()), _SAMPLE_SIZE, 0)
    return CoarseBrain(
        grid,
        brain.contrasts,
        np.stack(weighted_images) / np.maximum(mask_fraction, 1e-3),
        mask_fraction,
        _compute_interior_weight(mask_fraction, grid),
        sample_indices,
        mask_fraction * (1 - _resample_non_brain(brain, grid)),
    )


def _resample_non_brain(brain: Brain, grid: Grid) -> np.ndarray | int:
    if brain.non_brain is None:
        return 0
    posterior, source = brain.non_brain
    indices = grid.compute_coordinates(np.linalg.inv(source.affine))
    return interpolate_linear(posterior[None], indices)[0] ** _NON_BRAIN_POWER


def _compute_interior_weight(mask_fraction: np.ndarray, grid: Grid) -> np.ndarray:
    """Return 1 where the mask fills the neighbourhood, and 0 where a tenth of the neighbourhood is outside it.

    The box's faces count as outside, except the cut faces of a slab.
    """
    margins = ((grid.extent >= _MIN_UNCUT_EXTENT_MM) & (np.array(grid.shape) > 2)).astype(int)
    is_off_faces = np.pad(np.ones(grid.shape - 2 * margins, np.float32), margins[:, None])
    return np.clip(10 * grid.smooth_volumes(mask_fraction * is_off_faces, _INTERIOR_SIGMA_MM) - 9, 0, 1)


@dataclass(frozen=True)
class Anatomy:
    """One state of the estimates that `fit_anatomy` refines. Every volume is on `coarse.grid`."""

    coarse: CoarseBrain
    bias: BiasField
    images: np.ndarray  # `coarse.images`, corrected for `bias`
    transform: Transform | None  # None without the atlas, when `prior` comes from the intensities
    prior: np.ndarray  # (3, x, y, z) of CSF, GM and WM
    outlier_mask: np.ndarray  # bool: abnormal signal, which every fit excludes
