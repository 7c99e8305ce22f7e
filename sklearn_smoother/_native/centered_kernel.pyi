from .layout import Array, Float64Array

def compute_kernel_rows(
    query_path_bits: Array, train_path_bits: Array, depth: int, out: Float64Array
) -> None: ...
