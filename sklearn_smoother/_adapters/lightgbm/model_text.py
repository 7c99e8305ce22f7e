"""Parse the parameters and trees in the text format of a LightGBM model."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..._core.predictors.base import compute_leaf_starts, compute_offsets
from ..._core.predictors.booster import BoosterLeafPredictor, BoosterSplits
from ..._core.predictors.categories import CategoricalSplits
from ..._native.layout import Array, Float64Array
from ..base import raise_unsupported
from ..versions import check_known_values

# The bits of a split's decision_type.
_CATEGORICAL_BIT, _DEFAULT_LEFT_BIT, _ZERO_IS_MISSING_BIT, _NAN_IS_MISSING_BIT = 1, 2, 4, 8
_TREE_FIELDS = (
    *("num_leaves", "num_cat", "split_feature", "split_gain", "threshold", "decision_type"),
    *("left_child", "right_child", "leaf_value", "leaf_weight", "leaf_count", "internal_value"),
    *("internal_weight", "internal_count", "cat_boundaries", "cat_threshold", "is_linear"),
    *("leaf_const", "num_features", "leaf_features", "leaf_coeff", "shrinkage"),
)
# Parameters in every model text from LightGBM 3.0. Version 2.3 has only the first two.
_VERSION_3_PARAMETERS = ("pos_bagging_fraction", "neg_bagging_fraction", "force_col_wise")
# LightGBM's predict treats feature values up to this magnitude as zero.
_ZERO_THRESHOLD = float(np.float32(1e-35))
# Relative rounding error of a parameter in the model text, which has six significant digits.
TEXT_ROUNDING_ERROR = 5e-6
_PARAMETER_ALIASES = {
    "learning_rate": ("shrinkage_rate", "eta"),
    "lambda_l1": ("reg_alpha", "l1_regularization"),
    "lambda_l2": ("reg_lambda", "lambda", "l2_regularization"),
    "max_delta_step": ("max_tree_output", "max_leaf_output"),
    "bagging_fraction": ("sub_row", "subsample", "bagging"),
}


def _format_param_value(value: float | str) -> str:
    return f"{float(value):g}"


def _parse_numbers(field_strings: Iterable[str], dtype: type) -> Array:
    # Without `strip`, NumPy would parse a string of spaces as one number.
    return np.fromstring(" ".join(field_strings).strip(), dtype=dtype, sep=" ")


class ModelText:
    """The header, trees and parameters of a model, up to its best iteration if it has one."""

    def __init__(self, booster: Any) -> None:
        body, _, footer = booster.model_to_string().partition("\nend of trees\n")
        header, *trees = body.split("\nTree=")
        self.header, *self._trees = (
            dict(line.partition("=")[::2] for line in section.split("\n"))
            for section in (header, *trees)
        )
        self.params: dict[str, str] = dict(re.findall(r"^\[(\w+): (.*)\]$", footer, re.MULTILINE))
        if booster.params.get("data_sample_strategy") == "goss":
            # LightGBM 4.0 omits data_sample_strategy from the model text.
            self.params.setdefault("data_sample_strategy", "goss")
        if not trees:
            # A model without trees predicts zero, and loses its parameters when it is copied.
            self.params = defaultdict(lambda: "0")
        self._booster_params = booster.params
        self.is_forest = "average_output" in self.header
        self.leaf_counts = self.parse_field("num_leaves", np.int64)
        self.leaf_starts = compute_leaf_starts(self.leaf_counts)
        self.is_split = self.leaf_counts > 1
        self.decision_types = self.parse_field("decision_type", np.int64)
        self.split_features = self.parse_field("split_feature", np.int64)

    def check_training_version(self, model: object) -> None:
        """Raise if `model` was trained with LightGBM before 3.0, whose row sampling differs."""
        # Loading fills a missing leaf_weight with zeros, and does not add missing parameters.
        split_trees = (tree for tree in self._trees if tree["num_leaves"] != "1")
        if (first_split_tree := next(split_trees, None)) and not first_split_tree.get(
            "leaf_weight", ""
        ).strip("0 "):
            missing_fields = ["leaf_weight"]
        else:
            missing_fields = [name for name in _VERSION_3_PARAMETERS if name not in self.params]
        if missing_fields and (self.params or "leaf_weight" in missing_fields):
            raise_unsupported(
                model,
                f"its model file has no {missing_fields[0]}, so it was trained with a LightGBM "
                "version before 3.0",
                "Refit with LightGBM 4.0 or later. Saving the model again is not sufficient.",
            )

    def check_known_structure(self, model: object) -> None:
        # isidentifier excludes the lines that are not fields: the tree index and blank lines.
        field_names = filter(str.isidentifier, set().union(*self._trees))
        check_known_values(model, "tree field", field_names, _TREE_FIELDS)
        known_types = range(_NAN_IS_MISSING_BIT + _ZERO_IS_MISSING_BIT)
        check_known_values(
            model, "decision_type", np.unique(self.decision_types).tolist(), known_types
        )

    def parse_field(self, name: str, dtype: type = np.float64) -> Array:
        return _parse_numbers((tree.get(name, "") for tree in self._trees), dtype)

    def parse_leaf_statistic(self, name: str) -> Float64Array:
        """Return the per-leaf field `name`, with NaN for unsplit trees, which do not record it."""
        field_strings = (tree[name] if tree["num_leaves"] != "1" else "nan" for tree in self._trees)
        return _parse_numbers(field_strings, np.float64)

    def compute_child_indices(self) -> Array:
        """Return the two children of each split, as an ensemble-wide index or `~leaf_index`."""
        local_children = np.column_stack(
            [self.parse_field(f"{side}_child", np.int64) for side in ("left", "right")]
        )
        split_counts = self.leaf_counts - 1
        split_offsets, leaf_offsets = (
            np.repeat(starts[:-1], split_counts)[:, None]
            for starts in (compute_offsets(split_counts), self.leaf_starts)
        )
        children: Array = np.where(
            local_children >= 0, local_children + split_offsets, local_children - leaf_offsets
        )
        return children

    def is_enabled(self, name: str) -> bool:
        return float(self.params.get(name, 0)) > 0

    def get_float_param(self, name: str) -> float:
        """Return parameter `name` at full precision from `Booster.params`, else from the text."""
        text_value = self.params[name]
        passed_values = (
            self._booster_params.get(alias) for alias in (name, *_PARAMETER_ALIASES.get(name, ()))
        )
        exact_values = (
            float(value)
            for value in passed_values
            if value and _format_param_value(value) == text_value
        )
        return next(exact_values, float(text_value))

    def _parse_categorical_splits(self, thresholds: Float64Array) -> CategoricalSplits | None:
        if not len(split_indices := np.flatnonzero(self.decision_types & _CATEGORICAL_BIT)):
            return None
        # A categorical split's threshold is an index into its tree's cat_boundaries, which has
        # num_cat + 1 offsets into the tree's cat_threshold, or is absent if num_cat is 0.
        bitset_counts = self.parse_field("num_cat", np.int64)
        boundary_starts = compute_offsets(bitset_counts + (bitset_counts > 0))
        boundaries = self.parse_field("cat_boundaries", np.int64)
        tree_word_starts = compute_offsets(
            boundaries[boundary_starts[1:] - 1] * (bitset_counts > 0)
        )
        tree_indices = np.repeat(np.arange(len(self._trees)), self.leaf_counts - 1)[split_indices]
        boundary_indices = boundary_starts[tree_indices] + thresholds[split_indices].astype(
            np.int64
        )
        return CategoricalSplits(
            split_indices,
            self.parse_field("cat_threshold", np.uint32),
            tree_word_starts[tree_indices] + boundaries[boundary_indices],
            np.diff(boundaries)[boundary_indices],
            np.zeros_like(split_indices),
            members_go_left=True,
            # LightGBM truncates a value before it tests the sign.
            min_value=np.nextafter(-1, 0),
        )

    def build_leaf_predictor(self) -> BoosterLeafPredictor:
        thresholds = self.parse_field("threshold")
        zero_goes_left = thresholds >= 0
        # Move thresholds out of [-_ZERO_THRESHOLD, _ZERO_THRESHOLD], so that all values in that
        # interval go to the same child as zero.
        zero_band_bounds = np.where(
            zero_goes_left, _ZERO_THRESHOLD, np.nextafter(-_ZERO_THRESHOLD, -1)
        )
        missing_go_to_left = np.where(
            self.decision_types & (_NAN_IS_MISSING_BIT | _ZERO_IS_MISSING_BIT),
            self.decision_types & _DEFAULT_LEFT_BIT > 0,
            zero_goes_left,
        )
        splits = BoosterSplits(
            self.compute_child_indices(),
            self.split_features,
            np.where(np.abs(thresholds) <= _ZERO_THRESHOLD, zero_band_bounds, thresholds),
            # A categorical split always sends NaN to the right child.
            missing_go_to_left & (self.decision_types & _CATEGORICAL_BIT == 0),
            self._parse_categorical_splits(thresholds),
            zero_as_missing_mask=self.decision_types & _ZERO_IS_MISSING_BIT > 0,
            zero_tolerance=_ZERO_THRESHOLD,
        )
        return BoosterLeafPredictor(splits, self.leaf_starts, np.float64)

    def get_many_vs_many_mask(self) -> Array:
        """Return the mask of categorical splits that are many-vs-many rather than one-hot."""
        bin_counts = np.array(
            [feature_info.count(":") + 1 for feature_info in self.header["feature_infos"].split()]
        )
        exceeds_one_hot_limit: Array = bin_counts[self.split_features] > int(
            self.params["max_cat_to_onehot"]
        )
        return exceeds_one_hot_limit & (self.decision_types & _CATEGORICAL_BIT > 0)

    def get_monotonic_constraints(self) -> Array:
        """Return the monotonic constraint (-1, 0 or 1) of each split's feature."""
        constraint_signs = np.array(
            self.header.get("monotone_constraints", "").split(), dtype=np.int64
        )
        return (
            constraint_signs[self.split_features]
            if len(constraint_signs)
            else np.zeros(len(self.split_features))
        )

    def has_linear_trees(self) -> bool:
        return any(tree.get("is_linear", "0") != "0" for tree in self._trees)
