from .layout import Array, Float64Array, Int32Array, Int64Array

def compute_squared_norms(indptr: Int64Array, data: Float64Array, out: Float64Array) -> None: ...
def drop_zeros(
    rows: Float64Array, indptr: Int64Array, indices: Int32Array, data: Float64Array
) -> None: ...
def densify_rows(
    indptr: Int64Array, indices: Int32Array | None, data: Float64Array, out: Float64Array
) -> None: ...
def add_to_label_bins(
    indptr: Int64Array,
    indices: Int32Array | None,
    data: Float64Array,
    class_codes: Int32Array | None,
    labels: Float64Array | None,
    threshold: float,
    bins: Float64Array,
) -> None: ...
def subtract_from_label_bins(
    columns: Int64Array,
    weights: Float64Array,
    class_codes: Int32Array | None,
    labels: Float64Array | None,
    threshold: float,
    bins: Float64Array,
) -> None: ...
def sum_by_group(
    indptr: Int64Array,
    indices: Int32Array | None,
    data: Float64Array,
    group_codes: Int32Array,
    values: Float64Array,
    entry_of_group: Int64Array,
    out_indptr: Int64Array,
    out_groups: Int32Array,
    out_sums: Float64Array,
) -> None: ...
def select_top_k(
    indptr: Int64Array,
    indices: Int32Array | None,
    data: Float64Array,
    ranking_values: Float64Array,
    out_columns: Int64Array,
    out_weights: Float64Array,
    out_rows: Int64Array | None = ...,
) -> None: ...
def compute_quantiles(
    indptr: Int64Array,
    indices: Int32Array | None,
    data: Float64Array,
    labels: Float64Array,
    levels: Float64Array,
    out: Float64Array,
) -> None: ...
def divide_by_common_bit_count(
    indptr: Int64Array,
    indices: Int32Array | None,
    data: Float64Array,
    row_bits: Array,
    column_bits: Array,
) -> None: ...
