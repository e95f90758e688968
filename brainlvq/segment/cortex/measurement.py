"""The parcels, the thickness map and the parcel table of a segmentation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from brainlvq.names import CSF, GM, LESION, T1, T1C, WM
from brainlvq.parcels import PARCELS
from brainlvq.segment.cortex.parcellation import regularize_parcels
from brainlvq.segment.cortex.surface import MIN_BLADE_FRACTION, WhiteSurface, build_white_surface
from brainlvq.segment.cortex.thickness import ThicknessSamples, sample_thickness
from brainlvq.segment.metrics.measures import Measures
from brainlvq.segment.metrics.volumes import CUT, INVADED, SIDE_UNKNOWN
from brainlvq.segment.segmentation import Segmentation
from brainlvq.segment.spatial.atlas import Transform
from brainlvq.segment.spatial.grids import Grid, split_slabs
from brainlvq.segment.spatial.morphology import dilate_mask
from brainlvq.segment.spatial.parcel_atlas import lookup_parcels
from brainlvq.segment.tissues.prior import sample_prior_at_points
from brainlvq.structures import SIDED_STRUCTURES, get_structure_labels
from brainlvq.threads import map_in_threads, run_in_background

NO_ATLAS, NO_T1, THICK_SLICES, BLURRED, NO_CORTEX = "no atlas", "no T1", "thick slices", "blurred", "too little cortex"
LOW_CONTRAST = "low contrast"

_MAX_SPACING_MM = 1.6  # the thinnest cortex
_MIN_CONTRAST_TO_NOISE = 2.0  # between GM and WM
_MIN_SLOPE = 0.35  # per mm: an edge wider than the cortex, as in thick slices that were resampled
_MAX_AFFECTED_FRACTION = 0.05  # of a parcel's volume, that a lesion takes or the scan misses
_MIN_SAMPLE_COUNT = 20
_MIN_LABEL_FRACTION = 0.25  # a voxel with less of its own label's tissue was edited
_MAP_DIFFUSION_STEPS = 4
_LABELS = np.array(list(PARCELS), np.uint16)
_IS_CORTEX, _IS_WM = (
    np.isin(np.arange(max(SIDED_STRUCTURES) + 1), get_structure_labels(*classes))
    for classes in (["cortex"], ["cerebral WM", "lesion"])
)


@dataclass(frozen=True)
class CorticalMeasures:
    """The images cover the brain's box."""

    parcels: np.ndarray  # uint16 labels of PARCELS
    thickness: np.ndarray  # float32 mm; 0 outside the cortex and in parcels without a thickness
    rows: list[dict[str, Any]]  # one for each of PARCELS


def measure_cortex(segmentation: Segmentation, measures: Measures) -> CorticalMeasures:
    """Divide the cortex of `measures.structures` into parcels, and measure its thickness where the scan allows it."""
    grid, transform = segmentation.brain.grid, segmentation.transform
    parcel_image, thickness_image = np.zeros(grid.shape, np.uint16), np.zeros(grid.shape, np.float32)
    if transform is None:
        rows = [_build_row(label, None, None, [NO_ATLAS]) for label in PARCELS]
        return CorticalMeasures(parcel_image, thickness_image, rows)

    with threadpool_limits(1):  # BLAS's threads would change the rounding
        cortex, wm = _IS_CORTEX[measures.structures], _IS_WM[measures.structures]
        voxels = np.flatnonzero(cortex)
        wm_fraction, csf_fraction = _build_fractions(segmentation)
        surface = build_white_surface(wm | (cortex & (wm_fraction > MIN_BLADE_FRACTION)), grid)
        nodes = surface.get_nodes(voxels)
        get_parcels = run_in_background(
            lambda: regularize_parcels(surface, nodes, _sample_atlas_parcels(cortex, grid, transform))
        )
        origins, flags = np.flatnonzero(cortex & dilate_mask(wm)), _flag_scan(segmentation)
        samples = ThicknessSamples(np.zeros(0, np.intp), np.zeros(0, np.float32), np.inf)
        if origins.size and not flags:
            samples = sample_thickness(wm_fraction, csf_fraction, origins, surface, grid)
        flags += [BLURRED] * (samples.min_slope < _MIN_SLOPE)
        parcels = get_parcels()
        volumes_ml = np.bincount(parcels, minlength=len(PARCELS)) * grid.voxel_ml
        is_affected = _flag_parcels(segmentation, transform, volumes_ml)

    parcel_image.ravel()[voxels] = _LABELS[parcels]
    sample_labels = parcel_image.take(samples.voxels)
    side_flags = [SIDE_UNKNOWN] * any(SIDE_UNKNOWN in (row["flag"] or "") for row in measures.structure_rows)
    rows = []
    for index, label in enumerate(PARCELS):
        values = samples.thickness_mm[sample_labels == label]
        reasons = flags + [flag for flag, is_set in is_affected.items() if is_set[index]]
        reasons = reasons or [NO_CORTEX] * (len(values) < _MIN_SAMPLE_COUNT)
        rows.append(_build_row(label, volumes_ml[index], None if reasons else np.median(values), reasons + side_flags))
    medians = np.array([row["thickness_mm"] or 0 for row in rows])[parcels]
    local = _interpolate_samples(samples, surface)[nodes]
    thickness_image.ravel()[voxels] = np.where((local > 0) & (medians > 0), local, medians)
    return CorticalMeasures(parcel_image, thickness_image, rows)


def _sample_atlas_parcels(cortex: np.ndarray, grid: Grid, transform: Transform) -> np.ndarray:
    """Return the atlas's index in PARCELS for each voxel of the bool volume `cortex`."""
    millimetres = Grid((1, 1, 1), np.eye(4))

    def sample_slab(slab: slice) -> np.ndarray:
        points = transform.compute_source_indices(grid, millimetres, slab).reshape(3, -1)
        return lookup_parcels(points.take(np.flatnonzero(cortex[slab]), axis=1))

    return np.concatenate(map_in_threads(sample_slab, split_slabs(grid.shape)))


def _build_fractions(segmentation: Segmentation) -> tuple[np.ndarray, np.ndarray]:
    """Return volumes of the fractions of WM with lesions, and of CSF with non-brain. Edited voxels are pure."""
    brain, fractions = segmentation.brain, segmentation.fractions
    labels = segmentation.labels.take(brain.voxels)
    is_wm, is_gm = (labels == WM) | (labels == LESION), labels == GM
    wm_values, gm_values = fractions[WM - 1] + fractions[LESION - 1], fractions[GM - 1]
    csf_values = 1 - wm_values - gm_values
    is_csf = (labels == CSF) | (labels == 0)
    edited = np.flatnonzero(is_wm * wm_values + is_gm * gm_values + is_csf * csf_values < _MIN_LABEL_FRACTION)
    wm_values[edited], csf_values[edited] = is_wm[edited], is_csf[edited]
    wm, csf = np.zeros(brain.grid.shape, np.float32), np.ones(brain.grid.shape, np.float32)
    wm[brain.mask], csf[brain.mask] = wm_values, csf_values
    return wm, csf


def _flag_scan(segmentation: Segmentation) -> list[str]:
    """Return the reasons why no parcel can have a thickness."""
    brain = segmentation.brain
    conditions = {
        THICK_SLICES: brain.grid.spacing.max() > _MAX_SPACING_MM,
        NO_T1: {T1, T1C}.isdisjoint(brain.contrasts),
        LOW_CONTRAST: (segmentation.quality.get("contrast_to_noise") or np.inf) < _MIN_CONTRAST_TO_NOISE,
    }
    return [flag for flag, is_set in conditions.items() if is_set]


def _flag_parcels(segmentation: Segmentation, transform: Transform, volumes_ml: np.ndarray) -> dict[str, np.ndarray]:
    """Return, for CUT and INVADED, whether that condition takes a notable part of each parcel."""
    grid, coverage = segmentation.brain.grid, segmentation.coverage
    lesion_points = transform.to_template(grid.get_coordinates(np.flatnonzero(segmentation.labels == LESION)))
    regions = {INVADED: (lesion_points, grid.voxel_ml)}
    if coverage is not None:
        regions[CUT] = coverage.missing, coverage.point_ml / abs(np.linalg.det(transform.matrix))
    flags = {}
    for flag, (points, point_ml) in regions.items():
        is_cortical = _IS_CORTEX[sample_prior_at_points(points).get_expected_structures(np.arange(points.shape[1]))]
        affected_ml = point_ml * np.bincount(lookup_parcels(points), is_cortical, len(PARCELS))
        flags[flag] = affected_ml > _MAX_AFFECTED_FRACTION * volumes_ml
    return flags


def _interpolate_samples(samples: ThicknessSamples, surface: WhiteSurface) -> np.ndarray:
    """Return the mean thickness around each node, and 0 for nodes without samples nearby and for the missing node."""
    nodes = surface.get_nodes(samples.voxels)
    total, count = (
        surface.diffuse_values(np.bincount(nodes, weights, surface.node_count + 1)[:-1], _MAP_DIFFUSION_STEPS)
        for weights in (samples.thickness_mm, None)
    )
    return np.append(total / np.maximum(count, 1), 0)


def _build_row(label: int, volume_ml: float | None, thickness_mm: float | None, flags: list[str]) -> dict[str, Any]:
    return {
        "index": label,
        "name": PARCELS[label].name,
        "color": f"#{bytes(PARCELS[label].colour).hex()}",
        "volume_ml": None if volume_ml is None else round(float(volume_ml), 6),
        "thickness_mm": None if thickness_mm is None else round(float(thickness_mm), 3),
        "flag": ", ".join(flags) or None,
    }
