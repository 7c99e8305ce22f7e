"""Benchmark the other Smoother methods on a forest against SciPy, excluding construction time."""

import warnings

import numpy as np
from sklearn.base import is_classifier

from sklearn_smoother import Smoother

import measure
from baselines import SciPyForest
from workloads import WORKLOADS

METHODS = [
    "norms",
    "staged",
    "top_k",
    "explain",
    "quantiles",
    "operator",
    "leverage",
    "proximity",
    "labels",
]


def iter_call_pairs(workload):
    model, X, y, queries = workload.load()
    queries = queries[: 200_000 // workload.n_trees]
    query_subset = queries[: max(10, queries.shape[0] // 10)]
    smoother, baseline = Smoother(model, X, y), SciPyForest(model, X)
    V, leaf_membership = (
        np.random.default_rng(0).random((len(y), 4)),
        baseline.build_leaf_membership(),
    )

    def explain_queries():
        explanation = smoother.explain(queries, class_label=1 if is_classifier(model) else None)
        return np.column_stack([explanation.weights, explanation.prediction])

    yield lambda: smoother.squared_norms(queries), lambda: baseline.compute_squared_norms(queries)
    yield (
        lambda: smoother.staged_effective_parameters(query_subset) / len(y),
        lambda: baseline.compute_staged_effective_parameters(query_subset) / len(y),
    )
    yield (
        lambda: smoother.top_k(queries)[1],
        lambda: baseline.compute_top_weights(baseline.compute_unsorted_matrix(queries), 10),
    )
    yield explain_queries, lambda: baseline.explain_queries(queries, y, 10)
    is_regressor = not is_classifier(model)
    yield is_regressor and (
        lambda: smoother.quantiles(queries, 0.500123),
        lambda: baseline.compute_medians(queries, y),
    )
    yield (
        lambda: smoother.operator(queries) @ V,
        lambda: baseline.compute_indicators(queries) @ (baseline.A @ V),
    )
    yield smoother.leverage, lambda: baseline.A.sum(axis=0)
    yield (
        lambda: smoother.proximity(queries),
        lambda: baseline.compute_proximity(queries, leaf_membership),
    )
    yield is_regressor and (
        smoother.label_outlier_scores,
        lambda: baseline.compute_label_outlier_scores(y),
    )


def run_benchmarks():
    warnings.filterwarnings("ignore", ".*drawn by every tree")
    measure.start_table("Other methods: speedup over SciPy (peak MB)", "Forest", *METHODS)
    speedups = {method: [] for method in METHODS}
    for workload in WORKLOADS:
        cells = []
        for method, call_pair in zip(METHODS, iter_call_pairs(workload), strict=True):
            if not call_pair:
                cells.append("")
                continue
            smoother_time, baseline_time = measure.compare_calls(
                *call_pair, tolerance=1e-6, budget_seconds=0.2
            )
            speedups[method].append(baseline_time / smoother_time)
            cells.append(
                f"{measure.format_ratio(baseline_time / smoother_time)} "
                f"({measure.trace_peak_bytes(call_pair[0]) / 1e6:.0f})"
            )
        measure.add_row(workload, *cells)
    means = (
        measure.format_ratio(measure.compute_geometric_mean(method_speedups))
        for method_speedups in speedups.values()
    )
    measure.add_row("geometric mean", *means)
