"""Benchmark the repeated-fit diagnostics on default XGBoost against the time of their fits."""

from xgboost import XGBRegressor

from sklearn_smoother import diagnostics

import measure
from workloads import make_friedman_data

N_REPEATS = 3


def time_diagnostics(n_train):
    X, y = make_friedman_data(2 * n_train)
    X, y, X_test = X[:n_train], y[:n_train], X[n_train:]
    model = XGBRegressor(n_jobs=1)
    options = {"n_repeats": N_REPEATS, "random_state": 0, "progress": False}
    jobs = {
        "dissimilarity_curve": (N_REPEATS, (X, y), {}),
        "variance_decomposition": (2 * N_REPEATS, (X, y, X_test), {"noise": 1, "n_seeds": 2}),
    }
    for name, (n_fits, data, extra_options) in jobs.items():

        def run_diagnostic(name=name, data=data, extra_options=extra_options):
            return getattr(diagnostics, name)(model, *data, **options, **extra_options)

        total_time, fit_time = measure.time_calls(
            run_diagnostic, lambda: model.fit(X, y), budget_seconds=0
        )
        times = map(measure.format_duration, (total_time, n_fits * fit_time))
        measure.add_row(
            f"`{name}`",
            f"{n_train:,}",
            *times,
            measure.format_ratio(total_time / (n_fits * fit_time)),
        )


def run_benchmarks(sizes=(2000, 20_000)):
    measure.start_table(
        "Diagnostics, default XGBoost", "Study", "Rows", "Time", "Its fits", "Ratio"
    )
    for n_train in sizes:
        time_diagnostics(n_train)
