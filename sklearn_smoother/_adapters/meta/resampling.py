"""Support for imbalanced-learn's samplers. The columns of S correspond to the resampled rows."""

from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone

from ..._native.layout import Array
from ..._utils.dataframes import count_rows, select_input_rows
from ..._utils.diagnosis import WRONG_LABELS_CAUSE
from ..._utils.errors import (
    make_length_error,
    make_missing_labels_error,
    make_missing_rows_error,
    make_row_count_error,
    make_x_mismatch_error,
    make_y_mismatch_error,
)
from ..._utils.input_validators import make_pipeline_validator
from ..._utils.targets import TrainingTargets
from ..._utils.training_data import SYNTHETIC_ORIGIN, UNKNOWN_ORIGIN, TrainingData
from ..base import AdapterResult, describe_difference, get_package_name, raise_unsupported
from ..traversal import is_resampler

# These samplers add exactly the number of rows that `sampling_strategy_` specifies.
_EXACT_COUNT_OVERSAMPLERS = ("SMOTE", "SMOTEN", "SMOTENC", "RandomOverSampler")


def _get_sample_indices(resampler: object) -> Array | None:
    """Return the indices of the selected rows, or None if `resampler` does not only select rows."""
    is_smoothed = getattr(resampler, "shrinkage", None) is not None
    return None if is_smoothed else getattr(resampler, "sample_indices_", None)


def _is_oversampler(resampler: Any) -> bool:
    return (
        get_package_name(type(resampler)) == "imblearn"
        and resampler._sampling_type == "over-sampling"
    )


def _list_resampler_stages(resampler: object) -> list[Any]:
    """Return the two component samplers of SMOTEENN or SMOTETomek, otherwise `[resampler]`."""
    attribute_names = ("smote_", "enn_", "tomek_") if hasattr(resampler, "smote_") else ()
    return [getattr(resampler, name) for name in attribute_names if hasattr(resampler, name)] or [
        resampler
    ]


def reproduce_resampling(pipeline: object, steps: list[object], data: TrainingData) -> TrainingData:
    """Reproduce the training data of the last step, whose adapter then verifies the result."""
    if data.X is None:
        raise make_missing_rows_error()
    if data.y is None:
        raise make_missing_labels_error("A Pipeline with a sampler")
    X, y = data.X, data.y
    if count_rows(X) != count_rows(y):
        raise make_length_error(count_rows(X), count_rows(y))
    for step in steps:
        if not is_resampler(step):
            X = make_pipeline_validator([step])(X)
        elif (sample_indices := _get_sample_indices(step)) is not None:
            if sample_indices.max() >= count_rows(X):
                raise make_row_count_error(count_rows(X), f"at least {sample_indices.max() + 1}")
            X, y = select_input_rows(X, sample_indices), select_input_rows(y, sample_indices)
        elif isinstance(getattr(_list_resampler_stages(step)[0], "random_state", 0), Integral):
            try:
                X, y = clone(step).fit_resample(X, y)
            except (ValueError, RuntimeError) as error:
                raise make_x_mismatch_error(
                    f"{type(step).__name__}.fit_resample rejects X_train and y_train ({error})",
                    WRONG_LABELS_CAUSE,
                ) from None
        else:
            random_state = _list_resampler_stages(step)[0].random_state
            raise_unsupported(
                pipeline,
                f"the rows that {type(step).__name__} generated cannot be reproduced, because its "
                f"random_state is {random_state!r}, expected an integer",
                "Refit with an integer random_state, or end the Pipeline with an estimator that "
                "stores its training rows (SmootherForestClassifier, or SmootherClassifier around "
                "your model).",
            )
    return TrainingData(X, y, data.sample_weight)


def trace_source_rows(
    resamplers: list[object], resampled_rows: int | Array, data: TrainingData
) -> Array:
    """Map resampled rows to their indices in X_train, or to SYNTHETIC_ORIGIN or UNKNOWN_ORIGIN.

    `resampled_rows` is the number of rows that `resamplers` produced, or indices into those rows.
    """
    stages = [stage for resampler in resamplers for stage in _list_resampler_stages(resampler)]
    source_row_indices = (
        np.arange(resampled_rows) if isinstance(resampled_rows, int) else resampled_rows.copy()
    )
    unknown_origins = np.where(
        source_row_indices == SYNTHETIC_ORIGIN, SYNTHETIC_ORIGIN, UNKNOWN_ORIGIN
    )
    for stage in reversed(stages):
        if (sample_indices := _get_sample_indices(stage)) is not None:
            # An index beyond `sample_indices` refers to a row that a later stage appended.
            source_row_indices[source_row_indices >= len(sample_indices)] = SYNTHETIC_ORIGIN
            source_row_indices[source_row_indices >= 0] = sample_indices[
                source_row_indices[source_row_indices >= 0]
            ]
        elif not _is_oversampler(stage):
            return unknown_origins
    # `source_row_indices` now refers to the original rows, followed by any appended rows. The
    # number of original rows separates the two.
    first_stage, n_original_rows = stages[0], None
    min_original_rows = (
        source_row_indices.max() + 1 if _get_sample_indices(first_stage) is not None else 0
    )
    if min_original_rows:
        n_original_rows = min_original_rows
    elif type(first_stage).__name__ in _EXACT_COUNT_OVERSAMPLERS and isinstance(
        resampled_rows, int
    ):
        if all(_get_sample_indices(stage) is not None for stage in stages[1:]):
            min_original_rows = (
                source_row_indices.max() + 1 - sum(first_stage.sampling_strategy_.values())
            )
        n_original_rows = min_original_rows if len(stages) == 1 else None
    if (passed_array := data.y if data.X is None else data.X) is not None:
        n_original_rows = count_rows(passed_array)
        if n_original_rows < min_original_rows:
            raise make_row_count_error(n_original_rows, f"at least {min_original_rows}")
    return (
        unknown_origins
        if n_original_rows is None
        else np.where(source_row_indices < n_original_rows, source_row_indices, SYNTHETIC_ORIGIN)
    )


def check_original_labels(
    adapter_result: AdapterResult, source_row_indices: Array, data: TrainingData
) -> None:
    if data.y is None or adapter_result.labels is None:
        return
    n_rows = count_rows(data.y if data.X is None else data.X)
    passed_labels = TrainingTargets.from_labels(data.y, n_rows, adapter_result.labels.classes)
    is_original_row = source_row_indices >= 0
    if passed_labels is None:
        return
    passed_labels.check_output_count(adapter_result.labels.values.shape[1])
    stored_values = passed_labels.values.copy()
    stored_values[source_row_indices[is_original_row]] = adapter_result.labels.values[
        is_original_row
    ]
    if (mismatch_mask := passed_labels.values != stored_values).any():
        argument_name = "y_train" if passed_labels.classes is None else "the class index of y_train"
        raise make_y_mismatch_error(
            describe_difference(argument_name, passed_labels.values, stored_values, mismatch_mask)
        )
