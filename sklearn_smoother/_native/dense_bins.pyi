from .layout import Float64Array

def sum_two_bins(
    rows: Float64Array, bin_indices: Float64Array, labels: Float64Array, bins: Float64Array
) -> None: ...
