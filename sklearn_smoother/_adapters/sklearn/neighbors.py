"""Adapter for KNeighborsRegressor, which stores its training data."""

from copy import copy
from functools import partial
from time import monotonic
from typing import Any

import numpy as np
from sklearn import get_config

from ..._core.kernels import KNeighborsOperator, LazyNeighborSearch
from ..._native.layout import Array
from ..._utils.errors import make_weight_mismatch_error
from ..._utils.input_validators import ArrayValidator, ChainedValidator
from ..._utils.parallel import ExecutionContext
from ..._utils.sklearn_compat import ArgKmin, openmp_threads
from ..._utils.targets import TrainingTargets
from ..._utils.training_data import TrainingData
from ..._utils.types import Matrix
from ..base import AdapterResult, check_matches_stored_data, raise_unsupported

_TREE_SEARCH_BATCH_SIZE = 64
_TARGET_BATCH_SECONDS = 0.1


def _get_min_batch_size(model: Any, X: Matrix) -> int:
    """Return a batch size whose multiples break ties as a single search over all of `X` does."""
    if model._fit_method != "brute":
        return _TREE_SEARCH_BATCH_SIZE
    if not ArgKmin.is_usable_for(X, model._fit_X, model.effective_metric_):
        # This search returns to Python between chunks, so it is already interruptible.
        return int(X.shape[0])
    # Above four chunks per thread, scikit-learn parallelizes over queries instead of training rows.
    chunk_size: int = get_config()["pairwise_dist_chunk_size"]
    threshold = 4 * chunk_size * int(openmp_threads())
    return (
        chunk_size
        if X.shape[0] <= min(threshold, model._fit_X.shape[0])
        else threshold + chunk_size
    )


def _search_neighbors(model: Any, X: Matrix) -> tuple[Array, Array]:
    """Call `model.kneighbors` in short batches, because Ctrl-C cannot interrupt a single call."""
    min_batch_size = _get_min_batch_size(model, X)
    n_blocks, batch_results = max(X.shape[0] // min_batch_size, 1), []
    with ExecutionContext(progress=None) as context:
        stop, blocks_per_batch = 0, 1
        for start in context.track_progress(range(n_blocks), n_blocks, "neighbors"):
            if start == stop:
                stop, start_time = start + blocks_per_batch, monotonic()
                stop_row = stop * min_batch_size if stop < n_blocks else None
                batch_results.append(model.kneighbors(X[start * min_batch_size : stop_row]))
                blocks_per_batch *= 2 if monotonic() - start_time < _TARGET_BATCH_SECONDS else 1
    distances, neighbor_indices = map(np.concatenate, zip(*batch_results, strict=True))
    return distances, neighbor_indices


def adapt_neighbors(model: Any, data: TrainingData, context: ExecutionContext) -> AdapterResult:
    if model.metric == "precomputed":
        raise_unsupported(
            model,
            "with metric='precomputed', X holds distances instead of features",
            "Refit on the feature matrix with another metric.",
        )
    if data.sample_weight is not None:
        raise make_weight_mismatch_error(
            f"sample_weight is of type {type(data.sample_weight).__name__}, expected None, because "
            "KNeighborsRegressor.fit has no such parameter"
        )
    # Preserve the dtype of the input, because the search routine and its tie-breaking depend on it.
    input_validator = ArrayValidator(model, None, allow_nan=model.metric == "nan_euclidean")
    X_train = model._fit_X
    labels = TrainingTargets.from_labels(model._y if data.y is None else data.y, X_train.shape[0])
    check_matches_stored_data(
        X_train if data.X is None else input_validator(data.X), X_train, labels, model._y
    )
    # `input_validator` checks the feature names, so `model_copy` receives arrays without names.
    model_copy = copy(model)
    vars(model_copy).pop("feature_names_in_", None)
    make_neighbor_search = partial(LazyNeighborSearch, partial(_search_neighbors, model_copy))
    operator = KNeighborsOperator(
        make_neighbor_search(X_train), model_copy.n_neighbors, model_copy.weights
    )
    return AdapterResult(
        operator, ChainedValidator([input_validator, make_neighbor_search]), labels
    )
