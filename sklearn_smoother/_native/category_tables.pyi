from .._core.predictors.categories import CategoricalSplits, CategoryEncoder
from .layout import Array, Float64Array, Int32Array, Int64Array

def pack_category_lists(
    categories: Int32Array, list_starts: Int64Array, list_sizes: Int64Array
) -> tuple[Array, Int64Array, Int64Array]: ...
def merge_bitsets(splits: CategoricalSplits, output_starts: Int64Array, out: Array) -> None: ...
def fill_interleaved_bitsets(
    splits: CategoricalSplits,
    encoder: CategoryEncoder,
    used_word_starts: Int64Array,
    split_keys: Int64Array,
    missing_go_right: Array,
    bitsets: Array,
) -> None: ...
def encode_columns(columns: Array, encoder: CategoryEncoder) -> None: ...
def encode_entries(
    values: Float64Array, column_indices: Int64Array, encoder: CategoryEncoder
) -> None: ...
