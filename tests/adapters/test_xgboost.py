"""Tests of the XGBoost adapter: the shared booster contract, parameters and serialization."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError

from sklearn_smoother import (
    Smoother,
    SmootherRegressor,
    TrainingDataMismatchError,
    UnsupportedModelError,
    diagnostics,
)

import booster_assertions
import model_parsers
from booster_assertions import (
    CLASS_LABELS,
    L2_PENALTY,
    LEARNING_RATE,
    N_TRAIN,
    WEIGHTS,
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

xgb = pytest.importorskip("xgboost")


def save_and_load(model, path):
    model.save_model(path)
    loaded_model = type(model)(n_jobs=1)
    loaded_model.load_model(path)
    return loaded_model


class TestXGBoost(booster_assertions.BoosterContract):
    categorical_params = (("enable_categorical", True),)

    def make_model(self, n_trees=6, kind=xgb.XGBRegressor, **options):
        defaults = {
            "learning_rate": LEARNING_RATE,
            "reg_lambda": L2_PENALTY,
            "max_depth": 3,
            "n_jobs": 1,
        }
        return kind(n_estimators=n_trees, **(defaults | options))

    @pytest.mark.parametrize(
        "options",
        [
            {"gamma": 3},
            {"gamma": 3, "tree_method": "exact"},
            {"tree_method": "approx"},
            {"grow_policy": "lossguide", "max_leaves": 5},
            {"colsample_bytree": 0.75, "colsample_bynode": 0.7},
            {"max_delta_step": 100},
            {"monotone_constraints": (0, 0, 0, 0)},
            {"booster": "dart"},
            {"missing": 2.0},
        ],
        ids=str,
    )
    def test_linear_options_match_oracle(self, options):
        assert_exact(self.make_model(**options).fit(X, y))

    def test_categorical_entries_match_oracle(self):
        train, query = (
            booster_assertions.make_named_frame(X, "pqrstuvw"),
            booster_assertions.make_named_frame(X_QUERY, "pqrstuvw"),
        )
        assert_exact(self.make_model(enable_categorical=True).fit(train, y), query, train)

    def test_queries_at_thresholds_match_predict(self):
        model = self.make_model().fit(X, y)
        thresholds = model.get_booster().trees_to_dataframe()["Split"].dropna().to_numpy(np.float32)
        thresholds = np.r_[
            thresholds, np.nextafter(thresholds, -np.inf), np.nextafter(thresholds, np.inf)
        ]
        assert_reproduces_predictions(model, np.tile(thresholds[:, None], 4))

    def test_base_score_equal_to_mean_matches_default(self):
        explicit_model, default_model = (
            self.make_model(base_score=base_score).fit(X, y) for base_score in (y.mean(), None)
        )
        assert_allclose(
            compute_booster_matrix(explicit_model), compute_booster_matrix(default_model), 0, 1e-7
        )

    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"n_jobs": 2},
            {"colsample_bytree": 0.8, "colsample_bylevel": 0.8, "colsample_bynode": 0.8},
            {"num_parallel_tree": 2},
            {"num_parallel_tree": 2, "tree_method": "approx", "colsample_bynode": 0.8},
        ],
        ids=str,
    )
    def test_subsample_matches_oracle_and_detects_mismatch(self, options):
        model = self.make_model(subsample=0.625, random_state=7, **options).fit(X, y)
        assert_exact(model)
        assert_mismatch(model, "subsample", X[::-1], y[::-1])
        assert_mismatch(model, "y_train differs", labels=y + (np.arange(N_TRAIN) == 7))

    @pytest.mark.parametrize("reg_lambda", [0, L2_PENALTY])
    def test_random_forest_matches_oracle_and_supports_quantiles(self, reg_lambda):
        options = {"learning_rate": 1, "subsample": 0.5, "max_depth": 4, "reg_lambda": reg_lambda}
        model = self.make_model(1, num_parallel_tree=6, colsample_bynode=0.8, **options)
        assert_exact(model.fit(X, y))
        assert_quantiles_match_numpy(model)

    @pytest.mark.filterwarnings("ignore:`XGBRF.*deprecated:FutureWarning")
    @pytest.mark.parametrize(
        ("class_name", "labels"), [("XGBRFRegressor", y), ("XGBRFClassifier", CLASS_LABELS)]
    )
    def test_deprecated_forest_classes_match_oracle(self, class_name, labels):
        if not hasattr(xgb, class_name):
            pytest.skip(f"XGBoost {xgb.__version__} has no {class_name}")
        assert_exact(self.make_model(kind=getattr(xgb, class_name)).fit(X, labels), labels=labels)

    @pytest.mark.parametrize(
        "options", [{"seed_per_iteration": True}, {"booster": "dart"}], ids=str
    )
    def test_subsample_with_seed_per_iteration_or_dart_matches_predict(self, options):
        model = self.make_model(subsample=0.6, random_state=3, **options)
        assert_reproduces_predictions(model.fit(X, y, sample_weight=WEIGHTS), weights=WEIGHTS)

    @pytest.mark.parametrize("seed", range(5))
    def test_subsample_of_small_dataset_matches_predict(self, seed):
        model = self.make_model(
            20, subsample=0.5, colsample_bynode=0.5, max_depth=1, random_state=seed
        )
        assert_reproduces_predictions(model.fit(X[:8], y[:8]), X_QUERY, X[:8], y[:8])

    def test_best_iteration_applies_only_to_sklearn_wrapper(self):
        model = self.make_model(40, early_stopping_rounds=2)
        model.fit(X, y, eval_set=[(X_QUERY, Y_QUERY)], verbose=False)
        booster = model.get_booster()
        assert model.best_iteration + 1 < booster.num_boosted_rounds()
        assert_exact(model)
        assert_allclose(
            compute_booster_matrix(booster) @ y, booster.inplace_predict(X_QUERY), 0, 1e-5
        )

    def test_single_leaf_trees_are_supported(self):
        assert_exact(self.make_model(gamma=1e9, base_score=0).fit(X, y))
        underweight_model = self.make_model(min_child_weight=2 * N_TRAIN, base_score=0).fit(X, y)
        assert_allclose(
            compute_booster_matrix(underweight_model) @ y,
            underweight_model.predict(X_QUERY),
            0,
            1e-5,
        )

    def test_model_without_trees_is_supported(self):
        assert not compute_booster_matrix(self.make_model(0, base_score=0).fit(X, y)).any()
        assert_reproduces_predictions(self.make_model(0, base_score=2).fit(X, y))

    def test_scale_pos_weight_matches_oracle(self):
        labels = np.round(y) - 3
        model = self.make_model(scale_pos_weight=3).fit(X, labels)
        assert_exact(model, labels=labels)

    @pytest.mark.parametrize("filename", ["model.json", "model.ubj"])
    def test_learning_rate_and_reg_lambda_are_recovered_after_load(self, tmp_path, filename):
        model = self.make_model().fit(X, y)
        loaded_model = save_and_load(model, tmp_path / filename)
        assert_exact(loaded_model, oracle_model=model)
        assert_array_equal(
            compute_booster_matrix(xgb.Booster(model_file=tmp_path / filename)),
            compute_booster_matrix(loaded_model),
        )
        assert_mismatch(
            loaded_model, "y_train differs", labels=y + 1e-2 * (np.arange(N_TRAIN) == 7)
        )

    def test_parameters_dropped_by_load_model_are_recovered_or_reported(self, tmp_path):
        path = tmp_path / "model.ubj"
        for options in ({"reg_alpha": 0.5}, {"max_delta_step": 0.5}):
            model = self.make_model(**options).fit(X, y)
            assert_exact(save_and_load(model, path), oracle_model=model)
        constraints = {"monotone_constraints": "(1,1,-1,0)"}
        model = self.make_model(**constraints).fit(X, y)
        loaded_model = save_and_load(model, path)
        assert_mismatch(loaded_model, "monotone_constraints")
        loaded_model.get_booster().set_param(
            constraints | {"eta": LEARNING_RATE, "lambda": L2_PENALTY}
        )
        assert_exact(loaded_model, oracle_model=model)
        model = self.make_model(subsample=0.7, random_state=4).fit(X, y)
        assert_reproduces_predictions(pickle.loads(pickle.dumps(model)))
        loaded_model = save_and_load(model, path)
        assert_unsupported_model(loaded_model, "subsample")
        loaded_model.get_booster().set_param({"subsample": 0.7, "seed": 4})
        assert_reproduces_predictions(loaded_model)

    def test_continued_training_requires_constant_learning_rate(self):
        initial_booster = self.make_model(subsample=0.8).fit(X, y).get_booster()
        assert_reproduces_predictions(
            self.make_model(subsample=0.8).fit(X, y, xgb_model=initial_booster)
        )
        lower_rate_model = self.make_model(subsample=0.8, learning_rate=0.1).fit(
            X, y, xgb_model=initial_booster
        )
        assert_unsupported_model(lower_rate_model, "learning_rate")

    def test_native_booster_is_copied_and_validated(self):
        dmatrix = xgb.DMatrix(X, y)
        booster = xgb.train({"nthread": 1, "eta": 0.1}, dmatrix, 4)
        original_state = booster.save_config(), booster.save_raw()
        smoother = Smoother(booster, X, y)
        assert (booster.save_config(), booster.save_raw()) == original_state
        expected = booster.predict(dmatrix)
        booster.update(dmatrix, 4)
        assert_allclose(pickle.loads(pickle.dumps(smoother)).matrix() @ y, expected, 0, 1e-5)
        with pytest.raises(TypeError, match="DMatrix"):
            smoother.matrix(dmatrix)
        with pytest.raises(NotFittedError):
            Smoother(xgb.Booster(), X, y)

    def test_base_margin_raises_mismatch(self):
        assert_mismatch(self.make_model().fit(X, y, base_margin=X[:, 0]), "base_margin")

    @pytest.mark.parametrize(
        "options",
        [
            {"rate_drop": 0.5, "booster": "dart"},
            {"objective": "reg:squaredlogerror"},
            {"objective": lambda labels, margins: (margins - labels, np.ones(N_TRAIN))},
            {"booster": "gblinear", "max_depth": None},
            {"sampling_method": "gradient_based", "subsample": 0.5},
            {"subsample": 0.5, "tree_method": "exact"},
        ],
        ids=lambda options: next(iter(options)),
    )
    def test_unsupported_options_raise(self, options):
        if "sampling_method" in options and model_parsers.get_library_version("xgboost") < (3, 2):
            pytest.skip("gradient_based sampling requires a GPU before XGBoost 3.2")
        assert_unsupported_model(self.make_model(**options).fit(X, y), next(iter(options)))

    def test_hinge_ranking_and_multioutput_models_raise(self):
        model = self.make_model(kind=xgb.XGBClassifier, objective="binary:hinge").fit(X, y > 4)
        assert_unsupported_model(model, "hinge", labels=y > 4)
        assert_unsupported_model(
            self.make_model(kind=xgb.XGBRanker).fit(X, y > 4, group=[N_TRAIN]), "objective"
        )
        assert_unsupported_model(self.make_model().fit(X, np.c_[y, y]), "several outputs")

    def test_numeric_query_for_categorical_feature_raises(self):
        numeric_frame = booster_assertions.make_named_frame(X).astype({"kind": int})
        train = numeric_frame.astype({"kind": "category"})
        smoother = Smoother(self.make_model(enable_categorical=True).fit(train, y), train, y)
        with pytest.raises(ValueError, match=r"'kind'.*categorical"):
            smoother.matrix(numeric_frame)

    def test_diagnostics_resample_native_seed_parameter(self):
        model = self.make_model(seed=1, subsample=0.5)
        decomposition = diagnostics.representation_decomposition(model, X, y, X, y, n_repeats=3)
        assert decomposition.model_variability.value > 1e-4

    @pytest.mark.parametrize(
        "options",
        [{}, {"tree_method": "approx", "num_parallel_tree": 2}, {"seed_per_iteration": True}],
        ids=str,
    )
    def test_multiclass_subsample_is_drawn_per_class(self, options):
        model = self.make_model(
            4, xgb.XGBClassifier, subsample=0.6, colsample_bytree=0.8, **options
        )
        assert_correct = (
            assert_reproduces_predictions if "seed_per_iteration" in options else assert_exact
        )
        assert_correct(model.fit(X, CLASS_LABELS), labels=CLASS_LABELS)

    @pytest.mark.parametrize("base_score", [0.5, 0])
    @pytest.mark.parametrize("objective", ["reg:squarederror", "reg:pseudohubererror"])
    def test_rescaled_labels_are_not_attributed_to_learning_rate(self, base_score, objective):
        for base_score_param in (None, base_score):
            model = xgb.XGBRegressor(
                n_estimators=1, base_score=base_score_param, objective=objective
            ).fit(X, y)
            assert_reproduces_predictions(model)
            baseline = y.mean() if base_score_param is None else base_score_param
            with pytest.raises((TrainingDataMismatchError, UnsupportedModelError)):
                Smoother(model, X, 2 * y - baseline)

    @pytest.mark.parametrize("model_class", [xgb.XGBRegressor, xgb.XGBClassifier])
    def test_loaded_wrapper_matches_oracle_after_set_params(self, tmp_path, model_class):
        labels = y if model_class is xgb.XGBRegressor else CLASS_LABELS
        for model in (model_class(n_estimators=5), self.make_model(kind=model_class)):
            loaded_model = save_and_load(model.fit(X, labels), tmp_path / "model.json")
            assert_exact(loaded_model.set_params(n_jobs=2), labels=labels, oracle_model=model)

    def test_infinite_queries_match_across_containers(self):
        smoother = Smoother(self.make_model().fit(X, y), X, y)
        rows = np.array([[np.inf, -np.inf, 1, 1], [-np.inf, np.inf, 1, 2]])
        expected = smoother.matrix(rows, dense_output=True)
        for query in (sparse.csr_matrix(rows), pd.DataFrame(rows).astype("Float64")):
            assert_array_equal(smoother.matrix(query, dense_output=True), expected)

    def test_nullable_arrow_booleans_match_float_encoding(self):
        train = pd.DataFrame({"a": X[:, 0], "b": np.where(X[:, 2] > 1, np.nan, X[:, 1] > 0)})
        smoother = Smoother(self.make_model().fit(train, y), train, y)
        query = pa.Table.from_pandas(train.astype({"b": "boolean"})).replace_schema_metadata()
        assert_array_equal(smoother.matrix(query, dense_output=True), smoother.matrix().toarray())

    def test_mismatch_message_mentions_missing_parameter(self):
        train = booster_assertions.insert_missing_values(X, -999)
        booster = xgb.train({"nthread": 1}, xgb.DMatrix(train, y, missing=-999), 5)
        assert_mismatch(booster, "missing=", train)
        assert_reproduces_predictions(booster, X_train=booster_assertions.insert_missing_values(X))

    def test_reference_bins_are_exact_or_named_in_error(self):
        reference_matrix = xgb.QuantileDMatrix(X[:20] / 3, y[:20])
        booster = xgb.train({"nthread": 1}, xgb.QuantileDMatrix(X, y, ref=reference_matrix), 5)
        booster_assertions.assert_exact_or_raises(booster, "ref=", X, y)

    def test_quantile_objective_with_non_quantile_leaves_raises(self):
        if model_parsers.get_library_version("xgboost") >= (3, 4):
            model = self.make_model(objective="reg:quantileerror", quantile_alpha=0.3)
            assert_unsupported_model(model.fit(X, y), "quantile")
        else:
            model = self.make_model(objective="reg:absoluteerror", tree_method="exact")
            assert_unsupported_model(model.fit(X, y), "exact")

    def test_pickles_preserve_parameters_across_xgboost_upgrade(self, monkeypatch):
        """XGBoost loads the trees from an older version's pickle, but drops its parameters."""
        options = {"subsample": 0.6, "random_state": 3, "monotone_constraints": (1, 1, -1, 0)}
        model, original_setstate = self.make_model(**options).fit(X, y), xgb.Booster.__setstate__
        expected = compute_booster_matrix(model)
        wrapper = SmootherRegressor(model).fit(X, y)
        payload = pickle.dumps((Smoother(model.get_booster(), X, y), wrapper, model))

        def restore_trees_only(booster, state):
            original_setstate(booster, state)
            trees_only_booster = xgb.Booster(model_file=booster.save_raw())
            booster.handle, trees_only_booster.handle = trees_only_booster.handle, booster.handle

        monkeypatch.setattr(xgb.Booster, "__setstate__", restore_trees_only)
        smoother, wrapper, model = pickle.loads(payload)
        assert '"subsample":"1"' in model.get_booster().save_config()
        for loaded_smoother in (smoother, wrapper.smoother_, Smoother(model, X, y)):
            assert_array_equal(loaded_smoother.matrix(X_QUERY, dense_output=True), expected)

    def test_mismatch_message_omits_inapplicable_causes(self):
        with pytest.raises(TrainingDataMismatchError) as error_info:
            Smoother(self.make_model().fit(X, y), X[:, ::-1], y)
        assert "Matrix" not in str(error_info.value) and "load_model" not in str(error_info.value)

    def test_version_below_minimum_raises(self, monkeypatch):
        model = self.make_model().fit(X, y)
        monkeypatch.setattr(xgb, "__version__", "1.7.6")
        assert_unsupported_model(model, r"2\.0.*1\.7\.6|1\.7\.6.*2\.0")
