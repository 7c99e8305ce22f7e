"""Compute the probability that two points share a cell of a random centered tree."""
from libc.stdint cimport uint64_t

from .compiler cimport count_trailing_zeros

cdef enum:
    MAX_TERMS = 64


def compute_kernel_rows(
    const uint64_t[:, ::1] query_path_bits, const uint64_t[:, ::1] train_path_bits,
    Py_ssize_t depth, double[:, ::1] out,
):
    """Fill `out` with the kernel, up to a constant factor.

    Bit a of a coordinate is its side of split a, so two coordinates share a cell down to the level
    c of their lowest differing bit. The kernel is the coefficient of t**depth in the product, over
    features, of sum(t**a / a! for a <= c).
    """
    cdef double inverse_factorials[MAX_TERMS]
    cdef double coefficients[MAX_TERMS]
    cdef uint64_t sentinel_bit = <uint64_t> 1 << depth
    cdef Py_ssize_t i, j, feature, common_depth, power, a, n_features = train_path_bits.shape[1]
    inverse_factorials[0] = 1
    for a in range(1, depth + 1):
        inverse_factorials[a] = inverse_factorials[a - 1] / a
    with nogil:
        for i in range(query_path_bits.shape[0]):
            for j in range(train_path_bits.shape[0]):
                out[i, j] = 0
                common_depth = 0
                for feature in range(n_features):
                    common_depth += count_trailing_zeros(
                        (query_path_bits[i, feature] ^ train_path_bits[j, feature]) | sentinel_bit
                    )
                if common_depth < depth:
                    continue
                for power in range(depth + 1):
                    coefficients[power] = power == 0
                for feature in range(n_features):
                    common_depth = count_trailing_zeros(
                        (query_path_bits[i, feature] ^ train_path_bits[j, feature]) | sentinel_bit
                    )
                    for power in range(depth if common_depth else 0, 0, -1):
                        for a in range(1, min(common_depth, power) + 1):
                            coefficients[power] += inverse_factorials[a] * coefficients[power - a]
                out[i, j] = coefficients[depth]
