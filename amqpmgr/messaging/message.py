"""What a consumer function is given."""

import json
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

JSON = "application/json"
TEXT = "text/plain"


@dataclass
class Message:
    """One delivery. Tests of a consumer can make their own: `Message(b"...")`."""

    body: bytes
    _: KW_ONLY
    headers: dict[str, Any] = field(default_factory=dict)
    content_type: str | None = None
    queue: str = ""
    redelivered: bool = False
    """It was delivered before, so its handler may have run in part or in full."""
    attempt: int = 1

    @cached_property
    def data(self) -> Any:
        """The body by its content type: parsed JSON, `str` for text, and otherwise the bytes."""
        media_type = (self.content_type or "").partition(";")[0].strip().lower()
        if media_type == JSON or media_type.endswith("+json"):
            return json.loads(self.body)
        if media_type.startswith("text/"):
            return self.body.decode()
        return self.body
