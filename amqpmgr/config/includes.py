"""Gathers the sections of the main file and of the files that it includes."""

import glob
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from amqpmgr.config import ini
from amqpmgr.config.findings import Findings, Place
from amqpmgr.config.ini import Section
from amqpmgr.config.keys import SectionReader
from amqpmgr.config.kinds import absolute
from amqpmgr.config.sections import Include
from amqpmgr.config.supervisor.sections import SupervisorReader


class ConfigFiles:
    def __init__(self, path: str, findings: Findings) -> None:
        self._folder = os.path.dirname(path)
        self._findings = findings
        self.seen = {os.path.realpath(path)}  # every file that has been read
        self._globs: list[str] = []
        self.main = self._read(path)

    def would_include(self, path: str) -> bool:
        """Returns whether [include] matches the path, even if no such file exists yet."""
        return not _is_process_file(path) and any(map(PurePath(path).match, self._globs))

    def all_sections(self) -> list[Section]:
        for section in self.main:
            if not section.kind:
                self._findings.mistake(
                    section.entries[0].place, "this key needs a [section] header above it"
                )
        return [*self.main, *self._included(self.main, self._folder)]

    def _read(self, path: str) -> list[Section]:
        is_inside = path.startswith(self._folder + os.sep) and os.path.exists(path)
        shown_as = os.path.relpath(path, self._folder) if is_inside else path
        return ini.read_file(path, shown_as, self._findings)

    def _included(self, sections: list[Section], folder: str) -> Iterator[Section]:
        for path in self._paths(sections, folder):
            found = self._read(path)
            for section in found:
                if section.kind == "include" and section.is_for_supervisor:
                    if not _is_supervisord_conf(found):
                        self._findings.warn(section.place, "[include] is ignored in this file")
                elif section.kind in ("common", "include"):
                    # The command line finds the socket from the main file alone.
                    self._findings.mistake(section.place, f"{section} belongs in the main file")
                else:
                    yield replace(section, kind=section.kind or "consumer")
            if _is_supervisord_conf(found):
                yield from self._included(found, os.path.dirname(path))

    def _paths(self, sections: list[Section], folder: str) -> Iterator[str]:
        patterns, place = self._patterns(sections)
        for pattern in patterns:
            self._globs.append(absolute(pattern, glob.escape(folder)))
            matches = glob.glob(os.path.expanduser(pattern), root_dir=folder)
            if not matches and place:
                self._findings.warn(place, f"no file matches {pattern}")
            if place and os.path.isdir(absolute(pattern, folder)):
                self._findings.warn(
                    place, f"{pattern} is a folder; try {os.path.join(pattern, '*.ini')}"
                )
            for path in (absolute(match, folder) for match in sorted(matches)):
                real = os.path.realpath(path)
                if real not in self.seen and not _is_process_file(path) and not os.path.isdir(path):
                    self.seen.add(real)
                    yield path

    def _patterns(self, sections: list[Section]) -> tuple[tuple[str, ...], Place | None]:
        reader = SectionReader(Include, self._findings)
        includes = [section for section in sections if section.kind == "include"]
        entries = [entry for section in includes for entry in section.entries]
        if _is_supervisord_conf(sections):
            supervisor = SupervisorReader(self._folder, self._findings)
            if unknown := supervisor.read(reader, entries):
                supervisor.warn_unknown(unknown, includes[0], reader.spellings)
            reader.values.setdefault("files", ())
        else:
            reader.add_all(entries, "[include]", self._folder)
        return Include(**reader.values).files, reader.places.get("files")


def _is_process_file(path: str) -> bool:
    return os.path.basename(path).startswith("process_manager.ini")


def _is_supervisord_conf(sections: list[Section]) -> bool:
    return any(section.kind == "supervisord" for section in sections)
