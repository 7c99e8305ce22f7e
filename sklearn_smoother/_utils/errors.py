"""The public exception classes, and factories for common mismatch errors."""

from collections.abc import Iterable

from .diagnosis import (
    WRONG_LABELS_CAUSE,
    WRONG_ROWS_CAUSE,
    WRONG_WEIGHTS_CAUSE,
    Cause,
    Diagnosis,
    LeafMismatch,
)


class UnsupportedModelError(ValueError):
    """The model is not a weighted average of its labels, or its weights cannot be recovered.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> from sklearn_smoother import UnsupportedModelError, get_smoother_matrix
    >>> X = [[0], [1]]
    >>> clipped = DecisionTreeRegressor(monotonic_cst=[1]).fit(X, [0, 1])
    >>> try:
    ...     get_smoother_matrix(clipped, X)
    ... except UnsupportedModelError as error:
    ...     print("monotonic_cst" in str(error))
    True
    """


class TrainingDataMismatchError(ValueError):
    """The training data does not reproduce the fitted model, or a required part is missing.

    The message gives the stored and recomputed values, then the possible causes with their
    remedies, the most likely first. Some causes, such as an offset, apply to correct data.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> from sklearn_smoother import TrainingDataMismatchError, get_smoother_matrix
    >>> tree = DecisionTreeRegressor().fit([[0], [1]], [0, 1])
    >>> try:
    ...     get_smoother_matrix(tree, [[5], [6]])
    ... except TrainingDataMismatchError as error:
    ...     print("X_train=" in str(error))
    True
    """

    # None if an argument is missing, so that nothing was compared.
    _diagnosis: Diagnosis | None = None


def get_diagnosis(error: TrainingDataMismatchError) -> Diagnosis | None:
    return error._diagnosis


def set_diagnosis(error: TrainingDataMismatchError, diagnosis: Diagnosis) -> None:
    error._diagnosis, error.args = diagnosis, (diagnosis.format_message(),)


def make_mismatch_error(
    mismatch: str | LeafMismatch, causes: Iterable[Cause]
) -> TrainingDataMismatchError:
    """Create the error. `mismatch` states the compared values, and must not name a cause."""
    error = TrainingDataMismatchError()
    set_diagnosis(error, Diagnosis(mismatch, tuple(causes)))
    return error


def make_x_mismatch_error(mismatch: str, *other_causes: Cause) -> TrainingDataMismatchError:
    return make_mismatch_error(mismatch, (WRONG_ROWS_CAUSE, *other_causes))


def make_weight_mismatch_error(mismatch: str, *other_causes: Cause) -> TrainingDataMismatchError:
    return make_mismatch_error(mismatch, (WRONG_WEIGHTS_CAUSE, *other_causes))


def make_y_mismatch_error(mismatch: str, *other_causes: Cause) -> TrainingDataMismatchError:
    return make_mismatch_error(mismatch, (WRONG_LABELS_CAUSE, *other_causes))


def make_missing_rows_error() -> TrainingDataMismatchError:
    return TrainingDataMismatchError(
        "X_train is required, because the model does not store its training rows. Pass X_train=, "
        "in the row order and column order used in fit, and sample_weight= if it was passed to fit."
    )


def make_length_error(row_count: int, label_count: int) -> TrainingDataMismatchError:
    mismatch = f"X_train has {row_count} rows, but y_train has {label_count} labels"
    return make_x_mismatch_error(mismatch, WRONG_LABELS_CAUSE)


def make_row_count_error(row_count: int, fitted_row_count: int | str) -> TrainingDataMismatchError:
    return make_x_mismatch_error(
        f"X_train has {row_count} rows, but fit received {fitted_row_count}"
    )


def make_missing_labels_error(model_description: str) -> TrainingDataMismatchError:
    return TrainingDataMismatchError(
        f"{model_description} cannot be verified without its labels. Pass y_train= (and X_train=, "
        "if X is not the training data)."
    )
