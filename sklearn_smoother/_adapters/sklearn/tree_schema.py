"""The supported schema of scikit-learn's fitted trees. Unknown fields and steps are rejected."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder
from sklearn.utils import check_array

from ..versions import raise_unknown_structure

_NUMERIC_FIELDS: dict[str, DTypeLike] = {
    "left_child": np.intp,
    "right_child": np.intp,
    "feature": np.intp,
    "threshold": np.float64,
    "impurity": np.float64,
    "n_node_samples": np.intp,
    "weighted_n_node_samples": np.float64,
    "missing_go_to_left": np.uint8,
}
# Node fields added in scikit-learn 1.10.
_CATEGORICAL_FIELDS: dict[str, DTypeLike] = {
    "left_cat_bitset": (np.uint32, 8),
    "split_kind": np.int8,
}
_STATE_KEYS = frozenset({"max_depth", "node_count", "nodes", "values"})
_KNOWN_TRANSFORMER_ATTRIBUTES = ("_preprocessor", "_categorical_encoder")
_PREPROCESSOR_STEPS = [("categorical", OrdinalEncoder), ("numerical", FunctionTransformer)]


@cache
def _describe_unknown_fields(dtype: np.dtype[np.void]) -> str | None:
    actual = {name: dtype[name] for name in dtype.names or ()}
    expected = _NUMERIC_FIELDS | (_CATEGORICAL_FIELDS if "split_kind" in actual else {})
    for name in sorted(actual.keys() | expected.keys()):
        if name not in actual:
            return f"nodes without the field {name!r}"
        if name not in expected or actual[name] != np.dtype(expected[name]):
            return f"the node field {name!r} of type {actual[name]}"
    return None


def describe_unknown_state(state: Mapping[str, Any]) -> str | None:
    """Describe an unknown key or node field in a tree's `__getstate__()` result, or return None."""
    if unknown_keys := state.keys() - _STATE_KEYS:
        return f"the tree state key {min(unknown_keys)!r}"
    return _describe_unknown_fields(state["nodes"].dtype)


def _is_ordinal_encoding(preprocessor: Any) -> bool:
    if type(preprocessor) is not ColumnTransformer:
        return False
    steps = {name: step for name, step, _ in preprocessor.transformers_ if step != "drop"}
    if [(name, type(step)) for name, step in steps.items()] != _PREPROCESSOR_STEPS:
        return False
    encoder, numeric_step = steps.values()
    return (
        numeric_step.func is check_array
        and encoder.handle_unknown == "use_encoded_value"
        and encoder.min_frequency is encoder.max_categories is None
        and bool(np.isnan(encoder.unknown_value) and np.isnan(encoder.encoded_missing_value))
    )


def describe_unknown_preprocessing(model: Any) -> str | None:
    for name, value in vars(model).items():
        # scikit-learn stores preprocessing steps in private attributes. Ignore public attributes,
        # which users may have added.
        is_unknown = name.startswith("_") and name not in _KNOWN_TRANSFORMER_ATTRIBUTES
        if is_unknown and hasattr(type(value), "transform") and hasattr(type(value), "fit"):
            return f"the fitted preprocessing step {name}, of type {type(value).__name__}"
    preprocessor = get_preprocessor(model)
    if preprocessor is not None and not _is_ordinal_encoding(preprocessor):
        return "a _preprocessor other than the ordinal encoding of categorical_features"
    return None


def get_preprocessor(model: object) -> Any:
    """Return the ColumnTransformer that encodes `categorical_features`, or None."""
    return getattr(model, "_preprocessor", None)


def check_known_preprocessing(model: Any, trees: Sequence[Any]) -> None:
    """Check that `model` and `trees` use only supported preprocessing.

    A forest has one encoder for all trees, while each tree of a bagging model has a separate one.
    """
    encoding_trees = [tree for tree in trees if get_preprocessor(tree) is not None]
    for estimator in (model, trees[0], *encoding_trees):
        if description := describe_unknown_preprocessing(estimator):
            raise_unknown_structure(model, description)
    can_trees_encode = model is trees[0] or hasattr(model, "estimators_features_")
    if len(encoding_trees) not in (0, len(trees) * can_trees_encode):
        description = f"a categorical encoder in {len(encoding_trees)} of its {len(trees)} trees"
        raise_unknown_structure(model, description)
