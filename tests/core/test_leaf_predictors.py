"""Tests of the tree traversal and gather/scatter kernels against scikit-learn and NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.ensemble import RandomForestRegressor
from sklearn.tree import ExtraTreeRegressor

from sklearn_smoother import Smoother
from sklearn_smoother._core.predictors import packed
from sklearn_smoother._core.predictors.base import compute_offsets
from sklearn_smoother._core.predictors.packed import PackedLeafPredictor
from sklearn_smoother._native import binned_traversal, gather_scatter
from sklearn_smoother._native.layout import SPLIT_DTYPE
from sklearn_smoother._utils.parallel import ExecutionContext

import oracle


@pytest.fixture
def binned_kernel_calls(monkeypatch):
    """Set a high node traversal cost, and record calls of the kernel that evaluates all splits."""
    calls, original_route = [], binned_traversal.predict_leaves
    monkeypatch.setattr(packed, "SMALL_TREE_TRAVERSAL_COST_NS", 1e9)
    monkeypatch.setattr(
        binned_traversal, "predict_leaves", lambda *args: calls.append(original_route(*args))
    )
    return calls


def make_random_trees(leaf_counts, thresholds, n_columns, rng):
    """Return the splits, roots and leaf offsets of random trees with shuffled leaf indices."""
    splits, leaf_offsets = [], compute_offsets(leaf_counts)

    def build_subtree(leaves):
        if len(leaves) == 1:
            return ~leaves[0]
        split_index, left_count = len(splits), rng.choice([1, rng.integers(1, len(leaves))])
        splits.append(None)
        children = build_subtree(leaves[:left_count]), build_subtree(leaves[left_count:])
        splits[split_index] = children, rng.integers(2 * n_columns), rng.choice(thresholds)
        return split_index

    roots = [
        build_subtree(start + rng.permutation(size))
        for start, size in zip(leaf_offsets, leaf_counts, strict=False)
    ]
    return (
        np.array([*splits, ((0, 0), 0, 0)], dtype=SPLIT_DTYPE),
        np.array(roots, dtype=np.int32),
        leaf_offsets,
    )


def predict_reference_leaves(splits, roots, X):
    node_indices = np.repeat(roots[:, None], len(X), axis=1)
    while (node_indices >= 0).any():
        split = splits[np.maximum(node_indices, 0)]
        x = X[np.arange(len(X)), split["feature"] // 2]
        right_mask = np.where(np.isnan(x), split["feature"] % 2, x > split["threshold"])
        node_indices = np.where(
            node_indices < 0,
            node_indices,
            np.where(right_mask, split["child"][..., 1], split["child"][..., 0]),
        )
    return ~node_indices


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("input_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("leaf_counts", [[2], [1, 8, 1, 31, 3], [256] * 9, [5, 257]])
def test_binned_traversal_matches_reference(
    binned_kernel_calls, leaf_counts, dtype, input_dtype, missing_fraction
):
    rng = np.random.default_rng(0)
    # Feature values equal thresholds, and the largest trees need several bin tables per column.
    values = np.r_[rng.normal(size=600), [0.0, -0.0, np.inf, -np.inf] * 10]
    splits, roots, leaf_offsets = make_random_trees(leaf_counts, values, 3, rng)
    leaf_predictor = PackedLeafPredictor.from_splits(splits, roots, leaf_offsets, dtype)
    X = rng.choice(values, (1100, 3)).astype(input_dtype)
    X[rng.random(X.shape) < missing_fraction] = np.nan
    expected = predict_reference_leaves(splits, roots, X.astype(dtype))
    for rows in (slice(None), slice(1), slice(256), slice(None, None, -2)):
        assert_array_equal(
            leaf_predictor.predict_leaves(X[rows], ExecutionContext()), expected[:, rows]
        )
    assert_array_equal(
        leaf_predictor.predict_leaves(np.asfortranarray(X), ExecutionContext(), slice(1, 4)),
        expected[1:4],
    )
    rows, actual = np.arange(0, 1100, 3, dtype=np.int32), np.empty(367, dtype=np.int32)
    leaf_predictor.make_tree_predictor(X, ExecutionContext())(len(leaf_counts) - 1, rows, actual)
    assert_array_equal(actual, expected[-1, rows])
    assert bool(binned_kernel_calls) == (max(leaf_counts) <= 256)


def test_shallow_forest_uses_binned_traversal(binned_kernel_calls):
    rng = np.random.default_rng(0)
    X, y = rng.integers(50, size=(300, 4)), rng.normal(size=300)
    for model in (RandomForestRegressor(9, max_depth=4), ExtraTreeRegressor(max_depth=4)):
        binned_kernel_calls.clear()
        smoother = Smoother(model.set_params(random_state=0).fit(X, y), X, y)
        assert binned_kernel_calls
        assert_allclose(smoother.matrix().toarray(), oracle.compute_smoother_matrix(model, X, X, y))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 19])
def test_gather_and_scatter_match_numpy(width, order):
    rng = np.random.default_rng(0)
    leaf_table = rng.integers(7, 40, size=(11, 2200), dtype=np.int32)
    leaf_table[1, 1500::3] = leaf_table[9, 1500::2] = -1
    leaf_table = np.asarray(leaf_table, order=order)[:, 50:]
    leaf_values, row_values = rng.normal(size=(33, width)), rng.normal(size=(2150, width))
    expected_gather, expected_scatter = row_values.copy(), leaf_values.copy()
    for leaves in leaf_table:
        valid_mask = leaves >= 0
        expected_gather[valid_mask] += leaf_values[leaves[valid_mask] - 7]
    # Trees in a model have disjoint leaves. Here they share leaves, which affects only rounding.
    np.add.at(
        expected_scatter,
        leaf_table[leaf_table >= 0] - 7,
        row_values[np.nonzero(leaf_table >= 0)[1]],
    )
    gather_scatter.gather_leaf_values(leaf_table, 7, leaf_values, out := row_values.copy())
    assert_array_equal(out, expected_gather)
    gather_scatter.scatter_to_leaves(leaf_table, 7, row_values, out := leaf_values.copy())
    assert_allclose(out, expected_scatter, atol=1e-12)


@pytest.mark.parametrize("density", [0.01, 0.1, 1])
def test_sparse_traversal_matches_dense_reference(density):
    rng = np.random.default_rng(0)
    values = np.array([-2, -1, -0.0, 0, 1e-45, 0.5, 1, 2], dtype=np.float32)
    splits, roots, leaf_offsets = make_random_trees([1, 2, 90, 300], values, 30, rng)
    leaf_predictor = PackedLeafPredictor.from_splits(splits, roots, leaf_offsets, np.float32)
    X = sparse.random_array((500, 30), density=density, format="csr", random_state=rng)
    X.data = rng.choice(values, X.nnz)
    expected = predict_reference_leaves(splits, roots, X.toarray())
    assert_array_equal(leaf_predictor.predict_leaves(X, ExecutionContext()), expected)
    assert_array_equal(leaf_predictor.predict_leaves(X[:1], ExecutionContext()), expected[:, :1])
