"""The voxels to label: a given mask, what skull stripping left, or the cranial cavity of the whole-head model."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from brainlvq.errors import InputError
from brainlvq.io.images.volume import Volume
from brainlvq.segment.preprocessing import head_model
from brainlvq.segment.preprocessing.head import (
    MIN_VOXEL_COUNT,
    Head,
    Scans,
    crop_to_foreground,
    downsample_head,
    subsample_head,
    subsample_volume,
)
from brainlvq.segment.preprocessing.head_model import HeadModel, deform_head_atlas, place_head_atlas
from brainlvq.segment.preprocessing.user_masks import resample_brain_mask
from brainlvq.segment.registration.atlas_affine import register_outline
from brainlvq.segment.spatial.atlas import Transform
from brainlvq.segment.spatial.grids import Grid, resize_volumes, split_slabs
from brainlvq.segment.spatial.morphology import (
    Box,
    compute_overlap_fraction,
    dilate_mask,
    fill_holes,
    select_largest_components,
    upsample_nearest,
)
from brainlvq.segment.spatial.statistics import estimate_robust_sd
from brainlvq.threads import map_in_threads

_MIN_HEAD_WIDTH_MM, _MAX_FIELD_OF_VIEW_MM = 100, 600
_MAX_SCALP_AIR_OVERLAP = 0.6  # a scalp whose intensities overlap those of air by more has been removed
_MAX_BONE_CORTEX_OVERLAP = 0.3
_MAX_STRIPPED_ML = 2100  # with its CSF, and scaled up to a template
_MIN_BLANK_FRACTION = 0.05  # of the cropped box, in any stripped image
_MAX_OUTSIDE_FRACTION = 0.01  # of a tightly stripped brain, outside the cranial cavity
_MIN_INFORMATION = 0.3  # nats for each voxel; heads give over 0.6
_ICV_RANGE_ML = (400, 2800)
_NOISE_THRESHOLD_SD = 5
_MAX_RIM_RATIO = 0.55


@dataclass(frozen=True)
class BrainMask:
    """The voxels to label, on the reference grid."""

    mask: np.ndarray  # bool
    source: str  # "given", "stripped input", "stripped again" or "extracted"
    images: dict[str, np.ndarray]  # the channels, NaN where one is background within the mask
    head_transform: Transform | None = None  # the whole-head model's, where it extracted the mask from a whole head
    cavity_ml: float | None = None  # the volume inside the skull together with the mask; None without a skull
    non_brain: tuple[np.ndarray, Grid] | None = None  # `HeadModel.non_brain`, where the mask includes the meninges


def find_brain(
    images: dict[str, np.ndarray], volumes: dict[str, Volume], given: Volume | None, plain: bool
) -> BrainMask:
    """Return the mask for the aligned `images`. With `plain`, stripped input is taken exactly as it is."""
    reference, scans = next(iter(volumes.values())), crop_to_foreground(images, volumes)
    subsample = subsample_head(scans)
    if given is None:
        original = [name for name in images if images[name] is volumes[name].data]
        result, covered = _estimate_mask(scans, subsample, original, plain)
    else:
        mask, covered = resample_brain_mask(given, reference, scans, subsample), scans.filled_foregrounds
        result = BrainMask(mask, "given", images, cavity_ml=None if plain else _measure_cavity(scans, subsample, mask))
    mask = np.zeros(reference.data.shape, bool, order="F")
    mask[scans.box] = result.mask
    images = {name: _mark_gaps(image, result.mask & ~covered[name], scans.box) for name, image in images.items()}
    return replace(result, mask=mask, images=images)


def _estimate_mask(
    scans: Scans, subsample: Head, original: list[str], plain: bool
) -> tuple[BrainMask, dict[str, np.ndarray]]:
    """Return the mask in the scans' box, and the voxels that each channel covers."""
    has_blank = subsample.get_valid_mask().mean() < 1 - _MIN_BLANK_FRACTION
    if scans.grid.extent.max() > _MAX_FIELD_OF_VIEW_MM:
        raise InputError(
            f"{scans.names}: the image is {scans.grid.extent.max():.0f} mm across, too large for a head (maximum "
            f"{_MAX_FIELD_OF_VIEW_MM} mm). Check the voxel size in its header, or give a brain mask with --mask",
            inputs=scans.paths,
        )
    if not subsample.get_foreground().any():
        raise _build_no_brain_error(scans, "nothing is brighter than the background")
    model = place_head_atlas(subsample)
    is_tight = not _has_scalp(model) and (subsample.is_slab or model.outside_fraction < _MAX_OUTSIDE_FRACTION)
    if has_blank and (is_tight or scans.grid.extent.max() < _MIN_HEAD_WIDTH_MM):
        return BrainMask(_get_stripped_mask(scans, original, plain), "stripped input", {}), scans.filled_foregrounds

    head = downsample_head(scans)
    placed, (model, intracranial) = model, _fit_cavity(head, model)
    # On part of a stripped brain the atlas can shrink until its skull lies on the cortex, where no bone is dark.
    bone_overlap = min(state.compute_overlap(head_model.BONE, head_model.GM) for state in (placed, model))
    is_brain_sized = np.count_nonzero(head.get_valid_mask()) * head.grid.voxel_ml < _MAX_STRIPPED_ML
    if has_blank and is_brain_sized and _has_scalp(model) and bone_overlap > _MAX_BONE_CORTEX_OVERLAP:
        return BrainMask(_get_stripped_mask(scans, original, plain), "stripped input", {}), scans.filled_foregrounds
    non_brain = None if model.non_brain is None else (model.non_brain, head.grid)
    if has_blank and not _has_scalp(model):
        mask = _get_stripped_mask(scans, original, plain)
        # Where stripping was tight, the background bounds the mask, so the threshold can be generous.
        cavity = _upsample_mask(intracranial, 0.2, mask.shape)
        is_loose = not plain and compute_overlap_fraction(~cavity, mask) > 2 * _MAX_OUTSIDE_FRACTION
        if head.is_slab or not is_loose or (is_brain_sized and not _is_upright_brain(head)):
            return BrainMask(mask, "stripped input", {}), scans.filled_foregrounds
        return BrainMask(mask & cavity, "stripped again", {}, non_brain=non_brain), scans.filled_foregrounds

    icv_ml = model.transform.estimate_icv()
    if model.information < _MIN_INFORMATION:
        raise _build_no_brain_error(scans, "the atlas of a head does not explain the image")
    if not head.is_slab and not _ICV_RANGE_ML[0] < icv_ml < _ICV_RANGE_ML[1]:
        raise _build_no_brain_error(scans, f"the best-fitting skull holds {icv_ml:.0f} mL")
    covered = {name: _fill_foreground(scans.foregrounds[name], np.isfinite(head.images[name])) for name in head.images}
    mask = _upsample_mask(intracranial, 0.5, scans.grid.shape) & reduce(np.logical_or, covered.values())
    if np.count_nonzero(mask) < MIN_VOXEL_COUNT:
        raise _build_no_brain_error(scans, "too few voxels match one")
    if not _has_scalp(model):
        return BrainMask(_remove_background_noise(scans, subsample, intracranial), "stripped input", {}), covered
    cavity_ml = np.count_nonzero(mask) * scans.grid.voxel_ml
    return BrainMask(mask, "extracted", {}, None if head.is_slab else model.transform, cavity_ml, non_brain), covered


def _get_stripped_mask(scans: Scans, original: list[str], plain: bool) -> np.ndarray:
    if plain:
        return _merge_foregrounds(scans.foregrounds, original)
    return _remove_interpolated_rim(_merge_foregrounds(scans.filled_foregrounds, original), scans)


def _is_upright_brain(head: Head) -> bool:
    """Return whether the foreground has a brain's outline in the header's orientation, as the head model assumes."""
    transform = register_outline(fill_holes(head.get_valid_mask()), head.grid)
    return transform is not None and transform.follows_header


def _has_scalp(model: HeadModel) -> bool:
    return model.compute_overlap(head_model.SCALP, head_model.BACKGROUND) < _MAX_SCALP_AIR_OVERLAP


def _fit_cavity(head: Head, model: HeadModel) -> tuple[HeadModel, np.ndarray]:
    """Return the deformed model and the smoothed probability of the cranial cavity on `head.grid`."""
    model, intracranial = deform_head_atlas(head, model)
    return model, head.grid.smooth_volumes(intracranial, 2)


def _build_no_brain_error(scans: Scans, reason: str) -> InputError:
    message = f"{scans.names}: no brain was found, as {reason}. If there is one, outline it with --mask"
    return InputError(message, inputs=scans.paths)


def _measure_cavity(scans: Scans, subsample: Head, mask: np.ndarray) -> float | None:
    """Return the volume of the cranial cavity together with a given `mask`, or None if the scans show no skull."""
    if (
        subsample.is_slab
        or compute_overlap_fraction(subsample_volume(mask, scans.grid), subsample.get_foreground()) > 0.9
    ):
        return None
    if not _has_scalp(model := place_head_atlas(subsample)):
        return None
    _, intracranial = _fit_cavity(downsample_head(scans), model)
    return np.count_nonzero(mask | _upsample_mask(intracranial, 0.5, mask.shape)) * scans.grid.voxel_ml


def _merge_foregrounds(foregrounds: dict[str, np.ndarray], original: list[str]) -> np.ndarray:
    """Return the union of the channels, without the rim that interpolation adds to those not in `original`."""
    mask = reduce(np.logical_or, [foregrounds[name] for name in original or foregrounds])
    for foreground in (foreground for name, foreground in foregrounds.items() if name not in original):
        beyond_rim = foreground & ~dilate_mask(mask, 3)
        mask = mask | (foreground & dilate_mask(beyond_rim, 4))
    return mask


def _remove_interpolated_rim(mask: np.ndarray, scans: Scans) -> np.ndarray:
    """Remove the outermost voxels of a brain that was resampled after stripping: they are mostly background.

    Such a rim is darker than its inner neighbours in every channel, which no tissue is along the whole surface.
    """
    axes = np.flatnonzero(scans.grid.spacing < 1.5 * scans.grid.spacing.min()).tolist()
    lines = tuple(slice(None) if axis == axes[0] else slice(None, None, 3) for axis in range(3))
    inside = np.moveaxis(mask[lines], axes[0], 0)
    is_first = inside[1:-1] & ~inside[:-2] & inside[2:]
    if np.count_nonzero(is_first) < MIN_VOXEL_COUNT:
        return mask
    for name, image in scans.images.items():
        values = np.abs(np.moveaxis(image[lines], axes[0], 0) - np.float32(scans.backgrounds[name].value))
        outer, inner = values[1:-1][is_first], values[2:][is_first]
        if not np.mean(outer < _MAX_RIM_RATIO * inner) > 0.5:
            return mask
    return _remove_interpolated_rim(~dilate_mask(~mask, axes=axes), scans)


def _remove_background_noise(scans: Scans, subsample: Head, intracranial: np.ndarray) -> np.ndarray:
    """Return the voxels of a stripped brain whose background is noise, given the head model's `intracranial` map."""
    is_air = resize_volumes(intracranial, subsample.grid.shape) < 0.01
    mask = np.zeros(scans.grid.shape, bool, order="F")
    for image in scans.images.values():
        noise = subsample_volume(image, scans.grid)[is_air]
        if (noise := noise[np.isfinite(noise)]).size:
            level = np.median(noise)
            mask |= np.abs(image - level) > _NOISE_THRESHOLD_SD * estimate_robust_sd(noise - level)
    # Dark CSF may lie below the threshold, so the model decides well inside the outline.
    return fill_holes(select_largest_components(mask | _upsample_mask(intracranial, 0.9, mask.shape), 0.1))


def _fill_foreground(foreground: np.ndarray, coarse_foreground: np.ndarray) -> np.ndarray:
    """Approximate `Scans.filled_foregrounds` from a downsampled mask, which is far faster for a whole head."""
    filled = upsample_nearest(~dilate_mask(~fill_holes(coarse_foreground)).T, foreground.shape[::-1]).T
    filled |= foreground
    return filled


def _upsample_mask(probability: np.ndarray, threshold: float, shape: tuple[int, ...]) -> np.ndarray:
    """Return where the interpolated `probability` exceeds `threshold`, in Fortran order like the images."""
    probability, mask = np.ascontiguousarray(probability.T), np.empty(shape[::-1], bool)
    map_in_threads(
        lambda slab: np.greater(resize_volumes(probability, mask.shape, slab), threshold, out=mask[slab]),
        split_slabs(mask.shape),
    )
    return mask.T


def _mark_gaps(image: np.ndarray, gaps: np.ndarray, box: Box) -> np.ndarray:
    """Return `image` with NaN at the `gaps` of `box`. It is copied only if that changes it."""
    if not gaps.any() or not (gaps & np.isfinite(image[box])).any():
        return image
    image = image.copy(order="K")
    np.copyto(image[box], np.nan, where=gaps)
    return image
