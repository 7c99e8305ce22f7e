"""Shared code of the interpolation studies: the quick-mode flag, the excess risk and plotting."""

import os

import numpy as np
from scipy import stats

from sklearn_smoother.datasets import make_interpolation_model

QUICK = os.environ.get("SMOOTHER_QUICK") == "1"


def compute_excess_risks(estimator, model_number, sizes, n_seeds, **options):
    """Return the test MSE against the noiseless signal, with shape (n_seeds, len(sizes))."""
    risks = np.empty((n_seeds, len(sizes)))
    for seed, size_index in np.ndindex(risks.shape):
        n_train = sizes[size_index]
        X, y, signal = make_interpolation_model(
            model_number, n_train + 1000, random_state=seed, return_signal=True, **options
        )
        if "random_state" in estimator.get_params():
            estimator.set_params(random_state=seed)
        predictions = estimator.fit(X[:n_train], y[:n_train]).predict(X[n_train:])
        risks[seed, size_index] = np.mean((predictions - signal[n_train:]) ** 2)
    return risks


def report_curve(ax, x, runs, label):
    """Plot and print the mean over seeds, with its 95% confidence interval."""
    mean = np.mean(runs, axis=0)
    margin = stats.t.ppf(0.975, len(runs) - 1) * stats.sem(runs)
    (line,) = ax.plot(x, mean, marker="o", markersize=3, label=label)
    ax.fill_between(x, mean - margin, mean + margin, color=line.get_color(), alpha=0.2, linewidth=0)
    formatted_means = (
        f"{value:.3g} ± {error:.2g}" for value, error in zip(mean, margin, strict=True)
    )
    print(f"  {label:<22}", " | ".join(formatted_means))
