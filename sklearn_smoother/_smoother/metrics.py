"""Error metrics and score columns for held-out and out-of-bag rows."""

import numpy as np
from numpy.typing import ArrayLike

from .._native.layout import Array, Float64Array
from .._utils.errors import UnsupportedModelError
from .state import SmootherState

DEFAULT_PENALTY = 0.25


def has_out_of_bag_rows(state: SmootherState) -> bool:
    """Return whether any row of positive weight is out-of-bag for at least one tree."""
    try:
        oob_mask = ~state.operator.get_always_in_bag_mask()
    except UnsupportedModelError:
        return False
    return bool(oob_mask.any(where=state.sample_weight is None or state.sample_weight > 0))


def compute_brier_score(
    class_mask: Array, probabilities: Float64Array, sample_weight: ArrayLike | None
) -> float:
    """Compute the Brier score, halved for two classes as in scikit-learn.

    `class_mask` is the one-hot encoding of the labels, of shape (n_rows, n_classes).
    """
    # A label whose class is absent from the training fold has probability 0, which adds 1.
    errors = np.square(probabilities - class_mask).sum(axis=1) + ~class_mask.any(axis=1)
    weights = None if sample_weight is None else np.asarray(sample_weight, dtype=np.float64)
    return float(np.average(errors, weights=weights)) / (2 if class_mask.shape[1] <= 2 else 1)


def compute_score_columns(
    error: float, mean_squared_norm: float, n_train: int, penalty: float
) -> dict[str, float]:
    """Return the scores by name. `mean_squared_norm` is the mean of ‖s‖² over the scored rows."""
    return {
        "neg_error": -error,
        "neg_penalized_error": -error * (1 + penalty * mean_squared_norm),
        "neg_effective_parameters": -n_train * mean_squared_norm,
        "effective_neighbors": 1 / mean_squared_norm if mean_squared_norm else float("inf"),
    }
