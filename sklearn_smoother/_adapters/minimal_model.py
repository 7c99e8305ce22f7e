"""Reduce a model and its training data to the fitted estimators and their direct inputs."""

from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any, NamedTuple, cast

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import VotingRegressor
from sklearn.feature_selection import SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import Bunch

from .._utils.dataframes import is_pandas_frame
from .._utils.training_data import TrainingData
from .._utils.types import MatrixLike
from .base import TrainingDataMixin, copy_model, get_package_name
from .meta.pipeline import get_last_step_data
from .traversal import (
    MULTI_OUTPUT_CLASSES,
    get_container_items,
    get_preprocessing_steps,
    get_stored_training_data,
    is_resampler,
    strip_sklearn_wrappers,
)

_data_wrapper_class: type[TrainingDataMixin]


def register_data_wrapper(wrapper_class: type[TrainingDataMixin]) -> None:
    """Register the class, defined in a higher layer, in which `minimize_model` wraps members."""
    global _data_wrapper_class
    _data_wrapper_class = wrapper_class


def _unwrap_with_data(model: Any, data: TrainingData) -> tuple[Any, TrainingData]:
    """Strip searches and other delegating wrappers, and merge their stored data into `data`."""
    model = strip_sklearn_wrappers(model)
    if not isinstance(model, TrainingDataMixin):
        return model, data
    merged_data = data.fill_missing_from(TrainingData.from_serialized(model._training_data))
    inner_model = vars(model).get(model._inner_attribute)
    if inner_model is None or not model._delegates_predict:
        return model, merged_data
    uses_stored_rows = data.X is None and get_stored_training_data(inner_model) is not None
    return _unwrap_with_data(
        inner_model, merged_data.replace_rows(None) if uses_stored_rows else merged_data
    )


class ModelComponents(NamedTuple):
    """The innermost estimator for one output, with its feature and target transformers."""

    estimator: Any
    # The `X` passed to `estimator.fit`, and the Pipeline steps that transform queries likewise.
    X: MatrixLike
    steps: list[Any]
    # One (transformer, column count, output index) per target transformer, innermost first.
    target_transformers: list[tuple[Any, int, int]]
    output_count: int = 1


def decompose_model(model: Any, data: TrainingData, output: int | None) -> ModelComponents:
    model, data = _unwrap_with_data(model, data)
    if isinstance(model, Pipeline):
        components = decompose_model(model.steps[-1][1], get_last_step_data(model, data)[0], output)
        steps = [step for step in get_preprocessing_steps(model) if not is_resampler(step)]
        return components._replace(steps=steps + components.steps)
    if isinstance(model, TransformedTargetRegressor):
        components = decompose_model(model.regressor_, data, output)
        components.target_transformers.append(
            (model.transformer_, components.output_count, output or 0)
        )
        return components
    if isinstance(model, MULTI_OUTPUT_CLASSES):
        components = decompose_model(model.estimators_[output or 0], data, None)
        return components._replace(output_count=len(model.estimators_))
    return ModelComponents(model, cast(MatrixLike, data.X), [], [])


def minimize_model(model: Any, data: TrainingData) -> tuple[Any, TrainingData]:
    """Return an equivalent model and data without raw Pipeline input, row labels or searches."""
    model, data = _unwrap_with_data(model, data)
    model = _reset_base_estimators(model)
    # Members receive their labels from the parent, which transforms or splits them.
    feature_data = TrainingData(data.X)
    label_data = _remove_metadata(model, data.replace_rows(None))
    if isinstance(model, Pipeline):
        *steps, (name, final_step) = model.steps
        final_step = _embed_data(final_step, get_last_step_data(model, data)[0])
        steps = remove_training_data([step for step in steps if not is_resampler(step[1])])
        return Pipeline([*steps, (name, final_step)]), TrainingData()
    if isinstance(model, TransformedTargetRegressor):
        return copy_model(model, regressor_=_embed_data(model.regressor_, feature_data)), label_data
    if isinstance(model, (VotingRegressor, *MULTI_OUTPUT_CLASSES)):
        members = [_embed_data(member, feature_data) for member in model.estimators_]
        return copy_model(model, estimators_=members, named_estimators_=Bunch()), label_data
    if not isinstance(model, TrainingDataMixin):
        return model, _remove_metadata(model, data)
    if name := model._inner_attribute:
        # This wrapper computes predictions from the trees of its inner estimator.
        model = copy_model(model, **{name: _embed_data(getattr(model, name), data)})
        data = TrainingData()
    serialized_data = _remove_metadata(model, data).to_serialized()
    return copy_model(model, _training_data=serialized_data), TrainingData()


def _embed_data(model: object, data: TrainingData) -> object:
    """Minimize `model` and wrap it with its training data, so that X_train is not required."""
    model, data = minimize_model(model, data)
    return copy_model(_data_wrapper_class(), estimator_=model, _training_data=data.to_serialized())


def remove_training_data(value: Any, ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Copy fitted Pipeline steps, omitting the training data that nested estimators store."""
    if id(value) in ancestor_ids:
        return value
    remove_from_child = partial(remove_training_data, ancestor_ids=(*ancestor_ids, id(value)))
    if not isinstance(value, BaseEstimator):
        return _map_items(remove_from_child, value)
    if isinstance(value, TrainingDataMixin) and "_training_data" in vars(value):
        if hasattr(value, "to_sklearn"):
            return value.to_sklearn()
        if _unwrap_with_data(value, TrainingData())[0] is value:
            # This estimator requires its training data to predict.
            return minimize_model(value, TrainingData())[0]
        value = copy_model(value, _training_data=TrainingData().to_serialized())
    if type(value) is SelectFromModel and "estimator_" in vars(value):
        # Keep only the support mask, because the leaves of a tree estimator expose training labels.
        support = value.get_support().astype(float)
        estimator_stub = Bunch(feature_importances_=support, n_features_in_=len(support))
        value = copy_model(
            value, estimator_=estimator_stub, importance_getter="auto", threshold=0.5, prefit=False
        )
    value = _reset_base_estimators(value)
    attributes = remove_from_child(vars(value))
    return value if attributes is vars(value) else copy_model(value, **attributes)


def _reset_base_estimators(model: Any) -> Any:
    """Replace the constructor parameters that `fit` cloned by unfitted estimators."""
    attributes = getattr(model, "__dict__", {})
    parameter_names = [
        name
        for name in ("estimator", "estimators", "regressor")
        if name in attributes and {f"{name}_", "estimators_", "best_estimator_"} & attributes.keys()
    ]
    if (
        "estimator" in parameter_names
        and "estimators_" in attributes
        and "estimator_" in attributes
    ):
        # A bagging ensemble also stores its base estimator as `estimator_`.
        parameter_names.append("estimator_")
    if not parameter_names:
        return model
    return copy_model(
        model, **{name: _clone_unfitted(attributes[name]) for name in parameter_names}
    )


def _clone_unfitted(value: Any) -> Any:
    """Clone `value` and, unlike `clone`, replace each nested FrozenEstimator by an unfitted one."""
    if isinstance(value, FrozenEstimator):
        return _clone_unfitted(value.estimator)
    if not isinstance(value, BaseEstimator):
        return _map_items(_clone_unfitted, value)
    estimator_clone = clone(value)
    parameters = _clone_unfitted(estimator_clone.get_params(deep=False))
    return copy_model(
        estimator_clone,
        **{key: parameters[key] for key in parameters.keys() & vars(estimator_clone)},
    )


def _map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """Map the items of a built-in container. Return `value` itself if nothing changes."""
    if type(value) not in (dict, Bunch, list, tuple):
        return value
    items = get_container_items(value)
    results = list(map(function, items))
    if all(map(is_, results, items, strict=True)):
        return value
    if not isinstance(value, dict):
        return type(value)(results)
    mapping = type(value)()
    mapping.update(zip(value, results, strict=True))
    return mapping


def _remove_metadata(model: object, data: TrainingData) -> TrainingData:
    """Drop pandas indexes, attrs and unused categories."""
    X: Any = data.X
    if is_pandas_frame(X):
        X = X.reset_index(drop=True)
        X.attrs = {}
        # XGBoost splits on the codes, which depend on the unused categories.
        if "xgboost" not in map(get_package_name, type(model).__mro__):
            for column_index in np.flatnonzero([dtype.name == "category" for dtype in X.dtypes]):
                X.isetitem(column_index, X.iloc[:, column_index].cat.remove_unused_categories())
    y, sample_weight = (
        None if array is None else np.asarray(array) for array in (data.y, data.sample_weight)
    )
    return TrainingData(X, y, sample_weight)
