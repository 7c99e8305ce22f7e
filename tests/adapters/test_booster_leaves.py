"""Compare the leaves of categorical, sparse and missing input with each library's prediction."""

import json
from copy import copy
from unittest import mock

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost as xgb
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingRegressor

from sklearn_smoother import Smoother, UnsupportedModelError
from sklearn_smoother._adapters import lightgbm as lightgbm_adapter
from sklearn_smoother._adapters import xgboost as xgboost_adapter
from sklearn_smoother._adapters.sklearn import hist_gradient_boosting
from sklearn_smoother._adapters.versions import parse_version
from sklearn_smoother._core.predictors import booster as booster_module
from sklearn_smoother._core.predictors import categories, packed
from sklearn_smoother._native import binned_traversal, category_tables
from sklearn_smoother._utils.parallel import ExecutionContext

XGBOOST_VERSION = parse_version(xgb.__version__)
requires_recoding = pytest.mark.skipif(XGBOOST_VERSION < (3, 1), reason="no category names")
# Negative, fractional, unseen and huge values, and both sides of LightGBM's zero tolerance.
SPECIAL_VALUES = [
    np.nan,
    -0.0,
    0,
    -1e-40,
    1e-36,
    2e-35,
    -0.5,
    -1,
    -1.5,
    0.5,
    1.99,
    31,
    32,
    255,
    256,
]
SPECIAL_VALUES += [4000, 2**24, 2**24 + 2, 2**31, 2**32, 2**32 + 1, -(2**32), 1e30, -1e30]


@pytest.fixture(params=["packed", "binned"])
def traversal_kernel(request, monkeypatch):
    """Select one kernel through the cost model, and check that the test used that kernel."""
    calls, predict_leaves = [], binned_traversal.predict_leaves
    is_binned = request.param == "binned"
    monkeypatch.setattr(packed, "SMALL_TREE_TRAVERSAL_COST_NS", 1e9 if is_binned else 1e-9)
    monkeypatch.setattr(
        binned_traversal, "predict_leaves", lambda *args: calls.append(predict_leaves(*args))
    )
    yield
    assert bool(calls) == is_binned


def make_category_data(rng, category_counts, n_rows=1500, missing_fraction=0.05):
    """Return one numeric column, then one column of codes per category count, and the labels."""
    codes = rng.integers(category_counts, size=(n_rows, len(category_counts)))
    X = np.c_[rng.normal(size=n_rows).round(1), codes]
    y = X[:, 0] + rng.normal(size=n_rows)
    for column, category_count in zip(codes.T, category_counts, strict=True):
        y += rng.normal(size=category_count)[column]
    X[rng.random(X.shape) < missing_fraction] = np.nan
    return X, y


def make_queries(rng, X):
    """Shuffle each column of `X`, and replace a quarter of the values with SPECIAL_VALUES."""
    X = rng.permuted(X, axis=0)[:700]
    return np.where(rng.random(X.shape) < 0.25, rng.choice(SPECIAL_VALUES, X.shape), X)


def predict_local_leaves(input_validator, leaf_predictor, X):
    """Return the leaf index within each tree, of shape (n_rows, n_trees)."""
    X_validated, context = input_validator(X), ExecutionContext()
    leaves = leaf_predictor.predict_leaves(X_validated, context)
    assert_array_equal(
        leaf_predictor.predict_leaves(X_validated[:1], context, slice(1, 3)), leaves[1:3, :1]
    )
    return leaves.T - leaf_predictor.leaf_starts[:-1]


def assert_lightgbm_leaves(booster, X):
    actual = predict_local_leaves(*lightgbm_adapter.build_leaf_predictor(booster), X)
    assert_array_equal(actual, booster.predict(X, pred_leaf=True))


def assert_xgboost_leaves(model, X, X_library=None):
    """Compare with XGBoost's leaves for `X_library`, which defaults to `X`."""
    booster = model.get_booster()
    actual = predict_local_leaves(*xgboost_adapter.build_leaf_predictor(model, []), X)
    dmatrix = xgb.DMatrix(
        X if X_library is None else X_library, missing=model.missing, enable_categorical=True
    )
    node_indices = booster.predict(dmatrix, pred_leaf=True, validate_features=False).astype(int)
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    for tree, leaves, expected in zip(trees, actual.T, node_indices.T, strict=True):
        assert_array_equal(np.flatnonzero(np.less(tree["left_children"], 0))[leaves], expected)


def fit_lightgbm(X, y, n_rounds=8, init_model=None, categorical_feature="auto", **params):
    defaults = {"verbose": -1, "min_data_in_leaf": 2, "min_data_per_group": 2, "cat_smooth": 1}
    dataset = lgb.Dataset(X, y, categorical_feature=categorical_feature)
    return lgb.train(defaults | params, dataset, n_rounds, init_model=init_model)


def fit_xgboost(X, y, **params):
    defaults = {"n_estimators": 6, "max_depth": 5, "n_jobs": 1, "max_cat_to_onehot": 4}
    return xgb.XGBRegressor(enable_categorical=True, **defaults | params).fit(X, y)


@pytest.mark.parametrize("seed", range(12))
def test_lightgbm_leaves_match_library(traversal_kernel, seed):
    rng = np.random.default_rng(seed)
    X, y = make_category_data(rng, [3, 33, 200], missing_fraction=0.05 * (seed % 2))
    X[:, 3] *= rng.choice([1, 7, 501])
    booster = fit_lightgbm(
        X,
        y,
        categorical_feature=[1, 2, 3],
        num_leaves=int(rng.choice([2, 31, 200])),
        max_cat_to_onehot=int(rng.choice([1, 4, 500])),
        zero_as_missing=seed % 3 == 1,
        use_missing=seed % 3 != 2,
    )
    assert "cat_threshold=" in booster.model_to_string()
    X_query = make_queries(rng, X)
    X_query[:2] = np.c_[[np.inf, -np.inf]]
    for query in (X, X_query, X_query.astype(np.float32), sparse.csr_matrix(X_query)):
        assert_lightgbm_leaves(booster, query)


@pytest.mark.parametrize("seed", range(12))
def test_xgboost_leaves_match_library(traversal_kernel, seed):
    rng = np.random.default_rng(seed)
    X, y = make_category_data(rng, [3, 33, 300], missing_fraction=0.05 * (seed % 2))
    model = fit_xgboost(
        X,
        y,
        feature_types=["q", "c", "c", "c"],
        max_depth=int(rng.choice([2, 5, 8])),
        max_cat_to_onehot=int(rng.choice([1, 4, 500])),
        tree_method="approx" if seed % 4 == 3 else "hist",
        missing=2 if seed in (2, 4) else np.nan,
    )
    assert b'"categories":[]' not in model.get_booster()[:1].save_raw("json")
    X_query = make_queries(rng, X)
    for query in (X, X_query, np.asfortranarray(X_query), sparse.csr_matrix(X_query)):
        assert_xgboost_leaves(model, query)


@pytest.mark.parametrize("container", ["array", "numbers", "strings", "objects", "polars"])
@pytest.mark.parametrize("seed", range(3))
def test_hist_gradient_boosting_leaves_match_library(traversal_kernel, seed, container):
    rng = np.random.default_rng(seed)
    X, y = make_category_data(rng, [3, 33, 255], missing_fraction=0.05 * (seed % 2))

    def convert_rows(X):
        if container == "array":
            return X
        frame = pd.DataFrame(X, columns=list("abcd"))
        if container == "polars":
            return pl.from_pandas(frame)
        for name in "bcd":
            column = frame[name] if container == "numbers" else (frame[name] + 0).map(str, "ignore")
            dtype = pd.CategoricalDtype(rng.permutation(column.dropna().unique()))
            frame[name] = column.astype(object if container == "objects" else dtype)
        return frame

    model = HistGradientBoostingRegressor(
        max_iter=5,
        max_leaf_nodes=[4, 31, 120][seed],
        min_samples_leaf=2,
        categorical_features=[1, 2, 3],
    ).fit(convert_rows(X), y)
    X_query = make_queries(rng, X)
    X_query[0, 0] = np.inf
    X_query = convert_rows(X_query)
    input_validator, leaf_predictor = hist_gradient_boosting.build_leaf_predictor(model)
    with mock.patch.object(
        model._preprocessor, "transform", wraps=model._preprocessor.transform
    ) as transform:
        actual = predict_local_leaves(input_validator, leaf_predictor, X_query)
    assert transform.called == (container in ("objects", "polars"))
    X_encoded = model._preprocess_X(X_query, reset=False)
    known_categories = model._bin_mapper.make_known_categories_bitsets()
    assert any(tree.nodes["is_categorical"].any() for (tree,) in model._predictors)
    for (tree,), leaves in zip(model._predictors, actual.T, strict=True):
        index_tree = copy(tree)
        index_tree.nodes = tree.nodes.copy()
        index_tree.nodes["value"] = np.cumsum(tree.nodes["is_leaf"]) - 1.0
        assert_array_equal(leaves, index_tree.predict(X_encoded, *known_categories, 1))


def test_only_categorical_splits(traversal_kernel):
    rng = np.random.default_rng(0)
    X, y = make_category_data(rng, [40])
    assert_lightgbm_leaves(fit_lightgbm(X[:, 1:], y, categorical_feature=[0]), X[:, 1:])


def test_feature_with_numeric_and_categorical_splits(traversal_kernel):
    rng = np.random.default_rng(0)
    X, y = make_category_data(rng, [5, 40])
    numeric_booster = fit_lightgbm(X, y, 3, zero_as_missing=True)
    booster = fit_lightgbm(X, y, 3, numeric_booster, categorical_feature=[1, 2])
    assert_lightgbm_leaves(booster, make_queries(rng, X))


def test_large_trees_with_thousands_of_categories():
    rng = np.random.default_rng(0)
    X, y = make_category_data(rng, [3000, 12], n_rows=20_000)
    booster = fit_lightgbm(X, y, 4, categorical_feature=[1, 2], num_leaves=600)
    assert booster.predict(X, pred_leaf=True).max() > 256
    model = fit_xgboost(
        X, y, n_estimators=4, max_depth=11, max_cat_to_onehot=4, feature_types=["q", "c", "c"]
    )
    for query in (X, make_queries(rng, X)):
        assert_lightgbm_leaves(booster, query)
        assert_xgboost_leaves(model, query)


def test_wide_rows_in_several_blocks(monkeypatch):
    monkeypatch.setattr(booster_module, "_BLOCK_BYTES", 1)
    rng = np.random.default_rng(0)
    X = sparse.csr_matrix(sparse.random_array((900, 400), density=0.05, rng=rng))
    y = X @ rng.normal(size=400)
    booster, model = fit_lightgbm(X, y), fit_xgboost(X, y)
    X.data[::7], X.data[::11] = 0, np.nan
    for query in (X, X.toarray()):
        assert_lightgbm_leaves(booster, query)
        assert_xgboost_leaves(model, query)


@pytest.mark.parametrize("fit_model", [fit_lightgbm, fit_xgboost])
def test_sparse_column_index_out_of_range_raises(fit_model):
    X, y = make_category_data(np.random.default_rng(0), [3], n_rows=100)
    with pytest.raises(ValueError, match="must be < 2"):
        Smoother(fit_model(X, y), X, y).matrix(sparse.csr_matrix(([1.0], [7], [0, 1]), (1, 2)))


def test_table_size_is_independent_of_category_magnitude(monkeypatch):
    X, y = make_category_data(np.random.default_rng(0), [20])
    X[:, 1] *= 50_000
    booster = fit_lightgbm(X, y, 2, categorical_feature=[1])
    monkeypatch.setattr(categories, "_MAX_BITSET_WORDS", 100)
    assert_lightgbm_leaves(booster, X)
    monkeypatch.setattr(categories, "_MAX_BITSET_WORDS", 10)
    with pytest.raises(UnsupportedModelError, match=r"in one tree, but the limit is 320"):
        Smoother(booster, X, y)


@pytest.mark.parametrize("n_threads", [1, 3])
def test_model_above_table_limit_uses_tree_groups(traversal_kernel, monkeypatch, n_threads):
    monkeypatch.setattr(categories, "_MAX_BITSET_WORDS", 180)
    rng = np.random.default_rng(0)
    X, y = make_category_data(rng, [3, 70])
    # The first trees have no categorical split.
    numeric_booster = fit_lightgbm(X, y, 7, zero_as_missing=True)
    booster = fit_lightgbm(X, y, 6, numeric_booster, categorical_feature=[1, 2])
    model = fit_xgboost(X, y, n_estimators=13, max_cat_to_onehot=99, feature_types=["q", "c", "c"])
    X_query = make_queries(rng, X).astype(np.float32)
    for query in (X, X_query, sparse.csr_matrix(X_query)):
        assert_lightgbm_leaves(booster, query)
        assert_xgboost_leaves(model, query)
    for _, leaf_predictor in (
        lightgbm_adapter.build_leaf_predictor(booster),
        xgboost_adapter.build_leaf_predictor(model, []),
    ):
        assert len(leaf_predictor._groups) > 1
        expected = leaf_predictor.predict_leaves(X_query, ExecutionContext())
        monkeypatch.setattr(booster_module, "SMALL_TREE_TRAVERSAL_COST_NS", 1e9)
        with ExecutionContext(n_threads) as context:
            for tree_slice in (slice(None), slice(2, 11), slice(12, 20), slice(4, 4)):
                actual = leaf_predictor.predict_leaves(X_query, context, tree_slice)
                assert_array_equal(actual, expected[tree_slice])


def test_memory_is_linear_in_one_hot_splits():
    """Stump i separates category i, so that a single table would take 50 MB."""
    indices = np.arange(n_trees := 20_000)
    ones = np.ones(n_trees, dtype=np.int64)
    words, word_offsets, word_counts = category_tables.pack_category_lists(
        indices.astype(np.int32), indices, ones
    )
    assert len(words) == n_trees
    splits = booster_module.BoosterSplits(
        ~np.arange(2 * n_trees).reshape(-1, 2),
        0 * ones,
        np.zeros(n_trees),
        ones,
        categories.CategoricalSplits(indices, words, indices, word_counts, word_offsets, False),
    )
    leaf_predictor = booster_module.BoosterLeafPredictor(
        splits, 2 * np.arange(n_trees + 1), np.float32
    )
    tables = [group._packed_predictor.categories.bitsets for group in leaf_predictor._groups]
    assert sum(table.nbytes for table in tables) < 256 * n_trees
    X = np.array([[0], [31], [32], [12_345], [19_999], [20_000]], dtype=np.float32)
    assert_array_equal(
        leaf_predictor.predict_leaves(X, ExecutionContext()),
        2 * indices[:, None] + (indices[:, None] == X.T),
    )


@pytest.mark.parametrize("zero_as_missing", [False, True])
def test_lightgbm_values_at_zero_tolerance(zero_as_missing):
    X = np.c_[np.tile([-1.0, 0, 1], 20)]
    booster = fit_lightgbm(X, X[:, 0], zero_as_missing=zero_as_missing)
    values = np.array([-1, 1]) * float(np.float32(1e-35))
    X_query = np.r_[values, np.nextafter(values, -1), np.nextafter(values, 1)][:, None]
    for query in (X_query, sparse.csr_matrix(X_query)):
        assert_lightgbm_leaves(booster, query)


CATEGORY_NAMES = {
    "ascii": pd.Index([f"name {index}" for index in range(12)]),
    "int64": pd.Index(np.arange(12) * 10**11 - 5),
    "uint16": pd.Index(np.arange(12, dtype=np.uint16) * 5000),
    "unicode": pd.Index([f"{index}é日{index}" for index in range(12)]),
}


def make_categorical_frame(names):
    X, y = make_category_data(np.random.default_rng(0), [len(names)], n_rows=400)
    codes = np.nan_to_num(X[:, 1], nan=-1).astype(int)
    return pd.DataFrame({"size": X[:, 0], "kind": pd.Categorical.from_codes(codes, names)}), y


@pytest.mark.skipif(XGBOOST_VERSION < (2, 1), reason="reads no categories under NumPy 2")
@pytest.mark.parametrize("missing", [np.nan, 1])
@pytest.mark.parametrize("name_type", CATEGORY_NAMES)
def test_xgboost_reordered_and_subset_categories_match_library(name_type, missing):
    names = CATEGORY_NAMES[name_type]
    if name_type == "uint16" and (3, 1) <= XGBOOST_VERSION < (3, 4):
        pytest.skip("XGBoost 3.1 to 3.3 cannot save unsigned categories")
    frame, y = make_categorical_frame(names)
    model = fit_xgboost(frame, y, missing=missing)
    assert_xgboost_leaves(model, frame)
    if name_type == "unicode" and (3, 1) <= XGBOOST_VERSION < (3, 4):
        return  # These versions can store truncated names, which match only in the order of fit.
    for query_names in (names[::-1].copy(deep=True), names[[7, 2, 9]]):
        assert_xgboost_leaves(model, frame.assign(kind=frame.kind.cat.set_categories(query_names)))


@requires_recoding
@pytest.mark.parametrize("fit_on_polars", [False, True])
def test_xgboost_polars_categories_match_library(fit_on_polars):
    names = CATEGORY_NAMES["ascii"]
    frame, y = make_categorical_frame(names)
    polars_frame = pl.from_pandas(frame).cast({"kind": pl.String})
    enum_frame = polars_frame.cast({"kind": pl.Enum(list(names))})
    model = fit_xgboost(enum_frame if fit_on_polars else frame, y)
    for query_names in (names, names[::-1].copy(deep=True), names[[7, 2, 9]]):
        query = polars_frame.cast({"kind": pl.Enum(list(query_names))}, strict=False)
        assert_xgboost_leaves(model, query)
    assert_xgboost_leaves(model, polars_frame.cast({"kind": pl.Categorical}), frame)
    assert_xgboost_leaves(
        model, pl.from_pandas(frame).to_arrow().cast(enum_frame.to_arrow().schema), frame
    )


@requires_recoding
def test_xgboost_invalid_categorical_input_raises():
    frame, y = make_categorical_frame(CATEGORY_NAMES["ascii"])
    smoother = Smoother(fit_xgboost(frame, y), frame, y)
    invalid_queries = {
        "'kind' of X has the category 'new'": frame.assign(
            kind=frame.kind.cat.add_categories("new")
        ),
        "'size' of X is categorical, but was numeric": frame.astype({"size": "category"}),
        "column 'size' has dtype": frame.astype({"size": str}),
        r"\['kind'\] of X were categorical": pl.DataFrame({"size": [1.0], "kind": [2]}),
    }
    for message, query in invalid_queries.items():
        with pytest.raises(ValueError, match=message):
            smoother.matrix(query)


@requires_recoding
def test_xgboost_model_without_category_names_uses_codes():
    names = CATEGORY_NAMES["ascii"]
    frame, y = make_categorical_frame(names)
    X = np.c_[frame["size"], frame.kind.cat.codes.replace(-1, np.nan)]
    model = fit_xgboost(X, y, feature_types=["q", "c"])
    assert_xgboost_leaves(model, frame.assign(kind=frame.kind.cat.set_categories(names[::-1])))
    with pytest.raises(ValueError, match="Use a Polars Enum"):
        Smoother(model, X, y).matrix(pl.from_pandas(frame))


@pytest.mark.skipif(parse_version(lgb.__version__) < (4, 4), reason="no DataFrames under NumPy 2")
@pytest.mark.parametrize("name_type", CATEGORY_NAMES)
def test_lightgbm_reordered_subset_and_unseen_categories_match_library(name_type):
    names = CATEGORY_NAMES[name_type]
    frame, y = make_categorical_frame(names)
    booster = fit_lightgbm(frame.assign(kind=frame.kind.cat.set_categories(names[2:])), y)
    for query_names in (names, names[::-1], names[[7, 0, 9]]):
        query = frame.assign(kind=frame.kind.cat.set_categories(query_names))
        assert_lightgbm_leaves(booster, query)


@pytest.mark.skipif(parse_version(lgb.__version__) < (4, 4), reason="no DataFrames under NumPy 2")
@pytest.mark.parametrize("fitted_names", [[False, True], [0, 1]])
def test_lightgbm_boolean_categories_match_equal_numbers(fitted_names):
    frame, y = make_categorical_frame(pd.Index(fitted_names))
    booster = fit_lightgbm(frame, y + 5 * frame.kind.cat.codes)
    for query_names in ([False, True], [0, 1], [0.0, 1.0], [1, 0], [True]):
        codes = frame.kind.cat.codes.clip(upper=len(query_names) - 1)
        query = frame.assign(kind=pd.Categorical.from_codes(codes, query_names))
        assert_lightgbm_leaves(booster, query)
