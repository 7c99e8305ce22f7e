"""Compare the test error of OutOfBagSearch with that of 5-fold GridSearchCV, on real data."""

import numpy as np
from interval_speed import GRID
from intervals import DATASETS, MAX_QUERIES, N_SPLITS, load_dataset
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import GridSearchCV

from sklearn_smoother import OutOfBagSearch

import measure

N_TRAIN = 500


def compute_error_ratio(X, y, seed):
    order = np.random.default_rng(seed).permutation(len(y))
    train, test = order[:N_TRAIN], order[N_TRAIN : N_TRAIN + MAX_QUERIES]
    forest = RandomForestRegressor(random_state=seed)
    oob_search_error, grid_search_error = (
        mean_squared_error(y[test], search.fit(X[train], y[train]).predict(X[test]))
        for search in (
            OutOfBagSearch(forest, GRID),
            GridSearchCV(forest, GRID, scoring="neg_mean_squared_error", cv=5),
        )
    )
    return oob_search_error / grid_search_error


def run_benchmarks():
    title = "Test error of OutOfBagSearch's choice over GridSearchCV's"
    measure.start_table(title, "Data", "Mean", "Worst split")
    ratios = []
    for name in DATASETS:
        X, y = load_dataset(name)
        ratios.append([compute_error_ratio(X, y, seed) for seed in range(N_SPLITS)])
        measure.add_row(f"`{name}`", f"{np.mean(ratios[-1]):.3f}", f"{np.max(ratios[-1]):.3f}")
    measure.add_row("All", f"{np.mean(ratios):.3f}", f"{np.max(ratios):.3f}")
