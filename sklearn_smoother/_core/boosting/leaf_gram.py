"""Statistics of a booster's S from leaf-by-leaf matrices, in time linear in n_train.

Leaf values solve N γ = U y. The unit lower triangular N describes how later leaves depend on
earlier ones, and U holds the leaves' weights on the labels. The trees' part of a row of S is
qᵀ N⁻¹ U, where q indicates the query's leaves, and its squared norm is qᵀ N⁻¹ U Uᵀ N⁻ᵀ q.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from scipy import sparse

from ..._native import leaf_gram as kernels
from ..._native.layout import Float64Array, Int32Array, Int64Array
from ..._utils import cost_model
from ..._utils.memory import require_memory
from ..._utils.parallel import ExecutionContext, split_range
from ..predictors.base import compute_offsets
from . import triangular
from .recurrence import BoostingRecurrence
from .sample_groups import SampleGroups, group_samples, make_bucket_groups
from .triangular import Panels

# Target n_trees * n_rows, and minimum n_rows, for one block of recomputed working weights.
_BLOCK_ELEMENTS, _MIN_BLOCK_ROWS = 2**22, 2**13


class LeafGramSolver:
    """Computes squared norms and leverage from N and U.

    `label_ratios` arguments are results of `BaseBoostingOperator.compute_label_ratios`.
    """

    def __init__(self, recurrence: BoostingRecurrence) -> None:
        self._recurrence = recurrence
        # A leaf without coefficients has value 0. All such leaves map to index 0, which stays zero.
        self._active_leaf_mask = np.diff(recurrence.leaf_coefficients.indptr) > 0
        self._matrix_indices = (np.cumsum(self._active_leaf_mask) * self._active_leaf_mask).astype(
            np.int32
        )
        self._tree_starts = compute_offsets(self._active_leaf_mask)[recurrence.leaf_starts] + 1
        n_trees, self._matrix_size = len(recurrence.buckets), int(self._tree_starts[-1])
        self._panel_tree_slices = split_range(
            n_trees, n_trees * cost_model.ROWS_PER_PANEL / self._matrix_size
        )
        self._panel_starts = np.r_[
            0, self._tree_starts[[tree_slice.stop for tree_slice in self._panel_tree_slices]]
        ]

    def estimate_cost_ns(self, n_queries: int, is_cached: bool) -> float:
        """Estimate the cost of one target's statistics, including setup unless `is_cached`."""
        recurrence = self._recurrence
        n_trees, n_rows = recurrence.buckets.shape
        # This algorithm squares the row weights and leaf coefficients, which must not overflow.
        max_magnitudes = (
            np.abs(recurrence.leaf_coefficients.data).max(initial=0),
            recurrence.row_weights.sum(),
        )
        if self._matrix_size == 1 or max(max_magnitudes) > 1e140:
            return np.inf
        cost_ns = cost_model.TREE_PAIR_COST_NS * n_trees**2 / 2 * n_queries
        if is_cached:
            return float(cost_ns)
        n_passes = 1 if recurrence.working_weights is None else 2
        cost_ns += cost_model.TREE_PAIR_COST_NS * n_trees**2 / 2 * n_rows * n_passes
        return float(
            cost_ns
            + cost_model.FLOP_COST_NS * self._matrix_size**3
            + cost_model.TREE_GROUP_COST_NS * n_trees
        )

    def has_enough_memory(self, n_cached_matrices: int) -> bool:
        """Return whether memory suffices for the setup plus `n_cached_matrices` Gram matrices."""
        try:
            n_bytes = (
                5 * self._matrix_size**2 * (n_cached_matrices + self._recurrence.n_sample_types)
            )
            require_memory(n_bytes, "", "")
        except MemoryError:
            return False
        return True

    def _iter_coefficient_blocks(
        self, label_ratios: Float64Array
    ) -> Iterator[tuple[slice, Float64Array, Float64Array]]:
        """Yield (row_slice, label_coefficients, prediction_coefficients) for each block of rows.

        Both arrays have shape (n_trees, n_rows).
        """
        recurrence = self._recurrence
        n_trees, n_rows = recurrence.buckets.shape
        for row_slice in split_range(n_rows, max(_BLOCK_ELEMENTS // n_trees, _MIN_BLOCK_ROWS)):
            if recurrence.working_weights is None:
                weights = np.tile(recurrence.row_weights[row_slice], (n_trees, 1))
                yield row_slice, weights, weights
                continue
            _, label_coefficients, prediction_coefficients = recurrence.working_weights.select_rows(
                row_slice, np.ascontiguousarray(recurrence.buckets[:, row_slice])
            ).compute_all_coefficients()
            label_coefficients *= label_ratios[:, None, row_slice]
            tree_indexer = recurrence.tree_outputs, recurrence.tree_rounds
            yield row_slice, label_coefficients[tree_indexer], prediction_coefficients[tree_indexer]

    def _build_sample_groups(self, context: ExecutionContext) -> SampleGroups:
        if self._recurrence.working_weights is not None:
            return make_bucket_groups(self._recurrence)
        # The overlap table has up to max_groups**2 elements, and must be small relative to the
        # row count and fit in the CPU cache.
        max_groups = min(
            cost_model.MAX_GRAM_SAMPLE_GROUPS, np.sqrt(len(self._recurrence.row_weights) / 4)
        )
        return group_samples(
            self._recurrence,
            self._panel_tree_slices,
            lambda _, __, n_refined_groups: n_refined_groups <= max_groups,
            context,
        )

    def _select_active_leaves(self, leaf_matrix: sparse.csr_array) -> sparse.csc_array:
        zero_row = sparse.csr_array((1, leaf_matrix.shape[1]))
        return sparse.vstack(
            [zero_row, sparse.csr_array(leaf_matrix)[self._active_leaf_mask]]
        ).tocsc()

    def _build_system_matrices(
        self, label_ratios: Float64Array, include_products: bool, context: ExecutionContext
    ) -> tuple[Panels, Panels]:
        """Return the panels of N and of U Uᵀ. The latter are empty unless `include_products`."""
        recurrence, sample_groups = self._recurrence, self._build_sample_groups(context)
        bucket_indicator = sample_groups.build_bucket_indicator(recurrence)
        leaf_bucket_indicator = sparse.kron(
            sparse.eye_array(len(self._active_leaf_mask)), np.ones((1, recurrence.n_sample_types))
        )
        leaf_coefficients, leaf_membership = (
            self._select_active_leaves(matrix @ bucket_indicator)
            for matrix in (recurrence.leaf_coefficients, leaf_bucket_indicator)
        )
        system_panels = triangular.allocate_panels(self._panel_starts)
        product_panels = triangular.allocate_panels(self._panel_starts) if include_products else []
        output_indices = recurrence.tree_outputs[sample_groups.tree_starts[:-1]]
        tree_panel_indices = np.repeat(
            range(len(self._panel_tree_slices)),
            [tree_slice.stop - tree_slice.start for tree_slice in self._panel_tree_slices],
        )

        def add_tree_group(
            tree_group: int,
            block_groups: SampleGroups,
            prediction_coefficients: Float64Array,
            label_coefficients: Float64Array | None,
        ) -> None:
            first_leaf, leaf_stop = self._tree_starts[
                sample_groups.tree_starts[tree_group : tree_group + 2]
            ].tolist()
            first_sample_group, sample_group_stop = sample_groups.group_starts[
                tree_group : tree_group + 2
            ].tolist()
            panel_index = tree_panel_indices[sample_groups.tree_starts[tree_group]]
            panel_rows = slice(
                first_leaf - self._panel_starts[panel_index],
                leaf_stop - self._panel_starts[panel_index],
            )
            group_coefficients = leaf_coefficients[
                first_leaf:leaf_stop, first_sample_group:sample_group_stop
            ]

            def compute_overlaps(
                other_tree_groups: Int64Array, weights: Float64Array, factors: Float64Array | None
            ) -> Float64Array:
                overlaps = np.zeros((sample_group_stop - first_sample_group, sample_group_stop))
                for chunk_slice in split_range(
                    len(other_tree_groups), cost_model.MAX_KERNEL_CALL_COST_NS / len(weights)
                ):
                    context.check_cancelled()
                    kernels.accumulate_overlaps(
                        block_groups,
                        tree_group,
                        other_tree_groups[chunk_slice],
                        weights,
                        factors,
                        overlaps,
                    )
                return np.ascontiguousarray((group_coefficients @ overlaps).T)

            earlier_tree_groups = np.arange(tree_group + 1)
            group_overlaps = compute_overlaps(
                earlier_tree_groups[
                    output_indices[earlier_tree_groups] == output_indices[tree_group]
                ],
                prediction_coefficients,
                None,
            )
            system_panels[panel_index][panel_rows, :leaf_stop] += (
                leaf_membership[:leaf_stop, :sample_group_stop] @ group_overlaps
            ).T
            if not include_products:
                return
            if label_coefficients is not None:
                group_overlaps = compute_overlaps(
                    earlier_tree_groups, label_coefficients[tree_group], label_coefficients
                )
            elif not has_binary_weights:
                group_overlaps = compute_overlaps(
                    earlier_tree_groups, prediction_coefficients**2, None
                )
            product_panels[panel_index][panel_rows, :leaf_stop] += (
                leaf_coefficients[:leaf_stop, :sample_group_stop] @ group_overlaps
            ).T

        n_tree_groups, n_rows = sample_groups.row_groups.shape
        cost_ns = cost_model.TREE_PAIR_COST_NS * n_tree_groups**2 * n_rows
        weights = recurrence.row_weights
        has_binary_weights = np.array_equal(weights, weights**2)
        if recurrence.working_weights is None:
            context.run_tasks(
                lambda tree_group: add_tree_group(tree_group, sample_groups, weights, None),
                range(n_tree_groups),
                cost_ns,
            )
        else:
            for (
                row_slice,
                label_coefficients,
                prediction_coefficients,
            ) in self._iter_coefficient_blocks(label_ratios):
                block_groups = sample_groups._replace(
                    row_groups=sample_groups.row_groups[:, row_slice]
                )
                tasks = [
                    (
                        tree_group,
                        block_groups,
                        prediction_coefficients[tree_group],
                        label_coefficients,
                    )
                    for tree_group in range(n_tree_groups)
                ]
                context.run_tasks(
                    lambda task: add_tree_group(*task),
                    tasks,
                    cost_ns * len(prediction_coefficients[0]) / n_rows,
                )
        self._zero_within_round_blocks(system_panels)
        return system_panels, product_panels

    def _zero_within_round_blocks(self, system_panels: Panels) -> None:
        round_starts = self._tree_starts[self._recurrence.round_starts]
        for panel, panel_offset in zip(system_panels, self._panel_starts.tolist(), strict=False):
            for first_leaf, leaf_stop in pairwise(round_starts.tolist()):
                if leaf_stop > panel_offset:
                    panel[
                        max(first_leaf - panel_offset, 0) : leaf_stop - panel_offset, first_leaf:
                    ] = 0

    def compute_gram(self, label_ratios: Float64Array, context: ExecutionContext) -> Panels:
        """Return N⁻¹ U Uᵀ N⁻ᵀ, doubled off the diagonal so that norms need one triangle only."""
        system_panels, gram = self._build_system_matrices(label_ratios, True, context)
        triangular.solve_two_sided(system_panels, gram, context)
        for panel in gram:
            panel *= 2
            row_indices = np.arange(len(panel))
            panel[row_indices, row_indices - len(panel)] /= 2
        return gram

    def _sum_pair_entries(
        self,
        panels: Panels,
        leaf_indices: Int32Array,
        column_indices: Int32Array,
        prefix_lengths: Int64Array,
        factors: Float64Array | None,
        context: ExecutionContext,
    ) -> Float64Array:
        """Sum matrix entries for each tree and row, into shape (n_trees, n_rows).

        For tree t and row i, the matrix row is that of `leaf_indices[t, i]`, and the columns are
        `column_indices[:prefix_lengths[t], i]`. `factors`, if not None, scales each term.
        """
        row_indices, out = self._matrix_indices.take(leaf_indices), np.empty(leaf_indices.shape)
        for tree_slice, panel_offset in zip(
            self._panel_tree_slices, self._panel_starts.tolist(), strict=False
        ):
            row_indices[tree_slice] -= panel_offset

        def sum_block(row_slice: slice) -> None:
            block_columns = column_indices[:, row_slice].T.copy()
            block_factors = None if factors is None else factors[:, row_slice].T.copy()
            for panel, tree_slice in zip(panels, self._panel_tree_slices, strict=True):
                context.check_cancelled()
                panel_rows = row_indices[tree_slice, row_slice]
                kernels.sum_pair_entries(
                    panel,
                    panel_rows,
                    block_columns,
                    prefix_lengths[tree_slice],
                    block_factors,
                    out[tree_slice, row_slice],
                )

        cost_ns = cost_model.TREE_PAIR_COST_NS * leaf_indices.shape[1] * float(prefix_lengths.sum())
        context.run_tasks(
            sum_block,
            split_range(leaf_indices.shape[1], cost_model.ROWS_PER_PAIR_SUM_TASK),
            cost_ns,
        )
        return out

    def compute_norm_increments(
        self, gram: Panels, leaf_indices: Int32Array, output_index: int, context: ExecutionContext
    ) -> Float64Array:
        """Return each tree's Gram terms with the trees of `output_index` up to and including it.

        The result has shape (n_trees, n_rows).
        """
        tree_mask = self._recurrence.tree_outputs == output_index
        column_indices = self._matrix_indices.take(leaf_indices[tree_mask])
        return self._sum_pair_entries(
            gram, leaf_indices, column_indices, np.cumsum(tree_mask), None, context
        )

    def iter_diagonal_weights(
        self,
        label_ratios: Float64Array,
        get_leaf_indices: Callable[[slice], Int32Array],
        context: ExecutionContext,
    ) -> Iterator[tuple[slice, Int32Array, Float64Array]]:
        """Yield (row_slice, leaf_indices, weights) for each block of training rows.

        `weights[t, i]` is the weight on label i of the leaf that contains row i in tree t.
        """
        inverse_panels, _ = self._build_system_matrices(label_ratios, False, context)
        triangular.invert_triangular_matrix(inverse_panels, context)
        leaf_coefficients = self._select_active_leaves(self._recurrence.leaf_coefficients).tocsr()
        bucket_starts = self._recurrence.n_sample_types * self._recurrence.leaf_starts
        for panel_index, tree_slice in enumerate(self._panel_tree_slices):
            panel_coefficients = leaf_coefficients[
                : inverse_panels[panel_index].shape[1], : bucket_starts[tree_slice.stop]
            ]
            inverse_panels[panel_index] = np.ascontiguousarray(
                inverse_panels[panel_index] @ panel_coefficients
            )
        prefix_lengths = np.arange(len(bucket_starts))[1:]
        bucket_offsets = bucket_starts[:-1, None].astype(np.int32)
        for row_slice, label_coefficients, _ in self._iter_coefficient_blocks(label_ratios):
            buckets = self._recurrence.buckets[:, row_slice].astype(np.int32) + bucket_offsets
            leaf_indices = get_leaf_indices(row_slice)
            yield (
                row_slice,
                leaf_indices,
                self._sum_pair_entries(
                    inverse_panels,
                    leaf_indices,
                    buckets,
                    prefix_lengths,
                    label_coefficients,
                    context,
                ),
            )
