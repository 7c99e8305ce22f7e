"""Traverse the searches, Pipelines and other meta-estimators that wrap a model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from .._utils.sklearn_compat import BaseSearchCV
from .._utils.training_data import TrainingData
from .._utils.types import MatrixLike
from .base import TrainingDataMixin, check_not_overridden, raise_unsupported

MULTI_OUTPUT_CLASSES = (MultiOutputRegressor, MultiOutputClassifier)


class StoredFitData(NamedTuple):
    """The training data that a model stored during `fit`."""

    # `data.y` is None if a meta-estimator transformed or split the labels before they were stored.
    data: TrainingData
    # The Pipeline steps that were applied to the rows before they were stored.
    steps: list[Any]


def unwrap_model(model: object) -> Any:
    """Return the estimator to which a search or FrozenEstimator delegates, at any depth."""
    model = strip_sklearn_wrappers(model)
    is_smoother_search = isinstance(model, TrainingDataMixin) and "best_estimator_" in vars(model)
    return unwrap_model(model.best_estimator_) if is_smoother_search else model


def strip_sklearn_wrappers(model: object) -> Any:
    """Unwrap scikit-learn's searches and FrozenEstimator.

    OutOfBagSearch is not unwrapped, because it may hold the only copy of the training data.
    """
    while isinstance(model, BaseSearchCV | FrozenEstimator):
        check_not_overridden(model)
        check_is_fitted(model)
        if isinstance(model, FrozenEstimator):
            model = model.estimator
        elif hasattr(model, "best_estimator_"):
            model = model.best_estimator_
        else:
            raise_unsupported(
                model,
                "a search with refit=False has no best_estimator_",
                "Rerun the search with refit=True.",
            )
    return model


def get_inner_estimators(model: object) -> list[Any]:
    """Return the fitted estimators directly inside a search, wrapper or ensemble."""
    attributes = vars(model)
    for name in ("best_estimator_", "regressor_", "estimators_", "estimator_"):
        if (value := attributes.get(name)) is not None:
            return list(value) if name == "estimators_" else [value]
    return []


def iter_nested_params(model: Any) -> Iterator[tuple[str, str, Any]]:
    """Yield the `set_params` path, the name and the value of each parameter at any depth."""
    for path, value in model.get_params().items():
        yield path, path.rpartition("__")[2], value


def get_container_items(value: object) -> list[Any]:
    """Return the items of a list, tuple or dict, and no items for any other `value`."""
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []


def get_preprocessing_steps(pipeline: Any) -> list[Any]:
    return [step for _, step in pipeline.steps[:-1] if step not in (None, "passthrough")]


def is_resampler(step: object) -> bool:
    """Return whether `step` is an imbalanced-learn sampler, which is applied only during `fit`."""
    return hasattr(step, "fit_resample")


def find_stored_fit_data(model: object) -> StoredFitData | None:
    model = strip_sklearn_wrappers(model)
    if isinstance(model, Pipeline):
        stored_fit_data = find_stored_fit_data(model.steps[-1][1])
        return stored_fit_data and StoredFitData(
            stored_fit_data.data, get_preprocessing_steps(model) + stored_fit_data.steps
        )
    if isinstance(model, TrainingDataMixin):
        check_is_fitted(model)
        return StoredFitData(TrainingData.from_serialized(model._training_data), [])
    if isinstance(model, KNeighborsRegressor):
        check_is_fitted(model)
        return StoredFitData(TrainingData(model._fit_X, model._y), [])
    if not isinstance(model, (TransformedTargetRegressor, VotingRegressor, *MULTI_OUTPUT_CLASSES)):
        return None
    check_is_fitted(model)
    first_member_data, *other_member_data = map(find_stored_fit_data, get_inner_estimators(model))
    if first_member_data is None or not all(other_member_data):
        return None
    if isinstance(model, VotingRegressor):
        return first_member_data
    return StoredFitData(
        TrainingData(first_member_data.data.X, None, first_member_data.data.sample_weight),
        first_member_data.steps,
    )


def get_stored_training_data(model: object) -> TrainingData | None:
    """Return the training data that `model` stores, or None if the caller must supply it.

    After a resampler the result is empty, because resampled rows differ from the user's rows.
    """
    if (stored_fit_data := find_stored_fit_data(model)) is None:
        return None
    return TrainingData() if any(map(is_resampler, stored_fit_data.steps)) else stored_fit_data.data


def get_raw_training_rows(model: object, data: TrainingData) -> MatrixLike | None:
    """Return the training rows in the input format of `predict`, or None if they are unavailable.

    The last step of a Pipeline stores only transformed rows.
    """
    if data.X is not None:
        return data.X
    stored_fit_data = find_stored_fit_data(model)
    return None if stored_fit_data is None or stored_fit_data.steps else stored_fit_data.data.X
