"""Effective parameters and error as functions of the distance from the training rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import check_array

from .._native.layout import Float64Array
from .._utils.dataframes import extract_numeric_values, replace_numeric_columns, to_narwhals_frame
from .._utils.types import MatrixLike, RandomStateLike
from .._utils.validation import validate_nonnegative
from . import _repeated_fits
from ._estimate import Estimate, estimate_mean, estimate_mean_or_none
from ._stages import (
    compute_staged_effective_parameters,
    predict_stages,
    try_build_smoother,
    validate_stages,
)


@dataclass(frozen=True)
class DissimilarityCurve:
    """The result of :func:`dissimilarity_curve`.

    Estimates have shape ``(len(offsets),)``, or ``(len(offsets), len(stages))`` with ``stages``.

    Attributes
    ----------
    offsets : ndarray
        The values of ``δ``.
    effective_parameters : Estimate or None
        ``p`` at the perturbed rows. None if the model has no smoother.
    effective_neighbors : Estimate or None
        ``n / p``. None if the model has no smoother.
    error : Estimate or None
        The expected squared error on new labels at the perturbed rows. None without ``signal``.
    label_error : Estimate
        The mean squared difference between each perturbed row's prediction and its original label.

    Examples
    --------
    >>> from sklearn.neighbors import KNeighborsRegressor
    >>> from sklearn_smoother.diagnostics import dissimilarity_curve
    >>> curve = dissimilarity_curve(KNeighborsRegressor(2), [[0], [1]], [0, 1], offsets=[0, 0.5])
    >>> curve.effective_neighbors.value
    array([2., 2.])
    """

    offsets: Float64Array
    effective_parameters: Estimate | None
    effective_neighbors: Estimate | None
    error: Estimate | None
    label_error: Estimate


def _validate_scale(scale: ArrayLike, X_numeric: Float64Array) -> Float64Array:
    """Return each column's maximum perturbation at offset 1, which is 0 for fixed columns."""
    X_masked = np.ma.masked_invalid(X_numeric)
    if isinstance(scale, str) and scale == "std":
        scale = X_masked.std(axis=0).filled(0)

    def make_scale_error() -> ValueError:
        return ValueError(
            "scale must be 'std', a nonnegative number, or one nonnegative number for each of the "
            f"{X_numeric.shape[1]} columns, got {scale!r}."
        )

    try:
        column_scales = np.broadcast_to(np.asarray(scale, dtype=np.float64), X_numeric.shape[1])
    except TypeError, ValueError:
        raise make_scale_error() from None
    if not (np.isfinite(column_scales) & (column_scales >= 0)).all():
        raise make_scale_error()
    column_scales = np.where(X_masked.count(axis=0) > 0, column_scales, 0)
    if not column_scales.any():
        raise ValueError(
            f"No column of X can be perturbed: each of the {len(column_scales)} columns is "
            "non-numeric, entirely missing or has scale 0. Pass a positive scale for at least one "
            "numeric column."
        )
    return column_scales


def dissimilarity_curve(
    estimator: object,
    X: MatrixLike,
    y: ArrayLike,
    offsets: ArrayLike = (0.0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5),
    *,
    signal: Callable[[MatrixLike], ArrayLike] | None = None,
    noise: float = 0.0,
    scale: ArrayLike | Literal["std"] = 1.0,
    n_repeats: int = 10,
    stages: ArrayLike | None = None,
    random_state: RandomStateLike = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> DissimilarityCurve:
    """Measure effective parameters and error at training rows that are perturbed by up to ``δ``.

    This is the experiment in Figs. 11 and 12 of Curth, Jeffares and van der Schaar (2024). Each
    repeat fits one model and adds an independent uniform sample from ``(-δ, δ)``, multiplied by
    ``scale``, to every element of ``X``. Perturbed rows may lie outside the training range.
    Standard errors are over the repeats.

    For boosting on more than 1,000 rows, and other models with more than 1,000 nonzero weights per
    prediction, effective parameters are estimated from random probe vectors. The standard errors
    include the error of this estimate.

    Parameters
    ----------
    estimator : regressor
        Any scikit-learn regressor or Pipeline, cloned and reseeded for each fit.
    X : array-like or DataFrame
        The dense training rows. Missing values and non-numeric columns are not perturbed.
    y : array-like of shape (n,)
        The training labels. No noise is added to them.
    offsets : array-like, default=(0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
        The values of ``δ``. Within a repeat, all offsets use the same random directions.
    signal : callable, optional
        A function that returns the true conditional mean for each row of its input. Required to
        compute ``error``.
    noise : float, default=0
        The standard deviation of new labels around ``signal``. Its square is added to ``error``.
    scale : float, array-like of shape (n_features,) or "std", default=1
        The unit of ``δ`` in each column; ``"std"`` uses the column's standard deviation. Pass 0
        for a column that must not be perturbed, such as a category code in a Pipeline's input.
        The estimator's ``categorical_features`` are never perturbed.
    n_repeats : int, default=10
        The number of fits.
    stages : list of int, optional
        Increasing ensemble sizes at which each fit is evaluated.
    random_state : int, Generator or RandomState, optional
        Controls the random directions and the seeds of the fits.
    n_jobs : int, optional
        The number of joblib workers. Results do not depend on ``n_jobs``.
    progress : bool, optional
        Whether to show a progress bar. By default, the bar appears after two seconds in a terminal
        or a notebook.

    Returns
    -------
    DissimilarityCurve
        The measurements at each offset.

    Examples
    --------
    >>> from sklearn.ensemble import ExtraTreesRegressor
    >>> from sklearn_smoother.datasets import make_marsadd
    >>> from sklearn_smoother.diagnostics import dissimilarity_curve
    >>> X, y = make_marsadd(100, random_state=0)
    >>> curve = dissimilarity_curve(ExtraTreesRegressor(10), X, y, [0, 0.5], random_state=0)
    >>> near, far = curve.effective_parameters.value
    >>> round(near), bool(far < 50)
    (100, True)
    """
    _repeated_fits.check_regressor(estimator)
    if sparse.issparse(X):
        raise TypeError(
            f"X must be dense, because every element is perturbed, got {type(X).__name__}. "
            "Pass X.toarray()."
        )
    if to_narwhals_frame(X) is None:
        X = check_array(X, dtype=np.float64, ensure_all_finite="allow-nan", input_name="X")
    labels, stage_sizes = _repeated_fits.validate_target(y, X, "y"), validate_stages(stages)
    deltas = np.array(offsets, dtype=np.float64)
    if deltas.ndim != 1 or not len(deltas) or not (np.isfinite(deltas) & (deltas >= 0)).all():
        raise ValueError(f"offsets must be a list of nonnegative numbers, got {offsets!r}.")
    deltas.flags.writeable = False
    if signal is not None and not callable(signal):
        raise TypeError(
            f"signal must be a function of X or None, got {type(signal).__name__}. Pass a "
            "callable that can be evaluated at the perturbed rows."
        )
    sigma, X_numeric = validate_nonnegative(noise, "noise"), extract_numeric_values(X)
    column_scales = _validate_scale(scale, X_numeric)
    _, *seeds = _repeated_fits.draw_seeds(random_state, n_repeats, min_repeats=1)

    def run_repeat(seed: int) -> list[list[Float64Array]]:
        rng = np.random.default_rng(seed)
        directions = column_scales * rng.uniform(-1, 1, X_numeric.shape)
        model = _repeated_fits.fit_reseeded_clone(estimator, X, labels, rng)
        smoother = try_build_smoother(model, X, labels)
        # A perturbed category code would be an unknown category.
        if (is_categorical := getattr(model, "is_categorical_", None)) is not None:
            directions[:, is_categorical] = 0
        curve = []
        for delta in deltas:
            X_perturbed = replace_numeric_columns(
                X, X_numeric + delta * directions, np.flatnonzero(column_scales).tolist()
            )
            predictions = predict_stages(model, X_perturbed, stage_sizes)
            true_means = (
                np.nan
                if signal is None
                else _repeated_fits.validate_target(signal(X_perturbed), X, "signal(X)")
            )
            errors = [
                ((predictions - target) ** 2).mean(axis=-1) for target in (true_means, labels)
            ]
            curve.append(
                [
                    compute_staged_effective_parameters(smoother, X_perturbed, stage_sizes, rng)[0],
                    *errors,
                ]
            )
        return curve

    repeat_results = np.array(_repeated_fits.run_parallel(run_repeat, seeds, n_jobs, progress))
    effective_parameters, error, label_error = np.moveaxis(repeat_results, 2, 0)
    is_staged = stage_sizes is not None
    return DissimilarityCurve(
        deltas,
        estimate_mean_or_none(effective_parameters, is_staged),
        estimate_mean_or_none(len(labels) / effective_parameters, is_staged),
        estimate_mean_or_none(error + sigma**2, is_staged),
        estimate_mean(label_error, is_staged),
    )
