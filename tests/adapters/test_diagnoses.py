"""Tests that a mismatch error reports the compared values, ranked causes and valid remedies."""

import io
import pickle
import re

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import ensemble
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from sklearn.tree import DecisionTreeRegressor

from sklearn_smoother import (
    Smoother,
    SmootherRegressor,
    TrainingDataMismatchError,
    UnsupportedModelError,
)
from sklearn_smoother._adapters.versions import parse_version

from booster_assertions import assert_reproduces_predictions, make_booster_data
from model_parsers import get_library_version
from optional_catboost import catboost, requires_catboost

X, y = make_booster_data(400, 0)
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, len(y))
FIRST_HALF, SECOND_HALF = slice(200), slice(200, None)
CATBOOST = pytest.param("catboost", marks=requires_catboost)
LIBRARIES = ["xgboost", "lightgbm", CATBOOST]
SKLEARN_MODELS = ["tree", "forest", "boosting", "histogram"]
OFFSET_PARAMETERS = {"xgboost": "base_margin", "lightgbm": "init_score", "catboost": "baseline"}
CATBOOST_OPTIONS = {"iterations": 4, "learning_rate": 0.1, "thread_count": 1, "verbose": 0}


def make_model(model_name, **options):
    if model_name == "catboost":
        return catboost.CatBoostRegressor(allow_writing_files=False, **CATBOOST_OPTIONS, **options)
    model_class, defaults = {
        "tree": (DecisionTreeRegressor, {"max_depth": 3}),
        "forest": (ensemble.RandomForestRegressor, {"n_estimators": 4, "bootstrap": False}),
        "boosting": (ensemble.GradientBoostingRegressor, {"n_estimators": 4}),
        "histogram": (ensemble.HistGradientBoostingRegressor, {"max_iter": 4}),
        "xgboost": (xgboost.XGBRegressor, {"n_estimators": 4, "n_jobs": 1}),
        "lightgbm": (lightgbm.LGBMRegressor, {"n_estimators": 4, "n_jobs": 1, "verbose": -1}),
    }[model_name]
    return model_class(random_state=0, **defaults | options)


def diagnose_mismatch(model, X_train=X, y_train=y, sample_weight=None):
    """Return the mismatch error's mismatch and its causes, each of which must start with "If"."""
    with pytest.raises(TrainingDataMismatchError) as error_info:
        Smoother(model, X_train, y_train, sample_weight=sample_weight)
    message = str(error_info.value)
    assert str(pickle.loads(pickle.dumps(error_info.value))) == message
    mismatch, *causes = re.split(r"(?:\n\d+)?\. (?=If )", message)
    assert mismatch.startswith("Verification failed: ")
    assert "differs from" not in mismatch
    return mismatch, causes


def assert_exact(model, X_train=X, y_train=y, sample_weight=None):
    assert_reproduces_predictions(model, X_train[:9], X_train, y_train, sample_weight)


@pytest.mark.parametrize("model_name", SKLEARN_MODELS + LIBRARIES)
def test_wrong_argument_is_first_cause(model_name):
    model = make_model(model_name).fit(X, y, sample_weight=WEIGHTS)
    assert "X_train=" in diagnose_mismatch(model, X[:, ::-1], y, WEIGHTS)[1][0]
    assert "y_train=" in diagnose_mismatch(model, X, y[::-1], WEIGHTS)[1][0]
    assert any("sample_weight=" in cause for cause in diagnose_mismatch(model, X, y, 1.0)[1][:2])
    assert_exact(model, X, y, WEIGHTS)


@pytest.mark.parametrize("model_name", ["tree", "boosting", "xgboost", "lightgbm", CATBOOST])
def test_missing_weights_are_first_cause(model_name):
    mismatch, causes = diagnose_mismatch(make_model(model_name).fit(X, y, sample_weight=WEIGHTS))
    assert f"(summed over the tree: stored {WEIGHTS.sum():.6g}, recomputed 400)" in mismatch
    assert "sample_weight=" in causes[0]


def test_tree_reports_stored_and_recomputed_values():
    model, y_modified = make_model("tree").fit(X, y), y + (np.arange(len(y)) == 7)
    node_indices = model.apply(X)
    leaf_index, is_member = (
        np.unique(node_indices).searchsorted(node_indices[7]),
        node_indices == node_indices[7],
    )
    mismatch, causes = diagnose_mismatch(model, X, y_modified)
    assert mismatch.endswith(
        f"tree 0, leaf {leaf_index} stores value {y[is_member].mean():.6g}, "
        f"but y_train gives {y_modified[is_member].mean():.6g}"
    )
    assert len(causes) == 1
    leaf_size = is_member.sum()
    mismatch, _ = diagnose_mismatch(model, np.delete(X, 7, axis=0), np.delete(y, 7))
    assert (
        f"leaf {leaf_index} stores row count {leaf_size}, but X_train gives {leaf_size - 1}"
        in mismatch
    )


def test_booster_reports_first_differing_leaf():
    model = make_model("boosting", init="zero", learning_rate=0.5).fit(X, y)
    y_modified, node_indices = y + 1e-7 * (np.arange(len(y)) == 7), model.apply(X)[:, 0]
    mismatch, _ = diagnose_mismatch(model, X, y_modified)
    pattern = r"tree 0, leaf (\d+) stores value (\S+), but y_train gives (\S+)$"
    leaf_index, stored_value, recomputed_value = map(float, re.search(pattern, mismatch).groups())
    assert leaf_index == np.unique(node_indices).searchsorted(node_indices[7])
    assert_allclose(stored_value, 0.5 * y[node_indices == node_indices[7]].mean(), 1e-7)
    assert stored_value < recomputed_value < stored_value + 1e-7


def test_baseline_and_stored_data_mismatches_report_values():
    mismatch, _ = diagnose_mismatch(make_model("histogram").fit(X, y), X, y + 1)
    assert (
        f"baseline prediction is {y.mean():.6g}, but y_train gives {y.mean() + 1:.6g}" in mismatch
    )
    knn_model, X_modified = KNeighborsRegressor().fit(X, y), X.copy()
    X_modified[5, 2] = 9
    assert (
        f"stores {X[5, 2]:.6g} as X_train[5, 2], but 9 was"
        in diagnose_mismatch(knn_model, X_modified)[0]
    )
    assert f"stores {y[0]:.6g} as y_train[0, 0]" in diagnose_mismatch(knn_model, X, y[::-1])[0]


@pytest.mark.parametrize("model_name", LIBRARIES)
def test_additive_offset_remedy(model_name):
    parameter, offset = OFFSET_PARAMETERS[model_name], X[:, 0]
    _, causes = diagnose_mismatch(make_model(model_name).fit(X, y, **{parameter: offset}))
    # An XGBoost model does not record base_margin under squared error, so that cause ranks second.
    cause = causes[model_name == "xgboost"]
    assert parameter in cause
    assert "y - offset" in cause
    assert_exact(make_model(model_name).fit(X, y - offset), X, y - offset)


@pytest.mark.parametrize(
    ("model_name", "options"),
    [
        ("lightgbm", {"objective": "poisson"}),
        ("lightgbm", {"objective": "poisson", "subsample": 0.8, "subsample_freq": 1}),
        ("xgboost", {"objective": "count:poisson"}),
        pytest.param("catboost", {"objective": "Poisson"}, marks=requires_catboost),
    ],
)
def test_exposure_remedy(model_name, options):
    parameter, counts = (
        OFFSET_PARAMETERS[model_name],
        np.random.default_rng(0).poisson(WEIGHTS * abs(y)),
    )
    model = make_model(model_name, **options).fit(X, counts, **{parameter: np.log(WEIGHTS)})
    _, causes = diagnose_mismatch(model, X, counts)
    cause_index = next(
        cause_index for cause_index, cause in enumerate(causes) if parameter in cause
    )
    assert cause_index <= {"lightgbm": 0, "catboost": 1, "xgboost": 3}[model_name]
    assert "y / exposure with sample_weight=exposure " in causes[cause_index]
    rates = counts / WEIGHTS
    model = make_model(model_name, **options).fit(X, rates, sample_weight=WEIGHTS)
    assert_exact(model, X, rates, WEIGHTS)


@pytest.mark.parametrize("model_name", LIBRARIES)
def test_model_metadata_excludes_inapplicable_causes(model_name):
    text = " ".join(diagnose_mismatch(make_model(model_name).fit(X, y), X, y[::-1])[1])
    assert not re.search(r"init_model|xgb_model|Booster\.refit|catboost\.cv|sparse|Encoder", text)
    assert not re.search("init_score|baseline", text)


@pytest.mark.parametrize("model_name", LIBRARIES)
@pytest.mark.parametrize("rows", [FIRST_HALF, slice(None)], ids=["first", "all"])
def test_continued_training_is_first_cause(model_name, rows):
    parameter = "xgb_model" if model_name == "xgboost" else "init_model"
    initial_model = make_model(model_name).fit(X[FIRST_HALF], y[FIRST_HALF])
    model = make_model(model_name).fit(X[SECOND_HALF], y[SECOND_HALF], **{parameter: initial_model})
    mismatch, causes = diagnose_mismatch(model, X[rows], y[rows])
    assert ("tree 4," if rows == FIRST_HALF else "tree 0,") in mismatch
    assert parameter in causes[0]
    assert not any("offset" in cause for cause in causes)


@pytest.mark.parametrize("model_name", ["forest", "boosting"])
def test_warm_start_is_first_cause(model_name):
    model = make_model(model_name, warm_start=True).fit(X[FIRST_HALF], y[FIRST_HALF])
    model.set_params(n_estimators=8).fit(X[SECOND_HALF], y[SECOND_HALF])
    mismatch, causes = diagnose_mismatch(model, X[FIRST_HALF], y[FIRST_HALF])
    assert "tree 4," in mismatch
    assert "warm_start" in causes[0]
    assert_exact(model.set_params(warm_start=False).fit(X, y))


def test_booster_refit_remedy():
    booster = make_model("lightgbm").fit(X[FIRST_HALF], y[FIRST_HALF]).booster_
    refitted_booster = booster.refit(X[SECOND_HALF], y[SECOND_HALF])
    loaded_booster = lightgbm.Booster(model_str=refitted_booster.model_to_string())
    for rows in (FIRST_HALF, SECOND_HALF):
        assert "Booster.refit" in diagnose_mismatch(refitted_booster, X[rows], y[rows])[1][0]
        assert "Booster.refit" in " ".join(diagnose_mismatch(loaded_booster, X[rows], y[rows])[1])
    assert_exact(booster, X[FIRST_HALF], y[FIRST_HALF])


def test_sparse_and_dense_remedies():
    X_dense = np.where(abs(X) < 0.7, 0, X)
    model = make_model("xgboost").fit(sparse.csr_matrix(X_dense), y)
    assert "scipy.sparse.csr_matrix(X_train)" in diagnose_mismatch(model, X_dense)[1][0]
    assert_exact(model, sparse.csr_matrix(X_dense))
    model = make_model("xgboost").fit(X_dense, y)
    assert "X_train.toarray()" in diagnose_mismatch(model, sparse.csr_matrix(X_dense))[1][0]
    assert_exact(model, X_dense)


@pytest.mark.parametrize("model_name", SKLEARN_MODELS + LIBRARIES)
def test_target_encoder_remedies(model_name):
    X_categorical = X[:, 3:].astype(int)
    pipeline = make_pipeline(TargetEncoder(), make_model(model_name)).fit(X_categorical, y)
    _, causes = diagnose_mismatch(pipeline, X_categorical)
    assert "this pipeline has a TargetEncoder" in causes[0]
    assert sum("TargetEncoder" in cause for cause in causes) == 1
    pipeline = make_pipeline(TargetEncoder(), SmootherRegressor(make_model(model_name))).fit(
        X_categorical, y
    )
    assert_allclose(
        Smoother(pipeline).matrix(X_categorical[:9]) @ y, pipeline.predict(X_categorical[:9]), 1e-5
    )

    encoder = TargetEncoder()
    X_encoded = encoder.fit_transform(X_categorical, y)
    model = make_model(model_name).fit(X_encoded, y)
    assert "its fit_transform" in " ".join(
        diagnose_mismatch(model, encoder.transform(X_categorical))[1]
    )
    assert_exact(model, X_encoded)


def test_wrong_labels_do_not_report_pipeline_steps():
    pipeline = make_pipeline(StandardScaler(), make_model("forest")).fit(X, y)
    assert len(diagnose_mismatch(pipeline, X, y[::-1])[1]) == 1


@requires_catboost
@pytest.mark.parametrize("cat_features", [[], ["kind"]], ids=["numeric", "categorical"])
def test_catboost_cv_remedy(tmp_path, cat_features):
    frame = pd.DataFrame({"number": X[:, 0], "kind": (3 * y).astype(int)})
    labels, options = 1 * (y > 4), CATBOOST_OPTIONS | {"loss_function": "Logloss"}
    options["train_dir"] = str(tmp_path)
    _, (model,) = catboost.cv(
        catboost.Pool(frame, labels, cat_features=cat_features),
        options,
        folds=[(np.arange(200), np.arange(200, 400))],
        shuffle=False,
        return_models=True,
        log_cout=io.StringIO(),
    )
    assert "catboost.cv" in diagnose_mismatch(model, frame, labels)[1][0]
    frame, labels = frame[FIRST_HALF], labels[FIRST_HALF]
    if cat_features:
        assert "fit a new model on those rows" in diagnose_mismatch(model, frame, labels)[1][0]
        model = catboost.CatBoost(options).fit(frame, labels, cat_features)
    expected = model.predict(frame, prediction_type="Probability")[:, 1]
    assert_allclose(Smoother(model, frame, labels).matrix(frame) @ labels, expected, 1e-5)


def test_zero_baseline_does_not_report_init_score():
    """LightGBM's baseline is 0 for balanced classes, as it is when init_score is passed."""
    labels = 1 * (y > np.median(y))
    model = make_model("lightgbm", objective="binary").fit(X, labels)
    assert "y_train=" in diagnose_mismatch(model, X, labels[::-1])[1][0]


@pytest.mark.skipif(parse_version(lightgbm.__version__) < (4, 4), reason="cv fails on NumPy 2")
def test_lightgbm_cv_remedy():
    folds = [(np.arange(200), np.arange(200, 400))]
    options = {"verbose": -1, "num_threads": 1}
    result = lightgbm.cv(options, lightgbm.Dataset(X, y), 4, folds, return_cvbooster=True)
    with pytest.raises(UnsupportedModelError, match="one of its boosters"):
        Smoother(result["cvbooster"], X, y)
    assert_exact(result["cvbooster"].boosters[0], X[FIRST_HALF], y[FIRST_HALF])


def test_lightgbm_binary_label_remedy():
    fractional_labels = np.where(y > 4, 0.5, 0) + 0.5 * (y > 5)
    model = make_model("lightgbm", objective="binary").fit(X, fractional_labels)
    with pytest.raises(UnsupportedModelError, match="Pass y_train > 0"):
        Smoother(model, X, fractional_labels)
    assert_exact(model, X, fractional_labels > 0)


@pytest.mark.parametrize("subsample", [1, 0.8])
@pytest.mark.parametrize(
    ("pattern", "field"),
    [
        (r"(leaf|internal)_weight=", "leaf_weight"),
        (r"leaf_weight=|\[\w+: ", "leaf_weight"),
        (r"\[(pos|neg)_bagging_fraction:", "pos_bagging_fraction"),
        (r"\[force_col_wise:", "force_col_wise"),
    ],
)
def test_lightgbm_file_before_version_3_raises(pattern, field, subsample):
    model = make_model("lightgbm", subsample=subsample, subsample_freq=1).fit(X, y)
    text = re.sub(rf"(?m)^(tree_sizes=|{pattern}).*\n", "", model.booster_.model_to_string())
    with pytest.raises(UnsupportedModelError, match=rf"has no {field}, .* before 3\.0"):
        Smoother(lightgbm.Booster(model_str=text), X, y)


@pytest.mark.parametrize(
    ("model", "labels", "wrong_labels"),
    [
        (lightgbm.LGBMClassifier(n_estimators=4, verbose=-1), 1 * (y > 4), np.zeros(400, int)),
        (lightgbm.LGBMClassifier(n_estimators=4, verbose=-1), 1 * (y > 4), np.ones(400, int)),
        (make_model("lightgbm", objective="poisson"), np.exp(y - 5), y - 5),
        (make_model("lightgbm", objective="gamma"), np.exp(y - 5), 0 * y),
    ],
    ids=["negative class", "positive class", "log labels", "zeros"],
)
def test_lightgbm_labels_without_valid_baseline_report_y_train(model, labels, wrong_labels):
    mismatch, causes = diagnose_mismatch(model.fit(X, labels), X, wrong_labels)
    assert re.search(r"tree 0, leaf 0 stores hessian sum [\d.]+, but .* give -?\d", mismatch)
    assert "y_train=" in causes[0]


def test_zeros_alone_do_not_rank_sparse_input_first():
    X_with_zeros = np.c_[X, np.random.default_rng(0).integers(2, size=len(X))]
    _, causes = diagnose_mismatch(
        make_model("xgboost").fit(X_with_zeros, y), X_with_zeros[:, [1, 0, 2, 3, 4]]
    )
    assert "X_train=" in causes[0]
    assert any("a sparse X" in cause for cause in causes)


@pytest.mark.parametrize("model_name", LIBRARIES)
def test_excess_rounds_rank_continued_training_first(model_name):
    """Both fits have 200 rows, so the per-tree hessian sums do not indicate continued training."""
    parameter = "xgb_model" if model_name == "xgboost" else "init_model"
    initial_model = make_model(model_name).fit(X[FIRST_HALF], y[FIRST_HALF])
    model = make_model(model_name).fit(X[SECOND_HALF], y[SECOND_HALF], **{parameter: initial_model})
    assert parameter in diagnose_mismatch(model, X[SECOND_HALF], y[SECOND_HALF])[1][0]


@pytest.mark.parametrize(
    "model",
    [
        ensemble.GradientBoostingClassifier(n_estimators=4, n_iter_no_change=2, random_state=0),
        ensemble.HistGradientBoostingClassifier(max_iter=4, early_stopping=True, random_state=0),
        lightgbm.LGBMClassifier(
            n_estimators=4, pos_bagging_fraction=0.5, subsample_freq=1, verbose=-1
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_label_dependent_sampling_lists_y_train_for_row_count_mismatch(model):
    labels = 1 * (y > 4)
    mismatch, causes = diagnose_mismatch(model.fit(X, labels), X, labels[::-1])
    assert re.search(r"stores row count \d+, but X_train, y_train and sample_weight give", mismatch)
    assert "y_train=" in causes[1]


def test_only_loaded_wrapper_lists_dropped_parameters(tmp_path):
    fitted_model, loaded_model = make_model("xgboost").fit(X, y), xgboost.XGBRegressor()
    fitted_model.get_booster().save_model(tmp_path / "model.json")
    loaded_model.load_model(tmp_path / "model.json")
    for model in (fitted_model, loaded_model):
        text = " ".join(diagnose_mismatch(model, X, y[::-1])[1])
        # In XGBoost 2.0, a wrapper does not record that load_model was called.
        may_be_loaded = model is loaded_model or get_library_version("xgboost") < (2, 1)
        assert (
            ("load_model did not restore" in text) == ("custom objective" in text) == may_be_loaded
        )
