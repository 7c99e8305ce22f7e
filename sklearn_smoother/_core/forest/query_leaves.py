"""Leaf indices of a forest's queries. Out-of-bag queries get leaf -1 in their in-bag trees."""

import numpy as np

from ..._native import gather_scatter
from ..._native.layout import Array, Int32Array
from ..._utils.parallel import ExecutionContext
from ..base import Query
from ..predictors.base import ALL_TREES, LeafPredictor
from .leaf_index import TreeSampleWeights


class QueryLeafResolver:
    def __init__(
        self, leaf_predictor: LeafPredictor, tree_sample_weights: TreeSampleWeights
    ) -> None:
        self._leaf_predictor = leaf_predictor
        self.tree_sample_weights = tree_sample_weights
        self.rows_per_block = leaf_predictor.rows_per_block
        # Computed lazily. A race between threads is harmless, since both compute the same value.
        self._oob_cache: tuple[Array, Int32Array] | None = None

    def get_oob_bitset_and_counts(self) -> tuple[Array, Int32Array]:
        """Return the out-of-bag bitset and the number of out-of-bag trees for each row.

        The bitset has shape (n_trees, ceil(n_train / 8)).
        """
        if self._oob_cache is None:
            oob_bitsets, oob_counts = [], np.zeros(self.tree_sample_weights.n_rows, dtype=np.int32)
            for tree in range(self._leaf_predictor.n_trees):
                oob_mask = self.tree_sample_weights.get_sample_counts(tree) == 0
                oob_bitsets.append(np.packbits(oob_mask, bitorder="little"))
                oob_counts += oob_mask
            self._oob_cache = np.array(oob_bitsets), oob_counts
        return self._oob_cache

    def count_trees(self, query: Query) -> Int32Array:
        """Return the number of trees that contribute to each row of `query`."""
        if query.oob:
            return self.get_oob_bitset_and_counts()[1][query.train_indices]
        return np.full(len(query), self._leaf_predictor.n_trees, dtype=np.int32)

    def resolve_leaves(
        self, query: Query, context: ExecutionContext, tree_slice: slice = ALL_TREES
    ) -> Int32Array:
        if query.leaves is not None:
            return query.leaves[tree_slice]
        leaf_indices = self._leaf_predictor.predict_leaves(query.X, context, tree_slice)
        if query.oob and query.train_indices is not None:
            gather_scatter.mask_in_bag_leaves(
                leaf_indices, self.get_oob_bitset_and_counts()[0][tree_slice], query.train_indices
            )
        return leaf_indices
