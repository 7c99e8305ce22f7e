# A tile is TILE_SIZE consecutive training rows. Its nodes are the aligned ranges whose length is a
# power of 2, which form a binary tree. Range [start, stop) has node index start + stop - 1.
#
# A run is a maximal node whose rows share their leaf in one tree, so one operation on the node
# replaces one operation per row. Differences of prefix sums would need fewer operations, but they
# lose a small leaf's sum to cancellation if its neighbors are many orders of magnitude larger.
from libc.stdint cimport int32_t, uint64_t

from .buckets cimport BucketArray, widen_indices
from .compiler cimport count_trailing_zeros, inlined

cdef enum:
    # One bit per row in a uint64 mask of run starts.
    TILE_SIZE = 64
    N_NODES = 127


cdef inline Py_ssize_t pop_run_stop(uint64_t* run_starts) noexcept nogil:
    """Clear the lowest bit of `run_starts`, and return the row at which that bit's run stops."""
    run_starts[0] &= run_starts[0] - 1
    return count_trailing_zeros(run_starts[0]) if run_starts[0] else TILE_SIZE


cdef inline inlined load_tile_buckets(
    BucketArray buckets, Py_ssize_t tile, Py_ssize_t n_rows, int32_t* out
) noexcept nogil:
    """Write one tree's buckets in `tile` to `out`. Padding rows repeat the last row's bucket."""
    cdef Py_ssize_t i, n_tile_rows = n_rows - tile * TILE_SIZE
    if n_tile_rows >= TILE_SIZE:
        widen_indices(buckets, tile * TILE_SIZE, TILE_SIZE, out)
        return
    widen_indices(buckets, tile * TILE_SIZE, n_tile_rows, out)
    for i in range(n_tile_rows, TILE_SIZE):
        out[i] = out[n_tile_rows - 1]


cdef inline inlined load_tile_weights(
    const double* weights, Py_ssize_t tile, Py_ssize_t n_rows, double* out
) noexcept nogil:
    """Write the `weights` of `tile` to `out`. Padding rows have weight 0."""
    cdef Py_ssize_t i, n_tile_rows = n_rows - tile * TILE_SIZE
    weights += tile * TILE_SIZE
    if n_tile_rows >= TILE_SIZE:
        for i in range(TILE_SIZE):
            out[i] = weights[i]
        return
    for i in range(TILE_SIZE):
        out[i] = weights[i] if i < n_tile_rows else 0
