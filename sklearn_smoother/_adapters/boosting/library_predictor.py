"""A leaf predictor that calls the model's own library."""

from abc import abstractmethod

import numpy as np

from ..._core.predictors.base import ALL_TREES, LeafPredictor
from ..._native.layout import Array, Int32Array
from ..._utils.cost_model import TRAVERSAL_COST_NS
from ..._utils.dataframes import count_rows, select_validated_rows
from ..._utils.input_validators import ValidatedInput
from ..._utils.parallel import ExecutionContext, split_range


class LibraryLeafPredictor(LeafPredictor):
    """Distributes blocks of rows over threads, each of which calls the library."""

    @abstractmethod
    def _predict_with_library(self, X: ValidatedInput) -> Array:
        """Return the leaf indices, of shape (n_trees, n_rows).

        Implementations must use one thread, because OpenMP deadlocks after fork.
        """

    def predict_leaves(
        self, X: ValidatedInput, context: ExecutionContext, tree_slice: slice = ALL_TREES
    ) -> Int32Array:
        n_rows = count_rows(X)
        if not self.n_trees:
            return np.empty((0, n_rows), dtype=np.int32)
        leaf_indices = np.empty((self.n_trees, n_rows), dtype=np.int32)

        def predict_block(row_slice: slice) -> None:
            leaf_indices[:, row_slice] = self._predict_with_library(
                select_validated_rows(X, row_slice)
            )

        context.run_tasks(
            predict_block,
            split_range(n_rows, -(-n_rows // context.n_threads)),
            leaf_indices.size * TRAVERSAL_COST_NS,
        )
        return np.ascontiguousarray(leaf_indices[tree_slice])
