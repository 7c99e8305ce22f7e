"""Tests of scikit-learn's categorical splits against the models' `apply` and `predict`."""

import lzma
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble as ens
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.tree import BaseDecisionTree, DecisionTreeRegressor, ExtraTreeRegressor

import sklearn_smoother as sm
from sklearn_smoother.diagnostics import dissimilarity_curve, interpolation_zone_volume
from sklearn_smoother.ensemble import _forest_predict

import oracle
from cases import HAS_CATEGORICAL_TREES, record_thread_tasks
from model_parsers import get_library_version

if not HAS_CATEGORICAL_TREES:
    pytest.skip("categorical_features is new in scikit-learn 1.10", allow_module_level=True)

# scikit-learn's forests emit this warning when fitted on a DataFrame with categorical columns.
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

CATEGORICAL_PARAMS = {"categorical_features": [0, 2], "random_state": 0}
FOREST = sm.SmootherForestRegressor(8, max_features=0.6, **CATEGORICAL_PARAMS)
BAGGING_PARAMS = {
    "n_estimators": 6,
    "max_features": 0.8,
    "bootstrap_features": True,
    "random_state": 0,
}
MODELS = {
    "tree": DecisionTreeRegressor(**CATEGORICAL_PARAMS),
    "pruned tree": DecisionTreeRegressor(ccp_alpha=0.01, **CATEGORICAL_PARAMS),
    "extra tree": ExtraTreeRegressor(max_leaf_nodes=40, **CATEGORICAL_PARAMS),
    "forest": ens.RandomForestRegressor(8, min_samples_leaf=3, **CATEGORICAL_PARAMS),
    "extra trees": ens.ExtraTreesRegressor(8, bootstrap=True, **CATEGORICAL_PARAMS),
    "bagging": ens.BaggingRegressor(DecisionTreeRegressor(**CATEGORICAL_PARAMS), 6, random_state=0),
    "bagging with feature subsets": ens.BaggingRegressor(
        ExtraTreeRegressor(**CATEGORICAL_PARAMS), **BAGGING_PARAMS
    ),
    "drop-in": FOREST,
}


def make_data(category_count=7, missing_fraction=0.0, row_count=400, seed=0):
    """Columns 0 and 2 are categorical. Queries have unknown categories and missing values."""
    rng = np.random.default_rng(seed)
    codes = rng.permutation(np.arange(row_count + 150) % category_count)
    X = np.column_stack(
        [codes / 10, rng.normal(size=len(codes)), *rng.integers(4, size=(2, len(codes)))]
    )
    y = rng.normal(size=category_count)[codes] + X[:, 1] + X[:, 2] % 2
    X[rng.random(X.shape) < missing_fraction] = np.nan
    queries = X[row_count:]
    queries[:10, 0], queries[10:20, 2], queries[20:30, 0], queries[30:35] = -1, 9, 0.05, np.nan
    return X[:row_count], y[:row_count], queries


def make_frame(X, dtype="category"):
    frame = pd.DataFrame(X).add_prefix("x")
    return frame.assign(x0=frame["x0"].map("level {}".format, na_action="ignore").astype(dtype))


def assert_matches_oracle(model, X, y, queries):
    S = sm.get_smoother_matrix(model, queries, X_train=X, y_train=y, dense_output=True)
    assert_allclose(S, oracle.compute_smoother_matrix(model, queries, X, y), rtol=0, atol=1e-13)
    assert_allclose(S @ y, model.predict(queries), rtol=0, atol=1e-11)


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("category_count", [1, 7, 30, 31, 63, 255, 256])
@pytest.mark.parametrize("name", MODELS)
def test_matrix_matches_oracle(name, category_count, missing_fraction):
    X, y, queries = make_data(category_count, missing_fraction, seed=category_count)
    assert_matches_oracle(clone(MODELS[name]).fit(X, y), X, y, queries)


def test_hashed_splits_above_bitset_capacity():
    X, y, queries = make_data(3000, row_count=5000)
    assert_matches_oracle(clone(MODELS["extra trees"]).fit(X, y), X, y, queries)


def test_forest_with_bitset_and_hashed_trees():
    X, y, queries = make_data()
    model = clone(FOREST).set_params(bootstrap=False).fit(X, y)
    model.estimators_[::2] = ens.ExtraTreesRegressor(4, **CATEGORICAL_PARAMS).fit(X, y).estimators_
    assert {1, 2} <= {
        split_kind for tree in model.estimators_ for split_kind in tree.tree_.split_kind
    }
    assert_matches_oracle(model, X, y, queries[:3])
    assert_matches_oracle(model, X, y, queries)


def test_all_columns_categorical_and_one_all_missing():
    X, y, queries = make_data()
    X[:, 1] = np.nan
    model = clone(FOREST).set_params(categorical_features=[0, 1, 2, 3]).fit(X, y)
    assert_matches_oracle(model, X, y, queries)


def test_bagged_trees_with_different_categories(monkeypatch):
    # Without sample_weight, each tree is fitted on its sampled rows and encodes their categories.
    monkeypatch.setattr("sklearn.ensemble._bagging._consumes_sample_weight", lambda _: False)
    X, y, queries = make_data(200)
    model = clone(MODELS["bagging"]).fit(X, y)
    assert len({tree._categorical_counts[0] for tree in model.estimators_}) > 1
    assert_matches_oracle(model, X, y, queries)


CONTAINERS = {
    "category": make_frame,
    "reordered categories": lambda X: make_frame(X).assign(
        x0=lambda frame: frame.x0.cat.reorder_categories(frame.x0.cat.categories[::-1])
    ),
    "str": lambda X: make_frame(X, "str"),
    "object": lambda X: make_frame(X, object),
    "None": lambda X: make_frame(X, object).replace({"x0": {"level 0.1": None}}),
    "numeric category": lambda X: make_frame(X).astype({"x2": "category"}),
    "nullable": lambda X: make_frame(X).astype({"x2": "Int64", "x3": "Int64"}),
    "boolean": lambda X: make_frame(X).assign(x2=X[:, 2] > 1),
    "unnamed frame": pd.DataFrame,
    "object array": lambda X: make_frame(X).to_numpy(),
    "float32": lambda X: X.astype(np.float32),
    "fortran": np.asfortranarray,
    "large integers": lambda X: np.nan_to_num(10 * X).astype(np.int64) + np.array([2**60, 0, 0, 0]),
    "polars": lambda X: pl.from_pandas(make_frame(X).fillna({"x0": "level 0.0"})),
    "pyarrow": lambda X: pa.table(pd.DataFrame(X).add_prefix("x")),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_drop_in_matches_parent_on_any_container(container):
    X, y, queries = make_data(missing_fraction=0.05)
    X, queries = map(CONTAINERS[container], (X, queries))
    model = clone(FOREST).fit(X, y)
    expected = model.to_sklearn().predict(queries)
    assert_array_equal(model.predict(queries), expected)
    for smoother in (model.smoother_, pickle.loads(pickle.dumps(model)).smoother_):
        assert_allclose(smoother.matrix(queries) @ y, expected, rtol=0, atol=1e-11)


def test_category_lookup_matches_parent_for_each_query_dtype():
    X, y, queries = make_data()
    model = clone(FOREST).fit(X, y)
    for converted_queries in (queries.tolist(), queries.astype(np.float32), queries.astype(object)):
        assert_array_equal(
            model.predict(converted_queries), model.to_sklearn().predict(converted_queries)
        )


def test_bagging_on_string_categories():
    X, y, queries = make_data()
    X, queries = make_frame(X), make_frame(queries[35:])
    assert_matches_oracle(clone(MODELS["bagging"]).fit(X, y), X, y, queries)


@pytest.mark.parametrize("convert_input", [np.asarray, make_frame])
@pytest.mark.parametrize("is_packed", [False, True])
def test_drop_in_predict_uses_native_kernels(monkeypatch, is_packed, convert_input):
    X, y, queries = make_data(40, 0.05)
    X, queries = convert_input(X), convert_input(queries)
    classifier = sm.SmootherForestClassifier(8, **CATEGORICAL_PARAMS).fit(X, y > 1)
    regressor = clone(FOREST).fit(X, y)
    regressor.estimators_[::2] = (
        ens.ExtraTreesRegressor(4, **CATEGORICAL_PARAMS).fit(X, y).estimators_
    )
    expected_values = regressor.to_sklearn().predict(queries)
    expected_probabilities = classifier.to_sklearn().predict_proba(queries)
    monkeypatch.setattr(_forest_predict, "UNPACKED_TRAVERSAL_COST_NS", 1e6 if is_packed else 1)
    monkeypatch.delattr(
        _forest_predict, "_sum_unpacked_trees" if is_packed else "_sum_packed_trees"
    )
    monkeypatch.delattr(ColumnTransformer, "transform")
    assert_array_equal(regressor.predict(queries), expected_values)
    assert_array_equal(classifier.predict_proba(queries), expected_probabilities)


@pytest.mark.parametrize(
    ("corrupt_queries", "error_class", "message"),
    [
        (sparse.csr_array, NotImplementedError, "sparse"),
        (lambda X: X[:, :3], ValueError, "3 features"),
        (lambda X: X[:0], ValueError, "0 sample"),
        (lambda X: X + np.array([np.inf, 0, 0, 0]), ValueError, "infinity"),
        (lambda X: X + np.array([0, 1e300, 0, 0]), ValueError, "infinity"),
    ],
)
def test_invalid_queries_raise_as_in_parent(corrupt_queries, error_class, message):
    X, y, queries = make_data()
    model = clone(FOREST).fit(X, y)
    for method in (model.predict, model.smoother_.matrix):
        with pytest.raises(error_class, match=message):
            method(corrupt_queries(queries))


def test_reordered_columns_raise():
    X, y, _ = make_data()
    model = clone(FOREST).fit(frame := make_frame(X), y)
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(frame.iloc[:, ::-1])


def test_swapped_categories_raise_mismatch():
    X, y, _ = make_data()
    model = clone(MODELS["forest"]).fit(X, y)
    with pytest.raises(sm.TrainingDataMismatchError):
        sm.Smoother(model, np.column_stack([np.round(0.6 - X[:, 0], 1), X[:, 1:]]), y)


def test_edited_bitset_changes_predict_and_invalidates_smoother():
    X, y, queries = make_data()
    model = clone(FOREST).fit(X, y)
    previous_predictions, _ = model.predict(queries), model.smoother_
    tree = model.estimators_[3].tree_
    tree._left_cat_bitset[np.argmax(tree.split_kind == 1)] ^= np.uint32(0xFF)
    assert_array_equal(model.predict(queries), model.to_sklearn().predict(queries))
    assert not np.array_equal(model.predict(queries), previous_predictions)
    with pytest.raises(sm.TrainingDataMismatchError):
        _ = model.smoother_


def test_tree_with_separate_encoder_is_unsupported():
    X, y, queries = make_data()
    model = sm.SmootherForestRegressor(3, bootstrap=False).fit(X, y)
    model.estimators_[1] = clone(MODELS["tree"]).fit(X, y)
    assert_array_equal(model.predict(queries), model.to_sklearn().predict(queries))
    with pytest.raises(sm.UnsupportedModelError, match="1 of its 3 trees"):
        _ = model.smoother_


def test_large_forest_with_multiple_threads(monkeypatch):
    X, y, queries = make_data(100, 0.02, row_count=20_000)
    model = clone(FOREST).set_params(n_jobs=2).fit(X, y * 1e5)
    submitted_tasks = record_thread_tasks(monkeypatch)
    assert_allclose(
        model.smoother_.operator(X) @ (y * 1e5), model.to_sklearn().predict(X), atol=1e-6
    )
    assert model.predict_interval(queries).shape == (len(queries), 2)
    assert submitted_tasks


def test_zone_volume_raises_for_categorical_features():
    X, y, _ = make_data()
    with pytest.raises(sm.UnsupportedModelError, match="categorical_features"):
        interpolation_zone_volume(clone(FOREST).fit(X, y))


@pytest.mark.skipif(
    get_library_version("sklearn") != (1, 10), reason="written on scikit-learn 1.10"
)
def test_format_2_pickle_with_rounded_categories():
    path = Path(__file__).parents[1] / "pickles" / "rounded-categories-format-2-sklearn-1.10.xz"
    model, X, y = pickle.loads(lzma.decompress(path.read_bytes()))
    for smoother in (model.smoother_, pickle.loads(pickle.dumps(model)).smoother_):
        assert_allclose(smoother.matrix() @ y, model.to_sklearn().predict(X), rtol=0, atol=1e-13)


@pytest.mark.parametrize("is_new_version", [False, True])
def test_overridden_category_encoding_is_used(monkeypatch, is_new_version):
    original_preprocess = BaseDecisionTree._preprocess_X

    def encode_unknown_as_zero(model, X, *, reset):
        return np.nan_to_num(original_preprocess(model, X, reset=reset))

    if is_new_version:
        encode_unknown_as_zero.__module__ = original_preprocess.__module__
        monkeypatch.setattr("sklearn.__version__", "9.0.0")
    monkeypatch.setattr(BaseDecisionTree, "_preprocess_X", encode_unknown_as_zero)
    X, y, queries = make_data()
    model = clone(FOREST).fit(X, y)
    assert_array_equal(model.predict(queries), model.to_sklearn().predict(queries))
    assert_matches_oracle(model, X, y, queries)


def test_nullable_queries_of_large_integer_categories():
    X, y, _ = make_data()
    frame = make_frame(X).assign(x2=X[:, 2].astype(np.int64) + 2**60)
    model, queries = clone(FOREST).fit(frame, y), frame.astype({"x2": "Int64"})
    assert_array_equal(model.predict(queries), model.to_sklearn().predict(queries))


def test_string_column_of_only_missing_values():
    X, y, _ = make_data()
    frame = make_frame(X).assign(x0=pd.array([pd.NA] * len(X), dtype="string"))
    assert_matches_oracle(clone(FOREST).fit(frame, y), frame, y, frame)


def test_dissimilarity_curve_does_not_perturb_categories():
    X, y, _ = make_data()
    model = clone(FOREST).set_params(bootstrap=False)
    curve = dissimilarity_curve(model, X, y, [1e-6], n_repeats=1, random_state=0)
    assert curve.label_error.value < 1e-3 * y.var()
