"""Group consecutive trees, and merge rows that have the same bucket in every tree of a group."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._native import leaf_gram as kernels
from ..._native.layout import Array, Float64Array, Int64Array
from ..._utils.parallel import ExecutionContext
from ..predictors.base import compute_offsets
from .recurrence import BoostingRecurrence, TrainingLeafAssignments

# Maximum size of the lookup table indexed by (sample group, bucket) when adding a tree to a group.
_MAX_COMBINATIONS = 2**20


class SampleGroups(NamedTuple):
    # Each row's sample group within each tree group, of shape (n_tree_groups, n_rows).
    row_groups: Array
    # The offset of each tree group into the trees, the sample groups and `buckets`.
    tree_starts: Int64Array
    group_starts: Int64Array
    bucket_starts: Int64Array
    # The bucket of each sample group: one flattened (n_trees, n_groups) table per tree group.
    buckets: Array
    # The total row weight of each sample group.
    group_weights: Float64Array

    @property
    def tree_indices(self) -> Int64Array:
        return np.arange(self.tree_starts[-1])

    def build_bucket_indicator(self, assignments: TrainingLeafAssignments) -> sparse.csc_array:
        """Return the indicator matrix of shape (n_buckets, n_sample_groups), over all trees."""
        tree_counts = np.diff(self.tree_starts)
        bucket_offsets = assignments.n_sample_types * assignments.leaf_starts
        bucket_tables = np.split(self.buckets, self.bucket_starts[1:-1])
        indices = [
            (
                bucket_table.reshape(n_trees, -1).T
                + bucket_offsets[first_tree : first_tree + n_trees]
            ).ravel()
            for bucket_table, first_tree, n_trees in zip(
                bucket_tables, self.tree_starts, tree_counts, strict=False
            )
        ]
        indptr = compute_offsets(np.repeat(tree_counts, np.diff(self.group_starts)))
        csc_arrays = np.ones(indptr[-1]), np.concatenate(indices), indptr
        return sparse.csc_array(csc_arrays, shape=(bucket_offsets[-1], self.group_starts[-1]))


def make_bucket_groups(assignments: TrainingLeafAssignments) -> SampleGroups:
    """Return one tree group per tree and one sample group per bucket, for per-round weights."""
    bucket_offsets = assignments.n_sample_types * assignments.leaf_starts
    buckets = np.arange(bucket_offsets[-1]) - np.repeat(
        bucket_offsets[:-1], np.diff(bucket_offsets)
    )
    return SampleGroups(
        assignments.buckets,
        np.arange(len(bucket_offsets)),
        bucket_offsets,
        bucket_offsets,
        buckets,
        np.empty(0),
    )


# A function (n_grouped_trees, n_current_groups, n_refined_groups) that returns whether to add the
# next tree to a tree group, which would increase its sample group count to `n_refined_groups`.
GrowthCriterion = Callable[[int, int, int], bool]


def group_samples(
    recurrence: BoostingRecurrence,
    tree_slices: Sequence[slice],
    should_add_tree: GrowthCriterion,
    context: ExecutionContext,
) -> SampleGroups:
    """Group the trees and rows. Each of `tree_slices` is a parallel task, grouped independently."""
    buckets = recurrence.buckets
    bucket_counts = (recurrence.n_sample_types * np.diff(recurrence.leaf_starts)).tolist()
    n_rows = buckets.shape[1]

    def build_tree_group(first_tree: int, max_stop: int) -> tuple[Array, Array, Float64Array]:
        group_indices = np.zeros(n_rows, dtype=np.int32)
        representative_rows = np.zeros(1, dtype=np.int32)
        stop = first_tree
        while stop < max_stop:
            context.check_cancelled()
            shape = len(representative_rows), bucket_counts[stop]
            if stop > first_tree and shape[0] * shape[1] > _MAX_COMBINATIONS:
                break
            refined_indices = np.empty_like(group_indices)
            refined_representatives = np.empty_like(group_indices)
            n_refined_groups = kernels.split_sample_groups(
                group_indices,
                buckets[stop],
                np.zeros(shape, np.int32),
                refined_indices,
                refined_representatives,
            )
            if stop > first_tree and not should_add_tree(
                stop - first_tree, len(representative_rows), n_refined_groups
            ):
                break
            group_indices = refined_indices
            representative_rows = refined_representatives[:n_refined_groups]
            stop = stop + 1
        compact_indices = group_indices.astype(np.min_scalar_type(len(representative_rows) - 1))
        group_weights = np.bincount(group_indices, recurrence.row_weights).astype(
            np.float64, copy=False
        )
        return (
            compact_indices,
            buckets[first_tree:stop].take(representative_rows, axis=1),
            group_weights,
        )

    def build_tree_groups(tree_slice: slice) -> list[tuple[Array, Array, Float64Array]]:
        tree_groups, first_tree = [], tree_slice.start
        while first_tree < tree_slice.stop:
            tree_groups.append(build_tree_group(first_tree, tree_slice.stop))
            first_tree += len(tree_groups[-1][1])
        return tree_groups

    batch_results = context.map_tasks(build_tree_groups, tree_slices, 2 * buckets.size)
    row_groups, bucket_tables, group_weights = zip(
        *(tree_group for tree_groups in batch_results for tree_group in tree_groups), strict=True
    )
    tree_starts, group_starts = map(
        compute_offsets, zip(*map(np.shape, bucket_tables), strict=True)
    )
    return SampleGroups(
        np.array(row_groups),
        tree_starts,
        group_starts,
        compute_offsets([bucket_table.size for bucket_table in bucket_tables]),
        np.concatenate([bucket_table.ravel() for bucket_table in bucket_tables]),
        np.concatenate(group_weights),
    )
