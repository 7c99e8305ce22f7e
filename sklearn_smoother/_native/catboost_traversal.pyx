"""Traverse CatBoost trees, many rows at a time, on features with at most 256 bins.

A split condition is (column, min_bin, bin_span), and is true if
min_bin <= bins[column, row] <= min_bin + bin_span.
"""
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t

from .compiler cimport vectorized

cdef enum:
    TILE_SIZE = 1024


cdef vectorized _count_borders_below(
    const float* values, Py_ssize_t n_tile_rows, const float* borders, Py_ssize_t n_borders,
    bint is_nan_highest, uint8_t* out,
) noexcept nogil:
    cdef int32_t counts[TILE_SIZE]
    cdef Py_ssize_t i, k
    cdef float border
    for i in range(n_tile_rows):
        counts[i] = n_borders if is_nan_highest & (values[i] != values[i]) else 0
    for k in range(n_borders):
        border = borders[k]
        for i in range(n_tile_rows):
            counts[i] += values[i] > border
    for i in range(n_tile_rows):
        out[i] = counts[i]


def bin_numeric_features(
    const float[:, :] X, const int64_t[:, ::1] border_ranges, const float[::1] borders,
    uint8_t[:, ::1] bins,
):
    """Set `bins` to the number of borders below each value of `X`.

    A row of `border_ranges` is (column of X, index of the first border, number of borders, whether
    NaN is above all borders).
    """
    cdef float values[TILE_SIZE]
    cdef Py_ssize_t tile, start, n_tile_rows, k, i
    with nogil:
        for tile in range((X.shape[0] + TILE_SIZE - 1) // TILE_SIZE):
            start = tile * TILE_SIZE
            n_tile_rows = min(TILE_SIZE, X.shape[0] - start)
            for k in range(border_ranges.shape[0]):
                for i in range(n_tile_rows):
                    values[i] = X[start + i, border_ranges[k, 0]]
                _count_borders_below(
                    values, n_tile_rows, &borders[border_ranges[k, 1]], border_ranges[k, 2],
                    border_ranges[k, 3], &bins[k, start],
                )


cdef vectorized _traverse_symmetric_tile(
    const uint8_t* bins, Py_ssize_t stride, Py_ssize_t n_tile_rows, const int32_t* conditions,
    Py_ssize_t depth, int32_t first_leaf, int32_t* out,
) noexcept nogil:
    """Compute leaf indices, whose bit k is the condition at level k. `depth` is at most 16."""
    cdef uint8_t leaf_bytes[2][TILE_SIZE]
    cdef uint8_t* level_bytes
    cdef const uint8_t* column_bins
    cdef uint8_t min_bin, bin_span, bit
    cdef Py_ssize_t level, i
    for i in range(n_tile_rows):
        leaf_bytes[0][i] = leaf_bytes[1][i] = 0
    for level in range(depth):
        column_bins = bins + stride * conditions[3 * level]
        min_bin, bin_span = conditions[3 * level + 1], conditions[3 * level + 2]
        level_bytes, bit = leaf_bytes[level >> 3], 1 << (level & 7)
        for i in range(n_tile_rows):
            level_bytes[i] |= bit if <uint8_t>(column_bins[i] - min_bin) <= bin_span else 0
    for i in range(n_tile_rows):
        out[i] = first_leaf + leaf_bytes[0][i] + (leaf_bytes[1][i] << 8)


def traverse_symmetric_trees(
    const uint8_t[:, ::1] bins, const int32_t[:, ::1] conditions,
    const int64_t[::1] condition_starts, const int64_t[::1] leaf_starts, int32_t[:, ::1] out,
):
    """Set out[t, i] to the leaf of row i in tree t. `conditions` ends with a padding row."""
    cdef Py_ssize_t tile, start, tree, n_rows = out.shape[1]
    with nogil:
        for tile in range((n_rows + TILE_SIZE - 1) // TILE_SIZE):
            start = tile * TILE_SIZE
            for tree in range(out.shape[0]):
                _traverse_symmetric_tile(
                    &bins[0, start], bins.shape[1], min(TILE_SIZE, n_rows - start),
                    &conditions[condition_starts[tree], 0],
                    condition_starts[tree + 1] - condition_starts[tree], leaf_starts[tree],
                    &out[tree, start],
                )


cdef vectorized _traverse_asymmetric_tile(
    const uint8_t* bins, Py_ssize_t stride, Py_ssize_t n_tile_rows, const int32_t* conditions,
    const uint16_t* child_offsets, Py_ssize_t n_nodes, const int32_t* leaf_index_by_node,
    int32_t* out,
) noexcept nogil:
    """Compute leaf indices in one pass over the nodes, which are ordered parents first."""
    cdef uint32_t node_indices[TILE_SIZE]
    cdef const uint8_t* column_bins
    cdef uint8_t min_bin, bin_span
    cdef uint32_t node, false_offset, true_offset, offset
    cdef Py_ssize_t i
    for i in range(n_tile_rows):
        node_indices[i] = 0
    for node in range(n_nodes):
        false_offset, true_offset = child_offsets[2 * node], child_offsets[2 * node + 1]
        if false_offset or true_offset:
            column_bins = bins + stride * conditions[3 * node]
            min_bin, bin_span = conditions[3 * node + 1], conditions[3 * node + 2]
            for i in range(n_tile_rows):
                offset = (
                    true_offset if <uint8_t>(column_bins[i] - min_bin) <= bin_span else false_offset
                )
                node_indices[i] += offset if node_indices[i] == node else 0
    for i in range(n_tile_rows):
        out[i] = leaf_index_by_node[node_indices[i]]


def traverse_asymmetric_trees(
    const uint8_t[:, ::1] bins, const int32_t[:, ::1] conditions,
    const int64_t[::1] condition_starts, const uint16_t[:, ::1] child_offsets,
    const int32_t[::1] leaf_index_by_node, int32_t[:, ::1] out,
):
    """Set out[t, i] to the leaf of row i in tree t, for trees of any shape.

    A row advances by child_offsets[node, c], where c is the value of the node's condition. If that
    offset is 0, its leaf is leaf_index_by_node[node].
    """
    cdef Py_ssize_t tile, start, tree, root, n_rows = out.shape[1]
    with nogil:
        for tile in range((n_rows + TILE_SIZE - 1) // TILE_SIZE):
            start = tile * TILE_SIZE
            for tree in range(out.shape[0]):
                root = condition_starts[tree]
                _traverse_asymmetric_tile(
                    &bins[0, start], bins.shape[1], min(TILE_SIZE, n_rows - start),
                    &conditions[root, 0], &child_offsets[root, 0],
                    condition_starts[tree + 1] - root, &leaf_index_by_node[root], &out[tree, start],
                )
