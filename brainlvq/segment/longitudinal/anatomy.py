"""Both visits' segmentations on one grid of the halfway space."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from brainlvq.io.images.features import unstack_values
from brainlvq.names import CSF
from brainlvq.segment.longitudinal.halfway import Halfway
from brainlvq.segment.longitudinal.visit import Visit
from brainlvq.segment.spatial.atlas import Transform
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, split_slabs, take_nearest
from brainlvq.structures import CLASSES, get_structure_labels
from brainlvq.threads import map_in_threads

_CLASS_NUMBERS = {name: number for number, name in enumerate(dict.fromkeys((*CLASSES, "lesion")), 1)}


@dataclass(frozen=True)
class JointAnatomy:
    grid: Grid
    classes: np.ndarray  # uint8 (2, x, y, z): each visit's class numbers, and 0 outside its brain
    parenchyma: np.ndarray  # float32: the mean fraction that is neither CSF nor background
    is_annotated: np.ndarray  # bool (2, x, y, z): `Visit.is_annotated`

    @cached_property
    def brain_mask(self) -> np.ndarray:
        """The intersection of both visits' masks."""
        return np.logical_and(self.classes[0], self.classes[1])

    @cached_property
    def is_lesion(self) -> np.ndarray:
        """Each visit's own lesions, as (2, x, y, z)."""
        return self.classes == _CLASS_NUMBERS["lesion"]

    def count_votes(self, *class_names: str) -> np.ndarray:
        """Return how many of the two visits assign each voxel to one of `class_names`."""
        is_member = reduce(np.logical_or, (self.classes == _CLASS_NUMBERS[name] for name in class_names))
        return is_member[0].view(np.uint8) + is_member[1]


def resample_anatomy(visits: tuple[Visit, Visit], halfway: Halfway, grid: Grid) -> JointAnatomy:
    """Resample the segmentations of `visits` onto `grid`."""
    earlier, later = map_in_threads(lambda i: _resample_visit(visits[i], halfway.transforms[i], grid), (0, 1))
    classes, parenchyma, is_annotated = zip(earlier, later, strict=True)
    return JointAnatomy(grid, np.stack(classes), (parenchyma[0] + parenchyma[1]) / 2, np.stack(is_annotated))


def _resample_visit(visit: Visit, transform: Transform, grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    fraction = unstack_values(1 - visit.segmentation.fractions[CSF - 1], visit.brain.mask)[None]
    lookup_table = np.zeros(2**16, np.uint8)
    for name, number in _CLASS_NUMBERS.items():
        lookup_table[get_structure_labels(name)] = number
    classes, parenchyma, is_annotated = (np.zeros(grid.shape, dtype) for dtype in (np.uint8, np.float32, np.bool))
    for slab in split_slabs(grid.shape):
        indices = transform.compute_source_indices(grid, visit.brain.grid, slab)
        classes[slab] = lookup_table.take(take_nearest(visit.structures, indices))
        is_brain = classes[slab] > 0
        parenchyma[slab][is_brain] = interpolate_linear(fraction, indices.reshape(3, -1).compress(is_brain.ravel(), 1))[
            0
        ]
        if visit.is_annotated is not None:
            is_annotated[slab] = take_nearest(visit.is_annotated, indices)
    return classes, parenchyma, is_annotated
