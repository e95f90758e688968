"""Inserting lesions into a phantom."""

import nibabel as nib
import numpy as np
from phantoms import CHANNELS, compute_dice, get_voxels, make_image
from scipy import ndimage

from brainlvq import segment_volume

FINE = (1, 1, 1)
OEDEMA = {"T1": 118, "T2": 150, "FLAIR": 185, "truth": 4}


def select_scans(study, names):
    return {name.lower(): study[name] for name in names}


def get_lesion_mask(result):
    return get_voxels(result.labels) == 4


def compute_lesion_dice(study, names=CHANNELS):
    return compute_dice(get_lesion_mask(segment_volume(**select_scans(study, names))), get_voxels(study["truth"]) == 4)


def compute_coordinates(image):
    return nib.affines.apply_affine(image.affine, np.moveaxis(np.indices(image.shape), 0, -1))


def make_ball(study, centre_mm, radius_mm):
    distances = np.linalg.norm(compute_coordinates(study["truth"]) - centre_mm, axis=-1)
    return (distances <= radius_mm) & (get_voxels(study["truth"]) > 0)


def transform_study(study, transform):
    """Return `study` with `transform(name, array)` in place of each array."""
    return {
        name: make_image(transform(name, get_voxels(image)).astype(get_voxels(image).dtype), image.affine)
        for name, image in study.items()
    }


def paint_region(study, mask, values):
    """Set `mask` to `values[name]` in the images that `values` names."""
    return transform_study(study, lambda name, array: np.where(mask, values.get(name, array), array))


def measure_tissue_values(study, label):
    mask = ndimage.binary_erosion(get_voxels(study["truth"]) == label)
    return {name: np.median(get_voxels(study[name])[mask]) for name in CHANNELS}


def paint_relative(study, mask, factors):
    """Set `mask` to `factors` times each scan's median, as a lesion."""
    is_brain = get_voxels(study["truth"]) > 0
    values = {name: factor * np.median(get_voxels(study[name])[is_brain]) for name, factor in factors.items()}
    return paint_region(study, mask, values | {"truth": 4})


def add_post_contrast(study, enhancing):
    """Add a T1c of its own scale, bias field and noise, in which the mask `enhancing` enhances."""
    t1, is_brain = get_voxels(study["T1"]), get_voxels(study["truth"]) > 0
    bias_field = 1 + compute_coordinates(study["T1"])[..., 1] / 800
    values = np.where(enhancing, 260, t1) + np.random.default_rng(1).normal(0, 5, t1.shape)
    return study | {"T1c": make_image((3 * values * bias_field * is_brain).astype(np.float32), study["T1"].affine)}
