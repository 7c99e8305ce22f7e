"""Prediction for a boosted regressor without its training rows."""

from collections.abc import Iterator

import numpy as np

from ..._native import gather_scatter
from ..._native.layout import Float64Array, Int32Array
from ..._utils.parallel import ExecutionContext
from ..base import ColumnOrder, Query, RowBlock
from ..predictors.base import LeafPredictor
from ..tree_ensemble import AdditiveTreeOperator
from .links import BaseLink


class BoostingPredictor(AdditiveTreeOperator):
    """The leaves and leaf values of a booster, without training rows or weights."""

    def __init__(
        self,
        leaf_predictor: LeafPredictor,
        link: BaseLink,
        baseline: Float64Array,
        leaf_values: Float64Array,
    ) -> None:
        super().__init__(np.empty((0, 0)))
        self.leaf_predictor = leaf_predictor
        self.row_weights = np.empty(0)
        self.link = link
        self.baseline = baseline
        self.stored_leaf_values = leaf_values

    def prepare_queries(self, query: Query, context: ExecutionContext) -> Int32Array:
        return self.leaf_predictor.predict_leaves(query.X, context)

    def predict_from_leaves(self, leaf_indices: Int32Array) -> Float64Array:
        leaf_value_sums = np.zeros((leaf_indices.shape[1], 1))
        gather_scatter.gather_leaf_values(
            leaf_indices, 0, self.stored_leaf_values[:, None], leaf_value_sums
        )
        return self.link.apply_inverse_link(self.baseline + leaf_value_sums.T).T

    def iter_row_blocks(
        self,
        prepared_queries: Int32Array,
        query_slice: slice,
        order: ColumnOrder | None,
        context: ExecutionContext,
    ) -> Iterator[RowBlock]:
        raise TypeError(
            "BoostingPredictor stores no training rows, so it cannot compute rows of S. Use a "
            "BoostingOperator."
        )
