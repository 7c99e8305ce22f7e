"""Validation of the arguments that the `from_estimator` methods share."""

from numbers import Integral

from numpy.typing import ArrayLike
from sklearn.utils import check_scalar

from .._smoother import Smoother
from .._utils.dataframes import count_rows, get_row_labels, is_lazy, select_input_rows
from .._utils.types import MatrixLike


def resolve_smoother(
    estimator: object,
    X_train: MatrixLike | None,
    y_train: ArrayLike | None,
    sample_weight: ArrayLike | None,
) -> Smoother:
    if isinstance(estimator, Smoother):
        return estimator
    if X_train is None and y_train is None and sample_weight is None:
        # Reuse the cached `smoother_` if `estimator` is one of this package's estimators.
        return getattr(estimator, "smoother_", None) or Smoother(estimator)
    return Smoother(estimator, X_train, y_train, sample_weight=sample_weight)


def check_query(query: int, n_queries: int) -> int:
    """Validate `query`, and return the equivalent nonnegative index."""
    check_scalar(query, "query", Integral, min_val=-n_queries, max_val=n_queries - 1)
    return int(query) % n_queries


def select_query(X: MatrixLike | None, query: int) -> tuple[MatrixLike, object]:
    """Return row `query` of X as a one-row table, with its index label or else its row index."""
    if X is None or is_lazy(X):
        raise ValueError(
            f"X must contain rows in memory, got {'None' if X is None else type(X).__name__}. Pass "
            "an array, a sparse matrix or a DataFrame; for a Dask collection, pass X.compute()."
        )
    query_index = check_query(query, count_rows(X))
    row = select_input_rows(X, [query_index])
    index_labels = get_row_labels(row)
    return row, query_index if index_labels is None else index_labels[0]
