"""
Fig. 5: gradient boosting
=========================

Boosting starts from zero and gains effective parameters with each round, faster at the training
rows than at new ones. The learning rate is 0.05.
"""

import matplotlib.pyplot as plt
from sklearn.ensemble import GradientBoostingRegressor

import _paper as paper

splits = paper.simulate_splits()
booster = GradientBoostingRegressor(
    n_estimators=paper.select_size(100, 20), learning_rate=0.05, init="zero", max_depth=None
)
results = {
    paper.format_leaf_limit(max_leaf_nodes): paper.compute_staged_curves(
        booster.set_params(max_leaf_nodes=max_leaf_nodes), splits
    )
    for max_leaf_nodes in (8, 32, None)
}

title = "Fig. 5: effective parameters of boosting"
axes = paper.create_axes(title, len(results))
for ax, (name, curves) in zip(axes, results.items(), strict=True):
    rounds = range(1, booster.n_estimators + 1)
    paper.plot_mean_with_ci(ax, rounds, curves["p_train"], "train", linestyle="--")
    paper.plot_mean_with_ci(ax, rounds, curves["p_test"], "test")
    ax.set(title=name, xlabel="Rounds")
axes[0].set_ylabel("Effective parameters")
paper.add_legend(axes[0])
paper.print_endpoints(title, results, ["p_train", "p_test", "gap", "test_error"])
plt.show()
