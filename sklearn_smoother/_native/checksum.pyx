"""A checksum that runs at memory bandwidth, to detect modifications of a model's arrays."""
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

cdef enum:
    # Number of independent hash states, so that the multiplications are pipelined.
    N_LANES = 4


cdef inline uint64_t _mix_word(uint64_t state, uint64_t word) noexcept nogil:
    """Mix `word` into `state`, bijectively in each, so any one-word change alters the result."""
    state = (state ^ word) * 0x9E3779B97F4A7C15ULL
    return state ^ (state >> 32)


cdef uint64_t _hash_bytes(const char* data, size_t size, uint64_t checksum) noexcept nogil:
    cdef uint64_t states[N_LANES]
    cdef uint64_t word
    cdef size_t lane, block, offset, block_count = size // sizeof(states)
    for lane in range(N_LANES):
        states[lane] = size
    for block in range(block_count):
        for lane in range(N_LANES):
            memcpy(&word, data + (block * N_LANES + lane) * sizeof(word), sizeof(word))
            states[lane] = _mix_word(states[lane], word)
    for lane in range(N_LANES):
        checksum = _mix_word(checksum, states[lane])
    for offset in range(block_count * sizeof(states), size):
        checksum = _mix_word(checksum, <unsigned char> data[offset])
    return checksum


def compute_checksum(list buffers):
    """Return a 64-bit hash of the bytes of the C-contiguous `buffers`, in order."""
    cdef Py_buffer view
    cdef uint64_t checksum = 0
    for buffer in buffers:
        PyObject_GetBuffer(buffer, &view, PyBUF_SIMPLE)
        with nogil:
            checksum = _hash_bytes(<const char*> view.buf, view.len, checksum)
        PyBuffer_Release(&view)
    return checksum
