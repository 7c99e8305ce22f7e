"""The library-independent description of a booster, and the leaf estimator interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._core.boosting.losses import BaseLoss
from ..._core.predictors.base import LeafPredictor
from ..._native.layout import Array, BoolArray, Float64Array, Int32Array, Int64Array
from ..._utils.diagnosis import Cause, LeafMismatch
from ..._utils.input_validators import ValidatedInput

# Histogram-based boosters round each gradient to float32. This tolerance covers a few roundings.
FLOAT32_RELATIVE_TOLERANCE = 4 * float(np.finfo(np.float32).eps)

# Maps a tree index to its candidate in-bag masks, the most likely first. It is called once per
# tree, in order, and assumes that the last mask it yielded for the previous tree was accepted.
SampleMaskGenerator = Callable[[int], Iterable[BoolArray]]


@dataclass(frozen=True)
class BoosterTrainingData:
    """The training data after the library's conversion and rounding."""

    X: ValidatedInput
    # Numeric labels in the library's precision, or class indicators, of shape (n_outputs, n_rows).
    # If None, only the leaf counts and leaf weights are verified.
    y: Float64Array | None
    # Sample weights times class weights; 0 for held-out rows.
    weights: Float64Array
    # 1 for the rows that a leaf's stored count includes, else 0.
    count_weights: Float64Array
    has_classes: bool = False


class LeafStatistics(NamedTuple):
    """Per-leaf sums, with bounds on the library's rounding error in the gradients and hessians."""

    counts: Float64Array
    sum_weights: Float64Array
    sum_gradients: Float64Array
    sum_hessians: Float64Array
    gradient_tolerances: Float64Array
    hessian_tolerances: Float64Array


@dataclass(frozen=True)
class TreeContext:
    """Per-row data of one tree, for a leaf estimator that sets `requires_samples`."""

    tree_index: int
    # Each row's leaf index within the tree, and whether the tree was fitted on the row.
    leaves: Array
    in_bag_mask: BoolArray
    training_data: BoosterTrainingData
    # The labels, and the raw predictions before this round, both of shape (n_outputs, n_rows).
    y: Float64Array
    raw_predictions: Float64Array
    # The stored leaf values, and the absolute tolerance of each.
    stored_values: Float64Array
    tolerances: Float64Array


class LeafEstimate(NamedTuple):
    """Leaf values recomputed with the library's formula, with bounds on its rounding error."""

    values: Float64Array
    tolerances: Float64Array
    # One row per leaf and one column per sample type. A leaf value is the dot product of its row
    # with the leaf's weighted sums of negative gradients by sample type.
    coefficients: Float64Array
    # Coefficients of the other leaves' gradient sums, of shape (n_leaves, n_leaves).
    cross_leaf_coefficients: sparse.csr_array | None = None
    # Set only if `requires_samples`: each in-bag row's sample type, and the loss with which to
    # linearize this round.
    sample_types: Array | None = None
    loss: BaseLoss | None = None


class LeafEstimator(ABC):
    """A library's formula for computing a leaf value from the leaf's training rows."""

    # If False, the estimator needs only `LeafStatistics`, and can estimate all leaves in one call.
    requires_samples = False
    # If greater than 1, the last sample type marks the rows that do not contribute to the leaf.
    n_sample_types = 1

    @abstractmethod
    def estimate_leaves(
        self, leaves: slice, leaf_stats: LeafStatistics, tree_context: TreeContext | None
    ) -> LeafEstimate:
        """Recompute the values of `leaves`, a slice of whole trees, from their `leaf_stats`.

        `tree_context` is None unless `requires_samples` is set.
        """

    def get_row_weights(self, training_data: BoosterTrainingData) -> Float64Array:
        """Return the row weights of the gradient sums that the leaf coefficients multiply."""
        return training_data.weights


@dataclass(frozen=True, kw_only=True)
class BoosterSpec:
    """A library-independent booster. Arrays have one entry per leaf, unless noted otherwise."""

    leaf_predictor: LeafPredictor
    loss: BaseLoss
    leaf_estimator: LeafEstimator
    # The amount that each leaf adds to the raw prediction.
    leaf_values: Float64Array
    # The raw prediction of each output before the first tree.
    baseline: Float64Array
    # Each row's weight in the baseline, if the baseline is a mean or a quantile of the labels.
    # If `verify_baseline`, the labels must reproduce the baseline with these weights.
    baseline_weights: Float64Array | None = None
    verify_baseline: bool = False

    # The first tree index of each round, then n_trees. Defaults to one tree per output per round.
    round_starts: Int64Array | None = None
    # The output index of each tree. Defaults to `tree_index % n_outputs`.
    tree_outputs: Int64Array | None = None
    # Returns the leaf indices that a slice of training rows had during fit, of shape
    # (n_trees, n_rows). Set only if they can differ from the leaf indices at prediction time.
    predict_training_leaves: Callable[[slice], Int32Array] | None = None

    # Each leaf's row count and total weight; NaN where the model does not record them.
    leaf_counts: Float64Array | None = None
    leaf_weights: Float64Array | None = None
    leaf_weights_are_hessians: bool = False
    # The library multiplies every hessian by this factor.
    hessian_factor: float = 1.0

    # Candidate reproductions of the library's row sampling, and the parameter that enables it.
    mask_generator_factories: Sequence[Callable[[], SampleMaskGenerator]] = ()
    sampling_parameter: str = "subsample"
    # Infers a fallback leaf estimator from all leaves' statistics, if `leaf_estimator` fails.
    recover_leaf_estimator: Callable[[LeafStatistics], LeafEstimator | None] | None = None

    # Whether the library accumulates raw predictions in float32.
    uses_float32: bool = False
    # A slower variant of `loss` with the library's rounding, for leaf values that depend on it.
    rounded_loss: BaseLoss | None = None
    # The relative tolerance of a gradient, and the additional relative tolerance of a leaf value.
    gradient_rtol: float = FLOAT32_RELATIVE_TOLERANCE
    leaf_value_rtol: float = FLOAT32_RELATIVE_TOLERANCE
    # Magnitude of any values, besides the labels and baseline, whose rounding affects residuals.
    label_magnitude: float = 0.0
    # Whether sample_weight can change `leaf_counts`.
    weights_select_rows: bool = False
    # Whether the labels can change `leaf_counts`, as in a stratified split or per-class sampling.
    labels_select_rows: bool = False
    # Lists the causes, other than wrong arguments, of a leaf mismatch, or of a baseline mismatch
    # if called with None.
    list_causes: Callable[[LeafMismatch | None], Iterable[Cause]] = lambda _: ()
