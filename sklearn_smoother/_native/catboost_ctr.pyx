# cython: auto_pickle=False
"""Reproduce CatBoost's category hashing, row shuffling and ordered target statistics (CTRs)."""
cimport cython
from libc.math cimport log2
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

# CityHash64 version 1.0 (Pike and Alakuijala). The low 32 bits of the hash identify a category.
cdef uint64_t K0 = 0xC3A5C85C97CB3127ULL
cdef uint64_t K1 = 0xB492B66FBE98F273ULL
cdef uint64_t K2 = 0x9AE16A3B2F90404FULL
cdef uint64_t K3 = 0xC949D7C7509E6557ULL
cdef uint64_t K4 = 0x9DDFEA08EB382D69ULL

cdef struct WordPair:
    uint64_t first
    uint64_t second


cdef inline uint64_t _load_word(const uint8_t* text, int n_bytes=8) noexcept:
    cdef uint64_t word = 0
    cdef int k
    for k in range(n_bytes):
        word |= <uint64_t>text[k] << (8 * k)
    return word


cdef inline uint64_t _rotate_right(uint64_t word, int shift) noexcept:
    return (word >> shift) | (word << (64 - shift))


cdef inline uint64_t _shift_mix(uint64_t word) noexcept:
    return word ^ (word >> 47)


cdef inline uint64_t _hash_word_pair(uint64_t low, uint64_t high) noexcept:
    return _shift_mix((high ^ _shift_mix((low ^ high) * K4)) * K4) * K4


cdef WordPair _hash_32_bytes(const uint8_t* text, uint64_t a, uint64_t b) noexcept:
    """Mix 32 bytes into two words."""
    cdef uint64_t first_sum = a + _load_word(text), last_word = _load_word(text + 24)
    cdef uint64_t total = first_sum + _load_word(text + 8) + _load_word(text + 16)
    return WordPair(
        total + last_word,
        _rotate_right(b + first_sum + last_word, 21) + _rotate_right(total, 44) + first_sum,
    )


cdef WordPair _hash_string_half(
    uint64_t a, const uint8_t* middle_bytes, uint64_t last_word
) noexcept:
    cdef uint64_t b = a + _load_word(middle_bytes), c = b + _load_word(middle_bytes + 8)
    return WordPair(
        c + last_word,
        _rotate_right(a + last_word, 52) + _rotate_right(a, 37) + _rotate_right(b, 7)
        + _rotate_right(c, 31),
    )


cdef uint64_t _hash_long_string(const uint8_t* text, uint64_t length) noexcept:
    cdef const uint8_t* end = text + length
    cdef uint64_t x = _load_word(text), y = _load_word(end - 16) ^ K1, z = _load_word(end - 56) ^ K0
    cdef WordPair v = _hash_32_bytes(end - 64, length, y)
    cdef WordPair w = _hash_32_bytes(end - 32, length * K1, K0)
    z += _shift_mix(v.second) * K1
    x, y = _rotate_right(z + x, 39) * K1, _rotate_right(y, 33) * K1
    while end - text > 64:
        x = _rotate_right(x + y + v.first + _load_word(text + 16), 37) * K1 ^ w.second
        y = _rotate_right(y + v.second + _load_word(text + 48), 42) * K1 ^ v.first
        z = _rotate_right(z ^ w.first, 33)
        v = _hash_32_bytes(text, v.second * K1, x + w.first)
        w = _hash_32_bytes(text + 32, z + w.second, y)
        x, z = z, x
        text += 64
    return _hash_word_pair(
        _hash_word_pair(v.first, w.first) + _shift_mix(y) * K1 + z,
        _hash_word_pair(v.second, w.second) + x,
    )


cdef uint64_t _hash_string(const uint8_t* text, uint64_t length) noexcept:
    cdef const uint8_t* end = text + length
    cdef uint64_t a, b, c
    cdef WordPair v, w
    if length > 64:
        return _hash_long_string(text, length)
    if length > 32:
        v = _hash_string_half(
            _load_word(text) + (length + _load_word(end - 16)) * K0, text + 8, _load_word(text + 24)
        )
        w = _hash_string_half(
            _load_word(text + 16) + _load_word(end - 32), end - 24, _load_word(end - 8)
        )
        a = _shift_mix((v.first + w.second) * K2 + (w.first + v.second) * K0)
        return _shift_mix(a * K0 + v.second) * K2
    if length > 16:
        a, b, c = _load_word(text) * K1, _load_word(text + 8), _load_word(end - 8) * K2
        return _hash_word_pair(
            _rotate_right(a - b, 43) + _rotate_right(c, 30) + _load_word(end - 16) * K0,
            a + _rotate_right(b ^ K3, 20) - c + length,
        )
    if length > 8:
        return (
            _hash_word_pair(_load_word(text), _rotate_right(_load_word(end - 8) + length, length))
            ^ _load_word(end - 8)
        )
    if length > 3:
        return _hash_word_pair(length + (_load_word(text, 4) << 3), _load_word(end - 4, 4))
    if length > 0:
        return _shift_mix(
            (text[0] + (text[length >> 1] << 8)) * K2 ^ (length + (text[length - 1] << 2)) * K3
        ) * K2
    return K2


def hash_strings(list texts, int32_t[::1] out):
    """Set out[i] to the low 32 bits of the hash of the byte string texts[i]."""
    cdef bytes text
    cdef Py_ssize_t i
    for i, text in enumerate(texts):
        out[i] = <int32_t>_hash_string(text, len(text))


# PCG (O'Neill) with 64 bits of state and 32 of output.
cdef struct PcgStream:
    uint64_t state
    uint64_t increment


cdef inline uint64_t _draw_uint32(PcgStream* stream) noexcept nogil:
    stream.state = stream.state * 6364136223846793005ULL + stream.increment
    cdef uint32_t bits = <uint32_t>(((stream.state >> 18) ^ stream.state) >> 27)
    cdef uint32_t shift = stream.state >> 59
    return <uint32_t>((bits >> shift) | (bits << ((32 - shift) & 31)))


@cython.final
cdef class CatBoostRng:
    """CatBoost's random number generator: one PCG stream for each half of a 64-bit draw."""
    cdef PcgStream streams[2]

    def __init__(self, uint64_t seed):
        cdef PcgStream seed_stream = PcgStream(seed, 1)
        cdef int k
        for k in range(2):
            self.streams[k].state = _draw_uint32(&seed_stream)
            self.streams[k].state |= _draw_uint32(&seed_stream) << 32
            self.streams[k].increment = _draw_uint32(&seed_stream) << 1 | 1
        # The increments of the two streams must differ in their low 32 bits.
        if <uint32_t>self.streams[0].increment == <uint32_t>self.streams[1].increment:
            self.streams[1].increment ^= 0x1FFFFFFFEULL

    cdef uint64_t _draw_bounded_integer(self, uint64_t bound) noexcept nogil:
        cdef uint64_t draw, max_draw = <uint64_t>-1
        while True:
            draw = _draw_uint32(&self.streams[0]) << 32 | _draw_uint32(&self.streams[1])
            if draw < max_draw - max_draw % bound:
                return draw % bound

    def shuffle_indices(self, int64_t[::1] indices):
        cdef Py_ssize_t i, j
        with nogil:
            for i in range(1, indices.shape[0]):
                j = self._draw_bounded_integer(i + 1)
                indices[i], indices[j] = indices[j], indices[i]

    def skip_sample_draws(self, Py_ssize_t row_count, Py_ssize_t sample_size):
        """Consume the draws that sampling `sample_size` of `row_count` rows takes."""
        cdef Py_ssize_t row, sampled_count = 0
        cdef uint8_t[::1] is_sampled
        if sample_size > row_count / log2(sample_size):
            # A partial shuffle: one draw for each sampled row.
            for row in range(sample_size):
                self._draw_bounded_integer(row_count - row)
            return
        # Rejection sampling: a repeated row takes another draw.
        is_sampled = bytearray(row_count)
        while sampled_count < sample_size:
            row = self._draw_bounded_integer(row_count)
            sampled_count += not is_sampled[row]
            is_sampled[row] = True


def compute_group_prefix_sums(
    const int64_t[::1] group_ids, const float[::1] values, float[:, ::1] running_totals,
    float[:, ::1] out,
):
    """Set out[:, i] to the sum of `values` and the count of the rows before i in its group.

    `running_totals`, of shape (n_groups, 2), must be zero.
    """
    cdef Py_ssize_t i
    cdef float* group_totals
    with nogil:
        for i in range(group_ids.shape[0]):
            group_totals = &running_totals[group_ids[i], 0]
            out[0, i], out[1, i] = group_totals[0], group_totals[1]
            group_totals[0] += values[i]
            group_totals[1] += 1
