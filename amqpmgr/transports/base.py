"""The interface and the limits that all transports share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

TIMEOUT = 2.0  # for any one request
MAX_WAITING = 10_000
MAX_BATCH = 500
# Where the server can, it drops a queue that nobody has used for this long.
EXPIRY_SECONDS = 60


class Transport(ABC):
    """A connection to one named queue. Calls block, for a bounded time, and raise ServerError.

    Items arrive in order and at most once, so senders must repeat what matters. Items are lost once
    `MAX_WAITING` are unread.
    """

    @abstractmethod
    def send(self, items: Sequence[bytes]) -> None:
        """Returns once the server has them."""

    @abstractmethod
    def receive(self, wait: bool) -> list[bytes]:
        """Returns the waiting items. With `wait`, it waits up to a second if there are none."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
