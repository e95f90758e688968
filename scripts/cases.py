"""Helpers of the scoring scripts. A case is a directory DATA/SET/CASE of scans and reference labels, each a .nii.gz."""

import nibabel as nib
import numpy as np
from bench.scoring import compute_dice as compute_dice

from brainlvq import segment_volume

CONTRASTS = ("T1", "T2", "FLAIR")


def list_cases(data, *set_names):
    """Return the case directories of the named sets, sorted within each."""
    return [case for name in set_names for case in sorted((data / name).iterdir()) if case.is_dir()]


def find_files(case, names=CONTRASTS):
    """Return the path of each of `names` that the case has."""
    return {name: path for name in names if (path := case / f"{name}.nii.gz").exists()}


def segment_case(case, contrasts=CONTRASTS, **options):
    """Segment those of `contrasts` that the case has, with its mask if it has one."""
    files = find_files(case, (*contrasts, "mask"))
    return segment_volume(**{name.lower(): path for name, path in files.items()}, **options)


def get_voxels(image):
    return np.asarray(image.dataobj).squeeze()


def load_voxels(case, name):
    return get_voxels(nib.load(case / f"{name}.nii.gz"))


def average_scores(rows):
    """Return the mean of each score that all `rows` have."""
    return {key: float(np.mean([row[key] for row in rows])) for key in rows[0] if all(key in row for row in rows)}


def print_scores(name, scores):
    print(f"{name:40}" + "  ".join(f"{key} {value:.3f}" for key, value in scores.items()), flush=True)
