"""Compute a forest's rows of S by accumulating the member weights of each query's leaves."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._native import accumulate
from ..._native.accumulate import PADDING_ENTRY_COUNT
from ..._native.layout import Array, Float64Array, Int32Array
from ..._utils.cost_model import NNZ_PER_BLOCK
from ..base import ColumnOrder, RowBlock
from .leaf_index import LeafIndex


class ScratchBuffers(NamedTuple):
    weight_sums: Float64Array
    nonzero_bitset: Array


class RowAccumulator:
    def __init__(self, leaf_index: LeafIndex) -> None:
        self._leaf_index = leaf_index
        self.nnz_per_row = max(min(leaf_index.members_per_query, leaf_index.n_train), 1)
        self._scratch_pool: list[ScratchBuffers] = []
        self._scratch_pool.append(self._acquire_scratch())

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_scratch_pool": []}

    def _acquire_scratch(self) -> ScratchBuffers:
        # Reuse buffers: zeroing new ones would cost O(n_train), even for a single-row query.
        try:
            return self._scratch_pool.pop()
        except IndexError:
            n_train = self._leaf_index.n_train
            n_bitset_words = n_train // 64 + n_train // 4096 + 3
            return ScratchBuffers(np.zeros(n_train), np.zeros(n_bitset_words, dtype=np.uint64))

    def write_rows(
        self,
        leaf_indices: Int32Array,
        order: ColumnOrder | None,
        normalize: bool,
        output_block: RowBlock,
    ) -> int:
        """Write as many leading rows as are guaranteed to fit, and return the row count."""
        scratch = self._acquire_scratch()
        n_written_rows = accumulate.accumulate_rows(
            self._leaf_index, leaf_indices, order, normalize, scratch, output_block
        )
        self._scratch_pool.append(scratch)
        return n_written_rows

    def iter_row_blocks(
        self, leaf_indices: Int32Array, order: ColumnOrder | None, normalize: bool
    ) -> Iterator[RowBlock]:
        """Yield each query's leaf weights, averaged over trees if `normalize`, otherwise summed."""
        capacity = int(min(1.25 * leaf_indices.shape[1] * self.nnz_per_row, 2 * NNZ_PER_BLOCK)) + 1
        while leaf_indices.shape[1]:
            indptr = np.empty(leaf_indices.shape[1] + 1, dtype=np.int64)
            indices = np.empty(capacity + PADDING_ENTRY_COUNT, dtype=np.int32)
            data = np.empty(len(indices))
            n_written_rows = self.write_rows(
                leaf_indices, order, normalize, RowBlock(indptr, indices, data)
            )
            if n_written_rows:
                yield RowBlock(
                    indptr[: n_written_rows + 1],
                    indices[: indptr[n_written_rows]],
                    data[: indptr[n_written_rows]],
                )
            leaf_indices = leaf_indices[:, n_written_rows:]
            capacity = (
                max(capacity, min(2 * capacity, NNZ_PER_BLOCK))
                if n_written_rows
                else self._leaf_index.n_train + capacity
            )

    def compute_staged_norm_sums(self, leaf_indices: Int32Array) -> Float64Array:
        norm_sums, scratch = np.zeros(len(leaf_indices)), self._acquire_scratch()
        accumulate.add_staged_norms(self._leaf_index, leaf_indices, scratch, norm_sums)
        self._scratch_pool.append(scratch)
        return norm_sums
