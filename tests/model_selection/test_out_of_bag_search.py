"""Tests of OutOfBagSearch: scores, candidate selection, validation and estimator checks."""

import pickle

import matplotlib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble as ens
from sklearn.base import clone
from sklearn.metrics import brier_score_loss
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import sklearn_smoother as sm
from sklearn_smoother import OutOfBagSearch
from sklearn_smoother.plot import EffectiveParametersDisplay

from cases import get_synthetic_dataset

DATA = get_synthetic_dataset()
X, y = DATA.X, DATA.y
GRID = {"max_features": [0.2, 0.6, 1.0]}
FOREST = ens.RandomForestRegressor(30, random_state=0)


def compute_out_of_bag_matrix(forest):
    """Compute the out-of-bag matrix of `forest` from public scikit-learn attributes only."""
    weight_sums, oob_tree_counts = np.zeros((len(X), len(X))), np.zeros(len(X))
    for tree, sample_indices in zip(forest.estimators_, forest.estimators_samples_, strict=True):
        in_bag_counts, leaves = np.bincount(sample_indices, minlength=len(X)), tree.apply(X)
        leaf_weights = (leaves[:, None] == leaves) * in_bag_counts
        weight_sums += (
            (in_bag_counts == 0)[:, None] * leaf_weights / leaf_weights.sum(axis=1, keepdims=True)
        )
        oob_tree_counts += in_bag_counts == 0
    return weight_sums / oob_tree_counts[:, None]


def test_scores_match_formulas_and_best_candidate_is_selected():
    search = OutOfBagSearch(FOREST, GRID, penalty=2).fit(X, y)
    forests = [
        clone(FOREST).set_params(**params).fit(X, y) for params in search.cv_results_["params"]
    ]
    matrices = list(map(compute_out_of_bag_matrix, forests))
    errors = np.array([np.mean((S @ y - y) ** 2) for S in matrices])
    norms = np.array([np.square(S).sum(axis=1).mean() for S in matrices])
    scores = -errors * (1 + 2 * norms)
    assert_allclose(search.cv_results_["mean_test_neg_error"], -errors)
    assert_allclose(search.cv_results_["mean_test_neg_penalized_error"], scores)
    assert_allclose(search.cv_results_["mean_test_neg_effective_parameters"], -len(X) * norms)
    assert_allclose(search.cv_results_["mean_test_effective_neighbors"], 1 / norms)
    assert search.best_index_ == scores.argmax()
    assert search.best_params_ == {"max_features": GRID["max_features"][scores.argmax()]}
    assert_allclose(search.best_score_, scores.max())
    assert_array_equal(search.predict(DATA.X_test), forests[scores.argmax()].predict(DATA.X_test))


def test_each_candidate_is_fitted_once(monkeypatch):
    fitted_models, original_fit = [], ens.RandomForestRegressor.fit
    monkeypatch.setattr(
        type(FOREST), "fit", lambda *args: fitted_models.append(args[0]) or original_fit(*args)
    )
    search = OutOfBagSearch(FOREST, GRID).fit(X, y)
    assert len(fitted_models) == 3
    assert search.best_estimator_ is fitted_models[search.best_index_]


def test_sample_weight_applies_to_fit_and_score():
    weights = np.where(DATA.weights > 1, 1.5, DATA.weights)
    forest = clone(FOREST).set_params(n_estimators=100, oob_score=True)
    search = OutOfBagSearch(forest, {}).fit(X, y, sample_weight=weights)
    errors = (forest.fit(X, y, sample_weight=weights).oob_prediction_ - y) ** 2
    expected = np.average(errors, weights=weights)
    assert_allclose(search.cv_results_["mean_test_neg_error"], -expected)
    weights[:] = 1
    assert_allclose(search.smoother_.matrix(X) @ y, search.predict(X))


def test_classifier_error_is_brier_score():
    forest = sm.SmootherForestClassifier(30, oob_score=True, random_state=0)
    search = OutOfBagSearch(forest, GRID).fit(X, DATA.classes == "a")
    probabilities = search.best_estimator_.oob_decision_function_
    errors = -search.cv_results_["mean_test_neg_error"]
    assert_allclose(
        errors[search.best_index_], brier_score_loss(DATA.classes == "a", probabilities[:, 1])
    )
    search.fit(X, DATA.classes)
    residuals = search.best_estimator_.oob_decision_function_ - (
        DATA.classes[:, None] == list("abc")
    )
    errors = -search.cv_results_["mean_test_neg_error"]
    assert_allclose(errors[search.best_index_], np.square(residuals).sum(axis=1).mean())


def test_multioutput_errors_are_averaged():
    Y, forest = np.column_stack([y, X[:, 0]]), clone(FOREST).set_params(oob_score=True)
    search = OutOfBagSearch(forest, {}, penalty=0).fit(X, Y)
    assert_allclose(search.best_score_, -np.mean((search.best_estimator_.oob_prediction_ - Y) ** 2))


def test_norms_are_estimated_from_subsample_for_large_leaves():
    X_large, y_large = sm.datasets.make_marsadd(5000, random_state=0)
    search = OutOfBagSearch(FOREST, {"max_depth": [2]}).fit(X_large, y_large)
    estimate = -search.cv_results_["mean_test_neg_effective_parameters"][0]
    assert 1e-9 < abs(estimate / search.smoother_.effective_parameters(oob=True) - 1) < 0.02


@pytest.mark.parametrize(
    "forest",
    [
        FOREST,
        sm.SmootherForestRegressor(30, random_state=0),
        ens.BaggingRegressor(n_estimators=30, bootstrap=False, max_samples=0.5, random_state=0),
        sm.SmootherRegressor(FOREST),
        sm.MedianForestRegressor(30, max_samples=0.5, random_state=0),
    ],
)
def test_search_is_supported_as_last_pipeline_step(forest):
    pipeline = make_pipeline(StandardScaler(), OutOfBagSearch(forest, {})).fit(X, y)
    smoother = sm.Smoother(pickle.loads(pickle.dumps(pipeline)))
    expected = pipeline.predict(DATA.X_test)
    assert_allclose(smoother.matrix(DATA.X_test) @ y, expected)
    assert_allclose(sm.Smoother(pipeline, X, y).matrix(DATA.X_test) @ y, expected)
    assert np.isfinite(sm.smoother_scores(pipeline, X, y)["neg_penalized_error"])


def test_results_are_invariant_to_n_jobs_and_dataframe_input():
    expected_results = OutOfBagSearch(FOREST, GRID).fit(X, y).cv_results_
    frame = pd.DataFrame(X, columns=list("abcde"))
    search = OutOfBagSearch(FOREST, GRID, n_jobs=2).fit(frame, list(y))
    for name in ("mean_test_neg_error", "mean_test_effective_neighbors"):
        assert_array_equal(search.cv_results_[name], expected_results[name])
    assert list(search.feature_names_in_) == list("abcde")


def test_cv_results_convert_to_dataframe_and_display():
    matplotlib.use("Agg")
    search = OutOfBagSearch(FOREST, [GRID, {"max_depth": [2]}]).fit(X, y)
    table = pd.DataFrame(search.cv_results_)
    assert table["param_max_depth"].isna().tolist() == [True, True, True, False]
    assert table["rank_test_neg_penalized_error"][search.best_index_] == 1
    display = EffectiveParametersDisplay.from_search(search)
    assert_array_equal(display.test, -table["mean_test_neg_effective_parameters"])


@pytest.mark.parametrize(
    ("model", "grid", "message_pattern"),
    [
        (ens.ExtraTreesRegressor(), {}, "bootstrap=True"),
        (FOREST, {"bootstrap": [True, False]}, "bootstrap=True"),
        (ens.BaggingRegressor(bootstrap=False), {}, "max_samples"),
        (ens.GradientBoostingRegressor(subsample=0.5), {}, "GridSearchCV"),
        (KNeighborsRegressor(), {}, "GridSearchCV"),
        (make_pipeline(StandardScaler(), FOREST), {}, "last step"),
        (sm.SmootherRegressor(make_pipeline(StandardScaler(), FOREST)), {}, "last step"),
    ],
)
def test_estimator_without_out_of_bag_rows_raises(model, grid, message_pattern):
    with pytest.raises(sm.UnsupportedModelError, match=message_pattern):
        OutOfBagSearch(model, grid).fit(X, y)


@pytest.mark.parametrize(
    ("invalid_params", "message_pattern"),
    [
        ({"penalty": -1}, "penalty"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"param_grid": []}, "no candidate"),
        ({"param_grid": {"depth": [1]}}, "depth"),
        ({"param_grid": {"max_depth": [1, -1]}}, "max_depth"),
    ],
)
def test_failed_fit_preserves_fitted_state(invalid_params, message_pattern):
    search = OutOfBagSearch(FOREST, {}).fit(X, y)
    expected = search.predict(X)
    with pytest.raises(ValueError, match=message_pattern):
        search.set_params(**invalid_params).fit(X, -y)
    assert_array_equal(search.predict(X), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [
        OutOfBagSearch(ens.RandomForestRegressor(5, random_state=0), {"max_depth": [1, None]}),
        OutOfBagSearch(sm.SmootherForestClassifier(5, random_state=0), {"max_depth": [1, None]}),
    ],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "also fails for bootstrapped forests"
        for kind in ("dense", "sparse")
    },
)
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)
