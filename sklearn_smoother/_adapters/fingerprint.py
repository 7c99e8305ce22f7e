"""Detect modifications to a fitted model, including its nested estimators and arrays."""

from collections.abc import Buffer
from operator import is_
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.tree import BaseDecisionTree

from .._native.checksum import compute_checksum
from .base import TrainingDataMixin, get_package_name
from .traversal import get_container_items

_SCALAR_TYPES = frozenset({type(None), bool, int, float, str, np.int64, np.float64})


def _serialize_booster_state(booster: Any) -> list[Buffer]:
    """Serialize the native state of `booster`, which can change while its attributes do not."""
    package_name = get_package_name(type(booster))
    if package_name == "xgboost" and hasattr(booster, "save_raw"):
        return [booster.save_raw(), booster.save_config().encode()]
    if package_name == "lightgbm" and hasattr(booster, "model_to_string"):
        return [booster.model_to_string(num_iteration=-1).encode()]
    if package_name == "catboost" and hasattr(booster, "is_fitted") and booster.is_fitted():
        metadata = booster.get_scale_and_bias(), booster.get_metadata().get("model_guid")
        return [booster.get_leaf_values(), repr(metadata).encode()]
    return []


class Fingerprint:
    """Compares a model's objects by identity, and its arrays and boosters also by checksum."""

    def __init__(self, model: object) -> None:
        # Hold references, so that a new object cannot reuse the address of a replaced one.
        self._objects: list[object] = []
        self._lengths: list[int] = []
        self._buffers: list[Buffer] = []
        self._visited_ids = {id(model)}
        self._add_attributes(model)
        self._checksum = compute_checksum(self._buffers)
        del self._buffers, self._visited_ids

    def matches(self, other: "Fingerprint") -> bool:
        if (self._checksum, self._lengths) != (other._checksum, other._lengths):
            return False
        return all(map(is_, self._objects, other._objects, strict=True))

    def _add_attributes(self, model: object) -> None:
        # A metadata request does not affect a fitted model. The request also references its
        # estimator, so a cached fingerprint would prevent garbage collection of that estimator.
        state = {name: value for name, value in vars(model).items() if name != "_metadata_request"}
        if isinstance(model, TrainingDataMixin):
            # This package's estimators never modify private attributes in place, so comparing
            # them by identity is sufficient.
            self._visited_ids.update(
                id(value) for name, value in state.items() if name.startswith("_")
            )
        self._add_objects(list(state.values()))

    def _add_objects(self, objects: list[object]) -> None:
        self._objects += objects
        self._lengths.append(len(objects))
        for value in objects:
            if isinstance(value, BaseDecisionTree):
                # The seed determines the tree's bootstrap sample.
                self._objects.append(value.random_state)
                self._add_tree(getattr(value, "tree_", None))
            elif type(value) not in _SCALAR_TYPES and id(value) not in self._visited_ids:
                self._visited_ids.add(id(value))
                self._add_contents(value)

    def _add_tree(self, tree: Any) -> None:
        self._objects.append(tree)
        self._lengths.append(0 if tree is None else tree.node_count)
        # With `node_count > capacity`, the checksum would read the arrays out of bounds.
        if tree is not None and 0 < tree.node_count <= tree.capacity:
            state = tree.__getstate__()
            self._buffers += state["nodes"], state["values"]

    def _add_contents(self, value: object) -> None:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._buffers.append(np.asarray(value).ravel("K").view(np.uint8))
        elif isinstance(value, np.ndarray):
            self._add_objects(list(np.asarray(value).flat) if value.dtype == object else [])
        elif isinstance(value, list | tuple | dict):
            self._add_objects(get_container_items(value))
        elif buffers := _serialize_booster_state(value):
            self._buffers += buffers
            self._add_attributes(value)
        # HistGradientBoosting holds its nodes in TreePredictor objects.
        elif isinstance(value, BaseEstimator) or type(value).__name__ == "TreePredictor":
            self._add_attributes(value)
