"""The forward and backward passes of the boosting recurrence, in O(n_rows * n_trees) time.

A pass takes either one column, or many columns in panels of `N_LANES`. In the second case, a
column's result does not depend on the other columns or on their number.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import NamedTuple

import numpy as np

from ..._native import boosting_pass
from ..._native.layout import Float64Array, Int32Array
from ..._utils import cost_model
from ..._utils.parallel import ExecutionContext, split_range
from .buffers import N_LANES, PassBuffers, acquire_buffers, get_buffer_shapes
from .recurrence import BoostingRecurrence
from .schedule import PassSchedule, build_panel_schedule


def split_into_panels(n_columns: int) -> list[slice]:
    return [slice(start, min(start + N_LANES, n_columns)) for start in range(0, n_columns, N_LANES)]


def split_into_passes(n_columns: int, max_columns: int) -> list[slice]:
    """Split the columns into near-equal slices of whole panels, each within `max_columns`.

    If `max_columns` is less than two panels, a slice has one panel, and a last panel of one column
    is merged into the previous slice: a one-column pass rounds differently, and results must not
    depend on `max_columns`.
    """
    pass_slices = [
        slice(N_LANES * panels.start, min(N_LANES * panels.stop, n_columns))
        for panels in split_range(-(-n_columns // N_LANES), max_columns / N_LANES)
    ]
    if len(pass_slices) > 1 and pass_slices[-1].start == n_columns - 1:
        pass_slices[-2:] = [slice(pass_slices[-2].start, n_columns)]
    return pass_slices


class LabelWeights(NamedTuple):
    """The result of a backward pass, in the layout of `BoostingPass`."""

    row_buffer: Float64Array
    sign: float
    row_ranks: Int32Array | None

    def read_rows(self, panel: slice, out: Float64Array, output_index: int = 0) -> Float64Array:
        """Write the results for the columns `panel` to the rows of `out`, and return `out`."""
        panel_buffer = self.row_buffer[output_index, panel.start // N_LANES]
        if self.row_ranks is None:
            # Adding 0 converts -0.0 to 0.0.
            out[:] = self.sign * panel_buffer[: out.shape[1], 0] + 0
        else:
            boosting_pass.read_panel(panel_buffer, self.row_ranks, self.sign, out)
        return out


class RecurrenceSolver:
    """The linear map from centered labels to leaf values, and its transpose.

    `label_scales`, of shape (n_outputs, n_rows), converts one column of labels to each output's
    labels. It must be None if there is one output.
    """

    def __init__(self, recurrence: BoostingRecurrence) -> None:
        self._recurrence = recurrence
        self._column_schedule = PassSchedule(recurrence, np.arange(recurrence.n_rounds + 1))
        self._panel_schedule: PassSchedule | None = None

    def prepare_schedule(self, n_columns: int, context: ExecutionContext) -> PassSchedule:
        """Return the schedule for `n_columns`. Call this before starting threads that need it."""
        if n_columns <= 1 or not self._recurrence.n_rounds:
            return self._column_schedule
        # A race between threads is harmless, since both compute the same value.
        if self._panel_schedule is None:
            self._panel_schedule = build_panel_schedule(self._recurrence, context)
        return self._panel_schedule

    def get_max_columns(self, shares_labels: bool = True) -> int:
        """Return how many columns fit in `MAX_PASS_BYTES`, or one panel if that is more."""
        shapes = get_buffer_shapes(self._recurrence, N_LANES, shares_labels)
        # The caller holds the cotangents or leaf values, as large as the leaf buffer.
        n_panels = cost_model.MAX_PASS_BYTES // (8 * sum(map(prod, [shapes[0], *shapes])))
        return min(max(n_panels, 1) * N_LANES, cost_model.MAX_PASS_COLUMNS)

    def run_forward_pass(
        self, labels: Float64Array, label_scales: Float64Array | None, context: ExecutionContext
    ) -> Float64Array:
        """Return the leaf values for each column of `labels`, of shape (n_leaves, n_columns)."""
        n_rows, n_columns = labels.shape
        schedule = self.prepare_schedule(n_columns, context)
        shapes = get_buffer_shapes(self._recurrence, n_columns, True)
        row_indexer = slice(n_rows) if schedule.row_ranks is None else schedule.row_ranks
        with acquire_buffers(shapes, context) as buffers:
            # The padding rows and lanes must be finite.
            buffers.row_buffer[0, :, n_rows:] = 0
            if n_columns % N_LANES:
                buffers.row_buffer[0, -1] = 0
            panels = split_into_panels(n_columns)
            for panel_buffer, panel in zip(buffers.row_buffer[0], panels, strict=True):
                panel_buffer[row_indexer, : panel.stop - panel.start] = labels[:, panel]
            _run_pass(schedule, False, self._recurrence.n_rounds, buffers, label_scales, context)
            return np.ascontiguousarray(np.hstack(list(buffers.leaf_buffer))[:, :n_columns])

    @contextmanager
    def run_backward_pass(
        self,
        cotangents: Float64Array,
        n_rounds: int,
        label_scales: Float64Array | None,
        context: ExecutionContext,
    ) -> Iterator[LabelWeights]:
        """Backpropagate `cotangents`, of shape (n_leaves, n_columns), from leaves to labels.

        `cotangents` must be zero after round `n_rounds`. Without `label_scales`, the result holds
        the weights on each output's labels separately. It is valid inside the `with` statement.
        """
        n_columns = cotangents.shape[1]
        schedule = self.prepare_schedule(n_columns, context)
        shapes = get_buffer_shapes(self._recurrence, n_columns, label_scales is not None)
        with acquire_buffers(shapes, context) as buffers:
            panels = split_into_panels(n_columns)
            for panel_buffer, panel in zip(buffers.leaf_buffer, panels, strict=True):
                panel_buffer[:, : panel.stop - panel.start] = cotangents[:, panel]
            if not n_rounds:
                buffers.row_buffer.fill(0)
            _run_pass(schedule, True, n_rounds, buffers, label_scales, context)
            sign = -1 if buffers.label_buffer is None else 1
            yield LabelWeights(buffers.row_buffer, sign, schedule.row_ranks)


def _run_pass(
    schedule: PassSchedule,
    backward: bool,
    n_rounds: int,
    buffers: PassBuffers,
    label_scales: Float64Array | None,
    context: ExecutionContext,
) -> None:
    """Process the whole blocks that cover the first `n_rounds` rounds."""
    if not n_rounds:
        return
    recurrence, block_rounds = schedule.recurrence, schedule.block_rounds
    n_blocks = int(block_rounds.searchsorted(n_rounds))
    n_rounds = int(block_rounds[n_blocks])
    if label_scales is not None and schedule.row_ranks is not None:
        unsorted_scales, label_scales = label_scales, np.empty(label_scales.shape)
        label_scales[:, schedule.row_ranks] = unsorted_scales
    kernel = boosting_pass.BoostingPass(schedule, backward, buffers, label_scales)
    weights = recurrence.working_weights
    incremental_loss = (
        None if weights is None else weights.make_incremental_loss(n_rounds, backward)
    )
    if incremental_loss is not None:
        kernel.set_incremental_loss(incremental_loss)
    if weights is not None and incremental_loss is None:
        coefficient_batches = weights.iter_coefficients(n_rounds, backward, context)
    else:
        n_steps = recurrence.buckets.size * len(buffers.leaf_buffer)
        n_calls = (
            n_steps * cost_model.WORKING_WEIGHT_STEP_COST_NS / cost_model.MAX_KERNEL_CALL_COST_NS
        )
        block_slices = split_range(n_blocks, n_blocks / n_calls)[:: -1 if backward else 1]
        coefficient_batches = (
            recurrence.broadcast_row_weights(slice(*block_rounds[[blocks.start, blocks.stop]]))
            for blocks in block_slices
        )
    for coefficients in coefficient_batches:
        context.check_cancelled()
        round_slice = coefficients.round_slice
        start, stop = block_rounds.searchsorted([round_slice.start, round_slice.stop]).tolist()
        kernel.process_blocks(start, stop, coefficients)
