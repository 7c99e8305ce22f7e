"""Tests of CatBoost leaf assignments, at prediction time and during training."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from sklearn_smoother._core.predictors.base import compute_leaf_starts
from sklearn_smoother._utils.parallel import ExecutionContext

catboost = pytest.importorskip("catboost")
from sklearn_smoother._adapters.catboost import ctr  # noqa: E402
from sklearn_smoother._adapters.catboost.flatbuffer_model import parse_splits  # noqa: E402
from sklearn_smoother._adapters.catboost.input_validator import CatBoostValidator, hash_categories  # noqa: E402
from sklearn_smoother._adapters.catboost.predictors import BinnedLeafPredictor  # noqa: E402

RUNTIME_PARAMS = {"logging_level": "Silent", "thread_count": 1, "allow_writing_files": False}


def make_categorical_data(n_rows, seed=0, categories="abcdefghij"):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "size": rng.normal(size=n_rows),
            "kind": rng.choice(list(categories), n_rows),
            "region": rng.integers(-2, 3, n_rows),
            "is_new": rng.random(n_rows) < 0.5,
            "age": np.where(rng.random(n_rows) < 0.2, np.nan, rng.normal(size=n_rows)),
        }
    )
    interaction = (X["kind"] < "e") * (
        3 * (X["region"] > 0) + 2 * X["age"].isna() + 2 * X["is_new"]
    )
    return X, (X["size"] + interaction + rng.normal(size=n_rows)).to_numpy()


def fit_model(X, y, **options):
    defaults = {"iterations": 15, "cat_features": [1, 2, 3], "max_ctr_complexity": 4}
    return catboost.CatBoost(RUNTIME_PARAMS | defaults | options).fit(X, y)


def assert_leaves_match_catboost(model, X):
    splits, leaf_offsets = parse_splits(model), compute_leaf_starts(model.get_tree_leaf_counts())
    leaf_predictor, X_validated = (
        BinnedLeafPredictor(splits, leaf_offsets),
        CatBoostValidator(splits)(X),
    )
    expected = model.calc_leaf_indexes(X).T + leaf_offsets[:-1, None]
    assert_array_equal(leaf_predictor.predict_leaves(X_validated, ExecutionContext()), expected)
    assert_array_equal(
        leaf_predictor.predict_leaves(X_validated, ExecutionContext(), slice(2, 4)), expected[2:4]
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nan_mode": "Max"},
        {"depth": 0},
        {"depth": 10, "border_count": 16},
        {"grow_policy": "Depthwise", "min_data_in_leaf": 30},
        {"grow_policy": "Lossguide", "nan_mode": "Max", "loss_function": "MultiClass"},
    ],
    ids=str,
)
def test_prediction_leaves_match_catboost(options):
    X, y = make_categorical_data(400)
    model = fit_model(X, np.digitize(y, [0, 2]), one_hot_max_size=10, **options)
    queries, _ = make_categorical_data(1100, 1, "abcz")
    queries.loc[:3, "size"] = [np.nan, np.inf, -np.inf, 1e300]
    assert_leaves_match_catboost(model, queries)


def test_feature_with_more_than_255_borders():
    X = np.arange(1000.0)[:, None]
    y = np.random.default_rng(0).normal(size=len(X))
    model = fit_model(X, y, cat_features=[], border_count=999, iterations=150, learning_rate=1)
    assert len(model.get_borders()[0]) > 255
    assert_leaves_match_catboost(model, np.r_[X[:, 0], model.get_borders()[0]][:, None])


def test_category_hashes_match_catboost_at_all_lengths():
    rng = np.random.default_rng(0)
    strings = ["".join(rng.choice(list("abcé"), length)) for length in range(260)]
    # CatBoost hashes non-numeric group IDs with the same function as categories.
    expected = catboost.Pool(np.zeros((len(strings), 1)), group_id=strings).get_group_id_hash()
    frame = pd.DataFrame([string.encode() for string in strings])
    assert_array_equal(hash_categories(frame, 0).view(np.uint32), expected.astype(np.uint32))


@pytest.mark.parametrize(
    ("n_rows", "options"),
    [
        (300, {}),
        (2101, {"random_seed": 2**40 + 7}),
        (300, {"has_time": True}),
        (300, {"nan_mode": "Max", "grow_policy": "Depthwise"}),
        (300, {"boosting_type": "Ordered", "fold_permutation_block": 7}),
        (300, {"permutation_count": 1}),
        (300, {"ctr_target_border_count": 3}),
        (300, {"simple_ctr": ["Buckets:Prior=0.3", "BinarizedTargetMeanValue:Prior=2:Prior=-1"]}),
        (300, {"per_feature_ctr": ["2:Borders:TargetBorderCount=5:CtrBorderCount=40:Prior=0.5"]}),
        (300, {"loss_function": "Logloss"}),
        (300, {"loss_function": "MultiClass"}),
    ],
    ids=str,
)
def test_training_leaves_match_stored_counts(n_rows, options, monkeypatch):
    monkeypatch.setattr(ctr, "_TREE_BATCH_SIZE", 6)
    X, y = make_categorical_data(n_rows)
    if loss := options.get("loss_function"):
        y = np.digitize(y, [1] if loss == "Logloss" else [0, 1, 2])
    model = fit_model(X, y, **options)
    splits, leaf_offsets = parse_splits(model), compute_leaf_starts(model.get_tree_leaf_counts())
    params = json.loads(model.get_metadata()["params"])
    train_leaves = ctr.compute_training_leaves(
        splits, leaf_offsets, params, CatBoostValidator(splits)(X), y, 0, ExecutionContext()
    )
    assert_array_equal(
        np.bincount((train_leaves + leaf_offsets[:-1, None]).ravel(), minlength=leaf_offsets[-1]),
        splits.leaf_weights,
    )
    assert (train_leaves != model.calc_leaf_indexes(X).T).any()
    combinations = [feature.combination for feature in splits.ctr_features]
    if not options:
        assert any(
            len(
                combination.categorical_indices
                + combination.threshold_conditions
                + combination.equality_conditions
            )
            > 1
            for combination in combinations
        )
