# A pass over sorted tiles of rows: by rows for a block's buckets, and by runs for the leaves.
from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memcpy, memset

from .buckets cimport N_LANES, BucketArray, get_index
from .compiler cimport inlined, prefetch_address
from .pass_args cimport (
    N_PARTIAL_SUMS, TILE_STRIDE, Block, PassArgs, Run, Tile, Tree, add_scaled_lanes,
    load_coefficients, prefetch_lanes,
)
from .row_tiles cimport N_NODES, TILE_SIZE, load_tile_buckets, pop_run_stop


cdef inline inlined _list_runs(
    const PassArgs* args, Py_ssize_t tile, int32_t n_sample_types, Py_ssize_t itemsize,
    Py_ssize_t* n_runs,
) noexcept nogil:
    """Write the runs of the preceding block in `tile` to `args.runs`."""
    cdef Block block = args.preceding_block
    cdef Run* run = args.runs
    cdef BucketArray buckets
    cdef uint64_t run_starts
    cdef Py_ssize_t k, start, stop, first_leaf, last_row = args.n_rows - 1 - tile * TILE_SIZE
    for k in range(block.n_trees):
        buckets = BucketArray(block.trees[k].buckets.data + tile * TILE_SIZE * itemsize, itemsize)
        prefetch_address(buckets.data + 2 * TILE_SIZE * itemsize)
        run_starts, first_leaf = block.trees[k].run_starts[tile], block.trees[k].first_leaf
        start = 0
        while run_starts:
            stop = pop_run_stop(&run_starts)
            run.node = start + stop - 1
            run.leaf = first_leaf + get_index(buckets, min(start, last_row)) // n_sample_types
            run += 1
            start = stop
    n_runs[0] = run - args.runs


cdef inline inlined _load_tile(const PassArgs* args, Py_ssize_t tile) noexcept nogil:
    cdef Py_ssize_t step, k, i, start = tile * TILE_SIZE
    cdef const Tree* tree
    cdef int32_t* buckets
    cdef double* label_coefficients
    cdef double* prediction_coefficients
    for step in range(args.block.n_trees):
        k = args.block.n_trees - 1 - step if args.backward else step
        tree, buckets = args.block.trees + k, args.tile.buckets + k * TILE_STRIDE
        label_coefficients = args.tile.label_coefficients + k * TILE_STRIDE
        prediction_coefficients = args.tile.prediction_coefficients + k * TILE_STRIDE
        prefetch_address(tree.buckets.data + (start + 2 * TILE_SIZE) * tree.buckets.itemsize)
        load_tile_buckets(tree.buckets, tile, args.n_rows, buckets)
        for i in range(TILE_SIZE):
            buckets[i] += <int32_t> tree.first_bucket
        if start + TILE_SIZE <= args.n_rows:
            load_coefficients(
                args, tree, start, TILE_SIZE, label_coefficients, prediction_coefficients
            )
            continue
        for i in range(TILE_SIZE):
            label_coefficients[i] = prediction_coefficients[i] = 0
        load_coefficients(
            args, tree, start, args.n_rows - start, label_coefficients, prediction_coefficients
        )


cdef inline inlined _sum_by_runs(
    const Run* runs, Py_ssize_t n_runs, const double* residuals, double* sums, double* nodes
) noexcept nogil:
    """Add each row of `residuals` to the `sums` of its leaves."""
    cdef double node_values[N_LANES]
    cdef Py_ssize_t i, k, lane, node, width = 1, part_length = n_runs // N_PARTIAL_SUMS
    cdef Run run
    for i in range(TILE_SIZE):
        memcpy(nodes + 2 * i * N_LANES, residuals + i * N_LANES, N_LANES * sizeof(double))
    while width < TILE_SIZE:
        node = 2 * width - 1
        while node < N_NODES:
            for lane in range(N_LANES):
                node_values[lane] = (
                    nodes[(node - width) * N_LANES + lane] + nodes[(node + width) * N_LANES + lane]
                )
            for lane in range(N_LANES):
                nodes[node * N_LANES + lane] = node_values[lane]
            node += 4 * width
        width *= 2
    # Consecutive runs often add to the same leaf, so interleave distant parts of the list.
    for i in range(part_length):
        for k in range(N_PARTIAL_SUMS):
            run = runs[k * part_length + i]
            add_scaled_lanes(
                sums + <Py_ssize_t> run.leaf * N_LANES, nodes + run.node * N_LANES, 1, N_LANES
            )
    for k in range(N_PARTIAL_SUMS * part_length, n_runs):
        run = runs[k]
        add_scaled_lanes(
            sums + <Py_ssize_t> run.leaf * N_LANES, nodes + run.node * N_LANES, 1, N_LANES
        )


cdef inline inlined _subtract_by_runs(
    const Run* runs, Py_ssize_t n_runs, double* residuals, const double* values, double* nodes
) noexcept nogil:
    """Apply the negated transpose of `_sum_by_runs` to the leaves' `values`."""
    cdef Py_ssize_t i, k, node, width = TILE_SIZE // 2
    memset(nodes, 0, N_NODES * N_LANES * sizeof(double))
    for k in range(n_runs):
        add_scaled_lanes(
            nodes + runs[k].node * N_LANES, values + <Py_ssize_t> runs[k].leaf * N_LANES, 1,
            N_LANES,
        )
    while width:
        node = 2 * width - 1
        while node < N_NODES:
            add_scaled_lanes(nodes + (node - width) * N_LANES, nodes + node * N_LANES, 1, N_LANES)
            add_scaled_lanes(nodes + (node + width) * N_LANES, nodes + node * N_LANES, 1, N_LANES)
            node += 4 * width
        width //= 2
    for i in range(TILE_SIZE):
        add_scaled_lanes(residuals + i * N_LANES, nodes + 2 * i * N_LANES, -1, N_LANES)


cdef inline inlined _transfer_by_rows(
    Tile tile, Py_ssize_t n_trees, double* residuals, double* labels, double* bucket_buffer,
    Py_ssize_t next_offset, bint has_residuals, bint has_labels, bint backward,
) noexcept nogil:
    """Gather each row's bucket values if `backward`, and otherwise add the row to its buckets."""
    cdef double row_residuals[N_LANES]
    cdef double row_labels[N_LANES]
    cdef double values[N_LANES]
    cdef double* bucket_values
    cdef double label_coefficient, prediction_coefficient
    cdef Py_ssize_t i, k, lane
    for i in range(TILE_SIZE):
        if has_residuals:
            prefetch_lanes(residuals + next_offset + i * N_LANES)
        if has_labels:
            prefetch_lanes(labels + next_offset + i * N_LANES)
        for lane in range(N_LANES):
            row_residuals[lane] = residuals[i * N_LANES + lane] if has_residuals else 0
        for lane in range(N_LANES):
            row_labels[lane] = labels[i * N_LANES + lane] if has_labels else 0
        for k in range(n_trees):
            bucket_values = bucket_buffer + <Py_ssize_t> tile.buckets[k * TILE_STRIDE + i] * N_LANES
            prediction_coefficient = tile.prediction_coefficients[k * TILE_STRIDE + i]
            label_coefficient = tile.label_coefficients[k * TILE_STRIDE + i] if has_labels else 0
            if backward:
                for lane in range(N_LANES if has_residuals else 0):
                    row_residuals[lane] -= prediction_coefficient * bucket_values[lane]
                for lane in range(N_LANES if has_labels else 0):
                    row_labels[lane] += label_coefficient * bucket_values[lane]
            else:
                for lane in range(N_LANES):
                    values[lane] = prediction_coefficient * row_residuals[lane]
                for lane in range(N_LANES if has_labels else 0):
                    values[lane] += label_coefficient * row_labels[lane]
                add_scaled_lanes(bucket_values, values, 1, N_LANES)
        for lane in range(N_LANES if backward and has_residuals else 0):
            residuals[i * N_LANES + lane] = row_residuals[lane]
        for lane in range(N_LANES if backward and has_labels else 0):
            labels[i * N_LANES + lane] = row_labels[lane]


cdef inline inlined _transfer_buckets(
    const PassArgs* args, double* residuals, double* labels, double* buckets, Py_ssize_t offset,
    bint needs_residuals,
) noexcept nogil:
    cdef Tile tile = args.tile
    cdef Py_ssize_t n_trees = args.block.n_trees
    # Constant arguments make the compiler specialize the loop for each case.
    if not needs_residuals:
        _transfer_by_rows(tile, n_trees, residuals, labels, buckets, offset, False, True, True)
    elif args.backward and labels:
        _transfer_by_rows(tile, n_trees, residuals, labels, buckets, offset, True, True, True)
    elif args.backward:
        _transfer_by_rows(tile, n_trees, residuals, labels, buckets, offset, True, False, True)
    elif labels:
        _transfer_by_rows(tile, n_trees, residuals, labels, buckets, offset, True, True, False)
    else:
        _transfer_by_rows(tile, n_trees, residuals, labels, buckets, offset, True, False, False)


cdef inline inlined process_tiles(const PassArgs* args) noexcept nogil:
    # Nothing reads the residuals after a backward pass with labels reaches block 0.
    cdef bint needs_residuals = not (args.is_first_block and args.backward and args.label_buffer)
    cdef Py_ssize_t tile_length = TILE_SIZE * N_LANES
    cdef Py_ssize_t tile, panel, offset, next_offset, n_runs = 0
    cdef Py_ssize_t n_tiles = (args.n_rows + TILE_SIZE - 1) // TILE_SIZE
    cdef double* residuals
    cdef double* labels
    cdef double* leaves
    cdef double* buckets
    for tile in range(n_tiles):
        if args.n_sample_types == 1 and args.itemsize == 1:
            _list_runs(args, tile, 1, 1, &n_runs)
        else:
            _list_runs(args, tile, args.n_sample_types, args.itemsize, &n_runs)
        _load_tile(args, tile)
        for panel in range(args.n_panels):
            offset = (panel * n_tiles + tile) * tile_length
            next_offset = tile_length * (
                n_tiles if panel + 1 < args.n_panels else 1 - panel * n_tiles
            )
            residuals = args.residuals + offset
            labels = args.label_buffer + offset if args.label_buffer else <double*> NULL
            leaves = args.leaf_buffer + panel * args.n_leaves * N_LANES
            buckets = args.bucket_buffer + panel * args.n_leaves * args.n_sample_types * N_LANES
            if args.clears_residuals and needs_residuals:
                memset(residuals, 0, tile_length * sizeof(double))
            if args.clears_labels:
                memset(labels, 0, tile_length * sizeof(double))
            if n_runs and not args.backward:
                _subtract_by_runs(args.runs, n_runs, residuals, leaves, args.scratch)
            _transfer_buckets(args, residuals, labels, buckets, next_offset, needs_residuals)
            if n_runs and args.backward:
                _sum_by_runs(args.runs, n_runs, residuals, leaves, args.scratch)
