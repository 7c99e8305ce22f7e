"""Fit each library on 100,000 to 300,000 rows with up to 1,000 trees, and check the results.

It checks S @ y, `explain` and `influence`, and prints each fit's outcome and the counts. Every case
is supported, so UnsupportedModelError gives exit status 1, as an incorrect result does.
Run `make fuzz-large`.
"""

import argparse
import sys
import time
import warnings
from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble
from xgboost import XGBClassifier, XGBRegressor

from sklearn_smoother import Smoother, TrainingDataMismatchError, UnsupportedModelError

from booster_assertions import get_class_smoothers, predict_means
from model_parsers import make_label_matrix
from optional_catboost import catboost

QUERY_COUNT = 8
CATEGORY_COUNT = 50
FOREST_TOLERANCE, BOOSTER_TOLERANCE = 1e-10, 1e-5
FOREST_LIBRARIES = ("random_forest", "extra_trees")


class Case(NamedTuple):
    library: str
    # "real", "counts", or the number of classes.
    label_type: str | int
    row_count: int
    round_count: int
    options: dict
    label_scale: float = 1.0
    label_offset: float = 0.0
    weight_scale: float | None = None
    repeat_count: int = 1


BAGGING_PARAMS = {"subsample": 0.7, "subsample_freq": 1}
CATEGORICAL_PARAMS = {"cat_features": ["category"]}
CASES = [
    Case("random_forest", "real", 300_000, 20, {}, 1e9, repeat_count=3),
    Case("random_forest", 20, 100_000, 20, {"class_weight": "balanced"}),
    Case("extra_trees", "real", 100_000, 1000, {}, 1e-6, weight_scale=1e6),
    Case("gradient_boosting", "real", 100_000, 1000, {"subsample": 0.1}, 1e5),
    Case("gradient_boosting", "real", 300_000, 20, {"loss": "huber"}, 1e-6, repeat_count=3),
    Case("gradient_boosting", 20, 100_000, 15, {"learning_rate": 0.5, "subsample": 0.2}),
    Case("hist_gradient_boosting", "real", 300_000, 1000, {"early_stopping": False}, 1, 1e4),
    Case("hist_gradient_boosting", "counts", 200_000, 300, {"loss": "poisson"}, 1e-6),
    Case("hist_gradient_boosting", "real", 100_000, 100, {"loss": "absolute_error"}, 1e9),
    Case("hist_gradient_boosting", 20, 100_000, 50, {"early_stopping": False}),
    Case("xgboost", "real", 300_000, 1000, {"subsample": 0.7}, 1e5, weight_scale=1e-2),
    Case("xgboost", "real", 100_000, 1000, {"learning_rate": 0.01}, 1, 1e4),
    Case("xgboost", "real", 200_000, 300, {"objective": "reg:absoluteerror"}, 1e9),
    Case("xgboost", "counts", 100_000, 1000, {"objective": "reg:tweedie"}, 1e9),
    Case("xgboost", "counts", 100_000, 200, {"objective": "count:poisson"}, 1e-3),
    Case("xgboost", 2, 200_000, 500, {}, repeat_count=3),
    Case("xgboost", 20, 100_000, 50, {}),
    Case("lightgbm", "real", 300_000, 1000, BAGGING_PARAMS, 1e-6, repeat_count=3),
    Case("lightgbm", "real", 100_000, 100, {"objective": "l1"}, 1e5, weight_scale=1),
    Case("lightgbm", "counts", 100_000, 1000, {"objective": "tweedie"}, 1e5),
    Case("lightgbm", 2, 300_000, 300, {}, weight_scale=1e6),
    Case("lightgbm", 20, 100_000, 50, {}),
    Case("catboost", "real", 300_000, 1000, {}, 1e9),
    Case("catboost", "real", 150_000, 200, CATEGORICAL_PARAMS, 1e-6),
    Case("catboost", "real", 100_000, 100, {"loss_function": "MAE"}, 1e5, repeat_count=3),
    Case("catboost", 2, 200_000, 200, CATEGORICAL_PARAMS),
    Case("catboost", 20, 100_000, 50, {}),
]


def make_model(case):
    """Return an unfitted model with shallow trees."""
    is_classifier = isinstance(case.label_type, int)
    round_count = case.round_count
    if case.library == "catboost":
        model_class = catboost.CatBoostClassifier if is_classifier else catboost.CatBoostRegressor
        runtime_params = {"thread_count": 1, "verbose": 0, "allow_writing_files": False}
        return model_class(round_count, depth=3, border_count=32, **runtime_params, **case.options)
    suffix = "Classifier" if is_classifier else "Regressor"
    if case.library == "xgboost":
        model_class = partial(XGBClassifier if is_classifier else XGBRegressor, n_jobs=1)
    elif case.library == "lightgbm":
        model_class = LGBMClassifier if is_classifier else LGBMRegressor
        model_class = partial(model_class, n_jobs=1, verbose=-1)
    else:
        model_class = getattr(ensemble, case.library.title().replace("_", "") + suffix)
    if case.library == "hist_gradient_boosting":
        return model_class(max_iter=round_count, max_depth=3, random_state=0, **case.options)
    return model_class(n_estimators=round_count, max_depth=3, random_state=0, **case.options)


def make_data(case, rng):
    """Return X_train, y_train, sample_weight, the queries and their labels."""
    total_count = case.row_count + QUERY_COUNT
    X = pd.DataFrame(rng.normal(size=(total_count, 2)), columns=["a", "b"])
    signal = X["a"].to_numpy() + np.sin(3 * X["b"].to_numpy()) + rng.normal(size=total_count)
    if "cat_features" in case.options:
        X["category"] = codes = rng.integers(CATEGORY_COUNT, size=total_count)
        signal += rng.normal(size=CATEGORY_COUNT)[codes]
    if case.label_type == 2:
        y = 1 * (signal > np.quantile(signal, 0.999))
    elif isinstance(case.label_type, int):
        frequencies = 0.65 ** np.arange(case.label_type)
        y = rng.choice(case.label_type, total_count, p=frequencies / frequencies.sum())
        y[: case.label_type] = range(case.label_type)
        X += 3 * rng.normal(size=(case.label_type, 2))[y]
    else:
        y = rng.poisson(np.exp(signal / 2)) if case.label_type == "counts" else signal
        y = case.label_scale * y + case.label_offset
    row_indices = np.arange(case.row_count) % (case.row_count // case.repeat_count)
    weights = case.weight_scale and case.weight_scale * rng.uniform(0.2, 3, case.row_count)
    X_train = X.iloc[row_indices].reset_index(drop=True)
    return X_train, y[row_indices], weights, X.iloc[case.row_count :], y[case.row_count :]


def run_case(case, rng):
    """Return the outcome, and the relative error or the exception's message."""
    X, y, weights, queries, query_labels = make_data(case, rng)
    model = make_model(case).fit(X, y, sample_weight=weights)
    expected = predict_means(model, queries)
    label_matrix = make_label_matrix(model, y, expected.shape[1])
    # With many classes, check the most frequent one and the rarest.
    column_indices = sorted({0, expected.shape[1] - 1})
    try:
        smoother = Smoother(model, X, y, sample_weight=weights)
        class_smoothers = get_class_smoothers(smoother, model, expected.shape[1])
        products = np.column_stack(
            [class_smoothers[k].matrix(queries) @ label_matrix[:, k] for k in column_indices]
        )
        explanation = smoother.explain(queries, rank_by="influence")
        influence = smoother.influence(queries, query_labels).values
    except UnsupportedModelError as error:
        return "unsupported", str(error)
    except TrainingDataMismatchError as error:
        return "wrong", str(error)
    scale = max(np.abs(label_matrix).max(), np.abs(expected).max())
    is_classifier = isinstance(case.label_type, int)
    expected_predictions = (
        model.predict_proba(queries).max(axis=1) if is_classifier else expected[:, 0]
    )
    differences = np.c_[
        products - expected[:, column_indices], explanation.prediction - expected_predictions
    ]
    relative_error = np.abs(differences).max() / scale
    tolerance = FOREST_TOLERANCE if case.library in FOREST_LIBRARIES else BOOSTER_TOLERANCE
    if not (np.isfinite(influence).all() and influence.any()):
        return "wrong", f"influence ranges from {influence.min():g} to {influence.max():g}"
    removal_predictions = explanation.prediction[:, None] + explanation.if_dropped
    lower_bound = -np.inf if case.label_type == "real" else -tolerance * scale
    upper_bound = 1 + tolerance if is_classifier else np.inf
    if not ((lower_bound < removal_predictions) & (removal_predictions < upper_bound)).all():
        return (
            "wrong",
            f"if_dropped implies {removal_predictions.min():g} to {removal_predictions.max():g}",
        )
    return "exact" if relative_error <= tolerance else "wrong", f"error {relative_error:.1e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", help="default: all")
    parser.add_argument("--row-fraction", type=float, default=1.0, help="multiplies row_count")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown_libraries := set(arguments.libraries) - {case.library for case in CASES}:
        parser.error(f"unknown libraries: {sorted(unknown_libraries)}")
    warnings.simplefilter("ignore")
    outcome_counts = Counter()
    for case_index, case in enumerate(CASES):
        if arguments.libraries and case.library not in arguments.libraries:
            continue
        case = case._replace(row_count=int(case.row_count * arguments.row_fraction))
        start_time = time.process_time()
        if case.library == "catboost" and catboost is None:
            outcome, detail = "skipped", "CatBoost is not installed"
        else:
            outcome, detail = run_case(case, np.random.default_rng([arguments.seed, case_index]))
        outcome_counts[outcome] += 1
        print(f"{outcome:7} {time.process_time() - start_time:5.1f} s  {case}", flush=True)
        print(f"        {detail}", flush=True)
    print(", ".join(f"{outcome_counts[name]} {name}" for name in ("exact", "unsupported", "wrong")))
    return int(outcome_counts["wrong"] + outcome_counts["unsupported"] > 0)


if __name__ == "__main__":
    sys.exit(main())
