"""CatBoost, or None where its environment marker in pyproject.toml excludes this interpreter.

Everywhere else, a missing CatBoost raises ImportError, so that its tests cannot skip unnoticed.
"""

import tomllib
from importlib import import_module
from pathlib import Path

import pytest
from packaging.requirements import Requirement

_PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
_REQUIREMENTS = map(Requirement, _PROJECT["dependency-groups"]["boosters"])
_MARKER = next(item.marker for item in _REQUIREMENTS if item.name == "catboost")

catboost = import_module("catboost") if _MARKER.evaluate() else None
SKIP_REASON = f"CatBoost requires {_MARKER}"
requires_catboost = pytest.mark.skipif(catboost is None, reason=SKIP_REASON)
