"""Print the figures of docs/change.md: python scripts/score_change.py DATA [real volume rescans bench]"""

import sys
import tempfile
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import nibabel as nib
import numpy as np
from bench import anatomy
from bench.imaging import Protocol, Scanner, Slicing
from cases import compute_dice, get_voxels, list_cases, print_scores, segment_case
from nibabel.processing import resample_from_to
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brainlvq import segment_change
from brainlvq.segment.metrics.agreement import score_lesion_detection
from brainlvq.structures import get_structure_labels

REAL_PAIRS = (("ljubljana12", "ljubljana12_visit2"), ("ljubljana03_visit1", "ljubljana03"))
HEAD = "head/aomic0001"
# Head, lesion mask, contrasts, slice thickness in mm, and whether both visits have the same sequence parameters.
BENCH_PAIRS = (
    ("17", "patient14", ("T1", "FLAIR"), 1, True),
    ("20", "patient04", ("T2", "FLAIR"), 3, True),
    ("16", "patient21", ("FLAIR",), 3, True),
    ("19", "patient05", ("T2", "FLAIR"), 3, False),
)
OPPOSITE_KINDS = {"new": "gone", "enlarged": "shrunk", "shrunk": "enlarged", "gone": "new"}
TAPER_MM = 4  # over which a simulated contraction decays outside its region
NOISE_FRACTION = 0.03
LARGE_ML = 0.3


def score_lesion_change(result, truth_image):
    """Score all four kinds together, on the grid of `truth_image`."""
    predicted, truth = (
        get_voxels(resample_from_to(result.labels, truth_image, order=0)) > 0,
        get_voxels(truth_image) > 0,
    )
    detection, numbers = score_lesion_detection(predicted, truth), ndimage.label(truth, np.ones((3, 3, 3)))[0]
    is_large = np.bincount(numbers.ravel()) * np.prod(truth_image.header.get_zooms()) / 1000 > LARGE_ML
    return {
        "Dice": compute_dice(predicted, truth),
        **{name: detection[f"lesion_{name.lower()}"] or 0 for name in ("F1", "precision", "recall")},
        "large missed": len(np.setdiff1d(np.flatnonzero(is_large), [0, *numbers[predicted]])),
    }


def get_percents(result):
    percents = {"brain": result.brain_change_percent, "ventricles": result.ventricle_change_percent}
    return {
        name: np.nan if value is None else value for name, value in (percents | result.structure_change_percent).items()
    }


def score_symmetry(forward, backward):
    """Return what remains when the results of both orders are added."""
    sums = np.add(*(list(get_percents(result).values()) for result in (forward, backward)))
    counts = (abs(forward.report[f"{a}_count"] - backward.report[f"{b}_count"]) for a, b in OPPOSITE_KINDS.items())
    return {"largest sum of percents": np.abs(sums).max(), "unmatched changes": sum(counts)}


def compare_real_pair(data, names):
    result = segment_change(*(data / "clinical" / name for name in names))
    return result, score_lesion_change(result, nib.load(data / "clinical" / names[1] / "truth_change.nii.gz"))


def print_real_pairs(data):
    for names in REAL_PAIRS:
        result, scores = compare_real_pair(data, names)
        loads = {"earlier mL": result.earlier_lesion_ml, "later mL": result.later_lesion_ml}
        print_scores(names[1], scores | loads | {"brain": get_percents(result)["brain"]})
        swapped = segment_change(*(data / "clinical" / name for name in names[::-1]))
        print_scores(f"{names[1]}, swapped", score_symmetry(result, swapped))


def move_volume(volume, rng, order=1):
    """Rotate a 1 mm `volume` by up to 4 degrees about its centre, and shift it by up to 2 mm."""
    rotation, centre = Rotation.from_rotvec(rng.uniform(-4, 4, 3), degrees=True).as_matrix(), np.divide(volume.shape, 2)
    return ndimage.affine_transform(volume, rotation, centre - rotation @ centre + rng.uniform(-2, 2, 3), order=order)


def list_displacements(parenchyma, structures):
    """Yield each trial's name, its (3, x, y, z) field from a 1 mm voxel to its source, and whether it is atrophy."""
    indices = np.indices(parenchyma.shape, np.float32)

    def get_offsets(mask):
        return indices - np.float32(ndimage.center_of_mass(mask))[:, None, None, None]

    def contract_region(mask, percent):
        taper = np.clip(1.25 - ndimage.distance_transform_edt(~mask) / TAPER_MM, 0, 1).astype(np.float32)
        return get_offsets(mask) * taper * ((1 + percent / 100) ** (-1 / 3) - 1)

    offsets = get_offsets(structures > 0)
    yield "unchanged", 0 * offsets, False
    yield "brain -2%", contract_region(structures > 0, -2), True
    yield "thinning", -0.5 * np.array(np.gradient(ndimage.gaussian_filter(parenchyma, 1.2))), True
    labels = get_structure_labels("thalamus", "hippocampus")
    yield "thalamus, hippocampus -3%", sum(contract_region(structures == label, -3) for label in labels), True
    yield "scanner scale +0.5%", -0.005 * offsets, False
    offsets[2] += 30  # the isocentre is below the brain's centre
    yield "gradient distortion 2%", 0.02 * offsets * np.square(offsets / 100).sum(axis=0), False


def print_volume_trials(data):
    """Deform, move and shade a real 1 mm head, add Rician noise, and compare it with the original."""
    result = segment_case(data / HEAD, ["T1"])
    images = nib.load(data / HEAD / "T1.nii.gz"), result.structures, result.probabilities["CSF"], result.mask
    t1, structures, csf, mask = map(nib.as_closest_canonical, images)
    box = tuple(slice(max(span.start - 26, 0), span.stop + 26) for span in ndimage.find_objects(get_voxels(mask))[0])
    affine, values, structures = t1.slicer[box].affine, np.float32(get_voxels(t1)[box]), get_voxels(structures)[box]
    parenchyma = (1 - get_voxels(csf)[box]) * get_voxels(mask)[box]
    regions = {
        name: np.isin(structures, get_structure_labels(name))
        for name in ("ventricles", "cortex", "thalamus", "hippocampus")
    }
    regions = {"brain": parenchyma, **regions}

    def compare_image(image):
        with tempfile.TemporaryDirectory() as directory:
            image.to_filename(f"{directory}/T1.nii")
            return get_percents(segment_change(data / HEAD, directory))

    for seed, (trial, field, is_atrophy) in enumerate(list_displacements(parenchyma, structures)):
        rng, sources = np.random.default_rng(seed), np.indices(values.shape, np.float32) + field
        later = move_volume(ndimage.map_coordinates(values, sources, order=3 if trial == "thinning" else 1), rng)
        later *= np.exp(np.linspace(-0.1, 0.1, len(later)))[:, None, None]
        noise = rng.normal(0, NOISE_FRACTION * np.median(values[structures > 0]), (2, *later.shape))
        measured = compare_image(nib.Nifti1Image(np.float32(np.hypot(later + noise[0], noise[1])), affine))
        divergence = sum(np.gradient(field[axis], axis=axis) for axis in range(3)) * is_atrophy
        print_scores(trial, {name: measured[name] for name in regions})
        print_scores(
            "  true", {name: -100 * np.average(divergence, weights=region) for name, region in regions.items()}
        )
    for thickness in (2, 3):
        slicing, moved = Slicing(2, thickness), move_volume(values, np.random.default_rng(0), order=3)
        image = nib.Nifti1Image(slicing.split_slices(moved).mean(axis=0), slicing.transform_affine(affine))
        print_scores(f"unchanged, {thickness} mm slices", compare_image(image))


def score_rescans(data):
    """Return the percents of every pair of one session's scans, whose true change is 0."""
    pairs = combinations(list_cases(data, "rescan"), 2)
    return {f"{first.name} to {second.name}": get_percents(segment_change(first, second)) for first, second in pairs}


def print_rescans(data):
    rows = score_rescans(data)
    for name, percents in rows.items():
        print_scores(name, percents)
    print_scores("median error", {key: np.median([abs(row[key]) for row in rows.values()]) for key in percents})


class RepeatingScanner(Scanner):
    """A scanner whose sequence parameters depend only on `sequence_seed`."""

    sequence_seed = 0

    def _compute_signals(self, contrast, is_2d):
        rng, self._rng = self._rng, np.random.default_rng(self.sequence_seed)
        signals, self._rng = super()._compute_signals(contrast, is_2d), rng
        return signals


def simulate_visits(subject, rng):
    """Return two subjects: of the lesions under 1 mL, a tenth each is new, gone or enlarged, and the cortex thins."""
    numbers, count = ndimage.label(subject.pathology > 0, np.ones((3, 3, 3)))
    sizes = np.bincount(numbers.ravel())
    draws = np.where((sizes > 20) & (sizes < 1000), rng.integers(10, size=count + 1), -1)[numbers]
    is_white = anatomy.select_labels(subject.labels, anatomy.WHITE_MATTER)
    rims = ndimage.binary_dilation(draws == 2, iterations=2) & is_white
    masks = (numbers > 0) & (draws != 0), (numbers > 0) & (draws != 1) | rims
    earlier, later = (replace(subject, pathology=np.uint16(mask) * anatomy.LESION) for mask in masks)
    surface = anatomy.select_labels(subject.labels, (3, 42)) & ndimage.binary_dilation(
        subject.labels == anatomy.OUTER_CSF
    )
    is_lost = surface & (rng.random(surface.shape) < 0.1)
    return earlier, replace(later, labels=np.where(is_lost, anatomy.OUTER_CSF, subject.labels))


def write_bench_pair(data, directory, seed):
    """Write BENCH_PAIRS[seed] to `directory`, and return the true change on the later visit's grid and of the brain."""
    head, lesions, contrasts, thickness_mm, is_same_protocol = BENCH_PAIRS[seed]
    rng, slicing, priors = np.random.default_rng(seed), Slicing(2, thickness_mm), data / "priors"
    subject = anatomy.simulate_subject(
        rng, priors / f"heads/{head}.nii.gz", False, 0, priors / f"lesions/{lesions}.nii.gz", None
    )
    visits = simulate_visits(subject, rng)

    def make_image(volume, visit):
        moved = move_volume(np.float32(volume), np.random.default_rng([seed, visit]))
        return nib.Nifti1Image(slicing.split_slices(moved).mean(axis=0), slicing.transform_affine(subject.affine))

    for index, visit in enumerate(visits):
        scanner = RepeatingScanner(np.random.default_rng(seed), visit, Protocol(3, False, False, True, True, 0.04, 0.9))
        scanner._rng, scanner.sequence_seed = rng, 0 if is_same_protocol else index
        (directory / str(index)).mkdir(parents=True)
        for contrast in contrasts:
            make_image(scanner.acquire(contrast, Slicing(2, 1)), index).to_filename(
                directory / f"{index}/{contrast}.nii"
            )
    changed = make_image(visits[0].pathology != visits[1].pathology, 1)
    before, after = (anatomy.select_labels(visit.labels, anatomy.PARENCHYMA).sum() for visit in visits)
    return nib.Nifti1Image(np.uint8(get_voxels(changed) > 0.5), changed.affine), 200 * (after - before) / (
        after + before
    )


def print_bench_pairs(data):
    for seed, (_, _, contrasts, thickness_mm, is_same_protocol) in enumerate(BENCH_PAIRS):
        with tempfile.TemporaryDirectory() as directory:
            truth, true_percent = write_bench_pair(data, Path(directory), seed)
            result = segment_change(f"{directory}/0", f"{directory}/1")
        name = f"{'+'.join(contrasts)}, {thickness_mm} mm{'' if is_same_protocol else ', two protocols'}"
        print_scores(
            name, score_lesion_change(result, truth) | {"brain": get_percents(result)["brain"], "true": true_percent}
        )


def compute_regression_scores(data):
    """Return the scores of one real pair, for check_scores.py."""
    scores = compare_real_pair(data, REAL_PAIRS[0])[1]
    return {"change Dice": scores["Dice"], "change F1": scores["F1"]}


SECTIONS = {
    "real": print_real_pairs,
    "volume": print_volume_trials,
    "rescans": print_rescans,
    "bench": print_bench_pairs,
}

if __name__ == "__main__":
    for section in sys.argv[2:] or SECTIONS:
        SECTIONS[section](Path(sys.argv[1]))
