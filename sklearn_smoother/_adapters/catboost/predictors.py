"""Leaf predictors for CatBoost's trees, which bin each column once and then compare bytes."""

from typing import Any

import numpy as np

from ..._core.predictors.base import ALL_TREES, LeafPredictor, compute_leaf_starts
from ..._native import catboost_traversal
from ..._native.layout import Array, Int32Array, Int64Array
from ..._utils.input_validators import ValidatedInput
from ..._utils.parallel import ExecutionContext, split_range
from ..boosting.library_predictor import LibraryLeafPredictor
from .flatbuffer_model import CatBoostSplits
from .input_validator import extract_numeric_columns, hash_categories

# A feature with more split conditions than this is divided into several uint8 bin columns.
_MAX_CONDITIONS_PER_BYTE = 255
# Approximate cost, in nanoseconds, of traversing one tree for one row.
_TRAVERSAL_COST_NS = 0.5


class FeatureBinner:
    """Bins the features, and encodes the split conditions for `_native/catboost_traversal.pyx`.

    CTR features are indexed after the `n_binned_columns` bin columns that this class computes.
    """

    def __init__(self, splits: CatBoostSplits) -> None:
        self._numeric_columns = [feature.column_index for feature in splits.numeric_features]
        self._borders = np.concatenate(
            [
                np.empty(0, "f4"),
                *(numeric_feature.borders for numeric_feature in splits.numeric_features),
            ]
        )
        self._one_hot_columns: list[tuple[int, Array]] = []
        border_ranges: list[tuple[int, int, int, int]] = []
        split_conditions: list[tuple[int, int, int]] = []
        for feature_index, feature in enumerate(splits.numeric_features):
            for chunk in split_range(len(feature.borders), _MAX_CONDITIONS_PER_BYTE):
                chunk_size = chunk.stop - chunk.start
                border_ranges.append(
                    (feature_index, len(split_conditions), chunk_size, feature.nan_is_max)
                )
                split_conditions += [
                    (len(border_ranges) - 1, min_bin, 255 - min_bin)
                    for min_bin in range(1, chunk_size + 1)
                ]
        for one_hot_feature in splits.one_hot_features:
            for chunk in split_range(len(one_hot_feature.hashes), _MAX_CONDITIONS_PER_BYTE):
                hashes = one_hot_feature.hashes[chunk]
                column_index = len(border_ranges) + len(self._one_hot_columns)
                self._one_hot_columns.append((one_hot_feature.column_index, np.sort(hashes)))
                split_conditions += [
                    (column_index, rank + 1, 0) for rank in hashes.argsort().argsort().tolist()
                ]
        self._border_ranges = np.array(border_ranges, dtype=np.int64).reshape(-1, 4)
        self.n_binned_columns = len(border_ranges) + len(self._one_hot_columns)
        for feature_index, ctr_feature in enumerate(splits.ctr_features, self.n_binned_columns):
            # A CTR border is slightly below the smallest integer bin that satisfies its condition.
            split_conditions += [
                (feature_index, min_bin, 255 - min_bin)
                for min_bin in map(round, ctr_feature.borders.tolist())
            ]
        self.split_conditions: Int32Array = np.array(
            [*split_conditions, (0, 0, 0)], dtype=np.int32
        )[np.r_[splits.condition_indices, -1]]

    def __call__(self, X: ValidatedInput, n_extra_columns: int = 1) -> Array:
        """Return the bins, of shape (n_binned_columns + n_extra_columns, n_rows).

        The extra columns are uninitialized. The traversal kernels require at least one column.
        """
        bins = np.empty((self.n_binned_columns + n_extra_columns, X.shape[0]), dtype=np.uint8)
        X_numeric = extract_numeric_columns(X, self._numeric_columns)
        catboost_traversal.bin_numeric_features(X_numeric, self._border_ranges, self._borders, bins)
        for bin_column_index, (column_index, known_hashes) in enumerate(
            self._one_hot_columns, len(self._border_ranges)
        ):
            hashes = hash_categories(X, column_index)
            ranks = known_hashes.searchsorted(hashes)
            bins[bin_column_index] = np.where(
                known_hashes.take(ranks, mode="clip") == hashes, ranks + 1, 0
            )
        return bins


def traverse_trees(
    splits: CatBoostSplits,
    bins: Array,
    split_conditions: Int32Array,
    leaf_starts: Int64Array,
    tree_slice: slice,
    out: Int32Array,
) -> None:
    start, stop, _ = tree_slice.indices(len(leaf_starts) - 1)
    condition_starts = splits.condition_starts[start : stop + 1]
    if len(splits.child_offsets):
        catboost_traversal.traverse_asymmetric_trees(
            bins,
            split_conditions,
            condition_starts,
            splits.child_offsets,
            splits.leaf_index_by_node,
            out,
        )
    else:
        catboost_traversal.traverse_symmetric_trees(
            bins, split_conditions, condition_starts, leaf_starts[start:], out
        )


class BinnedLeafPredictor(LeafPredictor):
    """Leaf predictor for models without CTR features."""

    def __init__(self, splits: CatBoostSplits, leaf_starts: Int64Array) -> None:
        super().__init__(leaf_starts)
        self._splits, self._binner = splits, FeatureBinner(splits)

    def predict_leaves(
        self, X: ValidatedInput, context: ExecutionContext, tree_slice: slice = ALL_TREES
    ) -> Int32Array:
        start, stop, _ = tree_slice.indices(self.n_trees)
        bins, out = self._binner(X), np.empty((stop - start, X.shape[0]), dtype=np.int32)

        def predict_block(block: slice) -> None:
            block_trees = slice(start + block.start, start + block.stop)
            traverse_trees(
                self._splits,
                bins,
                self._binner.split_conditions,
                self.leaf_starts,
                block_trees,
                out[block],
            )

        context.run_tasks(
            predict_block,
            split_range(len(out), -(-len(out) // context.n_threads)),
            out.size * _TRAVERSAL_COST_NS,
        )
        return out


class CtrLeafPredictor(LibraryLeafPredictor):
    """Leaf predictor that calls CatBoost, because this package does not parse the CTR tables."""

    def __init__(self, model: Any, leaf_starts: Int64Array) -> None:
        super().__init__(leaf_starts)
        self._model = model

    def _predict_with_library(self, X: ValidatedInput) -> Array:
        local_leaf_indices = self._model.calc_leaf_indexes(X, thread_count=1)
        leaf_indices: Array = local_leaf_indices.T + self.leaf_starts[:-1, None]
        return leaf_indices


def expand_leaves_per_class(local_leaf_indices: Array, leaf_predictor: LeafPredictor) -> Int32Array:
    """Convert per-tree leaf indices to the ensemble-wide leaf indices of `leaf_predictor`.

    `leaf_predictor` may repeat each tree once per class.
    """
    leaf_offsets = (
        leaf_predictor.leaf_starts[:-1].astype(np.int32).reshape(len(local_leaf_indices), -1, 1)
    )
    leaf_indices: Int32Array = np.add(local_leaf_indices[:, None], leaf_offsets, order="C").reshape(
        leaf_predictor.n_trees, -1
    )
    return leaf_indices


class PerClassLeafPredictor(LeafPredictor):
    """Repeats each tree for every class."""

    def __init__(self, base_predictor: LeafPredictor, n_classes: int) -> None:
        super().__init__(compute_leaf_starts(np.diff(base_predictor.leaf_starts).repeat(n_classes)))
        self._base_predictor = base_predictor

    def predict_leaves(
        self, X: ValidatedInput, context: ExecutionContext, tree_slice: slice = ALL_TREES
    ) -> Int32Array:
        leaf_indices = self._base_predictor.predict_leaves(X, context)
        leaf_indices -= self._base_predictor.leaf_starts[:-1, None].astype(np.int32)
        return expand_leaves_per_class(leaf_indices, self)[tree_slice]
