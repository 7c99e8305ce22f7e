"""Benchmark a forest classifier of a rare class, where most rows are in a few large leaves."""

import time

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from sklearn_smoother import Smoother

import measure
from workloads import load_flights

SIZES = 20_000, 200_000


def time_forest(n_train):
    X, delays = load_flights(n_train)
    y = delays > np.quantile(delays, 0.99)
    start_time = time.perf_counter()
    model = RandomForestClassifier(random_state=0).fit(X, y)
    fit_time = time.perf_counter() - start_time
    measure.add_row(f"{n_train:,}", "fit", measure.format_duration(fit_time), "", "")
    smoother = Smoother(model, X, y)
    # Check the algorithm used for all rows against 20 rows accumulated per leaf member.
    reference_rows = smoother.matrix(X[:20], dense_output=True)
    measure.check_agreement(
        smoother.squared_norms()[:20], np.square(reference_rows).sum(axis=1), 1e-12
    )
    jobs = {
        "indexing": lambda: Smoother(model, X, y),
        "`effective_parameters`": smoother.effective_parameters,
        "`effective_parameters`, out of bag": lambda: smoother.effective_parameters(oob=True),
        "`staged_effective_parameters`": smoother.staged_effective_parameters,
        "`label_outlier_scores`": smoother.label_outlier_scores,
    }
    for job, call in jobs.items():
        (seconds,) = measure.time_calls(call)
        peak_memory = measure.format_megabytes(measure.trace_peak_bytes(call))
        measure.add_row(
            f"{n_train:,}",
            job,
            measure.format_duration(seconds),
            f"{seconds / fit_time:.2f}",
            peak_memory,
        )


def run_benchmarks():
    measure.start_table(
        "A forest that classifies the 1% most delayed flights",
        *("Rows", "Job", "Time", "Over the fit", "Peak"),
    )
    for n_train in SIZES:
        time_forest(n_train)
