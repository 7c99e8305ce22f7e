"""Tests of the LightGBM adapter."""

import copy
import json
import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from sklearn_smoother import Smoother

import booster_assertions
from booster_assertions import (
    CLASS_LABELS,
    L2_PENALTY,
    LEARNING_RATE,
    N_TRAIN,
    X_QUERY,
    Y_QUERY,
    X,
    assert_exact,
    assert_mismatch,
    assert_quantiles_match_numpy,
    assert_reproduces_predictions,
    assert_unsupported_model,
    compute_booster_matrix,
    y,
)

lgb = pytest.importorskip("lightgbm")
QUIET_PARAMS = {"verbose": -1, "n_jobs": 1}
BAGGING_PARAMS = {"subsample": 0.6, "subsample_freq": 1}


class TestLightGBM(booster_assertions.BoosterContract):
    categorical_params = (("min_data_per_group", 5),)

    def make_model(self, n_trees=6, estimator_class=lgb.LGBMRegressor, **options):
        defaults = {
            "learning_rate": LEARNING_RATE,
            "reg_lambda": L2_PENALTY,
            "min_child_samples": 5,
        }
        return estimator_class(
            n_estimators=n_trees, **(QUIET_PARAMS | defaults | {"num_leaves": 8} | options)
        )

    @pytest.mark.parametrize(
        "options",
        [
            {"colsample_bytree": 0.5, "feature_fraction_bynode": 0.5},
            {"extra_trees": True},
            {"subsample": 0.5},
            {"zero_as_missing": True},
            {"use_missing": False},
            {"monotone_constraints": [0, 0, 0, 0]},
            {"eta": 0.9, "objective": "mse"},
        ],
        ids=str,
    )
    def test_linear_options(self, options):
        X_train, X_query = (booster_assertions.insert_missing_values(rows) for rows in (X, X_QUERY))
        assert_exact(self.make_model(**options).fit(X_train, y), X_query, X_train)

    def test_queries_on_thresholds(self):
        X_train = np.round(X)
        model = self.make_model().fit(X_train, y)
        thresholds = model.booster_.trees_to_dataframe()["threshold"].dropna().to_numpy(float)
        assert np.abs(thresholds).min() < 1e-30
        thresholds = np.r_[
            thresholds,
            np.nextafter(thresholds, -np.inf),
            np.nextafter(thresholds, np.inf),
            0,
            np.nan,
        ]
        assert_reproduces_predictions(model, np.tile(thresholds[:, None], 4), X_train)

    @pytest.mark.parametrize("max_cat_to_onehot", [8, 9])
    @pytest.mark.parametrize(
        "constraints", [[0, 0, 0, 0], [1, 1, -1, 0]], ids=["unconstrained", "monotone"]
    )
    def test_cat_l2_applies_under_grouped_categories(self, max_cat_to_onehot, constraints):
        X_train = booster_assertions.make_named_frame(X, "pqrstuvw")
        options = {"max_cat_to_onehot": max_cat_to_onehot, "monotone_constraints": constraints}
        model = self.make_model(min_data_per_group=5, cat_l2=3, **options).fit(X_train, y)
        assert (model.booster_.trees_to_dataframe()["decision_type"] == "==").any()
        assert_exact(model, X_train, X_train)

    def test_polars_categorical_queries_raise_before_lightgbm_call(self):
        X_train = booster_assertions.make_named_frame(X, "pqrstuvw")
        with pytest.raises(ValueError, match="must be numeric"):
            compute_booster_matrix(
                self.make_model().fit(X_train, y), pl.from_pandas(X_train), X_train
            )

    @pytest.mark.parametrize("dtype", [pl.Boolean, pl.UInt8, pl.Int64, pl.Float32], ids=str)
    @pytest.mark.parametrize("to_arrow", [False, True])
    def test_nulls_in_polars_and_arrow_columns_are_missing_values(self, dtype, to_arrow):
        pytest.importorskip("lightgbm", minversion="4.7")
        flag_codes = np.arange(N_TRAIN) % 3
        flags = pl.Series([(0, 1, None)[flag_code] for flag_code in flag_codes]).cast(dtype)
        X_train = pl.DataFrame({"flag": flags, "value": X[:, 3]})
        X_train, labels = X_train.to_arrow() if to_arrow else X_train, y + 20 * flag_codes
        model = self.make_model().fit(X_train, labels)
        assert model.feature_importances_[0] >= 2
        booster_assertions.assert_reproduces_predictions(model, X_train, X_train, labels)

    @pytest.mark.parametrize("boost_from_average", [True, False])
    def test_unsplit_first_tree_gives_uniform_weights(self, boost_from_average):
        model = self.make_model(
            min_child_samples=N_TRAIN, boost_from_average=boost_from_average
        ).fit(X, y)
        assert_allclose(compute_booster_matrix(model), 1 / N_TRAIN)

    def test_booster_without_trees_gives_zero_matrix(self):
        assert not compute_booster_matrix(lgb.Booster(QUIET_PARAMS, lgb.Dataset(X, y))).any()

    @pytest.mark.parametrize(
        ("n_rows", "frequency", "n_jobs"), [(N_TRAIN, 1, 1), (N_TRAIN, 4, 1), (1100, 2, 2)]
    )
    def test_bagging(self, n_rows, frequency, n_jobs):
        X_train, labels = booster_assertions.make_booster_data(n_rows, 0)
        model = self.make_model(subsample=0.6, subsample_freq=frequency, n_jobs=n_jobs).fit(
            X_train, labels
        )
        assert_exact(model, X_QUERY, X_train, labels)
        assert_mismatch(model, "bagging_fraction", X_train[::-1], labels[::-1])

    def test_bagging_with_discarded_trees(self):
        model = self.make_model(40, min_split_gain=4, random_state=1, **BAGGING_PARAMS).fit(X, y)
        assert model.booster_.num_trees() < 40
        assert_reproduces_predictions(model)

    def test_forest(self):
        model = self.make_model(boosting_type="rf", **BAGGING_PARAMS).fit(X, y)
        assert_exact(model)
        assert_quantiles_match_numpy(model)

    @pytest.mark.parametrize("boost_from_average", [True, False])
    def test_forest_with_unsplit_trees(self, boost_from_average):
        options = {
            "boosting_type": "rf",
            "boost_from_average": boost_from_average,
            **BAGGING_PARAMS,
        }
        model = self.make_model(12, min_child_samples=44, **options).fit(X, y)
        leaf_counts = {tree["num_leaves"] for tree in model.booster_.dump_model()["tree_info"]}
        assert leaf_counts == {1, 2}
        assert_reproduces_predictions(model)
        assert_unsupported_model(
            self.make_model(min_child_samples=N_TRAIN, **options).fit(X, y), "min_data_in_leaf"
        )

    def test_native_booster_with_early_stopping(self):
        dataset = lgb.Dataset(X, y)
        booster = lgb.train(
            QUIET_PARAMS | {"eta": LEARNING_RATE, "lambda": L2_PENALTY, "min_data": 5},
            dataset,
            valid_sets=[lgb.Dataset(X_QUERY, Y_QUERY)],
            callbacks=[lgb.early_stopping(2, verbose=False)],
            keep_training_booster=True,
        )
        assert booster.best_iteration < booster.num_trees()
        assert_exact(booster)
        smoother, expected = Smoother(booster, X, y), booster.predict(X)
        booster.update()
        booster.best_iteration = 1
        assert_allclose(pickle.loads(pickle.dumps(smoother)).matrix() @ y, expected, 0, 1e-5)
        with pytest.raises(TypeError, match="Dataset"):
            smoother.matrix(dataset)

    def test_loaded_with_rounded_parameters(self, tmp_path):
        # The model file rounds subsample=0.5000004 down across a multiple of 2**-15.
        options = {"learning_rate": 0.10000049, "subsample": 0.5000004, "subsample_freq": 1}
        X_train, labels = booster_assertions.make_booster_data(20_000, 0)
        self.make_model(10, **options).fit(X_train, labels).booster_.save_model(
            tmp_path / "model.txt"
        )
        assert_reproduces_predictions(
            lgb.Booster(model_file=tmp_path / "model.txt"), X_QUERY, X_train, labels
        )

    def test_continued_training(self):
        initial_model = self.make_model(**BAGGING_PARAMS).fit(X, y)
        assert_reproduces_predictions(
            self.make_model(**BAGGING_PARAMS).fit(X, y, init_model=initial_model)
        )
        assert_unsupported_model(
            self.make_model(learning_rate=0.1).fit(X, y, init_model=initial_model), "learning_rate"
        )

    def test_init_score_and_refit(self):
        assert_mismatch(self.make_model().fit(X, y, init_score=X[:, 0]), "init_score")
        assert_mismatch(self.make_model().fit(X, y).booster_.refit(X, 2 * y), "refit", labels=2 * y)

    @pytest.mark.parametrize(
        "options",
        [
            {"monotone_constraints_method": "intermediate", "monotone_constraints": [1, 1, -1, 0]},
            {"monotone_constraints_method": "advanced", "monotone_constraints": [1, 1, -1, 0]},
            {"reg_sqrt": True},
            {"use_quantized_grad": True},
            {"data_sample_strategy": "goss"},
            {"boosting": "dart"},
            {"linear_tree": True},
            {"path_smooth": 1},
            {
                "objective": lambda labels, raw_predictions: (
                    raw_predictions - labels,
                    np.ones(N_TRAIN),
                )
            },
        ],
        ids=lambda options: next(iter(options)),
    )
    def test_unsupported_options_raise(self, options):
        assert_unsupported_model(self.make_model(**options).fit(X, y), next(iter(options)))

    def test_unbalanced_ova_and_ranking_raise(self):
        model = self.make_model(
            estimator_class=lgb.LGBMClassifier, objective="multiclassova", is_unbalance=True
        )
        assert_unsupported_model(model.fit(X, CLASS_LABELS), "is_unbalance", labels=CLASS_LABELS)
        assert_unsupported_model(
            self.make_model(estimator_class=lgb.LGBMRanker).fit(X, 1 * (y > 4), group=[N_TRAIN]),
            "objective",
        )

    def test_class_weights(self):
        labels = y.round()
        assert_reproduces_predictions(
            self.make_model(class_weight="balanced").fit(X, labels), labels=labels
        )

    def test_linear_trees_in_init_model_raise(self):
        initial_model = lgb.train(QUIET_PARAMS | {"linear_tree": True}, lgb.Dataset(X, y), 2)
        for extra_params in ({"min_gain_to_split": 1e9}, {}):
            model = lgb.train(
                QUIET_PARAMS | extra_params, lgb.Dataset(X, y), 1, init_model=initial_model
            )
            assert_unsupported_model(model, "linear_tree")

    @pytest.mark.parametrize("objective", ["regression", "binary"])
    def test_high_precision_parameters_in_model_strings_and_copies(self, objective):
        labels = y if objective == "regression" else 1 * (y > 4)
        tuned_params = {
            "learning_rate": 0.0123456489,
            "lambda_l2": 1.2345649,
            "lambda_l1": 0.12345649,
        }
        fitted_booster = lgb.train(
            QUIET_PARAMS | tuned_params | {"objective": objective}, lgb.Dataset(X, labels), 5
        )
        reloaded_booster = lgb.train(QUIET_PARAMS, lgb.Dataset(X, y), 1).model_from_string(
            fitted_booster.model_to_string()
        )
        parsed_booster = lgb.Booster(model_str=fitted_booster.model_to_string())
        for model in (
            reloaded_booster,
            parsed_booster,
            copy.copy(fitted_booster),
            copy.deepcopy(fitted_booster),
        ):
            assert_reproduces_predictions(model, labels=labels)

    def test_feature_bundling_is_exact_or_reported(self):
        # LightGBM bundles columns that are almost never nonzero together. It then trains on row 3,
        # which has two nonzero columns in one bundle, as if the row had only one.
        categories = np.arange(10_000) % 10
        X_train = np.eye(10)[categories]
        X_train[3, 7], labels = 1, categories**2.0
        model = self.make_model(3, num_leaves=10).fit(X_train, labels)
        booster_assertions.assert_exact_or_raises(model, "enable_bundle", X_train, labels)
        assert_reproduces_predictions(
            model.set_params(enable_bundle=False).fit(X_train, labels), X_train[:9], X_train, labels
        )

    @pytest.mark.parametrize("threshold", [-0.5, 0.0, 0.3])
    def test_forced_splits_are_exact_or_reported(self, tmp_path, threshold):
        forced_splits = {
            "feature": 2,
            "threshold": threshold,
            "left": {"feature": 1, "threshold": 0.1},
        }
        (path := tmp_path / "forced.json").write_text(json.dumps(forced_splits))
        model = self.make_model(forcedsplits_filename=str(path)).fit(X, y)
        booster_assertions.assert_exact_or_raises(model, "forced", X, y)

    def test_class_without_rows(self):
        options = QUIET_PARAMS | {"objective": "multiclass", "num_class": 4}
        assert_reproduces_predictions(
            lgb.train(options, lgb.Dataset(X, CLASS_LABELS), 4), labels=CLASS_LABELS
        )
        model = lgb.train(options | {"boost_from_average": False}, lgb.Dataset(X, CLASS_LABELS), 4)
        assert_unsupported_model(model, "boost_from_average", labels=CLASS_LABELS)

    def test_class_with_zero_weight(self):
        weights = 1.0 * (CLASS_LABELS > 0)
        model = self.make_model(estimator_class=lgb.LGBMClassifier).fit(
            X, CLASS_LABELS, sample_weight=weights
        )
        assert_reproduces_predictions(model, labels=CLASS_LABELS, weights=weights)

    def test_labels_above_zero_map_to_positive_class(self):
        model = lgb.train(
            QUIET_PARAMS | {"objective": "binary"}, lgb.Dataset(X, 2 * (y > 4) - 1), 4
        )
        S = compute_booster_matrix(model, labels=2 * (y > 4) - 1)
        assert_allclose(S @ (y > 4), model.predict(X_QUERY), 0, 1e-5)

    def test_unsplit_first_round_sets_baseline(self):
        labels = y + 10
        model = self.make_model(objective="l1", boost_from_average=False).fit(X, labels)
        assert model.booster_.dump_model()["tree_info"][0]["num_leaves"] == 1
        assert_exact(model, labels=labels)

    def test_unsupported_version_raises(self, monkeypatch):
        model = self.make_model().fit(X, y)
        monkeypatch.setattr(lgb, "__version__", "3.3.5")
        assert_unsupported_model(model, r"4\.0.*3\.3\.5|3\.3\.5.*4\.0")
