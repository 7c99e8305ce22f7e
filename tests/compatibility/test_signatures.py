"""Tests that `inspect.signature` succeeds on every public callable.

It evaluates deferred annotations, and scikit-learn calls it on estimator methods.
"""

import inspect

import pytest

import sklearn_smoother as sm
from sklearn_smoother import datasets, diagnostics, ensemble, model_selection, plot


def collect_public_callables():
    modules = (sm, datasets, diagnostics, ensemble, model_selection, plot)
    exported_objects = {
        name: getattr(module, name) for module in modules for name in module.__all__
    }
    exported_objects["scorer"] = sm.make_effective_parameter_scorer()
    callables = {name: item for name, item in exported_objects.items() if callable(item)}
    for name, item in list(callables.items()):
        if inspect.isfunction(item):
            continue
        owner = item if inspect.isclass(item) else type(item)
        if issubclass(owner, Exception):
            # These inherit a built-in constructor, which has no signature.
            del callables[name]
            continue
        for attribute, member in inspect.getmembers(owner):
            function = member.fget if isinstance(member, property) else member
            is_public = not attribute.startswith("_") or attribute.endswith("__")
            if is_public and (inspect.isfunction(function) or inspect.ismethod(function)):
                callables[f"{name}.{attribute}"] = function
    return callables


CALLABLES = collect_public_callables()


def test_collection_includes_inherited_and_class_methods():
    assert {"Smoother.calibrate", "InfluenceDisplay.plot", "scorer.__call__"} <= CALLABLES.keys()
    assert any(map(inspect.ismethod, CALLABLES.values()))


@pytest.mark.parametrize("name", CALLABLES)
def test_signature_is_available(name):
    assert isinstance(inspect.signature(CALLABLES[name]), inspect.Signature)
