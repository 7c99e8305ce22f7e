"""Adapter for trees and forests with criterion="absolute_error"."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._core.forest.median import MedianLeafOperator
from ..._core.forest.operator import ForestOperator
from ..._native.layout import Float64Array
from ..._utils.diagnosis import format_value_pair
from ..._utils.errors import make_missing_labels_error, make_y_mismatch_error
from ..._utils.numerics import FLOAT64_EPSILON
from ..._utils.parallel import ExecutionContext
from ..._utils.targets import TrainingTargets
from ..base import AdapterResult
from ..meta.multioutput import combine_output_results


def adapt_median_leaves(
    model: object,
    trees: Sequence[Any],
    forest_operator: ForestOperator,
    adapter_result: AdapterResult,
    context: ExecutionContext,
) -> AdapterResult:
    """Build one MedianLeafOperator per output from `forest_operator`.

    `forest_operator` weights all rows of each leaf, and was verified without the labels.
    """
    labels = adapter_result.labels
    if labels is None:
        raise make_missing_labels_error("A model with criterion='absolute_error'")
    labels.check_output_count(trees[0].n_outputs_)
    root_sample_counts = np.array([tree.tree_.n_node_samples[0] for tree in trees])
    cost_ns = 10 * len(trees) * labels.values.size
    context.run_task_batches(
        partial(_check_root_impurity, trees, forest_operator, labels), len(trees), cost_ns
    )
    output_results = []
    for output_index, label_column in enumerate(labels.values.T):
        operator = MedianLeafOperator(
            forest_operator,
            label_column,
            partial(_get_leaf_values, trees, output_index),
            root_sample_counts,
            context,
        )
        output_results.append(
            replace(adapter_result, operator=operator, labels=labels.select_output(output_index))
        )
    return combine_output_results(model, output_results)


def _get_leaf_values(trees: Sequence[Any], output_index: int, tree_index: int) -> Float64Array:
    fitted_tree = trees[tree_index].tree_
    values: Float64Array = fitted_tree.value[fitted_tree.children_left == -1, output_index, 0]
    return values


def _check_root_impurity(
    trees: Sequence[Any], forest_operator: ForestOperator, labels: TrainingTargets, tree_index: int
) -> None:
    """Check `labels` against the mean absolute error stored at the root of a tree.

    Leaf medians are insensitive to most labels, but quantile predictions depend on all of them.
    """
    fitted_tree = trees[tree_index].tree_
    weights = forest_operator.tree_sample_weights.get_sample_weights(tree_index)
    absolute_errors = np.abs(labels.values - fitted_tree.value[0, :, 0]).mean(axis=1)
    label_magnitude = np.abs(labels.values[weights > 0]).max()
    tolerance = 8 * FLOAT64_EPSILON * (len(weights) + 16) * label_magnitude
    mean_absolute_error = np.average(absolute_errors, weights=weights)
    if abs(mean_absolute_error - fitted_tree.impurity[0]) > tolerance:
        stored_text, recomputed_text = format_value_pair(
            fitted_tree.impurity[0], mean_absolute_error
        )
        raise make_y_mismatch_error(
            f"tree {tree_index} stores the mean absolute error {stored_text}, but y_train gives "
            f"{recomputed_text}"
        )
