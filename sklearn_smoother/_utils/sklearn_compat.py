"""Imports of scikit-learn's private functions and classes.

`tests/compatibility/test_sklearn_names.py` checks each name, and also the private attributes of
fitted models that `_adapters/` reads.
"""

from collections.abc import Mapping
from traceback import walk_stack

from sklearn.ensemble._gradient_boosting import _random_sample_mask as random_sample_mask
from sklearn.metrics._pairwise_distances_reduction import ArgKmin
from sklearn.model_selection._search import BaseSearchCV
from sklearn.tree._tree import Tree
from sklearn.utils import _safe_indexing as safe_indexing
from sklearn.utils._openmp_helpers import _openmp_effective_n_threads as openmp_threads
from sklearn.utils._param_validation import HasMethods, Interval, RealNotInt, StrOptions
from sklearn.utils.validation import _num_samples as num_samples

__all__ = [
    "ArgKmin",
    "BaseSearchCV",
    "HasMethods",
    "Interval",
    "RealNotInt",
    "StrOptions",
    "Tree",
    "get_search_arguments",
    "is_error_score_numeric",
    "num_samples",
    "openmp_threads",
    "random_sample_mask",
    "safe_indexing",
]


def get_search_arguments() -> Mapping[str, object] | None:
    """Return the locals of scikit-learn's `_fit_and_score` if it is on the call stack, or None."""
    caller_frames = (frame for frame, _ in walk_stack(None))
    return next(
        (
            caller_frame.f_locals
            for caller_frame in caller_frames
            if caller_frame.f_code.co_name == "_fit_and_score"
        ),
        None,
    )


def is_error_score_numeric() -> bool:
    """Return whether the caller runs inside a search whose `error_score` is not "raise"."""
    return (get_search_arguments() or {}).get("error_score", "raise") != "raise"
