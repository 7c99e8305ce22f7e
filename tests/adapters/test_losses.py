"""Tests of every library's losses, combined with the options that affect leaf values."""

import pickle

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from numpy.testing import assert_allclose
from sklearn import ensemble as ens
from sklearn.datasets import load_breast_cancer, load_iris

from sklearn_smoother import Smoother, TrainingDataMismatchError, UnsupportedModelError

import model_parsers
from booster_assertions import assert_exact, assert_reproduces_predictions
from cases import CATBOOST_PARAMS, HIST_PARAMS, LGBM_BAGGING_PARAMS, LGBM_PARAMS, XGB_PARAMS
from optional_catboost import SKIP_REASON, catboost

pytestmark = pytest.mark.filterwarnings("ignore:.*valid feature names")

rng = np.random.default_rng(0)
X, QUERY = rng.normal(size=(60, 3)), rng.normal(size=(9, 3))
SIGNAL = X[:, 0] + np.sin(3 * X[:, 1]) + 0.5 * rng.normal(size=60)
WEIGHTS = rng.choice([0, 0.5, 1, 2.25], size=60, p=[0.1, 0.3, 0.3, 0.3])
LABELS = {
    "real": SIGNAL + 1,
    "counts": rng.poisson(np.exp(SIGNAL / 2)).astype(float),
    "positive": np.exp(SIGNAL / 2),
    "fractions": 1 / (1 + np.exp(-SIGNAL)),
    "binary": 1 * (SIGNAL > 0.5),
    "multiclass": np.digitize(SIGNAL, [-0.7, 0.6]),
}
MONOTONIC_CONSTRAINTS = (1, 1, -1)

# Maps each library to its regressor class, classifier class and parameters for a small model.
LIBRARY_SPECS = {
    "gb": (
        ens.GradientBoostingRegressor,
        ens.GradientBoostingClassifier,
        {"n_estimators": 5, "learning_rate": 0.3, "random_state": 0},
    ),
    "hist": (ens.HistGradientBoostingRegressor, ens.HistGradientBoostingClassifier, HIST_PARAMS),
    "xgboost": (xgb.XGBRegressor, xgb.XGBClassifier, XGB_PARAMS | {"min_child_weight": 0.3}),
    "lightgbm": (lgb.LGBMRegressor, lgb.LGBMClassifier, LGBM_PARAMS),
    "catboost": catboost
    and (catboost.CatBoostRegressor, catboost.CatBoostClassifier, CATBOOST_PARAMS),
}
LOSSES = {
    "gb": [
        *(("real", {"loss": name}) for name in ("squared_error", "huber", "absolute_error")),
        ("real", {"loss": "quantile", "alpha": 0.3}),
        ("binary", {}),
        ("binary", {"loss": "exponential"}),
        ("multiclass", {}),
    ],
    "hist": [
        ("real", {}),
        ("real", {"loss": "absolute_error"}),
        ("real", {"loss": "quantile", "quantile": 0.3}),
        ("counts", {"loss": "poisson"}),
        ("positive", {"loss": "gamma"}),
        ("binary", {}),
        ("binary", {"class_weight": "balanced"}),
        ("multiclass", {"class_weight": {0: 2, 1: 1, 2: 0.5}}),
    ],
    "xgboost": [
        ("real", {}),
        ("real", {"objective": "reg:absoluteerror"}),
        ("real", {"objective": "reg:quantileerror", "quantile_alpha": 0.3}),
        ("real", {"objective": "reg:pseudohubererror", "huber_slope": 2}),
        ("counts", {"objective": "count:poisson"}),
        ("counts", {"objective": "reg:tweedie", "tweedie_variance_power": 1.3}),
        ("positive", {"objective": "reg:gamma"}),
        ("fractions", {"objective": "reg:logistic"}),
        ("binary", {}),
        ("binary", {"scale_pos_weight": 3}),
        ("multiclass", {}),
    ],
    "lightgbm": [
        *(("real", {"objective": name}) for name in ("l2", "l1", "huber", "quantile")),
        ("real", {"objective": "mape"}),
        ("real", {"objective": "fair", "fair_c": 3}),
        ("multiclass", {"objective": "multiclassova"}),
        ("counts", {"objective": "poisson"}),
        ("counts", {"objective": "tweedie", "tweedie_variance_power": 1.3}),
        ("positive", {"objective": "gamma"}),
        ("fractions", {"objective": "cross_entropy"}),
        ("binary", {"sigmoid": 1.75}),
        ("binary", {"is_unbalance": True}),
        ("binary", {"scale_pos_weight": 3, "class_weight": "balanced"}),
        ("binary", {"pos_bagging_fraction": 0.7, "neg_bagging_fraction": 0.5, "subsample_freq": 1}),
        ("multiclass", {}),
    ],
    "catboost": [
        ("real", {}),
        ("real", {"loss_function": "Huber:delta=2"}),
        ("counts", {"loss_function": "Poisson"}),
        ("counts", {"loss_function": "Tweedie:variance_power=1.3"}),
        ("binary", {"class_weights": (1, 3)}),
    ],
}
OPTIONS = {
    "gb": [{"subsample": 0.6}, {"init": "zero"}, {"subsample": 0.7, "n_iter_no_change": 3}],
    "hist": [
        {"early_stopping": True},
        {"monotonic_cst": MONOTONIC_CONSTRAINTS},
        {"min_samples_leaf": 60},
    ],
    "xgboost": [
        {"subsample": 0.6},
        {"reg_alpha": 0.4, "max_delta_step": 0.5},
        {"base_score": 0.3},
        {"gamma": 1e3},
        {"monotone_constraints": MONOTONIC_CONSTRAINTS, "reg_alpha": 0.1, "max_delta_step": 0.9},
    ],
    "lightgbm": [
        {"subsample": 0.6, "subsample_freq": 2},
        {"boosting_type": "rf", **LGBM_BAGGING_PARAMS},
        {"reg_alpha": 0.4, "max_delta_step": 0.5},
        {"boost_from_average": False},
        {"monotone_constraints": MONOTONIC_CONSTRAINTS, "reg_alpha": 0.1, "max_delta_step": 0.9},
        {"min_child_samples": 60},
    ],
    "catboost": [],
}


def can_be_fitted(library, label_type, options):
    objective = options.get("objective")
    if objective == "reg:quantileerror":
        return model_parsers.get_library_version("xgboost") < (3, 4)
    if objective in ("l1", "quantile", "mape"):
        return "monotone_constraints" not in options
    return label_type != "multiclass" or "monotonic_cst" not in options


def make_cases(libraries=LIBRARY_SPECS, with_options=False):
    return [
        pytest.param(
            library,
            label_type,
            loss | extra_options,
            id=f"{library}-{label_type}-{loss | extra_options}",
        )
        for library in libraries
        for label_type, loss in LOSSES[library]
        for extra_options in [{}, *OPTIONS[library] * with_options]
        if can_be_fitted(library, label_type, loss | extra_options)
    ]


def get_library_spec(library):
    return LIBRARY_SPECS[library] or pytest.skip(SKIP_REASON)


def make_model(library, label_type, **options):
    regressor, classifier, small_params = get_library_spec(library)
    return (classifier if label_type in ("binary", "multiclass") else regressor)(
        **small_params | options
    )


@pytest.mark.parametrize(("library", "label_type", "options"), make_cases(with_options=True))
def test_entries_match_oracle(library, label_type, options):
    y = LABELS[label_type]
    for weights in (None, WEIGHTS):
        model = make_model(library, label_type, **options).fit(X, y, sample_weight=weights)
        S = assert_exact(model, QUERY, X, y, weights)
        if label_type in ("binary", "multiclass"):
            assert_allclose(S.sum(axis=2), 1)


@pytest.mark.parametrize(("library", "label_type", "options"), make_cases())
def test_every_label_with_significant_weight_is_verified(library, label_type, options):
    rows, y = X[:24], LABELS[label_type][:24]
    model = make_model(library, label_type, **options).fit(rows, y)
    S = assert_reproduces_predictions(model, rows, rows, y)
    significant_rows = np.flatnonzero(np.abs(S).max(axis=(0, 1)) > 0.01)
    assert len(significant_rows) >= 4
    for row in significant_rows:
        y_modified = y.copy()
        y_modified[row] = (y[row] + 1) % (y.max() + 1) if y.dtype.kind == "i" else y[row] + 0.01
        with pytest.raises(TrainingDataMismatchError):
            Smoother(model, rows, y_modified)


@pytest.mark.parametrize(("library", "label_type", "options"), make_cases(["xgboost", "lightgbm"]))
def test_native_boosters_and_files(tmp_path, library, label_type, options):
    y, path = LABELS[label_type], tmp_path / "model.json"
    options = {name: value for name, value in options.items() if name != "class_weight"}
    model = make_model(library, label_type, **options).fit(X, y, sample_weight=WEIGHTS)
    native_booster = model.get_booster() if library == "xgboost" else model.booster_
    native_booster.save_model(path)
    loaded_booster = type(native_booster)(model_file=path)
    for booster in (native_booster, pickle.loads(pickle.dumps(native_booster)), loaded_booster):
        assert_exact(booster, QUERY, X, y, WEIGHTS, oracle_model=native_booster, atol=1e-5)


def make_default_model(library, is_classifier=True, **options):
    quiet_params = {
        "xgboost": {"n_jobs": 1},
        "lightgbm": {"n_jobs": 1, "verbose": -1},
        "catboost": {"thread_count": 1, "verbose": False, "allow_writing_files": False},
    }
    return get_library_spec(library)[is_classifier](
        random_state=0, **quiet_params.get(library, {}), **options
    )


def make_rare_class_data():
    rows = np.random.default_rng(1).normal(size=(1000, 3))
    risk = rows[:, 0] + np.random.default_rng(2).normal(size=1000) / 2
    return rows, 1 * (risk > np.quantile(risk, 0.99))


SATURATING_DATASETS = {
    "breast cancer": lambda: load_breast_cancer(return_X_y=True),
    "iris": lambda: load_iris(return_X_y=True),
    "rare class": make_rare_class_data,
}


@pytest.mark.parametrize("is_balanced", [False, True])
@pytest.mark.parametrize("dataset_name", SATURATING_DATASETS)
@pytest.mark.parametrize("library", LIBRARY_SPECS)
def test_default_classifiers_have_bounded_weights(library, dataset_name, is_balanced):
    """Bound the L1 norm of the rows of S: large weights that cancel would still match predict."""
    rows, y = SATURATING_DATASETS[dataset_name]()
    order = np.random.default_rng(0).permutation(len(y))
    rows, y, query = rows[order[16:]], y[order[16:]], rows[order[:32]]
    weights = len(y) / (y.max() + 1) / np.bincount(y)[y] if is_balanced else None
    # border_count=8 reduces the fit time of CatBoost's default 1000 trees.
    model = make_default_model(library, **{"border_count": 8} if library == "catboost" else {})
    S = assert_reproduces_predictions(
        model.fit(rows, y, sample_weight=weights), query, rows, y, weights
    )
    assert np.abs(S).sum(axis=2).mean() < 20


@pytest.mark.parametrize(
    ("library", "options"),
    [
        ("xgboost", {"objective": "reg:tweedie"}),
        ("lightgbm", {"objective": "tweedie"}),
        ("catboost", {"loss_function": "Tweedie:variance_power=1.5", "iterations": 200}),
    ],
)
def test_zero_inflated_labels_have_bounded_weights(library, options):
    data_rng = np.random.default_rng(3)
    rows = data_rng.normal(size=(1532, 3))
    y = data_rng.gamma(2, 1, 1500) * (data_rng.random(1500) < 0.053 * np.exp(rows[32:, 0] / 2))
    assert 0.93 < np.mean(y == 0) < 0.95
    model = make_default_model(library, False, **options).fit(rows[32:], y)
    assert (
        np.abs(assert_reproduces_predictions(model, rows[:64], rows[32:], y)).sum(axis=2).mean()
        < 20
    )


UNPENALIZED_PARAMS = {"reg_lambda": 0, "min_child_weight": 0}


@pytest.mark.parametrize(
    ("library", "options", "weight_scale"),
    [
        ("xgboost", {}, 1e6),
        ("xgboost", UNPENALIZED_PARAMS, 1),
        ("xgboost", UNPENALIZED_PARAMS | {"learning_rate": 1, "subsample": 0.7}, 1e6),
        ("hist", {"learning_rate": 0.9, "min_samples_leaf": 3, "max_iter": 30}, 1e6),
        ("gb", {"learning_rate": 1, "n_estimators": 50}, 1),
    ],
)
@pytest.mark.parametrize("label_type", ["binary", "multiclass"])
def test_saturated_raw_predictions_are_exact_or_rejected(
    library, options, weight_scale, label_type
):
    """A leaf whose training rows all saturate stores rounding error, which new queries expose."""
    y, weights = LABELS[label_type], weight_scale * (WEIGHTS + 0.1)
    model = make_default_model(library, **options).fit(X, y, sample_weight=weights)
    try:
        assert_reproduces_predictions(
            model, np.random.default_rng(4).normal(size=(300, 3)), X, y, weights
        )
    except UnsupportedModelError as error:
        assert "Refit with" in str(error)
        has_noise_leaves = library == "xgboost" and model_parsers.get_library_version(
            "xgboost"
        ) >= (3, 5)
        assert weight_scale > 1 or (has_noise_leaves and "sums are zero" in str(error))


# Three groups of 8 rows. Group 1's mean label equals the baseline, so its leaf's gradients cancel.
X_GROUPED = np.repeat([[0.0], [1.0], [2.0]], 8, axis=0)
CANCELING_LABELS = {
    "binary": np.r_[[0] * 7, 1, [0, 1] * 4, 0, [1] * 7],
    "counts": np.r_[[0.0, 2] * 4, [1, 3] * 4, [2, 4] * 4],
}


@pytest.mark.parametrize(
    ("library", "label_type", "options"),
    [
        case
        for case in make_cases()
        if case.values[1] in CANCELING_LABELS and len(case.values[2]) < 3
    ],
)
def test_leaf_with_canceling_gradients_is_exact(library, label_type, options):
    y = CANCELING_LABELS[label_type]
    options = {name: value for name, value in options.items() if "weight" not in name}
    S = assert_exact(
        make_model(library, label_type, **options).fit(X_GROUPED, y), X_GROUPED[::8], X_GROUPED, y
    )
    # Group 1's leaf value is 0, but its rows must still have more than 1/3 of the total weight.
    assert S[0, 1, 8:16].sum() > 1 / 3


@pytest.mark.parametrize(
    ("library", "label_type", "options"),
    [case for case in make_cases() if case.values[1] in ("real", "counts", "positive")],
)
def test_labels_equal_to_baseline_have_bounded_weights(library, label_type, options):
    # The mean and the median of y are 2, and 8 labels are equal to 2 or within 1e-3 of it.
    deviations = np.linspace(0.05, 1.5, 26) ** 1.3
    y = np.sort(2 + np.r_[deviations, -deviations, [0] * 4, 1e-6, -1e-6, 1e-3, -1e-3])
    y = y[np.argsort(np.argsort(SIGNAL))]
    S = assert_reproduces_predictions(make_model(library, label_type, **options).fit(X, y), X, X, y)
    assert np.abs(S).sum(axis=2).max() < 10


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("library", LIBRARY_SPECS)
def test_class_with_two_rows(library, n_classes):
    y = LABELS["binary"] * (n_classes - 2)
    y[np.argsort(X[:, 2])[:2]] = n_classes - 1
    assert_correct = (
        assert_reproduces_predictions if library == "catboost" and n_classes > 2 else assert_exact
    )
    S = assert_correct(make_model(library, "binary").fit(X, y), X, X, y)
    assert np.abs(S).sum(axis=2).max() < 20


@pytest.mark.parametrize("library", ["gb", "hist", "lightgbm", "catboost"])
@pytest.mark.parametrize(
    "class_names", [[False, True], [-3, 8], ["no", "yes"], ["x", "y", "z"]], ids=str
)
def test_matrix_is_independent_of_class_names(library, class_names):
    codes = LABELS["binary" if len(class_names) == 2 else "multiclass"]
    S_named, S_encoded = (
        assert_reproduces_predictions(make_model(library, "binary").fit(X, y), QUERY, X, y)
        for y in (np.array(class_names)[codes], codes)
    )
    assert_allclose(S_named, S_encoded, 0, 1e-12)


@pytest.mark.parametrize("library", ["gb", "hist", "xgboost", "lightgbm"])
def test_labels_tied_at_median_have_equal_weights(library):
    y = np.r_[[0.0, 0, 0, 0, 0, 1, 2, 3], [4, 4, 4, 4, 4, 3, 5, 6], [8, 8, 8, 8, 8, 9, 9, 1]]
    loss = {"xgboost": {"objective": "reg:absoluteerror"}, "lightgbm": {"objective": "l1"}}
    model = make_model(library, "real", **loss.get(library, {"loss": "absolute_error"})).fit(
        X_GROUPED, y
    )
    (S,) = assert_exact(model, X_GROUPED[::8], X_GROUPED, y)
    assert_allclose(S[0, :5], S[0, 0])
    assert S[0, 0] > 0


def test_exposure_offset_error_suggests_fitting_rates():
    exposure, counts = np.exp(X[:, 2] / 2), LABELS["counts"]
    for library, objective, offset_parameter in [
        ("xgboost", "count:poisson", "base_margin"),
        ("lightgbm", "poisson", "init_score"),
    ]:
        model = make_model(library, "counts", objective=objective)
        with pytest.raises(ValueError, match=f"(?s){offset_parameter}.*exposure.*sample_weight"):
            Smoother(model.fit(X, counts, **{offset_parameter: np.log(exposure)}), X, counts)
        rates = counts / exposure
        assert_exact(model.fit(X, rates, sample_weight=exposure), QUERY, X, rates, exposure)


@pytest.mark.parametrize(
    "model",
    [
        xgb.XGBRegressor(n_estimators=3, objective="reg:logistic"),
        xgb.XGBRegressor(n_estimators=3, objective="binary:logistic"),
        lgb.LGBMRegressor(n_estimators=3, objective="cross_entropy", verbose=-1),
        lgb.LGBMRegressor(n_estimators=3, objective="binary", verbose=-1),
    ],
    ids=lambda model: model.objective,
)
def test_regressor_with_logistic_objective_is_explained_as_regressor(model):
    rows = np.random.default_rng(0).normal(size=(200, 2))
    labels = 1.0 * (rows[:, 0] > 0.5)
    explanation = Smoother(model.fit(rows, labels), rows, labels).explain(rows)
    assert explanation.explained_class is None
    assert_allclose(explanation.prediction, model.predict(rows), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "n_classes", "cause"),
    [
        (ens.HistGradientBoostingClassifier(max_iter=2), 1, "single class"),
        (lgb.LGBMClassifier(n_estimators=2, verbose=-1), 1, "single class"),
        (xgb.XGBClassifier(n_estimators=0), 2, "no trees"),
    ],
)
def test_degenerate_classifier_raises_with_cause(model, n_classes, cause):
    rows, labels = np.arange(60.0)[:, None], np.arange(60) % n_classes
    with pytest.raises(UnsupportedModelError, match=cause):
        Smoother(model.fit(rows, labels), rows, labels)
