"""Describes a message in environment variables, for `exec`."""

import json
import math
import re
from typing import NamedTuple

from amqpmgr.message.message import Message

# Linux refuses to run a command with a longer variable, or with about 2 MiB of them in all.
_MAX_VARIABLE = 128 * 1024 - 1
_MAX_TOTAL = 1024 * 1024
_POINTER_AND_NUL = 9
_ALL_HEADERS = "AMQPMGR_HEADERS"
_PROPERTIES = (
    "queue",
    "attempt",
    "content_type",
    "content_encoding",
    "message_id",
    "correlation_id",
    "reply_to",
    "priority",
    "exchange",
    "routing_key",
)


class Variables(NamedTuple):
    values: dict[str, bytes]
    overflow: bytes | None  # all headers as JSON, if something did not fit in `values`


def variables(message: Message) -> Variables:
    """The longest are left out, if they would keep the command from running."""
    found = {name: getattr(message, name) for name in _PROPERTIES}
    found["redelivered"] = int(message.redelivered)
    for name, value in message.headers.items():
        if isinstance(value, str | int):
            found[f"header_{re.sub(r'[^A-Za-z0-9]', '_', str(name))}"] = value
    wanted = {
        f"AMQPMGR_{name.upper()}": _encoded("" if value is None else str(value))
        for name, value in found.items()
    }
    members = [
        _encoded(json.dumps(_plain({name: value}), ensure_ascii=False)[1:-1])
        for name, value in message.headers.items()
    ]
    values = _that_fit(wanted)
    values[_ALL_HEADERS] = _object_of(members, room=_MAX_VARIABLE - len(f"{_ALL_HEADERS}="))
    whole = _object_of(members, room=math.inf)
    return Variables(values, None if values == wanted | {_ALL_HEADERS: whole} else whole)


def _that_fit(wanted: dict[str, bytes]) -> dict[str, bytes]:
    kept, total = {}, 0
    for name, value in sorted(wanted.items(), key=lambda pair: len(pair[1])):
        size = len(name) + len("=") + len(value)
        if size <= _MAX_VARIABLE and total + size <= _MAX_TOTAL:
            kept[name] = value
            total += size + _POINTER_AND_NUL
    return kept


def _object_of(members: list[bytes], room: float) -> bytes:
    """A JSON object of as many of these members as fit, in their order."""
    size, kept = sum(len(member) + len(", ") for member in members), dict(enumerate(members))
    for index in sorted(kept, key=lambda index: -len(members[index])):
        if size <= room:
            break
        size -= len(kept.pop(index)) + len(", ")
    return b"{%b}" % b", ".join(kept.values())


def _plain(value: object) -> object:
    """What JSON has no form for, as a key or as a value, becomes text."""
    if isinstance(value, dict):
        return {str(name): _plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number or value is None else str(value)


def _encoded(text: str) -> bytes:
    """In UTF-8 whatever the locale, which might lack some of its characters."""
    return text.replace("\0", "").encode(errors="backslashreplace")
