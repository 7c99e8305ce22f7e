"""Copy a model, so that modifying the original does not affect a Smoother or its pickle."""

from copy import copy, deepcopy
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Bunch

from .._utils.metadata_routing import copy_request
from .._utils.sklearn_compat import BaseSearchCV, Tree
from .base import TrainingDataMixin, import_library_adapter

_IMMUTABLE_TYPES = frozenset({type(None), bool, int, float, str, np.int64, np.float64})
# Modules whose estimators contain trees or other estimators, and are copied attribute by
# attribute. Other estimators are copied with `deepcopy`.
_CONTAINER_MODULES = (
    "sklearn.tree",
    "sklearn.ensemble",
    "sklearn.pipeline",
    "sklearn.compose._target",
    "sklearn.multioutput",
    "sklearn.frozen",
    "sklearn.model_selection",
    "sklearn_smoother",
)


def snapshot_model(model: object) -> Any:
    """Copy `model` recursively. `deepcopy` would copy each tree twice and lose booster state."""
    return _copy_value(model, {})


def _copy_value(value: Any, memo: dict[int, object]) -> Any:
    value_type = type(value)
    if value_type in _IMMUTABLE_TYPES:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, BaseEstimator) and (
        metadata_request := vars(value).get("_metadata_request")
    ):
        memo[id(metadata_request)] = copy_request(metadata_request, value_type)
    value_copy: object
    if value_type is Tree:
        value_copy = copy(value)
    elif value_type in (list, tuple):
        value_copy = value_type(_copy_value(item, memo) for item in value)
    elif value_type is Bunch:
        value_copy = Bunch(**{name: _copy_value(item, memo) for name, item in value.items()})
    elif value_type is np.ndarray and value.dtype == object:
        value_copy = np.frompyfunc(lambda item: _copy_value(item, memo), 1, 1)(value)
    elif (library_adapter := import_library_adapter(value)) is not None:
        value_copy = library_adapter.snapshot_model(value)
    elif isinstance(value, BaseEstimator) and any(
        base_class.__module__.startswith(_CONTAINER_MODULES) for base_class in value_type.__mro__
    ):
        memo[id(value)] = value_copy = object.__new__(value_type)
        for name, attribute in vars(value).items():
            vars(value_copy)[name] = (
                attribute if _is_shared_attribute(value, name) else _copy_value(attribute, memo)
            )
        if isinstance(value, BaseSearchCV):
            # A splitter can reference the user's groups, and a fold generator cannot be pickled.
            vars(value_copy).update(cv=None, _checked_cv_orig=None)
    else:
        value_copy = deepcopy(value, memo)
    memo[id(value)] = value_copy
    return value_copy


def _is_shared_attribute(model: object, name: str) -> bool:
    if name == "_metadata_request":
        return False
    if isinstance(model, BaseSearchCV):
        # Only `best_estimator_` is used for prediction, and a fold generator cannot be copied.
        return name != "best_estimator_"
    # This package's estimators never modify private attributes in place.
    return isinstance(model, TrainingDataMixin) and name.startswith("_")
