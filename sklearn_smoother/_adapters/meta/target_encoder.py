"""Checks for TargetEncoder, whose cross-fitted `fit_transform` differs from its `transform`."""

import reprlib
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import clone
from sklearn.preprocessing import TargetEncoder

from ..._native.layout import Array, Float64Array
from ..._utils.dataframes import copy_input, count_rows, to_narwhals_frame
from ..._utils.diagnosis import WRONG_LABELS_CAUSE, format_value_pair
from ..._utils.errors import make_row_count_error, make_x_mismatch_error
from ..._utils.input_validators import make_pipeline_validator
from ..._utils.types import MatrixLike
from ..snapshot import snapshot_model


def iter_target_encoders(step: object) -> Iterator[Any]:
    """Yield the fitted TargetEncoders at any depth in `step`, which can be a list of steps."""
    if isinstance(step, list):
        for nested_step in step:
            yield from iter_target_encoders(nested_step)
    if isinstance(step, TargetEncoder) and hasattr(step, "encodings_"):
        yield step
    for attribute_name in ("steps", "transformer_list", "transformers_"):
        for _, nested_step, *_ in getattr(step, "__dict__", {}).get(attribute_name, ()):
            yield from iter_target_encoders(nested_step)


def check_target_encodings(steps: list[object], X: MatrixLike, y: ArrayLike) -> None:
    """Check that refitting the first encoder step on `X` and `y` reproduces its `encodings_`."""
    encoder_step_index = next(
        step_index for step_index, step in enumerate(steps) if any(iter_target_encoders(step))
    )
    refitted_step = clone(steps[encoder_step_index])
    for component in (refitted_step, *refitted_step.get_params().values()):
        if isinstance(component, TargetEncoder):
            # `encodings_` does not depend on the folds, and the original `cv` may require groups.
            component.cv = 2
    refitted_step.fit(copy_input(make_pipeline_validator(steps[:encoder_step_index])(X)), y)
    stored_encodings, recomputed_encodings = (
        np.concatenate(
            [
                component
                for encoder in iter_target_encoders(step)
                for component in encoder.encodings_
            ]
        )
        for step in (steps[encoder_step_index], refitted_step)
    )
    if stored_encodings.shape != recomputed_encodings.shape:
        difference_description = (
            f"{len(stored_encodings)} encodings stored, {len(recomputed_encodings)} recomputed"
        )
    elif not np.allclose(
        stored_encodings, recomputed_encodings, 1e-12, 1e-9 * np.ptp(stored_encodings)
    ):
        max_error_index = np.abs(stored_encodings - recomputed_encodings).argmax()
        difference_description = "{} stored, {} recomputed".format(
            *format_value_pair(
                stored_encodings[max_error_index], recomputed_encodings[max_error_index]
            )
        )
    else:
        return
    raise make_x_mismatch_error(
        "refitting the Pipeline's TargetEncoder on X_train and y_train gives different encodings "
        f"({difference_description})",
        WRONG_LABELS_CAUSE,
    )


def check_stored_rows(steps: list[object], X: MatrixLike, X_stored: MatrixLike) -> None:
    """Check the transformed `X` against `X_stored`, allowing for cross-fitted encodings."""
    if count_rows(X) != count_rows(X_stored):
        raise make_row_count_error(count_rows(X), count_rows(X_stored))
    # Identify the encoded columns: only they change when each category gets a distinct random
    # encoding.
    perturbed_steps, rng = snapshot_model(steps), np.random.default_rng(0)
    category_counts, n_folds = set(), 0
    for encoder in iter_target_encoders(perturbed_steps):
        encoder.encodings_ = [
            (rng.permutation(len(encodings)) + rng.random())
            / len(encodings)
            * (np.ptp(encodings) or 1)
            + encodings.min()
            for encodings in encoder.encodings_
        ]
        category_counts |= {len(encodings) for encodings in encoder.encodings_}
        n_splits = getattr(encoder.cv, "n_splits", encoder.cv)
        n_folds = max(n_folds, int(n_splits) if isinstance(n_splits, Integral) else count_rows(X))
    X_transformed = make_pipeline_validator(steps)(X)
    feature_matrices = (
        X_transformed,
        make_pipeline_validator(perturbed_steps)(X) if n_folds else X_transformed,
        X_stored,
    )
    for actual_column, perturbed_column, expected_column in _iter_column_triples(*feature_matrices):
        if _are_columns_close(actual_column, perturbed_column):
            is_consistent = _are_columns_close(actual_column, expected_column)
        else:
            # In a column that holds only encodings, each category has at most one value per fold.
            categories, codes = np.unique(perturbed_column, return_inverse=True)
            code_value_pairs = np.unique(
                np.column_stack([codes, expected_column.astype(np.float32)]), axis=0
            )
            max_values_per_category = int(
                np.unique(code_value_pairs[:, 0], return_counts=True)[1].max()
            )
            is_consistent = (
                len(categories) not in category_counts or max_values_per_category <= n_folds
            )
        if not is_consistent:
            raise make_x_mismatch_error(
                "the Pipeline's last step stores the column "
                f"{reprlib.repr(expected_column.tolist())}, but the transformed X_train has "
                f"{reprlib.repr(actual_column.tolist())}"
            )


def _iter_column_triples(
    X_transformed: MatrixLike, X_perturbed: MatrixLike, X_stored: MatrixLike
) -> Iterator[tuple[Array, ...]]:
    if not sparse.issparse(X_stored):
        return zip(*map(_iter_dense_columns, (X_transformed, X_perturbed, X_stored)), strict=True)
    matrices = [
        sparse.csc_array(matrix, dtype=np.float32)
        for matrix in (X_transformed, X_perturbed, X_stored)
    ]
    mismatch_indices = np.flatnonzero((matrices[0] != matrices[2]).sum(axis=0))
    return (
        tuple(matrix[:, [column_index]].toarray()[:, 0] for matrix in matrices)
        for column_index in mismatch_indices
    )


def _iter_dense_columns(X: MatrixLike) -> Iterator[Array]:
    if (frame := to_narwhals_frame(X)) is not None:
        return (column.to_numpy() for column in frame.iter_columns())
    X_array = np.asarray(X)
    return iter(X_array.reshape(len(X_array), -1).T)


def _are_columns_close(actual: Array, expected: Array) -> bool:
    try:
        actual_floats: Float64Array = actual.astype(np.float64)
    except TypeError, ValueError:
        return np.array_equal(actual.astype(str), expected.astype(str))
    # Pickles of older drop-in estimators store float32, and a step's `transform` and
    # `fit_transform` can differ by rounding error.
    finite_values = actual_floats[np.isfinite(actual_floats)]
    value_range = np.ptp(finite_values) if len(finite_values) else 0
    return np.allclose(
        actual_floats, expected.astype(np.float64), 2e-7, 1e-5 * value_range, equal_nan=True
    )
