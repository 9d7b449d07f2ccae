"""The interface of every kind of handler."""

from abc import ABC, abstractmethod

from amqpmgr.message.message import Message
from amqpmgr.worker.pipeline import Attempt, Reply


class Handler(ABC):
    """Does the work for each message. With `preload`, it is constructed before the fork."""

    logs_own_errors = False  # otherwise the Processor logs the traceback of a failure

    def start(self) -> None:  # noqa: B027
        """Runs once, after any fork and before the worker subscribes."""

    @abstractmethod
    def handle(self, message: Message, attempt: Attempt) -> object:
        """Returns the result, or raises. Several threads may call it at once."""

    @abstractmethod
    def encode_reply(self, result: object, request_type: str | None) -> Reply: ...

    def interrupt(self, attempt: Attempt) -> None:  # noqa: B027
        """Runs repeatedly, on another thread, while an attempt with an `interruption` goes on."""

    def close(self) -> None:  # noqa: B027
        """Runs once, after the last ack. It is skipped if a handler could not be interrupted."""
