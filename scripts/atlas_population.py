"""Register SynthSeg's whole-head label maps to ICBM152 and average them, for make_atlas.py.

Each head is registered to ICBM152 by its tissues, then to ICBM152 and the group's mean together, which aligns the skull
and the nuclei without forcing CerebrA's outlines on them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from brainlvq.segment.spatial.grids import Grid, interpolate_linear, resize_volumes, transform_points

# The labels of each class in the source maps. A brain class lists the label of its right side first.
CLASS_LABELS = {
    "background": (0,),
    "scalp": (507, 508, 509, 511, 530),
    "eye": (506,),
    "bone": (515,),
    "marrow": (516,),
    "spinal_cord": (512,),
    "dura": (),
    "vein": (514,),
    "artery": (502,),
    "outer_csf": (24,),
    "lateral_ventricle": (43, 4, 72, 136, 163),  # with its choroid plexus
    "inferior_horn": (44, 5, 137, 164),
    "third_ventricle": (14,),
    "fourth_ventricle": (15,),
    "cortex": (42, 3),
    "cerebral_wm": (41, 2, 25, 57, 30, 62, 85),
    "cerebellar_cortex": (47, 8),
    "cerebellar_wm": (46, 7),
    "brainstem": (16,),
    "thalamus": (49, 10),
    "caudate": (50, 11),
    "putamen": (51, 12),
    "pallidum": (52, 13),
    "hippocampus": (53, 17),
    "amygdala": (54, 18),
    "accumbens": (58, 26),
    "ventral_diencephalon": (60, 28),
}
NAMES = list(CLASS_LABELS)
BRAIN_NAMES = NAMES[NAMES.index("outer_csf") :]
VENTRICLE_NAMES = BRAIN_NAMES[1:5]
PARENCHYMA_NAMES = NAMES[NAMES.index("cortex") :]
DEEP_NAMES = NAMES[NAMES.index("brainstem") :]
# Registration channels whose target is the group's mean.
GROUP_CHANNELS = (
    ("background",),
    ("bone", "marrow"),
    ("eye", "vein", "spinal_cord"),
    ("thalamus", "putamen", "amygdala"),
    ("caudate", "pallidum", "hippocampus"),
)

FORAMEN_MAGNUM_Z = -68.0
SINUS_DEPTH_VOXELS = 6  # vessels this close to the subarachnoid space are intracranial
UPDATE_SIGMA_MM, FIELD_SIGMA_MM = 6.0, 2.0
DAMPING = 2e-3  # per mm^2, added to the structure tensor
SAMPLING_SIGMA_MM, DEEP_SIGMA_MM = 1.2, 0.7  # bandwidths of a kernel density estimate from 40 hemispheres


@dataclass(frozen=True)
class Head:
    """One label map, as indices into NAMES."""

    classes: np.ndarray
    intracranial: np.ndarray
    grid: Grid


@dataclass(frozen=True)
class Warp:
    """A map from MNI space to a head: add `field`, which covers the atlas's box, then apply `matrix`."""

    matrix: np.ndarray
    field: np.ndarray

    def compute_indices(self, grid: Grid, source: Grid) -> np.ndarray:
        """Return the (3, x, y, z) indices in `source` of the voxels of `grid`."""
        points = grid.compute_coordinates() + resize_volumes(self.field, grid.shape)
        return transform_points(np.linalg.inv(source.affine) @ self.matrix, points)


def select_classes(names: Iterable[str]) -> np.ndarray:
    """Return a float32 indicator over NAMES."""
    return np.isin(NAMES, list(names)).astype(np.float32)


def load_head(path: Path) -> Head:
    """Read a label map, and derive its intracranial mask and the dura on the inner table."""
    image = nib.as_closest_canonical(nib.load(path))
    lookup = np.zeros(600, np.uint8)
    for index, labels in enumerate(CLASS_LABELS.values()):
        lookup[list(labels)] = index
    classes = np.ascontiguousarray(lookup[np.asarray(image.dataobj).astype(int)])
    # The maps are cropped to the skin. Only the neck is cut, so only there is the outside unknown.
    classes = np.pad(classes, [(4, 4), (4, 4), (0, 4)])
    affine = image.affine @ nib.affines.from_matvec(np.eye(3), [-4, -4, 0])
    components = ndimage.label(select_classes([*BRAIN_NAMES, "spinal_cord"])[classes])[0]
    core = components == 1 + np.bincount(components.ravel())[1:].argmax()
    is_vessel = select_classes(["vein", "artery"])[classes] > 0
    cavity = ndimage.binary_dilation(core, iterations=SINUS_DEPTH_VOXELS, mask=is_vessel)
    # The median removes specks in the CSF and the bone. Component 1 is the outside, so holes are filled too.
    cavity = ndimage.label(ndimage.uniform_filter(np.float32(cavity), 5) < 0.5)[0] != 1
    cavity |= select_classes(PARENCHYMA_NAMES)[classes] > 0
    is_csf = classes == NAMES.index("outer_csf")
    classes[(is_csf | is_vessel) & ~cavity] = NAMES.index("scalp")
    is_csf = cavity & (is_csf | (classes < NAMES.index("spinal_cord")))
    classes[is_csf] = NAMES.index("outer_csf")
    classes[is_csf & ~ndimage.binary_erosion(cavity, border_value=1)] = NAMES.index("dura")
    return Head(classes, cavity, Grid(classes.shape, affine))


def compute_channels(head: Head, tissue_table: np.ndarray) -> tuple[np.ndarray, Grid]:
    """Return the registration channels at 2 mm: the rows of `tissue_table`, GROUP_CHANNELS and the cranial cavity."""
    grid = head.grid.with_spacing(2)
    tables = [*tissue_table, *map(select_classes, GROUP_CHANNELS)]
    channels = [resize_volumes(table[head.classes], grid.shape) for table in tables]
    return np.stack([*channels, resize_volumes(head.intracranial, grid.shape)]), grid


def sample_channels(channels: np.ndarray, source: Grid, warp: Warp, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return `channels` on `grid`, and the mask of the voxels that lie above the bottom of the field of view."""
    indices = warp.compute_indices(grid, source)
    return interpolate_linear(channels, indices), indices[2] >= 0


def register_affine(moving: np.ndarray, source: Grid, fixed: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the least-squares affine from `fixed` to `moving`, by inverse compositional Gauss-Newton."""
    centres = [
        nib.affines.apply_affine(own_grid.affine, ndimage.center_of_mass(channels[:2].sum(axis=0)))
        for channels, own_grid in ((moving, source), (fixed, grid))
    ]
    matrix = nib.affines.from_matvec(np.eye(3), centres[0] - centres[1])
    coarse = grid.with_spacing(6)
    points = np.vstack([coarse.compute_coordinates().reshape(3, -1), np.ones(np.prod(coarse.shape), np.float32)])
    for sigma_mm in (10, 4):
        target, smoothed = (
            resize_volumes(grid.smooth_volumes(fixed, sigma_mm), coarse.shape),
            source.smooth_volumes(moving, sigma_mm),
        )
        gradient = coarse.compute_gradients(target).reshape(3, 1, len(target), -1)
        solver = np.linalg.pinv((gradient * points[:, None]).reshape(12, -1).T)
        for _ in range(20):
            warped = interpolate_linear(smoothed, coarse.compute_coordinates(np.linalg.inv(source.affine) @ matrix))
            step = np.vstack([(solver @ (warped - target).ravel()).reshape(3, 4), np.zeros(4)])
            matrix = matrix @ np.linalg.inv(np.eye(4) + step)
    return matrix


def register_deformable(
    moving: np.ndarray, source: Grid, fixed: np.ndarray, grid: Grid, warp: Warp, spacing_mm: float, step_count: int
) -> Warp:
    """Refine `warp` by compositional demons, with a local Gauss-Newton step over all channels."""
    level, nodes = grid.with_spacing(spacing_mm), grid.with_spacing(4)
    target = resize_volumes(grid.smooth_volumes(fixed, spacing_mm / 2), level.shape)
    moving, gradient = source.smooth_volumes(moving, spacing_mm / 2), level.compute_gradients(target)
    tensor = nodes.smooth_volumes(
        resize_volumes(np.einsum("ic...,jc...->ij...", gradient, gradient), nodes.shape), UPDATE_SIGMA_MM
    )
    inverse = np.linalg.inv(np.moveaxis(tensor, (0, 1), (-2, -1)) + np.float32(DAMPING) * np.eye(3, dtype=np.float32))
    for _ in range(step_count):
        warped, is_valid = sample_channels(moving, source, warp, level)
        force = resize_volumes(np.einsum("ic...,c...->i...", gradient, target - warped) * is_valid, nodes.shape)
        update = np.einsum("...ij,j...->i...", inverse, nodes.smooth_volumes(force, UPDATE_SIGMA_MM))
        update = nodes.smooth_volumes(update, FIELD_SIGMA_MM)
        field = update + interpolate_linear(
            warp.field, transform_points(np.linalg.inv(nodes.affine), nodes.compute_coordinates() + update)
        )
        warp = Warp(warp.matrix, nodes.smooth_volumes(field, FIELD_SIGMA_MM))
    return warp


def register_heads(heads: list[Head], fixed: np.ndarray, tissue_table: np.ndarray, grid: Grid) -> list[Warp]:
    """Register `heads` to the ICBM152 channels `fixed`, then twice to those and the group's mean."""
    channels = [compute_channels(head, tissue_table) for head in heads]
    identity = np.zeros((3, *grid.with_spacing(4).shape), np.float32)
    warps = []
    for moving, source in channels:
        warp = Warp(register_affine(moving[: len(fixed)], source, fixed, grid), identity)
        warps.append(register_deformable(moving[: len(fixed)], source, fixed, grid, warp, 4, 25))
    for spacing_mm, step_count in ((4, 20), (3, 10)):
        total, count = 0, 0
        for (moving, source), warp in zip(channels, warps, strict=True):
            warped, is_valid = sample_channels(moving[len(fixed) :], source, warp, grid)
            total, count = total + warped * is_valid, count + is_valid
        target = np.concatenate([fixed, average_sides(total / np.maximum(count, 1, dtype=np.float32))])
        warps = [
            register_deformable(moving, source, target, grid, warp, spacing_mm, step_count)
            for (moving, source), warp in zip(channels, warps, strict=True)
        ]
    return warps


def average_sides(maps: np.ndarray) -> np.ndarray:
    """Return the mean of (..., x, y, z) `maps` and their mirror images."""
    return (maps + maps[..., ::-1, :, :]) / 2


def count_classes(heads: list[Head], warps: list[Warp], grid: Grid) -> np.ndarray:
    """Return uint8 (NAMES, x, y, z): how many of the warped `heads` have each class in each voxel of `grid`."""
    counts = np.zeros((len(NAMES), *grid.shape), np.uint8)
    for head, warp in zip(heads, warps, strict=True):
        indices = np.rint(warp.compute_indices(grid, head.grid)).astype(np.int32).reshape(3, -1)
        voxels = np.flatnonzero(indices[2] >= 0)
        sources = np.ravel_multi_index(indices[:, voxels], head.grid.shape, mode="clip")
        counts.reshape(len(NAMES), -1)[head.classes.ravel()[sources], voxels] += 1
    return counts


def estimate_probabilities(counts: np.ndarray, grid: Grid) -> dict[str, np.ndarray]:
    """Return the probability of each class, from the `counts` of both sides."""
    total = np.maximum(average_sides(counts.sum(axis=0, dtype=np.float32)), 0.5)
    return {
        name: grid.smooth_volumes(
            average_sides(np.float32(count)) / total,
            DEEP_SIGMA_MM if name in DEEP_NAMES + VENTRICLE_NAMES else SAMPLING_SIGMA_MM,
        )
        for name, count in zip(NAMES, counts, strict=True)
    }


def add_dural_folds(maps: dict[str, np.ndarray], grid: Grid) -> None:
    """Move a sheet of outer CSF to dura in `maps`, for the falx and the tentorium, which the sources do not label."""

    def compute_distance(mask: np.ndarray) -> np.ndarray:
        coarse = grid.with_spacing(2)
        distance = ndimage.distance_transform_edt(resize_volumes(mask, coarse.shape) < 0.5, coarse.spacing)
        return resize_volumes(coarse.smooth_volumes(distance, 2), grid.shape)

    x, y, z = grid.compute_coordinates()
    cerebrum, cerebellum = (compute_distance(maps[name] > 0.4) for name in ("cortex", "cerebellar_cortex"))
    # The free edges stay clear of the corpus callosum, the third ventricle and the midbrain.
    is_central = (np.abs(x) < 3) & (maps["cerebral_wm"] + sum(maps[name] for name in DEEP_NAMES) > 0.5)
    clearance = np.clip((compute_distance(is_central | (maps["brainstem"] > 0.5)) - 8) / 8, 0, 1)
    falx = np.exp(-0.5 * x**2) * (cerebrum < cerebellum) * np.clip(np.maximum(z, np.abs(y) - 40) / 20, 0, 1)
    tentorium = np.exp(-0.5 * ((cerebrum - cerebellum) / 1.5) ** 2) * (cerebellum < 6)
    sheet = 0.5 * grid.smooth_volumes(np.maximum(falx, tentorium) * clearance, 0.5) * maps["outer_csf"]
    maps["dura"] += sheet
    maps["outer_csf"] -= sheet


def report_volumes(heads: list[Head], warps: list[Warp]) -> None:
    """Print each head's intracranial and parenchymal volume in mL, and the statistics of their ratio."""
    ratios = []
    for head, warp in zip(heads, warps, strict=True):
        heights = head.grid.compute_coordinates(np.linalg.inv(warp.matrix))[2]
        icv_ml = (head.intracranial & (heights > FORAMEN_MAGNUM_Z)).sum() * head.grid.voxel_ml
        brain_ml = select_classes(PARENCHYMA_NAMES)[head.classes].sum() * head.grid.voxel_ml
        ratios.append(icv_ml / brain_ml)
        print(f"ICV {icv_ml:.0f}  brain {brain_ml:.0f}  affine determinant {np.linalg.det(warp.matrix):.3f}")
    print(f"ICV / brain: mean {np.mean(ratios):.3f}, SD {np.std(ratios, ddof=1):.3f}")
