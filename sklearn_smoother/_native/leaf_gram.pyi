from .._core.boosting.sample_groups import SampleGroups
from .layout import Array, Float64Array, Int32Array, Int64Array

def accumulate_overlaps(
    sample_groups: SampleGroups,
    tree_group: int,
    other_tree_groups: Int64Array,
    weights: Float64Array,
    factors: Float64Array | None,
    out: Float64Array,
) -> None: ...
def sum_pair_entries(
    matrix: Float64Array,
    rows: Int32Array,
    columns: Int32Array,
    prefix_lengths: Int64Array,
    factors: Float64Array | None,
    out: Float64Array,
) -> None: ...
def split_sample_groups(
    group_indices: Int32Array,
    buckets: Array,
    group_table: Int32Array,
    refined_indices: Int32Array,
    representative_rows: Int32Array,
) -> int: ...
