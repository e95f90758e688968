"""Open NRRD and MetaImage files, and SimpleITK images, as nibabel images.

ITK reads the voxels. The text header is parsed here, because ITK silently assumes 1 mm voxels, ignores units and
converts only three of NRRD's spaces.
"""

import math
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.fileholders import FileHolder
from nibabel.spatialimages import SpatialImage

from brainlvq.errors import InputError, is_out_of_memory
from brainlvq.io.images.geometry import LPS_TO_RAS, UNORIENTED
from brainlvq.io.images.sources import measure_inflated_size

_NRRD, _META = "NrrdImageIO", "MetaImageIO"
ITK_EXTENSIONS = {".nrrd": _NRRD, ".nhdr": _NRRD, ".mha": _META, ".mhd": _META}
_MAX_HEADER_BYTES = 1 << 20
_HEADER_PATTERNS = {
    _NRRD: re.compile(rb"NRRD.*?(?:\r?\n\r?\n|\Z)", re.DOTALL),
    _META: re.compile(rb"(?=.*?^DimSize)(?=.*?^ElementType).*?^ElementDataFile[^\n]*\n?", re.DOTALL | re.MULTILINE),
}
_FIELD = re.compile(r"^(\w[\w ]*?) *(?::(?!=)|=) *(.*?)\s*$", re.MULTILINE)  # NRRD's key:=value pairs are no fields
_NRRD_STORAGE_FIELDS = ("type", "dimension", "sizes", "kinds", "endian", "encoding", "byteskip")
# The signs that take each of NRRD's anatomical spaces to RAS. The format defines scanner-xyz as LPS, head first supine.
_NRRD_SPACE_SIGNS = {
    **dict.fromkeys(("ras", "rightanteriorsuperior"), (1, 1, 1)),
    **dict.fromkeys(("las", "leftanteriorsuperior"), (-1, 1, 1)),
    **dict.fromkeys(("lps", "leftposteriorsuperior", "scannerxyz"), (-1, -1, 1)),
}
_MM_PER_UNIT = {
    **dict.fromkeys(("", "?", "mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("m", "meter", "metre"), 1e3),
    **dict.fromkeys(("um", "μm", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
    **dict.fromkeys(("in", "inch"), 25.4),
}
_GZIP_SUFFIXES = (".gz", ".Z")  # which ITK appends to the name of a missing voxel file

type Fields = dict[str, str]


@dataclass(frozen=True)
class _VoxelProxy:
    """A lazy array, so that an image's header is checked before its voxels are read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read_image: Callable[[], Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        import SimpleITK as sitk

        return np.asarray(sitk.GetArrayFromImage(self.read_image()).T, dtype)


def convert_itk_image(image: Any) -> SpatialImage:
    """Wrap a SimpleITK image without copying its voxels."""
    proxy = _make_proxy(image, image.GetNumberOfComponentsPerPixel(), lambda: image)
    return SpatialImage(proxy, _get_itk_affine(image), extra={UNORIENTED: image.GetDimension() < 3})  # type: ignore[arg-type]


def open_itk_file(path: Path, name: str) -> SpatialImage:
    """Open a NRRD or MetaImage file without reading its voxels."""
    image_io = ITK_EXTENSIONS[path.suffix.lower()]
    header, fields = _read_text_header(path, image_io, name)
    voxel_file = _find_voxel_file(path, fields, image_io, name)
    attached_header = header if voxel_file == path else b""
    replacement = None
    if image_io == _NRRD and "spacedirections" in fields and _has_time_axis(fields):  # ITK refuses a 3-D array in it
        replacement = _make_spaceless_header(fields, voxel_file, attached_header)
    elif image_io == _META and voxel_file.suffix in _GZIP_SUFFIXES:  # without the flag, ITK may not inflate it
        fields = {key: value for key, value in fields.items() if key != "ElementDataFile"} | {"CompressedData": "True"}
        lines = [*fields.items(), ("ElementDataFile", voxel_file.absolute())]
        replacement = "".join(f"{key} = {value}\n" for key, value in lines)

    def read_image() -> Any:
        if image_io == _META:
            _check_meta_voxels(voxel_file, len(attached_header), math.prod(proxy.shape) * proxy.dtype.itemsize, fields)
        with _open_reader(path, image_io, replacement) as reader:
            try:
                return reader.Execute()
            except RuntimeError as error:
                raise (error if is_out_of_memory(error) else EOFError()) from None

    with _open_reader(path, image_io, replacement) as reader:
        proxy = _make_proxy(reader, reader.GetNumberOfComponents(), read_image)
    if image_io == _NRRD:
        affine, is_oriented = _parse_nrrd_affine(fields, proxy.shape, name)
    else:
        affine, is_oriented = _parse_meta_affine(fields, reader, name)
    image = SpatialImage(proxy, affine, extra={UNORIENTED: not is_oriented or reader.GetDimension() < 3})  # type: ignore[arg-type]
    image.file_map = {"header": FileHolder(str(path)), "image": FileHolder(str(voxel_file))}
    return image


def _read_text_header(path: Path, image_io: str, name: str) -> tuple[bytes, Fields]:
    """Return the header and its fields. NRRD's field names, which ignore case and spaces, are normalised."""
    with path.open("rb") as stream:
        match = _HEADER_PATTERNS[image_io].match(stream.read(_MAX_HEADER_BYTES))
    if match is None:
        raise InputError(f"{name}: its header is truncated or is not that of an image; copy or convert it again")
    fields = _FIELD.findall(match[0].decode(errors="surrogateescape"))
    return match[0], {key.lower().replace(" ", "") if image_io == _NRRD else key: value for key, value in fields}


def _find_voxel_file(path: Path, fields: Fields, image_io: str, name: str) -> Path:
    file_name = fields.get("datafile" if image_io == _NRRD else "ElementDataFile", "LOCAL")
    if file_name.upper() == "LOCAL":
        return path
    for suffix in ("", *(_GZIP_SUFFIXES if image_io == _META else ())):
        if (voxel_file := path.parent / f"{file_name}{suffix}").is_file():
            return voxel_file
    raise InputError(f"{name}: its voxel file is missing, or is one of several; keep the voxels in one file")


@contextmanager
def _open_reader(path: Path, image_io: str, replacement_header: str | None) -> Iterator[Any]:
    import SimpleITK as sitk

    with tempfile.TemporaryDirectory(prefix="brainlvq-") if replacement_header else nullcontext() as directory:
        if directory and replacement_header:
            path = Path(directory, "header.nhdr" if image_io == _NRRD else "header.mhd")
            path.write_text(replacement_header, "utf-8", "surrogateescape")
        reader = sitk.ImageFileReader()
        reader.SetImageIO(image_io)
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        yield reader


def _make_spaceless_header(fields: Fields, voxel_file: Path, attached_header: bytes) -> str:
    lines = {key: fields[key] for key in _NRRD_STORAGE_FIELDS if key in fields} | {
        "lineskip": attached_header.count(b"\n") + int(fields.get("lineskip", 0)),
        "datafile": voxel_file.absolute(),
    }
    return "NRRD0005\n" + "".join(f"{key}: {value}\n" for key, value in lines.items())


def _has_time_axis(fields: Fields) -> bool:
    return fields.get("space", "").lower().endswith(("time", "st"))


def _parse_nrrd_affine(fields: Fields, shape: tuple[int, ...], name: str) -> tuple[np.ndarray, bool]:
    """Return the affine to RAS mm, and whether the space is anatomical. Any other is taken as LPS, as in ITK."""
    axis_units = re.findall(r'"([^"]*)"', fields.get("units", ""))
    if "spacedirections" in fields:
        axes = [vector for vector in _parse_vectors(fields["spacedirections"]) if vector.any()]
    else:
        steps = zip_longest(map(float, fields.get("spacings", "").split()), axis_units, fillvalue="")
        sizes = [(float(step), unit) for step, unit in steps if step and math.isfinite(float(step))][:3]
        axes = [np.eye(3)[axis] * step * _get_mm_per_unit(unit, name) for axis, (step, unit) in enumerate(sizes)]
    if len(axes) < (3 if math.prod(shape[2:3]) > 1 else 2):
        raise InputError(f"{name}: its header gives no voxel size for each axis; add 'space directions' or 'spacings'")
    if len(axes) == 2:
        axes.append(np.cross(*axes) / (np.linalg.norm(np.cross(*axes)) or 1))
    origin = next(iter(_parse_vectors(fields.get("spaceorigin", ""))), np.zeros(3))
    space_units = [*re.findall(r'"([^"]*)"', fields.get("spaceunits", "")), "", "", ""][:3]
    signs = _NRRD_SPACE_SIGNS.get(re.sub(r"[- ]|time$|(?<=s)t$", "", fields.get("space", "").lower()))
    scales = np.multiply(signs or _NRRD_SPACE_SIGNS["lps"], [_get_mm_per_unit(unit, name) for unit in space_units])
    affine = np.eye(4)
    affine[:3] = scales[:, None] * np.column_stack([*axes[:3], np.nan_to_num(origin)])
    return affine, signs is not None


def _parse_vectors(text: str) -> list[np.ndarray]:
    """Parse NRRD's "(x,y,z) none (x,y,z,t)" into the spatial part of each vector."""
    return [np.array([*vector.split(","), 0, 0][:3], float) for vector in re.findall(r"\(([^)]*)\)", text)]


def _parse_meta_affine(fields: Fields, reader: Any, name: str) -> tuple[np.ndarray, bool]:
    """Return the affine to RAS mm, and whether the header gives the axes' directions."""
    if not fields.keys() & {"ElementSpacing", "ElementSize"}:
        raise InputError(f"{name}: its header gives no voxel size; add ElementSpacing")
    affine = _get_itk_affine(reader)
    affine[:3] *= _get_mm_per_unit(fields.get("DistanceUnits", ""), name)
    return affine, bool(fields.keys() & {"TransformMatrix", "Rotation", "Orientation"})


def _get_mm_per_unit(unit: str, name: str) -> float:
    if (scale := _MM_PER_UNIT.get(re.sub(r"(?:(?<=inch)e|(?<=\w{5}))s$", "", unit.strip().casefold()))) is None:
        raise InputError(
            f"{name}: the unit of its voxel size is not one of nm, um, mm, cm, m and in; correct the header"
        )
    return scale


def _check_meta_voxels(path: Path, offset: int, expected_bytes: int, fields: Fields) -> None:
    """Raise EOFError for too few voxels. ITK would print to stderr, or return noise for damaged compressed data."""
    with path.open("rb") as stream:
        stream.seek(offset)
        if fields.get("CompressedData", "").startswith(("T", "t", "1")):
            size = measure_inflated_size(stream, expected_bytes, wbits=47)  # zlib or gzip
        else:
            size = path.stat().st_size - offset
    if size < expected_bytes:
        raise EOFError


def _get_itk_affine(grid: Any) -> np.ndarray:
    """Return the affine to RAS of a SimpleITK image or reader."""
    rank, spatial_rank = grid.GetDimension(), min(grid.GetDimension(), 3)
    axes = np.reshape(grid.GetDirection(), (rank, rank)) * grid.GetSpacing()
    affine = np.eye(4)
    affine[:spatial_rank, :spatial_rank] = axes[:spatial_rank, :spatial_rank]
    affine[:spatial_rank, 3] = grid.GetOrigin()[:spatial_rank]
    return LPS_TO_RAS @ affine


def _make_proxy(grid: Any, component_count: int, read_image: Callable[[], Any]) -> _VoxelProxy:
    import SimpleITK as sitk

    dtype, shape = sitk.GetArrayFromImage(sitk.Image([1, 1], grid.GetPixelID())).dtype, tuple(grid.GetSize())
    if component_count > 1 and dtype.kind != "c":
        shape = (*(*shape, 1)[: max(len(shape), 3)], component_count)
    return _VoxelProxy(shape, dtype, read_image)
