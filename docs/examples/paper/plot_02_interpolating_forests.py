"""
Figs. 2 and 3: interpolating forests
====================================

Full-depth trees without bootstrap return each training label exactly, so at the training rows the
forest has as many effective parameters as rows. At a new row, each tree returns the label of a
different neighbor, and their average is smooth.
"""

import matplotlib.pyplot as plt
import numpy as np

import _paper as paper

results = paper.run_interpolation_study(
    "Fig. 2: full-depth forests", paper.simulate_splits(), paper.ALL_MAX_FEATURES
)

# %%
# The forest's test error is lowest at an intermediate fraction ``m`` of features per split.
errors = np.column_stack([curves["test_error"][:, -1] for curves in results.values()])
ax = paper.create_axes(f"Fig. 3: forests of {paper.N_TREES} trees", 1)
feature_fractions = list(paper.ALL_MAX_FEATURES.values())
paper.plot_mean_with_ci(ax, feature_fractions, errors, marker="o")
ax.set(xlabel="m", ylabel="Test error", xticks=feature_fractions)

best_index = errors.mean(axis=0).argmin()
print(f"Fig. 3: test error above that of {list(results)[best_index]}")
for name, column in zip(results, errors.T, strict=True):
    print(f"  {name:<10}{paper.format_estimate(column - errors[:, best_index])}")
plt.show()
