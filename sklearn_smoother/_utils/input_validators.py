"""Input validators, which convert user input to the validated rows that an operator accepts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol, Self, cast

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from .._native.layout import Array
from .dataframes import copy_input, is_pandas_frame
from .errors import make_missing_rows_error
from .types import Matrix, MatrixLike


class ValidatedInput(Protocol):
    """Validated rows: an array, a CSR matrix, a DataFrame, or an operator-specific container."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, key: Any, /) -> Any: ...


# The argument is the user's input, or the output of the preceding Pipeline step.
type InputValidator = Callable[[Any], ValidatedInput]


@dataclass(frozen=True)
class ChainedValidator[Result]:
    """An input validator that applies `steps` in order. The last step returns a `Result`."""

    steps: Sequence[Callable[[Any], Any]]

    def __call__(self, X: Any) -> Result:
        for step in self.steps:
            X = step(X)
        return cast(Result, X)


def make_pipeline_validator(steps: Sequence[Any]) -> ChainedValidator[ValidatedInput]:
    """Return an input validator that applies the fitted transformers `steps` of a Pipeline."""
    # Copy the input first, because a step with copy=False modifies it in place.
    return ChainedValidator([copy_input, *(step.transform for step in steps)] if steps else [])


@cache
def _make_stub_class(name: str) -> type:
    return type(name, (BaseEstimator,), {"fit": None})


class InputSchema(NamedTuple):
    """The attributes of a fitted model that scikit-learn's `validate_data` reads."""

    model_name: str
    feature_count: int
    feature_names: Array | None

    @classmethod
    def from_model(cls, model: Any) -> Self:
        feature_names = getattr(model, "feature_names_in_", None)
        return cls(type(model).__name__, model.n_features_in_, feature_names)

    def validate_input(self, X: MatrixLike, **options: object) -> Matrix:
        stub = _make_stub_class(self.model_name)()
        stub.n_features_in_ = self.feature_count
        if self.feature_names is not None:
            stub.feature_names_in_ = self.feature_names
        return validate_data(stub, X, reset=False, **options)

    def has_fitted_columns(self, X: Any) -> bool:
        """Return whether `X` is a nonempty array or pandas DataFrame with the fitted columns."""
        if self.feature_names is None:
            has_columns = type(X) is np.ndarray and X.shape[1:] == (self.feature_count,)
        else:
            has_columns = is_pandas_frame(X) and list(X.columns) == list(self.feature_names)
        return has_columns and len(X) > 0


class ArrayValidator:
    """Validate numeric input like the model's `predict`, raising scikit-learn's errors.

    A call returns a float array in any memory order, or a CSR matrix. Large arrays are cast to
    `dtype` later, block by block. With `dtype=None`, numeric input keeps its dtype.
    """

    def __init__(
        self, model: Any, dtype: type | None, *, allow_nan: bool, allow_sparse: bool = True
    ) -> None:
        self._schema = InputSchema.from_model(model)
        self._dtype = dtype
        self._allow_nan = allow_nan
        self._allow_sparse = allow_sparse

    def __call__(self, X: Any) -> Matrix:
        # Fast path for valid dense input: `validate_data` takes longer than a one-row query.
        X_array = None if self._dtype is None else self._try_convert_to_array(X)
        if X_array is not None and self._is_in_dtype_range(X_array):
            return X_array
        is_sparse = sparse.issparse(X)
        if is_sparse and hasattr(X, "check_format"):
            type(X)((X.data, X.indices, X.indptr), shape=X.shape).check_format()
        return self._schema.validate_input(
            X,
            dtype=self._dtype or "numeric",
            accept_sparse="csr" if self._allow_sparse else False,
            ensure_all_finite="allow-nan" if self._allow_nan and not is_sparse else True,
        )

    def _try_convert_to_array(self, X: Any) -> Array | None:
        if not self._schema.has_fitted_columns(X):
            return None
        if type(X) is not np.ndarray:
            if hasattr(X, "sparse"):
                return None
            X = X.to_numpy()
            if X.dtype.kind == "f" and np.abs(X).max(initial=0) >= 2**53:
                return None  # `to_numpy` may have rounded integer columns.
        if X.dtype.kind not in "fiub":
            return None
        X_float: Array = X if X.dtype.kind == "f" else X.astype(self._dtype)
        return X_float

    def _is_in_dtype_range(self, X: Array) -> bool:
        if self._allow_nan:
            min_value, max_value = np.fmin.reduce(X, axis=None), np.fmax.reduce(X, axis=None)
        else:
            min_value, max_value = X.min(), X.max()
        dtype_max = float(np.finfo(self._dtype or X.dtype).max)
        return -dtype_max <= float(min_value) and float(max_value) <= dtype_max


def validate_training_rows(input_validator: InputValidator, X: MatrixLike | None) -> ValidatedInput:
    if X is None:
        raise make_missing_rows_error()
    return input_validator(X)
