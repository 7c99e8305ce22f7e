"""Adapter for models with a separate smoother matrix for each output."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import check_array

from ..._core.composite import MultiOutputOperator
from ..._utils.parallel import ExecutionContext
from ..._utils.targets import TargetTransform, TrainingTargets
from ..._utils.training_data import TrainingData
from ..base import AdapterFunction, AdapterResult, PerMemberValidator, check_member_rows


def adapt_multi_output(
    model: Any, data: TrainingData, context: ExecutionContext, adapt_nested_model: AdapterFunction
) -> AdapterResult:
    """Adapt a MultiOutputRegressor or MultiOutputClassifier."""
    members = model.estimators_
    member_data = [data] * len(members)
    if data.y is not None:
        y_2d = check_array(data.y, ensure_2d=False, dtype=None, input_name="y_train")
        y_2d = y_2d.reshape(len(y_2d), -1)
        TrainingTargets(y_2d).check_output_count(len(members))
        member_data = [replace(data, y=label_column) for label_column in y_2d.T]
    return combine_output_results(
        model,
        [
            adapt_nested_model(*member_and_data, context)
            for member_and_data in zip(members, member_data, strict=True)
        ],
    )


def combine_output_results(model: object, output_results: Sequence[AdapterResult]) -> AdapterResult:
    check_member_rows(model, output_results)
    if len(output_results) == 1:
        return output_results[0]
    stacked_labels = _stack_targets(
        [result.labels or result.output_layout for result in output_results]
    )
    return AdapterResult(
        MultiOutputOperator([result.operator for result in output_results]),
        PerMemberValidator([result.input_validator for result in output_results]),
        stacked_labels if all(result.labels for result in output_results) else None,
        replace(stacked_labels, values=stacked_labels.values[:0]),
        output_results[0].sample_weight,
        output_results,
    )


def _stack_targets(output_labels: Sequence[TrainingTargets]) -> TrainingTargets:
    """Stack `output_labels` as columns. The result has zero rows if any output has zero rows."""
    n_rows = min(len(labels.values) for labels in output_labels)
    classes = [
        output_classes for labels in output_labels for output_classes in labels.classes or ()
    ]
    target_transforms = [
        labels.transforms[0]
        if labels.transforms
        else TargetTransform(labels.values[:, 0], np.asarray, np.asarray, True)
        for labels in output_labels
    ]
    return TrainingTargets(
        np.hstack([labels.values[:n_rows] for labels in output_labels]),
        classes or None,
        target_transforms if any(labels.transforms for labels in output_labels) else None,
    )
