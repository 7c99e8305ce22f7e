# cython: auto_pickle=False
"""Reproduce CatBoost's leaf estimation with several Newton or gradient steps.

A `LeafObjective` computes the next step of each leaf of one tree. All leaves take or halve a step
together, and each trial consumes one iteration. CatBoost decides with an approximate loss that
cannot be reproduced, so `estimate_leaf_values` searches for the sequence of decisions that gives
every leaf its stored value.
"""
cimport cython
from libc.math cimport exp, expm1, fabs, fmax, fmin, sqrt
from libc.stdint cimport int32_t, int64_t

import numpy as np

from .compiler cimport vectorized

cdef enum:
    # Number of powers of a raw prediction's offset that `add_moments` sums.
    N_MOMENTS = 8
    # Return codes of `_StepSearch.search_steps`.
    SEARCH_SUCCEEDED = 0
    SEARCH_FAILED = 1
    SEARCH_UNDERSHOT = 2

cdef double FLOAT32_EPSILON = 1.1920928955078125e-07


cdef vectorized _add_moments(
    const int32_t* leaves, const double* raw_predictions, const double* weights, Py_ssize_t n_rows,
    double min_prediction, Py_ssize_t n_bins, double* moments,
) noexcept nogil:
    cdef double powers[4]
    cdef double offset, offset_pow2, offset_pow4
    cdef double* sums
    cdef Py_ssize_t i, k, bin_index
    for i in range(n_rows):
        bin_index = <Py_ssize_t>(raw_predictions[i] - min_prediction)
        offset = raw_predictions[i] - min_prediction - bin_index - 0.5
        offset_pow2 = offset * offset
        offset_pow4 = offset_pow2 * offset_pow2
        powers[0], powers[1] = weights[i], weights[i] * offset
        powers[2], powers[3] = powers[0] * offset_pow2, powers[1] * offset_pow2
        sums = moments + (leaves[i] * n_bins + bin_index) * N_MOMENTS
        for k in range(4):
            sums[k] += powers[k]
            sums[k + 4] += powers[k] * offset_pow4


def add_moments(
    const int32_t[::1] leaves, const double[::1] raw_predictions, const double[::1] weights,
    double min_prediction, double[:, :, ::1] moments,
):
    """Add the weighted powers of each raw prediction's offset to moments[leaf, bin_index].

    Bins have width 1 and start at `min_prediction`. The offset is measured from the bin's center.
    """
    with nogil:
        _add_moments(
            &leaves[0], &raw_predictions[0], &weights[0], leaves.shape[0], min_prediction,
            moments.shape[1], &moments[0, 0, 0],
        )


cdef class LeafObjective:
    """The squared error objective. Subclasses implement the other losses.

    `gradients`, of shape (n_leaves, n_outputs), holds the gradient sums before any step. Gradient
    steps divide by `weight_sums` plus `l2_penalty`, and Newton steps by the hessian plus
    `l2_penalty`.
    """
    cdef const double[:, ::1] gradients
    cdef const double[::1] weight_sums
    cdef double l2_penalty
    cdef bint is_newton

    def set_leaf_statistics(
        self, const double[:, ::1] gradients, const double[::1] weight_sums, double l2_penalty,
        bint is_newton,
    ):
        self.gradients = gradients
        self.weight_sums = weight_sums
        self.l2_penalty = l2_penalty
        self.is_newton = is_newton

    cdef (double, double) compute_gradient_change(
        self, Py_ssize_t leaf, double value
    ) noexcept nogil:
        """Return the change in the gradient from 0 to `value`, and the hessian at `value`.

        The change stays accurate for arbitrarily small `value`.
        """
        return self.weight_sums[leaf] * value, self.weight_sums[leaf]

    cdef void compute_step(self, Py_ssize_t leaf, const double* value, double* out) noexcept nogil:
        cdef double gradient_change, hessian, divisor
        gradient_change, hessian = self.compute_gradient_change(leaf, value[0])
        divisor = (hessian if self.is_newton else self.weight_sums[leaf]) + self.l2_penalty
        out[0] = -(self.gradients[leaf, 0] + gradient_change) / divisor if divisor > 0 else 0


@cython.final
cdef class TweedieObjective(LeafObjective):
    """Tweedie loss, whose gradient is a difference of exponentials. `power=1` is Poisson loss."""
    cdef const double[::1] hessians
    cdef double power

    def __init__(self, const double[::1] hessians, double power):
        self.hessians, self.power = hessians, power

    cdef (double, double) compute_gradient_change(
        self, Py_ssize_t leaf, double value
    ) noexcept nogil:
        cdef double prediction_rate = 2 - self.power, label_rate = 1 - self.power
        cdef double prediction_term = self.hessians[leaf] - label_rate * self.gradients[leaf, 0]
        cdef double label_term = prediction_term - self.gradients[leaf, 0]
        return (
            prediction_term * expm1(prediction_rate * value)
            - label_term * expm1(label_rate * value),
            prediction_rate * prediction_term * exp(prediction_rate * value)
            - label_rate * label_term * exp(label_rate * value),
        )


cdef class _PerRowObjective(LeafObjective):
    """Base class for losses evaluated per row. Leaf j has rows row_starts[j]:row_starts[j + 1]."""
    cdef const int64_t[::1] row_starts
    cdef const double[::1] weights
    cdef const double[:, ::1] row_params

    def __init__(
        self, const int64_t[::1] row_starts, const double[::1] weights,
        const double[:, ::1] row_params,
    ):
        self.row_starts, self.weights, self.row_params = row_starts, weights, row_params


@cython.final
cdef class LogisticObjective(_PerRowObjective):
    """Binary log loss. row_params[i] holds the two class probabilities of row i."""

    cdef (double, double) compute_gradient_change(
        self, Py_ssize_t leaf, double value
    ) noexcept nogil:
        cdef double odds = exp(value), secant = 0, slope = 0, normalizer, term
        cdef Py_ssize_t i
        for i in range(self.row_starts[leaf], self.row_starts[leaf + 1]):
            normalizer = 1 / (self.row_params[i, 0] + self.row_params[i, 1] * odds)
            term = self.weights[i] * self.row_params[i, 0] * self.row_params[i, 1] * normalizer
            secant += term
            slope += term * normalizer
        return secant * expm1(value), slope * odds


@cython.final
cdef class HuberObjective(_PerRowObjective):
    """Huber loss. row_params[i] bounds the leaf values for which row i has a quadratic loss."""

    cdef (double, double) compute_gradient_change(
        self, Py_ssize_t leaf, double value
    ) noexcept nogil:
        cdef double gradient_change = 0, slope = 0, low, high
        cdef Py_ssize_t i
        for i in range(self.row_starts[leaf], self.row_starts[leaf + 1]):
            low, high = self.row_params[i, 0], self.row_params[i, 1]
            gradient_change += (
                self.weights[i] * (fmin(fmax(value, low), high) - fmin(fmax(0, low), high))
            )
            slope += self.weights[i] * (low < value < high)
        return gradient_change, slope


cdef void _solve_cholesky(double* matrix, double* vector, Py_ssize_t size) noexcept nogil:
    """Solve matrix @ x = vector in place by Cholesky factorization of the lower triangle."""
    cdef Py_ssize_t i, j, k
    cdef double remainder
    for i in range(size):
        for j in range(i + 1):
            remainder = matrix[i * size + j]
            for k in range(j):
                remainder -= matrix[i * size + k] * matrix[j * size + k]
            matrix[i * size + j] = sqrt(remainder) if i == j else remainder / matrix[j * size + j]
        for k in range(i):
            vector[i] -= matrix[i * size + k] * vector[k]
        vector[i] /= matrix[i * size + i]
    for i in range(size - 1, -1, -1):
        for k in range(i + 1, size):
            vector[i] -= matrix[k * size + i] * vector[k]
        vector[i] /= matrix[i * size + i]


@cython.final
cdef class SoftmaxObjective(_PerRowObjective):
    """Multiclass log loss. row_params[i] holds the class probabilities of row i."""
    cdef double[:, ::1] scratch

    def __init__(self, row_starts, weights, row_params):
        super().__init__(row_starts, weights, row_params)
        self.scratch = np.empty((row_params.shape[1] + 2, row_params.shape[1]))

    cdef void compute_step(self, Py_ssize_t leaf, const double* value, double* out) noexcept nogil:
        cdef Py_ssize_t n_classes = self.row_params.shape[1], i, j, k
        cdef double* odds = &self.scratch[0, 0]
        cdef double* probabilities = &self.scratch[1, 0]
        cdef double* hessian = &self.scratch[2, 0]
        cdef double total, weighted_proba, l2_penalty = self.l2_penalty
        self.scratch[:, :] = 0
        for k in range(n_classes):
            odds[k], out[k] = exp(value[k]), -self.gradients[leaf, k]
        for i in range(self.row_starts[leaf], self.row_starts[leaf + 1]):
            total = 0
            for k in range(n_classes):
                total += self.row_params[i, k] * odds[k]
            total = 1 / total
            for k in range(n_classes):
                probabilities[k] = self.row_params[i, k] * odds[k] * total
                weighted_proba = self.weights[i] * probabilities[k]
                out[k] -= weighted_proba - self.weights[i] * self.row_params[i, k]
                hessian[k * n_classes + k] += weighted_proba
                for j in range(k + 1):
                    hessian[k * n_classes + j] -= weighted_proba * probabilities[j]
        if not self.is_newton:
            for k in range(n_classes):
                out[k] /= self.weight_sums[leaf] + l2_penalty
            return
        # The hessian is singular, so CatBoost keeps `l2_penalty` above its float32 rounding error.
        for k in range(n_classes):
            l2_penalty = fmax(l2_penalty, FLOAT32_EPSILON * hessian[k * n_classes + k])
        for k in range(n_classes):
            hessian[k * n_classes + k] += l2_penalty
        _solve_cholesky(hessian, out, n_classes)
        # The steps sum to 0 up to rounding error, which a small `l2_penalty` would amplify.
        total = 0
        for k in range(n_classes):
            total += out[k]
        for k in range(n_classes):
            out[k] -= total / n_classes


@cython.final
cdef class _StepSearch:
    """Depth-first search over sequences of step scales.

    Each sequence is evaluated on `probe_leaf`, and on the other leaves only if `probe_leaf` matches
    its target.
    """
    cdef LeafObjective objective
    cdef const double[:, ::1] targets
    cdef const double[:, ::1] tolerance
    cdef double[:, ::1] values
    # The leaves to compute. The last mismatched leaf is first, since it is likely to fail again.
    cdef int64_t[::1] leaves
    # For each step: its scale, the value of `probe_leaf` before it, and the unscaled step.
    cdef double[::1] step_scales
    cdef double[:, ::1] probe_values
    cdef double[:, ::1] steps
    cdef Py_ssize_t n_outputs, probe_leaf, probe_column, remaining_evaluations
    # The sign of the step that `probe_leaf` would take from its target value.
    cdef double direction
    cdef bint uses_pruning

    cdef bint matches_target(self, Py_ssize_t leaf, const double* value) noexcept nogil:
        cdef Py_ssize_t k
        for k in range(self.n_outputs):
            if not fabs(value[k] - self.targets[leaf, k]) <= self.tolerance[leaf, k]:
                return False
        return True

    cdef bint apply_steps(self, Py_ssize_t leaf, Py_ssize_t n_steps) noexcept nogil:
        cdef double* value = &self.values[leaf, 0]
        cdef double* step = &self.steps[n_steps, 0]
        cdef Py_ssize_t step_index, k
        self.values[leaf, :] = 0
        for step_index in range(n_steps):
            self.objective.compute_step(leaf, value, step)
            for k in range(self.n_outputs):
                value[k] += self.step_scales[step_index] * step[k]
        self.remaining_evaluations -= n_steps
        return self.matches_target(leaf, value)

    cdef bint matches_all_targets(self, Py_ssize_t n_steps) noexcept nogil:
        cdef Py_ssize_t j
        for j in range(self.leaves.shape[0]):
            if not self.apply_steps(self.leaves[j], n_steps):
                self.leaves[0], self.leaves[j] = self.leaves[j], self.leaves[0]
                return False
        return True

    cdef void select_probe_leaf(self) noexcept nogil:
        """Select the leaf whose target is farthest from its optimum, relative to `tolerance`.

        That leaf discriminates best between step sequences.
        """
        cdef double relative_step, max_relative_step = -1
        cdef Py_ssize_t j, leaf, k
        for j in range(self.leaves.shape[0]):
            leaf = self.leaves[j]
            self.objective.compute_step(leaf, &self.targets[leaf, 0], &self.steps[0, 0])
            for k in range(self.n_outputs):
                relative_step = fabs(self.steps[0, k]) / self.tolerance[leaf, k]
                if relative_step > max_relative_step:
                    max_relative_step, self.probe_leaf, self.probe_column = relative_step, leaf, k
                    self.direction = 1 if self.steps[0, k] > 0 else -1

    cdef int search_steps(self, Py_ssize_t step_index, Py_ssize_t n_remaining) noexcept nogil:
        cdef double* value = &self.probe_values[step_index, 0]
        cdef double target = self.targets[self.probe_leaf, self.probe_column], scale = 1
        cdef double tolerance = self.tolerance[self.probe_leaf, self.probe_column]
        cdef double distance = (target - value[self.probe_column]) * self.direction
        cdef Py_ssize_t n_halvings, k
        cdef int status
        if self.matches_target(self.probe_leaf, value) and self.matches_all_targets(step_index):
            return SEARCH_SUCCEEDED
        if self.remaining_evaluations <= 0:
            return SEARCH_FAILED
        if not n_remaining:
            return SEARCH_UNDERSHOT if distance > tolerance else SEARCH_FAILED
        self.remaining_evaluations -= 1
        self.objective.compute_step(self.probe_leaf, value, &self.steps[step_index, 0])
        cdef bint can_prune = (
            self.uses_pruning and self.steps[step_index, self.probe_column] * self.direction > 0
        )
        if can_prune and distance < -tolerance:
            return SEARCH_FAILED
        for n_halvings in range(n_remaining):
            for k in range(self.n_outputs):
                self.probe_values[step_index + 1, k] = value[k] + scale * self.steps[step_index, k]
            self.step_scales[step_index] = scale
            status = self.search_steps(step_index + 1, n_remaining - n_halvings - 1)
            if status == SEARCH_SUCCEEDED:
                return SEARCH_SUCCEEDED
            if status == SEARCH_UNDERSHOT and can_prune:
                return SEARCH_FAILED if n_halvings else SEARCH_UNDERSHOT
            scale /= 2
        return SEARCH_FAILED


def estimate_leaf_values(
    LeafObjective objective, const double[:, ::1] targets, const double[:, ::1] tolerance,
    int64_t[::1] leaves, Py_ssize_t n_iterations, Py_ssize_t max_evaluations, double[:, ::1] values,
):
    """Compute the `values` of `leaves`; return whether all are within `tolerance` of `targets`.

    `max_evaluations` limits the number of steps that the search evaluates. If it is 0 or the search
    fails, no step is halved.
    """
    cdef _StepSearch search = _StepSearch()
    cdef bint is_match = False
    cdef Py_ssize_t j, attempt
    search.objective, search.targets, search.tolerance = objective, targets, tolerance
    search.values, search.leaves, search.n_outputs = values, leaves, values.shape[1]
    search.step_scales = np.ones(n_iterations)
    search.probe_values, search.steps = np.zeros((2, n_iterations + 1, search.n_outputs))
    with nogil:
        if max_evaluations:
            search.select_probe_leaf()
            # Steps of `probe_leaf` seldom reverse once they have the sign of `direction`, so the
            # first attempt prunes most sequences on that assumption.
            for attempt in range(2):
                search.uses_pruning, search.remaining_evaluations = attempt == 0, max_evaluations
                is_match = search.search_steps(0, n_iterations) == SEARCH_SUCCEEDED
                if is_match:
                    break
        if not is_match:
            search.step_scales[:] = 1
            is_match = True
            for j in range(leaves.shape[0]):
                is_match &= search.apply_steps(leaves[j], n_iterations)
    return is_match
