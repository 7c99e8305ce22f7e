"""Smoothers whose weights are a function of the distance to each training row."""

from collections.abc import Callable
from typing import cast

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from .._native.centered_kernel import compute_kernel_rows
from .._native.layout import Array, Float64Array
from .._utils.dataframes import count_rows
from .._utils.input_validators import ValidatedInput
from .._utils.parallel import ExecutionContext
from .base import Query, SparseRowOperator

# The distances and indices of each row's neighbors, both of shape (n_rows, n_neighbors).
NeighborSearchResult = tuple[Array, Array]


def _normalize_rows(matrix: sparse.csr_array) -> sparse.csr_array:
    """Scale each row of `matrix` to sum to 1. Empty rows get uniform weights."""
    empty_row_mask = np.diff(matrix.indptr) == 0
    if empty_row_mask.any():
        matrix = matrix + sparse.csr_array(empty_row_mask[:, None]) @ sparse.csr_array(
            np.ones((1, matrix.shape[1]))
        )
    matrix.data /= np.repeat(matrix.sum(axis=1), np.diff(matrix.indptr))
    return matrix


class LazyNeighborSearch:
    """Input rows, represented by the result of a KNeighborsRegressor's neighbor search.

    Tie-breaking in the search depends on the batch. To match `predict`, the search runs once on
    all rows, and only its result is split into blocks.
    """

    def __init__(
        self, search_neighbors: Callable[[ValidatedInput], NeighborSearchResult], X: ValidatedInput
    ) -> None:
        self._search_neighbors, self._X = search_neighbors, X
        self._cached_neighbors: NeighborSearchResult | None = None
        self.shape = (count_rows(X),)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, row_indexer: slice | Array) -> "LazyNeighborSearch":
        distances, neighbor_indices = (array[row_indexer] for array in self.get_neighbors())
        subset = LazyNeighborSearch(self._search_neighbors, distances)
        subset._cached_neighbors = distances, neighbor_indices
        return subset

    def get_neighbors(self) -> NeighborSearchResult:
        if self._cached_neighbors is None:
            self._cached_neighbors = self._search_neighbors(self._X)
        return self._cached_neighbors


class KNeighborsOperator(SparseRowOperator[tuple[Array, Float64Array]]):
    """The weights of a fitted KNeighborsRegressor. `Query.X` must be a `LazyNeighborSearch`."""

    def __init__(
        self,
        X_train: LazyNeighborSearch,
        n_neighbors: int,
        weighting: str | Callable[[Array], Array] | None,
    ) -> None:
        super().__init__(X_train)
        self._weighting = weighting
        self.nnz_per_row = n_neighbors
        self.row_cost_ns = 50 * n_neighbors
        self.rows_per_block = max(1, min(4096, 2**20 // n_neighbors))

    def prepare_queries(
        self, query: Query, context: ExecutionContext
    ) -> tuple[Array, Float64Array]:
        distances, neighbor_indices = cast(LazyNeighborSearch, query.X).get_neighbors()
        if callable(self._weighting):
            weights = np.array(self._weighting(distances.copy()), dtype=np.float64)
        elif self._weighting == "distance":
            # If a query has neighbors at distance 0, only those neighbors get nonzero weight.
            zero_distance_mask = distances == 0
            inverse_distances = 1 / np.where(zero_distance_mask, 1, distances)
            weights = np.where(
                zero_distance_mask.any(axis=1, keepdims=True), zero_distance_mask, inverse_distances
            )
        else:
            weights = np.ones(distances.shape)
        return neighbor_indices, weights / weights.sum(axis=1, keepdims=True, dtype=np.float64)

    def compute_sparse_rows(
        self,
        prepared_queries: tuple[Array, Float64Array],
        query_slice: slice,
        context: ExecutionContext,
    ) -> sparse.csr_array:
        neighbor_indices = prepared_queries[0][query_slice]
        weights = prepared_queries[1][query_slice]
        indptr = np.arange(len(neighbor_indices) + 1) * neighbor_indices.shape[1]
        return sparse.csr_array(
            (weights.flatten(), neighbor_indices.flatten(), indptr),
            shape=(len(neighbor_indices), self.n_train),
        )


class SingularKernelOperator(SparseRowOperator[Query]):
    """Weights proportional to distance ** -exponent, within the bandwidth."""

    def __init__(self, X_train: Float64Array, exponent: float, bandwidth: float) -> None:
        super().__init__(X_train)
        self._kd_tree = KDTree(X_train)
        self._exponent = exponent
        self._bandwidth = bandwidth
        X_sample = X_train[:: max(1, self.n_train // 16)]
        self.nnz_per_row = self._kd_tree.query_ball_point(
            X_sample, bandwidth, return_length=True
        ).mean()
        self.row_cost_ns = (
            100 * self.nnz_per_row + 2000 + self.n_train * min(X_train.shape[1], 20) / 20
        )

    def prepare_queries(self, query: Query, context: ExecutionContext) -> Query:
        return query

    def compute_sparse_rows(
        self, prepared_queries: Query, query_slice: slice, context: ExecutionContext
    ) -> sparse.csr_array:
        X = np.asarray(prepared_queries.X[query_slice], dtype=np.float64)
        neighbor_pairs = KDTree(X).sparse_distance_matrix(
            self._kd_tree, self._bandwidth, output_type="ndarray"
        )
        row_indices, distances = neighbor_pairs["i"], neighbor_pairs["v"]
        min_distances = np.full(len(X), np.inf)
        np.minimum.at(min_distances, row_indices, distances)
        # Scaling by the minimum distance prevents overflow in the power. If the minimum is 0,
        # all rows at a positive distance get weight 0.
        distance_ratios = np.divide(
            min_distances[row_indices],
            distances,
            out=np.ones(len(neighbor_pairs)),
            where=distances > 0,
        )
        kernel_values = distance_ratios**self._exponent
        return _normalize_rows(
            sparse.csr_array(
                (kernel_values, (row_indices, neighbor_pairs["j"])), shape=(len(X), self.n_train)
            )
        )


class InfiniteCenteredKernelOperator(SparseRowOperator[Array]):
    """The KeRF kernel of an infinite centered forest, computed pairwise on the unit cube."""

    def __init__(self, X_train: Float64Array, depth: int) -> None:
        super().__init__(X_train)
        self._depth = depth
        self._train_path_bits = self._compute_path_bits(X_train)
        self.nnz_per_row = self.n_train
        self.row_cost_ns = self.n_train * X_train.shape[1] * (1 + depth)

    def _compute_path_bits(self, X: Float64Array) -> Array:
        """Encode each coordinate as bits: bit i is 1 if it is right of the split at depth i."""
        n_bins = 2.0**self._depth
        bin_indices = np.clip(np.ceil(X * n_bins) - 1, 0, n_bins - 1).astype(np.uint64, order="C")
        path_bits: Array = np.zeros_like(bin_indices)
        for _ in range(self._depth):
            path_bits = (path_bits << 1) | (bin_indices & 1)
            bin_indices >>= 1
        return path_bits

    def prepare_queries(self, query: Query, context: ExecutionContext) -> Array:
        return self._compute_path_bits(np.asarray(query.X))

    def compute_sparse_rows(
        self, prepared_queries: Array, query_slice: slice, context: ExecutionContext
    ) -> sparse.csr_array:
        kernel_values = np.empty((query_slice.stop - query_slice.start, self.n_train))
        compute_kernel_rows(
            prepared_queries[query_slice], self._train_path_bits, self._depth, kernel_values
        )
        return _normalize_rows(sparse.csr_array(kernel_values))
