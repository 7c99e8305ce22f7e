"""
Figs. 7 and 8: the bootstrap
============================

With bootstrap, a forest of full-depth trees smooths at its training rows too, but less than at new
rows.
"""

import matplotlib.pyplot as plt

import _paper as paper

splits = paper.simulate_splits()
results = {
    name: paper.compute_staged_curves(paper.make_forest(1 / 3, bootstrap), splits)
    for name, bootstrap in [("no bootstrap", False), ("bootstrap", True)]
}
paper.report_curves("Fig. 7: full-depth forests, m = 1/3", results, ["p_train", "p_test"])

# %%
# The gap between p_train and p_test widens as the splits become more random.
results = {
    name: paper.compute_staged_curves(paper.make_forest(m, True), splits)
    for name, m in paper.ALL_MAX_FEATURES.items()
}
paper.report_curves("Fig. 8: bootstrapped full-depth forests", results, ["gap"])
plt.show()
