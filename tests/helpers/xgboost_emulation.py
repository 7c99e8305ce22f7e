"""Train XGBoost models with the hessians of other versions, through a custom objective."""

import json
from unittest import mock

import numpy as np
import xgboost as xgb
from scipy.special import softmax

from model_parsers import get_library_version


def compute_derivatives(formula, params, y, raw_predictions):
    """Return the unweighted gradient and hessian, as (rows, outputs) arrays."""
    objective, is_legacy = params["objective"], formula == "legacy"
    if objective.startswith("multi"):
        probabilities = softmax(raw_predictions, axis=1)
        gradient = probabilities - (y == np.arange(raw_predictions.shape[1]))
        return gradient, 2 * probabilities * (1 - probabilities) if is_legacy else np.abs(gradient)
    if objective == "reg:pseudohubererror":
        scale = (1 + ((raw_predictions - y) / params["huber_slope"]) ** 2) ** -0.5
        return (raw_predictions - y) * scale, scale**3 if is_legacy else scale
    power = {"count:poisson": 1, "reg:gamma": 2}.get(objective)
    power = power or float(np.float32(params["tweedie_variance_power"]))
    label_term, mean_term = (
        y * np.exp((1 - power) * raw_predictions),
        np.exp((2 - power) * raw_predictions),
    )
    damping = np.exp(params["max_delta_step"]) if objective == "count:poisson" else 1
    hessians = {
        "legacy": damping * ((power - 1) * label_term + (2 - power) * mean_term),
        "halley": (mean_term + label_term) / 2,
        "bounded_step": (power * label_term + (3 - power) * mean_term) / 3,
    }
    return mean_term - label_term, hessians[formula]


def fit_with_formula(model, formula, X, y, sample_weight=None):
    """Fit a wrapper that keeps its built-in objective's name, link and intercept."""

    def train_with_objective(params, dtrain, *args, **kwargs):
        def compute_objective(raw_predictions, _):
            raw_predictions = raw_predictions.reshape(len(y), -1).astype(np.float64)
            derivatives = compute_derivatives(
                formula, params, dtrain.get_label()[:, None], raw_predictions
            )
            weights = 1 if sample_weight is None else np.float32(sample_weight)[:, None]
            # XGBoost 2.0 only takes flat arrays.
            shape = -1 if get_library_version("xgboost") < (2, 1) else raw_predictions.shape
            return tuple((weights * derivative).reshape(shape) for derivative in derivatives)

        config = json.loads(xgb.train(params, dtrain, 1).save_config())
        params["base_score"] = config["learner"]["learner_model_param"]["base_score"]
        if params.get("max_delta_step") is None:
            has_default_limit = (params["objective"], formula) == ("count:poisson", "legacy")
            params["max_delta_step"] = 0.7 if has_default_limit else 0
        return xgb.train(params, dtrain, *args, **kwargs | {"obj": compute_objective})

    with mock.patch("xgboost.sklearn.train", train_with_objective):
        model.fit(X, y, sample_weight=sample_weight)
    # Only the oracle reads this attribute.
    model.get_booster().set_attr(emulated_formula=formula)
    return model
