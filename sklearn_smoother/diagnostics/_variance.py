"""Decompose a model's error into squared bias, sampling variance and within-sample variance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_scalar

from .._native.layout import Float64Array
from .._smoother import Smoother, get_smoother_state
from .._utils.dataframes import select_input_rows
from .._utils.parallel import ExecutionContext
from .._utils.types import MatrixLike, RandomStateLike
from . import _repeated_fits
from ._estimate import (
    Estimate,
    compute_covariance_pseudovalues,
    estimate_mean,
    estimate_mean_or_none,
)
from ._stages import (
    StageSizes,
    compute_staged_effective_parameters,
    predict_stages,
    truncate_forest,
    try_build_smoother,
    validate_stages,
)


@dataclass(frozen=True)
class VarianceDecomposition:
    """The result of :func:`variance_decomposition`. Every quantity is a mean over the query rows.

    The estimates are unbiased, so an estimate can be negative if its true value is near zero.

    Attributes
    ----------
    error : Estimate or None
        The mean squared error: ``squared_bias + variance``. None without ``y_test``.
    squared_bias : Estimate or None
        The squared distance from the expected prediction to the target. None without ``y_test``.
    variance : Estimate
        The true predictive variance: ``sampling_variance + within_sample_variance``.
    sampling_variance : Estimate or None
        The variance, between training samples, of the mean prediction over seeds. None if there is
        only one seed per sample, since the two variance components are then not identifiable.
    within_sample_variance : Estimate or None
        The variance between seeds on one training sample.
    smoother_variance : Estimate or None
        ``σ² ‖s(x)‖²``, the variance if the weights were constant. None if the model has no
        smoother, if ``noise=0``, or if the target is transformed nonlinearly.
    noise : float
        The noise level ``σ``: the ``noise`` argument, or its estimate.
    in_sample : VarianceDecomposition or None
        The decomposition at the training rows, from the same fits. None unless ``X_test`` is set
        and ``train_size`` is None.

    Examples
    --------
    >>> from sklearn.neighbors import KNeighborsRegressor
    >>> from sklearn_smoother.diagnostics import variance_decomposition
    >>> result = variance_decomposition(KNeighborsRegressor(2), [[0], [1], [3]], [0, 0, 0], noise=1)
    >>> result.smoother_variance.value
    0.5
    """

    error: Estimate | None
    squared_bias: Estimate | None
    variance: Estimate
    sampling_variance: Estimate | None
    within_sample_variance: Estimate | None
    smoother_variance: Estimate | None
    noise: float
    in_sample: "VarianceDecomposition | None" = None


# The (predictions, mean squared norms) of one fit, for each query set.
_FitResults = Iterator[tuple[Float64Array, Float64Array]]


class _PredictionMoments(NamedTuple):
    """Moments over the seeds, for one training sample and one query set. Axis 0 is the stage."""

    mean: Float64Array  # The mean prediction of each query.
    seed_variance: Float64Array  # The variance with ddof=0, averaged over the queries.
    squared_norm: Float64Array


@dataclass(frozen=True)
class _VarianceExperiment:
    estimator: Any
    X: MatrixLike
    label_means: Float64Array
    noise: float
    query_sets: list[MatrixLike]
    stages: StageSizes
    train_size: int | None
    n_seeds: int
    shuffles_labels: bool

    def draw_training_sample(self, rng: np.random.Generator) -> tuple[MatrixLike, Float64Array]:
        X, label_means = self.X, self.label_means
        if self.train_size is not None:
            rows = rng.choice(len(label_means), self.train_size, replace=False)
            X, label_means = select_input_rows(X, rows), label_means[rows]
        return X, label_means + self.noise * rng.standard_normal(len(label_means))

    def compute_squared_norms(
        self, smoother: Smoother | None, rng: np.random.Generator, n_draws: int = 1
    ) -> list[Float64Array]:
        """Return the mean squared weight norms, of shape (n_draws, n_stages), for each query set.

        The values are NaN if `σ² ‖s‖²` does not apply.
        """
        # `σ² ‖s‖²` requires `noise` > 0, and a nonlinear target transform changes the units of σ.
        if smoother and (
            not self.noise
            or get_smoother_state(smoother).require_targets("norms").has_nonlinear_transform
        ):
            smoother = None
        n_train = 1 if smoother is None else smoother.n_train
        return [
            compute_staged_effective_parameters(smoother, X_query, self.stages, rng, n_draws)
            / n_train
            for X_query in self.query_sets
        ]

    def fit_adaptive_structure(
        self, X: MatrixLike, y: Float64Array, rng: np.random.Generator
    ) -> _FitResults:
        model = _repeated_fits.fit_reseeded_clone(self.estimator, X, y, rng)
        predictions = [predict_stages(model, X_query, self.stages) for X_query in self.query_sets]
        smoother = try_build_smoother(model, X, y) if self.noise else None
        return zip(predictions, self.compute_squared_norms(smoother, rng), strict=True)

    def fit_shuffled_structure(
        self, X: MatrixLike, y: Float64Array, rng: np.random.Generator, labels: Float64Array
    ) -> _FitResults:
        """Fit on permuted `y`, and apply the resulting weights to each column of `labels`."""
        y = rng.permutation(y)
        model = _repeated_fits.fit_reseeded_clone(self.estimator, X, y, rng)
        models = (
            [model]
            if self.stages is None
            else [truncate_forest(model, n_trees) for n_trees in self.stages]
        )
        smoothers = [Smoother(stage_model, X, y) for stage_model in models]
        predictions = [
            np.array([smoother.operator(X_query) @ labels for smoother in smoothers])
            for X_query in self.query_sets
        ]
        squared_norms = self.compute_squared_norms(
            smoothers[-1], rng, n_draws=labels.size // len(labels)
        )
        return zip(predictions, squared_norms, strict=True)

    def run_repeat(self, seed: int) -> list[_PredictionMoments]:
        rng = np.random.default_rng(seed)
        X, y = self.draw_training_sample(rng)
        fit_results = [
            self.fit_shuffled_structure(X, y, rng, y)
            if self.shuffles_labels
            else self.fit_adaptive_structure(X, y, rng)
            for _ in range(self.n_seeds)
        ]
        moments = []
        for query_results in zip(*fit_results, strict=True):
            predictions, squared_norms = map(np.array, zip(*query_results, strict=True))
            seed_variance = predictions.var(axis=0).mean(axis=-1)
            moments.append(
                _PredictionMoments(
                    predictions.mean(axis=0), seed_variance, squared_norms.mean(axis=(0, 1))
                )
            )
        return moments

    def run_fixed_structure_repeats(
        self, structure_seed: int, seeds: list[int]
    ) -> list[list[_PredictionMoments]]:
        labels = np.column_stack(
            [self.draw_training_sample(np.random.default_rng(seed))[1] for seed in seeds]
        )
        rng = np.random.default_rng(structure_seed)
        fit_results = list(
            self.fit_shuffled_structure(*self.draw_training_sample(rng), rng, labels)
        )
        return [
            [
                _PredictionMoments(
                    predictions[..., repeat_index],
                    np.zeros_like(squared_norms[repeat_index]),
                    squared_norms[repeat_index],
                )
                for predictions, squared_norms in fit_results
            ]
            for repeat_index in range(len(seeds))
        ]

    def decompose_variance(
        self, repeat_moments: Sequence[_PredictionMoments], target: Float64Array | None
    ) -> VarianceDecomposition:
        means, seed_variance, squared_norms = map(np.array, zip(*repeat_moments, strict=True))
        between_variance = compute_covariance_pseudovalues(means, means)
        variance = between_variance + seed_variance
        error = seed_variance + ((means - (np.nan if target is None else target)) ** 2).mean(
            axis=-1
        )
        within_variance = seed_variance * (
            self.n_seeds / (self.n_seeds - 1) if self.n_seeds > 1 else np.nan
        )
        is_staged = self.stages is not None
        return VarianceDecomposition(
            estimate_mean_or_none(error, is_staged),
            estimate_mean_or_none(error - variance, is_staged),
            estimate_mean(variance, is_staged),
            # Subtract the variance of the mean over `n_seeds` fits, included in `between_variance`.
            estimate_mean_or_none(between_variance - within_variance / self.n_seeds, is_staged),
            estimate_mean_or_none(within_variance, is_staged),
            estimate_mean_or_none(self.noise**2 * squared_norms, is_staged),
            self.noise,
        )


def variance_decomposition(
    estimator: object,
    X: MatrixLike,
    y: ArrayLike,
    X_test: MatrixLike | None = None,
    y_test: ArrayLike | None = None,
    *,
    noise: float | None = None,
    structure: Literal["adaptive", "shuffled", "fixed"] = "adaptive",
    train_size: int | None = None,
    n_repeats: int = 20,
    n_seeds: int = 2,
    stages: ArrayLike | None = None,
    random_state: RandomStateLike = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> VarianceDecomposition:
    """Estimate squared bias, sampling variance, within-sample variance and ``σ² ‖s‖²``.

    This is Eq. 8 and Appendix A of Curth, Jeffares and van der Schaar (2024). Each repeat draws a
    training sample and fits ``n_seeds`` models to it. The estimates are corrected for the bias due
    to finite ``n_repeats`` and ``n_seeds``. Standard errors use the jackknife over the repeats.

    For boosting on more than 1,000 rows, and other models with more than 1,000 nonzero weights per
    prediction, ``‖s‖²`` is estimated from random probe vectors. Its standard error includes the
    error of this estimate.

    Parameters
    ----------
    estimator : regressor
        Any scikit-learn regressor or Pipeline, cloned and reseeded for each fit.
    X, y : array-like
        The training rows and labels, as for :func:`covariance_degrees_of_freedom`.
    X_test : array-like, sparse matrix or DataFrame, optional
        The query rows. By default they are ``X``, and the target is the simulated labels' mean.
    y_test : array-like, optional
        The target at ``X_test``. Noise in ``y_test`` is included in the squared bias.
    noise : float, optional
        The standard deviation of the Gaussian noise that is added to ``y`` in each sample. By
        default, ``noise`` and the label means are estimated from cross-validated predictions.
    structure : {"adaptive", "shuffled", "fixed"}, default="adaptive"
        The source of the weights. ``"adaptive"`` fits on the labels, ``"shuffled"`` fits on a new
        permutation of the labels each time, and ``"fixed"`` uses one fit on permuted labels for
        all samples. The last two apply the weights to the unpermuted labels.
    train_size : int, optional
        The number of rows of ``X`` that each sample draws without replacement. With ``noise=0``,
        this resamples the observed data without simulation. Samples overlap, so the sampling
        variance is underestimated unless ``train_size`` is a small fraction of the rows. Requires
        ``X_test``.
    n_repeats : int, default=20
        The number of training samples, at least 3.
    n_seeds : int, default=2
        The number of fits per sample. With ``n_seeds=1``, the variance is not decomposed.
    stages : list of int, optional
        Increasing ensemble sizes at which each fit is evaluated. Every estimate is then an array
        with one value per size.
    random_state : int, Generator or RandomState, optional
        Controls the training samples and the seeds of the fits.
    n_jobs : int, optional
        The number of joblib workers. Results do not depend on ``n_jobs``.
    progress : bool, optional
        Whether to show a progress bar. By default, the bar appears after two seconds in a terminal
        or a notebook.

    Returns
    -------
    VarianceDecomposition
        The components of the error at the query rows.

    Raises
    ------
    UnsupportedModelError
        If ``structure`` is ``"shuffled"`` or ``"fixed"``, and the model has no smoother.

    Examples
    --------
    >>> from sklearn.ensemble import RandomForestRegressor
    >>> from sklearn_smoother.datasets import make_marsadd
    >>> from sklearn_smoother.diagnostics import variance_decomposition
    >>> X, signal = make_marsadd(100, noise=0, random_state=0)
    >>> X_test, test_signal = make_marsadd(100, noise=0, random_state=1)
    >>> result = variance_decomposition(
    ...     RandomForestRegressor(5), X, signal, X_test, test_signal, noise=1, random_state=0
    ... )
    >>> result.variance.value > result.smoother_variance.value
    True
    """
    _repeated_fits.check_regressor(estimator)
    labels, stage_sizes = _repeated_fits.validate_target(y, X, "y"), validate_stages(stages)
    if structure not in ("adaptive", "shuffled", "fixed"):
        raise ValueError(f"structure must be 'adaptive', 'shuffled' or 'fixed', got {structure!r}.")
    check_scalar(n_seeds, "n_seeds", Integral, min_val=1)
    if X_test is None and (y_test is not None or train_size is not None):
        raise ValueError(
            "y_test and train_size require X_test, got X_test=None with "
            f"y_test={'None' if y_test is None else type(y_test).__name__} and {train_size=}. "
            "Pass the query rows as X_test=."
        )
    if train_size is not None:
        check_scalar(train_size, "train_size", Integral, min_val=1, max_val=len(labels))
        if structure == "fixed":
            raise ValueError(
                f"train_size={train_size} is invalid with structure='fixed', which uses the same "
                "training rows in every repeat. Pass train_size=None."
            )
    target = None
    if X_test is not None and y_test is not None:
        target = _repeated_fits.validate_target(y_test, X_test, "y_test")
    setup_seed, *seeds = _repeated_fits.draw_seeds(random_state, n_repeats, min_repeats=3)
    label_means, sigma = _repeated_fits.estimate_mean_and_noise(
        estimator, X, labels, noise, setup_seed, n_jobs, progress
    )

    query_sets = [] if X_test is None else [X_test]
    targets = [] if X_test is None else [target]
    if train_size is None:
        query_sets.append(X)
        targets.append(label_means)
    experiment = _VarianceExperiment(
        estimator,
        X,
        label_means,
        sigma,
        query_sets,
        stage_sizes,
        train_size,
        n_seeds,
        structure != "adaptive",
    )
    if structure == "fixed":
        with ExecutionContext(progress=progress):
            repeat_moments = experiment.run_fixed_structure_repeats(setup_seed, seeds)
    else:
        repeat_moments = _repeated_fits.run_parallel(experiment.run_repeat, seeds, n_jobs, progress)
    result, *in_sample_results = map(
        experiment.decompose_variance, zip(*repeat_moments, strict=True), targets, strict=True
    )
    return replace(result, in_sample=in_sample_results[0]) if in_sample_results else result
