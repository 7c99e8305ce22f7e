"""Tests of CatBoost's permutation below and above each row count at which it samples rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sklearn_smoother import Smoother, TrainingDataMismatchError

from optional_catboost import catboost, requires_catboost

pytestmark = requires_catboost


def fit_model(
    row_count, loss="RMSE", *, quantize=False, has_numeric_column=True, is_weighted=False, **options
):
    """Use 20 rows per category, so that a different permutation changes most target statistics."""
    rng = np.random.default_rng(0)
    category_count = row_count // 20
    codes = rng.integers(category_count, size=row_count)
    X = pd.DataFrame({"category": codes, "number": rng.normal(size=row_count)})
    y = rng.normal(size=category_count)[codes] + 0.3 * X["number"].to_numpy()
    thresholds = {"Logloss": [0], "MultiClass": [-0.5, 0.5]}
    y = np.digitize(y, thresholds[loss]) if loss in thresholds else y
    X = X if has_numeric_column else X[["category"]]
    weights = rng.uniform(0.5, 2, row_count) if is_weighted else None
    pool = catboost.Pool(X, y, cat_features=["category"], weight=weights, thread_count=1)
    if quantize:
        pool.quantize()
    options |= {"iterations": 2, "depth": 2, "loss_function": loss, "thread_count": 1}
    model = catboost.CatBoost(options | {"verbose": 0, "allow_writing_files": False})
    return model.fit(pool), X, y, weights


@pytest.mark.parametrize(
    ("row_count", "loss", "options"),
    [
        (100_000, "RMSE", {}),
        (100_001, "RMSE", {}),
        (100_001, "MultiClass", {"boosting_type": "Ordered"}),
        (200_000, "MAE", {}),
        (200_001, "RMSE", {}),
        (200_001, "RMSE", {"quantize": True}),
        (200_001, "RMSE", {"has_numeric_column": False}),
        (300_001, "Logloss", {"is_weighted": True}),
        # CatBoost samples 1000 rows by a partial shuffle, and 300 rows by rejection sampling.
        (3000, "RMSE", {"dev_max_subset_size_for_build_borders": 1000}),
        (3000, "RMSE", {"dev_max_subset_size_for_build_borders": 300}),
    ],
)
def test_target_statistics_are_exact(row_count, loss, options):
    model, X, y, weights = fit_model(row_count, loss, **options)
    smoother = Smoother(model, X, y, sample_weight=weights)
    if loss in ("Logloss", "MultiClass"):
        smoother, y = smoother.select(class_label=1), y == 1
        expected = model.predict(X[:4], prediction_type="Probability")[:, 1]
    else:
        expected = model.predict(X[:4])
    assert_allclose(smoother.matrix(X[:4]) @ y, expected, 0, 1e-5)


def test_verification_detects_wrong_permutation(monkeypatch):
    model, X, y, _ = fit_model(100_001)
    monkeypatch.setattr("sklearn_smoother._adapters.catboost.ctr._PERMUTATION_SAMPLE_SIZE", len(y))
    with pytest.raises(TrainingDataMismatchError):
        Smoother(model, X, y)
