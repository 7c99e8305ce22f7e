"""The lookup tables of categorical splits, in the layouts of `_native/category_sets.pxd`."""

from typing import NamedTuple, Self

import numpy as np

from ..._native import category_tables, tree_traversal
from ..._native.layout import (
    BITSET_LAYOUT,
    HASHED_LAYOUT,
    INLINE_LAYOUT,
    Array,
    BoolArray,
    Int32Array,
    Int64Array,
)
from .base import compute_offsets, make_size_limit_error

# Bitset offsets are 32-bit counts of bits, which limits the number of 32-bit words.
_MAX_BITSET_WORDS = 2**27
# A booster's tables may take the size of a serialized split for each split, or this minimum.
_TABLE_WORDS_PER_SPLIT = 24
_MIN_TABLE_BUDGET_WORDS = 2**17
# The number of splits whose bitsets are interleaved, which is the number of bits in a word.
SPLITS_PER_GROUP = 32
# Missing and out-of-range values have one index each, before the categories.
_RESERVED_INDEX_COUNT = 2


def _get_categorical_feature_mask(category_counts: Int64Array) -> BoolArray:
    # Prepend the numeric dummy column that leaves read. Each column has two feature indices, one
    # for each direction of missing values.
    return np.repeat(np.append(False, category_counts >= 0), 2)


class CategorySets(NamedTuple):
    """Lookup tables for categorical splits, in the layout of `_native/category_sets.pxd`."""

    # For each column, its number of categories, or -1 if it is numeric.
    category_counts: Int64Array
    layout: int
    feature_masks: Int32Array
    bitsets: Array
    words_per_split: int
    is_interleaved: bool = False

    @classmethod
    def allocate_bitsets(
        cls, category_counts: Int64Array, split_count: int, max_bitset_categories: int
    ) -> Self:
        """Allocate zeroed bitsets. Columns above `max_bitset_categories` use hashed splits."""
        max_categories = int(
            category_counts.max(initial=0, where=category_counts <= max_bitset_categories)
        )
        word_count = tree_traversal.get_bitset_length(max_categories)
        layout = (
            HASHED_LAYOUT
            if category_counts.max() > max_categories
            else BITSET_LAYOUT
            if word_count > 1
            else INLINE_LAYOUT
        )
        categorical_mask = _get_categorical_feature_mask(category_counts)
        if layout == INLINE_LAYOUT:
            return cls(
                category_counts, layout, categorical_mask - np.int32(1), np.zeros(1, np.uint32), 0
            )
        if split_count > (max_splits := _MAX_BITSET_WORDS // word_count - 1):
            raise make_size_limit_error(
                split_count,
                f"categorical splits with up to {max_categories} categories",
                max_splits,
            )
        bitsets = np.zeros((1 + split_count) * word_count, dtype=np.uint32)
        return cls(category_counts, layout, categorical_mask * np.int32(-1), bitsets, word_count)


class CategoricalSplits(NamedTuple):
    """A booster's categorical splits, each with a bitset of the library's category values."""

    # The indices among all splits, in increasing order.
    split_indices: Int64Array
    # The bitset of split i is `words[word_starts[i]:][:word_counts[i]]`, of dtype uint32.
    words: Array
    word_starts: Int64Array
    word_counts: Int64Array
    # The number of leading zero words that each bitset omits.
    word_offsets: Int64Array
    # The direction of the categories in the bitset. All other values except NaN take the other one.
    members_go_left: bool
    # Values from `min_value` are truncated to integers, and smaller values are in no bitset.
    min_value: float = 0.0

    def select_range(self, start: int, stop: int) -> Self | None:
        """Return the splits with indices in [start, stop), numbered from `start`, or None."""
        selection = slice(*self.split_indices.searchsorted([start, stop]))
        if selection.start == selection.stop:
            return None
        return self._replace(
            split_indices=self.split_indices[selection] - start,
            word_starts=self.word_starts[selection],
            word_counts=self.word_counts[selection],
            word_offsets=self.word_offsets[selection],
        )


class CategoryEncoder:
    """Assigns consecutive codes to the categories that occur in a column's splits.

    The size of the lookup tables therefore does not depend on the magnitude of the categories.
    """

    def __init__(self, splits: CategoricalSplits, split_columns: Int64Array) -> None:
        """`split_columns` has the index of each split's column among the categorical columns."""
        self.min_value = splits.min_value
        word_counts = np.zeros(split_columns.max() + 1, dtype=np.int64)
        np.maximum.at(word_counts, split_columns, splits.word_offsets + splits.word_counts)
        # `used_words` has the union of each column's bitsets, starting at `column_starts`.
        self.column_starts = compute_offsets(word_counts)
        self.used_words = np.zeros(self.column_starts[-1], dtype=np.uint32)
        used_word_starts = self.column_starts[split_columns] + splits.word_offsets
        category_tables.merge_bitsets(splits, used_word_starts, self.used_words)
        ranks = compute_offsets(np.bitwise_count(self.used_words))
        self.category_counts = np.diff(ranks[self.column_starts])
        # The code of the first category in each word of `used_words`.
        self.first_codes = ranks[:-1] - np.repeat(ranks[self.column_starts[:-1]], word_counts)


def _compute_table_starts(encoder: CategoryEncoder, split_columns: Int64Array) -> Int64Array:
    """Return the word offset of each column's interleaved bitsets, followed by the total."""
    group_lengths = encoder.category_counts + _RESERVED_INDEX_COUNT
    group_counts = -(-np.bincount(split_columns) // SPLITS_PER_GROUP)
    # The layout starts with an empty group.
    return int(group_lengths.max()) + compute_offsets(group_lengths * group_counts)


def is_within_table_budget(splits: CategoricalSplits, split_features: Array) -> bool:
    """Return whether the lookup tables of `splits` are small, or proportional to their bitsets.

    `split_features` has the feature of every split, including the numeric ones.
    """
    split_columns = np.unique(split_features[splits.split_indices], return_inverse=True)[1]
    table_words = _compute_table_starts(CategoryEncoder(splits, split_columns), split_columns)[-1]
    max_words = _TABLE_WORDS_PER_SPLIT * len(split_features) + 2 * splits.word_counts.sum()
    return bool(table_words <= min(max(max_words, _MIN_TABLE_BUDGET_WORDS), _MAX_BITSET_WORDS))


def build_interleaved_sets(
    splits: CategoricalSplits,
    encoder: CategoryEncoder,
    split_columns: Int64Array,
    missing_go_right: BoolArray,
    n_numeric_columns: int,
) -> tuple[CategorySets, Int64Array]:
    """Return the lookup tables and each split's key. The numeric columns come first."""
    split_counts = np.bincount(split_columns)
    group_lengths = encoder.category_counts + _RESERVED_INDEX_COUNT
    column_starts = _compute_table_starts(encoder, split_columns)
    if column_starts[-1] > _MAX_BITSET_WORDS:
        raise make_size_limit_error(
            32 * int(column_starts[-1]),
            "pairs of a categorical split and a category of its column in one tree",
            32 * _MAX_BITSET_WORDS,
        )
    sorted_ranks = np.argsort(np.argsort(split_columns, kind="stable"), kind="stable")
    group_indices, bit_indices = np.divmod(
        sorted_ranks - compute_offsets(split_counts)[split_columns], SPLITS_PER_GROUP
    )
    group_starts = column_starts[split_columns] + group_indices * group_lengths[split_columns]
    split_keys = SPLITS_PER_GROUP * group_starts + bit_indices
    bitsets = np.zeros(column_starts[-1], dtype=np.uint32)
    if splits.members_go_left:
        bitsets[column_starts[0] :] = np.iinfo(np.uint32).max
    used_word_starts = encoder.column_starts[split_columns] + splits.word_offsets
    category_tables.fill_interleaved_bitsets(
        splits, encoder, used_word_starts, split_keys, missing_go_right.view(np.uint8), bitsets
    )
    category_counts = np.append(np.full(n_numeric_columns, -1), encoder.category_counts)
    feature_masks = _get_categorical_feature_mask(category_counts) * np.int32(-1)
    category_sets = CategorySets(
        category_counts, BITSET_LAYOUT, feature_masks, bitsets, 0, is_interleaved=True
    )
    return category_sets, split_keys
