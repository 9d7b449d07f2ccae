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
    """Declares a field that is read from the key of that name, or from any of `spellings`."""
    metadata = {"kind": kind, "help": help, "spellings": spellings}
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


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


declared: Callable[[type], list[Key]] = cache(_declared)  # the keys of a `Settings` class


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The values of one section, and the line that each came from."""

    places: Mapping[str, Place] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def cite(self, attribute: str) -> str:
        """Returns a suffix for a message that names the key, such as " (pidfile, amqp.ini:7)"."""
        name = next(k.spellings[0] for k in declared(type(self)) if k.attribute == attribute)
        place = self.places.get(attribute)
        return f" ({name}, {place})" if place else f" (the default for {name})"

    @contextmanager
    def using(self, attribute: str, path: str) -> Iterator[None]:
        """Turns an OSError into an Error that cites the key which gave the path."""
        try:
            yield
        except OSError as error:
            raise Error(f"cannot use {path}: {cause(error)}{self.cite(attribute)}") from None

    def differences(self, other: Self) -> list[str]:
        """Returns the keys that have another value in `other`."""
        return [
            known.spellings[0]
            for known in declared(type(self))
            if getattr(self, known.attribute) != getattr(other, known.attribute)
        ]


class SectionReader:
    """Parses the entries of one section, and collects their values by attribute."""

    def __init__(self, settings: type[Settings], findings: Findings) -> None:
        self._settings: type = settings
        self._findings = findings
        self.values: dict[str, Any] = {}
        self.places: dict[str, Place] = {}
        self.written: dict[str, str] = {}  # the text of each, with no variable expanded

    def find(self, name: str) -> Key | None:
        return _by_spelling(self._settings).get(_normalized(name))

    def add_all(self, entries: Iterable[Entry], section: str, folder: str) -> Self:
        for entry in entries:
            if known := self.find(entry.key):
                self.add(known, entry, Value(entry.value, folder))
            else:
                keys = self.spellings
                hint = suggest(entry.key, keys) or f"; the keys are {', '.join(keys)}"
                self._findings.mistake(entry.place, f"unknown key {entry.key} in {section}{hint}")
        return self

    def add(self, known: Key, entry: Entry, value: Value) -> None:
        try:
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


def read_named(
    settings: type[S], sections: Iterable[Section], folder: str, findings: Findings
) -> dict[str, S]:
    """Reads sections such as [cron:NAME], and leaves out those that have a mistake."""
    found: dict[str, S] = {}
    for section in sections:
        mistakes_before = findings.mistake_count
        reader = SectionReader(settings, findings).add_all(section.entries, str(section), folder)
        try:
            reader.values["name"] = name = checked_name(section.name or "")
        except ValueError as error:
            nameless = f"{section} needs a name, as in [{section.kind}:main]"
            findings.mistake(section.place, str(error) if section.name else nameless)
        if findings.mistake_count > mistakes_before or section.is_damaged:
            continue
        if name in found:
            findings.mistake(section.place, f"{section} is already at {found[name].places['name']}")
        found[name] = settings(places={"name": section.place, **reader.places}, **reader.values)
    return found


def _normalized(name: str) -> str:
    return name.lower().replace("_", "")


@cache
def _by_spelling(settings: type) -> dict[str, Key]:
    return {_normalized(name): known for known in declared(settings) for name in known.spellings}
