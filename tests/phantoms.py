"""Small simulated studies for tests: the sample data on a coarser grid, with three different side lengths."""

from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

SAMPLE_DATA = Path(__file__).parents[1] / "sample_data"
CHANNELS = ("T1", "T2", "FLAIR")
MARKER_MM = (-26.0, -12.0, 32.0)  # in the white matter of the left hemisphere
MARKER_RADIUS_MM = 9.0
_MARKER_VALUES = {"T1": 118, "T2": 140, "FLAIR": 185, "truth": 4}


def make_phantom(kind="healthy", *, block=(2, 2, 2), marker=False, noise=0.0, seed=0):
    """Return new nibabel images {"T1", "T2", "FLAIR", "truth"}: stripped, RAS, float32 with a uint8 truth.

    kind: "healthy", "ms" or "tumour" (left frontal). Each has its own anatomy.
    block: how many 1.5 mm sample voxels make one voxel; the default gives 52 x 62 x 54 voxels of 3 mm.
    marker: add one round lesion at MARKER_MM.
    noise: add Gaussian noise of this standard deviation, from `seed`. WM is about 170 on T1.
    """
    arrays, affine = _downsample_study(kind, tuple(block))
    arrays = {name: array.copy() for name, array in arrays.items()}
    brain = arrays["truth"] > 0
    if marker:
        positions = nib.affines.apply_affine(affine, np.moveaxis(np.indices(brain.shape), 0, -1))
        ball = np.linalg.norm(positions - MARKER_MM, axis=-1) <= MARKER_RADIUS_MM
        for name, value in _MARKER_VALUES.items():
            arrays[name][ball] = value
    rng = np.random.default_rng(seed)
    for name in CHANNELS if noise else ():
        arrays[name][brain] += rng.normal(0, noise, brain.sum())
    return {name: make_image(array, affine) for name, array in arrays.items()}


def make_image(array, affine):
    """Return a NIfTI image in mm with the same qform and sform."""
    image = nib.Nifti1Image(array, affine)
    image.set_qform(affine, "scanner")
    image.set_sform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    return image


def get_voxels(image):
    return np.asarray(image.dataobj)


def get_scan_keywords(study):
    """Return a study's scans as keyword arguments of `segment_volume`."""
    return {name.lower(): image for name, image in study.items() if name != "truth"}


def analyze_study(study=None, **keywords):
    """Return the internal StudyAnalysis for the arguments of `segment_volume`."""
    from brainlvq import Settings
    from brainlvq.io.discovery.search import find_study
    from brainlvq.names import ROLES
    from brainlvq.workflows.study import segment_study

    sources = {role: keywords.pop(role.lower(), None) for role in ROLES}
    return segment_study(find_study(study, sources), Settings(**keywords))


def write_study(directory, study=None, names=CHANNELS):
    """Save `names` of a study (by default the healthy phantom) as DIRECTORY/NAME.nii.gz, and return {name: path}."""
    study = study or make_phantom()
    Path(directory).mkdir(parents=True, exist_ok=True)
    paths = {name: Path(directory) / f"{name}.nii.gz" for name in names}
    for name, path in paths.items():
        study[name].to_filename(path)
    return paths


def read_files(directory):
    """Return the content of each visible file in `directory` itself, by name."""
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*") if path.is_file()}


def reorient_image(image, axes):
    """Return the same anatomy in another storage order, such as "LPS", or "PSL" for sagittal slices."""
    reoriented = image.as_reoriented(ornt_transform(io_orientation(image.affine), axcodes2ornt(tuple(axes))))
    return make_image(np.array(reoriented.dataobj), reoriented.affine)


def compute_dice(first, second):
    """Return the Dice coefficient of two boolean arrays."""
    return 2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second))


@cache
def _downsample_study(kind, block):
    images = {name: nib.load(SAMPLE_DATA / kind / f"{name}.nii.gz") for name in (*CHANNELS, "truth")}
    fine = get_voxels(images["truth"])
    counts = np.stack([_sum_blocks(fine == label, block) for label in range(5)])
    inside = counts[1:].sum(axis=0)
    truth = np.where(inside > counts[0], counts[1:].argmax(axis=0) + 1, 0).astype(np.uint8)
    arrays = {
        name: _sum_blocks(get_voxels(images[name]), block) / np.maximum(inside, 1) * (truth > 0) for name in CHANNELS
    }
    to_fine = nib.affines.from_matvec(np.diag(block).astype(float), (np.array(block) - 1) / 2)
    return {**arrays, "truth": truth}, images["truth"].affine @ to_fine


def _sum_blocks(array, block):
    (x, y, z), (i, j, k) = np.array(array.shape) // block, block
    return array[: x * i, : y * j, : z * k].reshape(x, i, y, j, z, k).sum(axis=(1, 3, 5), dtype=np.float32)
