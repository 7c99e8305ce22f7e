"""Monte Carlo estimates and their standard errors."""

from dataclasses import dataclass

import numpy as np

from .._native.layout import Float64Array


@dataclass(frozen=True)
class Estimate:
    """An estimate with its standard error: floats, or read-only arrays over offsets or stages.

    Attributes
    ----------
    value : float or ndarray
        The estimate.
    standard_error : float or ndarray
        The standard error, with the shape of ``value``. NaN if there was only one sample.

    Examples
    --------
    >>> from sklearn_smoother.diagnostics import Estimate
    >>> print(Estimate(12.3456, 0.25))
    12.35 ± 0.25
    """

    value: float | Float64Array
    standard_error: float | Float64Array

    def __str__(self) -> str:
        pairs = np.broadcast(self.value, self.standard_error)
        texts = np.reshape([f"{value:.4g} ± {error:.2g}" for value, error in pairs], pairs.shape)
        return np.array2string(texts, separator=", ", formatter={"all": str})


def estimate_mean(samples: Float64Array, is_staged: bool) -> Estimate:
    """Return the mean of `samples` over the first axis, with its standard error.

    The last axis indexes the stages, and is dropped unless `is_staged`.
    """
    samples = np.asarray(samples) if is_staged else np.asarray(samples)[..., 0]
    value = samples.mean(axis=0)
    standard_error = (
        samples.std(axis=0, ddof=1) / np.sqrt(len(samples)) if len(samples) > 1 else value * np.nan
    )
    if value.ndim == 0:
        return Estimate(float(value), float(standard_error))
    value.flags.writeable = standard_error.flags.writeable = False
    return Estimate(value, standard_error)


def estimate_mean_or_none(samples: Float64Array, is_staged: bool) -> Estimate | None:
    """Return `estimate_mean`, or None if `samples` contains NaN, which marks an undefined value."""
    return None if np.isnan(samples).any() else estimate_mean(samples, is_staged)


def compute_covariance_pseudovalues(
    first_samples: Float64Array, second_samples: Float64Array
) -> Float64Array:
    """Return jackknife pseudovalues of the covariance over the first axis, averaged over the last.

    Their mean is the unbiased covariance and their standard deviation determines its standard
    error, so they can be summed and averaged like any other per-repeat quantity.
    """
    n_repeats = len(first_samples)
    products = (
        (first_samples - first_samples.mean(axis=0))
        * (second_samples - second_samples.mean(axis=0))
    ).mean(axis=-1)
    pseudovalues: Float64Array = (n_repeats * products - products.sum(axis=0) / (n_repeats - 1)) / (
        n_repeats - 2
    )
    return pseudovalues
