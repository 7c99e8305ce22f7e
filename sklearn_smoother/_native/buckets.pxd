# A bucket is a pair of a leaf of one tree and a sample type, such as in-bag or out-of-bag. Bucket
# arrays use the smallest integer type that their trees allow, so kernels take them as bytes and
# convert CHUNK_SIZE elements at a time to int32.
from libc.stdint cimport int32_t, uint8_t, uint16_t

cdef enum:
    CHUNK_SIZE = 512
    # Number of columns that a vectorized pass processes together.
    N_LANES = 16

cdef struct BucketArray:
    const uint8_t* data
    Py_ssize_t itemsize


cdef inline void widen_indices(
    BucketArray indices, Py_ssize_t start, Py_ssize_t n_rows, int32_t* out
) noexcept nogil:
    cdef const uint8_t* data = indices.data + start * indices.itemsize
    cdef Py_ssize_t i
    if indices.itemsize == 1:
        for i in range(n_rows):
            out[i] = data[i]
    elif indices.itemsize == 2:
        for i in range(n_rows):
            out[i] = (<const uint16_t*> data)[i]
    else:
        for i in range(n_rows):
            out[i] = (<const int32_t*> data)[i]


cdef inline int32_t get_index(BucketArray indices, Py_ssize_t row) noexcept nogil:
    # `volatile` keeps table lookups scalar. GCC's emulated vector gathers are slower.
    if indices.itemsize == 1:
        return (<volatile uint8_t*> indices.data)[row]
    if indices.itemsize == 2:
        return (<const uint16_t*> indices.data)[row]
    return (<const int32_t*> indices.data)[row]
