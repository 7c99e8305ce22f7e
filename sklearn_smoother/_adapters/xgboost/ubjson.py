"""Decode the subset of Universal Binary JSON (UBJSON) that XGBoost writes."""

from struct import Struct
from typing import Any

import numpy as np

# The big-endian format of each numeric type marker.
_NUMBER_FORMATS = {
    ord(marker): f">{code}" for marker, code in zip("iUIlLdD", "bBhiqfd", strict=True)
}
_NUMBER_STRUCTS = {marker: Struct(code) for marker, code in _NUMBER_FORMATS.items()}
_ARRAY_DTYPES = {marker: np.dtype(code) for marker, code in _NUMBER_FORMATS.items()}
_CONSTANTS = {ord("Z"): None, ord("T"): True, ord("F"): False}
_OBJECT_START, _OBJECT_END, _ARRAY_START, _ARRAY_END, _STRING, _TYPE, _COUNT = b"{}[]S$#"


def decode_ubjson(buffer: bytes | bytearray) -> Any:
    """Decode `buffer`. Typed arrays become big-endian NumPy views of it, without a copy."""
    return _read_value(buffer, 0)[0]


# Each reader returns the value at `offset`, and the offset after that value.
def _read_number(buffer: bytes | bytearray, offset: int) -> tuple[Any, int]:
    if (number_struct := _NUMBER_STRUCTS.get(buffer[offset])) is None:
        raise ValueError(f"Unsupported UBJSON marker {chr(buffer[offset])!r} at offset {offset}.")
    return number_struct.unpack_from(buffer, offset + 1)[0], offset + 1 + number_struct.size


def _read_string(buffer: bytes | bytearray, offset: int) -> tuple[str, int]:
    length, offset = _read_number(buffer, offset)
    return buffer[offset : offset + length].decode(), offset + length


def _read_array(buffer: bytes | bytearray, offset: int) -> tuple[Any, int]:
    if buffer[offset] == _TYPE and buffer[offset + 1] in _ARRAY_DTYPES:
        dtype = _ARRAY_DTYPES[buffer[offset + 1]]
        count, offset = _read_number(buffer, offset + 3)
        return np.frombuffer(buffer, dtype, count, offset), offset + count * dtype.itemsize
    items: list[Any] = []
    count = None
    if buffer[offset] == _COUNT:
        count, offset = _read_number(buffer, offset + 1)
    while (buffer[offset] != _ARRAY_END) if count is None else (len(items) < count):
        item, offset = _read_value(buffer, offset)
        items.append(item)
    return items, offset + (count is None)


def _read_value(buffer: bytes | bytearray, offset: int) -> tuple[Any, int]:
    marker = buffer[offset]
    if marker == _ARRAY_START:
        return _read_array(buffer, offset + 1)
    if marker == _STRING:
        return _read_string(buffer, offset + 1)
    if marker == _OBJECT_START:
        members, offset = {}, offset + 1
        while buffer[offset] != _OBJECT_END:
            key, offset = _read_string(buffer, offset)
            members[key], offset = _read_value(buffer, offset)
        return members, offset + 1
    if marker in _CONSTANTS:
        return _CONSTANTS[marker], offset + 1
    return _read_number(buffer, offset)
