"""
Empty cells bias the centered forest
====================================

A centered tree splits each cell (the box that a node covers) at its midpoint, regardless of the
data. At depth ``log2(n)`` it has one row per cell on average, so over a third of its cells are
empty. Predicting 0 in them causes a bias that more data does not remove. Skipping them
(``"void_free"``), pooling the cells (``"kernel"``) or splitting at medians removes it.

The centered forests average over all possible trees. Bands are 95% confidence intervals
over seeds.
"""

import matplotlib.pyplot as plt
from _study import QUICK, compute_excess_risks, report_curve

from sklearn_smoother import CenteredForestRegressor, MedianForestRegressor

sizes, n_seeds = ([32, 64, 128], 3) if QUICK else ([64, 256, 1024, 4096], 8)
forests = {
    f"centered, {aggregation}": CenteredForestRegressor(
        None, aggregation=aggregation, bounds=(0, 1)
    )
    for aggregation in ("mean", "void_free", "kernel")
}
forests["median"] = MedianForestRegressor(50 if QUICK else 500)

figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
for ax, (model_number, noise) in zip(axes, [(1, 0.0), (1, 0.5), (3, 0.5)], strict=True):
    title = f"Model {model_number}, noise {noise}"
    print(f"{title}: excess risk at n = {sizes}")
    for name, forest in forests.items():
        report_curve(
            ax, sizes, compute_excess_risks(forest, model_number, sizes, n_seeds, noise=noise), name
        )
    ax.set(title=title, xscale="log", yscale="log", xlabel="Training rows", ylabel="Excess risk")
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
plt.show()
