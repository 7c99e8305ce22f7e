"""Convert pandas objects to and from dicts of NumPy arrays, because skops cannot save them."""

from typing import Any

import numpy as np

_KIND_KEY = "pandas_kind"


def serialize_pandas(data: Any) -> Any:
    """Convert a pandas object to a dict. Return other objects and unhandled dtypes unchanged."""
    if type(data).__module__.partition(".")[0] != "pandas":
        return data
    import pandas as pd

    def make_record(kind: str, *parts: object) -> dict[str, object]:
        return {_KIND_KEY: kind, "parts": [serialize_pandas(part) for part in parts]}

    if isinstance(data, pd.DataFrame):
        if len(dtypes := set(data.dtypes)) == 1 and isinstance(dtypes.pop(), np.dtype):
            return make_record("block", data.to_numpy(), data.index, data.columns)
        return make_record(
            "columns",
            data.index,
            data.columns,
            *(_get_column_values(column) for _, column in data.items()),
        )
    if isinstance(data, pd.Series):
        return make_record("series", _get_column_values(data), data.index, data.name)
    if isinstance(data, pd.RangeIndex):
        return make_record("range", data.start, data.stop, data.step, data.name)
    if isinstance(data, pd.MultiIndex):
        return make_record("levels", *map(data.get_level_values, range(data.nlevels)))
    if isinstance(data, pd.Index):
        return make_record("index", _get_column_values(data), data.name)
    if isinstance(data, pd.Categorical):
        return make_record("categorical", data.codes, data.categories, data.ordered)
    dtype: Any = getattr(data, "dtype", None)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return make_record("zoned", data.tz_convert(None).to_numpy(), dtype.tz)
    is_numeric = getattr(dtype, "kind", None) in list("biuf") and hasattr(dtype, "numpy_dtype")
    if is_numeric or isinstance(dtype, pd.StringDtype):
        non_missing_values = data[~data.isna()].to_numpy(
            dtype.numpy_dtype if is_numeric else object
        )
        return make_record("nullable", non_missing_values, data.isna(), str(dtype))
    return data


def _get_column_values(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def deserialize_pandas(data: object) -> Any:
    if type(data) is not dict or _KIND_KEY not in data:
        return data
    import pandas as pd

    # Pass the dtypes explicitly, because pandas would infer different ones for object arrays.
    match data[_KIND_KEY], [deserialize_pandas(part) for part in data["parts"]]:
        case "block", [values, index, column_names]:
            return pd.DataFrame(values, index, column_names, values.dtype)
        case "columns", [index, column_names, *columns]:
            series = {
                column_index: pd.Series(values, dtype=values.dtype)
                for column_index, values in enumerate(columns)
            }
            return (
                pd.DataFrame(series, range(len(index)))
                .set_axis(index)
                .set_axis(column_names, axis=1)
            )
        case "series", [values, index, name]:
            return pd.Series(values, index, values.dtype, name)
        case "range", [start, stop, step, name]:
            return pd.RangeIndex(start, stop, step, name=name)
        case "levels", levels:
            return pd.MultiIndex.from_arrays(levels)
        case "index", [values, name]:
            return pd.Index(values, values.dtype, name=name, tupleize_cols=False)
        case "categorical", [codes, categories, ordered]:
            return pd.Categorical.from_codes(codes, categories, ordered)
        case "zoned", [values, time_zone]:
            return pd.array(values).tz_localize("UTC").tz_convert(time_zone)
        case "nullable", [non_missing_values, missing_mask, dtype]:
            value_indices = np.where(missing_mask, -1, np.cumsum(~missing_mask) - 1)
            return pd.array(non_missing_values, dtype).take(value_indices, allow_fill=True)
    raise ValueError(
        f"The pickle contains a pandas object with unsupported {_KIND_KEY}={data[_KIND_KEY]!r}. "
        "Load it with the version of sklearn-smoother that saved it."
    )
