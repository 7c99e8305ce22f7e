"""Squared norms of a forest's rows, in time that does not depend on the size of its leaves.

A row is a sum of leaf weight vectors, so its squared norm is the sum of their pairwise overlaps
(inner products). One pass over a leaf's members computes its overlaps with all other leaves, which
all queries in that leaf reuse. A query then costs one lookup per pair of trees. Queries in small
leaves use `RowAccumulator` instead, whose cost is proportional to the number of leaf members.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._native import gather_scatter, leaf_overlaps
from ..._native.layout import ENTRY_DTYPE, Array, BoolArray, Float64Array, Int32Array
from ..._utils.cost_model import (
    LEAF_MEMBER_COST_NS,
    MEMBER_INDEXING_COST_NS,
    OVERLAP_CALL_COST_NS,
    OVERLAP_COST_NS,
)
from ..._utils.parallel import ExecutionContext, split_range
from ..base import Query
from .leaf_index import LeafIndex
from .query_leaves import QueryLeafResolver

# Target n_trees * n_train for one `TreeGroup`, and the minimum and maximum n_trees.
_TARGET_GROUP_ELEMENTS = 2**25
_GROUP_SIZE_BOUNDS = 16, 64
# Lower bound on the element limit of a leaf index array, which is otherwise 2 * n_members.
_MIN_LEAF_TABLE_ELEMENTS = 2**22


class TreeGroup(NamedTuple):
    """A tree group's leaves by training row and by query; see `_native/leaf_overlaps.pyx`."""

    tree_slice: slice
    row_entries: Array
    entry_counts: Array
    query_leaves: Int32Array


class QueryBlock(NamedTuple):
    """The leaves and total leaf weights of consecutive queries.

    `pairwise_mask` selects the queries for which overlaps are cheaper than row accumulation.
    """

    row_slice: slice
    leaf_indices: Int32Array
    total_weights: Float64Array
    pairwise_mask: BoolArray


class PairwiseNormPlan:
    """Selects pairwise overlaps or row accumulation for the squared norms of `query`.

    `is_cheaper` is True if overlaps cost less. `cost_ns` is the cost of the selected algorithm.
    """

    def __init__(
        self, leaf_index: LeafIndex, leaf_resolver: QueryLeafResolver, query: Query
    ) -> None:
        self._leaf_index, self._leaf_resolver, self._query = leaf_index, leaf_resolver, query
        n_trees = leaf_index.n_trees
        self._tree_slices = split_range(
            n_trees, np.clip(_TARGET_GROUP_ELEMENTS // leaf_index.n_train, *_GROUP_SIZE_BOUNDS)
        )
        self._query_slices = split_range(
            len(query), max(2 * leaf_index.n_members, _MIN_LEAF_TABLE_ELEMENTS) / n_trees
        )
        n_calls = n_trees * len(self._tree_slices)
        self._setup_cost_ns = (
            leaf_index.n_members * MEMBER_INDEXING_COST_NS + n_calls * OVERLAP_CALL_COST_NS
        )
        in_bag_fraction = leaf_index.n_members / (n_trees * leaf_index.n_train)
        n_visits = len(query) * (1 - in_bag_fraction if query.oob else 1)
        self.cost_ns = n_visits * leaf_index.members_per_query * LEAF_MEMBER_COST_NS
        self.is_cheaper = False
        if self.cost_ns <= self._setup_cost_ns * len(self._query_slices):
            return

        # A visit (one query in one leaf) looks up n_trees / 2 overlaps on average. Each leaf member
        # updates and later clears one overlap per in-bag tree, amortized over the leaf's visits.
        members_per_visit = len(self._query_slices) * leaf_index.n_members / (n_trees * n_visits)
        self._visit_cost_ns = (
            OVERLAP_COST_NS * n_trees / 2 * (1 + 2 * in_bag_fraction * members_per_visit)
        )
        member_cost_ns = sum(
            float(
                (
                    leaf_sizes
                    * np.minimum(leaf_sizes * float(LEAF_MEMBER_COST_NS), self._visit_cost_ns)
                ).sum()
            )
            for leaf_sizes in map(leaf_index.get_leaf_sizes, range(n_trees))
        )
        cost_ns = (
            n_visits * n_trees * member_cost_ns / leaf_index.n_members
            + self._setup_cost_ns * len(self._query_slices)
        )
        self.is_cheaper, self.cost_ns = cost_ns < self.cost_ns, min(cost_ns, self.cost_ns)

    def iter_query_blocks(self, context: ExecutionContext) -> Iterator[QueryBlock]:
        leaf_index, leaf_resolver = self._leaf_index, self._leaf_resolver
        leaf_sizes = np.concatenate(
            [leaf_index.get_leaf_sizes(tree) for tree in range(leaf_index.n_trees)], dtype=float
        )
        # Column 0 is the time that overlaps save per visit to the leaf; column 1 is its weight.
        leaf_savings_and_weights = np.column_stack(
            [leaf_sizes * LEAF_MEMBER_COST_NS - self._visit_cost_ns, np.ones(len(leaf_sizes))]
        )
        if leaf_index.leaf_weights is not None:
            leaf_savings_and_weights[:, 1] = leaf_index.leaf_weights
        for query_slice in context.track_progress(
            self._query_slices, len(self._query_slices), "rows"
        ):
            query = self._query[query_slice]
            leaf_indices = np.empty((leaf_index.n_trees, len(query)), dtype=np.int32)
            query_sums = np.zeros((len(query), 2))
            for row_slice in split_range(len(query), leaf_resolver.rows_per_block):
                leaf_indices[:, row_slice] = leaf_resolver.resolve_leaves(query[row_slice], context)
                gather_scatter.gather_leaf_values(
                    leaf_indices[:, row_slice], 0, leaf_savings_and_weights, query_sums[row_slice]
                )
            savings_ns, total_weights = query_sums.T
            # Leaf weights are multiplied in pairs, so exclude totals that underflow or overflow.
            pairwise_mask = (savings_ns > 0) & (total_weights > 1e-100) & (total_weights < 1e100)
            yield QueryBlock(
                query_slice,
                leaf_indices,
                total_weights,
                pairwise_mask & (savings_ns[pairwise_mask].sum() > self._setup_cost_ns),
            )

    def iter_norm_increments(
        self, block: QueryBlock, context: ExecutionContext
    ) -> Iterator[tuple[int, Float64Array]]:
        """Yield (tree, increments) for the queries in `block.pairwise_mask`.

        The increments sum to the unnormalized squared norms. A tree can be yielded several times.
        """
        query_indices, n_trees = np.flatnonzero(block.pairwise_mask), self._leaf_index.n_trees

        def compute_increments(tree_group: TreeGroup, tree: int) -> tuple[int, Float64Array]:
            return tree, leaf_overlaps.compute_norm_increments(
                self._leaf_index, tree, block.leaf_indices[tree][query_indices], tree_group
            )

        tree_slices = self._tree_slices if len(query_indices) else []
        for tree_slice in context.track_progress(tree_slices, len(tree_slices), "trees"):
            remaining_trees = range(tree_slice.start, n_trees)
            cost_ns = (
                len(query_indices) * len(remaining_trees) * self._visit_cost_ns / len(tree_slices)
            )
            yield from context.map_tasks(
                partial(
                    compute_increments, self._build_tree_group(tree_slice, block, query_indices)
                ),
                remaining_trees,
                cost_ns,
            )

    def _build_tree_group(
        self, tree_slice: slice, block: QueryBlock, query_indices: Array
    ) -> TreeGroup:
        leaf_index, n_trees = self._leaf_index, tree_slice.stop - tree_slice.start
        tree_group = TreeGroup(
            tree_slice,
            np.empty((leaf_index.n_train, n_trees + 1), dtype=ENTRY_DTYPE),
            np.zeros(leaf_index.n_train, dtype=np.uint8),
            np.empty((len(query_indices), n_trees), dtype=np.int32),
        )
        for row_slice in split_range(leaf_index.n_train, 2**16):
            tree_group.row_entries["row"][row_slice] = leaf_overlaps.END_SENTINEL
        for tree in range(tree_slice.start, tree_slice.stop):
            leaf_overlaps.append_row_entries(leaf_index, tree, tree_group)
        leaf_offset = leaf_index.get_leaf_slice(tree_slice).start - 1
        for row_slice in split_range(len(query_indices), 2**12):
            leaves = block.leaf_indices[tree_slice, query_indices[row_slice]]
            tree_group.query_leaves[row_slice] = np.where(leaves < 0, 0, leaves - leaf_offset).T
        return tree_group
