"""Leaf prediction for small trees by one-byte comparisons; see `_native/binned_traversal.pyx`."""

from collections.abc import Callable
from typing import Self

import numpy as np

from ..._native import binned_traversal
from ..._native.binned_traversal import TILE_ROWS
from ..._native.layout import Array, BoolArray, Int32Array, Int64Array
from ..._utils.cost_model import (
    BIN_SEARCH_STEP_COST_NS,
    BINNED_CATEGORY_GROUP_COST_NS,
    BINNED_SPLIT_COST_NS,
    BINNED_TREE_COST_NS,
    KEY_CONVERSION_COST_NS,
    TASK_COST_NS,
)
from ..._utils.parallel import ExecutionContext, split_range
from .categories import SPLITS_PER_GROUP, CategorySets

# Per-tree leaf indices and bin indices are each stored in one byte.
MAX_BINNED_TREE_LEAVES = 256
_THRESHOLDS_PER_TABLE = 255
_BIN_OFFSET = 128
# A lane has one byte per row, with the directions in eight categorical splits.
_LANES_PER_GROUP = SPLITS_PER_GROUP // 8
_TRANSITION_DTYPE = np.dtype(
    [
        ("lane", "u4"),
        ("last_left_bin", "i1"),
        ("bin_mask", "i1"),
        ("source", "u1"),
        ("target", "u1"),
    ],
    align=True,
)
# The rank of the threshold at each index of a binary search tree in heap order. Index 0 is unused.
_HEAP_RANKS = np.concatenate(
    [[0], *(np.arange(2**k - 1, 255, 2 ** (k + 1)) for k in range(8)[::-1])]
)


def _round_up_to_tiles(n_rows: int) -> int:
    return -(-n_rows // TILE_ROWS) * TILE_ROWS


class BinnedTrees:
    """A `PackedLeafPredictor` in binned form, for trees of at most `MAX_BINNED_TREE_LEAVES`."""

    @classmethod
    def from_nodes(
        cls,
        nodes: Array,
        roots: Int64Array,
        leaf_starts: Int64Array,
        categories: CategorySets | None,
    ) -> Self | None:
        """Convert packed `nodes`. Return None if there is no split or a leaf has several paths."""
        tree_table = np.empty((len(roots), 4), dtype=np.int64)
        transitions = np.empty(leaf_starts[-1], _TRANSITION_DTYPE)
        threshold_keys = np.empty(leaf_starts[-1], np.uint64)
        is_convertible = binned_traversal.build_transitions(
            nodes, roots, leaf_starts, transitions, threshold_keys, tree_table
        )
        n_transitions = tree_table[-1, -1]
        if not (is_convertible and n_transitions):
            return None
        return cls(
            tree_table,
            transitions[:n_transitions],
            threshold_keys[:n_transitions],
            nodes.dtype,
            categories,
        )

    def __init__(
        self,
        tree_table: Int64Array,
        transitions: Array,
        threshold_keys: Array,
        key_dtype: np.dtype,
        categories: CategorySets | None,
    ) -> None:
        self._tree_table, self._transitions = tree_table, transitions
        self._categories = categories
        # Each lane is one row of the bins. The next two methods append lanes and add their cost.
        self.n_lanes, self._binning_cost_ns = 0, 0.0
        if categories is None:
            self._assign_threshold_lanes(slice(None), threshold_keys, key_dtype)
        else:
            is_numeric = categories.category_counts[transitions["lane"] >> 1] < 0
            self._assign_threshold_lanes(is_numeric, threshold_keys[is_numeric], key_dtype)
            self._assign_category_lanes(~is_numeric, threshold_keys[~is_numeric])
        self._tree_cost_ns = BINNED_TREE_COST_NS + BINNED_SPLIT_COST_NS * len(transitions) / len(
            tree_table
        )

    def _assign_threshold_lanes(
        self, selection: BoolArray | slice, threshold_keys: Array, key_dtype: np.dtype
    ) -> None:
        """Build the threshold tables of the numeric transitions in `selection`."""
        transitions = self._transitions
        features = transitions["lane"][selection]
        # Find the unique (feature, threshold) pairs, in sorted order.
        threshold_keys, key_ranks = np.unique(threshold_keys, return_inverse=True)
        split_codes = (features >> 1).astype(np.int64) * len(threshold_keys) + key_ranks
        split_codes, split_indices = np.unique(split_codes, return_inverse=True)
        feature_indices, key_ranks = np.divmod(split_codes, len(threshold_keys))

        threshold_ranks = (
            np.arange(len(split_codes)) - feature_indices.searchsorted(feature_indices)
        ) % _THRESHOLDS_PER_TABLE
        table_indices = np.cumsum(threshold_ranks == 0) - 1
        self._feature_indices = feature_indices[threshold_ranks == 0]
        n_tables = len(self._feature_indices)
        threshold_tables = np.full(
            (n_tables, _THRESHOLDS_PER_TABLE), np.iinfo(key_dtype).max, key_dtype
        )
        threshold_tables[table_indices, threshold_ranks] = threshold_keys[key_ranks]
        self._threshold_tables = threshold_tables.take(_HEAP_RANKS, axis=1)
        transitions["lane"][selection] = 2 * table_indices[split_indices] + (features & 1)
        transitions["last_left_bin"][selection] = threshold_ranks[split_indices] - _BIN_OFFSET
        transitions["bin_mask"][selection] = -1

        n_search_steps = np.log2(np.bincount(table_indices) + 1).sum()
        self.n_lanes += 2 * n_tables
        self._binning_cost_ns += float(
            n_tables * KEY_CONVERSION_COST_NS + n_search_steps * BIN_SEARCH_STEP_COST_NS
        )

    def _assign_category_lanes(self, selection: BoolArray, split_keys: Array) -> None:
        """Find the groups of interleaved bitsets of the categorical transitions in `selection`."""
        transitions = self._transitions
        group_starts, bit_indices = np.divmod(split_keys.astype(np.int64), SPLITS_PER_GROUP)
        self._group_starts, first_indices, group_indices = np.unique(
            group_starts, return_index=True, return_inverse=True
        )
        self._group_columns = (transitions["lane"][selection][first_indices] >> 1).astype(np.int64)
        bin_masks = (1 << bit_indices % 8).astype(np.int8)
        transitions["lane"][selection] = (
            self.n_lanes + _LANES_PER_GROUP * group_indices + bit_indices // 8
        )
        transitions["bin_mask"][selection] = bin_masks
        # A masked bin is 0 or the mask, which is negative for the sign bit.
        transitions["last_left_bin"][selection] = np.minimum(bin_masks, 0)

        self.n_lanes += _LANES_PER_GROUP * len(self._group_starts)
        self._binning_cost_ns += BINNED_CATEGORY_GROUP_COST_NS * len(self._group_starts)

    def estimate_cost_ns(self, n_rows: int, n_trees: int) -> float:
        return _round_up_to_tiles(n_rows) * (self._binning_cost_ns + n_trees * self._tree_cost_ns)

    def make_binned_predictor(
        self, X: Array, context: ExecutionContext
    ) -> Callable[[slice, Int32Array], None]:
        """Bin `X`, and return a function `(tree_slice, out)` that writes its leaf indices."""
        # Pad each row of `bins` by one cache line, so that rows map to different cache sets.
        bins = np.empty((self.n_lanes, _round_up_to_tiles(len(X)) + 64), dtype=np.int8)

        def bin_tiles(tile_slice: slice) -> bool:
            row_slice = slice(tile_slice.start * TILE_ROWS, tile_slice.stop * TILE_ROWS)
            if self._categories is not None:
                binned_traversal.fill_category_bins(
                    X[row_slice],
                    self._categories,
                    self._group_columns,
                    self._group_starts,
                    bins[2 * len(self._threshold_tables) :, row_slice],
                )
            return binned_traversal.fill_bins(
                X[row_slice], self._feature_indices, self._threshold_tables, bins[:, row_slice]
            )

        tile_slices = split_range(
            _round_up_to_tiles(len(X)) // TILE_ROWS,
            TASK_COST_NS / (TILE_ROWS * self._binning_cost_ns),
        )
        has_missing = (
            sum(context.map_tasks(bin_tiles, tile_slices, len(X) * self._binning_cost_ns)) > 0
        )
        return lambda tree_slice, out: binned_traversal.predict_leaves(
            self._transitions,
            self._tree_table[tree_slice],
            bins,
            has_missing,
            self._categories is not None,
            out,
        )
