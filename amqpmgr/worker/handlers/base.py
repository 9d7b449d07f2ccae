"""The interface of every kind of handler."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from amqpmgr.message.message import Message
from amqpmgr.worker.pipeline import Attempt, Reply

T = TypeVar("T")


class Handler(ABC):
    """Does the work for each message. With `preload`, it is constructed before the fork."""

    logs_own_errors = False  # otherwise the Processor logs the traceback of a failure
    threads_needed: int | None = None  # if it defers every message, this many can feed it
    has_background_work = False  # its thread must do every long wait through `wait`
    # If the worker sets this, `handle` may return DEFERRED. The handler then sets the attempt's
    # result or error later, and calls this.
    on_end: Callable[[Attempt], None] | None = None

    def start(self) -> None:  # noqa: B027
        """Runs once, after any fork and before the worker subscribes."""

    @abstractmethod
    def handle(self, message: Message, attempt: Attempt) -> object:
        """Returns the result, or raises. Several threads may call it at once."""

    @abstractmethod
    def encode_reply(self, result: object, request_type: str | None) -> Reply: ...

    def interrupt(self, attempt: Attempt) -> None:  # noqa: B027
        """Runs repeatedly, on another thread, while an attempt with an `interruption` goes on."""

    def clean_up(self, attempt: Attempt) -> None:  # noqa: B027
        """Runs after a deferred attempt was interrupted, and before it is retried."""

    def wait(self, action: Callable[[], T]) -> T:
        """Does an action that may take long, and keeps its background work going meanwhile."""
        return action()

    def close(self) -> None:  # noqa: B027
        """Runs once, after the last ack. It is skipped if a handler could not be interrupted."""
