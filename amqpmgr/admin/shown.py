"""Describes a message from a queue or tube in JSON, whatever its body and headers hold."""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from amqpmgr.brokers.base import BrowsedMessage
from amqpmgr.control.protocol import Json
from amqpmgr.message import headers
from amqpmgr.message.encodings import charset_of, decompressed
from amqpmgr.message.serializers import Decoding, format_of

MOST_LISTED = 1000
_SHOWN_OF_A_BODY = 16 * 1024  # unless it was asked for by its id
_MOST_EXPANDED = 64 * 1024  # of a compressed body; a list holds up to 1,000 of them
_FAILURE = {
    "error": headers.ERROR,
    "traceback": headers.TRACEBACK,
    "attempts": headers.ATTEMPTS,
    "failed_at": headers.FAILED_AT,
    "process": headers.PROCESS,
}


def shown(message: BrowsedMessage, is_whole: bool) -> Json:
    """`body` is for reading. `body_base64` has the bytes, if those are not that text."""
    message_id, queue, body, content_type, content_encoding, table, route = message
    is_cut = not is_whole and len(body) > _SHOWN_OF_A_BODY
    part = body[:_SHOWN_OF_A_BODY] if is_cut else body
    text = None if is_cut else _decoded(body, content_type, content_encoding)
    is_exact = False
    if text is None:
        try:
            text, is_exact = part.decode(), True
        except UnicodeDecodeError:  # escaped in full, it would be several times its size
            text = part[:_SHOWN_OF_A_BODY].decode(errors="backslashreplace")
    failure = {name: _plain(table.get(header)) for name, header in _FAILURE.items()}
    if reason := _reason_of_broker(table):
        failure["error"] = failure["error"] or f"dead-lettered by the broker: {reason}"
    return {
        "id": message_id,
        "queue": queue,
        "body": text,
        "body_base64": None if is_exact else base64.b64encode(part).decode(),
        "size": len(body),
        "truncated": is_cut,
        "content_type": content_type,
        "content_encoding": content_encoding,
        "headers": _plain(headers.users_headers(dict(table))),
        **failure,
        **route,
    }


def _decoded(body: bytes, content_type: str | None, content_encoding: str | None) -> str | None:
    """The text of a body that is not simply UTF-8, if its labels say how to read it."""
    name, charset = format_of(content_type), charset_of(content_type, content_encoding)
    with suppress(ValueError, RecursionError):
        plain = decompressed(body, content_encoding or "", _MOST_EXPANDED)
        if name == "msgpack":
            return json.dumps(_plain(Decoding().decode(plain, content_type)))
        if name in ("json", "text") and (charset or plain is not body):
            return plain.decode(charset or "utf-8")
    return None


def _reason_of_broker(table: Mapping[str, Any]) -> object:
    """Why it last dead-lettered the message, unless that was a step of a delay."""
    match table.get("x-death"):
        case [{"queue": str(queue), "reason": reason}, *_] if not queue.startswith("amqpmgr."):
            return reason
    return None


def _plain(value: object) -> Any:
    if isinstance(value, dict):
        return {str(_plain(name)): _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and value - value == 0:  # JSON has no NaN
        return value
    return value if value is None or isinstance(value, str | int) else str(value)
