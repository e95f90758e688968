"""Build and encode NIfTI-1 result images."""

from collections.abc import Iterable, Iterator

import numpy as np
from isal import isal_zlib
from nibabel.nifti1 import Nifti1Header, Nifti1Image
from nibabel.orientations import apply_orientation

from brainlvq.io.images.features import copy_transposed
from brainlvq.version import __version__

_GZIP_HEADER_BYTES = 10
_GZIP_HAS_COMMENT = 0x10
_GZIP_COMMENT = b"brainlvq\0"
_CHUNK_BYTES = 1 << 20
_SLAB_PLANES = 64  # fills the cache lines of a transposed source


def make_image_on_grid(
    values: np.ndarray, box: tuple[slice, ...], grid: Nifti1Header, orientation: np.ndarray, *, is_labels: bool
) -> Nifti1Image:
    """Return `values`, which cover `box` of a Volume's data, zero-padded and in that file's storage order."""
    shape = grid.get_data_shape()
    stored = np.zeros(shape, values.dtype, order="F")
    copy_transposed(apply_orientation(stored.reshape((*shape, 1)[:3], order="F"), orientation)[box], values)
    return _wrap_on_grid(stored, grid, is_labels)


def encode_on_grid(
    values: np.ndarray, box: tuple[slice, ...], grid: Nifti1Header, orientation: np.ndarray, *, is_labels: bool
) -> bytes:
    """Encode the image that `make_image_on_grid` returns, without allocating it."""
    shape = (*grid.get_data_shape(), 1)[:3]
    axes, is_flipped = orientation[:, 0].astype(int), orientation[:, 1] < 0
    stored = np.flip(values.transpose(axes), tuple(np.flatnonzero(is_flipped)))
    spans = [box[axis].indices(side)[:2] for axis, side in zip(axes, shape, strict=True)]
    (x0, x1), (y0, y1), (z0, z1) = (
        (side - stop, side - start) if flip else (start, stop)
        for (start, stop), side, flip in zip(spans, shape, is_flipped, strict=True)
    )

    def generate_slabs() -> Iterator[np.ndarray]:
        for start in range(0, shape[2], _SLAB_PLANES):
            slab = np.zeros((*shape[:2], min(_SLAB_PLANES, shape[2] - start)), values.dtype, order="F")
            first, last = max(start, z0), min(start + _SLAB_PLANES, z1)
            if first < last:
                copy_transposed(slab[x0:x1, y0:y1, first - start : last - start], stored[:, :, first - z0 : last - z0])
            yield slab

    placeholder = np.broadcast_to(np.zeros((), values.dtype), grid.get_data_shape())
    return _encode_slabs(_wrap_on_grid(placeholder, grid, is_labels).header, generate_slabs())


def _wrap_on_grid(stored: np.ndarray, grid: Nifti1Header, is_labels: bool) -> Nifti1Image:
    header = grid.copy()
    header.set_data_dtype(stored.dtype)
    header.set_intent("label" if is_labels else "none")
    header["descrip"] = f"brainlvq {__version__}"
    return Nifti1Image(stored, header.get_best_affine(), header)


def make_mni_image(values: np.ndarray, affine: np.ndarray) -> Nifti1Image:
    """Return uint8 labels, or fractions, as an image on a template's grid."""
    return _make_image(values, affine, "mni", "label" if values.dtype == np.uint8 else "none")


def make_displacement_image(displacements: np.ndarray, affine: np.ndarray) -> Nifti1Image:
    """Return (3, x, y, z) RAS mm as ITK and ANTs store a displacement field: five axes, the vector intent, and LPS."""
    vectors = np.moveaxis(displacements, 0, -1)[:, :, :, None] * np.array([-1, -1, 1], np.float32)
    return _make_image(vectors, affine, "scanner", "vector")


def _make_image(values: np.ndarray, affine: np.ndarray, space: str, intent: str) -> Nifti1Image:
    image = Nifti1Image(values, affine)
    image.set_qform(affine, space)
    image.set_sform(affine, space)
    image.header.set_xyzt_units("mm")
    image.header.set_intent(intent)
    image.header["descrip"] = f"brainlvq {__version__}"
    return image


def encode_image(image: Nifti1Image) -> bytes:
    """Encode an unscaled .nii.gz without a file name or time stamp, so that equal images give equal bytes."""
    return _encode_slabs(image.header, [np.asarray(image.dataobj)])


def _encode_slabs(header: Nifti1Header, slabs: Iterable[np.ndarray]) -> bytes:
    header = header.copy()
    header.set_data_offset(header.single_vox_offset)
    header.set_slope_inter(1, 0)
    # Level 0 still compresses. Levels 1 and 2 give other bytes for the same data about once in a thousand streams.
    compressor = isal_zlib.compressobj(level=0, wbits=31)
    parts = [compressor.compress(header.binaryblock.ljust(header.single_vox_offset, b"\0"))]
    remainder = np.empty(0, np.uint8)
    for slab in slabs:  # the output depends on the chunks, so they are the same for any slabs
        voxels = slab.ravel(order="F").view(np.uint8)
        head_size = -remainder.size % _CHUNK_BYTES
        chunks = [np.concatenate([remainder, voxels[:head_size]])]
        chunks += [voxels[offset : offset + _CHUNK_BYTES] for offset in range(head_size, voxels.size, _CHUNK_BYTES)]
        remainder = chunks.pop()
        parts += [compressor.compress(chunk.data) for chunk in chunks if chunk.size]
    parts.append(compressor.compress(remainder.data))
    stream = bytearray().join([*parts, compressor.flush()])
    stream[3] |= _GZIP_HAS_COMMENT
    stream[_GZIP_HEADER_BYTES:_GZIP_HEADER_BYTES] = _GZIP_COMMENT
    return bytes(stream)


def has_brainlvq_gzip_comment(start: bytes) -> bool:
    """Return whether these first bytes are from `encode_image`. Editors keep the NIfTI header, but not this comment."""
    return start.startswith(_GZIP_COMMENT, _GZIP_HEADER_BYTES)
