"""The leaf predictor that traverses trees in the packed layout of `_native/nodes.pxd`."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from ..._native import gather_scatter, tree_traversal
from ..._native.layout import (
    Array,
    Float64Array,
    Int32Array,
    Int64Array,
)
from ..._utils.cost_model import (
    BINNED_SETUP_COST_NS,
    BINNED_SPLIT_SETUP_COST_NS,
    KEY_CONVERSION_COST_NS,
    SMALL_TREE_TRAVERSAL_COST_NS,
    TRAVERSAL_COST_NS,
)
from ..._utils.dataframes import count_rows, select_validated_rows
from ..._utils.parallel import ExecutionContext, split_range
from ..._utils.types import Matrix
from .base import (
    ALL_TREES,
    MAX_LEAVES,
    LeafPredictor,
    TreePredictor,
    make_size_limit_error,
    split_rows_evenly,
)
from .binned import MAX_BINNED_TREE_LEAVES, BinnedTrees
from .categories import CategorySets

# Bytes of dense input per tile, and bytes of nodes per tree group when traversing sparse input.
_TILE_BYTES = 2**22
_CACHE_BYTES = 2**20
# Up to this number of columns, reloading each row for every tree is cheap.
_MAX_NARROW_COLUMNS = 128
# Limits on the number of sparse rows densified per batch, and on the scratch buffer's size.
_SPARSE_BATCH_ROWS = 56
_MAX_SPARSE_SCRATCH_ELEMENTS = 2**20


class SparseKeys(NamedTuple):
    """A sparse matrix as comparison keys: in CSR format, and by column as (row, key) pairs."""

    indptr: Int64Array
    indices: Int32Array
    keys: Array
    column_starts: Int64Array
    column_entries: Array

    @classmethod
    def from_csr(cls, X: sparse.csr_array) -> Self:
        sparse_keys = cls(
            np.ascontiguousarray(X.indptr, dtype=np.int64),
            np.ascontiguousarray(X.indices, dtype=np.int32),
            np.empty(len(X.data), dtype=np.uint32),
            np.zeros(X.shape[1] + 2, dtype=np.int64),
            np.empty((len(X.data), 2), dtype=np.uint32),
        )
        tree_traversal.fill_sparse_keys(np.ascontiguousarray(X.data, dtype=np.float32), sparse_keys)
        return sparse_keys


class PackedLeafPredictor(LeafPredictor):
    """Traverses `nodes` in the layout of `_native/nodes.pxd`.

    With `categories`, sparse rows require `predict_filled_rows`.
    """

    def __init__(
        self,
        roots: Array,
        tree_offsets: Int64Array,
        leaf_starts: Int64Array,
        dtype: type,
        categories: CategorySets | None = None,
    ) -> None:
        """Allocate nodes that compare in `dtype`. `roots` and `tree_offsets` index node pairs."""
        super().__init__(leaf_starts)
        self.dtype = dtype
        self.categories = categories
        key_dtype, pair_length = (np.uint32, 6) if dtype is np.float32 else (np.uint64, 4)
        if tree_offsets[-1] > MAX_LEAVES:
            raise make_size_limit_error(int(tree_offsets[-1]), "splits")
        self.nodes: Array = np.empty(tree_offsets[-1] * pair_length, dtype=key_dtype)
        depths = np.ceil(np.log2(np.diff(leaf_starts))).astype(np.int64)
        tree_offsets = tree_offsets * pair_length
        self.tree_table = np.column_stack(
            [
                roots * pair_length,
                depths,
                tree_offsets[:-1],
                tree_offsets[1:],
                np.zeros((len(roots), 2), int),
            ]
        )
        self._n_trees_in_cache = max(_CACHE_BYTES * self.n_trees // max(self.nodes.nbytes, 1), 1)
        # Small trees are converted to binned form once enough traversals amortize the conversion.
        self._binned_trees: BinnedTrees | None = None
        self._n_traversals = 0
        self._break_even_traversals = np.inf
        is_binnable = categories is None or categories.is_interleaved
        if is_binnable and 1 < np.diff(leaf_starts).max(initial=0) <= MAX_BINNED_TREE_LEAVES:
            setup_cost_ns = BINNED_SETUP_COST_NS + BINNED_SPLIT_SETUP_COST_NS * self.n_leaves
            self._break_even_traversals = setup_cost_ns / SMALL_TREE_TRAVERSAL_COST_NS

    @classmethod
    def from_splits(
        cls,
        splits: Array,
        roots: Int32Array,
        leaf_starts: Int64Array,
        dtype: type,
        categories: CategorySets | None = None,
    ) -> Self:
        """Pack `splits`, an array of SPLIT records followed by one padding record.

        `roots` uses the same numbering as the child fields of `splits`. The threshold of a split on
        a categorical column of `categories` is its key.
        """
        first_split_indices = np.r_[np.where(roots >= 0, roots, len(splits)), len(splits)].astype(
            np.int64
        )
        tree_offsets = np.minimum.accumulate(first_split_indices[::-1])[::-1] + len(roots)
        leaf_predictor = cls(np.arange(len(roots)), tree_offsets, leaf_starts, dtype, categories)
        tree_traversal.pack_splits(splits, roots, leaf_predictor.nodes)
        if categories is not None:
            # Overwrite the keys that `pack_splits` derived from the thresholds.
            split_indices = np.concatenate(
                [np.c_[roots, np.full_like(roots, -1)], splits["child"][:-1]]
            )
            is_categorical = categories.category_counts[splits["feature"] // 2] >= 0
            node_mask = (split_indices >= 0) & is_categorical[split_indices.clip(0)]
            node_keys = leaf_predictor.nodes.reshape(tree_offsets[-1], -1)[:-1, :2]
            node_keys[node_mask] = splits["threshold"][split_indices[node_mask]]
        return leaf_predictor

    def _convert_to_float(self, X: Array) -> Array:
        is_aligned_float = X.dtype in (np.float32, np.float64) and X.flags.aligned
        return X if is_aligned_float else X.astype(self.dtype)

    def _get_binned_trees_if_cheaper(self, X: Matrix, n_trees: int) -> BinnedTrees | None:
        """Return the binned trees if faster than traversing `n_trees` for `X`, otherwise None."""
        if sparse.issparse(X):
            return None
        # Past traversals predict future ones, but are discounted since this call may be the last.
        if (
            self._binned_trees is None
            and len(X) * n_trees + self._n_traversals / 4 >= self._break_even_traversals
        ):
            self._binned_trees = BinnedTrees.from_nodes(
                self.nodes, self.tree_table[:, 0], self.leaf_starts, self.categories
            )
            if self._binned_trees is None:
                self._break_even_traversals = np.inf
        self._n_traversals += len(X) * n_trees
        traversal_cost_ns = len(X) * (
            n_trees * SMALL_TREE_TRAVERSAL_COST_NS + X.shape[1] * KEY_CONVERSION_COST_NS
        )
        return (
            self._binned_trees
            if self._binned_trees
            and self._binned_trees.estimate_cost_ns(len(X), n_trees) < traversal_cost_ns
            else None
        )

    def _compute_keys(self, X: Array) -> tuple[Array, bool]:
        X = self._convert_to_float(X)
        keys = np.empty((len(X), X.shape[1] + 1), dtype=self.nodes.dtype)
        if has_missing := not tree_traversal.fill_keys(X, keys):
            keys = np.empty((len(X), 2 * keys.shape[1]), dtype=keys.dtype)
            tree_traversal.fill_keys(X, keys)
        if self.categories is not None:
            tree_traversal.fill_category_keys(X, self.categories, keys)
        return keys, has_missing

    def _get_rows_per_tile(self, X: Matrix) -> int:
        """Return the number of rows of `X` that stay in the CPU cache across all trees."""
        return max(_TILE_BYTES // (self.nodes.itemsize * int(X.shape[1])), 64)

    def _make_traversal_function(
        self, X: Matrix
    ) -> Callable[[Int64Array, Int32Array | None, Int32Array], None]:
        """Return a function `(tree_table, row_indices, out)` that writes leaf indices for `X`.

        `row_indices=None` selects all rows.
        """
        if not sparse.issparse(X):
            keys, has_missing = self._compute_keys(X)
            return lambda tree_table, row_indices, out: tree_traversal.traverse_dense(
                self.nodes, self.categories, tree_table, keys, row_indices, has_missing, out
            )
        sparse_keys = SparseKeys.from_csr(X)
        n_rows, n_columns = X.shape
        rows_per_batch = min(
            max(_MAX_SPARSE_SCRATCH_ELEMENTS // n_columns, 1), n_rows, _SPARSE_BATCH_ROWS
        )
        trees_per_group = self.n_trees if rows_per_batch == n_rows else self._n_trees_in_cache

        def traverse_sparse(
            tree_table: Int64Array, row_indices: Int32Array | None, out: Int32Array
        ) -> None:
            scratch = np.empty((n_columns + 1, rows_per_batch), dtype=np.uint32)
            row_indices = np.arange(n_rows, dtype=np.int32) if row_indices is None else row_indices
            tree_traversal.skip_zero_paths(self.nodes, tree_table, sparse_keys, row_indices, out)
            tree_traversal.traverse_sparse(
                self.nodes, tree_table, sparse_keys, row_indices, trees_per_group, scratch, out
            )

        return traverse_sparse

    def predict_leaves(
        self, X: Matrix, context: ExecutionContext, tree_slice: slice = ALL_TREES
    ) -> Int32Array:
        tree_table = self.tree_table[tree_slice]
        out = np.empty((len(tree_table), X.shape[0]), dtype=np.int32)
        if binned_trees := self._get_binned_trees_if_cheaper(X, len(tree_table)):
            X = self._convert_to_float(X)
            rows_per_block = max(2 * _CACHE_BYTES // binned_trees.n_lanes, 1024)
            context.run_tasks(
                lambda row_slice: binned_trees.make_binned_predictor(X[row_slice], context)(
                    tree_slice, out[:, row_slice]
                ),
                split_rows_evenly(len(X), rows_per_block, context),
                binned_trees.estimate_cost_ns(len(X), len(tree_table)),
            )
            return out
        cost_ns = out.size * TRAVERSAL_COST_NS
        tile_slices = [] if sparse.issparse(X) else split_range(len(X), self._get_rows_per_tile(X))
        if len(tile_slices) > 1:
            context.run_tasks(
                lambda row_slice: self._make_traversal_function(X[row_slice])(
                    tree_table, None, out[:, row_slice]
                ),
                tile_slices,
                cost_ns,
            )
        else:
            traverse_trees = self._make_traversal_function(X)
            tree_groups = split_range(len(tree_table), -(-len(tree_table) // context.n_threads))
            context.run_tasks(
                lambda tree_group: traverse_trees(tree_table[tree_group], None, out[tree_group]),
                tree_groups,
                cost_ns,
            )
        return out

    def predict_filled_rows(
        self, X: Matrix, fill_row: Array, tree_slice: slice, out: Int32Array
    ) -> None:
        """Write the leaves of the float64 CSR matrix `X`, with `fill_row` for absent entries."""
        keys, has_missing = self._compute_keys(fill_row[None])
        fill_row_keys = keys[0] if has_missing else keys[0].repeat(2)
        rows_per_batch = min(
            max(_MAX_SPARSE_SCRATCH_ELEMENTS // len(fill_row_keys), 1),
            X.shape[0],
            _SPARSE_BATCH_ROWS,
        )
        scratch = np.empty((rows_per_batch, len(fill_row_keys)), dtype=keys.dtype)
        tree_traversal.traverse_filled_rows(
            self.nodes, self.categories, self.tree_table[tree_slice], X, fill_row_keys, scratch, out
        )

    def _can_use_binned_trees(self, X: Matrix) -> bool:
        return not sparse.issparse(X) and len(X) * self.n_trees >= self._break_even_traversals

    def is_traversal_per_tree(self, X: Matrix) -> bool:
        """Return whether `make_tree_predictor` defers reading each tree until it is requested."""
        return not self._can_use_binned_trees(X) and self._is_row_access_cheap(X)

    def _is_row_access_cheap(self, X: Matrix) -> bool:
        """Return whether loading a row costs less than a traversal, so each tree can reload it."""
        if sparse.issparse(X):
            return self._n_trees_in_cache < 8
        return bool(X.shape[1] <= _MAX_NARROW_COLUMNS or len(X) <= self._get_rows_per_tile(X))

    def make_tree_predictor(self, X: Matrix, context: ExecutionContext) -> TreePredictor:
        if self._can_use_binned_trees(X) and (
            binned_trees := self._get_binned_trees_if_cheaper(X, self.n_trees)
        ):
            predict_binned_leaves = binned_trees.make_binned_predictor(
                self._convert_to_float(X), context
            )

            def predict_tree_leaves(tree: int, row_indices: Int32Array, out: Int32Array) -> None:
                all_leaf_indices = np.empty((1, len(X)), dtype=np.int32)
                predict_binned_leaves(slice(tree, tree + 1), all_leaf_indices)
                all_leaf_indices[0].take(row_indices, out=out, mode="clip")

            return predict_tree_leaves
        if not self._is_row_access_cheap(X):
            return super().make_tree_predictor(X, context)
        traverse_trees = self._make_traversal_function(X)
        return lambda tree, row_indices, out: traverse_trees(
            self.tree_table[tree : tree + 1], row_indices, out[None]
        )

    def sum_leaf_values(
        self, X: Matrix, leaf_values: Float64Array, context: ExecutionContext
    ) -> Float64Array:
        """Return the sum of `leaf_values[leaf]` over all trees, for each row of `X`."""
        n_rows = count_rows(X)
        out = np.zeros((n_rows, leaf_values.shape[1]))

        def gather_block(row_slice: slice) -> None:
            gather_scatter.gather_leaf_values(
                self.predict_leaves(select_validated_rows(X, row_slice), context),
                0,
                leaf_values,
                out[row_slice],
            )

        row_slices = split_rows_evenly(n_rows, self.rows_per_block, context)
        context.run_tasks(gather_block, row_slices, n_rows * self.n_trees * TRAVERSAL_COST_NS)
        return out
