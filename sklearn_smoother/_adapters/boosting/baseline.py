"""Express a booster's baseline prediction as a weighted sum of the training labels."""

import numpy as np

from ..._core.boosting.links import IdentityLink, MultinomialLogitLink
from ..._core.boosting.losses import SquaredErrorLoss
from ..._native.layout import Float64Array
from ..base import raise_unsupported
from .model_spec import BoosterSpec, BoosterTrainingData

# Largest baseline probability that is treated as 0 for a class without training rows.
_MAX_ABSENT_CLASS_PROBABILITY = 2e-6


def matches_baseline(spec: BoosterSpec, y: Float64Array, weights: Float64Array) -> bool:
    baseline_predictions = spec.loss.link.apply_inverse_link(spec.baseline[:, None])[:, 0]
    label_magnitude = np.abs(y[:, weights != 0]).max(initial=0)
    # The baseline is rounded on the link scale, and the inverse link amplifies that error.
    has_link = not isinstance(spec.loss.link, IdentityLink)
    tolerance = spec.gradient_rtol * (
        label_magnitude + np.abs(baseline_predictions * spec.baseline) * has_link
    )
    return bool(
        (np.abs(np.einsum("ki,i->k", y, weights) - baseline_predictions) <= tolerance + 1e-15).all()
    )


def _distribute_class_probabilities(
    model: object,
    class_indicators: Float64Array,
    probabilities: Float64Array,
    weights: Float64Array,
) -> Float64Array:
    """Distribute each class's probability over its rows, in proportion to `weights`."""
    if (probabilities[~class_indicators.any(axis=1)] > _MAX_ABSENT_CLASS_PROBABILITY).any():
        raise_unsupported(
            model,
            "its baseline assigns probability "
            f"{probabilities[~class_indicators.any(axis=1)].max():.3g} to a class that is absent "
            "from y_train, for which every weighted sum of labels is 0",
            "Refit on labels that include every class.",
        )
    class_row_weights = class_indicators * weights
    class_row_weights = np.where(
        class_row_weights.any(axis=1, keepdims=True), class_row_weights, class_indicators
    )
    class_weight_sums = class_row_weights.sum(axis=1)
    row_weights: Float64Array = np.einsum(
        "k,ki->i",
        probabilities / np.where(class_weight_sums > 0, class_weight_sums, 1),
        class_row_weights,
    )
    return row_weights


def compute_baseline_weights(
    model: object, spec: BoosterSpec, training_data: BoosterTrainingData
) -> Float64Array:
    """Return the row weights whose dot product with each output's labels is its baseline.

    The baseline is taken after the inverse link. The result is of shape (n_outputs, n_rows).
    """
    y, declared_weights = training_data.y, spec.baseline_weights
    baseline_predictions = spec.loss.link.apply_inverse_link(spec.baseline[:, None])[:, 0]
    normalized_weights: Float64Array = training_data.weights / training_data.weights.sum()
    if y is None:
        return np.atleast_2d(
            np.zeros(len(normalized_weights)) if declared_weights is None else declared_weights
        )
    if isinstance(spec.loss.link, MultinomialLogitLink):
        return np.broadcast_to(
            _distribute_class_probabilities(model, y, baseline_predictions, normalized_weights),
            y.shape,
        )
    if training_data.has_classes and not spec.loss.has_constant_weights:
        binary_problems = zip(
            np.stack([1 - y, y], axis=1),
            np.column_stack([1 - baseline_predictions, baseline_predictions]),
            strict=True,
        )
        return np.array(
            [
                _distribute_class_probabilities(model, *binary_problem, normalized_weights)
                for binary_problem in binary_problems
            ]
        )
    if declared_weights is not None and (
        spec.verify_baseline or matches_baseline(spec, y, declared_weights)
    ):
        return declared_weights[None]
    if isinstance(spec.loss, SquaredErrorLoss) and not baseline_predictions[0]:
        return np.zeros(y.shape)
    if matches_baseline(spec, y, normalized_weights):
        return np.atleast_2d(normalized_weights)
    if not (label_magnitude := np.abs(y[0, normalized_weights > 0]).max()):
        raise_unsupported(
            model,
            f"its baseline prediction is {baseline_predictions[0]:g}, but all labels in y_train "
            "are 0, so every weighted sum of labels is 0",
            "Refit with the mean label as the baseline, or on labels that are not all 0.",
        )
    # Apply the minimum-norm correction to `normalized_weights` that reproduces the baseline.
    scaled_labels = y[0] / label_magnitude
    correction = (
        baseline_predictions[0] / label_magnitude - (normalized_weights * scaled_labels).sum()
    ) / (normalized_weights * scaled_labels**2).sum()
    corrected_weights: Float64Array = normalized_weights * (1 + correction * scaled_labels)
    return np.atleast_2d(corrected_weights)
