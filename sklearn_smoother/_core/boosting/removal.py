"""The first-order effect of dropping a training row, for a booster with a nonlinear link.

S divides each round's residual by the row's `label - baseline prediction`, which is near 0 for rows
outside a rare class. A weight times any other residual can therefore be arbitrarily large. The
passes in this module propagate the residual of each round instead.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from ..._native.layout import Float64Array
from ..._utils.parallel import ExecutionContext
from .base_operator import VerifiedBooster
from .passes import RecurrenceSolver
from .recurrence import WorkingWeights

# Limit on one row's effect on a leaf value or the baseline, in raw prediction units. A Newton step
# is unbounded as the hessian vanishes, and the linearized link is invalid over a longer step.
_MAX_STEP = 1.0


@dataclass(frozen=True, eq=False)
class _ClippedResidualWeights(WorkingWeights):
    """Working weights with the clipped weighted residuals as the label coefficients."""

    # The clipping bound per bucket. If None, the prediction coefficients replace the residuals.
    max_residuals: Float64Array | None = None

    def make_incremental_loss(self, n_rounds: int, backward: bool) -> None:
        return None

    def _linearize_round(
        self,
        round_index: int,
        raw_predictions: Float64Array,
        label_coefficients: Float64Array,
        prediction_coefficients: Float64Array,
    ) -> None:
        super()._linearize_round(
            round_index, raw_predictions, label_coefficients, prediction_coefficients
        )
        if self.max_residuals is None:
            label_coefficients[:] = prediction_coefficients
            return
        targets, link = self.targets, self.losses[round_index].link
        label_coefficients *= targets.y - link.apply_inverse_link(targets.baseline)
        label_coefficients -= prediction_coefficients * (raw_predictions - targets.baseline)
        assignments = self.assignments
        for tree in assignments.get_tree_range(slice(round_index, round_index + 1)):
            max_residuals = self.max_residuals[
                assignments.n_sample_types * assignments.leaf_starts[tree] :
            ].take(assignments.buckets[tree])
            residuals = label_coefficients[assignments.tree_outputs[tree]]
            np.clip(residuals, -max_residuals, max_residuals, out=residuals)


class RemovalEffectSolver:
    """Backpropagates gradients from the queries' raw predictions to the training rows."""

    def __init__(self, booster: VerifiedBooster) -> None:
        self._booster = booster
        self._label_scales = np.ones(booster.y.shape) if len(booster.y) > 1 else None

    def _make_solver(self, max_residuals: Float64Array | None) -> RecurrenceSolver:
        recurrence = self._booster.recurrence
        working_weights = _ClippedResidualWeights(
            **{
                field.name: getattr(recurrence.working_weights, field.name)
                for field in fields(WorkingWeights)
            },
            max_residuals=max_residuals,
        )
        return RecurrenceSolver(replace(recurrence, working_weights=working_weights))

    @cached_property
    def _solver(self) -> RecurrenceSolver:
        coefficient_sums = abs(self._booster.recurrence.leaf_coefficients).sum(axis=0)
        return self._make_solver(_MAX_STEP / np.maximum(coefficient_sums, 1e-300))

    @cached_property
    def _baseline_sensitivities(self) -> sparse.csr_array:
        """The decrease in each leaf value per unit of baseline, of shape (n_outputs, n_leaves)."""
        recurrence = self._booster.recurrence
        leaf_values = self._make_solver(None).run_forward_pass(
            np.ones((len(recurrence.row_weights), 1)), self._label_scales, ExecutionContext()
        )[:, 0]
        output_indices = recurrence.tree_outputs.repeat(np.diff(recurrence.leaf_starts))
        shape = recurrence.n_outputs, len(leaf_values)
        return sparse.csr_array(
            (leaf_values, (output_indices, np.arange(len(leaf_values)))), shape=shape
        )

    def propagate_gradients(
        self,
        leaf_gradients: Float64Array,
        output_gradients: Float64Array,
        context: ExecutionContext,
    ) -> Float64Array:
        """Return the change in up to `N_LANES` functions when each training row is removed.

        `leaf_gradients` and `output_gradients` are the functions' gradients with respect to the
        leaf values and the baseline. The result has shape (n_columns, n_train).
        """
        booster, link = self._booster, self._booster.loss.link
        tree_effects = np.empty((output_gradients.shape[1], booster.y.shape[1]))
        with self._solver.run_backward_pass(
            leaf_gradients, booster.recurrence.n_rounds, self._label_scales, context
        ) as label_weights:
            label_weights.read_rows(slice(0, len(tree_effects)), tree_effects)
        baseline_steps = booster.baseline_weights * (
            booster.y - link.apply_inverse_link(booster.baseline)
        )
        baseline_steps /= link.compute_secant_slopes(booster.baseline, booster.baseline)
        baseline_gradients = output_gradients - self._baseline_sensitivities @ leaf_gradients
        baseline_effects = np.einsum(
            "kc,ki->ci", baseline_gradients, baseline_steps.clip(-_MAX_STEP, _MAX_STEP)
        )
        return np.asarray(-tree_effects - baseline_effects)
