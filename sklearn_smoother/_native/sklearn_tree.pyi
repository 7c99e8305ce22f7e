import numpy as np
from typing_extensions import disjoint_base

from .._core.predictors.categories import CategorySets
from .layout import Array, Float64Array, Int32Array

NOT_A_TREE: int
UNKNOWN_SPLIT: int

@disjoint_base
class NodeParser:
    def __init__(self, dtype: np.dtype[np.void]) -> None: ...
    def pack_tree(
        self,
        records: Array,
        columns: Array,
        first_leaf: int,
        nodes: Array,
        categories: CategorySets | None,
        values: Float64Array | None = ...,
        leaf_values: Float64Array | None = ...,
    ) -> tuple[int, tuple[int, int]]: ...
    def add_leaf_values(
        self, tree_states: list[dict[str, object]], X: Array, out: Float64Array
    ) -> tuple[int, int]: ...
    def find_leaves(self, records: Array, out: Int32Array) -> int: ...
    def find_first_mismatch(
        self, records: Array, values: Float64Array, leaf_stats: Float64Array, label_magnitude: float
    ) -> int: ...
