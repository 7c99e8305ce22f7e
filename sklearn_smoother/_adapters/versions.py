"""The supported and tested versions of scikit-learn, XGBoost, LightGBM and CatBoost."""

import re
from collections.abc import Iterable
from importlib import import_module
from typing import NamedTuple, NoReturn

from .base import get_package_name, import_library_adapter, raise_unsupported


class LibrarySupport(NamedTuple):
    name: str
    min_supported_version: str
    # In major.minor format. All patch versions count as tested.
    max_tested_version: str


SUPPORTED_LIBRARIES = {
    "sklearn": LibrarySupport("scikit-learn", "1.7.2", "1.10"),
    "xgboost": LibrarySupport("XGBoost", "2.0", "3.5"),
    "lightgbm": LibrarySupport("LightGBM", "4.0", "4.7"),
    # 1.2.9 is the first version with a build for Python 3.14.
    "catboost": LibrarySupport("CatBoost", "1.2.9", "1.2"),
}


def parse_version(version: str) -> tuple[int, ...]:
    """Return the leading numeric components: (3, 5, 0) for "3.5.0-dev"."""
    match = re.search(r"\d+(\.\d+)*", version)
    return tuple(map(int, match[0].split("."))) if match else ()


def _find_library(model: object) -> tuple[LibrarySupport, str]:
    """Return the library that implements the model, and its installed version."""
    packages = (get_package_name(base) for base in type(model).__mro__)
    package = next(
        (name for name in packages if name in SUPPORTED_LIBRARIES.keys() - {"sklearn"}), "sklearn"
    )
    return SUPPORTED_LIBRARIES[package], import_module(package).__version__


def check_minimum_version(model: object) -> None:
    library, installed_version = _find_library(model)
    if parse_version(installed_version) < parse_version(library.min_supported_version):
        raise_unsupported(
            model,
            f"{library.name} {installed_version} is installed, but the minimum supported version "
            f"is {library.min_supported_version}",
            f"Upgrade {library.name}.",
        )


def describe_untested_version(model: object) -> str | None:
    """Describe the installed or recorded library version if it is newer than any tested one."""
    library, installed_version = _find_library(model)
    versions = {"is installed": installed_version}
    if get_version := getattr(import_library_adapter(model), "read_recorded_version", None):
        versions["wrote this model"] = get_version(model)
    for version_source, version in versions.items():
        if parse_version(version)[:2] > parse_version(library.max_tested_version):
            return (
                f"{library.name} {version} {version_source}, but sklearn_smoother is only tested "
                f"up to {library.name} {library.max_tested_version}. If the training data is "
                f"correct, upgrade sklearn_smoother or refit with {library.name} "
                f"{library.max_tested_version}."
            )
    return None


def raise_unknown_structure(model: object, description: str) -> NoReturn:
    library, installed_version = _find_library(model)
    raise_unsupported(
        model,
        f"with {library.name} {installed_version}, the model has {description}, which this "
        "version of sklearn_smoother does not recognize",
        "Upgrade sklearn_smoother, or refit if the model was modified after fit.",
    )


def check_known_values[Value: (str, int)](
    model: object,
    value_description: str,
    actual_values: Iterable[Value],
    known_values: Iterable[Value],
) -> None:
    """Reject `actual_values` outside `known_values`, which could change how trees are traversed."""
    if unknown_values := set(actual_values).difference(known_values):
        raise_unknown_structure(model, f"the {value_description} {min(unknown_values)!r}")
