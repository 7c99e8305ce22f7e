"""Test whether a transformer uses y, by fitting clones of the transformer on perturbed labels."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pickle import PicklingError
from typing import Any, NoReturn

import joblib
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone

from ..._adapters.traversal import iter_nested_params
from ..._utils.dataframes import (
    copy_input,
    count_rows,
    extract_columns,
    get_row_labels,
    select_input_rows,
    to_narwhals_frame,
)

# If a feature selector chooses one of two columns at random, the probability that all shuffle
# trials reproduce its original selection is 2**-_SHUFFLE_COUNT.
_SHUFFLE_COUNT = 16
# Number of rows subsampled for the shuffle trials, to bound their cost.
_MAX_SAMPLE_ROWS = 2000
# Key of the step's outputs among its attributes. Not an identifier, so it cannot collide with one.
_OUTPUT_KEY = "<output>"
# Attributes that hold no learned state, with leading and trailing underscores stripped.
_METADATA_ATTRIBUTES = frozenset({"n_features_in", "feature_names_in", "fitted", "is_fitted"})


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global NumPy and `random` states on exit, since a custom step may use them."""
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def is_stateless(step: Any) -> bool:
    """Return whether `fit` stored only the schema of X and a fitted flag."""
    changed_keys = _find_changed_keys(vars(step), vars(clone(step)))
    return {key.strip("_") for key in changed_keys} <= _METADATA_ATTRIBUTES


def _describe_structure(value: Any) -> object:
    """Return the nested keys, lengths and shapes of the fitted state `value`, without its data."""
    if isinstance(value, dict):
        names = (key for key in value if str(key).strip("_") not in _METADATA_ATTRIBUTES)
        return {name: _describe_structure(value[name]) for name in names}
    if isinstance(value, list | tuple | set):
        return list(map(_describe_structure, value))
    if isinstance(value, BaseEstimator):
        return _describe_structure(vars(value))
    return None if value is None else getattr(value, "shape", ())


def ignores_labels(step: Any, X: Any) -> bool:
    """Return whether a clone of `step` fits and transforms X without accessing `y`.

    X may differ from the data of the original fit, so the fitted state of the clone must also have
    the same structure as that of `step`. For example, a target encoder of string columns does not
    access `y` if X has no string columns.
    """
    accessed_names: list[str] = []

    class LabelProbe:
        # Record each access, because the step may catch the exception.
        def __getattribute__(self, name: str) -> NoReturn:
            accessed_names.append(name)
            raise AttributeError(name)

        def __getitem__(self, *key: object) -> NoReturn:
            accessed_names.append("__getitem__")
            raise TypeError(
                "y is a LabelProbe, which does not support indexing, iteration or len()"
            )

        __len__ = __iter__ = __getitem__

    try:
        _run_step(cloned_step := _clone_step(step), X, LabelProbe, compare_output=True)
    except Exception:  # The step is user code, and can raise anything.
        return False
    # Override the two attributes that `_run_step` and `_clone_step` modify on the clone.
    cloned_structure, fitted_structure = (
        _describe_structure(vars(transformer) | {"random_state": 0, "_skl_callbacks": None})
        for transformer in (cloned_step, step)
    )
    return not accessed_names and cloned_structure == fitted_structure


def depends_on_labels(step: Any, X: Any, y: Any, *, compare_output: bool) -> bool:
    """Return whether perturbing `y` changes the fitted attributes or output of a clone of `step`.

    Raise ValueError if the output is not reproducible. Exceptions from `clone` or `fit` propagate.
    """
    row_count = count_rows(y)
    rows = np.sort(np.random.default_rng(0).permutation(row_count)[:_MAX_SAMPLE_ROWS])
    if _detect_label_dependence(
        step, select_input_rows(X, rows), select_input_rows(y, rows), compare_output, None
    ):
        return True
    # Repeat on all rows, because some steps use y only then, such as for frequent categories.
    return row_count > len(rows) and _detect_label_dependence(step, X, y, compare_output, 2)


def _detect_label_dependence(
    step: Any, X: Any, y: Any, compare_output: bool, trial_count: int | None
) -> bool:
    reference_attributes = _fit_clone(step, X, y, compare_output)
    unstable_keys: set[str] = set()
    for trial_y in islice(_generate_trial_labels(y), trial_count):
        changed_keys = _find_changed_keys(
            reference_attributes, _fit_clone(step, X, trial_y, compare_output)
        )
        if changed_keys <= unstable_keys:
            continue
        # Exclude attributes, such as timestamps, that also differ between fits on the same labels.
        unstable_keys |= _find_changed_keys(
            reference_attributes, _fit_clone(step, X, y, compare_output)
        )
        if _OUTPUT_KEY in unstable_keys:
            raise ValueError(
                f"two fits of {type(step).__name__} on the same X and y gave different outputs, "
                "expected identical outputs"
            )
        if changed_keys - unstable_keys:
            return True
    return False


def _generate_trial_labels(y: Any) -> Iterator[Any]:
    rng = np.random.default_rng(0)
    row_count = count_rows(y)
    is_pandas = get_row_labels(y) is not None
    for trial in range(_SHUFFLE_COUNT):
        # Sampling with replacement also changes order-invariant statistics, such as the mean.
        y_shuffled = select_input_rows(y, rng.choice(row_count, row_count, replace=trial % 2 == 1))
        # Restore the original index, or pandas index alignment would undo the shuffle.
        yield y_shuffled.set_axis(y.index) if is_pandas else y_shuffled
    # Negate the labels to detect a dependence on their sign, which shuffling may not change.
    yield -1.0 * (y if is_pandas else np.asarray(y))


def _clone_step(step: Any) -> Any:
    """Return a clone of `step`, or a deep copy if `step` has no `get_params`."""
    cloned_step = clone(step, safe=False)
    if cloned_step is step:
        raise ValueError(
            f"clone returns the fitted {type(step).__name__} itself, expected an unfitted copy"
        )
    # Remove the callbacks, which are shared with `step` and would record the trial fits.
    vars(cloned_step).pop("_skl_callbacks", None)
    return cloned_step


def _run_step(
    step: Any, X: Any, make_labels: Callable[[], object], compare_output: bool
) -> list[object]:
    """Fit `step`, and return its outputs if `compare_output` is True, else an empty list."""
    for path, name, value in iter_nested_params(step) if hasattr(step, "get_params") else ():
        if name == "random_state" and value is None:
            step.set_params(**{path: 0})
    # Each fit starts from the same global random state, and gets input copies that it may modify.
    with preserve_random_state(), warnings.catch_warnings(action="ignore"):
        outputs = []
        if compare_output and hasattr(step, "fit_transform"):
            outputs.append(step.fit_transform(copy_input(X), make_labels()))
        else:
            step.fit(copy_input(X), make_labels())
        if compare_output:
            outputs.append(step.transform(copy_input(X)))
    return outputs


def _fit_clone(step: Any, X: Any, y: Any, compare_output: bool) -> dict[str, object]:
    """Fit a seeded clone of `step`, and return its attributes and, optionally, its outputs."""
    cloned_step = _clone_step(step)
    outputs = _run_step(cloned_step, X, partial(copy_input, y), compare_output)
    return {**vars(cloned_step), _OUTPUT_KEY: outputs}


def _find_changed_keys(first: dict[str, object], second: dict[str, object]) -> set[str]:
    return {key for key in first | second if not _are_values_equal(first.get(key), second.get(key))}


def _are_values_equal(first: Any, second: Any) -> bool:
    """Compare by value, with a tolerance for floats. Return False for incomparable objects."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, BaseEstimator):
        return _are_values_equal(vars(first), vars(second))
    if isinstance(first, dict):
        return not _find_changed_keys(first, second)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_are_values_equal, first, second, strict=True))
    if sparse.issparse(first):
        first, second = sparse.coo_array(first), sparse.coo_array(second)
        return _are_values_equal((first.coords, first.data), (second.coords, second.data))
    if to_narwhals_frame(first) is not None:
        return _are_values_equal(
            *([np.asarray(column) for column in extract_columns(X)] for X in (first, second))
        )
    if isinstance(first, float) or hasattr(first, "__array__"):
        first, second = np.asarray(first), np.asarray(second)
        if first.shape != second.shape:
            return False
        if first.dtype.kind == second.dtype.kind == "f":
            # Multithreaded sums can differ by rounding error between fits.
            tolerance = float(np.finfo(first.dtype).eps) ** 0.75
            return bool(np.allclose(first, second, rtol=tolerance, atol=0, equal_nan=True))
        if first.dtype == object:
            return _are_values_equal(first.ravel().tolist(), second.ravel().tolist())
    if isinstance(first, str | int):
        return bool(first == second)
    try:
        return bool(joblib.hash(first) == joblib.hash(second))
    except PicklingError, TypeError, AttributeError:
        return False
