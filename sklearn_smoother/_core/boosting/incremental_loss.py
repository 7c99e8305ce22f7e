"""The state from which `_native/incremental_loss.pxd` computes working weights inside a pass."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._native.layout import Float64Array
from .links import compute_exp
from .losses import BaseLoss, BinomialLoss, CenteredTargets, TweedieLoss

# exp overflows or underflows for arguments of a magnitude slightly above this.
_MAX_EXPONENT = 700


class IncrementalLoss(NamedTuple):
    is_tweedie: bool
    # With raw predictions F, row 0 is F - baseline. Log loss adds exp(-slope * F). Tweedie loss
    # adds exp(F - baseline) and exp((1 - power) * F).
    row_states: Float64Array
    # For each bucket, the term or the factor that its tree applies to each state.
    bucket_steps: Float64Array
    # The link's slope, or the Tweedie hessian's two factors and exp(baseline).
    parameters: Float64Array
    targets: CenteredTargets


def make_incremental_loss(
    loss: BaseLoss,
    targets: CenteredTargets,
    get_raw_predictions: Callable[[], Float64Array],
    bucket_values: Float64Array,
    max_abs_prediction: float,
) -> IncrementalLoss | None:
    """Return the state at the start of a pass that adds `bucket_values` to the raw predictions.

    Return None for another loss, or if an exponential could overflow at `max_abs_prediction`.
    """
    baseline = float(targets.baseline[0, 0])
    if type(loss) is BinomialLoss and not len(targets.near_baseline_indices):
        rates, origins, parameters = [-loss.link.slope], [0.0], [loss.link.slope]
    elif type(loss) is TweedieLoss:
        rates, origins = [1, 1 - loss.power], [baseline, 0]
        parameters = [*loss.hessian_factors, float(np.exp(baseline))]
    else:
        return None
    if np.abs(rates).sum() * max_abs_prediction > _MAX_EXPONENT:
        return None
    raw_predictions = get_raw_predictions()
    exponentials = compute_exp(np.c_[rates] * (raw_predictions - np.c_[origins]))
    bucket_steps = np.zeros((len(bucket_values), 2 * len(rates)))
    bucket_steps[:, 0] = bucket_values
    bucket_steps[:, 1 : 1 + len(rates)] = compute_exp(np.outer(bucket_values, rates))
    return IncrementalLoss(
        type(loss) is TweedieLoss,
        np.vstack([raw_predictions - baseline, exponentials]),
        bucket_steps,
        np.array(parameters, dtype=np.float64),
        targets,
    )
