"""Update the training rows' raw predictions, and compute the gradients and hessians of losses."""
from cython cimport view
from libc.math cimport fabs
from libc.stdint cimport int32_t, uint8_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from .buckets cimport CHUNK_SIZE, BucketArray, get_index, widen_indices
from .compiler cimport vectorized


cdef inline double _compute_exprel_series(double r) noexcept nogil:
    """Return (exp(r) - 1) / r for abs(r) <= log(2) / 2."""
    cdef double r2 = r * r, r4 = r2 * r2
    return (1 + r * (1 / 2.) + r2 * (1 / 6. + r * (1 / 24.))) + r4 * (
        (1 / 120. + r * (1 / 720.)) + r2 * (1 / 5040. + r * (1 / 40320.))
        + r4 * (
            (1 / 362880. + r * (1 / 3628800.))
            + r2 * (1 / 39916800. + r * (1 / 479001600.) + r2 * (1 / 6227020800.))
        )
    )


cdef inline double _compute_exp(double x) noexcept nogil:
    """Return exp(x). Unlike libm's `exp`, this vectorizes and is bit-identical on all CPUs."""
    x = -708.0 if x < -708.0 else x
    x = 709.0 if x > 709.0 else x
    # Adding 1.5 * 2**52 rounds to an integer, which is stored in the low bits of the mantissa.
    cdef double shifted_exponent = x * 1.4426950408889634 + 6755399441055744.0
    cdef double power = shifted_exponent - 6755399441055744.0
    cdef double r = (x - power * 0.6931471803691238) - power * 1.9082149292705877e-10
    cdef double r2 = r * r, r4 = r2 * r2
    # Taylor series up to r**12, split into independent terms for instruction-level parallelism.
    cdef double low_terms = r + r2 * (1 / 2. + r * (1 / 6.))
    cdef double middle_terms = (1 / 24. + r * (1 / 120.)) + r2 * (1 / 720. + r * (1 / 5040.))
    cdef double high_terms = (
        (1 / 40320. + r * (1 / 362880.))
        + r2 * (1 / 3628800. + r * (1 / 39916800.) + r2 * (1 / 479001600.))
    )
    cdef uint64_t bits
    memcpy(&bits, &shifted_exponent, 8)
    bits = (bits + 1023) << 52
    memcpy(&power, &bits, 8)
    return (1 + (low_terms + r4 * (middle_terms + r4 * high_terms))) * power


cdef vectorized _compute_exp_array(const double* x, double* out, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        out[i] = _compute_exp(x[i])


def compute_exp(const double[::1] x, double[::1] out):
    with nogil:
        _compute_exp_array(&x[0], &out[0], x.shape[0])


cdef vectorized _compute_exprel_array(const double* x, double* out, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    cdef double series, quotient
    for i in range(size):
        series, quotient = _compute_exprel_series(x[i]), (_compute_exp(x[i]) - 1) / x[i]
        out[i] = series if fabs(x[i]) < 0.34 else quotient


def compute_exprel(const double[::1] x, double[::1] out):
    """Set `out` to (exp(x) - 1) / x, or to its limit 1 where x is 0."""
    with nogil:
        _compute_exprel_array(&x[0], &out[0], x.shape[0])


cdef vectorized _compute_tweedie_gradients(
    const double* raw_predictions, const double* y, double power, double label_factor,
    double prediction_factor, double* negative_gradients, double* hessians, Py_ssize_t n_rows,
) noexcept nogil:
    cdef double label_terms[CHUNK_SIZE]
    cdef double prediction_terms[CHUNK_SIZE]
    cdef double label_term
    cdef Py_ssize_t start = 0, size, i
    while start < n_rows:
        size = min(<Py_ssize_t> CHUNK_SIZE, n_rows - start)
        # One loop with both exponentials is several times slower.
        for i in range(size):
            label_terms[i] = _compute_exp((1 - power) * raw_predictions[start + i])
        for i in range(size):
            prediction_terms[i] = _compute_exp((2 - power) * raw_predictions[start + i])
        for i in range(size):
            label_term = y[start + i] * label_terms[i]
            negative_gradients[start + i] = label_term - prediction_terms[i]
            hessians[start + i] = (
                prediction_factor * prediction_terms[i] + label_factor * label_term
            )
        start += size


def compute_tweedie_gradients(
    const double[::1] raw_predictions, const double[::1] y, double power, double label_factor,
    double prediction_factor, double[::1] negative_gradients, double[::1] hessians,
):
    """Compute the negative gradients y μ^(1 - power) - μ^(2 - power), and the hessians.

    A hessian is the sum of those two terms, times `label_factor` and `prediction_factor`.
    """
    with nogil:
        _compute_tweedie_gradients(
            &raw_predictions[0], &y[0], power, label_factor, prediction_factor,
            &negative_gradients[0], &hessians[0], y.shape[0],
        )


cdef vectorized _compute_logistic_gradients(
    const double* raw_predictions, const double* y, double slope, double* negative_gradients,
    double* hessians, Py_ssize_t n_rows,
) noexcept nogil:
    cdef Py_ssize_t i
    cdef double odds, max_proba, min_proba, predicted_class
    for i in range(n_rows):
        odds = _compute_exp(-fabs(slope * raw_predictions[i]))
        max_proba = 1 / (1 + odds)
        min_proba = odds * max_proba
        # Computing from `min_proba` avoids cancellation when the gradient is tiny.
        predicted_class = 1.0 if raw_predictions[i] > 0 else 0.0
        negative_gradients[i] = (
            slope * ((y[i] - predicted_class) + (2 * predicted_class - 1) * min_proba)
        )
        hessians[i] = slope * slope * min_proba * max_proba


def compute_logistic_gradients(
    const double[::1] raw_predictions, const double[::1] y, double slope,
    double[::1] negative_gradients, double[::1] hessians,
):
    """Compute the negative gradients and hessians of the binary log loss.

    The predicted probability is sigmoid(slope * raw_predictions).
    """
    with nogil:
        _compute_logistic_gradients(
            &raw_predictions[0], &y[0], slope, &negative_gradients[0], &hessians[0], y.shape[0]
        )


cdef vectorized _compute_softmax_chunk(
    const double** raw_predictions, const double** y, double** negative_gradients,
    double** hessians, Py_ssize_t n_outputs, Py_ssize_t start, Py_ssize_t chunk_size,
) noexcept nogil:
    cdef double max_predictions[CHUNK_SIZE]
    cdef double normalizers[CHUNK_SIZE]
    cdef double probabilities[CHUNK_SIZE]
    cdef Py_ssize_t k, i
    cdef const double* class_predictions
    for i in range(chunk_size):
        max_predictions[i], normalizers[i] = raw_predictions[0][start + i], 0
    for k in range(1, n_outputs):
        class_predictions = raw_predictions[k] + start
        for i in range(chunk_size):
            max_predictions[i] = (
                class_predictions[i]
                if class_predictions[i] > max_predictions[i] else max_predictions[i]
            )
    for k in range(n_outputs):
        class_predictions = raw_predictions[k] + start
        for i in range(chunk_size):
            probabilities[i] = _compute_exp(class_predictions[i] - max_predictions[i])
            normalizers[i] += probabilities[i]
        memcpy(hessians[k] + start, probabilities, chunk_size * sizeof(double))
    for i in range(chunk_size):
        normalizers[i] = 1 / normalizers[i]
    for k in range(n_outputs):
        for i in range(chunk_size):
            probabilities[i] = hessians[k][start + i] * normalizers[i]
        for i in range(chunk_size):
            negative_gradients[k][start + i] = y[k][start + i] - probabilities[i]
        for i in range(chunk_size):
            hessians[k][start + i] = probabilities[i] * (1 - probabilities[i])


def compute_softmax_gradients(
    const double[:, ::view.contiguous] raw_predictions, const double[:, ::view.contiguous] y,
    double[:, ::view.contiguous] negative_gradients, double[:, ::view.contiguous] hessians,
):
    """Compute the negative gradients and diagonal hessians of the multiclass log loss."""
    cdef Py_ssize_t n_outputs = y.shape[0], start = 0, k
    cdef size_t n_bytes = 4 * n_outputs * sizeof(double*)
    cdef double** row_pointers = <double**> malloc(n_bytes)
    if not row_pointers:
        raise MemoryError(
            f"Cannot allocate {n_bytes} bytes for row_pointers with n_outputs={n_outputs}."
        )
    with nogil:
        for k in range(n_outputs):
            row_pointers[k] = <double*> &raw_predictions[k, 0]
            row_pointers[n_outputs + k] = <double*> &y[k, 0]
            row_pointers[2 * n_outputs + k] = &negative_gradients[k, 0]
            row_pointers[3 * n_outputs + k] = &hessians[k, 0]
        while start < y.shape[1]:
            _compute_softmax_chunk(
                <const double**> row_pointers, <const double**> row_pointers + n_outputs,
                row_pointers + 2 * n_outputs, row_pointers + 3 * n_outputs, n_outputs, start,
                min(<Py_ssize_t> CHUNK_SIZE, y.shape[1] - start),
            )
            start += CHUNK_SIZE
    free(row_pointers)


cdef vectorized _scale_coefficients(
    const double* raw_predictions, double baseline, const double* label_scales,
    const double* weights, double* negative_gradients, double* prediction_coefficients,
    Py_ssize_t n_rows,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n_rows):
        negative_gradients[i] = (
            (negative_gradients[i] + prediction_coefficients[i] * (raw_predictions[i] - baseline))
            * label_scales[i]
        )
        prediction_coefficients[i] *= weights[i]


def scale_coefficients(
    const double[::1] raw_predictions, double baseline, const double[::1] label_scales,
    const double[::1] weights, double[::1] negative_gradients, double[::1] prediction_coefficients,
):
    """Overwrite `negative_gradients` with the label coefficients.

    `prediction_coefficients` is then multiplied by `weights`, also in place.
    """
    with nogil:
        _scale_coefficients(
            &raw_predictions[0], baseline, &label_scales[0], &weights[0], &negative_gradients[0],
            &prediction_coefficients[0], raw_predictions.shape[0],
        )


cdef vectorized _limit_coefficients(
    const double* irls_weights, const double* link_slopes, const double* label_scales,
    double* hessians, Py_ssize_t n_rows,
) noexcept nogil:
    cdef Py_ssize_t i
    cdef double secant_slope, min_slope
    for i in range(n_rows):
        secant_slope = irls_weights[i] * link_slopes[i]
        min_slope = secant_slope if secant_slope < hessians[i] else hessians[i]
        hessians[i] = secant_slope if label_scales[i] == 0 else min_slope


cdef vectorized _set_near_baseline_coefficients(
    const double* irls_weights, const double* weights, const double* label_scales,
    double* label_coefficients, Py_ssize_t n_rows,
) noexcept nogil:
    cdef Py_ssize_t i
    cdef double weight, coefficient
    for i in range(n_rows):
        weight, coefficient = irls_weights[i] * weights[i], label_coefficients[i]
        label_coefficients[i] = weight if label_scales[i] == 0 else coefficient


def linearize_irls_gradients(
    const double[::1] raw_predictions, double baseline, const double[::1] label_scales,
    const double[::1] weights, const double[::1] irls_weights, const double[::1] link_slopes,
    double[::1] negative_gradients, double[::1] hessians,
):
    """Convert `negative_gradients` and `hessians` to label and prediction coefficients in place.

    A prediction coefficient is at most the secant `irls_weights * link_slopes`. A label near the
    baseline, where `label_scales` is 0, gets that secant and its IRLS weight.
    """
    cdef Py_ssize_t n_rows = weights.shape[0]
    with nogil:
        _limit_coefficients(
            &irls_weights[0], &link_slopes[0], &label_scales[0], &hessians[0], n_rows
        )
        _scale_coefficients(
            &raw_predictions[0], baseline, &label_scales[0], &weights[0], &negative_gradients[0],
            &hessians[0], n_rows,
        )
        _set_near_baseline_coefficients(
            &irls_weights[0], &weights[0], &label_scales[0], &negative_gradients[0], n_rows
        )


cdef inline void _add_bucket_values(
    BucketArray buckets, Py_ssize_t start, Py_ssize_t n_rows, const double* values, double* out
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(start, start + n_rows):
        out[i] += values[get_index(buckets, i)]


def add_leaf_values(
    buckets, const double[::1] bucket_values, bint use_float32, double[::1] raw_predictions
):
    """Add a tree's `bucket_values` to `raw_predictions`.

    If `use_float32`, each sum is rounded to float32 to match the library that fitted the model.
    """
    cdef const uint8_t[::1] bucket_bytes = buckets.view("u1")
    cdef BucketArray bucket_array = BucketArray(&bucket_bytes[0], buckets.itemsize)
    cdef Py_ssize_t start = 0, chunk_size, i
    with nogil:
        while start < raw_predictions.shape[0]:
            chunk_size = min(<Py_ssize_t> CHUNK_SIZE, raw_predictions.shape[0] - start)
            _add_bucket_values(
                bucket_array, start, chunk_size, &bucket_values[0], &raw_predictions[0]
            )
            for i in range(start, start + chunk_size if use_float32 else 0):
                raw_predictions[i] = <float> raw_predictions[i]
            start += chunk_size


def accumulate_bucket_stats(
    buckets, const double[::1] count_weights, const double[::1] weights,
    const double[::1] negative_gradients, const double[::1] hessians, double[:, ::1] out,
):
    """Add to out[bucket] each row's count, weight, weighted negative gradient and weighted hessian.

    Return the maximum absolute gradient among the rows with positive weight.
    """
    cdef const uint8_t[::1] bucket_bytes = buckets.view("u1")
    cdef BucketArray bucket_array = BucketArray(&bucket_bytes[0], buckets.itemsize)
    cdef int32_t chunk_buckets[CHUNK_SIZE]
    cdef Py_ssize_t start = 0, chunk_size, i, row
    cdef double* sums
    cdef double weight, count, negative_gradient, weighted_hessian, max_abs_gradient = 0
    with nogil:
        while start < weights.shape[0]:
            chunk_size = min(<Py_ssize_t> CHUNK_SIZE, weights.shape[0] - start)
            widen_indices(bucket_array, start, chunk_size, chunk_buckets)
            for i in range(chunk_size):
                row = start + i
                count = count_weights[row]
                weight = weights[row]
                negative_gradient = negative_gradients[row]
                weighted_hessian = weight * hessians[row]
                if fabs(negative_gradient) > max_abs_gradient and weight > 0:
                    max_abs_gradient = fabs(negative_gradient)
                sums = &out[chunk_buckets[i], 0]
                sums[0] += count
                sums[1] += weight
                sums[2] += weight * negative_gradient
                sums[3] += weighted_hessian
            start += chunk_size
    return max_abs_gradient
