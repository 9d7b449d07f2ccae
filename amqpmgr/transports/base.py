"""What every transport promises."""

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

    Items arrive in order and at most once: its users repeat what matters. With `MAX_WAITING`
    items unread, more are lost.
    """

    @abstractmethod
    def send(self, items: Sequence[bytes]) -> None:
        """Returns once the server has them."""

    @abstractmethod
    def receive(self, wait: bool) -> list[bytes]:
        """Takes what is there. With `wait`, gives an empty queue a second to get something."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
