"""Simulate sample_data/ms_followup, a second visit of the MS sample, with known changes.

python scripts/make_sample_followup.py [OUTPUT_DIRECTORY]
"""

import argparse
from pathlib import Path

import make_sample_data as sample
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brainlvq.names import CSF, ENLARGED, GONE, KIND_NAMES, NEW, SHRUNK, WM

MS_SEED = 1  # the seed of that study in make_sample_data.py
BRAIN_CHANGE = -0.01
NEW_PLAQUES_MM = ((-24, 24, 14, 4.5), (30, -48, 28, 3.5))  # x, y, z and radius
RIM_MM = 2.25
ROTATION_DEGREES, SHIFT_MM = (2.0, -1.0, 3.0), (1.0, -1.5, 0.5)


def change_plaques(tissues: np.ndarray) -> np.ndarray:
    """Apply each kind of change to the plaques of `tissues`, in place, and return the kind of each voxel."""
    plaques, _ = ndimage.label(tissues == sample.PLAQUE)
    shrinking, growing, resolving = (
        plaques == index + 1 for index in np.argsort(-np.bincount(plaques.ravel())[1:])[1:4]
    )
    steps, kinds = round(RIM_MM / sample.FINE_MM), np.zeros_like(tissues)
    kinds[ndimage.binary_dilation(growing, iterations=steps) & (tissues == WM)] = ENLARGED
    kinds[shrinking & ~ndimage.binary_erosion(shrinking, iterations=steps)] = SHRUNK
    kinds[resolving] = GONE
    coordinates = np.moveaxis(sample.compute_fine_coordinates(), 0, -1)
    for *centre, radius in NEW_PLAQUES_MM:
        kinds[(np.linalg.norm(coordinates - np.float32(centre), axis=-1) < radius) & (tissues == WM)] = NEW
    tissues[np.isin(kinds, (NEW, ENLARGED))] = sample.PLAQUE
    tissues[np.isin(kinds, (SHRUNK, GONE))] = WM
    return kinds


def transform_labels(labels: np.ndarray, volume_scale: float) -> np.ndarray:
    """Resample `labels` to the later visit's pose, scaled by `volume_scale` about the centre of the grid."""
    matrix = Rotation.from_rotvec(ROTATION_DEGREES, degrees=True).as_matrix() / volume_scale ** (1 / 3)
    centre = (np.array(labels.shape) - 1) / 2
    return ndimage.affine_transform(
        labels, matrix, centre - matrix @ centre + np.divide(SHIFT_MM, sample.FINE_MM), order=0
    )


def downsample_majority(labels: np.ndarray) -> np.ndarray:
    return np.argmax([sample.average_blocks(labels == label) for label in range(labels.max() + 1)], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", nargs="?", type=Path, default=Path(__file__).parents[1] / "sample_data")
    output_directory = parser.parse_args().output_directory / "ms_followup"
    rng = np.random.default_rng(MS_SEED)
    earlier = sample.simulate_tissues("ms", rng, *sample.load_template_scores())
    kinds = downsample_majority(transform_labels(change_plaques(earlier), 1 + BRAIN_CHANGE))
    # CSF replaces the lost brain volume.
    tissues = np.maximum(transform_labels(earlier, 1 + BRAIN_CHANGE), CSF * transform_labels(np.uint8(earlier > 0), 1))
    brain_mask, rng = (
        sample.average_blocks(tissues > 0) > 0.5,
        rng.spawn(1)[0],
    )  # the first visit's noise uses the next values of `rng`
    output_directory.mkdir(parents=True, exist_ok=True)
    sample.save_volume(kinds, output_directory / "truth_change.nii.gz")
    for contrast in ("T1", "FLAIR"):
        sample.save_volume(
            sample.simulate_scan(rng, tissues, sample.SIGNAL[contrast]) * brain_mask,
            output_directory / f"{contrast}.nii.gz",
        )
    print(
        {name: np.count_nonzero(kinds == kind) * sample.VOXEL_MM**3 / 1000 for kind, name in KIND_NAMES.items()}, "mL"
    )


if __name__ == "__main__":
    main()
