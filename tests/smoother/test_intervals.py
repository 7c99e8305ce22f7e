"""Tests of prediction intervals: coverage, adaptivity, input validation and pickling."""

import pickle
from functools import cache

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble as ens
from sklearn.base import clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer, StandardScaler
from xgboost import XGBRegressor

import sklearn_smoother as sm
from sklearn_smoother._smoother import get_smoother_state
from sklearn_smoother._smoother.intervals.calibration import _compute_score_thresholds

from cases import SUPPORTED_MODELS


def make_data(n_rows, seed):
    """Return X and positive labels with skewed noise whose scale increases with X[:, 1]."""
    rng = np.random.default_rng(seed)
    X = rng.random((n_rows, 5))
    return X, 1 + 3 * X[:, 0] + (0.1 + 2 * X[:, 1] ** 2) * rng.exponential(size=n_rows)


TRAIN_DATA, CALIBRATION_DATA, TEST_DATA = make_data(500, 0), make_data(1000, 1), make_data(2000, 2)
QUERIES = TEST_DATA[0][:50]
FOREST = sm.SmootherForestRegressor(60, min_samples_leaf=5, random_state=0)
BOOSTER = LGBMRegressor(n_estimators=30, verbose=-1, n_jobs=1)
parametrize_models = pytest.mark.parametrize("model", [FOREST, BOOSTER], ids=["forest", "booster"])


@cache
def get_smoother(model):
    return sm.Smoother(clone(model).fit(*TRAIN_DATA), *TRAIN_DATA)


@cache
def get_intervals(model):
    return get_smoother(model).calibrate(*CALIBRATION_DATA)


def assert_coverage(intervals, X=TEST_DATA[0], y=TEST_DATA[1], weights=None, tolerance=0.025):
    """Assert that 5% of the labels fall on each side of the 90% intervals."""
    lower, upper = intervals.predict_interval(X).T
    assert np.isfinite([lower, upper]).all()
    assert_allclose(np.average([y < lower, y > upper], 1, weights), 0.05, atol=tolerance)


def get_class_name(model):
    return type(model).__name__


@pytest.mark.parametrize(
    "model",
    [
        *(
            models[0]
            for models in SUPPORTED_MODELS.values()
            if models and not is_classifier(models[0])
        ),
        ens.ExtraTreesRegressor(10, random_state=0),
        ens.RandomForestRegressor(5, criterion="absolute_error", max_depth=3, random_state=0),
        ens.VotingRegressor([("a", FOREST), ("b", BOOSTER)]),
        ens.GradientBoostingRegressor(init=KNeighborsRegressor(), n_estimators=9, random_state=0),
        ens.GradientBoostingRegressor(loss="quantile", alpha=0.99, n_estimators=9, random_state=0),
        ens.HistGradientBoostingRegressor(loss="gamma", max_iter=20),
        clone(BOOSTER).set_params(objective="tweedie"),
        XGBRegressor(n_estimators=30, n_jobs=1),
        XGBRegressor(
            n_estimators=1, num_parallel_tree=10, learning_rate=1, subsample=0.8, n_jobs=1
        ),
        sm.CenteredForestRegressor(10, random_state=0),
        sm.MedianForestRegressor(10, random_state=0),
        sm.KernelForestRegressor(FOREST),
        sm.SingularKernelRegressor(),
        make_pipeline(StandardScaler(), FOREST),
    ],
    ids=get_class_name,
)
def test_coverage_for_every_regressor_type(model):
    assert_coverage(
        sm.Smoother(clone(model).fit(*TRAIN_DATA), *TRAIN_DATA).calibrate(*CALIBRATION_DATA)
    )


@pytest.mark.parametrize(
    "model",
    [
        ens.RandomForestRegressor(60, max_features=2, random_state=0),
        ens.BaggingRegressor(n_estimators=60, bootstrap=False, max_samples=0.4, random_state=0),
        sm.OutOfBagSearch(FOREST, {"max_features": [1, 3]}),
    ],
    ids=get_class_name,
)
def test_out_of_bag_calibration_coverage(model):
    assert_coverage(get_smoother(model).calibrate(), tolerance=0.03)


def test_out_of_bag_intervals_do_not_overcover_with_few_trees():
    miss_rates = []
    for seed in range(10, 16):
        forest = sm.SmootherForestRegressor(30, max_features=2, random_state=0)
        lower, upper = forest.fit(*make_data(1000, seed)).predict_interval(TEST_DATA[0], 0.8).T
        miss_rates.append(np.mean([TEST_DATA[1] < lower, TEST_DATA[1] > upper], axis=1))
    assert_allclose(np.mean(miss_rates, axis=0), 0.1, atol=0.015)


def test_drop_in_recalibrates_after_refit():
    forest = clone(FOREST).fit(*TRAIN_DATA)
    initial_bounds = forest.predict_interval(QUERIES, 0.8)
    assert_array_equal(initial_bounds, forest.smoother_.calibrate().predict_interval(QUERIES, 0.8))
    refitted_bounds = forest.fit(TRAIN_DATA[0], 4 * TRAIN_DATA[1]).predict_interval(QUERIES, 0.8)
    assert_allclose(refitted_bounds, 4 * initial_bounds, rtol=1e-5)


@parametrize_models
def test_intervals_adapt_to_noise_scale_and_skew(model):
    lower, upper = get_intervals(model).predict_interval(TEST_DATA[0]).T
    widths, high_noise_mask, low_noise_mask = (
        upper - lower,
        TEST_DATA[0][:, 1] > 0.8,
        TEST_DATA[0][:, 1] < 0.2,
    )
    assert widths[high_noise_mask].mean() > 2.5 * widths[low_noise_mask].mean()
    point_predictions = clone(model).fit(*TRAIN_DATA).predict(TEST_DATA[0])
    assert (upper - point_predictions)[high_noise_mask].mean() > 1.4 * (point_predictions - lower)[
        high_noise_mask
    ].mean()


@parametrize_models
def test_intervals_are_nested(model):
    levels = np.linspace(0.001, 0.998, 40)
    bounds = np.array([get_intervals(model).predict_interval(QUERIES, level) for level in levels])
    assert (bounds[0, :, 0] <= bounds[0, :, 1]).all()
    assert (np.diff(bounds, axis=0) * [-1, 1] >= 0).all()


@parametrize_models
def test_mean_coverage_with_small_calibration_set(model):
    coverages = []
    for seed in range(10, 40):
        lower, upper = (
            get_smoother(model).calibrate(*make_data(39, seed)).predict_interval(TEST_DATA[0]).T
        )
        coverages.append(np.mean((lower <= TEST_DATA[1]) & (TEST_DATA[1] <= upper)))
    assert 0.88 < np.mean(coverages) < 0.94


@pytest.mark.parametrize(
    ("n_rows", "coverage", "rank"), [(19, 0.9, 1), (38, 0.9, 1), (99, 0.8, 10)]
)
def test_ranks_match_split_conformal_prediction(n_rows, coverage, rank):
    for weights in (None, np.full(n_rows, 0.3)):
        assert list(_compute_score_thresholds(np.arange(1.0, n_rows + 1), weights, coverage)) == [
            rank,
            n_rows + 1 - rank,
        ]


def test_insufficient_calibration_rows_error_reports_counts():
    intervals = get_smoother(FOREST).calibrate(*make_data(18, 3))
    with pytest.raises(ValueError, match="at least 19 calibration rows, got 18"):
        intervals.predict_interval(QUERIES)
    with pytest.raises(ValueError, match="at least 3 calibration rows, got 1"):
        get_smoother(BOOSTER).calibrate(*make_data(1, 3)).predict_interval(QUERIES, 0.5)
    unequal_weight_intervals = get_smoother(FOREST).calibrate(
        *CALIBRATION_DATA, sample_weight=np.r_[1e6, np.ones(999)]
    )
    with pytest.raises(ValueError, match="unequal weights"):
        unequal_weight_intervals.predict_interval(QUERIES)


@parametrize_models
@pytest.mark.parametrize("label", [0.0, 0.1, -3e7])
def test_constant_labels_give_zero_width_intervals(model, label):
    y = np.full(500, label)
    smoother = sm.Smoother(clone(model).fit(TRAIN_DATA[0], y), TRAIN_DATA[0], y)
    assert (
        smoother.calibrate(CALIBRATION_DATA[0][:500], y).predict_interval(QUERIES) == label
    ).all()


def test_zero_errors_give_degenerate_intervals_containing_labels():
    X = np.random.default_rng(0).integers(4, size=(600, 1))
    y = 0.1 * X[:, 0] - 0.1
    forest = clone(FOREST).fit(X[:300], y[:300])
    for intervals in (forest.smoother_.calibrate(), forest.smoother_.calibrate(X[300:], y[300:])):
        lower, upper = intervals.predict_interval(X).T
        assert ((lower <= y) & (y <= upper) & (upper - lower < 1e-9)).all()


@parametrize_models
def test_intervals_are_clipped_to_label_bounds(model):
    (X, y), calibration_data = ((X, y.clip(2, 5)) for X, y in (TRAIN_DATA, CALIBRATION_DATA))
    intervals = sm.Smoother(clone(model).fit(X, y), X, y).calibrate(*calibration_data)
    bounds = intervals.predict_interval(TEST_DATA[0])
    assert (bounds.min(), bounds.max()) == (2, 5)


@parametrize_models
def test_outlier_label_does_not_widen_intervals(model):
    outlier_intervals = get_smoother(model).calibrate(
        CALIBRATION_DATA[0], np.r_[1e200, CALIBRATION_DATA[1][1:]]
    )
    widths = (
        np.ptp(calibrated_intervals.predict_interval(TEST_DATA[0]), axis=1)
        for calibrated_intervals in (outlier_intervals, get_intervals(model))
    )
    assert_allclose(*(width.mean() for width in widths), rtol=0.1)


@parametrize_models
@pytest.mark.parametrize(
    "transform",
    [
        {"func": np.log, "inverse_func": np.exp},
        {"func": np.sqrt, "inverse_func": np.square},
        {"func": np.reciprocal, "inverse_func": np.reciprocal},
        {"func": np.negative, "inverse_func": np.negative},
        {"transformer": StandardScaler()},
        {"transformer": PowerTransformer("box-cox")},
    ],
    ids=["log", "root", "reciprocal", "negative", "standard", "box-cox"],
)
def test_transformed_target_coverage_and_nesting_in_original_units(model, transform):
    intervals = get_intervals(TransformedTargetRegressor(model, **transform))
    assert_coverage(intervals)
    bounds = np.array(
        [intervals.predict_interval(TEST_DATA[0], level) for level in (0.5, 0.9, 0.998)]
    )
    assert (np.diff(bounds, axis=0) * [-1, 1] >= 0).all()


def test_label_outside_transform_domain_is_reported():
    model = TransformedTargetRegressor(FOREST, func=np.log, inverse_func=np.exp)
    with pytest.raises(ValueError, match=r"-2\.0.*transform"):
        get_smoother(model).calibrate(CALIBRATION_DATA[0], np.r_[-2, CALIBRATION_DATA[1][1:]])


@pytest.mark.parametrize("model", [FOREST, MultiOutputRegressor(BOOSTER)], ids=get_class_name)
def test_multioutput_model_is_calibrated_per_output(model):
    train_data, (X, Y), test_data = (
        (X, np.c_[X[:, 2], -y]) for X, y in (TRAIN_DATA, CALIBRATION_DATA, TEST_DATA)
    )
    smoother = sm.Smoother(clone(model).fit(*train_data), *train_data)
    intervals = pickle.loads(pickle.dumps(smoother.calibrate(X, Y, output=1)))
    assert_coverage(intervals, test_data[0], test_data[1][:, 1])
    output_intervals = smoother.select(output=1).calibrate(X, Y[:, 1])
    assert_array_equal(
        output_intervals.predict_interval(QUERIES), intervals.predict_interval(QUERIES)
    )
    with pytest.raises(ValueError, match="output="):
        smoother.calibrate(X, Y)


@parametrize_models
@pytest.mark.filterwarnings("ignore:.*drawn by every tree")
def test_sample_weight_gives_weighted_coverage(model):
    """Rows with weight 4 have extra noise, and no feature distinguishes them from the others."""
    (X, y), rng = make_data(6000, 4), np.random.default_rng(0)
    weights = rng.choice([1.0, 4.0], len(y), p=[0.8, 0.2])
    y = y + (weights > 1) * rng.normal(0, 3, len(y))
    fitted_model = clone(model).fit(X[:1500], y[:1500], sample_weight=weights[:1500])
    smoother = sm.Smoother(fitted_model, X[:1500], y[:1500], sample_weight=weights[:1500])
    test_data, calibration_slice = (X[3000:], y[3000:], weights[3000:]), slice(1500, 3000)
    assert_coverage(
        smoother.calibrate(
            X[calibration_slice], y[calibration_slice], sample_weight=weights[calibration_slice]
        ),
        *test_data,
    )
    if model is FOREST:
        assert_coverage(smoother.calibrate(), *test_data)


@parametrize_models
def test_zero_weight_rows_are_ignored(model):
    X, y = np.r_[CALIBRATION_DATA[0], QUERIES], np.r_[CALIBRATION_DATA[1], np.full(50, -999)]
    intervals = get_smoother(model).calibrate(X, y, sample_weight=7 * (y > 0))
    assert_allclose(
        *(
            calibrated_intervals.predict_interval(QUERIES)
            for calibrated_intervals in (intervals, get_intervals(model))
        )
    )


@parametrize_models
def test_intervals_are_independent_of_container_n_jobs_and_batch_size(model):
    expected = get_intervals(model).predict_interval(QUERIES)
    smoother = sm.Smoother(clone(model).fit(*TRAIN_DATA), *TRAIN_DATA, n_jobs=2)
    for convert_input in (np.ndarray.tolist, np.asfortranarray, sparse.csr_array):
        intervals = smoother.calibrate(
            convert_input(CALIBRATION_DATA[0]), pd.Series(CALIBRATION_DATA[1])
        )
        assert_array_equal(intervals.predict_interval(convert_input(QUERIES)), expected)
    assert_allclose(intervals.predict_interval(QUERIES[7:8]), expected[7:8], rtol=1e-12)


@parametrize_models
def test_dask_queries_are_lazy(model):
    frame = pd.DataFrame(TRAIN_DATA[0], columns=list("abcde"))
    smoother = sm.Smoother(clone(model).fit(frame, TRAIN_DATA[1]), frame, TRAIN_DATA[1])
    rows = dd.from_pandas(pd.DataFrame(CALIBRATION_DATA[0], columns=list("abcde")), npartitions=3)
    lazy_bounds = smoother.calibrate(rows, da.from_array(CALIBRATION_DATA[1])).predict_interval(
        rows
    )
    assert isinstance(lazy_bounds, da.Array)
    assert_allclose(
        lazy_bounds.compute(),
        get_intervals(model).predict_interval(CALIBRATION_DATA[0]),
        rtol=1e-12,
    )


@parametrize_models
def test_pickle_round_trip_is_exact_and_omits_calibration_rows(model):
    intervals = get_intervals(model)
    pickle_bytes = pickle.dumps(intervals)
    assert_array_equal(
        *(
            calibrated_intervals.predict_interval(TEST_DATA[0])
            for calibrated_intervals in (pickle.loads(pickle_bytes), intervals)
        )
    )
    assert (
        len(pickle_bytes) - len(pickle.dumps(get_smoother(model))) < CALIBRATION_DATA[0].nbytes / 2
    )
    with pytest.raises(ValueError, match="Upgrade"):
        sm.Intervals.__new__(sm.Intervals).__setstate__({**intervals.__getstate__(), "format": 99})


def test_booster_interval_predicts_leaves_once_without_forward_pass(monkeypatch):
    intervals, operator = get_intervals(BOOSTER), get_smoother_state(get_smoother(BOOSTER)).operator
    batch_sizes, original_prepare_query = [], type(operator).prepare_queries
    monkeypatch.setattr(type(operator), "matmat", None)
    monkeypatch.setattr(
        type(operator),
        "prepare_queries",
        lambda *args: batch_sizes.append(len(args[1])) or original_prepare_query(*args),
    )
    intervals.predict_interval(TEST_DATA[0])
    assert sum(batch_sizes) == len(TEST_DATA[0])


@pytest.mark.parametrize("model", [BOOSTER, ens.ExtraTreesRegressor(3), KNeighborsRegressor()])
def test_model_without_out_of_bag_rows_raises_with_remedy(model):
    with pytest.raises(sm.UnsupportedModelError, match=r"calibrate\(X_held_out, y_held_out\)"):
        get_smoother(model).calibrate()


def test_classifier_and_missing_y_train_raise():
    classifier = sm.SmootherForestClassifier(3).fit(TRAIN_DATA[0], TRAIN_DATA[1] > 3)
    with pytest.raises(sm.UnsupportedModelError, match="classifier"):
        classifier.smoother_.calibrate()
    with pytest.raises(ValueError, match="y_train"):
        sm.Smoother(ens.RandomForestRegressor(3).fit(*TRAIN_DATA), TRAIN_DATA[0]).calibrate()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y": None}, "must be passed together"),
        ({"X": None}, "must be passed together"),
        ({"X": None, "y": None, "sample_weight": np.ones(500)}, "sample_weight requires both"),
        ({"y": CALIBRATION_DATA[1][:9]}, "1,000 rows, and y has 9"),
        ({"y": np.r_[np.nan, CALIBRATION_DATA[1][1:]]}, "NaN"),
        ({"y": CALIBRATION_DATA[0]}, "5 columns"),
        ({"X": CALIBRATION_DATA[0][:, :2]}, "features"),
        ({"sample_weight": -CALIBRATION_DATA[1]}, "negative"),
        ({"sample_weight": np.ones(9)}, "each of the 1,000"),
    ],
)
def test_invalid_calibration_data_raises(overrides, message):
    with pytest.raises(ValueError, match=message):
        get_smoother(FOREST).calibrate(
            **{"X": CALIBRATION_DATA[0], "y": CALIBRATION_DATA[1], **overrides}
        )


@pytest.mark.parametrize("coverage", [0, 1, 90, np.nan, "0.9", [0.8, 0.9]])
def test_invalid_coverage_raises(coverage):
    with pytest.raises((TypeError, ValueError), match="coverage must"):
        get_intervals(FOREST).predict_interval(QUERIES, coverage)
