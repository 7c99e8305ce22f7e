"""pytest configuration for the tests and for the package's doctests."""

import platform
from importlib import import_module

from optional_catboost import catboost

# Collecting doctests imports each module, and these import CatBoost.
collect_ignore = [] if catboost else ["sklearn_smoother/_adapters/catboost"]


def pytest_terminal_summary(terminalreporter):
    """Print the imported versions, which PYTHONPATH can make differ from the installed ones."""
    module_names = [
        "sklearn",
        "numpy",
        "scipy",
        "xgboost",
        "lightgbm",
        *["catboost"] * bool(catboost),
    ]
    versions = ", ".join(f"{name} {import_module(name).__version__}" for name in module_names)
    terminalreporter.write_line(f"Python {platform.python_version()}, {versions}")
