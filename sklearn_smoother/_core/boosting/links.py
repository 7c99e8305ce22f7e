"""Link functions between predictions and raw predictions, with one array row per output."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import special

from ..._native import loss_gradients as kernels
from ..._native.layout import Float64Array


def compute_exp(x: Float64Array) -> Float64Array:
    out = np.empty(x.shape)
    kernels.compute_exp(x.ravel(), out.ravel())
    return out


def _compute_exprel(x: Float64Array) -> Float64Array:
    """Return (exp(x) - 1) / x, or its limit 1 where x is 0."""
    out = np.empty(x.shape)
    kernels.compute_exprel(x.ravel(), out.ravel())
    return out


class BaseLink(ABC):
    @abstractmethod
    def apply_inverse_link(self, raw_predictions: Float64Array) -> Float64Array: ...

    @abstractmethod
    def apply_link(self, means: Float64Array) -> Float64Array: ...

    @abstractmethod
    def compute_secant_slopes(
        self, baseline: Float64Array, raw_predictions: Float64Array
    ) -> Float64Array:
        """Return the secant slope of the inverse link from `baseline` to `raw_predictions`.

        Where the two are equal, the slope is the derivative.
        """

    @abstractmethod
    def compute_baseline_radius(
        self, baseline_mean: Float64Array, y: Float64Array, weights: Float64Array
    ) -> Float64Array:
        """Return the radius within which `y - baseline_mean` is too small to use as a divisor."""

    def compute_secant_factors(
        self, baseline: Float64Array, raw_predictions: Float64Array, target_index: int
    ) -> Float64Array:
        """Return the factors that give the change in the prediction for `target_index`.

        The change is `(factors * (raw_predictions - baseline)).sum(axis=0)`.
        """
        slopes = self.compute_secant_slopes(baseline, raw_predictions)
        slopes[np.arange(len(slopes)) != target_index] = 0
        return slopes


class IdentityLink(BaseLink):
    def apply_inverse_link(self, raw_predictions: Float64Array) -> Float64Array:
        return raw_predictions

    def apply_link(self, means: Float64Array) -> Float64Array:
        return means

    def compute_secant_slopes(
        self, baseline: Float64Array, raw_predictions: Float64Array
    ) -> Float64Array:
        return np.ones(raw_predictions.shape)

    def compute_baseline_radius(
        self, baseline_mean: Float64Array, y: Float64Array, weights: Float64Array
    ) -> Float64Array:
        return np.asarray(np.average(np.abs(y - baseline_mean)[0], weights=weights) / 2)


class LogLink(BaseLink):
    def apply_inverse_link(self, raw_predictions: Float64Array) -> Float64Array:
        return compute_exp(raw_predictions)

    def apply_link(self, means: Float64Array) -> Float64Array:
        return np.log(means)

    def compute_secant_slopes(
        self, baseline: Float64Array, raw_predictions: Float64Array
    ) -> Float64Array:
        return compute_exp(baseline) * _compute_exprel(raw_predictions - baseline)

    def compute_baseline_radius(
        self, baseline_mean: Float64Array, y: Float64Array, weights: Float64Array
    ) -> Float64Array:
        return baseline_mean / 2


@dataclass(frozen=True)
class LogitLink(BaseLink):
    """p = sigmoid(slope * raw_prediction). Multiple outputs are one-vs-rest."""

    slope: float = 1.0

    def apply_inverse_link(self, raw_predictions: Float64Array) -> Float64Array:
        means: Float64Array = special.expit(self.slope * raw_predictions)
        return means

    def apply_link(self, means: Float64Array) -> Float64Array:
        raw_predictions: Float64Array = special.logit(means) / self.slope
        return raw_predictions

    def compute_secant_slopes(
        self, baseline: Float64Array, raw_predictions: Float64Array
    ) -> Float64Array:
        upper_bounds = np.maximum(baseline, raw_predictions)
        lower_bounds = np.minimum(baseline, raw_predictions)
        exprel = _compute_exprel(self.slope * (lower_bounds - upper_bounds))
        return (
            self.slope
            * self.apply_inverse_link(upper_bounds)
            * self.apply_inverse_link(-lower_bounds)
            * exprel
        )

    def compute_baseline_radius(
        self, baseline_mean: Float64Array, y: Float64Array, weights: Float64Array
    ) -> Float64Array:
        return np.minimum(baseline_mean, 1 - baseline_mean) / 2


class MultinomialLogitLink(LogitLink):
    def apply_inverse_link(self, raw_predictions: Float64Array) -> Float64Array:
        probabilities = compute_exp(raw_predictions - raw_predictions.max(axis=0))
        probabilities /= probabilities.sum(axis=0)
        return probabilities

    def apply_link(self, means: Float64Array) -> Float64Array:
        return np.log(means)

    def compute_secant_slopes(
        self, baseline: Float64Array, raw_predictions: Float64Array
    ) -> Float64Array:
        """Return the logarithmic mean of each class's baseline and predicted probabilities."""
        baseline_log_proba, log_proba = (
            special.log_softmax(logits, axis=0) for logits in (baseline, raw_predictions)
        )
        return compute_exp(np.maximum(baseline_log_proba, log_proba)) * _compute_exprel(
            -np.abs(log_proba - baseline_log_proba)
        )

    def compute_secant_factors(
        self, baseline: Float64Array, raw_predictions: Float64Array, target_index: int
    ) -> Float64Array:
        logarithmic_means = self.compute_secant_slopes(baseline, raw_predictions)
        factors: Float64Array = -logarithmic_means * (
            logarithmic_means[target_index] / logarithmic_means.sum(axis=0)
        )
        factors[target_index] = 0
        factors[target_index] = -factors.sum(axis=0)
        return factors
