"""Tests of how out-of-bag calibration detects custom Pipeline steps that depend on y."""

import pickle
import random
import time
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import StandardScaler
from sklearn.random_projection import GaussianRandomProjection

import sklearn_smoother as sm

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

X, y = sm.datasets.make_marsadd(150, random_state=0)
FRAME = pd.DataFrame(X).add_prefix("x").set_axis(np.arange(150) * 3)
FOREST = sm.SmootherForestRegressor(40, max_depth=3, random_state=0)


class IdentityTransformer(TransformerMixin, BaseEstimator):
    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> ArrayLike:
        self.is_fitted_ = True
        return self

    def transform(self, X):
        return X


class ForwardingScaler(StandardScaler):
    def fit(self, X, y=None):
        return super().fit(X, y)


class UnseededProjection(GaussianRandomProjection):
    def fit(self, X, y=None):
        return super().fit(X, y)


class GlobalRandomShift(IdentityTransformer):
    def fit(self, X, y=None):
        self.shift_ = np.random.random() + random.random()
        return self

    def transform(self, X):
        return X + self.shift_


class EntropyShift(GlobalRandomShift):
    def fit(self, X, y=None):
        self.shift_ = np.random.default_rng().random()
        return self


class LabelMeanShift(GlobalRandomShift):
    def fit(self, X, y=None):
        self.shift_ = np.round(np.mean(y), 6)
        return self


class Timestamper(IdentityTransformer):
    def fit(self, X, y=None):
        self.fit_time_, self.callback_ = time.perf_counter_ns(), lambda: None
        return self


class BestColumn(IdentityTransformer):
    def fit(self, X, y=None):
        self.column_ = np.abs(np.corrcoef(np.asarray(X)[:, :2].T, y)[-1, :2]).argmax()
        return self

    def transform(self, X):
        return np.asarray(X)[:, [self.column_]]


class IndexAligner(IdentityTransformer):
    def fit(self, X, y=None):
        self.covariance_ = X["x0"].cov(y)
        return self


class LabelAdder(IdentityTransformer):
    def fit_transform(self, X, y=None):
        return X + 1e-10 * y[:, None]


class UnclonableTransformer:
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return X


class SelfCloningTransformer(IdentityTransformer):
    def __sklearn_clone__(self):
        return self


class ValidatingScaler(StandardScaler):
    def fit(self, X, y):
        assert len(y) == len(X)
        return super().fit(X)


class ValidatingEntropyShift(EntropyShift):
    def fit(self, X, y):
        assert len(y) == len(X)
        return super().fit(X)


class FrequentCategoryEncoder(IdentityTransformer):
    def fit(self, X, y):
        codes = X[:, 0].astype(int)
        counts = np.bincount(codes)
        self.means_ = np.where(counts >= 9, np.bincount(codes, y) / np.maximum(counts, 1), 0)
        return self

    def transform(self, X):
        return self.means_[X[:, :1].astype(int)]


class RowCounter(IdentityTransformer):
    row_counts: ClassVar[list[int]] = []

    def fit(self, X, y=None):
        self.row_counts.append(len(y))
        return self


def calibrate_pipeline(*steps, X=X, y=y):
    model = make_pipeline(*steps, clone(FOREST)).fit(X, y)
    return sm.Smoother(model, X, y).calibrate()


@pytest.mark.parametrize(
    "steps",
    [
        [IdentityTransformer()],
        [ForwardingScaler()],
        [ForwardingScaler(copy=False), "passthrough", PCA(2), ForwardingScaler()],
        [UnseededProjection(3)],
        [GlobalRandomShift()],
        [Timestamper()],
        [EntropyShift()],
        [UnclonableTransformer()],
        [ValidatingScaler()],
        [make_column_transformer((ForwardingScaler(), [0, 1]), (BestColumn(), []))],
        [make_union(PCA(1), make_pipeline(PCA(2), ForwardingScaler()))],
        [FrozenEstimator(ForwardingScaler().fit(X))],
    ],
    ids=lambda steps: type(steps[0]).__name__,
)
def test_step_that_ignores_y_is_accepted(steps):
    model = make_pipeline(*steps, clone(FOREST)).fit(X.copy(), y)
    assert "150 rows" in repr(sm.Smoother(model, X, y).calibrate())


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, sparse.csr_array, pd.DataFrame, pl.DataFrame]
)
def test_step_is_tested_on_any_container(convert):
    intervals = calibrate_pipeline(ForwardingScaler(with_mean=False), X=convert(X), y=list(y))
    assert "150 rows" in repr(intervals)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (BestColumn(), "BestColumn"),
        (LabelMeanShift(), "LabelMeanShift"),
        (make_column_transformer((BestColumn(), ["x1", "x2"])), "BestColumn"),
        (make_union(PCA(1), FrozenEstimator(BestColumn().fit(X, y))), "BestColumn"),
        (IndexAligner(), "IndexAligner"),
    ],
)
def test_step_that_uses_y_raises(step, name):
    with pytest.raises(sm.UnsupportedModelError, match=f"{name} uses y"):
        calibrate_pipeline(step, X=FRAME, y=pd.Series(y, FRAME.index))


def test_use_of_y_in_fit_transform_raises():
    with pytest.raises(sm.UnsupportedModelError, match="LabelAdder uses y"):
        calibrate_pipeline(LabelAdder())


@pytest.mark.parametrize(
    "meta_estimator_class", [sm.SmootherRegressor, TransformedTargetRegressor, MultiOutputRegressor]
)
def test_step_is_tested_inside_meta_estimators(meta_estimator_class):
    labels = np.c_[y, -y] if meta_estimator_class is MultiOutputRegressor else y

    def calibrate_step(step):
        model = meta_estimator_class(make_pipeline(step, FOREST)).fit(X, labels)
        return sm.Smoother(model, X, labels).calibrate(output=labels.ndim - 1)

    assert "150 rows" in repr(calibrate_step(ForwardingScaler()))
    with pytest.raises(sm.UnsupportedModelError, match="BestColumn uses y"):
        calibrate_step(BestColumn())


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (ValidatingEntropyShift(), "different outputs"),
        (SelfCloningTransformer(), "clone returns the fitted"),
    ],
)
def test_untestable_step_raises_with_cause(step, cause):
    with pytest.raises(sm.UnsupportedModelError, match=f"Cannot test .*{cause}.*X_held_out"):
        calibrate_pipeline(step)


def test_only_stateful_step_that_accesses_y_needs_raw_training_rows():
    stateless_pipeline = make_pipeline(IdentityTransformer(), PCA(2), clone(FOREST)).fit(X, y)
    assert "150 rows" in repr(sm.Smoother(stateless_pipeline).calibrate())
    forwarding_pipeline = make_pipeline(ForwardingScaler(), clone(FOREST)).fit(X, y)
    assert "150 rows" in repr(sm.Smoother(forwarding_pipeline).calibrate())
    stateful_pipeline = make_pipeline(ValidatingScaler(), clone(FOREST))
    with pytest.raises(sm.UnsupportedModelError, match=r"ValidatingScaler .* pass X_train"):
        sm.Smoother(stateful_pipeline.fit(X, y)).calibrate()
    assert "150 rows" in repr(
        sm.SmootherRegressor(stateful_pipeline).fit(X, y).smoother_.calibrate()
    )


def test_calibrate_changes_neither_steps_nor_global_random_state():
    model = make_pipeline(GlobalRandomShift(), UnseededProjection(3), clone(FOREST)).fit(X, y)
    smoother = sm.Smoother(model, X, y)

    def serialize_state():
        steps = [vars(step) for _, step in model.steps[:-1]]
        return pickle.dumps([steps, np.random.get_state(), random.getstate()])

    state, weights = serialize_state(), smoother.matrix(X, dense_output=True)
    smoother.calibrate()
    assert serialize_state() == state
    np.testing.assert_array_equal(smoother.matrix(X, dense_output=True), weights)


def test_trial_fits_are_bounded():
    X_large, y_large = sm.datasets.make_marsadd(2500, random_state=0)
    RowCounter.row_counts.clear()
    calibrate_pipeline(RowCounter(), X=X_large, y=y_large)
    assert RowCounter.row_counts == [2500] + [2000] * 18 + [2500] * 3


def test_use_of_y_is_detected_when_it_requires_many_rows():
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.arange(20_000) % 2000)[:, None] * 1.0
    with pytest.raises(sm.UnsupportedModelError, match="FrequentCategoryEncoder uses y"):
        calibrate_pipeline(FrequentCategoryEncoder(), X=codes, y=rng.normal(size=len(codes)))


def test_text_encoder_is_not_tested_on_transformed_input():
    class TextTargetEncoder(IdentityTransformer):
        def fit(self, X, y):
            text_columns = X.select_dtypes(exclude="number")
            self.means_ = {name: y.groupby(X[name]).mean() for name in text_columns}
            return self

        def transform(self, X):
            return X.assign(**{name: X[name].map(means) for name, means in self.means_.items()})

    frame = pd.DataFrame({"value": X[:, 0], "customer": [str(row // 2) for row in range(len(X))]})
    model = make_pipeline(TextTargetEncoder(), clone(FOREST)).fit(frame, pd.Series(y))
    with pytest.raises(sm.UnsupportedModelError, match="pass X_train"):
        sm.Smoother(model).calibrate()
    with pytest.raises(sm.UnsupportedModelError, match="TextTargetEncoder uses y"):
        sm.Smoother(model, frame, pd.Series(y)).calibrate()
