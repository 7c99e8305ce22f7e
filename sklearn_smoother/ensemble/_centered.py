"""Centered forests, which split each node at its midpoint, independently of the data."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from math import comb
from numbers import Integral
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln
from sklearn.utils import Tags

from .._core.base import BaseOperator
from .._core.forest.operator import ForestOperator, TreeSampleWeights
from .._core.kernels import InfiniteCenteredKernelOperator
from .._native import tree_builder
from .._native.layout import Array, Float64Array, Int32Array
from .._utils.input_validators import ChainedValidator, InputValidator
from .._utils.parallel import ExecutionContext
from .._utils.sklearn_compat import Interval, StrOptions
from .._utils.training_data import TrainingData
from .._utils.types import Bounds, MatrixLike, RandomStateLike
from .._utils.validation import draw_seed, validate_bounds
from ._base import BaseOperatorRegressor
from ._tree_builder import build_forest, make_leaf_predictor

# Beyond this depth, adjacent midpoints are no longer distinct in float64.
_MAX_DEPTH = 52
# Size limits of the infinite forest, which stores one tree over all training rows for each term.
_MAX_TERMS = 100_000
_MAX_TERM_ROWS = 50_000_000


@dataclass(frozen=True)
class _UnitCubeScaler:
    """Scale the nonconstant features to [0, 1], and drop the constant ones, which have no split."""

    bounds: Float64Array

    def __call__(self, X: Float64Array) -> Float64Array:
        # Dividing by 2 first prevents overflow in `high - low`, and does not affect rounding.
        low, high = self.bounds / 2
        is_nonconstant = high > low
        if not is_nonconstant.any():
            return np.zeros((len(X), 1))
        X = np.clip(
            X[:, is_nonconstant], *self.bounds[:, is_nonconstant], dtype=np.float64, order="C"
        )
        X_scaled: Float64Array = (X / 2 - low[is_nonconstant]) / (high - low)[is_nonconstant]
        return X_scaled


def _enumerate_split_sequences(n_features: int, depth: int) -> tuple[Array, Float64Array]:
    """Return each multiset of `depth` split features, and its multinomial probability."""
    split_sequences = np.array(
        list(combinations_with_replacement(range(n_features), depth)), dtype=np.uint32
    )
    # Each sequence is sorted, so a feature with k splits forms one run, in which `run_lengths`
    # takes the values 1, ..., k. The sum of their logarithms is log(k!).
    run_lengths, log_factorials = np.ones(len(split_sequences)), np.zeros(len(split_sequences))
    for level in range(1, depth):
        run_lengths = np.where(
            split_sequences[:, level] == split_sequences[:, level - 1], run_lengths + 1, 1
        )
        log_factorials += np.log(run_lengths)
    return split_sequences, np.exp(gammaln(depth + 1) - log_factorials - depth * np.log(n_features))


class CenteredForestRegressor(BaseOperatorRegressor):
    """A forest whose trees split each node at the midpoint of a randomly drawn feature.

    The splits are independent of the data, so leaves can be empty. A value equal to the threshold
    goes to the left child. Queries are clipped to ``bounds``, and a feature that is constant in
    the training data is never split.

    Parameters
    ----------
    n_estimators : int or None, default=100
        The number of trees. ``None`` selects the exact infinite forest, a sum over
        ``C(depth + d - 1, d - 1)`` terms. Above 100,000 terms or 50 million terms × rows, ``fit``
        raises ``ValueError``, unless ``aggregation="kernel"``, which then evaluates the kernel for
        every pair of a query and a training row.
    depth : int, optional
        The number of splits from the root to each leaf, at most 52; by default ``floor(log2(n))``.
    aggregation : {"void_free", "mean", "kernel"}, default="void_free"
        ``"mean"`` uses 0 as the value of an empty leaf. ``"void_free"`` averages over the trees in
        which the query's leaf is nonempty. ``"kernel"`` (KeRF) averages the labels of all the
        query's leaves together. If all of these leaves are empty, ``"void_free"`` and ``"kernel"``
        predict the mean training label.
    bounds : (low, high), optional
        The bounding box of the root node. Each bound is a scalar or has one value per feature; by
        default the range of the training data.
    random_state : int, Generator or RandomState, optional
        Controls the sampling of split features.
    n_jobs : int, optional
        The number of threads.

    Attributes
    ----------
    depth_ : int
        The depth of the fitted trees.
    bounds_ : ndarray of shape (2, n_features)
        The lower and upper bounds of the root node.

    Examples
    --------
    >>> from sklearn_smoother import CenteredForestRegressor
    >>> X, y = [[0.1, 0.1], [0.2, 0.4], [0.4, 0.2], [0.9, 0.8]], [1, 2, 4, 8]
    >>> CenteredForestRegressor(None, bounds=(0, 1)).fit(X, y).predict([[0.6, 0.1]]).round(3)
    array([2.5])
    """

    _parameter_constraints: ClassVar[dict[str, object]] = {
        "n_estimators": [Interval(Integral, 1, None, closed="left"), None],
        "depth": [Interval(Integral, 0, _MAX_DEPTH, closed="both"), None],
        "aggregation": [StrOptions({"mean", "void_free", "kernel"})],
        "bounds": ["array-like", None],
        "random_state": ["random_state", np.random.Generator],
        "n_jobs": [Integral, None],
    }

    def __init__(
        self,
        n_estimators: int | None = 100,
        *,
        depth: int | None = None,
        aggregation: Literal["mean", "void_free", "kernel"] = "void_free",
        bounds: Bounds | None = None,
        random_state: RandomStateLike = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.depth = depth
        self.aggregation = aggregation
        self.bounds = bounds
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: MatrixLike, y: ArrayLike) -> Self:
        """Build the trees, and store a copy of ``X`` and ``y``."""
        with self._wrap_fit(TrainingData(X, y).copy()):
            X, y = self._check_fit_input(X, y)
            self.depth_ = len(X).bit_length() - 1 if self.depth is None else int(self.depth)
            self.bounds_ = validate_bounds(self.bounds, X)
            self._aggregation, self._mean_label = self.aggregation, float(y.mean())
            self._forest = self._build_forest(_UnitCubeScaler(self.bounds_)(X), y)
        return self

    def _build_forest(self, X: Float64Array, y: Float64Array) -> dict[str, Any] | None:
        """Return the forest arrays, or None if the kernel must be evaluated pairwise instead."""
        (n_rows, n_features), depth = X.shape, self.depth_
        split_sequences, tree_weights, n_trees = None, None, self.n_estimators
        if n_trees is None:
            n_trees = comb(depth + n_features - 1, depth)
            if n_trees > _MAX_TERMS or n_trees * n_rows > _MAX_TERM_ROWS:
                if self.aggregation == "kernel":
                    return None
                raise ValueError(
                    f"n_estimators=None with depth={depth} and {n_features} features requires "
                    f"{n_trees:,} terms for each of {n_rows:,} rows, but the limits are "
                    f"{_MAX_TERMS:,} terms and {_MAX_TERM_ROWS:,} terms × rows. Use a finite "
                    "forest, such as n_estimators=1000."
                )
            split_sequences, tree_weights = _enumerate_split_sequences(n_features, depth)
        base_seed = draw_seed(self.random_state) << 32

        def build_tree(
            tree_index: int, rows: Int32Array, sort_keys: Float64Array, *output_buffers: Array
        ) -> tuple[int, int, int]:
            rows[0] = np.arange(n_rows)
            split_sequence = None if split_sequences is None else split_sequences[tree_index]
            unit_bounds = np.repeat([[0.0], [1.0]], n_features, axis=1)
            nodes, leaves = output_buffers
            return tree_builder.grow_centered_tree(
                X,
                y,
                rows,
                sort_keys,
                base_seed + tree_index,
                nodes,
                leaves,
                depth,
                split_sequence,
                unit_bounds,
            )

        def compute_leaf_values(
            tree_index: int, sums: Float64Array, counts: Float64Array
        ) -> Float64Array:
            """Return each leaf's terms in the numerator and the denominator of a prediction."""
            if self.aggregation != "kernel":
                sums = sums / np.maximum(counts, 1)
                counts = np.maximum(counts > 0, float(self.aggregation == "mean"))
            tree_weight = 1.0 if tree_weights is None else float(tree_weights[tree_index])
            leaf_values: Float64Array = np.column_stack([sums, counts]) * tree_weight
            return leaf_values

        with ExecutionContext(self.n_jobs) as context:
            forest = build_forest(
                build_tree,
                n_trees,
                n_rows,
                max_nodes=sum(min(2**level, n_rows) for level in range(depth)),
                max_leaves=min(2**depth, n_rows) + 1,
                compute_leaf_values=compute_leaf_values,
                value_width=2,
                context=context,
            )
        return {**forest, "tree_weights": tree_weights}

    def predict(self, X: MatrixLike) -> Float64Array:
        """Return the labels in each query's leaves, combined according to ``aggregation``."""
        validate_input = self._get_cached("input_validator", self._make_query_validator)
        if (forest := self._forest) is None:
            return self._predict_from_weights(X)
        leaf_predictor = self._get_cached("leaf_predictor", lambda: make_leaf_predictor(forest))
        with ExecutionContext(self.n_jobs) as context:
            numerators, denominators = leaf_predictor.sum_leaf_values(
                validate_input(X), forest["values"], context
            ).T
        predictions = np.full(len(numerators), self._mean_label)
        np.divide(numerators, denominators, out=predictions, where=denominators > 0)
        return predictions

    def _make_query_validator(self) -> InputValidator:
        return ChainedValidator(
            [self._make_input_validator(), _UnitCubeScaler(self.bounds_.copy())]
        )

    def _build_operator(self, X_train: Float64Array, context: ExecutionContext) -> BaseOperator:
        X_train = _UnitCubeScaler(self.bounds_)(X_train)
        if self._forest is None:
            return InfiniteCenteredKernelOperator(X_train, self.depth_)
        return ForestOperator(
            make_leaf_predictor(self._forest),
            X_train,
            TreeSampleWeights(len(X_train)),
            context,
            aggregation=self._aggregation,
            tree_weights=self._forest["tree_weights"],
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # The splits are independent of y, so the score is low if few features are informative.
        tags.regressor_tags.poor_score = True
        return tags
