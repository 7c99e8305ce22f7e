"""Adapter for TransformedTargetRegressor: the inner operator, with labels in original units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.preprocessing import MinMaxScaler, QuantileTransformer
from sklearn.utils import check_array

from ..._core.base import BaseOperator
from ..._core.composite import RowSumCorrectedOperator
from ..._native.layout import Array, Float64Array
from ..._utils.errors import make_y_mismatch_error
from ..._utils.input_validators import ChainedValidator
from ..._utils.parallel import ExecutionContext
from ..._utils.targets import TargetTransform, TrainingTargets
from ..._utils.training_data import TrainingData
from ..base import AdapterFunction, AdapterResult, check_not_resampled, raise_unsupported
from .multioutput import combine_output_results

_INNER_REGRESSOR_REMEDY = "Pass model.regressor_, with the transformed labels as y_train."
_PROBE_MAGNITUDES = np.geomspace(1e-6, 1e15, 60)
_PROBE_VALUES = np.r_[-_PROBE_MAGNITUDES[::-1], _PROBE_MAGNITUDES]


def adapt_transformed_target(
    model: Any, data: TrainingData, context: ExecutionContext, adapt_nested_model: AdapterFunction
) -> AdapterResult:
    transformer = model.transformer_
    y_original = y_transformed = None
    if data.y is not None:
        y_original, y_transformed = _transform_labels(transformer, data.y)
        is_1d = model._training_dim == 1 and y_transformed.shape[1] == 1
        data = replace(data, y=y_transformed[:, 0] if is_1d else y_transformed)
    inner_result = adapt_nested_model(model.regressor_, data, context)
    check_not_resampled(model, inner_result)
    if inner_result.labels is not None:
        inner_labels = inner_result.labels.y_original
    else:
        # Without labels, probe the transformer with arbitrary values.
        inner_labels = np.random.default_rng(0).random(
            (16, inner_result.output_layout.values.shape[1])
        )
    y_restored = _apply_transform(transformer.inverse_transform, inner_labels)
    transform_pairs = [
        (
            _SingleOutputTransform(transformer.transform, y_restored[0], output_index),
            _SingleOutputTransform(transformer.inverse_transform, inner_labels[0], output_index),
        )
        for output_index in range(inner_labels.shape[1])
    ]
    if y_restored.shape != inner_labels.shape or not all(
        _are_values_close(inverse_transform(column), expected)
        for (_, inverse_transform), column, expected in zip(
            transform_pairs, inner_labels.T, y_restored.T, strict=True
        )
    ):
        raise_unsupported(
            model,
            f"transformer_ ({type(transformer).__name__}) mixes the outputs instead of "
            f"transforming each of the {inner_labels.shape[1]} columns of y independently",
            _INNER_REGRESSOR_REMEDY,
        )
    if y_original is None and inner_result.labels is not None:
        columns = zip(transform_pairs, y_restored.T, inner_labels.T, strict=True)
        if _is_injective_on_training_labels(transformer, len(inner_labels)) or all(
            _is_locally_injective(forward_transform, labels, column)
            for (forward_transform, _), labels, column in columns
        ):
            y_original = y_restored
    dtype = np.float64 if y_transformed is None else y_transformed.dtype
    target_transforms = [
        _build_target_transform(
            model,
            *transform_pair,
            inner_labels[:, index],
            None if y_original is None else y_original[:, index],
            dtype,
        )
        for index, transform_pair in enumerate(transform_pairs)
    ]
    return _convert_to_original_units(model, inner_result, target_transforms)


def _apply_transform(function: Callable[[Array], ArrayLike], y_2d: Array) -> Array:
    """Apply `function` to a copy of `y_2d`, and return a 2D array.

    A transformer may modify its input in place, and may return a DataFrame or a 1D array.
    """
    with np.errstate(all="ignore"):
        return np.asarray(function(y_2d.copy())).reshape(len(y_2d), -1)


def _transform_labels(transformer: Any, y: ArrayLike) -> tuple[Array, Array]:
    # Preserve the dtype of `y`, as `fit` does, so that the transform has the same rounding error.
    y_original = check_array(y, ensure_2d=False, dtype="numeric", input_name="y_train")
    y_original = y_original.reshape(len(y_original), -1)
    try:
        y_transformed = _apply_transform(transformer.transform, y_original)
    except ValueError as error:
        raise make_y_mismatch_error(f"the target transformer rejects y_train ({error})") from None
    if not (is_finite := np.isfinite(y_transformed).all(axis=1)).all():
        row_index = is_finite.argmin()
        raise make_y_mismatch_error(
            f"the target transformer maps y_train[{row_index}] = {y_original[row_index]} to "
            f"{y_transformed[row_index]}, which is not finite"
        )
    return y_original, y_transformed


@dataclass(frozen=True)
class _SingleOutputTransform:
    """Transforms one output column, with the others fixed at `reference_row`. Preserves NaN."""

    function: Callable[[Array], ArrayLike]
    reference_row: Float64Array
    output_index: int

    def __call__(self, values: Float64Array) -> Float64Array:
        out = np.array(values, dtype=np.float64)
        not_nan_mask = ~np.isnan(out)
        if not_nan_mask.any():
            y_2d = np.tile(self.reference_row.astype(np.float64), (int(not_nan_mask.sum()), 1))
            y_2d[:, self.output_index] = np.nan_to_num(out[not_nan_mask])
            out[not_nan_mask] = _apply_transform(self.function, y_2d)[:, self.output_index]
        return out

    def transform_or_nan(self, values: Float64Array) -> Float64Array:
        """Transform `values`, or return all NaN if the transformer raises ValueError."""
        try:
            return self(values)
        except ValueError:
            return np.full(len(values), np.nan)


def _are_values_close(actual: Float64Array, expected: Float64Array) -> bool:
    max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, rtol=0, atol=1e-9 * max_magnitude, equal_nan=True)


def _is_injective_on_training_labels(transformer: Any, n_rows: int) -> bool:
    """Return whether `transformer` is known to be injective within its fitted range.

    QuantileTransformer and MinMaxScaler can be constant outside that range.
    """
    if type(transformer) is QuantileTransformer:
        return bool(n_rows <= (transformer.subsample or n_rows))
    return type(transformer) is MinMaxScaler


def _is_locally_injective(
    forward_transform: _SingleOutputTransform, labels: Float64Array, values: Float64Array
) -> bool:
    """Return whether `labels` map to `values`, and slightly perturbed labels do not.

    The result is False for transforms that clip or round.
    """
    actual = forward_transform.transform_or_nan(labels)
    perturbation = 1e-6 * (np.abs(labels) + (np.ptp(labels) or 1))
    perturbed_outputs = (
        forward_transform.transform_or_nan(labels + sign * perturbation) for sign in (-1, 1)
    )
    return _are_values_close(actual, values) and not any(
        (perturbed_output == actual).any() for perturbed_output in perturbed_outputs
    )


def _build_target_transform(
    model: object,
    forward_transform: _SingleOutputTransform,
    inverse_transform: _SingleOutputTransform,
    values: Float64Array,
    y_original: Array | None,
    dtype: DTypeLike,
) -> TargetTransform:
    """Build the TargetTransform of one output from its transformed labels, `values`.

    If `y_original` is None, the result has an empty `y_original`. `dtype` is the dtype of the
    transformed labels in `fit`.
    """
    is_affine = _is_affine(inverse_transform, values)
    if y_original is None:
        # The labels are unknown, so the round trip must be the identity on all probe values.
        if is_affine:
            probe_values = _PROBE_VALUES + inverse_transform(np.zeros(1))
            tolerance = 1e-12 * (np.abs(_PROBE_VALUES) + np.abs(probe_values))
            is_affine = bool(
                (
                    np.abs(
                        inverse_transform(forward_transform.transform_or_nan(probe_values))
                        - probe_values
                    )
                    <= tolerance
                ).all()
            )
        return TargetTransform(np.empty(0), forward_transform, inverse_transform, is_affine)
    y_original = y_original.astype(np.float64)
    relative_tolerance = 64 * np.finfo(np.float32 if dtype == np.float32 else np.float64).eps
    grid_values = np.sort(np.r_[values, np.linspace(values.min(), values.max(), 1000)])
    if not (
        _is_monotone(values[np.argsort(y_original)], relative_tolerance)
        and _is_monotone(inverse_transform(grid_values), relative_tolerance)
    ):
        raise_unsupported(
            model,
            "transformer_ is not monotone over the range of y_train, "
            f"[{y_original.min():g}, {y_original.max():g}]",
            _INNER_REGRESSOR_REMEDY,
        )
    if is_affine:
        max_magnitude = np.abs(y_original).max() + np.abs(inverse_transform(np.zeros(1))[0])
        is_affine = np.allclose(
            inverse_transform(values), y_original, rtol=0, atol=relative_tolerance * max_magnitude
        )
    return TargetTransform(y_original, forward_transform, inverse_transform, is_affine)


def _is_monotone(values: Float64Array, relative_tolerance: float) -> bool:
    if not np.isfinite(values).all():
        return False
    differences, tolerance = np.diff(values), relative_tolerance * np.abs(values).max()
    return bool((differences >= -tolerance).all() or (differences <= tolerance).all())


def _is_affine(inverse_transform: _SingleOutputTransform, values: Float64Array) -> bool:
    """Return whether `inverse_transform` is affine within and beyond the range of `values`.

    The predictions of a boosted model can lie outside the range of its labels.
    """

    def is_affine_on_points(points: Float64Array) -> bool:
        mapped_points = inverse_transform.transform_or_nan(points)
        if not np.isfinite(mapped_points).all():
            return False
        anchor_index = np.abs(points).argmin()
        slope = (mapped_points[-1] - mapped_points[0]) / ((points[-1] - points[0]) or 1)
        expected_differences = slope * (points - points[anchor_index])
        tolerance = 1e-12 * (
            np.abs(mapped_points) + np.abs(mapped_points[anchor_index]) + np.abs(slope * points)
        )
        return bool(
            (
                np.abs(mapped_points - mapped_points[anchor_index] - expected_differences)
                <= tolerance
            ).all()
        )

    # Most nonlinear transforms fail the first test, so they are not called with extreme values.
    return is_affine_on_points(
        np.linspace(values.min(), values.max(), 1000)
    ) and is_affine_on_points(_PROBE_VALUES)


def _compose_transforms(
    outer_transform: TargetTransform, inner_transform: TargetTransform
) -> TargetTransform:
    return TargetTransform(
        outer_transform.y_original,
        ChainedValidator([outer_transform.to_model_units, inner_transform.to_model_units]),
        ChainedValidator([inner_transform.to_original_units, outer_transform.to_original_units]),
        outer_transform.is_affine and inner_transform.is_affine,
    )


def _convert_to_original_units(
    model: object, inner_result: AdapterResult, target_transforms: Sequence[TargetTransform]
) -> AdapterResult:
    if inner_result.output_results is not None:
        pairs = zip(inner_result.output_results, target_transforms, strict=True)
        combined_result = combine_output_results(
            model,
            [
                _convert_to_original_units(model, output_result, [target_transform])
                for output_result, target_transform in pairs
            ],
        )
        return replace(
            combined_result,
            input_validator=inner_result.input_validator,
            sample_weight=inner_result.sample_weight,
        )
    inner_labels = inner_result.labels or inner_result.output_layout
    if inner_labels.transforms is not None:
        target_transforms = [
            _compose_transforms(*transform_pair)
            for transform_pair in zip(target_transforms, inner_labels.transforms, strict=True)
        ]
    labels = TrainingTargets(inner_labels.values, None, list(target_transforms))
    operator = inner_result.operator
    has_labels = len(target_transforms[0].y_original) > 0
    if not labels.has_nonlinear_transform:
        operator = _apply_offset_correction(model, operator, target_transforms)
        # A boosting operator stores residuals and leaf values in the transformed units.
        if not operator.depends_on_label_scale:
            labels = TrainingTargets(labels.y_original)
    output_layout = TrainingTargets(inner_labels.values[:0], None, labels.transforms)
    return replace(
        inner_result,
        operator=operator,
        labels=labels if has_labels else None,
        output_layout=output_layout,
    )


def _apply_offset_correction(
    model: object, operator: BaseOperator, target_transforms: Sequence[TargetTransform]
) -> BaseOperator:
    """Correct `operator` for the offset b of the affine inverse transform y = a t + b.

    Predictions are S y + b (1 - S 1), so b must be expressed as a weighted sum of the labels.
    """
    offsets = [
        float(target_transform.to_original_units(np.zeros(1))[0])
        for target_transform in target_transforms
    ]
    if not any(offsets) or operator.has_unit_row_sums:
        return operator
    labels = target_transforms[0].y_original
    if len(target_transforms) > 1 or not labels.any():
        raise_unsupported(
            model,
            "the weights of regressor_ do not sum to 1, so the offset of transformer_ must be "
            "expressed as a weighted sum of labels, which requires a nonzero, single-output "
            f"y_train (got {len(target_transforms)} output(s), with {np.count_nonzero(labels)} "
            "nonzero labels in output 0)",
            f"Pass y_train if it was omitted. Otherwise: {_INNER_REGRESSOR_REMEDY}",
        )
    # Use the minimum-norm change to uniform weights for which `weights @ labels` equals the offset.
    # The change is zero if the offset is the mean label.
    return RowSumCorrectedOperator(
        operator, 1 / len(labels) + (offsets[0] - labels.mean()) * labels / (labels @ labels)
    )
