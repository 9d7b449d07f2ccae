"""Hashes, signatures and random names.

The imports are in the functions since they load OpenSSL, which many commands have no use for.
"""


def random_hex(size: int) -> str:
    """Returns `size` random bytes, in hex."""
    import secrets

    return secrets.token_hex(size)


def digest(data: bytes, size: int, key: bytes = b"") -> str:
    """Returns a hash of `size` bytes, in hex. With a key, it is a message authentication code."""
    import hashlib

    key = key[: hashlib.blake2b.MAX_KEY_SIZE]
    return hashlib.blake2b(data, digest_size=size, key=key).hexdigest()
