"""Volumes, structures and lesions, measured from a segmentation's labels."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from brainlvq.io.images.features import unstack_values
from brainlvq.names import LESION
from brainlvq.segment.lesions.shape import classify_masses
from brainlvq.segment.metrics.lesion_table import (
    build_tumour_image,
    compute_tumour_columns,
    describe_lesions,
    summarise_lesions,
)
from brainlvq.segment.metrics.volumes import (
    SIDE_UNKNOWN,
    convert_counts_to_volumes,
    count_structures,
    describe_structures,
    flag_structures,
    measure_label_volumes,
)
from brainlvq.segment.segmentation import Segmentation
from brainlvq.segment.spatial.morphology import build_mask, split_lesions
from brainlvq.segment.tissues.ventricles import extend_ventricles
from brainlvq.structures import STRUCTURES
from brainlvq.threads import run_in_background

type Row = dict[str, Any]


@dataclass(frozen=True)
class Measures:
    volumes_ml: dict[str, float | None]
    fraction_volumes_ml: dict[str, float | None]
    structures: np.ndarray  # uint16 in the brain's box
    structure_rows: list[Row]
    lesion_parts: list[np.ndarray]  # the flat voxels of each lesion
    lesion_rows: list[Row] | None
    lesion_summary: dict[str, float | None]
    tumour: np.ndarray | None  # uint8 parts in the brain's box; None without a post-contrast T1

    @property
    def lesion_numbers(self) -> np.ndarray:
        numbers = np.zeros(self.structures.shape, np.uint16 if len(self.lesion_parts) < 2**16 else np.int32)
        for number, voxels in enumerate(self.lesion_parts, 1):
            numbers.flat[voxels] = number
        return numbers


def compute_measures(
    segmentation: Segmentation,
    sides_known: bool,
    edited_structures: np.ndarray | None = None,
    edited_tumour: np.ndarray | None = None,
) -> Measures:
    """Measure the labels of a segmentation.

    The hand edits cover the brain's box. `edited_structures` replaces the atlas's choice where it is not negative.
    `edited_tumour` decides which lesions are masses, and their parts where it is not 0.
    """
    brain, lesions, has_lesions = segmentation.brain, segmentation.lesions, segmentation.lesions is not None
    wait_for_structures = run_in_background(lambda: _label_structures(segmentation))
    regions = split_lesions(segmentation.labels == LESION) if lesions else []
    kinds = classify_masses(regions, lesions.is_mass, brain, segmentation.transform) if lesions else []
    parts = lesions.parts if lesions else None
    if edited_tumour is not None:
        kinds = [bool(edited_tumour.take(voxels).any()) for voxels in regions]
        parts = edited_tumour if parts is None else np.where(edited_tumour > 0, edited_tumour, parts)
    masses, numbers = list(compress(regions, kinds)), wait_for_structures()
    if edited_structures is not None and numbers is not None:
        edited_numbers = edited_structures[brain.mask]
        numbers = np.where(edited_numbers < 0, numbers, edited_numbers).astype(np.uint16)
    structures = np.zeros(brain.grid.shape, np.uint16) if numbers is None else unstack_values(numbers, brain.mask)
    wait_for_structure_rows = run_in_background(
        lambda: _list_structure_rows(segmentation, numbers, masses, sides_known)
    )
    rows, tumour = None, None
    if lesions:
        tumour = None if parts is None else build_tumour_image(masses, parts)
        rows = describe_lesions(regions, kinds, lesions, brain.grid, structures, segmentation.transform)
        for row, voxels, is_mass in zip(rows, regions, kinds, strict=True):
            row |= compute_tumour_columns(voxels, is_mass, tumour if is_mass else parts, lesions.contrast, brain.grid)
            row |= {} if sides_known else {"side": None}
    return Measures(
        measure_label_volumes(segmentation.labels, brain.grid.affine, has_lesions),
        convert_counts_to_volumes(segmentation.fractions.sum(axis=1, dtype=float), brain.grid.affine, has_lesions),
        structures,
        wait_for_structure_rows(),
        regions,
        rows,
        summarise_lesions(rows, has_locations=segmentation.transform is not None, has_parts=tumour is not None),
        tumour,
    )


def _label_structures(segmentation: Segmentation) -> np.ndarray | None:
    brain, prior = segmentation.brain, segmentation.prior
    return prior and extend_ventricles(prior.get_structure_labels(segmentation.labels[brain.mask]), brain, prior)


def _list_structure_rows(
    segmentation: Segmentation, numbers: np.ndarray | None, masses: list[np.ndarray], sides_known: bool
) -> list[Row]:
    brain = segmentation.brain
    if not (segmentation.prior and segmentation.transform and segmentation.coverage) or numbers is None:
        return describe_structures(None, {}, None, has_lesions=False)
    mass = build_mask(masses, brain.grid.shape) if masses else None
    flags = flag_structures(brain, segmentation.prior, segmentation.transform, segmentation.coverage, mass)
    for pair in (structure for structure in STRUCTURES if structure.left != structure.right and not sides_known):
        flags[pair.left].append(SIDE_UNKNOWN)
        flags[pair.right].append(SIDE_UNKNOWN)
    volumes_ml = count_structures(numbers) * brain.grid.voxel_ml
    return describe_structures(volumes_ml, flags, segmentation.icv_ml, segmentation.lesions is not None)
