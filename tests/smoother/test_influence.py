"""Tests that influence matches its dense-matrix formula and identifies corrupted training rows."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.metrics import brier_score_loss, mean_squared_error
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import sklearn_smoother as sm

from cases import FOREST, GRADIENT_BOOSTING
from explanation_fixtures import DATA, MODELS, get_fitted_case
from optional_catboost import catboost, requires_catboost

pytestmark = pytest.mark.filterwarnings("ignore:.*drawn by every tree")
X, y, X_test = DATA.X, DATA.y, DATA.X_test
WEIGHTS = np.r_[np.zeros(13), np.arange(24.0)]


@pytest.mark.parametrize(
    "case_name", [name for name in MODELS if not name.startswith("boosting of")]
)
def test_influence_equals_gradient_times_prediction_change(case_name):
    fitted_case = get_fitted_case(case_name)
    gradients = (
        2 * (fitted_case.predictions - fitted_case.target_matrix[:37]).T * WEIGHTS / WEIGHTS.sum()
    )
    expected = np.einsum("kq,kqi->i", gradients, -fitted_case.S * fitted_case.compute_residuals())
    actual = fitted_case.smoother.influence(
        X_test, fitted_case.y[:37].tolist(), sample_weight=WEIGHTS
    )
    assert_allclose(actual.values, expected / (2 if "two classes" in case_name else 1), atol=1e-12)
    assert_array_equal(actual.labels, fitted_case.y)


@pytest.mark.parametrize("case_name", MODELS)
def test_dask_influence_matches_eager(case_name):
    smoother, y_validation = get_fitted_case(case_name).smoother, get_fitted_case(case_name).y[:37]
    lazy_queries = dd.from_pandas(pd.DataFrame(X_test), npartitions=3)
    actual, expected = (
        smoother.influence(queries, y_validation, sample_weight=WEIGHTS)
        for queries in (lazy_queries, X_test)
    )
    assert_allclose(actual.values, expected.values, atol=1e-12)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_large_leaf_influence_matches_leave_one_out_refits(n_classes):
    rng = np.random.default_rng(0)
    rows, labels = np.zeros((400, 1)), rng.integers(n_classes or 9, size=400)
    y_validation = np.r_[np.zeros(30, int), labels[:10]]

    def fit_and_score(row_indices):
        model = DecisionTreeClassifier() if n_classes else KNeighborsRegressor(len(row_indices))
        model.fit(rows[row_indices], labels[row_indices])
        if is_classifier(model):
            return model, compute_brier_score(y_validation, model.predict_proba(rows[:40]))
        return model, mean_squared_error(y_validation, model.predict(rows[:40]))

    def compute_brier_score(y_validation, proba):
        if n_classes == 2:
            return brier_score_loss(y_validation, proba[:, 1])
        return np.square(proba - np.eye(3)[y_validation]).sum(axis=1).mean()

    model, loss = fit_and_score(np.arange(400))
    loss_changes = [fit_and_score(np.delete(np.arange(400), row))[1] - loss for row in range(6)]
    values = sm.Smoother(model, rows, labels).influence(rows[:40], y_validation).values
    assert_allclose(values[:6], loss_changes, rtol=0.03)


@pytest.mark.parametrize("wrap_estimator", [clone, MultiOutputRegressor])
def test_multioutput_influence_is_mean_over_outputs(wrap_estimator):
    Y = np.c_[y, y[::-1]]
    smoother = sm.Smoother(wrap_estimator(FOREST).fit(X, Y), X, Y)
    per_output_influence = [
        smoother.select(output=k).influence(X_test, Y[:37, k]).values for k in (0, 1)
    ]
    for rows in (X_test, dd.from_pandas(pd.DataFrame(X_test), npartitions=2)):
        assert_allclose(
            smoother.influence(rows, Y[:37]).values, np.mean(per_output_influence, axis=0)
        )


@pytest.mark.parametrize("regressor", [FOREST, GRADIENT_BOOSTING], ids=["forest", "boosting"])
def test_transformed_target_accepts_labels_in_original_units(regressor):
    log_model = TransformedTargetRegressor(regressor, func=np.log, inverse_func=np.exp).fit(X, y)
    expected = sm.Smoother(log_model.regressor_, X, np.log(y)).influence(X_test, np.log(y[:37]))
    assert_allclose(sm.Smoother(log_model, X, y).influence(X_test, y[:37]).values, expected.values)
    with pytest.raises(ValueError, match="outside the domain of the target transform"):
        sm.Smoother(log_model, X, y).influence(X_test, -y[:37])
    scaled_model = TransformedTargetRegressor(
        regressor, func=lambda y: y / 4, inverse_func=lambda y: y * 4
    )
    actual, expected = (
        sm.Smoother(clone(model).fit(X, y), X, y).influence(X_test, y[:37])
        for model in (scaled_model, regressor)
    )
    assert_allclose(actual.values, expected.values, atol=1e-12)


@pytest.mark.parametrize("case_name", ["boosting of two classes", "boosting of classes"])
def test_mislabeled_rows_have_negative_influence_on_boosted_classifier(case_name):
    rows, continuous_labels = sm.datasets.make_marsadd(900, random_state=0)
    n_classes = 2 if "two" in case_name else 3
    classes = continuous_labels.argsort().argsort() * n_classes // 900
    mislabeled_mask = np.arange(500) < 40
    corrupted_labels = np.where(
        mislabeled_mask,
        n_classes - 1 - classes[:500] + (classes[:500] == 1) * (n_classes - 2),
        classes[:500],
    )
    model = clone(MODELS[case_name]).set_params(n_estimators=30).fit(rows[:500], corrupted_labels)
    influence = sm.Smoother(model, rows[:500], corrupted_labels).influence(
        rows[500:], classes[500:]
    )
    mislabeled_influence, clean_influence = influence.by_group(~mislabeled_mask).values
    assert mislabeled_influence < 0 < clean_influence
    assert mislabeled_mask[influence.values.argsort()[:20]].mean() > 4 * mislabeled_mask.mean()


@pytest.mark.parametrize("is_localized", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        RandomForestRegressor(30, min_samples_leaf=3, random_state=0),
        GradientBoostingRegressor(n_estimators=40, random_state=0),
        KNeighborsRegressor(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_rescaled_batch_has_most_negative_influence(model, is_localized):
    rows, labels = sm.datasets.make_marsadd(900, random_state=0)
    batch_indices = (rows[:600, 4].argsort().argsort() if is_localized else np.arange(600)) // 60
    corrupted_labels = labels[:600] * np.where(batch_indices == 3, 2.2, 1)
    smoother = sm.Smoother(
        clone(model).fit(rows[:600], corrupted_labels), rows[:600], corrupted_labels
    )
    influence = smoother.influence(rows[600:], labels[600:])
    batch_influence = influence.by_group(batch_indices)
    assert_allclose(batch_influence.values, np.bincount(batch_indices, influence.values))
    assert batch_influence.to_frame().iloc[0].tolist() == [3, 60, batch_influence.values.min()]
    assert repr(batch_influence).splitlines()[2].split()[:2] == ["3", "60"]
    assert_array_equal(batch_influence.by_group([0] * 9 + [1]).group_sizes, [540, 60])


def test_to_frame_has_row_labels_and_pickle_omits_features():
    frame = pd.DataFrame(X, index=np.arange(80) + 500).add_prefix("x")
    influence = sm.SmootherForestRegressor(9).fit(frame, y).smoother_.influence(frame, y[::-1])
    table = influence.to_frame(features=True)
    assert_array_equal(table["influence"], np.sort(influence.values))
    assert_array_equal(table[frame.columns], frame.loc[table["row_label"]])
    pickle_bytes = pickle.dumps(influence)
    assert X[0, 0].tobytes() not in pickle_bytes
    pd.testing.assert_frame_equal(pickle.loads(pickle_bytes).to_frame(), influence.to_frame())
    with pytest.raises(ValueError, match="groups have no features"):
        influence.by_group(y > 9).to_frame(features=True)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    ("case_name", "y_validation", "weights", "message"),
    [
        ("forest", y[:30], None, "X has 37 rows, and y has 30"),
        ("forest", y, None, "X has 37 rows, and y has 80"),
        ("forest", None, None, "requires y"),
        ("forest", y[:37] * np.nan, None, "y contains NaN"),
        ("forest", X_test, None, "5 column"),
        ("forest", y[:37], [1, 2], "sample_weight has 2"),
        ("forest", y[:37], -WEIGHTS, "nonnegative"),
        ("forest of classes", ["a"] * 36 + ["z"], None, r"'z'.*\['a', 'b', 'c'\]"),
        ("forest of classes", ["a"] * 36 + [None], None, "None"),
        ("forest of classes", pd.array(["a"] * 36 + [None], "string"), None, "y contains <NA>"),
        ("forest of classes", [0] * 37, None, "y contains 0"),
    ],
)
def test_invalid_validation_labels_or_weights_raise(
    case_name, y_validation, weights, message, is_lazy
):
    queries = dd.from_pandas(pd.DataFrame(X_test), npartitions=2) if is_lazy else X_test
    with pytest.raises(ValueError, match=message):
        get_fitted_case(case_name).smoother.influence(queries, y_validation, sample_weight=weights)


@pytest.mark.parametrize(
    "model",
    [
        XGBClassifier(n_estimators=10, n_jobs=1),
        LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1),
        pytest.param(
            catboost
            and catboost.CatBoostClassifier(
                20, 0.3, verbose=0, thread_count=1, allow_writing_files=False
            ),
            marks=requires_catboost,
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_batch_with_swapped_classes_is_detected_for_each_library(model):
    rows, continuous_labels = sm.datasets.make_marsadd(700, random_state=0)
    classes, batch_indices = continuous_labels.argsort().argsort() * 3 // 700, np.arange(400) % 8
    corrupted_labels = np.where(batch_indices == 5, 2 - classes[:400], classes[:400])
    smoother = sm.Smoother(model.fit(rows[:400], corrupted_labels), rows[:400], corrupted_labels)
    assert (
        smoother.influence(rows[400:], classes[400:]).by_group(batch_indices).values.argmin() == 5
    )
    explanation = smoother.explain(
        rows[400:], rank_by="influence", groups=batch_indices, average=True
    )
    assert_allclose(
        explanation.prediction, model.predict_proba(rows[400:]).mean(axis=0).max(), atol=1e-5
    )


@requires_catboost
@pytest.mark.parametrize("class_names", [["z", "a"], ["m", "z", "a"]])
def test_unsorted_class_names_give_same_influence(class_names):
    rows, continuous_labels = sm.datasets.make_marsadd(200, random_state=0)
    class_indices = continuous_labels.argsort().argsort() * len(class_names) // 200

    def compute_influence(labels, **options):
        model = catboost.CatBoostClassifier(5, verbose=0, thread_count=1, allow_writing_files=False)
        model.set_params(**options).fit(rows[:150], labels[:150])
        return sm.Smoother(model, rows[:150], labels[:150]).influence(rows[150:], labels[150:])

    named_class_influence = compute_influence(
        np.take(class_names, class_indices), class_names=class_names
    )
    assert_allclose(named_class_influence.values, compute_influence(class_indices).values)


def test_native_booster_requires_integer_class_labels():
    labels = np.resize(["a", "b", "c"], len(X))
    model = LGBMClassifier(n_estimators=2, n_jobs=1, verbose=-1).fit(X, labels)
    with pytest.raises(
        sm.TrainingDataMismatchError, match=r"\[0, 1, 2\].*identifies classes by index"
    ):
        sm.Smoother(model.booster_, X, labels)
