"""Build the operator of a verified booster, and check its numerical stability."""

from collections.abc import Iterable
from dataclasses import fields, replace
from itertools import chain

import numpy as np
from scipy import sparse

from ..._core.base import Query
from ..._core.boosting import BoostingOperator
from ..._core.boosting.base_operator import PredictionTolerance, VerifiedBooster
from ..._core.boosting.links import IdentityLink, LogLink
from ..._core.boosting.losses import CenteredTargets, SquaredErrorLoss
from ..._core.boosting.recurrence import BoostingRecurrence, TrainingLeafAssignments, WorkingWeights
from ..._core.predictors.base import compute_offsets
from ..._native.layout import Float64Array
from ..._utils.errors import TrainingDataMismatchError, UnsupportedModelError
from ..._utils.parallel import ExecutionContext
from ..base import raise_unsupported
from .baseline import compute_baseline_weights
from .model_spec import BoosterSpec, BoosterTrainingData, LeafEstimate, LeafStatistics
from .verify import BoosterVerifier

# Guaranteed bound on |S @ y - prediction|, relative to the largest absolute label.
_TOLERANCE = 1e-5
# Upper bound on the relative tolerance after the library's rounding error is added.
_MAX_TOLERANCE = 1e-3
# Above this ratio of baseline to largest label, float32 raw predictions lose the labels' digits.
_MAX_BASELINE_RATIO = 100
# Above this L1 norm of a row of S, cancellation makes the weights unreliable.
_MAX_ABSOLUTE_WEIGHT_SUM = 1e4
_STABILITY_CHECK_ROW_COUNT = 8
_STABILITY_REMEDY = (
    "Refit with a lower learning rate, a larger L2 penalty, larger leaves, or sample_weight "
    "scaled to a mean of 1."
)
_FLOAT32_REMEDIES: dict[type, str] = {
    IdentityLink: "Refit on centered labels, y - y.mean(), and add that mean to the predictions.",
    LogLink: "Refit on y / y.mean(), and multiply the predictions by that mean.",
}
# Lower bound on `label_scale`, which avoids division by zero if all labels are 0.
_MIN_LABEL_SCALE = 1e-30
# Smallest rounding error of a leaf value that is corrected, relative to `raw_prediction_scale`.
_MIN_SIGNIFICANT_ROUNDING_ERROR = 1e-6
# Adding and subtracting a leaf value of this multiple of `raw_prediction_scale` loses four digits.
_LARGE_LEAF_VALUE_RATIO = 1e4


def _check_leaf_weight_range(
    model: object, spec: BoosterSpec, training_data: BoosterTrainingData, leaf_stats: LeafStatistics
) -> None:
    weight_sums = np.r_[
        leaf_stats.sum_weights[(leaf_stats.sum_weights > 0) & (spec.leaf_values != 0)],
        training_data.weights.sum(),
    ]
    if not ((weight_sums > 1e-280) & (weight_sums < 1e280)).all():
        raise_unsupported(
            model,
            f"the sums of sample_weight per leaf and in total range from {weight_sums.min():.3g} "
            f"to {weight_sums.max():.3g}, but float64 requires sums between 1e-280 and 1e280",
            "Refit with rescaled sample_weight, and set negligible weights to 0.",
        )


def _compute_tolerance(
    spec: BoosterSpec, n_rounds: int, label_scale: float, raw_prediction_scale: float
) -> PredictionTolerance:
    """Return `_TOLERANCE` plus one rounding error per round, in the library's precision."""
    # The rounding error of float32 raw predictions is proportional to the baseline.
    baseline_ratio = spec.uses_float32 * float(np.abs(spec.baseline).max()) / raw_prediction_scale
    relative_tolerance = _TOLERANCE + n_rounds * spec.gradient_rtol / 8 * (1 + baseline_ratio)
    remedy = _STABILITY_REMEDY
    if isinstance(spec.loss.link, IdentityLink):
        label_scale = max(label_scale, spec.label_magnitude)
        if baseline_ratio > _MAX_BASELINE_RATIO:
            remedy = (
                f"Its float32 baseline prediction is {spec.baseline[0]:g}, which is "
                f"{baseline_ratio:.3g} times the largest label. Refit with base_score set to the "
                "mean label."
            )
    return PredictionTolerance(min(relative_tolerance, _MAX_TOLERANCE), label_scale, remedy)


def _check_verified_leaves(
    model: object, spec: BoosterSpec, leaf_estimate: LeafEstimate, raw_prediction_scale: float
) -> None:
    """Raise if every leaf's tolerance exceeds its value, because wrong labels would pass too."""
    is_nonzero = spec.leaf_values != 0
    magnitudes = np.abs(spec.leaf_values[is_nonzero])
    tolerances = leaf_estimate.tolerances[is_nonzero]
    if (
        len(tolerances)
        and (tolerances > np.maximum(magnitudes, _MAX_TOLERANCE * raw_prediction_scale)).all()
    ):
        raise_unsupported(
            model,
            "no leaf can verify y_train, because the hessian sums are within rounding error of 0 "
            f"(the first nonzero leaf has magnitude {magnitudes[0]:.3g} and tolerance "
            f"{tolerances[0]:.3g})",
            "Refit with a larger L2 penalty, or with a less extreme baseline prediction.",
        )


def _estimate_drift(spec: BoosterSpec, leaf_estimate: LeafEstimate, label_scale: float) -> float:
    """Estimate the largest raw prediction error from the library's rounding of one leaf value."""
    errors = np.r_[leaf_estimate.values - spec.leaf_values, spec.gradient_rtol * spec.leaf_values]
    drift = float(np.abs(errors).max(initial=0))
    if isinstance(spec.loss.link, LogLink):
        # The link's secant scales `drift` by about exp(baseline), which can exceed `label_scale`.
        return drift * max(1, float(np.exp(spec.baseline[0])) / label_scale)
    return drift


def _rescale_to_stored_values(
    spec: BoosterSpec, leaf_estimate: LeafEstimate, raw_prediction_scale: float
) -> LeafEstimate:
    """Rescale the leaf coefficients so that they reproduce the stored leaf values.

    Where predictions saturate, the library's rounding changes a leaf value significantly.
    """
    relative_differences = np.abs(leaf_estimate.values - spec.leaf_values) / raw_prediction_scale
    relative_magnitudes = np.abs(leaf_estimate.values) / raw_prediction_scale
    # A factor above 2 can destabilize the recurrence, so use one only beyond `_TOLERANCE`.
    needs_rescaling = (
        (relative_differences > _MIN_SIGNIFICANT_ROUNDING_ERROR)
        & ((relative_differences <= relative_magnitudes) | (relative_differences > _TOLERANCE))
        & (relative_magnitudes > 0)
    )
    factors = np.divide(
        spec.leaf_values,
        leaf_estimate.values,
        out=np.ones(len(relative_differences)),
        where=needs_rescaling,
    )
    cross_leaf_coefficients = (
        None
        if leaf_estimate.cross_leaf_coefficients is None
        else leaf_estimate.cross_leaf_coefficients * factors[:, None]
    )
    return leaf_estimate._replace(
        coefficients=leaf_estimate.coefficients * factors[:, None],
        cross_leaf_coefficients=cross_leaf_coefficients,
    )


def _build_coefficient_matrix(leaf_estimate: LeafEstimate, n_sample_types: int) -> sparse.csr_array:
    n_leaves = len(leaf_estimate.coefficients)
    leaves, sample_types = leaf_estimate.coefficients.nonzero()
    buckets = n_sample_types * leaves + sample_types
    data = leaf_estimate.coefficients[leaves, sample_types]
    if leaf_estimate.cross_leaf_coefficients is not None:
        cross_leaf_entries = leaf_estimate.cross_leaf_coefficients.tocoo()
        leaves = np.r_[leaves, cross_leaf_entries.row]
        buckets = np.r_[buckets, n_sample_types * cross_leaf_entries.col]
        data = np.r_[data, cross_leaf_entries.data]
    coordinates = leaves.astype(np.int32), buckets.astype(np.int32)
    return sparse.csr_array((data, coordinates), shape=(n_leaves, n_sample_types * n_leaves))


def _build_centered_targets(
    spec: BoosterSpec, training_data: BoosterTrainingData, y: Float64Array
) -> CenteredTargets:
    baseline, link, weights = spec.baseline[:, None], spec.loss.link, training_data.weights
    centered_labels = y - link.apply_inverse_link(baseline)
    is_near_baseline = (
        np.abs(centered_labels)
        < link.compute_baseline_radius(link.apply_inverse_link(baseline), y, weights)
    ) | (centered_labels == 0)
    scales = np.divide(weights, centered_labels, out=np.zeros(y.shape), where=~is_near_baseline)
    return CenteredTargets(
        y, weights, baseline, scales, np.flatnonzero(is_near_baseline & (len(y) == 1))
    )


def _is_convex_combination(
    spec: BoosterSpec,
    leaf_assignments: TrainingLeafAssignments,
    leaf_stats: LeafStatistics,
    leaf_estimate: LeafEstimate,
) -> bool:
    """Return whether the model is at most one round of leaf means, with a total step in [0, 1]."""
    if leaf_assignments.n_rounds > 1 or not isinstance(spec.loss, SquaredErrorLoss):
        return False
    if leaf_estimate.cross_leaf_coefficients is not None or not len(leaf_stats.sum_weights):
        return not len(leaf_stats.sum_weights)
    leaf_weight_sums = leaf_estimate.coefficients[:, 0] * leaf_stats.sum_weights
    return bool(
        leaf_weight_sums.min() >= 0
        and np.maximum.reduceat(leaf_weight_sums, leaf_assignments.leaf_starts[:-1]).sum()
        < 1.000001
    )


def _compute_leaf_values_from_labels(
    operator: BoostingOperator, context: ExecutionContext
) -> Float64Array:
    """Return the leaf values that the forward pass of `operator` computes from y_train."""
    return operator.compute_leaf_values(operator.centered_labels[0, :, None], 0, context)[:, 0]


def _check_float32_predictions(
    model: object,
    operator: BoostingOperator,
    raw_predictions: Float64Array,
    context: ExecutionContext,
) -> None:
    """Compare S @ y with the predictions from the library's float32 `raw_predictions`.

    The per-row check of S @ y does not detect float32 accumulation error.
    """
    booster, recurrence, link = operator.booster, operator.recurrence, operator.booster.loss.link
    assert booster.tolerance is not None
    baseline = booster.baseline
    predictions = link.apply_inverse_link(raw_predictions)
    remedy = booster.tolerance.remedy
    scales = np.maximum(np.abs(predictions), booster.tolerance.label_scale)
    # exp turns the rounding of a float32 raw prediction z into a relative error of eps * |z|.
    raw_prediction_magnitude = (
        abs(np.log(booster.tolerance.label_scale)) if isinstance(link, LogLink) else 1
    )
    tolerance = _TOLERANCE * max(1, raw_prediction_magnitude)

    def sum_leaf_values(leaf_values: Float64Array) -> Float64Array:
        sums = np.repeat(baseline, operator.n_train, axis=1)
        recurrence.add_leaf_values(
            slice(0, recurrence.n_rounds), np.repeat(leaf_values, recurrence.n_sample_types), sums
        )
        return sums

    # Most models return here and skip the forward pass. The stored values alone cannot justify an
    # error: later trees correct earlier rounding, so their float64 sum overstates the difference.
    secant_raw_predictions = sum_leaf_values(booster.recomputed_leaf_values)
    if (
        np.abs(link.apply_inverse_link(secant_raw_predictions) - predictions)
        <= tolerance / 10 * scales
    ).all():
        return
    raw_increments = sum_leaf_values(_compute_leaf_values_from_labels(operator, context)) - baseline
    prediction_increments = [
        (link.compute_secant_factors(baseline, secant_raw_predictions, k) * raw_increments).sum(
            axis=0
        )
        for k in operator.target_indices
    ]
    smoother_predictions = link.apply_inverse_link(baseline) + prediction_increments
    relative_errors = np.abs(smoother_predictions - predictions) / scales
    output_index, row_index = np.unravel_index(relative_errors.argmax(), relative_errors.shape)
    if relative_errors[output_index, row_index] > tolerance:
        raise_unsupported(
            model,
            "it sums its trees in float32, and predicts "
            f"{predictions[output_index, row_index]:.9g} for training row {row_index}, but "
            f"S @ y_train = {smoother_predictions[output_index, row_index]:.9g} (relative error "
            f"{relative_errors[output_index, row_index]:.3g}, tolerance {tolerance:.3g})",
            _FLOAT32_REMEDIES.get(type(link), remedy) if remedy == _STABILITY_REMEDY else remedy,
        )


def _recompute_secant_leaf_values(
    model: object, booster: VerifiedBooster, raw_prediction_scale: float, context: ExecutionContext
) -> VerifiedBooster:
    """Return `booster` with `recomputed_leaf_values` from a float64 forward pass on y_train.

    The link's secant is evaluated at these values, so the link attenuates their rounding error.
    """
    assert booster.tolerance is not None
    recomputed_values = _compute_leaf_values_from_labels(BoostingOperator(booster), context)
    # A query can reach any leaf with an unsaturated raw prediction, where the sigmoid slope is 1/4.
    is_close = np.isclose(
        recomputed_values,
        booster.leaf_values,
        rtol=1e-9,
        atol=4 * _TOLERANCE * raw_prediction_scale,
    )
    if not is_close.all():
        leaf_index = int(is_close.argmin())
        raise_unsupported(
            model,
            "the library's rounding error dominates some leaf values, as when predictions "
            f"saturate (a leaf stores {booster.leaf_values[leaf_index]:.9g}, but y_train gives "
            f"{recomputed_values[leaf_index]:.9g} in float64)",
            booster.tolerance.remedy,
        )
    return replace(booster, recomputed_leaf_values=recomputed_values)


def _check_backward_pass_stability(
    model: object, operator: BoostingOperator, label_scale: float, context: ExecutionContext
) -> None:
    """Raise if the recurrence is unstable, which produces large weights that cancel.

    One backward pass computes the mean of `_STABILITY_CHECK_ROW_COUNT` rows of S.
    """
    booster = operator.booster
    rows = np.unique(
        np.linspace(0, operator.n_train - 1, _STABILITY_CHECK_ROW_COUNT).astype(np.int64)
    )
    leaf_matrix = operator.recurrence.get_leaf_indices(rows)
    label_sums = booster.y.sum(axis=1)
    target_index = int(np.where(label_sums > 0, label_sums, np.inf).argmin())
    predictions = operator.predict_from_leaves(leaf_matrix)[:, target_index]
    query, query_weights = Query(rows, leaves=leaf_matrix), np.full((len(rows), 1), 1 / len(rows))
    weights = operator.select_class(target_index).rmatmat(query, query_weights, context)[:, 0]
    absolute_weight_sum = np.abs(weights).sum()
    # A prediction far beyond `label_scale` requires large weights even without cancellation.
    max_weight_sum = _MAX_ABSOLUTE_WEIGHT_SUM * max(1, np.abs(predictions).max() / label_scale)
    if absolute_weight_sum > max_weight_sum:
        raise_unsupported(
            model,
            "its boosting recurrence is numerically unstable, so the weights are too large to "
            f"compute exactly (their absolute values sum to {absolute_weight_sum:.3g} in a row of "
            f"S, expected at most {max_weight_sum:.3g})",
            _STABILITY_REMEDY,
        )


def build_boosting_operator(
    model: object,
    spec: BoosterSpec,
    training_data: BoosterTrainingData,
    context: ExecutionContext,
    alternatives: Iterable[BoosterSpec] = (),
) -> BoostingOperator:
    """Verify `spec` against `training_data`, and return the booster's operator.

    `alternatives` describe the same trees with other hessian formulas. The first spec that
    reproduces the stored hessian sums is selected, and must also reproduce the leaf values.
    """
    if not (np.isfinite(spec.leaf_values).all() and np.isfinite(spec.baseline).all()):
        raise_unsupported(
            model,
            "its baseline or a leaf value is not finite "
            f"({np.count_nonzero(~np.isfinite(spec.leaf_values))} of {len(spec.leaf_values)} leaf "
            "values are NaN or infinite), as after a fit that diverged or had constant labels",
            "Refit with a lower learning rate, on labels that are not constant.",
        )
    y = training_data.y
    baseline_predictions = spec.loss.link.apply_inverse_link(spec.baseline[:, None])
    # LightGBM's baseline is computed from y_train, so a single class may be a wrong argument.
    # Attribute it to the model only if no tree has a split.
    is_unsplit = len(spec.leaf_values) == spec.leaf_predictor.n_trees
    if (
        is_unsplit
        and training_data.has_classes
        and y is not None
        and np.allclose(y, baseline_predictions, 0, _TOLERANCE)
    ):
        raise_unsupported(
            model,
            "it was fitted on a single class (y_train has 1 distinct label, expected at least 2)",
            "Refit on labels that include both classes.",
        )
    leaf_assignments, errors = None, []
    for candidate in chain([spec], alternatives):
        verifier = BoosterVerifier(model, candidate, training_data, context, leaf_assignments)
        try:
            return _verify_with_rounding_fallback(
                model, candidate, training_data, verifier, context
            )
        except TrainingDataMismatchError as error:
            if verifier.leaf_sizes_match:
                raise
            leaf_assignments = verifier.leaf_assignments
            errors.append(error)
    raise errors[0]


def _verify_with_rounding_fallback(
    model: object,
    spec: BoosterSpec,
    training_data: BoosterTrainingData,
    verifier: BoosterVerifier,
    context: ExecutionContext,
) -> BoostingOperator:
    try:
        return _build_verified_operator(model, spec, training_data, verifier, context)
    except UnsupportedModelError:
        if spec.rounded_loss is None:
            raise
    rounded_spec = replace(spec, loss=spec.rounded_loss)
    verifier = BoosterVerifier(
        model, rounded_spec, training_data, context, verifier.leaf_assignments
    )
    return _build_verified_operator(model, rounded_spec, training_data, verifier, context)


def _build_verified_operator(
    model: object,
    spec: BoosterSpec,
    training_data: BoosterTrainingData,
    verifier: BoosterVerifier,
    context: ExecutionContext,
) -> BoostingOperator:
    with np.errstate(over="ignore", invalid="ignore"):
        verification, leaf_estimate = verifier.verify_leaves()
        _check_leaf_weight_range(model, spec, training_data, verification.leaf_stats)
        leaf_assignments, working_weights, has_drift = verifier.leaf_assignments, None, False
        y = (
            np.zeros((1, len(training_data.weights)))
            if training_data.y is None
            else training_data.y
        )
        row_weights = spec.leaf_estimator.get_row_weights(training_data)
        baseline_weights = compute_baseline_weights(model, spec, training_data)
        is_used = (row_weights > 0) | baseline_weights.any(axis=0)
        label_scale = max(float(np.abs(y).max(initial=0, where=is_used)), _MIN_LABEL_SCALE)
        # Raw predictions have the labels' unit under the identity link, and are otherwise unitless.
        raw_prediction_scale = label_scale if isinstance(spec.loss.link, IdentityLink) else 1.0
        tolerance = _compute_tolerance(
            spec, leaf_assignments.n_rounds, label_scale, raw_prediction_scale
        )
        if training_data.y is not None:
            _check_verified_leaves(model, spec, leaf_estimate, raw_prediction_scale)
        if not spec.loss.has_constant_weights:
            has_drift = (
                _estimate_drift(spec, leaf_estimate, label_scale)
                > _TOLERANCE * raw_prediction_scale
            )
            has_drift |= spec.loss is spec.rounded_loss
            leaf_estimate = _rescale_to_stored_values(spec, leaf_estimate, raw_prediction_scale)
            is_large = np.abs(spec.leaf_values) > _LARGE_LEAF_VALUE_RATIO * raw_prediction_scale
            has_large_values = np.diff(
                compute_offsets(is_large)[
                    leaf_assignments.leaf_starts[leaf_assignments.round_starts]
                ]
            )
            bucket_values = np.repeat(spec.leaf_values, leaf_assignments.n_sample_types)
            targets = _build_centered_targets(spec, training_data, y)
            working_weights = WorkingWeights(
                leaf_assignments, verification.losses, targets, bucket_values, has_large_values > 0
            )
        recurrence = BoostingRecurrence(
            **{
                field.name: getattr(leaf_assignments, field.name)
                for field in fields(leaf_assignments)
            },
            leaf_coefficients=_build_coefficient_matrix(
                leaf_estimate, leaf_assignments.n_sample_types
            ),
            row_weights=row_weights,
            working_weights=working_weights,
        )
        booster = VerifiedBooster(
            leaf_predictor=spec.leaf_predictor,
            X_train=training_data.X,
            recurrence=recurrence,
            loss=verification.losses[-1] if verification.losses else spec.loss,
            y=y,
            baseline=spec.baseline[:, None],
            baseline_weights=baseline_weights,
            leaf_values=spec.leaf_values,
            recomputed_leaf_values=spec.leaf_values,
            has_consistent_leaves=spec.predict_training_leaves is None,
            has_signed_weights=not (
                _is_convex_combination(
                    spec, leaf_assignments, verification.leaf_stats, leaf_estimate
                )
                and baseline_weights.min() >= 0
            ),
            tolerance=None if training_data.y is None else tolerance,
        )
        operator = BoostingOperator(
            _recompute_secant_leaf_values(model, booster, raw_prediction_scale, context)
            if has_drift
            else booster
        )
        if training_data.y is not None:
            _check_backward_pass_stability(model, operator, label_scale, context)
        if spec.uses_float32:
            _check_float32_predictions(model, operator, verification.raw_predictions, context)
    return operator
