"""Median forests, which split each node at a feature's median, independently of the labels."""

from numbers import Integral
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from .._core.base import BaseOperator
from .._core.forest.operator import ForestOperator, LeafVerifier, TreeSampleWeights
from .._native import tree_builder
from .._native.layout import Array, Float64Array, Int32Array
from .._utils.parallel import ExecutionContext
from .._utils.sklearn_compat import Interval, RealNotInt
from .._utils.training_data import TrainingData
from .._utils.types import MatrixLike, RandomStateLike
from .._utils.validation import draw_seed
from ._base import BaseOperatorRegressor
from ._tree_builder import build_forest, make_leaf_predictor


class _SubsampleWeights(TreeSampleWeights):
    def __init__(self, n_rows: int, subsample_size: int, seed: int) -> None:
        super().__init__(n_rows)
        self.is_resampling = subsample_size < n_rows
        self._subsample_size = subsample_size
        self._seed = seed

    def get_sample_counts(self, tree: int) -> Float64Array:
        counts = (np.arange(self.n_rows) < self._subsample_size).astype(np.float64)
        if self.is_resampling:
            # The RandomState stream is stable across NumPy versions, so pickles store only `_seed`.
            np.random.RandomState([self._seed, tree]).shuffle(counts)
        return counts


class MedianForestRegressor(BaseOperatorRegressor):
    """A forest whose trees split each node at the median of a randomly drawn feature.

    A node with N rows is split midway between its order statistics ``floor(N/2)`` and
    ``floor(N/2) + 1``. If these are equal, the threshold moves to the nearest pair of distinct
    values, and if the feature has no such pair, another feature is drawn. With the default
    parameters the forest interpolates: only identical rows share a leaf.

    Parameters
    ----------
    n_estimators : int, default=100
        The number of trees.
    max_samples : int or float, optional
        The number (int) or fraction (float) of rows that are sampled without replacement for each
        tree; by default all rows.
    min_samples_leaf : int, default=1
        The minimum number of rows in a leaf.
    random_state : int, Generator or RandomState, optional
        Controls the sampling of rows and split features.
    n_jobs : int, optional
        The number of threads.

    Attributes
    ----------
    max_samples_ : int
        The number of rows in each tree.

    Examples
    --------
    >>> from sklearn_smoother import MedianForestRegressor
    >>> from sklearn_smoother.datasets import make_marsadd
    >>> forest = MedianForestRegressor(random_state=0).fit(*make_marsadd(256, random_state=0))
    >>> forest.smoother_.effective_parameters()
    256.0
    """

    _parameter_constraints: ClassVar[dict[str, object]] = {
        "n_estimators": [Interval(Integral, 1, None, closed="left")],
        "max_samples": [
            Interval(Integral, 1, None, closed="left"),
            Interval(RealNotInt, 0, 1, closed="right"),
            None,
        ],
        "min_samples_leaf": [Interval(Integral, 1, None, closed="left")],
        "random_state": ["random_state", np.random.Generator],
        "n_jobs": [Integral, None],
    }

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        max_samples: float | None = None,
        min_samples_leaf: int = 1,
        random_state: RandomStateLike = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_samples = max_samples
        self.min_samples_leaf = min_samples_leaf
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: MatrixLike, y: ArrayLike) -> Self:
        """Build the trees, and store a copy of ``X`` and ``y``."""
        with self._wrap_fit(TrainingData(X, y).copy()):
            X, y = self._check_fit_input(X, y)
            self.max_samples_ = self._resolve_max_samples(len(X))
            self._seed = draw_seed(self.random_state)
            self._forest = self._build_forest(np.ascontiguousarray(X), y)
        return self

    def _resolve_max_samples(self, n_rows: int) -> int:
        if not isinstance(self.max_samples, Integral):
            return max(1, round((self.max_samples or 1) * n_rows))
        if self.max_samples > n_rows:
            raise ValueError(
                f"max_samples={self.max_samples} must be at most n_samples={n_rows}, because rows "
                "are sampled without replacement. Reduce max_samples, or pass a fraction."
            )
        return int(self.max_samples)

    def _build_forest(self, X: Float64Array, y: Float64Array) -> dict[str, Array]:
        tree_sample_weights = _SubsampleWeights(len(X), self.max_samples_, self._seed)
        min_samples_leaf = int(min(self.min_samples_leaf, self.max_samples_))

        def build_tree(
            tree_index: int, rows: Int32Array, sort_keys: Float64Array, *output_buffers: Array
        ) -> tuple[int, int, int]:
            rows[0] = np.flatnonzero(tree_sample_weights.get_sample_counts(tree_index) > 0)
            features = np.arange(X.shape[1], dtype=np.uint32)
            nodes, leaves = output_buffers
            seed = (self._seed << 32) + tree_index
            return tree_builder.grow_median_tree(
                X, y, rows, sort_keys, seed, nodes, leaves, min_samples_leaf, features
            )

        with ExecutionContext(self.n_jobs) as context:
            return build_forest(
                build_tree,
                int(self.n_estimators),
                self.max_samples_,
                max_nodes=self.max_samples_ // min_samples_leaf - 1,
                max_leaves=self.max_samples_ // min_samples_leaf,
                compute_leaf_values=lambda tree_index, sums, counts: (sums / counts)[:, None],
                value_width=1,
                context=context,
            )

    def predict(self, X: MatrixLike) -> Float64Array:
        """Return the mean, over trees, of the mean label of each query's leaf."""
        X = self._get_cached("input_validator", self._make_input_validator)(X)
        leaf_predictor = self._get_cached(
            "leaf_predictor", lambda: make_leaf_predictor(self._forest)
        )
        with ExecutionContext(self.n_jobs) as context:
            return (
                leaf_predictor.sum_leaf_values(X, self._forest["values"], context)[:, 0]
                / leaf_predictor.n_trees
            )

    def _build_operator(self, X_train: Float64Array, context: ExecutionContext) -> BaseOperator:
        leaf_predictor = make_leaf_predictor(self._forest)
        tree_sample_weights = _SubsampleWeights(len(X_train), self.max_samples_, self._seed)
        leaf_verifier = LeafVerifier(None, np.full(leaf_predictor.n_trees, self.max_samples_))
        return ForestOperator(
            leaf_predictor, X_train, tree_sample_weights, context, verifier=leaf_verifier
        )
