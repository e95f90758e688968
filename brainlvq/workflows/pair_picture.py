"""The content of change.png: slices of the scans as they were acquired, and the figures."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from nibabel.affines import from_matvec
from PIL import Image

from brainlvq.io.plotting.change import ChangeView, render_change
from brainlvq.io.plotting.legends import CHANGE_LEGEND
from brainlvq.io.plotting.slices import AXIAL, Plane, compute_grey_window
from brainlvq.io.writers.change_files import PERCENTS
from brainlvq.names import FLAIR, KIND_NAMES, NEW
from brainlvq.segment.longitudinal.detection import MIN_CONTRAST
from brainlvq.segment.longitudinal.lesions import Change
from brainlvq.segment.longitudinal.pipeline import Comparison
from brainlvq.segment.longitudinal.registration import Registration, align_scans
from brainlvq.segment.longitudinal.visit import Scan, Visit, sample_nearest
from brainlvq.segment.spatial.grids import Grid, interpolate_linear, transform_points
from brainlvq.segment.spatial.morphology import upsample_nearest
from brainlvq.structures import get_structure_labels
from brainlvq.threads import map_in_threads

_PIXEL_MM = 0.6
_THICK_SLICE_RATIO = 1.5  # thicker slices are shown in their own plane
_MAX_VIEW_COUNT = 4
_WINDOW_MARGIN = 0.15  # so that a lesion that has brightened is not saturated at both visits

type Target = tuple[np.ndarray, str]  # a point in the later visit's world coordinates, and its caption


def render_comparison(comparison: Comparison, report: Mapping[str, Any], sides_known: bool) -> Image.Image:
    """Render the largest changes, or the ventricles if there are none."""
    contrast, later, paired = comparison.display_contrast, comparison.visits[1], comparison.lesions
    registration, grid = comparison.registrations[contrast], later.brain.grid
    difference = _compute_difference(comparison, registration)

    def build_view(target: Target) -> ChangeView:
        plane = _build_plane(registration.scans[1], target[0])
        points = Grid(plane.shape, plane.affine).compute_coordinates()
        kinds = sample_nearest(paired.kinds, grid, points) if paired else np.zeros(plane.shape, np.uint8)
        return ChangeView(plane, *_sample_images(registration, difference, comparison.grid, points), kinds, target[1])

    targets = list(_select_changes(paired.changes if paired else [], grid)) or [_locate_ventricles(later)]
    legend = {
        kind: CHANGE_LEGEND[kind]._replace(name=f"{report[f'{name}_count']} {name}, {report[f'{name}_ml']:.2f} mL")
        for kind, name in KIND_NAMES.items()
        if paired
    }
    window = _compute_window(registration.scans[1], later)
    return render_change(
        map_in_threads(build_view, targets), contrast, window, legend, _format_lines(report), sides_known
    )


def _select_changes(changes: list[Change], grid: Grid) -> Iterator[Target]:
    """Yield the largest changes, always including the largest new lesion."""
    first_new = next((index for index, change in enumerate(changes) if change.kind == NEW), None)
    for index in sorted(sorted(range(len(changes)), key=lambda index: index != first_new)[:_MAX_VIEW_COUNT]):
        points = grid.get_coordinates(changes[index].voxels)
        centre = points[:, np.linalg.norm(points - points.mean(axis=1, keepdims=True), axis=0).argmin()]
        yield centre, f"Change {index + 1}: {KIND_NAMES[changes[index].kind]}, {points.shape[1] * grid.voxel_ml:.2f} mL"


def _locate_ventricles(visit: Visit) -> Target:
    grid, voxels = visit.brain.grid, np.flatnonzero(np.isin(visit.structures, get_structure_labels("ventricles")))
    return np.median(grid.get_coordinates(voxels), axis=1) if len(voxels) else grid.centre, "Through the ventricles"


def _compute_window(scan: Scan, visit: Visit) -> tuple[float, float]:
    values = scan.sample_points(visit.brain.grid.get_coordinates(visit.brain.sample_voxels(20_000, 0)))[:, None, None]
    low, high = compute_grey_window(values, np.ones_like(values))
    return low, high + _WINDOW_MARGIN * (high - low)


def _format_lines(report: Mapping[str, Any]) -> list[str]:
    brain, ventricles = ("n/a" if report[key] is None else f"{report[key]:+.2f}%" for key in PERCENTS)
    sentences = [f"Brain volume {brain}, ventricles {ventricles}."]
    if report["volume_change_reason"]:
        sentences.append("The protocols differ too much to measure them.")
    if report["new_count"] is None:
        sentences.append(f"Lesions were not compared, for lack of two {FLAIR}s.")
    else:
        sentences.append(f"Lesion load {report['earlier_lesion_ml']:.2f} mL, then {report['later_lesion_ml']:.2f} mL.")
    return [" ".join(sentences), f"{report['notice']} For research only."]


def _compute_difference(comparison: Comparison, registration: Registration) -> np.ndarray:
    """Return `ChangeView.difference` on `comparison.grid`."""
    if comparison.evidence:
        earlier, later = comparison.evidence.images
        return np.where(earlier != 0, (later - earlier) / (2 * MIN_CONTRAST), np.nan)
    pair = align_scans(registration, comparison.grid)
    return np.where(pair.is_valid & upsample_nearest(registration.brain_mask, pair.grid.shape), pair.difference, np.nan)


def _build_plane(scan: Scan, point: np.ndarray) -> Plane:
    """Return one finely sampled slice of the box of `scan`, through `point`."""
    lengths = np.linalg.norm(scan.voxel_axes, axis=0)
    axis = int(lengths.argmax()) if lengths.max() > _THICK_SLICE_RATIO * lengths.min() else AXIAL
    fine, is_normal = scan.grid.with_shape(np.rint(scan.grid.extent / _PIXEL_MM).astype(int)), np.arange(3) == axis
    translation = from_matvec(np.eye(3), is_normal * transform_points(np.linalg.inv(fine.affine), point))
    return Plane(axis, 0, tuple(np.where(is_normal, 1, fine.shape).tolist()), fine.affine @ translation)


def _sample_images(
    registration: Registration, difference: np.ndarray, halfway_grid: Grid, later_points: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return both scans and `difference` at `later_points`, with NaN outside their grids."""
    halfway_points = registration.halfway.later.from_template(later_points)
    earlier_points = registration.halfway.earlier.to_template(halfway_points)
    earlier, later = (
        np.where(scan.grid.contains_points(points), scan.sample_points(points), np.nan)
        for scan, points in zip(registration.scans, (earlier_points, later_points), strict=True)
    )
    values = interpolate_linear(difference[None], transform_points(np.linalg.inv(halfway_grid.affine), halfway_points))
    return earlier, later, np.where(halfway_grid.contains_points(halfway_points), values[0], np.nan)
