"""Open an input, and validate all that can be validated before a voxel is read."""

import logging
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nibabel
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from nibabel.cifti2 import Cifti2Image
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import SpatialImage

from brainlvq.errors import InputError
from brainlvq.io.images.itk import ITK_EXTENSIONS, convert_itk_image, open_itk_file
from brainlvq.io.images.sources import ItkImage, Series, Source, check_path, translate_read_errors

MAX_VOXELS = 1024**3  # a 307 mm cube at 0.3 mm
MAX_SIDE = 32767  # the most that a NIfTI-1 header can hold
_GZIP_MAGIC = b"\x1f\x8b"
_POINTER_SIGNATURES = (b"version https://git-lfs", b"/annex/objects")
_header_repairs = threading.local()


def open_image(source: Source, name: str) -> tuple[SpatialImage, list[str]]:
    """Return a validated 2-D or 3-D real image with its voxels unread, and warnings about its header."""
    with translate_read_errors(name), _collect_header_repairs() as repairs:
        if isinstance(source, str | os.PathLike):
            image = _open_file(check_path(source, name), name)
        elif isinstance(source, Series):
            image = source.convert()
        else:
            image = convert_itk_image(source) if isinstance(source, ItkImage) else source
        _check_image_type(image, name)
        check_shape(image.shape, name)
        _check_voxel_size_is_given(image, repairs, name)
        _check_stored_size(image, name)
    return image, [f"{name}: its header is faulty ({repair})" for repair in dict.fromkeys(repairs)]


def get_voxel_file(image: SpatialImage) -> tuple[Path, bool] | None:
    """Return the file of an image whose voxels are one raw or gzipped block, and whether it is gzipped."""
    proxy = image.dataobj
    if type(proxy) is not ArrayProxy or not isinstance(proxy.file_like, str):
        return None
    path = Path(proxy.file_like)
    return None if path.suffix.lower() in (".bz2", ".zst") else (path, _is_named_gzip(path))


def get_voxel_offset(image: SpatialImage, path: Path) -> int:
    """Return the voxels' offset. In a .nii they follow the header even if vox_offset is 0, which nibabel misses."""
    min_offset = getattr(image.header, "single_vox_offset", 0) if _is_named_nii(path) else 0
    return max(image.dataobj.offset, min_offset)  # type: ignore[attr-defined]


def _is_named_nii(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def _is_named_gzip(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".mgz")


def _capture_log_record(record: logging.LogRecord) -> bool:
    repairs = getattr(_header_repairs, "messages", None)
    if repairs is not None:
        repairs.append(record.getMessage())
    return repairs is None


@contextmanager
def _collect_header_repairs() -> Iterator[list[str]]:
    """Collect, and keep off stderr, the header repairs that nibabel logs in this thread."""
    nibabel.imageglobals.logger.addFilter(_capture_log_record)
    _header_repairs.messages = []
    try:
        yield _header_repairs.messages
    finally:
        _header_repairs.messages = None


def _open_file(path: Path, name: str) -> SpatialImage:
    if not path.exists():
        cause = "a broken symbolic link" if path.is_symlink() else "no such file"
        raise InputError(f"{name}: {cause}")
    if not path.is_file():
        raise InputError(f"{name}: {'a directory' if path.is_dir() else 'a pipe or device'}, not an image file")
    with path.open("rb") as stream:
        start = stream.read(512)
    if not start:
        raise InputError(f"{name}: the file is empty")
    if path.suffix.lower() in ITK_EXTENSIONS and not start.startswith(_POINTER_SIGNATURES):
        return open_itk_file(path, name)
    try:
        # `load` would look for x.Nii as x.nii.
        if _is_named_nii(path) and nibabel.Nifti1Image.path_maybe_image(path)[0]:
            return nibabel.Nifti1Image.from_file_map({"image": nibabel.FileHolder(str(path))}, mmap=False)
        return nibabel.load(path, mmap=False)  # type: ignore[return-value]
    except ImageFileError as error:
        raise InputError(f"{name}: {_diagnose_unreadable_file(path, start)}") from error


def _diagnose_unreadable_file(path: Path, start: bytes) -> str:
    lower_name = path.name.lower()
    if start.startswith(_POINTER_SIGNATURES):
        return "a Git LFS or git-annex pointer; fetch the file's content first"
    if lower_name.endswith((".img", ".img.gz")):
        return "its .hdr file is missing or damaged"
    if start.isascii() and b"\0" not in start:
        return "the file holds text, not an image"
    if not lower_name.removesuffix(".gz").endswith((".nii", ".hdr", ".mgz", ".mgh", ".mnc")):
        return "not a supported format; convert it to NIfTI"
    if start.startswith(_GZIP_MAGIC) and not _is_named_gzip(path):
        return "the file is gzipped but not named so; add .gz to its name"
    if _is_named_gzip(path) and not start.startswith(_GZIP_MAGIC):
        return "the file is named as gzipped but is not; remove .gz from its name"
    return "its header is truncated or is not that of an image; copy or convert it again"


def _check_image_type(image: object, name: str) -> None:
    if isinstance(image, Cifti2Image):
        raise InputError(f"{name}: a CIFTI file, not a volume; give the anatomical scan")
    if not isinstance(image, SpatialImage):
        raise InputError(
            f"{name}: a {type(image).__name__} is not a volume; give a path, or a nibabel or SimpleITK image"
        )
    dtype = getattr(image.dataobj, "dtype", None) or image.get_data_dtype()
    if dtype.kind == "c":
        raise InputError(f"{name}: its voxels are complex numbers; give the magnitude image")
    if dtype.kind not in "buif":
        kind = "RGB colours" if dtype.names else f"of type {dtype}"
        raise InputError(f"{name}: its voxels are {kind}; give the scan's grey values")


def check_shape(shape: tuple[int, ...], name: str) -> None:
    """Raise InputError unless `shape` is one slice or volume within the limits."""
    sides = [int(side) for side in shape]
    text = " x ".join(map(str, sides))
    if min(sides, default=0) < 1 or sum(side > 1 for side in sides[:3]) < 2:
        raise InputError(f"{name}: its shape is {text}, which is neither a slice nor a volume")
    if math.prod(sides[3:]) > 1:
        raise InputError(
            f"{name}: it holds {math.prod(sides[3:])} volumes ({text}); split it, for example with "
            "nibabel.four_to_three or fslsplit, and give one 3-D image for each contrast"
        )
    if math.prod(sides) > MAX_VOXELS or max(sides) > MAX_SIDE:
        raise InputError(
            f"{name}: its header claims {text} voxels, over the limit of {MAX_VOXELS:,} in all and {MAX_SIDE:,} a side"
        )


def _check_stored_size(image: SpatialImage, name: str) -> None:
    """Raise InputError, before any allocation, if the header describes more voxels than the file holds."""
    if (stored := get_voxel_file(image)) is None:
        return
    path, is_gzipped = stored
    if not path.exists():
        raise InputError(f"{name}: its voxel file {path.name} is missing")
    proxy: ArrayProxy = image.dataobj  # type: ignore[assignment]
    expected_bytes = get_voxel_offset(image, path) + math.prod(map(int, proxy.shape)) * proxy.dtype.itemsize
    size = _measure_gzip_size(path, expected_bytes) if is_gzipped else path.stat().st_size
    if size < expected_bytes:
        raise InputError(
            f"{name}: the file is truncated, with {size:,} of the {expected_bytes:,} bytes that its header describes; "
            "copy or convert it again"
        )


def _measure_gzip_size(path: Path, expected_bytes: int) -> int:
    """Return the uncompressed size, up to `expected_bytes`: from the gzip trailer if it matches, else by inflating."""
    with path.open("rb") as compressed:
        compressed.seek(max(path.stat().st_size - 4, 0))
        if int.from_bytes(compressed.read(), "little") == expected_bytes % 2**32:
            return expected_bytes
    with igzip.open(path) as stream:
        return int(stream.seek(expected_bytes))


def _check_voxel_size_is_given(image: SpatialImage, repairs: list[str], name: str) -> None:
    """Raise InputError for a voxel size of 0 without an sform. nibabel would substitute 1 mm."""
    has_sform = isinstance(image.header, nibabel.Nifti1Header) and image.header["sform_code"]
    is_volume = sum(side > 1 for side in image.shape) == 3
    if is_volume and not has_sform and any("should be non-zero" in repair for repair in repairs):
        raise InputError(f"{name}: its header gives a voxel size of 0; correct its pixdim")
