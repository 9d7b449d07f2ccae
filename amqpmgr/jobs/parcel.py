"""A job's message as its record keeps it, so that it can be published again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from amqpmgr.jobs import typed_json
from amqpmgr.jobs.job import MAX_KEPT_SIZE
from amqpmgr.util.digests import digest


class Parcel(NamedTuple):
    queue: str
    body: bytes
    options: Mapping[str, Any]  # for `publish`, without the delay

    def packed(self) -> str | None:
        """None if it cannot be kept."""
        try:
            return typed_json.dumps(list(self)) if len(self.body) <= MAX_KEPT_SIZE else None
        except (TypeError, ValueError):  # a header of a foreign message can be anything
            return None

    @classmethod
    def unpack(cls, text: str) -> "Parcel":
        return cls(*typed_json.loads(text))


def alias_of(message_id: str | None, queue: str, body: bytes) -> str:
    """Recognises a message that does not carry its job's id, when it is delivered again."""
    return f"message {digest(repr((queue, message_id)).encode() + body, 16)}"
