"""Kernels for boosting's leaf Gram matrices. sample_groups.py defines sample groups."""
from libc.stdint cimport int32_t, int64_t, uint8_t

from .buckets cimport CHUNK_SIZE, BucketArray, widen_indices
from .compiler cimport inlined

cdef enum:
    # Number of tree groups per pass. Consecutive rows often update the same element, and the
    # updates of the other tree groups hide that latency.
    TREE_GROUPS_PER_BATCH = 4


cdef inline inlined _add_pair_weights(
    const int32_t* groups, const double* weights, const int32_t* other_groups,
    const double** factors, double** tables, Py_ssize_t stride, Py_ssize_t chunk_size,
    Py_ssize_t batch_size, bint has_factors,
) noexcept nogil:
    cdef Py_ssize_t i, k, row_offset
    cdef double weight
    for i in range(chunk_size):
        row_offset = groups[i] * stride
        weight = weights[i]
        for k in range(batch_size):
            tables[k][row_offset + other_groups[k * CHUNK_SIZE + i]] += (
                weight * factors[k][i] if has_factors else weight
            )


def accumulate_overlaps(
    sample_groups, Py_ssize_t tree_group, const int64_t[::1] other_tree_groups,
    const double[::1] weights, const double[:, ::1] factors, double[:, ::1] out,
):
    """Add each row's weight to out[g, h], for each of `other_tree_groups`.

    g is the row's sample group in `tree_group`, and h its sample group in the other tree group,
    numbered across all tree groups. `factors` is None, or holds weight multipliers of shape
    (n_tree_groups, n_rows).
    """
    cdef const uint8_t[:, :] row_groups = sample_groups.row_groups.view("u1")
    cdef const int64_t[::1] group_starts = sample_groups.group_starts
    cdef Py_ssize_t itemsize = sample_groups.row_groups.itemsize, n_rows = weights.shape[0]
    cdef Py_ssize_t stride = out.shape[1]
    cdef Py_ssize_t n_processed = 0, start, chunk_size, batch_size, k, other_tree_group
    cdef int32_t groups[CHUNK_SIZE]
    cdef int32_t other_groups[TREE_GROUPS_PER_BATCH * CHUNK_SIZE]
    cdef const double* batch_factors[TREE_GROUPS_PER_BATCH]
    cdef double* tables[TREE_GROUPS_PER_BATCH]
    cdef bint has_factors = factors is not None
    with nogil:
        while n_processed < other_tree_groups.shape[0]:
            batch_size = (
                TREE_GROUPS_PER_BATCH
                if n_processed + TREE_GROUPS_PER_BATCH <= other_tree_groups.shape[0] else 1
            )
            start = 0
            while start < n_rows:
                chunk_size = min(<Py_ssize_t> CHUNK_SIZE, n_rows - start)
                widen_indices(
                    BucketArray(&row_groups[tree_group, 0], itemsize), start, chunk_size, groups
                )
                for k in range(batch_size):
                    other_tree_group = other_tree_groups[n_processed + k]
                    widen_indices(
                        BucketArray(&row_groups[other_tree_group, 0], itemsize), start, chunk_size,
                        other_groups + k * CHUNK_SIZE,
                    )
                    tables[k] = &out[0, group_starts[other_tree_group]]
                    if has_factors:
                        batch_factors[k] = &factors[other_tree_group, start]
                # Constant arguments make the compiler specialize the loop for each case.
                if batch_size == 1:
                    _add_pair_weights(
                        groups, &weights[start], other_groups, batch_factors, tables, stride,
                        chunk_size, 1, has_factors,
                    )
                elif has_factors:
                    _add_pair_weights(
                        groups, &weights[start], other_groups, batch_factors, tables, stride,
                        chunk_size, TREE_GROUPS_PER_BATCH, True,
                    )
                else:
                    _add_pair_weights(
                        groups, &weights[start], other_groups, batch_factors, tables, stride,
                        chunk_size, TREE_GROUPS_PER_BATCH, 0,
                    )
                start += chunk_size
            n_processed += batch_size


def sum_pair_entries(
    const double[:, ::1] matrix, const int32_t[:, :] rows, const int32_t[:, ::1] columns,
    const int64_t[::1] prefix_lengths, const double[:, ::1] factors, double[:, :] out,
):
    """Set out[t, i] to the sum of matrix[rows[t, i], columns[i, k]] * factors[i, k] over k.

    k is in range(prefix_lengths[t]). A negative rows[t, i] gives 0, and `factors` may be None.
    """
    cdef Py_ssize_t i, tree, k, prefix_length
    cdef const double* matrix_row
    cdef const int32_t* query_columns
    cdef double even_sum, odd_sum
    cdef bint has_factors = factors is not None
    with nogil:
        # Iterate over trees first, so that only one tree's rows of `matrix` occupy the cache.
        for tree in range(rows.shape[0]):
            prefix_length = prefix_lengths[tree]
            for i in range(rows.shape[1]):
                even_sum = odd_sum = 0
                if rows[tree, i] >= 0 and prefix_length:
                    matrix_row, query_columns = &matrix[rows[tree, i], 0], &columns[i, 0]
                    if has_factors:
                        for k in range(prefix_length):
                            even_sum += matrix_row[query_columns[k]] * factors[i, k]
                    else:
                        for k in range(prefix_length >> 1):
                            even_sum += matrix_row[query_columns[2 * k]]
                            odd_sum += matrix_row[query_columns[2 * k + 1]]
                        if prefix_length & 1:
                            even_sum += matrix_row[query_columns[prefix_length - 1]]
                out[tree, i] = even_sum + odd_sum


def split_sample_groups(
    const int32_t[::1] group_indices, buckets, int32_t[:, ::1] group_table,
    int32_t[::1] refined_indices, int32_t[::1] representative_rows,
):
    """Refine the sample groups by the `buckets` of one more tree; return the new group count.

    `group_table`, of shape (n_groups, n_buckets), must be zero. `refined_indices` gets the new
    group of each row, and `representative_rows` the first row of each new group.
    """
    cdef const uint8_t[::1] bucket_bytes = buckets.view("u1")
    cdef BucketArray bucket_array = BucketArray(&bucket_bytes[0], buckets.itemsize)
    cdef int32_t chunk_buckets[CHUNK_SIZE]
    cdef Py_ssize_t i, n_rows = group_indices.shape[0], n_groups = 0
    cdef int32_t* group_id
    with nogil:
        for i in range(n_rows):
            if i & (CHUNK_SIZE - 1) == 0:
                widen_indices(
                    bucket_array, i, min(<Py_ssize_t> CHUNK_SIZE, n_rows - i), chunk_buckets
                )
            group_id = &group_table[group_indices[i], chunk_buckets[i & (CHUNK_SIZE - 1)]]
            if not group_id[0]:
                representative_rows[n_groups] = i
                n_groups += 1
                group_id[0] = n_groups
            refined_indices[i] = group_id[0] - 1
    return n_groups
