"""What the worker runs for each message, and how one run of it is ended early."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from amqpmgr.config.program import Program
from amqpmgr.message.message import Message
from amqpmgr.worker.watchdog import Watchdog


class Interruption(BaseException):
    """Not an Exception, so that a handler's own `except Exception` cannot swallow it."""


class HandlerTimeout(Interruption):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"it ran for longer than timeout = {seconds:g}s")


class Revoked(Interruption):
    def __init__(self) -> None:
        super().__init__("it was terminated")


class LeaseLost(Interruption):
    def __init__(self) -> None:
        super().__init__("its lease under max_concurrent could not be renewed")


class Call(Protocol):
    policy: Program  # has its timeout
    began: float | None  # on the monotonic clock, until its outcome is decided
    ending: Interruption | None  # once it is to end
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
