"""Simulate the three studies in sample_data/ from the ICBM152 2009a tissue maps in the nilearn wheel.

python scripts/make_sample_data.py [OUTPUT_DIRECTORY]
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.processing import resample_from_to
from nilearn import datasets
from scipy import ndimage

from brainlvq.names import CORE, CSF, ENHANCING, GM, LESION, OEDEMA, WM
from brainlvq.segment.spatial.atlas import get_atlas_grid, load_atlas_maps

VOXEL_MM = 1.5
SHAPE = (104, 124, 108)
CENTRE_MM = np.array([0.0, -16.0, 4.0])
SUPERSAMPLING = 2  # tissues are simulated on a grid this many times finer, and averaged for partial volume
FINE_MM = VOXEL_MM / SUPERSAMPLING
FINE_SHAPE = tuple(SUPERSAMPLING * side for side in SHAPE)
TEMPLATE_SCALE = 1.07  # the template is larger than most brains
WARP_MM = 1.5
BIAS_SD = 0.04  # standard deviation of the log of the field, about 20% from end to end
NOISE_SD = 0.03  # of the brightest normal tissue

NUCLEUS, PLAQUE, OEDEMATOUS_WM, TUMOUR, NECROSIS = range(WM + 1, WM + 6)
TRUTH = np.uint8([0, CSF, GM, WM, GM, LESION, LESION, LESION, LESION])
PARTS = np.uint8([0, 0, 0, 0, 0, 0, OEDEMA, ENHANCING, CORE])
SIGNAL = {  # background, CSF, GM, WM, nucleus, plaque, oedema, tumour, necrosis
    "T1": (0, 42, 120, 170, 142, 118, 125, 105, 65),
    "T2": (0, 205, 100, 72, 84, 140, 150, 130, 195),
    "FLAIR": (0, 28, 118, 95, 104, 180, 185, 165, 110),
}
POST_CONTRAST = (0, 42, 124, 170, 146, 118, 125, 250, 65)


def load_template_scores() -> tuple[np.ndarray, np.ndarray]:
    """Return (5, x, y, z) scores of background, CSF, GM, WM and nuclei, whose argmax is the label, and an affine."""
    t1 = datasets.load_mni152_template(resolution=1)
    gm = datasets.load_mni152_gm_template(resolution=1).get_fdata(dtype=np.float32)
    wm = datasets.load_mni152_wm_template(resolution=1).get_fdata(dtype=np.float32)
    brain = ndimage.binary_fill_holes(ndimage.binary_closing(t1.get_fdata() > 0, iterations=3))
    csf = np.clip(1 - gm - wm, 0, 1)
    # The maps label partial volume of WM and CSF along the ventricles as GM. Real ventricles have no such lining.
    ventricles = ndimage.binary_opening(csf > 0.6) & ndimage.binary_erosion(brain, iterations=22)
    lining = (gm - ndimage.grey_opening(gm, size=4)) * ndimage.binary_dilation(ventricles, iterations=4)
    csf, gm, wm = csf + lining / 2, gm - lining, wm + lining / 2
    csf = 1.5 * (2 * csf - ndimage.gaussian_filter(csf, 1.5))  # sharpen the sulci, which averaging blurred
    inside = ndimage.gaussian_filter(ndimage.binary_dilation(brain).astype(np.float32), 1)
    nuclei, brainstem = (
        resample_from_to(nib.Nifti1Image(region, get_atlas_grid().affine), t1, order=1).get_fdata(dtype=np.float32)
        for region in load_atlas_maps("nuclei", "brainstem")
    )
    gm, wm = gm * (1 - brainstem) * (1 - nuclei), (wm + gm * brainstem) * (1 - nuclei)
    return np.stack([8 * (0.5 - inside).clip(0), csf * inside, gm * inside, wm * inside, nuclei]), t1.affine


def build_affine(spacing_mm: float, shape: tuple[int, ...]) -> np.ndarray:
    return nib.affines.from_matvec(spacing_mm * np.eye(3), CENTRE_MM - spacing_mm * (np.array(shape) - 1) / 2)


def sample_smooth_field(rng: np.random.Generator, shape: tuple[int, ...], knot_count: int) -> np.ndarray:
    """Sample a smooth random field of unit variance, with about `knot_count` independent values on each axis."""
    field = rng.standard_normal((knot_count,) * 3)
    for side in shape:
        basis = np.exp(-((np.linspace(0, knot_count - 1, side) - np.arange(knot_count)[:, None]) ** 2))
        field = np.tensordot(field, basis / np.linalg.norm(basis, axis=0), (0, 0))
    return field.astype(np.float32)


def compute_fine_coordinates() -> np.ndarray:
    """Return the (3, x, y, z) world coordinates of the fine grid."""
    origin = build_affine(FINE_MM, FINE_SHAPE)[:3, 3].astype(np.float32)
    return np.indices(FINE_SHAPE, dtype=np.float32) * FINE_MM + origin[:, None, None, None]


def sample_warped_tissues(
    rng: np.random.Generator, coordinates: np.ndarray, maps: np.ndarray, affine: np.ndarray
) -> np.ndarray:
    indices = [
        (coordinate - centre) * TEMPLATE_SCALE + centre + WARP_MM * sample_smooth_field(rng, FINE_SHAPE, 10) - origin
        for coordinate, centre, origin in zip(coordinates, CENTRE_MM.tolist(), affine[:3, 3].tolist(), strict=True)
    ]
    scores = [ndimage.map_coordinates(score, indices, order=1, mode="nearest") for score in maps]
    return np.argmax(scores, axis=0).astype(np.uint8)


def add_plaques(rng: np.random.Generator, tissues: np.ndarray, coordinates: np.ndarray) -> None:
    """Add irregular ovoids to the periventricular WM of `tissues`, elongated from left to right, as in MS."""
    x, y, z = coordinates
    is_deep_wm = ndimage.minimum_filter(tissues == WM, size=7) & (abs(x) > 12) & (abs(x) < 34) & (z > 8) & (z < 42)
    radius_scale = 1 + 0.15 * sample_smooth_field(rng, FINE_SHAPE, 50)
    for cx, cy, cz in rng.permutation(coordinates[:, is_deep_wm].T)[:18].tolist():
        distance = np.sqrt(((x - cx) / 1.4) ** 2 + (y - cy) ** 2 + (z - cz) ** 2)
        tissues[(distance < rng.uniform(2.5, 6.5) * radius_scale) & (tissues == WM)] = PLAQUE


def add_tumour(rng: np.random.Generator, tissues: np.ndarray, distance: np.ndarray) -> None:
    """Add to `tissues` an enhancing mass with a necrotic centre, and oedema in WM only."""
    perturbed_distance = distance * (1 + 0.1 * sample_smooth_field(rng, FINE_SHAPE, 20))
    tissues[(perturbed_distance < 30) & (tissues == WM)] = OEDEMATOUS_WM
    tissues[(perturbed_distance < 18) & (tissues > 0)] = TUMOUR
    tissues[perturbed_distance < 9] = NECROSIS


def simulate_tissues(kind: str, rng: np.random.Generator, maps: np.ndarray, affine: np.ndarray) -> np.ndarray:
    coordinates = compute_fine_coordinates()
    if kind == "tumour":
        offset = coordinates - np.float32([-32, 8, 28])[:, None, None, None]  # left frontal
        distance = np.linalg.norm(offset, axis=0)
        coordinates -= offset * (0.4 * np.exp(-((distance / 24) ** 2)))  # mass effect
    tissues = sample_warped_tissues(rng, coordinates, maps, affine)
    if kind == "ms":
        add_plaques(rng, tissues, coordinates)
    if kind == "tumour":
        add_tumour(rng, tissues, distance)
    return tissues


def average_blocks(fine: np.ndarray) -> np.ndarray:
    return fine.reshape(SHAPE[0], SUPERSAMPLING, SHAPE[1], SUPERSAMPLING, SHAPE[2], SUPERSAMPLING).mean(
        axis=(1, 3, 5), dtype=np.float32
    )


def simulate_scan(rng: np.random.Generator, tissues: np.ndarray, signal: tuple[int, ...]) -> np.ndarray:
    noise_free = average_blocks(np.float32(signal)[np.maximum(tissues, CSF)]) * np.exp(
        BIAS_SD * sample_smooth_field(rng, SHAPE, 3)
    )
    real, imaginary = rng.normal(0, NOISE_SD * max(signal[tissue] for tissue in (CSF, GM, WM)), (2, *SHAPE))
    return np.hypot(noise_free + real, imaginary).round().clip(1, 255)


def save_volume(data: np.ndarray, path: Path) -> None:
    image = nib.Nifti1Image(data.astype(np.uint8), None)
    image.set_qform(build_affine(VOXEL_MM, SHAPE), "scanner")
    image.set_sform(build_affine(VOXEL_MM, SHAPE), "scanner")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = "simulated from ICBM152 2009a, (C) Louis Collins, McGill University"
    image.to_filename(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", nargs="?", type=Path, default=Path(__file__).parents[1] / "sample_data")
    output_directory = parser.parse_args().output_directory
    maps, affine = load_template_scores()
    for seed, kind in enumerate(("healthy", "ms", "tumour")):
        rng = np.random.default_rng(seed)
        tissues = simulate_tissues(kind, rng, maps, affine)
        truth = np.argmax([average_blocks(TRUTH[tissues] == label) for label in range(LESION + 1)], axis=0)
        (output_directory / kind).mkdir(parents=True, exist_ok=True)
        save_volume(truth, output_directory / kind / "truth.nii.gz")
        for contrast, signal in SIGNAL.items():
            save_volume(
                simulate_scan(rng, tissues, signal) * (truth > 0), output_directory / kind / f"{contrast}.nii.gz"
            )
        if kind == "tumour":
            save_volume(
                simulate_scan(rng, tissues, POST_CONTRAST) * (truth > 0), output_directory / kind / "T1c.nii.gz"
            )
            parts = (
                np.argmax([average_blocks(PARTS[tissues] == part) for part in (CORE, OEDEMA, ENHANCING)], axis=0) + 1
            )
            save_volume(parts * (truth == LESION), output_directory / kind / "truth_parts.nii.gz")
        print(kind, "CSF, GM, WM and lesion in mL:", (np.bincount(truth.ravel(), minlength=5)[1:] * VOXEL_MM**3 / 1000))


if __name__ == "__main__":
    main()
