"""Writes settings back as a person would type them."""

import re
import shlex
import signal
from string import Formatter
from typing import Any

from amqpmgr.config import kinds
from amqpmgr.config.keys import Key, declared
from amqpmgr.config.program import SCALING_KEYS, WORKER_KEYS, Program

_TEMPLATES = (kinds.command, kinds.path_template, kinds.log_template)
_SECRET_OPTION = re.compile(r"((?:pass(?:word|wd)?|secret|token|key)[= ])\S+", re.I)


def shown(key: Key, value: Any) -> str:
    """Empty for a key that is not set. The values of `environment` are masked."""
    if value in (None, "", ()) or (key.attribute.startswith(("max_", "min_")) and not value):
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, signal.Signals):
        return value.name.removeprefix("SIG")
    if key.kind is kinds.levels:
        return ",".join(level for level in kinds.LEVELS if level in value)
    if key.kind is kinds.environment:
        return ", ".join(f"{name}=***" for name in dict(value))
    if key.kind in _TEMPLATES:
        words = (value,) if isinstance(value, str) else value
        plain = (word if " " not in word else shlex.quote(word) for word in map(_unescaped, words))
        return _SECRET_OPTION.sub(r"\1***", " ".join(plain))
    if key.kind in (kinds.duration, kinds.delay):
        return f"{value:g}s"
    if key.kind in (kinds.size, kinds.large_size):
        return f"{value >> 20}MB" if value and not value % 2**20 else str(value)
    if key.kind is kinds.octal:
        return f"{value:03o}"
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def effective_settings(program: Program) -> list[dict[str, Any]]:
    """Each key that has a value, and the line that gave it, or null for a default."""
    return [
        {"key": key.spellings[0], "value": text, "place": str(place) if place else None}
        for key in declared(Program)
        if program.is_worker or key.attribute not in WORKER_KEYS
        if program.maxprocs or key.attribute not in SCALING_KEYS
        if (text := shown(key, getattr(program, key.attribute)))
        for place in [program.places.get(key.attribute)]
    ]


def _unescaped(template: str) -> str:
    parts = Formatter().parse(template)
    return "".join(text + (f"{{{name}}}" if name else "") for text, name, _, _ in parts)
