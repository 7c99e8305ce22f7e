"""Store training and query rows in their input format, so that results can display features."""

from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._native.layout import Array
from ..._utils.compaction import compact_rows
from ..._utils.dataframes import (
    copy_input,
    count_rows,
    extract_columns,
    get_column_names,
    has_large_integers,
    select_input_rows,
    stack_rows,
)
from ..._utils.memory import require_memory
from ..._utils.types import MatrixLike
from ..state import SmootherState

if TYPE_CHECKING:
    import pandas as pd

# X is copied if its number of elements is at most this threshold, or at most 8 * k * n_queries,
# which approximates the size of its Explanation.
_QUERY_COPY_ELEMENT_THRESHOLD = 2**22


@dataclass(frozen=True)
class FeatureRows:
    # Both field names are pickled. `table` is the feature matrix, in its input container type.
    table: MatrixLike
    # Sorted original indices of the rows in `table`, or None if `table` contains all rows.
    positions: Array | None = None

    def select_rows(self, row_indices: Array) -> MatrixLike:
        table_indices = (
            row_indices if self.positions is None else self.positions.searchsorted(row_indices)
        )
        return select_input_rows(self.table, table_indices)

    def restrict_to_rows(self, row_indices: Array) -> "FeatureRows | None":
        unique_indices = np.unique(row_indices[row_indices >= 0])
        return (
            FeatureRows(self.select_rows(unique_indices), unique_indices)
            if len(unique_indices)
            else None
        )

    def make_compact_copy(self, other_rows: "FeatureRows | None") -> "FeatureRows":
        """Return a copy for pickling that references no data but these rows and `other_rows`."""
        other_table = None if other_rows is None else other_rows.table
        return FeatureRows(compact_rows(self.table, other_table), self.positions)


def get_training_feature_rows(state: SmootherState) -> FeatureRows | None:
    """Return the training features, or None if unknown. No copy is made: `state` is immutable."""

    def build_feature_rows() -> FeatureRows | None:
        rows = state.get_training_rows()
        return (
            None
            if rows is None or count_rows(rows) != state.operator.n_train
            else FeatureRows(rows)
        )

    return state.get_or_compute("training feature rows", build_feature_rows)


def copy_query_rows(X: MatrixLike, k: int) -> FeatureRows | None:
    if isinstance(X, list | tuple):
        return FeatureRows(list(map(copy, X)))
    n_elements = getattr(X, "nnz", 0) if sparse.issparse(X) else prod(getattr(X, "shape", ()))
    if n_elements > _QUERY_COPY_ELEMENT_THRESHOLD and n_elements > 8 * k * count_rows(X):
        return None
    X_copy = X.copy() if type(X) is np.ndarray else copy_input(X)
    # `copy_input` returns X itself for a library-specific container that cannot be copied or read.
    return None if X_copy is X else FeatureRows(X_copy)


def concatenate_feature_rows(blocks: Sequence[FeatureRows | None]) -> FeatureRows | None:
    tables = [block.table for block in blocks if block is not None]
    return FeatureRows(stack_rows(tables)) if len(tables) == len(blocks) else None


class FeatureColumn(NamedTuple):
    name: Hashable
    training_values: Array
    # None if there are no query rows, or if the query rows lack this column.
    query_values: Array | None


def extract_feature_columns(
    training_rows: MatrixLike, query_rows: MatrixLike | None
) -> list[FeatureColumn]:
    """Return each column of `training_rows` with the matching column of `query_rows`."""
    if sparse.issparse(training_rows):
        shape = np.shape(training_rows)
        require_memory(24 * prod(shape), f"A dense table of shape {shape}", "Show fewer rows.")
    columns, names = extract_columns(training_rows), get_column_names(training_rows)
    query_columns, query_names = (
        ([], None)
        if query_rows is None
        else (extract_columns(query_rows), get_column_names(query_rows))
    )
    aligned_columns: Sequence[Array | None] = (
        query_columns if len(query_columns) == len(columns) else [None] * len(columns)
    )
    # Align by name, because some models accept reordered query columns or ignore unused ones.
    if names and query_names and names != query_names and not set(names).isdisjoint(query_names):
        aligned_columns = list(map(dict(zip(query_names, query_columns, strict=True)).get, names))
    # Some models store the training rows as an array, so only the queries have column names.
    if not names and query_names and len(query_columns) == len(columns):
        names = query_names
    names = names or [f"x{column_index}" for column_index in range(len(columns))]
    return list(map(FeatureColumn, names, columns, aligned_columns, strict=True))


def require_training_rows(training_rows: FeatureRows | None, is_grouped: bool) -> FeatureRows:
    if is_grouped:
        raise ValueError(
            "features=True is invalid for a grouped result, because groups have no features. "
            "Call to_frame() with features=False."
        )
    if training_rows is None:
        raise ValueError(
            "features=True requires the training features, which are unavailable. A Pipeline does "
            "not store its raw input, so pass X_train to Smoother. A pickled Influence does not "
            "store the features, so call influence again."
        )
    return training_rows


def make_frame(columns: dict[str, Array]) -> "pd.DataFrame":
    import pandas as pd

    row_indices = np.arange(len(next(iter(columns.values()))))
    series_by_name = {
        name: _concatenate_series([pd.Series(values)], row_indices)
        for name, values in columns.items()
    }
    return pd.DataFrame(series_by_name).reset_index(drop=True)


def _concatenate_series(segments: "list[pd.Series[Any]]", row_indices: Array) -> "pd.Series[Any]":
    """Concatenate `segments` and infer the dtype, using object if float64 would round integers."""
    import pandas as pd

    column = pd.concat(segments).reindex(row_indices).infer_objects()
    if column.dtype.kind == "f" and any(map(has_large_integers, segments)):
        object_segments = [
            pd.Series(segment.tolist(), segment.index, object) for segment in segments
        ]
        return pd.concat(object_segments).reindex(row_indices)
    return column


def append_feature_columns(
    frame: "pd.DataFrame", features: list[FeatureColumn], query_mask: Array | None = None
) -> "pd.DataFrame":
    """Return `frame` with one additional column per entry of `features`.

    Rows take `query_values` where `query_mask` is True, and `training_values` elsewhere.
    """
    import pandas as pd

    row_indices = np.arange(len(frame))
    query_mask = np.zeros(len(frame), dtype=bool) if query_mask is None else query_mask
    columns = []
    for name, training_values, query_values in features:
        segments = [pd.Series(training_values, row_indices[~query_mask])]
        if query_values is not None:
            segments.append(pd.Series(query_values, row_indices[query_mask]))
        while name in frame:
            name = f"{name}_feature"
        columns.append(_concatenate_series(segments, row_indices).rename(name))
    return pd.concat([frame, *columns], axis=1)
