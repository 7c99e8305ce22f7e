"""Newton-step leaf values, with L1 and L2 penalties, `max_delta_step` and monotonic constraints."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._native.layout import Array, Float64Array
from .model_spec import LeafEstimate, LeafEstimator, LeafStatistics, TreeContext


class MonotonicConstraints(NamedTuple):
    """The splits of all trees. An entry of `children` is a split index, or `~leaf_index`."""

    children: Array
    # Per split: 1 requires right value >= left value, -1 requires the opposite, 0 is unconstrained.
    directions: Array
    # The L2 penalty in the value of each split node.
    l2_penalties: Float64Array | float


@dataclass(frozen=True)
class NewtonLeafEstimator(LeafEstimator):
    """Computes `learning_rate * clip(G / (sum_hessians + l2_penalty), ±max_delta_step)`.

    G is `sum_gradients` after soft thresholding by `l1_penalty`.
    """

    learning_rates: Float64Array
    l2_penalties: Float64Array
    l1_penalty: float = 0.0
    max_delta_step: float = np.inf
    constraints: MonotonicConstraints | None = None

    def _compute_newton_steps(
        self, leaf_stats: LeafStatistics, l2_penalties: Float64Array
    ) -> tuple[Float64Array, Float64Array, Float64Array]:
        """Return the values, tolerances and coefficients, before scaling by the learning rate."""
        gradient_sums = leaf_stats.sum_gradients
        denominators = leaf_stats.sum_hessians + l2_penalties
        is_used = (leaf_stats.sum_weights > 0) & (denominators > 1e-300)
        coefficients = np.divide(1, denominators, out=np.zeros(len(gradient_sums)), where=is_used)
        unclipped_values = coefficients * (
            gradient_sums - np.clip(gradient_sums, -self.l1_penalty, self.l1_penalty)
        )
        values = np.clip(unclipped_values, -self.max_delta_step, self.max_delta_step)
        # Lower bound on the library's denominator. A bound of 0 gives an infinite tolerance.
        min_denominators = np.maximum(denominators - leaf_stats.hessian_tolerances, l2_penalties)
        tolerances = np.divide(
            leaf_stats.gradient_tolerances + np.abs(values) * leaf_stats.hessian_tolerances,
            min_denominators,
            out=np.where(leaf_stats.sum_weights > 0, np.inf, 0),
            where=is_used & (min_denominators > 0),
        )
        if self.l1_penalty or self.max_delta_step < np.inf:
            default_coefficients = coefficients * (self.l1_penalty == 0)
            coefficients = np.divide(
                values,
                gradient_sums,
                out=default_coefficients,
                where=(values != coefficients * gradient_sums) & (gradient_sums != 0),
            )
        return values, tolerances, coefficients

    def estimate_leaves(
        self, leaves: slice, leaf_stats: LeafStatistics, tree_context: TreeContext | None
    ) -> LeafEstimate:
        learning_rates = self.learning_rates[leaves]
        if self.constraints is None:
            values, tolerances, coefficients = self._compute_newton_steps(
                leaf_stats, self.l2_penalties[leaves]
            )
            return LeafEstimate(
                learning_rates * values,
                np.abs(learning_rates) * tolerances,
                (learning_rates * coefficients)[:, None],
            )
        return self._estimate_constrained_leaves(self.constraints, leaves, leaf_stats)

    def _estimate_constrained_leaves(
        self, constraints: MonotonicConstraints, leaves: slice, leaf_stats: LeafStatistics
    ) -> LeafEstimate:
        """Estimate leaf values, clipping each node to the bounds that `constraints` imply.

        Each bound is the mean of the values of an ancestor's two children.
        """
        n_leaves, n_splits = len(self.learning_rates), len(constraints.children)
        n_nodes = n_leaves + n_splits
        children = np.where(
            constraints.children < 0, ~constraints.children, n_leaves + constraints.children
        )
        parents = n_leaves + np.repeat(np.arange(n_splits), 2)
        child_adjacency = sparse.csr_array(
            (np.ones(len(parents)), (parents, children.ravel())), shape=(n_nodes, n_nodes)
        )
        descendant_leaves = _compute_transitive_closure(
            child_adjacency, sparse.eye_array(n_nodes, n_leaves, format="csr")[:, leaves]
        )
        l2_penalties = np.r_[self.l2_penalties, np.broadcast_to(constraints.l2_penalties, n_splits)]
        values, tolerances, coefficients = self._compute_newton_steps(
            LeafStatistics(*(descendant_leaves @ sums for sums in leaf_stats)), l2_penalties
        )
        bounding_splits = _clip_to_bounds(children, constraints.directions, values, tolerances)
        (clipped_nodes,) = np.nonzero(bounding_splits >= 0)
        bound_children = child_adjacency[n_leaves + bounding_splits[clipped_nodes]].tocoo()
        bound_adjacency = sparse.csr_array(
            (bound_children.data / 2, (clipped_nodes[bound_children.row], bound_children.col)),
            shape=(n_nodes, n_nodes),
        )
        coefficients[clipped_nodes] = 0
        reachable_weights = _compute_transitive_closure(
            bound_adjacency.T.tocsr(), bound_adjacency[leaves].T.tocsr()
        ).T
        learning_rates = self.learning_rates[leaves]
        cross_leaf_coefficients = sparse.csr_array(
            (reachable_weights * coefficients * learning_rates[:, None]) @ descendant_leaves
        )
        leaf_coefficients = (learning_rates * coefficients[leaves])[:, None]
        return LeafEstimate(
            learning_rates * values[leaves],
            np.abs(learning_rates) * tolerances[leaves],
            leaf_coefficients,
            cross_leaf_coefficients,
        )


def _compute_transitive_closure(
    adjacency: sparse.csr_array, term: sparse.csr_array
) -> sparse.csr_array:
    """Return the sum of `adjacency**k @ term` over all k >= 0. `adjacency` must be acyclic."""
    total = term
    while (term := adjacency @ term).nnz:
        total = total + term
    return total


def _clip_to_bounds(
    children: Array, directions: Array, values: Float64Array, tolerances: Float64Array
) -> Array:
    """Clip `values` in place, parents first, and propagate `tolerances` to the children.

    Return, for each node, the index of the split whose bound clipped it, or -1.
    """
    n_leaves = len(values) - len(children)
    bounds = np.repeat([[-np.inf], [np.inf]], len(values), axis=1)
    bound_sources, bounding_splits = np.full(bounds.shape, -1), np.full(len(values), -1)
    bound_tolerances = np.zeros(len(values))
    splits = np.setdiff1d(np.arange(len(children)), children.ravel() - n_leaves)
    while len(splits):
        child_pairs, nodes = children[splits], n_leaves + splits[:, None]
        lower_bounds, upper_bounds = bounds[:, child_pairs] = bounds[:, nodes]
        lower_bound_splits, upper_bound_splits = bound_sources[:, child_pairs] = bound_sources[
            :, nodes
        ]
        unclipped_values = values[child_pairs]
        bounding_splits[child_pairs] = np.where(
            unclipped_values < lower_bounds,
            lower_bound_splits,
            np.where(unclipped_values > upper_bounds, upper_bound_splits, -1),
        )
        values[child_pairs] = np.clip(unclipped_values, lower_bounds, upper_bounds)
        tolerances[child_pairs] = np.maximum(tolerances[child_pairs], bound_tolerances[nodes])
        bound_tolerances[child_pairs] = tolerances[child_pairs].max(axis=1, keepdims=True)
        (constrained_indices,) = directions[splits].nonzero()
        upper_child = (directions[splits[constrained_indices]] > 0).astype(np.intp)
        for side, child in enumerate((upper_child, 1 - upper_child)):
            bounds[side, child_pairs[constrained_indices, child]] = values[
                child_pairs[constrained_indices]
            ].mean(axis=1)
            bound_sources[side, child_pairs[constrained_indices, child]] = splits[
                constrained_indices
            ]
        splits = child_pairs[child_pairs >= n_leaves] - n_leaves
    return bounding_splits
