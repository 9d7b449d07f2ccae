"""`publish`: sends messages from the command line or from stdin."""

import json
import os
import select
import sys
from collections.abc import Iterator

import click

from amqpmgr.cli.common import config_option, config_path
from amqpmgr.config.loader import load_broker
from amqpmgr.errors import Error, ServerError, UsageError
from amqpmgr.messaging.message import JSON, TEXT

MAX_BODY_SIZE = 128 * 1024 * 1024
_MAX_NAME_SIZE = 255


def _short_name(_context: click.Context, _parameter: click.Parameter, name: str) -> str:
    if not name.isprintable() or len(name.encode()) > _MAX_NAME_SIZE:
        raise click.BadParameter(f"it must be text of at most {_MAX_NAME_SIZE} bytes")
    return name


@click.command()
@click.argument("queue", callback=_short_name)
@click.argument("body", required=False)
@click.option(
    "--exchange", default="", callback=_short_name, help="Publish here, with QUEUE as routing key."
)
@click.option("--priority", type=click.IntRange(0, 255), help="For a priority queue.")
@click.option("--header", "headers", multiple=True, metavar="NAME=VALUE", help="May be repeated.")
@config_option
def publish(
    queue: str, body: str | None, exchange: str, priority: int | None, headers: tuple[str, ...]
) -> None:
    """Publish BODY, or a message for each line of stdin.

    Messages are persistent, and it succeeds only when the broker has confirmed every one.
    A JSON object or array is sent as application/json, and other text as text/plain.
    """
    from pika import BasicProperties, DeliveryMode

    from amqpmgr.messaging.connection import Connection
    from amqpmgr.messaging.publisher import Publisher

    if body is None and not sys.stdin:
        raise UsageError("there is no BODY, and stdin is closed")
    table = dict(map(_header, headers)) or None
    batches = _stdin_lines() if body is None else iter([[os.fsencode(body)]])
    with Connection(load_broker(config_path()), "amqpmgr publish") as connection:
        publisher = Publisher(connection)
        try:
            for batch in batches:
                for content in batch:
                    properties = BasicProperties(
                        content_type=_content_type(content),
                        delivery_mode=DeliveryMode.Persistent,
                        priority=priority,
                        headers=table,
                    )
                    publisher.publish(exchange, queue, content, properties)
                publisher.flush()
                connection.poll(0)  # heartbeats, while stdin is quiet
        except (ServerError, UsageError) as error:
            doubt = f", and {publisher.unconfirmed} may have been" if publisher.unconfirmed else ""
            count = f"{max(publisher.queued, 0)} queued{doubt}"
            raise Error(f"cannot publish to {queue}: {error} ({count})") from None
    click.echo(f"published {publisher.queued} to {queue}")


def _header(pair: str) -> tuple[str, str]:
    name, equals, value = pair.partition("=")
    if not name or not equals or not pair.isprintable() or len(name.encode()) > _MAX_NAME_SIZE:
        raise UsageError(f"--header takes NAME=VALUE, not {pair[:60]!r}")
    if name in ("CC", "BCC"):
        raise UsageError(f"RabbitMQ routes by the header {name}, which cannot be set from here")
    return name, value


def _content_type(body: bytes) -> str | None:
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return None
    try:
        return JSON if isinstance(json.loads(text), dict | list) else TEXT
    except (ValueError, RecursionError):
        return TEXT


def _stdin_lines() -> Iterator[list[bytes]]:
    """The lines that are not empty, as they come. It yields at least twice a second."""
    unfinished = bytearray()
    while True:
        if not select.select([0], [], [], 0.5)[0]:
            yield []
            continue
        chunk = os.read(0, 64 * 1024)
        whole, newline, rest = (chunk or b"\n").rpartition(b"\n")
        if newline:
            lines = (bytes(unfinished) + whole).split(b"\n")
            yield [body for line in lines if (body := line.removesuffix(b"\r"))]
            unfinished.clear()
        unfinished += rest
        if len(unfinished) > MAX_BODY_SIZE:
            raise UsageError(f"a line of stdin is longer than {MAX_BODY_SIZE >> 20} MiB")
        if not chunk:
            return
