"""Adapter for CatBoost models."""

import json
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import catboost
import numpy as np

from ..._core.boosting.losses import BaseLoss, BinomialLoss, MultinomialLoss, PinballLoss
from ..._core.predictors.base import compute_leaf_starts
from ..._native.layout import Array, Float64Array, Int64Array
from ..._utils.input_validators import ValidatedInput
from ..._utils.parallel import ExecutionContext
from ..._utils.targets import TrainingTargets
from ..._utils.training_data import TrainingData
from ..base import AdapterResult, raise_unsupported
from ..boosting.common import (
    encode_booster_targets,
    infer_booster_classes,
    make_not_fitted_error,
    validate_training_data,
    verify_candidates,
)
from ..boosting.model_spec import (
    FLOAT32_RELATIVE_TOLERANCE,
    BoosterSpec,
    BoosterTrainingData,
    LeafEstimator,
)
from ..boosting.newton import NewtonLeafEstimator
from .causes import list_mismatch_causes
from .ctr import compute_training_leaves, list_border_sample_sizes
from .flatbuffer_model import CatBoostSplits, parse_splits
from .input_validator import CatBoostValidator, hash_categories
from .leaf_estimation import IterativeLeafEstimator, LeafIterationParams, SoftmaxLeafEstimator
from .params import CatBoostParams, parse_params
from .predictors import (
    BinnedLeafPredictor,
    CtrLeafPredictor,
    PerClassLeafPredictor,
    expand_leaves_per_class,
)
from .quantiles import (
    MAX_IGNORED_RELATIVE_DELTA,
    NEGLIGIBLE_RELATIVE_DELTA,
    CatBoostPinballLoss,
    CatBoostQuantileEstimator,
    compute_quantile_baseline_weights,
    is_delta_representable,
    list_step_multipliers,
    select_catboost_quantile,
)

# Raw prediction of a declared class without training rows, to which CatBoost gives probability 0.
_ABSENT_CLASS_RAW_PREDICTION = -100.0


def snapshot_model(model: object) -> Any:
    try:
        return deepcopy(model) if isinstance(model, catboost.CatBoost) else model
    except catboost.CatBoostError as error:
        raise_unsupported(
            model,
            f"CatBoost cannot copy it ({error}), which happens when a recorded training metric is "
            "very large or not finite",
            "Remove that record with `del model.get_metadata()['training']`. If the fit diverged, "
            "refit with a lower learning rate or a larger l2_leaf_reg.",
        )


class _RawPredictionTerms(NamedTuple):
    """The loss, baseline and leaf values, with each class's values treated as a separate tree."""

    loss: BaseLoss
    baseline: Float64Array
    # Of shape (n_leaves, n_outputs).
    leaf_values: Float64Array
    # Whether the two raw predictions of a binary MultiClass model are reduced to their difference.
    is_class_difference: bool = False


def _parse_raw_prediction_terms(model: Any, params: CatBoostParams) -> _RawPredictionTerms:
    loss = params.losses_by_name[params.loss_name]
    baseline = np.atleast_1d(model.get_scale_and_bias()[1]).astype(np.float64)
    leaf_values = model.get_leaf_values().reshape(-1, len(baseline))
    if not params.loss_name.startswith("MultiClass"):
        return _RawPredictionTerms(loss, baseline, leaf_values)
    n_classes = len(model.classes_)
    if n_classes == 2 and isinstance(loss, MultinomialLoss):
        return _RawPredictionTerms(
            BinomialLoss(), np.diff(baseline), np.diff(leaf_values), is_class_difference=True
        )
    if isinstance(loss, MultinomialLoss):
        # Softmax is shift-invariant, and the mean over classes is only rounding error.
        leaf_values = leaf_values - leaf_values.mean(axis=1, keepdims=True)
    present_class_indices = np.array(
        json.loads(model.get_metadata()["class_params"])["class_to_label"], int
    )
    prediction_terms = _RawPredictionTerms(
        loss,
        np.full(n_classes, _ABSENT_CLASS_RAW_PREDICTION),
        np.zeros((len(leaf_values), n_classes)),
    )
    prediction_terms.baseline[present_class_indices] = baseline
    prediction_terms.leaf_values[:, present_class_indices] = leaf_values
    return prediction_terms


def _build_training_data(
    model: Any,
    params: CatBoostParams,
    splits: CatBoostSplits,
    prediction_terms: _RawPredictionTerms,
    data: TrainingData,
) -> tuple[BoosterTrainingData, TrainingTargets]:
    classes: Array | None = model.classes_ if len(model.classes_) else None
    if params.loss_name == "CrossEntropy":
        classes = infer_booster_classes(prediction_terms.loss, 1, data)
    input_validator = CatBoostValidator(splits, include_unused_categorical=True)
    X_train, labels, sample_weight = validate_training_data(model, input_validator, data, classes)
    weights = np.ones(len(labels.values)) if sample_weight is None else sample_weight
    weights = weights.astype(np.float32)
    if classes is not None and (class_weights := params.flat_params.get("class_weights")):
        # CatBoost assigns class_weights in order to the classes that have training rows.
        class_ranks = np.cumsum(np.bincount(labels.values[:, 0]) > 0) - 1
        weights *= np.array(class_weights, dtype=np.float32)[class_ranks][labels.values[:, 0]]
    y = encode_booster_targets(labels, len(prediction_terms.baseline), np.float32)
    training_data = BoosterTrainingData(
        X_train, y, weights.astype(np.float64), np.ones(len(weights)), classes is not None
    )
    return training_data, labels


def _build_predictor_from_splits(
    model: Any, splits: CatBoostSplits, leaf_starts: Int64Array
) -> CtrLeafPredictor | BinnedLeafPredictor:
    if splits.ctr_features:
        return CtrLeafPredictor(model, leaf_starts)
    return BinnedLeafPredictor(splits, leaf_starts)


def build_leaf_predictor(
    model: Any,
) -> tuple[CatBoostValidator, CtrLeafPredictor | BinnedLeafPredictor]:
    """Return the input validator and leaf predictor of a verified regressor, without its data."""
    splits, leaf_starts = parse_splits(model), compute_leaf_starts(model.get_tree_leaf_counts())
    return CatBoostValidator(splits), _build_predictor_from_splits(model, splits, leaf_starts)


def _flatten_by_output(leaf_table: Array, leaf_starts: Int64Array) -> Float64Array:
    """Flatten `leaf_table`, of shape (n_leaves, n_outputs), in (tree, output, leaf) order."""
    return np.concatenate(
        [
            np.empty(0),
            *(tree_block.T.ravel() for tree_block in np.split(leaf_table, leaf_starts[1:-1])),
        ]
    )


def _make_leaf_estimator(
    params: CatBoostParams,
    prediction_terms: _RawPredictionTerms,
    learning_rates: Float64Array,
    leaf_values: Float64Array,
    weights: Float64Array,
) -> LeafEstimator:
    weight_factor = 0.5 if prediction_terms.is_class_difference else 1.0
    l2_penalty = (
        weight_factor * float(np.float32(params.flat_params["l2_leaf_reg"])) * weights.mean()
    )
    is_newton = params.flat_params["leaf_estimation_method"] == "Newton"
    iteration_params = LeafIterationParams(
        learning_rates,
        l2_penalty,
        params.n_leaf_iterations,
        is_newton,
        params.uses_backtracking,
        weight_factor,
    )
    if isinstance(prediction_terms.loss, MultinomialLoss):
        return SoftmaxLeafEstimator(iteration_params, leaf_values)
    if is_newton and params.n_leaf_iterations == 1:
        return NewtonLeafEstimator(learning_rates, np.full(len(learning_rates), l2_penalty))
    return IterativeLeafEstimator(iteration_params, prediction_terms.loss)


def _make_quantile_spec(
    model: object,
    spec: BoosterSpec,
    params: CatBoostParams,
    learning_rates: Float64Array,
    training_data: BoosterTrainingData,
) -> BoosterSpec:
    assert training_data.y is not None and isinstance(spec.loss, PinballLoss)
    y, loss, delta = training_data.y[0], spec.loss, params.get_loss_param("delta", 1e-6)
    quantile = 0.5 if loss.quantile is None else loss.quantile
    if delta > NEGLIGIBLE_RELATIVE_DELTA * np.abs(y).max():
        loss = CatBoostPinballLoss(loss.quantile)
    if (
        delta > MAX_IGNORED_RELATIVE_DELTA * np.abs(y).max()
        and not is_delta_representable(y - spec.baseline, delta).all()
    ):
        raise_unsupported(
            model,
            f"it adds delta={delta:g} to its leaf values, which cannot be expressed as a weight on "
            f"a label that is almost equal to the baseline {spec.baseline[0]:g}",
            f"Refit with loss_function='Quantile:alpha={quantile:g};delta=0'.",
        )
    leaf_estimator = CatBoostQuantileEstimator(
        learning_rates,
        quantile,
        (select_catboost_quantile,),
        FLOAT32_RELATIVE_TOLERANCE,
        training_data.count_weights,
        True,
        delta=delta,
        loss=loss,
        step_multipliers=list_step_multipliers(params.n_leaf_iterations, params.uses_backtracking),
    )
    baseline_weights = spec.baseline_weights
    if baseline_weights is not None:
        baseline_weights = compute_quantile_baseline_weights(
            y, training_data.weights, quantile, delta, spec.baseline[0]
        )
    return replace(
        spec, loss=loss, leaf_estimator=leaf_estimator, baseline_weights=baseline_weights
    )


def _exceeds_one_hot_max_size(
    params: CatBoostParams, splits: CatBoostSplits, X_train: ValidatedInput
) -> bool:
    category_counts = (
        len(np.unique(hash_categories(X_train, column))) for column in splits.categorical_indices
    )
    return any(count > params.flat_params.get("one_hot_max_size", 2) for count in category_counts)


def adapt_model(model: object, data: TrainingData, context: ExecutionContext) -> AdapterResult:
    if not isinstance(model, catboost.CatBoost):
        raise_unsupported(
            model,
            "model is not an instance of catboost.CatBoost",
            "Pass a CatBoostRegressor or CatBoostClassifier.",
        )
    if not model.is_fitted():
        raise make_not_fitted_error(model)
    params = parse_params(model)
    splits, prediction_terms = parse_splits(model), _parse_raw_prediction_terms(model, params)
    if splits.ctr_features and params.flat_params.get("task_type") == "GPU":
        raise_unsupported(
            model,
            "with task_type='GPU', the row permutation of its categorical target statistics cannot "
            "be reproduced",
            "Refit with task_type='CPU'.",
        )
    training_data, labels = _build_training_data(model, params, splits, prediction_terms, data)
    leaf_starts = compute_leaf_starts(model.get_tree_leaf_counts())
    n_outputs = len(prediction_terms.baseline)
    flatten_by_output = partial(_flatten_by_output, leaf_starts=leaf_starts)
    leaf_weights = flatten_by_output(np.repeat(splits.leaf_weights[:, None], n_outputs, axis=1))
    # CatBoost stores the value 0 for a leaf whose weight is below the float32 epsilon.
    is_dropped = (
        splits.leaf_weights < np.finfo(np.float32).eps
    ) & ~prediction_terms.leaf_values.any(axis=1)
    learning_rate = float(np.float32(params.flat_params["learning_rate"]))
    learning_rates = flatten_by_output(
        np.where(is_dropped[:, None], 0, np.full(n_outputs, learning_rate))
    )
    leaf_values, weights = flatten_by_output(prediction_terms.leaf_values), training_data.weights
    leaf_predictor = _build_predictor_from_splits(model, splits, leaf_starts)
    # Continued training disables boost_from_average, but keeps the baseline of the first fit.
    boost_from_average = n_outputs == 1 and (
        prediction_terms.baseline[0] or params.flat_params.get("boost_from_average")
    )
    spec = BoosterSpec(
        leaf_predictor=leaf_predictor
        if n_outputs == 1
        else PerClassLeafPredictor(leaf_predictor, n_outputs),
        loss=prediction_terms.loss,
        leaf_estimator=_make_leaf_estimator(
            params, prediction_terms, learning_rates, leaf_values, weights
        ),
        leaf_values=leaf_values,
        baseline=prediction_terms.baseline,
        baseline_weights=weights / weights.sum() if boost_from_average else None,
        verify_baseline=True,
        leaf_weights=leaf_weights,
        list_causes=partial(list_mismatch_causes, model, params, bool(splits.ctr_features)),
    )
    if isinstance(prediction_terms.loss, PinballLoss):
        spec = _make_quantile_spec(model, spec, params, learning_rates, training_data)
    if _exceeds_one_hot_max_size(params, splits, training_data.X):
        # CatBoost then sums leaf weights over the wrong rows, so only leaf values can be verified.
        spec = replace(spec, leaf_weights=None)

    def build_ctr_spec(border_sample_size: int) -> BoosterSpec:
        y = labels.values[:, 0]
        leaf_indices = compute_training_leaves(
            splits,
            leaf_starts,
            params.nested_params,
            training_data.X,
            y,
            border_sample_size,
            context,
        )
        return replace(
            spec,
            predict_training_leaves=lambda row_selection: expand_leaves_per_class(
                leaf_indices[:, row_selection], spec.leaf_predictor
            ),
        )

    sample_sizes = list_border_sample_sizes(params.nested_params, splits, len(weights))
    candidate_specs = map(build_ctr_spec, sample_sizes) if splits.ctr_features else [spec]
    operator = verify_candidates(model, candidate_specs, training_data, context)
    return AdapterResult(operator, CatBoostValidator(splits), labels)
