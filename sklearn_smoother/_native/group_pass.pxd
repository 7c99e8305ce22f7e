# A pass over the rows' sample groups, for constant weights and one panel.
from libc.stdint cimport int32_t, uint8_t

from .buckets cimport N_LANES, BucketArray, get_index
from .compiler cimport inlined
from .pass_args cimport SparseRows, add_scaled_lanes, add_scaled_values, prefetch_lanes

# A pass subtracts one block's `updates` from the rows, and adds them to the other block's `sums`.
cdef struct GroupPass:
    Py_ssize_t n_rows
    double* residuals
    const double* weights
    const uint8_t* update_groups
    const double* updates
    const uint8_t* sum_groups
    # NULL if no sums are needed.
    double* sums


cdef inline inlined _update_and_sum_groups(
    GroupPass args, Py_ssize_t itemsize, bint backward
) noexcept nogil:
    cdef double values[N_LANES]
    cdef double* residuals = args.residuals
    cdef const double* updates
    cdef double* sums
    cdef double weight
    cdef Py_ssize_t i, lane
    for i in range(args.n_rows):
        updates = args.updates + get_index(BucketArray(args.update_groups, itemsize), i) * N_LANES
        sums = args.sums + get_index(BucketArray(args.sum_groups, itemsize), i) * N_LANES
        weight = args.weights[i]
        prefetch_lanes(residuals + 16 * N_LANES)
        for lane in range(N_LANES):
            values[lane] = residuals[lane] - (weight if backward else 1) * updates[lane]
        for lane in range(N_LANES):
            residuals[lane] = values[lane]
        if args.sums:
            add_scaled_lanes(sums, values, 1 if backward else weight, N_LANES)
        residuals += N_LANES


cdef inline inlined process_group_rows(
    GroupPass args, Py_ssize_t itemsize, bint backward
) noexcept nogil:
    # Constant arguments make the compiler specialize the loop for the common case.
    if not backward:
        _update_and_sum_groups(args, itemsize, False)
    elif itemsize == 2:
        _update_and_sum_groups(args, 2, True)
    else:
        _update_and_sum_groups(args, itemsize, True)


cdef inline inlined add_indicator_rows(
    SparseRows indicator, Py_ssize_t start, Py_ssize_t stop, const double* sources, double* targets
) noexcept nogil:
    """Add row start + i of indicator @ sources to targets[i]. `indicator` has entries of 1."""
    cdef double even_sums[N_LANES]
    cdef double odd_sums[N_LANES]
    cdef const int32_t* index = indicator.indices + indicator.indptr[start]
    cdef const int32_t* row_end
    cdef Py_ssize_t row, lane
    for row in range(start, stop):
        row_end = indicator.indices + indicator.indptr[row + 1]
        for lane in range(N_LANES):
            even_sums[lane], odd_sums[lane] = targets[lane], 0
        while index + 1 < row_end:
            add_scaled_values(even_sums, sources + <Py_ssize_t> index[0] * N_LANES, 1, N_LANES)
            add_scaled_values(odd_sums, sources + <Py_ssize_t> index[1] * N_LANES, 1, N_LANES)
            index += 2
        if index < row_end:
            add_scaled_values(even_sums, sources + <Py_ssize_t> index[0] * N_LANES, 1, N_LANES)
            index += 1
        for lane in range(N_LANES):
            targets[lane] = even_sums[lane] + odd_sums[lane]
        targets += N_LANES
