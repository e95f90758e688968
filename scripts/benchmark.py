"""Time brainlvq and its peers as whole processes, in one run. See docs/speed.md.

    python scripts/benchmark.py DATA [--rows default cortex atropos] [--repeats 3]

Run it on an otherwise idle machine. The rows are interleaved, so that a change in load affects them all alike.
Each but the slowest first runs once untimed.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from brainlvq.names import ENGINES

COMMAND_DIRECTORY, SCRIPT_DIRECTORY = Path(sys.executable).parent, Path(__file__).parent
SLOW_ROWS = ("batch", "atropos", "dipy", "skfuzzy")
API_SCRIPT = "import sys, brainlvq; brainlvq.segment_volume(sys.argv[1]).save(sys.argv[3])"


def measure_command(command):
    """Run `command`, and return its wall time in seconds and its peak memory in MB."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as stderr:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            stderr.seek(0)
            sys.exit(f"failed: {' '.join(map(str, command))}\n{stderr.read()}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def build_commands(data, input_directory, output_directory, peer_python):
    """Return the command of each row, by name."""
    case, visit = data / "ms/ljubljana19", data / "clinical/ljubljana12"
    volume_arguments = {
        "default": [case],
        **{engine: [case, "--engine", engine] for engine in ENGINES[1:]},
        **{option: [case, f"--{option}"] for option in ("template", "cortex", "probabilities", "filled")},
        "auto-clusters": [case, "--clusters", "auto"],
        "plain": [case, "--plain", "--engine", "fcm", "--clusters", "3"],
        "raw-head": [data / "head/aomic0001"],
        "fine-head": [input_directory / "fine"],
        "dicom-head": [input_directory / "dicom"],
        "raw-clinical": [visit],
        "tumour": [data / "glioma/TCIA01_201_1"],
        "large": [input_directory / "large"],
    }
    commands = {name: [COMMAND_DIRECTORY / "segment-volume", *values] for name, values in volume_arguments.items()} | {
        "api": [sys.executable, "-c", API_SCRIPT, case],
        "change": [COMMAND_DIRECTORY / "segment-change", visit, f"{visit}_visit2"],
        "batch": [COMMAND_DIRECTORY / "segment-batch", input_directory / "mixed"],
    }
    peers = dict.fromkeys(("files-only", "dipy", "skfuzzy"), sys.executable) | {"atropos": peer_python}
    return {name: [*command, "-o", output_directory] for name, command in commands.items()} | {
        peer: [python, SCRIPT_DIRECTORY / "peers.py", peer, case, f"{output_directory}.nii.gz"]
        for peer, python in peers.items()
    }


def parse_arguments():
    rows = list(build_commands(Path(), Path(), Path(), None))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    row_list = {"nargs": "+", "choices": rows, "metavar": "ROW"}
    parser.add_argument("--rows", **row_list, default=rows, help=f"any of {', '.join(rows)} (default: all)")
    parser.add_argument("--skip", **row_list, default=[], help="rows to omit")
    parser.add_argument("--repeats", type=int, default=5, help="runs of each row (default: 5)")
    parser.add_argument("--slow-repeats", type=int, default=3, help=f"at most, of {', '.join(SLOW_ROWS)} (default: 3)")
    parser.add_argument("--inputs", type=Path, help="a directory that caches the generated inputs between runs")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with antspyx and nibabel, for atropos")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    rows = dict.fromkeys(["default", *(name for name in arguments.rows if name not in arguments.skip)])
    with tempfile.TemporaryDirectory() as temporary_directory:
        input_directory = arguments.inputs or Path(temporary_directory, "inputs")
        output_directory, runs = Path(temporary_directory, "output"), defaultdict(list)
        # In a separate process, since a child's peak memory starts from its parent's.
        script = SCRIPT_DIRECTORY / "benchmark_inputs.py"
        subprocess.run([sys.executable, script, arguments.data, input_directory], check=True)
        study_counts = {"batch": len(list((input_directory / "mixed").iterdir()))}
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # pip compiles every library, and uv none
        commands = build_commands(arguments.data, input_directory, output_directory, arguments.peer_python)
        for name in (name for name in rows if name not in SLOW_ROWS):  # writes the bytecode and fills the page cache
            shutil.rmtree(output_directory, ignore_errors=True)
            measure_command(commands[name])
        for repeat in range(arguments.repeats):
            for name in rows:
                if name not in SLOW_ROWS or repeat < arguments.slow_repeats:
                    shutil.rmtree(output_directory, ignore_errors=True)
                    runs[name].append(measure_command(commands[name]))
                    print("{}: {:.2f} s, {:.0f} MB".format(name, *runs[name][-1]), file=sys.stderr)
    medians = {
        name: statistics.median(s for s, _ in values) / study_counts.get(name, 1) for name, values in runs.items()
    }
    print(f"{'':16}{'s a study':>10}{'MB':>7}{'/ default':>11}")
    for name, values in runs.items():
        peak_mb, ratio = max(mb for _, mb in values), medians[name] / medians["default"]
        print(f"{name:16}{medians[name]:10.2f}{peak_mb:7.0f}{ratio:11.2f}")


if __name__ == "__main__":
    main()
