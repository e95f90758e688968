"""Store samples as the engines use them: centred, scaled, one row per feature, and processed in chunks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from threadpoolctl import ThreadpoolController

from brainlvq.algorithms.checks import check_finite, check_matrix, check_weights
from brainlvq.threads import map_in_threads

_CHUNK_BYTES = 700_000  # a (prototypes, chunk) array fits in a core's second-level cache
_CHUNKS_PER_TASK = 6  # less work than this costs less than dispatching it
_FLOAT32_THRESHOLD = 50_000
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Normalization:
    """The shift and scale that bring data near the unit ball, where squares neither overflow nor cancel."""

    origin: np.ndarray
    scale: float

    @classmethod
    def fit(cls, points: np.ndarray) -> Normalization:
        points = points.astype(np.float64)
        check_finite(points)
        origin = np.sort(points[select_stratified_indices(len(points), 255)], axis=0)[
            min(len(points), 255) // 2
        ]  # the median
        radius = float(np.abs(points - origin).max())
        check_finite(np.array(radius * radius))
        return cls(origin, float(np.ldexp(1.0, np.frexp(radius)[1])))  # a power of two divides without rounding

    def transform(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origin) / self.scale

    def inverse_transform(self, points: np.ndarray) -> np.ndarray:
        return points * self.scale + self.origin

    def augment(self, X: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Return the columns (x, 1, |x|²), whose matrix products give squared distances and weighted sums."""
        augmented = np.empty((X.shape[1] + 2, len(X)), get_working_dtype(X)) if out is None else out
        points = augmented[:-2]
        with np.errstate(over="ignore", invalid="ignore"):
            np.copyto(points, X.T, casting="unsafe")
            points -= self.origin.astype(augmented.dtype)[:, None]
            points /= self.scale
            np.einsum("ij,ij->j", points, points, out=augmented[-1])
        augmented[-2] = 1
        check_finite(augmented[-1])
        return augmented


@dataclass(frozen=True)
class Samples:
    """Training data. The prototypes that go with it are float64 rows in its normalised coordinates."""

    augmented: np.ndarray  # (features + 2, samples), from Frame.lift
    weights: np.ndarray  # positive, at most 1
    normalization: Normalization

    @classmethod
    def from_array(cls, X: ArrayLike, sample_weight: ArrayLike | None = None) -> Samples:
        """Validate and normalise X, omitting samples of zero weight."""
        X = check_matrix(X)
        dtype = get_working_dtype(X)
        if sample_weight is None:
            weights = np.ones(len(X), dtype)
        else:
            weights = check_weights(sample_weight, len(X), "sample_weight")
            weights = (weights / weights.max()).astype(dtype)
            if not weights.all():
                X, weights = X[weights > 0], weights[weights > 0]
        normalization = Normalization.fit(X[select_stratified_indices(len(X), 1024)])
        augmented = np.empty((X.shape[1] + 2, len(X)), dtype)
        map_chunks(lambda chunk: normalization.augment(X[chunk], augmented[:, chunk]), len(X), len(augmented), dtype)
        return cls(augmented, weights, normalization)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def points(self) -> np.ndarray:
        """The normalised samples, (features, samples)."""
        return self.augmented[:-2]

    @cached_property
    def total_weight(self) -> float:
        return float(self.weights.sum(dtype=np.float64))

    def compute_rms_radius(self) -> float:
        """Return the root-mean-square distance from the mean."""
        moments = sum_chunks(self.map_chunks(lambda augmented, weights: augmented @ weights, len(self.augmented)))
        moments /= moments[-2]
        return float(np.sqrt(max(moments[-1] - np.square(moments[:-2]).sum(), 0)))

    def reduce_precision(self) -> Samples:
        """Return a large data set in float32, which is twice as fast and precise enough for early iterations."""
        if len(self) <= _FLOAT32_THRESHOLD:
            return self
        return Samples(
            self.augmented.astype(np.float32, copy=False), self.weights.astype(np.float32), self.normalization
        )

    def take(self, indices: np.ndarray) -> Samples:
        return replace(self, augmented=self.augmented.take(indices, axis=1), weights=self.weights[indices])

    def subsample(self, max_count: int, rng: np.random.Generator | None = None) -> Samples:
        """Return at most `max_count` samples: random ones, or without `rng` a stratified selection."""
        if len(self) <= max_count:
            return self
        if rng is None:
            return self.take(select_stratified_indices(len(self), max_count))
        return self.take(rng.choice(len(self), max_count, replace=False))

    def map_chunks[Result](self, function: Callable[[np.ndarray, np.ndarray], Result], row_count: int) -> list[Result]:
        """Apply `function(augmented, weights)` to each chunk, sized for temporary arrays of `row_count` rows."""
        return map_chunks(
            lambda chunk: function(self.augmented[:, chunk], self.weights[chunk]),
            len(self),
            row_count,
            self.augmented.dtype,
        )


def get_working_dtype(X: np.ndarray) -> np.dtype:
    """Return float32 for float32 and float64 for any other type, as scikit-learn does."""
    return np.dtype(np.float32 if X.dtype == np.float32 else np.float64)


def sum_chunks(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Sum the chunks' results in float64."""
    return np.array(parts, np.float64).sum(axis=0)


def select_stratified_indices(count: int, max_count: int) -> np.ndarray:
    """Select one index from each of `max_count` equal strata, at offsets that alias with no period in the data."""
    if count <= max_count:
        return np.arange(count)
    edges = np.arange(max_count + 1) * count // max_count
    return edges[:-1] + (np.arange(max_count) * _GOLDEN_RATIO % 1 * np.diff(edges)).astype(np.intp)


def map_chunks[Result](
    function: Callable[[slice], Result], count: int, row_count: int, dtype: DTypeLike
) -> list[Result]:
    """Apply `function` to consecutive slices of `range(count)`. The slices do not depend on the thread count."""
    size = max(64, _CHUNK_BYTES // (row_count * np.dtype(dtype).itemsize) // 64 * 64)
    chunks = [slice(start, start + size) for start in range(0, count, size)]
    tasks = [chunks[start : start + _CHUNKS_PER_TASK] for start in range(0, len(chunks), _CHUNKS_PER_TASK)]
    with _limit_blas_threads():
        task_results = map_in_threads(lambda task: [function(chunk) for chunk in task], tasks)
    return [result for results in task_results for result in results]


def _limit_blas_threads() -> AbstractContextManager:
    """Limit BLAS to one thread. Where it is already, that would take as long as an iteration on 500 samples."""
    blas = _get_blas_controller()
    return blas.limit(limits=1) if any(library.num_threads != 1 for library in blas.lib_controllers) else nullcontext()


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
