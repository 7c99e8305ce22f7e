"""Convert first-order effects of removing a training row to bounded prediction changes."""

from collections.abc import Iterator

import numpy as np

from ..._core.base import Query
from ..._core.boosting.passes import split_into_panels
from ..._native.layout import Float64Array
from ..._utils.numerics import FLOAT64_EPSILON, apply_soft_clip
from ..._utils.parallel import ExecutionContext
from ..state import SmootherState
from .target import ExplainedTarget, predict_targets

# Bound on a step in link space. Above about 37, 1 + exp(-step) rounds to 1 in float64, so that
# different steps would give equal changes.
_MAX_EXPONENT = 20


def _is_probability_output(state: SmootherState) -> bool:
    return state.operator.predicts_probability(
        ExplainedTarget.from_state(state).classes is not None
    )


def compute_link_changes(
    state: SmootherState,
    query: Query,
    target: int,
    weights: Float64Array,
    context: ExecutionContext,
) -> Float64Array:
    """Compute the first-order change in `weights.T @ predictions[:, target]` per removed row.

    The result has shape (weights.shape[1], n_train).
    """
    labels = ExplainedTarget.from_state(state).training_labels
    return state.operator.compute_removal_changes(query, labels, target, weights, context)


def iter_link_changes(state: SmootherState, query: Query, target: int) -> Iterator[Float64Array]:
    """Yield blocks of removal effects, of shape (n_block_queries, n_train), in model units."""
    # Use a serial context, because the caller already runs on a worker thread.
    context = ExecutionContext()
    query = state.operator.cache_query_leaves(query, context)
    for query_slice in split_into_panels(len(query)):
        query_block = query[query_slice]
        changes = compute_link_changes(
            state, query_block, target, np.eye(len(query_block)), context
        )
        yield apply_link_to_changes(
            state, predict_targets(state, query_block, context)[:, [target]], changes
        )


def apply_link_to_changes(
    state: SmootherState, y_pred: Float64Array, changes: Float64Array
) -> Float64Array:
    """Apply first-order `changes` in logit or log space, and return the changes in `y_pred`."""
    is_probability = _is_probability_output(state)
    slopes = np.maximum(y_pred * (1 - y_pred), 0) if is_probability else y_pred
    min_slope = FLOAT64_EPSILON if is_probability else 1e-300
    link_steps = apply_soft_clip(
        changes / np.maximum(slopes, min_slope), -_MAX_EXPONENT, _MAX_EXPONENT
    )
    prediction_changes: Float64Array = slopes * np.expm1(link_steps)
    if is_probability:
        prediction_changes /= np.maximum(1 - y_pred + y_pred * np.exp(link_steps), 1e-300)
    return prediction_changes


def convert_prediction_changes(
    state: SmootherState, y_pred: Float64Array, changes: Float64Array
) -> Float64Array:
    """Limit `changes` to the valid range of `y_pred`, and convert them to the units of y."""
    explained_target = ExplainedTarget.from_state(state)
    is_probability = _is_probability_output(state)
    # `y_pred` is S @ y, so rounding error can put it slightly outside the valid range.
    if is_probability or state.operator.has_nonlinear_link:
        changes = np.maximum(changes, np.minimum(-y_pred, 0))
    if is_probability:
        changes = np.minimum(changes, np.maximum(1 - y_pred, 0))
    if explained_target.transform is None:
        return changes
    if not explained_target.has_nonlinear_transform:
        return np.asarray(changes * explained_target.compute_slopes(explained_target.baselines)[0])
    # The inverse transform may be undefined or non-monotonic outside the range of the labels and
    # `y_pred`.
    low, high = explained_target.label_range
    changes = apply_soft_clip(changes, np.minimum(low - y_pred, 0), np.maximum(high - y_pred, 0))
    original_unit_changes = explained_target.to_original_units(
        y_pred + changes
    ) - explained_target.to_original_units(y_pred)
    return np.where(changes == 0, 0, original_unit_changes)
