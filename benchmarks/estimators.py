"""Benchmark this package's estimators against the corresponding scikit-learn estimators."""

import pickle

from sklearn import ensemble
from sklearn.base import is_classifier
from sklearn.model_selection import GridSearchCV

import sklearn_smoother as sm

import measure
from workloads import make_friedman_data

PARENT_CLASSES = {
    sm.SmootherForestRegressor: ensemble.RandomForestRegressor,
    sm.SmootherForestClassifier: ensemble.RandomForestClassifier,
    sm.SmootherGradientBoostingRegressor: ensemble.GradientBoostingRegressor,
}


def time_drop_in(estimator_class, n_train):
    X, y = make_friedman_data(2 * n_train)
    X, y, queries = X[:n_train], y[:n_train], X[n_train:]
    drop_in_model, parent_model = (
        cls(max_features=1 / 3, random_state=0)
        for cls in (estimator_class, PARENT_CLASSES[estimator_class])
    )
    labels, name = (
        y > y.mean() if is_classifier(drop_in_model) else y,
        f"`{estimator_class.__name__}`",
    )
    times = measure.time_calls(
        lambda: drop_in_model.fit(X, labels), lambda: parent_model.fit(X, labels)
    )
    pickle_overhead = (len(pickle.dumps(drop_in_model)) - len(pickle.dumps(parent_model))) / (
        X.nbytes + labels.nbytes
    )
    job = f"{name} `fit`, {n_train:,} rows; its pickle adds {pickle_overhead:.2f} of the data"
    measure.add_comparison(job, "its parent", *times)
    if "Forest" in name:
        method = "predict_proba" if is_classifier(drop_in_model) else "predict"
        for rows in (queries, queries[:1]):
            calls = (
                lambda model=model, rows=rows: getattr(model, method)(rows)
                for model in (drop_in_model, parent_model)
            )
            times = measure.compare_calls(*calls, tolerance=1e-12)
            row_count_text = "one row" if len(rows) == 1 else f"{len(rows):,} rows"
            measure.add_comparison(f"Its `{method}`, {row_count_text}", "its parent", *times)


def time_interpolating_forest(estimator_class):
    X, y = make_friedman_data(1_100_000)
    small_dataset, queries = (X[:100_000], y[:100_000]), X[1_000_000:]
    model, baseline_model = (
        estimator_class(random_state=0),
        ensemble.ExtraTreesRegressor(max_features=1, random_state=0),
    )
    baseline_name = "`ExtraTreesRegressor(max_features=1)`"
    fit_times = measure.time_calls(
        lambda: model.fit(*small_dataset), lambda: baseline_model.fit(*small_dataset)
    )
    pickle_sizes = " against ".join(
        measure.format_megabytes(len(pickle.dumps(estimator)))
        for estimator in (model, baseline_model)
    )
    measure.add_comparison(
        f"`{estimator_class.__name__}` `fit`, 100,000 rows; {pickle_sizes}",
        baseline_name,
        *fit_times,
    )
    predict_times = measure.time_calls(
        lambda: model.predict(queries), lambda: baseline_model.predict(queries)
    )
    measure.add_comparison("Its `predict`, 100,000 rows", baseline_name, *predict_times)
    model = baseline_model = None

    def fit_first_rows(n_train):
        return estimator_class(random_state=0).fit(X[:n_train], y[:n_train])

    (large_fit_time,) = measure.time_calls(lambda: fit_first_rows(1_000_000))
    user_times = [
        measure.get_user_time(lambda n_train=n_train: fit_first_rows(n_train))
        for n_train in (100_000, 1_000_000)
    ]
    time_ratio, user_time_ratio = large_fit_time / fit_times[0], user_times[1] / user_times[0]
    scaling_text = f"{time_ratio:.1f} times as long, {user_time_ratio:.1f} times the user time"
    measure.add_row(
        f"Its `fit`, 1,000,000 rows: {scaling_text}",
        measure.format_duration(large_fit_time),
        "",
        "",
        "",
    )


def time_search():
    X, y = make_friedman_data(2000)
    grid = {"max_features": [0.2, 0.5, 1.0]}
    options = {"scoring": sm.smoother_scores, "refit": sm.refit_smoothest}
    times = measure.time_calls(
        lambda: GridSearchCV(sm.SmootherForestRegressor(), grid, cv=3, **options).fit(X, y),
        lambda: GridSearchCV(ensemble.RandomForestRegressor(), grid, cv=3).fit(X, y),
    )
    measure.add_comparison("A search with `smoother_scores`, 2,000 rows", "a plain search", *times)


def run_benchmarks():
    measure.start_comparisons("Estimators, 100 trees")
    for estimator_class in PARENT_CLASSES:
        for n_train in (500, 20_000):
            time_drop_in(estimator_class, n_train)
    time_search()
    for estimator_class in (sm.CenteredForestRegressor, sm.MedianForestRegressor):
        time_interpolating_forest(estimator_class)
