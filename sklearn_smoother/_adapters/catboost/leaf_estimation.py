"""CatBoost's leaf estimation with several iterations, gradient steps or a multiclass hessian."""

from dataclasses import dataclass

import numpy as np

from ..._core.boosting.links import MultinomialLogitLink, compute_exp
from ..._core.boosting.losses import (
    BaseLoss,
    BinomialLoss,
    CenteredTargets,
    HuberLoss,
    MultinomialLoss,
    RoundLeafGetter,
    TweedieLoss,
    scale_coefficients,
)
from ..._core.predictors.base import compute_offsets
from ..._native import catboost_leaf_estimation
from ..._native.layout import Array, BoolArray, Float64Array
from ..boosting.model_spec import LeafEstimate, LeafEstimator, LeafStatistics, TreeContext

# The backtracking search may evaluate about as many step sequences as this many iterations allow.
MAX_SEARCH_ITERATIONS = 20
# Scales down the tolerances of `LeafStatistics`, which assume float32, as CatBoost uses float64.
_ERROR_BOUND_FACTOR = 0.02
# Relative tolerances for the gradient and hessian sums that `SoftmaxLeafEstimator` computes.
_RELATIVE_TOLERANCE = 2e-8
_SUM_ROUNDING_ERROR = 1e-14
# Replaces a gradient sum of 0, so that leaf value / gradient sum evaluates to its limit.
_MIN_GRADIENT_SUM = 1e-150

# For raw predictions in a bin of width _BIN_WIDTH, an 8-node quadrature approximates a sum of
# probabilities to within _QUADRATURE_ERROR. _MOMENTS_TO_WEIGHTS maps the first 8 moments of the
# raw predictions to the quadrature weights.
_BIN_WIDTH, _QUADRATURE_ERROR = 0.5, 5e-11
_QUADRATURE_NODES = np.polynomial.chebyshev.chebpts1(8) / 2
_MOMENTS_TO_WEIGHTS = np.linalg.inv(np.vander(_QUADRATURE_NODES, increasing=True))


def _group_by_leaf(
    leaf_indices: Array, n_leaves: int, weights: Float64Array, *columns: Float64Array
) -> tuple[Array, ...]:
    order = leaf_indices.argsort(kind="stable")
    leaf_starts = compute_offsets(np.bincount(leaf_indices, minlength=n_leaves))
    return (
        leaf_starts,
        weights.take(order),
        np.column_stack([column.take(order) for column in columns]),
    )


def _make_logistic_objective(
    tree_context: TreeContext, raw_predictions: Float64Array
) -> catboost_leaf_estimation.LeafObjective:
    leaf_indices = tree_context.leaves
    weights = tree_context.training_data.weights
    n_leaves = len(tree_context.stored_values)
    scaled_predictions = raw_predictions / _BIN_WIDTH
    min_scaled_prediction = scaled_predictions.min()
    n_bins = scaled_predictions.max() - min_scaled_prediction + 1
    if n_leaves * n_bins * len(_QUADRATURE_NODES) < 2 * len(raw_predictions):
        # Replace the rows with fewer quadrature nodes, so that all iterations need one row pass.
        moments = np.zeros((n_leaves, int(n_bins), len(_QUADRATURE_NODES)))
        catboost_leaf_estimation.add_moments(
            leaf_indices.astype(np.int32),
            scaled_predictions,
            weights,
            min_scaled_prediction,
            moments,
        )
        leaf_indices, bin_indices = moments[:, :, 0].nonzero()
        weights = np.einsum(
            "ck,kp->cp", moments[leaf_indices, bin_indices], _MOMENTS_TO_WEIGHTS
        ).ravel()
        raw_predictions = (
            _BIN_WIDTH
            * (min_scaled_prediction + 0.5 + bin_indices[:, None] + _QUADRATURE_NODES).ravel()
        )
        leaf_indices = leaf_indices.repeat(len(_QUADRATURE_NODES))
    odds = compute_exp(raw_predictions)
    return catboost_leaf_estimation.LogisticObjective(
        *_group_by_leaf(leaf_indices, n_leaves, weights, 1 / (1 + odds), odds / (1 + odds))
    )


@dataclass
class LeafIterationParams:
    """Leaf iteration settings. `learning_rates` has one entry per leaf, 0 for dropped leaves."""

    learning_rates: Float64Array
    l2_penalty: float
    n_iterations: int
    is_newton: bool
    uses_backtracking: bool
    # The denominator of a gradient step is `weight_factor * weight_sum + l2_penalty`.
    weight_factor: float = 1.0

    def compute_denominators(
        self, weight_sums: Float64Array, hessian_sums: Float64Array
    ) -> Float64Array:
        return (
            hessian_sums if self.is_newton else self.weight_factor * weight_sums
        ) + self.l2_penalty

    def run_iterations(
        self,
        leaf_objective: catboost_leaf_estimation.LeafObjective,
        gradient_sums: Float64Array,
        weight_sums: Float64Array,
        target_steps: Float64Array,
        tolerance: Float64Array,
        active_mask: BoolArray,
    ) -> Float64Array:
        """Return the sum of the steps of all iterations, of shape (n_leaves, n_outputs).

        With backtracking, search for the step halvings that reproduce `target_steps`.
        """
        leaf_objective.set_leaf_statistics(
            -gradient_sums, self.weight_factor * weight_sums, self.l2_penalty, self.is_newton
        )
        max_evaluations = (
            2 ** (MAX_SEARCH_ITERATIONS + 1)
            if self.uses_backtracking and self.n_iterations > 1
            else 0
        )
        step_sums = np.zeros(target_steps.shape)
        leaf_indices = np.flatnonzero(active_mask).astype(np.int64)
        if len(leaf_indices) and not catboost_leaf_estimation.estimate_leaf_values(
            leaf_objective,
            target_steps,
            tolerance,
            leaf_indices,
            self.n_iterations,
            max_evaluations,
            step_sums,
        ):
            # Verification will fail, so skip the backtracking search for later trees.
            self.uses_backtracking = False
        return step_sums


def _divide_or_zero(numerators: Float64Array, denominators: Float64Array) -> Float64Array:
    shape = np.broadcast_shapes(numerators.shape, denominators.shape)
    ratios: Float64Array = np.divide(
        numerators, denominators, out=np.zeros(shape), where=denominators != 0
    )
    return ratios


@dataclass(frozen=True)
class IterativeLeafEstimator(LeafEstimator):
    """Runs several steps per leaf. A leaf's coefficient is its value / initial gradient sum."""

    iteration_params: LeafIterationParams
    loss: BaseLoss
    requires_samples = True

    def _make_leaf_objective(
        self, leaf_stats: LeafStatistics, tree_context: TreeContext
    ) -> catboost_leaf_estimation.LeafObjective:
        raw_predictions = tree_context.raw_predictions[
            tree_context.tree_index % len(tree_context.raw_predictions)
        ]
        if isinstance(self.loss, BinomialLoss):
            return _make_logistic_objective(tree_context, raw_predictions)
        if isinstance(self.loss, TweedieLoss):
            return catboost_leaf_estimation.TweedieObjective(
                leaf_stats.sum_hessians.copy(), self.loss.power
            )
        if isinstance(self.loss, HuberLoss):
            breakpoints = (
                tree_context.y[0] - raw_predictions + sign * self.loss.delta for sign in (-1, 1)
            )
            weights = tree_context.training_data.weights
            return catboost_leaf_estimation.HuberObjective(
                *_group_by_leaf(
                    tree_context.leaves, len(tree_context.stored_values), weights, *breakpoints
                )
            )
        return catboost_leaf_estimation.LeafObjective()

    def estimate_leaves(
        self, leaves: slice, leaf_stats: LeafStatistics, tree_context: TreeContext | None
    ) -> LeafEstimate:
        assert tree_context is not None
        iteration_params = self.iteration_params
        learning_rates = self.iteration_params.learning_rates[leaves]
        gradient_sums = np.where(
            np.abs(leaf_stats.sum_gradients) < _MIN_GRADIENT_SUM,
            _MIN_GRADIENT_SUM,
            leaf_stats.sum_gradients,
        )
        error_bounds = _divide_or_zero(
            leaf_stats.gradient_tolerances,
            iteration_params.compute_denominators(leaf_stats.sum_weights, leaf_stats.sum_hessians),
        )
        error_bounds *= _ERROR_BOUND_FACTOR * iteration_params.n_iterations
        target_steps = _divide_or_zero(tree_context.stored_values, learning_rates)
        if isinstance(self.loss, BinomialLoss):
            # The hessian sum at the last step can be much smaller than at the first step.
            min_denominators = iteration_params.compute_denominators(
                leaf_stats.sum_weights, leaf_stats.sum_hessians * np.exp(-np.abs(target_steps))
            )
            error_bounds += _divide_or_zero(
                _QUADRATURE_ERROR * np.abs(gradient_sums), min_denominators
            )
        steps = iteration_params.run_iterations(
            self._make_leaf_objective(leaf_stats, tree_context),
            gradient_sums[:, None],
            leaf_stats.sum_weights,
            target_steps[:, None],
            (error_bounds + _divide_or_zero(tree_context.tolerances, np.abs(learning_rates)))[
                :, None
            ],
            (learning_rates != 0) & (leaf_stats.sum_weights > 0),
        )
        leaf_values = learning_rates * steps[:, 0]
        return LeafEstimate(
            leaf_values,
            np.abs(learning_rates) * error_bounds,
            (leaf_values / gradient_sums)[:, None],
        )


@dataclass(frozen=True, eq=False)
class _FullHessianMultinomialLoss(MultinomialLoss):
    """One round of `SoftmaxLeafEstimator`. The arrays are of shape (n_classes, n_leaves)."""

    steps: Float64Array | None = None
    # The part of a leaf's step that the first-order terms omit, per unit of a row's hessian.
    remainders: Float64Array | None = None

    def linearize_gradient(
        self,
        targets: CenteredTargets,
        raw_predictions: Float64Array,
        get_round_leaves: RoundLeafGetter,
        label_coefficients: Float64Array,
        prediction_coefficients: Float64Array,
    ) -> None:
        assert self.steps is not None
        probabilities = self.link.apply_inverse_link(raw_predictions)
        leaf_indices = get_round_leaves(0)
        np.multiply(probabilities, 1 - probabilities, out=prediction_coefficients)
        np.add(
            targets.y - probabilities,
            _compute_cross_class_terms(probabilities, self.steps, leaf_indices),
            out=label_coefficients,
        )
        if self.remainders is not None:
            label_coefficients += prediction_coefficients * self.remainders.take(
                leaf_indices, axis=1
            )
        scale_coefficients(targets, raw_predictions, label_coefficients, prediction_coefficients)


def _compute_cross_class_terms(
    probabilities: Float64Array, steps: Float64Array, leaf_indices: Array
) -> Float64Array:
    """Return the first-order change in each negative gradient from the other classes' steps."""
    weighted_steps = probabilities * steps.take(leaf_indices, axis=1)
    gradient_changes: Float64Array = probabilities * (weighted_steps.sum(axis=0) - weighted_steps)
    return gradient_changes


class SoftmaxLeafEstimator(LeafEstimator):
    """Updates all classes of a leaf jointly, using the full hessian.

    Each class has the leaf coefficient of an independent single step. The contributions of the
    other classes and of later iterations are linearized into the rows' negative gradients.
    """

    requires_samples = True

    def __init__(self, iteration_params: LeafIterationParams, stored_values: Float64Array) -> None:
        self._iteration_params, self._stored_values = iteration_params, stored_values
        # The current round's estimate for each class.
        self._round_estimates: list[LeafEstimate] = []

    def estimate_leaves(
        self, leaves: slice, leaf_stats: LeafStatistics, tree_context: TreeContext | None
    ) -> LeafEstimate:
        assert tree_context is not None
        class_index = tree_context.tree_index % len(tree_context.raw_predictions)
        if not class_index:
            self._round_estimates = self._estimate_round(leaves, leaf_stats, tree_context)
        return self._round_estimates[class_index]

    def _estimate_round(
        self, leaf_slice: slice, leaf_stats: LeafStatistics, tree_context: TreeContext
    ) -> list[LeafEstimate]:
        iteration_params, weights = self._iteration_params, tree_context.training_data.weights
        learning_rates = iteration_params.learning_rates[leaf_slice]
        n_classes, n_leaves = len(tree_context.raw_predictions), len(learning_rates)

        def sum_by_leaf(terms: Float64Array) -> Float64Array:
            return np.array(
                [
                    np.bincount(tree_context.leaves, weights * class_terms, n_leaves)
                    for class_terms in terms
                ]
            )

        probabilities = MultinomialLogitLink().apply_inverse_link(tree_context.raw_predictions)
        gradient_sums = sum_by_leaf(tree_context.y - probabilities)
        hessian_sums = sum_by_leaf(probabilities * (1 - probabilities))
        denominators = np.broadcast_to(
            iteration_params.compute_denominators(leaf_stats.sum_weights, hessian_sums),
            gradient_sums.shape,
        )
        stored_values = self._stored_values[leaf_slice.start :][: n_classes * n_leaves].reshape(
            n_classes, n_leaves
        )
        target_steps = _divide_or_zero(stored_values, learning_rates)
        tolerance = _RELATIVE_TOLERANCE * (
            _divide_or_zero(leaf_stats.sum_weights, denominators) + np.abs(target_steps).max(axis=0)
        )
        # The hessian sum at the last step can be much smaller than at the first step.
        min_denominators = iteration_params.compute_denominators(
            leaf_stats.sum_weights, hessian_sums * np.exp(-np.ptp(target_steps, axis=0))
        )
        tolerance += _divide_or_zero(_SUM_ROUNDING_ERROR * leaf_stats.sum_weights, min_denominators)
        tolerance *= iteration_params.n_iterations
        steps = iteration_params.run_iterations(
            catboost_leaf_estimation.SoftmaxObjective(
                *_group_by_leaf(tree_context.leaves, n_leaves, weights, *probabilities)
            ),
            gradient_sums.T.copy(),
            leaf_stats.sum_weights,
            target_steps.T.copy(),
            tolerance.T.copy(),
            (learning_rates != 0) & (leaf_stats.sum_weights > 0),
        ).T.copy()
        cross_class_steps, remainders = steps * iteration_params.is_newton, None
        if iteration_params.n_iterations > 1:
            first_order_sums = gradient_sums + sum_by_leaf(
                _compute_cross_class_terms(probabilities, cross_class_steps, tree_context.leaves)
            )
            remainders = _divide_or_zero(steps * denominators - first_order_sums, hessian_sums)
        loss = _FullHessianMultinomialLoss(steps=cross_class_steps, remainders=remainders)
        leaf_coefficients = _divide_or_zero(
            learning_rates * (leaf_stats.sum_weights > 0), denominators
        )
        return [
            LeafEstimate(
                learning_rates * steps[class_index],
                np.abs(learning_rates) * tolerance[class_index],
                leaf_coefficients[class_index, :, None],
                loss=loss,
            )
            for class_index in range(n_classes)
        ]
