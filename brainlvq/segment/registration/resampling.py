"""Resample an image onto another grid."""

from typing import Any

import numpy as np

from brainlvq.io.images.geometry import compute_corner_distance
from brainlvq.io.images.volume import Volume
from brainlvq.segment.spatial.morphology import estimate_background

_GRID_TOLERANCE_MM = 0.01  # headers store float32, and converters round
_MIN_AVERAGED_SPAN = 1.9  # two source voxels, less rounding


def is_same_grid(volume: Volume, reference: Volume) -> bool:
    """Return whether corresponding voxels of the two have the same world coordinates, up to rounding."""
    shape = reference.data.shape
    return (
        volume.data.shape == shape
        and compute_corner_distance(volume.affine, reference.affine, shape) < _GRID_TOLERANCE_MM
    )


def resample_linear(data: np.ndarray, to_source: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate `data` linearly at `to_source @ index`, with NaN beyond the outer faces of its voxels.

    A thick target slice is the mean of the thin source slices that it spans.
    """
    import SimpleITK as sitk

    for axis, span in enumerate(np.abs(to_source[:3, :3]).max(axis=1)):
        if span > _MIN_AVERAGED_SPAN:
            from scipy import ndimage

            offsets = np.abs(np.arange(-round(span / 2), round(span / 2) + 1))
            weights = np.clip((span + 1) / 2 - offsets, 0, 1)
            data = ndimage.correlate1d(data, weights / weights.sum(), axis, mode="nearest")
    resampler = sitk.ResampleImageFilter()
    resampler.SetNumberOfThreads(1)  # the channels already run in parallel
    resampler.SetSize(shape)
    resampler.SetTransform(sitk.AffineTransform(to_source[:3, :3].ravel().tolist(), to_source[:3, 3].tolist()))
    resampler.SetDefaultPixelValue(np.nan)
    return sitk.GetArrayFromImage(resampler.Execute(to_itk_image(data, np.eye(4)))).T


def resample_foreground(data: np.ndarray, to_source: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Apply `resample_linear` without mixing background or NaN into the foreground, which would darken its rim."""
    background = estimate_background(data)
    foreground = background.get_foreground(data)
    weights = resample_linear(foreground.astype(np.float32), to_source, shape)
    result = resample_linear(np.where(foreground, data, 0), to_source, shape)
    np.divide(result, weights, out=result, where=weights >= 0.5)
    np.copyto(result, background.value, where=weights < 0.5)
    return result


def to_itk_image(data: np.ndarray, affine: np.ndarray) -> Any:
    """Convert `data` to a float32 SimpleITK image whose physical space is that of `affine`."""
    import SimpleITK as sitk

    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image = sitk.GetImageFromArray(np.ascontiguousarray(data.T, np.float32))
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    return image
