"""Reductions over blocks of rows. A block is CSR; `indices` is None if its rows are dense."""
from libc.float cimport DBL_EPSILON
from libc.math cimport NAN, fabs
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from .compiler cimport vectorized

# Magnitudes are nonnegative, so their bit patterns have the same order when compared as integers.
cdef struct Candidate:
    int64_t magnitude_bits
    int64_t column
    double weight

# Sums over a subset of the entries of a row. `contribution` is the sum of weight * label.
cdef struct LabelBin:
    double count
    double weight
    double abs_weight
    double contribution

cdef enum:
    # Up to this many candidates, a branch-free comparison of all pairs is faster than a heap.
    MAX_RANK_SORT_SIZE = 64
    RANK_BATCH_SIZE = 16


def compute_squared_norms(const int64_t[::1] indptr, const double[::1] data, double[::1] out):
    cdef Py_ssize_t i, j, stop
    cdef double even_sum, odd_sum
    with nogil:
        for i in range(out.shape[0]):
            even_sum = odd_sum = 0
            j = indptr[i]
            stop = indptr[i + 1]
            while j + 1 < stop:
                even_sum += data[j] * data[j]
                odd_sum += data[j + 1] * data[j + 1]
                j += 2
            if j < stop:
                even_sum += data[j] * data[j]
            out[i] = even_sum + odd_sum


def drop_zeros(
    const double[:, ::1] rows, int64_t[::1] indptr, int32_t[::1] indices, double[::1] data
):
    """Convert dense `rows` to CSR. `indices` and `data` must have a capacity of `rows.size`."""
    cdef Py_ssize_t i, j, n_nonzero = 0
    with nogil:
        indptr[0] = 0
        for i in range(rows.shape[0]):
            for j in range(rows.shape[1]):
                indices[n_nonzero] = j
                data[n_nonzero] = rows[i, j]
                n_nonzero += rows[i, j] != 0
            indptr[i + 1] = n_nonzero


def densify_rows(
    const int64_t[::1] indptr, const int32_t[::1] indices, const double[::1] data,
    double[:, ::1] out,
):
    """Write CSR rows to the dense array `out`, which must be zero."""
    cdef Py_ssize_t i, j
    with nogil:
        for i in range(out.shape[0]):
            for j in range(indptr[i], indptr[i + 1]):
                out[i, indices[j]] = data[j]


cdef inline void _add_to_bin(
    LabelBin* bins, const int32_t* class_codes, const double* labels, double threshold,
    int64_t column, double weight, double sign,
) noexcept nogil:
    cdef double label = 1 if class_codes else labels[column]
    cdef LabelBin* label_bin = (
        bins + (class_codes[column] if class_codes else <int32_t> (label > threshold))
    )
    label_bin.count += sign * (weight != 0)
    label_bin.weight += sign * weight
    label_bin.abs_weight += sign * fabs(weight)
    label_bin.contribution += sign * weight * label


def add_to_label_bins(
    const int64_t[::1] indptr, const int32_t[::1] indices, const double[::1] data,
    const int32_t[::1] class_codes, const double[::1] labels, double threshold,
    double[:, :, ::1] bins,
):
    """Add each row's entries to its `bins`.

    Exactly one of `class_codes` and `labels` is None. With `class_codes` there is one bin per
    class. With `labels` there are two bins: label <= `threshold`, and label > `threshold`.
    """
    cdef Py_ssize_t i, j, start
    cdef LabelBin* row_bins
    cdef bint is_dense = indices is None
    cdef const int32_t* codes_pointer = NULL if class_codes is None else &class_codes[0]
    cdef const double* labels_pointer = NULL if labels is None else &labels[0]
    with nogil:
        for i in range(bins.shape[0]):
            row_bins = <LabelBin*> &bins[i, 0, 0]
            start = indptr[i]
            for j in range(start, indptr[i + 1]):
                _add_to_bin(
                    row_bins, codes_pointer, labels_pointer, threshold,
                    j - start if is_dense else indices[j], data[j], 1,
                )


def subtract_from_label_bins(
    const int64_t[:, ::1] columns, const double[:, ::1] weights, const int32_t[::1] class_codes,
    const double[::1] labels, double threshold, double[:, :, ::1] bins,
):
    """Subtract the entries selected by `select_top_k` from the `bins` of `add_to_label_bins`."""
    cdef Py_ssize_t i, j
    cdef LabelBin* row_bins
    cdef const int32_t* codes_pointer = NULL if class_codes is None else &class_codes[0]
    cdef const double* labels_pointer = NULL if labels is None else &labels[0]
    with nogil:
        for i in range(bins.shape[0]):
            row_bins = <LabelBin*> &bins[i, 0, 0]
            for j in range(columns.shape[1]):
                if columns[i, j] >= 0:
                    _add_to_bin(
                        row_bins, codes_pointer, labels_pointer, threshold, columns[i, j],
                        weights[i, j], -1,
                    )
            # Reset empty bins, whose sums would otherwise retain rounding error.
            for j in range(bins.shape[1]):
                if row_bins[j].count == 0:
                    row_bins[j].weight = row_bins[j].abs_weight = row_bins[j].contribution = 0


def sum_by_group(
    const int64_t[::1] indptr, const int32_t[::1] indices, const double[::1] data,
    const int32_t[::1] group_codes, const double[:, ::1] values, int64_t[::1] entry_of_group,
    int64_t[::1] out_indptr, int32_t[::1] out_groups, double[:, ::1] out_sums,
):
    """Sum weight * values[column] for each row and each group with a nonzero weight in that row.

    The result is CSR. `entry_of_group` must be filled with -1, and `out_sums` with 0.
    """
    cdef Py_ssize_t i, j, lane, column, group, entry, n_entries = 0
    cdef bint is_dense = indices is None
    with nogil:
        out_indptr[0] = 0
        for i in range(indptr.shape[0] - 1):
            for j in range(indptr[i], indptr[i + 1]):
                if data[j] == 0:
                    continue
                column = j - indptr[i] if is_dense else indices[j]
                group = group_codes[column]
                if entry_of_group[group] < out_indptr[i]:
                    entry_of_group[group] = n_entries
                    out_groups[n_entries] = group
                    n_entries += 1
                entry = entry_of_group[group]
                for lane in range(values.shape[1]):
                    out_sums[entry, lane] += data[j] * values[column, lane]
            out_indptr[i + 1] = n_entries


cdef inline bint _has_higher_rank(Candidate a, Candidate b) noexcept nogil:
    return a.magnitude_bits + (a.column < b.column) > b.magnitude_bits


cdef vectorized _sort_by_rank(Candidate* candidates, Py_ssize_t n_candidates) noexcept nogil:
    """Sort `candidates` by counting, for each one, the candidates with a higher rank."""
    cdef Candidate candidates_copy[MAX_RANK_SORT_SIZE]
    cdef int64_t magnitudes[MAX_RANK_SORT_SIZE]
    cdef int64_t columns[MAX_RANK_SORT_SIZE]
    cdef int64_t ranks[MAX_RANK_SORT_SIZE]
    cdef Py_ssize_t start = 0, i, j
    for i in range(MAX_RANK_SORT_SIZE):
        magnitudes[i] = columns[i] = 0
    for i in range(n_candidates):
        candidates_copy[i] = candidates[i]
        magnitudes[i] = candidates[i].magnitude_bits
        columns[i] = candidates[i].column
    while start < n_candidates:
        for i in range(RANK_BATCH_SIZE):
            ranks[start + i] = 0
        for j in range(n_candidates):
            for i in range(RANK_BATCH_SIZE):
                ranks[start + i] += (
                    magnitudes[j] + (columns[j] < columns[start + i]) > magnitudes[start + i]
                )
        start += RANK_BATCH_SIZE
    for i in range(n_candidates):
        candidates[ranks[i]] = candidates_copy[i]


cdef inline void _sift_down(
    Candidate* heap, Py_ssize_t n_candidates, Py_ssize_t heap_index, Candidate candidate
) noexcept nogil:
    """Insert `candidate` at or below `heap_index` in a heap whose root has the lowest rank."""
    cdef Py_ssize_t child
    while 2 * heap_index + 1 < n_candidates:
        child = 2 * heap_index + 1
        if child + 1 < n_candidates:
            child += _has_higher_rank(heap[child], heap[child + 1])
        if not _has_higher_rank(candidate, heap[child]):
            break
        heap[heap_index] = heap[child]
        heap_index = child
    heap[heap_index] = candidate


cdef void _sort_top_k(Candidate* candidates, Py_ssize_t n_candidates, Py_ssize_t k) noexcept nogil:
    """Move the top k <= n_candidates candidates to the front, in descending order of rank."""
    cdef Py_ssize_t j, heap_index
    cdef Candidate candidate
    if n_candidates <= MAX_RANK_SORT_SIZE:
        _sort_by_rank(candidates, n_candidates)
        return
    for heap_index in range(k // 2 - 1, -1, -1):
        _sift_down(candidates, k, heap_index, candidates[heap_index])
    for j in range(k, n_candidates):
        if _has_higher_rank(candidates[j], candidates[0]):
            _sift_down(candidates, k, 0, candidates[j])
    for j in range(k - 1, 0, -1):
        candidate = candidates[j]
        candidates[j] = candidates[0]
        _sift_down(candidates, j, 0, candidate)


def select_top_k(
    const int64_t[::1] indptr, const int32_t[::1] indices, const double[::1] data,
    const double[::1] ranking_values, int64_t[:, ::1] out_columns, double[:, ::1] out_weights,
    const int64_t[::1] out_rows=None,
):
    """Select the nonzero entries of each row with the largest abs(ranking_values).

    Ties are broken by column index. `out_columns` is padded with -1, and `out_weights` with 0.
    Row i is written to row out_rows[i] of both, or to row i if `out_rows` is None.
    """
    cdef Py_ssize_t n_rows = out_columns.shape[0] if out_rows is None else out_rows.shape[0], row
    cdef Py_ssize_t k = out_columns.shape[1], max_length = 1, i, j, start, length, n_candidates
    cdef double min_magnitude = 0, magnitude
    cdef int64_t entry
    cdef bint is_dense = indices is None
    for i in range(n_rows):
        max_length = max(max_length, indptr[i + 1] - indptr[i])
    cdef size_t n_bytes = max_length * sizeof(Candidate)
    cdef Candidate* candidates = <Candidate*> malloc(n_bytes)
    if not candidates:
        raise MemoryError(f"Cannot allocate {n_bytes} bytes for the top-k candidate buffer.")
    with nogil:
        for i in range(n_rows):
            start = indptr[i]
            length = indptr[i + 1] - start
            # Sorting dominates the cost, so filter first. `min_magnitude` is estimated from the
            # previous row's k-th magnitude, and lowered until at least k entries pass.
            while True:
                n_candidates = 0
                for j in range(start, start + length):
                    candidates[n_candidates].column = j
                    n_candidates += (
                        fabs(ranking_values[j]) >= min_magnitude
                        if min_magnitude > 0 else data[j] != 0
                    )
                if n_candidates >= k or min_magnitude == 0:
                    break
                min_magnitude = 0.6 * min_magnitude if min_magnitude > 1e-3 / length else 0
            for j in range(n_candidates):
                entry = candidates[j].column
                magnitude = fabs(ranking_values[entry])
                memcpy(&candidates[j].magnitude_bits, &magnitude, sizeof(magnitude))
                candidates[j].weight = data[entry]
                candidates[j].column = entry - start if is_dense else indices[entry]
            _sort_top_k(candidates, n_candidates, min(k, n_candidates))
            row = i if out_rows is None else out_rows[i]
            for j in range(k):
                out_columns[row, j] = candidates[j].column if j < n_candidates else -1
                out_weights[row, j] = candidates[j].weight if j < n_candidates else 0
            magnitude = 0
            if n_candidates >= k:
                memcpy(&magnitude, &candidates[k - 1].magnitude_bits, sizeof(magnitude))
            min_magnitude = min(0.7 * magnitude, 1e300)
    free(candidates)


def compute_quantiles(
    const int64_t[::1] indptr, const int32_t[::1] indices, double[::1] data,
    const double[::1] labels, const double[::1] levels, double[:, ::1] out,
):
    """Compute weighted inverted-CDF quantiles of rows sorted by label, overwriting `data`.

    A cumulative weight within rounding error of a level counts as reaching that level. Level 1 has
    no tolerance, and requires the full weight.
    """
    cdef Py_ssize_t i, j, low, high, middle, last_entry
    cdef double tolerance, target_level
    with nogil:
        for i in range(out.shape[0]):
            last_entry = indptr[i + 1] - 1
            for j in range(indptr[i], last_entry):
                data[j + 1] += data[j]
            # Each entry adds one rounding error, and is itself a sum over up to thousands of trees.
            tolerance = (last_entry - indptr[i] + 4096) * DBL_EPSILON
            for j in range(levels.shape[0]):
                target_level = levels[j] * (1 - tolerance) if levels[j] < 1 else 1
                low = indptr[i]
                high = last_entry
                while low < high:
                    middle = (low + high) >> 1
                    if data[middle] / data[last_entry] < target_level:
                        low = middle + 1
                    else:
                        high = middle
                out[i, j] = labels[indices[low]] if low <= last_entry else NAN


def divide_by_common_bit_count(
    const int64_t[::1] indptr, const int32_t[::1] indices, double[::1] data,
    const uint64_t[:, ::1] row_bits, const uint64_t[:, ::1] column_bits,
):
    """Divide entry (i, j) by the number of bits set in both row_bits[i] and column_bits[j]."""
    cdef Py_ssize_t i, j, word_index, n_common_bits
    cdef uint64_t bits
    with nogil:
        for i in range(row_bits.shape[0]):
            for j in range(indptr[i], indptr[i + 1]):
                n_common_bits = 0
                for word_index in range(row_bits.shape[1]):
                    bits = row_bits[i, word_index] & column_bits[indices[j], word_index]
                    while bits:
                        bits &= bits - 1
                        n_common_bits += 1
                data[j] /= n_common_bits
