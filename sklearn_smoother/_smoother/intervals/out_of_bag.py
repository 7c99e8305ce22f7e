"""Calibrate a forest on the out-of-bag predictions of its training rows."""

from dataclasses import replace

import numpy as np

from ..._native.layout import Array, Float64Array, Int32Array
from ..._utils.errors import UnsupportedModelError
from ..._utils.parallel import ExecutionContext
from ..metrics import has_out_of_bag_rows
from ..state import SmootherState
from .cross_fitting import CrossFitResult, cross_fit_forest
from .difficulty_features import DifficultyFeatureState, compute_difficulty_features
from .pipeline_steps import check_no_step_uses_labels
from .scale_model import ErrorScaleModel, compute_conformity_scores, predict_error_scales

# Tail probabilities whose quantiles are averaged, because a single quantile is noisy.
_TAIL_LEVELS = np.linspace(0.03, 0.15, 13)
_MIN_ROWS = 100
_MAX_LEAF_MATRIX_SIZE = 2**21
_MIN_CORRECTION_FACTOR = 0.7


def cross_fit_for_calibration(state: SmootherState, groups: Array | None) -> CrossFitResult:
    if not has_out_of_bag_rows(state):
        raise UnsupportedModelError(
            "calibrate() without X and y requires a forest with bootstrap=True, but this "
            f"{type(state.model).__name__} has no out-of-bag rows. Pass held-out rows: "
            "smoother.calibrate(X_held_out, y_held_out)."
        )
    check_no_step_uses_labels(state)
    return cross_fit_forest(state, groups)


def estimate_oob_correction(
    cross_fit_result: CrossFitResult,
    feature_state: DifficultyFeatureState,
    scale_model: ErrorScaleModel,
    context: ExecutionContext,
) -> Float64Array:
    """Estimate the ratio of full-forest to out-of-bag scores, for the lower and upper tail.

    A query is predicted by all trees, but a training row by only about a third of them, which adds
    variance proportional to 1 / n_trees. Measure how halving the number of trees changes the tail
    quantiles of the scores, and extrapolate to the full forest.
    """
    (state, _, rows, _), weights = cross_fit_result.folds[0], cross_fit_result.weights
    operator, rows = state.operator, rows[weights[rows] > 0]
    if len(rows) < _MIN_ROWS:
        return np.ones(2)
    labels = state.require_targets("calibrate").values[:, 0]
    oob_query = operator.make_training_query(oob=True)
    n_trees = len(operator.prepare_queries(oob_query[:1], context))
    rows = np.random.default_rng(0).permutation(rows)
    rows = np.sort(rows[: max(_MAX_LEAF_MATRIX_SIZE // n_trees, 20 * _MIN_ROWS)])
    # `leaves` is -1 where the row is in-bag for the tree.
    leaves = operator.prepare_queries(oob_query[rows], context)
    even_tree_mask = np.arange(n_trees)[:, None] % 2 == 0
    half_forest_leaves = [
        np.where(even_tree_mask, leaves, -1),
        np.where(even_tree_mask, -1, leaves),
    ]
    both_halves_mask = np.all(
        [(half_leaves >= 0).any(axis=0) for half_leaves in half_forest_leaves], axis=0
    )
    if np.count_nonzero(both_halves_mask) < _MIN_ROWS:
        return np.ones(2)
    rows = rows[both_halves_mask]

    def compute_tail_statistics(leaf_matrix: Int32Array) -> Float64Array:
        """Return the magnitudes of both tail quantiles, and the mean inverse tree count."""
        leaf_matrix = np.ascontiguousarray(leaf_matrix[:, both_halves_mask])
        predictions, features = compute_difficulty_features(
            state, feature_state, replace(oob_query[rows], leaves=leaf_matrix), context
        )
        errors = (labels[rows] - predictions) / feature_state["unit"]
        scores = compute_conformity_scores(errors, predict_error_scales(scale_model, features))
        tail_quantiles = [
            np.quantile(
                signed_scores, 1 - _TAIL_LEVELS, weights=weights[rows], method="inverted_cdf"
            ).mean()
            for signed_scores in (-scores, scores)
        ]
        mean_inverse_tree_count = np.average(
            1 / (leaf_matrix >= 0).sum(axis=0), weights=weights[rows]
        )
        return np.array([*tail_quantiles, mean_inverse_tree_count])

    full_statistics = compute_tail_statistics(leaves)
    half_statistics = np.mean(
        [compute_tail_statistics(half_leaves) for half_leaves in half_forest_leaves], axis=0
    )
    tail_ratios = np.divide(
        half_statistics[:2], full_statistics[:2], out=np.ones(2), where=full_statistics[:2] > 0
    ).clip(min=1)
    exponent = (full_statistics[2] - 1 / n_trees) / (half_statistics[2] - full_statistics[2])
    factors: Float64Array = (tail_ratios**-exponent).clip(min=_MIN_CORRECTION_FACTOR)
    return factors
