"""Stratified sampling, robust statistics, and regression of low-order polynomial fields."""

from functools import reduce
from itertools import product

import numpy as np
from numpy.polynomial.legendre import legvander

from brainlvq.segment.spatial.grids import BandedMatrix, apply_separable


def sample_stratified(items: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Sample one of `items` from each of `size` equal strata, which spreads voxels evenly over the brain."""
    if len(items) <= size:
        return items
    return items[((np.arange(size) + np.random.default_rng(seed).random(size)) * (len(items) / size)).astype(np.intp)]


def estimate_robust_sd(residuals: np.ndarray) -> np.ndarray:
    """Estimate the standard deviation of zero-centred `residuals` from their median magnitude on the last axis."""
    return 1.4826 * compute_median(np.abs(residuals))


def compute_median(values: np.ndarray) -> np.ndarray:
    """Return `np.median` of floats on the last axis. That selects several ranks at once, which is not vectorised.

    >>> compute_median(np.array([[4.0, 1, 2, 9], [1, 2, 3, np.nan]])).tolist()
    [3.0, nan]
    """
    middle, is_odd = divmod(values.shape[-1], 2)
    if not middle or np.isnan(values).any():
        return np.median(values, axis=-1)
    ranked = np.partition(values, middle, axis=-1)
    return (ranked[..., : middle + is_odd].max(axis=-1) + ranked[..., middle]) / 2


def clip_values(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return `values` clipped and in C order, with `low` for NaN. `np.fmax` and `np.fmin` take three times as long."""
    clipped = values.clip(low, high, order="C")
    np.copyto(clipped, low, where=np.isnan(clipped))
    return clipped


def count_values(values: np.ndarray, length: int) -> np.ndarray:
    """Return `np.bincount` of `values` under `length`, in chunks, since it copies its input to 64 bits."""
    chunks = np.array_split(values.ravel(), values.size // 100_000 + 1)
    return np.sum([np.bincount(chunk, minlength=length) for chunk in chunks], axis=0)


class Polynomial:
    """The products of Legendre polynomials along a grid's axes, up to a total `order`. The first is the constant."""

    def __init__(self, shape: tuple[int, ...], order: int) -> None:
        self._shape = shape
        self._bases = [legvander((np.arange(n) + 0.5) * 2 / n - 1, min(order, n - 1)).astype(np.float32) for n in shape]
        powers = product(*(range(basis.shape[1]) for basis in self._bases))
        self.terms = np.array([term for term in powers if sum(term) <= order]).T  # (3, terms) orders along the axes

    def build_design_matrix(self, voxels: np.ndarray) -> np.ndarray:
        """Return the (voxels, terms) values of the terms at the flat `voxels`."""
        axes = zip(self._bases, self.terms, np.unravel_index(voxels, self._shape), strict=True)
        return reduce(np.multiply, (basis[:, term].take(index, axis=0) for basis, term, index in axes))

    def evaluate_field(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the float32 (..., x, y, z) sum of the terms, weighted by (..., terms) `coefficients`."""
        table = np.zeros((*coefficients.shape[:-1], *(basis.shape[1] for basis in self._bases)))
        table[..., *self.terms] = coefficients
        return apply_separable(table, [BandedMatrix(basis) for basis in self._bases])


def fit_robust_regression(
    design: np.ndarray, targets: np.ndarray, regularization: np.ndarray
) -> tuple[np.ndarray, float]:
    """Fit a ridge regression with Tukey's biweight, cut off at four standard deviations.

    Return the coefficients and the robust standard deviation of the residuals.
    """
    residuals = targets - compute_median(targets)
    for _ in range(3):
        weighted = design.T * np.maximum(1 - (residuals / (4 * _estimate_scale(residuals))) ** 2, 0) ** 2
        coefficients = np.linalg.solve(weighted @ design + regularization, weighted @ targets).astype(np.float32)
        residuals = targets - design @ coefficients
    return coefficients, _estimate_scale(residuals)


def _estimate_scale(residuals: np.ndarray) -> float:
    return float(estimate_robust_sd(residuals)) + 1e-3
