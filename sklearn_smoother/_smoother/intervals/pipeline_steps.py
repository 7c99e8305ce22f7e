"""Reject out-of-bag calibration if a Pipeline step before the forest uses y."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin, VarianceThreshold
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from ..._adapters.base import TrainingDataMixin, get_package_name
from ..._adapters.traversal import (
    MULTI_OUTPUT_CLASSES,
    get_inner_estimators,
    get_preprocessing_steps,
    get_stored_training_data,
)
from ..._utils.dataframes import count_rows
from ..._utils.errors import UnsupportedModelError
from ..._utils.input_validators import make_pipeline_validator
from ..._utils.sklearn_compat import safe_indexing
from ..._utils.training_data import TrainingData
from ..._utils.types import MatrixLike
from ..state import SmootherState
from .label_dependence import depends_on_labels, ignores_labels, is_stateless, preserve_random_state


def check_no_step_uses_labels(state: SmootherState) -> None:
    """Raise UnsupportedModelError if a preprocessing step uses y.

    Such a step is fitted on all rows, so it leaks the labels of the out-of-bag rows to every tree.
    """
    steps = [step for step, _ in _iter_model_transformers(state.model, TrainingData())]
    for step in steps:
        if _requires_labels(step):
            _raise_uses_labels(step)
    if not any(_has_custom_method(step, "fit", "fit_transform") for step in steps):
        return
    stored_data = get_stored_training_data(state.model) or TrainingData()
    y = state.data.fill_missing_from(stored_data).y
    if y is None:
        y = state.require_targets("calibrate").y_original[:, 0]
    with preserve_random_state():
        for step, data in _iter_model_transformers(state.model, TrainingData(state.data.X, y)):
            if _has_custom_method(step, "fit", "fit_transform"):
                _check_custom_step(step, data, stored_data.X)


def _check_custom_step(step: Any, data: TrainingData, transformed_X: MatrixLike | None) -> None:
    """Raise UnsupportedModelError if `step` uses y or cannot be tested.

    If the input `data.X` is unknown, use `transformed_X`, the rows stored by the last step.
    """
    X = transformed_X if data.X is None else data.X
    if ignores_labels(step, X):
        return
    try:
        if data.X is None and (not is_stateless(step) or _has_custom_method(step, "fit_transform")):
            raise ValueError("X_train is None, but refitting the step requires its training input")
        uses_labels = depends_on_labels(step, X, data.y, compare_output=data.X is not None)
    except Exception as error:  # The step is user code, and can raise anything.
        remedy = "" if data.X is not None else " pass X_train to Smoother, or"
        raise UnsupportedModelError(
            f"Cannot test whether this Pipeline's {type(step).__name__} uses y, which would make "
            f"out-of-bag intervals too narrow ({type(error).__name__}: {error}). To calibrate,"
            f"{remedy} pass held-out rows: "
            "calibrate(X_held_out, y_held_out)."
        ) from error
    if uses_labels:
        _raise_uses_labels(step)


def _raise_uses_labels(step: object) -> NoReturn:
    raise UnsupportedModelError(
        f"This Pipeline's {type(step).__name__} uses y, which leaks the labels of the out-of-bag "
        "rows and would make the intervals too narrow. Pass held-out rows: "
        "calibrate(X_held_out, y_held_out)."
    )


def _iter_model_transformers(model: Any, data: TrainingData) -> Iterator[tuple[Any, TrainingData]]:
    """Yield each transformer before the forest, with its input. An empty `data` skips the rows."""
    if isinstance(model, Pipeline):
        for step in get_preprocessing_steps(model):
            yield from _iter_step_transformers(step, data)
            data = _transform_rows(step, data)
        yield from _iter_model_transformers(model.steps[-1][1], data)
    elif isinstance(model, FrozenEstimator):
        yield from _iter_model_transformers(model.estimator, data)
    else:
        if data.y is not None and isinstance(model, TrainingDataMixin):
            data = TrainingData.from_serialized(model._training_data)
        elif data.y is not None and isinstance(model, MULTI_OUTPUT_CLASSES):
            data = replace(data, y=np.asarray(data.y).reshape(count_rows(data.y), -1)[:, 0])
        # Check only the first inner model: ensemble members and per-output models are clones.
        for inner_model in get_inner_estimators(model)[:1]:
            if hasattr(inner_model, "fit"):
                yield from _iter_model_transformers(inner_model, data)


def _iter_step_transformers(step: Any, data: TrainingData) -> Iterator[tuple[Any, TrainingData]]:
    """Yield the transformers nested in `step` and then `step` itself, each with its input."""
    if step is None or isinstance(step, str):
        return
    if isinstance(step, FrozenEstimator):
        yield from _iter_step_transformers(step.estimator, data)
        return
    if isinstance(step, Pipeline):
        substep_data = data
        for _, substep in step.steps:
            yield from _iter_step_transformers(substep, substep_data)
            substep_data = _transform_rows(substep, substep_data)
    elif isinstance(step, ColumnTransformer):
        for name, substep, columns in step.transformers_:
            # Skip a transformer with no selected columns, which is unfitted and has no output.
            if step.output_indices_[name].stop:
                X = data.X if data.X is None else _select_columns(data.X, columns)
                yield from _iter_step_transformers(substep, data.replace_rows(X))
    else:
        for _, substep in getattr(step, "transformer_list", ()):
            yield from _iter_step_transformers(substep, data)
    yield step, data


def _select_columns(X: Any, columns: object) -> Any:
    return safe_indexing(np.asarray(X, dtype=object) if isinstance(X, list) else X, columns, axis=1)


def _transform_rows(step: Any, data: TrainingData) -> TrainingData:
    if data.X is None or not hasattr(step, "transform"):
        return data
    return data.replace_rows(make_pipeline_validator([step])(data.X))


def _requires_labels(step: Any) -> bool:
    if hasattr(step, "fit_resample") or hasattr(step, "best_estimator_"):
        return True
    if not _has_custom_method(step, "fit"):
        # The tags of SelectKBest, SelectFromModel and PLSSVD incorrectly mark y as optional.
        y_parameter = inspect.signature(step.fit).parameters.get("y")
        is_selector = isinstance(step, SelectorMixin) and not isinstance(step, VarianceThreshold)
        if is_selector or (y_parameter is not None and y_parameter.default is y_parameter.empty):
            return True
    return hasattr(step, "__sklearn_tags__") and get_tags(step).target_tags.required


def _has_custom_method(step: object, *names: str) -> bool:
    """Return whether a class outside scikit-learn and imbalanced-learn defines any of `names`."""
    return any(
        get_package_name(base) not in ("sklearn", "imblearn")
        and not vars(base).keys().isdisjoint(names)
        for base in type(step).__mro__
    )
