"""Select the top-k training rows or groups of each query, and aggregate the remainder."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ..._core.base import Query, RowBlock
from ..._core.reductions import allocate_top_k
from ..._native import dense_bins, reduce
from ..._native.layout import Array, Float64Array, Int32Array, Int64Array
from ..._utils.cost_model import MAX_GROUP_TABLE_ELEMENTS, NNZ_PER_BLOCK
from ..._utils.parallel import ExecutionContext, split_range
from ..state import SmootherState
from .arguments import GroupEncoding
from .removal import convert_prediction_changes, iter_link_changes
from .target import ExplainedTarget, compute_residuals

RankingCriterion = Literal["weight", "contribution", "influence"]
RANKING_CRITERIA = ("weight", "contribution", "influence")
# Indices of the statistics of a remainder part, in the order of `Bin` in _native/reduce.pyx.
BIN_COUNT, BIN_WEIGHT, BIN_ABS_WEIGHT, BIN_CONTRIBUTION = range(4)
GROUP_PART_NAMES = ("that push down", "that push up")

# Class probabilities within this tolerance differ only by rounding error in S @ y.
_TIE_TOLERANCE = 1e-13


class ExplainOptions(NamedTuple):
    k: int
    rank_by: RankingCriterion
    groups: GroupEncoding | None


@dataclass
class TopKResult:
    """Numeric arrays of an Explanation, each with one row per query."""

    indices: Int64Array
    weights: Float64Array
    contributions: Float64Array
    # Zero unless rank_by="influence". For ungrouped rows, in the original units of y.
    removal_effects: Float64Array
    # Statistics of the entries outside the top k, of shape (n_queries, n_parts, 4). The last axis
    # is indexed by the BIN_* constants.
    remainder_sums: Float64Array
    predictions: Float64Array

    @classmethod
    def make_empty(cls, n_queries: int, k: int, n_parts: int) -> "TopKResult":
        indices, weights = allocate_top_k(n_queries, k)
        remainder_sums = np.zeros((n_queries, n_parts, 4))
        zero_arrays = np.zeros(weights.shape), np.zeros(weights.shape)
        return cls(indices, weights, *zero_arrays, remainder_sums, np.empty(n_queries))

    def assign_rows(self, query_indices: slice | Array, source_result: "TopKResult") -> None:
        for name, array in vars(self).items():
            array[query_indices] = getattr(source_result, name)


def select_top_class(probabilities: Float64Array) -> tuple[Array, Array]:
    """Return the index of the first most probable class of each row, and a mask of near ties.

    In a near tie, rounding error could make the model predict a different class.
    """
    margins = probabilities.max(axis=1, keepdims=True) - probabilities
    # The near-tie tolerance is 1e-5 because some libraries predict in float32.
    return (margins <= _TIE_TOLERANCE).argmax(axis=1), (margins <= 1e-5).sum(axis=1) > 1


def select_top_rows(
    state: SmootherState,
    query: Query,
    targets: Array,
    options: ExplainOptions,
    context: ExecutionContext,
) -> tuple[TopKResult, Array]:
    """Return the top-k training rows of each query, and a mask of queries with near-tied classes.

    If `targets` is filled with -1, it is overwritten with each query's most probable class.
    That requires an operator with a single matrix.
    """
    explained_target = ExplainedTarget.from_state(state)
    residuals = compute_residuals(state, context) if options.rank_by == "influence" else None
    uses_link = options.rank_by == "influence" and state.operator.has_nonlinear_link
    top_k_result = TopKResult.make_empty(len(targets), options.k, len(explained_target.part_names))
    tie_mask = np.zeros(len(targets), dtype=bool)
    all_query_indices = np.arange(len(targets))
    is_regressor = explained_target.classes is None
    class_codes, numeric_labels = (
        (None, explained_target.values) if is_regressor else (explained_target.values, None)
    )
    bin_threshold = explained_target.baselines[0]
    n_bins = 2 if is_regressor else len(explained_target.baselines)

    def compute_weight_factors(
        criterion: RankingCriterion, columns: Array | slice, query_indices: Array
    ) -> Float64Array:
        """Return the factors that convert weights to contributions or to removal effects."""
        if criterion == "contribution":
            return explained_target.compute_deviations(columns, targets[query_indices])
        if residuals is not None:
            train_indices = (
                np.arange(len(residuals))[columns] if isinstance(columns, slice) else columns
            )
            return np.asarray(-residuals[train_indices, targets[query_indices]])
        return np.asarray(
            top_k_result.predictions[query_indices]
            - explained_target.get_numeric_labels(columns, targets[query_indices])
        )

    def compute_link_table(query_indices: Array) -> Float64Array:
        """Compute the removal effects under a nonlinear link, of shape (n_queries, n_train)."""
        link_changes = np.empty((len(query_indices), state.operator.n_train))
        for target in np.unique(targets[query_indices]).tolist():
            target_mask = targets[query_indices] == target
            blocks = iter_link_changes(state, query[query_indices[target_mask]], target)
            link_changes[target_mask] = np.vstack(list(blocks))
        return link_changes

    def process_block(query_slice: slice, block: RowBlock) -> None:
        query_indices = all_query_indices[query_slice]
        bins = np.zeros((block.n_rows, n_bins, 4))
        if block.indices is None and n_bins == 2:
            dense_rows = block.data.reshape(block.n_rows, -1)
            dense_bins.sum_two_bins(dense_rows, *explained_target.two_bin_columns, bins)
        else:
            reduce.add_to_label_bins(*block, class_codes, numeric_labels, bin_threshold, bins)
        if is_regressor:
            top_k_result.predictions[query_slice] = (
                bins[:, 0, BIN_CONTRIBUTION] + bins[:, 1, BIN_CONTRIBUTION]
            )
        else:
            if targets[query_slice.start] < 0:
                targets[query_slice], tie_mask[query_slice] = select_top_class(
                    bins[:, :, BIN_WEIGHT]
                )
            top_k_result.predictions[query_slice] = bins[
                query_indices - query_slice.start, targets[query_slice], BIN_WEIGHT
            ]
        link_table = compute_link_table(query_indices) if uses_link else None

        def compute_ranking_values(
            weights: Float64Array, columns: Array | slice, entry_query_indices: Array
        ) -> Float64Array:
            """Compute the `rank_by` criterion for the entries S[entry_query_indices, columns]."""
            if link_table is None:
                values = weights * compute_weight_factors(
                    options.rank_by, columns, entry_query_indices
                )
            else:
                is_dense = isinstance(columns, slice)
                values = (
                    link_table
                    if is_dense
                    else link_table[entry_query_indices - query_slice.start, columns]
                )
                # Rows with zero weight are excluded from the top k, and padding has zero weight.
                values = np.where(weights != 0, values, 0)
            if options.rank_by == "contribution":
                return values
            return convert_prediction_changes(
                state, top_k_result.predictions[entry_query_indices], values
            )

        ranking_values = block.data
        if options.rank_by != "weight" and block.indices is None:
            dense_weights = ranking_values.reshape(block.n_rows, -1)
            ranking_values = compute_ranking_values(
                dense_weights, slice(None), query_indices[:, None]
            ).ravel()
        elif options.rank_by != "weight" and block.indices is not None:
            ranking_values = compute_ranking_values(
                ranking_values, block.indices, query_indices.repeat(np.diff(block.indptr))
            )
        top_k_arrays = top_k_result.indices[query_slice], top_k_result.weights[query_slice]
        reduce.select_top_k(*block, ranking_values, *top_k_arrays)
        if options.rank_by == "influence":
            top_k_result.removal_effects[query_slice] += compute_ranking_values(
                top_k_arrays[1], top_k_arrays[0], query_indices[:, None]
            )
        reduce.subtract_from_label_bins(
            *top_k_arrays, class_codes, numeric_labels, bin_threshold, bins
        )
        top_k_result.remainder_sums[query_slice] = _convert_bins_to_parts(
            bins, explained_target, targets[query_slice]
        )

    state.operator.visit_class_row_blocks(query, targets, process_block, context)
    query_indices = all_query_indices[:, None]
    # Adding to the zero-initialized array converts -0.0 to 0.0 in the padding.
    top_k_result.contributions += top_k_result.weights * compute_weight_factors(
        "contribution", top_k_result.indices, query_indices
    )
    return top_k_result, tie_mask


def _convert_bins_to_parts(
    bins: Float64Array, explained_target: ExplainedTarget, targets: Array
) -> Float64Array:
    """Convert the sums of weight * label in `bins` to contributions, modifying `bins`.

    If `merges_other_classes` is set, all classes except the target are merged into one part.
    """
    if explained_target.classes is None:
        bins[:, :, BIN_CONTRIBUTION] -= bins[:, :, BIN_WEIGHT] * explained_target.baselines[0]
        return bins
    target_mask = np.arange(bins.shape[1]) == targets[:, None]
    bins[:, :, BIN_CONTRIBUTION] *= target_mask - explained_target.baselines[targets, None]
    if not explained_target.merges_other_classes:
        return bins
    target_bins = bins[target_mask]
    bins[target_mask] = 0
    return np.stack([bins.sum(axis=1), target_bins], axis=1)


class SparseContributions(NamedTuple):
    """The nonzero training rows or groups of each query, in CSR format."""

    indptr: Int64Array
    indices: Int32Array
    # One column per entry of RANKING_CRITERIA: weight, contribution and removal effect.
    values: Float64Array

    @classmethod
    def from_dense(cls, dense_values: Float64Array) -> "SparseContributions":
        """Compress `dense_values`, of shape (n_queries, n_rows_or_groups, n_columns)."""
        nonzero_mask = np.asarray(dense_values.any(axis=2))
        indptr = np.r_[0, nonzero_mask.sum(axis=1).cumsum()].astype(np.int64)
        return cls(indptr, nonzero_mask.nonzero()[1].astype(np.int32), dense_values[nonzero_mask])

    @property
    def query_indices(self) -> Array:
        return np.arange(len(self.indptr) - 1).repeat(np.diff(self.indptr))


def select_top_entries(
    entries: SparseContributions,
    part_indices: Array,
    n_parts: int,
    predictions: Array,
    options: ExplainOptions,
) -> TopKResult:
    """Select the top-k `entries` of each query, and sum the others by `part_indices`."""
    top_k_result = TopKResult.make_empty(len(predictions), options.k, n_parts)
    top_k_result.predictions = predictions
    ranking_values = np.ascontiguousarray(
        entries.values[:, RANKING_CRITERIA.index(options.rank_by)]
    )
    # Pass 1-based entry IDs as the weights, so that the kernel returns the IDs of the selected
    # entries. Padding has ID 0.
    entry_ids = np.arange(1.0, len(ranking_values) + 1)
    reduce.select_top_k(
        entries.indptr,
        entries.indices,
        entry_ids,
        ranking_values,
        top_k_result.indices,
        top_k_result.weights,
    )
    top_entry_ids = top_k_result.weights.astype(np.int64)
    padded_values = np.vstack([np.zeros(len(RANKING_CRITERIA)), entries.values])
    top_k_result.weights, top_k_result.contributions, top_k_result.removal_effects = (
        values[top_entry_ids] for values in padded_values.T
    )
    remainder_mask = np.bincount(top_entry_ids.ravel(), minlength=len(padded_values))[1:] == 0
    flat_bin_indices = (entries.query_indices * n_parts + part_indices)[remainder_mask]
    weights, contributions, _ = entries.values[remainder_mask].T
    for statistic_index, values in enumerate([None, weights, np.abs(weights), contributions]):
        sums = np.bincount(flat_bin_indices, values, len(predictions) * n_parts)
        top_k_result.remainder_sums[:, :, statistic_index] = sums.reshape(-1, n_parts)
    return top_k_result


def select_top_groups(
    state: SmootherState,
    query: Query,
    target: int,
    options: ExplainOptions,
    context: ExecutionContext,
) -> TopKResult:
    assert options.groups is not None
    operator = state.operator
    explained_target = ExplainedTarget.from_state(state)
    group_names, group_codes = options.groups
    residuals = compute_residuals(state, context) if options.rank_by == "influence" else None
    row_columns = [
        np.ones(operator.n_train),
        explained_target.compute_deviations(slice(None), target),
    ]
    row_values = np.column_stack(
        row_columns if residuals is None else [*row_columns, -residuals[:, target]]
    )
    top_k_result = TopKResult.make_empty(len(query), options.k, len(GROUP_PART_NAMES))

    def process_group_sums(query_slice: slice, group_sums: SparseContributions) -> None:
        query_indices, (weights, contributions) = group_sums.query_indices, group_sums.values.T[:2]
        baseline = explained_target.baselines[target]
        y_pred = np.bincount(
            query_indices, contributions + weights * baseline, query_slice.stop - query_slice.start
        )
        if residuals is None:
            removal_effects = weights * (y_pred[query_indices] - baseline) - contributions
            if options.rank_by == "influence" and state.operator.has_nonlinear_link:
                blocks = iter_link_changes(state, query[query_slice], target)
                query_effects = [
                    np.bincount(group_codes, row, len(group_names))
                    for block in blocks
                    for row in block
                ]
                removal_effects = np.array(query_effects)[query_indices, group_sums.indices]
            group_sums = group_sums._replace(
                values=np.column_stack([group_sums.values, removal_effects])
            )
        part_indices = contributions > 0
        top_k_result.assign_rows(
            query_slice,
            select_top_entries(group_sums, part_indices, len(GROUP_PART_NAMES), y_pred, options),
        )

    def process_block(query_slice: slice, block: RowBlock) -> None:
        capacity = min(len(block.data), block.n_rows * len(group_names))
        indptr, group_indices = np.empty_like(block.indptr), np.empty(capacity, dtype=np.int32)
        group_sums = np.zeros((capacity, row_values.shape[1]))
        scratch = np.full(len(group_names), -1, dtype=np.int64)
        reduce.sum_by_group(
            *block, group_codes, row_values, scratch, indptr, group_indices, group_sums
        )
        process_group_sums(
            query_slice,
            SparseContributions(indptr, group_indices[: indptr[-1]], group_sums[: indptr[-1]]),
        )

    # Computing a dense row of S costs about as much as one column of a matrix product, so use
    # `matmat` if the rows are mostly nonzero and `n_columns` is less than the number of queries.
    n_columns, max_rows = len(group_names) * row_values.shape[1], max(operator.n_train, len(query))
    has_long_rows = operator.nnz_per_row > operator.n_train / 2
    if (
        not has_long_rows
        or n_columns >= len(query)
        or n_columns * max_rows > MAX_GROUP_TABLE_ELEMENTS
    ):
        operator.visit_row_blocks(query, process_block, context)
        return top_k_result
    grouped_values = np.zeros((operator.n_train, len(group_names), row_values.shape[1]))
    grouped_values[np.arange(operator.n_train), group_codes] = row_values
    query = replace(query, verify_product=True)
    dense_sums = operator.matmat(query, grouped_values.reshape(-1, n_columns), context).reshape(
        len(query), len(group_names), -1
    )
    for query_slice in split_range(len(query), NNZ_PER_BLOCK / n_columns):
        process_group_sums(query_slice, SparseContributions.from_dense(dense_sums[query_slice]))
    return top_k_result
