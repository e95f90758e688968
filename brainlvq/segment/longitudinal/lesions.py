"""Delineate and classify the lesion changes, and derive both visits' lesions from them.

On the later visit's grid, earlier lesions = stable + shrunk + gone, and later lesions = stable + new + enlarged.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from nibabel.affines import from_matvec

from brainlvq.io.images.features import FeatureScaler, unstack_values
from brainlvq.names import CSF, ENLARGED, GONE, LESION, NEW, SHRUNK
from brainlvq.segment.lesions.prototypes import compute_threshold_scale
from brainlvq.segment.longitudinal.anatomy import JointAnatomy
from brainlvq.segment.longitudinal.detection import MIN_CONTRAST, ChangeEvidence, compute_hyperintensity_gain
from brainlvq.segment.longitudinal.visit import Visit, sample_nearest
from brainlvq.segment.spatial.atlas import Transform
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, take_nearest, transform_points
from brainlvq.segment.spatial.morphology import (
    Box,
    build_mask,
    dilate_mask,
    dilate_mm,
    expand_box,
    find_component_boxes,
    label_lesions,
    split_lesions,
)
from brainlvq.segment.spatial.statistics import sample_stratified
from brainlvq.segment.tissues.clustering import TrainedEngine, train_engine
from brainlvq.settings import Settings

_SCORE_THRESHOLD = 4.5  # Gaussian noise exceeds it in 3 voxels of a million
_WHOLE_KINDS, _PARTIAL_KINDS = (GONE, NEW), (SHRUNK, ENLARGED)  # by the visit that has more lesion
_STABLE = 0  # the kind of the unchanged part of a lesion
_MIN_CHANGE_ML = 0.014  # a sphere of 3 mm, below which radiologists count no lesion
_MIN_OLD_FRACTION = 0.05  # of a lesion that is hyperintense at the other visit too
_MIN_GAIN_UNIT = 0.75 * MIN_CONTRAST
_SUPPORT_MM = 5.0
_MATCH_MM = 2.0  # two visits' outlines within this distance are of one lesion
_SAMPLE_SIZE = 6000
_TOLERANCE = 0.01
# The engine sees the difference between the visits in full, and their common level at a quarter.
_SCALER = FeatureScaler(np.zeros(2), np.array([[0.0, 4.0], [1.0, 4.0]]))


@dataclass(frozen=True)
class HalfwayChange:
    kind: int
    box: Box  # in the halfway grid
    membership: np.ndarray  # float32 in `box`; the change is where it exceeds 0.5


@dataclass(frozen=True)
class Change:
    kind: int
    voxels: np.ndarray  # flat indices on the later visit's grid


@dataclass(frozen=True)
class PairedLesions:
    """Both visits' lesions, on the later visit's grid."""

    changes: list[Change]  # largest first
    kinds: np.ndarray  # uint8: the kind of each changed voxel
    lesions: list[np.ndarray]  # the flat indices that each lesion covers at either visit, largest first

    def select_visit(self, visit: int) -> list[np.ndarray]:
        """Return the part of each of `lesions` that is present at `visit`, which is 0 or 1."""
        absent_kinds = _WHOLE_KINDS[1 - visit], _PARTIAL_KINDS[1 - visit]
        return [voxels[~np.isin(self.kinds.take(voxels), absent_kinds)] for voxels in self.lesions]


def delineate_changes(
    evidence: ChangeEvidence, anatomy: JointAnatomy, settings: Settings
) -> tuple[list[HalfwayChange], TrainedEngine | None]:
    """Outline each significant change by the memberships in the engine's prototypes of the paired intensities."""
    grid, threshold = anatomy.grid, _SCORE_THRESHOLD / compute_threshold_scale(settings)
    seeds = evidence.scores > threshold
    supports = [dilate_mask(mask, max(round(_SUPPORT_MM / grid.spacing.mean()), 2)) for mask in seeds]
    supports = [
        mask & evidence.search_mask & (image > MIN_CONTRAST)
        for mask, image in zip(supports, evidence.images, strict=True)
    ]
    features = [_compute_features(evidence.images, visit, np.flatnonzero(supports[visit]), grid) for visit in (0, 1)]
    pooled, trained = np.hstack(features), None
    pooled = pooled[:, pooled[1] - pooled[0] > 0.1]  # unchanged voxels would draw the prototypes away from the border
    memberships = np.zeros(seeds.shape, np.float32)
    if pooled.size:
        pooled = pooled[:, np.argsort(pooled[1] - pooled[0], kind="stable")]  # independent of the visits' order
        trained = train_engine(
            sample_stratified(pooled.T, _SAMPLE_SIZE, settings.seed).T, _SCALER, settings, _TOLERANCE
        )
        gains = compute_hyperintensity_gain(*_SCALER.inverse_transform(trained.estimator.cluster_centers_).T)
        is_change = (gains >= min(0.5, gains.max())).astype(int)
        for visit in (visit for visit in (0, 1) if features[visit].size):
            memberships[visit] = unstack_values(
                trained.compute_memberships(features[visit], is_change)[1], supports[visit]
            )
    changes = [
        change
        for visit in (0, 1)
        for change in _classify_changes(memberships[visit], seeds[visit], visit, evidence, anatomy)
    ]
    return changes, trained


def _compute_features(images: np.ndarray, visit: int, voxels: np.ndarray, grid: Grid) -> np.ndarray:
    """Return (2, n): the other visit and `visit`, in units of the largest gain among each voxel's neighbours.

    Faint and bright changes then share prototypes, and the partial volume around a sharp one stays under 0.5.
    """
    offsets = np.array([0, *grid.strides, *np.negative(grid.strides)])[:, None]
    dimmer, brighter = (images[i].take(voxels + offsets, mode="clip") for i in (1 - visit, visit))
    gains = compute_hyperintensity_gain(dimmer, brighter)
    unit = np.maximum(gains.max(axis=0), np.float32(_MIN_GAIN_UNIT))
    level = (dimmer[0] / unit).clip(0, 1)
    return np.stack([level, level + (gains[0] / unit).clip(0)])


def _classify_changes(
    membership: np.ndarray, seeds: np.ndarray, visit: int, evidence: ChangeEvidence, anatomy: JointAnatomy
) -> Iterator[HalfwayChange]:
    """Yield the changes in which `visit` has more lesion: whole lesions, or parts of those that both visits have."""
    other, min_size = 1 - visit, _MIN_CHANGE_ML / anatomy.grid.voxel_ml
    is_lesion, is_annotated, images = anatomy.is_lesion, anatomy.is_annotated, evidence.images
    is_exclusive = is_lesion[visit] & ~is_lesion[other]
    # The faint margin of a segmented lesion changes with its core, and a user's annotation overrides the images.
    membership = np.maximum(membership, is_exclusive & (images[other] < images[visit] / 2))
    membership *= ~(is_annotated[visit] & ~is_lesion[visit]) & ~(is_annotated[other] & is_lesion[other])
    is_changed = np.zeros_like(seeds)
    for box, component in _find_components(membership > 0.5, seeds):
        is_changed[box] |= component & (np.count_nonzero(component) >= min_size)
    is_marked = is_exclusive & is_annotated[0] & is_annotated[1] & evidence.is_valid

    for box, region in _find_components(is_changed | is_marked, is_changed | is_marked):
        dimmer, support, is_old = images[other][box], dilate_mask(region), is_lesion[other][box]
        if is_old[support].any() and not is_changed[box][region].any():
            continue  # two users' outlines of one lesion differ, and the images do not
        is_bright = (dimmer > max(evidence.cortex_level, MIN_CONTRAST)) & evidence.search_mask[box]
        is_old = (is_old | is_bright & ~is_annotated[other][box]) & support
        outline = np.maximum(membership[box], is_marked[box]) * support
        if np.count_nonzero(is_old) < max(min_size, _MIN_OLD_FRACTION * np.count_nonzero(support)):
            yield HalfwayChange(_WHOLE_KINDS[visit], box, outline)
            continue
        # Blur spreads the gain of a growing rim over the old lesion. That is stable where it has 75% of the signal at
        # both visits, unless the gain peaks within it.
        gain = compute_hyperintensity_gain(dimmer, images[visit][box])
        is_stable = is_old & is_lesion[other][box] if is_lesion[other][box][support].any() else is_old
        is_rim = not is_stable[region][gain[region].argmax()]
        is_stable = is_stable & (~region | (dimmer == dimmer[is_stable].max()) | is_rim & (dimmer > 3 * gain))
        if np.count_nonzero(region & ~is_stable) >= min_size:
            yield HalfwayChange(_STABLE, box, is_stable.astype(np.float32))  # the segmentations may lack it
            yield HalfwayChange(_PARTIAL_KINDS[visit], box, outline * ~is_stable)


def _find_components(mask: np.ndarray, seeds: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield each 26-connected component of `mask` that contains a seed, in a box with a margin of two voxels."""
    if seeds.any():
        numbers = label_lesions(mask)[0]
        boxes = find_component_boxes(numbers)
        for number in np.setdiff1d(numbers[seeds], [0]):
            box = expand_box(boxes[number], np.full(3, 2), mask.shape)
            yield box, numbers[box] == number


def pair_lesions(
    changes: list[HalfwayChange],
    is_valid: np.ndarray,
    halfway_grid: Grid,
    to_later: Transform,
    visits: tuple[Visit, Visit],
    to_earlier: Transform,
) -> PairedLesions:
    """Resample `changes` onto the later visit's grid, and add the stable lesions where `is_valid`.

    `to_later` starts from the halfway space, and `to_earlier` from the later visit's world coordinates.
    """
    later, grid = visits[1], visits[1].brain.grid
    labels, is_annotated = later.segmentation.labels, later.is_annotated
    can_be_present = labels > CSF if is_annotated is None else np.where(is_annotated, labels == LESION, labels > CSF)
    can_be_absent = np.ones(grid.shape, bool) if is_annotated is None else ~(is_annotated & (labels == LESION))
    numbers = np.zeros(grid.shape, np.int32)  # of `changes`, from 1
    for number, change in enumerate(changes, 1):  # of two that overlap, the first has priority
        voxels = _resample_change(change, halfway_grid, to_later, grid)
        is_allowed = (can_be_absent if change.kind in (SHRUNK, GONE) else can_be_present).take(voxels)
        numbers.flat[voxels[is_allowed & (numbers.take(voxels) == 0)]] = number

    stable = _fuse_segmentations(visits, to_earlier, can_be_present)
    stable = stable[sample_nearest(is_valid, halfway_grid, to_later.from_template(grid.get_coordinates(stable)))]
    lesions = split_lesions(build_mask([stable], grid.shape) | (numbers > 0))
    kind_table = np.array([0, *(change.kind for change in changes)], np.uint8)
    for voxels in lesions:  # resampling can leave a rim around a new or gone lesion
        present = np.unique(members := numbers.take(voxels))
        is_rim = len(present) == 2 and present[0] == 0 and np.mean(members == 0) < 0.5
        if is_rim and (kind := kind_table[present[1]]) in _WHOLE_KINDS:
            numbers.flat[voxels[can_be_absent.take(voxels) | (kind == NEW)]] = present[1]
    changed = np.flatnonzero(kinds := kind_table[numbers])
    members = numbers.take(changed)
    resampled = [Change(int(kind_table[number]), changed[members == number]) for number in np.unique(members)]
    return PairedLesions(sorted(resampled, key=lambda change: -len(change.voxels)), kinds, lesions)


def _resample_change(change: HalfwayChange, halfway_grid: Grid, to_later: Transform, grid: Grid) -> np.ndarray:
    """Return the flat indices of `change` on `grid`. One that falls between thick slices keeps the nearest voxel."""
    to_halfway = halfway_grid.affine @ from_matvec(np.eye(3), [span.start for span in change.box])
    points = transform_points(to_halfway, np.array(np.nonzero(change.membership > 0.5)))
    indices = transform_points(np.linalg.inv(grid.affine), to_later.to_template(points))
    ranges = [np.arange(int(axis.min()) - 1, int(axis.max()) + 3) for axis in indices]
    candidates = np.unique(np.ravel_multi_index(np.ix_(*ranges), grid.shape, mode="clip"))
    sources = transform_points(np.linalg.inv(to_halfway), to_later.from_template(grid.get_coordinates(candidates)))
    voxels = candidates[interpolate_linear(change.membership[None], sources)[0] > 0.5]
    centre = np.rint(indices.mean(axis=1, keepdims=True)).astype(int)
    return voxels if len(voxels) else np.ravel_multi_index(tuple(centre), grid.shape, mode="clip")


def _fuse_segmentations(visits: tuple[Visit, Visit], to_earlier: Transform, mask: np.ndarray) -> np.ndarray:
    """Return the flat indices within `mask`, on the later visit's grid, that the visits' segmentations call lesion.

    Probabilities are averaged over the visits that found a lesion nearby, and an annotation overrides the other visit.
    """
    earlier, later = visits
    grid, earlier_grid = later.brain.grid, earlier.brain.grid
    is_lesion = [visit.segmentation.labels == LESION for visit in visits]
    points = to_earlier.from_template(earlier_grid.get_coordinates(np.flatnonzero(is_lesion[0])))
    indices = np.rint(transform_points(np.linalg.inv(grid.affine), points)).astype(int)
    is_candidate = build_mask([np.ravel_multi_index(tuple(indices), grid.shape, mode="clip")], grid.shape)
    voxels = np.flatnonzero((dilate_mm(is_candidate, grid, earlier_grid.spacing.max()) | is_lesion[1]) & mask)
    points = to_earlier.to_template(grid.get_coordinates(voxels))
    sources = (
        transform_points(np.linalg.inv(earlier_grid.affine), points),
        np.array(np.unravel_index(voxels, grid.shape)),
    )
    probabilities, weights = np.zeros((2, 2, len(voxels)), np.float32)
    for i, visit in enumerate(visits):
        probabilities[i] = interpolate_linear(visit.compute_lesion_probability()[None], sources[i].astype(np.float32))[
            0
        ]
        weights[i] = take_nearest(dilate_mm(is_lesion[i], visit.brain.grid, _MATCH_MM), sources[i])
        if visit.is_annotated is not None:
            weights[i, take_nearest(visit.is_annotated, sources[i])] = 1000
    return voxels[(weights * (probabilities - 0.5)).sum(axis=0) > 0]
