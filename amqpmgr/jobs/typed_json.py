"""JSON that carries dates, decimals, UUIDs and bytes, in the form that Celery's also has."""

import base64
import json
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

_READERS: dict[str, Callable[[Any], object]] = {
    "datetime": datetime.fromisoformat,
    "date": lambda text: datetime.fromisoformat(text).date(),
    "time": time.fromisoformat,
    "decimal": Decimal,
    "uuid": lambda fields: UUID(**fields),
    "bytes": str.encode,
    "base64": base64.b64decode,
}


def _tagged(value: object) -> dict[str, object]:
    kind: str
    written: object
    match value:
        case datetime():
            kind, written = "datetime", value.isoformat()
        case date():
            kind, written = "date", value.isoformat()
        case time():
            kind, written = "time", value.isoformat()
        case Decimal():
            kind, written = "decimal", str(value)
        case UUID():
            kind, written = "uuid", {"hex": value.hex}
        case bytes():
            kind, written = "base64", base64.b64encode(value).decode()
        case _:
            raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
    return {"__type__": kind, "__value__": written}


def _untagged(found: dict[str, Any]) -> object:
    if len(found) == 2 and "__value__" in found and str(found.get("__type__")) in _READERS:
        return _READERS[found["__type__"]](found["__value__"])
    return found


dumps: Callable[[object], str] = json.JSONEncoder(default=_tagged, separators=(",", ":")).encode
loads: Callable[[str], Any] = json.JSONDecoder(object_hook=_untagged).decode
