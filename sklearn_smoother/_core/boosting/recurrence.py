"""The boosting recurrence on the training rows, as evaluated by `_native/boosting_pass.pyx`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from ..._native import loss_gradients as kernels
from ..._native.layout import Array, BoolArray, Float64Array, Int32Array, Int64Array
from ..._utils.cost_model import MAX_COEFFICIENT_ELEMENTS, MIN_ROUNDS_PER_BATCH
from ..._utils.parallel import ExecutionContext
from .buffers import acquire_arrays
from .incremental_loss import IncrementalLoss, make_incremental_loss
from .losses import BaseLoss, CenteredTargets


@dataclass(frozen=True, eq=False)
class TrainingLeafAssignments:
    """The leaf of each training row in each tree. A round's trees share their raw predictions."""

    # `leaf * n_sample_types + sample_type`, of shape (n_trees, n_rows), with per-tree leaf indices.
    # Sample type 0 is in-bag. If there are several types, the last one is out-of-bag.
    buckets: Array
    n_sample_types: int
    leaf_starts: Int64Array
    round_starts: Int64Array
    # The output that each tree adds to: a class index, or 0 if n_outputs is 1.
    tree_outputs: Int64Array
    n_outputs: int

    @property
    def n_rounds(self) -> int:
        return len(self.round_starts) - 1

    @cached_property
    def tree_rounds(self) -> Int64Array:
        return np.repeat(np.arange(self.n_rounds), np.diff(self.round_starts))

    def get_tree_range(self, round_slice: slice) -> range:
        return range(self.round_starts[round_slice.start], self.round_starts[round_slice.stop])

    def get_output_trees(self, output_index: int, round_slice: slice) -> Int64Array:
        tree_range = self.get_tree_range(round_slice)
        return tree_range.start + np.flatnonzero(
            self.tree_outputs[tree_range.start : tree_range.stop] == output_index
        )

    def get_round_leaves(self, round_index: int, output_index: int) -> Array:
        leaves: Array = (
            self.buckets[
                self.get_output_trees(output_index, slice(round_index, round_index + 1))[0]
            ]
            // self.n_sample_types
        )
        return leaves

    def get_leaf_indices(self, row_indices: Array) -> Int32Array:
        """Return the ensemble-wide leaf indices of `row_indices`, of shape (n_trees, n_rows)."""
        leaf_indices = (self.buckets.take(row_indices, axis=1) // self.n_sample_types).astype(
            np.int32
        )
        leaf_indices += self.leaf_starts[:-1, None].astype(np.int32)
        return leaf_indices

    def add_leaf_values(
        self,
        round_slice: slice,
        bucket_values: Float64Array,
        raw_predictions: Float64Array,
        use_float32: bool = False,
    ) -> None:
        for tree in self.get_tree_range(round_slice):
            tree_values = bucket_values[self.n_sample_types * self.leaf_starts[tree] :]
            kernels.add_leaf_values(
                self.buckets[tree],
                tree_values,
                use_float32,
                raw_predictions[self.tree_outputs[tree]],
            )


class RoundCoefficients(NamedTuple):
    """The coefficients of a batch of rounds, each of shape (n_outputs, n_rounds, n_rows)."""

    round_slice: slice
    label_coefficients: Float64Array
    prediction_coefficients: Float64Array


@dataclass(frozen=True, eq=False)
class WorkingWeights:
    """Per-round working weights, recomputed from the raw predictions in batches of rounds."""

    assignments: TrainingLeafAssignments
    losses: Sequence[BaseLoss]
    targets: CenteredTargets
    bucket_values: Float64Array
    # For each round, whether a leaf value is large enough to cause catastrophic cancellation.
    large_value_mask: BoolArray
    # Each batch of rounds starts at a multiple of this.
    rounds_per_block: int = 1

    def _compute_raw_predictions(self, n_rounds: int) -> Float64Array:
        raw_predictions = np.repeat(self.targets.baseline, len(self.targets.weights), axis=1)
        self.assignments.add_leaf_values(slice(0, n_rounds), self.bucket_values, raw_predictions)
        return raw_predictions

    @cached_property
    def _prediction_checkpoints(self) -> dict[int, Float64Array]:
        """Raw predictions by round index: before each batch with large values, and at the end."""
        raw_predictions, checkpoints = self._compute_raw_predictions(0), {}
        for round_slice in self.split_rounds(self.assignments.n_rounds):
            if self.large_value_mask[round_slice].any():
                checkpoints[round_slice.start] = raw_predictions.copy()
            self.assignments.add_leaf_values(round_slice, self.bucket_values, raw_predictions)
        return checkpoints | {self.assignments.n_rounds: raw_predictions}

    @cached_property
    def _negated_values(self) -> Float64Array:
        return -self.bucket_values

    def make_incremental_loss(self, n_rounds: int, backward: bool) -> IncrementalLoss | None:
        """Return the state at the start of a pass, or None if it needs `iter_coefficients`."""
        has_multitree_rounds = len(self.assignments.buckets) > self.assignments.n_rounds
        if has_multitree_rounds or self.assignments.n_outputs > 1 or self._can_cache_coefficients:
            return None
        return make_incremental_loss(
            self.losses[0],
            self.targets,
            partial(self._get_raw_predictions, n_rounds if backward else 0),
            self._negated_values if backward else self.bucket_values,
            self._max_abs_prediction,
        )

    @cached_property
    def _max_abs_prediction(self) -> float:
        """An upper bound on the magnitude of the raw predictions in all rounds."""
        bucket_starts = self.assignments.n_sample_types * self.assignments.leaf_starts[:-1]
        max_values = np.maximum.reduceat(np.abs(self.bucket_values), bucket_starts)
        return float(np.abs(self.targets.baseline).max() + max_values.sum())

    @property
    def _can_cache_coefficients(self) -> bool:
        return self.assignments.n_rounds * self.targets.y.size <= MAX_COEFFICIENT_ELEMENTS

    def _get_raw_predictions(self, n_rounds: int) -> Float64Array:
        """Return a new array of the raw predictions after `n_rounds` rounds."""
        if n_rounds and n_rounds in self._prediction_checkpoints:
            return self._prediction_checkpoints[n_rounds].copy()
        return self._compute_raw_predictions(n_rounds)

    def _linearize_round(
        self,
        round_index: int,
        raw_predictions: Float64Array,
        label_coefficients: Float64Array,
        prediction_coefficients: Float64Array,
    ) -> None:
        self.losses[round_index].linearize_gradient(
            self.targets,
            raw_predictions,
            partial(self.assignments.get_round_leaves, round_index),
            label_coefficients,
            prediction_coefficients,
        )

    def _fill_coefficients(
        self, coefficients: RoundCoefficients, raw_predictions: Float64Array, backward: bool
    ) -> RoundCoefficients:
        """Linearize each round in `coefficients`, updating `raw_predictions` in place."""
        bucket_values = self._negated_values if backward else self.bucket_values
        round_indices = range(coefficients.round_slice.start, coefficients.round_slice.stop)
        for round_index in round_indices[:: -1 if backward else 1]:
            round_offset = round_index - coefficients.round_slice.start
            round_slice = slice(round_index, round_index + 1)
            if backward:
                self.assignments.add_leaf_values(round_slice, bucket_values, raw_predictions)
            self._linearize_round(
                round_index,
                raw_predictions,
                coefficients.label_coefficients[:, round_offset],
                coefficients.prediction_coefficients[:, round_offset],
            )
            if not backward:
                self.assignments.add_leaf_values(round_slice, bucket_values, raw_predictions)
        return coefficients

    def compute_all_coefficients(self) -> RoundCoefficients:
        n_rounds = self.assignments.n_rounds
        coefficient_buffers = np.empty(
            (2, self.assignments.n_outputs, n_rounds, len(self.targets.weights))
        )
        return self._fill_coefficients(
            RoundCoefficients(slice(0, n_rounds), *coefficient_buffers),
            self._compute_raw_predictions(0),
            False,
        )

    @cached_property
    def _cached_coefficients(self) -> RoundCoefficients:
        return self.compute_all_coefficients()

    def split_rounds(self, n_rounds: int) -> list[slice]:
        """Split `n_rounds` into batches, for working weights that are too large to cache."""
        max_rounds = max(MAX_COEFFICIENT_ELEMENTS // self.targets.y.size, MIN_ROUNDS_PER_BATCH)
        rounds_per_batch = max(max_rounds // self.rounds_per_block, 1) * self.rounds_per_block
        return [
            slice(first_round, min(first_round + rounds_per_batch, n_rounds))
            for first_round in range(0, n_rounds, rounds_per_batch)
        ]

    def iter_coefficients(
        self, n_rounds: int, backward: bool, context: ExecutionContext
    ) -> Iterator[RoundCoefficients]:
        """Yield the coefficients of the first `n_rounds` rounds in batches, reversed if `backward`.

        Batches share one buffer, so each batch overwrites the previous one.
        """
        n_outputs, n_rows = self.targets.y.shape
        if self._can_cache_coefficients:
            yield self._cached_coefficients._replace(round_slice=slice(0, n_rounds))
            return
        round_slices = self.split_rounds(n_rounds)
        shape = n_outputs, round_slices[0].stop, n_rows
        with acquire_arrays("coefficients", [shape, shape], context) as coefficient_buffers:
            checkpoints = self._prediction_checkpoints if backward else {}
            raw_predictions = self._get_raw_predictions(n_rounds if backward else 0)
            for round_slice in round_slices[:: -1 if backward else 1]:
                if round_slice.start in checkpoints:
                    # Subtraction cannot restore these: in float64, (3 + 1e17) - 1e17 is 0.
                    raw_predictions = checkpoints[round_slice.start].copy()
                    yield self._fill_coefficients(
                        RoundCoefficients(round_slice, *coefficient_buffers),
                        raw_predictions.copy(),
                        False,
                    )
                else:
                    yield self._fill_coefficients(
                        RoundCoefficients(round_slice, *coefficient_buffers),
                        raw_predictions,
                        backward,
                    )

    def select_rows(self, row_indexer: slice | Array, buckets: Array) -> Self:
        """Return the working weights of the rows `row_indexer`, given their `buckets`."""
        return replace(
            self,
            assignments=replace(self.assignments, buckets=buckets),
            targets=self.targets.select_rows(row_indexer),
        )


@dataclass(frozen=True, eq=False)
class BoostingRecurrence(TrainingLeafAssignments):
    # Maps per-bucket sums of weighted residuals to leaf values; of shape (n_leaves, n_buckets).
    leaf_coefficients: sparse.csr_array
    # The row weights of every round, if `working_weights` is None.
    row_weights: Float64Array
    working_weights: WorkingWeights | None

    def broadcast_row_weights(self, round_slice: slice) -> RoundCoefficients:
        shape = 1, round_slice.stop - round_slice.start, len(self.row_weights)
        weights = np.broadcast_to(self.row_weights, shape)
        return RoundCoefficients(round_slice, weights, weights)

    def iter_forward_coefficients(self, context: ExecutionContext) -> Iterator[RoundCoefficients]:
        if self.working_weights is None:
            return iter([self.broadcast_row_weights(slice(0, self.n_rounds))])
        # Short batches are more likely to stay in the CPU cache than whole blocks.
        working_weights = replace(self.working_weights, rounds_per_block=1)
        return working_weights.iter_coefficients(self.n_rounds, False, context)
