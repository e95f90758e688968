"""Draw the parameters of each study of the bench, and write its scans and ground truth."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from bench import anatomy
from bench.anatomy import MASS_TYPES, Subject, select_labels, simulate_subject
from bench.fields import apply_separable, build_linear_matrix
from bench.imaging import STRIPPING_TYPES, Protocol, Scanner, Slicing, simulate_brain_mask, strip_image

HELD_OUT_HEAD_COUNT = 5  # the last in sorted order, which the atlas under test must leave out

_CONTRAST_SETS = {
    "none": ("T1", "T1", "T1", "T1+T2", "T1+PD", "T1+T2+FLAIR", "T1+FLAIR", "T2", "T2+PD", "PD", "FLAIR", "T1c"),
    "lesions": ("T1+T2+FLAIR", "T1+FLAIR", "T1+FLAIR", "FLAIR", "FLAIR", "T2+FLAIR", "T1+T2+FLAIR+PD", "T1c+T2+FLAIR"),
    "mass": ("T1+T1c+T2+FLAIR", "T1+T1c+T2+FLAIR", "T1c+FLAIR", "T1+T2+FLAIR"),
}
_PATHOLOGIES = ("none", "lesions", "none", "lesions", "none", "mass")


@dataclass(frozen=True)
class Design:
    """The parameters of one study."""

    head: str
    contrasts: str  # joined by "+"; the first is the reference
    thickness_mm: int  # of the reference's slices
    stripping: str  # "none" or one of STRIPPING_TYPES
    ventricle_dilation_mm: int
    lesion_mask: str | None
    mass_type: str | None
    protocol: Protocol


def sample_design(index: int, seed: int, priors_directory: Path) -> Design:
    """Draw the parameters of study `index`. Each factor is balanced in blocks, so that any prefix covers all levels."""

    def choose[T](factor: str, levels: Sequence[T], position: int = index) -> T:
        block, offset = divmod(position, len(levels))
        return levels[
            np.random.default_rng([seed, zlib.crc32(factor.encode()), block]).permutation(len(levels))[offset]
        ]

    heads, masks = (sorted(path.name for path in priors_directory.glob(f"{n}/*.nii.gz")) for n in ("heads", "lesions"))
    pathologies = [_PATHOLOGIES[earlier % len(_PATHOLOGIES)] for earlier in range(index + 1)]
    pathology, position = pathologies[-1], pathologies.count(pathologies[-1]) - 1
    rng = np.random.default_rng([seed, index, 0])
    return Design(
        head=choose("head", heads[-HELD_OUT_HEAD_COUNT:]),
        contrasts=choose("contrasts", _CONTRAST_SETS[pathology], position),
        thickness_mm=choose("thickness", (1, 1, 1, 1, 1, 3, 3, 5)),
        stripping=choose("stripping", ("none",) * 8 + STRIPPING_TYPES),
        ventricle_dilation_mm=choose("ventricles", (0,) * 10 + (4, 8)),
        lesion_mask=choose("lesions", masks, position) if pathology == "lesions" else None,
        mass_type=choose("mass", MASS_TYPES, position) if pathology == "mass" else None,
        protocol=Protocol(
            field_tesla=choose("field", (1.5, 1.5, 1.5, 3, 3, 3, 3, 7)),
            bright_dura=choose("dura", (False, True)),
            bright_sinuses=choose("sinuses", (False, True)),
            bright_marrow=choose("marrow", (False, True)),
            flow_artefact=choose("flow", (False, True)),
            noise_fraction=round(rng.uniform(0.015, 0.055), 3),
            pathology_contrast=round(rng.uniform(0.6, 1.15), 2),
        ),
    )


def write_study(index: int, seed: int, priors_directory: Path, output_directory: Path) -> None:
    """Write study `index`: a NIfTI file for each contrast, the truth on the first one's grid, and study.json."""
    design, rng = sample_design(index, seed, priors_directory), np.random.default_rng([seed, index, 1])
    lesion_path = priors_directory / "lesions" / design.lesion_mask if design.lesion_mask else None
    head_path = priors_directory / "heads" / design.head
    subject = simulate_subject(
        rng, head_path, design.protocol.bright_dura, design.ventricle_dilation_mm, lesion_path, design.mass_type
    )
    scanner, reference = Scanner(rng, subject, design.protocol), Slicing(2, design.thickness_mm)
    mask = None if design.stripping == "none" else simulate_brain_mask(rng, subject, design.stripping)
    reference_affine = reference.transform_affine(subject.affine)
    output_directory.mkdir(parents=True, exist_ok=True)

    for position, contrast in enumerate(design.contrasts.split("+")):
        slicing = reference
        if position and contrast != "T1c" and rng.random() < 0.6:
            slicing = Slicing(rng.choice([2, 2, 2, 2, 0, 1]), max(rng.choice([3, 4, 5]), design.thickness_mm))
        image, affine = scanner.acquire(contrast, slicing), slicing.transform_affine(subject.affine)
        if mask is not None:  # stripped scans come registered and resampled to the reference
            coarse_mask = reference.split_slices(mask).mean(axis=0) >= 0.5
            image = _resample_axis_aligned(image, np.linalg.solve(affine, reference_affine), coarse_mask.shape)
            image, affine = strip_image(rng, image, coarse_mask, design.stripping), reference_affine
        elif position and rng.random() < 0.5:  # head motion
            rotation = Rotation.from_rotvec(rng.normal(0, 1.2, 3), degrees=True).as_matrix()
            affine = from_matvec(rotation, rng.normal(0, 1.2, 3)) @ affine
        _write_image(output_directory, contrast, np.rint(image * rng.uniform(150, 900)).astype(np.int16), affine)

    truth = _compute_truth(subject, mask)
    for name, labels in truth.items():
        layers = reference.split_slices(labels)
        _write_image(
            output_directory, name, layers.max(0) if name == "truth_brain" else _vote(layers), reference_affine
        )
    parameters = asdict(design)
    parameters |= parameters.pop("protocol")
    volumes_ml = {name: _measure_volumes(truth[name]) for name in truth if name != "truth_brain"}
    (output_directory / "study.json").write_text(json.dumps({"parameters": parameters, "volumes_ml": volumes_ml}))


def _compute_truth(subject: Subject, mask: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return the 1 mm label images by file name, in brainlvq's numbering. CSF that `mask` removed is background."""
    labels, is_abnormal = subject.labels, subject.pathology > 0
    tissue_table, part_table = np.zeros((2, anatomy.LABEL_COUNT), np.uint8)
    for tissue, members in enumerate(((24, *anatomy.VENTRICLES), anatomy.GREY_MATTER, anatomy.WHITE_MATTER), 1):
        tissue_table[list(members)] = tissue
    part_table[list(anatomy.MASS_PARTS)] = list(anatomy.MASS_PARTS.values())
    tissues = np.where(is_abnormal, 4, tissue_table[labels]) * subject.intracranial
    if mask is not None:
        tissues *= mask
    structure_table = np.arange(anatomy.LABEL_COUNT).astype(np.uint8)
    structure_table[list(anatomy.PLEXUS)] = 4, 5, 43, 44
    truth = {
        "truth": tissues,
        "truth_structures": structure_table[labels] * ((tissues > 0) & ~is_abnormal),
        "truth_icv": subject.intracranial,
        # Wherever a slice holds any of these, a tissue label is not an error of brain extraction.
        "truth_brain": select_labels(labels, (*anatomy.PARENCHYMA, *anatomy.VENTRICLES, anatomy.CORD)) | is_abnormal,
    }
    if (parts := part_table[subject.pathology]).any():
        truth["truth_parts"] = parts
    return {name: image.astype(np.uint8) for name, image in truth.items()}


def _measure_volumes(labels: np.ndarray) -> dict[int, float]:
    counts = np.bincount(labels[labels > 0])
    return {int(label): counts[label] / 1000 for label in np.flatnonzero(counts)}


def _vote(layers: np.ndarray) -> np.ndarray:
    """Return the most frequent label along the first axis of `layers`. The middle layer wins ties."""
    if len(layers) == 1:
        return layers[0]
    layers = np.roll(layers, -(len(layers) // 2), axis=0)
    votes = np.stack([(layers == layer).sum(axis=0, dtype=np.uint8) for layer in layers])
    return np.take_along_axis(layers, votes.argmax(axis=0)[None], 0)[0]


def _resample_axis_aligned(image: np.ndarray, to_source: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    coordinates = [np.arange(shape[axis]) * to_source[axis, axis] + to_source[axis, 3] for axis in range(3)]
    return apply_separable(image, list(map(build_linear_matrix, coordinates, image.shape, strict=True)))


def _write_image(output_directory: Path, name: str, voxels: np.ndarray, affine: np.ndarray) -> None:
    image = nib.Nifti1Image(voxels, affine)
    image.header.set_xyzt_units("mm")
    (output_directory / f"{name}.nii.gz").write_bytes(igzip.compress(image.to_bytes(), 1, mtime=0))
