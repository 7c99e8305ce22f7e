"""Exact smoother matrices for tree ensembles: ``predict(X) == S @ y_train``."""

from importlib.metadata import version

from . import datasets, diagnostics, plot
from ._smoother import Smoother
from ._smoother.explain.explanation import Explanation
from ._smoother.explain.influence_result import Influence
from ._smoother.intervals.calibration import Intervals
from ._smoother.matrix import get_smoother_matrix
from ._utils.errors import TrainingDataMismatchError, UnsupportedModelError
from ._utils.pickle_compat import register_pickle_migrations
from .ensemble import (
    CenteredForestRegressor,
    KernelForestRegressor,
    MedianForestRegressor,
    SingularKernelRegressor,
    SmootherClassifier,
    SmootherForestClassifier,
    SmootherForestRegressor,
    SmootherGradientBoostingClassifier,
    SmootherGradientBoostingRegressor,
    SmootherRegressor,
)
from .model_selection import (
    OutOfBagSearch,
    make_effective_parameter_scorer,
    refit_smoothest,
    smoother_scores,
)

register_pickle_migrations()

__version__ = version("sklearn-smoother")

__all__ = [
    "CenteredForestRegressor",
    "Explanation",
    "Influence",
    "Intervals",
    "KernelForestRegressor",
    "MedianForestRegressor",
    "OutOfBagSearch",
    "SingularKernelRegressor",
    "Smoother",
    "SmootherClassifier",
    "SmootherForestClassifier",
    "SmootherForestRegressor",
    "SmootherGradientBoostingClassifier",
    "SmootherGradientBoostingRegressor",
    "SmootherRegressor",
    "TrainingDataMismatchError",
    "UnsupportedModelError",
    "datasets",
    "diagnostics",
    "get_smoother_matrix",
    "make_effective_parameter_scorer",
    "plot",
    "refit_smoothest",
    "smoother_scores",
]
