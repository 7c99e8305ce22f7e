"""Statistics of a booster's S, computed by passes or the leaf Gram matrix, whichever is cheaper."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._native import boosting_pass
from ..._native.layout import Array, Float64Array, Int32Array, Int64Array
from ..._utils.parallel import ExecutionContext, split_range
from ..._utils.targets import TrainingTargets
from ..base import Query, TargetSummary
from .base_operator import BaseBoostingOperator, VerifiedBooster
from .buffers import N_LANES
from .leaf_gram import LeafGramSolver
from .links import IdentityLink, LogitLink
from .losses import SquaredErrorLoss
from .passes import split_into_panels, split_into_passes
from .removal import RemovalEffectSolver
from .triangular import Panels

# Target n_trees * n_queries per block. Staged statistics allocate several arrays of this size.
_STAGED_BLOCK_ELEMENTS = 2**19


class _LeafGram(NamedTuple):
    panels: Panels
    # For each leaf, the sum of its label weights and their dot product with `baseline_weights`.
    baseline_terms: Float64Array


def _add_negative_class(
    columns: Float64Array, labels: TrainingTargets, total: float
) -> Float64Array:
    """Prepend `total - columns` for a binary classifier, which has only class 1's column."""
    return (
        columns
        if columns.shape[1] == labels.n_values_per_output
        else np.hstack([total - columns, columns])
    )


class BoostingOperator(BaseBoostingOperator):
    """The operator of a boosted model. Norms are averaged over classes unless one is selected."""

    depends_on_label_scale = True

    def __init__(self, booster: VerifiedBooster) -> None:
        super().__init__(booster)
        self._gram_solver = LeafGramSolver(booster.recurrence)
        self.has_nonlinear_link = not isinstance(booster.loss.link, IdentityLink)
        self.has_squared_loss = isinstance(booster.loss, SquaredErrorLoss)
        self.removal_solver = RemovalEffectSolver(booster) if self.has_nonlinear_link else None
        # Computed lazily. A race between threads is harmless, since both compute the same value.
        self._gram_cache: dict[int, _LeafGram] = {}

    def _should_use_gram(
        self, n_queries: int, pass_cost_ns: float, context: ExecutionContext
    ) -> bool:
        cached_flags = [target_index in self._gram_cache for target_index in self.target_indices]
        cost_ns = sum(
            self._gram_solver.estimate_cost_ns(n_queries, is_cached) for is_cached in cached_flags
        )
        is_cheaper = cost_ns < pass_cost_ns and (
            all(cached_flags) or self._gram_solver.has_enough_memory(cached_flags.count(False))
        )
        context.warn_if_slow(cost_ns if is_cheaper else pass_cost_ns)
        return is_cheaper

    def _compute_baseline_terms(self, target_index: int, context: ExecutionContext) -> Float64Array:
        columns = np.ones(self.n_train), self.booster.baseline_weights[target_index]
        return np.hstack(
            [self.compute_leaf_values(column[:, None], target_index, context) for column in columns]
        )

    def _compute_prefix_sums(
        self, tree_values: Float64Array, tree_stops: Int64Array
    ) -> Float64Array:
        """Sum `tree_values` over each output's trees before each index in `tree_stops`.

        The result has shape (n_outputs, len(tree_stops), n_rows).
        """
        prefix_sums = []
        for output_index in range(self.recurrence.n_outputs):
            tree_mask = self.recurrence.tree_outputs == output_index
            output_values = tree_values if tree_mask.all() else tree_values[tree_mask]
            is_full_sum = len(tree_stops) == 1 and tree_stops[0] == len(tree_values)
            prefix_sums.append(
                output_values.sum(axis=0)[None]
                if is_full_sum
                else output_values.cumsum(axis=0)[np.cumsum(tree_mask)[tree_stops - 1] - 1]
            )
        return np.array(prefix_sums)

    def _compute_staged_secants(
        self, leaf_indices: Int32Array, tree_stops: Int64Array, target_index: int
    ) -> Float64Array:
        """Return secant factors that broadcast to shape (n_outputs, len(tree_stops), n_rows)."""
        link, baseline = self.booster.loss.link, self.booster.baseline[:, :, None]
        if isinstance(link, IdentityLink):
            return np.ones((1, 1, 1))
        raw_predictions = baseline + self._compute_prefix_sums(
            self.booster.recomputed_leaf_values.take(leaf_indices), tree_stops
        )
        return link.compute_secant_factors(baseline, raw_predictions, target_index)

    def _compute_gram_norms(
        self,
        leaf_indices: Int32Array,
        tree_stops: Int64Array,
        target_index: int,
        context: ExecutionContext,
    ) -> Float64Array:
        """Return squared row norms from the Gram matrix, of shape (len(tree_stops), n_rows)."""
        gram = self._gram_cache[target_index]
        secant_factors = self._compute_staged_secants(leaf_indices, tree_stops, target_index)

        def compute_weighted_sums(tree_values: Float64Array) -> Float64Array:
            weighted_sums: Float64Array = (
                secant_factors * self._compute_prefix_sums(tree_values, tree_stops)
            ).sum(axis=0)
            return weighted_sums

        tree_weight_sums, cross_terms = (
            compute_weighted_sums(column.take(leaf_indices)) for column in gram.baseline_terms.T
        )
        baseline_squared_norm = np.square(self.booster.baseline_weights[target_index]).sum()
        norms: Float64Array = (1 - tree_weight_sums) * (
            2 * cross_terms + (1 - tree_weight_sums) * baseline_squared_norm
        )
        for output_index, secant_factor in enumerate(secant_factors):
            norms += secant_factor * compute_weighted_sums(
                self._gram_solver.compute_norm_increments(
                    gram.panels, leaf_indices, output_index, context
                )
            )
        return norms.clip(min=0)

    def _iter_gram_norms(
        self, query: Query, tree_stops: Int64Array, context: ExecutionContext
    ) -> Iterator[Float64Array]:
        for target_index in self.target_indices:
            if target_index not in self._gram_cache:
                panels = self._gram_solver.compute_gram(
                    self.compute_label_ratios(target_index), context
                )
                self._gram_cache[target_index] = _LeafGram(
                    panels, self._compute_baseline_terms(target_index, context)
                )
        rows_per_block = (
            max(_STAGED_BLOCK_ELEMENTS // self.leaf_predictor.n_trees, 1024) * context.n_threads
        )
        row_slices = split_range(
            len(query),
            rows_per_block if len(tree_stops) == 1 else rows_per_block / context.n_threads,
        )
        for row_slice in context.track_progress(row_slices, len(row_slices), "rows"):
            leaf_indices = self.prepare_queries(query[row_slice], context)
            norms = [
                self._compute_gram_norms(leaf_indices, tree_stops, class_index, context)
                for class_index in self.target_indices
            ]
            yield np.mean(norms, axis=0)

    def _compute_backward_norms(
        self, leaf_indices: Int32Array, n_rounds: int, context: ExecutionContext
    ) -> Float64Array:
        norms = np.zeros(leaf_indices.shape[1])
        for rows, dense_rows in self.iter_rows_of_all_targets(leaf_indices, n_rounds, context):
            norms[rows] += np.einsum("ij,ij->i", dense_rows, dense_rows)
        return norms / len(self.target_indices)

    def compute_squared_norms(self, query: Query, context: ExecutionContext) -> Float64Array:
        if self._should_use_gram(len(query), len(query) * self.row_cost_ns, context):
            norm_blocks = self._iter_gram_norms(query, self.recurrence.round_starts[-1:], context)
            return np.concatenate([norms[0] for norms in norm_blocks])
        out, n_rounds = np.empty(len(query)), self.recurrence.n_rounds

        def compute_block_norms(
            leaf_indices: Int32Array, query_slice: slice, row_slice: slice
        ) -> None:
            out[row_slice] = self._compute_backward_norms(
                leaf_indices[:, query_slice], n_rounds, context
            )

        deque(self.run_tasks(query, compute_block_norms, context), maxlen=0)
        return out

    def compute_probe_norms(
        self, query: Query, n_probes: int, rng: np.random.RandomState, context: ExecutionContext
    ) -> Float64Array:
        if self.has_single_matrix:
            return super().compute_probe_norms(query, n_probes, rng, context)
        class_operators = map(self.select_class, self.target_indices)
        query = self.cache_query_leaves(query, context)
        probe_norms: Float64Array = np.mean(
            [
                operator.compute_probe_norms(query, n_probes, rng, context)
                for operator in class_operators
            ],
            axis=0,
        )
        return probe_norms

    def compute_leverage(self, context: ExecutionContext) -> Float64Array:
        pass_cost_ns = self.n_train * self.row_cost_ns
        cost_ns = self._gram_solver.estimate_cost_ns(self.n_train, False)
        if cost_ns >= pass_cost_ns or not self._gram_solver.has_enough_memory(0):
            context.warn_if_slow(pass_cost_ns)
            return super().compute_leverage(context)
        context.warn_if_slow(cost_ns)
        (target_index,) = self.target_indices
        out = np.empty(self.n_train)
        query = self.make_training_query()
        leaf_weight_sums = self.compute_leaf_values(
            np.ones((self.n_train, 1)), target_index, context
        )
        diagonal_blocks = self._gram_solver.iter_diagonal_weights(
            self.compute_label_ratios(target_index),
            lambda row_slice: self.prepare_queries(query[row_slice], context),
            context,
        )
        for row_slice, leaf_indices, diagonal_weights in diagonal_blocks:
            secant_factors = self.compute_secant_factors(leaf_indices, target_index)
            tree_weight_sums = (
                secant_factors * self.gather_leaf_values(leaf_indices, leaf_weight_sums)[:, :, 0]
            ).sum(axis=0)
            diagonal = (secant_factors[self.recurrence.tree_outputs] * diagonal_weights).sum(axis=0)
            baseline_weights = self.booster.baseline_weights[target_index, row_slice]
            out[row_slice] = diagonal + (1 - tree_weight_sums) * baseline_weights
        return out

    def compute_staged_norm_sums(self, query: Query, context: ExecutionContext) -> Float64Array:
        if not (n_rounds := self.recurrence.n_rounds):
            return np.empty(0)
        round_cost_ns = len(query) * self.row_cost_ns * n_rounds / 2
        column_cost_ns = (
            (self.n_train + 3 * len(query)) * self.row_cost_ns * len(self.target_indices)
        )
        if self._should_use_gram(len(query), min(round_cost_ns, column_cost_ns), context):
            norm_blocks = self._iter_gram_norms(query, self.recurrence.round_starts[1:], context)
            return np.asarray(sum(norms.sum(axis=1) for norms in norm_blocks))
        if round_cost_ns < column_cost_ns:
            return self._sum_staged_norms_by_round(query, context)
        return np.asarray(
            np.mean(
                [
                    self._sum_staged_norms_by_column(query, target_index, context)
                    for target_index in self.target_indices
                ],
                0,
            )
        )

    def _sum_staged_norms_by_round(self, query: Query, context: ExecutionContext) -> Float64Array:
        """Sum the staged norms with a backward pass from each round; cheapest for few queries."""
        self.solver.prepare_schedule(len(query), context)
        norm_sums = np.zeros(self.recurrence.n_rounds)
        row_slices = split_into_passes(len(query), self.rows_per_task)
        for row_slice in context.track_progress(row_slices, len(row_slices), "rows"):
            leaf_indices = self.prepare_queries(query[row_slice], context)
            tasks = [(leaf_indices, round_index + 1) for round_index in range(len(norm_sums))]
            cost_ns = len(tasks) * self.row_cost_ns * max(leaf_indices.shape[1], N_LANES)
            norm_sums += list(
                context.map_tasks(
                    lambda task: self._compute_backward_norms(*task, context).sum(), tasks, cost_ns
                )
            )
        return norm_sums

    def _sum_staged_norms_by_column(
        self, query: Query, target_index: int, context: ExecutionContext
    ) -> Float64Array:
        """Sum the staged norms by column: a unit vector's forward pass gives one at all stages."""
        self.solver.prepare_schedule(N_LANES, context)
        recurrence, baseline_weights = self.recurrence, self.booster.baseline_weights[target_index]

        def sum_squares(task: tuple[Int32Array, Float64Array, Array]) -> Float64Array:
            leaf_indices, secant_factors, column_indices = task
            baselines = np.zeros(N_LANES)
            baselines[: len(column_indices)] = baseline_weights[column_indices]
            centered_unit_vectors = np.tile(-baselines, (self.n_train, 1))
            centered_unit_vectors[column_indices, np.arange(len(column_indices))] += 1
            leaf_values = self.compute_leaf_values(centered_unit_vectors, target_index, context)
            squared_sums = np.zeros(recurrence.n_rounds)
            boosting_pass.add_staged_squares(
                recurrence, leaf_indices, secant_factors, leaf_values, baselines, squared_sums
            )
            return squared_sums

        norm_sums = np.zeros(recurrence.n_rounds)
        nonzero_columns = np.flatnonzero((self.row_weights != 0) | (baseline_weights != 0))
        rows_per_block = max(self.n_train // 4, self.rows_per_block)
        for row_slice in split_range(len(query), rows_per_block):
            leaf_indices = np.asfortranarray(self.prepare_queries(query[row_slice], context))
            secant_factors = self._compute_staged_secants(
                leaf_indices, recurrence.round_starts[1:], target_index
            )
            shape = recurrence.n_outputs, len(norm_sums), leaf_indices.shape[1]
            secant_factors = np.broadcast_to(np.asfortranarray(secant_factors), shape)
            tasks = [
                (leaf_indices, secant_factors, nonzero_columns[lane_slice])
                for lane_slice in split_into_panels(len(nonzero_columns))
            ]
            partial_sums = context.map_tasks(
                sum_squares, tasks, len(nonzero_columns) * self.row_cost_ns
            )
            norm_sums += sum(context.track_progress(partial_sums, len(tasks), "columns"))
        return norm_sums

    @cached_property
    def _mean_residuals(self) -> Float64Array:
        booster, recurrence = self.booster, self.recurrence
        raw_predictions = np.repeat(booster.baseline, self.n_train, axis=1)
        bucket_values = np.repeat(booster.leaf_values, recurrence.n_sample_types)
        prediction_sums = np.zeros(raw_predictions.shape)
        for round_index in range(max(recurrence.n_rounds, 1)):
            prediction_sums += booster.loss.link.apply_inverse_link(raw_predictions)
            recurrence.add_leaf_values(
                slice(round_index, min(round_index + 1, recurrence.n_rounds)),
                bucket_values,
                raw_predictions,
            )
        return booster.y - prediction_sums / max(recurrence.n_rounds, 1)

    def predicts_probability(self, is_classifier: bool) -> bool:
        # A regressor with a logistic objective predicts a probability too.
        return isinstance(self.booster.loss.link, LogitLink)

    def predict_targets(
        self, query: Query, labels: TrainingTargets, context: ExecutionContext
    ) -> Float64Array:
        return _add_negative_class(self.predict_query(query, context), labels, total=1)

    def compute_training_residuals(
        self, labels: TrainingTargets, context: ExecutionContext
    ) -> Float64Array | None:
        """Return each label minus its prediction, averaged over the rounds."""
        if self.has_nonlinear_link:
            return None
        return _add_negative_class(self._mean_residuals.T, labels, total=0)

    def compute_removal_changes(
        self,
        query: Query,
        labels: TrainingTargets,
        target: int,
        weights: Float64Array,
        context: ExecutionContext,
    ) -> Float64Array:
        if self.removal_solver is None:
            return super().compute_removal_changes(query, labels, target, weights, context)
        # A binary classifier's only raw prediction is that of class 1.
        is_binary = self.recurrence.n_outputs == 1 and labels.classes is not None
        sign, output_index = (2 * target - 1, 0) if is_binary else (1, target)

        def compute_gradients(row_slice: slice, raw_predictions: Float64Array) -> Float64Array:
            slopes = self.booster.loss.link.compute_secant_factors(
                raw_predictions, raw_predictions, output_index
            )
            return slopes[:, :, None] * weights[row_slice]

        gradients = self.sum_gradients(query, compute_gradients, weights.shape[1], context)
        return sign * self.removal_solver.propagate_gradients(*gradients, context)

    def sum_gradients(
        self,
        query: Query,
        compute_gradients: Callable[[slice, Float64Array], Float64Array],
        n_columns: int,
        context: ExecutionContext,
    ) -> tuple[Float64Array, Float64Array]:
        """Sum gradients with respect to the queries' raw predictions, by leaf and by output.

        `compute_gradients(row_slice, raw_predictions)` must return an array of shape
        (n_outputs, n_rows, n_columns).
        """
        leaf_gradients = np.zeros((self.leaf_predictor.n_leaves, n_columns))
        output_gradients = np.zeros((self.recurrence.n_outputs, n_columns))
        for row_slice in split_range(len(query), self.rows_per_block):
            leaf_indices = self.prepare_queries(query[row_slice], context)
            gradients = compute_gradients(
                row_slice, self.compute_raw_predictions(leaf_indices, self.booster.leaf_values)
            )
            self.scatter_to_leaves(leaf_indices, gradients, leaf_gradients)
            output_gradients += gradients.sum(axis=1)
        return leaf_gradients, output_gradients

    def compute_influence(
        self,
        query: Query,
        y_true: Array,
        query_weights: Float64Array,
        training: TargetSummary,
        context: ExecutionContext,
    ) -> tuple[Float64Array, float]:
        """Compute influence through raw predictions, so one confident error cannot dominate it."""
        loss, n_outputs = self.booster.loss, self.recurrence.n_outputs
        y = (y_true[None] if n_outputs == 1 else y_true == np.c_[:n_outputs]).astype(np.float64)
        losses = np.empty(len(query))

        def compute_negative_gradients(
            row_slice: slice, raw_predictions: Float64Array
        ) -> Float64Array:
            losses[row_slice] = loss.compute_losses(y[:, row_slice], raw_predictions).sum(axis=0)
            negative_gradients = loss.compute_negative_gradient(y[:, row_slice], raw_predictions)
            return (negative_gradients * query_weights[row_slice])[:, :, None]

        leaf_cotangents, output_cotangents = self.sum_gradients(
            query, compute_negative_gradients, 1, context
        )
        if self.removal_solver is not None:
            influence = self.removal_solver.propagate_gradients(
                -leaf_cotangents, -output_cotangents, context
            )
        else:
            influence = np.empty((1, self.n_train))
            with self._compute_label_weights(
                leaf_cotangents, self.recurrence.n_rounds, context
            ) as label_weights:
                label_weights.read_rows(slice(0, 1), influence)
            influence = (
                self.add_baseline_weights(influence, output_cotangents[0], 0) * self._mean_residuals
            )
        return influence[0], float(query_weights @ np.where(query_weights > 0, losses, 0))
