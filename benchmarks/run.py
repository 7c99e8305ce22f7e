"""Run all the benchmark suites, or those named, and print Markdown tables."""

import argparse
import importlib

import scipy.linalg  # noqa: F401  (loads the BLAS that is limited below)
from threadpoolctl import threadpool_limits

SUITES = (
    "forest",
    "methods",
    "large_forests",
    "boosting",
    "losses",
    "explanations",
    "pickles",
    "large_boosters",
    "label_methods",
    "influence",
    "estimators",
    "diagnostics",
    "intervals",
    "dependent_rows",
    "interval_speed",
    "tuning",
    "threads",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=", ".join(SUITES))
    names = parser.parse_args().suites or SUITES
    if unknown := set(names) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    suites = [importlib.import_module(name) for name in names]
    with threadpool_limits(1):
        for suite in suites:
            suite.run_benchmarks()
