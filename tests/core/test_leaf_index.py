"""Tests that every algorithm on a forest's leaf index matches the dense smoother matrix."""

import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from sklearn_smoother import (
    CenteredForestRegressor,
    KernelForestRegressor,
    Smoother,
    UnsupportedModelError,
)
from sklearn_smoother._core.forest import norms, operator
from sklearn_smoother._core.forest.row_accumulator import RowAccumulator
from sklearn_smoother._native import leaf_matmul, leaf_members, sampling
from sklearn_smoother._native import leaf_overlaps as kernels
from sklearn_smoother._native.sklearn_tree import NodeParser
from sklearn_smoother._utils import parallel

import oracle

RNG = np.random.default_rng(0)
X, X_test = RNG.random((400, 3)), RNG.random((150, 3))
WEIGHTS = RNG.choice([0, 0.5, 3], size=400)
# Half of the rows have label 0, so each tree has a few large leaves and many single-row leaves.
y = np.where(X[:, 0] < 0.5, 0, RNG.normal(size=400))


def record_calls(monkeypatch, owner, attribute_name):
    calls, original_function = [], getattr(owner, attribute_name)

    def record_call(*args, **kwargs):
        calls.append(args)
        return original_function(*args, **kwargs)

    monkeypatch.setattr(owner, attribute_name, record_call)
    return calls


@pytest.fixture(params=["members", "overlaps", "both"])
def norm_algorithm(request, monkeypatch):
    """Force a norm algorithm, with several tree groups and blocks, and assert that it was used."""
    cost_ns = {"members": 1e9, "overlaps": 1e-9, "both": 2}[request.param]
    monkeypatch.setattr(norms, "OVERLAP_COST_NS", cost_ns)
    monkeypatch.setattr(norms, "_GROUP_SIZE_BOUNDS", (1, 6))
    for name in ("MEMBER_INDEXING_COST_NS", "OVERLAP_CALL_COST_NS", "_MIN_LEAF_TABLE_ELEMENTS"):
        monkeypatch.setattr(norms, name, 1e-9)
    pairwise_calls = record_calls(monkeypatch, kernels, "compute_norm_increments")
    yield request.param
    assert bool(pairwise_calls) == (request.param != "members")


@pytest.mark.filterwarnings("ignore:.*drawn by every tree")
@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("options", [{}, {"max_samples": 120}, {"max_depth": 3}])
def test_norms_match_oracle(norm_algorithm, options, weights, monkeypatch):
    model = RandomForestRegressor(17, max_features=2, random_state=0, **options)
    smoother = Smoother(model.fit(X, y, weights), X, y, sample_weight=weights)
    queries = np.r_[X_test, X]
    accumulator_calls = record_calls(monkeypatch, RowAccumulator, "iter_row_blocks")
    per_tree_data = oracle.iter_tree_data(model, queries, X, y, weights)
    cumulative_matrices = np.cumsum(
        [oracle.compute_tree_rows(*tree_data[:3]) for tree_data in per_tree_data], axis=0
    )
    norms = np.square(cumulative_matrices / np.arange(1, 18)[:, None, None]).sum(axis=2)
    assert_allclose(smoother.squared_norms(queries), norms[-1], rtol=1e-12)
    if not options:
        assert bool(accumulator_calls) == (norm_algorithm != "overlaps")
    assert_allclose(smoother.staged_effective_parameters(queries), 400 * norms.mean(axis=1))
    norms = np.square(oracle.compute_oob_smoother_matrix(model, X, y, weights)).sum(axis=1)
    assert_allclose(smoother.squared_norms(oob=True), np.where(norms, norms, np.nan), rtol=1e-12)


@pytest.mark.parametrize("aggregation", ["mean", "void_free", "kernel"])
def test_norms_with_weighted_and_empty_leaves(norm_algorithm, aggregation):
    model = CenteredForestRegressor(9, depth=5, aggregation=aggregation, random_state=0)
    smoother = model.fit(X**6, y).smoother_
    S = smoother.matrix(X_test, dense_output=True)
    assert_allclose(smoother.squared_norms(X_test), np.square(S).sum(axis=1), rtol=1e-12)


def test_out_of_bag_norms_with_weighted_leaves(norm_algorithm):
    model = KernelForestRegressor(RandomForestRegressor(30, random_state=0)).fit(X, y)
    S = model.smoother_.matrix(oob=True, dense_output=True)
    assert_allclose(model.smoother_.squared_norms(oob=True), np.square(S).sum(axis=1), rtol=1e-12)


def test_rare_class_uses_pairwise_norms_for_large_batches_and_is_deterministic(monkeypatch):
    X_train = RNG.random((5000, 2))
    labels = X_train[:, 0] > 0.99
    model = RandomForestClassifier(8, random_state=0).fit(X_train, labels)
    monkeypatch.setattr(parallel, "MIN_PARALLEL_COST_NS", 0)
    serial_smoother, threaded_smoother = (
        Smoother(model, X_train, labels, n_jobs=n_jobs) for n_jobs in (1, 3)
    )
    pairwise_calls = record_calls(monkeypatch, kernels, "compute_norm_increments")
    small_batch_norms = serial_smoother.squared_norms(X_train[:2])
    assert not pairwise_calls
    norms = serial_smoother.squared_norms()
    assert len(pairwise_calls) == 8
    assert_allclose(norms[:2], small_batch_norms)
    assert_array_equal(threaded_smoother.squared_norms(), norms)
    monkeypatch.setattr(parallel, "BATCH_COST_NS", 0)
    assert_array_equal(
        Smoother(model, X_train, labels, n_jobs=3).leverage(), serial_smoother.leverage()
    )


@pytest.mark.parametrize("uses_row_algorithm", [False, True])
def test_matmul_algorithms_match_oracle(uses_row_algorithm, monkeypatch):
    monkeypatch.setattr(
        operator, "ROW_MATMUL_CALL_COST_NS", -np.inf if uses_row_algorithm else np.inf
    )
    leaf_matmul_calls = record_calls(monkeypatch, leaf_matmul, "multiply_leaf_matrix")
    model = RandomForestRegressor(5, random_state=0).fit(X, y)
    linear_operator, S = (
        Smoother(model, X).operator(X_test),
        oracle.compute_smoother_matrix(model, X_test, X, y),
    )
    assert_allclose(linear_operator @ X, S @ X)
    assert_allclose(linear_operator.T @ X_test, S.T @ X_test)
    assert len(leaf_matmul_calls) == (0 if uses_row_algorithm else 2)


@pytest.mark.parametrize("query_offset", [0, 0.5])
def test_in_place_matrix_grows_beyond_initial_capacity(query_offset):
    # Rows of S have far more nonzeros than a typical row at query_offset=0, and fewer at 0.5.
    queries = X_test * [0.5, 1, 1] + [query_offset, 0, 0]
    model = RandomForestRegressor(2, random_state=0).fit(X, y)
    S, S_threaded = (Smoother(model, X, n_jobs=n_jobs).matrix(queries) for n_jobs in (1, 2))
    assert_allclose(S.toarray(), oracle.compute_smoother_matrix(model, queries, X, y))
    for name in ("indptr", "indices", "data"):
        assert_array_equal(getattr(S, name), getattr(S_threaded, name))


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_sigint_interrupts_indexing_within_few_trees(n_jobs, monkeypatch):
    X_train = RNG.random((70_000, 1))
    model = RandomForestRegressor(40, max_samples=9, random_state=0).fit(X_train, X_train[:, 0])
    list_members_calls = record_calls(monkeypatch, leaf_members, "index_leaf_members")
    monkeypatch.setattr(
        leaf_members, "add_row_weights", lambda *_: signal.raise_signal(signal.SIGINT)
    )
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        Smoother(model, X_train, n_jobs=n_jobs)
    signal.signal(signal.SIGINT, previous_handler)
    assert 0 < len(list_members_calls) <= 2 * n_jobs + 1


def test_bootstrap_counts_above_255_match_oracle(monkeypatch):
    # Before scikit-learn 1.9, max_samples could not exceed the number of rows.
    pytest.importorskip("sklearn", minversion="1.9")
    X_train, labels = X[:4], np.arange(4.0)
    model = RandomForestRegressor(3, max_samples=2000, max_depth=1, random_state=0)
    model.fit(X_train, labels)
    draw_calls = record_calls(monkeypatch, sampling, "count_uniform_draws")
    S = Smoother(model, X_train, labels).matrix(X_test, dense_output=True)
    assert [counts.dtype for *_, counts in draw_calls] == ["u1", "f8", "f8", "f8"]
    assert_allclose(S, oracle.compute_smoother_matrix(model, X_test, X_train, labels))


@pytest.mark.parametrize("max_depth", [3, None])
@pytest.mark.parametrize("field_name", ["n_node_samples", "weighted_n_node_samples", "value"])
def test_modified_leaf_is_located_within_tree_group(field_name, max_depth):
    # Shallow trees are packed before indexing, and deep trees one group at a time.
    model = RandomForestRegressor(120, max_depth=max_depth, random_state=0).fit(X, y)
    tree = model.estimators_[57].tree_
    getattr(tree, field_name)[-1] += 1
    with pytest.raises(ValueError, match=f"tree 57, leaf {tree.n_leaves - 1} "):
        Smoother(model, X, y)


@pytest.mark.parametrize("seed", [-1, 2**32, np.int64(-1), np.uint64(2**32), None])
def test_invalid_tree_seed_raises(seed):
    model = RandomForestRegressor(3, random_state=0).fit(X, y)
    model.estimators_[1].random_state = seed
    with pytest.raises(UnsupportedModelError, match=r"estimators_\[1\]\.random_state is .*2\*\*32"):
        Smoother(model, X, y)


def test_node_parser_rejects_missing_tree_columns():
    model = RandomForestRegressor(3, random_state=0).fit(X, y)
    tree_states = [estimator.tree_.__getstate__() for estimator in model.estimators_]
    with pytest.raises(ValueError, match="tree_columns has 1 entries, expected 3"):
        NodeParser(tree_states, 1, [np.arange(X.shape[1], dtype=np.uint32)])
