"""
Breiman forests, interpolating and bootstrapped
===============================================

A Breiman forest is an ordinary random forest. Fully grown and without bootstrap, it returns every
training label exactly, noise included. With ``ceil(d / 3)`` features per split it can still improve
with more data. The comparison is the bootstrapped forest that tries all features.

Model 4 is nearly constant on the unit cube, so it also runs on ``(0, 0.2)``, where it varies. The
slides grow 500 trees and this study 100. Bands are 95% confidence intervals over seeds.
"""

from math import ceil

import matplotlib.pyplot as plt
from _study import QUICK, compute_excess_risks, report_curve

from sklearn_smoother import SmootherForestRegressor
from sklearn_smoother.datasets import make_interpolation_model

sizes, n_seeds, n_trees = ([50, 200], 3, 8) if QUICK else ([64, 256, 1024, 4096], 5, 100)
problems = [(1, (0, 1)), (2, (0, 1)), (3, (0, 1)), (4, (0, 1)), (4, (0, 0.2))]

figure, axes = plt.subplots(2, 3, figsize=(11, 6.4), layout="constrained")
for ax, (model_number, domain) in zip(axes.flat, problems, strict=False):
    X, y = make_interpolation_model(model_number, sizes[0], domain=domain, random_state=0)
    forests = {
        "interpolating": SmootherForestRegressor(
            n_trees, bootstrap=False, max_features=ceil(X.shape[1] / 3)
        ),
        "bootstrapped": SmootherForestRegressor(n_trees, max_features=1.0),
    }
    title = f"Model {model_number} on {domain}"
    print(f"{title}: excess risk at n = {sizes}")
    for name, forest in forests.items():
        report_curve(
            ax,
            sizes,
            compute_excess_risks(forest, model_number, sizes, n_seeds, domain=domain),
            name,
        )
        print(f"    largest training residual: {abs(forest.fit(X, y).predict(X) - y).max():.1g}")
    ax.set(title=title, xscale="log", yscale="log", xlabel="Training rows", ylabel="Excess risk")
axes[-1, -1].axis("off")
axes[-1, -1].legend(*axes[0, 0].get_legend_handles_labels(), loc="center")
plt.show()
