"""Trees and forests: a row of S is the mean, over trees, of the weights in the query's leaf."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..._native.layout import Array, BoolArray, Float64Array, Int32Array, Int64Array
from ..._utils.cost_model import (
    LEAF_MEMBER_COST_NS,
    LEAF_VISIT_COST_NS,
    MAX_CACHED_LEAF_ELEMENTS,
    MAX_COLUMNS_FOR_SORTING,
    MIN_MEMBERS_FOR_SORTING,
    MIN_QUERIES_FOR_SORTING,
    ROW_MATMUL_CALL_COST_NS,
)
from ..._utils.errors import UnsupportedModelError
from ..._utils.input_validators import ValidatedInput
from ..._utils.parallel import ExecutionContext, split_range
from ..base import ColumnOrder, Query, RowBlock
from ..predictors.base import ALL_TREES, LeafPredictor
from ..tree_ensemble import TreeEnsembleOperator
from .leaf_index import Aggregation, LeafIndex, LeafVerifier, TreeSampleWeights
from .matmul import LeafMatmul
from .norms import PairwiseNormPlan
from .query_leaves import QueryLeafResolver
from .row_accumulator import RowAccumulator

__all__ = ["Aggregation", "ForestOperator", "LeafVerifier", "TreeSampleWeights"]


class ForestOperator(TreeEnsembleOperator):
    """Stores a `LeafIndex`, and selects the algorithm of lowest estimated cost for each result."""

    def __init__(
        self,
        leaf_predictor: LeafPredictor,
        X_train: ValidatedInput,
        tree_sample_weights: TreeSampleWeights,
        context: ExecutionContext,
        *,
        verifier: LeafVerifier | None = None,
        aggregation: Aggregation = "mean",
        tree_weights: Float64Array | None = None,
    ) -> None:
        super().__init__(X_train)
        self.leaf_predictor = leaf_predictor
        self.aggregation = aggregation
        self.tree_weights = tree_weights
        self._leaf_resolver = QueryLeafResolver(leaf_predictor, tree_sample_weights)
        self._leaf_index = leaf_index = LeafIndex(
            leaf_predictor.leaf_starts, self.n_train, aggregation, tree_weights
        )
        leaf_index.index_trees(
            leaf_predictor.make_tree_predictor(X_train, context),
            tree_sample_weights,
            verifier,
            context,
        )
        self.row_accumulator = RowAccumulator(leaf_index)
        self.has_unit_row_sums = leaf_index.uses_mean_fallback or not leaf_index.has_empty_leaves
        self.rows_per_block = leaf_predictor.rows_per_block
        self.prepared_bytes_per_row = 4 * leaf_predictor.n_trees + 64
        # The approximate size of the packed nodes and `leaf_heads`, which every block reads.
        self.model_bytes = 28 * leaf_predictor.n_leaves
        self.nnz_per_row = self.row_accumulator.nnz_per_row
        self.row_cost_ns = (
            LEAF_MEMBER_COST_NS * leaf_index.members_per_query
            + LEAF_VISIT_COST_NS * leaf_predictor.n_trees
        )

    @property
    def tree_sample_weights(self) -> TreeSampleWeights:
        return self._leaf_resolver.tree_sample_weights

    @tree_sample_weights.setter
    def tree_sample_weights(self, tree_sample_weights: TreeSampleWeights) -> None:
        self._leaf_resolver = QueryLeafResolver(self.leaf_predictor, tree_sample_weights)

    def get_oob_bitset(self) -> Array:
        """Return a bitset of each tree's out-of-bag rows, of shape (n_trees, ceil(n_train / 8))."""
        return self._leaf_resolver.get_oob_bitset_and_counts()[0]

    def get_always_in_bag_mask(self) -> BoolArray:
        if not self.tree_sample_weights.is_resampling:
            return super().get_always_in_bag_mask()
        always_in_bag_mask: BoolArray = self._leaf_resolver.get_oob_bitset_and_counts()[1] == 0
        return always_in_bag_mask

    def prepare_queries(
        self, query: Query, context: ExecutionContext, tree_slice: slice = ALL_TREES
    ) -> Int32Array:
        return self._leaf_resolver.resolve_leaves(query, context, tree_slice)

    def cache_query_leaves(self, query: Query, context: ExecutionContext) -> Query:
        """Return `query` with its leaf indices cached, unless they exceed the cache size limit."""
        if len(query) * self.leaf_predictor.n_trees > MAX_CACHED_LEAF_ELEMENTS:
            return query
        return replace(query, leaves=self.prepare_queries(query, context))

    def _is_sorting_cheaper(self, query: Query) -> bool:
        return (
            self._leaf_index.n_members >= MIN_MEMBERS_FOR_SORTING
            and MIN_QUERIES_FOR_SORTING <= len(query) <= 2**32
            and isinstance(query.X, np.ndarray)
            and query.X.shape[1] <= MAX_COLUMNS_FOR_SORTING
        )

    def _argsort_queries(self, query: Query, context: ExecutionContext) -> Int64Array:
        """Return the indices that sort the rows of `query` by their leaves in the first tree.

        Consecutive queries are then close in feature space, and reuse cached nodes and members.
        """
        # Sorting packed keys uses vector instructions, and is much faster than a stable argsort.
        keys = np.arange(len(query), dtype=np.int64)
        for row_slice in split_range(len(query), self.rows_per_block):
            leaves = self.leaf_predictor.predict_leaves(query.X[row_slice], context, slice(0, 1))
            keys[row_slice] |= leaves[0].astype(np.int64) << 32
        keys.sort()
        keys &= 0xFFFFFFFF
        return keys

    def visit_unordered_row_blocks(
        self,
        query: Query,
        block_callback: Callable[[Int64Array, RowBlock], object],
        context: ExecutionContext,
    ) -> None:
        if not self._is_sorting_cheaper(query):
            super().visit_unordered_row_blocks(query, block_callback, context)
            return
        sort_indices = self._argsort_queries(query, context)
        # Indexing copies the queries, so at most `rows_per_block` are selected at a time.
        row_slices = split_range(len(query), self.rows_per_block)
        for row_slice in context.track_progress(row_slices, len(row_slices), "rows"):
            row_indices = sort_indices[row_slice]
            self._visit_indexed_row_blocks(query[row_indices], row_indices, block_callback, context)

    def iter_row_blocks(
        self,
        prepared_queries: Int32Array,
        query_slice: slice,
        order: ColumnOrder | None,
        context: ExecutionContext,
    ) -> Iterator[RowBlock]:
        return self.row_accumulator.iter_row_blocks(
            prepared_queries[:, query_slice], order, normalize=True
        )

    def accumulate_row_blocks(
        self, leaf_indices: Int32Array, order: ColumnOrder | None, normalize: bool
    ) -> Iterator[RowBlock]:
        return self.row_accumulator.iter_row_blocks(leaf_indices, order, normalize)

    def compute_squared_norms(self, query: Query, context: ExecutionContext) -> Float64Array:
        norm_plan = PairwiseNormPlan(self._leaf_index, self._leaf_resolver, query)
        context.warn_if_slow(
            norm_plan.cost_ns + len(query) * self.leaf_predictor.n_trees * LEAF_VISIT_COST_NS
        )
        if not norm_plan.is_cheaper:
            return super().compute_squared_norms(query, context)
        norms = np.empty(len(query))
        for block in norm_plan.iter_query_blocks(context):
            block_norms = norms[block.row_slice]
            accumulator_indices = np.flatnonzero(~block.pairwise_mask)
            squared_sums = sum(
                increments for _, increments in norm_plan.iter_norm_increments(block, context)
            )
            block_norms[block.pairwise_mask] = (
                squared_sums / block.total_weights[block.pairwise_mask] ** 2
            )
            if len(accumulator_indices):
                block_norms[accumulator_indices] = super().compute_squared_norms(
                    query[block.row_slice.start + accumulator_indices], context
                )
        return norms

    def compute_staged_norm_sums(self, query: Query, context: ExecutionContext) -> Float64Array:
        if self.tree_weights is not None:
            raise UnsupportedModelError(
                "An infinite forest (n_estimators=None) has no stages. Set n_estimators to an "
                "integer."
            )
        n_trees = self.leaf_predictor.n_trees
        norm_plan = PairwiseNormPlan(self._leaf_index, self._leaf_resolver, query)
        # With `leaf_weights`, the normalizer differs by query and stage, so the pairwise
        # increments cannot be summed over queries.
        if not norm_plan.is_cheaper or self._leaf_index.leaf_weights is not None:
            context.warn_if_slow(len(query) * self.row_cost_ns)
            return self._accumulate_staged_norms(query, context)
        context.warn_if_slow(norm_plan.cost_ns)
        tree_increments, accumulator_sums = np.zeros(n_trees), np.zeros(n_trees)
        for block in norm_plan.iter_query_blocks(context):
            for tree, increments in norm_plan.iter_norm_increments(block, context):
                tree_increments[tree] += increments.sum()
            if len(accumulator_indices := np.flatnonzero(~block.pairwise_mask)):
                accumulator_sums += self._accumulate_staged_norms(
                    query[block.row_slice.start + accumulator_indices], context
                )
        return accumulator_sums + np.cumsum(tree_increments) / np.arange(1, n_trees + 1) ** 2

    def _accumulate_staged_norms(self, query: Query, context: ExecutionContext) -> Float64Array:
        norm_sums = np.zeros(self.leaf_predictor.n_trees)
        row_slices = split_range(len(query), self.rows_per_block)
        for row_slice in context.track_progress(row_slices, len(row_slices), "rows"):
            leaf_indices = self.prepare_queries(query[row_slice], context)
            leaf_chunks = [
                leaf_indices[:, query_slice]
                for query_slice in split_range(leaf_indices.shape[1], 2e6 / self.row_cost_ns)
            ]
            cost_ns = leaf_indices.shape[1] * self.row_cost_ns
            norm_sums += sum(
                context.map_tasks(
                    self.row_accumulator.compute_staged_norm_sums, leaf_chunks, cost_ns
                )
            )
        return norm_sums

    def _is_row_matmul_cheaper(self, leaf_matmul: LeafMatmul, n_columns: int) -> bool:
        """Return whether forming the rows of S costs less than computing a value for every leaf."""
        row_matmul_cost_ns = len(leaf_matmul.query) * (
            self.row_cost_ns + self.nnz_per_row * n_columns
        )
        return row_matmul_cost_ns + ROW_MATMUL_CALL_COST_NS < leaf_matmul.estimate_cost_ns(
            n_columns
        )

    def matmat(self, query: Query, V: Float64Array, context: ExecutionContext) -> Float64Array:
        leaf_matmul = LeafMatmul(self._leaf_index, self._leaf_resolver, query, context)
        if self._is_row_matmul_cheaper(leaf_matmul, V.shape[1]):
            return super().matmat(query, V, context)
        return leaf_matmul.matmat(V)

    def rmatmat(self, query: Query, V: Float64Array, context: ExecutionContext) -> Float64Array:
        leaf_matmul = LeafMatmul(self._leaf_index, self._leaf_resolver, query, context)
        # Each row block costs a pass over the whole result, so form rows only for a single task.
        if len(query) <= self.rows_per_task and self._is_row_matmul_cheaper(
            leaf_matmul, V.shape[1]
        ):
            return super().rmatmat(query, V, context)
        return leaf_matmul.rmatmat(V)

    def compute_leverage(self, context: ExecutionContext) -> Float64Array:
        if self._leaf_index.leaf_weights is None:
            return self._leaf_index.diagonal_sums / self.leaf_predictor.n_trees
        return LeafMatmul(
            self._leaf_index, self._leaf_resolver, self.make_training_query(), context
        ).compute_diagonal()

    def get_singleton_leaf_mask(self) -> BoolArray:
        """Return a mask of the training rows that are their leaf's only member in every tree."""
        leaf_heads = self._leaf_index.leaf_heads
        singleton_mask: BoolArray = (
            np.bincount(leaf_heads[leaf_heads >= 0], minlength=self.n_train)
            == self.leaf_predictor.n_trees
        )
        return singleton_mask

    def to_kernel_operator(self, context: ExecutionContext) -> "ForestOperator":
        """Return the KeRF operator, which merges a query's leaves in all trees before averaging."""
        return ForestOperator(
            self.leaf_predictor,
            self.X_train,
            self.tree_sample_weights,
            context,
            aggregation="kernel",
            tree_weights=self.tree_weights,
        )
