"""Convert input to the float32 values and category codes that XGBoost predicts on."""

from collections.abc import Hashable
from itertools import pairwise
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import xgboost
from scipy import sparse

from ..._core.predictors.base import compute_offsets
from ..._native.layout import Array
from ..._utils.dataframes import find_categorical_columns, is_pandas_frame
from ..._utils.types import Matrix
from ..columns import FeatureNameValidator, make_column_dtype_error
from ..versions import parse_version
from .serialization import ModelFile

# These versions compare a categorical column's own codes with `missing`, before they recode them.
_MISSING_APPLIES_TO_CODES = parse_version(xgboost.__version__) < (3, 5, 1)
# The `type` of integer categories that are stored with the bit pattern of a signed integer.
_UNSIGNED_CATEGORY_TYPES = {12: np.uint16, 14: np.uint32, 16: np.uint64}


def _normalize_feature_name(column_label: Hashable) -> str:
    return (
        " ".join(map(str, column_label)) if isinstance(column_label, tuple) else str(column_label)
    )


def _split_bytes(data: bytes, offsets: Array) -> list[Hashable]:
    return [data[start:stop] for start, stop in pairwise(offsets.tolist())]


def _parse_category_names(column_record: dict[str, Any]) -> list[Hashable]:
    """Return the categories of one column in fit, as integers or UTF-8 bytes."""
    values = column_record["utf8_bytes" if "utf8_bytes" in column_record else "values"]
    if "offsets" in column_record:
        return _split_bytes(values.tobytes(), column_record["offsets"])
    dtype = _UNSIGNED_CATEGORY_TYPES.get(column_record["type"], np.int64)
    return list(np.asarray(values).astype(dtype).tolist())


class _CategoryRecoder:
    """Maps a column's categories to their codes in fit, as XGBoost does from version 3.1."""

    def __init__(self, fitted_names: list[Hashable]) -> None:
        self._fitted_names = fitted_names
        self._code_by_name = {name: code for code, name in reversed(list(enumerate(fitted_names)))}

    def find_codes(self, categories: list[Any], column_name: Hashable) -> list[int]:
        names = [name.encode() if isinstance(name, str) else name for name in categories]
        if not all(map(self._code_by_name.__contains__, names)):
            # XGBoost 3.1 to 3.3 split the UTF-8 bytes of pandas categories at character offsets.
            if all(isinstance(name, str) for name in categories) and self._fitted_names == (
                _split_bytes(b"".join(names), compute_offsets(list(map(len, categories))))
            ):
                names = self._fitted_names
            else:
                index = [name in self._code_by_name for name in names].index(False)
                raise ValueError(
                    f"Column {column_name!r} of X has the category {categories[index]!r}, which "
                    "XGBoost rejects because it was not a category in fit. Remove it from the "
                    "column's dtype, and replace its values with missing values."
                )
        return list(map(self._code_by_name.__getitem__, names))


def _extract_categories(column: Any) -> tuple[Any, Array]:
    """Return the categories of a pandas or Polars column, and its codes with -1 for missing."""
    if nw.dependencies.is_pandas_like_series(column):
        if column.dtype.name != "category":
            raise make_column_dtype_error(column)
        return column.array.categories, column.array.codes
    series = nw.from_native(column, series_only=True)
    if series.dtype == nw.Categorical:
        # The codes of a Polars Categorical are shared with other columns, so they have gaps.
        series = series.cast(nw.String)
        series = series.cast(nw.Enum(series.drop_nulls().unique().to_list()))
    column = series.to_native()
    return column.dtype.categories, column.to_physical().cast(int).fill_null(-1).to_numpy()


def _convert_numeric_column(column: Any) -> Array:
    if nw.dependencies.is_pandas_like_series(column):
        if column.dtype.kind in "fiub":
            return np.asarray(column.to_numpy(dtype=np.float32, na_value=np.nan))
    elif (series := nw.from_native(column, series_only=True)).dtype.is_numeric() or (
        series.dtype == nw.Boolean
    ):
        return np.asarray(series.cast(nw.Float32).to_numpy())
    raise make_column_dtype_error(column)


class XGBoostValidator:
    """Returns a float32 array or CSR matrix, with NaN for missing values."""

    def __init__(
        self, model: object, booster: Any, model_file: ModelFile, categorical_indices: list[int]
    ) -> None:
        """`categorical_indices` are the categorical columns of the training DataFrame."""
        self._feature_name_validator = FeatureNameValidator(
            booster.num_features(), booster.feature_names, _normalize_feature_name
        )
        missing_value = getattr(model, "missing", None)
        self._missing_value = np.float32(np.nan if missing_value is None else missing_value)
        self._categorical_indices = categorical_indices
        # Empty unless the model was fitted on categorical DataFrame columns with XGBoost >= 3.1.
        self._recoders = {
            column_index: _CategoryRecoder(names)
            for column_index, column_record in enumerate(model_file.category_records)
            if (names := _parse_category_names(column_record))
        }

    def __call__(self, X: Any) -> Matrix:
        X = self._feature_name_validator(X)
        if sparse.issparse(X):
            return sparse.csr_matrix((self._convert_values(X.data), X.indices, X.indptr), X.shape)
        if isinstance(X, np.ndarray):
            return self._convert_values(X)
        is_numeric_pandas = is_pandas_frame(X) and all(dtype.kind in "fiub" for dtype in X.dtypes)
        if is_numeric_pandas and not self._categorical_indices:
            return self._convert_values(X.to_numpy(dtype=np.float32, na_value=np.nan))
        return self._encode_dataframe(X)

    def _convert_values(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            values = values.astype(np.float32, copy=False)
        if np.isnan(self._missing_value):
            return values
        return np.where(values == self._missing_value, np.nan, values)

    def _encode_dataframe(self, frame: Any) -> Array:
        categorical_indices = set(find_categorical_columns(frame))
        columns = (
            [column for _, column in frame.items()]
            if is_pandas_frame(frame)
            else frame.get_columns()
        )
        # XGBoost would interpret numeric values in a categorical column as category codes.
        expected_indices = {
            *self._categorical_indices,
            *(self._recoders if categorical_indices else ()),
        }
        if names := [columns[j].name for j in sorted(expected_indices - categorical_indices)]:
            raise ValueError(
                f"The columns {names} of X were categorical in fit, but do not have a categorical "
                "dtype. Convert them to the dtypes that were passed to fit."
            )
        X_encoded = np.empty(frame.shape, dtype=np.float32, order="F")
        with np.errstate(over="ignore"):
            for column_index, column in enumerate(columns):
                X_encoded[:, column_index] = (
                    self._encode_categorical_column(column, column_index)
                    if column_index in categorical_indices
                    else self._convert_values(_convert_numeric_column(column))
                )
        return X_encoded

    def _encode_categorical_column(self, column: Any, column_index: int) -> Array:
        categories, codes = _extract_categories(column)
        code_table = np.arange(len(categories), dtype=np.float32)
        if _MISSING_APPLIES_TO_CODES:
            code_table = self._convert_values(code_table)
        if recoder := self._recoders.get(column_index):
            fitted_codes = recoder.find_codes(categories.to_list(), column.name)
            code_table = np.where(np.isnan(code_table), code_table, np.float32(fitted_codes))
        elif self._recoders and len(categories):
            raise ValueError(
                f"Column {column.name!r} of X is categorical, but was numeric in fit. Convert it "
                "to the dtype that was passed to fit."
            )
        elif nw.from_native(column, series_only=True).dtype == nw.Categorical and not (
            nw.dependencies.is_pandas_like_series(column)
        ):
            raise ValueError(
                f"Column {column.name!r} of X is a Polars Categorical, whose codes are arbitrary, "
                "and the model stores no category names. Use a Polars Enum."
            )
        return np.append(code_table, np.float32(np.nan)).take(codes)
