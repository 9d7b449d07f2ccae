"""Declares a key once, as a dataclass field, and reads a section against those declarations."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, Self, TypeVar

from amqpmgr.config.findings import Findings, Place
from amqpmgr.config.ini import Entry, Section
from amqpmgr.config.kinds import Kind, checked_name
from amqpmgr.config.value import Value
from amqpmgr.util.errors import Error, cause, suggest

T = TypeVar("T")
S = TypeVar("S", bound="Settings")


class Key(NamedTuple):
    attribute: str
    spellings: tuple[str, ...]  # the documented one first
    kind: Kind[Any]
    default: Any
    help: str


def key(kind: Kind[T], default: T, help: str, *spellings: str, secret: bool = False) -> T:
    """A field that is read from the key of the same name, or from any of `spellings`."""
    metadata = {"kind": kind, "help": help, "spellings": spellings}
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


def declared(settings: type) -> list[Key]:
    return _declared(settings)


@cache
def _declared(settings: type) -> list[Key]:
    return [
        Key(
            field.name,
            field.metadata["spellings"] or (field.name,),
            field.metadata["kind"],
            field.default,
            field.metadata["help"],
        )
        for field in dataclasses.fields(settings)
        if field.metadata
    ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The values of one section, and the line that each came from."""

    places: Mapping[str, Place] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def cite(self, attribute: str) -> str:
        """Ends a message with the key behind it: " (pidfile, amqp.ini:7)"."""
        name = _by_attribute(type(self))[attribute].spellings[0]
        place = self.places.get(attribute)
        return f" ({name}, {place})" if place else f" (the default for {name})"

    @contextmanager
    def using(self, attribute: str, path: str) -> Iterator[None]:
        """Lays an OSError at the key that gave the path."""
        try:
            yield
        except OSError as error:
            raise Error(f"cannot use {path}: {cause(error)}{self.cite(attribute)}") from None

    def differences(self, other: Self) -> list[str]:
        """The keys that have another value in `other`."""
        return [
            known.spellings[0]
            for known in declared(type(self))
            if getattr(self, known.attribute) != getattr(other, known.attribute)
        ]


class SectionReader:
    """The values that one section gives, by attribute."""

    def __init__(self, settings: type[Settings], findings: Findings) -> None:
        self._settings: type = settings
        self._findings = findings
        self.values: dict[str, Any] = {}
        self.places: dict[str, Place] = {}
        self.written: dict[str, str] = {}  # the text of each, with no variable expanded

    def find(self, name: str) -> Key | None:
        return _by_spelling(self._settings).get(_normal(name))

    def add_all(self, entries: Iterable[Entry], section: str, folder: str) -> "SectionReader":
        for entry in entries:
            if known := self.find(entry.key):
                self.add(known, entry, lambda raw: Value(raw, folder))
            else:
                self._findings.mistake(
                    entry.place, f"unknown key {entry.key} in {section}{self.hint(entry.key)}"
                )
        return self

    def add(self, known: Key, entry: Entry, wrap: Callable[[str], Value]) -> None:
        try:
            value = wrap(entry.value)
            result = known.default if value.is_empty else known.kind(value)
        except ValueError as error:
            self._findings.mistake(entry.place, f"{entry.key}: {error}")
            return
        earlier = self.places.get(known.attribute)
        if earlier and self.values[known.attribute] != result:
            self._findings.mistake(
                entry.place, f"{entry.key} has another value at {earlier}; keep one of the two"
            )
        self.values[known.attribute] = result
        self.places[known.attribute] = entry.place
        self.written[known.attribute] = "" if value.is_empty else entry.value

    @property
    def spellings(self) -> list[str]:
        return [spelling for known in declared(self._settings) for spelling in known.spellings]

    def hint(self, name: str) -> str:
        return suggest(name, self.spellings) or f"; the keys are {', '.join(self.spellings)}"


def read_named(
    settings: type[S], sections: Iterable[Section], folder: str, findings: Findings
) -> dict[str, S]:
    """Sections such as [cron:NAME], without those that have a mistake."""
    found: dict[str, S] = {}
    for section in sections:
        mistakes_before = len(findings)
        reading = SectionReader(settings, findings).add_all(section.entries, str(section), folder)
        try:
            reading.values["name"] = name = checked_name(section.name or "")
        except ValueError as error:
            nameless = f"{section} needs a name, as in [{section.kind}:main]"
            findings.mistake(section.place, str(error) if section.name else nameless)
        if len(findings) > mistakes_before or section.is_damaged:
            continue
        if name in found:
            findings.mistake(section.place, f"{section} is already at {found[name].places['name']}")
        found[name] = settings(places={"name": section.place, **reading.places}, **reading.values)
    return found


def _normal(name: str) -> str:
    return name.lower().replace("_", "")


@cache
def _by_spelling(settings: type) -> dict[str, Key]:
    return {_normal(name): known for known in declared(settings) for name in known.spellings}


def _by_attribute(settings: type) -> dict[str, Key]:
    return {known.attribute: known for known in declared(settings)}
