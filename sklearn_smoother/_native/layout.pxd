# Structs shared by the kernels. layout.py defines the matching NumPy dtypes.
from libc.stdint cimport int32_t, uint32_t

# A split, as tree builders and adapters produce it: x <= threshold goes to child[0]. A child c >= 0
# is another split, and c < 0 is the leaf ~c. `feature` is twice the column index, plus one if
# missing values go right.
cdef struct Split:
    int32_t child[2]
    uint32_t feature
    double threshold

# A training row and its weight within a leaf. leaf_index.pxd describes how leaves index entries.
cdef packed struct Entry:
    double weight
    int32_t row

# Columns of `leaf_stats`, which has one row per leaf. The label sums start at FIRST_SUM_COLUMN.
cdef enum:
    COUNT_COLUMN = 0
    WEIGHT_COLUMN = 1
    FIRST_SUM_COLUMN = 2
