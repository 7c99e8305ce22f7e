"""Tests that every public estimator passes scikit-learn's estimator checks."""

import pytest
from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    HistGradientBoostingClassifier,
)
from sklearn.utils.estimator_checks import parametrize_with_checks

import sklearn_smoother as sm

from model_parsers import get_library_version

DROP_IN_CLASSES = (
    sm.SmootherForestRegressor,
    sm.SmootherForestClassifier,
    sm.SmootherGradientBoostingRegressor,
    sm.SmootherGradientBoostingClassifier,
)
WEIGHT_CHECKS = [
    f"check_sample_weight_equivalence_on_{layout}_data" for layout in ("dense", "sparse")
]


def get_expected_failures(estimator):
    if isinstance(estimator, sm.KernelForestRegressor) and get_library_version("sklearn") < (1, 8):
        return {"check_estimators_pickle": "scikit-learn < 1.8 assigns NaN rows to wrong leaves"}
    wraps_hist_gradient_boosting = isinstance(
        getattr(estimator, "estimator", None), HistGradientBoostingClassifier
    )
    if not isinstance(estimator, DROP_IN_CLASSES) and not wraps_hist_gradient_boosting:
        return {}
    return dict.fromkeys(WEIGHT_CHECKS, "the underlying scikit-learn class also fails this check")


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [
        *(estimator_class(n_estimators=10) for estimator_class in DROP_IN_CLASSES),
        sm.SmootherRegressor(ExtraTreesRegressor(5, random_state=0)),
        sm.SmootherClassifier(ExtraTreesClassifier(5, random_state=0)),
        sm.SmootherClassifier(HistGradientBoostingClassifier(max_iter=10, min_samples_leaf=5)),
        sm.KernelForestRegressor(ExtraTreesRegressor(5, max_depth=10, random_state=0)),
        sm.CenteredForestRegressor(10),
        sm.CenteredForestRegressor(None, depth=3, aggregation="kernel"),
        sm.MedianForestRegressor(10),
        sm.SingularKernelRegressor(),
    ],
    expected_failed_checks=get_expected_failures,
)
def test_estimator_passes_sklearn_check(estimator, check):
    check(estimator)
