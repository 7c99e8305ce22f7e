"""Predict the lower and upper error scales of a prediction from its difficulty features.

The logarithm of each scale is linear in the features. The scales are fitted to the 5% and 95% error
quantiles, which minimize the interval score at 90% coverage. Calibration then rescales them for any
coverage.
"""

from typing import TypedDict

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from ..._native.layout import BoolArray, Float64Array
from .dependence import SampleDependence

_TAIL_PROBABILITY = 0.05
# Width of the softplus that smooths the quantile loss at zero, relative to the initial scale.
_SMOOTHING_WIDTH = 0.08
# Ridge penalties. The first shrinks the slopes shared by both tails toward `prior_slopes`, and the
# second shrinks the slopes of each tail toward the shared slopes.
_SHARED_RIDGE_PENALTY = 15.0
_PER_TAIL_RIDGE_PENALTY = 30.0
# Below this effective sample size, each tail has too few errors, so the penalties are increased.
_SMALL_SAMPLE_SIZE = 200
# From this effective sample size on, overfitting is negligible, so cross-fitting is skipped.
_MAX_CROSS_FIT_SAMPLE_SIZE = 2000
_N_FOLDS = 5
_MAX_FIT_ROWS = 20_000


class ErrorScaleModel(TypedDict):
    # Weighted mean of each feature on the calibration rows, of shape (n_features,).
    centres: Float64Array
    # Minimum and maximum of each feature on the calibration rows, of shape (2, n_features).
    limits: Float64Array
    # Intercept and slopes, of shape (1 + n_features, 2). The columns are the lower and upper tail.
    coefficients: Float64Array


def predict_error_scales(model: ErrorScaleModel, features: Float64Array) -> Float64Array:
    """Return the lower and upper error scales, of shape (n_rows, 2)."""
    centered_features = features.clip(*model["limits"]) - model["centres"]
    return _compute_scales(_add_intercept(centered_features), model["coefficients"])


def fit_error_scale_model(
    features: Float64Array,
    errors: Float64Array,
    weights: Float64Array,
    prior_slopes: Float64Array,
    dependence: SampleDependence | None,
) -> tuple[ErrorScaleModel, Float64Array]:
    """Return the fitted model and each row's conformity score. `weights` must have mean 1."""
    feature_means = np.average(features, axis=0, weights=weights)
    design_matrix = _add_intercept(features - feature_means)
    effective_sample_size, groups, _ = dependence or SampleDependence(len(errors))
    # Dependent rows increase the loss without adding information, so scale the penalties to match.
    penalty_multiplier = max(1, _SMALL_SAMPLE_SIZE / effective_sample_size) ** 3 * (
        len(errors) / effective_sample_size
    )

    def fit_coefficients(rows: slice | BoolArray) -> Float64Array:
        return _fit_tails(
            design_matrix[rows], errors[rows], weights[rows], prior_slopes, penalty_multiplier
        )

    if len(errors) <= _MAX_FIT_ROWS:
        coefficients = fit_coefficients(slice(None))
    else:
        coefficients = fit_coefficients(
            np.random.default_rng(0).permutation(len(errors)) < _MAX_FIT_ROWS
        )
    scales = _compute_scales(design_matrix, coefficients)
    if _N_FOLDS <= effective_sample_size < _MAX_CROSS_FIT_SAMPLE_SIZE:
        fold_indices = (np.arange(len(errors)) if groups is None else groups) % _N_FOLDS
        for fold in range(_N_FOLDS):
            scales[fold_indices == fold] = _compute_scales(
                design_matrix[fold_indices == fold], fit_coefficients(fold_indices != fold)
            )
    feature_bounds = np.array([features.min(axis=0), features.max(axis=0)])
    model: ErrorScaleModel = {
        "centres": feature_means,
        "limits": feature_bounds,
        "coefficients": coefficients,
    }
    return model, compute_conformity_scores(errors, scales)


def compute_conformity_scores(errors: Float64Array, scales: Float64Array) -> Float64Array:
    """Divide each positive error by its upper scale, and each other error by its lower scale."""
    return errors / np.where(errors > 0, scales[:, 1], scales[:, 0])


def _add_intercept(centered_features: Float64Array) -> Float64Array:
    return np.column_stack([np.ones(len(centered_features)), centered_features])


def _compute_scales(design_matrix: Float64Array, coefficients: Float64Array) -> Float64Array:
    # Unlike BLAS, einsum gives bitwise identical rows for any batch size and thread count.
    scales: Float64Array = np.exp(
        np.einsum("ij,j...->i...", design_matrix, coefficients).clip(-50, 50)
    )
    return scales


def _fit_tails(
    design_matrix: Float64Array,
    errors: Float64Array,
    weights: Float64Array,
    prior_slopes: Float64Array,
    penalty_multiplier: float,
) -> Float64Array:
    prior_coefficients = np.r_[0, prior_slopes]
    initial_scale = np.quantile(
        np.abs(errors) / _compute_scales(design_matrix, prior_coefficients),
        1 - 2 * _TAIL_PROBABILITY,
    )
    prior_coefficients[0] = np.log(max(initial_scale, 1e-3))
    symmetrized_data = (
        np.r_[design_matrix, design_matrix],
        np.r_[errors, -errors],
        np.r_[weights, weights],
    )
    shared_coefficients = _fit_quantile(
        *symmetrized_data, prior_coefficients, penalty_multiplier * _SHARED_RIDGE_PENALTY
    )
    ridge_penalty = penalty_multiplier * _PER_TAIL_RIDGE_PENALTY
    tail_coefficients = [
        _fit_quantile(design_matrix, sign * errors, weights, shared_coefficients, ridge_penalty)
        for sign in (-1, 1)
    ]
    return np.column_stack(tail_coefficients)


def _fit_quantile(
    design_matrix: Float64Array,
    errors: Float64Array,
    weights: Float64Array,
    initial_coefficients: Float64Array,
    ridge_penalty: float,
) -> Float64Array:
    """Minimize the smoothed quantile loss, with a ridge penalty toward `initial_coefficients`.

    Errors are divided by their initial scales, so that the noisiest rows do not dominate the loss.
    """
    scaled_errors = (errors / _compute_scales(design_matrix, initial_coefficients)).clip(-100, 100)
    ridge_penalties = ridge_penalty * np.r_[0.01, np.ones(len(initial_coefficients) - 1)]

    def compute_loss_and_gradient(coefficient_update: Float64Array) -> tuple[float, Float64Array]:
        scales = _compute_scales(design_matrix, coefficient_update)
        standardized_excess = (scaled_errors - scales) / _SMOOTHING_WIDTH
        losses = (
            scales + _SMOOTHING_WIDTH * np.logaddexp(0, standardized_excess) / _TAIL_PROBABILITY
        )
        pointwise_gradients = (
            weights * scales * (1 - expit(standardized_excess) / _TAIL_PROBABILITY)
        )
        loss = (weights * losses).sum() + (ridge_penalties * coefficient_update**2).sum() / 2
        gradient = (
            np.einsum("ij,i->j", design_matrix, pointwise_gradients)
            + ridge_penalties * coefficient_update
        )
        return loss / len(errors), gradient / len(errors)

    result = minimize(
        compute_loss_and_gradient,
        np.zeros(len(initial_coefficients)),
        jac=True,
        method="L-BFGS-B",
        tol=1e-10,
    )
    coefficients: Float64Array = initial_coefficients + result.x
    return coefficients
