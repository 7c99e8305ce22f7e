from .._core.forest.leaf_index import InBagSamples
from .layout import Array, Float64Array, Int32Array, Int64Array

def compress_weights(
    weight_matrix: Array,
    tree_offsets: Int64Array,
    row_indices: Int32Array,
    weights: Float64Array,
) -> None: ...
def accumulate_leaf_stats(
    leaves: Int32Array,
    first_leaf: int,
    row_indices: Int32Array,
    weights: Float64Array,
    label_columns: Int32Array | None,
    label_values: Float64Array | None,
    leaf_stats: Float64Array,
) -> None: ...
def index_leaf_members(
    in_bag_samples: InBagSamples,
    leaf_stats: Float64Array,
    normalize: bool,
    leaf_heads: Int32Array,
    entries: Array,
) -> tuple[int, int] | None: ...
def add_row_weights(row_indices: Int32Array, weights: Float64Array, out: Float64Array) -> None: ...
