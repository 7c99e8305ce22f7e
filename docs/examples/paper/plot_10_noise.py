"""
Fig. 10: label noise
====================

On new labels at the training rows (the *in-sample* error), the bootstrap helps only if the labels
are noisy enough. At new rows, a forest has a lower error than a tree even without noise. The trees
have full depth and ``m = 1/3``.
"""

import matplotlib.pyplot as plt

import _paper as paper

noise_levels = [0, 1, 2]
axes = paper.create_axes("Fig. 10: error by noise level", len(noise_levels))
for ax, noise in zip(axes, noise_levels, strict=True):
    splits = paper.simulate_splits(noise)
    results = {}
    for name, bootstrap, color in [("no bootstrap", False, "k"), ("bootstrap", True, "C2")]:
        curves = results[name] = paper.compute_staged_curves(
            paper.make_forest(1 / 3, bootstrap), splits
        )
        paper.plot_mean_with_ci(
            ax, paper.TREE_COUNTS, curves["test_error"], f"{name}, test", color=color
        )
        in_sample_error = curves["in_sample_error"]
        paper.plot_mean_with_ci(
            ax, paper.TREE_COUNTS, in_sample_error, f"{name}, in-sample", color=color, linestyle=":"
        )
    ax.set(title=f"σ = {noise}", xlabel="Trees")
    paper.print_endpoints(f"Fig. 10, σ = {noise}", results, ["in_sample_error", "test_error"])
axes[0].set_ylabel("Mean squared error")
paper.add_legend(axes[0])
plt.show()
