"""Compute split conformal intervals from calibration errors divided by their predicted scales."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, NotRequired, TypedDict, overload

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_scalar

from ..._adapters.minimal_model import minimize_model
from ..._adapters.stored_booster import StoredBooster, deserialize_booster, serialize_booster
from ..._core.base import Query
from ..._native.layout import Float64Array
from ..._utils.errors import UnsupportedModelError
from ..._utils.parallel import ExecutionContext
from ..._utils.targets import TrainingTargets
from ..._utils.training_data import FORMAT_VERSION, TrainingData, check_format_version
from ..._utils.types import DaskCollection, MatrixLike
from ..._utils.validation import validate_floats, validate_query_weights
from ..evaluation import ConcatenateReducer, map_blocks
from ..explain.arguments import get_row_origins, validate_groups
from ..state import SerializedState, SmootherState
from .dependence import MIN_GROUP_COUNT
from .difficulty_features import (
    DifficultyFeatureState,
    build_calibration_set,
    compute_difficulty_features,
    migrate_feature_state,
)
from .duplicates import find_duplicates, merge_duplicate_weights
from .leakage import check_no_training_overlap
from .out_of_bag import cross_fit_for_calibration, estimate_oob_correction
from .scale_model import ErrorScaleModel, fit_error_scale_model, predict_error_scales

if TYPE_CHECKING:
    from dask.array import Array as DaskArray

# Relative padding of each bound, so that rounding error cannot exclude a label equal to the bound.
_BOUND_RTOL = 1e-12


class CalibrationState(TypedDict):
    """Calibration results as plain arrays and scalars. The keys are part of the pickle format."""

    # The model that predicts error scales from difficulty features.
    sizes: ErrorScaleModel
    # Conformity scores (error / predicted scale) of the calibration rows, in ascending order.
    scores: Float64Array
    # The weight of each score, or None if all weights are equal.
    weights: Float64Array | None
    # The range, in model units, on which the inverse target transform is monotonic.
    domain: Float64Array
    # Lower and upper label bounds, in the original units of y, to which intervals are clipped.
    walls: Float64Array
    # None if the calibration rows are independent.
    effective_sample_size: NotRequired[float | None]


class SerializedIntervals(TypedDict):
    format: int
    # The serialized SmootherState. Absent if `booster` is present.
    index: NotRequired[SerializedState]
    # A boosting model, stored without training data.
    booster: NotRequired[StoredBooster]
    n_jobs: NotRequired[int | None]
    # The state needed to compute the difficulty features of new queries.
    book: DifficultyFeatureState
    calibration: CalibrationState


class Intervals:
    """Calibrated prediction intervals of a regressor, returned by :meth:`Smoother.calibrate`.

    Instances are immutable and thread-safe. A pickle contains no held-out rows, no pandas index
    and no columns that a Pipeline drops. For a boosting model, the pickle contains no training
    rows either; for any other model, it contains the labels and features that the final estimator
    was fitted on.

    Examples
    --------
    >>> from sklearn_smoother import SmootherForestRegressor, datasets
    >>> X, y = datasets.make_marsadd(500, random_state=0)
    >>> SmootherForestRegressor(random_state=0).fit(X, y).smoother_.calibrate()
    <Intervals of a SmootherForestRegressor, calibrated on 500 rows>
    """

    def __init__(
        self,
        state: SmootherState,
        feature_state: DifficultyFeatureState,
        calibration: CalibrationState,
    ) -> None:
        self._state = state
        self._feature_state = feature_state
        self._calibration = calibration
        self._stored_booster: StoredBooster | None = None

    def __getstate__(self) -> SerializedIntervals:
        smoother_state = self._state
        feature_state = self._feature_state
        booster = self._stored_booster
        state: SerializedIntervals = {
            "format": FORMAT_VERSION,
            "book": feature_state,
            "calibration": self._calibration,
        }
        if booster is None and (trees := smoother_state.operator.get_additive_trees()) is not None:
            booster = serialize_booster(
                smoother_state.model, smoother_state.data, smoother_state.output, trees
            )
        if booster is None:
            model, data = minimize_model(smoother_state.model, smoother_state.data)
            return {
                **state,
                "index": replace(smoother_state, model=model, data=data).to_serialized(),
            }
        state["book"] = _cast_leaf_table(feature_state, np.float32)
        return {**state, "booster": booster, "n_jobs": smoother_state.n_jobs}

    def __setstate__(self, state: SerializedIntervals) -> None:
        check_format_version(state["format"])
        self._calibration, self._stored_booster = state["calibration"], state.get("booster")
        if (booster := self._stored_booster) is None:
            self._state = SmootherState.from_serialized(state["index"])
            self._feature_state = migrate_feature_state(self._state, state["book"])
            return
        self._feature_state = _cast_leaf_table(state["book"], np.float64)
        self._state = SmootherState(
            **vars(deserialize_booster(booster)),
            model=booster["estimator"],
            data=TrainingData(),
            row_labels=None,
            n_jobs=state["n_jobs"],
        )

    def __repr__(self) -> str:
        model_name, n_rows = type(self._state.model).__name__, len(self._calibration["scores"])
        return f"<Intervals of a {model_name}, calibrated on {n_rows:,} rows>"

    @overload
    def predict_interval(
        self, X: DaskCollection, coverage: float = ..., *, progress: bool | None = ...
    ) -> DaskArray: ...
    @overload
    def predict_interval(
        self, X: MatrixLike, coverage: float = ..., *, progress: bool | None = ...
    ) -> Float64Array: ...
    def predict_interval(
        self, X: MatrixLike | DaskCollection, coverage: float = 0.9, *, progress: bool | None = None
    ) -> Float64Array | DaskArray:
        """Return a prediction interval for each query.

        Coverage is marginal: it is an average over queries from the same distribution as the
        calibration rows. Both tails have equal probability, and increasing ``coverage`` never
        narrows an interval.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame
            The queries. A Dask collection gives a lazy result.
        coverage : float, default=0.9
            Target fraction of new labels within their intervals. At least 19 calibration rows are
            required for 0.9, 39 for 0.95 and 199 for 0.99.
        progress : bool, optional
            Whether to show a progress bar. By default, one appears after two seconds on a terminal.

        Returns
        -------
        ndarray of shape (n_queries, 2)
            The lower and upper bounds, in the units of ``y_train``.

        Examples
        --------
        >>> from sklearn_smoother import SmootherForestRegressor, datasets
        >>> X, y = datasets.make_marsadd(2000, random_state=0)
        >>> forest = SmootherForestRegressor(random_state=0).fit(X[:1000], y[:1000])
        >>> low, high = forest.smoother_.calibrate().predict_interval(X[1000:], coverage=0.8).T
        >>> print(f"{((low <= y[1000:]) & (y[1000:] <= high)).mean():.1f}")
        0.8
        """
        if X is None:
            raise ValueError(
                "predict_interval requires X, got None. Intervals are not valid for the training "
                "rows, so pass new query rows."
            )
        calibration = self._calibration
        thresholds = _compute_score_thresholds(
            calibration["scores"],
            calibration["weights"],
            coverage,
            calibration.get("effective_sample_size"),
        )
        block_function = partial(
            _compute_interval_bounds,
            feature_state=self._feature_state,
            calibration=calibration,
            thresholds=thresholds,
        )
        return map_blocks(
            self._state, block_function, X, ConcatenateReducer(np.empty((0, 2))), False, progress
        )


def _cast_leaf_table(feature_state: DifficultyFeatureState, dtype: type) -> DifficultyFeatureState:
    return {**feature_state, "leaf_table": np.asarray(feature_state["leaf_table"], dtype=dtype)}


def _compute_score_thresholds(
    scores: Float64Array,
    weights: Float64Array | None,
    coverage: float,
    effective_sample_size: float | None = None,
) -> Float64Array:
    """Return the lower and upper split conformal quantiles of the sorted `scores`."""
    check_scalar(coverage, "coverage", Real)
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must be in the open interval (0, 1), got {coverage!r}.")
    # 1 - 0.9 rounds to less than 0.1; without the 1e-9 margin, one more row would be required.
    tail_probability = (1 - float(coverage)) / 2 * (1 + 1e-9)
    # Scale the weights to sum to Kish's effective sample size, so that a typical new row counts 1.
    effective_counts = (
        None if weights is None else weights * (weights.sum() / np.square(weights).sum())
    )
    n_rows = float(len(scores) if effective_counts is None else effective_counts.sum())
    rank = tail_probability * (n_rows + 1)
    if effective_sample_size is not None:
        # An empirical quantile is biased toward the median by half an independent observation.
        effective_rank = tail_probability * (effective_sample_size + 1) - 0.5
        rank = max(min(rank, effective_rank * n_rows / effective_sample_size), 1)
    if effective_counts is None:
        message_suffix = ""
        lower_index = upper_index = int(rank) - 1
    else:
        message_suffix = " (the effective sample size under unequal weights)"
        lower_index, upper_index = (
            int(np.cumsum(ordered_counts).searchsorted(rank - 1, side="right"))
            for ordered_counts in (effective_counts, effective_counts[::-1])
        )
    if tail_probability * (n_rows + 1) < 1:
        raise ValueError(
            f"coverage={coverage} requires at least {np.ceil(1 / tail_probability - 1):,.0f} "
            f"calibration rows, got {int(n_rows):,}{message_suffix}. Calibrate on more rows, or "
            "decrease coverage."
        )
    return scores[[lower_index, -1 - upper_index]]


def _compute_interval_bounds(
    state: SmootherState,
    query: Query,
    context: ExecutionContext,
    feature_state: DifficultyFeatureState,
    calibration: CalibrationState,
    thresholds: Float64Array,
) -> Float64Array:
    predictions, features = compute_difficulty_features(state, feature_state, query, context)
    error_scales = predict_error_scales(calibration["sizes"], features)
    # Select each scale by the sign of its threshold: for a biased model, both signs can be equal.
    offsets = feature_state["unit"] * thresholds * error_scales[:, (thresholds > 0).astype(int)]
    bounds: Float64Array = predictions[:, None] + offsets
    bounds += [-_BOUND_RTOL, _BOUND_RTOL] * (np.abs(predictions).reshape(-1, 1) + np.abs(offsets))
    if (target_transforms := state.require_targets("calibrate").transforms) is not None:
        # Sort, because a decreasing transform swaps the lower and upper bounds.
        bounds = np.sort(
            target_transforms[0].to_original_units(bounds.clip(*calibration["domain"])), axis=1
        )
    return bounds.clip(*calibration["walls"])


def calibrate_intervals(
    state: SmootherState,
    X: MatrixLike | None,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None = None,
    output: int | None = None,
    groups: ArrayLike | None = None,
) -> Intervals:
    """Implement `Smoother.calibrate`, which documents the parameters."""
    if (state.labels or state.output_layout).classes is not None:
        raise UnsupportedModelError(
            f"calibrate requires a regressor, but this {type(state.model).__name__} is a "
            "classifier. Use predict_proba to quantify its uncertainty."
        )
    state = state.select_target(None, output)
    targets = state.require_targets("calibrate").select_output(None)
    if (X is None) != (y is None) or (X is None and sample_weight is not None):
        raise ValueError(
            "X and y must be passed together, and sample_weight requires both; got "
            f"X={'None' if X is None else type(X).__name__}, "
            f"y={'None' if y is None else type(y).__name__} and "
            f"sample_weight={'None' if sample_weight is None else type(sample_weight).__name__}. "
            "Call calibrate(X, y) with held-out rows, or omit all three to use a forest's "
            "out-of-bag rows."
        )
    y_train = targets.y_original[:, 0]
    observed_labels = y_train if state.sample_weight is None else y_train[state.sample_weight > 0]
    if X is None or y is None:
        group_codes = (
            None
            if groups is None
            else validate_groups(groups, len(y_train), get_row_origins(state)).codes
        )
        cross_fit_result = cross_fit_for_calibration(state, group_codes)
        y_transformed, weights = targets.values[:, 0], cross_fit_result.weights
        folds = [(fold.smoother_state, fold.query, fold.rows) for fold in cross_fit_result.folds]
    else:
        cross_fit_result, query = None, state.make_query(X)
        y_original = _validate_labels(y, len(query), state.output)
        y_transformed = (
            y_original
            if targets.transforms is None
            else targets.transforms[0].transform_labels(y_original)
        )
        weights = np.ones(len(query))
        if sample_weight is not None:
            weights = validate_query_weights(sample_weight, "sample_weight", len(query))
        group_codes = (
            None if groups is None else validate_groups(groups, len(query), None, "rows of X").codes
        )
        has_chance_repeats = check_no_training_overlap(state, query, y_original, y_train)
        if not has_chance_repeats:
            weights = merge_duplicate_weights(
                weights, find_duplicates(query.X_original, y_original, group_codes)
            )
        observed_labels = np.r_[observed_labels, y_original[weights > 0]]
        folds = [(state, query, np.arange(len(query)))]
    scored_masks = [weights[rows] > 0 for *_, rows in folds]
    batches = [
        (fold_state, query if mask.all() else query[np.flatnonzero(mask)])
        for (fold_state, query, _), mask in zip(folds, scored_masks, strict=True)
    ]
    rows = np.concatenate([rows for *_, rows in folds])[np.concatenate(scored_masks)]
    if (
        group_codes is not None
        and (group_count := len(np.unique(group_codes := group_codes[rows]))) < MIN_GROUP_COUNT
    ):
        raise ValueError(
            f"groups has {group_count} distinct value(s) among the calibration rows, expected at "
            f"least {MIN_GROUP_COUNT}. Calibrate on more groups."
        )
    with ExecutionContext(state.n_jobs, progress=None) as context:
        calibration_set = build_calibration_set(
            state, batches, y_transformed[rows], weights[rows], group_codes, context
        )
        feature_state = calibration_set.feature_state
        weights = calibration_set.weights
        dependence = calibration_set.dependence
        scale_model, scores = fit_error_scale_model(
            calibration_set.features,
            calibration_set.errors,
            weights,
            calibration_set.prior_slopes,
            dependence,
        )
        if cross_fit_result is not None:
            out_of_bag_scores = scores[: len(batches[0][1])]
            correction_factors = estimate_oob_correction(
                cross_fit_result, feature_state, scale_model, context
            )
            out_of_bag_scores *= correction_factors[(out_of_bag_scores > 0).astype(int)]
    order = np.argsort(scores)
    calibration: CalibrationState = {
        "sizes": scale_model,
        "scores": scores[order],
        "weights": weights[order] if np.ptp(weights) else None,
        "domain": _find_monotonic_domain(targets),
        "walls": np.array(
            [_infer_lower_bound(observed_labels), -_infer_lower_bound(-observed_labels)]
        ),
        "effective_sample_size": None if dependence is None else dependence.effective_sample_size,
    }
    return Intervals(state, feature_state, calibration)


def _validate_labels(y: ArrayLike, n_rows: int, output: int | None) -> Float64Array:
    label_matrix = validate_floats(y, "y")
    if len(label_matrix) != n_rows:
        raise ValueError(
            f"X has {n_rows:,} rows, and y has {len(label_matrix):,} labels. Pass one label per "
            "row of X."
        )
    label_matrix = label_matrix.reshape(n_rows, -1)
    if label_matrix.shape[1] == 1:
        return label_matrix[:, 0]
    if output is None or output >= label_matrix.shape[1]:
        expected_columns = "1" if output is None else f"1, or more than {output} for {output=}"
        raise ValueError(
            f"y has {label_matrix.shape[1]} columns, expected {expected_columns}. Pass only the "
            "labels of the output to calibrate."
        )
    return label_matrix[:, output]


def _infer_lower_bound(labels: Float64Array) -> float:
    """Return the minimum label if it is a point mass, else 0 if none is negative, else -inf."""
    min_label = float(labels.min())
    if np.count_nonzero(labels == min_label) >= max(10, 0.01 * len(labels)):
        return min_label
    return 0.0 if min_label >= 0 else -np.inf


def _find_monotonic_domain(targets: TrainingTargets) -> Float64Array:
    """Return the range around the labels on which the inverse target transform is monotonic.

    For example, the inverse of a square root transform is monotonic only above zero.
    """
    if targets.transforms is None or not targets.has_nonlinear_transform:
        return np.array([-np.inf, np.inf])
    inverse_transform = targets.transforms[0].to_original_units
    label_bounds = np.array([targets.values.min(), targets.values.max()])
    span = np.ptp(label_bounds) or 1.0
    direction = np.sign(
        np.diff(inverse_transform(np.array([label_bounds[0], label_bounds[0] + span])))
    )[0]
    distances = np.r_[0, 0, np.geomspace(1e-3, 1e2, 51)] * span

    def find_monotonic_limit(label_bound: float, sign: int) -> float:
        points = label_bound + sign * distances
        previous_value = inverse_transform(points[:1])[0]
        for point_index in range(2, len(points)):
            try:
                with np.errstate(all="ignore"):
                    value = inverse_transform(points[point_index : point_index + 1])[0]
            except ValueError:
                value = np.nan
            if not np.isfinite(value) or np.sign(value - previous_value) != sign * direction:
                # The extremum may precede the last accepted point, so return the point before that.
                return float(points[point_index - 2])
            previous_value = value
        return float(points[-1])

    return np.array(
        [find_monotonic_limit(label_bounds[0], -1), find_monotonic_limit(label_bounds[1], 1)]
    )
