"""Partial-volume fractions: each voxel as a mixture of the means of a CSF, a GM and a WM class.

`features` is (channels, n) and `means` (3, channels, n or 1), both in units of the within-class scatter.
"""

import math
from collections.abc import Sequence

import numpy as np

from brainlvq.io.images.features import stack_features
from brainlvq.names import LESION
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.spatial.grids import resize_volumes, split_slabs
from brainlvq.threads import map_in_threads

FRACTION_STEPS = 255  # whole volumes of fractions are uint8, a quarter of the size of float32

_TISSUE_PAIRS = ((0, 1), (1, 2), (0, 2))  # CSF-GM, GM-WM and, along the ventricles, CSF-WM
_EQUAL_WEIGHT_CNR = 3.5  # the contrast-to-noise ratio at which scans and atlas weigh equally in the GM-WM balance
_MAX_COST_OFFSET, _BISECTION_STEPS = 4.0, 4
_DETAIL_BAND_MM = (0.7, 2.0)  # finer detail is mostly noise, and coarser detail survives a scanner's blur
_CSF_DETAIL_GAIN = 0.75  # the fraction of that detail that is added back at the CSF's border
_FULL_DETAIL_CNR = 12.0  # the contrast-to-noise ratio at which all of it is added back at the GM-WM border


def unmix_tissues(
    features: np.ndarray, means: Sequence[np.ndarray] | np.ndarray, prior_costs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (3, n) fractions of CSF, GM and WM of least cost, at most two of them in a voxel, and that cost.

    The cost of a mixture is half its squared distance from the voxel, plus the fraction-weighted `prior_costs`.

    >>> means = np.array([0.0, 10, 20]).reshape(3, 1, 1)
    >>> unmix_tissues(np.array([[0.0, 17.5]]), means, np.zeros((3, 2)))[0].round(3).tolist()
    [[1.0, 0.0], [0.0, 0.25], [0.0, 0.75]]
    """
    pure_costs = [0.5 * _sum_squares(features - mean) + cost for mean, cost in zip(means, prior_costs, strict=True)]
    costs, weights, curvatures = [], [], []
    for first, second in _TISSUE_PAIRS:
        # The cost along the segment between two means is a parabola through the two pure costs.
        curvature = 0.5 * _sum_squares(means[second] - means[first]) + np.float32(1e-9)
        descent = pure_costs[first] - pure_costs[second] + curvature
        weight = np.clip(descent / (2 * curvature), 0, 1)
        costs.append(pure_costs[first] + weight * (weight * curvature - descent))
        curvatures.append(curvature)
        weights.append(weight)
    # On one channel and with a flat prior, CSF with WM only ties with the other pairs.
    is_csf_wm = costs[2] < np.minimum(costs[0], costs[1]) - np.float32(0.01)
    # On FLAIR, GM with a little CSF looks like WM. A mixture that spans a longer range has a lower density.
    is_csf_gm = (costs[0] + np.log((1 + curvatures[0]) / (1 + curvatures[1])) / 2 < costs[1]) & ~is_csf_wm
    is_gm_wm = ~(is_csf_gm | is_csf_wm)
    fractions = np.empty((3, features.shape[1]), np.float32)
    fractions[0] = is_csf_gm * (1 - weights[0]) + is_csf_wm * (1 - weights[2])
    fractions[1] = is_csf_gm * weights[0] + is_gm_wm * (1 - weights[1])
    fractions[2] = is_gm_wm * weights[1] + is_csf_wm * weights[2]
    return fractions, np.minimum(np.minimum(costs[0], costs[1]), costs[2])


def attenuate_csf(features: np.ndarray, means: np.ndarray, zero: np.ndarray) -> np.ndarray:
    """Return each voxel's (channels, n) CSF signal, attenuated by the bone or flowing blood that shares the voxel.

    Those give no signal, so the voxel is resolved into CSF and GM alone, and the deficit is theirs. That takes two
    channels. `means` is (2 or 3, channels) here.
    """
    basis = (means[:2] - zero).T
    csf, grey = np.linalg.pinv(basis).astype(np.float32) @ (features - zero[:, None])
    return zero[:, None] + basis[:, :1] * np.clip(csf / np.maximum(1 - grey, 0.1), 0, 1)


def add_third_tissue(fractions: np.ndarray, features: np.ndarray, means: np.ndarray, sigma: float) -> np.ndarray:
    """Let large voxels hold all three tissues, by exchanging GM for the mixture of CSF and WM that is nearest to it.

    `sigma` is the prior standard deviation of the exchanged fraction.
    """
    span = means[2] - means[0]
    white = np.clip(_sum_products(means[1] - means[0], span) / (_sum_squares(span) + np.float32(1e-9)), 0.01, 0.99)
    difference = means[0] + white * span - means[1]
    residual = features - np.einsum("tn,tcn->cn", fractions, means)
    exchanged = _sum_products(residual, difference) / (_sum_squares(difference) + np.float32(sigma**-2))
    exchanged = np.clip(exchanged, -np.minimum(fractions[0] / (1 - white), fractions[2] / white), fractions[1])
    return fractions + np.stack([(1 - white) * exchanged, -exchanged, white * exchanged])


def compute_atlas_share(contrast_to_noise: float) -> float:
    """Return the atlas's weight in the balance between GM and WM, from 0 to 1.

    >>> compute_atlas_share(3.5), round(compute_atlas_share(7.0), 2)
    (0.5, 0.06)
    """
    return 1 / (1 + (contrast_to_noise / _EQUAL_WEIGHT_CNR) ** 4)


def fit_white_cost_offset(
    features: np.ndarray,
    means: Sequence[np.ndarray] | np.ndarray,
    costs: np.ndarray,
    expected: np.ndarray,
    contrast_to_noise: float,
) -> float:
    """Return the offset to WM's cost that moves the GM-WM balance toward that of the (3, n) `expected` tissues.

    Where the two means lie close together, a small error in them shifts much volume, always the same way.
    """

    def compute_white_fraction(offset: float) -> float:
        (csf, grey, white), _ = unmix_tissues(features, means, costs + np.array([[0], [0], [offset]], np.float32))
        is_tissue = np.maximum(grey, white) > csf
        return float(np.count_nonzero(is_tissue & (white > grey)) / (np.count_nonzero(is_tissue) + 1))

    observed, (_, grey, white) = compute_white_fraction(0), expected.sum(axis=1) + 1e-9
    target = observed + compute_atlas_share(contrast_to_noise) * (white / (grey + white) - observed)
    fractions, offset = {0.0: observed}, 0.0
    for step in _MAX_COST_OFFSET / 2.0 ** np.arange(1, 1 + _BISECTION_STEPS):
        offset += step * np.sign(fractions[offset] - target)
        fractions[offset] = compute_white_fraction(offset)
    offsets = sorted(fractions, reverse=True)
    return float(np.interp(target, [fractions[offset] for offset in offsets], offsets))


def restore_detail(volumes: np.ndarray, brain: Brain, contrast_to_noise: float) -> np.ndarray:
    """Return `Tissues.fractions` by unsharp masking of uint8 (2, x, y, z) `volumes` of tissue (GM + WM) and of WM."""
    fine_mm, coarse_mm = _DETAIL_BAND_MM
    grid = brain.grid.with_spacing(coarse_mm)
    # Resizing down and up adds a blur of about half a voxel each way.
    coarse = np.stack(
        map_in_threads(
            lambda volume: grid.smooth_volumes(resize_volumes(volume, grid.shape), coarse_mm * 0.85), volumes
        )
    )
    neighbour_weights = np.minimum(0.5 * (fine_mm / brain.grid.spacing) ** 2, 1 / 3)
    gains = np.array([[_CSF_DETAIL_GAIN], [min(contrast_to_noise / _FULL_DETAIL_CNR, 1)]], np.float32)
    fractions = np.zeros((LESION, len(brain.voxels)), np.float32)

    def sharpen_slab(slab: slice) -> None:
        first = slab.start * brain.grid.strides[0]
        rows = slice(*np.searchsorted(brain.voxels, [first, slab.stop * brain.grid.strides[0]]))
        voxels = brain.voxels[rows] - first
        original = stack_features(volumes[:, slab], voxels)
        fine = stack_features(_blur_slab(volumes, slab, neighbour_weights), voxels)
        detail = fine - stack_features(resize_volumes(coarse, brain.grid.shape, slab), voxels)
        tissue, white = np.clip(((original + fine) / 2 + gains * detail) / FRACTION_STEPS, 0, 1)
        white = np.minimum(white, tissue)
        fractions[:-1, rows] = 1 - tissue, tissue - white, white

    map_in_threads(sharpen_slab, split_slabs(brain.grid.shape))
    return fractions


def _blur_slab(volumes: np.ndarray, slab: slice, neighbour_weights: np.ndarray) -> np.ndarray:
    """Return a slab filtered by a three-tap kernel along each axis, whose outer taps are `neighbour_weights`."""
    padded = slice(max(slab.start - 1, 0), slab.stop + 1)
    result = volumes[:, padded].astype(np.float32)
    flat = result.reshape(-1)
    for axis, weight in enumerate(neighbour_weights, start=1):
        stride = math.prod(result.shape[axis + 1 :])
        flux = np.empty_like(flat)
        np.subtract(flat[stride:], flat[:-stride], out=flux[:-stride])
        flux.reshape(result.shape)[(slice(None),) * axis + (-1,)] = 0
        flux *= np.float32(weight)
        flat += flux
        flat[stride:] -= flux[:-stride]
    return result[:, slab.start - padded.start : slab.stop - padded.start]


def _sum_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("cn,cn->n", first, second)


def _sum_squares(vectors: np.ndarray) -> np.ndarray:
    return _sum_products(vectors, vectors)
