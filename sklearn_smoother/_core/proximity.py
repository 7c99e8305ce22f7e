"""Breiman's proximities, computed as a forest operator in which every leaf member has weight 1."""

from collections.abc import Iterator

import numpy as np

from .._native import reduce
from .._native.layout import Array, Float64Array, Int32Array
from .._utils.errors import UnsupportedModelError
from .._utils.parallel import ExecutionContext
from .base import BaseOperator, ColumnOrder, Query, RowBlock
from .composite import RowSumCorrectedOperator
from .forest.operator import ForestOperator, TreeSampleWeights


def make_proximity_operator(
    operator: BaseOperator, oob: bool, context: ExecutionContext
) -> BaseOperator:
    operator = (
        operator.inner_operator if isinstance(operator, RowSumCorrectedOperator) else operator
    )
    if oob and isinstance(operator, ForestOperator):
        return _OutOfBagProximityOperator(operator, context)
    if (ensemble := operator.get_tree_ensemble()) is None:
        raise UnsupportedModelError(
            "Proximities require a single, finite tree ensemble, got a model with a "
            f"{type(operator).__name__}. Create a Smoother for one of its members, choose one "
            "output with select(output=...), or use matrix."
        )
    if not ensemble.leaf_predictor.n_trees:
        raise UnsupportedModelError(
            "Proximities require at least 1 tree, got n_trees=0. Refit the model with at least "
            "1 tree."
        )
    return ForestOperator(
        ensemble.leaf_predictor,
        operator.X_train,
        TreeSampleWeights(operator.n_train),
        context,
        aggregation="shared",
        tree_weights=ensemble.tree_weights,
    )


class _OutOfBagWeights(TreeSampleWeights):
    def __init__(self, forest_operator: ForestOperator) -> None:
        super().__init__(forest_operator.n_train)
        self._oob_bitset = forest_operator.get_oob_bitset()

    def get_sample_counts(self, tree: int) -> Float64Array:
        oob_bits = np.unpackbits(self._oob_bitset[tree], count=self.n_rows, bitorder="little")
        return oob_bits.astype(float)


class _OutOfBagProximityOperator(BaseOperator[tuple[Int32Array, Array]]):
    """Of the trees for which two rows are both out-of-bag, the fraction where they share a leaf."""

    def __init__(self, forest_operator: ForestOperator, context: ExecutionContext) -> None:
        super().__init__(forest_operator.X_train)
        oob_weights = _OutOfBagWeights(forest_operator)
        self._forest_operator = forest_operator
        self._cooccurrence_operator = ForestOperator(
            forest_operator.leaf_predictor,
            forest_operator.X_train,
            oob_weights,
            context,
            aggregation="shared",
        )
        self.rows_per_block = forest_operator.rows_per_block
        self.nnz_per_row = self._cooccurrence_operator.nnz_per_row
        self.row_cost_ns = self._cooccurrence_operator.row_cost_ns
        n_trees = forest_operator.leaf_predictor.n_trees
        self._oob_tree_bitsets = np.zeros((self.n_train, -(-n_trees // 64)), dtype=np.uint64)
        for tree in range(n_trees):
            oob_bits = oob_weights.get_sample_counts(tree).astype(np.uint64)
            self._oob_tree_bitsets[:, tree // 64] |= oob_bits << np.uint64(tree % 64)

    def prepare_queries(self, query: Query, context: ExecutionContext) -> tuple[Int32Array, Array]:
        leaf_indices = self._forest_operator.prepare_queries(query, context)
        return leaf_indices, self._oob_tree_bitsets[query.train_indices]

    def iter_row_blocks(
        self,
        prepared_queries: tuple[Int32Array, Array],
        query_slice: slice,
        order: ColumnOrder | None,
        context: ExecutionContext,
    ) -> Iterator[RowBlock]:
        leaf_indices = prepared_queries[0][:, query_slice]
        query_tree_bitsets = prepared_queries[1][query_slice]
        for block in self._cooccurrence_operator.accumulate_row_blocks(
            leaf_indices, order, normalize=False
        ):
            reduce.divide_by_common_bit_count(
                *block, query_tree_bitsets[: block.n_rows], self._oob_tree_bitsets
            )
            query_tree_bitsets = query_tree_bitsets[block.n_rows :]
            yield block
