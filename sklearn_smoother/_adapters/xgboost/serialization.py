"""Copy a Booster, and read its trees as arrays, with little memory.

Serializing takes 3 to 10 times the size of the result, and XGBoost retains that result until the
Booster is freed. A Booster is therefore copied by slicing, and read one slice at a time.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import xgboost

from ..._native import category_tables
from ..._native.layout import Array
from ..._utils.parallel import split_range
from ..versions import parse_version
from .ubjson import decode_ubjson

# In these versions, a slice of a Booster loses the names of its categories.
_SLICE_DROPS_CATEGORIES = (3, 1) <= parse_version(xgboost.__version__) < (3, 4, 1)
# Every slice repeats the configuration and the category names, which limits the useful number.
_MAX_SLICES = 16
_MIN_SLICE_ROUNDS = 32
_NODE_FIELD_DTYPES = {
    **dict.fromkeys(("left_children", "right_children", "split_indices"), np.int32),
    **dict.fromkeys(("split_conditions", "sum_hessian", "loss_changes"), np.float32),
    **dict.fromkeys(("split_type", "default_left"), np.uint8),
}
# The results of `pack_category_lists`, in order.
_BITSET_FIELD_DTYPES = {
    "category_words": np.uint32,
    "category_word_offsets": np.int64,
    "category_word_counts": np.int64,
}


def _try_slice_booster(booster: Any, rounds: slice) -> Any:
    """Return `booster[rounds]`, or None if XGBoost cannot slice `booster` without loss."""
    if _SLICE_DROPS_CATEGORIES:
        return None
    try:
        return booster[rounds]
    except xgboost.core.XGBoostError, IndexError:
        # The model is linear, has no rounds, or has been updated only in part.
        return None


def copy_booster(booster: Any) -> Any:
    # In older versions, a slice without an explicit stop loses the tree weights of dart.
    if (booster_copy := _try_slice_booster(booster, slice(booster.num_boosted_rounds()))) is None:
        booster_copy = deepcopy(booster)
    # Both copies omit the subclass, which can override `predict`. A slice also omits
    # best_iteration, best_score and the Python attributes.
    booster_copy.__class__ = type(booster)
    booster_copy.set_attr(**booster.attributes())
    vars(booster_copy).update(vars(booster), handle=booster_copy.handle)
    return booster_copy


def _iter_model_files(booster: Any, n_rounds: int) -> Iterator[bytearray]:
    """Yield consecutive models that include the first `n_rounds` rounds of `booster`."""
    slice_rounds = max(-(-n_rounds // _MAX_SLICES), _MIN_SLICE_ROUNDS)
    if _try_slice_booster(booster, slice(1)) is None:
        yield booster.save_raw("ubj")
    else:
        for rounds in split_range(n_rounds, slice_rounds):
            yield booster[rounds].save_raw("ubj")


def serialize_first_round(booster: Any) -> bytearray:
    """Return a model file with the parameters of `booster`, and as few trees as possible."""
    return next(_iter_model_files(booster, 1))


def _concatenate_arrays(arrays: list[Any], dtype: type) -> Array:
    return np.concatenate(arrays or [[]], dtype=dtype, casting="unsafe")


def _convert_trees(trees: list[dict[str, Any]]) -> dict[str, Array]:
    """Return the concatenated fields of `trees`, with the lists of categories as bitsets."""
    arrays = {
        name: _concatenate_arrays([tree.get(name, []) for tree in trees], dtype)
        for name, dtype in (_NODE_FIELD_DTYPES | {"categories_nodes": np.int32}).items()
    }
    for name in ("left_children", "base_weights", "categories_nodes"):
        arrays[f"{name}_counts"] = np.array([len(tree.get(name, [])) for tree in trees], np.int64)
    bitsets = [
        category_tables.pack_category_lists(
            np.asarray(tree["categories"], dtype=np.int32),
            np.asarray(tree["categories_segments"], dtype=np.int64),
            np.asarray(tree["categories_sizes"], dtype=np.int64),
        )
        for tree in trees
        if len(tree.get("categories_nodes", []))
    ]
    for field_index, (name, dtype) in enumerate(_BITSET_FIELD_DTYPES.items()):
        arrays[name] = _concatenate_arrays([fields[field_index] for fields in bitsets], dtype)
    return arrays


class ModelFile:
    """The contents of the model file of a Booster, for the rounds that `model.predict` uses."""

    def __init__(self, model: object, booster: Any) -> None:
        n_rounds = booster.num_boosted_rounds()
        if model is not booster and booster.attr("best_iteration") is not None:
            n_rounds = min(n_rounds, booster.best_iteration + 1)
        self.tree_field_names: set[str] = set()
        self.dart_weights: set[float] = set()
        slice_arrays = [
            self._read_slice(model_bytes, n_rounds)
            for model_bytes in _iter_model_files(booster, n_rounds)
        ]
        # The results of `_convert_trees`, `tree_info` and `round_sizes`.
        self.arrays = {
            name: np.concatenate([arrays.pop(name) for arrays in slice_arrays])
            for name in list(slice_arrays[0])
        }

    def _read_slice(self, model_bytes: bytearray, max_rounds: int) -> dict[str, Array]:
        learner = decode_ubjson(model_bytes)["learner"]
        booster_record = learner["gradient_booster"]
        # The record of dart nests that of gbtree, and a linear model has no trees.
        ensemble = booster_record.get("gbtree", booster_record)["model"]
        round_starts = np.array(ensemble.get("iteration_indptr", [0])[: max_rounds + 1], np.int64)
        trees = ensemble.get("trees", [])[: round_starts[-1]]
        # Both are the same in every slice. A view would keep `model_bytes` in memory.
        self.model_params: dict[str, str] = learner["learner_model_param"]
        column_records = ensemble.get("cats", {}).get("enc", [])
        self.category_records: list[dict[str, Any]] = deepcopy(column_records)
        self.tree_field_names.update(*trees)
        for record in (booster_record, ensemble):
            self.dart_weights.update(record.get("weight_drop", [])[: len(trees)])
        return _convert_trees(trees) | {
            "tree_info": np.array(ensemble.get("tree_info", [])[: len(trees)], dtype=np.int64),
            "round_sizes": np.diff(round_starts),
        }
