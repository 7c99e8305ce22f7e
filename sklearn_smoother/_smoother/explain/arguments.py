"""Validate the query labels, query weights and `groups` arguments."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from ..._native.layout import Array, Float64Array, Int32Array
from ..._utils.dataframes import compute_if_lazy, convert_to_array, count_rows, is_missing
from ..._utils.targets import TrainingTargets, find_class_indices, validate_class_labels
from ..._utils.training_data import SYNTHETIC_ORIGIN, UNKNOWN_ORIGIN
from ..._utils.validation import validate_floats, validate_query_weights
from ..state import SmootherState


class GroupEncoding(NamedTuple):
    names: Array
    # For each training row, the index of its group in `names`.
    codes: Int32Array

    def sum_by_group(self, values: Array | None) -> Array:
        """Return the sum of `values` in each group, or the group sizes if `values` is None."""
        return np.bincount(self.codes, values, len(self.names))


# For a Pipeline with a resampler: the index of each resampled training row in the original input,
# and the number of input rows (None if unknown).
RowOrigins = tuple[Array, int | None]


def get_row_origins(state: SmootherState) -> RowOrigins | None:
    if state.source_row_indices is None or (state.source_row_indices == UNKNOWN_ORIGIN).any():
        return None
    input_data = state.data.y if state.data.X is None else state.data.X
    return state.source_row_indices, None if input_data is None else count_rows(input_data)


def validate_groups(
    groups: ArrayLike,
    n_rows: int,
    origins: RowOrigins | None,
    row_description: str = "training rows",
) -> GroupEncoding:
    """Validate and encode `groups`, which has one value for each of `n_rows` rows.

    If `origins` is not None, `groups` may instead have one value per row before resampling.
    """
    groups = compute_if_lazy(groups)
    # np.asarray would convert a mixed-type list to strings, and a list of tuples to a 2-D array.
    is_sequence = isinstance(groups, list | tuple)
    values = np.fromiter(cast(Any, groups), object) if is_sequence else convert_to_array(groups)
    n_values = len(values) if values.ndim and values.shape[1:] in [(), (1,)] else -1
    if origins is not None:
        origin_indices, n_input_rows = origins
        if n_values == n_input_rows or (
            n_input_rows is None and origin_indices.max() < n_values != n_rows
        ):
            resampled_groups = values.ravel()[origin_indices]
            synthetic_mask = origin_indices == SYNTHETIC_ORIGIN
            if synthetic_mask.any():
                # astype(object) would convert nanosecond datetimes and timedeltas to integers.
                resampled_groups = (
                    np.fromiter(resampled_groups, object)
                    if resampled_groups.dtype.kind in "mM"
                    else resampled_groups.astype(object)
                )
                resampled_groups[synthetic_mask] = "synthetic"
            return _encode_groups(resampled_groups)
    if n_values != n_rows:
        expected_count = n_rows if origins is None else origins[1] or n_rows
        raise ValueError(
            f"groups must have one value for each of the {expected_count:,} {row_description}, "
            f"got shape {values.shape}. Pass a 1-D array or a DataFrame column in row order."
        )
    return _encode_groups(values.ravel())


def _encode_groups(values: Array) -> GroupEncoding:
    """Encode `values` as integer codes, sorting the group names if they are comparable.

    All missing values form one group, which has the last code.
    """
    if values.dtype != object:
        names, codes = np.unique(values, return_inverse=True)
        return GroupEncoding(names, codes.astype(np.int32))
    items = values.tolist()
    if not all(issubclass(item_type, Hashable) for item_type in set(map(type, items))):
        invalid_item = next(item for item in items if not issubclass(type(item), Hashable))
        raise TypeError(
            "groups must contain hashable values, such as strings or numbers, got a value of type "
            f"{type(invalid_item).__name__}."
        )
    unique_items = dict.fromkeys(items)
    non_missing_items = [item for item in unique_items if not is_missing(item)]
    with suppress(TypeError):
        non_missing_items = sorted(non_missing_items)
    code_by_name = dict.fromkeys(unique_items, len(non_missing_items)) | {
        name: code for code, name in enumerate(non_missing_items)
    }
    names = np.fromiter(
        non_missing_items + [None] * (len(non_missing_items) < len(unique_items)), object
    )
    return GroupEncoding(names, np.fromiter(map(code_by_name.__getitem__, items), np.int32))


def normalize_query_weights(weights: ArrayLike, parameter_name: str) -> Float64Array:
    """Validate the query `weights` and scale them to sum to 1."""
    normalized_weights = validate_query_weights(weights, parameter_name)
    # Divide by the maximum first, so that the sum cannot overflow.
    normalized_weights = normalized_weights / normalized_weights.max()
    return np.asarray(normalized_weights / normalized_weights.sum())


def validate_query_labels(y: ArrayLike, training_targets: TrainingTargets) -> Array:
    """Validate `y` and apply the same encoding or transform as in `training_targets.values`."""
    if y is None:
        raise ValueError("influence requires y, got None. Pass the true labels of the rows in X.")
    if training_targets.classes is None:
        y_validated = validate_floats(y, "y")
    else:
        y_validated = validate_class_labels(compute_if_lazy(y), "y")
    y_validated = y_validated.reshape(len(y_validated), -1)
    if y_validated.shape[1] != training_targets.values.shape[1]:
        raise ValueError(
            f"y has {y_validated.shape[1]} column(s), expected "
            f"{training_targets.values.shape[1]}. Pass one column per output of this Smoother."
        )
    if training_targets.classes is not None:
        return np.column_stack(
            list(map(_encode_known_classes, y_validated.T, training_targets.classes, strict=True))
        )
    if training_targets.transforms is None:
        return np.asarray(y_validated)
    transform_column_pairs = zip(training_targets.transforms, y_validated.T, strict=True)
    return np.column_stack(
        [transform.transform_labels(column) for transform, column in transform_column_pairs]
    )


def _encode_known_classes(labels: Array, classes: Array) -> Int32Array:
    class_indices = find_class_indices(labels, classes)
    if unknown_labels := labels[class_indices < 0][:1].tolist():
        raise ValueError(
            f"y contains {unknown_labels[0]!r}, expected one of the model's classes "
            f"{classes.tolist()}."
        )
    return class_indices
