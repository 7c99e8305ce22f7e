"""Loss functions, and the linearization of their gradients in the labels and raw predictions.

Arrays have shape (n_outputs, n_rows). Hessians follow the boosting library's definition. Neither
the negative gradients nor the hessians include the row weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from ..._native import loss_gradients as kernels
from ..._native.layout import Array, Float64Array
from ..._utils.numerics import FLOAT64_EPSILON
from .links import BaseLink, IdentityLink, LogitLink, LogLink, MultinomialLogitLink, compute_exp


@dataclass(frozen=True)
class CenteredTargets:
    """Training labels, with the scale factors for centering them on the baseline prediction."""

    y: Float64Array
    weights: Float64Array
    # The raw predictions before the first tree, of shape (n_outputs, 1).
    baseline: Float64Array
    # weights / (y - baseline prediction), or 0 where the denominator is too close to 0.
    label_scales: Float64Array
    # The indices, into the flattened `y`, of the labels whose denominator is too close to 0.
    near_baseline_indices: Array

    def select_rows(self, row_indexer: slice | Array) -> "CenteredTargets":
        near_baseline_mask = np.zeros(self.y.shape, dtype=bool)
        near_baseline_mask.put(self.near_baseline_indices, True)
        return CenteredTargets(
            np.ascontiguousarray(self.y[:, row_indexer]),
            self.weights[row_indexer],
            self.baseline,
            np.ascontiguousarray(self.label_scales[:, row_indexer]),
            np.flatnonzero(near_baseline_mask[:, row_indexer]),
        )


# Maps an output index to the leaf of each row in that output's tree for the current round.
RoundLeafGetter = Callable[[int], Array]


class BaseLoss(ABC):
    link: BaseLink = IdentityLink()
    # Whether the label and prediction coefficients equal the row weights in every round.
    has_constant_weights = False

    def specialize_for_round(
        self, y: Float64Array, raw_predictions: Float64Array, weights: Float64Array
    ) -> "BaseLoss":
        """Return the loss for one round, with any scale that depends on the residuals fixed."""
        return self

    @abstractmethod
    def compute_gradient_hessian(
        self,
        y: Float64Array,
        raw_predictions: Float64Array,
        negative_gradients: Float64Array,
        hessians: Float64Array,
    ) -> None:
        """Write the results to `negative_gradients` and `hessians` in place."""

    def compute_negative_gradient(
        self, y: Float64Array, raw_predictions: Float64Array
    ) -> Float64Array:
        """Return the negative gradient of `compute_losses` with respect to `raw_predictions`."""
        negative_gradients = np.empty(raw_predictions.shape)
        hessians = np.empty(raw_predictions.shape)
        self.compute_gradient_hessian(y, raw_predictions, negative_gradients, hessians)
        return negative_gradients

    def compute_losses(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        """Return the nonnegative loss of each element of `y`.

        The default holds for a loss that is linear on each side of the label.
        """
        return (y - raw_predictions) * self.compute_negative_gradient(y, raw_predictions)

    def compute_irls_weights(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        """Return the negative gradient divided by `y - prediction`."""
        return np.ones(raw_predictions.shape)

    def linearize_gradient(
        self,
        targets: CenteredTargets,
        raw_predictions: Float64Array,
        get_round_leaves: RoundLeafGetter,
        label_coefficients: Float64Array,
        prediction_coefficients: Float64Array,
    ) -> None:
        """Fill `label_coefficients` and `prediction_coefficients` in place.

        The weighted negative gradient then equals
        `label_coefficients * (y - baseline prediction)
        - prediction_coefficients * (raw_predictions - baseline)`.
        """
        self.compute_gradient_hessian(
            targets.y, raw_predictions, label_coefficients, prediction_coefficients
        )
        irls_weights = self.compute_irls_weights(targets.y, raw_predictions)
        link_slopes = self.link.compute_secant_slopes(targets.baseline, raw_predictions)
        # A prediction coefficient above the hessian would amplify errors from round to round.
        for output_index, baseline in enumerate(targets.baseline[:, 0].tolist()):
            kernels.linearize_irls_gradients(
                raw_predictions[output_index],
                baseline,
                targets.label_scales[output_index],
                targets.weights,
                irls_weights[output_index],
                link_slopes[output_index],
                label_coefficients[output_index],
                prediction_coefficients[output_index],
            )


def scale_coefficients(
    targets: CenteredTargets,
    raw_predictions: Float64Array,
    negative_gradients: Float64Array,
    prediction_coefficients: Float64Array,
) -> None:
    """Convert `negative_gradients` to label coefficients in place.

    Both `negative_gradients` and `prediction_coefficients` are multiplied by `targets.weights`.
    """
    for output_index, baseline in enumerate(targets.baseline[:, 0].tolist()):
        kernels.scale_coefficients(
            raw_predictions[output_index],
            baseline,
            targets.label_scales[output_index],
            targets.weights,
            negative_gradients[output_index],
            prediction_coefficients[output_index],
        )


class SquaredErrorLoss(BaseLoss):
    has_constant_weights = True

    def compute_gradient_hessian(
        self,
        y: Float64Array,
        raw_predictions: Float64Array,
        negative_gradients: Float64Array,
        hessians: Float64Array,
    ) -> None:
        np.subtract(y, raw_predictions, out=negative_gradients)
        hessians.fill(1)

    def compute_negative_gradient(
        self, y: Float64Array, raw_predictions: Float64Array
    ) -> Float64Array:
        return 2 * (y - raw_predictions)

    def compute_losses(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        return np.square(y - raw_predictions)


@dataclass(frozen=True)
class PinballLoss(BaseLoss):
    """Pinball loss, or absolute error if `quantile` is None. Leaf values are order statistics."""

    quantile: float | None = None
    has_constant_weights = True

    def compute_gradient_hessian(
        self,
        y: Float64Array,
        raw_predictions: Float64Array,
        negative_gradients: Float64Array,
        hessians: Float64Array,
    ) -> None:
        np.sign(y - raw_predictions, out=negative_gradients)
        if self.quantile is not None:
            negative_gradients[:] = negative_gradients / 2 + (self.quantile - 0.5)
        hessians.fill(1)


def _compute_log_losses(y: Float64Array, probabilities: Float64Array) -> Float64Array:
    """Return `-y * log(probabilities)`, clipped at epsilon as in scikit-learn's `log_loss`."""
    return np.asarray(-y * np.log(np.maximum(probabilities, FLOAT64_EPSILON)))


@dataclass(frozen=True)
class BinomialLoss(BaseLoss):
    link: LogitLink = field(default_factory=LogitLink)

    def compute_gradient_hessian(
        self,
        y: Float64Array,
        raw_predictions: Float64Array,
        negative_gradients: Float64Array,
        hessians: Float64Array,
    ) -> None:
        for output_index in range(len(y)):
            kernels.compute_logistic_gradients(
                raw_predictions[output_index],
                y[output_index],
                self.link.slope,
                negative_gradients[output_index],
                hessians[output_index],
            )

    def compute_losses(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        positive_proba, negative_proba = (
            self.link.apply_inverse_link(sign * raw_predictions) for sign in (1, -1)
        )
        return _compute_log_losses(y, positive_proba) + _compute_log_losses(1 - y, negative_proba)

    def linearize_gradient(
        self,
        targets: CenteredTargets,
        raw_predictions: Float64Array,
        get_round_leaves: RoundLeafGetter,
        label_coefficients: Float64Array,
        prediction_coefficients: Float64Array,
    ) -> None:
        self.compute_gradient_hessian(
            targets.y, raw_predictions, label_coefficients, prediction_coefficients
        )
        # Only fractional labels, not 0/1 class labels, can be near the baseline prediction.
        if len(near_baseline_indices := targets.near_baseline_indices):
            secant_slopes = self.link.compute_secant_slopes(
                targets.baseline, raw_predictions[:, near_baseline_indices]
            )
            np.put(prediction_coefficients, near_baseline_indices, self.link.slope * secant_slopes)
        scale_coefficients(targets, raw_predictions, label_coefficients, prediction_coefficients)
        np.put(
            label_coefficients,
            near_baseline_indices,
            self.link.slope * targets.weights.take(near_baseline_indices),
        )


@dataclass(frozen=True)
class MultinomialLoss(BinomialLoss):
    """Log loss over three classes or more."""

    link: LogitLink = field(default_factory=MultinomialLogitLink)

    def compute_gradient_hessian(
        self,
        y: Float64Array,
        raw_predictions: Float64Array,
        negative_gradients: Float64Array,
        hessians: Float64Array,
    ) -> None:
        kernels.compute_softmax_gradients(raw_predictions, y, negative_gradients, hessians)

    def compute_losses(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        return _compute_log_losses(y, self.link.apply_inverse_link(raw_predictions))


@dataclass(frozen=True)
class AbsoluteResidualHessianLoss(BaseLoss):
    """A multiclass `loss` whose Newton steps use the hessian |p - y|."""

    loss: BaseLoss
    link = MultinomialLogitLink()

    def compute_gradient_hessian(
        self,
        y: Float64Array,
        raw_predictions: Float64Array,
        negative_gradients: Float64Array,
        hessians: Float64Array,
    ) -> None:
        self.loss.compute_gradient_hessian(y, raw_predictions, negative_gradients, hessians)
        np.abs(negative_gradients, out=hessians)

    def compute_losses(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        return self.loss.compute_losses(y, raw_predictions)

    def linearize_gradient(
        self,
        targets: CenteredTargets,
        raw_predictions: Float64Array,
        get_round_leaves: RoundLeafGetter,
        label_coefficients: Float64Array,
        prediction_coefficients: Float64Array,
    ) -> None:
        # The prediction coefficient p(1 - p) never exceeds |p - y|, so the recurrence is stable.
        self.loss.linearize_gradient(
            targets, raw_predictions, get_round_leaves, label_coefficients, prediction_coefficients
        )


class ExponentialLoss(BaseLoss):
    link = LogitLink(2.0)

    def compute_gradient_hessian(
        self,
        y: Float64Array,
        raw_predictions: Float64Array,
        negative_gradients: Float64Array,
        hessians: Float64Array,
    ) -> None:
        hessians[:] = compute_exp((1 - 2 * y) * raw_predictions)
        np.multiply(2 * y - 1, hessians, out=negative_gradients)

    def compute_losses(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        return compute_exp((1 - 2 * y) * raw_predictions)

    def compute_irls_weights(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        return compute_exp(raw_predictions) + compute_exp(-raw_predictions)


@dataclass(frozen=True)
class TweedieLoss(BaseLoss):
    """Tweedie loss: Poisson at power=1, Gamma at power=2. `hessian_scale` scales the hessian."""

    power: float
    hessian_scale: float = 1.0
    # c in the hessian c·y·μ^(1 - power) + (1 - c)·μ^(2 - power). None is the exact c = power - 1.
    label_coefficient: float | None = None
    link = LogLink()

    @property
    def hessian_factors(self) -> tuple[float, float]:
        """The hessian's coefficients of y·μ^(1 - power) and of μ^(2 - power)."""
        coefficient = self.power - 1 if self.label_coefficient is None else self.label_coefficient
        return self.hessian_scale * coefficient, self.hessian_scale * (1 - coefficient)

    def compute_gradient_hessian(
        self,
        y: Float64Array,
        raw_predictions: Float64Array,
        negative_gradients: Float64Array,
        hessians: Float64Array,
    ) -> None:
        kernels.compute_tweedie_gradients(
            raw_predictions[0],
            y[0],
            self.power,
            *self.hessian_factors,
            negative_gradients[0],
            hessians[0],
        )

    def compute_losses(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        """Return half the deviance: the integral of (t - y) / t^power from y to the prediction."""
        means = compute_exp(raw_predictions)

        def integrate_power(lower_limit: Float64Array, exponent: float) -> Float64Array:
            return np.asarray(
                special.boxcox(means, exponent) - special.boxcox(lower_limit, exponent)
            )

        label_term = y * integrate_power(np.where(y == 0, means, y), 1 - self.power)
        return integrate_power(y, 2 - self.power) - label_term

    def compute_irls_weights(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        return (
            super().compute_irls_weights(y, raw_predictions)
            if self.power == 1
            else compute_exp((1 - self.power) * raw_predictions)
        )


@dataclass(frozen=True)
class HuberLoss(BaseLoss):
    """Huber loss. `outlier_hessian` is the library's hessian for residuals beyond `delta`."""

    delta: float
    outlier_hessian: float = 1.0

    def compute_gradient_hessian(
        self,
        y: Float64Array,
        raw_predictions: Float64Array,
        negative_gradients: Float64Array,
        hessians: Float64Array,
    ) -> None:
        np.clip(y - raw_predictions, -self.delta, self.delta, out=negative_gradients)
        hessians[:] = np.where(np.abs(y - raw_predictions) < self.delta, 1, self.outlier_hessian)

    def compute_losses(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        clipped_residuals = self.compute_negative_gradient(y, raw_predictions)
        return clipped_residuals * (y - raw_predictions - clipped_residuals / 2)

    def compute_irls_weights(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        absolute_residuals = np.abs(y - raw_predictions)
        return np.divide(
            self.delta,
            absolute_residuals,
            out=np.ones(y.shape),
            where=absolute_residuals > self.delta,
        )


class ReweightedLoss(BaseLoss):
    """A robust loss whose hessian is its IRLS weight to the power `hessian_exponent`."""

    hessian_exponent = 1

    def compute_gradient_hessian(
        self,
        y: Float64Array,
        raw_predictions: Float64Array,
        negative_gradients: Float64Array,
        hessians: Float64Array,
    ) -> None:
        irls_weights = self.compute_irls_weights(y, raw_predictions)
        np.multiply(y - raw_predictions, irls_weights, out=negative_gradients)
        np.power(irls_weights, self.hessian_exponent, out=hessians)


@dataclass(frozen=True)
class PseudoHuberLoss(ReweightedLoss):
    delta: float
    hessian_exponent = 3

    def compute_losses(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        irls_weights = self.compute_irls_weights(y, raw_predictions)
        return np.square(y - raw_predictions) * irls_weights / (1 + irls_weights)

    def compute_irls_weights(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        smoothed_norms = np.sqrt(self.delta**2 + (y - raw_predictions) ** 2)
        return np.divide(self.delta, smoothed_norms, out=np.ones(y.shape), where=smoothed_norms > 0)


class MajorizedPseudoHuberLoss(PseudoHuberLoss):
    """Pseudo-Huber loss with the hessian of its quadratic upper bound."""

    hessian_exponent = 1


class SmoothedAbsoluteErrorLoss(MajorizedPseudoHuberLoss):
    """The absolute error of XGBoost >= 3.4, with `delta` recomputed from each round's residuals."""

    def specialize_for_round(
        self, y: Float64Array, raw_predictions: Float64Array, weights: Float64Array
    ) -> BaseLoss:
        mean_sqrt_residual = np.average(np.sqrt(np.abs(y - raw_predictions)[0]), weights=weights)
        return SmoothedAbsoluteErrorLoss(float(mean_sqrt_residual) ** 2)


@dataclass(frozen=True)
class FairLoss(ReweightedLoss):
    scale: float
    hessian_exponent = 2

    def compute_losses(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        scaled_residuals = np.abs(y - raw_predictions) / self.scale
        return np.asarray(self.scale**2 * (scaled_residuals - np.log1p(scaled_residuals)))

    def compute_irls_weights(self, y: Float64Array, raw_predictions: Float64Array) -> Float64Array:
        return self.scale / (np.abs(y - raw_predictions) + self.scale)
