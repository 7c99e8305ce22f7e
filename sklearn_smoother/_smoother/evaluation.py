"""Evaluate a block function eagerly or, for a Dask collection, as one task per block of rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast
from uuid import uuid4

import numpy as np

from .._core.base import Query
from .._native.layout import Array
from .._utils.dataframes import count_rows, is_lazy
from .._utils.parallel import ExecutionContext
from .._utils.types import Matrix, MatrixLike
from .explain.explanation import Explanation, concatenate_explanations
from .explain.feature_rows import FeatureRows
from .state import SmootherState, check_oob_disabled

if TYPE_CHECKING:
    import pandas as pd
    from dask.array import Array as DaskArray
    from dask.dataframe import Series as DaskSeries
    from dask.delayed import Delayed

type BlockFunction[Result] = Callable[[SmootherState, Query, ExecutionContext], Result]
# Arrays, keyed by name, that are summed over the queries.
NamedSums = dict[str, Array]


@dataclass(frozen=True)
class DelayedBlocks:
    # One (result, n_rows) pair per block. The result of an empty block is None.
    results: list[Delayed]
    # NaN for a block of unknown length.
    row_counts: Sequence[float]
    has_pandas_index: bool


class BlockReducer(ABC):
    """A strategy for combining the results of row blocks into one lazy result."""

    needs_model = False

    @abstractmethod
    def reduce_blocks(self, blocks: DelayedBlocks) -> DaskArray | Delayed: ...

    def finalize_result[Result](self, result: Result) -> Result:
        return result


@dataclass
class ConcatenateReducer(BlockReducer):
    """Concatenate arrays, or tuples of arrays, by row. `empty_result` is the result for 0 rows."""

    empty_result: Matrix | tuple[Matrix, ...]

    def reduce_blocks(self, blocks: DelayedBlocks) -> DaskArray:
        import dask
        import dask.array as da

        def concatenate_results(tuple_index: int | None, empty_result: Matrix) -> DaskArray:
            block_results = (
                dask.delayed(_select_block_result)(block_result, tuple_index, empty_result)
                for block_result in blocks.results
            )
            shapes = ((row_count, *empty_result.shape[1:]) for row_count in blocks.row_counts)
            result_shape_pairs = zip(block_results, shapes, strict=True)
            return da.concatenate(
                [da.from_delayed(*pair, meta=empty_result) for pair in result_shape_pairs]
            )

        if isinstance(self.empty_result, tuple):
            return tuple(concatenate_results(*pair) for pair in enumerate(self.empty_result))
        return concatenate_results(None, self.empty_result)


def _select_block_result(
    block_result: tuple[Matrix, int], tuple_index: int | None, empty_result: Matrix
) -> Matrix:
    result, n_rows = block_result
    return (result if tuple_index is None else result[tuple_index]) if n_rows else empty_result


def _require_nonempty_blocks[Result](
    block_results: list[tuple[Result, int]],
) -> list[tuple[Result, int]]:
    if not (
        nonempty_results := [block_result for block_result in block_results if block_result[1]]
    ):
        raise ValueError("X must have at least one row, got 0.")
    return nonempty_results


@dataclass
class MeanReducer(BlockReducer):
    """Average over rows and apply `finalizer`. Return a Delayed, or a 0-d array if `as_array`."""

    as_array: bool = False
    finalizer: Callable[[float], float] | None = None

    def finalize_result[Result](self, result: Result) -> Result:
        return (
            result if self.finalizer is None else cast(Result, self.finalizer(cast(float, result)))
        )

    def _compute_weighted_mean(self, block_results: list[tuple[Matrix, int]]) -> Matrix:
        block_means, row_counts = zip(*_require_nonempty_blocks(block_results), strict=True)
        return self.finalize_result(np.average(block_means, axis=0, weights=row_counts))

    def reduce_blocks(self, blocks: DelayedBlocks) -> DaskArray | Delayed:
        import dask
        import dask.array as da

        mean = dask.delayed(self._compute_weighted_mean)(blocks.results)
        return da.from_delayed(mean, (), np.float64) if self.as_array else mean


@dataclass
class ExplanationReducer(BlockReducer):
    """Concatenate the explanations of all blocks into one delayed Explanation."""

    training_rows: FeatureRows | None
    needs_model: bool = False

    def reduce_blocks(self, blocks: DelayedBlocks) -> Delayed:
        import dask

        return dask.delayed(_concatenate_block_explanations)(
            blocks.results, blocks.has_pandas_index, _make_graph_node(self.training_rows)
        )


def _concatenate_block_explanations(
    block_results: list[tuple[Explanation, int]],
    has_pandas_index: bool,
    training_rows: FeatureRows | None,
) -> Explanation:
    explanation = concatenate_explanations(
        [block_explanation for block_explanation, _ in _require_nonempty_blocks(block_results)],
        training_rows,
    )
    return (
        explanation
        if has_pandas_index
        else replace(explanation, query_labels=np.arange(len(explanation)))
    )


def _evaluate_block[Result](
    state: SmootherState, block_function: BlockFunction[Result], X: MatrixLike
) -> tuple[Result | None, int]:
    if not (n_rows := count_rows(X)):
        return None, 0
    with ExecutionContext(state.n_jobs, progress=False) as context:
        return block_function(state, state.make_query(X), context), n_rows


def _make_graph_node(value: object) -> Delayed:
    """Wrap `value` in a Dask graph node, which is sent once per worker and survives worker loss."""
    import dask

    return dask.delayed(value, name=f"smoother-{uuid4().hex}", traverse=False)


def _split_row_blocks(X: DaskArray) -> tuple[list[Delayed], Sequence[float]]:
    """Return delayed blocks that span all columns of `X`, and their row counts (NaN if unknown)."""
    import dask

    if hasattr(X, "rechunk"):
        X = X.rechunk(dict.fromkeys(range(1, X.ndim), -1))
        return list(X.to_delayed().ravel()), X.chunks[0]
    blocks = X.to_delayed()
    unknown_category_columns = (
        [name for name in X.columns if _has_unknown_categories(X[name])] if X.ndim > 1 else []
    )
    if unknown_category_columns:
        # Each partition has different category codes. Concatenating the first row of each partition
        # yields the same union of categories as computing the whole DataFrame.
        first_rows = (
            X[unknown_category_columns].map_partitions(_get_first_row).repartition(npartitions=1)
        )
        (merged_frame,) = first_rows.to_delayed()
        blocks = [dask.delayed(_align_categories)(block, merged_frame) for block in blocks]
    return blocks, [np.nan] * X.npartitions


def _has_unknown_categories(column: DaskSeries) -> bool:
    return column.dtype == "category" and not column.cat.known


def _get_first_row(block: pd.DataFrame) -> pd.DataFrame:
    return block.head(1)


def _align_categories(block: pd.DataFrame, merged_frame: pd.DataFrame) -> pd.DataFrame:
    block = block.copy(deep=False)
    for name in merged_frame.columns:
        block[name] = block[name].cat.set_categories(merged_frame[name].cat.categories)
    return block


def _make_block_tasks[Result](
    state: SmootherState, block_function: BlockFunction[Result], X: DaskArray
) -> DelayedBlocks:
    import dask

    blocks, row_counts = _split_row_blocks(X)
    shared_nodes = _make_graph_node(state), _make_graph_node(block_function)
    block_results = [dask.delayed(_evaluate_block)(*shared_nodes, block) for block in blocks]
    return DelayedBlocks(block_results, row_counts, hasattr(X, "index"))


def map_blocks[Result](
    state: SmootherState,
    block_function: BlockFunction[Result],
    X: MatrixLike | None,
    reducer: BlockReducer,
    oob: bool = False,
    progress: bool | None = None,
) -> Result | DaskArray | Delayed:
    if is_lazy(X):
        check_oob_disabled(oob, X)
        return reducer.reduce_blocks(
            _make_block_tasks(state.make_worker_copy(reducer.needs_model), block_function, X)
        )
    query = state.make_query(X, oob)
    with ExecutionContext(state.n_jobs, progress) as context:
        return reducer.finalize_result(block_function(state, query, context))


def _check_query_array_lengths(query_arrays: dict[str, Array], n_rows: int) -> None:
    for name, values in query_arrays.items():
        if len(values) != n_rows:
            raise ValueError(
                f"X has {n_rows:,} rows, and {name} has {len(values):,}. Pass {name} with one "
                "entry for each row of X."
            )


def _sum_block(
    state: SmootherState,
    block_function: Callable[..., NamedSums],
    query_arrays: dict[str, Array],
    start: int,
    X: MatrixLike,
) -> NamedSums | None:
    stop = start + count_rows(X)
    if any(len(values) < stop for values in query_arrays.values()):
        return None  # `_finalize_sums` raises the error, because it has the total row count.
    block_arrays = {name: values[start:stop] for name, values in query_arrays.items()}
    return _evaluate_block(state, partial(block_function, **block_arrays), X)[0]


def _add_sums(total: NamedSums | None, block_sums: NamedSums | None) -> NamedSums | None:
    return (
        {name: total[name] + block_sums[name] for name in total}
        if total and block_sums
        else total or block_sums
    )


def _finalize_sums[Result](
    state: SmootherState,
    finalizer: Callable[[SmootherState, NamedSums, ExecutionContext], Result],
    query_arrays: dict[str, Array],
    n_rows: int,
    total: NamedSums,
) -> Result:
    _require_nonempty_blocks([(total, n_rows)])
    _check_query_array_lengths(query_arrays, n_rows)
    with ExecutionContext(state.n_jobs, progress=False) as context:
        return finalizer(state, total, context)


def sum_blocks[Result](
    state: SmootherState,
    block_function: Callable[..., NamedSums],
    X: MatrixLike | None,
    query_arrays: dict[str, Array],
    finalizer: Callable[[SmootherState, NamedSums, ExecutionContext], Result],
    progress: bool | None,
) -> Result | Delayed:
    """Sum the results of `block_function` over the row blocks of `X`, and apply `finalizer`.

    `block_function` receives each array of `query_arrays`, sliced to the block, by keyword.
    """
    if not is_lazy(X):
        query = state.make_query(X)
        _check_query_array_lengths(query_arrays, len(query))
        with ExecutionContext(state.n_jobs, progress) as context:
            return finalizer(state, block_function(state, query, context, **query_arrays), context)
    import dask

    state_node, function_node, arrays_node = map(
        _make_graph_node, (state.make_worker_copy(), block_function, query_arrays)
    )
    start, total = 0, None
    for block, row_count in zip(*_split_row_blocks(X), strict=True):
        block_sums = dask.delayed(_sum_block)(
            state_node, function_node, arrays_node, start if query_arrays else 0, block
        )
        # Accumulate incrementally, so that Dask can free each block's sums after adding them.
        total = dask.delayed(_add_sums)(total, block_sums)
        start += dask.delayed(count_rows)(block) if np.isnan(row_count) else int(row_count)
    return dask.delayed(_finalize_sums)(
        state_node, _make_graph_node(finalizer), arrays_node, start, total
    )
