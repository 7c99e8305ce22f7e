"""Tests that the drop-in estimators and wrappers behave like the estimators they replace."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import create_autospec

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble as ens
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sklearn_smoother as sm
from sklearn_smoother._adapters.sklearn.trees import SklearnTrees
from sklearn_smoother._utils.pandas_serialization import deserialize_pandas, serialize_pandas

from cases import SMALL_ENSEMBLE_PARAMS, get_synthetic_dataset, predict_response

DATA = get_synthetic_dataset()
X, y, X_test = DATA.X, DATA.y, DATA.X_test
PARENT_CLASSES = {
    sm.SmootherForestRegressor: ens.RandomForestRegressor,
    sm.SmootherForestClassifier: ens.RandomForestClassifier,
    sm.SmootherGradientBoostingRegressor: ens.GradientBoostingRegressor,
    sm.SmootherGradientBoostingClassifier: ens.GradientBoostingClassifier,
}
BOOSTING_CLASSES = [
    estimator_class for estimator_class in PARENT_CLASSES if "Boost" in estimator_class.__name__
]
parametrize_drop_ins = pytest.mark.parametrize("estimator_class", PARENT_CLASSES)


def assert_consistent(model, labels):
    expected = (PARENT_CLASSES[type(model)].predict)(model, X_test)
    assert_array_equal(model.predict(X_test), expected)
    expected_outputs = predict_response(model, X_test)
    for class_index, label in enumerate(getattr(model, "classes_", [None])):
        target_values = labels if label is None else labels == label
        smoother_predictions = (
            sm.get_smoother_matrix(model, X_test, class_label=label) @ target_values
        )
        assert_allclose(
            smoother_predictions,
            expected_outputs.reshape(len(X_test), -1)[:, class_index],
            atol=1e-11,
        )
        operator = model.smoother_.select(class_label=label).operator(X_test)
        assert_allclose(operator @ target_values, smoother_predictions, atol=1e-12)


@parametrize_drop_ins
@pytest.mark.parametrize("make_random_state", [lambda: 0, lambda: np.random.RandomState(0)])
def test_drop_in_matches_parent_class(estimator_class, make_random_state):
    assert estimator_class().get_params() == PARENT_CLASSES[estimator_class]().get_params()
    extra_params = (
        {"subsample": 0.5, "n_iter_no_change": 3} if "Boost" in estimator_class.__name__ else {}
    )
    drop_in, parent_model = (
        model_class(n_estimators=9, random_state=make_random_state(), **extra_params)
        for model_class in (estimator_class, PARENT_CLASSES[estimator_class])
    )
    labels = DATA.get_labels(drop_in)
    for model in (drop_in, parent_model):
        model.fit(X, labels, sample_weight=DATA.weights)
    assert_array_equal(predict_response(drop_in, X_test), predict_response(parent_model, X_test))
    assert set(vars(parent_model)) <= set(vars(drop_in))
    assert_consistent(drop_in, labels)


def test_multioutput_predictions_with_missing_values_match_parent():
    queries = np.where(X_test > 0.8, np.nan, X_test)
    classes = np.column_stack([DATA.classes, np.where(X[:, 0] > 0.5, "u", "v")])
    drop_in, parent_model = (
        estimator_class(**SMALL_ENSEMBLE_PARAMS).fit(X, classes)
        for estimator_class in (sm.SmootherForestClassifier, ens.RandomForestClassifier)
    )
    assert_array_equal(
        np.hstack(drop_in.predict_proba(queries)), np.hstack(parent_model.predict_proba(queries))
    )
    assert_array_equal(drop_in.predict(queries), parent_model.predict(queries))
    drop_in = sm.SmootherForestRegressor(**SMALL_ENSEMBLE_PARAMS).fit(X, X[:, :2])
    assert_array_equal(
        drop_in.predict(queries), ens.RandomForestRegressor.predict(drop_in, queries)
    )


@parametrize_drop_ins
def test_smoother_updates_after_warm_start_truncation_and_unpickling(estimator_class):
    model = estimator_class(warm_start=True, **SMALL_ENSEMBLE_PARAMS)
    labels = DATA.get_labels(model)
    assert_consistent(model.fit(X, labels), labels)
    assert_consistent(model.set_params(n_estimators=12).fit(X, labels), labels)
    model.estimators_ = model.estimators_[:9]
    assert_consistent(model, labels)
    if isinstance(model.estimators_, list):
        del model.estimators_[2]
        assert_consistent(model, labels)
    assert_consistent(pickle.loads(pickle.dumps(model)), labels)


@pytest.mark.parametrize("options", [{"subsample": 0.5}, {"subsample": 0.5, "n_iter_no_change": 9}])
def test_boosting_is_exact_without_random_state(options):
    model = sm.SmootherGradientBoostingRegressor(n_estimators=4, warm_start=True, **options)
    assert_consistent(model.fit(X, y), y)
    assert_consistent(model.set_params(n_estimators=7).fit(X, y), y)
    assert model.random_state is None
    assert (clone(model).fit(X, y).predict(X) != model.predict(X)).any()


def consume_global_rng(*_):
    np.random.rand()


@pytest.mark.parametrize("estimator_class", BOOSTING_CLASSES)
@pytest.mark.parametrize("uses_local_rng", [False, True])
@pytest.mark.parametrize(
    "transform_model", [lambda model: model, lambda model: pickle.loads(pickle.dumps(model))]
)
@pytest.mark.parametrize(
    ("options", "monitor"),
    [
        ({}, None),
        ({"subsample": 0.5}, None),
        ({"subsample": 0.5}, consume_global_rng),
        ({"n_iter_no_change": 9}, None),
        ({"subsample": 0.5, "n_iter_no_change": 9}, None),
    ],
)
def test_boosting_consumes_same_random_stream_as_parent(
    estimator_class, options, monitor, transform_model, uses_local_rng
):
    def record_warm_start_fits(estimator_class):
        np.random.seed(0)
        random_state = np.random.RandomState(1) if uses_local_rng else None
        model, recorded_values = (
            estimator_class(warm_start=True, random_state=random_state, **options),
            [],
        )
        for n_estimators in (3, 5, 8):
            model = transform_model(model).set_params(n_estimators=n_estimators)
            model.fit(X, DATA.get_labels(model), monitor=monitor)
            recorded_values += [*predict_response(model, X_test).flat, np.random.rand()]
        return model, recorded_values

    drop_in, recorded_values = record_warm_start_fits(estimator_class)
    assert recorded_values == record_warm_start_fits(PARENT_CLASSES[estimator_class])[1]
    assert_consistent(drop_in, DATA.get_labels(drop_in))


@pytest.mark.parametrize("options", [{}, {"n_iter_no_change": 9}])
def test_unseeded_init_consumes_rng_before_boosting_rounds(options):
    models = []
    for estimator_class in (ens.GradientBoostingRegressor, sm.SmootherGradientBoostingRegressor):
        np.random.seed(0)
        init = ens.RandomForestRegressor(2, max_depth=2)
        models.append(
            estimator_class(n_estimators=4, subsample=0.5, init=init, **options).fit(X, y)
        )
    assert_array_equal(*(model.predict(X_test) for model in models))
    assert_consistent(models[1], y)


def test_concurrent_unseeded_boosting_fits_are_exact_and_distinct():
    def fit_model(_):
        np.random.rand()
        return sm.SmootherGradientBoostingRegressor(n_estimators=30, subsample=0.5).fit(X, y)

    with ThreadPoolExecutor(3) as executor:
        models = list(executor.map(fit_model, range(6)))
    for model in models:
        assert_consistent(model, y)
    assert len({model.train_score_[-1] for model in models}) == 6


@pytest.mark.parametrize(
    "estimator_class", [*PARENT_CLASSES, sm.CenteredForestRegressor, sm.MedianForestRegressor]
)
def test_random_state_accepts_generator(estimator_class):
    labels = DATA.get_labels(estimator_class())
    options = {"max_features": 1} if estimator_class in PARENT_CLASSES else {}
    models = [
        estimator_class(n_estimators=3, random_state=np.random.default_rng(seed), **options).fit(
            X, labels
        )
        for seed in (0, 0, 1)
    ]
    reference_predictions, same_seed_predictions, other_seed_predictions = (
        predict_response(model, X_test) for model in models
    )
    assert_array_equal(reference_predictions, same_seed_predictions)
    assert (reference_predictions != other_seed_predictions).any()
    assert isinstance(models[0].random_state, np.random.Generator)


@parametrize_drop_ins
def test_to_sklearn_returns_independent_fitted_parent(estimator_class):
    with pytest.raises(NotFittedError):
        estimator_class().to_sklearn()
    labels = DATA.get_labels(estimator_class())
    drop_in, parent_model = (
        model_class(**SMALL_ENSEMBLE_PARAMS).fit(X, labels)
        for model_class in (estimator_class, PARENT_CLASSES[estimator_class])
    )
    converted_model = drop_in.to_sklearn()
    assert (type(converted_model), set(vars(converted_model))) == (
        type(parent_model),
        set(vars(parent_model)),
    )
    assert b"sklearn_smoother" not in pickle.dumps(converted_model)
    np.ravel(drop_in.estimators_)[0].tree_.value[:] += 1
    assert_array_equal(
        predict_response(converted_model, X_test), predict_response(parent_model, X_test)
    )


@parametrize_drop_ins
def test_skops_round_trip_of_model_fitted_on_dataframe(estimator_class):
    skops = pytest.importorskip("skops.io")
    frame = pd.DataFrame(X, index=[f"row {i}" for i in range(len(X))]).add_prefix("x")
    frame = frame.assign(count=pd.array(range(len(X)), "Int64"), flag=X[:, 0] > 0.5)
    model = estimator_class(**SMALL_ENSEMBLE_PARAMS)
    model.fit(frame, pd.Series(DATA.get_labels(model), frame.index), pd.Series(DATA.weights))
    serialized_model = skops.dumps(model)
    loaded_model = skops.loads(
        serialized_model, trusted=skops.get_untrusted_types(data=serialized_model)
    )
    explanation_frames = (
        estimator.smoother_.explain(frame[:3]).to_frame() for estimator in (model, loaded_model)
    )
    pd.testing.assert_frame_equal(*explanation_frames)


DATES = pd.date_range("2020-01-01", periods=3)
COLUMNS = [
    *(pd.array([1, None, 0], dtype) for dtype in ("Int8", "boolean", "Float32", "int64[pyarrow]")),
    *(pd.Index(["a", None, "c"], dtype=dtype) for dtype in (object, "str", "string", "category")),
    *(DATES, DATES.tz_localize("Europe/Paris"), DATES.to_period("D"), DATES - DATES[0]),
    pd.Categorical([3, 1, 3], [3, 2, 1], ordered=True),
    pd.array([None] * 3, "Int64"),
    pd.interval_range(0, 3),
    np.array([2**60, 1, 1]),
]


@pytest.mark.parametrize("column", COLUMNS)
def test_pandas_serialization_round_trip(column):
    indexes = pd.Index(column, name="id"), pd.MultiIndex.from_arrays([[1, 1, 2], list("aab")])
    for index in (*indexes, pd.RangeIndex(3, 9, 2)):
        series = pd.Series(column, name=("a", 1)).set_axis(index)
        pd.testing.assert_series_equal(
            deserialize_pandas(serialize_pandas(series)), series, check_freq=False
        )
        for frame in (series.to_frame("x"), series.to_frame("x").assign(z=0.5)[["x", "z", "x"]]):
            pd.testing.assert_frame_equal(
                deserialize_pandas(serialize_pandas(frame)), frame, check_freq=False
            )


@parametrize_drop_ins
def test_smoother_is_cached_not_pickled_and_garbage_collected(estimator_class):
    model = estimator_class(**SMALL_ENSEMBLE_PARAMS)
    with pytest.raises(NotFittedError):
        _ = model.smoother_
    labels = DATA.get_labels(model)
    pickle_size, attribute_names = len(pickle.dumps(model.fit(X, labels))), set(vars(model))
    model.predict(X)
    assert model.smoother_ is model.smoother_
    assert (len(pickle.dumps(model)), set(vars(model))) == (pickle_size, attribute_names)
    parent_pickle_size = len(
        pickle.dumps(PARENT_CLASSES[estimator_class](**SMALL_ENSEMBLE_PARAMS).fit(X, labels))
    )
    # The 1000 extra bytes cover the _training_data dictionary and the random generator states.
    assert pickle_size <= parent_pickle_size + X.nbytes + labels.nbytes + 1000
    smoother_ref = weakref.ref(model.smoother_)
    del model
    gc.collect()
    assert smoother_ref() is None


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    ("library", "class_name", "options"),
    [
        ("sklearn.ensemble", "GradientBoostingClassifier", {"n_estimators": 4}),
        ("sklearn.ensemble", "HistGradientBoostingClassifier", {"max_iter": 4}),
        ("xgboost", "XGBClassifier", {"n_estimators": 4, "n_jobs": 1}),
        ("lightgbm", "LGBMClassifier", {"n_estimators": 4, "n_jobs": 1, "verbose": -1}),
        (
            "catboost",
            "CatBoostClassifier",
            {"n_estimators": 4, "verbose": 0, "allow_writing_files": False},
        ),
    ],
)
def test_smoother_classifier_wraps_boosting_classifier(library, class_name, options, n_classes):
    inner_model = getattr(pytest.importorskip(library), class_name)(**options)
    labels = (X[:, 0] * n_classes).astype(int)
    model = sm.SmootherClassifier(inner_model)
    for method in ("decision_function", "predict_log_proba"):
        assert hasattr(model, method) == hasattr(inner_model, method)
    model.fit(X, labels, sample_weight=DATA.weights + 1)
    for method in ("predict", "predict_proba", "decision_function", "predict_log_proba"):
        if hasattr(model.estimator_, method):
            assert_array_equal(
                *(getattr(estimator, method)(X_test) for estimator in (model, model.estimator_))
            )
    smoother_predictions = model.smoother_.select(class_label=1).operator(X_test) @ (labels == 1)
    assert_allclose(smoother_predictions, model.predict_proba(X_test)[:, 1], atol=1e-5)
    assert np.isfinite(sm.make_effective_parameter_scorer()(model, X, labels))


def test_intervals_are_recalibrated_after_estimators_change():
    forest = sm.SmootherForestRegressor(40, random_state=0).fit(X, y)
    for n_estimators in (40, 30):
        forest.estimators_ = forest.estimators_[:n_estimators]
        expected = sm.Smoother(forest).calibrate().predict_interval(X_test, 0.8)
        assert_array_equal(forest.predict_interval(X_test, 0.8), expected)


def test_kernel_forest_rejects_nonlinear_target_transform():
    nonlinear_model = TransformedTargetRegressor(
        ens.ExtraTreesRegressor(2), func=np.arcsinh, inverse_func=np.sinh
    )
    with pytest.raises(sm.UnsupportedModelError, match="around the KernelForestRegressor"):
        sm.KernelForestRegressor(nonlinear_model).fit(X, y)


def test_unsupported_model_error_is_deferred_to_smoother_access():
    model = sm.SmootherForestRegressor(monotonic_cst=[1] * X.shape[1], **SMALL_ENSEMBLE_PARAMS).fit(
        X, y
    )
    assert_array_equal(model.predict(X), ens.RandomForestRegressor.predict(model, X))
    assert "SmootherForestRegressor" in model._repr_html_()
    with pytest.raises(sm.UnsupportedModelError, match="monotonic_cst"):
        _ = model.smoother_


@pytest.mark.parametrize(
    "estimator_class", [*PARENT_CLASSES, sm.SmootherRegressor, sm.MedianForestRegressor]
)
def test_failed_fit_and_input_mutation_leave_model_unchanged(estimator_class):
    model = estimator_class()
    rows, labels = X.copy(), DATA.get_labels(model).copy()
    expected = sm.Smoother(model.fit(rows, labels)).squared_norms(X_test)
    rows[:], labels[:] = 0, labels[0]
    with pytest.raises(ValueError, match="infinity"):
        model.fit(np.full((80, 2), np.inf), labels)
    assert_array_equal(model.smoother_.squared_norms(X_test), expected)


@pytest.mark.parametrize("estimator_class", [sm.SmootherForestRegressor, sm.SmootherRegressor])
def test_metadata_routing(estimator_class):
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        pipeline = make_pipeline(scaler, estimator_class().set_fit_request(sample_weight=True))
        S = sm.get_smoother_matrix(pipeline.fit(X, y, sample_weight=DATA.weights), X_test)
    assert_allclose(S @ y, pipeline.predict(X_test))
    assert S[:, DATA.weights == 0].nnz == 0


@pytest.mark.parametrize("pickles_smoother", [False, True])
def test_pickle_stores_and_checks_format_version(pickles_smoother):
    model = sm.SmootherForestRegressor(**SMALL_ENSEMBLE_PARAMS).fit(X, y)
    pickled_object = model.smoother_ if pickles_smoother else model
    state = pickled_object.__getstate__()
    record = state if pickles_smoother else state["_training_data"]
    assert record["format"] == 3
    record["format"] = 4
    with pytest.raises(ValueError, match=r"format 4.*Upgrade"):
        object.__new__(type(pickled_object)).__setstate__(state)


@pytest.mark.parametrize("max_depth", [3, None])
@pytest.mark.parametrize("n_jobs", [1, 3])
def test_predict_packs_small_trees_in_groups(max_depth, n_jobs, monkeypatch):
    rng = np.random.default_rng(0)
    X_train, X_query = rng.random((200, 3)), rng.random((1000, 3))
    model = sm.SmootherForestRegressor(70, max_depth=max_depth, random_state=0)
    model.fit(X_train, rng.random(200))
    # The sum is sequential, so the result must equal scikit-learn's in every bit.
    expected = sum(tree.predict(X_query) for tree in model.estimators_) / 70
    pack_nodes = SklearnTrees.pack_reachable_nodes
    pack_mock = create_autospec(pack_nodes, side_effect=pack_nodes)
    monkeypatch.setattr(SklearnTrees, "pack_reachable_nodes", pack_mock)
    assert_array_equal(model.set_params(n_jobs=n_jobs).predict(X_query), expected)
    assert 0 < pack_mock.call_count <= 5
