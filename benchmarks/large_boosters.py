"""Benchmark boosters of realistic size on the New York flights data against their fit time."""

from catboost import CatBoostRegressor
from xgboost import XGBRegressor

from sklearn_smoother import Smoother

import measure
from workloads import load_flights

SIZES = (20_000, 200_000)


def time_effective_parameters(X, y, queries, n_trees):
    model = XGBRegressor(n_estimators=n_trees, n_jobs=1)
    fit_time = measure.time_single_call(lambda: model.fit(X, y))
    smoother = Smoother(model, X, y)
    name = f"XGBoost, {n_trees} trees, {len(y):,} rows"
    first_call_time = measure.time_single_call(smoother.effective_parameters)
    measure.add_comparison(
        f"{name}: `effective_parameters()`", "its fit", first_call_time, fit_time
    )
    query_time, repeat_time = measure.time_calls(
        lambda: smoother.effective_parameters(queries), smoother.effective_parameters
    )
    measure.add_comparison("Then 2,000 queries", "all rows again", query_time, repeat_time)


def time_many_trees(X, y, queries):
    model = XGBRegressor(n_estimators=1000, n_jobs=1)
    fit_time = measure.time_single_call(lambda: model.fit(X, y))
    smoother = Smoother(model, X, y)
    construction_time, explain_time = measure.time_calls(
        lambda: Smoother(model, X, y), lambda: smoother.explain(queries[:1])
    )
    peak_memory = measure.format_megabytes(measure.trace_peak_bytes(lambda: Smoother(model, X, y)))
    job = f"XGBoost, 1,000 trees, {len(y):,} rows: indexing, in {peak_memory}"
    measure.add_comparison(job, "its fit", construction_time, fit_time)
    measure.add_comparison("One explanation of the same", "its fit", explain_time, fit_time)


def time_default_catboost(X, y):
    model = CatBoostRegressor(verbose=False, allow_writing_files=False).fit(X, y)
    times = measure.time_calls(
        lambda: Smoother(model, X, y), lambda: model.predict(X, thread_count=1)
    )
    measure.add_comparison(f"Default CatBoost, {len(y):,} rows: indexing", "its `predict`", *times)


def run_benchmarks(sizes=SIZES):
    measure.start_comparisons("Large boosters")
    for n_train in sizes:
        X, y = load_flights(n_train + 2000)
        X, y, queries = X[:n_train], y[:n_train], X[n_train:]
        for n_trees in (100, 150):
            time_effective_parameters(X, y, queries, n_trees)
        time_many_trees(X, y, queries)
        time_default_catboost(X, y)
