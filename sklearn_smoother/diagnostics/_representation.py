"""Compare repeated fits of a randomized model with the fit that has the lowest test error."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from .._native.layout import Float64Array
from .._utils.types import MatrixLike, RandomStateLike
from . import _repeated_fits
from ._estimate import Estimate, estimate_mean
from ._stages import predict_stages, validate_stages


@dataclass(frozen=True)
class RepresentationDecomposition:
    """The result of :func:`representation_decomposition`.

    The decomposition is an upper bound: ``error <= 2 * (representation_bias + model_variability)``.

    Attributes
    ----------
    error : Estimate
        The test mean squared error, averaged over the fits.
    representation_bias : Estimate
        RepBias: the test mean squared error of the best fit.
    model_variability : Estimate
        ModVar: the mean squared difference between the predictions of each fit and the best fit.

    Examples
    --------
    >>> from sklearn.dummy import DummyRegressor
    >>> from sklearn_smoother.diagnostics import representation_decomposition
    >>> X = [[0], [1]]
    >>> result = representation_decomposition(DummyRegressor(), X, [0, 2], X, [3, 3])
    >>> result.representation_bias.value, result.model_variability.value
    (4.0, 0.0)
    """

    error: Estimate
    representation_bias: Estimate
    model_variability: Estimate


def representation_decomposition(
    estimator: object,
    X: MatrixLike,
    y: ArrayLike,
    X_test: MatrixLike,
    y_test: ArrayLike,
    *,
    n_repeats: int = 50,
    stages: ArrayLike | None = None,
    random_state: RandomStateLike = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> RepresentationDecomposition:
    """Estimate representation bias and model variability by refitting with different seeds.

    This is Section 4.2.2 of Curth, Jeffares and van der Schaar (2024). **The test labels act as an
    oracle**: they are used both to select the best fit and to evaluate it. The representation bias
    is therefore not an estimate of generalization error, and it decreases as ``n_repeats`` grows.

    Standard errors are over the test rows, conditional on the fits and on the selected best fit.

    Parameters
    ----------
    estimator : regressor
        Any scikit-learn regressor or Pipeline, cloned and reseeded for each fit.
    X : array-like, sparse matrix or DataFrame
        The training rows.
    y : array-like of shape (n,)
        The training labels. No noise is added to them.
    X_test : array-like, sparse matrix or DataFrame
        The test rows.
    y_test : array-like
        The test labels. Noise in ``y_test`` is included in the representation bias.
    n_repeats : int, default=50
        The number of fits, at least 2.
    stages : list of int, optional
        Increasing ensemble sizes at which each fit is evaluated. The best fit is selected
        separately for each size.
    random_state : int, Generator or RandomState, optional
        Controls the seeds of the fits.
    n_jobs : int, optional
        The number of joblib workers. Results do not depend on ``n_jobs``.
    progress : bool, optional
        Whether to show a progress bar. By default, the bar appears after two seconds in a terminal
        or a notebook.

    Returns
    -------
    RepresentationDecomposition
        The mean error, RepBias and ModVar.

    Examples
    --------
    >>> from sklearn.ensemble import ExtraTreesRegressor
    >>> from sklearn_smoother.datasets import make_marsadd
    >>> from sklearn_smoother.diagnostics import representation_decomposition
    >>> train, test = (make_marsadd(100, noise=0, random_state=seed) for seed in (0, 1))
    >>> result = representation_decomposition(
    ...     ExtraTreesRegressor(10), *train, *test, n_repeats=10, stages=[1, 10], random_state=0
    ... )
    >>> tree, forest = result.representation_bias.value
    >>> bool(forest < tree)
    True
    """
    _repeated_fits.check_regressor(estimator)
    labels, stage_sizes = _repeated_fits.validate_target(y, X, "y"), validate_stages(stages)
    target = _repeated_fits.validate_target(y_test, X_test, "y_test")
    _, *seeds = _repeated_fits.draw_seeds(random_state, n_repeats, min_repeats=2)

    def run_repeat(seed: int) -> Float64Array:
        model = _repeated_fits.fit_reseeded_clone(estimator, X, labels, np.random.default_rng(seed))
        return predict_stages(model, X_test, stage_sizes)

    predictions = np.array(_repeated_fits.run_parallel(run_repeat, seeds, n_jobs, progress))
    losses = (predictions - target) ** 2
    best_fit_indices = losses.mean(axis=-1).argmin(axis=0), np.arange(losses.shape[1])
    squared_distances = (predictions - predictions[best_fit_indices]) ** 2
    components = losses.mean(axis=0), losses[best_fit_indices], squared_distances.mean(axis=0)
    return RepresentationDecomposition(
        *(estimate_mean(component.T, stage_sizes is not None) for component in components)
    )
