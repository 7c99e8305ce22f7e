"""The result type of adapters, and the checks that adapters share."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import MethodType
from typing import Any, ClassVar, NoReturn

import numpy as np
from scipy import sparse

from .._core.base import BaseOperator
from .._core.composite import PerMemberInputs
from .._native.layout import Array, Float64Array
from .._utils.diagnosis import TARGET_ENCODER_CAUSE, Cause, format_value_pair
from .._utils.errors import (
    UnsupportedModelError,
    make_mismatch_error,
    make_x_mismatch_error,
    make_y_mismatch_error,
)
from .._utils.input_validators import InputValidator, ValidatedInput
from .._utils.parallel import ExecutionContext
from .._utils.targets import TrainingTargets
from .._utils.training_data import SerializedTrainingData, TrainingData
from .._utils.types import Matrix

# Each library has an adapter module of the same name, which is imported on first use.
_THIRD_PARTY_LIBRARIES = ("xgboost", "lightgbm", "catboost")
_KNOWN_PACKAGES = {"sklearn", "sklearn_smoother", "imblearn", *_THIRD_PARTY_LIBRARIES}
_PREDICTION_METHODS = ("predict", "predict_proba", "_raw_predict", "_validate_X_predict")
_SINGLE_OUTPUT_LAYOUT = TrainingTargets(np.empty((0, 1)))


@dataclass(frozen=True)
class AdapterResult:
    operator: BaseOperator
    # Converts user input to `Query.X`.
    input_validator: InputValidator
    labels: TrainingTargets | None
    # The model's outputs and classes, as targets with zero rows. Used if `labels` is None.
    output_layout: TrainingTargets = _SINGLE_OUTPUT_LAYOUT
    # The `sample_weight` passed to `fit`, before class weights and resampling.
    sample_weight: Array | None = None
    # One result per output, if each output has a separate model.
    output_results: "Sequence[AdapterResult] | None" = None
    # If a Pipeline resamples: for each resampled row, the index of its source row in X_train, or
    # SYNTHETIC_ORIGIN or UNKNOWN_ORIGIN.
    source_row_indices: Array | None = None


AdapterFunction = Callable[[Any, TrainingData, ExecutionContext], AdapterResult]


class TrainingDataMixin:
    """Mixin for this package's estimators, which store their training data."""

    _training_data: SerializedTrainingData
    # The name of the attribute that holds a meta-estimator's fitted inner estimator.
    _inner_attribute: ClassVar[str] = ""
    # Whether `predict` returns the inner estimator's predictions unchanged.
    _delegates_predict: ClassVar[bool] = False


@dataclass(frozen=True)
class PerMemberValidator:
    """Input validator for a composite model, which applies each member's validator to `X`."""

    member_validators: Sequence[InputValidator]

    def __call__(self, X: ValidatedInput) -> PerMemberInputs:
        return PerMemberInputs([input_validator(X) for input_validator in self.member_validators])


def raise_unsupported(model: object, cause: str, remedy: str) -> NoReturn:
    class_name, package_name = type(model).__name__, get_package_name(type(model))
    # Name the package, because a third-party subclass can have the same name as its parent class.
    if package_name not in (*_KNOWN_PACKAGES, "builtins", "__main__"):
        class_name += f" from {package_name}"
    raise UnsupportedModelError(
        f"There is no exact smoother matrix for this {class_name}: {cause}. {remedy}"
    )


def get_package_name(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def copy_model(model: object, excluded: Container[str] = (), /, **attributes: object) -> Any:
    """Copy `model` shallowly, without calling the pickle hooks that `copy.copy` would run."""
    result = object.__new__(type(model))
    vars(result).update(item for item in vars(model).items() if item[0] not in excluded)
    vars(result).update(attributes)
    return result


def import_library_adapter(model: object) -> Any:
    """Return the adapter module for an XGBoost, LightGBM or CatBoost `model`, otherwise None."""
    for cls in type(model).__mro__:
        if get_package_name(cls) in _THIRD_PARTY_LIBRARIES:
            return import_module(f".{get_package_name(cls)}", __package__)
    return None


def _is_inherited_method(model: object, method_name: str) -> bool:
    method = getattr(model, method_name)
    return (
        isinstance(method, MethodType)
        and method.__self__ is model
        and method.__func__ is getattr(type(model), method_name, None)
    )


def check_not_overridden(model: object) -> None:
    mro = type(model).__mro__
    for method_name in _PREDICTION_METHODS:
        cause = f"the model overrides {method_name}, so its predictions cannot be verified"
        # Early stopping with `scoring` stores the class's bound method in the instance `__dict__`,
        # which is not an override.
        if method_name in getattr(model, "__dict__", ()) and not _is_inherited_method(
            model, method_name
        ):
            raise_unsupported(model, cause, f"Remove the override with `del model.{method_name}`.")
        defining_class = next((cls for cls in mro if method_name in vars(cls)), None)
        if defining_class is not None and get_package_name(defining_class) not in _KNOWN_PACKAGES:
            library_class = next(cls for cls in mro if get_package_name(cls) in _KNOWN_PACKAGES)
            remedy = (
                f"Fit {get_package_name(library_class)}'s {library_class.__name__} with the same "
                f"parameters, or a subclass that does not override {method_name}."
            )
            is_search = hasattr(model, "best_estimator_")
            raise_unsupported(model, cause, "Pass model.best_estimator_." if is_search else remedy)


def check_not_resampled(model: object, member_result: AdapterResult) -> None:
    if member_result.source_row_indices is not None:
        raise_unsupported(
            model,
            "a nested Pipeline has a sampler step, so its training rows differ from X_train",
            "Pass that Pipeline directly, or move the sampler to an outer Pipeline that has this "
            "model as its last step.",
        )


def check_member_rows(model: object, member_results: Sequence[AdapterResult]) -> None:
    """Check that no member resamples its training rows, and that all have the same `n_train`."""
    for member_result in member_results:
        check_not_resampled(model, member_result)
    row_counts = sorted({member_result.operator.n_train for member_result in member_results})
    if len(row_counts) > 1:
        raise make_mismatch_error(
            f"the members have the training row counts {row_counts}, expected equal counts",
            [Cause("the members were fitted separately", "refit all members on the same rows")],
        )


def describe_difference(
    argument_name: str, passed_values: Matrix, stored_values: Matrix, mismatch_mask: Matrix
) -> str:
    """Describe the stored and passed values at the first true element of `mismatch_mask`."""
    index = tuple(int(indices[0]) for indices in mismatch_mask.nonzero())
    stored_text, passed_text = format_value_pair(stored_values[index], passed_values[index])
    return (
        f"the model stores {stored_text} as {argument_name}{list(index)}, but {passed_text} was "
        "passed"
    )


def _describe_row_difference(X: Matrix, X_stored: Matrix) -> str | None:
    if X.shape != X_stored.shape:
        return f"X_train has shape {X.shape}, but the model stores rows of shape {X_stored.shape}"
    if sparse.issparse(X) or sparse.issparse(X_stored):
        X, X_stored = sparse.csr_array(X), sparse.csr_array(X_stored)
        mismatch_mask = X_stored != X
    elif np.array_equal(X, X_stored, equal_nan=True):
        return None
    else:
        # A Pipeline step's `transform` and `fit_transform` can differ by rounding error.
        relative_tolerance = np.sqrt(
            np.finfo(np.float32 if X_stored.dtype == np.float32 else np.float64).eps
        )
        column_ranges = np.nan_to_num(np.fmax.reduce(X_stored) * 1.0 - np.fmin.reduce(X_stored))
        mismatch_mask = ~np.isclose(
            X * 1.0, X_stored * 1.0, 0, relative_tolerance * column_ranges, equal_nan=True
        )
    return (
        describe_difference("X_train", X, X_stored, mismatch_mask) if mismatch_mask.sum() else None
    )


def check_matches_stored_data(
    X_passed: Matrix, X_stored: Matrix, labels: TrainingTargets | None, y_stored: Float64Array
) -> None:
    """Verify `X_passed` and `labels` by comparison with the training data that a model stores."""
    if X_passed is not X_stored and (
        difference_description := _describe_row_difference(X_passed, X_stored)
    ):
        raise make_x_mismatch_error(difference_description, TARGET_ENCODER_CAUSE)
    if labels is not None:
        y_stored = y_stored.reshape(len(y_stored), -1)
        labels.check_output_count(y_stored.shape[1])
        if (mismatch_mask := labels.values != y_stored).any():
            raise make_y_mismatch_error(
                describe_difference("y_train", labels.values, y_stored, mismatch_mask)
            )
