"""The label bins of reduce.pyx for dense rows and two bins, where they can be vectorized."""
from libc.math cimport fabs

from .compiler cimport inlined, vectorized

cdef enum:
    N_PARTIAL_SUMS = 8
    N_STATISTICS = 4


cdef inline inlined _add_entry(
    double* sums, Py_ssize_t lane, double weight, double label
) noexcept nogil:
    sums[lane] += 1.0 if weight != 0 else 0.0
    sums[N_PARTIAL_SUMS + lane] += weight
    sums[2 * N_PARTIAL_SUMS + lane] += fabs(weight)
    sums[3 * N_PARTIAL_SUMS + lane] += weight * label


cdef vectorized _sum_row(
    const double* row, const double* bin_indices, const double* labels, Py_ssize_t size,
    double* bins,
) noexcept nogil:
    cdef double sums[2][N_STATISTICS * N_PARTIAL_SUMS]
    cdef Py_ssize_t start = 0, i, k, lane
    for k in range(N_STATISTICS * N_PARTIAL_SUMS):
        sums[0][k] = sums[1][k] = 0
    while start + N_PARTIAL_SUMS <= size:
        for lane in range(N_PARTIAL_SUMS):
            i = start + lane
            _add_entry(sums[0], lane, row[i] * (1 - bin_indices[i]), labels[i])
            _add_entry(sums[1], lane, row[i] * bin_indices[i], labels[i])
        start += N_PARTIAL_SUMS
    for i in range(start, size):
        _add_entry(sums[<Py_ssize_t> bin_indices[i]], 0, row[i], labels[i])
    for k in range(N_STATISTICS * N_PARTIAL_SUMS):
        bins[k // N_PARTIAL_SUMS] += sums[0][k]
        bins[N_STATISTICS + k // N_PARTIAL_SUMS] += sums[1][k]


def sum_two_bins(
    const double[:, ::1] rows, const double[::1] bin_indices, const double[::1] labels,
    double[:, :, ::1] bins,
):
    """Add each row's entries to its `bins`. `bin_indices` is 0 or 1 for each column."""
    cdef Py_ssize_t k
    with nogil:
        for k in range(rows.shape[0]):
            _sum_row(&rows[k, 0], &bin_indices[0], &labels[0], rows.shape[1], &bins[k, 0, 0])
