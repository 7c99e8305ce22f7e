"""Benchmark the loading of a pickled Smoother and Intervals against the model's fit time."""

import pickle

from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from xgboost import XGBRegressor

from sklearn_smoother import Smoother

import measure
from workloads import load_categorical_flights, load_flights

N_CALIBRATION_ROWS = 1000


def iter_cases():
    """Yield (unfitted model, data loader)."""
    yield RandomForestRegressor(max_features=1 / 3, min_samples_leaf=5), load_flights
    yield CatBoostRegressor(verbose=False, allow_writing_files=False, thread_count=1), load_flights
    for load_data in (load_flights, load_categorical_flights):
        yield HistGradientBoostingRegressor(early_stopping=False), load_data
        yield LGBMRegressor(n_jobs=1, verbose=-1), load_data
        yield XGBRegressor(enable_categorical=True, n_jobs=1), load_data


def time_loading(template, load_data, n_train):
    X, y = load_data(n_train + N_CALIBRATION_ROWS)
    model = clone(template)
    fit_time = measure.time_single_call(lambda: model.fit(X[:n_train], y[:n_train]))
    smoother = Smoother(model, X[:n_train], y[:n_train])
    smoother_payload = pickle.dumps(smoother)
    intervals_payload = pickle.dumps(smoother.calibrate(X[n_train:], y[n_train:]))
    load_times = measure.time_calls(
        lambda: pickle.loads(smoother_payload), lambda: pickle.loads(intervals_payload)
    )
    suffix = ", categorical" if load_data is load_categorical_flights else ""
    measure.add_row(
        f"`{type(model).__name__}`{suffix}, {n_train:,} rows",
        measure.format_duration(fit_time),
        *(f"{seconds / fit_time:.2f}" for seconds in load_times),
    )


def run_benchmarks(sizes=(10_000, 100_000)):
    measure.start_table("Load time over fit time", "Model", "Fit", "`Smoother`", "`Intervals`")
    for template, load_data in iter_cases():
        for n_train in sizes:
            time_loading(template, load_data, n_train)
