"""The leaf predictor for the trees of XGBoost, LightGBM and HistGradientBoosting."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from ..._native import category_tables
from ..._native.binned_traversal import TILE_ROWS
from ..._native.layout import SPLIT_DTYPE, Array, BoolArray, Int32Array, Int64Array
from ..._utils.cost_model import SMALL_TREE_TRAVERSAL_COST_NS, TRAVERSAL_COST_NS
from ..._utils.parallel import ExecutionContext, split_range
from ..._utils.types import Matrix
from .base import ALL_TREES, LeafPredictor, compute_offsets, split_rows_evenly
from .categories import (
    CategoricalSplits,
    CategoryEncoder,
    build_interleaved_sets,
    is_within_table_budget,
)
from .packed import PackedLeafPredictor

# Maximum size of one block of encoded rows, unless a single tile of rows is larger.
_BLOCK_BYTES = 2**22
# How a split reads its feature. The encoded columns are in this order.
_NUMERIC_KIND, _ZERO_AS_MISSING_KIND, _CATEGORICAL_KIND = range(3)


class BoosterSplits(NamedTuple):
    """The splits of all trees, ordered by tree and with each root first."""

    # The two children of each split, as a split index or `~leaf_index`.
    children: Array
    features: Array
    # A numeric split sends `x <= threshold` to the left child.
    thresholds: Array
    missing_go_to_left: Array
    categorical_splits: CategoricalSplits | None = None
    # The numeric splits that treat values of magnitude up to `zero_tolerance` as missing.
    zero_as_missing_mask: BoolArray | None = None
    zero_tolerance: float = 0.0

    def select_trees(self, leaf_starts: Int64Array, trees: range) -> Self:
        """Return the splits of `trees`, with their splits and leaves numbered from 0."""
        first_leaf = int(leaf_starts[trees.start])
        # Each tree has one split fewer than leaves.
        start, stop = first_leaf - trees.start, int(leaf_starts[trees.stop]) - trees.stop
        children, zero_mask = self.children[start:stop], self.zero_as_missing_mask
        return self._replace(
            children=np.where(children < 0, children + first_leaf, children - start),
            features=self.features[start:stop],
            thresholds=self.thresholds[start:stop],
            missing_go_to_left=self.missing_go_to_left[start:stop],
            categorical_splits=None
            if self.categorical_splits is None
            else self.categorical_splits.select_range(start, stop),
            zero_as_missing_mask=None if zero_mask is None else zero_mask[start:stop],
        )


def _iter_tree_groups(
    splits: BoosterSplits, leaf_starts: Int64Array
) -> Iterator[tuple[BoosterSplits, Int64Array]]:
    """Bisect the trees until each group is within the table budget. Yield the groups in order."""
    n_trees = len(leaf_starts) - 1
    if (
        n_trees < 2
        or splits.categorical_splits is None
        or is_within_table_budget(splits.categorical_splits, splits.features)
    ):
        yield splits, leaf_starts
        return
    for trees in range(n_trees // 2), range(n_trees // 2, n_trees):
        yield from _iter_tree_groups(
            splits.select_trees(leaf_starts, trees),
            leaf_starts[trees.start : trees.stop + 1] - leaf_starts[trees.start],
        )


class BoosterLeafPredictor(LeafPredictor):
    """Traverses consecutive groups of trees, each with separate category tables.

    The tables have one bit per pair of a split and a category that its group uses. With a single
    group, their size would be quadratic in the number of one-hot splits.
    """

    def __init__(
        self,
        splits: BoosterSplits,
        leaf_starts: Int64Array,
        dtype: type,
        sparse_fill_value: float = 0.0,
    ) -> None:
        """Compare values in `dtype`. A sparse matrix's absent entries are `sparse_fill_value`."""
        super().__init__(leaf_starts)
        self._groups = [
            _TreeGroupPredictor(group_splits, group_leaf_starts, dtype, sparse_fill_value)
            for group_splits, group_leaf_starts in _iter_tree_groups(splits, leaf_starts)
        ]
        self._group_starts = compute_offsets([group.n_trees for group in self._groups]).tolist()

    def predict_leaves(
        self, X: Matrix, context: ExecutionContext, tree_slice: slice = ALL_TREES
    ) -> Int32Array:
        if len(self._groups) == 1:
            return self._groups[0].predict_leaves(X, context, tree_slice)
        tree_indices = np.arange(self.n_trees)[tree_slice]
        output_starts = tree_indices.searchsorted(self._group_starts).tolist()
        out = np.empty((len(tree_indices), X.shape[0]), dtype=np.int32)

        def predict_group(group_index: int) -> None:
            output_slice = slice(*output_starts[group_index : group_index + 2])
            first_tree = self._group_starts[group_index]
            if local_indices := (tree_indices[output_slice] - first_tree).tolist():
                local_slice = slice(local_indices[0], local_indices[-1] + 1, tree_slice.step)
                leaves = self._groups[group_index].predict_leaves(X, context, local_slice)
                np.add(leaves, int(self.leaf_starts[first_tree]), out=out[output_slice])

        context.run_tasks(
            predict_group, range(len(self._groups)), out.size * SMALL_TREE_TRAVERSAL_COST_NS
        )
        return out


class _TreeGroupPredictor(LeafPredictor):
    """Encodes the columns that the splits read, and traverses packed trees on the result.

    There is one encoded column for each distinct pair of a feature and a kind of split.
    """

    def __init__(
        self, splits: BoosterSplits, leaf_starts: Int64Array, dtype: type, sparse_fill_value: float
    ) -> None:
        super().__init__(leaf_starts)
        self._dtype = dtype
        self._zero_tolerance = splits.zero_tolerance
        split_kinds = np.full(len(splits.features), _NUMERIC_KIND)
        if splits.zero_as_missing_mask is not None:
            split_kinds[splits.zero_as_missing_mask] = _ZERO_AS_MISSING_KIND
        if (categorical_splits := splits.categorical_splits) is not None:
            split_kinds[categorical_splits.split_indices] = _CATEGORICAL_KIND
        n_features = int(splits.features.max(initial=0)) + 1
        column_keys, split_columns = np.unique(
            split_kinds * n_features + splits.features, return_inverse=True
        )
        # The kernels require at least one column, even if no tree has a split.
        column_kinds, self._input_columns = np.divmod(
            column_keys if len(column_keys) else [0], n_features
        )
        first_zero_column, n_numeric_columns = column_kinds.searchsorted(
            [_ZERO_AS_MISSING_KIND, _CATEGORICAL_KIND]
        ).tolist()
        self._zero_as_missing_columns = slice(first_zero_column, n_numeric_columns)
        self._is_identity_encoding = first_zero_column == len(column_kinds) == n_features

        records = np.zeros(len(split_columns) + 1, dtype=SPLIT_DTYPE)
        missing_go_right = splits.missing_go_to_left == 0
        records["child"][:-1] = splits.children
        records["feature"][:-1] = 2 * split_columns + missing_go_right
        records["threshold"][:-1] = splits.thresholds
        self._encoder, category_sets = None, None
        if categorical_splits is not None:
            split_indices = categorical_splits.split_indices
            category_columns = split_columns[split_indices] - n_numeric_columns
            self._encoder = CategoryEncoder(categorical_splits, category_columns)
            category_sets, records["threshold"][split_indices] = build_interleaved_sets(
                categorical_splits,
                self._encoder,
                category_columns,
                missing_go_right[split_indices],
                n_numeric_columns,
            )
        first_leaves = leaf_starts[:-1]
        roots = np.where(
            np.diff(leaf_starts) > 1, first_leaves - np.arange(self.n_trees), ~first_leaves
        )
        self._packed_predictor = PackedLeafPredictor.from_splits(
            records, roots.astype(np.int32), leaf_starts, dtype, category_sets
        )
        self._fill_row = self._encode_dense_rows(
            np.broadcast_to(sparse_fill_value, (1, n_features))
        )[0]

    def _encode_dense_rows(self, X: Array) -> Array:
        columns = np.ascontiguousarray(X.T[self._input_columns], dtype=self._dtype)
        if (values := columns[self._zero_as_missing_columns]).size:
            values[np.abs(values) <= self._zero_tolerance] = np.nan
        if self._encoder is not None:
            category_tables.encode_columns(
                columns[self._zero_as_missing_columns.stop :], self._encoder
            )
        return columns.T

    def _encode_sparse_rows(self, X: sparse.csr_matrix) -> Matrix:
        X = X[:, self._input_columns]
        # `X.astype` would sum duplicate entries, whereas the libraries read the last one.
        X.data = X.data.astype(np.float64)
        start, stop = self._zero_as_missing_columns.start, self._zero_as_missing_columns.stop
        if start < stop:
            is_zero = np.abs(X.data) <= self._zero_tolerance
            X.data[is_zero & (start <= X.indices) & (X.indices < stop)] = np.nan
        if self._zero_tolerance:
            # LightGBM rounds -zero_tolerance to 0 only in dense rows, and the thresholds assume it.
            X.data[X.data == -self._zero_tolerance] = np.nextafter(-self._zero_tolerance, -1)
        if self._encoder is not None:
            category_tables.encode_entries(X.data, X.indices.astype(np.int64) - stop, self._encoder)
        return X

    def predict_leaves(
        self, X: Matrix, context: ExecutionContext, tree_slice: slice = ALL_TREES
    ) -> Int32Array:
        packed_predictor, n_columns = self._packed_predictor, len(self._input_columns)
        n_trees, n_rows = len(range(self.n_trees)[tree_slice]), X.shape[0]
        if not n_trees * n_rows:
            return np.empty((n_trees, n_rows), dtype=np.int32)
        if is_sparse := sparse.issparse(X):
            row_slices = split_rows_evenly(n_rows, self.rows_per_block, context)
        elif self._is_identity_encoding:
            return packed_predictor.predict_leaves(X[:, :n_columns], context, tree_slice)
        else:
            tile_bytes = TILE_ROWS * n_columns * np.dtype(self._dtype).itemsize
            row_slices = split_range(n_rows, TILE_ROWS * max(_BLOCK_BYTES // tile_bytes, 1))
            if len(row_slices) == 1:
                return packed_predictor.predict_leaves(
                    self._encode_dense_rows(X), context, tree_slice
                )
        out = np.empty((n_trees, n_rows), dtype=np.int32)

        def predict_block(rows: slice) -> None:
            if is_sparse:
                X_encoded = self._encode_sparse_rows(X[rows])
                packed_predictor.predict_filled_rows(
                    X_encoded, self._fill_row, tree_slice, out[:, rows]
                )
            else:
                X_encoded = self._encode_dense_rows(X[rows])
                out[:, rows] = packed_predictor.predict_leaves(X_encoded, context, tree_slice)

        cost_ns = out.size * (TRAVERSAL_COST_NS if is_sparse else SMALL_TREE_TRAVERSAL_COST_NS)
        context.run_tasks(predict_block, row_slices, cost_ns)
        return out
