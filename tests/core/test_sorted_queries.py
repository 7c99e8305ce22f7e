"""Tests that sorting a forest's queries by leaf does not change any result."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import RandomForestRegressor

from sklearn_smoother import Smoother
from sklearn_smoother._core.base import Query
from sklearn_smoother._core.forest import operator
from sklearn_smoother._core.forest.operator import ForestOperator

import oracle

RNG = np.random.default_rng(0)
X, X_test = RNG.random((12_000, 3)), RNG.random((5000, 3))
y = X[:, 0] + RNG.normal(0, 0.1, len(X))


@pytest.fixture(scope="module")
def model():
    return RandomForestRegressor(20, min_samples_leaf=20, max_features=1, random_state=0).fit(X, y)


@pytest.fixture
def sorted_query_sizes(monkeypatch):
    """The row count of each query that was passed to `_argsort_queries`."""
    row_counts, argsort_queries = [], ForestOperator._argsort_queries

    def record_row_count(self, query, context):
        row_counts.append(len(query))
        return argsort_queries(self, query, context)

    monkeypatch.setattr(ForestOperator, "_argsort_queries", record_row_count)
    return row_counts


def compute_unsorted(compute_result):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(operator, "MIN_QUERIES_FOR_SORTING", np.inf)
        return compute_result()


@pytest.mark.filterwarnings("ignore:.*drawn by every tree")
@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize("queries", [X_test, None])
def test_reductions_equal_unsorted_results(model, sorted_query_sizes, queries, n_jobs):
    smoother, oob = Smoother(model, X, y, n_jobs=n_jobs), queries is None

    def compute_reductions():
        return smoother.squared_norms(queries, oob=oob), *smoother.top_k(queries, oob=oob)

    expected_arrays = compute_unsorted(compute_reductions)
    assert not sorted_query_sizes
    for actual, expected in zip(compute_reductions(), expected_arrays, strict=True):
        assert_array_equal(actual, expected)
    assert sorted_query_sizes


def test_reductions_match_oracle(model, sorted_query_sizes, monkeypatch):
    smoother, queries = Smoother(model, X, y), X_test[:300]
    monkeypatch.setattr(smoother._state.operator, "rows_per_block", 128)
    S = oracle.compute_smoother_matrix(model, queries, X, y)
    assert_allclose(smoother.squared_norms(queries), np.square(S).sum(axis=1), rtol=1e-12)
    indices, weights = smoother.top_k(queries, k=5)
    assert sorted_query_sizes == [300, 300]
    assert_allclose(weights, -np.sort(-S)[:, :5], rtol=1e-12)
    assert_allclose(np.take_along_axis(S, indices, axis=1), weights, rtol=1e-12)


@pytest.mark.parametrize("row_count", [100, 200])
def test_top_k_allocates_result_once(model, sorted_query_sizes, row_count):
    smoother = Smoother(model, X, y)
    tracemalloc.start()
    try:
        indices, weights = smoother.top_k(X_test[:row_count], k=10_000)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert bool(sorted_query_sizes) == (row_count >= operator.MIN_QUERIES_FOR_SORTING)
    assert peak_bytes < 1.3 * (indices.nbytes + weights.nbytes)


def test_sorted_queries_are_copied_one_block_at_a_time(model, monkeypatch):
    smoother, copied_row_counts, select_rows = Smoother(model, X, y), [], Query.__getitem__

    def record_row_count(query, row_indexer):
        if not isinstance(row_indexer, slice):
            copied_row_counts.append(len(row_indexer))
        return select_rows(query, row_indexer)

    monkeypatch.setattr(Query, "__getitem__", record_row_count)
    monkeypatch.setattr(smoother._state.operator, "rows_per_block", 1000)
    smoother.top_k(X_test)
    assert copied_row_counts == [1000] * 5
