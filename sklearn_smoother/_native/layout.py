"""NumPy dtypes for the structs of ``layout.pxd``, and type aliases for kernel arguments."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Float64Array = NDArray[np.float64]
type Int32Array = NDArray[np.int32]
type Int64Array = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]

SPLIT_DTYPE = np.dtype([("child", "i4", 2), ("feature", "u4"), ("threshold", "f8")], align=True)
ENTRY_DTYPE = np.dtype([("weight", "f8"), ("row", "i4")])

COUNT_COLUMN, WEIGHT_COLUMN, FIRST_SUM_COLUMN = range(3)
# The layouts of categorical splits; see category_sets.pxd.
NUMERIC_LAYOUT, INLINE_LAYOUT, BITSET_LAYOUT, HASHED_LAYOUT = range(4)
