"""Base classes that store the training data and build `smoother_` lazily."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, ClassVar, cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from .._adapters.base import AdapterResult, TrainingDataMixin, check_matches_stored_data
from .._adapters.dispatch import register_adapter
from .._adapters.fingerprint import Fingerprint
from .._adapters.traversal import get_container_items
from .._core.base import BaseOperator, Query
from .._native.layout import Float64Array
from .._smoother import Smoother, get_smoother_state
from .._utils.errors import UnsupportedModelError, make_weight_mismatch_error
from .._utils.input_validators import ArrayValidator, InputValidator
from .._utils.metadata_routing import copy_request
from .._utils.pandas_serialization import deserialize_pandas, serialize_pandas
from .._utils.parallel import ExecutionContext
from .._utils.targets import TrainingTargets
from .._utils.training_data import TrainingData, check_format_version
from .._utils.types import MatrixLike, RandomStateLike
from .._utils.validation import validate_random_state

# Cached objects per estimator. The cache is module-level, so that it is never pickled or cloned and
# `predict` modifies no estimator attribute.
_ESTIMATOR_CACHE: WeakKeyDictionary[object, tuple[Fingerprint, dict[str, object]]] = (
    WeakKeyDictionary()
)


def _convert_training_data(
    convert_value: Callable[[object], object], state: dict[str, Any]
) -> dict[str, Any]:
    if "_training_data" not in state:
        return dict(state)
    data = {name: convert_value(value) for name, value in state["_training_data"].items()}
    return {**state, "_training_data": data}


class SmootherMixin(TrainingDataMixin):
    _builds_smoother_in_fit = False
    # Enable the automatic `sample_weight` metadata request, as scikit-learn's estimators do.
    _auto_request_sample_weight = True

    @property
    def smoother_(self) -> Smoother:
        """The fitted model as a :class:`~sklearn_smoother.Smoother`, built on first access.

        The smoother is rebuilt if the model changes, for example after a warm start or after an
        element of ``estimators_`` is replaced.
        """
        return self._get_cached(
            "smoother", lambda: Smoother(self, n_jobs=getattr(self, "n_jobs", None))
        )

    def _predict_from_weights(self, X: MatrixLike) -> Float64Array:
        """Return `S @ y`, for estimators whose predictions are defined by the smoother matrix."""
        state = get_smoother_state(self.smoother_)
        labels = state.require_targets("predict").values
        with ExecutionContext(state.n_jobs) as context:
            predictions = state.operator.matmat(Query(state.input_validator(X)), labels, context)
        return predictions[:, 0] if labels.shape[1] == 1 else predictions

    def _get_cached[Derived](self, name: str, build: Callable[[], Derived]) -> Derived:
        if "_training_data" not in vars(self):
            check_is_fitted(self, "_training_data")
        fingerprint, cache_entry = Fingerprint(self), _ESTIMATOR_CACHE.get(self)
        if cache_entry is None or not cache_entry[0].matches(fingerprint):
            cache_entry = _ESTIMATOR_CACHE[self] = fingerprint, {}
        if name not in cache_entry[1]:
            cache_entry[1][name] = build()
        return cast(Derived, cache_entry[1][name])

    @contextmanager
    def _wrap_fit(self, data: TrainingData) -> Iterator[None]:
        """Store `data` if `fit` succeeds; restore the previous attributes if `fit` raises."""
        previous_state = dict(vars(self))
        if isinstance(previous_state.get("estimators_"), list):
            previous_state["estimators_"] = list(previous_state["estimators_"])
        try:
            yield
            self._training_data = data.to_serialized()
            _ESTIMATOR_CACHE.pop(self, None)
            if self._builds_smoother_in_fit:
                _ = self.smoother_
        except BaseException:
            vars(self).clear()
            vars(self).update(previous_state)
            raise

    def __getstate__(self) -> dict[str, Any]:
        state = _convert_training_data(serialize_pandas, vars(self))
        if "_metadata_request" in state:
            state["_metadata_request"] = copy_request(state["_metadata_request"], type(self))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_training_data" in state:
            check_format_version(state["_training_data"]["format"])
        vars(self).update(_convert_training_data(deserialize_pandas, state))

    def __dir__(self) -> list[str]:
        # scikit-learn evaluates every listed attribute, even for the HTML repr. Omit `smoother_`,
        # so that this neither builds the smoother state nor raises UnsupportedModelError.
        return [
            name for name in object.__dir__(self) if name != "smoother_" and hasattr(self, name)
        ]


class SklearnSubclassMixin(SmootherMixin, BaseEstimator):
    """Mixin for drop-in subclasses of the scikit-learn estimator `_sklearn_class`."""

    _sklearn_class: ClassVar[type[BaseEstimator]]
    _extra_attributes: ClassVar[tuple[str, ...]] = ("_training_data",)
    random_state: RandomStateLike

    @contextmanager
    def _convert_generator_seed(self) -> Iterator[None]:
        """Replace a Generator in `random_state` during `fit`, since scikit-learn rejects it."""
        original_random_state = self.random_state
        if isinstance(original_random_state, np.random.Generator):
            self.random_state = validate_random_state(original_random_state)
        yield
        self.random_state = original_random_state

    def to_sklearn(self) -> BaseEstimator:
        """Return the fitted model as its scikit-learn class, without the training data.

        Returns
        -------
        estimator
            An independent copy with the same predictions. Unpickling the copy does not require
            this package.

        Raises
        ------
        UnsupportedModelError
            If ``init`` contains an estimator of this package that has no scikit-learn equivalent.

        Examples
        --------
        >>> from sklearn_smoother import SmootherForestRegressor
        >>> SmootherForestRegressor(10).fit([[0], [1]], [0, 1]).to_sklearn()
        RandomForestRegressor(n_estimators=10)
        """
        check_is_fitted(self)
        replacements: dict[int, Any] = {}
        _collect_replacements(self, replacements, set())
        return replacements[id(self)]


def _collect_replacements(value: object, memo: dict[int, Any], visited_ids: set[int]) -> None:
    """Add the scikit-learn equivalent of each drop-in estimator in `value` to a `deepcopy` memo.

    The search is recursive, because the `init` parameter of a gradient boosting model can contain
    drop-in estimators at any depth.
    """
    if isinstance(value, np.ma.MaskedArray) and value.dtype == object:
        # `cv_results_` contains masked object arrays, whose `__deepcopy__` does not copy the items.
        items = np.asarray(value)
        for item in items.flat:
            _collect_replacements(item, memo, visited_ids)
        memo[id(value)] = np.ma.MaskedArray(deepcopy(items, memo), value.mask.copy())
    if id(value) in visited_ids or not isinstance(value, BaseEstimator | list | tuple | dict):
        return
    visited_ids.add(id(value))
    if not isinstance(value, BaseEstimator):
        for item in get_container_items(value):
            _collect_replacements(item, memo, visited_ids)
        return
    if isinstance(value, SmootherMixin) and not isinstance(value, SklearnSubclassMixin):
        raise UnsupportedModelError(
            f"to_sklearn cannot convert init: {type(value).__name__} has no scikit-learn "
            "equivalent. Refit with init set to a scikit-learn estimator or a drop-in subclass, "
            "such as SmootherForestRegressor."
        )
    excluded_attributes = value._extra_attributes if isinstance(value, SklearnSubclassMixin) else ()
    state = {
        name: attribute_value
        for name, attribute_value in vars(value).items()
        if name not in excluded_attributes
    }
    for attribute_value in state.values():
        _collect_replacements(attribute_value, memo, visited_ids)
    target_class = value._sklearn_class if isinstance(value, SklearnSubclassMixin) else type(value)
    if (request := state.get("_metadata_request")) is not None:
        memo[id(request)] = copy_request(request, target_class)
    if isinstance(value, SklearnSubclassMixin):
        memo[id(value)] = sklearn_estimator = object.__new__(target_class)
        vars(sklearn_estimator).update(deepcopy(state, memo))


class BaseOperatorRegressor(SmootherMixin, RegressorMixin, BaseEstimator, ABC):
    """Base class for single-output regressors on dense float64 X that build their operator."""

    def _check_fit_input(self, X: MatrixLike, y: ArrayLike) -> tuple[Float64Array, Float64Array]:
        self._validate_params()
        X_validated, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        return X_validated, np.ascontiguousarray(y, dtype=np.float64)

    def _make_input_validator(self) -> ArrayValidator:
        return ArrayValidator(self, np.float64, allow_nan=False, allow_sparse=False)

    def _make_query_validator(self) -> InputValidator:
        """Return the validator that converts user input to the query format of the operator."""
        return self._make_input_validator()

    @abstractmethod
    def _build_operator(self, X_train: Float64Array, context: ExecutionContext) -> BaseOperator: ...

    def _adapt_model(self, data: TrainingData, context: ExecutionContext) -> AdapterResult:
        if data.sample_weight is not None:
            raise make_weight_mismatch_error(
                f"sample_weight is of type {type(data.sample_weight).__name__}, expected None, "
                f"because {type(self).__name__}.fit has no such parameter"
            )
        stored_data, validate_input = (
            TrainingData.from_serialized(self._training_data),
            self._make_input_validator(),
        )
        X_train = np.asarray(stored_data.X, dtype=np.float64)
        targets = TrainingTargets.from_labels(data.y, len(X_train))
        X_validated = X_train if data.X is stored_data.X else validate_input(data.X)
        check_matches_stored_data(
            X_validated, X_train, targets, np.asarray(stored_data.y, dtype=np.float64)
        )
        return AdapterResult(
            self._build_operator(X_train, context), self._make_query_validator(), targets
        )


register_adapter(BaseOperatorRegressor, BaseOperatorRegressor._adapt_model)
