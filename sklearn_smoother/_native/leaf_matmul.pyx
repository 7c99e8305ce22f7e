"""Multiply by the sparse matrix of leaf member weights, of shape (n_leaves, n_train)."""
from .compiler cimport inlined, vectorized
from .layout cimport Entry
from .leaf_index cimport LeafIndexView, LeafMembers, get_index_view, get_leaf_members

cdef enum:
    # Maximum number of a leaf's columns that are kept in registers during the loop over its rows.
    MAX_REGISTER_COLUMNS = 8

cdef struct MatmulArgs:
    LeafIndexView index_view
    Py_ssize_t tree
    double* leaf_buffer
    double* row_buffer
    Py_ssize_t n_columns


cdef inline inlined _multiply_column_block(
    MatmulArgs args, Py_ssize_t block_width, bint transpose
) noexcept nogil:
    cdef double leaf_copy[MAX_REGISTER_COLUMNS]
    cdef double row_copy[MAX_REGISTER_COLUMNS]
    cdef double* leaf_values = args.leaf_buffer
    cdef double* row_values
    cdef LeafMembers members
    cdef Entry singleton_entry
    cdef Py_ssize_t leaf, k, column
    cdef double weight
    for leaf in range(
        args.index_view.leaf_starts[args.tree], args.index_view.leaf_starts[args.tree + 1]
    ):
        members = get_leaf_members(&args.index_view, args.tree, leaf, &singleton_entry)
        for column in range(block_width):
            leaf_copy[column] = leaf_values[column]
        for k in range(members.n_entries):
            row_values = args.row_buffer + members.entries[k].row * args.n_columns
            weight = members.entries[k].weight
            for column in range(block_width):
                row_copy[column] = row_values[column]
            for column in range(block_width):
                if transpose:
                    row_values[column] = row_copy[column] + weight * leaf_copy[column]
                else:
                    leaf_copy[column] += weight * row_copy[column]
        for column in range(0 if transpose else block_width):
            leaf_values[column] = leaf_copy[column]
        leaf_values += args.n_columns


cdef inline inlined _multiply_all_columns(MatmulArgs args, bint transpose) noexcept nogil:
    cdef Py_ssize_t n_remaining = args.n_columns, block_width
    while n_remaining:
        # Constant arguments make the compiler specialize the loop for each case.
        block_width = (
            MAX_REGISTER_COLUMNS if n_remaining >= MAX_REGISTER_COLUMNS
            else 4 if n_remaining >= 4 else 2 if n_remaining >= 2 else 1
        )
        if block_width == MAX_REGISTER_COLUMNS:
            _multiply_column_block(args, MAX_REGISTER_COLUMNS, transpose)
        elif block_width == 4:
            _multiply_column_block(args, 4, transpose)
        elif block_width == 2:
            _multiply_column_block(args, 2, transpose)
        else:
            _multiply_column_block(args, 1, transpose)
        args.leaf_buffer += block_width
        args.row_buffer += block_width
        n_remaining -= block_width


cdef vectorized _multiply_tree(MatmulArgs args, bint transpose) noexcept nogil:
    if transpose:
        _multiply_all_columns(args, True)
    else:
        _multiply_all_columns(args, False)


def multiply_leaf_matrix(
    leaf_index, tree_slice, const double[:, ::1] source, double[:, ::1] out, bint transpose
):
    """Add A @ source, or A.T @ source if `transpose`, to `out`.

    A has one row of member weights for each leaf of the trees in `tree_slice`.
    """
    cdef Py_ssize_t tree, start = tree_slice.start, stop = tree_slice.stop
    cdef MatmulArgs args
    args.index_view, args.n_columns = get_index_view(leaf_index), out.shape[1]
    args.leaf_buffer = <double*> &source[0, 0] if transpose else &out[0, 0]
    args.row_buffer = &out[0, 0] if transpose else <double*> &source[0, 0]
    with nogil:
        for tree in range(start, stop):
            args.tree = tree
            _multiply_tree(args, transpose)
            args.leaf_buffer += args.n_columns * (
                args.index_view.leaf_starts[tree + 1] - args.index_view.leaf_starts[tree]
            )
