"""The message that a consumer function or a hook is given."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from amqpmgr.message.serializers import Decoding
from amqpmgr.util.digests import digest

_NOT_DECODED = object()


@dataclass
class Message:
    """One message. Tests of a consumer can make their own: `Message(b"...")`."""

    body: bytes
    _: KW_ONLY
    headers: dict[str, Any] = field(default_factory=dict)
    content_type: str | None = None
    content_encoding: str | None = None
    """Such as `gzip`. `data` undoes it, and `body` is as it came."""
    queue: str = ""
    redelivered: bool = False
    """The message was delivered before, so its handler may have run in part or in full."""
    attempt: int = 1
    message_id: str | None = None
    correlation_id: str | None = None
    reply_to: str | None = None
    priority: int | None = None
    exchange: str = ""
    """Where the message was first published, even in a retry. The same holds for `routing_key`."""
    routing_key: str = ""

    __decoding__ = Decoding()  # a worker sets it, and it is not public
    _data = _NOT_DECODED

    @property
    def data(self) -> Any:
        """The body, decoded by its content type. If that fails, it raises a `Reject`."""
        if self._data is _NOT_DECODED:
            self._data = self.__decoding__.decode(
                self.body, self.content_type, self.content_encoding
            )
        return self._data


def alias_of(message_id: str | None, queue: str, body: bytes) -> str:
    """Returns a name by which to recognize a message that does not carry the id of its job."""
    return f"message {digest(repr((queue, message_id)).encode() + body, 16)}"
