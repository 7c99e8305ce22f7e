"""Copy selected rows for pickling, so that the pickle contains no values of unselected rows.

A row selection shares its source's categories, index levels, Arrow dictionaries and string buffers.
"""

from typing import Any, cast

import narwhals.stable.v2 as nw
import numpy as np

from .dataframes import extract_columns, get_column_names, is_pandas_frame, to_narwhals_frame
from .types import MatrixLike


def compact_rows(X: MatrixLike, other_table: MatrixLike | None) -> MatrixLike:
    """Copy `X` without the unused values in its shared buffers.

    A pandas column keeps the categories that occur in `X` or in `other_table`, so that the
    categorical dtypes of the two tables still match.
    """
    table: Any = X
    if nw.dependencies.is_pandas_like_series(table):
        return cast(MatrixLike, cast(Any, compact_rows(table.to_frame(), None)).iloc[:, 0])
    if is_pandas_frame(table):
        return cast(MatrixLike, _compact_pandas_frame(table, other_table))
    if nw.dependencies.is_into_series(table):
        return cast(
            MatrixLike, _compact_series(nw.from_native(table, series_only=True)).to_native()
        )
    if (frame := to_narwhals_frame(table)) is None:
        return X
    columns = {
        column.name: _compact_series(column) for column in map(frame.get_column, frame.columns)
    }
    return cast(MatrixLike, nw.from_dict(columns, backend=frame.implementation).to_native())


def _compact_series(series: nw.Series[Any]) -> nw.Series[Any]:
    if series.dtype.is_numeric() or series.dtype.is_temporal():
        return series[np.arange(len(series))]
    return nw.new_series(series.name, series.to_list(), backend=series.implementation)


def _compact_pandas_frame(frame: Any, other_table: MatrixLike | None) -> Any:
    import pandas as pd

    other_names = get_column_names(other_table) if is_pandas_frame(other_table) else None
    other_columns = (
        dict(zip(other_names, extract_columns(other_table), strict=True)) if other_names else {}
    )
    columns = {}
    for column_index, (name, column) in enumerate(frame.items()):
        values = _compact_pandas_array(column.array, other_columns.get(name))
        dtype = column.dtype if isinstance(column.dtype, np.dtype) else values.dtype
        columns[column_index] = pd.Series(values, dtype=dtype)
    compact_frame = pd.DataFrame(columns, range(len(frame)))
    return compact_frame.set_axis(_compact_index(frame.index)).set_axis(
        _compact_index(frame.columns), axis=1
    )


def _compact_index(index: Any) -> Any:
    import pandas as pd

    if isinstance(index, pd.MultiIndex):
        levels = map(index.get_level_values, range(index.nlevels))
        return pd.MultiIndex.from_arrays(list(map(_compact_index, levels)))
    if isinstance(index.dtype, np.dtype):
        return index
    return pd.Index(_compact_pandas_array(index.array), name=index.name)


def _compact_pandas_array(values: Any, other_values: Any = None) -> Any:
    import pandas as pd

    if isinstance(values, pd.Categorical):
        used_mask = np.isin(np.arange(len(values.categories)), values.codes)
        if isinstance(other_values, pd.Categorical):
            used_mask |= values.categories.isin(other_values.remove_unused_categories().categories)
        # A missing value has code -1.
        codes = np.r_[used_mask.cumsum() - 1, -1][values.codes]
        categories = _compact_index(values.categories[used_mask])
        return pd.Categorical.from_codes(codes, categories, values.ordered)
    if isinstance(values.dtype, pd.ArrowDtype):
        return pd.array(values.tolist(), dtype=values.dtype)
    return values.take(np.arange(len(values)))
