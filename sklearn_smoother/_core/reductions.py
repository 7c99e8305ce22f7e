"""Per-row reductions of S, computed one row block at a time."""

from collections.abc import Callable
from numbers import Integral
from typing import NoReturn

import numpy as np
from sklearn.utils import check_scalar

from .._native import reduce
from .._native.layout import BoolArray, Float64Array, Int32Array, Int64Array
from .._utils.errors import UnsupportedModelError
from .._utils.memory import require_memory
from .._utils.parallel import ExecutionContext
from .._utils.targets import TrainingTargets
from .base import BaseOperator, ColumnOrder, Query, RowBlock

# Top-k results are padded to k columns up to this k. A larger k is clipped to n_train.
_MAX_PADDED_K = 1000
# Negative weights smaller than this in magnitude are rounding error from a boosting pass.
_ZERO_WEIGHT_TOLERANCE = 1e-14
# Relative tolerance below which a difference of two weighted sums is treated as rounding error.
_CANCELLATION_TOLERANCE = 1e-10


def raise_signed_weights_error(description: str) -> NoReturn:
    raise UnsupportedModelError(
        f"quantiles requires nonnegative weights, but {description}. For prediction intervals, "
        "use calibrate with held-out rows."
    )


def validate_k(k: int, n_train: int) -> int:
    """Validate `k`, and clip it to `n_train` if it exceeds `_MAX_PADDED_K`."""
    check_scalar(k, "k", Integral, min_val=1)
    return int(k) if k <= _MAX_PADDED_K else min(int(k), n_train)


def allocate_top_k(n_rows: int, k: int) -> tuple[Int64Array, Float64Array]:
    require_memory(
        32 * n_rows * k, f"The top-k result for k={k:,} and {n_rows:,} rows", "Decrease k."
    )
    return np.empty((n_rows, k), dtype=np.int64), np.empty((n_rows, k))


def compute_top_k(
    operator: BaseOperator, query: Query, k: int, context: ExecutionContext
) -> tuple[Int64Array, Float64Array]:
    top_indices, top_weights = allocate_top_k(len(query), k)
    operator.visit_unordered_row_blocks(
        query,
        lambda row_indices, block: reduce.select_top_k(
            *block, block.data, top_indices, top_weights, row_indices
        ),
        context,
    )
    return top_indices, top_weights


def compute_label_order(labels: Float64Array) -> ColumnOrder:
    sorted_columns: Int32Array = np.argsort(labels).astype(np.int32)
    column_ranks = np.empty_like(sorted_columns)
    column_ranks[sorted_columns] = np.arange(len(labels))
    return ColumnOrder(column_ranks, sorted_columns)


def compute_quantiles(
    operator: BaseOperator,
    query: Query,
    labels: Float64Array,
    order: ColumnOrder,
    levels: Float64Array,
    context: ExecutionContext,
) -> Float64Array:
    out = np.empty((len(query), len(levels)))

    def invert_cdf(row_slice: slice, block: RowBlock) -> None:
        # A nearest-neighbors model with a callable `weights` can produce negative weights.
        if block.data.min(initial=0) < -_ZERO_WEIGHT_TOLERANCE:
            raise_signed_weights_error(f"S contains the negative weight {block.data.min():g}")
        reduce.compute_quantiles(*block, labels, levels, out[row_slice])

    operator.visit_row_blocks(query, invert_cdf, context, order)
    return out


def compute_label_outlier_scores(
    compute_oob_mean: Callable[[Float64Array], Float64Array],
    predict_oob: Callable[[Float64Array], Float64Array] | None,
    labels: TrainingTargets,
    scored_mask: BoolArray,
) -> Float64Array:
    """Return each label's out-of-bag residual divided by the local spread of the labels.

    `compute_oob_mean` multiplies by the out-of-bag weights of all leaf members. `predict_oob`
    multiplies by the out-of-bag weights of the predictions, and is None if the two are equal.
    """
    label_values = labels.values[:, 0]
    if labels.classes is None:
        # Centering keeps the variance accurate when the labels have a large offset.
        targets = (label_values - np.sort(label_values)[len(label_values) // 2])[:, None]
        targets /= np.abs(targets).max() or 1
        moments = compute_oob_mean(np.hstack([targets, targets**2]))
        means, mean_squares = moments[:, :1], moments[:, 1]
    else:
        targets = labels.to_target_matrix()
        means = compute_oob_mean(targets)
        mean_squares = means.sum(axis=1)
    variances = mean_squares - np.square(means).sum(axis=1)
    predictions = means if predict_oob is None else predict_oob(targets)
    squared_residuals = np.square(targets - predictions).sum(axis=1)
    variances[variances < _CANCELLATION_TOLERANCE * mean_squares] = 0
    squared_residuals[squared_residuals < _CANCELLATION_TOLERANCE**2 * mean_squares] = 0
    outlier_scores = np.full(len(label_values), np.nan)
    if scored_mask.any():
        variances, squared_residuals = variances[scored_mask], squared_residuals[scored_mask]
        # Local variances are noisy and can be zero, so regularize them by adding their median.
        variance_offset = np.median(variances) or (variances + squared_residuals).mean() or 1
        outlier_scores[scored_mask] = np.sqrt(squared_residuals / (variances + variance_offset))
    return outlier_scores
