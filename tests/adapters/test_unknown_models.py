"""Tests that unknown model fields raise, and that drop-ins fall back to the parent's `predict`."""

import re

import lightgbm
import numpy as np
import pytest
import sklearn
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble as ens
from sklearn.base import clone
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import sklearn_smoother as sm
from sklearn_smoother._adapters.lightgbm import model_text
from sklearn_smoother._adapters.sklearn import hist_gradient_boosting, tree_schema
from sklearn_smoother._adapters.xgboost import trees

from cases import HAS_CATEGORICAL_TREES

X, y = sm.datasets.make_marsadd(200, random_state=0)
X[:, 0] = np.round(5 * X[:, 0])
FOREST = sm.SmootherForestRegressor(4, random_state=0)
MODELS = [
    DecisionTreeRegressor(),
    ens.ExtraTreesRegressor(3),
    ens.BaggingRegressor(n_estimators=3),
    ens.GradientBoostingRegressor(n_estimators=3),
]
needs_categorical_trees = pytest.mark.skipif(not HAS_CATEGORICAL_TREES, reason="new in 1.10")


def assert_unsupported(model, cause):
    version = re.escape(f"scikit-learn {sklearn.__version__}")
    with pytest.raises(sm.UnsupportedModelError, match=f"{version}.*{cause}"):
        sm.Smoother(model, X, y)


def assert_uses_parent_predict(model, monkeypatch):
    calls, parent_predict = [], ens.RandomForestRegressor.predict
    monkeypatch.setattr(
        ens.RandomForestRegressor, "predict", lambda *args: calls.append(1) or parent_predict(*args)
    )
    # Cover both algorithms: in-place traversal for one row, and packed trees for many rows.
    for rows in (X[:1], np.tile(X, (20, 1))):
        assert_array_equal(model.predict(rows), parent_predict(model, rows))
    assert len(calls) == 2


@pytest.fixture
def unknown_node_field(monkeypatch):
    monkeypatch.delitem(tree_schema._NUMERIC_FIELDS, "impurity")
    tree_schema._describe_unknown_fields.cache_clear()
    yield
    tree_schema._describe_unknown_fields.cache_clear()


@pytest.mark.parametrize("model", MODELS)
def test_unknown_node_field_raises(model, unknown_node_field):
    assert_unsupported(clone(model).fit(X, y), "node field 'impurity'")


def test_unknown_node_field_falls_back_to_parent_predict(monkeypatch, unknown_node_field):
    model = clone(FOREST).fit(X, y)
    assert_uses_parent_predict(model, monkeypatch)
    with pytest.raises(sm.UnsupportedModelError, match="impurity"):
        _ = model.smoother_


def test_changed_node_schema_is_described():
    state = DecisionTreeRegressor().fit(X, y).tree_.__getstate__()
    fields = [(name, state["nodes"].dtype[name]) for name in state["nodes"].dtype.names]
    float32_fields = [(name, "f4" if name == "threshold" else dtype) for name, dtype in fields]
    describe_state = tree_schema.describe_unknown_state
    assert describe_state(state) is None
    assert "'projections'" in describe_state(state | {"projections": None})
    assert "float32" in describe_state(state | {"nodes": np.zeros(1, float32_fields)})
    assert "without the field 'left_child'" in describe_state(
        state | {"nodes": np.zeros(1, fields[1:])}
    )


@needs_categorical_trees
@pytest.mark.parametrize("categorical_features", [None, [0]])
@pytest.mark.parametrize("split_kind", [3, -1])
def test_unknown_split_kind_raises_and_predict_falls_back(
    monkeypatch, split_kind, categorical_features
):
    model = clone(FOREST).set_params(categorical_features=categorical_features).fit(X, y)
    model.estimators_[2].tree_.split_kind[0] = split_kind
    assert_uses_parent_predict(model, monkeypatch)
    assert_unsupported(model, "split in tree 2")


@pytest.mark.parametrize("name", ["_preprocessor", "_binner"])
def test_unknown_preprocessing_step_raises(name):
    for template in MODELS:
        model = clone(template).fit(X, y)
        setattr(model, name, StandardScaler().fit(X))
        assert_unsupported(model, name)


def test_unknown_preprocessing_step_falls_back_to_parent_predict(monkeypatch):
    model = clone(FOREST).fit(X, y)
    model._binner = StandardScaler().fit(X)
    assert_uses_parent_predict(model, monkeypatch)


@needs_categorical_trees
def test_unknown_encoder_option_raises_and_predict_falls_back(monkeypatch):
    model = clone(FOREST).set_params(categorical_features=[0]).fit(X, y)
    model._categorical_encoder.unknown_value = 0
    assert_uses_parent_predict(model, monkeypatch)
    assert_unsupported(model, "_preprocessor")


@pytest.mark.parametrize("model", MODELS)
def test_leaf_mismatch_with_apply_raises(monkeypatch, model):
    model, apply = clone(model).fit(X, y), DecisionTreeRegressor.apply
    monkeypatch.setattr(
        DecisionTreeRegressor, "apply", lambda tree, X, **options: apply(tree, -X, **options)
    )
    assert_unsupported(model, "apply gives node")


def test_missing_value_mismatch_with_apply_raises(monkeypatch):
    model, apply = DecisionTreeRegressor(random_state=0).fit(X, y), DecisionTreeRegressor.apply
    monkeypatch.setattr(
        DecisionTreeRegressor, "apply", lambda tree, X: apply(tree, np.nan_to_num(X))
    )
    assert_unsupported(model, "apply gives node")


@pytest.mark.parametrize(
    ("model", "library", "module", "constant_name"),
    [
        (
            ens.HistGradientBoostingRegressor(max_iter=2),
            sklearn,
            hist_gradient_boosting,
            "_NODE_FIELDS",
        ),
        (xgboost.XGBRegressor(n_estimators=2), xgboost, trees, "_TREE_FIELDS"),
        (xgboost.XGBRegressor(n_estimators=2), xgboost, trees, "_SPLIT_TYPES"),
        (
            lightgbm.LGBMRegressor(n_estimators=2, verbose=-1),
            lightgbm,
            model_text,
            "_TREE_FIELDS",
        ),
    ],
)
def test_unknown_booster_field_raises(monkeypatch, model, library, module, constant_name):
    unknown_field, *known_fields = getattr(module, constant_name)
    monkeypatch.setattr(module, constant_name, known_fields)
    message = f"{re.escape(library.__version__)}, the model has .* {unknown_field!r}"
    with pytest.raises(sm.UnsupportedModelError, match=message):
        sm.Smoother(clone(model).fit(X, y), X, y)


def test_unknown_lightgbm_decision_type_raises():
    booster = lightgbm.train({"verbose": -1}, lightgbm.Dataset(X, y), 1)
    model_text = re.sub(r"tree_sizes=.*\n", "", booster.model_to_string())
    edited_booster = lightgbm.Booster(
        model_str=model_text.replace("decision_type=2", "decision_type=18")
    )
    with pytest.raises(sm.UnsupportedModelError, match="decision_type 18"):
        sm.Smoother(edited_booster, X, y)


def test_user_attributes_and_apply_wrapper_are_accepted():
    class LabeledForest(ens.RandomForestRegressor):
        def apply(self, X):
            return dict(enumerate(super().apply(X).T))

    model = LabeledForest(3).fit(X, y)
    model.scaler_ = StandardScaler().fit(X)
    assert_allclose(sm.Smoother(model, X, y).matrix() @ y, model.predict(X))
