"""The AMQP properties of a message: how they are checked, measured and copied."""

import copy
import struct
from collections.abc import Mapping
from typing import Any

from pika import BasicProperties, exceptions

from amqpmgr.message import headers
from amqpmgr.message.options import check_name

MAX_HEADERS_SIZE = 100 * 1024  # they share one frame of 128 KiB with those of a dead letter
# CC and BCC would deliver a copy to those queues again. With the death headers, RabbitMQ 3
# takes a second trip through a delay queue for a cycle, and drops the message.
_OF_THE_LAST_DELIVERY = ("CC", "BCC", headers.DELIVERY_COUNT)
_OF_THE_LAST_PUBLISH = (*_OF_THE_LAST_DELIVERY, headers.REDELIVERED)
_PREFIXES_OF_THE_LAST_PUBLISH = (*headers.DEATHS, "amqpmgr-delay-")


def for_republishing(original: BasicProperties, added: dict[str, Any]) -> BasicProperties:
    """Returns the properties with which a received message can be published again."""
    properties = copy.copy(original)
    properties.expiration = None  # or it would vanish, or leave a delay queue early
    properties.user_id = None  # the broker refuses a user other than the publisher
    properties.headers = {
        name: value
        for name, value in (original.headers or {}).items()
        if name not in _OF_THE_LAST_PUBLISH
        and not str(name).startswith(_PREFIXES_OF_THE_LAST_PUBLISH)
    } | added
    return properties


def for_same_queue(original: BasicProperties, exchange: str, routing_key: str) -> BasicProperties:
    """Returns the properties for a copy that replaces a message, with no delivery count."""
    properties = copy.copy(original)
    properties.user_id = None
    given = (original.headers or {}).items()
    kept = {name: value for name, value in given if name not in _OF_THE_LAST_DELIVERY}
    properties.headers = {
        headers.EXCHANGE: exchange,
        headers.ROUTING_KEY: routing_key,
        **kept,
        headers.REDELIVERED: True,
    }
    return properties


def delivery_count(method: Any, properties: BasicProperties) -> int:
    """Returns how often a quorum queue has got the message back. For other queues it is 0."""
    return (
        headers.count((properties.headers or {}).get(headers.DELIVERY_COUNT))
        if method.redelivered
        else 0
    )


def size_of(properties: BasicProperties) -> int:
    return sum(map(len, properties.encode()))


def check_headers(table: Mapping[str, Any]) -> None:
    """Raises ValueError for a header that would end the connection, with others in flight."""
    if not isinstance(table, Mapping):
        raise ValueError("headers must map names to values")
    size = 0
    for name, value in table.items():
        check_name("the name of a header", name)
        if name in ("CC", "BCC") and not isinstance(value, list):
            raise ValueError(f"RabbitMQ routes by the header {name}, which must be a list of keys")
        try:
            size += size_of(BasicProperties(headers={name: value}))
        except (exceptions.AMQPError, struct.error, ValueError, TypeError, RecursionError):
            raise ValueError(f"AMQP cannot carry the value of header {name}") from None
    if size > MAX_HEADERS_SIZE:
        raise ValueError(f"headers may have {MAX_HEADERS_SIZE >> 10} KiB at most")
