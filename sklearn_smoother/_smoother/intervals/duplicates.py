"""Distinguish copies of one observation from rows that are equal by chance.

In discrete data, a new row often equals a training row, so equal rows are independent draws.
Copies, as from oversampling or a join, are dependent: a new query has no copy in the training set.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._native.layout import Array, BoolArray, Float64Array
from ..._utils.dataframes import count_rows, to_narwhals_frame

# Maximum factor by which equal features can raise the odds of equal labels in independent draws.
_MAX_LABEL_ODDS_RATIO = 30
# If rows with equal features agree on the label more often than this, the remaining disagreements
# are not evidence of independent draws.
_MAX_LABEL_AGREEMENT = 0.9
# Maximum factor by which correlated columns repeat more often than independent columns would.
_MAX_REPEAT_RATIO = 10
# With fewer distinct rows, value frequencies and the distribution of counts are uninformative.
MIN_DISTINCT_ROWS = 20
# A feature vector is rare if its expected number of other occurrences is below this threshold.
_MAX_RARE_FEATURE_COUNT = 1e-3
# If the least probable rows have more chance repeats than this, counts cannot identify copies.
_MAX_IMPROBABLE_COUNT = 0.2
# Fraction of the least probable rows that must repeat, beyond chance, to indicate partial copying.
_MIN_COPIED_FRACTION = 0.1
# A row is a point mass if its count exceeds _MIN_POINT_MASS_RATIO times the count of every row
# outside the _MAX_POINT_MASS_COUNT most frequent rows.
_MIN_POINT_MASS_RATIO = 10
_MAX_POINT_MASS_COUNT = 5


class _DistinctRows(NamedTuple):
    counts: Array
    feature_keys: Array
    # The label of the first output.
    labels: Array
    # The fraction of the other distinct rows that have equal labels in all outputs.
    label_frequencies: Float64Array
    feature_probabilities: Float64Array

    def select_rows(self, mask: BoolArray) -> _DistinctRows:
        return _DistinctRows(*(field[mask] for field in self))


def find_duplicates(X: Any, y: Array, groups: Array | None = None) -> Array | None:
    """Return the index of the first copy of each row, or None if there are no copies.

    `groups` contains integer codes. If all rows of a group are identical, they count as copies.
    """
    feature_keys, label_keys = hash_rows(X), hash_labels(y)
    keys = feature_keys + label_keys
    if np.diff(np.sort(keys)).all():
        return None
    original_indices = np.arange(len(keys))
    if groups is not None:
        first_rows, codes = np.unique(groups, True, True)[1:]
        uniform_group_mask = _sum_by_key(codes, keys != keys[first_rows[codes]]) == 0
        original_indices[uniform_group_mask] = first_rows[codes[uniform_group_mask]]
    rows = np.unique(original_indices)
    _, first_indices, codes, counts = np.unique(keys[rows], True, True, True)
    if MIN_DISTINCT_ROWS <= len(counts) < len(rows):
        first_rows = rows[first_indices]
        distinct_rows = _DistinctRows(
            counts,
            feature_keys[first_rows],
            y.reshape(len(y), -1)[first_rows, 0],
            (_sum_by_key(label_keys[first_rows]) - 1) / (len(counts) - 1),
            _estimate_row_probabilities(X, first_rows),
        )
        source_rows = rows[_split_into_draws(codes, counts, _estimate_draw_counts(distinct_rows))]
        original_indices = source_rows[rows.searchsorted(original_indices)]
    return original_indices if (original_indices != np.arange(len(keys))).any() else None


def merge_duplicate_weights(weights: Float64Array, original_indices: Array | None) -> Float64Array:
    """Give each set of copies its mean positive weight, on its first row of positive weight.

    The other copies get weight 0.
    """
    if original_indices is None:
        return weights
    rows = np.flatnonzero(weights)
    _, first_indices, codes, counts = np.unique(original_indices[rows], True, True, True)
    merged_weights = np.zeros(len(weights))
    merged_weights[rows[first_indices]] = np.bincount(codes, weights[rows]) / counts
    return merged_weights


def _split_into_draws(codes: Array, counts: Array, draw_counts: Array) -> Array:
    """Split the rows of each code evenly into `draw_counts[code]` independent draws.

    Return, for each row, the index of the first row of its draw.
    """
    order = np.argsort(codes, kind="stable")
    run_offsets, run_lengths, run_draw_counts = (
        values[codes[order]] for values in (np.cumsum(counts) - counts, counts, draw_counts)
    )
    draw_indices = (np.arange(len(codes)) - run_offsets) * run_draw_counts // run_lengths
    first_rows = np.empty_like(order)
    first_rows[order] = order[run_offsets - (-draw_indices * run_lengths // run_draw_counts)]
    return first_rows


def _estimate_draw_counts(rows: _DistinctRows) -> Array:
    """Return the number of independent draws among the occurrences of each distinct row."""
    # If the entire dataset was replicated, over 90% of the counts have a common divisor.
    divisors = range(int(np.median(rows.counts)), 0, -1)
    divisor = next(value for value in divisors if np.mean(rows.counts % value == 0) > 0.9)
    chance_counts = _estimate_duplicate_counts(rows)
    copy_count = None if divisor > 1 else _estimate_copy_count(rows, chance_counts)
    # The number of copies per draw varies, and splitting a draw leaks its label, so subtract one
    # standard deviation before dividing.
    margin = np.sqrt((copy_count or 1) - 1)
    counts = np.rint((rows.counts - margin) / (copy_count or divisor)).clip(min=1).astype(np.intp)
    if copy_count is not None:
        chance_mask = counts - 1 <= _MAX_REPEAT_RATIO * chance_counts
    else:
        # Test rare and frequent feature vectors separately: chance repeats of frequent vectors are
        # not evidence about rare vectors.
        chance_mask = np.empty(len(counts), dtype=bool)
        rare_mask = len(counts) * rows.feature_probabilities < _MAX_RARE_FEATURE_COUNT
        for mask in filter(np.any, (rare_mask, ~rare_mask)):
            stratum = rows._replace(counts=counts).select_rows(mask)
            chance_mask[mask] = _find_chance_repeats(stratum, counts.sum())
    point_mass_mask = counts > _MIN_POINT_MASS_RATIO * np.sort(counts)[-1 - _MAX_POINT_MASS_COUNT]
    return np.asarray(np.where(chance_mask | point_mass_mask, counts, 1))


def _estimate_duplicate_counts(rows: _DistinctRows) -> Float64Array:
    """Estimate the number of chance repeats of each row, using statistics unaffected by copies."""
    feature_counts = np.maximum(
        len(rows.counts) * rows.feature_probabilities, _sum_by_key(rows.feature_keys) - 1
    )
    if len(np.unique(rows.feature_keys)) == len(rows.counts):
        # The features may determine the label, in which case equal features imply equal rows.
        return np.asarray(feature_counts)
    tie_probability = min(_estimate_max_tie_probability(rows.feature_keys, rows.labels) / 2, 1)
    return np.asarray(feature_counts * np.maximum(rows.label_frequencies, tie_probability))


def _estimate_copy_count(rows: _DistinctRows, chance_counts: Float64Array) -> float | None:
    """Estimate the number of copies per draw from the counts of the least probable rows.

    Return None if chance repeats can explain those counts.
    """
    probabilities = rows.feature_probabilities * (rows.label_frequencies + 1 / len(rows.counts))
    improbable_mask = probabilities <= np.quantile(probabilities, 0.25)
    counts, chance_count = rows.counts[improbable_mask], chance_counts[improbable_mask].mean()
    if chance_count > _MAX_IMPROBABLE_COUNT or _has_one_repeated_label_per_key(rows):
        return None
    if (median := np.median(counts)) >= 2:
        return float(counts.clip(max=3 * median).mean())
    repeated_fraction = np.mean(counts > 1)
    return 1.0 if repeated_fraction > _MIN_COPIED_FRACTION + 2 * chance_count else None


def _find_chance_repeats(rows: _DistinctRows, total_count: int) -> BoolArray:
    """Return a mask of the `rows` whose counts are plausible in `total_count` independent draws."""
    counts = rows.counts
    same_feature_counts = _sum_by_key(rows.feature_keys, counts) - 1
    has_feature_match = same_feature_counts > 0
    if not has_feature_match.any():
        return np.ones(len(counts), dtype=bool)
    # Copies always have equal labels, whereas independent draws with equal features often do not.
    agreements = (counts[has_feature_match] - 1) / same_feature_counts[has_feature_match]
    agreement = np.average(agreements, None, counts[has_feature_match])
    baseline_agreement = rows.label_frequencies.mean()
    odds_limit = _MAX_LABEL_ODDS_RATIO * baseline_agreement * (1 - agreement)
    if agreement <= _MAX_LABEL_AGREEMENT and (
        agreement * (1 - baseline_agreement) <= odds_limit
        or agreement <= _estimate_max_tie_probability(rows.feature_keys, rows.labels)
        or _has_one_repeated_label_per_key(rows)
    ):
        return np.ones(len(counts), dtype=bool)
    expected_counts = total_count * rows.feature_probabilities
    # If `agreement` is 1, the features determine the label, so the label frequency does not apply.
    if agreement < 1:
        expected_counts *= np.minimum(_MAX_LABEL_ODDS_RATIO * rows.label_frequencies, 1)
    chance_mask: BoolArray = counts - 1 <= _MAX_REPEAT_RATIO * expected_counts
    return chance_mask


def _has_one_repeated_label_per_key(rows: _DistinctRows) -> bool:
    """Return whether each feature vector has one repeated label, as a product has a list price.

    If the repeats were duplicated records, the distinct rows that share a `feature_keys` value
    would repeat independently. Return True if pairs of repeated rows with the same key number
    well below `expected_count`, their expected number under independence.
    """
    repeated_mask, other_counts = rows.counts > 1, _sum_by_key(rows.feature_keys) - 1
    repeated_counts = _sum_by_key(rows.feature_keys, repeated_mask) - repeated_mask
    if not other_counts.any():
        return False
    expected_count = other_counts[repeated_mask].sum() * repeated_mask[other_counts > 0].mean()
    return bool(repeated_counts[repeated_mask].sum() + 2 < expected_count / 4)


def _estimate_max_tie_probability(feature_keys: Array, labels: Array) -> float:
    """Estimate an upper bound on the probability that rows with equal features have equal labels.

    Ties are frequent if the dispersion of those labels is a small multiple of the label resolution.
    """
    order = np.lexsort((labels, feature_keys))
    same_features = np.diff(feature_keys[order]) == 0
    label_differences = np.diff(labels[order])[same_features]
    if not label_differences.any():
        return 0.0
    # Gaps between sorted labels shrink as more rows share the features, so multiply by that count.
    label_dispersion = np.median(label_differences[label_differences > 0]) * np.median(
        _sum_by_key(feature_keys)[order[1:][same_features]]
    )
    return float(2 * np.diff(np.unique(labels)).min() / label_dispersion)


def _sum_by_key(keys: Array, values: Array | None = None) -> Array:
    codes = np.unique(keys, return_inverse=True)[1]
    sums: Array = np.bincount(codes, values)[codes]
    return sums


def _estimate_row_probabilities(X: Any, rows: Array) -> Float64Array:
    """Estimate each row's probability as the product of its value frequencies in the other `rows`.

    Adjacent columns that are never both nonzero, as after one-hot encoding, count as one variable.
    """

    def compute_log_frequencies(counts: Array) -> Array:
        log_frequencies: Array = np.log(np.maximum(counts - 1, 1e-9) / (len(rows) - 1))
        return log_frequencies

    log_probabilities = np.zeros(len(rows))
    if sparse.issparse(X):
        X_csc = sparse.csc_array(sparse.csr_array(X)[rows])
        X_csc.eliminate_zeros()
        entries = X_csc.tocoo()
        variables = np.empty(X_csc.nnz, dtype=np.intp)
        variable, last_variables = 0, np.full(len(rows), -1)
        for start, stop in pairwise(np.unique(X_csc.indptr)):
            variable += int((last_variables[entries.row[start:stop]] == variable).any())
            variables[start:stop] = last_variables[entries.row[start:stop]] = variable
        keys = _hash_values(entries.data) * _generate_hash_multipliers(X.shape[1])[entries.col]
        zero_terms = compute_log_frequencies(len(rows) - np.bincount(variables))
        terms = compute_log_frequencies(_sum_by_key(keys)) - zero_terms[variables]
        log_probabilities += zero_terms.sum() + np.bincount(entries.row, terms, len(rows))
    else:
        keys = np.zeros(len(rows), dtype=np.uint64)
        for column_keys in _hash_columns(X):
            if np.logical_and(keys, column_keys[rows]).any():
                log_probabilities += compute_log_frequencies(_sum_by_key(keys))
                keys[:] = 0
            keys += column_keys[rows]
        log_probabilities += compute_log_frequencies(_sum_by_key(keys))
    return np.exp(log_probabilities)


def hash_labels(y: Array) -> Array:
    """Return a hash of each row of `y`, which can be added to the result of `hash_rows`."""
    label_matrix = y.reshape(len(y), -1)
    keys: Array = (
        _hash_numbers(label_matrix) * _generate_hash_multipliers(label_matrix.shape[1], seed=1)
    ).sum(axis=1)
    return keys


def hash_rows(X: Any) -> Array:
    """Return a container-independent hash of each row, or zeros if the type of X is unsupported."""
    keys = np.zeros(count_rows(X), dtype=np.uint64)
    if sparse.issparse(X):
        entries = sparse.coo_array(X)
        np.add.at(
            keys,
            entries.row,
            _hash_values(entries.data) * _generate_hash_multipliers(X.shape[1])[entries.col],
        )
        return keys
    return sum(_hash_columns(X), keys)


def _hash_columns(X: Any) -> Iterator[Array]:
    if (frame := to_narwhals_frame(X)) is not None:
        columns = [column.to_numpy() for column in frame.iter_columns()]
    elif isinstance(X, list | tuple) or hasattr(X, "__array__"):
        X_array = np.asarray(X, dtype=None if isinstance(X, np.ndarray) else object)
        columns = list(X_array.reshape(count_rows(X), -1).T)
    else:
        columns = []
    for column, multiplier in zip(columns, _generate_hash_multipliers(len(columns)), strict=True):
        yield _hash_values(column) * multiplier


def _hash_numbers(numbers: Array) -> Array:
    """Hash `numbers` by value. Zero hashes to zero, to match the implicit zeros of sparse rows."""
    bits: Array = np.where(np.isnan(numbers), np.inf, numbers + 0.0).astype(float).view(np.uint64)
    # Mix in the high bits: round numbers have zero low bits, which would make row hashes collide.
    bits ^= bits >> np.uint64(32)
    return bits


def _hash_values(values: Array) -> Array:
    try:
        # Hash in float32, the dtype in which trees and older estimator pickles store rows.
        with np.errstate(over="ignore"):
            return _hash_numbers(values.astype(np.float32))
    except TypeError, ValueError:
        keys: Array = np.array([hash(str(value)) for value in values]).view(np.uint64)
        return keys


def _generate_hash_multipliers(n_columns: int, seed: int = 0) -> Array:
    rng = np.random.default_rng(seed)
    return rng.integers(2**64, size=n_columns, dtype=np.uint64) | np.uint64(1)
