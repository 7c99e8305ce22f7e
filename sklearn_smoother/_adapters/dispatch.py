"""Select and run the adapter for a model, including models nested in meta-estimators."""

import reprlib
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.validation import check_is_fitted

from .._core.composite import WeightedSumOperator
from .._utils.diagnosis import LeafMismatch
from .._utils.errors import (
    TrainingDataMismatchError,
    UnsupportedModelError,
    get_diagnosis,
    set_diagnosis,
)
from .._utils.parallel import ExecutionContext
from .._utils.targets import TrainingTargets, validate_sample_weight
from .._utils.training_data import TrainingData
from .base import (
    AdapterFunction,
    AdapterResult,
    PerMemberValidator,
    TrainingDataMixin,
    check_member_rows,
    check_not_overridden,
    check_not_resampled,
    import_library_adapter,
    raise_unsupported,
)
from .causes import make_continuation_cause
from .meta.multioutput import adapt_multi_output
from .meta.pipeline import adapt_pipeline
from .meta.transformed_target import adapt_transformed_target
from .sklearn.forests import adapt_bagging, adapt_forest, adapt_tree
from .sklearn.gradient_boosting import adapt_gradient_boosting
from .sklearn.hist_gradient_boosting import adapt_hist_gradient_boosting
from .sklearn.neighbors import adapt_neighbors
from .snapshot import snapshot_model
from .traversal import (
    MULTI_OUTPUT_CLASSES,
    get_raw_training_rows,
    get_stored_training_data,
    strip_sklearn_wrappers,
    unwrap_model,
)
from .unsupported import raise_unsupported_class
from .versions import check_minimum_version, describe_untested_version

__all__ = [
    "adapt_model",
    "get_raw_training_rows",
    "get_stored_training_data",
    "register_adapter",
    "snapshot_model",
    "unwrap_model",
]

_TREE_CLASSES = (DecisionTreeRegressor, DecisionTreeClassifier)
_FOREST_CLASSES = (
    ensemble.RandomForestRegressor,
    ensemble.RandomForestClassifier,
    ensemble.ExtraTreesRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.RandomTreesEmbedding,
)
_BAGGING_CLASSES = (ensemble.BaggingRegressor, ensemble.BaggingClassifier)
_GRADIENT_BOOSTING_CLASSES = (
    ensemble.GradientBoostingRegressor,
    ensemble.GradientBoostingClassifier,
)
_HIST_GRADIENT_BOOSTING_CLASSES = (
    ensemble.HistGradientBoostingRegressor,
    ensemble.HistGradientBoostingClassifier,
)
_REGISTERED_ADAPTERS: dict[type, AdapterFunction] = {}


def register_adapter(model_class: type, adapter: AdapterFunction) -> None:
    """Register the adapter for a `model_class` in a higher layer, which cannot be imported here."""
    _REGISTERED_ADAPTERS[model_class] = adapter


def adapt_model(model: object, data: TrainingData, context: ExecutionContext) -> AdapterResult:
    """Build and verify the operator of `model`. The result may reference `model` and `data`."""
    model = strip_sklearn_wrappers(model)
    check_minimum_version(model)
    try:
        return _adapt_unwrapped_model(model, data, context)
    except TrainingDataMismatchError as error:
        # The recursive call for a nested model may have added the notice already.
        if (diagnosis := get_diagnosis(error)) is not None and diagnosis.notice is None:
            set_diagnosis(error, replace(diagnosis, notice=describe_untested_version(model)))
        raise


def _adapt_unwrapped_model(
    model: object, data: TrainingData, context: ExecutionContext
) -> AdapterResult:
    if isinstance(model, type) or (
        not hasattr(model, "fit") and import_library_adapter(model) is None
    ):
        raise_unsupported(
            model,
            f"model is not an estimator instance, got {reprlib.repr(model)}",
            "Pass a fitted estimator as the first argument.",
        )
    if isinstance(model, Pipeline):
        check_not_overridden(model)
        return adapt_pipeline(model, data, context, adapt_model)
    adapter = _find_adapter(model) or raise_unsupported_class(model, _has_fitted_adapter)
    check_not_overridden(model)
    if import_library_adapter(model) is None:
        check_is_fitted(model)
    if isinstance(model, TrainingDataMixin):
        data = data.fill_missing_from(TrainingData.from_serialized(model._training_data))
    try:
        adapter_result = adapter(model, data, context)
    except TrainingDataMismatchError as error:
        if getattr(model, "warm_start", False) and (diagnosis := get_diagnosis(error)) is not None:
            leaf_mismatch = (
                diagnosis.evidence if isinstance(diagnosis.evidence, LeafMismatch) else None
            )
            cause = make_continuation_cause("warm_start", leaf_mismatch)
            set_diagnosis(error, diagnosis.add_causes([cause]))
        raise
    if adapter_result.sample_weight is not None:
        return adapter_result
    sample_weight = validate_sample_weight(data.sample_weight, adapter_result.operator.n_train)
    return replace(adapter_result, sample_weight=sample_weight)


def _find_adapter(model: object) -> AdapterFunction | None:
    adapters: list[tuple[Any, AdapterFunction]] = [
        (_TREE_CLASSES, adapt_tree),
        (_FOREST_CLASSES, adapt_forest),
        (_BAGGING_CLASSES, adapt_bagging),
        (
            _GRADIENT_BOOSTING_CLASSES,
            partial(adapt_gradient_boosting, adapt_nested_model=partial(_adapt_member, model)),
        ),
        (_HIST_GRADIENT_BOOSTING_CLASSES, adapt_hist_gradient_boosting),
        (ensemble.VotingRegressor, _adapt_voting_regressor),
        (KNeighborsRegressor, adapt_neighbors),
        (
            TransformedTargetRegressor,
            partial(adapt_transformed_target, adapt_nested_model=adapt_model),
        ),
        (MULTI_OUTPUT_CLASSES, partial(adapt_multi_output, adapt_nested_model=adapt_model)),
        *_REGISTERED_ADAPTERS.items(),
    ]
    if (library_adapter := import_library_adapter(model)) is not None:
        adapters.append((object, library_adapter.adapt_model))
    return next(
        (adapter for model_classes, adapter in adapters if isinstance(model, model_classes)), None
    )


def _has_fitted_adapter(model: Any) -> bool:
    """Return whether `model` is fitted and has an adapter, so that an error can recommend it."""
    try:
        model = strip_sklearn_wrappers(model)
        if isinstance(model, Pipeline):
            return _has_fitted_adapter(model.steps[-1][1])
        if not hasattr(model, "predict") or _find_adapter(model) is None:
            return False
        check_not_overridden(model)
        # A native booster has no `fit` method and is always trained.
        if hasattr(model, "fit"):
            check_is_fitted(model)
    except NotFittedError, UnsupportedModelError:
        return False
    return True


def _adapt_member(
    parent_model: object, member: object, data: TrainingData, context: ExecutionContext
) -> AdapterResult:
    """Adapt a `member` whose predictions are a term of the predictions of `parent_model`.

    The member's matrix must be exact in the original units, so nonlinear transforms are rejected.
    """
    adapter_result = adapt_model(member, data, context)
    check_not_resampled(parent_model, adapter_result)
    if (adapter_result.labels or adapter_result.output_layout).has_nonlinear_transform:
        raise_unsupported(
            parent_model,
            f"the nested {type(member).__name__} applies a nonlinear target transform",
            "Put one TransformedTargetRegressor around the whole model instead.",
        )
    return replace(
        adapter_result,
        labels=adapter_result.labels and TrainingTargets(adapter_result.labels.y_original),
    )


def _adapt_voting_regressor(
    model: Any, data: TrainingData, context: ExecutionContext
) -> AdapterResult:
    member_results = [_adapt_member(model, member, data, context) for member in model.estimators_]
    voting_weights = (
        np.ones(len(member_results)) if model.weights is None else model._weights_not_none
    )
    if len(voting_weights) != len(member_results) or np.sum(voting_weights) == 0:
        raise_unsupported(
            model,
            f"weights={reprlib.repr(model.weights)} does not define a weighted mean of the "
            f"{len(member_results)} members",
            "Set weights to one value per member, with a nonzero sum.",
        )
    check_member_rows(model, member_results)
    member_labels = [member.labels for member in member_results if member.labels is not None]
    # Labels recovered by an inverse target transform differ by rounding error.
    tolerance = 1e-14 * np.abs(member_labels[0].values).max() if member_labels else 0
    if not all(
        np.allclose(labels.values, member_labels[0].values, 0, tolerance)
        for labels in member_labels
    ):
        max_difference = max(
            np.abs(labels.values - member_labels[0].values).max() for labels in member_labels
        )
        raise_unsupported(
            model,
            "the members in estimators_ were fitted on different labels (they differ by up to "
            f"{max_difference:.3g}, expected at most {tolerance:.3g})",
            "Refit all members on the same X and y.",
        )
    normalized_weights = np.asarray(voting_weights, dtype=np.float64) / np.sum(
        voting_weights, dtype=np.float64
    )
    return AdapterResult(
        WeightedSumOperator([member.operator for member in member_results], normalized_weights),
        PerMemberValidator([member.input_validator for member in member_results]),
        next(iter(member_labels), None),
        sample_weight=member_results[0].sample_weight,
    )
