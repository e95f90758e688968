"""Count how often each validity index, and the sweep that combines them, finds the known number of clusters.

python scripts/experiment_indexes.py [ENGINE ...]
"""

import argparse
from collections import Counter

from experiment_data import format_markdown_table, make_mixture

from brainlvq import algorithms
from brainlvq.algorithms import sweep_clusters

ENGINES = ("OrderedWeightedLVQ", "OrderedWeightedClustering", "FuzzyCMeans", "FKCN", "FMIG", "MIGSOM", "GSOM")
CANDIDATES = range(2, 13)
COLUMNS = ("SVI", "XBI", "PCAESN", "VOS", "VOS as printed", "Dunn", "FVINOS", "Combined")


def count_correct_choices(engine: type) -> list[int]:
    correct_counts = Counter()
    for X, truth in map(make_mixture, range(100)):
        sweep = sweep_clusters(engine(), X, CANDIDATES)
        per_pair = sweep.indexes["VOS"] / [count - 1 for count in CANDIDATES]  # eq. 36, up to a constant
        choices = sweep.choices | {"VOS as printed": CANDIDATES[per_pair.argmin()], "Combined": sweep.best}
        correct_counts.update(name for name, count in choices.items() if count == truth.max() + 1)
    return [correct_counts[name] for name in COLUMNS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="*", default=ENGINES, help="class names; all seven by default")
    rows = [[name, *count_correct_choices(getattr(algorithms, name))] for name in parser.parse_args().engines]
    print(format_markdown_table(["Engine", *COLUMNS], rows))


if __name__ == "__main__":
    main()
