from .._core.predictors.categories import CategorySets
from .layout import Array, Int32Array, Int64Array

TILE_ROWS: int

def build_transitions(
    nodes: Array,
    roots: Int64Array,
    leaf_starts: Int64Array,
    transitions: Array,
    threshold_keys: Array,
    tree_table: Int64Array,
) -> bool: ...
def fill_bins(
    X: Array, feature_indices: Int64Array, threshold_tables: Array, bins: Array
) -> bool: ...
def fill_category_bins(
    X: Array,
    categories: CategorySets,
    group_columns: Int64Array,
    group_starts: Int64Array,
    bins: Array,
) -> None: ...
def predict_leaves(
    transitions: Array,
    tree_table: Int64Array,
    bins: Array,
    has_missing: bool,
    has_categories: bool,
    out: Int32Array,
) -> None: ...
