"""Validate the shape and feature names of input that a library converts itself."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from .._utils.dataframes import get_column_names
from .._utils.types import Matrix
from .base import get_package_name

if TYPE_CHECKING:
    import pandas as pd

# catboost.FeaturesData is defined in the extension module _catboost.
_LIBRARY_PACKAGES = frozenset({"xgboost", "lightgbm", "catboost", "_catboost"})


def check_not_library_dataset(X: object) -> None:
    """Reject a DMatrix, Dataset or Pool, from which the original rows cannot be retrieved."""
    if not _LIBRARY_PACKAGES.isdisjoint(map(get_package_name, type(X).__mro__)):
        raise TypeError(
            f"X is a {type(X).__name__}, from which the original rows cannot be retrieved. Pass "
            f"the array, sparse matrix or DataFrame used to construct the {type(X).__name__}."
        )


def check_table_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or not shape[0]:
        raise ValueError(f"X must be a 2D table with at least one row, got shape {shape}.")


def make_feature_count_error(actual: int, expected: int) -> ValueError:
    return ValueError(f"X has {actual} features, but the model expects {expected}.")


def make_column_dtype_error(column: Any) -> ValueError:
    return ValueError(
        f"The columns of X must be numeric, boolean or categorical, but column {column.name!r} "
        f"has dtype {column.dtype}. Convert it to the dtype that was passed to fit."
    )


@dataclass(frozen=True)
class FeatureNameValidator:
    """Input validator that checks the number and names of the columns.

    Returns a CSR matrix for sparse input, a DataFrame for a table, and otherwise an array.
    """

    n_features: int
    feature_names: list[str] | None
    # Converts a column label to the feature name that the library stores.
    normalize_name: Callable[[Hashable], str] = str
    # The dtype used to convert list or tuple input to an array.
    list_dtype: type | None = None

    def __call__(self, X: Any) -> "Matrix | pd.DataFrame":
        check_not_library_dataset(X)
        if get_package_name(type(X)) == "pyarrow":
            # Convert to pandas, because Arrow tables do not support positional row indexing.
            # Cast boolean columns with nulls, which would otherwise have dtype object.
            nullable_bool_dtypes = {
                name: np.float64
                for name, column in zip(X.column_names, X.columns, strict=True)
                if column.null_count and column.type == "bool"
            }
            X = X.to_pandas().astype(nullable_bool_dtypes)
        column_labels = get_column_names(X)
        if column_labels is None and not sparse.issparse(X):
            X = np.asarray(X, dtype=self.list_dtype if isinstance(X, list | tuple) else None)
        check_table_shape(X.shape)
        if X.shape[1] != self.n_features:
            raise make_feature_count_error(X.shape[1], self.n_features)
        if column_labels is not None:
            self.check_feature_names(
                [self.normalize_name(column_label) for column_label in column_labels]
            )
        if sparse.issparse(X):
            X = sparse.csr_matrix(X)
            # SciPy's column indexing does not check that the stored indices are in range.
            X.check_format()
        return X

    def check_feature_names(self, feature_names: list[str]) -> None:
        if self.feature_names is not None and feature_names != self.feature_names:
            actual_name, expected_name = next(
                (actual, expected)
                for actual, expected in zip(feature_names, self.feature_names, strict=True)
                if actual != expected
            )
            raise ValueError(
                "The feature names should match those that were passed during fit, in the same "
                f"order: X has {actual_name!r} where the model expects {expected_name!r}."
            )
