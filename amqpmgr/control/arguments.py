"""Checks the arguments of a socket command."""

from typing import Any

from amqpmgr.control.protocol import Request
from amqpmgr.util.errors import UsageError, suggest


class Arguments:
    def __init__(self, request: Request, known: tuple[str, ...]) -> None:
        self._command = request.command
        self._values: dict[str, Any] = request.arguments
        for name in self._values:
            if name not in known:
                raise UsageError(f"{self._command} takes no {name[:40]!r}{suggest(name, known)}")

    def targets(self, default: list[str] | None = None) -> list[str]:
        given = self._values.get("targets", default)
        if not given:
            raise UsageError(f'{self._command} needs targets, such as "targets": ["all"]')
        listed = given if isinstance(given, list) else [given]
        if not all(type(target) in (str, int) for target in listed):
            raise UsageError("targets must be a list of names or pids")
        return [str(target) for target in listed]

    def names(self, name: str) -> list[str] | None:
        given = self._values.get(name)
        if given is not None and not (type(given) is list and all(type(x) is str for x in given)):
            raise UsageError(f"{name} must be a list of names")
        return given

    def word(self, name: str, default: str | None = None) -> str:
        if default is not None and self._values.get(name) is None:
            return default
        if type(self._values.get(name)) not in (str, int):
            raise UsageError(f"{self._command} needs a {name}")
        return str(self._values[name])

    def flag(self, name: str) -> bool:
        given = self._values.get(name, False)
        if not isinstance(given, bool):
            raise UsageError(f"{name} must be true or false")
        return given

    def number(self, name: str, lowest: int) -> int | None:
        given = self._values.get(name)
        if given is not None and (type(given) is not int or given < lowest):
            raise UsageError(f"{name} must be a whole number, {lowest} or more")
        return given

    def time(self, name: str, default: float | None = None) -> float:
        given = self._values.get(name, default)
        if not isinstance(given, int | float) or isinstance(given, bool) or not 0 <= given < 1e12:
            raise UsageError(f"{name} must be a Unix time")
        return given
