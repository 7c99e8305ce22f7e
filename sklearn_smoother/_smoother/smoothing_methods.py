"""The methods of Smoother that measure how much a model smooths."""

from __future__ import annotations

from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, overload

import numpy as np
from sklearn.utils import check_scalar

from .._native.layout import Float64Array
from .._utils.parallel import ExecutionContext
from .._utils.types import DaskCollection, MatrixLike, RandomStateLike
from .._utils.validation import validate_random_state
from . import block_functions
from .base import BaseSmoother
from .evaluation import ConcatenateReducer, MeanReducer, map_blocks

if TYPE_CHECKING:
    from dask.array import Array as DaskArray
    from dask.delayed import Delayed


class SmoothingMethodsMixin(BaseSmoother):
    @overload
    def squared_norms(
        self, X: DaskCollection, *, oob: bool = ..., progress: bool | None = ...
    ) -> DaskArray: ...
    @overload
    def squared_norms(
        self, X: MatrixLike | None = ..., *, oob: bool = ..., progress: bool | None = ...
    ) -> Float64Array: ...
    def squared_norms(
        self,
        X: MatrixLike | DaskCollection | None = None,
        *,
        oob: bool = False,
        progress: bool | None = None,
    ) -> Float64Array | DaskArray:
        """Return ``‖s(x)‖²``, the sum of each query's squared weights.

        With the weights held fixed, this is the ratio of the prediction's variance to the noise
        variance of the labels.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame, optional
            The queries; by default the training rows. A Dask collection gives a lazy result.
        oob : bool, default=False
            With ``X=None``, use for each training row only the trees for which it is out-of-bag.
        progress : bool, optional
            Whether to show a progress bar; by default only if the call is slow.

        Returns
        -------
        ndarray of shape (n_queries,)
            If each class or output has a separate matrix, the mean over the matrices.

        Examples
        --------
        A leaf of four rows divides the noise variance by four; a leaf of one row preserves it:

        >>> from sklearn.tree import DecisionTreeRegressor
        >>> from sklearn_smoother import Smoother
        >>> X, y = [[0], [1], [2], [3], [9]], [1.0, 1.0, 1.0, 1.0, 7.0]
        >>> smoother = Smoother(DecisionTreeRegressor().fit(X, y), X)
        >>> smoother.squared_norms([[1], [8]])
        array([0.25, 1.  ])
        """
        return map_blocks(
            self._state,
            block_functions.compute_squared_norms,
            X,
            ConcatenateReducer(np.empty(0)),
            oob,
            progress,
        )

    @overload
    def effective_parameters(
        self, X: DaskCollection, *, oob: bool = ..., progress: bool | None = ...
    ) -> DaskArray: ...
    @overload
    def effective_parameters(
        self, X: MatrixLike | None = ..., *, oob: bool = ..., progress: bool | None = ...
    ) -> float: ...
    def effective_parameters(
        self,
        X: MatrixLike | DaskCollection | None = None,
        *,
        oob: bool = False,
        progress: bool | None = None,
    ) -> float | DaskArray:
        """Return ``p = n * mean ‖s(x)‖²``, the effective number of parameters on ``X``.

        ``p`` is ``n / k`` for k nearest neighbors, and the number of leaves for a tree on its
        training rows. A lower value means a smoother model.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame, optional
            The queries; by default the training rows. A Dask collection gives a lazy result.
        oob : bool, default=False
            With ``X=None``, use for each training row only the trees for which it is out-of-bag.
        progress : bool, optional
            Whether to show a progress bar; by default only if the call is slow.

        Returns
        -------
        float
            The effective parameters.

        Examples
        --------
        A forest that interpolates its training labels is much smoother on new rows:

        >>> from sklearn_smoother import SmootherForestRegressor, datasets
        >>> X, y = datasets.make_marsadd(300, random_state=0)
        >>> forest = SmootherForestRegressor(max_features=1, bootstrap=False, random_state=0)
        >>> smoother = forest.fit(X[:200], y[:200]).smoother_
        >>> round(smoother.effective_parameters()), smoother.effective_parameters(X[200:]) < 50
        (200, True)
        """
        reducer = MeanReducer(as_array=True)
        return map_blocks(
            self._state, block_functions.compute_effective_parameters, X, reducer, oob, progress
        )

    @overload
    def effective_neighbors(
        self, X: DaskCollection, *, oob: bool = ..., progress: bool | None = ...
    ) -> DaskArray: ...
    @overload
    def effective_neighbors(
        self, X: MatrixLike | None = ..., *, oob: bool = ..., progress: bool | None = ...
    ) -> float: ...
    def effective_neighbors(
        self,
        X: MatrixLike | DaskCollection | None = None,
        *,
        oob: bool = False,
        progress: bool | None = None,
    ) -> float | DaskArray:
        """Return ``n / p``, the k at which k-nearest neighbors has ``p`` effective parameters.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame, optional
            The queries; by default the training rows. A Dask collection gives a lazy result.
        oob : bool, default=False
            With ``X=None``, use for each training row only the trees for which it is out-of-bag.
        progress : bool, optional
            Whether to show a progress bar; by default only if the call is slow.

        Returns
        -------
        float
            The effective number of neighbors, over all the queries.

        Examples
        --------
        >>> from sklearn.neighbors import KNeighborsRegressor
        >>> from sklearn_smoother import Smoother
        >>> model = KNeighborsRegressor(4).fit([[row] for row in range(10)], range(10))
        >>> Smoother(model).effective_neighbors([[2.2], [7.7]])
        4.0
        """
        reducer = MeanReducer(
            as_array=True, finalizer=partial(block_functions.convert_to_neighbors, self.n_train)
        )
        return map_blocks(
            self._state, block_functions.compute_effective_parameters, X, reducer, oob, progress
        )

    @overload
    def local_effective_neighbors(
        self, X: DaskCollection, *, oob: bool = ..., progress: bool | None = ...
    ) -> DaskArray: ...
    @overload
    def local_effective_neighbors(
        self, X: MatrixLike | None = ..., *, oob: bool = ..., progress: bool | None = ...
    ) -> Float64Array: ...
    def local_effective_neighbors(
        self,
        X: MatrixLike | DaskCollection | None = None,
        *,
        oob: bool = False,
        progress: bool | None = None,
    ) -> Float64Array | DaskArray:
        """Return ``1 / ‖s(x)‖²``, the effective number of training rows in each prediction.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame, optional
            The queries; by default the training rows. A Dask collection gives a lazy result.
        oob : bool, default=False
            With ``X=None``, use for each training row only the trees for which it is out-of-bag.
        progress : bool, optional
            Whether to show a progress bar; by default only if the call is slow.

        Returns
        -------
        ndarray of shape (n_queries,)
            The effective number of neighbors of each query.

        Examples
        --------
        The second prediction depends on a single row:

        >>> from sklearn.tree import DecisionTreeRegressor
        >>> from sklearn_smoother import Smoother
        >>> X, y = [[0], [1], [2], [3], [9]], [1.0, 1.0, 1.0, 1.0, 7.0]
        >>> smoother = Smoother(DecisionTreeRegressor().fit(X, y), X)
        >>> smoother.local_effective_neighbors([[1], [8]])
        array([4., 1.])
        """
        return map_blocks(
            self._state,
            block_functions.compute_local_neighbors,
            X,
            ConcatenateReducer(np.empty(0)),
            oob,
            progress,
        )

    @overload
    def staged_effective_parameters(
        self, X: DaskCollection, *, progress: bool | None = ...
    ) -> Delayed: ...
    @overload
    def staged_effective_parameters(
        self, X: MatrixLike | None = ..., *, progress: bool | None = ...
    ) -> Float64Array: ...
    def staged_effective_parameters(
        self, X: MatrixLike | DaskCollection | None = None, *, progress: bool | None = None
    ) -> Float64Array | Delayed:
        """Return the effective parameters after 1, 2, ... trees or rounds, without refitting.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame, optional
            The queries; by default the training rows. A Dask collection gives a lazy result.
        progress : bool, optional
            Whether to show a progress bar; by default only if the call is slow.

        Returns
        -------
        ndarray of shape (n_stages,)
            The last element equals :meth:`effective_parameters`.

        Examples
        --------
        Each round of boosting adds parameters:

        >>> from sklearn_smoother import SmootherGradientBoostingRegressor, datasets
        >>> X, y = datasets.make_marsadd(200, random_state=0)
        >>> model = SmootherGradientBoostingRegressor(n_estimators=30, random_state=0).fit(X, y)
        >>> curve = model.smoother_.staged_effective_parameters()
        >>> curve.shape, bool(curve[0] < curve[9] < curve[29])
        ((30,), True)
        """
        return map_blocks(
            self._state,
            block_functions.compute_staged_parameters,
            X,
            MeanReducer(),
            False,
            progress,
        )

    def estimate_effective_parameters(
        self,
        X: MatrixLike | None = None,
        *,
        n_probes: int = 64,
        random_state: RandomStateLike = None,
        progress: bool | None = None,
    ) -> tuple[float, float]:
        """Compute a fast, unbiased estimate of :meth:`effective_parameters`.

        Each random probe costs one product ``S @ z``, which is linear in the number of rows for any
        ensemble.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame, optional
            The queries; by default the training rows.
        n_probes : int, default=64
            The number of random probes. Quadrupling it halves the standard error.
        random_state : int, RandomState or Generator, optional
            The seed of the probes.
        progress : bool, optional
            Whether to show a progress bar; by default only if the call is slow.

        Returns
        -------
        estimate : float
            The estimated effective parameters.
        error : float
            The standard error of ``estimate``.

        Examples
        --------
        >>> from sklearn_smoother import SmootherForestRegressor, datasets
        >>> X, y = datasets.make_marsadd(200, random_state=0)
        >>> smoother = SmootherForestRegressor(random_state=0).fit(X, y).smoother_
        >>> estimate, error = smoother.estimate_effective_parameters(random_state=0)
        >>> abs(estimate - smoother.effective_parameters()) < 4 * error
        True
        """
        check_scalar(n_probes, "n_probes", Integral, min_val=2)
        rng, query = validate_random_state(random_state), self._state.make_query(X)
        with ExecutionContext(self._state.n_jobs, progress) as context:
            probe_estimates = self._state.operator.compute_probe_norms(
                query, n_probes, rng, context
            )
        probe_estimates *= self.n_train / len(query)
        return float(probe_estimates.mean()), float(probe_estimates.std(ddof=1) / np.sqrt(n_probes))

    def leverage(self, *, progress: bool | None = None) -> Float64Array:
        """Return each training row's weight in its own prediction: the diagonal of ``S``.

        Parameters
        ----------
        progress : bool, optional
            Whether to show a progress bar; by default only if the call is slow.

        Returns
        -------
        ndarray of shape (n,)
            A value near 1 means that the prediction reproduces the row's label. The sum is the
            trace of ``S``.

        Examples
        --------
        The tree interpolates the last row:

        >>> from sklearn.tree import DecisionTreeRegressor
        >>> from sklearn_smoother import Smoother
        >>> X, y = [[0], [1], [2], [3], [9]], [1.0, 1.0, 1.0, 1.0, 7.0]
        >>> smoother = Smoother(DecisionTreeRegressor().fit(X, y), X)
        >>> smoother.leverage()
        array([0.25, 0.25, 0.25, 0.25, 1.  ])
        """
        self._state.check_single_matrix("leverage")
        with ExecutionContext(self._state.n_jobs, progress) as context:
            return self._state.operator.compute_leverage(context)
