"""Load a file, a DICOM series or an image in memory as a Volume, without changing any intensity."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from nibabel.orientations import apply_orientation, axcodes2ornt, inv_ornt_aff, io_orientation, ornt_transform
from nibabel.spatialimages import SpatialImage

from brainlvq.errors import InputError, attribute_errors
from brainlvq.io.dicom.listing import SeriesLister, list_series, resolve_dicom_series
from brainlvq.io.images.geometry import Geometry, read_geometry
from brainlvq.io.images.opening import get_voxel_file, get_voxel_offset, open_image
from brainlvq.io.images.sources import (
    Series,
    Source,
    check_path,
    get_source_name,
    hash_files,
    hash_voxels,
    list_image_files,
    translate_read_errors,
)
from brainlvq.io.images.volume import Volume
from brainlvq.names import CONTRASTS
from brainlvq.threads import map_in_threads

_CHUNK_VOXELS = 1 << 19  # larger chunks exceed the cache, and after each one the reader waits for the GIL
_SAGITTAL_PLANES = 32  # such slices lie across the order in memory, so a chunk must fill whole cache lines


class _OpenedSource(NamedTuple):
    source: Source
    role: str
    name: str
    image: SpatialImage
    geometry: Geometry


def check_header(source: Source, role: str) -> Geometry:
    """Return the grid of `source`, or raise InputError, without reading voxels."""
    return _open_source(source, role).geometry


def load_volume(source: Source, role: str) -> Volume:
    """Load a path, a DICOM series, or a nibabel or SimpleITK image, which is not modified.

    `role` is a key of CONTRASTS, or another word, such as "mask", for an image that may be constant.
    """
    return load_volumes({role: source})[role]


def load_volumes(sources: Mapping[str, Source]) -> dict[str, Volume]:
    """Run `load_volume` for several roles in parallel. Every header is checked before any voxel is read."""
    opened = map_in_threads(lambda role: _open_source(sources[role], role), sources)
    return dict(zip(sources, map_in_threads(_read_volume, opened), strict=True))


def hash_source(source: Source, role: str) -> str:
    """Return the `sha256` that `load_volume` would give, without decoding a file."""
    source = resolve_source(source, role)
    if not isinstance(source, str | os.PathLike | Series):
        return load_volume(source, role).sha256
    name = get_source_name(source, role)
    with attribute_errors(role, name), translate_read_errors(name):
        if isinstance(source, Series):
            return source.compute_sha256()
        return hash_files(list_image_files(open_image(source, name)[0]))


def resolve_source(source: Source, role: str, lister: SeriesLister = list_series) -> Source:
    """Return the DICOM series that a path denotes, or else `source` itself."""
    if not isinstance(source, str | os.PathLike):
        return source
    with attribute_errors(role, os.fspath(source)), translate_read_errors(os.fspath(source)):
        return resolve_dicom_series(check_path(source, role), role, lister) or source


def _open_source(source: Source, role: str) -> _OpenedSource:
    source = resolve_source(source, role)
    name = get_source_name(source, role)
    with attribute_errors(role, name), translate_read_errors(name):
        image, warnings = open_image(source, name)
        geometry = read_geometry(image, name)
    geometry.warnings += warnings
    return _OpenedSource(source, role, name, image, geometry)


def _read_volume(opened: _OpenedSource) -> Volume:
    source, role, name, image, geometry = opened
    orientation = io_orientation(geometry.affine)
    data = np.empty(np.take(geometry.shape, orientation[:, 0].argsort()), np.float32, order="F")
    stored = apply_orientation(data, ornt_transform(axcodes2ornt("RAS"), orientation))
    with attribute_errors(role, name), translate_read_errors(name), np.errstate(over="ignore", invalid="ignore"):
        _read_voxels(image, stored)
        nonfinite_count = _check_values(data, role, name)
    is_stored = isinstance(source, str | os.PathLike | Series)
    sha256 = hash_source(source, role) if is_stored else hash_voxels(stored, geometry.affine)
    return Volume(
        data=data,
        affine=geometry.affine @ inv_ornt_aff(orientation, geometry.shape),
        name=name,
        header=geometry.header,
        warnings=geometry.warnings,
        orientation=orientation,
        sides_known=geometry.sides_known,
        nonfinite_voxels=nonfinite_count,
        sha256=sha256,
        integer_dtype=_get_integer_dtype(image),
    )


def _get_integer_dtype(image: SpatialImage) -> np.dtype | None:
    proxy = image.dataobj
    is_unscaled = type(proxy) is np.ndarray or (type(proxy) is ArrayProxy and (proxy.slope, proxy.inter) == (1, 0))
    dtype = proxy.dtype if is_unscaled else np.dtype(float)  # type: ignore[attr-defined]
    return dtype.newbyteorder("=") if dtype.kind in "iu" and dtype.itemsize <= 2 else None


def _read_voxels(image: SpatialImage, voxels: np.ndarray) -> None:
    """Fill `voxels`, a view in the file's axis order, with slope and intercept applied."""
    proxy: ArrayProxy = image.dataobj  # type: ignore[assignment]
    if (stored := get_voxel_file(image)) is None or proxy.order != "F":
        voxels[...] = np.asarray(image.dataobj).reshape(voxels.shape, order="F")
        return
    path, is_gzipped = stored
    planes = voxels.T
    min_plane_count = _SAGITTAL_PLANES if abs(planes.strides[0]) == planes.itemsize else 1
    buffer = np.empty((max(_CHUNK_VOXELS // planes[0].size, min_plane_count), *planes.shape[1:]), proxy.dtype)
    is_scaled = (proxy.slope, proxy.inter) != (1, 0)
    with igzip.open(path) if is_gzipped else path.open("rb") as stream:
        stream.seek(get_voxel_offset(image, path))
        for start in range(0, len(planes), len(buffer)):
            chunk = buffer[: len(planes) - start]
            if stream.readinto(chunk.reshape(-1).view(np.uint8).data) < chunk.nbytes:
                raise EOFError
            planes[start : start + len(chunk)] = chunk * np.float64(proxy.slope) + proxy.inter if is_scaled else chunk
        stream.read(_CHUNK_VOXELS)  # gzip's checksum is verified only on reaching the end


def _check_values(voxels: np.ndarray, role: str, name: str) -> int:
    """Replace Inf by NaN and return the count of NaN. Raise InputError for a constant scan."""
    minimum, maximum, nonfinite_count = voxels.min(), voxels.max(), 0
    if not (np.isfinite(minimum) and np.isfinite(maximum)):
        is_nonfinite = ~np.isfinite(voxels)
        nonfinite_count = int(np.count_nonzero(is_nonfinite))
        np.copyto(voxels, np.nan, where=is_nonfinite)
        minimum, maximum = np.fmin.reduce(voxels, axis=None), np.fmax.reduce(voxels, axis=None)
    if role in CONTRASTS and not minimum < maximum:
        raise InputError(f"{name}: every voxel is {minimum:g}, so there is nothing to segment")
    return nonfinite_count
