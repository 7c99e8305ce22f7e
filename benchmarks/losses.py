"""Benchmark other losses against squared error, with equal tree count, tree size and rows."""

import numpy as np
from lightgbm import LGBMClassifier, LGBMRegressor

from sklearn_smoother import Smoother

import measure
from workloads import fit_cached, load_flights

SIZES = (10_000, 100_000)
N_QUERIES = 256


def iter_loss_cases(delay):
    positive_delay = np.maximum(delay, 0)
    yield "squared error", LGBMRegressor(), delay
    yield "two classes", LGBMClassifier(), delay > 15
    yield "three classes", LGBMClassifier(), np.digitize(delay, [0, 15])
    yield "Poisson", LGBMRegressor(objective="poisson"), positive_delay
    yield "Tweedie", LGBMRegressor(objective="tweedie"), positive_delay
    yield "quantile", LGBMRegressor(objective="quantile"), delay


def time_explanations(n_train):
    X, delay = load_flights(n_train + N_QUERIES)
    names, calls = [], []
    for name, template, y in iter_loss_cases(delay[:n_train]):
        model = fit_cached(template.set_params(verbose=-1), X[:n_train], y)
        names.append(name)
        calls.append(lambda model=model, y=y: Smoother(model, X[:n_train], y).explain(X[n_train:]))
    times, peaks = measure.time_calls(*calls), [measure.trace_peak_bytes(call) for call in calls]
    for name, seconds, peak_bytes in zip(names, times, peaks, strict=True):
        measure.add_row(
            f"{name}, {n_train:,} rows",
            measure.format_duration(seconds),
            f"{seconds / times[0]:.2f}",
            measure.format_megabytes(peak_bytes),
            f"{peak_bytes / peaks[0]:.2f}",
        )


def time_effective_parameters(n_train):
    X, delay = load_flights(n_train)
    model = fit_cached(LGBMClassifier(verbose=-1), X, delay > 15)
    return measure.time_single_call(lambda: Smoother(model, X, delay > 15).effective_parameters())


def run_benchmarks(sizes=SIZES):
    measure.start_table(
        f"Default LightGBM: indexing and {N_QUERIES} explanations",
        *("Loss", "Time", "Over squared error", "Peak memory", "Over squared error"),
    )
    for n_train in sizes:
        time_explanations(n_train)
    measure.start_table("Default LightGBM classifier: `effective_parameters()`", "Rows", "Time")
    for n_train in (*sizes, 3 * sizes[-1]):
        measure.add_row(f"{n_train:,}", measure.format_duration(time_effective_parameters(n_train)))
