"""Adapters for decision trees, random forests, extra trees and bagged trees."""

from annotationlib import Format
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from inspect import signature
from numbers import Integral
from typing import Any, cast

import numpy as np
import sklearn
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.ensemble import RandomTreesEmbedding
from sklearn.tree import BaseDecisionTree, DecisionTreeClassifier
from sklearn.utils.class_weight import compute_sample_weight

from ..._core.forest.operator import ForestOperator, LeafVerifier, TreeSampleWeights
from ..._native import sampling
from ..._native.layout import COUNT_COLUMN, Array, Float64Array
from ..._utils.diagnosis import Cause
from ..._utils.errors import (
    make_missing_labels_error,
    make_row_count_error,
    make_weight_mismatch_error,
    make_y_mismatch_error,
)
from ..._utils.input_validators import ArrayValidator, validate_training_rows
from ..._utils.parallel import ExecutionContext
from ..._utils.targets import TrainingTargets, validate_sample_weight
from ..._utils.training_data import TrainingData
from ..._utils.types import Matrix
from ..base import (
    AdapterResult,
    check_not_overridden,
    describe_difference,
    get_package_name,
    raise_unsupported,
)
from .apply_check import check_leaves_match_apply
from .categorical_input import CategoricalValidator
from .median_leaves import adapt_median_leaves
from .tree_schema import check_known_preprocessing, get_preprocessor
from .trees import SklearnTrees

_MISASSIGNS_MISSING_VALUES = sklearn.__version__.startswith("1.7.")
_MEAN_CRITERIA = ("squared_error", "friedman_mse", "poisson")


class _BootstrapWeights(TreeSampleWeights):
    is_resampling = True

    def __init__(
        self,
        forest: Any,
        row_weights: Array | None,
        probabilities: Array | None,
        balanced_class_indices: Array | None,
    ) -> None:
        super().__init__(forest._n_samples, row_weights)
        self._seeds = np.array([tree.random_state for tree in forest.estimators_], dtype=np.uint32)
        self._n_draws = forest._n_samples_bootstrap
        self._balanced_class_indices = balanced_class_indices
        self._cdf_lookup: tuple[Float64Array, Array] | None = None
        if probabilities is not None:
            cdf = np.cumsum((probabilities / np.sum(probabilities)).astype(np.float64))
            cdf /= cdf[-1]
            # `n_buckets` is a power of two, so the kernel multiplies it by a uniform draw exactly.
            n_buckets = 2 ** self.n_rows.bit_length()
            guide_table = cdf.searchsorted(np.arange(n_buckets) / n_buckets, side="right")
            self._cdf_lookup = cdf, guide_table.astype(np.int32)

    def get_sample_counts(self, tree: int) -> Float64Array:
        counts = np.zeros(self.n_rows)
        if self._cdf_lookup is None:
            sampling.count_uniform_draws(self._seeds[tree : tree + 1], self._n_draws, counts[None])
        else:
            sampling.count_weighted_draws(
                self._seeds[tree], self._n_draws, *self._cdf_lookup, counts
            )
        return counts

    def get_weight_matrix(self, tree_slice: slice) -> Array:
        is_unweighted = self.row_weights is None and self._balanced_class_indices is None
        if is_unweighted and self._cdf_lookup is None:
            # One-byte counts stay in the CPU cache during the random increments.
            seeds = self._seeds[tree_slice]
            counts = np.zeros((len(seeds), self.n_rows), dtype=np.uint8)
            if sampling.count_uniform_draws(seeds, self._n_draws, counts):
                return counts
        return super().get_weight_matrix(tree_slice)

    def get_sample_weights(self, tree: int) -> Float64Array:
        weights = super().get_sample_weights(tree)
        if self._balanced_class_indices is None:
            return weights
        counts, class_weights = self.get_sample_counts(tree), np.ones(self.n_rows)
        for class_indices in self._balanced_class_indices.T:
            class_counts = np.bincount(class_indices, counts)
            class_weights *= (
                self._n_draws / (np.count_nonzero(class_counts) * np.maximum(class_counts, 1))
            )[class_indices]
        return self.round_weights(weights * class_weights)


class _BaggingWeights(TreeSampleWeights):
    def __init__(
        self,
        bagging_model: Any,
        seeds: Array,
        row_weights: Array | None,
        class_weights: Float64Array | None,
    ) -> None:
        super().__init__(bagging_model._n_samples, row_weights)
        self.is_resampling = bagging_model.bootstrap or bagging_model._max_samples < self.n_rows
        self._bagging_model = copy(bagging_model)
        self._bagging_model.estimators_ = []
        self._seeds = seeds
        self._class_weights = class_weights

    def get_sample_counts(self, tree: int) -> Float64Array:
        single_tree_model = copy(self._bagging_model)
        single_tree_model._seeds = self._seeds[tree : tree + 1]
        return np.bincount(single_tree_model.estimators_samples_[0], minlength=self.n_rows).astype(
            np.float64
        )

    def get_sample_weights(self, tree: int) -> Float64Array:
        weights = super().get_sample_weights(tree)
        return weights if self._class_weights is None else weights * self._class_weights


class _BalancedForestWeights(TreeSampleWeights):
    """Per-tree weights for imbalanced-learn's forest, from its stored `sample_indices_`."""

    is_resampling = True

    def __init__(self, forest: Any, n_rows: int, row_weights: Array | None) -> None:
        super().__init__(n_rows, row_weights)
        self._sample_indices = [sampler.sample_indices_ for sampler in forest.samplers_]
        max_index = max(sample_indices.max() for sample_indices in self._sample_indices)
        if max_index >= n_rows:
            raise make_row_count_error(n_rows, f"at least {max_index + 1}")

    def get_sample_counts(self, tree: int) -> Float64Array:
        return np.bincount(self._sample_indices[tree], minlength=self.n_rows).astype(np.float64)

    def get_sample_weights(self, tree: int) -> Float64Array:
        # Each tree is fitted on duplicated rows, and accumulates their weights in float64.
        return self.get_sample_counts(tree) * (1 if self.row_weights is None else self.row_weights)


def _check_supported_trees(model: object, trees: Sequence[Any]) -> None:
    if not trees:
        raise_unsupported(
            model, "estimators_ contains no trees, expected at least 1", "Refit the model."
        )
    for tree in {type(tree): tree for tree in trees}.values():
        if not isinstance(tree, BaseDecisionTree):
            remedy = "Refit with a decision tree as the estimator parameter."
            if get_package_name(type(model)) == "imblearn":
                remedy = "Use BalancedRandomForestClassifier."
            raise_unsupported(
                model,
                f"estimators_ contains {type(tree).__name__} objects instead of decision trees",
                remedy,
            )
        check_not_overridden(tree)
    constraints = (tree.monotonic_cst for tree in trees if tree.monotonic_cst is not None)
    if (constraint := next(filter(np.any, constraints), None)) is not None:
        raise_unsupported(
            model,
            f"monotonic_cst={np.asarray(constraint)} clips leaf values, so the leaves are not "
            "weighted means of the labels",
            "Refit with monotonic_cst=None, or use HistGradientBoosting, XGBoost or LightGBM, "
            "whose monotonic constraints are supported.",
        )


def _has_median_leaves(model: object, trees: Sequence[Any]) -> bool:
    """Return whether all `trees` were fitted with criterion="absolute_error".

    Each tree's `criterion` is used, because `set_params` can change the ensemble's after `fit`.
    """
    if is_classifier(trees[0]):
        return False
    non_mean_criteria = [tree.criterion for tree in trees if tree.criterion not in _MEAN_CRITERIA]
    if non_mean_criteria and non_mean_criteria.count("absolute_error") < len(trees):
        raise_unsupported(
            model,
            f"{len(non_mean_criteria)} of {len(trees)} trees have a criterion such as "
            f"{non_mean_criteria[0]!r}, so the leaves are neither all means nor all medians",
            "Refit all trees with the same built-in criterion.",
        )
    return bool(non_mean_criteria)


class _ForestData:
    """A model's trees and validated training data, from which a ForestOperator is built."""

    def __init__(self, model: Any, trees: Sequence[Any], data: TrainingData) -> None:
        _check_supported_trees(model, trees)
        self.model, self.trees = model, trees
        self.has_median_leaves = _has_median_leaves(model, trees)
        check_known_preprocessing(model, trees)
        allow_nan = trees[0]._support_missing_values(np.empty((1, 1)))
        encoder = None
        if get_preprocessor(model) is not None or get_preprocessor(trees[0]) is not None:
            encoder = CategoricalValidator(model, allow_nan=allow_nan)
        self.sklearn_trees = SklearnTrees(model, trees, encoder)
        self.root_sample_counts = self.sklearn_trees.get_root_sample_counts()
        if not self.root_sample_counts.all():
            raise_unsupported(
                model,
                f"tree {self.root_sample_counts.argmin()} sampled only rows with zero weight, so "
                "its leaf value is undefined",
                "Refit without the rows whose sample_weight is 0.",
            )
        self.input_validator = encoder or ArrayValidator(model, np.float32, allow_nan=allow_nan)
        self.X_train = validate_training_rows(self.input_validator, data.X)
        check_leaves_match_apply(
            model, trees[0], self.X_train, allow_nan=allow_nan, encoder=encoder
        )
        self.n_rows: int = self.X_train.shape[0]
        if self.n_rows != getattr(model, "_n_samples", self.n_rows):
            raise make_row_count_error(self.n_rows, model._n_samples)
        if _MISASSIGNS_MISSING_VALUES and not sparse.issparse(self.X_train):
            self._check_no_missing_values()
        classes = model.classes_ if is_classifier(model) else None
        self.labels = TrainingTargets.from_labels(data.y, self.n_rows, classes)
        self.sample_weight = validate_sample_weight(data.sample_weight, self.n_rows)

    def _check_no_missing_values(self) -> None:
        if np.isnan(cast(Matrix, self.X_train).min()):
            raise_unsupported(
                self.model,
                f"X_train contains NaN, for which scikit-learn {sklearn.__version__} can assign a "
                "row to different leaves in fit and predict",
                "Refit on scikit-learn 1.8 or later, or impute the missing values.",
            )

    def get_class_indices(self) -> Array:
        if self.labels is None:
            raise make_missing_labels_error("A model with class_weight")
        return self.labels.values

    def get_class_labels(self) -> Array:
        class_indices = self.get_class_indices()
        classes = self.model.classes_ if class_indices.shape[1] > 1 else [self.model.classes_]
        return np.column_stack(
            [
                output_classes[output_indices]
                for output_classes, output_indices in zip(classes, class_indices.T, strict=True)
            ]
        )

    def resolve_sampling_weights(self, class_weights: Array | None) -> Array | None:
        """Return the `_sample_weight` that newer scikit-learn ensembles store.

        A passed `sample_weight` is compared with the stored weights, because verification would
        not detect a difference. If none was passed, `self.sample_weight` is recovered from them.
        """
        model_weights = validate_sample_weight(self.model._sample_weight, self.n_rows)
        combined_weights = _multiply_weights(self.sample_weight, class_weights)
        if self.sample_weight is None:
            self.sample_weight = _remove_class_weights(model_weights, class_weights)
            return model_weights
        passed_weights, stored_weights = (
            np.ones(self.n_rows) if weights is None else weights
            for weights in (combined_weights, model_weights)
        )
        if not (is_close := np.isclose(passed_weights, stored_weights, rtol=1e-6, atol=0)).all():
            raise make_weight_mismatch_error(
                describe_difference("sample_weight", passed_weights, stored_weights, ~is_close),
                Cause(
                    "the sample_weight array was modified after fit",
                    "restore the original values, because the model references that array",
                ),
            )
        return model_weights

    def build_adapter_result(
        self, tree_sample_weights: TreeSampleWeights, context: ExecutionContext
    ) -> AdapterResult:
        sklearn_trees, labels = self.sklearn_trees, self.labels
        root_sample_counts = self.root_sample_counts
        leaf_predictor = sklearn_trees.allocate_leaf_predictor()
        load_trees: Callable[[slice], Array] = partial(sklearn_trees.pack_trees, leaf_predictor)
        if not leaf_predictor.is_traversal_per_tree(self.X_train):
            leaf_predictor = sklearn_trees.build_leaf_predictor(context)
            load_trees = sklearn_trees.read_stored_leaves
        verify_trees = (
            self._verify_resampled_trees
            if isinstance(tree_sample_weights, _BalancedForestWeights)
            else sklearn_trees.verify_trees
        )
        if labels is None or self.has_median_leaves or isinstance(self.model, RandomTreesEmbedding):
            leaf_verifier = LeafVerifier(verify_trees, root_sample_counts, load_trees)
        else:
            label_columns, label_values = labels.to_leaf_value_columns()
            if labels.values.shape[1] * labels.n_values_per_output != sklearn_trees.values_per_node:
                raise make_y_mismatch_error(
                    f"y_train has {labels.values.shape[1]} columns, but the model has "
                    f"n_outputs_={self.trees[0].n_outputs_}"
                )
            verify_with_labels = partial(
                verify_trees, label_magnitude=float(np.abs(label_values).max())
            )
            leaf_verifier = LeafVerifier(
                verify_with_labels,
                root_sample_counts,
                load_trees,
                label_columns,
                label_values,
                sklearn_trees.values_per_node,
            )
        operator = ForestOperator(
            leaf_predictor, self.X_train, tree_sample_weights, context, verifier=leaf_verifier
        )
        adapter_result = AdapterResult(
            operator, self.input_validator, labels, self._get_output_layout(), self.sample_weight
        )
        if self.has_median_leaves:
            return adapt_median_leaves(self.model, self.trees, operator, adapter_result, context)
        return adapter_result

    def _verify_resampled_trees(
        self,
        tree_slice: slice,
        stored_leaves: Array,
        leaf_stats: Float64Array,
        label_magnitude: float = 0,
    ) -> None:
        """Verify trees fitted on duplicated rows, except for their row counts.

        `n_node_samples` includes duplicates, so only the weights and values are comparable.
        """
        leaf_stats = leaf_stats.copy()
        leaf_stats[:, COUNT_COLUMN] = stored_leaves["n_samples"]
        self.sklearn_trees.verify_trees(tree_slice, stored_leaves, leaf_stats, label_magnitude)

    def _get_output_layout(self) -> TrainingTargets:
        classes = getattr(self.model, "classes_", None)
        classes = classes if classes is None or isinstance(classes, list) else [classes]
        return TrainingTargets(np.empty((0, getattr(self.model, "n_outputs_", 1))), classes)


def _multiply_weights(weights: Array | None, class_weights: Array | None) -> Array | None:
    if weights is None or class_weights is None:
        return class_weights if weights is None else weights
    combined_weights: Array = weights * class_weights
    return combined_weights


def _remove_class_weights(
    combined_weights: Array | None, class_weights: Array | None
) -> Array | None:
    """Recover the sample weights by dividing `combined_weights` by `class_weights`."""
    if combined_weights is None or class_weights is None:
        return combined_weights
    if np.allclose(combined_weights, class_weights, rtol=1e-6, atol=0):
        return None
    weights: Array = np.divide(
        combined_weights,
        class_weights,
        out=np.zeros(len(combined_weights)),
        where=class_weights > 0,
    )
    return weights


def adapt_tree(model: Any, data: TrainingData, context: ExecutionContext) -> AdapterResult:
    forest_data = _ForestData(model, [model], data)
    class_weights = None
    if getattr(model, "class_weight", None) is not None:
        class_weights = compute_sample_weight(model.class_weight, forest_data.get_class_labels())
    return forest_data.build_adapter_result(
        TreeSampleWeights(
            forest_data.n_rows, _multiply_weights(forest_data.sample_weight, class_weights)
        ),
        context,
    )


def adapt_forest(model: Any, data: TrainingData, context: ExecutionContext) -> AdapterResult:
    forest_data = _ForestData(model, model.estimators_, data)
    # Since scikit-learn 1.9, bootstrap forests use the weights only as sampling probabilities.
    uses_weighted_sampling = hasattr(model, "_sample_weight")
    class_weights = None
    if model.class_weight is not None:
        model_copy = copy(model)
        model_copy.warm_start = False
        method_signature = signature(
            model_copy._validate_y_class_weight, annotation_format=Format.STRING
        )
        extra_args = (
            (forest_data.sample_weight,) if "sample_weight" in method_signature.parameters else ()
        )
        class_weights = model_copy._validate_y_class_weight(
            forest_data.get_class_labels(), *extra_args
        )[1]
    weights = _multiply_weights(forest_data.sample_weight, class_weights)
    if hasattr(model, "samplers_"):
        if model.bootstrap:
            raise_unsupported(
                model,
                "with bootstrap=True, each tree resamples the output of its sampler",
                "Refit with bootstrap=False, and use replacement=True to sample with replacement.",
            )
        if len(model.samplers_) != len(model.estimators_):
            raise_unsupported(
                model,
                f"samplers_ has {len(model.samplers_)} samplers, but estimators_ has "
                f"{len(model.estimators_)} trees",
                "Refit the model.",
            )
        return forest_data.build_adapter_result(
            _BalancedForestWeights(model, forest_data.n_rows, weights), context
        )
    if not hasattr(model, "_n_samples_bootstrap"):
        raise_unsupported(
            model,
            "the model overrides fit and does not set _n_samples_bootstrap, so its bootstrap "
            "samples cannot be reproduced",
            "Fit the scikit-learn parent class instead.",
        )
    if uses_weighted_sampling:
        weights = forest_data.resolve_sampling_weights(class_weights)
    if model._n_samples_bootstrap is None:
        return forest_data.build_adapter_result(
            TreeSampleWeights(forest_data.n_rows, weights), context
        )
    for tree_index, tree in enumerate(model.estimators_):
        seed = tree.random_state
        # `int` comes first, because the check for the abstract class is several times slower.
        if not (isinstance(seed, (int, Integral)) and 0 <= int(seed) < 2**32):
            raise_unsupported(
                model,
                f"estimators_[{tree_index}].random_state is {seed!r}, expected an integer from 0 "
                "to 2**32 - 1, so its bootstrap sample cannot be reproduced",
                "Refit the model.",
            )
    balanced_class_indices = (
        forest_data.get_class_indices() if model.class_weight == "balanced_subsample" else None
    )
    if uses_weighted_sampling:
        return forest_data.build_adapter_result(
            _BootstrapWeights(model, None, weights, balanced_class_indices), context
        )
    return forest_data.build_adapter_result(
        _BootstrapWeights(model, weights, None, balanced_class_indices), context
    )


def _check_resampled_tree_classes(model: Any, trees: Sequence[object]) -> None:
    """Reject trees that derived their classes or class weights from a resampled copy of the rows.

    Under metadata routing, bagging can fit each tree on such a copy instead of passing weights.
    """
    # With this many draws, a duplicate is almost certain. `n_node_samples` includes duplicates only
    # if the tree was fitted on a resampled copy.
    has_repeated_samples = model.bootstrap and model._max_samples > 10 * np.sqrt(model._n_samples)
    for tree in trees:
        if not isinstance(tree, DecisionTreeClassifier):
            continue
        has_duplicated_rows = (
            has_repeated_samples and tree.tree_.n_node_samples[0] == model._max_samples
        )
        if tree.n_classes_ != model.n_classes_ or (
            has_duplicated_rows and tree.class_weight is not None
        ):
            raise_unsupported(
                model,
                "under metadata routing, each tree derived its classes and class weights from its "
                "sample instead of the full training data (a tree has class_weight="
                f"{tree.class_weight!r} and {tree.n_classes_} of the {model.n_classes_} classes)",
                "Refit with an estimator that has set_fit_request(sample_weight=True).",
            )


def adapt_bagging(model: Any, data: TrainingData, context: ExecutionContext) -> AdapterResult:
    trees = model.estimators_
    if is_classifier(model):
        _check_resampled_tree_classes(model, trees)
    if trees and not model.n_estimators == len(trees) == len(model.estimators_features_):
        raise_unsupported(
            model,
            f"n_estimators={model.n_estimators}, but estimators_ has {len(trees)} trees and "
            f"estimators_features_ has {len(model.estimators_features_)} entries",
            "Refit the model.",
        )
    forest_data = _ForestData(model, trees, data)
    seeds = model._seeds
    if len(seeds) < len(trees):
        # After a warm start, `_seeds` holds only the seeds of the last `fit` call.
        if not isinstance(model.random_state, Integral):
            raise_unsupported(
                model,
                "the samples drawn before a warm_start cannot be reproduced, because random_state "
                f"is of type {type(model.random_state).__name__} instead of int",
                "Refit with an integer random_state.",
            )
        seeds = np.random.RandomState(int(model.random_state)).randint(2**31 - 1, size=len(trees))
    weights = forest_data.sample_weight
    # Since scikit-learn 1.8, bagging uses the weights only as sampling probabilities.
    if hasattr(model, "_sample_weight"):
        forest_data.resolve_sampling_weights(None)
        weights = None
    class_weights = None
    if getattr(trees[0], "class_weight", None) is not None:
        class_weights = compute_sample_weight(
            trees[0].class_weight, forest_data.get_class_indices()
        )
    tree_sample_weights = _BaggingWeights(model, seeds, weights, class_weights)
    return forest_data.build_adapter_result(tree_sample_weights, context)
