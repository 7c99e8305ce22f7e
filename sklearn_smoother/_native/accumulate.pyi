from .._core.base import ColumnOrder, RowBlock
from .._core.forest.leaf_index import LeafIndex
from .._core.forest.row_accumulator import ScratchBuffers
from .layout import Float64Array, Int32Array

PADDING_ENTRY_COUNT: int

def accumulate_rows(
    leaf_index: LeafIndex,
    leaves: Int32Array,
    order: ColumnOrder | None,
    normalize: bool,
    scratch: ScratchBuffers,
    out: RowBlock,
) -> int: ...
def add_staged_norms(
    leaf_index: LeafIndex, leaves: Int32Array, scratch: ScratchBuffers, out: Float64Array
) -> None: ...
