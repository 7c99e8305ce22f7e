"""The public Smoother class, whose methods validate arguments and evaluate a SmootherState."""

from __future__ import annotations

from numpy.typing import ArrayLike

from .._utils.parallel import ExecutionContext
from .._utils.types import MatrixLike
from .label_methods import LabelMethodsMixin
from .smoothing_methods import SmoothingMethodsMixin
from .state import (
    SerializedState,
    SmootherState,
    build_state,
    copy_model_and_data,
    validate_training_arguments,
)
from .weight_methods import WeightMethodsMixin


class Smoother(WeightMethodsMixin, SmoothingMethodsMixin, LabelMethodsMixin):
    """A fitted model as a weighted average of its training labels: ``predict(X) == S @ y_train``.

    The model is indexed and verified once. The object is then immutable, and independent of later
    changes to the model or the data. It is picklable and thread-safe.

    In every method, ``X=None`` means the training rows. ``oob=True``, with ``X=None``, uses for
    each row only the trees for which it is out-of-bag. A row that is in-bag in every tree has zero
    weights and NaN statistics, and is excluded from averages. ``n`` is the number of training rows.

    Per-row arguments are matched positionally. An argument whose pandas index is a permutation of
    the index of the corresponding rows raises a ``ValueError``.

    Parameters
    ----------
    model : fitted model
        A supported model, or a Pipeline or search object that wraps one. With a Pipeline,
        ``X_train`` and every ``X`` are its raw input.
    X_train : array-like, sparse matrix or DataFrame, optional
        The rows passed to ``fit``, in the same order. This package's estimators store them.
    y_train : array-like, optional
        The labels passed to ``fit``. They make verification stricter. Explanations, influence,
        intervals, quantiles, label outlier scores, class weights and most boosters require them.
    sample_weight : array-like of shape (n,), optional
        The weights passed to ``fit``.
    n_jobs : int, optional
        The number of threads, as in scikit-learn. Results do not depend on it.
    progress : bool, optional
        Whether to show a progress bar while indexing; by default only if that is slow.

    Raises
    ------
    UnsupportedModelError
        If the model is not a weighted average of its labels, or its weights cannot be recovered.
    TrainingDataMismatchError
        If the data do not reproduce the fitted leaves.

    Examples
    --------
    >>> from sklearn.neighbors import KNeighborsRegressor
    >>> from sklearn_smoother import Smoother
    >>> X, y = [[0], [1], [2], [9]], [0.0, 1.0, 2.0, 3.0]
    >>> smoother = Smoother(KNeighborsRegressor(2).fit(X, y), X, y)
    >>> smoother.matrix([[0.4]]) @ y
    array([0.5])
    """

    def __init__(
        self,
        model: object,
        X_train: MatrixLike | None = None,
        y_train: ArrayLike | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        data = validate_training_arguments(model, X_train, y_train, sample_weight)
        with ExecutionContext(progress=progress):
            self._state = build_state(*copy_model_and_data(model, data), n_jobs)

    def __getstate__(self) -> SerializedState:
        return self._state.to_serialized()

    def __setstate__(self, state: SerializedState) -> None:
        self._state = SmootherState.from_serialized(state)

    def __repr__(self) -> str:
        model_name = type(self._state.model).__name__
        return f"<Smoother of a {model_name} with {self.n_train:,} training rows>"

    def select(self, *, class_label: object = None, output: int | None = None) -> Smoother:
        """Return the smoother of one class or output, without indexing the model again.

        Parameters
        ----------
        class_label : optional
            One of a classifier's ``classes_``.
        output : int, optional
            The index of one of the model's outputs.

        Returns
        -------
        Smoother
            For a class, ``predict_proba(X)[:, k] == S @ (y_train == class_label)``.

        Examples
        --------
        >>> from sklearn_smoother import SmootherForestClassifier
        >>> forest = SmootherForestClassifier(bootstrap=False).fit([[0], [1], [9]], list("aab"))
        >>> forest.smoother_.select(class_label="b").explain([[0]]).prediction
        array([0.])
        """
        return make_smoother(self._state.select_target(class_label, output))


def make_smoother(state: SmootherState) -> Smoother:
    """Wrap an existing state, without indexing or verifying the model again."""
    smoother = object.__new__(Smoother)
    smoother._state = state
    return smoother


def get_smoother_state(smoother: Smoother) -> SmootherState:
    """Return the private state of `smoother`, for use by other modules of this package."""
    return smoother._state
