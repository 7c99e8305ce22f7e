"""Traverse packed trees to find the leaf of each row. nodes.pxd describes the layout."""
import numpy as np

from cython cimport floating
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from .category_sets cimport (
    BITSET_LAYOUT, HASHED_LAYOUT, HASHED_SPLIT_FLAG, INLINE_LAYOUT, NUMERIC_LAYOUT,
    count_bitset_words, get_category_index, select_child,
)
from .compiler cimport inlined, prefetch_address, vectorized
from .layout cimport Split
from .nodes cimport (
    Key, decode_key, encode_key, get_feature, get_left_child, get_pair_start, prefetch_node,
    set_node,
)

cdef enum:
    # Number of interleaved traversals. They are independent, so their cache misses overlap.
    MAX_TRAVERSALS = 256
    # Maximum size of a tree that fits in the L1 cache together with the traversals and their rows.
    MAX_CACHED_TREE_BYTES = 24000

cdef struct Traversals:
    uint32_t node_index[MAX_TRAVERSALS + 4]
    const void* row[MAX_TRAVERSALS + 4]
    int32_t* output[MAX_TRAVERSALS]

# Columns of `tree_table`: the root's node index, a typical depth, the range of the nodes, and the
# range of the bitset words.
cdef enum:
    ROOT_COLUMN = 0
    DEPTH_COLUMN = 1
    NODE_START_COLUMN = 2
    NODE_STOP_COLUMN = 3
    BITSET_START_COLUMN = 4
    BITSET_STOP_COLUMN = 5

BITSET_COLUMNS = slice(BITSET_START_COLUMN, BITSET_STOP_COLUMN + 1)

# The keys of a block of rows. The key of a column is row[column * column_stride].
cdef struct KeyBlock:
    const void* keys
    Py_ssize_t row_stride
    Py_ssize_t column_stride
    bint has_missing
    # Whether traversals start from node indices stored in the output, instead of from the root.
    bint has_start_nodes
    # See category_sets.pxd.
    int layout
    const int32_t* feature_masks
    const uint32_t* bitsets


cdef inline inlined _descend_levels(
    const Key* nodes, Traversals* traversals, Py_ssize_t n_active, Py_ssize_t n_levels,
    int feature_shift, Py_ssize_t column_stride, bint use_prefetch, int layout, KeyBlock block,
) noexcept nogil:
    cdef Py_ssize_t lane, k
    cdef size_t node_index, feature, feature_bits
    cdef Key key
    cdef uint32_t next_node
    for _ in range(n_levels):
        lane = 0
        while lane < n_active:
            for k in range(4):
                node_index = traversals.node_index[lane + k]
                feature = get_feature(nodes, node_index)
                feature_bits = (
                    feature & (HASHED_SPLIT_FLAG - 1) if layout == HASHED_LAYOUT else feature
                )
                key = (<const Key*> traversals.row[lane + k])[
                    (feature_bits >> feature_shift) * column_stride
                ]
                next_node = get_left_child(nodes, node_index) + select_child(
                    layout, feature, nodes[node_index], key, block.feature_masks, block.bitsets
                )
                traversals.node_index[lane + k] = next_node
                # A load that misses the cache stalls the reorder buffer, and a prefetch does not.
                if use_prefetch:
                    prefetch_node(nodes, next_node)
            lane += 4


cdef inline inlined _descend_categorical(
    const Key* nodes, Traversals* traversals, Py_ssize_t n_active, Py_ssize_t n_levels,
    int feature_shift, KeyBlock block,
) noexcept nogil:
    if block.layout == INLINE_LAYOUT:
        _descend_levels(
            nodes, traversals, n_active, n_levels, feature_shift, 1, True, INLINE_LAYOUT, block
        )
    elif block.layout == BITSET_LAYOUT:
        _descend_levels(
            nodes, traversals, n_active, n_levels, feature_shift, 1, True, BITSET_LAYOUT, block
        )
    else:
        _descend_levels(
            nodes, traversals, n_active, n_levels, feature_shift, 1, True, HASHED_LAYOUT, block
        )


cdef Py_ssize_t _traverse_to_leaves(
    const Key* nodes, Traversals* traversals, Py_ssize_t n_active, Py_ssize_t n_levels,
    KeyBlock block, bint is_large_tree,
) noexcept nogil:
    """Advance every traversal to its leaf, with no branch that depends on a single row's data.

    Return the number of traversals that needed more than `n_levels` steps.
    """
    cdef Py_ssize_t lane, n_remaining, check_interval = 3, n_unfinished = 0
    cdef size_t node_index
    while n_active:
        for lane in range(n_active, n_active + 3):
            traversals.node_index[lane] = traversals.node_index[0]
            traversals.row[lane] = traversals.row[0]
        # Constant arguments make the compiler specialize the loop for each case.
        if block.column_stride != 1:
            _descend_levels(
                nodes, traversals, n_active, n_levels, 1, block.column_stride, True, NUMERIC_LAYOUT,
                block,
            )
        elif block.layout and block.has_missing:
            _descend_categorical(nodes, traversals, n_active, n_levels, 0, block)
        elif block.layout:
            _descend_categorical(nodes, traversals, n_active, n_levels, 1, block)
        elif block.has_missing:
            _descend_levels(
                nodes, traversals, n_active, n_levels, 0, 1, True, NUMERIC_LAYOUT, block
            )
        elif is_large_tree:
            _descend_levels(
                nodes, traversals, n_active, n_levels, 1, 1, True, NUMERIC_LAYOUT, block
            )
        else:
            _descend_levels(
                nodes, traversals, n_active, n_levels, 1, 1, False, NUMERIC_LAYOUT, block
            )
        n_remaining = 0
        for lane in range(n_active):
            node_index = traversals.node_index[lane]
            traversals.output[lane][0] = <int32_t> nodes[node_index]
            traversals.node_index[n_remaining] = node_index
            traversals.row[n_remaining] = traversals.row[lane]
            traversals.output[n_remaining] = traversals.output[lane]
            n_remaining += get_feature(nodes, node_index) != 0
        # If few traversals finished, the tree is deep, so check for leaves less often.
        check_interval = (
            min(2 * check_interval, 12)
            if 8 * n_remaining > 7 * n_active and n_levels == check_interval else 3
        )
        n_levels = check_interval
        n_active = n_remaining
        n_unfinished = max(n_unfinished, n_remaining)
    return n_unfinished


cdef inline void _prefetch_tree(
    const Key* nodes, Py_ssize_t length, Py_ssize_t n_rows
) noexcept nogil:
    """Prefetch a tree sequentially if `n_rows` traversals will read much of it.

    Sequential reads are far cheaper than cache misses in random order.
    """
    cdef Py_ssize_t line, n_lines = length * sizeof(Key) // 64
    for line in range(n_lines if n_lines < 16 * n_rows else 0):
        prefetch_address(<const char*> nodes + 64 * line)


cdef void _traverse_trees(
    const Key* nodes, const int64_t[:, ::1] tree_table, KeyBlock block, const int32_t* row_indices,
    Py_ssize_t n_rows, int32_t* out, Py_ssize_t out_stride,
) noexcept nogil:
    cdef Traversals traversals
    cdef Py_ssize_t tree = 0, i = 0, n_active, n_levels, n_batch_rows, k, n_unfinished
    cdef Py_ssize_t depth_correction = 0
    cdef uint32_t root
    cdef bint is_large_tree
    while tree < tree_table.shape[0]:
        # A batch continues into the next tree, so that even a single row fills all lanes.
        n_active = 0
        n_levels = max(tree_table[tree, DEPTH_COLUMN] + depth_correction, 1)
        is_large_tree = (
            (tree_table[tree, NODE_STOP_COLUMN] - tree_table[tree, NODE_START_COLUMN])
            * sizeof(Key) > MAX_CACHED_TREE_BYTES
        )
        while n_active < MAX_TRAVERSALS and tree < tree_table.shape[0]:
            root = tree_table[tree, ROOT_COLUMN]
            n_batch_rows = min(MAX_TRAVERSALS - n_active, n_rows - i)
            if i == 0:
                _prefetch_tree(
                    nodes + tree_table[tree, NODE_START_COLUMN],
                    tree_table[tree, NODE_STOP_COLUMN] - tree_table[tree, NODE_START_COLUMN],
                    n_rows,
                )
                _prefetch_tree[uint32_t](
                    block.bitsets + tree_table[tree, BITSET_START_COLUMN],
                    tree_table[tree, BITSET_STOP_COLUMN] - tree_table[tree, BITSET_START_COLUMN],
                    n_rows,
                )
            for k in range(n_batch_rows):
                traversals.node_index[n_active + k] = root
                traversals.output[n_active + k] = out + tree * out_stride + i + k
            for k in range(n_batch_rows):
                traversals.row[n_active + k] = (
                    <const Key*> block.keys
                    + (row_indices[i + k] if row_indices else i + k) * block.row_stride
                )
            for k in range(n_batch_rows if block.has_start_nodes else 0):
                traversals.node_index[n_active + k] = traversals.output[n_active + k][0]
            n_active += n_batch_rows
            i += n_batch_rows
            if i == n_rows:
                tree += 1
                i = 0
        n_unfinished = _traverse_to_leaves(
            nodes, &traversals, n_active, n_levels, block, is_large_tree
        )
        # Unbalanced trees are deeper than their size suggests, so adjust `n_levels` toward the
        # depth at which half of the traversals finish.
        depth_correction += (4 * n_unfinished > 3 * n_active) - (0 < 4 * n_unfinished < n_active)


cdef struct FillKeysArgs:
    const char* X
    Py_ssize_t n_rows
    Py_ssize_t n_columns
    Py_ssize_t row_stride
    Py_ssize_t column_stride
    bint is_float64
    void* keys
    bint has_64bit_keys
    bint duplicates_columns


cdef inline inlined _fill_key_rows(
    FillKeysArgs args, const floating* X, Py_ssize_t stride, Key* keys, bint duplicates_columns,
    bint* has_missing,
) noexcept nogil:
    cdef Py_ssize_t j
    cdef Key key, missing_mask, any_missing = 0
    cdef floating value
    for _ in range(args.n_rows):
        keys[0] = 0
        for j in range(args.n_columns):
            value = X[j * stride]
            key = encode_key(value, <Key> 0)
            missing_mask = 0 - <Key> (value != value)
            if duplicates_columns:
                keys[2 * j + 2] = key & ~missing_mask
                keys[2 * j + 3] = key | missing_mask
            else:
                keys[j + 1] = key
                any_missing |= missing_mask
        if any_missing:
            has_missing[0] = True
            return
        X = <const floating*> (<const char*> X + args.row_stride)
        keys += (args.n_columns + 1) * (2 if duplicates_columns else 1)


cdef inline inlined _dispatch_fill_key_rows(
    FillKeysArgs args, const floating* X, Key* keys, bint* has_missing
) noexcept nogil:
    # Constant arguments make the compiler specialize the loop for each case.
    cdef Py_ssize_t stride = args.column_stride // <Py_ssize_t> sizeof(floating)
    if stride == 1 and args.duplicates_columns:
        _fill_key_rows(args, X, 1, keys, True, has_missing)
    elif stride == 1:
        _fill_key_rows(args, X, 1, keys, False, has_missing)
    elif args.duplicates_columns:
        _fill_key_rows(args, X, stride, keys, True, has_missing)
    else:
        _fill_key_rows(args, X, stride, keys, False, has_missing)


cdef vectorized _fill_keys(FillKeysArgs args, bint* has_missing) noexcept nogil:
    if args.is_float64 and args.has_64bit_keys:
        _dispatch_fill_key_rows(args, <const double*> args.X, <uint64_t*> args.keys, has_missing)
    elif args.is_float64:
        _dispatch_fill_key_rows(args, <const double*> args.X, <uint32_t*> args.keys, has_missing)
    elif args.has_64bit_keys:
        _dispatch_fill_key_rows(args, <const float*> args.X, <uint64_t*> args.keys, has_missing)
    else:
        _dispatch_fill_key_rows(args, <const float*> args.X, <uint32_t*> args.keys, has_missing)


def fill_keys(const floating[:, :] X, Key[:, ::1] keys):
    """Write the keys of `X`. Return False if `X` contains NaN and `keys` is too narrow for it.

    `keys` has n_features + 1 columns, or twice as many to represent missing values.
    """
    if not X.shape[0]:
        return True
    cdef bint has_missing = False
    cdef FillKeysArgs args = FillKeysArgs(
        <const char*> &X[0, 0], X.shape[0], X.shape[1], X.strides[0], X.strides[1],
        sizeof(floating) == 8, &keys[0, 0], sizeof(Key) == 8, keys.shape[1] > X.shape[1] + 1,
    )
    with nogil:
        _fill_keys(args, &has_missing)
    return not has_missing


def get_bitset_length(size_t category_count):
    """Return the number of 32-bit words in the bitset of one split."""
    return count_bitset_words(category_count)


def fill_category_keys(const floating[:, :] X, categories, Key[:, ::1] keys):
    """Overwrite the keys that `fill_keys` wrote for the categorical columns of `categories`."""
    cdef const int64_t[::1] category_counts = categories.category_counts
    cdef bint is_inline = categories.layout == INLINE_LAYOUT
    cdef Py_ssize_t n_copies = keys.shape[1] // (X.shape[1] + 1), row, column
    cdef Key key, index_stride = 32 if categories.is_interleaved else 1
    with nogil:
        for row in range(X.shape[0]):
            for column in range(X.shape[1]):
                if category_counts[column] < 0:
                    continue
                key = get_category_index(X[row, column], category_counts[column])
                key = <Key> 1 << key if is_inline else key * index_stride
                keys[row, n_copies * (column + 1)] = keys[row, n_copies * (column + 2) - 1] = key


cdef KeyBlock _make_key_block(
    const void* keys, Py_ssize_t row_stride, bint has_missing, categories
):
    """Describe row-major `keys`. The result points into the arrays of `categories`."""
    cdef KeyBlock block = KeyBlock(
        keys, row_stride, 1, has_missing, False, NUMERIC_LAYOUT, NULL, NULL
    )
    cdef const int32_t[::1] feature_masks
    cdef const uint32_t[::1] bitsets
    if categories is not None:
        feature_masks, bitsets = categories.feature_masks, categories.bitsets
        block.layout = categories.layout
        block.feature_masks, block.bitsets = &feature_masks[0], &bitsets[0]
    return block


cdef _traverse_dense(
    const Key[::1] nodes, categories, const int64_t[:, ::1] tree_table,
    const Key[:, ::1] keys, const int32_t[::1] row_indices, bint has_missing, int32_t[:, :] out,
):
    cdef KeyBlock block = _make_key_block(&keys[0, 0], keys.shape[1], has_missing, categories)
    cdef const int32_t* row_indices_pointer = NULL
    if row_indices is not None:
        row_indices_pointer = &row_indices[0]
    with nogil:
        _traverse_trees(
            &nodes[0], tree_table, block, row_indices_pointer, out.shape[1], &out[0, 0],
            out.strides[0] // 4,
        )


def traverse_dense(nodes, categories, tree_table, keys, row_indices, has_missing, out):
    """Set out[t, i] to the leaf of keys[row_indices[i]] in tree t."""
    if out.size and keys.itemsize == 4:
        _traverse_dense[uint32_t](
            nodes, categories, tree_table, keys, row_indices, has_missing, out
        )
    elif out.size:
        _traverse_dense[uint64_t](
            nodes, categories, tree_table, keys, row_indices, has_missing, out
        )


def fill_sparse_keys(const float[::1] data, X):
    """Fill the SparseKeys `X` from its sparsity pattern and `data`.

    `X.column_starts` must be zero.
    """
    cdef const int64_t[::1] indptr = X.indptr
    cdef const int32_t[::1] indices = X.indices
    cdef uint32_t[::1] keys = X.keys
    cdef int64_t[::1] column_starts = X.column_starts
    cdef uint32_t[:, ::1] column_entries = X.column_entries
    cdef Py_ssize_t row, k, entry_index
    with nogil:
        for k in range(indptr[indptr.shape[0] - 1]):
            keys[k] = encode_key(data[k], <uint32_t> 0)
            column_starts[indices[k] + 2] += 1
        for k in range(2, column_starts.shape[0]):
            column_starts[k] += column_starts[k - 1]
        for row in range(indptr.shape[0] - 1):
            for k in range(indptr[row], indptr[row + 1]):
                entry_index = column_starts[indices[k] + 1]
                column_starts[indices[k] + 1] += 1
                column_entries[entry_index, 0] = row
                column_entries[entry_index, 1] = keys[k]


def skip_zero_paths(
    const uint32_t[::1] nodes, const int64_t[:, ::1] tree_table, X, const int32_t[::1] row_indices,
    int32_t[:, ::1] out,
):
    """Set out[t, i] to a node on the path of row row_indices[i] of the SparseKeys `X` in tree t.

    Trees on sparse data are deep, but a row follows the path of the all-zero row until one of its
    nonzero entries takes the other branch. Each node of that path therefore reads only the entries
    of its column. Node indices increase along a path, so the minimum is the first exit.
    """
    cdef const int64_t[::1] column_starts = X.column_starts
    cdef const uint32_t[:, ::1] column_entries = X.column_entries
    cdef Py_ssize_t n_rows = len(X.indptr) - 1, tree, i, k, column, n_exiting
    cdef uint32_t[::1] exit_nodes = np.empty(n_rows, dtype=np.uint32)
    cdef uint32_t zero_key = encode_key(0, <uint32_t> 0), node_index, key, flip_mask, exits_path
    cdef double n_on_path
    with nogil:
        for tree in range(tree_table.shape[0]):
            for i in range(n_rows):
                exit_nodes[i] = <uint32_t> -1
            node_index = tree_table[tree, ROOT_COLUMN]
            n_on_path = n_rows
            for _ in range(16 * n_rows):
                column = <Py_ssize_t> (get_feature(&nodes[0], node_index) >> 1) - 1
                # Once few rows remain on the path, traversing them individually is cheaper.
                if column < 0 or column_starts[column + 1] - column_starts[column] > 2 * n_on_path:
                    break
                # If zeros go right, complement the keys, so that the same comparison finds the rows
                # that exit the path.
                flip_mask = 0 - <uint32_t> (nodes[node_index] < zero_key)
                key = (nodes[node_index] ^ flip_mask) + flip_mask
                n_exiting = 0
                for k in range(column_starts[column], column_starts[column + 1]):
                    exits_path = key < column_entries[k, 1] ^ flip_mask
                    n_exiting += exits_path
                    exit_nodes[column_entries[k, 0]] = min(
                        exit_nodes[column_entries[k, 0]], node_index | (exits_path - 1)
                    )
                n_on_path *= 1 - min(<double> n_exiting / n_rows, 1)
                node_index = get_left_child(&nodes[0], node_index) - flip_mask
            for i in range(row_indices.shape[0]):
                out[tree, i] = min(exit_nodes[row_indices[i]], node_index)


def traverse_sparse(
    const uint32_t[::1] nodes, const int64_t[:, ::1] tree_table, X, const int32_t[::1] row_indices,
    Py_ssize_t trees_per_group, uint32_t[:, ::1] scratch, int32_t[:, ::1] out,
):
    """Continue the traversals from the nodes that `skip_zero_paths` wrote to `out`.

    Rows are densified into `scratch`, of shape (n_features + 1, batch_size), once for every
    `trees_per_group` trees. Sparse rows mostly take the same path, so they read the same column
    together.
    """
    cdef const int64_t[::1] indptr = X.indptr
    cdef const int32_t[::1] indices = X.indices
    cdef const uint32_t[::1] keys = X.keys
    cdef Py_ssize_t first_tree = 0, start, n_batch_rows, i, k
    cdef uint32_t zero_key = encode_key(0, <uint32_t> 0)
    cdef KeyBlock block = KeyBlock(
        &scratch[0, 0], 1, scratch.shape[1], False, True, NUMERIC_LAYOUT, NULL, NULL
    )
    with nogil:
        for k in range(scratch.shape[0]):
            for i in range(scratch.shape[1]):
                scratch[k, i] = zero_key if k else 0
        while first_tree < tree_table.shape[0]:
            start = 0
            while start < row_indices.shape[0]:
                n_batch_rows = min(scratch.shape[1], row_indices.shape[0] - start)
                for i in range(n_batch_rows):
                    for k in range(
                        indptr[row_indices[start + i]], indptr[row_indices[start + i] + 1]
                    ):
                        scratch[indices[k] + 1, i] = keys[k]
                _traverse_trees(
                    &nodes[0], tree_table[first_tree:first_tree + trees_per_group], block, NULL,
                    n_batch_rows, &out[first_tree, start], out.shape[1],
                )
                for i in range(n_batch_rows):
                    for k in range(
                        indptr[row_indices[start + i]], indptr[row_indices[start + i] + 1]
                    ):
                        scratch[indices[k] + 1, i] = zero_key
                start += n_batch_rows
            first_tree += trees_per_group


cdef _traverse_filled_rows(
    const Key[::1] nodes, categories, const int64_t[:, ::1] tree_table, X,
    const Key[::1] fill_row_keys, Key[:, ::1] scratch, int32_t[:, :] out,
):
    cdef const int64_t[::1] indptr = np.asarray(X.indptr, dtype=np.int64)
    cdef const int64_t[::1] indices = np.asarray(X.indices, dtype=np.int64)
    cdef const double[::1] values = X.data
    cdef KeyBlock block = _make_key_block(&scratch[0, 0], scratch.shape[1], True, categories)
    cdef const int64_t[::1] category_counts = (
        None if categories is None else categories.category_counts
    )
    cdef Py_ssize_t start = 0, n_batch_rows, i, k, feature
    cdef Key key, missing_mask
    with nogil:
        for i in range(scratch.shape[0]):
            for k in range(scratch.shape[1]):
                scratch[i, k] = fill_row_keys[k]
        while start < out.shape[1]:
            n_batch_rows = min(scratch.shape[0], out.shape[1] - start)
            for i in range(n_batch_rows):
                for k in range(indptr[start + i], indptr[start + i + 1]):
                    if block.layout and category_counts[indices[k]] >= 0:
                        key = 32 * get_category_index(values[k], category_counts[indices[k]])
                        missing_mask = 0
                    else:
                        key = encode_key(values[k], <Key> 0)
                        missing_mask = 0 - <Key> (values[k] != values[k])
                    feature = 2 * indices[k] + 2
                    scratch[i, feature] = key & ~missing_mask
                    scratch[i, feature + 1] = key | missing_mask
            _traverse_trees(
                &nodes[0], tree_table, block, NULL, n_batch_rows, &out[0, start],
                out.strides[0] // 4,
            )
            for i in range(n_batch_rows):
                for k in range(indptr[start + i], indptr[start + i + 1]):
                    feature = 2 * indices[k] + 2
                    scratch[i, feature] = fill_row_keys[feature]
                    scratch[i, feature + 1] = fill_row_keys[feature + 1]
            start += n_batch_rows


def traverse_filled_rows(nodes, categories, tree_table, X, fill_row_keys, scratch, out):
    """Set out[t, i] to the leaf in tree t of row i of the float64 CSR matrix `X`.

    Absent entries have the keys in `fill_row_keys`, which has two per column as for missing
    values. Batches of rows are densified into `scratch`. `categories` must be None or interleaved.
    """
    if nodes.itemsize == 4:
        _traverse_filled_rows[uint32_t](
            nodes, categories, tree_table, X, fill_row_keys, scratch, out
        )
    else:
        _traverse_filled_rows[uint64_t](
            nodes, categories, tree_table, X, fill_row_keys, scratch, out
        )


cdef inline void _pack_node(
    Key* nodes, size_t node_index, const Split[::1] splits, int32_t child, Py_ssize_t n_trees
) noexcept nogil:
    cdef Split split = splits[max(child, 0)]
    set_node(nodes, node_index, child >= 0, split.threshold, split.feature,
             get_pair_start(nodes, n_trees + child), ~child)


cdef _pack_splits(const Split[::1] splits, const int32_t[::1] roots, Key[::1] nodes):
    cdef Py_ssize_t n_trees = roots.shape[0], i, side
    with nogil:
        for i in range(n_trees):
            _pack_node(&nodes[0], get_pair_start(&nodes[0], i), splits, roots[i], n_trees)
        for i in range(splits.shape[0] - 1):
            for side in range(2):
                _pack_node(
                    &nodes[0], get_pair_start(&nodes[0], n_trees + i) + side, splits,
                    splits[i].child[side], n_trees,
                )


def pack_splits(splits, roots, nodes):
    """Pack `splits` into `nodes`: one pair per root, then one per split.

    The last element of `splits` is padding.
    """
    if nodes.itemsize == 4:
        _pack_splits[uint32_t](splits, roots, nodes)
    else:
        _pack_splits[uint64_t](splits, roots, nodes)


def intersect_leaf_boxes(
    const uint64_t[::1] nodes, const int64_t[:, ::1] tree_table, const double[:, ::1] X,
    double[:, ::1] low, double[:, ::1] high,
):
    """Intersect each row's box, `low` to `high`, with the box of its leaf in every tree."""
    cdef Py_ssize_t tree, i, column
    cdef size_t node_index
    cdef double threshold
    cdef bint goes_right
    with nogil:
        for tree in range(tree_table.shape[0]):
            for i in range(X.shape[0]):
                node_index = tree_table[tree, ROOT_COLUMN]
                while get_feature(&nodes[0], node_index):
                    column = (get_feature(&nodes[0], node_index) >> 1) - 1
                    threshold = decode_key(nodes[node_index])
                    goes_right = X[i, column] > threshold
                    low[i, column] = max(low[i, column], threshold if goes_right else -INFINITY)
                    high[i, column] = min(high[i, column], INFINITY if goes_right else threshold)
                    node_index = get_left_child(&nodes[0], node_index) + goes_right
