"""Parse scikit-learn's fitted trees for leaf prediction and verification."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from ..._core.predictors.base import compute_leaf_starts
from ..._core.predictors.categories import CategorySets
from ..._core.predictors.packed import PackedLeafPredictor
from ..._native import tree_traversal
from ..._native.layout import (
    COUNT_COLUMN,
    FIRST_SUM_COLUMN,
    WEIGHT_COLUMN,
    Array,
    Float64Array,
    Int64Array,
)
from ..._native.sklearn_tree import STORED_LEAF_DTYPE, UNKNOWN_SPLIT, NodeParser
from ..._utils.diagnosis import LeafMismatch, Quantity, iter_data_causes
from ..._utils.errors import UnsupportedModelError, make_mismatch_error
from ..._utils.parallel import ExecutionContext, split_into_batches
from ..versions import raise_unknown_structure
from .categorical_input import CategoricalValidator
from .tree_schema import describe_unknown_state

# The number of bits in a node's `left_cat_bitset`.
_MAX_BITSET_CATEGORIES = 256


def make_corrupted_tree_error(tree_index: int, mismatch: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Tree {tree_index} is corrupted or was modified after fit: {mismatch}. Refit the model."
    )


def make_node_count_error(tree_index: int, tree: Any) -> UnsupportedModelError:
    return make_corrupted_tree_error(
        tree_index, f"node_count={tree.node_count}, expected 1 to capacity={tree.capacity}"
    )


def make_tree_structure_error(
    tree_index: int, node_count: int, feature_count: int
) -> UnsupportedModelError:
    return make_corrupted_tree_error(
        tree_index,
        "children_left, children_right and feature do not form a single binary tree with "
        f"node_count={node_count} over {feature_count} features",
    )


class SklearnTrees:
    """Views of the node arrays of an ensemble's trees."""

    def __init__(
        self, model: Any, trees: Sequence[Any], encoder: CategoricalValidator | None = None
    ) -> None:
        """If `encoder` is not None, the leaf predictor expects rows that `encoder` has encoded."""
        self._model = model
        self._encoder = encoder
        self._is_bagging = hasattr(model, "estimators_features_")
        self._states: list[dict[str, Any]] = []
        for tree_index, estimator in enumerate(trees):
            tree = estimator.tree_
            if not 0 < tree.node_count <= tree.capacity:
                raise make_node_count_error(tree_index, tree)
            self._states.append(state := tree.__getstate__())
            if not tree_index:
                if description := describe_unknown_state(state):
                    raise_unknown_structure(model, description)
                self.values_per_node: int = state["values"][0].size
            if state["values"].size != tree.node_count * self.values_per_node:
                raise make_corrupted_tree_error(
                    tree_index,
                    f"tree_.value has {state['values'][0].size} entries per node, expected "
                    f"{self.values_per_node} as in tree 0",
                )
        self._node_counts = np.array([state["node_count"] for state in self._states])
        self._leaf_starts = compute_leaf_starts(self._node_counts // 2 + 1)
        # For each tree, the column of X that each of its features reads.
        self.tree_columns = self._resolve_tree_columns()
        self._node_parser = NodeParser(self._states, self.values_per_node, self.tree_columns)

    def _resolve_tree_columns(self) -> list[Array]:
        n_trees = len(self._states)
        if self._encoder is not None and self._encoder.tree_columns is not None:
            return self._encoder.tree_columns[:n_trees]
        all_columns = np.arange(self._model.n_features_in_, dtype=np.uint32)
        if not self._is_bagging:
            return [all_columns] * n_trees
        # In a bagging model, each tree is fitted on a separate subset of the columns.
        return [all_columns[columns] for columns in self._model.estimators_features_[:n_trees]]

    def get_root_sample_counts(self) -> Int64Array:
        return np.array([state["nodes"]["n_node_samples"].item(0) for state in self._states])

    def allocate_leaf_predictor(self, dtype: type = np.float32) -> PackedLeafPredictor:
        leaf_starts, category_sets = self._leaf_starts, None
        if self._encoder is not None:
            category_counts = self._encoder.count_categories()
            category_sets = CategorySets.allocate_bitsets(
                category_counts, leaf_starts[-1], _MAX_BITSET_CATEGORIES
            )
        return PackedLeafPredictor(leaf_starts[:-1], leaf_starts, leaf_starts, dtype, category_sets)

    def _allocate_stored_leaves(self, tree_slice: slice) -> Array:
        n_leaves = self._leaf_starts[tree_slice.stop] - self._leaf_starts[tree_slice.start]
        return np.empty(n_leaves, dtype=STORED_LEAF_DTYPE)

    def pack_reachable_nodes(
        self,
        leaf_predictor: PackedLeafPredictor,
        tree_slice: slice,
        leaf_values: Float64Array | None = None,
    ) -> tuple[Int64Array, Array]:
        """Pack the trees of `tree_slice` into `leaf_predictor`, omitting pruned nodes.

        Write the leaf values to `leaf_values` unless it is None. Return each tree's leaf count, or
        the negative error code NOT_A_TREE or UNKNOWN_SPLIT, and the stored leaves.
        """
        stored_leaves = self._allocate_stored_leaves(tree_slice)
        leaf_counts = self._node_parser.pack_trees(
            tree_slice.start,
            tree_slice.stop,
            leaf_predictor,
            leaf_predictor.tree_table[:, tree_traversal.BITSET_COLUMNS],
            stored_leaves,
            leaf_values,
        )
        return leaf_counts, stored_leaves

    def pack_trees(self, leaf_predictor: PackedLeafPredictor, tree_slice: slice) -> Array:
        """Pack the trees of `tree_slice`, rejecting unreachable nodes, and return their leaves."""
        leaf_counts, stored_leaves = self.pack_reachable_nodes(leaf_predictor, tree_slice)
        node_counts = self._node_counts[tree_slice].tolist()
        for tree_index, (leaf_count, node_count) in enumerate(
            zip(leaf_counts.tolist(), node_counts, strict=True), tree_slice.start
        ):
            if leaf_count == UNKNOWN_SPLIT:
                split_kinds = np.unique(self._states[tree_index]["nodes"]["split_kind"]).tolist()
                raise_unknown_structure(
                    self._model,
                    f"a split in tree {tree_index} (with split_kind values {split_kinds}) that is "
                    "neither a threshold on a numeric column nor a bitset or hash on a categorical "
                    "one",
                )
            if 2 * leaf_count - 1 != node_count:
                feature_count = len(self.tree_columns[tree_index])
                raise make_tree_structure_error(tree_index, node_count, feature_count)
        return stored_leaves

    def build_leaf_predictor(
        self, context: ExecutionContext, dtype: type = np.float32
    ) -> PackedLeafPredictor:
        leaf_predictor = self.allocate_leaf_predictor(dtype)
        cost_ns = 15 * leaf_predictor.n_leaves
        context.run_tasks(
            lambda tree_slice: self.pack_trees(leaf_predictor, tree_slice),
            split_into_batches(leaf_predictor.n_trees, cost_ns),
            cost_ns,
        )
        return leaf_predictor

    def read_stored_leaves(self, tree_slice: slice) -> Array:
        """Return the leaves of the trees of `tree_slice`, as `pack_trees` does."""
        stored_leaves = self._allocate_stored_leaves(tree_slice)
        n_leaves = self._node_parser.read_leaves(tree_slice.start, tree_slice.stop, stored_leaves)
        return stored_leaves[:n_leaves]

    def _get_leaf_slice(self, tree_slice: slice, tree_index: int) -> slice:
        """Return the range of one tree's leaves within the leaves of `tree_slice`."""
        first_leaf = self._leaf_starts[tree_slice.start]
        return slice(*self._leaf_starts[tree_index : tree_index + 2] - first_leaf)

    def verify_trees(
        self,
        tree_slice: slice,
        stored_leaves: Array,
        leaf_stats: Float64Array,
        label_magnitude: float = 0,
    ) -> None:
        if self._is_bagging:
            leaf_stats = leaf_stats.copy()
            for tree_index in range(tree_slice.start, tree_slice.stop):
                tree_stats = leaf_stats[self._get_leaf_slice(tree_slice, tree_index)]
                root_sample_count = self._states[tree_index]["nodes"]["n_node_samples"][0]
                if tree_stats[:, COUNT_COLUMN].sum() < root_sample_count:
                    # Under metadata routing, bagging duplicates rows instead of weighting them.
                    tree_stats[:, COUNT_COLUMN] = tree_stats[:, WEIGHT_COLUMN]
        if mismatch_location := self._node_parser.find_first_mismatch(
            tree_slice.start, tree_slice.stop, stored_leaves, leaf_stats, label_magnitude
        ):
            tree_index, statistic_index = mismatch_location
            leaf_slice = self._get_leaf_slice(tree_slice, tree_index)
            mismatch = self._find_leaf_mismatch(
                tree_index, stored_leaves[leaf_slice], leaf_stats[leaf_slice], statistic_index
            )
            causes = iter_data_causes(
                mismatch, has_classes=is_classifier(self._model), weights_select_rows=True
            )
            raise make_mismatch_error(mismatch, causes)

    def _find_leaf_mismatch(
        self, tree_index: int, stored_leaves: Array, leaf_stats: Float64Array, statistic_index: int
    ) -> LeafMismatch:
        """Find the leaf with the largest mismatch in column `statistic_index` of `leaf_stats`."""
        if statistic_index == FIRST_SUM_COLUMN:
            node_values = self._states[tree_index]["values"].reshape(-1, self.values_per_node)
            quantity, stored_values = Quantity.VALUE, node_values[stored_leaves["node"]]
            weight_sums = leaf_stats[:, WEIGHT_COLUMN, None]
            recomputed_values = np.divide(
                leaf_stats[:, FIRST_SUM_COLUMN:],
                weight_sums,
                out=stored_values.copy(),
                where=weight_sums > 0,
            )
        else:
            quantity = Quantity.ROW_COUNT if statistic_index == COUNT_COLUMN else Quantity.WEIGHT
            field_name = "n_samples" if statistic_index == COUNT_COLUMN else "weighted_n_samples"
            stored_values = stored_leaves[field_name][:, None]
            recomputed_values = leaf_stats[:, statistic_index, None]
        max_error_index = np.unravel_index(
            np.abs(stored_values - recomputed_values).argmax(), stored_values.shape
        )
        tree_sums = float(stored_values.sum()), float(recomputed_values.sum())
        return LeafMismatch(
            quantity=quantity,
            tree=tree_index,
            leaf=int(max_error_index[0]),
            stored=stored_values[max_error_index],
            recomputed=recomputed_values[max_error_index],
            tree_sums=None
            if statistic_index == FIRST_SUM_COLUMN or np.isclose(*tree_sums, 1e-12, 0)
            else tree_sums,
            # A later tree can be the first to sample an incorrect label, so `is_late` applies only
            # to row counts and weights.
            is_late=tree_index > 0 and statistic_index != FIRST_SUM_COLUMN,
            counts_match=statistic_index != COUNT_COLUMN,
        )
