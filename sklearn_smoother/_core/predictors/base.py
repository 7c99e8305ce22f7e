"""The leaf predictor interface. Leaves are numbered consecutively across all trees."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from ..._native.layout import (
    Int32Array,
    Int64Array,
)
from ..._utils.dataframes import count_rows, select_validated_rows
from ..._utils.errors import UnsupportedModelError
from ..._utils.input_validators import ValidatedInput
from ..._utils.parallel import ExecutionContext, split_range

ALL_TREES = slice(None)
# Indices into the packed node array are 32-bit, and each leaf uses up to 6 array elements.
MAX_LEAVES = 2**29
# Target number of elements in one leaf index array of shape (n_trees, n_rows).
_LEAF_TABLE_ELEMENTS = 2**20

# A function (tree, row_indices, out) that writes the rows' leaf indices in that tree to `out`.
TreePredictor = Callable[[int, Int32Array, Int32Array], object]


def compute_offsets(sizes: ArrayLike) -> Int64Array:
    """Return the start offset of each segment with the lengths `sizes`, followed by the total."""
    offsets = np.zeros(np.size(sizes) + 1, dtype=np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def make_size_limit_error(
    n_items: int, item_name: str, max_items: int = MAX_LEAVES
) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The model has {n_items:,} {item_name}, but the limit is {max_items:,}. Use fewer or "
        "smaller trees."
    )


def compute_leaf_starts(leaf_counts: ArrayLike) -> Int64Array:
    leaf_starts = compute_offsets(leaf_counts)
    if leaf_starts[-1] > MAX_LEAVES:
        raise make_size_limit_error(int(leaf_starts[-1]), "leaves")
    return leaf_starts


class LeafPredictor(ABC):
    """Maps rows to leaves. Tree t has the leaves in `range(leaf_starts[t], leaf_starts[t + 1])`."""

    def __init__(self, leaf_starts: Int64Array) -> None:
        self.leaf_starts = leaf_starts
        self.n_trees = len(leaf_starts) - 1
        self.n_leaves = int(leaf_starts[-1])
        # Use enough rows per block to amortize loading each tree into the CPU cache.
        self.rows_per_block = min(max(_LEAF_TABLE_ELEMENTS // max(self.n_trees, 1), 1024), 16384)

    @abstractmethod
    def predict_leaves(
        self, X: ValidatedInput, context: ExecutionContext, tree_slice: slice = ALL_TREES
    ) -> Int32Array:
        """Return the leaf indices of `X` as a new C-ordered array of shape (n_trees, n_rows)."""

    def make_tree_predictor(self, X: ValidatedInput, context: ExecutionContext) -> TreePredictor:
        """Return a function that predicts the leaves of selected rows of `X` in one tree."""
        leaf_indices = np.empty((self.n_trees, count_rows(X)), dtype=np.int32)
        for rows in split_range(leaf_indices.shape[1], self.rows_per_block):
            leaf_indices[:, rows] = self.predict_leaves(select_validated_rows(X, rows), context)
        return lambda tree, rows, out: leaf_indices[tree].take(rows, out=out, mode="clip")


def split_rows_evenly(n_rows: int, max_block_rows: int, context: ExecutionContext) -> list[slice]:
    """Split `n_rows` into slices of at most `max_block_rows`, balanced across the threads."""
    blocks_per_thread = -(-n_rows // (max_block_rows * context.n_threads))
    return split_range(
        n_rows, max(-(-n_rows // (blocks_per_thread * context.n_threads)), min(max_block_rows, 512))
    )
