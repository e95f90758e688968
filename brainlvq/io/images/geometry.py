"""Read an image's voxel-to-world geometry from its header."""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from nibabel.analyze import AnalyzeHeader
from nibabel.nifti1 import Nifti1Header
from nibabel.orientations import aff2axcodes
from nibabel.spatialimages import HeaderDataError, SpatialImage

from brainlvq.errors import InputError

UNORIENTED = "brainlvq_unoriented"  # in the `extra` of an image whose affine is only a default
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
VOXEL_SIZE_RANGE_MM = (0.02, 50.0)
_FORM_TOLERANCE_MM = 0.1  # a float32 quaternion near a half turn is off by a tenth of this
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns; mm is 2, and 0 is unknown
_SPACE_BITS = 0x07
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)


@dataclass
class Geometry:
    """An image's grid, in its own storage order."""

    shape: tuple[int, ...]  # three sides; a 2-D slice is (x, y, 1)
    affine: np.ndarray  # from stored indices to RAS mm
    header: Nifti1Header  # a fresh header with this grid and nothing else
    sides_known: bool
    warnings: list[str]

    @property
    def spacing(self) -> np.ndarray:
        """Voxel size in mm along each stored axis."""
        return voxel_sizes(self.affine)


def read_geometry(image: SpatialImage, name: str) -> Geometry:
    """Return the grid in mm by the sform, else the qform, else the voxel sizes alone, as nibabel does."""
    shape = (*(int(side) for side in image.shape[:3]), 1)[:3]
    header = _copy_geometry_header(image, name)
    forms = _get_valid_forms(header)
    warnings = []
    if forms:
        affine = next(iter(forms.values()))
    elif header["sform_code"] or header["qform_code"]:
        raise _make_affine_error(name)
    else:
        affine = _make_base_affine(header, shape)
    if header["sform_code"] and "sform" not in forms:
        warnings.append(f"{name}: its sform is not a valid transform, so its qform was used")
    for kind in {"sform", "qform"} - set(forms):  # results must not inherit a form that other programs reject
        header[f"{kind}_code"] = 0
    sides_known = bool(forms) and not _is_bare_analyze(image) and not image.extra.get(UNORIENTED)
    if not sides_known:
        axes = "".join(aff2axcodes(affine))
        warnings.append(
            f"{name}: its header gives no orientation, so {axes} was assumed; left and right may be swapped"
        )
    scale = _resolve_mm_per_unit(header, voxel_sizes(affine), name, warnings)
    to_mm = np.diag([scale, scale, scale, 1.0])
    if len(forms) == 2:
        warnings += _compare_forms(to_mm @ forms["sform"], to_mm @ forms["qform"], shape, name)
    return Geometry(shape, to_mm @ affine, header, sides_known, warnings)


def get_corner_indices(shape: Iterable[int]) -> np.ndarray:
    """Return the (8, 3) indices of a grid's corner voxels."""
    return np.array(list(itertools.product(*((0, side - 1) for side in shape))))


def compute_corner_distance(affine: np.ndarray, other: np.ndarray, shape: tuple[int, ...]) -> float:
    """Return the largest distance in mm between the positions that two affines give any voxel of a grid."""
    return float(np.linalg.norm(apply_affine(affine - other, get_corner_indices(shape)), axis=1).max())


def _copy_geometry_header(image: SpatialImage, name: str) -> Nifti1Header:
    """Copy only the geometry fields to a new header, since text fields and extensions may identify the patient."""
    header = Nifti1Header()
    header.set_data_shape(image.shape[:3])
    source_header = image.header
    if isinstance(source_header, Nifti1Header):
        for key in _GEOMETRY_FIELDS:
            header[key] = source_header[key]
        header["pixdim"][:4] = source_header["pixdim"][:4]
        header["xyzt_units"] = source_header["xyzt_units"] & _SPACE_BITS
        # An image in memory may have been given a new affine, which nibabel would write in place of the header's.
        if image.affine is None or np.allclose(image.affine, source_header.get_best_affine(), equal_nan=True):
            return header
    else:
        header.set_xyzt_units("mm")
    affine = source_header.get_best_affine() if image.affine is None else image.affine
    if not _is_valid_affine(affine):
        raise _make_affine_error(name)
    header.set_sform(affine, "aligned")
    header.set_qform(affine, "aligned")
    if not np.allclose(header.get_qform(), affine, atol=1e-3):  # a qform cannot hold a shear
        header["qform_code"] = 0
    return header


def _get_valid_forms(header: Nifti1Header) -> dict[str, np.ndarray]:
    forms = {}
    if header["sform_code"]:
        forms["sform"] = header.get_sform()
    if header["qform_code"]:
        with suppress(ValueError, HeaderDataError):  # not a unit quaternion, or negative voxel sizes
            forms["qform"] = header.get_qform()
    return {kind: form for kind, form in forms.items() if _is_valid_affine(form)}


def _make_base_affine(header: Nifti1Header, shape: tuple[int, ...]) -> np.ndarray:
    steps = header["pixdim"][1:4] * np.array([-1.0, 1.0, 1.0])
    affine = np.diag([*steps, 1.0])
    affine[:3, 3] = -steps * (np.array(shape) - 1) / 2
    return affine


def _is_valid_affine(affine: np.ndarray) -> bool:
    """Return whether `affine` is finite and its three axes span space."""
    return bool(np.isfinite(affine).all() and abs(np.linalg.det(affine[:3, :3])) > 0.01 * voxel_sizes(affine).prod())


def _is_bare_analyze(image: SpatialImage) -> bool:
    """Return whether `image` is Analyze 7.5 without an SPM .mat file, and so has no reliable orientation."""
    header = image.header
    is_analyze = isinstance(header, AnalyzeHeader) and not isinstance(header, Nifti1Header)
    return is_analyze and (image.affine is None or np.allclose(image.affine, header.get_best_affine()))


def _make_affine_error(name: str) -> InputError:
    return InputError(
        f"{name}: its header's voxel-to-world transform is singular or not finite; convert the scan again"
    )


def _resolve_mm_per_unit(header: Nifti1Header, sizes: np.ndarray, name: str, warnings: list[str]) -> float:
    stated_scale = _MM_PER_UNIT.get(int(header["xyzt_units"]), 1.0)
    min_size, max_size = VOXEL_SIZE_RANGE_MM
    for scale in (stated_scale, 1.0):
        if min_size <= sizes.min() * scale and sizes.max() * scale <= max_size:
            if scale != stated_scale:
                warnings.append(f"{name}: its header's unit gives impossible voxel sizes, so they were read as mm")
                header.set_xyzt_units("mm")
            return scale
    size = " x ".join(f"{side * stated_scale:g}" for side in sizes)
    raise InputError(
        f"{name}: its voxels measure {size} mm, outside {min_size:g} to {max_size:g} mm; correct its voxel size or unit"
    )


def _compare_forms(sform: np.ndarray, qform: np.ndarray, shape: tuple[int, ...], name: str) -> list[str]:
    distance = compute_corner_distance(sform, qform, shape)
    if distance <= _FORM_TOLERANCE_MM:
        return []
    mirrored = " and on which side is left" if np.linalg.det(sform) * np.linalg.det(qform) < 0 else ""
    return [f"{name}: its qform and sform disagree by up to {distance:.1f} mm{mirrored}; the sform was used"]
