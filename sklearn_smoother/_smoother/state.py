"""SmootherState: a verified model with its operator, training data and cached results."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NotRequired, cast

import numpy as np
from numpy.typing import ArrayLike

from .._adapters.base import AdapterResult
from .._adapters.dispatch import (
    adapt_model,
    get_raw_training_rows,
    get_stored_training_data,
    snapshot_model,
)
from .._core.base import Query
from .._native.layout import Array
from .._utils.alignment import check_same_row_order
from .._utils.dataframes import compute_if_lazy, select_input_rows, select_rows_or_missing
from .._utils.errors import UnsupportedModelError
from .._utils.parallel import ExecutionContext
from .._utils.targets import TrainingTargets
from .._utils.training_data import SerializedTrainingData, TrainingData, make_resampled_row_labels
from .._utils.types import MatrixLike


class SerializedState(SerializedTrainingData):
    model: Any
    n_jobs: int | None
    class_position: NotRequired[int | None]
    output: NotRequired[int | None]


@dataclass(frozen=True, kw_only=True, eq=False)
class SmootherState(AdapterResult):
    """The state of a Smoother. It is immutable, so threads and Dask workers can share it."""

    # `make_worker_copy` drops `data`, and also `model` unless the block function requires it.
    model: Any
    data: TrainingData
    row_labels: Array | None
    n_jobs: int | None
    # The class and output that `Smoother.select` selected.
    class_index: int | None = None
    output: int | None = None
    _cache: dict[Hashable, object] = field(default_factory=dict, init=False)

    def to_serialized(self) -> SerializedState:
        # The operator is rebuilt on loading, so its layout is not part of the pickle format.
        return {
            **self.data.to_serialized(),
            "model": self.model,
            "n_jobs": self.n_jobs,
            "class_position": self.class_index,
            "output": self.output,
        }

    @staticmethod
    def from_serialized(serialized_state: SerializedState) -> "SmootherState":
        state = build_state(
            serialized_state["model"],
            TrainingData.from_serialized(serialized_state),
            serialized_state["n_jobs"],
        )
        state = state.select_target(None, serialized_state.get("output"))
        class_index = serialized_state.get("class_position")
        return state if class_index is None else state.select_class(class_index)

    def make_worker_copy(self, include_model: bool = False) -> "SmootherState":
        return replace(self, model=self.model if include_model else None, data=TrainingData())

    def select_target(self, class_label: object, output: int | None) -> "SmootherState":
        state = self if output is None else self._select_output(output)
        if class_label is None:
            return state
        return state.select_class(
            (state.labels or state.output_layout).select_output(None).get_class_index(class_label)
        )

    def select_class(self, class_index: int) -> "SmootherState":
        return self.get_or_compute(
            ("class", class_index),
            lambda: replace(
                self, operator=self.operator.select_class(class_index), class_index=class_index
            ),
        )

    def _select_output(self, output: int) -> "SmootherState":
        if self.output is not None:
            if not np.array_equal(output, self.output):
                raise ValueError(
                    f"output={output!r} is invalid: this Smoother was created with "
                    f"select(output={self.output}). Select the output from the original Smoother."
                )
            return self
        output_targets = (self.labels or self.output_layout).select_output(output)

        def build_output_state() -> SmootherState:
            output_result = self if self.output_results is None else self.output_results[output]
            return replace(
                self,
                operator=output_result.operator,
                input_validator=output_result.input_validator,
                labels=self.labels and output_targets,
                output_layout=output_targets,
                output_results=None,
                output=int(output),
            )

        return self.get_or_compute(("output", output), build_output_state)

    def check_single_matrix(self, method_name: str) -> None:
        if self.operator.has_single_matrix:
            return
        classes = (self.labels or self.output_layout).classes
        target_kind, example_argument = "output", "output=0"
        if classes is not None and self.output_results is None:
            target_kind, example_argument = "class", f"class_label={classes[0].tolist()[0]!r}"
        raise ValueError(
            f"{method_name} requires a single matrix, but the model has one per {target_kind}. Use "
            f"smoother.select({example_argument}).{method_name}(...), or "
            f"get_smoother_matrix(..., {example_argument})."
        )

    def check_exact_matrix(self, method_name: str) -> None:
        """Raise unless a single matrix S satisfies `predict(X) == S @ y_train`."""
        self.check_single_matrix(method_name)
        if (self.labels or self.output_layout).has_nonlinear_transform:
            raise UnsupportedModelError(
                f"There is no exact {method_name} for a model whose target is transformed "
                "nonlinearly: its predictions are not a weighted sum of y_train. Pass its "
                "regressor_, with the transformed labels as y_train. The other Smoother methods "
                "support the original model."
            )

    def make_query(self, X: MatrixLike | None, oob: bool = False) -> Query:
        """Validate `X` and return it as a Query. `X=None` selects the training rows."""
        if X is not None:
            check_oob_disabled(oob, X)
            X = compute_if_lazy(X)
            return Query(self.input_validator(X), X_original=X)
        if oob and (n_always_in_bag := np.count_nonzero(self.operator.get_always_in_bag_mask())):
            warnings.warn(
                f"{n_always_in_bag} of {self.operator.n_train} training rows were drawn by every "
                "tree, so they have no out-of-bag weights. Increase n_estimators.",
                stacklevel=4,
            )
        return self.operator.make_training_query(oob)

    def require_targets(self, method_name: str) -> TrainingTargets:
        if self.labels is None:
            raise ValueError(
                f"{method_name} requires the training labels, but y_train is None. Pass y_train to "
                "Smoother."
            )
        return self.labels

    def get_or_compute[Value](self, key: Hashable, compute_value: Callable[[], Value]) -> Value:
        # No lock is needed: threads that race on `key` compute the same value.
        if key not in self._cache:
            self._cache[key] = compute_value()
        return cast(Value, self._cache[key])

    def get_fit_data(self) -> TrainingData:
        """Return the `fit` arguments passed to Smoother, or else those that the model stores."""
        return self.data.fill_missing_from(get_stored_training_data(self.model) or self.data)

    def get_input_row_labels(self) -> Array | None:
        """Return the pandas index of the training rows before any resampling, or None."""
        return (
            self.row_labels if self.source_row_indices is None else self.get_fit_data().row_labels
        )

    def get_training_rows(self) -> MatrixLike | None:
        """Return the training rows in the input format of `model.predict`, or None if unknown."""
        rows = get_raw_training_rows(self.model, self.data)
        if rows is None or self.source_row_indices is None:
            return rows
        return select_rows_or_missing(rows, self.source_row_indices)

    def predict_classes(self, X: MatrixLike | None, row_indices: Array) -> Array | None:
        """Return `model.predict` for `row_indices` of `X`, or None if it is unavailable.

        `X=None` selects the training rows.
        """
        # A row generated by a sampler has no raw input to pass to `predict`.
        if X is None and (
            self.source_row_indices is None or self.source_row_indices[row_indices].min() >= 0
        ):
            X = self.get_training_rows()
        # A native booster has no `predict_proba`, and its `predict` does not return class labels.
        if X is None or not hasattr(self.model, "predict_proba"):
            return None
        predictions = np.reshape(
            self.model.predict(select_input_rows(X, row_indices)), (len(row_indices), -1)
        )
        return predictions[:, self.output or 0]


def check_oob_disabled(oob: bool, X: object) -> None:
    if oob:
        raise ValueError(
            "oob=True applies only to the training rows and requires X=None, got X of type "
            f"{type(X).__name__}. Pass X=None, or oob=False."
        )


def validate_training_arguments(
    model: object, X: MatrixLike | None, y: ArrayLike | None, sample_weight: ArrayLike | None
) -> TrainingData:
    """Compute lazy arguments, and check that their pandas indexes have the same order.

    Data from a pickle or from `fit` skips this check, because it was already matched positionally.
    """
    data = TrainingData(compute_if_lazy(X), compute_if_lazy(y), compute_if_lazy(sample_weight))
    if y is not None or sample_weight is not None:
        X_train = (get_stored_training_data(model) or data).X if X is None else data.X
        check_same_row_order(X_train=X_train, y_train=data.y, sample_weight=data.sample_weight)
    return data


def copy_model_and_data(model: object, data: TrainingData) -> tuple[Any, TrainingData]:
    """Return copies of `model` and `data` that are independent of changes to the originals."""
    return snapshot_model(model), data.copy()


def build_state(model: object, data: TrainingData, n_jobs: int | None) -> SmootherState:
    """Index and verify `model`. The state references `model` and `data` without copying them."""
    data = TrainingData(
        compute_if_lazy(data.X), compute_if_lazy(data.y), compute_if_lazy(data.sample_weight)
    )
    with ExecutionContext(n_jobs, progress=None) as context:
        adapter_result = adapt_model(model, data, context)
    row_labels = data.row_labels
    if row_labels is None:
        row_labels = (get_stored_training_data(model) or data).row_labels
    if adapter_result.source_row_indices is not None:
        row_labels = make_resampled_row_labels(adapter_result.source_row_indices, row_labels)
    return SmootherState(
        **vars(adapter_result), model=model, data=data, row_labels=row_labels, n_jobs=n_jobs
    )
