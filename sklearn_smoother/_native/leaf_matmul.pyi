from .._core.forest.leaf_index import LeafIndex
from .layout import Float64Array

def multiply_leaf_matrix(
    leaf_index: LeafIndex,
    tree_slice: slice,
    source: Float64Array,
    out: Float64Array,
    transpose: bool,
) -> None: ...
