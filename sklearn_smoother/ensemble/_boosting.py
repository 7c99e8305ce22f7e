"""Gradient boosting subclasses that store the training data and the random generator states."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from numbers import Integral
from threading import Lock
from typing import Any, Self

from numpy.random import RandomState
from numpy.typing import ArrayLike
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor
from sklearn.utils import check_random_state

from .._utils.training_data import TrainingData
from .._utils.types import MatrixLike
from ._base import SklearnSubclassMixin

MonitorCallback = Callable[[int, Any, dict[str, Any]], object]

_GLOBAL_RNG_LOCK = Lock()


def _has_same_state(first_rng: RandomState, second_rng: RandomState) -> bool:
    return pickle.dumps(first_rng.get_state(legacy=False)) == pickle.dumps(
        second_rng.get_state(legacy=False)
    )


@contextmanager
def _fork_rng(shared_rng: RandomState) -> Iterator[RandomState]:
    """Yield a copy of `shared_rng` that other threads cannot advance.

    On exit, the state of the copy is written back, unless `shared_rng` has advanced meanwhile.
    """
    if not _GLOBAL_RNG_LOCK.acquire(blocking=False):
        # A concurrent fit holds a copy of this state. Reseed, so that the two streams differ.
        yield RandomState(shared_rng.randint(2**31 - 1))
        return
    try:
        initial_rng, forked_rng = deepcopy(shared_rng), deepcopy(shared_rng)
        try:
            yield forked_rng
        finally:
            if _has_same_state(shared_rng, initial_rng):
                shared_rng.set_state(forked_rng.get_state(legacy=False))
    finally:
        _GLOBAL_RNG_LOCK.release()


class _BaseSmootherGradientBoosting(SklearnSubclassMixin):
    """Base class that records generator states, so that the adapter can reproduce the row sampling.

    The random draws are identical to those of the scikit-learn parent class.

    - `_fit_random_state` is the seed, or the generator before the first validation split.
    - `_resumed_splits` maps the first round of a warm start to the generator before its split.
    - `_resumed_states` maps a round to the generator just before that round, for the rounds before
      which other code may have advanced the generator.
    """

    _extra_attributes = (
        *SklearnSubclassMixin._extra_attributes,
        *("_fit_random_state", "_resumed_splits", "_resumed_states"),
    )
    _rng: RandomState

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        monitor: MonitorCallback | None = None,
    ) -> Self:
        """Fit the scikit-learn model, and store a copy of ``X``, ``y`` and ``sample_weight``."""
        with (
            self._wrap_fit(TrainingData(X, y, sample_weight).copy()),
            self._convert_generator_seed(),
        ):
            self._validate_params()
            with self._isolate_global_rng(
                is_sole_rng_user=monitor is None and self.init in (None, "zero")
            ):
                self._record_initial_rng_state()
                super().fit(X, y, sample_weight=sample_weight, monitor=monitor)
        return self

    @contextmanager
    def _isolate_global_rng(self, is_sole_rng_user: bool) -> Iterator[None]:
        """Fit with a copy of NumPy's global generator if row sampling would use that generator.

        Draws by other threads would make the row sampling irreproducible. No copy is made unless
        `is_sole_rng_user`, because `init` or `monitor` may use the global generator and must see
        its current state.
        """
        samples_rows = self.subsample < 1 or self.n_iter_no_change is not None
        if not (self.random_state is None and samples_rows and is_sole_rng_user):
            yield
            return
        shared_rng = check_random_state(None)
        with _fork_rng(shared_rng) as forked_rng:
            self.random_state = forked_rng
            if getattr(self, "_rng", None) is shared_rng:
                self._rng = forked_rng
            yield
            if self._rng is forked_rng:
                self._rng = shared_rng

    def _record_initial_rng_state(self) -> None:
        first_stage = len(getattr(self, "estimators_", ())) if self.warm_start else 0
        self._resumed_splits, self._resumed_states = (
            {
                stage: state
                for stage, state in vars(self).get(name, {}).items()
                if stage < first_stage
            }
            for name in ("_resumed_splits", "_resumed_states")
        )
        seed = self.random_state
        seed_or_rng = seed if isinstance(seed, Integral) else deepcopy(check_random_state(seed))
        if not first_stage:
            self._fit_random_state = seed_or_rng
        elif self.n_iter_no_change is not None and seed_or_rng != self._fit_random_state:
            self._resumed_splits[first_stage] = check_random_state(seed_or_rng)

    def _fit_stages(self, *arguments: Any) -> int:
        *leading_arguments, first_stage, monitor = arguments
        if self.subsample < 1:
            self._resumed_states[first_stage] = deepcopy(self._rng)

        def call_monitor(stage: int, model: Self, local_variables: dict[str, object]) -> object:
            previous_rng = deepcopy(self._rng)
            should_stop = monitor(stage, model, local_variables)
            if not _has_same_state(previous_rng, self._rng):
                self._resumed_states[stage + 1] = deepcopy(self._rng)
            return should_stop

        wrapped_monitor = call_monitor if monitor is not None and self.subsample < 1 else monitor
        return int(super()._fit_stages(*leading_arguments, first_stage, wrapped_monitor))


class SmootherGradientBoostingRegressor(_BaseSmootherGradientBoosting, GradientBoostingRegressor):
    """``GradientBoostingRegressor`` with a ``smoother_``.

    The parameters, attributes and predictions are those of
    :class:`sklearn.ensemble.GradientBoostingRegressor`. The estimator stores a copy of the training
    data and its random generator states, so ``subsample`` and ``n_iter_no_change`` do not require
    a fixed ``random_state``.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn_smoother import SmootherGradientBoostingRegressor
    >>> from sklearn_smoother.datasets import make_marsadd
    >>> X, y = make_marsadd(200, random_state=0)
    >>> boosted = SmootherGradientBoostingRegressor(subsample=0.5).fit(X, y)
    >>> np.allclose(boosted.smoother_.matrix(X) @ y, boosted.predict(X))
    True
    """

    _sklearn_class = GradientBoostingRegressor


class SmootherGradientBoostingClassifier(_BaseSmootherGradientBoosting, GradientBoostingClassifier):
    """``GradientBoostingClassifier`` with a ``smoother_``.

    The parameters, attributes and predictions are those of
    :class:`sklearn.ensemble.GradientBoostingClassifier`. The estimator stores a copy of the
    training data and its random generator states, so ``subsample`` and ``n_iter_no_change`` do not
    require a fixed ``random_state``. With two classes, ``predict_proba(X) == S @ onehot(y)``. With
    more classes, each class has a separate matrix; see :meth:`Smoother.select`.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn_smoother import SmootherGradientBoostingClassifier
    >>> from sklearn_smoother.datasets import make_marsadd
    >>> X, outcome = make_marsadd(200, random_state=0)
    >>> y = outcome > 6
    >>> boosted = SmootherGradientBoostingClassifier(subsample=0.5).fit(X, y)
    >>> np.allclose(boosted.smoother_.matrix(X) @ y, boosted.predict_proba(X)[:, 1])
    True
    """

    _sklearn_class = GradientBoostingClassifier
