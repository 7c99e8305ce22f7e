"""
Beyond the paper: boosted classifiers
=====================================

The paper's boosting uses squared error. Under log loss a predicted probability is a weighted sum of
the 0/1 labels too, so the same question can be asked: does the model use more effective parameters
at its training rows than at new ones? The settings are those of Fig. 5, except for the baseline
prediction, which is the class frequency.

In the simulation, a row's log-odds are its noiseless MARSadd outcome minus 6.3, the mean. The real
data are the credit statuses of Appendix C.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import expit
from sklearn.ensemble import GradientBoostingClassifier

from sklearn_smoother.datasets import marsadd_signal

import _paper as paper

# Use a seed that no replication uses, so that the labels are sampled independently of the rows.
rng = np.random.default_rng(len(paper.SEEDS))


def sample_labels(X):
    return rng.binomial(1, expit(marsadd_signal(X) - 6.3))


name, X, y = next(paper.iter_real_datasets("classification"))
splits_by_dataset = {
    "MARSadd": [
        paper.Split(split.X, sample_labels(split.X), split.X_test, sample_labels(split.X_test))
        for split in paper.simulate_splits()
    ],
    name: paper.subsample_splits(X, y),
}
booster = GradientBoostingClassifier(
    n_estimators=paper.select_size(100, 10), learning_rate=0.05, max_depth=None
)
leaf_counts = paper.select_size([8, 32, 128], [8, 32])
rounds = range(1, booster.n_estimators + 1)

axes = paper.create_axes(
    "Effective parameters of boosted classifiers", len(leaf_counts), len(splits_by_dataset)
)
for row, (name, splits) in zip(axes, splits_by_dataset.items(), strict=True):
    results = {}
    for ax, max_leaf_nodes in zip(row, leaf_counts, strict=True):
        booster.set_params(max_leaf_nodes=max_leaf_nodes)
        curves = paper.compute_staged_curves(booster, splits, paper.compute_error_rate)
        results[paper.format_leaf_limit(max_leaf_nodes)] = curves
        paper.plot_mean_with_ci(ax, rounds, curves["p_train"], "train", linestyle="--")
        paper.plot_mean_with_ci(ax, rounds, curves["p_test"], "test")
        ax.set(title=f"{name}, {paper.format_leaf_limit(max_leaf_nodes)}", xlabel="Rounds")
    row[0].set_ylabel("Effective parameters")
    paper.print_endpoints(name, results, ["p_train", "p_test", "gap", "train_error", "test_error"])
paper.add_legend(axes[0, 0])
plt.show()
