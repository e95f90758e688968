"""Plaque detection: at each local maximum of FLAIR, plaque competes with normal tissue and with its mimics.

A maximum has two features, both relative to the maxima in this scan's own cortex, which makes them independent of
contrast, noise and voxel size: its intensity, and its prominence above the voxels around it. Ventricular lining, flow
and vessels are as bright as plaques and share their prototypes. They differ in spatial prior, and EM estimates how
frequent each is in this scan.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from brainlvq.segment.lesions.flair import FLUID_CONTRAST, Flair
from brainlvq.segment.lesions.priors import LesionInputs, find_nearest_voxels, sample_lesion_priors
from brainlvq.segment.lesions.prototypes import (
    blend_prototypes,
    compute_joint_densities,
    compute_likelihood,
    mix_codebooks,
)
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, resize_volumes, transform_points
from brainlvq.segment.spatial.morphology import dilate_mm
from brainlvq.segment.spatial.statistics import estimate_robust_sd
from brainlvq.segment.tissues.codebook import ClassCodebook, train_class_codebook
from brainlvq.settings import Settings

THICK_SLICE_MM = 4.0  # from this spacing on, each slice is analysed in its own plane

# A narrower kernel averages nothing, and noise then raises the cortex's maxima. A wider one erases a 3 mm plaque.
_NOISE_SIGMA_VOXELS, _NOISE_SIGMA_BOUNDS_MM = 0.55, (0.8, 1.1)
_LINING_MM = 2.9  # the pial surface, the ependyma and the septum lie this near to fluid
_MIN_CONTRAST = 0.02
_LATTICE_MM, _MIN_PLATEAU_CONTRAST = 5.0, 0.35
_SHELL_RADII_MM = (2.3, 3.5, 6.0)
_FLUID_ONSETS, _FLUID_RANGE = np.array([[-0.15], [-0.1]]), 0.3  # of the darkest contrast on the inner and outer shell
_MIRROR_TOLERANCE_MM = 2.0
_NEUTRAL_ASYMMETRY = 2.0  # SDs at which the other hemisphere neither supports nor contradicts a plaque
_PLAQUE_PRIOR_WITHOUT_ATLAS = 0.2
_NUCLEUS_INTENSITIES, _INFRATENTORIAL_WHITE_FRACTIONS = (1.5, 4.0), (0.0, 0.5)
_REGIONAL_SIGMA_MM = 8.0
_MIN_LEVEL_SD, _MIN_PROMINENCE_SD = 0.03, 0.1
_COMPRESSION_SD = 4.0  # the intensity feature is linear up to about this, and logarithmic beyond
_FEATURE_BOUNDS = np.array([[-6, -2], [6, 7]], np.float32)[..., None]
_MAX_NORMAL_INTENSITY = 5.0  # SDs: no brighter maximum is an example of normal tissue
_MAX_INTENSITIES = np.array([[2.0], [_MAX_NORMAL_INTENSITY]])  # of WM, which cortex outshines, and of other tissue
_CODEBOOK_SIZE = 4
# A faint spot, a bright spot and a confluent plaque. They count as this many examples beside the scan's own.
_INITIAL_CODEBOOK = ClassCodebook(np.array([[0.5, 5.0], [3.0, 3.5], [4.2, 1.0]]), np.full(3, 1 / 3))
_INITIAL_EXAMPLE_COUNT = 20
# For plaque, lining and flow: the prior odds against normal tissue where the spatial prior is 1, and the number of
# maxima that this estimate is worth. Every brain has a lining, whereas plaques and flow vary widely.
_PRIOR_RATES = np.array([0.02, 0.3, 0.05])
_PRIOR_COUNTS = np.array([5, 100, 5])
_EM_STEPS = 5


@dataclass(frozen=True)
class Peaks:
    """The local maxima of a FLAIR. Each array has shape (n,), and intensities are contrasts as in `Flair`."""

    voxels: np.ndarray  # flat indices
    levels: np.ndarray
    prototype_levels: np.ndarray  # of the plaque prototypes, blended by the maximum's memberships
    cortex_levels: np.ndarray  # of the cortex's maxima in that region
    log_odds: np.ndarray  # of plaque against all other classes


@dataclass(frozen=True)
class _PeakContext:
    """What surrounds each maximum. The last axis of each array has length n."""

    voxels: np.ndarray
    grid: Grid
    tissue_priors: np.ndarray  # of non-tissue, GM and WM
    lesion_priors: np.ndarray  # of plaque, lining, flow, central grey and choroid plexus
    fluid: np.ndarray  # from 0 to 1, on the inner and on the outer shell
    asymmetry: np.ndarray  # above the other hemisphere, in SDs from 0 to 5
    intensity: np.ndarray  # above the cortex's maxima, in SDs
    width: np.ndarray  # how far most of the inner shell is above the darker cortex, in SDs


def detect_plaques(flair: Flair, inputs: LesionInputs, excluded: np.ndarray | None, settings: Settings) -> Peaks | None:
    """Classify the maxima of `flair` outside the mask `excluded`. Return None where there are none."""
    grid = flair.grid
    image = grid.smooth_volumes(
        flair.contrast, np.clip(_NOISE_SIGMA_VOXELS * np.median(grid.spacing), *_NOISE_SIGMA_BOUNDS_MM)
    )
    is_eligible = ~dilate_mm(flair.contrast < FLUID_CONTRAST, grid, _LINING_MM)
    voxels = _find_candidates(image * (is_eligible if excluded is None else is_eligible & ~excluded), grid)
    if not len(voxels):
        return None
    levels, points = image.take(voxels), grid.get_coordinates(voxels)
    shells = np.stack([_sample_shell(image, grid, points, radius) for radius in _SHELL_RADII_MM])
    tissue_priors = inputs.get_tissue_priors(voxels, grid)
    is_cortex = tissue_priors[1] >= min(0.7, np.quantile(tissue_priors[1], 0.8))
    cortex_level, level_sd = _estimate_location_and_scale(levels[is_cortex], _MIN_LEVEL_SD)

    fluid = np.clip((_FLUID_ONSETS - shells[[0, -1]].min(axis=1)) / _FLUID_RANGE, 0, 1)
    expected_levels, asymmetry = np.full(len(voxels), cortex_level), np.full(len(voxels), _NEUTRAL_ASYMMETRY)
    lesion_priors = np.stack(np.broadcast_arrays(_PLAQUE_PRIOR_WITHOUT_ATLAS, fluid[1], 0, 0, 0))
    if (transform := inputs.anatomy.transform) is not None:
        template_points = transform.to_template(points)
        lesion_priors = sample_lesion_priors(template_points, ("plaque", "lining", "flow", "central grey", "plexus"))
        weights = tissue_priors[1] ** 2 * (np.abs(levels - cortex_level) < _MAX_NORMAL_INTENSITY * level_sd)
        expected_levels += np.maximum(_average_regionally(levels - cortex_level, weights, template_points), 0)
        mirrored = transform.from_template(template_points * np.array([[-1], [1], [1]]))
        asymmetry = (levels - _sample_shell(image, grid, mirrored, _MIRROR_TOLERANCE_MM).max(axis=0)) / level_sd
    width = np.maximum((np.quantile(shells[0], 0.6, axis=0) - cortex_level) / level_sd + 1, 0)
    intensity = _COMPRESSION_SD * np.arcsinh((levels - expected_levels) / (level_sd * _COMPRESSION_SD))
    context = _PeakContext(voxels, grid, tissue_priors, lesion_priors, fluid, asymmetry.clip(0, 5), intensity, width)

    prominence = _compute_prominence(levels, shells, level_sd)
    prominence_median, prominence_sd = _estimate_location_and_scale(prominence[is_cortex], _MIN_PROMINENCE_SD)
    features = np.clip([intensity, (prominence - prominence_median) / prominence_sd], *_FEATURE_BOUNDS).astype("f4")
    log_odds, codebook = _classify_peaks(features, *_compute_class_priors(context, inputs), settings)
    prototype_offsets = level_sd * _COMPRESSION_SD * np.sinh(blend_prototypes(codebook, features)[0] / _COMPRESSION_SD)
    return Peaks(voxels, levels, expected_levels + prototype_offsets, expected_levels, log_odds)


def _compute_class_priors(context: _PeakContext, inputs: LesionInputs) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, n) priors of WM and other normal tissue, and the (3, n) priors of plaque, lining and flow.

    The small constants keep every class possible where the atlas is misregistered.
    """
    voxels, grid, (inner_fluid, outer_fluid) = context.voxels, context.grid, context.fluid
    (non_tissue, _, white), (plaque, lining, flow, central_grey, plexus) = context.tissue_priors, context.lesion_priors
    # The atlas shows none of the nuclei in the brainstem and the cerebellum, which are about as bright as cortex.
    white_fractions = np.interp(context.intensity, _NUCLEUS_INTENSITIES, _INFRATENTORIAL_WHITE_FRACTIONS)
    white = white * np.where(inputs.is_nearest_class("cerebral WM", voxels, grid), 1, white_fractions)
    plaque = (plaque + 0.01) * (white + 0.02) ** 0.7 * np.exp((context.asymmetry.clip(max=3) - _NEUTRAL_ASYMMETRY) / 2)

    vessel = np.maximum(non_tissue * np.maximum(non_tissue**2, inner_fluid), 0.02 * outer_fluid) * (1 - lining)
    # Flowing CSF is still dark on T1. Without a T1, fluid nearby is the only sign of it.
    csf_fraction = inputs.estimate_t1_csf_fraction(grid.get_coordinates(voxels))
    in_fluid = np.maximum(outer_fluid, 0.4) if csf_fraction is None else np.clip((csf_fraction - 0.4) / 0.3, 0, 1)
    flow = np.max([vessel, flow * in_fluid, np.maximum(flow, central_grey) * np.exp(-context.asymmetry)], axis=0)

    # A lining is thin, except at the choroid plexus, and borders a ventricle, which may be wider than the atlas's.
    lining = np.maximum(lining, inputs.is_nearest_class("ventricles", voxels, grid) * outer_fluid)
    lining = np.maximum(lining * (0.3 + 0.7 * outer_fluid) * np.exp(-1.5 * context.width), plexus)
    normal_white = 0.95 * white * (1 - inner_fluid)
    return np.stack([normal_white, 1 - normal_white]), np.stack([plaque, lining, flow])


def _classify_peaks(
    features: np.ndarray, normal_priors: np.ndarray, bright_priors: np.ndarray, settings: Settings
) -> tuple[np.ndarray, ClassCodebook]:
    """Return the log odds of plaque, which is the first of the `bright_priors`, and the plaque codebook."""
    # The first pass assumes a heavy lesion load, so that no plaque trains a normal class.
    rates = np.array([0.3, *_PRIOR_RATES[1:]])
    bright = compute_likelihood(_INITIAL_CODEBOOK, features) * bright_priors * rates[:, None]
    normal = compute_likelihood(ClassCodebook(np.zeros((1, len(features))), np.ones(1)), features)
    posteriors = bright / (bright.sum(axis=0) + normal)

    weights = normal_priors**2 * (1 - posteriors.sum(axis=0)) * (features[0] < _MAX_INTENSITIES)
    codebooks = [train_class_codebook(features, row, _CODEBOOK_SIZE, settings) for row in weights]
    normal = compute_joint_densities(features, codebooks, normal_priors).sum(axis=0)
    initial_weight = _INITIAL_EXAMPLE_COUNT / (_INITIAL_EXAMPLE_COUNT + posteriors[0].sum())
    codebook = train_class_codebook(features, posteriors[0], _CODEBOOK_SIZE, settings)
    codebook = mix_codebooks(codebook, _INITIAL_CODEBOOK, initial_weight)

    likelihood, rates = compute_likelihood(codebook, features), _PRIOR_RATES
    for _ in range(_EM_STEPS):
        bright = likelihood * bright_priors * rates[:, None]
        posteriors = bright / (bright.sum(axis=0) + normal)
        exposures = bright_priors @ (1 - posteriors.sum(axis=0))
        rates = (posteriors.sum(axis=1) + _PRIOR_COUNTS) / (exposures + _PRIOR_COUNTS / _PRIOR_RATES)
    return np.log(bright[0] / (normal + bright[1:].sum(axis=0))), codebook


def _find_candidates(image: np.ndarray, grid: Grid) -> np.ndarray:
    maxima = _find_local_maxima(image, grid)
    return np.union1d(maxima, _sample_plateaus(image, maxima, grid)) if len(maxima) else maxima


def _find_local_maxima(image: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the flat voxels that no neighbour exceeds. A plateau yields one for every 2 mm."""
    is_maximum, directions = image > _MIN_CONTRAST, _list_directions(grid)
    for axis in np.flatnonzero(directions.any(axis=1)):
        lower, upper = ((*(slice(None),) * axis, part) for part in (slice(None, -1), slice(1, None)))
        is_maximum[lower] &= image[lower] >= image[upper]
        is_maximum[upper] &= image[upper] >= image[lower]
    voxels = np.flatnonzero(is_maximum)
    for offset in np.array(grid.strides) @ directions:
        voxels = voxels[image.take(voxels) >= image.take(voxels + offset, mode="clip")]
    return voxels[np.unique(grid.map_indices(grid.with_spacing(2), voxels), return_index=True)[1]]


def _sample_plateaus(image: np.ndarray, maxima: np.ndarray, grid: Grid) -> np.ndarray:
    """Return a lattice of flat voxels where `image` is far above its median maximum, but too smooth to have any."""
    lattice = grid.with_spacing(_LATTICE_MM)
    is_plateau = resize_volumes(image, lattice.shape) > np.median(image.take(maxima)) + _MIN_PLATEAU_CONTRAST
    is_plateau.flat[grid.map_indices(lattice, maxima)] = False
    voxels = lattice.map_indices(grid, np.flatnonzero(is_plateau))
    return voxels[image.take(voxels) > _MIN_CONTRAST]


def get_thin_axes(grid: Grid) -> np.ndarray:
    """Return whether neighbours along each axis can show the same small lesion. At least two axes can."""
    spacing = np.where(np.array(grid.shape) > 1, grid.spacing, np.inf)
    return (spacing < THICK_SLICE_MM) | (spacing <= np.median(spacing) * 1.01)


def _list_directions(grid: Grid) -> np.ndarray:
    """Return the (3, n) steps to a voxel's 26 neighbours, or to the 8 in its plane where slices are thick."""
    steps = product(*((-1, 0, 1) if is_thin else (0,) for is_thin in get_thin_axes(grid)))
    return np.array([step for step in steps if any(step)]).T


def _sample_shell(image: np.ndarray, grid: Grid, points: np.ndarray, radius_mm: float) -> np.ndarray:
    """Return the (directions, n) values of `image` at `radius_mm` from (3, n) world `points`."""
    directions = _list_directions(grid)
    offsets = directions * radius_mm / np.linalg.norm(directions, axis=0) / grid.spacing[:, None]
    indices = transform_points(np.linalg.inv(grid.affine), points)
    # Each point's directions are adjacent in memory, which keeps the look-ups in cache.
    return interpolate_linear(image[None], indices[..., None] + offsets[:, None].astype(np.float32))[0].T


def _compute_prominence(levels: np.ndarray, shells: np.ndarray, level_sd: float) -> np.ndarray:
    """Return the log height of each maximum above its best shell, in SDs of that shell.

    A sheet such as the cortex crosses the shell and raises its SD, so only a compact lesion is prominent.
    """
    ratios = (levels - shells.mean(axis=1)) / (shells.std(axis=1) + 0.15 * level_sd)
    return np.log1p(np.max(ratios / (np.array(_SHELL_RADII_MM)[:, None] / _SHELL_RADII_MM[0]) ** 0.3, axis=0).clip(0))


def _estimate_location_and_scale(values: np.ndarray, min_sd: float) -> tuple[float, float]:
    median = float(np.median(values))
    return median, max(float(estimate_robust_sd(values - median)), min_sd)


def _average_regionally(values: np.ndarray, weights: np.ndarray, template_points: np.ndarray) -> np.ndarray:
    """Return the weighted local mean of `values` over both hemispheres. Limbic cortex is brighter than the rest."""
    grid = Grid((20, 48, 42), np.array([[4.0, 0, 0, 2], [0, 4, 0, -112], [0, 0, 4, -78], [0, 0, 0, 1]]))
    voxels = find_nearest_voxels(np.vstack([np.abs(template_points[0]), template_points[1:]]), grid)
    sums = smooth_point_values(np.stack([values * weights, weights]), voxels, grid, _REGIONAL_SIGMA_MM)
    value_sums, weight_sums = sums.reshape(2, -1)[:, voxels]
    return value_sums / (weight_sums + 0.1 * np.median(weight_sums) + 1e-9)


def smooth_point_values(values: np.ndarray, voxels: np.ndarray, grid: Grid, sigma_mm: float) -> np.ndarray:
    """Return (k, x, y, z) Gaussian kernel sums of (k, n) `values` at the flat `voxels` of `grid`."""
    sums = np.zeros((len(values), *grid.shape), np.float32)
    for volume, row in zip(sums, values, strict=True):
        np.add.at(volume.reshape(-1), voxels, row.astype(np.float32))
    return grid.smooth_volumes(sums, sigma_mm)
