"""Tests of memory limits, interruption, thread safety and fork safety."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_array_equal
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor
from threadpoolctl import threadpool_limits

import sklearn_smoother as sm
from sklearn_smoother import Smoother
from sklearn_smoother._core import export

X, y = sm.datasets.make_marsadd(6000, random_state=0)
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")


@pytest.fixture(scope="module", params=["forest", "boosting"])
def model(request):
    if request.param == "forest":
        return sm.SmootherForestRegressor(30, max_features=1, min_samples_leaf=3).fit(X, y)
    return sm.SmootherGradientBoostingRegressor(n_estimators=30, max_features=1).fit(X, y)


@pytest.fixture(scope="module")
def large_dataset():
    rows = np.linspace(0, 1, 400_000)[:, None]
    return rows, rows[:, 0] ** 2


def compute_results(smoother):
    return [
        smoother.matrix(X[:1000]).data,
        smoother.squared_norms(),
        smoother.staged_effective_parameters(),
        smoother.top_k(X[:1000])[0],
        smoother.operator() @ X,
        smoother.operator().T @ np.tile(X, 7),
        smoother.leverage(),
    ]


def assert_results_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_array_equal(actual_array, expected_array)


def test_results_are_identical_for_any_n_jobs(model):
    expected = compute_results(Smoother(model))
    for n_jobs in (2, 5, -1):
        assert_results_equal(compute_results(Smoother(model, n_jobs=n_jobs)), expected)


def test_smoother_is_thread_safe(model):
    shared_smoother = Smoother(model, n_jobs=2)
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(compute_results, [shared_smoother] * 4))
    for actual in results:
        assert_results_equal(actual, compute_results(Smoother(model)))


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_results_are_identical_after_fork(model):
    smoother = Smoother(model, n_jobs=2)
    expected = compute_results(smoother)
    child_process = multiprocessing.get_context("fork").Process(
        target=lambda: assert_results_equal(compute_results(smoother), expected), daemon=True
    )
    child_process.start()
    child_process.join(60)
    assert child_process.exitcode == 0


@pytest.mark.parametrize("n_jobs", [0, 1.5, "all"])
def test_invalid_n_jobs_raises(model, n_jobs):
    with pytest.raises(ValueError, match="n_jobs"):
        Smoother(model, n_jobs=n_jobs)


@pytest.mark.parametrize("dense_output", [False, True])
@pytest.mark.parametrize(
    "template",
    [
        DecisionTreeRegressor(min_samples_split=10**6),
        sm.SmootherGradientBoostingRegressor(n_estimators=2),
    ],
)
def test_oversized_matrix_raises_before_allocation(large_dataset, template, dense_output):
    smoother = Smoother(template.fit(*large_dataset), large_dataset[0])
    tracemalloc.start()
    with pytest.raises(MemoryError, match=r"400,000 x 400,000 matrix needs about .* GB.*operator"):
        smoother.matrix(dense_output=dense_output)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5e8
    with pytest.raises(MemoryError, match="Decrease k"):
        smoother.top_k(k=10**9)


@pytest.mark.parametrize("max_index", [7000, 50_000])
def test_matrix_above_index_limit_uses_int64_indices(model, monkeypatch, max_index):
    smoother = Smoother(model)
    S_int32 = smoother.matrix(X[:1000])
    monkeypatch.setattr(export, "MAX_INT32_INDEX", max_index)
    S_int64 = smoother.matrix(X[:1000])
    assert (S_int32.indices.dtype, S_int64.indices.dtype, S_int64.indptr.dtype) == (
        "i4",
        "i8",
        "i8",
    )
    assert (S_int32 != S_int64).nnz == 0


def test_effective_parameters_peak_memory_is_bounded(model):
    smoother = Smoother(model)
    peak_bytes = []
    for n_repeats in (3, 6):
        queries = np.tile(X, (n_repeats, 1))
        tracemalloc.start()
        smoother.effective_parameters(queries)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 20e6
    assert peak_bytes[1] < 2 * peak_bytes[0]


@posix_only
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_sigint_interrupts_long_running_call(large_dataset, n_jobs):
    smoother = Smoother(
        sm.SmootherGradientBoostingRegressor(n_estimators=3).fit(*large_dataset), n_jobs=n_jobs
    )
    expected, initial_thread_count = smoother.top_k(large_dataset[0][:3]), threading.active_count()
    # Collect first: Python ignores a KeyboardInterrupt raised in a garbage collector callback.
    gc.collect()
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    start_time = time.monotonic()
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        smoother.top_k()
    signal.signal(signal.SIGINT, previous_handler)
    timer.join()
    assert time.monotonic() - start_time < 20
    assert threading.active_count() == initial_thread_count
    assert_results_equal(smoother.top_k(large_dataset[0][:3]), expected)


@pytest.mark.parametrize("n_threads", [1, 2])
@pytest.mark.parametrize(("n_train", "n_queries"), [(900, 70), (900, 150), (900, 777), (60, 130)])
@pytest.mark.parametrize(
    ("algorithm", "metric"),
    [("kd_tree", "l2"), ("brute", "l2"), ("brute", "l1"), ("brute", "cosine")],
)
def test_batched_neighbor_search_breaks_ties_like_predict(
    algorithm, metric, n_train, n_queries, n_threads, monkeypatch
):
    rows = np.round(X * 2) / 10 + 0.1
    model = KNeighborsRegressor(algorithm=algorithm, metric=metric).fit(rows[:n_train], y[:n_train])
    batch_sizes, original_kneighbors = [], KNeighborsRegressor.kneighbors
    # Unless OMP_NUM_THREADS is set, scikit-learn limits its thread count to the number of cores.
    monkeypatch.setenv("OMP_NUM_THREADS", str(n_threads))
    with (
        threadpool_limits(n_threads, "openmp"),
        sklearn.config_context(pairwise_dist_chunk_size=20),
    ):
        expected = model.predict(rows[-n_queries:])
        monkeypatch.setattr(
            KNeighborsRegressor,
            "kneighbors",
            lambda estimator, X: batch_sizes.append(len(X)) or original_kneighbors(estimator, X),
        )
        actual = Smoother(model).matrix(rows[-n_queries:]) @ y[:n_train]
    np.testing.assert_allclose(actual, expected)
    assert sum(batch_sizes) == n_queries
    assert len(batch_sizes) > 1 or n_queries < 777 or metric == "cosine"
