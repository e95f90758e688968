"""Validate arrays and parameters."""

from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from brainlvq.errors import InputError

MAX_CLUSTERS = 256
MAX_NODES = 1024
MAX_M = 10.0  # beyond it, memberships to the power m underflow in float32


class NotNumbersError(InputError, TypeError):
    """An array holds non-numeric objects, which is a TypeError in scikit-learn."""


def check_matrix(
    values: ArrayLike, name: str = "X", n_features: int | None = None, estimator_name: str = "brainlvq"
) -> np.ndarray:
    """Return `values` as a real (rows, features) array, without copying. The caller runs `check_finite`.

    The messages contain the phrases that scikit-learn's estimator checks match.
    """
    matrix = _as_real_array(values, name)
    if matrix.ndim != 2:
        raise InputError(f"{name} has the shape {matrix.shape}. Reshape your data to (rows, features)")
    if matrix.size == 0:
        empty_axis = "feature(s)" if len(matrix) else "sample(s)"
        raise InputError(f"{name} has 0 {empty_axis} (shape={matrix.shape}) while a minimum of 1 is required.")
    if n_features is not None and matrix.shape[1] != n_features:
        raise InputError(
            f"{name} has {matrix.shape[1]} features, but {estimator_name} is expecting {n_features} features as input"
        )
    return matrix


def get_feature_names(X: object) -> np.ndarray | None:
    """Return the column names of a data frame if they are all strings, and otherwise None."""
    names = list(getattr(X, "columns", ()))
    return np.array(names, object) if names and all(isinstance(name, str) for name in names) else None


def check_feature_names(names: np.ndarray | None, expected: np.ndarray | None) -> None:
    """Raise InputError, in scikit-learn's wording, if both are known and they differ."""
    if names is None or expected is None or np.array_equal(names, expected):
        return
    differences = {
        "Feature names unseen at fit time:": sorted({*names} - {*expected}),
        "Feature names seen at fit time, yet now missing:": sorted({*expected} - {*names}),
    }
    lines = [
        line for title, group in differences.items() if group for line in (title, *(f"- {name}" for name in group))
    ]
    lines = lines or ["Feature names must be in the same order as they were in fit."]
    raise InputError("\n".join(["The feature names should match those that were passed during fit.", *lines, ""]))


def check_finite(values: np.ndarray, name: str = "X") -> None:
    if not np.isfinite(values).all():
        raise InputError(f"{name} holds NaN, infinite or overflowing values")


def check_weights(values: ArrayLike, length: int, name: str) -> np.ndarray:
    """Return `length` non-negative float64 numbers that are not all zero."""
    weights = _as_real_array(values, name).astype(np.float64)
    if weights.shape != (length,):
        raise InputError(f"{name} must have shape ({length},), not {weights.shape}")
    check_finite(weights, name)
    if weights.min() < 0 or weights.max() == 0:
        raise InputError(f"{name} must not be negative or all zero")
    return weights


def check_count(value: Any, name: str, minimum: int = 1, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= (maximum or np.inf):
        bounds = f"from {minimum} to {maximum}" if maximum else f"of at least {minimum}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r}")
    return int(value)


def check_number(value: Any, name: str, minimum: float, maximum: float = np.inf) -> float:
    if not isinstance(value, Real) or not minimum <= float(value) <= maximum:
        raise InputError(f"{name} must be a number from {minimum:g} to {maximum:g}, not {value!r}")
    return float(value)


def check_m(value: Any, name: str = "m") -> float:
    if not isinstance(value, Real) or not 1 < float(value) <= MAX_M:
        raise InputError(f"{name} must be above 1 and at most {MAX_M:g}, not {value!r}")
    return float(value)


def check_seed(random_state: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise InputError(f"random_state must be a non-negative whole number, not {random_state!r}") from error


def _as_real_array(values: ArrayLike, name: str) -> np.ndarray:
    if hasattr(values, "toarray"):
        raise InputError(f"{name} is sparse, which is not supported; give {name}.toarray()")
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise NotNumbersError(f"{name} must be an array of real numbers: {error}") from error
    if array.dtype.kind == "c":
        raise InputError(f"{name} must hold real numbers. Complex data not supported")
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array
