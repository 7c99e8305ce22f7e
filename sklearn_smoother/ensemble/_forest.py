"""Random forest subclasses that store the training data."""

from typing import TYPE_CHECKING, Any, Self, cast, overload

import numpy as np
from numpy.typing import ArrayLike
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.utils.validation import check_is_fitted

from .._native.layout import Float64Array
from .._utils.training_data import TrainingData
from .._utils.types import DaskCollection, MatrixLike
from ._base import SklearnSubclassMixin
from ._forest_predict import average_leaf_values

if TYPE_CHECKING:
    from dask.array import Array as DaskArray


class _BaseSmootherForest(SklearnSubclassMixin):
    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the scikit-learn forest, and store a copy of ``X``, ``y`` and ``sample_weight``."""
        data = TrainingData(X, y, sample_weight).copy()
        with self._wrap_fit(data), self._convert_generator_seed():
            # The forest stores a reference to `sample_weight`, so pass the copy.
            super().fit(X, y, sample_weight=data.sample_weight)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_training_data" in state and getattr(self, "is_categorical_", None) is not None:
            self._restore_float64_categories()

    def _restore_float64_categories(self) -> None:
        """Restore the float64 category values in a pickle written by version 0.2.

        That version stored a float64 X as float32, so a value such as 0.1 matched no category.
        """
        X, categories = self._training_data["X"], self._categorical_encoder.categories_
        if type(X) is np.ndarray and (X.dtype, categories[0].dtype) == (np.float32, np.float64):
            X_restored = self._training_data["X"] = X.astype(np.float64)
            for column, values in zip(self.is_categorical_.nonzero()[0], categories, strict=True):
                X_restored[:, column] = values[values.astype(np.float32).searchsorted(X[:, column])]

    def _average_leaf_values(self, X: MatrixLike) -> Float64Array | None:
        # Skip `check_is_fitted` if possible: it costs about 10% of a single-row prediction.
        if "estimators_" not in vars(self):
            check_is_fitted(self, "estimators_")
        return average_leaf_values(self, X)


class SmootherForestRegressor(_BaseSmootherForest, RandomForestRegressor):
    """``RandomForestRegressor`` with a ``smoother_``, intervals and a faster ``predict``.

    The parameters, attributes and predictions are those of
    :class:`sklearn.ensemble.RandomForestRegressor`. The estimator stores a copy of the training
    data, which is therefore included in pickles. The parameter ``m`` of Curth, Jeffares and
    van der Schaar (2024) is ``max_features`` as a float.

    Examples
    --------
    >>> from sklearn_smoother import SmootherForestRegressor
    >>> from sklearn_smoother.datasets import make_marsadd
    >>> X, y = make_marsadd(200, random_state=0)
    >>> forest = SmootherForestRegressor(bootstrap=False, random_state=0).fit(X, y)
    >>> forest.smoother_.effective_parameters()
    200.0
    """

    _sklearn_class = RandomForestRegressor

    def predict(self, X: MatrixLike) -> Float64Array:
        """Return the mean of the trees' predictions, of shape (n_queries[, n_outputs])."""
        if (predictions := self._average_leaf_values(X)) is None:
            return cast(Float64Array, super().predict(X))
        return predictions[:, 0] if self.n_outputs_ == 1 else predictions

    @overload
    def predict_quantiles(
        self, X: DaskCollection, q: ArrayLike = ..., *, output: int | None = ...
    ) -> "DaskArray": ...
    @overload
    def predict_quantiles(
        self, X: MatrixLike, q: ArrayLike = ..., *, output: int | None = ...
    ) -> Float64Array: ...
    def predict_quantiles(
        self, X: MatrixLike, q: ArrayLike = (0.05, 0.5, 0.95), *, output: int | None = None
    ) -> "Float64Array | DaskArray":
        """Return conditional quantiles of the label; see :meth:`Smoother.quantiles`.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame
            The queries. For a Dask collection, the result is lazy.
        q : float or array-like, default=(0.05, 0.5, 0.95)
            The quantile levels, between 0 and 1.
        output : int, optional
            The output index, for a multi-output forest.

        Returns
        -------
        ndarray of shape (n_queries, len(q)), or (n_queries,) if q is a scalar
            Each quantile is one of the training labels.

        Examples
        --------
        >>> from sklearn_smoother import SmootherForestRegressor
        >>> forest = SmootherForestRegressor(bootstrap=False).fit([[0]] * 5, [1, 2, 3, 4, 5])
        >>> forest.predict_quantiles([[0]], q=(0.1, 0.5, 0.9))
        array([[1., 3., 5.]])
        """
        return self.smoother_.quantiles(X, q, output=output)

    @overload
    def predict_interval(
        self, X: DaskCollection, coverage: float = ..., *, output: int | None = ...
    ) -> "DaskArray": ...
    @overload
    def predict_interval(
        self, X: MatrixLike, coverage: float = ..., *, output: int | None = ...
    ) -> Float64Array: ...
    def predict_interval(
        self, X: MatrixLike, coverage: float = 0.9, *, output: int | None = None
    ) -> "Float64Array | DaskArray":
        """Return prediction intervals, calibrated on the out-of-bag rows at the first call.

        This method requires ``bootstrap=True``. The forest has no access to an enclosing Pipeline,
        so the intervals are too narrow if an earlier step uses ``y``, as ``SelectKBest`` does. In
        that case, pass held-out rows to :meth:`Smoother.calibrate`, which also accepts ``groups``.
        Duplicate training rows count once, and are held out together.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame
            The queries. For a Dask collection, the result is lazy.
        coverage : float, default=0.9
            The target fraction of new labels that lie within their intervals.
        output : int, optional
            The output index, for a multi-output forest.

        Returns
        -------
        ndarray of shape (n_queries, 2)
            The lower and upper bounds.

        Examples
        --------
        >>> from sklearn_smoother import SmootherForestRegressor, datasets
        >>> X, y = datasets.make_marsadd(2000, random_state=0)
        >>> forest = SmootherForestRegressor(random_state=0).fit(X[:1000], y[:1000])
        >>> low, high = forest.predict_interval(X[1000:], coverage=0.9).T
        >>> print(f"{((low <= y[1000:]) & (y[1000:] <= high)).mean():.1f}")
        0.9
        """
        intervals = self._get_cached(
            f"intervals of output {output!r}", lambda: self.smoother_.calibrate(output=output)
        )
        return intervals.predict_interval(X, coverage)


class SmootherForestClassifier(_BaseSmootherForest, RandomForestClassifier):
    """``RandomForestClassifier`` with a ``smoother_`` and a faster ``predict_proba``.

    The parameters, attributes and predictions are those of
    :class:`sklearn.ensemble.RandomForestClassifier`, and ``predict_proba(X) == S @ onehot(y)``.
    The estimator stores a copy of the training data, which is therefore included in pickles.

    Examples
    --------
    >>> from sklearn_smoother import SmootherForestClassifier
    >>> forest = SmootherForestClassifier(bootstrap=False).fit([[0], [1], [9]], ["a", "a", "b"])
    >>> forest.smoother_.matrix([[0.5]], dense_output=True)
    array([[0.5, 0.5, 0. ]])
    """

    _sklearn_class = RandomForestClassifier

    def predict_proba(self, X: MatrixLike) -> Float64Array | list[Float64Array]:
        """Return the mean class probabilities of the trees, of shape (n_queries, n_classes).

        For a multi-output forest, return a list with one array per output.
        """
        if (probabilities := self._average_leaf_values(X)) is None:
            return cast(Float64Array | list[Float64Array], super().predict_proba(X))
        if self.n_outputs_ == 1:
            return probabilities
        probabilities = probabilities.reshape(len(probabilities), self.n_outputs_, -1)
        return [
            probabilities[:, output, :n_classes].copy()
            for output, n_classes in enumerate(self.n_classes_)
        ]
