"""Diagnostics of smoothing, variance and interpolation for user-supplied models and data."""

from ._degrees_of_freedom import DegreesOfFreedom, covariance_degrees_of_freedom
from ._dissimilarity import DissimilarityCurve, dissimilarity_curve
from ._estimate import Estimate
from ._representation import RepresentationDecomposition, representation_decomposition
from ._variance import VarianceDecomposition, variance_decomposition
from ._zone import in_interpolation_zone, interpolation_zone_volume

__all__ = [
    "DegreesOfFreedom",
    "DissimilarityCurve",
    "Estimate",
    "RepresentationDecomposition",
    "VarianceDecomposition",
    "covariance_degrees_of_freedom",
    "dissimilarity_curve",
    "in_interpolation_zone",
    "interpolation_zone_volume",
    "representation_decomposition",
    "variance_decomposition",
]
