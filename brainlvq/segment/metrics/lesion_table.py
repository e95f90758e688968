"""The rows of lesions.tsv, and their summary."""

from typing import Any

import numpy as np

from brainlvq.names import CORE, ENHANCING, LESION_SUMMARY, LOCATIONS, MASS, OEDEMA, PART_COLUMNS, SPOT
from brainlvq.segment.lesions.flair import FLUID_CONTRAST
from brainlvq.segment.lesions.segmentation import Lesions
from brainlvq.segment.metrics.lesion_geometry import (
    classify_lobe,
    classify_location,
    compute_axial_diameters,
    compute_enhancing_diameters,
    compute_min_distance,
    count_contacts,
)
from brainlvq.segment.spatial.atlas import Transform
from brainlvq.segment.spatial.grids import Grid
from brainlvq.segment.spatial.morphology import dilate_mask, label_lesions
from brainlvq.segment.spatial.statistics import sample_stratified
from brainlvq.segment.tissues.ventricles import select_lateral_ventricles

type Row = dict[str, Any]

_MIN_SIDE_FRACTION = 0.8
_MIN_FOCUS_ML = 0.014  # 3 mm across, which is more than noise or a vein gives
_SAMPLE_SIZE = 1000
_ATLAS_COLUMNS = ("side", "mni_x_mm", "mni_y_mm", "mni_z_mm", "location", "lobe")
_RANO_COLUMNS = ("enhancing_diameter_mm", "enhancing_perpendicular_mm")


def describe_lesions(
    regions: list[np.ndarray],
    are_masses: list[bool],
    lesions: Lesions,
    grid: Grid,
    structures: np.ndarray,
    transform: Transform | None,
) -> list[Row]:
    """Return the rows of lesions.tsv without their tumour columns, given the flat voxels of each lesion."""
    if not regions:
        return []
    walls = grid.get_coordinates(_find_ventricle_walls(structures, grid))
    min_step_mm = np.linalg.svd(grid.affine[:3, :3], compute_uv=False).min()
    rows = []
    for number, (voxels, is_mass) in enumerate(zip(regions, are_masses, strict=True), 1):
        points, contrasts = grid.get_coordinates(voxels), lesions.contrast.take(voxels)
        contrasts = contrasts[np.isfinite(contrasts)]
        confidence = 0.0 if lesions.confidence is None else float(lesions.confidence.take(voxels).max())
        diameter_mm, perpendicular_mm = compute_axial_diameters(voxels, grid)
        row = {
            "lesion": number,
            "volume_ml": len(voxels) * grid.voxel_ml,
            **_format_coordinates("", points.mean(axis=1)),
            "ventricle_distance_mm": round(compute_min_distance(points, walls, min_step_mm), 1) if walls.size else None,
            "mean_contrast": round(float(contrasts.mean()), 3) if contrasts.size else None,
            "kind": MASS if is_mass else SPOT,
            "diameter_mm": round(diameter_mm, 1),
            "perpendicular_mm": round(perpendicular_mm, 1),
            "confidence": round(confidence, 3) or None,
        }
        rows.append(row | _compute_atlas_columns(voxels, points, structures, transform))
    return rows


def _compute_atlas_columns(
    voxels: np.ndarray, points: np.ndarray, structures: np.ndarray, transform: Transform | None
) -> Row:
    if transform is None:
        return dict.fromkeys(_ATLAS_COLUMNS)
    sample = sample_stratified(points.T, _SAMPLE_SIZE, 0).T
    template_points = transform.to_template(np.column_stack([points.mean(axis=1), sample]))
    left_fraction, contacts = np.mean(template_points[0, 1:] < 0), count_contacts(voxels, structures)
    is_one_sided = max(left_fraction, 1 - left_fraction) >= _MIN_SIDE_FRACTION
    return {
        "side": ("left" if left_fraction > 0.5 else "right") if is_one_sided else "both",
        **_format_coordinates("mni_", template_points[:, 0]),
        "location": classify_location(contacts),
        "lobe": classify_lobe(contacts, template_points[:, 1:]),
    }


def _find_ventricle_walls(structures: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the flat voxels of the lateral ventricles that can be nearest to a lesion. On a sheared grid, all can."""
    is_ventricle = select_lateral_ventricles(structures)
    axes = grid.affine[:3, :3] / grid.spacing
    is_orthogonal = np.allclose(axes.T @ axes, np.eye(3), atol=1e-3)
    return np.flatnonzero(is_ventricle & dilate_mask(~is_ventricle) if is_orthogonal else is_ventricle)


def _format_coordinates(prefix: str, point: np.ndarray) -> Row:
    return {f"{prefix}{axis}_mm": round(value, 1) for axis, value in zip("xyz", point.tolist(), strict=True)}


def build_tumour_image(masses: list[np.ndarray], parts: np.ndarray) -> np.ndarray:
    """Return `parts` in the flat voxels of `masses`, and 0 elsewhere. A voxel without data counts as oedema."""
    image = np.zeros(parts.shape, np.uint8)
    for voxels in masses:
        labels = parts.take(voxels)
        image.flat[voxels] = np.where(labels > 0, labels, OEDEMA)
    return image


def compute_tumour_columns(
    voxels: np.ndarray, is_mass: bool, parts: np.ndarray | None, contrast: np.ndarray, grid: Grid
) -> Row:
    """Return the columns of one lesion that need a post-contrast T1. `parts` is None without one."""
    row: Row = dict.fromkeys(["enhances", *PART_COLUMNS.values(), *_RANO_COLUMNS])
    if parts is None:
        return row
    labels = parts.take(voxels)
    row["enhances"] = "yes" if _has_enhancing_focus(voxels[labels == ENHANCING], len(voxels), grid) else "no"
    if is_mass:
        counts = np.bincount(labels, minlength=len(PART_COLUMNS) + 1)
        row |= {column: round(counts[part].item() * grid.voxel_ml, 6) for part, column in PART_COLUMNS.items()}
        diameters = compute_enhancing_diameters(voxels, _remove_cysts(voxels, labels, contrast, grid), grid)
        row |= {column: round(value, 1) for column, value in zip(_RANO_COLUMNS, diameters, strict=True)}
    return row


def _remove_cysts(voxels: np.ndarray, labels: np.ndarray, contrast: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the part `labels` of flat `voxels`, with 0 in each core that FLAIR mostly suppresses, unlike necrosis."""
    is_core = labels == CORE
    is_fluid = contrast.take(voxels[is_core]) < FLUID_CONTRAST
    if not is_fluid.any():
        return labels
    numbers, labels = _label_voxels(voxels[is_core], grid), labels.copy()
    labels[is_core] *= (2 * np.bincount(numbers, is_fluid) <= np.bincount(numbers))[numbers]
    return labels


def _label_voxels(voxels: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the number of the 26-connected component of each of the flat `voxels`."""
    indices = np.array(np.unravel_index(voxels, grid.shape))
    indices -= indices.min(axis=1, keepdims=True)
    mask = np.zeros(indices.max(axis=1) + 1, bool)
    mask[tuple(indices)] = True
    return label_lesions(mask)[0][tuple(indices)]


def _has_enhancing_focus(enhancing: np.ndarray, lesion_size: int, grid: Grid) -> bool:
    """Return whether the flat voxels `enhancing` have a component of 3 mm, or of half of `lesion_size`."""
    if not len(enhancing):
        return False
    largest_size = np.bincount(_label_voxels(enhancing, grid)).max()
    return bool(largest_size >= min(_MIN_FOCUS_ML / grid.voxel_ml, lesion_size / 2))


def summarise_lesions(rows: list[Row] | None, has_locations: bool, has_parts: bool) -> dict[str, float | None]:
    """Return the values of `names.LESION_SUMMARY`. Each is None where it could not be measured."""
    summary: dict[str, float | None] = dict.fromkeys(LESION_SUMMARY)
    if rows is None:
        return summary
    masses, spots = ([row for row in rows if row["kind"] == kind] for kind in (MASS, SPOT))
    groups = {name: [row for row in spots if row["location"] == name] for name in LOCATIONS if has_locations}
    for name, group in (groups | {MASS: masses}).items():
        summary |= {f"{name}_count": len(group), f"{name}_ml": _sum_column(group, "volume_ml")}
    if has_parts:
        summary["enhancing_spot_count"] = sum(row["enhances"] == "yes" for row in spots)
        summary |= {column: _sum_column(masses, column) for column in PART_COLUMNS.values()}
    return summary


def _sum_column(rows: list[Row], column: str) -> float:
    return round(float(sum(row[column] for row in rows)), 6)
