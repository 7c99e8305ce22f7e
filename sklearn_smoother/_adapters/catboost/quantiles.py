"""CatBoost's quantile leaf values, which are shifted up or down by the loss parameter `delta`."""

from bisect import bisect
from dataclasses import dataclass, replace

import numpy as np

from ..._core.boosting.losses import CenteredTargets, PinballLoss, RoundLeafGetter
from ..._native.layout import BoolArray, Float64Array
from ..._utils.numerics import FLOAT64_EPSILON
from ..boosting.model_spec import (
    FLOAT32_RELATIVE_TOLERANCE,
    BoosterTrainingData,
    LeafEstimate,
    LeafStatistics,
    TreeContext,
)
from ..boosting.quantiles import (
    QuantileIndices,
    QuantileLeafEstimator,
    SortedResiduals,
    iter_quantile_baselines,
)
from .leaf_estimation import MAX_SEARCH_ITERATIONS

# Thresholds on delta / max(|y|). Up to the first, delta is ignored in all leaves. Up to the second,
# delta may be ignored in the leaves where `is_delta_representable` is False.
NEGLIGIBLE_RELATIVE_DELTA, MAX_IGNORED_RELATIVE_DELTA = 1e-7, 2e-6


def is_delta_representable(
    centered_labels: Float64Array, deltas: Float64Array | float
) -> BoolArray:
    """Return where `deltas` can be expressed as a multiple, below 1000, of `centered_labels`."""
    return 1000 * np.abs(centered_labels) > np.abs(deltas)


def select_catboost_quantile(sorted_residuals: SortedResiduals, quantile: float) -> QuantileIndices:
    """Select each leaf's inverted CDF quantile, with the target weight reduced by one epsilon."""
    target_weights = sorted_residuals.broadcast_to_rows(
        quantile * sorted_residuals.cumulative_weights[sorted_residuals.last_indices]
        - FLOAT64_EPSILON
    )
    quantile_indices = np.minimum(
        sorted_residuals.first_indices
        + sorted_residuals.count_per_leaf(sorted_residuals.cumulative_weights < target_weights),
        sorted_residuals.last_indices,
    )
    return QuantileIndices(quantile_indices, quantile_indices, np.zeros(len(quantile_indices)))


def list_step_multipliers(n_iterations: int, uses_backtracking: bool) -> tuple[float, ...]:
    """Return the possible total multiples of a repeated step, in ascending order.

    A step that backtracking halves k times consumes k + 1 iterations.
    """
    if not uses_backtracking:
        return (float(n_iterations),)
    iteration_costs = {0.0: 0}
    for n_halvings in range(1, min(n_iterations, MAX_SEARCH_ITERATIONS)):
        extended_costs = {
            fractional_step + 0.5**n_halvings: cost + n_halvings + 1
            for fractional_step, cost in iteration_costs.items()
        }
        max_cost = min(n_iterations, 2 * MAX_SEARCH_ITERATIONS)
        iteration_costs |= {
            fractional_step: cost
            for fractional_step, cost in extended_costs.items()
            if cost <= max_cost
        }
    multipliers = (
        n_full_steps + fractional_step
        for fractional_step, cost in iteration_costs.items()
        for n_full_steps in range(n_iterations - cost + 1)
    )
    return tuple(sorted(multipliers))


def _find_nearest_value(sorted_values: tuple[float, ...], value: float) -> float:
    index = bisect(sorted_values, value)
    return min(
        sorted_values[max(index - 1, 0) : index + 1], key=lambda candidate: abs(candidate - value)
    )


@dataclass(frozen=True, eq=False)
class CatBoostPinballLoss(PinballLoss):
    """One round's loss, in which the coefficient of a leaf's quantile label includes its delta."""

    leaf_deltas: Float64Array | None = None
    has_constant_weights = False

    def linearize_gradient(
        self,
        targets: CenteredTargets,
        raw_predictions: Float64Array,
        get_round_leaves: RoundLeafGetter,
        label_coefficients: Float64Array,
        prediction_coefficients: Float64Array,
    ) -> None:
        assert self.leaf_deltas is not None
        deltas = self.leaf_deltas.take(get_round_leaves(0))
        centered_labels = targets.y - targets.baseline
        prediction_coefficients[:] = label_coefficients[:] = 1
        np.divide(
            centered_labels + deltas,
            centered_labels,
            out=label_coefficients,
            where=is_delta_representable(centered_labels, deltas),
        )


@dataclass(frozen=True)
class CatBoostQuantileEstimator(QuantileLeafEstimator):
    """Computes CatBoost's quantile leaf values, which ignore the sample weights."""

    delta: float = 0.0
    loss: PinballLoss | None = None
    # Later iterations repeat the first step, so a tree's total step is one of these multiples.
    step_multipliers: tuple[float, ...] = (1.0,)

    def _select_step_multiplier(
        self, values: Float64Array, deltas: Float64Array, stored_values: Float64Array
    ) -> float:
        leaf_index = np.abs(stored_values).argmax()
        candidate_multipliers = {
            _find_nearest_value(
                self.step_multipliers, stored_values[leaf_index] / step if step else 0
            )
            for step in (
                values[leaf_index] - deltas[leaf_index],
                values[leaf_index] + deltas[leaf_index],
            )
        }
        return min(
            sorted(candidate_multipliers),
            key=lambda multiplier: np.abs(
                np.abs(stored_values - multiplier * values) - multiplier * np.abs(deltas)
            ).max(),
        )

    def get_row_weights(self, training_data: BoosterTrainingData) -> Float64Array:
        return np.ones(len(training_data.weights))

    def estimate_leaves(
        self, leaves: slice, leaf_stats: LeafStatistics, tree_context: TreeContext | None
    ) -> LeafEstimate:
        assert tree_context is not None
        # Infinite tolerances select the first candidate, which is verified after delta is added.
        quantile_estimate = super().estimate_leaves(
            leaves, leaf_stats, replace(tree_context, tolerances=tree_context.tolerances + np.inf)
        )
        learning_rates = self.learning_rates[leaves] * quantile_estimate.coefficients.any(axis=1)
        multiplier = self._select_step_multiplier(
            quantile_estimate.values, learning_rates * self.delta, tree_context.stored_values
        )
        values = multiplier * quantile_estimate.values
        learning_rates = multiplier * learning_rates
        loss = self.loss
        deltas = self.delta * np.sign((tree_context.stored_values - values) * learning_rates)
        values += learning_rates * deltas
        error_bounds = FLOAT32_RELATIVE_TOLERANCE * (
            np.abs(values) + np.abs(learning_rates) * self.delta
        )
        round_loss = (
            replace(loss, leaf_deltas=deltas) if isinstance(loss, CatBoostPinballLoss) else None
        )
        return LeafEstimate(
            values,
            error_bounds,
            multiplier * quantile_estimate.coefficients,
            None,
            quantile_estimate.sample_types,
            round_loss,
        )


def compute_quantile_baseline_weights(
    y: Float64Array, weights: Float64Array, quantile: float, delta: float, baseline: float
) -> Float64Array:
    """Return the row weights of the baseline quantile, corrected to include `delta`.

    The correction has minimum weighted norm and preserves the sum of the weights.
    """
    baseline_candidates = iter_quantile_baselines(
        y, weights, weights > 0, quantile, (select_catboost_quantile,)
    )
    quantile_value, baseline_weights = min(
        baseline_candidates, key=lambda candidate: abs(candidate[0] - baseline)
    )
    deviations = y - np.average(y, weights=weights)
    if sum_of_squares := (weights * deviations**2).sum():
        baseline_weights += (
            np.clip(baseline - quantile_value, -2 * delta, 2 * delta)
            * weights
            * deviations
            / sum_of_squares
        )
    return baseline_weights
