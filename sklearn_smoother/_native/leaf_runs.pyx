"""Find the runs of row_tiles.pxd, and use them to compute the overlaps of a block's leaves."""
import numpy as np

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from .buckets cimport BucketArray, get_index
from .compiler cimport inlined, vectorized
from .row_tiles cimport N_NODES, TILE_SIZE, load_tile_buckets, load_tile_weights, pop_run_stop


cdef vectorized _find_tree_runs(
    BucketArray leaves, Py_ssize_t n_rows, uint64_t* out, Py_ssize_t n_tiles
) noexcept nogil:
    cdef int32_t tile_leaves[TILE_SIZE + 1]
    cdef uint64_t run_starts, aligned_rows, split_nodes
    cdef Py_ssize_t tile, i, level, width
    for tile in range(n_tiles):
        load_tile_buckets(leaves, tile, n_rows, tile_leaves + 1)
        tile_leaves[0] = -1
        run_starts = 0
        for i in range(TILE_SIZE):
            run_starts |= <uint64_t> (tile_leaves[i + 1] != tile_leaves[i]) << i
        # A node is split if a child is, or if the leaf changes at its midpoint. `aligned_rows` has
        # the first row of each node of 2 * width rows: 0x5555..., then 0x1111..., and so on.
        split_nodes, aligned_rows = 0, ~(<uint64_t> 0)
        for level in range(6):
            width = 1 << level
            aligned_rows = aligned_rows // ((<uint64_t> 1 << width) + 1)
            split_nodes = (split_nodes | ((split_nodes | run_starts) >> width)) & aligned_rows
            run_starts |= split_nodes | (split_nodes << width)
        out[tile] = run_starts


def find_runs(leaves, uint64_t[:, ::1] out):
    """Set out[tree, tile] to the mask of the rows that start a run of `leaves[tree]`."""
    cdef const uint8_t[:, ::1] leaf_bytes = leaves.view("u1")
    cdef Py_ssize_t tree, itemsize = leaves.itemsize, n_rows = leaves.shape[1]
    with nogil:
        for tree in range(out.shape[0]):
            _find_tree_runs(
                BucketArray(&leaf_bytes[tree, 0], itemsize), n_rows, &out[tree, 0], out.shape[1]
            )


cdef inline inlined _add_overlaps(
    BucketArray buckets, Py_ssize_t last_row, int32_t n_sample_types, uint64_t run_starts,
    const double* nodes, double** table_rows, Py_ssize_t first_column,
) noexcept nogil:
    cdef Py_ssize_t start = 0, stop, leaf
    while run_starts:
        stop = pop_run_stop(&run_starts)
        leaf = get_index(buckets, min(start, last_row)) // n_sample_types
        table_rows[start][first_column + leaf] += nodes[start + stop - 1]
        start = stop


cdef inline void _sum_nodes(double* nodes) noexcept nogil:
    """Set each node of several rows to the sum of its children."""
    cdef Py_ssize_t level, k, width
    for level in range(6):
        width = 1 << level
        for k in range(TILE_SIZE >> (level + 1)):
            nodes[(4 * k + 2) * width - 1] = (
                nodes[(4 * k + 1) * width - 1] + nodes[(4 * k + 3) * width - 1]
            )


def compute_overlaps(
    assignments, const uint64_t[:, ::1] run_starts, Py_ssize_t tree,
    const int64_t[::1] other_trees, const double[::1] weights, int32_t n_active_types,
):
    """Return the sums of `weights` by bucket of `tree` and by leaf of `other_trees`, as a table.

    Only the buckets of the first `n_active_types` sample types are filled.
    """
    cdef const uint8_t[:, ::1] buckets = assignments.buckets.view("u1")
    cdef const int64_t[::1] leaf_starts = assignments.leaf_starts
    cdef Py_ssize_t itemsize = assignments.buckets.itemsize, n_rows = weights.shape[0]
    cdef int32_t n_sample_types = assignments.n_sample_types, sample_type, mismatch
    cdef Py_ssize_t tile, k, i, other_tree, first_column, last_row, n_columns = 0
    for k in range(other_trees.shape[0]):
        n_columns += leaf_starts[other_trees[k] + 1] - leaf_starts[other_trees[k]]
    table_array = np.zeros(
        (n_sample_types * (leaf_starts[tree + 1] - leaf_starts[tree]), n_columns)
    )
    cdef double[:, ::1] table = table_array
    cdef int32_t tile_buckets[TILE_SIZE]
    cdef double tile_weights[TILE_SIZE]
    cdef double* table_rows[TILE_SIZE]
    cdef double nodes[N_NODES]
    cdef const uint8_t* other_buckets
    cdef uint64_t merged_starts
    with nogil:
        for tile in range(run_starts.shape[1] if n_columns else 0):
            load_tile_buckets(BucketArray(&buckets[tree, 0], itemsize), tile, n_rows, tile_buckets)
            load_tile_weights(&weights[0], tile, n_rows, tile_weights)
            last_row = n_rows - 1 - tile * TILE_SIZE
            for sample_type in range(n_active_types):
                for i in range(TILE_SIZE):
                    mismatch = (
                        sample_type - tile_buckets[i] % n_sample_types if n_sample_types > 1 else 0
                    )
                    table_rows[i] = &table[tile_buckets[i] + mismatch, 0]
                    nodes[2 * i] = 0 if mismatch else tile_weights[i]
                _sum_nodes(nodes)
                first_column = 0
                for k in range(other_trees.shape[0]):
                    other_tree = other_trees[k]
                    other_buckets = &buckets[other_tree, tile * TILE_SIZE * itemsize]
                    merged_starts = run_starts[tree, tile] | run_starts[other_tree, tile]
                    # Constant arguments make the compiler specialize the loop for the common case.
                    if itemsize == 1 and n_sample_types == 1 and last_row >= TILE_SIZE:
                        _add_overlaps(
                            BucketArray(other_buckets, 1), TILE_SIZE, 1, merged_starts, nodes,
                            table_rows, first_column,
                        )
                    else:
                        _add_overlaps(
                            BucketArray(other_buckets, itemsize), last_row, n_sample_types,
                            merged_starts, nodes, table_rows, first_column,
                        )
                    first_column += leaf_starts[other_tree + 1] - leaf_starts[other_tree]
    return table_array
