"""Reads amqp.ini and the files that it includes into a Config."""

import glob
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from amqpmgr.config import ini
from amqpmgr.config.consumers import read_consumer
from amqpmgr.config.findings import Findings, Place
from amqpmgr.config.ini import Section
from amqpmgr.config.keys import Reading, Settings
from amqpmgr.config.kinds import absolute
from amqpmgr.config.locations import with_locations
from amqpmgr.config.model import Config
from amqpmgr.config.program import MAX_PROCESSES, Program
from amqpmgr.config.sections import Common, Communication, Handler, Include, Pipe
from amqpmgr.config.servers import Amqp, Beanstalk, Redis
from amqpmgr.errors import suggest

S = TypeVar("S", bound=Settings)

SECTIONS: dict[str, type[Settings]] = {
    "common": Common,
    "amqp": Amqp,
    "redis": Redis,
    "beanstalk": Beanstalk,
    "pipe": Pipe,
    "communication": Communication,
    "handler": Handler,
    "include": Include,
}
# The command line finds the socket from these alone, so they belong in the main file.
_MAIN_FILE_ONLY = ("common", "include")


def load(path: str) -> Config:
    """Raises ConfigError with every mistake in every file."""
    return _Loader(path).config()


def load_common(path: str) -> Common:
    """Reads just enough to find the socket: a typo elsewhere must not lock an operator out."""
    loader = _Loader(path)
    if not loader.sections:
        loader.findings.raise_mistakes()
    return loader.common()


def load_broker(path: str) -> Amqp:
    """Reads only [amqp], for a producer whose environment lacks what the consumers need."""
    return _Loader(path).broker()


class _Loader:
    def __init__(self, path: str) -> None:
        self.path = path
        self.folder = os.path.dirname(path)
        self.findings = Findings()
        self.sections = self._read_file(path)

    def config(self) -> Config:
        common = self.common()
        self._read_included()
        self._refuse_unknown_sections()
        pipe = self._settings(Pipe, "pipe")
        config = Config(
            path=self.path,
            common=common,
            amqp=self._settings(Amqp, "amqp"),
            redis=self._settings(Redis, "redis"),
            beanstalk=self._settings(Beanstalk, "beanstalk"),
            pipe=replace(pipe, pipe_file=pipe.pipe_file or f"{common.state_dir}/reports.pipe"),
            communication=self._settings(Communication, "communication"),
            handler=self._settings(Handler, "handler"),
            programs=self._programs(common.node),
            names_broker=bool(self._of_kind("amqp")),
            warnings=self.findings.warnings,
        )
        self.findings.raise_mistakes()
        return config

    def common(self) -> Common:
        common = self._settings(Common, "common")
        if "ERROR" not in common.level:
            self.findings.warn(
                common.places["level"],
                "level is a list, not a threshold, and without ERROR no error is logged",
            )
        return with_locations(common, self.path)

    def broker(self) -> Amqp:
        self._read_included()
        self._refuse_unknown_sections()
        broker = self._settings(Amqp, "amqp")
        self.findings.raise_mistakes()
        return broker

    def _read_file(self, path: str) -> list[Section]:
        is_inside = path.startswith(self.folder + os.sep)
        shown_as = os.path.relpath(path, self.folder) if is_inside else path
        return ini.read_file(path, shown_as if os.path.exists(path) else path, self.findings)

    def _read_included(self) -> None:
        for section in self.sections:
            if not section.kind:
                self.findings.mistake(
                    section.entries[0].place, "this key needs a [section] header above it"
                )
        for path in self._included_paths():
            for section in self._read_file(path):
                if section.kind in _MAIN_FILE_ONLY:
                    self.findings.mistake(section.place, f"{section} belongs in the main file")
                else:
                    self.sections.append(replace(section, kind=section.kind or "consumer"))

    def _included_paths(self) -> Iterator[str]:
        include = self._settings(Include, "include")
        seen = {os.path.realpath(self.path)}
        for pattern in include.files:
            matches = glob.glob(os.path.expanduser(pattern), root_dir=self.folder)
            if not matches and include.places:
                self.findings.warn(include.places["files"], f"no file matches {pattern}")
            for path in (absolute(match, self.folder) for match in sorted(matches)):
                real = os.path.realpath(path)
                is_ours = os.path.basename(path).startswith("process_manager.ini")
                if real not in seen and not is_ours and not os.path.isdir(path):
                    seen.add(real)
                    yield path

    def _refuse_unknown_sections(self) -> None:
        known = (*SECTIONS, "defaults", "consumer")
        for section in self.sections:
            if section.kind and section.kind not in known:
                hint = suggest(section.kind, known) or f"; the sections are {', '.join(known)}"
                self.findings.mistake(section.place, f"unknown section {section}{hint}")
            elif section.name is not None and section.kind != "consumer":
                self.findings.mistake(section.place, f"[{section.kind}] takes no name")

    def _of_kind(self, kind: str) -> list[Section]:
        return [section for section in self.sections if section.kind == kind]

    def _reading(self, settings: type[Settings], kind: str) -> Reading:
        entries = (entry for section in self._of_kind(kind) for entry in section.entries)
        return Reading(settings, self.findings).add_all(entries, f"[{kind}]", self.folder)

    def _settings(self, settings: type[S], kind: str) -> S:
        reading = self._reading(settings, kind)
        for name, value in (reading.values.pop("url", None) or {}).items():
            if reading.values.setdefault(name, value) != value:
                self.findings.mistake(
                    reading.places[name], f"{name} has another value in url; keep one of the two"
                )
        return settings(places=reading.places, **reading.values)

    def _programs(self, node: str) -> dict[str, Program]:
        defaults = self._reading(Program, "defaults")
        if defaults.values.pop("name", None):
            self.findings.mistake(defaults.places["name"], "programs cannot share a name")
        programs: dict[str, Program] = {}
        for section in self._of_kind("consumer"):
            if program := read_consumer(section, defaults, self.folder, node, self.findings):
                earlier = programs.setdefault(program.name, program)
                if earlier is not program:
                    self.findings.mistake(
                        program.place, f"{program.name} is already a program at {earlier.place}"
                    )
        self._check_size(list(programs.values()))
        return dict(sorted(programs.items(), key=lambda item: (item[1].priority, item[0])))

    def _check_size(self, programs: list[Program]) -> None:
        total = 0
        for program in programs:
            total += max(program.duplicate, 1) * max(program.numprocs, 1)
            if total > MAX_PROCESSES:
                self.findings.mistake(
                    program.place, f"this makes more than {MAX_PROCESSES} processes, the limit"
                )
                return
        if not programs:
            self.findings.warn(Place(os.path.basename(self.path)), "there is no consumer to run")
