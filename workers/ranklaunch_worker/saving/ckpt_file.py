"""Writes the very bytes of `mindspore.save_checkpoint(..., crc_check=True)`, straight from NumPy arrays.

MindSpore's own writer copies each tensor several times while it holds the interpreter's lock, which stalls
the thread that trains. The file is a row of protobuf messages:

    {1: {1: name, 2: {1: dims, 2: type, 3: data}}}
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

SLICE_BYTES = 512 << 20  # a larger tensor takes several messages
_NUMBER, _BYTES = 0, 2  # protobuf's wire types


def write(path: Path, arrays: Mapping[str, Any], types: Mapping[str, str], with_crc: bool = True) -> None:
    """`types` has MindSpore's name for each array's type, such as Float32."""
    crc = 0
    with open(path, "wb") as file:
        for name, array in arrays.items():
            data = array.reshape(-1).view("uint8").data
            for start in range(0, len(data), SLICE_BYTES):
                piece = data[start : start + SLICE_BYTES]
                for part in (memoryview(_before_data(name, array.shape, types[name], len(piece))), piece):
                    crc = zlib.crc32(part, crc)
                    file.write(part)
        if with_crc:
            file.write(b"crc_num" + crc.to_bytes(10, "big"))


def _before_data(name: str, shape: tuple[int, ...], kind: str, size: int) -> bytes:
    dims = b"".join(_key(1, _NUMBER) + _varint(length) for length in shape)
    tensor = dims + _field(2, kind.encode()) + _field(3, b"", size)
    return _field(1, _field(1, name.encode()) + _field(2, tensor, size), size)


def _field(number: int, start: bytes, still_to_come: int = 0) -> bytes:
    return _key(number, _BYTES) + _varint(len(start) + still_to_come) + start


def _key(number: int, wire_type: int) -> bytes:
    return _varint(number << 3 | wire_type)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
