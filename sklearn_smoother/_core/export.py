"""Export S as a dense array, a CSR array or a SciPy `LinearOperator`."""

from collections import deque
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from .._native.layout import Array, Float64Array, Int32Array
from .._utils.cost_model import TASK_COST_NS
from .._utils.memory import needs_memory_check, require_memory
from .._utils.parallel import ExecutionContext, split_range
from .._utils.types import Matrix
from .base import COLUMN_INDEX_ORDER, BaseOperator, Query, RowBlock
from .forest.operator import ForestOperator

# For results larger than this, temporary memory is limited to a fraction of the result's size.
_SMALL_RESULT_BYTES = 2**22
MAX_INT32_INDEX = 2**31 - 1
_MEMORY_REMEDY = (
    "Pass fewer rows in X per call, or use the Smoother methods that do not build the matrix: "
    "operator, effective_parameters, squared_norms, top_k, explain and quantiles."
)


def _describe_matrix(shape: tuple[int, int]) -> str:
    return f"The {shape[0]:,} x {shape[1]:,} matrix"


def build_dense_matrix(
    operator: BaseOperator, query: Query, context: ExecutionContext
) -> Float64Array:
    shape = len(query), operator.n_train
    require_memory(8 * shape[0] * shape[1], _describe_matrix(shape), _MEMORY_REMEDY)
    out = np.zeros(shape)

    def write_block(prepared_queries: object, query_slice: slice, row_slice: slice) -> None:
        operator.write_dense_rows(prepared_queries, query_slice, out[row_slice], context)

    deque(operator.run_tasks(query, write_block, context), maxlen=0)
    return out


def _estimate_nnz(operator: BaseOperator, query: Query) -> tuple[float, float]:
    """Return an estimate of nnz from evenly spaced rows, and a margin of 4 standard errors."""
    n_sampled_rows = min(
        len(query), int(np.clip(min(1e8 / operator.row_cost_ns, len(query) / 32), 2, 128))
    )
    sampled_query = query[np.linspace(0, len(query) - 1, n_sampled_rows).astype(np.int64)]
    row_nnz = np.concatenate(
        list(
            operator.map_row_blocks(
                sampled_query,
                lambda _, block: np.diff(block.drop_zeros().indptr),
                ExecutionContext(),
            )
        )
    )
    return len(query) * row_nnz.mean(), len(query) * 4 * row_nnz.std() / np.sqrt(n_sampled_rows)


class _CSRBuilder:
    """Growable CSR buffers. They are overallocated, since unwritten pages use no memory."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape
        self.indptr = np.zeros(shape[0] + 1, dtype=np.int64)
        self.indices: Array = np.empty(0, dtype=np.int32)
        self.data = np.empty(0)

    def reserve_capacity(self, expected_nnz: float, nnz_margin: float, n_written: int) -> None:
        needs_int64 = expected_nnz > MAX_INT32_INDEX
        require_memory(
            (16 if needs_int64 else 12) * expected_nnz, _describe_matrix(self.shape), _MEMORY_REMEDY
        )
        capacity = min(
            int(expected_nnz + np.clip(nnz_margin, 0.1 * expected_nnz, expected_nnz)) + 1,
            self.shape[0] * self.shape[1],
        )
        indices = np.empty(capacity, dtype=np.int64 if needs_int64 else np.int32)
        data = np.empty(capacity)
        indices[:n_written], data[:n_written] = self.indices[:n_written], self.data[:n_written]
        self.indices, self.data = indices, data

    def append_block(self, row_slice: slice, block: RowBlock) -> None:
        start = int(self.indptr[row_slice.start])
        stop = start + len(block.data)
        if stop > len(self.data):
            # Extrapolating from few rows is unreliable, so at most double a large allocation.
            projected_nnz = stop * self.shape[0] / row_slice.stop
            self.reserve_capacity(
                min(projected_nnz, 2 * stop)
                if needs_memory_check(12 * projected_nnz)
                else projected_nnz,
                0,
                start,
            )
        self.indices[start:stop], self.data[start:stop] = block.indices, block.data
        self.indptr[row_slice.start + 1 : row_slice.stop + 1] = start + block.indptr[1:]

    def append_forest_rows(
        self, forest_operator: ForestOperator, leaf_indices: Int32Array, first_row: int
    ) -> None:
        """Append a forest's rows, starting at `first_row`.

        Rows that fit in the remaining capacity are written in place, which avoids a copy.
        """
        n_written_rows, start = 0, int(self.indptr[first_row])
        if self.indices.dtype == np.int32 and start < len(self.data):
            indptr = np.empty(leaf_indices.shape[1] + 1, dtype=np.int64)
            output_block = RowBlock(indptr, self.indices[start:], self.data[start:])
            n_written_rows = forest_operator.row_accumulator.write_rows(
                leaf_indices, COLUMN_INDEX_ORDER, True, output_block
            )
            self.indptr[first_row : first_row + n_written_rows + 1] = (
                start + indptr[: n_written_rows + 1]
            )
        for block in forest_operator.row_accumulator.iter_row_blocks(
            leaf_indices[:, n_written_rows:], COLUMN_INDEX_ORDER, True
        ):
            self.append_block(
                slice(first_row + n_written_rows, first_row + n_written_rows + block.n_rows), block
            )
            n_written_rows += block.n_rows

    def build_matrix(self) -> sparse.csr_array:
        nnz = int(self.indptr[-1])
        self.indices.resize(nnz, refcheck=False)
        self.data.resize(nnz, refcheck=False)
        index_dtype = np.int64 if max(nnz, *self.shape) > MAX_INT32_INDEX else np.int32
        indices = self.indices.astype(index_dtype, copy=False)
        matrix = sparse.csr_array(
            (self.data, indices, self.indptr.astype(index_dtype)), shape=self.shape
        )
        matrix.has_canonical_format = True
        return matrix


def _accumulate_in_place(
    forest_operator: ForestOperator,
    query: Query,
    csr_builder: _CSRBuilder,
    context: ExecutionContext,
) -> None:
    if not len(csr_builder.data):
        csr_builder.reserve_capacity(len(query) * forest_operator.nnz_per_row, 0, 0)
    block_slices = split_range(
        len(query),
        min(
            forest_operator.rows_per_block,
            query.max_workspace_bytes / forest_operator.prepared_bytes_per_row,
        ),
    )
    for block_slice in context.track_progress(block_slices, len(block_slices), "rows"):
        leaf_indices = forest_operator.prepare_queries(
            query if len(block_slices) == 1 else query[block_slice], context
        )
        task_slices = split_range(leaf_indices.shape[1], TASK_COST_NS / forest_operator.row_cost_ns)
        for query_slice in context.track_progress(task_slices, len(task_slices)):
            csr_builder.append_forest_rows(
                forest_operator, leaf_indices[:, query_slice], block_slice.start + query_slice.start
            )
        del leaf_indices  # Free this block's leaves before the next block's are allocated.


def build_csr_matrix(
    operator: BaseOperator, query: Query, context: ExecutionContext
) -> sparse.csr_array:
    csr_builder = _CSRBuilder((len(query), operator.n_train))
    is_large = 12 * len(query) * operator.nnz_per_row > _SMALL_RESULT_BYTES
    if is_large or needs_memory_check(12 * len(query) * operator.n_train):
        expected_nnz, nnz_margin = _estimate_nnz(operator, query)
        csr_builder.reserve_capacity(expected_nnz, nnz_margin, 0)
        # Each block of queries reads all trees, so a large forest also allows a larger workspace.
        model_bytes = operator.model_bytes if isinstance(operator, ForestOperator) else 0
        query = replace(
            query, max_workspace_bytes=max(12 * expected_nnz, model_bytes, _SMALL_RESULT_BYTES) / 5
        )
    # Only a single thread can write in place: a row's offset depends on the nnz of earlier rows.
    if isinstance(operator, ForestOperator) and context.n_threads == 1:
        _accumulate_in_place(operator, query, csr_builder, context)
        return csr_builder.build_matrix()
    blocks = operator.map_row_blocks(
        query, lambda row_slice, block: (row_slice, block.drop_zeros()), context, COLUMN_INDEX_ORDER
    )
    for row_slice, block in blocks:
        csr_builder.append_block(row_slice, block)
    return csr_builder.build_matrix()


class SmootherLinearOperator(LinearOperator):
    def __init__(self, operator: BaseOperator, query: Query, n_jobs: int | None) -> None:
        super().__init__(np.float64, (len(query), operator.n_train))
        self._operator = operator
        self._n_jobs = n_jobs
        with ExecutionContext(n_jobs) as context:
            self._query = operator.cache_query_leaves(query, context)

    def _compute_product(self, operand: Matrix, transpose: bool) -> Array:
        V = sparse.coo_array(operand).toarray() if sparse.issparse(operand) else np.asarray(operand)
        if V.dtype.kind == "c":
            real_product, imaginary_product = (
                self._compute_product(component, transpose) for component in (V.real, V.imag)
            )
            product: Array = real_product + 1j * imaginary_product
            return product
        # The columns of all batch dimensions are multiplied in one call.
        V_rows_first = np.moveaxis(V, -2, 0)
        result_shape = (self.shape[transpose], *V_rows_first.shape[1:])
        if V.size == 0:
            return np.moveaxis(np.empty(result_shape), 0, -2)
        columns = np.require(V_rows_first.reshape(len(V_rows_first), -1), np.float64, ["C", "A"])
        matmul = self._operator.rmatmat if transpose else self._operator.matmat
        with ExecutionContext(self._n_jobs) as context:
            return np.moveaxis(matmul(self._query, columns, context).reshape(result_shape), 0, -2)

    def _matmat(self, V: Matrix) -> Array:
        return self._compute_product(V, transpose=False)

    def _rmatmat(self, V: Matrix) -> Array:
        return self._compute_product(V, transpose=True)

    # `v` is a vector, a column or a batch of vectors. SciPy reshapes the result to match it.
    def _matvec(self, v: Array) -> Array:
        return self._matmat(np.reshape(v, (-1, self.shape[1])).T).T

    def _rmatvec(self, v: Array) -> Array:
        return self._rmatmat(np.reshape(v, (-1, self.shape[0])).T).T
