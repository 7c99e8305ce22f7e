"""Degrees of freedom, defined by the covariance of each training label with its prediction."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from .._native.layout import Float64Array
from .._utils.types import MatrixLike, RandomStateLike
from . import _repeated_fits
from ._estimate import Estimate, compute_covariance_pseudovalues, estimate_mean
from ._stages import predict_stages, validate_stages


@dataclass(frozen=True)
class DegreesOfFreedom:
    """The result of :func:`covariance_degrees_of_freedom`.

    Attributes
    ----------
    degrees_of_freedom : Estimate
        ``Σ_i Cov(ŷ_i, y_i) / σ²``.
    in_sample_error : Estimate
        The expected squared error on new labels at the training rows, including ``σ²``.
    noise : float
        The noise level ``σ``: the ``noise`` argument, or its estimate.

    Examples
    --------
    >>> from sklearn.dummy import DummyRegressor
    >>> from sklearn_smoother.diagnostics import covariance_degrees_of_freedom
    >>> zero = DummyRegressor(strategy="constant", constant=0)
    >>> result = covariance_degrees_of_freedom(zero, [[0], [1]], [0, 0], noise=2)
    >>> print(result.in_sample_error)
    4 ± 0
    """

    degrees_of_freedom: Estimate
    in_sample_error: Estimate
    noise: float


def covariance_degrees_of_freedom(
    estimator: object,
    X: MatrixLike,
    y: ArrayLike,
    *,
    noise: float | None = None,
    n_repeats: int = 50,
    stages: ArrayLike | None = None,
    random_state: RandomStateLike = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> DegreesOfFreedom:
    """Estimate ``Σ_i Cov(ŷ_i, y_i) / σ²`` by refitting on labels with resampled Gaussian noise.

    This is the measure in Section 3.2 of Curth, Jeffares and van der Schaar (2024). If the weights
    do not depend on the labels, it is the trace of ``S``. Standard errors are over the repeats.

    Parameters
    ----------
    estimator : regressor
        Any scikit-learn regressor or Pipeline. Each fit uses a clone in which every nested
        ``random_state`` is reseeded.
    X : array-like, sparse matrix or DataFrame
        The training rows, which are the same in every repeat.
    y : array-like of shape (n,)
        If ``noise`` is set, the mean of the simulated labels, ideally the noiseless signal.
        Otherwise, the observed labels.
    noise : float, optional
        The standard deviation ``σ`` of the simulated labels. By default, their mean is the
        estimator's 5-fold cross-validated prediction of ``y``, and ``σ`` is the root mean squared
        residual, which includes the error of the model.
    n_repeats : int, default=50
        The number of fits, at least 3.
    stages : list of int, optional
        Increasing ensemble sizes at which each fit is evaluated. Every estimate is then an array
        with one value per size. Requires a scikit-learn forest, a ``BaggingRegressor`` or a model
        with ``staged_predict``.
    random_state : int, Generator or RandomState, optional
        Controls the simulated labels and the seeds of the fits.
    n_jobs : int, optional
        The number of joblib workers. Results do not depend on ``n_jobs``.
    progress : bool, optional
        Whether to show a progress bar. By default, the bar appears after two seconds in a terminal
        or a notebook.

    Returns
    -------
    DegreesOfFreedom
        The estimate, with the in-sample error of the same fits.

    Examples
    --------
    Least squares has one degree of freedom for each coefficient.

    >>> from sklearn.linear_model import LinearRegression
    >>> from sklearn_smoother.datasets import make_marsadd
    >>> from sklearn_smoother.diagnostics import covariance_degrees_of_freedom
    >>> X, y = make_marsadd(100, random_state=0)
    >>> result = covariance_degrees_of_freedom(LinearRegression(), X, y, random_state=0)
    >>> df = result.degrees_of_freedom
    >>> abs(df.value - 6) < 3 * df.standard_error
    True
    """
    _repeated_fits.check_regressor(estimator)
    labels, stage_sizes = _repeated_fits.validate_target(y, X, "y"), validate_stages(stages)
    pilot_seed, *seeds = _repeated_fits.draw_seeds(random_state, n_repeats, min_repeats=3)
    label_means, sigma = _repeated_fits.estimate_mean_and_noise(
        estimator, X, labels, noise, pilot_seed, n_jobs, progress
    )
    # Noise near the float64 resolution of `label_means` would be lost to rounding in the sum.
    if sigma <= 1e-12 * np.abs(label_means).max():
        raise ValueError(
            f"noise must exceed {1e-12 * np.abs(label_means).max():.3g} (1e-12 times the largest "
            f"absolute label mean), got {sigma:.3g}"
            f"{' (estimated from y)' if noise is None else ''}. Pass a larger value as noise=."
        )

    def run_repeat(seed: int) -> tuple[Float64Array, Float64Array]:
        rng = np.random.default_rng(seed)
        label_noise = sigma * rng.standard_normal(len(label_means))
        model = _repeated_fits.fit_reseeded_clone(estimator, X, label_means + label_noise, rng)
        return predict_stages(model, X, stage_sizes), label_noise[np.newaxis]

    predictions, label_noise = map(
        np.array,
        zip(*_repeated_fits.run_parallel(run_repeat, seeds, n_jobs, progress), strict=True),
    )
    is_staged = stage_sizes is not None
    return DegreesOfFreedom(
        estimate_mean(
            compute_covariance_pseudovalues(predictions, label_noise) * len(label_means) / sigma**2,
            is_staged,
        ),
        estimate_mean(((predictions - label_means) ** 2).mean(axis=-1) + sigma**2, is_staged),
        sigma,
    )
