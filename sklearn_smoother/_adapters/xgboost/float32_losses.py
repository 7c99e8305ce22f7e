"""Log loss with XGBoost's float32 probabilities, for leaf values that depend on that rounding.

For a probability p within 6e-8 of 1, 1 - p has no significant digits in float32. With a small
reg_lambda or large sample weights, a leaf of such rows differs greatly from its exact value.
"""

import numpy as np

from ..._core.boosting.losses import (
    AbsoluteResidualHessianLoss,
    BaseLoss,
    BinomialLoss,
    MultinomialLoss,
)
from ..._native.layout import Array, Float64Array

_MIN_HESSIAN = 1e-16
_MAX_EXPONENT = 88.7


def _compute_exp_float32(exponents: Array) -> Array:
    """Return exp(exponents) correctly rounded to float32, which nearly always equals C's expf."""
    exponentials: Array = np.exp(exponents, dtype=np.float64).astype(np.float32)
    return exponentials


class _Float32BinomialLoss(BinomialLoss):
    def compute_gradient_hessian(
        self,
        y: Float64Array,
        raw_predictions: Float64Array,
        negative_gradients: Float64Array,
        hessians: Float64Array,
    ) -> None:
        probabilities = 1 / (
            1 + _compute_exp_float32(np.minimum(-raw_predictions.astype(np.float32), _MAX_EXPONENT))
        )
        np.subtract(y, probabilities, out=negative_gradients)
        np.maximum(probabilities * (1 - probabilities), _MIN_HESSIAN, out=hessians)


class _Float32MultinomialLoss(MultinomialLoss):
    def compute_gradient_hessian(
        self,
        y: Float64Array,
        raw_predictions: Float64Array,
        negative_gradients: Float64Array,
        hessians: Float64Array,
    ) -> None:
        raw_float32 = raw_predictions.astype(np.float32)
        exponentials = _compute_exp_float32(raw_float32 - raw_float32.max(axis=0))
        probabilities = exponentials / exponentials.sum(axis=0, dtype=np.float64).astype(np.float32)
        np.subtract(y, probabilities, out=negative_gradients)
        np.multiply(probabilities, 1 - probabilities, out=hessians)


def make_float32_loss(loss: BaseLoss) -> BaseLoss | None:
    if isinstance(loss, AbsoluteResidualHessianLoss):
        return AbsoluteResidualHessianLoss(_Float32MultinomialLoss())
    if isinstance(loss, MultinomialLoss):
        return _Float32MultinomialLoss()
    return _Float32BinomialLoss() if isinstance(loss, BinomialLoss) else None
