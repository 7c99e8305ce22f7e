"""Benchmark n_jobs=2 against n_jobs=1."""

from functools import partial

from sklearn.ensemble import GradientBoostingRegressor

from sklearn_smoother import Smoother, get_smoother_matrix

import measure
from workloads import DEEP_FOREST_WORKLOAD, Workload, fit_cached, make_friedman_data


def compare_thread_counts(job, call):
    times = measure.compare_calls(
        partial(call, n_jobs=2), partial(call, n_jobs=1), tolerance=0, budget_seconds=4
    )
    measure.add_comparison(job, "one thread", *times)


def time_forest(workload):
    model, X, y, queries = workload.load()
    compare_thread_counts(
        f"Matrix, {workload}", partial(get_smoother_matrix, model, queries, X_train=X, y_train=y)
    )
    smoothers = {n_jobs: Smoother(model, X, y, n_jobs=n_jobs) for n_jobs in (1, 2)}
    compare_thread_counts(
        "`top_k` of the same, indexed", lambda n_jobs: smoothers[n_jobs].top_k(queries)[1]
    )


def time_boosting(n_train):
    X, y = make_friedman_data(n_train)
    model = fit_cached(GradientBoostingRegressor(max_features=1, random_state=0), X, y)
    if n_train <= 5000:
        compare_thread_counts(
            f"Boosting matrix, {n_train:,} x {n_train:,}",
            partial(get_smoother_matrix, model, X, dense_output=True),
        )
    else:
        job = f"Boosting `effective_parameters`, {n_train:,} rows"
        compare_thread_counts(
            job, lambda n_jobs: Smoother(model, X, n_jobs=n_jobs).effective_parameters()
        )


def run_benchmarks():
    measure.start_comparisons("Two threads")
    for workload in (
        Workload("fully grown", 500, 500),
        DEEP_FOREST_WORKLOAD,
        Workload("leaves of 25", 20_000, 20_000),
        Workload("fully grown", 100_000, 20_000),
    ):
        time_forest(workload)
    for n_train in (500, 5000, 100_000):
        time_boosting(n_train)
