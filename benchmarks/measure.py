"""Helpers that measure time and peak memory, and print Markdown tables."""

import gc
import os
import time
import tracemalloc

import numpy as np
from scipy import sparse


def time_calls(*calls, budget_seconds=2.0):
    """Return each call's minimum time over 3 to 200 interleaved rounds.

    After round 3, no round starts once `budget_seconds` have elapsed.
    """
    min_times, start_time, round_count = [np.inf] * len(calls), time.perf_counter(), 0
    while round_count < 3 or (
        time.perf_counter() - start_time < budget_seconds and round_count < 200
    ):
        for call_index, call in enumerate(calls):
            call_start = time.perf_counter()
            call()
            min_times[call_index] = min(min_times[call_index], time.perf_counter() - call_start)
        round_count += 1
    return min_times


def time_single_call(call):
    """Time one execution of `call`, for calls that are too slow to repeat or that are cached."""
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def get_user_time(call):
    """Return the user CPU time of `call`, which excludes the kernel's page fault handling."""
    start_time = os.times().user
    call()
    return os.times().user - start_time


def trace_peak_bytes(call):
    gc.collect()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def count_csr_bytes(matrix):
    return matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes


def check_agreement(actual, expected, tolerance=1e-9):
    max_difference = (
        abs(actual - expected).max()
        if sparse.issparse(actual)
        else np.nanmax(np.abs(actual - expected))
    )
    if not max_difference <= tolerance:
        raise AssertionError(
            f"Cannot compare times: results differ by {max_difference}, "
            f"which exceeds tolerance={tolerance}."
        )


def compare_calls(call, baseline_call, tolerance=1e-9, budget_seconds=2.0):
    """Check that the results of two calls agree within `tolerance`, then time both calls."""
    check_agreement(call(), baseline_call(), tolerance)
    return time_calls(call, baseline_call, budget_seconds=budget_seconds)


def format_duration(seconds):
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def format_ratio(value):
    if value < 1:
        return f"{value:.2g}x"
    return f"{value:.1f}x" if value < 100 else f"{value:,.0f}x"


def format_megabytes(n_bytes):
    return f"{n_bytes / 1e6:,.1f} MB"


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def start_table(title, *columns):
    print(f"\n### {title}\n")
    add_row(*columns)
    add_row(*["---"] * len(columns))


def add_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def add_comparison(job, alternative, seconds, baseline_seconds):
    add_row(
        job,
        format_duration(seconds),
        alternative,
        format_duration(baseline_seconds),
        format_ratio(baseline_seconds / seconds),
    )


def start_comparisons(title):
    start_table(title, "Job", "This package", "Alternative", "Its time", "Speedup")
