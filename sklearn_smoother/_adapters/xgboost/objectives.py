"""The known gradient and hessian formulas of each XGBoost objective.

A loaded model does not record the XGBoost version that trained it, so its stored hessian sums
select the formula. The version only determines which formula is tried first.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._core.boosting import losses
from ..base import raise_unsupported
from ..boosting.common import raise_unsupported_loss
from .params import XGBoostParams

_DEFAULT_POISSON_MAX_DELTA_STEP = float(np.float32(0.7))


class ObjectiveFormula(NamedTuple):
    loss: losses.BaseLoss
    min_version: tuple[int, int] = (0, 0)
    hessian_factor: float = 1.0
    # If nonzero, overrides the configured max_delta_step.
    max_delta_step: float = 0.0


def _list_tweedie_formulas(power: float) -> list[ObjectiveFormula]:
    return [
        ObjectiveFormula(losses.TweedieLoss(power)),
        ObjectiveFormula(losses.TweedieLoss(power, label_coefficient=power / 3), (3, 5)),
    ]


def _list_poisson_formulas(params: XGBoostParams) -> list[ObjectiveFormula]:
    max_delta_steps = [params.get_float_param("max_delta_step")]
    if "poisson_step" not in params.raw_params and not max_delta_steps[0]:
        # From 3.5, XGBoost discards poisson_regression_param when it loads an older model.
        max_delta_steps.insert(0, _DEFAULT_POISSON_MAX_DELTA_STEP)
    return [
        *(
            ObjectiveFormula(
                losses.TweedieLoss(1, np.exp(max_delta_step)), max_delta_step=max_delta_step
            )
            for max_delta_step in max_delta_steps
        ),
        ObjectiveFormula(losses.TweedieLoss(1, label_coefficient=1 / 3), (3, 5)),
        # Halley's method, in development builds of 3.5 only.
        ObjectiveFormula(losses.TweedieLoss(1, label_coefficient=1 / 2), (3, 5)),
    ]


def _list_multiclass_formulas() -> list[ObjectiveFormula]:
    return [
        ObjectiveFormula(losses.MultinomialLoss(), hessian_factor=2),
        ObjectiveFormula(losses.AbsoluteResidualHessianLoss(losses.MultinomialLoss()), (3, 5)),
    ]


def list_objective_formulas(model: object, params: XGBoostParams) -> list[ObjectiveFormula]:
    """Return the candidate formulas of the model's objective, the most likely first."""
    get_float_param, version = params.get_float_param, tuple(params.version)
    formula_factories: dict[str, Callable[[], list[ObjectiveFormula]]] = {
        "reg:squarederror": lambda: [ObjectiveFormula(losses.SquaredErrorLoss())],
        "reg:absoluteerror": lambda: [
            ObjectiveFormula(losses.PinballLoss()),
            ObjectiveFormula(losses.SmoothedAbsoluteErrorLoss(1), (3, 4)),
        ],
        "reg:pseudohubererror": lambda: [
            ObjectiveFormula(losses.PseudoHuberLoss(get_float_param("huber_slope"))),
            ObjectiveFormula(
                losses.MajorizedPseudoHuberLoss(get_float_param("huber_slope")), (3, 5)
            ),
        ],
        "count:poisson": lambda: _list_poisson_formulas(params),
        "reg:tweedie": lambda: _list_tweedie_formulas(get_float_param("tweedie_variance_power")),
        "reg:gamma": lambda: _list_tweedie_formulas(2),
        "reg:logistic": lambda: [ObjectiveFormula(losses.BinomialLoss())],
        "binary:logistic": lambda: [ObjectiveFormula(losses.BinomialLoss())],
        "multi:softprob": _list_multiclass_formulas,
        "multi:softmax": _list_multiclass_formulas,
    }
    if version < (3, 4):
        formula_factories["reg:quantileerror"] = lambda: [
            ObjectiveFormula(losses.PinballLoss(get_float_param("quantile_alpha")))
        ]
    elif params.objective == "reg:quantileerror":
        raise_unsupported(
            model,
            "from XGBoost 3.4, objective='reg:quantileerror' is smoothed so that a row with a "
            "residual of 0 has a nonzero gradient, and its weight is then unbounded",
            "Fit the quantile with LightGBM, CatBoost, scikit-learn or XGBoost 3.3.",
        )
    if params.objective not in formula_factories:
        raise_unsupported_loss(model, "objective", params.objective, list(formula_factories))
    return sorted(
        formula_factories[params.objective](),
        key=lambda formula: (formula.min_version <= version, formula.min_version),
        reverse=True,
    )
