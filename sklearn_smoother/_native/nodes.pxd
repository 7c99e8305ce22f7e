# Packed tree layout, in which one traversal step is five loads and an add with carry:
#
#     node_index = get_left_child(node_index) + (nodes[node_index] < row[get_feature(node_index)])
#
# Values are compared as keys: 32-bit or 64-bit unsigned integers with the same order as the floats.
# Siblings are stored as a pair that starts with their two keys, so the index of the right child is
# that of the left child plus one.
#
#     32 bits:  key key feature feature child child
#     64 bits:  key key (feature, child) (feature, child)
#
# Column 0 of a row of keys is zero. A leaf reads that column and has itself as its child, so
# further steps do not change `node_index`; its key is its leaf index. A split's feature is
# 2 * (column + 1), plus one if missing values go right. Rows with missing values store each column
# twice, with NaN as the minimum key and then as the maximum key; other rows store each column once,
# and the feature is halved. category_sets.pxd describes categorical splits.
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from .compiler cimport prefetch_address

ctypedef fused Key:
    uint32_t
    uint64_t


cdef inline size_t get_pair_start(const Key* nodes, Py_ssize_t pair_index) noexcept nogil:
    return pair_index * (6 if sizeof(Key) == 4 else 4)


cdef inline uint32_t* _get_feature_pointer(const Key* nodes, size_t node_index) noexcept nogil:
    return <uint32_t*> (nodes + node_index + 2)


cdef inline uint32_t* _get_child_pointer(const Key* nodes, size_t node_index) noexcept nogil:
    return _get_feature_pointer(nodes, node_index) + (2 if sizeof(Key) == 4 else 1)


cdef inline size_t get_feature(const Key* nodes, size_t node_index) noexcept nogil:
    return _get_feature_pointer(nodes, node_index)[0]


cdef inline uint32_t get_left_child(const Key* nodes, size_t node_index) noexcept nogil:
    return _get_child_pointer(nodes, node_index)[0]


cdef inline void prefetch_node(const Key* nodes, size_t node_index) noexcept nogil:
    prefetch_address(_get_feature_pointer(nodes, node_index))


cdef inline Key encode_key(double value, Key key_prototype) noexcept nogil:
    """Return the key of `value`, rounded to a float of the same width as `key_prototype`."""
    # Adding zero makes -0.0 equal to 0.0.
    cdef float value32 = <float> value + <float> 0
    cdef double value64 = value + 0
    cdef Key bits, sign_bit = <Key> 1 << (8 * sizeof(Key) - 1)
    if sizeof(Key) == 4:
        memcpy(&bits, &value32, sizeof(Key))
        return bits ^ (<Key> (<int32_t> bits >> 31) | sign_bit)
    memcpy(&bits, &value64, sizeof(Key))
    return bits ^ (<Key> (<int64_t> bits >> 63) | sign_bit)


cdef inline double decode_key(uint64_t key) noexcept nogil:
    cdef double value
    key = key ^ (<uint64_t> 1 << 63) if key >> 63 else ~key
    memcpy(&value, &key, 8)
    return value


cdef inline void set_node(
    Key* nodes, size_t node_index, bint is_split, double threshold, uint32_t feature,
    size_t left_child, Py_ssize_t leaf,
) noexcept nogil:
    """Write a split or a leaf, without branching. `feature` is encoded as in `Split`."""
    cdef Key split_mask = 0 - <Key> is_split
    cdef Key key = encode_key(threshold, split_mask)
    if sizeof(Key) == 4:
        # Round down, so that the key partitions float32 values exactly as `threshold` does.
        key -= <float> threshold > threshold
    nodes[node_index] = (key & split_mask) | (leaf & ~split_mask)
    _get_feature_pointer(nodes, node_index)[0] = (feature + 2) & split_mask
    _get_child_pointer(nodes, node_index)[0] = (
        (left_child & split_mask) | (node_index & ~split_mask)
    )


cdef inline void set_feature_flag(Key* nodes, size_t node_index, uint32_t flag) noexcept nogil:
    _get_feature_pointer(nodes, node_index)[0] |= flag
