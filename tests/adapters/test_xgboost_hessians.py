"""Tests that stored hessian sums select an XGBoost objective's formula, in any loading version."""

import json
from unittest import mock

import numpy as np
import pytest
import xgboost as xgb
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime
from scipy.special import logsumexp

from sklearn_smoother import Smoother, TrainingDataMismatchError
from sklearn_smoother._adapters.boosting import verify
from sklearn_smoother._adapters.xgboost.params import CONFIG_ATTRIBUTE
from sklearn_smoother._smoother import get_smoother_state

import model_parsers
from booster_assertions import (
    WEIGHTS,
    X_QUERY,
    X,
    assert_exact,
    assert_mismatch,
    assert_reproduces_predictions,
    assert_unsupported_model,
    make_booster_data,
    y,
)
from xgboost_emulation import fit_with_formula

parametrize_formulas = pytest.mark.parametrize(
    ("objective", "formula"),
    [
        (objective, formula)
        for objective, formulas in model_parsers.XGBOOST_FORMULAS.items()
        for formula in formulas
        if objective != "multi:softmax"
    ],
)
TWEEDIE_POWER, HUBER_SLOPE = 1.25, 2


def make_labels(objective, signal=y):
    if objective.startswith("multi"):
        # The last two of the five classes have 1.5% of the rows each.
        return np.digitize(signal, np.quantile(signal, [0.4, 0.7, 0.97, 0.985]))
    if objective in ("count:poisson", "reg:tweedie"):
        return np.random.default_rng(0).poisson(np.exp(signal / 2 - 1.5)).astype(float)
    return np.exp(signal / 2)


def make_model(objective, **options):
    defaults = {"n_estimators": 6, "max_depth": 3, "learning_rate": 0.25, "reg_lambda": 2}
    defaults |= {
        "reg:tweedie": {"tweedie_variance_power": TWEEDIE_POWER},
        "reg:pseudohubererror": {"huber_slope": HUBER_SLOPE},
    }.get(objective, {})
    model_class = xgb.XGBClassifier if objective.startswith("multi") else xgb.XGBRegressor
    return model_class(objective=objective, n_jobs=1, random_state=0, **defaults | options)


def save_and_load(model, directory):
    model.save_model(directory / "model.ubj")
    return xgb.Booster(model_file=directory / "model.ubj")


def emulate_version(booster, version, removed_group=None):
    """Set the configuration of `booster` to the one that XGBoost `version` would report."""
    config = json.loads(booster.save_config())
    config["version"] = version
    config["learner"]["objective"].pop(removed_group, None)
    booster.set_attr(**{CONFIG_ATTRIBUTE: json.dumps(config)})
    return booster


@parametrize_formulas
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"subsample": 0.6, "colsample_bynode": 0.8},
        {"reg_alpha": 0.2, "max_delta_step": 0.4, "num_parallel_tree": 2},
    ],
    ids=str,
)
def test_entries_match_oracle(objective, formula, weights, options):
    labels = make_labels(objective)
    model = fit_with_formula(make_model(objective, **options), formula, X, labels, weights)
    assert_exact(model, labels=labels, weights=weights)


@parametrize_formulas
@pytest.mark.parametrize("subsample", [1, 0.8])
def test_wrong_data_is_detected(objective, formula, subsample):
    labels = make_labels(objective)
    model = fit_with_formula(make_model(objective, subsample=subsample), formula, X, labels)
    perturbed_labels = labels.copy()
    perturbed_labels[7] = labels[7] == 0 if objective.startswith("multi") else labels[7] + 0.05
    for wrong_labels in (perturbed_labels, labels[::-1]):
        assert_mismatch(model, "y_train differs", labels=wrong_labels)
    assert_mismatch(model, "sample_weight", labels=labels, weights=WEIGHTS)


@parametrize_formulas
def test_loaded_file_matches_oracle(objective, formula, tmp_path):
    labels = make_labels(objective)
    model = fit_with_formula(make_model(objective), formula, X, labels, WEIGHTS)
    loaded_booster = save_and_load(model, tmp_path)
    assert_exact(loaded_booster, labels=labels, weights=WEIGHTS, oracle_model=model, atol=1e-5)


@parametrize_formulas
def test_long_training_is_stable(objective, formula):
    # With reg_lambda=0, only the non-legacy hessian formulas bound the leaf values.
    reg_lambda = int(formula == "legacy")
    X_train, signal = make_booster_data(4000, 5)
    labels, weights = make_labels(objective, signal), np.resize(WEIGHTS, 4000)
    options = {"n_estimators": 150, "max_depth": 5, "subsample": 0.8, "reg_lambda": reg_lambda}
    model = fit_with_formula(make_model(objective, **options), formula, X_train, labels, weights)
    S = assert_reproduces_predictions(model, X_QUERY[:16], X_train, labels, weights)
    assert np.abs(S).sum(axis=2).max() < 1000


def compute_true_loss(objective, labels, raw_predictions):
    if objective.startswith("multi"):
        return logsumexp(raw_predictions, axis=0) - raw_predictions[labels, np.arange(len(labels))]
    mean, power = np.exp(raw_predictions[0]), TWEEDIE_POWER
    return {
        "count:poisson": mean - labels * raw_predictions[0],
        "reg:gamma": labels / mean + raw_predictions[0],
        "reg:tweedie": mean ** (2 - power) / (2 - power)
        - labels * mean ** (1 - power) / (1 - power),
        "reg:pseudohubererror": HUBER_SLOPE * np.hypot(HUBER_SLOPE, raw_predictions[0] - labels),
    }[objective]


@parametrize_formulas
def test_influence_differentiates_true_loss(objective, formula):
    labels = make_labels(objective)
    model = fit_with_formula(make_model(objective), formula, X, labels)
    smoother = Smoother(model, X, labels)
    loss = get_smoother_state(smoother).operator.booster.loss
    with mock.patch.object(
        type(loss),
        "compute_negative_gradient",
        autospec=True,
        side_effect=type(loss).compute_negative_gradient,
    ) as spy:
        assert smoother.influence(X[:9], labels[:9]).values.any()
    _, targets, raw_predictions = spy.call_args.args
    gradient = approx_fprime(
        raw_predictions.ravel(),
        lambda flat_predictions: compute_true_loss(
            objective, labels[:9], flat_predictions.reshape(raw_predictions.shape)
        ).sum(),
    )
    assert_allclose(
        loss.compute_negative_gradient(targets, raw_predictions).ravel(), -gradient, atol=1e-4
    )


@pytest.mark.parametrize(
    ("version", "formula", "expected_verify_count"),
    [
        ([3, 4, 1], "legacy", 1),
        ([3, 4, 1], "bounded_step", 2),
        ([3, 4, 1], "halley", 3),
        ([3, 5, 0], "bounded_step", 1),
        ([3, 10, 0], "legacy", 3),
    ],
)
def test_version_default_formula_is_tried_first_and_leaves_are_predicted_once(
    version, formula, expected_verify_count
):
    model, labels = make_model("count:poisson", max_delta_step=0.5), make_labels("count:poisson")
    model = fit_with_formula(model, formula, X, labels)
    booster, verify_leaves = (
        emulate_version(model.get_booster(), version),
        verify.BoosterVerifier.verify_leaves,
    )
    with (
        mock.patch.object(
            verify, "_assign_training_leaves", wraps=verify._assign_training_leaves
        ) as predict_leaves_spy,
        mock.patch.object(
            verify.BoosterVerifier, "verify_leaves", autospec=True, side_effect=verify_leaves
        ) as verify_spy,
    ):
        Smoother(booster, X, labels)
    assert (predict_leaves_spy.call_count, verify_spy.call_count) == (1, expected_verify_count)


@pytest.mark.parametrize("objective", model_parsers.XGBOOST_FORMULAS)
@pytest.mark.parametrize("version", [[3, 4, 1], [3, 5, 0]], ids=str)
def test_built_in_formula_is_detected_for_any_reported_version(objective, version):
    labels = make_labels(objective)
    model = make_model(objective, subsample=0.7).fit(X, labels)
    emulate_version(model.get_booster(), version)
    assert_exact(model, labels=labels)


@pytest.mark.parametrize(
    ("formula", "max_delta_step"),
    [("legacy", None), ("legacy", 0), ("legacy", 0.2), ("bounded_step", None), ("halley", None)],
)
def test_config_without_poisson_regression_param_is_supported(formula, max_delta_step, tmp_path):
    labels = make_labels("count:poisson")
    model = make_model("count:poisson", max_delta_step=max_delta_step)
    model = fit_with_formula(model, formula, X, labels)
    loaded_booster = save_and_load(model, tmp_path)
    loaded_booster.set_param({"max_delta_step": 0})
    emulate_version(loaded_booster, [3, 5, 0], "poisson_regression_param")
    if max_delta_step:
        assert_mismatch(
            loaded_booster, "max_delta_step that load_model did not restore", labels=labels
        )
        loaded_booster.set_param({"max_delta_step": max_delta_step})
        emulate_version(loaded_booster, [3, 5, 0], "poisson_regression_param")
    assert_exact(loaded_booster, labels=labels, oracle_model=model, atol=1e-5)
    with pytest.raises(TrainingDataMismatchError):
        Smoother(loaded_booster, X, labels[::-1])


@pytest.mark.parametrize("objective", ["reg:squarederror", "reg:gamma"])
def test_config_without_scale_pos_weight_requires_sample_weight(objective):
    labels = (np.round(y) - 3).clip(1)
    weights = np.where(labels == 1, 3.0, 1.0)
    model = make_model(objective).fit(X, labels, sample_weight=weights)
    # Up to XGBoost 3.4, scale_pos_weight=3 trains the same model as `weights`.
    emulate_version(model.get_booster(), [3, 5, 0], "reg_loss_param")
    assert_exact(model, labels=labels, weights=weights)
    assert_mismatch(model, "sample_weight", labels=labels)


@pytest.mark.parametrize("subsample", [1, 0.7])
def test_absolute_error_is_exact_when_reported_version_crosses_3_4(subsample):
    model = make_model("reg:absoluteerror", subsample=subsample).fit(X, y)
    emulate_version(
        model.get_booster(),
        [3, 3 if model_parsers.get_library_version("xgboost") >= (3, 4) else 4, 0],
    )
    assert_exact(model)
    assert_mismatch(model, "y_train differs|sample_weight", labels=y[::-1])


def test_empty_leaf_with_rounding_noise_raises():
    booster = xgb.train({"nthread": 1, "max_depth": 1}, xgb.DMatrix(X, y), 8)
    model_json = json.loads(booster.save_raw("json"))
    # Replace the last split by one that sends every row to the left.
    tree = model_json["learner"]["gradient_booster"]["model"]["trees"][-1]
    tree["split_conditions"] = [1e30, 0.3 * tree["base_weights"][0], 0.5]
    tree["sum_hessian"] = [float(len(y)), float(len(y)), 1e-17]
    booster.load_model(bytearray(json.dumps(model_json), "ascii"))
    assert_unsupported_model(booster, "gradient and hessian sums are zero")
    assert_mismatch(booster, "y_train differs", labels=y[::-1])
