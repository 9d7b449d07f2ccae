"""The headers that amqpmgr adds to a message. They are stored with it, so they never change."""

import copy
from typing import Any

from pika import BasicProperties

PREFIX = "amqpmgr-"
ATTEMPT = "amqpmgr-attempt"
CRASHED = "amqpmgr-crashed"  # an earlier attempt ended its process
EXCHANGE = "amqpmgr-exchange"
ROUTING_KEY = "amqpmgr-routing-key"
ERROR = "amqpmgr-error"
TRACEBACK = "amqpmgr-traceback"
ATTEMPTS = "amqpmgr-attempts"
FAILED_AT = "amqpmgr-failed-at"
PROCESS = "amqpmgr-process"
JOB = "amqpmgr-job"  # the id of its record
JOB_COPY = "amqpmgr-job-copy"  # a job can be published twice, and only one copy runs
DELAYED_TO = "amqpmgr-delay-to"
DUE = "amqpmgr-delay-due"  # in milliseconds since 1970, by the publisher's clock
REDELIVERED = "amqpmgr-redelivered"  # the broker's flag, on a copy that replaces the message
DELIVERY_COUNT = "x-delivery-count"  # a quorum queue's own

# CC and BCC would deliver a copy to those queues again. With the death headers, RabbitMQ 3
# takes a second trip through a delay queue for a cycle, and drops the message.
_DEATHS = ("x-death", "x-first-death-", "x-last-death-")
_OF_THE_LAST_DELIVERY = ("CC", "BCC", DELIVERY_COUNT)
_OF_THE_LAST_TRIP = (*_OF_THE_LAST_DELIVERY, REDELIVERED)
_PREFIXES_OF_THE_LAST_TRIP = (*_DEATHS, "amqpmgr-delay-")


def for_new_trip(original: BasicProperties, added: dict[str, Any]) -> BasicProperties:
    """Properties with which a received message can be published again."""
    properties = copy.copy(original)
    properties.expiration = None  # or it would vanish, or leave a delay queue early
    properties.user_id = None  # the broker refuses a user other than the publisher
    properties.headers = {
        name: value
        for name, value in (original.headers or {}).items()
        if name not in _OF_THE_LAST_TRIP and not str(name).startswith(_PREFIXES_OF_THE_LAST_TRIP)
    } | added
    return properties


def for_same_queue(original: BasicProperties, exchange: str, routing_key: str) -> BasicProperties:
    """Properties for a copy that replaces a message, and has a delivery count of zero."""
    properties = copy.copy(original)
    properties.user_id = None
    given = (original.headers or {}).items()
    kept = {name: value for name, value in given if name not in _OF_THE_LAST_DELIVERY}
    properties.headers = {EXCHANGE: exchange, ROUTING_KEY: routing_key, **kept, REDELIVERED: True}
    return properties


def delivery_count(method: Any, properties: BasicProperties) -> int:
    """How often a quorum queue has got the message back. Any other queue counts nothing."""
    return count((properties.headers or {}).get(DELIVERY_COUNT)) if method.redelivered else 0


def due(table: dict[Any, Any]) -> float | None:
    """The Unix time at which a delayed message is due. The first release did not write it."""
    milliseconds = table.get(DUE)
    return milliseconds / 1000 if isinstance(milliseconds, int) else None


def users_headers(headers: dict[Any, Any]) -> dict[str, Any]:
    """Without ours, and without the broker's record of each step of a delay."""
    hidden = (PREFIX, *_DEATHS) if DELAYED_TO in headers else PREFIX
    return {name: value for name, value in headers.items() if not str(name).startswith(hidden)}


def text(value: object) -> str | None:
    """pika gives bytes for a property that is not UTF-8, and a header can be anything."""
    return value if isinstance(value, str) else None


def count(value: object) -> int:
    """From a header that can be anything. One more must still fit into a header."""
    return min(max(int(value), 0), 2**31) if isinstance(value, int) else 0


def size_of(properties: BasicProperties) -> int:
    return sum(map(len, properties.encode()))
