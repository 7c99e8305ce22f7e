"""Scorers that evaluate candidates by held-out error and effective parameters."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.metrics import mean_squared_error
from sklearn.utils import check_consistent_length, check_scalar
from sklearn.utils.metadata_routing import MetadataRequest

from .._adapters.dispatch import get_stored_training_data
from .._smoother import Smoother
from .._smoother.metrics import DEFAULT_PENALTY, compute_brier_score, compute_score_columns
from .._utils.dataframes import compute_if_lazy, select_input_rows
from .._utils.errors import UnsupportedModelError
from .._utils.sklearn_compat import is_error_score_numeric
from .._utils.types import MatrixLike, RandomStateLike
from .._utils.validation import validate_nonnegative, validate_random_state

_MISSING_TRAINING_DATA_REMEDY = (
    "Use a drop-in estimator such as SmootherForestRegressor or "
    "SmootherGradientBoostingClassifier, or wrap the model in SmootherRegressor or "
    "SmootherClassifier."
)


def _compute_prediction_error(
    estimator: Any, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
) -> float:
    if not is_classifier(estimator):
        return float(mean_squared_error(y, estimator.predict(X), sample_weight=sample_weight))
    check_consistent_length(X, y, sample_weight)
    classes, probabilities = estimator.classes_, estimator.predict_proba(X)
    if not isinstance(probabilities, list):
        classes, probabilities = [classes], [probabilities]
    labels = np.asarray(y).reshape(len(probabilities[0]), -1).T
    errors = [
        compute_brier_score(
            output_labels[:, None] == output_classes, output_probabilities, sample_weight
        )
        for output_classes, output_labels, output_probabilities in zip(
            classes, labels, probabilities, strict=True
        )
    ]
    return float(np.mean(errors))


def _resample_by_weight(X: MatrixLike, sample_weight: ArrayLike, seed: int) -> MatrixLike:
    """Draw len(X) rows by systematic resampling, in proportion to `sample_weight`."""
    check_consistent_length(X, sample_weight)
    cumulative_weights = np.cumsum(np.asarray(sample_weight, dtype=np.float64))
    quantile_levels = (
        np.arange(len(cumulative_weights)) + np.random.default_rng(seed).random()
    ) / len(cumulative_weights)
    return select_input_rows(
        X, cumulative_weights.searchsorted(quantile_levels * cumulative_weights[-1])
    )


@contextmanager
def _suppress_error_in_search(metric_name: str) -> Iterator[None]:
    """Convert an exception to a warning inside a search with a numeric `error_score`.

    The search would otherwise fail to aggregate one candidate's error with the other score dicts.
    """
    try:
        yield
    except Exception as error:
        if not is_error_score_numeric():
            raise
        warnings.warn(
            f"Scoring failed for this candidate, so {metric_name} is NaN. {error}", stacklevel=3
        )


class _BaseScorer:
    """Base scorer that computes mean squared norms and supports routing of `sample_weight`."""

    # Class-level defaults, so that a pickle without these attributes computes exact norms.
    n_probes: int | None = None
    random_state = 0
    # Distinguishes set_score_request(sample_weight=None) from no request.
    _has_explicit_request = False

    def __init__(self) -> None:
        self._weight_request: bool | str | None = None

    def _copy_with_probes(self, n_probes: int | None, random_state: RandomStateLike) -> Self:
        scorer_copy = copy(self)
        if n_probes is not None:
            scorer_copy.n_probes = int(check_scalar(n_probes, "n_probes", Integral, min_val=2))
            # One seed for all calls, so that candidates are compared on the same probes.
            rng = validate_random_state(random_state)
            if not isinstance(random_state, int | np.integer):
                random_state = rng.randint(2**31)
            scorer_copy.random_state = int(random_state)
        return scorer_copy

    def _format_probe_params(self) -> str:
        return f"n_probes={self.n_probes}, random_state={self.random_state}"

    def _compute_mean_squared_norm(
        self, estimator: object, X: MatrixLike, sample_weight: ArrayLike | None
    ) -> tuple[float, int]:
        """Return the weighted mean of ‖s‖² over `X`, and the number of training rows.

        Call this before `predict`, in which a Pipeline step with copy=False overwrites `X`.
        """
        if get_stored_training_data(estimator) is None:
            raise UnsupportedModelError(
                f"Effective parameters require the training rows, but {type(estimator).__name__} "
                f"does not store them. {_MISSING_TRAINING_DATA_REMEDY}"
            )
        smoother: Smoother = getattr(estimator, "smoother_", None) or Smoother(estimator)
        if self.n_probes is None:
            weights = None if sample_weight is None else np.asarray(sample_weight, dtype=np.float64)
            return float(np.average(smoother.squared_norms(X), weights=weights)), smoother.n_train
        if sample_weight is not None:
            X = _resample_by_weight(compute_if_lazy(X), sample_weight, self.random_state)
        effective_parameters, _ = smoother.estimate_effective_parameters(
            X, n_probes=self.n_probes, random_state=self.random_state
        )
        return effective_parameters / smoother.n_train, smoother.n_train

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Set whether metadata routing passes ``sample_weight``, or an alias, to this scorer."""
        if not get_config()["enable_metadata_routing"]:
            raise RuntimeError(
                "set_score_request requires metadata routing, which is disabled. Call "
                "sklearn.set_config(enable_metadata_routing=True)."
            )
        self._make_metadata_request(sample_weight)
        self._weight_request, self._has_explicit_request = sample_weight, True
        return self

    def get_metadata_routing(self) -> MetadataRequest:
        if self._has_explicit_request or self._weight_request is not None:
            return self._make_metadata_request(self._weight_request)
        routing = MetadataRequest(owner=repr(self))
        routing.score.requests["sample_weight"] = None
        if hasattr(routing.score, "add_auto_request"):  # scikit-learn 1.10 and later
            routing.score.add_auto_request("sample_weight")
        return routing

    def _make_metadata_request(self, weight_request: bool | str | None) -> MetadataRequest:
        routing = MetadataRequest(owner=repr(self))
        routing.score.add_request(param="sample_weight", alias=weight_request)
        return routing

    def _accept_sample_weight(self) -> bool:
        return True


class _PenalizedErrorScorer(_BaseScorer):
    def __init__(self, penalty: float) -> None:
        super().__init__()
        self.penalty = penalty

    def __repr__(self) -> str:
        probe_params_text = "" if self.n_probes is None else f", {self._format_probe_params()}"
        return f"make_effective_parameter_scorer(penalty={self.penalty}{probe_params_text})"

    def __call__(
        self, estimator: object, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        mean_squared_norm, n_train = self._compute_mean_squared_norm(estimator, X, sample_weight)
        error = _compute_prediction_error(estimator, X, y, sample_weight)
        return compute_score_columns(error, mean_squared_norm, n_train, self.penalty)[
            "neg_penalized_error"
        ]


class _ScoreDict(dict[str, float]):
    """Scores that map a callable key to "neg_error", since `search.score` indexes by `refit`."""

    def __missing__(self, key: object) -> float:
        if callable(key):
            return self["neg_error"]
        raise KeyError(key)


class _MultiMetricScorer(_BaseScorer):
    """A multi-metric ``scoring=`` callable for estimators that store their training rows.

    Its keys are ``neg_error`` (the mean squared error, or the Brier score), ``neg_penalized_error``
    (see :func:`make_effective_parameter_scorer`), ``neg_effective_parameters`` and
    ``effective_neighbors``, all on the held-out rows. In a search, a candidate that fails or has no
    exact smoother scores NaN with a warning, unless ``error_score="raise"``. The scorer accepts
    ``sample_weight``, and has ``set_score_request``. For a large booster,
    ``smoother_scores.estimated(n_probes=64)`` is the same scorer with estimated parameters.

    Examples
    --------
    >>> from sklearn_smoother import SmootherForestRegressor, smoother_scores
    >>> tree = SmootherForestRegressor(1, bootstrap=False).fit([[0], [1]], [0.0, 1.0])
    >>> smoother_scores(tree, [[0.1]], [0.5])["effective_neighbors"]
    1.0
    """

    def __repr__(self) -> str:
        probe_params_text = (
            "" if self.n_probes is None else f".estimated({self._format_probe_params()})"
        )
        return f"smoother_scores{probe_params_text}"

    def estimated(self, n_probes: int = 64, *, random_state: RandomStateLike = 0) -> Self:
        """Return a copy that uses :meth:`Smoother.estimate_effective_parameters`.

        Parameters
        ----------
        n_probes : int, default=64
            The number of random probes. The standard error is proportional to ``n_probes ** -0.5``.
        random_state : int, RandomState or Generator, default=0
            The seed of the probes, which all candidates and folds share.

        Returns
        -------
        callable
            A scorer with the same keys.

        Examples
        --------
        >>> from sklearn_smoother import SmootherForestRegressor, smoother_scores
        >>> tree = SmootherForestRegressor(1, bootstrap=False).fit([[0], [1]], [0.0, 1.0])
        >>> smoother_scores.estimated(16)(tree, [[0.1]], [0.5])["effective_neighbors"]
        1.0
        """
        return self._copy_with_probes(n_probes, random_state)

    def __call__(
        self, estimator: object, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> dict[str, float]:
        mean_squared_norm, n_train, error = np.nan, 0, np.nan
        with _suppress_error_in_search("neg_effective_parameters"):
            mean_squared_norm, n_train = self._compute_mean_squared_norm(
                estimator, X, sample_weight
            )
        with _suppress_error_in_search("neg_error"):
            error = _compute_prediction_error(estimator, X, y, sample_weight)
        return _ScoreDict(compute_score_columns(error, mean_squared_norm, n_train, DEFAULT_PENALTY))


smoother_scores = _MultiMetricScorer()


def make_effective_parameter_scorer(
    penalty: float = DEFAULT_PENALTY,
    *,
    n_probes: int | None = None,
    random_state: RandomStateLike = 0,
) -> _PenalizedErrorScorer:
    """Return a scorer of ``-error * (1 + penalty * p_test / n)`` on the held-out rows.

    The error is the mean squared error or, for a classifier, the Brier score (halved for two
    classes, as in scikit-learn). Held-out ``sample_weight`` applies to the error and to the mean of
    ``‖s‖²``; ``n`` counts every row passed to ``fit``. The estimator, or the last step of its
    Pipeline, must store its training rows. The scorer has ``set_score_request``.

    Parameters
    ----------
    penalty : float, default=0.25
        The relative increase in error for a model with ``p_test == n``, like 1-nearest neighbor.
    n_probes : int, optional
        Estimate ``p_test`` from this many random probes, as
        :meth:`Smoother.estimate_effective_parameters` does. Use 64 where the exact value is slow.
    random_state : int, RandomState or Generator, default=0
        The seed of the probes, which all candidates and folds share.

    Returns
    -------
    callable
        A scorer for ``scoring=``, which takes ``(estimator, X, y, sample_weight=None)``.

    Examples
    --------
    >>> from sklearn_smoother import SmootherForestRegressor, make_effective_parameter_scorer
    >>> tree = SmootherForestRegressor(1, bootstrap=False).fit([[0], [1]], [0.0, 1.0])
    >>> make_effective_parameter_scorer(0.25)(tree, [[0.1]], [1.0])
    -1.25
    """
    return _PenalizedErrorScorer(validate_nonnegative(penalty, "penalty"))._copy_with_probes(
        n_probes, random_state
    )


def refit_smoothest(cv_results: Mapping[str, ArrayLike]) -> int:
    """Select the smoothest candidate whose error is within one standard error of the best.

    The smoothest candidate is the one with the fewest effective parameters.

    Pass this as ``refit=`` to a search that has ``scoring=smoother_scores``. The standard error is
    that of each candidate's per-fold differences from the best one. Candidates with NaN are
    skipped. As with any callable ``refit``, the search then has no ``best_score_``.

    Parameters
    ----------
    cv_results : dict
        A search's ``cv_results_``.

    Returns
    -------
    int
        The index of the selected candidate.

    Examples
    --------
    >>> from sklearn.model_selection import GridSearchCV
    >>> from sklearn_smoother import SmootherForestRegressor, refit_smoothest, smoother_scores
    >>> from sklearn_smoother.datasets import make_marsadd
    >>> search = GridSearchCV(
    ...     SmootherForestRegressor(20, bootstrap=False, random_state=0),
    ...     {"max_features": [0.4, 1.0]},
    ...     scoring=smoother_scores,
    ...     refit=refit_smoothest,
    ... )
    >>> search.fit(*make_marsadd(random_state=0)).best_params_
    {'max_features': 0.4}
    """
    if "mean_test_neg_effective_parameters" not in cv_results:
        raise ValueError(
            "cv_results has no key 'mean_test_neg_effective_parameters', which refit_smoothest "
            "requires. Pass scoring=smoother_scores to the search."
        )
    fold_keys = [
        key for key in cv_results if key.startswith("split") and key.endswith("_test_neg_error")
    ]
    scores = np.array([cv_results[key] for key in fold_keys], dtype=np.float64).T
    neg_effective_parameters = np.asarray(
        cv_results["mean_test_neg_effective_parameters"], dtype=np.float64
    )
    (valid_indices,) = np.nonzero(
        np.isfinite(scores).all(axis=1) & np.isfinite(neg_effective_parameters)
    )
    if not len(valid_indices):
        raise ValueError(
            f"Every candidate in cv_results has a NaN or infinite neg_error or "
            f"neg_effective_parameters ({len(scores)} candidates), expected "
            "at least 1 with finite scores. See the search's warnings for the cause. If the "
            "estimator does not store its training rows: "
            f"{_MISSING_TRAINING_DATA_REMEDY}"
        )
    scores = scores[valid_indices]
    score_differences = scores[scores.mean(axis=1).argmax()] - scores
    standard_errors = score_differences.std(axis=1, ddof=min(1, len(fold_keys) - 1)) / np.sqrt(
        len(fold_keys)
    )
    eligible_indices = valid_indices[score_differences.mean(axis=1) <= standard_errors]
    return int(eligible_indices[neg_effective_parameters[eligible_indices].argmax()])
