"""Derive the loss, baseline and leaf estimator of an XGBoost model from its parameters."""

import json
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import xgboost

from ..._core.boosting import losses
from ..._core.boosting.links import LogitLink
from ..._native.layout import Float64Array
from ..base import raise_unsupported
from ..boosting import quantiles
from ..boosting.common import check_unsupported_options
from ..boosting.model_spec import FLOAT32_RELATIVE_TOLERANCE, BoosterTrainingData, LeafEstimator
from ..boosting.newton import MonotonicConstraints, NewtonLeafEstimator
from .serialization import serialize_first_round
from .trees import RawParams, XGBoostNodes

# Booster attribute that stores the configuration. When another XGBoost version loads a pickle, it
# drops the training parameters but keeps the attributes.
CONFIG_ATTRIBUTE = "sklearn_smoother_config"
# The values of dropped parameters, under the wrapper's names. A model file also loads with these.
_DEFAULT_PARAMS = {"learning_rate": 0.3, "reg_lambda": 1, "reg_alpha": 0, "subsample": 1}
_OTHER_TRAINING_PARAMS = (
    *("colsample_bytree", "colsample_bylevel", "colsample_bynode", "sampling_method", "max_depth"),
    *("max_delta_step", "min_child_weight", "monotone_constraints", "tree_method"),
)


def _has_default_params(raw_params: RawParams) -> bool:
    is_default = (
        np.float32(raw_params[name]) == np.float32(_DEFAULT_PARAMS[name])
        for name in _DEFAULT_PARAMS
    )
    return all(is_default) and "1" not in raw_params["monotone_constraints"]


def _parse_tree_config(config: str) -> Any:
    booster_config = json.loads(config)["learner"]["gradient_booster"]
    # The dart configuration nests a gbtree configuration.
    return booster_config.get("gbtree", booster_config)


def get_booster_config(model: Any, booster: Any) -> str:
    """Return the JSON configuration of `booster`, restoring reset parameters from its wrapper."""
    config: str = booster.attr(CONFIG_ATTRIBUTE) or booster.save_config()
    raw_params = _parse_tree_config(config).get("tree_train_param")
    has_wrapper_params = any(
        getattr(model, name, None) for name in (*_DEFAULT_PARAMS, "monotone_constraints")
    )
    if raw_params and has_wrapper_params and _has_default_params(raw_params):
        # Avoid get_xgb_params: it fails on wrappers of older versions, and advances random_state.
        wrapper_params = {
            name: getattr(model, name, None) for name in (*_DEFAULT_PARAMS, *_OTHER_TRAINING_PARAMS)
        }
        seed = (getattr(model, "kwargs", None) or {}).get("seed", model.random_state)
        wrapper_params["seed"] = seed if isinstance(seed, Integral) else None
        config = xgboost.Booster(
            wrapper_params, model_file=serialize_first_round(booster)
        ).save_config()
    return config


@dataclass(frozen=True)
class XGBoostParams:
    """The parameters of an XGBoost model, from its configuration and its model file."""

    version: list[int]
    objective: str
    raw_params: RawParams
    n_outputs: int

    @classmethod
    def from_booster(
        cls, model: object, booster: object, model_params: RawParams
    ) -> "XGBoostParams":
        config_json = get_booster_config(model, booster)
        config = json.loads(config_json)
        learner_config = config["learner"]
        if learner_config["gradient_booster"]["name"] == "gblinear":
            raise_unsupported(
                model, "booster='gblinear' has no trees", "Refit with booster='gbtree'."
            )
        if int(learner_config["learner_model_param"]["num_target"]) > 1:
            raise_unsupported(
                model,
                "it has several outputs "
                f"(num_target={learner_config['learner_model_param']['num_target']}, expected 1), "
                "which can have different trees",
                "Fit one model per output, as MultiOutputRegressor does.",
            )
        tree_config = _parse_tree_config(config_json)
        raw_params = (
            tree_config["tree_train_param"]
            | tree_config["gbtree_train_param"]
            | learner_config["generic_param"]
        )
        raw_params |= tree_config["gbtree_model_param"] | model_params
        for name, param_group in learner_config["objective"].items():
            if name == "poisson_regression_param":
                # A model file keeps this copy of max_delta_step, but not the tree_train_param one.
                raw_params["poisson_step"] = raw_params["max_delta_step"] = param_group[
                    "max_delta_step"
                ]
            elif isinstance(param_group, dict):
                raw_params |= param_group
        objective = learner_config["objective"]["name"]
        if callable(getattr(model, "objective", None)):
            objective = "a custom function"
        return cls(config["version"], objective, raw_params, max(int(raw_params["num_class"]), 1))

    @property
    def may_be_reset(self) -> bool:
        """Whether the parameters equal the defaults to which load_model resets them."""
        return _has_default_params(self.raw_params)

    def get_float_param(self, name: str, default: float = 0.0) -> float:
        return float(np.float32(self.raw_params.get(name, str(default)).strip("[]")))


def check_supported_params(
    model: object, params: XGBoostParams, loss: losses.BaseLoss, nodes: XGBoostNodes
) -> None:
    raw_params = params.raw_params
    uses_exact_method = "colmaker" in raw_params["updater"]
    uses_subsampling = params.get_float_param("subsample") < 1
    check_unsupported_options(
        model,
        {
            "sampling_method='gradient_based'": uses_subsampling
            and raw_params["sampling_method"] != "uniform",
            "multi_strategy='multi_output_tree'": nodes.has_vector_leaves,
        },
    )
    if uses_exact_method and (uses_subsampling or isinstance(loss, losses.PinballLoss)):
        cause = (
            f"the row sampling of subsample={params.get_float_param('subsample'):g} cannot be "
            "reproduced"
            if uses_subsampling
            else f"the leaf values of objective={params.objective!r} are sums of residual signs, "
            "not quantiles"
        )
        raise_unsupported(
            model,
            f"with tree_method='exact', {cause}",
            "Refit with tree_method='hist' or 'approx'.",
        )


def parse_baseline(params: XGBoostParams, loss: losses.BaseLoss) -> Float64Array:
    base_score = np.array(params.raw_params["base_score"].strip("[]").split(","), dtype=np.float32)
    if params.n_outputs > 1:
        return np.broadcast_to(base_score, params.n_outputs).astype(np.float64)
    if isinstance(loss.link, LogitLink):
        base_score = (
            base_score.clip(np.float32(1e-6), 1 - np.float32(1e-6))
            if params.version >= [3, 2]
            else base_score
        )
    if params.objective in ("count:poisson", "reg:tweedie") and params.version >= [3, 5]:
        # The stored base_score does not include the lower bound that XGBoost applies to it.
        base_score = base_score.clip(min=np.float32(1e-6))
    with np.errstate(divide="ignore", invalid="ignore"):
        return (
            loss.link.apply_link(base_score.astype(np.float64))
            .astype(np.float32)
            .astype(np.float64)
        )


def make_leaf_estimator(
    params: XGBoostParams,
    loss: losses.BaseLoss,
    nodes: XGBoostNodes,
    is_weighted: bool,
    max_delta_step: float,
) -> LeafEstimator:
    leaf_values = nodes.split_conditions[nodes.is_leaf]
    leaf_hessian_sums = nodes.hessian_sums[nodes.is_leaf]
    learning_rates = np.full(
        len(leaf_values),
        params.get_float_param("eta") / params.get_float_param("num_parallel_tree"),
    )
    if isinstance(loss, losses.PinballLoss):
        quantile_methods = (
            quantiles.find_inverted_cdf_quantile if is_weighted else quantiles.WEIBULL_QUANTILE,
        )
        return quantiles.QuantileLeafEstimator(
            learning_rates,
            loss.quantile or 0.5,
            quantile_methods,
            FLOAT32_RELATIVE_TOLERANCE,
            uses_float32=True,
        )
    is_root = np.repeat(nodes.leaf_counts == 1, nodes.leaf_counts)
    # Up to XGBoost 3.3, a root whose hessian sum is below min_child_weight gets the value +0.0,
    # whereas a gradient sum of zero gives -0.0.
    is_zeroed = (leaf_values == 0) & ~np.signbit(leaf_values)
    learning_rates[
        is_root & (leaf_hessian_sums < params.get_float_param("min_child_weight")) & is_zeroed
    ] = 0
    feature_constraints = [
        int(token)
        for token in params.raw_params["monotone_constraints"].strip("()[]").split(",")
        if token.strip()
    ]
    split_features = nodes.get_field("split_indices", np.int64)[nodes.is_split]
    constraint_signs = np.append(feature_constraints, 0).take(split_features, mode="clip")
    l2_penalty = params.get_float_param("lambda")
    return NewtonLeafEstimator(
        learning_rates,
        np.full(len(leaf_values), l2_penalty),
        params.get_float_param("alpha"),
        max_delta_step or params.get_float_param("max_delta_step") or np.inf,
        MonotonicConstraints(nodes.compute_child_indices(), constraint_signs, l2_penalty)
        if constraint_signs.any()
        else None,
    )


def compute_baseline_weights(
    params: XGBoostParams,
    leaf_estimator: LeafEstimator,
    baseline: Float64Array,
    training_data: BoosterTrainingData,
) -> Float64Array | None:
    """Return the row weights of the baseline, assuming that it is a mean or quantile of y.

    The baseline may instead be a fixed `base_score` or one Newton step, so it is not verified.
    """
    weights = training_data.weights
    if params.raw_params["boost_from_average"] != "1" or training_data.y is None:
        return None
    if not isinstance(leaf_estimator, quantiles.QuantileLeafEstimator):
        return weights / float(weights.sum())
    baseline_candidates = quantiles.iter_quantile_baselines(
        training_data.y[0], weights, weights > 0, leaf_estimator.level, leaf_estimator.methods
    )
    return quantiles.select_baseline_weights(baseline_candidates, baseline[0])
