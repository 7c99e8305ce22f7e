"""Benchmark boosted explanations against TreeSHAP, and categorical indexing against the fit."""

import numpy as np
import pandas as pd
import xgboost
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor

from sklearn_smoother import Smoother

import measure
from workloads import fit_cached, load_categorical_flights, load_flights

N_QUERIES = 256
SIZE_DIVISORS = (10, 1)


def iter_explanation_cases():
    """Yield (name, unfitted model, function from delays to labels, n_train, n_queries)."""

    def flag_delays(delays):
        return delays > 15

    def clip_delays(delays):
        return np.maximum(delays, 0)

    def bin_delays(delays):
        return pd.qcut(delays, 20, labels=False)

    classifier = LGBMClassifier(verbose=-1)
    yield "LightGBM, two classes", classifier, flag_delays, 100_000, N_QUERIES
    xgboost_classifier = xgboost.XGBClassifier(n_estimators=500)
    yield "XGBoost, two classes, 500 trees", xgboost_classifier, flag_delays, 50_000, N_QUERIES
    for objective in ("poisson", "tweedie"):
        regressor = LGBMRegressor(objective=objective, verbose=-1)
        yield f"LightGBM, {objective.title()}", regressor, clip_delays, 100_000, N_QUERIES
    yield "LightGBM, 20 classes", classifier, bin_delays, 10_000, N_QUERIES
    long_classifier = LGBMClassifier(n_estimators=300, verbose=-1)
    yield "LightGBM, two classes, 300 trees", long_classifier, flag_delays, 100_000, 1


def load_explanation_case(template, make_labels, n_train, n_queries):
    X, delays = load_flights(n_train + n_queries)
    y = make_labels(delays[:n_train])
    return fit_cached(template, X[:n_train], y), X[:n_train], y, X[n_train:]


def compute_tree_shap(model, queries):
    if isinstance(model, xgboost.XGBModel):
        return model.get_booster().predict(xgboost.DMatrix(queries), pred_contribs=True)
    return model.predict(queries, pred_contrib=True)


def time_explanations(name, model, X, y, queries):
    smoother = Smoother(model, X, y)
    total_time, explain_time, shap_time = measure.time_calls(
        lambda: Smoother(model, X, y).explain(queries),
        lambda: smoother.explain(queries),
        lambda: compute_tree_shap(model, queries),
    )
    fit_time = measure.time_single_call(lambda: clone(model).fit(X, y))
    measure.add_row(
        f"{name}, {len(y):,} x {len(queries)}",
        *map(measure.format_duration, (total_time, explain_time, shap_time, fit_time)),
    )


def iter_categorical_templates():
    yield LGBMRegressor(n_jobs=1, verbose=-1)
    yield HistGradientBoostingRegressor(early_stopping=False)
    yield xgboost.XGBRegressor(enable_categorical=True, n_jobs=1)


def time_categorical_indexing(template, n_train):
    X, y = load_categorical_flights(n_train)
    model = fit_cached(template, X, y)
    times = measure.time_calls(lambda: Smoother(model, X, y), lambda: clone(model).fit(X, y))
    measure.add_comparison(f"`{type(model).__name__}`, {n_train:,} rows", "its fit", *times)


def run_benchmarks():
    columns = "Index and `explain`", "`explain`, indexed", "TreeSHAP", "Fit"
    measure.start_table("Boosted explanations", "Model, training x query rows", *columns)
    for name, template, make_labels, n_train, n_queries in iter_explanation_cases():
        for divisor in SIZE_DIVISORS:
            case = load_explanation_case(template, make_labels, n_train // divisor, n_queries)
            time_explanations(name, *case)
    measure.start_comparisons("Indexing a booster with categorical columns")
    for template in iter_categorical_templates():
        for divisor in SIZE_DIVISORS:
            time_categorical_indexing(template, 100_000 // divisor)
