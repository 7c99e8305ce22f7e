"""Serialize a verified boosted regressor for prediction without its training data."""

from typing import Any, TypedDict

import numpy as np
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor

from .._core.boosting.links import IdentityLink, LogitLink, LogLink
from .._core.boosting.predictor import BoostingPredictor
from .._core.predictors.base import LeafPredictor
from .._core.tree_ensemble import AdditiveTreeOperator
from .._native.layout import Float64Array
from .._utils.dataframes import find_categorical_columns
from .._utils.input_validators import (
    ArrayValidator,
    ChainedValidator,
    InputValidator,
    make_pipeline_validator,
)
from .._utils.parallel import ExecutionContext
from .._utils.targets import TargetTransform, TrainingTargets
from .._utils.training_data import TrainingData
from .base import AdapterResult, copy_model, import_library_adapter
from .meta.transformed_target import _SingleOutputTransform
from .minimal_model import decompose_model, remove_training_data
from .sklearn import hist_gradient_boosting
from .sklearn.trees import SklearnTrees

_LINK_CLASSES = {"identity": IdentityLink, "log": LogLink, "logit": LogitLink}


class StoredBooster(TypedDict):
    steps: list[Any]
    estimator: Any
    # One (transformer, column count, output index) per target transformer, innermost first.
    target_transformers: list[tuple[Any, int, int]]
    categorical_columns: list[int]
    link: str
    start: Float64Array
    # Leaf values by tree, then in the library's leaf order, which every leaf predictor uses.
    values: Float64Array


def serialize_booster(
    model: object, data: TrainingData, output: int | None, operator: AdditiveTreeOperator
) -> StoredBooster:
    components = decompose_model(model, data, output)
    estimator = components.estimator
    if "_training_data" in vars(estimator):
        estimator = copy_model(estimator, {"_training_data"})
    return {
        "steps": remove_training_data(components.steps),
        "estimator": estimator,
        "target_transformers": components.target_transformers,
        "categorical_columns": find_categorical_columns(components.X),
        "link": next(
            name for name, link_class in _LINK_CLASSES.items() if type(operator.link) is link_class
        ),
        "start": operator.baseline,
        "values": operator.stored_leaf_values,
    }


def deserialize_booster(stored_booster: StoredBooster) -> AdapterResult:
    input_validator, leaf_predictor = _build_leaf_predictor(
        stored_booster["estimator"], stored_booster["categorical_columns"]
    )
    if leaf_predictor.n_leaves != len(stored_booster["values"]):
        raise ValueError(
            f"The unpickled model has {leaf_predictor.n_leaves} leaves, but the intervals were "
            f"calibrated with {len(stored_booster['values'])} leaves. Recalibrate with the "
            "installed library version."
        )
    operator = BoostingPredictor(
        leaf_predictor,
        _LINK_CLASSES[stored_booster["link"]](),
        stored_booster["start"],
        stored_booster["values"],
    )
    # The outputs are transformed independently, so the other columns can hold any value.
    forward_transforms, inverse_transforms = (
        [
            _SingleOutputTransform(
                getattr(transformer, method_name), np.full(column_count, 0.5), column_index
            )
            for transformer, column_count, column_index in stored_booster["target_transformers"]
        ]
        for method_name in ("transform", "inverse_transform")
    )
    target_transforms = (
        [
            TargetTransform(
                np.empty(0),
                ChainedValidator(forward_transforms[::-1]),
                ChainedValidator(inverse_transforms),
            )
        ]
        if inverse_transforms
        else None
    )
    labels = TrainingTargets(np.empty((0, 1)), None, target_transforms)
    return AdapterResult(
        operator,
        ChainedValidator([make_pipeline_validator(stored_booster["steps"]), input_validator]),
        labels,
    )


def _build_leaf_predictor(
    model: Any, categorical_indices: list[int]
) -> tuple[InputValidator, LeafPredictor]:
    if isinstance(model, GradientBoostingRegressor):
        leaf_predictor = SklearnTrees(model, model.estimators_.ravel()).build_leaf_predictor(
            ExecutionContext()
        )
        return ArrayValidator(model, np.float32, allow_nan=False), leaf_predictor
    if isinstance(model, HistGradientBoostingRegressor):
        return hist_gradient_boosting.build_leaf_predictor(model)
    adapter = import_library_adapter(model)
    # Only XGBoost's input validator depends on the dtypes of the training data.
    extra_args = [categorical_indices] if adapter.__name__.endswith("xgboost") else []
    result: tuple[InputValidator, LeafPredictor] = adapter.build_leaf_predictor(model, *extra_args)
    return result
