"""Parse a CatBoost model's splits from its binary format, which is faster than a JSON export."""

from dataclasses import dataclass
from struct import unpack_from
from typing import Any

import numpy as np

from ..._core.predictors.base import compute_offsets
from ..._native.layout import Array, Int64Array

_CTR_TYPES = (
    "Borders",
    "Buckets",
    "BinarizedTargetMeanValue",
    "FloatTargetMeanValue",
    "Counter",
    "FeatureFreq",
)
# The header is a 4-byte magic string and a 4-byte length.
_HEADER_BYTES = 8
_NAN_MODE_MAX = 2


@dataclass(frozen=True)
class _FlatBufferTable:
    """A FlatBuffers table. Fields are numbered as in CatBoost's `.fbs` files."""

    data: bytes
    offset: int

    def _read_value(self, format_code: str, offset: int) -> Any:
        return unpack_from("<" + format_code, self.data, offset)[0]

    def _find_field_offset(self, field_index: int) -> int:
        """Return the byte offset of a field, or 0 if the field is absent and has its default."""
        vtable_offset = self.offset - self._read_value("i", self.offset)
        if 4 + 2 * field_index >= self._read_value("H", vtable_offset):
            return 0
        field_offset: int = self._read_value("H", vtable_offset + 4 + 2 * field_index)
        return field_offset and self.offset + field_offset

    def _dereference_offset(self, offset: int) -> int:
        return offset + int(self._read_value("I", offset))

    def _get_vector_bounds(self, field_index: int) -> tuple[int, int]:
        """Return the byte offset of a vector's first element, and its length."""
        if not (offset := self._find_field_offset(field_index)):
            return 0, 0
        offset = self._dereference_offset(offset)
        return offset + 4, self._read_value("I", offset)

    def read_scalar(self, field_index: int, format_code: str, default: float = 0) -> Any:
        return (
            self._read_value(format_code, offset)
            if (offset := self._find_field_offset(field_index))
            else default
        )

    def read_array(self, field_index: int, dtype: str) -> Array:
        start, count = self._get_vector_bounds(field_index)
        return np.frombuffer(self.data, dtype, count, start).copy()

    def read_string(self, field_index: int) -> str:
        return self.read_array(field_index, "u1").tobytes().decode()

    def read_table(self, field_index: int) -> "_FlatBufferTable":
        return _FlatBufferTable(
            self.data, self._dereference_offset(self._find_field_offset(field_index))
        )

    def read_tables(self, field_index: int) -> list["_FlatBufferTable"]:
        start, count = self._get_vector_bounds(field_index)
        return [
            _FlatBufferTable(self.data, self._dereference_offset(start + 4 * index))
            for index in range(count)
        ]


@dataclass(frozen=True)
class NumericFeature:
    """A feature with conditions `value > border`. Column indices in this module refer to X."""

    column_index: int
    borders: Array
    nan_is_max: bool


@dataclass(frozen=True)
class OneHotFeature:
    """A categorical feature with one equality condition for each entry of `hashes`."""

    column_index: int
    hashes: Array


@dataclass(frozen=True)
class FeatureCombination:
    """The group key of a CTR: the values of categorical columns and the results of conditions."""

    categorical_indices: tuple[int, ...]
    threshold_conditions: tuple[tuple[int, float], ...]
    equality_conditions: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class CtrFeature:
    """A target statistic with conditions `((sum + prior) / (count + 1) + shift) * scale > border`.

    `sum` and `count` are taken over the row's group, which `combination` defines.
    """

    combination: FeatureCombination
    ctr_type: str
    label_bin: int
    prior: float
    scale: float
    borders: Array


@dataclass(frozen=True)
class CatBoostSplits:
    """The split conditions of a model, indexed in the order numeric, one-hot, CTR."""

    # The names of all columns, which may be empty strings, and the indices of categorical columns.
    feature_names: list[str]
    categorical_indices: list[int]
    numeric_features: list[NumericFeature]
    one_hot_features: list[OneHotFeature]
    ctr_features: list[CtrFeature]
    # Each tree's conditions: one per level for symmetric trees, otherwise one per node.
    condition_indices: Array
    condition_starts: Int64Array
    # As in `_native/catboost_traversal.pyx`. Both are empty if trees are symmetric.
    child_offsets: Array
    leaf_index_by_node: Array
    # Each leaf's training weight, parsed here because `get_leaf_weights` fails for multiclass.
    leaf_weights: Array

    @property
    def used_columns(self) -> tuple[list[int], list[int]]:
        """The indices of the numeric columns and of the categorical columns that the splits use."""
        combinations = {ctr_feature.combination for ctr_feature in self.ctr_features}
        categorical_indices = {feature.column_index for feature in self.one_hot_features}
        categorical_indices.update(
            *(combination.categorical_indices for combination in combinations)
        )
        return [feature.column_index for feature in self.numeric_features], sorted(
            categorical_indices
        )


def _parse_ctr_feature(
    feature_table: _FlatBufferTable,
    numeric_columns: dict[int, int],
    categorical_columns: dict[int, int],
) -> CtrFeature:
    ctr_table = feature_table.read_table(0)
    base_table = ctr_table.read_table(0)
    combination_table = base_table.read_table(0)
    combination = FeatureCombination(
        tuple(
            categorical_columns[index] for index in combination_table.read_array(0, "<i4").tolist()
        ),
        tuple(
            (numeric_columns[index], border)
            for index, border in combination_table.read_array(1, "<i4,<f4").tolist()
        ),
        tuple(
            (categorical_columns[index], value)
            for index, value in combination_table.read_array(2, "<i4,<i4").tolist()
        ),
    )
    return CtrFeature(
        combination,
        ctr_type=_CTR_TYPES[base_table.read_scalar(1, "b")],
        label_bin=ctr_table.read_scalar(1, "i"),
        prior=ctr_table.read_scalar(2, "f"),
        scale=ctr_table.read_scalar(5, "f", 1),
        borders=feature_table.read_array(1, "<f4"),
    )


def parse_splits(model: Any) -> CatBoostSplits:
    model_bytes = bytes(model.__getstate__()["__model"])
    trees_table = _FlatBufferTable(
        model_bytes, _HEADER_BYTES + unpack_from("<I", model_bytes, _HEADER_BYTES)[0]
    ).read_table(1)
    # CatBoost indexes numeric and categorical features separately, so map both to columns of X.
    categorical_tables, float_tables = trees_table.read_tables(4), trees_table.read_tables(5)
    categorical_columns = {
        table.read_scalar(0, "i", -1): table.read_scalar(1, "i", -1) for table in categorical_tables
    }
    numeric_columns = {
        table.read_scalar(1, "i", -1): table.read_scalar(2, "i", -1) for table in float_tables
    }
    numeric_features = [
        NumericFeature(
            table.read_scalar(2, "i", -1),
            table.read_array(3, "<f4"),
            bool(table.read_scalar(0, "?")) and table.read_scalar(5, "b") == _NAN_MODE_MAX,
        )
        for table in float_tables
    ]
    name_by_column = {
        table.read_scalar(1, "i", -1): table.read_string(2) for table in categorical_tables
    }
    name_by_column |= {
        table.read_scalar(2, "i", -1): table.read_string(4) for table in float_tables
    }
    return CatBoostSplits(
        feature_names=[name_by_column.get(column, "") for column in range(max(name_by_column) + 1)],
        categorical_indices=list(categorical_columns.values()),
        numeric_features=[feature for feature in numeric_features if len(feature.borders)],
        one_hot_features=[
            OneHotFeature(
                categorical_columns[table.read_scalar(0, "i", -1)], table.read_array(1, "<i4")
            )
            for table in trees_table.read_tables(6)
        ],
        ctr_features=[
            _parse_ctr_feature(table, numeric_columns, categorical_columns)
            for table in trees_table.read_tables(7)
        ],
        condition_indices=trees_table.read_array(1, "<i4"),
        condition_starts=compute_offsets(trees_table.read_array(2, "<i4")),
        child_offsets=trees_table.read_array(10, "(2,)<u2"),
        leaf_index_by_node=trees_table.read_array(11, "<i4") // trees_table.read_scalar(0, "i"),
        leaf_weights=trees_table.read_array(9, "<f8"),
    )
