"""Dense smoother matrices of boosting under any loss, computed by a forward pass over the rounds.

This oracle shares no code with the package. It takes only the tree structures, the parameters and
the baseline from a model (see model_parsers.py), and recomputes every leaf value from the labels.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit, exprel, softmax


class NoMatchingSampleError(AssertionError):
    """No candidate row sample reproduces a tree's stored leaves."""


def make_step_quantile(level, dtype=np.float64):
    """Return a quantile estimator, which maps weights sorted by value to {index: coefficient}."""

    def compute_quantile_weights(weights):
        cumulative_weights = np.cumsum(weights.astype(dtype))
        index = np.searchsorted(cumulative_weights, dtype(level * float(cumulative_weights[-1])))
        return {min(index, len(weights) - 1): 1.0}

    return compute_quantile_weights


def make_interpolated_quantile(compute_rank):
    """`compute_rank` maps the number of values to the zero-based, fractional quantile index."""

    def compute_quantile_weights(weights):
        index, fraction = divmod(np.clip(compute_rank(len(weights)), 0, len(weights) - 1), 1)
        return {int(index): 1 - fraction, int(index) + 1: fraction}

    return compute_quantile_weights


def compute_quantile_row_weights(quantile_estimator, values, weights):
    """Return the quantile's row weights, equal among tied rows except those of zero weight."""
    order = np.argsort(values, kind="stable")
    row_weights = np.zeros(len(values))
    for index, coefficient in quantile_estimator(weights[order]).items():
        if coefficient:
            tie_mask = values == values[order[index]]
            tie_mask = tie_mask & (weights > 0) if weights[tie_mask].any() else tie_mask
            row_weights += coefficient * tie_mask / tie_mask.sum()
    return row_weights


@dataclass
class Loss:
    link: str = "identity"
    # Maps (y, mean, raw prediction, weights) to (a, h): gradient a * (mean - y) and hessian h.
    derivatives: Callable = lambda y, mean, score, w: (1, 1)
    # The mean is expit(scale * raw_prediction) under the logit link.
    scale: float = 1.0
    is_log_loss: bool = False
    # Maps all residuals and weights to a function that computes one leaf's row coefficients.
    renewal: Callable | None = None

    def apply_inverse_link(self, raw_predictions):
        if self.link == "softmax":
            return softmax(raw_predictions, axis=-1)
        return {"identity": np.array, "log": np.exp, "logit": expit}[self.link](
            self.scale * raw_predictions
        )

    def compute_secant(self, baseline, raw_delta):
        if self.link == "identity":
            return np.ones_like(raw_delta)
        if self.link == "log":
            return np.exp(baseline) * exprel(raw_delta)
        low, high = (
            self.scale * extremum(baseline, baseline + raw_delta)
            for extremum in (np.minimum, np.maximum)
        )
        return self.scale * expit(high) * expit(-low) * exprel(low - high)

    def is_near_baseline(self, y, baseline_mean, weights):
        radius_by_link = {
            "identity": np.average(np.abs(y - baseline_mean), weights=weights, axis=0),
            "log": baseline_mean,
            "logit": np.minimum(baseline_mean, 1 - baseline_mean),
        }
        return (np.abs(y - baseline_mean) < radius_by_link[self.link] / 2) | (y == baseline_mean)


def make_log_loss(scale=1.0):
    return Loss("logit", lambda y, p, *_: (scale, scale**2 * p * (1 - p)), scale, True)


def make_softmax_loss(factor):
    return Loss("softmax", lambda y, p, *_: (1, factor * p * (1 - p)), is_log_loss=True)


def make_absolute_residual_softmax_loss():
    return Loss("softmax", lambda y, p, *_: (1, np.where(y == 1, 1 - p, p)), is_log_loss=True)


def make_exponential_loss():
    return Loss("logit", lambda y, p, F, w: (2 * np.cosh(F), np.exp((1 - 2 * y) * F)), 2.0)


def make_poisson_loss(damping=0.0):
    return Loss("log", lambda y, mean, *_: (1, mean * np.exp(damping)))


def make_tweedie_loss(power):
    """Power 2 is the Gamma loss."""

    def compute_derivatives(y, mean, *_):
        a = mean ** (1 - power)
        return a, a * ((2 - power) * mean + (power - 1) * y)

    return Loss("log", compute_derivatives)


def make_bounded_step_tweedie_loss(power):
    def compute_derivatives(y, mean, *_):
        a = mean ** (1 - power)
        return a, a * (mean + power * (y - mean) / 3)

    return Loss("log", compute_derivatives)


def make_halley_poisson_loss():
    return Loss("log", lambda y, mean, *_: (1, (y + mean) / 2))


def make_clipped_loss(delta, outer_hessian):
    def compute_derivatives(y, mean, *_):
        absolute_residuals = np.abs(y - mean)
        return delta / np.maximum(absolute_residuals, delta), np.where(
            absolute_residuals < delta, 1, outer_hessian
        )

    return Loss(derivatives=compute_derivatives)


def make_pseudo_huber_loss(delta, hessian_exponent=-3):
    exponents = (-1, hessian_exponent)
    return Loss(
        derivatives=lambda y, mean, *_: [np.hypot(1, (y - mean) / delta) ** k for k in exponents]
    )


def make_fair_loss(c):
    return Loss(derivatives=lambda y, mean, *_: [(c / (c + np.abs(y - mean))) ** k for k in (1, 2)])


def make_smoothed_absolute_loss():
    def compute_derivatives(y, mean, raw_predictions, weights):
        smoothing_scale = np.average(np.sqrt(np.abs(y - mean)), weights=weights, axis=0) ** 2
        norm = np.hypot(smoothing_scale, y - mean)
        return [np.divide(smoothing_scale, norm, out=np.ones_like(norm), where=norm > 0)] * 2

    return Loss(derivatives=compute_derivatives)


def make_quantile_loss(quantile_estimator):
    return Loss(
        renewal=lambda *_: (
            lambda residuals, weights: compute_quantile_row_weights(
                quantile_estimator, residuals, weights
            )
        )
    )


def make_renewed_huber_loss(level):
    def make_leaf_estimator(all_residuals, all_weights):
        absolute_residuals = np.abs(all_residuals)
        delta = (
            compute_quantile_row_weights(make_step_quantile(level), absolute_residuals, all_weights)
            @ absolute_residuals
        )

        def compute_coefficients(residuals, weights):
            median = residuals[
                compute_quantile_row_weights(make_step_quantile(0.5), residuals, weights).argmax()
            ]
            deviations = np.abs(residuals - median)
            clipped_weights = (
                weights
                / weights.sum()
                * np.divide(delta, deviations, out=np.ones(len(weights)), where=deviations > delta)
            )
            return (
                clipped_weights
                + (1 - clipped_weights.sum())
                * (deviations == 0)
                * weights
                / weights[deviations == 0].sum()
            )

        return compute_coefficients

    return Loss(renewal=make_leaf_estimator)


@dataclass
class Tree:
    # The leaf node of each training row, followed by that of each query.
    leaves: np.ndarray
    learning_rate: float
    # Index of the class whose raw prediction the tree updates.
    output_index: int = 0
    # node: (monotone direction, left child, right child), parents first. Needed for constraints.
    splits: dict = field(default_factory=dict)
    extra_penalties: dict = field(default_factory=dict)
    # Candidate in-bag masks. The one that reproduces the stored leaves is used.
    sample_masks: Iterable = (True,)
    # leaf: (value, sum of hessians)
    stored_leaves: dict | None = None
    # Multiple Newton steps have no closed form, so the leaf coefficient is the stored value
    # divided by the gradient sum of the first step.
    uses_multiple_steps: bool = False


@dataclass
class Booster:
    loss: Loss
    # y has one column per output; weights are zero for held-out rows.
    y: np.ndarray
    weights: np.ndarray
    baseline: np.ndarray
    rounds: list
    is_classifier: bool = False
    # The quantile estimator of the baseline, or None if the baseline is not a quantile of y.
    baseline_estimator: Callable | None = None
    # The original sample weights, if the loss rescales them.
    unscaled_weights: np.ndarray | None = None
    l2: float = 0.0
    l1: float = 0.0
    max_step: float = 0.0
    min_hessian: float = 0.0
    renews_zero_weight_rows: bool = False


def compute_baseline_weights(booster, baseline_mean):
    y, weights = booster.y, booster.weights
    if booster.is_classifier:

        def distribute_probabilities(class_indicators, probabilities):
            class_totals = weights @ class_indicators
            return (
                weights[:, None]
                * class_indicators
                * np.divide(
                    probabilities, class_totals, out=0 * class_totals, where=class_totals > 0
                )
            )

        if booster.loss.link == "softmax":
            return distribute_probabilities(y, baseline_mean).sum(axis=1)
        return (
            distribute_probabilities(y, baseline_mean)
            + distribute_probabilities(1 - y, 1 - baseline_mean)
        ).T[:, None]
    y, (baseline_mean,) = y[:, 0], baseline_mean
    if booster.baseline_estimator:
        return compute_quantile_row_weights(booster.baseline_estimator, y, weights)
    weights = weights if booster.unscaled_weights is None else booster.unscaled_weights
    if baseline_mean == 0 and booster.loss == Loss():
        return np.zeros(len(y))
    return weights / weights.sum() + (
        baseline_mean - np.average(y, weights=weights)
    ) * weights * y / (weights @ y**2)


def compute_newton_coefficients(booster, tree, residuals, irls_weights, hessians):
    """Return {leaf: c}, where c @ residuals is the leaf value before the learning rate.

    `irls_weights` and `hessians` include the sample weights, and so does c.
    """
    train_leaves = tree.leaves[: len(residuals)]

    def get_member_mask(node):
        if node not in tree.splits:
            return train_leaves == node
        return get_member_mask(tree.splits[node][1]) | get_member_mask(tree.splits[node][2])

    def compute_node_coefficients(node):
        member_mask = get_member_mask(node)
        sum_gradients, sum_hessians = (
            irls_weights[member_mask] @ residuals[member_mask],
            hessians[member_mask].sum(),
        )
        denominator = sum_hessians + booster.l2 + tree.extra_penalties.get(node, 0)
        if (
            not irls_weights[member_mask].any()
            or not denominator
            or sum_hessians < booster.min_hessian
        ):
            return np.zeros(len(member_mask))
        leaf_coefficient = 1 / denominator
        if booster.l1:
            leaf_coefficient *= 1 - booster.l1 / max(abs(sum_gradients), booster.l1)
        if booster.max_step and leaf_coefficient * abs(sum_gradients) > booster.max_step:
            leaf_coefficient = booster.max_step / abs(sum_gradients)
        if tree.uses_multiple_steps and sum_gradients:
            leaf_coefficient = tree.stored_leaves[node][0] / tree.learning_rate / sum_gradients
        return leaf_coefficient * irls_weights * member_mask

    coefficients, bounds = {}, {}
    for parent, (direction, left, right) in tree.splits.items():
        low, high = bounds.get(parent, (None, None))
        for child in (left, right):
            coefficients[child] = compute_node_coefficients(child)
            if low is not None and coefficients[child] @ residuals < low @ residuals:
                coefficients[child] = low
            elif high is not None and coefficients[child] @ residuals > high @ residuals:
                coefficients[child] = high
        midpoint = (coefficients[left] + coefficients[right]) / 2
        bounds[left] = (midpoint if direction < 0 else low, midpoint if direction > 0 else high)
        bounds[right] = (midpoint if direction > 0 else low, midpoint if direction < 0 else high)
    return {
        leaf: coefficients[leaf] if leaf in coefficients else compute_node_coefficients(leaf)
        for leaf in set(tree.leaves)
    }


def compute_renewed_coefficients(booster, tree, residuals, in_bag_mask):
    estimate_leaf = booster.loss.renewal(residuals, booster.weights)
    in_bag_mask = in_bag_mask & (booster.renews_zero_weight_rows | (booster.weights > 0))
    coefficients = {}
    for leaf in set(tree.leaves):
        coefficients[leaf] = np.zeros(len(residuals))
        if (member_mask := in_bag_mask & (tree.leaves[: len(residuals)] == leaf)).any():
            coefficients[leaf][member_mask] = estimate_leaf(
                residuals[member_mask], booster.weights[member_mask]
            )
    return coefficients


def compute_tree_coefficients(booster, tree, residuals, a, h):
    """Return the matrix that maps the training residuals to the tree's output for every row."""
    train_leaves, relative_errors = tree.leaves[: len(residuals)], []
    for in_bag_mask in tree.sample_masks:
        weights = booster.weights * in_bag_mask
        if booster.loss.renewal:
            coefficients = compute_renewed_coefficients(booster, tree, residuals, in_bag_mask)
        else:
            coefficients = compute_newton_coefficients(
                booster, tree, residuals, weights * a, weights * h
            )
        if tree.stored_leaves is None or tree.uses_multiple_steps:
            break
        recomputed_values = [
            (tree.learning_rate * c @ residuals, weights * h @ (train_leaves == leaf))
            for leaf, c in coefficients.items()
        ]
        stored_values = np.array([tree.stored_leaves[leaf] for leaf in coefficients])
        relative_errors.append(
            np.abs(recomputed_values - stored_values).max(axis=0)
            / (np.abs(stored_values).max(axis=0) + 1e-3)
        )
        if relative_errors[-1].max() < 1e-4:
            break
    else:
        raise NoMatchingSampleError(
            "No sample mask reproduces the stored leaves; smallest error: "
            f"{min(map(max, relative_errors))}"
        )
    return tree.learning_rate * np.array([coefficients[leaf] for leaf in tree.leaves])


def compute_residual_coefficients(booster, raw_delta, means, a, h):
    """Return b and φ such that y - means = φ * (y - baseline_mean) - b * raw_delta."""
    loss, y, baseline_mean = (
        booster.loss,
        booster.y,
        booster.loss.apply_inverse_link(booster.baseline),
    )
    b = loss.scale * means * (1 - means)
    if loss.link == "softmax":
        return b, (y - means + b * raw_delta) / (y - baseline_mean)
    secant = loss.compute_secant(booster.baseline, raw_delta)
    b = b if loss.is_log_loss else np.minimum(secant, h / a)
    b = np.where(loss.is_near_baseline(y, baseline_mean, booster.weights), secant, b)
    return b, 1 + (b - secant) * raw_delta / np.where(y == baseline_mean, 1, y - baseline_mean)


def compute_smoother_matrices(booster, raw_delta, label_map):
    """Return S for each output, given raw_delta = label_map @ (y - baseline_mean)."""
    loss, baseline_mean = booster.loss, booster.loss.apply_inverse_link(booster.baseline)
    if loss.link == "softmax":
        # L is the logarithmic mean of the current and the baseline probabilities.
        L = baseline_mean * exprel(
            np.log(loss.apply_inverse_link(booster.baseline + raw_delta) / baseline_mean)
        )
        slopes = L[:, :, None] * (
            np.eye(len(baseline_mean)) - (L / L.sum(axis=1, keepdims=True))[:, None]
        )
        centered_labels = (booster.y - baseline_mean).T[:, None]
        m = np.einsum("qkl,lqi->kqi", slopes, label_map * centered_labels) / centered_labels
    else:
        m = loss.compute_secant(booster.baseline, raw_delta).T[:, :, None] * label_map
    return m + (1 - m.sum(axis=2, keepdims=True)) * compute_baseline_weights(booster, baseline_mean)


def compute_staged_matrices(booster, n_queries):
    """Return S after each round, each of shape (n_outputs, n_train + n_queries, n_train)."""
    loss, y, (n_train, n_outputs) = booster.loss, booster.y, booster.y.shape
    raw_delta = np.zeros((n_train + n_queries, n_outputs))
    label_map = np.zeros((n_outputs, n_train + n_queries, n_train))
    stage_matrices = []
    for trees in booster.rounds:
        raw_predictions = booster.baseline + raw_delta[:n_train]
        means = loss.apply_inverse_link(raw_predictions)
        a, h = (
            np.broadcast_to(t, y.shape)
            for t in loss.derivatives(y, means, raw_predictions, booster.weights)
        )
        b, phi = compute_residual_coefficients(booster, raw_delta[:n_train], means, a, h)
        residual_maps = [
            np.diag(phi[:, k]) - b[:, [k]] * label_map[k, :n_train] for k in range(n_outputs)
        ]
        for tree in trees:
            k, residuals = tree.output_index, (y - means)[:, tree.output_index]
            coefficients = compute_tree_coefficients(booster, tree, residuals, a[:, k], h[:, k])
            raw_delta[:, k] += coefficients @ residuals
            label_map[k] += coefficients @ residual_maps[k]
        stage_matrices.append(compute_smoother_matrices(booster, raw_delta, label_map))
    return np.array(stage_matrices)
