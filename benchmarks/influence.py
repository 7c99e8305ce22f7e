"""Benchmark `influence` and `explain` on many queries against the model's fit time."""

from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone, is_classifier

from sklearn_smoother import Smoother

import measure
from workloads import load_flights


def time_influence_and_explain(template, X, y, n_train):
    train, validation = (X[:n_train], y[:n_train]), (X[n_train:], y[n_train:])
    model = clone(template).fit(*train)
    smoother, months = Smoother(model, *train), train[0][:, 0]
    options = {"class_label": True} if is_classifier(model) else {}
    jobs = {
        f"Index an {type(model).__name__} on {n_train:,} rows, then `influence` on "
        f"{len(y) - n_train:,}": lambda: Smoother(model, *train).influence(*validation),
        "`influence` of the same, indexed": lambda: smoother.influence(*validation),
        "`explain` their mean": lambda: smoother.explain(validation[0], average=True, **options),
        "`explain` each by month": lambda: smoother.explain(
            validation[0], groups=months, **options
        ),
    }
    fit_time, *times = measure.time_calls(lambda: clone(template).fit(*train), *jobs.values())
    for job, seconds in zip(jobs, times, strict=True):
        measure.add_comparison(job, "its `fit`", seconds, fit_time)


def run_benchmarks(sizes=((10_000, 2000), (100_000, 20_000))):
    measure.start_comparisons("Influence, on the flights from New York")
    for n_train, n_validation in sizes:
        X, delays = load_flights(n_train + n_validation)
        time_influence_and_explain(LGBMClassifier(n_jobs=1, verbose=-1), X, delays > 15, n_train)
        time_influence_and_explain(LGBMRegressor(n_jobs=1, verbose=-1), X, delays, n_train)
