"""Recover the parameters that an XGBoost model file omits from the stored leaf values."""

from dataclasses import replace

import numpy as np

from ..._native.layout import BoolArray, Float64Array
from ..boosting.model_spec import FLOAT32_RELATIVE_TOLERANCE, LeafStatistics
from ..boosting.newton import NewtonLeafEstimator
from .trees import XGBoostNodes

# Minimum number of leaves in the fit. With barely more equations than unknowns, any labels match.
_MIN_LEAF_COUNT = 5


def _matches_leaf_values(
    leaf_estimator: NewtonLeafEstimator, leaf_stats: LeafStatistics, stored_values: Float64Array
) -> bool:
    estimate = leaf_estimator.estimate_leaves(slice(0, len(stored_values)), leaf_stats, None)
    absolute_errors = np.abs(estimate.values - stored_values)
    return bool(
        (
            absolute_errors
            <= estimate.tolerances + 4 * FLOAT32_RELATIVE_TOLERANCE * np.abs(stored_values) + 1e-37
        ).all()
    )


def _fit_leaf_params(
    leaf_estimator: NewtonLeafEstimator,
    leaf_stats: LeafStatistics,
    stored_values: Float64Array,
    leaf_mask: BoolArray,
    fit_l1: bool,
) -> NewtonLeafEstimator:
    """Fit the learning rate, the L2 penalty and, if `fit_l1`, the L1 penalty by least squares.

    Each leaf in `leaf_mask` gives the equation `value * (H + l2) = rate * (G - l1 * sign(G))`,
    where G and H are its gradient and hessian sums.
    """
    gradient_sums, leaf_values = leaf_stats.sum_gradients[leaf_mask], stored_values[leaf_mask]
    design_matrix = np.column_stack([gradient_sums, -leaf_values, -np.sign(gradient_sums)])[
        :, : 2 + fit_l1
    ]
    error_bounds = (
        leaf_stats.gradient_tolerances[leaf_mask]
        + np.abs(leaf_values) * leaf_stats.hessian_tolerances[leaf_mask]
    )
    weighted_design = design_matrix / error_bounds[:, None]
    weighted_targets = leaf_values * leaf_stats.sum_hessians[leaf_mask] / error_bounds
    column_norms = np.linalg.norm(weighted_design, axis=0) + np.finfo(np.float64).tiny
    # Leaves of equal weight determine only rate / (H + l2). Every solution then gives the same S.
    learning_rate, l2_penalty, *l1_terms = (
        np.linalg.lstsq(
            weighted_design / column_norms, weighted_targets, FLOAT32_RELATIVE_TOLERANCE
        )[0]
        / column_norms
    )
    return replace(
        leaf_estimator,
        learning_rates=np.where(
            leaf_estimator.learning_rates > 0, max(float(learning_rate), 0.0), 0.0
        ),
        l2_penalties=np.full(len(stored_values), l2_penalty),
        l1_penalty=max(sum(l1_terms) / learning_rate, 0) if learning_rate > 0 else 0,
    )


def _matches_split_gains(
    leaf_estimator: NewtonLeafEstimator, leaf_stats: LeafStatistics, nodes: XGBoostNodes
) -> bool:
    """Return whether the recomputed total split gain matches the stored `loss_changes`.

    The split gains determine the scale of the labels, which one round's leaf values do not.
    """
    if leaf_estimator.max_delta_step < np.inf or leaf_estimator.constraints is not None:
        return False

    def compute_structure_score(sums: Float64Array, hessian_sums: Float64Array) -> float:
        thresholded_sums = np.maximum(np.abs(sums) - leaf_estimator.l1_penalty, 0)
        return float(
            (
                thresholded_sums**2
                / np.maximum(hessian_sums + leaf_estimator.l2_penalties[0], 1e-300)
            ).sum()
        )

    sums = leaf_stats.sum_gradients, leaf_stats.sum_hessians
    leaf_score = compute_structure_score(*sums)
    recomputed_gain = leaf_score - compute_structure_score(
        *(np.add.reduceat(leaf_sums, nodes.leaf_starts[:-1]) for leaf_sums in sums)
    )
    stored_gain = nodes.get_field("loss_changes", np.float64)[nodes.is_split].sum()
    return bool(abs(recomputed_gain - stored_gain) <= 3e-5 * leaf_score)


def recover_leaf_estimator(
    leaf_estimator: NewtonLeafEstimator,
    nodes: XGBoostNodes,
    n_rounds: int,
    leaf_stats: LeafStatistics,
) -> NewtonLeafEstimator | None:
    """Return an estimator that reproduces all leaf values, or None if the fit finds none.

    The learning rate, the L1 and L2 penalties and `max_delta_step` are fitted to the leaves.
    """
    stored_values = nodes.split_conditions[nodes.is_leaf].astype(np.float64)
    max_abs_value = np.abs(stored_values).max()
    is_informative = (stored_values != 0) & (leaf_stats.sum_weights > 0)
    may_be_clipped = np.abs(stored_values) >= max_abs_value * (1 - FLOAT32_RELATIVE_TOLERANCE)
    for has_max_delta_step, fit_l1 in ((False, False), (False, True), (True, False), (True, True)):
        leaf_mask = is_informative & ~may_be_clipped if has_max_delta_step else is_informative
        if leaf_mask.sum() < _MIN_LEAF_COUNT + has_max_delta_step + fit_l1:
            continue
        candidate_estimator = _fit_leaf_params(
            replace(leaf_estimator, max_delta_step=np.inf),
            leaf_stats,
            stored_values,
            leaf_mask,
            fit_l1,
        )
        if has_max_delta_step and candidate_estimator.learning_rates.any():
            candidate_estimator = replace(
                candidate_estimator,
                max_delta_step=max_abs_value / candidate_estimator.learning_rates.max(),
            )
        if _matches_leaf_values(candidate_estimator, leaf_stats, stored_values) and (
            n_rounds > 1 or _matches_split_gains(candidate_estimator, leaf_stats, nodes)
        ):
            return candidate_estimator
    return None
