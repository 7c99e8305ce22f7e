"""The interfaces through which callers outside the core read an ensemble's leaves."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Self

import numpy as np

from .._native.layout import Float64Array, Int32Array
from .._utils.parallel import ExecutionContext, split_range
from .base import BaseOperator, Query
from .predictors.base import LeafPredictor

if TYPE_CHECKING:
    from .boosting.links import BaseLink


class TreeEnsembleOperator(BaseOperator[Int32Array]):
    """An operator whose prepared queries are leaf indices of shape (n_trees, n_rows)."""

    leaf_predictor: LeafPredictor
    # The weight of each tree in a proximity; None if the weights are equal.
    tree_weights: Float64Array | None = None

    def get_tree_ensemble(self) -> Self:
        return self


class AdditiveTreeOperator(TreeEnsembleOperator):
    """An ensemble that predicts from a sum of leaf values, without reading its training rows."""

    # The weight of each training row in the fit, including class weights.
    row_weights: Float64Array
    link: "BaseLink"
    # The raw predictions before the first tree, of shape (n_outputs, 1).
    baseline: Float64Array
    # The amount that each leaf adds to its output's raw prediction.
    stored_leaf_values: Float64Array

    def get_additive_trees(self) -> Self:
        return self

    @abstractmethod
    def predict_from_leaves(self, leaf_indices: Int32Array) -> Float64Array:
        """Return the predictions for `leaf_indices`, of shape (n_rows, n_outputs)."""

    def predict_query(self, query: Query, context: ExecutionContext) -> Float64Array:
        """Return the predictions for `query`, of shape (n_queries, n_outputs)."""
        blocks = split_range(len(query), self.rows_per_block)
        return np.concatenate(
            [
                self.predict_from_leaves(self.prepare_queries(query[rows], context))
                for rows in blocks
            ]
        )
