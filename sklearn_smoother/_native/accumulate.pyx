"""Sparse accumulator that sums the members of a query's leaves into one row of S.

The scratch buffers hold a weight sum and a bit for each training row. They are all zero before and
after each call.
"""
import numpy as np

from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from .compiler cimport count_set_bits, count_trailing_zeros, inlined, prefetch_address, vectorized
from .layout cimport Entry
from .leaf_index cimport (
    LeafIndexView, LeafMembers, get_index_view, get_leaf_members, get_leaf_weight,
)

cdef enum:
    # Maximum numbers of weight sums and of leaf entries that fit in the CPU cache.
    MAX_CACHED_ROWS = 65536
    MAX_CACHED_ENTRIES = 40000
    # Maximum number of cache lines of each leaf that are prefetched one query ahead.
    MAX_PREFETCH_LINES = 16
    # `_append_set_bits` may write this many indices past the end of a row.
    N_PADDING_ENTRIES = 6

PADDING_ENTRY_COUNT = N_PADDING_ENTRIES

cdef struct LeafRef:
    const Entry* header
    double weight
    int32_t row

# A query's leaves, split into those with one training row (`singletons`) and all others.
cdef struct QueryLeaves:
    LeafRef* singletons
    LeafRef* multirow
    Py_ssize_t n_singletons
    Py_ssize_t n_multirow
    Py_ssize_t n_members
    double total_weight
    # The multirow leaves of the next query, whose entries are prefetched.
    const LeafRef* next_multirow
    Py_ssize_t n_next_multirow
    Py_ssize_t n_prefetch_lines

cdef struct LeafTable:
    const int32_t* leaves
    Py_ssize_t n_trees
    Py_ssize_t n_rows
    Py_ssize_t tree_stride
    Py_ssize_t row_stride

cdef struct AccumulateArgs:
    LeafIndexView index_view
    LeafTable leaf_table
    bint normalize
    bint is_sorted
    const int32_t* column_ranks
    const int32_t* sorted_columns
    Py_ssize_t n_train
    double* weight_sums
    uint64_t* nonzero_bitset
    LeafRef* leaf_refs
    int64_t* indptr
    int32_t* indices
    double* data
    Py_ssize_t capacity


cdef inline Py_ssize_t _add_weight(
    double* weight_sums, int32_t* nonzero_rows, Py_ssize_t n_nonzero, int32_t row, double weight
) noexcept nogil:
    # Weights are nonnegative, so a sum becomes positive at most once and `row` is listed once.
    cdef double previous_sum = weight_sums[row]
    weight_sums[row] = previous_sum + weight
    nonzero_rows[n_nonzero] = row
    return n_nonzero + ((previous_sum <= 0) & (weight > 0))


cdef inline void _set_bit(uint64_t* bits, Py_ssize_t bit_index) noexcept nogil:
    bits[bit_index >> 6] |= <uint64_t> 1 << (bit_index & 63)


cdef inline inlined _append_set_bits(
    uint64_t* bitset, Py_ssize_t word_index, int32_t** cursor, int unroll_factor
) noexcept nogil:
    """Append the indices of the set bits of one word at `cursor`, and clear the word.

    Each iteration writes `unroll_factor` indices, because a redundant write is cheaper than a
    branch misprediction.
    """
    cdef uint64_t bits = bitset[word_index]
    cdef int32_t* out = cursor[0]
    cdef int k
    bitset[word_index] = 0
    cursor[0] += count_set_bits(bits)
    while True:
        for k in range(unroll_factor):
            out[k] = 64 * word_index + count_trailing_zeros(bits | (<uint64_t> 1 << 63))
            bits &= bits - 1
        out += unroll_factor
        if not bits:
            return


cdef inline inlined _sort_by_rank(
    const AccumulateArgs* args, int32_t* nonzero_rows, Py_ssize_t n_nonzero
) noexcept nogil:
    """Replace `nonzero_rows` with their sorted ranks, using a two-level bitset."""
    cdef Py_ssize_t i, summary_index, rank, n_words = (args.n_train + 63) >> 6
    cdef uint64_t* summary_bitset = args.nonzero_bitset + n_words
    cdef uint64_t summary_bits
    for i in range(n_nonzero):
        rank = args.column_ranks[nonzero_rows[i]] if args.column_ranks else nonzero_rows[i]
        _set_bit(args.nonzero_bitset, rank)
        _set_bit(summary_bitset, rank >> 6)
    for summary_index in range((n_words + 63) >> 6):
        summary_bits = summary_bitset[summary_index]
        summary_bitset[summary_index] = 0
        while summary_bits:
            _append_set_bits(
                args.nonzero_bitset, 64 * summary_index + count_trailing_zeros(summary_bits),
                &nonzero_rows, 2,
            )
            summary_bits &= summary_bits - 1


cdef inline inlined _look_up_leaves(
    const AccumulateArgs* args, Py_ssize_t query, QueryLeaves* query_leaves, bint has_leaf_weights
) noexcept nogil:
    """Look up the leaves of `query` without reading any entry, so `n_members` is not set.

    Consecutive queries use different halves of `args.leaf_refs`.
    """
    cdef LeafTable leaf_table = args.leaf_table
    cdef const int32_t* leaves = leaf_table.leaves + query * leaf_table.row_stride
    cdef Py_ssize_t n_remaining = leaf_table.n_rows - 1 - query
    cdef Py_ssize_t next_offset = min(n_remaining, 1) * leaf_table.row_stride
    cdef Py_ssize_t prefetch_offset = min(n_remaining, 32) * leaf_table.row_stride
    cdef LeafRef* singletons = args.leaf_refs + (query & 1) * 2 * leaf_table.n_trees
    cdef LeafRef* multirow = singletons + leaf_table.n_trees
    cdef Py_ssize_t tree, n_singletons = 0, n_multirow = 0
    cdef int32_t leaf, head
    query_leaves.total_weight = 0
    # One memory stream per tree is more than the hardware prefetcher can track.
    for tree in range(query & 15, leaf_table.n_trees, 16):
        prefetch_address(leaves + tree * leaf_table.tree_stride + prefetch_offset)
    for tree in range(leaf_table.n_trees):
        prefetch_address(
            args.index_view.leaf_heads + leaves[tree * leaf_table.tree_stride + next_offset]
        )
        leaf = leaves[tree * leaf_table.tree_stride]
        if leaf < 0:
            continue
        head = args.index_view.leaf_heads[leaf]
        if has_leaf_weights:
            singletons[n_singletons].weight = multirow[n_multirow].weight = (
                args.index_view.leaf_weights[leaf]
            )
            query_leaves.total_weight += args.index_view.leaf_weights[leaf]
        singletons[n_singletons].row = head
        n_singletons += head >= 0
        multirow[n_multirow].header = (
            args.index_view.entries + args.index_view.entry_starts[tree] + ~head
        )
        n_multirow += head < 0
    query_leaves.singletons = singletons
    query_leaves.n_singletons = n_singletons
    query_leaves.multirow, query_leaves.n_multirow = multirow, n_multirow
    if not has_leaf_weights:
        query_leaves.total_weight = n_singletons + n_multirow


cdef inline inlined _prefetch_next_leaf(QueryLeaves query_leaves, Py_ssize_t k) noexcept nogil:
    """Prefetch the first entries of the next query's multirow leaf `k`, if it has one."""
    cdef Py_ssize_t line
    for line in range(query_leaves.n_prefetch_lines if k < query_leaves.n_next_multirow else 0):
        prefetch_address(<const char*> query_leaves.next_multirow[k].header + 64 * line)


cdef inline inlined _add_leaf(
    const AccumulateArgs* args, const Entry* header, double leaf_weight, bint updates_bitset,
    const int32_t* column_ranks,
) noexcept nogil:
    cdef Py_ssize_t j, row
    cdef const Entry* members = header + 1
    for j in range(header.row):
        row = members[j].row
        args.weight_sums[row] += leaf_weight * members[j].weight
        if updates_bitset:
            _set_bit(args.nonzero_bitset, column_ranks[row] if column_ranks else row)


cdef inline inlined _add_members(
    const AccumulateArgs* args, QueryLeaves query_leaves, bint has_leaf_weights,
    bint updates_bitset, const int32_t* column_ranks,
) noexcept nogil:
    cdef Py_ssize_t k, row
    cdef Py_ssize_t prefetch_stop = min(query_leaves.n_multirow, query_leaves.n_next_multirow)
    cdef const LeafRef* leaves = query_leaves.multirow
    for k in range(query_leaves.n_singletons):
        row = query_leaves.singletons[k].row
        args.weight_sums[row] += query_leaves.singletons[k].weight if has_leaf_weights else 1
        if updates_bitset:
            _set_bit(args.nonzero_bitset, column_ranks[row] if column_ranks else row)
    for k in range(prefetch_stop):
        _prefetch_next_leaf(query_leaves, k)
        _add_leaf(
            args, leaves[k].header, leaves[k].weight if has_leaf_weights else 1, updates_bitset,
            column_ranks,
        )
    for k in range(prefetch_stop, query_leaves.n_multirow):
        _add_leaf(
            args, leaves[k].header, leaves[k].weight if has_leaf_weights else 1, updates_bitset,
            column_ranks,
        )


cdef inline inlined _accumulate_with_bitset(
    const AccumulateArgs* args, QueryLeaves query_leaves, bint has_leaf_weights, int32_t** cursor
) noexcept nogil:
    """Add the leaves' members to `weight_sums`, and append their sorted ranks at `cursor`."""
    cdef Py_ssize_t word_index, n_words = (args.n_train + 63) >> 6
    if args.column_ranks:
        _add_members(args, query_leaves, has_leaf_weights, True, args.column_ranks)
    else:
        _add_members(args, query_leaves, has_leaf_weights, True, NULL)
    if query_leaves.n_members > 4 * n_words:
        for word_index in range(n_words):
            _append_set_bits(args.nonzero_bitset, word_index, cursor, 6)
    else:
        for word_index in range(n_words):
            _append_set_bits(args.nonzero_bitset, word_index, cursor, 3)


cdef inline inlined _accumulate_with_list(
    const AccumulateArgs* args, QueryLeaves query_leaves, bint has_leaf_weights, int32_t** cursor
) noexcept nogil:
    """Add the leaves' members to `weight_sums`, and append their row indices at `cursor`.

    If `args.is_sorted`, their sorted ranks are appended instead.
    """
    cdef Py_ssize_t k, j, n_nonzero = 0
    cdef const Entry* members
    cdef double leaf_weight
    for k in range(query_leaves.n_multirow if args.n_train > MAX_CACHED_ROWS else 0):
        members = query_leaves.multirow[k].header + 1
        for j in range(query_leaves.multirow[k].header.row):
            prefetch_address(args.weight_sums + members[j].row)
    for k in range(query_leaves.n_singletons):
        leaf_weight = query_leaves.singletons[k].weight if has_leaf_weights else 1
        n_nonzero = _add_weight(
            args.weight_sums, cursor[0], n_nonzero, query_leaves.singletons[k].row, leaf_weight
        )
    for k in range(query_leaves.n_multirow):
        _prefetch_next_leaf(query_leaves, k)
        members = query_leaves.multirow[k].header + 1
        leaf_weight = query_leaves.multirow[k].weight if has_leaf_weights else 1
        for j in range(query_leaves.multirow[k].header.row):
            n_nonzero = _add_weight(
                args.weight_sums, cursor[0], n_nonzero, members[j].row,
                leaf_weight * members[j].weight,
            )
    if args.is_sorted:
        _sort_by_rank(args, cursor[0], n_nonzero)
    cursor[0] += n_nonzero


cdef inline Py_ssize_t _extract_nonzeros(
    double* weight_sums, Py_ssize_t n_train, const int32_t* sorted_columns, int32_t* indices,
    double* data,
) noexcept nogil:
    """Move the nonzero `weight_sums` to `indices` and `data`, and return their count."""
    cdef Py_ssize_t j, row, n_nonzero = 0
    cdef uint64_t bits
    for j in range(n_train):
        row = sorted_columns[j] if sorted_columns else j
        memcpy(&bits, weight_sums + row, 8)
        memcpy(data + n_nonzero, &bits, 8)
        indices[n_nonzero] = row
        n_nonzero += bits != 0
    memset(weight_sums, 0, 8 * n_train)
    return n_nonzero


cdef inline inlined _write_rows(
    const AccumulateArgs* args, Py_ssize_t* n_rows_written, bint has_leaf_weights
) noexcept nogil:
    cdef Py_ssize_t n_train = args.n_train, n_entries = 0, query, j, n_nonzero
    cdef QueryLeaves query_leaves, next_leaves
    cdef int32_t* indices
    cdef int32_t* cursor
    cdef double* data
    cdef bint needs_mean_fallback, is_dense
    if not args.leaf_table.n_rows:
        return
    _look_up_leaves(args, 0, &next_leaves, has_leaf_weights)
    for query in range(args.leaf_table.n_rows):
        query_leaves = next_leaves
        if query + 1 < args.leaf_table.n_rows:
            _look_up_leaves(args, query + 1, &next_leaves, has_leaf_weights)
        query_leaves.next_multirow = next_leaves.multirow
        query_leaves.n_members = query_leaves.n_singletons
        for j in range(query_leaves.n_multirow):
            query_leaves.n_members += query_leaves.multirow[j].header.row
        # The next leaves' sizes are not in the cache yet, so estimate them from this query's mean.
        query_leaves.n_next_multirow = query_leaves.n_prefetch_lines = 0
        if args.index_view.n_entries > MAX_CACHED_ENTRIES and query_leaves.n_multirow:
            query_leaves.n_next_multirow = next_leaves.n_multirow
            query_leaves.n_prefetch_lines = min(
                (query_leaves.n_members - query_leaves.n_singletons) // query_leaves.n_multirow
                * <Py_ssize_t> sizeof(Entry) // 64 + 2,
                <Py_ssize_t> MAX_PREFETCH_LINES,
            )
        needs_mean_fallback = (
            args.index_view.uses_mean_fallback
            and query_leaves.total_weight == 0
            and query_leaves.n_singletons + query_leaves.n_multirow
        )
        is_dense = needs_mean_fallback or query_leaves.n_members >= n_train
        if (
            n_entries + (n_train if is_dense else query_leaves.n_members) + N_PADDING_ENTRIES
            > args.capacity
        ):
            return
        indices = cursor = args.indices + n_entries
        data = args.data + n_entries
        # Denser rows use less bookkeeping per member and a longer scan of the buffers afterward.
        if is_dense:
            _add_members(args, query_leaves, has_leaf_weights, False, NULL)
            if query_leaves.total_weight == 0:
                query_leaves.total_weight = n_train
                for j in range(n_train):
                    args.weight_sums[j] = 1
            n_nonzero = _extract_nonzeros(
                args.weight_sums, n_train, args.sorted_columns, indices, data
            )
        else:
            if query_leaves.n_members > (n_train + 63) >> 6 and query_leaves.n_multirow:
                _accumulate_with_bitset(args, query_leaves, has_leaf_weights, &cursor)
            else:
                _accumulate_with_list(args, query_leaves, has_leaf_weights, &cursor)
            n_nonzero = cursor - indices
            for j in range(n_nonzero if args.sorted_columns else 0):
                indices[j] = args.sorted_columns[indices[j]]
            for j in range(n_nonzero):
                data[j] = args.weight_sums[indices[j]]
                args.weight_sums[indices[j]] = 0
        for j in range(n_nonzero if args.normalize else 0):
            data[j] /= query_leaves.total_weight
        n_entries += n_nonzero
        args.indptr[query + 1] = n_entries
        n_rows_written[0] = query + 1


cdef vectorized _dispatch_write_rows(
    AccumulateArgs args, Py_ssize_t* n_rows_written
) noexcept nogil:
    # Constant arguments make the compiler specialize the loops for each case.
    if args.index_view.leaf_weights:
        _write_rows(&args, n_rows_written, True)
    else:
        _write_rows(&args, n_rows_written, False)


def accumulate_rows(leaf_index, const int32_t[:, :] leaves, order, bint normalize, scratch, out):
    """Write rows of S to the block `out` until it is full, and return the number written.

    A row is the sum of the query's leaves, weighted by `leaf_index.leaf_weights`, or their weighted
    mean if `normalize`. Leaf -1 is skipped. A capacity of n_train + PADDING_ENTRY_COUNT entries
    always holds at least one row.
    """
    cdef double[::1] weight_sums = scratch.weight_sums, data = out.data
    cdef uint64_t[::1] nonzero_bitset = scratch.nonzero_bitset
    cdef int64_t[::1] indptr = out.indptr
    cdef int32_t[::1] indices = out.indices
    cdef const int32_t[::1] column_ranks, sorted_columns
    cdef Py_ssize_t n_rows_written = 0
    cdef AccumulateArgs args
    args.index_view = get_index_view(leaf_index)
    args.normalize = normalize
    args.is_sorted = order is not None
    args.leaf_table = LeafTable(
        &leaves[0, 0], leaves.shape[0], leaves.shape[1], leaves.strides[0] // 4,
        leaves.strides[1] // 4,
    )
    args.column_ranks = args.sorted_columns = NULL
    if order is not None and order.column_ranks is not None:
        column_ranks, sorted_columns = order
        args.column_ranks, args.sorted_columns = &column_ranks[0], &sorted_columns[0]
    args.n_train = weight_sums.shape[0]
    args.weight_sums = &weight_sums[0]
    args.nonzero_bitset = &nonzero_bitset[0]
    args.indptr = &indptr[0]
    args.indices = &indices[0]
    args.data = &data[0]
    args.capacity = data.shape[0]
    # Singleton and multirow leaves, for the current query and for the next.
    cdef size_t n_bytes = 4 * leaves.shape[0] * sizeof(LeafRef)
    args.leaf_refs = <LeafRef*> malloc(n_bytes)
    if not args.leaf_refs:
        raise MemoryError(f"Cannot allocate {n_bytes} bytes for the leaf reference buffer.")
    indptr[0] = 0
    with nogil:
        _dispatch_write_rows(args, &n_rows_written)
    free(args.leaf_refs)
    return n_rows_written


def add_staged_norms(leaf_index, const int32_t[:, :] leaves, scratch, double[::1] out):
    """Add to out[t] the squared norms of the rows of S for the first t + 1 trees."""
    cdef LeafIndexView index_view = get_index_view(leaf_index)
    cdef double[::1] weight_sums = scratch.weight_sums
    cdef Py_ssize_t n_train = weight_sums.shape[0], i, tree, j, n_nonzero
    cdef int32_t[::1] nonzero_rows = np.empty(n_train + 1, dtype=np.int32)
    cdef double leaf_weight, total_weight, squared_norm, weight
    cdef LeafMembers members
    cdef Entry singleton_entry
    with nogil:
        for i in range(leaves.shape[1]):
            n_nonzero = 0
            total_weight = squared_norm = 0
            for tree in range(leaves.shape[0]):
                prefetch_address(index_view.leaf_heads + leaves[tree, i])
            for tree in range(leaves.shape[0]):
                leaf_weight = get_leaf_weight(&index_view, leaves[tree, i])
                total_weight += leaf_weight
                members = get_leaf_members(&index_view, tree, leaves[tree, i], &singleton_entry)
                for j in range(members.n_entries):
                    weight = leaf_weight * members.entries[j].weight
                    squared_norm += weight * (2 * weight_sums[members.entries[j].row] + weight)
                    n_nonzero = _add_weight(
                        &weight_sums[0], &nonzero_rows[0], n_nonzero, members.entries[j].row, weight
                    )
                if total_weight > 0:
                    out[tree] += squared_norm / (total_weight * total_weight)
                elif index_view.uses_mean_fallback:
                    out[tree] += 1.0 / n_train
            for j in range(n_nonzero):
                weight_sums[nonzero_rows[j]] = 0
