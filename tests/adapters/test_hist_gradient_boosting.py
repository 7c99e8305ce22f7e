"""Tests of the adapter for scikit-learn's histogram-based gradient boosting."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import train_test_split

import booster_assertions
from booster_assertions import (
    L2_PENALTY,
    LEARNING_RATE,
    N_TRAIN,
    WEIGHTS,
    X_QUERY,
    Y_QUERY,
    X,
    assert_exact,
    assert_unsupported_model,
    make_named_frame,
    y,
)


def score_estimator(estimator, X, y):
    return estimator.score(X, y)


class TestHistGradientBoosting(booster_assertions.BoosterContract):
    supports_sparse = False

    def make_model(self, n_trees=6, **options):
        defaults = {
            "learning_rate": LEARNING_RATE,
            "l2_regularization": L2_PENALTY,
            "min_samples_leaf": 5,
        }
        return HistGradientBoostingRegressor(
            max_iter=n_trees, max_leaf_nodes=8, **(defaults | {"random_state": 0} | options)
        )

    @pytest.mark.parametrize(
        "options",
        [
            {"max_features": 0.5},
            {"interaction_cst": "no_interactions"},
            {"monotonic_cst": [0, 0, 0, 0]},
            {"categorical_features": [3]},
            {"early_stopping": True, "validation_fraction": None},
        ],
        ids=str,
    )
    def test_linear_options(self, options):
        assert_exact(self.make_model(**options).fit(X, y))

    def test_unknown_and_missing_categories(self):
        X_train, X_query = (
            make_named_frame(X[X[:, 3] < 7], "pqrstuv"),
            make_named_frame(X_QUERY, "pqrstuvw"),
        )
        X_query.loc[:3, "kind"] = np.nan
        labels = y[X[:, 3] < 7]
        assert_exact(self.make_model().fit(X_train, labels), X_query, X_train, labels)

    def test_unsplit_trees_give_uniform_weights(self):
        model = self.make_model(min_samples_leaf=N_TRAIN).fit(X, y)
        assert_allclose(booster_assertions.compute_booster_matrix(model), 1 / N_TRAIN)

    @pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
    def test_validation_split_is_reproduced_without_random_state(self, weights):
        model = self.make_model(early_stopping=True, random_state=np.random.RandomState(0))
        model.fit(X, y, sample_weight=weights).set_params(random_state=None)
        validation_indices = train_test_split(
            range(N_TRAIN), test_size=0.1, random_state=model._random_seed
        )[1]
        assert not assert_exact(model, weights=weights)[..., validation_indices].any()

    def test_default_validation_split(self):
        X_train, labels = booster_assertions.make_booster_data(10_001, 5)
        model = self.make_model().fit(X_train, labels)
        assert model.do_early_stopping_
        booster_assertions.assert_reproduces_predictions(model, X_QUERY, X_train, labels)

    def test_separate_validation_rows(self):
        assert_exact(self.make_model(early_stopping=True).fit(X, y, X_val=X_QUERY, y_val=Y_QUERY))

    def test_warm_start(self):
        model = self.make_model(warm_start=True).fit(X, y)
        assert_exact(model.set_params(max_iter=8).fit(X, y))
        assert_unsupported_model(
            model.set_params(max_iter=10, learning_rate=0.1).fit(X, y), "learning_rate"
        )

    @pytest.mark.parametrize("categories", [None, "pqrstuvw"])
    def test_constraints_by_name(self, categories):
        # fit moves categorical columns to the front and reorders monotonic_cst to match.
        X_train, X_query = make_named_frame(X, categories), make_named_frame(X_QUERY, categories)
        model = self.make_model(monotonic_cst={"a": 1, "b b": 1, "c": -1}).fit(X_train, y)
        assert_exact(model, X_query, X_train)

    def test_integer_column_names_warn_as_in_predict(self):
        model = self.make_model().fit(make_named_frame(X), y)
        with pytest.warns(UserWarning, match="feature names"):
            booster_assertions.assert_reproduces_predictions(
                model, make_named_frame(X_QUERY).set_axis(range(4), axis=1), make_named_frame(X)
            )

    def test_class_weight_keys_are_class_indices(self):
        labels = np.where(y > 4, 7, 3)
        model = HistGradientBoostingClassifier(max_iter=4, class_weight={0: 3, 1: 1})
        assert_exact(model.fit(X, labels), labels=labels)

    @pytest.mark.parametrize("is_classifier", [False, True])
    @pytest.mark.parametrize("scoring", ["name", "callable", None])
    @pytest.mark.parametrize("validation", ["split", "training", "X_val"])
    def test_early_stopping_with_scorer(self, is_classifier, scoring, validation):
        model = HistGradientBoostingClassifier(max_iter=3) if is_classifier else self.make_model(3)
        scorers = {"name": "accuracy" if is_classifier else "r2", "callable": score_estimator}
        model.set_params(
            early_stopping=True,
            scoring=scorers.get(scoring),
            validation_fraction=None if validation == "training" else 0.2,
            warm_start=True,
        )
        labels, y_val = (y > 4, Y_QUERY > 4) if is_classifier else (y, Y_QUERY)
        params = {"X_val": X_QUERY, "y_val": y_val} if validation == "X_val" else {}
        assert_exact(model.fit(X, labels, **params), labels=labels)
        restored_model = pickle.loads(pickle.dumps(model))
        assert_exact(restored_model.set_params(max_iter=5).fit(X, labels, **params), labels=labels)

    def test_replaced_raw_predict_raises(self):
        model = self.make_model().fit(X, y)
        model._raw_predict = self.make_model().fit(X, -y)._raw_predict
        assert_unsupported_model(model, "overrides _raw_predict")
