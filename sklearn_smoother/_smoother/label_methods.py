"""The methods of Smoother that require the training labels."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, overload

import numpy as np
from numpy.typing import ArrayLike

from .._native.layout import Float64Array
from .._utils.alignment import check_column_order, check_row_order, check_same_row_order
from .._utils.parallel import ExecutionContext
from .._utils.types import DaskCollection, MatrixLike
from . import block_functions
from .base import BaseSmoother
from .evaluation import ConcatenateReducer, map_blocks
from .explain import explainer, influence
from .explain.explanation import Explanation
from .explain.influence_result import Influence
from .explain.top_k import RankingCriterion
from .intervals.calibration import Intervals, calibrate_intervals

if TYPE_CHECKING:
    from dask.array import Array as DaskArray
    from dask.delayed import Delayed


class LabelMethodsMixin(BaseSmoother):
    @overload
    def explain(
        self,
        X: DaskCollection,
        k: int = ...,
        *,
        rank_by: RankingCriterion = ...,
        groups: ArrayLike | None = ...,
        average: bool | ArrayLike | None = ...,
        class_label: object = ...,
        output: int | None = ...,
        progress: bool | None = ...,
    ) -> Delayed: ...
    @overload
    def explain(
        self,
        X: MatrixLike | None,
        k: int = ...,
        *,
        rank_by: RankingCriterion = ...,
        groups: ArrayLike | None = ...,
        average: bool | ArrayLike | None = ...,
        class_label: object = ...,
        output: int | None = ...,
        progress: bool | None = ...,
    ) -> Explanation: ...
    def explain(
        self,
        X: MatrixLike | DaskCollection | None,
        k: int = 10,
        *,
        rank_by: RankingCriterion = "weight",
        groups: ArrayLike | None = None,
        average: bool | ArrayLike | None = None,
        class_label: object = None,
        output: int | None = None,
        progress: bool | None = None,
    ) -> Explanation | Delayed:
        """Decompose each prediction into a baseline, its top k training rows, and a remainder.

        Parameters
        ----------
        X : array-like, sparse matrix, DataFrame or None
            The queries; None means the training rows. A Dask collection gives a lazy result.
        k : int, default=10
            The number of training rows to list. If ``k`` exceeds both 1,000 and n, it is reduced
            to n. With ``groups``, it is at most the number of groups.
        rank_by : {"weight", "contribution", "influence"}, default="weight"
            Rank rows by absolute weight, by contribution to the prediction, or by the estimated
            change in the prediction if the row were removed. In boosting, a large weight also
            reflects the row's label; use :meth:`proximity` to find rows similar to the query.
        groups : array-like of shape (n,), optional
            The group of each training row, such as a batch, region or customer. Groups are then
            listed instead of rows, with the sums of their weights and contributions. Rows generated
            by a Pipeline's sampler form the group ``"synthetic"``. ``rank_by="influence"`` orders
            groups by the sums of their rows' estimates, and ``if_dropped`` is then None.
        average : bool or array-like of shape (n_queries,), optional
            If True, or a weight for each query, return one explanation of the mean prediction.
        class_label : optional
            For a classifier, the class whose probability to explain. The default is each query's
            most probable class or, with ``average``, the class of highest mean probability.
        output : int, optional
            For a multi-output model, the index of the output to use.
        progress : bool, optional
            Whether to show a progress bar; by default only if the call is slow.

        Returns
        -------
        Explanation
            With arrays of shape (n_queries, k), or (1, k) with ``average``.

        Examples
        --------
        List the sales that determine a predicted price, and then aggregate them by district:

        >>> from sklearn.neighbors import KNeighborsRegressor
        >>> from sklearn_smoother import Smoother
        >>> area, price = [[50], [60], [70], [120]], [200.0, 230.0, 320.0, 450.0]
        >>> smoother = Smoother(KNeighborsRegressor(3).fit(area, price))
        >>> why = smoother.explain([[62]], k=2, rank_by="contribution")
        >>> why.indices, why.contributions.round(1)
        (array([[0, 1]]), array([[-33.3, -23.3]]))
        >>> why = smoother.explain([[62]], groups=["north", "north", "south", "south"])
        >>> why.row_labels, why.contributions.round(1)
        (array([['north', 'south']], dtype=object), array([[-56.7,   6.7]]))
        """
        state = self._state.select_target(class_label, output)
        self._check_row_order(None, groups=groups)
        self._check_row_order(X, average=average)
        return explainer.explain_predictions(state, X, k, rank_by, groups, average, progress)

    def influence(
        self,
        X: MatrixLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        progress: bool | None = None,
    ) -> Influence:
        """Estimate how the loss on validation rows would change without each training row.

        The loss is a booster's training loss, and for other models the squared error or the Brier
        score, averaged over outputs. With a nonlinear target transform, the loss is computed on the
        transformed labels. Unlike ``S``, the result is an estimate, because a refit would also
        change the splits. The cost is one or two products with ``S.T``, for any size of ``X``.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame
            Validation rows that were not used in ``fit``. A Dask collection is computed eagerly,
            block by block.
        y : array-like of shape (n_queries,) or (n_queries, n_outputs)
            The true labels of ``X``, in the format of ``y_train``.
        sample_weight : array-like of shape (n_queries,), optional
            The weight of each row of ``X`` in the mean loss.
        progress : bool, optional
            Whether to show a progress bar; by default only if the call is slow.

        Returns
        -------
        Influence
            Its ``values``, of shape (n,), are negative for rows that increase the loss, and are
            bounded below by the negated mean loss.

        Examples
        --------
        Find a label that was entered in the wrong unit:

        >>> from sklearn_smoother import SmootherForestRegressor, datasets
        >>> X, y = datasets.make_marsadd(600, random_state=0)
        >>> y[17] *= 100
        >>> forest = SmootherForestRegressor(random_state=0).fit(X[:300], y[:300])
        >>> int(forest.smoother_.influence(X[300:], y[300:]).values.argmin())
        17
        """
        self._check_labeled_rows(X, y, sample_weight=sample_weight)
        return influence.compute_influence(self._state, X, y, sample_weight, progress)

    def calibrate(
        self,
        X: MatrixLike | None = None,
        y: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        output: int | None = None,
    ) -> Intervals:
        """Calibrate prediction intervals on a regressor's held-out or out-of-bag errors.

        Without arguments, a bootstrapped forest's out-of-bag errors are used. These are
        optimistically biased after a step that uses ``y``, such as ``SelectKBest``, so such a
        Pipeline raises an error. A smoother of only the last step cannot detect earlier steps:
        pass held-out rows in that case.

        Duplicate rows count once, and are held out together. If they are jointly out-of-bag in too
        few trees, up to five smaller forests are fitted. Grouped held-out rows are detected.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame, optional
            Held-out rows from the distribution of the future queries. A few hundred are enough.
        y : array-like of shape (n_held_out,), optional
            The labels of ``X``, in the units of ``y_train``.
        groups : array-like of shape (n_held_out,) or (n,), optional
            The group of each row of ``X`` or, out-of-bag, of each training row, if queries will
            come from new groups. No row is scored by a model fitted on its group. At least 10
            groups are required. Out-of-bag, each group must be small enough to be entirely
            out-of-bag in some trees, or consist of identical rows.
        sample_weight : array-like of shape (n_held_out,), optional
            The weights of the rows of ``X``. Coverage is then a fraction of the total weight.
            Out-of-bag calibration uses the training weights.
        output : int, optional
            For a multi-output model, the output to calibrate. ``y`` may contain all outputs.

        Returns
        -------
        Intervals
            Its ``predict_interval(X, coverage)`` has shape ``(n_queries, 2)``.

        Examples
        --------
        >>> from sklearn.ensemble import GradientBoostingRegressor
        >>> from sklearn_smoother import Smoother, datasets
        >>> X, y = datasets.make_marsadd(3000, random_state=0)
        >>> model = GradientBoostingRegressor(random_state=0).fit(X[:500], y[:500])
        >>> intervals = Smoother(model, X[:500], y[:500]).calibrate(X[500:1500], y[500:1500])
        >>> low, high = intervals.predict_interval(X[1500:], coverage=0.9).T
        >>> print(f"{((low <= y[1500:]) & (y[1500:] <= high)).mean():.1f}")
        0.9
        """
        self._check_labeled_rows(X, y, sample_weight=sample_weight, groups=groups)
        return calibrate_intervals(self._state, X, y, sample_weight, output, groups)

    def _check_row_order(self, X: MatrixLike | None, **arguments: object) -> None:
        """Check the row order of `arguments` against `X`, or the training rows if `X` is None."""
        if X is None:
            check_row_order(self._state.get_input_row_labels(), "X_train", **arguments)
        else:
            check_same_row_order(X=X, **arguments)

    def _check_labeled_rows(
        self, X: MatrixLike | None, y: ArrayLike | None, **other_arguments: object
    ) -> None:
        self._check_row_order(X, y=y, **other_arguments)
        check_column_order(y, self._state.get_fit_data().y)

    @overload
    def quantiles(
        self,
        X: DaskCollection,
        q: ArrayLike = ...,
        *,
        oob: bool = ...,
        output: int | None = ...,
        progress: bool | None = ...,
    ) -> DaskArray: ...
    @overload
    def quantiles(
        self,
        X: MatrixLike | None = ...,
        q: ArrayLike = ...,
        *,
        oob: bool = ...,
        output: int | None = ...,
        progress: bool | None = ...,
    ) -> Float64Array: ...
    def quantiles(
        self,
        X: MatrixLike | DaskCollection | None = None,
        q: ArrayLike = (0.05, 0.5, 0.95),
        *,
        oob: bool = False,
        output: int | None = None,
        progress: bool | None = None,
    ) -> Float64Array | DaskArray:
        """Return quantiles of the training labels under each query's weights (Meinshausen, 2006).

        Each quantile is the smallest label at which the cumulative weight reaches the level, up to
        rounding. Models with signed weights, such as boosters, raise an error. For intervals with a
        known coverage, use :meth:`calibrate`.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame, optional
            The queries; by default the training rows. A Dask collection gives a lazy result.
        q : float or array-like of shape (n_levels,), default=(0.05, 0.5, 0.95)
            The levels, from 0 to 1.
        oob : bool, default=False
            With ``X=None``, use for each training row only the trees for which it is out-of-bag.
        output : int, optional
            For a multi-output model, the index of the output to use.
        progress : bool, optional
            Whether to show a progress bar; by default only if the call is slow.

        Returns
        -------
        ndarray of shape (n_queries, n_levels)
            For a scalar ``q``, of shape (n_queries,).

        Examples
        --------
        One outlier raises the mean of five neighbors to 22, but does not affect their median:

        >>> from sklearn.neighbors import KNeighborsRegressor
        >>> from sklearn_smoother import Smoother
        >>> model = KNeighborsRegressor(5).fit([[0], [1], [2], [3], [4]], [1, 2, 3, 4, 100])
        >>> Smoother(model).quantiles([[2]], q=(0.2, 0.5, 0.9))
        array([[  1.,   3., 100.]])
        """
        state = self._state.select_target(None, output)
        levels = block_functions.validate_quantile_levels(state, q)
        reducer = ConcatenateReducer(np.empty((0, *levels.shape)))
        return map_blocks(
            state,
            partial(block_functions.compute_quantiles, levels=levels),
            X,
            reducer,
            oob,
            progress,
        )

    def label_outlier_scores(
        self, *, output: int | None = None, progress: bool | None = None
    ) -> Float64Array:
        """Compute an outlier score for each training label, relative to the labels of similar rows.

        The score is the out-of-bag residual divided by the weighted spread of the labels that
        predict the row, with classes as one-hot vectors. It requires a forest that resamples rows.
        Duplicate rows are held out together, as in :meth:`calibrate`. Distinct rows with the same
        label error mask each other; use :meth:`influence` to find them.

        Parameters
        ----------
        output : int, optional
            For a multi-output model, the index of the output to use.
        progress : bool, optional
            Whether to show a progress bar; by default only if the call is slow.

        Returns
        -------
        ndarray of shape (n,)
            High for a probable label error, and NaN for a row that is in-bag in every tree.

        Examples
        --------
        >>> from sklearn_smoother import SmootherForestRegressor, datasets
        >>> X, y = datasets.make_marsadd(300, random_state=0)
        >>> y[42] += 10
        >>> forest = SmootherForestRegressor(random_state=0).fit(X, y)
        >>> int(forest.smoother_.label_outlier_scores().argmax())
        42
        """
        with ExecutionContext(self._state.n_jobs, progress) as context:
            return block_functions.compute_label_outlier_scores(
                self._state.select_target(None, output), context
            )
