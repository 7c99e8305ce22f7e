"""Operators composed of other operators."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from scipy import sparse

from .._native.layout import Array, BoolArray, Float64Array
from .._utils.dataframes import count_rows, select_validated_rows
from .._utils.errors import UnsupportedModelError
from .._utils.input_validators import ValidatedInput
from .._utils.parallel import ExecutionContext
from .base import BaseOperator, ColumnOrder, Query, RowBlock, SparseRowOperator
from .boosting import BoostingOperator


class PerMemberInputs:
    """The same input rows, validated separately for each member of a composite operator."""

    def __init__(self, member_inputs: Sequence[ValidatedInput]) -> None:
        self.member_inputs = member_inputs
        self.shape = (count_rows(member_inputs[0]),)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, row_indexer: slice | Array) -> "PerMemberInputs":
        return PerMemberInputs(
            [
                select_validated_rows(member_input, row_indexer)
                for member_input in self.member_inputs
            ]
        )


def _select_member_query(query: Query, member_index: int) -> Query:
    return replace(query, X=cast(PerMemberInputs, query.X).member_inputs[member_index])


def _compute_member_rows(
    member: BaseOperator, prepared_queries: object, query_slice: slice, context: ExecutionContext
) -> sparse.csr_array:
    blocks = member.iter_row_blocks(prepared_queries, query_slice, None, context)
    return sparse.vstack([block.to_sparse(member.n_train) for block in blocks], format="csr")


class WeightedSumOperator(SparseRowOperator[list[object]]):
    """A weighted mean of operators that have the same training rows."""

    def __init__(self, members: Sequence[BaseOperator], member_weights: Float64Array) -> None:
        super().__init__(PerMemberInputs([member.X_train for member in members]))
        self._members = members
        self._member_weights = member_weights
        self.has_signed_weights = any(member.has_signed_weights for member in members) or bool(
            (member_weights < 0).any()
        )
        self.has_unit_row_sums = all(member.has_unit_row_sums for member in members)
        self.rows_per_block = min(member.rows_per_block for member in members)
        self.nnz_per_row = min(sum(member.nnz_per_row for member in members), self.n_train)
        self.row_cost_ns = sum(member.row_cost_ns for member in members)

    def _iter_member_queries(self, query: Query) -> Iterator[tuple[float, BaseOperator, Query]]:
        for member_index, member in enumerate(self._members):
            yield (
                self._member_weights[member_index],
                member,
                _select_member_query(query, member_index),
            )

    def prepare_queries(self, query: Query, context: ExecutionContext) -> list[object]:
        return [
            member.prepare_queries(member_query, context)
            for _, member, member_query in self._iter_member_queries(query)
        ]

    def compute_sparse_rows(
        self, prepared_queries: list[object], query_slice: slice, context: ExecutionContext
    ) -> sparse.csr_array:
        return sum(
            member_weight * _compute_member_rows(member, member_queries, query_slice, context)
            for member_weight, member, member_queries in zip(
                self._member_weights, self._members, prepared_queries, strict=True
            )
        )

    def matmat(self, query: Query, V: Float64Array, context: ExecutionContext) -> Float64Array:
        weighted_products = (
            member_weight * member.matmat(member_query, V, context)
            for member_weight, member, member_query in self._iter_member_queries(query)
        )
        return np.asarray(sum(weighted_products))

    def rmatmat(self, query: Query, V: Float64Array, context: ExecutionContext) -> Float64Array:
        weighted_products = (
            member_weight * member.rmatmat(member_query, V, context)
            for member_weight, member, member_query in self._iter_member_queries(query)
        )
        return np.asarray(sum(weighted_products))

    def compute_leverage(self, context: ExecutionContext) -> Float64Array:
        leverages: Float64Array = self._member_weights @ [
            member.compute_leverage(context) for member in self._members
        ]
        return leverages

    def map_members(
        self, transform: Callable[[BaseOperator], BaseOperator]
    ) -> "WeightedSumOperator":
        return WeightedSumOperator(
            [transform(member) for member in self._members], self._member_weights
        )


class MultiOutputOperator(BaseOperator[Query]):
    """One operator per output. Norms are averaged over the outputs."""

    has_single_matrix = False

    def __init__(self, members: Sequence[BaseOperator]) -> None:
        super().__init__(PerMemberInputs([member.X_train for member in members]))
        self._members = members
        self.has_signed_weights = any(member.has_signed_weights for member in members)
        self.nnz_per_row = max(member.nnz_per_row for member in members)
        self.row_cost_ns = sum(member.row_cost_ns for member in members)

    def _iter_member_queries(self, query: Query) -> Iterator[tuple[BaseOperator, Query]]:
        return (
            (member, _select_member_query(query, member_index))
            for member_index, member in enumerate(self._members)
        )

    def prepare_queries(self, query: Query, context: ExecutionContext) -> Query:
        return query

    def iter_row_blocks(
        self,
        prepared_queries: Query,
        query_slice: slice,
        order: ColumnOrder | None,
        context: ExecutionContext,
    ) -> Iterator[RowBlock]:
        raise ValueError(
            f"This model has {len(self._members)} outputs, each with a separate smoother matrix. "
            "Choose one, for example with smoother.select(output=0)."
        )

    def compute_squared_norms(self, query: Query, context: ExecutionContext) -> Float64Array:
        return _average_arrays(
            [
                member.compute_squared_norms(member_query, context)
                for member, member_query in self._iter_member_queries(query)
            ]
        )

    def compute_probe_norms(
        self, query: Query, n_probes: int, rng: np.random.RandomState, context: ExecutionContext
    ) -> Float64Array:
        member_queries = self._iter_member_queries(query)
        return _average_arrays(
            [
                member.compute_probe_norms(member_query, n_probes, rng, context)
                for member, member_query in member_queries
            ]
        )

    def compute_staged_norm_sums(self, query: Query, context: ExecutionContext) -> Float64Array:
        staged_sums = [
            member.compute_staged_norm_sums(member_query, context)
            for member, member_query in self._iter_member_queries(query)
        ]
        # Repeat the last value of a booster that stopped early, to equalize the stage counts.
        max_stages = max(map(len, staged_sums))
        return _average_arrays(
            [
                np.pad(member_sums, (0, max_stages - len(member_sums)), "edge")
                for member_sums in staged_sums
            ]
        )

    def get_always_in_bag_mask(self) -> BoolArray:
        always_in_bag_mask: BoolArray = np.logical_or.reduce(
            [member.get_always_in_bag_mask() for member in self._members]
        )
        return always_in_bag_mask


def _average_arrays(arrays: Sequence[Float64Array]) -> Float64Array:
    mean: Float64Array = np.mean(arrays, axis=0)
    return mean


class RowSumCorrectedOperator(BaseOperator[object]):
    """S = A + (1 - A 1) uᵀ, where A is `inner_operator` and u is `correction_weights`."""

    def __init__(self, inner_operator: BaseOperator, correction_weights: Float64Array) -> None:
        super().__init__(inner_operator.X_train)
        self.inner_operator = inner_operator
        self._correction_weights = correction_weights
        self.has_unit_row_sums = bool(abs(correction_weights.sum() - 1) < 1e-12)
        self.has_signed_weights = inner_operator.has_signed_weights or bool(
            correction_weights.min() < 0
        )
        self.rows_per_block = inner_operator.rows_per_block
        self.prepared_bytes_per_row = inner_operator.prepared_bytes_per_row
        self.nnz_per_row = self.n_train
        self.row_cost_ns = inner_operator.row_cost_ns + 2 * self.n_train

    def prepare_queries(self, query: Query, context: ExecutionContext) -> object:
        return self.inner_operator.prepare_queries(query, context)

    def map_members(
        self, transform: Callable[[BaseOperator], BaseOperator]
    ) -> "RowSumCorrectedOperator":
        return RowSumCorrectedOperator(transform(self.inner_operator), self._correction_weights)

    def cache_query_leaves(self, query: Query, context: ExecutionContext) -> Query:
        return self.inner_operator.cache_query_leaves(query, context)

    def iter_row_blocks(
        self,
        prepared_queries: object,
        query_slice: slice,
        order: ColumnOrder | None,
        context: ExecutionContext,
    ) -> Iterator[RowBlock]:
        dense_rows = np.zeros((query_slice.stop - query_slice.start, self.n_train))
        self.inner_operator.write_dense_rows(prepared_queries, query_slice, dense_rows, context)
        dense_rows += np.outer(
            _compute_row_sum_deficit(dense_rows.sum(axis=1)), self._correction_weights
        )
        if order is None or order.column_ranks is None:
            yield RowBlock.from_dense(dense_rows)
        else:
            yield RowBlock.from_sparse(sparse.csr_array(dense_rows), order)

    def _multiply_inner(
        self, query: Query, V: Float64Array, context: ExecutionContext
    ) -> tuple[Float64Array, Float64Array]:
        """Return A @ V and the row sum deficits 1 - A 1, where A is `inner_operator`."""
        augmented_product = self.inner_operator.matmat(
            query, np.column_stack([V, np.ones(self.n_train)]), context
        )
        return augmented_product[:, :-1], _compute_row_sum_deficit(augmented_product[:, -1])

    def matmat(self, query: Query, V: Float64Array, context: ExecutionContext) -> Float64Array:
        product, deficits = self._multiply_inner(query, V, context)
        product += np.outer(deficits, self._correction_weights @ V)
        return np.ascontiguousarray(product)

    def rmatmat(self, query: Query, V: Float64Array, context: ExecutionContext) -> Float64Array:
        out = self.inner_operator.rmatmat(query, V, context)
        out += np.outer(self._correction_weights, V.sum(axis=0) - out.sum(axis=0))
        return out

    def compute_squared_norms(self, query: Query, context: ExecutionContext) -> Float64Array:
        inner_products, deficits = self._multiply_inner(
            query, self._correction_weights[:, None], context
        )
        corrections = deficits * (
            2 * inner_products[:, 0]
            + deficits * (self._correction_weights @ self._correction_weights)
        )
        norms: Float64Array = (
            self.inner_operator.compute_squared_norms(query, context) + corrections
        )
        return norms

    def compute_leverage(self, context: ExecutionContext) -> Float64Array:
        _, deficits = self._multiply_inner(
            self.make_training_query(), np.empty((self.n_train, 0)), context
        )
        return self.inner_operator.compute_leverage(context) + deficits * self._correction_weights

    def compute_staged_norm_sums(self, query: Query, context: ExecutionContext) -> Float64Array:
        raise UnsupportedModelError(
            "Staged results are not supported, because the target transform adds an offset to the "
            "regressor's stages. Pass model.regressor_ instead, with the transformed labels "
            "as y_train."
        )


def _compute_row_sum_deficit(row_sums: Float64Array) -> Float64Array:
    """Return `1 - row_sums`, with rounding error set to 0 so that sparse rows stay sparse."""
    return np.where(np.abs(1 - row_sums) < 1e-14, 0, 1 - row_sums)


class InitEstimatorOperator(BaseOperator[Query]):
    """A booster B initialized with the predictions of a smoother A: S = A + B (I - A_train)."""

    has_signed_weights = True

    def __init__(
        self,
        init_operator: BaseOperator,
        init_row_indices: Array,
        init_train_query: Query,
        boosting_operator: BoostingOperator,
    ) -> None:
        """`init_operator` was fitted on `init_row_indices`; `init_train_query` has all rows."""
        super().__init__(PerMemberInputs([init_train_query.X, boosting_operator.X_train]))
        self._init_operator = init_operator
        self._init_row_indices = init_row_indices
        self._init_train_query = init_train_query
        self._boosting_operator = boosting_operator
        self.has_unit_row_sums = init_operator.has_unit_row_sums
        self.rows_per_block = min(init_operator.rows_per_block, boosting_operator.rows_per_block)
        self.nnz_per_row = self.n_train
        self.row_cost_ns = boosting_operator.row_cost_ns + 100 * self.n_train

    def _split_query(self, query: Query) -> tuple[Query, Query]:
        init_query = Query(cast(PerMemberInputs, query.X).member_inputs[0])
        return init_query, _select_member_query(query, 1)

    def _add_init_rmatmat(
        self, query: Query, V: Float64Array, out: Float64Array, context: ExecutionContext
    ) -> None:
        out[self._init_row_indices] += self._init_operator.rmatmat(query, V, context)

    def compute_init_residuals(self, V: Float64Array, context: ExecutionContext) -> Float64Array:
        return V - self._init_operator.matmat(
            self._init_train_query, V[self._init_row_indices], context
        )

    def matmat(self, query: Query, V: Float64Array, context: ExecutionContext) -> Float64Array:
        init_query, boosting_query = self._split_query(query)
        init_product = self._init_operator.matmat(init_query, V[self._init_row_indices], context)
        return init_product + self._boosting_operator.matmat(
            boosting_query, self.compute_init_residuals(V, context), context
        )

    def rmatmat(self, query: Query, V: Float64Array, context: ExecutionContext) -> Float64Array:
        init_query, boosting_query = self._split_query(query)
        out = self._boosting_operator.rmatmat(boosting_query, V, context)
        self._add_init_rmatmat(self._init_train_query, -out, out, context)
        self._add_init_rmatmat(init_query, V, out, context)
        return out

    def prepare_queries(self, query: Query, context: ExecutionContext) -> Query:
        return query

    @property
    def rows_per_task(self) -> int:
        return min(64, max(16, super().rows_per_task))

    def iter_row_blocks(
        self,
        prepared_queries: Query,
        query_slice: slice,
        order: ColumnOrder | None,
        context: ExecutionContext,
    ) -> Iterator[RowBlock]:
        transposed_rows = self.rmatmat(
            prepared_queries[query_slice],
            np.eye(query_slice.stop - query_slice.start),
            ExecutionContext(),
        )
        yield RowBlock.from_dense(np.ascontiguousarray(transposed_rows.T))
