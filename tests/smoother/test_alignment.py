"""Tests that a per-row argument raises if its pandas index is a permutation of the index of X."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from imblearn.pipeline import make_pipeline
from imblearn.under_sampling import RandomUnderSampler
from numpy.testing import assert_array_equal
from sklearn.ensemble import RandomForestRegressor

import sklearn_smoother as sm
from sklearn_smoother import diagnostics

ROW_COUNT = 120
PERMUTATION = np.random.default_rng(0).permutation(ROW_COUNT)


def make_data(index, seed):
    X, y = sm.datasets.make_marsadd(ROW_COUNT, random_state=seed)
    return pd.DataFrame(X, index).add_prefix("x"), pd.Series(y, index)


X, y = make_data(PERMUTATION, 0)
X_test, y_test = make_data(1000 + PERMUTATION, 1)
WEIGHTS, GROUPS = (
    pd.Series(values, X.index) for values in (1.0 + PERMUTATION % 3, PERMUTATION // 2)
)
TEST_WEIGHTS, TEST_GROUPS = WEIGHTS.set_axis(X_test.index), GROUPS.set_axis(X_test.index)
FOREST = RandomForestRegressor(80, random_state=0).fit(X, y)
WEIGHTED_FOREST = RandomForestRegressor(3, random_state=0).fit(X, y, WEIGHTS)
DROP_IN = sm.SmootherForestRegressor(3, random_state=0).fit(X, y)
SMOOTHER = sm.Smoother(FOREST, X, y)
INFLUENCE = SMOOTHER.influence(X_test, y_test)
DASK_X_TEST = dd.from_pandas(X_test, npartitions=2, sort=False)

ALIGNMENT_CASES = [
    ("y_train", y, lambda value: sm.Smoother(FOREST, X, value)),
    ("y_train", y, lambda value: sm.Smoother(DROP_IN, y_train=value)),
    ("y_train", y, lambda value: sm.get_smoother_matrix(FOREST, X, y_train=value)),
    ("y_train", y, lambda value: diagnostics.interpolation_zone_volume(FOREST, X, y_train=value)),
    ("sample_weight", WEIGHTS, lambda value: sm.Smoother(WEIGHTED_FOREST, X, sample_weight=value)),
    ("y", y_test, lambda value: SMOOTHER.influence(X_test, value)),
    ("y", y_test, lambda value: SMOOTHER.influence(DASK_X_TEST, value)),
    ("y", y, lambda value: SMOOTHER.influence(None, value)),
    ("y", y_test, lambda value: SMOOTHER.calibrate(X_test, value)),
    (
        "y",
        y,
        lambda value: diagnostics.covariance_degrees_of_freedom(DROP_IN, X, value, n_repeats=3),
    ),
    (
        "sample_weight",
        TEST_WEIGHTS,
        lambda value: SMOOTHER.influence(X_test, y_test, sample_weight=value),
    ),
    (
        "sample_weight",
        TEST_WEIGHTS,
        lambda value: SMOOTHER.calibrate(X_test, y_test, sample_weight=value),
    ),
    ("groups", TEST_GROUPS, lambda value: SMOOTHER.calibrate(X_test, y_test, groups=value)),
    ("groups", GROUPS, lambda value: SMOOTHER.calibrate(groups=value)),
    ("groups", GROUPS, lambda value: SMOOTHER.explain(X_test[:1], groups=value)),
    ("groups", GROUPS, lambda value: DROP_IN.smoother_.explain(X_test[:1], groups=value)),
    ("groups", GROUPS, INFLUENCE.by_group),
    ("groups", GROUPS, pickle.loads(pickle.dumps(INFLUENCE)).by_group),
    ("average", TEST_WEIGHTS, lambda value: SMOOTHER.explain(X_test, average=value)),
    ("average", WEIGHTS, lambda value: SMOOTHER.explain(None, average=value)),
]


@pytest.mark.parametrize(("parameter_name", "value", "call_method"), ALIGNMENT_CASES)
def test_permuted_index_raises_and_remedies_succeed(parameter_name, value, call_method):
    permuted_value = value.sort_index()
    with pytest.raises(
        ValueError, match=rf"Pass {parameter_name}\.loc\[.*{parameter_name}\.to_numpy\(\)"
    ):
        call_method(permuted_value)
    call_method(permuted_value.loc[value.index])
    call_method(value.to_numpy())


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(ROW_COUNT),
        pd.Index([f"row {number}" for number in PERMUTATION]),
        pd.Index(PERMUTATION // 2),
        pd.Index([None, *PERMUTATION[1:] + 2**60], dtype="Int64"),
        pd.Index([np.nan, *PERMUTATION[1:]]),
        pd.CategoricalIndex(PERMUTATION % 7),
        pd.date_range("2020", periods=ROW_COUNT, freq="h", tz="Asia/Tokyo"),
        pd.MultiIndex.from_arrays([PERMUTATION % 2, PERMUTATION.astype(str)]),
    ],
    ids=lambda index: f"{type(index).__name__}-{index.dtype}",
)
def test_alignment_check_supports_all_index_types(index):
    X_indexed, y_indexed = make_data(index, 0)
    smoother = sm.Smoother(FOREST, X_indexed, y_indexed)
    influence, groups = smoother.influence(X_indexed, y_indexed), pd.Series(PERMUTATION % 4, index)
    assert_array_equal(
        influence.by_group(groups).values, influence.by_group(PERMUTATION % 4).values
    )
    for call_method in (influence.by_group, lambda value: smoother.influence(X_indexed, value)):
        with pytest.raises(ValueError, match="in another order"):
            call_method(groups.iloc[PERMUTATION])


def test_unrelated_or_missing_index_aligns_positionally():
    expected = INFLUENCE.values
    assert_array_equal(SMOOTHER.influence(X_test, y_test.reset_index(drop=True)).values, expected)
    forest = RandomForestRegressor(3).fit(X.to_numpy(), y.to_numpy())
    influence = sm.Smoother(forest, X.to_numpy(), y.to_numpy()).influence(X_test.to_numpy(), y_test)
    assert_array_equal(
        influence.by_group(GROUPS).values, influence.by_group(PERMUTATION // 2).values
    )


def test_sample_weight_aligns_with_y_if_x_has_no_index():
    with pytest.raises(ValueError, match=r"sample_weight.loc\[y.index\]"):
        SMOOTHER.influence(pl.from_pandas(X_test), y_test, sample_weight=TEST_WEIGHTS.sort_index())


def test_groups_align_with_rows_before_resampling():
    classes = y > y.quantile(0.7)
    model = make_pipeline(RandomUnderSampler(random_state=0), sm.SmootherForestClassifier(3))
    influence = sm.Smoother(model.fit(X, classes), X, classes).influence(X, classes)
    assert len(influence.by_group(GROUPS % 2)) == 2
    with pytest.raises(ValueError, match="in another order"):
        influence.by_group(GROUPS.sort_index())


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_permuted_output_columns_raise(convert):
    outputs, test_outputs = (pd.DataFrame({"a": labels, "b": -labels}) for labels in (y, y_test))
    smoother = sm.SmootherForestRegressor(3).fit(X, outputs).smoother_
    for call_method in (smoother.influence, lambda *data: smoother.calibrate(*data, output=0)):
        call_method(X_test, convert(test_outputs))
        with pytest.raises(ValueError, match=r"y has the columns \['b', 'a'\]"):
            call_method(X_test, convert(test_outputs[["b", "a"]]))
