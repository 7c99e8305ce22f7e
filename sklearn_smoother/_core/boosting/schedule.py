"""Split a recurrence into blocks of rounds, and compute the leaf overlaps within each block."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from ..._native import boosting_pass, leaf_runs
from ..._native.layout import Array, Int32Array, Int64Array
from ..._utils import cost_model
from ..._utils.parallel import ExecutionContext, split_range
from ..predictors.base import compute_offsets
from .recurrence import BoostingRecurrence, RoundCoefficients
from .sample_groups import SampleGroups, group_samples


@dataclass(frozen=True, eq=False)
class PassSchedule:
    """The order in which a pass takes trees and rows."""

    # The recurrence with its rows in the order of the pass.
    recurrence: BoostingRecurrence
    # The first round of each block, followed by n_rounds.
    block_rounds: Int64Array
    # The index in `recurrence` of each training row. This and all later fields are None for a pass
    # with one column.
    row_ranks: Int32Array | None = None
    # The sum of the prediction coefficients over the rows that a bucket shares with a leaf of an
    # earlier round in its block, of shape (n_buckets, n_leaves).
    overlaps: sparse.csr_array | None = None
    # Either the masks of `leaf_runs.find_runs`, or sample groups with one tree group per block.
    run_starts: Array | None = None
    sample_groups: SampleGroups | None = None

    @cached_property
    def tree_keys(self) -> Int64Array:
        """`block_index * n_outputs + output_index` for each tree."""
        block_indices = self.block_rounds.searchsorted(self.recurrence.tree_rounds, "right") - 1
        return block_indices * self.recurrence.n_outputs + self.recurrence.tree_outputs

    @cached_property
    def tree_order(self) -> Int64Array:
        return np.argsort(self.tree_keys, kind="stable")

    @cached_property
    def block_starts(self) -> Int64Array:
        """The offset into `tree_order` of each key."""
        n_keys = (len(self.block_rounds) - 1) * self.recurrence.n_outputs
        return compute_offsets(np.bincount(self.tree_keys, minlength=n_keys))

    @cached_property
    def max_trees(self) -> int:
        return int(np.diff(self.block_starts).max())

    @cached_property
    def max_sample_groups(self) -> int:
        assert self.sample_groups is not None
        return int(np.diff(self.sample_groups.group_starts).max())

    @cached_property
    def _indicator_cache(self) -> dict[bool, tuple[sparse.csr_array, sparse.csr_array]]:
        return {}

    def get_group_indicators(self, backward: bool) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return the matrices that map a pass's values to the sample groups, and their sums back.

        Values are by bucket and sums by leaf if `backward`, and otherwise the reverse. The second
        matrix numbers the sample groups within each block.
        """
        assert self.sample_groups is not None
        if backward not in self._indicator_cache:
            buckets = self.sample_groups.build_bucket_indicator(self.recurrence).T
            leaves = _merge_sample_types(buckets, self.recurrence.n_sample_types)
            to_groups, from_groups = (buckets, leaves) if backward else (leaves, buckets)
            from_groups, starts = from_groups.T.tocsr(), self.sample_groups.group_starts
            from_groups.indices -= starts[:-1].repeat(np.diff(starts))[from_groups.indices]
            for matrix in (to_groups, from_groups):
                matrix.indices = matrix.indices.astype(np.int32)
            self._indicator_cache[backward] = to_groups, from_groups
        return self._indicator_cache[backward]


def _merge_sample_types(matrix: sparse.csr_array, n_sample_types: int) -> sparse.csr_array:
    """Convert the columns of `matrix` from buckets to leaves."""
    return sparse.csr_array(
        (matrix.data, matrix.indices // n_sample_types, matrix.indptr),
        shape=(matrix.shape[0], matrix.shape[1] // n_sample_types),
    )


def build_panel_schedule(recurrence: BoostingRecurrence, context: ExecutionContext) -> PassSchedule:
    """Return the schedule for passes with several columns."""
    if recurrence.working_weights is None and recurrence.n_rounds == len(recurrence.buckets):
        sample_groups = _group_samples_if_cheaper(recurrence, context)
        if sample_groups is not None:
            return _build_group_schedule(recurrence, sample_groups)
    schedule = _build_tile_schedule(recurrence, context)
    return replace(schedule, overlaps=_compute_tile_overlaps(schedule, context))


def _group_samples_if_cheaper(
    recurrence: BoostingRecurrence, context: ExecutionContext
) -> SampleGroups | None:
    n_trees, n_rows = recurrence.buckets.shape

    def estimate_cost_per_tree(n_grouped_trees: int, n_sample_groups: int) -> float:
        row_cost = n_rows * (1 + n_sample_groups / cost_model.SAMPLE_GROUPS_IN_CACHE)
        group_cost = cost_model.SAMPLE_GROUP_COST * n_sample_groups * (n_grouped_trees + 1)
        return float(row_cost + group_cost) / n_grouped_trees

    def should_add_tree(n_grouped_trees: int, n_current_groups: int, n_refined_groups: int) -> bool:
        return estimate_cost_per_tree(
            n_grouped_trees + 1, n_refined_groups
        ) < estimate_cost_per_tree(n_grouped_trees, n_current_groups)

    tree_slices = split_range(n_trees, cost_model.TREES_PER_GROUPING_TASK)
    sample_groups = group_samples(recurrence, tree_slices, should_add_tree, context)
    n_row_passes = len(sample_groups.row_groups) + len(sample_groups.buckets) / n_rows
    return sample_groups if n_row_passes < cost_model.MAX_GROUPED_COST * n_trees else None


def _build_group_schedule(
    recurrence: BoostingRecurrence, sample_groups: SampleGroups
) -> PassSchedule:
    n_sample_types = recurrence.n_sample_types
    indicator = sample_groups.build_bucket_indicator(recurrence)
    leaf_weights = _merge_sample_types(indicator.T, n_sample_types)
    leaf_weights.data = sample_groups.group_weights.repeat(np.diff(leaf_weights.indptr))
    products = (indicator.tocsr() @ leaf_weights).tocoo()
    leaf_trees = np.arange(recurrence.n_rounds).repeat(np.diff(recurrence.leaf_starts))
    entry_mask = leaf_trees[products.col] < leaf_trees[products.row // n_sample_types]
    coordinates = products.row[entry_mask], products.col[entry_mask]
    return PassSchedule(
        recurrence,
        sample_groups.tree_starts,
        np.arange(len(recurrence.row_weights), dtype=np.int32),
        sparse.csr_array((products.data[entry_mask], coordinates), shape=products.shape),
        sample_groups=sample_groups,
    )


def _choose_rounds_per_block(recurrence: BoostingRecurrence) -> int:
    """Return the longest block whose overlaps and working weights are within their limits."""
    n_rows = recurrence.buckets.shape[1]
    round_keys = recurrence.tree_rounds * recurrence.n_outputs + recurrence.tree_outputs
    max_trees = int(np.bincount(round_keys).max())
    max_leaves = np.bincount(round_keys, np.diff(recurrence.leaf_starts)).max()
    overlaps_per_round_pair = recurrence.n_sample_types * max_leaves**2
    max_rounds = min(
        1 + 2 * cost_model.MAX_OVERLAPS_PER_ROW * n_rows * max_trees / overlaps_per_round_pair,
        cost_model.MAX_TREES_PER_BLOCK / max_trees,
    )
    if recurrence.working_weights is not None:
        max_weight_rounds = cost_model.MAX_BLOCK_COEFFICIENTS / (recurrence.n_outputs * n_rows)
        max_rounds = min(max_rounds, max(max_weight_rounds, cost_model.MIN_ROUNDS_PER_BATCH))
    return -(-recurrence.n_rounds // len(split_range(recurrence.n_rounds, max_rounds)))


def _build_tile_schedule(recurrence: BoostingRecurrence, context: ExecutionContext) -> PassSchedule:
    """Sort the rows lexicographically by their leaves in evenly spaced trees, and find the runs."""
    (n_trees, n_rows), n_sample_types = recurrence.buckets.shape, recurrence.n_sample_types
    key_buckets = recurrence.buckets[:: -(-n_trees // cost_model.MAX_SORT_KEY_TREES)]
    row_order = np.lexsort(key_buckets[::-1] // n_sample_types)
    row_ranks = np.empty(n_rows, dtype=np.int32)
    row_ranks[row_order] = np.arange(n_rows)
    buckets = np.empty_like(recurrence.buckets)
    run_starts = np.empty((n_trees, -(-n_rows // boosting_pass.ROWS_PER_TILE)), dtype=np.uint64)

    def sort_trees(tree_slice: slice) -> None:
        context.check_cancelled()
        # The default mode would write to a temporary copy of `out`.
        recurrence.buckets[tree_slice].take(row_order, axis=1, out=buckets[tree_slice], mode="wrap")
        leaf_runs.find_runs(buckets[tree_slice] // n_sample_types, run_starts[tree_slice])

    context.run_tasks(
        sort_trees, split_range(n_trees, cost_model.BATCH_COST_NS / n_rows), buckets.size
    )
    rounds_per_block = _choose_rounds_per_block(recurrence)
    working_weights = recurrence.working_weights and replace(
        recurrence.working_weights.select_rows(row_order, buckets),
        rounds_per_block=rounds_per_block,
    )
    sorted_recurrence = replace(
        recurrence,
        buckets=buckets,
        row_weights=recurrence.row_weights[row_order],
        working_weights=working_weights,
    )
    block_rounds = np.r_[0 : recurrence.n_rounds : rounds_per_block, recurrence.n_rounds]
    return PassSchedule(sorted_recurrence, block_rounds, row_ranks, run_starts=run_starts)


def _compute_tile_overlaps(schedule: PassSchedule, context: ExecutionContext) -> sparse.csr_array:
    recurrence, run_starts = schedule.recurrence, schedule.run_starts
    assert run_starts is not None
    n_leaves, n_buckets = recurrence.leaf_coefficients.shape
    sample_types = recurrence.leaf_coefficients.indices % recurrence.n_sample_types
    n_active_types = int(sample_types.max(initial=0)) + 1
    leaf_counts = np.diff(recurrence.leaf_starts)
    # The leaves in `tree_order`, so that those of a block's earlier trees are consecutive.
    leaf_order = np.argsort(schedule.tree_keys.repeat(leaf_counts), kind="stable").astype(np.int32)
    leaf_offsets = compute_offsets(leaf_counts[schedule.tree_order])

    def compute_tree_overlaps(coefficients: RoundCoefficients, tree: int) -> tuple[Array, ...]:
        key, round_index = schedule.tree_keys[tree], recurrence.tree_rounds[tree]
        block_trees = schedule.tree_order[
            schedule.block_starts[key] : schedule.block_starts[key + 1]
        ]
        earlier_trees = block_trees[recurrence.tree_rounds[block_trees] < round_index]
        weights = coefficients.prediction_coefficients[
            recurrence.tree_outputs[tree], round_index - coefficients.round_slice.start
        ]
        table = leaf_runs.compute_overlaps(
            recurrence, run_starts, tree, earlier_trees, weights, n_active_types
        )
        entry_mask, first_leaf = table != 0, leaf_offsets[schedule.block_starts[key]]
        leaves = leaf_order[first_leaf + entry_mask.nonzero()[1]]
        return entry_mask.sum(axis=1), leaves, table[entry_mask]

    tree_overlaps: list[tuple[Array, ...]] = []
    tree_cost_ns = len(recurrence.row_weights) * schedule.max_trees / 2
    for coefficients in recurrence.iter_forward_coefficients(context):
        trees = recurrence.get_tree_range(coefficients.round_slice)
        task = partial(compute_tree_overlaps, coefficients)
        for tree_result in context.map_tasks(task, trees, len(trees) * tree_cost_ns):
            context.check_cancelled()
            tree_overlaps.append(tree_result)
    row_lengths, indices, data = map(np.concatenate, zip(*tree_overlaps, strict=True))
    indptr = compute_offsets(row_lengths).astype(np.int32 if len(data) < 2**31 else np.int64)
    return sparse.csr_array((data, indices, indptr), shape=(n_buckets, n_leaves))
