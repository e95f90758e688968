"""Bounding boxes, connected components, binary morphology and background detection.

scipy.ndimage is avoided: cc3d and shifted slices are faster, and its import alone takes 0.1 s.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import cc3d
import numpy as np
from nibabel.affines import from_matvec

from brainlvq.io.images.volume import Volume
from brainlvq.segment.spatial.grids import Grid

Box = tuple[slice, ...]
# Fractions of the 95th percentile of an image's distance from its background value.
_NEAR_ZERO_FRACTION = 3e-4
_RINGING_FRACTION = 0.05


def compute_padding(inner: Box, outer: Box) -> np.ndarray:
    """Return the (3, 2) voxel counts before and after `inner` along each axis of `outer`, for `np.pad`."""
    return np.array([(a.start - b.start, b.stop - a.stop) for a, b in zip(inner, outer, strict=True)])


def get_relative_box(inner: Box, outer: Box) -> Box:
    """Return `inner` as an index into an array that covers `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


def intersect_boxes(first: Box, second: Box) -> Box | None:
    intersection = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return intersection if all(side.start < side.stop for side in intersection) else None


def expand_box(box: Box, margins: np.ndarray, shape: tuple[int, ...]) -> Box:
    """Add `margins` voxels to both ends of each axis of `box`, clipped to `shape`."""
    return tuple(
        slice(max(a.start - n, 0), min(a.stop + n, size)) for a, n, size in zip(box, margins, shape, strict=True)
    )


def label_components(mask: np.ndarray, connectivity: Literal[6, 26] = 6) -> tuple[np.ndarray, int]:
    """Return the connected components of `mask`, labelled from 1, and their count.

    >>> [label_components(np.eye(2, dtype=bool)[None], connectivity)[1] for connectivity in (6, 26)]
    [2, 1]
    """
    # cc3d 4.1 allocates too few provisional labels for some thin arrays, such as [[[1, 0, 1]]].
    padded = np.pad(mask, (0, 2)) if min(mask.shape) <= 3 else mask
    labels, count = cc3d.connected_components(padded, connectivity=connectivity, return_N=True, binary_image=True)
    return (labels if padded is mask else labels[tuple(map(slice, mask.shape))].copy()), count


def find_component_boxes(labels: np.ndarray) -> list[Box]:
    """Return the bounding box of each component of `labels`, indexed by label."""
    return list(cc3d.statistics(labels)["bounding_boxes"])


@dataclass(frozen=True)
class Background:
    """The values that mean no signal: NaN, and anything within `tolerance` of `value`."""

    value: float = np.nan
    tolerance: float = 0.0

    def get_foreground(self, data: np.ndarray) -> np.ndarray:
        """Return the mask of the voxels of `data` that are not background."""
        if np.isnan(self.value):
            return np.isfinite(data)
        foreground = data > self.value + self.tolerance
        foreground |= data < self.value - self.tolerance
        return foreground


def estimate_background(data: np.ndarray) -> Background:
    """Estimate the fill value that skull stripping or padding left along the edges of `data`, if there is one."""
    subsample = data[tuple(slice(None, None, max(side // 32, 1)) for side in data.shape)]
    edges = [np.moveaxis(data, axis, 0)[:, i, j] for axis in range(3) for i in (0, -1) for j in (0, -1)]
    edge_values = np.concatenate(edges)
    edge_values, subsample = edge_values[np.isfinite(edge_values)], subsample[np.isfinite(subsample)]
    if edge_values.size < 4 or not subsample.size:
        return Background()
    values, counts = np.unique(edge_values, return_counts=True)
    value = float(values[counts.argmax()] if counts.max() > edge_values.size / 4 else np.median(edge_values))
    distances = np.abs(subsample[subsample != value] - value)
    near_zero = np.percentile(distances, 95) * _NEAR_ZERO_FRACTION if distances.size else 0.0
    if np.mean(np.abs(edge_values - value) <= near_zero) < 1 / 4:
        return Background()
    # Spline and sinc interpolation leave ringing around a stripped brain, mostly far weaker than any noise.
    has_ringing = np.count_nonzero(distances < near_zero) > distances.size / 20
    return Background(value, float(near_zero / _NEAR_ZERO_FRACTION * _RINGING_FRACTION) if has_ringing else 0.0)


def compute_bounding_box(mask: np.ndarray) -> Box:
    """Return the smallest box that contains `mask`, which must not be empty."""
    plane = np.asarray(mask.any(axis=2))
    spans = [np.flatnonzero(line) for line in (plane.any(axis=1), plane.any(axis=0), mask.any(axis=(0, 1)))]
    return tuple(slice(span[0], span[-1] + 1) for span in spans)


def get_box_grid(volume: Volume, box: Box) -> Grid:
    """Return the grid of `volume` cropped to `box`."""
    return Grid(volume.data[box].shape, volume.affine @ from_matvec(np.eye(3), [span.start for span in box]))


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Fill the holes of `mask`. In a slab, the two cut faces count as closed."""
    if not mask.any():
        return mask
    box = compute_bounding_box(mask)
    cropped = mask[box]
    slab_axis = int(np.argmin(mask.shape))
    is_slab = cropped.shape[slab_axis] == mask.shape[slab_axis]
    margins = [(0, 0) if is_slab and axis == slab_axis else (1, 1) for axis in range(3)]
    background = np.pad(~cropped, margins, constant_values=True)
    labels = label_components(background)[0]
    filled = np.zeros_like(mask)
    filled[box] = (labels != labels[0, 0, 0])[tuple(slice(low, -high or None) for low, high in margins)]
    return filled


def dilate_mask(mask: np.ndarray, steps: int = 1, axes: Sequence[int] = (0, 1, 2)) -> np.ndarray:
    """Dilate `mask` by `steps` voxels along `axes`, with 6-connectivity."""
    if abs(mask.strides[0]) < abs(mask.strides[-1]):
        return dilate_mask(mask.T, steps, [mask.ndim - 1 - axis for axis in axes]).T
    last_axis = mask.ndim - 1
    for _ in range(steps):
        source, mask = np.ascontiguousarray(mask), mask.copy()
        if last_axis in axes and mask.shape[-1] > 1:  # as one long row, which is faster; then each row's ends are reset
            mask.ravel()[1:] |= source.ravel()[:-1]
            mask.ravel()[:-1] |= source.ravel()[1:]
            mask[..., 0], mask[..., -1] = source[..., 0] | source[..., 1], source[..., -1] | source[..., -2]
        for before in ((slice(None),) * axis for axis in axes if axis != last_axis):
            mask[*before, 1:] |= source[*before, :-1]
            mask[*before, :-1] |= source[*before, 1:]
    return mask


def dilate_mm(mask: np.ndarray, grid: Grid, radius_mm: float) -> np.ndarray:
    """Dilate `mask` by about `radius_mm`, on a `grid` that may be anisotropic."""
    steps = np.rint(radius_mm / grid.spacing - 0.05)
    for step in range(int(steps.max())):
        mask = dilate_mask(mask, axes=np.flatnonzero(steps > step).tolist())
    return mask


def select_seeded_components(seeds: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the 6-connected components of `mask` that contain a voxel of `seeds`."""
    labels, count = label_components(mask)
    is_seeded = np.zeros(count + 1, bool)
    is_seeded[labels[seeds]] = True
    is_seeded[0] = False
    return is_seeded[labels]


def upsample_nearest(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resample `mask` by nearest neighbour to a finer grid of the same box."""
    for axis in (2, 1, 0):
        mask = mask.take((2 * np.arange(shape[axis]) + 1) * mask.shape[axis] // (2 * shape[axis]), axis)
    return mask


def compute_overlap_fraction(mask: np.ndarray, reference: np.ndarray) -> float:
    """Return the fraction of `reference` that lies in `mask`."""
    return int(np.count_nonzero(mask & reference)) / max(int(np.count_nonzero(reference)), 1)


def label_lesions(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the lesions of `mask`, which are its 26-connected components, labelled from 1, and their count."""
    return label_components(mask, connectivity=26)


def split_lesions(mask: np.ndarray) -> list[np.ndarray]:
    """Return the flat indices of each lesion of `mask`, largest first."""
    if not mask.any():
        return []
    inner = mask[compute_bounding_box(mask)]
    labels = label_lesions(inner)[0][inner]
    components = np.split(np.flatnonzero(mask)[np.argsort(labels, kind="stable")], np.bincount(labels).cumsum()[1:-1])
    return sorted(components, key=len, reverse=True)


def build_mask(components: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return the bool volume of `shape` that is true at the flat indices in `components`."""
    mask = np.zeros(shape, bool)
    for voxels in components:
        mask.flat[voxels] = True
    return mask


def select_largest_components(mask: np.ndarray, min_fraction: float = 1.0) -> np.ndarray:
    """Return the 6-connected components of `mask` with at least `min_fraction` of the size of the largest."""
    labels, count = label_components(mask)
    sizes = np.bincount(labels[mask], minlength=count + 1)
    return ((sizes >= min_fraction * sizes.max()) & (sizes > 0))[labels]


def grow_competing_regions(
    mask: np.ndarray, competitor: np.ndarray, affinity: np.ndarray, levels: tuple[float, ...], steps: int
) -> np.ndarray:
    """Grow `mask` and `competitor` by `steps` voxels above each of the descending `levels`, and return the first.

    As in a watershed, they meet where `affinity` is lowest, and halfway where it is flat.
    """
    for level in levels:
        unassigned = (affinity > level) & ~mask & ~competitor
        for _ in range(steps):
            competitor = competitor | (dilate_mask(competitor) & unassigned)
            unassigned &= ~competitor
            mask = mask | (dilate_mask(mask) & unassigned)
            unassigned &= ~mask
    return mask


def close_mask(mask: np.ndarray, grid: Grid, radius_mm: float) -> np.ndarray:
    """Apply a morphological closing that fills gaps in `mask` up to a width of about twice `radius_mm`."""
    dilated = grid.smooth_volumes(mask, radius_mm) > 0.16  # one standard deviation beyond a flat edge
    return mask | (grid.smooth_volumes(dilated, radius_mm) > 0.84)
