"""Benchmark boosted models against a NumPy backward pass, and measure scaling with row count."""

import numpy as np
from lightgbm import LGBMRegressor
from sklearn.ensemble import GradientBoostingRegressor
from xgboost import XGBRegressor

from sklearn_smoother import Smoother, get_smoother_matrix

import measure
from baselines import NumPyBoosting
from workloads import fit_cached, make_friedman_data


def make_train_and_queries(n_train, n_queries):
    X, y = make_friedman_data(n_train + n_queries)
    return X[:n_train], y[:n_train], X[n_train:]


def time_matrix(n_rows):
    X, y, queries = make_train_and_queries(n_rows, n_rows)
    model = fit_cached(GradientBoostingRegressor(random_state=0), X, y)
    times = measure.compare_calls(
        lambda: get_smoother_matrix(model, queries, X_train=X, y_train=y, dense_output=True),
        lambda: NumPyBoosting(model.apply, X, 0.1).compute_matrix(queries),
    )
    measure.add_comparison(f"Dense matrix, {n_rows:,} x {n_rows:,}, depth 3", "NumPy", *times)


def time_effective_parameters(template, predict_leaves, l2_penalty):
    name, cases = type(template).__name__, []
    for n_train in (100_000, 1_000_000):
        X, y, queries = make_train_and_queries(n_train, 10_000)
        model = fit_cached(template, X, y)
        cases.append((model, X, y, queries))

    def compute_effective_parameters(model, X, y, queries):
        return Smoother(model, X, y).effective_parameters(queries)

    model, X, y, queries = cases[0]
    baseline = NumPyBoosting(lambda rows: predict_leaves(model, rows), X, 0.1, l2_penalty)
    norms = Smoother(model, X, y).squared_norms(queries)
    measure.check_agreement(norms[:64], baseline.compute_squared_norms(queries[:64]))
    medium_time, large_time, staged_time, block_time = measure.time_calls(
        lambda: compute_effective_parameters(*cases[0]),
        lambda: compute_effective_parameters(*cases[1]),
        lambda: Smoother(model, X, y).staged_effective_parameters(queries),
        lambda: baseline.compute_squared_norms(queries[:64]),
    )
    job = f"`effective_parameters`, {name}, depth 3"
    extrapolated_time = block_time * len(queries) / 64
    measure.add_comparison(
        f"{job}, 100,000 x 10,000", "NumPy, scaled from 64 rows", medium_time, extrapolated_time
    )
    peak_memory = measure.format_megabytes(
        measure.trace_peak_bytes(lambda: compute_effective_parameters(*cases[1]))
    )
    measure.add_row(
        f"The same at 1,000,000 rows: {large_time / medium_time:.1f} times as long, {peak_memory}",
        measure.format_duration(large_time),
        "",
        "",
        "",
    )
    measure.add_row(
        f"The whole staged curve at 100,000: {staged_time / medium_time:.2f} times as long",
        measure.format_duration(staged_time),
        "",
        "",
        "",
    )


def time_matrix_rows(template, predict_leaves, learning_rate, l2_penalty):
    X, y, queries = make_train_and_queries(100_000, 64)
    model, name = fit_cached(template, X, y), type(template).__name__
    smoother = Smoother(model, X, y)
    baseline = NumPyBoosting(lambda rows: predict_leaves(model, rows), X, learning_rate, l2_penalty)
    times = measure.compare_calls(
        lambda: smoother.matrix(queries, dense_output=True),
        lambda: baseline.compute_matrix(queries),
        1e-7,
    )
    measure.add_comparison(f"64 rows, indexed {name}, 100,000 rows", "NumPy", *times)
    single_row_time, construction_time, predict_time = measure.time_calls(
        lambda: smoother.matrix(queries[:1]),
        lambda: Smoother(model, X, y),
        lambda: model.predict(X),
    )
    measure.add_comparison(
        "One row of the same", "`predict` on the training rows", single_row_time, predict_time
    )
    measure.add_comparison(
        "Indexing the same", "`predict` on the training rows", construction_time, predict_time
    )
    return smoother, queries


def time_staged_passes():
    X, y, queries = make_train_and_queries(3000, 3000)
    smoother = Smoother(fit_cached(XGBRegressor(max_depth=8, learning_rate=0.05), X, y), X, y)
    staged_time, unstaged_time = measure.time_calls(
        lambda: smoother.staged_effective_parameters(queries),
        lambda: smoother.effective_parameters(queries),
    )
    time_ratio = staged_time / unstaged_time
    job = f"Staged curve by passes, depth 8, 3,000 x 3,000: {time_ratio:.1f} times one `p`"
    measure.add_row(job, measure.format_duration(staged_time), "", "", "")


def time_estimate(smoother):
    (seconds,) = measure.time_calls(lambda: smoother.estimate_effective_parameters(random_state=0))
    value, standard_error = smoother.estimate_effective_parameters(random_state=0)
    error_text = f"± {standard_error / value:.1%}"
    job = f"`estimate_effective_parameters` of the same, all training rows, {error_text}"
    measure.add_row(job, measure.format_duration(seconds), "", "", "")


def run_benchmarks():
    measure.start_comparisons("Boosting, 100 trees")
    time_matrix(500)
    time_matrix(5000)
    # max_features=1 serves only to reduce the fit time.
    shallow_booster = GradientBoostingRegressor(max_features=1, random_state=0)
    time_effective_parameters(shallow_booster, GradientBoostingRegressor.apply, 0)
    time_effective_parameters(XGBRegressor(max_depth=3, learning_rate=0.1), XGBRegressor.apply, 1)
    time_matrix_rows(
        LGBMRegressor(verbose=-1), lambda model, X: model.predict(X, pred_leaf=True), 0.1, 0
    )
    smoother, _ = time_matrix_rows(XGBRegressor(), XGBRegressor.apply, float(np.float32(0.3)), 1)
    time_estimate(smoother)
    time_staged_passes()
