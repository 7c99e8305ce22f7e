"""Tests of the boosting passes at sizes with many tiles, blocks and panels."""

import tracemalloc
from dataclasses import replace
from functools import cache

import dask.array as da
import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal

from sklearn_smoother import Smoother
from sklearn_smoother._core.boosting import buffers, passes
from sklearn_smoother._core.boosting.recurrence import WorkingWeights
from sklearn_smoother._native import leaf_runs
from sklearn_smoother._smoother import get_smoother_state
from sklearn_smoother._utils import cost_model

from booster_assertions import assert_exact
from cases import record_thread_tasks

pytestmark = pytest.mark.filterwarnings("ignore:.*valid feature names")

MODEL_OPTIONS = {
    "binary": {},
    "bagged": {"subsample": 0.6, "subsample_freq": 1},
    "uint16 buckets": {"num_leaves": 300, "min_child_samples": 3, "n_estimators": 30},
    "tweedie": {"objective": "tweedie"},
    "poisson": {"objective": "poisson"},
    "sample groups": {"objective": "l2", "num_leaves": 4},
    "constant weight tiles": {"objective": "l2", "num_leaves": 200, "n_estimators": 8},
    "multiclass": {"n_estimators": 12},
}


@cache
def fit_booster(name, n_rows=20_011):
    """Return a model with its X_train, y_train and 97 queries, one more than six panels."""
    rng = np.random.default_rng(0)
    X = rng.random((n_rows + 97, 5))
    scores = np.sin(5 * X[:, 0]) + 2 * X[:, 1] * X[:, 2] + rng.normal(0, 0.5, len(X))
    options = {"n_estimators": 60, "n_jobs": 1, "verbose": -1} | MODEL_OPTIONS[name]
    if "objective" in options:
        model, y = LGBMRegressor(**options), scores.clip(0)
    else:
        thresholds = [-0.3, 0.4, 0.9, 1.4] if name == "multiclass" else [1]
        model, y = LGBMClassifier(**options), np.digitize(scores, thresholds)
    return model.fit(X[:n_rows], y[:n_rows]), X[:n_rows], y[:n_rows], X[n_rows:]


def make_class_smoother(name, n_jobs=1):
    model, X, y, queries = fit_booster(name)
    smoother = Smoother(model, X, y, n_jobs=n_jobs)
    return smoother.select(class_label=1) if name == "multiclass" else smoother, queries


def record_pass_widths(monkeypatch):
    """Return a list that records the number of columns of each backward pass."""
    widths, run_pass = [], passes.RecurrenceSolver.run_backward_pass
    monkeypatch.setattr(
        passes.RecurrenceSolver,
        "run_backward_pass",
        lambda *arguments: widths.append(arguments[1].shape[1]) or run_pass(*arguments),
    )
    return widths


@pytest.mark.parametrize("n_rows", [1, 63, 64, 65, 1000])
def test_runs_are_maximal_aligned_ranges(n_rows):
    changes = np.random.default_rng(0).random((3, n_rows)) < [[0], [0.1], [0.9]]
    leaves = (changes.cumsum(axis=1) % 7).astype(np.uint8)
    run_starts = np.empty((3, -(-n_rows // 64)), dtype=np.uint64)
    leaf_runs.find_runs(leaves, run_starts)

    def compute_mask(tile):
        if len(set(tile)) == 1:
            return 1
        middle = len(tile) // 2
        return compute_mask(tile[:middle]) | compute_mask(tile[middle:]) << middle

    tiles = np.pad(leaves, [(0, 0), (0, -n_rows % 64)], mode="edge").reshape(-1, 64)
    assert run_starts.ravel().tolist() == list(map(compute_mask, tiles))


@pytest.mark.parametrize("name", MODEL_OPTIONS)
def test_several_tiles_match_oracle(name, monkeypatch):
    monkeypatch.setattr("sklearn_smoother._core.boosting.recurrence.MAX_COEFFICIENT_ELEMENTS", 0)
    monkeypatch.setattr(cost_model, "MAX_OVERLAPS_PER_ROW", np.inf)
    monkeypatch.setattr(cost_model, "MAX_TREES_PER_BLOCK", 7)
    model, X, y, queries = fit_booster(name, 203)
    assert_exact(model, queries, X, y)


@pytest.mark.parametrize("name", MODEL_OPTIONS)
def test_panels_match_single_columns_and_products(name, monkeypatch):
    if name == "constant weight tiles":
        monkeypatch.setattr(cost_model, "MAX_GROUPED_COST", 0)
    smoother, queries = make_class_smoother(name)
    S = smoother.matrix(queries, dense_output=True)
    schedule = get_smoother_state(smoother).operator.solver._panel_schedule
    assert (schedule.sample_groups is not None) == (name == "sample groups")
    assert len(schedule.block_rounds) > 2 or name == "multiclass"
    assert (schedule.recurrence.buckets.itemsize == 2) == (name == "uint16 buckets")
    for index in (0, 96):
        assert_allclose(smoother.matrix(queries[[index]], dense_output=True), S[[index]], 0, 1e-13)
    V, operator = np.random.default_rng(0).normal(size=(S.shape[1], 19)), smoother.operator(queries)
    assert_allclose(operator @ V, S @ V, 0, 1e-11)
    assert_allclose(operator @ V[:, 0], S @ V[:, 0], 0, 1e-11)
    assert_allclose(operator.T @ V[:97], S.T @ V[:97], 0, 1e-11)


@pytest.mark.parametrize("name", ["binary", "sample groups", "multiclass"])
def test_rows_are_independent_of_threads_and_pass_width(name, monkeypatch):
    smoother, queries = make_class_smoother(name)
    expected = smoother.matrix(queries, dense_output=True)
    smoother, _ = make_class_smoother(name, n_jobs=6)
    tasks, widths = record_thread_tasks(monkeypatch), record_pass_widths(monkeypatch)
    assert_array_equal(smoother.matrix(queries[:81], dense_output=True)[:80], expected[:80])
    assert tasks and sorted(widths) == [16, 16, 16, 16, 17]
    assert_array_equal(smoother.matrix(queries, dense_output=True), expected)


@pytest.mark.parametrize("name", ["binary", "bagged", "tweedie", "poisson"])
def test_incremental_loss_matches_recomputed_weights(name, monkeypatch):
    smoother, queries = make_class_smoother(name)
    weights = get_smoother_state(smoother).operator.recurrence.working_weights
    assert weights.make_incremental_loss(60, True) is not None
    S = smoother.matrix(queries, dense_output=True)
    monkeypatch.setattr(WorkingWeights, "make_incremental_loss", lambda *_: None)
    assert_allclose(smoother.matrix(queries, dense_output=True), S, 0, 1e-13)


def test_incremental_loss_is_skipped_if_exponentials_could_overflow():
    weights = get_smoother_state(
        make_class_smoother("binary")[0]
    ).operator.recurrence.working_weights
    large_weights = replace(weights, bucket_values=1000 * weights.bucket_values)
    assert large_weights.make_incremental_loss(60, True) is None


@pytest.mark.parametrize("max_columns", [16, 32, 48])
def test_passes_respect_max_columns(max_columns):
    for n_columns in range(2, 200):
        pass_slices = passes.split_into_passes(n_columns, max_columns)
        columns = [np.arange(n_columns)[pass_slice] for pass_slice in pass_slices]
        assert_array_equal(np.concatenate(columns), np.arange(n_columns))
        assert all(2 <= len(indices) <= max(max_columns, 17) for indices in columns)


def test_buffers_respect_budget_and_are_freed(monkeypatch):
    monkeypatch.setattr(cost_model, "MAX_PASS_BYTES", 12 * 2**20)
    smoother, queries = make_class_smoother("binary")
    smoother.top_k(queries[:2], 3)
    widths = record_pass_widths(monkeypatch)
    tracemalloc.start()
    smoother.top_k(queries, 3)
    retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert widths == [16, 32, 32, 17]
    # Two blocks of 16 rows of S can exist at once, in addition to the buffers.
    block_bytes = 16 * 8 * smoother.n_train
    assert peak_bytes < cost_model.MAX_PASS_BYTES + 2 * block_bytes and retained_bytes < 2**20
    assert not buffers._POOLS


@pytest.mark.parametrize("rank_by", ["weight", "contribution", "influence"])
def test_explain_shares_a_pass_between_classes(rank_by, monkeypatch):
    monkeypatch.setattr(cost_model, "MAX_PASS_COLUMNS", 48)
    model, X, y, queries = fit_booster("multiclass", 2000)
    smoother, predicted_classes = Smoother(model, X, y), model.predict(queries)
    widths = record_pass_widths(monkeypatch)
    explanation = smoother.explain(queries, rank_by=rank_by)
    assert widths[0] == 32 and (rank_by == "influence" or widths == [32, 32, 33])
    assert_array_equal(explanation.explained_class, predicted_classes)
    assert len(set(predicted_classes)) > 2
    for label in set(predicted_classes):
        query_mask = predicted_classes == label
        expected = smoother.select(class_label=label).explain(queries[query_mask], rank_by=rank_by)
        assert_allclose(explanation.contributions[query_mask], expected.contributions, 0, 1e-12)


@pytest.mark.parametrize("rank_by", ["weight", "influence"])
@pytest.mark.parametrize("uses_dask", [False, True])
def test_average_computes_only_the_predicted_class(uses_dask, rank_by, monkeypatch):
    model, X, y, queries = fit_booster("multiclass", 2000)
    query_weights = 0.001 + (model.predict(queries) == 4)
    label = (query_weights @ model.predict_proba(queries)).argmax()
    smoother, options = Smoother(model, X, y), {"average": query_weights, "rank_by": rank_by}
    expected = smoother.select(class_label=label).explain(queries, **options)
    widths = record_pass_widths(monkeypatch)
    if uses_dask:
        explanation = smoother.explain(da.from_array(queries, (50, 5)), **options).compute()
    else:
        explanation = smoother.explain(queries, **options)
    assert widths == [1] * (1 + uses_dask) * (1 + (rank_by == "influence"))
    assert explanation.explained_class == [label]
    assert_allclose(explanation.contributions, expected.contributions, 0, 1e-12)
