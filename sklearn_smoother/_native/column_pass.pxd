# A pass with one column, over unsorted rows.
from .buckets cimport BucketArray, get_index
from .compiler cimport inlined
from .pass_args cimport N_PARTIAL_SUMS, Block, PassArgs, Tree, add_scaled_values, load_coefficients
from .row_tiles cimport TILE_SIZE


cdef inline inlined _gather_values(
    BucketArray buckets, Py_ssize_t start, Py_ssize_t size, const double* values, double* out
) noexcept nogil:
    cdef Py_ssize_t i, k
    for i in range(size // 8):
        for k in range(8):
            out[8 * i + k] = values[get_index(buckets, start + 8 * i + k)]
    for i in range(size - size % 8, size):
        out[i] = values[get_index(buckets, start + i)]


cdef inline inlined _scatter_values(
    BucketArray buckets, Py_ssize_t start, Py_ssize_t size, const double* values, double* sums
) noexcept nogil:
    cdef Py_ssize_t i = 0, k, bucket
    while i + N_PARTIAL_SUMS <= size:
        for k in range(N_PARTIAL_SUMS):
            bucket = get_index(buckets, start + i + k)
            sums[bucket * N_PARTIAL_SUMS + k] += values[i + k]
        i += N_PARTIAL_SUMS
    for k in range(i, size):
        bucket = get_index(buckets, start + k)
        sums[bucket * N_PARTIAL_SUMS] += values[k]


cdef inline inlined _process_column_tile(
    const PassArgs* args, Py_ssize_t start, Py_ssize_t size
) noexcept nogil:
    cdef Block update_block = args.block if args.backward else args.preceding_block
    cdef Block sum_block = args.preceding_block if args.backward else args.block
    cdef double values[TILE_SIZE]
    cdef double label_coefficients[TILE_SIZE]
    cdef double prediction_coefficients[TILE_SIZE]
    cdef double* residuals = args.residuals + start
    cdef double* labels = args.label_buffer + start if args.label_buffer else <double*> NULL
    cdef const Tree* tree
    cdef Py_ssize_t k, i
    # The block is one round, whose trees share their coefficients.
    if args.block.n_trees:
        load_coefficients(
            args, args.block.trees, start, size, label_coefficients, prediction_coefficients
        )
    for k in range(update_block.n_trees):
        tree = update_block.trees + k
        _gather_values(tree.buckets, start, size, args.bucket_buffer + tree.first_bucket, values)
        if not args.backward:
            add_scaled_values(residuals, values, -1, size)
            continue
        for i in range(size):
            residuals[i] -= prediction_coefficients[i] * values[i]
        if labels:
            for i in range(size):
                labels[i] += label_coefficients[i] * values[i]
    if not args.backward:
        for i in range(size):
            values[i] = prediction_coefficients[i] * residuals[i]
        if labels:
            for i in range(size):
                values[i] += label_coefficients[i] * labels[i]
    for k in range(sum_block.n_trees):
        tree = sum_block.trees + k
        _scatter_values(
            tree.buckets, start, size, residuals if args.backward else <double*> values,
            args.scratch + tree.first_bucket * N_PARTIAL_SUMS,
        )


cdef inline inlined process_column(const PassArgs* args) noexcept nogil:
    """Run a pass with one column, for which sorting the rows would cost more than it saves."""
    cdef Py_ssize_t tile, remainder = args.n_rows % TILE_SIZE
    for tile in range(args.n_rows // TILE_SIZE):
        _process_column_tile(args, tile * TILE_SIZE, TILE_SIZE)
    _process_column_tile(args, args.n_rows - remainder, remainder)
