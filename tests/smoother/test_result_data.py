"""Tests that results preserve input values exactly, and that their pickles omit unlisted rows."""

import pickle

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_imbalanced_pipeline
from numpy.testing import assert_array_equal
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier

import sklearn_smoother as sm
from sklearn_smoother import diagnostics, plot

matplotlib.use("Agg")
ROW_COUNT = 40
NUMBERS, Y = np.random.default_rng(0).random((2, ROW_COUNT))
NUMBERS.sort()
MARKERS = [f"MARKER-OF-TRAINING-ROW-{row:03d}" for row in range(ROW_COUNT)]
LARGE_INTEGERS = [2**60 + row for row in range(ROW_COUNT - 1)] + [None]
# Two timestamps have the same wall-clock time, at the end of daylight saving time.
HOURLY_TIMESTAMPS = pd.date_range(
    "2021-10-30 20:00", periods=ROW_COUNT, freq="h", tz="Europe/Paris"
)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def select_numbers(X):
    return np.asarray(X[:, 0] if isinstance(X, np.ndarray) else X["number"], float)[:, None]


def make_smoother(X, neighbor_count=3):
    model = make_pipeline(FunctionTransformer(select_numbers), KNeighborsRegressor(neighbor_count))
    return sm.Smoother(model.fit(X, Y), X, Y)


def make_pandas_frame(values=0, index=None):
    frame = pd.DataFrame({"number": NUMBERS, "id": values})
    return frame if index is None else frame.set_axis(index)


def find_pickled_rows(result, markers):
    payload = pickle.dumps(result)
    encoded_markers = [
        item.encode() if isinstance(item, str) else item.tobytes() for item in markers
    ]
    return {row for row, marker in enumerate(encoded_markers) if marker in payload}


ARROW_DICTIONARY = pa.array(MARKERS).dictionary_encode()
MARKED_TABLES = {
    "categorical": make_pandas_frame(pd.Categorical(MARKERS)),
    "ordered": make_pandas_frame(pd.Categorical(MARKERS, MARKERS[::-1], ordered=True)),
    "string": make_pandas_frame(pd.array(MARKERS, "string[pyarrow]")),
    "pandas_dictionary": make_pandas_frame(pd.arrays.ArrowExtensionArray(ARROW_DICTIONARY)),
    "multi_index": make_pandas_frame(MARKERS, pd.MultiIndex.from_arrays([MARKERS, NUMBERS])),
    "categorical_index": make_pandas_frame(MARKERS, pd.CategoricalIndex(MARKERS)),
    "categorical_level": make_pandas_frame(
        MARKERS, pd.MultiIndex.from_arrays([pd.Categorical(MARKERS), range(ROW_COUNT)])
    ),
    **{
        f"polars_{name}": pl.DataFrame({"number": NUMBERS, "id": pl.Series(MARKERS, dtype=dtype)})
        for name, dtype in [
            ("string", pl.String),
            ("categorical", pl.Categorical),
            ("enum", pl.Enum(MARKERS)),
        ]
    },
    "arrow_string": pa.table({"number": NUMBERS, "id": MARKERS}),
    "arrow_dictionary": pa.table({"number": NUMBERS, "id": ARROW_DICTIONARY}),
    "numpy": np.array([NUMBERS, MARKERS], dtype=object).T,
}


@pytest.mark.parametrize("name", MARKED_TABLES)
def test_explanation_pickles_contain_only_queries_and_top_k_rows(name):
    X = MARKED_TABLES[name]
    smoother = make_smoother(X)
    two_query_explanation = smoother.explain(X[10:12], k=3)
    for explanation, query_indices in [
        (smoother.explain(X[:1], k=3), [0]),
        (two_query_explanation, [10, 11]),
        (two_query_explanation[1], [11]),
        (smoother.explain(None, k=3)[30], [30]),
        (smoother.explain(X[:5], k=3, average=True), []),
    ]:
        expected = {*query_indices, *explanation.indices.ravel().tolist()}
        assert find_pickled_rows(explanation, MARKERS) == expected
        for markers in (NUMBERS, NUMBERS.byteswap(), Y):
            assert find_pickled_rows(explanation, markers) <= expected
        loaded_explanation = pickle.loads(pickle.dumps(explanation))
        assert loaded_explanation._repr_html_() == explanation._repr_html_()
        expected_frame, actual_frame = (
            result.to_frame(features=True) for result in (explanation, loaded_explanation)
        )
        pd.testing.assert_frame_equal(actual_frame, expected_frame, check_categorical=False)
    display = plot.ExplanationDisplay.from_explanation(two_query_explanation, query=1)
    assert find_pickled_rows(display, MARKERS) == {11, *two_query_explanation.indices[1].tolist()}


def test_explanation_pickle_of_series_omits_other_rows():
    X = pd.Series(pd.Categorical(MARKERS))
    encoder = FunctionTransformer(lambda X: np.array([[int(text[-3:])] for text in X]))
    model = make_pipeline(encoder, KNeighborsRegressor(3)).fit(X, Y)
    assert find_pickled_rows(sm.Smoother(model, X, Y).explain(X[5:6]), MARKERS) == {4, 5, 6}


@pytest.mark.parametrize("name", ["categorical", "polars_enum", "arrow_dictionary"])
def test_group_and_influence_pickles_omit_features(name):
    X = MARKED_TABLES[name]
    smoother = make_smoother(X)
    group_explanation = smoother.explain(X[:1], k=2, groups=X["id"])
    assert find_pickled_rows(group_explanation, MARKERS) == set(group_explanation.indices[0])
    influence = smoother.influence(X[:9], Y[:9])
    group_influence = influence.by_group(pd.Categorical(["a", "b"] * 20, ["a", "b", *MARKERS]))
    for result in (influence, group_influence):
        for pickled_object in (result, plot.InfluenceDisplay.from_influence(result)):
            assert not find_pickled_rows(pickled_object, MARKERS) | find_pickled_rows(
                pickled_object, NUMBERS
            )
            assert len(find_pickled_rows(pickled_object, Y)) == (
                ROW_COUNT if result is influence else 0
            )


def test_weights_display_pickle_contains_only_plotted_values():
    X = make_pandas_frame(pd.Categorical(MARKERS[:2] * 20, MARKERS))
    display = plot.SmootherWeightsDisplay.from_estimator(make_smoother(X), X, "id")
    assert find_pickled_rows(display, MARKERS) == {0, 1}
    assert not find_pickled_rows(display, NUMBERS) | find_pickled_rows(display, Y)


def test_diagnostics_pickles_omit_training_rows():
    X = make_pandas_frame(index=MARKERS)
    model, options = sm.SmootherForestRegressor(3), {"n_repeats": 3, "random_state": 0}
    for result in [
        diagnostics.variance_decomposition(model, X, Y, X, Y, noise=0.5, **options),
        diagnostics.covariance_degrees_of_freedom(model, X, Y, noise=1, **options),
        diagnostics.dissimilarity_curve(model, X, Y, (0, 0.1), **options),
        diagnostics.representation_decomposition(model, X, Y, X, Y, **options),
        plot.EffectiveParametersDisplay.from_estimator(model.fit(X, Y), X),
    ]:
        assert not any(find_pickled_rows(result, markers) for markers in (MARKERS, NUMBERS, Y))


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        (pd.Series(LARGE_INTEGERS, dtype="Int64"), LARGE_INTEGERS),
        (pd.Series(LARGE_INTEGERS, dtype="int64[pyarrow]"), LARGE_INTEGERS),
        (
            pd.Series(pd.Categorical.from_codes([*range(39), -1], LARGE_INTEGERS[:-1])),
            LARGE_INTEGERS,
        ),
        (pd.DataFrame({"id": pd.array(LARGE_INTEGERS, "UInt64")}), LARGE_INTEGERS),
        (pl.Series(LARGE_INTEGERS), LARGE_INTEGERS),
        (pl.DataFrame({"id": LARGE_INTEGERS}), LARGE_INTEGERS),
        (pa.array(LARGE_INTEGERS), LARGE_INTEGERS),
        (HOURLY_TIMESTAMPS, list(HOURLY_TIMESTAMPS)),
        (pl.Series(HOURLY_TIMESTAMPS), list(HOURLY_TIMESTAMPS)),
        (pa.chunked_array([pa.array(HOURLY_TIMESTAMPS)]), list(HOURLY_TIMESTAMPS)),
    ],
)
def test_group_names_are_exact(groups, expected):
    X = make_pandas_frame()
    smoother = make_smoother(X)
    group_influence = smoother.influence(X, Y).by_group(groups)
    assert group_influence.row_labels.tolist() == expected
    assert group_influence.to_frame()["row_label"].nunique(dropna=False) == ROW_COUNT
    explanation = smoother.explain(X[:1], k=3, groups=groups)
    assert explanation.to_frame()["row_label"].tolist() == expected[:3]
    assert "Sum of the rows' influence values" in repr(group_influence)
    axis_label = plot.InfluenceDisplay.from_influence(group_influence).ax_.get_xlabel()
    assert "dropped" not in repr(group_influence) + group_influence._repr_html_() + axis_label


@pytest.mark.parametrize("is_multi_index", [False, True])
def test_nullable_row_and_query_labels_are_exact(is_multi_index):
    index = pd.Index(LARGE_INTEGERS, dtype="Int64")
    index = pd.MultiIndex.from_arrays([index, MARKERS]) if is_multi_index else index
    X = make_pandas_frame(index=index)
    explanation = make_smoother(X).explain(X, k=3)
    assert explanation.query_labels[:-1].tolist() == index[:-1].tolist()
    table = explanation[0].to_frame(features=True)
    assert table["row_label"][1:].tolist() == index[:3].tolist()


@pytest.mark.parametrize(
    ("X", "queries", "expected"),
    [
        (make_pandas_frame(pd.array(LARGE_INTEGERS, "Int64")), None, LARGE_INTEGERS),
        (
            make_pandas_frame([*LARGE_INTEGERS[:-1], 0]),
            pd.DataFrame({"number": [0.0]}),
            LARGE_INTEGERS,
        ),
        (
            make_pandas_frame([*LARGE_INTEGERS[:-1], 0]),
            pd.DataFrame({"number": [0.0], "id": np.nan}),
            LARGE_INTEGERS,
        ),
        (pl.DataFrame({"number": NUMBERS, "id": LARGE_INTEGERS}), None, LARGE_INTEGERS),
        (
            pl.DataFrame({"number": NUMBERS, "id": LARGE_INTEGERS}),
            pl.DataFrame({"number": [0.0], "id": pl.Series([None], dtype=pl.Int64)}),
            LARGE_INTEGERS,
        ),
        (
            pl.DataFrame({"number": NUMBERS, "id": pl.Series(HOURLY_TIMESTAMPS)}),
            None,
            list(HOURLY_TIMESTAMPS),
        ),
    ],
)
def test_features_are_exact(X, queries, expected):
    smoother = make_smoother(X)
    table = smoother.explain(X[:1] if queries is None else queries, k=3).to_frame(features=True)
    assert table["id"][1:].tolist() == expected[:3]
    table = smoother.influence(X, Y).to_frame(features=True).sort_values("train_index")
    assert table["id"].tolist()[:-1] == expected[:-1]


def test_large_integers_and_dates_are_exact_after_resampling():
    X, y = make_pandas_frame([*LARGE_INTEGERS[:-1], 0]), np.arange(ROW_COUNT) % 4 == 0
    steps = FunctionTransformer(select_numbers), SMOTE(random_state=0), DecisionTreeClassifier()
    influence = sm.Smoother(make_imbalanced_pipeline(*steps).fit(X, y), X, y).influence(X, y)
    table = influence.to_frame(features=True).sort_values("train_index")
    assert table["id"].tolist()[:39] == LARGE_INTEGERS[:-1]
    dates = np.arange(ROW_COUNT).astype("datetime64[ns]")
    assert isinstance(influence.by_group(dates).row_labels[0], np.datetime64)


def test_nullable_class_labels_are_exact():
    X, y = NUMBERS[:, None], 2**60 + np.arange(ROW_COUNT) % 3
    model = DecisionTreeClassifier(max_depth=2).fit(X, y)
    nullable_labels = pd.Series(y, dtype="Int64")
    actual, expected = (
        sm.Smoother(model, X, labels).influence(X, labels) for labels in (nullable_labels, y)
    )
    assert_array_equal(actual.values, expected.values)
    assert actual.labels.tolist() == y.tolist()


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize(
    "estimator_class", [sm.SmootherForestRegressor, sm.SmootherGradientBoostingRegressor]
)
def test_drop_in_features_are_not_rounded_to_float32(estimator_class, convert):
    X = convert(NUMBERS[:, None])
    smoother = estimator_class(n_estimators=20, random_state=0).fit(X, Y).smoother_
    explanation = smoother.explain(X[:1], k=3)
    expected = NUMBERS[[0, *explanation.indices[0]]]
    assert_array_equal(explanation.to_frame(features=True).iloc[:, -1], expected)
    table = smoother.influence(X, Y).to_frame(features=True)
    assert_array_equal(table.iloc[:, -1], NUMBERS[table["train_index"]])


@pytest.mark.parametrize(
    "index",
    [
        HOURLY_TIMESTAMPS,
        pd.MultiIndex.from_arrays(
            [HOURLY_TIMESTAMPS, ["a long name of a weather station"] * ROW_COUNT]
        ),
        pd.Index([f"{'a' * 50}${row}${'z' * 50}" for row in range(ROW_COUNT)]),
        pd.Index([f"{'a' * 50}{row % 2}{'m' * 50}{row}{'z' * 50}" for row in range(ROW_COUNT)]),
    ],
    ids=["timestamps", "tuples", "one_difference", "two_differences"],
)
def test_distinct_rows_have_distinct_truncated_names(index):
    X = make_pandas_frame(np.fromiter(index, object), index)
    smoother = make_smoother(X, neighbor_count=10)
    explanation, influence = smoother.explain(X[:3]), smoother.influence(X, Y)
    for result in (explanation[0], influence):
        lines = repr(result).splitlines()[2 + (result is not influence) :][:10]
        assert len({line.split("  ")[1] for line in lines}) == 10
    titles = [line for line in repr(explanation).splitlines() if line.startswith("Query")]
    assert len({title.split(": prediction")[0] for title in titles}) == 3
    for axis in [
        plot.ExplanationDisplay.from_explanation(explanation).ax_.yaxis,
        plot.InfluenceDisplay.from_influence(influence).ax_.yaxis,
        plot.SmootherWeightsDisplay.from_estimator(smoother, X, "id").ax_.xaxis,
    ]:
        labels = [label.get_text() for label in axis.get_ticklabels()[:10]]
        names = {label.split("\n")[0].split(" (")[0] for label in labels}
        assert len(names) == 10
        assert max(len(name.replace("\\$", "$")) for name in names) <= 25
