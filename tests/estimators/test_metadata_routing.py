"""Tests of metadata routing through estimators and scorers, and of requests in model copies."""

import gc
import pickle
import weakref
from importlib import import_module

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.base import clone
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.metadata_routing import get_routing_for_object

import sklearn_smoother as sm

X, y = sm.datasets.make_marsadd(80, random_state=0)
WEIGHTS, OTHER_WEIGHTS = np.random.default_rng(0).uniform(0.2, 3, (2, 80))
TRAIN_INDICES, TEST_INDICES = next(KFold(2).split(X))
WRAPPERS = {
    "regressor": sm.SmootherRegressor,
    "kernel": sm.KernelForestRegressor,
    "search": lambda forest: sm.OutOfBagSearch(forest, {}),
}
parametrize_wrappers = pytest.mark.parametrize("make_wrapper", WRAPPERS.values(), ids=WRAPPERS)
needs_sklearn_1_10 = pytest.mark.skipif(
    "enable_metadata_auto_requests" not in sklearn.get_config(), reason="needs scikit-learn 1.10"
)


@pytest.fixture(autouse=True)
def enable_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def make_forest():
    return ensemble.RandomForestRegressor(30, max_depth=3, random_state=0)


def run_first_fold(model, scoring=lambda *_: 0.0, **params):
    return cross_validate(
        model,
        X,
        y,
        cv=[(TRAIN_INDICES, TEST_INDICES)],
        scoring=scoring,
        params=params,
        error_score="raise",
        return_estimator=True,
    )


def assert_fitted_with_weights(result, make_wrapper, weights):
    (model,) = result["estimator"]
    train_weights = None if weights is None else weights[TRAIN_INDICES]
    with sklearn.config_context(enable_metadata_routing=False):
        expected = (
            make_wrapper(make_forest())
            .fit(X[TRAIN_INDICES], y[TRAIN_INDICES], train_weights)
            .predict(X)
        )
    assert_allclose(model.predict(X), expected)
    assert_allclose(model.smoother_.matrix(X) @ y[TRAIN_INDICES], expected)
    assert_array_equal(model._training_data["sample_weight"], train_weights)


@needs_sklearn_1_10
@parametrize_wrappers
def test_wrapper_requests_weights_automatically(make_wrapper):
    result = run_first_fold(make_wrapper(make_forest()), None, sample_weight=WEIGHTS)
    assert_fitted_with_weights(result, make_wrapper, WEIGHTS)
    expected_score = result["estimator"][0].score(
        X[TEST_INDICES], y[TEST_INDICES], WEIGHTS[TEST_INDICES]
    )
    assert_allclose(result["test_score"], expected_score)


@parametrize_wrappers
@pytest.mark.parametrize("is_on_wrapper", [False, True])
@pytest.mark.parametrize(
    ("alias", "weights"), [(True, WEIGHTS), ("other", OTHER_WEIGHTS), (False, None)]
)
def test_explicit_request_selects_weights(make_wrapper, is_on_wrapper, alias, weights):
    model = make_wrapper(make_forest())
    (model if is_on_wrapper else model.estimator).set_fit_request(sample_weight=alias)
    scorer = sm.make_effective_parameter_scorer()
    scorer.set_score_request(sample_weight=True)
    params = {"sample_weight": WEIGHTS} | ({"other": weights} if alias == "other" else {})
    assert_fitted_with_weights(run_first_fold(model, scorer, **params), make_wrapper, weights)


@parametrize_wrappers
@pytest.mark.parametrize("is_on_wrapper", [False, True])
def test_request_of_none_raises(make_wrapper, is_on_wrapper):
    model = make_wrapper(make_forest())
    (model if is_on_wrapper else model.estimator).set_fit_request(sample_weight=None)
    with pytest.raises(UnsetMetadataPassedError):
        run_first_fold(model, sample_weight=WEIGHTS)


@parametrize_wrappers
def test_direct_fit_accepts_name_and_alias(make_wrapper):
    named_model = make_wrapper(make_forest()).fit(
        X[TRAIN_INDICES], y[TRAIN_INDICES], WEIGHTS[TRAIN_INDICES]
    )
    aliased_model = make_wrapper(make_forest().set_fit_request(sample_weight="other"))
    for model in (
        named_model,
        aliased_model.fit(X[TRAIN_INDICES], y[TRAIN_INDICES], other=WEIGHTS[TRAIN_INDICES]),
    ):
        assert_fitted_with_weights({"estimator": [model]}, make_wrapper, WEIGHTS)


@pytest.mark.parametrize(("alias", "weights"), [("other", OTHER_WEIGHTS), (False, None)])
def test_wrapped_pipeline_keeps_weights_of_last_step(alias, weights):
    pipeline = make_pipeline(
        StandardScaler(with_mean=False, with_std=False).set_fit_request(sample_weight=True),
        make_forest().set_fit_request(sample_weight=alias),
    )
    params = {"sample_weight": WEIGHTS} | ({alias: weights} if alias else {})
    result = run_first_fold(sm.SmootherRegressor(pipeline), **params)
    assert_fitted_with_weights(result, sm.SmootherRegressor, weights)


def test_wrapped_bagging_stores_ensemble_level_weights():
    pytest.importorskip("sklearn", minversion="1.8")
    tree = DecisionTreeRegressor().set_fit_request(sample_weight=False)
    model = sm.SmootherRegressor(ensemble.BaggingRegressor(tree, random_state=0))
    model.fit(X, y, WEIGHTS)
    assert_array_equal(model._training_data["sample_weight"], WEIGHTS)
    assert_allclose(model.smoother_.matrix(X) @ y, model.predict(X))


def test_validation_data_is_routed_to_wrapped_classifier():
    booster = ensemble.HistGradientBoostingClassifier(max_iter=3, early_stopping=True)
    booster.set_fit_request(X_val=True, y_val="labels_val")
    labels = y > np.median(y)
    pipeline = make_pipeline(sm.SmootherClassifier(booster))
    pipeline.fit(
        X[TRAIN_INDICES],
        labels[TRAIN_INDICES],
        X_val=X[TEST_INDICES],
        labels_val=labels[TEST_INDICES],
    )
    expected = clone(booster).fit(
        X[TRAIN_INDICES], labels[TRAIN_INDICES], X_val=X[TEST_INDICES], y_val=labels[TEST_INDICES]
    )
    assert_array_equal(pipeline[-1].estimator_.validation_score_, expected.validation_score_)


@needs_sklearn_1_10
@pytest.mark.parametrize(
    "model",
    [
        sm.SmootherRegressor(KNeighborsRegressor()),
        sm.CenteredForestRegressor(5),
        sm.MedianForestRegressor(5),
        sm.SingularKernelRegressor(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_unweighted_estimator_requests_weights_for_score_only(model):
    result = run_first_fold(model, None, sample_weight=WEIGHTS)
    expected_score = result["estimator"][0].score(
        X[TEST_INDICES], y[TEST_INDICES], WEIGHTS[TEST_INDICES]
    )
    assert_allclose(result["test_score"], expected_score)


@needs_sklearn_1_10
def test_scorer_requests_weights_unless_configured_otherwise():
    model, scorer = sm.SmootherForestRegressor(5), sm.make_effective_parameter_scorer()
    result = run_first_fold(model, scorer, sample_weight=WEIGHTS)
    expected_score = scorer(
        result["estimator"][0], X[TEST_INDICES], y[TEST_INDICES], WEIGHTS[TEST_INDICES]
    )
    assert_allclose(result["test_score"], expected_score)
    with sklearn.config_context(enable_metadata_auto_requests=False):
        assert get_routing_for_object(scorer).score.requests == {"sample_weight": None}
    with pytest.raises(UnsetMetadataPassedError):
        run_first_fold(model, scorer.set_score_request(sample_weight=None), sample_weight=WEIGHTS)


@pytest.mark.parametrize("alias", [True, False, "other"])
def test_scorer_from_legacy_pickle_preserves_request(alias):
    scorer = object.__new__(type(sm.smoother_scores))
    vars(scorer).update(_weight_request=alias)
    assert get_routing_for_object(scorer).score.requests == {"sample_weight": alias}


def make_requesting_forest():
    forest = sm.SmootherForestRegressor(3).set_fit_request(sample_weight="other")
    return forest.set_score_request(sample_weight=False)


@pytest.mark.parametrize(
    "make_model",
    [
        make_requesting_forest,
        lambda: clone(make_requesting_forest().fit(X, y)),
        lambda: sm.SmootherGradientBoostingRegressor(n_estimators=2, init=make_requesting_forest()),
        lambda: sm.SmootherGradientBoostingRegressor(
            n_estimators=2, init=make_pipeline(StandardScaler(), make_requesting_forest())
        ),
    ],
    ids=["forest", "clone", "init", "pipeline_init"],
)
def test_to_sklearn_keeps_requests_but_no_data(make_model):
    model = make_model().set_score_request(sample_weight="other").fit(X, y)
    payload = pickle.dumps(model.to_sklearn())
    assert b"sklearn_smoother" not in payload
    assert X.tobytes() not in payload
    sklearn_model = pickle.loads(payload)
    assert_allclose(sklearn_model.predict(X), model.predict(X))
    assert str(get_routing_for_object(sklearn_model)) == str(get_routing_for_object(model))


def test_to_sklearn_raises_for_init_without_equivalent():
    model = sm.SmootherGradientBoostingRegressor(n_estimators=2, init=sm.MedianForestRegressor(2))
    with pytest.raises(sm.UnsupportedModelError, match="init: MedianForestRegressor"):
        model.fit(X, y).to_sklearn()


def test_to_sklearn_converts_drop_ins_in_search_results():
    forest = sm.SmootherForestRegressor(2)
    search = GridSearchCV(make_pipeline(forest), {"smootherforestregressor": [forest]}, cv=2)
    model = sm.SmootherGradientBoostingRegressor(n_estimators=2, init=search).fit(X, y)
    assert b"sklearn_smoother" not in pickle.dumps(model.to_sklearn())


@pytest.mark.parametrize("get_object", [lambda model: model, lambda model: model.smoother_])
def test_pickle_excludes_data_of_cloned_estimator(get_object):
    model = clone(make_requesting_forest().fit(X[TEST_INDICES], y[TEST_INDICES])).fit(
        X[TRAIN_INDICES], y[TRAIN_INDICES]
    )
    payload = pickle.dumps(get_object(model))
    assert y[TRAIN_INDICES].tobytes() in payload
    assert y[TEST_INDICES].tobytes() not in payload


def test_set_request_preserves_cached_smoother_and_model_is_garbage_collected():
    model = make_requesting_forest().fit(X, y)
    smoother = model.smoother_
    assert model.set_fit_request(sample_weight=True).smoother_ is smoother
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@needs_sklearn_1_10
def test_pipeline_with_callbacks_is_indexed_and_pickled():
    monitor = import_module("sklearn.callback").ScoringMonitor(scoring_train="r2")
    pipeline = make_pipeline(StandardScaler(), sm.SmootherForestRegressor(3)).set_callbacks(monitor)
    model = sm.SmootherRegressor(pipeline).fit(X, y)
    assert model.smoother_ is model.smoother_
    loaded_smoother = pickle.loads(pickle.dumps(model.smoother_))
    assert_allclose(loaded_smoother.matrix(X) @ y, model.predict(X))


@needs_sklearn_1_10
def test_to_sklearn_has_no_package_reference_after_search_callbacks():
    monitor = import_module("sklearn.callback").ScoringMonitor(scoring_train="r2")
    search = GridSearchCV(make_requesting_forest(), {}, scoring=sm.smoother_scores, cv=2)
    search.set_params(refit="neg_error", error_score="raise").set_callbacks(monitor).fit(X, y)
    assert b"sklearn_smoother" not in pickle.dumps(search.best_estimator_.to_sklearn())
    assert_allclose(sm.Smoother(search).matrix(X) @ y, search.predict(X))
