"""Validate and convert input rows in the same way as CatBoost's `predict`."""

from numbers import Integral
from typing import Any

import catboost
import numpy as np
import pandas as pd
from scipy import sparse

from ..._native import catboost_ctr
from ..._native.layout import Array, Int32Array
from ..._utils.dataframes import is_pandas_frame, to_narwhals_frame
from ..._utils.types import Matrix
from ..columns import check_not_library_dataset, check_table_shape, make_feature_count_error
from .flatbuffer_model import CatBoostSplits


def _encode_category(category: object) -> bytes:
    if isinstance(category, str):
        return category.encode()
    if isinstance(category, bytes):
        return category
    if isinstance(category, Integral | np.bool_):
        return b"%d" % int(category)
    raise ValueError(
        f"CatBoost's categories must be integers or strings, but X has {category!r} in one of "
        "cat_features. Convert that column to the dtype that was passed to fit."
    )


def _encode_categorical_column(column: object) -> Array:
    codes, unique_categories = pd.factorize(column, use_na_sentinel=False)
    encoded_categories: Array = np.array(
        [_encode_category(category) for category in unique_categories.tolist()], object
    )[codes]
    return encoded_categories


def _convert_numeric_column(column: object, column_index: int) -> Array:
    values = np.asarray(column)
    if values.dtype.kind not in "biuf":
        # Parse the strings with a Pool, to accept CatBoost's number and missing value formats.
        values = np.where(pd.isna(values), np.nan, values.astype(object))
        try:
            values = catboost.Pool(values[:, None], thread_count=1).get_features()[:, 0]
        except catboost.CatBoostError as error:
            raise ValueError(
                f"Column {column_index} of X is not numeric and not in cat_features. Convert that "
                f"column to a numeric dtype. CatBoost reported: {error}"
            ) from None
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


class CatBoostValidator:
    """Converts X to the model's column order. Only the columns that the splits use are converted.

    The result is a numeric array, a CSR matrix, or a DataFrame whose categories are bytes.
    """

    def __init__(self, splits: CatBoostSplits, include_unused_categorical: bool = False) -> None:
        self._feature_names = splits.feature_names
        self._all_categorical_indices = splits.categorical_indices
        self._numeric_indices, self._categorical_indices = splits.used_columns
        if include_unused_categorical:
            self._categorical_indices = splits.categorical_indices
        self._used_indices = sorted(self._numeric_indices + self._categorical_indices)

    def _get_column_indices(self, n_columns: int, input_names: list[str] | None) -> list[int]:
        """Return the input indices of the used columns, matched by name if all have names."""
        used_names = [self._feature_names[column_index] for column_index in self._used_indices]
        if input_names is not None and all(used_names):
            index_by_name = {name: index for index, name in enumerate(input_names)}
            if missing_names := [name for name in used_names if name not in index_by_name]:
                raise ValueError(
                    "The feature names should match those that were passed during fit: X has no "
                    f"column {missing_names[0]!r}. Pass the columns that were passed to fit."
                )
            return [index_by_name[name] for name in used_names]
        if self._used_indices and n_columns <= self._used_indices[-1]:
            raise make_feature_count_error(n_columns, len(self._feature_names))
        return self._used_indices

    def __call__(self, X: Any) -> Matrix | pd.DataFrame:
        check_not_library_dataset(X)
        frame = to_narwhals_frame(X)
        if frame is None and not sparse.issparse(X):
            # NumPy would turn a list's integer categories into floats.
            needs_object_dtype = self._categorical_indices and isinstance(X, list | tuple)
            X = np.asarray(X, dtype=object if needs_object_dtype else None)
        check_table_shape(X.shape)
        column_indices = self._get_column_indices(
            X.shape[1], None if frame is None else [*map(str, frame.columns)]
        )
        if sparse.issparse(X):
            return sparse.csr_matrix(X)
        if frame is None:
            if X.dtype.kind in "biuf" and not self._categorical_indices:
                return X
            columns = [X[:, column_index] for column_index in column_indices]
        else:
            columns = [
                X.iloc[:, column_index] if is_pandas_frame(X) else frame[:, column_index].to_numpy()
                for column_index in column_indices
            ]
        return self._assemble_columns(
            X.shape[0], dict(zip(self._used_indices, columns, strict=True))
        )

    def _assemble_columns(self, n_rows: int, columns: dict[int, object]) -> Array | pd.DataFrame:
        X_numeric = np.zeros((n_rows, len(self._feature_names)), dtype=np.float32, order="F")
        for column_index in self._numeric_indices:
            X_numeric[:, column_index] = _convert_numeric_column(
                columns[column_index], column_index
            )
        if not self._categorical_indices:
            return X_numeric
        frame = pd.DataFrame(
            X_numeric, columns=self._feature_names if all(self._feature_names) else None
        )
        for column_index in self._all_categorical_indices:
            frame.isetitem(
                column_index,
                _encode_categorical_column(columns.get(column_index, np.zeros(n_rows, dtype=int))),
            )
        return frame


def hash_categories(X: sparse.csr_matrix | pd.DataFrame, column_index: int) -> Int32Array:
    """Return CatBoost's hash of each row's category. `X` is the output of `CatBoostValidator`."""
    encoded_categories = (
        _encode_categorical_column(X[:, column_index].toarray()[:, 0])
        if sparse.issparse(X)
        else X.iloc[:, column_index]
    )
    hashes = np.empty(len(encoded_categories), dtype=np.int32)
    catboost_ctr.hash_strings(encoded_categories.tolist(), hashes)
    return hashes


def extract_numeric_columns(X: Any, column_indices: list[int]) -> Array:
    """Return the columns `column_indices` of the validated `X` as a dense float32 array."""
    X_selected = X.iloc[:, column_indices] if is_pandas_frame(X) else X[:, column_indices]
    with np.errstate(over="ignore"):
        return np.asarray(
            X_selected.toarray() if sparse.issparse(X) else X_selected, dtype=np.float32
        )
