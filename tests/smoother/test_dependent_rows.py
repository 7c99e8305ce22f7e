"""Tests of intervals, searches and label outlier scores on duplicated rows and on grouped rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import BaggingRegressor, RandomForestClassifier, RandomForestRegressor
from sklearn.metrics import brier_score_loss, mean_squared_error
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sklearn_smoother as sm
from sklearn_smoother._smoother import get_smoother_state
from sklearn_smoother._smoother.intervals import cross_fitting, difficulty_features
from sklearn_smoother._smoother.intervals.duplicates import find_duplicates

ROW_COUNT = 500
ROW_INDICES = np.arange(ROW_COUNT)


def make_independent_data(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 3))
    return X, 2 * X[:, 0] + rng.normal(size=row_count)


def make_grouped_data(rng, group_count, group_size):
    groups = rng.permutation(np.arange(group_count).repeat(group_size))
    X = rng.normal(size=(group_count, 4))[groups] + 0.05 * rng.normal(size=(len(groups), 4))
    y = X[:, 0] + rng.normal(size=group_count)[groups] + 0.3 * rng.normal(size=len(groups))
    return X, y, groups


def make_discrete_data(data_type, row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(12 if data_type == "sparse_grid" else 4, size=(row_count, 3)).astype(float)
    y = rng.poisson(1 + X[:, 0]).astype(float)
    if data_type == "deterministic":
        y = np.sin(X @ [1, 4, 16])
    elif data_type == "distinct_labels":
        y = X @ [10, 100, 1000] + rng.integers(2, size=row_count)
    elif data_type == "redundant_columns":
        X = np.c_[X, X, X, X**2]
    elif data_type == "zero_inflated":
        X = rng.exponential(size=X.shape) * (rng.random(X.shape) < 0.3)
        y = rng.poisson(3 * X.sum(axis=1)).astype(float)
    return X, y


def compute_coverage(intervals, X, y):
    low, high = intervals.predict_interval(X).T
    return np.mean((low <= y) & (y <= high))


def make_forest(tree_count=60, **parameters):
    return sm.SmootherForestRegressor(tree_count, random_state=0, **parameters)


X, Y = make_independent_data(ROW_COUNT, 0)
TEST_DATA = make_independent_data(3000, 1)
REPEATED_INDICES = {
    "twice": np.tile(ROW_INDICES, 2),
    "three_times": ROW_INDICES.repeat(3),
    "ten_times": np.tile(ROW_INDICES, 10),
    "some_rows": np.r_[ROW_INDICES, ROW_INDICES[:200].repeat(4)],
    "resampled": np.random.default_rng(0).integers(ROW_COUNT, size=1500),
    "large_labels": np.r_[ROW_INDICES, ROW_INDICES[Y > 2].repeat(8)],
}


@pytest.mark.parametrize("name", REPEATED_INDICES)
def test_out_of_bag_coverage_and_error_with_repeated_rows(name):
    row_indices = REPEATED_INDICES[name]
    search = sm.OutOfBagSearch(make_forest(), {"max_features": [2]}).fit(
        X[row_indices], Y[row_indices]
    )
    assert 0.87 <= compute_coverage(search.best_estimator_, *TEST_DATA) <= 0.945
    test_error = mean_squared_error(TEST_DATA[1], search.predict(TEST_DATA[0]))
    assert -search.cv_results_["mean_test_neg_error"][0] == pytest.approx(test_error, rel=0.2)


def test_search_does_not_overfit_duplicates():
    row_indices = REPEATED_INDICES["three_times"]
    search = sm.OutOfBagSearch(make_forest(30), {"min_samples_leaf": [1, 30]})
    assert search.fit(X[row_indices], Y[row_indices]).best_params_ == {"min_samples_leaf": 30}


def test_search_brier_score_with_oversampled_class():
    labels, test_labels = (np.where(y > 2.5, "rare", "common") for y in (Y, TEST_DATA[1]))
    row_indices = np.r_[ROW_INDICES, ROW_INDICES[labels == "rare"].repeat(6)]
    search = sm.OutOfBagSearch(RandomForestClassifier(40, random_state=0), {"max_depth": [None]})
    probabilities = search.fit(X[row_indices], labels[row_indices]).predict_proba(TEST_DATA[0])[
        :, 1
    ]
    expected = brier_score_loss(test_labels == "rare", probabilities)
    assert -search.cv_results_["mean_test_neg_error"][0] == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), RandomForestRegressor(20, random_state=0)),
        TransformedTargetRegressor(make_forest(20), func=np.arcsinh, inverse_func=np.sinh),
        sm.SmootherRegressor(BaggingRegressor(n_estimators=20, max_samples=2300, random_state=0)),
        sm.KernelForestRegressor(RandomForestRegressor(20, random_state=0)),
        make_forest(20, criterion="absolute_error", max_depth=6),
        MultiOutputRegressor(make_forest(20)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_wrapped_forests_are_refitted_without_duplicates(model):
    row_indices = ROW_INDICES.repeat(5)
    y = (
        np.c_[Y[row_indices], -Y[row_indices]]
        if isinstance(model, MultiOutputRegressor)
        else Y[row_indices]
    )
    intervals = sm.Smoother(model.fit(X[row_indices], y), X[row_indices], y).calibrate(output=0)
    assert "500 rows" in repr(intervals)
    assert 0.87 <= compute_coverage(intervals, *TEST_DATA) <= 0.95


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize(
    "data_type",
    [
        "dense_grid",
        "sparse_grid",
        "deterministic",
        "distinct_labels",
        "redundant_columns",
        "zero_inflated",
    ],
)
def test_random_collisions_are_not_duplicates(data_type, container):
    features, y = make_discrete_data(data_type, 1000, 0)
    assert len(np.unique(np.c_[features, y], axis=0)) < 980
    assert find_duplicates(container(features), y) is None
    if data_type != "deterministic":
        source_indices = find_duplicates(container(np.tile(features, (3, 1))), np.tile(y, 3))
        assert_array_equal(np.unique(source_indices, return_counts=True)[1], np.full(1000, 3))


def make_integer_label_data(data_type, row_count, seed):
    rng = np.random.default_rng(seed)
    features = rng.integers(5, size=(row_count, 5)).astype(float)
    if data_type == "mixed":
        features = features % 3
        features[::2] = rng.normal(size=features[::2].shape)
    return features, np.round(features[:, 0] + rng.normal(size=row_count))


def make_point_mass_data(data_type, row_count, seed):
    rng = np.random.default_rng(seed)
    if data_type == "list_price":
        products = rng.integers(300, size=row_count)
        discounts = rng.uniform(0, 0.2, row_count) * (rng.random(row_count) < 0.3)
        return X[products], (10 + Y[products]) * (1 - discounts)
    features, y = make_independent_data(row_count, seed)
    is_nonzero = rng.random(row_count) > 0.25
    return features * is_nonzero[:, None], y * is_nonzero


@pytest.mark.parametrize("data_type", ["discrete", "mixed"])
@pytest.mark.parametrize(
    "row_indices",
    [np.random.default_rng(0).integers(ROW_COUNT, size=2000), ROW_INDICES.repeat(5)[:-1]],
    ids=["resampled", "one_row_missing"],
)
def test_duplicates_are_detected_among_random_collisions(data_type, row_indices):
    features, y = make_integer_label_data(data_type, ROW_COUNT, 0)
    assert find_duplicates(features, y) is None
    search = sm.OutOfBagSearch(make_forest(40), {}).fit(features[row_indices], y[row_indices])
    test_data = make_integer_label_data(data_type, 3000, 1)
    assert 0.87 <= compute_coverage(search.best_estimator_, *test_data) <= 0.95
    test_error = mean_squared_error(test_data[1], search.predict(test_data[0]))
    assert -search.cv_results_["mean_test_neg_error"][0] == pytest.approx(test_error, rel=0.2)


def test_rare_feature_duplicates_are_detected_among_random_collisions():
    features, y = make_integer_label_data("mixed", ROW_COUNT, 0)
    row_indices = np.r_[ROW_INDICES, ROW_INDICES[:20:2]]
    assert_array_equal(find_duplicates(features[row_indices], y[row_indices]), row_indices)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_one_hot_rows_with_deterministic_labels_are_not_duplicates(container):
    codes = np.random.default_rng(0).integers(4, size=(2000, 4))
    assert find_duplicates(container(np.eye(4)[codes].reshape(2000, -1)), codes[:, 0] // 2) is None


@pytest.mark.parametrize("data_type", ["zero_row", "list_price"])
def test_point_masses_are_not_duplicates_or_leakage(data_type):
    train_data, held_out_data = (
        make_point_mass_data(data_type, 900, 2),
        make_point_mass_data(data_type, 400, 3),
    )
    assert find_duplicates(*train_data) is None
    smoother = make_forest(20).fit(*train_data).smoother_
    assert "900 rows" in repr(smoother.calibrate())
    assert "400 rows" in repr(smoother.calibrate(*held_out_data))
    with pytest.raises(ValueError, match="are training rows"):
        smoother.calibrate(train_data[0][:400], train_data[1][:400])


def test_held_out_rows_from_lookup_table_are_accepted():
    train_indices, held_out_indices = np.random.default_rng(0).integers(ROW_COUNT, size=(2, 900))
    intervals = make_booster_smoother(X[train_indices], Y[train_indices]).calibrate(
        X[held_out_indices], Y[held_out_indices]
    )
    assert "900 rows" in repr(intervals)


@pytest.mark.parametrize(
    "groups", [ROW_INDICES.repeat(5), np.arange(5 * ROW_COUNT)], ids=["sources", "singletons"]
)
def test_groups_of_identical_rows_are_refitted(groups):
    smoother = make_forest(20).fit(X.repeat(5, axis=0), Y.repeat(5)).smoother_
    actual, expected = smoother.calibrate(groups=groups), smoother.calibrate()
    assert_array_equal(actual.predict_interval(X), expected.predict_interval(X))
    with pytest.raises(ValueError, match="Hold groups out"):
        smoother.calibrate(groups=ROW_INDICES.repeat(5) // 2)


def test_groups_distinguish_duplicates_from_random_collisions():
    features, y = make_discrete_data("dense_grid", ROW_COUNT, 0)
    row_indices = REPEATED_INDICES["resampled"]
    intervals = (
        make_forest()
        .fit(features[row_indices], y[row_indices])
        .smoother_.calibrate(groups=row_indices)
    )
    assert f"{len(set(row_indices))} rows" in repr(intervals)
    assert 0.87 <= compute_coverage(intervals, *make_discrete_data("dense_grid", 3000, 1)) <= 0.95


def test_discrete_data_is_not_overcovered():
    forest = make_forest().fit(*make_discrete_data("dense_grid", 1500, 0))
    assert 0.87 <= compute_coverage(forest, *make_discrete_data("dense_grid", 5000, 1)) <= 0.94


def test_duplicates_are_detected_with_discrete_x_and_continuous_y():
    row_indices = REPEATED_INDICES["some_rows"]
    assert_array_equal(find_duplicates(X[row_indices].round(), Y[row_indices]), row_indices)


@pytest.mark.parametrize("input_type", ["sparse", "categorical", "sampler"])
def test_outlier_scores_refit_for_all_input_types(input_type):
    labels, row_indices = (Y > 1.5).astype(int), ROW_INDICES.repeat(np.where(Y > 1.5, 8, 1))
    features, model = X, RandomForestClassifier(20, random_state=0)
    if input_type == "sparse":
        features = sparse.csr_array(X)
    elif input_type == "categorical":
        if "categorical_features" not in model.get_params():
            pytest.skip("Categorical splits need scikit-learn 1.10.")
        features = pd.DataFrame({"number": X[:, 0], "code": pd.Categorical(ROW_INDICES % 5)})
        model.set_params(categorical_features=["code"])
    else:
        imblearn = pytest.importorskip("imblearn")
        sampler = imblearn.over_sampling.RandomOverSampler(random_state=0)
        model, row_indices = imblearn.pipeline.make_pipeline(sampler, model), ROW_INDICES
    train_data = (
        features.iloc[row_indices] if input_type == "categorical" else features[row_indices],
        labels[row_indices],
    )
    smoother = sm.Smoother(model.fit(*train_data), *train_data)
    scores = smoother.label_outlier_scores()[get_smoother_state(smoother).labels.values[:, 0] == 1]
    # Without a refit, duplicates would predict these rows, and all scores would be near zero.
    assert np.mean(scores > 1) > 0.15


def test_few_duplicates_skip_refit_and_preserve_oob_matrix(monkeypatch):
    monkeypatch.setattr(cross_fitting, "clone", None)
    row_indices = np.r_[ROW_INDICES, ROW_INDICES[:20]]
    forest = make_forest(oob_score=True).fit(X[row_indices], Y[row_indices])
    assert "500 rows" in repr(forest.smoother_.calibrate())
    assert_allclose(forest.smoother_.matrix(oob=True) @ Y[row_indices], forest.oob_prediction_)


@pytest.mark.parametrize("copy_count", [2, 10])
def test_repeated_corrupted_label_has_largest_outlier_score(copy_count):
    row_indices, y = np.r_[ROW_INDICES, [7] * (copy_count - 1)], Y + 10 * (ROW_INDICES == 7)
    scores = make_forest().fit(X[row_indices], y[row_indices]).smoother_.label_outlier_scores()
    assert scores[row_indices == 7].min() > scores[row_indices != 7].max()


def make_booster_smoother(features, y):
    model = LGBMRegressor(n_estimators=60, n_jobs=1, verbose=-1).fit(features, y)
    return sm.Smoother(model, features, y)


def test_repeated_held_out_rows_count_once():
    smoother, row_indices = (
        make_booster_smoother(*make_independent_data(600, 2)),
        REPEATED_INDICES["some_rows"],
    )
    actual, expected = smoother.calibrate(X[row_indices], Y[row_indices]), smoother.calibrate(X, Y)
    assert_array_equal(actual.predict_interval(X), expected.predict_interval(X))


def test_repeated_training_rows_are_rejected_as_calibration_rows():
    smoother = make_booster_smoother(X[REPEATED_INDICES["twice"]], Y[REPEATED_INDICES["twice"]])
    with pytest.raises(ValueError, match="are training rows"):
        smoother.calibrate(X[:300], Y[:300])


@pytest.mark.parametrize("is_booster", [True, False], ids=["booster", "forest"])
def test_held_out_coverage_with_and_without_groups(is_booster):
    coverages = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        train_data, test_data = (
            make_grouped_data(rng, 150, 8)[:2],
            make_grouped_data(rng, 2000, 1)[:2],
        )
        *held_out_data, groups = make_grouped_data(rng, 60, 25)
        model_or_smoother = (
            make_booster_smoother(*train_data) if is_booster else make_forest(20).fit(*train_data)
        )
        smoother = getattr(model_or_smoother, "smoother_", model_or_smoother)
        results = [smoother.calibrate(*held_out_data, groups=value) for value in (None, groups)]
        coverages.append([compute_coverage(intervals, *test_data) for intervals in results])
    assert_allclose(np.mean(coverages, axis=0), 0.905, atol=0.035)


def test_independent_held_out_rows_match_singleton_groups():
    smoother = make_booster_smoother(X, Y)
    for seed in range(2, 8):
        held_out_data = make_independent_data(300, seed)
        results = [
            smoother.calibrate(*held_out_data, groups=value) for value in (None, ROW_INDICES[:300])
        ]
        assert_array_equal(*(intervals.predict_interval(X) for intervals in results))


def test_difficulty_feature_excludes_same_group_errors(monkeypatch):
    rng = np.random.default_rng(0)
    state = get_smoother_state(make_booster_smoother(*make_grouped_data(rng, 100, 5)[:2]))
    monkeypatch.setattr(state.operator.leaf_predictor, "rows_per_block", 17)
    features, errors, groups = make_grouped_data(rng, 20, 7)
    query, dependence = state.make_query(features), difficulty_features.SampleDependence(20, groups)
    original_feature, shifted_feature = (
        difficulty_features._build_leaf_table(
            state,
            state.operator,
            1,
            query,
            row_errors,
            np.ones(140),
            dependence,
            difficulty_features.ExecutionContext(),
        )[1]
        for row_errors in (errors, errors + 5 * (groups == 3))
    )
    assert_allclose(original_feature[groups == 3], shifted_feature[groups == 3], atol=1e-12)
    assert not np.allclose(original_feature[groups != 3], shifted_feature[groups != 3])


def test_out_of_bag_calibration_excludes_entire_groups():
    rng = np.random.default_rng(0)
    features, y, groups = make_grouped_data(rng, 500, 2)
    smoother, test_data = (
        make_forest(100).fit(features, y).smoother_,
        make_grouped_data(rng, 3000, 1),
    )
    intervals = smoother.calibrate(groups=[f"customer {code}" for code in groups])
    assert 0.87 <= compute_coverage(pickle.loads(pickle.dumps(intervals)), *test_data[:2]) <= 0.93
    assert compute_coverage(smoother.calibrate(), *test_data[:2]) < 0.85
    with pytest.raises(ValueError, match="Hold groups out"):
        smoother.calibrate(groups=groups // 10)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (ROW_INDICES[:9], r"each of the 500 rows of X.*shape \(9,\)"),
        (ROW_INDICES % 3, "at least 10"),
    ],
)
def test_invalid_held_out_groups_raise(groups, message):
    with pytest.raises(ValueError, match=message):
        make_booster_smoother(*TEST_DATA).calibrate(X, Y, groups=groups)
