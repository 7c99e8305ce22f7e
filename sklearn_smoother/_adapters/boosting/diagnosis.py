"""Locate the first leaf that differs from its recomputation, and rank the possible causes."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core.boosting.losses import HuberLoss, PinballLoss
from ..._core.boosting.recurrence import TrainingLeafAssignments
from ..._native.layout import Float64Array
from ..._utils.diagnosis import (
    TARGET_ENCODER_CAUSE,
    WRONG_LABELS_CAUSE,
    WRONG_ROWS_CAUSE,
    WRONG_WEIGHTS_CAUSE,
    Cause,
    LeafMismatch,
    Quantity,
    format_value_pair,
    iter_data_causes,
)
from ..._utils.errors import TrainingDataMismatchError, make_mismatch_error
from .baseline import matches_baseline
from .model_spec import BoosterSpec, BoosterTrainingData, LeafEstimate, LeafStatistics


def _find_first_difference[Record: (LeafStatistics, LeafEstimate)](
    matches: Callable[[slice, Record], bool], leaves: slice, record: Record
) -> int:
    """Return the first index into the arrays of `record` at which `matches` fails, by bisection."""

    def prefix_differs(last_index: int) -> bool:
        prefix_fields: list[Any] = [
            field_value[: last_index + 1] if isinstance(field_value, np.ndarray) else field_value
            for field_value in record
        ]
        return not matches(
            slice(leaves.start, leaves.start + last_index + 1), type(record)(*prefix_fields)
        )

    return bisect_left(range(leaves.stop - leaves.start), True, key=prefix_differs)


@dataclass(frozen=True)
class MismatchReporter:
    """Builds the mismatch errors of one verification. A `leaves` slice spans whole trees."""

    spec: BoosterSpec
    training_data: BoosterTrainingData
    leaf_assignments: TrainingLeafAssignments

    def make_leaf_size_error(
        self,
        leaves: slice,
        leaf_stats: LeafStatistics,
        counts_match: Callable[[slice, LeafStatistics], bool],
        weights_match: Callable[[slice, LeafStatistics], bool],
    ) -> TrainingDataMismatchError:
        spec = self.spec
        count_index = _find_first_difference(counts_match, leaves, leaf_stats)
        weight_index = _find_first_difference(weights_match, leaves, leaf_stats)
        tree_index, _ = self.locate_leaf(leaves.start + min(count_index, weight_index))
        start, stop = self.leaf_assignments.leaf_starts[tree_index : tree_index + 2] - leaves.start
        if count_index < stop:
            quantity, index = Quantity.ROW_COUNT, count_index
            stored, recomputed = spec.leaf_counts, leaf_stats.counts
        else:
            is_hessian = spec.leaf_weights_are_hessians and not spec.loss.has_constant_weights
            quantity, index = Quantity.HESSIAN if is_hessian else Quantity.WEIGHT, weight_index
            stored = spec.leaf_weights
            recomputed = (
                leaf_stats.sum_hessians
                if spec.leaf_weights_are_hessians
                else leaf_stats.sum_weights
            )
        assert stored is not None
        stored, recomputed = stored[leaves][start:stop], recomputed[start:stop]
        sums = float(stored.sum()), float(recomputed.sum())
        tolerance = 0 if quantity is Quantity.ROW_COUNT else 10 * spec.gradient_rtol
        tree_sums = None if np.isclose(*sums, tolerance, 0) else sums
        leaf_index = int(index - start)
        return self._make_leaf_error(
            quantity, tree_index, leaf_index, stored[leaf_index], recomputed[leaf_index], tree_sums
        )

    def make_leaf_value_error(
        self, leaf_estimate: LeafEstimate, values_match: Callable[[slice, LeafEstimate], bool]
    ) -> TrainingDataMismatchError:
        stored_values = self.spec.leaf_values
        index = _find_first_difference(values_match, slice(0, len(stored_values)), leaf_estimate)
        tree_index, leaf_index = self.locate_leaf(index)
        return self._make_leaf_error(
            Quantity.VALUE,
            tree_index,
            leaf_index,
            stored_values[index],
            leaf_estimate.values[index],
        )

    def make_baseline_error(
        self, y: Float64Array, weights: Float64Array
    ) -> TrainingDataMismatchError:
        spec = self.spec
        stored = spec.loss.link.apply_inverse_link(spec.baseline[:, None])[:, 0]
        recomputed = y @ weights
        output_index = np.abs(stored - recomputed).argmax()
        description = "the model's baseline prediction is {}, but y_train gives {}".format(
            *format_value_pair(stored[output_index], recomputed[output_index])
        )
        causes = [WRONG_LABELS_CAUSE, *self._list_unverified_arguments(), *spec.list_causes(None)]
        return make_mismatch_error(description, causes)

    def locate_leaf(self, index: int) -> tuple[int, int]:
        """Convert an ensemble-wide leaf index to (tree index, leaf index within the tree)."""
        tree_index = int(self.leaf_assignments.leaf_starts.searchsorted(index, side="right")) - 1
        return tree_index, index - int(self.leaf_assignments.leaf_starts[tree_index])

    def _make_leaf_error(
        self,
        quantity: Quantity,
        tree_index: int,
        leaf_index: int,
        stored: float,
        recomputed: float,
        tree_sums: tuple[float, float] | None = None,
    ) -> TrainingDataMismatchError:
        spec, y, weights = self.spec, self.training_data.y, self.spec.baseline_weights
        is_sampled = bool(spec.mask_generator_factories) and quantity is not Quantity.VALUE
        mismatch = LeafMismatch(
            quantity=quantity,
            tree=tree_index,
            leaf=leaf_index,
            stored=stored,
            recomputed=recomputed,
            tree_sums=tree_sums,
            is_late=bool(tree_index >= self.leaf_assignments.round_starts[1]),
            counts_match=spec.leaf_counts is not None and quantity is not Quantity.ROW_COUNT,
            start_matches=y is not None
            and weights is not None
            and matches_baseline(spec, y, weights),
            sampling_parameter=spec.sampling_parameter if is_sampled else None,
            labels_select_rows=spec.labels_select_rows,
        )
        causes = [*self._list_argument_causes(mismatch), *spec.list_causes(mismatch)]
        return make_mismatch_error(mismatch, causes)

    def _list_unverified_arguments(self) -> Iterator[Cause]:
        """Yield the causes that the stored leaf counts and leaf weights have not excluded."""
        if self.spec.leaf_weights is None:
            yield WRONG_WEIGHTS_CAUSE
            if self.spec.leaf_counts is None:
                yield from (WRONG_ROWS_CAUSE, TARGET_ENCODER_CAUSE)

    def _list_argument_causes(self, mismatch: LeafMismatch) -> Iterator[Cause]:
        spec, training_data = self.spec, self.training_data
        causes = iter_data_causes(
            mismatch,
            has_classes=training_data.has_classes,
            weights_select_rows=spec.weights_select_rows,
        )
        if mismatch.quantity is Quantity.VALUE:
            # The first round uses every label, unless it samples rows or clips residuals.
            uses_all_labels = not (
                spec.mask_generator_factories or isinstance(spec.loss, PinballLoss | HuberLoss)
            )
            for cause in (*causes, *self._list_unverified_arguments()):
                yield cause.mark_as_unlikely(mismatch.is_late and uses_all_labels)
            return
        yield from causes
        if mismatch.sampling_parameter is not None and not mismatch.counts_match:
            yield Cause(
                f"{mismatch.sampling_parameter} or the seed changed during or after training",
                f"refit with a constant {mismatch.sampling_parameter} and seed",
            ).mark_as_unlikely(not mismatch.is_late)
