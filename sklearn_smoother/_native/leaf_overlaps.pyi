from .._core.forest.leaf_index import LeafIndex
from .._core.forest.norms import TreeGroup
from .layout import Float64Array, Int32Array

END_SENTINEL: int

def append_row_entries(leaf_index: LeafIndex, tree: int, tree_group: TreeGroup) -> None: ...
def compute_norm_increments(
    leaf_index: LeafIndex, tree: int, leaves: Int32Array, tree_group: TreeGroup
) -> Float64Array: ...
