"""The operator interface. Subclasses yield row blocks of S, on which all default methods build."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, starmap
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse

from .._native import reduce
from .._native.layout import Array, BoolArray, Float64Array, Int32Array, Int64Array
from .._utils.cost_model import NNZ_PER_BLOCK, TASK_COST_NS
from .._utils.dataframes import count_rows, select_validated_rows
from .._utils.errors import UnsupportedModelError
from .._utils.input_validators import ValidatedInput
from .._utils.parallel import ExecutionContext, shift_slice, split_range
from .._utils.targets import TrainingTargets
from .._utils.types import Matrix, MatrixLike

if TYPE_CHECKING:
    from .tree_ensemble import AdditiveTreeOperator, TreeEnsembleOperator


@dataclass(frozen=True)
class Query:
    """Validated input rows for which to compute rows of S."""

    X: ValidatedInput
    # The index of each row in the training set, or None unless `X` holds training rows.
    train_indices: Array | None = None
    oob: bool = False
    # Cached leaf indices of shape (n_trees, n_rows), set by `cache_query_leaves`.
    leaves: Int32Array | None = None
    # Size limit for one block of prepared queries. A block of S is limited to half of this size.
    max_workspace_bytes: float = np.inf
    # The input before validation. None for the training query and for a subset of a query.
    X_original: MatrixLike | None = None
    # Whether a booster's `matmat` also checks S @ y_train, since the product forms no rows of S.
    verify_product: bool = False

    def __len__(self) -> int:
        return count_rows(self.X)

    def __getitem__(self, row_indexer: slice | Array) -> "Query":
        return Query(
            select_validated_rows(self.X, row_indexer),
            None if self.train_indices is None else self.train_indices[row_indexer],
            self.oob,
            None if self.leaves is None else self.leaves[:, row_indexer],
        )


class ColumnOrder(NamedTuple):
    """The order of a row's entries: by `column_ranks[column]`, or by column if that is None."""

    column_ranks: Int32Array | None = None
    sorted_columns: Int32Array | None = None


COLUMN_INDEX_ORDER = ColumnOrder()


class RowBlock(NamedTuple):
    """Consecutive rows of S in CSR format. `indices` is None if the block is dense."""

    indptr: Int64Array
    indices: Int32Array | None
    data: Float64Array

    @property
    def n_rows(self) -> int:
        return len(self.indptr) - 1

    @classmethod
    def from_dense(cls, matrix: Float64Array) -> "RowBlock":
        return cls(
            np.arange(len(matrix) + 1, dtype=np.int64) * matrix.shape[1], None, matrix.ravel()
        )

    @classmethod
    def from_sparse(cls, matrix: sparse.csr_array, order: ColumnOrder | None) -> "RowBlock":
        if order is not None and order.column_ranks is not None:
            matrix.indices = order.column_ranks[matrix.indices].astype(matrix.indptr.dtype)
        matrix = sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        indices = matrix.indices.astype(np.int32, copy=False)
        if order is not None and order.sorted_columns is not None:
            indices = order.sorted_columns[indices]
        return cls(matrix.indptr.astype(np.int64), indices, matrix.data)

    def drop_zeros(self) -> "RowBlock":
        if self.indices is not None:
            return self
        indptr = np.empty_like(self.indptr)
        indices, data = np.empty(len(self.data), dtype=np.int32), np.empty_like(self.data)
        reduce.drop_zeros(self.data.reshape(self.n_rows, -1), indptr, indices, data)
        return RowBlock(indptr, indices[: indptr[-1]], data[: indptr[-1]])

    def to_sparse(self, n_columns: int) -> sparse.csr_array:
        indptr, indices, data = self.drop_zeros()
        return sparse.csr_array((data, indices, indptr), shape=(self.n_rows, n_columns))

    def to_matrix(self, n_columns: int) -> Matrix:
        """Return the block as a dense or sparse array, whichever avoids a copy."""
        if self.indices is None:
            return self.data.reshape(self.n_rows, n_columns)
        return self.to_sparse(n_columns)


class TargetSummary(NamedTuple):
    """The training labels of one output, with the statistics that influence is computed from."""

    labels: TrainingTargets
    # The weighted mean of each target.
    baselines: Float64Array
    # The result of `compute_training_residuals`.
    residuals: Float64Array | None


class BaseOperator[Prepared = Any](ABC):
    """A verified smoother matrix. Operators are immutable, so threads can share them.

    `Prepared` is the type that `prepare_queries` returns and `iter_row_blocks` accepts, such as an
    array of leaf indices.
    """

    # Whether weights can be negative.
    has_signed_weights = False
    # Whether every row sums to 1, for any query.
    has_unit_row_sums = True
    # If False, each class or output has a separate matrix, and only mean norms are available.
    has_single_matrix = True
    # Whether a nonlinear link maps raw predictions to predictions; see `compute_removal_changes`.
    has_nonlinear_link = False
    # Whether `compute_influence` measures squared error rather than the model's training loss.
    has_squared_loss = True
    # Whether the operator stores values in the labels' units, so the labels cannot be rescaled.
    depends_on_label_scale = False
    # The number of nonzero entries in a typical row, and the estimated cost of computing the row.
    nnz_per_row: float
    row_cost_ns: float
    # The number of rows per call to `prepare_queries`, and the size of its result per row.
    rows_per_block = 4096
    prepared_bytes_per_row = 1

    def __init__(self, X_train: ValidatedInput) -> None:
        self.X_train = X_train
        self.n_train = count_rows(X_train)

    def make_training_query(self, oob: bool = False) -> Query:
        if oob:
            self.get_always_in_bag_mask()
        return Query(self.X_train, np.arange(self.n_train), oob)

    def select_class(self, class_index: int) -> "BaseOperator":
        """Return the operator for one class's probability. By default, all classes share one."""
        return self

    def get_tree_ensemble(self) -> "TreeEnsembleOperator | None":
        """Return the interface to the leaves, or None unless the model is one tree ensemble."""
        return None

    def get_additive_trees(self) -> "AdditiveTreeOperator | None":
        """Return the interface to the leaf values, or None unless predictions are their sums."""
        return None

    @abstractmethod
    def prepare_queries(self, query: Query, context: ExecutionContext) -> Prepared:
        """Precompute the input of `iter_row_blocks`, such as leaf indices, for a batch of rows."""

    @abstractmethod
    def iter_row_blocks(
        self,
        prepared_queries: Prepared,
        query_slice: slice,
        order: ColumnOrder | None,
        context: ExecutionContext,
    ) -> Iterator[RowBlock]:
        """Yield the rows of S for `query_slice` of `prepared_queries`, in bounded-size blocks."""

    @property
    def rows_per_task(self) -> int:
        return max(1, int(min(NNZ_PER_BLOCK / self.nnz_per_row, TASK_COST_NS / self.row_cost_ns)))

    def write_dense_rows(
        self,
        prepared_queries: Prepared,
        query_slice: slice,
        out: Float64Array,
        context: ExecutionContext,
    ) -> None:
        """Write the rows of S for `query_slice` of `prepared_queries` to the dense array `out`."""
        for block in self.iter_row_blocks(prepared_queries, query_slice, None, context):
            if block.indices is None:
                out[: block.n_rows] = block.to_matrix(self.n_train)
            else:
                reduce.densify_rows(*block, out[: block.n_rows])
            out = out[block.n_rows :]

    def run_tasks[Result](
        self,
        query: Query,
        task_function: Callable[[Prepared, slice, slice], Result],
        context: ExecutionContext,
    ) -> Iterator[Result]:
        """Yield `task_function(prepared_queries, query_slice, row_slice)` for each task.

        `query_slice` indexes `prepared_queries`, and `row_slice` selects the same rows of `query`.
        Tasks run on the worker threads of `context`.
        """
        rows_per_block = min(
            self.rows_per_block, query.max_workspace_bytes / self.prepared_bytes_per_row
        )
        rows_per_task = min(self.rows_per_task, query.max_workspace_bytes / (32 * self.nnz_per_row))
        block_tasks = [
            (
                row_slice,
                self._split_into_tasks(row_slice.stop - row_slice.start, int(rows_per_task)),
            )
            for row_slice in split_range(len(query), rows_per_block)
        ]

        def run_block(row_slice: slice, task_slices: list[slice]) -> Iterator[Result]:
            prepared_queries = self.prepare_queries(
                query if len(block_tasks) == 1 else query[row_slice], context
            )
            yield from context.map_tasks(
                lambda query_slice: task_function(
                    prepared_queries,
                    query_slice,
                    shift_slice(query_slice, row_slice.start),
                ),
                task_slices,
                (row_slice.stop - row_slice.start) * self.row_cost_ns,
            )

        results = chain.from_iterable(starmap(run_block, block_tasks))
        yield from context.track_progress(
            results, sum(len(task_slices) for _, task_slices in block_tasks), "rows"
        )

    def map_row_blocks[Result](
        self,
        query: Query,
        block_callback: Callable[[slice, RowBlock], Result],
        context: ExecutionContext,
        order: ColumnOrder | None = None,
    ) -> Iterator[Result]:
        """Yield `block_callback(row_slice, block)` for each block of S, run on worker threads."""

        def process_blocks(
            prepared_queries: Prepared, query_slice: slice, row_slice: slice
        ) -> list[Result]:
            results, row_start = [], row_slice.start
            for block in self.iter_row_blocks(prepared_queries, query_slice, order, context):
                results.append(block_callback(slice(row_start, row_start + block.n_rows), block))
                row_start += block.n_rows
                context.check_cancelled()
            return results

        return chain.from_iterable(self.run_tasks(query, process_blocks, context))

    def _split_into_tasks(self, n_rows: int, rows_per_task: int) -> list[slice]:
        return split_range(n_rows, rows_per_task)

    def visit_row_blocks(
        self,
        query: Query,
        block_callback: Callable[[slice, RowBlock], object],
        context: ExecutionContext,
        order: ColumnOrder | None = None,
    ) -> None:
        for _ in self.map_row_blocks(query, block_callback, context, order):
            pass

    def visit_unordered_row_blocks(
        self,
        query: Query,
        block_callback: Callable[[Int64Array, RowBlock], object],
        context: ExecutionContext,
    ) -> None:
        """Call `block_callback(row_indices, block)` on blocks whose rows may be nonconsecutive."""
        self._visit_indexed_row_blocks(
            query, np.arange(len(query), dtype=np.int64), block_callback, context
        )

    def _visit_indexed_row_blocks(
        self,
        query: Query,
        row_indices: Int64Array,
        block_callback: Callable[[Int64Array, RowBlock], object],
        context: ExecutionContext,
    ) -> None:
        """Call `block_callback` on each block, identifying row i of `query` as row_indices[i]."""
        self.visit_row_blocks(
            query, lambda row_slice, block: block_callback(row_indices[row_slice], block), context
        )

    def visit_class_row_blocks(
        self,
        query: Query,
        class_indices: Array,
        block_callback: Callable[[slice, RowBlock], object],
        context: ExecutionContext,
    ) -> None:
        """Visit blocks whose row i is from the matrix of `select_class(class_indices[i])`."""
        self.visit_row_blocks(query, block_callback, context)

    def cache_query_leaves(self, query: Query, context: ExecutionContext) -> Query:
        """Return `query` with its leaf indices cached, if the operator supports caching."""
        return query

    def matmat(self, query: Query, V: Float64Array, context: ExecutionContext) -> Float64Array:
        """Return S @ V."""
        out = np.empty((len(query), V.shape[1]))

        def multiply_block(row_slice: slice, block: RowBlock) -> None:
            out[row_slice] = block.to_matrix(self.n_train) @ V

        self.visit_row_blocks(query, multiply_block, context)
        return out

    def rmatmat(self, query: Query, V: Float64Array, context: ExecutionContext) -> Float64Array:
        """Return S.T @ V."""
        out = np.zeros((self.n_train, V.shape[1]))
        for row_slice, block in self.map_row_blocks(
            query, lambda row_slice, block: (row_slice, block), context
        ):
            out += block.to_matrix(self.n_train).T @ V[row_slice]
        return out

    def compute_squared_norms(self, query: Query, context: ExecutionContext) -> Float64Array:
        out = np.empty(len(query))

        def write_norms(row_indices: Int64Array, block: RowBlock) -> None:
            norms = np.empty(block.n_rows)
            reduce.compute_squared_norms(block.indptr, block.data, norms)
            out[row_indices] = norms

        self.visit_unordered_row_blocks(query, write_norms, context)
        return out

    def compute_probe_norms(
        self, query: Query, n_probes: int, rng: np.random.RandomState, context: ExecutionContext
    ) -> Float64Array:
        """Return ‖S z‖² for `n_probes` random sign vectors z.

        The expected value of each result is the sum of the squared row norms.
        """
        query = self.cache_query_leaves(query, context)
        batch_norms = []
        batches = split_range(n_probes, np.clip(2**24 // max(len(query), self.n_train), 16, 64))
        for batch in context.track_progress(batches, len(batches), "probes"):
            shape = self.n_train, batch.stop - batch.start
            sign_vectors = rng.randint(2, size=shape, dtype=bool) * 2.0 - 1.0
            squared_norms = np.zeros(shape[1])
            for row_slice in split_range(len(query), max(self.n_train, 2**18)):
                probe_products = self.matmat(query[row_slice], sign_vectors, context)
                squared_norms += np.einsum("ij,ij->j", probe_products, probe_products)
            batch_norms.append(squared_norms)
        return np.concatenate(batch_norms)

    def compute_leverage(self, context: ExecutionContext) -> Float64Array:
        out = np.empty(self.n_train)

        def extract_diagonal(row_slice: slice, block: RowBlock) -> None:
            out[row_slice] = block.to_matrix(self.n_train).diagonal(row_slice.start)

        self.visit_row_blocks(self.make_training_query(), extract_diagonal, context)
        return out

    def compute_staged_norm_sums(self, query: Query, context: ExecutionContext) -> Float64Array:
        """Return the sum of the squared row norms after each tree or boosting round."""
        raise UnsupportedModelError(
            "Staged results require a single sequence of trees or boosting rounds, but this "
            f"model's {type(self).__name__} has no stages. Use effective_parameters instead."
        )

    def get_always_in_bag_mask(self) -> BoolArray:
        """Return a mask of the training rows that are in-bag for every tree."""
        raise UnsupportedModelError(
            "Out-of-bag results (oob=True) require a forest of independent trees that each "
            f"resample the training rows, got a model with a {type(self).__name__}. Fit a forest "
            "with bootstrap=True, or pass held-out rows as X."
        )

    def predicts_probability(self, is_classifier: bool) -> bool:
        """Return whether the predictions lie in [0, 1] by construction."""
        return is_classifier

    def predict_targets(
        self, query: Query, labels: TrainingTargets, context: ExecutionContext
    ) -> Float64Array:
        """Return predictions of shape (n_queries, n_targets) for the `labels` of one output."""
        return self.matmat(query, labels.to_target_matrix(), context)

    def compute_training_residuals(
        self, labels: TrainingTargets, context: ExecutionContext
    ) -> Float64Array | None:
        """Return each label minus its prediction from other rows, of shape (n_train, n_targets).

        Dropping a row changes a prediction by about -weight * residual. None means that the model
        has no such residuals, and that the label minus the query's prediction replaces them.
        """
        try:
            (always_in_bag,) = self.get_always_in_bag_mask().nonzero()
        except UnsupportedModelError:
            return None
        predictions = self.predict_targets(self.make_training_query(oob=True), labels, context)
        if len(always_in_bag):
            in_bag_query = self.make_training_query()[always_in_bag]
            predictions[always_in_bag] = self.predict_targets(in_bag_query, labels, context)
        return labels.to_target_matrix() - predictions

    def compute_removal_changes(
        self,
        query: Query,
        labels: TrainingTargets,
        target: int,
        weights: Float64Array,
        context: ExecutionContext,
    ) -> Float64Array:
        """Return the first-order change in `weights.T @ predictions[:, target]` without each row.

        The result has shape (weights.shape[1], n_train). Requires `has_nonlinear_link=True`.
        """
        raise TypeError(
            "compute_removal_changes requires has_nonlinear_link=True, but this "
            f"{type(self).__name__} has has_nonlinear_link={self.has_nonlinear_link}."
        )

    def compute_influence(
        self,
        query: Query,
        y_true: Array,
        query_weights: Float64Array,
        training: TargetSummary,
        context: ExecutionContext,
    ) -> tuple[Float64Array, float]:
        """Return the first-order increase in the mean loss without each row, and that mean loss.

        `y_true` holds the queries' labels or class indices, and `query_weights` sum to 1.
        """
        labels, baselines, residuals = training
        # As in scikit-learn, the binary Brier score uses only the positive class.
        columns = slice(1, 2) if len(baselines) == 2 else slice(None)
        predictions = self.predict_targets(query, labels, context)[:, columns]
        errors = labels.to_target_matrix(y_true)[:, columns] - predictions
        loss = float(query_weights @ np.square(errors).sum(axis=1))
        # The negative gradient of the mean squared error with respect to each prediction.
        cotangents = 2 * query_weights[:, None] * errors
        if residuals is not None:
            products = self.rmatmat(query, cotangents, context)
            return np.asarray((products * residuals[:, columns]).sum(axis=1)), loss
        # Split label - prediction at the baseline, to avoid cancellation under a large offset.
        baseline = baselines[columns]
        prediction_terms = (cotangents * (predictions - baseline)).sum(axis=1)
        products = self.rmatmat(query, np.column_stack([cotangents, prediction_terms]), context)
        deviations = labels.to_target_matrix()[:, columns] - baseline
        return np.asarray((products[:, :-1] * deviations).sum(axis=1) - products[:, -1]), loss


class SparseRowOperator[Prepared](BaseOperator[Prepared]):
    """An operator that computes the rows of each task as one SciPy sparse array."""

    @abstractmethod
    def compute_sparse_rows(
        self, prepared_queries: Prepared, query_slice: slice, context: ExecutionContext
    ) -> sparse.csr_array: ...

    def iter_row_blocks(
        self,
        prepared_queries: Prepared,
        query_slice: slice,
        order: ColumnOrder | None,
        context: ExecutionContext,
    ) -> Iterator[RowBlock]:
        yield RowBlock.from_sparse(
            self.compute_sparse_rows(prepared_queries, query_slice, context), order
        )
