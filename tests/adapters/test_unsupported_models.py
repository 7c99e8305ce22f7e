"""Tests that UnsupportedModelError names the model and a remedy, and that the remedy works."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import ensemble as ens
from sklearn.base import BaseEstimator, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, RANSACRegressor
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import RegressorChain
from sklearn.semi_supervised import SelfTrainingClassifier

import sklearn_smoother as sm
from sklearn_smoother import Smoother, UnsupportedModelError
from sklearn_smoother._adapters.dispatch import unwrap_model

from cases import (
    FOREST,
    SMALL_ENSEMBLE_PARAMS,
    TREE,
    clone_with_params,
    encode_targets,
    get_synthetic_dataset,
    predict_response,
)

X, y, classes = (
    get_synthetic_dataset().X,
    get_synthetic_dataset().y,
    get_synthetic_dataset().classes,
)
CLASSIFIER = ens.RandomForestClassifier(**SMALL_ENSEMBLE_PARAMS)


class CustomWrapper(BaseEstimator):
    def fit(self, X, y):
        self.model_ = clone(FOREST).fit(X, y)
        return self


def get_label_encoded_arguments(model, y):
    return model.estimators_[0], X, np.searchsorted(model.classes_, y)


# Each case: (wrapper, labels, expected message text, function that applies the remedy and returns
# the arguments of Smoother).
REMEDY_CASES = [
    (
        CalibratedClassifierCV(CLASSIFIER, ensemble=False, cv=2),
        classes,
        "model.calibrated_classifiers_[0].estimator",
        lambda model, y: (model.calibrated_classifiers_[0].estimator, X, y),
    ),
    (
        ens.StackingRegressor([("a", FOREST)], cv=2),
        y,
        "model.estimators_[0]",
        lambda model, y: (model.estimators_[0], X, y),
    ),
    (
        ens.StackingRegressor([("linear", LinearRegression()), ("forest", FOREST)], cv=2),
        y,
        "model.estimators_[1]",
        lambda model, y: (model.estimators_[1], X, y),
    ),
    (
        ens.StackingClassifier([("a", CLASSIFIER)], cv=2),
        classes,
        "searchsorted",
        get_label_encoded_arguments,
    ),
    (
        ens.VotingClassifier([("a", CLASSIFIER)]),
        classes,
        "searchsorted",
        get_label_encoded_arguments,
    ),
    (
        OneVsRestClassifier(CLASSIFIER),
        classes,
        "model.label_binarizer_.transform(y).toarray()[:, k]",
        lambda model, y: (
            model.estimators_[1],
            X,
            model.label_binarizer_.transform(y).toarray()[:, 1],
        ),
    ),
    (
        RegressorChain(FOREST, order=[1, 0]),
        np.c_[y, -y],
        "y[:, model.order_[0]]",
        lambda model, y: (model.estimators_[0], X, y[:, model.order_[0]]),
    ),
    (
        RFE(FOREST),
        y,
        "model.transform(X)",
        lambda model, y: (model.estimator_, model.transform(X), y),
    ),
    (
        TunedThresholdClassifierCV(CLASSIFIER, cv=2, thresholds=3),
        classes == "a",
        "model.estimator_",
        lambda model, y: (model.estimator_, X, y),
    ),
    (
        SelfTrainingClassifier(CLASSIFIER),
        np.where(np.arange(len(y)) % 3, y > y.mean(), -1),
        "model.transduction_",
        lambda model, y: (
            model.estimator_,
            X[model.labeled_iter_ >= 0],
            model.transduction_[model.labeled_iter_ >= 0],
        ),
    ),
    (
        RANSACRegressor(TREE, min_samples=30, max_trials=2, random_state=0),
        y,
        "model.inlier_mask_",
        lambda model, y: (model.estimator_, X[model.inlier_mask_], y[model.inlier_mask_]),
    ),
    (CustomWrapper(), y, "pass model.model_,", lambda model, y: (model.model_, X, y)),
]


@pytest.mark.parametrize(("template", "labels", "expected_text", "apply_remedy"), REMEDY_CASES)
def test_wrapper_error_names_supported_inner_model(template, labels, expected_text, apply_remedy):
    model = clone(template).fit(X, labels)
    with pytest.raises(UnsupportedModelError) as error_info:
        Smoother(model, X, labels)
    assert expected_text in str(error_info.value)
    inner_model, X_inner, labels = apply_remedy(model, labels)
    S = Smoother(inner_model, X_inner, labels).matrix(X_inner)
    assert_allclose(
        S @ encode_targets(inner_model, labels), predict_response(inner_model, X_inner), atol=1e-12
    )


def test_error_recommends_only_fitted_supported_submodels():
    unfitted_wrapper = CustomWrapper()
    unfitted_wrapper.estimator_ = clone(TREE)
    linear_calibration = CalibratedClassifierCV(LogisticRegression(), cv=2).fit(X, classes)
    for model in (unfitted_wrapper, RFE(FOREST), RANSACRegressor().fit(X, y), linear_calibration):
        with pytest.raises(UnsupportedModelError, match="Use a decision tree") as error_info:
            Smoother(model, X, y)
        assert "model." not in str(error_info.value)


def test_error_recommends_prefit_classifier():
    labels = classes == "a"
    forest = clone(CLASSIFIER).fit(X[:60], labels[:60])
    with pytest.raises(UnsupportedModelError, match=r"Pass model\.estimator,"):
        Smoother(FixedThresholdClassifier(forest), X[:60], labels[:60])
    model = CalibratedClassifierCV(FrozenEstimator(forest), cv=2).fit(X[60:], labels[60:])
    with pytest.raises(UnsupportedModelError, match="before calibration with a FrozenEstimator"):
        Smoother(model, X[60:], labels[60:])
    S = Smoother(model.calibrated_classifiers_[0].estimator, X[:60], labels[:60]).matrix(X)
    assert_allclose(S @ labels[:60], forest.predict_proba(X)[:, 1], atol=1e-12)


def test_subclass_error_includes_package_name():
    namespace = {"__module__": "automl.default", "predict": lambda self, X: 0}
    model = type("RandomForestRegressor", (ens.RandomForestRegressor,), namespace)(2).fit(X, y)
    with pytest.raises(
        UnsupportedModelError,
        match=r"RandomForestRegressor from automl: .* Fit sklearn's RandomForestRegressor",
    ):
        Smoother(model, X)


def test_instance_predict_override_raises_until_deleted():
    model = clone(FOREST).fit(X, y)
    model.predict = np.mean
    with pytest.raises(UnsupportedModelError, match=r"del model\.predict"):
        Smoother(model, X)
    del model.predict
    assert Smoother(model, X).n_train == len(X)


def test_forest_with_custom_fit_raises():
    model = clone(FOREST).fit(X, y)
    del model._n_samples_bootstrap
    with pytest.raises(UnsupportedModelError, match="overrides fit"):
        Smoother(model, X)


def test_out_of_bag_search_is_unwrapped_and_stores_training_data():
    search = sm.OutOfBagSearch(clone_with_params(FOREST, n_estimators=30), {"max_depth": [3]}).fit(
        X, y
    )
    assert unwrap_model(search) is search.best_estimator_
    assert_allclose(Smoother(search).matrix() @ y, search.predict(X))
