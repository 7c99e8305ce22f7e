# Categorical splits in the packed nodes of nodes.pxd, for the trees of any library.
#
# A categorical column holds codes from 0 to its category count, and all its splits are categorical.
# A value's index is MISSING_INDEX for NaN, OUT_OF_RANGE_INDEX for any other value outside the
# codes, and otherwise FIRST_CATEGORY_INDEX + code. The largest category count determines the layout
# of an ensemble:
#
# INLINE_LAYOUT  A row's key has only the bit of its index set. A split's key has the bits of the
#                indices that go left set.
# BITSET_LAYOUT  A row's key is its index. A split's key is a bit offset in `bitsets`, and the row
#                goes right if the bit at offset + index is set. `bitsets` starts with an empty
#                bitset, so every offset exceeds every index, and numeric nodes can read bit 0.
# HASHED_LAYOUT  As BITSET_LAYOUT, but the key of a split with HASHED_SPLIT_FLAG in its feature is
#                a seed. A code goes left if the hash of seed ^ code is odd. The other indices
#                take the direction of missing values.
#
# Boosters use BITSET_LAYOUT with interleaved bitsets. A group of 32 splits on one column has one
# word per index, and each split has one bit of every word. A row's key is then 32 times its index,
# and one load gives its direction in all 32 splits, which binned_traversal.pyx relies on.
#
# `feature_masks[feature]` has all bits set for a numeric column under INLINE_LAYOUT, and for a
# column with bitsets otherwise. One branch-free expression therefore evaluates both numeric and
# categorical nodes.
from libc.stdint cimport int32_t, uint32_t

from .nodes cimport Key

cdef enum:
    MISSING_INDEX = 0
    OUT_OF_RANGE_INDEX = 1
    FIRST_CATEGORY_INDEX = 2

# NUMERIC_LAYOUT is for ensembles without categorical columns. layout.py has the same values.
cdef enum:
    NUMERIC_LAYOUT = 0
    INLINE_LAYOUT = 1
    BITSET_LAYOUT = 2
    HASHED_LAYOUT = 3

cdef enum:
    HASHED_SPLIT_FLAG = 0x40000000


cdef inline size_t count_bitset_words(size_t category_count) noexcept nogil:
    return (FIRST_CATEGORY_INDEX + category_count + 31) // 32


cdef inline uint32_t get_category_index(double value, double category_count) noexcept nogil:
    if 0 <= value < category_count:
        return FIRST_CATEGORY_INDEX + <uint32_t> value
    return MISSING_INDEX if value != value else OUT_OF_RANGE_INDEX


cdef inline uint32_t hash_category(uint32_t seed, uint32_t code) noexcept nogil:
    """Return the lowest bit of the lowbias32 hash, which scikit-learn's random splits use."""
    cdef uint32_t bits = seed ^ code
    bits = (bits ^ (bits >> 16)) * 0x7FEB352DU
    bits = (bits ^ (bits >> 15)) * 0x846CA68BU
    return (bits ^ (bits >> 16)) & 1


cdef inline uint32_t select_child(
    int layout, size_t feature, Key node_key, Key row_key, const int32_t* feature_masks,
    const uint32_t* bitsets,
) noexcept nogil:
    """Return 1 for the right child and 0 for the left child."""
    cdef uint32_t bit
    if layout == NUMERIC_LAYOUT:
        return node_key < row_key
    if layout == INLINE_LAYOUT:
        return (node_key & (row_key | <Key> feature_masks[feature])) < row_key
    if layout == HASHED_LAYOUT and feature & HASHED_SPLIT_FLAG:
        if row_key < FIRST_CATEGORY_INDEX:
            return feature & 1
        return hash_category(node_key, row_key - FIRST_CATEGORY_INDEX) ^ 1
    bit = (node_key + row_key) & feature_masks[feature]
    return (node_key < row_key) + ((bitsets[bit >> 5] >> (bit & 31)) & 1)
