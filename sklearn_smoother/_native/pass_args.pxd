# The arguments and helpers that the three forms of a pass in boosting_pass.pyx share.
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy

from .buckets cimport N_LANES, BucketArray
from .compiler cimport inlined, prefetch_address
from .incremental_loss cimport IncrementalLoss, linearize_tile
from .row_tiles cimport TILE_SIZE

cdef enum:
    # Number of partial sums per bucket in a one-column pass. They remove the data dependency
    # between consecutive rows.
    N_PARTIAL_SUMS = 4
    # The padding keeps the trees' tiles in different cache sets.
    TILE_STRIDE = TILE_SIZE + 8

cdef struct SparseRows:
    const int64_t* indptr
    const int32_t* indices
    const double* data

cdef struct Tree:
    BucketArray buckets
    Py_ssize_t first_leaf
    Py_ssize_t first_bucket
    Py_ssize_t n_buckets
    const uint64_t* run_starts
    const double* label_coefficients
    const double* prediction_coefficients

cdef struct Run:
    int32_t node
    int32_t leaf

# One output's trees in one block.
cdef struct Block:
    Tree* trees
    Py_ssize_t n_trees

# A block's ensemble-wide buckets and its coefficients in one tile, TILE_STRIDE apart for each tree.
cdef struct Tile:
    int32_t* buckets
    double* label_coefficients
    double* prediction_coefficients

cdef struct PassArgs:
    bint backward
    bint is_first_block
    # Whether the buffers are uninitialized. Zeroing a tile just before its use saves a pass.
    bint clears_residuals
    bint clears_labels
    Py_ssize_t n_rows
    Py_ssize_t n_panels
    Py_ssize_t n_leaves
    Py_ssize_t itemsize
    int32_t n_sample_types
    Block block
    Block preceding_block
    double* residuals
    # NULL with constant weights.
    double* label_buffer
    # NULL, or a factor of each row's label coefficients.
    const double* label_scales
    # Unused if its `row_states` is NULL.
    IncrementalLoss loss
    double* leaf_buffer
    double* bucket_buffer
    double* scratch
    Tile tile
    Run* runs


cdef inline inlined add_scaled_values(
    double* target, const double* source, double scale, Py_ssize_t size
) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(size):
        target[k] += scale * source[k]


cdef inline inlined add_scaled_lanes(
    double* target, const double* source, double scale, Py_ssize_t n_lanes
) noexcept nogil:
    # Here and below, local copies rule out aliasing, so that the compiler can vectorize the loops.
    cdef double sums[N_LANES]
    cdef Py_ssize_t lane
    for lane in range(n_lanes):
        sums[lane] = target[lane] + scale * source[lane]
    for lane in range(n_lanes):
        target[lane] = sums[lane]


cdef inline inlined prefetch_lanes(const double* values) noexcept nogil:
    prefetch_address(values)
    prefetch_address(values + 8)


cdef inline inlined load_coefficients(
    const PassArgs* args, const Tree* tree, Py_ssize_t start, Py_ssize_t size,
    double* label_coefficients, double* prediction_coefficients,
) noexcept nogil:
    """Write the coefficients of `tree` for `size` <= TILE_SIZE rows, in the order of the pass."""
    cdef Py_ssize_t i
    if args.loss.row_states:
        linearize_tile(
            args.loss, tree.buckets, tree.first_bucket, start, size, args.backward,
            label_coefficients, prediction_coefficients,
        )
        return
    for i in range(TILE_SIZE // N_LANES):
        prefetch_lanes(tree.label_coefficients + start + TILE_SIZE + i * N_LANES)
        prefetch_lanes(tree.prediction_coefficients + start + TILE_SIZE + i * N_LANES)
    memcpy(prediction_coefficients, tree.prediction_coefficients + start, size * sizeof(double))
    if args.label_scales:
        for i in range(size):
            label_coefficients[i] = (
                tree.label_coefficients[start + i] * args.label_scales[start + i]
            )
    elif args.label_buffer:
        memcpy(label_coefficients, tree.label_coefficients + start, size * sizeof(double))
