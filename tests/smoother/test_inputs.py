"""Tests of input containers and dtypes, and of models inside pipelines and searches."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import VotingRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder
from sklearn.tree import DecisionTreeRegressor

import sklearn_smoother as sm
from sklearn_smoother import Smoother, TrainingDataMismatchError, get_smoother_matrix

import oracle
from cases import FOREST, GRADIENT_BOOSTING, SMALL_ENSEMBLE_PARAMS, get_synthetic_dataset

y = get_synthetic_dataset().y
X, X_test = (
    np.floor(20 * rows) for rows in (get_synthetic_dataset().X, get_synthetic_dataset().X_test)
)
COLUMN_NAMES = list("abcde")


def make_frame(rows):
    return pd.DataFrame(rows, columns=COLUMN_NAMES, index=[f"row {i}" for i in range(len(rows))])


def make_memmap(rows, directory):
    path = directory / f"{len(rows)}.npy"
    np.save(path, rows)
    return np.load(path, mmap_mode="r")


def make_int64_csr(rows):
    matrix = sparse.csr_array(rows)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


DENSE_CONVERTERS = {
    "pandas": make_frame,
    "nullable": lambda rows: make_frame(rows).astype({"a": "Int64", "b": "Float32", "c": "UInt8"}),
    "categorical": lambda rows: make_frame(rows).astype({"a": "category", "b": int}),
    "polars": lambda rows: pl.DataFrame(rows, schema=COLUMN_NAMES, orient="row"),
    "list": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "sliced": lambda rows: np.repeat(rows[::-1], 2, axis=1)[::-1, ::2],
    **{
        name: lambda rows, name=name: rows.astype(name)
        for name in ("u1", "i8", "f2", "f4", ">f8", "O")
    },
}
MODELS = [
    FOREST,
    GRADIENT_BOOSTING,
    sm.SmootherForestRegressor(**SMALL_ENSEMBLE_PARAMS),
    sm.MedianForestRegressor(**SMALL_ENSEMBLE_PARAMS),
]


def compute_verified_matrix(model, X_train, labels, queries):
    model = clone(model).fit(X_train, labels)
    S = get_smoother_matrix(model, queries, X_train=X_train, y_train=labels, dense_output=True)
    assert_allclose(S @ np.asarray(labels), model.predict(queries), atol=1e-11)
    return S


@pytest.mark.parametrize("model", [*MODELS, sm.CenteredForestRegressor(**SMALL_ENSEMBLE_PARAMS)])
@pytest.mark.parametrize("input_format", [*DENSE_CONVERTERS, "mmap"])
def test_matrix_is_independent_of_input_format(model, input_format, tmp_path):
    convert_input = DENSE_CONVERTERS.get(input_format, lambda rows: make_memmap(rows, tmp_path))
    labels = {"pandas": pd.Series, "polars": pl.Series, "list": list}.get(input_format, np.asarray)(
        y
    )
    actual = compute_verified_matrix(model, convert_input(X), labels, convert_input(X_test))
    assert_array_equal(actual, compute_verified_matrix(model, X, y, X_test))


@pytest.mark.parametrize("model", MODELS[:3])
@pytest.mark.parametrize(
    "convert_input", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array, make_int64_csr]
)
def test_sparse_rows_equal_dense_rows(model, convert_input):
    model = clone(model).fit(X, y)
    actual = Smoother(model, convert_input(X), y).matrix(convert_input(X_test))
    assert_array_equal(actual.toarray(), Smoother(model, X, y).matrix(X_test).toarray())


def test_wide_sparse_input_is_not_densified():
    X_train = sparse.random_array(
        (1500, 70_000), density=2e-4, format="csr", random_state=np.random.default_rng(0)
    )
    labels = X_train[:, 60_000:].sum(axis=1)
    model = clone(FOREST).set_params(n_estimators=2, max_depth=30).fit(X_train, labels)
    tracemalloc.start()
    smoother_predictions = Smoother(model, X_train, labels).operator(X_train) @ labels
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.estimators_[0].tree_.feature.max() > 2**15
    assert_allclose(smoother_predictions, model.predict(X_train), atol=1e-13)
    assert peak_bytes < 20e6


def test_out_of_range_sparse_index_raises():
    X_malformed = sparse.csr_array(X_test)
    X_malformed.indices[3] = 10**6
    with pytest.raises(ValueError, match="ind"):
        Smoother(clone(FOREST).fit(X, y), X).matrix(X_malformed)


@pytest.mark.parametrize("model", MODELS[:3])
@pytest.mark.parametrize(
    "X_train",
    [
        X[:1],
        X[:, :1],
        np.tile(X[:20], (4, 1)),
        X + 1e8,
        np.random.default_rng(0).random((9, 70_000)),
    ],
    ids=["one row", "one feature", "duplicates", "offset", "wide"],
)
def test_degenerate_training_data_matches_oracle(model, X_train):
    labels, model = y[: len(X_train)], clone(model).set_params(max_features="sqrt")
    expected = oracle.compute_smoother_matrix(
        model.fit(X_train, labels), X_train[:1], X_train, labels
    )
    assert_allclose(
        compute_verified_matrix(model, X_train, labels, X_train[:1]), expected, atol=1e-13
    )


def test_tree_deeper_than_1000_levels():
    X_train, labels = np.arange(1500.0)[:, None], np.arange(1500) % 2
    model = DecisionTreeRegressor().fit(X_train, labels)
    assert model.get_depth() > 1000
    assert_array_equal(get_smoother_matrix(model, X_train).toarray(), np.eye(1500))


def test_queries_at_and_adjacent_to_thresholds():
    rng = np.random.default_rng(0)
    X_train, labels = rng.normal(size=(300, 1)), rng.normal(size=300)
    model = DecisionTreeRegressor().fit(X_train, labels)
    thresholds = model.tree_.threshold.astype(np.float32)
    adjacent_values = [
        np.nextafter(thresholds, np.float32(direction)) for direction in (-np.inf, np.inf)
    ]
    queries = np.concatenate([model.tree_.threshold, thresholds, *adjacent_values])[:, None]
    assert_array_equal(Smoother(model, X_train).matrix(queries) @ labels, model.predict(queries))


def test_missing_values_in_queries():
    model = clone(FOREST).fit(make_frame(X), y)
    queries = make_frame(X_test).astype("Int64").mask(X_test % 3 == 0)
    assert_allclose(Smoother(model, make_frame(X)).matrix(queries) @ y, model.predict(queries))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "invalid_queries",
    [
        make_frame(X_test)[COLUMN_NAMES[::-1]],
        make_frame(X_test).rename(columns={"a": "z"}),
        make_frame(X_test).iloc[:0],
        make_frame(X_test).assign(a=np.inf),
        make_frame(X_test).assign(a="text"),
    ],
    ids=["reordered", "renamed", "empty", "infinite", "text"],
)
def test_invalid_query_frames_raise_sklearn_errors(model, invalid_queries):
    with pytest.raises(ValueError, match=r"names should match|0 sample|infinity|convert string"):
        Smoother(clone(model).fit(make_frame(X), y), make_frame(X)).matrix(invalid_queries)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    ("invalid_queries", "message"),
    [(X[0], "2D"), (X[:, :4], "4 features"), (X * 1e39, "too large"), (X * 1j, "Complex")],
)
def test_invalid_query_arrays_raise(invalid_queries, message):
    with pytest.raises(ValueError, match=message):
        Smoother(clone(FOREST).fit(X, y), X).matrix(invalid_queries)


def make_frame_with_strings(rows):
    return make_frame(rows).assign(a=lambda table: "group " + (table["a"] // 4).astype(str))


@pytest.mark.parametrize("final_estimator", MODELS[:3])
def test_pipelines_and_searches_accept_raw_input(final_estimator):
    preprocessor = make_column_transformer((OneHotEncoder(), ["a"]), remainder=StandardScaler())
    pipeline = make_pipeline(preprocessor, "passthrough", make_pipeline(clone(final_estimator)))
    X_train, queries = make_frame_with_strings(X), make_frame_with_strings(X_test)
    search = GridSearchCV(pipeline, {"columntransformer__sparse_threshold": [0, 1]}, cv=2)
    for model in (pipeline.fit(X_train, y), search.fit(X_train, y), FrozenEstimator(pipeline)):
        smoother, expected = Smoother(model, X_train, y), model.predict(queries)
        assert_allclose(smoother.matrix(queries) @ y, expected)
        assert smoother.explain(queries).row_labels[0, 0].startswith("row ")
    smoother, expected = Smoother(pipeline, X_train, y), pipeline.predict(queries)
    pipeline.fit(X_train.assign(b=X_train["b"] * 9), y)
    assert_allclose(smoother.matrix(queries) @ y, expected)


def test_search_without_refit_raises():
    search = GridSearchCV(FOREST, {"max_depth": [1]}, cv=2, refit=False).fit(X, y)
    with pytest.raises(sm.UnsupportedModelError, match="refit=False"):
        Smoother(search, X)


def test_target_encoder_requires_stored_training_data():
    preprocessor = make_column_transformer((TargetEncoder(), ["a"]), remainder="passthrough")
    X_train, queries = make_frame_with_strings(X), make_frame_with_strings(X_test)
    drop_in_pipeline = make_pipeline(
        clone(preprocessor), sm.SmootherForestRegressor(**SMALL_ENSEMBLE_PARAMS)
    ).fit(X_train, y)
    for smoother in (Smoother(drop_in_pipeline), Smoother(drop_in_pipeline, X_train, y)):
        assert_allclose(smoother.matrix(queries) @ y, drop_in_pipeline.predict(queries))
    sklearn_pipeline = make_pipeline(preprocessor, clone(FOREST)).fit(X_train, y)
    with pytest.raises(TrainingDataMismatchError, match=r"fit_transform.*has a TargetEncoder"):
        Smoother(sklearn_pipeline, X_train, y)
    with pytest.raises(TrainingDataMismatchError, match="X_train differs"):
        Smoother(drop_in_pipeline, X_train[::-1])


class LeaveOneOutEncoder(TransformerMixin, BaseEstimator):
    def fit(self, rows, labels):
        self.groups_ = pd.Series(labels).groupby(rows["a"].to_numpy()).agg(["sum", "count"])
        return self

    def transform(self, rows, excluded_labels=0, excluded_count=0):
        sums, counts = self.groups_.loc[rows["a"]].to_numpy().T
        return ((sums - excluded_labels) / (counts - excluded_count))[:, None]

    def fit_transform(self, rows, labels):
        return self.fit(rows, labels).transform(rows, np.asarray(labels), 1)


def make_encoder_pipeline(
    final_estimator, *later_steps, encoder=None, remainder="passthrough", **options
):
    encoder = encoder or TargetEncoder(target_type="continuous")
    preprocessor = make_column_transformer((encoder, ["a"]), remainder=remainder, **options)
    return clone(make_pipeline(preprocessor, *later_steps, final_estimator))


DROP_IN_FOREST = sm.SmootherForestRegressor(**SMALL_ENSEMBLE_PARAMS)


def swap_rows(rows, first_index, second_index):
    order = np.arange(len(rows))
    order[[first_index, second_index]] = second_index, first_index
    return rows.iloc[order]


@pytest.mark.parametrize(
    "model",
    [
        make_encoder_pipeline(DROP_IN_FOREST),
        make_encoder_pipeline(DROP_IN_FOREST).set_output(transform="pandas"),
        make_encoder_pipeline(DROP_IN_FOREST, remainder=OneHotEncoder(), sparse_threshold=1),
        make_encoder_pipeline(make_pipeline(StandardScaler(), KNeighborsRegressor())),
        make_encoder_pipeline(
            TransformedTargetRegressor(DROP_IN_FOREST, transformer=StandardScaler()),
            StandardScaler(),
        ),
        sm.SmootherRegressor(make_encoder_pipeline(sm.SmootherRegressor(FOREST))),
    ],
)
def test_swapping_rows_with_equal_category_and_label_raises(model):
    X_train, labels = make_frame_with_strings(X), np.round(y / 2)
    model = clone(model).fit(X_train, labels)
    assert_allclose(
        Smoother(model, X_train, labels).matrix(X_train) @ labels, model.predict(X_train)
    )
    groups = X_train.reset_index().groupby(["a", labels]).indices.values()
    with pytest.raises(TrainingDataMismatchError):
        Smoother(model, swap_rows(X_train, *max(groups, key=len)[:2]), labels)


def test_swapping_rows_that_differ_only_in_category_raises():
    rng = np.random.default_rng(0)
    X_train = pd.DataFrame({"a": np.arange(400) % 4})
    labels = 1.0 * (rng.random(400) < (X_train["a"].to_numpy() + 1) / 5)
    model = make_encoder_pipeline(DROP_IN_FOREST, StandardScaler()).fit(X_train, labels)
    assert Smoother(model, X_train, labels).n_train == 400
    first_index, second_index = (
        np.flatnonzero((X_train["a"] == a) & (labels == 1))[0] for a in (0, 3)
    )
    with pytest.raises(TrainingDataMismatchError):
        Smoother(model, swap_rows(X_train, first_index, second_index), labels)


def test_encodings_are_verified_when_later_step_mixes_columns():
    # The encoder's folds come from the global generator, and decide which check fails first.
    np.random.seed(0)
    model = make_encoder_pipeline(DROP_IN_FOREST, PCA(3)).fit(make_frame_with_strings(X), y)
    assert Smoother(model, make_frame_with_strings(X)).n_train == len(y)
    with pytest.raises(TrainingDataMismatchError, match="different encodings"):
        Smoother(model, make_frame_with_strings(X)[::-1])


def test_custom_cross_fitting_encoder_never_gives_wrong_row_labels():
    X_train, labels = make_frame_with_strings(X), pd.Series(y, make_frame_with_strings(X).index)
    model = make_encoder_pipeline(DROP_IN_FOREST, encoder=LeaveOneOutEncoder()).fit(X_train, labels)
    with pytest.raises(TrainingDataMismatchError, match="omit X_train"):
        Smoother(model, swap_rows(X_train, 0, 1))
    explanation = Smoother(model).explain(X_train)
    assert_allclose(explanation.prediction, model.predict(X_train))
    assert_array_equal(labels[explanation.row_labels[:, 0]], explanation.labels[:, 0])


QUERY_CONVERTERS = {
    "xarray": xr.DataArray,
    "chunked xarray": lambda rows: xr.DataArray(rows).chunk(10),
    "memoryview": memoryview,
    "masked": np.ma.masked_invalid,
    "arrow booleans with nulls": lambda rows: pa.table(
        {**dict(zip("abcd", rows.T, strict=False)), "e": [None, *(rows[1:, 4] > 9).tolist()]}
    ),
}


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("convert_input", QUERY_CONVERTERS.values(), ids=QUERY_CONVERTERS)
def test_query_types_accepted_by_predict_are_supported(convert_input):
    model, queries = clone(FOREST).fit(X, y), convert_input(X_test)
    smoother, expected = Smoother(model, xr.DataArray(X), xr.DataArray(y)), model.predict(queries)
    assert_allclose(smoother.matrix(queries) @ y, expected)
    assert_allclose(smoother.operator(queries) @ y, expected)
    assert_allclose(smoother.explain(queries).prediction, expected)


@pytest.mark.parametrize("convert_input", [list, tuple, iter, pd.Series, np.array])
def test_documents_as_queries(convert_input):
    texts = [f"kind{a:.0f} size{b:.0f}" for a, b in X[:, :2]]
    model = make_pipeline(CountVectorizer(), clone(FOREST)).fit(texts, y)
    S = Smoother(model, convert_input(texts), y).matrix(convert_input(texts[:9]))
    assert_allclose(S @ y, model.predict(texts[:9]))


def test_sparse_query_with_duplicate_entries_matches_predict():
    csr_arrays = (
        np.array([9.0, 8, 3, 15], "f4"),
        np.array([0, 0, 3, 3], "i4"),
        np.array([0, 4], "i4"),
    )
    for template in MODELS[:2]:
        model = clone(template).fit(X, y)
        S = Smoother(model, X, y).matrix(sparse.csr_array(csr_arrays, shape=(1, 5)))
        assert_allclose(S @ y, model.predict(sparse.csr_array(csr_arrays, shape=(1, 5))))


def test_in_place_transformer_does_not_modify_inputs():
    def make_scaler_pipeline(copy):
        return make_pipeline(
            StandardScaler(copy=copy), sm.SmootherForestRegressor(**SMALL_ENSEMBLE_PARAMS)
        )

    copying_model, in_place_model = (
        make_scaler_pipeline(copy).fit(X.copy(), y) for copy in (True, False)
    )
    queries = X_test.copy()
    smoother = pickle.loads(pickle.dumps(Smoother(in_place_model, X, y)))
    assert_allclose(smoother.matrix(queries) @ y, copying_model.predict(X_test))
    assert_array_equal(queries, X_test)
    labels = y[: len(queries)]
    assert sm.smoother_scores(in_place_model, queries, labels) == sm.smoother_scores(
        copying_model, X_test, labels
    )


def test_rounding_difference_between_transform_and_fit_transform_is_accepted():
    X_wide = np.random.default_rng(0).normal(size=(len(y), 30))
    model = make_pipeline(PCA(5), KNeighborsRegressor()).fit(X_wide, y)
    assert_allclose(Smoother(model, X_wide, y).matrix(X_wide) @ y, model.predict(X_wide))
    with pytest.raises(TrainingDataMismatchError):
        Smoother(model, X_wide[::-1])


def test_sparse_frame_is_not_densified():
    rows = sparse.random_array((4000, 500), density=0.002, random_state=0)
    table = pd.DataFrame.sparse.from_spmatrix(rows).add_prefix("x")
    model = sm.SmootherForestRegressor(2, max_depth=2).fit(table, np.arange(4000))
    tracemalloc.start()
    model.smoother_.squared_norms(table[:3000])
    model.predict(table)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4000 * 500 * 4


@pytest.mark.parametrize(
    "convert_input",
    [np.float64, np.int64, lambda rows: pd.DataFrame(rows, dtype="f4"), pl.DataFrame],
)
def test_tied_neighbors_match_predict(convert_input):
    rng = np.random.default_rng(0)
    X_train, labels = rng.integers(2, size=(600, 20)).astype("f4"), rng.normal(size=600)
    queries = convert_input(rng.integers(2, size=(5000, 20)).astype("f4"))
    knn_model = KNeighborsRegressor()
    for model in (knn_model, VotingRegressor([("a", knn_model), ("b", clone(FOREST))])):
        model.fit(convert_input(X_train), labels)
        S = Smoother(model, convert_input(X_train), labels).matrix(queries)
        assert_allclose(S @ labels, model.predict(queries), atol=1e-12)
