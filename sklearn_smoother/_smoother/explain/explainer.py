"""Decompose predictions into the contributions of training rows."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike

from ..._core.base import Query
from ..._core.reductions import validate_k
from ..._native.layout import Array, BoolArray, Float64Array
from ..._utils.dataframes import get_row_labels, insert_missing, is_lazy
from ..._utils.parallel import ExecutionContext
from ..._utils.types import MatrixLike
from ..evaluation import ExplanationReducer, NamedSums, map_blocks, sum_blocks
from ..state import SmootherState
from .arguments import get_row_origins, normalize_query_weights, validate_groups
from .explanation import Explanation
from .feature_rows import FeatureRows, copy_query_rows, get_training_feature_rows
from .removal import apply_link_to_changes, compute_link_changes, convert_prediction_changes
from .target import ExplainedTarget, compute_residuals, predict_targets
from .top_k import (
    BIN_ABS_WEIGHT,
    BIN_CONTRIBUTION,
    BIN_COUNT,
    BIN_WEIGHT,
    GROUP_PART_NAMES,
    RANKING_CRITERIA,
    ExplainOptions,
    RankingCriterion,
    SparseContributions,
    TopKResult,
    select_top_class,
    select_top_entries,
    select_top_groups,
    select_top_rows,
)

if TYPE_CHECKING:
    from dask.delayed import Delayed

# Added to both terms of the ratio `listed_share`, so that it is 1 if all weights are zero.
_WEIGHT_EPSILON = 1e-300


def explain_predictions(
    state: SmootherState,
    X: MatrixLike | None,
    k: int,
    rank_by: RankingCriterion,
    groups: ArrayLike | None,
    average: ArrayLike | None,
    progress: bool | None,
) -> "Explanation | Delayed":
    options = ExplainOptions(validate_k(k, state.operator.n_train), rank_by, None)
    if rank_by not in RANKING_CRITERIA:
        raise ValueError(f"rank_by must be one of {RANKING_CRITERIA}, got {rank_by!r}.")
    explained_target = ExplainedTarget.from_state(state)
    training_rows = get_training_feature_rows(state)
    if groups is not None:
        group_encoding = validate_groups(groups, state.operator.n_train, get_row_origins(state))
        training_rows = None
        options = ExplainOptions(min(options.k, len(group_encoding.names)), rank_by, group_encoding)
    is_boolean = average is None or isinstance(average, bool | np.bool_)
    if is_boolean and not average:
        reducer = ExplanationReducer(
            training_rows, explained_target.classes is not None and state.class_index is None
        )
        # Dask workers do not receive the training features; `reducer` attaches them to the result.
        explain_block = partial(
            _explain_queries, options=options, training_rows=None if is_lazy(X) else training_rows
        )
        return map_blocks(state, explain_block, X, reducer, False, progress)
    query_arrays = (
        {}
        if average is None or is_boolean
        else {"average": normalize_query_weights(average, "average")}
    )
    sum_block = partial(_sum_explanation_terms, options=options)
    finalizer = partial(_explain_mean_prediction, options=options, training_rows=training_rows)
    if not state.operator.has_single_matrix:
        # Each class's product processes the trees of all classes, so select the class first.
        target = sum_blocks(state, _sum_predictions, X, query_arrays, _select_mean_class, False)
        sum_block, finalizer = _bind_target(sum_block, target), _bind_target(finalizer, target)
    return sum_blocks(state, sum_block, X, query_arrays, finalizer, progress)


def _sum_predictions(
    state: SmootherState,
    query: Query,
    context: ExecutionContext,
    average: Float64Array | None = None,
) -> NamedSums:
    query_weights = np.ones(len(query)) if average is None else average
    return {"predictions": query_weights @ predict_targets(state, query, context)}


def _select_mean_class(state: SmootherState, sums: NamedSums, context: ExecutionContext) -> int:
    return int(select_top_class(sums["predictions"][None] / sums["predictions"].sum())[0][0])


def _call_for_target[Result](
    function: Callable[..., Result],
    target: int,
    state: SmootherState,
    *args: object,
    **kwargs: object,
) -> Result:
    return function(state.select_class(target), *args, **kwargs)


def _bind_target[Result](
    function: Callable[..., Result], target: "int | Delayed"
) -> partial[Result]:
    """Return `function` with the class `target` selected in its first argument, a state.

    If `target` is a delayed value, so is the result.
    """
    if isinstance(target, int):
        return partial(_call_for_target, function, target)
    import dask

    function_node = dask.delayed(function, traverse=False)
    return cast(partial[Result], dask.delayed(partial)(_call_for_target, function_node, target))


def _explain_queries(
    state: SmootherState,
    query: Query,
    context: ExecutionContext,
    options: ExplainOptions,
    training_rows: FeatureRows | None,
) -> Explanation:
    explained_target = ExplainedTarget.from_state(state)
    infers_class = explained_target.classes is not None and state.class_index is None
    targets = np.full(len(query), -1 if infers_class else state.class_index or 0)
    if options.groups is None and state.operator.has_single_matrix:
        top_k_result, tie_mask = select_top_rows(state, query, targets, options, context)
        if infers_class and len(
            changed_indices := _break_class_ties(state, query, targets, tie_mask)
        ):
            top_k_result.assign_rows(
                changed_indices,
                select_top_rows(
                    state, query[changed_indices], targets[changed_indices], options, context
                )[0],
            )
    else:
        if infers_class:
            targets, tie_mask = select_top_class(predict_targets(state, query, context))
            _break_class_ties(state, query, targets, tie_mask)
        top_k_result = _select_top_k_by_target(state, query, targets, options, context)
    if explained_target.transform is not None:
        secant_slopes = explained_target.compute_secant_slopes(top_k_result.predictions)[:, None]
        top_k_result.contributions *= secant_slopes
        top_k_result.remainder_sums[:, :, BIN_CONTRIBUTION] *= secant_slopes
        top_k_result.predictions = explained_target.to_original_units(top_k_result.predictions)
    query_labels = (
        state.row_labels if query.X_original is None else get_row_labels(query.X_original)
    )
    query_labels = np.arange(len(query)) if query_labels is None else query_labels.copy()
    query_rows = None
    if options.groups is None:
        query_rows = (
            training_rows
            if query.X_original is None
            else copy_query_rows(query.X_original, options.k)
        )
    return _build_explanation(
        state, top_k_result, targets, options, query_labels, training_rows, query_rows
    )


def _break_class_ties(
    state: SmootherState, query: Query, targets: Array, tie_mask: BoolArray
) -> Array:
    """Update `targets` in place to the class from `predict` wherever `tie_mask` is True.

    Return the indices of the queries whose target changed.
    """
    classes, (query_indices,) = ExplainedTarget.from_state(state).classes, tie_mask.nonzero()
    if (
        not len(query_indices)
        or (predicted_classes := state.predict_classes(query.X_original, query_indices)) is None
    ):
        return query_indices[:0]
    class_indices = (predicted_classes[:, None] == classes).argmax(axis=1)
    changed_indices: Array = query_indices[class_indices != targets[query_indices]]
    targets[query_indices] = class_indices
    return changed_indices


def _select_top_k_by_target(
    state: SmootherState,
    query: Query,
    targets: Array,
    options: ExplainOptions,
    context: ExecutionContext,
) -> TopKResult:
    n_parts = len(
        ExplainedTarget.from_state(state).part_names if options.groups is None else GROUP_PART_NAMES
    )
    top_k_result = TopKResult.make_empty(len(query), options.k, n_parts)
    if options.groups is None:
        # All classes share passes. Sorting lets the removal effects of a class share them too.
        order = np.argsort(targets, kind="stable")
        top_k_result.assign_rows(
            order, select_top_rows(state, query[order], targets[order], options, context)[0]
        )
        return top_k_result
    for target in np.unique(targets).tolist():
        (query_indices,) = (targets == target).nonzero()
        target_query = query if len(query_indices) == len(query) else query[query_indices]
        target_state = state if state.operator.has_single_matrix else state.select_class(target)
        top_k_result.assign_rows(
            query_indices, select_top_groups(target_state, target_query, target, options, context)
        )
    return top_k_result


def _sum_explanation_terms(
    state: SmootherState,
    query: Query,
    context: ExecutionContext,
    options: ExplainOptions,
    average: Float64Array | None = None,
) -> NamedSums:
    """Compute the sums that `_explain_mean_prediction` needs, with one product by S.T."""
    explained_target = ExplainedTarget.from_state(state)
    query = state.operator.cache_query_leaves(query, context)
    query_weights = np.ones(len(query)) if average is None else average
    ranks_by_influence = options.rank_by == "influence"
    uses_link = ranks_by_influence and state.operator.has_nonlinear_link
    needs_query_predictions = ranks_by_influence and compute_residuals(state, context) is None
    sums = {"n_queries": np.array(len(query)), "total_weight": np.array(query_weights.sum())}
    cotangents = {"weights": query_weights[:, None]}
    if explained_target.transform is not None or needs_query_predictions:
        y_pred = predict_targets(state, query, context)
        sums["predictions"] = query_weights @ explained_target.to_original_units(y_pred)
        if explained_target.transform is not None:
            cotangents["secant_weights"] = (
                query_weights * explained_target.compute_secant_slopes(y_pred[:, 0])
            )[:, None]
            cotangents["tangent_weights"] = (
                query_weights * explained_target.compute_slopes(y_pred[:, 0])
            )[:, None]
        if uses_link:
            weights = cotangents.get("tangent_weights", cotangents["weights"])
            n_targets = len(explained_target.baselines)
            targets = range(n_targets) if state.class_index is None else [state.class_index]
            link_changes = [
                compute_link_changes(state, query, target_index, weights, context)
                for target_index in targets
            ]
            sums["link_changes"] = np.vstack(link_changes)
        elif needs_query_predictions:
            cotangents["weighted_predictions"] = (
                cotangents.get("tangent_weights", cotangents["weights"]) * y_pred
            )
    products = state.operator.rmatmat(query, np.hstack(list(cotangents.values())), context)
    # The split assumes that only the last entry of `cotangents` can have several columns.
    return sums | dict(
        zip(cotangents, np.split(products, range(1, len(cotangents)), axis=1), strict=True)
    )


def _explain_mean_prediction(
    state: SmootherState,
    sums: NamedSums,
    context: ExecutionContext,
    options: ExplainOptions,
    training_rows: FeatureRows | None,
) -> Explanation:
    explained_target, all_rows = ExplainedTarget.from_state(state), slice(None)
    means = {name: total / sums["total_weight"] for name, total in sums.items()}
    if "predictions" not in means:
        weighted_labels = means["weights"] * explained_target.training_labels.to_target_matrix()
        means["predictions"] = weighted_labels.sum(axis=0)
    target = state.class_index
    if target is None:
        target = int(select_top_class(means["predictions"][None])[0][0])
    weights, secant_weights, tangent_weights = (
        means.get(name, means["weights"])[:, 0]
        for name in ("weights", "secant_weights", "tangent_weights")
    )
    removal_effects = np.zeros(len(weights))
    if "link_changes" in means:
        removal_effects = means["link_changes"][target if state.class_index is None else 0]
    elif "weighted_predictions" in means:
        removal_effects = means["weighted_predictions"][
            :, target
        ] - tangent_weights * explained_target.get_numeric_labels(all_rows, target)
    elif (
        options.rank_by == "influence"
        and (residuals := compute_residuals(state, context)) is not None
    ):
        removal_effects = -tangent_weights * residuals[:, target]
    if options.rank_by == "influence":
        removal_effects = _convert_mean_changes(
            state, means["predictions"][[target]], removal_effects
        )
    columns = [
        weights,
        secant_weights * explained_target.compute_deviations(all_rows, target),
        removal_effects,
    ]
    if options.groups is None:
        entries = SparseContributions.from_dense(np.column_stack(columns)[None])
        part_indices = explained_target.get_part_indices(target)[entries.indices]
        n_parts = len(explained_target.part_names)
    else:
        entries = SparseContributions.from_dense(
            np.column_stack(list(map(options.groups.sum_by_group, columns)))[None]
        )
        part_indices, n_parts = entries.values[:, 1] > 0, len(GROUP_PART_NAMES)
    top_k_result = select_top_entries(
        entries, part_indices, n_parts, means["predictions"][[target]], options
    )
    query_labels = np.array(["mean"])
    targets = np.array([target])
    n_queries = int(sums["n_queries"])
    return _build_explanation(
        state, top_k_result, targets, options, query_labels, training_rows, None, n_queries
    )


def _convert_mean_changes(
    state: SmootherState, mean_prediction: Float64Array, changes: Float64Array
) -> Float64Array:
    """Convert mean first-order `changes`, in the original units of y, to bounded changes.

    The conversion is that of a single query whose prediction is `mean_prediction`.
    """
    if (transform := ExplainedTarget.from_state(state).transform) is not None:
        mean_prediction = transform.to_model_units(mean_prediction)
        changes = changes / (
            ExplainedTarget.from_state(state).compute_slopes(mean_prediction)[0] or 1
        )
    if state.operator.has_nonlinear_link:
        changes = apply_link_to_changes(state, mean_prediction, changes)
    return convert_prediction_changes(state, mean_prediction, changes)


def _build_explanation(
    state: SmootherState,
    top_k_result: TopKResult,
    targets: Array,
    options: ExplainOptions,
    query_labels: Array,
    training_rows: FeatureRows | None,
    query_rows: FeatureRows | None,
    n_averaged: int | None = None,
) -> Explanation:
    """Build an Explanation from `top_k_result`, whose values are in the original units of y."""
    explained_target = ExplainedTarget.from_state(state)
    groups = options.groups
    indices = top_k_result.indices
    baseline = explained_target.to_original_units(explained_target.baselines[targets])
    padding_mask = indices < 0
    row_labels = state.row_labels if groups is None else groups.names
    if groups is None:
        labels = insert_missing(explained_target.get_original_labels(indices), padding_mask)
    else:
        # A group's mean label is defined only for nonnegative weights with a nonzero sum, and only
        # if the target transform is affine.
        has_mean_mask = (top_k_result.weights != 0) & (
            not state.operator.has_signed_weights and not explained_target.has_nonlinear_transform
        )
        labels = baseline[:, None] + top_k_result.contributions / np.where(
            has_mean_mask, top_k_result.weights, np.nan
        )
    top_k_abs_weight = np.einsum("ij->i", np.abs(top_k_result.weights))
    total_abs_weight = top_k_abs_weight + np.einsum(
        "ij->i", top_k_result.remainder_sums[:, :, BIN_ABS_WEIGHT]
    )
    return Explanation(
        indices=indices,
        weights=top_k_result.weights,
        contributions=top_k_result.contributions,
        baseline=baseline,
        remainder=top_k_result.predictions
        - baseline
        - np.einsum("ij->i", top_k_result.contributions),
        prediction=top_k_result.predictions,
        labels=labels,
        row_labels=indices
        if row_labels is None
        else insert_missing(row_labels.take(indices), padding_mask),
        query_labels=query_labels,
        explained_class=None
        if explained_target.classes is None
        else explained_target.classes[targets],
        listed_share=(top_k_abs_weight + _WEIGHT_EPSILON) / (total_abs_weight + _WEIGHT_EPSILON),
        remainder_names=explained_target.part_names if groups is None else GROUP_PART_NAMES,
        remainder_counts=top_k_result.remainder_sums[:, :, BIN_COUNT].astype(np.int64),
        remainder_weights=top_k_result.remainder_sums[:, :, BIN_WEIGHT],
        remainder_contributions=top_k_result.remainder_sums[:, :, BIN_CONTRIBUTION],
        if_dropped=top_k_result.removal_effects
        if options.rank_by == "influence" and groups is None
        else None,
        group_sizes=None
        if groups is None
        else np.where(padding_mask, 0, groups.sum_by_group(None)[indices]),
        n_averaged=n_averaged,
        _training_rows=training_rows,
        _query_rows=query_rows,
    )
