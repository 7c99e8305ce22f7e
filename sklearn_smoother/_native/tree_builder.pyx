"""Grow trees whose splits are independent of the labels: centered trees and median trees."""
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uint32_t, uint64_t

from .compiler cimport prefetch_address
from .layout cimport Split

cdef enum:
    PREFETCH_DISTANCE = 64


cdef struct TreeBuilder:
    const double* X
    const double* y
    Py_ssize_t n_features
    int32_t* rows
    int32_t* row_scratch
    double* sort_keys
    double* selection_scratch
    Split* nodes
    double* leaves
    int32_t n_nodes
    int32_t n_leaves
    uint64_t random_state


cdef inline Py_ssize_t _draw_bounded_integer(TreeBuilder* builder, uint64_t bound) noexcept nogil:
    """Return a random integer below `bound`, from SplitMix64 (Steele, Lea and Flood)."""
    builder.random_state += 0x9E3779B97F4A7C15ULL
    cdef uint64_t bits = builder.random_state
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return ((bits >> 32) * bound) >> 32


cdef inline int32_t _add_leaf(
    TreeBuilder* builder, const int32_t* rows, Py_ssize_t n_rows
) noexcept nogil:
    cdef double label_sum = 0
    cdef Py_ssize_t i
    for i in range(n_rows):
        label_sum += builder.y[rows[i]]
    builder.leaves[2 * builder.n_leaves] = label_sum
    builder.leaves[2 * builder.n_leaves + 1] = n_rows
    builder.n_leaves += 1
    return ~(builder.n_leaves - 1)


cdef inline void _load_sort_keys(
    TreeBuilder* builder, const int32_t* rows, Py_ssize_t n_rows, Py_ssize_t feature
) noexcept nogil:
    cdef const double* column = builder.X + feature
    cdef Py_ssize_t i
    for i in range(n_rows):
        if i + PREFETCH_DISTANCE < n_rows:
            prefetch_address(&column[rows[i + PREFETCH_DISTANCE] * builder.n_features])
        builder.sort_keys[i] = column[rows[i] * builder.n_features]


cdef inline Py_ssize_t _add_split(
    TreeBuilder* builder, int32_t* rows, Py_ssize_t n_rows, Py_ssize_t feature, double threshold
) noexcept nogil:
    """Append a split, partition `rows` by `sort_keys`, and return the number that go left."""
    cdef Py_ssize_t i, n_left = 0
    cdef int32_t row
    cdef int32_t* right_rows = builder.row_scratch
    builder.nodes[builder.n_nodes].feature = 2 * feature
    builder.nodes[builder.n_nodes].threshold = threshold
    builder.n_nodes += 1
    # These rows will reach their leaves soon, so prefetch the labels that `_add_leaf` reads.
    if PREFETCH_DISTANCE // 2 < n_rows <= PREFETCH_DISTANCE:
        for i in range(n_rows):
            prefetch_address(&builder.y[rows[i]])
    for i in range(n_rows):
        row = rows[i]
        rows[n_left] = row
        right_rows[i - n_left] = row
        n_left += builder.sort_keys[i] <= threshold
    for i in range(n_left, n_rows):
        rows[i] = right_rows[i - n_left]
    return n_left


cdef int32_t _grow_centered_subtree(
    TreeBuilder* builder, int32_t* rows, Py_ssize_t n_rows, Py_ssize_t depth,
    const uint32_t* split_sequence, double* lower_bounds, double* upper_bounds,
) noexcept nogil:
    if n_rows == 0:
        return ~0
    if depth == 0:
        return _add_leaf(builder, rows, n_rows)
    cdef Py_ssize_t feature = (
        split_sequence[depth - 1] if split_sequence
        else _draw_bounded_integer(builder, builder.n_features)
    )
    cdef double lower_bound = lower_bounds[feature], upper_bound = upper_bounds[feature]
    cdef double midpoint = (lower_bound + upper_bound) / 2
    cdef int32_t node = builder.n_nodes
    _load_sort_keys(builder, rows, n_rows, feature)
    cdef Py_ssize_t n_left = _add_split(builder, rows, n_rows, feature, midpoint)
    upper_bounds[feature] = midpoint
    builder.nodes[node].child[0] = _grow_centered_subtree(
        builder, rows, n_left, depth - 1, split_sequence, lower_bounds, upper_bounds
    )
    upper_bounds[feature] = upper_bound
    lower_bounds[feature] = midpoint
    builder.nodes[node].child[1] = _grow_centered_subtree(
        builder, rows + n_left, n_rows - n_left, depth - 1, split_sequence, lower_bounds,
        upper_bounds,
    )
    lower_bounds[feature] = lower_bound
    return node


cdef double _select_order_statistic(
    TreeBuilder* builder, Py_ssize_t n_rows, Py_ssize_t rank
) noexcept nogil:
    """Return the sort key of zero-based `rank`, by quickselect with branch-free partitioning."""
    cdef const double* source = builder.sort_keys
    cdef double* keys_below = builder.selection_scratch
    cdef double* keys_above = keys_below + n_rows
    cdef Py_ssize_t i, j, n_below, n_above
    cdef double pivot, key, a, b, c
    while n_rows > 8:
        a = source[_draw_bounded_integer(builder, n_rows)]
        b = source[_draw_bounded_integer(builder, n_rows)]
        c = source[_draw_bounded_integer(builder, n_rows)]
        pivot = max(min(a, b), min(max(a, b), c))
        n_below = n_above = 0
        # Overwriting `source` is safe, because neither `n_below` nor `n_above` exceeds i.
        for i in range(n_rows):
            key = source[i]
            keys_below[n_below] = key
            keys_above[n_above] = key
            n_below += key < pivot
            n_above += key > pivot
        if rank < n_below:
            source, n_rows = keys_below, n_below
        elif rank >= n_rows - n_above:
            rank -= n_rows - n_above
            source, n_rows = keys_above, n_above
        else:
            return pivot
    pivot = -INFINITY
    for i in range(n_rows):
        n_below = 0
        for j in range(n_rows):
            n_below += source[j] < source[i]
        pivot = max(pivot, source[i] if n_below <= rank else -INFINITY)
    return pivot


cdef bint _find_median_split(
    TreeBuilder* builder, Py_ssize_t n_rows, Py_ssize_t min_samples_leaf, double* threshold
) noexcept nogil:
    """Set `threshold` to the midpoint of the gap between sort keys that is nearest the median.

    Return False if no gap has at least `min_samples_leaf` rows on each side.
    """
    cdef Py_ssize_t i, n_below = 0, n_above = 0
    cdef double median = _select_order_statistic(builder, n_rows, n_rows // 2 - 1)
    cdef double lower_key = -INFINITY, upper_key = INFINITY, key
    for i in range(n_rows):
        key = builder.sort_keys[i]
        n_below += key < median
        n_above += key > median
        lower_key = max(lower_key, key if key < median else -INFINITY)
        upper_key = min(upper_key, key if key > median else INFINITY)
    if max(n_below, min(n_above, n_rows - n_above)) < min_samples_leaf:
        return False
    if n_below > n_above:
        upper_key = median
    else:
        lower_key = median
    key = lower_key / 2 + upper_key / 2
    # The midpoint of two adjacent floats rounds to one of them.
    threshold[0] = key if lower_key <= key < upper_key else lower_key
    return True


cdef void _grow_median_subtree(
    TreeBuilder* builder, int32_t* rows, Py_ssize_t n_rows, Py_ssize_t min_samples_leaf,
    uint32_t* features, int32_t* parent_link,
) noexcept nogil:
    cdef Py_ssize_t n_tried, swap_index, n_left
    cdef double threshold = 0
    cdef int32_t* children
    cdef bint has_split
    while True:
        has_split = False
        for n_tried in range(builder.n_features if n_rows >= 2 * min_samples_leaf else 0):
            swap_index = n_tried + _draw_bounded_integer(builder, builder.n_features - n_tried)
            features[n_tried], features[swap_index] = features[swap_index], features[n_tried]
            _load_sort_keys(builder, rows, n_rows, features[n_tried])
            has_split = _find_median_split(builder, n_rows, min_samples_leaf, &threshold)
            if has_split:
                break
        if not has_split:
            parent_link[0] = _add_leaf(builder, rows, n_rows)
            return
        parent_link[0] = builder.n_nodes
        children = builder.nodes[builder.n_nodes].child
        n_left = _add_split(builder, rows, n_rows, features[n_tried], threshold)
        # Ties can make a tree very deep, so recurse only into the smaller child.
        if 2 * n_left <= n_rows:
            _grow_median_subtree(builder, rows, n_left, min_samples_leaf, features, children)
            rows += n_left
            n_rows -= n_left
            parent_link = children + 1
        else:
            _grow_median_subtree(
                builder, rows + n_left, n_rows - n_left, min_samples_leaf, features, children + 1
            )
            n_rows = n_left
            parent_link = children


cdef TreeBuilder _make_builder(
    const double[:, ::1] X, const double[::1] y, int32_t[:, ::1] rows, double[:, ::1] sort_keys,
    uint64_t seed, Split[::1] nodes, double[:, ::1] leaves,
):
    return TreeBuilder(
        &X[0, 0], &y[0], X.shape[1], &rows[0, 0], &rows[1, 0], &sort_keys[0, 0], &sort_keys[1, 0],
        &nodes[0], &leaves[0, 0], 0, 0, seed,
    )


def grow_centered_tree(
    X, y, rows, sort_keys, seed, nodes, leaves,
    Py_ssize_t depth, const uint32_t[::1] split_sequence, double[:, ::1] unit_bounds,
):
    """Grow one centered tree, and return (root, n_nodes, n_leaves).

    rows[0] holds the tree's row indices; rows[1] and the three rows of `sort_keys` are scratch
    space. Each row of `leaves` gets a label sum and a row count. Leaf 0 represents every empty
    cell. `split_sequence` holds the feature of each level; if it is None, each node draws a random
    feature.
    """
    cdef TreeBuilder builder = _make_builder(X, y, rows, sort_keys, seed, nodes, leaves)
    cdef Py_ssize_t n_rows = rows.shape[1]
    cdef const uint32_t* features = NULL
    cdef int32_t root
    if split_sequence is not None and depth:
        features = &split_sequence[0]
    with nogil:
        _add_leaf(&builder, NULL, 0)
        root = _grow_centered_subtree(
            &builder, builder.rows, n_rows, depth, features, &unit_bounds[0, 0], &unit_bounds[1, 0]
        )
    return root, builder.n_nodes, builder.n_leaves


def grow_median_tree(
    X, y, rows, sort_keys, seed, nodes, leaves, Py_ssize_t min_samples_leaf, uint32_t[::1] features
):
    """Grow one median tree, with the same buffers and return value as `grow_centered_tree`.

    `features` lists the column indices, and is shuffled in place.
    """
    cdef TreeBuilder builder = _make_builder(X, y, rows, sort_keys, seed, nodes, leaves)
    cdef Py_ssize_t n_rows = rows.shape[1]
    cdef int32_t root = 0
    with nogil:
        _grow_median_subtree(&builder, builder.rows, n_rows, min_samples_leaf, &features[0], &root)
    return root, builder.n_nodes, builder.n_leaves


def renumber_nodes(const Split[::1] nodes, int32_t first_node, int32_t first_leaf, Split[::1] out):
    """Copy `nodes` to `out`, offsetting child indices by `first_node` and leaves by `first_leaf`.
    """
    cdef Py_ssize_t i, side
    cdef int32_t child
    with nogil:
        for i in range(nodes.shape[0]):
            out[i].feature = nodes[i].feature
            out[i].threshold = nodes[i].threshold
            for side in range(2):
                child = nodes[i].child[side]
                out[i].child[side] = child + (first_node if child >= 0 else -first_leaf)
