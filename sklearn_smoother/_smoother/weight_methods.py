"""The methods of Smoother that return weights and proximities."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, overload

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from .._core import export, reductions
from .._native.layout import Float64Array, Int64Array
from .._utils.dataframes import copy_input
from .._utils.types import DaskCollection, Matrix, MatrixLike
from . import block_functions
from .base import BaseSmoother
from .evaluation import ConcatenateReducer, map_blocks

if TYPE_CHECKING:
    from dask.array import Array as DaskArray


class WeightMethodsMixin(BaseSmoother):
    @overload
    def matrix(
        self,
        X: DaskCollection,
        *,
        oob: bool = ...,
        dense_output: bool = ...,
        progress: bool | None = ...,
    ) -> DaskArray: ...
    @overload
    def matrix(
        self,
        X: MatrixLike | None = ...,
        *,
        oob: bool = ...,
        dense_output: bool = ...,
        progress: bool | None = ...,
    ) -> Matrix: ...
    def matrix(
        self,
        X: MatrixLike | DaskCollection | None = None,
        *,
        oob: bool = False,
        dense_output: bool = False,
        progress: bool | None = None,
    ) -> Matrix | DaskArray:
        """Return ``S``, the weight of every training row in every prediction.

        Raises ``MemoryError``, before filling the matrix, if it exceeds the available memory. If
        each class or output has a separate matrix, choose one with :meth:`select`.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame, optional
            The queries; by default the training rows. A Dask collection gives a lazy result.
        oob : bool, default=False
            With ``X=None``, use for each training row only the trees for which it is out-of-bag.
        dense_output : bool, default=False
            Whether to return an ndarray, which is more efficient for the dense rows of a booster.
        progress : bool, optional
            Whether to show a progress bar; by default only if the call is slow.

        Returns
        -------
        csr_array or ndarray of shape (n_queries, n)
            The dtype is float64. A sparse result has sorted indices and no stored zeros.

        Examples
        --------
        The weights reproduce the predictions:

        >>> from sklearn_smoother import SmootherForestRegressor, datasets
        >>> X, y = datasets.make_marsadd(200, random_state=0)
        >>> forest = SmootherForestRegressor(random_state=0).fit(X[:150], y[:150])
        >>> S = forest.smoother_.matrix(X[150:])
        >>> S.shape, bool(abs(S @ y[:150] - forest.predict(X[150:])).max() < 1e-12)
        ((50, 150), True)
        """
        self._state.check_exact_matrix("matrix")
        block_function = partial(block_functions.compute_matrix, dense_output=dense_output)
        return map_blocks(
            self._state, block_function, X, self._make_matrix_reducer(dense_output), oob, progress
        )

    def operator(self, X: MatrixLike | None = None, *, oob: bool = False) -> LinearOperator:
        """Return ``S`` as an operator that multiplies without forming the matrix.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame, optional
            The queries; by default the training rows.
        oob : bool, default=False
            With ``X=None``, use for each training row only the trees for which it is out-of-bag.

        Returns
        -------
        scipy.sparse.linalg.LinearOperator of shape (n_queries, n)
            An operator that supports ``S @ V`` and ``S.T @ V``.

        Examples
        --------
        Average another column of the training data with the weights that predict the price:

        >>> from sklearn.neighbors import KNeighborsRegressor
        >>> from sklearn_smoother import Smoother
        >>> area, price, has_garden = [[50], [60], [110], [120]], [2, 3, 5, 6], [0, 1, 1, 1]
        >>> smoother = Smoother(KNeighborsRegressor(2).fit(area, price))
        >>> smoother.operator([[55], [115]]) @ has_garden
        array([0.5, 1. ])
        """
        state = self._state
        state.check_exact_matrix("operator")
        return export.SmootherLinearOperator(
            state.operator, state.make_query(copy_input(X), oob), state.n_jobs
        )

    @overload
    def top_k(
        self, X: DaskCollection, k: int = ..., *, oob: bool = ..., progress: bool | None = ...
    ) -> tuple[DaskArray, DaskArray]: ...
    @overload
    def top_k(
        self,
        X: MatrixLike | None = ...,
        k: int = ...,
        *,
        oob: bool = ...,
        progress: bool | None = ...,
    ) -> tuple[Int64Array, Float64Array]: ...
    def top_k(
        self,
        X: MatrixLike | DaskCollection | None = None,
        k: int = 10,
        *,
        oob: bool = False,
        progress: bool | None = None,
    ) -> tuple[Int64Array, Float64Array] | tuple[DaskArray, DaskArray]:
        """Return the k training rows of largest weight for each query. ``y_train`` is not required.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame, optional
            The queries; by default the training rows. A Dask collection gives a lazy result.
        k : int, default=10
            The number of rows to return. If ``k`` exceeds both 1,000 and n, it is reduced to n.
        oob : bool, default=False
            With ``X=None``, use for each training row only the trees for which it is out-of-bag.
        progress : bool, optional
            Whether to show a progress bar; by default only if the call is slow.

        Returns
        -------
        indices : ndarray of shape (n_queries, k)
            The training row indices, sorted by decreasing absolute weight, then by index. A query
            with fewer than k nonzero weights is padded with -1.
        weights : ndarray of shape (n_queries, k)
            The corresponding weights, padded with 0.

        Examples
        --------
        >>> from sklearn.neighbors import KNeighborsRegressor
        >>> from sklearn_smoother import Smoother
        >>> model = KNeighborsRegressor(2, weights="distance").fit([[0], [4], [9]], [1, 2, 3])
        >>> Smoother(model).top_k([[3]], k=3)
        (array([[ 1,  0, -1]]), array([[0.75, 0.25, 0.  ]]))
        """
        k = reductions.validate_k(k, self.n_train)
        self._state.check_single_matrix("top_k")
        reducer = ConcatenateReducer((np.empty((0, k), np.int64), np.empty((0, k))))
        return map_blocks(
            self._state, partial(block_functions.compute_top_k, k=k), X, reducer, oob, progress
        )

    @overload
    def proximity(
        self,
        X: DaskCollection,
        *,
        oob: bool = ...,
        dense_output: bool = ...,
        progress: bool | None = ...,
    ) -> DaskArray: ...
    @overload
    def proximity(
        self,
        X: MatrixLike | None = ...,
        *,
        oob: bool = ...,
        dense_output: bool = ...,
        progress: bool | None = ...,
    ) -> Matrix: ...
    def proximity(
        self,
        X: MatrixLike | DaskCollection | None = None,
        *,
        oob: bool = False,
        dense_output: bool = False,
        progress: bool | None = None,
    ) -> Matrix | DaskArray:
        """Return the fraction of trees in which each query shares a leaf with each training row.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame, optional
            The queries; by default the training rows. A Dask collection gives a lazy result.
        oob : bool, default=False
            With ``X=None``, count only the trees for which both rows are out-of-bag. A pair with
            no such tree has proximity 0.
        dense_output : bool, default=False
            Whether to return an ndarray, which is more efficient for the dense rows of a booster.
        progress : bool, optional
            Whether to show a progress bar; by default only if the call is slow.

        Returns
        -------
        csr_array or ndarray of shape (n_queries, n)
            Values from 0 to 1, in the format of :meth:`matrix`.

        Examples
        --------
        Proximity depends only on the features that the trees split on, here the first:

        >>> from sklearn.tree import DecisionTreeRegressor
        >>> from sklearn_smoother import Smoother
        >>> X, y = [[0, 0], [0, 100], [1, 0], [1, 100]], [1.0, 1.0, 5.0, 5.0]
        >>> Smoother(DecisionTreeRegressor().fit(X, y), X).proximity([[0, 0]], dense_output=True)
        array([[1., 1., 0., 0.]])
        """
        block_function = partial(block_functions.compute_proximity, dense_output=dense_output)
        return map_blocks(
            self._state, block_function, X, self._make_matrix_reducer(dense_output), oob, progress
        )

    def _make_matrix_reducer(self, dense_output: bool) -> ConcatenateReducer:
        shape = 0, self.n_train
        return ConcatenateReducer(np.empty(shape) if dense_output else sparse.csr_array(shape))
