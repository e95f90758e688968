"""Score label images against reference images, for one study or a cohort."""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from nibabel.filename_parser import splitext_addext
from scipy import ndimage
from skimage.measure import regionprops

from brainlvq.errors import InputError
from brainlvq.io.images.geometry import compute_corner_distance, get_corner_indices
from brainlvq.io.images.opening import MAX_VOXELS
from brainlvq.io.images.sources import Source
from brainlvq.io.images.volume import Volume
from brainlvq.io.loading import load_volumes
from brainlvq.io.writers.tables import read_table
from brainlvq.names import LABEL_NAMES, LESION
from brainlvq.segment.metrics.agreement import score_lesion_detection, score_overlap, summarise_label
from brainlvq.threads import map_in_threads

type LabelMap = Mapping[int | Literal["*"], int]

MAX_LABEL = 65535
STUDY_PLACEHOLDER = "{study}"
COLUMNS = (
    *("label", "name", "dice", "hd95_mm", "volume_ml", "reference_ml", "volume_error_percent"),
    *("lesions", "reference_lesions", "lesion_precision", "lesion_recall", "lesion_f1"),
)
COHORT_COLUMNS = (
    *("label", "name", "studies", "dice", "worst_dice", "worst_study", "hd95_mm", "volume_ml", "reference_ml"),
    *("volume_bias_percent", "volume_correlation", "lesion_precision", "lesion_recall", "lesion_f1"),
)
_INTEGER_TOLERANCE = 0.02  # labels stored with a scale factor are read back this close to integers
_GRID_TOLERANCE_VOXELS = 0.1


def compare_labels(
    labels: Source,
    reference: Source,
    *,
    label_map: LabelMap | None = None,
    reference_map: LabelMap | None = None,
    only: Iterable[int] | None = None,
    within_reference: bool = False,
    lesion_label: int | None = None,
) -> list[dict[str, Any]]:
    """Score a label image against a reference.

    Parameters
    ----------
    labels, reference : path or nibabel image
        3-D integer labels in one space, in any storage order. On another grid, `labels` is resampled onto the
        reference's by nearest neighbour, and its voxels beyond that grid are false positives.
    label_map, reference_map : dict, optional
        {old: new} labels, applied at once, so that {1: 2, 2: 1} swaps. The key "*" stands for every other non-zero
        label. Labels that are not listed are unchanged.
    only : iterable of int, optional
        The labels to score, after mapping. By default, every label of either image.
    within_reference : bool
        Score only the voxels where the reference, before mapping, is not 0.
    lesion_label : int, optional
        The label that is also scored lesion by lesion. By default 4, unless a label table gives 4 another name.

    Returns
    -------
    list of dict
        For each label: `label`, `name`, `dice`, `hd95_mm`, `volume_ml`, `reference_ml`, `volume_error_percent`,
        `lesions`, `reference_lesions`, `lesion_precision`, `lesion_recall` and `lesion_f1`, with None where
        undefined. Names come from the .tsv beside either file.

    Raises
    ------
    InputError
        If an image cannot be read or has non-integer values, or the two do not overlap in space.

    Examples
    --------
    >>> import nibabel as nib
    >>> labels, reference = np.ones((2, 4, 5, 6), np.uint8)
    >>> labels[0] = 0
    >>> (row,) = compare_labels(nib.Nifti1Image(labels, np.eye(4)), nib.Nifti1Image(reference, np.eye(4)))
    >>> round(row["dice"], 3), row["volume_error_percent"]
    (0.857, -25.0)
    """
    requested = None if only is None else [_check_label(label, minimum=1) for label in only]
    table, reference_table = _build_lookup_table(label_map), _build_lookup_table(reference_map)
    predicted, expected, affine = _resample_to_common_grid(
        *load_volumes({"labels": labels, "reference": reference}).values()
    )
    if within_reference:
        predicted *= expected > 0
    names = _map_names(_read_names(reference), reference_table) | _map_names(_read_names(labels), table)
    predicted = table[predicted.T].T if label_map else predicted
    expected = reference_table[expected.T].T if reference_map else expected
    boxes = map_in_threads(_find_label_boxes, (predicted, expected))
    present = sorted({*boxes[0], *boxes[1]})
    if lesion_label is None:
        is_remapped = LESION in {*(label_map or {}).values(), *(reference_map or {}).values()}
        is_named_otherwise = names.get(LESION, LABEL_NAMES[LESION]) != LABEL_NAMES[LESION]
        lesion_label = 0 if is_named_otherwise and not is_remapped else LESION
    if not names and max(present, default=0) <= LESION:
        names = {label: name for label, name in LABEL_NAMES.items() if label != LESION}
    names[lesion_label] = LABEL_NAMES[LESION]

    def score_label(label: int) -> dict[str, Any]:
        box = _merge_boxes([image_boxes[label] for image_boxes in boxes if label in image_boxes])
        masks = predicted[box] == label, expected[box] == label
        row = dict.fromkeys(COLUMNS) | {"label": label, "name": names.get(label)} | score_overlap(*masks, affine)
        return row | (score_lesion_detection(*masks) if label == lesion_label else {})

    return map_in_threads(score_label, present if requested is None else requested)


def compare_cohort(pairs: Mapping[str, tuple[Source, Source]], **options: Any) -> list[dict[str, Any]]:
    """Score many studies against their references, and summarise each label.

    Parameters
    ----------
    pairs : dict of str to tuple
        Each study's `labels` and `reference`, as `compare_labels` takes them.
    **options
        The keywords of `compare_labels`.

    Returns
    -------
    list of dict
        For each label: `label`, `name`, the number of `studies` in which either image has it, `worst_dice`,
        `worst_study`, `volume_bias_percent` (the mean volume error), `volume_correlation` (Pearson's r, from three
        studies), and the means `dice`, `hd95_mm`, `volume_ml`, `reference_ml`, `lesion_precision`, `lesion_recall`
        and `lesion_f1`, with None where undefined.

    Examples
    --------
    >>> pairs = {name: (f"results/{name}/dseg.nii.gz", f"manual/{name}.nii.gz") for name in ("p01", "p02", "p03")}
    >>> rows = compare_cohort(pairs, only=[2, 3])  # doctest: +SKIP
    """
    if options.get("only") is not None:
        options["only"] = list(options["only"])  # an iterator would be exhausted by the first study
    scores = {study: {row["label"]: row for row in compare_labels(*pair, **options)} for study, pair in pairs.items()}
    summaries = []
    for label in sorted({label for rows in scores.values() for label in rows}):
        rows = {study: study_rows.get(label, {}) for study, study_rows in scores.items()}
        name = next((row["name"] for row in rows.values() if row.get("name")), None)
        summaries.append({"label": label, "name": name} | summarise_label(rows))
    return summaries


def find_cohort_files(pattern: str) -> dict[str, str]:
    """Return the path of each study that matches `pattern`, in which STUDY_PLACEHOLDER stands for a study's name."""
    first, *others = parts = os.path.expanduser(pattern).split(STUDY_PLACEHOLDER)  # noqa: PTH111
    if not others:
        raise InputError(f"{pattern}: with --cohort, each path must contain {STUDY_PLACEHOLDER}")
    expression = re.escape(first) + "(?P<study>.+)" + "(?P=study)".join(map(re.escape, others))
    paths = sorted(glob.glob("*".join(map(glob.escape, parts))))  # noqa: PTH207
    matches = {match["study"]: path for path in paths if (match := re.fullmatch(expression, path))}
    if not matches:
        raise InputError(f"{pattern}: no file matches")
    return matches


def _read_names(source: Source) -> dict[int, str]:
    """Read the BIDS label table beside an image file: the columns `index` and `name` of the .tsv of the same stem."""
    path = source if isinstance(source, str | os.PathLike) else getattr(source, "get_filename", lambda: None)()
    if not path:
        return {}
    stem = splitext_addext(os.path.expanduser(path))[0]  # noqa: PTH111
    rows = read_table(Path(f"{stem}.tsv"))
    return {int(row["index"]): row["name"] for row in rows if (row.get("index") or "").isdecimal() and row.get("name")}


def _map_names(names: dict[int, str], table: np.ndarray) -> dict[int, str]:
    """Name each label after mapping by `table`. A merged label joins the names of its sources."""
    sources: dict[int, list[str]] = {}
    for label, name in names.items():
        if 0 < label <= MAX_LABEL:
            sources.setdefault(int(table[label]), []).append(name)
    return {label: " + ".join(parts) for label, parts in sources.items()}


def _check_label(label: Any, minimum: int = 0) -> int:
    if not isinstance(label, Integral) or not minimum <= int(label) <= MAX_LABEL:
        raise InputError(f"a label must be an integer from {minimum} to {MAX_LABEL}, not {label!r}")
    return int(label)


def _build_lookup_table(mapping: LabelMap | None) -> np.ndarray:
    table = np.arange(MAX_LABEL + 1, dtype=np.uint16)
    for old, new in sorted((mapping or {}).items(), key=lambda item: item[0] != "*"):
        table[slice(1, None) if old == "*" else _check_label(old)] = _check_label(new)
    return table


def _convert_to_labels(volume: Volume) -> np.ndarray:
    """Return uint16 labels in Fortran order, which is that of most files."""
    labels = np.empty(volume.data.shape, np.uint16, order="F")
    for plane, rounded in zip(volume.data.T, labels.T, strict=True):
        values = np.nan_to_num(plane) if volume.nonfinite_voxels else plane
        rounded[:] = np.clip(values + 0.5, 0, MAX_LABEL)
        if (errors := np.abs(values - rounded)).max() > _INTEGER_TOLERANCE:
            raise InputError(
                f"{volume.name}: not a label map, as it contains {values.flat[errors.argmax()]:g}; "
                f"labels are integers from 0 to {MAX_LABEL}"
            )
    return labels


def _resample_to_common_grid(labels: Volume, reference: Volume) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return both images on the reference's grid, padded to contain the other's, and the affine of that grid."""
    predicted, expected = map_in_threads(_convert_to_labels, (labels, reference))
    to_reference = np.linalg.solve(reference.affine, labels.affine)
    distance = compute_corner_distance(to_reference, np.eye(4), predicted.shape)
    if predicted.shape == expected.shape and distance < _GRID_TOLERANCE_VOXELS:
        return predicted, expected, reference.affine
    corners = apply_affine(to_reference, get_corner_indices(np.array(predicted.shape) + 1) - 0.5)
    low, high = np.ceil(corners.min(axis=0)).astype(int), np.floor(corners.max(axis=0)).astype(int) + 1
    if (low >= expected.shape).any() or (high <= 0).any():
        raise InputError(f"{labels.name} and {reference.name} do not overlap in space; register them first")
    before, after = np.maximum(-low, 0), np.maximum(high - expected.shape, 0)
    if np.prod(before + after + expected.shape, dtype=float) > MAX_VOXELS:
        raise InputError(f"{labels.name} would take over {MAX_VOXELS:,} voxels on the grid of {reference.name}")
    expected = np.pad(expected, list(zip(before, after, strict=True)))
    affine = reference.affine @ from_matvec(np.eye(3), -before)
    resampled = np.empty_like(expected)
    to_labels = np.linalg.solve(labels.affine, affine)
    ndimage.affine_transform(predicted, to_labels, output=resampled, order=0, mode="grid-constant")
    return resampled, expected, affine


def _find_label_boxes(labels: np.ndarray) -> dict[int, tuple[slice, ...]]:
    return {region.label: region.slice[::-1] for region in regionprops(labels.T)}  # transposed: the order in memory


def _merge_boxes(boxes: list[tuple[slice, ...]]) -> tuple[slice, ...]:
    """Return the bounding box of `boxes` with a margin, so that only a single-slice grid gives a single-slice box."""
    spans = zip(*boxes or [(slice(0, 1),) * 3], strict=True)
    return tuple(slice(max(min(s.start for s in span) - 1, 0), max(s.stop for s in span) + 1) for span in spans)
