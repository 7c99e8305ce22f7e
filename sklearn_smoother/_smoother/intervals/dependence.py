"""Detect groups of dependent held-out rows from their leaf proximities.

An independent held-out row has the same expected proximity to training rows as to other held-out
rows. A row in a held-out group is closer to the rest of its group than to any training row.
"""

from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from ..._core.base import BaseOperator, Query
from ..._core.tree_ensemble import TreeEnsembleOperator
from ..._native.layout import Array, Float64Array
from ..._utils.parallel import ExecutionContext, split_range

_MAX_PROBE_ROWS = 200
_MAX_REFERENCE_ROWS = 20_000
_MAX_TREES = 64
# Threshold of the sign test. Mutual nearest neighbors can double the binomial variance.
_MIN_Z_SCORE = 3.5
# With fewer groups, a single group has more probability mass than both tails of a 90% interval.
MIN_GROUP_COUNT = 10


class SampleDependence(NamedTuple):
    """Dependence structure of the calibration rows."""

    effective_sample_size: float
    # Zero-based group code of each row, or None if the groups are unknown.
    groups: Array | None = None
    # Whether there is dependence across `groups`, as between adjacent periods of a time series.
    has_unknown_groups: bool = False


def find_dependence(
    operator: BaseOperator,
    query: Query,
    errors: Float64Array,
    weights: Float64Array,
    groups: Array | None,
    context: ExecutionContext,
) -> SampleDependence | None:
    """Estimate the dependence among the calibration rows, or return None if there is none."""
    group_dependence = (
        None if groups is None else _compute_group_dependence(groups, errors, weights)
    )
    group_codes = np.arange(len(query)) if groups is None else groups
    estimated_sample_size = (
        None
        if query.oob
        else _estimate_effective_sample_size(operator, query, errors, group_codes, context)
    )
    if estimated_sample_size is None:
        return group_dependence
    effective_sample_size, groups, _ = group_dependence or SampleDependence(estimated_sample_size)
    return SampleDependence(
        min(effective_sample_size, estimated_sample_size), groups, has_unknown_groups=True
    )


def _compute_group_dependence(
    groups: Array, errors: Float64Array, weights: Float64Array
) -> SampleDependence | None:
    """Return the dependence that `groups` implies, or None if every group has one row."""
    group_codes = np.unique(groups, return_inverse=True)[1]
    if group_codes.max() + 1 == len(group_codes):
        return None
    # The design effect is the factor by which grouping inflates the variance of the mean rank.
    # Take the maximum over the ranks of the signed errors and of the absolute errors.
    design_effect = 1.0
    for ranks in map(rankdata, (errors, np.abs(errors))):
        terms = weights * (ranks - np.average(ranks, weights=weights))
        variance = np.square(np.bincount(group_codes, terms)).sum()
        design_effect = max(design_effect, variance / (np.square(terms).sum() or 1))
    return SampleDependence(max(len(group_codes) / design_effect, MIN_GROUP_COUNT), group_codes)


def _estimate_effective_sample_size(
    operator: BaseOperator,
    query: Query,
    errors: Float64Array,
    groups: Array,
    context: ExecutionContext,
) -> float | None:
    """Estimate the effective sample size from the leaf proximities between different `groups`.

    Return None if the sign test detects no dependence, or if `operator` has no trees.
    """
    row_count = min(len(query), operator.n_train, _MAX_REFERENCE_ROWS)
    ensemble = operator.get_tree_ensemble()
    if ensemble is None or not ensemble.leaf_predictor.n_trees or row_count < 2:
        return None
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(query))[:row_count]
    training_rows = rng.permutation(operator.n_train)[: row_count - 1]
    leaves = np.hstack(
        [
            _sample_leaves(ensemble, query[rows], context),
            _sample_leaves(ensemble, operator.make_training_query()[training_rows], context),
        ]
    )
    probe_indices = np.arange(min(row_count, _MAX_PROBE_ROWS))
    proximities = np.zeros((len(probe_indices), leaves.shape[1]), dtype=np.int8)
    for tree_leaves in leaves:
        proximities += (tree_leaves[probe_indices, None] == tree_leaves).view(np.int8)
    held_out_proximities = proximities[:, :row_count]
    max_training_proximities = proximities[:, row_count:].max(axis=1)
    held_out_proximities[groups[rows[probe_indices], None] == groups[rows]] = -1
    signs = np.sign(held_out_proximities.max(axis=1) - max_training_proximities)
    if signs.sum() <= _MIN_Z_SCORE * np.sqrt(np.count_nonzero(signs)):
        return None
    # The count omits the probe row, but on average includes one row that is closer by chance.
    group_size = (
        (held_out_proximities > max_training_proximities[:, None]).sum(axis=1).mean()
        * len(query)
        / row_count
    )
    # Groups reduce the effective sample size only if their errors are correlated (design effect).
    ranks = rankdata(errors[rows]) / (row_count + 1) - 0.5
    correlation = np.clip(
        12 * np.mean(ranks[probe_indices] * ranks[held_out_proximities.argmax(axis=1)]), 0, 1
    )
    effective_sample_size = len(query) / (1 + max(group_size - 1, 0) * correlation)
    # Estimates below 2 * MIN_GROUP_COUNT, as under drift, are too uncertain to widen the intervals.
    return min(max(float(effective_sample_size), 2 * MIN_GROUP_COUNT), len(query))


def _sample_leaves(
    operator: TreeEnsembleOperator, query: Query, context: ExecutionContext
) -> Array:
    """Return leaf indices for evenly spaced trees, cast to uint16 for faster comparison."""
    tree_stride = -(-operator.leaf_predictor.n_trees // _MAX_TREES)
    blocks = split_range(len(query), operator.leaf_predictor.rows_per_block)
    return np.hstack(
        [
            operator.prepare_queries(query[rows], context)[::tree_stride].astype(np.uint16)
            for rows in blocks
        ]
    )
