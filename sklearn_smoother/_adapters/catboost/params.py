"""Parse the training parameters of a CatBoost model, and reject unsupported options."""

import json
from dataclasses import dataclass
from typing import Any

from ..._core.boosting.losses import (
    BaseLoss,
    BinomialLoss,
    HuberLoss,
    MultinomialLoss,
    PinballLoss,
    SquaredErrorLoss,
    TweedieLoss,
)
from ..base import raise_unsupported
from ..boosting.common import check_unsupported_options, raise_unsupported_loss


@dataclass(frozen=True)
class CatBoostParams:
    # The result of `get_all_params`, and the nested "params" entry of the model's metadata.
    flat_params: dict[str, Any]
    nested_params: dict[str, Any]

    @property
    def loss_name(self) -> str:
        return str(self.nested_params["loss_function"]["type"])

    def get_loss_param(self, name: str, default: float = 0.0) -> float:
        return float(self.nested_params["loss_function"]["params"].get(name, default))

    @property
    def losses_by_name(self) -> dict[str, BaseLoss]:
        return {
            "RMSE": SquaredErrorLoss(),
            "MAE": PinballLoss(),
            "Quantile": PinballLoss(self.get_loss_param("alpha", 0.5)),
            "Huber": HuberLoss(self.get_loss_param("delta"), outlier_hessian=0),
            "Poisson": TweedieLoss(1),
            "Tweedie": TweedieLoss(self.get_loss_param("variance_power")),
            "Logloss": BinomialLoss(),
            "CrossEntropy": BinomialLoss(),
            "MultiClass": MultinomialLoss(),
            "MultiClassOneVsAll": BinomialLoss(),
        }

    @property
    def n_leaf_iterations(self) -> int:
        return int(self.flat_params["leaf_estimation_iterations"])

    @property
    def uses_backtracking(self) -> bool:
        return (
            self.n_leaf_iterations > 1
            and self.flat_params.get("leaf_estimation_backtracking") != "No"
        )


def parse_params(model: Any) -> CatBoostParams:
    metadata = model.get_metadata()
    flat_params = model.get_all_params() if "params" in metadata else {}
    if not {"loss_function", "learning_rate", "l2_leaf_reg"} <= flat_params.keys():
        raise_unsupported(
            model,
            "it records no training parameters (loss_function, learning_rate and l2_leaf_reg are "
            "required), as after sum_models",
            "Pass the model that fit returned, or one loaded from the 'cbm' or 'json' format.",
        )
    params = CatBoostParams(flat_params, json.loads(metadata["params"]))
    if params.loss_name not in params.losses_by_name:
        raise_unsupported_loss(
            model, "loss_function", flat_params["loss_function"], list(params.losses_by_name)
        )
    if flat_params.get("target_border") is not None:
        raise_unsupported(
            model,
            f"with target_border={flat_params['target_border']}, it predicts classes that do not "
            "occur in its labels",
            "Refit without target_border, on the labels y > target_border.",
        )
    constraints = flat_params.get("monotone_constraints") or ()
    check_unsupported_options(
        model,
        {
            "posterior_sampling": flat_params.get("posterior_sampling"),
            "langevin": flat_params.get("langevin"),
            "monotone_constraints": any(
                constraints.values() if isinstance(constraints, dict) else constraints
            )
            and constraints,
            "model_shrink_rate": flat_params.get("model_shrink_rate"),
            "text_features": model.get_text_feature_indices(),
            "embedding_features": model.get_embedding_feature_indices(),
        },
    )
    is_quantile = isinstance(params.losses_by_name[params.loss_name], PinballLoss)
    if is_quantile and flat_params["leaf_estimation_method"] != "Exact":
        raise_unsupported(
            model,
            f"with loss_function={params.loss_name!r} and "
            f"leaf_estimation_method={flat_params['leaf_estimation_method']!r}, its leaf values "
            "are sums of residual signs, not quantiles",
            "Refit with leaf_estimation_method='Exact'.",
        )
    if flat_params.get("eval_fraction"):
        raise_unsupported(
            model,
            f"the validation split of eval_fraction={flat_params['eval_fraction']:g} cannot be "
            "reproduced",
            "Refit with an eval_set instead of eval_fraction.",
        )
    if model.get_scale_and_bias()[0] != 1:
        raise_unsupported(
            model,
            f"set_scale_and_bias changed its scale to {model.get_scale_and_bias()[0]} (expected 1)",
            "Restore the scale and bias that fit computed.",
        )
    return params
