"""Argument validation, seeding, noise estimation and parallelism for repeated-fit diagnostics."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from joblib.parallel import get_active_backend
from numpy.typing import ArrayLike
from sklearn.base import clone, is_classifier
from sklearn.model_selection import KFold
from sklearn.utils import check_scalar
from sklearn.utils.parallel import Parallel, delayed

from .._adapters.base import get_package_name
from .._adapters.traversal import iter_nested_params
from .._native.layout import Array, Float64Array
from .._utils.alignment import check_row_order, get_pandas_index
from .._utils.dataframes import count_rows, select_input_rows
from .._utils.parallel import ExecutionContext, resolve_thread_count
from .._utils.types import MatrixLike, RandomStateLike
from .._utils.validation import validate_floats, validate_nonnegative

_PILOT_FOLDS = 5


def check_regressor(estimator: object) -> None:
    methods = ("fit", "get_params")
    if isinstance(estimator, type) or not all(hasattr(estimator, name) for name in methods):
        raise TypeError(f"estimator must be an instance of a regressor, got {estimator!r}.")
    if hasattr(estimator, "__sklearn_tags__") and is_classifier(estimator):
        raise ValueError(
            f"estimator must be a regressor, got the classifier {type(estimator).__name__}. These "
            "diagnostics measure squared error. For two classes, pass the corresponding regressor "
            "and labels of 0 and 1."
        )
    if not hasattr(estimator, "predict"):
        raise TypeError(
            f"estimator must have a predict method, but {type(estimator).__name__} does not. "
            "Pass a regressor."
        )


def validate_target(y: ArrayLike | None, X: MatrixLike, name: str) -> Float64Array:
    """Return `y` as a finite float64 array of shape (n_rows,). Errors refer to `y` as `name`."""
    if y is None:
        raise ValueError(f"{name} must contain one number for each row, got None.")
    check_row_order(get_pandas_index(X), "X_test" if name == "y_test" else "X", **{name: y})
    values = validate_floats(y, name)
    n_rows = count_rows(X)
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} must contain one number for each of the {n_rows} rows, got shape "
            f"{values.shape}."
        )
    return values.ravel()


def draw_seeds(random_state: RandomStateLike, n_repeats: int, min_repeats: int) -> list[int]:
    """Return one setup seed followed by one seed per repeat, so that workers share no generator."""
    check_scalar(n_repeats, "n_repeats", Integral, min_val=min_repeats)
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31 - 1)
    elif not isinstance(random_state, Integral | np.random.Generator | None):
        raise TypeError(
            "random_state must be None, an integer, a Generator or a RandomState, got "
            f"{random_state!r}."
        )
    rng = np.random.default_rng(random_state)
    return [int(seed) for seed in rng.integers(2**63, size=n_repeats + 1)]


def fit_reseeded_clone(
    estimator: object, X: MatrixLike, y: Float64Array, rng: np.random.Generator
) -> Any:
    """Fit a clone of `estimator` with every `random_state`, at any depth, drawn from `rng`."""
    model = clone(estimator)
    for parameter_path, parameter_name, value in [
        ("", "", model),
        *sorted(iter_nested_params(model)),
    ]:
        # In XGBoost and LightGBM, the aliases `seed` and `*_seed` override `random_state`.
        is_seed_alias = parameter_name.rpartition("_")[2] == "seed" and isinstance(value, Integral)
        if parameter_name == "random_state" or is_seed_alias:
            model.set_params(**{parameter_path: int(rng.integers(2**31 - 1))})
        elif hasattr(value, "split") and hasattr(value, "random_state"):
            # Cross-validation splitters are not estimators, so `set_params` cannot modify them.
            value.random_state = int(rng.integers(2**31 - 1))
        elif (
            get_package_name(type(value)) == "catboost" and "random_state" not in value.get_params()
        ):
            # CatBoost's `get_params` returns only the parameters that were set explicitly.
            value.set_params(random_seed=int(rng.integers(2**31 - 1)))
    model.fit(X, y)
    return model


def compute_predictions(model: Any, X: MatrixLike) -> Float64Array:
    return validate_target(model.predict(X), X, "predict(X)")


def _run_in_worker[Item, Result](
    task: Callable[[Item], Result], item: Item, progress: bool | None
) -> Result:
    """Run `task(item)`, propagating `progress=False`, but not `True`, to the worker process."""
    with ExecutionContext(progress=None if progress else progress):
        return task(item)


def run_parallel[Item, Result](
    task: Callable[[Item], Result],
    items: Sequence[Item],
    n_jobs: int | None,
    progress: bool | None,
    description: str = "repeats",
) -> list[Result]:
    """Return `task(item)` for each of `items`, in order, using the active joblib backend."""
    resolve_thread_count(n_jobs)
    # Some backends do not support `return_as="generator"`, which only the progress bar requires.
    supports_generator = getattr(get_active_backend()[0], "supports_return_generator", False)
    parallel = Parallel(n_jobs=n_jobs, return_as="generator" if supports_generator else "list")
    with ExecutionContext(progress=progress) as context:
        results = parallel(delayed(_run_in_worker)(task, item, progress) for item in items)
        return list(context.track_progress(results, len(items), description))


def estimate_mean_and_noise(
    estimator: object,
    X: MatrixLike,
    y: Float64Array,
    noise: float | None,
    seed: int,
    n_jobs: int | None,
    progress: bool | None,
) -> tuple[Float64Array, float]:
    """Return the means and the standard deviation of the simulated labels.

    These are `y` and `noise`, or cross-validated estimates if `noise` is None.
    """
    if noise is not None:
        return y, validate_nonnegative(noise, "noise")
    if len(y) < _PILOT_FOLDS:
        raise ValueError(
            f"noise=None requires at least {_PILOT_FOLDS} rows to estimate the noise by "
            f"cross-validation, but X has {len(y)}. Pass the standard deviation as noise=."
        )

    def predict_held_out(fold: tuple[Array, Array]) -> Float64Array:
        train_indices, test_indices = fold
        rng = np.random.default_rng([seed, test_indices[0]])
        model = fit_reseeded_clone(
            estimator, select_input_rows(X, train_indices), y[train_indices], rng
        )
        return compute_predictions(model, select_input_rows(X, test_indices))

    folds = list(KFold(_PILOT_FOLDS, shuffle=True, random_state=seed % 2**32).split(y))
    label_means = np.empty_like(y)
    predictions = run_parallel(predict_held_out, folds, n_jobs, progress, "noise level")
    label_means[np.concatenate([test_indices for _, test_indices in folds])] = np.concatenate(
        predictions
    )
    return label_means, float(np.sqrt(np.mean((y - label_means) ** 2)))
