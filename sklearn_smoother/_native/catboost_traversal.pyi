from .layout import Array, Int32Array, Int64Array

def bin_numeric_features(
    X: Array, border_ranges: Int64Array, borders: Array, bins: Array
) -> None: ...
def traverse_symmetric_trees(
    bins: Array,
    conditions: Int32Array,
    condition_starts: Int64Array,
    leaf_starts: Int64Array,
    out: Int32Array,
) -> None: ...
def traverse_asymmetric_trees(
    bins: Array,
    conditions: Int32Array,
    condition_starts: Int64Array,
    child_offsets: Array,
    leaf_index_by_node: Int32Array,
    out: Int32Array,
) -> None: ...
