"""Tests that boosters are exact at extreme leaf values and label scales, and inexact rows raise."""

import re
from functools import cache, partial

import dask.array as da
import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor, VotingRegressor
from sklearn.multioutput import MultiOutputRegressor
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

from sklearn_smoother import Smoother, TrainingDataMismatchError, UnsupportedModelError
from sklearn_smoother._adapters.boosting import build_operator
from sklearn_smoother._core.boosting import recurrence
from sklearn_smoother._core.boosting.leaf_gram import LeafGramSolver
from sklearn_smoother._core.boosting.passes import LabelWeights, RecurrenceSolver

from booster_assertions import (
    CLASS_LABELS,
    X_QUERY,
    X,
    assert_exact,
    assert_reproduces_predictions,
    y,
)
from cases import record_thread_tasks
from model_parsers import get_library_version

make_lightgbm = partial(LGBMRegressor, n_estimators=8, num_leaves=6, n_jobs=1, verbose=-1)
make_xgboost = partial(XGBRegressor, n_estimators=8, max_depth=3, n_jobs=1)
DIVERGED_SEEDS = (2, 10, 13)
ROW_ERROR_PATTERN = r"S @ y_train = \S+, but the model predicts \S+ \(tolerance .*Refit with"


@cache
def fit_diverged_classifier(seed):
    """Return a 12-class model with leaf values above 1e16, and its X_train, y_train and queries."""
    rng = np.random.default_rng(seed)
    frequencies = 0.65 ** np.arange(12)
    labels = rng.choice(12, 340, p=frequencies / frequencies.sum())
    rows = 3 * rng.normal(size=(12, 3))[labels] + rng.normal(size=(340, 3))
    model = GradientBoostingClassifier(n_estimators=10, learning_rate=1, random_state=0)
    model.fit(rows[:300], labels[:300])
    assert max(np.abs(tree.tree_.value).max() for tree in model.estimators_.flat) > 1e16
    return model, rows[:300], labels[:300], rows[300:]


@pytest.fixture
def recomputed_working_weights(monkeypatch):
    """Make a small model recompute its working weights in every pass, as a large model does."""
    monkeypatch.setattr(recurrence, "MAX_COEFFICIENT_ELEMENTS", 0)
    monkeypatch.setattr(recurrence, "MIN_ROUNDS_PER_BATCH", 3)
    monkeypatch.setattr("sklearn_smoother._utils.cost_model.MAX_TREES_PER_BLOCK", 3)


@pytest.mark.usefixtures("recomputed_working_weights")
@pytest.mark.parametrize("seed", DIVERGED_SEEDS)
def test_large_leaf_values_are_exact(seed):
    model, X_train, y_train, queries = fit_diverged_classifier(seed)
    smoother, probabilities = Smoother(model, X_train, y_train), model.predict_proba(queries)
    assert_allclose(smoother.explain(queries).prediction, probabilities.max(axis=1), 0, 1e-9)
    for class_index in (0, -1):
        label = model.classes_[class_index]
        class_smoother = smoother.select(class_label=label)
        S = class_smoother.matrix(queries, dense_output=True)
        assert_allclose(S @ (y_train == label), probabilities[:, class_index], 0, 1e-9)
        assert_allclose(S, class_smoother.operator(queries) @ np.eye(len(y_train)), 1e-8, 1e-9)
        assert_allclose(class_smoother.squared_norms(queries), np.square(S).sum(axis=1), 1e-8)


@pytest.mark.usefixtures("recomputed_working_weights")
def test_row_check_detects_raw_predictions_restored_by_subtraction(monkeypatch):
    model, X_train, y_train, queries = fit_diverged_classifier(DIVERGED_SEEDS[0])
    monkeypatch.setattr(build_operator, "_LARGE_LEAF_VALUE_RATIO", np.inf)
    with pytest.raises(UnsupportedModelError, match=ROW_ERROR_PATTERN):
        Smoother(model, X_train, y_train).explain(queries)


@pytest.mark.parametrize("seed", DIVERGED_SEEDS)
def test_wrong_label_is_detected_with_large_leaf_values(seed):
    model, X_train, y_train, _ = fit_diverged_classifier(seed)
    wrong_labels = y_train.copy()
    wrong_labels[np.argmax(y_train == 0)] = 1
    with pytest.raises(TrainingDataMismatchError):
        Smoother(model, X_train, wrong_labels)


def test_rounding_dominated_leaf_raises_with_valid_remedy():
    """A leaf's gradients of 1 and -1 cancel, and its hessian sum is below 1e-22."""
    model, X_train, y_train, queries = fit_diverged_classifier(4)
    with pytest.raises(UnsupportedModelError, match=r"a leaf stores .*lower learning rate"):
        Smoother(model, X_train, y_train)
    refitted_model = clone(model).set_params(learning_rate=0.1).fit(X_train, y_train)
    assert_reproduces_predictions(refitted_model, queries, X_train, y_train)


def corrupt_passes(monkeypatch):
    """Add an error to every forward and backward pass, and disable the leaf Gram algorithm."""
    original_forward, original_read = RecurrenceSolver.run_forward_pass, LabelWeights.read_rows

    def read_corrupted_rows(self, panel, out, *arguments):
        original_read(self, panel, out, *arguments)[-1, y.argmax()] += 0.5
        return out

    monkeypatch.setattr(
        RecurrenceSolver, "run_forward_pass", lambda *arguments: 1.1 * original_forward(*arguments)
    )
    monkeypatch.setattr(LabelWeights, "read_rows", read_corrupted_rows)
    monkeypatch.setattr(LeafGramSolver, "estimate_cost_ns", lambda *_: np.inf)


METHODS = {
    "dense matrix": lambda smoother: smoother.matrix(X_QUERY, dense_output=True),
    "sparse matrix": lambda smoother: smoother.matrix(X_QUERY),
    "explain": lambda smoother: smoother.explain(X_QUERY),
    "explain average": lambda smoother: smoother.explain(X_QUERY, average=True),
    "explain groups": lambda smoother: smoother.explain(X_QUERY, groups=CLASS_LABELS),
    "explain many groups": lambda smoother: smoother.explain(
        X_QUERY, groups=np.arange(len(y)) // 2
    ),
    "top_k": lambda smoother: smoother.top_k(X_QUERY, 3),
    "squared_norms": lambda smoother: smoother.squared_norms(X_QUERY),
    "leverage": lambda smoother: smoother.leverage(),
    "staged": lambda smoother: smoother.staged_effective_parameters(X_QUERY[:2]),
    "transpose": lambda smoother: smoother.operator(X_QUERY).T @ np.ones(len(X_QUERY)),
    "dask": lambda smoother: smoother.squared_norms(da.from_array(X_QUERY, 16)).compute(),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_inexact_row_raises(method, class_count, monkeypatch):
    model = LGBMClassifier(**make_lightgbm().get_params()) if class_count else make_lightgbm()
    labels = CLASS_LABELS.clip(max=class_count - 1) if class_count else y
    smoother = Smoother(model.fit(X, labels), X, labels)
    smoother = smoother.select(class_label=2) if class_count == 3 else smoother
    corrupt_passes(monkeypatch)
    with pytest.raises(UnsupportedModelError, match=ROW_ERROR_PATTERN):
        METHODS[method](smoother)


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (LGBMClassifier(n_estimators=3, n_jobs=1, verbose=-1), CLASS_LABELS),
        (VotingRegressor([("booster", make_lightgbm()), ("tree", DecisionTreeRegressor())]), y),
        (GradientBoostingRegressor(n_estimators=3, init=DecisionTreeRegressor(max_depth=1)), y),
        (TransformedTargetRegressor(make_lightgbm(), transformer=StandardScaler()), y),
        (MultiOutputRegressor(make_lightgbm()), np.c_[y, -y]),
    ],
    ids=["all classes", "voting", "init", "transformed target", "multioutput"],
)
def test_inexact_row_raises_in_multithreaded_composite_models(model, labels, monkeypatch):
    smoother = Smoother(model.fit(X, labels), X, labels, n_jobs=2)
    corrupt_passes(monkeypatch)
    tasks = record_thread_tasks(monkeypatch)
    with pytest.raises(UnsupportedModelError, match=ROW_ERROR_PATTERN):
        smoother.squared_norms(X)
    assert tasks


def test_inexact_row_raises_in_quantiles(monkeypatch):
    forest = make_xgboost(n_estimators=1, num_parallel_tree=4, learning_rate=1).fit(X, y)
    smoother = Smoother(forest, X, y)
    corrupt_passes(monkeypatch)
    with pytest.raises(UnsupportedModelError, match=ROW_ERROR_PATTERN):
        smoother.quantiles(X_QUERY, 0.5)


def test_transposed_product_accepts_any_vector():
    operator = Smoother(make_lightgbm().fit(X, y), X, y).operator(X_QUERY)
    signs = np.resize([1.0, -1.0], len(X_QUERY))
    product = operator.T @ np.outer(signs, [1, 1e200, 1e-320, 0, np.nan])
    assert_allclose(product[:, 1] / 1e200, product[:, 0], 0, 1e-12)
    assert_array_equal(product[:, 3], 0)
    assert np.isnan(product[:, 4]).all()


SCALED_MODELS = {
    "xgboost absolute error": lambda scale: make_xgboost(objective="reg:absoluteerror"),
    "xgboost pseudohuber": lambda scale: make_xgboost(
        objective="reg:pseudohubererror", huber_slope=3 * scale, base_score=4 * scale
    ),
    "xgboost tweedie": lambda scale: make_xgboost(
        objective="reg:tweedie", tweedie_variance_power=1.8, base_score=4 * scale
    ),
    "lightgbm huber": lambda scale: make_lightgbm(objective="huber", alpha=9 * scale),
    "lightgbm fair": lambda scale: make_lightgbm(objective="fair", fair_c=scale),
    "lightgbm gamma": lambda scale: make_lightgbm(objective="gamma"),
}


@pytest.mark.parametrize("scale", [1e-6, 1e5, 1e9])
@pytest.mark.parametrize("model_name", SCALED_MODELS)
def test_verification_is_relative_to_label_scale(model_name, scale):
    labels = scale * np.abs(y)
    model = SCALED_MODELS[model_name](scale).fit(X, labels)
    assert_reproduces_predictions(model, labels=labels)
    # The two label changes cancel in the mean, so only leaf verification can detect them.
    wrong_labels = labels.copy()
    # A median leaf changes only if a label crosses the median.
    has_medians = model_name == "xgboost absolute error" and get_library_version("xgboost") < (3, 4)
    label_delta = np.ptp(labels) if has_medians else 0.05 * scale
    wrong_labels[[y.argmin(), y.argmax()]] += [label_delta, -label_delta]
    with pytest.raises(TrainingDataMismatchError):
        Smoother(model, X, wrong_labels)


def test_robust_loss_matches_oracle_on_large_labels():
    large_labels = 1e5 * np.abs(y)
    assert_exact(
        SCALED_MODELS["xgboost pseudohuber"](1e5).fit(X, large_labels),
        labels=large_labels,
        atol=1e-5,
    )


@pytest.mark.parametrize("objective", ["count:poisson", "reg:tweedie", "reg:gamma"])
@pytest.mark.parametrize("base_score", [None, 0.3])
def test_xgboost_log_link_with_mean_label_below_1e_6(objective, base_score):
    if objective == "reg:gamma" and base_score is None and get_library_version("xgboost") < (3, 0):
        pytest.skip("the default baseline, one Newton step, underflows on these labels")
    labels = 1e-7 * np.abs(y)
    model = make_xgboost(objective=objective, base_score=base_score, n_estimators=30)
    S = Smoother(model.fit(X, labels), X, labels).matrix(X_QUERY)
    assert_allclose(S @ labels, model.predict(X_QUERY), 1e-5, 1e-5 * labels.max())


def test_base_score_far_above_labels_raises_with_valid_remedy():
    labels = 1e-7 * y
    model = make_xgboost(objective="reg:pseudohubererror", base_score=0.5, n_estimators=60)
    with pytest.raises(
        UnsupportedModelError, match=r"prediction is 0\.5.*base_score set to the mean"
    ):
        Smoother(model.fit(X, labels), X, labels)
    assert_reproduces_predictions(
        model.set_params(base_score=labels.mean()).fit(X, labels), labels=labels
    )


def test_wrong_labels_are_detected_with_small_hessians():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(600, 3))
    labels = 1e9 * (rows[:, 0] + np.sin(3 * rows[:, 1]) + 0.3 * rng.normal(size=600))
    model = make_lightgbm(objective="fair", min_child_weight=0, learning_rate=0.01)
    assert model.fit(rows, labels).booster_.dump_model()["tree_info"][0]["num_leaves"] > 1
    S = Smoother(model, rows, labels).matrix(rows[:9])
    assert_allclose(S @ labels, model.predict(rows[:9]), 1e-5, 1e-5 * labels.max())
    with pytest.raises(TrainingDataMismatchError, match="stores hessian sum"):
        Smoother(model, rows, rng.permutation(labels))


def test_model_without_verifiable_leaf_raises_with_valid_remedy():
    """The baseline probability is near 1e-10, so every hessian is below float32 rounding error."""
    labels = CLASS_LABELS.clip(max=1)
    weights = np.where(labels == 1, 1e-10, 1)
    model = LGBMClassifier(**make_lightgbm(n_estimators=1, min_child_weight=0).get_params())
    with pytest.raises(UnsupportedModelError, match=r"no leaf can verify.*larger L2 penalty"):
        Smoother(model.fit(X, labels, sample_weight=weights), X, labels, sample_weight=weights)
    model.set_params(reg_lambda=1).fit(X, labels, sample_weight=weights)
    assert_reproduces_predictions(model, X_QUERY, X, labels, weights)


def test_float32_accumulation_error_raises_with_valid_remedy():
    labels, model = y + 1e4, make_xgboost(n_estimators=1000, learning_rate=3e-4)
    pattern = r"predicts (\S+) for training row (\d+), but S @ y_train = (\S+) .*centered labels"
    with pytest.raises(UnsupportedModelError, match=pattern) as error_info:
        Smoother(model.fit(X, labels), X, labels)
    prediction, row_index, product = map(float, re.search(pattern, str(error_info.value)).groups())
    assert_allclose(prediction, model.predict(X)[int(row_index)], 1e-7)
    assert abs(product - prediction) > 1e-5 * labels.max()
    centered_labels = labels - labels.mean()
    assert_reproduces_predictions(model.fit(X, centered_labels), labels=centered_labels)


@pytest.mark.parametrize("objective", ["reg:squarederror", "reg:gamma", "reg:tweedie"])
def test_float32_accumulation_of_many_trees_is_accepted_on_large_labels(objective):
    large_labels = 1e5 * np.exp(y / 3)
    model = make_xgboost(objective=objective, n_estimators=1000).fit(X, large_labels)
    products = Smoother(model, X, large_labels).operator(X) @ large_labels
    tolerance = 1e-5 * (1 if objective == "reg:squarederror" else np.log(large_labels.max()))
    assert_allclose(products, model.predict(X), 0, tolerance * large_labels.max())
