"""Score tissues, structures and label-free invariances on the real cases. docs/accuracy.md has the definitions."""

import argparse
import inspect
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from bench.scoring import (
    CORTEX_LABELS,
    EIGHT_STRUCTURES,
    compute_dice,
    compute_label_dice,
    count_label_pairs,
    measure_outside_ml,
)
from cases import CONTRASTS, average_scores, find_files, get_voxels, list_cases, load_voxels, print_scores, segment_case
from scipy import ndimage
from score_bench import disable_class_training

from brainlvq import BrainLVQError, segment_volume

FREESURFER_LABELS = EIGHT_STRUCTURES | {
    "accumbens": ([26], [58]),
    "ventral diencephalon": ([28], [60]),
    "third ventricle": ([14], [14]),
    "fourth ventricle": ([15], [15]),
    "cerebellar cortex": ([8, 47], [8, 47]),  # the vermis has no side
    "cerebellar WM": ([7], [46]),
    "cerebral WM": ([2], [41]),
    "cortex": (CORTEX_LABELS, CORTEX_LABELS),
}
# Neuromorphometrics' labels, in the order of FREESURFER_LABELS.
EXPERT_LABELS = {
    "thalamus": ([60], [59]),
    "caudate": ([37], [36]),
    "putamen": ([58], [57]),
    "pallidum": ([56], [55]),
    "hippocampus": ([48], [47]),
    "amygdala": ([32], [31]),
    "lateral ventricle": ([50, 52], [49, 51]),
    "brainstem": ([35], [35]),
    "accumbens": ([30], [23]),
    "ventral diencephalon": ([62], [61]),
    "third ventricle": ([4], [4]),
    "fourth ventricle": ([11], [11]),
    "cerebellar cortex": ([38, 39, 71, 72, 73],) * 2,
    "cerebellar WM": ([41], [40]),
    "cerebral WM": ([45], [44]),
    "cortex": (list(range(100, 208)),) * 2,
}
_EXPERT_DEEP_GREY = (36, 37, 57, 58, 59, 60)  # caudate, putamen and thalamus
_DISPUTED_LABELS = (16, 13, 52, 28, 60)  # BrainWeb calls the brainstem GM, and the pallidum and diencephalon WM
_HEAD = "head/aomic0001"


def score_tissue_labels(case, labels, included=True):
    """Return the Dice of each tissue within the labelled brain and `included`, with lesion counted as WM."""
    truth = load_voxels(case, "truth")
    labels, scored = np.minimum(labels, 3), (truth > 0) & included
    regions = {"CSF": (1, scored), "GM": (2, scored), "WM": (3, scored)}
    if find_files(case, ["structures"]):  # OASIS labels much sulcal CSF as GM; copying that must not raise a score
        t1 = load_voxels(case, "T1")
        scored = scored & ((truth != 2) | (t1 >= (np.median(t1[truth == 1]) + np.median(t1[truth == 2])) / 2))
        deep = ndimage.binary_dilation(np.isin(load_voxels(case, "structures"), _EXPERT_DEEP_GREY), iterations=3)
        regions = {"GM": (2, scored), "WM": (3, scored), "deep grey": (2, scored & deep)}
    return {name: compute_dice(labels[mask] == label, truth[mask] == label) for name, (label, mask) in regions.items()}


def score_structures(result, reference, reference_labels):
    """Return each structure's (Dice averaged over sides, voxel count, reference voxel count)."""
    confusion, rows = count_label_pairs(get_voxels(result.structures), reference), {}
    for name, sides in FREESURFER_LABELS.items():
        expected_sides = [[label for label in side if label < confusion.shape[1]] for side in reference_labels[name]]
        dice = np.mean([compute_label_dice(confusion, *pair) for pair in zip(sides, expected_sides, strict=True)])
        rows[name] = dice, confusion[np.union1d(*sides)].sum(), confusion[:, np.union1d(*expected_sides)].sum()
    return rows


def get_volumes(result):
    """Return the volumes in mL by name. WM includes lesions."""
    csf, grey, white, lesion = (result.volumes_ml[name] or 0 for name in ("CSF", "GM", "WM", "lesion"))
    volumes = {"CSF": csf, "GM": grey, "WM": white + lesion, "brain": grey + white + lesion}
    return volumes | {name: ml for name, ml in (("lesion", lesion), ("ICV", result.icv_ml)) if ml}


def compare_volumes(result, baseline):
    """Return the difference of each volume from the baseline's, in percent."""
    volumes, expected = get_volumes(result), get_volumes(baseline)
    return {f"{name} %": 100 * (volumes[name] / ml - 1) for name, ml in expected.items() if name in volumes}


def measure_icv_fraction(result):
    return {"labels / ICV": sum(ml or 0 for ml in result.volumes_ml.values()) / result.icv_ml} if result.icv_ml else {}


def compare_transformed(case, transform, options):
    """Segment `case` as it is and with `transform` applied to each scan, both without a mask, and compare volumes."""
    images = {name.lower(): nib.load(path) for name, path in find_files(case).items()}
    images = {name: nib.Nifti1Image(image.get_fdata(dtype=np.float32), image.affine) for name, image in images.items()}
    transformed = {name: transform(image) for name, image in images.items()}
    return compare_volumes(segment_volume(**transformed, **options), segment_volume(**images, **options))


def score_brainweb(data, filter_cases, **options):
    """Tissue Dice, also outside the brainstem, pallidum and diencephalon (as predicted, dilated twice)."""
    rows = []
    for case in filter_cases(list_cases(data, "brainweb")):
        result = segment_case(case, **options)
        labels = get_voxels(result.labels)
        disputed = ndimage.binary_dilation(np.isin(get_voxels(result.structures), _DISPUTED_LABELS), iterations=2)
        undisputed = score_tissue_labels(case, labels, ~disputed)
        rows.append(score_tissue_labels(case, labels) | {f"undisputed {key}": undisputed[key] for key in ("GM", "WM")})
        yield case.name, rows[-1]
    yield "mean", average_scores(rows)


def score_oasis(data, filter_cases, **options):
    """Tissue Dice, and each structure's Dice, volume bias and volume correlation against experts."""
    rows, structures = [], []
    for case in filter_cases(list_cases(data, "oasis")):
        result = segment_case(case, **options)
        structures.append(score_structures(result, load_voxels(case, "structures"), EXPERT_LABELS))
        _, count, expected_count = structures[-1]["hippocampus"]
        rows.append(score_tissue_labels(case, get_voxels(result.labels)))
        rows[-1]["eight structures"] = np.mean([structures[-1][name][0] for name in EIGHT_STRUCTURES])
        rows[-1]["hippocampus %"] = 100 * (count / expected_count - 1)
        yield case.name, rows[-1] | {"true ventricles mL": structures[-1]["lateral ventricle"][2] / 1000}
    yield "mean", average_scores(rows)
    for name in EXPERT_LABELS:
        dice, counts, expected = np.transpose([row[name] for row in structures])
        scores = {"Dice": dice.mean(), "bias %": 100 * np.mean(counts / expected - 1)}
        yield name, scores | ({"r": np.corrcoef(counts, expected)[0, 1]} if len(rows) > 2 else {})


def score_head(data, filter_cases, **options):
    """A whole head against FreeSurfer, whose eTIV is 1,561 mL."""
    result, reference = segment_case(data / _HEAD, **options), load_voxels(data / _HEAD, "freesurfer")
    structures = score_structures(result, reference, FREESURFER_LABELS)
    spacing = np.array(result.labels.header.get_zooms(), float)
    scores = {
        "outside mL": measure_outside_ml(get_voxels(result.labels) > 1, reference > 0, spacing),
        "cortex": structures["cortex"][0],
        "eight structures": np.mean([structures[name][0] for name in EIGHT_STRUCTURES]),
    }
    yield "summary", scores | {"ICV mL": result.icv_ml or np.nan} | measure_icv_fraction(result)
    for name, (dice, count, expected_count) in structures.items():
        yield name, {"Dice": dice, "bias %": 100 * (count / expected_count - 1)}


def score_extraction(data, filter_cases, **options):
    """Raw studies without a mask: Dice of the mask against an approximate one, and GM and WM Dice on BrainWeb."""
    for case in filter_cases([data / "brainweb/1mm_noise3_bias20", data / "brainweb/7mm_noise9_bias40"]):
        result = segment_volume(**{name.lower(): path for name, path in find_files(case).items()}, **options)
        labels, truth = np.minimum(get_voxels(result.labels), 3), load_voxels(case, "truth")
        yield case.name, {name: compute_dice(labels == label, truth == label) for label, name in ((2, "GM"), (3, "WM"))}
    for case in filter_cases([case for case in list_cases(data, "clinical") if find_files(case, ["truth_brain"])]):
        result = segment_case(case, **options)
        dice = compute_dice(get_voxels(result.mask) > 0, load_voxels(case, "truth_brain") > 0)
        yield case.name, {"mask Dice": dice} | measure_icv_fraction(result)


def score_shift(data, filter_cases, **options):
    """A stripped study after a shift by half a voxel, with linear interpolation."""

    def shift(image):
        return nib.Nifti1Image(ndimage.shift(image.dataobj, 0.5, order=1), image.affine)

    yield "ljubljana07", compare_transformed(data / "ms/ljubljana07", shift, options)


def score_noise(data, filter_cases, **options):
    """A stripped scan whose background is half-normal noise of 1% of the brain's median."""

    def add_noise(image):
        voxels = image.dataobj
        noise = np.random.default_rng(0).normal(0, 0.01 * np.median(voxels[voxels != 0]), voxels.shape)
        return nib.Nifti1Image(np.where(voxels != 0, voxels, np.abs(noise)).astype(np.float32), image.affine)

    yield "1000", compare_transformed(data / "oasis/1000", add_noise, options)


def score_thick(data, filter_cases, **options):
    """A raw study reduced to every third slice, 9 to 9.9 mm apart."""
    yield (
        "ljubljana12",
        compare_transformed(data / "clinical/ljubljana12", lambda image: image.slicer[:, :, ::3], options),
    )


def score_bias(data, filter_cases, **options):
    """A whole head under a central gain of 1.5 with a standard deviation of 45 mm, as at 7 T."""
    centre = np.argwhere(load_voxels(data / _HEAD, "freesurfer")).mean(axis=0)

    def add_gain(image):
        x, y, z = np.ix_(
            *(np.exp(-(((np.arange(n) - c) / 45) ** 2) / 2) for n, c in zip(image.shape, centre, strict=True))
        )
        return nib.Nifti1Image((image.dataobj * (1 + 0.5 * x * y * z)).astype(np.float32), image.affine)

    yield "aomic0001", compare_transformed(data / _HEAD, add_gain, options)


def score_contrast(data, filter_cases, **options):
    """Each contrast of a raw study alone, against all three."""
    for case in filter_cases([data / "clinical/ljubljana12", data / "clinical/ljubljana03"]):
        baseline = segment_case(case, **options)
        for name in CONTRASTS:
            result = segment_case(case, [name], **options)
            yield f"{case.name} {name}", compare_volumes(result, baseline) | measure_icv_fraction(result)


def score_stripped_contrast(data, filter_cases, **options):
    """Other contrasts of a stripped study, against its T1 alone."""
    for case in filter_cases([data / "healthy/kirby113", data / "ms/ljubljana07"]):
        baseline = segment_case(case, ["T1"], **options)
        for names in (CONTRASTS, ["T2"], ["FLAIR"]):
            result = segment_case(case, names, **options)
            dice = compute_dice(get_voxels(result.labels) >= 3, get_voxels(baseline.labels) >= 3)
            yield f"{case.name} {'+'.join(names)}", compare_volumes(result, baseline) | {"WM Dice": dice}


def score_pd(data, filter_cases, **options):
    """A T1 with a PD, and the PD alone, against the T1 alone."""
    case = data / "unusual/pd_and_t1"
    baseline = segment_case(case, ["T1"], **options)
    for names in (["T1", "PD"], ["PD"]):
        yield "+".join(names), compare_volumes(segment_case(case, names, **options), baseline)


def score_seeds(data, filter_cases, **options):
    """The range of each volume over three seeds, in percent."""
    for case in filter_cases([data / "clinical/ljubljana12", data / "healthy/kirby113"]):
        rows = [get_volumes(segment_case(case, **options, seed=seed)) for seed in range(3)]
        yield case.name, {name: 100 * np.ptp([row[name] for row in rows]) / rows[0][name] for name in ("GM", "WM")}


def score_rescan(data, filter_cases, **options):
    """The coefficient of variation of each volume, in percent, over one man's scans that are not partial."""
    rows = []
    for result in (segment_case(case, **options) for case in list_cases(data, "rescan")):
        if not result.report["partial"]:
            volumes = {row["index"]: row["volume_ml"] for row in result.structure_table}
            structures = {name: {*left, *right} & volumes.keys() for name, (left, right) in FREESURFER_LABELS.items()}
            rows.append(
                get_volumes(result) | {name: sum(map(volumes.get, labels)) for name, labels in structures.items()}
            )
    means = average_scores(rows)
    yield (
        f"{len(rows)} scans",
        {name: 100 * np.std([row[name] for row in rows], ddof=1) / means[name] for name in means},
    )


def score_unusual(data, filter_cases, **options):
    """Whether each unusual case is segmented. A CT, a spine and an infant must be refused."""
    for case in filter_cases(list_cases(data, "unusual")):
        try:
            yield case.name, get_volumes(segment_case(case, (*CONTRASTS, "PD"), **options))
        except BrainLVQError as error:
            yield f"{case.name} refused: {str(error).replace(f'{case}/', '')}", {}


def score_faults(directory, **options):
    """Score two cases in DIRECTORY: bright_dura, whose truth is the brain, and ventriculomegaly (the ventricles)."""
    result = segment_case(case := directory / "bright_dura", **options)
    outside_ml = measure_outside_ml(get_voxels(result.labels) > 1, load_voxels(case, "truth") > 0, np.ones(3))
    yield case.name, {"outside mL": outside_ml} | measure_icv_fraction(result)
    result = segment_case(case := directory / "ventriculomegaly", **options)
    structures, truth = get_voxels(result.structures), load_voxels(case, "truth") > 0
    dice = compute_dice(np.isin(structures, (4, 5, 43, 44)), truth)
    yield case.name, {"Dice": dice, "mL as outer CSF": np.count_nonzero(structures[truth] == 24) / 1000}


def score_peer(data, filter_cases, peer, python):
    """Score a recipe of peers.py, run by the interpreter `python`, on BrainWeb and OASIS."""
    for set_name in ("brainweb", "oasis"):
        rows = []
        for case in filter_cases(list_cases(data, set_name)):
            with tempfile.TemporaryDirectory() as temporary_directory:
                labels_path, script = Path(temporary_directory, "labels.nii.gz"), Path(__file__).with_name("peers.py")
                subprocess.run([python, script, peer, case, labels_path], check=True, capture_output=True)
                rows.append(score_tissue_labels(case, get_voxels(nib.load(labels_path))))
            yield case.name, rows[-1]
        yield f"{set_name} mean", average_scores(rows)


SCORERS = {
    scorer.__name__.removeprefix("score_"): scorer
    for scorer in (
        *(score_brainweb, score_oasis, score_head, score_extraction, score_shift, score_noise, score_thick),
        *(score_bias, score_contrast, score_stripped_contrast, score_pd, score_seeds, score_rescan, score_unusual),
    )
}


def build_case_filter(names):
    """Return a filter that keeps the cases whose name contains any of `names`, or all if `names` is empty."""
    return lambda cases: [case for case in cases if not names or any(name in case.name for name in names)]


def main():
    epilog = "tables:\n" + "\n".join(f"  {name:19}{inspect.getdoc(scorer)}" for name, scorer in SCORERS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("tables", nargs="*", choices=SCORERS, metavar="TABLE", help="default: all")
    parser.add_argument("--cases", nargs="+", default=[], help="only the cases whose name contains one of these")
    parser.add_argument("--options", type=json.loads, default={}, help='of segment_volume, such as {"engine": "fmig"}')
    parser.add_argument("--one-mean", action="store_true", help=disable_class_training.__doc__)
    parser.add_argument("--faults", type=Path, metavar="DIRECTORY", help=inspect.getdoc(score_faults))
    parser.add_argument("--peer", choices=["atropos", "atropos-priors", "dipy"], help="score this tool's tissues")
    parser.add_argument("--peer-python", default=sys.executable, help="the interpreter that has the peer installed")
    arguments = parser.parse_args()
    if arguments.one_mean:
        disable_class_training()
    filter_cases, tables = build_case_filter(arguments.cases), {}
    if arguments.faults:
        tables["faults"] = score_faults(arguments.faults, **arguments.options)
    if arguments.peer:
        tables["peer"] = score_peer(arguments.data, filter_cases, arguments.peer, arguments.peer_python)
    for name in arguments.tables or ([] if tables else SCORERS):
        tables[name] = SCORERS[name](arguments.data, filter_cases, **arguments.options)
    for table_name, rows in tables.items():
        try:
            for row_name, scores in rows:
                print_scores(f"{table_name}: {row_name} ", scores)
        except BrainLVQError as error:
            print(f"{table_name}: refused: {error}")


if __name__ == "__main__":
    main()
