"""Score the brainlvq on the module path on the studies of simulate_bench.py: each study, the mean and the worst."""

import argparse
import json
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
from bench.scoring import score_study, summarise_scores

_STUDY_COLUMNS = (
    "outside mL",
    "GM Dice",
    "WM Dice",
    "eight structures Dice",
    "CSF error %",
    "ICV error %",
    "lesion Dice",
)


def substitute_atlas(atlas_paths: list[Path], temporary_directory: Path) -> None:
    """Put a copy of the package first on the module path, with each atlas file replacing the one with its keys."""
    package_directory = temporary_directory / "brainlvq"
    shutil.copytree(Path(find_spec("brainlvq").origin).parent, package_directory)
    for atlas_path in atlas_paths:
        targets = [path for path in package_directory.rglob("*.npz") if set(np.load(path)) == set(np.load(atlas_path))]
        if len(targets) != 1:
            sys.exit(f"{len(targets)} files of the package have the arrays of --atlas {atlas_path}; expected 1")
        shutil.copy(atlas_path, targets[0])
    sys.path.insert(0, str(temporary_directory))


def disable_class_training() -> None:
    """Give every class one mean in place of its trained prototypes, as a class with too few examples has."""
    patch("brainlvq.segment.tissues.codebook._MIN_EXAMPLES_PER_PROTOTYPE", np.inf).start()


def select_studies(bench_directory: Path, indices: list[str], conditions: list[str]) -> dict[Path, dict]:
    """Return the parameters of the studies in `indices` ("7" or "0-23") that meet every condition ("NAME=TEXT")."""
    bounds = [[int(bound) for bound in text.split("-")] for text in indices]
    studies = {
        path.parent: json.loads(path.read_text())["parameters"]
        for path in sorted(bench_directory.glob("*/study.json"))
        if not bounds or any(pair[0] <= int(path.parent.name) <= pair[-1] for pair in bounds)
    }
    required = [condition.split("=") for condition in conditions]
    return {path: row for path, row in studies.items() if all(text in str(row[name]) for name, text in required)}


def score_studies(studies: dict[Path, dict], output_path: Path | None) -> dict:
    """Segment and score `studies`, printing a line for each. Return the "scores" and the "refusals" by study."""
    from brainlvq import segment_volume  # after substitute_atlas

    scores, refusals = {}, {}
    for directory, parameters in studies.items():
        scans = {name.lower(): directory / f"{name}.nii.gz" for name in parameters["contrasts"].split("+")}
        try:
            row = scores[directory.name] = score_study(directory, segment_volume(**scans))
            outcome = "  ".join(f"{name} {row[name]:.3g}" for name in _STUDY_COLUMNS if name in row)
        except Exception as error:  # a crash is a result too
            refusals[directory.name] = f"{type(error).__name__}: {error}".replace(f"{directory}/", "")
            outcome = f"REFUSED: {refusals[directory.name]}"
        description = "{contrasts:16} {thickness_mm} mm {field_tesla:3} T {stripping:9}".format(**parameters)
        print(directory.name, description, outcome, flush=True)
        if output_path:  # an interrupted run keeps its scores
            output_path.write_text(json.dumps({"scores": scores, "refusals": refusals}))
    return {"scores": scores, "refusals": refusals}


def print_summary(scores: dict, refusals: dict) -> None:
    print(f"\n{'':28}{'n':>4}{'mean':>9}{'mean |x|':>9}{'worst':>9}  study")
    for measure, row in summarise_scores(scores).items():
        magnitude = f"{row['mean_absolute']:.3f}" if "mean_absolute" in row else ""
        print(f"{measure:28}{row['count']:4}{row['mean']:9.3f}{magnitude:>9}{row['worst']:9.3f}  {row['worst_study']}")
    print(f"refused {len(refusals)} of {len(scores) + len(refusals)}", *refusals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench_directory", type=Path)
    parser.add_argument("indices", nargs="*", help="such as 3 7 10-15 (default: all)")
    parser.add_argument("--where", nargs="+", default=[], metavar="NAME=TEXT", help="filter by parameters.tsv")
    parser.add_argument("--atlas", type=Path, nargs="+", help="atlas files built without the bench's heads")
    parser.add_argument("--one-mean", action="store_true", help=disable_class_training.__doc__)
    parser.add_argument("--output", type=Path, help="write every study's scores to this JSON file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if arguments.atlas:
            substitute_atlas(arguments.atlas, Path(temporary_directory))
        if arguments.one_mean:
            disable_class_training()
        studies = select_studies(arguments.bench_directory, arguments.indices, arguments.where)
        print_summary(**score_studies(studies, arguments.output))


if __name__ == "__main__":
    main()
