"""Estimators that store their training data and expose a ``smoother_`` attribute after ``fit``."""

from ._boosting import SmootherGradientBoostingClassifier, SmootherGradientBoostingRegressor
from ._centered import CenteredForestRegressor
from ._forest import SmootherForestClassifier, SmootherForestRegressor
from ._median import MedianForestRegressor
from ._singular import SingularKernelRegressor
from ._wrappers import KernelForestRegressor, SmootherClassifier, SmootherRegressor

__all__ = [
    "CenteredForestRegressor",
    "KernelForestRegressor",
    "MedianForestRegressor",
    "SingularKernelRegressor",
    "SmootherClassifier",
    "SmootherForestClassifier",
    "SmootherForestRegressor",
    "SmootherGradientBoostingClassifier",
    "SmootherGradientBoostingRegressor",
    "SmootherRegressor",
]
