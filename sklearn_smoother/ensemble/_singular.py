"""The interpolating Nadaraya-Watson estimator."""

from numbers import Integral, Real
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from .._core.base import BaseOperator
from .._core.kernels import SingularKernelOperator
from .._native.layout import Float64Array
from .._utils.parallel import ExecutionContext
from .._utils.sklearn_compat import Interval
from .._utils.training_data import TrainingData
from .._utils.types import MatrixLike
from ._base import BaseOperatorRegressor


class SingularKernelRegressor(BaseOperatorRegressor):
    """A local mean with weights ``distance ** -exponent`` (Belkin, Rakhlin and Tsybakov, 2019).

    The prediction is smooth almost everywhere, and equals the label at each training row (the mean
    label for duplicate rows). If no training row is within ``bandwidth`` of a query, the prediction
    is the mean training label. Distances are Euclidean and the estimator does not scale the
    features, so scale them before ``fit``.

    Parameters
    ----------
    exponent : float, optional
        The exponent of the kernel; by default ``0.49 * d`` for ``d`` features. The estimator is
        consistent if ``exponent < d / 2``.
    bandwidth : float, optional
        The radius beyond which weights are 0; by default ``n ** (-1 / (2 + d))`` times the largest
        range of a training feature.
    n_jobs : int, optional
        The number of threads.

    Attributes
    ----------
    exponent_, bandwidth_ : float
        The values of ``exponent`` and ``bandwidth``, with the defaults resolved.

    Examples
    --------
    >>> from sklearn_smoother import SingularKernelRegressor
    >>> model = SingularKernelRegressor(exponent=1, bandwidth=5).fit([[0], [4]], [0, 8])
    >>> model.predict([[0], [1]])
    array([0., 2.])
    """

    _parameter_constraints: ClassVar[dict[str, object]] = {
        "exponent": [Interval(Real, 0, None, closed="neither"), None],
        "bandwidth": [Interval(Real, 0, np.inf, closed="right"), None],
        "n_jobs": [Integral, None],
    }
    _builds_smoother_in_fit = True

    def __init__(
        self,
        exponent: float | None = None,
        bandwidth: float | None = None,
        *,
        n_jobs: int | None = None,
    ) -> None:
        self.exponent = exponent
        self.bandwidth = bandwidth
        self.n_jobs = n_jobs

    def fit(self, X: MatrixLike, y: ArrayLike) -> Self:
        """Build the neighbor search structure, and store a copy of ``X`` and ``y``."""
        with self._wrap_fit(TrainingData(X, y).copy()):
            X, _ = self._check_fit_input(X, y)
            n_rows, n_features = X.shape
            self.exponent_ = float(self.exponent or 0.49 * n_features)
            max_feature_range = np.ptp(X, axis=0).max() or 1
            self.bandwidth_ = float(
                self.bandwidth or max_feature_range * n_rows ** (-1 / (2 + n_features))
            )
        return self

    def predict(self, X: MatrixLike) -> Float64Array:
        """Return the kernel-weighted mean of the training labels."""
        return self._predict_from_weights(X)

    def _build_operator(self, X_train: Float64Array, context: ExecutionContext) -> BaseOperator:
        return SingularKernelOperator(X_train, self.exponent_, self.bandwidth_)
