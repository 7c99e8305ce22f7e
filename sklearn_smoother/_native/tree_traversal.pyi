from .._core.predictors.categories import CategorySets
from .._core.predictors.packed import SparseKeys
from .._utils.types import Matrix
from .layout import Array, Float64Array, Int32Array, Int64Array

BITSET_COLUMNS: slice

def fill_keys(X: Array, keys: Array) -> bool: ...
def get_bitset_length(category_count: int) -> int: ...
def fill_category_keys(X: Array, categories: CategorySets, keys: Array) -> None: ...
def traverse_dense(
    nodes: Array,
    categories: CategorySets | None,
    tree_table: Int64Array,
    keys: Array,
    row_indices: Int32Array | None,
    has_missing: bool,
    out: Int32Array,
) -> None: ...
def fill_sparse_keys(data: Array, X: SparseKeys) -> None: ...
def skip_zero_paths(
    nodes: Array, tree_table: Int64Array, X: SparseKeys, row_indices: Int32Array, out: Int32Array
) -> None: ...
def traverse_sparse(
    nodes: Array,
    tree_table: Int64Array,
    X: SparseKeys,
    row_indices: Int32Array,
    trees_per_group: int,
    scratch: Array,
    out: Int32Array,
) -> None: ...
def traverse_filled_rows(
    nodes: Array,
    categories: CategorySets | None,
    tree_table: Int64Array,
    X: Matrix,
    fill_row_keys: Array,
    scratch: Array,
    out: Int32Array,
) -> None: ...
def pack_splits(splits: Array, roots: Int32Array, nodes: Array) -> None: ...
def intersect_leaf_boxes(
    nodes: Array, tree_table: Int64Array, X: Float64Array, low: Float64Array, high: Float64Array
) -> None: ...
