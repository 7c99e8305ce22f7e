"""A convenience function that computes a smoother matrix in one call."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

from numpy.typing import ArrayLike

from .._adapters.dispatch import get_stored_training_data
from .._utils.dataframes import is_lazy
from .._utils.parallel import ExecutionContext
from .._utils.types import DaskCollection, Matrix, MatrixLike
from . import make_smoother
from .state import build_state, copy_model_and_data, validate_training_arguments

if TYPE_CHECKING:
    from dask.array import Array as DaskArray


@overload
def get_smoother_matrix(
    model: object,
    X: DaskCollection,
    *,
    X_train: MatrixLike | None = ...,
    y_train: ArrayLike | None = ...,
    sample_weight: ArrayLike | None = ...,
    dense_output: bool = ...,
    n_jobs: int | None = ...,
    class_label: object = ...,
    output: int | None = ...,
    progress: bool | None = ...,
) -> DaskArray: ...
@overload
def get_smoother_matrix(
    model: object,
    X: MatrixLike | None,
    *,
    X_train: MatrixLike | None = ...,
    y_train: ArrayLike | None = ...,
    sample_weight: ArrayLike | None = ...,
    dense_output: bool = ...,
    n_jobs: int | None = ...,
    class_label: object = ...,
    output: int | None = ...,
    progress: bool | None = ...,
) -> Matrix: ...
def get_smoother_matrix(
    model: Any,
    X: MatrixLike | None,
    *,
    X_train: MatrixLike | None = None,
    y_train: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    dense_output: bool = False,
    n_jobs: int | None = None,
    class_label: object = None,
    output: int | None = None,
    progress: bool | None = None,
) -> Matrix | DaskArray:
    """Return the matrix ``S`` for which ``model.predict(X) == S @ y_train``.

    To compute several results for one model, build a :class:`Smoother` once instead.

    Parameters
    ----------
    model : fitted model
        A supported model, alone or in a Pipeline, a search, a ``TransformedTargetRegressor`` or a
        ``MultiOutputRegressor``.
    X : array-like, sparse matrix or DataFrame
        The queries. If the model stores no training rows and ``X_train`` is None, ``X`` must
        be the training data.
    X_train, y_train, sample_weight : optional
        The arguments passed to ``fit``; see :class:`Smoother`.
    dense_output : bool, default=False
        Whether to return an ndarray, which is more efficient for the dense rows of a booster.
    n_jobs : int, optional
        The number of threads.
    class_label, output : optional
        The class or output whose matrix to return, if each has a separate matrix; see
        :meth:`Smoother.select`.
    progress : bool, optional
        Whether to show a progress bar. By default a slow call shows one on a terminal.

    Returns
    -------
    S : scipy.sparse.csr_array or ndarray of shape (n_queries, n)
        Column j corresponds to training row j or, after an imbalanced-learn sampler, to row j of
        the resampled data. The dtype is float64, and a sparse result is in canonical format.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> from sklearn_smoother import get_smoother_matrix
    >>> X, y = [[0], [1], [9]], [0.0, 1.0, 10.0]
    >>> stump = DecisionTreeRegressor(max_depth=1).fit(X, y)
    >>> get_smoother_matrix(stump, [[2]], X_train=X, dense_output=True)
    array([[0.5, 0.5, 0. ]])
    """
    if is_training_data := X_train is None and get_stored_training_data(model) is None:
        X_train, X = X, None
    data = validate_training_arguments(model, X_train, y_train, sample_weight)
    # Copy only for a lazy result, since the caller could modify the inputs before it is computed.
    with ExecutionContext(progress=progress):
        state = build_state(
            *(copy_model_and_data(model, data) if is_lazy(X) else (model, data)), n_jobs
        )
    if is_training_data and state.source_row_indices is not None:
        X = state.data.X  # X=None would select the resampled rows instead of the input rows.
    smoother = make_smoother(state.select_target(class_label, output))
    return smoother.matrix(X, dense_output=dense_output, progress=progress)
