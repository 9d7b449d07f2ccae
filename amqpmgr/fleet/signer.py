"""Signs a node's messages, and accepts only those that are genuine and new.

On the wire: 64 hex digits of keyed BLAKE2b, then zlib-compressed JSON. Nodes of different
releases talk to each other, so fields may be added and never changed.
"""

import hmac
import itertools
import json
import time
import zlib

from amqpmgr.config.sections import Fleet
from amqpmgr.control.protocol import Json
from amqpmgr.util.digests import digest

MAX_AGE = 300.0  # by the wall clocks of two machines, so it is generous
_SIGNATURE_SIZE = 32


class ForgedError(Exception):
    """The message was not signed with the fleet's secret."""


class StaleError(Exception):
    """The message is a replay, or its sender's clock is far from this node's."""

    def __init__(self, node: str, age: float) -> None:
        self.node, self.age = node, age


class Signer:
    def __init__(self, fleet: Fleet, node: str, run: str) -> None:
        """`run` is random for each start of a daemon."""
        self._key = digest(f"{fleet.name}\n{fleet.secret}".encode(), 32).encode()
        self._sender = {"node": node, "run": run}
        self._numbers = itertools.count(1)
        self._last: dict[str, tuple[int, float]] = {}  # the number and time, by run; oldest first

    def sign(self, message: Json) -> bytes:
        stamp = {"number": next(self._numbers), "time": time.time()}
        content = zlib.compress(json.dumps(message | self._sender | stamp).encode())
        return self._signature(content) + content

    def verify(self, data: bytes) -> Json | None:
        """Returns the message, or None if it is a repeat. Raises if it is forged or stale."""
        signature, content = data[: 2 * _SIGNATURE_SIZE], data[2 * _SIGNATURE_SIZE :]
        if not hmac.compare_digest(signature, self._signature(content)):
            raise ForgedError
        message: Json = json.loads(zlib.decompress(content))
        now, run = time.time(), message["run"]
        if abs(age := now - message["time"]) > MAX_AGE:
            raise StaleError(message["node"], age)
        if message["number"] <= self._last.get(run, (0,))[0]:
            return None
        self._last.pop(run, None)
        self._last[run] = message["number"], message["time"]
        while now - self._last[oldest := next(iter(self._last))][1] > MAX_AGE:
            del self._last[oldest]
        return message

    def _signature(self, content: bytes) -> bytes:
        return digest(content, _SIGNATURE_SIZE, self._key).encode()
