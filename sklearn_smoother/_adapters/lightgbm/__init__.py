"""Adapter for LightGBM's Booster and its scikit-learn wrappers."""

from collections.abc import Hashable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import lightgbm
import numpy as np
from scipy import sparse
from sklearn.utils.class_weight import compute_sample_weight

from ..._core.boosting import losses
from ..._core.composite import WeightedSumOperator
from ..._core.predictors.base import LeafPredictor
from ..._native.layout import Array, Float64Array
from ..._utils.dataframes import convert_to_float64, find_categorical_columns, is_pandas_frame
from ..._utils.diagnosis import Cause, LeafMismatch
from ..._utils.parallel import ExecutionContext
from ..._utils.training_data import TrainingData
from ..._utils.types import Matrix
from ..base import AdapterResult, PerMemberValidator, raise_unsupported
from ..boosting.common import (
    encode_booster_targets,
    infer_booster_classes,
    make_not_fitted_error,
    validate_training_data,
    verify_candidates,
)
from ..boosting.model_spec import FLOAT32_RELATIVE_TOLERANCE, BoosterSpec, BoosterTrainingData
from ..causes import (
    list_continuation_causes,
    list_offset_causes,
    list_parameter_causes,
    make_leaf_assignment_cause,
)
from ..columns import FeatureNameValidator, make_column_dtype_error
from .bagging import list_bagging_mask_factories, parse_class_fractions
from .model_text import TEXT_ROUNDING_ERROR, ModelText
from .params import (
    check_supported_params,
    compute_class_weights,
    finalize_boosting_spec,
    finalize_forest_spec,
    iter_baseline_candidates,
    make_leaf_estimator,
    parse_lightgbm_loss,
)


def snapshot_model(model: object) -> Any:
    if isinstance(model, lightgbm.Booster):
        # Booster.__copy__ drops best_iteration and params.
        state = model.__getstate__()
        state["params"] = {key: value for key, value in model.params.items() if not callable(value)}
        model_copy: Any = object.__new__(type(model))
        model_copy.__setstate__(state)
        return model_copy
    model_copy = copy(model)
    for name, value in vars(model).items():
        if isinstance(value, dict | list) and not name.startswith("_evals"):
            setattr(model_copy, name, copy(value))
    if isinstance(model, lightgbm.LGBMModel) and model._Booster is not None:
        model_copy._Booster = snapshot_model(model._Booster)
    return model_copy


def _normalize_feature_name(column_label: Hashable) -> str:
    return str(column_label).replace(" ", "_")


@dataclass(frozen=True)
class _LightGBMValidator:
    """Converts dense input to the floating-point values that LightGBM predicts on."""

    feature_name_validator: FeatureNameValidator
    # The categories that each pandas categorical column had in fit.
    categories: list[list[Hashable]] | None
    # Target dtype for object arrays, which the wrapper's input validation converts to float64.
    object_dtype: type

    def __call__(self, X: Any) -> Matrix:
        X = self.feature_name_validator(X)
        if is_pandas_frame(X):
            return self._encode_dataframe(X)
        if sparse.issparse(X):
            return X
        if not isinstance(X, np.ndarray):
            # LightGBM aborts the process on a Polars column that is not numeric or boolean.
            return convert_to_float64(X)
        if X.dtype in (np.float32, np.float64):
            return X
        return X.astype(self.object_dtype if X.dtype == object else np.float32)

    def _encode_dataframe(self, frame: Any) -> Array:
        categorical_indices = find_categorical_columns(frame)
        if self.categories is not None and len(categorical_indices) != len(self.categories):
            raise ValueError(
                f"X has {len(categorical_indices)} categorical columns, but fit had "
                f"{len(self.categories)}. Use the column dtypes that were passed to fit."
            )
        numeric_dtypes = []
        for column_index, dtype in enumerate(frame.dtypes):
            if dtype.kind in "fiub":
                numeric_dtypes.append(dtype)
            elif dtype.name != "category":
                raise make_column_dtype_error(frame.iloc[:, column_index])
        dtype = np.result_type(np.float32, *(dtype.type for dtype in numeric_dtypes))
        if not categorical_indices:
            return cast(Array, frame.to_numpy(dtype=dtype, na_value=np.nan))
        X_encoded = np.empty(frame.shape, dtype=dtype, order="F")
        for column_index, (_, column) in enumerate(frame.items()):
            if column.dtype.name != "category":
                X_encoded[:, column_index] = column.to_numpy(dtype=dtype, na_value=np.nan)
                continue
            fitted_codes = self._find_fitted_codes(
                column.array.categories, categorical_indices.index(column_index)
            )
            # The last entry is for the code -1, which pandas assigns to missing values.
            code_table = np.append(fitted_codes, -1)
            X_encoded[:, column_index] = np.where(code_table < 0, np.nan, code_table).take(
                column.array.codes
            )
        return X_encoded

    def _find_fitted_codes(self, categories: Any, categorical_index: int) -> Array:
        """Return the code that each of `categories` had in fit, or -1."""
        # LightGBM first compares the lists, in which True equals 1, unlike in a pandas Index.
        if self.categories is None or categories.tolist() == self.categories[categorical_index]:
            return np.arange(len(categories))
        return cast(Array, self._category_indexes[categorical_index].get_indexer_for(categories))

    @cached_property
    def _category_indexes(self) -> list[Any]:
        import pandas as pd

        return [pd.CategoricalDtype(names).categories for names in self.categories or ()]


def _build_input_validator(model: object, booster: Any) -> _LightGBMValidator:
    feature_names = booster.feature_name()
    has_default_names = feature_names == [f"Column_{index}" for index in range(len(feature_names))]
    feature_name_validator = FeatureNameValidator(
        len(feature_names), None if has_default_names else feature_names, _normalize_feature_name
    )
    dtype = np.float32 if model is booster else np.float64
    return _LightGBMValidator(feature_name_validator, booster.pandas_categorical, dtype)


def build_leaf_predictor(model: Any) -> tuple[_LightGBMValidator, LeafPredictor]:
    """Return the input validator and leaf predictor of a verified model, without training data."""
    booster = getattr(model, "_Booster", model)
    return _build_input_validator(model, booster), ModelText(booster).build_leaf_predictor()


def _infer_classes(
    model: object, objective: str, loss: losses.BaseLoss, n_outputs: int, data: TrainingData
) -> Array | None:
    if isinstance(model, lightgbm.LGBMClassifier):
        return np.asarray(model.classes_)
    if isinstance(model, lightgbm.LGBMRegressor) and n_outputs == 1:
        return None
    if objective == "binary" and data.y is not None:
        unique_labels = np.unique(np.asarray(data.y))
        if (
            unique_labels.dtype.kind in "fiu"
            and len(unique_labels) == 2
            and unique_labels[0] <= 0 < unique_labels[1]
        ):
            return unique_labels
    return infer_booster_classes(loss, n_outputs, data)


def _list_mismatch_causes(
    model: object,
    model_text: ModelText,
    loss: losses.BaseLoss,
    baseline: Float64Array,
    mismatch: LeafMismatch | None,
) -> Iterator[Cause]:
    # LightGBM resets the first tree's shrinkage to 1 when it adds a nonzero baseline to that tree.
    # With init_score it adds no baseline, so the shrinkage indicates whether init_score was used.
    can_detect_init_score = (
        model_text.is_enabled("boost_from_average")
        and not model_text.is_forest
        and model_text.is_split[0]
    )
    can_detect_init_score = (
        can_detect_init_score and model_text.get_float_param("learning_rate") != 1
    )
    if not (can_detect_init_score and model_text.parse_field("shrinkage")[0] == 1):
        is_likely = bool(can_detect_init_score and abs(baseline[0]) > 1e-12)
        yield from list_offset_causes("init_score", loss, mismatch, is_likely=is_likely)
    round_count = len(model_text.leaf_counts) // int(model_text.header["num_tree_per_iteration"])
    max_rounds = int(model_text.params["num_iterations"])
    yield from list_continuation_causes("init_model", mismatch, round_count, max_rounds)
    if isinstance(model, lightgbm.Booster) and not (mismatch and mismatch.is_late):
        # refit sets refit_decay_rate, but a loaded Booster lists every parameter, including that.
        has_refit_parameter, is_loaded = (
            name in model.params for name in ("refit_decay_rate", "bin_construct_sample_cnt")
        )
        if has_refit_parameter or not model.params:
            cause = Cause(
                "Booster.refit updated the leaf values on other data",
                "pass the Booster from before refit, or train a new Booster on the new data",
            )
            yield (
                cause.mark_as_likely()
                if has_refit_parameter and not is_loaded
                else cause.mark_as_unlikely()
            )
    yield from list_parameter_causes(mismatch)
    if mismatch is not None and mismatch.may_be_misassigned:
        if model_text.params.get("forcedsplits_filename"):
            yield make_leaf_assignment_cause("forced splits", "without forcedsplits_filename")
        elif model_text.is_enabled("enable_bundle"):
            yield make_leaf_assignment_cause("feature bundling", "with enable_bundle=False")


def adapt_model(model: object, data: TrainingData, context: ExecutionContext) -> AdapterResult:
    if not isinstance(model, lightgbm.LGBMModel | lightgbm.Booster):
        raise_unsupported(
            model,
            "model is not a single lightgbm.Booster or lightgbm.LGBMModel",
            "Pass one of its boosters, with the training rows of that fold.",
        )
    booster = model if isinstance(model, lightgbm.Booster) else model._Booster
    if booster is None:
        raise make_not_fitted_error(model)
    model_text = ModelText(booster)
    model_text.check_training_version(model)
    objective, loss = parse_lightgbm_loss(model, model_text)
    check_supported_params(model, model_text)
    model_text.check_known_structure(model)

    input_validator = _build_input_validator(model, booster)
    n_outputs = int(model_text.header["num_tree_per_iteration"])
    classes = _infer_classes(model, objective, loss, n_outputs, data)
    X_train, labels, sample_weight = validate_training_data(model, input_validator, data, classes)
    y = encode_booster_targets(labels, n_outputs, np.float32)
    if objective == "binary" and not np.isin(y, (0, 1)).all():
        raise_unsupported(
            model,
            "objective='binary' thresholds every label to 0 or 1, but y_train contains "
            f"{y[~np.isin(y, (0, 1))][0]:g}",
            "Pass y_train > 0.",
        )
    if getattr(model, "class_weight", None) is not None:
        y_original = labels.values[:, 0] if classes is None else classes[labels.values[:, 0]]
        class_weights = compute_sample_weight(model.class_weight, y_original)
        sample_weight = class_weights if sample_weight is None else sample_weight * class_weights
    sample_weight = None if sample_weight is None else sample_weight.astype(np.float32)
    weights = np.ones(y.shape[1]) if sample_weight is None else sample_weight.astype(np.float64)
    class_weights = compute_class_weights(model, model_text, objective, y)
    training_data = BoosterTrainingData(
        X_train, y, weights * class_weights, np.ones(len(weights)), classes is not None
    )

    leaf_estimator = make_leaf_estimator(model_text, objective, loss, y, sample_weight)
    # These parameters affect every gradient, and the model text rounds them to six digits.
    defaults = {
        "scale_pos_weight": 1,
        "sigmoid": 1,
        "tweedie_variance_power": 1.5,
        "alpha": 0.9,
        "fair_c": 1,
        "poisson_max_delta_step": 0.7,
        "lambda_l1": 0,
    }
    has_nondefault_params = any(
        model_text.get_float_param(name) not in (0, default_value)
        for name, default_value in defaults.items()
    )
    base_spec = BoosterSpec(
        leaf_predictor=model_text.build_leaf_predictor(),
        loss=loss,
        leaf_estimator=leaf_estimator,
        leaf_values=model_text.parse_field("leaf_value"),
        baseline=np.zeros(n_outputs),
        verify_baseline=True,
        leaf_counts=model_text.parse_leaf_statistic("leaf_count"),
        # For mape, whether leaf_weight includes sample_weight depends on the LightGBM version.
        leaf_weights=None
        if objective == "mape"
        else model_text.parse_leaf_statistic("leaf_weight"),
        leaf_weights_are_hessians=True,
        hessian_factor=n_outputs / (n_outputs - 1) if objective == "multiclass" else 1,
        mask_generator_factories=list_bagging_mask_factories(model_text, objective, y),
        sampling_parameter="bagging_fraction",
        labels_select_rows=bool(parse_class_fractions(model_text, objective)),
        gradient_rtol=FLOAT32_RELATIVE_TOLERANCE + 4 * TEXT_ROUNDING_ERROR * has_nondefault_params,
        leaf_value_rtol=FLOAT32_RELATIVE_TOLERANCE + 3 * TEXT_ROUNDING_ERROR,
    )
    finalize_spec = (
        finalize_forest_spec
        if model_text.is_forest and len(model_text.leaf_counts)
        else finalize_boosting_spec
    )
    candidate_specs = []
    for baseline, baseline_weights in iter_baseline_candidates(leaf_estimator, loss, y, weights):
        list_causes = partial(_list_mismatch_causes, model, model_text, loss, baseline)
        candidate_spec = replace(
            base_spec, baseline=baseline, baseline_weights=baseline_weights, list_causes=list_causes
        )
        candidate_specs.append(finalize_spec(model, model_text, candidate_spec))
    boosting_operator = verify_candidates(model, candidate_specs, training_data, context)
    if (
        model_text.is_forest
        and model_text.is_enabled("boost_from_average")
        and not model_text.is_split.all()
    ):
        # Unsplit trees omit the baseline but count in the average, so scale by the split fraction.
        return AdapterResult(
            WeightedSumOperator([boosting_operator], np.array([model_text.is_split.mean()])),
            PerMemberValidator([input_validator]),
            labels,
        )
    return AdapterResult(boosting_operator, input_validator, labels)
