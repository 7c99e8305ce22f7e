"""Operations on input containers: arrays, lists, sparse matrices, Dask collections and DataFrames.

DataFrames of all libraries are accessed through narwhals.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from numbers import Integral
from typing import Any, TypeGuard, cast

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from .._native.layout import Array
from .sklearn_compat import num_samples, safe_indexing
from .types import DaskCollection, MatrixLike


def is_lazy(X: object) -> TypeGuard[DaskCollection]:
    # Test for `to_delayed`, because xarray objects have `__dask_graph__` but no delayed blocks.
    return hasattr(type(X), "to_delayed")


def compute_if_lazy[Table](X: Table) -> Table:
    """Compute `X` if it is a Dask collection or a delayed value; otherwise return it unchanged."""
    return cast(Table, cast(Any, X).compute()) if hasattr(type(X), "__dask_graph__") else X


def is_pandas_frame(X: object) -> bool:
    return nw.dependencies.is_pandas_like_dataframe(X)


def to_narwhals_frame(X: object) -> nw.DataFrame[Any] | None:
    """Wrap a DataFrame of any library in narwhals. Return None if `X` is not a DataFrame."""
    if type(X) is np.ndarray or not nw.dependencies.is_into_dataframe(X):
        return None
    frame: nw.DataFrame[Any] = nw.from_native(X, eager_only=True)
    return frame


def get_column_names(X: object) -> list[Hashable] | None:
    frame = to_narwhals_frame(X)
    return None if frame is None else list(frame.columns)


def find_categorical_columns(X: object) -> list[int]:
    frame = to_narwhals_frame(X)
    dtypes = [] if frame is None else frame.schema.dtypes()
    return [
        column_index
        for column_index, dtype in enumerate(dtypes)
        if dtype in (nw.Categorical, nw.Enum)
    ]


def convert_to_array(values: Any) -> Array:
    """Convert like `np.asarray`, but to object dtype where that would lose information.

    NumPy converts integers with missing values to float64, and drops Polars and Arrow time zones.
    """
    if (frame := to_narwhals_frame(values)) is not None and frame.shape[1]:
        columns = [convert_to_array(column) for column in extract_columns(values)]
        if len({column.dtype for column in columns}) > 1:
            columns = [np.fromiter(column, object) for column in columns]
        return np.column_stack(columns)
    array = np.asarray(values)
    if isinstance(values, np.ndarray | list | tuple) or array.ndim != 1:
        return array
    if array.dtype.kind == "f" and np.isnan(array).any():
        items = values.to_pylist() if hasattr(values, "to_pylist") else list(values)
        if any(isinstance(item, Integral) for item in items):
            return insert_missing(np.fromiter(items, object), np.isnan(array))
    # Polars stores the time zone in `dtype.time_zone`, and Arrow in `type.tz`.
    time_zone = getattr(getattr(values, "dtype", None), "time_zone", None)
    if time_zone := time_zone or getattr(getattr(values, "type", None), "tz", None):
        # Prefer pandas Timestamps: datetimes lack nanoseconds, and compare equal across the
        # repeated hour at the end of daylight saving time.
        with suppress(ImportError):
            import pandas as pd

            return np.asarray(pd.DatetimeIndex(array, tz="UTC").tz_convert(time_zone))
    return array


def has_large_integers(values: Any) -> bool:
    """Return whether converting `values` to float64 could merge distinct integers."""
    if getattr(values.dtype, "kind", "O") not in "iuO":
        return False
    items = np.ravel(convert_to_array(values))
    if items.dtype == object:
        return any(isinstance(item, Integral) and abs(int(item)) > 2**53 for item in items)
    return items.dtype.kind in "iu" and bool(((items > 2**53) | (items < -(2**53))).any())


def has_pandas_index(data: object) -> bool:
    return is_pandas_frame(data) or nw.dependencies.is_pandas_like_series(data)


def get_row_labels(data: Any) -> Array | None:
    """Return the index of a pandas object as an array, or None for any other `data`."""
    if type(data) is np.ndarray:
        return None
    return convert_to_array(data.index) if has_pandas_index(data) else None


def count_rows(X: object) -> int:
    return len(X) if type(X) is np.ndarray and X.ndim else int(num_samples(X))


def select_validated_rows[Table](X: Table, row_indices: slice | Array) -> Table:
    """Select `row_indices` from `X`, which is the output of an input validator."""
    table: Any = X
    return cast(Table, table.iloc[row_indices] if is_pandas_frame(X) else table[row_indices])


def select_input_rows[Table](X: Table, row_indices: Sequence[int] | Array) -> Table:
    """Select `row_indices` from unvalidated `X`, preserving its container type (CSR if sparse)."""
    table: Any = X
    return cast(Table, safe_indexing(table.tocsr() if sparse.issparse(X) else X, row_indices))


def copy_input[Table](data: Table) -> Table:
    if type(data).__name__ in ("DMatrix", "QuantileDMatrix", "Dataset", "Pool"):
        return data  # Not copyable. The library's input validator reports which type to pass.
    if isinstance(data, Iterator):
        return cast(Table, list(data))  # Text vectorizers accept an iterator of documents.
    # A deep copy of an np.memmap is still an np.memmap, although no file backs it.
    is_view = isinstance(data, np.memmap | memoryview)
    return cast(Table, np.array(data)) if is_view else deepcopy(data)


def select_rows_or_missing(X: MatrixLike, row_indices: Array) -> MatrixLike | None:
    """Select `row_indices` from `X`, with a row of missing values for each negative index.

    Return None if an index is negative and `X` is sparse, which has no missing values.
    """
    valid_mask = row_indices >= 0
    X_selected = select_input_rows(X, row_indices.clip(0))
    if valid_mask.all():
        return X_selected
    if sparse.issparse(X):
        return None
    if is_pandas_frame(X):
        X_range_indexed = cast(Any, X).reset_index(drop=True)
        large_integer_columns = [
            name for name, column in X_range_indexed.items() if has_large_integers(column)
        ]
        X_range_indexed = X_range_indexed.astype(dict.fromkeys(large_integer_columns, object))
        return cast(MatrixLike, X_range_indexed.reindex(row_indices).reset_index(drop=True))
    if (frame := to_narwhals_frame(X_selected)) is not None:
        valid_series = nw.new_series("keep", valid_mask, backend=frame.implementation)
        columns = (nw.when(valid_series).then(nw.col(name)).alias(name) for name in frame.columns)
        return cast(MatrixLike, frame.select(*columns).to_native())
    table = np.asarray(X_selected, dtype=None if isinstance(X_selected, np.ndarray) else object)
    is_float_safe = table.dtype.kind in "fiub" and not has_large_integers(table)
    table = table.astype(np.float64 if is_float_safe else object)
    table[~valid_mask] = np.nan
    return table


def extract_columns(X: Any) -> list[Array]:
    """Return one array per column of `X`. pandas columns keep their extension dtypes."""
    if is_pandas_frame(X):
        return [X.iloc[:, column_index].array for column_index in range(X.shape[1])]
    if (frame := to_narwhals_frame(X)) is not None:
        return [convert_to_array(column.to_native()) for column in frame.iter_columns()]
    # Use object dtype for lists, so that a string column does not convert numbers to strings.
    dtype = None if hasattr(X, "dtype") else object
    table = X.toarray() if sparse.issparse(X) else np.asarray(X, dtype=dtype)
    return list(table.reshape(len(table), int(np.prod(table.shape[1:]))).T)


def stack_rows[Table](blocks: Sequence[Table]) -> Table:
    """Concatenate the computed blocks of a Dask collection along the row axis."""
    if is_pandas_frame(blocks[0]):
        return cast(Table, nw.dependencies.get_pandas().concat(blocks))
    concatenate_blocks = sparse.vstack if sparse.issparse(blocks[0]) else np.concatenate
    return cast(Table, concatenate_blocks(cast(Any, blocks)))


def is_missing(value: object) -> bool:
    try:
        return value is None or bool(value != value)
    except TypeError:  # pandas.NA has no truth value.
        return True


def insert_missing(values: Array, missing_mask: Array) -> Array:
    """Return `values` with NaN, NaT or None at `missing_mask`, upcasting only if necessary."""
    if not np.count_nonzero(missing_mask):
        return values
    values = values.copy() if values.dtype.kind in "fmM" else values.astype(object)
    values[missing_mask] = None
    return values


def extract_numeric_values(X: MatrixLike) -> Array:
    """Convert dense `X` to an array. The non-numeric columns of a DataFrame become NaN."""
    if (frame := to_narwhals_frame(X)) is None:
        return np.asarray(X)
    numeric_values = np.full(frame.shape, np.nan)
    for column_index, column in enumerate(frame.iter_columns()):
        if column.dtype.is_numeric():
            numeric_values[:, column_index] = column.cast(nw.Float64).to_numpy()
    return numeric_values


def convert_to_float64(X: MatrixLike) -> Array:
    """Convert a DataFrame of numeric and boolean columns to an array, with NaN for null."""
    frame = nw.from_native(cast(Any, X), eager_only=True)
    for name, dtype in frame.schema.items():
        if not (dtype.is_numeric() or dtype == nw.Boolean):
            raise ValueError(f"Column {name!r} of X must be numeric or boolean, got {dtype}.")
    values: Array = frame.select(nw.all().cast(nw.Float64)).to_numpy()
    return values


def replace_numeric_columns(
    X: MatrixLike, numeric_values: Array, column_indices: Sequence[int]
) -> MatrixLike:
    """Return `X` with the columns at `column_indices` taken from `numeric_values`.

    If `X` is not a DataFrame, return `numeric_values` itself.
    """
    if (frame := to_narwhals_frame(X)) is None:
        return numeric_values
    names, backend = frame.columns, frame.implementation
    columns = (
        nw.new_series(names[j], numeric_values[:, j], backend=backend) for j in column_indices
    )
    return cast(MatrixLike, frame.with_columns(*columns).to_native())
