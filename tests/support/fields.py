"""Headers as bytes, including those that pika would not write."""

import struct

import pika


def sized(kind, content):
    return kind + struct.pack(">I", len(content)) + content


def entry(name, value):
    return bytes([len(name)]) + name + value


def nested(depth):
    value = b"V"
    for _ in range(depth):
        value = sized(b"F", entry(b"k", value))
    return value


class RawHeaders(pika.BasicProperties):
    """Persistent properties whose headers are these entries."""

    def __init__(self, entries):
        super().__init__()
        self.entries = entries

    def encode(self):
        return [sized(b"\x30\x00", b"".join(self.entries)), b"\x02"]
