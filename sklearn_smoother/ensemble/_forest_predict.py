"""Fast prediction for scikit-learn forests. Users may modify the trees, so nothing is cached."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.tree import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreeClassifier,
    ExtraTreeRegressor,
)
from sklearn.utils import assert_all_finite

from .._adapters.sklearn.categorical_input import CategoricalValidator
from .._adapters.sklearn.tree_schema import (
    describe_unknown_preprocessing,
    describe_unknown_state,
    get_preprocessor,
)
from .._adapters.sklearn.trees import SklearnTrees, make_node_count_error, make_tree_structure_error
from .._native import gather_scatter
from .._native.layout import Float64Array, Int32Array, Int64Array
from .._native.sklearn_tree import NOT_A_TREE, NodeParser
from .._utils.cost_model import (
    PACK_NODE_COST_NS,
    PACK_TREE_COST_NS,
    TASK_COST_NS,
    TRAVERSAL_COST_NS,
    UNPACKED_TRAVERSAL_COST_NS,
)
from .._utils.input_validators import ArrayValidator
from .._utils.parallel import ExecutionContext, split_into_batches, split_range
from .._utils.types import Matrix, MatrixLike

_SUPPORTED_TREE_TYPES = (
    DecisionTreeRegressor,
    DecisionTreeClassifier,
    ExtraTreeRegressor,
    ExtraTreeClassifier,
)
# Maximum number of elements in one block of sparse rows that is converted to a dense array.
_MAX_DENSE_ELEMENTS = 2**20
# Small trees are packed and traversed in groups, with n_trees * n_rows at most this value.
_MAX_GROUP_TRAVERSALS = 2**14


def average_leaf_values(forest: Any, X: MatrixLike) -> Float64Array | None:
    """Return the mean leaf value over the trees, of shape (n_rows, n_outputs * n_classes).

    The summation order is that of scikit-learn. Return None if the forest or one of its trees uses
    a feature that only scikit-learn's `predict` supports.
    """
    if not forest.estimators_:
        raise ValueError(
            "estimators_ is empty, but predict requires at least 1 tree. Call fit again."
        )
    n_features, n_outputs = forest.n_features_in_, forest.n_outputs_
    n_classes = getattr(forest, "n_classes_", 1)
    n_classes = max(n_classes) if isinstance(n_classes, list) else int(n_classes)
    tree_states: list[dict[str, Any]] = []
    n_nodes = 0
    for estimator in forest.estimators_:
        if (
            type(estimator) not in _SUPPORTED_TREE_TYPES
            or (tree := getattr(estimator, "tree_", None)) is None
        ):
            return None
        if (
            tree.n_features != n_features
            or tree.n_outputs != n_outputs
            or tree.max_n_classes != n_classes
            or get_preprocessor(estimator) is not None
        ):
            return None
        if not 0 < (node_count := tree.node_count) <= tree.capacity:
            raise make_node_count_error(len(tree_states), tree)
        tree_states.append(tree.__getstate__())
        n_nodes += node_count

    if (
        describe_unknown_state(tree_states[0])
        or describe_unknown_preprocessing(forest)
        or describe_unknown_preprocessing(forest.estimators_[0])
    ):
        return None

    encoder = None
    if get_preprocessor(forest) is not None:
        if sparse.issparse(X):
            return None  # scikit-learn's `predict` raises the error for sparse X.
        encoder = CategoricalValidator(forest, allow_nan=True)
    X_validated, value_width = _validate_input(forest, X, encoder), n_outputs * n_classes
    saved_cost_ns = (
        X_validated.shape[0] * len(tree_states) * (UNPACKED_TRAVERSAL_COST_NS - TRAVERSAL_COST_NS)
    )
    if sparse.issparse(X_validated):
        saved_cost_ns += X_validated.shape[0] * n_features
    packing_cost_ns = (
        n_nodes * (PACK_NODE_COST_NS + value_width) + len(tree_states) * PACK_TREE_COST_NS
    )
    with ExecutionContext(forest.n_jobs) as context:
        sums = (
            _sum_packed_trees(forest, X_validated, encoder, context)
            if saved_cost_ns > packing_cost_ns
            else None
        )
        if sums is None:
            sums = _sum_unpacked_trees(tree_states, X_validated, value_width, context)
    return None if sums is None else np.divide(sums, len(tree_states), out=sums)


def _validate_input(forest: Any, X: MatrixLike, encoder: CategoricalValidator | None) -> Matrix:
    X_validated = (encoder or ArrayValidator(forest, np.float32, allow_nan=True))(X)
    # `_support_missing_values` costs more than a single-row prediction, so test `has_nan` first.
    has_nan = not sparse.issparse(X_validated) and np.isnan(X_validated.min())
    if has_nan and not forest.estimators_[0]._support_missing_values(X_validated):
        assert_all_finite(X_validated, estimator_name=type(forest).__name__, input_name="X")
    return X_validated


def _sum_unpacked_trees(
    tree_states: list[dict[str, Any]], X: Matrix, value_width: int, context: ExecutionContext
) -> Float64Array | None:
    """Sum the leaf values over the trees, or return None if a row reaches an unknown split type."""
    node_parser = NodeParser(tree_states, value_width)
    sums = np.zeros((X.shape[0], value_width))

    def accumulate_block(rows: slice) -> bool:
        block = X[rows] if isinstance(X, np.ndarray) else X[rows].toarray()
        status, tree_index = node_parser.add_leaf_values(
            np.require(block, np.float32, ["C", "A"]), sums[rows]
        )
        if status == NOT_A_TREE:
            node_count = tree_states[tree_index]["node_count"]
            raise make_tree_structure_error(tree_index, node_count, X.shape[1])
        return not status

    row_cost_ns = len(tree_states) * UNPACKED_TRAVERSAL_COST_NS
    block_size = min(TASK_COST_NS / row_cost_ns, _MAX_DENSE_ELEMENTS / X.shape[1])
    return (
        sums
        if all(
            context.map_tasks(
                accumulate_block, split_range(len(sums), block_size), len(sums) * row_cost_ns
            )
        )
        else None
    )


def _sum_packed_trees(
    forest: Any, X: Matrix, encoder: CategoricalValidator | None, context: ExecutionContext
) -> Float64Array | None:
    """Pack the trees and sum their leaf values.

    Return None if a modified tree cannot be packed, for example because a node has two parents.
    """
    sklearn_trees = SklearnTrees(forest, forest.estimators_, encoder)
    leaf_predictor = sklearn_trees.allocate_leaf_predictor()
    leaf_values = np.empty((leaf_predictor.n_leaves, sklearn_trees.values_per_node))
    packing_cost_ns = 2 * PACK_NODE_COST_NS * leaf_predictor.n_leaves

    def pack_trees(tree_slice: slice) -> Int64Array:
        return sklearn_trees.pack_reachable_nodes(leaf_predictor, tree_slice, leaf_values)[0]

    if not leaf_predictor.is_traversal_per_tree(X):
        batches = split_into_batches(leaf_predictor.n_trees, packing_cost_ns)
        leaf_counts = np.concatenate(list(context.map_tasks(pack_trees, batches, packing_cost_ns)))
        # `leaf_predictor` was allocated from the node counts before any pruning, and assumes that
        # at least one tree has a split.
        is_traversable = leaf_counts.min() > 0 and leaf_counts.max() > 1
        return leaf_predictor.sum_leaf_values(X, leaf_values, context) if is_traversable else None

    # Traverse each group directly after packing, while its nodes are still in the CPU cache.
    predict_tree_leaves = leaf_predictor.make_tree_predictor(X, context)
    rows = np.arange(X.shape[0], dtype=np.int32)

    def pack_and_predict_leaves(tree_slice: slice) -> Int32Array | None:
        if pack_trees(tree_slice).min() < 0:
            return None
        leaves = np.empty((tree_slice.stop - tree_slice.start, len(rows)), dtype=np.int32)
        for tree_index, tree_leaves in enumerate(leaves, tree_slice.start):
            predict_tree_leaves(tree_index, rows, tree_leaves)
        return leaves

    sums = np.zeros((len(rows), sklearn_trees.values_per_node))
    cost_ns = packing_cost_ns + len(rows) * leaf_predictor.n_trees * TRAVERSAL_COST_NS
    tree_groups = split_range(leaf_predictor.n_trees, _MAX_GROUP_TRAVERSALS / len(rows))
    for leaves in context.map_tasks(pack_and_predict_leaves, tree_groups, cost_ns):
        if leaves is None:
            return None
        gather_scatter.gather_leaf_values(leaves, 0, leaf_values, sums)
    return sums
