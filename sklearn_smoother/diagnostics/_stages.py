"""Evaluate one fitted ensemble at several sizes. `stages=None` selects only the full ensemble."""

from collections.abc import Iterator
from copy import copy
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.ensemble import BaggingRegressor, ExtraTreesRegressor, RandomForestRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array

from .._adapters.dispatch import unwrap_model
from .._core.base import BaseOperator
from .._native.layout import Float64Array
from .._smoother import Smoother, get_smoother_state
from .._utils.dataframes import count_rows
from .._utils.errors import TrainingDataMismatchError, UnsupportedModelError
from .._utils.parallel import ExecutionContext
from .._utils.types import MatrixLike
from .._utils.validation import validate_random_state
from ..ensemble import SmootherRegressor
from ._repeated_fits import compute_predictions

StageSizes = list[int] | None

_FOREST_TYPES = (RandomForestRegressor, ExtraTreesRegressor)
# Effective parameters are computed exactly unless both limits are exceeded, in which case they are
# estimated from `_PROBE_COUNT` random probe vectors.
_MAX_EXACT_ROW_ENTRIES = 1000
_MAX_EXACT_QUERIES = 50
_PROBE_COUNT = 32


def validate_stages(stages: ArrayLike | None) -> StageSizes:
    if stages is None:
        return None
    stage_sizes = np.asarray(stages)
    is_list = stage_sizes.ndim == 1 and len(stage_sizes) > 0 and stage_sizes.dtype.kind in "iu"
    if not is_list or stage_sizes[0] < 1 or (stage_sizes[1:] <= stage_sizes[:-1]).any():
        raise ValueError(
            f"stages must be a strictly increasing list of positive integers, got {stages!r}."
        )
    return [int(size) for size in stage_sizes]


def _check_ensemble_size(stages: list[int], ensemble_size: int) -> None:
    if stages[-1] > ensemble_size:
        raise ValueError(
            f"stages contains {stages[-1]}, but the fitted ensemble has {ensemble_size} members. "
            f"Pass stages of at most {ensemble_size}."
        )


def _unwrap_model(model: object) -> Any:
    model = unwrap_model(model)
    return _unwrap_model(model.estimator_) if isinstance(model, SmootherRegressor) else model


def _iter_running_means(member_predictions: Iterator[Float64Array]) -> Iterator[Float64Array]:
    total: Float64Array = np.zeros(1)
    for count, prediction in enumerate(member_predictions, 1):
        total = total + prediction
        yield total / count


def _iter_staged_predictions(model: object, X: MatrixLike) -> Iterator[Float64Array]:
    model = _unwrap_model(model)
    if isinstance(model, Pipeline):
        return _iter_staged_predictions(model[-1], model[:-1].transform(X) if len(model) > 1 else X)
    if hasattr(model, "staged_predict"):
        return (stage for stage in model.staged_predict(X))
    if isinstance(model, _FOREST_TYPES):
        # Validate X once for all trees: per-tree validation would cost more than the prediction.
        X = model._validate_X_predict(X)
        return _iter_running_means(tree.predict(X, check_input=False) for tree in model.estimators_)
    if isinstance(model, BaggingRegressor):
        X_validated = check_array(
            X, dtype=None, accept_sparse=["csr", "csc"], ensure_all_finite=False
        )
        members = zip(model.estimators_, model.estimators_features_, strict=True)
        return _iter_running_means(
            member.predict(X_validated[:, columns]) for member, columns in members
        )
    raise UnsupportedModelError(
        "stages requires a scikit-learn forest, a BaggingRegressor or a model with staged_predict, "
        f"got {type(model).__name__}. Pass stages=None, with one call for each ensemble size."
    )


def predict_stages(model: object, X: MatrixLike, stages: StageSizes) -> Float64Array:
    """Return the predictions at each size in `stages`, of shape (n_stages, n_rows)."""
    if stages is None:
        return compute_predictions(model, X)[np.newaxis]
    selected_predictions, ensemble_size, requested_sizes = [], 0, set(stages)
    for ensemble_size, prediction in enumerate(
        islice(_iter_staged_predictions(model, X), stages[-1]), 1
    ):
        if ensemble_size in requested_sizes:
            selected_predictions.append(np.array(prediction, dtype=np.float64))
    _check_ensemble_size(stages, ensemble_size)
    return np.array(selected_predictions)


def try_build_smoother(model: object, X: MatrixLike, y: Float64Array) -> Smoother | None:
    try:
        return Smoother(model, X, y)
    except UnsupportedModelError, TrainingDataMismatchError:
        # `model` was fitted on X and y, so a mismatch means that the training input of a pipeline's
        # final step cannot be reproduced.
        return None


def compute_staged_effective_parameters(
    smoother: Smoother | None,
    X: MatrixLike,
    stages: StageSizes,
    rng: np.random.Generator,
    n_draws: int = 1,
) -> Float64Array:
    """Return effective parameters of shape (n_draws, n_stages), or NaN if `smoother` is None.

    If the exact computation would take much longer than the fit, each draw is an independent,
    unbiased estimate, whose variance is included in the standard error over the repeats.
    """
    if smoother is None:
        exact_values = np.full(1 if stages is None else len(stages), np.nan)
    elif stages is not None:
        curve = smoother.staged_effective_parameters(X)
        _check_ensemble_size(stages, len(curve))
        exact_values = curve[[size - 1 for size in stages]]
    elif _is_probing_cheaper(get_smoother_state(smoother).operator, count_rows(X)):
        state, n_probes = get_smoother_state(smoother), n_draws * -(-_PROBE_COUNT // n_draws)
        # Spawn a child generator, so that the probes do not change the seeds of later fits.
        probe_rng = validate_random_state(rng.spawn(1)[0])
        with ExecutionContext(state.n_jobs, progress=None) as context:
            probe_norm_sums = state.operator.compute_probe_norms(
                state.make_query(X), n_probes, probe_rng, context
            )
        estimates: Float64Array = probe_norm_sums.reshape(n_draws, -1).mean(axis=1, keepdims=True)
        return estimates * smoother.n_train / count_rows(X)
    else:
        exact_values = np.array([smoother.effective_parameters(X)])
    return np.tile(exact_values, (n_draws, 1))


def _is_probing_cheaper(operator: BaseOperator, n_queries: int) -> bool:
    is_matrix_free = type(operator).matmat is not BaseOperator.matmat
    is_large = operator.nnz_per_row > _MAX_EXACT_ROW_ENTRIES and n_queries > _MAX_EXACT_QUERIES
    return is_matrix_free and is_large


def truncate_forest(model: object, n_trees: int) -> Any:
    """Return a shallow copy of a forest, or of a pipeline ending in one, with `n_trees` trees."""
    model = copy(_unwrap_model(model))
    if isinstance(model, Pipeline):
        name, final_estimator = model.steps[-1]
        model.steps = [*model.steps[:-1], (name, truncate_forest(final_estimator, n_trees))]
    elif isinstance(model, _FOREST_TYPES):
        _check_ensemble_size([n_trees], len(model.estimators_))
        model.estimators_, model.n_estimators = model.estimators_[:n_trees], n_trees
    else:
        raise UnsupportedModelError(
            "stages with structure='shuffled' or 'fixed' requires a RandomForestRegressor or an "
            f"ExtraTreesRegressor, got {type(model).__name__}. Pass stages=None, with one call for "
            "each ensemble size."
        )
    return model
