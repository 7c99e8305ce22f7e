"""Tests that calibration rejects exactly the rows whose labels were used in fitting."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from imblearn import FunctionSampler
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from scipy import sparse
from sklearn import feature_selection as selection
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.cross_decomposition import PLSSVD
from sklearn.decomposition import PCA
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import IterativeImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder, StandardScaler, TargetEncoder

import sklearn_smoother as sm

X_ALL, Y_ALL = sm.datasets.make_marsadd(300, random_state=0)
X, y = X_ALL[:150], Y_ALL[:150]
FOREST = sm.SmootherForestRegressor(40, max_depth=4, random_state=0)
SUPERVISED_SELECTOR = selection.SelectKBest(selection.f_regression, k=2)


class DoublingTransformer(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return 2 * X


class SupervisedTransformer(DoublingTransformer):
    def fit(self, X, target=None):
        self.signs_ = [np.sign(column @ target) for column in X.T]
        return self


def make_forest_pipeline(*steps):
    return make_pipeline(*steps, FOREST)


@pytest.mark.parametrize(
    ("model", "leaking_step"),
    [
        (make_forest_pipeline(SUPERVISED_SELECTOR), "SelectKBest"),
        (make_forest_pipeline(selection.SelectFromModel(Ridge())), "SelectFromModel"),
        (make_forest_pipeline(TargetEncoder(target_type="continuous")), "TargetEncoder"),
        (make_forest_pipeline(make_pipeline(StandardScaler(), SUPERVISED_SELECTOR)), "SelectKBest"),
        (
            make_forest_pipeline(
                make_column_transformer((PCA(), [0]), remainder=SUPERVISED_SELECTOR)
            ),
            "SelectKBest",
        ),
        (
            make_forest_pipeline(
                make_union(PCA(), make_column_transformer((SUPERVISED_SELECTOR, [0, 1, 2])))
            ),
            "SelectKBest",
        ),
        (
            make_forest_pipeline(FrozenEstimator(clone(SUPERVISED_SELECTOR).fit(X, y))),
            "SelectKBest",
        ),
        (make_forest_pipeline(FrozenEstimator(PLSSVD(1).fit(X, y)), "passthrough"), "PLSSVD"),
        (make_forest_pipeline(SupervisedTransformer()), "SupervisedTransformer"),
        (make_pipeline(PCA(), make_forest_pipeline(SUPERVISED_SELECTOR)), "SelectKBest"),
        (make_sampling_pipeline(FunctionSampler(validate=False), FOREST), "FunctionSampler"),
        (GridSearchCV(make_forest_pipeline(SUPERVISED_SELECTOR), {}, cv=2), "SelectKBest"),
        (sm.SmootherRegressor(make_forest_pipeline(SUPERVISED_SELECTOR)), "SelectKBest"),
        (TransformedTargetRegressor(make_forest_pipeline(SUPERVISED_SELECTOR)), "SelectKBest"),
    ],
)
def test_out_of_bag_calibration_raises_after_supervised_step(model, leaking_step):
    smoother = sm.Smoother(clone(model).fit(X, y), X, y)
    with pytest.raises(sm.UnsupportedModelError, match=f"{leaking_step} .* calibrate\\(X_held_out"):
        smoother.calibrate()
    assert smoother.calibrate(X_ALL[150:], Y_ALL[150:]).predict_interval(X).shape == (150, 2)


def test_out_of_bag_calibration_raises_after_supervised_step_in_multioutput_model():
    model = MultiOutputRegressor(make_forest_pipeline(SUPERVISED_SELECTOR)).fit(X, np.c_[y, -y])
    with pytest.raises(sm.UnsupportedModelError, match="SelectKBest"):
        sm.Smoother(model, X, np.c_[y, -y]).calibrate(output=1)


@pytest.mark.parametrize(
    "step",
    [
        DoublingTransformer(),
        FunctionTransformer(np.sqrt),
        IterativeImputer(Ridge()),
        selection.VarianceThreshold(),
        make_union(PCA(), make_column_transformer(("drop", [0]), remainder="passthrough")),
    ],
)
def test_unsupervised_steps_are_accepted(step):
    assert "150 rows" in repr(sm.Smoother(clone(make_forest_pipeline(step)).fit(X, y)).calibrate())


@pytest.mark.parametrize(
    "convert_input", [np.asarray, np.ndarray.tolist, sparse.csr_array, pd.DataFrame]
)
@pytest.mark.parametrize("row_slice", [slice(150), slice(149, None, -3), slice(20), slice(None)])
@pytest.mark.parametrize("model", [FOREST, make_forest_pipeline(PCA(2))])
def test_training_rows_are_rejected_in_any_container_subset_or_superset(
    model, row_slice, convert_input
):
    labels = Y_ALL.round()
    smoother = sm.Smoother(clone(model).fit(X, labels[:150]))
    with pytest.raises(ValueError, match="are training rows"):
        smoother.calibrate(convert_input(X_ALL[row_slice]), labels[row_slice])


WORDS = np.random.default_rng(0).choice([f"word{k}" for k in range(20)], (300, 3))
WORD_COLUMNS = {"a": WORDS[:, 0], "b": WORDS[:, 1], "c": WORDS[:, 2]}


@pytest.mark.parametrize(
    ("step", "rows"),
    [
        (CountVectorizer(), [" ".join(row) for row in WORDS]),
        (OrdinalEncoder(), pd.DataFrame(WORD_COLUMNS)),
        (OrdinalEncoder(), pl.DataFrame(WORD_COLUMNS)),
        (TargetEncoder(), pd.DataFrame(WORD_COLUMNS)),
    ],
)
@pytest.mark.parametrize("passes_X_train", [False, True])
def test_string_training_rows_are_distinguished_from_new_rows(step, rows, passes_X_train):
    model = clone(make_forest_pipeline(step)).fit(rows[:150], y)
    smoother = sm.Smoother(model, rows[:150] if passes_X_train else None)
    assert "150 rows" in repr(smoother.calibrate(rows[150:], Y_ALL[150:]))
    with pytest.raises(ValueError, match="50 of the 50 calibration rows are training rows"):
        smoother.calibrate(rows[30:80], Y_ALL[30:80])


@pytest.mark.parametrize("n_values", [2, 3, 5, 9])
def test_chance_duplicates_of_training_rows_are_accepted(n_values):
    table = np.random.default_rng(0).integers(n_values, size=(800, 4)).astype(float)
    smoother = clone(FOREST).fit(table[:400, :3], table[:400, 3]).smoother_
    assert "400 rows" in repr(smoother.calibrate(table[400:, :3], table[400:, 3]))
    with pytest.raises(ValueError, match="are training rows"):
        smoother.calibrate(table[:400, :3], table[:400, 3])
