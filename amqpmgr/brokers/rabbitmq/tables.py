"""Reads and writes AMQP field tables, which hold the headers of a message.

The values are those that pika gives. A value that pika cannot decode, such as a table nested
over 32 deep, is given as its bytes.
"""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

from pika import data, exceptions

# The size of a value, by the letter of its type.
_FIXED_SIZES = {
    letter: size
    for size, letters in {0: b"V", 1: b"tbB", 2: b"Uus", 4: b"Iif", 5: b"D", 8: b"LldT"}.items()
    for letter in letters
}
_WITH_LENGTH = b"SxAF"
_TEXT, _VOID = b"SV"
_LENGTH = struct.Struct(">I")
_UNDECODABLE = (exceptions.AMQPError, struct.error, IndexError)


def read_name(encoded: bytes, at: int) -> tuple[Any, int]:
    """Returns a short string, as bytes if it is not UTF-8, and the offset after it."""
    end = at + 1 + encoded[at]
    name = encoded[at + 1 : end]
    try:
        return name.decode(), end
    except UnicodeDecodeError:
        return name, end


def decode_table(table: bytes) -> dict[Any, Any]:
    """Decodes the entries of a table, which are given without the length before them."""
    values: dict[Any, Any] = {}
    at, length = 0, len(table)
    try:
        while at < length:
            kind_at = at + 1 + table[at]
            name, kind = table[at + 1 : kind_at].decode(), table[kind_at]
            # Most headers are text or empty, and a call to pika would double their cost.
            if kind == _TEXT:
                at = kind_at + 5 + _LENGTH.unpack_from(table, kind_at + 1)[0]
                values[name] = table[kind_at + 5 : at].decode()
            elif kind == _VOID:
                values[name], at = None, kind_at + 1
            else:
                values[name], at = data.decode_value(table, kind_at)
    except (UnicodeDecodeError, *_UNDECODABLE):
        return {name: value for name, value, _ in entries(table)}
    return values


def entries(table: bytes) -> Iterator[tuple[Any, Any, bytes]]:
    """Yields the name, the value and the bytes of each entry of a table."""
    at = 0
    while at < len(table):
        name, value_at = read_name(table, at)
        end = _end_of_value(table, value_at)
        encoded = table[value_at:end]
        try:
            value = data.decode_value(encoded, 0)[0]
        except _UNDECODABLE:
            value = encoded
        yield name, value, table[at:end]
        at = end


def encode_entry(name: Any, value: Any) -> bytes:
    """Encodes a header. It takes every value that pika can decode, which pika itself does not."""
    pieces: list[bytes] = []
    data.encode_short_string(pieces, name)
    return b"".join(pieces) + _encode_value(value)


def with_length(encoded: bytes) -> bytes:
    return _LENGTH.pack(len(encoded)) + encoded


def _encode_value(value: Any) -> bytes:
    if isinstance(value, float):  # pika refuses NaN and infinity
        return struct.pack(">cd", b"d", value)
    if isinstance(value, int) and value >= 2**63:  # only a timestamp can be this large
        return struct.pack(">cQ", b"T", value)
    if isinstance(value, list):
        return b"A" + with_length(b"".join(map(_encode_value, value)))
    if isinstance(value, Mapping):
        return b"F" + with_length(b"".join(encode_entry(*entry) for entry in value.items()))
    pieces: list[bytes] = []
    data.encode_value(pieces, value)
    return b"".join(pieces)


def _end_of_value(table: bytes, at: int) -> int:
    kind = table[at] if at < len(table) else None
    if kind in _FIXED_SIZES:
        return at + 1 + _FIXED_SIZES[kind]
    if kind is not None and kind in _WITH_LENGTH:
        return at + 5 + int.from_bytes(table[at + 1 : at + 5])
    return len(table)  # the size of an unknown type is unknown too
