"""Hashes, signatures and random names.

`hashlib`, `hmac` and `secrets` each load OpenSSL, a sixth of an idle dispatcher's memory. These
are the same primitives without it: `hashlib.blake2b` is this very class.
"""

import os
from _blake2 import blake2b


def random_hex(size: int) -> str:
    return os.urandom(size).hex()


def digest(data: bytes, size: int, key: bytes = b"") -> str:
    """`size` bytes, in hex. With a key, it is a message authentication code."""
    return blake2b(data, digest_size=size, key=key[: blake2b.MAX_KEY_SIZE]).hexdigest()


def is_same_secret(first: bytes, second: bytes) -> bool:
    """Compared under a fresh key, so that the time it takes tells nothing about either."""
    key = os.urandom(16)
    return digest(first, 32, key) == digest(second, 32, key)
