"""This module knows just enough of protobuf's wire format to step over a tensor's bytes, and to write them back.

The protobuf library only handles a message whole, which costs twice the file's size in memory.
"""

from collections.abc import Callable
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from onnx import TensorProto

LARGE = 1024
"""Tensors of this many bytes or more stay on disk."""

_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_DEPTH = 90  # messages within messages; the protobuf library gives up at 100


class TooDeepError(DecodeError):
    pass


def field_header(number: int, length: int) -> bytes:
    """Return what precedes `length` bytes of a message or bytes field."""
    header = bytearray()
    for value in (number << 3 | _LENGTH_DELIMITED, length):
        while value > 0x7F:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return bytes(header)


def skim(
    file: BinaryIO, end: int, message: Any, stepped_over: Callable[[TensorProto, int, int], None], depth: int = 0
) -> None:
    """Parse the file up to `end` into `message`. Large raw data is left out, and reported by offset and length."""
    if depth > _MAX_DEPTH:
        raise TooDeepError
    raw_data = None
    while (start := file.tell()) < end:
        number, length = _field(file)
        stop = file.tell() + length
        if stop > end:
            raise DecodeError("a field runs past the end")
        field = message.DESCRIPTOR.fields_by_number.get(number) if length >= LARGE else None
        if field and isinstance(message, TensorProto) and field.name == "raw_data":
            raw_data = (file.tell(), length)
            file.seek(stop)
        elif field and field.message_type:
            child = getattr(message, field.name)
            skim(file, stop, child.add() if hasattr(child, "add") else child, stepped_over, depth + 1)
        else:
            file.seek(start)
            message.MergeFromString(file.read(stop - start))
    if raw_data:
        stepped_over(message, *raw_data)


def _field(file: BinaryIO) -> tuple[int, int]:
    """Read a field's header: its number, and how many of its bytes follow."""
    number, kind = divmod(_varint(file), 8)
    if kind == 0:
        _varint(file)
        return number, 0
    if kind == _LENGTH_DELIMITED:
        return number, _varint(file)
    if kind not in _FIXED_BYTES:
        raise DecodeError("unknown kind of field")
    return number, _FIXED_BYTES[kind]


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("an unfinished number")
