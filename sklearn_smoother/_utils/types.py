"""Type aliases and protocols for public arguments and return values."""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from .._native.layout import Array


class SupportsShape(Protocol):
    """A DataFrame, an Arrow table or a sparse matrix."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class DaskCollection(SupportsShape, Protocol):
    """A Dask array or DataFrame."""

    def __dask_graph__(self) -> object: ...


type MatrixLike = ArrayLike | SupportsShape
type Matrix = Array | sparse.csr_array
type RandomStateLike = int | np.random.RandomState | np.random.Generator | None
type Bounds = tuple[ArrayLike, ArrayLike]
