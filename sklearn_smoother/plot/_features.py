"""Extract one feature from an array or a DataFrame, and map its values to axis coordinates."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from .._native.layout import Array, Float64Array
from .._utils.dataframes import extract_columns, get_column_names, is_missing
from .._utils.formatting import MISSING_TEXT
from .._utils.types import MatrixLike
from ._drawing import format_literal_text, set_categorical_ticks

if TYPE_CHECKING:
    from matplotlib.axis import Axis


def _get_column(X: MatrixLike, column_index: int) -> Array:
    if sparse.issparse(X):
        return extract_columns(sparse.csc_array(X)[:, [column_index]])[0]
    return extract_columns(X)[column_index]


def extract_feature(
    X_train: MatrixLike, X_query: MatrixLike, feature: int | str
) -> tuple[str, Array, object, Sequence[object] | None]:
    """Return the name, training values, query value and used categories (or None) of `feature`."""
    if len(shape := np.shape(X_train)) != 2:
        raise ValueError(f"X_train must be 2-dimensional to select features, got shape {shape}.")
    train_names, query_names = (get_column_names(table) or [] for table in (X_train, X_query))
    # Some models store X_train as an ndarray, in which case only `X_query` has column names.
    names, n_features = train_names or query_names, shape[1]
    if isinstance(feature, Integral) and -n_features <= int(feature) < n_features:
        column_index = int(feature) % n_features
    elif feature in names:
        column_index = names.index(feature)
    else:
        message_suffix = f" or one of {names}" if names else " (X has no column names)"
        raise ValueError(
            f"Each entry of features must be a column index below {n_features}{message_suffix}, "
            f"got {feature!r}."
        )
    name = names[column_index] if names else f"Feature {column_index}"
    # Look up the column by name, because a ColumnTransformer accepts any column order in `X_query`.
    query_column_index = query_names.index(name) if name in query_names else column_index
    if query_names and train_names and name not in query_names:
        query_value = None
    else:
        query_value = _get_column(X_query, query_column_index)[0]
    train_column = _get_column(X_train, column_index)
    train_values = (
        train_column if isinstance(train_column, np.ndarray) else np.fromiter(train_column, object)
    )
    categories = getattr(train_column.dtype, "categories", None)
    if categories is not None:
        # Drop unused categories, so that a pickled display contains only the values that it draws.
        used_categories = {item for item in [*train_values, query_value] if not is_missing(item)}
        categories = [category for category in categories if category in used_categories]
    return str(name), train_values, query_value, categories


def map_values_to_axis(
    axis: Axis,
    name: str,
    values: ArrayLike,
    query_value: object,
    categories: Sequence[object] | None,
) -> Float64Array:
    """Label `axis`, and return the coordinates of `values` followed by that of `query_value`."""
    axis.set_label_text(format_literal_text(name, 36, max_lines=2))
    items = [
        None if is_missing(item) else item
        for item in [*np.asarray(values, dtype=object), query_value]
    ]
    non_missing_items = [item for item in items if item is not None]
    is_numeric = all(
        isinstance(item, Real) and not isinstance(item, bool) for item in non_missing_items
    )
    if categories is None and non_missing_items and is_numeric:
        return _map_numbers_to_axis(axis, np.array(items, dtype=np.float64))
    unique_items = set(non_missing_items)
    levels = [
        level for level in ([] if categories is None else categories) if level in unique_items
    ]
    levels += sorted(unique_items.difference(levels), key=str)
    if len(non_missing_items) < len(items):
        levels.append(None)
    set_categorical_ticks(axis, [MISSING_TEXT if level is None else level for level in levels])
    level_to_index = {level: level_index for level_index, level in enumerate(levels)}
    coordinates = np.array([level_to_index[item] for item in items], dtype=np.float64)
    # Add jitter, so that the training rows of one category do not overlap.
    jitter_rng = np.random.default_rng(int(axis is axis.axes.xaxis))
    coordinates[:-1] += jitter_rng.uniform(-0.25, 0.25, len(items) - 1)
    return coordinates


def _map_numbers_to_axis(axis: Axis, values: Float64Array) -> Float64Array:
    """Return coordinates for `values`, adding ticks outside the finite range for NaN and ±inf."""
    from matplotlib.ticker import MaxNLocator

    is_finite = np.isfinite(values)
    if is_finite.all():
        return values
    low, high = (values[is_finite].min(), values[is_finite].max()) if is_finite.any() else (0, 0)
    span = high - low or abs(low) or 1
    candidate_ticks = MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(low, high)
    ticks: list[float] = (
        [float(tick) for tick in candidate_ticks if low <= tick <= high] if high > low else [low]
    )
    tick_labels = [f"{tick:.10g}" for tick in ticks]
    values = values.copy()
    for tick_label, mask, coordinate in [
        (MISSING_TEXT, np.isnan(values), low - (0.5 if -np.inf in values else 0.25) * span),
        ("-inf", values == -np.inf, low - 0.25 * span),
        ("inf", values == np.inf, high + 0.25 * span),
    ]:
        if mask.any():
            values[mask] = coordinate
            ticks.append(coordinate)
            tick_labels.append(tick_label)
    axis.set_ticks(ticks, tick_labels)
    return values
