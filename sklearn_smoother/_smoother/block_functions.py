"""Functions of a SmootherState and a block of queries, which `evaluation.map_blocks` applies."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from .._core import export, reductions
from .._core.base import Query
from .._core.forest.median import get_distribution_operator
from .._core.proximity import make_proximity_operator
from .._native.layout import Float64Array, Int64Array
from .._utils.errors import UnsupportedModelError
from .._utils.parallel import ExecutionContext
from .._utils.types import Matrix
from .intervals.cross_fitting import cross_fit_forest
from .state import SmootherState


def compute_matrix(
    state: SmootherState, query: Query, context: ExecutionContext, dense_output: bool
) -> Matrix:
    return (export.build_dense_matrix if dense_output else export.build_csr_matrix)(
        state.operator, query, context
    )


def compute_proximity(
    state: SmootherState, query: Query, context: ExecutionContext, dense_output: bool
) -> Matrix:
    oob = query.oob
    operator = state.get_or_compute(
        ("proximity", oob), lambda: make_proximity_operator(state.operator, oob, context)
    )
    return (export.build_dense_matrix if dense_output else export.build_csr_matrix)(
        operator, query, context
    )


def compute_squared_norms(
    state: SmootherState, query: Query, context: ExecutionContext
) -> Float64Array:
    norms = state.operator.compute_squared_norms(query, context)
    if query.oob:
        norms[state.operator.get_always_in_bag_mask()] = np.nan
    return norms


def compute_local_neighbors(
    state: SmootherState, query: Query, context: ExecutionContext
) -> Float64Array:
    with np.errstate(divide="ignore"):
        return 1 / compute_squared_norms(state, query, context)


def compute_effective_parameters(
    state: SmootherState, query: Query, context: ExecutionContext
) -> float:
    norms = compute_squared_norms(state, query, context)
    valid_norms = norms[~np.isnan(norms)] if query.oob else norms
    return state.operator.n_train * float(valid_norms.mean()) if len(valid_norms) else float("nan")


def convert_to_neighbors(n_train: int, n_parameters: float) -> float:
    return n_train / n_parameters if n_parameters else float("inf")


def compute_staged_parameters(
    state: SmootherState, query: Query, context: ExecutionContext
) -> Float64Array:
    return state.operator.n_train * (
        state.operator.compute_staged_norm_sums(query, context) / len(query)
    )


def compute_top_k(
    state: SmootherState, query: Query, context: ExecutionContext, k: int
) -> tuple[Int64Array, Float64Array]:
    return reductions.compute_top_k(state.operator, query, k, context)


def validate_quantile_levels(state: SmootherState, q: ArrayLike) -> Float64Array:
    """Return `q` as a float64 array, after checking that the model supports quantiles."""
    if (state.labels or state.output_layout).classes is not None:
        raise UnsupportedModelError(
            f"quantiles requires numeric labels, but this {type(state.model).__name__} is a "
            "classifier. Use a regressor."
        )
    if state.operator.has_signed_weights:
        reductions.raise_signed_weights_error(
            f"this {type(state.model).__name__} has signed weights"
        )
    state.require_targets("quantiles").select_output(None)
    levels = np.array(q, dtype=np.float64)
    if levels.ndim > 1 or not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"q must be a number or a list of numbers from 0 to 1, got {q!r}.")
    return levels


def compute_quantiles(
    state: SmootherState, query: Query, context: ExecutionContext, levels: Float64Array
) -> Float64Array:
    labels = state.require_targets("quantiles")
    values = labels.values[:, 0] if labels.transforms is None else labels.transforms[0].y_original
    sort_order = state.get_or_compute("label order", lambda: reductions.compute_label_order(values))
    quantile_values = reductions.compute_quantiles(
        get_distribution_operator(state.operator),
        query,
        values,
        sort_order,
        levels.ravel(),
        context,
    )
    return quantile_values.reshape(len(query), *levels.shape)


def compute_label_outlier_scores(state: SmootherState, context: ExecutionContext) -> Float64Array:
    try:
        state.operator.get_always_in_bag_mask()
    except UnsupportedModelError:
        raise UnsupportedModelError(
            "label_outlier_scores requires out-of-bag predictions, but this "
            f"{type(state.model).__name__} is not a forest with independent row sampling per "
            "tree. Fit a forest with bootstrap=True, or pass validation rows to influence(X, y) "
            "to find the training rows that increase the loss."
        ) from None
    labels = state.require_targets("label_outlier_scores").select_output(None)
    cross_fit_result = cross_fit_forest(state, predict_all=True)
    # A median leaf predicts from its middle rows only, but the spread must use all of its rows.
    return reductions.compute_label_outlier_scores(
        partial(
            cross_fit_result.matmat, context=context, convert_operator=get_distribution_operator
        ),
        None
        if get_distribution_operator(state.operator) is state.operator
        else partial(cross_fit_result.matmat, context=context),
        labels,
        cross_fit_result.is_predicted,
    )
