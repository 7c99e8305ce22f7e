"""Tests that pickles contain only the data listed in docs/scaling.md, by searching their bytes."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_array_equal
from sklearn import ensemble
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from xgboost import XGBRegressor

import sklearn_smoother as sm

from optional_catboost import catboost, requires_catboost


def make_customers(row_count, seed):
    rng = np.random.default_rng(seed)
    index = [f"MARKER-index-{row}" for row in range(row_count)]
    X = pd.DataFrame(rng.normal(size=(row_count, 2)), index, ["a", "b"])
    X["shop"] = pd.Categorical(rng.choice(list("pqr"), row_count), [*"pqr", "UNUSED-category"])
    X["name"] = [f"MARKER-name-{row}" for row in range(row_count)]
    X.attrs["source"] = "MARKER-attrs"
    return X, 5 + X["a"] + X["shop"].cat.codes + 0.3 * rng.normal(size=row_count)


(X, Y), (X_HELD_OUT, Y_HELD_OUT) = make_customers(120, 0), make_customers(60, 1)
FOREST = ensemble.RandomForestRegressor(20, min_samples_leaf=3, random_state=0)
HISTOGRAM_BOOSTER = ensemble.HistGradientBoostingRegressor(max_iter=5)
LIGHTGBM = LGBMRegressor(n_estimators=5, n_jobs=1, verbose=-1)


def select_columns(estimator, columns=("a", "b")):
    selector = make_column_transformer(("passthrough", list(columns)))
    return make_pipeline(selector.set_output(transform="pandas"), estimator)


def transform_target(estimator):
    return TransformedTargetRegressor(estimator, func=np.log, inverse_func=np.exp)


def encode_shop(estimator):
    encoder = make_column_transformer((TargetEncoder(), ["shop"]), ("passthrough", ["a"]))
    return make_pipeline(encoder, estimator)


def count_values(payload, values):
    """Count the numbers whose float64 bytes occur in `payload`."""
    return sum(value.tobytes() in payload for value in np.ravel(values))


def pickle_intervals(model, X=X, y=Y, output=None):
    """Return pickled intervals, after asserting that two round trips preserve their bounds."""
    intervals = sm.Smoother(model, X, y).calibrate(X_HELD_OUT, Y_HELD_OUT, output=output)
    payload, expected = pickle.dumps(intervals), intervals.predict_interval(X_HELD_OUT)
    loaded_intervals = pickle.loads(payload)
    for intervals_copy in (loaded_intervals, pickle.loads(pickle.dumps(loaded_intervals))):
        assert_array_equal(intervals_copy.predict_interval(X_HELD_OUT), expected)
    assert b"MARKER" not in payload
    assert not count_values(payload, X_HELD_OUT[["a", "b"]])
    return payload


MODELS = {
    "forest": select_columns(FOREST),
    "drop_in": select_columns(sm.SmootherForestRegressor(5, random_state=0)),
    "neighbors": select_columns(KNeighborsRegressor()),
    "median_forest": select_columns(sm.MedianForestRegressor(5, random_state=0)),
    "wrapper": sm.SmootherRegressor(transform_target(select_columns(FOREST))),
    "kernel": sm.KernelForestRegressor(select_columns(FOREST)),
    "voting": ensemble.VotingRegressor(
        [
            ("forest", select_columns(FOREST)),
            ("booster", select_columns(HISTOGRAM_BOOSTER, ["a", "shop"])),
        ]
    ),
    "target_encoder": encode_shop(sm.SmootherForestRegressor(5, random_state=0)),
    "out_of_bag_search": select_columns(sm.OutOfBagSearch(FOREST, {"max_depth": [2, 3]})),
    "grid_search": GridSearchCV(
        select_columns(FOREST), {"randomforestregressor__max_depth": [2, 3]}, cv=2
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_intervals_omit_dropped_columns_row_labels_and_search_results(name):
    payload = pickle_intervals(clone(MODELS[name]).fit(X, Y))
    assert b"cv_results_" not in payload
    assert b"UNUSED" not in payload


@pytest.mark.parametrize("is_frozen", [False, True], ids=["fitted", "frozen"])
@pytest.mark.parametrize(
    "make_wrapper",
    [
        lambda inner: ensemble.VotingRegressor([("a", inner), ("b", select_columns(FOREST))]),
        TransformedTargetRegressor,
        sm.KernelForestRegressor,
    ],
    ids=["voting", "transformed_target", "kernel"],
)
def test_intervals_omit_data_of_fitted_constructor_parameter(make_wrapper, is_frozen):
    inner_model = sm.SmootherRegressor(select_columns(FOREST)).fit(X, Y)
    model = make_wrapper(FrozenEstimator(inner_model) if is_frozen else inner_model).fit(X, Y)
    assert b"UNUSED" not in pickle_intervals(model)
    assert b"MARKER" in pickle.dumps(inner_model)


@pytest.mark.parametrize("last_step", [HISTOGRAM_BOOSTER, FOREST], ids=["booster", "forest"])
@pytest.mark.parametrize(
    "selector",
    [
        SelectFromModel(sm.SmootherForestRegressor(5, random_state=0)),
        RFE(sm.SmootherForestRegressor(5, min_samples_leaf=3, random_state=0)),
        RFE(sm.SmootherRegressor(FOREST), importance_getter="estimator_.feature_importances_"),
    ],
    ids=["select_from_model", "drop_in", "wrapper"],
)
def test_intervals_omit_training_data_of_preceding_step(selector, last_step):
    model = clone(select_columns(make_pipeline(selector, last_step))).fit(X, Y)
    payload = pickle_intervals(model)
    assert not count_values(payload, X["b"])
    assert last_step is FOREST or count_values(payload, Y) <= 2
    assert last_step is FOREST or count_values(payload, X["a"]) < 10
    assert model[-1][0].estimator_.smoother_.matrix().shape == (120, 120)


def test_intervals_omit_rows_dropped_by_sampler():
    imblearn = pytest.importorskip("imblearn")
    sampler = imblearn.FunctionSampler(func=drop_first_rows, validate=False)
    model = imblearn.pipeline.make_pipeline(sampler, *select_columns(clone(FOREST))).fit(X, Y)
    assert not count_values(pickle_intervals(model), X["a"][:20])


def drop_first_rows(features, y):
    return features[20:], y[20:]


BOOSTERS = {
    "gradient_boosting": select_columns(ensemble.GradientBoostingRegressor(n_estimators=5)),
    "drop_in": select_columns(sm.SmootherGradientBoostingRegressor(n_estimators=5)),
    "histogram": transform_target(select_columns(HISTOGRAM_BOOSTER, ["a", "shop"])),
    "lightgbm": select_columns(clone(LIGHTGBM).set_params(objective="poisson"), ["a", "shop"]),
    "xgboost": select_columns(XGBRegressor(n_estimators=5, enable_categorical=True), ["a", "shop"]),
    "target_encoder": encode_shop(sm.SmootherRegressor(transform_target(LIGHTGBM))),
}


@pytest.mark.parametrize("name", BOOSTERS)
def test_booster_intervals_omit_training_rows(name):
    model = clone(BOOSTERS[name]).fit(X, Y)
    assert count_values(pickle.dumps(sm.Smoother(model, X, Y)), X["a"]) == len(X)
    payload = pickle_intervals(model)
    # Bin thresholds may equal a feature value, and the intervals store Y.min() and Y.max().
    assert count_values(payload, X["a"]) < 10
    assert count_values(payload, Y) <= 2


@requires_catboost
def test_catboost_intervals_omit_training_rows():
    options = {"thread_count": 1, "verbose": 0, "allow_writing_files": False}
    booster = catboost.CatBoostRegressor(5, cat_features=[1], one_hot_max_size=1, **options)
    payload = pickle_intervals(select_columns(booster, ["a", "shop"]).fit(X, Y))
    assert not count_values(payload, X["a"])


def test_single_output_intervals_omit_other_outputs_and_accept_dask_queries():
    inner_model, outputs = MultiOutputRegressor(select_columns(LIGHTGBM)), np.c_[-Y, Y]
    model = TransformedTargetRegressor(inner_model, transformer=StandardScaler()).fit(X, outputs)
    payload = pickle_intervals(model, y=outputs, output=1)
    assert not count_values(payload, -Y)
    loaded_intervals, queries = pickle.loads(payload), X.reset_index(drop=True)
    dask_bounds = loaded_intervals.predict_interval(dd.from_pandas(queries, npartitions=2))
    assert_array_equal(dask_bounds.compute(), loaded_intervals.predict_interval(queries))


@pytest.mark.parametrize(
    "name", ["histogram", "lightgbm", "xgboost", pytest.param("catboost", marks=requires_catboost)]
)
@pytest.mark.filterwarnings("ignore:The argument .eval_set. is deprecated")
def test_pickles_omit_validation_rows(name):
    features, X_validation = X[["a", "b"]].to_numpy(), X_HELD_OUT[["a", "b"]].to_numpy()
    y, y_validation = Y.to_numpy(), Y_HELD_OUT.to_numpy()
    booster, fit_params = LIGHTGBM, {"eval_set": [(X_validation, y_validation)]}
    if name == "histogram":
        booster = clone(HISTOGRAM_BOOSTER).set_params(early_stopping=True)
        fit_params = {"X_val": X_validation, "y_val": y_validation}
    elif name == "xgboost":
        booster = XGBRegressor(n_estimators=5, n_jobs=1)
    elif name == "catboost":
        booster = catboost.CatBoostRegressor(
            5, thread_count=1, verbose=0, allow_writing_files=False
        )
    model, scorer = sm.SmootherRegressor(booster), sm.make_effective_parameter_scorer()
    model.fit(features, y, **fit_params)
    for score in (scorer, sm.smoother_scores):
        score(model, X_validation, y_validation)
    model.smoother_.influence(X_validation, y_validation)
    payload = pickle.dumps([model, model.smoother_, scorer, sm.smoother_scores])
    assert count_values(payload, features) == features.size
    for values in (X_validation, y_validation):
        assert not count_values(payload, values) + count_values(payload, values.astype(np.float32))


def test_search_smoother_omits_cv_splitter():
    features, folds = X[["a"]].to_numpy(), PredefinedSplit(np.arange(len(X)) % 2)
    folds.groups = X["name"].tolist()
    for cv in (folds, folds.split()):
        search = GridSearchCV(FOREST, {"max_depth": [2]}, cv=cv).fit(features, Y.to_numpy())
        assert b"MARKER" not in pickle.dumps(sm.Smoother(search, features))


@pytest.mark.filterwarnings("ignore:X has feature names")
def test_dask_collections_are_materialized_before_pickling():
    dask_frame = dd.from_pandas(X.reset_index(drop=True).assign(y=Y.to_numpy()), npartitions=2)
    features, y = dask_frame[["a", "b"]], dask_frame["y"]
    models = [
        sm.SmootherForestRegressor(5),
        sm.SmootherGradientBoostingRegressor(n_estimators=3),
        sm.SmootherRegressor(FOREST),
        sm.OutOfBagSearch(FOREST, {"max_depth": [2]}),
    ]
    for model in models:
        model.fit(features, y)
        for picklable_object in (model, sm.Smoother(model, features, y)):
            assert b"MARKER-name" not in pickle.dumps(picklable_object), picklable_object
