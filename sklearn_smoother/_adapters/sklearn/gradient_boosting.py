"""Adapter for scikit-learn's GradientBoostingRegressor and GradientBoostingClassifier."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.utils import check_random_state

from ..._core.base import Query
from ..._core.boosting import losses
from ..._core.composite import InitEstimatorOperator
from ..._native.layout import Array, BoolArray, Float64Array
from ..._utils.errors import UnsupportedModelError, make_missing_labels_error
from ..._utils.input_validators import (
    ArrayValidator,
    ChainedValidator,
    InputValidator,
    validate_training_rows,
)
from ..._utils.numerics import FLOAT64_EPSILON
from ..._utils.parallel import ExecutionContext
from ..._utils.sklearn_compat import random_sample_mask
from ..._utils.targets import TrainingTargets, validate_sample_weight
from ..._utils.training_data import TrainingData
from ..._utils.types import Matrix, RandomStateLike
from ..base import AdapterFunction, AdapterResult, PerMemberValidator, raise_unsupported
from ..boosting.build_operator import build_boosting_operator
from ..boosting.common import (
    encode_booster_targets,
    get_train_split_indices,
    raise_unsupported_loss,
)
from ..boosting.model_spec import BoosterSpec, BoosterTrainingData, LeafEstimator
from ..boosting.newton import NewtonLeafEstimator
from ..boosting.quantiles import (
    LINEAR_QUANTILE,
    HuberLeafEstimator,
    QuantileLeafEstimator,
    find_inverted_cdf_quantile,
    iter_quantile_baselines,
    select_baseline_weights,
)
from ..boosting.verify import raise_learning_rate_changed
from ..causes import list_parameter_causes
from .apply_check import check_leaves_match_apply
from .tree_schema import check_known_preprocessing
from .trees import SklearnTrees


def parse_sklearn_loss(model: Any) -> losses.BaseLoss:
    """Return the loss of a fitted GradientBoosting or HistGradientBoosting `model`."""
    sklearn_loss = model._loss
    loss_name = (
        type(sklearn_loss).__name__ if type(sklearn_loss).__module__.startswith("sklearn.") else ""
    )
    losses_by_name = {
        "HalfSquaredError": losses.SquaredErrorLoss(),
        "AbsoluteError": losses.PinballLoss(),
        "HuberLoss": losses.HuberLoss(np.inf),
        "HalfPoissonLoss": losses.TweedieLoss(1),
        "HalfGammaLoss": losses.TweedieLoss(2),
        "HalfBinomialLoss": losses.BinomialLoss(),
        "HalfMultinomialLoss": losses.MultinomialLoss(),
        "ExponentialLoss": losses.ExponentialLoss(),
    }
    if loss_name == "PinballLoss":
        return losses.PinballLoss(sklearn_loss.closs.quantile)
    if loss_name == "HalfTweedieLoss":
        return losses.TweedieLoss(sklearn_loss.closs.power)
    if loss_name not in losses_by_name:
        raise_unsupported_loss(model, "loss", model.loss, ["scikit-learn's built-in loss names"])
    return losses_by_name[loss_name]


def _get_reproducible_random_state(model: Any) -> RandomStateLike:
    # This package's drop-in estimators record the random state that `fit` used.
    random_state = getattr(model, "_fit_random_state", None)
    if random_state is None and isinstance(model.random_state, Integral):
        random_state = model.random_state
    if random_state is None:
        raise_unsupported(
            model,
            f"the rows sampled with subsample={model.subsample} and "
            f"n_iter_no_change={model.n_iter_no_change} cannot be reproduced, because random_state "
            f"is of type {type(model.random_state).__name__} instead of int",
            "Refit with an integer random_state (a seed), or use SmootherGradientBoostingRegressor "
            "or SmootherGradientBoostingClassifier, which record their random state.",
        )
    random_state_copy: RandomStateLike = deepcopy(random_state)
    return random_state_copy


class _SubsampleMasks:
    """Reproduces the sample mask of each tree. Must be called in tree order.

    Each round draws a mask, and then each tree of the round draws a seed from the same generator.
    `train_indices_by_round` maps each round that made a new validation split to its training rows.
    """

    def __init__(
        self,
        model: Any,
        random_state: RandomStateLike,
        train_indices_by_round: dict[int, Array],
        n_rows: int,
    ) -> None:
        self._rng = check_random_state(deepcopy(random_state))
        self._resumed_rngs = getattr(model, "_resumed_states", {})
        self._trees_per_round, self._subsample = model.estimators_.shape[1], model.subsample
        self._train_indices_by_round = train_indices_by_round
        self._train_indices = train_indices_by_round[0]
        self._sample_mask = np.zeros(n_rows, dtype=bool)

    def __call__(self, tree_index: int) -> Iterator[BoolArray]:
        round_index, index_in_round = divmod(tree_index, self._trees_per_round)
        if not index_in_round:
            self._rng = (
                deepcopy(self._resumed_rngs[round_index])
                if round_index in self._resumed_rngs
                else self._rng
            )
            self._train_indices = train_indices = self._train_indices_by_round.get(
                round_index, self._train_indices
            )
            n_in_bag = max(1, int(self._subsample * len(train_indices)))
            self._sample_mask[:] = False
            self._sample_mask[train_indices] = random_sample_mask(
                len(train_indices), n_in_bag, self._rng
            )
        self._rng.randint(0, 2**31 - 1)
        yield self._sample_mask


def _extract_leaf_fields(model: Any) -> Float64Array:
    """Return the leaves' values, row counts and weight sums, of shape (3, n_leaves)."""
    trees = [estimator.tree_ for estimator in model.estimators_.flat]
    fields = [
        (
            fitted_tree.value[:, 0, 0],
            fitted_tree.n_node_samples,
            fitted_tree.weighted_n_node_samples,
        )
        for fitted_tree in trees
    ]
    is_leaf = np.concatenate([tree.children_left < 0 for tree in trees])
    return np.array(
        [np.concatenate(field_arrays)[is_leaf] for field_arrays in zip(*fields, strict=True)]
    )


def _check_learning_rate(
    model: Any,
    spec: BoosterSpec,
    leaf_values: Float64Array,
    leaf_weights: Float64Array,
    label_magnitude: float,
) -> None:
    """Check that every round was fitted with the current `learning_rate`.

    `predict` applies that rate to all trees, while `train_score_` reflects the rate during `fit`.
    """
    learning_rate, leaf_starts = model.learning_rate, spec.leaf_predictor.leaf_starts[:-1]
    trees = [estimator.tree_ for estimator in model.estimators_.flat]
    loss_before = np.array([tree.impurity[0] + tree.value[0, 0, 0] ** 2 for tree in trees])
    mean_squared_update = np.add.reduceat(
        leaf_weights * leaf_values**2, leaf_starts
    ) / np.add.reduceat(leaf_weights, leaf_starts)
    loss_after = loss_before - learning_rate * (2 - learning_rate) * mean_squared_update
    rounding_error = 1e-13 * (
        label_magnitude + np.maximum.reduceat(np.abs(leaf_values), leaf_starts).sum()
    )
    tolerance = 1e-6 * (loss_before + np.abs(loss_after)) + rounding_error * (
        rounding_error + np.sqrt(np.abs(loss_before))
    )
    if (np.abs(model.train_score_[: len(loss_after)] - loss_after) > tolerance).any():
        index = (np.abs(model.train_score_[: len(loss_after)] - loss_after) - tolerance).argmax()
        raise_learning_rate_changed(
            model,
            f"train_score_[{index}] is {model.train_score_[index]:.9g}, "
            f"expected {loss_after[index]:.9g} for learning_rate={learning_rate:g}",
        )


def _has_constant_baseline(model: Any) -> bool:
    init_estimator = model.init_
    if type(init_estimator) is DummyClassifier:
        return bool(init_estimator.strategy != "stratified")
    return isinstance(init_estimator, str) or type(init_estimator) is DummyRegressor


def _compute_baseline_weights(
    model: Any, baseline: float, training_data: BoosterTrainingData, is_weighted: bool
) -> Float64Array | None:
    """Return each row's weight in a mean or quantile `baseline`, or None for other baselines."""
    strategy, weights = getattr(model.init_, "strategy", None), training_data.weights
    if strategy in ("mean", "prior"):
        return weights / float(weights.sum())
    if strategy not in ("median", "quantile") or training_data.y is None:
        return None
    quantile = 0.5 if strategy == "median" else model.init_.quantile
    quantile_methods = (find_inverted_cdf_quantile if is_weighted else LINEAR_QUANTILE,)
    return select_baseline_weights(
        iter_quantile_baselines(
            training_data.y[0], weights, weights > 0, quantile, quantile_methods
        ),
        baseline,
    )


def _make_leaf_estimator(
    model: Any, loss: losses.BaseLoss, n_leaves: int, tolerance: float
) -> LeafEstimator:
    learning_rates = np.full(n_leaves, float(model.learning_rate))
    if isinstance(loss, losses.PinballLoss):
        return QuantileLeafEstimator(
            learning_rates, loss.quantile or 0.5, (find_inverted_cdf_quantile,), tolerance
        )
    if isinstance(loss, losses.HuberLoss):
        return HuberLeafEstimator(float(model.learning_rate), model._loss.quantile, tolerance)
    return NewtonLeafEstimator(learning_rates, np.zeros(n_leaves))


def _cast_to_float32(X: Matrix) -> Matrix:
    return X.astype(np.float32, copy=False)


def _compute_initial_raw_predictions(model: Any, X_train: Matrix) -> Array:
    """Return the raw predictions before the first tree, of shape (n_rows, n_outputs).

    If the baseline is constant, the shape is (1, n_outputs).
    """
    if _has_constant_baseline(model):
        return np.asarray(
            model._raw_predict_init(np.zeros((1, X_train.shape[1]), dtype=np.float32))
        )
    if hasattr(model, "classes_"):
        raise_unsupported(
            model,
            "a classifier requires a constant baseline, but the init estimator "
            f"({type(model.init_).__name__}) predicts one per row",
            "Refit with init=None.",
        )
    return np.asarray(model.init_.predict(_cast_to_float32(X_train)), dtype=np.float64).reshape(
        -1, 1
    )


def adapt_gradient_boosting(
    model: Any, data: TrainingData, context: ExecutionContext, adapt_nested_model: AdapterFunction
) -> AdapterResult:
    loss = parse_sklearn_loss(model)
    input_validator = ArrayValidator(model, np.float32, allow_nan=False)
    X_train = validate_training_rows(input_validator, data.X)
    n_rows, n_outputs = X_train.shape[0], model.estimators_.shape[1]
    labels = TrainingTargets.from_labels(data.y, n_rows, getattr(model, "classes_", None))
    sample_weight = validate_sample_weight(data.sample_weight, n_rows)
    is_squared_error = isinstance(loss, losses.SquaredErrorLoss)
    if labels is not None:
        labels.check_output_count(1)
    elif model.warm_start or not is_squared_error:
        raise make_missing_labels_error(
            f"A boosted model with warm_start={model.warm_start} and loss={model.loss!r}"
        )

    train_indices: Array = np.arange(n_rows)
    uses_early_stopping, uses_subsampling = model.n_iter_no_change is not None, model.subsample < 1
    random_state = (
        _get_reproducible_random_state(model) if uses_early_stopping or uses_subsampling else None
    )
    if uses_early_stopping and n_rows > 1:
        train_indices = get_train_split_indices(
            n_rows, model.validation_fraction, random_state, labels
        )
    train_indices_by_round = {0: train_indices} | {
        round_index: get_train_split_indices(
            n_rows, model.validation_fraction, deepcopy(rng_state), labels
        )
        for round_index, rng_state in getattr(model, "_resumed_splits", {}).items()
    }
    first_fit_weights, weights = np.zeros(n_rows), np.zeros(n_rows)
    for weight_array, row_indices in [
        (first_fit_weights, train_indices),
        *((weights, indices) for indices in train_indices_by_round.values()),
    ]:
        weight_array[row_indices] = 1 if sample_weight is None else sample_weight[row_indices]
    y = None if labels is None else encode_booster_targets(labels, n_outputs)
    training_data = BoosterTrainingData(
        X_train, y, weights, np.sign(weights), hasattr(model, "classes_")
    )

    trees = model.estimators_.ravel()
    check_known_preprocessing(model, trees)
    leaf_predictor = SklearnTrees(model, trees).build_leaf_predictor(context)
    check_leaves_match_apply(model, trees[0], X_train)
    leaf_values, leaf_counts, leaf_weights = _extract_leaf_fields(model)
    has_constant_baseline = _has_constant_baseline(model)
    initial_raw_predictions = _compute_initial_raw_predictions(model, X_train)
    baseline = initial_raw_predictions[0].astype(np.float64) * has_constant_baseline
    first_fit_data = replace(
        training_data, weights=first_fit_weights, count_weights=np.sign(first_fit_weights)
    )
    baseline_weights = _compute_baseline_weights(
        model, baseline[0], first_fit_data, sample_weight is not None
    )
    if y is None and baseline_weights is None and baseline.any():
        raise make_missing_labels_error(
            f"A boosted model whose baseline prediction ({baseline[0]:g}) is neither zero nor the "
            "mean label"
        )
    tolerance = 4 * FLOAT64_EPSILON * (n_rows + 100 * leaf_predictor.n_trees)
    spec = BoosterSpec(
        leaf_predictor=leaf_predictor,
        loss=loss,
        leaf_estimator=_make_leaf_estimator(model, loss, len(leaf_values), tolerance),
        leaf_values=model.learning_rate * leaf_values,
        baseline=baseline,
        baseline_weights=baseline_weights if has_constant_baseline else np.zeros(n_rows),
        verify_baseline=True,
        leaf_counts=leaf_counts,
        leaf_weights=leaf_weights,
        hessian_factor=n_outputs / max(n_outputs - 1, 1),
        mask_generator_factories=[
            lambda: _SubsampleMasks(model, random_state, train_indices_by_round, n_rows)
        ]
        if uses_subsampling or len(train_indices_by_round) > 1
        else [],
        gradient_rtol=tolerance,
        leaf_value_rtol=tolerance,
        label_magnitude=float(np.abs(initial_raw_predictions).max()),
        weights_select_rows=True,
        labels_select_rows=uses_early_stopping and training_data.has_classes,
        # For squared error, `_check_learning_rate` has already verified `learning_rate`.
        list_causes=lambda mismatch: (
            [] if is_squared_error else list_parameter_causes(mismatch, "learning_rate")
        ),
    )
    if is_squared_error:
        _check_learning_rate(model, spec, leaf_values, leaf_weights, spec.label_magnitude)
    if has_constant_baseline:
        return AdapterResult(
            build_boosting_operator(model, spec, training_data, context), input_validator, labels
        )

    init_fit_args = (
        None if array is None else array[train_indices]
        for array in (None if y is None else y.T, sample_weight)
    )
    init_result = _adapt_init_estimator(
        model,
        TrainingData(_cast_to_float32(X_train[train_indices]), *init_fit_args),
        context,
        adapt_nested_model,
    )
    residual_data = replace(training_data, y=None if y is None else y - initial_raw_predictions.T)
    boosting_operator = build_boosting_operator(model, spec, residual_data, context)
    training_query = Query(init_result.input_validator(_cast_to_float32(X_train)))
    combined_validator: InputValidator = ChainedValidator(
        [
            input_validator,
            PerMemberValidator(
                [
                    ChainedValidator([_cast_to_float32, init_result.input_validator]),
                    _cast_to_float32,
                ]
            ),
        ]
    )
    return AdapterResult(
        InitEstimatorOperator(
            init_result.operator, train_indices, training_query, boosting_operator
        ),
        combined_validator,
        labels,
    )


def _adapt_init_estimator(
    model: Any, data: TrainingData, context: ExecutionContext, adapt_nested_model: AdapterFunction
) -> AdapterResult:
    try:
        return adapt_nested_model(model.init_, data, context)
    except UnsupportedModelError as error:
        raise_unsupported(
            model, f"the init estimator ({type(model.init_).__name__}) is not supported", str(error)
        )
