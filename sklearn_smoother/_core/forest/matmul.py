"""Products with a forest's S, computed from per-leaf values without forming rows of S."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..._native import gather_scatter, leaf_matmul
from ..._native.layout import BoolArray, Float64Array
from ..._utils.cost_model import (
    LEAF_VALUE_COST_NS,
    MEMBER_VALUE_COST_NS,
    TASK_COST_NS,
    TRAVERSAL_COST_NS,
)
from ..._utils.parallel import ExecutionContext, split_range
from ..base import Query
from ..predictors.base import split_rows_evenly
from .leaf_index import LeafIndex
from .query_leaves import QueryLeafResolver

_MAX_GROUP_ELEMENTS = 2**21


@dataclass(frozen=True)
class LeafMatmul:
    """Matrix products with the rows of S for `query`."""

    leaf_index: LeafIndex
    leaf_resolver: QueryLeafResolver
    query: Query
    context: ExecutionContext

    def estimate_cost_ns(self, n_columns: int) -> float:
        """Estimate the cost of a product with `n_columns` columns, excluding tree traversal."""
        n_values = len(self.leaf_index.leaf_heads) + len(self.query) * self.leaf_index.n_trees
        member_cost_ns = self.leaf_index.n_members * (1 + n_columns / 4) * MEMBER_VALUE_COST_NS
        return n_values * n_columns * LEAF_VALUE_COST_NS + member_cost_ns

    def matmat(self, V: Float64Array) -> Float64Array:
        out = np.zeros((len(self.query), V.shape[1]))
        for tree_slice, leaf_slice in self._iter_tree_groups(V.shape[1]):
            leaf_values = np.zeros((leaf_slice.stop - leaf_slice.start, V.shape[1]))
            leaf_matmul.multiply_leaf_matrix(
                self.leaf_index, tree_slice, V, leaf_values, transpose=False
            )
            self._gather_leaf_values(
                tree_slice, self._apply_leaf_weights(leaf_values, leaf_slice), out
            )
        row_scales, empty_row_mask = self._compute_row_scales()
        out *= row_scales
        if empty_row_mask.any():
            out[empty_row_mask] = V.mean(axis=0)
        return out

    def rmatmat(self, V: Float64Array) -> Float64Array:
        row_scales, empty_row_mask = self._compute_row_scales()
        V_scaled = V * row_scales
        out = np.zeros((self.leaf_index.n_train, V.shape[1]))
        for tree_slice, leaf_slice in self._iter_tree_groups(V.shape[1]):
            leaf_values = np.zeros((leaf_slice.stop - leaf_slice.start, V.shape[1]))
            for row_slice in split_range(len(self.query), self.leaf_resolver.rows_per_block):
                leaf_indices = self.leaf_resolver.resolve_leaves(
                    self.query[row_slice], self.context, tree_slice
                )
                gather_scatter.scatter_to_leaves(
                    leaf_indices, leaf_slice.start, V_scaled[row_slice], leaf_values
                )
            leaf_values = self._apply_leaf_weights(leaf_values, leaf_slice)
            leaf_matmul.multiply_leaf_matrix(
                self.leaf_index, tree_slice, leaf_values, out, transpose=True
            )
        out += V[empty_row_mask].sum(axis=0) / self.leaf_index.n_train
        return out

    def compute_diagonal(self) -> Float64Array:
        """Return the diagonal of S. `query` must be the training query."""
        diagonal_sums = np.zeros((self.leaf_index.n_train, 1))
        for tree_slice, leaf_slice in self._iter_tree_groups(1):
            leaf_matmul.multiply_leaf_matrix(
                self.leaf_index,
                tree_slice,
                self._get_leaf_weights(leaf_slice),
                diagonal_sums,
                transpose=True,
            )
        row_scales, empty_row_mask = self._compute_row_scales()
        return np.where(
            empty_row_mask, 1 / self.leaf_index.n_train, (diagonal_sums * row_scales)[:, 0]
        )

    def _iter_tree_groups(self, n_columns: int) -> Iterator[tuple[slice, slice]]:
        """Yield (tree_slice, leaf_slice) groups, sized for `n_columns` values per leaf."""
        leaf_index = self.leaf_index
        max_trees_in_memory = (
            _MAX_GROUP_ELEMENTS * leaf_index.n_trees / (len(leaf_index.leaf_heads) * n_columns)
        )
        for tree_slice in split_range(
            leaf_index.n_trees,
            min(max_trees_in_memory, 10 * TASK_COST_NS / (leaf_index.n_train * n_columns)),
        ):
            yield tree_slice, leaf_index.get_leaf_slice(tree_slice)

    def _apply_leaf_weights(self, leaf_values: Float64Array, leaf_slice: slice) -> Float64Array:
        if self.leaf_index.leaf_weights is not None:
            leaf_values *= self.leaf_index.leaf_weights[leaf_slice, None]
        return leaf_values

    def _get_leaf_weights(self, leaf_slice: slice) -> Float64Array:
        return self._apply_leaf_weights(
            np.ones((leaf_slice.stop - leaf_slice.start, 1)), leaf_slice
        )

    def _gather_leaf_values(
        self, tree_slice: slice, leaf_values: Float64Array, out: Float64Array
    ) -> None:
        query = self.query
        context = self.context
        first_leaf = self.leaf_index.get_leaf_slice(tree_slice).start

        def gather_block(row_slice: slice) -> None:
            gather_scatter.gather_leaf_values(
                self.leaf_resolver.resolve_leaves(query[row_slice], context, tree_slice),
                first_leaf,
                leaf_values,
                out[row_slice],
            )

        cost_ns = len(query) * (tree_slice.stop - tree_slice.start) * TRAVERSAL_COST_NS
        context.run_tasks(
            gather_block,
            split_rows_evenly(len(query), self.leaf_resolver.rows_per_block, context),
            cost_ns,
        )

    def _compute_row_scales(self) -> tuple[Float64Array, BoolArray]:
        """Return 1 / total leaf weight for each row, and a mask of rows using the mean fallback."""
        total_weights = np.zeros((len(self.query), 1))
        if self.leaf_index.leaf_weights is None:
            total_weights[:, 0] = self.leaf_resolver.count_trees(self.query)
        else:
            for tree_slice, leaf_slice in self._iter_tree_groups(1):
                self._gather_leaf_values(
                    tree_slice, self._get_leaf_weights(leaf_slice), total_weights
                )
        empty_row_mask = total_weights[:, 0] == 0
        total_weights[empty_row_mask] = np.inf
        return 1 / total_weights, empty_row_mask & (
            self.leaf_index.uses_mean_fallback and not self.query.oob
        )
