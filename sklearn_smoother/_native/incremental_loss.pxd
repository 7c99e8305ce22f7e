# The coefficients of the binary log loss and of Tweedie loss, computed inside a pass. Each row
# keeps the exponentials of its raw prediction, and a tree multiplies them by its leaf's factors, so
# no exp is evaluated per row. The results equal `linearize_gradient` in losses.py up to rounding.
from libc.math cimport fabs
from libc.string cimport memcpy

from .buckets cimport BucketArray, get_index
from .compiler cimport inlined
from .row_tiles cimport TILE_SIZE

# See `IncrementalLoss` in incremental_loss.py.
cdef struct IncrementalLoss:
    Py_ssize_t n_rows
    bint is_tweedie
    double* row_states
    const double* bucket_steps
    const double* parameters
    const double* y
    const double* label_scales
    const double* weights


cdef inline inlined _advance_states(
    IncrementalLoss loss, BucketArray buckets, Py_ssize_t first_bucket, Py_ssize_t start,
    Py_ssize_t size, bint backward, Py_ssize_t n_states, double* round_states,
) noexcept nogil:
    """Apply one tree's steps, and write the states from before that tree's round."""
    # Rows of `bucket_steps` are padded to an even length, so that copies are whole SIMD vectors.
    cdef Py_ssize_t i, k, bucket, stride = n_states + n_states % 2
    cdef double steps[4 * TILE_SIZE]
    cdef double new_states[TILE_SIZE]
    cdef double* states
    for i in range(size):
        bucket = first_bucket + get_index(buckets, start + i)
        memcpy(&steps[stride * i], loss.bucket_steps + stride * bucket, stride * sizeof(double))
    for k in range(n_states):
        states = loss.row_states + k * loss.n_rows + start
        if k:
            for i in range(size):
                new_states[i] = states[i] * steps[stride * i + k]
        else:
            for i in range(size):
                new_states[i] = states[i] + steps[stride * i]
        if backward:
            for i in range(size):
                round_states[k * TILE_SIZE + i] = new_states[i]
        else:
            for i in range(size):
                round_states[k * TILE_SIZE + i] = states[i]
        for i in range(size):
            states[i] = new_states[i]


cdef inline inlined _linearize_log_loss(
    IncrementalLoss loss, const double* states, Py_ssize_t start, Py_ssize_t size, double* out
) noexcept nogil:
    cdef double slope = loss.parameters[0], y, odds, positive_term, negative_term, hessian
    cdef Py_ssize_t i
    for i in range(size):
        y, odds = loss.y[start + i], states[TILE_SIZE + i]
        # The slope times each class's probability. Neither has cancellation error.
        positive_term = slope / (1 + odds)
        negative_term = odds * positive_term
        hessian = positive_term * negative_term
        out[i] = loss.label_scales[start + i] * (
            (y * negative_term - (1 - y) * positive_term) + hessian * states[i]
        )
        out[TILE_SIZE + i] = hessian * loss.weights[start + i]


cdef inline inlined _linearize_tweedie_loss(
    IncrementalLoss loss, const double* states, Py_ssize_t start, Py_ssize_t size, double* out
) noexcept nogil:
    cdef double label_factor = loss.parameters[0], prediction_factor = loss.parameters[1]
    cdef double baseline_mean = loss.parameters[2]
    cdef double exprel[TILE_SIZE]
    cdef double d, series, quotient, irls_weight, label_term, prediction_term, secant, slope
    cdef double scale, weight, coefficient
    cdef Py_ssize_t i
    for i in range(size):
        d = states[i]
        quotient = (states[TILE_SIZE + i] - 1) / d
        series = 1 + d * (1 / 2. + d * (1 / 6. + d * (1 / 24. + d * (1 / 120. + d * (1 / 720.)))))
        exprel[i] = series if fabs(d) < 0.02 else quotient
    for i in range(size):
        irls_weight = states[2 * TILE_SIZE + i]
        scale, weight = loss.label_scales[start + i], loss.weights[start + i]
        label_term = loss.y[start + i] * irls_weight
        prediction_term = irls_weight * baseline_mean * states[TILE_SIZE + i]
        secant = irls_weight * baseline_mean * exprel[i]
        slope = prediction_factor * prediction_term + label_factor * label_term
        slope = secant if (secant < slope) | (scale == 0) else slope
        coefficient = scale * ((label_term - prediction_term) + slope * states[i])
        out[i] = irls_weight * weight if scale == 0 else coefficient
        out[TILE_SIZE + i] = slope * weight


cdef inline inlined linearize_tile(
    IncrementalLoss loss, BucketArray buckets, Py_ssize_t first_bucket, Py_ssize_t start,
    Py_ssize_t size, bint backward, double* label_coefficients, double* prediction_coefficients,
) noexcept nogil:
    """Write one tree's coefficients for `size` <= TILE_SIZE rows, and advance to the next tree."""
    cdef double states[3 * TILE_SIZE]
    cdef double coefficients[2 * TILE_SIZE]
    cdef Py_ssize_t i
    if loss.is_tweedie:
        _advance_states(loss, buckets, first_bucket, start, size, backward, 3, states)
        _linearize_tweedie_loss(loss, states, start, size, coefficients)
    else:
        _advance_states(loss, buckets, first_bucket, start, size, backward, 2, states)
        _linearize_log_loss(loss, states, start, size, coefficients)
    for i in range(size):
        label_coefficients[i] = coefficients[i]
    for i in range(size):
        prediction_coefficients[i] = coefficients[TILE_SIZE + i]
