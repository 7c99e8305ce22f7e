"""Reproduce the random draws with which each library sampled the rows of a tree."""
from libc.stdint cimport int32_t, uint8_t, uint32_t, uint64_t

from .compiler cimport vectorized

cdef enum:
    N_STATE_WORDS = 624
    # Seeding is a serial recurrence, so the recurrences of this many trees are interleaved.
    N_SEED_LANES = 4

ctypedef fused Count:
    uint8_t
    double

# MT19937 (Matsumoto and Nishimura), the generator of numpy.random.RandomState. It is reimplemented
# because seeding a RandomState takes longer than indexing a small tree.
cdef struct MersenneTwister:
    uint32_t state[N_STATE_WORDS]
    uint32_t output[N_STATE_WORDS]


cdef inline void _seed_rngs(MersenneTwister* rngs, uint32_t* seeds, int n_rngs) noexcept nogil:
    """Seed each of `rngs`, overwriting `seeds`."""
    cdef uint32_t i
    cdef int k
    for i in range(N_STATE_WORDS):
        for k in range(n_rngs):
            rngs[k].state[i] = seeds[k]
            seeds[k] = 1812433253U * (seeds[k] ^ (seeds[k] >> 30)) + i + 1


cdef inline uint32_t _twist_word(
    uint32_t word, uint32_t next_word, uint32_t offset_word
) noexcept nogil:
    cdef uint32_t combined_bits = (word & 0x80000000U) | (next_word & 0x7FFFFFFFU)
    return offset_word ^ (combined_bits >> 1) ^ ((0U - (combined_bits & 1U)) & 0x9908B0DFU)


cdef vectorized _generate_words(MersenneTwister* rng) noexcept nogil:
    cdef uint32_t* state = rng.state
    cdef uint32_t word
    cdef Py_ssize_t i
    for i in range(227):
        state[i] = _twist_word(state[i], state[i + 1], state[i + 397])
    for i in range(227, 623):
        state[i] = _twist_word(state[i], state[i + 1], state[i - 227])
    state[623] = _twist_word(state[623], state[0], state[396])
    for i in range(N_STATE_WORDS):
        word = state[i]
        word ^= word >> 11
        word ^= (word << 7) & 0x9D2C5680U
        word ^= (word << 15) & 0xEFC60000U
        rng.output[i] = word ^ (word >> 18)


cdef bint _count_uniform_draws(
    MersenneTwister* rng, Py_ssize_t n_draws, Count* counts, uint32_t n_rows
) noexcept nogil:
    cdef uint32_t mask = 0, draw, carry_bits = 0
    cdef Py_ssize_t i, n_accepted
    while mask < n_rows - 1:
        mask = 2 * mask + 1
    while n_draws > 0:
        _generate_words(rng)
        n_accepted = 0
        for i in range(N_STATE_WORDS):
            draw = rng.output[i] & mask
            rng.output[n_accepted] = draw
            n_accepted += draw < n_rows
        for i in range(min(n_accepted, n_draws)):
            draw = rng.output[i]
            if Count is uint8_t:
                carry_bits |= counts[draw] + 1
            counts[draw] += 1
        n_draws -= n_accepted
    return carry_bits <= 0xFF


def count_uniform_draws(const uint32_t[::1] seeds, Py_ssize_t n_draws, counts):
    """Add to counts[t] the bincount of RandomState(seeds[t]).randint(0, counts.shape[1], n_draws).

    `counts` is uint8 or float64. Return False if a count overflowed.
    """
    cdef uint8_t[:, ::1] byte_counts = counts if counts.itemsize == 1 else None
    cdef double[:, ::1] float_counts = counts if byte_counts is None else None
    cdef Py_ssize_t tree, k, n_trees = seeds.shape[0], n_rows = counts.shape[1]
    cdef MersenneTwister rngs[N_SEED_LANES]
    cdef MersenneTwister* rng
    cdef uint32_t lane_seeds[N_SEED_LANES]
    cdef bint is_exact = True
    with nogil:
        for tree in range(n_trees):
            if tree % N_SEED_LANES == 0:
                for k in range(N_SEED_LANES):
                    lane_seeds[k] = seeds[min(tree + k, n_trees - 1)]
                _seed_rngs(rngs, lane_seeds, N_SEED_LANES)
            rng = rngs + tree % N_SEED_LANES
            if byte_counts is None:
                _count_uniform_draws(rng, n_draws, &float_counts[tree, 0], n_rows)
            else:
                is_exact &= _count_uniform_draws(rng, n_draws, &byte_counts[tree, 0], n_rows)
    return is_exact


def count_weighted_draws(
    uint32_t seed, Py_ssize_t n_draws, const double[::1] cdf, const int32_t[::1] guide_table,
    double[::1] counts,
):
    """Add to `counts` the bincount of RandomState(seed).choice(len(counts), n_draws, p=diff(cdf)).

    The search for a draw u starts at guide_table[floor(u * len(guide_table))]. `cdf` must end at 1.
    """
    cdef MersenneTwister rng
    cdef Py_ssize_t i, row
    cdef double draw
    with nogil:
        _seed_rngs(&rng, &seed, 1)
        while n_draws > 0:
            _generate_words(&rng)
            for i in range(min(N_STATE_WORDS // 2, n_draws)):
                draw = (
                    (rng.output[2 * i] >> 5) * 67108864.0 + (rng.output[2 * i + 1] >> 6)
                ) / 9007199254740992.0
                row = guide_table[<Py_ssize_t> (draw * guide_table.shape[0])]
                while cdf[row] <= draw:
                    row += 1
                counts[row] += 1
            n_draws -= N_STATE_WORDS // 2


def fill_xgboost_sample_mask(uint64_t state, double fraction, uint8_t[::1] sample_mask):
    """Fill one tree's `sample_mask`, with one step per row of a Lehmer generator modulo 2**63."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(sample_mask.shape[0]):
            state = (16807 * state) & 0x7FFFFFFFFFFFFFFFULL
            sample_mask[i] = <double> <long long> state / 9223372036854775808.0 < fraction


def fill_lightgbm_bagging_mask(uint32_t[::1] states, double fraction, uint8_t[::1] sample_mask):
    """Fill the next `sample_mask`, and advance `states`: one generator per block of 1024 rows."""
    cdef Py_ssize_t block, i
    cdef uint32_t state
    with nogil:
        for block in range(states.shape[0]):
            state = states[block]
            for i in range(1024 * block, min(1024 * (block + 1), sample_mask.shape[0])):
                state = 214013U * state + 2531011U
                sample_mask[i] = ((state >> 16) & 32767U) / 32768.0 < fraction
            states[block] = state
