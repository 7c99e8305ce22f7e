"""Label validation and error helpers that the boosting adapters share."""

import reprlib
from collections.abc import Iterable
from typing import NoReturn

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import train_test_split

from ..._core.boosting import BoostingOperator
from ..._core.boosting.links import LogitLink
from ..._core.boosting.losses import BaseLoss
from ..._native.layout import Array, Float64Array
from ..._utils.dataframes import count_rows
from ..._utils.diagnosis import WRONG_ROWS_CAUSE
from ..._utils.errors import (
    TrainingDataMismatchError,
    make_missing_labels_error,
    make_y_mismatch_error,
)
from ..._utils.input_validators import InputValidator, ValidatedInput, validate_training_rows
from ..._utils.parallel import ExecutionContext
from ..._utils.targets import TrainingTargets, validate_sample_weight
from ..._utils.training_data import TrainingData
from ..._utils.types import RandomStateLike
from ..base import raise_unsupported
from .build_operator import build_boosting_operator
from .model_spec import BoosterSpec, BoosterTrainingData


def make_not_fitted_error(model: object) -> NotFittedError:
    return NotFittedError(f"This {type(model).__name__} is not fitted yet. Call fit first.")


def check_unsupported_options(model: object, options: dict[str, object]) -> None:
    """Raise UnsupportedModelError for the first entry of `options` whose value is truthy.

    A key is a parameter's name, or a whole `name=value` description.
    """
    for option_name, value in options.items():
        if value:
            setting = f"{option_name}={reprlib.repr(value)}" if option_name.isidentifier() else None
            raise_unsupported(
                model,
                f"with {setting or option_name}, its leaf values cannot be recomputed from the "
                "training data",
                f"Refit without {option_name}.",
            )


def raise_unsupported_loss(
    model: object, parameter_name: str, loss: object, supported_losses: list[str]
) -> NoReturn:
    raise_unsupported(
        model,
        f"{parameter_name}={loss!r} is not supported, so its leaf values cannot be recomputed",
        f"Refit with one of {', '.join(supported_losses)}.",
    )


def infer_booster_classes(loss: BaseLoss, n_outputs: int, data: TrainingData) -> Array | None:
    """Infer the classes of a model that records none. Return None for continuous labels."""
    if n_outputs > 1:
        return np.arange(n_outputs)
    if not isinstance(loss.link, LogitLink) or data.y is None:
        return None
    return np.arange(2) if np.isin(data.y, (0, 1)).all() else None


def validate_training_data(
    model: object, input_validator: InputValidator, data: TrainingData, classes: Array | None = None
) -> tuple[ValidatedInput, TrainingTargets, Array | None]:
    """Return the validated X_train, labels and sample weights."""
    X_train = validate_training_rows(input_validator, data.X)
    n_rows = count_rows(X_train)
    labels = TrainingTargets.from_labels(data.y, n_rows, classes)
    if labels is None:
        raise make_missing_labels_error(f"This {type(model).__name__}")
    labels.check_output_count(1)
    return X_train, labels, validate_sample_weight(data.sample_weight, n_rows)


def encode_booster_targets(
    labels: TrainingTargets, n_outputs: int, dtype: type = np.float64
) -> Float64Array:
    """Return the labels, one-hot encoded or rounded to `dtype`, of shape (n_outputs, n_rows)."""
    label_column = labels.values[:, 0]
    if n_outputs > 1:
        return np.equal(
            label_column, np.c_[:n_outputs], out=np.empty((n_outputs, len(label_column)))
        )
    with np.errstate(over="ignore"):
        y_rounded: Float64Array = label_column.astype(dtype).astype(np.float64)[None]
    if not np.isfinite(y_rounded).all():
        raise make_y_mismatch_error(
            f"y_train contains {label_column[np.abs(label_column).argmax()]:g}, which overflows "
            f"the library's {np.dtype(dtype)} labels"
        )
    return y_rounded


def verify_candidates(
    model: object,
    candidate_specs: Iterable[BoosterSpec],
    training_data: BoosterTrainingData,
    context: ExecutionContext,
) -> BoostingOperator:
    """Return the operator of the first spec that passes verification, or raise the first error."""
    errors = []
    for spec in candidate_specs:
        try:
            return build_boosting_operator(model, spec, training_data, context)
        except TrainingDataMismatchError as error:
            errors.append(error)
    raise errors[0]


def get_train_split_indices(
    n_rows: int,
    validation_fraction: float,
    random_state: RandomStateLike,
    labels: TrainingTargets | None,
) -> Array:
    """Return the indices of the training split of scikit-learn's early stopping."""
    stratify_labels = labels.values[:, 0] if labels is not None and labels.classes else None
    try:
        train_indices: Array = train_test_split(
            np.arange(n_rows),
            test_size=validation_fraction,
            random_state=random_state,
            stratify=stratify_labels,
        )[0]
    except ValueError as error:
        raise make_y_mismatch_error(
            f"early stopping cannot split the {n_rows} rows of X_train and y_train with "
            f"validation_fraction={validation_fraction} ({error})",
            WRONG_ROWS_CAUSE,
        ) from None
    return train_indices
