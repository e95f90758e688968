"""Resampling a segmentation into template space, and the transforms as ITK and ANTs read them."""

from functools import cached_property

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from nibabel.nifti1 import Nifti1Image

from brainlvq.io.images.features import unstack_values
from brainlvq.io.images.geometry import get_corner_indices
from brainlvq.io.images.nifti import make_displacement_image, make_mni_image
from brainlvq.names import GM, LABEL_NAMES, WM
from brainlvq.segment.segmentation import Segmentation
from brainlvq.segment.spatial.atlas import Transform
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, resize_volumes, split_slabs, transform_points
from brainlvq.segment.spatial.morphology import dilate_mask
from brainlvq.threads import map_in_threads

_TEMPLATE = Grid((193, 229, 193), from_matvec(np.eye(3), [-96, -132, -78]))  # TemplateFlow's 1 mm grid
_FIELD_MM = 3  # finer than the deformation's own nodes
_INVERSION_CHUNK_COUNT = 6  # each fits in cache


class TemplateSpace:
    """The mapping of one study, whose reference scan has `scan_grid`, onto the grid of MNI152NLin2009cSym."""

    def __init__(self, segmentation: Segmentation, transform: Transform, scan_grid: Grid) -> None:
        self._segmentation, self._transform, self._scan_grid = segmentation, transform, scan_grid
        self._nodes = _build_enclosing_grid(get_corner_indices(_TEMPLATE.shape) + _TEMPLATE.affine[:3, 3])
        parts = np.array_split(self._nodes.compute_coordinates(), _INVERSION_CHUNK_COUNT, axis=1)
        self._study_points = np.concatenate(map_in_threads(transform.from_template, parts), axis=1)

    @property
    def from_orig(self) -> Nifti1Image:
        """The ITK displacement field that resamples the study's images into the template."""
        return make_displacement_image(self._study_points - self._nodes.compute_coordinates(), self._nodes.affine)

    @property
    def to_orig(self) -> Nifti1Image:
        """The ITK displacement field that resamples the template's images into the study."""
        nodes = _build_enclosing_grid(apply_affine(self._scan_grid.affine, get_corner_indices(self._scan_grid.shape)))
        points = nodes.compute_coordinates()
        return make_displacement_image(self._transform.to_template(points) - points, nodes.affine)

    @cached_property
    def tissues(self) -> dict[str, Nifti1Image]:
        """The "labels", and the "GM" and "WM" fractions, modulated so that each sums to its native volume in mm³."""
        segmentation = self._segmentation
        fractions = [unstack_values(segmentation.fractions[label - 1], segmentation.brain.mask) for label in (GM, WM)]
        images = self.resample_volumes(segmentation.labels, *fractions)
        return dict(zip(("labels", LABEL_NAMES[GM], LABEL_NAMES[WM]), images, strict=True))

    def resample_volumes(self, nearest: np.ndarray, *modulated: np.ndarray) -> list[Nifti1Image]:
        """Resample volumes of the brain's box: `nearest` by nearest neighbour, the rest linearly times the Jacobian."""
        padded, fractions = np.pad(nearest, 1), np.array([np.pad(volume, 1) for volume in modulated])
        jacobian = self._nodes.compute_gradients(self._study_points)
        determinant = np.einsum("a...,a...->...", jacobian[0], np.cross(jacobian[1], jacobian[2], axis=0))
        indices = transform_points(np.linalg.inv(self._segmentation.brain.grid.affine), self._study_points) + 1
        # Files store x fastest, so all that follows is indexed (z, y, x).
        fields = np.concatenate([indices, np.maximum(determinant, 0)[None]]).transpose(0, 3, 2, 1).copy()
        fine_shape = tuple(_FIELD_MM * side for side in self._nodes.shape[::-1])
        results = [np.zeros(_TEMPLATE.shape[::-1], volume.dtype) for volume in (nearest, *modulated)]
        start = _FIELD_MM + _FIELD_MM // 2  # the nodes' box starts 1.5 nodes before the template's first voxel
        max_indices, strides = np.array(padded.shape, np.float32)[:, None] - 1, Grid(padded.shape, np.eye(4)).strides
        # A point whose nearest voxel is outside `support` has only zeros at its eight corners.
        support = (padded != 0) | fractions.any(axis=0)
        for axis in range(3):
            support = dilate_mask(support, axes=[axis])

        def resample_slab(slab: slice) -> None:
            fine = resize_volumes(fields, fine_shape, slice(slab.start + start, slab.stop + start))
            fine = fine[:, :, start : start + _TEMPLATE.shape[1], start : start + _TEMPLATE.shape[0]].reshape(4, -1)
            voxels = np.flatnonzero(((fine[:3] > 0) & (fine[:3] < max_indices)).all(axis=0))
            sources = (np.array(strides, float) @ np.rint(fine[:3].take(voxels, axis=1))).astype(np.intp)
            results[0][slab].ravel()[voxels] = padded.take(sources)
            if modulated:
                voxels = voxels[support.take(sources)]
                samples = fine.take(voxels, axis=1)
                for result, values in zip(results[1:], interpolate_linear(fractions, samples[:3]), strict=True):
                    result[slab].ravel()[voxels] = values * samples[3]

        map_in_threads(resample_slab, split_slabs(_TEMPLATE.shape[::-1]))
        return [make_mni_image(result.T, _TEMPLATE.affine) for result in results]


def _build_enclosing_grid(points: np.ndarray) -> Grid:
    """Return a grid along the world's axes, as ITK needs, with a margin of one node around the (n, 3) `points`."""
    low, high = points.min(axis=0) - _FIELD_MM, points.max(axis=0) + _FIELD_MM
    shape = np.ceil((high - low) / _FIELD_MM).astype(int) + 1
    return Grid(tuple(shape.tolist()), from_matvec(_FIELD_MM * np.eye(3), low))
