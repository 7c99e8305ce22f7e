"""Predict each training row of a forest with trees fitted on neither that row nor a dependent row.

These are the trees for which the row's entire group is out of bag. For a row that occurs m times,
they are a fraction exp(-m) of all trees. If too few remain, smaller forests are refitted without
the row and its duplicates.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.base import clone

from ..._adapters.minimal_model import decompose_model
from ..._adapters.traversal import iter_nested_params
from ..._core.base import BaseOperator, Query
from ..._core.forest.median import MedianLeafOperator
from ..._core.forest.operator import ForestOperator, TreeSampleWeights
from ..._native.layout import Array, BoolArray, Float64Array
from ..._utils.dataframes import select_input_rows
from ..._utils.parallel import ExecutionContext
from ..._utils.training_data import TrainingData
from ..state import SmootherState, build_state
from .duplicates import find_duplicates, merge_duplicate_weights

# An out-of-bag prediction is noisy if it averages fewer trees than this, and fewer than half the
# mean number of out-of-bag trees per row.
_MIN_TREES = 20
# Up to this fraction of the distinct rows, noisy predictions are accepted to avoid a refit.
_MAX_NOISY_FRACTION = 0.05
# Unless `predict_all` is set, up to this fraction of the rows is omitted to avoid a refit.
_MAX_OMITTED_FRACTION = 0.005
# With `groups`, the maximum weighted fraction of rows that have no out-of-bag tree.
_MAX_UNSCORED_FRACTION = 0.1
_FOLD_COUNT = 5
_MAX_REFIT_TREES = 40


class CrossFitFold(NamedTuple):
    """A fitted forest and the training rows that are held out from its trees."""

    smoother_state: SmootherState
    query: Query
    # Indices into the full training set: the rows of `query`, and the rows used to fit this forest.
    rows: Array
    training_rows: Array | slice


class CrossFitResult(NamedTuple):
    # The first fold contains the out-of-bag rows of the original forest.
    folds: list[CrossFitFold]
    # Averaging weight of each row: zero if the row is in no fold or duplicates an earlier row.
    weights: Float64Array
    is_predicted: BoolArray

    def matmat(
        self,
        V: Float64Array,
        context: ExecutionContext,
        convert_operator: Callable[[BaseOperator], BaseOperator] | None = None,
    ) -> Float64Array:
        """Return the cross-fitted S @ V, applying `convert_operator` to each fold's operator."""
        product = np.zeros_like(V)
        for fold_state, query, rows, training_rows in self.folds:
            operator = (
                fold_state.operator
                if convert_operator is None
                else convert_operator(fold_state.operator)
            )
            if len(rows):
                product[rows] = operator.matmat(query, V[training_rows], context)
        return product


class _GroupSampleWeights(TreeSampleWeights):
    """Sample weights that treat a row as in-bag if any row of its group is in-bag."""

    is_resampling = True

    def __init__(self, base_weights: TreeSampleWeights, groups: Array) -> None:
        super().__init__(base_weights.n_rows)
        self._base_weights = base_weights
        self._groups = groups

    def get_sample_counts(self, tree: int) -> Float64Array:
        return np.asarray(
            np.bincount(self._groups, self._base_weights.get_sample_counts(tree))[self._groups]
        )


def cross_fit_forest(
    state: SmootherState, groups: Array | None = None, *, predict_all: bool = False
) -> CrossFitResult:
    """Assign the training rows to folds whose trees were not fitted on them.

    `groups` contains integer codes. With `predict_all=True`, forests are refitted even if the
    fraction of rows that need a refit is at most `_MAX_OMITTED_FRACTION`.
    """
    operator, labels = state.operator, state.require_targets("Out-of-bag scoring")
    assert isinstance(operator, ForestOperator)
    state.make_query(None, oob=True)  # Warns if any row is in-bag for every tree.
    weights = np.ones(operator.n_train) * (
        1 if state.sample_weight is None else state.sample_weight
    )
    original_indices = find_duplicates(operator.X_train, labels.values, groups)
    weights = merge_duplicate_weights(weights, original_indices)
    grouped_operator, needs_refit, folds = operator, np.zeros(operator.n_train, dtype=bool), []
    merged_groups = original_indices if groups is None else _merge_groups(groups, original_indices)
    if merged_groups is not None:
        grouped_operator = _make_grouped_operator(operator, merged_groups)
    if original_indices is not None and merged_groups is not None:
        needs_refit = _find_rows_to_refit(
            operator, grouped_operator, original_indices, merged_groups
        )
        needs_refit &= predict_all or needs_refit.mean() > _MAX_OMITTED_FRACTION
    is_predicted = ~grouped_operator.get_always_in_bag_mask() | needs_refit
    if groups is not None:
        _check_groups_are_left_out(is_predicted, weights, operator.leaf_predictor.n_trees)
    if original_indices is not None:
        folds = list(
            _refit_folds(state, operator.leaf_predictor.n_trees, original_indices, needs_refit)
        )
    rows = np.flatnonzero(is_predicted & ~needs_refit)
    query = grouped_operator.make_training_query(oob=True)
    fold_state = (
        state if grouped_operator is operator else replace(state, operator=grouped_operator)
    )
    first_fold = CrossFitFold(
        fold_state, query if len(rows) == len(query) else query[rows], rows, slice(None)
    )
    return CrossFitResult([first_fold, *folds], weights * is_predicted, is_predicted)


def _merge_groups(groups: Array, original_indices: Array | None) -> Array:
    """Merge the groups that contain duplicates of the same row."""
    if original_indices is None:
        return groups
    edges = np.ones(len(groups)), (groups, groups[original_indices])
    graph = sparse.coo_array(edges, shape=(groups.max() + 1,) * 2)
    return np.asarray(connected_components(graph, directed=False)[1][groups])


def _make_grouped_operator(operator: ForestOperator, groups: Array) -> ForestOperator:
    grouped_operator = copy(operator)
    grouped_operator.tree_sample_weights = _GroupSampleWeights(operator.tree_sample_weights, groups)
    if isinstance(grouped_operator, MedianLeafOperator):
        grouped_operator.mean_operator = _make_grouped_operator(
            grouped_operator.mean_operator, groups
        )
    return grouped_operator


def _check_groups_are_left_out(
    is_predicted: BoolArray, weights: Float64Array, tree_count: int
) -> None:
    fraction = np.average(~is_predicted, weights=weights)
    if fraction > _MAX_UNSCORED_FRACTION:
        raise ValueError(
            f"groups leaves {fraction:.0%} of the training rows without an out-of-bag tree, "
            f"expected at most {_MAX_UNSCORED_FRACTION:.0%}: each of the {tree_count} trees "
            "sampled a row of their group. Hold groups out of the fit, for example with "
            "GroupShuffleSplit, and call "
            "calibrate(X_held_out, y_held_out, groups=groups_held_out)."
        )


def _count_out_of_bag_trees(operator: ForestOperator) -> Array:
    counts = np.zeros(operator.n_train, dtype=np.int32)
    for packed_mask in operator.get_oob_bitset():
        counts += np.unpackbits(packed_mask, count=operator.n_train, bitorder="little")
    return counts


def _find_rows_to_refit(
    operator: ForestOperator,
    grouped_operator: ForestOperator,
    original_indices: Array,
    groups: Array,
) -> BoolArray:
    """Return a mask of the rows that have too few out-of-bag trees.

    Only rows whose group consists entirely of duplicates of one row are selected.
    """
    tree_counts = _count_out_of_bag_trees(grouped_operator)
    copy_counts = np.bincount(original_indices)[original_indices]
    noisy_mask: BoolArray = tree_counts < min(
        _MIN_TREES, _count_out_of_bag_trees(operator).mean() / 2
    )
    noisy_mask &= (copy_counts > 1) & (copy_counts == np.bincount(groups)[groups])
    if noisy_mask[np.unique(original_indices)].mean() <= _MAX_NOISY_FRACTION:
        noisy_mask &= tree_counts == 0
    return noisy_mask


def _refit_folds(
    state: SmootherState, tree_count: int, original_indices: Array, needs_refit: BoolArray
) -> Iterator[CrossFitFold]:
    if not needs_refit.any():
        return
    estimator, X, *_ = decompose_model(state.model, state.data, state.output)
    labels = state.require_targets("Out-of-bag scoring")
    y = labels.values
    if labels.classes is not None:
        y = np.column_stack(list(map(np.take, labels.classes, y.T, strict=True)))
    data = TrainingData(X, y[:, 0] if y.shape[1] == 1 else y, state.sample_weight)
    distinct_rows = np.random.default_rng(0).permutation(np.unique(original_indices[needs_refit]))
    # Use several folds even for few rows, which may be all the rows of an oversampled class.
    fold_count, tree_count = min(_FOLD_COUNT, len(distinct_rows)), min(tree_count, _MAX_REFIT_TREES)
    for seed, held_out_rows in enumerate(np.array_split(distinct_rows, fold_count)):
        held_out_mask = np.isin(original_indices, held_out_rows)
        rows, training_rows = np.flatnonzero(held_out_mask), np.flatnonzero(~held_out_mask)
        fold_data = TrainingData(
            *(
                None if array is None else select_input_rows(array, training_rows)
                for array in vars(data).values()
            )
        )
        model = _clone_forest(
            estimator, tree_count, seed, len(training_rows) / len(original_indices)
        )
        fit_params = (
            {} if fold_data.sample_weight is None else {"sample_weight": fold_data.sample_weight}
        )
        fold_state = build_state(
            model.fit(fold_data.X, fold_data.y, **fit_params), fold_data, state.n_jobs
        )
        yield CrossFitFold(
            fold_state, fold_state.make_query(select_input_rows(X, rows)), rows, training_rows
        )


def _clone_forest(estimator: object, tree_count: int, seed: int, row_fraction: float) -> Any:
    model = clone(estimator)
    overrides = {"n_estimators": tree_count, "random_state": seed, "oob_score": False}
    for parameter_path, name, value in iter_nested_params(model):
        if name in overrides:
            model.set_params(**{parameter_path: overrides[name]})
        elif name == "max_samples" and isinstance(value, Integral):
            model.set_params(**{parameter_path: max(int(int(value) * row_fraction), 1)})
    return model
