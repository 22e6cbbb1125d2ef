"""The records of TensorBoard's event files: protobuf messages in TFRecord frames.

They are encoded here because a submitted job's head has neither tensorboardX nor tensorboard, and both
would bring NumPy into the driver. Field numbers are those of TensorFlow's event.proto and summary.proto.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping

_LARGEST_FLOAT32 = 3.4028234663852886e38
_CASTAGNOLI = 0x82F63B78


def file_version(when: float) -> bytes:
    """Must come first. From version 2 on, a reader drops old values only at a `session_start`."""
    return _event(when, 0, _nested(3, b"brain.Event:2"))


def session_start(when: float, step: int) -> bytes:
    """Has the reader drop the values that it holds from this step on."""
    return _event(when, step, _nested(7, _integer(1, 1)))


def scalars(when: float, step: int, values: Mapping[str, float]) -> bytes:
    summary = b"".join(_value(name, b"\x15" + _float32(value)) for name, value in values.items())
    return _event(when, step, _nested(5, summary))


def image(when: float, step: int, name: str, png: bytes) -> bytes:
    width, height = int.from_bytes(png[16:20], "big"), int.from_bytes(png[20:24], "big")
    picture = _integer(1, height) + _integer(2, width) + _nested(4, png)
    return _event(when, step, _nested(5, _value(name, _nested(4, picture))))


def _value(tag: str, content: bytes) -> bytes:
    return _nested(1, _nested(1, tag.encode(errors="backslashreplace")) + content)


def _event(when: float, step: int, content: bytes) -> bytes:
    data = b"\x09" + struct.pack("<d", when) + _integer(2, step) + content
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _float32(value: float) -> bytes:
    return struct.pack("<f", math.copysign(math.inf, value) if abs(value) > _LARGEST_FLOAT32 else value)


def _integer(field: int, number: int) -> bytes:
    return bytes([field << 3]) + _varint(number % (1 << 64))


def _nested(field: int, data: bytes) -> bytes:
    return bytes([field << 3 | 2]) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    groups = bytearray()
    while number > 0x7F:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*groups, number])


def _remainder(byte: int) -> int:
    for _ in range(8):
        byte = byte >> 1 ^ _CASTAGNOLI * (byte & 1)
    return byte


_REMAINDERS = [_remainder(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TFRecord has it."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _REMAINDERS[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
