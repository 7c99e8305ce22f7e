"""Tests of the adapters for imbalanced-learn's Pipeline and ensembles."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from imblearn import FunctionSampler, combine, ensemble
from imblearn import over_sampling as over
from imblearn import under_sampling as under
from imblearn.pipeline import make_pipeline
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.preprocessing import StandardScaler

import sklearn_smoother as sm
from sklearn_smoother import Smoother, TrainingDataMismatchError, UnsupportedModelError
from sklearn_smoother._smoother import get_smoother_state
from sklearn_smoother._utils.dataframes import select_rows_or_missing

import oracle
from cases import SMALL_ENSEMBLE_PARAMS, clone_with_params, get_synthetic_dataset

ROW_NAMES = [f"row {i}" for i in range(80)]
X = pd.DataFrame(get_synthetic_dataset().X, index=ROW_NAMES).add_prefix("x")
X_test = pd.DataFrame(get_synthetic_dataset().X_test).add_prefix("x")
y = np.where(get_synthetic_dataset().classes == "a", "rare", "usual")
SKLEARN_FOREST = RandomForestClassifier(min_samples_leaf=2, **SMALL_ENSEMBLE_PARAMS)
DROP_IN_FOREST = sm.SmootherForestClassifier(min_samples_leaf=2, **SMALL_ENSEMBLE_PARAMS)
SEED_PARAMS = {"random_state": 0}
SAMPLERS = {
    "smote": [over.SMOTE(**SEED_PARAMS)],
    "adasyn": [over.ADASYN(**SEED_PARAMS)],
    "borderline": [over.BorderlineSMOTE(**SEED_PARAMS)],
    "repeats": [over.RandomOverSampler()],
    "jitter": [over.RandomOverSampler(shrinkage=1, **SEED_PARAMS)],
    "under": [under.RandomUnderSampler()],
    "one-sided": [under.OneSidedSelection(**SEED_PARAMS)],
    "enn": [combine.SMOTEENN(**SEED_PARAMS)],
    "tomek": [combine.SMOTETomek(**SEED_PARAMS)],
    "over, under": [over.SMOTE(sampling_strategy=0.5, **SEED_PARAMS), under.RandomUnderSampler()],
    "under, over": [under.RandomUnderSampler(sampling_strategy=0.5), over.SMOTE(**SEED_PARAMS)],
}


def fit_pipeline(samplers, final_estimator):
    return clone(make_pipeline(StandardScaler(), *samplers, final_estimator)).fit(X, y)


def assert_exact(smoother, model):
    labels = get_smoother_state(smoother).labels.values == [0, 1]
    assert_allclose(smoother.matrix(X_test) @ labels, model.predict_proba(X_test), atol=1e-14)


def test_pipeline_without_sampler_is_exact():
    model = fit_pipeline([], SKLEARN_FOREST)
    S = sm.get_smoother_matrix(model, X_test, X_train=X)
    assert_allclose(S @ (y[:, None] == model.classes_), model.predict_proba(X_test), atol=1e-14)


@pytest.mark.parametrize(
    "final_estimator", [DROP_IN_FOREST, SKLEARN_FOREST], ids=["stored", "reproduced"]
)
@pytest.mark.parametrize("samplers", SAMPLERS.values(), ids=SAMPLERS)
def test_only_original_rows_have_names_and_features(samplers, final_estimator):
    model = fit_pipeline(samplers, final_estimator)
    smoother = pickle.loads(pickle.dumps(Smoother(model, X, y)))
    assert_exact(smoother, model)
    state = get_smoother_state(smoother)
    # A resampled row is an original row if its features equal those of a scaled row of X.
    match_mask = (abs(state.operator.X_train[:, None] - model[0].transform(X)) < 1e-6).all(axis=2)
    expected = [
        ROW_NAMES[row.argmax()] if row.any() else f"synthetic {k}"
        for k, row in enumerate(match_mask)
    ]
    assert state.row_labels.tolist() == expected
    assert_array_equal(state.get_training_rows(), X.reindex(expected))
    assert smoother.explain(None).query_labels.tolist() == expected


def test_rows_are_named_by_index_without_X_train():
    model = make_pipeline(over.SMOTE(), clone(DROP_IN_FOREST)).fit(X.reset_index(drop=True), y)
    assert_exact(Smoother(model), model)
    names = get_smoother_state(Smoother(model)).row_labels.tolist()
    assert names == [*range(80), *(f"synthetic {k}" for k in range(80, 128))]
    scores = sm.smoother_scores(model, X_test, y[: len(X_test)])
    assert_allclose(scores["effective_neighbors"], Smoother(model).effective_neighbors(X_test))
    wrapper = sm.SmootherClassifier(model).fit(X, y)
    assert get_smoother_state(wrapper.smoother_).row_labels.tolist() == ROW_NAMES + names[80:]


def test_get_smoother_matrix_has_one_row_per_input_row():
    model = fit_pipeline(SAMPLERS["smote"], SKLEARN_FOREST)
    _, labels = clone(model)[:-1].fit_resample(X, y)
    S = sm.get_smoother_matrix(model, X, y_train=y)
    assert_allclose(S @ (labels[:, None] == model.classes_), model.predict_proba(X), atol=1e-14)


def test_booster_after_sampler_is_exact():
    model = fit_pipeline(SAMPLERS["smote"], GradientBoostingClassifier(**SMALL_ENSEMBLE_PARAMS))
    assert_exact(Smoother(model, X, y), model)


def test_samplers_in_nested_pipelines():
    inner_model = sm.SmootherClassifier(make_pipeline(over.SMOTE(**SEED_PARAMS), SKLEARN_FOREST))
    model = fit_pipeline([under.RandomUnderSampler(sampling_strategy=0.5)], inner_model)
    smoother = Smoother(model, X, y)
    assert_exact(smoother, model)
    selected_names = [ROW_NAMES[row] for row in model[1].sample_indices_]
    expected = selected_names + [f"synthetic {k}" for k in range(48, 64)]
    assert get_smoother_state(smoother).row_labels.tolist() == expected
    with pytest.raises(TrainingDataMismatchError):
        Smoother(model, X[::-1], y)


def reverse_rows(rows, labels):
    return rows[::-1], labels[::-1]


@pytest.mark.parametrize("sampler", [under.ClusterCentroids(), FunctionSampler(func=reverse_rows)])
def test_untraceable_rows_get_placeholder_names(sampler):
    model = fit_pipeline([sampler], DROP_IN_FOREST)
    smoother = Smoother(model, X, y)
    assert_exact(smoother, model)
    assert all(name.startswith("resampled ") for name in get_smoother_state(smoother).row_labels)
    assert get_smoother_state(smoother).get_training_rows().isna().all(axis=None)


@pytest.mark.parametrize(
    "final_estimator", [DROP_IN_FOREST, SKLEARN_FOREST], ids=["stored", "reproduced"]
)
@pytest.mark.parametrize("sampler_name", ["smote", "under", "enn"])
def test_mismatched_training_data_raises(sampler_name, final_estimator):
    model = fit_pipeline(SAMPLERS[sampler_name], final_estimator)
    for rows, labels in ((X[::-1], y), (X, y[::-1]), (X[:40], y[:40]), (X[:40], y)):
        with pytest.raises(TrainingDataMismatchError):
            Smoother(model, rows, labels)


def test_unreproducible_synthetic_rows_raise():
    with pytest.raises(UnsupportedModelError, match=r"SMOTE.*random_state"):
        Smoother(fit_pipeline([over.SMOTE()], SKLEARN_FOREST), X, y)


def test_per_output_resampling_raises():
    model = MultiOutputClassifier(make_pipeline(over.SMOTE(), DROP_IN_FOREST)).fit(
        X, np.c_[y, y[::-1]]
    )
    with pytest.raises(UnsupportedModelError, match="has a sampler step"):
        Smoother(model)


@pytest.mark.parametrize("container_type", [np.array, list, pd.DataFrame, pl.DataFrame])
def test_negative_index_selects_nan_row_in_every_container(container_type):
    rows = [[1, 2], [3, 4], [5, 6]]
    table = (
        pl.DataFrame(rows, orient="row") if container_type is pl.DataFrame else container_type(rows)
    )
    actual = np.asarray(select_rows_or_missing(table, np.array([2, -1, 2])), dtype=float)
    assert_array_equal(actual, [[5, 6], [np.nan, np.nan], [5, 6]])


BALANCED_FOREST = ensemble.BalancedRandomForestClassifier(
    min_samples_leaf=3, **SMALL_ENSEMBLE_PARAMS
)


@pytest.mark.filterwarnings("ignore:.*drawn by every tree")
@pytest.mark.parametrize(
    "weights", [None, get_synthetic_dataset().weights, get_synthetic_dataset().weights.astype("f4")]
)
@pytest.mark.parametrize(
    "params", [{}, {"replacement": False}, {"class_weight": {"rare": 2, "usual": 1}}]
)
def test_balanced_forest_matches_oracle(params, weights):
    X_train, queries = X.to_numpy(), X_test.to_numpy()
    model = clone_with_params(BALANCED_FOREST, **params).fit(X_train, y, sample_weight=weights)
    row_weights = np.where(y == "rare", 2, 1) if "class_weight" in params else 1
    row_weights = row_weights * (1 if weights is None else weights)
    in_bag_counts = [
        np.bincount(sampler.sample_indices_, minlength=80) for sampler in model.samplers_
    ]
    expected = [
        oracle.compute_tree_rows(
            tree.apply(queries), tree.apply(X_train), tree_counts * row_weights
        )
        for tree, tree_counts in zip(model.estimators_, in_bag_counts, strict=True)
    ]
    smoother = Smoother(model, X_train, y, sample_weight=weights)
    S = smoother.matrix(queries, dense_output=True)
    assert_allclose(S, np.mean(expected, axis=0), atol=1e-14)
    assert_allclose(S @ (y[:, None] == model.classes_), model.predict_proba(queries), atol=1e-14)
    assert_array_equal(smoother.matrix(oob=True).sum(axis=1) == 0, np.all(in_bag_counts, axis=0))
    for mismatched_data in ((X_train[::-1], y), (X_train, y[::-1]), (X_train[:40], y[:40])):
        with pytest.raises(TrainingDataMismatchError):
            Smoother(model, *mismatched_data, sample_weight=weights)


@pytest.mark.parametrize(
    ("model", "remedy"),
    [
        (clone_with_params(BALANCED_FOREST, bootstrap=True), "bootstrap=False"),
        (ensemble.BalancedBaggingClassifier(n_estimators=2), "BalancedRandomForestClassifier"),
        (ensemble.EasyEnsembleClassifier(n_estimators=1), "BalancedRandomForestClassifier"),
        (ensemble.RUSBoostClassifier(n_estimators=1, **SEED_PARAMS), "gradient boosting"),
    ],
)
def test_unsupported_ensembles_raise_with_remedy(model, remedy):
    with pytest.raises(UnsupportedModelError, match=remedy):
        Smoother(model.fit(X, y), X, y)
