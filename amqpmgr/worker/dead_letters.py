"""Puts a message whose handler failed into `QUEUE.dead`."""

import copy
import traceback

from pika import BasicProperties, DeliveryMode

from amqpmgr.messaging.connection import Connection
from amqpmgr.messaging.publisher import Publisher
from amqpmgr.messaging.queues import Queues

# All headers must fit in one frame, of 128 KiB by default.
_MAX_ERROR = 1000
_MAX_TRACEBACK = 8000


class DeadLetters:
    def __init__(self, connection: Connection) -> None:
        self._queues = Queues(connection)
        self._publisher = Publisher(connection)

    def put(self, queue: str, body: bytes, original: BasicProperties, error: BaseException) -> None:
        """Returns only when the broker has confirmed the copy; otherwise raises ServerError."""
        dead = f"{queue}.dead"
        self._queues.ensure(dead)
        self._publisher.publish("", dead, body, _properties(original, error))
        self._publisher.flush()


def _properties(original: BasicProperties, error: BaseException) -> BasicProperties:
    properties = copy.copy(original)
    properties.delivery_mode = DeliveryMode.Persistent.value
    properties.expiration = None  # or the dead letter would vanish
    properties.user_id = None  # the broker refuses a user other than the publisher
    headers = dict(original.headers or {})
    for routing_header in ("CC", "BCC"):  # they would deliver it to those queues again
        headers.pop(routing_header, None)
    summary = "".join(traceback.format_exception_only(error)).strip()
    headers["amqpmgr-error"] = _encodable(summary[:_MAX_ERROR])
    headers["amqpmgr-traceback"] = _encodable(
        "".join(traceback.format_exception(error))[-_MAX_TRACEBACK:]
    )
    properties.headers = headers
    return properties


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
