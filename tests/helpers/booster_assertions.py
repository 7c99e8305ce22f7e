"""Assertions for boosted models, and the contract tests that each library's test class inherits."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

from sklearn_smoother import (
    Smoother,
    SmootherRegressor,
    TrainingDataMismatchError,
    UnsupportedModelError,
    get_smoother_matrix,
    refit_smoothest,
    smoother_scores,
)
from sklearn_smoother._smoother import get_smoother_state, make_smoother

import model_parsers
from cases import record_thread_tasks

N_TRAIN = 150
LEARNING_RATE, L2_PENALTY = 0.25, 2.0


def make_booster_data(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    X[:, 3] = rng.integers(8, size=n_rows)
    return X, 3 + X[:, 0] + np.sin(3 * X[:, 1]) + X[:, 3] % 3 + 0.3 * rng.normal(size=n_rows)


X, y = make_booster_data(N_TRAIN, 0)
X_QUERY, Y_QUERY = make_booster_data(40, 1)
CLASS_LABELS = np.digitize(y, [3.3, 4.8])
WEIGHTS = np.random.default_rng(2).choice([0, 0.5, 1, 2.25], size=N_TRAIN)


def make_named_frame(X, categories=None):
    """Return a DataFrame with named columns. The last is categorical if `categories` is passed."""
    dataframe = pd.DataFrame(X, columns=["a", "b b", "c", "kind"])
    if categories is not None:
        dataframe["kind"] = pd.Categorical(["pqrstuvw"[int(k)] for k in X[:, 3]], list(categories))
    return dataframe


def insert_missing_values(X, fill_value=np.nan):
    return np.where(np.random.default_rng(3).random(X.shape) < 0.2, fill_value, X)


def compute_booster_matrix(model, query=X_QUERY, X_train=X, labels=y, weights=None):
    return Smoother(model, X_train, labels, sample_weight=weights).matrix(query, dense_output=True)


def predict_means(model, X):
    """Return the model's predictions: one column per class for 3 or more classes, otherwise one."""
    if model_parsers.is_wrapped_classifier(model):
        predictions = model.predict_proba(X)
    else:
        predictions = getattr(model, "inplace_predict", model.predict)(X)
    predictions = predictions.reshape(len(predictions), -1)
    return predictions[:, 1:] if predictions.shape[1] == 2 else predictions


def get_class_smoothers(smoother, model, n_matrices):
    """Return one Smoother per column of the model's predictions."""
    if n_matrices == 1:
        return [smoother]
    return [smoother.select(class_label=c) for c in getattr(model, "classes_", range(n_matrices))]


def assert_reproduces_predictions(model, query=X_QUERY, X_train=X, labels=y, weights=None):
    """Check S @ y against the model's predictions, and return each S."""
    smoother, expected = (
        Smoother(model, X_train, labels, sample_weight=weights),
        predict_means(model, query),
    )
    label_matrix = model_parsers.make_label_matrix(model, labels, expected.shape[1])
    class_smoothers = get_class_smoothers(smoother, model, expected.shape[1])
    S = np.array(
        [class_smoother.matrix(query, dense_output=True) for class_smoother in class_smoothers]
    )
    assert_allclose(
        np.einsum("kqi,ik->qk", S, label_matrix), expected, 0, 1e-5 * np.abs(label_matrix).max()
    )
    return S


def assert_exact(
    model, query=X_QUERY, X_train=X, labels=y, weights=None, *, oracle_model=None, atol=1e-6
):
    """Also compare each entry of S with the oracle. For a loaded model, pass its source model."""
    S = assert_reproduces_predictions(model, query, X_train, labels, weights)
    expected = model_parsers.compute_oracle_stages(
        model if oracle_model is None else oracle_model, query, X_train, labels, weights
    )[0][-1]
    assert_allclose(S, expected, 0, atol * max(1, np.abs(expected).max()))
    return S


def assert_unsupported_model(model, pattern, X_train=X, labels=y):
    with pytest.raises(UnsupportedModelError, match=pattern):
        Smoother(model, X_train, labels)


def assert_mismatch(model, pattern, X_train=X, labels=y, weights=None):
    with pytest.raises(TrainingDataMismatchError, match=pattern):
        Smoother(model, X_train, labels, sample_weight=weights)


def assert_exact_or_raises(model, expected_message, X_train, labels):
    """Accept an exact S or `expected_message`: leaf assignments vary with the library version."""
    try:
        assert_reproduces_predictions(model, X_train[:9], X_train, labels)
    except (TrainingDataMismatchError, UnsupportedModelError) as error:
        assert expected_message in str(error)


def assert_quantiles_match_numpy(forest):
    smoother = Smoother(forest, X, y)
    S = smoother.matrix(X_QUERY, dense_output=True)
    assert S.min() > -1e-12
    expected = [np.quantile(y, 0.437, weights=row.clip(0), method="inverted_cdf") for row in S]
    assert_array_equal(smoother.quantiles(X_QUERY, 0.437), expected)


class BoosterContract:
    supports_sparse = True
    # Options that make the model treat the last column of a DataFrame as categorical.
    categorical_params = ()

    def make_model(self, n_trees=6, **options):
        """Return a small unfitted regressor with LEARNING_RATE and L2_PENALTY."""
        raise NotImplementedError

    @pytest.mark.parametrize(
        "X_train", [X, insert_missing_values(X)], ids=["in queries", "in both"]
    )
    def test_missing_values(self, X_train):
        assert_exact(self.make_model().fit(X_train, y), insert_missing_values(X_QUERY), X_train)

    @pytest.mark.parametrize(
        "sparse_class", [sparse.csr_matrix, sparse.csc_matrix, sparse.csr_array]
    )
    def test_sparse_input(self, sparse_class):
        X_train, query = (
            sparse_class(insert_missing_values(X, 0)),
            sparse_class(insert_missing_values(X_QUERY, 0)),
        )
        if self.supports_sparse:
            model = self.make_model().fit(sparse.csr_matrix(X_train), y)
            expected = model.predict(sparse.csr_matrix(query))
            assert_allclose(compute_booster_matrix(model, query, X_train) @ y, expected, 0, 1e-5)
            assert_reproduces_predictions(model, query.toarray(), X_train)
        else:
            with pytest.raises(TypeError, match="dense"):
                compute_booster_matrix(self.make_model().fit(X, y), query)

    def test_reordered_categories(self):
        X_train = make_named_frame(X, "pqrstuvw")
        model = self.make_model(**dict(self.categorical_params)).fit(X_train, y)
        query = make_named_frame(X_QUERY, "wvpqrsut")
        assert_reproduces_predictions(model, query, X_train)
        # XGBoost before 3.1 uses the category codes and ignores the category values.
        if model_parsers.get_booster_library(
            model
        ) != "xgboost" or model_parsers.get_library_version("xgboost") >= (3, 1):
            expected = compute_booster_matrix(model, make_named_frame(X_QUERY, "pqrstuvw"), X_train)
            assert_array_equal(compute_booster_matrix(model, query, X_train), expected)

    @pytest.mark.parametrize(
        "convert",
        [
            np.ndarray.tolist,
            np.asfortranarray,
            make_named_frame,
            lambda rows: pl.from_pandas(make_named_frame(rows)),
            lambda rows: make_named_frame(rows).astype({"a": "Float64", "kind": "Int64"}),
            lambda rows: rows.astype(np.float32),
            lambda rows: (10 * rows).astype(np.int64),
            lambda rows: (100 * rows).astype(np.int64) + 1_700_000_000,
            lambda rows: 100 * rows + 1.7e9,
            lambda rows: pl.from_pandas(make_named_frame(100 * rows + 1.7e9).astype(np.int64)),
        ],
        ids=["list", "F", "pandas", "polars", "nullable", "f4", "int", "big int", "time", "pl int"],
    )
    def test_input_kinds(self, convert):
        assert_reproduces_predictions(
            self.make_model().fit(convert(X), y), convert(X_QUERY), convert(X)
        )

    def test_arrow_queries(self):
        X_train, query = make_named_frame(X), make_named_frame(X_QUERY)
        model = self.make_model().fit(X_train, y)
        assert_array_equal(
            compute_booster_matrix(model, pa.Table.from_pandas(query), X_train),
            compute_booster_matrix(model, query, X_train),
        )

    def test_infinite_and_extreme_query_values(self):
        query = np.array([[np.inf, -np.inf, 0, 1], [-np.inf, np.inf, -0.0, 1e30]])
        assert_reproduces_predictions(self.make_model().fit(X, y), query)

    def test_invalid_query_columns_raise(self):
        X_train = make_named_frame(X)
        smoother = Smoother(self.make_model().fit(X_train, y), X_train, y)
        for query in (X_train.iloc[:, ::-1], X_train.rename(columns={"a": "z"})):
            for query_frame in (query, pl.from_pandas(query)):
                with pytest.raises(ValueError, match="feature names should match"):
                    smoother.matrix(query_frame)
        for query in (X_train.iloc[:, :3], np.c_[X, X]):
            with pytest.raises(ValueError, match="features, but the model expects 4"):
                smoother.matrix(query)
        for query in (X[0], X[:0]):
            with pytest.raises(ValueError, match="2D table"):
                smoother.matrix(query)

    @pytest.mark.parametrize(("scale", "offset"), [(1, 1e6), (1e-10, 0), (1e-20, 0), (1e12, 0)])
    def test_label_scales(self, scale, offset):
        labels = scale * y + offset
        assert_reproduces_predictions(self.make_model(60).fit(X, labels), labels=labels)

    def test_mismatched_training_data_raises(self):
        model = self.make_model().fit(X, y)
        assert_mismatch(model, "without its labels", labels=None)
        assert_mismatch(model, "X_train differs", X_train=X[:, ::-1])
        assert_mismatch(model, "X_train differs", X_train=X[1:], labels=y[1:])
        assert_mismatch(model, "y_train differs", labels=y + 1e-3 * (np.arange(N_TRAIN) == 7))
        for labels in (y[::-1], 2 * y, y + 0.01, np.c_[y, y]):
            assert_mismatch(model, "y_train differs", labels=labels)
        assert_mismatch(model, "sample_weight", weights=WEIGHTS)
        assert_mismatch(self.make_model().fit(X, y, sample_weight=WEIGHTS), "sample_weight")

    def test_label_mismatch_is_detected_with_large_offset(self):
        labels = y + 1e4
        model = self.make_model().fit(X, labels)
        assert_mismatch(model, "y_train differs", labels=labels + 0.05 * (np.arange(N_TRAIN) == 7))

    def test_unfitted_model_raises(self):
        with pytest.raises(NotFittedError):
            Smoother(self.make_model(), X, y)
        with pytest.raises(NotFittedError):
            get_smoother_matrix(self.make_model(), X, y_train=y)

    @pytest.mark.parametrize("categories", [None, "pqrstuvw"])
    def test_norms_are_identical_after_refit_pickle_threads_and_fork(self, categories):
        X_train = make_named_frame(X, categories)
        model = self.make_model(**dict(self.categorical_params if categories else ())).fit(
            X_train, y
        )
        smoother = Smoother(model, X_train, y)
        expected = smoother.squared_norms(X_train)
        model.fit(X_train[:80], -y[:80])
        # Dask workers receive the smoother state; unpickling a Smoother rebuilds it.
        for original in (smoother, get_smoother_state(smoother).make_worker_copy()):
            restored = pickle.loads(pickle.dumps(original))
            restored = restored if isinstance(restored, Smoother) else make_smoother(restored)
            assert_array_equal(restored.squared_norms(X_train), expected)
        with ThreadPoolExecutor(3) as executor:
            for norms in executor.map(smoother.squared_norms, [X_train] * 6):
                assert_array_equal(norms, expected)
        child_process = multiprocessing.get_context("fork").Process(
            target=lambda: assert_array_equal(smoother.squared_norms(X_train), expected),
            daemon=True,
        )
        child_process.start()
        child_process.join(30)
        assert child_process.exitcode == 0

    def test_categorical_matrix_is_independent_of_n_jobs(self, monkeypatch):
        X_train = make_named_frame(X, "pqrstuvw")
        model = self.make_model(**dict(self.categorical_params)).fit(X_train, y)
        expected = compute_booster_matrix(model, X_train, X_train)
        submitted_tasks = record_thread_tasks(monkeypatch)
        S = Smoother(model, X_train, y, n_jobs=2).matrix(X_train, dense_output=True)
        assert submitted_tasks
        assert_array_equal(S, expected)

    def test_grid_search_with_refit_smoothest(self):
        search = GridSearchCV(
            SmootherRegressor(self.make_model()),
            {"estimator__learning_rate": [0.01, 0.3]},
            scoring=smoother_scores,
            refit=refit_smoothest,
            cv=3,
            error_score="raise",
        ).fit(X, y)
        assert search.best_params_ == {"estimator__learning_rate": 0.3}
        assert_allclose(Smoother(search).matrix(X_QUERY) @ y, search.predict(X_QUERY), 0, 1e-5)
