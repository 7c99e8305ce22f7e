"""Benchmark booster intervals against `predict`, and OutOfBagSearch against GridSearchCV."""

import time

from lightgbm import LGBMRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import GridSearchCV
from xgboost import XGBRegressor

from sklearn_smoother import OutOfBagSearch, Smoother

import measure
from workloads import make_friedman_data

GRID = {"max_features": [0.2, 0.4, 0.6, 0.8, 1.0]}


def time_booster_intervals(model, n_train, n_queries):
    X, y = make_friedman_data(n_train + 1000 + n_queries)
    train, held_out, queries = slice(n_train), slice(n_train, n_train + 1000), X[-n_queries:]
    smoother = Smoother(model.fit(X[train], y[train]), X[train], y[train])
    intervals = smoother.calibrate(X[held_out], y[held_out])
    times = measure.time_calls(
        lambda: smoother.calibrate(X[held_out], y[held_out]),
        lambda: intervals.predict_interval(queries),
        lambda: model.predict(queries),
    )
    cells = [*map(measure.format_duration, times), f"{times[1] / times[2]:.2f}"]
    measure.add_row(f"`{type(model).__name__}`", f"{n_train:,}", *cells)


def time_searches(n_train):
    """Time each search only once, because 5-fold cross-validation dominates the suite's runtime."""
    X, y = make_friedman_data(n_train)
    forest, times = RandomForestRegressor(random_state=0), []
    for search_estimator in (OutOfBagSearch(forest, GRID), GridSearchCV(forest, GRID, cv=5)):
        start_time = time.perf_counter()
        search_estimator.fit(X, y)
        times.append(time.perf_counter() - start_time)
    measure.add_comparison(f"`OutOfBagSearch`, {n_train:,} rows", "five folds", *times)


def run_benchmarks(sizes=(2000, 200_000), n_queries=20_000, search_sizes=(500, 2000)):
    columns = "Training rows", "`calibrate`, 1,000 rows", "`predict_interval`", "`predict`", "Ratio"
    measure.start_table(f"A default booster's intervals, {n_queries:,} queries", "Model", *columns)
    for n_train in sizes:
        time_booster_intervals(LGBMRegressor(verbose=-1, n_jobs=1), n_train, n_queries)
        time_booster_intervals(XGBRegressor(n_jobs=1), n_train, n_queries)
    measure.start_comparisons("A search over five values of m, 100 trees")
    for n_train in search_sizes:
        time_searches(n_train)
