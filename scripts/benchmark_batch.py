"""Measure segment-batch as whole processes: throughput, memory over many studies, and a large dry run.

    python scripts/benchmark_batch.py [throughput] [memory] [dry-run] [--study DIRECTORY]

Run it on a quiet machine. The memory measurement needs psutil, which Dask installs.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import nibabel as nib

from brainlvq.io.discovery.search import find_study

SAMPLE = Path(__file__).parents[1] / "sample_data" / "ms"


def main() -> None:
    measurements = {"throughput": measure_throughput, "memory": measure_memory, "dry-run": measure_dry_run}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(measurements)} (default: all)")
    parser.add_argument("--study", type=Path, default=SAMPLE, help="the NIfTI study to repeat (default: a sample)")
    parser.add_argument("--copies", type=int, default=24, help="studies in the throughput runs (default: 24)")
    parser.add_argument("--keep", type=Path, help="use this new directory, and keep the results")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - measurements.keys():
        parser.error(f"no such measurement: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in arguments.names or measurements:
            measurements[name]((arguments.keep or Path(temporary_directory)) / name, arguments)


def measure_throughput(work_directory: Path, arguments: argparse.Namespace) -> None:
    """Time one single-threaded job, two jobs, and segment-volume, each as the best of two runs."""
    studies = link_studies(arguments.study, arguments.copies, work_directory)
    output_directory = work_directory / "out"
    one_job_s = min(
        time_command(
            build_command("batch", studies, output_directory, "--jobs", "1"), output_directory, thread_count="1"
        )
        for _ in range(2)
    )
    two_jobs_s = min(
        time_command(build_command("batch", studies, output_directory, "--jobs", "2"), output_directory)
        for _ in range(2)
    )
    single_study_s = min(
        time_command(build_command("volume", studies / "s0000", output_directory), output_directory) for _ in range(2)
    )
    print(
        f"{arguments.copies} studies: one single-threaded job {one_job_s:.1f} s, "
        f"two jobs {two_jobs_s:.1f} s, ratio {one_job_s / two_jobs_s:.2f}"
    )
    print(f"Per study: {two_jobs_s / arguments.copies:.2f} s with two jobs, {single_study_s:.2f} s with segment-volume")


def measure_memory(work_directory: Path, arguments: argparse.Namespace) -> None:
    """Print the peak resident memory of each process during each quarter of 200 small studies."""
    import psutil

    studies, output_directory = (
        link_studies(write_downsampled(arguments.study, work_directory / "small"), 200, work_directory),
        work_directory / "out",
    )
    batch_process = subprocess.Popen(build_command("batch", studies, output_directory, "--jobs", "1"))
    peaks: dict[int, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    while batch_process.poll() is None:
        quarter = min(3, len(list(output_directory.glob("s*"))) // 50)
        with suppress(psutil.Error):
            parent = psutil.Process(batch_process.pid)
            for name, process in [("parent", parent), *(("worker", child) for child in parent.children())]:
                peaks[quarter][name] = max(peaks[quarter][name], process.memory_info().rss)
        time.sleep(0.1)
    if batch_process.returncode:
        sys.exit("the batch failed")
    for quarter, peak in peaks.items():
        sizes = ", ".join(f"{name} {size / 1e6:.0f} MB" for name, size in peak.items())
        print(f"Studies {50 * quarter + 1} to {50 * quarter + 50}: {sizes}")
    print(f"index.html: {(output_directory / 'index.html').stat().st_size / 1e6:.2f} MB")


def measure_dry_run(work_directory: Path, arguments: argparse.Namespace) -> None:
    studies, output_directory = link_studies(arguments.study, 2000, work_directory), work_directory / "out"
    seconds = time_command(build_command("batch", studies, output_directory, "--dry-run"), output_directory)
    print(f"Dry run over 2,000 studies: {seconds:.1f} s")


def link_studies(study: Path, copy_count: int, work_directory: Path) -> Path:
    """Create and return a directory of `copy_count` studies whose files are links to those of `study`."""
    inputs = find_study(study).inputs
    for number in range(copy_count):
        directory = work_directory / "studies" / f"s{number:04}"
        directory.mkdir(parents=True)
        for path in map(Path, inputs.values()):
            (directory / path.name).symlink_to(path.resolve())
    return work_directory / "studies"


def write_downsampled(study: Path, directory: Path) -> Path:
    """Write `study` to `directory` with voxels of about 3 mm, and return `directory`."""
    directory.mkdir(parents=True)
    for role, path in find_study(study).inputs.items():
        image = nib.load(path)
        steps = tuple(slice(None, None, max(1, round(3 / side))) for side in image.header.get_zooms())
        image.slicer[steps].to_filename(directory / f"{role}.nii.gz")
    return directory


def build_command(name: str, source: Path, output_directory: Path, *options: str) -> list[str]:
    return [sys.executable, "-m", f"brainlvq.cli.{name}", str(source), "-o", str(output_directory), "--quiet", *options]


def time_command(arguments: list[str], output_directory: Path, thread_count: str | None = None) -> float:
    shutil.rmtree(output_directory, ignore_errors=True)
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    start = time.perf_counter()
    subprocess.run(arguments, check=True, env=environment | ({"OMP_NUM_THREADS": thread_count} if thread_count else {}))
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
