"""Evaluate the boosting recurrence with one pass over the training rows per block of trees.

With label coefficients a, prediction coefficients p and leaf coefficients C, a forward pass takes
the trees in ascending order:

    bucket_buffer = sums by bucket of a * label_buffer + p * residuals
    leaf_buffer = C @ bucket_buffer
    residuals -= leaf_buffer[leaf]

A backward pass is its transpose, and takes them in descending order:

    leaf_buffer += sums by leaf of the residuals
    bucket_buffer = C.T @ leaf_buffer
    residuals -= p * bucket_buffer[bucket]
    label_buffer += a * bucket_buffer[bucket]

With constant weights a equals p, so `label_buffer` is not needed: a forward pass starts with the
labels as the residuals, and the result of a backward pass is the negated residuals.

All trees of a block read the residuals before any of them updates the residuals. Their effect on
each other is applied to the sums instead, through the overlaps of their leaves. A pass over the
rows handles the buckets of one block together with the leaves of the preceding block. It has three
forms, in column_pass.pxd, tile_pass.pxd and group_pass.pxd.
"""
import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

from .buckets cimport N_LANES, BucketArray
from .column_pass cimport process_column
from .compiler cimport inlined, vectorized
from .group_pass cimport GroupPass, add_indicator_rows, process_group_rows
from .incremental_loss cimport IncrementalLoss
from .pass_args cimport (
    N_PARTIAL_SUMS, TILE_STRIDE, Block, PassArgs, Run, SparseRows, Tile, Tree, add_scaled_lanes,
    add_scaled_values, prefetch_lanes,
)
from .row_tiles cimport N_NODES, TILE_SIZE
from .tile_pass cimport process_tiles

cpdef enum:
    # Number of columns in a panel. A pass has either one column or any number of panels.
    LANES = N_LANES
    ROWS_PER_TILE = TILE_SIZE


# The loops of the three forms are inlined into these, which are compiled for each instruction set.
cdef vectorized _run_column_pass(const PassArgs* args) noexcept nogil:
    process_column(args)


cdef vectorized _run_tile_pass(const PassArgs* args) noexcept nogil:
    process_tiles(args)


cdef vectorized _run_group_pass(GroupPass args, Py_ssize_t itemsize, bint backward) noexcept nogil:
    process_group_rows(args, itemsize, backward)


cdef vectorized _add_matrix_rows(
    SparseRows indicator, Py_ssize_t start, Py_ssize_t stop, const double* sources, double* targets
) noexcept nogil:
    add_indicator_rows(indicator, start, stop, sources, targets)


cdef inline inlined _multiply_row(
    SparseRows matrix, Py_ssize_t row, double sign, double* row_values, double* column_values,
    bint transpose, Py_ssize_t n_lanes,
) noexcept nogil:
    """Add sign * matrix[row] @ column_values to `row_values`, or apply the transpose of that."""
    cdef double values[LANES]
    cdef double* column
    cdef Py_ssize_t k, lane
    for lane in range(n_lanes):
        values[lane] = row_values[lane]
    if transpose:
        for k in range(matrix.indptr[row], matrix.indptr[row + 1]):
            column = column_values + matrix.indices[k] * n_lanes
            add_scaled_lanes(column, values, sign * matrix.data[k], n_lanes)
        return
    for k in range(matrix.indptr[row], matrix.indptr[row + 1]):
        column = column_values + matrix.indices[k] * n_lanes
        add_scaled_values(values, column, sign * matrix.data[k], n_lanes)
    for lane in range(n_lanes):
        row_values[lane] = values[lane]


cdef vectorized _solve_panel(
    const PassArgs* args, SparseRows coefficients, SparseRows overlaps, Py_ssize_t panel
) noexcept nogil:
    """Solve the block's triangular system by substitution, one tree at a time."""
    cdef double* leaves = args.leaf_buffer + panel * args.n_leaves * LANES
    cdef double* buckets = args.bucket_buffer + panel * args.n_leaves * args.n_sample_types * LANES
    cdef const Tree* tree
    cdef Py_ssize_t step, bucket, leaf, bucket_stop
    for step in range(args.block.n_trees):
        tree = args.block.trees + (args.block.n_trees - 1 - step if args.backward else step)
        bucket_stop = tree.first_bucket + tree.n_buckets
        for bucket in range(tree.first_bucket, 0 if args.backward else bucket_stop):
            _multiply_row(overlaps, bucket, -1, buckets + bucket * LANES, leaves, False, LANES)
        for leaf in range(tree.first_leaf, bucket_stop // args.n_sample_types):
            _multiply_row(
                coefficients, leaf, 1, leaves + leaf * LANES, buckets, args.backward, LANES
            )
        for bucket in range(tree.first_bucket, bucket_stop if args.backward else 0):
            _multiply_row(overlaps, bucket, -1, buckets + bucket * LANES, leaves, True, LANES)


cdef void _solve_column(const PassArgs* args, SparseRows coefficients, Tree* tree) noexcept nogil:
    """Apply the coefficients of `tree` to its sums, and store its updates by bucket."""
    cdef Py_ssize_t bucket, leaf, bucket_stop = tree.first_bucket + tree.n_buckets
    cdef const double* sums
    cdef double total
    for bucket in range(tree.first_bucket, bucket_stop):
        sums = args.scratch + bucket * N_PARTIAL_SUMS
        total = (sums[0] + sums[1]) + (sums[2] + sums[3])
        if args.backward:
            args.leaf_buffer[bucket // args.n_sample_types] += total
        else:
            args.bucket_buffer[bucket] = total
    for leaf in range(tree.first_leaf, bucket_stop // args.n_sample_types):
        _multiply_row(
            coefficients, leaf, 1, args.leaf_buffer + leaf, args.bucket_buffer, args.backward, 1
        )
    for bucket in range(tree.first_bucket, 0 if args.backward else bucket_stop):
        args.bucket_buffer[bucket] = args.leaf_buffer[bucket // args.n_sample_types]


cdef void* _get_address(array) except? NULL:
    """Return the address of a C-contiguous `array`, or NULL if it is None or empty."""
    if array is None or not array.size:
        return NULL
    cdef const uint8_t[::1] array_bytes = array.reshape(-1, copy=False).view("u1")
    return <void*> &array_bytes[0]


@cython.final
@cython.auto_pickle(False)
cdef class BoostingPass:
    """A forward or backward pass over the blocks of a `PassSchedule`, a few blocks per call.

    `buffers` is a `PassBuffers`. With `label_scales`, of shape (n_outputs, n_rows), all outputs
    share `label_buffer[0]`, and their label coefficients are multiplied by those scales.
    """

    cdef const uint8_t[:, ::1] buckets, row_groups
    cdef const uint64_t[:, ::1] run_starts
    cdef const int64_t[::1] leaf_starts, tree_rounds, tree_order, block_starts
    cdef const int64_t[::1] group_starts
    cdef const double[:, ::1] label_scales
    cdef double[:, :, :, ::1] residuals, label_buffer
    cdef Py_ssize_t itemsize, group_itemsize, max_groups, n_processed_blocks
    cdef SparseRows leaf_coefficients, overlaps, to_groups, from_groups
    cdef PassArgs args
    # The arrays that the pointers refer to.
    cdef list arrays

    def __init__(self, schedule, bint backward, buffers, label_scales):
        recurrence = schedule.recurrence
        self.arrays = []
        self.buckets, self.itemsize = recurrence.buckets.view("u1"), recurrence.buckets.itemsize
        self.leaf_starts, self.tree_rounds = recurrence.leaf_starts, recurrence.tree_rounds
        self.tree_order, self.block_starts = schedule.tree_order, schedule.block_starts
        self.run_starts, self.label_scales = schedule.run_starts, label_scales
        self.residuals, self.label_buffer = buffers.residuals, buffers.label_buffer
        self.leaf_coefficients = self._retain_matrix(recurrence.leaf_coefficients)
        if schedule.overlaps is not None:
            self.overlaps = self._retain_matrix(schedule.overlaps)
        self.row_groups = None
        if (sample_groups := schedule.sample_groups) is not None:
            self.row_groups = sample_groups.row_groups.view("u1")
            self.group_itemsize = sample_groups.row_groups.itemsize
            self.group_starts = sample_groups.group_starts
            to_groups, from_groups = schedule.get_group_indicators(backward)
            self.to_groups = self._retain_matrix(to_groups)
            self.from_groups = self._retain_matrix(from_groups)
            self.max_groups = schedule.max_sample_groups
        cdef PassArgs* args = &self.args
        args.backward, args.n_rows = backward, recurrence.buckets.shape[1]
        args.n_panels, args.n_leaves, _ = buffers.leaf_buffer.shape
        args.n_sample_types, args.itemsize = recurrence.n_sample_types, self.itemsize
        args.leaf_buffer = <double*> self._retain_array(buffers.leaf_buffer)
        args.bucket_buffer = <double*> self._retain_array(buffers.bucket_buffer)
        cdef Py_ssize_t max_trees = schedule.max_trees, tile_length = max_trees * TILE_STRIDE
        args.block.trees = <Tree*> self._allocate_zeros(2 * max_trees * sizeof(Tree))
        args.preceding_block.trees = args.block.trees + max_trees
        if self.row_groups is not None:
            scratch_length = 2 * self.max_groups * LANES
        elif self.run_starts is None:
            scratch_length = buffers.bucket_buffer.size * N_PARTIAL_SUMS
        else:
            scratch_length = N_NODES * LANES
            args.runs = <Run*> self._allocate_zeros(tile_length * sizeof(Run))
            args.tile = Tile(
                <int32_t*> self._allocate_zeros(tile_length * sizeof(int32_t)),
                <double*> self._allocate_zeros(tile_length * sizeof(double)),
                <double*> self._allocate_zeros(tile_length * sizeof(double)),
            )
        args.scratch = <double*> self._allocate_zeros(scratch_length * sizeof(double))

    cdef void* _retain_array(self, array) except? NULL:
        self.arrays.append(array)
        return _get_address(array)

    cdef void* _allocate_zeros(self, Py_ssize_t n_bytes) except NULL:
        """Return memory that is aligned to 64 bytes, and valid for the lifetime of the pass."""
        cdef uint8_t* address = <uint8_t*> self._retain_array(np.zeros(n_bytes + 64, np.uint8))
        return address + -<size_t> address % 64

    cdef SparseRows _retain_matrix(self, matrix):
        return SparseRows(
            <int64_t*> self._retain_array(matrix.indptr.astype(np.int64, copy=False)),
            <int32_t*> self._retain_array(matrix.indices.astype(np.int32, copy=False)),
            <double*> self._retain_array(matrix.data),
        )

    def set_incremental_loss(self, loss):
        """Compute the coefficients in the pass from `loss`, whose `row_states` it modifies."""
        self.args.loss = IncrementalLoss(
            self.args.n_rows, loss.is_tweedie,
            <double*> self._retain_array(loss.row_states),
            <double*> self._retain_array(loss.bucket_steps),
            <double*> self._retain_array(loss.parameters),
            <double*> self._retain_array(np.ascontiguousarray(loss.targets.y)),
            <double*> self._retain_array(np.ascontiguousarray(loss.targets.label_scales)),
            <double*> self._retain_array(np.ascontiguousarray(loss.targets.weights)),
        )

    cdef void _load_trees(self, Block* block, Py_ssize_t index) noexcept nogil:
        """Load the trees from `block_starts[index]`, or no trees if `index` is negative."""
        cdef Py_ssize_t k, tree_index
        cdef Tree* tree
        block.n_trees = 0 if index < 0 else self.block_starts[index + 1] - self.block_starts[index]
        for k in range(block.n_trees):
            tree, tree_index = block.trees + k, self.tree_order[self.block_starts[index] + k]
            tree.buckets = BucketArray(&self.buckets[tree_index, 0], self.itemsize)
            tree.first_leaf = self.leaf_starts[tree_index]
            tree.first_bucket = tree.first_leaf * self.args.n_sample_types
            tree.n_buckets = (
                self.leaf_starts[tree_index + 1] * self.args.n_sample_types - tree.first_bucket
            )
            if self.run_starts is not None:
                tree.run_starts = &self.run_starts[tree_index, 0]

    cdef void _load_block(
        self, Py_ssize_t block_index, Py_ssize_t output_index, Py_ssize_t first_round,
        const double[:, :, :] label_coefficients, const double[:, :, :] prediction_coefficients,
    ) noexcept nogil:
        cdef Py_ssize_t k, row, n_outputs = self.residuals.shape[0]
        cdef Py_ssize_t index = block_index * n_outputs + output_index
        cdef PassArgs* args = &self.args
        cdef Tree* trees = args.block.trees
        cdef bint is_first_step = self.n_processed_blocks == 0
        self._load_trees(&args.block, index)
        self._load_trees(&args.preceding_block, index - n_outputs)
        for k in range(args.block.n_trees):
            row = self.tree_rounds[self.tree_order[self.block_starts[index] + k]] - first_round
            trees[k].label_coefficients = &label_coefficients[output_index, row, 0]
            trees[k].prediction_coefficients = &prediction_coefficients[output_index, row, 0]
        args.residuals = &self.residuals[output_index, 0, 0, 0]
        args.is_first_block = block_index == 0
        args.clears_residuals = is_first_step and (args.backward or self.label_buffer is not None)
        args.clears_labels = is_first_step and args.backward and self.label_buffer is not None
        if self.label_scales is not None:
            args.label_scales = &self.label_scales[output_index, 0]
            args.clears_labels = args.clears_labels and output_index == 0
            output_index = 0
        if self.label_buffer is not None:
            args.label_buffer = &self.label_buffer[output_index, 0, 0, 0]

    cdef void _process_column(self) noexcept nogil:
        cdef Py_ssize_t k
        if self.args.clears_residuals:
            memset(self.args.residuals, 0, self.args.n_rows * sizeof(double))
        if self.args.clears_labels:
            memset(self.args.label_buffer, 0, self.args.n_rows * sizeof(double))
        if not self.args.backward:
            _run_column_pass(&self.args)
        for k in range(self.args.block.n_trees):
            _solve_column(&self.args, self.leaf_coefficients, self.args.block.trees + k)
        if self.args.backward:
            _run_column_pass(&self.args)

    cdef void _process_tiles(self) noexcept nogil:
        cdef Py_ssize_t panel
        if not self.args.backward:
            _run_tile_pass(&self.args)
        for panel in range(self.args.n_panels):
            _solve_panel(&self.args, self.leaf_coefficients, self.overlaps, panel)
        if self.args.backward:
            _run_tile_pass(&self.args)

    cdef void _process_groups(self, Py_ssize_t index, Py_ssize_t panel) noexcept nogil:
        cdef PassArgs* args = &self.args
        # Block 0 replaces its missing predecessor, with zero updates or with no sums.
        cdef Py_ssize_t preceding_index = max(index - 1, 0)
        cdef Py_ssize_t update_index = index if args.backward else preceding_index
        cdef Py_ssize_t sum_index = preceding_index if args.backward else index
        cdef Py_ssize_t n_types = 1 if args.backward else args.n_sample_types
        cdef double* leaves = args.leaf_buffer + panel * args.n_leaves * LANES
        cdef double* buckets = (
            args.bucket_buffer + panel * args.n_leaves * args.n_sample_types * LANES
        )
        cdef double* updates = args.scratch
        cdef GroupPass rows = GroupPass(
            args.n_rows, &self.residuals[0, panel, 0, 0],
            args.block.trees[0].prediction_coefficients, &self.row_groups[update_index, 0], updates,
            &self.row_groups[sum_index, 0], updates + self.max_groups * LANES,
        )
        cdef Py_ssize_t start = self.group_starts[update_index]
        cdef Py_ssize_t stop = self.group_starts[update_index + 1]
        cdef Py_ssize_t n_sums = self.group_starts[sum_index + 1] - self.group_starts[sum_index]
        if args.clears_residuals:
            memset(rows.residuals, 0, args.n_rows * LANES * sizeof(double))
        memset(updates, 0, (stop - start) * LANES * sizeof(double))
        memset(rows.sums, 0, n_sums * LANES * sizeof(double))
        if args.backward:
            _solve_panel(args, self.leaf_coefficients, self.overlaps, panel)
        if args.backward or index:
            _add_matrix_rows(
                self.to_groups, start, stop, buckets if args.backward else leaves, updates
            )
        if args.backward and not index:
            rows.sums = NULL
        _run_group_pass(rows, self.group_itemsize, args.backward)
        if rows.sums:
            start = n_types * self.leaf_starts[self.block_starts[sum_index]]
            stop = n_types * self.leaf_starts[self.block_starts[sum_index + 1]]
            _add_matrix_rows(
                self.from_groups, start, stop, rows.sums,
                (leaves if args.backward else buckets) + start * LANES,
            )
        if not args.backward:
            _solve_panel(args, self.leaf_coefficients, self.overlaps, panel)

    def process_blocks(self, Py_ssize_t start, Py_ssize_t stop, coefficients):
        """Process the blocks in range(start, stop), whose rounds are those of `coefficients`."""
        cdef const double[:, :, :] label_coefficients = coefficients.label_coefficients
        cdef const double[:, :, :] prediction_coefficients = coefficients.prediction_coefficients
        cdef Py_ssize_t first_round = coefficients.round_slice.start
        cdef Py_ssize_t n_earlier_blocks = self.n_processed_blocks, panel, step, index, output_index
        with nogil:
            # Sample groups take one panel at a time, so that its residuals stay in the cache.
            for panel in range(1 if self.row_groups is None else self.args.n_panels):
                self.n_processed_blocks = n_earlier_blocks
                for step in range(stop - start):
                    index = stop - 1 - step if self.args.backward else start + step
                    for output_index in range(self.residuals.shape[0]):
                        self._load_block(
                            index, output_index, first_round, label_coefficients,
                            prediction_coefficients,
                        )
                        if self.row_groups is not None:
                            self._process_groups(index, panel)
                        elif self.run_starts is not None:
                            self._process_tiles()
                        else:
                            self._process_column()
                    self.n_processed_blocks += 1


cdef vectorized _transpose_tile(
    const double* rows, Py_ssize_t size, double sign, double* out, Py_ssize_t n_lanes,
    Py_ssize_t out_stride,
) noexcept nogil:
    cdef double columns[LANES][TILE_SIZE]
    cdef Py_ssize_t i, lane
    for i in range(size):
        for lane in range(LANES):
            # Adding 0 converts -0.0 to 0.0.
            columns[lane][i] = 0.0 + sign * rows[i * LANES + lane]
    for lane in range(n_lanes):
        memcpy(out + lane * out_stride, columns[lane], size * sizeof(double))


def read_panel(
    const double[:, ::1] panel, const int32_t[::1] row_ranks, double sign, double[:, ::1] out
):
    """Set out[:, i] to sign * panel[row_ranks[i]]. `panel` has LANES columns."""
    cdef Py_ssize_t n_rows = out.shape[1], start = 0, size, i
    cdef double rows[TILE_SIZE][LANES]
    with nogil:
        while start < n_rows:
            size = min(<Py_ssize_t> TILE_SIZE, n_rows - start)
            for i in range(size):
                prefetch_lanes(&panel[row_ranks[min(start + i + TILE_SIZE, n_rows - 1)], 0])
                memcpy(rows[i], &panel[row_ranks[start + i], 0], sizeof(rows[i]))
            _transpose_tile(&rows[0][0], size, sign, &out[0, start], out.shape[0], n_rows)
            start += size


cdef vectorized _add_scaled_row(
    double* row, const double* values, double scale, Py_ssize_t size
) noexcept nogil:
    add_scaled_values(row, values, scale, size)


def add_baseline_weights(
    double[:, ::1] rows, const double[::1] deficits, const double[::1] baseline_weights
):
    """Add deficits[k] * baseline_weights to rows[k]."""
    cdef Py_ssize_t k
    with nogil:
        for k in range(rows.shape[0]):
            _add_scaled_row(&rows[k, 0], &baseline_weights[0], deficits[k], rows.shape[1])


def add_staged_squares(
    assignments, const int32_t[:, :] leaves, const double[:, :, :] secant_factors,
    const double[:, ::1] leaf_values, const double[::1] baselines, double[::1] out,
):
    """Add to out[r] the sum of the squared predictions after round r.

    `leaf_values` has shape (n_leaves, LANES), and `secant_factors` has shape
    (n_outputs, n_rounds, n_queries).
    """
    cdef const int64_t[::1] round_starts = assignments.round_starts
    cdef const int64_t[::1] tree_outputs = assignments.tree_outputs
    cdef double[:, ::1] output_sums = np.empty((secant_factors.shape[0], LANES))
    cdef double predictions[LANES]
    cdef double squared_sum
    cdef Py_ssize_t i, round_index, tree, output_index, lane
    with nogil:
        for i in range(leaves.shape[1]):
            output_sums[:, :] = 0
            for round_index in range(out.shape[0]):
                for tree in range(round_starts[round_index], round_starts[round_index + 1]):
                    add_scaled_values(
                        &output_sums[tree_outputs[tree], 0], &leaf_values[leaves[tree, i], 0], 1,
                        LANES,
                    )
                memcpy(predictions, &baselines[0], sizeof(predictions))
                for output_index in range(output_sums.shape[0]):
                    add_scaled_values(
                        predictions, &output_sums[output_index, 0],
                        secant_factors[output_index, round_index, i], LANES,
                    )
                squared_sum = 0
                for lane in range(LANES):
                    squared_sum += predictions[lane] * predictions[lane]
                out[round_index] += squared_sum
