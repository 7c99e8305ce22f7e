"""The buffers of a boosting pass, reused within one public call."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..._native import boosting_pass
from ..._native.layout import Float64Array
from ..._utils.parallel import ExecutionContext

if TYPE_CHECKING:
    from .recurrence import BoostingRecurrence

N_LANES = int(boosting_pass.LANES)
_CACHE_LINE_LENGTH = 8
# The page faults of a new buffer cost as much as a pass. A pool is freed with its context.
_POOLS: WeakKeyDictionary[ExecutionContext, dict[str, list[Float64Array]]] = WeakKeyDictionary()


class PassBuffers(NamedTuple):
    # Zeros of shape (n_panels, n_leaves or n_buckets, n_lanes).
    leaf_buffer: Float64Array
    bucket_buffer: Float64Array
    # Uninitialized, of shape (n_outputs, n_panels, n_rows rounded up to whole tiles, n_lanes).
    residuals: Float64Array
    # Like `residuals`, but outputs may share a buffer. None with constant weights.
    label_buffer: Float64Array | None = None

    @property
    def row_buffer(self) -> Float64Array:
        """The input of a forward pass, and the result of a backward pass."""
        return self.residuals if self.label_buffer is None else self.label_buffer


def get_buffer_shapes(
    recurrence: "BoostingRecurrence", n_columns: int, shares_labels: bool
) -> list[tuple[int, ...]]:
    """Return the shapes of the fields of `PassBuffers`."""
    n_lanes = 1 if n_columns == 1 else N_LANES
    n_panels, n_rows = -(-n_columns // n_lanes), len(recurrence.row_weights)
    row_shape = n_panels, n_rows + -n_rows % boosting_pass.ROWS_PER_TILE, n_lanes
    shapes: list[tuple[int, ...]] = [
        *((n_panels, length, n_lanes) for length in recurrence.leaf_coefficients.shape),
        (recurrence.n_outputs, *row_shape),
    ]
    if recurrence.working_weights is not None:
        shapes.append((1 if shares_labels else recurrence.n_outputs, *row_shape))
    return shapes


@contextmanager
def acquire_arrays(
    pool_name: str, shapes: list[tuple[int, ...]], context: ExecutionContext
) -> Iterator[list[Float64Array]]:
    """Yield uninitialized arrays, aligned so that no SIMD vector spans two cache lines."""
    pool = _POOLS.setdefault(context, {}).setdefault(pool_name, [])
    n_elements = sum(prod(shape) + _CACHE_LINE_LENGTH for shape in shapes)
    try:
        storage = pool.pop()
    except IndexError:
        storage = np.empty(0)
    if len(storage) < n_elements:
        del storage
        storage = np.empty(n_elements)
    arrays, start = [], -storage.ctypes.data % 64 // 8
    for shape in shapes:
        arrays.append(storage[start : start + prod(shape)].reshape(shape))
        start += prod(shape) + -prod(shape) % _CACHE_LINE_LENGTH
    yield arrays
    pool.append(storage)


@contextmanager
def acquire_buffers(
    shapes: list[tuple[int, ...]], context: ExecutionContext
) -> Iterator[PassBuffers]:
    with acquire_arrays("pass", shapes, context) as arrays:
        buffers = PassBuffers(*arrays)
        buffers.leaf_buffer.fill(0)
        buffers.bucket_buffer.fill(0)
        yield buffers
