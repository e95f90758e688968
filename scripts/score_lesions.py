"""Score lesions and tumours against reference labels: score_lesions.py DATA [--sets SET ...] [--engine E]

DATA holds the sets ms, thick, healthy and glioma. A glioma's truth has BraTS's numbers. The set "stability" repeats
the MS cases after a half-voxel shift and from FLAIR alone at 2 mm. With --bench, DATA holds simulated studies instead,
and the fraction of true findings is printed by confidence.
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
from cases import (
    CONTRASTS,
    average_scores,
    compute_dice,
    find_files,
    get_voxels,
    list_cases,
    load_voxels,
    print_scores,
    segment_case,
)
from scipy import ndimage

from brainlvq import segment_volume
from brainlvq.names import CORE, ENGINES, ENHANCING, INFRATENTORIAL, LESION, PERIVENTRICULAR
from brainlvq.segment.metrics.agreement import score_lesion_detection

MIN_ENHANCING_ML = 5
TRUE_CORE, TRUE_ENHANCING = 1, 4
CONFIDENCE_EDGES = (0, 0.4, 0.6, 0.8, 1)


def list_findings(result, truth):
    """Return each row of `result.lesions` with whether it overlaps `truth`."""
    matched = set(get_voxels(result.lesion_numbers)[truth].tolist())
    return [(row, row["lesion"] in matched) for row in result.lesions]


def score_plaques(case, **options):
    result, truth = segment_case(case, **options), load_voxels(case, "truth") > 0
    predicted = get_voxels(result.labels) == LESION
    detection, findings = score_lesion_detection(predicted, truth), list_findings(result, truth)
    return {
        "Dice": compute_dice(predicted, truth),
        **{name: detection[f"lesion_{name}"] or 0 for name in ("precision", "recall")},
        "mL": result.volumes_ml["lesion"],
        "periventricular mL": result.lesion_summary[f"{PERIVENTRICULAR}_ml"],
        "infratentorial": result.lesion_summary[f"{INFRATENTORIAL}_count"],
        "false infratentorial": sum(row["location"] == INFRATENTORIAL and not is_true for row, is_true in findings),
        "masses": result.lesion_summary["mass_count"],
    }


def score_stability(case, **options):
    """Return the lesion load of each perturbed study, relative to that of the original."""
    images = {name.lower(): nib.load(path) for name, path in find_files(case).items()}
    shifted = {
        name: nib.Nifti1Image(ndimage.shift(image.get_fdata(dtype=np.float32), 0.5, order=1), image.affine)
        for name, image in images.items()
    }
    studies = (images, shifted, {"flair": images["flair"].slicer[::2, ::2, ::2]})
    original_ml, shifted_ml, coarse_ml = (segment_volume(**scans, **options).volumes_ml["lesion"] for scans in studies)
    return {"shifted": shifted_ml / original_ml, "2 mm FLAIR": coarse_ml / original_ml}


def score_healthy(case, **options):
    return {"mL": segment_case(case, **options).volumes_ml["lesion"]}


def score_glioma(case, **options):
    result, truth = segment_case(case, (*CONTRASTS, "T1c"), **options), load_voxels(case, "truth")
    parts, voxel_ml = get_voxels(result.tumour), abs(np.linalg.det(result.labels.affine)) / 1000
    scores = {"whole": compute_dice(parts > 0, truth > 0)}
    scores["excess enhancing mL"] = result.lesion_summary["enhancing_ml"] - np.sum(truth == TRUE_ENHANCING) * voxel_ml
    if np.sum(truth == TRUE_ENHANCING) * voxel_ml > MIN_ENHANCING_ML:
        scores["enhancing"] = compute_dice(parts == ENHANCING, truth == TRUE_ENHANCING)
        scores["core"] = compute_dice(np.isin(parts, (CORE, ENHANCING)), np.isin(truth, (TRUE_CORE, TRUE_ENHANCING)))
    return scores


SCORERS = {
    "ms": score_plaques,
    "thick": score_plaques,
    "healthy": score_healthy,
    "glioma": score_glioma,
    "stability": score_stability,
}


def compute_regression_scores(data):
    """Return the scores of a few cases. Higher is better, except where the name ends in "error"."""
    plaques = average_scores([score_plaques(case) for case in (data / "ms/ljubljana07", *list_cases(data, "thick"))])
    glioma = score_glioma(data / "glioma/CBICA_ABM_1")
    return {
        **{f"MS {name}": plaques[name] for name in ("Dice", "precision", "recall")},
        **{f"glioma {name}": glioma[name] for name in ("whole", "enhancing", "core")},
        "healthy mL error": score_healthy(data / "healthy/kirby113")["mL"],
    }


def print_calibration(studies):
    """Print the fraction of true findings by confidence, at the highest sensitivity."""
    findings = []
    for study in studies:
        result = segment_case(study, (*CONTRASTS, "T1c"), lesion_sensitivity=4)
        findings += list_findings(result, load_voxels(study, "truth") == LESION)
    confidences, is_true = np.array([(row["confidence"] or 0, is_true) for row, is_true in findings]).T
    counts, true_counts = (np.histogram(confidences, CONFIDENCE_EDGES, weights=each)[0] for each in (None, is_true))
    for upper_edge, count, true_count in zip(CONFIDENCE_EDGES[1:], counts, true_counts, strict=True):
        print_scores(f"confidence up to {upper_edge}", {"findings": count, "true": true_count / max(count, 1)})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SCORERS, default=list(SCORERS))
    parser.add_argument("--engine", choices=ENGINES, default=ENGINES[0])
    parser.add_argument("--bench", nargs="+", metavar="STUDY", help="names of simulated studies that have a FLAIR")
    arguments = parser.parse_args()
    if arguments.bench:
        print_calibration([arguments.data / name for name in arguments.bench])
        return
    for name in arguments.sets:
        rows = []
        for case in list_cases(arguments.data, "ms" if name == "stability" else name):
            rows.append(SCORERS[name](case, engine=arguments.engine))
            print_scores(f"{name}/{case.name}", rows[-1])
        print_scores(f"{name}, mean", average_scores(rows))


if __name__ == "__main__":
    main()
