"""Score a result against a simulated study's truth. It reads only released members, so any release can be scored."""

import json
from itertools import product
from pathlib import Path

import cc3d
import nibabel as nib
import numpy as np
from scipy.spatial import KDTree

# FreeSurfer's labels on the left and on the right.
EIGHT_STRUCTURES = {
    "thalamus": ([10], [49]),
    "caudate": ([11], [50]),
    "putamen": ([12], [51]),
    "pallidum": ([13], [52]),
    "hippocampus": ([17], [53]),
    "amygdala": ([18], [54]),
    "lateral ventricle": ([4, 5], [43, 44]),
    "brainstem": ([16], [16]),
}
CORTEX_LABELS = [3, 42, *range(1000, 3000)]
_CSF, _GM, _WM, _LESION = 1, 2, 3, 4
_INFRATENTORIAL_LABELS = (7, 8, 46, 47, 15, 16)


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Dice coefficient of two masks, at least one of which is not empty."""
    return 2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second))


def count_label_pairs(predicted: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the confusion matrix of two label images, indexed by [predicted, expected]."""
    labelled = (predicted > 0) | (expected > 0)
    shape = CORTEX_LABELS[-1] + 1, max(int(expected.max()) + 1, 256)
    codes = predicted[labelled].astype(np.intp) * shape[1] + expected[labelled].astype(np.intp)
    return np.bincount(codes, minlength=shape[0] * shape[1]).reshape(shape)


def compute_label_dice(confusion: np.ndarray, predicted_labels: list[int], expected_labels: list[int]) -> float:
    """Return the Dice coefficient of the unions of two lists of labels."""
    rows = confusion[predicted_labels]
    return float(2 * rows[:, expected_labels].sum() / (rows.sum() + confusion[:, expected_labels].sum()))


def measure_outside_ml(tissue: np.ndarray, brain: np.ndarray, spacing: np.ndarray, distance_mm: float = 2) -> float:
    """Return the volume of `tissue` that lies more than `distance_mm` from any voxel of `brain`."""
    voxels, radii = np.array(np.nonzero(tissue & ~brain)), (distance_mm // spacing).astype(int)
    for offset in product(*(range(-radius, radius + 1) for radius in radii)):
        if np.linalg.norm(offset * spacing) <= distance_mm:
            neighbours = np.clip(voxels.T + offset, 0, np.array(brain.shape) - 1)
            voxels = voxels[:, ~brain[*neighbours.T]]
    return float(voxels.shape[1] * spacing.prod() / 1000)


def score_study(study_directory: Path, result) -> dict[str, float]:
    """Return the measures that apply to this study, by name."""

    def load(name: str) -> np.ndarray:
        return np.asarray(nib.load(study_directory / f"{name}.nii.gz").dataobj)

    study = json.loads((study_directory / "study.json").read_text())
    is_stripped, expected_ml = study["parameters"]["stripping"] != "none", study["volumes_ml"]
    labels, truth, true_structures = np.asarray(result.labels.dataobj), load("truth"), load("truth_structures")
    spacing = np.array(result.labels.header.get_zooms(), float)
    tissues = count_label_pairs(labels, truth)
    structures = count_label_pairs(np.asarray(result.structures.dataobj), true_structures)
    predicted = np.array([result.volumes_ml[name] or 0 for name in ("CSF", "GM", "WM", "lesion")])
    expected = np.array([expected_ml["truth"].get(str(label), 0) for label in (_CSF, _GM, _WM, _LESION)])

    scores = {
        "outside mL": measure_outside_ml(labels > _CSF, load("truth_brain") > 0, spacing),
        "GM Dice": compute_label_dice(tissues, [_GM], [_GM]),
        "WM Dice": compute_label_dice(tissues, [_WM, _LESION], [_WM, _LESION]),
        "cortex Dice": compute_label_dice(structures, CORTEX_LABELS, CORTEX_LABELS[:2]),
    }
    structure_dice = {
        f"{name} Dice": float(np.mean([compute_label_dice(structures, side, side) for side in sides]))
        for name, sides in EIGHT_STRUCTURES.items()
    }
    scores |= {"eight structures Dice": float(np.mean(list(structure_dice.values())))} | structure_dice
    for name, tissue in {"CSF": slice(1), "GM": slice(1, 2), "WM": slice(2, 4), "brain": slice(1, 4)}.items():
        scores[f"{name} error %"] = 100 * (predicted[tissue].sum() / expected[tissue].sum() - 1)
    if result.icv_ml:
        scores[f"{'stripped ' * is_stripped}ICV error %"] = 100 * (result.icv_ml / expected_ml["truth_icv"]["1"] - 1)
        scores["over ICV %"] = max(100 * (predicted.sum() / result.icv_ml - 1), 0)

    if result.volumes_ml["lesion"] is None:
        return scores
    if study["parameters"]["mass_type"]:
        scores["mass Dice"] = compute_label_dice(tissues, [_LESION], [_LESION])
        return scores | ({} if result.tumour is None else _score_parts(result.tumour, load("truth_parts")))
    scores |= _score_lesions(labels == _LESION, truth == _LESION, true_structures)
    if expected[3]:
        return scores | {"lesion load error %": 100 * (predicted[3] / expected[3] - 1)}
    return scores | {"healthy lesion mL": predicted[3]}


def _score_parts(image: nib.Nifti1Image, expected: np.ndarray) -> dict[str, float]:
    parts = count_label_pairs(np.asarray(image.dataobj), expected)
    if not parts[:, 3].any():
        return {"false enhancing mL": float(parts[3].sum() * np.prod(image.header.get_zooms()) / 1000)}
    return {
        "core Dice": compute_label_dice(parts, [1, 3], [1, 3]),
        "enhancing Dice": compute_label_dice(parts, [3], [3]),
    }


def _score_lesions(predicted: np.ndarray, expected: np.ndarray, structures: np.ndarray) -> dict[str, float]:
    """Score by voxel and by 26-connected lesion. One shared voxel is a match."""
    components, count = cc3d.connected_components(predicted, return_N=True)
    matched = np.unique(components[predicted & expected])
    # A false lesion is infratentorial if the nearest parenchyma or ventricle to its centroid is.
    coarse = structures[::2, ::2]
    is_brain = (coarse > 0) & (coarse != 24)
    points, is_below = np.argwhere(is_brain) * (2, 2, 1), np.isin(coarse[is_brain], _INFRATENTORIAL_LABELS)
    false_centroids = np.delete(cc3d.statistics(components)["centroids"], [0, *matched], axis=0)
    is_false_below = is_below[KDTree(points[::3], balanced_tree=False).query(false_centroids)[1] * 3]
    scores = {"false infratentorial count": int(is_false_below.sum())}
    if not expected.any():
        return scores
    true_components, true_count = cc3d.connected_components(expected, return_N=True)
    return scores | {
        "lesion Dice": compute_dice(predicted, expected),
        "lesion precision": len(matched) / max(count, 1),
        "lesion recall": len(np.unique(true_components[predicted & expected])) / true_count,
    }


def summarise_scores(rows: dict[str, dict[str, float]]) -> dict[str, dict]:
    """Return each measure's count, mean, worst value and worst study. Signed errors add their mean magnitude."""
    summary = {}
    for measure in dict.fromkeys(measure for row in rows.values() for measure in row):
        values = {study: row[measure] for study, row in rows.items() if measure in row}
        select_worst = min if measure.endswith(("Dice", "precision", "recall")) else max
        worst = select_worst(values, key=lambda study: abs(values[study]))
        mean = float(np.mean(list(values.values())))
        summary[measure] = {"count": len(values), "mean": mean, "worst": values[worst], "worst_study": worst}
        if measure.endswith("error %"):
            summary[measure]["mean_absolute"] = float(np.mean(np.abs(list(values.values()))))
    return summary
