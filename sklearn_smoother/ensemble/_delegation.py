"""The base class of the meta-estimators that fit an inner estimator and forward calls to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, cast

from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from .._native.layout import Array
from .._utils.metadata_routing import merge_fit_requests
from .._utils.types import MatrixLike
from ._base import SmootherMixin


class BaseDelegatingEstimator(SmootherMixin, MetaEstimatorMixin, BaseEstimator, ABC):
    _delegates_predict = True

    @abstractmethod
    def _get_base_estimator(self) -> BaseEstimator:
        """Return the unfitted estimator that `fit` clones."""

    def _get_inner_estimator(self) -> Any:
        check_is_fitted(self)
        return getattr(self, self._inner_attribute)

    def _call_inner_estimator(self, method: str, X: MatrixLike) -> Array:
        result: Array = getattr(self._get_inner_estimator(), method)(X)
        return result

    def get_metadata_routing(self) -> object:
        """Return the metadata requests, which for ``fit`` are those of ``estimator``."""
        return merge_fit_requests(super().get_metadata_routing(), self._get_base_estimator())


def require_inner_method[Method: Callable[..., Array]](method: Method) -> Method:
    """Make `method` available only if the inner estimator has a method of the same name."""

    def has_method(meta_estimator: BaseDelegatingEstimator) -> bool:
        return hasattr(
            vars(meta_estimator).get(
                meta_estimator._inner_attribute, meta_estimator._get_base_estimator()
            ),
            method.__name__,
        )

    return cast(Method, available_if(has_method)(method))
