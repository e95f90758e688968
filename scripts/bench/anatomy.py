"""Make a new subject from a whole-head label map: deform it, and add meninges, lesions and a mass."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cc3d
import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bench.fields import dilate_mask, fill_holes, sample_random_field, smooth_volume, upsample_linear

# The maps have FreeSurfer's labels and their own from 500. Labels from 600 are added here.
OUTER_CSF, BRAINSTEM, ARTERY, CORD, VEIN, BONE, MARROW, MUSCLE, SKIN = 24, 16, 502, 512, 514, 515, 516, 507, 511
DURA, FAT, LESION, OEDEMA, NECROSIS, NON_ENHANCING, ENHANCING, LABEL_COUNT = range(600, 608)
PLEXUS = (136, 137, 163, 164)
LATERAL_VENTRICLES = (4, 5, 43, 44, *PLEXUS)
VENTRICLES = (*LATERAL_VENTRICLES, 14, 15)
CEREBRAL_WM = (2, 41)
WHITE_MATTER = (*CEREBRAL_WM, 7, 46, BRAINSTEM)
GREY_MATTER = (3, 42, 8, 47, 10, 49, 11, 50, 12, 51, 13, 52, 17, 53, 18, 54, 26, 58, 28, 60)
MASS_PARTS = {NECROSIS: 1, NON_ENHANCING: 1, OEDEMA: 2, ENHANCING: 3}  # numbered as in desc-tumour_dseg.nii.gz
PARENCHYMA = (*WHITE_MATTER, *GREY_MATTER)
MASS_TYPES = ("ring_enhancing", "non_enhancing", "solid", "extra_axial")

_MERGED_LABELS = {25: 2, 57: 41, 30: 2, 62: 41, 72: 14, 85: 530}  # hypointensities, small vessels, cavum, chiasm
_LANDMARK_LABELS, _LANDMARK_MNI = (10, 49, 12, 51), (0, -11, 4)  # the centroid of thalami and putamina
_WARP_STEP = 2  # mm between the samples of a deformation


def select_labels(labels: np.ndarray, selected: tuple[int, ...]) -> np.ndarray:
    """Return the mask of the voxels whose label is in `selected`."""
    return np.isin(np.arange(LABEL_COUNT), selected)[labels]


@dataclass(frozen=True)
class Subject:
    """A head on a 1 mm RAS grid."""

    labels: np.ndarray  # the healthy anatomy
    pathology: np.ndarray  # LESION, a key of MASS_PARTS, or 0
    intracranial: np.ndarray
    affine: np.ndarray


@dataclass(frozen=True)
class SourceHead:
    """A label map with meninges and fat, and its depth map at every `_WARP_STEP`-th voxel."""

    labels: np.ndarray
    intracranial: np.ndarray
    landmark: np.ndarray  # in voxels
    depth_mm: np.ndarray  # below the inner table of the skull


@cache
def load_head(path: Path, has_thick_dura: bool) -> SourceHead:
    """Load a 1 mm label map, and derive the classes that it lacks."""
    table = np.arange(LABEL_COUNT, dtype=np.uint16)
    table[list(_MERGED_LABELS)] = list(_MERGED_LABELS.values())
    labels = table[np.ascontiguousarray(nib.as_closest_canonical(nib.load(path)).dataobj)]
    floor = np.flatnonzero(select_labels(labels, (8, 47)).any(axis=(0, 1)))[0]  # about the foramen magnum
    crop = max(floor - 35, 0)
    labels = np.pad(labels[:, :, crop:], ((1, 1), (1, 1), (0, 1)))  # the neck continues below the grid

    brain = select_labels(labels, PARENCHYMA + VENTRICLES)
    contents = brain | select_labels(labels, (OUTER_CSF, VEIN, ARTERY, CORD))
    intracranial = (smooth_volume(contents, 2) > 0.5) & dilate_mask(brain, 16)
    intracranial[:, :, : floor - crop] = False
    intracranial = fill_holes(cc3d.largest_k(intracranial | brain, 1) > 0)
    labels[(labels == OUTER_CSF) & ~dilate_mask(intracranial | (labels == CORD), 6)] = MUSCLE

    is_csf = labels == OUTER_CSF
    walls = ~intracranial | select_labels(labels, (VEIN, BONE, MARROW))
    dura = ndimage.binary_dilation(walls, iterations=3 if has_thick_dura else 1) & intracranial  # about 2 or 0.8 mm
    coarse = (slice(None, None, _WARP_STEP),) * 3
    left, right, cerebellum = (
        upsample_linear(smooth_volume(select_labels(labels[coarse], part), 2), _WARP_STEP, labels.shape)
        for part in ((2, 3), (41, 42), (7, 8, 46, 47))
    )
    compartments = np.where(cerebellum > np.maximum(left, right), np.uint8(2), left > right)
    folds = np.zeros_like(dura)  # the falx and the tentorium
    folds[1:] |= compartments[1:] != compartments[:-1]
    folds[:, :, 1:] |= compartments[:, :, 1:] != compartments[:, :, :-1]
    folds &= intracranial & ~dilate_mask(select_labels(labels, (*VENTRICLES, BRAINSTEM, 28, 60)), 14)
    labels[is_csf & (dura | folds)] = DURA
    near_skin, in_orbit = dilate_mask(labels == SKIN, 4), dilate_mask(select_labels(labels, (506, 508)), 8)
    labels[(labels == MUSCLE) & (near_skin | in_orbit) & ~dilate_mask(intracranial, 3)] = FAT

    return SourceHead(
        labels,
        intracranial,
        np.argwhere(select_labels(labels, _LANDMARK_LABELS)).mean(axis=0),
        ndimage.distance_transform_edt(intracranial[coarse], _WARP_STEP),
    )


def simulate_subject(
    rng: np.random.Generator,
    head_path: Path,
    has_thick_dura: bool,
    ventricle_dilation_mm: float,
    lesion_path: Path | None,
    mass_type: str | None,
) -> Subject:
    """Mirror, scale, rotate and warp a head, then insert the lesions of `lesion_path` and a mass of `mass_type`."""
    head = load_head(head_path, has_thick_dura)
    is_mirrored = rng.random() < 0.5
    rotation = Rotation.from_euler("xyz", rng.normal(0, (7, 3, 4)), degrees=True).as_matrix()
    scales = rng.uniform(0.94, 1.04) * rng.uniform(0.97, 1.03, 3) * (-1 if is_mirrored else 1, 1, 1)
    to_world = from_matvec(rotation * scales) @ from_matvec(np.eye(3), -head.landmark)
    extent = apply_affine(to_world, 4 * np.argwhere(head.intracranial[::4, ::4, ::4]))
    origin = np.floor(extent.min(axis=0) - (20, 20, rng.uniform(6, 28)))
    shape = tuple((extent.max(axis=0) + np.array((20, 28, 18)) - origin).astype(int))
    to_head = np.linalg.inv(to_world) @ from_matvec(np.eye(3), origin)

    coarse_shape = tuple(length // _WARP_STEP + 1 for length in shape)
    grid = np.indices(coarse_shape, np.float32) * _WARP_STEP
    points = np.tensordot(to_head[:3, :3], grid, 1) + to_head[:3, 3, None, None, None]
    points += [1.5 * sample_random_field(rng, coarse_shape, 30 / _WARP_STEP) for _ in range(3)]
    if mass_type:
        centre, radius_mm = _sample_mass_geometry(rng, head, mass_type)
        points = _displace_around_mass(points, head, centre, radius_mm)
    if ventricle_dilation_mm:
        points = _dilate_ventricles(points, head, ventricle_dilation_mm)
    indices = [np.rint(upsample_linear(axis, _WARP_STEP, shape)).astype(np.int32) for axis in points]
    source_voxels = np.ravel_multi_index(indices, head.labels.shape, mode="clip")

    labels = (_swap_sides() if is_mirrored else np.arange(LABEL_COUNT, dtype=np.uint16))[
        head.labels.take(source_voxels)
    ]
    intracranial = head.intracranial.take(source_voxels)
    pathology = np.zeros_like(labels)
    if lesion_path:
        pathology[_load_lesions(lesion_path, head).take(source_voxels)] = LESION
    if mass_type:
        centre = apply_affine(np.linalg.inv(to_head), centre)
        _insert_mass(rng, pathology, labels, intracranial, mass_type, centre, radius_mm)
    return Subject(labels, pathology, intracranial, from_matvec(np.eye(3), origin + rng.normal(0, 12, 3)))


def _swap_sides() -> np.ndarray:
    """Return the lookup table that exchanges left and right labels."""
    left = [2, 3, 4, 5, 7, 8, 10, 11, 12, 13, 17, 18, 26, 28, 136, 137]
    right = [41, 42, 43, 44, 46, 47, 49, 50, 51, 52, 53, 54, 58, 60, 163, 164]
    table = np.arange(LABEL_COUNT, dtype=np.uint16)
    table[left + right] = right + left
    return table


def _interpolate_map(volume: np.ndarray, points: np.ndarray) -> np.ndarray:
    return ndimage.map_coordinates(volume, points / _WARP_STEP, order=1, mode="nearest")


def _dilate_ventricles(points: np.ndarray, head: SourceHead, dilation_mm: float) -> np.ndarray:
    """Move the source `points` up a potential whose sources are the lateral ventricles."""
    ventricles = select_labels(head.labels[::_WARP_STEP, ::_WARP_STEP, ::_WARP_STEP], LATERAL_VENTRICLES)
    potential = sum(sigma**2 * smooth_volume(ventricles, sigma) for sigma in (1.5, 3, 6))
    velocity = np.array(np.gradient(potential)) * np.minimum(head.depth_mm / 20, 1)
    velocity *= dilation_mm / np.linalg.norm(velocity, axis=0).max()
    for _ in range(2):
        points = points + [_interpolate_map(axis / 2, points) for axis in velocity]
    return points


def _sample_mass_geometry(rng: np.random.Generator, head: SourceHead, mass_type: str) -> tuple[np.ndarray, float]:
    """Sample the centre, in the voxels of `head`, and the radius in mm."""
    radius_mm = rng.uniform(*{"solid": (7, 14), "extra_axial": (12, 24)}.get(mass_type, (14, 28)))
    labels = head.labels[::_WARP_STEP, ::_WARP_STEP, ::_WARP_STEP]
    if mass_type == "extra_axial":
        candidates = np.argwhere((head.depth_mm > 2) & (head.depth_mm < 7))
        candidates = candidates[candidates[:, 2] * _WARP_STEP > head.landmark[2]]
    else:
        candidates = np.argwhere(select_labels(labels, CEREBRAL_WM) & (head.depth_mm > radius_mm))
    return rng.choice(candidates) * _WARP_STEP, radius_mm


def _displace_around_mass(points: np.ndarray, head: SourceHead, centre: np.ndarray, radius_mm: float) -> np.ndarray:
    """Expand a sphere of 0.8 `radius_mm` from `centre`, preserving volume and leaving the skull in position."""
    offsets = points - centre[:, None, None, None]
    distance = np.linalg.norm(offsets, axis=0) + 1e-3
    source_distance = np.cbrt(np.maximum(distance**3 - (0.8 * radius_mm) ** 3, (0.3 * distance) ** 3))
    mobility = np.minimum(_interpolate_map(head.depth_mm, points) / 15, 1)
    return points - offsets * mobility * (1 - source_distance / distance)


def _load_lesions(path: Path, head: SourceHead) -> np.ndarray:
    """Translate a 1 mm MNI lesion mask onto `head`, and keep its components of 5 voxels or more in white matter."""
    image = nib.load(path)
    points = apply_affine(image.affine, np.argwhere(np.asarray(image.dataobj))) - _LANDMARK_MNI + head.landmark
    lesions = np.zeros(head.labels.shape, bool)
    lesions.flat[np.ravel_multi_index(np.rint(points).astype(int).T, lesions.shape, mode="clip")] = True
    return cc3d.dust(lesions & select_labels(head.labels, WHITE_MATTER), 5)


def _insert_mass(
    rng: np.random.Generator,
    pathology: np.ndarray,
    labels: np.ndarray,
    intracranial: np.ndarray,
    mass_type: str,
    centre: np.ndarray,
    radius_mm: float,
) -> None:
    """Write the parts of a lobulated mass and its oedema into `pathology`."""
    x, y, z = np.ix_(*(np.arange(length, dtype=np.float32) - c for length, c in zip(labels.shape, centre, strict=True)))
    lobulation = 0.05 if mass_type in ("solid", "extra_axial") else 0.13
    distance = np.sqrt(x**2 + y**2 + z**2) * np.exp(lobulation * sample_random_field(rng, labels.shape, 12))
    roughness = sample_random_field(rng, labels.shape, 7)
    oedema_mm = rng.uniform(*{"non_enhancing": (2, 7), "extra_axial": (0, 8)}.get(mass_type, (7, 18)))
    pathology[(distance < radius_mm + oedema_mm * (1 + 0.3 * roughness)) & select_labels(labels, CEREBRAL_WM)] = OEDEMA
    allowed = intracranial & ~select_labels(labels, (BONE, MARROW))
    if mass_type != "extra_axial":
        parenchyma = select_labels(labels, PARENCHYMA)
        allowed &= parenchyma | (smooth_volume(parenchyma, 3) > 0.5)  # a mass effaces the sulci
    core = allowed & (distance < radius_mm)
    pathology[core] = NON_ENHANCING if mass_type == "non_enhancing" else ENHANCING
    if mass_type == "ring_enhancing":
        pathology[core & (distance < radius_mm - rng.uniform(3, 7) * np.exp(0.3 * roughness))] = NECROSIS
    components = cc3d.connected_components(pathology > LESION)
    pathology[(components > 0) & (components != np.bincount(components[core]).argmax())] = 0
