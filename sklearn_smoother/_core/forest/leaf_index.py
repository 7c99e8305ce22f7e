"""The inverted index from a forest's leaves to their training rows, verified while it is built."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from ..._native import leaf_members
from ..._native.layout import (
    COUNT_COLUMN,
    ENTRY_DTYPE,
    FIRST_SUM_COLUMN,
    WEIGHT_COLUMN,
    Array,
    Float64Array,
    Int32Array,
    Int64Array,
)
from ..._utils.cost_model import TRAVERSAL_COST_NS
from ..._utils.diagnosis import Cause
from ..._utils.errors import make_x_mismatch_error
from ..._utils.parallel import ExecutionContext, split_into_batches, split_range
from ..predictors.base import TreePredictor, compute_offsets

# "mean": average over all trees, including those in which the query's leaf is empty.
# "void_free": average over the trees in which the query's leaf is not empty.
# "kernel": weight each leaf by its total sample weight.
# "shared": do not normalize the sample weights within a leaf.
Aggregation = Literal["mean", "void_free", "kernel", "shared"]

# Small trees are indexed in groups, with n_trees * n_train at most this value per group.
_MAX_ROWS_PER_TREE_GROUP = 2**14


class TreeSampleWeights:
    """The weight of each training row in each tree. The base class does not resample rows."""

    is_resampling = False

    def __init__(self, n_rows: int, row_weights: Array | None = None) -> None:
        self.n_rows = n_rows
        self.row_weights = row_weights

    def get_sample_counts(self, tree: int) -> Float64Array:
        """Return the number of times that each row was sampled for `tree`."""
        return np.ones(self.n_rows)

    def get_sample_weights(self, tree: int) -> Float64Array:
        """Return the row weights of `tree` as a new array, which the caller may overwrite."""
        sample_counts = self.get_sample_counts(tree)
        return (
            sample_counts
            if self.row_weights is None
            else self.round_weights(sample_counts * self.row_weights)
        )

    def get_weight_matrix(self, tree_slice: slice) -> Array:
        """Return the row weights of several trees, as float64 or uint8, with one row per tree."""
        weights = list(map(self.get_sample_weights, range(tree_slice.start, tree_slice.stop)))
        return np.array(weights) if len(weights) > 1 else weights[0][None]

    def round_weights(self, weights: Array) -> Float64Array:
        """Round `weights` to the dtype of `row_weights`, in which scikit-learn multiplies them."""
        if self.row_weights is not None:
            weights = weights.astype(self.row_weights.dtype, copy=False)
        return weights.astype(np.float64, copy=False)


@dataclass(frozen=True)
class LeafVerifier:
    """An adapter's settings for comparing recomputed leaf statistics with the stored values."""

    # Receives a slice of trees, the result of `load_trees` for it, and the recomputed statistics.
    # None for trees that this package fitted on the rows being indexed, which need no check.
    verify_trees: Callable[[slice, Array, Float64Array], None] | None
    # The number of rows with nonzero weight in each tree, as stored in the model.
    n_members: Array
    # Returns the stored leaves of a slice of trees. It may also load these trees into the leaf
    # predictor just before traversal, so that they are read only once.
    load_trees: Callable[[slice], Array] | None = None
    label_columns: Int32Array | None = None
    label_values: Float64Array | None = None
    n_label_sums: int = 0


class InBagSamples(NamedTuple):
    """The rows with nonzero weight in a group of trees, concatenated, with weights and leaves."""

    row_indices: Int32Array
    weights: Float64Array
    leaves: Int32Array
    first_leaf: int


class _LeafMembers(NamedTuple):
    row_indices: Int32Array
    weights: Float64Array
    members_per_query: float
    has_empty_leaves: bool


class LeafIndex:
    """The training rows and weights of each leaf, in the layout of `_native/leaf_index.pxd`.

    The index is immutable once `index_trees` has populated it.
    """

    def __init__(
        self,
        leaf_starts: Int64Array,
        n_train: int,
        aggregation: Aggregation,
        tree_weights: Float64Array | None,
    ) -> None:
        self.leaf_starts = leaf_starts
        self.n_trees, self.n_train = len(leaf_starts) - 1, n_train
        self._aggregation = aggregation
        self._tree_weights = tree_weights
        # Whether a query whose leaves are all empty gets the training mean.
        self.uses_mean_fallback = aggregation in ("void_free", "kernel")
        self.leaf_heads = np.empty(leaf_starts[-1], dtype=np.int32)
        # The weight of each leaf in the aggregation, or None if all leaves have weight 1.
        has_leaf_weights = self.uses_mean_fallback or tree_weights is not None
        self.leaf_weights = np.empty(leaf_starts[-1]) if has_leaf_weights else None
        # Each training row's weights in its leaves, summed over the trees.
        self.diagonal_sums = np.zeros(n_train)
        # The total number of leaf members, and the expected number in one query's leaves.
        self.n_members = 0
        self.members_per_query = 0.0
        self.has_empty_leaves = False

    def index_trees(
        self,
        predict_tree_leaves: TreePredictor,
        tree_sample_weights: TreeSampleWeights,
        verifier: LeafVerifier | None,
        context: ExecutionContext,
    ) -> None:
        load_trees = verifier.load_trees if verifier else None
        tree_groups = split_range(self.n_trees, _MAX_ROWS_PER_TREE_GROUP / self.n_train)
        # The trees of a group share one contiguous range of `entries`.
        entry_offsets = compute_offsets(self._compute_entry_capacities(verifier))
        self.entry_starts = np.repeat(
            entry_offsets[[tree_slice.start for tree_slice in tree_groups]],
            [tree_slice.stop - tree_slice.start for tree_slice in tree_groups],
        )
        self.entries = np.empty(entry_offsets[-1] + 1, dtype=ENTRY_DTYPE)

        def index_tree_group(tree_slice: slice) -> _LeafMembers:
            stored_leaves = None if load_trees is None else load_trees(tree_slice)
            in_bag_samples = self._collect_in_bag_samples(
                tree_slice, predict_tree_leaves, tree_sample_weights
            )
            leaf_stats = self._compute_leaf_stats(tree_slice, in_bag_samples, verifier)
            if verifier and verifier.verify_trees and stored_leaves is not None:
                verifier.verify_trees(tree_slice, stored_leaves, leaf_stats)
            entries = self.entries[entry_offsets[tree_slice.start] : entry_offsets[tree_slice.stop]]
            return self._index_leaf_members(tree_slice, in_bag_samples, leaf_stats, entries)

        cost_ns = 2 * self.n_train * self.n_trees * TRAVERSAL_COST_NS
        batches = split_into_batches(len(tree_groups), cost_ns)
        # Accumulate in tree order on the calling thread, so the totals do not depend on n_jobs.
        for batch in context.map_tasks(
            lambda batch: list(map(index_tree_group, tree_groups[batch])), batches, cost_ns
        ):
            while batch:
                self._update_totals(batch.pop(0))

    def _compute_entry_capacities(self, verifier: LeafVerifier | None) -> Array:
        """Return the maximum number of entries for each tree. Single-row leaves use no entries."""
        n_leaves = np.diff(self.leaf_starts)
        if verifier is None:
            return n_leaves + self.n_train
        n_extra_members = np.clip(verifier.n_members - n_leaves, 0, self.n_train)
        capacities: Array = n_extra_members + 2 * np.minimum(n_extra_members, n_leaves)
        return capacities

    def _collect_in_bag_samples(
        self,
        tree_slice: slice,
        predict_tree_leaves: TreePredictor,
        tree_sample_weights: TreeSampleWeights,
    ) -> InBagSamples:
        weight_matrix = tree_sample_weights.get_weight_matrix(tree_slice)
        row_indices = np.empty(weight_matrix.size, dtype=np.int32)
        weights = np.empty(weight_matrix.size)
        tree_offsets = np.empty(len(weight_matrix) + 1, dtype=np.int64)
        leaf_members.compress_weights(weight_matrix, tree_offsets, row_indices, weights)
        leaf_indices = np.empty(tree_offsets[-1], dtype=np.int32)
        for tree, (start, stop) in enumerate(pairwise(tree_offsets.tolist()), tree_slice.start):
            predict_tree_leaves(tree, row_indices[start:stop], leaf_indices[start:stop])
        return InBagSamples(
            row_indices[: len(leaf_indices)],
            weights[: len(leaf_indices)],
            leaf_indices,
            self.get_leaf_slice(tree_slice).start,
        )

    def _compute_leaf_stats(
        self, tree_slice: slice, in_bag_samples: InBagSamples, verifier: LeafVerifier | None
    ) -> Float64Array:
        """Return each leaf's row count, weight and sums of the labels of `verifier`."""
        n_leaves = self.get_leaf_slice(tree_slice).stop - in_bag_samples.first_leaf
        leaf_stats = np.zeros(
            (n_leaves, FIRST_SUM_COLUMN + (verifier.n_label_sums if verifier else 0))
        )
        label_columns, label_values = (
            (verifier.label_columns, verifier.label_values) if verifier else (None, None)
        )
        leaf_members.accumulate_leaf_stats(
            in_bag_samples.leaves,
            in_bag_samples.first_leaf,
            in_bag_samples.row_indices,
            in_bag_samples.weights,
            label_columns,
            label_values,
            leaf_stats,
        )
        return leaf_stats

    def _index_leaf_members(
        self,
        tree_slice: slice,
        in_bag_samples: InBagSamples,
        leaf_stats: Float64Array,
        entries: Array,
    ) -> _LeafMembers:
        leaf_slice, normalize = self.get_leaf_slice(tree_slice), self._aggregation != "shared"
        size_stats = leaf_members.index_leaf_members(
            in_bag_samples, leaf_stats, normalize, self.leaf_heads[leaf_slice], entries
        )
        if size_stats is None:
            raise make_x_mismatch_error(
                f"X_train gives trees {tree_slice.start} to {tree_slice.stop - 1} a total of "
                f"{len(in_bag_samples.row_indices)} rows, which exceeds the capacity of "
                f"{len(entries)} leaf entries computed from the stored node sizes",
                Cause("a tree was modified after fit", "refit the model"),
            )
        if self.leaf_weights is not None:
            weights_by_aggregation = {
                "kernel": leaf_stats[:, WEIGHT_COLUMN],
                "void_free": leaf_stats[:, COUNT_COLUMN] > 0,
            }
            self.leaf_weights[leaf_slice] = weights_by_aggregation.get(self._aggregation, 1)
            if self._tree_weights is not None:
                n_leaves = np.diff(self.leaf_starts[tree_slice.start : tree_slice.stop + 1])
                self.leaf_weights[leaf_slice] *= self._tree_weights[tree_slice].repeat(n_leaves)
        sum_squared_sizes, min_leaf_size = size_stats
        members_per_query = (
            (tree_slice.stop - tree_slice.start)
            * sum_squared_sizes
            / max(len(in_bag_samples.row_indices), 1)
        )
        return _LeafMembers(
            in_bag_samples.row_indices,
            in_bag_samples.weights,
            members_per_query,
            min_leaf_size == 0,
        )

    def _update_totals(self, members: _LeafMembers) -> None:
        leaf_members.add_row_weights(members.row_indices, members.weights, self.diagonal_sums)
        self.n_members += len(members.row_indices)
        self.members_per_query += members.members_per_query
        self.has_empty_leaves |= members.has_empty_leaves

    def get_leaf_slice(self, tree_slice: slice) -> slice:
        return slice(
            int(self.leaf_starts[tree_slice.start]), int(self.leaf_starts[tree_slice.stop])
        )

    def get_leaf_sizes(self, tree: int) -> Array:
        """Return the number of members in each leaf of `tree`."""
        leaf_heads = self.leaf_heads[self.get_leaf_slice(slice(tree, tree + 1))]
        header_indices = self.entry_starts[tree] + np.maximum(~leaf_heads, 0)
        leaf_sizes: Array = np.where(leaf_heads < 0, self.entries["row"][header_indices], 1)
        return leaf_sizes
