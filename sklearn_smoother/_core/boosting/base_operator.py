"""Rows of S and products with S for a boosted model.

A prediction is the baseline prediction plus the link's secant slope times the sum of the leaf
values. A row of S is therefore m + (1 - Σm) u, where m holds the trees' weights on the labels and
u is `baseline_weights`.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._native import boosting_pass, gather_scatter
from ..._native.layout import Array, Float64Array, Int32Array, Int64Array
from ..._utils.cost_model import (
    CONSTANT_WEIGHT_STEP_COST_NS,
    MAX_CACHED_LEAF_ELEMENTS,
    WORKING_WEIGHT_STEP_COST_NS,
)
from ..._utils.errors import UnsupportedModelError
from ..._utils.input_validators import ValidatedInput
from ..._utils.parallel import ExecutionContext, shift_slice, split_range
from ..base import BaseOperator, ColumnOrder, Query, RowBlock
from ..predictors.base import LeafPredictor
from ..tree_ensemble import AdditiveTreeOperator
from .buffers import N_LANES
from .links import IdentityLink
from .losses import BaseLoss
from .passes import LabelWeights, RecurrenceSolver, split_into_panels, split_into_passes
from .recurrence import BoostingRecurrence

# Relative error bounds do not hold for results below this.
_UNDERFLOW_TOLERANCE = 1e-290


class PredictionTolerance(NamedTuple):
    """Bounds |S @ y - prediction| by `rtol * max(label_scale, abs(prediction))`."""

    rtol: float
    label_scale: float
    # Appended to the error message when a row of S exceeds the bound.
    remedy: str


@dataclass(frozen=True, eq=False)
class VerifiedBooster:
    """The data of a booster whose leaf values have been verified against its training rows."""

    leaf_predictor: LeafPredictor
    X_train: ValidatedInput
    recurrence: BoostingRecurrence
    loss: BaseLoss
    # The labels, of shape (n_outputs, n_train). Class labels are encoded as 0 or 1.
    y: Float64Array
    # The raw predictions before the first tree, of shape (n_outputs, 1).
    baseline: Float64Array
    # The baseline prediction's weights on `y`, of shape (n_outputs, n_train).
    baseline_weights: Float64Array
    # The leaf values as stored in the model, and as recomputed by the forward pass.
    leaf_values: Float64Array
    recomputed_leaf_values: Float64Array
    # Whether `predict` assigns each training row to the same leaves as `fit` did.
    has_consistent_leaves: bool
    has_signed_weights: bool
    # None without y_train, in which case rows of S cannot be checked.
    tolerance: PredictionTolerance | None


def _iter_target_slices(target_indices: Array) -> Iterator[tuple[int, slice]]:
    """Yield (target_index, slice) for each run of equal values in `target_indices`."""
    stop = 0
    for target_index, run in groupby(target_indices.tolist()):
        start, stop = stop, stop + len(list(run))
        yield target_index, slice(start, stop)


class BaseBoostingOperator(AdditiveTreeOperator):
    """Rows and products of a booster's S. With 3 or more classes, each has a separate matrix."""

    def __init__(self, booster: VerifiedBooster) -> None:
        super().__init__(booster.X_train)
        self.booster = booster
        self.leaf_predictor = booster.leaf_predictor
        self.has_signed_weights = booster.has_signed_weights
        self.link, self.baseline = booster.loss.link, booster.baseline
        self.centered_labels = booster.y - self.link.apply_inverse_link(self.baseline)
        self.stored_leaf_values = booster.leaf_values
        self.recurrence = recurrence = booster.recurrence
        self.row_weights = recurrence.row_weights
        self.target_indices = list(range(recurrence.n_outputs))
        self.has_single_matrix = len(self.target_indices) == 1
        self.rows_per_block = self.leaf_predictor.rows_per_block
        self.nnz_per_row = max(int(np.count_nonzero(self.row_weights)), 1)
        step_cost_ns = (
            CONSTANT_WEIGHT_STEP_COST_NS
            if recurrence.working_weights is None
            else WORKING_WEIGHT_STEP_COST_NS
        )
        self.row_cost_ns = (recurrence.buckets.size + self.n_train) * step_cost_ns / N_LANES
        self.has_unit_row_sums = bool(np.abs(booster.baseline_weights.sum(axis=1) - 1).max() < 1e-9)
        self.solver = RecurrenceSolver(recurrence)
        self._columns_per_pass = self.solver.get_max_columns()

    def select_class(self, class_index: int) -> BaseOperator:
        if self.recurrence.n_outputs == 1:
            return self
        class_operator = copy(self)
        class_operator.target_indices, class_operator.has_single_matrix = [class_index], True
        return class_operator

    def prepare_queries(self, query: Query, context: ExecutionContext) -> Int32Array:
        if query.leaves is not None:
            return query.leaves
        if query.train_indices is not None and self.booster.has_consistent_leaves:
            return self.recurrence.get_leaf_indices(query.train_indices)
        return self.leaf_predictor.predict_leaves(query.X, context)

    def cache_query_leaves(self, query: Query, context: ExecutionContext) -> Query:
        if len(query) * self.leaf_predictor.n_trees > MAX_CACHED_LEAF_ELEMENTS:
            return query
        return replace(query, leaves=self.prepare_queries(query, context))

    @cached_property
    def _trees_by_output(self) -> list[Int64Array | slice]:
        tree_outputs, n_outputs = self.recurrence.tree_outputs, self.recurrence.n_outputs
        if n_outputs == 1:
            return [slice(None)]
        return [np.flatnonzero(tree_outputs == output_index) for output_index in range(n_outputs)]

    def gather_leaf_values(
        self, leaf_indices: Int32Array, leaf_values: Float64Array
    ) -> Float64Array:
        """Sum `leaf_values` over each output's trees, into shape (n_outputs, n_rows, n_columns)."""
        leaf_value_sums = np.zeros(
            (self.recurrence.n_outputs, leaf_indices.shape[1], leaf_values.shape[1])
        )
        for tree_indexer, output_sums in zip(self._trees_by_output, leaf_value_sums, strict=True):
            gather_scatter.gather_leaf_values(
                leaf_indices[tree_indexer], 0, leaf_values, output_sums
            )
        return leaf_value_sums

    def scatter_to_leaves(
        self, leaf_indices: Int32Array, row_values: Float64Array, leaf_sums: Float64Array
    ) -> None:
        """Apply the transpose of `gather_leaf_values` to `row_values`, adding to `leaf_sums`."""
        for tree_indexer, output_values in zip(self._trees_by_output, row_values, strict=True):
            gather_scatter.scatter_to_leaves(
                leaf_indices[tree_indexer], 0, np.ascontiguousarray(output_values), leaf_sums
            )

    def compute_raw_predictions(
        self, leaf_indices: Int32Array, leaf_values: Float64Array
    ) -> Float64Array:
        return (
            self.booster.baseline
            + self.gather_leaf_values(leaf_indices, leaf_values[:, None])[:, :, 0]
        )

    def _truncate_leaf_values(
        self, leaf_values: Float64Array, n_rounds: int | None
    ) -> Float64Array:
        """Return the leaf values of the first `n_rounds` rounds, and zeros for later ones."""
        if n_rounds is not None and n_rounds < self.recurrence.n_rounds:
            leaf_values = leaf_values.copy()
            leaf_values[
                self.leaf_predictor.leaf_starts[self.recurrence.round_starts[n_rounds]] :
            ] = 0
        return leaf_values

    def predict_from_leaves(
        self, leaf_indices: Int32Array, n_rounds: int | None = None
    ) -> Float64Array:
        """Return the predictions after `n_rounds` rounds, of shape (n_rows, n_outputs)."""
        leaf_values = self._truncate_leaf_values(self.booster.leaf_values, n_rounds)
        return self.booster.loss.link.apply_inverse_link(
            self.compute_raw_predictions(leaf_indices, leaf_values)
        ).T

    def compute_secant_factors(
        self, leaf_indices: Int32Array, target_index: int, n_rounds: int | None = None
    ) -> Float64Array:
        """Return each raw prediction's coefficient in the prediction for `target_index`.

        The result has shape (n_outputs, n_rows).
        """
        link = self.booster.loss.link
        if isinstance(link, IdentityLink):
            return np.ones((1, leaf_indices.shape[1]))
        leaf_values = self._truncate_leaf_values(self.booster.recomputed_leaf_values, n_rounds)
        return link.compute_secant_factors(
            self.booster.baseline,
            self.compute_raw_predictions(leaf_indices, leaf_values),
            target_index,
        )

    def compute_label_ratios(self, target_index: int) -> Float64Array:
        """Return each class's centered labels divided by those of `target_index`.

        Centering subtracts the baseline prediction. The result has shape (n_outputs, n_train).
        """
        if self.recurrence.n_outputs == 1:
            return np.ones((1, self.n_train))
        label_ratios: Float64Array = self.centered_labels / self.centered_labels[target_index]
        return label_ratios

    def compute_leaf_values(
        self, V: Float64Array, target_index: int, context: ExecutionContext
    ) -> Float64Array:
        """Return the leaf values with `V` as the centered labels of `target_index`."""
        has_one_output = self.recurrence.n_outputs == 1
        label_scales = None if has_one_output else self.compute_label_ratios(target_index)
        return self.solver.run_forward_pass(V, label_scales, context)

    def add_baseline_weights(
        self, dense_rows: Float64Array, row_sums: Float64Array | float, target_index: int
    ) -> Float64Array:
        """Add `baseline_weights` to `dense_rows` in place, scaled by each row's sum deficit.

        The deficit is `row_sums` minus the current sum of the row.
        """
        deficits = row_sums - np.einsum("ij->i", dense_rows)
        if not self.has_signed_weights:
            deficits = np.where(np.abs(deficits) < 1e-12 * np.abs(row_sums), 0, deficits)
        boosting_pass.add_baseline_weights(
            dense_rows, deficits, self.booster.baseline_weights[target_index]
        )
        return dense_rows

    def _check_predictions(
        self, actual: Float64Array, expected: Float64Array, v_norms: Float64Array | float = 1.0
    ) -> None:
        """Raise unless `actual` (S y or Vᵀ S y) matches `expected` within the tolerance.

        `v_norms` holds the L1 norms of the columns of V.
        """
        if (tolerance := self.booster.tolerance) is None:
            return
        error_bounds = tolerance.rtol * np.maximum(
            np.abs(expected), tolerance.label_scale * v_norms
        )
        # A column of V with NaN or infinity has no finite bound.
        mismatch_mask = ~(
            np.abs(actual - expected) <= error_bounds + _UNDERFLOW_TOLERANCE
        ) & np.isfinite(error_bounds)
        if mismatch_mask.any():
            row_index = int(mismatch_mask.argmax())
            raise UnsupportedModelError(
                "There is no exact smoother matrix for this booster: a row or a sum of rows gives "
                f"S @ y_train = {actual[row_index]:.9g}, but the model predicts "
                f"{expected[row_index]:.9g} (tolerance {error_bounds[row_index]:.2g}). Each leaf "
                "value matches y_train to within rounding error, so that error was amplified or "
                "overflowed; the largest absolute leaf value is "
                f"{np.abs(self.booster.leaf_values).max(initial=0):.3g}. {tolerance.remedy}"
            )

    def _complete_rows(
        self,
        dense_rows: Float64Array,
        target_index: int,
        expected: Float64Array,
        row_sums: Float64Array | float = 1.0,
        v_norms: Float64Array | float = 1.0,
    ) -> Float64Array:
        """Convert a result of `_compute_label_weights` to S or Vᵀ S in place, and return it.

        Raise unless its product with the labels is `expected`.
        """
        if self.recurrence.n_outputs > 1:
            dense_rows /= self.centered_labels[target_index]
        self.add_baseline_weights(dense_rows, row_sums, target_index)
        actual = np.einsum("ji,i->j", dense_rows, self.booster.y[target_index])
        self._check_predictions(actual, expected, v_norms)
        return dense_rows

    def _compute_label_weights(
        self, cotangents: Float64Array, n_rounds: int, context: ExecutionContext
    ) -> AbstractContextManager[LabelWeights]:
        """Backpropagate `cotangents` from the leaves to the labels.

        With several outputs, the result is the sum of their weights times their centered labels.
        It does not depend on the target, so queries with different targets can share a pass.
        """
        label_scales = None if self.recurrence.n_outputs == 1 else self.centered_labels
        return self.solver.run_backward_pass(cotangents, n_rounds, label_scales, context)

    def iter_dense_rows(
        self,
        leaf_indices: Int32Array,
        n_rounds: int,
        context: ExecutionContext,
        target_indices: Array | None = None,
        out: Float64Array | None = None,
    ) -> Iterator[tuple[slice, Float64Array]]:
        """Yield (query_slice, rows of S after `n_rounds` rounds) for each panel of queries.

        `target_indices` has one target per query, and defaults to the operator's only target. The
        rows are views of `out` unless that is None.
        """
        n_queries, n_trees = leaf_indices.shape[1], self.recurrence.round_starts[n_rounds]
        if target_indices is None:
            (target_index,) = self.target_indices
            target_indices = np.full(n_queries, target_index)
        for query_slice in split_into_passes(n_queries, self._columns_per_pass):
            pass_leaves, pass_targets = leaf_indices[:, query_slice], target_indices[query_slice]
            panels = split_into_panels(len(pass_targets))
            cotangents = np.zeros((self.leaf_predictor.n_leaves, len(pass_targets)))
            for panel in panels:
                for target_index, rows in _iter_target_slices(pass_targets[panel]):
                    leaves = pass_leaves[:, panel][:, rows]
                    factors = self.compute_secant_factors(leaves, target_index, n_rounds)
                    cotangents[:, panel][leaves[:n_trees], np.arange(rows.start, rows.stop)] = (
                        factors[self.recurrence.tree_outputs[:n_trees]]
                    )
            predictions = self.predict_from_leaves(pass_leaves, n_rounds)
            with self._compute_label_weights(cotangents, n_rounds, context) as label_weights:
                for panel in panels:
                    row_slice = shift_slice(panel, query_slice.start)
                    shape = panel.stop - panel.start, self.n_train
                    dense_rows = np.empty(shape) if out is None else out[row_slice]
                    label_weights.read_rows(panel, dense_rows)
                    for target_index, rows in _iter_target_slices(pass_targets[panel]):
                        self._complete_rows(
                            dense_rows[rows], target_index, predictions[panel][rows, target_index]
                        )
                    yield row_slice, dense_rows

    def iter_rows_of_all_targets(
        self, leaf_indices: Int32Array, n_rounds: int, context: ExecutionContext
    ) -> Iterator[tuple[slice, Float64Array]]:
        """Yield the results of `iter_dense_rows` for every target, from shared passes."""
        if self.has_single_matrix:
            yield from self.iter_dense_rows(leaf_indices, n_rounds, context)
            return
        n_trees = self.recurrence.round_starts[n_rounds]
        max_columns = self.solver.get_max_columns(shares_labels=False)
        for query_slice in split_into_passes(leaf_indices.shape[1], max_columns):
            leaves = leaf_indices[:, query_slice]
            cotangents = np.zeros((self.leaf_predictor.n_leaves, leaves.shape[1]))
            cotangents[leaves[:n_trees], np.arange(leaves.shape[1])] = 1
            with self.solver.run_backward_pass(
                cotangents, n_rounds, None, context
            ) as label_weights:
                for panel in split_into_panels(leaves.shape[1]):
                    row_slice = shift_slice(panel, query_slice.start)
                    shape = self.recurrence.n_outputs, panel.stop - panel.start, self.n_train
                    output_weights = np.empty(shape)
                    for output_index, output_rows in enumerate(output_weights):
                        label_weights.read_rows(panel, output_rows, output_index)
                    output_weights *= self.centered_labels[:, None]
                    predictions = self.predict_from_leaves(leaves[:, panel], n_rounds)
                    for target_index in self.target_indices:
                        factors = self.compute_secant_factors(
                            leaves[:, panel], target_index, n_rounds
                        )
                        dense_rows = np.einsum("kqi,kq->qi", output_weights, factors)
                        self._complete_rows(dense_rows, target_index, predictions[:, target_index])
                        yield row_slice, dense_rows

    def _prepare_passes(self, n_columns: int, context: ExecutionContext) -> int:
        """Build the solver's schedule, and return a pass width that gives each thread a pass."""
        self.solver.prepare_schedule(n_columns, context)
        return min(self._columns_per_pass, -(-n_columns // (N_LANES * context.n_threads)) * N_LANES)

    @property
    def rows_per_task(self) -> int:
        return self._columns_per_pass

    def _split_into_tasks(self, n_rows: int, rows_per_task: int) -> list[slice]:
        return split_into_passes(n_rows, rows_per_task)

    def run_tasks[Result](
        self,
        query: Query,
        task_function: Callable[[Int32Array, slice, slice], Result],
        context: ExecutionContext,
    ) -> Iterator[Result]:
        task_operator = copy(self)
        task_operator._columns_per_pass = self._prepare_passes(len(query), context)
        return super(BaseBoostingOperator, task_operator).run_tasks(query, task_function, context)

    def write_dense_rows(
        self,
        prepared_queries: Int32Array,
        query_slice: slice,
        out: Float64Array,
        context: ExecutionContext,
    ) -> None:
        leaf_indices = prepared_queries[:, query_slice]
        panels = self.iter_dense_rows(leaf_indices, self.recurrence.n_rounds, context, out=out)
        deque(panels, maxlen=0)

    def iter_row_blocks(
        self,
        prepared_queries: Int32Array,
        query_slice: slice,
        order: ColumnOrder | None,
        context: ExecutionContext,
    ) -> Iterator[RowBlock]:
        leaf_indices = prepared_queries[:, query_slice]
        is_ranked = order is not None and order.column_ranks is not None
        for _, dense_rows in self.iter_dense_rows(leaf_indices, self.recurrence.n_rounds, context):
            yield (
                RowBlock.from_sparse(sparse.csr_array(dense_rows), order)
                if is_ranked
                else RowBlock.from_dense(dense_rows)
            )

    def visit_class_row_blocks(
        self,
        query: Query,
        class_indices: Array,
        block_callback: Callable[[slice, RowBlock], object],
        context: ExecutionContext,
    ) -> None:
        def visit_blocks(leaf_indices: Int32Array, query_slice: slice, row_slice: slice) -> None:
            target_indices = None if self.has_single_matrix else class_indices[row_slice]
            for rows, dense_rows in self.iter_dense_rows(
                leaf_indices[:, query_slice], self.recurrence.n_rounds, context, target_indices
            ):
                block_callback(shift_slice(rows, row_slice.start), RowBlock.from_dense(dense_rows))
                context.check_cancelled()

        deque(self.run_tasks(query, visit_blocks, context), maxlen=0)

    def _iter_column_batches(
        self, n_columns: int, context: ExecutionContext
    ) -> Iterator[tuple[slice, list[slice]]]:
        """Yield a slice of the columns, and one slice of that batch for each pass.

        All leaf values of a batch are held in memory, so the trees are traversed once per batch.
        """
        max_columns = MAX_CACHED_LEAF_ELEMENTS // max(self.leaf_predictor.n_leaves, 1)
        for batch in split_into_passes(n_columns, max_columns):
            batch_size = batch.stop - batch.start
            yield batch, split_into_passes(batch_size, self._prepare_passes(batch_size, context))

    def matmat(self, query: Query, V: Float64Array, context: ExecutionContext) -> Float64Array:
        (target_index,) = self.target_indices
        if query.verify_product:
            query = self.cache_query_leaves(replace(query, verify_product=False), context)
            product = self.matmat(
                query, np.column_stack([V, self.booster.y[target_index]]), context
            )
            self._check_predictions(
                product[:, -1], self.predict_query(query, context)[:, target_index]
            )
            return product[:, :-1]
        out = np.empty((len(query), V.shape[1]))
        baselines = np.einsum("i,ij->j", self.booster.baseline_weights[target_index], V)

        def run_forward_pass(columns: slice) -> Float64Array:
            centered_columns = V[:, columns] - baselines[columns]
            return self.compute_leaf_values(centered_columns, target_index, context)

        for batch_columns, pass_slices in self._iter_column_batches(V.shape[1], context):
            offset = batch_columns.start
            tasks = [shift_slice(pass_slice, offset) for pass_slice in pass_slices]
            cost_ns = self.row_cost_ns * (batch_columns.stop - offset)
            leaf_values = np.hstack(list(context.map_tasks(run_forward_pass, tasks, cost_ns)))
            for row_slice in split_range(len(query), self.rows_per_block):
                leaf_indices = self.prepare_queries(query[row_slice], context)
                tree_sums = np.einsum(
                    "kq,kqj->qj",
                    self.compute_secant_factors(leaf_indices, target_index),
                    self.gather_leaf_values(leaf_indices, leaf_values),
                )
                out[row_slice, batch_columns] = baselines[batch_columns] + tree_sums
        return out

    def rmatmat(self, query: Query, V: Float64Array, context: ExecutionContext) -> Float64Array:
        (target_index,), out = self.target_indices, np.empty((self.n_train, V.shape[1]))
        is_linear = isinstance(self.booster.loss.link, IdentityLink)

        def run_backward_pass(
            task: tuple[Float64Array, Float64Array, Array, Float64Array, Float64Array],
        ) -> None:
            cotangents, expected, row_sums, v_norms, out_columns = task
            with self._compute_label_weights(
                cotangents, self.recurrence.n_rounds, context
            ) as label_weights:
                for panel in split_into_panels(len(row_sums)):
                    rows = label_weights.read_rows(panel, np.empty(out_columns.T[panel].shape))
                    out_columns.T[panel] = self._complete_rows(
                        rows, target_index, expected[panel], row_sums[panel], v_norms[panel]
                    )

        for batch_columns, pass_slices in self._iter_column_batches(V.shape[1], context):
            V_batch = V[:, batch_columns]
            leaf_sums = np.zeros((self.leaf_predictor.n_leaves, V_batch.shape[1]))
            row_sums = V_batch.sum(axis=0)
            expected, v_norms = np.zeros(len(row_sums)), np.einsum("qj->j", np.abs(V_batch))
            for rows in split_range(len(query), self.rows_per_block):
                leaf_indices = self.prepare_queries(query[rows], context)
                self.scatter_to_leaves(
                    leaf_indices,
                    self.compute_secant_factors(leaf_indices, target_index)[:, :, None]
                    * V_batch[rows],
                    leaf_sums,
                )
                if not is_linear:
                    expected += np.einsum(
                        "q,qj->j",
                        self.predict_from_leaves(leaf_indices)[:, target_index],
                        V_batch[rows],
                    )
            if is_linear:
                # `leaf_sums` gives Vᵀ @ predictions without another pass over the queries.
                expected = row_sums * self.booster.baseline[0]
                expected += np.einsum("l,lj->j", self.booster.leaf_values, leaf_sums)
            tasks = [
                (
                    leaf_sums[:, columns],
                    expected[columns],
                    row_sums[columns],
                    v_norms[columns],
                    out[:, batch_columns][:, columns],
                )
                for columns in pass_slices
            ]
            context.run_tasks(run_backward_pass, tasks, self.row_cost_ns * len(row_sums))
        return out
