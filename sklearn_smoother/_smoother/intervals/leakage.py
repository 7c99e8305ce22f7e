"""Reject calibration rows that are training rows, whose errors are optimistically biased."""

import numpy as np
from scipy import special

from ..._core.base import Query
from ..._native.layout import Array, Float64Array
from ..state import SmootherState
from .duplicates import MIN_DISTINCT_ROWS, hash_labels, hash_rows

# Tolerated fraction of training rows among the calibration rows, beyond chance repeats. If the
# model predicts all of those exactly, a 90% interval loses one percentage point of coverage.
_MAX_OVERLAP_FRACTION = 0.1
_FALSE_POSITIVE_RATE = 1e-9


def check_no_training_overlap(
    state: SmootherState, query: Query, labels: Float64Array, training_labels: Float64Array
) -> bool:
    """Raise ValueError if significantly more calibration rows match training rows than by chance.

    The chance rate is the rate at which training rows match each other. Return whether more than
    `_MAX_OVERLAP_FRACTION` of the calibration rows match, which indicates that repeats are common.
    """
    training_keys, calibration_keys = hash_labels(training_labels), hash_labels(labels)
    if (training_rows := state.get_training_rows()) is not None:
        key_pairs = [
            (
                training_keys + hash_rows(training_rows),
                calibration_keys + hash_rows(query.X_original),
            )
        ]
    else:
        # Only the transformed rows stored by the last Pipeline step are available. TargetEncoder's
        # `transform` differs from its `fit_transform`, so also compare the labels alone.
        key_pairs = [
            (
                training_keys + hash_rows(state.operator.X_train),
                calibration_keys + hash_rows(query.X),
            ),
            (training_keys, calibration_keys),
        ]
    for training_keys, calibration_keys in key_pairs:
        if overlap_count := _count_significant_overlap(training_keys, calibration_keys):
            raise ValueError(
                f"{overlap_count:,} of the {len(calibration_keys):,} calibration rows are training "
                "rows, whose errors are optimistically biased. Pass held-out rows as X and y or, "
                "for a forest with bootstrap=True, call calibrate() without arguments."
            )
    return bool(np.isin(key_pairs[0][1], key_pairs[0][0]).mean() > _MAX_OVERLAP_FRACTION)


def _count_significant_overlap(training_keys: Array, calibration_keys: Array) -> int:
    unique_keys, key_counts = np.unique(training_keys, return_counts=True)
    overlap_count = int(np.isin(calibration_keys, unique_keys).sum())
    # Independent draws are unlikely to give most rows the same count above 1, so assume copies.
    frequencies = np.bincount(key_counts)
    is_replicated = len(unique_keys) >= MIN_DISTINCT_ROWS and frequencies.max() > 0.75 * len(
        unique_keys
    )
    copy_count = frequencies.argmax() if is_replicated else 1
    unique_fraction = key_counts[key_counts <= copy_count].sum() / len(training_keys)
    max_overlap_probability = 1 - unique_fraction * (1 - _MAX_OVERLAP_FRACTION)
    is_significant = (
        special.bdtrc(overlap_count - 1, len(calibration_keys), max_overlap_probability)
        < _FALSE_POSITIVE_RATE
    )
    return (
        overlap_count
        if is_significant
        or (len(unique_keys) > 1 and np.array_equal(training_keys, calibration_keys))
        else 0
    )
