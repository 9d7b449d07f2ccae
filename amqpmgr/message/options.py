"""What can be said about a message that is being published."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, TypedDict

from pika import BasicProperties, exceptions

from amqpmgr.message.exceptions import checked_delay
from amqpmgr.message.headers import size_of
from amqpmgr.message.serializers import checked_serializer
from amqpmgr.util.errors import suggest

MAX_HEADERS_SIZE = 100 * 1024  # they share one frame of 128 KiB with those of a dead letter
_MAX_NAME_SIZE = 255


class PublishOptions(TypedDict, total=False):
    exchange: str
    """Publish there, with `queue` as the routing key."""
    key: str | int | Callable[[Any], object] | None
    """Messages with one key go to one `duplicate` copy. A function is given each body."""
    headers: Mapping[str, Any] | None
    priority: int | None
    """From 0 to 255; the highest goes first."""
    delay: float | timedelta | None
    ttr: float | None
    """For a tube: the seconds of silence after which a job goes to another consumer."""
    serializer: str | None
    content_type: str | None
    content_encoding: str | None
    """Such as `gzip`. Like `content_type`, it only labels the body."""
    message_id: str | None


@dataclass
class Options:
    exchange: str = ""
    key: str | int | Callable[[Any], object] | None = None
    headers: Mapping[str, Any] | None = None
    priority: int | None = None
    delay: float = 0
    ttr: float | None = None
    serializer: str | None = None
    content_type: str | None = None
    content_encoding: str | None = None
    message_id: str | None = None


_NAMES = [field.name for field in fields(Options)]
_NOT_FOR_A_TUBE = ("exchange", "headers", "content_type", "content_encoding", "message_id")


def checked_options(queue: str, given: Mapping[str, Any], is_tube: bool) -> Options:
    for name in given.keys() - _NAMES:
        raise TypeError(f"there is no option {name}{suggest(name, _NAMES)}")
    options = Options(**{name: value for name, value in given.items() if value is not None})
    options.delay = checked_delay(options.delay)
    checked_serializer(options.serializer)
    _check_name("queue", queue)
    for name in ("exchange", "content_type", "content_encoding", "message_id"):
        _check_name(name, getattr(options, name) or "")
    if options.priority is not None and (
        type(options.priority) is not int or not 0 <= options.priority <= 255
    ):
        raise ValueError(f"priority must be a whole number from 0 to 255, not {options.priority!r}")
    if options.ttr is not None:
        if not is_tube:
            raise ValueError(f"ttr is for a tube, and {queue} is on RabbitMQ")
        if not isinstance(options.ttr, int | float) or not 0 < options.ttr < 2**31:
            raise ValueError(f"ttr must be a number of seconds above 0, not {options.ttr!r}")
    for name in _NOT_FOR_A_TUBE if is_tube else ():
        if getattr(options, name):
            raise ValueError(f"{queue} is a tube, and a job there has no {name}")
    if options.headers is not None:
        check_headers(options.headers)
    return options


def check_headers(headers: Mapping[str, Any]) -> None:
    """Sent unchecked, a bad one would end the connection, with other messages in flight."""
    if not isinstance(headers, Mapping):
        raise ValueError("headers must map names to values")
    size = 0
    for name, value in headers.items():
        _check_name("the name of a header", name)
        if name in ("CC", "BCC") and not isinstance(value, list):
            raise ValueError(f"RabbitMQ routes by the header {name}, which must be a list of keys")
        try:
            size += size_of(BasicProperties(headers={name: value}))
        except (exceptions.AMQPError, struct.error, ValueError, TypeError, RecursionError):
            raise ValueError(f"AMQP cannot carry the value of header {name}") from None
    if size > MAX_HEADERS_SIZE:
        raise ValueError(f"headers may have {MAX_HEADERS_SIZE >> 10} KiB at most")


def _check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not name.isprintable() or len(name.encode()) > _MAX_NAME_SIZE:
        raise ValueError(f"{what} must be text of at most {_MAX_NAME_SIZE} bytes")
