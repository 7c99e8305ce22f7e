"""
Fig. 14: effective parameters and variance
==========================================

If a query's weights ``s(x)`` stayed the same when the labels are redrawn, its prediction would have
the variance ``σ² ‖s(x)‖²``. The panels compare that with the true variance, for ordinary trees (A),
trees refitted on shuffled labels (B), and fixed trees (C). On the dashed diagonal, the formula is
exact. Each line connects forests of several sizes, with the largest on the left. All forests have
``m = 1/3`` and no bootstrap.
"""

import matplotlib.pyplot as plt

from sklearn_smoother.diagnostics import variance_decomposition

import _paper as paper

splits = paper.simulate_splits()
stages = paper.select_size([1, 2, 5, 10, 20, paper.N_TREES], [1, paper.N_TREES])
structures = {"adaptive": "A: ordinary", "shuffled": "B: shuffled labels", "fixed": "C: fixed"}


def compute_variances(max_leaf_nodes, structure):
    results = [
        variance_decomposition(
            paper.make_forest(1 / 3, max_leaf_nodes=max_leaf_nodes),
            split.X,
            split.signal,
            split.X_test,
            noise=split.noise,
            structure=structure,
            n_repeats=paper.select_size(20, 4),
            n_seeds=1,
            stages=stages,
            random_state=seed,
            n_jobs=paper.N_JOBS,
        )
        for seed, split in enumerate(splits)
    ]
    return {
        subset: paper.stack_replications(
            [
                paper.get_estimate_values(result, "smoother_variance", "variance")
                for result in subset_results
            ]
        )
        for subset, subset_results in [
            ("train", [result.in_sample for result in results]),
            ("test", results),
        ]
    }


axes = paper.create_axes(
    "Fig. 14: true variance against the formula", 3, 2, sharex=True, sharey=True
)
for column, (structure, title) in zip(axes.T, structures.items(), strict=True):
    print(f"Fig. 14{title} (true variance / formula, first tree -> whole ensemble)")
    for max_leaf_nodes in paper.select_size([10, 50, 200, None], [10, None]):
        name = paper.format_leaf_limit(max_leaf_nodes)
        for ax, (subset, variances) in zip(
            column, compute_variances(max_leaf_nodes, structure).items(), strict=True
        ):
            formula_variance, true_variance = variances["smoother_variance"], variances["variance"]
            paper.plot_mean_with_ci(
                ax, formula_variance.mean(axis=0), true_variance, name, marker="o", markersize=4
            )
            ax.set(title=f"{title}, {subset} rows", xscale="log", yscale="log")
            endpoints = (
                f"{paper.format_estimate(true_variance[:, stage_index])} / "
                f"{paper.format_estimate(formula_variance[:, stage_index])}"
                for stage_index in (0, -1)
            )
            print(f"  {name:<12}{subset:<7}{' -> '.join(endpoints)}")
    column[-1].set_xlabel("σ² ‖s(x)‖²")
for ax in axes.flat:
    ax.axline((0.1, 0.1), (1, 1), color="gray", linestyle="--", linewidth=1, zorder=0)
for ax in axes[:, 0]:
    ax.set_ylabel("True variance")
paper.add_legend(axes[0, 0])
plt.show()
