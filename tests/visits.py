"""Follow-up visits for tests: a phantom with another pose, scale, bias field and noise."""

from functools import cache

import numpy as np
from heads import add_head, make_volumes
from nibabel.affines import from_matvec
from phantoms import get_voxels, make_image, make_phantom, write_study
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brainlvq.segment.spatial.grids import Grid, transform_points

CENTRE_MM = np.array([0.0, -16.0, 4.0])
ROTATION = Rotation.from_rotvec([3, -2, 4], degrees=True).as_matrix()
_PLAQUE_VALUES = {"T1": 118, "T2": 140, "FLAIR": 180}


def map_to_follow_up(point):
    """Return the position of `point` after `simulate_follow_up`."""
    return ROTATION.T @ (np.asarray(point) - CENTRE_MM) + CENTRE_MM


def add_plaques(study, *spheres, contrasts=tuple(_PLAQUE_VALUES)):
    """Return `contrasts` of `study` with a plaque for each (x, y, z, radius) in mm."""
    points = Grid(study["T1"].shape, study["T1"].affine).compute_coordinates()
    depths = [radius - np.linalg.norm(points.T - centre, axis=-1).T for *centre, radius in spheres]
    fraction = np.clip(0.5 + np.max(depths, axis=0) / study["T1"].header.get_zooms()[0], 0, 1)
    arrays = {name: get_voxels(study[name]) * (1 - fraction) + _PLAQUE_VALUES[name] * fraction for name in contrasts}
    return {name: make_image(np.float32(array), study[name].affine) for name, array in arrays.items()}


@cache
def make_head():
    """Return the healthy phantom's T1 in a smooth skull, and each voxel's distance in mm from the brain."""
    scans, brain_mask = add_head(make_volumes(make_phantom()), noise=0)
    smoothed = ndimage.gaussian_filter(scans["T1"].data, 0.5)
    return {"T1": make_image(smoothed, scans["T1"].affine)}, ndimage.distance_transform_edt(~brain_mask, 3)


def simulate_follow_up(study, seed=1, scale=1.0, displace=None):
    """Resample `study`. `scale` multiplies all lengths, and `displace` gives the mm to each (3, ...) point's source."""
    rng, follow_up = np.random.default_rng(seed), {}
    for name, image in study.items():
        data = get_voxels(image)
        offsets = Grid(data.shape, image.affine).compute_coordinates(from_matvec(ROTATION, -ROTATION @ CENTRE_MM))
        points = offsets / scale + CENTRE_MM[:, None, None, None]
        indices = transform_points(np.linalg.inv(image.affine), points + (displace(points) if displace else 0))
        foreground = ndimage.map_coordinates(np.float32(data != 0), indices, order=1) > 0.5
        values = ndimage.map_coordinates(data, indices) * np.exp(offsets[0] / 900 - offsets[2] / 700)
        values = 1.3 * (values + rng.normal(0, 2, data.shape)) * foreground
        follow_up[name] = make_image(np.float32(values), image.affine)
    return follow_up


def write_visit(directory, study, names=None):
    write_study(directory, study, names or [name for name in study if name != "truth"])
    return directory
