"""Numeric labels, predictions and residuals of the output that is being explained.

For a classifier, a *target* is a class index: labels of that class are encoded as 1, and all other
labels as 0. For a regressor, the only target is 0. Unless stated otherwise, values are in *model
units*, that is, after any target transform.
"""

from functools import cached_property

import numpy as np

from ..._core.base import Query
from ..._native.layout import Array, Float64Array
from ..._utils.parallel import ExecutionContext
from ..state import SmootherState

# With more classes than this, the remainder has two parts: the explained class and all others.
_MAX_REMAINDER_PARTS = 10
# Finite-difference step for a nonlinear transform, relative to the range of the labels.
_RELATIVE_STEP_SIZE = 1e-6


class ExplainedTarget:
    def __init__(self, state: SmootherState) -> None:
        self.training_labels = labels = state.require_targets("explain").select_output(None)
        self.values = labels.values[:, 0]
        self.classes = None if labels.classes is None else labels.classes[0]
        self.transform = None if labels.transforms is None else labels.transforms[0]
        self.has_nonlinear_transform = labels.has_nonlinear_transform
        weights = np.ones(len(self.values))
        if state.sample_weight is not None:
            weights *= state.sample_weight / state.sample_weight.max().astype(np.float64)
        # Weighted mean of the numeric labels for each target, of shape (n_targets,).
        self.baselines: Float64Array
        if self.classes is None:
            self.baselines = np.average(self.values, weights=weights, keepdims=True)
            self.label_range = self.values[weights > 0].min(), self.values[weights > 0].max()
            label_span = np.ptp(self.label_range) or 1
            self._step_size = (
                _RELATIVE_STEP_SIZE * label_span if self.has_nonlinear_transform else label_span
            )
        else:
            self.baselines = np.bincount(self.values, weights, len(self.classes)) / weights.sum()
        self.merges_other_classes = len(self.baselines) > _MAX_REMAINDER_PARTS
        self.part_names = self._make_part_names()

    @staticmethod
    def from_state(state: SmootherState) -> "ExplainedTarget":
        return state.get_or_compute("explained target", lambda: ExplainedTarget(state))

    def _make_part_names(self) -> tuple[str, ...]:
        if self.merges_other_classes:
            return "of other classes", "of this class"
        if self.classes is not None:
            return tuple(f"of class {name}" for name in self.classes)
        names = "with lower labels", "with higher labels"
        return (
            names
            if self.transform is None or self.compute_slopes(self.baselines)[0] > 0
            else names[::-1]
        )

    def get_part_indices(self, target: int) -> Array:
        """Return the index into `part_names` of each training row."""
        if self.classes is None:
            return np.asarray(self.values > self.baselines[0])
        return self.values == target if self.merges_other_classes else self.values

    @cached_property
    def two_bin_columns(self) -> tuple[Float64Array, Float64Array]:
        """The `bin_indices` and `labels` of `sum_two_bins`, for a regressor or two classes."""
        bin_indices = self.get_part_indices(1).astype(np.float64)
        labels = self.values if self.classes is None else np.ones(len(self.values))
        return bin_indices, np.ascontiguousarray(labels)

    def get_original_labels(self, row_indices: Array | slice) -> Array:
        """Return the labels of `row_indices` before class encoding or target transformation."""
        if self.classes is not None:
            return self.classes.take(self.values[row_indices])
        return (self.values if self.transform is None else self.transform.y_original)[row_indices]

    def get_numeric_labels(self, row_indices: Array | slice, targets: Array | int) -> Array:
        return (
            self.values[row_indices]
            if self.classes is None
            else self.values[row_indices] == targets
        )

    def compute_deviations(self, row_indices: Array | slice, targets: Array | int) -> Float64Array:
        """Return the numeric labels of `row_indices` minus the baselines of `targets`."""
        baselines = self.baselines[0 if self.classes is None else targets]
        return np.asarray(self.get_numeric_labels(row_indices, targets) - baselines)

    def to_original_units(self, values: Float64Array) -> Float64Array:
        return values if self.transform is None else self.transform.to_original_units(values)

    def compute_slopes(self, values: Float64Array) -> Float64Array:
        """Compute the derivative of `to_original_units` at `values` by central differences."""
        if self.transform is None:
            return np.ones(len(values))
        output_delta = self.to_original_units(values + self._step_size) - self.to_original_units(
            values - self._step_size
        )
        return np.asarray(output_delta / (2 * self._step_size))

    def compute_secant_slopes(self, predictions: Float64Array) -> Float64Array:
        """Compute the secant slope of `to_original_units` from the baseline to each prediction."""
        if self.transform is None:
            return np.ones(len(predictions))
        input_delta = predictions - self.baselines
        output_delta = self.to_original_units(predictions) - self.to_original_units(self.baselines)
        secant_slopes: Float64Array = np.divide(
            output_delta,
            input_delta,
            out=self.compute_slopes(predictions),
            where=np.abs(input_delta) > self._step_size,
        )
        return secant_slopes


def predict_targets(state: SmootherState, query: Query, context: ExecutionContext) -> Float64Array:
    """Return predictions in model units, of shape (n_queries, n_targets)."""
    return state.operator.predict_targets(
        query, ExplainedTarget.from_state(state).training_labels, context
    )


def compute_residuals(state: SmootherState, context: ExecutionContext) -> Float64Array | None:
    """Return the cached result of `state.operator.compute_training_residuals`."""
    labels = ExplainedTarget.from_state(state).training_labels
    return state.get_or_compute(
        "residuals", lambda: state.operator.compute_training_residuals(labels, context)
    )
