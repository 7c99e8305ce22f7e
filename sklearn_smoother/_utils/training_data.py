"""The arguments of `fit`, and their pickle format."""

from dataclasses import dataclass
from typing import Any, TypedDict, cast

import numpy as np
from numpy.typing import ArrayLike

from .._native.layout import Array
from .dataframes import compute_if_lazy, copy_input, get_row_labels
from .types import MatrixLike

# The version of this package's pickle format. Format 2 added a Smoother's class and output.
# Format 3 added the group count of Intervals, and reduced their model and data.
FORMAT_VERSION = 3
# Sentinel source indices: a row that a sampler generated, and a row whose source is unknown.
SYNTHETIC_ORIGIN, UNKNOWN_ORIGIN = -1, -2


def make_resampled_row_labels(origins: Array, input_labels: Array | None) -> Array:
    """Return row labels for resampled rows, whose indices in the input are `origins`.

    An input row keeps its entry of `input_labels`, or its index if that is None. A row with a
    negative origin is labeled "synthetic i" or "resampled i", where i is its index in the output.
    """
    original_mask = origins >= 0
    original_labels = (
        origins[original_mask] if input_labels is None else input_labels[origins[original_mask]]
    )
    if original_mask.all():
        return original_labels
    row_labels = np.empty(len(origins), dtype=object)
    # Box datetimes and timedeltas first, because assignment could convert them to integers.
    row_labels[original_mask] = (
        np.fromiter(original_labels, object)
        if original_labels.dtype.kind in "mM"
        else original_labels
    )
    for row_index in np.flatnonzero(~original_mask):
        row_labels[row_index] = (
            f"{'synthetic' if origins[row_index] == SYNTHETIC_ORIGIN else 'resampled'} {row_index}"
        )
    return row_labels


def check_format_version(version: int) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"The pickle has format {version}, but this version of sklearn-smoother supports "
            f"formats 1 to {FORMAT_VERSION}. Upgrade sklearn-smoother."
        )


class SerializedTrainingData(TypedDict):
    format: int
    X: MatrixLike | None
    y: ArrayLike | None
    sample_weight: ArrayLike | None


@dataclass(frozen=True)
class TrainingData:
    """The unvalidated arguments of `fit`. An unknown or omitted argument is None."""

    X: MatrixLike | None = None
    y: ArrayLike | None = None
    sample_weight: ArrayLike | None = None

    def copy(self) -> "TrainingData":
        # Compute first: a Dask graph can reference more data than its result, like dropped columns.
        fit_arguments = self.X, self.y, self.sample_weight
        return TrainingData(
            *(copy_input(compute_if_lazy(cast(Any, argument))) for argument in fit_arguments)
        )

    def fill_missing_from(self, fallback_data: "TrainingData") -> "TrainingData":
        return TrainingData(
            fallback_data.X if self.X is None else self.X,
            fallback_data.y if self.y is None else self.y,
            fallback_data.sample_weight if self.sample_weight is None else self.sample_weight,
        )

    def replace_rows(self, X: MatrixLike | None) -> "TrainingData":
        return TrainingData(X, self.y, self.sample_weight)

    @property
    def row_labels(self) -> Array | None:
        index_labels = get_row_labels(self.X)
        return get_row_labels(self.y) if index_labels is None else index_labels

    def to_serialized(self) -> SerializedTrainingData:
        return {
            "format": FORMAT_VERSION,
            "X": self.X,
            "y": self.y,
            "sample_weight": self.sample_weight,
        }

    @classmethod
    def from_serialized(cls, serialized_data: SerializedTrainingData) -> "TrainingData":
        check_format_version(serialized_data["format"])
        return cls(serialized_data["X"], serialized_data["y"], serialized_data["sample_weight"])
