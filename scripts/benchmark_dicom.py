"""Measure the time and the bytes that --dicom adds to segment-volume, on a NIfTI study rewritten as DICOM.

python scripts/benchmark_dicom.py STUDY_DIRECTORY
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np

from brainlvq.names import CONTRASTS

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from dicom_files import write_series

RUN_COUNT = 3


def write_dicom_study(study_directory: Path, output_directory: Path) -> None:
    for number, contrast in enumerate(CONTRASTS, 1):
        if (path := study_directory / f"{contrast}.nii.gz").exists():
            image = nib.load(path)
            data = np.nan_to_num(image.get_fdata()).clip(0)
            write_series(output_directory, nib.Nifti1Image(data * (4000 / data.max()), image.affine), number, contrast)


def time_command(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("segment-volume"), "-q", *map(str, arguments)], check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path, help="a directory with any of T1.nii.gz, T1c.nii.gz, T2.nii.gz, ...")
    study_directory = parser.parse_args().study
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        write_dicom_study(study_directory, root / "in")
        for name, options in (("without", []), ("with", ["--dicom"])):
            seconds = [time_command(root / "in", "-o", root / f"{name}{run}", *options) for run in range(RUN_COUNT)]
            print(f"{name} --dicom: {statistics.median(seconds):.2f} s, median of {RUN_COUNT}")
        for path in sorted((root / "with0/dicom").iterdir()):
            print(f"{path.name}: {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
