"""The interpolation zone: the region in which a prediction depends on exactly one training row."""

import numpy as np
from numpy.typing import ArrayLike

from .._adapters.dispatch import unwrap_model
from .._adapters.sklearn.trees import SklearnTrees
from .._core.forest.operator import ForestOperator
from .._core.predictors.packed import PackedLeafPredictor
from .._native import tree_traversal
from .._native.layout import BoolArray
from .._smoother import Smoother
from .._smoother.state import build_state, validate_training_arguments
from .._utils.errors import UnsupportedModelError
from .._utils.input_validators import ArrayValidator
from .._utils.parallel import ExecutionContext, split_range
from .._utils.types import Bounds, MatrixLike
from .._utils.validation import validate_bounds

_INNER_ESTIMATOR_ATTRIBUTES = ("estimator_", "best_estimator_", "regressor_")


def _build_float64_leaf_predictor(
    model: object, leaf_predictor: PackedLeafPredictor
) -> PackedLeafPredictor:
    """Return a leaf predictor with the original float64 thresholds.

    The smoother state rounds scikit-learn's thresholds to float32, which would change the volumes.
    """
    if leaf_predictor.dtype is np.float64:
        return leaf_predictor
    model = unwrap_model(model)
    while not hasattr(model, "estimators_") and not hasattr(model, "tree_"):
        attribute_name = next(name for name in _INNER_ESTIMATOR_ATTRIBUTES if name in vars(model))
        model = unwrap_model(getattr(model, attribute_name))
    return SklearnTrees(model, getattr(model, "estimators_", [model])).build_leaf_predictor(
        ExecutionContext(), np.float64
    )


def interpolation_zone_volume(
    model: object,
    X_train: MatrixLike | None = None,
    *,
    bounds: Bounds | None = None,
    y_train: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """Return the exact fraction of a box in which a forest's prediction uses only one training row.

    A training row contributes the intersection of its leaves' bounding boxes, provided that it is
    the only row in each of those leaves. The zone of a large bootstrapped forest is thus empty.

    Parameters
    ----------
    model : fitted model
        A scikit-learn tree or forest, or a median forest; not inside a Pipeline.
    X_train : array-like, optional
        The training rows, dense and without missing values. Required unless the model stores them.
    bounds : (low, high), optional
        The bounding box. Each bound is a scalar or has one value per feature; by default the range
        of the nonconstant training features. For the unit cube, the fraction equals the volume.
    y_train, sample_weight : optional
        As for :class:`~sklearn_smoother.Smoother`.

    Examples
    --------
    >>> from sklearn_smoother import MedianForestRegressor
    >>> from sklearn_smoother.diagnostics import interpolation_zone_volume
    >>> forest = MedianForestRegressor(random_state=0).fit([[0.25, 0.25], [0.75, 0.75]], [0, 1])
    >>> interpolation_zone_volume(forest, bounds=(0, 1))
    0.5
    """
    state = build_state(
        model, validate_training_arguments(model, X_train, y_train, sample_weight), None
    )
    operator, X = state.operator, state.operator.X_train
    if not (
        isinstance(operator, ForestOperator)
        and isinstance(operator.leaf_predictor, PackedLeafPredictor)
        and isinstance(state.input_validator, ArrayValidator)
    ):
        description = type(model).__name__
        if (categorical_features := getattr(model, "categorical_features", None)) is not None:
            description += f" with categorical_features={categorical_features!r}"
        raise UnsupportedModelError(
            "model must be a scikit-learn tree or forest without categorical_features, or a median "
            f"forest, and must not be inside a Pipeline; got {description}. For other "
            "models, estimate the volume as the mean of in_interpolation_zone over random points."
        )
    if not isinstance(X, np.ndarray) or np.isnan(X.min()):
        raise ValueError(
            "X_train must be a dense array without missing values for an exact volume, got "
            f"{'an array with NaN' if isinstance(X, np.ndarray) else type(X).__name__}. Estimate "
            "the volume as the mean of in_interpolation_zone over random points instead."
        )
    bounding_box = validate_bounds(bounds, X)
    is_nonconstant = bounding_box[1] > bounding_box[0]
    leaf_predictor = _build_float64_leaf_predictor(model, operator.leaf_predictor)
    # Cast X to the dtype in which the trees compared the training rows with their thresholds.
    X = X[operator.get_singleton_leaf_mask()].astype(operator.leaf_predictor.dtype)
    volume = 0.0
    for rows in split_range(len(X), min(2**21 / X.shape[1], 2**22 / leaf_predictor.n_trees)):
        block = np.ascontiguousarray(X[rows], dtype=np.float64)
        low, high = (np.tile(bound, (len(block), 1)) for bound in bounding_box)
        tree_traversal.intersect_leaf_boxes(
            leaf_predictor.nodes, leaf_predictor.tree_table, block, low, high
        )
        side_lengths = (
            np.maximum(high - low, 0)[:, is_nonconstant]
            / (bounding_box[1] - bounding_box[0])[is_nonconstant]
        )
        volume += side_lengths.prod(axis=1).sum()
    return float(volume)


def in_interpolation_zone(
    model: object,
    X: MatrixLike,
    X_train: MatrixLike | None = None,
    *,
    y_train: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
) -> BoolArray:
    """Return, for each row of ``X``, whether its prediction depends on exactly one training row.

    The other arguments are those of :class:`~sklearn_smoother.Smoother`.

    Examples
    --------
    >>> from sklearn_smoother import MedianForestRegressor
    >>> from sklearn_smoother.diagnostics import in_interpolation_zone
    >>> forest = MedianForestRegressor(random_state=0).fit([[0.25, 0.25], [0.75, 0.75]], [0, 1])
    >>> in_interpolation_zone(forest, [[0.1, 0.1], [0.1, 0.9]])
    array([ True, False])
    """
    indices, _ = Smoother(model, X_train, y_train, sample_weight=sample_weight).top_k(X, k=2)
    is_in_zone: BoolArray = (indices[:, 0] >= 0) & (indices[:, 1] < 0)
    return is_in_zone
