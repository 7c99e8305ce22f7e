"""Reproduce the training-time leaf indices of a model with categorical target statistics (CTRs).

During fit, CatBoost permutes the rows, and encodes each row's category from the labels of the
preceding rows. Prediction uses all training rows instead, so some rows reach different leaves.
"""

from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from catboost.utils import calculate_quantization_grid

from ..._native import catboost_ctr
from ..._native.layout import Array, Int64Array
from ..._utils.input_validators import ValidatedInput
from ..._utils.parallel import ExecutionContext, split_range
from .flatbuffer_model import CatBoostSplits, CtrFeature, FeatureCombination
from .input_validator import extract_numeric_columns, hash_categories
from .predictors import FeatureBinner, traverse_trees

# Trees per batch. Each CTR feature of a batch occupies one byte per row until the batch is done.
_TREE_BATCH_SIZE = 128
# A large odd multiplier, which mixes the components of a group key over 64 bits.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# Above this row count, CatBoost samples rows for each permutation, to quantize text and embedding
# features. Even without such features, that sampling advances the generator of the permutations.
_PERMUTATION_SAMPLE_SIZE = 100_000


def list_border_sample_sizes(
    params: dict[str, Any], splits: CatBoostSplits, n_rows: int
) -> list[int]:
    """Return the sample sizes that fit may have used to quantize X, the most likely first.

    0 means no sampling. The model does not record whether its Pool was already quantized.
    """
    options = params["data_processing_options"]
    sample_size = options["float_features_binarization"]["dev_max_subset_size_for_build_borders"]
    has_numeric_columns = len(splits.feature_names) > len(splits.categorical_indices)
    return (
        [sample_size, 0]
        if n_rows > sample_size and has_numeric_columns and not options["has_time"]
        else [0]
    )


def compute_training_permutation(
    params: dict[str, Any], n_rows: int, border_sample_size: int
) -> Int64Array:
    """Return the row permutation with which fit computed the leaf values."""
    permutation = np.arange(n_rows, dtype=np.int64)
    if params["data_processing_options"]["has_time"]:
        return permutation
    shuffler = catboost_ctr.CatBoostRng(params["random_seed"])
    shuffler.shuffle_indices(permutation)
    if border_sample_size:
        shuffler.skip_sample_draws(n_rows, border_sample_size)
    # Later shuffles permute whole blocks. Leaf values use the last one, and splits use the others.
    options = params["boosting_options"]
    block_size = options["fold_permutation_block"] or min(256, n_rows // 1000 + 1)
    for _ in range(max(options["permutation_count"] - 1, 1)):
        if n_rows > _PERMUTATION_SAMPLE_SIZE:
            shuffler.skip_sample_draws(n_rows, _PERMUTATION_SAMPLE_SIZE)
        block_indices = np.arange(-(-n_rows // block_size), dtype=np.int64)
        shuffler.shuffle_indices(block_indices)
    row_indices: Int64Array = (block_indices[:, None] * block_size + np.arange(block_size)).ravel()
    return permutation.take(row_indices[row_indices < n_rows])


class _CtrEncoder:
    """Computes ordered target statistics. All per-row arrays are in `permutation` order."""

    def __init__(
        self,
        params: dict[str, Any],
        X: ValidatedInput,
        y: Array,
        permutation: Int64Array,
        categorical_indices: list[int],
    ) -> None:
        self._cat_feature_params = params["cat_feature_params"]
        self._is_multiclass = params["loss_function"]["type"].startswith("MultiClass")
        self._y = y.astype(np.float32).take(permutation)
        self._categorical_indices = categorical_indices
        self._get_category_hashes = cache(
            lambda column: hash_categories(X, column).take(permutation)
        )
        self._get_numeric_column = cache(
            lambda column: extract_numeric_columns(X, [column]).take(permutation)
        )
        self._get_label_bins = cache(self._bin_labels)

    def compute_group_ids(
        self, combination: FeatureCombination, nan_is_max_columns: set[int]
    ) -> Int64Array:
        key_components: list[Array] = [
            self._get_category_hashes(column_index).view(np.uint32)
            for column_index in combination.categorical_indices
        ]
        key_components += [
            self._get_category_hashes(column) == value
            for column, value in combination.equality_conditions
        ]
        for column, border in combination.threshold_conditions:
            column_values = self._get_numeric_column(column)
            key_components.append(
                ~(column_values <= border)
                if column in nan_is_max_columns
                else column_values > border
            )
        keys = np.zeros(len(self._y), dtype=np.uint64)
        for component in key_components:
            keys += component
            keys *= _HASH_MULTIPLIER
        return np.asarray(pd.factorize(keys)[0], dtype=np.int64)

    def _bin_labels(self, border_count: int, border_type: str) -> tuple[Array, int]:
        """Return the bin index of each label, and the largest possible bin index."""
        if self._is_multiclass:
            present_classes, class_indices = np.unique(self._y, return_inverse=True)
            return class_indices, len(present_classes) - 1
        borders = np.sort(calculate_quantization_grid(self._y, border_count, border_type))
        return borders.searchsorted(self._y), len(borders)

    def _find_ctr_description(self, ctr_feature: CtrFeature) -> dict[str, Any]:
        """Return the entry of `simple_ctr`, or of a related option, that defines `ctr_feature`."""
        combination, cat_feature_params = ctr_feature.combination, self._cat_feature_params
        candidates = cat_feature_params["combinations_ctrs"]
        if (
            len(combination.categorical_indices) == 1
            and not combination.threshold_conditions
            and not combination.equality_conditions
        ):
            column = str(combination.categorical_indices[0])
            candidates = cat_feature_params["per_feature_ctrs"].get(
                column, cat_feature_params["simple_ctrs"]
            )
        matching_entries = [
            entry for entry in candidates if entry["ctr_type"] == ctr_feature.ctr_type
        ]
        description: dict[str, Any] = max(
            matching_entries,
            key=lambda entry: (
                ctr_feature.prior in [np.float32(prior[0]) for prior in entry["priors"]]
            ),
        )
        return description

    def _compute_sums_and_counts(
        self, ctr_feature: CtrFeature, group_ids: Int64Array
    ) -> tuple[Array, Array]:
        if ctr_feature.ctr_type == "Counter":
            group_sizes = np.bincount(group_ids).astype(np.float32)
            return group_sizes.take(group_ids), np.asarray(group_sizes.max())
        bins, max_bin = self._get_label_bins(
            **self._find_ctr_description(ctr_feature)["target_binarization"]
        )
        if ctr_feature.ctr_type == "Borders":
            values: Array = bins > ctr_feature.label_bin
        elif ctr_feature.ctr_type == "Buckets":
            values = bins == ctr_feature.label_bin
        else:
            values = bins / max_bin
        running_totals = np.zeros((group_ids.max() + 1, 2), dtype=np.float32)
        out = np.empty((2, len(group_ids)), dtype=np.float32)
        catboost_ctr.compute_group_prefix_sums(
            group_ids, values.astype(np.float32), running_totals, out
        )
        return out[0], out[1]

    def compute_bins(self, ctr_feature: CtrFeature, group_ids: Int64Array) -> Array:
        # CTR values often equal a bin border, so use CatBoost's float32 operations, in its order.
        sums, counts = self._compute_sums_and_counts(ctr_feature, group_ids)
        prior = np.float32(ctr_feature.prior)
        lower_bound, upper_bound = min(prior, np.float32(0)), max(prior, np.float32(1))
        n_bins = np.float32(round(ctr_feature.scale * (upper_bound - lower_bound)))
        ctr_values = (sums + prior) / (counts + np.float32(1))
        bins: Array = ((ctr_values - lower_bound) / (upper_bound - lower_bound) * n_bins).astype(
            np.uint8
        )
        return bins


def compute_training_leaves(
    splits: CatBoostSplits,
    leaf_starts: Int64Array,
    params: dict[str, object],
    X: ValidatedInput,
    y: Array,
    border_sample_size: int,
    context: ExecutionContext,
) -> Array:
    """Return each training row's leaf index within each tree, of shape (n_trees, n_rows).

    For a classifier, `y` holds class indices.
    """
    permutation = compute_training_permutation(params, len(y), border_sample_size)
    encoder = _CtrEncoder(params, X, y, permutation, splits.used_columns[1])
    nan_is_max_columns = {
        feature.column_index for feature in splits.numeric_features if feature.nan_is_max
    }
    binner = FeatureBinner(splits)
    feature_bins, split_conditions = binner(X, n_extra_columns=0), binner.split_conditions.copy()
    leaf_counts = np.diff(leaf_starts)
    leaf_indices = np.empty(
        (len(leaf_counts), len(y)), dtype=np.min_scalar_type(leaf_counts.max() - 1)
    )
    batches = split_range(len(leaf_counts), _TREE_BATCH_SIZE)
    for tree_slice in context.track_progress(batches, len(batches), "encoding categories"):
        columns = split_conditions[
            splits.condition_starts[tree_slice.start] : splits.condition_starts[tree_slice.stop], 0
        ]
        is_ctr = columns >= binner.n_binned_columns
        used_ctr_indices, inverse_indices = np.unique(
            columns[is_ctr] - binner.n_binned_columns, return_inverse=True
        )
        columns[is_ctr] = binner.n_binned_columns + inverse_indices
        bins = np.empty(
            (binner.n_binned_columns + len(used_ctr_indices) + 1, len(y)), dtype=np.uint8
        )
        bins[: binner.n_binned_columns] = feature_bins
        indexed_ctr_features = enumerate(
            (splits.ctr_features[index] for index in used_ctr_indices), binner.n_binned_columns
        )
        # CTR features of the same combination are adjacent in the model, as groupby requires.
        for combination, combination_ctrs in groupby(
            indexed_ctr_features, lambda item: item[1].combination
        ):
            group_ids = encoder.compute_group_ids(combination, nan_is_max_columns)
            for index, ctr_feature in combination_ctrs:
                bins[index, permutation] = encoder.compute_bins(ctr_feature, group_ids)
        for tree_index in range(tree_slice.start, tree_slice.stop):
            tree_leaves = np.empty((1, len(y)), dtype=np.int32)
            traverse_trees(
                splits,
                bins,
                split_conditions,
                leaf_starts,
                slice(tree_index, tree_index + 1),
                tree_leaves,
            )
            leaf_indices[tree_index] = tree_leaves[0] - int(leaf_starts[tree_index])
    return leaf_indices
