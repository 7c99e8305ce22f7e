"""Leaf values that are a quantile of the residuals: one residual, or an interpolation of two."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._core.boosting.losses import CenteredTargets, HuberLoss, RoundLeafGetter
from ..._core.predictors.base import compute_offsets
from ..._native.layout import Array, BoolArray, Float64Array, Int64Array
from .model_spec import (
    BoosterTrainingData,
    LeafEstimate,
    LeafEstimator,
    LeafStatistics,
    TreeContext,
)

# Relative perturbations of the quantile level. If the level coincides with a step of the weighted
# CDF, the rounding of the library's cumulative sums determines which side is selected.
_LEVEL_PERTURBATIONS = (0, -1e-12, 1e-12, -2e-7, 2e-7, -1e-5, 1e-5)


class SortedResiduals:
    """The rows in `row_mask`, sorted by leaf and then by value. Indices refer to this order."""

    def __init__(
        self, values: Float64Array, weights: Float64Array, leaves: Array, row_mask: BoolArray
    ) -> None:
        (rows,) = row_mask.nonzero()
        # LightGBM's quantile depends on the order of tied rows if their weights differ.
        has_uniform_weights = weights[rows].min(initial=np.inf) == weights[rows].max(initial=np.inf)
        rows = rows[values[rows].argsort(kind=None if has_uniform_weights else "stable")]
        self.rows = rows[leaves[rows].argsort(kind="stable")]
        self.values, self.weights = values[self.rows], weights[self.rows]
        leaf_sizes = np.bincount(leaves[rows])
        # The nonempty leaves, and the first and last sorted index of each.
        (self.leaves,) = leaf_sizes.nonzero()
        leaf_starts = compute_offsets(leaf_sizes[self.leaves])
        self.first_indices, self.last_indices = leaf_starts[:-1], leaf_starts[1:] - 1
        self.cumulative_weights = np.concatenate(
            [
                leaf_weights.cumsum()
                for leaf_weights in np.split(self.weights, self.first_indices[1:])
            ]
        )

    def count_per_leaf(self, mask: BoolArray) -> Int64Array:
        counts: Int64Array = np.add.reduceat(mask, self.first_indices, dtype=np.int64)
        return counts

    def broadcast_to_rows(self, leaf_values: Array) -> Array:
        return np.repeat(leaf_values, self.last_indices - self.first_indices + 1)

    def find_ties(self, indices: Int64Array) -> BoolArray:
        """Return the mask of rows whose value equals the value at their leaf's entry of `indices`.

        Rows of zero weight are excluded, unless all tied rows of the leaf have zero weight.
        """
        is_tied: BoolArray = self.values == self.broadcast_to_rows(self.values[indices])
        is_weighted_tie = is_tied & (self.weights > 0)
        return is_weighted_tie | (
            is_tied & self.broadcast_to_rows(self.count_per_leaf(is_weighted_tie) == 0)
        )


class QuantileIndices(NamedTuple):
    """For each leaf, two sorted indices and the interpolation weight of `upper`."""

    lower: Int64Array
    upper: Int64Array
    fraction: Float64Array

    def interpolate_values(self, values: Float64Array) -> Float64Array:
        return values[self.lower] + self.fraction * (values[self.upper] - values[self.lower])


QuantileMethod = Callable[[SortedResiduals, float], QuantileIndices]


def find_inverted_cdf_quantile(sorted_residuals: SortedResiduals, level: float) -> QuantileIndices:
    """Find each leaf's smallest value whose normalized cumulative weight is at least `level`."""
    target_weights = sorted_residuals.broadcast_to_rows(
        level * sorted_residuals.cumulative_weights[sorted_residuals.last_indices]
    )
    indices = np.minimum(
        sorted_residuals.first_indices
        + sorted_residuals.count_per_leaf(sorted_residuals.cumulative_weights < target_weights),
        sorted_residuals.last_indices,
    )
    return QuantileIndices(indices, indices, np.zeros(len(indices)))


@dataclass(frozen=True)
class InterpolatedQuantile:
    """Interpolates at the zero-based rank `level * (n_rows + count_offset) + rank_offset`."""

    count_offset: int
    rank_offset: int = 0

    def __call__(self, sorted_residuals: SortedResiduals, level: float) -> QuantileIndices:
        max_ranks = sorted_residuals.last_indices - sorted_residuals.first_indices
        ranks = np.clip(
            level * (max_ranks + 1 + self.count_offset) + self.rank_offset, 0, max_ranks
        )
        lower = sorted_residuals.first_indices + ranks.astype(np.int64)
        return QuantileIndices(
            lower, np.minimum(lower + 1, sorted_residuals.last_indices), ranks % 1
        )


LINEAR_QUANTILE, WEIBULL_QUANTILE = InterpolatedQuantile(-1), InterpolatedQuantile(1, -1)


@dataclass(frozen=True)
class LightGBMWeightedQuantile:
    """LightGBM's weighted quantile.

    Up to version 4.6, LightGBM interpolates over the next row's weight (`lookahead=1`), and
    therefore extrapolates.
    """

    lookahead: int

    def __call__(self, sorted_residuals: SortedResiduals, level: float) -> QuantileIndices:
        target_weights = level * sorted_residuals.cumulative_weights[sorted_residuals.last_indices]
        counts_below = sorted_residuals.count_per_leaf(
            sorted_residuals.cumulative_weights
            <= sorted_residuals.broadcast_to_rows(target_weights)
        )
        upper = np.minimum(
            sorted_residuals.first_indices + counts_below, sorted_residuals.last_indices
        )
        is_interior = (sorted_residuals.first_indices < upper) & (
            upper < sorted_residuals.last_indices
        )
        segment_ends = upper + self.lookahead * is_interior
        segment_weights = (
            sorted_residuals.cumulative_weights[segment_ends]
            - sorted_residuals.cumulative_weights[segment_ends - 1]
        )
        fraction = np.full(len(upper), float(self.lookahead))
        np.divide(
            target_weights - sorted_residuals.cumulative_weights[segment_ends - 1],
            segment_weights,
            out=fraction,
            where=segment_weights >= 1,
        )
        return QuantileIndices(upper - is_interior, upper, fraction * is_interior)


def _iter_quantile_candidates(
    sorted_residuals: SortedResiduals, level: float, methods: Sequence[QuantileMethod]
) -> Iterator[QuantileIndices]:
    return (
        method(sorted_residuals, level * (1 + perturbation))
        for perturbation in _LEVEL_PERTURBATIONS
        for method in methods
    )


def _select_matching_quantile(
    candidates: Iterator[QuantileIndices],
    compute_leaf_values: Callable[[QuantileIndices], Float64Array],
    stored_values: Float64Array,
    tolerances: Float64Array,
) -> QuantileIndices:
    """Select, per leaf, the first candidate that matches `stored_values`, or else the first one."""
    selected = next(candidates)
    while (
        is_unmatched := np.abs(compute_leaf_values(selected) - stored_values) > tolerances
    ).any():
        if (quantile_indices := next(candidates, None)) is None:
            break
        is_new_match = is_unmatched & (
            np.abs(compute_leaf_values(quantile_indices) - stored_values) <= tolerances
        )
        selected = QuantileIndices(
            *(
                np.where(is_new_match, *pair)
                for pair in zip(quantile_indices, selected, strict=True)
            )
        )
    return selected


def _iter_endpoint_weights(
    sorted_residuals: SortedResiduals, quantile_indices: QuantileIndices
) -> Iterator[tuple[BoolArray, Float64Array]]:
    """Yield the mask of tied rows and their per-leaf weight, for the lower and upper endpoint."""
    fraction = quantile_indices.fraction * (
        sorted_residuals.values[quantile_indices.lower]
        != sorted_residuals.values[quantile_indices.upper]
    )
    for indices, endpoint_weights in (
        (quantile_indices.lower, 1 - fraction),
        (quantile_indices.upper, fraction),
    ):
        is_tied = sorted_residuals.find_ties(indices) & sorted_residuals.broadcast_to_rows(
            endpoint_weights != 0
        )
        yield is_tied, endpoint_weights / np.maximum(sorted_residuals.count_per_leaf(is_tied), 1)


def iter_quantile_baselines(
    y: Float64Array,
    weights: Float64Array,
    row_mask: BoolArray,
    level: float,
    methods: Sequence[QuantileMethod],
) -> Iterator[tuple[float, Float64Array]]:
    """Yield each distinct candidate for the baseline quantile of `y`, with its row weights."""
    sorted_residuals = SortedResiduals(y, weights, np.zeros(len(y), np.uint8), row_mask)
    seen_values = set()
    for quantile_indices in _iter_quantile_candidates(sorted_residuals, level, methods):
        if (
            value := float(quantile_indices.interpolate_values(sorted_residuals.values)[0])
        ) not in seen_values:
            seen_values.add(value)
            row_weights = np.zeros(len(y))
            for is_tied, tie_weights in _iter_endpoint_weights(sorted_residuals, quantile_indices):
                row_weights[sorted_residuals.rows[is_tied]] = tie_weights[0]
            yield value, row_weights


def select_baseline_weights(
    baselines: Iterator[tuple[float, Float64Array]], baseline: float
) -> Float64Array:
    """Return the weights of the first candidate that equals `baseline` within float32 rounding.

    If no candidate matches, return the weights of the first one.
    """
    candidates = list(baselines)
    matching_weights = (
        weights for value, weights in candidates if abs(value - baseline) <= 1.2e-7 * abs(baseline)
    )
    return next(matching_weights, candidates[0][1])


def _compute_residuals(tree_context: TreeContext, uses_float32: bool = False) -> Float64Array:
    residuals: Float64Array = tree_context.y[0] - tree_context.raw_predictions[0]
    return residuals.astype(np.float32).astype(np.float64) if uses_float32 else residuals


def _compute_tolerances(
    sorted_residuals: SortedResiduals, tree_context: TreeContext, rtol: float
) -> Float64Array:
    """Compute each leaf's tolerance, which scales with its largest absolute residual."""
    magnitudes = np.maximum(
        np.abs(sorted_residuals.values[sorted_residuals.first_indices]),
        np.abs(sorted_residuals.values[sorted_residuals.last_indices]),
    )
    tolerances: Float64Array = tree_context.tolerances[sorted_residuals.leaves] + rtol * magnitudes
    return tolerances


@dataclass(frozen=True)
class QuantileLeafEstimator(LeafEstimator):
    """Computes quantile leaf values. `methods` are the definitions across library versions."""

    learning_rates: Float64Array
    level: float
    methods: Sequence[QuantileMethod]
    rtol: float
    # The row weights of the quantile. None means the training weights.
    weights: Float64Array | None = None
    uses_float32: bool = False
    requires_samples = True
    n_sample_types = 3

    def get_row_weights(self, training_data: BoosterTrainingData) -> Float64Array:
        is_inverted_cdf = self.methods == (find_inverted_cdf_quantile,)
        return (
            (training_data.weights > 0).astype(np.float64)
            if is_inverted_cdf
            else training_data.count_weights
        )

    def estimate_leaves(
        self, leaves: slice, leaf_stats: LeafStatistics, tree_context: TreeContext | None
    ) -> LeafEstimate:
        assert tree_context is not None
        weights = tree_context.training_data.weights if self.weights is None else self.weights
        row_mask = tree_context.in_bag_mask & (self.get_row_weights(tree_context.training_data) > 0)
        values, tolerances, coefficients = np.zeros((3, len(tree_context.stored_values), 2))
        sample_types = np.full(len(row_mask), 2, dtype=np.uint8)
        if row_mask.any():
            sorted_residuals = SortedResiduals(
                _compute_residuals(tree_context, self.uses_float32),
                weights,
                tree_context.leaves,
                row_mask,
            )
            learning_rates = self.learning_rates[leaves][sorted_residuals.leaves]
            tolerances[sorted_residuals.leaves, 0] = leaf_tolerances = _compute_tolerances(
                sorted_residuals, tree_context, self.rtol
            )
            quantile_indices = _select_matching_quantile(
                _iter_quantile_candidates(sorted_residuals, self.level, self.methods),
                lambda quantile_indices: (
                    learning_rates * quantile_indices.interpolate_values(sorted_residuals.values)
                ),
                tree_context.stored_values[sorted_residuals.leaves],
                leaf_tolerances,
            )
            values[sorted_residuals.leaves, 0] = (
                learning_rates * quantile_indices.interpolate_values(sorted_residuals.values)
            )
            for sample_type, (is_tied, tie_weights) in enumerate(
                _iter_endpoint_weights(sorted_residuals, quantile_indices)
            ):
                sample_types[sorted_residuals.rows[is_tied]] = sample_type
                coefficients[sorted_residuals.leaves, sample_type] = learning_rates * tie_weights
        return LeafEstimate(values[:, 0], tolerances[:, 0], coefficients, sample_types=sample_types)


@dataclass(frozen=True, eq=False)
class _MedianCenteredHuberLoss(HuberLoss):
    """One round of `HuberLeafEstimator`, which clips each residual around its leaf's median."""

    medians: Float64Array | None = None

    def linearize_gradient(
        self,
        targets: CenteredTargets,
        raw_predictions: Float64Array,
        get_round_leaves: RoundLeafGetter,
        label_coefficients: Float64Array,
        prediction_coefficients: Float64Array,
    ) -> None:
        assert self.medians is not None
        irls_weights = self.compute_irls_weights(
            targets.y, raw_predictions + self.medians[get_round_leaves(0)]
        )
        label_coefficients[:] = prediction_coefficients[:] = irls_weights * targets.weights


@dataclass(frozen=True)
class HuberLeafEstimator(LeafEstimator):
    """scikit-learn's Huber leaf value: the median residual plus the mean clipped deviation."""

    learning_rate: float
    # Deviations from the median are clipped at this quantile of all absolute residuals.
    level: float
    rtol: float
    requires_samples = True
    n_sample_types = 3

    def estimate_leaves(
        self, leaves: slice, leaf_stats: LeafStatistics, tree_context: TreeContext | None
    ) -> LeafEstimate:
        assert tree_context is not None
        residuals, weights = _compute_residuals(tree_context), tree_context.training_data.weights
        sorted_residuals = SortedResiduals(
            residuals, weights, tree_context.leaves, tree_context.in_bag_mask & (weights > 0)
        )
        deltas = iter_quantile_baselines(
            np.abs(residuals), weights, weights > 0, self.level, (find_inverted_cdf_quantile,)
        )
        first_estimate = None
        for delta, _ in deltas:
            leaf_estimate = self._estimate_for_delta(delta, sorted_residuals, tree_context)
            if (
                np.abs(leaf_estimate.values - tree_context.stored_values)
                <= leaf_estimate.tolerances
            ).all():
                return leaf_estimate
            first_estimate = first_estimate or leaf_estimate
        assert first_estimate is not None
        return first_estimate

    def _estimate_for_delta(
        self, delta: float, sorted_residuals: SortedResiduals, tree_context: TreeContext
    ) -> LeafEstimate:
        weight_sums = sorted_residuals.cumulative_weights[sorted_residuals.last_indices]

        def compute_leaf_means(terms: Float64Array) -> Float64Array:
            means: Float64Array = (
                np.add.reduceat(sorted_residuals.weights * terms, sorted_residuals.first_indices)
                / weight_sums
            )
            return means

        def compute_leaf_values(quantile_indices: QuantileIndices) -> Float64Array:
            medians = sorted_residuals.values[quantile_indices.lower]
            clipped_deviations = np.clip(
                sorted_residuals.values - sorted_residuals.broadcast_to_rows(medians), -delta, delta
            )
            return self.learning_rate * (medians + compute_leaf_means(clipped_deviations))

        values, tolerances, medians = np.zeros((3, len(tree_context.stored_values)))
        tolerances[sorted_residuals.leaves] = leaf_tolerances = _compute_tolerances(
            sorted_residuals, tree_context, self.rtol
        )
        candidates = _iter_quantile_candidates(sorted_residuals, 0.5, (find_inverted_cdf_quantile,))
        quantile_indices = _select_matching_quantile(
            candidates,
            compute_leaf_values,
            tree_context.stored_values[sorted_residuals.leaves],
            leaf_tolerances,
        )
        values[sorted_residuals.leaves] = compute_leaf_values(quantile_indices)
        medians[sorted_residuals.leaves] = sorted_residuals.values[quantile_indices.lower]
        loss = _MedianCenteredHuberLoss(delta, medians=medians)
        is_tied = sorted_residuals.find_ties(quantile_indices.lower)
        irls_weights = loss.compute_irls_weights(
            sorted_residuals.values,
            sorted_residuals.broadcast_to_rows(sorted_residuals.values[quantile_indices.lower]),
        )
        # Rows tied with the median also receive the weight that clipping removes from other rows.
        coefficients = np.zeros((len(values), 2))
        coefficients[sorted_residuals.leaves, 0] = self.learning_rate / weight_sums
        coefficients[sorted_residuals.leaves, 1] = (
            self.learning_rate
            / weight_sums
            * (
                1
                + compute_leaf_means(1 - irls_weights)
                / compute_leaf_means(is_tied.astype(np.float64))
            )
        )
        sample_types = np.zeros(len(tree_context.in_bag_mask), dtype=np.uint8)
        sample_types[sorted_residuals.rows[is_tied]] = 1
        return LeafEstimate(values, tolerances, coefficients, sample_types=sample_types, loss=loss)
