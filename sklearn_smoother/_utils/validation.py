"""Validate the arguments that several public functions share."""

from numbers import Real

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array, check_random_state, check_scalar

from .._native.layout import Array, Float64Array
from .dataframes import compute_if_lazy
from .types import Bounds, RandomStateLike


def validate_random_state(random_state: RandomStateLike) -> np.random.RandomState:
    """Convert `random_state` like `check_random_state`, but also accept a NumPy Generator."""
    if isinstance(random_state, np.random.Generator):
        random_state = int(random_state.integers(2**32))
    rng: np.random.RandomState = check_random_state(random_state)
    return rng


def draw_seed(random_state: RandomStateLike) -> int:
    """Draw an integer seed from `random_state`."""
    return int(validate_random_state(random_state).randint(2**31 - 1))


def validate_nonnegative(value: float, name: str) -> float:
    """Return `value` as a float, if it is a finite, nonnegative number."""
    if not np.isfinite(check_scalar(value, name, Real, min_val=0)):
        raise ValueError(f"{name} must be finite, got {value}.")
    return float(value)


def validate_floats(values: ArrayLike, name: str) -> Float64Array:
    """Return `values` as a finite float64 array of one or two dimensions."""
    array: Float64Array = check_array(
        compute_if_lazy(values), ensure_2d=False, dtype=np.float64, input_name=name
    )
    return array


def validate_query_weights(
    weights: ArrayLike, name: str, n_rows: int | None = None
) -> Float64Array:
    """Return one nonnegative weight for each row of X. `n_rows` is None if X is lazy."""
    shape = np.shape(weights := compute_if_lazy(weights))
    if len(shape) != 1 or n_rows not in (None, shape[0]):
        row_description = "row" if n_rows is None else f"of the {n_rows:,} rows"
        raise ValueError(
            f"{name} must have one weight for each {row_description} of X, got shape {shape}."
        )
    values = validate_floats(weights, name)
    if values.min() < 0 or not values.any():
        raise ValueError(
            f"{name} must be nonnegative and not all zero, got values from {values.min():g} to "
            f"{values.max():g}."
        )
    return values


def validate_bounds(bounds: Bounds | None, X: Array) -> Float64Array:
    """Return `bounds` as an array of shape (2, n_features), or the range of `X` if it is None."""
    if bounds is None:
        return np.array([X.min(axis=0), X.max(axis=0)], dtype=np.float64)
    bounds_error = ValueError(
        "bounds must be (low, high) with finite low < high, each a number or one for each of the "
        f"{X.shape[1]} features; got {bounds!r}."
    )
    try:
        low, high = (np.broadcast_to(np.asarray(bound, np.float64), X.shape[1]) for bound in bounds)
    except TypeError, ValueError:
        raise bounds_error from None
    if not ((-np.inf < low) & (low < high) & (high < np.inf)).all():
        raise bounds_error
    return np.array([low, high])
