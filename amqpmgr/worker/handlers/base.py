"""What the worker runs for each message, and how one run of it is ended early."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from amqpmgr.config.program import Program
from amqpmgr.message.failure import Interruption
from amqpmgr.message.message import Message
from amqpmgr.worker.watchdog import Watchdog


class Call(Protocol):
    policy: Program  # has its timeout
    began: float | None  # on the monotonic clock, until its outcome is decided
    interruption: Interruption | None  # once it is to end
    cancel: Callable[[], object] | None  # the handler's way to end it, from any thread


class Handler(ABC):
    @abstractmethod
    def start(self, watchdog: Watchdog) -> None:
        """Called once, after any fork and before the first message."""

    @abstractmethod
    def __call__(self, message: Message, call: Call) -> object:
        """Returns the reply, or raises."""

    @abstractmethod
    def interrupt(self, call: Call) -> None:
        """Called from another thread, again and again, once it has an `ending`."""
