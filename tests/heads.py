"""Unstripped heads for tests: a skull, scalp, eyes and neck drawn around a stripped study."""

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from brainlvq.io.images.volume import Volume

# Intensities as shares of the brain's median, on T1, T2 and FLAIR.
_TISSUES = {
    "csf": (0.25, 2.2, 0.15),
    "bone": (0.08, 0.08, 0.08),
    "marrow": (1.1, 0.8, 0.7),
    "muscle": (0.8, 0.45, 0.55),
    "fat": (1.9, 1.4, 1.3),
}
_LAYERS_MM = {"fat": 17, "muscle": 12.5, "bone": 9.5, "marrow": 7, "inner bone": 4.5, "csf": 1.5}
_COLUMNS = {"T1": 0, "T2": 1, "FLAIR": 2}


def make_volumes(study):
    """The scans of a `phantom` as loaded Volumes."""
    return {name: Volume(np.array(study[name].dataobj, np.float32), study[name].affine, name) for name in _COLUMNS}


def add_head(volumes, noise=0.03, neck_mm=60):
    """Stripped Volumes put in a head, on a larger grid with Rician noise. Returns them and the true brain mask."""
    first = next(iter(volumes.values()))
    before, after = (np.ceil(np.divide(mm, first.spacing)).astype(int) for mm in ([24, 24, neck_mm], [24, 30, 24]))
    padded = {name: np.pad(volume.data, np.column_stack([before, after])) for name, volume in volumes.items()}
    affine = first.affine @ from_matvec(np.eye(3), -before)
    brain = ndimage.binary_fill_holes(next(iter(padded.values())) != 0)
    parts, rng, heads = _build_head_parts(brain, affine, first.spacing), np.random.default_rng(0), {}
    for name, data in padded.items():
        level, head = np.median(data[brain]), np.zeros_like(data)
        for tissue, region in parts:
            head[region] = level * _TISSUES[tissue][_COLUMNS[name]]
        real, imaginary = rng.normal(0, noise * level, (2, *data.shape))
        heads[name] = Volume(np.hypot(np.where(brain, data, head) + real, imaginary).astype(np.float32), affine, name)
    return heads, brain


def _build_head_parts(brain, affine, spacing):
    """(tissue, region) in the order of drawing."""
    height = ndimage.distance_transform_edt(~brain, spacing)
    x, y, z = np.moveaxis(apply_affine(affine, np.moveaxis(np.indices(brain.shape), 0, -1)), -1, 0)
    x, y, z = x - x[brain].mean(), y - y[brain].max(), z - z[brain].mean()
    neck = np.hypot(x / 62, (y + 85) / 80) + (z > -10)
    eyes = np.sqrt((np.abs(x) - 32) ** 2 + (y + 8) ** 2 + (z + 45) ** 2)
    layers = [(tissue.split()[-1], height <= mm) for tissue, mm in _LAYERS_MM.items()]
    orbits = [("fat", (eyes < 22) & (height > 3)), ("csf", (eyes < 12) & (height > 6))]
    return [layers[0], ("fat", neck < 1), ("muscle", neck < 0.9), *layers[1:], *orbits]
