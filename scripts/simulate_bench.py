"""Write the simulated studies that score_bench.py scores, and parameters.tsv. Existing studies are kept."""

import argparse
import csv
import json
from pathlib import Path

from bench.studies import write_study


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds priors/heads and priors/lesions")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rows = []
    for index in range(arguments.count):
        study_directory = arguments.output_directory / f"{index:03}"
        if not (study_directory / "study.json").exists():
            write_study(index, arguments.seed, arguments.data / "priors", study_directory)
        rows.append(
            {"study": study_directory.name} | json.loads((study_directory / "study.json").read_text())["parameters"]
        )
    with (arguments.output_directory / "parameters.tsv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter="\t", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
