"""Tests of CatBoost with squared error: the booster contract, input formats and options."""

import numpy as np
import polars as pl
import pytest

from sklearn_smoother import Smoother

import booster_assertions
from booster_assertions import (
    L2_PENALTY,
    LEARNING_RATE,
    X_QUERY,
    Y_QUERY,
    X,
    assert_mismatch,
    assert_unsupported_model,
    make_named_frame,
    y,
)

catboost = pytest.importorskip("catboost")
RUNTIME_PARAMS = {"verbose": False, "thread_count": 1, "allow_writing_files": False}


class TestCatBoost(booster_assertions.BoosterContract):
    categorical_params = (("cat_features", [3]), ("one_hot_max_size", 8))

    def make_model(self, n_trees=6, **options):
        defaults = {"learning_rate": LEARNING_RATE, "l2_leaf_reg": L2_PENALTY, "depth": 4}
        return catboost.CatBoostRegressor(
            iterations=n_trees, **(RUNTIME_PARAMS | defaults | options)
        )

    @pytest.mark.parametrize(
        "options",
        [
            *({"bootstrap_type": name} for name in ("Bayesian", "Bernoulli", "MVS", "No")),
            *({"grow_policy": policy} for policy in ("Depthwise", "Lossguide")),
            {"boosting_type": "Ordered"},
            {"rsm": 0.5},
            {"ignored_features": [3]},
            {"monotone_constraints": [0, 0, 0, 0], "model_shrink_rate": 0},
        ],
        ids=str,
    )
    def test_supported_options_are_exact(self, options):
        booster_assertions.assert_exact(self.make_model(**options).fit(X, y))

    def test_zero_baseline(self):
        booster_assertions.assert_exact(self.make_model(boost_from_average=False).fit(X, y))

    def test_unsplit_trees(self):
        booster_assertions.assert_exact(
            self.make_model(depth=0, boost_from_average=False).fit(X, y)
        )

    def test_one_hot_categories_in_lists(self):
        X_train, query = (
            make_named_frame(features, "pqrstuvw").to_numpy().tolist() for features in (X, X_QUERY)
        )
        booster_assertions.assert_exact(
            self.make_model(**dict(self.categorical_params)).fit(X_train, y), query, X_train
        )

    def test_polars_categories(self):
        X_train = make_named_frame(X, "pqrstuvw")
        model = self.make_model(**dict(self.categorical_params)).fit(X_train, y)
        S = booster_assertions.compute_booster_matrix(model, pl.from_pandas(X_train), X_train)
        np.testing.assert_allclose(S @ y, model.predict(X_train), 0, 1e-5)

    def test_reordered_integer_column_names(self):
        X_train = make_named_frame(X).set_axis(range(4), axis=1)
        for features in (X_train, X):
            booster_assertions.assert_reproduces_predictions(
                self.make_model().fit(features, y), X_train.iloc[:, ::-1], features
            )

    def test_invalid_query_columns_raise(self):
        X_train = make_named_frame(X)
        smoother = Smoother(self.make_model().fit(X_train, y), X_train, y)
        for query, message in [
            (X_train.rename(columns={"a": "z"}), "no column 'a'"),
            (pl.from_pandas(X_train).drop("a"), "no column 'a'"),
            (X[:, :3], "features, but the model expects 4"),
            (X_train.assign(a="much"), "not numeric"),
            (X[0], "2D table"),
            (X[:0], "2D table"),
        ]:
            with pytest.raises(ValueError, match=message):
                smoother.matrix(query)

    @pytest.mark.parametrize(
        "categorical_options", [{}, {"one_hot_max_size": 8}, {"one_hot_max_size": 2}]
    )
    def test_accepts_same_queries_as_predict(self, categorical_options):
        X_train, query = (
            make_named_frame(features, "pqrstuvw" if categorical_options else None)
            for features in (X, X_QUERY)
        )
        options = categorical_options | {"cat_features": [3]} if categorical_options else {}
        model = self.make_model(ignored_features=[2], **options).fit(X_train, y)
        nullable_booleans = [True, None, False, True] * 10
        for features in [
            query[["b b", "c", "a", "kind"]],
            query.assign(extra=1.0),
            query.rename(columns={"c": "unused"}),
            query.assign(a=query["a"].astype(str).where(query["a"] > 0, "N/A")),
            query.assign(extra=1.0).to_numpy(),
            pl.from_pandas(
                query.astype({"kind": str if categorical_options else float})
            ).with_columns(a=pl.Series(nullable_booleans)),
            query.assign(kind=7),
        ]:
            booster_assertions.assert_reproduces_predictions(model, features, X_train)

    @pytest.mark.parametrize("category", [None, 1.5])
    def test_invalid_categories_raise(self, category):
        X_train = make_named_frame(X, "pqrstuvw")
        with pytest.raises(ValueError, match="integers or strings"):
            booster_assertions.compute_booster_matrix(
                self.make_model(cat_features=[3]).fit(X_train, y),
                X_train.assign(kind=category),
                X_train,
            )

    def test_model_truncated_to_best_iteration(self):
        model = self.make_model(30).fit(X, y, eval_set=(X_QUERY, (Y_QUERY + y.mean()) / 2))
        assert model.tree_count_ < 30
        booster_assertions.assert_exact(model)

    @pytest.mark.parametrize("file_format", ["cbm", "json"])
    def test_loaded_model_is_exact(self, tmp_path, file_format):
        path = str(tmp_path / "model")
        self.make_model().fit(X, y).save_model(path, file_format)
        booster_assertions.assert_exact(catboost.CatBoost().load_model(path, file_format))

    def test_pool_is_supported_for_training_but_not_queries(self):
        model = catboost.train(catboost.Pool(X, y), self.make_model().get_params())
        booster_assertions.assert_exact(model)
        pool_subclass = type("CustomPool", (catboost.Pool,), {})
        features = catboost.FeaturesData(num_feature_data=X.astype(np.float32))
        for dataset in (catboost.Pool(X), pool_subclass(X), features):
            with pytest.raises(TypeError, match=f"X is a {type(dataset).__name__}"):
                Smoother(model, X, y).matrix(dataset)

    def test_continued_training(self):
        initial_model = self.make_model().fit(X, y)
        booster_assertions.assert_exact(self.make_model().fit(X, y, init_model=initial_model))
        assert_unsupported_model(
            self.make_model(learning_rate=0.1).fit(X, y, init_model=initial_model), "learning_rate"
        )

    def test_modified_models_raise(self):
        assert_mismatch(self.make_model().fit(X, y, baseline=X[:, 0]), "baseline")
        model = self.make_model().fit(X, y)
        assert_unsupported_model(catboost.sum_models([model, model]), "sum_models")
        model.set_scale_and_bias(1, 9.0)
        assert_mismatch(model, "set_scale_and_bias")
        model.set_scale_and_bias(2, float(y.mean()))
        assert_unsupported_model(model, "set_scale_and_bias")

    @pytest.mark.parametrize(
        "options",
        [
            {"langevin": True},
            {"posterior_sampling": True},
            {"model_shrink_rate": 0.1},
            {"monotone_constraints": [0, -1, 0, 0]},
            {"eval_fraction": 0.2},
            {"loss_function": "MAPE"},
            {"leaf_estimation_method": "Gradient", "loss_function": "MAE"},
            {"loss_function": "RMSEWithUncertainty"},
        ],
        ids=str,
    )
    def test_unsupported_options_raise(self, options):
        assert_unsupported_model(self.make_model(**options).fit(X, y), next(iter(options)))

    def test_target_border_and_multi_rmse_raise(self):
        classifier = catboost.CatBoostClassifier(iterations=2, target_border=4, **RUNTIME_PARAMS)
        assert_unsupported_model(classifier.fit(X, y), "y > target_border")
        assert_unsupported_model(
            self.make_model(loss_function="MultiRMSE").fit(X, np.c_[y, y]), "loss_function"
        )

    def test_leaves_with_near_zero_weight(self):
        weights = 0.75 ** np.arange(len(y))
        model = self.make_model(30, depth=6).fit(X, y, sample_weight=weights)
        assert (model.get_leaf_weights()[model.get_leaf_values() == 0] > 0).any()
        booster_assertions.assert_reproduces_predictions(model, weights=weights)
