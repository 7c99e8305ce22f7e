"""Tests that concurrent calls on one object match serial results, with and without the GIL."""

import pickle
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier
from sklearn.ensemble import HistGradientBoostingRegressor

import sklearn_smoother as sm

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
THREAD_COUNT = 6
# With the GIL, threads rarely interleave, so additional rounds rarely detect more races.
ROUND_COUNT = 3 if IS_FREE_THREADED else 1
X, y = sm.datasets.make_marsadd(400, random_state=0)
X_TEST, Y_TEST = sm.datasets.make_marsadd(100, random_state=1)
MODELS = {
    "forest": sm.SmootherForestRegressor(30, min_samples_leaf=3, random_state=0),
    "forest_classifier": sm.SmootherForestClassifier(30, max_depth=4, random_state=0),
    "boosting": sm.SmootherGradientBoostingRegressor(n_estimators=20, random_state=0),
    "boosting_classifier": sm.SmootherGradientBoostingClassifier(
        n_estimators=20, subsample=0.7, random_state=0
    ),
    "histogram": sm.SmootherRegressor(HistGradientBoostingRegressor(max_iter=10)),
    "median": sm.MedianForestRegressor(10, random_state=0),
}


def make_calls(model):
    """Return functions of a Smoother that together initialize its lazily computed state."""
    labels = Y_TEST > 6 if is_classifier(model) else Y_TEST
    calls = [
        lambda smoother: smoother.matrix(X_TEST, dense_output=True),
        lambda smoother: smoother.squared_norms(),
        lambda smoother: smoother.leverage(),
        lambda smoother: smoother.staged_effective_parameters(X_TEST),
        lambda smoother: smoother.operator(X_TEST) @ X,
        lambda smoother: smoother.operator().T @ np.tile(X, 4),
        lambda smoother: smoother.explain(X_TEST, k=3).remainder,
        lambda smoother: smoother.influence(X_TEST, labels).values,
    ]
    if not is_classifier(model):
        calls += [lambda smoother: smoother.calibrate(X_TEST, Y_TEST).predict_interval(X[:9])]
    if getattr(model, "bootstrap", False):
        calls += [lambda smoother: smoother.squared_norms(oob=True)]
    return calls


def assert_concurrent_calls_match(calls, make_target):
    expected = [call(make_target()) for call in calls]
    barrier = Barrier(THREAD_COUNT, timeout=120)

    def run_call(index, target):
        barrier.wait()
        return calls[index](target)

    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        for _ in range(ROUND_COUNT):
            for first_index in range(len(calls)):
                # On a new target, threads race to initialize both the same and different caches.
                indices = (first_index + np.arange(THREAD_COUNT) // 3) % len(calls)
                results = executor.map(run_call, indices, [make_target()] * THREAD_COUNT)
                for index, actual in zip(indices, results, strict=True):
                    assert_allclose(actual, expected[index], rtol=1e-9, atol=1e-11)


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    template = MODELS[request.param]
    return clone(template).fit(X, y > 6 if is_classifier(template) else y)


def test_concurrent_smoother_calls_match_serial_results(model, monkeypatch):
    monkeypatch.setattr("sklearn_smoother._utils.parallel.MIN_PARALLEL_COST_NS", 0)
    assert_concurrent_calls_match(make_calls(model), lambda: sm.Smoother(model, n_jobs=2))


def test_concurrent_estimator_calls_match_serial_results(model):
    method_name = "predict_proba" if is_classifier(model) else "predict"
    calls = [
        lambda estimator: getattr(estimator, method_name)(X_TEST),
        lambda estimator: estimator.smoother_.leverage(),
        lambda estimator: getattr(pickle.loads(pickle.dumps(estimator)), method_name)(X),
    ]
    payload = pickle.dumps(model)
    assert_concurrent_calls_match(calls, lambda: pickle.loads(payload))


@pytest.mark.skipif(not IS_FREE_THREADED, reason="requires a free-threaded build")
def test_kernel_import_does_not_enable_gil():
    code = """
import importlib, pkgutil, sys
from sklearn_smoother import _native
for module in pkgutil.iter_modules(_native.__path__, "sklearn_smoother._native."):
    importlib.import_module(module.name)
print("sklearn_smoother._native.catboost_leaf_estimation" in sys.modules, sys._is_gil_enabled())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False\n"
