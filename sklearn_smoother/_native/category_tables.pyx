"""Convert the category sets of a booster's splits to interleaved bitsets; see category_sets.pxd.

`splits` is a CategoricalSplits and `encoder` is a CategoryEncoder, both of
`_core/predictors/categories.py`.
"""
import numpy as np

from cython cimport floating
from libc.stdint cimport int32_t, int64_t, uint32_t

from .category_sets cimport FIRST_CATEGORY_INDEX, MISSING_INDEX
from .compiler cimport count_set_bits, count_trailing_zeros


def pack_category_lists(
    const int32_t[::1] categories, const int64_t[::1] list_starts, const int64_t[::1] list_sizes
):
    """Convert lists of `categories` to bitsets without leading or trailing zero words.

    Return the concatenated bitsets, and the `word_offsets` and `word_counts` of CategoricalSplits.
    """
    word_offsets, word_counts = np.empty((2, list_starts.shape[0]), dtype=np.int64)
    cdef int64_t[::1] word_offsets_view = word_offsets, word_counts_view = word_counts
    cdef Py_ssize_t i, k, word_start = 0, total_words = 0
    cdef uint32_t category_bits, min_category, max_category
    for i in range(list_starts.shape[0]):
        if not 0 <= list_starts[i] <= list_starts[i] + list_sizes[i] <= categories.shape[0]:
            raise ValueError(f"Category list {i} exceeds the {categories.shape[0]} categories.")
        min_category = max_category = categories[list_starts[i]] if list_sizes[i] else 0
        for k in range(list_starts[i], list_starts[i] + list_sizes[i]):
            min_category = min(min_category, <uint32_t> categories[k])
            max_category = max(max_category, <uint32_t> categories[k])
        word_offsets_view[i] = min_category // 32
        word_counts_view[i] = max_category // 32 - min_category // 32 + 1
        total_words += word_counts_view[i]
    words = np.zeros(total_words, dtype=np.uint32)
    cdef uint32_t[::1] words_view = words
    with nogil:
        for i in range(list_starts.shape[0]):
            for k in range(list_starts[i], list_starts[i] + list_sizes[i]):
                category_bits = <uint32_t> categories[k] - 32 * word_offsets_view[i]
                words_view[word_start + category_bits // 32] |= 1U << (category_bits % 32)
            word_start += word_counts_view[i]
    return words, word_offsets, word_counts


def merge_bitsets(splits, const int64_t[::1] output_starts, uint32_t[::1] out):
    """Add the categories of split i to the bitset that starts at out[output_starts[i]]."""
    cdef const uint32_t[::1] words = splits.words
    cdef const int64_t[::1] word_starts = splits.word_starts, word_counts = splits.word_counts
    cdef Py_ssize_t i, k
    with nogil:
        for i in range(word_starts.shape[0]):
            for k in range(word_counts[i]):
                out[output_starts[i] + k] |= words[word_starts[i] + k]


def fill_interleaved_bitsets(
    splits, encoder, const int64_t[::1] used_word_starts, const int64_t[::1] split_keys,
    const unsigned char[::1] missing_go_right, uint32_t[::1] bitsets,
):
    """Invert the bits of each split's categories, and set the direction of its missing values.

    Every bit must initially have the direction of the categories that are not in the split's set.
    The first word of split i corresponds to `encoder.used_words[used_word_starts[i]]`.
    """
    cdef const uint32_t[::1] words = splits.words, used_words = encoder.used_words
    cdef const int64_t[::1] word_starts = splits.word_starts, word_counts = splits.word_counts
    cdef const int64_t[::1] first_codes = encoder.first_codes
    cdef Py_ssize_t i, k, group_start, word_index, code
    cdef uint32_t split_bit, word, used_word, lower_bits
    with nogil:
        for i in range(word_starts.shape[0]):
            group_start, split_bit = split_keys[i] // 32, 1U << (split_keys[i] % 32)
            bitsets[group_start + MISSING_INDEX] &= ~split_bit
            bitsets[group_start + MISSING_INDEX] |= split_bit if missing_go_right[i] else 0
            for k in range(word_counts[i]):
                word_index = used_word_starts[i] + k
                word, used_word = words[word_starts[i] + k], used_words[word_index]
                while word:
                    code = count_trailing_zeros(word)
                    if used_word != 0xFFFFFFFFU:
                        lower_bits = (1U << code) - 1
                        code = count_set_bits(used_word & lower_bits)
                    code += first_codes[word_index]
                    bitsets[group_start + FIRST_CATEGORY_INDEX + code] ^= split_bit
                    word &= word - 1


cdef inline double _encode_value(
    double value, double min_value, const uint32_t* used_words, const int64_t* first_codes,
    const int64_t* word_range,
) noexcept nogil:
    """Return the code of `value`, or -1 if no split has it. NaN is preserved."""
    if not min_value <= value < 32 * (word_range[1] - word_range[0]):
        return -1 if value == value else value
    cdef Py_ssize_t category = <Py_ssize_t> value, word_index = word_range[0] + (category >> 5)
    cdef uint32_t word = used_words[word_index], category_bit = 1U << (category & 31)
    cdef Py_ssize_t code = first_codes[word_index] + count_set_bits(word & (category_bit - 1))
    return code | -<Py_ssize_t> ((word & category_bit) == 0)


def encode_columns(floating[:, ::1] columns, encoder):
    """Encode in place each row of `columns`, which has the values of one categorical column."""
    cdef const uint32_t[::1] used_words = encoder.used_words
    cdef const int64_t[::1] column_starts = encoder.column_starts, first_codes = encoder.first_codes
    cdef double min_value = encoder.min_value
    cdef Py_ssize_t column, i
    with nogil:
        for column in range(columns.shape[0]):
            for i in range(columns.shape[1]):
                columns[column, i] = _encode_value(
                    columns[column, i], min_value, &used_words[0], &first_codes[0],
                    &column_starts[column],
                )


def encode_entries(double[::1] values, const int64_t[::1] column_indices, encoder):
    """Encode in place each of `values` whose index among the categorical columns is nonnegative."""
    cdef const uint32_t[::1] used_words = encoder.used_words
    cdef const int64_t[::1] column_starts = encoder.column_starts, first_codes = encoder.first_codes
    cdef double min_value = encoder.min_value
    cdef Py_ssize_t i
    with nogil:
        for i in range(values.shape[0]):
            if column_indices[i] >= 0:
                values[i] = _encode_value(
                    values[i], min_value, &used_words[0], &first_codes[0],
                    &column_starts[column_indices[i]],
                )
