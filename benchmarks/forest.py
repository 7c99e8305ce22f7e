"""Benchmark the forest matrix end to end from a fitted model, including verification."""

from forestgeom import Proximity

from sklearn_smoother import Smoother, get_smoother_matrix

import measure
from baselines import SciPyForest
from workloads import CATEGORICAL_WORKLOADS, WORKLOADS


def time_workload(workload):
    model, X, y, queries = workload.load()
    calls = [
        lambda: get_smoother_matrix(model, queries, X_train=X, y_train=y),
        lambda: SciPyForest(model, X).compute_matrix(queries),
    ]
    if workload.shape.startswith(("fully grown", "leaves")):
        calls.append(lambda: Proximity(model, weight_scheme="gap").fit(X, y).transform(queries))
    S = calls[0]()
    # forestgeom computes in float32.
    for call, tolerance in zip(calls[1:], (1e-13, 1e-5), strict=False):
        measure.check_agreement(S, call(), tolerance)
    result_bytes = measure.count_csr_bytes(S)
    del S
    smoother_time, scipy_time, *forestgeom_times = measure.time_calls(*calls, budget_seconds=6)
    smoother = Smoother(model, X, y)
    peak_bytes = measure.trace_peak_bytes(lambda: smoother.matrix(queries))
    measure.add_row(
        workload,
        measure.format_duration(smoother_time),
        measure.format_duration(scipy_time),
        measure.format_ratio(scipy_time / smoother_time),
        measure.format_ratio(forestgeom_times[0] / smoother_time) if forestgeom_times else "",
        measure.format_megabytes(result_bytes),
        f"{peak_bytes / result_bytes:.2f}",
    )
    return scipy_time / smoother_time


def time_workloads(title, workloads):
    measure.start_table(
        title,
        *(
            "Forest, training x query rows",
            "This package",
            "SciPy",
            "Over SciPy",
            "Over forestgeom",
        ),
        *("Result", "Peak / result"),
    )
    speedups = [time_workload(workload) for workload in workloads]
    mean_speedup, min_speedup = measure.compute_geometric_mean(speedups), min(speedups)
    print(
        f"\nOver SciPy: geometric mean {measure.format_ratio(mean_speedup)}, "
        f"least {measure.format_ratio(min_speedup)}."
    )


def run_benchmarks():
    time_workloads("Forest matrix", WORKLOADS)
    time_workloads("Forest matrix with categorical splits", CATEGORICAL_WORKLOADS)
