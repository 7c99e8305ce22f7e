"""Tests that mutating a model affects neither its Smoother nor the Smoother's pickle."""

import pickle
import tracemalloc

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble as ens
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import BaseDecisionTree
from xgboost import XGBRegressor

import sklearn_smoother as sm
from sklearn_smoother import Smoother
from sklearn_smoother._adapters.snapshot import snapshot_model

from cases import (
    FOREST,
    GRADIENT_BOOSTING,
    SMALL_ENSEMBLE_PARAMS,
    TREE,
    clone_with_params,
    get_synthetic_dataset,
)

X, y, X_test = get_synthetic_dataset().X, get_synthetic_dataset().y, get_synthetic_dataset().X_test
MODELS = [
    TREE,
    FOREST,
    clone_with_params(FOREST, criterion="absolute_error"),
    ens.RandomForestClassifier(class_weight={"a": 3, "b": 1, "c": 0.5}, **SMALL_ENSEMBLE_PARAMS),
    ens.BaggingRegressor(max_features=0.6, **SMALL_ENSEMBLE_PARAMS),
    clone_with_params(GRADIENT_BOOSTING, init=TREE),
    ens.GradientBoostingClassifier(**SMALL_ENSEMBLE_PARAMS),
    ens.HistGradientBoostingRegressor(max_iter=3),
    LGBMClassifier(n_estimators=3, class_weight={"a": 3, "b": 1}, n_jobs=1, verbose=-1),
    make_pipeline(StandardScaler(), XGBRegressor(n_estimators=3, n_jobs=1)),
    ens.VotingRegressor([("a", FOREST), ("b", KNeighborsRegressor())], weights=[1, 2]),
    make_pipeline(StandardScaler(), FOREST),
    GridSearchCV(FOREST, {"max_depth": [3]}, cv=2),
    TransformedTargetRegressor(FOREST, transformer=StandardScaler()),
    MultiOutputRegressor(FOREST),
    sm.SmootherForestRegressor(**SMALL_ENSEMBLE_PARAMS),
    sm.SmootherGradientBoostingRegressor(subsample=0.5, **SMALL_ENSEMBLE_PARAMS),
    sm.SmootherRegressor(FOREST),
    sm.KernelForestRegressor(FOREST),
    sm.CenteredForestRegressor(**SMALL_ENSEMBLE_PARAMS),
    sm.OutOfBagSearch(clone_with_params(FOREST, n_estimators=30), {"max_depth": [3]}),
]


def iter_components(value):
    """Yield every object reachable from `value` through public attributes, in post-order."""
    if isinstance(value, BaseEstimator):
        components = [
            component for name, component in vars(value).items() if not name.startswith("_")
        ]
    else:
        is_list = isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O"
        components = list(value) if is_list else []
    for component in components:
        yield from iter_components(component)
    yield value


def refit_component(component):
    if isinstance(component, BaseDecisionTree | KNeighborsRegressor | StandardScaler):
        component.fit(X[:50] + 1, np.arange(50) % 3)


def overwrite_component(component):
    if hasattr(component, "tree_"):
        component.tree_.value[:] += 10
        component.tree_.threshold[:] = 0.3
        component.random_state = 5
    elif isinstance(component, np.ndarray) and component.flags.writeable and component.ndim:
        component[:] = component[:1]
    elif isinstance(component, list | dict):
        component.clear()
    elif isinstance(component, BaseEstimator):
        vars(component).update(learning_rate=0.9, n_neighbors=1)


@pytest.mark.parametrize("mutate_component", [refit_component, overwrite_component])
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("template", MODELS, ids=lambda model: type(model).__name__)
def test_model_mutation_does_not_affect_smoother(template, is_frozen, mutate_component):
    labels = get_synthetic_dataset().get_labels(template)
    labels = np.c_[y, -y] if isinstance(template, MultiOutputRegressor) else labels
    model = clone(template).fit(X, labels)
    smoother = Smoother(FrozenEstimator(model) if is_frozen else model, X, labels)
    smoother = smoother.select(output=0, class_label="a" if is_classifier(model) else None)
    expected = smoother.matrix(X_test, dense_output=True)
    for component in list(iter_components(model)):
        mutate_component(component)
    for smoother_variant in (smoother, pickle.loads(pickle.dumps(smoother))):
        assert_array_equal(smoother_variant.matrix(X_test, dense_output=True), expected)


def test_search_with_cv_generator_is_supported():
    search = GridSearchCV(FOREST, {"max_depth": [3]}, cv=KFold(2).split(X)).fit(X, y)
    assert_allclose(Smoother(search, X).matrix(X_test) @ y, search.predict(X_test))


def test_snapshot_copies_each_tree_once_without_training_data():
    rng = np.random.default_rng(0)
    forest = sm.SmootherForestRegressor(2, max_features=1).fit(
        rng.random((5000, 1)), rng.random(5000)
    )
    voting = ens.VotingRegressor([("a", FrozenEstimator(forest))]).fit(X[:, :1], y)
    tracemalloc.start()
    model_copy = snapshot_model(voting)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # tracemalloc does not trace a Tree's own buffers, but would trace an intermediate array.
    assert peak_bytes < forest.estimators_[0].tree_.node_count * 8
    assert (
        model_copy.estimators_[0] is model_copy.named_estimators_["a"] is not voting.estimators_[0]
    )


def test_get_smoother_matrix_does_not_copy_model(monkeypatch):
    monkeypatch.delattr("sklearn_smoother._smoother.state.snapshot_model")
    model = clone(FOREST).fit(X, y)
    assert_allclose(sm.get_smoother_matrix(model, X) @ y, model.predict(X))
