"""The whole-head model: a codebook of the head's intensities, explained by the classes of a deformable atlas.

Each class is a mixture of the prototypes. EM estimates the mixture weights, and alternates with Gauss-Newton steps of
the atlas's transform on the same likelihood. Nothing is assumed about the contrast or about skull stripping.
"""

from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter

import numpy as np
from nibabel.affines import from_matvec

from brainlvq.algorithms import split_prototypes
from brainlvq.io.images.features import stack_features
from brainlvq.names import T2
from brainlvq.segment.preprocessing.bias import fit_gain
from brainlvq.segment.preprocessing.head import Head
from brainlvq.segment.spatial.affine import build_pitch_rotation, solve_affine_step
from brainlvq.segment.spatial.atlas import Transform, load_head_atlas
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, resize_volumes, transform_points
from brainlvq.segment.spatial.morphology import dilate_mask, grow_competing_regions
from brainlvq.segment.spatial.statistics import sample_stratified
from brainlvq.threads import map_in_threads, run_in_background

BACKGROUND, SCALP, BONE, MARROW, MENINGES, CSF, GM, WM = range(8)  # from MENINGES on, they are intracranial
_CLASS_COUNT = 8
_IS_INTRACRANIAL = (np.arange(_CLASS_COUNT) >= MENINGES).astype(np.float32)
_PROTOTYPE_COUNT = 24
_BLANK = _PROTOTYPE_COUNT  # the code of a voxel that no channel shows
_OUTLIER_FRACTION = 0.05  # bounds the influence of tumours and artefacts on the transform

_CRANIUM_HEIGHT_MM = 130
_CRANIUM_RADIUS_MM = 120  # encloses the scalp and some air, but not the shoulders
_ATLAS_CENTRE = np.array([0, -19, 18])
_START_SHRINKAGE = 1.08  # of the atlas in the study, before the fit near the cavity
_MIN_REVERSAL_GAIN = 0.03  # in nats
_ATLAS_SCALE = 1.1  # the MNI template is this much longer than an average head
_START_PITCHES_DEGREES = (-25, 25)
_START_SHIFTS_MM = (-30, 30)
_SHAPE_REGULARIZATION = 0.02
_MOMENTUM = 0.55
_NODE_SPACING_MM = 8.0
_WARP_LEVELS = ((14, 3), (12, 2), (10, 0))  # in mm: the sigma that pools the gradients, and the atlas's blur
_WARP_STEPS = 2
_WARP_SAMPLE_SIZE = 20_000


@dataclass(frozen=True)
class HeadModel:
    """One state of the fit."""

    transform: Transform
    counts: np.ndarray  # (codes, classes): the expected number of sampled voxels with each code in each class
    information: float = 0.0  # the mean log likelihood ratio against no anatomy, in nats
    outside_fraction: float = 0.0  # of the voxels with signal, those that lie clearly outside the cranial cavity
    non_brain: np.ndarray | None = None  # on the head's grid, once deformed: P(skull or meninges | not CSF)

    @property
    def likelihoods(self) -> np.ndarray:
        """P(code | class) / P(code), with the shape of `counts`."""
        marginal = self.counts.sum(axis=1) / self.counts.sum()
        ratio = self.counts / self.counts.sum(axis=0) / marginal[:, None]
        return ((1 - _OUTLIER_FRACTION) * ratio + _OUTLIER_FRACTION).astype(np.float32)

    def compute_overlap(self, first_class: int, second_class: int) -> float:
        """Return the overlap of two classes' intensity distributions, from 0 (disjoint) to 1 (identical)."""
        weights = self.counts / self.counts.sum(axis=0)
        return float(np.minimum(weights[:, first_class], weights[:, second_class]).sum())


class _Quantizer:
    """A codebook of (channels, x, y, z) `images`, from prototype splitting on the voxels at flat `indices`."""

    def __init__(self, images: np.ndarray, indices: np.ndarray) -> None:
        # The square root keeps bright fat from taking most of the prototypes.
        training = np.sqrt(np.maximum(stack_features(images, indices), 0))
        channel_counts = np.isfinite(training).sum(axis=0)
        training = np.nan_to_num(training[:, channel_counts == channel_counts.max()])
        self._images, self._units = images, training.std(axis=1, keepdims=True) + np.float32(1e-30)
        features = (training / self._units).T
        prototypes = split_prototypes(features, min(_PROTOTYPE_COUNT, len(np.unique(features.sum(axis=1)))))
        self._coefficients = np.hstack([np.square(prototypes), -2 * prototypes]).T.astype(np.float32)

    def assign_codes(self, indices: np.ndarray) -> np.ndarray:
        """Return each voxel's nearest prototype in the channels that show it, or _BLANK."""
        values = stack_features(self._images, indices)
        is_valid = np.isfinite(values)
        distances = np.vstack([is_valid, np.sqrt(np.fmax(values, 0)) / self._units]).T @ self._coefficients
        return np.where(is_valid.any(axis=0), distances.argmin(axis=1), _BLANK)


@dataclass(frozen=True)
class _Sample:
    points: np.ndarray  # float32 (3, n) in RAS mm
    codes: np.ndarray  # (n,) the nearest prototype of each point, or _BLANK
    one_hot: np.ndarray  # float32 (codes, n)

    @classmethod
    def from_indices(cls, grid: Grid, indices: np.ndarray, quantizer: _Quantizer) -> _Sample:
        codes = quantizer.assign_codes(indices)
        one_hot = (codes == np.arange(_BLANK + 1)[:, None]).astype(np.float32)
        return cls(grid.get_coordinates(indices).astype(np.float32), codes, one_hot)


def place_head_atlas(head: Head) -> HeadModel:
    """Fit the atlas to `head` by an affine transform, from several initial poses. `head` must have some signal."""
    wait_for_tables = run_in_background(lambda: [_get_prior_table(sigma_mm) for sigma_mm in (6, 3)])
    grid, images = head.grid, np.stack(list(head.images.values()))
    centre = _estimate_cranium_centre(head)
    indices = sample_stratified(np.arange(images[0].size), 40_000, 0)
    distances = np.linalg.norm(grid.get_coordinates(indices) - centre[:, None], axis=0)
    indices = indices[distances <= max(_CRANIUM_RADIUS_MM, np.quantile(distances, 0.01))]
    quantizer = _Quantizer(images, sample_stratified(indices, 3000, 0))
    small, large = (_Sample.from_indices(grid, sample_stratified(indices, size, 0), quantizer) for size in (1500, 6000))

    def fit_from(rotation: np.ndarray, shift: np.ndarray | int = 0) -> HeadModel:
        linear = _ATLAS_SCALE * rotation
        transform = Transform.from_affine(from_matvec(linear, _ATLAS_CENTRE + shift - linear @ centre), grid)
        return _fit_affine(HeadModel(transform, np.ones((_BLANK + 1, _CLASS_COUNT))), small, sigma_mm=6, step_count=7)

    wait_for_tables()
    # A scan that misses part of the head has its centre elsewhere: above or below, or along a slab's normal.
    axis = np.argmin(grid.extent) if head.is_slab else 2
    normal = grid.affine[:3, axis] / grid.spacing[axis]
    models = [fit_from(np.eye(3), shift * normal) for shift in (0, *_START_SHIFTS_MM)]
    models += [fit_from(build_pitch_rotation(degrees)) for degrees in _START_PITCHES_DEGREES]
    model = _fit_affine(max(models, key=attrgetter("information")), large, sigma_mm=3, step_count=6)
    points = transform_points(model.transform.matrix, large.points[:, large.codes != _BLANK])
    is_outside = _sample_prior(points, sigma_mm=3) @ _IS_INTRACRANIAL < 0.1
    return replace(model, outside_fraction=float(is_outside.mean()))


def deform_head_atlas(head: Head, model: HeadModel) -> tuple[HeadModel, np.ndarray]:
    """Refine an affine `model` with a bias field and a smooth warp.

    Returns the new model, and the posterior probability that each voxel of `head.grid` is intracranial.
    """
    run_in_background(lambda: load_head_atlas(is_coarse=False))
    grid, coarse = head.grid, head.grid.with_spacing(_NODE_SPACING_MM)
    coarse_prior = _sample_prior(coarse.compute_coordinates(model.transform.matrix).reshape(3, -1), sigma_mm=6)
    depth = coarse.smooth_volumes((coarse_prior @ _IS_INTRACRANIAL).reshape(coarse.shape), 10)
    depth = resize_volumes(depth, grid.shape).ravel()
    near = np.flatnonzero(depth >= min(0.02, depth.max() / 2))
    images = _correct_bias(head, model.transform, sample_stratified(near, 12_000, 0))
    # Skulls and scalps vary in thickness, so only voxels near the cavity move the atlas.
    indices = sample_stratified(near[depth[near] >= min(0.05, depth.max() / 2)], _WARP_SAMPLE_SIZE, 0)
    quantizer = _Quantizer(images, indices[::6])
    sample = _Sample.from_indices(grid, indices[::6], quantizer)

    def fit_from(change: np.ndarray) -> HeadModel:
        # From within, the skull settles on the inner table. From outside, it could stop at the outer one.
        matrix = from_matvec(_START_SHRINKAGE * change, _ATLAS_CENTRE - _START_SHRINKAGE * change @ _ATLAS_CENTRE)
        start = HeadModel(replace(model.transform, matrix=matrix @ model.transform.matrix), np.ones_like(model.counts))
        return _fit_affine(start, sample, sigma_mm=2, step_count=7)

    # The outline hardly distinguishes front from back, so a header that reverses them is tested for here.
    upright, reversed_model = fit_from(np.eye(3)), fit_from(np.diag([-1.0, -1, 1]))
    model = reversed_model if reversed_model.information > upright.information + _MIN_REVERSAL_GAIN else upright
    model = _fit_warp(model, _Sample.from_indices(grid, indices, quantizer), grid.map_indices(coarse, indices), coarse)
    sample = _Sample.from_indices(grid, sample_stratified(near, 8000, 0), quantizer)  # with scalp and air
    for _ in range(3):
        model, *_ = _run_em_step(model, sample, model.transform.to_template(sample.points), sigma_mm=2)

    points = model.transform.compute_source_indices(grid, Grid((), np.eye(4))).reshape(3, -1)
    boundary = near[depth[near] < 0.99]
    codes = np.concatenate(map_in_threads(quantizer.assign_codes, np.array_split(boundary, 16)))
    likelihoods = model.likelihoods
    posterior = _sample_prior(points.take(boundary, axis=1), sigma_mm=0) * likelihoods[codes]
    intracranial = (depth >= 0.99).astype(np.float32)
    intracranial[boundary] = posterior @ _IS_INTRACRANIAL / (posterior @ np.ones(_CLASS_COUNT, np.float32))
    non_brain, outer = np.zeros_like(intracranial), posterior[:, :CSF].sum(axis=1)
    non_brain[boundary] = outer / (outer + posterior[:, GM] + posterior[:, WM] + 1e-9)
    model = replace(model, non_brain=non_brain.reshape(grid.shape))
    if list(head.images) == [T2]:  # the skull's edge is sharp, and marrow would connect as tissue
        return model, intracranial.reshape(grid.shape)
    parenchyma, skull = likelihoods[:, GM:].max(axis=1), likelihoods[:, [BACKGROUND, BONE]].max(axis=1)
    is_tissue = (depth >= 0.99).astype(np.float32)
    is_tissue[boundary] = (parenchyma / (parenchyma + skull))[codes]
    return model, _include_connected_tissue(intracranial.reshape(grid.shape), is_tissue.reshape(grid.shape), grid)


def _include_connected_tissue(intracranial: np.ndarray, tissue: np.ndarray, grid: Grid) -> np.ndarray:
    """Add the gyri that protrude through the smooth warp: `tissue` that connects to the brain and not to the scalp."""
    depth = grid.smooth_volumes(intracranial, 4)
    brain = grow_competing_regions(depth > 0.85, depth < 0.13, grid.smooth_volumes(tissue, 1.5), (0.85, 0.75, 0.65), 3)
    return np.maximum(intracranial, dilate_mask(brain) * np.float32(0.7) + brain * np.float32(0.3))  # with its CSF


def _estimate_cranium_centre(head: Head) -> np.ndarray:
    """Return RAS mm, measured down from the top of the head, so that neck and shoulders have no influence."""
    points = head.grid.get_coordinates(sample_stratified(np.flatnonzero(head.get_foreground()), 5000, 0))
    return points[:, points[2] > np.percentile(points[2], 99.5) - _CRANIUM_HEIGHT_MM].mean(axis=1)


def _correct_bias(head: Head, transform: Transform, indices: np.ndarray) -> np.ndarray:
    """Return the stacked images, divided by the bias field of the parenchyma among the flat `indices`."""
    images = np.stack(list(head.images.values()))
    values = stack_features(images, indices)
    prior = _sample_prior(transform_points(transform.matrix, head.grid.get_coordinates(indices)), sigma_mm=6).T
    is_used = (prior[GM] + prior[WM] > 0.7) & (values > 0).all(axis=0)
    if np.count_nonzero(is_used) < 100:
        return images
    tissues = prior[CSF:, is_used]
    return images / fit_gain(values[:, is_used], tissues / tissues.sum(axis=0), indices[is_used], head.grid)


def _fit_affine(model: HeadModel, sample: _Sample, sigma_mm: float, step_count: int) -> HeadModel:
    size_mm = 60.0  # puts the linear and the translation parameters on one scale
    to_centred = from_matvec(np.eye(3) / size_mm, -sample.points.mean(axis=1) / size_mm)
    centred = np.vstack([transform_points(to_centred, sample.points), np.ones(len(sample.codes), np.float32)])
    matrix, step = model.transform.matrix.copy(), np.zeros(12)
    for _ in range(step_count):
        model, gradient, _ = _run_em_step(model, sample, transform_points(matrix, sample.points), sigma_mm)
        jacobian = ((matrix[:3, :3].T.astype(np.float32) @ gradient)[:, None] * centred).reshape(12, -1)
        hessian = (jacobian @ jacobian.T).astype(float)  # the empirical Fisher information
        regularization = _SHAPE_REGULARIZATION * np.trace(hessian) / 12 + 1e-9
        step *= _MOMENTUM
        step += solve_affine_step(hessian, jacobian.sum(axis=1), regularization, matrix[:3, :3], size_mm)
        matrix[:3] += matrix[:3, :3] @ step.reshape(3, 4) @ to_centred
    return replace(model, transform=replace(model.transform, matrix=matrix))


def _fit_warp(model: HeadModel, sample: _Sample, node_of_point: np.ndarray, nodes: Grid) -> HeadModel:
    matrix, node_indices = model.transform.matrix, transform_points(np.linalg.inv(nodes.affine), sample.points)
    field, step = np.zeros((2, 3, *nodes.shape), np.float32)
    for pooling_mm, sigma_mm in _WARP_LEVELS:
        for _ in range(_WARP_STEPS):
            points = transform_points(matrix, sample.points + interpolate_linear(field, node_indices))
            model, gradient, prior = _run_em_step(model, sample, points, sigma_mm)
            # Wide ventricles and sulci must not displace the skull.
            gradient = matrix[:3, :3].T.astype(np.float32) @ gradient * (prior @ _IS_INTRACRANIAL < 250)
            sums = [np.bincount(node_of_point, row, step[0].size) for row in (*gradient, np.square(gradient).sum(0))]
            pooled = nodes.smooth_volumes(np.reshape(sums, (4, *nodes.shape)), pooling_mm)
            step = _MOMENTUM * step + pooled[:3] / (pooled[3] + pooled[3].mean() / 2 + 1e-9)
            field = nodes.smooth_volumes(field + step, pooling_mm / 2)
    return replace(model, transform=Transform(matrix, nodes, field))


def _run_em_step(
    model: HeadModel, sample: _Sample, points: np.ndarray, sigma_mm: float
) -> tuple[HeadModel, np.ndarray, np.ndarray]:
    """Update the mixture weights for the sample at the (3, n) MNI `points`.

    Also returns the (3, n) gradient of each point's log likelihood in MNI mm, and its (n, classes) prior out of 255.
    """
    table, grid = _get_prior_table(sigma_mm)
    nearest, offsets = _find_nearest_voxels(points, grid)
    signs = np.copysign(np.float32(1), offsets)
    neighbours = nearest + (signs * np.array(grid.strides, np.float32)[:, None]).astype(np.intp)
    priors, ones = _gather_priors(table, np.vstack([nearest, neighbours])), np.ones(_CLASS_COUNT, np.float32)

    posterior = priors[0] * model.likelihoods.take(sample.codes, axis=0)
    counts = sample.one_hot @ (posterior / (posterior @ ones)[:, None]) + 1e-3
    counts[_BLANK, BACKGROUND] += 1  # defines the background where none is in view
    model = replace(model, counts=counts)

    values = (priors * model.likelihoods.take(sample.codes, axis=0)).reshape(-1, _CLASS_COUNT) @ ones
    values = values.reshape(len(priors), -1)
    differences = (values[1:] - values[0]) * signs
    likelihood = np.maximum(values[0] + (differences * offsets).sum(axis=0), values[0] / 3)
    gradient = differences / (likelihood * grid.spacing[:, None].astype(np.float32))
    return replace(model, information=float(np.log(likelihood / 255).mean())), gradient, priors[0]


def _sample_prior(points: np.ndarray, sigma_mm: float) -> np.ndarray:
    """Return the (n, classes) prior at the atlas voxels nearest to the (3, n) MNI `points`."""
    table, grid = _get_prior_table(sigma_mm)
    return _gather_priors(table, _find_nearest_voxels(points, grid)[0]) * np.float32(1 / 255)


def _find_nearest_voxels(points: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat index of the voxel nearest to each point, and the point's (3, n) offset from it in voxels."""
    indices = transform_points(np.linalg.inv(grid.affine), points)
    np.clip(indices, 0.01, np.array(grid.shape, np.float32)[:, None] - np.float32(1.01), out=indices)
    nearest = np.rint(indices)
    return (np.array(grid.strides, np.float32) @ nearest).astype(np.intp), indices - nearest


def _gather_priors(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return float32 (*indices.shape, classes). The eight bytes of a voxel are fetched as one integer."""
    return table.view(np.uint64).take(indices[..., None]).view(np.uint8).astype(np.float32)


@cache
def _get_prior_table(sigma_mm: float) -> tuple[np.ndarray, Grid]:
    """Return the uint8 (x, y, z, classes) atlas, blurred by about `sigma_mm`, and its grid."""
    table, grid = load_head_atlas(is_coarse=sigma_mm > 0)
    if sigma_mm <= grid.spacing.max() / 2:
        return table, grid
    grid = grid.with_spacing(4 * sigma_mm / 3)
    maps = grid.smooth_volumes(resize_volumes(np.moveaxis(table, -1, 0), grid.shape), sigma_mm)
    return np.ascontiguousarray(np.moveaxis(maps + 0.5, 0, -1), np.uint8), grid
