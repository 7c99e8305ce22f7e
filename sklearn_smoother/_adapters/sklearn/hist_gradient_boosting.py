"""Adapter for scikit-learn's HistGradientBoostingRegressor and HistGradientBoostingClassifier."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any, cast

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.utils.class_weight import compute_sample_weight

from ..._core.boosting.losses import PinballLoss
from ..._core.predictors.base import LeafPredictor, compute_leaf_starts, compute_offsets
from ..._core.predictors.booster import BoosterLeafPredictor, BoosterSplits
from ..._core.predictors.categories import CategoricalSplits
from ..._native.layout import Array, Float64Array, Int64Array
from ..._utils.dataframes import get_column_names
from ..._utils.errors import make_weight_mismatch_error, make_x_mismatch_error
from ..._utils.input_validators import InputSchema, ValidatedInput
from ..._utils.parallel import ExecutionContext
from ..._utils.targets import TrainingTargets
from ..._utils.training_data import TrainingData
from ..base import AdapterResult
from ..boosting.build_operator import build_boosting_operator
from ..boosting.common import (
    encode_booster_targets,
    get_train_split_indices,
    validate_training_data,
)
from ..boosting.model_spec import (
    FLOAT32_RELATIVE_TOLERANCE,
    BoosterSpec,
    BoosterTrainingData,
    LeafEstimator,
)
from ..boosting.newton import MonotonicConstraints, NewtonLeafEstimator
from ..boosting.quantiles import (
    LINEAR_QUANTILE,
    QuantileLeafEstimator,
    find_inverted_cdf_quantile,
    iter_quantile_baselines,
    select_baseline_weights,
)
from ..causes import list_parameter_causes
from ..columns import FeatureNameValidator
from ..versions import check_known_values
from .categorical_input import encode_columns, has_tested_encoding
from .gradient_boosting import parse_sklearn_loss

_NODE_FIELDS = (
    *("value", "count", "feature_idx", "num_threshold", "missing_go_to_left", "left", "right"),
    *("gain", "depth", "is_leaf", "bin_threshold", "is_categorical", "bitset_idx"),
)


class _HistGradientBoostingValidator:
    """Input validator that returns the trees' input, with encoded categorical columns first."""

    def __init__(self, model: Any) -> None:
        feature_names = getattr(model, "feature_names_in_", None)
        self._feature_name_validator = FeatureNameValidator(
            model.n_features_in_, None if feature_names is None else list(feature_names)
        )
        self._accepts_plain_arrays = feature_names is None and model._preprocessor is None
        self._model = model
        self._schema = InputSchema.from_model(model)
        self._can_encode_columns = model._preprocessor is not None and has_tested_encoding(
            model, HistGradientBoostingRegressor
        )

    def __call__(self, X: Any) -> ValidatedInput:
        # As in `predict`, columns without string names are matched by index.
        has_feature_names = any(
            isinstance(column_label, str) for column_label in get_column_names(X) or ()
        )
        X_validated = (
            self._feature_name_validator
            if has_feature_names
            else replace(self._feature_name_validator, feature_names=None)
        )(X)
        # Skip scikit-learn's validation for numeric arrays: it accepts any real value, and takes
        # longer than a one-row query.
        if self._accepts_plain_arrays and type(X) is np.ndarray and X.dtype.kind in "fiub":
            return X_validated
        # Bypass the ColumnTransformer, which can take longer than traversing the trees.
        if (
            self._can_encode_columns
            and self._schema.has_fitted_columns(X)
            and (X_encoded := self._encode_columns(X)) is not None
        ):
            return X_encoded
        return cast(Array, self._model._preprocess_X(X, reset=False))

    def _encode_columns(self, X: Any) -> Array | None:
        """Reproduce `_preprocess_X`. Return None if the dtype of a column is not supported."""
        input_indices = np.argsort(~self._model.is_categorical_, kind="stable").tolist()
        categories = self._model._preprocessor.named_transformers_["encoder"].categories_
        columns = zip_longest(input_indices, categories)
        return encode_columns(X, columns, np.empty(X.shape, order="F"))


def _compute_child_indices(nodes: Array, leaf_starts: Int64Array) -> Array:
    is_leaf = nodes["is_leaf"] != 0
    node_codes = np.where(is_leaf, ~(np.cumsum(is_leaf) - 1), np.cumsum(~is_leaf) - 1)
    split_counts = np.diff(leaf_starts) - 1
    root_indices = np.repeat(compute_offsets(2 * split_counts + 1)[:-1], split_counts)
    return np.column_stack(
        [node_codes[root_indices + nodes[side][~is_leaf]] for side in ("left", "right")]
    )


def _parse_categorical_splits(
    model: Any, split_nodes: Array, leaf_starts: Int64Array
) -> CategoricalSplits | None:
    if not len(split_indices := np.flatnonzero(split_nodes["is_categorical"])):
        return None
    categorical_nodes = split_nodes[split_indices]
    tree_bitsets = [tree.raw_left_cat_bitsets for trees in model._predictors for tree in trees]
    bitset_starts = compute_offsets([len(bitsets) for bitsets in tree_bitsets])[:-1]
    left_bitsets = np.concatenate(tree_bitsets)[
        np.repeat(bitset_starts, np.diff(leaf_starts) - 1)[split_indices]
        + categorical_nodes["bitset_idx"]
    ]
    # A code that the bin mapper does not know takes the direction of missing values.
    known_bitsets, bitset_index_by_feature = model._bin_mapper.make_known_categories_bitsets()
    unknown_bitsets = ~known_bitsets[bitset_index_by_feature[categorical_nodes["feature_idx"]]]
    left_bitsets |= unknown_bitsets * (categorical_nodes["missing_go_to_left"] != 0)[:, None]
    word_counts = np.full(len(left_bitsets), left_bitsets.shape[1])
    return CategoricalSplits(
        split_indices,
        left_bitsets.ravel(),
        compute_offsets(word_counts)[:-1],
        word_counts,
        np.zeros_like(split_indices),
        members_go_left=True,
    )


def _build_predictor_from_nodes(model: Any, nodes: Array, leaf_starts: Int64Array) -> LeafPredictor:
    split_nodes = nodes[nodes["is_leaf"] == 0]
    splits = BoosterSplits(
        _compute_child_indices(nodes, leaf_starts),
        split_nodes["feature_idx"],
        split_nodes["num_threshold"],
        split_nodes["missing_go_to_left"],
        _parse_categorical_splits(model, split_nodes, leaf_starts),
    )
    return BoosterLeafPredictor(splits, leaf_starts, np.float64)


def build_leaf_predictor(model: Any) -> tuple[_HistGradientBoostingValidator, LeafPredictor]:
    """Return the input validator and leaf predictor of an already verified `model`."""
    trees = [predictor.nodes for trees in model._predictors for predictor in trees]
    leaf_starts = compute_leaf_starts([len(tree) // 2 + 1 for tree in trees])
    input_validator = _HistGradientBoostingValidator(model)
    return input_validator, _build_predictor_from_nodes(model, np.concatenate(trees), leaf_starts)


def _get_monotonic_constraints(model: Any) -> Array:
    """Return the monotonic constraint of each column, with categorical columns first."""
    monotonic_cst = model.monotonic_cst
    if isinstance(monotonic_cst, dict):
        monotonic_cst = [monotonic_cst.get(name, 0) for name in model.feature_names_in_]
    constraint_signs: Array = (
        np.zeros(model.n_features_in_) if monotonic_cst is None else np.asarray(monotonic_cst)
    )
    if model.is_categorical_ is not None:
        constraint_signs = constraint_signs[np.argsort(~model.is_categorical_, kind="stable")]
    return constraint_signs


def _build_training_data(
    model: Any,
    X_train: ValidatedInput,
    labels: TrainingTargets,
    sample_weight: Array | None,
    root_sample_count: int,
) -> BoosterTrainingData:
    """Build the training data, with weight 0 for the validation rows of early stopping.

    No rows are held out if `fit` received `X_val`. `root_sample_count` distinguishes the two cases.
    """
    train_indices: Array = np.arange(X_train.shape[0])
    if (
        root_sample_count < len(train_indices)
        and model.do_early_stopping_
        and model.validation_fraction is not None
    ):
        train_indices = get_train_split_indices(
            len(train_indices), model.validation_fraction, model._random_seed, labels
        )
    if len(train_indices) != root_sample_count:
        raise make_x_mismatch_error(
            f"tree 0 was fitted on {root_sample_count} rows, but X_train gives "
            f"{len(train_indices)} training rows"
        )
    train_mask = np.zeros(X_train.shape[0])
    train_mask[train_indices] = 1
    weights: Float64Array = train_mask if sample_weight is None else train_mask * sample_weight
    if getattr(model, "class_weight", None) is not None:
        weights = weights * compute_sample_weight(model.class_weight, labels.values[:, 0])
    if not weights.any():
        raise make_weight_mismatch_error(
            f"all {len(train_indices)} rows outside the early-stopping validation set have weight 0"
        )
    y = encode_booster_targets(labels, model.n_trees_per_iteration_)
    return BoosterTrainingData(X_train, y, weights, train_mask, labels.classes is not None)


def adapt_hist_gradient_boosting(
    model: Any, data: TrainingData, context: ExecutionContext
) -> AdapterResult:
    loss, input_validator = parse_sklearn_loss(model), _HistGradientBoostingValidator(model)
    classes = getattr(model, "classes_", None)
    X_train, labels, sample_weight = validate_training_data(model, input_validator, data, classes)
    trees = [predictor.nodes for trees in model._predictors for predictor in trees]
    nodes = np.concatenate(trees)
    check_known_values(model, "node field", nodes.dtype.names or (), _NODE_FIELDS)
    split_nodes, leaf_nodes = nodes[nodes["is_leaf"] == 0], nodes[nodes["is_leaf"] != 0]
    leaf_counts = np.array([len(tree) // 2 + 1 for tree in trees])
    leaf_predictor = _build_predictor_from_nodes(model, nodes, compute_leaf_starts(leaf_counts))
    children = _compute_child_indices(nodes, leaf_predictor.leaf_starts)

    training_data = _build_training_data(
        model, X_train, labels, sample_weight, int(nodes["count"][0])
    )
    baseline, weights = model._baseline_prediction[0].astype(np.float64), training_data.weights
    learning_rates = np.full(len(leaf_nodes), float(model.learning_rate))
    l2_penalty = model.l2_regularization
    leaf_estimator: LeafEstimator
    if isinstance(loss, PinballLoss):
        quantile = loss.quantile or 0.5
        quantile_methods = (
            LINEAR_QUANTILE if sample_weight is None else find_inverted_cdf_quantile,
        )
        leaf_estimator = QuantileLeafEstimator(
            learning_rates, quantile, quantile_methods, FLOAT32_RELATIVE_TOLERANCE**2
        )
        baseline_candidates = iter_quantile_baselines(
            labels.values[:, 0], weights, weights > 0, quantile, quantile_methods
        )
        baseline_weights = select_baseline_weights(baseline_candidates, baseline[0])
    else:
        constraint_signs = _get_monotonic_constraints(model)[split_nodes["feature_idx"]]
        leaf_estimator = NewtonLeafEstimator(
            # scikit-learn assigns the value 0 to a tree that has no split.
            learning_rates * np.repeat(leaf_counts > 1, leaf_counts),
            np.full(len(leaf_nodes), float(l2_penalty)),
            constraints=MonotonicConstraints(children, constraint_signs, l2_penalty)
            if constraint_signs.any()
            else None,
        )
        baseline_weights = weights / weights.sum()
    spec = BoosterSpec(
        leaf_predictor=leaf_predictor,
        loss=loss,
        leaf_estimator=leaf_estimator,
        leaf_values=leaf_nodes["value"].astype(np.float64),
        baseline=baseline,
        baseline_weights=baseline_weights,
        verify_baseline=True,
        leaf_counts=leaf_nodes["count"].astype(np.float64),
        labels_select_rows=training_data.has_classes and not training_data.count_weights.all(),
        list_causes=list_parameter_causes,
    )
    return AdapterResult(
        build_boosting_operator(model, spec, training_data, context), input_validator, labels
    )
