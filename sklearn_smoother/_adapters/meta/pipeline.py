"""Adapter for a Pipeline: the last step defines the operator, and the others transform input."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..._utils.dataframes import count_rows, select_input_rows
from ..._utils.diagnosis import TARGET_ENCODER_CAUSE, Cause, Diagnosis
from ..._utils.errors import TrainingDataMismatchError, get_diagnosis, set_diagnosis
from ..._utils.input_validators import ChainedValidator, InputValidator, make_pipeline_validator
from ..._utils.parallel import ExecutionContext
from ..._utils.training_data import TrainingData
from ..base import AdapterFunction, AdapterResult
from ..traversal import StoredFitData, find_stored_fit_data, get_preprocessing_steps, is_resampler
from .resampling import check_original_labels, reproduce_resampling, trace_source_rows
from .target_encoder import check_stored_rows, check_target_encodings, iter_target_encoders


def get_last_step_data(
    pipeline: Any, data: TrainingData
) -> tuple[TrainingData, StoredFitData | None]:
    """Return the data to adapt the last step with, and that step's stored fit data or None.

    The stored fit data is returned only if it must supply the training rows.
    """
    steps = get_preprocessing_steps(pipeline)
    has_resampler = any(map(is_resampler, steps))
    # Resamplers and target encoders produce different rows during and after `fit`, so prefer the
    # rows that the last step stores.
    stored_fit_data = (
        find_stored_fit_data(pipeline)
        if has_resampler or any(iter_target_encoders(steps))
        else None
    )
    if stored_fit_data is not None:
        y = None if has_resampler else data.y
        return TrainingData(None, y, data.sample_weight), stored_fit_data
    if has_resampler:
        return reproduce_resampling(pipeline, steps, data), None
    if data.X is None:
        return data, None
    return data.replace_rows(make_pipeline_validator(steps)(data.X)), None


def adapt_pipeline(
    pipeline: Any,
    data: TrainingData,
    context: ExecutionContext,
    adapt_nested_model: AdapterFunction,
) -> AdapterResult:
    steps, final_step = get_preprocessing_steps(pipeline), pipeline.steps[-1][1]
    resamplers = [step for step in steps if is_resampler(step)]
    transform = make_pipeline_validator([step for step in steps if not is_resampler(step)])
    has_encoder = any(iter_target_encoders(steps))
    final_step_data, stored_fit_data = get_last_step_data(pipeline, data)
    try:
        adapter_result = adapt_nested_model(final_step, final_step_data, context)
    except TrainingDataMismatchError as error:
        if (
            final_step_data.X is not None
            and steps
            and (diagnosis := get_diagnosis(error)) is not None
        ):
            set_diagnosis(error, _add_step_cause(diagnosis, has_encoder))
        raise
    if resamplers:
        resampled_rows = (
            adapter_result.operator.n_train
            if adapter_result.source_row_indices is None
            else adapter_result.source_row_indices
        )
        source_row_indices = trace_source_rows(resamplers, resampled_rows, data)
        check_original_labels(adapter_result, source_row_indices, data)
        adapter_result = replace(adapter_result, source_row_indices=source_row_indices)
    if stored_fit_data is not None:
        _check_against_stored_data(stored_fit_data, data)
    return _prepend_transform(transform, adapter_result)


def _add_step_cause(diagnosis: Diagnosis, has_encoder: bool) -> Diagnosis:
    """Replace TARGET_ENCODER_CAUSE in `diagnosis` with the equivalent cause for a Pipeline step."""
    if TARGET_ENCODER_CAUSE not in diagnosis.causes:
        return diagnosis
    condition = "a step's fit_transform differs from its transform"
    cause = Cause(
        f"{condition} (this pipeline has a TargetEncoder)" if has_encoder else condition,
        "wrap the last step in SmootherRegressor or SmootherClassifier, which store their "
        "training rows, then refit and omit X_train",
    )
    other_causes = (
        other_cause for other_cause in diagnosis.causes if other_cause != TARGET_ENCODER_CAUSE
    )
    return replace(
        diagnosis,
        causes=(cause.mark_as_likely() if has_encoder else cause.mark_as_unlikely(), *other_causes),
    )


def _check_against_stored_data(stored_fit_data: StoredFitData, data: TrainingData) -> None:
    """Check `data.X` against the stored rows. X_train identifies the training rows in results."""
    X, X_stored = data.X, stored_fit_data.data.X
    if X is None or X_stored is None:
        return
    steps = [step for step in stored_fit_data.steps if not is_resampler(step)]
    if resamplers := [step for step in stored_fit_data.steps if is_resampler(step)]:
        source_row_indices = trace_source_rows(resamplers, count_rows(X_stored), data)
        if len(original_row_indices := np.flatnonzero(source_row_indices >= 0)):
            check_stored_rows(
                steps,
                select_input_rows(X, source_row_indices[original_row_indices]),
                select_input_rows(X_stored, original_row_indices),
            )
    else:
        check_stored_rows(steps, X, X_stored)
        if (y := stored_fit_data.data.y if data.y is None else data.y) is not None:
            check_target_encodings(steps, X, y)


def _prepend_transform(transform: InputValidator, adapter_result: AdapterResult) -> AdapterResult:
    output_results = adapter_result.output_results and [
        _prepend_transform(transform, output_result)
        for output_result in adapter_result.output_results
    ]
    return replace(
        adapter_result,
        input_validator=ChainedValidator([transform, adapter_result.input_validator]),
        output_results=output_results,
    )
