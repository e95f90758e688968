"""The distances, diameters, location and lobe of a lesion, given its flat voxels."""

import numpy as np

from brainlvq.names import CORE, DEEP, ENHANCING, INFRATENTORIAL, JUXTACORTICAL, PERIVENTRICULAR
from brainlvq.parcels import LOBES
from brainlvq.segment.spatial.grids import Grid
from brainlvq.segment.spatial.parcel_atlas import lookup_lobes
from brainlvq.segment.tissues.ventricles import LATERAL_VENTRICLES
from brainlvq.structures import SIDED_STRUCTURES, get_structure_labels

_BRAINSTEM = [*get_structure_labels("brainstem"), 15]
_CEREBELLUM = get_structure_labels("cerebellar cortex", "cerebellar WM")
_DEEP_GREY = get_structure_labels("thalamus", "caudate", "putamen", "pallidum", "accumbens", "ventral diencephalon")
_CORTEX = get_structure_labels("cortex")
_UNINFORMATIVE = [0, *get_structure_labels("outer CSF", "lesion")]
_ANGLES = np.radians(np.arange(0, 180, 2))
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
_MEASURED_SLICE_COUNT = 5


def compute_min_distance(first: np.ndarray, second: np.ndarray, lower_bound: float = 0.0) -> float:
    """Return the exact minimum distance between two (3, n) sets of points, which is at least `lower_bound`.

    Each measured point excludes others by the triangle inequality. That is faster than importing a k-d tree.

    >>> compute_min_distance(np.array([[0.0, 1], [0, 0], [0, 0]]), np.array([[4.0, 9], [4, 0], [0, 0]]))
    5.0
    """
    best, bounds, point = np.inf, np.zeros(first.shape[1]), first[:, :1]
    while first.size and second.size and best > lower_bound + 1e-9:
        to_second, to_first = _compute_distances(second, point), _compute_distances(first, point)
        best = min(best, to_second.min())
        target = second[:, to_second.argmin(), None]
        second = second.compress(to_second <= best + to_first.max(), axis=1)
        bounds = np.maximum(bounds, to_second.min() - to_first)
        is_candidate = bounds < best - 1e-9
        first, bounds = first.compress(is_candidate, axis=1), bounds[is_candidate]
        if first.size:
            point = first[:, _compute_distances(first, target).argmin(), None]
    return float(best)


def _compute_distances(points: np.ndarray, point: np.ndarray) -> np.ndarray:
    x, y, z = np.square(points - point)
    return np.sqrt(x + y + z)


def _get_pixel_axes(grid: Grid) -> tuple[np.ndarray, float]:
    """Return the (2, 2) matrix from in-plane indices to mm, and the side of a square pixel of the same area."""
    axes = np.linalg.qr(grid.affine[:3, :2]).R
    return axes, float(np.sqrt(abs(np.linalg.det(axes))))


def compute_axial_diameters(voxels: np.ndarray, grid: Grid) -> tuple[float, float]:
    """Return in mm the longest diameter of sorted flat `voxels` in any axial slice, and the longest across it there.

    Both run from the outer edge of one voxel to that of another.
    """
    x, y, z = np.unravel_index(voxels, grid.shape)
    axes, pixel_mm = _get_pixel_axes(grid)
    order = np.argsort(z.astype(np.uint16), kind="stable")
    lines = (z * grid.shape[0] + x)[order]
    is_end = np.ones(len(order), bool)  # only the ends of a row of voxels can be extreme
    is_end[1:-1] = lines[:-2] != lines[2:]
    ends = order[is_end]
    starts = np.flatnonzero(np.diff(z[ends], prepend=-1))
    projections = np.column_stack([x[ends], y[ends]]) @ (_DIRECTIONS @ axes).T
    lengths = np.maximum.reduceat(projections, starts) - np.minimum.reduceat(projections, starts)
    slice_index, direction_index = np.unravel_index(lengths.argmax(), lengths.shape)
    longest, direction, in_slice = lengths.max(), _DIRECTIONS[direction_index], z == z[ends[starts[slice_index]]]
    along, across = np.array([direction, [-direction[1], direction[0]]]) @ axes @ [x[in_slice], y[in_slice]]
    strips = np.rint((along - along.min()) / pixel_mm).astype(int)
    return float(longest + pixel_mm), _compute_max_range(across, strips) + pixel_mm


def _compute_max_range(values: np.ndarray, groups: np.ndarray) -> float:
    """Return the largest difference between two `values` of the same one of the integer `groups`."""
    low, high = np.full(groups.max() + 1, np.inf), np.full(groups.max() + 1, -np.inf)
    np.minimum.at(low, groups, values.astype(float))
    np.maximum.at(high, groups, values.astype(float))
    return float((high - low).max())


def compute_enhancing_diameters(voxels: np.ndarray, labels: np.ndarray, grid: Grid) -> tuple[float, float]:
    """Return RANO's two perpendicular diameters in mm, or zeros, given the part `labels` of flat `voxels`.

    A diameter joins two enhancing voxels of an axial slice and stays within enhancing tissue or core, so it crosses
    neither a cavity nor the gap between two nodules. Of the slices with the most of those, that with the largest
    product counts.
    """
    indices = np.array(np.unravel_index(voxels, grid.shape))
    is_tumour = np.isin(labels, (CORE, ENHANCING)) & np.isin(indices[2], indices[2, labels == ENHANCING])
    labels, indices = labels[is_tumour], indices[:, is_tumour]
    areas, diameters = np.bincount(indices[2]), [(0.0, 0.0)]
    for z in np.argsort(-areas, kind="stable")[: min(_MEASURED_SLICE_COUNT, np.count_nonzero(areas))]:
        pixels = indices[:2, indices[2] == z]
        plane = np.zeros(np.ptp(pixels, axis=1) + 3, np.uint8)
        plane[tuple(pixels - pixels.min(axis=1, keepdims=True) + 1)] = labels[indices[2] == z]
        diameters.append(_compute_crossing_chords(plane, grid))
    return max(diameters, key=lambda pair: pair[0] * pair[1])


def _compute_crossing_chords(plane: np.ndarray, grid: Grid) -> tuple[float, float]:
    """Return in mm the longest chord of `plane`, and the longest perpendicular chord that intersects it.

    `plane` holds part labels, within a border of zeros.
    """
    axes, pixel_mm = _get_pixel_axes(grid)
    radius, step_mm = np.linalg.norm(np.abs(axes) @ plane.shape) / 2, pixel_mm / 2
    positions = np.arange(-radius, radius, step_mm, dtype=np.float32)

    def sample_lines(direction: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        along, across = (np.linalg.inv(axes) @ [direction * [1, -1], direction[::-1]]).T.astype(np.float32)
        x, y = (
            np.rint(along[axis] * positions + (across[axis] * offsets[:, None] + (size - 1) / 2)).clip(0, size - 1)
            for axis, size in enumerate(plane.shape)
        )
        return plane.take((x * plane.shape[1] + y).astype(np.intp))

    directions = _DIRECTIONS[::3]
    chords = [_find_chords(sample_lines(direction, positions[::2])) for direction in directions]
    index = int(np.argmax([(stops - starts).max(initial=0) for starts, stops in chords]))
    starts, stops = chords[index]
    if not len(starts):
        return pixel_mm, pixel_mm
    length, longest = (stops - starts).max(), (stops - starts).argmax()
    line, start = divmod(starts[longest], len(positions))
    # After a quarter turn, positions along the first chord are offsets, and its offset is a position.
    starts, stops = _find_chords(sample_lines(directions[index, ::-1] * [-1, 1], -positions[start : start + length]))
    crossings = starts - starts % len(positions) + 2 * line
    width = (stops - starts)[(starts <= crossings) & (crossings < stops)].max(initial=1)
    return float(length * step_mm), float(min(width, length) * step_mm)


def _find_chords(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat start and stop of each run of nonzero `labels`, trimmed to its enhancing elements.

    >>> [bounds.tolist() for bounds in _find_chords(np.array([0, 1, 3, 1, 3, 0, 3, 0]))]
    [[2, 6], [5, 7]]
    """
    enhancing = np.flatnonzero(labels == ENHANCING)
    runs = np.cumsum(labels == 0)[enhancing]
    return enhancing[np.diff(runs, prepend=-1) > 0], enhancing[np.diff(runs, append=labels.size + 1) > 0] + 1


def count_contacts(voxels: np.ndarray, structures: np.ndarray) -> np.ndarray:
    """Return how many faces flat `voxels` share with each structure number, except outer CSF and lesions."""
    counts = np.zeros(max(SIDED_STRUCTURES) + 1, int)
    strides = (structures.shape[1] * structures.shape[2], structures.shape[2], 1)
    for index, size, stride in zip(np.unravel_index(voxels, structures.shape), structures.shape, strides, strict=True):
        for neighbours in (voxels[index > 0] - stride, voxels[index < size - 1] + stride):
            counts += np.bincount(structures.take(neighbours), minlength=len(counts))[: len(counts)]
    counts[_UNINFORMATIVE] = 0
    return counts


def _classify_compartment(contacts: np.ndarray) -> str | None:
    """Return the compartment of most of a lesion's `contacts`, or None for the lobes of the cerebrum."""
    brainstem, cerebellum = contacts[_BRAINSTEM].sum(), contacts[_CEREBELLUM].sum()
    if 2 * (brainstem + cerebellum) > contacts.sum():
        return "brainstem" if brainstem > cerebellum else "cerebellum"
    return "deep grey" if 2 * contacts[_DEEP_GREY].sum() > contacts.sum() - contacts[LATERAL_VENTRICLES].sum() else None


def classify_location(contacts: np.ndarray) -> str:
    """Return the MAGNIMS location of a lesion with these `contacts` (Filippi et al., Brain 142(7), 2019).

    Periventricular and juxtacortical lesions lie in white matter and touch the lateral ventricle or the cortex.
    """
    if compartment := _classify_compartment(contacts):
        return DEEP if compartment == "deep grey" else INFRATENTORIAL
    if contacts[LATERAL_VENTRICLES].any():
        return PERIVENTRICULAR
    return JUXTACORTICAL if contacts[_CORTEX].any() else DEEP


def classify_locations(regions: list[np.ndarray], structures: np.ndarray, grid: Grid) -> list[str]:
    """Return the location of each region, given its flat voxels and the image of structure numbers on `grid`."""
    return [classify_location(count_contacts(voxels, structures.reshape(grid.shape))) for voxels in regions]


def classify_lobe(contacts: np.ndarray, template_points: np.ndarray) -> str:
    """Return the compartment of a lesion, or else the lobe nearest to most of its (3, n) `template_points`."""
    return _classify_compartment(contacts) or LOBES[np.bincount(lookup_lobes(template_points)).argmax()]
