"""
Fig. 6: degrees of freedom
==========================

Degrees of freedom measure how closely predictions follow their own training labels. They remain
constant as trees are added, so they cannot explain why the test error decreases. The effective
parameters decrease with it. Where only one curve is visible, the three values of ``m`` coincide.
"""

import matplotlib.pyplot as plt
import numpy as np

from sklearn_smoother.diagnostics import covariance_degrees_of_freedom

import _paper as paper

splits = paper.simulate_splits()
columns = {
    "A: bootstrap, 20 leaves": {"bootstrap": True, "max_leaf_nodes": 20},
    "B: bootstrap, full depth": {"bootstrap": True},
    "C: no bootstrap, full depth": {},
}


def compute_curves(forest):
    df = [
        covariance_degrees_of_freedom(
            forest,
            split.X,
            split.signal,
            noise=split.noise,
            n_repeats=paper.select_size(50, 4),
            stages=paper.TREE_COUNTS,
            random_state=seed,
            n_jobs=paper.N_JOBS,
        ).degrees_of_freedom.value
        for seed, split in enumerate(splits)
    ]
    return {"df": np.array(df), **paper.compute_staged_curves(forest, splits)}


keys = ["df", "in_sample_error", "test_error", "p_train", "p_test"]
axes = paper.create_axes("Fig. 6: two measures of complexity", len(columns), len(keys), sharex=True)
for ax in axes[1:3].flat[1:]:
    ax.sharey(axes[1, 0])
for column, (title, options) in zip(axes.T, columns.items(), strict=True):
    results = {
        name: compute_curves(paper.make_forest(m, **options))
        for name, m in paper.SELECTED_MAX_FEATURES.items()
    }
    for ax, key in zip(column, keys, strict=True):
        paper.plot_curves(ax, results, key)
    # Start the y-axis at 0, so that Monte Carlo error does not look like a trend.
    column[0].set(title=title, ylim=(0, 1.15 * column[0].get_ylim()[1]))
    column[-1].set_xlabel("Trees")
    paper.print_endpoints(f"Fig. 6{title}", results, keys)
for ax, key in zip(axes[:, 0], keys, strict=True):
    ax.set_ylabel(paper.TITLES[key])
paper.add_legend(axes[0, 0])
plt.show()
