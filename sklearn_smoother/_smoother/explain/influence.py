"""Estimate the change in validation loss from removing each training row."""

import numpy as np
from numpy.typing import ArrayLike

from ..._core.base import Query, TargetSummary
from ..._native.layout import Array, Float64Array
from ..._utils.dataframes import compute_if_lazy
from ..._utils.numerics import apply_soft_clip
from ..._utils.parallel import ExecutionContext
from ..._utils.types import MatrixLike
from ..evaluation import NamedSums, sum_blocks
from ..state import SmootherState
from .arguments import get_row_origins, normalize_query_weights, validate_query_labels
from .feature_rows import get_training_feature_rows
from .influence_result import Influence
from .target import ExplainedTarget, compute_residuals


def compute_influence(
    state: SmootherState,
    X: MatrixLike | None,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    progress: bool | None,
) -> Influence:
    query_arrays = {"y": validate_query_labels(y, state.require_targets("influence"))}
    if sample_weight is not None:
        query_arrays["sample_weight"] = normalize_query_weights(sample_weight, "sample_weight")
    influence_values = compute_if_lazy(
        sum_blocks(state, _sum_influence_terms, X, query_arrays, _compute_mean_influence, progress)
    )
    row_labels = (
        np.arange(len(influence_values)) if state.row_labels is None else state.row_labels.copy()
    )
    is_single_output = query_arrays["y"].shape[1] == 1
    labels = (
        ExplainedTarget.from_state(state).get_original_labels(slice(None)).copy()
        if is_single_output
        else None
    )
    training_rows, input_labels = get_training_feature_rows(state), state.get_input_row_labels()
    return Influence(
        influence_values,
        row_labels,
        labels,
        None,
        training_rows,
        get_row_origins(state),
        input_labels,
    )


def _sum_influence_terms(
    state: SmootherState,
    query: Query,
    context: ExecutionContext,
    y: Array,
    sample_weight: Float64Array | None = None,
) -> NamedSums:
    weights = np.ones(len(query)) if sample_weight is None else sample_weight
    influence_sums = np.zeros(state.operator.n_train)
    total_weight = weights.sum()
    n_outputs = y.shape[1]
    loss = 0.0
    if state.output_results is None:
        query = state.operator.cache_query_leaves(query, context)
    for output in range(n_outputs if total_weight else 0):
        output_state = state if n_outputs == 1 else state.select_target(None, output)
        output_query = (
            query
            if state.output_results is None or output_state is state
            else output_state.make_query(query.X_original)
        )
        loss_changes, output_loss = _compute_output_influence(
            output_state, output_query, y[:, output].copy(), weights / total_weight, context
        )
        loss_scale = _compute_loss_scale(output_state) * total_weight / n_outputs
        influence_sums += loss_changes * loss_scale
        loss += output_loss * loss_scale
    return {"values": influence_sums, "loss": np.array(loss), "weight": np.array(total_weight)}


def _compute_loss_scale(state: SmootherState) -> float:
    """Return the factor that converts the loss to the original units of y.

    The factor is the squared slope for squared error with an affine target transform, else 1.
    """
    explained_target = ExplainedTarget.from_state(state)
    is_rescalable = state.operator.has_squared_loss and not explained_target.has_nonlinear_transform
    return (
        explained_target.compute_slopes(explained_target.baselines)[0] ** 2
        if is_rescalable
        else 1.0
    )


def _compute_output_influence(
    state: SmootherState,
    query: Query,
    y_true: Array,
    normalized_weights: Float64Array,
    context: ExecutionContext,
) -> tuple[Float64Array, float]:
    """Return the first-order change in mean loss per removed training row, and the mean loss."""
    explained_target = ExplainedTarget.from_state(state)
    target_summary = TargetSummary(
        explained_target.training_labels,
        explained_target.baselines,
        compute_residuals(state, context),
    )
    return state.operator.compute_influence(
        query, y_true, normalized_weights, target_summary, context
    )


def _compute_mean_influence(
    state: SmootherState, sums: NamedSums, context: ExecutionContext
) -> Float64Array:
    # A first-order estimate underestimates a convex loss and can make it negative, so bound the
    # change below by -loss. If a label is outside the domain of the loss, the loss is NaN and
    # `apply_soft_clip` ignores the bound.
    return np.asarray(apply_soft_clip(sums["values"], -sums["loss"], np.inf) / sums["weight"])
