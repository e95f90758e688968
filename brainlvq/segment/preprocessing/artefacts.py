"""Correct two acquisition artefacts on a scan's own grid: MP2RAGE background noise and bright end slices."""

from dataclasses import replace
from typing import TypedDict

import numpy as np

from brainlvq.io.images.volume import Volume
from brainlvq.names import CONTRASTS, T1, T1C

_MIN_NOISE_STEP = 1 / 8  # of the range, between neighbours; uniform noise has twice that, and dark air far less
_MIN_SIDE = 8
_NEIGHBOUR_SLICES = 3  # enough to reach across the dark midline
_MIN_AREA_MM2 = 10_000  # in smaller sections, anatomy changes as much from slice to slice as the artefact
_MAX_ANATOMICAL_LOG_GAIN = 0.08  # in larger ones it changes the median signal by less
_END_NAMES = (("left", "right"), ("posterior", "anterior"), ("inferior", "superior"))


class ArtefactReport(TypedDict, total=False):
    """The corrections that were applied to one scan."""

    background_noise_fraction: float  # of the voxels, which were darkened
    end_slice_gains: dict[str, float]  # by anatomical end: the factor that the slice was divided by


def correct_artefacts(volume: Volume, role: str, *, plain: bool = False) -> tuple[Volume, ArtefactReport]:
    """Return the corrected scan and its report. `volume` is not modified, and is returned itself if it has no artefact.

    `plain` omits the end slices, but not the background noise, with which no brain mask could be found.
    """
    data, report = volume.data, ArtefactReport()
    if role in (T1, T1C) and (noise := _find_background_noise(data)):
        is_noise, air = noise
        data = data.copy(order="K")
        data[is_noise] = air + (data[is_noise] - air) / 20  # not a constant, which would look skull-stripped
        report["background_noise_fraction"] = round(float(is_noise.mean()), 3)
    spacing, axis = volume.spacing, int(volume.spacing.argmax())
    if role in CONTRASTS and not plain and data.shape[axis] > _NEIGHBOUR_SLICES:
        min_voxel_count = _MIN_AREA_MM2 * spacing.max() / spacing.prod()
        for end_name, step in zip(_END_NAMES[axis], (1, -1), strict=True):
            if levelled := _level_end_slice(np.moveaxis(data, axis, 0)[::step], min_voxel_count):
                data = data.copy(order="K") if data is volume.data else data
                np.moveaxis(data, axis, 0)[::step][0], gain = levelled
                report.setdefault("end_slice_gains", {})[end_name] = round(gain, 3)
    return (replace(volume, data=data, integer_dtype=None) if report else volume), report


def _find_background_noise(data: np.ndarray) -> tuple[np.ndarray, float] | None:
    """Return the mask of noise and the lowest intensity, or None if the air is dark.

    An MP2RAGE's UNI image is a ratio, so its air and bone are noise over the whole intensity range.
    """
    if min(data.shape) < _MIN_SIDE:
        return None
    faces = [np.moveaxis(data, axis, 0)[end, ::4] for axis in range(3) for end in (1, -2)]
    noise_step = np.median(np.concatenate([np.abs(np.diff(face)).ravel() for face in faces]))
    low, high = np.percentile(data[::7, ::7, ::7], [1, 99])
    if not noise_step > _MIN_NOISE_STEP * (high - low) > 0:
        return None
    from scipy import ndimage

    # An edge is smooth along at least one axis, and noise along none.
    curvatures = [np.abs(ndimage.correlate1d(data, [-0.5, 1, -0.5], axis)) for axis in range(3)]
    is_noise = np.minimum.reduce([ndimage.uniform_filter(curvature, 3) for curvature in curvatures]) > noise_step / 3
    centre = tuple(slice(side * 2 // 5, side * 3 // 5) for side in data.shape)
    return None if is_noise[centre].mean() > 0.5 else (is_noise, low)


def _level_end_slice(slices: np.ndarray, min_voxel_count: float) -> tuple[np.ndarray, float] | None:
    """Return the first of `slices` divided by its gain, and that gain, if it is brighter than each of the next few.

    In a 2D scan, cross-talk saturates an end slice from one side only.
    """
    end_slice = slices[0]
    has_signal = np.isfinite(end_slice) & (end_slice != end_slice[0, 0])  # a stripped scan's fill may be any value
    if np.count_nonzero(has_signal) < min_voxel_count:
        return None
    air, bright = np.nanpercentile(end_slice, [1, 99]).astype(np.float32)
    signal = slices[: 1 + _NEIGHBOUR_SLICES, has_signal] - air
    tissue = signal[:, signal.min(axis=0) > (bright - air) / 6]
    if tissue.shape[1] < min_voxel_count:
        return None
    log_ratios = np.log(tissue[0] / tissue[1:])
    log_gains = np.median(log_ratios, axis=1)
    if log_gains.min() <= _MAX_ANATOMICAL_LOG_GAIN or log_gains[0] <= np.median(np.abs(log_ratios[0] - log_gains[0])):
        return None
    levelled, gain = end_slice.copy(), np.exp(log_gains[0])
    levelled[has_signal] = air + signal[0] / gain
    return levelled, float(gain)
