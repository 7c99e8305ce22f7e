"""Meta-estimators that fit a clone of another estimator and store the training data."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar, Self

from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.utils import Tags, get_tags

from .._adapters.base import AdapterResult, raise_unsupported
from .._adapters.dispatch import adapt_model, get_stored_training_data, register_adapter
from .._adapters.minimal_model import register_data_wrapper
from .._core.forest.operator import ForestOperator
from .._core.kernels import InfiniteCenteredKernelOperator
from .._native.layout import Array, Float64Array
from .._utils.metadata_routing import resolve_fit_params
from .._utils.parallel import ExecutionContext
from .._utils.sklearn_compat import HasMethods
from .._utils.training_data import TrainingData
from .._utils.types import MatrixLike
from ._delegation import BaseDelegatingEstimator, require_inner_method


class _BaseSmootherWrapper(BaseDelegatingEstimator):
    _inner_attribute = "estimator_"
    _parameter_constraints: ClassVar[dict[str, object]] = {"estimator": [HasMethods(["fit"]), None]}

    def __init__(self, estimator: object = None) -> None:
        self.estimator = estimator

    @abstractmethod
    def _make_default_estimator(self) -> BaseEstimator: ...

    def _get_base_estimator(self) -> BaseEstimator:
        return self._make_default_estimator() if self.estimator is None else self.estimator

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        **fit_params: object,
    ) -> Self:
        """Fit a clone of ``estimator`` with ``fit_params``, and store a copy of the data."""
        self._validate_params()
        fit_params, weights = resolve_fit_params(
            self._get_base_estimator(), sample_weight, fit_params
        )
        data = TrainingData(X, y, weights).copy()
        with self._wrap_fit(data):
            self.estimator_ = clone(self._get_base_estimator())
            self.estimator_.fit(X, y, **fit_params)
            for name in ("n_features_in_", "feature_names_in_", "classes_"):
                self.__dict__.pop(name, None)
                if hasattr(self.estimator_, name):
                    setattr(self, name, getattr(self.estimator_, name))
        return self

    @property
    def n_jobs(self) -> int | None:
        """The ``n_jobs`` of the wrapped model, which ``smoother_`` also uses."""
        return getattr(self.estimator, "n_jobs", None) or None

    def _adapt_model(self, data: TrainingData, context: ExecutionContext) -> AdapterResult:
        if (
            data.X is self._training_data["X"]
            and get_stored_training_data(self.estimator_) is not None
        ):
            data = data.replace_rows(None)
        return adapt_model(self.estimator_, data, context)

    def __sklearn_tags__(self) -> Tags:
        tags, estimator_tags = super().__sklearn_tags__(), get_tags(self._get_base_estimator())
        tags.input_tags, tags.target_tags = estimator_tags.input_tags, estimator_tags.target_tags
        tags.no_validation = estimator_tags.no_validation
        tags.non_deterministic = estimator_tags.non_deterministic
        tags.classifier_tags = tags.classifier_tags and (
            estimator_tags.classifier_tags or tags.classifier_tags
        )
        return tags


class SmootherRegressor(RegressorMixin, _BaseSmootherWrapper):
    """Add ``smoother_`` to any supported regressor, for the scorers in a parameter search.

    Parameters
    ----------
    estimator : regressor, optional
        The model to clone and fit; by default ``ExtraTreesRegressor(random_state=0)``.

    Attributes
    ----------
    estimator_ : regressor
        The fitted clone.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> from sklearn_smoother import SmootherRegressor
    >>> stump = SmootherRegressor(DecisionTreeRegressor(max_depth=1))
    >>> stump.fit([[0], [1], [8], [9]], [0, 1, 8, 9]).smoother_.effective_parameters()
    2.0
    """

    def _make_default_estimator(self) -> BaseEstimator:
        return ExtraTreesRegressor(random_state=0)

    def predict(self, X: MatrixLike) -> Array:
        """Return the wrapped model's predictions."""
        return self._call_inner_estimator("predict", X)


class SmootherClassifier(ClassifierMixin, _BaseSmootherWrapper):
    """Add ``smoother_`` to any supported classifier, for the scorers in a parameter search.

    Parameters
    ----------
    estimator : classifier, optional
        The model to clone and fit; by default ``ExtraTreesClassifier(random_state=0)``.

    Attributes
    ----------
    estimator_ : classifier
        The fitted clone.

    Examples
    --------
    >>> from sklearn_smoother import SmootherClassifier
    >>> model = SmootherClassifier().fit([[0], [0], [9]], ["a", "a", "b"])
    >>> model.smoother_.matrix([[0]], dense_output=True)
    array([[0.5, 0.5, 0. ]])
    """

    def _make_default_estimator(self) -> BaseEstimator:
        return ExtraTreesClassifier(random_state=0)

    def predict(self, X: MatrixLike) -> Array:
        """Return the wrapped model's predicted classes."""
        return self._call_inner_estimator("predict", X)

    def predict_proba(self, X: MatrixLike) -> Array:
        """Return the wrapped model's class probabilities."""
        return self._call_inner_estimator("predict_proba", X)

    @require_inner_method
    def predict_log_proba(self, X: MatrixLike) -> Array:
        """Return the logarithms of the wrapped model's class probabilities."""
        return self._call_inner_estimator("predict_log_proba", X)

    @require_inner_method
    def decision_function(self, X: MatrixLike) -> Array:
        """Return the wrapped model's raw predictions; ``smoother_`` describes ``predict_proba``."""
        return self._call_inner_estimator("decision_function", X)


class KernelForestRegressor(RegressorMixin, _BaseSmootherWrapper):
    """KeRF (Scornet, 2016): the mean label over a query's leaves in all trees combined.

    A forest weights all trees equally, whereas KeRF weights each leaf by its size. Each row has its
    per-tree sample weight, including the bootstrap count. If every leaf contains one row, the two
    estimators are equal. If all leaves of a query are empty, the prediction is the mean training
    label.

    Parameters
    ----------
    estimator : regressor, optional
        Any supported forest; by default ``ExtraTreesRegressor(max_depth=10, random_state=0)``.

    Attributes
    ----------
    estimator_ : regressor
        The fitted clone.

    Examples
    --------
    >>> from sklearn_smoother import KernelForestRegressor, MedianForestRegressor
    >>> forest = KernelForestRegressor(MedianForestRegressor(min_samples_leaf=2))
    >>> forest.fit([[0], [1], [8], [9]], [0, 1, 8, 9]).predict([[2]])
    array([0.5])
    """

    def _make_default_estimator(self) -> BaseEstimator:
        return ExtraTreesRegressor(max_depth=10, random_state=0)

    # `predict` requires the smoother state, so `fit` builds it and raises for unsupported models.
    _builds_smoother_in_fit = True
    _delegates_predict = False

    def _adapt_model(self, data: TrainingData, context: ExecutionContext) -> AdapterResult:
        adapter_result = super()._adapt_model(data, context)
        if (adapter_result.labels or adapter_result.output_layout).has_nonlinear_transform:
            raise_unsupported(
                self,
                f"estimator, of type {type(self.estimator_).__name__}, applies a nonlinear target "
                "transform",
                "Wrap the TransformedTargetRegressor around the KernelForestRegressor instead.",
            )
        if isinstance(adapter_result.operator, InfiniteCenteredKernelOperator):
            return adapter_result
        if not isinstance(adapter_result.operator, ForestOperator) or (
            adapter_result.labels and adapter_result.labels.classes
        ):
            raise_unsupported(
                self,
                f"estimator, of type {type(self.estimator_).__name__}, is not a regression forest",
                "Pass a regression forest, such as estimator=ExtraTreesRegressor().",
            )
        return replace(adapter_result, operator=adapter_result.operator.to_kernel_operator(context))

    def predict(self, X: MatrixLike) -> Float64Array:
        """Return the mean label over each query's leaves in all trees combined."""
        return self._predict_from_weights(X)


register_adapter(KernelForestRegressor, KernelForestRegressor._adapt_model)
register_adapter(_BaseSmootherWrapper, _BaseSmootherWrapper._adapt_model)
register_data_wrapper(SmootherRegressor)
