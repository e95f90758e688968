"""Score the alignment of contrasts on the real cases: the error of motion correction, and the pairs rejected."""

import argparse
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path

import numpy as np
from cases import find_files, list_cases, print_scores
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brainlvq import InputError
from brainlvq.io.loading import load_volume
from brainlvq.segment.registration.channels import align_channels

_MOTION = 10  # mm and degrees


@cache
def load_scans(case):
    return {role: load_volume(path, role) for role, path in find_files(case).items()}


def score_motion(case, rng):
    """Return the error of the FLAIR's pose after its voxels are moved, taking its pose as given for the truth."""
    t1, flair = load_scans(case)["T1"], load_scans(case)["FLAIR"]
    centre = apply_affine(flair.affine, ndimage.center_of_mass(flair.data > flair.data.mean()))
    translation, axis = (_MOTION * direction / np.linalg.norm(direction) for direction in rng.normal(size=(2, 3)))
    rotation = Rotation.from_rotvec(axis, degrees=True).as_matrix()
    motion = from_matvec(rotation, centre + translation - rotation @ centre)
    data = ndimage.affine_transform(flair.data, np.linalg.solve(motion @ flair.affine, flair.affine), order=1)
    given, moved = (
        align_channels({"T1": t1, "FLAIR": scan}).poses["FLAIR"] for scan in (flair, replace(flair, data=data))
    )
    error = np.linalg.solve(motion @ given, moved)
    return {
        "mm": np.linalg.norm(apply_affine(error, centre) - centre),
        "degrees": np.degrees(Rotation.from_matrix(error[:3, :3]).magnitude()),
    }


def count_rejections(studies):
    count = 0
    for volumes in studies:
        try:
            align_channels(volumes)
        except InputError:
            count += 1
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data, rng = parser.parse_args().data, np.random.default_rng(0)
    for set_name in ("clinical", "ms", "glioma"):
        cases = [case for case in list_cases(data, set_name) if "_visit" not in case.name]
        for case in cases[:2]:
            print_scores(f"motion error: {case.name}", score_motion(case, rng))
        people = [load_scans(case) for case in cases]
        same = [dict(pair) for scans in people for pair in combinations(scans.items(), 2)]
        mixed = [{"T1": people[index - 1]["T1"], "FLAIR": scans["FLAIR"]} for index, scans in enumerate(people)]
        for kind, studies in (("one person", same), ("two people", mixed)):
            print(f"{set_name}, {kind}: {count_rejections(studies)} of {len(studies)} pairs rejected", flush=True)
        load_scans.cache_clear()


if __name__ == "__main__":
    main()
