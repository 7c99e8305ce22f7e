"""Scorers and a search that select models by held-out error and effective parameters."""

from ._out_of_bag_search import OutOfBagSearch
from ._scorers import make_effective_parameter_scorer, refit_smoothest, smoother_scores

__all__ = [
    "OutOfBagSearch",
    "make_effective_parameter_scorer",
    "refit_smoothest",
    "smoother_scores",
]
