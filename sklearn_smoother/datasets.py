"""Simulated regression datasets: MARSadd and Scornet's interpolation models."""

from collections.abc import Callable
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.utils import check_array, check_scalar

from ._native.layout import Float64Array
from ._utils.types import RandomStateLike
from ._utils.validation import validate_nonnegative

__all__ = ["make_interpolation_model", "make_marsadd", "marsadd_signal"]

# {model: (n_features, noise standard deviation, signal as a function of X.T)}
_INTERPOLATION_MODELS: dict[int, tuple[int, float, Callable[[Float64Array], Float64Array]]] = {
    1: (2, 0.0, lambda x: 2 * x[0] ** 2 + np.exp(-(x[1] ** 2))),
    2: (8, 0.5, lambda x: x[0] * x[1] + x[2] ** 2 * x[3] * x[4] + x[5] * x[6] * x[7] ** 2),
    3: (6, 0.5, lambda x: x[0] ** 2 + x[1] ** 2 * x[2] * np.exp(-np.abs(x[3])) + x[4] * x[5]),
    4: (5, 0.05, lambda x: expit(10 * (x.sum(axis=0) - 0.5))),
}


def _simulate_dataset(
    signal_function: Callable[[Float64Array], Float64Array],
    shape: tuple[int, int],
    noise: float,
    random_state: RandomStateLike,
    return_signal: bool,
    domain: tuple[float, float] = (0.0, 1.0),
) -> tuple[Float64Array, ...]:
    check_scalar(shape[0], "n_samples", Integral, min_val=1)
    validate_nonnegative(noise, "noise")
    rng = (
        random_state
        if isinstance(random_state, np.random.RandomState)
        else np.random.default_rng(random_state)
    )
    X = rng.uniform(*domain, size=shape)
    signal = signal_function(X)
    y = signal + noise * rng.standard_normal(len(X))
    return (X, y, signal) if return_signal else (X, y)


def marsadd_signal(X: ArrayLike) -> Float64Array:
    """Return the noiseless MARSadd target for ``X`` of shape (n_samples, 5).

    The target is ``0.1 exp(4 x1) + 4 / (1 + exp(-20 (x2 - 0.5))) + 3 x3 + 2 x4 + x5``.

    Examples
    --------
    >>> from sklearn_smoother.datasets import marsadd_signal
    >>> marsadd_signal([[0, 0.5, 0, 0, 1]])
    array([3.1])
    """
    x = check_array(X, dtype=np.float64).T
    if len(x) != 5:
        raise ValueError(f"X must have 5 features, got {len(x)}.")
    signal: Float64Array = (
        0.1 * np.exp(4 * x[0]) + 4 * expit(20 * (x[1] - 0.5)) + 3 * x[2] + 2 * x[3] + x[4]
    )
    return signal


def make_marsadd(
    n_samples: int = 500,
    *,
    noise: float = 1.0,
    random_state: RandomStateLike = None,
    return_signal: bool = False,
) -> tuple[Float64Array, ...]:
    """Sample from MARSadd (Friedman, 1991): five uniform features and :func:`marsadd_signal`.

    Parameters
    ----------
    n_samples : int, default=500
        The number of rows.
    noise : float, default=1.0
        The standard deviation of the Gaussian noise.
    random_state : int, Generator or RandomState, optional
        An integer seeds ``numpy.random.default_rng``.
    return_signal : bool, default=False
        Return ``(X, y, signal)`` instead of ``(X, y)``.

    Examples
    --------
    >>> from sklearn_smoother.datasets import make_marsadd
    >>> X, y = make_marsadd(100, random_state=0)
    >>> X.shape
    (100, 5)
    """
    return _simulate_dataset(marsadd_signal, (n_samples, 5), noise, random_state, return_signal)


def make_interpolation_model(
    model: int,
    n_samples: int,
    *,
    noise: float | None = None,
    domain: tuple[float, float] = (0.0, 1.0),
    random_state: RandomStateLike = None,
    return_signal: bool = False,
) -> tuple[Float64Array, ...]:
    """Sample from one of the four models in Scornet's slides on interpolating forests.

    1. ``2 x1² + exp(-x2²)``, without noise.
    2. ``x1 x2 + x3² x4 x5 + x6 x7 x8²``, with noise 0.5.
    3. ``x1² + x2² x3 exp(-|x4|) + x5 x6``, with noise 0.5.
    4. ``1 / (1 + exp(-10 (x1 + ... + x5 - 0.5)))``, with noise 0.05.

    Parameters
    ----------
    model : {1, 2, 3, 4}
        The number of the model in the list above.
    n_samples : int
        The number of rows.
    noise : float, optional
        The standard deviation of the Gaussian noise. The source writes ``N(0, 0.5)`` without
        specifying whether 0.5 is a variance; the defaults treat it as a standard deviation.
    domain : (float, float), default=(0, 1)
        The range of every uniform feature. Model 4 is nearly constant on the default, and varies
        on ``(0, 0.2)``.
    random_state : int, Generator or RandomState, optional
        An integer seeds ``numpy.random.default_rng``.
    return_signal : bool, default=False
        Return ``(X, y, signal)`` instead of ``(X, y)``.

    Examples
    --------
    >>> from sklearn_smoother.datasets import make_interpolation_model
    >>> X, y = make_interpolation_model(2, 100, random_state=0)
    >>> X.shape
    (100, 8)
    """
    if model not in _INTERPOLATION_MODELS:
        raise ValueError(f"model must be 1, 2, 3 or 4, got {model!r}.")
    if np.shape(domain) != (2,) or not -np.inf < domain[0] < domain[1] < np.inf:
        raise ValueError(f"domain must be finite (low, high) with low < high, got {domain!r}.")
    n_features, default_noise, signal_function = _INTERPOLATION_MODELS[model]
    noise = default_noise if noise is None else noise
    return _simulate_dataset(
        lambda X: signal_function(X.T),
        (n_samples, n_features),
        noise,
        random_state,
        return_signal,
        domain,
    )
