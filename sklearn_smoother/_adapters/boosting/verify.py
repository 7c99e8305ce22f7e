"""Recompute a booster round by round, and compare each leaf with the stored model."""

from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np

from ..._core.boosting.links import IdentityLink, LogitLink, LogLink
from ..._core.boosting.losses import BaseLoss
from ..._core.boosting.recurrence import TrainingLeafAssignments
from ..._native import loss_gradients as kernels
from ..._native.layout import Array, Float64Array
from ..._utils.dataframes import select_validated_rows
from ..._utils.parallel import ExecutionContext, split_range
from ..base import raise_unsupported
from .baseline import matches_baseline
from .diagnosis import MismatchReporter
from .model_spec import (
    BoosterSpec,
    BoosterTrainingData,
    LeafEstimate,
    LeafEstimator,
    LeafStatistics,
    SampleMaskGenerator,
    TreeContext,
)

# Relative error of a small leaf's sums, which libraries obtain by subtracting large float64 sums.
_CANCELLATION_RTOL = 1e-13
# Columns of `leaf_sums`: the kernel accumulates count, weight, gradient and hessian. The last two
# columns hold the largest absolute gradient and the hessian sum of the leaf's tree.
_N_KERNEL_COLUMNS, _HESSIAN_COLUMN, _MAX_GRADIENT_COLUMN, _TREE_HESSIAN_COLUMN = 4, 3, 4, 5


@dataclass
class VerificationResult:
    leaf_stats: LeafStatistics
    # The final raw predictions in the library's precision, of shape (n_outputs, n_rows).
    raw_predictions: Float64Array
    # One loss per round.
    losses: list[BaseLoss]
    # One estimate per tree if the leaf estimator sets `requires_samples`, else empty.
    leaf_estimates: list[LeafEstimate] = field(default_factory=list)


def raise_learning_rate_changed(model: object, mismatch: str) -> NoReturn:
    raise_unsupported(
        model,
        f"its trees were not all fitted with its current learning_rate ({mismatch}), as happens "
        "when learning_rate follows a schedule or is changed after or between fits",
        "Refit with a constant learning_rate.",
    )


def _choose_bucket_format(spec: BoosterSpec) -> tuple[int, np.dtype[np.generic]]:
    """Return the number of buckets per leaf, and the smallest dtype for a tree's bucket indices."""
    n_sample_types = max(
        spec.leaf_estimator.n_sample_types, 2 if spec.mask_generator_factories else 1
    )
    max_buckets = n_sample_types * int(np.diff(spec.leaf_predictor.leaf_starts).max(initial=1))
    return n_sample_types, np.min_scalar_type(max_buckets - 1)


def _convert_buckets(
    leaf_assignments: TrainingLeafAssignments, spec: BoosterSpec
) -> TrainingLeafAssignments:
    """Convert `leaf_assignments` of the same trees to the bucket format of `spec`."""
    n_sample_types, dtype = _choose_bucket_format(spec)
    if n_sample_types == leaf_assignments.n_sample_types:
        return leaf_assignments
    return replace(
        leaf_assignments,
        buckets=(leaf_assignments.buckets // leaf_assignments.n_sample_types).astype(dtype)
        * n_sample_types,
        n_sample_types=n_sample_types,
    )


def _assign_training_leaves(
    spec: BoosterSpec, training_data: BoosterTrainingData, context: ExecutionContext
) -> TrainingLeafAssignments:
    leaf_predictor = spec.leaf_predictor
    n_outputs = len(spec.baseline)
    n_rows = len(training_data.weights)
    n_sample_types, dtype = _choose_bucket_format(spec)
    buckets = np.empty((leaf_predictor.n_trees, n_rows), dtype=dtype)
    first_leaf_indices = leaf_predictor.leaf_starts[:-1, None].astype(np.int32)
    blocks = split_range(n_rows, leaf_predictor.rows_per_block) if leaf_predictor.n_trees else []
    for rows in context.track_progress(blocks, len(blocks), "predicting leaves"):
        if spec.predict_training_leaves is None:
            leaf_matrix = leaf_predictor.predict_leaves(
                select_validated_rows(training_data.X, rows), context
            )
        else:
            leaf_matrix = spec.predict_training_leaves(rows)
        np.subtract(leaf_matrix, first_leaf_indices, out=buckets[:, rows], casting="unsafe")
        # Free this block before the next one is allocated.
        del leaf_matrix
    if n_sample_types > 1:
        buckets *= n_sample_types
    round_starts, tree_outputs = spec.round_starts, spec.tree_outputs
    return TrainingLeafAssignments(
        buckets,
        n_sample_types,
        leaf_predictor.leaf_starts,
        np.arange(0, leaf_predictor.n_trees + 1, n_outputs)
        if round_starts is None
        else round_starts,
        np.arange(leaf_predictor.n_trees) % n_outputs if tree_outputs is None else tree_outputs,
        n_outputs,
    )


class BoosterVerifier:
    """Recomputes every leaf of a booster and compares it with the stored model.

    Raw predictions accumulate the stored leaf values, so an error in one leaf does not propagate.
    """

    def __init__(
        self,
        model: object,
        spec: BoosterSpec,
        training_data: BoosterTrainingData,
        context: ExecutionContext,
        leaf_assignments: TrainingLeafAssignments | None = None,
    ) -> None:
        self._model = model
        self._spec = spec
        self._training_data = training_data
        self._context = context
        self.leaf_assignments = (
            _assign_training_leaves(spec, training_data, context)
            if leaf_assignments is None
            else _convert_buckets(leaf_assignments, spec)
        )
        # Set by `verify_leaves` once the stored row counts and hessian sums have been reproduced.
        self.leaf_sizes_match = False
        self._reporter = MismatchReporter(spec, training_data, self.leaf_assignments)
        # For each tree that no in-bag mask matches: its leaves, and their statistics under the most
        # likely mask.
        self._unmatched_trees: dict[int, tuple[slice, LeafStatistics]] = {}
        shape = len(spec.baseline), len(training_data.weights)
        self._y = np.zeros(shape) if training_data.y is None else training_data.y
        self._total_weight = float(training_data.weights.sum())
        label_magnitude = float(np.abs(self._y[:, training_data.weights > 0]).max())
        self._gradient_rtol = spec.gradient_rtol
        if spec.uses_float32 and isinstance(spec.loss.link, LogLink):
            # exp turns the rounding of a float32 raw prediction z into a relative error eps * |z|.
            self._gradient_rtol *= (
                1 + max(abs(spec.baseline[0]), abs(np.log(label_magnitude or 1))) / 4
            )
        label_magnitude *= isinstance(spec.loss.link, IdentityLink)
        absolute_tolerance = (
            10
            * _CANCELLATION_RTOL
            * max(label_magnitude, np.abs(spec.baseline).max(), spec.label_magnitude)
        )
        self._value_tolerances = (
            spec.leaf_value_rtol * np.abs(spec.leaf_values) + absolute_tolerance + 1e-37
        )

    def _build_leaf_stats(self, leaf_sums: Float64Array) -> LeafStatistics:
        spec = self._spec
        counts, sum_weights, sum_gradients, sum_hessians, max_gradients, tree_hessians = leaf_sums.T
        sum_hessians = spec.hessian_factor * sum_hessians
        weight_tolerances = (
            self._gradient_rtol * sum_weights + _CANCELLATION_RTOL * self._total_weight
        )
        if spec.loss.has_constant_weights:
            return LeafStatistics(
                counts,
                sum_weights,
                sum_gradients,
                sum_hessians,
                max_gradients * weight_tolerances,
                weight_tolerances,
            )
        # The library rounds a prediction p before computing p - y and 1 - p.
        hessian_tolerances = self._gradient_rtol * sum_hessians + weight_tolerances * isinstance(
            spec.loss.link, LogitLink
        )
        hessian_tolerances += _CANCELLATION_RTOL * spec.hessian_factor * tree_hessians
        # Hessians and gradients have the same unit only under a non-identity link.
        gradient_tolerances = max_gradients * weight_tolerances + hessian_tolerances * (
            not isinstance(spec.loss.link, IdentityLink)
        )
        return LeafStatistics(
            counts,
            sum_weights,
            sum_gradients,
            sum_hessians,
            gradient_tolerances,
            hessian_tolerances,
        )

    def _matches_stored_counts(self, leaves: slice, leaf_stats: LeafStatistics) -> bool:
        stored_counts = self._spec.leaf_counts
        return (
            stored_counts is None
            or not (np.abs(leaf_stats.counts - stored_counts[leaves]) > 0).any()
        )

    def _weights_match(self, leaves: slice, leaf_stats: LeafStatistics) -> bool:
        spec = self._spec
        if spec.leaf_weights is None:
            return True
        if spec.leaf_weights_are_hessians:
            recomputed_weights = leaf_stats.sum_hessians
            tolerances = spec.hessian_factor * leaf_stats.hessian_tolerances
        else:
            recomputed_weights = leaf_stats.sum_weights
            tolerances = (
                spec.gradient_rtol * recomputed_weights + _CANCELLATION_RTOL * self._total_weight
            )
        return not (np.abs(recomputed_weights - spec.leaf_weights[leaves]) > tolerances).any()

    def _values_match(self, leaves: slice, leaf_estimate: LeafEstimate) -> bool:
        if self._training_data.y is None:
            return True
        differences = np.abs(leaf_estimate.values - self._spec.leaf_values[leaves])
        # fmax discards the NaN of an unsplit tree: learning rate 0 times an infinite tolerance.
        return bool(
            (
                differences <= np.fmax(leaf_estimate.tolerances, 0) + self._value_tolerances[leaves]
            ).all()
        )

    def _recompute_rounds(
        self, mask_generator: SampleMaskGenerator | None, compare_values: bool
    ) -> VerificationResult | None:
        """Accumulate all leaf statistics, and record each row's sample type in the buckets.

        Return None if no mask from `mask_generator` matches some tree.
        """
        spec = self._spec
        leaf_assignments = self.leaf_assignments
        weights = self._training_data.weights
        raw_predictions = np.repeat(spec.baseline[:, None], len(weights), axis=1)
        derivatives = np.empty((2, *raw_predictions.shape))
        bucket_values = np.repeat(spec.leaf_values, leaf_assignments.n_sample_types)
        leaf_sums = np.zeros((len(spec.leaf_values), _TREE_HESSIAN_COLUMN + 1))
        losses: list[BaseLoss] = []
        leaf_estimates: list[LeafEstimate] = []
        for round_index in self._context.track_progress(
            range(leaf_assignments.n_rounds), leaf_assignments.n_rounds, "verifying"
        ):
            loss = spec.loss.specialize_for_round(self._y, raw_predictions, weights)
            round_slice = slice(round_index, round_index + 1)
            loss.compute_gradient_hessian(self._y, raw_predictions, *derivatives)
            for tree_index in leaf_assignments.get_tree_range(round_slice):
                tree_derivatives = derivatives[:, leaf_assignments.tree_outputs[tree_index]]
                is_match, leaf_estimate = self._recompute_tree(
                    tree_index,
                    raw_predictions,
                    tree_derivatives,
                    leaf_sums,
                    mask_generator,
                    compare_values,
                )
                if not is_match:
                    return None
                if leaf_estimate is not None and spec.leaf_estimator.requires_samples:
                    leaf_estimates.append(leaf_estimate._replace(sample_types=None))
                    loss = leaf_estimate.loss or loss
            losses.append(loss)
            leaf_assignments.add_leaf_values(
                round_slice, bucket_values, raw_predictions, spec.uses_float32
            )
        # The rounding error scales with the first round's gradients, even if later ones are small.
        leaf_sums[:, _MAX_GRADIENT_COLUMN] = np.maximum(
            leaf_sums[:, _MAX_GRADIENT_COLUMN],
            leaf_sums[:1, _MAX_GRADIENT_COLUMN] * spec.loss.has_constant_weights,
        )
        return VerificationResult(
            self._build_leaf_stats(leaf_sums), raw_predictions, losses, leaf_estimates
        )

    def _recompute_tree(
        self,
        tree_index: int,
        raw_predictions: Float64Array,
        derivatives: Float64Array,
        leaf_sums: Float64Array,
        mask_generator: SampleMaskGenerator | None,
        compare_values: bool,
    ) -> tuple[bool, LeafEstimate | None]:
        training_data = self._training_data
        leaf_estimator = self._spec.leaf_estimator
        n_sample_types = self.leaf_assignments.n_sample_types
        leaves = slice(*self.leaf_assignments.leaf_starts[tree_index : tree_index + 2].tolist())
        buckets = self.leaf_assignments.buckets[tree_index]
        tree_leaves = buckets // n_sample_types if n_sample_types > 1 else buckets

        def set_sample_types(sample_types: Array, factor: int) -> None:
            np.multiply(tree_leaves, n_sample_types, out=buckets)
            np.add(buckets, sample_types.view(np.uint8) * np.uint8(factor), out=buckets)

        candidate_masks = [None] if mask_generator is None else mask_generator(tree_index)
        rejected_stats = None
        for candidate_mask in candidate_masks:
            if candidate_mask is not None:
                set_sample_types(~candidate_mask, n_sample_types - 1)
            elif n_sample_types > 1:
                np.multiply(tree_leaves, n_sample_types, out=buckets)
            bucket_sums = np.zeros(
                (n_sample_types * (leaves.stop - leaves.start), _N_KERNEL_COLUMNS)
            )
            negative_gradients, hessians = derivatives
            max_gradient = kernels.accumulate_bucket_stats(
                buckets,
                training_data.count_weights,
                training_data.weights,
                negative_gradients,
                hessians,
                bucket_sums,
            )
            leaf_sums[leaves, :_N_KERNEL_COLUMNS] = bucket_sums[::n_sample_types]
            leaf_sums[leaves, _MAX_GRADIENT_COLUMN] = max_gradient
            leaf_sums[leaves, _TREE_HESSIAN_COLUMN] = bucket_sums[:, _HESSIAN_COLUMN].sum()
            if candidate_mask is None and not leaf_estimator.requires_samples:
                return True, None
            leaf_stats = self._build_leaf_stats(leaf_sums[leaves])
            sizes_match = self._matches_stored_counts(leaves, leaf_stats) and self._weights_match(
                leaves, leaf_stats
            )
            if not sizes_match and candidate_mask is not None:
                rejected_stats = rejected_stats or LeafStatistics(*map(np.copy, leaf_stats))
                continue
            if not (compare_values or leaf_estimator.requires_samples):
                return True, None
            in_bag_mask = (
                np.ones(len(buckets), dtype=bool) if candidate_mask is None else candidate_mask
            )
            values_and_tolerances = self._spec.leaf_values[leaves], self._value_tolerances[leaves]
            tree_context = TreeContext(
                tree_index,
                tree_leaves,
                in_bag_mask,
                training_data,
                self._y,
                raw_predictions,
                *values_and_tolerances,
            )
            leaf_estimate = leaf_estimator.estimate_leaves(
                leaves, leaf_stats, tree_context if leaf_estimator.requires_samples else None
            )
            if compare_values and not self._values_match(leaves, leaf_estimate):
                continue
            if leaf_estimate.sample_types is not None:
                set_sample_types(
                    np.where(in_bag_mask, leaf_estimate.sample_types, np.uint8(n_sample_types - 1)),
                    1,
                )
            return True, leaf_estimate
        if rejected_stats is not None and not compare_values:
            self._unmatched_trees.setdefault(tree_index, (leaves, rejected_stats))
        return False, None

    def _estimate_all_leaves(
        self, leaf_estimator: LeafEstimator, verification: VerificationResult
    ) -> LeafEstimate:
        if not verification.leaf_estimates:
            leaves = slice(0, len(self._spec.leaf_values))
            empty_estimate = LeafEstimate(np.empty(0), np.empty(0), np.empty((0, 1)))
            return (
                leaf_estimator.estimate_leaves(leaves, verification.leaf_stats, None)
                if leaves.stop
                else empty_estimate
            )
        values, tolerances, coefficients = zip(
            *(leaf_estimate[:3] for leaf_estimate in verification.leaf_estimates), strict=True
        )
        return LeafEstimate(
            np.concatenate(values), np.concatenate(tolerances), np.concatenate(coefficients)
        )

    def _check_leaf_sizes(self, leaves: slice, leaf_stats: LeafStatistics) -> None:
        if not (
            self._matches_stored_counts(leaves, leaf_stats)
            and self._weights_match(leaves, leaf_stats)
        ):
            raise self._reporter.make_leaf_size_error(
                leaves, leaf_stats, self._matches_stored_counts, self._weights_match
            )

    def verify_leaves(self) -> tuple[VerificationResult, LeafEstimate]:
        spec, all_leaves = self._spec, slice(None)
        # With few rows, a wrong in-bag mask can match the leaf counts and weights, so a second
        # attempt also compares the leaf values.
        attempts = [
            (make_generator(), compare_values)
            for compare_values in (False, True)
            for make_generator in spec.mask_generator_factories
        ]
        default_attempts: list[tuple[SampleMaskGenerator | None, bool]] = [(None, False)]
        first_failure: tuple[VerificationResult, LeafEstimate] | None = None
        for mask_generator, compare_values in attempts or default_attempts:
            if (verification := self._recompute_rounds(mask_generator, compare_values)) is None:
                continue
            self._check_leaf_sizes(slice(0, len(spec.leaf_values)), verification.leaf_stats)
            self.leaf_sizes_match = True
            self._check_baseline()
            leaf_estimate = self._estimate_all_leaves(spec.leaf_estimator, verification)
            if self._values_match(all_leaves, leaf_estimate):
                return verification, leaf_estimate
            first_failure = first_failure or (verification, leaf_estimate)
            if spec.recover_leaf_estimator and (
                leaf_estimator := spec.recover_leaf_estimator(verification.leaf_stats)
            ):
                leaf_estimate = self._estimate_all_leaves(leaf_estimator, verification)
                if self._values_match(all_leaves, leaf_estimate):
                    return verification, leaf_estimate
        if first_failure is None:
            leaves, leaf_stats = self._unmatched_trees[max(self._unmatched_trees)]
            raise self._reporter.make_leaf_size_error(
                leaves, leaf_stats, self._matches_stored_counts, self._weights_match
            )
        self._check_noise_leaves(*first_failure)
        if self._has_only_learning_rate_mismatch(first_failure[1]):
            stored_values, recomputed_values = spec.leaf_values, first_failure[1].values
            leaf_index = np.abs(stored_values - recomputed_values).argmax()
            raise_learning_rate_changed(
                self._model,
                f"a leaf stores value {stored_values[leaf_index]:.9g}, "
                f"expected {recomputed_values[leaf_index]:.9g}",
            )
        raise self._reporter.make_leaf_value_error(first_failure[1], self._values_match)

    def _check_noise_leaves(
        self, verification: VerificationResult, leaf_estimate: LeafEstimate
    ) -> None:
        """Raise UnsupportedModelError if only leaves with zero gradient and hessian sums differ.

        With histogram subtraction, such a leaf's value can be a ratio of two rounding errors.
        """
        spec, leaf_stats = self._spec, verification.leaf_stats
        if spec.leaf_weights is None:
            return
        is_noise = (
            (leaf_stats.sum_gradients == 0)
            & (leaf_stats.sum_hessians == 0)
            & (spec.leaf_weights > 0)
        )
        values = np.where(is_noise, spec.leaf_values, leaf_estimate.values)
        if self._values_match(slice(None), leaf_estimate._replace(values=values)):
            index = int(np.where(is_noise, np.abs(spec.leaf_values), 0).argmax())
            tree_index, leaf_index = self._reporter.locate_leaf(index)
            raise_unsupported(
                self._model,
                f"the library's rounding gave the value {spec.leaf_values[index]:.6g} to tree "
                f"{tree_index}, leaf {leaf_index}, whose gradient and hessian sums are zero",
                "Refit with a larger L2 penalty or min_child_weight.",
            )

    def _check_baseline(self) -> None:
        y, weights = self._training_data.y, self._spec.baseline_weights
        if y is None or weights is None or not self._spec.verify_baseline:
            return
        if not matches_baseline(self._spec, y, weights):
            raise self._reporter.make_baseline_error(y, weights)

    def _has_only_learning_rate_mismatch(self, leaf_estimate: LeafEstimate) -> bool:
        leaf_starts, expected_values = self.leaf_assignments.leaf_starts, leaf_estimate.values
        # With a single round, rescaled labels are indistinguishable from another learning rate.
        if self.leaf_assignments.n_rounds < 2 or np.count_nonzero(expected_values) < 2 * (
            len(leaf_starts) - 1
        ):
            return False
        squared_norms = np.add.reduceat(expected_values**2, leaf_starts[:-1])
        dot_products = np.add.reduceat(expected_values * self._spec.leaf_values, leaf_starts[:-1])
        factors = np.divide(
            dot_products, squared_norms, out=np.ones(len(squared_norms)), where=squared_norms > 0
        )
        rescaled_values = expected_values * np.repeat(factors, np.diff(leaf_starts))
        return self._values_match(slice(None), leaf_estimate._replace(values=rescaled_values))
