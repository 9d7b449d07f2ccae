"""What the worker runs for each message."""

from abc import ABC, abstractmethod

from amqpmgr.messaging.message import Message


class HandlerTimeout(BaseException):
    """Not an Exception, so that a handler's own `except Exception` cannot swallow it."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"it ran for longer than timeout = {seconds:g}s")


class Handler(ABC):
    @abstractmethod
    def __call__(self, message: Message) -> object:
        """Returns the reply, or raises."""

    @abstractmethod
    def interrupt(self) -> None:
        """Called from another thread once a call is overdue. It does what it can."""
