"""Inner products of one leaf's weights with those of the leaves of a tree group.

The leaves of the group are numbered consecutively from 1, and 0 means no leaf. `row_entries` lists
each training row's leaves in the group and its weights in them, as entries whose `row` field is the
leaf index. The sentinel END_SENTINEL terminates each list.
"""
import numpy as np

from libc.stdint cimport INT32_MAX, int32_t, uint8_t
from libc.string cimport memset

from .compiler cimport prefetch_address
from .layout cimport Entry
from .leaf_index cimport (
    LeafIndexView, LeafMembers, get_index_view, get_leaf_members, get_leaf_weight,
)

cdef enum:
    # Number of training rows or queries by which prefetching runs ahead.
    PREFETCH_DISTANCE = 6

END_SENTINEL = INT32_MAX

# The leaves that a tree is compared with: those of the first `n_trees` trees of the group, whose
# indices are below `leaf_stop`.
cdef struct EarlierLeaves:
    const Entry* row_entries
    Py_ssize_t row_stride
    Py_ssize_t n_trees
    int32_t leaf_stop
    double* overlaps


def append_row_entries(leaf_index, Py_ssize_t tree, tree_group):
    """Append the entries of `tree` to `tree_group.row_entries`, and update `entry_counts`."""
    cdef LeafIndexView index_view = get_index_view(leaf_index)
    cdef Entry[:, ::1] row_entries = tree_group.row_entries
    cdef uint8_t[::1] entry_counts = tree_group.entry_counts
    cdef Py_ssize_t leaf, k, row
    cdef Py_ssize_t leaf_offset = index_view.leaf_starts[tree_group.tree_slice.start] - 1
    cdef LeafMembers members
    cdef Entry singleton_entry
    cdef Entry* entry
    with nogil:
        for leaf in range(index_view.leaf_starts[tree], index_view.leaf_starts[tree + 1]):
            members = get_leaf_members(&index_view, tree, leaf, &singleton_entry)
            for k in range(members.n_entries):
                row = members.entries[min(k + 4 * PREFETCH_DISTANCE, members.n_entries - 1)].row
                prefetch_address(&row_entries[row, entry_counts[row]])
                row = members.entries[k].row
                entry = &row_entries[row, entry_counts[row]]
                entry.row = leaf - leaf_offset
                entry.weight = get_leaf_weight(&index_view, leaf) * members.entries[k].weight
                entry_counts[row] += 1


cdef inline void _prefetch_range(const void* start, Py_ssize_t n_bytes) noexcept nogil:
    cdef Py_ssize_t offset
    for offset in range(0, n_bytes + 32, 64):
        prefetch_address(<const char*> start + offset)


cdef double _add_overlaps(EarlierLeaves earlier_leaves, LeafMembers members) noexcept nogil:
    """Add a leaf's overlap with each earlier leaf to `overlaps`, and return its self-overlap."""
    cdef const Entry* entry
    cdef double weight, self_overlap = 0
    cdef Py_ssize_t k, row
    for k in range(members.n_entries):
        row = members.entries[min(k + PREFETCH_DISTANCE, members.n_entries - 1)].row
        # Prefetch the expected size of the row's entries, 8 bytes per tree: an entry has 12 bytes,
        # and a row has an entry in about 2/3 of the trees (those whose bootstrap sample has it).
        _prefetch_range(
            earlier_leaves.row_entries + row * earlier_leaves.row_stride, 8 * earlier_leaves.n_trees
        )
        weight = members.entries[k].weight
        self_overlap += weight * weight
        entry = earlier_leaves.row_entries + members.entries[k].row * earlier_leaves.row_stride
        while entry.row < earlier_leaves.leaf_stop:
            earlier_leaves.overlaps[entry.row] += weight * entry.weight
            entry += 1
    return self_overlap


cdef void _clear_overlaps(EarlierLeaves earlier_leaves, LeafMembers members) noexcept nogil:
    cdef const Entry* entry
    cdef Py_ssize_t k
    # A second pass over a row's entries costs about as much as zeroing four elements per tree.
    if 4 * members.n_entries * earlier_leaves.n_trees > earlier_leaves.leaf_stop:
        memset(earlier_leaves.overlaps, 0, sizeof(double) * earlier_leaves.leaf_stop)
        return
    for k in range(members.n_entries):
        entry = earlier_leaves.row_entries + members.entries[k].row * earlier_leaves.row_stride
        while entry.row < earlier_leaves.leaf_stop:
            earlier_leaves.overlaps[entry.row] = 0
            entry += 1


cdef inline double _sum_overlaps(
    EarlierLeaves earlier_leaves, const int32_t* leaves
) noexcept nogil:
    cdef double sums[4]
    cdef Py_ssize_t tree, k, unrolled_stop = earlier_leaves.n_trees & ~3
    sums[0] = sums[1] = sums[2] = sums[3] = 0
    for tree in range(0, unrolled_stop, 4):
        for k in range(4):
            sums[k] += earlier_leaves.overlaps[leaves[tree + k]]
    for tree in range(unrolled_stop, earlier_leaves.n_trees):
        sums[0] += earlier_leaves.overlaps[leaves[tree]]
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


cdef void _sort_by_leaf(
    const int32_t[::1] leaves, Py_ssize_t first_leaf, int32_t[::1] query_starts,
    int32_t[::1] query_order,
) noexcept nogil:
    """Counting-sort the queries by leaf into `query_order`, skipping leaf -1.

    `query_starts` must be zero and have length n_leaves + 2.
    """
    cdef Py_ssize_t i, leaf
    for i in range(leaves.shape[0]):
        query_starts[max(leaves[i] - first_leaf, -1) + 2] += leaves[i] >= 0
    for leaf in range(2, query_starts.shape[0]):
        query_starts[leaf] += query_starts[leaf - 1]
    for i in range(leaves.shape[0]):
        if leaves[i] >= 0:
            leaf = leaves[i] - first_leaf + 1
            query_order[query_starts[leaf]] = i
            query_starts[leaf] += 1


def compute_norm_increments(leaf_index, Py_ssize_t tree, const int32_t[::1] leaves, tree_group):
    """Return the contribution of `tree` and `tree_group` to each query's squared norm.

    The norm is that of the sum of the query's leaves. The contribution is twice the overlaps of the
    query's leaf in `tree` with its leaves in the earlier trees of `tree_group`, plus the leaf's
    self-overlap if `tree` is in the group. `leaves` holds each query's leaf in `tree`.
    """
    cdef LeafIndexView index_view = get_index_view(leaf_index)
    cdef const Entry[:, ::1] row_entries = tree_group.row_entries
    cdef const int32_t[:, ::1] query_leaves = tree_group.query_leaves
    cdef Py_ssize_t first_tree = tree_group.tree_slice.start
    cdef Py_ssize_t first_leaf = index_view.leaf_starts[tree]
    cdef Py_ssize_t n_leaves = index_view.leaf_starts[tree + 1] - first_leaf, leaf, k
    cdef Py_ssize_t n_earlier_trees = min(tree - first_tree, query_leaves.shape[1])
    cdef Py_ssize_t leaf_stop = (
        index_view.leaf_starts[first_tree + n_earlier_trees] - index_view.leaf_starts[first_tree]
        + 1
    )
    cdef double[::1] overlaps = np.zeros(leaf_stop)
    cdef EarlierLeaves earlier_leaves = EarlierLeaves(
        &row_entries[0, 0], row_entries.shape[1], n_earlier_trees, leaf_stop, &overlaps[0]
    )
    cdef int32_t[::1] query_starts = np.zeros(n_leaves + 2, dtype=np.int32)
    cdef int32_t[::1] query_order = np.zeros(leaves.shape[0] + PREFETCH_DISTANCE, dtype=np.int32)
    increments = np.zeros(leaves.shape[0])
    cdef double[::1] increments_view = increments
    cdef bint is_in_group = n_earlier_trees < query_leaves.shape[1]
    cdef double leaf_weight, self_overlap
    cdef LeafMembers members
    cdef Entry singleton_entry
    with nogil:
        _sort_by_leaf(leaves, first_leaf, query_starts, query_order)
        for leaf in range(n_leaves):
            if query_starts[leaf] == query_starts[leaf + 1]:
                continue
            members = get_leaf_members(&index_view, tree, first_leaf + leaf, &singleton_entry)
            leaf_weight = get_leaf_weight(&index_view, first_leaf + leaf)
            self_overlap = leaf_weight * _add_overlaps(earlier_leaves, members) * is_in_group
            for k in range(query_starts[leaf], query_starts[leaf + 1]):
                _prefetch_range(
                    &query_leaves[query_order[k + PREFETCH_DISTANCE], 0], 4 * n_earlier_trees
                )
                increments_view[query_order[k]] = leaf_weight * (
                    self_overlap
                    + 2 * _sum_overlaps(earlier_leaves, &query_leaves[query_order[k], 0])
                )
            _clear_overlaps(earlier_leaves, members)
    return increments
