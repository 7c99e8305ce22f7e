"""Build a forest with a Cython tree builder, in the input format of `PackedLeafPredictor`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.predictors.base import compute_leaf_starts
from .._core.predictors.packed import PackedLeafPredictor
from .._native import tree_builder
from .._native.layout import SPLIT_DTYPE, Array, Float64Array, Int32Array
from .._utils.memory import require_memory
from .._utils.parallel import ExecutionContext

# (tree_index, rows, sort_keys, nodes, leaves) -> (root, n_nodes, n_leaves)
TreeBuilder = Callable[[int, Int32Array, Float64Array, Array, Float64Array], tuple[int, int, int]]


def build_forest(
    build_tree: TreeBuilder,
    n_trees: int,
    n_rows: int,
    *,
    max_nodes: int,
    max_leaves: int,
    compute_leaf_values: Callable[[int, Float64Array, Float64Array], Float64Array],
    value_width: int,
    context: ExecutionContext,
) -> dict[str, Array]:
    """Build `n_trees` trees, and return their concatenated arrays in a dict.

    `compute_leaf_values(tree_index, label_sums, counts)` must return the leaf values of one tree,
    of shape (n_leaves, value_width).
    """
    n_bytes = n_trees * (max_nodes * SPLIT_DTYPE.itemsize + max_leaves * 8 * value_width)
    require_memory(
        n_bytes, f"A forest of {n_trees:,} trees", "Reduce n_estimators or the tree depth."
    )
    compute_leaf_starts([n_trees * (max_nodes + 1)])
    # Allocate for the worst case: unwritten pages use no physical memory, and `resize` frees them.
    nodes = np.empty(n_trees * max_nodes + 1, dtype=SPLIT_DTYPE)
    leaf_values = np.empty((n_trees * max_leaves, value_width))
    roots = np.empty(n_trees, dtype=np.int32)
    leaf_starts = np.zeros(n_trees + 1, dtype=np.int64)

    def build_single_tree(tree_index: int) -> tuple[int, Array, Float64Array]:
        tree_nodes, leaves = np.empty(max_nodes + 1, dtype=SPLIT_DTYPE), np.empty((max_leaves, 2))
        rows, sort_keys = np.empty((2, n_rows), dtype=np.int32), np.empty((3, n_rows))
        root, n_nodes, n_leaves = build_tree(tree_index, rows, sort_keys, tree_nodes, leaves)
        return root, tree_nodes[:n_nodes], compute_leaf_values(tree_index, *leaves[:n_leaves].T)

    first_node = 0
    built_trees = context.map_tasks(build_single_tree, range(n_trees), 100 * n_trees * n_rows)
    for tree_index, (root, tree_nodes, tree_values) in enumerate(built_trees):
        first_leaf = int(leaf_starts[tree_index])
        leaf_starts[tree_index + 1] = first_leaf + len(tree_values)
        roots[tree_index] = root + (first_node if root >= 0 else -first_leaf)
        tree_builder.renumber_nodes(tree_nodes, first_node, first_leaf, nodes[first_node:])
        leaf_values[first_leaf : leaf_starts[tree_index + 1]] = tree_values
        first_node += len(tree_nodes)
    nodes.resize(first_node + 1, refcheck=False)
    nodes[-1:].view(np.uint8)[:] = 0
    leaf_values.resize((leaf_starts[-1], value_width), refcheck=False)
    return {"nodes": nodes, "roots": roots, "leaf_starts": leaf_starts, "values": leaf_values}


def make_leaf_predictor(forest: dict[str, Any]) -> PackedLeafPredictor:
    return PackedLeafPredictor.from_splits(
        forest["nodes"], forest["roots"], forest["leaf_starts"], np.float64
    )
