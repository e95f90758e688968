"""Replacing a segmentation's labels by edited ones, which may extend beyond its mask and its box."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from brainlvq.io.images.volume import Volume
from brainlvq.names import FLAIR, LESION
from brainlvq.segment.lesions.segmentation import Lesions, create_lesions_from_mask
from brainlvq.segment.preprocessing.brain import Brain
from brainlvq.segment.segmentation import Segmentation
from brainlvq.segment.spatial.morphology import Box, compute_bounding_box, compute_padding, get_box_grid
from brainlvq.segment.tissues.prior import Prior, sample_prior_at_points


def replace_labels(segmentation: Segmentation, labels: np.ndarray, reference: Volume) -> Segmentation:
    """Return `segmentation` with `labels`, shaped as `reference.data`. No scan has data where the mask is extended."""
    original = segmentation.brain
    original_mask = np.zeros(labels.shape, bool)
    original_mask[original.box] = original.mask
    brain = _extend_brain(original, original_mask | (labels > 0), reference)
    is_original = original_mask[brain.box][brain.mask]

    def extend_array(values: np.ndarray) -> np.ndarray:
        if values.shape[-3:] == original.grid.shape:
            return _pad_to_box(values, original, brain.box)
        return _insert_voxels(values, is_original) if values.shape[-1:] == original.voxels.shape else values

    extended = replace(
        _map_arrays(segmentation, extend_array),
        brain=brain,
        labels=np.ascontiguousarray(labels[brain.box]),
        clusters=_map_arrays(segmentation.clusters, extend_array),
        lesions=segmentation.lesions and _map_arrays(segmentation.lesions, extend_array),
    )
    return replace(extended, prior=_extend_prior(extended, is_original), lesions=_extend_lesions(extended))


def _extend_brain(original: Brain, region: np.ndarray, reference: Volume) -> Brain:
    box = compute_bounding_box(region)
    mask = np.ascontiguousarray(region[box])
    gaps = {contrast: ~original.mask | original.gaps.get(contrast, False) for contrast in original.contrasts}
    return replace(
        original,
        images=_pad_to_box(original.images, original, box),
        mask=mask,
        voxels=np.flatnonzero(mask),
        grid=get_box_grid(reference, box),
        box=box,
        gaps={contrast: mask & ~_pad_to_box(~gap, original, box) for contrast, gap in gaps.items()},
    )


def _extend_prior(extended: Segmentation, is_original: np.ndarray) -> Prior | None:
    """Sample the atlas for the added voxels alone, so that no other voxel changes its structure."""
    if extended.prior is None or extended.transform is None or is_original.all():
        return extended.prior
    points = extended.brain.grid.get_coordinates(extended.brain.voxels[~is_original])
    added = sample_prior_at_points(extended.transform.to_template(points))
    per_voxel_arrays: dict[str, Any] = {
        name: _insert_voxels(values, is_original, getattr(added, name))
        for name, values in vars(extended.prior).items()
        if isinstance(values, np.ndarray) and values.shape[-1:] == (np.count_nonzero(is_original),)
    }
    return replace(extended.prior, **per_voxel_arrays)


def _extend_lesions(extended: Segmentation) -> Lesions | None:
    """Count painted lesions even if none were looked for. Their contrast is NaN where the FLAIR has no data."""
    brain, lesions = extended.brain, extended.lesions
    if lesions is not None:
        return replace(lesions, contrast=np.where(brain.gaps.get(FLAIR, True), np.float32(np.nan), lesions.contrast))
    is_lesion = extended.labels == LESION
    return create_lesions_from_mask(is_lesion, brain) if is_lesion.any() else None


def _map_arrays(instance: Any, function: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Return a copy of a dataclass `instance` with `function` applied to each array field."""
    arrays = {name: getattr(instance, name) for name in instance.__dataclass_fields__}
    return replace(
        instance, **{name: function(array) for name, array in arrays.items() if isinstance(array, np.ndarray)}
    )


def _pad_to_box(values: np.ndarray, original: Brain, box: Box) -> np.ndarray:
    return np.pad(values, [(0, 0)] * (values.ndim - 3) + compute_padding(original.box, box).tolist())


def _insert_voxels(values: np.ndarray, is_original: np.ndarray, added: np.ndarray | int = 0) -> np.ndarray:
    """Return per-voxel `values` of the original mask as those of the extended mask."""
    extended = np.empty((*values.shape[:-1], len(is_original)), values.dtype)
    extended[..., is_original], extended[..., ~is_original] = values, added
    return extended
