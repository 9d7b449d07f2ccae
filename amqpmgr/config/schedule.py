"""Converts a schedule in the syntax of crontab or Celery's `crontab()` to that of cronsim.

Text that cronsim already accepts is left unchanged. It is saved, and a cron whose text changes
forgets the runs that it has missed.
"""

import re
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from amqpmgr.config.value import Value
from amqpmgr.util.errors import suggest

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "sunday monday tuesday wednesday thursday friday saturday"
_RANGE = re.compile(r"(\w{1,3})-(\w{1,3})(?:/(0*[1-9]\d?))?", re.ASCII)


class _Field(NamedTuple):
    values: range
    names: str = ""

    def number(self, word: str) -> int | None:
        if word.isdigit():
            return int(word) if int(word) in self.values else None
        numbers = dict(zip((name[:3] for name in self.names.split()), self.values, strict=False))
        return numbers.get(word.lower())


_FIELDS = (
    _Field(range(60)),
    _Field(range(24)),
    _Field(range(1, 32)),
    _Field(range(1, 13), _MONTHS),
    _Field(range(7), _WEEKDAYS),
)


def crontab(value: Value) -> str:
    from cronsim import CronSim, CronSimError

    given = re.sub(r"\s*,\s*", ",", _without_shorthand(value.text)).split()
    if len(given) != len(_FIELDS):
        raise ValueError(
            "expected five fields, as in 30 2 * * *: minute, hour, day, month, weekday"
        )
    text = " ".join(map(_for_cronsim, _FIELDS, given))
    try:
        next(CronSim(text, datetime.now(UTC)))
    except CronSimError as error:
        raise ValueError(str(error).lower()) from None
    except StopIteration:
        raise ValueError("that day never comes") from None
    return text


def _without_shorthand(text: str) -> str:
    word = text.strip().lower()
    if word == "@reboot":
        raise ValueError("to run something once at the start, use a consumer with autorestart = no")
    if word.startswith("@") and word not in _SHORTHANDS:
        hint = suggest(word, _SHORTHANDS, cutoff=0.7)
        raise ValueError(f"expected five fields, or one of {', '.join(_SHORTHANDS)}{hint}")
    return _SHORTHANDS.get(word, text)


def _for_cronsim(field: _Field, text: str) -> str:
    text = re.sub(r"[A-Za-z]{4,}", partial(_shortened, field), text)
    return ",".join(_unwrapped(field, term) for term in text.split(","))


def _shortened(field: _Field, match: re.Match[str]) -> str:
    """Shortens a name to three letters. Unlike Celery, it does not take `monfri` for Monday."""
    word = match[0].lower().removesuffix("s")
    is_name = any(name.startswith(word) for name in field.names.split())
    return match[0][:3] if is_name else match[0]


def _unwrapped(field: _Field, term: str) -> str:
    """Lists the values of a range that passes the end of its field, such as `22-2` or `fri-mon`."""
    if not (match := _RANGE.fullmatch(term)):
        return term
    first, last = field.number(match[1]), field.number(match[2])
    if first is None or last is None or first <= last:
        return term
    values = [*range(first, field.values.stop), *range(field.values.start, last + 1)]
    return ",".join(map(str, values[:: int(match[3] or 1)]))
