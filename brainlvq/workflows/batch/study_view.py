"""Write a study's view: its saved labels, the reference scan as acquired, and the other scans as corrected."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from brainlvq.errors import FitError, InputError
from brainlvq.io.discovery.study import Study
from brainlvq.io.images.volume import Volume
from brainlvq.io.loading import load_volume
from brainlvq.io.plotting.overlay import choose_planes
from brainlvq.io.writers.study_files import LABELS, MASK
from brainlvq.io.writers.tables import read_table
from brainlvq.names import LESION
from brainlvq.review.encoding import EncodedScan, encode_labels, encode_scan, write_script
from brainlvq.review.layers import LESIONS, STRUCTURES, STUDY_LAYERS, THICKNESS, TISSUES, quantise_thickness
from brainlvq.segment.spatial.grids import Grid
from brainlvq.segment.spatial.morphology import (
    Box,
    compute_bounding_box,
    compute_padding,
    expand_box,
    get_box_grid,
    get_relative_box,
    intersect_boxes,
    split_lesions,
)
from brainlvq.settings import Settings
from brainlvq.workflows.analysis import StudyAnalysis
from brainlvq.workflows.existing import ResultFiles, SaveResult
from brainlvq.workflows.label_files import read_label_image, read_labels, select_tissue_labels
from brainlvq.workflows.study import segment_study

type Layers = dict[str, np.ndarray]

_MARGIN_MM = 10.0  # around the labels, to show what the mask excluded


def write_view(
    files: ResultFiles, study: Study, settings: Settings, saved: SaveResult, directory: Path
) -> dict[str, Any]:
    """Write the view's script into `directory`, and return its "file" name, "shape" and "affine"."""
    analysis, role = saved.result or _try_segment_study(study, settings), saved.report["reference"]
    reference = analysis.reference if analysis else load_volume(study.inputs[role], role)
    box, layers = _get_new_layers(analysis) if analysis and saved.status == "done" else _read_tissues(files, reference)
    grid, tissues = get_box_grid(reference, box), layers[TISSUES]
    details = {}
    if not saved.is_outdated:  # otherwise only dseg.nii.gz describes the current labels
        layers |= _read_missing_layers(layers, files, grid)
        for name, layer in STUDY_LAYERS.items():
            if layer.table:
                details[name] = layer.describe_labels(read_table(files.get_path(layer.table), numbers=True))
    if LESIONS not in layers:
        layers[LESIONS] = _number_lesions(tissues)
    layer_names = [TISSUES, *(name for name in STUDY_LAYERS if name in layers and layers[name].any())]
    start_slices = {plane.axis: plane.index for plane in choose_planes(tissues, grid.affine)}
    corrected_scans = _encode_corrected_scans(analysis, box, tissues) if analysis else {}
    geometry = {"shape": list(grid.shape), "affine": grid.affine.tolist()}
    content = geometry | {
        "sides_known": reference.sides_known,
        "start": [start_slices.get(axis, length // 2) for axis, length in enumerate(grid.shape)],
        "scans": {role: encode_scan(reference.get_values(box), tissues)} | corrected_scans,
        "layers": {name: encode_labels(layers[name]) for name in layer_names},
        "details": details,
    }
    return {"file": write_script(directory, "view", content), **geometry}


def read_scalar_image(path: Path, grid: Grid, order: int) -> np.ndarray:
    """Read an image onto `grid` by spline interpolation of `order`, with 0 for NaN and outside its field of view."""
    from scipy import ndimage

    volume = load_volume(path, "labels")
    to_source = np.linalg.solve(volume.affine, grid.affine)
    values = np.nan_to_num(volume.data)
    return ndimage.affine_transform(values, to_source, output_shape=grid.shape, order=order, mode="grid-constant")


def _try_segment_study(study: Study, settings: Settings) -> StudyAnalysis | None:
    """Segment again for the aligned scans. Return None if this release rejects scans that an earlier one accepted."""
    with suppress(InputError, FitError):
        return segment_study(study, settings)
    return None


def _get_new_layers(analysis: StudyAnalysis) -> tuple[Box, Layers]:
    """Return the view's box, and the layers that are in memory."""
    segmentation, measures = analysis.segmentation, analysis.measures
    box = _add_margin(segmentation.brain.box, analysis.reference)
    padding = compute_padding(segmentation.brain.box, box)
    layers = {TISSUES: segmentation.labels, LESIONS: measures.lesion_numbers, STRUCTURES: measures.structures}
    return box, {name: np.pad(labels, padding) for name, labels in layers.items()}


def _read_tissues(files: ResultFiles, reference: Volume) -> tuple[Box, Layers]:
    """Return the view's box and the tissue layer. The box of an all-zero dseg.nii.gz is the whole scan."""
    labels = read_labels(files.get_path(LABELS), files.get_path(MASK), reference)
    box = _add_margin(compute_bounding_box(labels > 0 if labels.any() else labels == 0), reference)
    return box, {TISSUES: select_tissue_labels(labels[box])}


def _read_missing_layers(known_layers: Layers, files: ResultFiles, grid: Grid) -> Layers:
    """Read the layers that are not in `known_layers`, skipping missing and unreadable files."""
    layers = {}
    for name, layer in STUDY_LAYERS.items():
        if name not in known_layers and files.has_file(layer.image):
            path = files.get_path(layer.image)
            with suppress(InputError):
                if name == THICKNESS:
                    layers[name] = quantise_thickness(read_scalar_image(path, grid, order=0))
                else:
                    layers[name] = read_label_image(path, grid)
    return layers


def _number_lesions(tissues: np.ndarray) -> np.ndarray:
    numbers = np.zeros(tissues.shape, np.uint16)
    for number, indices in enumerate(split_lesions(tissues == LESION), 1):
        numbers.flat[indices] = number
    return numbers


def _encode_corrected_scans(analysis: StudyAnalysis, box: Box, tissues: np.ndarray) -> dict[str, EncodedScan]:
    """Encode every scan but the reference. They have data only inside the brain mask."""
    brain = analysis.segmentation.brain
    if not (overlap := intersect_boxes(box, brain.box)):
        return {}
    in_brain, in_view = get_relative_box(overlap, brain.box), get_relative_box(overlap, box)
    return {
        role: encode_scan(image[in_brain], tissues[in_view], compute_padding(overlap, box), brain.mask[in_brain])
        for role, image in list(analysis.images.items())[1:]
    }


def _add_margin(box: Box, reference: Volume) -> Box:
    return expand_box(box, np.ceil(_MARGIN_MM / reference.spacing).astype(int), reference.data.shape)
