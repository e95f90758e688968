"""Reading and hashing label images, which an editor may have saved in another order, data type or field of view."""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from nibabel.nifti1 import Nifti1Image
from nibabel.orientations import apply_orientation, axcodes2ornt, ornt_transform

from brainlvq.errors import InputError
from brainlvq.io.images.nifti import encode_image, make_image_on_grid
from brainlvq.io.images.volume import Volume
from brainlvq.io.loading import load_volume
from brainlvq.names import LABEL_NAMES
from brainlvq.segment.registration.resampling import is_same_grid
from brainlvq.segment.spatial.grids import Grid, compute_voxel_ml
from brainlvq.segment.spatial.morphology import compute_bounding_box

_SHIFT_TOLERANCE = 1e-3  # voxels
_MIN_RESAMPLED_FRACTION = 0.9  # of the labelled volume; resampling changes it by less


def read_label_image(path: Path, grid: Grid) -> np.ndarray:
    """Return a label image on `grid` as uint16, by nearest neighbour."""
    return _resample_labels(load_volume(path, "labels"), grid)


def read_labels(path: Path, mask_path: Path, reference: Volume, dtype: type = np.uint8) -> np.ndarray:
    """Return a label image that may have been edited, on the grid of `reference`. User-defined labels are kept.

    Some editors rewrite an unusual header and leave the voxels in place. If that is possible, the interpretation
    that agrees better with the non-zero voxels of `mask_path` is chosen.
    """
    volume, grid = load_volume(path, "labels"), Grid(reference.data.shape, reference.affine)
    if is_same_grid(volume, reference):
        candidates = [_round_labels(volume.data)]
    else:
        candidates = [_resample_labels(volume, grid)]
        stored = apply_orientation(volume.data, ornt_transform(axcodes2ornt("RAS"), volume.orientation))
        if (in_place := apply_orientation(stored, reference.orientation)).shape == grid.shape:
            with suppress(InputError):
                mask = read_label_image(mask_path, grid) > 0
                candidates.append(_round_labels(in_place))
                candidates.sort(key=lambda labels: np.count_nonzero((labels > 0) != mask))
        labelled_ml = np.count_nonzero(volume.data > 0.5) * compute_voxel_ml(volume.affine)
        if np.count_nonzero(candidates[0]) * grid.voxel_ml < _MIN_RESAMPLED_FRACTION * labelled_ml:
            raise InputError(f"{path}: its labels lie outside {reference.name}")
    return np.minimum(candidates[0], np.iinfo(dtype).max).astype(dtype)


def select_tissue_labels(labels: np.ndarray) -> np.ndarray:
    """Return `labels` with user-defined labels, which belong to no tissue, set to 0."""
    return labels * (labels <= max(LABEL_NAMES))


def make_label_image(labels: np.ndarray, reference: Volume) -> Nifti1Image:
    """Return `labels`, which are shaped as `reference.data`, as an image on the grid of that file."""
    return make_image_on_grid(labels, (slice(None),) * 3, reference.header, reference.orientation, is_labels=True)


def hash_labels(labels: np.ndarray, offset: tuple[int, ...] = (0, 0, 0)) -> str:
    """Return the SHA-256 of the non-zero voxels' bounding box and its values, for `labels` that start at `offset`.

    >>> labels = np.arange(8, dtype=np.uint8).reshape(2, 2, 2)
    >>> hash_labels(np.pad(labels, 3)) == hash_labels(labels, (3, 3, 3)) != hash_labels(labels)
    True
    """
    if not labels.any():
        return hashlib.sha256().hexdigest()
    box = compute_bounding_box(labels)
    bounds = [(start + span.start, start + span.stop) for start, span in zip(offset, box, strict=True)]
    digest = hashlib.sha256(np.array(bounds, "<i8").tobytes())
    digest.update(np.ascontiguousarray(labels[box], labels.dtype.newbyteorder("<")).data)
    return digest.hexdigest()


def hash_encoded_labels(labels: np.ndarray, reference: Volume, version: str) -> str:
    """Return the SHA-256 of the file that `version` wrote for `labels`, for a report without voxel hashes."""
    image = make_label_image(labels, reference)
    image.header["descrip"] = f"brainlvq {version}"
    return hashlib.sha256(encode_image(image)).hexdigest()


def _resample_labels(volume: Volume, grid: Grid) -> np.ndarray:
    to_volume = np.linalg.solve(volume.affine, grid.affine)
    start = np.rint(to_volume[:3, 3]).astype(int)
    cropped = volume.data[tuple(map(slice, np.maximum(start, 0), start + grid.shape, strict=True))]
    is_shift = np.allclose(to_volume[:3], np.column_stack([np.eye(3), start]), atol=_SHIFT_TOLERANCE)
    if is_shift and start.min() >= 0 and cropped.shape == grid.shape:
        return _round_labels(cropped)
    from scipy import ndimage  # only labels on another grid need it

    labels = _round_labels(volume.data)
    return ndimage.affine_transform(labels, to_volume, output_shape=grid.shape, order=0, mode="grid-constant")


def _round_labels(values: np.ndarray) -> np.ndarray:
    """Convert to uint16, since an editor may save scaled integers, or NaN for the background."""
    return np.fmin(np.fmax(values + np.float32(0.5), 0), np.iinfo(np.uint16).max).astype(np.uint16)
