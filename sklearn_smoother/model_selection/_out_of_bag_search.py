"""A hyperparameter search that fits each candidate once, and scores it on out-of-bag rows."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from time import perf_counter
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata
from sklearn import ensemble
from sklearn.base import BaseEstimator, clone
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import ParameterGrid
from sklearn.utils import Tags, get_tags
from sklearn.utils.parallel import Parallel, delayed

from .._adapters.base import AdapterResult
from .._adapters.dispatch import adapt_model, get_stored_training_data, register_adapter
from .._native.layout import Array, Float64Array
from .._smoother.intervals.cross_fitting import CrossFitResult, cross_fit_forest
from .._smoother.metrics import (
    DEFAULT_PENALTY,
    compute_brier_score,
    compute_score_columns,
    has_out_of_bag_rows,
)
from .._smoother.state import SmootherState, build_state
from .._utils.dataframes import compute_if_lazy
from .._utils.errors import UnsupportedModelError
from .._utils.metadata_routing import resolve_fit_params
from .._utils.parallel import ExecutionContext, resolve_thread_count
from .._utils.sklearn_compat import HasMethods
from .._utils.training_data import TrainingData
from .._utils.types import MatrixLike
from .._utils.validation import validate_nonnegative
from ..ensemble import (
    KernelForestRegressor,
    MedianForestRegressor,
    SmootherClassifier,
    SmootherRegressor,
)
from ..ensemble._delegation import BaseDelegatingEstimator, require_inner_method

_FOREST_CLASSES = (
    ensemble.RandomForestRegressor,
    ensemble.RandomForestClassifier,
    ensemble.ExtraTreesRegressor,
    ensemble.ExtraTreesClassifier,
)
_SUBSAMPLING_CLASSES = (
    ensemble.BaggingRegressor,
    ensemble.BaggingClassifier,
    MedianForestRegressor,
)
_WRAPPER_CLASSES = (SmootherRegressor, SmootherClassifier, KernelForestRegressor)
# The cost of a row's norm is proportional to the sizes of its leaves. If it exceeds the budget
# _NORM_COST_NS_PER_ROW, the mean norm is computed on a sample of at least _MIN_NORM_SAMPLES rows.
_MIN_NORM_SAMPLES = 2000
_NORM_COST_NS_PER_ROW = 10_000


class _CandidateResult(NamedTuple):
    forest: Any
    scores: dict[str, float]
    fit_time: float


class OutOfBagSearch(BaseDelegatingEstimator):
    """Tune a bootstrapped forest with one fit per candidate, and no folds.

    Each training row is predicted by the trees for which it is out-of-bag, and the predictions are
    scored as :func:`make_effective_parameter_scorer` scores a fold. The best estimator is not
    refitted. The search stores a copy of the training data, and exposes that estimator's
    ``smoother_``.

    Duplicate rows count once, and are held out together. If they are jointly out-of-bag in too few
    trees, up to five smaller forests are fitted for each candidate.

    Like ``RidgeCV``, the search is the last step of a Pipeline, and cannot detect earlier steps. If
    one of them uses ``y``, as ``SelectKBest`` does, the scores are optimistically biased: use
    ``GridSearchCV`` on the whole Pipeline instead. The same applies to grouped or time-series data.

    Parameters
    ----------
    estimator : forest regressor or classifier
        A random forest, extra trees or bagged trees, with out-of-bag rows for each tree.
    param_grid : dict or list of dicts
        The candidates, as for ``GridSearchCV``.
    penalty : float, default=0.25
        The relative increase in error for a forest with ``p == n``, like 1-nearest neighbor.
    n_jobs : int, optional
        The number of threads that fit candidates concurrently.

    Attributes
    ----------
    best_estimator_ : forest
        The fitted candidate with the highest score. Ties select the first candidate.
    best_params_ : dict
        The parameters of ``best_estimator_``.
    best_score_ : float
        The highest ``-error * (1 + penalty * p / n)``. The error is the mean squared error or the
        Brier score, and ``p`` the effective parameters, both out-of-bag. If leaves contain hundreds
        of rows, ``p`` is a mean over a fixed sample of at least 2,000 rows.
    best_index_ : int
        The index of ``best_estimator_`` in ``cv_results_``.
    cv_results_ : dict
        The columns that ``GridSearchCV`` produces with :data:`smoother_scores` and a single fold.

    Examples
    --------
    >>> from sklearn.ensemble import RandomForestRegressor
    >>> from sklearn_smoother import OutOfBagSearch, datasets
    >>> X, y = datasets.make_marsadd(300, random_state=0)
    >>> forest = RandomForestRegressor(random_state=0)
    >>> search = OutOfBagSearch(forest, {"min_samples_leaf": [2, 50]}).fit(X, y)
    >>> search.best_params_
    {'min_samples_leaf': 2}
    """

    _inner_attribute = "best_estimator_"
    _parameter_constraints: ClassVar[dict[str, object]] = {
        "estimator": [HasMethods(["fit"])],
        "param_grid": [Mapping, list, tuple],
    }

    def __init__(
        self,
        estimator: object,
        param_grid: Mapping[str, object] | Sequence[Mapping[str, object]],
        *,
        penalty: float = DEFAULT_PENALTY,
        n_jobs: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.param_grid = param_grid
        self.penalty = penalty
        self.n_jobs = n_jobs

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        **fit_params: object,
    ) -> Self:
        """Fit and score every candidate, and keep the best.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n, n_features)
            The training rows.
        y : array-like of shape (n,) or (n, n_outputs)
            The training labels.
        sample_weight : array-like of shape (n,), optional
            The sample weights, used for both fitting and scoring.
        **fit_params : dict
            Passed to each candidate's ``fit``. With metadata routing, the keys can be aliases.

        Returns
        -------
        OutOfBagSearch
            The fitted search.

        Raises
        ------
        UnsupportedModelError
            If a candidate is not a forest with out-of-bag rows.

        Examples
        --------
        >>> from sklearn_smoother import OutOfBagSearch, SmootherForestRegressor, datasets
        >>> search = OutOfBagSearch(SmootherForestRegressor(50), {"max_depth": [1, None]})
        >>> results = search.fit(*datasets.make_marsadd(300, random_state=0)).cv_results_
        >>> results["rank_test_neg_penalized_error"].tolist()
        [2, 1]
        """
        self._validate_params()
        penalty = validate_nonnegative(self.penalty, "penalty")
        n_threads = resolve_thread_count(self.n_jobs)
        param_combinations = list(ParameterGrid(self.param_grid))
        if not param_combinations:
            raise ValueError(
                f"param_grid={self.param_grid!r} contains no candidate. Pass at least one "
                "parameter combination."
            )
        for candidate_params in param_combinations:
            _check_oob_support(self._make_candidate(candidate_params))
        fit_params = {name: compute_if_lazy(value) for name, value in fit_params.items()}
        resolved_params, weights = resolve_fit_params(
            self.estimator, compute_if_lazy(sample_weight), fit_params
        )
        data = TrainingData(compute_if_lazy(X), compute_if_lazy(y), weights)
        candidate_results = Parallel(n_threads, prefer="threads", return_as="generator")(
            delayed(_evaluate_candidate)(
                self._make_candidate(candidate_params), data, resolved_params, penalty
            )
            for candidate_params in param_combinations
        )
        # Retain only the best forest so far, to limit memory use.
        best_estimator, best_index, score_records = None, 0, []
        for candidate_index, (forest, scores, fit_time) in enumerate(candidate_results):
            score_records.append(_CandidateResult(None, scores, fit_time))
            best_score = score_records[best_index].scores["neg_penalized_error"]
            if best_estimator is None or scores["neg_penalized_error"] > best_score:
                best_estimator, best_index = forest, candidate_index
        with self._wrap_fit(get_stored_training_data(best_estimator) or data.copy()):
            self.best_estimator_: Any = best_estimator
            self.best_index_ = best_index
            self.best_params_ = param_combinations[best_index]
            self.best_score_ = score_records[best_index].scores["neg_penalized_error"]
            self.cv_results_ = _build_cv_results(param_combinations, score_records)
        return self

    def _get_base_estimator(self) -> BaseEstimator:
        return self.estimator

    def _make_candidate(self, candidate_params: dict[str, object]) -> Any:
        return clone(self.estimator).set_params(**clone(candidate_params, safe=False))

    def predict(self, X: MatrixLike) -> Array:
        """Return the predictions of ``best_estimator_``.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame
            The queries.

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_outputs)
            The predicted values or class labels.

        Examples
        --------
        >>> from sklearn_smoother import OutOfBagSearch, SmootherForestRegressor
        >>> search = OutOfBagSearch(SmootherForestRegressor(random_state=0), {"max_depth": [1]})
        >>> search = search.fit([[0]] * 10 + [[9]] * 10, [0.0] * 10 + [2.0] * 10)
        >>> search.predict([[8]])
        array([2.])
        """
        return self._call_inner_estimator("predict", X)

    @require_inner_method
    def predict_proba(self, X: MatrixLike) -> Float64Array:
        """Return the class probabilities of ``best_estimator_``, if it is a classifier.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame
            The queries.

        Returns
        -------
        ndarray of shape (n_queries, n_classes)
            In the order of ``classes_``; for several outputs, a list of such arrays.

        Examples
        --------
        >>> from sklearn_smoother import OutOfBagSearch, SmootherForestClassifier
        >>> search = OutOfBagSearch(SmootherForestClassifier(random_state=0), {"max_depth": [1]})
        >>> search = search.fit([[0]] * 10 + [[9]] * 10, ["a"] * 10 + ["b"] * 10)
        >>> search.predict_proba([[8]])
        array([[0., 1.]])
        """
        return self._call_inner_estimator("predict_proba", X)

    @require_inner_method
    def predict_log_proba(self, X: MatrixLike) -> Float64Array:
        """Return the logarithm of :meth:`predict_proba`, with the same shape."""
        return self._call_inner_estimator("predict_log_proba", X)

    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return ``best_estimator_.score(X, y)``, which differs from the selection criterion.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame
            The queries.
        y : array-like of shape (n_queries,) or (n_queries, n_outputs)
            The true labels of ``X``.
        sample_weight : array-like of shape (n_queries,), optional
            The weights of the rows of ``X``.

        Returns
        -------
        float
            A regressor's R², or a classifier's accuracy.

        Examples
        --------
        >>> from sklearn_smoother import OutOfBagSearch, SmootherForestClassifier
        >>> search = OutOfBagSearch(SmootherForestClassifier(random_state=0), {"max_depth": [1]})
        >>> search = search.fit([[0]] * 10 + [[9]] * 10, ["a"] * 10 + ["b"] * 10)
        >>> search.score([[1], [8]], ["a", "a"])
        0.5
        """
        return float(self._get_inner_estimator().score(X, y, sample_weight=sample_weight))

    @property
    def classes_(self) -> Array:
        """The class labels, if the estimator is a classifier."""
        classes: Array = self._get_inner_estimator().classes_
        return classes

    @property
    def n_features_in_(self) -> int:
        """The number of features passed to ``fit``."""
        return int(self._get_inner_estimator().n_features_in_)

    @property
    def feature_names_in_(self) -> Array:
        """The names of the features passed to ``fit``, if ``X`` had column names."""
        names: Array = self._get_inner_estimator().feature_names_in_
        return names

    def _adapt_model(self, data: TrainingData, context: ExecutionContext) -> AdapterResult:
        return adapt_model(self.best_estimator_, data, context)

    def __sklearn_tags__(self) -> Tags:
        return deepcopy(get_tags(self.estimator))


register_adapter(OutOfBagSearch, OutOfBagSearch._adapt_model)


def _raise_unsupported_model(model: object, reason: str) -> NoReturn:
    raise UnsupportedModelError(
        "OutOfBagSearch requires estimator to be a forest with out-of-bag rows, but this "
        f"{type(model).__name__} {reason}. For any other model, use GridSearchCV with "
        "scoring=smoother_scores."
    )


def _check_oob_support(model: object) -> None:
    """Raise if the type or parameters of the unfitted `model` exclude out-of-bag rows."""
    if isinstance(model, _WRAPPER_CLASSES):
        _check_oob_support(model._get_base_estimator())
    elif hasattr(model, "steps"):
        _raise_unsupported_model(model, "is not a forest: make the search its last step instead")
    elif not isinstance(model, _FOREST_CLASSES + _SUBSAMPLING_CLASSES):
        _raise_unsupported_model(model, "is not a supported forest")
    elif isinstance(model, _FOREST_CLASSES) and not model.bootstrap:
        _raise_unsupported_model(model, "has bootstrap=False: set bootstrap=True")


def _evaluate_candidate(
    forest: Any, data: TrainingData, fit_params: dict[str, object], penalty: float
) -> _CandidateResult:
    with ExecutionContext(getattr(forest, "n_jobs", None), progress=False) as context:
        start_time = perf_counter()
        forest.fit(data.X, data.y, **fit_params)
        fit_time = perf_counter() - start_time
        state = build_state(forest, data, context.n_threads)
        row_count = state.operator.n_train
        if not has_out_of_bag_rows(state):
            row_count_text = f"{row_count:,} sample{'s' * (row_count > 1)}"
            _raise_unsupported_model(
                forest,
                f"has no out-of-bag row among its {row_count_text}: set bootstrap=True or "
                "max_samples",
            )
        cross_fit_result = cross_fit_forest(state)
        error = _compute_oob_error(state, cross_fit_result, context)
        mean_squared_norm = _compute_mean_squared_norm(state, cross_fit_result, context)
    return _CandidateResult(
        forest, compute_score_columns(error, mean_squared_norm, row_count, penalty), fit_time
    )


def _compute_oob_error(
    state: SmootherState, cross_fit_result: CrossFitResult, context: ExecutionContext
) -> float:
    labels = state.require_targets("OutOfBagSearch")
    if labels.classes is None:
        predictions = cross_fit_result.matmat(labels.values, context)
        return float(
            mean_squared_error(labels.values, predictions, sample_weight=cross_fit_result.weights)
        )
    errors = []
    for codes, classes in zip(labels.values.T, labels.classes, strict=True):
        class_mask = codes[:, None] == np.arange(len(classes))
        errors.append(
            compute_brier_score(
                class_mask,
                cross_fit_result.matmat(class_mask * 1.0, context),
                cross_fit_result.weights,
            )
        )
    return float(np.mean(errors))


def _compute_mean_squared_norm(
    state: SmootherState, cross_fit_result: CrossFitResult, context: ExecutionContext
) -> float:
    operator, weights = state.operator, cross_fit_result.weights.copy()
    max_samples = max(
        _MIN_NORM_SAMPLES, int(operator.n_train * _NORM_COST_NS_PER_ROW / operator.row_cost_ns)
    )
    weights[np.random.default_rng(0).permutation(np.flatnonzero(weights))[max_samples:]] = 0
    norms = np.zeros(operator.n_train)
    for fold_state, query, row_indices, _ in cross_fit_result.folds:
        if len(sample_indices := np.flatnonzero(weights[row_indices])):
            norms[row_indices[sample_indices]] = fold_state.operator.compute_squared_norms(
                query[sample_indices], context
            )
    return float(np.average(norms, weights=weights))


def _build_cv_results(
    param_combinations: list[dict[str, object]], candidate_results: list[_CandidateResult]
) -> dict[str, object]:
    cv_results: dict[str, object] = {
        "mean_fit_time": np.array(
            [candidate_result.fit_time for candidate_result in candidate_results]
        )
    }
    for name in sorted(
        {name for candidate_params in param_combinations for name in candidate_params}
    ):
        column = np.ma.MaskedArray(np.empty(len(param_combinations), dtype=object), mask=True)
        for candidate_index, candidate_params in enumerate(param_combinations):
            if name in candidate_params:
                column[candidate_index] = candidate_params[name]
        cv_results[f"param_{name}"] = column
    cv_results["params"] = param_combinations
    for name in candidate_results[0].scores:
        scores = np.array([candidate_result.scores[name] for candidate_result in candidate_results])
        cv_results[f"split0_test_{name}"] = scores
        cv_results[f"mean_test_{name}"] = scores.copy()
        cv_results[f"std_test_{name}"] = np.zeros(len(scores))
        cv_results[f"rank_test_{name}"] = rankdata(-scores, method="min").astype(np.int32)
    return cv_results
