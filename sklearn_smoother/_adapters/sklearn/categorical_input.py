"""Encode input rows as scikit-learn's trees do when they have categorical_features."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.tree import BaseDecisionTree
from sklearn.utils import assert_all_finite

from ..._native.layout import Array, Int64Array
from ..._utils.input_validators import InputSchema
from ..base import copy_model
from ..versions import describe_untested_version

# Attributes that encoding does not require, and that can hold trees or training data.
_LARGE_ATTRIBUTES = frozenset(
    {"estimators_", "tree_", "_training_data", "_sample_weight", "_metadata_request"}
    | {"oob_prediction_", "oob_decision_function_"}
)


class _EncodedColumn(NamedTuple):
    input_index: int
    # The encoder's sorted categories, with any NaN last. None for a numeric column.
    categories: Array | None
    # The number of codes, or -1 for a numeric column.
    category_count: int
    # The index of the first tree or forest that encodes this column, and the column's feature
    # index in that estimator.
    estimator_index: int
    feature_index: int


def _iter_columns(
    estimator: Any, estimator_index: int, input_indices: Array
) -> Iterator[_EncodedColumn]:
    categories = iter(estimator._categorical_encoder.categories_)
    features = zip(input_indices.tolist(), estimator._categorical_counts.tolist(), strict=True)
    for feature_index, (input_index, category_count) in enumerate(features):
        column_categories = None if category_count < 0 else next(categories)
        yield _EncodedColumn(
            input_index, column_categories, category_count, estimator_index, feature_index
        )


def has_tested_encoding(estimator: Any, base_class: Any) -> bool:
    """Return whether `encode_columns` is known to reproduce `estimator._preprocess_X`."""
    methods = estimator._preprocess_X, base_class._preprocess_X
    is_sklearn_implementation = all(method.__module__.startswith("sklearn.") for method in methods)
    return is_sklearn_implementation and describe_untested_version(estimator) is None


def _encode_column(values: Any, categories: Array) -> Array | None:
    """Return the category codes of `values`, or None if their dtype is not supported.

    Unknown and missing values have the code NaN.
    """
    if categories.dtype.kind in "fiub":
        # scikit-learn converts nullable integers to float64, in which large integers can collide.
        if not (values.dtype.name == "category" or values.dtype.name in np.sctypeDict):
            return None
        values = np.asarray(values)
        if values.dtype.kind not in "fiub" or np.isinf(values).any():
            return None
        category_indices = categories.searchsorted(values)
        codes: Array = np.where(
            categories.take(category_indices, mode="clip") == values, category_indices, np.nan
        )
        return codes
    # An object column can hold None, which scikit-learn treats as a category.
    if values.dtype.name not in ("category", "str"):
        return None
    indices, distinct_values = values.factorize()
    if not all(type(value) is str for value in distinct_values.tolist()):
        return None
    code_by_value = {value: code for code, value in enumerate(categories.tolist())}
    distinct_codes = [code_by_value.get(value, np.nan) for value in distinct_values.tolist()]
    code_table: Array = np.array([*distinct_codes, np.nan])
    return code_table.take(np.asarray(indices, dtype=np.intp))


def encode_columns(X: Any, columns: Iterable[tuple[int, Array | None]], out: Array) -> Array | None:
    """Fill and return `out`, or return None if the dtype of a column of `X` is not supported.

    For each column of `out`, `columns` has its index in `X` and its categories, if it has any.
    """
    is_array = isinstance(X, np.ndarray)
    input_columns = X.T if is_array else [series for _, series in X.items()]
    for output_index, (input_index, categories) in enumerate(columns):
        values = input_columns[input_index]
        if categories is not None:
            values = _encode_column(values if is_array else values.array, categories)
        elif not (isinstance(values.dtype, np.dtype) and values.dtype.kind in "fiub"):
            values = None
        if values is None:
            return None
        with np.errstate(over="ignore"):
            out[:, output_index] = values if isinstance(values, np.ndarray) else values.to_numpy()
    return out


class CategoricalValidator:
    """Input validator that returns float32 rows, with categories replaced by their codes.

    Missing and unknown categories become NaN. In a bagging model, each tree has separate columns
    and a separate encoder. The result then has one column per distinct encoding of an input
    column, and `tree_columns[i]` maps the features of tree i to those columns.
    """

    def __init__(self, model: Any, *, allow_nan: bool) -> None:
        self._schema = InputSchema.from_model(model)
        self._allow_nan = allow_nan
        self._tree_input_indices: list[Array] | None = getattr(model, "estimators_features_", None)
        self.tree_columns: list[Array] | None = None
        encoding_estimators = [model] if self._tree_input_indices is None else model.estimators_
        # These copies are used only to call `_preprocess_X`.
        self._encoding_estimators = [
            copy_model(estimator, _LARGE_ATTRIBUTES) for estimator in encoding_estimators
        ]
        self._has_tested_encoding = has_tested_encoding(encoding_estimators[0], BaseDecisionTree)
        if self._tree_input_indices is None:
            self._columns = list(_iter_columns(model, 0, np.arange(model.n_features_in_)))
        else:
            self._columns, self.tree_columns = _merge_columns(
                encoding_estimators, self._tree_input_indices
            )

    def count_categories(self) -> Int64Array:
        """Return the number of categories in each encoded column, or -1 for a numeric column."""
        return np.array([column.category_count for column in self._columns], dtype=np.int64)

    def _validate_input(self, X: Any) -> Any:
        """Validate `X` as the model does before preprocessing."""
        if sparse.issparse(X):
            raise NotImplementedError(
                f"X is sparse ({type(X).__name__}), but a model with categorical_features "
                "requires dense input. Pass X.toarray()."
            )
        if self._tree_input_indices is not None:
            return self._schema.validate_input(X, dtype=None, ensure_all_finite=False)
        if not self._schema.has_fitted_columns(X):
            self._schema.validate_input(X, skip_check_array=True)
        return X

    def __call__(self, X: Any) -> Array:
        X = self._validate_input(X)
        # Bypass the ColumnTransformer for arrays and DataFrames, because one call takes
        # milliseconds even for a single row.
        is_tabular = self._tree_input_indices is not None or self._schema.has_fitted_columns(X)
        X_encoded = self._encode_columns(X) if is_tabular and self._has_tested_encoding else None
        if X_encoded is None:
            X_encoded = self._run_preprocessors(X)
        if np.isinf(X_encoded).any() or not self._allow_nan:
            assert_all_finite(X_encoded, allow_nan=self._allow_nan, input_name="X")
        return X_encoded

    def _encode_columns(self, X: Any) -> Array | None:
        columns = ((column.input_index, column.categories) for column in self._columns)
        return encode_columns(X, columns, np.empty((len(X), len(self._columns)), np.float32))

    def _run_preprocessors(self, X: Any) -> Array:
        outputs = {
            index: self._encoding_estimators[index]._preprocess_X(
                X if self._tree_input_indices is None else X[:, self._tree_input_indices[index]],
                reset=False,
            )
            for index in {column.estimator_index for column in self._columns}
        }
        columns = [
            outputs[column.estimator_index][:, column.feature_index] for column in self._columns
        ]
        return np.stack(columns, axis=1, dtype=np.float32)


def _merge_columns(
    trees: list[Any], tree_input_indices: list[Array]
) -> tuple[list[_EncodedColumn], list[Array]]:
    """Return the distinct encoded columns of `trees`, and each tree's indices into that list."""
    unique_columns: dict[Hashable, tuple[int, _EncodedColumn]] = {}
    tree_columns = []
    for tree_index, (tree, input_indices) in enumerate(zip(trees, tree_input_indices, strict=True)):
        indices = []
        for column in _iter_columns(tree, tree_index, input_indices):
            # Compare by `repr`, because the categories can contain NaN, and NaN != NaN.
            encoding = None if column.categories is None else repr(column.categories.tolist())
            key = column.input_index, encoding
            indices.append(unique_columns.setdefault(key, (len(unique_columns), column))[0])
        tree_columns.append(np.array(indices, dtype=np.uint32))
    return [column for _, column in unique_columns.values()], tree_columns
