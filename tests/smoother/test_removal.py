"""Tests that `influence` and `if_dropped` are within their valid ranges and agree with refits."""

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from scipy.stats import rankdata
from sklearn import ensemble
from sklearn.base import clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.metrics import brier_score_loss, log_loss, mean_poisson_deviance, mean_squared_error
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier, XGBRegressor

import sklearn_smoother as sm
from sklearn_smoother._core.boosting import losses
from sklearn_smoother._core.boosting.links import LogitLink
from sklearn_smoother._smoother import get_smoother_state
from sklearn_smoother._smoother.explain.removal import (
    apply_link_to_changes,
    convert_prediction_changes,
)
from sklearn_smoother._utils.numerics import apply_soft_clip

from optional_catboost import catboost, requires_catboost

LIGHTGBM_PARAMS = {"n_estimators": 30, "num_leaves": 8, "n_jobs": 1, "verbose": -1}
XGBOOST_PARAMS = {"n_estimators": 15, "max_depth": 3, "n_jobs": 1}
CATBOOST_PARAMS = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}


def make_rare_classes(class_count, ratio, row_count, seed=0):
    rng = np.random.default_rng(seed)
    frequencies = ratio ** np.arange(class_count)
    y = rng.choice(class_count, row_count, p=frequencies / frequencies.sum())
    y[: 2 * class_count] = np.arange(2 * class_count) % class_count
    return 2 * rng.normal(size=(class_count, 3))[y] + rng.normal(size=(row_count, 3)), y


def get_change_table(smoother, X, **options):
    """Return `if_dropped` with shape (queries, training rows), and the predictions as a column."""
    explanation = smoother.explain(X, smoother.n_train, rank_by="influence", **options)
    assert (np.diff(np.abs(explanation.if_dropped)) <= 0).all()
    table = np.zeros((len(explanation), smoother.n_train + 1))
    np.put_along_axis(table, explanation.indices, explanation.if_dropped, axis=1)
    return table[:, :-1], explanation.prediction[:, None]


def compute_raw_prediction_derivatives(model, X, y, X_query):
    """Compute forward-mode derivatives of the raw predictions for dropping each training row.

    The splits are fixed. The result has shape (raw predictions, queries, training rows).
    """
    class_count, row_count, X_all = model.n_classes_, len(X), np.vstack([X, X_query])
    class_slice = slice(1, 2) if class_count == 2 else slice(None)
    labels = np.eye(class_count)[y][:, class_slice]
    prior, leaves = labels.mean(axis=0), model.apply(X_all)
    slopes = prior * (1 - prior) if class_count == 2 else prior
    derivatives = np.repeat(((prior - labels) / slopes / row_count).T[:, None], len(X_all), axis=1)
    learning_rate = model.learning_rate * (1 if class_count == 2 else 1 - 1 / class_count)
    staged_probabilities = [np.tile(prior, (row_count, 1))]
    staged_probabilities += [
        probabilities[:, class_slice] for probabilities in model.staged_predict_proba(X)
    ]
    for stage, probabilities in enumerate(staged_probabilities[:-1]):
        for class_index, p in enumerate(probabilities.T):
            same_leaf_mask = (
                leaves[:, [stage], class_index] == leaves[:row_count, stage, class_index]
            )
            hessians = same_leaf_mask * p * (1 - p)
            sums = (
                same_leaf_mask * (labels[:, class_index] - p)
                + hessians @ derivatives[class_index, :row_count]
            )
            derivatives[class_index] -= learning_rate * sums / hessians.sum(axis=1, keepdims=True)
    return derivatives[:, row_count:]


@pytest.mark.parametrize("class_count", [2, 3])
def test_boosted_classifier_matches_dense_derivatives(class_count):
    X, y = make_rare_classes(class_count, 0.6, 140)
    (X, X_query), (y, y_query) = np.split(X, [100]), np.split(y, [100])
    model = ensemble.GradientBoostingClassifier(n_estimators=6, max_depth=2, random_state=0)
    smoother = sm.Smoother(model.fit(X, y), X, y)
    derivatives, p = (
        compute_raw_prediction_derivatives(model, X, y, X_query),
        model.predict_proba(X_query),
    )
    if class_count == 2:
        derivatives = np.r_[np.zeros_like(derivatives), derivatives]
    log_changes = derivatives - np.einsum("qk,kqi->qi", p, derivatives)
    expected = -log_changes[y_query, np.arange(40)].mean(axis=0)
    assert_allclose(smoother.influence(X_query, y_query).values, expected, atol=1e-10)

    def shift_log_odds(probability, change):
        return expit(logit(probability) + change / probability / (1 - probability)) - probability

    linear_changes = p.T[:, :, None] * log_changes
    class_changes = shift_log_odds(p.T[:, :, None], linear_changes)
    top_class_changes = class_changes[p.argmax(axis=1), np.arange(40)]
    assert_allclose(get_change_table(smoother, X_query)[0], top_class_changes, atol=1e-10)
    groups = np.arange(100) % 4
    for label in range(class_count):
        mean_changes = shift_log_odds(
            p[:, label].mean(), linear_changes[label].mean(axis=0, keepdims=True)
        )
        for average, changes in [(None, class_changes[label]), (True, mean_changes)]:
            options = {"class_label": label, "average": average}
            assert_allclose(get_change_table(smoother, X_query, **options)[0], changes, atol=1e-10)
            group_explanation = smoother.explain(
                X_query, groups=groups, rank_by="influence", **options
            )
            assert_array_equal(
                group_explanation.indices, np.argsort(-np.abs(changes @ np.eye(4)[groups]))
            )
            assert group_explanation.if_dropped is None
            assert "dropped" not in repr(group_explanation) + group_explanation._repr_html_() + str(
                group_explanation.to_frame()
            )


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize(
    "model",
    [
        LGBMClassifier(**LIGHTGBM_PARAMS, min_child_samples=1),
        XGBClassifier(**XGBOOST_PARAMS, min_child_weight=0),
        ensemble.GradientBoostingClassifier(n_estimators=20, random_state=0),
        pytest.param(
            catboost
            and catboost.CatBoostClassifier(20, 0.3, 2, random_strength=0, **CATBOOST_PARAMS),
            marks=requires_catboost,
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_rare_classes_match_refits_when_splits_are_stable(model, class_count):
    """A binary feature allows one split, and the rarest class is concentrated on one side."""
    rng = np.random.default_rng(0)
    X = (np.arange(3000) % 20 == 0).astype(float)[:, None]
    y = np.where(rng.random(3000) < 0.005 + 0.4 * X[:, 0], 0, rng.integers(1, class_count, 3000))
    (X, X_valid), (y, y_valid) = np.split(X, 2), np.split(y, 2)
    y_valid = np.where((X_valid[:, 0] == 1) & (np.arange(1500) < 700), 0, y_valid)
    dropped_indices = [np.flatnonzero((X[:, 0] == 1) & (y == label))[0] for label in range(2)]
    model = clone(model).fit(X, y)
    refitted_models = [
        clone(model).fit(np.delete(X, row, 0), np.delete(y, row)) for row in dropped_indices
    ]
    original_probabilities, *refit_probabilities = (
        estimator.predict_proba(X_valid).astype(float) for estimator in [model, *refitted_models]
    )
    smoother = sm.Smoother(model, X, y)
    expected = [
        -np.log(p / original_probabilities)[np.arange(1500), y_valid].mean()
        for p in refit_probabilities
    ]
    changes = get_change_table(smoother, X_valid[:1], class_label=0)[0][0, dropped_indices]
    ratios = np.r_[
        smoother.influence(X_valid, y_valid).values[dropped_indices] / expected,
        changes / [p[0, 0] - original_probabilities[0, 0] for p in refit_probabilities],
    ]
    # The estimate fixes the hessians and ignores the coupling of the classes' raw predictions.
    assert np.abs(np.log(ratios)).max() < np.log(2.5)


@pytest.mark.parametrize(("class_count", "ratio"), [(2, 0.03), (12, 0.6)])
@pytest.mark.parametrize(
    "model",
    [
        LGBMClassifier(**LIGHTGBM_PARAMS),
        LGBMClassifier(**LIGHTGBM_PARAMS, learning_rate=0.3, min_child_samples=3),
        XGBClassifier(**XGBOOST_PARAMS),
        ensemble.GradientBoostingClassifier(n_estimators=10, max_depth=2, random_state=0),
        ensemble.RandomForestClassifier(30, random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
def test_rare_class_losses_and_probabilities_are_in_valid_range(model, class_count, ratio):
    X, y = make_rare_classes(class_count, ratio, 800, seed=5)
    model = clone(model).fit(X[:600], y[:600])
    smoother = sm.Smoother(model, X[:600], y[:600])
    loss = log_loss(y[600:], model.predict_proba(X[600:]), labels=range(class_count))
    assert 0 < np.abs(smoother.influence(X[600:], y[600:]).values).max() < loss
    for options in ({}, {"class_label": class_count - 1}, {"average": True}):
        changes, predictions = get_change_table(smoother, X[600:632], **options)
        assert changes.any() or np.allclose(predictions, predictions.round())
        assert (np.abs(predictions + changes - 0.5) <= 0.5 + 1e-6).all()


@pytest.mark.parametrize("average", [None, True])
@pytest.mark.parametrize(
    "model",
    [
        LGBMRegressor(objective="tweedie", **LIGHTGBM_PARAMS, min_child_samples=2),
        XGBRegressor(objective="reg:gamma", **XGBOOST_PARAMS),
        XGBRegressor(objective="reg:logistic", **XGBOOST_PARAMS, min_child_weight=0, reg_lambda=0),
        ensemble.HistGradientBoostingRegressor("poisson", max_iter=30, min_samples_leaf=2),
        TransformedTargetRegressor(KNeighborsRegressor(2), func=np.log, inverse_func=np.exp),
        TransformedTargetRegressor(
            ensemble.GradientBoostingRegressor(n_estimators=30, random_state=0),
            func=np.square,
            inverse_func=np.sqrt,
        ),
    ],
    ids=["tweedie", "gamma", "logistic", "poisson", "log_target", "squared_target"],
)
def test_positive_predictions_stay_positive(model, average):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2))
    y = expit(X[:, 0] + 2.5 * rng.normal(size=200) - 4)
    smoother = sm.Smoother(clone(model).fit(X, y), X, y)
    queries = X[y.argsort()[-1 if average else -20 :]]
    changes, predictions = get_change_table(smoother, queries, average=average)
    assert (predictions + changes > 0).all()
    assert (changes / predictions).min() < -0.1


@pytest.mark.parametrize(
    ("model", "compute_loss"),
    [
        (KNeighborsRegressor(5), mean_squared_error),
        (
            ensemble.RandomForestRegressor(30, min_samples_leaf=3, random_state=0),
            mean_squared_error,
        ),
        (LGBMRegressor(**LIGHTGBM_PARAMS, min_child_samples=5), mean_squared_error),
        (
            ensemble.HistGradientBoostingRegressor("poisson", max_iter=30, min_samples_leaf=3),
            lambda y, predictions: mean_poisson_deviance(y, predictions) / 2,
        ),
        (DecisionTreeClassifier(min_samples_leaf=5), brier_score_loss),
    ],
)
def test_influence_of_single_wrong_label_is_bounded_by_total_loss(model, compute_loss):
    X, y = np.arange(40.0)[:, None], np.ones(40)
    y[0] = 0 if is_classifier(model) else 5
    model = clone(model).fit(X, y)
    predictions = (
        model.predict_proba(X[1:2])[:, 1] if is_classifier(model) else model.predict(X[1:2])
    )
    values = sm.Smoother(model, X, y).influence(X[1:2], [1.0]).values
    assert values.argmin() == 0
    assert 0.9 < -values[0] / compute_loss([1], predictions) < 1


def test_soft_clip_preserves_order_and_small_values():
    magnitudes = np.geomspace(1e-9, 1e9, 1000)
    values = np.r_[-magnitudes[::-1], 0, magnitudes]
    clipped_values, small_mask = apply_soft_clip(values, -2, 5), np.abs(values) < 1.8
    assert (np.diff(clipped_values) > 0).all()
    assert -2 < clipped_values[0] < clipped_values[-1] < 5
    assert_array_equal(clipped_values[small_mask], values[small_mask])
    assert_array_equal(apply_soft_clip(values, np.nan, np.inf), values)
    assert_array_equal(apply_soft_clip(values, 0, 0), 0)


def test_influence_bound_preserves_ranking():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 3))
    y = X[:, 0] + np.sin(3 * X[:, 1]) + 0.3 * rng.normal(size=300)
    model, query = LGBMRegressor(**LIGHTGBM_PARAMS).fit(X, y), np.zeros((1, 3))
    smoother, prediction = sm.Smoother(model, X, y), model.predict(query)
    # First-order values are proportional to the error, and the bound to its square.
    linear_values, bounded_values = (
        smoother.influence(query, prediction + error).values for error in (10, 1e-3)
    )
    assert (linear_values * 1e-4 < -1e-6).sum() > 20
    assert bounded_values.min() > -1e-6
    assert_array_equal(rankdata(bounded_values), rankdata(linear_values))


def test_if_dropped_bounds_preserve_ranking():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 2))
    y, changes = np.exp(X[:, 0]), np.linspace(-50, 50, 101)
    classifier = sm.Smoother(LGBMClassifier(**LIGHTGBM_PARAMS).fit(X, y > 1), X, y > 1)
    converted_changes = apply_link_to_changes(
        get_smoother_state(classifier), np.array([0.3]), changes
    )
    assert (np.diff(converted_changes) > 0).all()
    assert -0.3 < converted_changes[0] < converted_changes[-1] < 0.7
    model = TransformedTargetRegressor(KNeighborsRegressor(), func=np.log, inverse_func=np.exp)
    regressor = sm.Smoother(model.fit(X, y), X, y)
    converted_changes = convert_prediction_changes(
        get_smoother_state(regressor), np.zeros(1), changes
    )
    assert (np.diff(converted_changes) > 0).all()
    assert y.min() < 1 + converted_changes[0] < 1 + converted_changes[-1] < y.max()


@pytest.mark.parametrize(
    "loss",
    [
        losses.SquaredErrorLoss(),
        losses.PinballLoss(),
        losses.PinballLoss(0.8),
        losses.BinomialLoss(LogitLink(0.7)),
        losses.ExponentialLoss(),
        *map(losses.TweedieLoss, [1, 1.5, 2]),
        losses.HuberLoss(0.5),
        losses.PseudoHuberLoss(0.5),
        losses.FairLoss(0.5),
    ],
    ids=lambda loss: type(loss).__name__,
)
def test_negative_gradient_matches_finite_differences_of_loss(loss):
    is_binary = isinstance(loss.link, LogitLink)
    y, raw_predictions = (
        np.array([[1.0, 0.0, 1.0] if is_binary else [0.3, 1, 4]]),
        np.array([[-1, 0.8, 2]]),
    )
    left_losses, right_losses = (
        loss.compute_losses(y, raw_predictions + step) for step in (-1e-6, 1e-6)
    )
    assert_allclose(
        (left_losses - right_losses) / 2e-6,
        loss.compute_negative_gradient(y, raw_predictions),
        rtol=1e-6,
    )
    optimum = 100 * (y - 0.5) if is_binary else loss.link.apply_link(y)
    assert_allclose(loss.compute_losses(y, optimum), 0, atol=1e-12)
