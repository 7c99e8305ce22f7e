"""Derive the loss, baseline and leaf estimator of a LightGBM model from its parameters."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NoReturn

import numpy as np

from ..._core.boosting import losses
from ..._core.boosting.links import LogitLink, LogLink
from ..._native.layout import Array, Float64Array
from ..base import raise_unsupported
from ..boosting import quantiles
from ..boosting.common import check_unsupported_options, raise_unsupported_loss
from ..boosting.model_spec import FLOAT32_RELATIVE_TOLERANCE, BoosterSpec, LeafEstimator
from ..boosting.newton import MonotonicConstraints, NewtonLeafEstimator
from ..boosting.verify import raise_learning_rate_changed
from .model_text import TEXT_ROUNDING_ERROR, ModelText

# LightGBM clips a baseline probability to [eps, 1 - eps], and drops a baseline of magnitude <= eps.
_LIGHTGBM_EPSILON = float(np.float32(1e-15))


def parse_lightgbm_loss(model: object, model_text: ModelText) -> tuple[str, losses.BaseLoss]:
    get_float_param = model_text.get_float_param
    loss_factories: dict[str, Callable[[], losses.BaseLoss]] = {
        "regression": losses.SquaredErrorLoss,
        "regression_l1": losses.PinballLoss,
        "mape": losses.PinballLoss,
        "quantile": lambda: losses.PinballLoss(float(np.float32(get_float_param("alpha")))),
        "huber": lambda: losses.HuberLoss(get_float_param("alpha")),
        "fair": lambda: losses.FairLoss(get_float_param("fair_c")),
        "poisson": lambda: losses.TweedieLoss(1, np.exp(get_float_param("poisson_max_delta_step"))),
        "tweedie": lambda: losses.TweedieLoss(get_float_param("tweedie_variance_power")),
        "gamma": lambda: losses.TweedieLoss(2),
        "binary": lambda: losses.BinomialLoss(LogitLink(get_float_param("sigmoid"))),
        "cross_entropy": losses.BinomialLoss,
        "multiclass": losses.MultinomialLoss,
        "multiclassova": lambda: losses.BinomialLoss(LogitLink(get_float_param("sigmoid"))),
    }
    objective = model_text.header.get("objective", "custom").split()[0]
    if objective not in loss_factories:
        raise_unsupported_loss(model, "objective", objective, list(loss_factories))
    if not len(model_text.leaf_counts):
        return objective, loss_factories[
            objective
        ]() if objective == "regression" else _raise_no_trees(model)
    if not model_text.params:
        raise_unsupported(
            model,
            "its model text has no parameters section",
            "Save the model again, and load the complete file.",
        )
    return objective, loss_factories[objective]()


def _raise_no_trees(model: object) -> NoReturn:
    raise_unsupported(
        model, "it has no trees, expected at least 1", "Refit with at least one boosting round."
    )


def check_supported_params(model: object, model_text: ModelText) -> None:
    params = model_text.params
    constraints_method = params.get("monotone_constraints_method", "basic")
    check_unsupported_options(
        model,
        {
            "reg_sqrt": model_text.is_enabled("reg_sqrt"),
            "use_quantized_grad": model_text.is_enabled("use_quantized_grad"),
            "path_smooth": model_text.is_enabled("path_smooth") and float(params["path_smooth"]),
            "linear_tree": model_text.has_linear_trees(),
            f"monotone_constraints_method={constraints_method!r}": constraints_method != "basic"
            and model_text.get_monotonic_constraints().any(),
            "boosting='dart'": params["boosting"] == "dart",
            "data_sample_strategy='goss'": "goss"
            in (params["boosting"], params.get("data_sample_strategy")),
            "bagging_by_query": model_text.is_enabled("bagging_by_query")
            and model_text.is_enabled("bagging_freq"),
        },
    )


def compute_class_weights(
    model: object, model_text: ModelText, objective: str, y: Float64Array
) -> Float64Array:
    """Return each row's weight factor from scale_pos_weight and is_unbalance.

    LightGBM applies these factors to the gradients, but not to the baseline.
    """
    class_weights = np.ones(y.shape)
    if objective in ("binary", "multiclassova"):
        for output_weights, labels in zip(class_weights, y, strict=True):
            class_counts = np.bincount(labels > 0, minlength=2)
            balancing_weights = (
                class_counts.max() / class_counts
                if model_text.is_enabled("is_unbalance") and class_counts.all()
                else 1
            )
            output_weights[:] = (
                balancing_weights * np.array([1, model_text.get_float_param("scale_pos_weight")])
            )[1 * (labels > 0)]
    if (class_weights != class_weights[0]).any():
        raise_unsupported(
            model,
            "with objective='multiclassova', "
            f"is_unbalance={model_text.is_enabled('is_unbalance')} and "
            f"scale_pos_weight={model_text.get_float_param('scale_pos_weight'):g} assign different "
            "row weights to the trees of each class",
            "Refit with class_weight instead.",
        )
    first_output_weights: Float64Array = class_weights[0]
    return first_output_weights


def _get_quantile_methods(is_weighted: bool) -> tuple[quantiles.QuantileMethod, ...]:
    """Return the quantile methods of all LightGBM versions, since a model records no version."""
    if is_weighted:
        return quantiles.LightGBMWeightedQuantile(0), quantiles.LightGBMWeightedQuantile(1)
    return quantiles.LINEAR_QUANTILE, quantiles.InterpolatedQuantile(0)


def iter_baseline_candidates(
    leaf_estimator: LeafEstimator, loss: losses.BaseLoss, y: Float64Array, weights: Float64Array
) -> Iterator[tuple[Float64Array, Float64Array]]:
    """Yield each candidate baseline for the labels `y`, with its row weights."""
    if isinstance(leaf_estimator, quantiles.QuantileLeafEstimator):
        weights = weights if leaf_estimator.weights is None else leaf_estimator.weights
        all_rows_mask = np.ones(len(weights), dtype=bool)
        for quantile_value, normalized_weights in quantiles.iter_quantile_baselines(
            y[0], weights, all_rows_mask, leaf_estimator.level, leaf_estimator.methods
        ):
            yield np.array([np.float32(quantile_value)], dtype=np.float64), normalized_weights
        return
    normalized_weights = weights / weights.sum()
    label_means = np.einsum("ki,i->k", y, normalized_weights)
    if isinstance(loss.link, LogitLink):
        label_means = np.clip(label_means, _LIGHTGBM_EPSILON, 1 - _LIGHTGBM_EPSILON)
    elif isinstance(loss.link, LogLink):
        # LightGBM cannot fit a mean label <= 0. A finite baseline lets the verifier report that.
        label_means = np.where(label_means > 0, label_means, _LIGHTGBM_EPSILON)
    with np.errstate(divide="ignore", invalid="ignore"):
        baseline = loss.link.apply_link(label_means)
    # LightGBM drops a baseline below its epsilon, which matters only if the labels are tiny too.
    is_dropped = (1e-13 * float(np.abs(y).max()) < np.abs(baseline)) & (
        np.abs(baseline) <= _LIGHTGBM_EPSILON
    )
    has_zero_baseline = loss.has_constant_weights and is_dropped.any()
    yield np.where(is_dropped, 0, baseline), normalized_weights * (not has_zero_baseline)


def make_leaf_estimator(
    model_text: ModelText,
    objective: str,
    loss: losses.BaseLoss,
    y: Float64Array,
    weights: Array | None,
) -> LeafEstimator:
    """Build a leaf estimator with learning rate 1 for split trees and 0 for unsplit trees."""
    learning_rates = np.repeat(model_text.is_split, model_text.leaf_counts).astype(np.float64)
    if isinstance(loss, losses.PinballLoss):
        if objective == "mape":
            mape_weights = 1 / np.maximum(np.abs(y[0].astype(np.float32)), 1)
            weights = mape_weights if weights is None else mape_weights * weights
        quantile_weights = None if weights is None else weights.astype(np.float64)
        quantile_methods = _get_quantile_methods(weights is not None)
        return quantiles.QuantileLeafEstimator(
            learning_rates,
            loss.quantile or 0.5,
            quantile_methods,
            FLOAT32_RELATIVE_TOLERANCE,
            quantile_weights,
        )
    children = model_text.compute_child_indices()
    constraint_signs = model_text.get_monotonic_constraints()
    # Split penalties come first, then leaf penalties in reverse, so `~leaf_index` indexes them.
    # LightGBM adds its epsilon to each hessian sum, which acts as an additional L2 penalty.
    l2_penalties = np.full(
        len(children) + len(learning_rates),
        model_text.get_float_param("lambda_l2") + _LIGHTGBM_EPSILON,
    )
    l2_penalties[children[model_text.get_many_vs_many_mask()]] += model_text.get_float_param(
        "cat_l2"
    )
    split_penalties = l2_penalties[: len(children)]
    leaf_penalties = l2_penalties[len(children) :][::-1]
    return NewtonLeafEstimator(
        learning_rates,
        leaf_penalties,
        model_text.get_float_param("lambda_l1"),
        model_text.get_float_param("max_delta_step")
        if model_text.is_enabled("max_delta_step")
        else np.inf,
        MonotonicConstraints(children, constraint_signs, split_penalties)
        if constraint_signs.any()
        else None,
    )


def finalize_boosting_spec(model: object, model_text: ModelText, spec: BoosterSpec) -> BoosterSpec:
    """Subtract the baseline from the first round's leaf values, and apply the learning rate."""
    n_outputs, learning_rate = len(spec.baseline), model_text.get_float_param("learning_rate")
    shrinkages = model_text.parse_field("shrinkage")[n_outputs:][model_text.is_split[n_outputs:]]
    if (np.abs(shrinkages - learning_rate) > 2 * TEXT_ROUNDING_ERROR * learning_rate).any():
        shrinkage = shrinkages[np.abs(shrinkages - learning_rate).argmax()]
        raise_learning_rate_changed(
            model, f"a tree stores shrinkage={shrinkage:g}, expected {learning_rate:g}"
        )
    leaf_values, is_split_in_first_round = spec.leaf_values.copy(), model_text.is_split[:n_outputs]
    if not model_text.is_enabled("boost_from_average"):
        # An unsplit first tree still stores the baseline, whereas split trees start from 0.
        if is_split_in_first_round.any() and not is_split_in_first_round.all():
            raise_unsupported(
                model,
                f"with boost_from_average=False, only {is_split_in_first_round.sum()} of "
                f"{n_outputs} classes have a split in the first round (expected all or none)",
                "Refit with boost_from_average=True.",
            )
        if is_split_in_first_round.all():
            spec = replace(spec, baseline=np.zeros(n_outputs), baseline_weights=None)
    # An unsplit first tree stores the baseline itself, which is then verified against the labels.
    baseline = spec.baseline.copy()
    if len(leaf_values):
        baseline[~is_split_in_first_round] = leaf_values[
            model_text.leaf_starts[:n_outputs][~is_split_in_first_round]
        ]
        leaf_values[: model_text.leaf_starts[n_outputs]] -= np.repeat(
            baseline, model_text.leaf_counts[:n_outputs]
        )
    return replace(
        spec,
        leaf_values=leaf_values,
        baseline=baseline,
        leaf_estimator=_scale_learning_rates(spec.leaf_estimator, learning_rate),
    )


def _scale_learning_rates(
    leaf_estimator: LeafEstimator, factor: float | Float64Array
) -> LeafEstimator:
    assert isinstance(leaf_estimator, NewtonLeafEstimator | quantiles.QuantileLeafEstimator)
    return replace(leaf_estimator, learning_rates=leaf_estimator.learning_rates * factor)


def finalize_forest_spec(model: object, model_text: ModelText, spec: BoosterSpec) -> BoosterSpec:
    """Express a random forest as one boosting round.

    LightGBM adds the baseline to each split tree, and averages the trees.
    """
    n_outputs, n_trees = len(spec.baseline), len(model_text.leaf_counts)
    boost_from_average = model_text.is_enabled("boost_from_average")
    is_squared_error = isinstance(spec.loss, losses.SquaredErrorLoss)
    if not (model_text.is_split.any() if is_squared_error else model_text.is_split.all()):
        raise_unsupported(
            model,
            f"{np.count_nonzero(~model_text.is_split)} of the {n_trees} trees of this random "
            "forest have no split, and LightGBM omits the baseline from such trees",
            "Refit with a smaller min_data_in_leaf or min_gain_to_split.",
        )
    if not boost_from_average:
        spec = replace(spec, baseline=np.zeros(n_outputs), baseline_weights=None)
    n_averaged_trees = (model_text.is_split.sum() if boost_from_average else n_trees) / n_outputs
    is_split = np.repeat(model_text.is_split, model_text.leaf_counts)
    leaf_baselines = np.repeat(
        spec.baseline[np.arange(n_trees) % n_outputs], model_text.leaf_counts
    )
    leaf_estimator = spec.leaf_estimator
    if isinstance(leaf_estimator, NewtonLeafEstimator):
        # Unsplit trees after the first store the root's mean residual, or 0 in older versions.
        has_fitted_value = is_split | spec.leaf_values[~is_split].any()
        has_fitted_value[0] = is_split[0]
        leaf_estimator = replace(leaf_estimator, learning_rates=has_fitted_value.astype(np.float64))
    return replace(
        spec,
        leaf_values=(spec.leaf_values - leaf_baselines * is_split) / n_averaged_trees,
        leaf_estimator=_scale_learning_rates(leaf_estimator, 1 / n_averaged_trees),
        round_starts=np.array([0, n_trees]),
    )
