"""Compute difficulty features, which predict the error magnitude from a model's leaves and weights.

Features are on a log scale, with errors and distances divided by the typical absolute error. Every
model has two features: the distances from the prediction to the minimum and maximum label. A
boosting model adds three means over the query's leaves. Any other model adds the standard deviation
of the labels under the query's smoother weights.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypedDict

import numpy as np

from ..._core.base import BaseOperator, Query
from ..._core.forest.median import get_distribution_operator
from ..._core.predictors.base import split_rows_evenly
from ..._core.tree_ensemble import AdditiveTreeOperator
from ..._native import gather_scatter
from ..._native.layout import Array, Float64Array, Int32Array
from ..._utils.cost_model import TRAVERSAL_COST_NS
from ..._utils.parallel import ExecutionContext, split_range
from ..state import SmootherState
from .dependence import SampleDependence, find_dependence

# Offsets added before taking the logarithm, so that no feature implies an error scale of zero.
_DISTANCE_OFFSET = 0.3
_STD_OFFSET = 0.1
# Clip absolute errors at this multiple of `error_scale`, so that one outlier cannot dominate the
# mean of a leaf.
_MAX_SCALED_ERROR = 100.0
# Columns of `leaf_table`: the logarithms of each leaf's mean absolute held-out error, mean absolute
# training error and weighted number of training rows.
_HELD_OUT_ERROR_COLUMN, _TRAINING_ERROR_COLUMN, _COUNT_COLUMN = range(3)


class DifficultyFeatureState(TypedDict):
    """State needed to compute difficulty features. The keys are part of the pickle format."""

    # The error scale: the clipped mean absolute calibration error, in model units.
    unit: float
    # Minimum and maximum of the training labels that have positive weight, in model units.
    label_range: Float64Array
    # Per-leaf features of a boosting model, of shape (n_leaves, 3). None for other models.
    leaf_table: Float64Array | None


class CalibrationSet(NamedTuple):
    """Calibration errors, divided by `feature_state["unit"]`, and their difficulty features."""

    feature_state: DifficultyFeatureState
    errors: Float64Array
    weights: Float64Array
    features: Float64Array
    # Prior mean of the slope of the log error scale with respect to each feature.
    prior_slopes: Float64Array
    dependence: SampleDependence | None


def compute_difficulty_features(
    state: SmootherState,
    feature_state: DifficultyFeatureState,
    query: Query,
    context: ExecutionContext,
) -> tuple[Float64Array, Float64Array]:
    """Return predictions in model units, and features of shape (n_queries, n_features)."""
    booster = state.operator.get_additive_trees()
    if booster is not None and feature_state["leaf_table"] is not None:
        predictions, model_features = _gather_leaf_features(
            booster, feature_state["leaf_table"], query, context
        )
    else:
        predictions, label_stds = _compute_means_and_stds(state, query, context)
        model_features = _compute_std_feature(label_stds, feature_state)
    return predictions, _append_distance_features(model_features, predictions, feature_state)


def build_calibration_set(
    state: SmootherState,
    batches: Sequence[tuple[SmootherState, Query]],
    labels: Float64Array,
    weights: Float64Array,
    groups: Array | None,
    context: ExecutionContext,
) -> CalibrationSet:
    """Compute the errors and difficulty features of the calibration rows.

    Each entry of `batches` pairs a state with the query of consecutive rows that it predicts.
    `weights` must be positive.
    """
    operator, query, weights = state.operator, batches[0][1], weights / weights.mean()
    if (booster := operator.get_additive_trees()) is not None:
        predictions, label_stds = booster.predict_query(query, context)[:, 0], np.empty(0)
    else:
        moments = [_compute_means_and_stds(*batch, context) for batch in batches if len(batch[1])]
        predictions, label_stds = np.hstack(moments)
    errors, label_range = labels - predictions, _compute_label_range(state)
    dependence = find_dependence(operator, query, errors, weights, groups, context)
    error_scale = _estimate_error_scale(
        errors, weights, min_scale=1e-12 * np.abs(label_range).max()
    )
    feature_state: DifficultyFeatureState = {
        "unit": error_scale,
        "label_range": label_range,
        "leaf_table": None,
    }
    errors /= error_scale
    if booster is not None:
        feature_state["leaf_table"], model_features = _build_leaf_table(
            state, booster, error_scale, query, errors, weights, dependence, context
        )
        prior_slopes = [0.5, 0.5, 0.0]
    else:
        # With signed weights, the variance is a difference of two noisy fits, so its prior is 0.
        model_features = _compute_std_feature(label_stds, feature_state)
        prior_slopes = [0.0 if operator.has_signed_weights else 1.0]
    features = _append_distance_features(model_features, predictions, feature_state)
    return CalibrationSet(
        feature_state, errors, weights, features, np.array([*prior_slopes, 0, 0]), dependence
    )


def _compute_label_range(state: SmootherState) -> Float64Array:
    labels = state.require_targets("calibrate").values[:, 0]
    positive_weight_labels = (
        labels if state.sample_weight is None else labels[state.sample_weight > 0]
    )
    return np.array([positive_weight_labels.min(), positive_weight_labels.max()])


def _estimate_error_scale(errors: Float64Array, weights: Float64Array, min_scale: float) -> float:
    absolute_errors = np.abs(errors)
    clipped_errors = absolute_errors.clip(
        max=np.quantile(absolute_errors, 0.99, method="lower") or np.inf
    )
    return max(float(np.average(clipped_errors, weights=weights)), float(min_scale)) or 1.0


def _append_distance_features(
    model_features: Float64Array, predictions: Float64Array, feature_state: DifficultyFeatureState
) -> Float64Array:
    distances = (
        (predictions[:, None] - feature_state["label_range"]) * [1, -1] / feature_state["unit"]
    )
    return np.column_stack([model_features, np.log(distances.clip(min=0) + _DISTANCE_OFFSET)])


def _compute_std_feature(
    label_stds: Float64Array, feature_state: DifficultyFeatureState
) -> Float64Array:
    feature: Float64Array = np.log(label_stds / feature_state["unit"] + _STD_OFFSET)
    return feature


def _compute_means_and_stds(
    state: SmootherState, query: Query, context: ExecutionContext
) -> tuple[Float64Array, Float64Array]:
    def compute_label_powers() -> tuple[Float64Array, float]:
        labels = state.require_targets("calibrate").values[:, 0]
        min_label, max_label = _compute_label_range(state)
        # Center the labels to avoid cancellation in the variance when they have a large offset.
        label_span = (max_label - min_label) or 1.0
        clipped_labels = labels.clip(min_label, max_label)
        centered_labels = (clipped_labels - np.median(clipped_labels)) / label_span
        return np.column_stack([labels, centered_labels, centered_labels**2]), label_span

    def average_columns(operator: BaseOperator, columns: Float64Array) -> Float64Array:
        if not query.oob:
            return operator.matmat(query, columns, context)
        # The weights may come from a subset of a row's out-of-bag trees, so normalize by their sum.
        sums = operator.matmat(query, np.column_stack([columns, np.ones(len(columns))]), context)
        return sums[:, :-1] / np.where(sums[:, -1:] > 0, sums[:, -1:], 1)

    label_powers, label_span = state.get_or_compute("label powers", compute_label_powers)
    mean_operator = get_distribution_operator(state.operator)
    means, first_moments, second_moments = average_columns(mean_operator, label_powers).T
    if mean_operator is not state.operator:
        means = average_columns(state.operator, label_powers[:, :1].copy())[:, 0]
    return means, label_span * np.sqrt((second_moments - first_moments**2).clip(min=0))


def _gather_leaf_features(
    operator: AdditiveTreeOperator,
    leaf_table: Float64Array,
    query: Query,
    context: ExecutionContext,
) -> tuple[Float64Array, Float64Array]:
    """Return the predictions, and the mean of `leaf_table` over the leaves of each query.

    The cost per query is one traversal and one lookup per tree, independent of n_train.
    """
    predictions, feature_sums = np.empty(len(query)), np.zeros((len(query), leaf_table.shape[1]))

    def process_block(rows: slice) -> None:
        leaves = operator.prepare_queries(query[rows], context)
        predictions[rows] = operator.predict_from_leaves(leaves)[:, 0]
        gather_scatter.gather_leaf_values(leaves, 0, leaf_table, feature_sums[rows])

    cost_ns = len(query) * operator.leaf_predictor.n_trees * TRAVERSAL_COST_NS
    context.run_tasks(
        process_block,
        split_rows_evenly(len(query), operator.leaf_predictor.rows_per_block, context),
        cost_ns,
    )
    return predictions, feature_sums / max(operator.leaf_predictor.n_trees, 1)


def _iter_leaf_blocks(
    operator: AdditiveTreeOperator, query: Query, context: ExecutionContext
) -> Iterator[tuple[slice, Int32Array]]:
    blocks = split_range(len(query), operator.leaf_predictor.rows_per_block)
    for rows in context.track_progress(blocks, len(blocks), "rows"):
        yield rows, operator.prepare_queries(query[rows], context)


def _build_leaf_table(
    state: SmootherState,
    operator: AdditiveTreeOperator,
    error_scale: float,
    query: Query,
    errors: Float64Array,
    weights: Float64Array,
    dependence: SampleDependence | None,
    context: ExecutionContext,
) -> tuple[Float64Array, Float64Array]:
    """Return the `leaf_table` of a boosting model, and the leaf features of the held-out rows.

    The features of a held-out row exclude its error and the errors of the rest of its group.
    """
    labels = state.require_targets("calibrate").values[:, 0]
    row_weights = operator.row_weights / operator.row_weights[operator.row_weights > 0].mean()
    # Per-leaf sums of errors and of weights, initialized with one pseudo-row of scaled error 1.
    training_sums, held_out_sums = np.ones((2, operator.leaf_predictor.n_leaves, 2))
    for rows, leaves in _iter_leaf_blocks(operator, operator.make_training_query(), context):
        residuals = (labels[rows] - operator.predict_from_leaves(leaves)[:, 0]) / error_scale
        gather_scatter.scatter_to_leaves(
            leaves, 0, _stack_errors_and_weights(residuals, row_weights[rows]), training_sums
        )
    errors_and_weights = _stack_errors_and_weights(errors, weights)
    groups = None if dependence is None else dependence.groups
    if dependence is not None and dependence.has_unknown_groups:
        # Unknown groups cannot be excluded from the leaf sums, so discard all held-out errors.
        errors_and_weights[:] = 0
    for rows, leaves in _iter_leaf_blocks(operator, query, context):
        gather_scatter.scatter_to_leaves(leaves, 0, errors_and_weights[rows], held_out_sums)

    # Leaves without training rows get zeros in `leaf_table`.
    nonempty_mask = training_sums[:, 1] > 1
    leaf_table = np.zeros((len(training_sums), 3))
    leaf_table[:, _HELD_OUT_ERROR_COLUMN] = nonempty_mask * np.log(
        held_out_sums[:, 0] / held_out_sums[:, 1]
    )
    leaf_table[:, _TRAINING_ERROR_COLUMN] = nonempty_mask * np.log(
        training_sums[:, 0] / training_sums[:, 1]
    )
    leaf_table[:, _COUNT_COLUMN] = np.log(training_sums[:, 1])
    # Round to float32, as pickling does, so that an unpickled object gives identical intervals.
    leaf_table = leaf_table.astype(np.float32).astype(np.float64)

    feature_sums = np.zeros((len(query), 3))
    blocks = _split_at_group_boundaries(groups, len(query), operator.leaf_predictor.rows_per_block)
    for block in context.track_progress(blocks, len(blocks), "rows"):
        leaves = operator.prepare_queries(query[block], context)
        block_sums = np.zeros_like(feature_sums[block])
        gather_scatter.gather_leaf_values(leaves, 0, leaf_table, block_sums)
        group_sums = (
            errors_and_weights[block]
            if groups is None
            else _sum_by_group_and_leaf(leaves, groups[block], errors_and_weights[block])
        )
        out_of_group_sums = held_out_sums[leaves] - group_sums
        block_sums[:, _HELD_OUT_ERROR_COLUMN] = (
            nonempty_mask[leaves] * np.log(out_of_group_sums[..., 0] / out_of_group_sums[..., 1])
        ).sum(0)
        feature_sums[block] = block_sums
    return leaf_table, feature_sums / max(operator.leaf_predictor.n_trees, 1)


def _split_at_group_boundaries(
    groups: Array | None, row_count: int, block_size: int
) -> Sequence[slice | Array]:
    """Split the rows into blocks of about `block_size` rows, without splitting any group."""
    if groups is None:
        return split_range(row_count, block_size)
    order = np.argsort(groups, kind="stable")
    starts = np.unique(groups[order].searchsorted(groups[order[::block_size]]))
    return [order[start:stop] for start, stop in pairwise([*starts, row_count])]


def _sum_by_group_and_leaf(leaves: Int32Array, groups: Array, values: Float64Array) -> Float64Array:
    """Return, for each tree and row, the sum of `values` over rows of the same group and leaf."""
    sums = np.empty((*leaves.shape, values.shape[1]))
    for tree_leaves, tree_sums in zip(leaves, sums, strict=True):
        codes = np.unique(groups.astype(np.int64) << 32 | tree_leaves, return_inverse=True)[1]
        tree_sums.T[:] = [np.bincount(codes, column)[codes] for column in values.T]
    return sums


def _stack_errors_and_weights(errors: Float64Array, weights: Float64Array) -> Float64Array:
    return np.column_stack([weights * np.abs(errors).clip(max=_MAX_SCALED_ERROR), weights])


def _list_nonempty_leaves(operator: AdditiveTreeOperator) -> Array:
    """Return the leaves that contain training rows, sorted by tree and then by last row index.

    Unlike the leaf numbering of `leaf_predictor`, this order is stable across package versions.
    """
    last_rows = np.full(operator.leaf_predictor.n_leaves, -1)
    for rows, leaves in _iter_leaf_blocks(
        operator, operator.make_training_query(), ExecutionContext()
    ):
        last_rows[leaves] = np.arange(rows.start, rows.stop)
    tree_indices = np.arange(operator.leaf_predictor.n_trees).repeat(
        np.diff(operator.leaf_predictor.leaf_starts)
    )
    order = np.lexsort((last_rows, tree_indices))
    nonempty_leaves: Array = order[last_rows[order] >= 0]
    return nonempty_leaves


def migrate_feature_state(
    state: SmootherState, stored_state: DifficultyFeatureState
) -> DifficultyFeatureState:
    """Expand `leaf_table` to all leaves; pickle formats 1 and 2 store only the nonempty leaves."""
    booster = state.operator.get_additive_trees()
    if booster is None or (stored_table := stored_state["leaf_table"]) is None:
        return stored_state
    leaf_table = np.zeros((booster.leaf_predictor.n_leaves, stored_table.shape[1]))
    leaf_table[_list_nonempty_leaves(booster)] = stored_table
    return {**stored_state, "leaf_table": leaf_table}
