"""Numerical constants and helpers that several layers share."""

import numpy as np

from .._native.layout import Float64Array

FLOAT64_EPSILON = float(np.finfo(np.float64).eps)
# `apply_soft_clip` is the identity up to this fraction of a limit.
_LINEAR_FRACTION = 0.9


def apply_soft_clip(
    values: Float64Array, lower: Float64Array | float, upper: Float64Array | float
) -> Float64Array:
    """Bound `values` by `lower <= 0 <= upper`, and preserve their order. A NaN limit is ignored.

    The tails are hyperbolas, because an exponential tail would round to the limit and create ties.
    """
    limits = np.where(values < 0, np.negative(lower), upper)
    with np.errstate(divide="ignore", invalid="ignore"):
        tail_widths = (1 - _LINEAR_FRACTION) * limits
        excess = np.abs(values) - _LINEAR_FRACTION * limits
        tail_values = np.copysign(limits - tail_widths / (1 + excess / tail_widths), values)
    return np.where(excess > 0, tail_values, values)
