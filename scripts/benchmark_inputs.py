"""Write the studies that benchmark.py derives from real cases, unless they exist.

python scripts/benchmark_inputs.py DATA OUTPUT_DIRECTORY
"""

import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from cases import find_files, list_cases
from nibabel.affines import rescale_affine

from brainlvq.segment.spatial.grids import resize_volumes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from dicom_files import write_series

DEFAULT_CASE, HEAD_CASE = "ms/ljubljana19", "head/aomic0001"
BATCH_SETS = ("ms", "glioma", "clinical", "thick", "healthy", "rescan", "head", "oasis")


def write_upsampled(image, factor, path):
    """Write `image` with `factor` times the voxels along each axis, as 16-bit integers like a scanner's."""
    data, shape = image.get_fdata(dtype=np.float32), np.rint(np.multiply(image.shape, factor)).astype(int).tolist()
    zooms = np.multiply(image.header.get_zooms(), image.shape) / shape
    upsampled = resize_volumes(data, shape) * (resize_volumes(data != 0, shape) > 0.5) * (2000 / data.max())
    affine = rescale_affine(image.affine, image.shape, zooms, shape)
    nib.save(nib.Nifti1Image(np.int16(np.sign(upsampled) * np.ceil(np.abs(upsampled))), affine), path)


def write_fine_head(data, directory):
    head = nib.load(data / HEAD_CASE / "T1.nii.gz")
    write_upsampled(head.slicer[40:216], 1.5, directory / "T1.nii.gz")  # a scanner's slices stop at the ears


def write_dicom_head(data, directory):
    write_series(directory, nib.load(data / HEAD_CASE / "T1.nii.gz"), 1, "T1", "T1")


def write_large_study(data, directory):
    for path in find_files(data / DEFAULT_CASE).values():
        write_upsampled(nib.load(path), 10 ** (1 / 3), directory / path.name)


def link_mixed_batch(data, directory):
    for case in list_cases(data, *BATCH_SETS):
        study = directory / f"{case.parent.name}-{case.name}"
        study.mkdir()
        for path in find_files(case, ("T1", "T1c", "T2", "FLAIR")).values():
            (study / path.name).symlink_to(path.resolve())


def main(data, output_directory):
    writers = {
        "fine": write_fine_head,
        "dicom": write_dicom_head,
        "large": write_large_study,
        "mixed": link_mixed_batch,
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, write_input in writers.items():
        if not (output_directory / name).exists():
            # Renamed when complete, so that an interrupted run leaves no partial input to reuse.
            with tempfile.TemporaryDirectory(dir=output_directory) as staging_directory:
                write_input(data, Path(staging_directory))
                Path(staging_directory).rename(output_directory / name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
