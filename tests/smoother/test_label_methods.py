"""Tests of the Smoother methods that use labels: explain, quantiles and label_outlier_scores."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsRegressor
from xgboost import XGBRegressor

import sklearn_smoother as sm
from sklearn_smoother import Smoother
from sklearn_smoother.datasets import make_marsadd

from cases import FOREST, SMALL_ENSEMBLE_PARAMS, get_synthetic_dataset

DATA = get_synthetic_dataset()
X, y, X_test = DATA.X, DATA.y, DATA.X_test


@pytest.mark.parametrize("rank_by", ["weight", "contribution"])
@pytest.mark.parametrize(
    "model", [RandomForestRegressor(30, random_state=0), XGBRegressor(n_jobs=1)]
)
def test_outlier_label_has_largest_contribution(model, rank_by):
    features, labels = make_marsadd(500, random_state=0)
    labels[17] = 300
    explanation = Smoother(model.fit(features, labels), features, labels).explain(
        features[[17]] + 1e-4, rank_by=rank_by
    )
    assert explanation.indices[0, np.abs(explanation.contributions[0]).argmax()] == 17


@pytest.mark.parametrize("indexed_argument", ["X", "y"])
def test_explanation_preserves_pandas_index(indexed_argument):
    row_labels = pd.Index([f"house\n{i}" for i in range(len(X))])
    X_train = pd.DataFrame(X, index=row_labels) if indexed_argument == "X" else X
    model = sm.SmootherForestRegressor(**SMALL_ENSEMBLE_PARAMS).fit(
        X_train, pd.Series(y, index=row_labels[:: 1 if indexed_argument == "y" else -1])
    )
    explanation = model.smoother_.explain(pd.DataFrame(X_test, index=np.arange(37) + 500), k=9)
    frame = explanation.to_frame()
    assert len(frame) == (explanation.indices >= 0).sum() < explanation.indices.size
    assert_array_equal(frame["row_label"], row_labels[frame["train_index"]])
    assert_array_equal(frame["label"], y[frame["train_index"]])
    totals = frame.groupby("query").agg(
        {"contribution": "sum", "baseline": "max", "remainder": "max"}
    )
    assert_allclose(totals.sum(axis=1), model.predict(X_test))
    text = str(explanation)
    assert "Query 500" in text and "remainder" in text and "34 more" in text
    assert f"house {explanation.indices[0, 0]}" in text
    assert_array_equal(explanation[-1].weights, explanation.weights[-1:])


def test_explain_accepts_class_label():
    model = sm.SmootherForestClassifier(**SMALL_ENSEMBLE_PARAMS).fit(X, DATA.classes)
    explanation = model.smoother_.explain(X_test, class_label="b")
    assert_allclose(explanation.prediction, model.predict_proba(X_test)[:, 1])
    assert_allclose(explanation.baseline, np.mean(DATA.classes == "b"))
    assert "probability of class b" in repr(explanation)
    with pytest.raises(ValueError, match=r"\['a', 'b', 'c'\]"):
        model.smoother_.explain(X_test, class_label="z")


@pytest.mark.parametrize(
    ("method_name", "options", "pattern"),
    [
        ("top_k", {"k": 0}, "k == 0, must be >= 1"),
        ("explain", {"k": 2.5}, "k must be an instance of int"),
        ("explain", {"rank_by": "size"}, "rank_by"),
        ("explain", {"class_label": 1}, "regressor"),
        ("quantiles", {"q": [5, 95]}, "from 0 to 1"),
        ("quantiles", {"q": np.nan}, "from 0 to 1"),
        ("estimate_effective_parameters", {"n_probes": 1}, "n_probes"),
    ],
)
def test_invalid_arguments_raise(method_name, options, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        getattr(Smoother(clone(FOREST).fit(X, y), X, y), method_name)(X_test, **options)


def test_label_methods_require_y_train():
    smoother = Smoother(clone(FOREST).fit(X, y), X)
    for method in (smoother.explain, smoother.quantiles):
        with pytest.raises(ValueError, match="y_train"):
            method(X_test)


def test_tied_label_quantiles_match_numpy_and_have_nominal_coverage():
    features, labels = make_marsadd(3000, random_state=0)
    labels = labels.round(1)
    model = sm.SmootherForestRegressor(40, max_features=2, min_samples_leaf=5, random_state=0)
    smoother = model.fit(features[:2000], labels[:2000]).smoother_
    levels = np.linspace(0, 1, 21)
    adjusted_levels = np.where(levels < 1, levels * (1 - 1e-12), 1)
    for queries, oob in ((features[2000:], False), (None, True)):
        quantiles = smoother.quantiles(queries, levels, oob=oob)
        for row_weights, actual in zip(
            smoother.matrix(queries, oob=oob)[:60].toarray(), quantiles, strict=False
        ):
            assert_array_equal(
                actual,
                np.quantile(
                    labels[:2000], adjusted_levels, weights=row_weights, method="inverted_cdf"
                ),
            )
    low, high = model.predict_quantiles(features[2000:], (0.05, 0.95)).T
    assert 0.87 < np.mean((low <= labels[2000:]) & (labels[2000:] <= high)) < 0.98


@pytest.mark.parametrize("offset", [0, 1e6])
def test_corrupted_labels_have_high_outlier_scores(offset):
    features, labels = make_marsadd(600, random_state=0)
    corrupted_mask = np.arange(600) < 20
    model = sm.SmootherForestRegressor(50, min_samples_leaf=5, random_state=0)
    scores = model.fit(
        features, labels + 8 * corrupted_mask + offset
    ).smoother_.label_outlier_scores()
    assert roc_auc_score(corrupted_mask, scores) > 0.97
    classes = np.where((labels > np.median(labels)) ^ corrupted_mask, "high", "low")
    model = sm.SmootherForestClassifier(50, min_samples_leaf=3, random_state=0)
    assert (
        roc_auc_score(corrupted_mask, model.fit(features, classes).smoother_.label_outlier_scores())
        > 0.85
    )


def test_constant_labels_have_zero_outlier_scores():
    model = sm.SmootherForestRegressor(40, random_state=0).fit(X, np.full(len(X), 0.1))
    assert_array_equal(model.smoother_.label_outlier_scores(), 0)


def test_explained_class_matches_predict_on_ties():
    features, _ = make_marsadd(5300, random_state=0)
    classes = np.random.default_rng(0).choice(["a", "b", "c"], 300)
    model = sm.SmootherForestClassifier(10, min_samples_leaf=2, random_state=0)
    explanation = model.fit(features[:300], classes).smoother_.explain(
        features[300:].tolist(), k=300
    )
    assert_array_equal(explanation.explained_class, model.predict(features[300:]))
    class_mask = explanation.labels == explanation.explained_class[:, None]
    assert_allclose((explanation.weights * class_mask).sum(axis=1), explanation.prediction)


def test_quantiles_raise_for_signed_neighbor_weights():
    model = KNeighborsRegressor(weights=lambda distances: 0.4 - distances).fit(X, y)
    with pytest.raises(sm.UnsupportedModelError, match="negative weight -"):
        Smoother(model).quantiles()


@pytest.mark.parametrize(("n_trees", "n_rows"), [(1, 20), (3, 20), (100, 20), (7, 3000)])
def test_quantiles_tolerate_cumulative_weight_rounding(n_trees, n_rows):
    labels = np.arange(1, n_rows + 1)
    model = sm.SmootherForestRegressor(n_trees, bootstrap=False).fit([[0]] * n_rows, labels)
    assert_array_equal(model.smoother_.quantiles([[0]], labels / n_rows), [labels])
    assert_array_equal(model.smoother_.quantiles([[0]], labels[:-1] / n_rows + 1e-9), [labels[1:]])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("model_class", [sm.SmootherForestClassifier, sm.SmootherForestRegressor])
def test_outlier_scores_of_separable_labels_ignore_rounding_error(model_class, seed):
    features, classes = load_iris(return_X_y=True)
    labels = classes if model_class is sm.SmootherForestClassifier else 0.1 + classes * 0.7
    scores = (
        model_class(40, random_state=seed).fit(features, labels).smoother_.label_outlier_scores()
    )
    assert 2 < scores.max() < 100
    separable_model = model_class(40, random_state=seed).fit(classes[:, None], labels)
    assert_array_equal(separable_model.smoother_.label_outlier_scores(), 0)


def test_classifier_outlier_scores_match_dense_formula():
    smoother = sm.SmootherForestClassifier(40, random_state=0).fit(X, DATA.classes).smoother_
    class_indicators = DATA.classes[:, None] == ["a", "b", "c"]
    probabilities = smoother.matrix(oob=True) @ class_indicators
    variances = 1 - np.square(probabilities).sum(axis=1)
    expected = np.square(class_indicators - probabilities).sum(axis=1) / (
        variances + np.median(variances)
    )
    assert_allclose(smoother.label_outlier_scores() ** 2, expected, atol=1e-12)


def test_outlier_scores_without_out_of_bag_rows_raise_with_remedy():
    with pytest.raises(sm.UnsupportedModelError, match=r"bootstrap=True.*influence\(X, y\)"):
        Smoother(KNeighborsRegressor().fit(X, y)).label_outlier_scores()


@pytest.mark.parametrize("output", [[0], np.array([0]), 0.0, "0"])
def test_non_integer_output_raises(output):
    smoother = Smoother(clone(FOREST).fit(X, y), X, y)
    for method in (smoother.select, smoother.label_outlier_scores, smoother.quantiles):
        with pytest.raises(ValueError, match="output= as an integer"):
            method(output=output)
