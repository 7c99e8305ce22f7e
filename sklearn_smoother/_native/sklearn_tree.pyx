"""Parse the node records of a scikit-learn tree. Leaves are numbered in node order."""
import numpy as np

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.float cimport DBL_EPSILON
from libc.math cimport fabs
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from .category_sets cimport (
    FIRST_CATEGORY_INDEX, HASHED_SPLIT_FLAG, INLINE_LAYOUT, count_bitset_words, hash_category,
)
from .compiler cimport prefetch_address, vectorized
from .layout cimport COUNT_COLUMN, FIRST_SUM_COLUMN, WEIGHT_COLUMN
from .nodes cimport Key, get_pair_start, set_feature_flag, set_node

cdef enum:
    # Number of interleaved traversals, whose cache misses overlap.
    MAX_TRAVERSALS = 128

# The values of a node's split_kind, and the length of its left_cat_bitset.
cdef enum:
    NUMERIC_KIND = 0
    BITSET_KIND = 1
    HASHED_KIND = 2
    STORED_BITSET_WORDS = 8

# Error codes for a tree that cannot be packed or traversed.
cpdef enum:
    NOT_A_TREE = -1
    UNKNOWN_SPLIT = -2

# The size of a node record and the byte offsets of its fields. `split_kind` and `bitset` are 0
# before scikit-learn 1.10.
cdef struct RecordLayout:
    size_t itemsize
    size_t left_child
    size_t right_child
    size_t feature
    size_t threshold
    size_t missing_go_to_left
    size_t n_samples
    size_t weighted_n_samples
    size_t split_kind
    size_t bitset

# Output buffer for the categorical splits of one tree.
cdef struct CategoryOutput:
    const int64_t* category_counts
    uint32_t* bitsets
    size_t next_word
    bint is_inline

cdef struct TreeView:
    const uint8_t* records
    const double* values
    size_t n_nodes
    # The column of X for each of the tree's features. Only packing reads these fields.
    const uint32_t* columns
    size_t n_columns

# A leaf's node index and stored statistics. Copying them while a tree is packed saves a second pass
# over the node records, which are several times larger.
cdef struct StoredLeaf:
    Py_ssize_t node
    Py_ssize_t n_samples
    double weighted_n_samples

STORED_LEAF_DTYPE = np.dtype(
    [("node", np.intp), ("n_samples", np.intp), ("weighted_n_samples", np.float64)], align=True
)

cdef struct Traversal:
    const TreeView* tree
    const float* row
    double* sums
    size_t node


cdef inline Py_ssize_t _read_intp(const uint8_t* field) noexcept nogil:
    return (<const Py_ssize_t*> field)[0]


cdef inline double _read_double(const uint8_t* field) noexcept nogil:
    return (<const double*> field)[0]


cdef inline size_t _get_split_kind(const uint8_t* record, RecordLayout fields) noexcept nogil:
    return record[fields.split_kind] if fields.split_kind else NUMERIC_KIND


cdef inline StoredLeaf _read_leaf(
    const uint8_t* record, RecordLayout fields, size_t node
) noexcept nogil:
    return StoredLeaf(
        node, _read_intp(record + fields.n_samples),
        _read_double(record + fields.weighted_n_samples),
    )


cdef vectorized _expand_hash_to_bitset(
    uint32_t seed, size_t word_count, uint32_t* left_set
) noexcept nogil:
    """Write the bitset of a hashed split. A traversal then reads one bit instead of hashing."""
    cdef uint32_t word_index, bit, bits
    for word_index in range(word_count):
        bits = 0
        for bit in range(32):
            bits |= hash_category(seed, 32 * word_index + bit) << bit
        left_set[word_index] = bits


cdef inline bint _pack_categorical_split(
    const uint8_t* record, RecordLayout fields, int64_t category_count, Key* nodes,
    size_t node_index, CategoryOutput* output,
) noexcept nogil:
    """Pack one split. Return False if its kind is unknown or invalid for `category_count`."""
    cdef const uint32_t* left_set = <const uint32_t*> (record + fields.bitset)
    cdef uint32_t expanded_set[STORED_BITSET_WORDS]
    cdef size_t split_kind = _get_split_kind(record, fields)
    cdef size_t n_used_words = (category_count + 31) // 32, word_index
    # MISSING_INDEX and OUT_OF_RANGE_INDEX both take the direction of missing values.
    cdef uint64_t right_set = (not record[fields.missing_go_to_left]) * 0b11
    if n_used_words > STORED_BITSET_WORDS:
        nodes[node_index] = left_set[0]
        set_feature_flag(nodes, node_index, HASHED_SPLIT_FLAG)
        return split_kind == HASHED_KIND
    if split_kind == HASHED_KIND:
        _expand_hash_to_bitset(left_set[0], n_used_words, expanded_set)
        left_set = expanded_set
    elif split_kind != BITSET_KIND:
        return False
    if output.is_inline:
        nodes[node_index] = <uint32_t> ((left_set[0] << FIRST_CATEGORY_INDEX) | (right_set ^ 0b11))
        return True
    nodes[node_index] = 32 * output.next_word
    for word_index in range(count_bitset_words(category_count)):
        if word_index < n_used_words:
            right_set |= (<uint64_t> (~left_set[word_index])) << FIRST_CATEGORY_INDEX
        output.bitsets[output.next_word] = <uint32_t> right_set
        output.next_word += 1
        right_set >>= 32
    return True


cdef Py_ssize_t _pack_nodes(
    TreeView tree, RecordLayout fields, Py_ssize_t first_leaf, uint32_t* scratch, Key* nodes,
    StoredLeaf* stored_leaves, CategoryOutput* output,
) noexcept nogil:
    """Pack `tree`, and return its leaf count or an error code.

    `scratch` must have 3 * (tree.n_nodes + 1) elements.
    """
    cdef size_t n_nodes = tree.n_nodes
    cdef const uint32_t* columns = tree.columns
    cdef size_t n_splits = 0, n_leaves = 0, i, split_mask, packed_child, column, left_child
    cdef size_t right_child
    cdef uint32_t unset_index = 0xFFFFFFFFU
    cdef double threshold
    cdef size_t categorical_count = 0, is_categorical, expects_categories = 0
    cdef const int64_t* category_counts = output.category_counts
    cdef const uint8_t* record = tree.records
    cdef uint32_t* packed_indices = scratch
    cdef uint32_t* categorical_nodes = scratch + (n_nodes + 1)
    cdef uint32_t* categorical_packed_indices = scratch + 2 * (n_nodes + 1)
    for i in range(n_nodes):
        packed_indices[i] = unset_index
    packed_indices[0] = get_pair_start(nodes, first_leaf)
    record -= fields.itemsize
    for i in range(n_nodes):
        record += fields.itemsize
        prefetch_address(record + 2048)
        prefetch_address(record + 2048 + 64)
        if packed_indices[i] == unset_index:
            continue
        # All ones for a split and zero for a leaf, because a branch would be unpredictable.
        split_mask = 0 - <size_t> (_read_intp(record + fields.left_child) != -1)
        n_splits -= split_mask
        column = _read_intp(record + fields.feature) & split_mask
        threshold = _read_double(record + fields.threshold)
        left_child = (_read_intp(record + fields.left_child) & split_mask) | (n_nodes & ~split_mask)
        right_child = (
            (_read_intp(record + fields.right_child) & split_mask) | (n_nodes & ~split_mask)
        )
        if (
            2 * n_splits >= n_nodes or threshold != threshold
            or column >= tree.n_columns or left_child > n_nodes or right_child > n_nodes
        ):
            return NOT_A_TREE
        packed_child = get_pair_start(nodes, first_leaf + n_splits)
        set_node(nodes, packed_indices[i], split_mask & 1, threshold,
                 2 * columns[column] + (record[fields.missing_go_to_left] == 0), packed_child,
                 first_leaf + n_leaves)
        is_categorical = split_mask & (_get_split_kind(record, fields) != NUMERIC_KIND)
        if category_counts:
            expects_categories = split_mask & (category_counts[columns[column]] >= 0)
            categorical_nodes[categorical_count] = i
            categorical_packed_indices[categorical_count] = packed_indices[i]
            categorical_count += is_categorical
        if is_categorical != expects_categories:
            return UNKNOWN_SPLIT
        stored_leaves[n_leaves] = _read_leaf(record, fields, i)
        n_leaves += 1 + split_mask
        packed_indices[left_child] = packed_child
        packed_indices[right_child] = packed_child + 1
    # The counts disagree if a child is shared, missing or stored before its parent.
    if n_leaves != n_splits + 1:
        return NOT_A_TREE
    for i in range(categorical_count):
        record = tree.records + categorical_nodes[i] * fields.itemsize
        column = columns[_read_intp(record + fields.feature)]
        if not _pack_categorical_split(
            record, fields, category_counts[column], nodes, categorical_packed_indices[i], output
        ):
            return UNKNOWN_SPLIT
    return n_leaves


cdef inline int _is_in_left_set(
    const uint8_t* record, RecordLayout fields, float value
) noexcept nogil:
    """Return 1 if the category code `value` goes left, 0 if it goes right, or UNKNOWN_SPLIT."""
    cdef const uint32_t* left_set = <const uint32_t*> (record + fields.bitset)
    if record[fields.split_kind] == BITSET_KIND and 0 <= value < 32 * STORED_BITSET_WORDS:
        return (left_set[<uint32_t> value >> 5] >> (<uint32_t> value & 31)) & 1
    if record[fields.split_kind] == HASHED_KIND and 0 <= value < 1 << 24:
        return hash_category(left_set[0], <uint32_t> value)
    return UNKNOWN_SPLIT


cdef int _traverse_to_leaves(
    Traversal* traversals, size_t n_traversals, RecordLayout fields, size_t n_columns,
    const TreeView** failed_tree,
) noexcept nogil:
    """Advance all traversals to a leaf. Return 0, or set `failed_tree` and return an error code."""
    cdef Traversal* active_traversals[MAX_TRAVERSALS]
    cdef Traversal* traversal
    cdef const uint8_t* record
    cdef size_t k, n_active, split_mask, column, child, split_kind, depth = 0
    cdef float value
    cdef int goes_left
    for k in range(n_traversals):
        active_traversals[k] = traversals + k
    while n_traversals:
        n_active = 0
        for k in range(n_traversals):
            traversal = active_traversals[k]
            failed_tree[0] = traversal.tree
            record = traversal.tree.records + traversal.node * fields.itemsize
            split_mask = 0 - <size_t> (_read_intp(record + fields.left_child) != -1)
            column = _read_intp(record + fields.feature) & split_mask
            if column >= n_columns:
                return NOT_A_TREE
            value = traversal.row[column]
            goes_left = value <= _read_double(record + fields.threshold)
            split_kind = _get_split_kind(record, fields) & split_mask
            if value != value:
                goes_left = record[fields.missing_go_to_left] != 0
            elif split_kind:
                goes_left = _is_in_left_set(record, fields, value)
            if split_kind > HASHED_KIND or goes_left == UNKNOWN_SPLIT:
                return UNKNOWN_SPLIT
            child = _read_intp(
                record + fields.right_child + (fields.left_child - fields.right_child) * goes_left
            )
            traversal.node = (child & split_mask) | (traversal.node & ~split_mask)
            if max(traversal.node, depth) >= traversal.tree.n_nodes:
                return NOT_A_TREE
            prefetch_address(traversal.tree.records + traversal.node * fields.itemsize)
            prefetch_address(
                traversal.tree.records + traversal.node * fields.itemsize + fields.split_kind
            )
            active_traversals[n_active] = traversal
            n_active -= split_mask
        n_traversals = n_active
        depth += 1
    return 0


cdef int _add_leaf_values(
    const TreeView* trees, Py_ssize_t n_trees, RecordLayout fields, const float[:, ::1] X,
    double[:, ::1] out, const TreeView** failed_tree,
) noexcept nogil:
    cdef Traversal traversals[MAX_TRAVERSALS]
    cdef int status = 0
    cdef Py_ssize_t tree = 0, row = 0, n_values = out.shape[1], n_traversals, k, column
    while tree < n_trees and not status:
        n_traversals = 0
        while n_traversals < MAX_TRAVERSALS and tree < n_trees:
            traversals[n_traversals] = Traversal(trees + tree, &X[row, 0], &out[row, 0], 0)
            n_traversals += 1
            row += 1
            if row == X.shape[0]:
                tree, row = tree + 1, 0
        status = _traverse_to_leaves(traversals, n_traversals, fields, X.shape[1], failed_tree)
        for k in range(0 if status else n_traversals):
            for column in range(n_values):
                traversals[k].sums[column] += (
                    traversals[k].tree.values[traversals[k].node * n_values + column]
                )
    return status


cdef const void* _get_buffer_address(array, Py_ssize_t n_bytes) except NULL:
    """Return the address of the data of `array`, valid for the lifetime of `array`.

    This avoids a typed memoryview, which costs as much to create as several traversals.
    """
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_SIMPLE)
    cdef const void* address = view.buf
    cdef Py_ssize_t actual_bytes = view.len
    PyBuffer_Release(&view)
    if actual_bytes != n_bytes:
        raise ValueError(
            f"An array in a tree's state has {actual_bytes} bytes; expected {n_bytes} bytes for "
            "the tree's node_count and number of outputs. Refit the model."
        )
    return address


cdef Py_ssize_t _read_leaves(
    const TreeView* tree, RecordLayout fields, StoredLeaf* out
) noexcept nogil:
    """Write up to n_nodes // 2 + 1 leaves of `tree` to `out`, and return their count."""
    cdef size_t node = 0, n_leaves = 0
    cdef const uint8_t* record = tree.records
    while node < tree.n_nodes and n_leaves <= tree.n_nodes // 2:
        prefetch_address(record + 2048)
        prefetch_address(record + 2048 + 64)
        out[n_leaves] = _read_leaf(record, fields, node)
        n_leaves += _read_intp(record + fields.left_child) == -1
        record += fields.itemsize
        node += 1
    return n_leaves


cdef int _find_mismatched_statistic(
    const StoredLeaf* stored_leaves, Py_ssize_t n_leaves, const double* values,
    const double* leaf_stats, Py_ssize_t n_columns, double label_magnitude,
) noexcept nogil:
    cdef Py_ssize_t leaf, column, n_values = n_columns - FIRST_SUM_COLUMN
    cdef double weight_sum, tolerance
    cdef bint counts_match = True, weights_match = True, values_match = True
    for leaf in range(n_leaves):
        weight_sum = leaf_stats[WEIGHT_COLUMN]
        # Upper bound on the rounding error from summing the leaf in another order.
        tolerance = 2 * DBL_EPSILON * (leaf_stats[COUNT_COLUMN] + 16) * weight_sum
        counts_match &= leaf_stats[COUNT_COLUMN] == stored_leaves[leaf].n_samples
        weights_match &= fabs(weight_sum - stored_leaves[leaf].weighted_n_samples) <= tolerance
        for column in range(n_values):
            values_match &= (
                fabs(
                    leaf_stats[FIRST_SUM_COLUMN + column]
                    - values[stored_leaves[leaf].node * n_values + column] * weight_sum
                )
                <= tolerance * label_magnitude
            )
        leaf_stats += n_columns
    if not counts_match:
        return COUNT_COLUMN
    if not weights_match:
        return WEIGHT_COLUMN
    return -1 if values_match else FIRST_SUM_COLUMN


@cython.auto_pickle(False)
cdef class NodeParser:
    """Parser for the node records of several trees.

    One call covers a range of trees, because its overhead is as large as the cost of a small tree.
    A tree with n nodes has a capacity of n // 2 + 1 leaves, in `stored_leaves` as in `leaf_starts`.
    """

    cdef RecordLayout fields
    cdef TreeView* trees
    cdef Py_ssize_t n_trees
    cdef Py_ssize_t n_values
    # References to the arrays that `trees` points to.
    cdef object arrays

    def __cinit__(self, list tree_states, Py_ssize_t n_values, list tree_columns=None):
        """`tree_states` are results of `Tree.__getstate__`, whose dtype the caller has validated.

        Each node has `n_values` values. Feature j of tree t is column tree_columns[t][j] of X, and
        `pack_trees` requires these contiguous uint32 arrays.
        """
        dtype = tree_states[0]["nodes"].dtype
        offsets = {name: field[1] for name, field in dtype.fields.items()}
        self.fields = RecordLayout(
            dtype.itemsize,
            offsets["left_child"],
            offsets["right_child"],
            offsets["feature"],
            offsets["threshold"],
            offsets["missing_go_to_left"],
            offsets["n_node_samples"],
            offsets["weighted_n_node_samples"],
            offsets.get("split_kind", 0),
            offsets.get("left_cat_bitset", 0),
        )
        self.arrays = tree_states, tree_columns
        self.n_trees, self.n_values = len(tree_states), n_values
        if tree_columns is not None and len(tree_columns) != self.n_trees:
            raise ValueError(
                f"tree_columns has {len(tree_columns)} entries, expected {self.n_trees}, one for "
                "each tree."
            )
        cdef size_t n_bytes = self.n_trees * sizeof(TreeView)
        self.trees = <TreeView*> PyMem_Malloc(n_bytes)
        if not self.trees:
            raise MemoryError(f"Cannot allocate {n_bytes} bytes for the tree view buffer.")
        cdef Py_ssize_t k, n_nodes, n_columns, record_size = self.fields.itemsize
        for k in range(self.n_trees):
            state = tree_states[k]
            n_nodes = state["node_count"]
            self.trees[k] = TreeView(
                <const uint8_t*> _get_buffer_address(state["nodes"], n_nodes * record_size),
                <const double*> _get_buffer_address(state["values"], n_nodes * n_values * 8),
                n_nodes, NULL, 0,
            )
            if tree_columns is not None:
                self.trees[k].n_columns = n_columns = len(tree_columns[k])
                self.trees[k].columns = (
                    <const uint32_t*> _get_buffer_address(tree_columns[k], 4 * n_columns)
                )

    def __dealloc__(self):
        PyMem_Free(self.trees)

    def pack_trees(
        self, Py_ssize_t start, Py_ssize_t stop, leaf_predictor, int64_t[:, :] bitset_ranges,
        StoredLeaf[::1] stored_leaves, double[:, ::1] leaf_values,
    ):
        """Pack the nodes that are reachable from the roots of trees `start` to `stop` - 1.

        Return each tree's leaf count or error code. `stored_leaves` receives these trees' leaves.
        `bitset_ranges` (start and stop word) and `leaf_values`, which may be None, span all trees.

        A tree occupies one pair of `leaf_predictor.nodes` per leaf, with its root at the pair of
        its first leaf, and at most one bitset per leaf, starting at bitset 1 + its first leaf.
        """
        cdef CategoryOutput output = CategoryOutput(NULL, NULL, 0, False)
        cdef const int64_t[::1] category_counts, leaf_starts = leaf_predictor.leaf_starts
        cdef uint32_t[::1] bitsets
        cdef size_t words_per_split = 0, max_nodes = 0
        nodes, categories = leaf_predictor.nodes, leaf_predictor.categories
        if categories is not None:
            category_counts, bitsets = categories.category_counts, categories.bitsets
            output.category_counts, output.bitsets = &category_counts[0], &bitsets[0]
            words_per_split = categories.words_per_split
            output.is_inline = categories.layout == INLINE_LAYOUT
        cdef uint32_t[::1] nodes32 = nodes if nodes.itemsize == 4 else None
        cdef uint64_t[::1] nodes64 = nodes if nodes32 is None else None
        cdef Py_ssize_t tree, first_leaf, n_leaves, leaf, column
        for tree in range(start, stop):
            max_nodes = max(max_nodes, self.trees[tree].n_nodes)
        cdef uint32_t[::1] scratch = np.empty(3 * (max_nodes + 1), dtype=np.uint32)
        leaf_count_array = np.empty(stop - start, dtype=np.int64)
        cdef int64_t[::1] leaf_counts = leaf_count_array
        cdef StoredLeaf* leaves
        cdef const double* values
        with nogil:
            for tree in range(start, stop):
                first_leaf = leaf_starts[tree]
                leaves = &stored_leaves[first_leaf - leaf_starts[start]]
                bitset_ranges[tree, 0] = output.next_word = (1 + first_leaf) * words_per_split
                if nodes64 is None:
                    n_leaves = _pack_nodes(
                        self.trees[tree], self.fields, first_leaf, &scratch[0], &nodes32[0], leaves,
                        &output,
                    )
                else:
                    n_leaves = _pack_nodes(
                        self.trees[tree], self.fields, first_leaf, &scratch[0], &nodes64[0], leaves,
                        &output,
                    )
                bitset_ranges[tree, 1] = output.next_word
                leaf_counts[tree - start] = n_leaves
                values = self.trees[tree].values
                if leaf_values is not None and self.n_values == 1:
                    for leaf in range(n_leaves):
                        leaf_values[first_leaf + leaf, 0] = values[leaves[leaf].node]
                elif leaf_values is not None:
                    for leaf in range(n_leaves):
                        for column in range(self.n_values):
                            leaf_values[first_leaf + leaf, column] = (
                                values[leaves[leaf].node * self.n_values + column]
                            )
        return leaf_count_array

    def read_leaves(self, Py_ssize_t start, Py_ssize_t stop, StoredLeaf[::1] out):
        """Write the leaves of trees `start` to `stop` - 1 to `out`, and return their count."""
        cdef Py_ssize_t tree, n_leaves = 0
        with nogil:
            for tree in range(start, stop):
                n_leaves += _read_leaves(self.trees + tree, self.fields, &out[n_leaves])
        return n_leaves

    def add_leaf_values(self, const float[:, ::1] X, double[:, ::1] out):
        """Traverse the trees without packing them, and add each row's leaf values to `out`.

        Return 0 or an error code, and the index of the tree that caused the error.
        """
        cdef const TreeView* failed_tree = self.trees
        cdef int status
        with nogil:
            status = _add_leaf_values(self.trees, self.n_trees, self.fields, X, out, &failed_tree)
        return status, failed_tree - self.trees

    def find_first_mismatch(
        self, Py_ssize_t start, Py_ssize_t stop, const StoredLeaf[::1] stored_leaves,
        const double[:, ::1] leaf_stats, double label_magnitude,
    ):
        """Compare `leaf_stats` with the leaves of trees `start` to `stop` - 1.

        Return None if they match. Otherwise return the first tree that differs, and the first of
        COUNT_COLUMN, WEIGHT_COLUMN and FIRST_SUM_COLUMN (for any label sum) that differs in it.
        `leaf_stats` has either no label sums or one for each of a node's values.
        """
        cdef Py_ssize_t tree = start, leaf = 0, n_leaves
        cdef int statistic_index = -1
        with nogil:
            while tree < stop and statistic_index < 0:
                n_leaves = self.trees[tree].n_nodes // 2 + 1
                statistic_index = _find_mismatched_statistic(
                    &stored_leaves[leaf], n_leaves, self.trees[tree].values, &leaf_stats[leaf, 0],
                    leaf_stats.shape[1], label_magnitude,
                )
                leaf += n_leaves
                tree += 1
        return None if statistic_index < 0 else (tree - 1, statistic_index)
