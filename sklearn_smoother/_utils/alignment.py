"""Reject permuted pandas indexes, which are ambiguous because rows are matched positionally."""

from typing import Any

import numpy as np

from .dataframes import compute_if_lazy, get_column_names, has_pandas_index, is_lazy


def get_pandas_index(data: Any) -> Any:
    """Return the index of a pandas or Dask DataFrame or Series, or None for any other `data`."""
    if is_lazy(data):
        return getattr(data, "index", None)
    return data.index if has_pandas_index(data) else None


def _find_first_index_mismatch(expected: Any, actual: Any) -> tuple[int, object, object] | None:
    """Return (row index, expected label, actual label) at the first difference.

    Return None unless `actual` is a nontrivial permutation of `expected`.
    """
    import pandas as pd

    expected, actual = (
        labels if isinstance(labels, pd.Index) else pd.Index(labels, tupleize_cols=False)
        for labels in (compute_if_lazy(expected), compute_if_lazy(actual))
    )
    if len(expected) != len(actual) or expected.equals(actual):
        return None
    all_labels = expected.to_flat_index().append(actual.to_flat_index())
    expected_codes, actual_codes = np.split(all_labels.factorize()[0], 2)
    (mismatch_indices,) = np.nonzero(expected_codes != actual_codes)
    if not len(mismatch_indices) or not np.array_equal(
        np.sort(expected_codes), np.sort(actual_codes)
    ):
        return None
    first_index = int(mismatch_indices[0])
    return (
        first_index,
        expected[first_index : first_index + 1].item(),
        actual[first_index : first_index + 1].item(),
    )


def check_row_order(row_labels: Any, reference_name: str, **arguments: object) -> None:
    """Raise if an argument's index is a permutation of `row_labels`, the reference's index."""
    for name, argument in arguments.items():
        if row_labels is None or (index := get_pandas_index(argument)) is None:
            continue
        if difference := _find_first_index_mismatch(row_labels, index):
            row_index, expected, actual = difference
            raise ValueError(
                f"The index of {name} has the labels of {reference_name} in another order: "
                f"position {row_index} is {actual!r} in {name} and {expected!r} in "
                f"{reference_name}. Pass {name}.loc[{reference_name}.index] to match rows by "
                f"label, or {name}.to_numpy() to match them by position."
            )


def check_same_row_order(**arguments: object) -> None:
    """Check the row order of `arguments` against the first argument that has a pandas index."""
    for reference_name, reference in arguments.items():
        if (row_labels := get_pandas_index(reference)) is not None:
            other_arguments = {
                name: value for name, value in arguments.items() if name != reference_name
            }
            check_row_order(row_labels, reference_name, **other_arguments)
            return


def check_column_order(y: Any, y_train: Any) -> None:
    """Raise if the column names of `y` are a permutation of those of `y_train`."""
    expected = get_column_names(y_train)
    actual = list(y.columns) if is_lazy(y) and hasattr(y, "columns") else get_column_names(y)
    if expected and actual and actual != expected and set(actual) == set(expected):
        raise ValueError(
            f"y has the columns {actual}, but y_train has {expected}. Pass y.loc[:, {expected}] "
            "to match outputs by name, or y.to_numpy() to match them by position."
        )
