"""Validate and encode training labels and sample weights."""

import reprlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from numbers import Integral, Number

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import check_array

from .._native.layout import Array, Float64Array, Int32Array
from .dataframes import convert_to_array, is_missing
from .errors import (
    UnsupportedModelError,
    make_length_error,
    make_weight_mismatch_error,
    make_y_mismatch_error,
)
from .validation import validate_floats


def validate_sample_weight(sample_weight: ArrayLike | None, n_rows: int) -> Array | None:
    """Return nonnegative weights of shape (n_rows,), or None if `sample_weight` is None.

    float32 is preserved, because libraries round products with such weights to float32.
    """
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Number):
        sample_weight = np.full(n_rows, sample_weight)
    weights: Array = check_array(
        sample_weight,
        ensure_2d=False,
        dtype=[np.float64, np.float32],
        order="C",
        input_name="sample_weight",
    )
    if weights.shape != (n_rows,):
        raise make_weight_mismatch_error(
            f"sample_weight has shape {weights.shape}, but X_train has {n_rows} rows"
        )
    if weights.min() < 0:
        raise UnsupportedModelError(
            f"sample_weight must be nonnegative, got a minimum of {weights.min():g}. With a "
            "negative sample_weight, a leaf value is not a weighted average. Refit with "
            "nonnegative weights."
        )
    if not weights.any():
        raise make_weight_mismatch_error(
            f"every sample_weight is zero ({n_rows} values), expected at least 1 positive value"
        )
    return weights


@dataclass(frozen=True)
class TargetTransform:
    """A monotonic map between one output's original units and the inner model's units."""

    # The training labels before the transform.
    y_original: Float64Array
    # Both functions accept and return arrays of any shape.
    to_model_units: Callable[[Float64Array], Float64Array]
    to_original_units: Callable[[Float64Array], Float64Array]
    # If the transform is affine, the smoother weights also apply to `y_original`.
    is_affine: bool = False

    def transform_labels(self, y: Float64Array) -> Float64Array:
        """Convert validation labels `y` to the inner model's units; raise if any is not finite."""
        with np.errstate(all="ignore"):
            values = self.to_model_units(y)
        if len(invalid_labels := y[~np.isfinite(values)]):
            raise ValueError(
                f"y contains {invalid_labels[0]}, which is outside the domain of the target "
                "transform. Pass labels whose transformed values are finite."
            )
        return values


@dataclass(frozen=True)
class TrainingTargets:
    """Training labels of shape (n_rows, n_outputs): numeric values, or indices into `classes`."""

    values: Array
    classes: list[Array] | None = None
    # One transform per output, if the model was fitted on transformed labels, which `values` holds.
    transforms: list[TargetTransform] | None = None

    @classmethod
    def from_labels(
        cls, y: ArrayLike | None, n_rows: int, classes: Array | list[Array] | None = None
    ) -> "TrainingTargets | None":
        """Validate and encode `y`. `classes` is a classifier's `classes_`; None for a regressor."""
        if y is None:
            return None
        if classes is None:
            values = validate_floats(y, "y_train")
        else:
            values = validate_class_labels(y, "y_train")
        if len(values) != n_rows:
            raise make_length_error(n_rows, len(values))
        values = values.reshape(n_rows, -1)
        if classes is None:
            return cls(np.ascontiguousarray(values))
        classes = classes if isinstance(classes, list) else [classes]
        cls(values).check_output_count(len(classes))
        codes = [
            _encode_class_labels(column, output_classes)
            for column, output_classes in zip(values.T, classes, strict=True)
        ]
        return cls(np.column_stack(codes), classes)

    @property
    def y_original(self) -> Array:
        """The labels before any target transform."""
        if self.transforms is None:
            return self.values
        return np.column_stack([transform.y_original for transform in self.transforms])

    @property
    def has_nonlinear_transform(self) -> bool:
        """Whether any output has a target transform that is not affine."""
        return not all(transform.is_affine for transform in self.transforms or ())

    def check_output_count(self, n_outputs: int) -> None:
        if self.values.shape[1] != n_outputs:
            raise make_y_mismatch_error(
                f"y_train has {self.values.shape[1]} columns, but the model has {n_outputs} outputs"
            )

    def select_output(self, output: int | None) -> "TrainingTargets":
        """Return the targets at index `output`, which may be None if there is only one output."""
        n_outputs = self.values.shape[1]
        if output is None and n_outputs == 1:
            return self
        if not isinstance(output, Integral) or not 0 <= int(output) < n_outputs:
            raise ValueError(
                f"output={output!r} is invalid for a model with {n_outputs} output(s). Pass "
                f"output= as an integer from 0 to {n_outputs - 1}."
            )
        output_index = int(output)
        classes, transforms = self.classes, self.transforms
        return TrainingTargets(
            self.values[:, [output_index]].copy(),
            classes and [classes[output_index]],
            transforms and [transforms[output_index]],
        )

    def get_class_index(self, class_label: object) -> int:
        """Return the index of `class_label` in the classes of a single-output classifier."""
        if self.classes is None:
            raise ValueError(
                f"class_label must be None for a regressor, got {class_label!r}. Pass it only for "
                "classifiers."
            )
        class_list: list[object] = self.classes[0].tolist()
        if isinstance(class_label, np.ndarray):
            class_label = class_label.tolist()
        if (class_index := _find_class_index(class_label, class_list)) < 0:
            raise ValueError(f"class_label must be one of {class_list}, got {class_label!r}.")
        return class_index

    @property
    def n_values_per_output(self) -> int:
        """The number of values that a scikit-learn leaf stores for each output."""
        return max(map(len, self.classes)) if self.classes else 1

    def to_target_matrix(self, values: Array | None = None) -> Float64Array:
        """Return `values` (by default the first output) as one column, or one-hot for classes."""
        values = self.values[:, 0] if values is None else values
        if self.classes is None:
            return values[:, None]
        return np.equal.outer(values, np.arange(self.n_values_per_output)).astype(np.float64)

    def to_leaf_value_columns(self) -> tuple[Int32Array, Float64Array]:
        """Return the column indices and the amounts that each label adds to its leaf's values.

        The columns are the flattened (output, class) pairs. Both arrays have the shape of `values`.
        """
        offsets = np.arange(self.values.shape[1], dtype=np.int32) * self.n_values_per_output
        if self.classes:
            return (self.values + offsets).astype(np.int32, order="C"), np.ones(self.values.shape)
        return np.tile(offsets, (len(self.values), 1)), self.values


def validate_class_labels(y: ArrayLike, name: str) -> Array:
    """Convert `y` to an array. Missing labels are kept, and later raise as unknown classes."""
    # check_array alone converts nullable integers to float64.
    y = y if sparse.issparse(y) else convert_to_array(y)
    labels: Array = check_array(
        y, ensure_2d=False, dtype=None, ensure_all_finite=False, input_name=name
    )
    return labels


def find_class_indices(labels: Array, classes: Array) -> Int32Array:
    """Return the index of each label in `classes`, which may be unsorted, or -1 if absent."""
    try:
        sort_order = classes.argsort()
        codes = sort_order.take(classes.searchsorted(labels, sorter=sort_order), mode="clip")
        return np.where(classes[codes] == labels, codes, -1).astype(np.int32)
    except TypeError, ValueError:
        class_list = classes.tolist()
        return np.array(
            [_find_class_index(label, class_list) for label in labels.tolist()], dtype=np.int32
        )


def _find_class_index(label: object, class_list: list[object]) -> int:
    is_known_class = isinstance(label, Hashable) and not is_missing(label) and label in class_list
    return class_list.index(label) if is_known_class else -1


def _encode_class_labels(labels: Array, classes: Array) -> Int32Array:
    codes = find_class_indices(labels, classes)
    if unknown_labels := labels[codes < 0][:1].tolist():
        hint = ""
        if isinstance(unknown_labels[0], str) and classes.dtype.kind in "iu":
            hint = " (a native booster identifies classes by index, so pass integer labels)"
        raise make_y_mismatch_error(
            f"the label {unknown_labels[0]!r} in y_train is not one of the model's classes, "
            f"{reprlib.repr(classes.tolist())}{hint}"
        )
    return codes
