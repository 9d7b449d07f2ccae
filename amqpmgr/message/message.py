"""What a consumer function or a hook is given."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from amqpmgr.message.serializers import Decoding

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
    """It was delivered before, so its handler may have run in part or in full."""
    attempt: int = 1
    message_id: str | None = None
    correlation_id: str | None = None
    reply_to: str | None = None
    priority: int | None = None
    exchange: str = ""
    """Like `routing_key`, as it was first published, even in a retry."""
    routing_key: str = ""

    _decoding = Decoding()
    _data = _NOT_DECODED

    @property
    def data(self) -> Any:
        """The body, decoded by its content type. If that fails, it raises a `Reject`."""
        if self._data is _NOT_DECODED:
            self._data = self._decoding.decode(self.body, self.content_type, self.content_encoding)
        return self._data
