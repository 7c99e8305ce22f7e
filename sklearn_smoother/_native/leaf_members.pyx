"""Group a tree's training rows by leaf."""
import numpy as np

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from .compiler cimport inlined, prefetch_address
from .layout cimport COUNT_COLUMN, FIRST_SUM_COLUMN, WEIGHT_COLUMN, Entry

cdef enum:
    # Leaf statistics are prefetched PREFETCH_DISTANCE rows ahead if `leaf_stats` has more than
    # MAX_CACHED_ELEMENTS elements.
    PREFETCH_DISTANCE = 32
    MAX_CACHED_ELEMENTS = 4096

cdef struct LeafStatsArgs:
    const int32_t* leaves
    Py_ssize_t first_leaf
    const int32_t* row_indices
    const double* weights
    const int32_t* label_columns
    const double* label_values
    double* leaf_stats
    Py_ssize_t n_columns


ctypedef fused Weight:
    uint8_t
    double


cdef inline Py_ssize_t _append_nonzeros(
    const Weight* weights, Py_ssize_t n_rows, int32_t* row_indices, double* data
) noexcept nogil:
    cdef Py_ssize_t i, n_nonzero = 0
    cdef Weight weight
    cdef uint64_t bits
    for i in range(n_rows):
        weight = weights[i]
        data[n_nonzero] = weight
        row_indices[n_nonzero] = i
        if Weight is uint8_t:
            n_nonzero += weight != 0
        else:
            # Testing the bits without the sign bit is faster than a float comparison.
            memcpy(&bits, &weight, 8)
            n_nonzero += bits << 1 != 0
    return n_nonzero


def compress_weights(
    weight_matrix, int64_t[::1] tree_offsets, int32_t[::1] row_indices, double[::1] weights
):
    """Convert the uint8 or float64 `weight_matrix`, of shape (n_trees, n_rows), to CSR.

    `row_indices` and `weights` must have a capacity of `weight_matrix.size`.
    """
    cdef const uint8_t[:, ::1] byte_matrix = weight_matrix if weight_matrix.itemsize == 1 else None
    cdef const double[:, ::1] float_matrix = weight_matrix if byte_matrix is None else None
    cdef Py_ssize_t tree, start = 0, n_rows = weight_matrix.shape[1]
    with nogil:
        tree_offsets[0] = 0
        for tree in range(tree_offsets.shape[0] - 1):
            if byte_matrix is None:
                start += _append_nonzeros(
                    &float_matrix[tree, 0], n_rows, &row_indices[start], &weights[start]
                )
            else:
                start += _append_nonzeros(
                    &byte_matrix[tree, 0], n_rows, &row_indices[start], &weights[start]
                )
            tree_offsets[tree + 1] = start


cdef inline inlined _add_leaf_stats(
    LeafStatsArgs args, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t n_outputs, bint use_prefetch
) noexcept nogil:
    cdef Py_ssize_t i, k, label_index
    cdef double* stats
    cdef double weight
    for i in range(start, stop):
        if use_prefetch:
            prefetch_address(
                args.leaf_stats
                + (args.leaves[i + PREFETCH_DISTANCE] - args.first_leaf) * args.n_columns
                + WEIGHT_COLUMN
            )
        stats = args.leaf_stats + (args.leaves[i] - args.first_leaf) * args.n_columns
        weight = args.weights[i]
        stats[COUNT_COLUMN] += 1
        stats[WEIGHT_COLUMN] += weight
        for k in range(n_outputs):
            label_index = args.row_indices[i] * n_outputs + k
            stats[FIRST_SUM_COLUMN + <Py_ssize_t> args.label_columns[label_index]] += (
                weight * args.label_values[label_index]
            )


def accumulate_leaf_stats(
    const int32_t[::1] leaves, int32_t first_leaf, const int32_t[::1] row_indices,
    const double[::1] weights, const int32_t[:, ::1] label_columns,
    const double[:, ::1] label_values, double[:, ::1] leaf_stats,
):
    """Add the row count, weight sum and label sums of each leaf to `leaf_stats`.

    Row r = row_indices[i] has leaf leaves[i] and weight weights[i]. Its output k adds
    weights[i] * label_values[r, k] to the label sum with index label_columns[r, k].
    """
    cdef Py_ssize_t n_rows = row_indices.shape[0], prefetch_stop = 0, n_outputs = 0
    if not n_rows:
        return
    cdef LeafStatsArgs args = LeafStatsArgs(
        &leaves[0], first_leaf, &row_indices[0], &weights[0], NULL, NULL, &leaf_stats[0, 0],
        leaf_stats.shape[1],
    )
    if label_columns is not None:
        args.label_columns, args.label_values = &label_columns[0, 0], &label_values[0, 0]
        n_outputs = label_columns.shape[1]
    if leaf_stats.shape[0] * leaf_stats.shape[1] > MAX_CACHED_ELEMENTS:
        prefetch_stop = max(n_rows - PREFETCH_DISTANCE, 0)
    with nogil:
        # Constant arguments make the compiler specialize the loops for a single output.
        if n_outputs == 1:
            _add_leaf_stats(args, 0, prefetch_stop, 1, True)
            _add_leaf_stats(args, prefetch_stop, n_rows, 1, False)
        else:
            _add_leaf_stats(args, 0, prefetch_stop, n_outputs, True)
            _add_leaf_stats(args, prefetch_stop, n_rows, n_outputs, False)


def index_leaf_members(
    in_bag_samples, const double[:, ::1] leaf_stats, bint normalize, int32_t[::1] leaf_heads,
    Entry[::1] entries,
):
    """Counting-sort the in-bag rows into `leaf_heads` and `entries` (see leaf_index.pxd).

    `in_bag_samples.weights` is overwritten with each row's weight within its leaf. Return the sum
    of the squared leaf sizes and the minimum leaf size, or None if `entries` is too short.
    """
    cdef const int32_t[::1] leaves = in_bag_samples.leaves, row_indices = in_bag_samples.row_indices
    cdef double[::1] weights = in_bag_samples.weights
    cdef int32_t[::1] cursors = np.empty(leaf_heads.shape[0], dtype=np.int32)
    cdef Py_ssize_t first_leaf = in_bag_samples.first_leaf, min_leaf_size = row_indices.shape[0]
    cdef Py_ssize_t leaf, i, leaf_size, entry_index, n_entries = 0, n_pairs = 0
    cdef Entry* entry
    cdef double weight
    cdef bint has_capacity = True
    with nogil:
        for leaf in range(leaf_heads.shape[0]):
            leaf_size = <Py_ssize_t> leaf_stats[leaf, COUNT_COLUMN]
            n_pairs += leaf_size * leaf_size
            min_leaf_size = min(min_leaf_size, leaf_size)
            if leaf_size == 1:
                cursors[leaf] = -1
                continue
            if n_entries + leaf_size >= entries.shape[0]:
                has_capacity = False
                break
            entries[n_entries].row = leaf_size
            entries[n_entries].weight = leaf_stats[leaf, WEIGHT_COLUMN] if normalize else 1
            leaf_heads[leaf] = ~n_entries
            cursors[leaf] = n_entries + 1
            n_entries += leaf_size + 1
        for i in range(row_indices.shape[0] if has_capacity else 0):
            leaf = leaves[i] - first_leaf
            entry_index = cursors[leaf]
            if entry_index < 0:
                leaf_heads[leaf] = row_indices[i]
                weights[i] = 1
            else:
                weight = weights[i] / entries[~leaf_heads[leaf]].weight
                entry = &entries[entry_index]
                prefetch_address(<const char*> entry + 64)
                entry.row, entry.weight = row_indices[i], weight
                weights[i] = weight
                cursors[leaf] = entry_index + 1
    return (n_pairs, min_leaf_size) if has_capacity else None


def add_row_weights(const int32_t[::1] row_indices, const double[::1] weights, double[::1] out):
    """Add weights[i] to out[row_indices[i]], in order."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(row_indices.shape[0]):
            out[row_indices[i]] += weights[i]
