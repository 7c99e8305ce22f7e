"""Adapter for XGBoost's Booster and its scikit-learn wrappers."""

import json
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import xgboost

from ..._core.predictors.base import LeafPredictor, compute_offsets
from ..._utils.dataframes import find_categorical_columns
from ..._utils.parallel import ExecutionContext
from ..._utils.training_data import TrainingData
from ..base import AdapterResult, raise_unsupported
from ..boosting.build_operator import build_boosting_operator
from ..boosting.common import (
    check_unsupported_options,
    encode_booster_targets,
    infer_booster_classes,
    make_not_fitted_error,
    validate_training_data,
)
from ..boosting.model_spec import FLOAT32_RELATIVE_TOLERANCE, BoosterSpec, BoosterTrainingData
from ..boosting.newton import NewtonLeafEstimator
from .causes import SAMPLING_PARAMS_REMEDY, list_mismatch_causes
from .float32_losses import make_float32_loss
from .input_validator import XGBoostValidator
from .objectives import ObjectiveFormula, list_objective_formulas
from .param_recovery import recover_leaf_estimator
from .params import (
    CONFIG_ATTRIBUTE,
    XGBoostParams,
    check_supported_params,
    compute_baseline_weights,
    get_booster_config,
    make_leaf_estimator,
    parse_baseline,
)
from .serialization import ModelFile, copy_booster
from .trees import SubsampleMasks, XGBoostNodes


def _get_fitted_booster(model: object) -> Any:
    """Return the fitted Booster of `model`, or None."""
    booster = getattr(model, "_Booster", None) if isinstance(model, xgboost.XGBModel) else model
    try:
        return booster if isinstance(booster, xgboost.Booster) and booster.num_features() else None
    except xgboost.core.XGBoostError:
        return None


def snapshot_model(model: object) -> Any:
    if (booster := _get_fitted_booster(model)) is not None:
        config, booster = get_booster_config(model, booster), copy_booster(booster)
        booster.set_attr(**{CONFIG_ATTRIBUTE: config})
    if not isinstance(model, xgboost.XGBModel):
        is_empty = booster is None and isinstance(model, xgboost.Booster)
        return xgboost.Booster() if is_empty else model if booster is None else booster
    model_copy = copy(model)
    # Only fit uses these attributes, and they are often not picklable.
    model_copy.callbacks = model_copy.eval_metric = None
    if hasattr(model, "kwargs"):
        model_copy.kwargs = copy(model.kwargs)
    if booster is not None:
        model_copy._Booster = booster
    return model_copy


def read_recorded_version(model: object) -> str:
    """Return the XGBoost version in the configuration, which a snapshot keeps across upgrades."""
    if (booster := _get_fitted_booster(model)) is None:
        return ""
    return ".".join(map(str, json.loads(get_booster_config(model, booster))["version"]))


def build_leaf_predictor(
    model: object, categorical_indices: list[int]
) -> tuple[XGBoostValidator, LeafPredictor]:
    """Return the input validator and leaf predictor of a verified model, without training data."""
    booster: Any = _get_fitted_booster(model)
    model_file = ModelFile(model, booster)
    input_validator = XGBoostValidator(model, booster, model_file, categorical_indices)
    return input_validator, XGBoostNodes(model_file).build_leaf_predictor()


def _check_no_unrecorded_sampling(
    model: object, formulas: list[ObjectiveFormula], nodes: XGBoostNodes
) -> None:
    root_hessian_sums = nodes.hessian_sums[nodes.node_starts[:-1]]
    has_constant_hessian = all(formula.loss.has_constant_weights for formula in formulas)
    if (
        has_constant_hessian
        and len(root_hessian_sums)
        and np.ptp(root_hessian_sums) > FLOAT32_RELATIVE_TOLERANCE * root_hessian_sums.max()
    ):
        raise_unsupported(
            model,
            "its trees were fitted on different rows (root hessian sums range from "
            f"{root_hessian_sums.min():.7g} to {root_hessian_sums.max():.7g}), but it records no "
            "subsample below 1, as after load_model, a change of XGBoost version, or training "
            "that continued on other data (xgb_model)",
            f"If the model was loaded, {SAMPLING_PARAMS_REMEDY}. Otherwise, refit all trees on "
            "one data set.",
        )


def adapt_model(model: object, data: TrainingData, context: ExecutionContext) -> AdapterResult:
    if not isinstance(model, xgboost.XGBModel | xgboost.Booster):
        raise_unsupported(
            model,
            "model is not an xgboost.Booster or xgboost.XGBModel",
            "Pass a Booster or an estimator such as XGBRegressor.",
        )
    if (booster := _get_fitted_booster(model)) is None:
        raise make_not_fitted_error(model)
    model_file = ModelFile(model, booster)
    params = XGBoostParams.from_booster(model, booster, model_file.model_params)
    formulas = list_objective_formulas(model, params)
    loss = formulas[0].loss
    check_unsupported_options(
        model, {"dart's rate_drop or one_drop": model_file.dart_weights - {1}}
    )

    round_starts = compute_offsets(model_file.arrays["round_sizes"])
    round_sizes = set(model_file.arrays["round_sizes"].tolist())
    if not round_sizes and not loss.has_constant_weights:
        raise_unsupported(
            model, "it has no trees, expected at least 1", "Refit with at least one boosting round."
        )
    if len(round_sizes) > 1:
        raise_unsupported(
            model,
            "num_parallel_tree changed between rounds (the rounds have between "
            f"{min(round_sizes)} and {max(round_sizes)} trees)",
            "Refit with a constant num_parallel_tree.",
        )
    nodes = XGBoostNodes(model_file)
    check_supported_params(model, params, loss, nodes)
    nodes.check_known_structure(model)

    input_validator = XGBoostValidator(model, booster, model_file, find_categorical_columns(data.X))
    classes = infer_booster_classes(loss, params.n_outputs, data)
    if isinstance(model, xgboost.XGBClassifier):
        classes = np.arange(max(params.n_outputs, 2))
    elif model is not booster and params.n_outputs == 1:
        classes = None
    X_train, labels, sample_weight = validate_training_data(model, input_validator, data, classes)
    y = encode_booster_targets(labels, params.n_outputs, np.float32)
    weights = np.where(
        y[0] == 1, np.float32(params.get_float_param("scale_pos_weight", 1)), np.float32(1)
    )
    if sample_weight is not None:
        weights *= sample_weight.astype(np.float32)
    training_data = BoosterTrainingData(
        X_train, y, weights.astype(np.float64), np.ones(len(weights)), classes is not None
    )

    baseline = parse_baseline(params, loss)
    uses_subsampling = params.get_float_param("subsample") < 1 and bool(round_sizes)
    if not uses_subsampling:
        _check_no_unrecorded_sampling(model, formulas, nodes)
    trees_per_round, n_rounds = max(round_sizes, default=1), len(round_starts) - 1
    mask_factory = partial(
        SubsampleMasks, nodes, params.raw_params, params.version, trees_per_round, len(weights)
    )
    leaf_predictor = nodes.build_leaf_predictor()
    leaf_hessian_sums = nodes.hessian_sums[nodes.is_leaf]

    def build_spec(formula: ObjectiveFormula) -> BoosterSpec:
        is_weighted = sample_weight is not None
        leaf_estimator = make_leaf_estimator(
            params, formula.loss, nodes, is_weighted, formula.max_delta_step
        )
        return BoosterSpec(
            leaf_predictor=leaf_predictor,
            loss=formula.loss,
            leaf_estimator=leaf_estimator,
            leaf_values=nodes.split_conditions[nodes.is_leaf].astype(np.float64),
            baseline=baseline,
            baseline_weights=compute_baseline_weights(
                params, leaf_estimator, baseline, training_data
            ),
            round_starts=round_starts,
            tree_outputs=model_file.arrays["tree_info"],
            leaf_weights=leaf_hessian_sums,
            leaf_weights_are_hessians=True,
            hessian_factor=formula.hessian_factor,
            mask_generator_factories=[mask_factory] if uses_subsampling else [],
            recover_leaf_estimator=partial(recover_leaf_estimator, leaf_estimator, nodes, n_rounds)
            if isinstance(leaf_estimator, NewtonLeafEstimator)
            else None,
            uses_float32=True,
            rounded_loss=make_float32_loss(formula.loss),
            list_causes=partial(
                list_mismatch_causes,
                model,
                params,
                loss,
                training_data,
                leaf_predictor,
                leaf_hessian_sums,
                n_rounds,
            ),
        )

    candidate_specs = map(build_spec, formulas)
    boosting_operator = build_boosting_operator(
        model, next(candidate_specs), training_data, context, alternatives=candidate_specs
    )
    return AdapterResult(boosting_operator, input_validator, labels)
