"""Traverse small trees by evaluating every split on many rows at once, with one byte per row.

A feature's thresholds are sorted and divided into *threshold tables* of at most 255 entries. A
value's bin in a table is the number of thresholds below the value, so a split compares one byte.

The state of a row is the leftmost leaf below its current node. Splits are evaluated parents first,
and each is a *transition* that updates the rows that have its leftmost leaf as their state and go
right. Every leaf must therefore have exactly one path from the root, which excludes the leaf shared
by the empty cells of a centered tree.

A categorical split tests one bit of a byte that holds a row's direction in eight splits. These
bytes come from the interleaved bitsets of category_sets.pxd, and are stored after the bins.
"""
import numpy as np

from cython cimport floating
from libc.stdint cimport int8_t, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memset

from .category_sets cimport get_category_index
from .compiler cimport inlined, prefetch_address, vectorized
from .nodes cimport Key, encode_key, get_feature, get_left_child

cdef enum:
    # Number of rows whose leaf indices fit in the vector registers.
    TILE_SIZE = 256
    # Number of binary searches of a threshold table that advance together.
    N_INTERLEAVED_SEARCHES = 4
    # For a threshold table of at most MAX_LINEAR_SCAN_BYTES, a linear scan of SCAN_BATCH_SIZE rows
    # at a time is faster than a binary search.
    MAX_LINEAR_SCAN_BYTES = 256
    SCAN_BATCH_SIZE = 32
    # Subtracted from the stored bins, because signed byte comparisons are faster than unsigned.
    BIN_OFFSET = 128

TILE_ROWS = TILE_SIZE

# `lane` is twice the threshold table index, plus one if missing values go right. `source` and
# `target` are leaf indices within the tree. A row goes right if bin & bin_mask > last_left_bin;
# `bin_mask` has all bits set for a numeric split.
cdef struct Transition:
    uint32_t lane
    int8_t last_left_bin
    int8_t bin_mask
    uint8_t source
    uint8_t target

cdef struct TransitionList:
    Transition* transitions
    uint64_t* threshold_keys
    Py_ssize_t size
    Py_ssize_t first_leaf
    # A tree has fewer splits than leaves, unless several paths share a leaf.
    Py_ssize_t max_size
    bint has_shared_leaf
    uint8_t is_visited[256]


cdef uint8_t _append_transitions(
    const Key* nodes, size_t node_index, TransitionList* transition_list
) noexcept nogil:
    """Append the splits of the subtree at `node_index` in preorder; return its leftmost leaf."""
    cdef uint8_t leaf
    if not get_feature(nodes, node_index):
        leaf = nodes[node_index] - transition_list.first_leaf
        transition_list.has_shared_leaf |= transition_list.is_visited[leaf]
        transition_list.is_visited[leaf] = True
        return leaf
    if transition_list.size == transition_list.max_size:
        transition_list.has_shared_leaf = True
        return 0
    cdef Transition* transition = transition_list.transitions + transition_list.size
    transition_list.threshold_keys[transition_list.size] = nodes[node_index]
    transition_list.size += 1
    transition.lane = get_feature(nodes, node_index) - 2
    transition.source = _append_transitions(
        nodes, get_left_child(nodes, node_index), transition_list
    )
    transition.target = _append_transitions(
        nodes, get_left_child(nodes, node_index) + 1, transition_list
    )
    return transition.source


def build_transitions(
    const Key[::1] nodes, const int64_t[:] roots, const int64_t[::1] leaf_starts,
    Transition[::1] transitions, uint64_t[::1] threshold_keys, int64_t[:, ::1] tree_table,
):
    """Write the transition and the threshold key of each split.

    `lane` gets the feature index instead of a threshold table index. A row of `tree_table` gets the
    tree's first leaf, its leftmost leaf, and the start and stop of its transitions. Return False,
    with `transitions` incomplete, if a tree has several paths to one leaf.
    """
    cdef TransitionList transition_list
    transition_list.transitions = &transitions[0]
    transition_list.threshold_keys = &threshold_keys[0]
    transition_list.size = 0
    transition_list.has_shared_leaf = False
    cdef Py_ssize_t tree
    with nogil:
        for tree in range(roots.shape[0]):
            transition_list.first_leaf = leaf_starts[tree]
            transition_list.max_size = (
                transition_list.size + leaf_starts[tree + 1] - transition_list.first_leaf - 1
            )
            memset(transition_list.is_visited, 0, sizeof(transition_list.is_visited))
            tree_table[tree, 0] = transition_list.first_leaf
            tree_table[tree, 2] = transition_list.size
            tree_table[tree, 1] = _append_transitions(&nodes[0], roots[tree], &transition_list)
            tree_table[tree, 3] = transition_list.size
    return not transition_list.has_shared_leaf


cdef inline inlined _scan_thresholds(
    const Key* thresholds, Py_ssize_t n_thresholds, const Key* keys, int8_t* bins
) noexcept nogil:
    cdef Key counts[SCAN_BATCH_SIZE]
    cdef Py_ssize_t k, i
    for _ in range(TILE_SIZE // SCAN_BATCH_SIZE):
        for i in range(SCAN_BATCH_SIZE):
            counts[i] = n_thresholds - BIN_OFFSET
        for k in range(n_thresholds):
            for i in range(SCAN_BATCH_SIZE):
                counts[i] -= thresholds[k] >= keys[i]
        for i in range(SCAN_BATCH_SIZE):
            bins[i] = <int8_t> counts[i]
        keys += SCAN_BATCH_SIZE
        bins += SCAN_BATCH_SIZE


cdef vectorized _dispatch_scan(
    const void* thresholds, Py_ssize_t n_thresholds, const void* keys, bint has_64bit_keys,
    int8_t* bins,
) noexcept nogil:
    if has_64bit_keys:
        _scan_thresholds(<const uint64_t*> thresholds, n_thresholds, <const uint64_t*> keys, bins)
    else:
        _scan_thresholds(<const uint32_t*> thresholds, n_thresholds, <const uint32_t*> keys, bins)


cdef inline void _compute_bins(
    const Key* threshold_table, const Key* keys, int8_t* bins, Py_ssize_t n_rows
) noexcept nogil:
    """Write the bin of each of `keys` in `threshold_table` to `bins`.

    `threshold_table` is a binary search tree in heap order, starting at index 1 and padded with the
    maximum key.
    """
    cdef size_t heap_indices[N_INTERLEAVED_SEARCHES]
    cdef Key thresholds[MAX_LINEAR_SCAN_BYTES]
    cdef size_t root = 1
    cdef Py_ssize_t i = 0, k, level, n_levels = 8, n_thresholds = 0
    while n_levels and threshold_table[root] == <Key> -1:
        root *= 2
        n_levels -= 1
    if sizeof(Key) << n_levels <= MAX_LINEAR_SCAN_BYTES:
        for level in range(n_levels):
            for k in range(root << level, (root + 1) << level):
                thresholds[n_thresholds] = threshold_table[k]
                n_thresholds += threshold_table[k] != <Key> -1
        _dispatch_scan(thresholds, n_thresholds, keys, sizeof(Key) == 8, bins)
        return
    while i < n_rows:
        for k in range(N_INTERLEAVED_SEARCHES):
            heap_indices[k] = root
        for _ in range(n_levels):
            for k in range(N_INTERLEAVED_SEARCHES):
                heap_indices[k] = (
                    2 * heap_indices[k] + (threshold_table[heap_indices[k]] < keys[i + k])
                )
        for k in range(N_INTERLEAVED_SEARCHES):
            bins[i + k] = <int8_t> (heap_indices[k] - BIN_OFFSET)
        i += N_INTERLEAVED_SEARCHES


cdef bint _fill_bins(
    const floating[:, :] X, const int64_t[::1] feature_indices, const Key[:, ::1] threshold_tables,
    int8_t[:, :] bins,
) noexcept nogil:
    cdef floating values[TILE_SIZE]
    cdef Key keys[TILE_SIZE]
    cdef int8_t tile_bins[TILE_SIZE]
    cdef int8_t missing_mask[TILE_SIZE]
    cdef int8_t any_missing = 0
    cdef int8_t* left_bins
    cdef int8_t* right_bins
    cdef Py_ssize_t start = 0, n_rows, table_index, column, i
    for i in range(TILE_SIZE):
        values[i] = tile_bins[i] = 0
    while start < X.shape[0]:
        n_rows = min(TILE_SIZE, X.shape[0] - start)
        column = -1
        for table_index in range(threshold_tables.shape[0]):
            if feature_indices[table_index] != column:
                column = feature_indices[table_index]
                for i in range(n_rows):
                    values[i] = X[start + i, column]
                for i in range(TILE_SIZE):
                    keys[i] = encode_key(values[i], <Key> 0)
                for i in range(TILE_SIZE):
                    missing_mask[i] = -(values[i] != values[i])
            _compute_bins(&threshold_tables[table_index, 0], keys, tile_bins, n_rows)
            left_bins, right_bins = &bins[2 * table_index, start], &bins[2 * table_index + 1, start]
            for i in range(TILE_SIZE):
                left_bins[i] = (tile_bins[i] & ~missing_mask[i]) | (-BIN_OFFSET & missing_mask[i])
                any_missing |= missing_mask[i]
            for i in range(TILE_SIZE):
                right_bins[i] = left_bins[i] ^ missing_mask[i]
        start += TILE_SIZE
    return any_missing != 0


def fill_bins(X, const int64_t[::1] feature_indices, threshold_tables, int8_t[:, :] bins):
    """Bin the float array `X` with every threshold table, and return whether `X` contains NaN.

    Each table has two contiguous rows of `bins`, padded to a multiple of TILE_ROWS. NaN gets the
    first bin in the first row, and the last bin in the second.
    """
    cdef const float[:, :] X32 = X if X.itemsize == 4 else None
    cdef const double[:, :] X64 = X if X.itemsize == 8 else None
    cdef const uint32_t[:, ::1] tables32 = (
        threshold_tables if threshold_tables.itemsize == 4 else None
    )
    cdef const uint64_t[:, ::1] tables64 = (
        threshold_tables if threshold_tables.itemsize == 8 else None
    )
    cdef bint has_missing
    with nogil:
        if X32 is None and tables32 is None:
            has_missing = _fill_bins(X64, feature_indices, tables64, bins)
        elif X32 is None:
            has_missing = _fill_bins(X64, feature_indices, tables32, bins)
        elif tables32 is None:
            has_missing = _fill_bins(X32, feature_indices, tables64, bins)
        else:
            has_missing = _fill_bins(X32, feature_indices, tables32, bins)
    return has_missing


cdef vectorized _fill_group_tile(
    const uint32_t* group_words, const uint32_t* category_indices, int8_t* bins,
    Py_ssize_t lane_stride,
) noexcept nogil:
    cdef uint32_t words[TILE_SIZE]
    cdef Py_ssize_t i, lane
    for i in range(TILE_SIZE):
        # Invert the sign bits, so that a set bit of the bitset always gives the larger bin.
        words[i] = group_words[category_indices[i]] ^ 0x80808080U
    for lane in range(4):
        for i in range(TILE_SIZE):
            bins[lane * lane_stride + i] = <int8_t> (words[i] >> (8 * lane))


def fill_category_bins(
    const floating[:, :] X, categories, const int64_t[::1] group_columns,
    const int64_t[::1] group_starts, int8_t[:, :] bins,
):
    """Write the directions of `X` in each group of 32 categorical splits to four rows of `bins`.

    Group g is at `categories.bitsets[group_starts[g]]`. `bins` is padded as for `fill_bins`.
    """
    cdef const int64_t[::1] category_counts = categories.category_counts
    cdef const uint32_t[::1] bitsets = categories.bitsets
    cdef Py_ssize_t n_tiles = (X.shape[0] + TILE_SIZE - 1) // TILE_SIZE, column = -1, group, i
    cdef uint32_t[::1] category_indices = np.zeros(n_tiles * TILE_SIZE, dtype=np.uint32)
    with nogil:
        for group in range(group_starts.shape[0]):
            if group_columns[group] != column:
                column = group_columns[group]
                for i in range(X.shape[0]):
                    category_indices[i] = get_category_index(X[i, column], category_counts[column])
            for i in range(n_tiles):
                _fill_group_tile(
                    &bitsets[group_starts[group]], &category_indices[i * TILE_SIZE],
                    &bins[4 * group, i * TILE_SIZE], bins.strides[0],
                )


cdef struct Tile:
    const int8_t* bins
    Py_ssize_t lane_stride
    # Without missing values, a table's two rows of bins are equal, and only the first is read.
    uint32_t lane_mask
    bint has_categories
    Py_ssize_t n_rows


cdef inline inlined _apply_transitions(
    Tile tile, const Transition* transitions, const int64_t* tree_record, bint uses_bin_mask,
    int32_t* out,
) noexcept nogil:
    cdef uint8_t leaves[TILE_SIZE]
    cdef const int8_t* bins
    cdef Transition transition
    cdef int32_t first_leaf = tree_record[0]
    cdef int8_t bin_mask
    cdef bint goes_right
    cdef Py_ssize_t i, k
    for i in range(0, tile.n_rows, 16):
        prefetch_address(out + i)
    for i in range(TILE_SIZE):
        leaves[i] = tree_record[1]
    for k in range(tree_record[2], tree_record[3]):
        transition = transitions[k]
        bins = tile.bins + (transition.lane & tile.lane_mask) * tile.lane_stride
        bin_mask = transition.bin_mask if uses_bin_mask else -1
        for i in range(TILE_SIZE):
            goes_right = (
                (leaves[i] == transition.source)
                & (<int8_t> (bins[i] & bin_mask) > transition.last_left_bin)
            )
            leaves[i] = transition.target if goes_right else leaves[i]
    for i in range(tile.n_rows):
        out[i] = first_leaf + leaves[i]


cdef vectorized _traverse_tile(
    Tile tile, const Transition* transitions, const int64_t* tree_record, int32_t* out
) noexcept nogil:
    # Constant arguments make the compiler specialize the loop for each case.
    if tile.has_categories:
        _apply_transitions(tile, transitions, tree_record, True, out)
    else:
        _apply_transitions(tile, transitions, tree_record, False, out)


def predict_leaves(
    const Transition[::1] transitions, const int64_t[:, ::1] tree_table, const int8_t[:, ::1] bins,
    bint has_missing, bint has_categories, int32_t[:, :] out,
):
    """Set out[t, i] to the leaf of binned row i in tree t. Rows of `out` must be contiguous."""
    cdef uint32_t lane_mask = <uint32_t> (-1 if has_missing or has_categories else -2)
    cdef Tile tile = Tile(NULL, bins.shape[1], lane_mask, has_categories, 0)
    cdef Py_ssize_t start = 0, tree
    with nogil:
        while start < out.shape[1]:
            tile.bins = &bins[0, start]
            tile.n_rows = min(TILE_SIZE, out.shape[1] - start)
            for tree in range(tree_table.shape[0]):
                _traverse_tile(tile, &transitions[0], &tree_table[tree, 0], &out[tree, start])
            start += TILE_SIZE
