"""
Figs. 11 and 12: distance from the training rows
================================================

The queries are the training rows, with each feature moved at random by up to ``δ``. A forest that
copies its labels at ``δ = 0`` smooths more as the queries move away, up to about ``δ = 0.3``.
"""

import matplotlib.pyplot as plt
import numpy as np

from sklearn_smoother.datasets import marsadd_signal
from sklearn_smoother.diagnostics import dissimilarity_curve

import _paper as paper

offsets = [0, 0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1]
models = {name: paper.make_forest(m) for name, m in paper.SELECTED_MAX_FEATURES.items()}
models["one tree, m = 1"] = paper.make_forest(1.0).set_params(n_estimators=1)


def compute_curves(model, noise):
    options = {"signal": marsadd_signal, "noise": noise, "n_repeats": 1}
    curves = (
        dissimilarity_curve(model, split.X, split.y, offsets, random_state=seed, **options)
        for seed, split in enumerate(paper.simulate_splits(noise))
    )
    keys = "effective_parameters", "effective_neighbors", "error"
    return paper.stack_replications([paper.get_estimate_values(curve, *keys) for curve in curves])


def report_offset_curves(ax, results, key, title):
    printed_offsets = [0, 0.01, 0.1, 0.5, 1]
    print(f"{title}, at δ in {printed_offsets}")
    for name, curves in results.items():
        paper.plot_mean_with_ci(ax, offsets, curves[key], name, marker=".")
        estimates = (
            paper.format_estimate(curves[key][:, offsets.index(offset)])
            for offset in printed_offsets
        )
        print(f"  {name:<17}{', '.join(estimates)}")
    ax.set(title=title, xlabel="δ")
    ax.set_xscale("symlog", linthresh=0.01, linscale=0.4)
    ax.set_xticks([0, 0.01, 0.1, 1], ["0", "0.01", "0.1", "1"])
    ax.set_xlim(0, 1)


results_by_noise = {
    noise: {name: compute_curves(model, noise) for name, model in models.items()}
    for noise in (0, 1, 2)
}
axes = paper.create_axes("Fig. 11: smoothing by offset, σ = 0", 2)
report_offset_curves(axes[0], results_by_noise[0], "effective_parameters", "Effective parameters")
report_offset_curves(axes[1], results_by_noise[0], "effective_neighbors", "Effective neighbors")
paper.add_legend(axes[0])

# %%
# Trees and forests agree at the training rows and diverge as the queries move, with or without
# noise. Far outside the unit cube, the signal's exponential term dominates the error, so the second
# row divides by the single tree's error.
axes = paper.create_axes("Fig. 12: error by offset", len(results_by_noise), 2)
for (error_ax, ratio_ax), (noise, results) in zip(axes.T, results_by_noise.items(), strict=True):
    tree_error = results["one tree, m = 1"]["error"]
    for curves in results.values():
        # Without noise or offset, every model is exact.
        curves["ratio"] = np.divide(
            curves["error"], tree_error, np.ones_like(tree_error), where=tree_error > 1e-12
        )
    error_ax.set_yscale("symlog", linthresh=0.1)
    report_offset_curves(error_ax, results, "error", f"Test error, σ = {noise}")
    error_ax.set_ylim(bottom=noise**2)
    report_offset_curves(ratio_ax, results, "ratio", f"Relative to one tree, σ = {noise}")
paper.add_legend(axes[0, 0])
plt.show()
