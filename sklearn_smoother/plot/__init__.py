"""Plots that follow scikit-learn's Display API. matplotlib is imported only when plotting."""

from ._effective_parameters import EffectiveParametersDisplay
from ._explanation import ExplanationDisplay
from ._influence import InfluenceDisplay
from ._weights import SmootherWeightsDisplay

__all__ = [
    "EffectiveParametersDisplay",
    "ExplanationDisplay",
    "InfluenceDisplay",
    "SmootherWeightsDisplay",
]
