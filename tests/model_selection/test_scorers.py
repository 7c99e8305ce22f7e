"""Tests of the effective-parameter scorers and `refit_smoothest`, alone and in GridSearchCV."""

import pickle

import numpy as np
import pytest
import sklearn
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from imblearn.under_sampling import RandomUnderSampler
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression
from sklearn.metrics import brier_score_loss
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sklearn_smoother as sm
from sklearn_smoother import make_effective_parameter_scorer, refit_smoothest, smoother_scores

import oracle
from cases import FOREST, SMALL_ENSEMBLE_PARAMS, get_synthetic_dataset

DATA = get_synthetic_dataset()
X, y, WEIGHTS = DATA.X, DATA.y, DATA.weights + 0.1
MODEL = sm.SmootherForestRegressor(**SMALL_ENSEMBLE_PARAMS)
GRID = {"max_features": [0.2, 0.6, 1.0]}
SEARCH_PARAMS = [
    {"scoring": make_effective_parameter_scorer()},
    {"scoring": smoother_scores, "refit": refit_smoothest},
    {"scoring": smoother_scores, "refit": "neg_penalized_error"},
    {"scoring": {"ours": make_effective_parameter_scorer(), "r2": "r2"}, "refit": "ours"},
]


@pytest.mark.parametrize("weights", [None, WEIGHTS[60:]])
def test_scores_match_formulas(weights):
    model = clone(MODEL).fit(X[:60], y[:60], sample_weight=DATA.weights[:60])
    S = oracle.compute_smoother_matrix(model, X[60:], X[:60], y[:60], DATA.weights[:60])
    error = np.average((S @ y[:60] - y[60:]) ** 2, weights=weights)
    effective_parameters = 60 * np.average(np.square(S).sum(axis=1), weights=weights)
    assert smoother_scores(model, X[60:], y[60:], sample_weight=weights) == pytest.approx(
        {
            "neg_error": -error,
            "neg_penalized_error": -error * (1 + 0.25 * effective_parameters / 60),
            "neg_effective_parameters": -effective_parameters,
            "effective_neighbors": 60 / effective_parameters,
        }
    )
    score = make_effective_parameter_scorer(2)(model, X[60:], y[60:], sample_weight=weights)
    assert_allclose(score, -error * (1 + 2 * effective_parameters / 60))


@pytest.mark.parametrize(
    "model",
    [
        sm.SmootherForestClassifier(**SMALL_ENSEMBLE_PARAMS),
        sm.SmootherClassifier(),
        sm.SmootherGradientBoostingClassifier(**SMALL_ENSEMBLE_PARAMS),
        sm.SmootherClassifier(HistGradientBoostingClassifier(max_iter=5)),
    ],
)
def test_classifier_error_is_brier_score(model):
    binary_labels = np.where(DATA.classes == "a", "yes", "no")
    probabilities = model.fit(X[:60], binary_labels[:60]).predict_proba(X[60:])
    expected = brier_score_loss(binary_labels[60:] == "yes", probabilities[:, 1])
    assert_allclose(smoother_scores(model, X[60:], binary_labels[60:])["neg_error"], -expected)
    probabilities = model.fit(X, DATA.classes).predict_proba(DATA.X_test)
    unseen_class_score = smoother_scores(model, DATA.X_test, ["z"] * len(probabilities))[
        "neg_error"
    ]
    assert_allclose(unseen_class_score, -1 - np.square(probabilities).sum(axis=1).mean())


def score_effective_parameters(scorer, model, labels, **score_params):
    return -scorer(model, X[60:], labels[60:], **score_params)["neg_effective_parameters"]


def compute_mean_parameters(matrices):
    return np.mean([S.shape[1] * (S * S).sum(axis=1).mean() for S in matrices])


def test_boosted_classifier_parameters_are_averaged_over_classes():
    model = sm.SmootherGradientBoostingClassifier(**SMALL_ENSEMBLE_PARAMS).fit(
        X[:60], DATA.classes[:60]
    )
    expected = compute_mean_parameters(
        model.smoother_.select(class_label=k).matrix(X[60:]) for k in "abc"
    )
    assert_allclose(score_effective_parameters(smoother_scores, model, DATA.classes), expected)
    estimate = score_effective_parameters(smoother_scores.estimated(500), model, DATA.classes)
    assert_allclose(estimate, expected, rtol=0.1)


def test_transformed_target_is_scored_in_original_units():
    model = TransformedTargetRegressor(MODEL, func=np.log, inverse_func=np.exp).fit(X[:60], y[:60])
    error = np.mean((model.predict(X[60:]) - y[60:]) ** 2)
    mean_squared_norm = model.regressor_.smoother_.squared_norms(X[60:]).mean()
    assert_allclose(
        make_effective_parameter_scorer(1)(model, X[60:], y[60:]), -error * (1 + mean_squared_norm)
    )


def test_multioutput_parameters_are_averaged_over_outputs():
    Y = np.column_stack([y, X[:, 0]])
    model = MultiOutputRegressor(MODEL).fit(X[:60], Y[:60])
    expected = compute_mean_parameters(
        estimator.smoother_.matrix(X[60:]) for estimator in model.estimators_
    )
    assert_allclose(score_effective_parameters(smoother_scores, model, Y), expected)
    assert_allclose(
        score_effective_parameters(smoother_scores.estimated(500), model, Y), expected, rtol=0.1
    )


def test_sampler_pipeline_is_scored_with_resampled_rows():
    steps = RandomUnderSampler(random_state=0), sm.SmootherForestClassifier(**SMALL_ENSEMBLE_PARAMS)
    model = make_sampling_pipeline(*steps).fit(X[:60], DATA.classes[:60])
    expected = model[-1].smoother_.effective_parameters(X[60:])
    assert_allclose(score_effective_parameters(smoother_scores, model, DATA.classes), expected)


def test_estimates_are_seeded_and_weighted():
    model = clone(MODEL).fit(X[:60], y[:60])
    expected, _ = model.smoother_.estimate_effective_parameters(X[60:], n_probes=8, random_state=3)
    assert_allclose(
        score_effective_parameters(smoother_scores.estimated(8, random_state=3), model, y), expected
    )
    scorer = make_effective_parameter_scorer(n_probes=8, random_state=np.random.default_rng(0))
    assert scorer(model, X, y) == pickle.loads(pickle.dumps(scorer))(model, X, y)
    assert scorer(model, X, y) != make_effective_parameter_scorer()(model, X, y)
    norms = model.smoother_.squared_norms(X[60:])
    weights = 1.0 * (norms >= np.sort(norms)[-4])
    estimate = score_effective_parameters(
        smoother_scores.estimated(2000), model, y, sample_weight=weights
    )
    assert_allclose(estimate, 60 * np.average(norms, weights=weights), rtol=0.06)
    assert estimate > 1.2 * 60 * norms.mean()
    with pytest.raises(ValueError, match="n_probes"):
        make_effective_parameter_scorer(n_probes=1)


def test_scorer_pickled_without_n_probes_is_exact():
    model, scorer = clone(MODEL).fit(X, y), make_effective_parameter_scorer()
    legacy_scorer = object.__new__(type(sm.make_effective_parameter_scorer()))
    vars(legacy_scorer).update(penalty=0.25, _weight_request=None)
    assert legacy_scorer(model, X, y) == scorer(model, X, y)


@pytest.mark.parametrize("search_params", SEARCH_PARAMS)
def test_pipeline_search_supports_n_jobs_score_and_nested_cv(search_params):
    grid = {"smootherforestregressor__max_features": GRID["max_features"]}
    search = GridSearchCV(make_pipeline(StandardScaler(), MODEL), grid, cv=3, **search_params)
    serial_search = clone(search).fit(X, y)
    assert search.set_params(n_jobs=2).fit(X, y).best_params_ == serial_search.best_params_
    assert search.score(X, y) == serial_search.score(X, y) < 0
    assert (cross_val_score(serial_search, X, y, cv=2, error_score="raise") < 0).all()
    assert_allclose(sm.get_smoother_matrix(search, X) @ y, search.predict(X))


def score_first_fold(scorer):
    train, test = next(KFold(2).split(X))
    model = clone(MODEL).fit(X[train], y[train], sample_weight=WEIGHTS[train])
    return scorer(model, X[test], y[test], sample_weight=WEIGHTS[test])


def test_scorer_receives_weights_with_metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        model = clone(MODEL).set_fit_request(sample_weight=True)
        single_scorer = make_effective_parameter_scorer().set_score_request(sample_weight=True)
        multimetric_scorer = type(smoother_scores)().set_score_request(sample_weight=True)
        for scorer, key in ((single_scorer, "score"), (multimetric_scorer, "neg_penalized_error")):
            search = GridSearchCV(model, {}, scoring=scorer, refit=False, cv=2, n_jobs=2)
            actual = search.fit(X, y, sample_weight=WEIGHTS).cv_results_[f"split0_test_{key}"]
            assert_allclose(actual, score_first_fold(single_scorer))
    with pytest.raises(RuntimeError, match="enable_metadata_routing"):
        single_scorer.set_score_request(sample_weight=True)


def test_scorer_receives_weights_without_metadata_routing():
    search = GridSearchCV(MODEL, {}, cv=2, **SEARCH_PARAMS[3]).fit(X, y, sample_weight=WEIGHTS)
    expected = score_first_fold(make_effective_parameter_scorer())
    assert_allclose(search.cv_results_["split0_test_ours"], expected)


def make_cv_results(fold_scores, effective_parameters):
    split_results = {
        f"split{k}_test_neg_error": column for k, column in enumerate(np.transpose(fold_scores))
    }
    return {**split_results, "mean_test_neg_effective_parameters": -np.array(effective_parameters)}


def test_refit_smoothest_uses_paired_differences_and_skips_nan():
    best_scores, shifted_scores, noisy_scores = [-1, -5, -9], [-1.1, -5.1, -9.1], [-0.5, -6, -9]
    assert refit_smoothest(make_cv_results([best_scores, shifted_scores], [50.0, 1])) == 0
    assert (
        refit_smoothest(make_cv_results([[0, np.nan, 0], best_scores, noisy_scores], [1, 50.0, 20]))
        == 2
    )
    assert refit_smoothest(make_cv_results([[-2], [-1]], [1, 5.0])) == 1
    with pytest.raises(ValueError, match="NaN"):
        refit_smoothest(make_cv_results([best_scores], [np.nan]))


def test_unsupported_candidate_is_skipped():
    grid = {"estimator": [LinearRegression(), FOREST]}
    search = GridSearchCV(sm.SmootherRegressor(), grid, cv=2, **SEARCH_PARAMS[1])
    with pytest.warns(UserWarning) as warning_records:
        assert search.fit(X, y).best_index_ == 1
    assert any("LinearRegression" in str(warning.message) for warning in warning_records)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_model_without_training_data_raises_with_remedy():
    for scorer in (smoother_scores, make_effective_parameter_scorer()):
        with pytest.raises(sm.UnsupportedModelError, match="SmootherForestRegressor"):
            scorer(clone(FOREST).fit(X, y), X, y)
    with pytest.raises(ValueError, match="SmootherRegressor"):
        GridSearchCV(FOREST, GRID, cv=2, **SEARCH_PARAMS[1]).fit(X, y)


@pytest.mark.parametrize("penalty", [-1, np.nan, np.inf])
def test_invalid_penalty_raises(penalty):
    with pytest.raises(ValueError, match="penalty"):
        make_effective_parameter_scorer(penalty)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_candidate_predict_failure_respects_error_score():
    search = GridSearchCV(
        KNeighborsRegressor(), {"n_neighbors": [500, 3]}, cv=2, **SEARCH_PARAMS[1]
    )
    assert search.fit(X, y).best_params_ == {"n_neighbors": 3}
    with pytest.raises(ValueError, match="features"):
        search.score(X[:, :2], y)
    with pytest.raises(ValueError, match="n_neighbors"):
        search.set_params(error_score="raise").fit(X, y)
