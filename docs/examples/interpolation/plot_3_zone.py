"""
The volume of the interpolation zone
====================================

In the interpolation zone, a prediction depends on one training row and has all of its label noise.
For an infinite random forest without bootstrap and with one feature per split, the slides bound
the expected volume by ``n ** (1 - d) * (1 - 2 ** -n) ** d``. The volume of a finite forest
decreases toward that value as trees are added.

The data are Model 1 (``d = 2``) with noise 0.5. Bands are 95% confidence intervals over seeds.
"""

import matplotlib.pyplot as plt
import numpy as np
from _study import QUICK, report_curve

from sklearn_smoother import SmootherForestRegressor
from sklearn_smoother.datasets import make_interpolation_model
from sklearn_smoother.diagnostics import interpolation_zone_volume

sizes = np.array([25, 100] if QUICK else [25, 100, 400, 1600])
tree_counts, n_seeds = ([1, 10, 30], 3) if QUICK else ([1, 3, 10, 30, 100, 300, 1000], 5)

volumes = np.empty((n_seeds, len(sizes), len(tree_counts)))
for seed, size_index in np.ndindex(volumes.shape[:2]):
    X, y = make_interpolation_model(1, sizes[size_index], noise=0.5, random_state=seed)
    forest = SmootherForestRegressor(
        bootstrap=False, max_features=1, warm_start=True, random_state=seed
    )
    for stage_index, n_trees in enumerate(tree_counts):
        forest.set_params(n_estimators=n_trees).fit(X, y)
        volumes[seed, size_index, stage_index] = interpolation_zone_volume(forest, bounds=(0, 1))
n_features = X.shape[1]
bounds = sizes ** (1.0 - n_features) * (1 - 0.5**sizes) ** n_features

figure, (volume_ax, ratio_ax) = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
print(f"Volume at n = {sizes.tolist()}; the bound is {bounds.round(6).tolist()}")
for stage_index in range(2, len(tree_counts), 2):
    report_curve(volume_ax, sizes, volumes[:, :, stage_index], f"{tree_counts[stage_index]} trees")
volume_ax.plot(sizes, bounds, "k--", label="bound")
volume_ax.set(xscale="log", yscale="log", xlabel="Training rows", ylabel="Volume")
volume_ax.legend()

print(f"Volume over the bound with {tree_counts} trees")
for size_index, n_train in enumerate(sizes):
    report_curve(
        ratio_ax, tree_counts, volumes[:, size_index] / bounds[size_index], f"n = {n_train}"
    )
ratio_ax.axhline(1, color="black", linestyle="--")
ratio_ax.set(xscale="log", yscale="log", xlabel="Trees", ylabel="Volume / bound")
ratio_ax.legend()
plt.show()
