"""Score cortical parcels and thickness: against FreeSurfer, on phantoms, and under perturbations of one scan."""

import argparse
import csv
from pathlib import Path

import nibabel as nib
import numpy as np
from bench.folds import make_folded_phantom, measure_phantom
from bench.scoring import compute_dice
from cases import load_voxels, print_scores
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

from brainlvq import Settings
from brainlvq.io.discovery.search import find_study
from brainlvq.names import T1
from brainlvq.parcels import PARCELS
from brainlvq.segment.cortex.measurement import measure_cortex
from brainlvq.structures import get_structure_labels
from brainlvq.workflows.study import segment_study

THINNING_MM = 0.2
# FreeSurfer's labels, and their signal on a simulated T1.
WM_LABELS = (2, 41, 77, 251, 252, 253, 254, 255, *get_structure_labels("brainstem", "cerebellar WM"))
GM_LABELS = get_structure_labels("cerebellar cortex", "thalamus", "caudate", "putamen", "pallidum", "hippocampus")
GM_LABELS += get_structure_labels("amygdala", "accumbens", "ventral diencephalon")
CSF_SIGNAL, GM_SIGNAL, WM_SIGNAL = 25, 70, 110


def measure_scan(data, affine):
    """Return the analysis of a T1, its cortical measures, and each parcel's thickness."""
    analysis = segment_study(find_study(None, {T1: nib.Nifti1Image(np.float32(data), affine)}), Settings())
    cortex = measure_cortex(analysis.segmentation, analysis.measures)
    return analysis, cortex, np.array([row["thickness_mm"] for row in cortex.rows], float)


def score_freesurfer(case, analysis, cortex, thickness):
    predicted, expected = np.asarray(analysis.make_image(cortex.parcels).dataobj), load_voxels(case, "parcels")
    in_predicted, in_expected = predicted > 0, np.isin(expected, list(PARCELS))
    with (case / "thickness.tsv").open(encoding="utf-8") as file:
        table = {row["name"]: float(row["thickness_mm"]) for row in csv.DictReader(file, delimiter="\t")}
    reference = np.array([table[parcel.name] for parcel in PARCELS.values()])
    scores = {"cortex Dice": compute_dice(in_predicted, in_expected)}
    for name, mask in (("parcel Dice", in_predicted | in_expected), ("in shared cortex", in_predicted & in_expected)):
        first, second = predicted[mask], expected[mask]
        scores[name] = np.mean([compute_dice(first == label, second == label) for label in PARCELS])
    return scores | {"r": np.corrcoef(thickness, reference)[0, 1], "difference mm": np.mean(thickness - reference)}


def score_perturbations(data, affine, thickness):
    """Return the percent change of the mean thickness."""
    noise = np.random.default_rng(0).normal(0, 0.01 * np.percentile(data, 99), data.shape)
    perturbations = {
        "linear shift": lambda: ndimage.uniform_filter(data, 2),  # half a voxel along each axis
        "cubic shift": lambda: ndimage.shift(data, 0.5),
        "rotation": lambda: ndimage.rotate(data, 10, (1, 2), reshape=False, order=1),
        "noise": lambda: np.abs(data + noise),
    }
    return {
        name: 100 * (measure_scan(perturb().clip(0), affine)[2].mean() / thickness.mean() - 1)
        for name, perturb in perturbations.items()
    }


def score_thinning(case, affine):
    """Segment T1s simulated with a uniform cortex on FreeSurfer's WM. Narrow sulci hold less than that thickness."""
    labels = load_voxels(case, "freesurfer")
    labels = np.pad(labels[ndimage.find_objects(np.uint8(labels > 0))[0]], 8)
    is_core = np.isin(labels, (*WM_LABELS, *GM_LABELS, *get_structure_labels("ventricles")))
    wm = np.isin(labels, (2, 41))
    smooth_wm = ndimage.gaussian_filter(np.float32(wm), 0.6)
    is_near = ndimage.maximum_filter(wm, 13) & ~ndimage.minimum_filter(wm, 3)
    depth = np.full(wm.shape, 7.0)
    depth[is_near] = KDTree(marching_cubes(smooth_wm, 0.5)[0]).query(np.argwhere(is_near))[0]
    depth[smooth_wm > 0.5] *= -1
    core = np.select([np.isin(labels, WM_LABELS), np.isin(labels, GM_LABELS)], [WM_SIGNAL, GM_SIGNAL], CSF_SIGNAL)
    mask = ndimage.binary_fill_holes(ndimage.maximum_filter(is_core, 5) | (depth < 6))
    noise = np.random.default_rng(0).normal(0, 0.02 * WM_SIGNAL, labels.shape)
    means = {}
    for thickness_mm in (2.5, 2.5 - THINNING_MM):
        signal = CSF_SIGNAL + (GM_SIGNAL - CSF_SIGNAL) * np.clip(thickness_mm + 0.5 - depth, 0, 1)
        signal += (WM_SIGNAL - GM_SIGNAL) * np.clip(0.5 - depth, 0, 1)
        signal = ndimage.gaussian_filter(np.where(is_core & ~wm, core, signal), 0.4)
        means[f"of {thickness_mm:g} mm"] = np.nanmean(measure_scan(np.abs(signal + noise) * mask, affine)[2])
    return means | {"thinning mm": -np.diff(list(means.values()))[0]}


def score_phantoms(blur_mm):
    """Return the worst error over thicknesses and sulcal widths, and the range of the measured thinning."""

    def measure_median(thickness_mm, gap_mm):
        return np.median(measure_phantom(*make_folded_phantom(thickness_mm, gap_mm, blur_mm)).thickness_mm)

    medians = {(mm, gap_mm): measure_median(mm, gap_mm) for mm in (1.5, 2, 2.5, 3, 4) for gap_mm in (0, 0.6, 2)}
    thinning = [medians[2.5, gap] - measure_median(2.5 - THINNING_MM, gap + 2 * THINNING_MM) for gap in (0, 0.6, 2)]
    error = max(abs(median - mm) for (mm, _), median in medians.items())
    return {"worst error mm": error, "min thinning mm": min(thinning), "max thinning mm": max(thinning)}


def main():
    parts = ("freesurfer", "perturbations", "thinning", "phantoms")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", type=Path, help="a directory with T1, freesurfer and parcels (.nii.gz), thickness.tsv")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    image = nib.load(arguments.case / "T1.nii.gz")
    data = image.get_fdata(dtype=np.float32)
    if {"freesurfer", "perturbations"} & set(arguments.parts):
        analysis, cortex, thickness = measure_scan(data, image.affine)
        print_scores("FreeSurfer", score_freesurfer(arguments.case, analysis, cortex, thickness))
        if "perturbations" in arguments.parts:
            print_scores("change of mean thickness, %", score_perturbations(data, image.affine, thickness))
    if "thinning" in arguments.parts:
        print_scores("simulated T1", score_thinning(arguments.case, image.affine))
    for blur_mm in (0, 0.5, 0.8) if "phantoms" in arguments.parts else ():
        print_scores(f"phantoms, blur {blur_mm} mm", score_phantoms(blur_mm))


if __name__ == "__main__":
    main()
