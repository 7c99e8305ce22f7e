"""Trees whose leaves predict a median: one row's label, or the midpoint of two."""

from collections.abc import Callable

import numpy as np

from ..._native.layout import Array, BoolArray, Float64Array, Int32Array
from ..._utils.diagnosis import format_value_pair
from ..._utils.errors import make_y_mismatch_error
from ..._utils.numerics import FLOAT64_EPSILON
from ..._utils.parallel import ExecutionContext
from ..base import BaseOperator
from ..composite import RowSumCorrectedOperator, WeightedSumOperator
from .operator import ForestOperator, LeafVerifier, TreeSampleWeights


class MedianLeafOperator(ForestOperator):
    """A forest operator that averages only the rows whose labels define each leaf's median.

    `mean_operator` is the same forest with all leaf members at their sample weights.
    """

    def __init__(
        self,
        mean_operator: ForestOperator,
        labels: Float64Array,
        get_stored_medians: Callable[[int], Float64Array],
        n_members: Array,
        context: ExecutionContext,
    ) -> None:
        """`get_stored_medians(tree)` returns the leaf values that `labels` must reproduce."""
        median_weights = _MedianSampleWeights(mean_operator, labels, get_stored_medians, context)
        verifier = LeafVerifier(None, n_members)
        super().__init__(
            mean_operator.leaf_predictor,
            mean_operator.X_train,
            median_weights,
            context,
            verifier=verifier,
        )
        # Out-of-bag masks and KeRF weights depend on the original sample weights, not the medians.
        self.tree_sample_weights = mean_operator.tree_sample_weights
        self.mean_operator = mean_operator

    def get_singleton_leaf_mask(self) -> BoolArray:
        return self.mean_operator.get_singleton_leaf_mask()


def get_distribution_operator(operator: BaseOperator) -> BaseOperator:
    """Return the operator for the conditional label distribution, as used for quantiles.

    Median leaves are replaced with their `mean_operator`, which weights all leaf members.
    """
    if isinstance(operator, WeightedSumOperator | RowSumCorrectedOperator):
        return operator.map_members(get_distribution_operator)
    return operator.mean_operator if isinstance(operator, MedianLeafOperator) else operator


class _MedianSampleWeights(TreeSampleWeights):
    """Assigns weight 0.5 to each of a leaf's two middle labels, which may be equal."""

    def __init__(
        self,
        mean_operator: ForestOperator,
        labels: Float64Array,
        get_stored_medians: Callable[[int], Float64Array],
        context: ExecutionContext,
    ) -> None:
        super().__init__(mean_operator.n_train)
        self._in_bag_weights = mean_operator.tree_sample_weights
        self._predict_tree_leaves = mean_operator.leaf_predictor.make_tree_predictor(
            mean_operator.X_train, context
        )
        self._leaf_starts = mean_operator.leaf_predictor.leaf_starts
        self._labels = labels
        self._label_sort_indices = np.argsort(labels).astype(np.int32)
        self._get_stored_medians = get_stored_medians

    def get_sample_weights(self, tree: int) -> Float64Array:
        in_bag_weights = self._in_bag_weights.get_sample_weights(tree)
        stored_medians = self._get_stored_medians(tree)
        row_indices = self._label_sort_indices[in_bag_weights[self._label_sort_indices] > 0]
        leaves = np.empty_like(row_indices)
        self._predict_tree_leaves(tree, row_indices, leaves)
        leaves -= self._leaf_starts[tree]
        # Use the smallest dtype: NumPy's stable sort is a linear-time radix sort up to 16 bits.
        sort_indices = np.argsort(
            leaves.astype(np.min_scalar_type(len(stored_medians))), kind="stable"
        )
        row_indices, leaves = row_indices[sort_indices], leaves[sort_indices]
        labels = self._labels[row_indices]
        lower_labels, upper_labels = _find_middle_labels(
            leaves, labels, in_bag_weights[row_indices], stored_medians
        )
        if not np.array_equal(
            recomputed_medians := (lower_labels + upper_labels) / 2, stored_medians
        ):
            leaf = (recomputed_medians != stored_medians).argmax()
            raise make_y_mismatch_error(
                "tree {}, leaf {} stores median {}, but y_train gives {}".format(
                    tree, leaf, *format_value_pair(stored_medians[leaf], recomputed_medians[leaf])
                )
            )
        weights = np.zeros(self.n_rows)
        for middle_labels in (lower_labels, upper_labels):
            tie_mask = labels == middle_labels[leaves]
            weights[row_indices[tie_mask]] += 0.5 / np.bincount(leaves[tie_mask])[leaves[tie_mask]]
        return weights


def _find_middle_labels(
    leaves: Int32Array, labels: Float64Array, weights: Float64Array, stored_medians: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return each leaf's lower and upper middle label, whose midpoint is the median.

    The rows must be sorted by leaf, then by label.
    """
    leaf_sizes = np.bincount(leaves)
    leaf_offsets = np.cumsum(leaf_sizes) - leaf_sizes

    def find_first_false(prefix_mask: BoolArray) -> Array:
        indices: Array = leaf_offsets + np.add.reduceat(prefix_mask, leaf_offsets, dtype=np.intp)
        return indices

    def compute_leaf_cumsum(values: Float64Array) -> Float64Array:
        cumulative_sums = np.cumsum(values)
        leaf_cumsum: Float64Array = (
            cumulative_sums - np.r_[0, cumulative_sums][leaf_offsets][leaves]
        )
        return leaf_cumsum

    total_weights = np.bincount(leaves, weights)[leaves]
    if np.array_equal(weights, np.rint(weights)) and weights.sum() < 2**52:
        excess_weights = 2 * compute_leaf_cumsum(weights) - total_weights
        lower_indices = find_first_false(excess_weights < 0)
        upper_indices = find_first_false(excess_weights <= 0)
        return labels[lower_indices], labels[upper_indices]
    # If a cumulative weight is within rounding error of 0.5, scikit-learn's summation order selects
    # that label, the next label or their midpoint. Use `stored_medians` to resolve the ambiguity.
    excess_weights = compute_leaf_cumsum(weights / total_weights) - 0.5
    tolerance = 4 * FLOAT64_EPSILON * (leaf_sizes[leaves] + 16) * (leaves + 2)
    index_bounds = (
        find_first_false(excess_weights < -tolerance),
        find_first_false(excess_weights <= tolerance),
    )
    lower_indices = find_first_false(labels <= stored_medians[leaves]) - 1
    upper_indices = find_first_false(labels < stored_medians[leaves])
    return labels[lower_indices.clip(*index_bounds)], labels[upper_indices.clip(*index_bounds)]
