"""Gather, scatter and mask with an array of leaf indices of shape (n_trees, n_rows)."""
from libc.stdint cimport int32_t, int64_t, uint8_t

from .compiler cimport inlined, vectorized

cdef enum:
    # Number of trees per pass over the rows. They share each row's loads, and their additions are
    # pipelined.
    TREES_PER_BATCH = 4
    # Number of rows whose leaf indices stay in the L1 cache between the sign check and their use.
    ROWS_PER_CHUNK = 1024
    # Maximum number of columns that are kept in registers.
    MAX_REGISTER_COLUMNS = 4

# A chunk of rows in a batch of trees. If `row_indices` is not NULL, leaves[i] belongs to row
# row_indices[i].
cdef struct RowChunk:
    const int32_t* leaves
    Py_ssize_t tree_stride
    const int32_t* row_indices
    Py_ssize_t n_rows
    double* leaf_buffer
    Py_ssize_t first_leaf
    double* row_buffer
    Py_ssize_t n_columns


def mask_in_bag_leaves(
    int32_t[:, ::1] leaves, const uint8_t[:, ::1] oob_bitset, const int64_t[:] row_indices
):
    """Set leaves[t, i] to -1 unless bit row_indices[i] of oob_bitset[t] is set."""
    cdef Py_ssize_t tree, i
    with nogil:
        for tree in range(leaves.shape[0]):
            for i in range(leaves.shape[1]):
                leaves[tree, i] |= (
                    ((oob_bitset[tree, row_indices[i] >> 3] >> (row_indices[i] & 7)) & 1) - 1
                )


cdef inline inlined _transfer_values(
    RowChunk chunk, Py_ssize_t n_columns, Py_ssize_t n_trees, bint has_row_indices, bint to_leaves
) noexcept nogil:
    cdef double row_copy[MAX_REGISTER_COLUMNS]
    cdef double leaf_copy[MAX_REGISTER_COLUMNS]
    cdef double* leaf_buffer = chunk.leaf_buffer - chunk.first_leaf * n_columns
    cdef double* row_values
    cdef double* leaf_values
    cdef Py_ssize_t i, tree, column
    for i in range(chunk.n_rows):
        row_values = chunk.row_buffer + (chunk.row_indices[i] if has_row_indices else i) * n_columns
        for column in range(n_columns if n_columns <= MAX_REGISTER_COLUMNS else 0):
            row_copy[column] = row_values[column]
        for tree in range(n_trees):
            leaf_values = leaf_buffer + chunk.leaves[tree * chunk.tree_stride + i] * n_columns
            if n_columns > MAX_REGISTER_COLUMNS and to_leaves:
                for column in range(n_columns):
                    leaf_values[column] += row_values[column]
            elif n_columns > MAX_REGISTER_COLUMNS:
                for column in range(n_columns):
                    row_values[column] += leaf_values[column]
            else:
                for column in range(n_columns):
                    leaf_copy[column] = leaf_values[column]
                for column in range(n_columns):
                    if to_leaves:
                        leaf_values[column] = leaf_copy[column] + row_copy[column]
                    else:
                        row_copy[column] += leaf_copy[column]
        for column in range(
            n_columns if n_columns <= MAX_REGISTER_COLUMNS and not to_leaves else 0
        ):
            row_values[column] = row_copy[column]


# Constant arguments make the compiler specialize the loop for each case.
cdef inline inlined _dispatch_gather_scatter(
    RowChunk chunk, Py_ssize_t n_trees, bint has_row_indices, bint to_leaves
) noexcept nogil:
    if chunk.n_columns > MAX_REGISTER_COLUMNS:
        _transfer_values(chunk, chunk.n_columns, n_trees, has_row_indices, to_leaves)
    elif chunk.n_columns == 4:
        _transfer_values(chunk, 4, n_trees, has_row_indices, to_leaves)
    elif chunk.n_columns == 3:
        _transfer_values(chunk, 3, n_trees, has_row_indices, to_leaves)
    elif chunk.n_columns == 2:
        _transfer_values(chunk, 2, n_trees, has_row_indices, to_leaves)
    else:
        _transfer_values(chunk, 1, n_trees, has_row_indices, to_leaves)


cdef inline inlined _process_trees(
    RowChunk chunk, Py_ssize_t n_trees, Py_ssize_t row_stride, bint to_leaves
) noexcept nogil:
    cdef int32_t valid_leaves[ROWS_PER_CHUNK]
    cdef int32_t valid_rows[ROWS_PER_CHUNK]
    cdef RowChunk valid_chunk = chunk
    cdef int32_t leaf, sign_bits = 0 if row_stride == 1 else -1
    cdef Py_ssize_t tree, i
    for tree in range(n_trees if row_stride == 1 else 0):
        for i in range(chunk.n_rows):
            sign_bits |= chunk.leaves[tree * chunk.tree_stride + i]
    if sign_bits >= 0 and n_trees == TREES_PER_BATCH:
        _dispatch_gather_scatter(chunk, TREES_PER_BATCH, False, to_leaves)
        return
    valid_chunk.leaves, valid_chunk.row_indices = valid_leaves, valid_rows
    for _ in range(n_trees):
        if sign_bits >= 0:
            _dispatch_gather_scatter(chunk, 1, False, to_leaves)
        else:
            # Out-of-bag membership is unpredictable, so filter the rows without a branch.
            valid_chunk.n_rows = 0
            for i in range(chunk.n_rows):
                leaf = chunk.leaves[i * row_stride]
                valid_leaves[valid_chunk.n_rows] = leaf
                valid_rows[valid_chunk.n_rows] = i
                valid_chunk.n_rows += leaf >= 0
            _dispatch_gather_scatter(valid_chunk, 1, True, to_leaves)
        chunk.leaves += chunk.tree_stride


cdef vectorized _process_chunk(
    RowChunk chunk, Py_ssize_t n_trees, Py_ssize_t row_stride, bint to_leaves
) noexcept nogil:
    if to_leaves:
        _process_trees(chunk, n_trees, row_stride, True)
    else:
        _process_trees(chunk, n_trees, row_stride, False)


cdef void _gather_or_scatter(
    const int32_t[:, :] leaves, int32_t first_leaf, const double[:, ::1] leaf_buffer,
    const double[:, ::1] row_buffer, bint to_leaves,
) noexcept nogil:
    cdef Py_ssize_t tree = 0, start
    cdef RowChunk chunk
    chunk.tree_stride, chunk.row_indices = leaves.strides[0] // 4, NULL
    chunk.first_leaf, chunk.n_columns = first_leaf, row_buffer.shape[1]
    while tree < leaves.shape[0] and chunk.n_columns:
        start = 0
        while start < leaves.shape[1]:
            chunk.leaves = &leaves[tree, start]
            chunk.n_rows = min(ROWS_PER_CHUNK, leaves.shape[1] - start)
            chunk.leaf_buffer = <double*> &leaf_buffer[0, 0]
            chunk.row_buffer = <double*> &row_buffer[start, 0]
            _process_chunk(
                chunk, min(TREES_PER_BATCH, leaves.shape[0] - tree), leaves.strides[1] // 4,
                to_leaves,
            )
            start += ROWS_PER_CHUNK
        tree += TREES_PER_BATCH


def gather_leaf_values(
    const int32_t[:, :] leaves, int32_t first_leaf, const double[:, ::1] values, double[:, ::1] out
):
    """Add values[leaves[t, i] - first_leaf] to out[i] for each tree t, skipping leaf -1."""
    with nogil:
        _gather_or_scatter(leaves, first_leaf, values, out, False)


def scatter_to_leaves(
    const int32_t[:, :] leaves, int32_t first_leaf, const double[:, ::1] values, double[:, ::1] out
):
    """Add values[i] to out[leaves[t, i] - first_leaf]: the transpose of `gather_leaf_values`."""
    with nogil:
        _gather_or_scatter(leaves, first_leaf, out, values, True)
