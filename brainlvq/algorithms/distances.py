"""Compute distances from samples to prototypes, and each sample's nearest prototypes."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from brainlvq.algorithms.checks import check_finite, check_matrix
from brainlvq.algorithms.samples import Normalization, Samples, get_working_dtype, map_chunks


class Codebook:
    """Prototypes as a matrix whose product with augmented samples gives squared distances."""

    def __init__(self, prototypes: np.ndarray, dtype: DTypeLike) -> None:
        matrix = np.empty((len(prototypes), prototypes.shape[1] + 2), dtype)
        matrix[:, :-2] = -2 * prototypes
        matrix[:, -2] = np.square(prototypes).sum(axis=1)
        matrix[:, -1] = 1
        self._matrix = matrix
        self._floor = np.finfo(matrix.dtype).eps ** 3

    def compute_squared_distances(self, augmented: np.ndarray) -> np.ndarray:
        """Return (prototypes, samples). A zero is raised to a floor far below the rounding error."""
        squared = self._matrix @ augmented
        if squared.min() < self._floor:
            np.maximum(squared, self._floor, out=squared)
        return squared


def rank_nearest(squared: np.ndarray, ranks: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the smallest `ranks` values of each column in ascending order, and their rows. Overwrite `squared`.

    Positive floats order as their bit patterns do. With the row index in the lowest bits, one vectorised minimum finds
    both value and row, and ties go to the first row. This is many times faster than argsort or argmin.
    """
    keys = squared.view(f"u{squared.itemsize}")
    row_bits = keys.dtype.type((1 << (len(keys) - 1).bit_length()) - 1)
    keys &= ~row_bits
    keys |= np.arange(len(keys), dtype=keys.dtype)[:, None]
    smallest_keys = np.empty((ranks, keys.shape[1]), keys.dtype)
    step = keys.min(axis=0, out=smallest_keys[0])
    for rank in range(1, ranks):
        keys -= step + 1  # the keys selected so far wrap around to the largest values
        step = keys.min(axis=0)
        np.add(smallest_keys[rank - 1], step + 1, out=smallest_keys[rank])
    return smallest_keys.view(squared.dtype), (smallest_keys & row_bits).astype(np.intp)


def assign_samples(samples: Samples, prototypes: np.ndarray, ranks: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return the (ranks, samples) squared distances to each sample's nearest prototypes, and their indices."""
    codebook = Codebook(prototypes, samples.augmented.dtype)
    parts = samples.map_chunks(
        lambda augmented, _: rank_nearest(codebook.compute_squared_distances(augmented), ranks), len(prototypes)
    )
    squared, indices = (np.concatenate(part, axis=1) for part in zip(*parts, strict=True))
    return squared, indices


def map_distances(
    function: Callable[[np.ndarray, Normalization], np.ndarray], X: ArrayLike, prototypes: ArrayLike
) -> np.ndarray:
    """Concatenate `function(squared distances, normalization)`, one row per sample, over the chunks of X."""
    prototypes = check_matrix(prototypes, "prototypes")
    check_finite(prototypes, "prototypes")
    X = check_matrix(X, n_features=prototypes.shape[1])
    normalization, dtype = Normalization.fit(prototypes), get_working_dtype(X)
    codebook = Codebook(normalization.transform(prototypes), dtype)

    def process_chunk(chunk: slice) -> np.ndarray:
        return function(codebook.compute_squared_distances(normalization.augment(X[chunk])), normalization)

    return np.concatenate(map_chunks(process_chunk, len(X), len(prototypes), dtype))


def nearest_prototype(X: ArrayLike, prototypes: ArrayLike) -> np.ndarray:
    """Find each sample's nearest prototype.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The samples.
    prototypes : array-like of shape (n_prototypes, n_features)
        The codebook.

    Returns
    -------
    ndarray of shape (n_samples,)
        Row indices into `prototypes`.

    Examples
    --------
    >>> nearest_prototype([[0.0], [4.0], [9.0]], [[10.0], [1.0]])
    array([1, 1, 0])
    """
    return map_distances(lambda squared, _: rank_nearest(squared, 1)[1][0], X, prototypes)


def compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the exact squared distances between the rows of two small arrays."""
    return np.array([np.square(second - row).sum(axis=1) for row in first])


def compute_squared_separations(prototypes: np.ndarray) -> np.ndarray:
    """Return the squared distance from each of two or more prototypes to its nearest neighbour."""
    return np.sort(compute_squared_distances(prototypes, prototypes), axis=1)[:, 1]
