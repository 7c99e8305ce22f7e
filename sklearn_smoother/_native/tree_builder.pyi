from .layout import Array, Float64Array

def grow_centered_tree(
    X: Array,
    y: Array,
    rows: Array,
    sort_keys: Array,
    seed: int,
    nodes: Array,
    leaves: Array,
    depth: int,
    split_sequence: Array | None,
    unit_bounds: Float64Array,
) -> tuple[int, int, int]: ...
def grow_median_tree(
    X: Array,
    y: Array,
    rows: Array,
    sort_keys: Array,
    seed: int,
    nodes: Array,
    leaves: Array,
    min_samples_leaf: int,
    features: Array,
) -> tuple[int, int, int]: ...
def renumber_nodes(nodes: Array, first_node: int, first_leaf: int, out: Array) -> None: ...
