"""The base class of the Smoother mixins."""

from .state import SmootherState


class BaseSmoother:
    _state: SmootherState

    @property
    def n_train(self) -> int:
        """The number of training rows, n, which is the number of columns of ``S``."""
        return self._state.operator.n_train
