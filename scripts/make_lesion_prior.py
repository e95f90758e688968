"""Derive the spatial priors of plaques and their mimics: make_lesion_prior.py MASK_DIRECTORY HEAD_DIRECTORY

MASK_DIRECTORY holds one binary lesion mask for each patient, rigidly aligned to MNI space. The plaque prior is their
average. HEAD_DIRECTORY holds the label maps of make_atlas.py, which give the choroid plexus. The other mimics' priors
follow from the atlas. See the NOTICE beside the atlas for the sources and their terms.
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage, optimize

from brainlvq.segment.lesions.priors import PRIOR_FILE
from brainlvq.segment.preprocessing.head_model import MENINGES
from brainlvq.segment.spatial.atlas import get_atlas_grid, load_atlas_maps, load_head_atlas
from brainlvq.segment.spatial.grids import interpolate_linear, transform_points
from brainlvq.segment.spatial.morphology import label_lesions
from brainlvq.segment.tissues.prior import sample_prior_at_points
from brainlvq.structures import get_structure_labels

SIGMA_MM = 3.0
CISTERN_WIDTH_MM = 10.0
AQUEDUCT_HALF_WIDTH_MM = 3.5  # with the central grey matter around it
FIT_SAMPLE_SIZE = 8000
PLEXUS_LABELS = (136, 137, 163, 164)
LANDMARK_LABELS = get_structure_labels("thalamus", "caudate", "putamen", "hippocampus", "amygdala")


def load_lesion_voxels(path):
    """Return the (3, n) coordinates in mm of a mask's voxels, and their (n,) weights.

    A lesion counts by the square root of its volume, so that confluent plaques do not outweigh all small ones.
    """
    image = nib.load(path)
    mask = np.asarray(image.dataobj) > 0
    numbers = label_lesions(mask)[0][mask]
    return transform_points(image.affine, np.array(np.nonzero(mask))), np.bincount(numbers)[numbers] ** -0.5


def scale_to_atlas(points, weights, grid):
    """Return `points` under the scaling and translation that best fit them to the atlas's white matter.

    Rigid alignment leaves a brain about a tenth smaller than the template along each axis.
    """
    white = grid.smooth_volumes(load_atlas_maps("wm"), 1)
    sample = points[:, np.random.default_rng(0).choice(len(weights), FIT_SAMPLE_SIZE, p=weights / weights.sum())]

    def move_points(coordinates, parameters):
        return coordinates * (1 + parameters[:3, None] / 50) + parameters[3:, None]

    def compute_cost(parameters):
        indices = transform_points(np.linalg.inv(grid.affine), move_points(sample, parameters))
        return -np.log(0.05 + interpolate_linear(white, indices)).mean()

    return move_points(points, optimize.minimize(compute_cost, np.zeros(6), method="Powell").x)


def compute_plaque_prior(paths, grid):
    points, weights = map(np.hstack, zip(*map(load_lesion_voxels, paths), strict=True))
    return estimate_density(scale_to_atlas(points, weights, grid), weights, grid)


def compute_plexus_prior(paths, grid):
    """Return the density of choroid plexus, after an affine fit of each head's deep grey centroids to the atlas's."""
    atlas_points = grid.compute_coordinates().reshape(3, -1)
    atlas_labels = sample_prior_at_points(atlas_points).get_expected_structures(np.arange(atlas_points.shape[1]))
    targets = np.array([atlas_points[:, atlas_labels == label].mean(axis=1) for label in LANDMARK_LABELS])
    points = []
    for path in paths:
        labels = np.asarray(nib.load(path).dataobj)
        centroids = [[*np.argwhere(labels == label).mean(axis=0), 1] for label in LANDMARK_LABELS]
        affine = np.linalg.lstsq(centroids, targets)[0].T
        points.append(transform_points(affine, np.array(np.nonzero(np.isin(labels, PLEXUS_LABELS)))))
    return np.square(2 * estimate_density(np.hstack(points), None, grid))  # squared, to spare the trigone's wall


def estimate_density(points, weights, grid):
    """Return the mirrored and smoothed density of (3, n) `points` in mm, relative to its maximum."""
    indices = np.rint(transform_points(np.linalg.inv(grid.affine), points)).astype(int)
    voxels = np.ravel_multi_index(indices, grid.shape, mode="clip")
    density = np.bincount(voxels, weights, np.prod(grid.shape)).reshape(grid.shape)
    density = grid.smooth_volumes(density + density[::-1], SIGMA_MM)
    return density / density.max()


def compute_mimic_priors(grid):
    """Return the priors of the lateral ventricles' lining, of flow around the brainstem and of its central grey.

    They reach 1 a few mm inside the tissue, because a bright mimic draws the atlas's tissue over itself.
    """
    grey, white, brainstem, ventricles = load_atlas_maps("gm", "wm", "brainstem", "ventricles")
    is_near_brainstem = ndimage.distance_transform_edt(brainstem < 0.5, grid.spacing) < CISTERN_WIDTH_MM
    is_midline = np.abs(grid.compute_coordinates()[0]) < AQUEDUCT_HALF_WIDTH_MM
    cisterns = (1 - grey - white) * is_near_brainstem
    flow, central_grey = grid.smooth_volumes(np.stack([cisterns, brainstem * is_midline]), SIGMA_MM) / 0.3
    return grid.smooth_volumes(ventricles, 4) / 0.1, flow, central_grey


def compute_sinus_prior(grid):
    """Return the regional probability of dura and venous sinuses, which enhance in every brain."""
    probabilities, head_grid = load_head_atlas(is_coarse=False)
    sinus = head_grid.smooth_volumes(probabilities[None, ..., MENINGES] / 255, 2 * SIGMA_MM)
    return interpolate_linear(sinus, grid.compute_coordinates(np.linalg.inv(head_grid.affine)))[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mask_directory", type=Path)
    parser.add_argument("head_directory", type=Path)
    masks, heads = (sorted(directory.glob("*.nii.gz")) for directory in vars(parser.parse_args()).values())
    grid = get_atlas_grid()
    mimics = [*compute_mimic_priors(grid), compute_plexus_prior(heads, grid), compute_sinus_prior(grid)]
    priors = np.clip([compute_plaque_prior(masks, grid), *mimics], 0, 1)
    # Square roots keep the precision of small priors in a byte.
    np.savez_compressed(PRIOR_FILE, square_roots=np.rint(255 * np.sqrt(priors)).astype(np.uint8), affine=grid.affine)


if __name__ == "__main__":
    main()
