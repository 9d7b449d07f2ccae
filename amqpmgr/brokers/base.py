"""Where a worker's messages come from: one connection to RabbitMQ or to beanstalkd."""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from amqpmgr.message.failure import Failure
from amqpmgr.message.message import Message
from amqpmgr.util.errors import ServerError

R = TypeVar("R")


@dataclass(slots=True, eq=False)
class Delivery(Generic[R]):
    message: Message  # the handler may change it
    receipt: R  # what the source needs to settle it, and to pass it on as it came
    is_suspect: bool  # it may have killed a process
    has_crashed: bool = False  # that is known, and was counted
    is_acked: bool = False
    job_id: str | None = None
    job_copy: str | None = None
    due: float | None = None  # the Unix time, if it was delayed and has come early
    put_at: float | None = None  # in a tube; never later than the truth


class Consumer(ABC, Generic[R]):
    def __init__(self) -> None:
        self.waiting: deque[Delivery[R]] = deque()

    # For the thread that holds the worker's lock:

    @abstractmethod
    def fetch(self) -> None:
        """Sends what is owed, then waits for a delivery or for `wake`."""

    @abstractmethod
    def keep_alive(self) -> None:
        """Sends what is owed, and keeps the connection and the running messages alive."""

    @abstractmethod
    def take(self) -> Delivery[R]:
        """The first that is waiting."""

    @abstractmethod
    def flush(self) -> None:
        """Returns once the server has all that is owed, so that a crash cannot repeat it."""

    @abstractmethod
    def close(self) -> None:
        """Sends what is owed. The server takes back the rest."""

    @abstractmethod
    def pause(self) -> None:
        """Takes no more, and hands back what is waiting."""

    @abstractmethod
    def resume(self) -> None:
        """A new one is paused."""

    # For any thread:

    @abstractmethod
    def raise_if_ended(self) -> None:
        """What is still waiting then must not run: the server has given it to others."""

    @abstractmethod
    def wake(self, for_good: bool = False) -> None:
        """Ends a `fetch`. Safe from a signal handler."""

    @abstractmethod
    def ack(self, delivery: Delivery[R]) -> None:
        """Owes the server an ack. Call it only once the outcome is safe."""

    @abstractmethod
    def reply(self, delivery: Delivery[R], body: bytes, content_type: str | None) -> None: ...

    @abstractmethod
    def retry(self, delivery: Delivery[R], failure: Failure, delay: float) -> None:
        """Like `dead_letter`, it raises ServerError unless the message is safe."""

    @abstractmethod
    def postpone(self, delivery: Delivery[R], delay: float) -> None:
        """A retry that, where the server allows it, spends no attempt."""

    @abstractmethod
    def set_job_id(self, delivery: Delivery[R], job_id: str) -> None:
        """Has its retries and its dead letter carry that id, if they can."""

    @abstractmethod
    def dead_letter(self, delivery: Delivery[R], failure: Failure) -> str:
        """Returns where the message now is."""

    @property
    def consumer_timeout(self) -> float | None:
        """The server's limit on holding a message, if that is what ended this source."""
        return None

    @property
    def trouble(self) -> str | None:
        try:
            self.raise_if_ended()
        except ServerError as error:
            return str(error)
        return None


AnyConsumer = Consumer[Any]
AnyDelivery = Delivery[Any]
