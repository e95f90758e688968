"""Time the engines, scikit-fuzzy and MiniSom in one run, and print the ratios as Markdown tables.

    python scripts/benchmark_engines.py [--scale 0.1]

The data are MRI features from the sample study, jittered to the requested size. Times are the best of three runs.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import skfuzzy
from experiment_data import extract_minisom_map, format_markdown_table, make_brain_features, train_minisom

from brainlvq import algorithms
from brainlvq.algorithms import FKCN, FMIG, GSOM, MIGSOM, FuzzyCMeans, OrderedWeightedClustering, OrderedWeightedLVQ
from brainlvq.threads import get_thread_count

ENGINES = (OrderedWeightedLVQ, OrderedWeightedClustering, FuzzyCMeans, FKCN, FMIG, MIGSOM, GSOM)


def time_function(function: Callable[[], object], repeat_count: int = 3) -> float:
    times = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def time_iteration(run: Callable[[int], object], iterations: int) -> float:
    """Return the seconds per iteration, as the difference of a long and a short run, which excludes set-up."""
    return (time_function(partial(run, iterations + 1)) - time_function(partial(run, 1))) / iterations


def time_engine_iteration(engine: type, X: np.ndarray) -> float:
    return time_iteration(lambda count: engine(8, max_iter=count, tol=0).fit(X), 15)


def benchmark_iterations(X: np.ndarray) -> list[list[str]]:
    peer_s = time_iteration(lambda count: skfuzzy.cmeans(X.T.astype(float), 8, 2.0, 0, count + 1, seed=0), 3)
    rows = [["scikit-fuzzy", "float64", f"{peer_s * 1e3:.1f}", ""]]
    for dtype in "float32", "float64":
        fcm, lvq = (time_engine_iteration(engine, X.astype(dtype)) for engine in (FuzzyCMeans, OrderedWeightedLVQ))
        rows.append(["FuzzyCMeans", dtype, f"{fcm * 1e3:.1f}", f"{peer_s / fcm:.0f}× faster than scikit-fuzzy"])
        rows.append(["OrderedWeightedLVQ", dtype, f"{lvq * 1e3:.1f}", f"{lvq / fcm:.1f}× the time of FuzzyCMeans"])
    return rows


def benchmark_maps(X: np.ndarray) -> list[list[str]]:
    peer_s = time_function(partial(train_minisom, X, 10, len(X)))
    error = algorithms.map_errors(X, *extract_minisom_map(train_minisom(X, 10, len(X)))).quantization
    rows = [["MiniSom, one pass", "float64", f"{peer_s:.2f}", "", f"{error:.4f}"]]
    for dtype in "float32", "float64":
        fmig = FMIG(8, max_nodes=100, spread_factor=1)
        fmig_s = time_function(partial(fmig.fit, X.astype(dtype)))
        rows.append(
            ["FMIG, whole fit", dtype, f"{fmig_s:.2f}", f"{peer_s / fmig_s:.1f}×", f"{fmig.quantization_error_:.4f}"]
        )
    return rows


def benchmark_many_features(count: int) -> list[list[str]]:
    """Time whole fits of eight Gaussian clusters in 64 features."""
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(count, 64)) + 2 * rng.normal(size=(8, 64))[np.arange(count) % 8]).astype(np.float32)
    peer_s = time_function(lambda: skfuzzy.cmeans(X.T.astype(float), 8, 2.0, 1e-4, 300, seed=0), repeat_count=1)
    times = {engine.__name__: time_function(partial(engine(8).fit, X)) for engine in ENGINES}
    return [
        [name, f"{seconds:.2f}", f"{peer_s / seconds:.1f}×"]
        for name, seconds in {"scikit-fuzzy": peer_s, **times}.items()
    ]


def benchmark_indexes(X: np.ndarray) -> list[list[str]]:
    centers = [algorithms.split_prototypes(X, count) for count in (8, 9)]

    def build_partitions() -> list[algorithms.Partition]:
        return [algorithms.Partition(X, prototypes) for prototypes in centers]

    functions = {
        "The partitions at c = 8 and 9": build_partitions,
        "SVI": partial(algorithms.svi, build_partitions()[0]),
        "XBI": partial(algorithms.xbi, build_partitions()),
        "PCAESN": partial(algorithms.pcaesn, build_partitions()[0]),
        "VOS": partial(algorithms.vos, build_partitions()[:1]),
        "Dunn (5,000 of the samples)": partial(algorithms.dunn, build_partitions()[0]),
        "FVINOS": partial(algorithms.fvinos, build_partitions()),
        "A sweep of 3 to 16, with the final fit": partial(
            algorithms.sweep_clusters, OrderedWeightedLVQ(), X, range(3, 17)
        ),
    }
    return [[name, f"{time_function(function) * 1e3:.1f}"] for name, function in functions.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on every number of samples")
    scale = parser.parse_args().scale
    large_count, small_count = round(1_100_000 * scale), round(100_000 * scale)
    X = make_brain_features(large_count)
    print(f"Threads: {get_thread_count()}\n\nOne iteration on {large_count:,} × 3, c = 8\n")
    print(format_markdown_table(["Engine", "Type", "ms", "Ratio"], benchmark_iterations(X)))
    print(f"\nA map of 100 nodes on {small_count:,} × 3\n")
    print(
        format_markdown_table(["Map", "Type", "s", "Speed-up", "Quantization error"], benchmark_maps(X[:small_count]))
    )
    print(f"\nA whole fit of {small_count:,} × 64, c = 8\n")
    print(format_markdown_table(["Engine", "s", "Speed-up"], benchmark_many_features(small_count)))
    print(f"\nThe validity indexes on {small_count:,} × 3\n")
    print(format_markdown_table(["Work", "ms"], benchmark_indexes(X[:small_count])))


if __name__ == "__main__":
    main()
